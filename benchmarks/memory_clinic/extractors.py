"""The feature extractors of Veen et al., trained to convergence on the standard 4 mm grid."""

import numpy as np

from benchmarks.memory_clinic import peers
from benchmarks.memory_clinic.outputs import Estimates
from bids_petvae.config.presets import PRESETS
from bids_petvae.networks.estimator import GuidedVAE
from bids_petvae.space.standard import STANDARD_GRID, get_standard_mask
from bids_petvae.space.volume_stacks import unmask_values
from bids_petvae.stats.pca import VoxelPCA

_NETWORK_BY_NAME = {"CAE": "veen-cae", "VAE": "veen"}
_TRAINING_OPTIONS = ("latent_dim", "beta", "epochs", "batch_size", "learning_rate")
_VALIDATION_HEAD_STRIDE = 7
_MIN_RELATIVE_UPTAKE = 0.05


def evaluate_extractors(
    cohorts: peers.Cohorts, uptake: np.ndarray, device: str
) -> dict[str, Estimates]:
    """Fit PCA, the CAE and the VAE on ``device``, and classify each one's features.

    ``uptake`` is (scans, voxels). All three are fitted to the same training scans.
    """
    mask = get_standard_mask()
    log_uptake = np.log((uptake / uptake.mean(1, keepdims=True)).clip(_MIN_RELATIVE_UPTAKE))
    log_uptake -= log_uptake.mean(1, keepdims=True)
    volumes = unmask_values(log_uptake.astype(np.float32), mask)
    training_volumes, _ = cohorts.split(volumes)
    heads = cohorts.training["head"]
    is_validation = heads.isin(heads.unique()[::_VALIDATION_HEAD_STRIDE]).to_numpy()
    options = {name: PRESETS["veen"][name] for name in _TRAINING_OPTIONS}

    pca = VoxelPCA(options["latent_dim"], mask).fit(training_volumes[~is_validation])
    estimates = peers.evaluate_latents(cohorts, pca.transform(volumes), "PCA")
    for name, network in _NETWORK_BY_NAME.items():
        model = GuidedVAE(
            network=network,
            mask=mask,
            voxel_size=STANDARD_GRID.resolution,
            device=device,
            **options,
        )
        model.fit(training_volumes, validation=is_validation, encoder_only=True)
        print(f"{name}: stopped after {model.history_[-1]['epoch']} epochs", flush=True)
        estimates |= peers.evaluate_latents(cohorts, model.transform(volumes), name)
    return estimates
