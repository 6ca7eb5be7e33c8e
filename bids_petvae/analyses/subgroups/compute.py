"""Estimate the main metrics within each level of sex, site or any ``--subgroup`` column."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.model_selection import StratifiedKFold, cross_val_predict

from bids_petvae.analyses.base import Analysis
from bids_petvae.analyses.change.compute import build_longitudinal_scores, select_followed_scans
from bids_petvae.analyses.classify.compute import get_evaluated_classes, get_primary_predictor
from bids_petvae.analyses.compared_scores import RISK
from bids_petvae.analyses.inputs import EvaluationDesign, ModelSummary, ScoredScans
from bids_petvae.analyses.prognosis.compute import build_prognostic_scores
from bids_petvae.clinical.conversion_events import ConversionEvents
from bids_petvae.clinical.variables import ClinicalVariables
from bids_petvae.measures.progression import PROGRESSION
from bids_petvae.reporting.displayed_result import DisplayedResult
from bids_petvae.stats import change, subgroups
from bids_petvae.stats.classification import create_logistic_classifier
from bids_petvae.stats.cross_validation import (
    DEFAULT_FOLD_COUNT,
    select_first_scans,
    select_first_scans_in_classes,
)
from bids_petvae.stats.subgroups import Estimate
from bids_petvae.stats.survival import SurvivalOutcomes

DEFAULT_SUBGROUPS = ("sex", "site")
_COLUMNS = ["subgroup", "level", "analysis", "target", "reading", "metric", *Estimate._fields[:4]]


@dataclass(frozen=True)
class SubgroupsResult(DisplayedResult):
    """The ``levels`` of each column. ``subgroups`` is None if every level is too small."""

    levels: dict[str, list[str]]
    subgroups: pd.DataFrame | None = None


class _MetricSpec(NamedTuple):
    """One metric: its analysis, target, predictor and name, its sample, and its estimator."""

    labels: tuple[str, str, str, str]
    participants: pd.DataFrame
    estimate: Callable[[pd.DataFrame], Estimate | None]


def analyze_subgroups(
    scans: ScoredScans,
    design: EvaluationDesign,
    model_summary: ModelSummary,
    variables: ClinicalVariables,
) -> SubgroupsResult:
    """Estimate each metric per level of ``variables.subgroups``, and test for heterogeneity."""
    scan_levels = {}
    for column in variables.subgroups or DEFAULT_SUBGROUPS:
        levels = subgroups.get_subgroup_levels(scans.table, column)
        if levels.nunique() > 1:
            scan_levels[column] = levels
    if not scan_levels:
        return SubgroupsResult({})
    classes = get_evaluated_classes(design, model_summary, variables)
    specs = [
        *_specify_correlation(scans, model_summary),
        *_specify_classification(scans, model_summary, classes, design.seed),
        *_specify_change(scans, model_summary, variables, design.seed),
        *_specify_prognosis(scans, model_summary, variables.conversion),
    ]
    rows = [
        (column, *row)
        for column, levels in scan_levels.items()
        for spec in specs
        for row in _estimate_by_level(spec, levels, design.seed)
    ]
    return SubgroupsResult(
        {column: sorted(levels.dropna().unique()) for column, levels in scan_levels.items()},
        pd.DataFrame(rows, columns=[*_COLUMNS, "p_heterogeneity"]) if rows else None,
    )


def _estimate_by_level(spec: _MetricSpec, levels: pd.Series, seed: int) -> list[tuple]:
    estimates = {}
    for level, rows in spec.participants.groupby(levels[spec.participants.index]):
        if estimate := spec.estimate(rows):
            estimates[level] = estimate
    p = subgroups.compute_heterogeneity_p(list(estimates.values()), seed)
    return [(level, *spec.labels, *estimate[:4], p) for level, estimate in estimates.items()]


def _specify_correlation(scans: ScoredScans, model_summary: ModelSummary) -> Iterator[_MetricSpec]:
    for name in model_summary.guide_names[:1]:
        first_scans = select_first_scans(scans.held_out, [name])
        yield _MetricSpec(
            ("correlation", name, "z0", "r"),
            pd.DataFrame({"x": scans.latents.z0[first_scans.index], "y": first_scans[name]}),
            lambda rows: subgroups.estimate_correlation(*rows.to_numpy(float).T),
        )


def _specify_classification(
    scans: ScoredScans, model_summary: ModelSummary, classes: list[str], seed: int
) -> Iterator[_MetricSpec]:
    """Fit one classifier for all levels, to reveal a threshold that suits only one of them."""
    control = model_summary.control
    if not control:
        return
    predictor = get_primary_predictor(model_summary)
    latents = scans.latents[["z0"]] if predictor == "z0" else scans.latents
    for name in classes[1:]:
        first_scans = select_first_scans_in_classes(scans.held_out, control, name)
        truth = first_scans.diagnosis.eq(name).astype(int)
        if np.bincount(truth, minlength=2).min() < subgroups.MIN_PARTICIPANT_COUNT:
            continue
        folds = StratifiedKFold(DEFAULT_FOLD_COUNT, shuffle=True, random_state=seed)
        features = latents.loc[first_scans.index].to_numpy()
        probabilities = cross_val_predict(
            create_logistic_classifier(), features, truth, cv=folds, method="predict_proba"
        )
        rows = pd.DataFrame({"truth": truth, "probability": probabilities[:, 1]})
        labels = ("classification", f"{name}_vs_{control}", predictor)
        yield _MetricSpec((*labels, "auc"), rows, partial(_estimate_auc, seed=seed))
        yield _MetricSpec((*labels, "sensitivity"), rows[truth == 1], _estimate_accuracy)
        yield _MetricSpec((*labels, "specificity"), rows[truth == 0], _estimate_accuracy)


def _estimate_auc(rows: pd.DataFrame, seed: int) -> Estimate | None:
    return subgroups.estimate_auc(rows.truth.to_numpy(), rows.probability.to_numpy(), seed)


def _estimate_accuracy(rows: pd.DataFrame) -> Estimate | None:
    is_correct = (rows.probability > 0.5).to_numpy() == rows.truth.to_numpy(bool)
    return subgroups.estimate_proportion(is_correct)


def _specify_change(
    scans: ScoredScans, model_summary: ModelSummary, variables: ClinicalVariables, seed: int
) -> Iterator[_MetricSpec]:
    scores = build_longitudinal_scores(scans, model_summary)
    table = select_followed_scans(scans, variables, model_summary.control)
    pairs = change.select_trial_pairs(table)
    for predictor in scores.columns.intersection([PROGRESSION, "z0"])[:1]:
        changes = change.compute_annual_changes(scores[[predictor]], pairs)
        changes = changes.set_axis(pairs.earlier).dropna()
        for diagnosis, group in changes.groupby(table.diagnosis[changes.index], observed=True):
            if diagnosis != model_summary.control:
                yield _MetricSpec(
                    ("change", str(diagnosis), predictor, "standardised_change"),
                    group,
                    lambda rows: subgroups.estimate_standardized_change(
                        rows.to_numpy()[:, 0], seed
                    ),
                )


def _specify_prognosis(
    scans: ScoredScans, model_summary: ModelSummary, conversion: ConversionEvents
) -> Iterator[_MetricSpec]:
    scores = build_prognostic_scores(scans, model_summary, conversion.diagnoses)
    followed = conversion.build_table(scans.table.loc[scores.index]).query("years > 0")
    for predictor in scores.columns.intersection([RISK, "z0"])[:1]:
        yield _MetricSpec(
            ("prognosis", " to ".join(conversion.diagnoses), predictor, "c_index"),
            followed.assign(score=scores[predictor][followed.index]).dropna(subset="score"),
            lambda rows: subgroups.estimate_concordance(
                SurvivalOutcomes.from_table(rows), rows.score.to_numpy()
            ),
        )


ANALYSIS = Analysis(
    SubgroupsResult,
    analyze_subgroups,
    get_settings=lambda variables: {
        "subgroup": variables.subgroups,
        "conversion": variables.conversion.digest,
        "treatment": variables.trial and variables.trial.digest,
    },
    columns={
        "subgroups": {
            "subgroup|level": "The column that groups the participants, and their value in it",
            "analysis": "correlation, classification, change or prognosis",
            "target": "The clinical score, the two classes, the diagnosis or the conversion",
            "reading": "The imaging score under test",
            "p_heterogeneity": "Uncorrected p-value for heterogeneity between levels: Fisher's "
            "exact test for sensitivity and specificity, otherwise Cochran's Q; for auc and "
            "c_index, the larger of Q's and a permutation test's",
        }
    },
)
