import numpy as np
import pandas as pd
import pytest
from scipy import stats
from statsmodels.formula import api as formulas

from benchmarks.treatment import ARMS, Scenario, measure_error_rates, simulate_trial
from bids_petvae.stats import treatment_effects
from bids_petvae.stats.mixed_model import RateEstimate


def fit_trial(table, arms=ARMS):
    changes = treatment_effects.compute_changes_from_baseline(table, table.score)
    covariates = pd.DataFrame(index=table.participant_id.unique())
    return changes, treatment_effects.fit_treatment_model(changes, arms, covariates)


def test_fit_treatment_model_matches_statsmodels():
    table = simulate_trial(Scenario((60, 60), (0.5, 1, 2, 3)), 0.5, np.random.default_rng(0))
    changes, model = fit_trial(table)
    baselines = changes.groupby("participant_id").baseline.first()
    changes = changes.assign(centered=(changes.baseline - baselines.mean()) / baselines.std())
    expected = formulas.mixedlm(
        "change ~ 0 + C(arm, levels=['placebo', 'drug']):years + centered:years + centered",
        changes,
        groups="participant_id",
        re_formula="~years",
    ).fit()
    assert expected.converged
    assert model.fit.effects == pytest.approx(expected.fe_params.to_numpy(), rel=1e-3)
    standard_errors = np.sqrt(model.fit.covariance.diagonal())
    assert standard_errors == pytest.approx(expected.bse_fe.to_numpy(), rel=0.01)
    difference = expected.fe_params.iloc[1] - expected.fe_params.iloc[0]
    assert model.estimate_difference("drug").value == pytest.approx(difference, rel=1e-3)


def test_robust_interval_matches_welch_standard_error_for_one_follow_up():
    rng = np.random.default_rng(0)
    placebo, drug = rng.normal(1, 2, 12), rng.normal(0.5, 0.5, 30)
    changes = pd.DataFrame({"change": np.r_[placebo, drug], "arm": np.repeat(ARMS, [12, 30])})
    changes = changes.assign(participant_id=changes.index, years=1.0, baseline=0.0)
    model = treatment_effects.fit_treatment_model(changes, ARMS, changes[[]])
    difference = model.estimate_difference("drug")
    expected = stats.ttest_ind(drug, placebo, equal_var=False)
    assert difference.value / difference.standard_error == pytest.approx(expected.statistic)
    # Satterthwaite's formula, for equal variances.
    dof = (1 / 12 + 1 / 30) ** 2 / (1 / (12**2 * 11) + 1 / (30**2 * 29))
    assert model.fit.compute_robust_dof(np.array([-1.0, 1])) == pytest.approx(dof)


def test_estimate_slowing_excludes_zero_only_if_difference_is_significant():
    for seed in range(8):
        table = simulate_trial(Scenario((25, 25), (1, 2)), 0.35, np.random.default_rng(seed))
        _, model = fit_trial(table)
        slowing = model.estimate_slowing("drug")
        assert (slowing.ci_low > 0) == (model.estimate_difference("drug").p < 0.05)


def test_estimate_slowing_subtracts_healthy_rate_and_is_unbounded_without_worsening():
    _, model = fit_trial(simulate_trial(Scenario((60, 60), (1, 2)), 0.5, np.random.default_rng(0)))
    rate = model.estimate_rate("placebo").value

    def estimate_slowing(healthy_rate):
        return model.estimate_slowing("drug", RateEstimate(healthy_rate, 0.05, 0, 0, 0))

    assert estimate_slowing(rate / 2).value == pytest.approx(2 * estimate_slowing(0).value)
    assert estimate_slowing(0.99 * rate)[1:] == (-np.inf, np.inf)
    assert np.isnan(estimate_slowing(2 * rate).value)


def test_baseline_adjustment_removes_regression_to_the_mean():
    table = simulate_trial(Scenario((200, 200), (1,), noise_std=3), 0, np.random.default_rng(0))
    baseline = table.groupby("participant_id").score.transform("first")
    changes, model = fit_trial(table.assign(arm=np.where(baseline > 0, "drug", "placebo")))
    assert stats.ttest_ind(*(rows.change for _, rows in changes.groupby("arm"))).pvalue < 1e-4
    assert model.estimate_difference("drug").p > 0.05


def test_compute_changes_from_baseline_omits_participant_without_baseline():
    table = pd.DataFrame({"participant_id": list("aaabbb"), "years": [0, 1, 2] * 2})
    score = pd.Series([np.nan, 1, 2, 5, np.nan, 8])
    assert treatment_effects.compute_changes_from_baseline(table, score).change.to_dict() == {5: 3}


def test_fit_treatment_model_rejects_small_arm_and_constant_score():
    rng = np.random.default_rng(0)
    assert fit_trial(simulate_trial(Scenario((20, 4), (1,)), 0, rng))[1] is None
    table = simulate_trial(Scenario((20, 20), (1,)), 0, rng)
    assert fit_trial(table.assign(score=30.0))[1] is None


def test_compare_rate_maps_is_not_misled_by_noisier_small_arm():
    rng = np.random.default_rng(0)
    is_treated = np.arange(50) < 10
    false_positive_count = 0
    for seed in range(20):
        rates = rng.normal(size=(50, 200)) * np.where(is_treated, 3, 1)[:, None]
        rates[:, 0] += 8 * is_treated
        fit = treatment_effects.compare_rate_maps(rates, is_treated, np.empty((50, 0)), 99, seed)
        assert fit["pFWE"][0] < 0.05
        false_positive_count += fit["pFWE"][1:].min() < 0.05
    assert false_positive_count <= 3


@pytest.mark.validation
def test_slowing_interval_has_nominal_coverage():
    rates = measure_error_rates(Scenario((25, 50), (0.5, 1, 2)), 300, 0)
    assert rates["coverage"] == pytest.approx(0.95, abs=0.035)
    assert rates["false_positives"] < 0.085
