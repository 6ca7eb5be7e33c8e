"""Build a cohort's model, from trained networks or from another cohort's model."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import nibabel as nib
import numpy as np
import pandas as pd

from bids_petvae import __version__
from bids_petvae.config import tracers
from bids_petvae.config.settings import TrainingSettings
from bids_petvae.errors import DataError
from bids_petvae.measures.calibration_fitting import (
    fit_calibration,
    recalibrate,
)
from bids_petvae.measures.fitting_inputs import CrossFitting, MeasureInputs, build_uptake_matrix
from bids_petvae.measures.registry import fit_measures, recalibrate_measures
from bids_petvae.measures.risk import Risk
from bids_petvae.measures.uptake_norms import add_uptake_norms
from bids_petvae.model import confounding, schema
from bids_petvae.model.biomarker_model import TRAINING_COHORT, BiomarkerModel
from bids_petvae.model.card_metrics import compute_held_out_metrics, summarize_cohort
from bids_petvae.model.manifest import Manifest
from bids_petvae.model.out_of_fold import FoldEncoder, compute_out_of_fold_latents
from bids_petvae.model.preprocessing_config import PreprocessingConfig
from bids_petvae.model.scanner_fitting import CohortSource, collect_new_controls
from bids_petvae.model.sharing import share_recalibrated_model, share_trained_model
from bids_petvae.model.study_design import (
    MIN_EXTERNAL_PARTICIPANT_COUNT,
    StudyDesign,
    TrainingSummary,
)
from bids_petvae.model.target_validation import validate_targets
from bids_petvae.model.training_job import TrainingJob
from bids_petvae.model.validation import (
    check_calibration,
    compute_class_probabilities,
    predict_external_classes,
)
from bids_petvae.networks.estimator import GuidedVAE
from bids_petvae.networks.trainer import Checkpoint
from bids_petvae.networks.training_cohort import TrainingCohort, build_latent_table
from bids_petvae.preprocessing.intensity import IntensityNormalizer
from bids_petvae.preprocessing.metadata import PreprocessingMetadata
from bids_petvae.privacy.cohort_seed import compute_cohort_seed
from bids_petvae.privacy.sources import Reweighted
from bids_petvae.privacy.subject_hashes import SubjectHashIndex
from bids_petvae.space.anatomy import resample_anatomy_labels
from bids_petvae.space.volume_stacks import VolumeSubset
from bids_petvae.stats.associations import get_latent_columns
from bids_petvae.stats.cross_validation import select_first_scans_in_classes

type ScanMetadata = Mapping[str, PreprocessingMetadata]  # by scan name


@dataclass(frozen=True)
class ImagePipeline:
    """The steps from a scan to the network's input, which a model stores to apply to new scans.

    ``source`` has the cohort's images. ``intensity`` was fitted to the scans ``normalizer_scans``,
    and ``scanner_source`` is the privacy source of its scanner model.
    """

    preprocessing_config: PreprocessingConfig
    scaling: schema.StoredScaling
    target: nib.Nifti1Image
    to_template: np.ndarray
    intensity: IntensityNormalizer
    source: CohortSource
    normalizer_scans: Sequence[str]
    scanner_source: Reweighted | None


@dataclass(frozen=True)
class FittedModel:
    """A ``model``, and the ``summary`` and fold ``encoders`` that its output directory stores.

    ``model`` is exact, and ``shared_model`` is its copy with privacy noise.
    """

    model: BiomarkerModel
    shared_model: BiomarkerModel
    summary: TrainingSummary
    encoders: Sequence[FoldEncoder] = ()


def plan_training_jobs(design: StudyDesign, training: TrainingSettings) -> list[TrainingJob]:
    """Return the ``training`` of the saved network of ``design``, then that of each fold."""
    fold_jobs = [
        TrainingJob(fit_fold_network, training, split, (design.cross_validated,))
        for split in design.folds
    ]
    return [TrainingJob(fit_final_network, training, design.split), *fold_jobs]


def fit_final_network(
    cohort: TrainingCohort,
    training: TrainingSettings,
    split: np.ndarray,
    checkpoint: Checkpoint | None = None,
) -> tuple[GuidedVAE, pd.DataFrame]:
    """Train the saved network on ``split`` of ``cohort``.

    Return it, and each scan's latents and ridge regression predictions.
    """
    vae, latents = cohort.fit(training, split, checkpoint)
    return vae, cohort.build_prediction_table(latents, split)


def fit_fold_network(
    cohort: TrainingCohort,
    training: TrainingSettings,
    split: np.ndarray,
    baseline: bool,
    checkpoint: Checkpoint | None = None,
) -> tuple[GuidedVAE | None, pd.DataFrame]:
    """Train a fold's encoder on ``split`` of ``cohort``.

    Return the network if it is guided, and each scan's latents, with ridge regression predictions
    if ``baseline``.
    """
    vae, latents = cohort.fit(training, split, checkpoint, encoder_only=True)
    if baseline:
        table = cohort.build_prediction_table(latents, split)
    else:
        table = build_latent_table(latents, cohort.table.index).assign(split=split)
    return (vae if cohort.guides else None), table


def assemble_model(
    design: StudyDesign,
    training: TrainingSettings,
    cohort: TrainingCohort,
    job_results: Sequence[Any],
    images: ImagePipeline,
    metadata: ScanMetadata,
    fingerprints: np.ndarray,
    is_simulated: bool,
) -> FittedModel:
    """Calibrate the ``job_results`` of ``plan_training_jobs``, and fit the measures to ``cohort``.

    ``fingerprints`` has a row for each scan of ``design``.
    """
    (vae, predictions), *fold_results = job_results
    variables = design.variables
    latent_columns = get_latent_columns(predictions)
    network_latents = predictions[latent_columns].to_numpy(np.float32)
    latents, fold_indices, encoders = compute_out_of_fold_latents(
        design.split, network_latents, fold_results
    )
    predictions[latent_columns] = latents
    fold_tables = [table for _, table in fold_results] if design.cross_validated else []
    calibration = fit_calibration(
        cohort,
        vae,
        network_latents,
        design.split,
        variables.control,
        out_of_fold_latents=latents if encoders else None,
        atlas=_resample_lobe_atlas(images),
    )
    site_confounding, site_controls = _assess_sites(design.table, metadata, variables.control)
    cohort_seed = compute_cohort_seed(cohort)
    card: schema.StoredCard = {
        "simulated": is_simulated,
        confounding.CARD_KEY: site_confounding,
        "cohort": summarize_cohort(cohort, design.split, cohort_seed),
        "figures": compute_held_out_metrics(
            cohort, fold_tables or [predictions], variables.control, training.random_seed
        ),
    }
    held_out = predictions if encoders else predictions[predictions.split != "train"]
    manifest = Manifest(
        software=__version__,
        preprocessing_config=images.preprocessing_config,
        scaling=images.scaling,
        training=training,
        guides=variables.guides,
        diagnosis_column=variables.diagnosis_column,
        control=variables.control,
        classes=variables.classes,
        scanners=_list_control_scanners(design.table, metadata, variables.control),
        card=card,
        checksums={},
        target_validation=validate_targets(cohort.guides, held_out, design.table),
    )
    hashes = SubjectHashIndex.fit(fingerprints, list(design.table.participant_id))
    model = BiomarkerModel(
        manifest=manifest,
        target=images.target,
        to_template=images.to_template,
        intensity=images.intensity,
        vae=vae,
        calibration=calibration,
        subject_hashes={TRAINING_COHORT: hashes},
    )
    inputs = _build_inputs(model, design, cohort, latents, images.source, metadata)
    model, scores = _add_measures(model, cohort, inputs, fold_indices if encoders else None)
    tables = {"readings": predictions, "history": pd.DataFrame(vae.history_)}
    tables["site_controls"] = site_controls
    tables |= {f"fold{index}": table for index, table in enumerate(fold_tables)}
    tables["out_of_fold"] = scores
    fold_by_label = pd.Series(fold_indices, design.table.label)[fold_indices >= 0].to_dict()
    summary = _build_summary(design, design.split, tables, has_local_norms=True)
    shared = share_trained_model(
        model,
        cohort,
        design.split,
        cohort_seed,
        images.source,
        images.normalizer_scans,
        images.scanner_source,
    )
    return FittedModel(model, shared, replace(summary, fold_by_label=fold_by_label), encoders)


def validate_external_model(
    design: StudyDesign,
    cohort: TrainingCohort,
    model: BiomarkerModel,
    source: CohortSource,
    metadata: ScanMetadata,
    fingerprints: np.ndarray,
    is_simulated: bool,
) -> FittedModel:
    """Evaluate ``model`` unchanged on ``cohort``, then recalibrate it if there are enough controls.

    A few controls suffice to add their scanner to the model. More also refit its norms.
    Participants whose ``fingerprints`` match the model's own get the split ``seen``, and are
    excluded from both steps. ``source`` has the cohort's images.
    """
    is_seen = _find_seen_scans(model, design.table, fingerprints)
    rows = np.flatnonzero(~is_seen)
    table = design.table[~is_seen]
    control = model.manifest.control
    cohort = replace(cohort, volumes=VolumeSubset(cohort.volumes, rows), table=table)
    latents = model.vae.transform(cohort.volumes)
    variables = replace(design.variables, control=control, classes=model.manifest.classes)
    local_design = replace(design, variables=variables, table=table, split=design.split[rows])
    inputs = _build_inputs(model, local_design, cohort, latents, source, metadata)
    probabilities = compute_class_probabilities(model, inputs)
    tables = {
        "readings": build_latent_table(latents, table.index).assign(split="external"),
        "predictions": predict_external_classes(model, table, latents, probabilities),
        "calibration": check_calibration(model, table, latents, probabilities),
    }
    original = shared = model
    new_controls = collect_new_controls(table, control, source, model.intensity)
    if new_controls:
        intensity = replace(model.intensity, scanner_model=new_controls.fit())
        model = replace(model, intensity=intensity)
        volumes = source.open_model_inputs(list(design.table.index), intensity)
        cohort = replace(cohort, volumes=VolumeSubset(volumes, rows))
        latents = model.vae.transform(cohort.volumes)
        inputs = _build_inputs(model, local_design, cohort, latents, source, metadata)
    is_harmonized = new_controls is not None
    calibration = recalibrate(model.calibration, cohort, model.vae, latents, control, is_harmonized)
    if calibration:
        measures, tables["out_of_fold"] = recalibrate_measures(model.measures, inputs)
        calibration = add_uptake_norms(calibration, inputs, cohort.volumes, cohort.mask)
        model = replace(model, calibration=calibration, measures=measures)
    if calibration or new_controls:
        cohort_seed = compute_cohort_seed(cohort)
        site_confounding, tables["site_controls"] = _assess_sites(table, metadata, control)
        card: schema.StoredCard = {
            **model.manifest.card,
            confounding.CARD_KEY: site_confounding,
            confounding.TRAINING_CARD_KEY: confounding.is_training_confounded(model.manifest.card),
            "renormed_from": original.id,
            "norm_cohort": summarize_cohort(cohort, design.split[rows], cohort_seed),
            "simulated": is_simulated or model.manifest.card["simulated"],
        }
        scanners = _list_control_scanners(table, metadata, control)
        hashes = SubjectHashIndex.fit(fingerprints[rows], list(table.participant_id))
        model = replace(
            model,
            manifest=replace(model.manifest, card=card, scanners=scanners),
            subject_hashes=model.subject_hashes | {original.id: hashes},
        )
        scanner_source = new_controls.source if new_controls else None
        shared = share_recalibrated_model(model, original, cohort_seed, scanner_source)
    split = np.where(is_seen, "seen", design.split)
    summary = _build_summary(design, split, tables, has_local_norms=calibration is not None)
    return FittedModel(model, shared, summary)


def _resample_lobe_atlas(images: ImagePipeline) -> np.ndarray | None:
    """Return the anatomical labels on the model's grid for FDG, the only tracer with lobe tests."""
    if images.preprocessing_config.radiotracer.family != tracers.FDG:
        return None
    return resample_anatomy_labels(images.intensity.grid, images.to_template)


def _build_inputs(
    model: BiomarkerModel,
    design: StudyDesign,
    cohort: TrainingCohort,
    latents: np.ndarray,
    source: CohortSource,
    metadata: ScanMetadata,
) -> MeasureInputs:
    to_templates = {name: metadata[name].to_template for name in design.table.index}
    uptake = build_uptake_matrix(
        cohort.volumes, model.intensity, source.read_preprocessed, to_templates, source.scanners
    )
    seed = model.manifest.training.random_seed
    context = model.context
    return MeasureInputs(
        design, uptake, latents, seed, context.tracer, reference_weights=context.reference_weights
    )


def _add_measures(
    model: BiomarkerModel,
    cohort: TrainingCohort,
    inputs: MeasureInputs,
    fold_indices: np.ndarray | None,
) -> tuple[BiomarkerModel, pd.DataFrame]:
    """Return ``model`` with its measures, and the out-of-fold latents and scores."""
    if fold_indices is not None:
        inputs = replace(inputs, cross_fitting=CrossFitting(model.context, fold_indices))
    measures, scores = fit_measures(inputs)
    if fold_indices is not None:
        scores = build_latent_table(inputs.latents, scores.index).join(scores)
    manifest = model.manifest
    if any(isinstance(measure, Risk) for measure in measures):
        manifest = replace(manifest, conversion=inputs.design.variables.conversion.diagnoses)
    calibration = add_uptake_norms(model.calibration, inputs, cohort.volumes, cohort.mask)
    return replace(model, manifest=manifest, calibration=calibration, measures=measures), scores


def _find_seen_scans(
    model: BiomarkerModel, table: pd.DataFrame, fingerprints: np.ndarray
) -> np.ndarray:
    """Return whether each scan's participant was in a cohort of ``model``, if enough were not."""
    is_matched = pd.Series(model.match_training_subjects(fingerprints), table.index)
    is_seen = is_matched.groupby(table.participant_id).transform("any").to_numpy()
    new_count = table.participant_id[~is_seen].nunique()
    if new_count < MIN_EXTERNAL_PARTICIPANT_COUNT:
        raise DataError(
            f"The images show that all but {new_count} of these participants were in the cohort of "
            f"model {model.id}. Validation requires {MIN_EXTERNAL_PARTICIPANT_COUNT} new "
            "ones. Give another cohort, or score these with participant --model.",
            code="too_few_external_participants",
            actual=new_count,
            minimum=MIN_EXTERNAL_PARTICIPANT_COUNT,
        )
    return is_seen


def _build_summary(
    design: StudyDesign,
    split: np.ndarray,
    tables: Mapping[str, pd.DataFrame],
    has_local_norms: bool,
) -> TrainingSummary:
    sites = pd.Series(design.sites, dtype=object).to_frame(design.site_column)
    tables = {**tables, "sites": sites}
    merged = design.table[design.table.label != design.table.participant_id]
    return TrainingSummary(
        split=dict(zip(design.table.index, split, strict=True)),
        has_local_norms=has_local_norms,
        tables={name: table.to_dict("split") for name, table in tables.items()},
        duplicate_subjects=dict(zip(merged.label, merged.participant_id, strict=True)),
    )


def _list_control_scanners(
    table: pd.DataFrame, metadata: ScanMetadata, control: str | None
) -> list[str]:
    controls = select_first_scans_in_classes(table, control)
    counts = Counter(metadata[name].scanner for name in controls.index)
    minimum = confounding.MIN_SCANNER_CONTROL_COUNT
    return sorted(name for name, count in counts.items() if name and count >= minimum)


def _assess_sites(
    table: pd.DataFrame, metadata: ScanMetadata, control: str | None
) -> tuple[confounding.SiteConfounding | None, pd.DataFrame]:
    """Return the card's entry on sites without controls, and the ``site_controls`` table."""
    scanners = {name: metadata[name].scanner for name in table.index}
    has_controls = confounding.check_site_controls(table, scanners, control)
    card_entry = confounding.summarize_site_confounding(table, scanners, control)
    return card_entry, has_controls.to_frame("has_controls")
