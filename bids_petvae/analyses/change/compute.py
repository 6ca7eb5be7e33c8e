"""Estimate the longitudinal change of each score, and the trial size that it implies."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bids_petvae.analyses.base import Analysis
from bids_petvae.analyses.columns import BASELINE_COLUMNS, MEASURE_COLUMNS
from bids_petvae.analyses.compared_scores import STATISTICAL_ROI, build_oriented_scores
from bids_petvae.analyses.inputs import ModelSummary, ScoredScans
from bids_petvae.clinical.variables import ClinicalVariables
from bids_petvae.measures.burden import BURDEN
from bids_petvae.measures.progression import PROGRESSION
from bids_petvae.reporting.displayed_result import DisplayedResult
from bids_petvae.space.local_means import compute_local_means
from bids_petvae.space.volume_stacks import iterate_chunks
from bids_petvae.stats import change, paired_comparison
from bids_petvae.stats.bootstrap import compute_percentile_ci, draw_bootstrap_fractions
from bids_petvae.stats.change import MIN_PARTICIPANT_COUNT
from bids_petvae.stats.cross_validation import get_participant_classes
from bids_petvae.stats.statistical_roi import compute_held_out_ratios

# The diagnosis label of a cohort that has no diagnoses.
ALL_PARTICIPANTS = "all"
_COLUMNS = ["measure", "diagnosis", "metric", "value", "ci_low", "ci_high", "p", "n_subjects"]
_CHUNK_SCAN_COUNT = 64


@dataclass(frozen=True)
class ChangeResult(DisplayedResult):
    """Each score's change by baseline diagnosis. The tables are None if too few have two scans.

    Attributes
    ----------
    participant_counts
        The number of participants with two sufficiently separated scans, by diagnosis.
    yearly
        Each participant's annual change in each score, between the two scans of a trial.
    median_interval_years
        The median interval between those scans.
    excluded_scan_count
        The number of scans excluded from the standard measures, because they were added after
        those were fitted on the same participant.
    """

    participant_counts: dict[str, int]
    change: pd.DataFrame | None = None
    baselines: pd.DataFrame | None = None
    yearly: pd.DataFrame | None = None
    median_interval_years: float = np.nan
    excluded_scan_count: int = 0


def analyze_change(
    scans: ScoredScans,
    model_summary: ModelSummary,
    variables: ClinicalVariables,
    read_uptake: Callable[[pd.Index], np.ndarray],
    seed: int,
) -> ChangeResult:
    """Analyze the repeated ``scans``. ``read_uptake`` gives the statistical ROI its voxels."""
    table = select_followed_scans(scans, variables, model_summary.control)
    pairs = change.select_trial_pairs(table)
    diagnoses = table.diagnosis[pairs.earlier]
    counts = diagnoses.value_counts()
    participant_counts = {
        name: int(counts[name]) for name in table.diagnosis.cat.categories if counts[name]
    }
    if max(participant_counts.values(), default=0) < MIN_PARTICIPANT_COUNT:
        return ChangeResult(participant_counts)
    scores, is_excluded = build_comparable_scores(scans, model_summary, table)
    is_patient = table.diagnosis != model_summary.control
    if is_patient[pairs.earlier].sum() >= MIN_PARTICIPANT_COUNT:
        features = _read_local_means(table.index, read_uptake)
        ratios = compute_held_out_ratios(features, table, is_patient, seed)
        if ratios is not None:
            imaging_score_count = len(scores.columns.difference(table.columns))
            scores.insert(imaging_score_count, STATISTICAL_ROI, -ratios)
    metrics, baselines = compute_change_metrics(table, scores, model_summary.control, seed)
    annual_changes = change.compute_annual_changes(scores, pairs)
    annual_changes.insert(0, "diagnosis", diagnoses.to_numpy(object))
    return ChangeResult(
        participant_counts,
        metrics,
        baselines,
        annual_changes.reset_index(),
        float(pairs.years.median()),
        int(is_excluded.sum()),
    )


def build_longitudinal_scores(scans: ScoredScans, model_summary: ModelSummary) -> pd.DataFrame:
    """Return ``build_oriented_scores``, with the progression score and the burden of ``scans``."""
    scores = build_oriented_scores(scans, model_summary)
    if BURDEN in scans.scores and BURDEN not in scores:
        scores.insert(int("z0" in scores), BURDEN, scans.scores[BURDEN].astype(float))
    if PROGRESSION in scans.scores:
        scores.insert(0, PROGRESSION, scans.scores[PROGRESSION].astype(float))
    return scores


def build_comparable_scores(
    scans: ScoredScans, model_summary: ModelSummary, table: pd.DataFrame
) -> tuple[pd.DataFrame, pd.Series]:
    """Return ``build_longitudinal_scores`` for ``table``, and the scans that lack some of them.

    Scans that fitted the standard measures have out-of-fold values, and a later scan of the same
    participant has the final model's. The two can differ by more than the annual change.
    """
    scores = build_longitudinal_scores(scans, model_summary).loc[table.index]
    is_new = table.split == "new"
    is_excluded = is_new & ~is_new.groupby(table.participant_id).transform("all")
    scores.loc[is_excluded, scans.indices.columns] = np.nan
    return scores, is_excluded


def select_followed_scans(
    scans: ScoredScans, variables: ClinicalVariables, control: str | None
) -> pd.DataFrame:
    """Select the repeated held-out ``scans``, with their participant's baseline diagnosis.

    In a trial, these are the reference arm, and those without an arm whose class is ``control``.
    """
    diagnosis = get_participant_classes(scans.table)[scans.held_out.index]
    if diagnosis.isna().all():
        diagnosis = diagnosis.fillna(ALL_PARTICIPANTS)
    order = list(dict.fromkeys([*variables.classes, *sorted(diagnosis.dropna())]))
    table = scans.held_out.assign(diagnosis=diagnosis.astype(pd.CategoricalDtype(order)))
    if trial := variables.trial:
        arms = trial.get_scan_arms(table)
        table = table[(arms == trial.reference) | (arms.isna() & (diagnosis == control))]
    return change.select_longitudinal_scans(table.dropna(subset="diagnosis"))


def _read_local_means(names: pd.Index, read_uptake: Callable[[pd.Index], np.ndarray]) -> np.ndarray:
    chunks = iterate_chunks(len(names), _CHUNK_SCAN_COUNT)
    return np.concatenate([compute_local_means(read_uptake(names[chunk])) for chunk in chunks])


def compute_change_metrics(
    table: pd.DataFrame, scores: pd.DataFrame, control: str | None, seed: int
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Compute the rows of ``change.tsv`` and ``baselines.tsv``.

    ``table`` has the repeated scans, each with its participant's baseline ``diagnosis``. Higher
    ``scores`` are worse. The diagnosis ``control`` gets no trial size.
    """
    pairs = change.select_trial_pairs(table)
    annual_changes = change.compute_annual_changes(scores, pairs)
    diagnoses = table.diagnosis[pairs.earlier].to_numpy()
    control_means = {}
    for name, column in annual_changes[diagnoses == control].items():
        values = column.dropna().to_numpy()
        if len(values) >= MIN_PARTICIPANT_COUNT:
            control_means[name] = draw_bootstrap_fractions(len(values), seed + 1) @ values
    rows = []
    differences = []
    for diagnosis, group_scans in table.groupby("diagnosis", observed=True):
        group_changes = annual_changes[diagnoses == diagnosis]
        for name, score in scores.items():
            changes = group_changes[name].dropna()
            if len(changes) >= MIN_PARTICIPANT_COUNT and changes.std() > 0:
                metrics = [
                    _estimate_rate(group_scans, score),
                    _estimate_reliability(score, pairs.loc[changes.index], seed),
                ]
                if diagnosis != control:
                    metrics += _estimate_trial_sizes(
                        changes.to_numpy(), control_means.get(name), seed
                    )
                rows += [(name, diagnosis, *metric) for metric in metrics]
        if diagnosis != control:
            target = f"change in {diagnosis}"
            differences += [(target, *row) for row in _compare_scores(group_changes, seed)]
    baselines = pd.DataFrame(differences, columns=paired_comparison.COLUMNS)
    return pd.DataFrame(rows, columns=_COLUMNS), baselines


def _estimate_rate(table: pd.DataFrame, score: pd.Series) -> tuple:
    scored = change.select_longitudinal_scans(table[score[table.index].notna()])
    participants = scored.participant_id
    rate = change.estimate_annual_rate(
        score[scored.index].to_numpy(), scored.years.to_numpy(), participants.to_numpy()
    )
    return "yearly_rate", rate.value, rate.ci_low, rate.ci_high, rate.p, participants.nunique()


def _estimate_reliability(score: pd.Series, pairs: pd.DataFrame, seed: int) -> tuple:
    weights = draw_bootstrap_fractions(len(pairs), seed)
    iccs = change.compute_icc(
        score[pairs.earlier].to_numpy(), score[pairs.later].to_numpy(), weights
    )
    return "reliability", *compute_percentile_ci(iccs), np.nan, len(pairs)


def _estimate_trial_sizes(
    changes: np.ndarray, control_means: np.ndarray | None, seed: int
) -> Iterator[tuple]:
    """``control_means`` is the controls' mean change, followed by its bootstrap resamples."""
    weights = draw_bootstrap_fractions(len(changes), seed)
    null_changes: dict[str, np.ndarray | float] = {"": 0.0}
    if control_means is not None:
        null_changes["_less_controls"] = control_means
    for suffix, null_change in null_changes.items():
        effects = change.compute_standardized_change(changes, weights, null_change)
        effect, low, high = compute_percentile_ci(effects)
        yield f"standardised_change{suffix}", effect, low, high, np.nan, len(changes)
        sizes = change.compute_sample_size_per_arm(np.array([effect, high, low]))
        yield f"people_per_arm{suffix}", *sizes, np.nan, len(changes)


def _compare_scores(annual_changes: pd.DataFrame, seed: int) -> Iterator[tuple]:
    """Compare the standardized change of each of the model's scores with that of the others."""
    predictors = [name for name in (PROGRESSION, "z0") if name in annual_changes]
    for index, predictor in enumerate(predictors):
        for baseline in annual_changes.columns.drop(predictors[: index + 1]):
            pair = annual_changes[[predictor, baseline]].dropna()
            if len(pair) >= MIN_PARTICIPANT_COUNT and pair.std().min() > 0:
                weights = draw_bootstrap_fractions(len(pair), seed)
                effects = [
                    change.compute_standardized_change(changes, weights)
                    for changes in pair.to_numpy().T
                ]
                difference = paired_comparison.compute_paired_difference(*effects)
                yield "standardised_change", predictor, baseline, *difference, len(pair)


ANALYSIS = Analysis(
    ChangeResult,
    analyze_change,
    get_settings=lambda variables: {"treatment": variables.trial and variables.trial.digest},
    columns={
        "change": MEASURE_COLUMNS
        | {
            "diagnosis": "The diagnosis at the participant's first scan",
            "metric": "yearly_rate is a mixed model's slope, and reliability the ICC(3,1) of two "
            "scans. standardised_change is the mean annual change divided by its SD. "
            "people_per_arm is the sample size for a 25% slowing at 80% power, and inf if the "
            "score does not worsen. _less_controls subtracts the controls' mean change",
        },
        "baselines": BASELINE_COLUMNS,
    },
)
