"""The stored keys of a model directory, and the attribute that each one is read into.

In every table, the left side is a Python name and the right side is a stored key. Rename the left
side together with its attribute. Never change the right side: users' models depend on
them. This module imports neither torch nor the classes that it describes.
"""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict

from bids_petvae.io.field_map import FieldMap, SchemaMismatchError, UnknownKeyError

if TYPE_CHECKING:
    from bids_petvae.model.confounding import SiteConfounding

FORMAT_VERSION = 3


# model.json. The model id is a digest of this content.

MANIFEST = FieldMap(
    {
        "software": "software",
        "preprocessing_config": "recipe",
        "scaling": "scaling",
        "training": "training",
        "guides": "guides",
        "diagnosis_column": "diagnosis_column",
        "control": "control",
        "classes": "classes",
        "scanners": "scanners",
        "card": "card",
        "checksums": "checksums",
        "target_validation": "guide_took",
        "conversion": "conversion",
        "legacy_architecture": None,
    }
)
# Also in dataset_description.json, and in the cache key of every preprocessed image.
PREPROCESSING_CONFIG = FieldMap(
    {
        "tool": "tool",
        "tracer": "tracer",
        "space": "space",
        "registration": "registration",
        "resolution": "resolution",
        "time_window": "time_window",
        "target": "target",
        "variant": "variant",
        "legacy_tracer": None,
    }
)
TRAINING = FieldMap(
    {
        "network": "network",
        "latent_dim": "latent_dim",
        "beta": "beta",
        "alpha": "alpha",
        "epochs": "epochs",
        "batch_size": "batch_size",
        "learning_rate": "learning_rate",
        "similarity": "similarity",
        "reconstruction": "reconstruction",
        "divergence": "divergence",
        "random_seed": "random_seed",
    }
)
GUIDE = FieldMap(
    {"name": "name", "weight": "weight", "severity": "severity", "uses_diagnosis": "diagnosis"}
)


class StoredScaling(TypedDict):
    """``Manifest.scaling``: the intensity options. These field names are stored keys."""

    intensity: str
    reference_mask: str | None  # the digest of the mask image
    smooth: float
    reference_region: str | None


class StoredCard(TypedDict):
    """``Manifest.card``: cohort-level metrics. These field names are stored keys."""

    simulated: bool
    cohort: list[dict[str, Any]]  # table rows
    figures: list[dict[str, Any]]  # table rows of held-out metrics
    site_confounding: NotRequired[SiteConfounding | None]
    # Only in a recalibrated model:
    trained_with_site_confounding: NotRequired[bool]
    renormed_from: NotRequired[str]  # a model id
    norm_cohort: NotRequired[list[dict[str, Any]]]


# network-*.safetensors, and the fold networks of an output directory.

TO_TEMPLATE_KEY = "to_template"
INTENSITY = FieldMap(
    {
        "method": None,  # this and the next two are derived from model.json
        "smooth": None,
        "grid": None,
        "mask": "mask",
        "mean_uptake": "typical",
        "reference": "reference",
        "mean_image": "cohort_mean",
        "scanner_model": None,  # in the norms file, since recalibration changes it
    }
)
LATENT_ALIGNMENT = FieldMap({"matrix": "matrix", "offset": "offset"})

NETWORK_PREFIX = "vae"
# The names that ``GuidedVAE.arrays`` returns. An entry for a torch layer, or for a Sequential of
# them, covers the arrays that torch names below it.
NETWORK_KEYS = {
    # The estimator
    "shape": "shape",
    "guides": "guides",
    "signs": "signs",
    # Several networks
    "mean_image": "mean_image",
    "input_std": "spread",
    "peak": "peak",
    "encoder": "encoder",
    "decoder": "decoder",
    "log_variance": "log_variance",
    # The default network
    "stage_weight": "trust",
    "latent_scale": "gain",
    "closed_form.encoder_weights": "closed_form.reading",
    "closed_form.encoder_offset": "closed_form.offset",
    "closed_form.decoder_weights": "closed_form.basis",
    "closed_form.feature_extractor.template": "closed_form.regional.template",
    "closed_form.full_resolution_decoder.maps": "closed_form.detail.maps",
    "closed_form.nmf_basis.direction": "closed_form.parts.direction",
    "closed_form.nmf_basis.control_mean": "closed_form.parts.healthy",
    "closed_form.nmf_basis.components": "closed_form.parts.maps",
    "closed_form.nmf_basis.filters": "closed_form.parts.filters",
    "closed_form.nmf_basis.noise_covariance": "closed_form.parts.noise",
    "closed_form.nmf_basis.residual_std": "closed_form.parts.scatter",
    "trajectory_mixture.increments": "courses.rises",
    "trajectory_mixture.laterality_logits": "courses.side_prior",
    "trajectory_mixture.stage_logits": "courses.stage_prior",
    "trajectory_mixture.log_noise_scales": "courses.widths",
    "trajectory_mixture.noise_covariance": "courses.noise",
    "trajectory_mixture.loading_scale": "courses.unit",
    "trajectory_mixture.active_mask": "courses.used",
    "trajectory_mixture.target_coefficients": "courses.scale",
    # The papers' networks
    "mean": "mean",
    "head": "head",
    # The default network of format 1
    "closed_form.full_resolution_maps": "closed_form.detail",
}
_TORCH_SUFFIX = re.compile(
    r"(\.\d+)*\.(weight|bias|running_mean|running_var|num_batches_tracked)$|$"
)


# norms-*.safetensors. Its other keys are in ``measures.schema`` and in each measure's module.

SCANNER_MODEL_PREFIX = "scanner_model"  # scanner_model.<SCANNER_MODEL key>[.<scanner key>]
SCANNER_MODEL = FieldMap(
    {
        "effects": "effects",
        "control_moments": "control_moments",
        "age_slope": "age_slope",
        "covariance": "covariance",
        "fingerprint_rows": "fingerprint_rows",
        "local_rows": "local_rows",
    }
)
SUBJECT_HASHES_PREFIX = "sketches"  # sketches.<cohort>.<SUBJECT_HASHES key>
SUBJECT_HASHES = FieldMap({"mean_fingerprint": "mean", "hashes": "bits", "threshold": "threshold"})


def encode_network[T](arrays: Mapping[str, T]) -> dict[str, T]:
    """Return ``arrays``, as ``GuidedVAE.arrays`` names them, by stored key with no prefix."""
    stored = {}
    for name, array in arrays.items():
        path, suffix = _split_torch_suffix(name)
        if path not in NETWORK_KEYS:
            raise SchemaMismatchError(
                f"The network's array {name!r} has no stored key. Add {path!r} to NETWORK_KEYS; "
                "if it was renamed, keep its stored key."
            )
        stored[NETWORK_KEYS[path] + suffix] = array
    return stored


def decode_network[T](stored: Mapping[str, T]) -> dict[str, T]:
    """Return the ``stored`` arrays, keyed with no prefix, named for ``GuidedVAE.load_arrays``."""
    paths = {key: path for path, key in NETWORK_KEYS.items()}
    arrays = {}
    for key, array in stored.items():
        stem, suffix = _split_torch_suffix(key)
        if stem not in paths:
            raise UnknownKeyError.for_key(key)
        arrays[paths[stem] + suffix] = array
    return arrays


def _split_torch_suffix(name: str) -> tuple[str, str]:
    stem = _TORCH_SUFFIX.sub("", name)
    return stem, name.removeprefix(stem)
