"""Longitudinal change: annual rates, test-retest reliability and trial sample sizes."""

import numpy as np
import pandas as pd

from bids_petvae.stats.mixed_model import RateEstimate, build_rate_estimate, fit_mixed_model

MIN_PARTICIPANT_COUNT = 10
MIN_INTERVAL_YEARS = 0.4  # over a shorter interval, noise dominates change
SLOWING_FRACTION = 0.25
_POWER_FACTOR = 2 * (1.96 + 0.84) ** 2  # 80% power, at a two-sided 5% level
_MAX_INTERVAL_RATIO = 1.5  # relative to the median interval, in either direction


def select_longitudinal_scans(table: pd.DataFrame) -> pd.DataFrame:
    """Select the dated scans of participants who are followed for at least MIN_INTERVAL_YEARS.

    A participant with two labels in ``table`` has a different time origin under each, so only
    the first label is used.
    """
    has_first_label = table.participant_id == table.get("label", table.participant_id)
    dated = table[has_first_label & table.years.notna()]
    years = dated.groupby("participant_id").years
    has_follow_up = years.transform("max") - years.transform("min") >= MIN_INTERVAL_YEARS
    return dated[has_follow_up].sort_values(["participant_id", "years"], kind="stable")


def select_trial_pairs(table: pd.DataFrame) -> pd.DataFrame:
    """Select each participant's baseline scan in ``table`` and the one nearest to a year later.

    The result has the columns ``earlier``, ``later`` and ``years``. The variance of an annual rate
    depends on the interval, so participants far from the median interval are dropped.
    """
    scans = select_longitudinal_scans(table)
    participant_ids = scans.participant_id
    pairs = pd.DataFrame(
        {
            "participant_id": participant_ids,
            "earlier": scans.index.to_series().groupby(participant_ids).transform("first"),
            "later": scans.index,
            "years": scans.years - scans.years.groupby(participant_ids).transform("first"),
        }
    )
    pairs = pairs[pairs.years >= MIN_INTERVAL_YEARS]
    nearest = pairs.iloc[np.argsort(np.abs(pairs.years.to_numpy() - 1), kind="stable")]
    pairs = nearest.drop_duplicates("participant_id").set_index("participant_id").sort_index()
    ratio = pairs.years / pairs.years.quantile(0.5, interpolation="lower")
    return pairs[ratio.between(1 / _MAX_INTERVAL_RATIO, _MAX_INTERVAL_RATIO)]


def compute_annual_changes(scores: pd.DataFrame, pairs: pd.DataFrame) -> pd.DataFrame:
    """Return the change per year in ``scores`` between the ``pairs`` of ``select_trial_pairs``."""
    changes = scores.loc[pairs.later].to_numpy(float) - scores.loc[pairs.earlier].to_numpy(float)
    return pd.DataFrame(changes, pairs.index, scores.columns).div(pairs.years, axis=0)


def estimate_annual_rate(
    values: np.ndarray, years: np.ndarray, participant_ids: np.ndarray
) -> RateEstimate:
    """Estimate the slope of ``values`` over ``years`` with a linear mixed model, by REML.

    Each of ``participant_ids`` has a random intercept and slope.
    """
    design = np.c_[np.ones(len(years)), years]
    fit = fit_mixed_model(values - values.mean(), design, years, participant_ids)
    dof = len(set(participant_ids)) - 1
    return build_rate_estimate(fit.effects[1], np.sqrt(fit.covariance[1, 1]), dof)


def has_significant_change(changes: np.ndarray, z: float = 2.58) -> bool:
    """Test whether the mean of the out-of-fold ``changes`` exceeds ``z`` standard errors.

    Participants who train each other's folds are not independent. Under the null hypothesis this
    doubles the variance of the mean, which the test allows for. The default is a one-sided 0.5%.
    """
    return bool(changes.mean() * (len(changes) / 2) ** 0.5 > z * changes.std(ddof=1))


def compute_icc(earlier: np.ndarray, later: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return ICC(3,1) of ``earlier`` and ``later`` for each row of ``weights``.

    This is a consistency coefficient: a change that all participants share does not lower it.
    """
    between = _compute_weighted_variance(earlier + later, weights)
    within = _compute_weighted_variance(later - earlier, weights)
    return (between - within) / (between + within)


def compute_standardized_change(
    changes: np.ndarray, weights: np.ndarray, expected: np.ndarray | float = 0.0
) -> np.ndarray:
    """Return (mean - ``expected``) / SD of ``changes`` for each row of ``weights``."""
    return (weights @ changes - expected) / np.sqrt(_compute_weighted_variance(changes, weights))


def compute_sample_size_per_arm(effect: np.ndarray | float) -> np.ndarray:
    """Return the sample size that detects a SLOWING_FRACTION reduction of ``effect``.

    ``effect`` is a standardized change. The size is infinite where it is not positive.
    """
    with np.errstate(divide="ignore"):
        return np.ceil(_POWER_FACTOR / (SLOWING_FRACTION * np.maximum(effect, 0)) ** 2)


def _compute_weighted_variance(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    centered = values - values.mean()
    count = len(values)
    variance = (weights @ centered**2 - (weights @ centered) ** 2) * count / (count - 1)
    return np.where(variance > 1e-12 * centered.var(), variance, np.nan)
