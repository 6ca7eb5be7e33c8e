"""The convolutional VAE of Vázquez-García et al."""

import numpy as np
import torch
from torch import Tensor, nn

from bids_petvae.networks.base import Encoding, Network, TrainingScheme
from bids_petvae.networks.convolutions import BlockConv3d, BlockConvTranspose3d
from bids_petvae.networks.schedules import compute_constant_factor

_INPUT_SHAPE = (91, 109, 91)


def _add_norm_and_relu(layer: nn.Conv3d | nn.ConvTranspose3d) -> list[nn.Module]:
    return [layer, nn.BatchNorm3d(layer.out_channels), nn.ReLU(inplace=True)]


class VazquezVAE(Network):
    """The published architecture, for unmasked 91 x 109 x 91 volumes in [0, 1]."""

    scheme = TrainingScheme(
        schedule=compute_constant_factor,
        uses_relative_loss=False,
        unsupervised_epoch_fraction=1 / 3,
        early_stopping_plateaus=100,
        requires_first_target=True,
        uses_bfloat16_on_cpu=True,
    )

    first_layer: type[nn.Conv3d] = BlockConv3d
    last_layer: type[nn.ConvTranspose3d] = BlockConvTranspose3d
    memory_format = torch.channels_last_3d

    def __init__(
        self, latent_dim: int, target_count: int, mask: np.ndarray, voxel_size: float
    ) -> None:
        super().__init__()
        if mask.shape != _INPUT_SHAPE:
            raise ValueError(
                f"The vazquez network requires volumes of shape {_INPUT_SHAPE}, not {mask.shape}."
            )
        self.register_buffer("loss_mask", torch.ones(mask.shape), persistent=False)
        self.register_buffer("peak", torch.ones(()), persistent=False)
        self.encoder = nn.Sequential(
            *_add_norm_and_relu(self.first_layer(1, 32, 11, 3, 1)),
            *_add_norm_and_relu(nn.Conv3d(32, 64, 7, 2, 1)),
            *_add_norm_and_relu(nn.Conv3d(64, 128, 5, 2, 1)),
            nn.Conv3d(128, 256, 3, 2, 1),
            nn.ReLU(inplace=True),
            nn.Flatten(),
            nn.Linear(9216, 256),
            nn.ReLU(inplace=True),
        )
        self.mean = nn.Linear(256, latent_dim)
        self.log_variance = nn.Linear(256, latent_dim)
        self.decoder = nn.Sequential(
            nn.Linear(latent_dim, 4608),
            nn.ReLU(inplace=True),
            nn.Unflatten(1, (128, 3, 4, 3)),
            *_add_norm_and_relu(nn.ConvTranspose3d(128, 64, 3, 2, 1, (1, 0, 1))),
            *_add_norm_and_relu(nn.ConvTranspose3d(64, 32, 4, 3, 1, (0, 1, 0))),
            self.last_layer(32, 1, 11, 5, 1, (2, 0, 2)),
            nn.ReLU(inplace=True),
        )
        self.to(memory_format=self.memory_format)

    def encode(self, images: Tensor, linear_features: Tensor | None = None) -> Encoding:
        hidden = self.encoder(images[:, None])
        return Encoding(self.mean(hidden), self.log_variance(hidden))

    def decode(self, latents: Tensor) -> Tensor:
        return self.decoder(latents)[:, 0]
