"""Detection of a missing attenuation correction from the voxels. All attenuation is simulated."""

import nibabel as nib
import numpy as np
import pytest

from benchmarks.attenuation_scans import (
    VOXEL_SIZE_MM,
    WATER_ATTENUATION_PER_MM,
    attenuate_by_depth,
    reconstruct_without_correction,
    render_label_map,
    resample_head,
)
from benchmarks.field_of_view import convert_series
from bids_petvae.config.settings import PreprocessingSettings
from bids_petvae.preprocessing.pipeline import preprocess_scan
from bids_petvae.preprocessing.registration.affine import ImagePyramid, assess_alignment
from bids_petvae.preprocessing.volume import Volume
from bids_petvae.reporting.checks import MIN_TEMPLATE_CORRELATION
from bids_petvae.simulation.design import CohortDesign
from bids_petvae.simulation.participants import draw_visits
from bids_petvae.simulation.scanner import build_builtin_anatomy, render_scan
from bids_petvae.space.grid import Grid
from bids_petvae.space.target import build_builtin_target, compute_brain_mask
from tests.preprocessing.images import mark_validation, raises_exclusion, run_preprocessing

ATTENUATION_MODELS = {
    "depth": attenuate_by_depth,
    "line integral": reconstruct_without_correction,
    "scatter": lambda activity, mask: reconstruct_without_correction(activity, mask, 0.3),
}


def assert_good_fit(image, tracer):
    result = run_preprocessing(image, tracer=tracer)
    pyramid = ImagePyramid.from_volume(Volume.from_array(image.get_fdata(dtype="f4"), image.affine))
    target = build_builtin_target() if tracer == "FDG" else None
    assert assess_alignment(pyramid, target, result.to_native).template_correlation > 0.7
    assert result.quality["fit"] > MIN_TEMPLATE_CORRELATION


def simulate_scan(diagnosis, severity, tracer="FDG"):
    design = CohortDesign(1, 41, {diagnosis: 1}, visits=1, voxel_size=4, tracer=tracer)
    visit = draw_visits(design).iloc[0].to_dict() | {"severity": severity}
    return resample_head(render_scan(visit, build_builtin_anatomy(), design)[0])


def attenuate_image(image, model, tracer="FDG", has_scalp=True, is_masked=False):
    """Preprocess ``image``, which must be accepted, and return it attenuated by ``model``."""
    to_native = run_preprocessing(image, tracer=tracer).to_native
    template_mask = compute_brain_mask(Grid())
    voxel_indices = np.moveaxis(np.indices(image.shape), 0, -1)
    to_template = np.linalg.solve(to_native @ Grid().affine, image.affine)
    indices = nib.affines.apply_affine(to_template, voxel_indices).round().astype(int)
    indices = indices.clip(0, np.subtract(template_mask.shape, 1))
    mask = template_mask[*np.moveaxis(indices, -1, 0)]
    activity = image.get_fdata(dtype=np.float32) * (mask | has_scalp)
    attenuated = ATTENUATION_MODELS[model](activity, mask)
    return nib.Nifti1Image(attenuated * mask if is_masked else attenuated, image.affine)


def assert_rejected(image, tracer="FDG"):
    with raises_exclusion("no_attenuation_correction"):
        run_preprocessing(image, tracer=tracer)


def test_reconstruction_preserves_attenuated_counts_of_central_source():
    x, y, _ = np.indices((64, 64, 1)) - 31.5
    radius_mm = VOXEL_SIZE_MM * np.hypot(x, y)
    activity = (radius_mm < 10).astype(np.float32)
    reconstructed = reconstruct_without_correction(activity, radius_mm < 70)
    water_path_mm = 2 * (70 + 14) + 2 * 6 * 0.5  # Bone attenuates 50% more than water.
    expected = np.exp(-WATER_ATTENUATION_PER_MM * water_path_mm)
    assert reconstructed.sum() / activity.sum() == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("model", mark_validation(ATTENUATION_MODELS))
@pytest.mark.parametrize(
    "options", mark_validation([{}, {"has_scalp": False}, {"is_masked": True}]), ids=str
)
def test_preprocess_rejects_uncorrected_control(model, options):
    assert_rejected(attenuate_image(simulate_scan("CN", 0), model, **options))


@pytest.mark.parametrize("diagnosis", ["AD", "DLB", "bvFTD"])
@pytest.mark.validation
def test_preprocess_rejects_severe_disease_only_if_uncorrected(diagnosis):
    assert_rejected(attenuate_image(simulate_scan(diagnosis, 2.5), "line integral"))


@pytest.mark.parametrize("tracer", mark_validation(["AV45", "MK6240"]))
def test_preprocess_rejects_other_tracer_only_if_uncorrected(tracer):
    image = simulate_scan("AD", 2, tracer)
    assert_rejected(attenuate_image(image, "line integral", tracer), tracer)


def test_allow_uncorrected_accepts_uncorrected_image():
    image = attenuate_image(simulate_scan("CN", 0), "line integral")
    settings = PreprocessingSettings(resolution=6)
    result = preprocess_scan(image, {}, build_builtin_target(), settings, allow_uncorrected=True)
    assert result.quality["coverage"] > 0.99


@pytest.mark.parametrize("model", ["depth", "line integral"])
@pytest.mark.parametrize("name", ["cnpet", "dellarosa", "magia"])
@pytest.mark.validation
def test_preprocess_rejects_real_mean_only_if_uncorrected(shared_data, name, model):
    image = resample_head(nib.load(shared_data / "fdg" / f"{name}_fdg_template.nii.gz"))
    assert_rejected(attenuate_image(image, model))


@pytest.mark.parametrize("number", ["01", "05", "06", "15"])
@pytest.mark.validation
def test_preprocess_rejects_large_ventricles_only_if_uncorrected(shared_data, number):
    path = shared_data / "anatomy" / "synthseg" / f"training_seg_{number}.nii.gz"
    assert_rejected(attenuate_image(resample_head(render_label_map(path)), "line integral"))


@pytest.mark.parametrize(
    ("name", "tracer"),
    [
        ("fdg/rogeau_control_mean", "FDG"),
        ("fdg/rogeau_dlb_mean", "FDG"),
        ("tracers/florbetapir_negative_mean", "AV45"),
        ("tracers/florbetapir_positive_mean", "AV45"),
        ("tracers/flortaucipir_mean", "AV1451"),
    ],
)
@pytest.mark.validation
def test_preprocess_accepts_real_mean(shared_data, name, tracer):
    image = resample_head(nib.load(shared_data / f"{name}.nii.gz"))
    assert_good_fit(image, tracer)


@pytest.mark.parametrize("name", ["ge_whole_brain", "ge_vertex_cut_off"])
@pytest.mark.validation
def test_preprocess_accepts_real_series(shared_data, tmp_path, name):
    image = convert_series(shared_data / "dicom" / f"{name}.tar.xz", tmp_path)
    assert_good_fit(image, "FDG")
