from dataclasses import replace

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

from bids_petvae import load_model
from bids_petvae.clinical.targets import LatentTarget
from bids_petvae.model.manifest import read_manifest
from bids_petvae.model.target_validation import validate_targets
from tests.model.test_directory import FORMAT_1_DIRECTORY


def test_validate_targets_requires_positive_correlation():
    latents = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 3)), None, ["z0", "z1", "z2"])
    values = {"mmse": -latents.z0, "shuffled": np.roll(latents.z1, 1), "backwards": -latents.z2}
    table = pd.DataFrame(values).assign(participant_id=range(60))
    targets = [
        LatentTarget("mmse", -1, True),
        LatentTarget("shuffled", 1, False),
        LatentTarget("backwards", 1, False),
    ]
    is_validated = validate_targets(targets, latents[10:], table)
    assert is_validated == {"mmse": True, "shuffled": False, "backwards": False}


def test_failed_target_withholds_severity_prediction_and_counterfactual():
    model = load_model(FORMAT_1_DIRECTORY)
    manifest = replace(model.manifest, target_validation={"adas13": False, "age": True})
    scan = nib.load(FORMAT_1_DIRECTORY.parent / "scan-for-format-1.nii.gz").get_fdata()
    result = replace(model, manifest=manifest).score_preprocessed(scan, 70)
    for name in ("severity_z", "adas13_predicted", "adas13_low", "adas13_high"):
        assert np.isnan(result.scores[name])
    assert np.isfinite(result.scores["age_predicted"])
    assert set(result.maps) == {"deviation"}
    assert "not shown to follow adas13" in " ".join(result.notes)


@pytest.mark.parametrize("separation", [0, 1])
def test_diagnosis_validates_severity_despite_failed_score(separation):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"participant_id": range(100), "is_patient": np.arange(100) % 2})
    table["mmse"] = rng.normal(size=100)
    latents = pd.DataFrame({"z0": separation * table.is_patient + rng.normal(size=100)})
    guides = (LatentTarget("mmse", -1, True, True),)
    is_validated = validate_targets(guides, latents, table)
    assert is_validated == {"is_patient": bool(separation), "mmse": False}
    manifest = read_manifest(FORMAT_1_DIRECTORY)
    manifest = replace(manifest, guides=guides, target_validation=is_validated)
    assert manifest.is_severity_validated == bool(separation)
