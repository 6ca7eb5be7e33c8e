"""The report section on longitudinal change and trial sample sizes."""

import numpy as np
import pandas as pd

from bids_petvae.analyses.change.compute import ALL_PARTICIPANTS, ChangeResult
from bids_petvae.analyses.compared_scores import STATISTICAL_ROI, get_measure_directions
from bids_petvae.analyses.inputs import EvaluationDesign, ModelSummary, ScoredScans
from bids_petvae.analyses.measure_labels import (
    STANDARD_BASELINES,
    describe_directions,
    get_measure_phrase,
    plot_measure_forest,
)
from bids_petvae.analyses.samples import describe_held_out_sample, format_sample_sizes
from bids_petvae.clinical.variables import ClinicalVariables
from bids_petvae.measures.progression import PROGRESSION
from bids_petvae.reporting.charts import GRAY, Chart, get_class_colors, truncate_label
from bids_petvae.reporting.display_names import (
    get_display_name,
    get_unit,
)
from bids_petvae.reporting.pages import join_with_and
from bids_petvae.reporting.rendered_figure import RenderedFigure
from bids_petvae.reporting.section import (
    Section,
    format_difference,
    format_estimate,
    pivot_with_intervals,
)
from bids_petvae.stats.bootstrap import BOOTSTRAP_COUNT
from bids_petvae.stats.change import MIN_INTERVAL_YEARS, MIN_PARTICIPANT_COUNT, SLOWING_FRACTION

_MAX_PRINTED_SAMPLE_SIZE = 100_000
_SAMPLE_SIZE_TICKS = (1, 10, 100, 1000, 10_000)
_RATE_LABELS = {"yearly_rate": "Change per year", "reliability": "Reliability (ICC)"}
_SIZE_LABELS = {
    "people_per_arm": "Participants per arm",
    "people_per_arm_less_controls": "Participants per arm, net of the controls' change",
}


def build_section(
    result: ChangeResult,
    scans: ScoredScans,
    design: EvaluationDesign,
    model_summary: ModelSummary,
    variables: ClinicalVariables,
) -> Section:
    """Report the rates of change and the sample sizes in ``result``, or why there are none."""
    section = Section("Change over time")
    add_excluded_scans(section, result.excluded_scan_count)
    if variables.trial:
        section.add_text(
            f"Rates and trial sizes are those of the arm {variables.trial.reference}, and of any "
            "controls outside the trial."
        )
    metrics = result.change
    if metrics is None or metrics.empty:
        section.add_text(_describe_missing_analysis(result))
        return section
    assert result.yearly is not None
    assert result.baselines is not None
    predictor = metrics.measure.iloc[0]
    sizes = metrics[metrics.metric == "people_per_arm"]
    _add_small_groups(section, result.participant_counts)
    section.findings += _list_findings(metrics, result.baselines, predictor)
    if len(sizes):
        if STATISTICAL_ROI not in set(metrics.measure):
            section.add_text("There is no statistical ROI, since no region declined significantly.")
        section.headline = _format_headline(metrics, predictor)
        section.add_figure(
            "people-per-arm",
            _plot_sample_sizes(sizes),
            f"Participants per arm to detect a {SLOWING_FRACTION:.0%} slowing over "
            f"{result.median_interval_years:.1f} years, with 95% confidence intervals. Fewer is "
            "better. A score that barely worsens lies beyond the axis.",
        )
        section.add_table(
            _build_metric_table(metrics, _SIZE_LABELS),
            f"Trial size: participants per arm to detect a {SLOWING_FRACTION:.0%} slowing with 80% "
            "power, by baseline diagnosis and score.",
            download="change",
        )
    section.add_figure(
        "yearly-change",
        _plot_annual_changes(result.yearly, metrics, variables.classes),
        "Each participant's annual change, by baseline diagnosis. Bars are the mixed model's mean, "
        "with its 95% confidence interval. Higher is worse.",
    )
    caption = "Annual change and reliability of each score, oriented so that higher is worse"
    rate_table = _build_metric_table(metrics, _RATE_LABELS)
    section.add_table(rate_table, caption, collapsed=True, download="change")
    if len(result.baselines):
        caption = "Paired differences in standardised change (mean divided by SD)"
        section.add_table(_build_difference_table(result.baselines), caption, collapsed=True)
    section.methods.append(_describe_methods(result, metrics, scans, design, model_summary))
    return section


def add_excluded_scans(section: Section, count: int) -> None:
    """Explain in ``section`` why ``count`` scans have no standard measures, if any have none."""
    if count:
        section.add_text(
            f"The standard measures exclude {count} scans that were added after the model was "
            "fitted on the same participant. Run group with --overwrite to refit it with them."
        )


def _describe_missing_analysis(result: ChangeResult) -> str:
    if result.change is not None:
        return "There is no analysis of change, since no score changes in these participants."
    counts = [f"{count} in {name}" for name, count in result.participant_counts.items()]
    return (
        f"There is no analysis of change: it requires {MIN_PARTICIPANT_COUNT} participants of one "
        f"diagnosis with two scans at known times at least {12 * MIN_INTERVAL_YEARS:.0f} months "
        f"apart, and there are {join_with_and(counts) or 'none'}."
    )


def _add_small_groups(section: Section, counts: dict[str, int]) -> None:
    small = [f"{name} ({count})" for name, count in counts.items() if count < MIN_PARTICIPANT_COUNT]
    if small:
        section.add_text(
            f"Too few participants were scanned twice in {join_with_and(small)}: "
            f"{MIN_PARTICIPANT_COUNT} are required."
        )


def _format_size(size: float) -> str:
    if size <= _MAX_PRINTED_SAMPLE_SIZE:
        return f"{size:,.0f}"
    return f"over {_MAX_PRINTED_SAMPLE_SIZE:,}"


def _format_size_interval(row: pd.Series) -> str:
    if not np.isfinite(row.value):
        return "no worsening"
    high = _format_size(row.ci_high) if np.isfinite(row.ci_high) else "unbounded"
    return f"{_format_size(row.value)} ({_format_size(row.ci_low)} to {high})".replace(" ", "\xa0")


def _format_group(diagnosis: object) -> str:
    return "these participants" if diagnosis == ALL_PARTICIPANTS else str(diagnosis)


def _select_worsening(metrics: pd.DataFrame, predictor: str) -> pd.DataFrame:
    """Select the trial sizes of ``predictor`` in diagnoses where it worsens significantly."""
    rows = metrics[metrics.measure == predictor]
    worsening = rows.diagnosis[(rows.metric == "yearly_rate") & (rows.ci_low > 0)]
    is_finite_size = (rows.metric == "people_per_arm") & (rows.value < np.inf)
    return rows[is_finite_size & rows.diagnosis.isin(worsening)]


def _format_headline(metrics: pd.DataFrame, predictor: str) -> str:
    name = get_measure_phrase(predictor)
    sizes = [
        f"{_format_size_interval(row)} participants per arm in {_format_group(row.diagnosis)} "
        f"(from n = {row.n_subjects})"
        for _, row in _select_worsening(metrics, predictor).iterrows()
    ]
    if not sizes:
        count = metrics.groupby("diagnosis").n_subjects.max().sum()
        return f"No worsening of {name} was shown in patients, among {count} participants followed."
    return (
        f"To detect a {SLOWING_FRACTION:.0%} slowing of {name}, a trial needs "
        f"{join_with_and(sizes)}."
    )


def _list_findings(metrics: pd.DataFrame, baselines: pd.DataFrame, predictor: str) -> list[str]:
    is_rate = (metrics.measure == predictor) & (metrics.metric == "yearly_rate")
    rates = [
        f"{format_estimate(row)} in {_format_group(row.diagnosis)} (n = {row.n_subjects})"
        for row in metrics[is_rate].itertuples()
    ]
    findings = [f"Each year, {get_measure_phrase(predictor)} changes by {join_with_and(rates)}."]
    for diagnosis in _select_worsening(metrics, predictor).diagnosis:
        findings.append(_describe_trial(metrics, baselines, predictor, diagnosis))
    return findings


def _describe_trial(
    metrics: pd.DataFrame, baselines: pd.DataFrame, predictor: str, diagnosis: str
) -> str:
    sizes = {
        (row.metric, row.measure): row
        for _, row in metrics[metrics.diagnosis == diagnosis].iterrows()
    }
    text = (
        f"In {_format_group(diagnosis)}, a trial needs "
        f"{_format_size_interval(sizes['people_per_arm', predictor])} participants per arm"
    )
    net_size = sizes.get(("people_per_arm_less_controls", predictor))
    if net_size is not None and np.isfinite(net_size.value):
        text += (
            f", or {_format_size_interval(net_size)} if only the change beyond the controls' can "
            "be slowed"
        )
    elif net_size is not None:
        text += ", but the controls change as much"
    comparisons = baselines[
        (baselines.target == f"change in {diagnosis}")
        & (baselines.reading == predictor)
        & baselines.baseline.isin(STANDARD_BASELINES)
        & (baselines.baseline_value > 0)
    ]
    if len(comparisons):
        best = comparisons.sort_values("baseline_value").iloc[-1]
        text += (
            f". The best standard measure, {get_measure_phrase(best.baseline)}, needs "
            f"{_format_size_interval(sizes['people_per_arm', best.baseline])}. In standardised "
            f"change, {format_difference(get_measure_phrase(predictor), best)}"
        )
    return f"{text}."


def _plot_sample_sizes(sizes: pd.DataFrame) -> RenderedFigure:
    ticks = [tick for tick in _SAMPLE_SIZE_TICKS if 10 * tick > min(sizes.ci_low.min(), 1000)]
    tables = {
        f"{diagnosis} (n = {rows.n_subjects.max()})": rows
        for diagnosis, rows in sizes.groupby("diagnosis", sort=False)
    }
    return plot_measure_forest(
        tables,
        "Participants per arm",
        xscale="log",
        xticks=ticks,
        xticklabels=[f"{tick:,}" for tick in ticks],
        xlim=(ticks[0], 3 * ticks[-1]),
    )


def _plot_annual_changes(
    changes: pd.DataFrame, metrics: pd.DataFrame, classes: tuple[str, ...]
) -> RenderedFigure:
    rates = metrics[metrics.metric == "yearly_rate"]
    measures = list(rates.measure.unique()[:2])
    diagnoses = list(rates.diagnosis.unique())
    table = changes.loc[
        changes.diagnosis.isin(diagnoses), ["participant_id", "diagnosis", *measures]
    ]
    class_colors = get_class_colors(classes)
    colors = [class_colors.get(diagnosis, GRAY) for diagnosis in table.diagnosis]
    rng = np.random.default_rng(0)
    with Chart(table, len(measures), (max(2.4, 0.9 + 0.4 * len(diagnoses)), 2.2)) as chart:
        for axes, measure in zip(chart.panels, measures, strict=True):
            jittered_x = table.diagnosis.map(diagnoses.index) + rng.uniform(-0.2, 0.1, len(table))
            axes.axhline(0, color=GRAY, linestyle=":")
            axes.scatter(jittered_x, table[measure], 10, colors, alpha=0.7, linewidths=0)
            means = rates[rates.measure == measure]
            mean_x = means.diagnosis.map(diagnoses.index) + 0.25
            axes.vlines(mean_x, means.ci_low, means.ci_high, "black")
            axes.plot(mean_x, means.value, "_", color="black")
            axes.set_xticks(range(len(diagnoses)), list(map(truncate_label, diagnoses)))
            unit = get_unit(measure) or "score units"
            axes.set_title(get_display_name(measure))
            axes.set_ylabel(f"Change per year ({unit})")
    return chart.rendered_figure


def _build_metric_table(metrics: pd.DataFrame, labels: dict[str, str]) -> pd.DataFrame:
    """Tabulate by diagnosis and score the ``metrics`` that have ``labels``."""
    rows = metrics[metrics.metric.isin(list(labels))]
    text = [
        _format_size_interval(row)
        if row.metric.startswith("people_per_arm")
        else f"{row.value:.3g}\xa0({row.ci_low:.3g}\xa0to\xa0{row.ci_high:.3g})"
        for _, row in rows.iterrows()
    ]
    rows = rows.assign(
        text=text, Diagnosis=rows.diagnosis, Score=rows.measure.map(get_display_name)
    )
    table = rows.pivot_table("text", ["Diagnosis", "Score"], "metric", aggfunc="first", sort=False)
    return table.rename(columns=labels).reset_index()


def _build_difference_table(baselines: pd.DataFrame) -> pd.DataFrame:
    rows = baselines.assign(
        Outcome=baselines.target,
        Comparator=baselines.baseline.map(get_display_name),
        heading=baselines.reading.map(get_display_name) + " minus comparator",
    )
    return pivot_with_intervals(rows, ["Outcome", "Comparator"], "heading", "difference")


def _describe_methods(
    result: ChangeResult,
    metrics: pd.DataFrame,
    scans: ScoredScans,
    design: EvaluationDesign,
    model_summary: ModelSummary,
) -> str:
    rate_sizes = format_sample_sizes(metrics[metrics.metric == "yearly_rate"], "diagnosis")
    pair_sizes = format_sample_sizes(metrics[metrics.metric == "reliability"], "diagnosis")
    text = (
        "Longitudinal analyses used the participants with repeated scans in "
        f"{describe_held_out_sample(scans, design)}. Annual rates of change were estimated for "
        "each baseline diagnosis by a linear mixed model with a random intercept and slope per "
        f"participant (REML; {rate_sizes}). Reliability (ICC(3,1); Shrout and Fleiss, 1979) and "
        "trial sample sizes used the first scan and the scan nearest to one year later (median "
        f"interval {result.median_interval_years:.1f} years; {pair_sizes}). Sample sizes per arm "
        f"are for a {SLOWING_FRACTION:.0%} slowing of the mean change at 80% power and a two-sided "
        f"5% level, with percentile confidence intervals from {BOOTSTRAP_COUNT:,} bootstrap "
        f"resamples. {describe_directions(get_measure_directions(scans, model_summary))}"
    )
    if PROGRESSION in set(metrics.measure):
        text += (
            " The progression score is a weighted sum of log uptake, whose weights are the "
            "expected change in patients whitened by the covariance of change, fitted "
            f"{'to another cohort' if design.is_external else 'without the participant'}."
        )
    if PROGRESSION in set(metrics.measure) and model_summary.aligns_visits:
        text += (
            " For that score, each participant's scans were aligned to their mean in position, "
            "resolution and contrast, and the covariance included smooth scanner gain fields."
        )
    if STATISTICAL_ROI in set(metrics.measure):
        text += (
            " The statistical ROI (after Chen et al., 2010) is the ratio of the voxels that "
            "declined most consistently in other patients to the most spared, with both region "
            "sizes cross-validated."
        )
    return text
