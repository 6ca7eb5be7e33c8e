"""Individual cortical folding, drawn from the template's tissue probabilities.

A smooth Gaussian field is thresholded at the quantiles of the probabilities. Each participant thus
has their own gyri and sulci, and the mean of many participants is the template.
"""

from functools import cache

import numpy as np
from scipy import ndimage, special

from bids_petvae.simulation import patterns
from bids_petvae.simulation.design import CohortDesign
from bids_petvae.simulation.fields import upsample_fields
from bids_petvae.simulation.visit_records import SimulatedVisit
from bids_petvae.space.anatomy import compute_region_mask
from bids_petvae.space.grid import Grid
from bids_petvae.space.read_only import make_read_only
from bids_petvae.space.target import load_tissue_maps

_FOLD_SIGMA_MM = 4.0
_BOUNDARY_WIDTH = 0.6  # The range of the unit-variance field over which tissues mix.
# These mix gray and white matter within a voxel, and have no folds at this scale.
_UNFOLDED_STRUCTURES = ("Deep nuclei", "Ventral diencephalon", "Brainstem", "Cerebellum")


def draw_tissue_maps(visit: SimulatedVisit, design: CohortDesign) -> tuple[np.ndarray, np.ndarray]:
    """Return the gray and white matter fractions of the participant of ``visit`` at 2 mm.

    They are the template's unless ``design`` has individual anatomy.
    """
    gray, white = load_tissue_maps()
    if not design.individual_anatomy:
        return gray, white
    rng = np.random.default_rng([design.seed, 9, visit["person"]])
    white_noise = rng.standard_normal(patterns.GRID.shape, np.float32)
    sigma = _FOLD_SIGMA_MM / patterns.GRID.resolution
    coarse_field = ndimage.gaussian_filter(white_noise, sigma, mode="wrap")
    field = upsample_fields(coarse_field[None], gray.shape)[0].numpy()
    field /= field.std()
    folded_white, folded_brain = (
        (0.5 + (threshold - field) / _BOUNDARY_WIDTH).clip(0, 1)
        for threshold in _compute_thresholds()
    )
    weight = _compute_folding_weight()
    folded_gray = folded_brain - folded_white
    return gray + weight * (folded_gray - gray), white + weight * (folded_white - white)


@cache
def _compute_thresholds() -> np.ndarray:
    """Return the (2, x, y, z) field values below which a voxel is white matter, and is brain."""
    gray, white = load_tissue_maps()
    return make_read_only(special.ndtri(np.clip([white, gray + white], 0, 1)))


@cache
def _compute_folding_weight() -> np.ndarray:
    is_unfolded = compute_region_mask(_UNFOLDED_STRUCTURES, Grid())
    proximity = Grid().smooth(is_unfolded.astype(np.float32), 6)
    return make_read_only((1 - 2 * proximity).clip(0))
