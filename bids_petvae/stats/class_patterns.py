"""Estimate each class's mean change in the anatomical structures, by empirical Bayes.

A few dozen mild patients determine their mean poorly. The prior therefore favors combinations of
the published patterns, and smooth departures from them, to the extent that the data do.
"""

from itertools import product

import numpy as np

from bids_petvae.space.structures import get_structures

# The candidate prior SDs, in log uptake.
_LOCAL_STDS = (0.003, 0.006, 0.012, 0.03, 0.1)
_TYPICAL_STDS = (0.01, 0.02, 0.04)
_SHARED_VARIANCE_FRACTION = 0.5  # of the prior, since different diseases overlap
_PATIENT_STD = 0.027  # of a patient's departure from the class's mean
_SPARED_QUANTILE = 0.3


def fit_class_patterns(
    deviations: np.ndarray,
    labels: np.ndarray,
    is_changed: np.ndarray,
    noise: np.ndarray,
    reference_count: int,
) -> np.ndarray:
    """Return the (classes, structures) symmetric patterns, in which the spared structures are 0.

    Parameters
    ----------
    deviations, labels
        Each participant's (structures,) symmetric difference from the reference mean, and class.
    is_changed
        False for the class that is the reference, whose pattern is 0.
    noise, reference_count
        The reference participants' (structures, structures) covariance, and their number.
    """
    structures = get_structures()
    is_member = labels == np.flatnonzero(is_changed)[:, None]
    class_sizes = is_member.sum(1).clip(1e-3)
    means = (is_member @ deviations / class_sizes[:, None]).ravel()
    local = structures.local_correlation
    typical = structures.typical_patterns.T @ structures.typical_patterns
    ones = np.ones((len(class_sizes),) * 2)
    error = np.kron(np.diag(1 / class_sizes), noise + _PATIENT_STD**2 * local)
    error += np.kron(ones / reference_count, noise)
    class_covariance = np.eye(len(class_sizes)) + _SHARED_VARIANCE_FRACTION * ones

    def estimate_patterns(local_std: float, typical_std: float) -> tuple[float, np.ndarray]:
        """Return twice the negative log evidence, and the posterior mean."""
        prior = np.kron(class_covariance, local_std**2 * local + typical_std**2 * typical)
        weights = np.linalg.solve(prior + error, means)
        return means @ weights + np.linalg.slogdet(prior + error).logabsdet, prior @ weights

    fits = (estimate_patterns(*stds) for stds in product(_LOCAL_STDS, _TYPICAL_STDS))
    _, estimates = min(fits, key=lambda fit: fit[0])
    patterns = np.zeros((len(is_changed), len(local)))
    patterns[is_changed] = estimates.reshape(len(class_sizes), -1)
    # Intensity normalization hides a pattern's constant.
    return (
        patterns - np.quantile(patterns[:, structures.is_gray], _SPARED_QUANTILE, axis=1)[:, None]
    )
