"""Classify every pair of diagnoses, from the latents and from the baseline features."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import pandas as pd

from bids_petvae.analyses.base import Analysis
from bids_petvae.analyses.columns import BASELINE_COLUMNS, PREDICTION_COLUMNS
from bids_petvae.analyses.compared_scores import get_measure_directions, list_reported_latents
from bids_petvae.analyses.inputs import EvaluationDesign, ModelSummary, ScoredScans
from bids_petvae.clinical.diagnoses import count_diseases
from bids_petvae.clinical.variables import ClinicalVariables
from bids_petvae.config.settings import EvaluationSettings
from bids_petvae.reporting.displayed_result import DisplayedResult
from bids_petvae.stats import classification, paired_comparison
from bids_petvae.stats.cross_validation import (
    DEFAULT_FOLD_COUNT,
    make_fold_splits,
    select_first_scans_in_classes,
)


@dataclass(frozen=True)
class ClassificationResult(DisplayedResult):
    """The metrics, the held-out predictions, and the paired comparisons with the baselines.

    ``predictor`` names the model's primary feature set. ``classes`` starts with the control class.
    """

    classification: pd.DataFrame
    predictions: pd.DataFrame
    baselines: pd.DataFrame
    roc: pd.DataFrame
    predictor: str
    classes: list[str]


def analyze_classification(
    scans: ScoredScans,
    design: EvaluationDesign,
    model_summary: ModelSummary,
    variables: ClinicalVariables,
    external_predictions: pd.DataFrame | None,
    evaluation: EvaluationSettings,
) -> ClassificationResult:
    """Evaluate every feature set on the held-out ``scans``. See ``predict_classes``."""
    reported_latents = list_reported_latents(scans, model_summary, evaluation)
    skipped_sets = list(scans.latents.columns.drop(reported_latents))
    predictions = predict_classes(
        scans, design, model_summary, variables, external_predictions, skipped_sets=skipped_sets
    )
    if external_predictions is None:
        tables = _predict_from_probabilities(scans, design, model_summary, variables)
        predictions = (
            pd.concat([*tables, predictions], ignore_index=True) if tables else predictions
        )
    latent_predictor = get_primary_predictor(model_summary)
    has_classifier = classification.CLASSIFIER_FEATURES in set(predictions.features)
    has_diseases = count_diseases(model_summary.classes, model_summary.control) > 1
    predictor = (
        classification.CLASSIFIER_FEATURES if has_classifier and has_diseases else latent_predictor
    )
    metrics = classification.summarize_predictions(predictions, design.seed)
    evaluated = predictions.merge(metrics[["task", "features"]].drop_duplicates())
    pairs = [(predictor, name) for name in evaluated.features.unique() if name.startswith("ridge")]
    pairs.append((f"{latent_predictor}_and_covariates", "covariates"))
    comparisons = compare_feature_sets(evaluated, pairs, design.seed)
    other_latents = scans.latents.columns.drop(latent_predictor, errors="ignore")
    return ClassificationResult(
        classification=metrics,
        predictions=predictions,
        baselines=pd.DataFrame(comparisons, columns=paired_comparison.COLUMNS),
        roc=classification.compute_roc_curves(evaluated[~evaluated.features.isin(other_latents)]),
        predictor=predictor,
        classes=get_evaluated_classes(design, model_summary, variables),
    )


def _predict_from_probabilities(
    scans: ScoredScans,
    design: EvaluationDesign,
    model_summary: ModelSummary,
    variables: ClinicalVariables,
) -> list[pd.DataFrame]:
    """Predict each pair of classes in the test sets of ``design`` from the ``p_<class>`` scores."""
    classes = [name for name in variables.classes if name in model_summary.classes]
    probabilities = scans.get_class_probabilities(classes)
    sizes = select_first_scans_in_classes(scans.table, *classes).diagnosis.value_counts()
    likelihoods = probabilities / sizes.reindex(probabilities.columns, fill_value=1)
    tables = []
    for number, fold in enumerate(design.folds, start=1):
        test_scans = fold.index[fold.split == "test"].intersection(likelihoods.index, sort=False)
        tables += classification.predict_class_pairs(
            scans.table.loc[test_scans],
            likelihoods,
            model_summary.control,
            classification.CLASSIFIER_FEATURES,
            number,
        )
    return tables


def get_primary_predictor(model_summary: ModelSummary) -> str:
    """Name the feature set that represents the latents of ``model_summary``."""
    return "z0" if model_summary.severity_target else "all_latents"


def get_evaluated_classes(
    design: EvaluationDesign, model_summary: ModelSummary, variables: ClinicalVariables
) -> list[str]:
    """List the classes of ``model_summary`` if ``design`` is external, else of ``variables``."""
    return list(model_summary.classes if design.is_external else variables.classes)


def predict_classes(
    scans: ScoredScans,
    design: EvaluationDesign,
    model_summary: ModelSummary,
    variables: ClinicalVariables,
    external_predictions: pd.DataFrame | None,
    feature_sets: Collection[str] | None = None,
    skipped_sets: Collection[str] = (),
) -> pd.DataFrame:
    """Predict each held-out participant's class from ``feature_sets``, less ``skipped_sets``.

    ``feature_sets`` defaults to all of them. An external model is evaluated by
    ``external_predictions``, from its stored classifiers. It has none for the standard measures and
    covariates, so those are cross-validated in this cohort.
    """
    classes = get_evaluated_classes(design, model_summary, variables)
    tasks = classification.build_classification_tasks(classes, model_summary.control)
    severity_name = model_summary.severity_score.name if model_summary.severity_score else None
    directions = get_measure_directions(scans, model_summary)
    baselines = classification.BaselineFeatures(
        scans.indices, variables.covariates, variables.harmonize, directions
    )
    if external_predictions is None:
        return classification.predict_held_out_classes(
            scans.table, design.folds, tasks, severity_name, baselines, feature_sets, skipped_sets
        )
    stored = external_predictions[~external_predictions.features.isin(skipped_sets)]
    predictor = get_primary_predictor(model_summary)
    local_sets = {f"{predictor}_and_covariates", f"{predictor}_adjusted", "covariates"}
    local_sets.update(scans.indices.columns)
    if feature_sets is not None:
        stored = stored[stored.features.isin(feature_sets)]
        local_sets.intersection_update(feature_sets)
    table = scans.table.query("split == 'external'")
    splits = make_fold_splits(table, DEFAULT_FOLD_COUNT, design.seed)
    folds = [scans.latents.loc[table.index].assign(split=split) for split in splits]
    tasks = [task for task in tasks if task.label in set(stored.task)]
    local = classification.predict_held_out_classes(
        table, folds, tasks, severity_name, baselines, local_sets
    )
    return pd.concat([stored, local], ignore_index=True) if len(local) else stored


def compare_feature_sets(
    predictions: pd.DataFrame, pairs: Collection[tuple[str, str]], seed: int
) -> Iterator[tuple]:
    """Yield rows of ``paired_comparison.COLUMNS`` for ``pairs`` of predictor and baseline.

    Each pair is compared in the participants of ``predictions`` who have both.
    """
    for task, rows in predictions.groupby("task", sort=False):
        rows = rows.assign(positive=classification.encode_true_labels(rows))
        scores = rows.pivot(index=["scan", "positive"], columns="features", values="score")
        for names in pairs:
            pair = scores.reindex(columns=list(names)).dropna().astype(float)
            truth = pair.index.get_level_values("positive").to_numpy(int)
            if classification.has_minimum_class_counts(truth):
                results = paired_comparison.compare_classifications(truth, pair.to_numpy(), seed)
                for metric, comparison in results.items():
                    yield task, metric, *names, *comparison, len(pair)


ANALYSIS = Analysis(
    ClassificationResult,
    analyze_classification,
    get_settings=lambda variables, evaluation: {
        "covariate": variables.covariates,
        "report_latents": evaluation.report_latents,
    },
    columns={
        "classification": {
            "interval": "The confidence interval's method: bootstrap, or binomial where the exact "
            "binomial bound was wider"
        },
        "predictions": PREDICTION_COLUMNS,
        "baselines": BASELINE_COLUMNS,
        "roc": {
            "threshold": "A score of at least this value predicts the task's first class",
            "sensitivity": "The fraction of the first class that is predicted correctly",
            "specificity": "The fraction of the second class that is predicted correctly",
        },
    },
)
