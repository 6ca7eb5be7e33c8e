"""The report section on the classification of each pair of diagnoses."""

from itertools import cycle
from typing import Any

import pandas as pd

from bids_petvae.analyses.classify.compute import ClassificationResult, get_primary_predictor
from bids_petvae.analyses.inputs import EvaluationDesign, ModelSummary, ScoredScans
from bids_petvae.analyses.samples import describe_test_sample, format_sample_sizes
from bids_petvae.clinical.variables import ClinicalVariables
from bids_petvae.io.entities import format_truncated_list
from bids_petvae.reporting import charts
from bids_petvae.reporting.display_names import (
    get_display_name,
    get_display_phrase,
)
from bids_petvae.reporting.pages import join_with_and
from bids_petvae.reporting.rendered_figure import RenderedFigure
from bids_petvae.reporting.section import (
    Section,
    format_difference,
    format_estimate,
    format_task,
    pivot_with_intervals,
)
from bids_petvae.stats.bootstrap import BOOTSTRAP_COUNT
from bids_petvae.stats.classification import (
    CLASSIFIER_FEATURES,
    MIN_CLASS_SIZE,
    build_classification_tasks,
)
from bids_petvae.stats.cross_validation import select_first_scans_in_classes

_MAX_LATENT_COUNT = 9
_MAX_TASK_COUNT = 9
_AUC_LEGEND_STYLE: dict[str, Any] = {
    "loc": "lower right",
    "labelspacing": 0.2,
    "borderaxespad": 0.1,
    "frameon": True,
    "edgecolor": "none",
}


def build_section(
    result: ClassificationResult,
    scans: ScoredScans,
    design: EvaluationDesign,
    model_summary: ModelSummary,
    variables: ClinicalVariables,
) -> Section:
    """Report the metrics in ``result``, and the tasks that had too few participants."""
    section = Section("Classification")
    metrics = result.classification
    all_tasks = build_classification_tasks(result.classes, model_summary.control)
    evaluated = set(metrics.task)
    if model_summary.control is None:
        section.add_text(
            "There is no control class to classify against. --diagnosis-column and "
            "--control name one."
        )
    if skipped := [format_task(task.label) for task in all_tasks if task.label not in evaluated]:
        section.add_text(
            f"Too few participants to classify {format_truncated_list(skipped, 6)}: each class "
            f"requires {MIN_CLASS_SIZE} for training and {MIN_CLASS_SIZE} for testing."
        )
    if metrics.empty:
        return section

    tasks = [task.label for task in all_tasks if task.label in evaluated][:_MAX_TASK_COUNT]
    displayed = metrics[~metrics.features.isin(scans.latents.columns[_MAX_LATENT_COUNT:])]
    accuracies = displayed[(displayed.metric == "balanced_accuracy") & displayed.task.isin(tasks)]
    for task, rows in accuracies.groupby("task", sort=False):
        if result.predictor in set(rows.features):
            section.findings.append(_describe_task(str(task), rows.set_index("features"), result))
    section.headline = _format_headline(metrics[metrics.task.isin(tasks[:2])], result.predictor)
    if variables.covariates:
        _add_adjusted_findings(
            section,
            result,
            get_primary_predictor(model_summary),
            tasks,
            join_with_and(map(get_display_phrase, variables.covariates)),
        )
    severity_names = model_summary.guide_names[:1] if model_summary.severity_score else []
    section.add_figure(
        "classification",
        charts.plot_classification_metrics(accuracies, "Balanced accuracy"),
        _format_accuracy_caption(metrics, severity_names),
    )
    curve_names = dict.fromkeys([result.predictor, "z0", "all_latents", *scans.indices.columns])
    _add_roc_curves(section, result.roc[result.roc.task.isin(tasks)], metrics, list(curve_names))
    table = pivot_with_intervals(displayed, ["task", "features", "n_subjects"], "metric")
    section.add_table(table, "All metrics", collapsed=True, download="classification")
    latent_names = [name for name in scans.latents if name in set(displayed.features)] or ["z0"]
    _add_box_plots(section, scans, result.classes, latent_names, severity_names)
    section.methods.append(_describe_methods(metrics, result.predictor, design))
    return section


def _format_headline(metrics: pd.DataFrame, predictor: str) -> str:
    rows = metrics[(metrics.features == predictor) & (metrics.metric == "auc")]
    if rows.empty:
        return ""
    aucs = "; ".join(
        f"{format_task(row.task)} {format_estimate(row)}, n = {row.n_subjects}"
        for _, row in rows.iterrows()
    )
    source = get_display_phrase(predictor)
    return f"The AUC from {source}, in held-out participants, is: {aucs}."


def _describe_task(task: str, accuracies: pd.DataFrame, result: ClassificationResult) -> str:
    """Describe ``accuracies``, the balanced accuracies of ``task`` indexed by feature set."""
    estimates = {row.Index: format_estimate(row) for row in accuracies.itertuples()}
    source = "z0 alone" if result.predictor == "z0" else get_display_phrase(result.predictor)
    text = (
        f"{format_task(task)}: balanced accuracy {estimates[result.predictor]} from {source}, in "
        f"{accuracies.n_subjects[result.predictor]} participants."
    )
    baselines = result.baselines
    baselines = baselines[(baselines.target == task) & (baselines.metric == "balanced_accuracy")]
    baselines = baselines[baselines.reading == result.predictor]
    if len(baselines):
        best = baselines.nlargest(1, "baseline_value").iloc[0]
        text += (
            f" The best regression on voxels gives "
            f"{estimates[best.baseline]}; {format_difference('the model', best)}."
        )
    if "age_sex_site" in estimates:
        text += f" Age, sex and site alone give {estimates['age_sex_site']}."
    return text


def _add_adjusted_findings(
    section: Section,
    result: ClassificationResult,
    predictor: str,
    tasks: list[str],
    covariates: str,
) -> None:
    """Report the AUC of ``predictor`` adjusted for ``covariates``, and its added value."""
    metrics = result.classification.set_index(["task", "features", "metric"])
    comparisons = result.baselines.query("baseline == 'covariates' and metric == 'auc'")
    for _, row in comparisons[comparisons.target.isin(tasks)].iterrows():
        adjusted = metrics.loc[(row.target, f"{predictor}_adjusted", "auc")]
        section.findings.append(
            f"{format_task(row.target)}, adjusted for {covariates}: AUC "
            f"{format_estimate(adjusted)}. The covariates alone give {row.baseline_value:.2f}, and "
            f"with the scan {row.value:.2f}; {format_difference('the model with the scan', row)}."
        )
    if comparisons.empty:
        section.add_text(f"Too few participants have {covariates} for an adjusted classification.")
    section.methods.append(
        f"The adjusted predictor is its residual after regression on {covariates}, "
        "fitted within the two classes in the classifier's training participants."
    )


def _format_accuracy_caption(metrics: pd.DataFrame, severity_names: list[str]) -> str:
    notes = {
        "ridge": "The ridge regressions use no VAE.",
        "age_sex_site": "A high accuracy for age, sex and site indicates confounding.",
    }
    for name in severity_names:
        notes[name] = "The clinical score usually performs best, as diagnoses are based on it."
    sentences = ["Balanced accuracy in held-out participants, with 95% confidence intervals."]
    sentences += [note for features, note in notes.items() if features in set(metrics.features)]
    return " ".join(sentences)


def _add_roc_curves(
    section: Section, curves: pd.DataFrame, metrics: pd.DataFrame, feature_names: list[str]
) -> None:
    """Plot the ``curves`` of ``feature_names``, which starts with the model's predictor."""
    aucs = metrics.loc[metrics.metric == "auc", ["task", "features", "value", "n_subjects"]]
    curves = curves[curves.features.isin(feature_names)].merge(
        aucs.rename(columns={"value": "auc"})
    )
    if len(curves):
        section.add_figure(
            "roc",
            _plot_roc_curves(curves, feature_names),
            "ROC curves in held-out participants, with the area under each (AUC). The diagonal is "
            "chance level.",
        )


def _plot_roc_curves(curves: pd.DataFrame, feature_names: list[str]) -> RenderedFigure:
    tasks = list(curves.groupby("task", sort=False))
    colors = charts.get_class_colors(feature_names)
    line_styles = dict(zip(feature_names, cycle(["-", "--", "-.", ":"])))
    with charts.Chart(curves, len(tasks), (2.3, 2.3), 3) as chart:
        for axes, (task, rows) in zip(chart.panels, tasks, strict=True):
            axes.plot([0, 1], [0, 1], color=charts.GRAY, linewidth=0.6)
            lines = []
            auc_labels = []
            for name in feature_names:
                curve = rows[rows.features == name]
                if curve.empty:
                    continue
                (line,) = axes.plot(1 - curve.specificity, curve.sensitivity)
                line.set(label=get_display_name(name), color=colors[name])
                line.set(linestyle=line_styles[name], linewidth=1)
                if name == feature_names[0]:
                    line.set(linewidth=1.8, zorder=3)
                lines.append(line)
                auc_labels.append(f"{curve.auc.iloc[0]:.2f}")
            axes.legend(lines, auc_labels, title="AUC", **_AUC_LEGEND_STYLE)
            axes.set_title(f"{get_display_phrase(task)} (n\xa0=\xa0{rows.n_subjects.max()})")
            axes.set(xlabel="1 − specificity", xticks=[0, 0.5, 1])
            axes.set(ylabel="Sensitivity", yticks=[0, 0.5, 1])
        chart.add_legend()
    return chart.rendered_figure


def _add_box_plots(
    section: Section,
    scans: ScoredScans,
    classes: list[str],
    latent_names: list[str],
    severity_names: list[str],
) -> None:
    participants = select_first_scans_in_classes(scans.held_out, *classes)
    latents = scans.latents.loc[participants.index, latent_names]
    values = latents.join(participants[severity_names])
    section.add_figure(
        "latents-by-class",
        charts.plot_boxes(values, participants.diagnosis, classes),
        "Latents by diagnosis, from networks fitted without these participants' labels.",
    )


def _describe_methods(metrics: pd.DataFrame, predictor: str, design: EvaluationDesign) -> str:
    """Describe the classifiers of ``metrics``, with the sample sizes of ``predictor``."""
    classifier = (
        "logistic regression with balanced class weights, fitted to the participants outside the "
        "evaluated sample"
    )
    if design.is_external:
        classifier = "the model's stored classifier, with equal priors"
    evaluated = metrics[metrics.features == predictor]
    sizes = format_sample_sizes(evaluated if len(evaluated) else metrics, "task")
    text = (
        f"Each pair of diagnoses was classified by {classifier}. Performance was evaluated in "
        f"{describe_test_sample(design)} ({sizes}). 95% confidence intervals are percentiles of "
        f"{BOOTSTRAP_COUNT:,} bootstrap resamples within each class"
    )
    if (metrics.interval == "binomial").any():
        text += ", widened to the exact binomial bound for estimates near 0 or 1"
    if CLASSIFIER_FEATURES in set(metrics.features):
        text += ". The differential classifier's probabilities were converted to equal priors"
    return f"{text}."
