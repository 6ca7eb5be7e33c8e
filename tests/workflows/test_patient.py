"""``bids_petvae_score``: one patient, from a NIfTI file or a DICOM directory."""

import gzip
import json
import shutil
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

from bids_petvae import load_model
from bids_petvae.cli.score import main
from bids_petvae.model.cached_model import load_cached_model
from bids_petvae.outputs.paths import OutputPaths
from bids_petvae.outputs.saved_model import read_saved_model
from tests.io.dicoms import IDENTIFIERS, NAME, STUDIED, write_series
from tests.runs import (
    compute_file_digests,
    copy_subjects,
    find_single_file,
    read_group_table,
    read_truth,
    read_tsv,
    run_cli,
    run_entry_point,
)

IDENTIFYING_NAME = "_".join(IDENTIFIERS)


@pytest.fixture(scope="module")
def model_directory(longitudinal_output_directory):
    return longitudinal_output_directory / "group" / "model"


def run_score(source, output_directory, model_directory, *options, expected_exit_code=0):
    """Run the command, check that it prints no identifier, and return its output."""
    arguments = list(map(str, (source, output_directory, "--model", model_directory, *options)))
    captured_output = run_entry_point(main, arguments, expected_exit_code)
    assert not [identifier for identifier in IDENTIFIERS if identifier in captured_output]
    return captured_output


def read_scores(output_directory):
    return (
        read_tsv(find_single_file(output_directory, "*_latents.tsv"))
        .select_dtypes("number")
        .iloc[0]
    )


def assert_anonymous(output_directory):
    for path in output_directory.rglob("*"):
        content = path.read_bytes() if path.is_file() else b""
        content = gzip.decompress(content) if path.suffix == ".gz" else content
        content += str(path.relative_to(output_directory)).encode()
        assert not [identifier for identifier in IDENTIFIERS if identifier.encode() in content], (
            path
        )


@pytest.fixture(scope="module")
def patient_path(longitudinal_bids_directory, tmp_path_factory):
    """Write a control's scan with a left lesion, and identifiers in its name and sidecar."""
    truth = read_truth(longitudinal_bids_directory).sort_values("severity")
    image = nib.load(
        find_single_file(longitudinal_bids_directory, f"{truth.scan.iloc[0]}_pet.nii.gz")
    )
    coordinates = nib.affines.apply_affine(
        image.affine, np.moveaxis(np.indices(image.shape), 0, -1)
    )
    lesion = np.linalg.norm(coordinates - (-42, -20, 10), axis=-1) < 25
    image = nib.Nifti1Image(image.get_fdata() * np.where(lesion, 0.5, 1), image.affine)
    image.header["descrip"] = NAME
    path = tmp_path_factory.mktemp("patient") / f"{IDENTIFYING_NAME}.nii.gz"
    nib.save(image, path)
    sidecar = {"PatientName": NAME, "AcquisitionDateTime": STUDIED, "InstitutionName": NAME}
    path.with_name(f"{IDENTIFYING_NAME}.json").write_text(json.dumps(sidecar))
    return path


@pytest.fixture(scope="module")
def nifti_output_directory(patient_path, model_directory, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("results") / IDENTIFYING_NAME
    run_score(patient_path, output_directory, model_directory, "--age", 71)
    return output_directory


def test_score_uses_shared_model_and_study_uses_exact_model(
    small_bids_directory, small_output_directory, tmp_path
):
    row = read_group_table(small_output_directory, "latents").query("split == 'test'").iloc[0]
    path = find_single_file(small_bids_directory, f"{row.scan}_pet.nii.gz")
    saved_model = read_saved_model(OutputPaths(small_output_directory))
    exact_z0 = load_cached_model(saved_model.files).score(path).scores["z0"]
    shared_z0 = load_model(saved_model.directory).score(path).scores["z0"]
    run_score(path, tmp_path, saved_model.directory)
    assert row.z0 == pytest.approx(exact_z0, abs=1e-4)
    assert read_scores(tmp_path).z0 == pytest.approx(shared_z0, abs=1e-4)
    assert shared_z0 != pytest.approx(exact_z0, abs=1e-3)
    assert (tmp_path / "sub-patient.html").is_file()


def test_score_nifti_matches_participant_level(
    nifti_output_directory, patient_path, longitudinal_bids_directory, model_directory, tmp_path
):
    assert [path.name for path in nifti_output_directory.rglob("*.html")] == ["sub-patient.html"]
    assert_anonymous(nifti_output_directory)
    bids_directory = copy_subjects(longitudinal_bids_directory, tmp_path / "bids", [])
    (bids_directory / "sub-1" / "pet").mkdir(parents=True)
    shutil.copy(patient_path, bids_directory / "sub-1" / "pet" / "sub-1_pet.nii.gz")
    (bids_directory / "participants.tsv").write_text("participant_id\tage\nsub-1\t71\n")
    run_cli(bids_directory, tmp_path / "out", "participant", "--model", model_directory)
    assert read_scores(nifti_output_directory).equals(read_scores(tmp_path / "out"))


@pytest.mark.parametrize("feet_first", [False, True])
def test_score_dicom_matches_nifti_and_is_anonymous(
    nifti_output_directory, patient_path, model_directory, tmp_path, feet_first
):
    image = nib.load(patient_path)
    directory = tmp_path / IDENTIFYING_NAME
    output_directory = tmp_path / "out"
    write_series(directory, image, feet_first=feet_first)
    write_series(directory, image.slicer[:, :, :9], 2, Modality="CT")
    assert "Using series 3" in run_score(directory, output_directory, model_directory)
    np.testing.assert_allclose(
        read_scores(output_directory), read_scores(nifti_output_directory), rtol=0.002, atol=0.005
    )
    deviation = nib.load(find_single_file(output_directory, "*desc-deviation*.nii.gz"))
    lesion_indices = np.argwhere(np.nan_to_num(deviation.get_fdata()) < -4)
    assert np.median(nib.affines.apply_affine(deviation.affine, lesion_indices)[:, 0]) < -25
    assert_anonymous(output_directory)


def test_score_averages_dynamic_whole_body_series(
    nifti_output_directory, patient_path, model_directory, tmp_path
):
    head = nib.load(patient_path)
    body = np.zeros((*head.shape[:2], 60))
    body[8:-8, 16:-12] = np.percentile(head.get_fdata(), 70)
    data = np.concatenate([body, head.get_fdata()], 2)[..., None] * (0.2, 1, 1)
    data[: len(data) // 2, ..., 0] *= (
        2  # This frame is outside the time window, so it must have no effect.
    )
    frames = ((0, 1800), (1800, 900), (2700, 900))
    write_series(tmp_path / "in", nib.Nifti1Image(data, head.affine), frames=frames, injection=0)
    output_directory = tmp_path / "out"
    run_score(tmp_path / "in", output_directory, model_directory)
    assert json.loads(find_single_file(output_directory, "*preproc_pet.json").read_text())[
        "TimeWindow"
    ] == [30, 60]
    assert read_scores(output_directory).severity_z == pytest.approx(
        read_scores(nifti_output_directory).severity_z, abs=0.2
    )


@pytest.mark.parametrize("name", ["ge_whole_brain", "ge_vertex_cut_off"])
def test_score_accepts_real_series_without_options(shared_data, model_directory, tmp_path, name):
    shutil.unpack_archive(shared_data / "dicom" / f"{name}.tar.xz", tmp_path / "in", filter="data")
    assert "Using series" in run_score(tmp_path / "in", tmp_path / "out", model_directory)
    assert (tmp_path / "out" / "sub-patient.html").is_file()
    assert len(read_tsv(find_single_file(tmp_path / "out", "*_latents.tsv"))) == 1


def test_score_is_invariant_to_tiny_slopes(
    nifti_output_directory, patient_path, model_directory, tmp_path
):
    image = nib.load(patient_path)
    data = image.get_fdata()
    write_series(tmp_path / "in", nib.Nifti1Image(1e-8 * data / data.max(), image.affine))
    run_score(tmp_path / "in", tmp_path / "out", model_directory)
    expected = read_scores(nifti_output_directory).severity_z
    assert read_scores(tmp_path / "out").severity_z == pytest.approx(expected, abs=0.01)


def test_score_passes_tracer_label(patient_path, model_directory, tmp_path):
    message = run_score(
        patient_path,
        tmp_path / "out",
        model_directory,
        "--tracer-label",
        "Amyvid",
        expected_exit_code=64,
    )
    assert "--tracer-label is AV45" in message


def test_score_replaces_other_patient_only_with_overwrite(
    nifti_output_directory, patient_path, longitudinal_bids_directory, model_directory, tmp_path
):
    output_directory = shutil.copytree(nifti_output_directory, tmp_path / "out")
    other_path = min(longitudinal_bids_directory.rglob("*_pet.nii.gz"))
    truncated_path = tmp_path / f"{IDENTIFYING_NAME}.nii"
    truncated_path.write_bytes(nib.load(patient_path).to_bytes()[:9000])
    assert "--overwrite" in run_score(
        other_path, output_directory, model_directory, expected_exit_code=65
    )
    assert "unreadable file" in run_score(
        truncated_path, output_directory, model_directory, "--overwrite", expected_exit_code=65
    )
    assert compute_file_digests(output_directory) == compute_file_digests(nifti_output_directory)
    run_score(patient_path, output_directory, model_directory, "--age", 60)
    assert (
        read_scores(output_directory).severity_z != read_scores(nifti_output_directory).severity_z
    )
    run_score(other_path, output_directory, model_directory, "--overwrite")
    assert read_scores(output_directory).z0 != read_scores(nifti_output_directory).z0
    run_score(patient_path, output_directory, model_directory, "--label", "B")
    assert {path.name for path in output_directory.glob("*.html")} == {
        "sub-patient.html",
        "sub-B.html",
    }


def test_score_rejection_creates_no_directory(
    patient_path,
    longitudinal_bids_directory,
    longitudinal_output_directory,
    model_directory,
    tmp_path,
):
    output_directory = tmp_path / "new" / "out"
    directory = tmp_path / IDENTIFYING_NAME
    directory.mkdir()
    assert "no PET series" in run_score(
        directory, output_directory, model_directory, expected_exit_code=18
    )
    assert "never written to" in run_score(
        directory, directory / "out", model_directory, expected_exit_code=64
    )
    assert "a study's results" in run_score(
        patient_path, longitudinal_output_directory, model_directory, expected_exit_code=64
    )
    assert "another dataset" in run_score(
        patient_path, longitudinal_bids_directory, model_directory, expected_exit_code=64
    )
    assert "Cannot write" in run_score(
        patient_path,
        patient_path.with_name(f"{IDENTIFYING_NAME}.json"),
        model_directory,
        expected_exit_code=73,
    )
    assert "letters and digits" in run_score(
        patient_path, output_directory, model_directory, "--label", "../x", expected_exit_code=64
    )
    assert "model.json" in run_score(
        patient_path, output_directory, tmp_path, expected_exit_code=66
    )
    amyloid = shutil.copy(patient_path, directory / "sub-1_trc-18FAV45_pet.nii.gz")
    assert "its tracer is AV45" in run_score(
        amyloid, output_directory, model_directory, expected_exit_code=65
    )
    assert not output_directory.parent.exists()


def test_installed_command_matches_in_process_run(
    nifti_output_directory, patient_path, model_directory, tmp_path
):
    def run_installed_command(scan, output_directory):
        command_line = [
            Path(sys.executable).with_name("bids_petvae_score"),
            scan,
            output_directory,
            "--model",
            model_directory,
        ]
        return subprocess.run([*command_line, "--age", "71"], capture_output=True, text=True)

    process = run_installed_command(patient_path, tmp_path / "out")
    assert process.returncode == 0
    assert "leaked semaphore" not in process.stderr
    assert read_scores(tmp_path / "out").equals(read_scores(nifti_output_directory))
    noise = np.random.default_rng(0).random((50, 50, 50), np.float32)
    nib.save(nib.Nifti1Image(noise, np.diag([4.0, 4, 4, 1])), tmp_path / "noise.nii")
    rejected_process = run_installed_command(tmp_path / "noise.nii", tmp_path / "none")
    assert rejected_process.returncode == 65
    assert rejected_process.stderr.count("cannot be scored") == 1
    assert "Traceback" not in rejected_process.stderr
    assert not (tmp_path / "none").exists()


def test_scoring_imports_no_slow_library(
    patient_path, longitudinal_bids_directory, model_directory, tmp_path
):
    bids_directory = copy_subjects(longitudinal_bids_directory, tmp_path / "bids", ["sub-0001"])
    write_series(tmp_path / "dicom", nib.load(patient_path))
    code = """if True:
        import sys
        from bids_petvae.cli import main, score
        bids, dicom, out, model = sys.argv[1:]
        assert main.main([bids, f"{out}/a", "participant", "--model", model]) == 0
        assert "pydicom" not in sys.modules
        assert score.main([dicom, f"{out}/b", "--model", model]) == 0
        print(*sys.modules)"""
    command = [
        sys.executable,
        "-c",
        code,
        bids_directory,
        tmp_path / "dicom",
        tmp_path,
        model_directory,
    ]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    slow_modules = {
        "nipype",
        "bids",
        "sklearn",
        "scipy.stats",
        "statsmodels",
        "matplotlib",
        "nilearn",
    }
    assert not (slow_modules | {"scipy.optimize", "torch._dynamo"}) & set(process.stdout.split())
