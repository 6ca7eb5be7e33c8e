"""Learn a ``DiseaseMixture`` from controls and other participants, by expectation-maximization.

The patterns start from the typical ones, which are also their prior mean.
"""

from dataclasses import replace

import numpy as np

from bids_petvae.space.parcels import get_parcels
from bids_petvae.stats import disease_mixture
from bids_petvae.stats.disease_mixture import DiseaseMixture
from bids_petvae.stats.healthy_variation import HealthyVariation
from bids_petvae.stats.typical_patterns import get_typical_patterns

_ITERATION_COUNT = 2
_MIN_PATTERN_FRACTION = 0.3  # of the prior, divided equally among the patterns
_RETAINED_FRACTION = 0.15
_HEALTHY_PROBABILITY = 0.3  # added to size 0, whatever the study's prevalence
_SIZE_WEIGHTS = np.where(disease_mixture.SIZES < 0.1, 1.0, 0.3)


def fit_disease_mixture(
    components: np.ndarray,
    ages: np.ndarray,
    is_control: np.ndarray,
    weights: np.ndarray,
    is_binding: bool,
    pattern_spread: float,
) -> DiseaseMixture:
    """Fit one scan per participant, with (participants, 2, parcels) ``components`` and ``ages``.

    Participants who are not ``is_control`` may have any disease, or none, and have ``weights`` in
    the patterns. If ``is_binding``, the tracer binds to pathology, so no pattern lowers uptake.
    ``pattern_spread`` is the prior SD of a pattern relative to the typical one; 0 retains that.
    """
    healthy = HealthyVariation.fit(components[is_control], ages[is_control], get_parcels().kernels)
    deviations = healthy.compute_deviations(components[~is_control], ages[~is_control])
    typical = get_typical_patterns().clip(0 if is_binding else None)
    typical = disease_mixture.normalize_patterns(typical)
    counts = np.zeros((len(typical), len(disease_mixture.STATE_SIZES)))
    mixture = _build_mixture(healthy, typical, counts)
    for _ in range(_ITERATION_COUNT if pattern_spread else 1):
        posterior = mixture.compute_posterior(deviations) * weights[~is_control, None, None]
        patterns = typical.copy()
        if pattern_spread:
            priors = pattern_spread**2 * disease_mixture.build_departure_covariances(typical)
            for index, prior in enumerate(priors):
                observed, noise_scale = _regress_on_size(
                    deviations[:, 0], posterior[:, index], int(is_control.sum())
                )
                noise = noise_scale * healthy.offset_covariance[0]
                patterns[index] += prior @ np.linalg.solve(prior + noise, observed - typical[index])
        patterns = np.where((patterns < 0) == (typical < 0), patterns, 0)
        mixture = _build_mixture(healthy, patterns, posterior.sum(0))
    if not pattern_spread:
        return mixture
    # The typical patterns are retained, for a disease that no participant had.
    typical_proportions = np.full(len(typical), _RETAINED_FRACTION / len(typical))
    return replace(
        mixture,
        patterns=np.concatenate([mixture.patterns, typical]),
        proportions=np.r_[(1 - _RETAINED_FRACTION) * mixture.proportions, typical_proportions],
    )


def _build_mixture(
    healthy: HealthyVariation, patterns: np.ndarray, counts: np.ndarray
) -> DiseaseMixture:
    """Estimate the priors from the (patterns, states) ``counts`` of patients."""
    pattern_counts = counts[:, disease_mixture.STATE_SIZES > 0].sum(1) + 1
    proportions = (1 - _MIN_PATTERN_FRACTION) * pattern_counts / pattern_counts.sum()
    proportions += _MIN_PATTERN_FRACTION / len(patterns)
    state_counts = counts.sum(0).reshape(disease_mixture.STATE_SHAPE)
    marginals = (
        _SIZE_WEIGHTS,
        state_counts.sum((0, 2)) + 1,
        state_counts.sum((0, 1)) + 1,
    )
    sizes, spreads, noise_scales = (marginal / marginal.sum() for marginal in marginals)
    sizes *= 1 - _HEALTHY_PROBABILITY
    sizes[0] += _HEALTHY_PROBABILITY
    state_priors = np.einsum("i,j,k->ijk", sizes, spreads, noise_scales).ravel()
    patterns = disease_mixture.normalize_patterns(patterns)
    return DiseaseMixture(healthy, patterns, proportions, state_priors)


def _regress_on_size(
    deviations: np.ndarray, posterior: np.ndarray, control_count: int
) -> tuple[np.ndarray, float]:
    """Regress the patients' ``deviations`` on their sizes under a (patients, states) ``posterior``.

    Return the slope, and its error covariance as a multiple of the healthy one. That includes the
    error of the mean of the ``control_count`` controls, which is common to all patients.
    """
    sizes = posterior @ disease_mixture.STATE_SIZES
    information = max((posterior @ disease_mixture.STATE_SIZES**2).sum(), 1e-9)
    noise_scale = 1 / information + (sizes.sum() / information) ** 2 / control_count
    return sizes @ deviations / information, noise_scale
