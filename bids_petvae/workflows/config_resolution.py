"""Resolve a run's preprocessing configuration from its options, output directory and model."""

from dataclasses import asdict, replace
from pathlib import Path

import nibabel as nib
import numpy as np

from bids_petvae.config import tracers
from bids_petvae.config.presets import PRESETS
from bids_petvae.config.settings import Settings
from bids_petvae.errors import DataError, InputNotFoundError, UnusableScan, UsageError
from bids_petvae.io import storage
from bids_petvae.io.entities import get_declared_space
from bids_petvae.io.layouts import PETVAE
from bids_petvae.io.scans import ImageOrigin
from bids_petvae.model import schema
from bids_petvae.model.manifest import Manifest
from bids_petvae.model.preprocessing_config import (
    ADAPTIVE,
    BUILT_IN,
    PreprocessingConfig,
    describe_setting_differences,
)
from bids_petvae.outputs.description import read_preprocessing_config
from bids_petvae.outputs.paths import OutputPaths
from bids_petvae.preprocessing.headers import get_frame_count
from bids_petvae.preprocessing.reading import open_scan
from bids_petvae.space.target import SPACE


def resolve_preprocessing_config(
    settings: Settings, origin: ImageOrigin, model: Manifest | None
) -> PreprocessingConfig:
    """Resolve the configuration of ``origin``. It must match the stored one and ``model``'s."""
    stored = read_preprocessing_config(settings.output_dir)
    if model:
        check_model_options(settings, model)
        config = _check_model_config(origin, model)
    elif origin.tool == PETVAE:
        config = _read_source_config(origin.root)
        if changes := _find_contradictions(settings, _get_preprocessing_options(config)):
            raise UsageError(
                f"The images in {origin.root} are used as they are, but "
                f"{'; '.join(changes)}. Give the options they were made with, or start from "
                "the raw dataset.",
                code="options_contradict_derivatives",
                changes=changes,
            )
    else:
        is_template_reset = "template" in settings.explicit_options.get("forget", ())
        config = _create_config(settings, origin, None if is_template_reset else stored)
    if stored and not settings.overwrite and (changes := stored.describe_differences(config)):
        raise DataError(
            f"{settings.output_dir} has differently preprocessed images: {'; '.join(changes)}. "
            "Pass --overwrite to redo them, or name another output directory.",
            code="preprocessing_changed",
            recorded=stored,
            current=config,
        )
    return config


def read_volume(path: Path, option: str) -> nib.Nifti1Image:
    """Read the 3D image ``path``, which the option ``option`` names, as float32."""
    if not path.exists():
        raise InputNotFoundError(
            f"{option} {path} does not exist. Check the path.", code="file_not_found", path=path
        )
    try:
        image = open_scan(path)
        if get_frame_count(image) > 1:
            raise UnusableScan("it has several volumes; give a 3D image")
        data = np.nan_to_num(image.get_fdata(dtype=np.float32), posinf=0, neginf=0)
    except (UnusableScan, OSError, EOFError) as error:
        raise DataError(
            f"{option} {path} cannot be used: {error}.", code="invalid_volume", path=path
        ) from error
    if not data.max() > 0:
        raise DataError(
            f"{option} {path} has no positive voxel. Check the file.",
            code="empty_volume",
            path=path,
        )
    return nib.Nifti1Image(data.reshape(data.shape[:3]), image.affine)


def _compute_volume_digest(path: Path | None, option: str) -> str | None:
    if path is None:
        return None
    image = read_volume(path, option)
    return storage.compute_digest(
        storage.compute_bytes_digest(np.asarray(image.dataobj).tobytes()), np.round(image.affine, 3)
    )


def apply_default_reference(settings: Settings, config: PreprocessingConfig) -> Settings:
    """Set the tracer's reference region in ``settings``, unless the user has chosen a scaling.

    A model that is already in the output directory keeps the scaling that it was made with.
    """
    scaling_options = settings.user_options.keys() & {
        "intensity",
        "reference_region",
        "reference_mask",
    }
    has_model = OutputPaths(settings.output_dir).model.exists() and not settings.overwrite
    if scaling_options or has_model:
        return settings
    is_linear = settings.scaling.intensity == "global-mean"
    region = config.radiotracer.reference_region if is_linear else None
    return replace(settings, scaling=replace(settings.scaling, reference_region=region))


def describe_scaling(settings: Settings) -> schema.StoredScaling:
    """Return the intensity ``settings`` as a model stores them: the mask becomes a digest."""
    mask = _compute_volume_digest(settings.scaling.reference_mask, "--reference-mask")
    scaling = settings.scaling
    return schema.StoredScaling(
        intensity=scaling.intensity,
        reference_mask=mask,
        smooth=scaling.smooth,
        reference_region=scaling.reference_region,
    )


def check_model_options(settings: Settings, manifest: Manifest) -> None:
    """Raise ``UsageError`` if an explicit option in ``settings`` contradicts ``manifest``."""
    expected = (
        _get_preprocessing_options(manifest.preprocessing_config)
        | manifest.scaling
        | schema.TRAINING.encode(manifest.training)
    )
    del expected["random_seed"]
    changes = _find_contradictions(settings, expected)
    if guides := settings.explicit_options.get("guide"):
        names = [option.split(":")[0].lower() for option in guides]
        changes += describe_setting_differences(
            {"guide": [guide.label for guide in manifest.guides] or ["none"]}, {"guide": names}
        )
    if changes:
        raise UsageError(
            f"These options contradict model {manifest.id}, which treats every scan as it did its "
            f"training scans: {'; '.join(changes)}. Leave them out, or train another "
            "model with group.",
            code="options_contradict_model",
            changes=changes,
        )


def _get_preprocessing_options(config: PreprocessingConfig) -> dict:
    return asdict(config.preprocessing) | {"template": config.target}


def _find_contradictions(settings: Settings, expected: dict) -> list[str]:
    requested = dict(settings.explicit_options)
    if "preset" in requested:
        requested = {"network": "default"} | PRESETS[requested["preset"]] | requested
        if expected["registration"] == "none" and "registration" not in settings.explicit_options:
            requested.pop("registration", None)
    for name in {"template", "reference_mask"} & set(requested):
        requested[name] = _compute_volume_digest(requested[name], f"--{name.replace('_', '-')}")
    return describe_setting_differences(
        {name: value for name, value in expected.items() if name in requested}, requested
    )


def _create_config(
    settings: Settings, origin: ImageOrigin, stored: PreprocessingConfig | None
) -> PreprocessingConfig:
    requested = settings.preprocessing
    is_aligned = origin.space and "registration" not in settings.user_options
    registration = "none" if is_aligned else requested.registration
    is_adaptive = tracers.get_tracer(origin.tracer, requested.time_window).target == "adaptive"
    if stored and stored.target == BUILT_IN and not settings.overwrite:
        is_adaptive = False  # Release 0.1.0 had no other target, and its results stay valid.
    target = ADAPTIVE if is_adaptive else BUILT_IN
    space = SPACE
    if requested.template:
        target = str(_compute_volume_digest(requested.template, "--template"))
        space = get_declared_space(requested.template.name) or "MNI"
    if stored and stored.has_template and (not requested.template or target == stored.target):
        target = stored.target
        space = stored.space
    if registration == "none" and origin.space:
        space = origin.space
    return PreprocessingConfig(
        origin.tool,
        origin.tracer,
        space,
        registration,
        requested.resolution,
        requested.time_window,
        target,
        dict(origin.variant),
    )


def _read_source_config(root: Path) -> PreprocessingConfig:
    if config := read_preprocessing_config(root):
        return config
    raise InputNotFoundError(
        f"{root} has no dataset_description.json. Copy the whole output directory.",
        code="description_not_found",
        path=root,
    )


def _check_model_config(origin: ImageOrigin, manifest: Manifest) -> PreprocessingConfig:
    config = manifest.preprocessing_config
    if origin.tool == PETVAE:
        actual = _read_source_config(origin.root)
    else:
        space = origin.space if origin.space and config.registration == "none" else config.space
        actual = replace(
            config,
            tool=origin.tool,
            tracer=origin.tracer,
            space=space,
            variant=dict(origin.variant),
        )
    if changes := config.describe_differences(actual):
        raise DataError(
            f"The images in {origin.root} were not made like those that model {manifest.id} was "
            f"trained on: {'; '.join(changes)}. Make them the same way (see --derivatives), or "
            "train a model on these.",
            code="preprocessing_differs_from_model",
            expected=config,
            actual=actual,
        )
    return config
