"""Simulated amyloid and tau uptake: specific binding, white matter, scalp and off-target uptake.

Extracerebral uptake is modeled differently from the adaptive target and varies between
participants, so that registration is not tested on its own model.
"""

from functools import cache
from typing import NamedTuple

import nibabel as nib
import numpy as np
from scipy import ndimage, special

from bids_petvae.config import tracers
from bids_petvae.simulation import patterns, variants
from bids_petvae.simulation.design import CohortDesign
from bids_petvae.simulation.fields import draw_smooth_noise, upsample_fields
from bids_petvae.simulation.folding import draw_tissue_maps
from bids_petvae.simulation.visit_records import SimulatedVisit
from bids_petvae.space.anatomy import compute_region_mask
from bids_petvae.space.grid import Grid
from bids_petvae.space.target import compute_brain_mask, load_tissue_maps


class TracerRetention(NamedTuple):
    """A tracer's uptake before smoothing, relative to cerebellar gray matter.

    ``binding`` is the cortical increase at maximum pathology. ``striatum`` is also an increase, as
    is ``off_target`` in the eyes, sinuses and skull base.
    """

    binding: float
    white: float
    scalp: float
    skull: float
    meninges: float = 0.0
    striatum: float = 0.1
    choroid_plexus: float = 0.0
    off_target: float = 0.5


RETENTION = {
    "AV45": TracerRetention(binding=1.1, white=2.2, scalp=0.9, skull=0.8),
    "FBB": TracerRetention(binding=1.3, white=2.1, scalp=0.8, skull=0.6),
    "FMM": TracerRetention(binding=1.6, white=2.6, scalp=1.0, skull=0.5),
    "PIB": TracerRetention(binding=2.0, white=1.9, scalp=0.6, skull=0.3, meninges=0.2),
    "AV1451": TracerRetention(
        binding=1.5,
        white=1.15,
        scalp=0.6,
        skull=0.6,
        meninges=0.2,
        striatum=0.6,
        choroid_plexus=1.2,
        off_target=1.3,
    ),
    "MK6240": TracerRetention(
        binding=3.0,
        white=0.85,
        scalp=0.6,
        skull=0.7,
        meninges=1.3,
        striatum=0.0,
        choroid_plexus=0.1,
        off_target=2.5,
    ),
}
# Groups of regions, the stage at which they reach half of their final amyloid load, and that load.
# Stages are on the scale of severity.
_AMYLOID_STAGES = (
    (("Cingulate cortex", "Precuneus", "Medial orbitofrontal"), 0.2, 1.0),
    (("Frontal lobe", "Parietal lobe", "Lateral temporal lobe", "Insular cortex"), 0.35, 0.9),
    (("Caudate", "Putamen"), 0.55, 0.8),
    (("Sensorimotor cortex", "Occipital lobe"), 0.75, 0.65),
    (("Medial temporal lobe", "Thalamus"), 0.6, 0.3),
)
# Right-hemisphere centers and Gaussian widths in mm, mirrored to the left.
_OFF_TARGET_BLOBS = (((33, 58, -38), 8), ((6, 48, -48), 10), ((4, -6, -42), 6), ((52, 12, -52), 9))
_CHOROID_PLEXUS_BLOB = ((28, -36, 2), 5)
_ENTORHINAL_BLOB = ((25, -8, -28), 10)


def compute_specific_binding(visit: SimulatedVisit, design: CohortDesign) -> np.ndarray:
    """Return the specific binding of the tracer of ``design`` at ``visit``, on ``patterns.GRID``.

    It is added to a cerebral gray matter uptake of 1.
    """
    rng = np.random.default_rng([design.seed, 3, visit["person"]])
    noise = draw_smooth_noise(rng, 1, 10, patterns.GRID.shape)[0].numpy()
    is_amyloid = tracers.get_tracer(design.tracer).family == tracers.AMYLOID
    render_load = _render_amyloid_load if is_amyloid else _render_tau_load
    load = render_load(visit, rng) * np.exp(0.15 * noise)
    binding = RETENTION[design.tracer].binding * load * rng.lognormal(0, 0.15)
    return binding.astype(np.float32)


def _render_amyloid_load(visit: SimulatedVisit, rng: np.random.Generator) -> np.ndarray:
    """Render the amyloid load, which precedes symptoms and plateaus; some controls are positive."""
    stage = visit["severity"] * {"AD": 1, "DLB": 0.3}.get(visit["pattern"], 0)
    stage += rng.normal(-0.12, 0.28)
    loads = [
        max_load * special.expit(7 * (stage - midpoint + rng.normal(0, 0.08)))
        for _, midpoint, max_load in _AMYLOID_STAGES
    ]
    return np.tensordot(loads, _compute_amyloid_region_fractions(), 1)


def _render_tau_load(visit: SimulatedVisit, rng: np.random.Generator) -> np.ndarray:
    """Render the tau load: entorhinal, in part age-related, then in the hypometabolic regions."""
    severity = visit["severity"] * {"AD": 1, "DLB": 0.25}.get(visit["pattern"], 0)
    stage = max(severity + rng.normal(0, 0.12), 0)
    state: SimulatedVisit = {
        "pattern": "AD",
        "severity": stage,
        "variant": "typical",
        "asymmetry": rng.normal(0, 0.15),
    }
    if visit["pattern"] == "AD":
        state["variant"] = visit.get("variant", state["variant"])
        state["asymmetry"] = visit.get("asymmetry", state["asymmetry"])
    weights = variants.compute_disease_weights(state, rng)
    neocortical_load = patterns.render_pattern(weights / -variants.MAX_LOG_UPTAKE_LOSS)
    brain_age = visit.get("brain_age", visit["age"])
    entorhinal_load = special.expit(6 * (stage + (brain_age - 72) / 100 - 0.35))
    entorhinal_map = _render_blobs(patterns.GRID, _ENTORHINAL_BLOB)
    return 1.3 * np.tanh(neocortical_load / 1.3) + 0.6 * entorhinal_load * entorhinal_map


def render_head_uptake(visit: SimulatedVisit, design: CohortDesign) -> np.ndarray:
    """Render the uptake of the tracer of ``design`` at ``visit``, on the 2 mm grid."""
    rng = np.random.default_rng([design.seed, 4, visit["person"]])
    tracer = RETENTION[design.tracer]
    gray, white = draw_tissue_maps(visit, design)
    maps = _build_head_maps()
    decades = (visit.get("brain_age", visit["age"]) - 72) / 10

    def draw_factor(log_std: float) -> np.float32:
        return np.float32(rng.lognormal(0, log_std))

    binding = upsample_fields(compute_specific_binding(visit, design)[None], gray.shape)[0].numpy()
    uptake = gray * (1 + maps.cerebrum * (binding + draw_factor(0.04) - 1))
    uptake += white * (tracer.white * draw_factor(0.07)) + maps.fluid * 0.15
    uptake += maps.striatum * (tracer.striatum * draw_factor(0.25) * (1 + 0.25 * decades))
    uptake += maps.choroid_plexus * (tracer.choroid_plexus * draw_factor(0.6))
    uptake += maps.off_target * (tracer.off_target * draw_factor(0.4))

    shell = np.nonzero((maps.depth > 0) & (maps.depth < 26))
    noise = draw_smooth_noise(rng, 3, 6, patterns.GRID.shape).numpy()
    x, y, z = (index // 2 for index in shell)
    thickness, meninges, marrow = noise[:, x, y, z]
    depth = maps.depth[shell] * np.exp(0.08 * thickness) * draw_factor(0.1)
    extracerebral = (
        tracer.meninges * draw_factor(0.5) * np.exp(0.5 * meninges - np.square((depth - 4) / 2))
    )
    extracerebral += (
        tracer.skull * draw_factor(0.4) * np.exp(0.4 * marrow - np.square((depth - 8) / 2.5))
    )
    scalp = tracer.scalp * draw_factor(0.25)
    extracerebral += (
        scalp * np.exp(-np.square(np.square((depth - 14) / 3.5))) * (1 - maps.neck[shell])
    )
    uptake[shell] += extracerebral
    uptake += scalp * maps.neck
    # Resampling replicates each face of the grid outward.
    uptake[[0, -1]] = 0
    uptake[:, [0, -1]] = 0
    return uptake.astype(np.float32)


@cache
def _compute_amyloid_region_fractions() -> np.ndarray:
    """Return each group's (groups, x, y, z) fraction of the labeled tissue around each voxel."""
    is_assigned = np.zeros(patterns.GRID.shape, bool)
    masks = []
    for regions, *_ in _AMYLOID_STAGES:
        masks.append(compute_region_mask(regions, patterns.GRID) & ~is_assigned)
        is_assigned |= masks[-1]
    smoothed_masks = np.array([patterns.GRID.smooth(mask.astype(np.float32), 10) for mask in masks])
    fractions = smoothed_masks / (smoothed_masks.sum(0) + 0.02)
    fractions.flags.writeable = False
    return fractions


class _HeadMaps(NamedTuple):
    """Maps on the 2 mm grid. ``depth`` is the distance in mm outside the brain."""

    depth: np.ndarray
    cerebrum: np.ndarray
    fluid: np.ndarray
    striatum: np.ndarray
    choroid_plexus: np.ndarray
    off_target: np.ndarray
    neck: np.ndarray


@cache
def _build_head_maps() -> _HeadMaps:
    grid = Grid()
    brain = compute_brain_mask(grid)
    x, y, z = np.moveaxis(_compute_world_coordinates(grid), -1, 0)
    depth = ndimage.distance_transform_edt(~brain, grid.resolution)
    hindbrain = ndimage.binary_dilation(compute_region_mask(["Cerebellum", "Brainstem"], grid))
    maps = _HeadMaps(
        depth=depth,
        cerebrum=~hindbrain,
        fluid=brain * (1 - np.add(*load_tissue_maps())).clip(0),
        striatum=compute_region_mask(["Caudate", "Putamen", "Pallidum"], grid),
        choroid_plexus=_render_blobs(grid, _CHOROID_PLEXUS_BLOB),
        off_target=_render_blobs(grid, *_OFF_TARGET_BLOBS) * (depth > 2),
        neck=(np.hypot(x / 70, (y + 10) / 90) < 1) & (z < -25) & (depth > 10),
    )
    maps = _HeadMaps(*(array.astype(np.float32) for array in maps))
    for array in maps:
        array.flags.writeable = False
    return maps


def _compute_world_coordinates(grid: Grid) -> np.ndarray:
    return nib.affines.apply_affine(grid.affine, np.moveaxis(np.indices(grid.shape), 0, -1))


@cache
def _render_blobs(grid: Grid, *blobs: tuple[tuple[int, int, int], int]) -> np.ndarray:
    """Render the (center, width) Gaussian ``blobs`` and their mirror images on ``grid``."""
    world = _compute_world_coordinates(grid).astype(np.float32)
    distances = [np.square((world - center) / width).sum(-1) for center, width in blobs]
    right = np.exp(-np.min(distances, axis=0) / 2)
    bilateral = np.maximum(right, right[::-1]).round(4)
    bilateral.flags.writeable = False
    return bilateral
