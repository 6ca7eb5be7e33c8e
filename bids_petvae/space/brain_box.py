"""Filter and interpolate (voxels,) values of the standard mask, within its bounding box."""

from functools import cache

import numpy as np
from scipy import ndimage

from bids_petvae.space.grid import get_bounding_box
from bids_petvae.space.smoothing import apply_separable, build_gaussian_kernels
from bids_petvae.space.standard import STANDARD_GRID, get_standard_mask
from bids_petvae.space.volume_stacks import unmask_values


class BrainBox:
    """The bounding box of ``get_standard_mask``. Displacements are in voxels."""

    def __init__(self) -> None:
        box = get_bounding_box(get_standard_mask())
        self._padding = [
            (bounds.start, size - bounds.stop)
            for bounds, size in zip(box, STANDARD_GRID.shape, strict=True)
        ]
        self._mask = get_standard_mask()[box].copy()
        self._flat_indices = np.flatnonzero(self._mask)
        self._points = np.argwhere(self._mask).T.astype(np.float32)
        voxel_indices = np.cumsum(self._mask).reshape(self._mask.shape) - 1
        nearest_points = ndimage.distance_transform_edt(~self._mask, None, False, True)
        self._nearest_indices = voxel_indices[*nearest_points]
        self._kernels: dict[float, list[np.ndarray]] = {}
        self._window_volumes: dict[float, np.ndarray] = {}

    def extrapolate(self, values: np.ndarray) -> np.ndarray:
        """Return the box's volume of ``values``, with the nearest value outside the brain."""
        return values.take(self._nearest_indices)

    def render_volume(self, values: np.ndarray) -> np.ndarray:
        """Return ``values`` as a volume on the standard grid, extrapolated beyond the brain."""
        return np.pad(self.extrapolate(values), self._padding, mode="edge")

    def sum_windows(self, values: np.ndarray, sigma_mm: float) -> np.ndarray:
        """Sum (..., voxels) ``values`` in a Gaussian window of ``sigma_mm`` around each voxel."""
        if sigma_mm not in self._kernels:
            sigma = sigma_mm / STANDARD_GRID.resolution
            self._kernels[sigma_mm] = build_gaussian_kernels(self._mask.shape, sigma)
        sums = apply_separable(unmask_values(values, self._mask), self._kernels[sigma_mm])
        return self._apply_mask(sums)

    def smooth(self, values: np.ndarray, sigma_mm: float) -> np.ndarray:
        """Average (..., voxels) ``values`` over the brain in a Gaussian window of ``sigma_mm``."""
        if sigma_mm not in self._window_volumes:
            self._window_volumes[sigma_mm] = self.sum_windows(np.ones(values.shape[-1]), sigma_mm)
        return self.sum_windows(values, sigma_mm) / self._window_volumes[sigma_mm]

    def compute_gradient(self, values: np.ndarray) -> np.ndarray:
        """Return the (3, voxels) gradient of ``values``, per voxel."""
        return self._apply_mask(np.array(np.gradient(self.extrapolate(values))))

    def displace(self, values: np.ndarray, displacement: np.ndarray) -> np.ndarray:
        """Interpolate ``values`` linearly at each voxel plus its (3, voxels) ``displacement``."""
        points = self._points + displacement
        return ndimage.map_coordinates(self.extrapolate(values), points, order=1, mode="nearest")

    def _apply_mask(self, volumes: np.ndarray) -> np.ndarray:
        return volumes.reshape(*volumes.shape[:-3], -1).take(self._flat_indices, axis=-1)


@cache
def get_brain_box() -> BrainBox:
    """Return the shared ``BrainBox``."""
    return BrainBox()
