"""Two models of how likely a scan's deviations are, given a disease's mean pattern.

``deviations`` are (scans, 2, structures) symmetric and antisymmetric differences in log uptake
from the reference, signed so that disease is positive. ``noise`` is their (2, structures,
structures) covariance in the reference. ``patterns`` are (patterns, structures). Both models
integrate over the disease's size and side, and return (scans, patterns) log likelihoods up to a
constant for each scan.
"""

import numpy as np
from scipy import special

from bids_petvae.space.structures import get_structures
from bids_petvae.stats.healthy_variation import JointBasis

_SIZES = np.array([0.15, 0.35, 0.7, 1.2, 2.0, 3.2])  # relative to the pattern

# The diffuse model. Departures from the pattern are proportional to it, plus a floor.
_DEPARTURE_STD = 0.75
_DEPARTURE_FLOOR = 0.3
_ANTISYMMETRIC_VARIANCE = 0.6
_LATERALITY_VARIANCE = 0.5
_DIFFUSE_DEGREES_OF_FREEDOM = 30

# The focal model.
_LATERALITIES = np.array([-0.9, -0.55, 0, 0.55, 0.9])
_LESION_LEVELS = np.array([0.035, 0.07, 0.13])  # equally likely changes of an affected structure
_MEAN_LESION_LEVEL = 0.1
_BACKGROUND_RATE = 0.12  # relative to the pattern's maximum
_NEIGHBOR_CHANGE_STD = 0.04
_FOCAL_NOISE_FACTOR = 0.8  # of the variance, since the tails are heavy
_FOCAL_DEGREES_OF_FREEDOM = 12
_CHUNK_SCAN_COUNT = 256


def compute_diffuse_likelihoods(
    deviations: np.ndarray, noise: np.ndarray, patterns: np.ndarray
) -> np.ndarray:
    """Model the change as a multiple of the pattern plus smooth, multivariate t departures."""
    structures = get_structures()
    mean_changes = np.abs(patterns) @ structures.gray_weights
    amplitudes = _DEPARTURE_STD * (np.abs(patterns) + _DEPARTURE_FLOOR * mean_changes[:, None])
    symmetric = amplitudes[:, :, None] * amplitudes[:, None] * structures.local_correlation
    products = patterns[:, :, None] * patterns[:, None]
    antisymmetric = _ANTISYMMETRIC_VARIANCE * symmetric + _LATERALITY_VARIANCE * products
    basis = JointBasis.fit(np.stack([symmetric, antisymmetric], 1), noise)
    exponent = -(_DIFFUSE_DEGREES_OF_FREEDOM + deviations[0].size) / 2
    columns = []
    for pattern, analysis, eigenvalues in zip(
        patterns, basis.analysis, basis.eigenvalues, strict=True
    ):
        coefficients = np.hstack(tuple(deviations.swapaxes(0, 1) @ analysis.mT))
        mean = np.pad(analysis[0] @ pattern, (0, len(pattern)))
        precisions = 1 / (1 + np.outer(_SIZES**2, eigenvalues))
        distances = coefficients**2 @ precisions.T + _SIZES**2 * (precisions @ mean**2)
        distances -= 2 * _SIZES * ((coefficients * mean) @ precisions.T)
        log_kernels = exponent * np.log1p(distances / _DIFFUSE_DEGREES_OF_FREEDOM)
        columns.append(special.logsumexp(log_kernels + np.log(precisions).sum(1) / 2, axis=1))
    return np.column_stack(columns)


def compute_focal_likelihoods(
    deviations: np.ndarray, noise: np.ndarray, patterns: np.ndarray
) -> np.ndarray:
    """Model each side of each structure as affected or spared, at a rate that the pattern sets."""
    chunks = np.array_split(deviations, len(deviations) // _CHUNK_SCAN_COUNT + 1)
    return np.concatenate(
        [
            special.logsumexp(_compute_focal_terms(chunk, noise, patterns).sum(-1), axis=2)
            for chunk in chunks
        ]
    )


def compute_structure_evidence(
    deviations: np.ndarray, noise: np.ndarray, patterns: np.ndarray
) -> np.ndarray:
    """Return each gray structure's part of the focal log likelihoods, as (scans, patterns, ...).

    The parts are averaged over the posterior of the size and side.
    """
    terms = _compute_focal_terms(deviations, noise, patterns)
    posterior = special.softmax(terms.sum(-1), axis=2)
    return np.einsum("nps,npsj->npj", posterior, terms)


def equalize_sizes(patterns: np.ndarray, exponent: float) -> np.ndarray:
    """Scale the nonzero ``patterns`` towards their mean size: fully if ``exponent`` is 1."""
    sizes = patterns.clip(0) @ get_structures().gray_weights
    mean_size = sizes.sum() / max(np.count_nonzero(sizes), 1)
    return patterns * (mean_size / sizes.clip(1e-9))[:, None] ** exponent


def _compute_focal_terms(
    deviations: np.ndarray, noise: np.ndarray, patterns: np.ndarray
) -> np.ndarray:
    """Return (scans, patterns, sizes * sides, gray structures) log ratios to no disease."""
    left_only, right_only, both = _compute_lesion_ratios(deviations, noise)[:, :, None, None]
    losses = patterns[:, get_structures().is_gray].clip(0)
    rates = (losses + _BACKGROUND_RATE * losses.max(1, keepdims=True)) / _MEAN_LESION_LEVEL
    factors = np.outer(_SIZES, 1 + _LATERALITIES)
    left = -np.expm1(-factors.reshape(-1, 1) * rates[:, None])
    right = -np.expm1(-factors[:, ::-1].reshape(-1, 1) * rates[:, None])
    ratios = (1 - left) * (1 - right) + both * (left * right)
    ratios += left_only * (left * (1 - right)) + right_only * (right * (1 - left))
    return np.log(ratios)


def _compute_lesion_ratios(deviations: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Return (3, scans, gray structures) likelihood ratios of a left, right and bilateral change.

    The noise that the other structures predict is first removed from each. They may be affected
    too, which a variance allows for.
    """
    is_gray = get_structures().is_gray
    change_variances = _NEIGHBOR_CHANGE_STD**2 * is_gray
    precisions = np.linalg.inv(noise + np.diag(change_variances))
    diagonals = precisions.diagonal(axis1=1, axis2=2)
    residuals = np.einsum("hjk,nhk->nhj", precisions, deviations) / diagonals
    variances = _FOCAL_NOISE_FACTOR * (1 / diagonals - change_variances)
    levels = np.r_[0, _LESION_LEVELS]
    expected = np.array([levels[:, None] + levels, levels[:, None] - levels]) / 2
    errors = residuals[..., None, None] - expected[:, None]
    distances = (errors**2 / variances[..., None, None].clip(1e-12)).sum(1)[:, is_gray]
    densities = (1 + distances / _FOCAL_DEGREES_OF_FREEDOM) ** (-_FOCAL_DEGREES_OF_FREEDOM / 2 - 1)
    ratios = densities / densities[..., :1, :1]
    left_only = ratios[..., 1:, 0].mean(-1)
    right_only = ratios[..., 0, 1:].mean(-1)
    return np.array([left_only, right_only, ratios[..., 1:, 1:].mean((-2, -1))])
