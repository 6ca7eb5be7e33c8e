"""The simulated scanners: field of view, head pose, resolution, systematic errors and noise."""

from typing import NamedTuple

import nibabel as nib
import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from bids_petvae.config.tracers import FDG
from bids_petvae.simulation import patterns
from bids_petvae.simulation.design import CohortDesign
from bids_petvae.simulation.fields import draw_smooth_noise
from bids_petvae.space.smoothing import FWHM_PER_SIGMA, apply_separable, build_gaussian_kernels

BRAIN_CENTER = np.array([0.0, -20.0, 6.0])
_FIELD_OF_VIEW_MM = np.array([200.0, 228.0, 176.0])
_NON_FDG_NOISE_FACTOR = 1.5  # The noise of an amyloid or tau scan relative to FDG.
_ANGLE_COLUMNS = ("pitch", "roll", "yaw")
_SHIFT_COLUMNS = ("shift_x", "shift_y", "shift_z")
_SCATTER_SIGMA_MM = 25.0
_BRAIN_RADIUS_MM = 70.0


class ScannerErrors(NamedTuple):
    """The systematic errors of a reconstruction, which resolution matching does not remove.

    ``scatter`` is the fraction of counts that is spread widely; it is negative if overcorrected.
    ``radial`` is the log gain at the brain's radius relative to the scanner's axis, ``axial`` that
    at one radius above the center, and ``anterior`` that at one radius in front of it. ``contrast``
    is the exponent of the intensity, and ``noise_factor`` multiplies the noise.
    """

    scatter: float
    radial: float
    axial: float
    anterior: float
    contrast: float
    noise_factor: float


class Site(NamedTuple):
    """A scanner. Sites do not depend on the seed, so that different cohorts can share them."""

    voxel_sizes: tuple[float, float, float]
    fwhm: float
    noise_std: float
    is_flipped: bool
    errors: ScannerErrors


SITES = {
    "A": Site((2.0, 2.0, 2.4), 5.5, 0.06, False, ScannerErrors(0.0, 0.03, 0.0, 0.02, 1.06, 0.8)),
    "B": Site((2.3, 2.3, 3.2), 7.0, 0.05, True, ScannerErrors(0.1, -0.04, 0.04, 0.0, 0.95, 1.5)),
    "C": Site((2.1, 2.1, 2.0), 6.2, 0.07, True, ScannerErrors(-0.05, 0.0, -0.04, -0.02, 1.0, 1.1)),
    "D": Site((2.6, 2.6, 3.4), 9.0, 0.05, False, ScannerErrors(0.14, 0.05, -0.02, 0.03, 0.92, 1.6)),
    "E": Site((1.8, 1.8, 2.0), 4.5, 0.08, True, ScannerErrors(-0.03, -0.03, 0.03, -0.03, 1.1, 0.7)),
}


def build_scan_grid(site: Site, design: CohortDesign) -> tuple[np.ndarray, np.ndarray]:
    """Return the affine and the shape of an image from ``site``, centered on the origin."""
    voxel_sizes = np.array([design.voxel_size] * 3 if design.voxel_size else site.voxel_sizes)
    shape = np.round(_FIELD_OF_VIEW_MM / voxel_sizes).astype(int)
    steps = voxel_sizes * (-1 if site.is_flipped else 1, 1, 1)
    return nib.affines.from_matvec(np.diag(steps), -steps * (shape - 1) / 2), shape


def draw_pose(rng: np.random.Generator) -> dict[str, float]:
    """Draw a head's rotations in degrees and shifts in millimeters from ``rng``."""
    angles = rng.normal(0, (7, 3, 3))
    shift = rng.normal(0, (4, 4, 2.5))
    return dict(zip(_ANGLE_COLUMNS + _SHIFT_COLUMNS, [*angles, *shift], strict=True))


def build_pose_affine(pose: dict[str, float], scales: np.ndarray | float = 1.0) -> np.ndarray:
    """Build the affine that scales an upright head by ``scales``, and moves it to ``pose``."""
    angles = [pose[name] for name in _ANGLE_COLUMNS]
    shift = [pose[name] for name in _SHIFT_COLUMNS]
    linear = Rotation.from_euler("xyz", angles, degrees=True).as_matrix() * scales
    return nib.affines.from_matvec(linear, shift - linear @ BRAIN_CENTER)


def render_site_bias(name: str) -> np.ndarray:
    """Render the bias field of the site ``name``, as from attenuation or scatter correction."""
    return draw_smooth_noise(np.random.default_rng(ord(name)), 1, 5, patterns.GRID.shape)[0].numpy()


def acquire_image(
    uptake: np.ndarray,
    affine: np.ndarray,
    site: Site,
    design: CohortDesign,
    rng: np.random.Generator,
) -> nib.Nifti1Image:
    """Image ``uptake``, on the grid ``affine``, with the blur, errors and noise of ``site``."""
    voxel_sizes = np.abs(np.diag(affine)[:3])
    data = ndimage.gaussian_filter(uptake, site.fwhm / FWHM_PER_SIGMA / voxel_sizes)
    noise_std = site.noise_std if design.tracer == FDG else _NON_FDG_NOISE_FACTOR * site.noise_std
    if design.scanner_effects:
        data = apply_scanner_errors(data, affine, site.errors)
        noise_std *= site.errors.noise_factor
    data /= np.percentile(data[::3, ::3, ::3], 95)
    noise = ndimage.gaussian_filter(rng.standard_normal(data.shape, np.float32), 1.7 / voxel_sizes)
    data += noise * (noise_std / noise.std()) * np.sqrt(np.abs(data))
    image = nib.Nifti1Image(np.round(data * 4000).clip(max=2**15 - 1).astype(np.int16), affine)
    image.set_qform(affine, code="scanner")
    image.header.set_slope_inter(rng.lognormal(1.3, 0.25), 0)
    image.header.set_xyzt_units("mm", "sec")
    return image


def apply_scanner_errors(data: np.ndarray, affine: np.ndarray, errors: ScannerErrors) -> np.ndarray:
    """Apply the scatter, gradients and contrast in ``errors`` to ``data`` on the grid ``affine``.

    The gradients are fixed to the scanner, so their effect on a brain depends on its pose.
    """
    steps = np.diag(affine)[:3]
    kernels = [
        build_gaussian_kernels([size], _SCATTER_SIGMA_MM / abs(step))[0]
        for size, step in zip(data.shape, steps, strict=True)
    ]
    scattered = data + errors.scatter * (apply_separable(data, kernels) - data)
    axis_indices: tuple[np.ndarray, ...] = np.indices(data.shape, sparse=True)
    x, y, z = (
        (axis_indices[axis] * steps[axis] + affine[axis, 3]) / _BRAIN_RADIUS_MM for axis in range(3)
    )
    transaxial_gain = np.exp(errors.radial * (x**2 + y**2) + errors.anterior * y)
    gain = transaxial_gain * np.exp(errors.axial * z)
    return (gain * scattered.clip(0) ** errors.contrast).astype(np.float32)
