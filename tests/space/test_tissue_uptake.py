"""Tissue uptake, on the template with known warps and deficits."""

import numpy as np

from bids_petvae.config.tracers import get_tracer
from bids_petvae.space.anatomy import compute_region_weights
from bids_petvae.space.brain_box import get_brain_box
from bids_petvae.space.grid import Grid
from bids_petvae.space.reference_regions import compute_reference_weights
from bids_petvae.space.standard import compute_standard_uptake, get_standard_mask
from bids_petvae.space.target import GRAY_TO_WHITE_RATIO, build_builtin_target, load_tissue_maps
from bids_petvae.space.tissue_uptake import (
    estimate_tissue_uptake,
    fit_displacement,
    get_gray_matter_weights,
)


def render_uptake(shift_mm=0.0):
    to_target = np.eye(4)
    to_target[1, 3] = shift_mm
    volume = Grid().resample(build_builtin_target(), to_target)
    return compute_standard_uptake(volume, Grid(), np.eye(4))


def compute_gray_rms(values):
    return np.sqrt(np.square(values) @ get_gray_matter_weights())


def test_fit_displacement_recovers_shift():
    displacement_mm = 4 * fit_displacement(render_uptake(3)) @ get_gray_matter_weights()
    np.testing.assert_allclose(displacement_mm, [0, -3, 0], atol=0.75)


def test_estimate_tissue_uptake_reduces_error_from_misregistration():
    scans = np.array([render_uptake(), render_uptake(3)])
    aligned, shifted = estimate_tissue_uptake(scans)
    raw_error = compute_gray_rms(scans[1] - scans[0]) / (scans[0] @ get_gray_matter_weights())
    assert compute_gray_rms(shifted - aligned) < 0.7 * raw_error


def test_estimate_tissue_uptake_retains_gray_matter_deficit():
    lobe = compute_region_weights(["Parietal lobe"])
    gray, white = load_tissue_maps()
    is_posterior_superior = np.zeros(gray.shape, np.float32)
    is_posterior_superior[:, :52, 44:] = 1
    volume = GRAY_TO_WHITE_RATIO * gray * (1 - 0.2 * is_posterior_superior) + white
    patient = compute_standard_uptake(Grid().smooth(volume, 8), Grid(), np.eye(4))
    control_map, patient_map = estimate_tissue_uptake(np.array([render_uptake(), patient]))
    frontal = compute_region_weights(["Frontal lobe"])
    parietal_ratio = (patient_map @ lobe) / (control_map @ lobe)
    frontal_ratio = (patient_map @ frontal) / (control_map @ frontal)
    assert 0.15 < 1 - parietal_ratio / frontal_ratio < 0.22


def test_estimate_tissue_uptake_returns_suvr_for_amyloid():
    uptake = render_uptake()
    reference = compute_reference_weights("cerebellum")
    weights = reference / reference.sum()
    actual = estimate_tissue_uptake(uptake, get_tracer("AV45"), weights)
    np.testing.assert_allclose(actual, uptake / (uptake @ weights), rtol=1e-5)


def test_render_volume_places_values_in_standard_mask():
    uptake = render_uptake()
    volume = get_brain_box().render_volume(uptake)
    np.testing.assert_array_equal(volume[get_standard_mask()], uptake)
    assert volume.min() == uptake.min()
