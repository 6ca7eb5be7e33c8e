"""Render a simulated visit as a PET scan in native space."""

import nibabel as nib
import numpy as np
import torch
from scipy import ndimage
from torch.nn import functional

from bids_petvae.config.tracers import FDG
from bids_petvae.simulation import acquisition, pathology, patterns, variants
from bids_petvae.simulation.design import CohortDesign
from bids_petvae.simulation.fields import draw_smooth_noise, upsample_fields
from bids_petvae.simulation.folding import draw_tissue_maps
from bids_petvae.simulation.visit_records import SimulatedVisit
from bids_petvae.space.grid import Grid
from bids_petvae.space.target import GRAY_TO_WHITE_RATIO, compute_brain_mask, load_tissue_maps

_REFERENCE_AGE_YEARS = 72  # The age effect on FDG uptake is linear, and 0 at this age.
_PLAIN_WARP_STD_MM = 1.5
_INDIVIDUAL_WARP_STD_MM = 1.9


def build_builtin_anatomy() -> np.ndarray:
    """Build FDG uptake on the 2 mm grid from gray matter, white matter and a faint scalp."""
    gray, white = load_tissue_maps()
    distance_mm = ndimage.distance_transform_edt(~compute_brain_mask(Grid()), sampling=2)
    scalp = 0.5 * np.exp(-(((distance_mm - 11) / 4) ** 2)) + 0.15 * (distance_mm < 14)
    return (GRAY_TO_WHITE_RATIO * gray + white + scalp).astype(np.float32)


def render_scan(
    visit: SimulatedVisit, anatomy: np.ndarray, design: CohortDesign
) -> tuple[nib.Nifti1Image, dict[str, float]]:
    """Render ``visit``, a row of ``draw_visits(design)``. Return the image and the true head pose.

    ``anatomy`` is the FDG uptake on the 2 mm grid. For other tracers it is ignored, and the uptake
    is drawn for each participant.
    """
    participant_rng = np.random.default_rng([design.seed, 1, visit["person"]])
    visit_rng = np.random.default_rng([design.seed, 2, visit["person"], visit["visit"]])
    site = acquisition.SITES[visit["site"]]
    is_fdg = design.tracer == FDG
    uptake = _render_uptake(visit, anatomy, design, participant_rng, visit_rng)
    ventricle_field = None
    if design.variants:
        ventricle_field = (
            np.float32(visit["ventricles"]) * variants.compute_ventricle_displacement()
        )

    affine, shape = acquisition.build_scan_grid(site, design)
    pose = acquisition.draw_pose(visit_rng)
    scales = visit["head_scale"] * participant_rng.normal(1, 0.025, 3)
    to_native = acquisition.build_pose_affine(pose, scales)
    padding_mode = "zeros" if is_fdg else "border"
    data = _resample_to_native(
        uptake,
        np.linalg.solve(to_native, affine),
        shape,
        participant_rng,
        _INDIVIDUAL_WARP_STD_MM if design.individual_anatomy else _PLAIN_WARP_STD_MM,
        ventricle_field,
        padding_mode,
    )
    return acquisition.acquire_image(data, affine, site, design, visit_rng), pose


def _render_uptake(
    visit: SimulatedVisit,
    anatomy: np.ndarray,
    design: CohortDesign,
    participant_rng: np.random.Generator,
    visit_rng: np.random.Generator,
) -> torch.Tensor:
    """Apply the effects of site, disease, age and cortical thinning on the 2 mm grid."""
    log_change = acquisition.render_site_bias(visit["site"]) * design.site_effect
    zero_weights = np.zeros((len(patterns.REGIONS), 2))
    if design.tracer != FDG:
        anatomy = pathology.render_head_uptake(visit, design)
        log_change += _render_log_change(
            zero_weights, _REFERENCE_AGE_YEARS, participant_rng, visit_rng
        )
        if design.variants:
            log_change += variants.render_infarct(visit)
    elif design.variants:
        log_change += _render_log_loss(visit, design) + variants.render_infarct(visit)
        log_change += _render_log_change(
            zero_weights, visit["brain_age"], participant_rng, visit_rng
        )
    else:
        weights = _draw_pattern_weights(visit, participant_rng)
        log_change += _render_log_change(weights, visit["age"], participant_rng, visit_rng)
    if design.tracer == FDG and design.individual_anatomy:
        gray_change, white_change = np.subtract(draw_tissue_maps(visit, design), load_tissue_maps())
        anatomy = anatomy + GRAY_TO_WHITE_RATIO * gray_change + white_change
    if design.variants:
        log_thinning = np.float32(-visit["thinning"]) * variants.compute_csf_proximity()
        anatomy = anatomy * np.exp(log_thinning)
    return torch.from_numpy(anatomy) * upsample_fields(np.exp(log_change)[None], anatomy.shape)[0]


def compute_true_loss(visit: SimulatedVisit, design: CohortDesign) -> np.ndarray:
    """Return the fractional change due to disease at ``visit``, on ``patterns.GRID``.

    Negative values are a loss of uptake. ``design`` provides the seed.
    """
    return np.expm1(_render_log_loss(visit, design))


def _render_log_loss(visit: SimulatedVisit, design: CohortDesign) -> np.ndarray:
    """Render the variant's loss of log uptake, modulated by the participant's noise field."""
    participant_rng = np.random.default_rng([design.seed, 3, visit["person"]])
    noise = draw_smooth_noise(participant_rng, 1, 10, patterns.GRID.shape)[0].numpy()
    weights = variants.compute_disease_weights(visit, participant_rng)
    return patterns.render_pattern(weights) * np.exp(0.2 * noise)


def _draw_pattern_weights(
    visit: SimulatedVisit, participant_rng: np.random.Generator
) -> np.ndarray:
    """Draw the (regions, hemispheres) disease weights in a cohort without variants."""
    loadings = patterns.get_pattern_loadings(visit["pattern"])
    region_count = len(loadings)
    expression = participant_rng.normal(1, 0.3, (region_count, 1))
    expression = expression * (1 + participant_rng.normal(0, 0.15) * np.r_[-1, 1])
    return visit["severity"] * loadings * expression


def _render_log_change(
    weights: np.ndarray,
    age: float,
    participant_rng: np.random.Generator,
    visit_rng: np.random.Generator,
) -> np.ndarray:
    """Add the ``age`` effect and normal variation to ``weights`` in place, and render them."""
    region_count = len(weights)
    decades = (age - _REFERENCE_AGE_YEARS + participant_rng.normal(0, 2.5)) / 10
    weights += decades * patterns.get_pattern_loadings("age", region_count)
    weights += participant_rng.normal(0, 0.03, (region_count, 1)) + participant_rng.normal(
        0, 0.012, (region_count, 2)
    )
    weights += visit_rng.normal(0, 0.012, (region_count, 1))
    shape = patterns.GRID.shape
    coarse_texture = draw_smooth_noise(participant_rng, 1, 7, shape)
    fine_texture = draw_smooth_noise(participant_rng, 1, 18, shape)
    texture = 0.025 * coarse_texture + 0.03 * fine_texture
    return patterns.render_pattern(weights) + texture[0].numpy()


def _resample_to_native(
    uptake: torch.Tensor,
    to_mni: np.ndarray,
    shape: np.ndarray,
    participant_rng: np.random.Generator,
    warp_std_mm: float,
    ventricle_field: np.ndarray | None,
    padding_mode: str,
) -> np.ndarray:
    """Resample ``uptake`` to native voxels through ``to_mni`` and a participant's random warp.

    ``warp_std_mm`` is the warp's standard deviation per axis. ``ventricle_field`` is an additional
    (3, x, y, z) displacement in millimeters over the whole volume. ``padding_mode`` is that of
    ``grid_sample``: ``border`` extends the neck.
    """
    half_extent = Grid().resolution * (np.array(uptake.shape) - 1) / 2
    # torch's sampling coordinates run from -1 to 1 over the volume, last axis first.
    to_normalized = np.linalg.solve(
        nib.affines.from_matvec(np.diag(half_extent), Grid().affine[:3, 3] + half_extent), to_mni
    )
    control_points = np.stack(
        np.meshgrid(*[np.linspace(0, n - 1, 32) for n in shape], indexing="ij"), -1
    )
    normalized_points = nib.affines.apply_affine(to_normalized, control_points)[..., ::-1].astype(
        np.float32
    )
    warp_std = torch.tensor(warp_std_mm / half_extent[::-1]).view(3, 1, 1, 1)
    warp = draw_smooth_noise(participant_rng, 3, 8, (16, 16, 16)) * warp_std
    control_grid = torch.from_numpy(normalized_points)[None]
    displacement = functional.grid_sample(
        warp.float()[None], control_grid, "bilinear", "border", True
    )[0]
    if ventricle_field is not None:
        field = torch.from_numpy(
            (ventricle_field / half_extent[:, None, None, None])[::-1].astype(np.float32)
        )
        displacement += functional.grid_sample(
            field[None], control_grid, "bilinear", "border", True
        )[0]
    points = upsample_fields(
        np.moveaxis(normalized_points, -1, 0) + displacement.numpy(), shape
    ).permute(1, 2, 3, 0)
    sampled = functional.grid_sample(
        uptake[None, None], points[None], "bilinear", padding_mode, True
    )
    return sampled[0, 0].numpy()
