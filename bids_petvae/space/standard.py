"""The standard representation of a scan: MNI space at 4 mm, for any grid and registration."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from bids_petvae.space.grid import Grid
from bids_petvae.space.read_only import make_read_only
from bids_petvae.space.smoothing import apply_separable
from bids_petvae.space.target import compute_brain_mask

STANDARD_GRID = Grid(4.0)
MIN_MEASURED_FRACTION = 0.75


@dataclass(frozen=True)
class StandardScan:
    """Two (voxels,) arrays over ``get_standard_mask``.

    ``uptake`` is relative to the brain's mean. Where ``fov_mask`` is False, the voxel was outside
    the field of view and is imputed with the cohort's mean uptake.
    """

    uptake: np.ndarray
    fov_mask: np.ndarray

    def has_coverage(self, weights: np.ndarray) -> np.ndarray:
        """Test whether each region in (..., voxels) ``weights`` is sufficiently in view."""
        return weights @ self.fov_mask.astype(np.float32) >= MIN_MEASURED_FRACTION * weights.sum(-1)


@cache
def get_standard_mask() -> np.ndarray:
    """Return the read-only brain mask on ``STANDARD_GRID``."""
    return make_read_only(compute_brain_mask(STANDARD_GRID))


def resample_to_standard(volume: np.ndarray, grid: Grid, to_template: np.ndarray) -> np.ndarray:
    """Resample ``volume`` on ``grid`` to the (voxels,) values in ``get_standard_mask``.

    ``to_template`` (4 x 4) maps the grid's world coordinates to MNI space.
    """
    pooled = apply_separable(np.asarray(volume, np.float32), _build_pooling_matrices(grid))
    if not np.allclose(to_template, np.eye(4)):
        pooled = STANDARD_GRID.resample(
            STANDARD_GRID.create_image(pooled), np.linalg.inv(to_template)
        )
    return pooled[get_standard_mask()]


def resample_from_standard(volume: np.ndarray, grid: Grid, to_template: np.ndarray) -> np.ndarray:
    """Resample ``volume`` on ``STANDARD_GRID`` to a volume on ``grid``.

    ``to_template`` (4 x 4) maps the grid's world coordinates to MNI space.
    """
    if not np.allclose(to_template, np.eye(4)):
        volume = STANDARD_GRID.resample(STANDARD_GRID.create_image(volume), to_template)
    matrices = [pooling.T / pooling.sum(0)[:, None] for pooling in _build_pooling_matrices(grid)]
    return apply_separable(volume, matrices)


def compute_standard_uptake(volume: np.ndarray, grid: Grid, to_template: np.ndarray) -> np.ndarray:
    """Apply ``resample_to_standard`` to ``volume``, and divide the values by their mean."""
    values = resample_to_standard(volume, grid, to_template)
    return values / values.mean()


@cache
def compute_standard_support(grid: Grid) -> np.ndarray:
    """Return the read-only mask of the voxels of ``grid`` that ``resample_to_standard`` reads."""
    weights = np.einsum(
        "abc,ax,by,cz->xyz", get_standard_mask(), *_build_pooling_matrices(grid), optimize=True
    )
    return make_read_only(weights > 0)


@cache
def _build_pooling_matrices(grid: Grid) -> tuple[np.ndarray, ...]:
    """Build triangular weights per axis, which average a finer grid or interpolate a coarser."""
    half_width = max(grid.resolution, STANDARD_GRID.resolution)
    matrices = []
    for size, standard_size in zip(grid.shape, STANDARD_GRID.shape, strict=True):
        inputs = np.arange(size) * grid.resolution
        outputs = (np.arange(standard_size) * STANDARD_GRID.resolution).clip(max=inputs[-1])
        weights = (1 - np.abs(outputs[:, None] - inputs) / half_width).clip(0)
        matrices.append((weights / weights.sum(1, keepdims=True)).astype(np.float32))
    return tuple(map(make_read_only, matrices))
