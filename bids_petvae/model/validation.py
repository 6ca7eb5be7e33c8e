"""Evaluate a model on an external cohort. Nothing is fitted here."""

import numpy as np
import pandas as pd

from bids_petvae.clinical.targets import remove_diagnosis
from bids_petvae.measures.class_probabilities import predict_class_probabilities
from bids_petvae.measures.differential_classifier import DifferentialClassifier
from bids_petvae.measures.fitting_inputs import MeasureInputs
from bids_petvae.measures.severity import compute_severity_z
from bids_petvae.measures.target_prediction import INTERVAL_COVERAGE, predict_targets
from bids_petvae.model.biomarker_model import BiomarkerModel
from bids_petvae.stats import classification
from bids_petvae.stats.cross_validation import select_first_scans, select_first_scans_in_classes
from bids_petvae.stats.metrics import compute_calibration_error

type _MetricRow = tuple[str, float, float, int]


def compute_class_probabilities(model: BiomarkerModel, inputs: MeasureInputs) -> pd.DataFrame:
    """Return the ``p_<class>`` of ``model`` for the scans of ``inputs``, by class name."""
    names = list(model.class_priors)
    index = inputs.design.table.index
    if classifier := DifferentialClassifier.find(model.measures):
        return pd.DataFrame(classifier.predict_cohort(inputs), index, names)
    rows = [predict_class_probabilities(model.context, latents) for latents in inputs.latents]
    return pd.DataFrame([[row[f"p_{name}"] for name in names] for row in rows], index, names)


def predict_external_classes(
    model: BiomarkerModel, table: pd.DataFrame, latents: np.ndarray, probabilities: pd.DataFrame
) -> pd.DataFrame:
    """Classify each pair of classes in ``table`` by ``model``, at equal priors.

    The classifiers are those of the ``latents``, and the one that gave ``probabilities``.
    """
    manifest = model.manifest
    likelihoods = {
        classification.CLASSIFIER_FEATURES: probabilities / pd.Series(model.class_priors)
    }
    for features, classifier in model.calibration.classifiers.items():
        names = [manifest.classes[index] for index in classifier.class_indices]
        corrected = model.calibration.correct_scanner_shift(features, latents)
        ratios = classifier.predict_proba(corrected) / classifier.priors
        likelihoods[features] = pd.DataFrame(ratios, table.index, names)
    tables = [
        rows
        for features, values in likelihoods.items()
        for rows in classification.predict_class_pairs(table, values, manifest.control, features, 1)
    ]
    if not tables:
        return pd.DataFrame(columns=classification.PREDICTION_TABLE_COLUMNS)
    return pd.concat(tables, ignore_index=True)


def check_calibration(
    model: BiomarkerModel,
    table: pd.DataFrame,
    latents: np.ndarray,
    probabilities: pd.DataFrame | None = None,
) -> pd.DataFrame:
    """Tabulate the calibration of ``model``, which gave ``table`` these ``latents``.

    The metrics are interval coverage, the controls' severity scores and the calibration error of
    any class ``probabilities``.
    """
    numbered_table = table.reset_index(drop=True)
    rows = [
        *_check_interval_coverage(model, numbered_table, latents),
        *_check_control_severity(model, numbered_table, latents),
    ]
    if probabilities is not None:
        rows += _check_class_probabilities(table, probabilities)
    return pd.DataFrame(rows, columns=["metric", "value", "ideal", "n_subjects"])


def _check_interval_coverage(
    model: BiomarkerModel, table: pd.DataFrame, latents: np.ndarray
) -> list[_MetricRow]:
    scores = pd.DataFrame([predict_targets(model.context, row) for row in latents])
    rows = []
    for target in remove_diagnosis(model.manifest.guides):
        values = select_first_scans(table, [target.name])[target.name]
        low = scores.loc[values.index, f"{target.name}_low"]
        high = scores.loc[values.index, f"{target.name}_high"]
        if low.notna().any():
            coverage = values.between(low, high).mean()
            rows.append((f"{target.name}_coverage", coverage, INTERVAL_COVERAGE, len(values)))
    return rows


def _check_control_severity(
    model: BiomarkerModel, table: pd.DataFrame, latents: np.ndarray
) -> list[_MetricRow]:
    ages = select_first_scans_in_classes(table, model.manifest.control).age
    scores = [compute_severity_z(model.calibration, latents[row], age) for row, age in ages.items()]
    scores = [z for z in scores if np.isfinite(z)]
    if not model.context.is_severity_validated or len(scores) < 2:
        return []
    return [
        ("control_severity_z_mean", float(np.mean(scores)), 0, len(scores)),
        ("control_severity_z_sd", float(np.std(scores, ddof=1)), 1, len(scores)),
    ]


def _check_class_probabilities(
    table: pd.DataFrame, probabilities: pd.DataFrame
) -> list[_MetricRow]:
    names = list(probabilities)
    participants = select_first_scans_in_classes(table, *names)
    if participants.empty:
        return []
    labels = participants.diagnosis.map(names.index).to_numpy(int)
    error = compute_calibration_error(labels, probabilities.loc[participants.index].to_numpy())
    return [("calibration_error", error, 0, len(labels))]
