"""The posterior mean of the change that disease has made in a scan's parcels.

A scan's log uptake is a constant, plus healthy variation, plus a change. The change's prior is a
Gaussian mixture over a pattern, a size, and a spread of individual departures from the pattern.
Values are signed so that the usual direction of disease is positive. ``healthy_variation``
describes their shape.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
from scipy import special

from bids_petvae.space.parcels import get_parcels
from bids_petvae.stats.healthy_variation import (
    HealthyVariation,
    JointBasis,
    merge_hemispheres,
    split_hemispheres,
)

SIZES = np.r_[0, np.geomspace(0.005, 0.8, 14)]  # the mean absolute change in gray matter
SPREADS = np.array([0.2, 0.45])  # the SD of a parcel's change, relative to its mean
NOISE_SCALES = np.array([0.75, 1.1, 1.9])  # of the healthy covariance, since heads differ in noise
STATE_SHAPE = (len(SIZES), len(SPREADS), len(NOISE_SCALES))
STATE_SIZES, STATE_SPREADS, STATE_NOISE_SCALES = np.array(
    list(product(SIZES, SPREADS, NOISE_SCALES))
).T
_KERNEL_WEIGHTS = (0.1, 0.25, 0.15, 0.35, 0.15)  # of ``Parcels.kernels``
# Departures are proportional to the pattern plus this floor, so a spared parcel can be affected.
_AMPLITUDE_FLOOR = 0.3
_OTHER_PATTERN_VARIANCE = 1.5  # mixed disease
_ANTISYMMETRIC_VARIANCE = 0.5
_LATERALITY_VARIANCE = 1.0
_REFINEMENT_SPREAD = 0.4
_REFINEMENT_CONTRALATERAL_CORRELATION = 0.3
_CHUNK_SCAN_COUNT = 256
_MIN_UPTAKE = 0.05  # the logarithm of less would be mostly noise


@dataclass(frozen=True)
class DiseaseMixture:
    """The ``healthy`` variation, and the prior distribution of the change.

    Attributes
    ----------
    patterns
        The (patterns, parcels) symmetric patterns, each of size 1. If they were adapted to a
        study, the typical ones follow them.
    proportions
        The prior probability of each of ``patterns``.
    state_priors
        The prior probability of each combination of size, spread and noise scale.
    """

    healthy: HealthyVariation
    patterns: np.ndarray
    proportions: np.ndarray
    state_priors: np.ndarray

    def estimate_changes(self, deviations: np.ndarray) -> np.ndarray:
        """Return the (scans, 2, parcels) left and right changes in log uptake in ``deviations``."""
        chunks = np.array_split(deviations, len(deviations) // _CHUNK_SCAN_COUNT + 1)
        return np.concatenate([self._estimate_chunk(chunk) for chunk in chunks])

    def compute_posterior(self, deviations: np.ndarray) -> np.ndarray:
        """Return the (scans, patterns, states) posterior probabilities given ``deviations``."""
        log_joint = []
        for index, proportion in enumerate(self.proportions):
            coefficients, mean, precisions = self._project_deviations(deviations, index)
            distances = coefficients**2 @ precisions.T
            distances -= 2 * STATE_SIZES * ((coefficients * mean) @ precisions.T)
            distances += STATE_SIZES**2 * (precisions @ mean**2) - np.log(precisions).sum(1)
            log_joint.append(np.log(proportion * self.state_priors) - distances / 2)
        return special.softmax(np.stack(log_joint, 1), axis=(1, 2))

    @cached_property
    def _basis(self) -> JointBasis:
        """Each pattern's (patterns, 2, ...) basis, for a size and a spread of 1."""
        patterns = self.patterns
        symmetric = build_departure_covariances(patterns)
        products = patterns[:, :, None] * patterns[:, None]
        symmetric += _OTHER_PATTERN_VARIANCE * np.tensordot(self.proportions, products, 1)
        antisymmetric = _ANTISYMMETRIC_VARIANCE * symmetric + _LATERALITY_VARIANCE * products
        covariances = np.stack([symmetric, antisymmetric], 1)
        return JointBasis.fit(covariances, self.healthy.offset_covariance)

    def _project_deviations(
        self, deviations: np.ndarray, index: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return ``deviations`` and the pattern ``index`` in its basis, and states' precisions."""
        analysis = self._basis.analysis[index]
        coefficients = np.hstack(tuple(deviations.swapaxes(0, 1) @ analysis.mT))
        mean = analysis[0] @ self.patterns[index]
        eigenvalues = self._basis.eigenvalues[index].ravel()
        signal_variances = np.outer((STATE_SIZES * STATE_SPREADS) ** 2, eigenvalues)
        precisions = 1 / (STATE_NOISE_SCALES[:, None] + signal_variances)
        return coefficients, np.pad(mean, (0, len(mean))), precisions

    def _estimate_chunk(self, deviations: np.ndarray) -> np.ndarray:
        posterior = self.compute_posterior(deviations)
        changes = np.zeros(deviations.shape)
        for index, pattern in enumerate(self.patterns):
            coefficients, mean, precisions = self._project_deviations(deviations, index)
            noise_fractions = STATE_NOISE_SCALES[:, None] * precisions
            probabilities = posterior[:, index]
            estimates = coefficients * (probabilities @ (1 - noise_fractions))
            estimates += mean * ((probabilities * STATE_SIZES) @ noise_fractions)
            estimates = estimates.reshape(deviations.shape).swapaxes(0, 1)
            components = estimates @ self._basis.synthesis[index].mT
            change = merge_hemispheres(components.swapaxes(0, 1))
            changes += np.where((change < 0) == (pattern < 0), change, 0)
        noise_scales = posterior.sum(1) @ STATE_NOISE_SCALES
        values = merge_hemispheres(deviations)
        scans = zip(changes, values, noise_scales, strict=True)
        return np.array([self._refine_change(*scan) for scan in scans])

    @cached_property
    def _bilateral_covariances(self) -> tuple[np.ndarray, np.ndarray]:
        """The healthy covariance and the local correlation of the left, then the right parcels."""
        symmetric, antisymmetric = self.healthy.offset_covariance
        noise = np.kron(np.ones((2, 2)), symmetric) + np.kron([[1, -1], [-1, 1]], antisymmetric)
        sides = np.where(np.eye(2), 1, _REFINEMENT_CONTRALATERAL_CORRELATION)
        return noise, np.kron(sides, build_local_correlation())

    def _refine_change(
        self, change: np.ndarray, values: np.ndarray, noise_scale: float
    ) -> np.ndarray:
        """Update one scan's ``change`` from its ``values``, with an SD proportional to itself.

        A Gaussian prior smooths a deep or one-sided deficit. This step restores it.
        """
        noise, correlation = self._bilateral_covariances
        mean = change.ravel()
        covariance = _REFINEMENT_SPREAD**2 * np.outer(mean, mean) * correlation
        weights = np.linalg.solve(covariance + noise_scale * noise, values.ravel() - mean)
        refined = mean + covariance @ weights
        return np.where(refined * mean > 0, refined, 0).reshape(change.shape)


def compute_parcel_components(uptake: np.ndarray, direction: int) -> np.ndarray:
    """Return the (scans, 2, parcels) symmetric and antisymmetric components of log ``uptake``.

    ``uptake`` is (scans, standard voxels), and its logarithm is multiplied by ``direction``.
    """
    means = get_parcels().compute_means(uptake)
    return split_hemispheres(direction * np.log(means.clip(_MIN_UPTAKE)))


def build_local_correlation() -> np.ndarray:
    """Return the (parcels, parcels) prior correlation of changes within a hemisphere."""
    return np.tensordot(_KERNEL_WEIGHTS, get_parcels().kernels, 1)


def build_departure_covariances(patterns: np.ndarray) -> np.ndarray:
    """Return the (patterns, parcels, parcels) covariance of departures from ``patterns``."""
    amplitudes = np.abs(patterns) + _AMPLITUDE_FLOOR
    return amplitudes[:, :, None] * amplitudes[:, None] * build_local_correlation()


def normalize_patterns(patterns: np.ndarray) -> np.ndarray:
    """Scale (patterns, parcels) ``patterns`` to a mean absolute value of 1 in gray matter."""
    sizes = np.abs(patterns) @ get_parcels().gray_weights
    return patterns / sizes.clip(1e-9)[:, None]
