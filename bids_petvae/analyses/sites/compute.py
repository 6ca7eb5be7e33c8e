"""Test whether site is confounded with diagnosis, and how well the latents predict it."""

from dataclasses import dataclass
from math import nan

import pandas as pd

from bids_petvae.analyses.base import Analysis
from bids_petvae.analyses.inputs import EvaluationDesign, ScoredScans
from bids_petvae.clinical.variables import ClinicalVariables
from bids_petvae.reporting.displayed_result import DisplayedResult
from bids_petvae.stats import sites
from bids_petvae.stats.classification import build_latent_feature_sets
from bids_petvae.stats.cross_validation import DEFAULT_FOLD_COUNT, make_fold_splits


@dataclass(frozen=True)
class SitesResult(DisplayedResult):
    """The accuracy with which the latents predict ``column``, and its ``counts`` by diagnosis.

    The tables are None for a single-site cohort. ``is_readable`` is whether the accuracy of the
    model's own latents is significantly and materially above chance level.
    """

    column: str
    sites: pd.DataFrame | None = None
    counts: pd.DataFrame | None = None
    cramers_v: float = nan
    p: float = nan
    is_readable: bool = False


def analyze_sites(
    scans: ScoredScans, design: EvaluationDesign, variables: ClinicalVariables
) -> SitesResult:
    """Predict ``variables.harmonize``, or else the site, from the latents of ``scans``."""
    column = variables.harmonize or "site"
    if scans.table[column].nunique() < 2:
        return SitesResult(column)
    folds = design.folds
    if design.is_external:
        splits = make_fold_splits(scans.held_out, DEFAULT_FOLD_COUNT, design.seed)
        folds = [scans.latents.loc[scans.held_out.index].assign(split=split) for split in splits]
    predictions: dict[str, list[pd.DataFrame]] = {}
    for fold in folds:
        table = scans.table.loc[fold.index]
        is_test = (fold.split == "test").to_numpy()
        for name, features in build_latent_feature_sets(table, fold, variables.harmonize).items():
            predicted = sites.predict_site(features, table, is_test, column)
            predictions.setdefault(name, []).append(predicted)
            if name.endswith("harmonized"):
                predicted = sites.predict_site_within_test_set(features, table, is_test, column)
                predictions.setdefault(f"{name}_afresh", []).append(predicted)
    accuracy = pd.DataFrame(
        {"features": name} | sites.compute_site_accuracy(pd.concat(tables))
        for name, tables in predictions.items()
    )
    counts, cramers_v, p = sites.measure_site_confounding(scans.table, column, design.seed)
    counts = counts.reset_index(allow_duplicates=True)
    is_readable = sites.exceeds_chance(pd.concat(predictions["all_latents"]))
    return SitesResult(column, accuracy, counts, cramers_v, p, is_readable)


ANALYSIS = Analysis(
    SitesResult,
    analyze_sites,
    columns={
        "sites": {
            "balanced_accuracy": "Mean recall over sites, in held-out participants",
            "chance": "The chance level of the balanced accuracy",
        }
    },
)
