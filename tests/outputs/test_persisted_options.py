"""The options that an output directory persists between runs."""

import pytest

from bids_petvae.errors import InputNotFoundError, UsageError
from bids_petvae.outputs.persisted_options import resolve_settings, save_options


@pytest.fixture
def start_run(tmp_path):
    """Return a function that resolves and persists options, as the start of a run does."""

    def resolve_and_save(**options):
        settings = resolve_settings(tmp_path / "bids", tmp_path / "out", options)
        save_options(settings)
        return settings

    return resolve_and_save


def test_option_persists_until_overridden_or_reset(start_run):
    default = start_run().scaling.smooth
    start_run(smooth=6)
    assert start_run().scaling.smooth == 6
    assert start_run(smooth=8).scaling.smooth == 8
    assert start_run(forget=("smooth",)).scaling.smooth == default
    assert start_run().scaling.smooth == default


def test_overwrite_does_not_persist(start_run):
    assert start_run(overwrite=True).overwrite
    assert not start_run().overwrite


def test_folds_supersedes_persisted_split(start_run):
    start_run(split=("50/20/30",))
    assert "split" in start_run().user_options
    assert "split" not in start_run(folds=3).user_options


def test_forget_rejects_unknown_option(start_run):
    with pytest.raises(UsageError) as error:
        start_run(forget=("smoth",))
    assert (error.value.code, error.value.values) == (
        "unknown_persisted_option",
        {"option": "smoth"},
    )


def test_deleted_persisted_file_is_rejected_until_reset(start_run, tmp_path):
    path = tmp_path / "exclude.txt"
    start_run(exclude=path)
    with pytest.raises(InputNotFoundError) as error:
        start_run()
    assert error.value.code == "persisted_file_not_found"
    assert error.value.values == {"option": "exclude", "path": path}
    assert start_run(forget=("exclude",)).selection.exclude is None


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"preset": "vazquez", "resolution": 4}, ("preset", "resolution")),
        ({"preset": "vazquez", "intensity": "ssm"}, ("preset", "intensity")),
        ({"intensity": "ssm", "reconstruction": "bce"}, ("reconstruction", "intensity")),
        ({"intensity": "ssm", "reference_region": "pons"}, ("reference_region", "intensity")),
        (
            {"reference_region": "pons", "reference_mask": "m.nii"},
            ("reference_region", "reference_mask"),
        ),
        ({"split": ("65/15/20",), "folds": 5}, ("split", "folds")),
        ({"time_window": (60, 30)}, ("time_window",)),
    ],
)
def test_resolve_settings_rejects_conflict(start_run, options, expected):
    with pytest.raises(UsageError) as error:
        start_run(**options)
    assert (error.value.code, error.value.values) == ("conflicting_options", {"options": expected})
