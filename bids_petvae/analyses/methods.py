"""Write the methods text for a paper, from the records of a run."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from bids_petvae.analyses.inputs import (
    EvaluationDesign,
    ModelSummary,
    ScoredScans,
    TrainingDiagnostics,
)
from bids_petvae.analyses.model_methods import describe_model
from bids_petvae.analyses.references import Reference, find_references
from bids_petvae.analyses.samples import describe_splits
from bids_petvae.config.settings import EvaluationSettings
from bids_petvae.model.manifest import Manifest
from bids_petvae.model.preprocessing_config import ADAPTIVE, BUILT_IN, PreprocessingConfig
from bids_petvae.preprocessing import quality
from bids_petvae.preprocessing.metadata import PreprocessingMetadata
from bids_petvae.reporting.pages import join_with_and
from bids_petvae.stats.cross_validation import get_participant_classes, select_first_scans

_INTENSITY_PHRASES = {
    "global-mean": "divided by their whole-brain mean",
    "top-percentile": "scaled by the mean of their brightest 1% of voxels and exponentiated",
    "ssm": "log-transformed in the brain and centred (scaled subprofile model)",
}
_BURDEN_PARAGRAPH = (
    "Log tissue uptake in grey matter parcels was modelled as a constant, plus age-adjusted "
    "healthy variation, plus a change due to disease, whose prior was a Gaussian mixture over "
    "typical spatial patterns and their size. The disease map was the posterior mean change, and "
    "burden was its mean absolute value. Each participant's estimate came from a model fitted "
    "without them, in five folds."
)


class MethodsText(NamedTuple):
    """The paragraphs of the methods text, and the references that they cite."""

    paragraphs: list[str]
    references: list[Reference]


def write_methods_text(
    section_paragraphs: Sequence[str],
    software_versions: Mapping[str, str],
    scans: ScoredScans,
    design: EvaluationDesign,
    files: pd.DataFrame,
    preprocessing: Mapping[str, PreprocessingMetadata],
    manifest: Manifest,
    model_summary: ModelSummary,
    diagnostics: TrainingDiagnostics,
    evaluation: EvaluationSettings,
) -> MethodsText:
    """Combine the general methods with ``section_paragraphs`` and ``software_versions``.

    The other parameters are inputs of ``call_with_inputs``.
    """
    versions = ", ".join(f"{name} {version}" for name, version in software_versions.items())
    windows = [preprocessing[scan].time_window for scan in scans.table.index]
    has_split_file = Path(" ".join(evaluation.split)).is_file()
    paragraphs = [
        describe_participants(files, scans.table),
        _describe_preprocessing(
            manifest, windows, "blur" in scans.scores, model_summary.is_harmonized
        ),
        *describe_tissue_uptake(model_summary),
        *([_BURDEN_PARAGRAPH] if "burden" in scans.scores else []),
        describe_model(manifest, diagnostics.history),
        describe_evaluation(scans.table, design, has_split_file),
        *section_paragraphs,
        f"Software: {versions}. Random seed: {design.seed}.",
    ]
    return MethodsText(paragraphs, find_references(paragraphs))


def describe_participants(files: pd.DataFrame, table: pd.DataFrame) -> str:
    """Count the PET ``files`` found and excluded, and the scans in ``table`` by diagnosis."""
    reasons = files.reason[files.status == "excluded"]
    reason_counts = reasons.map(lambda reason: reason.partition(":")[0]).value_counts()
    exclusions = "; ".join(f"{reason}, n = {count}" for reason, count in reason_counts.items())
    excluded = f"{len(reasons)} ({exclusions})" if exclusions else "none"
    diagnoses = select_first_scans(table.assign(diagnosis=get_participant_classes(table))).diagnosis
    text = (
        f"Of {len(files)} PET images, we excluded {excluded}, leaving {len(table)} scans of "
        f"{len(diagnoses)} participants"
    )
    if diagnoses.isna().all():
        return f"{text}."
    counts = diagnoses.fillna("no diagnosis").value_counts()
    groups = "; ".join(f"{name}, n = {count}" for name, count in counts.items())
    return f"{text} (by first recorded diagnosis: {groups})."


def describe_time_windows(windows: Sequence[Sequence[float] | None]) -> str:
    """Summarize ``windows``: start and end in minutes after injection, or None if unknown."""
    recorded = np.array([window for window in windows if window], float).round()
    if not len(recorded):
        return "The acquisition window relative to injection was not recorded."
    start, end = np.median(recorded, axis=0)
    text = f"The images covered {start:g} to {end:g} min after injection"
    if np.ptp(recorded, axis=0).any():
        text += (
            f" (medians; earliest start {recorded.min():g} min, latest end {recorded.max():g} min)"
        )
    if unknown_count := len(windows) - len(recorded):
        text += f"; the window was not recorded for {unknown_count} of {len(windows)} scans"
    return f"{text}."


def _describe_preprocessing(
    manifest: Manifest,
    windows: Sequence[Sequence[float] | None],
    is_resolution_matched: bool,
    is_harmonized: bool,
) -> str:
    config = manifest.preprocessing_config
    scaling = manifest.scaling
    tracer = config.radiotracer
    origin = "" if config.tool == "raw" else f", as preprocessed by {config.tool},"
    steps = []
    if is_resolution_matched:
        steps.append("matched in resolution to the model's mean image")
    if is_harmonized:
        steps.append(
            "corrected for their scanner's contrast, scatter, residual blur, registration bias and "
            "smooth gain field (empirical Bayes estimates, adjusted for age and disease)"
        )
    if scaling["smooth"]:
        steps.append(f"smoothed with a Gaussian kernel of {scaling['smooth']:g} mm FWHM")
    if region := scaling["reference_region"]:
        steps.append(f"divided by their mean in the atlas-defined {region} reference region")
    elif scaling["reference_mask"]:
        steps.append("divided by their mean in a study-specific reference region")
    else:
        steps.append(_INTENSITY_PHRASES[scaling["intensity"]])
    return (
        f"{tracer.name[0].upper()}{tracer.name[1:]} PET scans{origin} were "
        f"{_describe_registration(config)}, and resampled once to {config.resolution:g} mm "
        f"isotropic voxels. They were then {join_with_and(steps)}. "
        f"{describe_time_windows(windows)} "
        "Automated quality control excluded any scan that correlated below "
        f"{tracer.min_template_correlation:g} with the registration target, had under "
        f"{quality.MIN_COVERAGE:.0%} of the brain in the field of view, was rotated by over "
        f"{quality.MAX_ROTATION_DEGREES:g} degrees, or had an implausible size or contrast."
    )


def describe_tissue_uptake(model_summary: ModelSummary) -> list[str]:
    """Return the paragraph on tissue uptake, if the model of ``model_summary`` estimates it."""
    if not model_summary.has_tissue_norms:
        return []
    scaling = model_summary.scaling
    reference = "the level of the scan's spared regions, a robust mean of their ratios to controls"
    if scaling["reference_region"] or scaling["reference_mask"]:
        reference = "its mean in the reference region"
    text = (
        "To reduce the effect of individual anatomy, grey matter uptake was estimated as each "
        "scan's upper envelope (its uptake, weighted by the ratio to the local mean, plus the "
        "magnitude of its fine detail), warped to the template on a 4 mm grid. Regional, surface "
        f"and voxelwise z-scores were computed from this estimate, divided by {reference}."
    )
    if model_summary.has_tissue_indices:
        text += " The standard measures were also computed from this estimate."
    return [text]


def _describe_registration(config: PreprocessingConfig) -> str:
    if config.registration == "none":
        return f"taken as already normalised to {config.space} space"
    target = "a study-specific template"
    if config.target == BUILT_IN:
        target = "a synthetic template made from the ICBM 2009a tissue maps (Fonov et al., 2011)"
    elif config.target == ADAPTIVE:
        target = (
            "an adaptive template, fitted to each scan from compartments of the ICBM 2009a tissue "
            "maps (Fonov et al., 2011) and extracerebral layers"
        )
    return f"aligned to {config.space} space by {config.registration} registration to {target}"


def describe_evaluation(table: pd.DataFrame, design: EvaluationDesign, has_split_file: bool) -> str:
    """Describe how ``design`` partitions ``table``: at random, unless it ``has_split_file``."""
    has_diagnoses = table.diagnosis.nunique() > 1
    allocation = "at random, stratified by diagnosis," if has_diagnoses else "at random"
    counts = table.groupby("split").participant_id.nunique()
    order = dict.fromkeys(["train", "validation", "test", *counts.index])
    sets = join_with_and(
        f"{describe_splits([split])} (n = {counts[split]})" for split in order if split in counts
    )
    if design.is_external:
        sentences = [f"The cohort comprised {sets}."]
    elif design.is_cross_validated:
        sentences = [
            f"Participants were assigned {allocation} to {len(design.folds)} cross-validation "
            "folds. The model was refitted without each fold, and the predictions for the test "
            f"folds were pooled. For the final model, the cohort was divided into {sets}."
        ]
    else:
        if has_split_file:
            allocation = "as listed in a table"
        sentences = [f"Participants were assigned {allocation} to {sets}."]
    if fold_count := design.inner_fold_count:
        sentences.append(
            f"Out-of-fold latents for the training and validation sets came from {fold_count} "
            "further networks, each trained without one fold and rescaled to the final model "
            "without labels. The normative models, prediction intervals and classifiers that use "
            "latents were fitted to these."
        )
    sentences.append("Cross-sectional analyses used each participant's first eligible scan.")
    return " ".join(sentences)
