"""Save and load a model directory. It is self-contained, shareable and replaced atomically."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from isal import igzip
from safetensors import numpy as safetensors

from bids_petvae.io import storage
from bids_petvae.io.field_map import flatten_keys
from bids_petvae.measures.registry import decode_measures, encode_measures
from bids_petvae.model import schema, serialization
from bids_petvae.model.biomarker_model import BiomarkerModel
from bids_petvae.model.card import render_model_card
from bids_petvae.model.manifest import CARD_FILENAME, FILE_EXTENSIONS, Manifest, read_manifest
from bids_petvae.preprocessing.intensity import IntensityNormalizer
from bids_petvae.space.grid import Grid


def serialize_model(model: BiomarkerModel) -> tuple[BiomarkerModel, dict[str, bytes]]:
    """Return ``model`` with its checksums, and so its id, and each file's content by role."""
    network_arrays = serialization.encode_vae(model.vae)
    network_arrays |= flatten_keys(schema.INTENSITY.encode(model.intensity))
    network_arrays[schema.TO_TEMPLATE_KEY] = model.to_template
    norm_arrays = serialization.encode_calibration(model.calibration)
    norm_arrays |= encode_measures(model.measures)
    norm_arrays |= serialization.encode_subject_hashes(model.subject_hashes)
    norm_arrays |= serialization.encode_scanner_model(model.intensity.scanner_model)
    contents = {
        "network": serialization.serialize_arrays(network_arrays),
        "norms": serialization.serialize_arrays(norm_arrays),
        "target": _compress_target(model),
    }
    checksums = {role: storage.compute_bytes_digest(content) for role, content in contents.items()}
    if checksums == model.manifest.checksums:
        return model, contents
    return replace(model, manifest=replace(model.manifest, checksums=checksums)), contents


def _compress_target(model: BiomarkerModel) -> bytes:
    """Return the target file of ``model``.

    An unchanged target retains its stored bytes, since another compressor would change the id.
    """
    content = model.target.to_bytes()
    if model.stored_target and igzip.decompress(model.stored_target) == content:
        return model.stored_target
    return igzip.compress(content, mtime=0)


def save_model(directory: Path, model: BiomarkerModel, contents: dict[str, bytes]) -> None:
    """Write the ``model`` and ``contents`` that ``serialize_model`` returned to ``directory``.

    An existing model stays loadable until ``model.json`` is replaced.
    """
    manifest = model.manifest
    current_paths = {
        storage.write_bytes(manifest.get_file_path(directory, role), contents[role])
        for role in FILE_EXTENSIONS
    }
    manifest.write(directory)
    for role, extension in FILE_EXTENSIONS.items():
        for path in set(directory.glob(f"{role}-*.{extension}")) - current_paths:
            path.unlink()
    storage.write_text(directory / CARD_FILENAME, render_model_card(manifest))


def load_model(folder: str | Path) -> BiomarkerModel:
    """Load the model directory ``folder`` on the CPU. ``score`` then takes a nibabel image."""
    directory = Path(folder)
    manifest = read_manifest(directory)
    return read_model(manifest, manifest.get_file_paths(directory))


def read_model(manifest: Manifest, paths: Mapping[str, Path]) -> BiomarkerModel:
    """Read the model of ``manifest`` from ``paths``, which has the file of each role."""
    network_arrays = safetensors.load_file(paths["network"])
    norm_arrays = safetensors.load_file(paths["norms"])
    grid = Grid(manifest.preprocessing_config.resolution)
    intensity = IntensityNormalizer(
        manifest.scaling["intensity"],
        manifest.scaling["smooth"],
        grid,
        scanner_model=serialization.decode_scanner_model(norm_arrays),
        **{
            name: network_arrays[key]
            for name, key in schema.INTENSITY.keys.items()
            if key in network_arrays
        },
    )
    vae = serialization.decode_vae(
        network_arrays, manifest.training, intensity.mask, grid.resolution
    )
    target_names = [target.name for target in manifest.guides]
    return BiomarkerModel(
        manifest=manifest,
        target=storage.read_image(paths["target"]),
        to_template=network_arrays[schema.TO_TEMPLATE_KEY],
        intensity=intensity,
        vae=vae,
        calibration=serialization.decode_calibration(norm_arrays, target_names),
        subject_hashes=serialization.decode_subject_hashes(norm_arrays),
        measures=decode_measures(norm_arrays),
        stored_target=paths["target"].read_bytes(),
    )
