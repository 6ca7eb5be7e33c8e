"""The mean, age slope and covariance of controls' log uptake in symmetric parcels.

Values have the shape (..., 2, parcels). Here the second last axis holds the symmetric and the
antisymmetric component, which are treated as independent: that doubles the effective sample size.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

_WINSORIZING_MADS = 5.0
_SAMPLE_WEIGHTS = np.array([0.0, 0.03, 0.1, 0.2, 0.35, 0.5, 0.7, 0.85])
_MIN_INDEPENDENT_VARIANCE_FRACTION = 0.05
_SLOPE_PRIOR_STDS = np.geomspace(1e-5, 1e-2, 20)  # per year
_MIN_AGE_COUNT = 8
_AGE_STEP = 5.0
_MAX_AGE_Z = 3.0
_OFFSET_VARIANCE = 1.0  # of the log scale factor, which is thus unconstrained
_MIN_VARIANCE = 1e-8


class JointBasis(NamedTuple):
    """A basis in which a noise covariance is the identity, and a signal covariance is diagonal.

    ``analysis`` converts column vectors to coefficients, and ``synthesis`` is its inverse.
    """

    eigenvalues: np.ndarray
    analysis: np.ndarray
    synthesis: np.ndarray

    @classmethod
    def fit(cls, signal: np.ndarray, noise: np.ndarray) -> Self:
        """Diagonalize the (..., k, k) covariances ``signal`` and ``noise``, which broadcast."""
        factor = np.linalg.cholesky(noise)
        whitening = np.linalg.inv(factor)
        eigenvalues, eigenvectors = np.linalg.eigh(whitening @ signal @ whitening.mT)
        return cls(eigenvalues.clip(0), eigenvectors.mT @ whitening, factor @ eigenvectors)


def split_hemispheres(values: np.ndarray) -> np.ndarray:
    """Convert (..., 2, parcels) left and right ``values`` to their mean and half difference."""
    return merge_hemispheres(values) / 2


def merge_hemispheres(components: np.ndarray) -> np.ndarray:
    """Invert ``split_hemispheres``."""
    return np.array([[1, 1], [1, -1]], components.dtype) @ components


@dataclass(frozen=True)
class HealthyVariation:
    """A multivariate normal distribution of a new control's components, up to a constant.

    Attributes
    ----------
    mean, slope
        The (2, parcels) mean at the reference age, and its change per year.
    ages
        The reference age, and the lowest and highest age to which the slope is applied. They are
        rounded to 5 years.
    covariance
        (2, parcels, parcels), without the unknown constant that intensity normalization adds.
    """

    mean: np.ndarray
    slope: np.ndarray
    ages: np.ndarray
    covariance: np.ndarray

    @classmethod
    def fit(cls, components: np.ndarray, ages: np.ndarray, kernels: np.ndarray) -> Self:
        """Fit the controls' (controls, 2, parcels) ``components``, at ``ages``, NaN if unknown.

        The covariance is shrunk towards a combination of the correlation matrices ``kernels``.
        """
        count = len(components)
        components = _winsorize_components(components)
        mean = components.mean(0)
        known_ages = ages[np.isfinite(ages)]
        if len(known_ages) < _MIN_AGE_COUNT:
            ages = known_ages = np.zeros(count)
        years = np.nan_to_num(ages - known_ages.mean())
        age_information = max(years @ years, 1e-6)
        slope = np.tensordot(years, components - mean, 1) / age_information
        # Least-squares residuals are linearly dependent, which would invalidate leave-one-out.
        contrasts = np.linalg.qr(np.column_stack([np.ones(count), years]), mode="complete").Q[:, 2:]
        residuals = np.tensordot(contrasts.T, components, 1)
        covariance = np.array([_fit_covariance(residuals[:, side], kernels) for side in range(2)])
        slope[0] = _shrink_slope(slope[0], covariance[0], age_information, kernels)
        slope[1] = 0
        limits = known_ages.mean() + known_ages.std() * np.array([0, -_MAX_AGE_Z, _MAX_AGE_Z])
        limits = _AGE_STEP * np.round(limits / _AGE_STEP)
        mean += slope * (limits[0] - known_ages.mean())
        return cls(mean, slope, limits, covariance * (1 + 1 / count))

    @cached_property
    def offset_covariance(self) -> np.ndarray:
        """``covariance`` plus that of the constant, which affects only the symmetric component."""
        return self.covariance + np.array([_OFFSET_VARIANCE, 0])[:, None, None]

    def predict_means(self, ages: np.ndarray) -> np.ndarray:
        """Return the (scans, 2, parcels) expected components at ``ages``, NaN if unknown."""
        reference_age, min_age, max_age = self.ages
        years = np.nan_to_num(ages.clip(min_age, max_age) - reference_age)
        return self.mean + years[:, None, None] * self.slope

    def compute_deviations(self, components: np.ndarray, ages: np.ndarray) -> np.ndarray:
        """Subtract the expected values at ``ages`` from (scans, 2, parcels) ``components``."""
        deviations = components - self.predict_means(ages)
        deviations[:, 0] -= deviations[:, 0].mean(1, keepdims=True)
        return deviations

    def draw_deviations(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw the (``count``, 2, parcels) deviations of new controls from ``rng``."""
        factors = np.linalg.cholesky(self.covariance)
        noise = rng.standard_normal((2, count, self.mean.shape[1]))
        return np.swapaxes(noise @ factors.mT, 0, 1)


def _winsorize_components(components: np.ndarray) -> np.ndarray:
    """Remove each control's constant from ``components``, and limit the effect of an infarct."""
    values = merge_hemispheres(components - components.mean(0))
    values -= np.median(values, axis=(1, 2), keepdims=True)
    median = np.median(values, axis=0)
    deviations = values - median
    limit = _WINSORIZING_MADS * np.median(np.abs(deviations), axis=(0, 1))
    return components.mean(0) + split_hemispheres(median + deviations.clip(-limit, limit))


def _fit_covariance(residuals: np.ndarray, kernels: np.ndarray) -> np.ndarray:
    """Shrink the covariance of (controls, parcels) ``residuals`` towards a sum of kernels.

    The weight of the sample covariance maximizes the leave-one-out likelihood.
    """
    count, parcel_count = residuals.shape
    stds = _estimate_stds(residuals)
    standardized = residuals / stds
    sample = standardized.T @ standardized / count
    target = _fit_kernel_sum(sample, kernels)
    whitened = np.linalg.solve(np.linalg.cholesky(target), standardized.T)
    left_vectors, singular_values, _ = np.linalg.svd(whitened.T, full_matrices=False)
    weights = _SAMPLE_WEIGHTS[:, None]
    explained = weights * singular_values**2 / (count - 1)
    eigenvalues = 1 - weights + explained
    leverages = (explained / eigenvalues) @ np.square(left_vectors).T
    distances = (singular_values**2 / eigenvalues) @ np.square(left_vectors).T / (1 - leverages)
    null_count = parcel_count - len(singular_values)
    log_determinants = np.log(eigenvalues).sum(1) + null_count * np.log(1 - _SAMPLE_WEIGHTS)
    scales = distances.mean(1).clip(_MIN_VARIANCE) / parcel_count
    losses = log_determinants + np.log(1 - leverages).mean(1) + parcel_count * np.log(scales)
    best = losses.argmin()
    correlation = _SAMPLE_WEIGHTS[best] * sample + (1 - _SAMPLE_WEIGHTS[best]) * target
    return scales[best] * correlation * np.outer(stds, stds)


def _estimate_stds(residuals: np.ndarray) -> np.ndarray:
    """Return each parcel's SD of ``residuals``, with its logarithm shrunk by empirical Bayes."""
    log_variances = np.log(np.square(residuals).mean(0).clip(_MIN_VARIANCE))
    sampling_variance = 2 / (len(residuals) - 1)
    weight = 1 - sampling_variance / max(log_variances.var(), sampling_variance)
    return np.exp((weight * log_variances + (1 - weight) * log_variances.mean()) / 2)


def _fit_kernel_sum(sample: np.ndarray, kernels: np.ndarray) -> np.ndarray:
    """Return the non-negative combination of ``kernels`` that is nearest to ``sample``."""
    from scipy import optimize

    # The constant absorbs the negative correlation that centering each scan causes.
    design = kernels.reshape(len(kernels), -1)
    design = design - design.mean(1, keepdims=True)
    factor = np.linalg.cholesky(design @ design.T)
    weights, _ = optimize.nnls(factor.T, np.linalg.solve(factor, design @ sample.ravel()))
    weights[0] = max(weights[0], _MIN_INDEPENDENT_VARIANCE_FRACTION)
    return np.tensordot(weights, kernels, 1)


def _shrink_slope(
    slope: np.ndarray, covariance: np.ndarray, age_information: float, kernels: np.ndarray
) -> np.ndarray:
    """Return the empirical Bayes estimate from a least-squares ``slope``.

    Its error has the residuals' ``covariance`` divided by ``age_information``.
    """
    basis = JointBasis.fit(kernels[:-1].mean(0), covariance + _OFFSET_VARIANCE)
    coefficients = basis.analysis @ slope
    variances = 1 + age_information * _SLOPE_PRIOR_STDS[:, None] ** 2 * basis.eigenvalues
    losses = age_information * coefficients**2 / variances + np.log(variances)
    gains = 1 - 1 / variances[losses.sum(1).argmin()]
    return basis.synthesis @ (coefficients * gains)
