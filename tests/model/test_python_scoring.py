"""A model and its results in Python: paths and lists, representations and plots."""

import inspect
import io
import json
import re
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from PIL import Image

from bids_petvae import GMLVQ, GuidedVAE, load_model
from bids_petvae.errors import DataError, InputNotFoundError, UnusableScan, UsageError
from bids_petvae.measures.scan_result import ScanResult
from bids_petvae.model.biomarker_model import BiomarkerModel

DATA_DIRECTORY = Path(__file__).parents[1] / "data"
SCAN_PATH = DATA_DIRECTORY / "scan-for-format-1.nii.gz"


@pytest.fixture(scope="module")
def model():
    return load_model(DATA_DIRECTORY / "model-format-1")


@pytest.fixture(scope="module")
def result(model):
    return model.score(str(SCAN_PATH), age=70)


def count_hatched_pixels(figure):
    red, green, blue = np.array(Image.open(io.BytesIO(figure.png)).split(), int)
    return np.count_nonzero((red < 15) & (green > 130) & (green > blue + 25))


def test_score_gives_equal_results_for_path_image_and_list(model, result):
    first, second = model.score([nib.load(SCAN_PATH), SCAN_PATH], age=[70, 60])
    np.testing.assert_equal(first.scores, result.scores)
    assert second.scores["severity_z"] != result.scores["severity_z"]


def test_score_reads_sidecar_of_path(model, tmp_path):
    path = SCAN_PATH.copy(tmp_path / "scan.nii.gz")
    (tmp_path / "scan.json").write_text(json.dumps({"TracerName": "florbetapir"}))
    with pytest.raises(UnusableScan, match=r"scan\.nii\.gz cannot be scored: its tracer"):
        model.score(path)


@pytest.mark.parametrize(
    ("image", "options", "error_class", "expected_text"),
    [
        ("absent.nii.gz", {}, InputNotFoundError, "absent.nii.gz"),
        (np.ones((9, 9, 9)), {}, TypeError, "not ndarray"),
        ([SCAN_PATH], {"age": [60, 70]}, ValueError, "each of the 1 images"),
        ([nib.Nifti1Image(np.ones((9, 9, 2)), np.eye(4))], {}, UnusableScan, "at index 0"),
    ],
)
def test_score_rejects_invalid_input(model, image, options, error_class, expected_text):
    with pytest.raises(error_class, match=expected_text):
        model.score(image, **options)


def test_score_preprocessed_accepts_image_on_model_grid(model, result):
    image = model.intensity.grid.create_image(result.source.volume)
    np.testing.assert_equal(model.score_preprocessed(image, 70).scores, result.scores)
    with pytest.raises(DataError, match="not on the model's"):
        model.score_preprocessed(image.slicer[1:])


def test_representations_are_short_and_name_the_model(model, result):
    for instance in (model, result):
        assert model.id in repr(instance)
        assert len(repr(instance)) < 300
        assert model.id in instance._repr_html_()
    assert f"severity_z={result.scores['severity_z']:.2f}" in repr(result)
    assert not re.search(r"\bnan\b", result._repr_html_())


def test_result_html_escapes_notes():
    assert "&lt;b&gt;" in ScanResult(notes=["<b>"])._repr_html_()


@pytest.mark.parametrize("method_name", ["plot", "plot_deviation"])
def test_plots_hatch_only_unmeasured_cortex(model, result, method_name):
    volume = result.source.volume.copy()
    volume[..., round(115 / model.intensity.grid.resolution) :] = 0  # above z = 43 mm
    truncated = model.score_preprocessed(volume, 70)
    assert count_hatched_pixels(getattr(truncated, method_name)()) > 500
    volume = np.where(result.source.volume == 0, 1e-9, result.source.volume)
    assert count_hatched_pixels(getattr(model.score_preprocessed(volume, 70), method_name)()) == 0


def test_plot_registration_returns_figure_files(result):
    assert result.plot_registration().svg.startswith(b"<svg")
    with pytest.raises(UsageError, match="no image"):
        ScanResult().plot()


@pytest.mark.parametrize("public_class", [BiomarkerModel, ScanResult, GuidedVAE, GMLVQ])
def test_public_signatures_can_be_inspected(public_class):
    assert inspect.signature(public_class).parameters
    for name, method in inspect.getmembers(public_class, inspect.isfunction):
        if not name.startswith("_"):
            assert "self" in inspect.signature(method).parameters
