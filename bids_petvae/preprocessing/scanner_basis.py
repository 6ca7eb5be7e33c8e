"""A low-dimensional basis of the effects that a scanner has on a brain image.

The first terms are structural: contrast, scatter, residual blur and a bias of the registration.
The others are a smooth gain field, as from attenuation correction, in a cosine basis. Stored
coefficients depend on this module, so a change to its results needs a new model format.
"""

import numpy as np

from bids_petvae.space.grid import Grid, get_bounding_box
from bids_petvae.space.smoothing import apply_separable, build_gaussian_kernels

_FREQUENCY_COUNT = 7  # per axis; the shortest half-period is about 27 mm
_MARGIN_MM = 10.0  # between the brain and the boundary of the cosine basis
_SMOOTHING_SIGMAS_MM = (25.0, 7.0, 3.0)  # scatter, and two scales of residual blur
_BRAIN_RADIUS_MM = 70.0
_MIN_UPTAKE = 0.05  # of the brain's mean

_FREQUENCIES = np.linalg.norm(np.indices((_FREQUENCY_COUNT,) * 3), axis=0)
_IS_INCLUDED = _FREQUENCIES < _FREQUENCY_COUNT - 0.5
_SMOOTH_FREQUENCIES = _FREQUENCIES[_IS_INCLUDED]
# Contrast, each of the three smoothings, and a shift and a stretch along each axis in mm.
_STRUCTURAL_STDS = (0.05, 0.07, 0.07, 0.1, *[0.3] * 6)
STRUCTURAL_TERM_COUNT = len(_STRUCTURAL_STDS)
# The prior SD of each coefficient over scanners. The gain field has an SD of about 0.02.
PRIOR_STDS = np.r_[_STRUCTURAL_STDS, 0.025 / (1 + (_SMOOTH_FREQUENCIES / 1.5) ** 2)]
# Terms of one group share the estimate of how much a study's scanners differ.
TERM_GROUPS = np.r_[[0] * 4, [1] * 6, 2 + _SMOOTH_FREQUENCIES // 2.3].astype(int)


class ScannerBasis:
    """The basis on ``grid``, for a cohort with the (brain voxels,) ``mean_uptake`` in ``mask``."""

    def __init__(self, mean_uptake: np.ndarray, mask: np.ndarray, grid: Grid) -> None:
        self._box = get_bounding_box(mask)
        self._mask = mask[self._box]
        self._resolution = grid.resolution
        self._template = self._unmask(mean_uptake / mean_uptake.mean())
        self._cosines = [_build_cosines(size, grid.resolution) for size in self._mask.shape]
        self._kernels = [
            build_gaussian_kernels(self._mask.shape, sigma / grid.resolution)
            for sigma in _SMOOTHING_SIGMAS_MM
        ]
        self._kernel_sums = [
            apply_separable(self._mask.astype(np.float32), kernels)[self._mask]
            for kernels in self._kernels
        ]
        self._structural_terms = np.vstack(
            [self._compute_intensity_terms(self._template), self._compute_displacement_terms()]
        )

    def compute_moments(self, volume: np.ndarray) -> np.ndarray:
        """Return each term's inner product with the difference of ``volume`` from the mean."""
        brain = volume[self._box][self._mask]
        return self._project(brain / brain.mean() - self._template[self._mask])

    def compute_gram_matrix(self) -> np.ndarray:
        """Return the (terms, terms) inner products: the moments that each coefficient causes."""
        structural = np.array([self._project(term) for term in self._structural_terms])
        products = [
            (cosines[:, None] * cosines).reshape(_FREQUENCY_COUNT**2, -1).astype(float)
            for cosines in self._cosines
        ]
        pairs = apply_separable(self._template.astype(float) ** 2, products)
        pairs = pairs.reshape((_FREQUENCY_COUNT,) * 6).transpose(0, 2, 4, 1, 3, 5)
        smooth = pairs[_IS_INCLUDED][:, _IS_INCLUDED] / self._mask.sum()
        cross = structural[:, STRUCTURAL_TERM_COUNT:]
        return np.vstack([structural, np.hstack([cross.T, smooth])])

    def remove_effect(self, volume: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
        """Return a copy of ``volume`` whose brain lacks the scanner effect ``coefficients``."""
        structural, smooth = np.split(coefficients.astype(np.float32), [STRUCTURAL_TERM_COUNT])
        spectrum = np.zeros(_IS_INCLUDED.shape, np.float32)
        spectrum[_IS_INCLUDED] = smooth
        log_gain = apply_separable(spectrum, [cosines.T for cosines in self._cosines])
        brain = volume[self._box][self._mask]
        brain_mean = brain.mean()
        brain = brain / brain_mean
        # Contrast, scatter and blur also act on the participant's own anatomy and disease.
        own_terms = self._compute_intensity_terms(self._unmask(brain))
        brain -= structural[: len(own_terms)] @ own_terms
        brain -= structural[len(own_terms) :] @ self._structural_terms[len(own_terms) :]
        brain *= np.exp(-log_gain[self._mask])
        corrected = volume.copy()
        corrected[self._box][self._mask] = brain * (brain_mean / brain.mean())
        return corrected

    def _unmask(self, values: np.ndarray) -> np.ndarray:
        volume = np.zeros(self._mask.shape, np.float32)
        volume[self._mask] = values
        return volume

    def _project(self, values: np.ndarray) -> np.ndarray:
        smooth = apply_separable(self._unmask(values) * self._template, self._cosines)
        moments = np.r_[self._structural_terms @ values, smooth[_IS_INCLUDED]]
        return moments.astype(float) / len(values)

    def _smooth(self, volume: np.ndarray, index: int) -> np.ndarray:
        return apply_separable(volume, self._kernels[index])[self._mask] / self._kernel_sums[index]

    def _compute_intensity_terms(self, volume: np.ndarray) -> np.ndarray:
        """Return the change in ``volume`` per unit of its exponent, and of each smoothing."""
        values = volume[self._mask]
        contrast = values * np.log(values.clip(_MIN_UPTAKE))
        blurs = [self._smooth(volume, index) - values for index in range(len(self._kernels))]
        return np.array([contrast, *blurs])

    def _compute_displacement_terms(self) -> np.ndarray:
        """Return the change in the mean image per mm of shift, and of stretch, along each axis."""
        kernels = self._kernels[-1]
        weights = apply_separable(self._mask.astype(np.float32), kernels).clip(1e-6)
        extrapolated = apply_separable(self._template, kernels) / weights
        gradients = np.array(np.gradient(extrapolated, self._resolution))[:, self._mask]
        positions = np.argwhere(self._mask).T * self._resolution
        offsets = (positions - positions.mean(1, keepdims=True)) / _BRAIN_RADIUS_MM
        return np.vstack([gradients, gradients * offsets]).astype(np.float32)


def _build_cosines(size: int, resolution: float) -> np.ndarray:
    """Return the (frequencies, ``size``) cosines along an axis with voxels of ``resolution`` mm."""
    length = (size - 1) * resolution + 2 * _MARGIN_MM
    positions = (np.arange(size) * resolution + _MARGIN_MM) / length
    return np.cos(np.pi * np.arange(_FREQUENCY_COUNT)[:, None] * positions).astype(np.float32)
