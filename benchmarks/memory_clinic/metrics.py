"""Compare one method's estimates with the ground truth. A missing estimate counts as a miss."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from benchmarks.memory_clinic.outputs import REGION_LABELS, REGION_NAMES, Estimates
from benchmarks.memory_clinic.peers import CONTROL
from bids_petvae.space.anatomy import compute_label_fractions, compute_region_weights

CLEAR_TOTAL_LOSS = 0.04
_DISEASED_REGION_LOSS = 0.1
_INTACT_REGION_LOSS = 0.02
_FALSE_POSITIVE_RATE = 0.01
_CALIBRATION_BIN_COUNT = 10
_CALIBRATION_DRAW_COUNT = 200


def compute_metrics(
    truth: pd.DataFrame, estimates: Estimates, patterns: Mapping[str, np.ndarray]
) -> dict[str, float]:
    """Compute every metric that ``estimates`` allows. ``patterns`` has each disease's true map."""
    scores = estimates.scores
    metrics = {}
    if f"p_{CONTROL}" in scores:
        metrics |= compute_classification_metrics(truth.diagnosis, scores)
    if "burden" in scores:
        metrics |= _compute_burden_metrics(truth, scores.burden)
    for source, values in estimates.regional.items():
        metrics[f"Diseased regions found, {source}"] = compute_regional_sensitivity(truth, values)
    is_control = truth.diagnosis == CONTROL
    if "verdict" in scores:
        is_abnormal = scores.verdict == "abnormal"
        metrics["Abnormal, loss over 4%"] = is_abnormal[truth.total_loss > CLEAR_TOTAL_LOSS].mean()
        metrics["Abnormal, controls"] = is_abnormal[is_control].mean()
    if estimates.maps is not None and np.isfinite(estimates.maps).any():
        metrics |= _compute_map_metrics(truth, estimates.maps, patterns)
    for column in scores.columns.intersection(["severity_z", "burden_z"]):
        metrics[f"SD of {column} in controls"] = scores[column][is_control].std()
    return metrics


def compute_classification_metrics(diagnoses: pd.Series, scores: pd.DataFrame) -> dict[str, float]:
    """Compare the ``p_<class>`` and any ``predicted_diagnosis`` in ``scores`` with ``diagnoses``.

    Balanced accuracy divides each probability by its mean, which removes every method's priors.
    """
    classes = np.unique(diagnoses)
    probabilities = scores.reindex(columns=[f"p_{name}" for name in classes]).astype(float)
    probabilities = probabilities.fillna(probabilities.mean()).fillna(0).to_numpy()
    is_class = diagnoses.to_numpy()[:, None] == classes
    decisions = classes[(probabilities / probabilities.mean(0).clip(1e-12)).argmax(1)]
    confidences = probabilities.max(1)
    is_correct = (classes[probabilities.argmax(1)] == diagnoses).to_numpy()
    draws = np.random.default_rng(0).random((_CALIBRATION_DRAW_COUNT, len(confidences)))
    chance_errors = [compute_calibration_error(confidences, draw < confidences) for draw in draws]
    metrics = {
        "Macro AUC": roc_auc_score(is_class, probabilities),
        "Balanced accuracy": (decisions == diagnoses).groupby(diagnoses).mean().mean(),
        "Expected calibration error": compute_calibration_error(confidences, is_correct),
        "The same, if perfectly calibrated": np.mean(chance_errors),
    }
    if "predicted_diagnosis" in scores:
        is_predicted = scores.predicted_diagnosis == diagnoses
        metrics["Balanced accuracy, predicted_diagnosis"] = (
            is_predicted.groupby(diagnoses).mean().mean()
        )
        metrics["Unlike any class"] = scores.predicted_diagnosis.isna().mean()
    return metrics


def compute_calibration_error(confidences: np.ndarray, is_correct: np.ndarray) -> float:
    """Return the expected calibration error of ``confidences``, in bins of equal width."""
    bins = (confidences * _CALIBRATION_BIN_COUNT).astype(int).clip(max=_CALIBRATION_BIN_COUNT - 1)
    return np.abs(np.bincount(bins, is_correct - confidences)).sum() / len(confidences)


def compute_regional_sensitivity(truth: pd.DataFrame, values: np.ndarray) -> float:
    """Return the fraction of diseased regions whose ``values`` exceed 99% of controls' intact ones.

    ``values`` is (scans, regions), and is higher for a larger loss.
    """
    losses = truth[REGION_NAMES].to_numpy()
    is_control = (truth.diagnosis == CONTROL).to_numpy()
    is_intact = is_control[:, None] & (losses < _INTACT_REGION_LOSS) & np.isfinite(values)
    if not is_intact.any():
        return np.nan
    threshold = np.quantile(values[is_intact], 1 - _FALSE_POSITIVE_RATE)
    return np.mean(values[losses > _DISEASED_REGION_LOSS] > threshold)


def _compute_burden_metrics(truth: pd.DataFrame, burden: pd.Series) -> dict[str, float]:
    burden = burden.fillna(burden.mean())
    metrics = {"r(burden, total loss)": burden.corr(truth.total_loss)}
    for diagnosis, rows in truth[truth.diagnosis != CONTROL].groupby("diagnosis"):
        metrics[f"r(burden, total loss) in {diagnosis}"] = burden.corr(rows.total_loss)
    return metrics


def _compute_map_metrics(
    truth: pd.DataFrame, maps: np.ndarray, patterns: Mapping[str, np.ndarray]
) -> dict[str, float]:
    is_gray = compute_label_fractions()[REGION_LABELS].sum(0) > 0.5
    means = {name: np.nanmean(maps[truth.diagnosis == name], axis=0) for name in patterns}
    metrics = {
        f"r(mean map, pattern) in {name}": np.corrcoef(means[name][is_gray], pattern[is_gray])[0, 1]
        for name, pattern in patterns.items()
    }
    occipital_weights = compute_region_weights(["Occipital lobe"])
    ratio = (means["AD"] @ occipital_weights) / (means["DLB"] @ occipital_weights)
    return metrics | {"Occipital loss, AD over DLB": ratio}
