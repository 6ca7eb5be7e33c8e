"""Subtypes and individual disease maps of an end-to-end run."""

import numpy as np
import pytest

from bids_petvae import load_model
from bids_petvae.space.anatomy import compute_region_mask
from tests.runs import (
    compute_pearson_r,
    find_single_file,
    load_voxels,
    read_group_table,
    read_truth,
)


@pytest.fixture(scope="module")
def rows(longitudinal_bids_directory, longitudinal_output_directory):
    truth = read_truth(longitudinal_bids_directory)[["scan", "severity", "variant", "age"]]
    return read_group_table(longitudinal_output_directory, "latents").merge(truth)


def test_patients_have_subtype_and_controls_have_none(rows, longitudinal_output_directory):
    subtypes = read_group_table(longitudinal_output_directory, "subtypes")
    probabilities = rows.filter(regex="^p_subtype_")
    assert list(probabilities) == [f"p_subtype_{number}" for number in subtypes.subtype]
    assert rows.subtype[rows.severity > 0.9].notna().mean() >= 0.85
    assert rows.subtype[rows.severity < 0.15].notna().mean() < 0.1
    has_subtype = rows.subtype.notna()
    assert (probabilities[has_subtype].to_numpy().argmax(1) + 1 == rows.subtype[has_subtype]).all()
    counts = rows.drop_duplicates("participant_id").subtype.value_counts().sort_index()
    assert list(subtypes.n_subjects) == list(counts)
    assert len(list(longitudinal_output_directory.glob("group/subtypes/*.nii.gz"))) == 3 * len(
        subtypes
    )


def test_single_pattern_cohort_has_one_subtype(large_output_directory):
    assert len(read_group_table(large_output_directory, "subtypes")) == 1
    assert "One subtype was found" in (large_output_directory / "group.html").read_text()


def test_disease_map_matches_true_loss_and_counterfactual(
    rows, longitudinal_bids_directory, longitudinal_output_directory
):
    model = load_model(longitudinal_output_directory / "group/model")
    mask = model.intensity.mask
    matched_correlations = []
    mismatched_correlations = []
    patients = rows.drop_duplicates("participant_id").query("severity > 0.8").head(12)
    losses = [
        load_voxels(find_single_file(longitudinal_bids_directory, f"{scan}_loss.nii.gz"))[mask]
        for scan in patients.scan
    ]
    for index, scan in enumerate(patients.scan):
        volume = load_voxels(
            find_single_file(longitudinal_output_directory, f"{scan}_*preproc_pet.nii.gz")
        )
        maps = {
            name: image.get_fdata()[mask]
            for name, image in model.score_preprocessed(volume).maps.items()
        }
        is_measured = np.isfinite(maps["hypometabolism"])
        matched_correlations.append(
            compute_pearson_r(maps["hypometabolism"][is_measured], losses[index][is_measured])
        )
        mismatched_correlations.append(
            compute_pearson_r(maps["hypometabolism"][is_measured], losses[index - 1][is_measured])
        )
        restored = maps["counterfactual"] * (1 + maps["hypometabolism"])
        np.testing.assert_allclose(
            restored[is_measured], model.intensity(volume)[mask][is_measured], atol=1e-3
        )
    assert np.median(matched_correlations) > max(0.75, np.median(mismatched_correlations) + 0.1)


@pytest.mark.parametrize("lobe", ["occipital", "frontal"])
def test_disease_map_shows_lobe_that_no_training_scan_had(
    rows, longitudinal_output_directory, lobe
):
    model = load_model(longitudinal_output_directory / "group/model")
    lobe_mask = compute_region_mask([f"{lobe.capitalize()} lobe"], model.intensity.grid)
    detections = []
    controls = rows.drop_duplicates("participant_id").query("severity < 0.15")
    for scan, age in controls[["scan", "age"]].head(20).to_numpy():
        volume = load_voxels(
            find_single_file(longitudinal_output_directory, f"{scan}_*preproc_pet.nii.gz")
        )
        results = (
            model.score_preprocessed(volume * (1 - loss * lobe_mask), age) for loss in (0, 0.18)
        )
        maps = (result.maps["hypometabolism"].get_fdata() for result in results)
        detections.append([np.nanmean(change[lobe_mask]) < -0.05 for change in maps])
    false_positive_rate, sensitivity = np.mean(detections, 0)
    assert false_positive_rate <= 0.1
    assert sensitivity >= 0.7


@pytest.mark.parametrize("lobe", ["occipital", "frontal"])
def test_atypical_features_name_affected_lobe(rows, longitudinal_output_directory, lobe):
    model = load_model(longitudinal_output_directory / "group/model")
    lobe_mask = compute_region_mask([f"{lobe.capitalize()} lobe"], model.intensity.grid)
    detections = []
    controls = rows.drop_duplicates("participant_id").query("severity < 0.15")
    for scan, age in controls[["scan", "age"]].head(20).to_numpy():
        volume = load_voxels(
            find_single_file(longitudinal_output_directory, f"{scan}_*preproc_pet.nii.gz")
        )
        results = (
            model.score_preprocessed(volume * (1 - loss * lobe_mask), age) for loss in (0, 0.18)
        )
        detections.append(
            [f"{lobe} lobes" in " ".join(result.atypical_features) for result in results]
        )
    false_positive_rate, sensitivity = np.mean(detections, 0)
    assert false_positive_rate <= 0.1
    assert sensitivity >= 0.7
