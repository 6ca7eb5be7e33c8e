"""Train an output directory's model, in jobs that resume after an interruption."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from bids_petvae import __version__
from bids_petvae.clinical.join import read_clinical
from bids_petvae.clinical.target_selection import has_diagnosis_groups
from bids_petvae.clinical.targets import get_severity_score
from bids_petvae.config.settings import NO_HARMONIZATION
from bids_petvae.errors import DataError
from bids_petvae.io import storage
from bids_petvae.io.entities import format_truncated_list
from bids_petvae.model import fitting, schema
from bids_petvae.model.cached_model import load_cached_model
from bids_petvae.model.directory import load_model, save_model, serialize_model
from bids_petvae.model.scanner_fitting import ScannerCohort, collect_training_scans
from bids_petvae.model.study_design import StudyDesign, build_study_design, read_variables
from bids_petvae.model.training_job import TrainingJob
from bids_petvae.networks.devices import select_device
from bids_petvae.networks.training_cohort import TrainingCohort
from bids_petvae.outputs.cache import Provenance
from bids_petvae.outputs.saved_model import SavedModel, get_model_cache_entry, read_saved_model
from bids_petvae.outputs.schema import TRAINING_SUMMARY
from bids_petvae.preprocessing.intensity import (
    IntensityNormalizer,
    compute_mean_image,
    compute_mean_uptake,
)
from bids_petvae.privacy import duplicate_subjects
from bids_petvae.privacy.fingerprints import compute_fingerprint
from bids_petvae.privacy.perturbation import compute_perturbed_mean_transform
from bids_petvae.resources import release_memory
from bids_petvae.space.grid import Grid
from bids_petvae.space.reference_regions import build_reference_image
from bids_petvae.space.target import compute_brain_mask
from bids_petvae.stats.normative_model import MIN_PARTICIPANT_COUNT
from bids_petvae.workflows.cache_records import get_scan_metadata, read_scan_records
from bids_petvae.workflows.cohort_loading import open_cohort_images
from bids_petvae.workflows.config_resolution import describe_scaling, read_volume
from bids_petvae.workflows.model_reuse import compute_model_provenance, create_stale_model_error
from bids_petvae.workflows.preprocessing import read_target
from bids_petvae.workflows.run_config import RunConfig, ScanSelection
from bids_petvae.workflows.scratch import (
    CheckpointFile,
    CohortImages,
    VolumeFile,
    read_job_result,
    write_arrays,
    write_job_result,
)

logger = logging.getLogger(__name__)

_MAX_NORMALIZER_SCAN_COUNT = 100
# The held-out correlation below which a score alone gives a poor measure of severity.
MIN_SCORE_PREDICTABILITY = 0.45


def prepare_training(
    config: RunConfig, selection: ScanSelection, design: StudyDesign
) -> tuple[StudyDesign, IntensityNormalizer, list[int]]:
    """Merge duplicate subjects in ``design``, fit the intensity normalizer, and list the jobs."""
    settings = config.settings
    images = _open_images(config, selection, design)
    merged_labels = _find_duplicate_subjects(config, images, design)
    design = build_study_design(
        settings, design.variables, settings.model is not None, merged_labels
    )
    if settings.model:
        return design, load_model(settings.model).intensity, []
    normalizer = _fit_normalizer(config, images, selection, design)
    if scanner_cohort := _collect_scanner_cohort(config, images, design, normalizer):
        normalizer = replace(normalizer, scanner_model=scanner_cohort.fit())
    training = design.limit_training_settings(settings.training)
    if training != settings.training:
        logger.warning(
            "There are only enough training participants for %d latents.", training.latent_dim
        )
    uses_gpu = select_device(settings.resources.device, training.network) == "cuda"
    device = "GPU" if uses_gpu else "CPU"
    logger.info("Training on %d scans, on the %s.", (design.split == "train").sum(), device)
    images.open_model_inputs(list(design.table.index), normalizer)  # written once, for all jobs
    if _has_weak_default_score(config, _build_cohort(config, images, design, normalizer), design):
        score, *other_guides = design.variables.guides
        logger.info(
            "The diagnosis also supervises z0, since the scans hardly predict %s.", score.name
        )
        guides = (replace(score, uses_diagnosis=True), *other_guides)
        clinical = read_clinical(
            settings.bids_dir, selection.used_scans, settings.selection.clinical
        )
        columns = replace(settings.columns, guide=tuple(guide.option for guide in guides))
        variables = read_variables(columns, None, clinical, selection.used_scans)
        design = build_study_design(settings, variables, False, merged_labels)
    return design, normalizer, list(range(len(fitting.plan_training_jobs(design, training))))


def _has_weak_default_score(config: RunConfig, cohort: TrainingCohort, design: StudyDesign) -> bool:
    """Return whether z0 has only a default score, which the diagnoses in ``cohort`` should join."""
    settings = config.settings
    score = get_severity_score(cohort.guides)
    if settings.columns.guide or settings.preset != "default" or not score or score.uses_diagnosis:
        return False
    if not has_diagnosis_groups(cohort.table, cohort.control):
        return False
    return cohort.estimate_predictability(score.name, design.split) < MIN_SCORE_PREDICTABILITY


def train_network(
    config: RunConfig,
    selection: ScanSelection,
    design: StudyDesign,
    normalizer: IntensityNormalizer,
    job_index: int,
) -> list[Path]:
    """Train the saved model's network if ``job_index`` is 0, else a fold's. Return its file."""
    cohort = _build_cohort(config, _open_images(config, selection, design), design, normalizer)
    jobs = fitting.plan_training_jobs(
        design, design.limit_training_settings(config.settings.training)
    )
    return [run_training_job(jobs[job_index], cohort, config.work_directory)]


def run_training_job(job: TrainingJob, cohort: TrainingCohort, work_directory: Path) -> Path:
    """Run or resume ``job`` on ``cohort``, and return its result file in ``work_directory``."""
    assert isinstance(cohort.volumes, VolumeFile)
    inputs = {
        "images": cohort.volumes.path.name,
        "clinical": storage.compute_digest(cohort.table.to_csv(), cohort.classes, job.split),
        "code": [__version__, job.function.__name__],
    }
    guides = [schema.GUIDE.encode(guide) for guide in cohort.guides]
    settings = schema.TRAINING.encode(job.training) | {"guides": guides, "arguments": job.arguments}
    key = Provenance.for_step("model", inputs, settings).key
    result_path = work_directory / f"{job.function.__name__}-{key}.pickle"
    if result_path.exists():
        return result_path
    load_cached_model.cache_clear()  # A process that has scored would otherwise hold two networks.
    release_memory()
    checkpoint = CheckpointFile(result_path.with_suffix(".checkpoint"))
    result = job.function(cohort, job.training, job.split, *job.arguments, checkpoint)
    write_job_result(result_path, result)
    checkpoint.path.unlink(missing_ok=True)
    return result_path


def update_model(
    config: RunConfig,
    selection: ScanSelection,
    model: SavedModel | None,
    design: StudyDesign,
    normalizer: IntensityNormalizer | None,
    networks: list[Path],
) -> SavedModel | None:
    """Calibrate ``networks``, or validate ``--model``, and save the result in place of ``model``.

    If ``normalizer`` is None, ``model`` is reused.
    """
    if normalizer is None:
        return model
    output = config.output
    fitted = _calibrate_model(config, selection, design, normalizer, networks)
    new_model, contents = serialize_model(fitted.shared_model)
    is_unverified = model and not model.provenance and not config.settings.overwrite
    if model and is_unverified and model.manifest.id != new_model.id:
        changes = ["its record is damaged, and the current inputs give another model"]
        raise create_stale_model_error(model.directory, changes, "training_record_damaged")
    # The record is written first, so that there is never a model without one.
    entry = get_model_cache_entry(output, new_model.id)
    provenance = compute_model_provenance(config, selection, design)
    writer = entry.open_writer()
    for fold_index, encoder in enumerate(fitted.encoders):
        writer.write_bytes(
            output.get_fold_network_path(new_model.id, fold_index), encoder.to_bytes()
        )
    _, exact_contents = serialize_model(fitted.model)
    for role, path in output.get_exact_model_paths(new_model.id).items():
        writer.write_bytes(path, exact_contents[role])
    writer.commit(provenance, TRAINING_SUMMARY.encode(fitted.summary))
    save_model(output.model, new_model, contents)
    for path in entry.path.parent.iterdir():
        if not path.name.startswith(new_model.id):
            path.unlink()
    logger.info("Saved model %s in %s.", new_model.id, output.model)
    return read_saved_model(output)


def _calibrate_model(
    config: RunConfig,
    selection: ScanSelection,
    design: StudyDesign,
    normalizer: IntensityNormalizer,
    networks: list[Path],
) -> fitting.FittedModel:
    settings = config.settings
    records = read_scan_records(config.output, selection)
    metadata = {name: get_scan_metadata(record) for name, record in records.items()}
    images = open_cohort_images(config, records, design.sites)
    fingerprints = _compute_fingerprints(config, images, design)
    cohort = _build_cohort(config, images, design, normalizer)
    if settings.model:
        external = load_model(settings.model)
        cohort = replace(cohort, guides=external.manifest.guides, classes=external.manifest.classes)
        fitted = fitting.validate_external_model(
            design,
            cohort,
            external,
            images,
            metadata,
            fingerprints,
            config.is_simulated,
        )
        if not fitted.summary.has_local_norms:
            logger.warning(
                "The norms are not recalibrated: that requires %d controls.", MIN_PARTICIPANT_COUNT
            )
        return fitted
    logger.info("Calibrating the model.")
    scanner_cohort = _collect_scanner_cohort(config, images, design, normalizer)
    pipeline = fitting.ImagePipeline(
        config.preprocessing_config,
        describe_scaling(settings),
        read_target(config.output.get_target_path(config.preprocessing_config.target)),
        _compute_mean_transform(config, selection, design),
        normalizer,
        images,
        _list_normalizer_scans(design),
        scanner_cohort.source if scanner_cohort else None,
    )
    results: list[Any] = [read_job_result(path) for path in networks]
    training = design.limit_training_settings(settings.training)
    return fitting.assemble_model(
        design, training, cohort, results, pipeline, metadata, fingerprints, config.is_simulated
    )


def _open_images(config: RunConfig, selection: ScanSelection, design: StudyDesign) -> CohortImages:
    return open_cohort_images(config, read_scan_records(config.output, selection), design.sites)


def _compute_fingerprints(
    config: RunConfig, images: CohortImages, design: StudyDesign
) -> np.ndarray:
    """Return each scan's fingerprint, in the order of ``design``. They are computed once a run."""
    path = (
        config.work_directory
        / f"fingerprints-{Provenance.for_step('model', images.digests).key}.npz"
    )
    if not path.exists():
        names = list(images.digests)
        grid = Grid(config.preprocessing_config.resolution)
        values = images.map_images(
            names, lambda image, _: compute_fingerprint(image, grid), "Comparing brains"
        )
        write_arrays(path, dict(zip(names, values, strict=True)))
    with np.load(path) as fingerprints:
        return np.array([fingerprints[name] for name in design.table.index])


def _find_duplicate_subjects(
    config: RunConfig, images: CohortImages, design: StudyDesign
) -> dict[str, str]:
    merged_labels = duplicate_subjects.find_merged_labels(
        _compute_fingerprints(config, images, design),
        list(design.table.label),
        config.settings.evaluation.distinct_participants,
    )
    if merged_labels:
        logger.warning(
            "These labels show the same brain, and count as one participant: %s. If they differ, "
            "list them in --distinct-participants and add --overwrite.",
            format_truncated_list(
                (f"{first} and {label}" for label, first in merged_labels.items()), 3
            ),
        )
    return merged_labels


def _build_cohort(
    config: RunConfig, images: CohortImages, design: StudyDesign, normalizer: IntensityNormalizer
) -> TrainingCohort:
    return TrainingCohort(
        images.open_model_inputs(list(design.table.index), normalizer),
        design.table,
        design.variables.guides,
        design.variables.classes,
        normalizer.mask,
        config.preprocessing_config.resolution,
        config.settings.resources.device,
        design.variables.control,
        config.preprocessing_config.radiotracer.direction,
    )


def _collect_scanner_cohort(
    config: RunConfig, images: CohortImages, design: StudyDesign, normalizer: IntensityNormalizer
) -> ScannerCohort | None:
    """Return None unless the images are harmonized, which follows resolution matching."""
    if normalizer.mean_image is None or config.settings.columns.harmonize == NO_HARMONIZATION:
        return None
    return collect_training_scans(design, images, normalizer)


def _list_training_scans(design: StudyDesign) -> list[str]:
    return list(design.table.index[design.split == "train"])


def _list_normalizer_scans(design: StudyDesign) -> list[str]:
    scan_names = _list_training_scans(design)
    return scan_names[:: len(scan_names) // _MAX_NORMALIZER_SCAN_COUNT + 1]


def _compute_mean_transform(
    config: RunConfig, selection: ScanSelection, design: StudyDesign
) -> np.ndarray:
    """Return it with noise: it defines the brain mask, which the shared model has unchanged."""
    records = read_scan_records(config.output, selection)
    scan_names = _list_training_scans(design)
    return compute_perturbed_mean_transform(
        [get_scan_metadata(records[name]).to_template for name in scan_names]
    )


def _fit_normalizer(
    config: RunConfig, images: CohortImages, selection: ScanSelection, design: StudyDesign
) -> IntensityNormalizer:
    scaling = config.settings.scaling
    grid = Grid(config.preprocessing_config.resolution)
    to_template = _compute_mean_transform(config, selection, design)
    mask = compute_brain_mask(grid, to_template)
    volumes = map(images.read_preprocessed, _list_normalizer_scans(design))
    mean_image = None
    # The papers match no resolution, and amyloid or tau scans have no fixed pattern to match.
    if (
        config.settings.preset == "default"
        and config.preprocessing_config.radiotracer.target == "fixed"
    ):
        mean_image = compute_mean_image(volumes, mask, grid)
        mean_uptake = mean_image[mask].astype(np.float32)
    else:
        mean_uptake = compute_mean_uptake(volumes, mask)
    reference = None
    if scaling.reference_region:
        region = build_reference_image(scaling.reference_region)
        reference = (grid.resample(region, to_template) >= 0.5) & mask
    if scaling.reference_mask:
        region = read_volume(scaling.reference_mask, "--reference-mask")
        peak = np.asarray(region.dataobj).max()
        reference = (grid.resample(region, to_template) >= peak / 2) & mask
        if not reference.any():
            raise DataError(
                f"--reference-mask {scaling.reference_mask} covers no brain voxel. It must "
                "be in MNI space.",
                code="reference_mask_outside_brain",
                path=scaling.reference_mask,
            )
    return IntensityNormalizer(
        scaling.intensity, scaling.smooth, grid, mask, mean_uptake, reference, mean_image
    )
