"""The standard measures and regional z, on maps with a known lesion."""

from dataclasses import replace
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from bids_petvae.config import tracers
from bids_petvae.measures import regional_z
from bids_petvae.measures.control_ranges import ControlRanges
from bids_petvae.measures.fdg_indices import (
    Indices,
    compute_cingulate_island_ratio,
    compute_meta_roi,
    select_pattern_classes,
)
from bids_petvae.measures.fitting_inputs import MeasureInputs
from bids_petvae.measures.registry import fit_measures
from bids_petvae.privacy.shared_copy import Perturber
from bids_petvae.space.anatomy import compute_label_fractions, compute_region_weights
from bids_petvae.space.grid import Grid
from bids_petvae.space.reference_regions import compute_reference_weights
from bids_petvae.space.standard import StandardScan, compute_standard_uptake

DISEASE = ("Precuneus", "Inferior parietal", "Middle temporal")


def make_scan(uptake, unmeasured=()):
    return StandardScan(uptake, compute_region_weights(unmeasured) < 0.2)


def draw_uptake(count, seed):
    """Return uniform brains whose regions and voxels each vary by 3%."""
    rng = np.random.default_rng(seed)
    fractions = compute_label_fractions()
    regional = rng.standard_normal((count, len(fractions)), np.float32) @ fractions
    return 1 + 0.03 * (regional + rng.standard_normal(regional.shape, np.float32))


def make_inputs(loss, class_size=30):
    table = pd.DataFrame(
        {"participant_id": range(2 * class_size), "diagnosis": ["CN", "AD"] * class_size}
    )
    uptake = draw_uptake(len(table), 0)
    uptake[1::2] *= 1 - loss * compute_region_weights(DISEASE)
    variables = SimpleNamespace(control="CN", classes=("CN", "AD"))
    design = SimpleNamespace(table=table, variables=variables)
    inputs = MeasureInputs(design, uptake, uptake[:, :1], 0)
    vars(inputs)["tissue_uptake"] = uptake  # which is also what the tests score
    return inputs


def test_meta_roi_uses_brighter_half_of_reference():
    reference = compute_reference_weights("pons-vermis")
    uptake = np.where(reference > 0, 2.0, 3.0)
    uptake[compute_region_weights(["Vermis"]) > 0.5] = 0.1  # which is the smaller part
    assert compute_meta_roi(make_scan(uptake)) == pytest.approx(1.5)
    assert np.isnan(compute_meta_roi(make_scan(uptake, ["Brainstem"])))


def test_cingulate_island_ratio_is_higher_in_real_dlb(shared_data):
    control, dlb = (
        compute_standard_uptake(np.nan_to_num(Grid().resample(nib.load(path))), Grid(), np.eye(4))
        for path in (shared_data / f"fdg/rogeau_{name}_mean.nii.gz" for name in ("control", "dlb"))
    )
    assert compute_cingulate_island_ratio(make_scan(dlb)) > 1.03 * compute_cingulate_island_ratio(
        make_scan(control)
    )


@pytest.mark.parametrize(("loss", "low", "high"), [(0.1, 0.95, 1.01), (0, 0.25, 0.72)])
def test_out_of_fold_indices_detect_only_true_disease(loss, low, high):
    inputs = make_inputs(loss)
    _, scores = Indices.fit(inputs)
    for name in ("hci", "ssm_score"):
        assert low < roc_auc_score(inputs.design.table.diagnosis == "AD", scores[name]) < high


def test_stored_patterns_score_new_scans_and_carry_noise():
    fitted, _ = Indices.fit(make_inputs(0.1))
    shared_arrays = Perturber(np.zeros(1)).perturb(fitted).to_arrays()
    stored = Indices.from_arrays(shared_arrays)
    new_uptake = draw_uptake(40, 1)
    new_uptake[20:] *= 1 - 0.1 * compute_region_weights(DISEASE)
    scores = pd.DataFrame(
        [stored.compute_scores(make_scan(uptake), np.zeros(1), np.nan) for uptake in new_uptake]
    )
    assert abs(scores.ssm_score[:20].mean()) < 0.7 < 2.5 < scores.ssm_score[20:].mean()
    assert roc_auc_score(np.arange(40) >= 20, scores.hci) > 0.95
    for name in ("deficit", "covariance", "controls_mean", "controls_spread", "ssm_mean"):
        assert not np.allclose(shared_arrays[name], fitted.to_arrays()[name], atol=0)


def test_indices_fit_handles_small_cohort_and_other_tracer():
    inputs = make_inputs(0.1, class_size=12)
    ratios, scores = Indices.fit(inputs)
    ratio_scores = Indices.from_arrays(ratios.to_arrays()).compute_scores(
        make_scan(inputs.uptake[0]), np.zeros(1), 70
    )
    assert scores is None
    assert list(pd.Series(ratio_scores).dropna().index) == ["meta_roi", "cingulate_island"]
    assert Indices.fit(replace(inputs, tracer=tracers.get_tracer("AV45"))) is None


def test_select_pattern_classes_prefers_ad():
    names = ("HC", "DLB", "Alzheimer's disease")
    table = pd.DataFrame({"participant_id": range(60), "diagnosis": names * 20})
    assert select_pattern_classes(table, names) == [names[2]]
    assert select_pattern_classes(table[:30], names) == list(names[1:])


@pytest.fixture(scope="module")
def aging_controls():
    """Return a norm of controls whose insula loses 1% a year, and their sampling function."""

    def draw_controls(ages, seed):
        return draw_uptake(len(ages), seed) * (
            1 - np.outer(ages - 70, compute_region_weights(["Insula"])) / 100
        )

    ages = np.linspace(60, 80, 80)
    values = regional_z.compute_regional_values(draw_controls(ages, 2), None)
    return regional_z.fit_regional_norm(values, ages), draw_controls


def test_regional_z_is_standard_for_new_controls(aging_controls):
    norm, draw_controls = aging_controls
    ages = np.tile([60.0, 80.0], 50)
    tables = [
        regional_z.build_region_table(make_scan(uptake), None, norm, age)
        for uptake, age in zip(draw_controls(ages, 3), ages, strict=True)
    ]
    rows = pd.concat(tables)
    assert 0.9 < rows.z.std() < 1.1
    assert 0.9 < rows.asymmetry_z.std() < 1.1
    assert rows.query("pair == 'Insula'").z.std() < 1.25
    false_positive_count = (rows.z < -regional_z.ABNORMAL_REGION_Z).sum() / len(tables)
    assert false_positive_count == pytest.approx(
        regional_z.compute_expected_false_positives(tables[0]), abs=0.2
    )


def test_region_table_locates_lesion_and_masks_unmeasured_region(aging_controls):
    norm, _ = aging_controls
    uptake = 1 - 0.2 * compute_region_weights(["Left precuneus"])
    table = regional_z.build_region_table(
        make_scan(uptake, ["Right cerebellar cortex"]), None, norm, 70
    )
    table = table.set_index("region")
    assert table.z.idxmin() == table.asymmetry_z.idxmin() == "Left precuneus"
    assert table.z.min() < -4
    assert table.asymmetry_z["Right precuneus"] > 3
    assert list(table.index[table.z.isna()]) == ["Right cerebellar cortex"]
    assert np.isnan(table.asymmetry_z[["Left cerebellar cortex", "Pons"]]).all()


def test_region_table_clips_age_to_control_range(aging_controls):
    norm, _ = aging_controls
    flat = make_scan(np.ones(compute_label_fractions().shape[1]))
    young, edge = (
        regional_z.build_region_table(flat, None, norm, age)
        for age in (25, norm.by_age.clip_covariate(25))
    )
    pd.testing.assert_frame_equal(young, edge)
    assert young.z.notna().all()


def test_region_table_divides_by_reference_region():
    pons = compute_reference_weights("pons")
    table = regional_z.build_region_table(make_scan(1 + (pons > 0)), pons / pons.sum(), None, 70)
    assert table.set_index("region").uptake["Left precuneus"] == pytest.approx(0.5)
    assert table.z.isna().all()


def test_control_ranges_cover_new_controls_and_survive_storage():
    inputs = make_inputs(0.15)
    (indices, ranges), _ = fit_measures(inputs, [Indices, ControlRanges])
    stored = ControlRanges.from_arrays(ranges.to_arrays())
    patient = indices.compute_scores(make_scan(inputs.uptake[1]), None, np.nan)
    controls = pd.DataFrame(
        indices.compute_scores(make_scan(uptake), None, np.nan) for uptake in draw_uptake(100, 7)
    )
    for name in controls:
        assert stored.compute_range(name) == ranges.compute_range(name)
        assert controls[name].between(*stored.compute_range(name)).mean() > 0.85
    assert patient["hci"] > stored.compute_range("hci")[1]
    assert patient["meta_roi"] < stored.compute_range("meta_roi")[0]
