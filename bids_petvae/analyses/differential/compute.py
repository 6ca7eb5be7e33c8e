"""Evaluate the predicted diagnoses over all classes, and map each class against the controls."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bids_petvae.analyses.base import Analysis, BrainMap, MapName
from bids_petvae.analyses.differential.class_maps import (
    ClassContrasts,
    assign_contrast_labels,
    select_covariates,
)
from bids_petvae.analyses.inputs import BrainSpace, ModelSummary, ScoredScans
from bids_petvae.clinical.variables import ClinicalVariables
from bids_petvae.config.settings import EvaluationSettings
from bids_petvae.errors import DataError
from bids_petvae.reporting.displayed_result import DisplayedResult
from bids_petvae.space.volume_stacks import Volumes
from bids_petvae.stats import bootstrap
from bids_petvae.stats.cross_validation import select_first_scans, select_first_scans_in_classes
from bids_petvae.stats.latent_classifier import MIN_CLASS_SIZE
from bids_petvae.stats.metrics import compute_calibration_error, compute_classification_metrics
from bids_petvae.stats.permutation_glm import get_block_size

_METRIC_COLUMNS = ["diagnosis", "metric", "value", "ci_low", "ci_high", "n_subjects"]
_RELIABILITY_BIN_COUNT = 5


@dataclass(frozen=True)
class DifferentialResult(DisplayedResult):
    """The accuracy of the class probabilities, and the maps of the classes.

    Attributes
    ----------
    confusion, differential, reliability
        Counts of recorded and predicted diagnoses, metrics, and the observed frequency in each bin
        of probability. All are None if the model has no classifier.
    contrasts
        The contrast label in ``maps`` of each class that has maps.
    covariates
        The covariates of the maps.
    failure_reasons
        Why a class has no maps, by class.
    """

    maps: dict[MapName, BrainMap]
    contrasts: dict[str, str]
    covariates: list[str]
    failure_reasons: dict[str, str]
    confusion: pd.DataFrame | None = None
    differential: pd.DataFrame | None = None
    reliability: pd.DataFrame | None = None


def analyze_diagnoses(
    scans: ScoredScans,
    model_summary: ModelSummary,
    variables: ClinicalVariables,
    space: BrainSpace,
    load_volumes: Callable[[], Volumes],
    evaluation: EvaluationSettings,
    memory_mb: int | None,
    seed: int,
) -> DifferentialResult:
    """Evaluate the ``p_<class>`` columns of ``scans``, and compare ``load_volumes`` by class."""
    control = model_summary.control or variables.control
    covariates = select_covariates(scans.table, variables.covariates)
    labels = assign_contrast_labels(_list_mapped_classes(scans.table, variables.classes, control))
    maps: dict[MapName, BrainMap] = {}
    failure_reasons = {}
    if control and labels:
        contrasts = ClassContrasts(
            table=scans.table,
            control=control,
            covariates=covariates,
            volumes=load_volumes(),
            space=space,
            permutation_count=evaluation.permutations,
            block_mb=get_block_size(memory_mb),
            seed=seed,
        )
        for name, label in labels.items():
            try:
                maps |= contrasts.compute_maps(name, label)
            except DataError as error:
                failure_reasons[name] = str(error)
    mapped = {name: label for name, label in labels.items() if name not in failure_reasons}
    tables = _evaluate_predictions(scans, model_summary.classes, seed)
    return DifferentialResult(maps, mapped, covariates, failure_reasons, *tables)


def _list_mapped_classes(
    table: pd.DataFrame, classes: tuple[str, ...], control: str | None
) -> list[str]:
    sizes = select_first_scans_in_classes(table, control, *classes).diagnosis.value_counts()
    large_classes = sizes.index[sizes >= MIN_CLASS_SIZE]
    if control not in large_classes:
        return []
    return [name for name in classes if name != control and name in large_classes]


def _evaluate_predictions(
    scans: ScoredScans, classes: tuple[str, ...], seed: int
) -> tuple[pd.DataFrame, ...]:
    """Return the tables of ``DifferentialResult``, or none without two predicted ``classes``."""
    probabilities = scans.get_class_probabilities(classes)
    participants = select_first_scans(scans.held_out, ["diagnosis"])
    participants = participants[participants.index.isin(probabilities.index)]
    evaluated = participants.diagnosis[participants.diagnosis.isin(probabilities.columns)]
    if evaluated.nunique() < 2:
        return ()
    names = list(probabilities.columns)
    labels = evaluated.map(names.index).to_numpy(int)
    values = probabilities.loc[evaluated.index].to_numpy()
    predicted = scans.scores.predicted_diagnosis[participants.index]
    return (
        count_confusions(participants.diagnosis, predicted, names),
        compute_differential_metrics(labels, values, names, seed),
        _bin_probabilities(labels, values),
    )


def count_confusions(recorded: pd.Series, predicted: pd.Series, classes: list[str]) -> pd.DataFrame:
    """Count each ``recorded`` diagnosis by ``predicted`` one: any of ``classes``, or missing."""
    rows: list[tuple[str, str | None, int]] = []
    for name in dict.fromkeys([*classes, *sorted(set(recorded))]):
        predictions = predicted[recorded == name]
        if len(predictions):
            rows += [(name, other, int((predictions == other).sum())) for other in classes]
            rows.append((name, None, int(predictions.isna().sum())))
    return pd.DataFrame(rows, columns=["diagnosis", "predicted_diagnosis", "n_subjects"])


def compute_differential_metrics(
    labels: np.ndarray, probabilities: np.ndarray, classes: list[str], seed: int
) -> pd.DataFrame:
    """Tabulate the metrics of (participants, ``classes``) ``probabilities`` for ``labels``."""
    counts = bootstrap.draw_bootstrap_counts(labels, seed)
    sizes = np.bincount(labels, minlength=len(classes))
    metrics = compute_classification_metrics(labels, probabilities, counts)
    rows: list[tuple] = []
    for name in ("auc", "balanced_accuracy", "accuracy"):
        denominator = len(labels) if name == "accuracy" else sizes[sizes > 0]
        summary = bootstrap.summarize_bootstrap_proportion(metrics[name], denominator)
        rows.append((None, name, *summary.values(), len(labels)))
    calibration_error = compute_calibration_error(labels, probabilities)
    rows.append((None, "calibration_error", calibration_error, np.nan, np.nan, len(labels)))
    for index in np.flatnonzero(sizes):
        is_member = (labels == index).astype(int)
        is_predicted = probabilities.argmax(1) == index
        ranked = np.column_stack([-probabilities[:, index], probabilities[:, index]])
        decided = np.column_stack([~is_predicted, is_predicted]).astype(float)
        class_metrics = compute_classification_metrics(is_member, decided, counts)
        class_metrics["auc"] = compute_classification_metrics(is_member, ranked, counts)["auc"]
        denominators: dict[str, ArrayLike] = {
            "auc": np.bincount(is_member),
            "sensitivity": sizes[index],
            "specificity": len(labels) - sizes[index],
        }
        for name, sample_size in denominators.items():
            summary = bootstrap.summarize_bootstrap_proportion(class_metrics[name], sample_size)
            rows.append((classes[index], name, *summary.values(), sizes[index]))
    return pd.DataFrame(rows, columns=_METRIC_COLUMNS)


def _bin_probabilities(labels: np.ndarray, probabilities: np.ndarray) -> pd.DataFrame:
    """Compare each participant's highest probability with its accuracy, in bins of equal size."""
    table = pd.DataFrame(
        {"probability": probabilities.max(1), "is_correct": probabilities.argmax(1) == labels}
    )
    bins = (table.probability.rank(method="first") - 1) * _RELIABILITY_BIN_COUNT // len(table)
    return table.groupby(bins.to_numpy()).agg(
        probability=("probability", "mean"),
        accuracy=("is_correct", "mean"),
        n_subjects=("is_correct", "size"),
    )


ANALYSIS = Analysis(
    DifferentialResult,
    analyze_diagnoses,
    get_settings=lambda variables, evaluation: {
        "covariate": variables.covariates,
        "permutations": evaluation.permutations,
    },
    columns={
        "confusion": {
            "diagnosis": "The recorded diagnosis",
            "predicted_diagnosis": "The out-of-fold prediction; n/a if unlike every class",
        },
        "differential": {
            "diagnosis": "The class, against all others; n/a for all classes at once",
            "value": "The metric of the out-of-fold probabilities, whose highest is the prediction",
        },
    },
)
