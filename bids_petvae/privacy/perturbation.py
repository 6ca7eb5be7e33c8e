"""Perturb normative models and means, so that differencing two models reveals no participant."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from bids_petvae.preprocessing.intensity import IntensityNormalizer
from bids_petvae.privacy.noise import (
    MAX_INLIER_Z,
    NOISE_MULTIPLIER,
    create_data_seeded_rng,
    draw_map_noise,
    draw_noise_like,
    perturb_count,
)
from bids_petvae.space.volume_stacks import unmask_values
from bids_petvae.stats.normative_model import MIN_PARTICIPANT_COUNT, WINSORIZING_Z, NormativeModel
from bids_petvae.stats.tobit_model import TobitModel

_STD_NOISE_MULTIPLIER = 3.0
_MAX_LOG_STD_NOISE_VARIANCE = 0.1


def perturb_normative_model(
    model: NormativeModel | None, rng: np.random.Generator
) -> NormativeModel | None:
    """Return ``model``, of a few scalar values, with independent Gaussian noise from ``rng``."""
    if model is None:
        return None
    mean_noise, slope_noise, std_noise = rng.standard_normal((3, *model.mean.shape))
    noises = (NOISE_MULTIPLIER * mean_noise, NOISE_MULTIPLIER * slope_noise, std_noise)
    return _add_noise(model, noises, (NOISE_MULTIPLIER**2, NOISE_MULTIPLIER**2, 2), rng)


def perturb_voxelwise_model(
    model: NormativeModel,
    maps: Iterable[np.ndarray],
    mask: np.ndarray,
    rng: np.random.Generator,
    covariate: np.ndarray | None = None,
) -> NormativeModel:
    """Return ``model`` with noise from ``rng``.

    It was fitted by ``fit_winsorized_model`` on ``covariate``, to the (voxels,) ``maps`` in
    ``mask``.
    """
    offsets = np.zeros(int(model.count)) if covariate is None else covariate - model.covariate_mean
    scores = (
        (values - model.mean - model.slope * np.float32(offset)) / model.residual_std.clip(1e-6)
        for values, offset in zip(maps, offsets, strict=True)
        if np.isfinite(offset)
    )
    residuals = (score.clip(-WINSORIZING_Z, WINSORIZING_Z) for score in scores)
    noise = draw_map_noise(residuals, mask, 2, rng)
    max_covariate_z = np.nanmax(np.abs(offsets)) / (float(model.covariate_std) or 1)
    slope_scale = max(1.0, max_covariate_z / MAX_INLIER_Z)
    # A participant changes the mean and the slope by the same map, in a ratio that reveals their
    # covariate. The two noises therefore have a random correlation, which is not stored.
    correlation = rng.uniform(-0.4, 0.4)
    slope_noise = correlation * noise.maps[0] + (1 - correlation**2) ** 0.5 * noise.maps[1]
    noises = (noise.maps[0], slope_scale * slope_noise, noise.unit_field)
    std_variance = max(noise.max_variance_influence**2, 2)
    variances = (noise.variance, noise.variance * slope_scale**2, std_variance)
    return _add_noise(model, noises, variances, rng)


def _add_noise(
    model: NormativeModel,
    noises: tuple[np.ndarray, np.ndarray, np.ndarray],
    variances: tuple[float, float, float],
    rng: np.random.Generator,
) -> NormativeModel:
    """Add ``noises`` to the mean, the slope and the log residual SD of ``model``.

    The first two ``variances`` are those of the first two noises. The third noise has unit
    variance, and the third variance is that of a participant's squared standardized residual.
    """
    mean_noise, slope_noise, std_noise = noises
    count = max(perturb_count(int(model.count), rng), MIN_PARTICIPANT_COUNT)
    exact_variances = np.array(variances) * (1, 1, _STD_NOISE_MULTIPLIER**2 / 4) / count**2
    # Further significant digits would depend on one participant.
    noise_variances = np.array([float(f"{variance:.2g}") for variance in exact_variances])
    noise_variances[2] = min(noise_variances[2], _MAX_LOG_STD_NOISE_VARIANCE)
    log_std_noise = noise_variances[2] ** 0.5 * std_noise - noise_variances[2]
    # Moving the centroid along the regression line masks the covariates and changes no prediction.
    scalar_noises = rng.standard_normal(3) * NOISE_MULTIPLIER / count
    centroid_shift, log_variance_noise, std_slope_noise = scalar_noises
    shifted_mean = model.mean + model.slope * centroid_shift * model.covariate_std
    std_inflation = 1 + (NOISE_MULTIPLIER / count) ** 2
    changes = {
        "count": count,
        "noise_variances": noise_variances,
        "covariate_mean": model.covariate_mean + centroid_shift * model.covariate_std,
        "covariate_std": model.covariate_std * np.exp(log_variance_noise / 2) * std_inflation,
        "mean": shifted_mean + model.residual_std * mean_noise / count,
        "residual_std": model.residual_std * np.exp(log_std_noise),
    }
    if model.covariate_std:
        slope_change = model.residual_std * slope_noise / (count * model.covariate_std)
        changes["slope"] = model.slope + slope_change
    if isinstance(model, TobitModel):
        changes["log_std_slope"] = model.log_std_slope + std_slope_noise / 2
    arrays = {name: np.asarray(value, np.float32) for name, value in changes.items()}
    return replace(model, **arrays)


def perturb_normalizer(
    normalizer: IntensityNormalizer, volumes: Iterable[np.ndarray]
) -> IntensityNormalizer:
    """Return ``normalizer`` with noise in its mean of the preprocessed ``volumes``."""
    mask = normalizer.mask
    if normalizer.mean_image is None:
        mean_uptake = _perturb_mean_uptake(normalizer.mean_uptake, volumes, mask)
        return replace(normalizer, mean_uptake=mean_uptake)
    support = mask | (normalizer.mean_image != 0)
    values = normalizer.mean_image[support].astype(np.float32)
    mean = unmask_values(_perturb_mean_uptake(values, volumes, support), support)
    mean_image = (mean / mean[mask].mean()).astype(np.float16)
    mean_uptake = mean_image[mask].astype(np.float32)
    return replace(normalizer, mean_uptake=mean_uptake, mean_image=mean_image)


def _perturb_mean_uptake(
    mean_uptake: np.ndarray, volumes: Iterable[np.ndarray], mask: np.ndarray
) -> np.ndarray:
    voxel_matrix = np.array([volume[mask] for volume in volumes], np.float32)
    is_measured = voxel_matrix != 0
    scales = voxel_matrix.sum(1) / (is_measured @ mean_uptake)
    voxel_matrix /= scales[:, None]
    rng = create_data_seeded_rng(voxel_matrix)
    noise = draw_noise_like(np.where(is_measured, voxel_matrix, mean_uptake), mask, 1, rng)[0]
    scan_counts = is_measured.sum(0).clip(MIN_PARTICIPANT_COUNT)
    return (mean_uptake + noise / scan_counts).astype(np.float32)


def compute_perturbed_mean_transform(transforms: Sequence[ArrayLike]) -> np.ndarray:
    """Return the mean of (participants, 4, 4) ``transforms`` with noise: they encode head size."""
    matrices = np.array(transforms, float)
    rng = create_data_seeded_rng(matrices)
    coefficients = rng.standard_normal(len(matrices)) * NOISE_MULTIPLIER / len(matrices) ** 1.5
    return matrices.mean(0) + np.tensordot(coefficients, matrices - matrices.mean(0), 1)
