"""Matplotlib charts of the group report, and the ``Chart`` context that styles them."""

import io
import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from itertools import cycle
from typing import Any, NamedTuple, Self

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.patches import Patch
from PIL import Image

from bids_petvae.reporting.chart_layout import (
    add_panel_letters,
    rotate_colliding_ticks,
    wrap_panel_text,
)
from bids_petvae.reporting.display_names import (
    format_axis_label,
    get_display_name,
    get_display_phrase,
)
from bids_petvae.reporting.fonts import (
    FONT_FAMILY,
    escape_missing_glyphs,
    measure_text_width,
    wrap_text,
)
from bids_petvae.reporting.pages import COLORS, use_minus_sign
from bids_petvae.reporting.rendered_figure import (
    DPI,
    MAX_WIDTH_INCHES,
    MIN_FONT_SIZE_POINTS,
    POINTS_PER_INCH,
    RenderedFigure,
    encode_png,
    select_column_width,
)

GRAY = "#999999"
# Widths of text are in multiples of the font size.
_MAX_LABEL_WIDTH = 20
_LEGEND_HANDLE_WIDTH = 4.8  # with the gaps on both sides
_FONT_SIZE_INCHES = MIN_FONT_SIZE_POINTS / POINTS_PER_INCH
_MIN_PANEL_SCALE = 0.7  # a panel that would be narrower than this starts a new row
_MAX_LAYOUT_COUNT = 4
_MAX_LAYOUT_WIDENING = 1.4  # of a panel, from matplotlib's default margins
_ROW_HEIGHT_INCHES = 0.16
_CLASS_MARKERS = "o^sDvPX"  # distinguishes the classes in a grayscale print
_SCATTER_STYLE: dict[str, Any] = {"alpha": 0.8, "linewidths": 0}
_RC_PARAMS: dict = {
    "text.parse_math": False,  # a "$" in a column name is literal
    "font.family": "sans-serif",
    "font.sans-serif": [FONT_FAMILY],
    "font.size": MIN_FONT_SIZE_POINTS,
    "axes.titlesize": 8,
    "axes.linewidth": 0.6,
    "xtick.major.size": 2.5,
    "ytick.major.size": 2.5,
    "xtick.major.width": 0.6,
    "ytick.major.width": 0.6,
    "lines.linewidth": 1.1,
    "patch.linewidth": 0.6,
    "savefig.dpi": DPI,  # of any bitmap in the SVG
    "axes.titley": 1.0,  # automatic title placement measures the axes again on every draw
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": f"cycler(color={list(COLORS)})",
    "legend.frameon": False,
    "svg.fonttype": "none",  # writes <text> elements instead of paths
    "svg.hashsalt": "bids_petvae",  # makes the element ids reproducible
}


class Chart:
    """A context manager for a grid of panels in the report's style.

    The figure has a journal's column width, and its panels have letters. Titles and axis labels
    are wrapped to fit. Plot inside the ``with`` block, which renders the figure when it exits::

        with Chart(table, 2) as chart:
            for axes, column in zip(chart.panels, ["z0", "hci"]):
                for name, color in get_class_colors(classes).items():
                    axes.plot(..., color=color, label=name)
                axes.set(xlabel="Time (years)", ylabel=format_axis_label(column))
            chart.add_legend()
        section.add_figure("name", chart.rendered_figure, "The caption.")

    Parameters
    ----------
    source_table
        The plotted values, which are written beside the figure.
    panel_count, max_column_count
        The number of panels, and the maximum number in one row.
    panel_size
        The width and height of one panel, in inches. The width is adjusted to fill the figure.
    label_width
        Inches for labels to the left of the first column.
    """

    rendered_figure: RenderedFigure

    def __init__(
        self,
        source_table: pd.DataFrame,
        panel_count: int = 1,
        panel_size: tuple[float, float] = (2.3, 2.1),
        max_column_count: int = 4,
        label_width: float = 0,
    ) -> None:
        self._source_table = source_table
        self._panel_count = panel_count
        panel_width, panel_height = panel_size
        fitting_count = int((MAX_WIDTH_INCHES - label_width) / (_MIN_PANEL_SCALE * panel_width))
        self._row_count = math.ceil(panel_count / max(1, min(max_column_count, fitting_count)))
        self._column_count = math.ceil(panel_count / self._row_count)
        width = select_column_width(0.9 * panel_width * self._column_count + label_width)
        self._figure_size = (width, panel_height * self._row_count)

    def __enter__(self) -> Self:
        with ExitStack() as style_context:
            style_context.enter_context(mpl.rc_context(_RC_PARAMS))
            self.figure = Figure(self._figure_size, DPI, layout="constrained")
            self._canvas = FigureCanvasAgg(self.figure)
            grid = self.figure.add_gridspec(self._row_count, self._column_count)
            self.panels = [
                self.figure.add_subplot(grid[index]) for index in range(self._panel_count)
            ]
            self._style_context = style_context.pop_all()
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        with self._style_context:
            if exception_type is None:
                self.rendered_figure = self._render_figure()

    def add_legend(
        self, entries: Mapping[str, str | Artist] | None = None, title: str = ""
    ) -> None:
        """Add a legend below the panels, where it cannot cover data.

        ``entries`` maps each label to a color or an artist. The default is every artist that was
        plotted with a ``label``.
        """
        if entries is None:
            entries = self._get_labeled_artists()
        if not entries:
            return
        handles = [
            Patch(color=entry) if isinstance(entry, str) else entry for entry in entries.values()
        ]
        labels = [truncate_label(label) for label in entries]
        entry_width = max(map(measure_text_width, labels)) + _LEGEND_HANDLE_WIDTH
        fitting_count = int(self.figure.get_figwidth() / (_FONT_SIZE_INCHES * entry_width))
        row_count = math.ceil(len(labels) / max(1, fitting_count))
        legend = self.figure.legend(
            handles,
            labels,
            loc="outside lower center",
            title=escape_missing_glyphs(title) or None,
            ncols=math.ceil(len(labels) / row_count),
        )
        legend_height = legend.get_window_extent().height / DPI
        self.figure.set_figheight(self.figure.get_figheight() + legend_height)

    def _get_labeled_artists(self) -> dict[str, Artist]:
        artists: dict[str, Artist] = {}
        for axes in self.panels:
            handles, labels = axes.get_legend_handles_labels()
            artists.update(zip(labels, handles, strict=True))
        return artists

    def _render_figure(self) -> RenderedFigure:
        add_panel_letters(self.panels)
        for axes in self.figure.axes:
            for text in (axes.title, axes.xaxis.label, axes.yaxis.label, *axes.texts):
                text.set_text(escape_missing_glyphs(text.get_text()))
        self._compute_layout()
        self._canvas.draw()
        pixels = Image.fromarray(np.asarray(self._canvas.buffer_rgba())).convert("RGB")
        svg = io.BytesIO()
        self.figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
        return RenderedFigure(svg.getvalue(), encode_png(pixels), self._source_table)

    def _compute_layout(self) -> None:
        """Position the panels and fit their text. The layout is slow, so both files reuse it."""
        engine = self.figure.get_layout_engine()
        if not isinstance(engine, ConstrainedLayoutEngine):
            return
        self._rotate_ticks(_MAX_LAYOUT_WIDENING)  # long labels would leave no room for the axes
        for _ in range(_MAX_LAYOUT_COUNT):
            engine.execute(self.figure)
            changes = [self._rotate_ticks(), self._wrap_text()]
            if not any(changes):
                break
        self.figure.set_layout_engine(None)

    def _wrap_text(self) -> bool:
        """Apply ``wrap_panel_text``, and make room for titles. Return whether anything changed."""
        previous_count = self._count_title_lines()
        changes = [wrap_panel_text(axes) for axes in self.figure.axes]
        self._heighten_rows(_ROW_HEIGHT_INCHES * (self._count_title_lines() - previous_count))
        return any(changes)

    def _count_title_lines(self) -> int:
        return 1 + max(axes.get_title().count("\n") for axes in self.panels)

    def _heighten_rows(self, inches: float) -> None:
        self.figure.set_figheight(self.figure.get_figheight() + self._row_count * inches)

    def _rotate_ticks(self, width_factor: float = 1) -> bool:
        """Apply ``rotate_colliding_ticks``, and make room. Return whether any were rotated."""
        height = max(rotate_colliding_ticks(axes, width_factor) for axes in self.panels)
        self._heighten_rows(height)
        return height > 0


def truncate_label(text: object) -> str:
    """Format ``text`` for a tick or a legend. A long one is wrapped, and cut at two lines."""
    label = escape_missing_glyphs(str(text).replace("_", " "))
    return wrap_text(label, _MAX_LABEL_WIDTH, 2)


def get_class_colors(classes: Sequence[str]) -> dict[str, str]:
    """Map each of ``classes`` to a color. Pass all of the cohort's, so that figures agree."""
    return dict(zip(classes, cycle(COLORS)))


def plot_training_curves(history: pd.DataFrame) -> RenderedFigure:
    """Plot each loss term of ``history`` by epoch and split, and mark the selected epoch."""
    terms = [name for name in history if name not in ("epoch", "split", "selected")]
    with Chart(history, len(terms), (1.9, 1.6)) as chart:
        for axes, term in zip(chart.panels, terms, strict=True):
            for (split, rows), line_style in zip(history.groupby("split"), cycle([".-", ".--"])):
                label = get_display_name(split)
                axes.plot(rows.epoch, rows[term], line_style, markersize=3, label=label)
            axes.axvline(history.epoch[history.selected].max(), color=GRAY, linestyle=":")
            axes.set(ylabel=get_display_name(term), xlabel="Epoch")
            axes.locator_params(nbins=4)
            axes.locator_params("x", integer=True)
        chart.add_legend()
    return chart.rendered_figure


def plot_scatter_panels(
    series_pairs: Sequence[tuple[pd.Series, pd.Series]],
    diagnosis: pd.Series,
    classes: Sequence[str],
) -> RenderedFigure:
    """Plot each named (x, y) of ``series_pairs`` in a panel, with a marker per ``diagnosis``.

    A diagnosis that is not in ``classes`` is gray.
    """
    tables = [
        pd.DataFrame({"x_name": x.name, "x": x, "y_name": y.name, "y": y}).join(diagnosis)
        for x, y in series_pairs
    ]
    source_table = pd.concat(tables).reset_index(names="scan")
    with Chart(source_table, len(series_pairs), (2.3, 1.9)) as chart:
        handles: dict[str, Artist] = {}
        for axes, (x, y) in zip(chart.panels, series_pairs, strict=True):
            handles |= _scatter_by_class(axes, x, y, diagnosis[x.index], classes)
            axes.set(
                xlabel=format_axis_label(x.name),
                ylabel=format_axis_label(y.name),
                title=use_minus_sign(f"r = {x.corr(y):z.2f}, n = {len(x)}"),
            )
            axes.locator_params(nbins=4)
        if classes:
            legend_order = [*classes, *handles]
            chart.add_legend({name: handles[name] for name in legend_order if name in handles})
    return chart.rendered_figure


def _scatter_by_class(
    axes: Axes, x: pd.Series, y: pd.Series, labels: pd.Series, classes: Sequence[str]
) -> dict[str, Artist]:
    """Plot ``y`` against ``x``, and return the legend handle of each class in ``labels``."""
    handles: dict[str, Artist] = {}
    for (name, color), marker in zip(get_class_colors(classes).items(), cycle(_CLASS_MARKERS)):
        in_class = labels == name
        if in_class.any():
            handles[name] = axes.scatter(
                x[in_class], y[in_class], 9, color, marker=marker, **_SCATTER_STYLE
            )
    is_other = ~labels.isin(classes)
    if is_other.any():
        handles["Other or none"] = axes.scatter(x[is_other], y[is_other], 7, GRAY, **_SCATTER_STYLE)
    return handles


def plot_boxes(
    values: pd.DataFrame, diagnosis: pd.Series, classes: Sequence[str]
) -> RenderedFigure:
    """Draw a box plot of each column of ``values``, by ``diagnosis`` in ``classes``."""
    source_table = pd.concat([diagnosis, values], axis=1).reset_index(names="scan")
    panel_size = (max(1.8, 0.7 + 0.3 * len(classes)), 1.8)
    colors = get_class_colors(classes).values()
    with Chart(source_table, values.shape[1], panel_size) as chart:
        for axes, (name, column) in zip(chart.panels, values.items(), strict=True):
            artists = axes.boxplot(
                [column[diagnosis == label].dropna() for label in classes],
                tick_labels=list(map(truncate_label, classes)),
                patch_artist=True,
                showcaps=False,
                widths=0.6,
                medianprops={"color": "black"},
                flierprops={"markersize": 2},
            )
            for box, color in zip(artists["boxes"], colors, strict=True):
                box.set(facecolor=color, alpha=0.7)
            axes.set_ylabel(format_axis_label(name))
            axes.locator_params("y", nbins=4)
    return chart.rendered_figure


class ForestPanel(NamedTuple):
    """One panel of a forest plot.

    ``estimates`` has the columns ``row`` (an index into the plot's row labels), ``value``,
    ``ci_low`` and ``ci_high``, and optionally ``color``.
    """

    title: str
    xlabel: str
    estimates: pd.DataFrame


def plot_forest(
    source_table: pd.DataFrame,
    panels: Sequence[ForestPanel],
    row_labels: Sequence[str],
    *,
    row_positions: Sequence[float] | None = None,
    reference: float | None = None,
    max_column_count: int = 3,
    **axes_properties: object,
) -> RenderedFigure:
    """Plot estimates with their confidence intervals, in ``panels`` that share their rows.

    Parameters
    ----------
    source_table, max_column_count
        See ``Chart``.
    row_labels, row_positions
        The label of each row, from top to bottom, and its position (by default, its index).
    reference
        The x value of a dotted vertical line, such as chance level or no difference.
    **axes_properties
        Passed to each panel's ``Axes.set``.
    """
    positions = np.arange(len(row_labels)) if row_positions is None else np.array(row_positions)
    labels = list(map(truncate_label, row_labels))
    label_width = _FONT_SIZE_INCHES * max(map(measure_text_width, labels))
    line_count = 1 + max(label.count("\n") for label in labels)
    panel_size = (2.0, 0.75 + _ROW_HEIGHT_INCHES * line_count**0.7 * (positions.max() + 1))
    with Chart(source_table, len(panels), panel_size, max_column_count, label_width) as chart:
        for axes, (title, xlabel, estimates) in zip(chart.panels, panels, strict=True):
            y = positions[estimates["row"].to_numpy(int)]
            colors = list(estimates["color"]) if "color" in estimates else COLORS[0]
            axes.hlines(y, estimates.ci_low, estimates.ci_high, colors=colors)
            axes.scatter(estimates.value, y, 12, colors)
            if reference is not None:
                axes.axvline(reference, color=GRAY, linestyle=":")
            axes.set_yticks(positions, labels)
            subplot_spec = axes.get_subplotspec()
            axes.tick_params(labelleft=bool(subplot_spec and subplot_spec.is_first_col()))
            axes.locator_params("x", nbins=4)
            axes.set(
                title=title.replace("_", " "), xlabel=xlabel, ylim=(positions.max() + 0.5, -0.5)
            )
            axes.set(**axes_properties)
            axes.minorticks_off()
    return chart.rendered_figure


def plot_classification_metrics(metrics: pd.DataFrame, xlabel: str) -> RenderedFigure:
    """Draw a forest plot of ``metrics`` between 0 and 1, by ``task`` and ``features``."""
    feature_sets = list(metrics.features.unique())
    estimates = metrics.assign(row=metrics.features.map(feature_sets.index))
    panels = [
        ForestPanel(f"{get_display_phrase(task)} (n\xa0=\xa0{rows.n_subjects.max()})", xlabel, rows)
        for task, rows in estimates.groupby("task", sort=False)
    ]
    labels = list(map(get_display_name, feature_sets))
    return plot_forest(metrics, panels, labels, reference=0.5, xlim=(0, 1.02), xticks=[0, 0.5, 1])


def plot_heatmaps(
    panels: Mapping[str, tuple[pd.DataFrame, pd.DataFrame]], unit: str, limit: float = 1
) -> RenderedFigure:
    """Draw annotated heatmaps on a shared color scale from 0 to ``limit``, in ``unit``.

    ``panels`` maps each title to a table of values and a table of their annotations.
    """
    row_count, column_count = np.max([values.shape for values, _ in panels.values()], axis=0)
    cells = [
        (title, values.index[row], values.columns[column], value, annotations.iat[row, column])
        for title, (values, annotations) in panels.items()
        for (row, column), value in np.ndenumerate(values.to_numpy(float))
    ]
    source_table = pd.DataFrame(cells, columns=["panel", "row", "column", "value", "text"])
    source_table["text"] = source_table.text.astype(str).str.replace("\n", " ")
    texts = [str(cell[-1]) for cell in cells]
    cell_width = max(0.32, _FONT_SIZE_INCHES * (max(map(measure_text_width, texts)) + 1))
    # A panel can be narrowed to _MIN_PANEL_SCALE of this, and its annotations must still fit.
    panel_size = ((0.7 + cell_width * column_count) / _MIN_PANEL_SCALE, 0.8 + 0.34 * row_count)
    max_column_count = 3 if len(panels) == 3 else 2
    with Chart(source_table, len(panels), panel_size, max_column_count) as chart:
        for axes, (title, (values, annotations)) in zip(chart.panels, panels.items(), strict=True):
            edges = (np.arange(count + 1) - 0.5 for count in values.shape[::-1])
            mesh = axes.pcolormesh(*edges, values.to_numpy(float), cmap="Blues", vmin=0, vmax=limit)
            for (row, column), annotation in np.ndenumerate(annotations.to_numpy()):
                color = "white" if values.iloc[row, column] > 0.6 * limit else "black"
                axes.text(column, row, annotation, ha="center", va="center", color=color)
            axes.set_xticks(range(values.shape[1]), list(map(truncate_label, values.columns)))
            axes.set_yticks(range(values.shape[0]), list(map(truncate_label, values.index)))
            axes.set_title(title)
            axes.set_xlabel(get_display_name(values.columns.name or ""))
            axes.set_ylabel(get_display_name(values.index.name or ""))
            axes.invert_yaxis()
        chart.figure.colorbar(mesh, ax=chart.panels, label=unit, aspect=30)
    return chart.rendered_figure


def plot_discriminant_planes(
    projections: Mapping[str, pd.DataFrame], classes: Sequence[str]
) -> RenderedFigure:
    """Plot participants and GMLVQ prototypes on the two leading eigenvectors.

    ``projections`` maps each panel's title to a table of ``x``, ``y``, ``diagnosis`` (one of
    ``classes``) and ``role``. Training participants are translucent.
    """
    role_styles: dict[str, dict[str, Any]] = {
        "train": {"s": 9, "alpha": 0.3, "linewidths": 0},
        "test": {"s": 14, "linewidths": 0},
        "prototype": {"s": 110, "marker": "*", "edgecolors": "black"},
    }
    with Chart(pd.concat(projections.values()), len(projections), (2.3, 2.2)) as chart:
        for axes, (title, points) in zip(chart.panels, projections.items(), strict=True):
            colors = points.diagnosis.map(get_class_colors(classes))
            for role, style in role_styles.items():
                has_role = points.role == role
                axes.scatter(
                    points.x[has_role], points.y[has_role], c=list(colors[has_role]), **style
                )
            axes.set(title=title, xlabel="First eigenvector", ylabel="Second eigenvector")
        chart.add_legend(get_class_colors(classes))
    return chart.rendered_figure
