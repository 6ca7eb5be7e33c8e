"""Check the training, or the calibration of an external model."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from bids_petvae.analyses.base import Analysis
from bids_petvae.analyses.inputs import (
    EvaluationDesign,
    ModelSummary,
    ScoredScans,
    TrainingDiagnostics,
)
from bids_petvae.analyses.sweep import regimes
from bids_petvae.clinical.targets import LatentTarget
from bids_petvae.model.target_validation import validate_targets
from bids_petvae.reporting.displayed_result import DisplayedResult
from bids_petvae.stats.associations import compute_correlation, pool_fold_predictions
from bids_petvae.stats.cross_validation import select_first_scans


@dataclass(frozen=True)
class DiagnosticsResult(DisplayedResult):
    """The diagnostics of the model.

    Attributes
    ----------
    training, validation
        The loss by epoch, or under ``--model`` the calibration metrics. The other is None.
    guides
        Each guide's sign-aligned correlation with its latent in held-out participants, and
        whether it passed validation (``took``).
    dispersion
        The dispersion of the held-out participants' latents.
    """

    training: pd.DataFrame | None
    validation: pd.DataFrame | None
    guides: pd.DataFrame
    dispersion: float
    collapsed: bool


def diagnose_model(
    scans: ScoredScans,
    design: EvaluationDesign,
    model_summary: ModelSummary,
    diagnostics: TrainingDiagnostics,
) -> DiagnosticsResult:
    """Check the held-out latents of ``scans`` for collapse, and validate each guide."""
    latents = scans.latents.loc[select_first_scans(scans.held_out).index].to_numpy()
    dispersion = regimes.compute_latent_dispersion(latents)
    return DiagnosticsResult(
        training=diagnostics.history,
        validation=diagnostics.calibration,
        guides=_validate_guides(scans, design, model_summary.guides),
        dispersion=dispersion,
        collapsed=regimes.classify_training_regime(dispersion, latents.shape[1]) == "collapsed",
    )


def _validate_guides(
    scans: ScoredScans, design: EvaluationDesign, guides: tuple[LatentTarget, ...]
) -> pd.DataFrame:
    latents = scans.latents.loc[scans.held_out.index]
    if design.is_cross_validated and len(latents) < len(scans.table):
        latents = pool_fold_predictions(design.folds, len(guides))
    is_validated = validate_targets(guides, latents, scans.table)
    rows = []
    for index, guide in enumerate(guides):
        latent = f"z{index}"
        participants = select_first_scans(scans.table.loc[latents.index], [guide.name])
        values = participants[guide.name].to_numpy() * np.sign(guide.weight)
        r, *_ = compute_correlation(latents.loc[participants.index, latent].to_numpy(), values)
        rows.append((latent, guide.name, len(participants), r, is_validated[guide.name]))
    return pd.DataFrame(rows, columns=["latent", "variable", "n_subjects", "r", "took"])


ANALYSIS = Analysis(
    DiagnosticsResult,
    diagnose_model,
    get_settings=lambda requested_latent_count: {"latent_dim": requested_latent_count},
    columns={
        "training": {
            "epoch": "Epochs completed; 0 is the initial state",
            "split": "The set in which the loss was measured",
            "selected": "Whether this epoch's weights were selected",
            ".*": "This term of the loss",
        },
        "validation": {"ideal": "The value for a perfectly calibrated model"},
    },
)
