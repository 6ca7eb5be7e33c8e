import numpy as np
import pandas as pd
import pytest
from lifelines import CoxPHFitter, KaplanMeierFitter
from lifelines.statistics import proportional_hazard_test
from lifelines.utils import concordance_index
from sklearn.metrics import roc_auc_score
from statsmodels.duration.survfunc import CumIncidenceRight

from bids_petvae.stats import survival
from bids_petvae.stats.survival import SurvivalOutcomes


def simulate_outcomes(count, seed=0, tied=True):
    """Return outcomes, three predictors (the last has no effect) and the uncensored times."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, 3))
    event_times = rng.exponential(4 / np.exp(x @ [1, -0.5, 0]))
    censoring_times = rng.uniform(0, 8, count)
    if tied:
        event_times = np.ceil(event_times) - 0.5
        censoring_times = np.ceil(censoring_times)
    return (
        SurvivalOutcomes(np.minimum(event_times, censoring_times), event_times < censoring_times),
        x,
        event_times,
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning:lifelines")
@pytest.mark.parametrize("tied", [True, False])
def test_fit_cox_model_and_concordance_match_lifelines(tied):
    outcomes, x, _ = simulate_outcomes(150, tied=tied)
    table = pd.DataFrame(x).assign(years=outcomes.years, event=outcomes.event)
    reference = CoxPHFitter().fit(table, "years", "event").summary
    actual = survival.fit_cox_model(outcomes, x)
    assert actual.coefficients == pytest.approx(reference["coef"], abs=1e-3)
    assert actual.standard_errors == pytest.approx(reference["se(coef)"], rel=2e-3)
    columns = ["exp(coef)", "exp(coef) lower 95%", "exp(coef) upper 95%", "p"]
    assert actual.compute_hazard_ratio(2) == pytest.approx(reference[columns].iloc[2], rel=5e-3)
    score = x[:, 0].round(1)
    expected = concordance_index(outcomes.years, -score, outcomes.event)
    assert survival.compute_concordance(outcomes, score).value == pytest.approx(expected)


def test_observed_risk_and_baseline_hazard_match_lifelines():
    outcomes, *_ = simulate_outcomes(150)
    reference = KaplanMeierFitter().fit(outcomes.years, outcomes.event)
    low, high = reference.confidence_interval_.loc[2.5]
    risk = 1 - reference.predict(3)
    assert survival.compute_observed_risk(outcomes, 3) == pytest.approx((risk, 1 - high, 1 - low))
    hazard = survival.compute_baseline_hazard(outcomes, np.zeros(150), 3)
    assert 1 - np.exp(-hazard) == pytest.approx(risk, abs=0.005)


def test_compute_observed_risk_uses_exact_interval_at_bounds():
    years = np.full(12, 2.0)
    no_events = SurvivalOutcomes(years, years < 0)
    all_events = SurvivalOutcomes(years, years > 0)
    assert survival.compute_observed_risk(no_events, 2) == pytest.approx((0, 0, 0.2646), abs=1e-4)
    assert survival.compute_observed_risk(all_events, 3) == pytest.approx((1, 0.7354, 1), abs=1e-4)
    assert all_events.is_known_at(3) and not no_events.is_known_at(3)
    assert not all_events.has_minimum_events and not no_events.has_minimum_events


def test_compute_time_dependent_auc_corrects_for_censoring():
    outcomes, x, event_times = simulate_outcomes(1500, tied=False)
    uncensored_auc = roc_auc_score(event_times <= 5, x[:, 0])
    uncensored = SurvivalOutcomes(event_times, np.ones(len(event_times), bool))
    assert survival.compute_time_dependent_auc(uncensored, x[:, 0], 5).value == pytest.approx(
        uncensored_auc
    )
    weighted = survival.compute_time_dependent_auc(outcomes, x[:, 0], 5).value
    assert weighted == pytest.approx(uncensored_auc, abs=0.02)


def test_concordance_intervals_have_nominal_coverage():
    def compute_concordances(count, seed):
        outcomes, x, _ = simulate_outcomes(count, seed)
        return [
            survival.compute_concordance(outcomes, score)
            for score in (x[:, 0], x[:, 0] + x[:, 2] / 2)
        ]

    best, worse = (estimate.value for estimate in compute_concordances(3000, 1000))
    covered = []
    for seed in range(200):
        first, second = compute_concordances(80, seed)
        low, high = first.compute_ci()
        difference = first.compare_with(second)
        covered.append([low < best < high, difference.ci_low < best - worse < difference.ci_high])
    assert np.mean(covered, 0) == pytest.approx(0.95, abs=0.04)


def test_cox_model_has_no_held_out_gain_from_noise_and_is_finite_under_separation():
    outcomes, *_ = simulate_outcomes(80)
    noise = np.random.default_rng(1).normal(size=(80, 20))
    fitted = survival.compute_concordance(
        outcomes, noise @ survival.fit_cox_model(outcomes, noise).coefficients
    )
    assert (
        fitted.compute_ci()[0]
        > 0.55
        > survival.compute_held_out_concordance(outcomes, noise, 0).compute_ci()[0]
    )
    perfect = survival.standardize_columns(np.c_[-outcomes.years, np.ones(80)])
    assert np.isfinite(survival.fit_cox_model(outcomes, perfect)).all()


def simulate_competing_outcomes(count):
    """Return censored outcomes, their predictor, and the event and censoring times.

    A competing event makes the event time infinite.
    """
    rng = np.random.default_rng(0)
    x = rng.normal(size=count)
    event_times = np.ceil(rng.exponential(4 / np.exp(x))) - 0.5
    competing_times = np.ceil(rng.exponential(4 / np.exp(x / 2))) - 0.5
    censoring_times = np.ceil(rng.uniform(0, 8, count))
    years = np.min([event_times, competing_times, censoring_times], axis=0)
    event = years == event_times
    outcomes = SurvivalOutcomes(years, event, (years == competing_times) & ~event)
    return (
        outcomes,
        x,
        np.where(event_times <= competing_times, event_times, np.inf),
        censoring_times,
    )


def test_cumulative_incidence_matches_statsmodels():
    outcomes, *_ = simulate_competing_outcomes(300)
    reference = CumIncidenceRight(outcomes.years, outcomes.event + 2 * outcomes.competing)
    index = np.searchsorted(reference.times, 3) - 1
    risk, ci_low, ci_high = survival.compute_observed_risk(outcomes, 3)
    assert risk == pytest.approx(reference.cinc[0][index])
    assert ci_high - ci_low == pytest.approx(2 * 1.96 * reference.cinc_se[0][index], rel=0.05)
    censored = SurvivalOutcomes(outcomes.years, outcomes.event)
    assert survival.compute_observed_risk(censored, 3)[0] > risk + 0.03


def test_competing_risk_estimates_match_known_censoring_times():
    outcomes, x, times, censoring_times = simulate_competing_outcomes(1200)
    complete = SurvivalOutcomes(np.minimum(times, censoring_times), times < censoring_times)
    censored = SurvivalOutcomes(outcomes.years, outcomes.event)
    expected, actual, naive = (
        survival.fit_cox_model(item, x[:, None]).coefficients[0]
        for item in (complete, outcomes, censored)
    )
    assert actual == pytest.approx(expected, abs=0.02)
    assert naive > expected + 0.1
    auc = survival.compute_time_dependent_auc(outcomes, x, 5).value
    assert auc == pytest.approx(roc_auc_score(times <= 5, x), abs=0.02)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:lifelines")
def test_proportionality_test_matches_lifelines_and_detects_falling_ratio():
    rng = np.random.default_rng(0)
    x = rng.normal(size=300)
    times = rng.lognormal(-0.6 * x)
    outcomes = SurvivalOutcomes(times.clip(max=3), times < 3)
    table = pd.DataFrame({"x": x, "years": outcomes.years, "event": outcomes.event})
    reference = proportional_hazard_test(CoxPHFitter().fit(table, "years", "event"), table, "rank")
    z, p = survival.compute_proportionality_test(outcomes, x)
    assert z == pytest.approx(-np.sqrt(reference.test_statistic.iloc[0]), rel=0.1)
    assert p < 0.05


def test_proportionality_test_has_nominal_size():
    p_values = []
    for seed in range(200):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=80)
        times = np.ceil(rng.exponential(4 / np.exp(0.7 * x))) - 0.5
        outcomes = SurvivalOutcomes(times.clip(max=6), times < 6)
        p_values.append(survival.compute_proportionality_test(outcomes, x)[1])
    assert 0.01 < np.mean(np.array(p_values) < 0.05) < 0.09
