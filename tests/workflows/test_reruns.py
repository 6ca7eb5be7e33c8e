"""Rerun the commands on an existing output directory."""

import os
import shutil

import pytest

from bids_petvae.io import storage
from tests.runs import (
    FAST_GROUP_ARGS,
    compute_file_digests,
    compute_result_digests,
    edit_tsv,
    find_single_file,
    read_group_table,
    run_cli,
    simulate_cohort,
)
from tests.workflows.rejections import capture_error


def read_model_id(output_directory):
    return storage.read_json(output_directory / "group/model/model.json")["id"]


def get_modification_times(output_directory, *patterns):
    return {
        path: path.stat().st_mtime_ns
        for pattern in patterns
        for path in output_directory.glob(pattern)
        if path.is_file() and path.parent.name != "log"
    }


def test_rerun_reuses_results_and_adds_analysis(mutable_study):
    bids_directory, output_directory = mutable_study
    os.utime(find_single_file(bids_directory / "sub-0001", "*.nii.gz"))
    before = get_modification_times(output_directory, "sub-*/**/*", "sub-*.html", "group/**/*")
    del before[output_directory / "group/references.bib"]  # written with group.html
    run_cli(bids_directory, output_directory, "group")
    run_cli(bids_directory, output_directory, "group", "--overwrite")
    run_cli(bids_directory, output_directory, "participant")
    run_cli(bids_directory, output_directory, "group", "--analysis", "traverse")
    assert (
        before.items()
        < get_modification_times(output_directory, "sub-*/**/*", "sub-*.html", "group/**/*").items()
    )
    assert "Clinical associations" in (output_directory / "group.html").read_text()


@pytest.mark.validation
def test_rerun_restores_deleted_results(mutable_study):
    bids_directory, output_directory = mutable_study
    before = compute_result_digests(output_directory)
    for path in (
        output_directory / "group/associations.tsv",
        output_directory / "sub-0002.html",
        find_single_file(output_directory / "sub-0003", "*preproc_pet.nii.gz"),
    ):
        path.unlink()
    run_cli(bids_directory, output_directory, "group")
    assert compute_result_digests(output_directory) == before


@pytest.mark.validation
def test_config_file_reproduces_results(small_bids_directory, small_output_directory, tmp_path):
    run_cli(
        small_bids_directory,
        tmp_path,
        "group",
        "--config-file",
        small_output_directory / "logs/config.json",
    )
    assert compute_result_digests(tmp_path) == compute_result_digests(small_output_directory)
    assert storage.read_json(tmp_path / "logs/config.json")["versions"]["torch"]


@pytest.mark.validation
def test_new_scans_use_existing_model_until_overwrite(mutable_study, tmp_path):
    bids_directory, output_directory = mutable_study
    larger_dataset = simulate_cohort(tmp_path / "more", "--subjects", 28, "--visits", 1)
    model_id = read_model_id(output_directory)
    for participant_id in ("sub-0027", "sub-0028"):
        shutil.copytree(larger_dataset / participant_id, bids_directory / participant_id)
    assert "--overwrite retrains" in run_cli(bids_directory, output_directory, "group")
    assert (
        list(read_group_table(output_directory, "latents").split[-2:]),
        read_model_id(output_directory),
    ) == (["new", "new"], model_id)
    images = get_modification_times(output_directory, "sub-*/**/*preproc*")
    run_cli(bids_directory, output_directory, "group", "--overwrite")
    assert "new" not in set(read_group_table(output_directory, "latents").split)
    assert not [
        path
        for path in output_directory.rglob("*.*")
        if model_id.encode() in path.read_bytes() and "runs" not in path.parts
    ]
    assert get_modification_times(output_directory, "sub-*/**/*preproc*") == images


def change_image(bids_directory):
    shutil.copy(
        find_single_file(bids_directory / "sub-0002", "*.nii.gz"),
        find_single_file(bids_directory / "sub-0001", "*.nii.gz"),
    )


def change_score(bids_directory):
    edit_tsv(
        find_single_file(bids_directory / "sub-0001", "*sessions.tsv"),
        lambda rows: rows.assign(adas13=60),
    )


def remove_subject(bids_directory):
    shutil.rmtree(bids_directory / "sub-0001")


SCAN = "sub-0001_ses-M000_trc-18FFDG"


@pytest.mark.parametrize(
    ("change", "value_name"),
    [
        (change_image, "changed_images"),
        (change_score, "changed_clinical"),
        (remove_subject, "removed_scans"),
    ],
)
def test_group_rejects_changed_training_scan(mutable_study, change, value_name):
    bids_directory, output_directory = mutable_study
    change(bids_directory)
    before = compute_file_digests(output_directory)
    error = capture_error(bids_directory, output_directory, "group", exit_code=65)
    assert (error.code, error.values) == ("model_scans_changed", {value_name: [SCAN]})
    assert "--overwrite" in str(error)
    assert compute_file_digests(output_directory) == before


@pytest.mark.parametrize(
    ("name", "value", "recorded_value"), [("guide", "mmse", "adas13"), ("smooth", 6, "0.0")]
)
def test_group_rejects_changed_model_option(mutable_study, name, value, recorded_value):
    bids_directory, output_directory = mutable_study
    before = compute_file_digests(output_directory)
    error = capture_error(
        bids_directory, output_directory, "group", f"--{name}", value, exit_code=65
    )
    assert error.code == "model_settings_changed"
    assert str(error.values["settings"][name][0]).startswith(recorded_value)
    assert "--overwrite" in str(error)
    assert compute_file_digests(output_directory) == before


def test_group_rejects_changed_resolution(mutable_study):
    bids_directory, output_directory = mutable_study
    before = compute_file_digests(output_directory)
    error = capture_error(
        bids_directory, output_directory, "group", "--resolution", 8, exit_code=65
    )
    assert error.code == "preprocessing_changed"
    assert (error.values["recorded"].resolution, error.values["current"].resolution) == (6, 8)
    assert "--overwrite" in str(error)
    assert compute_file_digests(output_directory) == before


@pytest.mark.validation
@pytest.mark.parametrize(
    ("change", "options"),
    [
        (change_image, ()),
        (change_score, ()),
        (remove_subject, ()),
        (None, ("--guide", "mmse")),
        (None, ("--smooth", 6)),
        (None, ("--resolution", 8)),
    ],
)
def test_overwrite_after_change_matches_fresh_run(mutable_study, tmp_path, change, options):
    bids_directory, output_directory = mutable_study
    if change:
        change(bids_directory)
    before = compute_file_digests(output_directory)
    run_cli(bids_directory, output_directory, "group", *options, "--overwrite")
    assert read_model_id(output_directory) not in str(before)
    if "--resolution" in options:
        run_cli(bids_directory, tmp_path / "fresh", "group", *FAST_GROUP_ARGS, *options)
        assert compute_result_digests(output_directory) == compute_result_digests(
            tmp_path / "fresh"
        )
    else:
        assert (
            not (output_directory / "sub-0001.html").exists()
            or read_model_id(output_directory) in (output_directory / "sub-0001.html").read_text()
        )


def test_participant_rejects_changed_training_image(mutable_study):
    bids_directory, output_directory = mutable_study
    change_image(bids_directory)
    for options in ((), ("--model", output_directory / "group/model")):
        error = capture_error(
            bids_directory, output_directory, "participant", *options, exit_code=65
        )
        assert (error.code, error.values) == ("model_scans_changed", {"changed_images": [SCAN]})


@pytest.mark.validation
def test_forget_resets_persisted_option(mutable_study):
    bids_directory, output_directory = mutable_study
    run_cli(bids_directory, output_directory, "group", "--biomarker", "mmse")
    assert "biomarker" in run_cli(bids_directory, output_directory, "group")
    assert "mmse" in set(read_group_table(output_directory, "associations").variable)
    run_cli(bids_directory, output_directory, "group", "--forget", "biomarker")
    assert "mmse" not in set(read_group_table(output_directory, "associations").variable)


@pytest.mark.validation
def test_split_file_need_not_list_new_participants(mutable_study, tmp_path):
    bids_directory, source_directory = mutable_study
    split_table = read_group_table(source_directory, "latents")[["participant_id", "split"]][:-1]
    options = (
        "-d",
        source_directory,
        "--split",
        storage.write_tsv(tmp_path / "split.tsv", split_table),
        *FAST_GROUP_ARGS[4:],
    )
    output_directory = tmp_path / "new"
    error = capture_error(bids_directory, output_directory, "group", *options, exit_code=65)
    assert error.code == "split_file_incomplete"
    assert list(error.values["participants"]) == ["sub-0026"]
    run_cli(
        bids_directory,
        output_directory,
        "group",
        *options,
        "--participant-label",
        *split_table.participant_id,
    )
    run_cli(bids_directory, output_directory, "group", *options)
    assert list(read_group_table(output_directory, "latents").split) == [*split_table.split, "new"]
