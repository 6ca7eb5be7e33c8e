"""Previews of files that preprocessing rejects."""

import nibabel as nib
import numpy as np
import pytest

from bids_petvae.preprocessing.preview import PREVIEW_GRID, create_preview
from bids_petvae.reporting.review_images import draw_excluded_file
from bids_petvae.space.grid import Grid
from bids_petvae.space.target import build_builtin_target
from tests.reporting import planted_scans

TARGET = build_builtin_target()


@pytest.fixture(scope="module")
def scan():
    """The target at 4 mm, displaced by 30 mm."""
    voxels = Grid(4).resample(TARGET) + np.random.default_rng(0).uniform(0, 0.1, Grid(4).shape)
    shift = nib.affines.from_matvec(np.eye(3), [30, 0, 0])
    return nib.Nifti1Image(voxels.astype(np.float32), shift @ Grid(4).affine)


def save_image(image, directory):
    nib.save(image, directory / "scan.nii.gz")
    return directory / "scan.nii.gz"


def correlate_with_target(preview):
    is_measured = np.isfinite(preview.volume)
    expected = PREVIEW_GRID.resample(TARGET)
    return np.corrcoef(preview.volume[is_measured], expected[is_measured])[0, 1]


@pytest.mark.parametrize(
    ("edit_image", "positioning", "correlation_range"),
    [
        (lambda image: planted_scans.remove_vertex(image, 0.4), "aligned", (0.95, 1)),
        (planted_scans.flip_superior_inferior, "centered", (0.3, 0.85)),
        (planted_scans.remove_orientation, "array", (0.7, 1)),
    ],
)
def test_create_preview_shows_defect(scan, tmp_path, edit_image, positioning, correlation_range):
    preview = create_preview(save_image(edit_image(scan), tmp_path), TARGET)
    assert preview.positioning == positioning
    low, high = correlation_range
    assert low < correlate_with_target(preview) < high


def test_create_preview_keeps_displacement_in_template_space(scan, tmp_path):
    preview = create_preview(save_image(scan, tmp_path), TARGET, is_in_template_space=True)
    assert correlate_with_target(preview) < 0.7


def test_create_preview_reads_start_of_truncated_file(scan, tmp_path):
    path = save_image(scan, tmp_path)
    planted_scans.truncate_file(path)
    preview = create_preview(path, TARGET, is_in_template_space=True)
    assert 0.2 < np.isfinite(preview.volume).mean() < 0.5


@pytest.mark.parametrize(
    "edit_voxels", [np.zeros_like, np.ones_like, lambda voxels: voxels - 1000, lambda v: v[..., 20]]
)
def test_draw_excluded_file_shows_degenerate_voxels(scan, tmp_path, edit_voxels):
    image = planted_scans.replace_voxels(scan, edit_voxels(scan.get_fdata()))
    assert draw_excluded_file(save_image(image, tmp_path), TARGET, False, False).source


@pytest.mark.parametrize("content", [b"", b"<html>" * 200])
def test_draw_excluded_file_reports_unreadable_file(tmp_path, content):
    (tmp_path / "scan.nii").write_bytes(content)
    assert draw_excluded_file(tmp_path / "scan.nii", TARGET, False, False).source is None
