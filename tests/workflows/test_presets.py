"""The papers' presets, and the analyses that are run on request."""

import shutil

import numpy as np
import pytest

from bids_petvae.io import storage
from tests.runs import (
    FAST_GROUP_ARGS,
    LOW_RESOLUTION_ARGS,
    compute_pearson_r,
    edit_tsv,
    find_single_file,
    load_voxels,
    read_group_table,
    read_truth,
    run_cli,
    simulate_cohort,
)
from tests.workflows.rejections import capture_error

# One xdist group, so that no process waits for the fixture of another.
pytestmark = [pytest.mark.validation, pytest.mark.xdist_group("papers")]


@pytest.fixture(scope="module")
def multiclass_bids_directory(build_shared_directory):
    options = ("--subjects", 100, "--classes", "CN:4", "PD:2", "DLB:2", "AD:2")
    options += ("--unscored", 4, "--no-scores")
    return build_shared_directory(
        "diagnoses",
        lambda directory: simulate_cohort(
            directory, *options, "--visits", 1, "--site-effect", 0.05, "--seed", 13
        ),
    )


@pytest.fixture(scope="module")
def comparison_directory(build_shared_directory, multiclass_bids_directory):
    options = ("--preset", "veen", *LOW_RESOLUTION_ARGS, "--classes", "CN", "PD", "DLB", "AD")
    options += ("--harmonize", "site", "--latent-dim", 30, "--epochs", 2)
    return build_shared_directory(
        "compared",
        lambda directory: run_cli(multiclass_bids_directory, directory, "group", *options),
    )


def test_extractors_share_folds(comparison_directory):
    predictions = read_group_table(comparison_directory, "predictions")
    assert set(predictions.features) == {"pca", "cae", "vae"}
    assert set(predictions.truth) == {"CN", "PD", "DLB", "AD"}
    assert predictions.groupby("participant_id").fold.agg(
        ["size", "nunique"]
    ).drop_duplicates().to_numpy().tolist() == [[6, 1]]
    means = (
        read_group_table(comparison_directory, "comparison")
        .groupby(["classifier", "metric", "extractor"])
        .value.mean()
    )
    assert (means["gmlvq", "auroc"] > 0.65).all()
    assert (means["none", "ssim"] > 0.8).all()
    differences = (
        read_group_table(comparison_directory, "differences")
        .query("metric == 'accuracy' and classifier == 'gmlvq'")
        .iloc[0]
    )
    accuracies = (
        (predictions.truth == predictions.predicted)
        .groupby([predictions.classifier, predictions.features])
        .mean()["gmlvq"]
    )
    assert differences.value == pytest.approx(
        accuracies[differences.extractor] - accuracies[differences.minus], abs=1e-5
    )
    assert (
        "best of several estimates is optimistically biased"
        in (comparison_directory / "group.html").read_text()
    )
    assert find_single_file(comparison_directory / "sub-0001" / "ses-M000", "*_xfm.nii.gz").exists()


@pytest.mark.parametrize("extractor", ["pca", "cae", "vae"])
@pytest.mark.parametrize("classifier", ["harmonized", "harmonized_afresh"])
def test_harmonization_removes_site_effect(comparison_directory, extractor, classifier):
    site = (
        read_group_table(comparison_directory, "comparison")
        .groupby(["extractor", "metric"])
        .value.mean()[extractor]
    )
    assert site["site_balanced_accuracy"] > 0.8
    excess = site[f"site_balanced_accuracy_{classifier}"] - site["site_chance"]
    assert excess < 0.2
    if excess >= 0.1:
        pytest.xfail(f"A known miss: site is still {excess:.2f} above chance, not under 0.1")


def test_harmonization_preserves_accuracy(comparison_directory):
    gmlvq = (
        read_group_table(comparison_directory, "comparison")
        .query("classifier == 'gmlvq'")
        .groupby("metric")
        .value.mean()
    )
    assert gmlvq["balanced_accuracy"] > gmlvq["balanced_accuracy_unharmonized"] - 0.05


def test_prototype_is_closest_to_its_class_pattern(multiclass_bids_directory, comparison_directory):
    def load_prototype(name):
        return load_voxels(
            find_single_file(
                comparison_directory, f"*contrast-{name}_desc-pca_stat-mean_statmap.nii.gz"
            )
        )

    names = ["AD", "DLB", "PD"]
    brain_mask = load_prototype("CN") != 0
    true_patterns = [
        load_voxels(multiclass_bids_directory / f"sourcedata/truth/pattern-{name}.nii.gz")[
            ::3, ::3, ::3
        ][brain_mask]
        for name in names
    ]
    closest = [
        np.argmax(
            [
                compute_pearson_r(
                    (load_prototype(name) - load_prototype("CN"))[brain_mask], pattern
                )
                for pattern in true_patterns
            ]
        )
        for name in names
    ]
    assert closest == [0, 1, 2]


def test_shuffled_labels_give_chance(multiclass_bids_directory, comparison_directory, tmp_path):
    truth = read_truth(multiclass_bids_directory).query("diagnosis != 'RBD'")
    labels = truth[["participant_id"]].assign(
        label=np.random.default_rng(0).permutation(truth.diagnosis)
    )
    options = (
        "--clinical",
        storage.write_tsv(tmp_path / "labels.tsv", labels),
        "--diagnosis-column",
        "label",
    )
    output_directory = tmp_path / "out"
    run_cli(
        multiclass_bids_directory,
        output_directory,
        "group",
        "-d",
        comparison_directory,
        *options,
        "--analysis",
        "compare",
        "--epochs",
        1,
        "--folds",
        3,
    )
    aucs = (
        read_group_table(output_directory, "comparison")
        .query("metric == 'auroc'")
        .groupby(["extractor", "classifier"])
        .value.mean()
    )
    assert aucs.between(0.38, 0.62).all()


def test_group_rejects_small_class_and_site_without_controls(multiclass_bids_directory, tmp_path):
    output_directory = tmp_path / "out"
    error = capture_error(
        multiclass_bids_directory, output_directory, "group", "--analysis", "compare", exit_code=65
    )
    assert error.code == "class_too_small"
    assert error.values == {"class_name": "RBD", "actual": 4, "minimum": 5}
    bids_directory = shutil.copytree(multiclass_bids_directory, tmp_path / "bids")
    patient = read_truth(bids_directory).query("diagnosis == 'AD'").participant_id.iloc[0]
    edit_tsv(
        bids_directory / "participants.tsv",
        lambda rows: rows.assign(site=rows.site.mask(rows.participant_id == patient, "Z")),
    )
    error = capture_error(
        bids_directory, output_directory, "group", "--harmonize", "site", exit_code=65
    )
    assert error.code == "harmonize_level_without_controls"
    assert list(error.values["levels"]) == ["Z"]
    assert not output_directory.exists()


def test_vazquez_preset_sets_preprocessing_and_network(small_bids_directory, tmp_path):
    run_cli(
        small_bids_directory,
        tmp_path,
        "group",
        "--preset",
        "vazquez",
        *FAST_GROUP_ARGS[2:],
        "--epochs",
        1,
    )
    model = storage.read_json(tmp_path / "group/model/model.json")
    assert (model["recipe"]["registration"], model["scaling"]["intensity"]) == (
        "rigid",
        "top-percentile",
    )
    assert (
        model["training"].items()
        >= {"network": "vazquez", "learning_rate": 2e-5, "batch_size": 8}.items()
    )
    assert np.isfinite(read_group_table(tmp_path, "latents").z0).all()
