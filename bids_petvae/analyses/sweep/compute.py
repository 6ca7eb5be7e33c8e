"""Sweep the hyperparameters on the training and validation sets, and recommend a setting."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from bids_petvae.analyses.base import Analysis
from bids_petvae.analyses.inputs import EvaluationDesign, ModelSummary, ScoredScans
from bids_petvae.analyses.sweep import regimes
from bids_petvae.config.settings import EvaluationSettings, TrainingSettings
from bids_petvae.model.sweep_grid import build_sweep_cells
from bids_petvae.model.training_job import TrainingJob
from bids_petvae.networks.trainer import Checkpoint
from bids_petvae.networks.training_cohort import TrainingCohort
from bids_petvae.reporting.displayed_result import DisplayedResult
from bids_petvae.stats.associations import compute_correlation
from bids_petvae.stats.cross_validation import select_first_scans

type SweepRow = dict[str, float | str]


@dataclass(frozen=True)
class SweepResult(DisplayedResult):
    """One row per cell of each phase diagram."""

    sweep: pd.DataFrame


def _list_cells(
    model_summary: ModelSummary, evaluation: EvaluationSettings
) -> list[tuple[str, TrainingSettings]]:
    return build_sweep_cells(evaluation.sweep, model_summary.training, bool(model_summary.guides))


def list_jobs(
    scans: ScoredScans,
    design: EvaluationDesign,
    model_summary: ModelSummary,
    evaluation: EvaluationSettings,
) -> list[TrainingJob]:
    """List one training on the split of ``design`` for each cell of ``evaluation.sweep``."""
    split = scans.extend_split(design.predictions)
    cells = _list_cells(model_summary, evaluation)
    return [TrainingJob(fit_sweep_cell, training, split) for _, training in cells]


def fit_sweep_cell(
    cohort: TrainingCohort,
    training: TrainingSettings,
    split: np.ndarray,
    checkpoint: Checkpoint | None = None,
) -> SweepRow:
    """Train on ``cohort``, with its first guide if ``training.alpha`` > 0, and return metrics."""
    guides = cohort.guides[:1]
    supervising_guides = guides if training.alpha else ()
    model, latents = replace(cohort, guides=supervising_guides).fit(training, split, checkpoint)
    table = cohort.table.reset_index(drop=True)
    row = {"latent_dim": training.latent_dim, "beta": training.beta, "alpha": training.alpha}
    for name in ("train", "validation"):
        first_scans = select_first_scans(table[split == name])
        row[f"dispersion_{name}"] = regimes.compute_latent_dispersion(latents[first_scans.index])
        row[f"r_{name}"] = np.nan
        for guide in guides:
            labeled = select_first_scans(table[split == name], [guide.name])
            values = labeled[guide.name].to_numpy() * np.sign(guide.weight)
            row[f"r_{name}"] = compute_correlation(latents[labeled.index, 0], values)[0]
    row["reconstruction_validation"] = next(
        float(epoch["reconstruction"])
        for epoch in model.history_
        if epoch["selected"] and epoch["split"] == "validation"
    )
    correlations = (row["r_train"], row["r_validation"]) if supervising_guides else ()
    regime = regimes.classify_training_regime(
        row["dispersion_validation"], training.latent_dim, *correlations
    )
    return {**row, "regime": regime}


def summarize_sweep(
    job_results: Sequence[SweepRow], model_summary: ModelSummary, evaluation: EvaluationSettings
) -> SweepResult:
    """Tabulate ``job_results`` by diagram, and mark the recommended row."""
    cells = _list_cells(model_summary, evaluation)
    sweep = pd.DataFrame(
        {"diagram": diagram} | row for (diagram, _), row in zip(cells, job_results, strict=True)
    )
    best = regimes.select_best_sweep_cell(sweep)
    is_recommended = False if best is None else sweep.index == best.name
    return SweepResult(sweep.assign(recommended=is_recommended))


ANALYSIS = Analysis(
    SweepResult,
    summarize_sweep,
    list_jobs=list_jobs,
    depends_on_new_scans=False,
    get_settings=lambda evaluation: {"sweep": evaluation.sweep},
    columns={
        "sweep": {
            "diagram": "dimension (without guides) or guidance",
            "latent_dim|beta|alpha": "The option's value in this cell",
            "dispersion_.*": "Mean distance of the posterior means from their centroid",
            "r_.*": "Correlation of z0 with the first guide",
            "reconstruction_validation": "The reconstruction term of the loss",
            "regime": "stable, collapsed, deterministic, unguided or memorised",
            "recommended": "Whether this is the recommended setting",
        }
    },
)
