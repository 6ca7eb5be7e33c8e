"""One section of the group report, as plain data that can be cached, and its number formats."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, TypedDict
from urllib.parse import quote

import numpy as np
import pandas as pd

from bids_petvae.reporting.canvas import RasterCanvas
from bids_petvae.reporting.display_names import get_display_name
from bids_petvae.reporting.pages import encode_data_uri
from bids_petvae.reporting.rendered_figure import RenderedFigure, encode_png
from bids_petvae.reporting.slices import compute_color_limit
from bids_petvae.reporting.viewer import Layer, create_map_layer, downsample_volume

_MAX_DECIMAL_COUNT = 5
# A bound nearer to 0 is printed as 0, so its interval does not show a difference.
_MIN_PRINTED_BOUND = 10**-_MAX_DECIMAL_COUNT
# The columns whose cells are codes, which a table shows by their display names.
_CODE_COLUMNS = {
    "classifier", "extractor", "features", "latent", "measure", "metric", "minus", "model",
    "score", "split", "target", "task", "variable",
}  # fmt: skip


class StoredSection(TypedDict):
    """A ``Section`` without its figure files, as it is cached and passed to the page template."""

    title: str
    is_leading: bool
    headline: str
    warnings: list[str]
    findings: list[str]
    methods: list[str]
    blocks: list[dict[str, object]]
    layers: list[Layer]


@dataclass
class Section:
    """The text, tables and figures of one analysis.

    Attributes
    ----------
    headline
        One or two sentences for the summary at the top of the report. The default is the first of
        ``findings``.
    warnings
        Shown at the top of the report.
    findings
        Shown at the start of the section.
    methods
        Paragraphs for the methods text at the end of the report.
    figures
        Each figure with its caption, by file name.
    is_leading
        Whether the section comes before the others, which are in the order of the registry.
    """

    title: str
    headline: str = ""
    warnings: list[str] = field(default_factory=list)
    findings: list[str] = field(default_factory=list)
    methods: list[str] = field(default_factory=list)
    blocks: list[dict[str, object]] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)
    figures: dict[str, tuple[RenderedFigure, str]] = field(default_factory=dict)
    is_leading: bool = False

    def add_text(self, text: str) -> None:
        """Add ``text`` as a paragraph."""
        self.blocks.append({"kind": "text", "text": text})

    def add_table(
        self, table: pd.DataFrame, caption: str, collapsed: bool = False, download: str = ""
    ) -> None:
        """Add ``table``, with display names for its headings and codes.

        If it is ``collapsed``, a click on its ``caption`` expands it. ``download`` names the
        result's table that has these values, to whose file the caption links.
        """
        formatters = [_format_code if name in _CODE_COLUMNS else format_cell for name in table]
        rows = [
            [format_value(value) for format_value, value in zip(formatters, row, strict=True)]
            for row in table.itertuples(index=False, name=None)
        ]
        self.blocks.append(
            {
                "kind": "table",
                "columns": list(map(get_display_name, table.columns)),
                "rows": rows,
                "caption": caption,
                "folded": collapsed,
                "download": download,
            }
        )

    def add_figure(
        self,
        name: str,
        figure: RenderedFigure,
        caption: str,
        collapsed: bool = False,
    ) -> None:
        """Add ``figure``, which is written to ``figures/<name>``."""
        self.figures[name] = (figure, caption)
        self.blocks.append(
            {
                "kind": "figure",
                "name": name,
                "caption": caption,
                "folded": collapsed,
                "source": _encode_svg_uri(figure.preview_svg or figure.svg),
                "width": figure.display_width,
            }
        )

    def add_brain_figure(
        self,
        name: str,
        canvas: RasterCanvas,
        caption: str,
        sources: Iterable[tuple[str, ...] | str],
        collapsed: bool = False,
    ) -> None:
        """Add ``canvas`` as a figure. Each of ``sources`` is a map's name or a description."""
        table = pd.DataFrame({"map": pd.Series(list(sources), dtype=object)})
        self.add_figure(name, canvas.render_figure(table), caption, collapsed)

    def add_viewer_layer(
        self,
        title: str,
        volume: np.ndarray,
        unit: str,
        limit: float | None = None,
        threshold: float | None = None,
    ) -> None:
        """Add ``volume`` to the report's viewer, colored from ``threshold`` to ``limit``."""
        limit = limit or compute_color_limit(volume)
        threshold = limit / 4 if threshold is None else threshold
        self.layers.append(
            create_map_layer(title, downsample_volume(volume), unit, limit, threshold)
        )

    def add_slider(self, label: str, steps: list[str], frames: list[RasterCanvas]) -> None:
        """Add a slider over ``frames``, one for each of ``steps``."""
        images = [encode_data_uri(encode_png(frame.rasterize()), "png") for frame in frames]
        self.blocks.append({"kind": "slider", "label": label, "steps": steps, "images": images})

    def to_json(self) -> StoredSection:
        """Return the fields other than ``figures``."""
        return StoredSection(
            title=self.title,
            is_leading=self.is_leading,
            headline=self.headline,
            warnings=self.warnings,
            findings=self.findings,
            methods=self.methods,
            blocks=self.blocks,
            layers=self.layers,
        )


def is_section_empty(section: StoredSection) -> bool:
    """Return whether ``section`` has no result, and at most says why."""
    has_content = any(block["kind"] != "text" for block in section["blocks"])
    return not (has_content or section["headline"] or section["findings"])


def _encode_svg_uri(svg: bytes) -> str:
    """Encode ``svg`` as a data URI. Base64 would enlarge its bitmaps a second time."""
    return f"data:image/svg+xml,{quote(svg, safe=' +/=:;,()')}"


def _format_code(value: Any) -> str:
    return get_display_name(value) if isinstance(value, str) else format_cell(value)


def format_cell(value: Any) -> str:
    """Format ``value`` for a table, with three significant digits if it is a fraction."""
    if pd.isna(value):
        return "n/a"
    if not isinstance(value, float):
        return str(value)
    return f"{value:.0f}" if abs(value) >= 1000 or value.is_integer() else f"{value:.3g}"


def format_count(count: float, noun: str) -> str:
    """Format ``count`` with ``noun``, adding an "s" unless the count is 1."""
    return f"{count:g} {noun}" if count == 1 else f"{count:g} {noun}s"


def format_task(task: str) -> str:
    """Format a classification ``task`` such as ``AD_vs_CN`` as "AD against CN"."""
    return task.replace("_vs_", " against ")


def format_interval(value: float, low: float, high: float, *, decimals: int = 2) -> str:
    """Format ``value`` with its interval, with more than ``decimals`` if a bound rounds to 0."""
    if pd.isna(value):
        return "n/a"
    distance_from_zero = max(low, -high)
    while 0 < distance_from_zero <= 0.5 * 10**-decimals and decimals < _MAX_DECIMAL_COUNT:
        decimals += 1
    return f"{value:z.{decimals}f}\xa0({low:z.{decimals}f}\xa0to\xa0{high:z.{decimals}f})"


def format_estimate(row: Any) -> str:
    """Format the ``value``, ``ci_low`` and ``ci_high`` of ``row``."""
    return format_interval(row.value, row.ci_low, row.ci_high)


def format_correlation_interval(correlations: pd.DataFrame, key: tuple[str, str]) -> str | None:
    """Format the row ``key`` of ``correlations``, or return None if there is no such row."""
    if key not in correlations.index:
        return None
    return format_interval(*correlations.loc[[key], ["r", "ci_low", "ci_high"]].to_numpy(float)[0])


def get_difference_sign(row: Any) -> int:
    """Return 1 or -1 if the printed interval of ``row`` is above or below 0, and otherwise 0."""
    return int(row.ci_low >= _MIN_PRINTED_BOUND) - int(row.ci_high <= -_MIN_PRINTED_BOUND)


def format_difference(name: str, row: Any) -> str:
    """Compare the predictor ``name`` with the baseline in a ``row`` of baselines.tsv."""
    difference = format_interval(row.difference, row.ci_low, row.ci_high)
    sign = get_difference_sign(row)
    if sign > 0:
        return f"{name} performs better, with a difference of {difference}"
    if sign < 0:
        return f"{name} performs worse, with a difference of {difference}"
    return f"the difference, {difference}, is not significant"


def format_percentage(fraction: float) -> str:
    """Format ``fraction`` as a whole percentage that is 0% or 100% only if it is exactly so."""
    if 0 < fraction < 0.01:
        return "under 1%"
    if 0.99 < fraction < 1:
        return "over 99%"
    return f"{fraction:.0%}"


def format_p_value(p: float) -> str:
    """Format ``p`` to two significant digits, or as "p < 0.001"."""
    return "p < 0.001" if p < 0.001 else f"p = {p:.2g}"


def pivot_with_intervals(
    table: pd.DataFrame, rows: list[str], column: str, value: str = "value"
) -> pd.DataFrame:
    """Pivot ``table`` by ``rows`` and ``column``, with ``value`` and its interval in each cell."""
    text = [format_interval(*row) for row in table[[value, "ci_low", "ci_high"]].to_numpy(float)]
    wide = table.assign(text=text).pivot_table("text", rows, column, aggfunc="first", sort=False)
    return wide.reset_index(allow_duplicates=True)
