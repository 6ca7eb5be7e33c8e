import pandas as pd
import pytest

from bids_petvae.config.settings import ColumnSettings
from bids_petvae.errors import DataError, UsageError
from bids_petvae.model.study_design import read_variables
from bids_petvae.model.trial_checks import check_trial
from bids_petvae.outputs.persisted_options import resolve_settings, save_options
from tests.clinical.builders import build_study
from tests.io.datasets import expect_error

ARMS = ["placebo", "drug"] * 6


def read_trial(root, arms, reference="placebo", column="arm", later_arms=None, **options):
    """Read and check a trial with two scans each. ``later_arms`` are the second visit's cells."""
    rows = [f"participant_id|session_id|{column}|mmse|copy"]
    for session, cells in (("M00", arms), ("M12", later_arms or arms)):
        rows += [
            f"sub-{index:02d}|ses-{session}|{arm}|{15 + index}|{index % 2}"
            for index, arm in enumerate(cells)
        ]
    sessions = options.pop("sessions", ("M00", "M12"))
    scans = [f"sub-{index:02d}_ses-{name}" for index in range(len(arms)) for name in sessions]
    clinical, _ = build_study(root, scans, "\n".join(rows), required=False)
    columns = ColumnSettings(treatment=(column, reference), **options)
    variables = read_variables(columns, None, clinical, clinical.scans)
    check_trial(variables.trial, variables, variables.table)
    return variables


@pytest.mark.parametrize(
    ("arms", "later_arms", "reference", "expected"),
    [
        (ARMS, ["n/a"] * 12, "PLACEBO", ["placebo", "drug"]),
        (ARMS, ["Placebo ", "drug", *ARMS[2:]], "placebo", ["placebo", "drug"]),
        (["0", "1"] * 6, ["0.0", "1.0"] * 6, "0.0", ["0", "1"]),
        (["10", "0", "5"] * 5 + ["-999"], None, "0", ["0", "5", "10"]),
        (["-1", "1"] * 6, None, "-1", ["-1", "1"]),
        (["None", "10 mg"] * 6, None, "none", ["None", "10 mg"]),
    ],
)
def test_read_trial_arms_merges_spellings_and_codes(
    tmp_path, arms, later_arms, reference, expected
):
    trial = read_trial(tmp_path, arms, reference, later_arms=later_arms).trial
    assert trial.names == expected
    assert trial.arm_by_participant["sub-01"] == arms[1]


def test_arms_do_not_change_clinical_table(tmp_path):
    first = read_trial(tmp_path / "first", ARMS)
    second = read_trial(tmp_path / "second", sorted(ARMS))
    pd.testing.assert_frame_equal(first.table, second.table)
    assert first.trial.digest != second.trial.digest


def test_arm_column_is_not_default_diagnosis(tmp_path):
    variables = read_trial(tmp_path, ARMS, column="group")
    assert variables.diagnosis_column is None
    assert variables.table.diagnosis.isna().all()


@pytest.mark.parametrize(
    "options", [{"guide": ("mmse", "copy")}, {"diagnosis_column": "arm"}, {"harmonize": "copy"}]
)
def test_check_trial_rejects_fit_to_arms(tmp_path, options):
    with expect_error(UsageError, "arm_used_in_fit"):
        read_trial(tmp_path, ARMS, **options)


def test_read_trial_arms_rejects_unknown_reference(tmp_path):
    with expect_error(UsageError, "reference_arm_not_found", available=["drug", "placebo"]):
        read_trial(tmp_path, ARMS, "sham")


def test_read_trial_arms_rejects_crossover(tmp_path):
    with expect_error(DataError, "arm_changes_within_participant", participant="sub-00"):
        read_trial(tmp_path, ARMS, later_arms=["drug", *ARMS[1:]])


def test_read_trial_arms_rejects_single_arm(tmp_path):
    with expect_error(DataError, "single_arm"):
        read_trial(tmp_path, ["placebo", "n/a"] * 6)


def test_check_trial_rejects_small_arm(tmp_path):
    with expect_error(DataError, "arm_too_small", counts={"plcebo": 1}):
        read_trial(tmp_path, [*ARMS, "plcebo"])


def test_check_trial_rejects_trial_without_follow_up(tmp_path):
    with expect_error(DataError, "trial_without_follow_up"):
        read_trial(tmp_path, ARMS, sessions=("M00",))


def test_treatment_analysis_follows_persisted_option(tmp_path):
    def resolve_analyses(**options):
        settings = resolve_settings(tmp_path, tmp_path, options)
        save_options(settings)
        return settings.evaluation.analysis

    assert "treatment" not in resolve_analyses()
    assert "treatment" in resolve_analyses(treatment=("arm", "0"), analysis=("glm",))
    assert "treatment" in resolve_analyses()
    assert "treatment" not in resolve_analyses(forget=("treatment",))
    with expect_error(UsageError, "conflicting_options"):
        resolve_analyses(analysis=("treatment",))
