"""The declaration of each network.

A declaration names its class by import path, so that option parsing and run planning can read it
without importing torch.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace


@dataclass(frozen=True, kw_only=True)
class NetworkSpec:
    """The properties of a network that are needed outside its class.

    Attributes
    ----------
    class_path
        ``module:class`` of a ``bids_petvae.networks.base.Network``.
    methods_text
        The sentences that describe the architecture in a report's methods section.
    preset
        The options that ``--preset <network name>`` sets. None if the network has no preset.
    memory_mb_per_latent
        At 2 mm: a latent's weights, with their copies in the optimizer, checkpoints and model file.
    memory_mb_per_batch_scan
        At 2 mm: the activations of one scan in a batch.
    cpu_seconds_per_scan_epoch
        At 2 mm: the core-seconds to train on one scan for one epoch, on a recent server.
    typical_epoch_count
        The number of epochs after which early stopping typically ends a training.
    prefers_gpu
        Whether ``--device auto`` selects a usable GPU.
    has_default_inner_folds
        Whether inner folds are trained without ``--inner-folds``. False if training takes hours.
    reads_outside_brain
        Whether voxels outside the brain mask affect the latents.
    stores_map_per_latent
        Whether the decoder stores one image per latent. The latent count is then limited, so that
        these images cannot span the training scans.
    has_regression_latents
        Whether the latents are fitted in closed form, by regression and principal components.
    required_resolution_mm
        The only ``--resolution`` that the layers accept. None if they accept any.
    requires_unit_range
        Whether the network takes images in [0, 1] without rescaling, and decodes no negative value.
    """

    class_path: str
    methods_text: str
    preset: Mapping[str, object] | None = None
    memory_mb_per_latent: int
    memory_mb_per_batch_scan: int
    cpu_seconds_per_scan_epoch: float
    typical_epoch_count: float = math.inf
    prefers_gpu: bool = True
    has_default_inner_folds: bool = False
    reads_outside_brain: bool = True
    stores_map_per_latent: bool = True
    has_regression_latents: bool = False
    required_resolution_mm: float | None = None
    requires_unit_range: bool = False

    def estimate_cpu_seconds(self, scan_count: int, max_epoch_count: int) -> float:
        """Estimate the core-seconds to train on ``scan_count`` scans at 2 mm."""
        epoch_count = min(max_epoch_count, self.typical_epoch_count)
        return scan_count * epoch_count * self.cpu_seconds_per_scan_epoch


_TRAJECTORY_VAE = NetworkSpec(
    class_path="bids_petvae.networks.trajectory_vae.network:TrajectoryVAE",
    methods_text="Its inputs were regional fractional changes from the cohort's mean image, "
    "corrected for local misregistration and blur. A mixture of disease trajectories, with a "
    "discrete subtype, stage and more affected hemisphere, modelled the loadings of non-negative "
    "spatial components. The loadings were estimated by generalised least squares.",
    preset={},
    memory_mb_per_latent=6,
    memory_mb_per_batch_scan=0,
    cpu_seconds_per_scan_epoch=0.008,
    prefers_gpu=False,  # most of the fit is in closed form, on the CPU
    has_default_inner_folds=True,
    reads_outside_brain=False,
    has_regression_latents=True,
)
_VAZQUEZ_VAE = NetworkSpec(
    class_path="bids_petvae.networks.vazquez:VazquezVAE",
    methods_text="It had a published convolutional architecture (Vázquez-García et al., 2026).",
    preset={
        "network": "vazquez",
        "registration": "rigid",
        "intensity": "top-percentile",
        "beta": 1e-4,
        "alpha": 2e-4,
        "epochs": 350,
        "batch_size": 8,
        "learning_rate": 2e-5,
        "report_latents": "all",
    },
    memory_mb_per_latent=0,
    memory_mb_per_batch_scan=40,
    cpu_seconds_per_scan_epoch=0.13,
    stores_map_per_latent=False,
    required_resolution_mm=2,
    requires_unit_range=True,
)
_VEEN_VAE = NetworkSpec(
    class_path="bids_petvae.networks.veen:VeenVAE",
    methods_text="It had a published convolutional architecture (Veen et al.), whose layers were "
    "pretrained one after another and then trained together.",
    preset={
        "network": "veen",
        "registration": "nonlinear",
        "intensity": "ssm",
        "guide": ("none",),
        "analysis": ("compare",),
        "latent_dim": 59,
        "beta": 1e-4,
        "epochs": 100,
        "batch_size": 8,
        "learning_rate": 3e-3,
    },
    memory_mb_per_latent=9,
    memory_mb_per_batch_scan=40,
    cpu_seconds_per_scan_epoch=0.06,
    typical_epoch_count=15,
)

# The keys are stored in model.json.
NETWORKS: Mapping[str, NetworkSpec] = {
    "default": _TRAJECTORY_VAE,
    "vazquez": _VAZQUEZ_VAE,
    "veen": _VEEN_VAE,
    "veen-cae": replace(_VEEN_VAE, class_path="bids_petvae.networks.veen:VeenCAE", preset=None),
}
