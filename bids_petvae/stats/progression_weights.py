"""Spatial weights whose weighted sum has the most reliable within-participant change.

A participant's anatomy cancels in the difference of two scans, so these weights differ from those
that best predict severity. They are the expected change in patients, whitened by the covariance
of change. That covariance includes what scanners can change, so the weights ignore it.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg, sparse

from bids_petvae.space.gain_fields import get_gain_fields
from bids_petvae.space.local_means import get_mirror_indices

_SHRINKAGE = 2.0  # towards white noise, relative to the median squared norm of a difference
_ASYMMETRY_WEIGHT = 0.5  # of the left-right difference, relative to the left-right mean
_CONTROL_PROGRESSION_RATE = 0.25  # relative to patients
_PRIOR_PATIENT_COUNT = 100  # this many one-year follow-ups have the same weight as the prior
_SITE_EFFECT_WEIGHT = 3.0  # of an observed difference between sites, relative to a random change
_MIN_UNSWITCHED_PAIR_COUNT = 10


@dataclass(frozen=True)
class LongitudinalDifferences:
    """(pairs, samples) ``differences`` between scans ``years`` apart, and a patient mask.

    ``site_changes`` is (pairs, sites): -1 for the site that a participant left, and 1 for the new.
    """

    differences: np.ndarray
    years: np.ndarray
    is_patient: np.ndarray
    site_changes: np.ndarray

    @cached_property
    def _regularized_std(self) -> np.ndarray:
        variance = self.differences.var(0)
        symmetric_variance = (variance + variance[get_mirror_indices()]) / 2
        return np.sqrt(symmetric_variance + 0.2 * np.median(variance) + 1e-12)

    @cached_property
    def _standardized(self) -> np.ndarray:
        """The differences, followed by the gain fields with the weight of all the differences."""
        rows = np.r_[self.differences, get_gain_fields() * len(self.differences) ** 0.5]
        return _pool_hemispheres(rows / self._regularized_std).astype(float)

    @cached_property
    def _gram(self) -> np.ndarray:
        return self._standardized @ self._standardized.T

    def fit_weights(self, rows: np.ndarray, prior: np.ndarray, use_mean_change: bool) -> np.ndarray:
        """Fit (samples,) weights to the pairs in ``rows``.

        ``prior`` is the annual change estimated from cross-sectional differences. It is much less
        noisy than the mean change of a few dozen patients, whose weight grows with their number.
        If ``use_mean_change`` is False, the pairs contribute only the covariance. So they do if
        nearly everyone changed site, because the mean change is then partly the scanners'.
        """
        pair_count = len(self.differences)
        progression = (self.years * np.where(self.is_patient, 1, _CONTROL_PROGRESSION_RATE))[rows]
        site_changes = self.site_changes[rows]
        is_switched = site_changes.any(1)
        if is_switched.any() and np.count_nonzero(~is_switched) < _MIN_UNSWITCHED_PAIR_COUNT:
            use_mean_change = False
            site_changes = site_changes[:, :0]
        information = progression @ progression
        data_weight = information / (information + _PRIOR_PATIENT_COUNT) if use_mean_change else 0
        # Each row of these arrays combines the rows of _standardized into one map.
        estimators = np.zeros((1 + site_changes.shape[1], len(self._gram)))
        estimators[:, rows] = np.linalg.pinv(np.c_[progression, site_changes])
        field_rows = np.arange(pair_count, len(self._gram))
        site_effects = estimators[1:] * _SITE_EFFECT_WEIGHT * pair_count**0.5
        selection = sparse.eye_array(len(self._gram), format="csr")[np.r_[rows, field_rows]]
        nuisances = sparse.vstack([selection, site_effects], format="csr")

        expected = (1 - data_weight) * _pool_hemispheres(prior / self._regularized_std)
        expected = expected + data_weight * (estimators[0] @ self._standardized)
        gram = nuisances @ self._gram @ nuisances.T
        shrinkage = _SHRINKAGE * np.median(self._gram.diagonal()[:pair_count]) + 1e-12
        gram += shrinkage * np.eye(len(gram))
        progression = np.pad(progression, (0, len(gram) - len(rows)))
        right_hand_sides = np.c_[nuisances @ (self._standardized @ expected), progression]
        noise, mean = linalg.solve(gram, right_hand_sides, assume_a="pos").T
        noise -= mean * (progression @ noise) / (progression @ mean)  # projects out the mean change
        whitened = expected - (noise @ nuisances) @ self._standardized
        return _pool_hemispheres(whitened) / self._regularized_std


def _pool_hemispheres(maps: np.ndarray) -> np.ndarray:
    mirrored = maps[..., get_mirror_indices()]
    return ((1 + _ASYMMETRY_WEIGHT) * maps + (1 - _ASYMMETRY_WEIGHT) * mirrored) / 2
