"""Score new patients and other cohorts with ``--model``."""

import json
import shutil

import nibabel as nib
import numpy as np
import pytest

from bids_petvae import load_model
from bids_petvae.io import storage
from bids_petvae.model.cached_model import load_cached_model
from bids_petvae.outputs.paths import OutputPaths
from bids_petvae.outputs.saved_model import read_saved_model
from bids_petvae.privacy.noise import NOISE_MULTIPLIER
from tests.runs import (
    FAST_GROUP_ARGS,
    LOW_RESOLUTION_ARGS,
    copy_subjects,
    find_single_file,
    read_group_table,
    read_truth,
    read_tsv,
    run_bids_validator,
    run_cli,
    simulate_cohort,
)
from tests.workflows.rejections import capture_error

LATENTS = [f"z{index}" for index in range(8)]


@pytest.fixture
def model_directory(large_output_directory):
    return large_output_directory / "group" / "model"


def test_all_interfaces_give_same_latents(
    large_bids_directory, large_output_directory, model_directory, tmp_path
):
    scan = read_group_table(large_output_directory, "latents").query("split == 'test'").scan.iloc[0]
    participant_id = scan.split("_")[0]
    single_subject_dataset = copy_subjects(
        large_bids_directory, tmp_path / "alone", [participant_id]
    )
    run_cli(
        single_subject_dataset,
        tmp_path / "a",
        "participant",
        "--model",
        model_directory,
        "--session-label",
        "M000",
    )
    run_cli(
        large_bids_directory,
        tmp_path / "b",
        "participant",
        "--model",
        model_directory,
        "--participant-label",
        participant_id,
        "0002",
        "0003",
    )
    expected = (
        read_group_table(large_output_directory, "latents")
        .set_index("scan")
        .loc[scan, LATENTS]
        .to_numpy(float)
    )
    rows = [
        read_tsv(find_single_file(tmp_path / name, f"{scan}_latents.tsv")).iloc[0] for name in "ab"
    ]
    path = find_single_file(large_bids_directory, f"{scan}_pet.nii.gz")
    sidecar = storage.read_json(storage.get_sidecar_path(path))  # which identifies the scanner
    shared_model = load_model(model_directory)
    shared_scores = shared_model.score(path).scores
    image_scores = shared_model.score(nib.load(path), metadata=sidecar).scores
    shared_latents = [shared_scores[name] for name in LATENTS]
    for row in (*rows, image_scores):
        np.testing.assert_allclose([row[name] for name in LATENTS], shared_latents, atol=1e-4)
    # The study's own table comes from the copy without privacy noise.
    exact_model = load_cached_model(read_saved_model(OutputPaths(large_output_directory)).files)
    exact_scores = exact_model.score(path).scores
    np.testing.assert_allclose([exact_scores[name] for name in LATENTS], expected, atol=1e-4)
    assert [row.age_adjusted for row in rows] == [False, True]
    assert rows[0].filter(regex="^p_(?!subtype)").sum() == pytest.approx(1, abs=1e-4)
    run_bids_validator(tmp_path / "a")


def test_training_subjects_are_marked_and_show_change(large_output_directory):
    latents = read_group_table(large_output_directory, "latents")
    assert (latents.trained_on == (latents.split == "train")).all()
    participant_id, visits = next(
        (label, rows)
        for label, rows in latents.query("trained_on").groupby("participant_id")
        if len(rows) == 2
    )
    page = (large_output_directory / f"{participant_id}.html").read_text()
    assert "This participant is in the training set" not in page
    change_section = page.partition("Change over visits")[2]
    assert all(f"<td>{z:.1f}</td>" in change_section for z in visits.severity_z)
    assert "not local" not in page


@pytest.mark.parametrize(
    "options",
    [
        ("--resolution", 2),
        ("--registration", "rigid"),
        ("--smooth", 4),
        ("--preset", "veen"),
        ("--guide", "mmse"),
    ],
)
def test_participant_rejects_options_that_contradict_model(
    small_bids_directory, small_output_directory, tmp_path, options
):
    arguments = ("participant", "--model", small_output_directory / "group/model", *options)
    error = capture_error(small_bids_directory, tmp_path / "out", *arguments, exit_code=64)
    assert error.code == "options_contradict_model"


def test_participant_rejects_other_preprocessing_and_tracer(
    small_bids_directory, small_output_directory, model_directory, tmp_path
):
    output_directory = tmp_path / "out"
    error = capture_error(
        small_bids_directory,
        output_directory,
        "participant",
        "--model",
        model_directory,
        "-d",
        small_output_directory,
        exit_code=65,
    )
    assert error.code == "preprocessing_differs_from_model"
    assert (error.values["expected"].resolution, error.values["actual"].resolution) == (4, 6)
    bids_directory = copy_subjects(small_bids_directory, tmp_path / "bids", ["sub-0001"])
    find_single_file(bids_directory, "*_pet.json").unlink()
    find_single_file(bids_directory, "*.nii.gz").rename(
        bids_directory / "sub-0001/ses-M000/pet/sub-0001_ses-M000_trc-18FAV45_pet.nii.gz"
    )
    error = capture_error(
        bids_directory,
        output_directory,
        "participant",
        "--model",
        model_directory,
        "--tracer-label",
        "18FAV45",
        exit_code=65,
    )
    assert (error.values["expected"].tracer, error.values["actual"].tracer) == ("FDG", "AV45")


def test_group_rejects_external_model_over_own_model(mutable_study, model_directory):
    assert "--overwrite" in run_cli(
        *mutable_study, "group", "--model", model_directory, expected_exit_code=65
    )


def test_external_scanner_is_validated_and_recalibrated(model_directory, tmp_path):
    bids_directory = simulate_cohort(
        tmp_path / "bids",
        "--subjects",
        70,
        "--visits",
        1,
        "--sites",
        "D",
        "--site-effect",
        0.05,
        "--seed",
        14,
    )
    output_directory = tmp_path / "out"
    model_copy = shutil.copytree(model_directory, tmp_path / "before")
    run_cli(
        bids_directory,
        output_directory,
        "participant",
        "--model",
        model_copy,
        "--participant-label",
        "0001",
    )
    assert "norms are not local" in (output_directory / "sub-0001.html").read_text()
    run_cli(bids_directory, output_directory, "group", "--model", model_copy)
    assert "norms are not local" not in (output_directory / "sub-0001.html").read_text()
    latents = read_group_table(output_directory, "latents")
    truth = read_truth(bids_directory)
    assert (
        set(latents.split)
        == set(read_group_table(output_directory, "associations").split)
        == {"external"}
    )
    control_scores = latents.severity_z[truth.diagnosis == "CN"]
    noise_std = NOISE_MULTIPLIER / len(control_scores)  # of the mean's privacy noise
    assert abs(control_scores.mean()) < 2 * noise_std
    assert latents.atypical.mean() < 0.1
    aucs = read_group_table(output_directory, "classification").query(
        "task == 'AD_vs_CN' and metric == 'auc'"
    )
    assert aucs.set_index("features").value[["z0", "all_latents", "hci"]].min() > 0.85
    assert abs(latents.ssm_score[truth.diagnosis == "CN"].mean()) < 0.3
    controls = truth.participant_id[truth.diagnosis == "CN"]
    z = np.array(
        [
            read_tsv(find_single_file(output_directory / participant_id, "*regions.tsv")).z
            for participant_id in controls
        ]
    )
    assert np.abs(z.mean(0)).mean() < 0.25
    assert "adas13_coverage" in set(read_group_table(output_directory, "validation").metric)
    original, recalibrated = (
        json.loads((directory / "model.json").read_text())
        for directory in (model_copy, output_directory / "group/model")
    )
    assert (recalibrated["checksums"]["network"], recalibrated["card"]["renormed_from"]) == (
        original["checksums"]["network"],
        original["id"],
    )
    assert "Analysis" not in run_cli(bids_directory, output_directory, "group")


def test_too_few_controls_skip_recalibration(
    small_bids_directory, small_output_directory, model_directory, tmp_path
):
    assert "not recalibrated" in run_cli(
        small_bids_directory, tmp_path, "group", "--model", model_directory
    )
    assert load_model(tmp_path / "group/model").id == load_model(model_directory).id


def test_participant_without_model_suggests_group_level(small_bids_directory, tmp_path):
    assert "run the group level next" in run_cli(
        small_bids_directory,
        tmp_path,
        "participant",
        *LOW_RESOLUTION_ARGS,
        "--participant_label",
        "0001",
    )
    assert [path.name for path in tmp_path.glob("sub-*.html")] == ["sub-0001.html"]


@pytest.mark.validation
def test_severity_sign_is_independent_of_guide_sign(tmp_path):
    bids_directory = simulate_cohort(
        tmp_path / "bids", "--subjects", 44, "--visits", 1, "--classes", "CN", "AD"
    )
    output_directory = tmp_path / "out"
    run_cli(bids_directory, output_directory, "group", *FAST_GROUP_ARGS, "--guide", "mmse:-1")
    diagnosis = read_truth(bids_directory).diagnosis
    means = (
        read_group_table(output_directory, "latents")[["z0", "severity_z"]]
        .groupby(diagnosis)
        .mean()
    )
    assert means.z0["AD"] < means.z0["CN"]
    assert means.severity_z["AD"] > 1.5
