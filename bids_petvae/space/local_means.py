"""Smoothed samples of a scan in MNI space, 8 mm apart, for measuring longitudinal change."""

from functools import cache

import numpy as np

from bids_petvae.space.read_only import make_read_only
from bids_petvae.space.smoothing import FWHM_PER_SIGMA, apply_separable, build_gaussian_kernels
from bids_petvae.space.standard import STANDARD_GRID, get_standard_mask

FWHM_MM = 9.0  # mm
SAMPLE_SPACING_MM = 2 * STANDARD_GRID.resolution
_BRAIN_RADIUS_MM = 70.0
_CHUNK_SCAN_COUNT = 32
_MIN_BRAIN_FRACTION = 0.4


def compute_local_means(values: np.ndarray) -> np.ndarray:
    """Return (scans, samples) local means of (scans, voxels) ``values`` in the standard mask."""
    sample_mask, brain_fractions = _locate_samples()
    means = []
    for start in range(0, len(values), _CHUNK_SCAN_COUNT):
        chunk = values[start : start + _CHUNK_SCAN_COUNT]
        volumes = np.zeros((len(chunk), *STANDARD_GRID.shape), np.float32)
        volumes[:, get_standard_mask()] = chunk
        means.append(apply_separable(volumes, _build_kernels())[:, sample_mask] / brain_fractions)
    return np.concatenate(means)


@cache
def get_mirror_indices() -> np.ndarray:
    """Return the read-only index of each sample's contralateral sample."""
    sample_mask, _ = _locate_samples()
    indices = np.cumsum(sample_mask).reshape(sample_mask.shape) - 1
    return make_read_only(indices[::-1][sample_mask])


@cache
def get_sample_indices() -> np.ndarray:
    """Return the read-only (3, samples) grid indices of the samples."""
    sample_mask, _ = _locate_samples()
    return make_read_only(np.argwhere(sample_mask).T)


@cache
def get_sample_offsets() -> np.ndarray:
    """Return the read-only (3, samples) offsets from the brain's center, in units of its radius."""
    positions = get_sample_indices() * SAMPLE_SPACING_MM / _BRAIN_RADIUS_MM
    return make_read_only(positions - positions.mean(1, keepdims=True))


@cache
def _locate_samples() -> tuple[np.ndarray, np.ndarray]:
    """Return the symmetric mask of the samples, and the fraction of each kernel in the brain."""
    fractions = apply_separable(get_standard_mask().astype(np.float32), _build_kernels())
    sample_mask = np.minimum(fractions, fractions[::-1]) > _MIN_BRAIN_FRACTION
    return make_read_only(sample_mask), make_read_only(fractions[sample_mask])


@cache
def _build_kernels() -> tuple[np.ndarray, ...]:
    """Center the samples between pairs of voxels, so that each has a mirror image."""
    sigma = FWHM_MM / FWHM_PER_SIGMA / STANDARD_GRID.resolution
    kernels = build_gaussian_kernels(STANDARD_GRID.shape, sigma, stride=2, offset=0.5)
    return tuple(map(make_read_only, kernels))
