"""Decide whether an output directory's model still matches the inputs, and can be reused."""

import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from bids_petvae.errors import DataError
from bids_petvae.io import storage
from bids_petvae.io.entities import format_truncated_list
from bids_petvae.io.splits import read_split
from bids_petvae.model import schema
from bids_petvae.model.manifest import CARD_FILENAME
from bids_petvae.model.preprocessing_config import describe_setting_differences
from bids_petvae.model.study_design import StudyDesign, build_study_design
from bids_petvae.outputs.cache import Provenance
from bids_petvae.outputs.saved_model import SavedModel
from bids_petvae.preprocessing.intensity import IntensityNormalizer
from bids_petvae.resources import limit_threads
from bids_petvae.workflows.config_resolution import describe_scaling
from bids_petvae.workflows.preprocessing import Preprocessor
from bids_petvae.workflows.run_config import RunConfig, ScanSelection

logger = logging.getLogger(__name__)


class StaleModelError(DataError):
    """The output directory's model was trained on other inputs than this run's."""


def create_stale_model_error(
    model_directory: Path, changes: Sequence[str], code: str, **values: object
) -> StaleModelError:
    """Create the error that lists ``changes``, with its reason ``code`` and ``values``."""
    return StaleModelError(
        f"The model in {model_directory} no longer matches this run: {'; '.join(changes)}. Run "
        "group with --overwrite to train it again, or name another output directory to keep both.",
        code=code,
        **values,
    )


def compute_model_provenance(
    config: RunConfig,
    selection: ScanSelection,
    design: StudyDesign,
    scan_names: Collection[str] | None = None,
) -> Provenance:
    """Describe the inputs of this run's model. Only the images of ``scan_names`` are read."""
    settings = config.settings
    variables = design.variables
    external = config.external_model
    used_settings: dict = {"model": external and external.id, "control": variables.control}
    if distinct_participants := settings.evaluation.distinct_participants:
        used_settings["distinct_participants"] = " ".join(sorted(distinct_participants))
    columns = ["diagnosis", "age", "site", *(guide.name for guide in variables.guides)]
    table = design.table[list(dict.fromkeys(columns))]
    if not external:
        split = " ".join(settings.evaluation.split)
        if Path(split).is_file():
            labels = design.table.label
            table = table.assign(listed=labels.map(read_split(Path(split), set(labels))))
            split = "a file"
        used_settings |= describe_scaling(settings) | schema.TRAINING.encode(settings.training)
        used_settings["guide"] = " ".join(guide.option for guide in variables.guides)
        used_settings |= {"folds": settings.evaluation.folds, "split": split}
        if settings.preset == "default":  # the papers' presets do not harmonize images
            used_settings["harmonize"] = variables.harmonize or settings.columns.harmonize or "site"
        used_settings["inner_folds"] = settings.evaluation.inner_folds
    rows = table.astype(object).where(table.notna(), None)
    inputs = {
        "images": _compute_source_digests(config, selection, scan_names),
        "clinical": {
            name: storage.compute_digest(*row) for name, *row in rows.itertuples(name=None)
        },
        "preprocess": Provenance.for_step("preprocess", {}).revision,
    }
    if not external:  # Follow-up visits accumulate, so only --overwrite retrains for them.
        inputs["follow_up"] = storage.compute_digest(
            variables.conversion, design.table.years.to_csv()
        )
    return Provenance.for_step(
        "model", inputs, used_settings | {"classes": list(variables.classes)}
    )


def _compute_source_digests(
    config: RunConfig, selection: ScanSelection, scan_names: Collection[str] | None
) -> dict[str, str]:
    preprocessor = Preprocessor.from_config(config)
    return {
        scan.name: preprocessor.compute_source_digest(scan)
        for scan in selection.used_scans
        if scan_names is None or scan.name in scan_names
    }


def check_model_inputs(
    config: RunConfig, selection: ScanSelection, design: StudyDesign, model: SavedModel
) -> None:
    """Raise ``StaleModelError`` if an input of ``model`` has changed. New scans are allowed."""
    if model.provenance is None:
        if config.output.get_training_record_path(model.manifest.id).exists():
            return  # The record is damaged. Retraining shows whether the model is the same.
        changes = ["this output directory has no record of its training"]
        raise create_stale_model_error(model.directory, changes, "training_record_missing")
    current = compute_model_provenance(config, selection, design, model.provenance.inputs["images"])
    preprocessing_changes = model.manifest.preprocessing_config.describe_differences(
        config.preprocessing_config
    )
    compare_training_inputs(model.directory, model.provenance, current, preprocessing_changes)


def compare_training_inputs(
    model_directory: Path,
    recorded: Provenance,
    current: Provenance,
    preprocessing_changes: Sequence[str] = (),
) -> None:
    """Raise ``StaleModelError`` if ``current`` changes or lacks anything in ``recorded``."""
    recorded_settings = {"distinct_participants": None, **recorded.settings, "classes": None}
    current_settings = {**current.settings, "classes": None}
    if changes := [
        *preprocessing_changes,
        *describe_setting_differences(recorded_settings, current_settings),
    ]:
        changed_settings = {
            name: (value, current_settings.get(name))
            for name, value in recorded_settings.items()
            if value != current_settings.get(name)
        }
        raise create_stale_model_error(
            model_directory, changes, "model_settings_changed", settings=changed_settings
        )
    _reject_changed_scans(
        model_directory,
        removed_scans=set(recorded.inputs["images"]) - set(current.inputs["clinical"]),
        changed_clinical=_find_changes(recorded.inputs["clinical"], current.inputs["clinical"]),
        changed_images=_find_changes(recorded.inputs["images"], current.inputs["images"]),
    )


def check_training_images(config: RunConfig, selection: ScanSelection, model: SavedModel) -> None:
    """Raise ``StaleModelError`` if a scan in ``selection`` differs from ``model``'s copy of it."""
    if model.provenance and model.manifest.preprocessing_config == config.preprocessing_config:
        recorded = model.provenance.inputs["images"]
        current = _compute_source_digests(config, selection, recorded)
        _reject_changed_scans(model.directory, changed_images=_find_changes(recorded, current))


def _find_changes(recorded: Mapping[str, str], current: Mapping[str, str]) -> list[str]:
    return [name for name, digest in current.items() if recorded.get(name, digest) != digest]


def _reject_changed_scans(model_directory: Path, **scans_by_change: Iterable[str]) -> None:
    descriptions = {
        "removed_scans": "the selection no longer has",
        "changed_clinical": "clinical values changed for",
        "changed_images": "the image, sidecar or decay correction changed for",
    }
    sorted_scans = {change: sorted(names) for change, names in scans_by_change.items()}
    values = {change: names for change, names in sorted_scans.items() if names}
    if values:
        changes = [
            f"{descriptions[change]} {format_truncated_list(names, 3)}"
            for change, names in values.items()
        ]
        raise create_stale_model_error(model_directory, changes, "model_scans_changed", **values)


def get_reusable_design(
    config: RunConfig, selection: ScanSelection, model: SavedModel | None, design: StudyDesign
) -> StudyDesign | None:
    """Return ``design`` with ``model``'s merged participants, or None if a model must be made.

    Only ``--overwrite`` replaces a model that was trained in this output directory.
    """
    if not (model and model.training and model.provenance):
        return None
    is_external = config.external_model is not None
    if config.settings.overwrite or is_external:  # New scans recalibrate an external model.
        current = compute_model_provenance(config, selection, design)
        if not config.settings.overwrite:
            current = replace(current, revision=model.provenance.revision)
        if current.key != model.provenance.key:
            return None
    return build_study_design(
        config.settings, design.variables, is_external, model.training.duplicate_subjects
    )


def split_participants(
    config: RunConfig, selection: ScanSelection, model: SavedModel | None, design: StudyDesign
) -> tuple[StudyDesign, IntensityNormalizer | None, list[int]]:
    """Return the final design, the intensity normalizer, and the index of each network to train.

    The normalizer is None if ``model`` is reused.
    """
    for role, source in design.variables.sources.items():
        logger.info("%s: %s.", role, source)
    for note in design.variables.notes:
        logger.info("%s", note)
    if model and (reused_design := get_reusable_design(config, selection, model, design)):
        _restore_model_card(model)
        _log_model_reuse(model, design)
        return reused_design, None, []
    from bids_petvae.workflows.training import prepare_training  # imports torch

    with limit_threads(config.settings.resources.thread_count):
        return prepare_training(config, selection, design)


def _restore_model_card(model: SavedModel) -> None:
    path = model.directory / CARD_FILENAME
    if not path.exists() or not path.stat().st_size:
        from bids_petvae.model.card import render_model_card  # imports torch

        storage.write_text(path, render_model_card(model.manifest))


def _log_model_reuse(model: SavedModel, design: StudyDesign) -> None:
    provenance = model.provenance
    assert provenance
    if provenance.settings["classes"] != list(design.variables.classes):
        logger.warning(
            "The analyses use the new classes, but the reused model's probabilities are "
            "still among %s. --overwrite retrains it.",
            ", ".join(model.manifest.classes),
        )
    if new_count := len(design.table.index.difference(list(provenance.inputs["images"]))):
        logger.info(
            "%d new scan(s) are scored with the reused model; --overwrite retrains with them.",
            new_count,
        )
    if provenance.revision != Provenance.for_step("model", {}).revision:
        logger.info(
            "The model is kept as bids_petvae %s made it; --overwrite trains the current version.",
            model.manifest.software,
        )
