"""Scans that release 0.2.0 cached are recomputed exactly if a change to preprocessing applies."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.attenuation_scans import attenuate_by_depth
from bids_petvae import Study
from bids_petvae.errors import DataError
from bids_petvae.io import storage
from bids_petvae.io.scans import Scan
from bids_petvae.outputs.paths import OutputPaths
from bids_petvae.preprocessing.pipeline import preprocess_scan
from bids_petvae.space.grid import Grid
from bids_petvae.space.target import build_builtin_target, compute_brain_mask
from bids_petvae.workflows import preprocessing, scan_revisions
from bids_petvae.workflows.cache_records import get_scan_entry

GRID = Grid(4)
LATE_STATIC = {"FrameTimesStart": [1800], "FrameDuration": [1800], "InjectionStart": 0}
EARLY_STATIC = {"FrameTimesStart": [0], "FrameDuration": [300], "InjectionStart": 0}
DYNAMIC = {"FrameTimesStart": [1800, 2700], "FrameDuration": [900, 900], "InjectionStart": 0}
DECAY_FIELDS = ("DecayCorrection", "DecayCorrected", "CorrectedImage")


@pytest.fixture(scope="module")
def head():
    return (GRID.resample(build_builtin_target()) + 0.01).astype(np.float32)


def preprocess_like_release(image, metadata, *arguments, **keywords):
    """Preprocess without the checks and decay fields that were added after release 0.2.0."""
    ignored_fields = (*DECAY_FIELDS, "InjectionStart")
    metadata = {name: value for name, value in metadata.items() if name not in ignored_fields}
    return preprocess_scan(image, metadata, *arguments, allow_uncorrected=True)


def create_release_study(directory, voxels, sidecar):
    """Write a dataset of one scan, and the output directory that 0.2.0 would make of it."""
    image_path = directory / "bids/sub-1/pet/sub-1_pet.nii.gz"
    storage.write_image(image_path, GRID.create_image(voxels))
    storage.write_json(storage.get_sidecar_path(image_path), sidecar)
    study = Study(directory / "bids", directory / "out", resolution=8, nprocs=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(preprocessing, "preprocess_scan", preprocess_like_release)
        patch.setattr(scan_revisions, "describe_decay_change", lambda scan: [])
        study.preprocess()
    entry = get_scan_entry(OutputPaths(study.output_dir), "sub-1")
    record = entry.read()
    del record.content["checks"]
    entry.write(replace(record, version="0.2.0"))
    return study, entry


def test_unaffected_scan_is_checked_once_and_reused(head, tmp_path, monkeypatch):
    study, entry = create_release_study(tmp_path, head, LATE_STATIC | {"DecayCorrection": "NONE"})
    expected = entry.read()
    outdated = entry.read()
    outdated.content["facts"]["Quality"]["fit"] = 0.5
    entry.write(outdated)
    calls = []

    def record_call(*arguments, **keywords):
        calls.append(arguments)
        return preprocess_scan(*arguments, **keywords)

    monkeypatch.setattr(preprocessing, "preprocess_scan", record_call)
    study.preprocess()
    study.preprocess()
    assert len(calls) == 1
    assert entry.read() == replace(expected, content=expected.content | {"checks": 2})


@pytest.mark.parametrize("prefix", ["ends too early", "no attenuation correction"])
def test_scan_that_fails_added_check_is_excluded(head, tmp_path, prefix):
    if prefix == "ends too early":
        study, _ = create_release_study(tmp_path, head, EARLY_STATIC)
    else:
        voxels = attenuate_by_depth(head, compute_brain_mask(GRID))
        study, _ = create_release_study(tmp_path, voxels, LATE_STATIC)
    with pytest.raises(DataError) as error:
        study.preprocess()
    assert error.value.values["failures"]["sub-1"].startswith(prefix)
    assert not list(study.output_dir.rglob("*_desc-preproc_pet.nii.gz"))


def test_series_without_decay_correction_is_recomputed(head, tmp_path):
    frames = np.stack([head, 0.9 * head], axis=-1)
    study, entry = create_release_study(tmp_path, frames, DYNAMIC | {"DecayCorrection": "NONE"})
    previous = entry.read()
    study.preprocess()
    current = entry.read()
    uptakes = [
        record.content["facts"]["Quality"]["global_uptake"] for record in (previous, current)
    ]
    assert uptakes[1] / uptakes[0] == pytest.approx(2 ** (900 / 6586.2), rel=0.01)
    assert current.provenance.inputs != previous.provenance.inputs  # so its model is stale


@pytest.mark.parametrize(
    ("frame_count", "sidecar", "expected"),
    [
        (2, {}, []),
        (2, {"DecayCorrection": "START"}, []),
        (2, {"ImageDecayCorrected": False}, []),
        (2, {"ImageDecayCorrected": False, "TracerRadionuclide": "C11"}, []),
        (2, {"ImageDecayCorrected": True, "DecayCorrection": "NONE"}, []),
        (2, {"ImageDecayCorrected": "maybe"}, []),
        (1, {"DecayCorrection": "NONE"}, []),
        (2, {"DecayCorrection": "NONE"}, [6586.2]),
        (2, {"CorrectedImage": ["ATTN"]}, [6586.2]),
        (2, {"ImageDecayCorrected": False, "TracerName": "PIB"}, [1221.8]),
    ],
)
def test_describe_decay_change(head, tmp_path, frame_count, sidecar, expected):
    image = GRID.create_image(np.stack([head] * frame_count, axis=-1))
    path = storage.write_image(tmp_path / "pet.nii.gz", image)
    scan = Scan("sub-1", "sub-1", None, path, path.name, sidecar, None)
    assert scan_revisions.describe_decay_change(scan) == expected
