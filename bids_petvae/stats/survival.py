"""Survival analysis with right censoring and competing risks: regression, risks and concordance.

A participant with a competing event stays in the risk set, with their probability of being still
under observation as a weight (Fine and Gray, 1999). Without competing events, the estimators are
those of Cox, Kaplan and Meier, and Harrell.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import special

from bids_petvae.stats.cross_validation import assign_stratified_folds
from bids_petvae.stats.metrics import compute_pair_concordance
from bids_petvae.stats.paired_comparison import PairedDifference

MIN_EVENT_COUNT = 10
MIN_AT_RISK_COUNT = 10
FOLD_COUNT = 5
Z_CRITICAL = float(special.ndtri(0.975))
_VISIT_TOLERANCE_YEARS = 0.1  # a visit this much before a horizon counts as follow-up to it
_MAX_NEWTON_STEP_COUNT = 50


@dataclass(frozen=True)
class SurvivalOutcomes:
    """Each participant's ``years`` to the ``event``, to a ``competing`` one, or to censoring.

    A competing event precludes the event. None means that there is none.
    """

    years: np.ndarray
    event: np.ndarray
    competing: np.ndarray | None = None

    @classmethod
    def from_table(cls, participants: pd.DataFrame) -> Self:
        """Read the ``years``, ``converted`` and ``competing`` columns of ``participants``."""
        return cls(
            participants.years.to_numpy(float),
            participants.converted.to_numpy(bool),
            participants.competing.to_numpy(bool),
        )

    @property
    def has_competing_event(self) -> np.ndarray:
        """A mask of the participants whose follow-up ended with a competing event."""
        return np.zeros(len(self), bool) if self.competing is None else self.competing

    @property
    def counts(self) -> tuple[int, int]:
        """The numbers of participants and of events."""
        return len(self), int(self.event.sum())

    @property
    def has_minimum_events(self) -> bool:
        """Whether there are enough events, and enough participants at risk after the first."""
        if self.event.sum() < MIN_EVENT_COUNT:
            return False
        first_event_years = self.years[self.event].min()
        return bool(self.is_event_free_at(first_event_years).sum() >= MIN_AT_RISK_COUNT)

    def __getitem__(self, rows: np.ndarray) -> SurvivalOutcomes:
        return SurvivalOutcomes(self.years[rows], self.event[rows], self.has_competing_event[rows])

    def __len__(self) -> int:
        return len(self.years)

    def has_event_by(self, horizon: float) -> np.ndarray:
        """Return a mask of the participants who had the event within ``horizon`` years."""
        return self.event & (self.years <= horizon)

    def is_event_free_at(self, horizon: float) -> np.ndarray:
        """Return a mask of the participants who were observed event-free at ``horizon`` years."""
        has_ended = (self.event | self.has_competing_event) & (self.years <= horizon)
        return ~has_ended & (self.years >= horizon - _VISIT_TOLERANCE_YEARS)

    def compute_uncensored_probabilities(self, years: np.ndarray) -> np.ndarray:
        """Estimate the probability that follow-up lasts until each of ``years``."""
        is_censored = ~(self.event | self.has_competing_event)
        times, censored_counts = np.unique(self.years[is_censored], return_counts=True)
        later_counts = (self.years > times[:, None]).sum(1)
        probabilities = np.cumprod(later_counts / (later_counts + censored_counts))
        return np.r_[1.0, probabilities][np.searchsorted(times, years)]

    def compute_risk_weights(self, years: np.ndarray) -> np.ndarray:
        """Return each participant's weight in the risk sets at ``years``: (times, participants)."""
        own = self.compute_uncensored_probabilities(self.years)
        retained = self.compute_uncensored_probabilities(years)[:, None] / own
        return np.where(self.years >= years[:, None], 1, retained * self.has_competing_event)

    def has_follow_up_to(self, horizon: float) -> bool:
        """Test whether the follow-up suffices to estimate the risk at ``horizon`` years."""
        return bool(
            self.is_event_free_at(horizon).sum() >= MIN_AT_RISK_COUNT
            and self.has_event_by(horizon).any()
        )

    def is_known_at(self, horizon: float) -> bool:
        """Test whether the cumulative incidence is defined at ``horizon`` years."""
        is_last = self.years == self.years.max()
        ends_with_event = (self.event | self.has_competing_event)[is_last].all()
        return bool(self.is_event_free_at(horizon).any() or ends_with_event)

    def assign_folds(self, seed: int) -> np.ndarray:
        """Return each participant's fold, stratified by event and shuffled with ``seed``."""
        return assign_stratified_folds(self.event, FOLD_COUNT, seed)


class ConcordanceEstimate(NamedTuple):
    """The fraction of concordant pairs, and each participant's influence on it."""

    value: float
    influence: np.ndarray

    def compute_ci(self) -> tuple[float, float]:
        """Return the 95% interval, from the infinitesimal jackknife on the logit scale."""
        if not 0 < self.value < 1:
            return np.nan, np.nan
        half_width = Z_CRITICAL * np.linalg.norm(self.influence) / (self.value * (1 - self.value))
        ci_low, ci_high = special.expit(
            special.logit(self.value) + np.array([-half_width, half_width])
        )
        return float(ci_low), float(ci_high)

    def compare_with(self, baseline: ConcordanceEstimate) -> PairedDifference:
        """Return the paired difference from ``baseline``, an estimate on the same participants."""
        difference = self.value - baseline.value
        half_width = Z_CRITICAL * float(np.linalg.norm(self.influence - baseline.influence))
        return PairedDifference(
            self.value, baseline.value, difference, difference - half_width, difference + half_width
        )


def compute_concordance(outcomes: SurvivalOutcomes, score: np.ndarray) -> ConcordanceEstimate:
    """Compute Harrell's C-index for ``outcomes``. A higher ``score`` predicts an earlier event."""
    return _estimate_concordance(
        score, np.flatnonzero(outcomes.event), find_comparable_pairs(outcomes)
    )


def find_comparable_pairs(outcomes: SurvivalOutcomes) -> np.ndarray:
    """Return (events, participants): the participant's weight as a non-case at the event."""
    event_years = outcomes.years[outcomes.event]
    is_tied_case = (outcomes.years == event_years[:, None]) & outcomes.event
    return outcomes.compute_risk_weights(event_years) * ~is_tied_case


def compute_time_dependent_auc(
    outcomes: SurvivalOutcomes, score: np.ndarray, horizon: float
) -> ConcordanceEstimate:
    """Compute the cumulative/dynamic AUC of ``score`` at ``horizon`` years (Uno et al.).

    Cases are weighted by their inverse probability of being uncensored. A participant with an
    earlier competing event is a non-case.
    """
    cases = np.flatnonzero(outcomes.has_event_by(horizon))
    case_weights = 1 / outcomes.compute_uncensored_probabilities(outcomes.years[cases])
    (risk_weights,) = outcomes.compute_risk_weights(np.array([horizon]))
    non_case_weights = np.where(
        outcomes.has_competing_event, risk_weights, outcomes.is_event_free_at(horizon)
    )
    return _estimate_concordance(score, cases, np.outer(case_weights, non_case_weights))


def _estimate_concordance(
    score: np.ndarray, cases: np.ndarray, pair_weights: np.ndarray
) -> ConcordanceEstimate:
    """Average the concordance of ``score`` with (cases, participants) ``pair_weights``."""
    concordance = compute_pair_concordance(score[cases], score)
    value = float((concordance * pair_weights).sum() / pair_weights.sum())
    deviations = (concordance - value) * pair_weights / pair_weights.sum()
    influence = deviations.sum(0)
    influence[cases] += deviations.sum(1)
    return ConcordanceEstimate(value, influence)


def estimate_cumulative_incidence(outcomes: SurvivalOutcomes) -> pd.DataFrame:
    """Tabulate the ``risk`` at 0 ``years`` and at each event, with its log-log 95% interval.

    The weighted product-limit estimate equals that of Aalen and Johansen.
    """
    years, event_counts = np.unique(outcomes.years[outcomes.event], return_counts=True)
    at_risk_counts = outcomes.compute_risk_weights(years).sum(1)
    survival = np.cumprod(1 - event_counts / at_risk_counts)
    with np.errstate(divide="ignore", invalid="ignore"):  # if the last observation is an event
        log_variance = np.cumsum(event_counts / at_risk_counts / (at_risk_counts - event_counts))
        exponent = np.exp(Z_CRITICAL * np.sqrt(log_variance) / np.log(survival))
    columns = {
        "years": years,
        "risk": 1 - survival,
        "ci_low": 1 - survival**exponent,
        "ci_high": 1 - survival ** (1 / exponent),
    }
    return pd.DataFrame({name: np.r_[0.0, values] for name, values in columns.items()})


def compute_observed_risk(outcomes: SurvivalOutcomes, horizon: float) -> tuple[float, float, float]:
    """Return the cumulative incidence at ``horizon`` years and its 95% confidence bounds.

    The interval is the exact binomial one if the risk is 0 or 1.
    """
    curve = estimate_cumulative_incidence(outcomes)
    risk, ci_low, ci_high = curve[curve.years <= horizon].iloc[-1, 1:].tolist()
    if 0 < risk < 1:
        return risk, ci_low, ci_high
    is_observed = outcomes.is_event_free_at(horizon) | outcomes.has_event_by(horizon)
    is_observed |= outcomes.has_competing_event
    bound = 0.025 ** (1 / max(1, is_observed.sum()))
    return (1.0, bound, 1.0) if risk else (0.0, 0.0, 1 - bound)


class CoxFit(NamedTuple):
    """Log hazard ratios and their standard errors."""

    coefficients: np.ndarray
    standard_errors: np.ndarray

    def compute_hazard_ratio(self, column: int) -> tuple[float, float, float, float]:
        """Return the hazard ratio of predictor ``column``, its 95% bounds and Wald's p-value."""
        coefficient = self.coefficients[column]
        error = self.standard_errors[column]
        ratio, ci_low, ci_high = np.exp(
            coefficient + Z_CRITICAL * error * np.array([0, -1, 1])
        ).tolist()
        return ratio, ci_low, ci_high, float(2 * special.ndtr(-abs(coefficient) / error))


def fit_cox_model(
    outcomes: SurvivalOutcomes,
    predictors: np.ndarray,
    prior_std: np.ndarray | float = 10.0,
    prior_mean: float = 0.0,
    period: tuple[float, float] = (-np.inf, np.inf),
) -> CoxFit:
    """Fit a Cox model with Efron's ties to (participants, k) ``predictors`` with an SD of about 1.

    ``prior_std`` is the SD of a normal prior on each coefficient. The default has a negligible
    effect, but keeps the fit finite if a predictor is constant or separates the ``outcomes``.
    Only the events after the start of ``period``, and up to its end, are fitted.

    statsmodels' ``PHReg`` has no risk-set weights, and therefore no competing risks.
    """
    is_fitted = outcomes.has_event_by(period[1]) & ~outcomes.has_event_by(period[0])
    risk_sets = _build_risk_sets(outcomes)[is_fitted[outcomes.event]]
    precision = np.diag(np.broadcast_to(1 / np.square(prior_std), predictors.shape[1]))
    coefficients = np.full(predictors.shape[1], prior_mean, float)
    for _ in range(_MAX_NEWTON_STEP_COUNT):
        probabilities = _compute_event_probabilities(risk_sets, predictors @ coefficients)
        means = probabilities @ predictors
        information = (predictors.T * probabilities.sum(0)) @ predictors - means.T @ means
        covariance = np.linalg.inv(precision + information)
        score = (predictors[is_fitted] - means).sum(0)
        step = covariance @ (score - precision @ (coefficients - prior_mean))
        coefficients += step / max(1, np.abs(step).max())
        if np.abs(step).max() < 1e-3:
            break
    return CoxFit(coefficients, np.sqrt(np.diag(covariance)))


def _build_risk_sets(outcomes: SurvivalOutcomes) -> np.ndarray:
    """Return the (events, participants) weights of the risk sets, with Efron's ties."""
    event_years = outcomes.years[outcomes.event]
    is_tied = (outcomes.years == event_years[:, None]) & outcomes.event
    tie_ranks = np.tril(is_tied[:, outcomes.event], -1).sum(1)
    removed_fractions = tie_ranks / is_tied.sum(1)
    return outcomes.compute_risk_weights(event_years) - is_tied * removed_fractions[:, None]


def _compute_event_probabilities(risk_sets: np.ndarray, log_hazards: np.ndarray) -> np.ndarray:
    hazards = risk_sets * np.exp(log_hazards - log_hazards.max())
    return hazards / hazards.sum(1, keepdims=True)


def compute_baseline_hazard(
    outcomes: SurvivalOutcomes, log_hazards: np.ndarray, horizon: float, start: float = -np.inf
) -> float:
    """Return the hazard from ``start`` to ``horizon`` for a log hazard of 0, with Efron's ties."""
    increments = 1 / (_build_risk_sets(outcomes) @ np.exp(log_hazards))
    event_years = outcomes.years[outcomes.event]
    return float(increments[(event_years > start) & (event_years <= horizon)].sum())


def compute_proportionality_test(
    outcomes: SurvivalOutcomes, score: np.ndarray
) -> tuple[float, float]:
    """Test whether the hazard ratio of ``score`` changes with the rank of time.

    Return the signed z of the score test on Schoenfeld's residuals (Grambsch and Therneau, 1994),
    which is negative if the ratio falls, and its p-value. Both are NaN if all events are tied.
    """
    predictors = standardize_columns(score[:, None])
    values = predictors[:, 0]
    log_hazards = predictors @ fit_cox_model(outcomes, predictors).coefficients
    probabilities = _compute_event_probabilities(_build_risk_sets(outcomes), log_hazards)
    means = probabilities @ values
    variances = probabilities @ values**2 - means**2
    ranks = pd.Series(outcomes.years[outcomes.event]).rank().to_numpy()
    if not (np.ptp(ranks) and variances.sum() > 0):
        return np.nan, np.nan
    ranks = ranks - np.average(ranks, weights=variances)
    z = ranks @ (values[outcomes.event] - means) / np.sqrt(ranks**2 @ variances)
    return float(z), float(2 * special.ndtr(-abs(z)))


def compute_held_out_concordance(
    outcomes: SurvivalOutcomes, predictors: np.ndarray, seed: int
) -> ConcordanceEstimate:
    """Compute the cross-validated C-index of a Cox model of ``outcomes`` on ``predictors``."""
    folds = outcomes.assign_folds(seed)
    log_hazards = np.empty(len(outcomes))
    for fold in range(FOLD_COUNT):
        is_test = folds == fold
        model = fit_cox_model(outcomes[~is_test], predictors[~is_test])
        log_hazards[is_test] = predictors[is_test] @ model.coefficients
    return compute_concordance(outcomes, log_hazards)


def standardize_columns(values: np.ndarray) -> np.ndarray:
    """Scale the columns of ``values`` to mean 0 and SD 1. A constant column becomes 0."""
    return (values - values.mean(0)) / values.std(0).clip(1e-12)
