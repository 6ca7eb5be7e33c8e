"""The perturbed copy of fitted dataclasses, from their declared sources."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

from bids_petvae.measures.control_norm import ControlNorm
from bids_petvae.privacy import sources
from bids_petvae.privacy.shared_copy import Perturber, UndeclaredSourceError
from bids_petvae.stats.normative_model import NormativeModel

SEED = np.arange(8)
SAMPLES = np.random.default_rng(0).normal(size=(40, 600))


@dataclass(frozen=True)
class Component(sources.Fitted):
    values: object
    other: object = None


def test_perturb_rejects_array_without_source():
    with pytest.raises(UndeclaredSourceError, match=r"Component\.other"):
        Perturber(SEED).perturb(Component(None, {"key": np.ones(3)}))


def test_perturb_rejects_map_norm_without_source():
    with pytest.raises(UndeclaredSourceError, match=r"Component\.values"):
        Perturber(SEED).perturb(Component(NormativeModel.fit(SAMPLES)))


def test_perturb_scales_mean_noise_to_participant_count():
    exact = Component(SAMPLES.mean(0), sources={"values": sources.Mean(SAMPLES)})
    noise = Perturber(SEED).perturb(exact).values - exact.values
    assert noise.std() == pytest.approx(4 / len(SAMPLES), rel=0.1)


def test_perturb_repeats_noise_only_for_same_cohort_and_value():
    exact = Component(SAMPLES.mean(0), sources={"values": sources.Mean(SAMPLES)})

    def draw_noise(seed, component):
        return Perturber(seed).perturb(component).values - component.values

    noise = draw_noise(SEED, exact)
    np.testing.assert_array_equal(draw_noise(SEED, exact), noise)
    shifted = replace(exact, values=exact.values + 1)
    for other_noise in (draw_noise(SEED + 1, exact), draw_noise(SEED, shifted)):
        assert abs(np.corrcoef(noise, other_noise)[0, 1]) < 0.2


def test_perturb_derives_field_from_perturbed_sibling():
    declared = {
        "values": sources.Derived(lambda shared: 2 * shared.other),
        "other": sources.Mean(SAMPLES),
    }
    mean = SAMPLES.mean(0)
    shared = Perturber(SEED).perturb(Component(2 * mean, mean, sources=declared))
    np.testing.assert_array_equal(shared.values, 2 * shared.other)
    assert (shared.other != mean).all()


def test_perturb_keeps_retained_array_and_drops_private_field():
    stored = Component(np.ones(3))
    exact = Component(stored.values, SAMPLES, sources={"other": sources.Private()})
    shared = Perturber(SEED, retained=stored).perturb(exact)
    assert shared.values is stored.values
    assert shared.other is None


def test_perturb_derives_both_control_norms_from_one_perturbed_fit():
    exact = ControlNorm.fit(SAMPLES[:, :5], SAMPLES[:, 5])
    shared = Perturber(SEED).perturb(exact)
    assert exact.by_age.noise_variances is None
    assert (shared.by_age.mean != exact.by_age.mean).all()
    np.testing.assert_array_equal(shared.unadjusted.mean, shared.by_age.mean)
