from dataclasses import replace

import numpy as np
import pytest

from bids_petvae.analyses.base import MapName
from bids_petvae.analyses.inputs import ScoredScans
from bids_petvae.clinical.trial_arms import TrialArms
from bids_petvae.config.settings import EvaluationSettings
from bids_petvae.space.standard import get_standard_mask
from tests.analyses.cohorts import PATIENT_ANNUAL_CHANGE, make_inputs, run_analysis

SLOWING_BY_ARM = {"placebo": 0, "10 mg": 0, "50 mg": 0.5}


def make_trial_inputs():
    """Assign the patients to three arms. Uptake declines with z0 in the posterior half."""
    inputs = make_inputs(90, 3)
    table = inputs.scans.table
    patients = table.participant_id[table.diagnosis != "CN"].unique()
    arms = dict(zip(patients, np.resize(list(SLOWING_BY_ARM), len(patients)).tolist(), strict=True))
    slowing = table.participant_id.map(arms).map(SLOWING_BY_ARM).fillna(0)
    z0 = inputs.scans.scores.z0 - PATIENT_ANNUAL_CHANGE * slowing * table.years
    scores = inputs.scans.scores.assign(z0=z0, burden=z0 / 100)
    is_attended = (table.years < 2) | (np.arange(len(table)) % 4 > 0)
    inputs.scans = ScoredScans(table[is_attended], scores[is_attended])
    inputs.variables = replace(inputs.variables, trial=TrialArms("arm", "placebo", arms))
    inputs.evaluation = EvaluationSettings(permutations=59)
    is_posterior = np.argwhere(get_standard_mask())[:, 1] < 20
    rng = np.random.default_rng(0)

    def read_uptake(names):
        noise = rng.standard_normal((len(names), len(is_posterior)), np.float32)
        return 1 + 0.02 * noise - 0.1 * np.outer(z0[names], is_posterior).astype(np.float32)

    inputs.read_uptake = read_uptake
    return inputs


def test_treatment_recovers_planted_slowing_and_its_region():
    result, section = run_analysis("treatment", make_trial_inputs())
    effects = result.treatment.set_index(["score", "metric", "arm"]).sort_index()
    assert list(result.treatment.score.unique()) == ["z0", "burden", "meta_roi", "adas13"]
    for arm in ("10 mg", "50 mg"):
        for metric in ("percent_slowing", "percent_slowing_less_controls"):
            row = effects.loc["z0", metric, arm]
            assert row.value == pytest.approx(100 * SLOWING_BY_ARM[arm], abs=12)
            assert row.ci_low < 100 * SLOWING_BY_ARM[arm] < row.ci_high
    assert effects.value["z0", "rate_difference", "50 mg"] == pytest.approx(-0.15, abs=0.03)
    assert result.arms.followed.tolist() == [20, 20, 20]
    assert result.maps[MapName("treatment", "10mg", "change", "pFWE")].values.min() > 0.05
    is_significant = result.maps[MapName("treatment", "50mg", "change", "pFWE")].values < 0.05
    effect = result.maps[MapName("treatment", "50mg", "change", "effect")].values
    assert is_significant[:, :9].sum() > 0.8 * np.count_nonzero(effect[:, :9])
    assert not is_significant[:, 13:].any()
    assert np.median(effect[is_significant]) == pytest.approx(0.015, abs=0.004)
    assert set(section.figures) == {"treatment-course", "treatment-slowing", "treatment-map"}


def test_change_uses_reference_arm_and_controls():
    result, _ = run_analysis("change", make_trial_inputs())
    assert result.participant_counts == {"CN": 30, "MCI": 10, "AD": 10}
    rates = result.change.query("measure == 'z0' and metric == 'yearly_rate'")
    assert rates.value.tolist() == pytest.approx([0, 0.3, 0.3], abs=0.03)


def test_controls_entered_under_reference_arm_are_outside_trial():
    inputs = make_trial_inputs()
    table = inputs.scans.table
    trial = inputs.variables.trial
    filled_arms = dict.fromkeys(table.participant_id, "placebo") | trial.arm_by_participant
    is_control = table.diagnosis == "CN"
    filled = trial._replace(arm_by_participant=filled_arms)
    assert filled.get_compared_arms(table, is_control).isna().equals(is_control)
    randomized = trial._replace(arm_by_participant=filled_arms | {"sub-000": "50 mg"})
    assert randomized.get_compared_arms(table, is_control).notna().all()
