"""Robust Gauss-Newton registration of a scan to a reference image, at one resolution.

The scan is modeled as the transformed reference, with a different blur and background, times a
smooth bias field. The bias field absorbs regional disease, which would otherwise be fitted as a
displaced edge.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage

from bids_petvae.preprocessing.registration.transforms import (
    AFFINE_GENERATORS,
    BRAIN_RADIUS_MM,
    build_cayley_transform,
)
from bids_petvae.preprocessing.volume import Volume
from bids_petvae.space.grid import Grid
from bids_petvae.space.smoothing import apply_separable, compute_gaussian_weights
from bids_petvae.space.target import compute_brain_mask

_MAX_STEP_MM = 9.0
_BAND_PASS_SIGMAS_MM = (4.0, 12.0)  # The band that separates cortex, white matter and nuclei.
# Narrower than any regional deficit, which dividing by this local mean therefore removes.
_LOCAL_MEAN_SIGMA_MM = 5.0
_LOCAL_MEAN_OFFSET = 0.05  # Relative to the brain mean. It limits the noise where uptake is low.
_CORRELATION_WINDOW_SIGMA_MM = 10.0


@dataclass(frozen=True)
class Alignment:
    """A registration result. ``to_native`` maps the reference's world coordinates to the scan's.

    ``template_correlation`` is between the band-passed images, and ``coverage`` is the measured
    fraction of the brain. ``local_correlation`` compares only fine detail, so unlike
    ``template_correlation`` it does not fall with regional disease.
    """

    to_native: np.ndarray
    template_correlation: float
    coverage: float
    local_correlation: float = 0.0


class SamplingGrid:
    """Sample points every ``spacing`` mm in the brain and within ``margin`` mm of it.

    ``valid_mask``, on the 2 mm grid, excludes the points where it is False.
    """

    def __init__(self, spacing: int, margin: float, valid_mask: np.ndarray | None = None) -> None:
        grid = Grid()
        stride = spacing // 2
        self._slices = (slice(None, None, stride),) * 3
        brain = compute_brain_mask(grid)[self._slices]
        point_mask = ndimage.distance_transform_edt(~brain, spacing) <= margin
        if valid_mask is not None:
            point_mask &= valid_mask[self._slices]
        self.spacing = spacing
        self.shape = point_mask.shape
        self._index = np.flatnonzero(point_mask)
        self.points = grid.affine @ np.vstack(
            [np.argwhere(point_mask).T * stride, np.ones(point_mask.sum())]
        )
        self.brain = brain[point_mask]
        self.points.flags.writeable = False
        self.brain.flags.writeable = False
        self._kernels: dict[float, list[np.ndarray]] = {}

    @cached_property
    def depth(self) -> np.ndarray:
        """The distance in mm of each point from the brain surface; 0 outside the brain."""
        brain = self.scatter_to_arrays(self.brain[None])[0]
        return ndimage.distance_transform_edt(brain, self.spacing).take(self._index)

    def sample(self, volume: np.ndarray) -> np.ndarray:
        """Return the (points,) values of ``volume``, an array on the 2 mm grid."""
        return volume[self._slices].take(self._index)

    def scatter_to_arrays(self, rows: np.ndarray) -> np.ndarray:
        """Scatter (k, points) ``rows`` into k arrays of ``shape``, with zeros elsewhere."""
        arrays = np.zeros((len(rows), np.prod(self.shape)), np.float32)
        for array, row in zip(arrays, rows, strict=True):
            array[self._index] = row
        return arrays.reshape(-1, *self.shape)

    def gather_from_arrays(self, arrays: np.ndarray) -> np.ndarray:
        """Gather the (k, points) values of ``arrays``; the inverse of ``scatter_to_arrays``."""
        return arrays.reshape(len(arrays), -1).take(self._index, axis=1)

    def smooth(self, rows: np.ndarray, sigma: float) -> np.ndarray:
        """Smooth (k, points) ``rows`` by ``sigma`` mm, with zeros outside the points."""
        if sigma not in self._kernels:
            axes = [self.spacing * np.arange(count) for count in self.shape]
            self._kernels[sigma] = [compute_gaussian_weights(axis, axis, sigma) for axis in axes]
        return self.gather_from_arrays(
            apply_separable(self.scatter_to_arrays(rows), self._kernels[sigma])
        )


class GaussNewtonRegistration:
    """Registration to a reference with (points,) ``values`` and a (3, points) ``gradient``.

    The rows of ``appearance`` are additive nuisance regressors, such as a background or a change in
    blur. ``bias_sigma_mm`` is the smoothness of the bias field. ``nonbrain_weight`` is the relative
    weight of the points of ``sampling_grid`` outside the brain.
    """

    def __init__(
        self,
        sampling_grid: SamplingGrid,
        values: np.ndarray,
        gradient: np.ndarray,
        appearance: np.ndarray,
        bias_sigma_mm: float,
        nonbrain_weight: float = 1.0,
    ) -> None:
        self.sampling_grid = sampling_grid
        self.points = sampling_grid.points
        self.brain = sampling_grid.brain
        self.values = values
        self.gradient = gradient
        self.appearance = appearance
        self._bias_sigma_mm = bias_sigma_mm
        self._point_weights = np.where(self.brain, np.float32(1), np.float32(nonbrain_weight))

    @classmethod
    def from_image(
        cls, reference: np.ndarray, spacing: int, margin: float, bias_sigma_mm: float
    ) -> GaussNewtonRegistration:
        """Build a registration to ``reference``, an array on the 2 mm grid with NaN if unknown.

        ``spacing`` and ``margin`` are as in ``SamplingGrid``.
        """
        grid = Grid()
        reference = reference / np.nanmean(reference[compute_brain_mask(grid)])
        curvature = 4 * ndimage.laplace(reference)
        sampling_grid = SamplingGrid(spacing, margin, np.isfinite(curvature))
        values = sampling_grid.sample(reference)
        gradient = np.array(
            [
                sampling_grid.sample(derivative)
                for derivative in np.gradient(reference, grid.resolution)
            ]
        )
        appearance = np.array([np.ones_like(values), sampling_grid.sample(curvature)])
        return cls(sampling_grid, values, gradient, appearance, bias_sigma_mm)

    @cached_property
    def design_matrix(self) -> np.ndarray:
        """The appearance regressors and then the motion derivatives, without the bias field."""
        motion = np.einsum("kin,in->kn", AFFINE_GENERATORS[:, :3] @ self.points, self.gradient)
        return self.remove_bias_field(np.vstack([self.appearance, motion]).astype(np.float32))

    def remove_bias_field(self, changes: np.ndarray) -> np.ndarray:
        """Remove from (k, points) image ``changes`` the part that a bias field can explain."""
        sums = self.sampling_grid.smooth(
            np.vstack([changes, self.values]) * self.values, self._bias_sigma_mm
        )
        return changes - self.values * sums[:-1] / (sums[-1] + 1e-9)

    def compute_residuals(
        self, observed: np.ndarray, coefficients: np.ndarray, weights: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the bias-corrected residuals of ``observed``, and updated robust weights.

        ``coefficients`` multiply ``appearance``, and ``weights`` are from the previous iteration.
        The weight of a NaN is 0.
        """
        is_measured = np.isfinite(observed)
        observed = np.where(is_measured, observed, np.float32(0))
        expected = self.values + coefficients.astype(np.float32) @ self.appearance
        rows = np.array([observed, expected]) * (weights * is_measured * self.values)
        global_scale = max(rows[0].sum() / max(rows[1].sum(), 1e-6), 1e-6)
        cross, power = self.sampling_grid.smooth(rows, self._bias_sigma_mm)
        bias_field = np.maximum(
            (cross + 1e-3 * global_scale) / (np.abs(power) + 1e-3), 0.15 * global_scale
        )
        residual = observed / bias_field - expected
        residual_std = 1.48 * np.median(np.abs(residual[is_measured & self.brain])) + 0.01
        outlier_penalty = 1 + np.square(residual / (3 * residual_std))
        return residual, is_measured * self._point_weights / outlier_penalty

    def align(
        self,
        scan: Volume,
        start: np.ndarray,
        degrees_of_freedom: int,
        tolerance: float,
        max_iteration_count: int = 25,
    ) -> np.ndarray:
        """Register ``scan`` from the affine ``start``, until a step is under ``tolerance`` mm.

        ``degrees_of_freedom`` is ``RIGID``, ``SIMILARITY`` or ``AFFINE``.
        """
        appearance_count = len(self.appearance)
        design = self.design_matrix[: appearance_count + degrees_of_freedom]
        to_native = start
        coefficients = np.zeros(appearance_count)
        weights = np.ones_like(self.values)
        for _ in range(max_iteration_count):
            observed = scan.sample(to_native @ self.points)
            if np.isfinite(observed[self.brain]).mean() < 0.2:
                break
            residual, weights = self.compute_residuals(observed, coefficients, weights)
            weighted = design * weights
            normal_matrix = weighted @ design.T + 1e-3 * np.eye(len(design))
            step = np.linalg.solve(normal_matrix, weighted @ residual)
            coefficients = np.clip(coefficients + step[:appearance_count], -0.6, 0.6)
            step_mm = BRAIN_RADIUS_MM * np.linalg.norm(step[appearance_count:])
            to_native = to_native @ build_cayley_transform(
                -step[appearance_count:] / max(1, step_mm / _MAX_STEP_MM)
            )
            if step_mm < tolerance:
                break
        return to_native

    def assess(self, scan: Volume, to_native: np.ndarray, depth: float = 0.0) -> Alignment:
        """Correlate ``scan`` under ``to_native`` with the reference, inside the brain.

        Both are band-pass filtered, so that a matching outline alone scores low. Points within
        ``depth`` mm of the brain surface are excluded.
        """
        observed = scan.sample(to_native @ self.points)
        score_mask = np.isfinite(observed) & self.brain
        coverage = float(score_mask.sum() / self.brain.sum())
        if depth:
            score_mask &= self.sampling_grid.depth > depth
        if coverage < 0.2 or score_mask.sum() < 10:
            return Alignment(to_native, 0.0, coverage)
        zero_coefficients = np.zeros(len(self.appearance))
        _, weights = self.compute_residuals(observed, zero_coefficients, np.ones_like(self.values))
        rows = np.array([np.nan_to_num(observed), self.values, score_mask]) * (weights * score_mask)
        fine, broad = (
            self.sampling_grid.smooth(rows, sigma)[:, score_mask] for sigma in _BAND_PASS_SIGMAS_MM
        )
        patterns = fine[:2] / fine[2] - broad[:2] / broad[2]
        covariance = np.cov(patterns, aweights=weights[score_mask])
        correlation = covariance[0, 1] / np.sqrt(covariance[0, 0] * covariance[1, 1] + 1e-12)
        local_correlation = self._correlate_locally(observed, score_mask)
        return Alignment(to_native, float(correlation), coverage, local_correlation)

    def _correlate_locally(self, observed: np.ndarray, score_mask: np.ndarray) -> float:
        """Average over ``score_mask`` the windowed correlation of ``observed`` with the reference.

        Each image is first expressed as its relative deviation from its own local mean.
        """
        is_measured = np.isfinite(observed)
        images = np.array([np.nan_to_num(observed), self.values]) * is_measured
        sums = self.sampling_grid.smooth(np.vstack([images, is_measured]), _LOCAL_MEAN_SIGMA_MM)
        local_means = sums[:2] / (sums[2] + 1e-6)
        brain_means = np.abs(images[:, score_mask]).mean(1, keepdims=True)
        scales = local_means.clip(0) + _LOCAL_MEAN_OFFSET * brain_means + 1e-12
        scan, reference = (images - local_means) / scales * score_mask
        products = np.array([scan * reference, scan**2, reference**2])
        moments = self.sampling_grid.smooth(products, _CORRELATION_WINDOW_SIGMA_MM)
        cross, scan_power, reference_power = moments[:, score_mask]
        return float(np.mean(cross / np.sqrt(scan_power * reference_power + 1e-12)))
