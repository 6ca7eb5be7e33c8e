"""The results of the group level on a simulated cohort."""

import re
import shutil

import nibabel as nib
import numpy as np
import pytest
from scipy import ndimage

from bids_petvae.io import storage
from bids_petvae.outputs.paths import OutputPaths
from bids_petvae.outputs.saved_model import read_saved_model
from tests.runs import (
    FAST_GROUP_ARGS,
    LOW_RESOLUTION_ARGS,
    compute_pearson_r,
    edit_tsv,
    find_single_file,
    load_voxels,
    read_group_table,
    read_truth,
    read_tsv,
    run_bids_validator,
    run_cli,
)

TABLE_COLUMNS = {
    "scans": "scan participant_id session_id status reason",
    "latents": "scan participant_id session_id split z0",
    "associations": "latent variable split n_subjects r ci_low ci_high p",
    "classification": "task features metric value ci_low ci_high n_subjects",
    "regions": "map atlas region mean",
}


def read_test_association(output_directory, latent, variable):
    return (
        read_group_table(output_directory, "associations")
        .query("latent == @latent and variable == @variable and split == 'test'")
        .iloc[0]
    )


def test_output_is_valid_bids(large_output_directory):
    run_bids_validator(large_output_directory)


def test_tables_have_documented_columns_and_model_id(large_output_directory):
    model_id = storage.read_json(large_output_directory / "group" / "model" / "model.json")["id"]
    for name, columns in TABLE_COLUMNS.items():
        assert " ".join(read_group_table(large_output_directory, name)).startswith(columns)
    for path in [
        *large_output_directory.glob("group/*.tsv"),
        *large_output_directory.glob("sub-0001/**/*.tsv"),
    ]:
        rows = read_tsv(path)
        assert list(storage.read_json(storage.get_sidecar_path(path))) == list(rows)
        assert set(rows.model_id.astype(str)) <= {model_id}


def test_z0_correlation_matches_ridge(large_output_directory):
    assert read_test_association(large_output_directory, "z0", "adas13").r > max(
        0.6, read_test_association(large_output_directory, "ridge_adas13", "adas13").r - 0.05
    )
    assert (
        read_test_association(large_output_directory, "z0", "adni_hippocampus_vol/adni_brain_vol").r
        < 0
    )
    assert read_test_association(large_output_directory, "z0", "adas13").n_subjects <= 32


def test_classification_metrics_match_test_predictions(large_output_directory):
    metrics = (
        read_group_table(large_output_directory, "classification")
        .query("task == 'AD_vs_CN'")
        .set_index(["features", "metric"])
        .value
    )
    assert {"z0", "z1", "all_latents", "adas13", "age_sex_site", "ridge"} <= set(
        metrics.index.levels[0]
    )
    predictions = read_group_table(large_output_directory, "predictions").query(
        "task == 'AD_vs_CN' and features == 'z0'"
    )
    assert predictions.participant_id.is_unique
    assert set(
        read_group_table(large_output_directory, "latents")
        .set_index("scan")
        .split[predictions.scan]
    ) == {"test"}
    assert metrics["z0", "accuracy"] == pytest.approx(
        (predictions.truth == predictions.predicted).mean(), abs=1e-5
    )
    assert metrics["z0", "auc"] > 0.85


def test_headline_compares_best_ridge_with_paired_interval(large_output_directory):
    page = (large_output_directory / "group.html").read_text()
    balanced_accuracies = read_group_table(large_output_directory, "classification").query(
        "metric == 'balanced_accuracy'"
    )
    for task, rows in (
        read_group_table(large_output_directory, "baselines")
        .query("metric == 'balanced_accuracy'")
        .groupby("target")
    ):
        values = balanced_accuracies.query("task == @task").set_index("features").value
        best_baseline = values.filter(regex="^ridge").idxmax()
        row = rows.set_index("baseline").loc[best_baseline]
        assert row.difference == pytest.approx(values["z0"] - values[best_baseline], abs=1e-5)
        assert row.ci_low <= row.difference <= row.ci_high
        line = re.search(f"<li>{task.replace('_vs_', ' against ')}.*?</li>", page)[0]
        assert f"gives {values[best_baseline]:.2f}" in line
        assert f"({row.ci_low:.2f}\xa0to\xa0{row.ci_high:.2f})" in line
    row = read_group_table(large_output_directory, "baselines").query("target == 'adas13'").iloc[0]
    assert (row.value, row.baseline_value) == pytest.approx(
        [
            read_test_association(large_output_directory, name, "adas13").r
            for name in ("z0", "ridge_adas13")
        ],
        abs=1e-4,
    )


def test_glm_maps_recover_simulated_pattern(large_bids_directory, large_output_directory):
    true_pattern = load_voxels(large_bids_directory / "sourcedata" / "truth" / "pattern-AD.nii.gz")[
        ::2, ::2, ::2
    ]
    decoded, observed, p_values = (
        load_voxels(
            find_single_file(large_output_directory, f"*contrast-z0_desc-{name}_statmap.nii.gz")
        )
        for name in ("decoded_stat-effect", "observed_stat-effect", "observed_stat-pFWE")
    )
    assert (
        min(
            compute_pearson_r(effect[decoded != 0], true_pattern[decoded != 0])
            for effect in (decoded, observed)
        )
        > 0.65
    )
    assert np.mean(p_values[true_pattern < -0.15] < 0.05) > 0.5
    assert read_group_table(large_output_directory, "agreement").r_held_out[0] > 0.4


def read_site_effects(output_directory):
    traversal = read_group_table(output_directory, "traversal")
    return traversal.query("variable == 'site'").set_index("latent")


def test_default_harmonization_removes_simulated_site_effect(large_output_directory):
    assert read_site_effects(large_output_directory).p_corrected.min() > 0.01
    row = read_group_table(large_output_directory, "sites").iloc[0]
    standard_error = np.sqrt(row.chance * (1 - row.chance) / row.n_subjects)
    assert row.balanced_accuracy < row.chance + 2 * standard_error


def test_traversal_detects_site_effect_without_harmonization(
    large_bids_directory, large_output_directory, tmp_path
):
    options = ("-d", large_output_directory, "--harmonize", "none", "--analysis", "traverse")
    run_cli(large_bids_directory, tmp_path, "group", *options)
    site_effects = read_site_effects(tmp_path)
    assert site_effects.p_corrected.min() < 1e-6
    assert site_effects.r["z0"] < 0.3
    assert read_group_table(tmp_path, "sites").balanced_accuracy[0] > 0.8


@pytest.mark.validation
def test_traversal_detects_residual_pose(small_bids_directory, small_output_directory, tmp_path):
    bids_directory = shutil.copytree(small_bids_directory, tmp_path / "bids")
    rng = np.random.default_rng(0)
    for path in bids_directory.rglob("*_pet.nii.gz"):
        image = nib.load(
            find_single_file(small_output_directory, path.name.replace("pet.", "*preproc_pet."))
        )
        shifted = ndimage.shift(image.get_fdata(), (0, 0, rng.uniform(-0.8, 0.8)), order=1)
        nib.Nifti1Image(shifted, image.affine).to_filename(path)
    run_cli(
        bids_directory,
        tmp_path / "out",
        "group",
        *FAST_GROUP_ARGS,
        "traverse",
        "--registration",
        "none",
    )
    unguided = read_group_table(tmp_path / "out", "traversal").query(
        "variable not in ('adas13', 'age')"
    )
    best = unguided.sort_values("p").iloc[0]
    assert best.variable == "shift_z"
    assert best.p_corrected < 0.05


def test_report_is_self_contained_and_starts_with_findings(large_output_directory):
    page = (large_output_directory / "group.html").read_text()
    for link in set(re.findall(r'(?:src|href)="(?!data:|#)([^"]*)', page)):
        path, _, fragment = link.partition("#")
        assert (large_output_directory / path).is_file()
        assert not fragment or f'id="{fragment}"' in (large_output_directory / path).read_text()
    assert (
        page.index("Simulated data")
        < page.index("severity biomarker z0 correlates")
        < page.index("<h2")
    )
    assert "bids_petvae_fetch" in page
    assert "collapsed" not in page
    assert "adas13 failed validation" not in page


def test_regional_effects_match_simulated_disease(
    large_bids_directory, shared_data, tmp_path, monkeypatch
):
    """Use rigid registration, under which the atlas must be transformed from the template."""
    monkeypatch.setenv("TEMPLATEFLOW_HOME", str(shared_data / "templateflow"))
    images = ("--resolution", 4, "--registration", "rigid", "--session-label", "M000")
    training_options = ("--epochs", 1, "--inner-folds", 0, "--permutations", 19)
    run_cli(
        large_bids_directory, tmp_path, "group", *images, *training_options, "--analysis", "glm"
    )
    for name in ("decoded_z0", "observed_z0"):
        means = (
            read_group_table(tmp_path, "regions")
            .query(f"map == '{name}'")
            .set_index("region")["mean"]
        )
        assert (
            max(means["Default mode network"], means["Hippocampus"])
            < -0.005
            < 0
            < means["Sensorimotor network"]
        )
    assert (
        read_group_table(tmp_path, "agreement").r_all[0] > 0.8
    )  # The privacy noise would halve this.
    assert "Hippocampus" in set(
        read_tsv(find_single_file(tmp_path / "sub-0001" / "ses-M000", "*regions.tsv")).region
    )


def test_sweep_finds_both_regimes_and_ablation_favors_guidance(
    large_bids_directory, large_output_directory, tmp_path
):
    output_directory = shutil.copytree(large_output_directory, tmp_path / "out")
    run_cli(
        large_bids_directory,
        output_directory,
        "group",
        "--analysis",
        "ablation",
        "--sweep",
        "latent-dim=4",
        "beta=0.001,10",
        "alpha=0.3",
    )
    sweep = read_group_table(output_directory, "sweep")
    assert list(sweep.regime) == ["stable", "collapsed"] * 2
    assert (sweep.query("diagram == 'guidance'").r_validation > 0).all()
    assert list(sweep.recommended) == [False, False, True, False]
    correlations = (
        read_group_table(output_directory, "ablation")
        .query("variable == 'adas13'")
        .set_index(["model", "latent"])
        .r
    )
    assert correlations["guided", "z0"] > abs(correlations["unguided", "z0"]) + 0.2
    assert correlations["unguided", "probe"] > abs(correlations["unguided", "z0"])


@pytest.mark.validation
def test_test_split_changes_no_trained_parameter(mutable_study, tmp_path):
    bids_directory, output_directory = mutable_study
    test_scans = read_group_table(output_directory, "latents").query("split == 'test'")
    images = [find_single_file(bids_directory, f"{scan}_pet.nii.gz") for scan in test_scans.scan]
    for participant_id, image in zip(test_scans.participant_id, images, strict=True):
        edit_tsv(
            find_single_file(bids_directory / participant_id, "*sessions.tsv"),
            lambda rows: rows.assign(adas13=50, age=60),
        )
        scan = nib.load(image)
        mirrored = scan.get_fdata()[::-1].astype(np.float32)
        nib.Nifti1Image(mirrored, scan.affine).to_filename(image)
    run_cli(bids_directory, tmp_path / "again", "group", *FAST_GROUP_ARGS)
    before, after = (
        read_saved_model(OutputPaths(directory)).exact_paths
        for directory in (output_directory, tmp_path / "again")
    )
    # The shared network differs, since every scan seeds its privacy noise.
    assert before["network"].read_bytes() == after["network"].read_bytes()
    assert before["norms"].read_bytes() != after["norms"].read_bytes()


def test_shuffled_labels_give_chance_and_warning(
    large_bids_directory, large_output_directory, tmp_path
):
    truth = read_truth(large_bids_directory).drop_duplicates("participant_id")
    shuffled = (
        truth[["adas13", "diagnosis"]]
        .sample(frac=1, random_state=0)
        .assign(participant_id=truth.participant_id.to_numpy())
    )
    storage.write_tsv(
        tmp_path / "shuffled.tsv",
        shuffled.rename(columns={"adas13": "score", "diagnosis": "label"}),
    )
    options = (
        "--clinical",
        tmp_path / "shuffled.tsv",
        "--guide",
        "score:severity",
        "--diagnosis-column",
        "label",
        *("--folds", 3, "--epochs", 2, "--session-label", "M000"),
    )
    output_directory = tmp_path / "out"
    run_cli(
        large_bids_directory,
        output_directory,
        "group",
        "-d",
        large_output_directory,
        *options,
        "--analysis",
        "associations",
        "classify",
    )
    correlations = (
        read_group_table(output_directory, "associations")
        .query("latent == 'z0' and variable == 'score'")
        .set_index("split")
    )
    assert correlations.r[["train", "cross-validated"]].abs().max() < 0.2
    aucs = read_group_table(output_directory, "classification").query(
        "metric == 'auc' and features in ['z0', 'all_latents', 'ridge']"
    )
    assert aucs.value.between(0.33, 0.67).all()
    assert "score failed validation" in (output_directory / "group.html").read_text()
    assert read_group_table(output_directory, "latents").severity_z.isna().all()
    assert "Severity:" not in (output_directory / "sub-0001.html").read_text()


@pytest.mark.parametrize("guide", ["MMSE", "adas13"])
@pytest.mark.validation
def test_patients_have_higher_z0_in_small_cross_validated_cohort(
    small_bids_directory, small_output_directory, tmp_path, guide
):
    options = ("--guide", guide, "--epochs", 1, "--analysis", "classify")
    run_cli(
        small_bids_directory,
        tmp_path,
        "group",
        "-d",
        small_output_directory,
        *LOW_RESOLUTION_ARGS,
        *options,
    )
    truth = read_truth(small_bids_directory)
    z0 = read_group_table(tmp_path, "latents").z0.groupby(truth.diagnosis).mean()
    assert z0["AD"] > z0["CN"] + 0.5  # out of fold, from networks trained on 18 participants
    predictions = read_group_table(tmp_path, "predictions").query(
        "task == 'AD_vs_CN' and features == 'z0'"
    )
    assert sorted(predictions.participant_id) == sorted(
        truth.participant_id[truth.diagnosis != "MCI"]
    )
    assert set(predictions.fold) == {1, 2, 3, 4, 5}


@pytest.mark.validation
def test_report_starts_with_collapse_warning(
    small_bids_directory, small_output_directory, tmp_path
):
    options = ("--beta", 100, "--epochs", 30, "--batch-size", 4)
    run_cli(
        small_bids_directory,
        tmp_path,
        "group",
        "-d",
        small_output_directory,
        *FAST_GROUP_ARGS,
        *options,
    )
    page = (tmp_path / "group.html").read_text()
    assert page.index("The model collapsed") < page.index('class="findings"')
