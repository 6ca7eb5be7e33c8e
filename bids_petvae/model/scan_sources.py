"""Preprocess the path or image that a Python caller passes to ``BiomarkerModel.score``."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

from bids_petvae.config import tracers
from bids_petvae.errors import DataError, UnusableScan
from bids_petvae.io.image_inputs import ImageLike, load_ras_image, resolve_path
from bids_petvae.io.single_scan import read_patient
from bids_petvae.model.preprocessing_config import PreprocessingConfig
from bids_petvae.preprocessing.harmonization import Scanner, compute_scanner_fingerprint
from bids_petvae.preprocessing.pipeline import PreprocessedScan, preprocess_scan
from bids_petvae.preprocessing.reading import open_scan
from bids_petvae.space.grid import Grid


def preprocess_source(
    source: ImageLike,
    metadata: Mapping[str, Any],
    target: nib.Nifti1Image,
    config: PreprocessingConfig,
) -> tuple[PreprocessedScan, Scanner, float | None]:
    """Preprocess ``source``, and return it with its scanner and any age in its DICOM header.

    A path is read as ``bids_petvae_score`` reads it, and ``metadata`` overrides its sidecar.
    """
    if not isinstance(source, str | os.PathLike):
        return *_preprocess_image(source, metadata, target, config), None
    path = resolve_path(source)
    with tempfile.TemporaryDirectory() as work_directory:
        try:
            patient = read_patient(path, Path(work_directory), config.tracer)
        except DataError as error:
            message = str(error).replace("INPUT", str(path))
            raise UnusableScan(message, code=error.code, **error.values) from None
        metadata = {**patient.metadata, **metadata}
        return *_preprocess_image(open_scan(patient.path), metadata, target, config), patient.age


def _preprocess_image(
    image: nib.Nifti1Image,
    metadata: Mapping[str, Any],
    target: nib.Nifti1Image,
    config: PreprocessingConfig,
) -> tuple[PreprocessedScan, Scanner]:
    declared_tracers = tracers.get_declared_tracers({}, metadata, config.tracer)
    if other_tracers := set(declared_tracers) - {config.tracer}:
        raise UnusableScan(
            f"other tracer: {min(other_tracers)}; the model is for {config.tracer}",
            code="other_tracer",
            expected=config.tracer,
            actual=min(other_tracers),
        )
    scan = preprocess_scan(image, metadata, target, config.preprocessing, config.radiotracer)
    return scan, Scanner(compute_scanner_fingerprint(metadata, image))


def read_grid_volume(source: ImageLike, grid: Grid) -> np.ndarray:
    """Read the voxels of ``source``, and raise ``DataError`` unless it is on ``grid``."""
    image = load_ras_image(source)
    if image.shape != grid.shape or not np.allclose(image.affine, grid.affine, atol=1e-2):
        raise DataError(
            f"{image.get_filename() or 'The image'} is not on the model's {grid.resolution:g} mm "
            f"grid: expected shape {grid.shape} at origin {grid.affine[:3, 3]}, not {image.shape} "
            f"at {image.affine[:3, 3]}. Pass it to score, which registers it.",
            code="wrong_grid",
        )
    return np.ascontiguousarray(image.dataobj, np.float32)


def broadcast_argument(value: Any, count: int, parameter_name: str) -> Sequence[Any]:
    """Return ``value`` for each of ``count`` scans: repeated, unless it has one item for each."""
    if value is None or isinstance(value, Mapping) or not np.iterable(value):
        return [value] * count
    values = list(value)
    if len(values) != count:
        raise ValueError(
            f"{parameter_name} must be one value or one for each of the {count} images, "
            f"not {len(values)} values."
        )
    return values
