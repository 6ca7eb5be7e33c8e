"""The report section that compares the model with the field's standard measures."""

from typing import Any

import pandas as pd

from bids_petvae.analyses.indices.compute import IndicesResult
from bids_petvae.analyses.inputs import EvaluationDesign, ModelSummary, ScoredScans
from bids_petvae.analyses.measure_labels import get_measure_phrase
from bids_petvae.analyses.samples import describe_test_sample, format_sample_sizes
from bids_petvae.clinical.variables import ClinicalVariables
from bids_petvae.measures.fdg_indices import (
    FOLD_COUNT,
    MIN_GROUP_SIZE,
    SMOOTHING_FWHM_MM,
    STANDARD_MEASURES,
)
from bids_petvae.reporting.charts import ForestPanel, plot_forest
from bids_petvae.reporting.display_names import (
    get_display_name,
    get_display_phrase,
)
from bids_petvae.reporting.pages import join_with_and
from bids_petvae.reporting.rendered_figure import RenderedFigure
from bids_petvae.reporting.section import (
    Section,
    format_difference,
    format_interval,
    get_difference_sign,
)
from bids_petvae.stats.bootstrap import BOOTSTRAP_COUNT

_METRIC_LABELS = {
    "r": "r (difference in |r|)",
    "auc": "AUC",
    "balanced_accuracy": "Balanced accuracy",
}
_CONCLUSIONS = {1: "outperforms", 0: "does not differ significantly from", -1: "underperforms"}
_MAX_PANEL_COUNT = 4
_PATTERN_INDICES = {"hci", "ssm_score"}
_METHODS = {
    "meta_roi": "The meta-ROI (after Landau et al., 2011) was the mean of five spheres of cortex, "
    "in both angular and both inferior temporal regions and the posterior cingulate, over the "
    "brighter half of the pons and vermis; the spheres approximate ADNI's masks.",
    "hci": "The hypometabolic convergence index (after Chen et al., 2011) summed a participant's "
    "hypometabolic z against controls times the patients', where both were hypometabolic.",
    "ssm_score": "The SSM/PCA score (Spetsieris and Eidelberg, 2011) was the expression of the "
    "logistic combination of leading components that had the lowest AIC, as z against controls.",
    "cingulate_island": "The cingulate island ratio (after Lim et al., 2009) was the middle and "
    "posterior cingulate over the precuneus and cuneus, in atlas regions.",
    "cortical_suvr": "The cortical SUVR was the mean of frontal, cingulate, parietal and lateral "
    "temporal atlas regions over the whole cerebellum, with no correction for partial volume and "
    "no conversion to Centiloids.",
    "temporal_suvr": "The temporal SUVR was the mean of the entorhinal, amygdala, parahippocampal, "
    "fusiform, and inferior and middle temporal atlas regions over the inferior cerebellar cortex, "
    "with no correction for partial volume.",
}


def build_section(
    result: IndicesResult,
    scans: ScoredScans,
    design: EvaluationDesign,
    model_summary: ModelSummary,
    variables: ClinicalVariables,
) -> Section | None:
    """Report the comparisons in ``result``, or return None if the tracer has no such measure."""
    family = model_summary.tracer.family
    expected = [name for name, index in STANDARD_MEASURES.items() if index.family == family]
    if not expected:
        return None
    section = Section("Comparison with standard measures")
    _add_missing_measures(section, expected, scans)
    comparisons = result.indices
    if comparisons.empty:
        if not scans.indices.empty:
            section.add_text(
                "The comparison requires a clinical score or two diagnoses, in more participants."
            )
        return section

    primary = comparisons[comparisons.metric != "balanced_accuracy"]
    targets = sorted(primary.target.unique(), key=lambda name: name in variables.biomarkers)
    primary = pd.concat(primary[primary.target == name] for name in targets[:_MAX_PANEL_COUNT])
    best = primary.loc[primary.groupby("target", sort=False).baseline_value.idxmax()]
    section.findings += map(_format_finding, best.itertuples())
    section.headline = _format_headline(next(best.itertuples()))
    section.add_figure(
        "indices",
        _plot_differences(primary),
        f"The model ({get_display_phrase(comparisons.reading.iloc[0])}) minus each standard "
        f"measure, in the same {design.primary_split} participants, with paired 95% confidence "
        "intervals. A positive difference favours the model.",
    )
    section.add_table(
        _build_table(primary), "The metrics behind those differences.", download="indices"
    )
    section.add_table(_build_table(comparisons), "Every comparison", collapsed=True)
    section.methods.append(_describe_methods(result, list(scans.indices.columns), design))
    return section


def _add_missing_measures(section: Section, expected: list[str], scans: ScoredScans) -> None:
    if missing := [name for name in expected if name not in scans.scores]:
        section.add_text(
            f"This model was trained without {_format_names(missing)}. Retraining adds them."
        )
    elif missing := [name for name in expected if name not in scans.indices]:
        section.add_text(
            f"No scan has {_format_names(missing)}: a ratio needs its regions in the field of "
            f"view, and a pattern needs {MIN_GROUP_SIZE} controls and {MIN_GROUP_SIZE} patients."
        )


def _format_names(names: list[str]) -> str:
    return join_with_and(map(get_measure_phrase, names), "or")


def _format_values(row: Any) -> tuple[str, str]:
    """Format the model's and the measure's metric in ``row``. A correlation keeps its sign."""
    if row.metric == "r":
        return f"{row.r_signed:z.2f}", f"{row.baseline_r_signed:z.2f}"
    return f"{row.value:.2f}", f"{row.baseline_value:.2f}"


def _format_headline(row: Any) -> str:
    model_value, measure_value = _format_values(row)
    conclusion = _CONCLUSIONS[get_difference_sign(row)]
    metric = "r with" if row.metric == "r" else "AUC for"
    return (
        f"The model {conclusion} the best standard measure "
        f"({STANDARD_MEASURES[row.baseline].label}): "
        f"{metric} {get_display_phrase(row.target)} {model_value} against {measure_value} "
        f"(n = {row.n_subjects})."
    )


def _format_finding(row: Any) -> str:
    predictor = "z0" if row.reading == "z0" else "the model"
    metric = "r" if row.metric == "r" else "AUC"
    qualifier = "in absolute value, " if row.metric == "r" else ""
    model_value, measure_value = _format_values(row)
    return (
        f"For {get_display_phrase(row.target)}, {predictor} has {metric} {model_value} and the "
        f"best standard measure ({STANDARD_MEASURES[row.baseline].label}) {measure_value}; "
        f"{qualifier}{format_difference(predictor, row)}."
    )


def _build_table(rows: pd.DataFrame) -> pd.DataFrame:
    model_values, measure_values = zip(*map(_format_values, rows.itertuples()), strict=True)
    differences = rows[["difference", "ci_low", "ci_high"]].to_numpy(float)
    return pd.DataFrame(
        {
            "Target": rows.target.map(get_display_name),
            "Metric": rows.metric.map(_METRIC_LABELS),
            "Standard measure": [STANDARD_MEASURES[name].label for name in rows.baseline],
            "Measure's value": measure_values,
            "Model's value": model_values,
            "Difference (95% CI)": [format_interval(*values) for values in differences],
            "Participants": rows.n_subjects,
        }
    )


def _plot_differences(comparisons: pd.DataFrame) -> RenderedFigure:
    names = list(comparisons.baseline.unique())
    panels = []
    for _, rows in comparisons.groupby("target", sort=False):
        first_row = rows.iloc[0]
        xlabel = "Difference in |r|" if first_row.metric == "r" else "Difference in AUC"
        estimates = rows.assign(row=rows.baseline.map(names.index), value=rows.difference)
        title = f"{get_display_name(first_row.target)} (n\xa0=\xa0{rows.n_subjects.max()})"
        panels.append(ForestPanel(title, xlabel, estimates))
    labels = [STANDARD_MEASURES[name].label for name in names]
    return plot_forest(comparisons, panels, labels, reference=0, max_column_count=2)


def _describe_methods(result: IndicesResult, names: list[str], design: EvaluationDesign) -> str:
    sentences = [
        _METHODS.get(name, f"{name}: {STANDARD_MEASURES[name].description}.") for name in names
    ]
    if _PATTERN_INDICES.intersection(names):
        source = "the model's development cohort, with this cohort's controls if recalibrated"
        if not design.is_external:
            source = (
                f"{' and '.join(result.patient_classes)} against controls in the whole cohort, by "
                f"{FOLD_COUNT}-fold cross-validation"
            )
        sentences.append(
            f"The patterns, on maps smoothed by {SMOOTHING_FWHM_MM:g} mm, came from {source}."
        )
    if design.is_external:
        sentences.append("Each measure's classifier was cross-validated within this cohort.")
    sentences.append(
        f"The measures were compared with the model in {describe_test_sample(design)} "
        f"({format_sample_sizes(result.indices, 'target')}), correlations by their absolute value. "
        f"Differences have percentile confidence intervals from {BOOTSTRAP_COUNT:,} paired "
        "bootstrap resamples."
    )
    return " ".join(sentences)
