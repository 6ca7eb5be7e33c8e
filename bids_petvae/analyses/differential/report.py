"""The report section on differential diagnosis: the confusion matrix, and each class's map."""

import numpy as np
import pandas as pd

from bids_petvae.analyses.base import MapName, select_map_names, select_map_values
from bids_petvae.analyses.brain_views import BrainViews
from bids_petvae.analyses.differential.class_maps import SMOOTHING_FWHM_MM
from bids_petvae.analyses.differential.compute import DifferentialResult
from bids_petvae.analyses.glm.report import describe_extent, find_significance_threshold
from bids_petvae.analyses.inputs import BrainSpace, EvaluationDesign, ModelSummary
from bids_petvae.clinical.diagnoses import count_diseases
from bids_petvae.config.settings import EvaluationSettings
from bids_petvae.reporting import charts, slices
from bids_petvae.reporting.canvas import stack_canvases
from bids_petvae.reporting.pages import describe_normalization, join_with_and
from bids_petvae.reporting.rendered_figure import RenderedFigure
from bids_petvae.reporting.section import Section, format_estimate, pivot_with_intervals
from bids_petvae.stats.bootstrap import BOOTSTRAP_COUNT

_UNLIKE_LABEL = "Unlike any class"
_MAX_DRAWN_CLASS_COUNT = 10
_CLASSIFIER_METHODS = (
    "Class probabilities combined a diffuse and a focal model of age-adjusted regional tissue "
    "uptake with a logistic regression on the latents, where these were out of fold. The weights "
    "minimised the cross-validated log loss. Each class's mean pattern was estimated by empirical "
    "Bayes, under a prior that favoured smooth patterns and combinations of eight patterns from "
    "the clinical literature, irrespective of the class's name."
)


def build_section(
    result: DifferentialResult,
    design: EvaluationDesign,
    model_summary: ModelSummary,
    space: BrainSpace,
    evaluation: EvaluationSettings,
) -> Section | None:
    """Report ``result``, first in the report if there are several diseases. None if it is empty."""
    if result.confusion is None and not (result.contrasts or result.failure_reasons):
        return None
    section = Section("Differential diagnosis")
    if result.confusion is not None:
        predicted_classes = result.confusion.predicted_diagnosis.dropna()
        section.is_leading = count_diseases(predicted_classes, model_summary.control) > 1
        if model_summary.has_regional_classifier:
            section.methods.append(_CLASSIFIER_METHODS)
        _add_predictions(section, result, design)
    for name, reason in result.failure_reasons.items():
        section.add_text(f"{name} has no map against the controls. {reason}")
    if result.contrasts:
        _add_class_maps(section, result, model_summary, space)
        adjustment = (
            f", adjusted for {join_with_and(result.covariates)}" if result.covariates else ""
        )
        section.methods.append(
            f"Each class's observed images were smoothed by {SMOOTHING_FWHM_MM:g} mm FWHM and "
            "compared voxelwise with the controls', one scan per "
            f"participant{adjustment}. Two-sided p-values were family-wise error corrected over "
            f"voxels, but not over classes, by the maximum statistic of "
            f"{evaluation.permutations:,} Freedman-Lane permutations (Freedman and Lane, 1983)."
        )
    return section


def _add_predictions(
    section: Section, result: DifferentialResult, design: EvaluationDesign
) -> None:
    confusion = result.confusion
    metrics = result.differential
    assert confusion is not None and metrics is not None and result.reliability is not None
    overall = metrics[metrics.diagnosis.isna()].set_index("metric")
    by_class = metrics.dropna(subset="diagnosis")
    class_count = by_class.diagnosis.nunique()
    participant_count = overall.n_subjects["auc"]
    section.headline = (
        f"Over {class_count} classes, the macro AUC is {format_estimate(overall.loc['auc'])} and "
        f"the balanced accuracy {format_estimate(overall.loc['balanced_accuracy'])}, where chance "
        f"is {1 / class_count:.2f}, in {participant_count} participants scored out of fold."
    )
    section.findings += [section.headline, _describe_errors(confusion)]
    section.add_figure(
        "diagnosis-confusion",
        _plot_confusion(confusion),
        "Participants by recorded and predicted diagnosis. The shading is the fraction of the row.",
    )
    section.add_table(
        pivot_with_intervals(by_class, ["diagnosis", "n_subjects"], "metric"),
        "Each class against all others. In these metrics and the balanced accuracy, a scan that is "
        "unlike any class counts as its most probable class.",
        download="differential",
    )
    section.add_table(
        confusion.fillna({"predicted_diagnosis": _UNLIKE_LABEL}),
        "The confusion matrix as a table",
        collapsed=True,
        download="confusion",
    )
    section.add_figure(
        "reliability",
        _plot_reliability(result.reliability),
        "How often the most probable class is the recorded one, in five groups of equal size, with "
        "95% confidence intervals. Calibrated probabilities lie on the diagonal. The expected "
        f"calibration error is {overall.value['calibration_error']:.2f}.",
    )
    source = "the model's classifier, fitted without the participant's fold"
    if design.is_external:
        source = "the model's classifier, after any recalibration without the participant's fold"
    section.methods.append(
        f"The diagnosis of each of {participant_count} participants was predicted as the class "
        f"with the highest probability from {source}. The macro AUC is the mean over the classes "
        "of the AUC against all others. 95% confidence intervals are percentiles of "
        f"{BOOTSTRAP_COUNT:,} bootstrap resamples within each class."
    )


def _describe_errors(confusion: pd.DataFrame) -> str:
    is_unlike = confusion.predicted_diagnosis.isna()
    unlike_count = confusion.n_subjects[is_unlike].sum()
    text = f"Scans that are unlike any class: {unlike_count} of {confusion.n_subjects.sum()}."
    errors = confusion[~is_unlike & (confusion.diagnosis != confusion.predicted_diagnosis)]
    worst = errors.nlargest(1, "n_subjects").iloc[0]
    if not worst.n_subjects:
        return text
    class_size = confusion.n_subjects[confusion.diagnosis == worst.diagnosis].sum()
    return (
        f"The most frequent error is {worst.diagnosis} predicted as {worst.predicted_diagnosis} "
        f"({worst.n_subjects} of {class_size}). {text}"
    )


def _plot_confusion(confusion: pd.DataFrame) -> RenderedFigure:
    recorded = list(confusion.diagnosis.unique())
    counts = confusion.n_subjects.to_numpy(int).reshape(len(recorded), -1)
    predicted = confusion.predicted_diagnosis.fillna(_UNLIKE_LABEL)[: counts.shape[1]]
    fractions = counts / counts.sum(1, keepdims=True)
    size = (1.4 + 0.35 * counts.shape[1], 1.3 + 0.3 * len(recorded))
    with charts.Chart(confusion, 1, size) as chart:
        (axes,) = chart.panels
        axes.pcolormesh(fractions, cmap="Blues", vmin=0, vmax=1, edgecolors="white", linewidth=1)
        for (row, column), count in np.ndenumerate(counts):
            color = "white" if fractions[row, column] > 0.55 else "black"
            axes.text(column + 0.5, row + 0.5, str(count), ha="center", va="center", color=color)
        column_labels = list(map(charts.truncate_label, predicted))
        column_centers = np.arange(len(predicted)) + 0.5
        axes.set_xticks(column_centers, column_labels)
        axes.set_yticks(np.arange(len(recorded)) + 0.5, list(map(charts.truncate_label, recorded)))
        axes.set(xlabel="Predicted diagnosis", ylabel="Recorded diagnosis")
        axes.invert_yaxis()
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    return chart.rendered_figure


def _plot_reliability(reliability: pd.DataFrame) -> RenderedFigure:
    from statsmodels.stats.proportion import proportion_confint

    correct_counts = (reliability.accuracy * reliability.n_subjects).round()
    ci_low, ci_high = proportion_confint(correct_counts, reliability.n_subjects, method="beta")
    table = reliability.assign(ci_low=ci_low, ci_high=ci_high)
    with charts.Chart(table, 1, (2.8, 2.6)) as chart:
        (axes,) = chart.panels
        axes.plot([0, 1], [0, 1], color=charts.GRAY, linewidth=0.6)
        axes.vlines(table.probability, table.ci_low, table.ci_high, clip_on=False)
        axes.plot(table.probability, table.accuracy, "o", markersize=4, clip_on=False)
        axes.set(xlabel="Highest probability", xlim=(0, 1))
        axes.set(ylabel="Fraction correct", ylim=(0, 1))
    return chart.rendered_figure


def _add_class_maps(
    section: Section, result: DifferentialResult, model_summary: ModelSummary, space: BrainSpace
) -> None:
    views = BrainViews(space)
    tracer = model_summary.tracer
    t_maps = select_map_values(result.maps, "observed", "t")
    p_maps = select_map_values(result.maps, "observed", "pFWE")
    limit = max(7.0, *map(slices.compute_color_limit, t_maps.values()))
    surface_rows = []
    slice_rows = []
    for name, contrast in list(result.contrasts.items())[:_MAX_DRAWN_CLASS_COUNT]:
        t_map = t_maps[contrast]
        is_significant = p_maps[contrast] < 0.05
        is_affected = is_significant & (tracer.direction * t_map > 0)
        extent = describe_extent(is_affected[space.mask], tracer.abnormal_side)
        people = result.maps[MapName("glm", contrast, "observed", "t")].sidecar["People"]
        section.findings.append(f"In {name} against controls (n = {people}), {extent}.")
        threshold = find_significance_threshold(t_map, p_maps[contrast])
        class_limit = max(limit, 1.2 * threshold)
        cutoff = 0.999 * threshold  # includes the voxel that is exactly at the threshold
        thresholded = t_map * is_significant
        title = f"{name} against controls"
        surface_rows.append((title, views.draw_surface(thresholded, class_limit, cutoff, "t")))
        canvas = views.renderer.draw_map(thresholded, class_limit, cutoff, unit="t")
        slice_rows.append((title, canvas))
        layer_title = f"{title} (t, coloured where corrected p < 0.05)"
        volume = views.mask_outside_brain(t_map)
        section.add_viewer_layer(layer_title, volume, "t", class_limit, threshold)
    sources = [
        *select_map_names(result.maps, "observed", "t"),
        *select_map_names(result.maps, "observed", "pFWE"),
    ]
    section.add_brain_figure(
        "class-surfaces",
        stack_canvases(surface_rows),
        "Each class against controls: t where the family-wise corrected p is under 0.05. Blue is "
        f"lower uptake and red higher. {describe_normalization(model_summary.scaling)}",
        sources,
    )
    section.add_brain_figure(
        "class-slices",
        stack_canvases(slice_rows),
        "The same maps in slices, which show the deep nuclei",
        sources,
        collapsed=True,
    )
