"""Correlate each latent with the clinical and technical variables."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bids_petvae.analyses.base import Analysis
from bids_petvae.analyses.inputs import EvaluationDesign, ModelSummary, ScoredScans
from bids_petvae.clinical.variables import ClinicalVariables
from bids_petvae.preprocessing.metadata import PreprocessingMetadata
from bids_petvae.reporting.displayed_result import DisplayedResult
from bids_petvae.stats.associations import correlate_latents_with_covariates


@dataclass(frozen=True)
class TraversalResult(DisplayedResult):
    """One row per latent and variable."""

    traversal: pd.DataFrame


def analyze_latents(
    scans: ScoredScans,
    design: EvaluationDesign,
    model_summary: ModelSummary,
    variables: ClinicalVariables,
    preprocessing: Mapping[str, PreprocessingMetadata],
) -> TraversalResult:
    """Correlate the latents of ``design`` with clinical values and ``preprocessing`` metrics."""
    scan_names = scans.table.index
    quality = pd.DataFrame([preprocessing[name].quality for name in scan_names], scan_names)
    quality["global_uptake"] = np.log(quality.global_uptake.where(quality.global_uptake > 0))
    # ``fit`` reflects anatomy and noise, and in a record of release 0.2.0 it falls with disease.
    quality = quality.drop(columns="fit")
    candidates = [*model_summary.guide_names, "age", "sex", "site", variables.harmonize, *quality]
    names = [name for name in dict.fromkeys(candidates) if name]
    latents = design.predictions[scans.latents.columns]
    table = scans.table.assign(**quality).loc[latents.index]
    return TraversalResult(correlate_latents_with_covariates(table, latents, names))


ANALYSIS = Analysis(
    TraversalResult,
    analyze_latents,
    get_settings=lambda evaluation: {"report_latents": evaluation.report_latents},
    columns={
        "traversal": {
            "r": "Pearson's r, or the correlation ratio for a categorical variable such as site",
            "p_corrected": "The p-value, Bonferroni-corrected over this table",
        }
    },
)
