"""Stored keys and bytes equal those of release 0.2.0, whatever the attributes are called."""

import json
import shutil
from dataclasses import dataclass, fields, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from isal import igzip
from safetensors import numpy as safetensors

from bids_petvae import load_model
from bids_petvae.analyses.registry import load_analysis
from bids_petvae.config.settings import Settings
from bids_petvae.io import storage
from bids_petvae.io.field_map import FieldMap, SchemaMismatchError, UnknownKeyError
from bids_petvae.measures import risk
from bids_petvae.measures import schema as measure_schema
from bids_petvae.measures.calibration import Calibration
from bids_petvae.model import schema, serialization
from bids_petvae.model.directory import save_model, serialize_model
from bids_petvae.model.manifest import read_manifest
from bids_petvae.model.out_of_fold import FoldEncoder
from bids_petvae.networks.estimator import get_network_class
from bids_petvae.outputs import schema as output_schema
from bids_petvae.outputs.cache import CacheEntry
from bids_petvae.outputs.paths import OutputPaths
from bids_petvae.outputs.saved_model import read_saved_model
from bids_petvae.privacy.subject_hashes import get_hash_projection
from bids_petvae.stats.curve_mixture import SubtypeModel

DATA_DIRECTORY = Path(__file__).parents[1] / "data"
RELEASED_KEYS = storage.read_json(DATA_DIRECTORY / "keys-of-format-2.json")
FORMAT_2_MODELS = ["out/group/model", "models/longitudinal", "models/veen"]


@pytest.fixture(scope="module")
def release_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("release")
    shutil.unpack_archive(DATA_DIRECTORY / "release-0.2.0.tar.xz", directory, filter="data")
    return directory


def read_model_files(directory):
    """Return the content of each file that the id covers. The model card is rendered again."""
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.suffix != ".md"}


@pytest.mark.parametrize("name", FORMAT_2_MODELS)
def test_save_model_reproduces_release_bytes_and_id(release_directory, tmp_path, name):
    save_model(tmp_path, *serialize_model(load_model(release_directory / name)))
    assert read_model_files(tmp_path) == read_model_files(release_directory / name)


def test_save_model_reproduces_format_1_content_and_id(tmp_path):
    source_directory = DATA_DIRECTORY / "model-format-1"
    save_model(tmp_path, *serialize_model(load_model(source_directory)))
    actual = read_model_files(tmp_path)
    expected = read_model_files(source_directory)
    # Release 0.1.0 wrote the keys in another order.
    assert json.loads(actual.pop("model.json")) == json.loads(expected.pop("model.json"))
    assert actual == expected


@pytest.mark.parametrize("name", FORMAT_2_MODELS)
def test_encoded_manifest_differs_from_release_only_in_format(release_directory, tmp_path, name):
    loaded_model = load_model(release_directory / name)
    # Without checksums, the manifest is encoded from its attributes, not copied as it was read.
    manifest = replace(loaded_model.manifest, checksums={})

    save_model(tmp_path, *serialize_model(replace(loaded_model, manifest=manifest)))

    expected = read_model_files(release_directory / name)
    expected["model.json"] = expected["model.json"].replace(b'"format": 2', b'"format": 3')
    assert read_model_files(tmp_path) == expected


def test_fold_encoder_reproduces_release_bytes(release_directory):
    output = OutputPaths(release_directory / "out")
    model = load_model(output.model)
    expected = output.get_fold_network_path(model.id, 0).read_bytes()
    actual = FoldEncoder.from_bytes(expected, model).to_bytes()
    assert igzip.decompress(actual) == igzip.decompress(expected)


def test_training_record_reproduces_release_bytes(release_directory, tmp_path):
    output = OutputPaths(release_directory / "out")
    model = read_saved_model(output)
    source_path = output.get_training_record_path(model.manifest.id)
    record = CacheEntry(output.root, source_path).read()
    content = output_schema.TRAINING_SUMMARY.encode(model.training)

    CacheEntry(tmp_path, tmp_path / "record.json").write(replace(record, content=content))

    assert (tmp_path / "record.json").read_bytes() == source_path.read_bytes()


@pytest.mark.parametrize("name", RELEASED_KEYS["networks"])
def test_encode_network_gives_released_keys(name):
    shape = (91, 109, 91) if name == "vazquez" else (16, 16, 16)
    with torch.device("meta" if name == "vazquez" else "cpu"):
        state = get_network_class(name)(3, 1, np.ones(shape, bool), 8.0).state_dict()
    stored = schema.encode_network(state)
    assert sorted(stored) == RELEASED_KEYS["networks"][name]
    assert list(schema.decode_network(stored)) == list(state)


@pytest.mark.parametrize(
    ("field_maps", "group"),
    [
        (vars(schema) | vars(measure_schema) | {"RISK": risk.RISK_KEYS}, "model_directory"),
        (vars(output_schema), "records"),
    ],
)
def test_field_maps_keep_released_keys(field_maps, group):
    for name, expected_keys in RELEASED_KEYS[group].items():
        actual_keys = list(field_maps[name].keys.values())
        assert actual_keys[: len(expected_keys)] == expected_keys
        assert len(set(actual_keys)) == len(actual_keys)


def test_encode_calibration_gives_released_keys_for_optional_fields():
    subtypes = SubtypeModel(*(np.full(1, float(index)) for index in range(6)))
    calibration = Calibration(
        shifts={"guide0": np.ones(3)},
        direction=-1.0,
        subtypes=subtypes,
        lobe_filters=np.ones((2, 4)),
    )
    content = serialization.serialize_arrays(serialization.encode_calibration(calibration))
    stored = safetensors.load(content)

    subtype_keys = [f"subtypes.found.{key}" for key in RELEASED_KEYS["model_directory"]["SUBTYPES"]]
    other_keys = {"shifts.guide0.value", "direction.z0.value", "lobes.filters.value"}
    assert stored.keys() == {*subtype_keys, *other_keys}
    assert [stored[key].item() for key in subtype_keys] == list(range(6))
    restored = serialization.decode_calibration(stored, [])
    assert serialization.serialize_arrays(serialization.encode_calibration(restored)) == content


def test_hash_projection_keeps_released_value():
    assert storage.compute_bytes_digest(get_hash_projection().tobytes()) == "980659f611e3de58"


@pytest.mark.parametrize("name", RELEASED_KEYS["tables"])
def test_analysis_result_keeps_released_table_names(name):
    analysis = load_analysis(name)
    field_names = {item.name for item in fields(analysis.result_type)}
    assert set(RELEASED_KEYS["tables"][name]) <= analysis.columns.keys() <= field_names


def test_settings_keep_released_option_names():
    assert set(RELEASED_KEYS["options"]) <= Settings(Path(), Path()).persisted_options.keys()


@dataclass
class Sample:
    renamed: int


def test_field_map_keeps_key_of_renamed_field():
    field_map = FieldMap({"renamed": "original"})
    assert field_map.encode(Sample(3)) == {"original": 3}
    assert field_map.decode(Sample, {"original": 3}) == Sample(3)


def test_field_map_rejects_field_renamed_in_class_only():
    field_map = FieldMap({"original": "original"})
    with pytest.raises(SchemaMismatchError):
        field_map.encode(Sample(3))
    with pytest.raises(SchemaMismatchError):
        field_map.decode(Sample, {"original": 3})


@pytest.mark.parametrize("name", ["renamed", "closed_form.renamed", "encoder.renamed.weight"])
def test_encode_network_rejects_unlisted_array(name):
    with pytest.raises(SchemaMismatchError):
        schema.encode_network({name: np.zeros(1)})


def test_decode_network_rejects_key_of_later_release():
    with pytest.raises(UnknownKeyError) as error:
        schema.decode_network({"closed_form.added": np.zeros(1)})
    assert error.value.values == {"key": "closed_form.added"}


def test_architecture_distinguishes_format_1_network(release_directory):
    assert read_manifest(DATA_DIRECTORY / "model-format-1").architecture == "linear-convolutional"
    assert read_manifest(release_directory / "out/group/model").architecture == "default"
    assert read_manifest(release_directory / "models/veen").architecture == "veen"
