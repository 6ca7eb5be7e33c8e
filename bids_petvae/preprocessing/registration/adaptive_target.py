"""Registration to a target that is estimated for each scan.

Uptake is highest in white matter in an amyloid-negative scan, in the cortex in a positive one, and
may be highest outside the brain in a tau scan, so no single template fits them all. The target is a
weighted sum of compartments, and the weights and the pose are estimated alternately.
"""

from dataclasses import replace

import numpy as np

from bids_petvae.preprocessing.registration.gauss_newton import (
    Alignment,
    GaussNewtonRegistration,
    SamplingGrid,
)
from bids_petvae.preprocessing.registration.transforms import compute_rms_displacement
from bids_petvae.preprocessing.volume import Volume
from bids_petvae.space.compartments import (
    LOBES,
    compute_compartment_fractions,
    get_default_compartment_uptake,
)
from bids_petvae.space.grid import Grid
from bids_petvae.space.smoothing import FWHM_PER_SIGMA, apply_separable, compute_gaussian_weights
from bids_petvae.space.target import TARGET_FWHM_MM

_MAX_REFIT_COUNT = 6
_ITERATIONS_PER_REFIT = 5
# The weight of the default uptake per sample point; it determines compartments outside the FOV.
_PRIOR_WEIGHT = 2e-4
_SCALE_RANGE = (0.5, 1.6)  # A fit outside this range has diverged.
_MIN_INTERIOR_DEPTH_MM = 12.0
# Relative to the brain mean. The cerebellum has twice this at the highest tau burden.
_MIN_LOBE_UPTAKE = 0.15
_MIN_TARGET_UPTAKE = 0.05  # Relative to the brain mean. The bias field requires a positive target.


class AdaptiveRegistration:
    """The compartments on ``sampling_grid``, for a scan that is smoothed by ``fwhm`` mm.

    ``bias_sigma_mm`` and ``nonbrain_weight`` are as in ``GaussNewtonRegistration``.
    """

    def __init__(
        self, sampling_grid: SamplingGrid, fwhm: float, bias_sigma_mm: float, nonbrain_weight: float
    ) -> None:
        self.sampling_grid = sampling_grid
        self._bias_sigma_mm = bias_sigma_mm
        self._nonbrain_weight = nonbrain_weight
        derivatives = _compute_compartment_derivatives(
            sampling_grid, float(np.hypot(TARGET_FWHM_MM, fwhm))
        )
        derivatives.flags.writeable = False
        self._values = derivatives[:, 0]
        self._curvature = derivatives[:, 4]
        self._gradient = derivatives[:, 1:4]

    @property
    def compartment_fractions(self) -> np.ndarray:
        """The (compartments, points) blurred fraction of each point in each compartment."""
        return self._values

    def fit_compartment_uptake(self, scan: Volume, to_native: np.ndarray) -> np.ndarray:
        """Fit each compartment's uptake in ``scan`` under ``to_native`` by robust least squares.

        The result is relative to the brain mean.
        """
        observed = scan.sample(to_native @ self.sampling_grid.points)
        default_uptake = get_default_compartment_uptake()
        is_measured = np.isfinite(observed)
        brain = is_measured & self.sampling_grid.brain
        brain_mean = observed[brain].mean() if brain.any() else 0
        if not brain_mean > 0:
            return default_uptake
        fractions = self._values[:, is_measured]
        observed = observed[is_measured] / brain_mean
        prior = _PRIOR_WEIGHT * len(observed)
        ridge = prior * np.eye(len(fractions), dtype=np.float32)
        weights = np.ones_like(observed)
        for _ in range(3):
            weighted = fractions * weights
            normal_matrix = weighted @ fractions.T + ridge
            uptake = np.linalg.solve(normal_matrix, weighted @ observed + prior * default_uptake)
            residual = observed - uptake @ fractions
            weights = 1 / (1 + np.square(residual / (4.5 * np.median(np.abs(residual)) + 0.03)))
        return uptake.clip(_MIN_TARGET_UPTAKE)

    def estimate_uptake_by_name(self, scan: Volume, to_native: np.ndarray) -> dict[str, float]:
        """Return ``fit_compartment_uptake`` of ``scan`` and ``to_native`` by compartment name."""
        uptake = self.fit_compartment_uptake(scan, to_native)
        return dict(zip(compute_compartment_fractions(), uptake.tolist(), strict=True))

    def build_registration(self, uptake: np.ndarray) -> GaussNewtonRegistration:
        """Build the registration for the compartments' ``uptake``, which its fit may adjust."""
        uptake = uptake / (uptake @ self._values)[self.sampling_grid.brain].mean()
        values = uptake @ self._values + np.float32(_MIN_TARGET_UPTAKE)
        appearance = np.vstack([np.ones_like(values), uptake @ self._curvature, self._values[1:]])
        gradient = np.tensordot(uptake, self._gradient, 1)
        return GaussNewtonRegistration(
            self.sampling_grid,
            values,
            gradient,
            appearance,
            self._bias_sigma_mm,
            self._nonbrain_weight,
        )

    def align(
        self, scan: Volume, start: np.ndarray, degrees_of_freedom: int, tolerance: float
    ) -> np.ndarray:
        """Run ``GaussNewtonRegistration.align``, refitting the target every few iterations."""
        to_native = start
        for _ in range(_MAX_REFIT_COUNT):
            if not _SCALE_RANGE[0] < np.cbrt(np.linalg.det(to_native)) < _SCALE_RANGE[1]:
                break
            registration = self.build_registration(self.fit_compartment_uptake(scan, to_native))
            previous_transform = to_native
            to_native = registration.align(
                scan, previous_transform, degrees_of_freedom, tolerance, _ITERATIONS_PER_REFIT
            )
            if compute_rms_displacement(to_native, previous_transform) < 5 * tolerance:
                break
        return to_native

    def assess(self, scan: Volume, to_native: np.ndarray) -> Alignment:
        """Score ``scan`` against the target that is fitted to it under ``to_native``.

        Some combination of compartments fits any shell or edge, so only the brain's interior is
        scored, and the correlation is 0 if the fitted uptake of a lobe is near zero.
        """
        uptake = self.fit_compartment_uptake(scan, to_native)
        alignment = self.build_registration(uptake).assess(scan, to_native, _MIN_INTERIOR_DEPTH_MM)
        lobe_uptake = uptake[np.isin(list(compute_compartment_fractions()), list(LOBES))]
        if lobe_uptake.min() > _MIN_LOBE_UPTAKE:
            return alignment
        return replace(alignment, template_correlation=0.0, local_correlation=0.0)


def _compute_compartment_derivatives(sampling_grid: SamplingGrid, fwhm: float) -> np.ndarray:
    """Return (compartments, 5, points): the smoothed values, 3 gradients and the Laplacian."""
    grid = Grid()
    kernels = []
    for size, count in zip(grid.shape, sampling_grid.shape, strict=True):
        positions = sampling_grid.spacing * np.arange(count)
        voxels = grid.resolution * np.arange(size)
        before, central, after = (
            compute_gaussian_weights(positions + shift, voxels, fwhm / FWHM_PER_SIGMA)
            for shift in (-grid.resolution, 0, grid.resolution)
        )
        kernels.append(
            (central, (after - before) / (2 * grid.resolution), before + after - 2 * central)
        )
    orders = np.vstack([np.zeros(3, int), np.eye(3, dtype=int), 2 * np.eye(3, dtype=int)])
    matrices = [[axis[n] for axis, n in zip(kernels, order, strict=True)] for order in orders]
    rows = np.array(
        [
            sampling_grid.gather_from_arrays(
                np.array([apply_separable(fraction, axis_kernels) for axis_kernels in matrices])
            )
            for fraction in compute_compartment_fractions().values()
        ]
    )
    return np.concatenate([rows[:, :4], 4 * rows[:, 4:].sum(1, keepdims=True)], axis=1)
