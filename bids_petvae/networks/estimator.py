"""The guided variational autoencoder: training, encoding and decoding of volumes."""

import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from bids_petvae.config.networks import NETWORKS
from bids_petvae.config.settings import MIN_SUPERVISED_PARTICIPANT_COUNT, TrainingSettings
from bids_petvae.networks.base import Network, NetworkFactory, SampleMetadata
from bids_petvae.networks.dataset import TrainingDataset
from bids_petvae.networks.devices import select_device
from bids_petvae.networks.losses import compute_pearson_correlation
from bids_petvae.networks.objective import Objective
from bids_petvae.networks.trainer import Checkpoint, fit_network
from bids_petvae.networks.trajectory_vae.network import TrajectoryVAE
from bids_petvae.space.volume_stacks import Volumes, VolumeSubset, iterate_chunks

_VALIDATION_FRACTION = 0.15
_INFERENCE_BATCH_SIZE = 8


def get_network_class(name: str) -> type[Network]:
    """Import and return the class of the network that ``NETWORKS`` declares as ``name``."""
    if name not in NETWORKS:
        raise ValueError(f"network must be one of {list(NETWORKS)}, not {name!r}.")
    return pkgutil.resolve_name(NETWORKS[name].class_path)


class GuidedVAE:
    """A variational autoencoder whose first latents are supervised by clinical targets (guides).

    It takes normalized volumes and a boolean ``mask``. ``transformer.GuidedVAE`` is its public
    subclass, which documents the parameters and attributes.
    """

    def __init__(
        self,
        latent_dim: int = TrainingSettings.latent_dim,
        *,
        network: str = TrainingSettings.network,
        beta: float = TrainingSettings.beta,
        alpha: float = TrainingSettings.alpha,
        epochs: int = TrainingSettings.epochs,
        batch_size: int = TrainingSettings.batch_size,
        learning_rate: float = TrainingSettings.learning_rate,
        similarity: str = TrainingSettings.similarity,
        reconstruction: str = TrainingSettings.reconstruction,
        divergence: str = TrainingSettings.divergence,
        random_seed: int = TrainingSettings.random_seed,
        guide_weights: Sequence[float] | None = None,
        mask: np.ndarray | None = None,
        voxel_size: float = 2.0,
        device: str = "auto",
        direction: int = -1,
    ) -> None:
        self.latent_dim = latent_dim
        self.network = network
        self.beta = beta
        self.alpha = alpha
        self.epochs = epochs
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.similarity = similarity
        self.reconstruction = reconstruction
        self.divergence = divergence
        self.random_seed = random_seed
        self.guide_weights = guide_weights
        self.mask = mask
        self.voxel_size = voxel_size
        self.device = device
        self.direction = direction

    def fit(
        self,
        X: Volumes,
        y: ArrayLike | None = None,
        *,
        people: ArrayLike | None = None,
        validation: ArrayLike | None = None,
        confounds: ArrayLike | None = None,
        controls: ArrayLike = False,
        patients: ArrayLike | None = None,
        checkpoint: Checkpoint | None = None,
        encoder_only: bool = False,
    ) -> Self:
        """Train the network.

        Parameters
        ----------
        X
            (scans, x, y, z) volumes.
        y
            (scans, guides) target values, NaN where missing.
        people
            The participant label of each scan. By default, each scan is another participant.
        validation
            True for the scans that are only used to select the epoch. By default, those of 15% of
            the participants. If none is true, the last epoch is selected.
        confounds
            (scans, confounds) values. The covariance of z0 with each is limited to that of the
            first target.
        controls
            True for the scans of healthy controls. With under 10 controls, the lowest tertile of
            the first target is added to them.
        patients
            True for the scans of patients. If given, the diagnosis supervises z0 together with the
            first column of ``y``, which can be ``patients`` itself.
        checkpoint
            Storage from which an interrupted training resumes.
        encoder_only
            Whether to skip the arrays that only ``inverse_transform`` needs.
        """
        participant_ids = np.arange(len(X)) if people is None else np.asarray(people)
        if validation is None:
            validation = self._draw_validation_mask(participant_ids)
        is_validation = np.asarray(validation, bool)
        train_rows = np.flatnonzero(~is_validation)
        targets, target_weights = self._standardize_targets(y, participant_ids, train_rows)
        is_control = np.broadcast_to(np.asarray(controls, bool), len(X))
        if patients is not None:
            is_patient = np.asarray(patients, bool)
            targets[:, 0] = _add_diagnosis(targets[:, 0], is_control, is_patient, train_rows)
        if target_weights and get_network_class(self.network).scheme.requires_first_target:
            train_rows = train_rows[targets[train_rows, 0].isfinite().numpy()]
        train_volumes = VolumeSubset(X, train_rows)
        train_targets = targets[train_rows]
        metadata = SampleMetadata(
            participant_ids=participant_ids[train_rows],
            confounds=None if confounds is None else _convert_to_matrix(confounds)[train_rows],
            is_control=is_control[train_rows],
            uses_diagnosis=patients is not None,
            direction=self.direction,
        )
        device = torch.device(select_device(self.device, self.network))
        self.shape_ = X[np.arange(1)].shape[1:]
        self.n_guides_ = len(target_weights)

        with (
            torch.random.fork_rng(devices=[device] if device.type == "cuda" else []),
            torch.backends.cudnn.flags(enabled=True, deterministic=True),
        ):
            torch.manual_seed(self.random_seed)
            self.network_ = self._build_network()
            training_set = self.network_.initialize_parameters(
                train_volumes, train_targets, metadata
            )
            validation_set = self._build_dataset(
                X, targets, is_control, np.flatnonzero(is_validation)
            )
            objective = Objective(self.network_, self._get_training_settings(), target_weights)
            self.history_ = fit_network(objective, training_set, validation_set, device, checkpoint)

        latents = torch.zeros(len(X), self.latent_dim)
        with torch.no_grad():
            means = self._encode_dataset(training_set)
            latents[train_rows] = self.network_.finalize_parameters(train_targets, metadata, means)
            if not encoder_only:
                self.network_.fit_full_resolution_decoder(train_volumes, latents[train_rows])
        self.signs_ = self._compute_latent_signs(latents[train_rows], train_targets)
        self.latents_ = latents.numpy() * self.signs_
        other_rows = np.setdiff1d(np.arange(len(X)), train_rows)
        if len(other_rows):
            self.latents_[other_rows] = self.transform(VolumeSubset(X, other_rows))
        return self

    @property
    def trajectory_vae(self) -> TrajectoryVAE | None:
        """The fitted network if it is the default one, which alone estimates disease effects."""
        return self.network_ if isinstance(self.network_, TrajectoryVAE) else None

    @torch.no_grad()
    def transform(self, X: Volumes) -> np.ndarray:
        """Return the (scans, latents) posterior means of the volumes ``X``.

        The default network treats NaN as an unmeasured voxel.
        """
        means = []
        for rows in iterate_chunks(len(X), _INFERENCE_BATCH_SIZE):
            volumes = X[rows]
            if volumes.shape[1:] != self.shape_:
                raise ValueError(
                    f"The volumes of X must have shape {self.shape_}, not {volumes.shape[1:]}."
                )
            means.append(self.network_.encode(*self.network_.prepare_inputs(volumes)).mean)
        return torch.cat(means).numpy() * self.signs_

    @torch.no_grad()
    def inverse_transform(self, Z: ArrayLike) -> np.ndarray:
        """Decode the (scans, latents) array ``Z`` to (scans, x, y, z) volumes."""
        batches = _convert_to_matrix(np.asarray(Z) * self.signs_).split(_INFERENCE_BATCH_SIZE)
        return torch.cat([self.network_.decode_full_resolution(batch) for batch in batches]).numpy()

    def export_arrays(self) -> dict[str, np.ndarray]:
        """Return the fitted state, for ``load_arrays`` of an estimator with equal parameters."""
        state = {name: value.numpy() for name, value in self.network_.state_dict().items()}
        sizes = {"shape": np.array(self.shape_), "guides": np.array(self.n_guides_)}
        return state | sizes | {"signs": self.signs_}

    def load_arrays(
        self, arrays: Mapping[str, np.ndarray], factory: NetworkFactory | None = None
    ) -> Self:
        """Load ``arrays`` into a network built by ``factory``, or else by ``network``'s class."""
        state = dict(arrays)
        self.n_guides_ = int(state.pop("guides"))
        self.signs_ = state.pop("signs")
        self.shape_ = tuple(state.pop("shape").tolist())
        with torch.random.fork_rng(devices=[]):
            self.network_ = self._build_network(factory).eval()
        self.network_.load_state_dict({name: torch.tensor(value) for name, value in state.items()})
        return self

    def _get_training_settings(self) -> TrainingSettings:
        options = {field.name: getattr(self, field.name) for field in fields(TrainingSettings)}
        return TrainingSettings(**options)

    def _get_geometry(self) -> tuple[np.ndarray | None, float]:
        """Return the mask and the voxel size of the network."""
        return self.mask, self.voxel_size

    def _build_network(self, factory: NetworkFactory | None = None) -> Network:
        mask, voxel_size = self._get_geometry()
        mask = np.ones(self.shape_, bool) if mask is None else np.asarray(mask, bool)
        if len(self.shape_) != 3 or mask.shape != self.shape_:
            raise ValueError(
                f"X must hold 3D volumes with the shape of mask, {mask.shape}; "
                f"its volumes have shape {self.shape_}."
            )
        factory = factory or get_network_class(self.network)
        return factory(self.latent_dim, self.n_guides_, mask, voxel_size)

    def _build_dataset(
        self, volumes: Volumes, targets: Tensor, is_control: np.ndarray, rows: np.ndarray
    ) -> TrainingDataset | None:
        if not len(rows):
            return None
        dataset = self.network_.build_dataset(VolumeSubset(volumes, rows), targets[rows])
        return self.network_.refine_targets(dataset, is_control[rows])

    def _draw_validation_mask(self, participant_ids: np.ndarray) -> np.ndarray:
        rng = np.random.default_rng(self.random_seed)
        shuffled_ids = rng.permutation(np.unique(participant_ids))
        validation_count = round(_VALIDATION_FRACTION * len(shuffled_ids))
        return np.isin(participant_ids, shuffled_ids[:validation_count])

    def _standardize_targets(
        self, y: ArrayLike | None, participant_ids: np.ndarray, train_rows: np.ndarray
    ) -> tuple[Tensor, tuple[float, ...]]:
        """Return ``y`` standardized on ``train_rows``, and the absolute target weights.

        A column with a negative weight is negated, so that every latent increases with its target.
        """
        scan_count = len(participant_ids)
        values = np.empty((scan_count, 0)) if y is None else np.array(y, float)
        values = values[:, None] if values.ndim == 1 else values
        weights = np.ones(values.shape[1]) if self.guide_weights is None else self.guide_weights
        if values.shape != (scan_count, len(weights)):
            raise ValueError(
                f"y must have shape {(scan_count, len(weights))}, with a row per scan and a column "
                f"per entry of guide_weights, not {values.shape}."
            )
        if len(weights) > self.latent_dim:
            raise ValueError(
                f"y must have at most latent_dim={self.latent_dim} columns, not {len(weights)}."
            )
        for index, column in enumerate(values.T):
            observed_rows = train_rows[np.isfinite(column[train_rows])]
            observed = column[observed_rows]
            participant_count = len(set(participant_ids[observed_rows]))
            if participant_count < MIN_SUPERVISED_PARTICIPANT_COUNT or np.ptp(observed) == 0:
                raise ValueError(
                    f"Column {index} of y must vary over at least "
                    f"{MIN_SUPERVISED_PARTICIPANT_COUNT} training participants; it has "
                    f"{len(set(observed))} distinct values from {participant_count} participants."
                )
            column[:] = (column - observed.mean()) / observed.std()
        targets = _convert_to_matrix(values * np.copysign(1, weights))
        return targets, tuple(abs(float(weight)) for weight in weights)

    def _encode_dataset(self, dataset: TrainingDataset) -> Tensor:
        means = []
        for rows in iterate_chunks(len(dataset), _INFERENCE_BATCH_SIZE):
            batch = dataset.get_batch(rows, torch.device("cpu"))
            means.append(self.network_.encode(batch.images, batch.linear_features).mean)
        return torch.cat(means)

    def _compute_latent_signs(self, latents: Tensor, targets: Tensor) -> np.ndarray:
        """Return the sign that makes each of ``latents`` correlate positively with its target."""
        signs = np.ones(self.latent_dim, np.float32)
        if self.similarity == "mutual-information":  # the only similarity that ignores the sign
            for index, target in enumerate(targets.T):
                if compute_pearson_correlation(latents[:, index], target) < 0:
                    signs[index] = -1
        return signs


def _add_diagnosis(
    score: Tensor, is_control: np.ndarray, is_patient: np.ndarray, train_rows: np.ndarray
) -> Tensor:
    """Average the standardized ``score`` with patient status, standardized on ``train_rows``."""
    if not (is_control[train_rows].any() and is_patient[train_rows].any()):
        raise ValueError(
            "patients requires a control and a patient among the training scans; there are "
            f"{is_control[train_rows].sum()} and {is_patient[train_rows].sum()}."
        )
    status = np.where(is_control | is_patient, is_patient, np.nan)
    status = (status - np.nanmean(status[train_rows])) / np.nanstd(status[train_rows])
    return torch.stack([score, torch.from_numpy(status).float()]).nanmean(0)


def _convert_to_matrix(values: ArrayLike) -> Tensor:
    """Copy ``values`` to a float32 matrix. A vector becomes one column."""
    array = np.array(values, np.float32, order="C")
    return torch.from_numpy(array[:, None] if array.ndim == 1 else array)
