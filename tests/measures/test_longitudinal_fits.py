"""The progression score and the risks, fitted to arrays whose truth is covariates."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest

from bids_petvae.analyses.change.compute import compute_change_metrics
from bids_petvae.analyses.prognosis.compute import compute_prognosis_metrics
from bids_petvae.clinical.conversion_events import find_conversions
from bids_petvae.clinical.targets import LatentTarget
from bids_petvae.clinical.variables import ClinicalVariables
from bids_petvae.config import tracers
from bids_petvae.measures.fitting_inputs import MeasureInputs
from bids_petvae.measures.progression import Progression
from bids_petvae.measures.risk import RISK_YEARS, Risk
from bids_petvae.model.study_design import StudyDesign
from bids_petvae.preprocessing.visit_alignment import compute_log_samples
from bids_petvae.privacy.shared_copy import Perturber
from bids_petvae.space.local_means import compute_local_means
from bids_petvae.space.standard import StandardScan, get_standard_mask
from bids_petvae.stats.statistical_roi import compute_held_out_ratios

GUIDES = (LatentTarget("score", 1, True),)


def make_inputs(table, uptake=None, latents=None, visits=None):
    table = table.assign(site="A", sex="F", age=70.0)
    variables = ClinicalVariables(
        table, GUIDES, (), (), None, "CN", ("CN", "MCI"), "diagnosis", {}, []
    )
    if visits is not None:
        variables = replace(variables, conversion=find_conversions(visits, "MCI", "AD"))
    design = StudyDesign(variables, table, np.full(len(table), "test", object), [])
    return MeasureInputs(design, uptake, latents, 0, tracers.get_tracer("FDG"))


@cache
def get_spatial_patterns():
    """Return the spatial pattern of disease, and a wider one of day-to-day variation."""
    points = np.argwhere(get_standard_mask())
    squares = np.square(np.abs(points - (22.5, 0, 0)) - (11, 18, 26)).sum(1)
    return np.exp(-squares / [[18], [90]]).astype(np.float32)


def simulate_scan_pairs(count, progression_rate, seed=0, sign=-1):
    """Simulate two scans each. A third are controls; the others have ``progression_rate``."""
    rng = np.random.default_rng(seed)
    participant = np.repeat(np.arange(count), 2)
    years = np.tile([0.0, 1], count)
    is_patient = participant % 3 > 0
    severity = is_patient * (rng.uniform(0.5, 2, count)[participant] + progression_rate * years)
    anatomy, noise = rng.standard_normal((2, 2 * count, get_standard_mask().sum()), np.float32)
    logs = np.c_[sign * 0.05 * severity, rng.normal(0, 0.02, 2 * count)] @ get_spatial_patterns()
    table = pd.DataFrame(
        {
            "participant_id": participant,
            "years": years,
            "diagnosis": np.where(is_patient, "MCI", "CN"),
            "score": severity + rng.normal(0, 0.3, 2 * count),
        }
    )
    return table, np.exp(logs + 0.08 * anatomy[participant] + 0.04 * noise).astype(np.float32)


def compute_metrics_by_name(table, scores):
    metrics, _ = compute_change_metrics(table, pd.DataFrame(scores), "CN", 0)
    return metrics.set_index(["metric", "diagnosis", "measure"]).sort_index()


@pytest.mark.parametrize("sign", [-1, 1])
def test_progression_reduces_sample_size_in_both_directions(sign):
    measure, out_of_fold = Progression.fit(make_inputs(*simulate_scan_pairs(60, 1.5, sign=sign)))
    table, uptake = simulate_scan_pairs(120, 1.5, 1, sign)
    scores = {
        "progression": compute_log_samples(uptake) @ measure.weights,
        "region": sign * uptake @ get_spatial_patterns()[0],
    }
    sizes = compute_metrics_by_name(table, scores).value["people_per_arm", "MCI"]
    assert sizes["progression"] < sizes["region"] / 2
    # Out-of-fold changes predict those of new participants, and the band covers new controls.
    changes = np.diff(scores["progression"])[::2]
    is_patient = table.diagnosis[::2].eq("MCI").to_numpy()
    expected_change = np.diff(out_of_fold.progression)[::2][is_patient[:60]].mean()
    assert changes[is_patient].mean() == pytest.approx(expected_change, rel=0.25)
    low, high = Progression.from_arrays(measure.to_arrays()).compute_control_band(np.array(1.0))
    assert ((low < changes) & (changes < high))[~is_patient].mean() >= 0.85
    assert (changes > high)[is_patient].mean() > 0.3


def test_progression_finds_no_change_in_stable_scans():
    for seed in range(3):
        table, uptake = simulate_scan_pairs(45, 0, seed)
        _, out_of_fold = Progression.fit(make_inputs(table, uptake))
        assert (
            compute_metrics_by_name(table, out_of_fold).p["yearly_rate", "MCI", "progression"]
            > 0.01
        )
        assert (
            compute_held_out_ratios(compute_local_means(uptake), table, table.diagnosis == "MCI", 0)
            is None
        )


def test_statistical_roi_finds_held_out_decline():
    table, uptake = simulate_scan_pairs(75, 1)
    ratios = compute_held_out_ratios(
        compute_local_means(uptake), table, table.diagnosis == "MCI", 0
    )
    rates = compute_metrics_by_name(table, {"roi": -ratios}).loc["yearly_rate"]
    assert rates.ci_low["MCI", "roi"] > rates.ci_high["CN", "roi"] > 0 > rates.ci_low["CN", "roi"]


def test_progression_retains_participant_mean_and_masks_participant():
    table, uptake = simulate_scan_pairs(60, 0.3)
    measure, out_of_fold = Progression.fit(make_inputs(table, uptake))
    full_fov_mask = np.ones(uptake.shape[1], bool)
    partial_fov_mask = np.argwhere(get_standard_mask())[:, 2] < 22
    saved = [
        measure.compute_scores(StandardScan(scan, full_fov_mask), [], 70)["progression"]
        for scan in uptake
    ]
    assert (saved - out_of_fold.progression).groupby(table.participant_id).mean().abs().max() < 1e-3
    assert np.isnan(
        measure.compute_scores(StandardScan(uptake[0], partial_fov_mask), [], 70)["progression"]
    )
    reduced_measure, _ = Progression.fit(make_inputs(table[:-2], uptake[:-2]))
    shared, reduced = (Perturber(np.zeros(1)).perturb(item) for item in (measure, reduced_measure))
    samples = compute_log_samples(uptake)
    for participant_map in (samples[-1] - samples[-2], samples[-1] - samples.mean(0)):
        assert abs(np.corrcoef(shared.weights - reduced.weights, participant_map)[0, 1]) < 0.3
    assert Progression.fit(make_inputs(table[:18], uptake[:18])) is None


def simulate_follow_up(count, years=6, effect=1.0, seed=0):
    """Simulate annual visits with MCI. Return the inputs, and the true three-year risks."""
    rng = np.random.default_rng(seed)
    latents = rng.normal(size=(count, 8))
    hazards = 0.15 * np.exp(effect * latents[:, 0])
    conversion_years = rng.exponential(1 / hazards)
    last_visit = rng.geometric(0.1, count).clip(max=years)
    visits = pd.DataFrame(
        [
            (
                n,
                None if year else f"s{n}",
                "AD" if year > conversion_years[n] else "MCI",
                float(year),
            )
            for n in range(count)
            for year in range(last_visit[n] + 1)
        ],
        columns=["participant_id", "scan", "diagnosis", "years"],
        dtype=object,
    )
    table = visits.dropna().set_index("scan")
    return make_inputs(table, latents=latents, visits=visits), 1 - np.exp(-3 * hazards)


def test_risk_matches_truth_within_follow_up():
    inputs, truth = simulate_follow_up(400)
    measure, out_of_fold = Risk.fit(inputs)
    assert (out_of_fold.risk_3y - truth).abs().mean() < 0.06
    assert np.abs(measure.predict_risks(inputs.latents)[:, 1] - truth).mean() < 0.06
    assert (out_of_fold.diff(axis=1).iloc[:, 1:] > 0).all(axis=None)
    measure, out_of_fold = Risk.fit(simulate_follow_up(200, years=4)[0])
    assert out_of_fold.notna().all().tolist() == [True, True, False]
    assert np.isnan(measure.log_baseline_hazards).tolist() == [False, False, True]
    assert Risk.fit(simulate_follow_up(12)[0]) is None


def test_risk_is_calibrated_under_competing_events_and_falling_hazard_ratio():
    rng = np.random.default_rng(0)
    latents = rng.normal(size=(900, 2))
    conversion_years = rng.lognormal(1.3 - 0.8 * latents[:, 0], 0.6)
    competing_years = rng.exponential(6, 900)
    rows = []
    for index, times in enumerate(zip(conversion_years, competing_years, strict=True)):
        outcome = "AD" if times[0] < times[1] else "DLB"
        rows += [
            (index, None if year else f"s{index}", outcome if year > min(times) else "MCI", year)
            for year in range(7)
        ]
    columns = ["participant_id", "scan", "diagnosis", "years"]
    visits = pd.DataFrame(rows, columns=columns, dtype=object)
    inputs = make_inputs(visits.dropna().set_index("scan"), latents=latents, visits=visits)
    measure, out_of_fold = Risk.fit(inputs)
    tertiles = pd.qcut(latents[:, 0], 3, labels=False)
    errors = out_of_fold.copy()
    for column, years in RISK_YEARS.items():
        errors[column] -= conversion_years < competing_years.clip(max=years)
    assert errors.mean().abs().max() < 0.01
    # Proportional hazards would give errors of 0.04 and -0.05 in the two upper tertiles.
    assert errors.risk_1y.groupby(tertiles).mean().abs().max() < 0.035
    assert measure.period_slopes[0] > 1.3 > 0.7 > measure.period_slopes[2]


def test_risk_without_stored_slopes_has_proportional_hazards():
    baselines = np.array([np.nan, -1.0, 0.5])
    measure = Risk.from_arrays({"weights": np.array([0.5, -1.0]), "baselines": baselines})
    expected = 1 - np.exp(-np.exp(baselines + 0.8))
    assert measure.predict_risks(np.array([[2, 0.2]]))[0] == pytest.approx(expected, nan_ok=True)
    assert measure.to_arrays().keys() == {"weights", "baselines"}


def test_out_of_fold_risk_does_not_leak_outcome():
    """Many noise latents would predict the outcomes that they were fitted to."""
    inputs, _ = simulate_follow_up(80, effect=0)
    inputs = replace(inputs, latents=np.random.default_rng(1).normal(size=(80, 40)))
    unguided = replace(inputs.design.variables, guides=())
    inputs = replace(inputs, design=replace(inputs.design, variables=unguided))
    measure, out_of_fold = Risk.fit(inputs)
    participants = inputs.design.variables.conversion.build_table(inputs.design.table)
    scores = pd.DataFrame(
        {"risk": out_of_fold.risk_3y, "fitted": measure.predict_risks(inputs.latents)[:, 1]}
    )
    metrics, _ = compute_prognosis_metrics(participants, scores, scores[[]], 0)
    ranks = metrics.query("metric == 'c_index'").set_index("measure")
    assert ranks.ci_low["fitted"] > 0.55 > ranks.value["risk"] > 0.35


def test_added_value_is_significant_only_for_informative_score():
    inputs, _ = simulate_follow_up(250)
    participants = inputs.design.variables.conversion.build_table(inputs.design.table)
    severity, noise, other = inputs.latents[:, :3].T
    covariates = pd.DataFrame({"score": severity + 1.5 * noise}, participants.index)
    scores = covariates.assign(z0=severity, echo=covariates.score + other / 2)
    metrics, pairs = compute_prognosis_metrics(participants, scores, covariates, 0)
    added = pairs.query("baseline == 'background'").set_index("reading")
    assert added.ci_low["z0"] > 0.03
    assert abs(added.difference["echo"]) < 0.02
    ratios = metrics.query("metric == 'hazard_ratio'").set_index(["measure", "adjusted"])
    assert ratios.ci_low["echo", False] > 1 > ratios.ci_low["echo", True]
    assert ratios.ci_low["z0", True] < np.e < ratios.ci_high["z0", True]
