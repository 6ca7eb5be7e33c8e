"""``Subtype`` against the planted patterns in cohorts of parcel values."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import adjusted_rand_score

from bids_petvae.measures.base import MeasureFit
from bids_petvae.measures.burden import Burden
from bids_petvae.measures.registry import decode_measures, encode_measures
from bids_petvae.measures.subtype import Subtype
from bids_petvae.privacy.shared_copy import Perturber
from tests.measures.parcel_cohorts import FRONTAL, LIMBIC, PARIETAL, draw_cohort, make_pattern

pytestmark = pytest.mark.validation


@pytest.fixture(scope="module")
def burden_fit():
    return Burden.fit(draw_cohort([("CN", 50, {})], seed=9)[0])


def fit_subtypes(burden_fit, groups, scores=None):
    inputs, _ = draw_cohort([("CN", 12, {}), *groups], depths=(0.15, 0.35))
    inputs.fits[Burden] = MeasureFit(
        burden_fit.measure, pd.DataFrame(scores, inputs.design.table.index)
    )
    fit = Subtype.fit(inputs)
    return fit and fit.measure, burden_fit.measure.estimate_cohort(inputs)


def predict_subtypes(measure, estimate):
    return measure.predict_proba(estimate.deviations, estimate.burden).argmax(1)[12:]


def test_three_planted_subtypes_are_found_stored_and_shared(burden_fit):
    groups = [("AD", 30, PARIETAL), ("AD", 22, FRONTAL), ("MCI", 18, LIMBIC)]
    measure, estimate = fit_subtypes(burden_fit, groups)
    (stored,) = decode_measures(encode_measures([Perturber(np.zeros(1)).perturb(measure)]))
    assert not np.allclose(stored.parameters.patterns, measure.parameters.patterns)
    assert len(measure.parameters.patterns) == 3
    for candidate in (measure, stored):
        expected = np.repeat([0, 1, 2], [30, 22, 18])
        assert adjusted_rand_score(expected, predict_subtypes(candidate, estimate)) > 0.85
        assert np.corrcoef(candidate.parameters.patterns[0], make_pattern(PARIETAL))[0, 1] > 0.9


def test_one_planted_pattern_gives_one_subtype(burden_fit):
    measure, _ = fit_subtypes(burden_fit, [("AD", 64, PARIETAL)])
    assert len(measure.parameters.patterns) == 1


def test_too_few_affected_participants_give_no_subtypes(burden_fit):
    assert fit_subtypes(burden_fit, [("AD", 7, PARIETAL)])[0] is None


@pytest.mark.parametrize(("separation", "expected"), [(0.3, ("AD", "bvFTD")), (0.0, ())])
def test_diseases_that_classifier_tells_apart_are_not_merged(burden_fit, separation, expected):
    p_ad = 0.5 + separation * np.repeat([0, 1, -1], [12, 14, 11])
    groups = [("AD", 14, PARIETAL), ("bvFTD", 11, FRONTAL)]  # too few to be split otherwise
    measure, _ = fit_subtypes(burden_fit, groups, {"p_AD": p_ad, "p_bvFTD": 1 - p_ad})
    assert measure.diseases == expected
    assert len(measure.parameters.patterns) == max(len(expected), 1)
