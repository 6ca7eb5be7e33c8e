from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from bids_petvae.measures.class_probabilities import UNKNOWN_PATTERN, update_diagnosis
from bids_petvae.measures.differential_classifier import DifferentialClassifier
from bids_petvae.measures.fitting_inputs import MeasureInputs
from bids_petvae.measures.scan_result import ScanResult
from bids_petvae.privacy.shared_copy import Perturber
from bids_petvae.space.structures import get_structures
from bids_petvae.stats.healthy_variation import split_hemispheres
from bids_petvae.stats.metrics import compute_calibration_error, compute_classification_metrics

CLASSES = ("CN", "A", "B")
# The pattern of B is none of the published ones.
AFFECTED_REGIONS = {
    "CN": (),
    "A": ("Parietal lobe", "Posterior cingulate", "Middle temporal"),
    "B": ("Insula", "Fusiform", "Lingual", "Precentral"),
    "unseen": ("Frontal lobe", "Anterior cingulate"),
}


def make_inputs(sizes, seed=0, loss=0.08, classes=CLASSES, scanner_std=0.0):
    """Simulate `sizes` participants by class, with individual and lateralized losses."""
    rng = np.random.default_rng(seed)
    structures = get_structures()
    diagnoses = np.repeat(list(sizes), list(sizes.values()))
    shape = (len(diagnoses), 2, len(structures.names))
    patterns = np.array([structures.select(AFFECTED_REGIONS[name]) for name in diagnoses])
    sides = 1 + np.outer(rng.uniform(-0.8, 0.8, len(diagnoses)), [1, -1])
    losses = loss * patterns[:, None] * sides[..., None] * rng.gamma(2, 0.5, shape)
    ages = rng.normal(70, 7, len(diagnoses))
    aging = 0.003 * np.outer(ages - 70, structures.select(("Frontal lobe",)))
    bilateral = aging + rng.normal(0, 0.04, aging.shape) + rng.normal(0, scanner_std, shape[2])
    values = losses + bilateral[:, None] + rng.normal(0, 0.03, shape)
    table = pd.DataFrame({"participant_id": range(len(ages)), "diagnosis": diagnoses, "age": ages})
    variables = SimpleNamespace(classes=classes, control="CN", guides=())
    design = SimpleNamespace(table=table, variables=variables)
    inputs = MeasureInputs(design, np.empty(0), rng.normal(size=(len(ages), 2)), seed=0)
    vars(inputs)["parcel_components"] = (
        split_hemispheres(values) @ (structures.parcel_weights > 0).T
    )
    return inputs


def get_labels(inputs):
    return inputs.design.table.diagnosis.map(inputs.design.variables.classes.index).to_numpy()


def compute_auc(inputs, probabilities):
    return compute_classification_metrics(get_labels(inputs), np.asarray(probabilities))["auc"][0]


@cache
def fit_default():
    return DifferentialClassifier.fit(make_inputs(dict.fromkeys(CLASSES, 40)))


def score_cohort(classifier, inputs):
    """Score each scan of `inputs` separately, as a new patient is scored."""
    context = SimpleNamespace(classes=CLASSES)
    scans = (
        SimpleNamespace(parcel_components=components[None], age=age, latents=z, context=context)
        for components, age, z in zip(
            inputs.parcel_components, inputs.design.table.age, inputs.latents, strict=True
        )
    )
    return pd.DataFrame([classifier.score(scan).scores for scan in scans])


def test_classifier_is_accurate_and_calibrated_with_uninformative_latents():
    classifier, scores = fit_default()
    test = make_inputs(dict.fromkeys(CLASSES, 300), seed=1)
    probabilities = classifier.predict_cohort(test)
    assert compute_auc(test, probabilities) > 0.95
    assert compute_calibration_error(get_labels(test), probabilities) < 0.05
    np.testing.assert_allclose(scores.filter(like="p_").sum(axis=1), 1)


def test_out_of_fold_scores_are_at_chance_without_disease():
    inputs = make_inputs(dict.fromkeys(CLASSES, 40), loss=0)
    _, scores = DifferentialClassifier.fit(inputs)
    assert compute_auc(inputs, scores.filter(like="p_")) < 0.6
    assert scores.filter(like="p_").max(axis=1).mean() < 0.45


def test_shared_copy_round_trips_and_retains_accuracy():
    classifier, _ = fit_default()
    shared = Perturber(np.zeros(1)).perturb(classifier)
    restored = DifferentialClassifier.from_arrays(shared.to_arrays())
    test = make_inputs(dict.fromkeys(CLASSES, 15), seed=1)
    probabilities = score_cohort(restored, test).filter(like="p_")
    np.testing.assert_allclose(probabilities, shared.predict_cohort(test))
    assert compute_auc(test, probabilities) > 0.93
    assert np.abs(shared.regional.patterns - classifier.regional.patterns).max() > 1e-3


def test_unseen_disease_is_unlike_any_class_and_severe_known_disease_is_not():
    classifier, _ = fit_default()
    unseen = make_inputs({"unseen": 20}, seed=2, loss=0.15)
    severe = make_inputs({"A": 15, "B": 15}, seed=3, loss=0.25)
    assert score_cohort(classifier, unseen).unlike_any_class.mean() >= 0.8
    assert score_cohort(classifier, severe).unlike_any_class.mean() <= 0.1


def test_recalibrate_removes_scanner_bias_and_adopts_priors():
    classifier = replace(fit_default().measure, sources={})
    inputs = make_inputs({"CN": 60, "A": 20, "B": 20}, seed=4, scanner_std=0.08)
    recalibrated, scores = DifferentialClassifier.recalibrate(classifier, inputs)
    labels = get_labels(inputs)
    original_loss = -np.log(classifier.predict_cohort(inputs)[range(100), labels]).mean()
    new_loss = -np.log(scores.filter(like="p_").to_numpy()[range(100), labels]).mean()
    assert new_loss < 0.7 * original_loss
    np.testing.assert_allclose(recalibrated.stack.priors, [0.6, 0.2, 0.2])
    shared = Perturber(np.zeros(1), retained=classifier).perturb(recalibrated)
    assert shared.regional.patterns is classifier.regional.patterns
    assert not np.allclose(shared.regional.reference.mean, recalibrated.regional.reference.mean)


def test_recalibrate_retains_stack_without_patients():
    classifier, _ = fit_default()
    recalibrated, scores = DifferentialClassifier.recalibrate(classifier, make_inputs({"CN": 12}))
    assert recalibrated.stack is classifier.stack
    assert scores.p_CN.mean() > 0.6


def test_fit_separates_diseases_without_controls():
    inputs = make_inputs({"A": 20, "B": 20}, classes=("A", "B"))
    classifier, scores = DifferentialClassifier.fit(inputs)
    assert compute_auc(inputs, scores) > 0.9
    assert Perturber(np.zeros(1)).perturb(classifier).predict_cohort(inputs).shape == (40, 2)


def test_fit_requires_two_classes_of_five():
    assert DifferentialClassifier.fit(make_inputs({"CN": 20, "A": 4})) is None


@pytest.mark.parametrize(
    ("probabilities", "is_unlike", "expected"),
    [
        ((0.1, 0.7, 0.2), False, ("A", None, False)),
        ((0.1, 0.4, 0.5), False, ("B", "A", False)),
        ((0.9, 0.1, np.nan), False, ("CN", None, False)),
        ((0.1, 0.7, 0.2), True, (None, None, True)),
        ((np.nan,) * 3, np.nan, (None, None, False)),
    ],
)
def test_update_diagnosis_follows_current_scores(probabilities, is_unlike, expected):
    scores = {f"p_{name}": value for name, value in zip(CLASSES, probabilities, strict=True)}
    scores |= {"unlike_any_class": is_unlike, "atypical": True}
    result = ScanResult(scores, atypical_features=[UNKNOWN_PATTERN])
    update_diagnosis(result, CLASSES)
    names = ("predicted_diagnosis", "alternative_diagnosis", "atypical")
    assert tuple(result.scores[name] for name in names) == expected
