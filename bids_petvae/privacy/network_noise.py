"""Privacy noise for a trained network's maps, scaled to one participant's influence on each."""

from collections.abc import Callable
from copy import deepcopy

import numpy as np
import torch

from bids_petvae.networks.estimator import GuidedVAE
from bids_petvae.networks.training_cohort import TrainingCohort
from bids_petvae.networks.trajectory_vae.network import TrajectoryVAE
from bids_petvae.networks.veen import VeenVAE
from bids_petvae.privacy.noise import (
    MAX_INLIER_Z,
    create_data_seeded_rng,
    draw_noise_like,
    draw_ridge_noise,
    subsample_rows,
)
from bids_petvae.space.volume_stacks import (
    Volumes,
    VolumeSubset,
    apply_mask,
    iterate_chunks,
    unmask_values,
)

# The encoder's fold assignment differs between cohorts, which masks as much as this noise does.
_ENCODER_NOISE_FACTOR = 0.5
_OFFSET_ITERATION_COUNT = 10
_MAX_OFFSET_SCAN_COUNT = 48


@torch.no_grad()
def perturb_network(
    vae: GuidedVAE,
    cohort: TrainingCohort,
    split: np.ndarray,
    cohort_seed: np.ndarray,
    read_shared_input: Callable[[int], np.ndarray],
) -> GuidedVAE:
    """Return a copy of ``vae``, which was fitted to ``split`` of ``cohort``, with noise.

    ``read_shared_input`` returns a row of ``cohort`` as the perturbed normalizer scales it.
    """
    train_rows = np.flatnonzero(split == "train")
    participant_count = cohort.table.participant_id.iloc[train_rows].nunique()
    sample = VolumeSubset(cohort.volumes, subsample_rows(train_rows))
    rng = create_data_seeded_rng([cohort_seed], vae.export_arrays().values())
    shared = deepcopy(vae)
    if isinstance(network := shared.network_, TrajectoryVAE):
        is_train = split[split != "test"] == "train"
        max_latents = np.abs(vae.latents_[is_train]).max(0)
        _perturb_trajectory_vae(network, sample, cohort.mask, max_latents, participant_count, rng)
        rows = train_rows[:: len(train_rows) // _MAX_OFFSET_SCAN_COUNT + 1]
        exact_latents = vae.transform(VolumeSubset(cohort.volumes, rows))
        shared_inputs = np.array([read_shared_input(int(row)) for row in rows])
        _restore_latent_means(shared, shared_inputs, exact_latents.mean(0))
    elif isinstance(network, VeenVAE):
        _perturb_mean_image(network, sample, participant_count, rng)
    return shared


def _restore_latent_means(shared: GuidedVAE, sample: Volumes, exact_means: np.ndarray) -> None:
    """Shift the latents of ``shared``, so that their means over ``sample`` are ``exact_means``.

    Noise in a mean map, the network's or the normalizer's, shifts every scan's latents alike. The
    norms are of the exact latents.
    """
    network = shared.trajectory_vae
    assert network
    expected = torch.from_numpy(exact_means * shared.signs_)
    dataset = network.build_dataset(sample, torch.empty(len(sample), 0))
    images, _, features = dataset.get_batch(np.arange(len(sample)), torch.device("cpu"))
    assert features is not None
    rows = torch.arange(len(expected))
    if shared.n_guides_:
        rows[0] = len(expected)  # the confound correction, which is added to z0 last
    for _ in range(_OFFSET_ITERATION_COUNT):  # The latents have learned scales near 1.
        step = (expected - network.encode(images, features).mean.mean(0)) / 2
        features[:, rows] += step
        network.closed_form.encoder_offset[rows] += step


def _perturb_mean_image(
    network: VeenVAE, sample: Volumes, participant_count: int, rng: np.random.Generator
) -> None:
    box_mask = np.ones(network.mean_image.shape, bool)
    images = np.empty((len(sample), box_mask.size), np.float16)
    for rows in iterate_chunks(len(sample)):
        images[rows] = network.prepare_inputs(sample[rows])[0].flatten(1).numpy()
    noise = draw_noise_like(images, box_mask, 1, rng) / participant_count
    network.mean_image += torch.from_numpy(noise.reshape(box_mask.shape))


def _perturb_trajectory_vae(
    network: TrajectoryVAE,
    sample: Volumes,
    mask: np.ndarray,
    max_latents: np.ndarray,
    participant_count: int,
    rng: np.random.Generator,
) -> None:
    extractor = network.feature_extractor
    decoder_weights = network.closed_form.decoder_weights.numpy()
    maps = network.closed_form.full_resolution_decoder.maps.numpy()
    linear_term_count = 1 + len(decoder_weights)
    # A participant's weight in a latent's map is their latent divided by the participant count.
    influence = np.ones((len(maps), 1), np.float32)
    influence[1:linear_term_count, 0] = max_latents / MAX_INLIER_Z
    noise_scales = influence.clip(1) / participant_count
    maps += noise_scales * draw_noise_like(apply_mask(sample, mask), mask, len(maps), rng)
    voxel_matrix = extractor.coarse_grid.extract_voxel_matrix(sample).numpy()
    _perturb_template(network, voxel_matrix, participant_count, rng)
    images = unmask_values(voxel_matrix, extractor.coarse_grid.mask.numpy())
    channels = extractor.extract_channels(torch.from_numpy(images))
    point_mask = extractor.control_point_mask.numpy()
    noise = draw_noise_like(channels[:, 0].numpy(), point_mask, linear_term_count, rng)
    noise = noise * noise_scales[:linear_term_count]
    network.mean_image.numpy()[point_mask] += noise[0]
    decoder_weights += noise[1:]
    _perturb_nmf_basis(network, channels[:, 0], participant_count, rng)
    _perturb_encoder(network, extractor.build_features(channels).numpy(), participant_count, rng)


def _perturb_template(
    network: TrajectoryVAE,
    voxel_matrix: np.ndarray,
    participant_count: int,
    rng: np.random.Generator,
) -> None:
    """Add noise to the template, and compensate the offset that it adds to every scan's features.

    ``voxel_matrix`` is a (scans, coarse voxels) sample of the training scans.
    """
    extractor = network.feature_extractor
    closed_form = network.closed_form
    mask = extractor.coarse_grid.mask.numpy()
    exact_template = extractor.template
    noise = draw_noise_like(voxel_matrix, mask, 1, rng)[0] / participant_count
    extractor.set_template(exact_template + torch.from_numpy(unmask_values(noise, mask)))
    offsets = extractor.extract_channels(exact_template[None])
    network.nmf_basis.control_mean += offsets[0, 0]
    network.mean_image += extractor.scatter_to_control_grid(offsets[0, 0])
    closed_form.encoder_offset -= closed_form.encoder_weights @ extractor.build_features(offsets)[0]


def _perturb_nmf_basis(
    network: TrajectoryVAE,
    uptake_changes: torch.Tensor,
    participant_count: int,
    rng: np.random.Generator,
) -> None:
    """Add noise to the NMF basis of ``network``, given a sample of ``uptake_changes``."""
    basis = network.nmf_basis
    extractor = network.feature_extractor
    point_mask = extractor.control_point_mask.numpy()
    left_mask = point_mask[: len(point_mask) // 2]
    # A participant's weight in a component is their loading over the cohort's sum of squares.
    symmetric_loadings = basis.compute_loadings(uptake_changes)[:, 0]
    loading_rms = symmetric_loadings.square().mean(0).sqrt().clamp(min=1e-6)
    symmetric_sample = extractor.hemispheres.split_symmetric_components(uptake_changes)[:, 0]
    noise = draw_noise_like(symmetric_sample.numpy(), left_mask, len(basis.components), rng)
    scaled_noise = torch.from_numpy(noise) / (loading_rms[:, None] * participant_count)
    basis.components = (basis.components + (basis.components > 1e-3) * scaled_noise).clamp(min=0)
    basis.refit_filters()
    controls = extractor.hemispheres.merge_hemispheres(basis.control_deviations).numpy()
    mean_noise = draw_noise_like(subsample_rows(controls), point_mask, 1, rng)[0]
    basis.control_mean += torch.from_numpy(mean_noise) / basis.control_count
    std_noise = draw_noise_like(uptake_changes.numpy(), point_mask, 1, rng)[0]
    relative_noise = torch.from_numpy(std_noise) / uptake_changes.std(0).clamp(min=1e-6)
    basis.residual_std *= (relative_noise / participant_count).exp()


def _perturb_encoder(
    network: TrajectoryVAE, features: np.ndarray, participant_count: int, rng: np.random.Generator
) -> None:
    """Add noise to the encoder weights, drawn from standardized ``features`` for each channel.

    Noise that favored high-variance features would mask no more, and cost far more accuracy.
    """
    channel_count = len(network.feature_extractor.feature_mask)
    feature_std = features.std(0).reshape(channel_count, -1)
    feature_std = feature_std.clip(0.1 * feature_std.mean(1, keepdims=True) + 1e-12)
    standardized = features / feature_std.ravel()
    offsets = network.closed_form.encoder_offset.numpy()
    for row, weights in enumerate(network.closed_form.encoder_weights.numpy()):
        if weights.any():
            scaled_weights = weights.reshape(channel_count, -1) * feature_std
            noise = draw_ridge_noise(scaled_weights, standardized, participant_count, rng)
            noise = (_ENCODER_NOISE_FACTOR * noise / feature_std).ravel()
            weights += noise
            offsets[row] -= noise @ features.mean(0)
