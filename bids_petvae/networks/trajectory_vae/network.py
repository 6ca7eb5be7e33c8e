"""The default network: a closed-form linear autoencoder with learned disease trajectories."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from bids_petvae.networks.base import Encoding, Network, SampleMetadata
from bids_petvae.networks.dataset import TrainingDataset
from bids_petvae.networks.trajectory_vae.full_resolution_decoder import FullResolutionDecoder
from bids_petvae.networks.trajectory_vae.linear_encoder import fit_linear_encoder
from bids_petvae.networks.trajectory_vae.nmf_basis import (
    COMPONENT_COUNT,
    NMFBasis,
    compute_prior_correlation,
)
from bids_petvae.networks.trajectory_vae.readout import remove_confounds
from bids_petvae.networks.trajectory_vae.regional_features import (
    CHANNEL_COUNT,
    RegionalFeatureExtractor,
)
from bids_petvae.networks.trajectory_vae.stage_target import StageTarget
from bids_petvae.networks.trajectory_vae.trajectories import TrajectoryMixture
from bids_petvae.space.volume_stacks import Volumes, iterate_chunks
from bids_petvae.stats.ridge import RidgeFit

_MIN_CONTROL_COUNT = 10
# These multiply the effective learning rate of scalars that must converge in a few epochs.
_PARAMETER_SCALE = 100.0
_STAGE_WEIGHT_SCALE = 50.0
_CONTRALATERAL_CORRELATION = 0.4
_IMPUTATION_ITERATION_COUNT = 8


class DiseaseDecomposition(NamedTuple):
    """The decomposition of scans into a disease effect and a residual.

    Attributes
    ----------
    loadings
        (scans, 2, components) loadings, including normal variation. See ``NMFBasis``.
    change
        (scans, points) uptake change that is attributed to disease. A decrease is negative.
    residual
        (scans, points) remaining uptake change, NaN where the scan was not measured.
    """

    loadings: Tensor
    change: Tensor
    residual: Tensor


class _ClosedForm(nn.Module):
    """The arrays that are fitted outside the training loop.

    The last row of ``encoder_weights`` is the confound correction of z0.
    """

    encoder_weights: Tensor
    encoder_offset: Tensor
    decoder_weights: Tensor

    def __init__(
        self, latent_dim: int, target_count: int, mask: np.ndarray, voxel_size: float
    ) -> None:
        super().__init__()
        self.feature_extractor = RegionalFeatureExtractor(mask, voxel_size)
        self.nmf_basis = NMFBasis(self.feature_extractor)
        self.full_resolution_decoder = FullResolutionDecoder(
            latent_dim, target_count, mask, self.feature_extractor.coarse_grid
        )
        point_count = len(self.feature_extractor.positions)
        feature_count = CHANNEL_COUNT * point_count
        self.register_buffer("encoder_weights", torch.zeros(latent_dim + 1, feature_count))
        self.register_buffer("encoder_offset", torch.zeros(latent_dim + 1))
        self.register_buffer("decoder_weights", torch.zeros(latent_dim, point_count))


class TrajectoryVAE(Network):
    """A VAE of regional uptake changes, initialized by ridge regression and PCA.

    Training fits the trajectory mixture, and moves z0 from its linear estimate towards the stage
    estimate. It also fits a nonlinear decoder path from the latents to the NMF loadings. Both
    are initialized to have no effect, so training starts from the linear model.

    A scan's ``linear_features`` are the outputs of ``encoder_weights``, then its loadings.
    """

    input_std: Tensor
    _point_indices: Tensor

    def __init__(
        self, latent_dim: int, target_count: int, mask: np.ndarray, voxel_size: float
    ) -> None:
        super().__init__()
        self._latent_dim = latent_dim
        self._is_supervised = target_count > 0
        # Set by ``initialize_parameters``, and released by ``finalize_parameters``.
        self._training_features: Tensor | None = None
        self._stage_target: StageTarget | None = None
        self.closed_form = _ClosedForm(latent_dim, target_count, mask, voxel_size)
        point_mask = self.feature_extractor.control_point_mask
        point_indices = point_mask.flatten().nonzero()[:, 0]
        self.register_buffer("loss_mask", point_mask.float(), persistent=False)
        self.register_buffer("_point_indices", point_indices, persistent=False)
        self.register_buffer("mean_image", torch.zeros(point_mask.shape))
        self.register_buffer("input_std", torch.ones(()))
        self.register_buffer("peak", torch.ones(()))
        self.trajectory_mixture = TrajectoryMixture()
        self.stage_weight = nn.Parameter(torch.zeros(()))
        self.latent_scale = nn.Parameter(torch.zeros(latent_dim))
        self.log_variance = nn.Parameter(torch.zeros(latent_dim))
        output_layer = nn.Linear(64, 2 * COMPONENT_COUNT)
        self.decoder = nn.Sequential(nn.Linear(latent_dim, 64), nn.SiLU(), output_layer)
        for parameter in output_layer.parameters():
            nn.init.zeros_(parameter)

    @property
    def feature_extractor(self) -> RegionalFeatureExtractor:
        """The local regression that converts scans to uptake changes at the control points."""
        return self.closed_form.feature_extractor

    @property
    def nmf_basis(self) -> NMFBasis:
        """The spatial components of the disease effect."""
        return self.closed_form.nmf_basis

    def encode(self, images: Tensor, linear_features: Tensor | None = None) -> Encoding:
        assert linear_features is not None
        mixture = self.trajectory_mixture
        with torch.autocast(images.device.type, enabled=False):
            mean, correction, loadings = self._split_linear_features(linear_features)
            state_log_joint = mixture.compute_state_log_joint(loadings)
            is_z0 = torch.arange(self._latent_dim, device=mean.device) == 0
            is_severity = is_z0 & self._is_supervised
            stage_weight = _STAGE_WEIGHT_SCALE * self.stage_weight
            shift = stage_weight * (mixture.predict_target(state_log_joint) - mean[:, 0])
            shift = is_severity * shift[:, None]
            scale = (1 + _PARAMETER_SCALE * self.latent_scale).abs()
            # The reconstruction gradient would bias z0 to the subtype that changes the most voxels.
            mean = (mean + shift.detach()) * scale + is_severity * correction
        log_variance = (2 * _PARAMETER_SCALE * self.log_variance - 5).clamp(-12, 2).expand_as(mean)
        return Encoding(mean, log_variance, shift - shift.detach(), state_log_joint)

    def decode(self, latents: Tensor) -> Tensor:
        changes = latents @ self.closed_form.decoder_weights + self._decode_nonlinear(latents)
        images = self.mean_image.flatten().expand(len(latents), -1)
        images = images.index_add(1, self._point_indices, changes.float())
        return images.view(-1, *self.loss_mask.shape)

    def decode_full_resolution(self, latents: Tensor) -> Tensor:
        coarse_images = self._decode_nonlinear_images(latents)
        return self.closed_form.full_resolution_decoder.decode(latents, coarse_images)

    def compute_negative_log_likelihood(self, encoding: Encoding, targets: Tensor) -> Tensor:
        assert encoding.state_log_joint is not None
        if self._is_supervised:
            target = targets[:, 0]
        else:
            target = torch.full_like(encoding.mean[:, 0], torch.nan)
        mixture = self.trajectory_mixture
        scan_losses = mixture.compute_negative_log_likelihood(encoding.state_log_joint, target)
        return scan_losses.mean() / (2 * COMPONENT_COUNT)

    def prepare_inputs(
        self, volumes: np.ndarray, scanner_effect: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Convert ``volumes`` to images on the control grid, and their linear features.

        The images are NaN where ``volumes`` are, and the features use imputed values there.
        ``scanner_effect`` is an uptake change that is subtracted from every scan.
        """
        extractor = self.feature_extractor
        channels = extractor.extract_channels(extractor.coarse_grid.downsample(volumes))
        if scanner_effect is not None:
            channels[:, 0] -= scanner_effect
        uptake_changes = channels[:, 0].clone()
        channels = channels.nan_to_num()
        for row in uptake_changes.isnan().any(1).nonzero()[:, 0]:
            channels[row, 0] = self._impute_missing_points(uptake_changes[row])
        channels[:, 0] = self.nmf_basis.remove_outliers(channels[:, 0])
        predictions = extractor.build_features(channels) @ self.closed_form.encoder_weights.T
        predictions = predictions + self.closed_form.encoder_offset
        loadings = self.nmf_basis.compute_loadings(channels[:, 0]).flatten(1)
        images = extractor.scatter_to_control_grid(1 + uptake_changes)
        return images, torch.cat([predictions, loadings], dim=1)

    def decompose_disease(
        self, volumes: np.ndarray, scanner_effect: Tensor | None = None
    ) -> DiseaseDecomposition:
        """Decompose ``volumes``, minus any ``scanner_effect``, into disease and a residual."""
        images, linear_features = self.prepare_inputs(volumes, scanner_effect)
        _, _, loadings = self._split_linear_features(linear_features)
        change = self._estimate_disease_change(loadings)
        uptake_changes = images[:, self.feature_extractor.control_point_mask] - 1
        residual = uptake_changes - self.nmf_basis.control_mean - change
        return DiseaseDecomposition(loadings, change, residual)

    def build_dataset(self, volumes: Volumes, targets: Tensor) -> TrainingDataset:
        chunks = [self.prepare_inputs(volumes[rows]) for rows in iterate_chunks(len(volumes))]
        images, linear_features = map(torch.cat, zip(*chunks, strict=True))
        return TrainingDataset(images, targets, linear_features)

    def initialize_parameters(
        self, volumes: Volumes, targets: Tensor, metadata: SampleMetadata
    ) -> TrainingDataset:
        extractor = self.feature_extractor
        participant_ids = metadata.participant_ids
        channels = extractor.fit(volumes)
        loadings, targets = self._fit_disease_model(channels[:, 0], targets, metadata)
        uptake_changes = channels[:, 0].clone()
        channels[:, 0] = self.nmf_basis.remove_outliers(uptake_changes)
        features = extractor.build_features(channels)
        self._training_features = features
        encoder = fit_linear_encoder(
            features, extractor.feature_mask, targets, participant_ids, self._latent_dim
        )
        latents = encoder.held_out_predictions
        mean_change = uptake_changes.mean(0)
        self.closed_form.encoder_weights[:-1] = encoder.weights
        self.closed_form.encoder_offset[:-1] = encoder.offset
        pseudoinverse = torch.linalg.pinv(latents, rtol=1e-4)
        self.closed_form.decoder_weights = pseudoinverse @ (uptake_changes - mean_change)
        self.mean_image = extractor.scatter_to_control_grid(1 + mean_change)
        self.input_std = uptake_changes.std().clamp(min=1e-6)
        self.peak = self.mean_image.max() + 4 * self.input_std
        correction = torch.zeros(len(latents), 1)
        linear_features = torch.cat([latents, correction, loadings.flatten(1)], dim=1)
        images = extractor.scatter_to_control_grid(1 + uptake_changes)
        return TrainingDataset(images, targets, linear_features)

    def refine_targets(self, dataset: TrainingDataset, is_control: np.ndarray) -> TrainingDataset:
        assert dataset.linear_features is not None
        _, _, loadings = self._split_linear_features(dataset.linear_features)
        return replace(dataset, targets=self._insert_stages(dataset.targets, loadings, is_control))

    def finalize_parameters(
        self, targets: Tensor, metadata: SampleMetadata, latents: Tensor
    ) -> Tensor:
        features = self._training_features
        assert features is not None
        self._training_features = None
        self._stage_target = None
        if not self._is_supervised or metadata.confounds is None:
            return latents
        closed_form = self.closed_form
        uncorrected = RidgeFit(
            closed_form.encoder_weights[-1:], closed_form.encoder_offset[-1:], latents[:, :1]
        )
        corrected = remove_confounds(
            uncorrected, features, targets[:, 0], metadata.participant_ids, metadata.confounds
        )
        closed_form.encoder_weights[-1:] = corrected.weights
        closed_form.encoder_offset[-1:] = corrected.offset
        return torch.cat([corrected.held_out_predictions, latents[:, 1:]], dim=1)

    def fit_full_resolution_decoder(self, volumes: Volumes, latents: Tensor) -> None:
        decoder = self.closed_form.full_resolution_decoder
        decoder.fit(volumes, latents, self._decode_nonlinear_images)

    def get_closed_form_modules(self) -> list[nn.Module]:
        return [self.closed_form]

    def _fit_disease_model(
        self, uptake_changes: Tensor, targets: Tensor, metadata: SampleMetadata
    ) -> tuple[Tensor, Tensor]:
        """Fit the NMF basis and initialize the trajectories. Return the loadings and ``targets``.

        Under supervision by diagnosis, a ``StageTarget`` replaces the first target. Without
        ``targets``, the sum of the symmetric loadings defines the initial stages.
        """
        first_target = targets[:, 0].numpy() if self._is_supervised else None
        is_reference = select_reference_scans(
            metadata.participant_ids, metadata.is_control, first_target
        )
        loadings = self.nmf_basis.fit(uptake_changes, is_reference, metadata)
        if metadata.uses_diagnosis:
            is_control = torch.from_numpy(metadata.is_control)
            self._stage_target = StageTarget.fit(
                self.nmf_basis, loadings, targets[:, 0], is_control
            )
            targets = self._insert_stages(targets, loadings, metadata.is_control)
        if self._is_supervised:
            severity = targets[:, 0]
        else:
            loading_sums = loadings[:, 0].sum(1)
            severity = (loading_sums / loading_sums.std()).nan_to_num(0, 0, 0)
        self.trajectory_mixture.initialize_parameters(
            loadings, self.nmf_basis.noise_covariance, severity, is_reference
        )
        return loadings, targets

    def _insert_stages(self, targets: Tensor, loadings: Tensor, is_control: np.ndarray) -> Tensor:
        """Replace the first column of ``targets`` if there is a ``StageTarget``."""
        if self._stage_target is None:
            return targets
        stages = self._stage_target.compute_stages(
            loadings, targets[:, 0], torch.from_numpy(is_control)
        )
        return torch.column_stack([stages, targets[:, 1:]])

    def _split_linear_features(self, linear_features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the linear latents, the confound correction of z0, and the loadings."""
        sizes = [self._latent_dim, 1, 2 * COMPONENT_COUNT]
        latents, correction, loadings = linear_features.split(sizes, dim=1)
        return latents, correction, loadings.view(-1, 2, COMPONENT_COUNT)

    def _estimate_disease_change(self, loadings: Tensor) -> Tensor:
        disease_loadings = self.trajectory_mixture.extract_disease_loadings(loadings)
        return self.nmf_basis.reconstruct_uptake_change(disease_loadings)

    def _impute_missing_points(self, uptake_changes: Tensor) -> Tensor:
        """Replace each NaN in one scan's ``uptake_changes`` with its conditional expectation.

        That is the current estimate of the disease effect, plus normal variation as predicted from
        nearby and contralateral points.
        """
        basis = self.nmf_basis
        extractor = self.feature_extractor
        is_observed = uptake_changes.isfinite()
        prior = compute_prior_correlation(torch.cdist(extractor.positions, extractor.positions))
        contralateral = (
            _CONTRALATERAL_CORRELATION * prior[extractor.hemispheres.contralateral_indices]
        )
        covariance = (prior + contralateral) * basis.residual_std * basis.residual_std[:, None]
        covariance = covariance + 4 * basis.residual_std.square().mean()  # a global offset
        observed_rows = covariance[is_observed]
        weights = torch.linalg.solve(observed_rows[:, is_observed], observed_rows[:, ~is_observed])
        imputed = uptake_changes.clone()
        expected = basis.control_mean
        for _ in range(_IMPUTATION_ITERATION_COUNT):
            residuals = (uptake_changes - expected)[is_observed]
            imputed[~is_observed] = expected[~is_observed] + residuals @ weights
            loadings = basis.compute_loadings(basis.remove_outliers(imputed[None]))
            expected = basis.control_mean + self._estimate_disease_change(loadings)[0]
        return imputed

    def _decode_nonlinear(self, latents: Tensor) -> Tensor:
        """Return the (scans, points) uptake changes of the decoder's nonlinear path."""
        loadings = self.decoder(latents).float().view(-1, 2, COMPONENT_COUNT)
        return self.nmf_basis.reconstruct_uptake_change(loadings * (2 * self.input_std))

    def _decode_nonlinear_images(self, latents: Tensor) -> Tensor:
        return self.feature_extractor.compute_template_change(self._decode_nonlinear(latents))


def select_reference_scans(
    participant_ids: np.ndarray, is_control: np.ndarray, target: np.ndarray | None
) -> np.ndarray:
    """Return a mask of the scans that define normal variation.

    These are the ``is_control`` scans. If they have under 10 distinct ``participant_ids``, the
    lowest tertile of ``target`` is added, or every scan if ``target`` is None.
    """
    if len(set(participant_ids[is_control])) >= _MIN_CONTROL_COUNT:
        return is_control
    if target is None:
        return np.ones(len(participant_ids), bool)
    # The lowest tertile of a binary target can include its maximum.
    is_low = (target <= np.nanquantile(target, 1 / 3)) & (target < np.nanmax(target))
    return is_control | is_low
