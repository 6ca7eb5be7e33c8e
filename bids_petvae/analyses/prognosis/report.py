"""The report section on the prediction of conversion."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from bids_petvae.analyses.compared_scores import COVARIATES_ONLY, RISK, get_measure_directions
from bids_petvae.analyses.inputs import EvaluationDesign, ModelSummary, ScoredScans
from bids_petvae.analyses.measure_labels import (
    STANDARD_BASELINES,
    describe_directions,
    get_measure_phrase,
    plot_measure_forest,
)
from bids_petvae.analyses.prognosis.compute import PROPORTIONALITY_METRIC, TERTILES, PrognosisResult
from bids_petvae.analyses.samples import describe_held_out_sample
from bids_petvae.reporting.charts import GRAY, Chart, truncate_label
from bids_petvae.reporting.display_names import (
    get_display_name,
    get_display_phrase,
)
from bids_petvae.reporting.pages import COLORS, join_with_and
from bids_petvae.reporting.rendered_figure import RenderedFigure
from bids_petvae.reporting.section import (
    Section,
    format_count,
    format_difference,
    format_estimate,
    format_p_value,
    format_percentage,
    pivot_with_intervals,
)
from bids_petvae.stats.survival import FOLD_COUNT, MIN_AT_RISK_COUNT, MIN_EVENT_COUNT

_TERTILE_STYLES = dict(
    zip(TERTILES, [(COLORS[0], ":"), ("#555555", "--"), (COLORS[1], "-")], strict=True)
)
# The table of numbers at risk, in points below the axes.
_AT_RISK_OFFSET_POINTS = 36
_AT_RISK_ROW_POINTS = 10
_METRIC_LABELS = {"hazard_ratio": "Hazard ratio per SD", "c_index": "C-index"}


def build_section(
    result: PrognosisResult,
    scans: ScoredScans,
    design: EvaluationDesign,
    model_summary: ModelSummary,
) -> Section:
    """Report the survival analyses in ``result``, or why there are none."""
    section = Section("Prognosis")
    metrics = result.prognosis
    if metrics is None:
        section.add_text(_describe_missing_analysis(result))
        return section
    assert result.conversions is not None
    assert result.baselines is not None
    followed = result.conversions.query("years > 0")
    predictor_metrics = metrics[metrics.measure == result.predictor]
    comparisons = result.baselines[result.baselines.reading == result.predictor]
    section.headline = _format_headline(result, predictor_metrics)
    _add_standard_measure_finding(section, comparisons)
    _add_added_value_finding(section, comparisons, predictor_metrics, result.covariates)
    section.findings.append(_describe_calibration(result, design.is_external))
    _add_proportionality_test(section, predictor_metrics)
    section.add_text(_describe_follow_up(result.start, result.conversions))
    predictor_label = "predicted risk" if result.predictor == RISK else "z0"
    section.add_figure(
        "kaplan-meier",
        _plot_kaplan_meier(result, followed, predictor_label),
        f"Cumulative incidence of conversion from {result.start} to {result.end}, by tertile of "
        f"{predictor_label}, with 95% confidence intervals. Each curve ends at its last visit or "
        "conversion.",
    )
    section.add_figure(
        "prognosis",
        _plot_concordance(metrics[metrics.metric == "c_index"], result.covariates),
        "The C-index of each score: the probability that it ranks two participants in their order "
        "of conversion, with 95% confidence intervals. Chance level is 0.5.",
    )
    if result.calibration is not None:
        section.add_figure(
            "risk-calibration",
            _plot_calibration(result.calibration),
            "Mean predicted against observed risk in each tertile, with 95% "
            "confidence intervals. The dotted line is perfect calibration.",
        )
    caption = "Each score's metrics, with 95% confidence intervals"
    section.add_table(
        _build_metric_table(metrics[metrics.metric != PROPORTIONALITY_METRIC]),
        caption,
        collapsed=True,
        download="prognosis",
    )
    caption = "Paired differences in C-index"
    section.add_table(_build_difference_table(result.baselines), caption, collapsed=True)
    section.methods.append(_describe_methods(result, followed, scans, design, model_summary))
    return section


def _describe_missing_analysis(result: PrognosisResult) -> str:
    conversions = result.conversions
    if conversions is None:
        return (
            f"There is no prognosis, since no held-out participant was scanned with "
            f"{result.start}; --conversion FROM TO names other diagnoses."
        )
    followed_count = (conversions.years > 0).sum()
    if not followed_count:
        return (
            f"There is no prognosis, since none of the {len(conversions)} participants scanned "
            f"with {result.start} has a later diagnosis with a known time."
        )
    if result.predictor is None:
        return "There is no prognosis, since the model has neither a severity score nor risks."
    return (
        f"There is no prognosis: it requires {MIN_EVENT_COUNT} conversions from {result.start} to "
        f"{result.end} and {MIN_AT_RISK_COUNT} participants still at risk after them, and "
        f"{conversions.converted.sum()} of the {followed_count} followed converted."
    )


def _format_covariates(covariates: list[str]) -> str:
    return join_with_and(map(get_display_phrase, covariates))


def _format_headline(result: PrognosisResult, predictor_metrics: pd.DataFrame) -> str:
    row = predictor_metrics.query("metric == 'c_index' and not adjusted").iloc[0]
    conclusion = "predicted" if round(row.ci_low, 2) > 0.5 else "was not shown to predict"
    return (
        f"Of {row.n_subjects} participants with {result.start}, {row.n_events} converted to "
        f"{result.end}. The scan {conclusion} time to conversion, with a C-index of "
        f"{format_estimate(row)}."
    )


def _add_standard_measure_finding(section: Section, comparisons: pd.DataFrame) -> None:
    rows = comparisons[comparisons.baseline.isin(STANDARD_BASELINES)]
    if len(rows):
        best = rows.sort_values("baseline_value").iloc[-1]
        section.findings.append(
            f"The best standard measure is {get_measure_phrase(best.baseline)}, with a C-index of "
            f"{best.baseline_value:.2f} against {best.value:.2f}: "
            f"{format_difference(get_measure_phrase(best.reading), best)}."
        )


def _add_added_value_finding(
    section: Section,
    comparisons: pd.DataFrame,
    predictor_metrics: pd.DataFrame,
    covariates: list[str],
) -> None:
    for _, row in comparisons[comparisons.baseline == COVARIATES_ONLY].iterrows():
        hazard_ratio = predictor_metrics.query("metric == 'hazard_ratio' and adjusted").iloc[0]
        section.findings.append(
            f"From {_format_covariates(covariates)}, the C-index is {row.baseline_value:.2f}, and "
            f"with the scan it is {row.value:.2f}: "
            f"{format_difference('the model with the scan', row)}. "
            f"The adjusted hazard ratio per SD of {get_measure_phrase(row.reading)} is "
            f"{format_estimate(hazard_ratio)}."
        )


def _add_proportionality_test(section: Section, predictor_metrics: pd.DataFrame) -> None:
    tests = predictor_metrics[predictor_metrics.metric == PROPORTIONALITY_METRIC].dropna(subset="p")
    for _, row in tests.iterrows():
        subject = f"The hazard ratio of {get_measure_phrase(row.measure)}"
        text = f"{subject} was not shown to change with time ({format_p_value(row.p)})."
        if row.p < 0.05:
            text = (
                f"{subject} {'falls' if row.value < 0 else 'rises'} with time "
                f"({format_p_value(row.p)}), so the tabulated ratio is an average over follow-up."
            )
        section.add_text(text)


def _describe_calibration(result: PrognosisResult, is_external: bool) -> str:
    if result.calibration is None:
        text = f"The model has no risks from {result.start} to {result.end} to check."
        if is_external:
            return text
        return f"{text} Run group with --overwrite to fit them to the current visits."
    phrases = [
        f"{format_percentage(row.predicted)} against {format_percentage(row.observed)} "
        f"({format_percentage(row.ci_low)} to {format_percentage(row.ci_high)}) "
        f"within {format_count(row.years, 'year')}"
        for _, row in result.calibration.query("third == 'all'").iterrows()
    ]
    return f"The mean predicted risk, against the observed, is {join_with_and(phrases)}."


def _describe_follow_up(start: str, conversions: pd.DataFrame) -> str:
    followed = conversions[conversions.years > 0]
    counts = {
        "with no later diagnosis are excluded": len(conversions) - len(followed),
        "had a conversion that the next visit withdrew": followed.withdrawn.sum(),
        "visits have no known time, and are excluded": conversions.untimed.sum(),
    }
    for _, rows in conversions.groupby(["other_diagnosis", "competing"]):
        role = "which is a competing event" if rows.competing.iloc[0] else "and are censored"
        counts[f"ended as {rows.other_diagnosis.iloc[0]}, {role}"] = len(rows)
    notes = "; ".join(f"{count} {phrase}" for phrase, count in counts.items() if count)
    text = (
        f"{len(conversions)} participants were scanned with {start}, and were followed for up to "
        f"{followed.years.max():.1f} years (median {followed.years.median():.1f}, to conversion or "
        "the last visit)."
    )
    return f"{text} {notes}." if notes else text


def _plot_kaplan_meier(
    result: PrognosisResult, followed: pd.DataFrame, predictor_label: str
) -> RenderedFigure:
    assert result.survival is not None
    max_years = followed.years.max()
    ticks = np.arange(0, max_years + 1e-9, np.ceil(max_years / 8))
    with Chart(result.survival, 1, (3.4, 3.1)) as chart:
        (axes,) = chart.panels
        at_risk_counts = {}
        for tertile, (color, line_style) in _TERTILE_STYLES.items():
            label = get_display_name(tertile)
            years = followed.years[followed.third == tertile]
            curve = result.survival[result.survival.third == tertile]
            curve = pd.concat([curve, curve.tail(1).assign(years=years.max())])
            risk, low, high = 100 * curve[["risk", "ci_low", "ci_high"]].to_numpy(float).T
            axes.step(curve.years, risk, line_style, color=color, where="post", label=label)
            axes.fill_between(curve.years, low, high, step="post", color=color, alpha=0.15, lw=0)
            at_risk_counts[label] = (years.to_numpy() >= ticks[:, None]).sum(1)
        axes.set(xticks=ticks, ylim=(-2, 102), xlabel="Time since the scan (years)")
        axes.set_ylabel(f"Converted to {truncate_label(result.end)} (%)")
        _add_at_risk_table(axes, ticks, at_risk_counts)
        chart.add_legend(title=f"Tertile of {predictor_label}")
    return chart.rendered_figure


def _add_at_risk_table(axes: Axes, ticks: np.ndarray, counts: dict[str, np.ndarray]) -> None:
    """Write a row of ``counts`` for each label below ``axes``, aligned with the x ``ticks``."""

    def write_cell(
        text: object, x: float, row: int, x_offset: float = 0, ha: str = "center"
    ) -> None:
        offset = (x_offset, -_AT_RISK_OFFSET_POINTS - _AT_RISK_ROW_POINTS * row)
        coordinates = ("data", "axes fraction")
        axes.annotate(
            str(text), (x, 0), offset, coordinates, "offset points", annotation_clip=False, ha=ha
        )

    write_cell("At risk", 0, 0, -12, "right")
    for row, (label, row_counts) in enumerate(counts.items(), start=1):
        write_cell(label, 0, row, -12, "right")
        for tick, count in zip(ticks, row_counts, strict=True):
            write_cell(count, tick, row)


def _plot_concordance(c_indices: pd.DataFrame, covariates: list[str]) -> RenderedFigure:
    tables = {"The score alone": c_indices[~c_indices.adjusted]}
    if c_indices.adjusted.any():
        tables[f"With {_format_covariates(covariates)}"] = c_indices[c_indices.adjusted]
    return plot_measure_forest(tables, "C-index", 0.5, xlim=(min(0.4, c_indices.ci_low.min()), 1))


def _plot_calibration(calibration: pd.DataFrame) -> RenderedFigure:
    horizons = list(calibration[calibration.third != "all"].groupby("years"))
    with Chart(calibration, len(horizons), (2.3, 2.2)) as chart:
        for axes, (_, rows) in zip(chart.panels, horizons, strict=True):
            percentages = 100 * rows[["predicted", "observed", "ci_low", "ci_high"]]
            axes.plot([0, 100], [0, 100], ":", color=GRAY)
            axes.vlines(percentages.predicted, percentages.ci_low, percentages.ci_high)
            axes.plot(percentages.predicted, percentages.observed, "o", markersize=4)
            axes.set_title(f"Within {format_count(rows.years.iloc[0], 'year')}")
            axes.set(xlabel="Predicted risk (%)", xticks=[0, 50, 100])
            axes.set(ylabel="Observed risk (%)", yticks=[0, 50, 100])
    return chart.rendered_figure


def _build_metric_table(metrics: pd.DataFrame) -> pd.DataFrame:
    headings = []
    for _, row in metrics.iterrows():
        label = _METRIC_LABELS.get(row.metric) or f"AUC at {format_count(row.years, 'year')}"
        headings.append(f"{label}, adjusted" if row.adjusted else label)
    rows = metrics.assign(Score=metrics.measure.map(get_display_name), heading=headings)
    return pivot_with_intervals(rows, ["Score"], "heading")


def _build_difference_table(baselines: pd.DataFrame) -> pd.DataFrame:
    predictor_labels = baselines.reading.map(get_display_name)
    between_scores = baselines.assign(
        Score=baselines.baseline.map(get_display_name),
        heading=predictor_labels + " minus this score",
    )
    over_covariates = baselines.assign(Score=predictor_labels, heading="Gain over the covariates")
    is_added_value = baselines.baseline == COVARIATES_ONLY
    rows = pd.concat([between_scores[~is_added_value], over_covariates[is_added_value]])
    return pivot_with_intervals(rows, ["Score"], "heading", "difference")


def _describe_methods(
    result: PrognosisResult,
    followed: pd.DataFrame,
    scans: ScoredScans,
    design: EvaluationDesign,
    model_summary: ModelSummary,
) -> str:
    text = (
        f"Survival analyses used the participants with {result.start} and a later diagnosis in "
        f"{describe_held_out_sample(scans, design)} (n = {len(followed)}, "
        f"{format_count(followed.converted.sum(), 'conversion')}). "
        f"Time to conversion ran from each participant's first scan with {result.start} to halfway "
        f"between the first visit with {result.end} and the visit before it, whether or not those "
        "had a scan. A conversion that the next visit withdrew did not count. Another diagnosis "
        "that lasted to the last visit was a competing event, unless it was a reversion. All "
        "other participants were censored at their last visit. Subdistribution hazard models "
        "(Fine and Gray, 1999) handled ties by Efron's method (Efron, 1977), and proportionality "
        "was tested on Schoenfeld residuals (Grambsch and Therneau, 1994). The C-index "
        "(Harrell et al., 1982) and the censoring-weighted time-dependent AUC (Uno et al., 2007) "
        "have infinitesimal jackknife confidence intervals. "
        f"{describe_directions(get_measure_directions(scans, model_summary))}"
    )
    if result.covariates:
        text += (
            " Models with and without the scan, adjusted for "
            f"{_format_covariates(result.covariates)}, were compared by {FOLD_COUNT}-fold "
            "cross-validation."
        )
    if result.predictor == RISK:
        source = "to another cohort" if design.is_external else "without the participant"
        text += f" Risks came from a ridge-penalised hazard model of the latents, fitted {source}."
    return text
