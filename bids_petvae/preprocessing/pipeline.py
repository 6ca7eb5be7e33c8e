"""Preprocess one scan: average its frames, register it, and resample it to the output grid."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import nibabel as nib
import numpy as np

from bids_petvae.config import tracers
from bids_petvae.config.settings import PreprocessingSettings
from bids_petvae.errors import UnusableScan
from bids_petvae.preprocessing import misalignment, quality
from bids_petvae.preprocessing.attenuation import find_attenuation_error
from bids_petvae.preprocessing.frames import average_frames
from bids_petvae.preprocessing.headers import get_plausible_affines, validate_image
from bids_petvae.preprocessing.metadata import ImageSidecar
from bids_petvae.preprocessing.reading import check_scan, convert_read_error
from bids_petvae.preprocessing.registration.affine import (
    ImagePyramid,
    assess_alignment,
    get_fine_adaptive_registration,
    register_affine,
)
from bids_petvae.preprocessing.registration.gauss_newton import Alignment
from bids_petvae.preprocessing.registration.nonlinear import fit_warp
from bids_petvae.preprocessing.registration.transforms import (
    build_itk_warp_image,
    compute_rms_displacement,
    describe_pose,
    extract_rigid_transform,
)
from bids_petvae.preprocessing.tissue_contrast import find_tracer_mismatch
from bids_petvae.preprocessing.volume import Volume
from bids_petvae.space.compartments import render_compartment_image
from bids_petvae.space.grid import Grid, quantize_array

# 0 marks unmeasured voxels. A denormal replacement would slow down all later arithmetic.
_MEASURED_ZERO = 2.0**-60
# Images on fine grids dominate the size of the output. Quantization halves their file size, with an
# error of about 1% of the noise.
_QUANTIZATION_THRESHOLD_MM = 4.0
_QUANTIZATION_LEVEL_COUNT = 1024


@dataclass(frozen=True)
class PreprocessedScan:
    """A scan on the output grid, with its 4 x 4 transforms in RAS millimeters.

    Attributes
    ----------
    image
        3D float32, linear in uptake. A voxel is 0 exactly when it was not measured.
    to_native
        From the output grid's world to the scan's.
    to_template
        From the output grid's world to the target's: the identity unless registration is rigid.
    warp
        For nonlinear registration, the ITK displacement applied before ``to_native``.
    quality
        ``fit``, which is ``Alignment.local_correlation``, and ``coverage`` of the brain.
    pose
        The head's rotation, shift and size. With no registration, the residual values.
    sidecar
        BIDS fields that describe the averaged image. ``RealignedBy`` (mm) is among them if an
        image that was not to be registered was misaligned, and ``to_native`` corrected it.
    """

    image: nib.Nifti1Image
    to_native: np.ndarray
    to_template: np.ndarray
    warp: nib.Nifti1Image | None
    quality: dict[str, float]
    pose: dict[str, float]
    sidecar: ImageSidecar


def preprocess_scan(
    image: nib.Nifti1Image,
    metadata: Mapping[str, Any],
    target: nib.Nifti1Image,
    settings: PreprocessingSettings,
    tracer: tracers.Tracer = tracers.TRACERS[tracers.FDG],
    *,
    allow_uncorrected: bool = False,
) -> PreprocessedScan:
    """Average, register and resample a 3D or 4D scan, or raise ``UnusableScan`` with the reason.

    ``metadata`` is the BIDS sidecar and may be empty. ``target`` is an image in MNI space;
    pass the same object for every scan, since what is derived from it is cached. It is not used if
    ``tracer`` has an adaptive target. ``allow_uncorrected`` accepts an image whose voxels show that
    it has no attenuation correction.
    """
    image = validate_image(image)
    check_scan(image, metadata, settings, tracer)
    fixed_target = target if tracer.target == "fixed" else None
    try:
        return _run_pipeline(image, metadata, fixed_target, settings, tracer, allow_uncorrected)
    except MemoryError as error:
        raise convert_read_error(error) from error


def _run_pipeline(
    image: nib.Nifti1Image,
    metadata: Mapping[str, Any],
    target: nib.Nifti1Image | None,
    settings: PreprocessingSettings,
    tracer: tracers.Tracer,
    allow_uncorrected: bool,
) -> PreprocessedScan:
    errors = []
    for affine in get_plausible_affines(image):
        scan, sidecar = average_frames(image, affine, metadata, settings.time_window, tracer.window)
        quality.check_voxel_values(scan)
        pyramid = ImagePyramid.from_volume(scan)
        alignment, to_head, error = _register_and_validate(
            pyramid, target, settings.registration, tracer, allow_uncorrected
        )
        if error is None:
            break
        errors.append(error)
    else:
        raise errors[0]

    grid = Grid(settings.resolution)
    to_scan = alignment.to_native
    to_template = np.eye(4)
    field = None
    if settings.registration == "rigid":
        to_scan = extract_rigid_transform(alignment.to_native)
        to_template = np.linalg.solve(alignment.to_native, to_scan)
    if settings.registration == "nonlinear":
        if target is None:
            target = render_compartment_image(
                get_fine_adaptive_registration().fit_compartment_uptake(pyramid.fine, to_scan)
            )
        field = fit_warp(pyramid.fine, target, to_scan, grid)
    if settings.registration == "none":
        correction_mm = compute_rms_displacement(to_scan, np.eye(4))
        if correction_mm:
            sidecar["RealignedBy"] = round(correction_mm, 2)
            to_head = np.linalg.solve(to_scan, to_head)
    is_rescaled = not np.array_equal(affine, image.affine)
    return PreprocessedScan(
        image=_create_output_image(scan, grid, to_scan, field),
        to_native=image.affine @ np.linalg.solve(affine, to_scan) if is_rescaled else to_scan,
        to_template=to_template,
        warp=None if field is None else build_itk_warp_image(field, grid),
        quality={"fit": alignment.local_correlation, "coverage": alignment.coverage},
        pose=describe_pose(to_head),
        sidecar=sidecar,
    )


def _register_and_validate(
    pyramid: ImagePyramid,
    target: nib.Nifti1Image | None,
    registration: str,
    tracer: tracers.Tracer,
    allow_uncorrected: bool,
) -> tuple[Alignment, np.ndarray, UnusableScan | None]:
    """Register ``pyramid``. Return the alignment to use, the best affine fit and any error."""
    alignment = register_affine(pyramid, target)
    # A bright scalp distorts the fitted size, so attenuation is checked before the pose.
    error = (
        (None if allow_uncorrected else find_attenuation_error(pyramid.fine, alignment, tracer))
        or quality.find_alignment_error(alignment, tracer)
        or quality.find_reference_coverage_error(pyramid.fine, alignment, tracer)
        or find_tracer_mismatch(pyramid, alignment, tracer)
    )
    if error or registration != "none":
        return alignment, alignment.to_native, error
    correction = misalignment.compute_alignment_correction(alignment.to_native)
    to_native = np.eye(4) if correction is None else correction
    unregistered = assess_alignment(pyramid, target, to_native)
    error = quality.find_template_space_error(unregistered, alignment)
    return unregistered, alignment.to_native, error


def _estimate_peak_uptake(data: np.ndarray) -> float:
    """Return the 99th percentile of a subsample of ``data``, with NaN counted as 0."""
    sample = data[::3, ::3, ::3]
    return float(np.percentile(np.where(np.isfinite(sample), sample, 0), 99))


def _create_output_image(
    scan: Volume, grid: Grid, to_scan: np.ndarray, field: np.ndarray | None
) -> nib.Nifti1Image:
    """Resample ``scan`` to ``grid`` through ``field`` and ``to_scan``; unmeasured voxels are 0."""
    data = scan.antialias(grid.resolution).sample_on_grid(grid, to_scan, field)
    if grid.resolution < _QUANTIZATION_THRESHOLD_MM:
        peak_uptake = _estimate_peak_uptake(data)
        if peak_uptake > 0:
            step = 2.0 ** round(np.log2(peak_uptake / _QUANTIZATION_LEVEL_COUNT))
            data = quantize_array(data, step)
    data[data == 0] = _MEASURED_ZERO
    data[~np.isfinite(data)] = 0
    return grid.create_image(data)
