import numpy as np
import pandas as pd
import pytest

from benchmarks.memory_clinic import metrics
from benchmarks.memory_clinic.outputs import REGION_NAMES


def test_calibration_error_weights_bins_by_size():
    confidences = np.array([0.95, 0.95, 0.95, 0.95, 0.55, 0.55])
    is_correct = np.array([True, True, True, False, True, True])
    expected = (4 * 0.2 + 2 * 0.45) / 6
    assert metrics.compute_calibration_error(confidences, is_correct) == pytest.approx(expected)


def test_regional_sensitivity_counts_missing_values_as_misses():
    losses = np.zeros((2, len(REGION_NAMES)))
    losses[1, :4] = 0.2
    truth = pd.DataFrame(losses, columns=REGION_NAMES).assign(diagnosis=["CN", "AD"])
    values = np.zeros_like(losses)
    values[0] = np.linspace(0, 1, len(REGION_NAMES))
    values[1, :5] = (2, 0.98, np.nan, 0, 2)
    assert metrics.compute_regional_sensitivity(truth, values) == 0.25


def test_balanced_accuracy_ignores_class_priors():
    diagnoses = pd.Series(["CN", "CN", "CN", "AD"])
    scores = pd.DataFrame({"p_CN": [0.9, 0.9, 0.9, 0.6], "p_AD": [0.1, 0.1, 0.1, 0.4]})
    result = metrics.compute_classification_metrics(diagnoses, scores)
    assert result["Balanced accuracy"] == result["Macro AUC"] == 1
