"""Estimate the uptake of gray matter from FDG-PET alone, with less influence of anatomy.

After an affine fit, a region's mean mostly reflects how much of the person's cortex falls inside
the atlas's outline. Two steps reduce this: the image is replaced by its upper envelope, which fills
sulci and thin gyri, and the envelope is warped onto the template.
"""

from functools import cache

import numpy as np

from bids_petvae.config import tracers
from bids_petvae.space.brain_box import get_brain_box
from bids_petvae.space.grid import Grid
from bids_petvae.space.read_only import make_read_only
from bids_petvae.space.standard import compute_standard_uptake, resample_to_standard
from bids_petvae.space.target import build_builtin_target, load_tissue_maps

_DETAIL_SIGMA_MM = 3.5
_DETAIL_WEIGHT = 2.0
_BACKGROUND_SIGMA_MM = 8.0
_CONTRAST_SIGMA_MM = 4.0  # Narrower than a regional deficit, which therefore drives no warp.
_UPTAKE_OFFSET = 0.1  # Relative to the brain mean. It limits the noise of ratios in fluid.
_WARP_WINDOW_SIGMA_MM = 7.0
_WARP_PENALTY = 4e-4  # Shrinks the displacement to 0 where the template is uniform.
_WARP_ITERATION_COUNT = 3


def estimate_tissue_uptake(
    uptake: np.ndarray,
    tracer: tracers.Tracer = tracers.TRACERS[tracers.FDG],
    reference_weights: np.ndarray | None = None,
) -> np.ndarray:
    """Convert (..., standard voxels) ``uptake``, relative to the brain mean, to tissue uptake.

    The result is divided by its mean under ``reference_weights``, or else over gray matter. Only
    that division applies to a ``tracer`` other than FDG, whose peaks need not be in gray matter.
    """
    tissue_uptake = np.array(uptake, np.float32)
    if tracer.family == tracers.FDG:
        for row in tissue_uptake.reshape(-1, uptake.shape[-1]):
            row[:] = get_brain_box().displace(compute_envelope(row), fit_displacement(row))
    weights = get_gray_matter_weights() if reference_weights is None else reference_weights
    tissue_uptake /= (tissue_uptake @ weights)[..., None]
    return tissue_uptake


@cache
def get_gray_matter_weights() -> np.ndarray:
    """Return each standard voxel's read-only fraction of the brain's gray matter."""
    gray = resample_to_standard(load_tissue_maps()[0], Grid(), np.eye(4))
    return make_read_only(gray / gray.sum())


def compute_envelope(uptake: np.ndarray) -> np.ndarray:
    """Return the upper envelope of (voxels,) ``uptake``, which is proportional to it.

    Weighting by the ratio to the local background favors the voxels with the most gray matter.
    Where cortex is thin or sulci are wide, partial volume lowers the mean and raises the detail, so
    adding the detail's magnitude compensates for it.
    """
    box = get_brain_box()
    background = box.smooth(uptake, _BACKGROUND_SIGMA_MM).clip(_UPTAKE_OFFSET)
    detail = uptake - box.smooth(uptake, _DETAIL_SIGMA_MM)
    return np.square(uptake) / background + _DETAIL_WEIGHT * np.abs(detail)


def fit_displacement(uptake: np.ndarray) -> np.ndarray:
    """Return the (3, voxels) displacement, in voxels, that aligns ``uptake`` with the template.

    It is the iterative Lucas-Kanade estimate between the two images' local contrasts.
    """
    box = get_brain_box()
    template_contrast, gradient, inverse_matrices = _build_warp_template()
    displacement = np.zeros_like(gradient)
    for iteration in range(_WARP_ITERATION_COUNT):
        warped = box.displace(uptake, displacement) if iteration else uptake
        residual = _compute_local_contrast(warped) - template_contrast
        sums = box.sum_windows(gradient * residual, _WARP_WINDOW_SIGMA_MM)
        displacement -= np.einsum("ijv,jv->iv", inverse_matrices, sums)
    return displacement


def _compute_local_contrast(uptake: np.ndarray) -> np.ndarray:
    local_mean = get_brain_box().smooth(uptake, _CONTRAST_SIGMA_MM)
    return uptake / (local_mean.clip(0) + _UPTAKE_OFFSET)


@cache
def _build_warp_template() -> tuple[np.ndarray, ...]:
    """Return the template's local contrast, its gradient, and (3, 3, voxels) inverse Hessians."""
    box = get_brain_box()
    target = np.asarray(build_builtin_target().dataobj)
    contrast = _compute_local_contrast(compute_standard_uptake(target, Grid(), np.eye(4)))
    gradient = box.compute_gradient(contrast)
    products = box.sum_windows(gradient[:, None] * gradient, _WARP_WINDOW_SIGMA_MM)
    matrices = np.moveaxis(products, -1, 0) + _WARP_PENALTY * np.eye(3, dtype=np.float32)
    inverse_matrices = np.moveaxis(np.linalg.inv(matrices), 0, -1).copy()
    return tuple(map(make_read_only, (contrast, gradient, inverse_matrices)))
