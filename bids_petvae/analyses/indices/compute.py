"""Compare the model with the field's standard measures, in the same participants."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bids_petvae.analyses.associations.compute import build_predictor_table
from bids_petvae.analyses.base import Analysis
from bids_petvae.analyses.classify.compute import (
    compare_feature_sets,
    get_primary_predictor,
    predict_classes,
)
from bids_petvae.analyses.columns import BASELINE_COLUMNS
from bids_petvae.analyses.inputs import EvaluationDesign, ModelSummary, ScoredScans
from bids_petvae.clinical.variables import ClinicalVariables
from bids_petvae.measures.fdg_indices import select_pattern_classes
from bids_petvae.reporting.displayed_result import DisplayedResult
from bids_petvae.stats import paired_comparison
from bids_petvae.stats.associations import MIN_PARTICIPANT_COUNT, compute_correlation
from bids_petvae.stats.cross_validation import select_first_scans

_COLUMNS = [*paired_comparison.COLUMNS, "r_signed", "baseline_r_signed"]


@dataclass(frozen=True)
class IndicesResult(DisplayedResult):
    """One row per target, metric and standard measure, with the model's paired difference from it.

    ``patient_classes`` are those from which the patterns were derived; none for an external model.
    """

    indices: pd.DataFrame
    patient_classes: list[str]


def analyze_indices(
    scans: ScoredScans,
    design: EvaluationDesign,
    model_summary: ModelSummary,
    variables: ClinicalVariables,
    external_predictions: pd.DataFrame | None,
) -> IndicesResult:
    """Compare the model with each of ``scans.indices``, by correlation and by classification."""
    names = list(scans.indices.columns)
    rows: list[tuple] = []
    if names:
        predictor = get_primary_predictor(model_summary)
        predictions = predict_classes(
            scans, design, model_summary, variables, external_predictions, [predictor, *names]
        )
        pairs = [(predictor, name) for name in names]
        rows += _compare_correlations(scans, design, model_summary, variables.biomarkers)
        for row in compare_feature_sets(predictions, pairs, design.seed):
            rows.append((*row, np.nan, np.nan))
    patient_classes = []
    if not design.is_external:
        patient_classes = select_pattern_classes(scans.table, model_summary.classes)
    return IndicesResult(pd.DataFrame(rows, columns=_COLUMNS), patient_classes)


def _compare_correlations(
    scans: ScoredScans,
    design: EvaluationDesign,
    model_summary: ModelSummary,
    biomarkers: tuple[str, ...],
) -> Iterator[tuple]:
    """Compare absolute correlations, by orienting each predictor to rise with the target."""
    severity_target = model_summary.severity_target
    if not severity_target:
        return
    predictors = build_predictor_table(scans, design, model_summary)
    predictors = predictors[predictors.split == design.primary_split]
    for target in dict.fromkeys([severity_target.name, *biomarkers]):
        participants = select_first_scans(scans.table.loc[predictors.index], [target])
        for name in scans.indices:
            pair = predictors.loc[participants.index, ["z0", name]].dropna()
            if len(pair) < MIN_PARTICIPANT_COUNT:
                continue
            values = participants[target][pair.index].to_numpy(float)
            correlations = [
                compute_correlation(pair[column].to_numpy(), values)[0] for column in pair
            ]
            signs = np.sign(correlations)
            if np.isfinite(signs).all():
                comparison = paired_comparison.compare_correlations(
                    pair.to_numpy() * signs, values, design.seed
                )
                yield target, "r", "z0", name, *comparison, len(pair), *correlations


ANALYSIS = Analysis(
    IndicesResult,
    analyze_indices,
    get_settings=lambda variables: {"biomarker": variables.biomarkers},
    columns={
        "indices": BASELINE_COLUMNS
        | {
            "baseline": "The standard measure",
            "metric": "auc, balanced_accuracy, or r: the absolute value of Pearson's correlation",
            "r_signed": "Pearson's r of the predictor with the target, with its sign",
            "baseline_r_signed": "Pearson's r of the standard measure, with its sign",
        }
    },
)
