import numpy as np
import pandas as pd
import pytest

from bids_petvae.clinical.conversion_events import find_conversions, is_at_risk
from bids_petvae.config.settings import ColumnSettings
from bids_petvae.errors import UsageError
from bids_petvae.model.study_design import read_variables
from tests.clinical.builders import build_study
from tests.io.datasets import expect_error


def find_outcome(history, start="MCI", end="AD", years=None):
    """Return the outcome of the yearly diagnoses in ``history``, where ``*`` marks a scan."""
    names = history.split()
    visits = pd.DataFrame(
        {
            "participant_id": "sub-1",
            "scan": pd.Series(
                [f"s{index}" if "*" in name else None for index, name in enumerate(names)],
                dtype=object,
            ),
            "diagnosis": [None if name == "-" else name.strip("*") for name in names],
            "years": years or np.arange(len(names), dtype=float),
        }
    )
    return next(iter(find_conversions(visits, start, end).outcomes), None)


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        ("MCI* MCI AD AD", ("s0", 1.5, True, False, None)),
        ("MCI* - - Dementia", ("s0", 1.5, True, False, None)),
        ("LMCI* EMCI MCI", ("s0", 2, False, False, None)),
        ("MCI* AD MCI MCI", ("s0", 3, False, True, None)),
        ("MCI* AD MCI AD", ("s0", 2.5, True, True, None)),
        ("MCI* CN CN", ("s0", 2, False, False, "CN")),
        ("MCI* DLB", ("s0", 0.5, False, False, "DLB")),
        ("CN* MCI MCI* MCI* AD*", ("s2", 1.5, True, False, None)),
        ("MCI*", ("s0", 0, False, False, None)),
    ],
)
def test_conversion_time_starts_at_first_scan_with_diagnosis(history, expected):
    assert find_outcome(history)[:5] == expected


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        ("MCI* MCI bvFTD DLB", (1.5, True)),
        ("MCI* CN Deceased", (1.5, True)),
        ("MCI* DLB MCI", (2, False)),
        ("MCI* DLB AD", (1.5, False)),
        ("MCI* HC SCD", (2, False)),
    ],
)
def test_lasting_other_diagnosis_is_competing_event(history, expected):
    outcome = find_outcome(history)
    assert (outcome.years, outcome.competing) == expected


@pytest.mark.parametrize("history", ["MCI AD*", "AD AD MCI* AD", "CN* CN"])
def test_outcome_requires_scan_before_conversion(history):
    assert find_outcome(history) is None


def test_later_stage_implies_conversion_and_untimed_visits_are_counted():
    assert find_outcome("CN* CN AD", "CN", "MCI").converted
    assert find_outcome("MCI* DLB", "MCI", "Dementia").converted
    outcome = find_outcome("MCI* MCI AD", years=[0, 1, np.nan])
    assert (outcome.years, outcome.converted, outcome.untimed) == (1, False, 1)


def test_is_at_risk_matches_starting_diagnosis():
    labels = ["LMCI", "mci", "CN", "Dementia", None, np.nan]
    assert [is_at_risk(item, ("MCI", "AD")) for item in labels] == [
        True,
        True,
        False,
        False,
        None,
        None,
    ]


def test_conversions_use_unscanned_visits_and_reject_invalid_diagnoses(tmp_path):
    clinical_table = (
        "RID|VISCODE|DX|Years_bl\n1|bl|MCI|0\n1|m12|MCI|1\n1|m24|Dementia|2.2\n2|bl|CN|0\n"
    )
    clinical, _ = build_study(tmp_path, ["sub-1_ses-M00", "sub-2_ses-M00"], clinical_table)

    def read_conversions(*diagnoses):
        columns = ColumnSettings(conversion=diagnoses or None)
        return read_variables(columns, None, clinical, clinical.scans).conversion

    assert [item[:3] for item in read_conversions().outcomes] == [("sub-1_ses-M00", 1.6, True)]
    assert [item[:3] for item in read_conversions("HC", "MCI").outcomes] == [
        ("sub-2_ses-M00", 0, False)
    ]
    with expect_error(UsageError, "diagnosis_not_found", match="CN", expected="PD"):
        read_conversions("MCI", "PD")
    with expect_error(UsageError, "reversed_conversion"):
        read_conversions("AD", "MCI")
