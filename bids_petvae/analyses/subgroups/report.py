"""The report section on the main metrics within each subgroup."""

import pandas as pd

from bids_petvae.analyses.inputs import EvaluationDesign, ScoredScans
from bids_petvae.analyses.samples import describe_held_out_sample, format_sample_sizes
from bids_petvae.analyses.subgroups.compute import SubgroupsResult
from bids_petvae.io.entities import format_truncated_list
from bids_petvae.reporting.charts import ForestPanel, plot_forest
from bids_petvae.reporting.display_names import (
    capitalize_phrase,
    get_display_name,
    get_display_phrase,
)
from bids_petvae.reporting.pages import join_with_and
from bids_petvae.reporting.rendered_figure import RenderedFigure
from bids_petvae.reporting.section import Section, format_estimate, format_p_value
from bids_petvae.stats.subgroups import MIN_PARTICIPANT_COUNT

_MAX_LEVEL_COUNT = 16
_SUBGROUP_GAP_ROWS = 0.6
_ANALYSIS_NAMES = ("correlation", "classification", "change", "prognosis")
_METRIC_LABELS = {
    "r": "Correlation",
    "auc": "AUC",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "standardised_change": "Standardised change",
    "c_index": "C-index",
}
_TITLE_FORMATS = {"correlation": "z0 and {}", "change": "Change in {}"}


def build_section(result: SubgroupsResult, scans: ScoredScans, design: EvaluationDesign) -> Section:
    """Report the metrics by level in ``result``, and any heterogeneity between levels."""
    section = Section("Subgroups")
    if not result.levels:
        section.add_text(
            "There are no subgroups, since neither sex nor site varies; --subgroup names others."
        )
        return section
    if result.subgroups is None:
        section.add_text(
            f"There are no metrics by {join_with_and(result.levels)}: each requires "
            f"{MIN_PARTICIPANT_COUNT} held-out participants in one level."
        )
        return section
    titles = [
        _TITLE_FORMATS.get(row.analysis, "{}").format(get_display_phrase(row.target))
        for _, row in result.subgroups.iterrows()
    ]
    metrics = result.subgroups.assign(
        title=titles, metric_label=result.subgroups.metric.map(_METRIC_LABELS)
    )
    for column, levels in result.levels.items():
        _add_missing_levels(section, column, levels, metrics[metrics.subgroup == column])
    plotted = metrics[~metrics.metric.isin(["sensitivity", "specificity"])]
    if len(plotted):
        section.add_figure(
            "subgroups",
            _plot_levels(plotted),
            "The main metrics within each level, with 95% confidence intervals. An empty row is a "
            f"level with too few participants. At most the {_MAX_LEVEL_COUNT} largest levels of a "
            "column are drawn.",
        )
    participant_count = scans.held_out.participant_id.nunique()
    _add_heterogeneity_findings(
        section, metrics.dropna(subset="p_heterogeneity"), participant_count
    )
    caption = "All metrics, with 95% confidence intervals"
    section.add_table(_build_table(metrics), caption, collapsed=True, download="subgroups")
    section.methods.append(
        f"Subgroup analyses by {join_with_and(result.levels)} used "
        f"{describe_held_out_sample(scans, design)} "
        f"(n = {participant_count}; per level and metric, "
        f"{format_sample_sizes(metrics, 'subgroup')}). A level required {MIN_PARTICIPANT_COUNT} "
        f"participants (per class), or {MIN_PARTICIPANT_COUNT} conversions. One cross-validated "
        "classifier was used for all levels. Sensitivity and specificity were compared between "
        "levels by Fisher's exact test (Monte Carlo for more than two levels), and other metrics "
        "by Cochran's Q (Cochran, 1954); for the AUC and C-index, the larger of that p-value and a "
        "permutation test's was used. P-values were Bonferroni-corrected over all of these tests."
    )
    return section


def _add_missing_levels(
    section: Section, column: str, levels: list[str], metrics: pd.DataFrame
) -> None:
    phrases = []
    for analysis in _ANALYSIS_NAMES:
        estimated = set(metrics.level[metrics.analysis == analysis])
        if not estimated:
            phrases.append(f"{analysis} in any level")
        elif missing := sorted(set(levels) - estimated):
            phrases.append(f"{analysis} in {format_truncated_list(missing, 4)}")
    if phrases:
        section.add_text(
            f"By {column}, there are too few participants or events for {'; '.join(phrases)}."
        )


def _add_heterogeneity_findings(
    section: Section, tested: pd.DataFrame, participant_count: int
) -> None:
    tests = [rows for _, rows in tested.groupby(["subgroup", "title", "metric"], sort=False)]
    differing_columns = []
    for rows in tests:
        corrected_p = rows.p_heterogeneity.iloc[0] * len(tests)
        if corrected_p < 0.05:
            lowest = rows.loc[rows.value.idxmin()]
            highest = rows.loc[rows.value.idxmax()]
            differing_columns.append(lowest.subgroup)
            section.findings.append(
                f"{lowest.metric_label} ({lowest.title}) differs by {lowest.subgroup}, from "
                f"{lowest.value:.2f} in {lowest.level} to {highest.value:.2f} in {highest.level} "
                f"(corrected {format_p_value(corrected_p)})."
            )
    if differing_columns:
        columns = join_with_and(dict.fromkeys(differing_columns))
        section.headline = f"Some results differ by {columns} (n = {participant_count})."
    elif tests:
        section.headline = (
            f"No result was shown to differ by {join_with_and(tested.subgroup.unique(), 'or')}, in "
            f"{len(tests)} comparisons (n = {participant_count}). Small groups have little power "
            "to show a difference."
        )


def _plot_levels(metrics: pd.DataFrame) -> RenderedFigure:
    sizes = metrics.groupby(["subgroup", "level"], sort=False).n_subjects.max()
    size_ranks = sizes.groupby("subgroup").rank(method="first", ascending=False)
    columns = list(metrics.subgroup.unique())
    levels = sorted(
        sizes.index[size_ranks <= _MAX_LEVEL_COUNT], key=lambda key: (columns.index(key[0]), key[1])
    )
    row_by_level = {key: row for row, key in enumerate(levels)}
    keys = zip(metrics.subgroup, metrics.level, strict=True)
    estimates = metrics.assign(row=[row_by_level.get(key) for key in keys]).dropna(subset="row")
    panels = [
        ForestPanel(capitalize_phrase(str(title)), str(metric_label), rows)
        for (title, metric_label), rows in estimates.groupby(["title", "metric_label"], sort=False)
    ]
    positions = [
        row + _SUBGROUP_GAP_ROWS * columns.index(column) for row, (column, _) in enumerate(levels)
    ]
    return plot_forest(
        estimates.drop(columns=["title", "metric_label", "row"]),
        panels,
        [f"{get_display_name(column)} {level}" for column, level in levels],
        row_positions=positions,
    )


def _build_table(metrics: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "Subgroup": metrics.subgroup.map(get_display_name) + " " + metrics.level,
            "Result": metrics.title,
            "Metric": metrics.metric_label,
            "Value": [format_estimate(row) for row in metrics.itertuples()],
            "Participants": metrics.n_subjects,
            "Heterogeneity p (uncorrected)": metrics.p_heterogeneity,
        }
    )
