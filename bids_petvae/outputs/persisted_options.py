"""Resolve settings: an explicit option overrides a persisted one, which overrides the preset."""

import json
import logging
from collections.abc import Iterator, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from bids_petvae.config import settings as groups
from bids_petvae.config.analyses import ANALYSES, DEFAULT_ANALYSES
from bids_petvae.config.networks import NETWORKS
from bids_petvae.config.options import Options, validate_options
from bids_petvae.config.presets import PRESETS
from bids_petvae.config.settings import Settings, build_settings_group
from bids_petvae.errors import DataError, InputNotFoundError, UsageError
from bids_petvae.io import storage
from bids_petvae.outputs.paths import OutputPaths
from bids_petvae.resources import count_usable_cpus

logger = logging.getLogger(__name__)

_EXTRACTOR_OPTIONS = ("latent_dim", "beta", "epochs", "batch_size", "learning_rate", "random_seed")
_IMPLIED_ANALYSES = {"sweep": "sweep", "subgroup": "subgroups", "conversion": "prognosis"}


def resolve_settings(bids_dir: Path, output_dir: Path, options: Mapping[str, Any]) -> Settings:
    """Layer the preset, the settings in ``output_dir``, ``--config-file`` and ``options``."""
    explicit = dict(options)
    output = OutputPaths(output_dir)
    user_options, resolved = _load_persisted_options(Settings(bids_dir, output_dir), explicit)
    if "config_file" in explicit:
        user_options, resolved = _read_options_file(explicit.pop("config_file"))
        explicit = user_options | explicit
    _remove_superseded_options(user_options, resolved, explicit)
    user_options |= explicit
    preset = user_options.get("preset", "default")
    merged = PRESETS[preset] | (resolved if resolved.get("preset") == preset else {}) | user_options
    merged["analysis"] = _list_analyses(output, merged, explicit)
    if len(split := merged.get("split", ())) == 1 and Path(split[0]).exists():
        merged["split"] = user_options["split"] = (str(Path(split[0]).absolute()),)
    source = merged if preset == "veen" else user_options
    extractors = PRESETS["veen"] | {key: source[key] for key in _EXTRACTOR_OPTIONS if key in source}
    settings = Settings(
        bids_dir=bids_dir,
        output_dir=output_dir,
        preset=preset,
        model=explicit.get("model"),
        overwrite=explicit.get("overwrite", False),
        selection=build_settings_group(groups.SelectionSettings, merged),
        preprocessing=build_settings_group(groups.PreprocessingSettings, merged),
        scaling=build_settings_group(groups.IntensitySettings, merged),
        training=build_settings_group(groups.TrainingSettings, merged),
        columns=build_settings_group(groups.ColumnSettings, merged),
        evaluation=build_settings_group(groups.EvaluationSettings, merged),
        resources=build_settings_group(
            groups.ResourceSettings,
            merged | {"nprocs": merged.get("nprocs") or count_usable_cpus()},
        ),
        extractors=build_settings_group(groups.TrainingSettings, extractors),
        user_options=user_options,
        explicit_options=explicit,
    )
    _check_conflicts(settings)
    return settings


def _load_persisted_options(defaults: Settings, explicit: Options) -> tuple[Options, Options]:
    """Read the output directory's user options and resolved values that ``explicit`` keeps."""
    output = OutputPaths(defaults.output_dir)
    user_options, resolved = (
        _read_options_file(output.settings) if output.settings.exists() else ({}, {})
    )
    reset_names = {name.replace("-", "_") for name in explicit.get("forget", ())}
    resettable_names = {*defaults.persisted_options, "model", "template"}
    if unknown_names := reset_names - resettable_names:
        raise UsageError(
            f"--forget {min(unknown_names)}: expected the name of a persisted option, as in "
            "--forget harmonize.",
            code="unknown_persisted_option",
            option=min(unknown_names),
        )
    user_options = {name: value for name, value in user_options.items() if name not in reset_names}
    # Defaults are those of the directory's first run, except for results that are recomputed.
    recomputed_names = {"analysis", *reset_names}
    if explicit.get("overwrite"):
        recomputed_names |= {item.name for item in fields(groups.TrainingSettings)}
    resolved = {name: value for name, value in resolved.items() if name not in recomputed_names}
    for name in ("exclude", "clinical"):
        if name in user_options and name not in explicit and not user_options[name].exists():
            raise InputNotFoundError(
                f"{output.root} was made with --{name} {user_options[name]}, which no longer "
                f"exists. Give --{name} again, or --forget {name}.",
                code="persisted_file_not_found",
                option=name,
                path=user_options[name],
            )
    if persisted_names := sorted(set(user_options) - set(explicit)):
        flags = ", ".join(name.replace("_", "-") for name in persisted_names)
        logger.info("Options from earlier runs (--forget resets them): %s.", flags)
    return user_options, resolved


def _remove_superseded_options(user_options: Options, resolved: Options, explicit: Options) -> None:
    """Remove the persisted options to which an option in ``explicit`` is an alternative."""
    if "split" in explicit and "folds" in explicit:
        raise UsageError(
            "--split and --folds both define the held-out participants. Give one of them.",
            code="conflicting_options",
            options=("split", "folds"),
        )
    for alternatives in (("split", "folds"), ("reference_region", "reference_mask")):
        if not explicit.keys().isdisjoint(alternatives):
            for name in alternatives:
                user_options.pop(name, None)
                resolved.pop(name, None)
    if "intensity" in explicit:  # It overrides a tracer's default reference region.
        resolved.pop("reference_region", None)


def save_options(settings: Settings) -> None:
    """Write the options of ``settings`` that later runs reuse to the output directory."""
    resolved = settings.persisted_options
    user_options = {
        name: settings.user_options[name]
        for name in (*resolved, "model")
        if name in settings.user_options
    }
    storage.write_json(
        OutputPaths(settings.output_dir).settings, {"options": user_options, "resolved": resolved}
    )


def _list_analyses(output: OutputPaths, merged: Options, explicit: Options) -> tuple[str, ...]:
    """List the requested analyses, and those of earlier runs, which are kept up to date."""
    previous = {name for name in ANALYSES if output.get_stage_record_path(name).exists()}
    if "analysis" in explicit.get("forget", ()):
        previous.clear()
    if merged.get("guide") == ("none",):
        previous.discard("ablation")
    if "model" in explicit:
        previous &= set(DEFAULT_ANALYSES)
    implied = {name for option, name in _IMPLIED_ANALYSES.items() if option in explicit}
    requested = {*merged.get("analysis", DEFAULT_ANALYSES), *implied}
    requested = (requested | previous) - {"treatment"}
    if merged.get("treatment"):
        requested.add("treatment")
    return tuple(name for name in ANALYSES if name in requested)


def _read_options_file(path: Path) -> tuple[Options, Options]:
    """Read a run's user options and its resolved values from ``path``."""
    try:
        content = json.loads(path.read_bytes())
        user_options = validate_options(content["options"], path)
        return user_options, validate_options(content.get("resolved", {}), path)
    except OSError as error:
        raise InputNotFoundError(
            f"Cannot read {path}: {error.strerror}. Check the path.",
            code="file_not_found",
            path=path,
        ) from error
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DataError(
            f"{path} does not contain a run's settings ({error!r}). Use logs/config.json from an "
            "output directory, or delete the file and give the options again.",
            code="invalid_config_file",
            path=path,
        ) from error


def _check_conflicts(settings: Settings) -> None:
    for option_names, message in _find_conflicts(settings):
        raise UsageError(message, code="conflicting_options", options=option_names)


def _find_conflicts(settings: Settings) -> Iterator[tuple[tuple[str, ...], str]]:
    """Yield the option names and the error message of each conflict in ``settings``."""
    scaling = settings.scaling
    intensity = scaling.intensity
    reconstruction = settings.training.reconstruction
    network = NETWORKS[settings.training.network]
    required_mm = network.required_resolution_mm
    if required_mm not in (None, settings.preprocessing.resolution):
        yield (
            ("preset", "resolution"),
            f"--preset {settings.preset} supports only the {required_mm} mm grid. "
            f"Use --resolution {required_mm}.",
        )
    if network.requires_unit_range and intensity == "ssm":
        yield (
            ("preset", "intensity"),
            f"--preset {settings.preset} cannot decode the negative values of --intensity ssm. "
            "Choose another.",
        )
    exceeds_unit_range = network.requires_unit_range and intensity == "global-mean"
    if reconstruction != "mse" and (intensity == "ssm" or exceeds_unit_range):
        yield (
            ("reconstruction", "intensity"),
            f"--reconstruction {reconstruction} needs images in [0, 1], which --intensity "
            f"{intensity} does not give here. Use --intensity top-percentile.",
        )
    for name in ("reference_mask", "reference_region"):
        if getattr(scaling, name) and intensity != "global-mean":
            yield (
                (name, "intensity"),
                f"--{name.replace('_', '-')} has no effect under --intensity {intensity}. Use "
                "--intensity global-mean with it.",
            )
    if scaling.reference_region and scaling.reference_mask:
        yield (
            ("reference_region", "reference_mask"),
            "--reference-region and --reference-mask both define the reference. Give one of them.",
        )
    is_treatment_requested = "treatment" in settings.explicit_options.get("analysis", ())
    if is_treatment_requested and not settings.columns.treatment:
        yield (
            ("analysis", "treatment"),
            "--analysis treatment compares the arms of a trial. Add --treatment COLUMN REFERENCE.",
        )
    window = settings.preprocessing.time_window
    if window and window[0] >= window[1]:
        yield (
            ("time_window",),
            f"--time-window {window[0]:g} {window[1]:g}: expected a START before the END.",
        )
