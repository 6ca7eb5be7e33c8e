"""The participant flow diagram, from the files found to the participants in each split."""

from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from bids_petvae.reporting.charts import Chart, truncate_label
from bids_petvae.reporting.display_names import (
    get_display_phrase,
)
from bids_petvae.reporting.rendered_figure import RenderedFigure

_LINE_HEIGHT_INCHES = 0.135
_GAP_INCHES = 0.36
_WIDTH_INCHES = 5.1
# Horizontal positions, as fractions of the width.
_MAIN_X = 0.3
_EXCLUDED_X = 0.55
_BOX_STYLE: dict[str, Any] = {
    "va": "top",
    "linespacing": 1.35,
    "bbox": {"boxstyle": "square,pad=0.5", "facecolor": "white", "linewidth": 0.8},
}
_ARROW_STYLE = {"arrowstyle": "-|>", "color": "black", "linewidth": 0.8, "shrinkA": 0, "shrinkB": 5}
_SPLIT_LABELS = {
    "train": "Training",
    "validation": "Validation",
    "test": "Test",
    "external": "External validation",
    "seen": "Model development",
    "new": "Added later",
}


def plot_flow_diagram(flow: pd.DataFrame) -> RenderedFigure:
    """Draw ``flow``, which has the rows of ``flow.tsv``."""
    found_lines, excluded_lines, analyzed_lines = _format_boxes(flow)
    found_y = 0.15
    excluded_y = found_y + _LINE_HEIGHT_INCHES * len(found_lines) + _GAP_INCHES / 2
    analyzed_y = excluded_y + _LINE_HEIGHT_INCHES * len(excluded_lines) + _GAP_INCHES / 2
    splits_y = analyzed_y + _LINE_HEIGHT_INCHES * (len(analyzed_lines) + 1) + _GAP_INCHES
    height = splits_y + 3 * _LINE_HEIGHT_INCHES + 0.2
    with Chart(flow, 1, (_WIDTH_INCHES, height)) as chart:
        chart.figure.set_layout_engine(None)
        (axes,) = chart.panels
        axes.set(position=(0, 0, 1, 1), xlim=(0, 1), ylim=(height, 0))
        axes.set_axis_off()
        axes.text(_MAIN_X, found_y, "\n".join(found_lines), ha="center", **_BOX_STYLE)
        axes.text(_EXCLUDED_X, excluded_y, "\n".join(excluded_lines), ha="left", **_BOX_STYLE)
        axes.text(_MAIN_X, analyzed_y, "\n".join(analyzed_lines), ha="center", **_BOX_STYLE)
        _draw_arrow(axes, (_MAIN_X, found_y), (_MAIN_X, analyzed_y))
        branch_y = excluded_y + _LINE_HEIGHT_INCHES * len(excluded_lines) / 2
        _draw_arrow(axes, (_MAIN_X, branch_y), (_EXCLUDED_X, branch_y))
        _draw_splits(axes, flow[flow.step == "split"], analyzed_y, splits_y)
    return chart.rendered_figure


def _format_boxes(flow: pd.DataFrame) -> tuple[list[str], list[str], list[str]]:
    """Return the lines of the boxes for the found, excluded and analyzed scans."""
    found, excluded, used = (
        flow[flow.step == step].iloc[0] for step in ("found", "excluded", "used")
    )
    excluded_lines = ["None excluded"]
    if excluded.n_scans:
        excluded_lines = [f"Excluded: {excluded.n_scans} files, {excluded.n_subjects} participants"]
    for row in flow[flow.step == "reason"].itertuples():
        excluded_lines.append(f"{truncate_label(row.group)}: {row.n_scans}")
    analyzed_lines = [f"Analysed: {used.n_scans} scans of {used.n_subjects} participants"]
    for row in flow[flow.step == "known"].itertuples():
        analyzed_lines.append(
            f"{row.n_subjects} with {truncate_label(get_display_phrase(row.group))}"
        )
    found_lines = [f"Found: {found.n_scans} PET files of {found.n_subjects} participants"]
    return found_lines, excluded_lines, analyzed_lines


def _draw_splits(axes: Axes, splits: pd.DataFrame, source_y: float, splits_y: float) -> None:
    positions = [(index + 0.5) / max(len(splits), 3) for index in range(len(splits))]
    branch_y = splits_y - 0.25
    line_x = [_MAIN_X, _MAIN_X, min(_MAIN_X, *positions), max(_MAIN_X, *positions)]
    axes.plot(line_x, [source_y, branch_y, branch_y, branch_y], color="black", linewidth=0.8)
    for x, row in zip(positions, splits.itertuples(), strict=True):
        label = _SPLIT_LABELS.get(str(row.group), row.group)
        text = f"{label}\n{row.n_subjects} participants\n{row.n_scans} scans"
        axes.text(x, splits_y, text, ha="center", **_BOX_STYLE)
        _draw_arrow(axes, (x, branch_y), (x, splits_y))


def _draw_arrow(axes: Axes, start: tuple[float, float], end: tuple[float, float]) -> None:
    axes.annotate("", end, start, arrowprops=_ARROW_STYLE, zorder=1)
