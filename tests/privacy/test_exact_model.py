"""An output directory scores its scans with the exact model, and shares a perturbed copy."""

import shutil

import numpy as np
import pandas as pd
from safetensors.numpy import load_file

from bids_petvae.model import schema
from bids_petvae.model.cached_model import load_cached_model
from bids_petvae.model.directory import load_model
from bids_petvae.outputs.paths import OutputPaths
from bids_petvae.outputs.saved_model import read_saved_model
from tests.runs import find_single_file, read_group_table

MIN_MAP_SIZE = 500  # a smaller array cannot hold an image


def load_arrays(paths):
    return {key: array for path in paths for key, array in load_file(path).items()}


def score_with_both_copies(output_directory, split):
    """Return the exact and the shared model's scores of the scans in ``split``."""
    saved = read_saved_model(OutputPaths(output_directory))
    rows = read_group_table(output_directory, "latents").query("split == @split")
    paths = [
        find_single_file(output_directory, f"{scan}_*preproc_pet.nii.gz")
        for scan in rows.drop_duplicates("participant_id").scan
    ]
    return [
        pd.DataFrame(model.score_preprocessed(path, age=70).scores for path in paths)
        for model in (load_cached_model(saved.files), load_model(saved.directory))
    ]


def test_shared_latents_are_unbiased_in_small_study(small_output_directory):
    """The noise of the normalizer's mean image is largest here, and changes every input alike."""
    exact, shared = score_with_both_copies(small_output_directory, "train")
    biases = (shared.filter(regex=r"^z\d") - exact.filter(regex=r"^z\d")).mean()
    assert len(biases) > 1
    assert biases.abs().max() < 0.01


def test_shared_scores_agree_with_exact_scores(longitudinal_output_directory):
    """Limit each score's mean squared error to 10% of its variance over participants."""
    exact, shared = score_with_both_copies(longitudinal_output_directory, "test")
    latents = [f"z{index}" for index in range(8)]
    measures = ["severity_z", "burden_z", "adas13_predicted", "p_CN", "p_MCI", "p_AD"]
    measures += ["meta_roi", "hci", "ssm_score", "cingulate_island", "progression"]
    for name in [*latents, *measures, "risk_3y"]:
        mean_squared_error = np.square(shared[name] - exact[name]).mean()
        assert 0 < mean_squared_error < 0.1 * exact[name].var(), name


def test_every_shared_map_differs_from_exact_map(small_output_directory):
    saved = read_saved_model(OutputPaths(small_output_directory))
    exact = load_arrays(saved.exact_paths.values())
    shared = load_arrays(saved.directory.glob("*.safetensors"))
    parameters = dict(load_model(saved.directory).vae.network_.named_parameters())
    learned_keys = {f"{schema.NETWORK_PREFIX}.{key}" for key in schema.encode_network(parameters)}
    map_keys = {
        key
        for key, array in shared.items()
        if array.dtype.kind == "f" and np.count_nonzero(array) >= MIN_MAP_SIZE
    }
    # Subject hashes get their noise when they are fitted, and are the same in both models.
    hash_keys = {key for key in shared if key.startswith(schema.SUBJECT_HASHES_PREFIX)}
    checked_keys = map_keys - learned_keys - hash_keys
    assert len(checked_keys) > 10
    assert not [key for key in checked_keys if np.array_equal(shared[key], exact.get(key))]


def test_study_scores_come_from_exact_model_with_shared_id(small_output_directory):
    saved = read_saved_model(OutputPaths(small_output_directory))
    exact = load_cached_model(saved.files)
    shared = load_model(saved.directory)
    assert exact.calibration.latent_distribution.noise_variances is None
    assert shared.calibration.latent_distribution.noise_variances is not None
    model_ids = set(read_group_table(small_output_directory, "latents").model_id)
    assert model_ids == {exact.id} == {shared.id}


def test_read_saved_model_ignores_damaged_exact_model(small_output_directory, tmp_path):
    for name in ("group/model", "logs/training"):
        shutil.copytree(small_output_directory / name, tmp_path / name)
    output = OutputPaths(tmp_path)
    read_saved_model(output).exact_paths["norms"].write_bytes(b"")
    saved = read_saved_model(output)
    assert saved.provenance is None
    assert not saved.exact_paths
