"""``Burden`` against the known change in cohorts of parcel values."""

import numpy as np
import pytest

from bids_petvae.clinical.targets import LatentTarget
from bids_petvae.measures.burden import Burden
from bids_petvae.measures.registry import decode_measures, encode_measures
from bids_petvae.privacy.shared_copy import Perturber
from bids_petvae.space.parcels import get_parcels
from tests.measures.parcel_cohorts import FRONTAL, OCCIPITAL, PARIETAL, draw_cohort, make_pattern

pytestmark = pytest.mark.validation

CLINIC = [("CN", 60, {}), ("AD", 25, PARIETAL), ("bvFTD", 20, FRONTAL)]


@pytest.fixture(scope="module")
def cohort():
    return draw_cohort(CLINIC)


@pytest.fixture(scope="module")
def fit(cohort):
    return Burden.fit(cohort[0])


def compute_true_burden(changes):
    return get_parcels().compute_gray_mean(abs(changes))


def test_burden_matches_true_mean_change(cohort, fit):
    expected = compute_true_burden(cohort[1])
    actual = fit.out_of_fold_scores.burden.to_numpy()
    assert np.corrcoef(expected, actual)[0, 1] > 0.9
    assert actual[60:].mean() == pytest.approx(expected[60:].mean(), rel=0.2)
    assert actual[:60].mean() < 0.005


def test_burden_z_of_new_controls_is_standard_normal():
    fit = Burden.fit(draw_cohort([("CN", 200, {}), *CLINIC[1:]])[0])
    inputs, _ = draw_cohort([("CN", 300, {})], seed=1)
    z = fit.measure.compute_z(fit.measure.estimate_cohort(inputs).burden)
    assert abs(z.mean()) < 0.3
    assert z.std() == pytest.approx(1, abs=0.2)
    assert abs(np.corrcoef(z, inputs.design.table.age)[0, 1]) < 0.25


def test_unseen_one_sided_pattern_is_mapped(fit):
    inputs, _ = draw_cohort([("CN", 10, {})], seed=2)
    is_occipital = make_pattern(OCCIPITAL) != 0
    inputs.parcel_components[:, :, is_occipital] -= np.log(0.75) / 2  # the left side loses 25%
    changes = fit.measure.estimate_cohort(inputs).changes
    left, right = changes[:, :, is_occipital].mean((0, 2))
    assert left == pytest.approx(-0.25, abs=0.07)
    assert right > left / 3
    assert changes[:, :, ~is_occipital].mean() > -0.02


def test_estimate_is_independent_of_own_fold(cohort, fit):
    inputs, _ = draw_cohort(CLINIC)
    (fold, *_) = fit.measure.folds
    is_held_out = inputs.design.table.participant_id.isin(fold.labels).to_numpy()
    changed_row, *other_rows = np.flatnonzero(is_held_out)
    inputs.parcel_components[changed_row, 0] -= make_pattern(OCCIPITAL)
    scores = Burden.fit(inputs).out_of_fold_scores
    is_equal = np.isclose(scores.burden, fit.out_of_fold_scores.burden, atol=0)
    assert is_equal[other_rows].all()
    assert is_equal[~is_held_out].mean() < 0.1


def test_raised_regions_count_and_spared_regions_do_not():
    lobes = {"Putamen": 1.0, "Pallidum": 1.0, "Thalamus": 1.0, "Parietal lobe": -0.6}
    inputs, changes = draw_cohort([("CN", 30, {}), ("PD", 25, lobes)], depths=(0.15, 0.25))
    estimate = Burden.fit(inputs).measure.estimate_cohort(inputs)
    pattern = make_pattern(lobes)
    for is_selected in (pattern > 0, pattern < 0, pattern == 0):
        expected = changes[30:, :, is_selected].mean()
        assert estimate.changes[30:, :, is_selected].mean() == pytest.approx(expected, abs=0.035)


def test_amyloid_increase_over_most_cortex_counts():
    lobes = dict.fromkeys(set(get_parcels().lobes) - {"Cerebellum", "Brainstem", "Other"}, 1.0)
    groups = [("CN", 20, {}), ("AD", 20, lobes)]
    inputs, changes = draw_cohort(groups, tracer="AV45", depths=(0.2, 0.9))
    actual = Burden.fit(inputs).out_of_fold_scores.burden[20:]
    np.testing.assert_allclose(actual, compute_true_burden(changes)[20:], atol=0.15)


def test_study_of_controls_alone_detects_disease():
    measure = Burden.fit(draw_cohort([("CN", 20, {})])[0]).measure
    inputs, _ = draw_cohort([("AD", 20, PARIETAL)], seed=1, depths=(0.2, 0.3))
    assert measure.compute_z(measure.estimate_cohort(inputs).burden).min() > 2


def test_too_few_controls_give_burden_only_with_severity_target():
    groups = [("CN", 9, {}), ("AD", 31, PARIETAL)]
    assert Burden.fit(draw_cohort(groups)[0]) is None
    inputs, _ = draw_cohort(groups, guides=(LatentTarget("score", 1, True),))
    scores = Burden.fit(inputs).out_of_fold_scores
    assert scores.burden.corr(inputs.design.table.score) > 0.8
    assert scores.burden_z.isna().all()


def test_recalibrate_removes_scanner_bias_and_retains_patterns(fit):
    inputs, _ = draw_cohort([("CN", 25, {}), ("AD", 5, PARIETAL)], seed=3, depths=(0.2, 0.3))
    inputs.parcel_components[:, 0] -= 0.15 * make_pattern(FRONTAL)
    assert fit.measure.estimate_cohort(inputs).burden[:25].mean() > 0.02
    measure, scores = Burden.recalibrate(fit.measure, inputs)
    assert scores.burden[:25].mean() < 0.007
    assert scores.burden_z[25:].min() > 2
    np.testing.assert_array_equal(measure.mixture.patterns, fit.measure.mixture.patterns)


def test_stored_measure_gives_same_out_of_fold_estimate(cohort, fit):
    (restored,) = decode_measures(encode_measures([fit.measure]))
    actual = restored.estimate_cohort(cohort[0]).burden
    np.testing.assert_allclose(actual, fit.out_of_fold_scores.burden)


def test_shared_copy_has_noise_and_no_participant_labels(cohort, fit):
    shared = Perturber(np.zeros(1)).perturb(fit.measure)
    assert not [key for key in shared.to_arrays() if "fold" in key or "labels" in key]
    assert not np.allclose(shared.mixture.healthy.mean, fit.measure.mixture.healthy.mean)
    burden = shared.estimate_cohort(cohort[0]).burden
    assert np.corrcoef(burden, fit.out_of_fold_scores.burden)[0, 1] > 0.95
