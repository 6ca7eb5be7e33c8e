"""The quality metric ``fit`` follows registration errors, and not regional disease."""

import numpy as np
import pytest

from benchmarks.registration_scans import (
    INVALID_SCAN_KINDS,
    build_head_transform,
    simulate_invalid_scan,
)
from bids_petvae.preprocessing.registration.affine import (
    ImagePyramid,
    assess_alignment,
    register_affine,
)
from bids_petvae.preprocessing.volume import Volume
from bids_petvae.reporting.checks import MIN_TEMPLATE_CORRELATION
from bids_petvae.space.anatomy import compute_region_mask
from bids_petvae.space.target import build_builtin_target
from tests.preprocessing.images import TEST_GRID, get_head_image, render_head, run_preprocessing


def assess_head(data, to_native):
    pyramid = ImagePyramid.from_volume(Volume.from_array(data, TEST_GRID.affine))
    return assess_alignment(pyramid, build_builtin_target(), to_native)


def test_local_correlation_ignores_regional_deficit():
    lobes = compute_region_mask(["Parietal lobe", "Lateral temporal lobe"], TEST_GRID)
    deficit = 0.5 * TEST_GRID.smooth(lobes.astype(np.float32), 20)
    control = assess_head(render_head(), np.eye(4))
    patient = assess_head(render_head() * (1 - deficit), np.eye(4))
    template_change = control.template_correlation - patient.template_correlation
    assert abs(control.local_correlation - patient.local_correlation) < template_change / 3


@pytest.mark.parametrize(
    "pose", [((0, 0, 0), (0, 10, 0), 1), ((15, 0, 0), (0, 0, 0), 1), ((0, 0, 0), (0, 0, 0), 1.1)]
)
def test_local_correlation_flags_misregistration(pose):
    alignment = assess_head(render_head(), build_head_transform(*pose))
    assert alignment.local_correlation < MIN_TEMPLATE_CORRELATION


def test_preprocess_reports_local_correlation_as_fit():
    result = run_preprocessing(TEST_GRID.create_image(render_head()))
    expected = assess_head(render_head(), result.to_native).local_correlation
    assert result.quality["fit"] == pytest.approx(expected, abs=1e-4)
    assert expected > 0.9


@pytest.mark.validation
@pytest.mark.parametrize("kind", INVALID_SCAN_KINDS[4:])
def test_local_correlation_flags_invalid_image(kind):
    image = simulate_invalid_scan(kind, get_head_image(), np.random.default_rng(0))
    pyramid = ImagePyramid.from_volume(Volume.from_array(image.get_fdata(dtype="f4"), image.affine))
    assert register_affine(pyramid, build_builtin_target()).local_correlation < 0.4
