"""Correlate the latents with the guides and the biomarkers."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from bids_petvae.analyses.base import Analysis
from bids_petvae.analyses.columns import BASELINE_COLUMNS
from bids_petvae.analyses.inputs import EvaluationDesign, ModelSummary, ScoredScans
from bids_petvae.clinical.targets import LatentTarget
from bids_petvae.clinical.variables import ClinicalVariables
from bids_petvae.reporting.displayed_result import DisplayedResult
from bids_petvae.stats import paired_comparison
from bids_petvae.stats.associations import (
    MIN_PARTICIPANT_COUNT,
    compute_associations,
    pool_fold_predictions,
)
from bids_petvae.stats.cross_validation import select_first_scans


@dataclass(frozen=True)
class AssociationsResult(DisplayedResult):
    """The correlations within each split, and the supervised latents against ridge regression.

    ``split`` is the one that the report shows, and ``readings`` has the predictors of its scans.
    """

    associations: pd.DataFrame
    baselines: pd.DataFrame
    readings: pd.DataFrame
    split: str


def analyze_associations(
    scans: ScoredScans,
    design: EvaluationDesign,
    model_summary: ModelSummary,
    variables: ClinicalVariables,
) -> AssociationsResult:
    """Correlate each predictor of ``scans`` with the guides, age and ``variables.biomarkers``."""
    table = scans.table
    candidates = dict.fromkeys([*model_summary.guide_names, "age", *variables.biomarkers])
    names = [name for name in candidates if table[name].notna().any()]
    predictors = build_predictor_table(scans, design, model_summary)
    split = design.primary_split
    if design.is_cross_validated and not model_summary.guides:
        split = "validation"  # unsupervised latents cannot be pooled across folds
    reported = predictors[predictors.split == split]
    associations = compute_associations(table, predictors, names, variables.covariates)
    baselines = _compare_with_ridge(table, reported, model_summary.guides, design.seed)
    return AssociationsResult(associations, baselines, reported, split)


def build_predictor_table(
    scans: ScoredScans, design: EvaluationDesign, model_summary: ModelSummary
) -> pd.DataFrame:
    """Tabulate the latents and their comparators, with one row per scan and split of ``design``."""
    table = scans.table
    # The ridge predictions for training scans are cross-fitted, so they are not comparable.
    ridge = design.predictions.query("split != 'train'").filter(regex="^ridge_")
    predictors = scans.latents.join(ridge).assign(split=table.split)
    predictors = predictors[(table.split != "new") | scans.scores.held_out.astype(bool)]
    if design.is_cross_validated:
        pooled = pool_fold_predictions(design.folds, len(model_summary.guides))
        predictors = pd.concat([pooled, predictors])
    if guide := model_summary.severity_target:  # to compare r(z0, age) with r(score, age)
        predictors[guide.name] = table[guide.name][predictors.index].to_numpy()
    for name, values in scans.indices.items():
        predictors[name] = values[predictors.index].to_numpy()
    return predictors


def _compare_with_ridge(
    table: pd.DataFrame, predictors: pd.DataFrame, guides: tuple[LatentTarget, ...], seed: int
) -> pd.DataFrame:
    rows = []
    for index, guide in enumerate(guides):
        participants = select_first_scans(table.loc[predictors.index], [guide.name])
        latent = f"z{index}"
        ridge = f"ridge_{guide.name}"
        if ridge in predictors and len(participants) >= MIN_PARTICIPANT_COUNT:
            pair = predictors.loc[participants.index, [latent, ridge]] * [np.sign(guide.weight), 1]
            comparison = paired_comparison.compare_correlations(
                pair.to_numpy(), participants[guide.name].to_numpy(), seed
            )
            rows.append((guide.name, "r", latent, ridge, *comparison, len(participants)))
    return pd.DataFrame(rows, columns=paired_comparison.COLUMNS)


ANALYSIS = Analysis(
    AssociationsResult,
    analyze_associations,
    get_settings=lambda variables: {
        "biomarker": variables.biomarkers,
        "covariate": variables.covariates,
    },
    columns={
        "associations": {
            "rho": "Spearman's correlation",
            "[rp]_adjusted": "The same for the partial correlation, adjusted for age, sex and any "
            "--covariate",
            "n_adjusted": "Number of participants with all of those covariates",
        },
        "baselines": BASELINE_COLUMNS,
    },
)
