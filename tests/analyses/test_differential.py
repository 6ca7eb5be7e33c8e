from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from bids_petvae.analyses.base import MapName
from bids_petvae.analyses.differential.class_maps import assign_contrast_labels
from bids_petvae.analyses.inputs import ScoredScans
from tests.analyses.cohorts import make_effect_map, make_inputs, run_analysis

CLASSES = ("CN", "DLB", "AD")


@pytest.fixture
def inputs():
    """Make a cohort in which only AD has a posterior loss, and its first scan has no diagnosis."""
    inputs = make_inputs()
    rng = np.random.default_rng(0)
    table = inputs.scans.table.replace({"diagnosis": {"MCI": "DLB"}})
    odds = np.exp(
        2 * np.equal.outer(table.diagnosis.to_numpy(), CLASSES) + rng.normal(size=(90, 3))
    )
    scores = inputs.scans.scores.copy()
    scores[[f"p_{name}" for name in CLASSES]] = odds / odds.sum(1, keepdims=True)
    scores["predicted_diagnosis"] = np.array(CLASSES, object)[odds.argmax(1)]
    scores.loc[table.index[table.diagnosis == "AD"][0], "predicted_diagnosis"] = None
    volumes = np.multiply.outer((table.diagnosis == "AD").to_numpy(), make_effect_map())
    volumes = volumes + rng.normal(1, 0.02, volumes.shape)
    inputs.scans = ScoredScans(table, scores)
    inputs.model_summary = replace(inputs.model_summary, classes=CLASSES)
    inputs.variables = replace(inputs.variables, classes=CLASSES)
    inputs.load_volumes = lambda: volumes.astype(np.float32)
    return inputs


def test_differential_reports_confusion_metrics_and_class_maps(inputs):
    result, section = run_analysis("differential", inputs)
    diagnoses = inputs.scans.table.diagnosis
    scores = inputs.scans.scores
    counts = result.confusion.fillna("n/a").set_index(["diagnosis", "predicted_diagnosis"])
    assert counts.n_subjects.sum() == 90
    assert counts.n_subjects["AD", "n/a"] == 1
    assert (
        counts.n_subjects["CN", "AD"]
        == (diagnoses.eq("CN") & scores.predicted_diagnosis.eq("AD")).sum()
    )
    expected_aucs = [roc_auc_score(diagnoses == name, scores[f"p_{name}"]) for name in CLASSES]
    aucs = result.differential.query("metric == 'auc'").value
    np.testing.assert_allclose(aucs, [np.mean(expected_aucs), *expected_aucs])
    is_affected = make_effect_map() != 0
    effect = result.maps[MapName("glm", "AD", "observed", "effect")].values
    assert np.median(effect[is_affected]) == pytest.approx(-0.1, abs=0.003)
    is_significant = result.maps[MapName("glm", "AD", "observed", "pFWE")].values < 0.05
    assert is_significant[is_affected].all()
    assert not is_significant[:, is_significant.shape[1] // 2 + 2 :].any()
    assert (result.maps[MapName("glm", "DLB", "observed", "pFWE")].values < 0.05).sum() <= 1
    assert section.is_leading


def test_classification_uses_class_probabilities_with_several_diseases(inputs):
    result, section = run_analysis("classify", inputs)
    assert result.predictor == "differential_classifier"
    test_scores = inputs.scans.scores.query("split == 'test'")
    rows = result.predictions.query("features == 'differential_classifier' and task == 'AD_vs_CN'")
    expected = (test_scores.p_AD / (test_scores.p_AD + test_scores.p_CN))[rows.scan]
    np.testing.assert_allclose(rows.score.astype(float), expected)
    assert "differential classifier" in section.headline


def test_contrast_labels_are_unique_bids_labels():
    labels = assign_contrast_labels(["bv FTD", "BV-FTD", "A+T+", "z0", "../", "痴呆"])
    assert list(labels.values()) == ["bvFTD", "BVFTD2", "AplusTplus", "classz0", "class", "class2"]
