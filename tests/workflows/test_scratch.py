"""Masking the scratch volumes changes no result, and the main process imports no torch."""

import subprocess
import sys

import numpy as np
import pytest

from bids_petvae.preprocessing.harmonization import Scanner
from bids_petvae.preprocessing.intensity import IntensityNormalizer
from bids_petvae.space.grid import Grid
from bids_petvae.space.standard import resample_to_standard
from bids_petvae.space.target import compute_brain_mask
from bids_petvae.workflows import scratch
from tests.runs import FAST_GROUP_ARGS, build_arguments, compute_result_digests, run_cli


@pytest.mark.validation
def test_full_volume_store_gives_same_results(
    small_bids_directory, small_output_directory, tmp_path, monkeypatch
):
    monkeypatch.setattr(scratch, "compute_standard_support", lambda grid: np.ones(grid.shape, bool))
    run_cli(small_bids_directory, tmp_path, "group", *FAST_GROUP_ARGS)
    assert compute_result_digests(tmp_path) == compute_result_digests(small_output_directory)


@pytest.mark.parametrize("resolution", [2, 3, 6])
def test_masked_store_contains_standard_measure_voxels(resolution, tmp_path, monkeypatch):
    grid = Grid(resolution)
    mask = compute_brain_mask(grid)
    image = np.random.default_rng(0).uniform(1, 2, grid.shape).astype(np.float32)
    intensity = IntensityNormalizer("global-mean", 0, grid, mask, image[mask])
    monkeypatch.setattr(scratch.CohortImages, "read_preprocessed", lambda *_: image)
    images = scratch.CohortImages(
        None, tmp_path, {"scan": "digest"}, 1, brain_only=True, scanners={"scan": Scanner()}
    )
    stored = images.open_model_inputs(["scan"], intensity)
    assert stored.path.stat().st_size < 0.4 * intensity(image).nbytes
    actual, expected = (
        resample_to_standard(volume, grid, np.eye(4))
        for volume in (stored[[0]][0], intensity(image))
    )
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.validation
def test_main_process_does_not_import_torch(small_bids_directory, tmp_path):
    code = """if True:
        import sys
        from bids_petvae.cli.main import main
        assert main(sys.argv[1:]) == 0
        assert "torch" not in sys.modules"""
    arguments = build_arguments(
        small_bids_directory, tmp_path, "group", *FAST_GROUP_ARGS, "--nprocs", 2, "--device", "cpu"
    )
    subprocess.run([sys.executable, "-c", code, *arguments], check=True)
    assert (tmp_path / "group.html").exists()
