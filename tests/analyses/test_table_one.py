"""Table 1 summarizes each participant once, by their first scan and diagnosis."""

from dataclasses import replace

import numpy as np

from bids_petvae.analyses.overview.table_one import build_table_one
from bids_petvae.clinical.trial_arms import TrialArms
from tests.analyses.cohorts import make_inputs


def test_build_table_one_summarizes_first_scans():
    inputs = make_inputs(12, visit_count=2)
    table = inputs.scans.table
    table.loc["sub-001_ses-1", "diagnosis"] = "AD"
    table.loc["sub-002_ses-0", "adas13"] = np.nan
    table["volume_ratio"] = np.linspace(0.004, 0.006, len(table))
    variables = replace(inputs.variables, biomarkers=("volume_ratio",))
    summary = build_table_one(table, variables).set_index("characteristic")
    assert list(summary) == ["CN (n = 4)", "MCI (n = 4)", "AD (n = 4)", "All (n = 12)"]
    first_scans = table.query("visit_index == 0 and diagnosis == 'AD'")
    cells = summary["AD (n = 4)"]
    assert (
        cells["Age (years), mean (SD)"]
        == f"{first_scans.age.mean():.1f} ({first_scans.age.std():.1f})"
    )
    assert cells["ADAS-Cog 13 (points), mean (SD)"].startswith(f"{first_scans.adas13.mean():.1f}")
    assert cells["ADAS-Cog 13: missing, n"] == "1"
    assert cells["Volume ratio, mean (SD)"].startswith(f"{first_scans.volume_ratio.mean():.5f}")
    assert cells["Female, n (%)"] == "2 (50)"
    assert cells["Scans, n"] == "8"
    assert cells["First to last scan (years), median (range)"] == "1.0 (1.0 to 1.0)"


def test_build_table_one_without_clinical_values():
    inputs = make_inputs(6, guides=())
    table = inputs.scans.table.assign(diagnosis=None, age=np.nan, sex=None, site=None)
    summary = build_table_one(table, replace(inputs.variables, classes=()))
    assert summary.to_numpy().tolist() == [["Scans, n", "6"]]
    assert list(summary) == ["characteristic", "All (n = 6)"]


def test_build_table_one_groups_trial_by_arm():
    inputs = make_inputs(6)
    arms = {"sub-001": "drug", "sub-002": "drug", "sub-004": "placebo", "sub-005": "drug"}
    variables = replace(inputs.variables, trial=TrialArms("arm", "placebo", arms))
    summary = build_table_one(inputs.scans.table, variables).set_index("characteristic")
    assert list(summary) == ["placebo (n = 1)", "drug (n = 3)", "No arm (n = 2)", "All (n = 6)"]
    assert summary.loc["Diagnosis: AD, n (%)", "drug (n = 3)"] == "2 (67)"
