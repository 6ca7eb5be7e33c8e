"""Metrics within the levels of a subgroup variable, and tests of heterogeneity between levels."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special, stats

from bids_petvae.stats import bootstrap, change, metrics, survival
from bids_petvae.stats.associations import compute_correlation

MIN_PARTICIPANT_COUNT = 10
MAX_NUMERIC_LEVEL_COUNT = 10
PERMUTATION_COUNT = 9999


class RankedSample(NamedTuple):
    """The outcomes and scores of one level, from which an AUC or a C-index was computed."""

    outcomes: survival.SurvivalOutcomes
    scores: np.ndarray


class Estimate(NamedTuple):
    """A metric with its 95% confidence interval, and the inputs of the heterogeneity test.

    ``scaled`` and ``error`` are the metric and its standard error on a variance-stabilized scale.
    A proportion has ``success_count`` instead, and an AUC or a C-index also has its ``sample``.
    """

    value: float
    ci_low: float
    ci_high: float
    n_subjects: int
    scaled: float = np.nan
    error: float = np.nan
    success_count: int | None = None
    sample: RankedSample | None = None


def get_subgroup_levels(table: pd.DataFrame, column: str) -> pd.Series:
    """Return, for each row of ``table``, its participant's first recorded level of ``column``.

    A numeric column with more than MAX_NUMERIC_LEVEL_COUNT distinct values is split at its median.
    """
    values = table[column].groupby(table.participant_id).transform("first")
    if not pd.api.types.is_numeric_dtype(values):
        return values
    if values.nunique() <= MAX_NUMERIC_LEVEL_COUNT:
        return values.map("{:g}".format, na_action="ignore")
    median = values[~table.participant_id.duplicated()].median()
    names = {True: f"up to {median:g}", False: f"over {median:g}"}
    return values.le(median).map(names).where(values.notna())


def estimate_correlation(x: np.ndarray, y: np.ndarray) -> Estimate | None:
    """Estimate Pearson's r of ``x`` and ``y``. Return None if it is undefined or they are few."""
    r, ci_low, ci_high, _ = compute_correlation(x, y)
    if len(x) < MIN_PARTICIPANT_COUNT or np.isnan(r):
        return None
    return Estimate(r, ci_low, ci_high, len(x), np.arctanh(r), (len(x) - 3) ** -0.5)


def estimate_proportion(is_success: np.ndarray) -> Estimate | None:
    """Estimate the mean of ``is_success`` with Wilson's interval, or None for too few values."""
    if len(is_success) < MIN_PARTICIPANT_COUNT:
        return None
    success_count = int(is_success.sum())
    ci_low, ci_high = stats.binomtest(success_count, len(is_success)).proportion_ci(method="wilson")
    return Estimate(
        float(is_success.mean()), ci_low, ci_high, len(is_success), success_count=success_count
    )


def estimate_auc(labels: np.ndarray, score: np.ndarray, seed: int) -> Estimate | None:
    """Estimate the AUC of ``score`` for binary ``labels``, with Hanley and McNeil's error."""
    sizes = np.bincount(labels, minlength=2)
    if sizes.min() < MIN_PARTICIPANT_COUNT:
        return None
    counts = bootstrap.draw_bootstrap_counts(labels, seed)
    aucs = metrics.compute_classification_metrics(labels, np.c_[-score, score], counts)["auc"]
    summary = bootstrap.summarize_bootstrap_proportion(aucs, sizes)
    auc = (summary["value"] * sizes.prod() + 0.5) / (sizes.prod() + 1)
    pair_covariances = np.array([2 * auc**2 / (1 + auc), auc / (2 - auc)]) - auc**2
    variance = (auc * (1 - auc) + (sizes - 1) @ pair_covariances) / sizes.prod()
    # On the arcsine scale, a perfectly classified level has a nonzero standard error.
    error = np.sqrt(max(variance / (4 * auc * (1 - auc)), 1 / (8 * sizes.sum())))
    value, ci_low, ci_high = summary.values()
    # An AUC is the C-index of outcomes in which every case precedes every control.
    sample = RankedSample(survival.SurvivalOutcomes(1.0 - labels, labels == 1), score)
    return Estimate(value, ci_low, ci_high, len(labels), np.arcsin(auc**0.5), error, sample=sample)


def estimate_standardized_change(changes: np.ndarray, seed: int) -> Estimate | None:
    """Estimate the mean of ``changes`` divided by their SD, with a bootstrap interval."""
    if len(changes) < MIN_PARTICIPANT_COUNT or not changes.std() > 0:
        return None
    weights = bootstrap.draw_bootstrap_fractions(len(changes), seed)
    effects = change.compute_standardized_change(changes, weights)
    effect, ci_low, ci_high = bootstrap.compute_percentile_ci(effects)
    scaled = 2**0.5 * np.arcsinh(effect / 2**0.5)
    return Estimate(effect, ci_low, ci_high, len(changes), scaled, len(changes) ** -0.5)


def estimate_concordance(outcomes: survival.SurvivalOutcomes, score: np.ndarray) -> Estimate | None:
    """Estimate the C-index of ``score`` for ``outcomes``. Return None for too few events."""
    if not outcomes.has_minimum_events:
        return None
    concordance = survival.compute_concordance(outcomes, score)
    ci_low, ci_high = concordance.compute_ci()
    error = (special.logit(ci_high) - special.logit(ci_low)) / (2 * survival.Z_CRITICAL)
    scaled = special.logit(concordance.value)
    sample = RankedSample(outcomes, score)
    return Estimate(concordance.value, ci_low, ci_high, len(outcomes), scaled, error, sample=sample)


def compute_heterogeneity_p(estimates: list[Estimate], seed: int = 0) -> float:
    """Return the p-value for the hypothesis that all ``estimates`` share one true value.

    Proportions get Fisher's exact test, and unbounded metrics Cochran's Q. For an AUC or a C-index,
    Q is liberal near 1, and a permutation test is liberal if the levels' score distributions differ
    in other ways, so the larger p-value is returned. ``seed`` seeds the Monte Carlo tests.
    """
    if len(estimates) < 2:
        return np.nan
    if estimates[0].success_count is not None:
        return _compute_fisher_p(estimates, seed)
    p_value = _compute_cochran_p(estimates)
    if samples := [estimate.sample for estimate in estimates if estimate.sample]:
        return float(np.fmax(p_value, _compute_permutation_p(samples, seed)))
    return p_value


def _compute_fisher_p(estimates: list[Estimate], seed: int) -> float:
    """Apply Fisher's exact test to the proportions; by Monte Carlo for more than two levels."""
    successes = np.array([estimate.success_count for estimate in estimates])
    failures = np.array([estimate.n_subjects for estimate in estimates]) - successes
    method = None
    if len(estimates) > 2:
        rng = np.random.default_rng(seed)
        method = stats.MonteCarloMethod(n_resamples=PERMUTATION_COUNT, rng=rng)
    return float(stats.fisher_exact(np.array([successes, failures]), method=method).pvalue)


def _compute_permutation_p(samples: list[RankedSample], seed: int) -> float:
    """Permute the levels within events and within non-events, and compare their C-indices."""
    outcomes = survival.SurvivalOutcomes(
        np.concatenate([sample.outcomes.years for sample in samples]),
        np.concatenate([sample.outcomes.event for sample in samples]),
        np.concatenate([sample.outcomes.has_competing_event for sample in samples]),
    )
    scores = np.concatenate([sample.scores for sample in samples])
    sizes = np.array([len(sample.scores) for sample in samples])
    level_indices = np.repeat(np.arange(len(samples), dtype=np.int16), sizes)
    assignments = np.tile(level_indices, (1 + PERMUTATION_COUNT, 1))  # row 0 is the data
    rng = np.random.default_rng(seed)
    for stratum in (outcomes.event, ~outcomes.event):
        assignments[1:, stratum] = rng.permuted(assignments[1:, stratum], axis=1)
    comparable = survival.find_comparable_pairs(outcomes).astype(np.float32)
    pair_concordance = metrics.compute_pair_concordance(scores[outcomes.event], scores)
    concordant = comparable * pair_concordance.astype(np.float32)
    concordances = np.empty((len(assignments), len(samples)))
    for index in range(len(samples)):
        is_member = assignments == index
        cases = is_member[:, outcomes.event].astype(np.float32)
        pair_counts = (cases @ comparable).sum(1, where=is_member)
        concordances[:, index] = (cases @ concordant).sum(1, where=is_member) / pair_counts.clip(1)
    scaled = np.arcsin(np.sqrt(concordances.clip(0, 1)))
    statistics = (scaled - np.average(scaled, axis=1, weights=sizes)[:, None]) ** 2 @ sizes
    return float(np.mean(statistics >= statistics[0] - 1e-9))


def _compute_cochran_p(estimates: list[Estimate]) -> float:
    """Apply Cochran's Q to the ``estimates`` that have a finite error."""
    usable = [
        (estimate.scaled, estimate.error**-2)
        for estimate in estimates
        if np.isfinite(estimate.error)
    ]
    if len(usable) < 2:
        return np.nan
    values, weights = np.array(usable).T
    q = weights @ (values - np.average(values, weights=weights)) ** 2
    return float(stats.chi2.sf(q, len(values) - 1))
