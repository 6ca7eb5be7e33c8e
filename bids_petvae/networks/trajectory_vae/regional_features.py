"""Estimate regional uptake changes, separately from local misregistration and blur."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor, nn

from bids_petvae.space.coarse_grid import CoarseGrid
from bids_petvae.space.smoothing import apply_separable_tensor
from bids_petvae.space.volume_stacks import Volumes, unmask_values

CHANNEL_COUNT = 5
_MAX_CONTROL_POINT_COUNT = 1600
_MIN_POINTS_PER_AXIS = 8  # SSIM needs a window of 7
_WINDOW_SIGMA = 0.37  # relative to the control point spacing
_UPTAKE_PENALTY = 1e-4
_NUISANCE_PENALTY = 2e-4  # shrinks the shifts and the blur to 0 where the template is uniform
_MIN_BRAIN_COVERAGE_FRACTION = 0.3
_MAX_MISSING_FRACTION = 0.2


@dataclass(frozen=True)
class HemisphereTransform:
    """Convert values at the control points to and from symmetric and antisymmetric components.

    ``contralateral_indices`` gives each point's mirror point. The first half of the points is in
    the left hemisphere.
    """

    contralateral_indices: Tensor

    def split_symmetric_components(self, values: Tensor) -> Tensor:
        """Split (scans, ..., points) ``values`` into (scans, 2, ..., left points).

        The two components are (left + right) / 2 and (left - right) / 2.
        """
        left_count = len(self.contralateral_indices) // 2
        left = values[..., :left_count]
        right = values[..., self.contralateral_indices[:left_count]]
        return torch.stack([left + right, left - right], dim=1) / 2

    def merge_hemispheres(self, components: Tensor) -> Tensor:
        """Merge (scans, 2, left points) ``components`` into (scans, points) values."""
        values = torch.cat([components.sum(1), components[:, 0]], dim=1)
        right_indices = self.contralateral_indices[: components.shape[-1]]
        values[:, right_indices] = components[:, 0] - components[:, 1]
        return values


@dataclass(frozen=True)
class _LocalRegression:
    """The terms of the local least-squares fits that depend only on the template."""

    regressors: Tensor  # (channels, x, y, z)
    normal_matrices: Tensor  # (points, channels, channels)
    inverse_normal_matrices: Tensor
    intensity_scale: Tensor


class RegionalFeatureExtractor(nn.Module):
    """Regress a scan on a template in a Gaussian window around each control point.

    The control points are about 12 mm apart, and symmetric about the center of ``mask``. Each has
    five channels: the relative uptake change, a shift along each axis, and a blur. Healthy brains
    differ mostly by shifts and scanners by blur, so the uptake change has far less nuisance
    variance than a smoothed scan. If the template is not positive, as for log-transformed images,
    the uptake change is an absolute difference.

    Attributes
    ----------
    control_point_mask
        Booleans on the control grid, true for the control points that are used.
    positions
        (points, 3) coordinates in millimeters.
    """

    template: Tensor

    def __init__(self, mask: np.ndarray, voxel_size: float) -> None:
        super().__init__()
        self.coarse_grid = CoarseGrid(mask, voxel_size)
        brain_mask = self.coarse_grid.mask
        self.register_buffer("template", torch.zeros(brain_mask.shape))
        self._regression: _LocalRegression | None = None
        stride = int(np.ceil((int(brain_mask.sum()) / _MAX_CONTROL_POINT_COUNT) ** (1 / 3)))
        axis_offsets = [
            _compute_axis_offsets(brain_indices.numpy(), size, stride)
            for brain_indices, size in zip(brain_mask.nonzero().T, brain_mask.shape, strict=True)
        ]
        windows = [
            (-((offsets / _WINDOW_SIGMA) ** 2) / 2).exp() * (offsets.abs() < 2)
            for offsets in axis_offsets
        ]
        self._windows = [window / window.sum(1).max() for window in windows]
        self._interpolation_weights = [
            (1 - offsets.abs()).clamp(min=0).T for offsets in axis_offsets
        ]
        self._coverage = apply_separable_tensor(brain_mask.float(), self._windows)
        is_covered = self._coverage >= _MIN_BRAIN_COVERAGE_FRACTION * self._coverage.max()
        self.control_point_mask = is_covered | is_covered.flip(0)
        point_indices = torch.zeros(self.control_point_mask.shape, dtype=torch.long)
        point_indices[self.control_point_mask] = torch.arange(int(self.control_point_mask.sum()))
        self.hemispheres = HemisphereTransform(point_indices.flip(0)[self.control_point_mask])
        self.spacing = stride * self.coarse_grid.factor * voxel_size  # mm
        self.positions = self.control_point_mask.nonzero().float() * self.spacing

    def fit(self, volumes: Volumes) -> Tensor:
        """Set the template to the mean of ``volumes``, and return their channels."""
        voxel_matrix = self.coarse_grid.extract_voxel_matrix(volumes)
        mask = self.coarse_grid.mask.numpy()

        def unmask(values: Tensor) -> Tensor:
            return torch.from_numpy(unmask_values(values.numpy(), mask))

        self.set_template(unmask(voxel_matrix.mean(0)))
        return torch.cat([self.extract_channels(unmask(chunk)) for chunk in voxel_matrix.split(16)])

    def set_template(self, template: Tensor) -> None:
        """Replace the template with ``template``, an image on the coarse grid."""
        self.template = template
        self._regression = None

    @property
    def is_multiplicative(self) -> bool:
        """Whether the uptake change is relative to the template."""
        return bool(self.template[self.coarse_grid.mask].quantile(0.1) > 0)

    @property
    def feature_mask(self) -> Tensor:
        """(2 * channels, x, y, z) booleans: the features' positions on the left control grid."""
        return self.control_point_mask[: len(self.control_point_mask) // 2].expand(
            2 * CHANNEL_COUNT, -1, -1, -1
        )

    def compute_window_sums(self, volumes: np.ndarray) -> Tensor:
        """Return the (scans, points) window sums of full-resolution ``volumes`` in the brain."""
        return self._sum_windows(self.coarse_grid.downsample(volumes) * self.coarse_grid.mask)

    def extract_channels(self, images: Tensor) -> Tensor:
        """Return the (scans, channels, points) coefficients of coarse ``images``.

        A point is NaN if more than ``_MAX_MISSING_FRACTION`` of its window is NaN.
        """
        regression = self._get_regression()
        deviations = (images - self.template) / regression.intensity_scale
        is_missing = deviations.isnan() & self.coarse_grid.mask
        sums = self._sum_windows(deviations.nan_to_num()[:, None] * regression.regressors)
        channels = torch.einsum("pcd,ndp->ncp", regression.inverse_normal_matrices, sums)
        if not is_missing.any():
            return channels
        coverage = self._coverage[self.control_point_mask].clamp(min=1e-6)
        missing_fraction = self._sum_windows(is_missing.float())[:, None] / coverage
        channels = channels / (1 - missing_fraction)
        return channels.masked_fill(missing_fraction > _MAX_MISSING_FRACTION, torch.nan)

    def build_features(self, channels: Tensor) -> Tensor:
        """Return the (scans, 2 * channels * left points) symmetric components of ``channels``.

        Each coefficient is scaled by the norm of its regressor, and so by its effect on the image.
        """
        regressor_norms = self._get_regression().normal_matrices.diagonal(dim1=1, dim2=2).T.sqrt()
        scaled = channels * regressor_norms
        scaled[:, 1, : scaled.shape[-1] // 2] *= -1  # a lateral shift has one sign on both sides
        return self.hemispheres.split_symmetric_components(scaled).flatten(1)

    def scatter_to_control_grid(self, values: Tensor) -> Tensor:
        """Convert (..., points) ``values`` to images on the control grid."""
        images = torch.zeros(*values.shape[:-1], *self.control_point_mask.shape)
        images[..., self.control_point_mask] = values
        return images

    def interpolate_to_coarse_grid(self, values: Tensor) -> Tensor:
        """Interpolate (scans, points) ``values`` linearly to images on the coarse grid."""
        weights = self._interpolation_weights
        weight_sums = apply_separable_tensor(self.control_point_mask.float(), weights).clamp(
            min=1e-6
        )
        return apply_separable_tensor(self.scatter_to_control_grid(values), weights) / weight_sums

    def interpolate_to_full_grid(self, values: Tensor) -> Tensor:
        """Interpolate (scans, points) ``values`` to full-resolution volumes."""
        return self.coarse_grid.upsample(self.interpolate_to_coarse_grid(values))

    def compute_template_change(self, uptake_changes: Tensor) -> Tensor:
        """Return the coarse images that (scans, points) ``uptake_changes`` add to the template."""
        regression = self._get_regression()
        relative_changes = self.interpolate_to_coarse_grid(uptake_changes)
        return relative_changes * regression.regressors[0] * regression.intensity_scale

    def _get_regression(self) -> _LocalRegression:
        """Build the regression on first use, since ``load_state_dict`` may supply the template."""
        if self._regression is None:
            self._regression = self._build_regression()
        return self._regression

    def _build_regression(self) -> _LocalRegression:
        brain_mask = self.coarse_grid.mask
        scale = self.template[brain_mask].mean() if self.is_multiplicative else torch.ones(())
        nearest_indices = ndimage.distance_transform_edt(
            ~brain_mask.numpy(), return_distances=False, return_indices=True
        )
        extrapolated = (self.template / scale).numpy()[tuple(nearest_indices)]
        uptake = extrapolated if self.is_multiplicative else np.ones_like(extrapolated)
        regressors = torch.tensor(
            np.array([uptake, *np.gradient(extrapolated), ndimage.laplace(extrapolated)])
        )
        regressors *= brain_mask
        penalties = torch.tensor([_UPTAKE_PENALTY, *[_NUISANCE_PENALTY] * (CHANNEL_COUNT - 1)])
        products = self._sum_windows(regressors[:, None] * regressors).movedim(-1, 0)
        matrices = products + penalties.diag()
        return _LocalRegression(regressors, matrices, torch.linalg.inv(matrices), scale)

    def _sum_windows(self, images: Tensor) -> Tensor:
        return apply_separable_tensor(images, self._windows)[..., self.control_point_mask]


def _compute_axis_offsets(brain_indices: np.ndarray, voxel_count: int, stride: int) -> Tensor:
    """Return the (points, voxels) signed distances along one axis, in units of ``stride``."""
    half_count = int(np.ceil((np.ptp(brain_indices) + 1) / stride / 2))
    point_count = max(2 * half_count, _MIN_POINTS_PER_AXIS)
    center = float(brain_indices.min() + brain_indices.max()) / 2
    point_positions = torch.arange(point_count)[:, None] - (point_count - 1) / 2
    return (torch.arange(voxel_count) - center) / stride - point_positions
