"""The norms of tissue uptake, its reference level, and the quantity that old models retain."""

from dataclasses import replace
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

from bids_petvae import load_model
from bids_petvae.config.tracers import get_tracer
from bids_petvae.measures.calibration import Calibration
from bids_petvae.measures.deviation_map import smooth_tissue_uptake
from bids_petvae.measures.fdg_indices import TISSUE_KEY, Indices
from bids_petvae.measures.fitting_inputs import MeasureInputs
from bids_petvae.measures.reference_level import divide_by_spared_level
from bids_petvae.measures.regional_z import build_region_table
from bids_petvae.measures.scoring_inputs import ScanInputs
from bids_petvae.measures.uptake_norms import add_uptake_norms
from bids_petvae.model.serialization import decode_calibration, encode_calibration
from bids_petvae.privacy.shared_copy import Perturber
from bids_petvae.space.anatomy import (
    compute_label_fractions,
    compute_region_mask,
    compute_region_weights,
)
from bids_petvae.space.standard import STANDARD_GRID, StandardScan, get_standard_mask
from bids_petvae.space.tissue_uptake import get_gray_matter_weights
from tests.measures.test_standard_measures import draw_uptake, make_scan
from tests.model.test_directory import FORMAT_1_DIRECTORY

CONTROL_COUNT = 40
LESION = ["Frontal lobe", "Parietal lobe"]


def make_control_inputs(tracer="FDG"):
    table = pd.DataFrame({"participant_id": range(CONTROL_COUNT), "diagnosis": "CN", "age": np.nan})
    design = SimpleNamespace(table=table, variables=SimpleNamespace(control="CN"))
    uptake = draw_uptake(CONTROL_COUNT, 0)
    inputs = MeasureInputs(design, 2 * uptake, uptake[:, :1], 0, get_tracer(tracer))
    vars(inputs)["tissue_uptake"] = uptake
    return inputs


@pytest.fixture(scope="module")
def calibration():
    return add_uptake_norms(Calibration(), make_control_inputs(), None, None)


def test_tissue_norms_give_new_controls_unit_variance(calibration):
    regional_z = []
    voxel_z = []
    for uptake in draw_uptake(30, 1):
        scan = divide_by_spared_level(make_scan(uptake), calibration.level_norm)
        regional_z.append(build_region_table(scan, None, calibration.regional_norm, np.nan).z)
        z = calibration.voxel_norm.compute_z(smooth_tissue_uptake(scan.uptake), np.nan)
        voxel_z.append(z)
    assert np.std(regional_z) == pytest.approx(1, abs=0.1)
    assert np.std(voxel_z) == pytest.approx(1, abs=0.1)


def test_divide_by_spared_level_ignores_deficit(calibration):
    uptake = 1 - 0.2 * compute_region_weights(LESION)
    relative_uptake = uptake / (uptake @ get_gray_matter_weights())
    scan = divide_by_spared_level(make_scan(relative_uptake), calibration.level_norm)
    assert relative_uptake.max() > 1.05
    assert scan.uptake.max() == pytest.approx(1, abs=0.01)


def test_divide_by_spared_level_ignores_unmeasured_regions(calibration):
    uptake = 1 + 0.5 * compute_region_weights(["Cerebellum"])
    scan = divide_by_spared_level(make_scan(uptake, ["Cerebellum"]), calibration.level_norm)
    assert scan.uptake.min() == pytest.approx(1, abs=0.02)


def test_shared_calibration_retains_its_quantity(calibration):
    shared = Perturber(np.zeros(1)).perturb(calibration)
    restored = decode_calibration(encode_calibration(shared), [])
    assert restored.has_tissue_norms
    assert not np.array_equal(restored.level_norm.mean, calibration.level_norm.mean)
    assert not decode_calibration(encode_calibration(Calibration()), []).has_tissue_norms


def test_add_uptake_norms_fits_amyloid_on_model_grid():
    volumes = np.random.default_rng(0).normal(5, 1, (CONTROL_COUNT, 3, 3, 3))
    mask = np.ones((3, 3, 3), bool)
    fitted = add_uptake_norms(Calibration(), make_control_inputs("AV45"), volumes, mask)
    assert not fitted.has_tissue_norms
    assert fitted.level_norm is None
    np.testing.assert_allclose(fitted.voxel_norm.unadjusted.mean, np.full(27, 5), atol=0.6)


def test_meta_roi_retains_centers_of_format_2():
    points = np.argwhere(get_standard_mask()) * 4 + STANDARD_GRID.affine[:3, 3]
    is_lesion = np.linalg.norm(points - (2, -42, 29), axis=1) <= 12
    scan = StandardScan(1 - 0.5 * is_lesion, np.ones(compute_label_fractions().shape[1], bool))
    arrays = Indices().to_arrays()
    current = Indices.from_arrays(arrays)
    del arrays[TISSUE_KEY]
    stored = Indices.from_arrays(arrays)
    assert current.reads_tissue_uptake()
    assert not stored.reads_tissue_uptake()
    assert stored == replace(current, is_format_2=True)
    assert current.compute_scores(scan, [], np.nan)["meta_roi"] == pytest.approx(0.9)
    assert stored.compute_scores(scan, [], np.nan)["meta_roi"] > 0.91


def test_score_with_tissue_norms_locates_deficit_and_masks_unmeasured_voxels():
    model = load_model(FORMAT_1_DIRECTORY)
    grid = model.intensity.grid
    volume = nib.load(FORMAT_1_DIRECTORY.parent / "scan-for-format-1.nii.gz").get_fdata()
    inputs = make_control_inputs()
    vars(inputs)["tissue_uptake"] *= ScanInputs(model.context, volume).tissue.uptake
    model = replace(model, calibration=add_uptake_norms(model.calibration, inputs, None, None))
    is_lesion = compute_region_mask(["Left inferior parietal", "Left supramarginal"], grid)
    is_measured = np.indices(grid.shape)[2] * grid.resolution < 142

    result = model.score_preprocessed(volume * (1 - 0.3 * is_lesion) * is_measured)

    z = result.maps["deviation"].get_fdata()
    mask = model.intensity.mask
    assert np.nanmean(z[mask & is_lesion]) < -4
    assert abs(np.nanmedian(z[mask & ~is_lesion])) < 0.5
    assert np.isnan(z[mask & ~is_measured]).all()
    lowest_regions = result.regions.nsmallest(2, "z").region
    assert set(lowest_regions) == {"Left inferior parietal", "Left supramarginal"}
    assert np.nanmin(result.surface["z"]) < -4
