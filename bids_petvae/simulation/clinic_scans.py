"""Render a memory clinic's visit on the participant's own head."""

from typing import NamedTuple

import nibabel as nib
import numpy as np
import torch
from scipy import linalg, ndimage, special
from torch.nn import functional

from bids_petvae.simulation import acquisition, clinic_disease, patterns
from bids_petvae.simulation.clinic_disease import DiseaseState, build_label_values
from bids_petvae.simulation.design import CohortDesign
from bids_petvae.simulation.fields import draw_smooth_noise
from bids_petvae.simulation.heads import VOXEL_SIZE_MM, Head
from bids_petvae.simulation.label_schemes import CORTEX
from bids_petvae.simulation.visit_records import SimulatedVisit
from bids_petvae.space.anatomy import get_region_labels
from bids_petvae.space.grid import get_bounding_box
from bids_petvae.space.smoothing import apply_separable, build_gaussian_kernels

_FLUID_UPTAKE = 0.02
_SCALP_UPTAKE = 0.13
# Relative to the cortex.
_TISSUE_UPTAKE = {
    "Medial temporal lobe": 0.75,
    "Putamen": 1.1,
    "Pallidum": 0.55,
    "Thalamus": 0.9,
    "Cerebellum": 0.85,
    "Brainstem": 0.52,
    "Ventral diencephalon": 0.45,
    "Cerebral white matter": 0.28,
    "Cerebellar white matter": 0.28,
    "Lateral ventricle": _FLUID_UPTAKE,
}
# The change in log uptake per decade, in addition to atrophy.
_AGE_EFFECTS = {
    "Frontal lobe": -0.02,
    "Anterior cingulate": -0.05,
    "Middle cingulate": -0.025,
    "Insula": -0.04,
    "Caudate": -0.045,
    "Superior temporal": -0.02,
    "Temporal pole": -0.015,
}
_ATROPHIC_FRACTION = 0.25  # Of a disease's loss, which is concentrated at the pial surface.
_SCALP_DEPTHS_MM = (8.0, 15.0)
_SCALP_SIGMA_MM = 8.0
_FWHMS_MM = {"A": 5.0, "B": 8.0, "C": 6.5}


class ClinicScan(NamedTuple):
    """A scan, the head's atlas labels in the scan's world coordinates, and the true pose."""

    image: nib.Nifti1Image
    labels: nib.Nifti1Image
    pose: dict[str, float]


def render_clinic_scan(
    visit: SimulatedVisit, head: Head, state: DiseaseState, design: CohortDesign
) -> ClinicScan:
    """Render ``visit`` on ``head`` with the disease ``state``, on the scanner of its site."""
    visit_rng = np.random.default_rng([design.seed, 2, visit["person"], visit["visit"]])
    fluid_fraction = _enlarge_ventricles(head.labels, visit["ventricles"])
    uptake = _render_brain_uptake(visit, head, state, design, visit_rng)
    uptake += fluid_fraction * (_FLUID_UPTAKE - uptake)
    uptake += _render_extracerebral_uptake(head)

    pose = acquisition.draw_pose(visit_rng)
    head_to_scan = acquisition.build_pose_affine(pose) @ _build_upright_affine(head)
    site = acquisition.SITES[visit["site"]]
    affine, shape = acquisition.build_scan_grid(site, design)
    data = _resample_volume(uptake, np.linalg.solve(head_to_scan @ head.affine, affine), shape)
    fwhm = _FWHMS_MM.get(visit["site"], site.fwhm)
    image = acquisition.acquire_image(data, affine, site._replace(fwhm=fwhm), design, visit_rng)
    labels = np.where(fluid_fraction > 0.5, _find_ventricle_labels(head), head.labels)
    return ClinicScan(image, nib.Nifti1Image(labels, head_to_scan @ head.affine), pose)


def _build_upright_affine(head: Head) -> np.ndarray:
    """Build the rigid transform that centers and orients ``head`` like the template."""
    rotation, _ = linalg.polar(head.to_template[:3, :3])
    center = nib.affines.apply_affine(np.linalg.inv(head.to_template), acquisition.BRAIN_CENTER)
    return nib.affines.from_matvec(rotation, acquisition.BRAIN_CENTER - rotation @ center)


def _render_brain_uptake(
    visit: SimulatedVisit,
    head: Head,
    state: DiseaseState,
    design: CohortDesign,
    visit_rng: np.random.Generator,
) -> np.ndarray:
    """Apply normal variation, age, thinning, site and disease to each tissue's uptake."""
    participant_rng = np.random.default_rng([design.seed, 1, visit["person"]])
    decades = (visit["brain_age"] - 72 + participant_rng.normal(0, 2.5)) / 10
    regional_change = decades * build_label_values(_AGE_EFFECTS)
    regional_change += clinic_disease.draw_regional_noise(participant_rng, 0.04, 0.03)
    regional_change += clinic_disease.draw_regional_noise(visit_rng, 0.012, 0.004)
    regional_uptake = build_label_values(_TISSUE_UPTAKE, 1.0) * np.exp(regional_change)
    texture = 0.025 * draw_smooth_noise(participant_rng, 1, 12, patterns.GRID.shape)[0].numpy()
    field = texture + design.site_effect * acquisition.render_site_bias(visit["site"])

    indices = np.nonzero(head.labels)
    labels = head.labels[indices]
    to_grid = np.linalg.solve(patterns.GRID.affine, head.to_template @ head.affine)
    grid_points = nib.affines.apply_affine(to_grid, np.transpose(indices)).round().astype(int)
    grid_indices = np.ravel_multi_index(tuple(grid_points.T), patterns.GRID.shape, mode="clip")
    is_cortex = np.isin(labels, get_region_labels(CORTEX))
    exposure = 0.1 + _smooth_volume(head.labels == 0, 2.5)[indices]
    exposure = np.where(is_cortex, exposure / exposure[is_cortex].mean(), 1)
    change = state.compute_change(labels, grid_indices)
    change *= 1 + _ATROPHIC_FRACTION * (exposure - 1)
    log_change = field.ravel()[grid_indices] - visit["thinning"] * exposure * is_cortex
    uptake = np.zeros(head.labels.shape, np.float32)
    uptake[indices] = regional_uptake[labels] * np.exp(log_change) * (1 + change)
    return uptake


def _enlarge_ventricles(labels: np.ndarray, growth_mm: float) -> np.ndarray:
    """Return the fraction of each white matter voxel within ``growth_mm`` of the ventricles."""
    fraction = np.zeros(labels.shape, np.float32)
    is_ventricle = np.isin(labels, get_region_labels(["Lateral ventricle"]))
    if not is_ventricle.any():
        return fraction
    box = get_bounding_box(is_ventricle, margin=3)
    distance = ndimage.distance_transform_edt(~is_ventricle[box])
    is_white = np.isin(labels[box], get_region_labels(["Cerebral white matter"]))
    fraction[box] = is_white * (growth_mm / VOXEL_SIZE_MM + 1 - distance).clip(0, 1)
    return fraction


def _find_ventricle_labels(head: Head) -> np.ndarray:
    """Return the label of the lateral ventricle on the side of each white matter voxel."""
    lookup = np.zeros(256, np.uint8)
    lookup[get_region_labels(["Cerebral white matter"])] = get_region_labels(["Lateral ventricle"])
    return lookup[head.labels]


def _render_extracerebral_uptake(head: Head) -> np.ndarray:
    """Render the fluid around the brain, and a scalp at a constant depth from its envelope."""
    is_brain = head.labels > 0
    envelope = _smooth_volume(is_brain, 3.0) > 0.4
    # The smoothed envelope falls off as the normal distribution function of the depth.
    proximity = _smooth_volume(envelope, _SCALP_SIGMA_MM)
    inner_level, outer_level = special.ndtr(-np.array(_SCALP_DEPTHS_MM) / _SCALP_SIGMA_MM)
    uptake = np.where(proximity < inner_level, _SCALP_UPTAKE, _FLUID_UPTAKE)
    return (uptake * ((proximity > outer_level) & ~is_brain)).astype(np.float32)


def _smooth_volume(volume: np.ndarray, sigma_mm: float) -> np.ndarray:
    kernels = build_gaussian_kernels(volume.shape, sigma_mm / VOXEL_SIZE_MM)
    return apply_separable(volume.astype(np.float32), kernels)


def _resample_volume(volume: np.ndarray, to_volume: np.ndarray, shape: np.ndarray) -> np.ndarray:
    """Sample ``volume`` trilinearly at the ``shape`` voxels that ``to_volume`` maps to its own."""
    half_extent = (np.array(volume.shape) - 1) / 2
    from_normalized = nib.affines.from_matvec(np.diag(half_extent), half_extent)
    to_normalized = np.linalg.solve(from_normalized, to_volume)
    # torch's sampling coordinates run from -1 to 1 over the volume, last axis first.
    matrix = torch.from_numpy(to_normalized[2::-1].astype(np.float32))
    x, y, z = (torch.arange(size)[:, None] * matrix[:, axis] for axis, size in enumerate(shape))
    points = x[:, None, None] + y[:, None] + (z + matrix[:, 3])
    batch = torch.from_numpy(volume)[None, None]
    return functional.grid_sample(batch, points[None], "bilinear", "zeros", True)[0, 0].numpy()
