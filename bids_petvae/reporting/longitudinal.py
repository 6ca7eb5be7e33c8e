"""The section of a participant's page on longitudinal change."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from bids_petvae.measures.progression import (
    BAND_COVERAGE,
    PROGRESSION,
    SCANNER_CHANGED,
    Progression,
    find_progression,
)
from bids_petvae.model.verdict import Output
from bids_petvae.reporting.pages import format_signed, use_minus_sign
from bids_petvae.reporting.visit import Visit

if TYPE_CHECKING:
    from bids_petvae.model.biomarker_model import BiomarkerModel

_BAND_VERTEX_COUNT = 13  # on each of its two edges
_APPROXIMATE_TICK_COUNT = 5


class ChangePoint(NamedTuple):
    """One visit in a ``ChangeChart``."""

    x: float
    y: float
    years: float
    label: str
    is_above_band: bool


@dataclass(frozen=True)
class ChangeChart:
    """Change in the progression score over time. Coordinates are fractions of the axes.

    ``band`` is the polygon that contains ``band_coverage`` of the controls' changes, and ``ticks``
    is the value and coordinate of each tick on the y axis.
    """

    band: list[tuple[float, float]]
    band_label_y: float
    band_coverage: float
    points: list[ChangePoint]
    ticks: list[tuple[int, float]]


@dataclass(frozen=True)
class LongitudinalSummary:
    """A self-contained ``sentence`` on change, a table of visits, and a chart if it is testable."""

    sentence: str
    columns: list[str]
    rows: list[tuple[str, ...]]
    chart: ChangeChart | None = None


def build_longitudinal_summary(
    visits: Sequence[Visit], model: BiomarkerModel, withheld: Sequence[frozenset[Output]]
) -> LongitudinalSummary:
    """Summarize the change over two or more ``visits``, in chronological order.

    ``withheld`` is each visit's ``Assessment.withheld``.
    """
    scores = [_select_scores(*pair) for pair in zip(visits, withheld, strict=True)]
    is_withheld = [Output.PROGRESSION in outputs for outputs in withheld]
    years = np.array([visit.context.years for visit in visits], float)
    labels = [visit.label for visit in visits]
    values = _collect_column(scores, PROGRESSION)
    measure = find_progression(model.measures)
    valid_indices = np.flatnonzero(np.isfinite(years + values))
    scanner_counts = np.nan_to_num(_collect_column(scores, SCANNER_CHANGED)).cumsum()
    columns, rows = _build_visit_table(labels, years, scores, model)
    if measure is None or measure.controls is None:
        reason = "the model's study had too few participants, or too few controls, with two scans"
    elif is_withheld[-1] or is_withheld.count(False) < 2:
        reason = "the progression score does not apply to an atypical scan"
    elif np.isfinite(values).sum() < 2 or np.isnan(values[-1]):
        reason = "too little of the brain was in the field of view"
    elif len(valid_indices) < 2 or not np.ptp(years[valid_indices]) > 0:
        reason = "the time between them is not known"
    elif np.ptp(scanner_counts[valid_indices]) and not measure.aligns_visits:
        reason = "the scanner changed, and only a model from a later release allows for that"
    else:
        series = np.array([years, values, scanner_counts])[:, valid_indices]
        elapsed_years, changes, switch_counts = series - series[:, :1]
        valid_labels = [labels[index] for index in valid_indices]
        chart = _build_chart(elapsed_years, changes, switch_counts > 0, valid_labels, measure)
        sentence = _describe_change(elapsed_years[-1], changes[-1], switch_counts[-1] > 0, measure)
        last_years, last_change, last_switch_count = series[:, -1] - series[:, -2]
        if len(changes) > 2 and last_years > 0:
            sentence += _describe_last_interval(
                last_years, last_change, last_switch_count > 0, measure
            )
        return LongitudinalSummary(sentence, columns, rows, chart)
    sentence = (
        f"There are {len(visits)} scans. The change cannot be tested against test-retest "
        f"variability: {reason}."
    )
    return LongitudinalSummary(sentence, columns, rows)


def _select_scores(visit: Visit, withheld: frozenset[Output]) -> dict[str, object]:
    scores = dict(visit.result.scores) if visit.result else {}
    if Output.PROGRESSION in withheld:
        scores.pop(PROGRESSION, None)
    if Output.PREDICTED_SCORE in withheld:
        scores = {name: value for name, value in scores.items() if not name.endswith("_predicted")}
    return scores


def _collect_column(scores: Sequence[Mapping[str, object]], column: str) -> np.ndarray:
    return np.array([visit_scores.get(column, np.nan) for visit_scores in scores], float)


def _format_duration(years: float) -> str:
    return f"{years:.1f} years" if years >= 1 else f"{12 * years:.1f} months"


def _format_range(low: float, high: float) -> str:
    return f"{format_signed(low)} to {format_signed(high)}"


def _describe_change(
    years: float, change: float, scanner_changed: bool, measure: Progression
) -> str:
    low, high = measure.compute_control_band(np.array(years), scanner_changed)
    conclusion = "changed no more than"
    if change > high:
        conclusion = "worsened by more than"
    elif change < low:
        conclusion = "moved away from disease by more than"
    text = (
        f"Over {_format_duration(years)}, the scan has {conclusion} the controls' scans do "
        f"(progression score {format_signed(change)}; their range {_format_range(low, high)})."
    )
    if scanner_changed:
        return f"{text} The scanner changed, and the range allows for that."
    return f"{text} Check whether the protocol changed." if change < low else text


def _describe_last_interval(
    years: float, change: float, scanner_changed: bool, measure: Progression
) -> str:
    low, high = measure.compute_control_band(np.array(years), scanner_changed)
    position = "within"
    if not low <= change <= high:
        position = "above" if change > high else "below"
    return (
        f" In the last {_format_duration(years)}, the score changed by {format_signed(change)}, "
        f"which is {position} their range of {_format_range(low, high)}."
    )


def _build_chart(
    years: np.ndarray,
    changes: np.ndarray,
    scanner_changed: np.ndarray,
    labels: list[str],
    measure: Progression,
) -> ChangeChart:
    """Lay out ``changes`` against ``years``. The y axis spans at least the controls' band."""
    band_years = np.union1d(np.linspace(0, years.max(), _BAND_VERTEX_COUNT), years)
    band = measure.compute_control_band(band_years, np.interp(band_years, years, scanner_changed))
    margin = np.ptp(band) / 4
    y_min = min(band.min(), changes.min()) - margin
    y_max = max(band.max(), changes.max()) + margin

    def normalize_y(values: np.ndarray) -> np.ndarray:
        return (values - y_min) / (y_max - y_min)

    band_x = band_years / years.max()
    lower_edge, upper_edge = (list(zip(band_x, edge, strict=True)) for edge in normalize_y(band))
    step = max(1, round((y_max - y_min) / _APPROXIMATE_TICK_COUNT))
    ticks = np.arange(np.ceil(y_min / step), np.floor(y_max / step) + 1).astype(int) * step
    is_above_band = changes > measure.compute_control_band(years, scanner_changed)[1]
    point_fields = (years / years.max(), normalize_y(changes), years, labels, is_above_band)
    return ChangeChart(
        band=lower_edge + upper_edge[::-1],
        band_label_y=normalize_y(band[:, -1]).mean(),
        band_coverage=BAND_COVERAGE,
        points=list(map(ChangePoint, *point_fields, strict=True)),
        ticks=list(zip(ticks, normalize_y(ticks), strict=True)),
    )


def _build_visit_table(
    labels: list[str],
    years: np.ndarray,
    scores: Sequence[Mapping[str, object]],
    model: BiomarkerModel,
) -> tuple[list[str], list[tuple[str, ...]]]:
    """Return the headings and a row per visit."""
    progression = _collect_column(scores, PROGRESSION)
    columns = {
        "Years since the first scan": years,
        "Change in the progression score": progression
        - progression[np.isfinite(progression).argmax()],
        "Severity (z against controls)": _collect_column(scores, "severity_z"),
    }
    if target := model.manifest.severity_score:
        columns[f"Predicted {target.name}"] = _collect_column(scores, f"{target.name}_predicted")
    cells = {
        heading: [
            use_minus_sign(f"{value:z.1f}") if np.isfinite(value) else "n/a" for value in values
        ]
        for heading, values in columns.items()
        if np.isfinite(values).any()
    }
    scanner_changed = _collect_column(scores, SCANNER_CHANGED) > 0
    if scanner_changed.any():
        cells["Scanner changed"] = ["yes" if changed else "no" for changed in scanner_changed]
    return ["Visit", *cells], list(zip(labels, *cells.values(), strict=True))
