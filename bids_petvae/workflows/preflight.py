"""Resolve a run's inputs, and reject whatever can be rejected without reading a voxel.

Nothing is written.
"""

import logging
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import pandas as pd

from bids_petvae.clinical.join import read_clinical
from bids_petvae.clinical.target_selection import is_other_default
from bids_petvae.clinical.variables import select_variables
from bids_petvae.config.presets import PRESETS
from bids_petvae.config.settings import ColumnSettings, Settings
from bids_petvae.errors import DataError, OutputWriteError, UsageError
from bids_petvae.io import storage
from bids_petvae.io.layouts import PETVAE
from bids_petvae.io.scans import Scan, find_scans
from bids_petvae.model.manifest import Manifest, read_manifest
from bids_petvae.model.study_design import (
    StudyDesign,
    build_study_design,
    check_participant_count,
    read_variables,
)
from bids_petvae.outputs.cache import Record
from bids_petvae.outputs.paths import OutputPaths
from bids_petvae.outputs.saved_model import SavedModel, read_saved_model
from bids_petvae.workflows.config_resolution import (
    apply_default_reference,
    check_model_options,
    describe_scaling,
    resolve_preprocessing_config,
)
from bids_petvae.workflows.memory import check_memory_limit
from bids_petvae.workflows.model_reuse import check_model_inputs, check_training_images
from bids_petvae.workflows.preprocessing import Preprocessor, exclude_failed_scans
from bids_petvae.workflows.run_config import RunConfig, ScanSelection
from bids_petvae.workflows.source_tracking import check_raw_files, check_same_patients

logger = logging.getLogger(__name__)


class RunInputs(NamedTuple):
    """The values that the first stages take. No stage takes this tuple itself.

    Attributes
    ----------
    model
        The existing model, if any.
    clinical_table
        The clinical values of each used scan, unless there is no model to score or train.
    design
        The group level's variables and splits.
    """

    config: RunConfig
    selection: ScanSelection
    model: SavedModel | None = None
    clinical_table: pd.DataFrame | None = None
    design: StudyDesign | None = None


def prepare_run(level: str, settings: Settings) -> RunInputs:
    """Resolve and validate the inputs of a run at ``level`` with ``settings``."""
    run = _prepare_group(settings) if level == "group" else _prepare_participant(settings)
    if level == "group" or run.model:
        _ = run.config.atlases  # raises if an --atlas file is invalid
    check_same_patients(run.config, run.selection)
    return run


def select_scans(level: str, settings: Settings) -> tuple[RunConfig, ScanSelection]:
    """Find the scans and their configuration, excluding scans that earlier runs found unusable."""
    _check_directories(settings)
    manifest = read_manifest(settings.model) if settings.model else None
    is_rigid_preset = PRESETS[settings.preset].get("registration") == "rigid"
    default_registration = "rigid" if is_rigid_preset else "none"
    registration = settings.user_options.get("registration", default_registration)
    if manifest:
        registration = manifest.preprocessing_config.registration
    scan_list = find_scans(
        settings.bids_dir, settings.selection, prefer_native=registration != "none"
    )
    if scan_list.origin.tool == PETVAE:
        scan_list = check_raw_files(scan_list, settings.bids_dir)
    preprocessing_config = resolve_preprocessing_config(settings, scan_list.origin, manifest)
    settings = apply_default_reference(settings, preprocessing_config)
    if manifest or scan_list.origin.tool == PETVAE:
        settings = replace(settings, preprocessing=preprocessing_config.preprocessing)
    is_simulated = "bids_petvae_simulate" in str(scan_list.description.get("GeneratedBy"))
    config = RunConfig(
        level, settings, preprocessing_config, scan_list.origin, manifest, is_simulated
    )
    preprocessor = Preprocessor.from_config(config)

    def read_record(scan: Scan) -> Record | None:
        has_record = config.output.get_scan_record_path(
            scan.name
        ).exists()  # else the file is not read
        return preprocessor.get_matching_record(scan) if has_record else None

    return config, exclude_failed_scans(ScanSelection(scan_list), preprocessing_config, read_record)


def load_clinical_data(
    config: RunConfig, selection: ScanSelection, model: SavedModel | None
) -> tuple[pd.DataFrame | None, StudyDesign | None]:
    """Return the clinical table of ``selection``'s used scans and, for a group, the design."""
    settings = config.settings
    scans = selection.used_scans
    if config.level == "participant":
        table = _read_scoring_table(settings, scans, model.manifest) if model and scans else None
        return table, None
    is_external = config.external_model is not None
    participant_count = len({scan.participant_id for scan in scans})
    check_participant_count(participant_count, config.origin.root, is_external)
    clinical = read_clinical(settings.bids_dir, scans, settings.selection.clinical)
    variables = read_variables(settings.columns, config.external_model, clinical, scans)
    is_default = not (is_external or settings.overwrite or settings.columns.guide)
    if model and is_default and is_other_default(model.manifest.guides, variables.guides, clinical):
        options = tuple(guide.option for guide in model.manifest.guides) or ("none",)
        variables = read_variables(replace(settings.columns, guide=options), None, clinical, scans)
    design = build_study_design(settings, variables, is_external, {})
    if model and not settings.overwrite:
        check_model_inputs(config, selection, design, model)
    else:
        design.check_split_coverage()
    return variables.table, design


def _read_scoring_table(settings: Settings, scans: list[Scan], manifest: Manifest) -> pd.DataFrame:
    clinical = read_clinical(settings.bids_dir, scans, settings.selection.clinical)
    diagnosis_column = settings.columns.diagnosis_column or manifest.diagnosis_column
    columns = ColumnSettings(
        guide=("none",), diagnosis_column=clinical.find_column(diagnosis_column or "")
    )
    variables = select_variables(clinical, scans, columns, required=False)
    guides = tuple(guide.option for guide in manifest.guides) or ("none",)
    with suppress(DataError):  # A page only displays the guides' values, so they are optional.
        variables = select_variables(clinical, scans, replace(columns, guide=guides), False)
    return variables.table


def _prepare_group(settings: Settings) -> RunInputs:
    output = OutputPaths(settings.output_dir)
    if settings.model and settings.model.resolve() == output.model.resolve():
        raise UsageError(
            "group --model validates a model on another cohort, and this is the output "
            "directory's own. Leave --model out, or name another output directory.",
            code="model_is_own",
        )
    try:
        model = read_saved_model(output)
    except DataError:
        if not settings.overwrite:
            raise
        model = None
    is_trained_here = model and model.provenance and not model.provenance.settings["model"]
    if model and not is_trained_here and not settings.model:
        settings = replace(settings, model=settings.user_options.get("model"))
    config, selection = select_scans("group", settings)
    clinical_table, design = load_clinical_data(config, selection, model)
    check_memory_limit(config, len(selection.used_scans))
    describe_scaling(settings)  # raises if --reference-mask is invalid
    return RunInputs(config, selection, model, clinical_table, design)


def _prepare_participant(settings: Settings) -> RunInputs:
    local_model = read_saved_model(OutputPaths(settings.output_dir))
    if not settings.model and not (local_model and local_model.provenance):
        # Use a model that was copied in, or else the one that the last run used.
        directory = local_model.directory if local_model else settings.user_options.get("model")
        settings = replace(settings, model=directory)
    config, selection = select_scans("participant", settings)
    if local_model and not settings.overwrite:
        check_training_images(config, selection, local_model)
    model = _choose_scoring_model(config, local_model)
    return RunInputs(config, selection, model, *load_clinical_data(config, selection, model))


def _choose_scoring_model(config: RunConfig, local_model: SavedModel | None) -> SavedModel | None:
    settings = config.settings
    external = config.external_model
    if external and settings.model:
        if local_model and local_model.manifest.id == external.id:
            return local_model
        network_checksum = external.checksums["network"]
        is_different = local_model and local_model.manifest.checksums["network"] != network_checksum
        if is_different and not settings.overwrite:
            raise DataError(
                f"{settings.output_dir} contains the results of its own model, and --model is "
                "another. Name another output directory (--derivatives reuses the images), or "
                "pass --overwrite.",
                code="different_model",
                model_id=external.id,
            )
        return SavedModel(settings.model, external)
    if local_model and local_model.manifest.preprocessing_config != config.preprocessing_config:
        logger.warning(
            "The model in %s is for images that were preprocessed differently.",
            local_model.directory,
        )
        return None
    if local_model:
        check_model_options(settings, local_model.manifest)
    return local_model


def _check_directories(settings: Settings) -> None:
    """Reject writing to an input dataset, except under its ``derivatives`` directory."""
    optional_inputs = (settings.bids_dir, settings.selection.derivatives, settings.model)
    inputs = [path for path in optional_inputs if path]
    outputs = {"OUTPUT_DIR": settings.output_dir, "--work-dir": settings.resources.work_dir}
    for option, path in outputs.items():
        if path is None:
            continue
        storage.check_directory_access(path, f"{option} {path}")
        if file := next((part for part in (path, *path.parents) if part.is_file()), None):
            raise OutputWriteError(
                f"Cannot write {path}: {file} is a file. Give {option} a directory.",
                code="not_a_directory",
                option=option,
                path=path,
            )
        resolved = path.resolve()
        for source in inputs:
            is_derivative = source.resolve() / "derivatives" in resolved.parents
            if resolved.is_relative_to(source.resolve()) and not is_derivative:
                raise UsageError(
                    f"{path} is inside the input {source}, which is never written "
                    "to. Use a directory outside it, or BIDS_DIR/derivatives/bids_petvae.",
                    code="output_inside_input",
                    option=option,
                    path=path,
                )
