"""The report section on the effect of each trial arm."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from bids_petvae.analyses.base import select_map_names, select_map_values
from bids_petvae.analyses.brain_views import BrainViews
from bids_petvae.analyses.change.report import add_excluded_scans
from bids_petvae.analyses.compared_scores import get_measure_directions
from bids_petvae.analyses.glm.report import find_significance_threshold
from bids_petvae.analyses.inputs import BrainSpace, EvaluationDesign, ModelSummary, ScoredScans
from bids_petvae.analyses.measure_labels import (
    describe_directions,
    get_measure_phrase,
    plot_measure_forest,
)
from bids_petvae.analyses.samples import describe_held_out_sample
from bids_petvae.analyses.treatment.compute import MAP_DESCRIPTION, TreatmentResult
from bids_petvae.clinical.trial_arms import TrialArms
from bids_petvae.clinical.variables import ClinicalVariables
from bids_petvae.config.settings import EvaluationSettings
from bids_petvae.model.trial_checks import is_relabeling
from bids_petvae.reporting import slices
from bids_petvae.reporting.canvas import stack_canvases
from bids_petvae.reporting.charts import GRAY, Chart, get_class_colors
from bids_petvae.reporting.display_names import get_display_name, get_display_phrase, get_unit
from bids_petvae.reporting.pages import join_with_and
from bids_petvae.reporting.rendered_figure import RenderedFigure
from bids_petvae.reporting.section import (
    Section,
    format_interval,
    format_p_value,
    format_percentage,
)
from bids_petvae.space.local_means import FWHM_MM
from bids_petvae.stats.clusters import ALPHA
from bids_petvae.stats.cross_validation import get_participant_classes
from bids_petvae.stats.treatment_effects import MIN_ARM_PARTICIPANT_COUNT

_SLOWING_AXIS_LIMITS = (-100, 200)  # percent
_MAX_PLOTTED_PERCENT = 1e6  # matplotlib omits a line with an infinite end
_MAX_COURSE_PANEL_COUNT = 3
_METRIC_LABELS = {
    "yearly_rate": "Change per year",
    "rate_difference": "Difference from the reference",
    "percent_slowing": "Slowing (%)",
    "percent_slowing_less_controls": "Slowing beyond the controls' change (%)",
}


def build_section(
    result: TreatmentResult,
    scans: ScoredScans,
    design: EvaluationDesign,
    model_summary: ModelSummary,
    variables: ClinicalVariables,
    space: BrainSpace,
    evaluation: EvaluationSettings,
) -> Section:
    """Report each arm's effect in ``result``, with its course and its map."""
    trial = variables.trial
    assert trial
    section = Section("Treatment effect", is_leading=True)
    add_excluded_scans(section, result.excluded_scan_count)
    if is_relabeling(scans.table.site, trial.get_scan_arms(scans.table)):
        section.warnings.append(
            "Each arm was scanned at a site of its own, so a treatment effect cannot be "
            "distinguished from a difference between the sites or their participants."
        )
    _add_participants(section, result, scans, trial, model_summary.control)
    effects = result.treatment
    if effects.empty:
        return section
    primary = effects.score.iloc[0]
    section.findings += [_describe_effect(effects, primary, arm) for arm in trial.names[1:]]
    section.headline = " ".join(section.findings)
    section.add_text(_describe_endpoint(primary, design.is_external))
    section.add_figure(
        "treatment-course",
        _plot_courses(result, trial.names, model_summary),
        "Change from baseline in each arm. Points are the observed means in each half-year, with "
        "95% confidence intervals, and lines are the mixed model's rates. Higher is worse.",
    )
    section.add_figure(
        "treatment-slowing",
        _plot_slowing(effects),
        f"Slowing of each score relative to {trial.reference}, with 95% confidence intervals. An "
        f"interval is unbounded if the score does not worsen significantly in {trial.reference}.",
    )
    _add_maps(section, result, space, trial.reference)
    caption = "Each score, with 95% confidence intervals and uncorrected p-values"
    section.add_table(_build_effect_table(effects), caption, download="treatment")
    section.methods.append(
        _describe_methods(result, trial, describe_held_out_sample(scans, design), evaluation)
        + f" {describe_directions(get_measure_directions(scans, model_summary))}"
    )
    return section


def _add_participants(
    section: Section,
    result: TreatmentResult,
    scans: ScoredScans,
    trial: TrialArms,
    control: str | None,
) -> None:
    headings = {
        "arm": "Arm",
        "scanned": "Scanned",
        "followed": "With follow-up",
        "median_years": "Median follow-up (years)",
    }
    section.add_table(result.arms.rename(columns=headings), "Participants by arm")
    is_control = get_participant_classes(scans.table) == control
    arms = trial.get_compared_arms(scans.table, is_control)
    arms = arms[~scans.table.participant_id.duplicated()]
    if count := arms.isna().sum():
        section.add_text(
            f"{count} participants are outside the trial: those with no {trial.column}, and the "
            f"controls if only {trial.reference} has any."
        )
    if count := arms.notna().sum() - result.arms.scanned.sum():
        section.warnings.append(
            f"The treatment effect omits {count} participants with an arm, because the model was "
            "fitted to them. Use --inner-folds 5, or a model that was trained on another cohort."
        )
    if result.omitted_scores:
        names = [get_measure_phrase(name) for name in result.omitted_scores]
        section.add_text(
            f"There is no treatment effect for {join_with_and(names)}. It requires a score that "
            f"changes in {MIN_ARM_PARTICIPANT_COUNT} participants of each arm, and more "
            "participants than covariates."
        )


def _format_percent_interval(row: Any) -> str:
    if np.isnan(row.value):
        return "no worsening"
    if np.isinf(row.ci_low):
        return f"{row.value:z.0f}\xa0(unbounded)"
    return format_interval(row.value, row.ci_low, row.ci_high, decimals=0)


def _format_rate_interval(row: Any) -> str:
    return f"{row.value:.3g}\xa0({row.ci_low:.3g}\xa0to\xa0{row.ci_high:.3g})"


def _describe_effect(effects: pd.DataFrame, score: str, arm: str) -> str:
    """State the effect of ``arm`` on ``score``, with a p-value that is corrected over the arms."""
    reference = effects.arm.iloc[0]
    rows = effects[(effects.score == score) & (effects.arm == arm)].set_index("metric")
    difference = rows.loc["rate_difference"]
    slowing = rows.loc["percent_slowing"]
    comparison_count = effects.arm.nunique() - 1
    p = min(difference.p * comparison_count, 1)
    p_text = format_p_value(p)
    if comparison_count > 1:
        p_text += f", corrected for {comparison_count} comparisons"
    name = get_measure_phrase(score)
    reference_count = effects.n_subjects[effects.score == score].iloc[0]
    arm_text = f"arm {arm} (n = {difference.n_subjects})"
    reference_text = f"arm {reference} (n = {reference_count})"
    if p >= ALPHA:
        text = f"In {arm_text}, the rate of {name} was not shown to differ from {reference_text}"
    else:
        direction = "more slowly" if difference.value < 0 else "faster"
        text = f"In {arm_text}, {name} worsened {direction} than in {reference_text}"
    if np.isfinite(slowing.ci_low):
        size = _format_percent_interval(slowing).replace("\xa0(", "% (95% CI ").replace("\xa0", " ")
        return f"{text}: the slowing is {size}, {p_text}."
    return (
        f"{text}: the difference is {_format_rate_interval(difference)} a year, {p_text}. A "
        f"percentage is not estimable, since arm {reference} did not worsen significantly."
    )


def _describe_endpoint(primary: str, is_external: bool) -> str:
    text = f"The primary endpoint is {get_measure_phrase(primary)}; the other scores are secondary."
    if is_external:
        return f"{text} The model was trained on another cohort."
    return (
        f"{text} The scores were fitted to this study without the arms. For an endpoint that is "
        "fixed before the trial, train a model on another cohort and give it as --model."
    )


def _plot_courses(
    result: TreatmentResult, arms: list[str], model_summary: ModelSummary
) -> RenderedFigure:
    """Plot the leading imaging scores, and the clinical score if there is one."""
    rates = result.treatment.query("metric == 'yearly_rate'").set_index(["score", "arm"]).value
    scores = list(result.treatment.score.unique())
    if model_summary.severity_target and len(scores) > _MAX_COURSE_PANEL_COUNT:
        del scores[_MAX_COURSE_PANEL_COUNT - 1 : -1]
    scores = scores[:_MAX_COURSE_PANEL_COUNT]
    points = result.courses[result.courses.score.isin(scores)]
    last_year = np.max(np.r_[points.years, result.arms.median_years])
    offsets = dict(zip(arms, np.linspace(-0.015, 0.015, len(arms)) * last_year, strict=True))
    colors = {arms[0]: "#555555"} | get_class_colors(arms[1:])
    with Chart(points, len(scores)) as chart:
        for axes, score in zip(chart.panels, scores, strict=True):
            axes.axhline(0, color=GRAY, linestyle=":")
            for arm, color in colors.items():
                rows = points[(points.score == score) & (points.arm == arm)]
                critical_t = special.stdtrit(rows.n_subjects.to_numpy(float) - 1, 0.975)
                errors = critical_t * rows.standard_error
                x = rows.years + offsets[arm]
                axes.errorbar(x, rows.change, errors, fmt="o", color=color, markersize=3.5)
                axes.plot([0, last_year], [0, last_year * rates[score, arm]], color=color)
            unit = get_unit(score) or "score units"
            axes.set_title(get_display_name(score))
            axes.set(xlabel="Time since baseline (years)", ylabel=f"Worsening ({unit})")
        chart.add_legend(colors)
    return chart.rendered_figure


def _plot_slowing(effects: pd.DataFrame) -> RenderedFigure:
    slowing = effects.query("metric == 'percent_slowing'").rename(columns={"score": "measure"})
    slowing["ci_low"] = slowing.ci_low.clip(lower=-_MAX_PLOTTED_PERCENT)
    tables = {
        f"{arm} (n = {rows.n_subjects.max()})": rows
        for arm, rows in slowing.groupby("arm", sort=False)
    }
    return plot_measure_forest(tables, "Slowing (%)", 0, xlim=_SLOWING_AXIS_LIMITS)


def _add_maps(section: Section, result: TreatmentResult, space: BrainSpace, reference: str) -> None:
    t_names = select_map_names(result.maps, MAP_DESCRIPTION, "t")
    p_maps = select_map_values(result.maps, MAP_DESCRIPTION, "pFWE")
    views = BrainViews(space)
    rows = []
    for name in t_names:
        t_map = result.maps[name].values
        p_map = p_maps[name.contrast]
        title = f"{result.maps[name].sidecar['Arm']} minus {reference}"
        is_significant = p_map < ALPHA
        if not is_significant.any():
            section.findings.append(f"For {title}, no voxel's change differs after correction.")
            continue
        extents = [
            f"{side} in {format_percentage(is_side[space.mask].mean())}"
            for side, sign in (("positive", 1), ("negative", -1))
            if (is_side := is_significant & (sign * t_map > 0)).any()
        ]
        section.findings.append(
            f"For {title}, the difference in the annual change of relative uptake is "
            f"significantly {join_with_and(extents)} of the brain."
        )
        threshold = find_significance_threshold(t_map, p_map)
        limit = max(slices.compute_color_limit(t_map), 1.2 * threshold)
        cutoff = 0.999 * threshold  # includes the voxel that is exactly at the threshold
        rows.append((title, views.draw_surface(t_map * is_significant, limit, cutoff, "t")))
        layer_title = f"Difference in change, {title} (coloured where corrected p < 0.05)"
        section.add_viewer_layer(
            layer_title, views.mask_outside_brain(t_map), "t", limit, threshold
        )
    if rows:
        section.add_brain_figure(
            "treatment-map",
            stack_canvases(rows),
            "The difference in annual change between the arms: t where the family-wise corrected "
            f"p is under 0.05. Red is less decline, or more increase, than in {reference}. Uptake "
            "is relative to the brain's mean, so a spared region can differ in the other "
            "direction.",
            t_names + select_map_names(result.maps, MAP_DESCRIPTION, "pFWE"),
        )


def _build_effect_table(effects: pd.DataFrame) -> pd.DataFrame:
    text = [
        _format_percent_interval(row)
        if str(row.metric).startswith("percent")
        else _format_rate_interval(row)
        for row in effects.itertuples()
    ]
    rows = effects.assign(text=text, Score=effects.score.map(get_display_name), Arm=effects.arm)
    differences = rows[rows.metric == "rate_difference"]
    p_rows = differences.assign(metric="p", text=differences.p.map("{:.2g}".format))
    table = pd.concat([rows, p_rows]).pivot_table(
        "text", ["Score", "Arm"], "metric", aggfunc="first", sort=False
    )
    return table.rename(columns=_METRIC_LABELS).fillna("").reset_index()


def _describe_methods(
    result: TreatmentResult, trial: TrialArms, sample: str, evaluation: EvaluationSettings
) -> str:
    sizes = "; ".join(f"n = {row.followed} for {row.arm}" for row in result.arms.itertuples())
    covariates = join_with_and(["the baseline score", *map(get_display_phrase, result.covariates)])
    return (
        f"Each arm was compared with {trial.reference} in the participants with follow-up in "
        f"{sample} ({sizes}). The arms were not an input to any score. Changes from the first scan "
        "were analysed by a linear mixed model (REML) with a random intercept and slope per "
        f"participant, whose rate depended on the arm and on {covariates}. All follow-up scans "
        "were used at their actual times, assuming that dropout was at random. Standard errors "
        "were cluster-robust (CR2) with Satterthwaite degrees of freedom (Bell and McCaffrey, "
        "2002), and the percentage of slowing has a ratio's interval (Fieller, 1954). Each "
        f"participant's annual change in relative uptake was smoothed by {FWHM_MM:.0f} mm, "
        "weighted by its inverse variance and regressed on the arm. Two-sided p-values were "
        f"corrected over voxels by the maximum statistic of {evaluation.permutations:,} "
        "Freedman-Lane permutations (Freedman and Lane, 1983), and over arms by Bonferroni's "
        "method."
    )
