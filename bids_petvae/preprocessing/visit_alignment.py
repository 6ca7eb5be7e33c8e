"""Register one participant's scans to each other, and match their resolution and contrast.

Each scan is already registered to the template, so the remaining differences are small and one
linear step removes them. It moves every scan to the participant's mean, which favors no visit.
The terms come from the participant's own anatomy, on which a change of blur or scatter acts
differently than on anyone else's.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from bids_petvae.space.gain_fields import get_smooth_basis
from bids_petvae.space.local_means import compute_local_means, get_sample_offsets
from bids_petvae.space.read_only import make_read_only
from bids_petvae.space.smoothing import apply_separable, build_gaussian_kernels
from bids_petvae.space.standard import STANDARD_GRID, get_standard_mask
from bids_petvae.space.volume_stacks import unmask_values

UPTAKE_OFFSET = 0.2  # of the brain's mean; without it, fluid dominates the logarithm
_MIN_UPTAKE = 0.05
_SCATTER_SIGMA_MM = 25.0
_MOTION_TERM_COUNT = 12
_BLUR_STDS = (0.3, 0.3, 0.03)
# The prior SD of each coefficient: an affine motion in mm, the participant's blur terms, axial
# blur, contrast, scatter, and the template's blur terms.
_PRIOR_STDS = np.array([*[0.3] * _MOTION_TERM_COUNT, *_BLUR_STDS, 0.1, 0.05, 0.07, *_BLUR_STDS])
_NOISE_VARIANCE = 0.04**2  # of a sample, inflated for the correlation of its neighbors


class AlignedVisits(NamedTuple):
    """Two (visits, samples) arrays of log uptake.

    ``samples`` are the aligned scans. ``appearance`` is what was removed from each besides motion.
    """

    samples: np.ndarray
    appearance: np.ndarray


def compute_log_samples(uptake: np.ndarray, offset: float = UPTAKE_OFFSET) -> np.ndarray:
    """Return (scans, samples) log local means of the standard ``uptake``, plus ``offset``."""
    return np.log(compute_local_means(uptake).clip(_MIN_UPTAKE) + offset)


class VisitAligner:
    """Aligns scans that were matched in resolution to the (standard voxels,) ``template``.

    That matching restores lost detail from the template, so two scans of different resolution
    also differ by the template's blur terms.
    """

    def __init__(self, template: np.ndarray) -> None:
        self._template_terms = compute_local_means(_compute_blur_terms(template))

    def align_visits(self, uptake: np.ndarray) -> AlignedVisits:
        """Align the (visits, standard voxels) ``uptake`` of one participant.

        The coefficients are fitted to fine detail only, so that regional disease is not removed.
        """
        samples = compute_log_samples(uptake)
        terms = self._compute_terms(uptake.mean(0)) / np.exp(samples).mean(0)
        terms = (terms * _PRIOR_STDS[:, None]).astype(np.float32)
        basis = get_smooth_basis()
        details = terms - (terms @ basis) @ basis.T
        information = details @ details.T + _NOISE_VARIANCE * np.eye(len(terms))
        coefficients = np.linalg.solve(information, details @ (samples - samples.mean(0)).T).T
        appearance = coefficients[:, _MOTION_TERM_COUNT:] @ terms[_MOTION_TERM_COUNT:]
        return AlignedVisits((samples - coefficients @ terms).astype(np.float32), appearance)

    def _compute_terms(self, uptake: np.ndarray) -> np.ndarray:
        """Return the change in the local means of ``uptake`` for each of ``_PRIOR_STDS``."""
        neighbors, is_inside = _get_neighbors()
        following, preceding = uptake[neighbors]
        distances = is_inside.sum(0).clip(1) * STANDARD_GRID.resolution
        axial_blur = following[2] + preceding[2] - 2 * uptake
        contrast = uptake * np.log(uptake.clip(_MIN_UPTAKE))
        mask = get_standard_mask()
        scatter = (
            apply_separable(unmask_values(uptake, mask), _get_scatter_kernels())[mask] - uptake
        )
        gradients = (following - preceding) / distances
        voxel_terms = np.vstack(
            [gradients, _compute_blur_terms(uptake), axial_blur, contrast, scatter]
        )
        shifts, appearance = np.split(compute_local_means(voxel_terms), [3])
        deformations = (shifts[:, None] * get_sample_offsets()).reshape(9, -1)
        return np.vstack([shifts, deformations, appearance, self._template_terms])


def _compute_blur_terms(uptake: np.ndarray) -> np.ndarray:
    """Return the Laplacian of ``uptake``, its spill-out from the brain, and the second order."""
    neighbors, is_inside = _get_neighbors()
    laplacian = (uptake[neighbors] - uptake).sum((0, 1))
    spill_out = -uptake * np.count_nonzero(~is_inside, axis=(0, 1))
    second_order = (laplacian[neighbors] - laplacian).sum((0, 1))
    return np.array([laplacian, spill_out, second_order], np.float32)


@cache
def _get_neighbors() -> tuple[np.ndarray, np.ndarray]:
    """Return each voxel's (2 directions, 3 axes, voxels) neighbors, and which are in the brain.

    The voxel itself replaces a neighbor outside the brain.
    """
    mask = np.pad(get_standard_mask(), 1)
    positions = np.flatnonzero(mask)
    steps = np.array([mask.shape[1] * mask.shape[2], mask.shape[2], 1])
    neighbor_positions = positions + np.array([steps, -steps])[..., None]
    is_inside = mask.ravel()[neighbor_positions]
    neighbors = np.searchsorted(positions, np.where(is_inside, neighbor_positions, positions))
    return make_read_only(neighbors), make_read_only(is_inside)


@cache
def _get_scatter_kernels() -> tuple[np.ndarray, ...]:
    sigma = _SCATTER_SIGMA_MM / STANDARD_GRID.resolution
    return tuple(map(make_read_only, build_gaussian_kernels(STANDARD_GRID.shape, sigma)))
