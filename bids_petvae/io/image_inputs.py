"""Accept a path, a nibabel image, or a collection of either, as nilearn's functions do."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from nibabel.spatialimages import SpatialImage

from bids_petvae.errors import InputNotFoundError

type ImageLike = str | os.PathLike[str] | nib.Nifti1Image


def is_image_like(value: object) -> bool:
    """Return whether ``value`` is one path or one nibabel image."""
    return isinstance(value, str | os.PathLike | SpatialImage)


def list_images(images: Any, parameter_name: str) -> list[ImageLike]:
    """List the paths and images in ``images``, or raise ``TypeError`` for ``parameter_name``."""
    is_voxel_array = isinstance(images, np.ndarray) and images.dtype.kind not in "OU"
    is_collection = isinstance(images, Iterable) and not (is_image_like(images) or is_voxel_array)
    items = list(images) if is_collection else [images]
    for item in items:
        if not isinstance(item, str | os.PathLike | nib.Nifti1Pair):
            raise TypeError(
                f"{parameter_name} must be a path, a NIfTI image or a list of either, not "
                f"{type(item).__name__}. Wrap an array as nibabel.Nifti1Image(array, affine)."
            )
    return items


def resolve_path(path: str | os.PathLike[str]) -> Path:
    """Expand ``~`` in ``path``, and raise ``InputNotFoundError`` if it does not exist."""
    resolved = Path(path).expanduser()
    if not resolved.exists():
        raise InputNotFoundError(
            f"{resolved} does not exist. Check the path.", code="input_not_found", path=resolved
        )
    return resolved


def load_ras_image(image: ImageLike) -> nib.Nifti1Image:
    """Load ``image`` if it is a path, and reorder its axes to be closest to RAS."""
    loaded = nib.load(resolve_path(image)) if isinstance(image, str | os.PathLike) else image
    return nib.as_closest_canonical(loaded)


def describe_image(image: ImageLike, index: int) -> str:
    """Name ``image`` for an error message: by its file, or else by its ``index`` in a list."""
    if isinstance(image, str | os.PathLike):
        return os.fspath(image)
    return image.get_filename() or f"the image at index {index}"
