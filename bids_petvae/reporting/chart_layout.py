"""Fit the text of a chart to its panels, and add the panel letters."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from matplotlib.axes import Axes
from matplotlib.text import Text
from matplotlib.ticker import FixedLocator

from bids_petvae.reporting.fonts import measure_text_width, wrap_text
from bids_petvae.reporting.rendered_figure import DPI, POINTS_PER_INCH, get_panel_letter

_LETTER_SIZE_POINTS = 9
_LETTER_OFFSET_POINTS = (-5, 6)  # from the top left corner of the axes
_TICK_GAP_POINTS = 3
# A label may extend beyond its axes by this much, over the margins of the panel.
_OVERHANG_POINTS = 12
_MAX_LINE_COUNT = 4


def add_panel_letters(panels: Sequence[Axes]) -> None:
    """Add a bold letter at the top left of each of ``panels``, if there are several."""
    if len(panels) < 2:
        return
    for index, axes in enumerate(panels):
        axes.annotate(
            get_panel_letter(index),
            (0, 1),
            _LETTER_OFFSET_POINTS,
            xycoords="axes fraction",
            textcoords="offset points",
            ha="right",
            size=_LETTER_SIZE_POINTS,
            weight="bold",
        )


def wrap_panel_text(axes: Axes) -> bool:
    """Wrap the title and the axis labels to the size of ``axes``. Return whether any changed."""
    width = axes.bbox.width * POINTS_PER_INCH / DPI
    height = axes.bbox.height * POINTS_PER_INCH / DPI
    changes = [
        _wrap_label(axes.title, width),
        _wrap_label(axes.xaxis.label, width + _OVERHANG_POINTS),
        _wrap_label(axes.yaxis.label, height + _OVERHANG_POINTS),
    ]
    return any(changes)


def _wrap_label(label: Text, max_width: float) -> bool:
    text = label.get_text()
    size = label.get_fontproperties().get_size_in_points()
    label.set_text(wrap_text(text, max_width / size, _MAX_LINE_COUNT))
    return label.get_text() != text


def rotate_colliding_ticks(axes: Axes, width_factor: float = 1) -> float:
    """Rotate x tick labels that would collide if ``axes`` were ``width_factor`` times as wide.

    Return the height that they need in addition, in inches.
    """
    if not isinstance(axes.xaxis.get_major_locator(), FixedLocator):
        return 0
    labels = axes.get_xticklabels()
    if len(labels) < 2:
        return 0
    positions = [(label.get_position()[0], 0) for label in labels]
    points = axes.get_xaxis_transform().transform(positions)
    gaps = width_factor * np.abs(np.diff(points[:, 0])) * POINTS_PER_INCH / DPI
    size = labels[0].get_fontproperties().get_size_in_points()
    widths = [size * measure_text_width(label.get_text()) for label in labels]
    required_gaps = [sum(pair) / 2 + _TICK_GAP_POINTS for pair in pairwise(widths)]
    if (gaps >= required_gaps).all():
        return 0
    line_count = 1 + max(label.get_text().count("\n") for label in labels)
    angle = 45 if gaps.min() > 1.8 * size * line_count else 90
    previous_angle = labels[0].get_rotation()
    if angle <= previous_angle:
        return 0
    axes.tick_params("x", labelrotation=angle, labelrotation_mode="xtick")
    height_fraction = math.sin(math.radians(angle)) - math.sin(math.radians(previous_angle))
    return max(widths) * height_fraction / POINTS_PER_INCH
