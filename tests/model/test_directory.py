import gzip
import json
import re
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from safetensors.numpy import load_file

from bids_petvae import load_model
from bids_petvae.errors import DataError, InputNotFoundError
from bids_petvae.io import storage
from bids_petvae.model import manifest
from bids_petvae.model.directory import save_model, serialize_model
from bids_petvae.model.schema import FORMAT_VERSION
from tests.runs import find_single_file, read_group_table

FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "data" / "model-format-1"


def test_model_directory_contains_no_participant_data(large_output_directory):
    latents = read_group_table(large_output_directory, "latents")
    model_directory = large_output_directory / "group" / "model"
    groups = [latents, *(rows for _, rows in latents.groupby("split"))]
    sizes = {size for rows in groups for size in (len(rows), rows.participant_id.nunique())}
    assert sorted(path.suffix for path in model_directory.iterdir()) == [
        ".gz",
        ".json",
        ".md",
        ".safetensors",
        ".safetensors",
    ]
    for path in model_directory.iterdir():
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        assert not re.search(rb"sub-\d|ses-M", content)
        assert bytes(large_output_directory.parent) not in content
        if path.suffix == ".safetensors":  # which loads only if it is no pickle
            lengths = {
                len(array)
                for name, array in load_file(path).items()
                if array.ndim and "coder" not in name
            }
            assert not lengths & (sizes - {40, 46})  # those two are the grids' widths


def test_model_card_lists_cohort_metrics_settings_and_limits(large_output_directory):
    card = (large_output_directory / "group" / "model" / "README.md").read_text()
    associations = read_group_table(large_output_directory, "associations").query(
        "latent == 'z0' and variable == 'adas13' and split == 'test'"
    )
    correlation = re.search(r"r\(z0, adas13\) \| ([\d.]+)", card)[1]
    assert float(correlation) == pytest.approx(associations.r.item(), abs=1e-3)
    for phrase in (
        "simulated data",
        "| people | 160 |",
        "| registration | affine |",
        "research only",
    ):
        assert phrase in card


def update_manifest_file(model_directory, **changes):
    path = model_directory / "model.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def truncate_network(model_directory):
    path = find_single_file(model_directory, "network-*")
    path.write_bytes(path.read_bytes()[:999])


@pytest.mark.parametrize(
    ("corrupt", "error_class", "code"),
    [
        (truncate_network, DataError, "model_checksum_mismatch"),
        (lambda path: find_single_file(path, "norms-*").unlink(), DataError, "model_file_missing"),
        (lambda path: (path / "model.json").write_text("{"), DataError, "model_unreadable"),
        (lambda path: update_manifest_file(path, control="AD"), DataError, "model_modified"),
        (
            lambda path: update_manifest_file(path, format=FORMAT_VERSION + 1),
            DataError,
            "model_format_too_new",
        ),
        (lambda path: (path / "model.json").unlink(), InputNotFoundError, "model_not_found"),
    ],
)
def test_load_model_rejects_damaged_or_newer_directory(tmp_path, corrupt, error_class, code):
    model_directory = shutil.copytree(FORMAT_1_DIRECTORY, tmp_path / "model")
    corrupt(model_directory)
    with pytest.raises(error_class) as error:
        load_model(model_directory)
    assert error.value.code == code
    assert str(model_directory) in str(error.value)


def test_format_1_model_reproduces_released_scores():
    model = load_model(FORMAT_1_DIRECTORY)
    data_directory = FORMAT_1_DIRECTORY.parent
    result = model.score_preprocessed(
        nib.load(data_directory / "scan-for-format-1.nii.gz").get_fdata(), age=70
    )
    expected = json.loads((data_directory / "scores-of-format-1.json").read_text())
    expected |= {"predicted_diagnosis": "MCI", "alternative_diagnosis": "CN"}  # added in format 3
    assert result.scores == pytest.approx(expected, abs=1e-3)
    assert np.isfinite(result.scores["severity_z"])
    assert set(result.maps) == {"deviation", "counterfactual", "difference"}


def test_small_cohort_maps_do_not_span_scans(small_output_directory):
    latents = read_group_table(small_output_directory, "latents")
    maps = load_file(find_single_file(small_output_directory / "group/model", "network-*"))[
        "vae.closed_form.detail.maps"
    ]
    assert len(maps) < (latents.split == "train").sum() / 2


@pytest.mark.parametrize(
    "name", ["TrainingSettings", "PreprocessingConfig", "LatentTarget", "Manifest"]
)
def test_read_manifest_retains_id_after_field_is_added(monkeypatch, name):
    @dataclass(frozen=True)
    class Extended(getattr(manifest, name)):
        added: int = 3

    monkeypatch.setattr(manifest, name, Extended)
    assert manifest.read_manifest(FORMAT_1_DIRECTORY).id == "0e54e321f955"


def test_load_model_rejects_unknown_manifest_key(tmp_path):
    model_directory = shutil.copytree(FORMAT_1_DIRECTORY, tmp_path / "model")
    content = manifest.read_manifest(model_directory).stored | {"added": 3}
    del content["format"]
    update_manifest_file(model_directory, added=3, id=storage.compute_digest(content)[:12])
    with pytest.raises(
        DataError,
    ) as error:
        load_model(model_directory)
    assert error.value.code == "unknown_stored_key"
    assert error.value.values == {"key": "added"}


def test_changed_format_1_model_is_saved_as_format_3_with_new_id(tmp_path):
    original_model = load_model(FORMAT_1_DIRECTORY)
    changed_model, contents = serialize_model(
        replace(original_model, manifest=replace(original_model.manifest, scanners=[]))
    )
    save_model(tmp_path, changed_model, contents)
    assert load_model(tmp_path).id == changed_model.id != original_model.id
    assert json.loads((tmp_path / "model.json").read_text())["format"] == 3


def test_serialize_model_stores_replaced_target(tmp_path):
    original_model = load_model(FORMAT_1_DIRECTORY)
    target = nib.Nifti1Image(np.ones((2, 2, 2), np.float32), np.eye(4))
    save_model(tmp_path, *serialize_model(replace(original_model, target=target)))
    saved_model = load_model(tmp_path)
    assert saved_model.target.shape == target.shape
    assert saved_model.id != original_model.id
