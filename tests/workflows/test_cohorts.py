"""The group level on cohorts with missing or unusual clinical columns."""

import numpy as np
import pandas as pd
import pytest

from bids_petvae.io import storage
from bids_petvae.model.manifest import read_manifest
from tests.runs import compute_result_digests, copy_subjects, read_group_table, read_truth, run_cli

FAST_ARGS = ("--split", "50/20/30", "--inner-folds", 0, "--epochs", 1, "--permutations", 19)


@pytest.fixture
def run_with_columns(small_bids_directory, small_output_directory, tmp_path):
    """Return a function that runs the group level on the small cohort with other columns."""
    truth = read_truth(small_bids_directory)
    bids_directory = copy_subjects(small_bids_directory, tmp_path / "bids", truth.participant_id)

    def run_group(build_columns, *options):
        values = pd.DataFrame({"participant_id": truth.participant_id} | build_columns(truth))
        storage.write_tsv(bids_directory / "participants.tsv", values)
        output_directory = tmp_path / "out"
        run_cli(bids_directory, output_directory, "group", "-d", small_output_directory, *options)
        return output_directory, (output_directory / "group.html").read_text()

    return run_group


@pytest.mark.validation
def test_group_without_clinical_values_has_no_severity(run_with_columns):
    output_directory, page = run_with_columns(lambda truth: {}, *FAST_ARGS)
    assert "severity_z" not in read_group_table(output_directory, "latents")
    assert "severity biomarker" not in page
    assert read_group_table(output_directory, "classification").empty


@pytest.mark.validation
def test_group_with_age_only_is_unsupervised(run_with_columns):
    output_directory, page = run_with_columns(
        lambda truth: {"age": truth.age, "group": "control"}, "--epochs", 1, "--folds", 2
    )
    assert {"age_predicted", "severity_z"}.isdisjoint(read_group_table(output_directory, "latents"))
    assert "severity biomarker" not in page


@pytest.mark.validation
def test_weak_default_score_is_joined_by_diagnosis_and_model_is_reused(
    run_with_columns, small_output_directory, tmp_path
):
    def build_columns(truth):
        scores = np.random.default_rng(0).uniform(5, 50, len(truth)).round(1)
        return {"adas13": scores, "age": truth.age, "diagnosis": truth.diagnosis}

    output_directory, _ = run_with_columns(build_columns, *FAST_ARGS)
    guides = read_manifest(output_directory / "group/model").guides
    assert [guide.label for guide in guides] == ["diagnosis+adas13", "age"]
    before = compute_result_digests(output_directory)
    captured_output = run_cli(
        tmp_path / "bids", output_directory, "group", "-d", small_output_directory
    )
    assert "Training on" not in captured_output
    assert "Analysis: " not in captured_output
    assert compute_result_digests(output_directory) == before


@pytest.mark.validation
def test_three_guides_give_every_pairwise_term(run_with_columns):
    def build_columns(truth):
        is_missing = truth.index % 6 == 0
        return {
            "adas13": truth.adas13,
            "age": truth.age.mask(is_missing),
            "mmse": truth.MMSE,
            "sex": truth.sex.mask(truth.index % 5 == 0),
            "site": (truth.index // 2).where(~is_missing),
            "dx": truth.diagnosis.map({"CN": 1, "MCI": 2, "AD": 3})
            .mask(truth.index == 3)
            .astype("Int64"),
        }

    options = ("--guide", "adas13", "age", "mmse:2", "--latent-dim", 3)
    options += ("--control", 1, "--covariate", "sex")
    options += ("--analysis", "associations", "glm", "classify", "traverse", "ablation")
    output_directory, _ = run_with_columns(build_columns, *FAST_ARGS, *options)
    assert list(read_group_table(output_directory, "agreement").term) == [
        "z0",
        "z1",
        "z2",
        "z0Xz1",
        "z0Xz2",
        "z1Xz2",
    ]


@pytest.mark.validation
def test_group_without_controls_has_no_severity(run_with_columns):
    def build_columns(truth):
        return {"moca": truth.MMSE, "diagnosis": np.where(truth.index == 0, "FTD", "AD")}

    output_directory, page = run_with_columns(build_columns, *FAST_ARGS, "--latent-dim", 1)
    assert read_group_table(output_directory, "latents").severity_z.isna().all()
    assert "no control class" in page


@pytest.mark.parametrize("has_labels", [False, True])
def test_external_validation_uses_available_columns(
    small_bids_directory, large_output_directory, tmp_path, has_labels
):
    truth = read_truth(small_bids_directory).head(12)
    bids_directory = copy_subjects(small_bids_directory, tmp_path / "bids", truth.participant_id)
    options = ("--diagnosis-column", "dx", "--control", "healthy") if has_labels else ()
    values = truth[["participant_id"]].assign(
        dx=truth.diagnosis.replace({"CN": "healthy"}).str.lower()
    )
    storage.write_tsv(
        bids_directory / "participants.tsv", values if has_labels else values[["participant_id"]]
    )
    model = ("--model", large_output_directory / "group/model", "--permutations", 19)
    output_directory = tmp_path / "out"
    run_cli(bids_directory, output_directory, "group", *model, *options)
    assert set(read_group_table(output_directory, "latents").split) == {"external"}
    classes = set(read_group_table(output_directory, "demographics")["class"]) - {"all"}
    assert classes == (set(truth.diagnosis) if has_labels else set())


def test_converter_has_one_class_in_every_table(
    large_bids_directory, large_output_directory, tmp_path
):
    truth = read_truth(large_bids_directory)
    converted = truth.diagnosis.mask(
        (truth.diagnosis == "MCI") & (truth.session_id != "ses-M000"), "AD"
    )
    assert (converted != truth.diagnosis).sum() > 5
    labels = truth[["participant_id", "session_id"]].assign(dx=converted)
    options = (
        "--clinical",
        storage.write_tsv(tmp_path / "dx.tsv", labels),
        "--diagnosis-column",
        "dx",
    )
    output_directory = tmp_path / "out"
    run_cli(
        large_bids_directory,
        output_directory,
        "group",
        "-d",
        large_output_directory,
        *options,
        *("--epochs", 1, "--inner-folds", 0, "--analysis", "classify"),
    )
    test_counts = (
        read_group_table(output_directory, "demographics")
        .query("split == 'test'")
        .set_index("class")
        .n_subjects
    )
    task_counts = (
        read_group_table(output_directory, "classification")
        .query("features == 'z0'")
        .groupby("task")
        .n_subjects.max()
    )
    assert task_counts.to_dict() == {
        f"{case}_vs_{reference}": test_counts[case] + test_counts[reference]
        for case, reference in [("AD", "CN"), ("MCI", "CN"), ("AD", "MCI")]
    }
    assert (
        read_group_table(output_directory, "predictions")
        .groupby("participant_id")
        .truth.nunique()
        .max()
        == 1
    )
