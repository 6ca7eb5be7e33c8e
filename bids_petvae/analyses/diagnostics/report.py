"""The report section on training or external validation, with example reconstructions."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from bids_petvae.analyses.brain_views import BrainViews
from bids_petvae.analyses.diagnostics.compute import DiagnosticsResult
from bids_petvae.analyses.inputs import (
    BrainSpace,
    EvaluationDesign,
    ModelSummary,
    ScoredScans,
    TrainingDiagnostics,
)
from bids_petvae.io.entities import format_truncated_list
from bids_petvae.model.target_validation import MIN_TARGET_CORRELATION
from bids_petvae.reporting import charts
from bids_petvae.reporting.canvas import stack_canvases
from bids_petvae.reporting.section import Section
from bids_petvae.stats.cross_validation import select_first_scans
from bids_petvae.stats.normative_model import MIN_PARTICIPANT_COUNT

_MAX_RECONSTRUCTION_COUNT = 4


def build_section(
    result: DiagnosticsResult,
    scans: ScoredScans,
    design: EvaluationDesign,
    model_summary: ModelSummary,
    diagnostics: TrainingDiagnostics,
    space: BrainSpace,
    reconstruct_scan: Callable[[str], tuple[np.ndarray, np.ndarray]],
) -> Section:
    """Report ``result``. ``reconstruct_scan`` returns a scan's input and its reconstruction."""
    section = Section("The model")
    _add_warnings(section, result, model_summary)
    if result.validation is not None:
        _add_external_validation(section, result.validation, scans.table, diagnostics)
    if result.training is not None:
        latent_count = scans.latents.shape[1]
        if latent_count < diagnostics.requested_latent_count:
            section.add_text(f"The training set was only large enough for {latent_count} latents.")
        _add_training(section, result.training, scans.table, design, bool(model_summary.guides))
    if model_summary.severity_target and not diagnostics.has_severity_norms:
        section.add_text(
            f"The model has fewer than {MIN_PARTICIPANT_COUNT} controls, so severity_z is n/a."
        )
    if model_summary.severity_target and model_summary.severity_sign < 0:
        section.findings.append(
            "z0 is lower in patients than in controls, because of its guide's direction; a "
            "negative --guide weight reverses it. severity_z is sign-reversed, so that higher is "
            "still worse."
        )
    _add_reconstructions(section, scans, BrainViews(space), reconstruct_scan)
    return section


def _add_warnings(section: Section, result: DiagnosticsResult, model_summary: ModelSummary) -> None:
    if result.collapsed:
        section.warnings.append(
            "The model collapsed: it gives nearly the same latents to every scan (dispersion "
            f"{result.dispersion:.2f}). Do not rely on these results. Lower --beta, or see "
            "--analysis sweep."
        )
    signs = {guide.name: np.sign(guide.weight) for guide in model_summary.guides}
    for latent, name, participant_count, aligned_r, is_validated in result.guides.to_numpy():
        if is_validated:
            continue
        if latent == "z0" and model_summary.is_severity_validated:
            section.add_text(
                f"z0 separates patients from controls, but its correlation with {name} is only "
                f"{signs[name] * aligned_r:.2f}, so {name} is not predicted."
            )
        elif name not in model_summary.score_names:
            section.warnings.append(
                f"The diagnosis failed validation as a guide: in {participant_count} held-out "
                f"participants, {latent} does not separate patients from controls. Do not "
                "interpret it as a measure of disease."
            )
        else:
            section.warnings.append(
                f"The guide {name} failed validation: in {participant_count} held-out "
                f"participants, its correlation with {latent} is {signs[name] * aligned_r:.2f} "
                f"(threshold {signs[name] * MIN_TARGET_CORRELATION:g}, with a confidence interval "
                f"that excludes 0). Do not interpret {latent} as a measure of it."
            )


def _add_reconstructions(
    section: Section,
    scans: ScoredScans,
    views: BrainViews,
    reconstruct_scan: Callable[[str], tuple[np.ndarray, np.ndarray]],
) -> None:
    examples = select_first_scans(scans.never_trained_on).drop_duplicates("diagnosis")
    examples = examples.head(_MAX_RECONSTRUCTION_COUNT)
    rows = []
    for name, diagnosis in examples.diagnosis.items():
        volume, reconstruction = reconstruct_scan(str(name))
        title = f"{examples.label[name]} ({diagnosis if pd.notna(diagnosis) else 'no diagnosis'})"
        rows += views.draw_scans({title: volume, "Reconstruction": reconstruction})
    section.add_brain_figure(
        "reconstructions",
        stack_canvases(rows, 2),
        "Scans from outside the training set, each beside its reconstruction from the latents.",
        [f"the preprocessed image of {name}, and its reconstruction" for name in examples.index],
    )


def _add_training(
    section: Section,
    history: pd.DataFrame,
    table: pd.DataFrame,
    design: EvaluationDesign,
    is_supervised: bool,
) -> None:
    if design.is_cross_validated:
        training_count = table.participant_id[table.split == "train"].nunique()
        section.add_text(
            f"Predictive results are cross-validated over {len(design.folds)} folds, so every "
            "participant is tested once. The saved model, whose maps are shown, was trained on "
            f"{training_count} participants; the others were used to select its epoch."
        )
    if design.inner_fold_count:
        section.add_text(
            "Each participant's latents and scores come from a network fitted without them, so "
            "all rows of latents.tsv can be analysed together."
        )
    elif is_supervised:
        section.add_text(
            "Latents correlate more strongly with their guides in the training set than in new "
            "participants. Analyse only the held_out rows of latents.tsv, or use --inner-folds 5."
        )
    caption = "Loss terms by epoch. The dotted line is the selected epoch; 0 is the initial state."
    section.add_figure("training", charts.plot_training_curves(history), caption)


def _add_external_validation(
    section: Section,
    calibration: pd.DataFrame,
    table: pd.DataFrame,
    diagnostics: TrainingDiagnostics,
) -> None:
    norms = f"Its norms are not local: recalibration requires {MIN_PARTICIPANT_COUNT} controls."
    if diagnostics.has_local_norms:
        norms = "A copy recalibrated on this cohort's controls, in group/model, scored each scan."
    external_count = table.participant_id[table.split == "external"].nunique()
    section.findings.append(
        f"Model {diagnostics.external_model_id} was trained on another cohort, and is evaluated "
        f"here unchanged, in {external_count} participants. {norms}"
    )
    if overlapping := list(table.label[table.split == "seen"].unique()):
        section.warnings.append(
            f"The images show that {len(overlapping)} of these participants were in the model's "
            f"development cohort: {format_truncated_list(overlapping)}. Their split is seen, and "
            "they are excluded from the external metrics."
        )
    if not diagnostics.has_subject_hashes:
        section.warnings.append(
            "This model was trained by release 0.1.0, which stored nothing to recognise its "
            "training participants by. The metrics are external only if none is in this cohort."
        )
    section.add_table(calibration, "The model's calibration on this cohort, before recalibration.")
