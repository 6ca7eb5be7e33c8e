"""The convolutional autoencoders of Veen, Lövdal et al., with layer-wise pretraining."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor, nn

from bids_petvae.networks.adam import Adam, ParameterGroup
from bids_petvae.networks.base import Encoding, Network, SampleMetadata, TrainingScheme
from bids_petvae.networks.convolutions import BlockConvTranspose3d
from bids_petvae.networks.dataset import TrainingDataset
from bids_petvae.networks.schedules import compute_plateau_factor
from bids_petvae.space.grid import get_bounding_box
from bids_petvae.space.volume_stacks import CroppedVolumes, Volumes, iterate_chunks

_PATCH_SIZE_VOXELS = 28
_PRETRAINING_SCAN_COUNT = 8
_PRETRAINING_STEP_COUNT = 400
_PRETRAINING_LEARNING_RATE = 1e-2
_MAX_LINEAR_FIT_SCAN_COUNT = 400
_HEAD_LEARNING_RATE_MULTIPLIER = 0.03
# Of the innermost feature map:
_CHANNEL_COUNT = 16
_STRIDE_VOXELS = 4
_RECEPTIVE_FIELD_VOXELS = 7


class VeenVAE(Network):
    """Two convolutions and a linear layer, and their mirror, on deviations from the mean image.

    Only the brain counts in the loss, so the working grid is its bounding box. The linear layers
    have weights only for the ``feature_indices``: the positions of the innermost feature map whose
    receptive field overlaps the brain, which are about a third.
    """

    # The loss is relative to that of the mean image, so 1e-3 is 0.1% of the variance.
    scheme = TrainingScheme(
        schedule=compute_plateau_factor,
        early_stopping_plateaus=3,
        min_plateau_step_count=16,
        min_loss_decrease=1e-3,
    )

    input_std: Tensor
    feature_indices: Tensor

    def __init__(
        self, latent_dim: int, target_count: int, mask: np.ndarray, voxel_size: float
    ) -> None:
        super().__init__()
        self.register_buffer("input_std", torch.ones(()))
        self.register_buffer("peak", torch.ones(()))
        dilated_mask = ndimage.maximum_filter(mask, _RECEPTIVE_FIELD_VOXELS)
        feature_mask = dilated_mask[::_STRIDE_VOXELS, ::_STRIDE_VOXELS, ::_STRIDE_VOXELS]
        feature_box = get_bounding_box(feature_mask)
        self._box = [
            slice(_STRIDE_VOXELS * extent.start, min(_STRIDE_VOXELS * extent.stop, size))
            for extent, size in zip(feature_box, mask.shape, strict=True)
        ]
        self._padding = [
            width
            for extent, size in zip(self._box[::-1], mask.shape[::-1], strict=True)
            for width in (extent.start, size - extent.stop)
        ]
        self._feature_shape = feature_mask[feature_box].shape
        shape = mask[*self._box].shape
        feature_indices = torch.tensor(np.flatnonzero(feature_mask[feature_box]))
        self.register_buffer("loss_mask", torch.tensor(mask[*self._box]).float(), persistent=False)
        self.register_buffer("mean_image", torch.zeros(shape))
        self.register_buffer("feature_indices", feature_indices, persistent=False)
        self._latent_dim = latent_dim
        # The stored weights of ``head`` depend on this factor.
        self._feature_scale = 30 / math.sqrt(_CHANNEL_COUNT * feature_mask.size)
        feature_count = _CHANNEL_COUNT * len(feature_indices)
        half_shape = [(size + 1) // 2 for size in shape]
        self.encoder = nn.Sequential(
            nn.Conv3d(1, 8, 3, 2, 1),
            nn.LeakyReLU(0.05, inplace=True),
            nn.Conv3d(8, _CHANNEL_COUNT, 3, 2, 1),
            nn.LeakyReLU(0.05, inplace=True),
        )
        output_count = 2 * latent_dim if self.scheme.is_variational else latent_dim
        self.head = nn.Linear(feature_count, output_count)
        self.decoder = nn.Sequential(
            nn.Linear(latent_dim, feature_count),
            nn.Unflatten(1, (_CHANNEL_COUNT, -1)),
            nn.ConvTranspose3d(_CHANNEL_COUNT, 8, 3, 2, 1, _get_output_padding(half_shape)),
            nn.LeakyReLU(0.05, inplace=True),
            BlockConvTranspose3d(8, 1, 3, 2, 1, _get_output_padding(shape)),
        )
        self.to(memory_format=torch.channels_last_3d)

    def encode(self, images: Tensor, linear_features: Tensor | None = None) -> Encoding:
        output = self.head(self._extract_features(images) * self._feature_scale)
        if not self.scheme.is_variational:
            return Encoding(output, torch.zeros_like(output))
        mean, log_variance = output.chunk(2, dim=1)
        return Encoding(mean, (log_variance - 4).clamp(-20, 4))

    def decode(self, latents: Tensor) -> Tensor:
        features = self.decoder[:2](latents)
        hidden = features.new_zeros(len(latents), _CHANNEL_COUNT, math.prod(self._feature_shape))
        hidden = hidden.index_copy(2, self.feature_indices, features)
        deviations = self.decoder[2:](hidden.unflatten(2, self._feature_shape)).squeeze(1).float()
        return torch.addcmul(self.mean_image, deviations, self.input_std)

    def decode_full_resolution(self, latents: Tensor) -> Tensor:
        return nn.functional.pad(self.decode(latents), self._padding)

    def prepare_inputs(self, volumes: np.ndarray) -> tuple[Tensor, Tensor | None]:
        return super().prepare_inputs(volumes[:, *self._box])

    def build_dataset(self, volumes: Volumes, targets: Tensor) -> TrainingDataset:
        return TrainingDataset(CroppedVolumes(volumes, self._box), targets)

    def initialize_parameters(
        self, volumes: Volumes, targets: Tensor, metadata: SampleMetadata
    ) -> TrainingDataset:
        dataset = self.build_dataset(volumes, targets)
        self._fit_input_scaling(dataset)
        self._pretrain_convolutions(dataset)
        self._initialize_linear_layers(dataset)
        return dataset

    def get_parameter_groups(self) -> list[ParameterGroup]:
        # A latent sums tens of thousands of features, so the steps of its weights add up.
        return [
            ParameterGroup([*self.encoder.parameters(), *self.decoder.parameters()]),
            ParameterGroup(list(self.head.parameters()), _HEAD_LEARNING_RATE_MULTIPLIER),
        ]

    def _fit_input_scaling(self, dataset: TrainingDataset) -> None:
        image_sum = torch.zeros_like(self.mean_image)
        square_sum = torch.zeros_like(self.mean_image)
        for rows in iterate_chunks(len(dataset), 2):
            images = dataset.get_batch(rows, image_sum.device).images
            image_sum += images.sum(0)
            square_sum += images.square().sum(0)
        self.mean_image = image_sum / len(dataset)
        variance = (square_sum / len(dataset) - self.mean_image.square())[self.loss_mask > 0]
        self.input_std = variance.mean().clamp(min=1e-12).sqrt()
        self.peak = (self.mean_image.max() + 4 * self.input_std).clamp(min=1)

    def _pretrain_convolutions(self, dataset: TrainingDataset) -> None:
        """Train the convolutions to reproduce patches of ``dataset``, at 1% of a batch's cost."""
        rows = torch.randperm(len(dataset))[:_PRETRAINING_SCAN_COUNT]
        images = self._standardize_images(dataset.get_batch(rows, self.input_std.device).images)
        layers = nn.Sequential(self.encoder, self.decoder[2:])
        optimizer = Adam([ParameterGroup(list(layers.parameters()))])
        for step in range(_PRETRAINING_STEP_COUNT):
            patch = _crop_random_patch(images[step % len(images), None])
            loss = nn.functional.mse_loss(layers(patch), patch)
            decay = min(1, 2 - 2 * step / _PRETRAINING_STEP_COUNT)
            optimizer.take_step(loss, _PRETRAINING_LEARNING_RATE * decay)

    @torch.no_grad()
    def _initialize_linear_layers(self, dataset: TrainingDataset) -> None:
        """Set the linear layers to a least-squares solution: a basis of the principal subspace.

        Every basis is optimal. The first axes follow the targets of ``dataset`` and the others are
        random, so that the latents do not equal principal components by construction.
        """
        rows = torch.randperm(len(dataset))[:_MAX_LINEAR_FIT_SCAN_COUNT]
        features = torch.empty(len(rows), self.head.in_features)
        for chunk in iterate_chunks(len(rows), 2):
            images = dataset.get_batch(rows[chunk], features.device).images
            features[chunk] = self._extract_features(images)
        feature_mean = features.mean(0)
        features -= feature_mean
        axes = _compute_principal_subspace(features, self._latent_dim)
        scores = features @ axes.T
        directions = torch.randn(self._latent_dim, self._latent_dim)
        directions[:, : dataset.targets.shape[1]] = scores.T @ dataset.targets[rows].nan_to_num()
        rotation, triangular = torch.linalg.qr(directions)
        axes = (rotation * torch.ones(()).copysign(triangular.diagonal())).T @ axes
        scale = scores.square().mean().sqrt().clamp(min=1e-6)
        for parameter in self.head.parameters():
            parameter.zero_()
        self.head.weight[: self._latent_dim] = axes / (scale * self._feature_scale)
        self.head.bias[: self._latent_dim] = -axes @ feature_mean / scale
        self.decoder[0].load_state_dict({"weight": axes.T * scale, "bias": feature_mean})

    def _standardize_images(self, images: Tensor) -> Tensor:
        return (images[:, None] - self.mean_image).div_(self.input_std)

    def _extract_features(self, images: Tensor) -> Tensor:
        hidden = self.encoder(self._standardize_images(images))
        return hidden.flatten(2).index_select(2, self.feature_indices).flatten(1)


class VeenCAE(VeenVAE):
    """The deterministic autoencoder: no sampling and no divergence term."""

    scheme = replace(VeenVAE.scheme, is_variational=False)


def _get_output_padding(shape: Sequence[int]) -> tuple[int, int, int]:
    """Return the output padding with which a transposed stride of 2 restores ``shape``."""
    x, y, z = (1 - size % 2 for size in shape)
    return x, y, z


def _crop_random_patch(images: Tensor) -> Tensor:
    """Crop (n, 1, x, y, z) ``images``. The output padding needs each size preserved modulo 4."""
    for axis, size in enumerate(images.shape[2:], start=2):
        patch_size = min(size, _PATCH_SIZE_VOXELS + size % _STRIDE_VOXELS)
        images = images.narrow(axis, int(torch.randint(size - patch_size + 1, ())), patch_size)
    return images


def _compute_principal_subspace(features: Tensor, dimension: int) -> Tensor:
    """Return (``dimension``, features) orthonormal rows for the centered ``features``.

    The exact subspaces of two cohorts would reveal a participant who is in only one. The
    subspace is therefore a randomized approximation, whose seed only a holder of the data knows.
    """
    gram = features @ features.T
    digest = hashlib.sha256(gram.numpy().tobytes()).digest()
    rng = np.random.default_rng(int.from_bytes(digest))
    scan_weights = gram @ torch.tensor(rng.standard_normal((len(features), dimension), np.float32))
    return torch.linalg.qr(features.T @ scan_weights).Q.T
