import pytest

from bids_petvae.clinical.diagnoses import count_diseases
from bids_petvae.clinical.target_selection import is_other_default
from bids_petvae.clinical.targets import PATIENT_TARGET, LatentTarget, parse_guide
from bids_petvae.errors import DataError, UsageError
from tests.clinical.builders import build_study, build_variables

PARTICIPANT_COUNT = 60


def make_values(classes, scored_count):
    """Make a table with equal `classes`, in which the first `scored_count` rows have an MMSE."""
    rows = range(PARTICIPANT_COUNT)
    return {
        "diagnosis": [classes[row % len(classes)] for row in rows],
        "age": [55 + row // 2 for row in rows],
        "mmse": [20 + row % 10 if row < scored_count else "n/a" for row in rows],
    }


@pytest.mark.parametrize(
    ("classes", "scored_count", "expected"),
    [
        (("CN", "MCI", "AD"), 45, ["mmse", "age"]),
        (("CN", "AD", "DLB"), 45, ["diagnosis+mmse", "age"]),
        (("CN", "AD"), 25, ["diagnosis+mmse", "age"]),
        (("CN", "AD"), 6, ["diagnosis", "age"]),
        (("CN", "AD", "PD"), 0, ["diagnosis", "age"]),
        (("AD", "DLB"), 45, ["mmse", "age"]),
        (("CN",), 0, []),
    ],
)
def test_default_guides_depend_on_diseases_and_score_coverage(
    tmp_path, classes, scored_count, expected
):
    guides = build_variables(tmp_path, make_values(classes, scored_count)).guides
    assert [guide.label for guide in guides] == expected
    assert [guide.severity for guide in guides] == [True, False][: len(expected)]


def test_patient_column_is_missing_without_diagnosis(tmp_path):
    values = make_values(("HC", "AD", "PD", "n/a"), 0)
    table = build_variables(tmp_path, values, guide=("diagnosis",)).table
    assert table.is_patient.fillna(-1).tolist()[:4] == [0, 1, 1, -1]


def test_diagnosis_guide_requires_controls(tmp_path):
    with pytest.raises(DataError) as error:
        build_variables(tmp_path, make_values(("AD", "PD"), 60), guide=("diagnosis",))
    assert error.value.code == "too_few_diagnoses"


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ("Diagnosis", PATIENT_TARGET),
        ("diagnosis+MMSE:2", LatentTarget("mmse", -2, True, True)),
        ("diagnosis+updrs_total", LatentTarget("updrs_total", 1, True, True)),
    ],
)
def test_parse_guide_round_trips_diagnosis(option, expected):
    assert parse_guide(option, is_first=True) == expected
    assert parse_guide(expected.option, is_first=True) == expected


def test_parse_guide_rejects_combined_guide_after_first():
    with pytest.raises(UsageError, match="only the first guide"):
        parse_guide("diagnosis+mmse", is_first=False)


def test_count_diseases_merges_alzheimer_stages():
    assert count_diseases(["HC", "SMC", "EMCI", "Dementia"], "HC") == 1
    assert count_diseases(["HC", "MCI", "AD", "bvFTD", "PD"], "HC") == 3


@pytest.mark.parametrize(
    ("stored_options", "default_options", "expected"),
    [
        ((), ("diagnosis",), True),
        (("age",), (), True),
        (("age",), ("diagnosis", "age"), True),
        (("mmse", "age"), ("diagnosis", "age"), True),
        (("mmse", "age"), ("diagnosis+mmse", "age"), True),
        (("diagnosis+mmse", "age"), ("mmse", "age"), True),
        (("adas13", "age"), ("diagnosis", "age"), False),
        (("diagnosis", "age"), ("mmse", "age"), False),
        (("mmse",), ("mmse", "age"), False),
    ],
)
def test_is_other_default_accepts_only_choices_of_diagnosis(
    tmp_path, stored_options, default_options, expected
):
    clinical, _ = build_study(tmp_path, ["sub-01"], "participant_id|mmse\nsub-01|28", False)
    stored, default = (
        tuple(parse_guide(option, index == 0) for index, option in enumerate(options))
        for options in (stored_options, default_options)
    )
    assert is_other_default(stored, default, clinical) == expected
