import pytest

from bids_petvae.errors import DataError, UsageError
from tests.io.datasets import (
    add_scans,
    expect_error,
    get_reasons,
    get_usable_names,
    list_scans,
    write_file,
)

BASELINE_SCAN = "sub-1_ses-M0_rec-x"
FOLLOW_UP_SCAN = "sub-1_ses-M06_rec-x"
OTHER_SUBJECT_SCAN = "sub-10_ses-M0"
PIB_SCAN = "sub-2_ses-M0_trc-PIB"


@pytest.fixture
def root(tmp_path):
    return add_scans(tmp_path / "bids", BASELINE_SCAN, FOLLOW_UP_SCAN, OTHER_SUBJECT_SCAN, PIB_SCAN)


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        (
            {"pet": {"session": "M0", "suffix": "pet"}, "t1w": {"session": "other"}},
            [BASELINE_SCAN, OTHER_SUBJECT_SCAN],
        ),
        ({"ses": ["ses-M06"]}, [FOLLOW_UP_SCAN]),
        ({"pet": {"reconstruction": None}}, [OTHER_SUBJECT_SCAN]),
        ({"pet": {"reconstruction": "<Query.NONE: 1>"}}, [OTHER_SUBJECT_SCAN]),
        ({"pet": {"reconstruction": "*"}}, [BASELINE_SCAN, FOLLOW_UP_SCAN]),
        ({"pet": {"tracer": "11CPIB"}}, [PIB_SCAN]),
        ({"t1w": {"session": "other"}}, [BASELINE_SCAN, FOLLOW_UP_SCAN, OTHER_SUBJECT_SCAN]),
    ],
)
def test_filter_file_selects_scans(root, tmp_path, query, expected):
    assert (
        get_usable_names(list_scans(root, bids_filter_file=write_file(tmp_path, "f.json", query)))
        == expected
    )


@pytest.mark.parametrize(
    ("content", "code", "values"),
    [
        ({"pet": {"sesion": "M0"}}, "unknown_filter_entity", {"actual": "sesion"}),
        ("{pet", "invalid_filter_file", {}),
        ({"pet": "M0"}, "invalid_filter_query", {"actual": "M0"}),
    ],
)
def test_read_filter_rejects_invalid_file(root, tmp_path, content, code, values):
    with expect_error(UsageError, code, **values):
        list_scans(root, bids_filter_file=write_file(tmp_path, "f.json", content))


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("sub-1\n", [OTHER_SUBJECT_SCAN]),
        ("\ufeff# moved\r\n\r\n 1  # twice\r\n", [OTHER_SUBJECT_SCAN]),
        ("sub-1_ses-M0", [FOLLOW_UP_SCAN, OTHER_SUBJECT_SCAN]),
        ("sub-1/ses-M0/", [FOLLOW_UP_SCAN, OTHER_SUBJECT_SCAN]),
        (f"sub-1/ses-M06/pet/{FOLLOW_UP_SCAN}_pet.nii.gz", [BASELINE_SCAN, OTHER_SUBJECT_SCAN]),
        ("participant_id,session_id,why\n1,M06,motion\n10,,motion\n", [BASELINE_SCAN]),
        (f"scan\tparticipant_id\n{BASELINE_SCAN}\tsub-1\n", [FOLLOW_UP_SCAN, OTHER_SUBJECT_SCAN]),
        (f"{BASELINE_SCAN}\ttrain\tAD\t71.2\n", [FOLLOW_UP_SCAN, OTHER_SUBJECT_SCAN]),
        (f"{BASELINE_SCAN}   fit, coverage  0.5\n", [FOLLOW_UP_SCAN, OTHER_SUBJECT_SCAN]),
        (f"{BASELINE_SCAN}\tsub-1\tses-M0\tused\tn/a\n", [FOLLOW_UP_SCAN, OTHER_SUBJECT_SCAN]),
        (
            f"file\treason\nsub-1/ses-M0/pet/{BASELINE_SCAN}_pet.nii.gz\tpoor fit: 0.2\n",
            [FOLLOW_UP_SCAN, OTHER_SUBJECT_SCAN],
        ),
        ("sub-1\tses-M06\tmotion\n", [BASELINE_SCAN, OTHER_SUBJECT_SCAN]),
        ("sub-1,m06\n", [BASELINE_SCAN, OTHER_SUBJECT_SCAN]),
        ("sub-1\ttrain\tAD\n", [OTHER_SUBJECT_SCAN]),
        ("", [BASELINE_SCAN, FOLLOW_UP_SCAN, OTHER_SUBJECT_SCAN]),
    ],
)
def test_exclude_accepts_list_and_table_formats(root, tmp_path, content, expected):
    scan_list = list_scans(root, exclude=write_file(tmp_path, "exclude.txt", content))
    assert get_usable_names(scan_list) == expected
    assert all(
        get_reasons(scan_list)[name] == "listed in --exclude"
        for name in {BASELINE_SCAN, FOLLOW_UP_SCAN, OTHER_SUBJECT_SCAN} - set(expected)
    )


@pytest.mark.parametrize(
    ("content", "code", "values"),
    [
        ("sub-1_ses-M6\n", "unmatched_exclusion", {"entries": ["sub-1_ses-M6 (row 1)"]}),
        ("sub-1\nsub-3\n", "unmatched_exclusion", {"entries": ["sub-3 (row 2)"]}),
        ("sub-01\n", "unmatched_exclusion", {"entries": ["sub-01 (row 1)"]}),
        ("participant_id,visit\n1,m12\n", "unmatched_exclusion", {"entries": ["1 m12 (row 2)"]}),
        (f"{BASELINE_SCAN}\t{FOLLOW_UP_SCAN}\n", "invalid_exclusion", {"row_number": 1}),
        ("sub-1 10\n", "invalid_exclusion", {"row_number": 1}),
        ("sub-1\tV2\n", "invalid_exclusion", {"row_number": 1}),
        ("sub-1\nsub-2, sub-3\n", "invalid_exclusion", {"row_number": 2}),
    ],
)
@pytest.mark.parametrize("participant_label", [(), ("1",)])
def test_exclude_rejects_unmatched_entry(root, tmp_path, content, code, values, participant_label):
    path = write_file(tmp_path, "exclude.txt", content)
    with expect_error(DataError, code, **values):
        list_scans(root, exclude=path, participant_label=participant_label)


@pytest.mark.parametrize(
    ("label", "content"),
    [
        ("0043", "43"),
        ("0043", "43.0"),
        ("0043", "43_ses-M012"),
        ("0043", "Subject ID,session_id\n43,m012"),
        ("ABC7", "abc-7"),
        ("ADNI011S0002", "011_S_0002"),
        ("ADNI011S0002", "RID,VISCODE2\n2,m12"),
    ],
)
def test_exclude_matches_identifiers_like_clinical_tables(tmp_path, label, content):
    root = add_scans(tmp_path / "bids", f"sub-{label}_ses-M012", "sub-430_ses-M012")
    assert get_usable_names(
        list_scans(root, exclude=write_file(tmp_path, "exclude.txt", content))
    ) == ["sub-430_ses-M012"]


def test_exclude_rejects_ambiguous_identifier(tmp_path):
    root = add_scans(tmp_path / "bids", "sub-043", "sub-0043")
    with expect_error(DataError, "unmatched_exclusion", entries=["43 (row 1)"]):
        list_scans(root, exclude=write_file(tmp_path, "exclude.txt", "43"))


def test_exclude_accepts_entry_for_unselected_participant(root, tmp_path):
    path = write_file(tmp_path, "exclude.txt", "010\n")
    assert get_usable_names(list_scans(root, exclude=path, participant_label=("1",))) == [
        BASELINE_SCAN,
        FOLLOW_UP_SCAN,
    ]


@pytest.mark.parametrize("label", ["coregiso", "coregiso6", "coregiso8"])
def test_rec_label_coregiso_selects_every_clinica_spelling(tmp_path, label):
    root = add_scans(tmp_path, "sub-1_rec-coregavg", f"sub-1_rec-{label}")
    assert get_usable_names(list_scans(root, rec_label=("coregiso",))) == [f"sub-1_rec-{label}"]


def test_exclude_file_column_selects_one_of_nested_names(tmp_path):
    root = tmp_path / "bids"
    add_scans(root, "sub-1", "sub-1_rec-osem", "sub-2")
    (path,) = root.glob("sub-1/pet/sub-1_pet.nii*")
    content = f"scan\tfile\nsub-1\t{path.relative_to(root)}\n"
    scan_list = list_scans(root, exclude=write_file(tmp_path, "exclude.tsv", content))
    assert get_usable_names(scan_list) == ["sub-1_rec-osem", "sub-2"]
