"""Convert a model's fitted components to and from arrays under the keys of ``schema``."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
from safetensors import numpy as safetensors

from bids_petvae.config.settings import TrainingSettings
from bids_petvae.io.field_map import UnknownKeyError, flatten_keys, group_by_name, select_prefix
from bids_petvae.measures import schema as measure_schema
from bids_petvae.measures.calibration import Calibration
from bids_petvae.measures.control_norm import ControlNorm
from bids_petvae.model import schema
from bids_petvae.model.migrations import estimators as migrations
from bids_petvae.networks.estimator import GuidedVAE
from bids_petvae.preprocessing.harmonization import ScannerModel
from bids_petvae.privacy.subject_hashes import SubjectHashIndex
from bids_petvae.stats.curve_mixture import SubtypeModel
from bids_petvae.stats.latent_classifier import LatentClassifier
from bids_petvae.stats.normative_model import NormativeModel
from bids_petvae.stats.tobit_model import TobitModel

type Arrays = Mapping[str, np.ndarray]


def serialize_arrays(arrays: Arrays) -> bytes:
    """Return ``arrays`` as the content of a safetensors file."""
    return safetensors.save({key: np.array(value, order="C") for key, value in arrays.items()})


def encode_vae(vae: GuidedVAE) -> dict[str, np.ndarray]:
    """Return the arrays of the fitted ``vae`` by stored key."""
    return flatten_keys({schema.NETWORK_PREFIX: schema.encode_network(vae.export_arrays())})


def decode_vae(
    arrays: Arrays, training: TrainingSettings, mask: np.ndarray, voxel_size: float
) -> GuidedVAE:
    """Restore from ``arrays`` the VAE that was fitted with ``training`` inside ``mask``."""
    stored = select_prefix(arrays, schema.NETWORK_PREFIX)
    factory = migrations.select_network_factory(training.network, mask, stored)
    vae = GuidedVAE(**asdict(training), mask=mask, voxel_size=voxel_size)
    return vae.load_arrays(schema.decode_network(stored), factory)


def encode_calibration(calibration: Calibration) -> dict[str, np.ndarray]:
    """Return the arrays of ``calibration`` by stored key."""
    tree = measure_schema.CALIBRATION.encode(
        calibration,
        classifiers=partial(_map_values, measure_schema.CLASS_MODEL.encode),
        shifts=partial(_map_values, lambda shift: {measure_schema.SHIFT_KEY: shift}),
        direction=np.array,
        has_tissue_norms=lambda value: np.array(1) if value else None,
        subtypes=measure_schema.SUBTYPES.encode,
    )
    tree[measure_schema.NORMS_PREFIX] = _map_values(_encode_norm, calibration.get_named_norms())
    return flatten_keys(tree)


def decode_calibration(arrays: Arrays, target_names: Sequence[str]) -> Calibration:
    """Restore the calibration in ``arrays`` of a model with the targets ``target_names``."""
    keys = measure_schema.CALIBRATION.keys
    norms = _map_values(_decode_norm, group_by_name(arrays, measure_schema.NORMS_PREFIX))
    decode_classifier = partial(measure_schema.CLASS_MODEL.decode, LatentClassifier)
    shifts = group_by_name(arrays, keys["shifts"])
    subtypes = select_prefix(arrays, keys["subtypes"])
    calibration = Calibration(
        **_assign_norm_fields(norms, target_names),
        classifiers=_map_values(decode_classifier, group_by_name(arrays, keys["classifiers"])),
        shifts={name: stored[measure_schema.SHIFT_KEY] for name, stored in shifts.items()},
        has_tissue_norms=keys["has_tissue_norms"] in arrays,
        direction=float(arrays[keys["direction"]]),
        subtypes=measure_schema.SUBTYPES.decode(SubtypeModel, subtypes) if subtypes else None,
        lobe_filters=arrays.get(keys["lobe_filters"]),
    )
    if unknown_names := norms.keys() - calibration.get_named_norms().keys():
        raise UnknownKeyError.for_key(f"{measure_schema.NORMS_PREFIX}.{min(unknown_names)}")
    return calibration


def encode_subject_hashes(indices: Mapping[str, SubjectHashIndex]) -> dict[str, np.ndarray]:
    """Return the arrays of the hash ``indices``, which are keyed by cohort, by stored key."""
    return flatten_keys(
        {schema.SUBJECT_HASHES_PREFIX: _map_values(schema.SUBJECT_HASHES.encode, indices)}
    )


def decode_subject_hashes(arrays: Arrays) -> dict[str, SubjectHashIndex]:
    """Restore, by cohort, the indices that ``encode_subject_hashes`` stored in ``arrays``."""
    cohorts = group_by_name(arrays, schema.SUBJECT_HASHES_PREFIX)
    return _map_values(partial(schema.SUBJECT_HASHES.decode, SubjectHashIndex), cohorts)


def encode_scanner_model(model: ScannerModel | None) -> dict[str, np.ndarray]:
    """Return the arrays of ``model`` by stored key."""
    if model is None:
        return {}
    return flatten_keys({schema.SCANNER_MODEL_PREFIX: schema.SCANNER_MODEL.encode(model)})


def decode_scanner_model(arrays: Arrays) -> ScannerModel | None:
    """Restore the model that ``encode_scanner_model`` stored in ``arrays``, if there is one."""
    stored: dict[str, Any] = {}
    for path, array in select_prefix(arrays, schema.SCANNER_MODEL_PREFIX).items():
        key, _, scanner_key = path.partition(".")
        if scanner_key:
            stored.setdefault(key, {})[scanner_key] = int(array)
        else:
            stored[key] = array
    return schema.SCANNER_MODEL.decode(ScannerModel, stored) if stored else None


def _assign_norm_fields(
    norms: Mapping[str, NormativeModel], target_names: Sequence[str]
) -> dict[str, Any]:
    """Invert ``Calibration.get_named_norms``: return ``norms`` by field name."""
    values: dict[str, Any] = {
        field_name: norms.get(name) for field_name, name in measure_schema.SINGLE_NORM_NAMES.items()
    }
    for field_name, name in measure_schema.CONTROL_NORM_NAMES.items():
        if name in norms:
            by_age = norms.get(name + measure_schema.AGE_SUFFIX)
            values[field_name] = ControlNorm(norms[name], by_age)
    values["unexplained_norm"] = ControlNorm.from_model(norms.get(measure_schema.UNEXPLAINED))
    values["class_norms"] = _select_indexed_norms(norms, measure_schema.CLASS_PREFIX)
    values["target_regressions"] = {
        index: migrations.upgrade_target_regression(norm, target_names[index])
        for index, norm in _select_indexed_norms(norms, measure_schema.TARGET_PREFIX).items()
    }
    return values


def _select_indexed_norms(
    norms: Mapping[str, NormativeModel], prefix: str
) -> dict[int, NormativeModel]:
    suffixes = {name.removeprefix(prefix): norm for name, norm in norms.items()}
    return {int(suffix): norm for suffix, norm in suffixes.items() if suffix.isdigit()}


def _encode_norm(norm: NormativeModel) -> dict[str, Any]:
    field_maps = {
        NormativeModel: measure_schema.NORM,
        TobitModel: measure_schema.BOUNDED_NORM,
        migrations.ClippedLinearNorm: migrations.CLIPPED_LINEAR_NORM,
    }
    return field_maps[type(norm)].encode(norm)


def _decode_norm(stored: Arrays) -> NormativeModel:
    if measure_schema.BOUNDED_NORM.keys["censoring_bounds"] in stored:
        return measure_schema.BOUNDED_NORM.decode(TobitModel, stored)
    return measure_schema.NORM.decode(NormativeModel, stored)


def _map_values[T, U](function: Callable[[T], U], mapping: Mapping[str, T]) -> dict[str, U]:
    return {name: function(value) for name, value in mapping.items()}
