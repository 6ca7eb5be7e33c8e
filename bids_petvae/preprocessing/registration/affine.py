"""Affine registration to the target, with head detection and multiple initializations."""

from dataclasses import dataclass
from functools import cache, lru_cache

import nibabel as nib
import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from bids_petvae.errors import DataError
from bids_petvae.preprocessing import quality
from bids_petvae.preprocessing.registration.adaptive_target import AdaptiveRegistration
from bids_petvae.preprocessing.registration.gauss_newton import (
    Alignment,
    GaussNewtonRegistration,
    SamplingGrid,
)
from bids_petvae.preprocessing.registration.transforms import (
    AFFINE,
    BRAIN_CENTER,
    SIMILARITY,
    build_affine,
    compute_rms_displacement,
)
from bids_petvae.preprocessing.volume import Volume
from bids_petvae.space.grid import Grid
from bids_petvae.space.smoothing import apply_separable
from bids_petvae.space.target import compute_brain_mask

FINE_FWHM_MM = 5.0
_COARSE_FWHM_MM = 13.0
# At this correlation, only the anterior-posterior flip, which also fits well, is still tried.
_ACCEPTABLE_CORRELATION = 0.6
_CERTAIN_CORRELATION = 0.8
_HALF_TURN_ABOUT_Z = build_affine(np.diag([-1.0, -1.0, 1.0]), BRAIN_CENTER)
# The offset from a detected blob to the brain if face and neck uptake biases the blob downward.
_SUPERIOR_OFFSET_MM = (0, -10, 25)
# Rotations of 90 degrees or more serve only to detect a wrong orientation in the header.
_INITIAL_ROTATIONS = Rotation.from_rotvec(
    [
        (0, 0, 0),
        *(angle * axis for angle in (35, -35, 180, 90, -90) for axis in np.eye(3)),
        *((0, 127, z) for z in (127, -127)),
    ],
    degrees=True,
).as_matrix()


@dataclass(frozen=True)
class ImagePyramid:
    """A scan at two resolutions, with the cortex near 1, and candidate head centers."""

    fine: Volume
    coarse: Volume
    head_candidates: np.ndarray

    @classmethod
    def from_volume(cls, scan: Volume) -> ImagePyramid:
        """Downsample and scale ``scan``, and detect its head candidates."""
        fine = scan.downsample(3.5, FINE_FWHM_MM).normalize_to_cortex()
        coarse = fine.downsample(7, _COARSE_FWHM_MM)
        return cls(fine, coarse, _find_head_centers(coarse))


def _find_head_centers(scan: Volume) -> np.ndarray:
    """Return the (n, 3) world centers of up to four brain-sized blobs, the strongest first."""
    uptake = scan.data.clip(0, 1)

    def smooth_uptake(sigma: float) -> np.ndarray:
        kernels = [
            ndimage.gaussian_filter1d(np.eye(count), sigma / size, mode="constant", truncate=3)
            for count, size in zip(uptake.shape, scan.voxel_sizes, strict=True)
        ]
        return apply_separable(uptake, kernels)

    blobs = smooth_uptake(35) - smooth_uptake(60)
    peaks = (blobs == ndimage.maximum_filter(blobs, 5)) & (blobs >= blobs.max() / 4)
    return nib.affines.apply_affine(scan.affine, np.argwhere(peaks)[np.argsort(-blobs[peaks])[:4]])


def smooth_target(target: nib.Nifti1Image, fwhm: float) -> np.ndarray:
    """Resample ``target`` to the 2 mm grid and smooth it by ``fwhm`` mm."""
    grid = Grid()
    data = np.nan_to_num(target.get_fdata(dtype=np.float32), posinf=0, neginf=0)
    return grid.smooth(grid.resample(nib.Nifti1Image(data, target.affine)), fwhm)


@lru_cache(maxsize=4)
def _build_target_registrations(
    target: nib.Nifti1Image,
) -> tuple[GaussNewtonRegistration, GaussNewtonRegistration]:
    """Build the coarse and the fine registration to ``target``."""
    coarse = smooth_target(target, _COARSE_FWHM_MM + 1)
    brain = compute_brain_mask(Grid())
    if not coarse[brain].mean() > 1.5 * abs(coarse[~brain].mean()):
        raise DataError(
            f"The registration target {target.get_filename() or ''} shows no brain where MNI "
            "space has one. Give --template an image of the same tracer in MNI space.",
            code="template_not_in_mni_space",
            path=target.get_filename(),
        )
    return (
        GaussNewtonRegistration.from_image(coarse, spacing=10, margin=20, bias_sigma_mm=60),
        GaussNewtonRegistration.from_image(
            smooth_target(target, FINE_FWHM_MM), spacing=6, margin=8, bias_sigma_mm=14
        ),
    )


@cache
def _get_coarse_adaptive_registration() -> AdaptiveRegistration:
    return AdaptiveRegistration(
        SamplingGrid(10, margin=24), _COARSE_FWHM_MM + 1, bias_sigma_mm=60, nonbrain_weight=1
    )


@cache
def build_fine_sampling_grid() -> SamplingGrid:
    """Build the sampling grid of ``get_fine_adaptive_registration``, which is cheap on its own."""
    return SamplingGrid(6, margin=12)


@cache
def get_fine_adaptive_registration() -> AdaptiveRegistration:
    """Return the registration of ``ImagePyramid.fine`` to the adaptive target.

    Skull and scalp have a lower weight: they vary between participants, and may have been cropped.
    """
    return AdaptiveRegistration(
        build_fine_sampling_grid(), FINE_FWHM_MM, bias_sigma_mm=12, nonbrain_weight=0.5
    )


def assess_alignment(
    pyramid: ImagePyramid, target: nib.Nifti1Image | None, to_native: np.ndarray
) -> Alignment:
    """Score ``pyramid`` under ``to_native`` against ``target``, or the adaptive target if None."""
    if target is None:
        return get_fine_adaptive_registration().assess(pyramid.fine, to_native)
    _, fine = _build_target_registrations(target)
    return fine.assess(pyramid.fine, to_native)


def _get_registrations(
    target: nib.Nifti1Image | None,
) -> tuple[GaussNewtonRegistration, ...] | tuple[AdaptiveRegistration, ...]:
    """Return the coarse and the fine registration to ``target``, or to the adaptive one if None."""
    if target is None:
        return _get_coarse_adaptive_registration(), get_fine_adaptive_registration()
    return _build_target_registrations(target)


def register_coarsely(pyramid: ImagePyramid, target: nib.Nifti1Image | None) -> Alignment:
    """Fit a similarity transform to ``pyramid`` from the header's orientation, for a preview."""
    coarse, fine = _get_registrations(target)
    start = build_affine(0.95 * np.eye(3), pyramid.head_candidates[0])
    return fine.assess(pyramid.fine, coarse.align(pyramid.coarse, start, SIMILARITY, tolerance=0.3))


def register_affine(pyramid: ImagePyramid, target: nib.Nifti1Image | None) -> Alignment:
    """Register ``pyramid`` to ``target``, or to the adaptive target if None.

    Return the best alignment, even if it is poor. It never contains a reflection.
    """
    coarse, fine = _get_registrations(target)
    alignments: list[Alignment] = []
    coarse_fits: list[np.ndarray] = []

    def try_initialization(start: np.ndarray) -> bool:
        """Register from ``start``, and return whether the result is new and acceptable."""
        coarse_fit = coarse.align(pyramid.coarse, start, SIMILARITY, tolerance=0.3)
        if any(compute_rms_displacement(coarse_fit, earlier) < 3 for earlier in coarse_fits):
            return False
        coarse_fits.append(coarse_fit)
        to_native = fine.align(pyramid.fine, coarse_fit, AFFINE, 0.03)
        alignments.append(fine.assess(pyramid.fine, to_native))
        return (
            alignments[-1].template_correlation >= _ACCEPTABLE_CORRELATION
            and quality.find_pose_error(alignments[-1]) is None
        )

    head_centers = pyramid.head_candidates
    if target is None:
        head_centers = np.insert(head_centers, 1, head_centers[0] + _SUPERIOR_OFFSET_MM, axis=0)
    starts = (
        build_affine(0.95 * rotation, head_center)
        for rotation in _INITIAL_ROTATIONS
        for head_center in head_centers
    )
    is_acceptable = any(map(try_initialization, starts))
    if is_acceptable and alignments[-1].template_correlation < _CERTAIN_CORRELATION:
        try_initialization(alignments[-1].to_native @ _HALF_TURN_ABOUT_Z)
    return max(alignments, key=lambda alignment: alignment.template_correlation)
