"""The interface between a network and the training loop.

A new network subclasses ``Network``, and is declared in ``bids_petvae.config.networks``.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from bids_petvae.networks.adam import ParameterGroup
from bids_petvae.networks.dataset import TrainingDataset
from bids_petvae.networks.schedules import Schedule, compute_one_cycle_factor
from bids_petvae.space.volume_stacks import Volumes


@dataclass(frozen=True)
class TrainingScheme:
    """The training settings that are fixed by a network, and are not options.

    Attributes
    ----------
    schedule
        The learning-rate schedule.
    uses_relative_loss
        Whether the reconstruction loss is divided by that of the mean image, so that ``beta`` has
        the same scale in every cohort.
    unsupervised_epoch_fraction
        The fraction of the epochs that precedes the first use of the similarity terms.
    early_stopping_plateaus
        Training stops after this many consecutive plateaus. A plateau is an epoch that does not
        reduce the validation loss.
    min_plateau_step_count
        If an epoch has fewer steps, a plateau consists of as many such epochs as reach this count.
    min_loss_decrease
        The amount by which an epoch must reduce the lowest validation loss to count as a reduction.
    is_variational
        Whether latents are sampled, and the divergence is part of the loss.
    uses_bfloat16_on_cpu
        Whether a CPU with bfloat16 instructions uses mixed precision, as such a GPU always does.
    requires_first_target
        Whether scans whose first target is missing are excluded from training.
    """

    schedule: Schedule = compute_one_cycle_factor
    uses_relative_loss: bool = True
    unsupervised_epoch_fraction: float = 0.0
    early_stopping_plateaus: int | None = None
    min_plateau_step_count: int = 1
    min_loss_decrease: float = 0.0
    is_variational: bool = True
    uses_bfloat16_on_cpu: bool = False
    requires_first_target: bool = False


@dataclass(frozen=True)
class SampleMetadata:
    """The training scans' metadata other than their targets. See ``GuidedVAE.fit``."""

    participant_ids: np.ndarray
    confounds: Tensor | None
    is_control: np.ndarray
    direction: int = -1
    uses_diagnosis: bool = False


class Encoding(NamedTuple):
    """The encoder's output for a batch.

    Attributes
    ----------
    mean, log_variance
        (batch, latents) parameters of the posterior.
    straight_through_term
        (batch, latents) zeros, whose gradient reaches the parameters that only the similarity terms
        may update.
    state_log_joint
        The joint log density of each scan and each discrete state, if the network has such states.
    """

    mean: Tensor
    log_variance: Tensor
    straight_through_term: Tensor | None = None
    state_log_joint: Tensor | None = None


class Network(nn.Module):
    """An autoencoder of (batch, x, y, z) images on the working grid of ``prepare_inputs``.

    A subclass has the constructor signature of ``NetworkFactory``, and implements ``encode`` and
    ``decode``. The other methods are optional.

    Attributes
    ----------
    loss_mask
        1 for the voxels of the working grid that count in the reconstruction loss, else 0.
    peak
        The divisor that scales images to [0, 1].
    mean_image
        The mean training image. It is required if ``scheme.uses_relative_loss``.
    """

    scheme = TrainingScheme()
    loss_mask: Tensor
    peak: Tensor
    mean_image: Tensor

    def encode(self, images: Tensor, linear_features: Tensor | None = None) -> Encoding:
        """Compute the posterior from the ``images`` and ``linear_features`` of a batch."""
        raise NotImplementedError

    def decode(self, latents: Tensor) -> Tensor:
        """Decode (batch, latents) ``latents`` to images on the working grid."""
        raise NotImplementedError

    def decode_full_resolution(self, latents: Tensor) -> Tensor:
        """Decode ``latents`` to volumes on the input grid."""
        return self.decode(latents)

    def compute_negative_log_likelihood(self, encoding: Encoding, targets: Tensor) -> Tensor:
        """Compute the loss of ``encoding.state_log_joint`` and ``targets``, if there are states."""
        raise NotImplementedError

    def prepare_inputs(self, volumes: np.ndarray) -> tuple[Tensor, Tensor | None]:
        """Convert (scans, x, y, z) ``volumes`` to the arguments of ``encode``."""
        return torch.tensor(volumes).float(), None

    def build_dataset(self, volumes: Volumes, targets: Tensor) -> TrainingDataset:
        """Build a dataset on the working grid from ``volumes`` and their ``targets``."""
        return TrainingDataset(volumes, targets)

    def initialize_parameters(
        self, volumes: Volumes, targets: Tensor, metadata: SampleMetadata
    ) -> TrainingDataset:
        """Initialize from the training ``volumes`` and ``targets``, and return their dataset."""
        return self.build_dataset(volumes, targets)

    def refine_targets(self, dataset: TrainingDataset, is_control: np.ndarray) -> TrainingDataset:
        """Change the targets of ``dataset`` as ``initialize_parameters`` did the training set's."""
        return dataset

    def finalize_parameters(
        self, targets: Tensor, metadata: SampleMetadata, latents: Tensor
    ) -> Tensor:
        """Apply closed-form corrections after training, and return the corrected ``latents``."""
        return latents

    def fit_full_resolution_decoder(self, volumes: Volumes, latents: Tensor) -> None:
        """Fit what ``decode_full_resolution`` adds to ``decode``, from the final ``latents``."""

    def get_parameter_groups(self) -> list[ParameterGroup]:
        """Return the trained parameters, grouped by learning rate."""
        return [ParameterGroup(list(self.parameters()))]

    def get_closed_form_modules(self) -> list[nn.Module]:
        """Return the submodules that no optimizer step changes."""
        return []

    def get_trained_state(self) -> dict[str, Tensor]:
        """Return the state dictionary without the arrays of ``get_closed_form_modules``."""
        excluded = self.get_closed_form_modules()
        prefixes = tuple(f"{name}." for name, module in self.named_modules() if module in excluded)
        state = self.state_dict()
        return {name: value for name, value in state.items() if not name.startswith(prefixes)}


# Arguments: the latent count, the target count, the brain mask and the voxel size in millimeters.
type NetworkFactory = Callable[[int, int, np.ndarray, float], Network]
