"""The scores that several analyses compare, oriented so that higher is worse."""

import numpy as np
import pandas as pd

from bids_petvae.analyses.inputs import ModelSummary, ScoredScans
from bids_petvae.config.settings import EvaluationSettings
from bids_petvae.measures.fdg_indices import STANDARD_MEASURES
from bids_petvae.measures.progression import PROGRESSION
from bids_petvae.stats.associations import compute_correlation
from bids_petvae.stats.cross_validation import get_participant_classes, select_first_scans

STATISTICAL_ROI = "statistical_roi"
RISK = "risk"
# The label of the Cox model that has clinical covariates and no imaging score.
COVARIATES_ONLY = "background"
_RESERVED_NAMES = {*STANDARD_MEASURES, STATISTICAL_ROI, PROGRESSION, RISK, COVARIATES_ONLY}
# The literature gives these a direction between diseases, but none with severity.
_UNDIRECTED_MEASURES = ("cingulate_island",)


def list_reported_latents(
    scans: ScoredScans, model_summary: ModelSummary, evaluation: EvaluationSettings
) -> list[str]:
    """List the latents of ``scans`` that ``--report-latents`` selects. z0 is always one."""
    names = list(scans.latents.columns)
    if evaluation.report_latents == "all":
        return names
    return names[: max(1, len(model_summary.guides))]


def get_measure_directions(scans: ScoredScans, model_summary: ModelSummary) -> dict[str, int]:
    """Return the sign that makes each standard measure of ``scans`` rise with disease."""
    baseline = select_first_scans(scans.table)
    indicators = pd.DataFrame(index=baseline.index)
    if control := model_summary.control:
        diagnosis = get_participant_classes(scans.table)[baseline.index]
        indicators["is_patient"] = diagnosis.ne(control).astype(float).where(diagnosis.notna())
    if guide := model_summary.severity_score:
        sign = model_summary.severity_sign * np.sign(guide.weight)
        indicators["clinical_severity"] = sign * baseline[guide.name]
    return estimate_measure_directions(scans.indices.loc[baseline.index], indicators)


def estimate_measure_directions(measures: pd.DataFrame, indicators: pd.DataFrame) -> dict[str, int]:
    """Estimate the sign of each column of ``measures``, from one row per participant.

    ``indicators`` are clinical variables that rise with disease. A measure keeps its published sign
    unless the 95% confidence interval of its correlation with their mean z-score contradicts it.
    A measure with no published sign for severity takes that of the correlation.
    """
    severity = ((indicators - indicators.mean()) / indicators.std()).mean(axis=1).to_numpy(float)
    directions = {}
    for name in measures:
        sign = STANDARD_MEASURES[str(name)].sign
        r, _, ci_high, _ = compute_correlation(sign * measures[name].to_numpy(), severity)
        is_reversed = r < 0 if name in _UNDIRECTED_MEASURES else ci_high < 0
        directions[str(name)] = -sign if is_reversed else sign
    return directions


def build_oriented_scores(scans: ScoredScans, model_summary: ModelSummary) -> pd.DataFrame:
    """Tabulate z0, the standard measures and the clinical score for the held-out ``scans``."""
    scores = scans.indices * list(get_measure_directions(scans, model_summary).values())
    sign = model_summary.severity_sign
    if model_summary.severity_target:
        scores.insert(0, "z0", sign * scans.latents.z0)
    if guide := model_summary.severity_score:
        name = f"{guide.name} (clinical)" if guide.name in _RESERVED_NAMES else guide.name
        scores[name] = sign * np.sign(guide.weight) * scans.table[guide.name]
    return scores.loc[scans.held_out.index].dropna(axis=1, how="all")
