"""A left-right symmetric subdivision of the atlas's gray matter into parcels of a few milliliters.

Stored disease models are indexed by these parcels, so their definition must not change.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from scipy import sparse

from bids_petvae.space.anatomy import REGIONS, REPORTED_REGIONS, compute_label_fractions
from bids_petvae.space.smoothing import FWHM_PER_SIGMA, apply_separable, build_gaussian_kernels
from bids_petvae.space.standard import STANDARD_GRID, get_standard_mask
from bids_petvae.space.volume_stacks import unmask_values

_PARCEL_VOLUME_ML = 5.0
_KERNEL_LENGTHS_MM = (10.0, 22.0, 50.0)
_RENDERING_FWHM_MM = 9.0
_WHITE_MATTER_RENDERING_WEIGHT = 0.05  # towards a change of 0


@dataclass(frozen=True)
class Parcels:
    """The parcels of one hemisphere, and their mirror images.

    Parcel values have the shape (..., 2, parcels), with the left hemisphere first.

    Attributes
    ----------
    fractions
        The (2 * parcels, standard voxels) fraction of each voxel that is in each parcel.
    centroids
        (parcels, 3) MNI coordinates in mm, in the right hemisphere.
    structures, lobes
        Each parcel's ``Region.pair`` and ``Region.lobe``.
    gray_weights
        Each parcel's fraction of the hemisphere's gray matter volume.
    """

    fractions: sparse.csr_array
    centroids: np.ndarray
    structures: np.ndarray
    lobes: np.ndarray
    gray_weights: np.ndarray

    @cached_property
    def kernels(self) -> np.ndarray:
        """(kernels, parcels, parcels) correlations: none, by structure, then by distance."""
        squared_distances = np.square(self.centroids[:, None] - self.centroids).sum(-1)
        spatial = [np.exp(-squared_distances / length**2 / 2) for length in _KERNEL_LENGTHS_MM]
        same_structure = self.structures[:, None] == self.structures
        return np.array([np.eye(len(self.structures)), same_structure, *spatial])

    def compute_gray_mean(self, values: np.ndarray) -> np.ndarray:
        """Average (..., 2, parcels) ``values`` over the gray matter's volume."""
        return values.mean(-2) @ self.gray_weights

    def compute_means(self, values: np.ndarray) -> np.ndarray:
        """Average (scans, standard voxels) ``values`` in each parcel."""
        sums = np.array([self.fractions @ row for row in values], float)
        return (sums / self.fractions.sum(axis=1)).reshape(len(values), 2, -1)

    def render_values(self, values: np.ndarray) -> np.ndarray:
        """Interpolate (2, parcels) ``values`` smoothly to a volume on ``STANDARD_GRID``."""
        sums, weights = np.stack([values.ravel(), np.ones(values.size)]) @ self.fractions
        weights += _WHITE_MATTER_RENDERING_WEIGHT * (1 - weights)
        volumes = unmask_values(np.array([sums, weights], np.float32), get_standard_mask())
        sums, totals = apply_separable(volumes, _build_rendering_kernels())
        return sums / totals.clip(1e-4)


@cache
def get_parcels() -> Parcels:
    """Split each gray matter structure into parcels of similar volume."""
    points = np.argwhere(get_standard_mask()) * STANDARD_GRID.resolution
    points += STANDARD_GRID.affine[:3, 3]
    is_right = points[:, 0] > 0
    points[:, 0] = np.abs(points[:, 0])
    voxel_volume_ml = STANDARD_GRID.resolution**3 / 1000
    lobe_by_pair = {region.pair: region.lobe for region in REPORTED_REGIONS}
    parcel_indices = []
    voxel_indices = []
    voxel_fractions = []
    descriptions: list[tuple[np.ndarray, str, str, float]] = []
    for pair, lobe in lobe_by_pair.items():
        labels = [other.label for other in REGIONS if other.pair == pair]
        fractions = compute_label_fractions()[labels].sum(0)
        count = max(round(fractions.sum() * voxel_volume_ml / 2 / _PARCEL_VOLUME_ML), 1)
        for voxels in _split_voxels(np.flatnonzero(fractions), points, fractions, count):
            weights = fractions[voxels]
            parcel_indices.append(np.full(len(voxels), len(descriptions)))
            voxel_indices.append(voxels)
            voxel_fractions.append(weights)
            centroid = np.average(points[voxels], axis=0, weights=weights)
            descriptions.append((centroid, pair, lobe, float(weights.sum())))
    centroids, structures, lobes, gray_volumes = map(np.array, zip(*descriptions, strict=True))
    columns = np.concatenate(voxel_indices)
    rows = np.concatenate(parcel_indices) + len(centroids) * is_right[columns]
    shape = (2 * len(centroids), len(points))
    matrix = sparse.csr_array((np.concatenate(voxel_fractions), (rows, columns)), shape)
    return Parcels(matrix, centroids, structures, lobes, gray_volumes / gray_volumes.sum())


def _split_voxels(
    voxels: np.ndarray, points: np.ndarray, fractions: np.ndarray, count: int
) -> Iterator[np.ndarray]:
    """Bisect ``voxels`` along their longest axis until there are ``count`` of similar volume."""
    if count == 1:
        yield voxels
        return
    coordinates = points[voxels]
    weights = fractions[voxels]
    variances = np.cov(coordinates.T, aweights=weights).diagonal()
    # The other axes order the voxels within a slice, and mirror images share a key.
    keys = coordinates[:, variances.argmax()] + coordinates @ [1e-3, 1e-5, 1e-7]
    order = keys.argsort()
    cumulative = weights[order].cumsum(dtype=float)
    first_count = count // 2
    boundary = order[cumulative.searchsorted(cumulative[-1] * first_count / count)]
    is_first = keys <= keys[boundary]
    yield from _split_voxels(voxels[is_first], points, fractions, first_count)
    yield from _split_voxels(voxels[~is_first], points, fractions, count - first_count)


@cache
def _build_rendering_kernels() -> tuple[np.ndarray, ...]:
    sigma = _RENDERING_FWHM_MM / FWHM_PER_SIGMA / STANDARD_GRID.resolution
    return tuple(build_gaussian_kernels(STANDARD_GRID.shape, sigma))
