"""Resample an excluded file for visual review, whatever is wrong with its header or its voxels."""

import math
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

import nibabel as nib
import numpy as np
from nibabel.arrayproxy import ArrayProxy
from nibabel.openers import ImageOpener

from bids_petvae.errors import UnusableScan
from bids_petvae.io.limits import describe_exceeded_limit
from bids_petvae.preprocessing import quality
from bids_petvae.preprocessing.headers import get_plausible_affines
from bids_petvae.preprocessing.reading import open_scan
from bids_petvae.preprocessing.registration.affine import ImagePyramid, register_coarsely
from bids_petvae.preprocessing.registration.transforms import BRAIN_CENTER, build_affine
from bids_petvae.preprocessing.volume import Volume
from bids_petvae.space.grid import Grid

PREVIEW_GRID = Grid(3.0)
_MIN_ALIGNED_CORRELATION = 0.3
_ARRAY_EXTENT_MM = 216.0  # The length given to the longest axis if the header is invalid.
_CHUNK_BYTE_COUNT = 2**16

type Positioning = Literal["aligned", "centered", "header", "array"]


class Preview(NamedTuple):
    """A ``volume`` on ``PREVIEW_GRID``, which is NaN outside the file's field of view.

    ``positioning`` is ``aligned`` after a similarity transform; ``centered`` if the head is only
    translated; ``header`` for no transform; and ``array`` if the header's geometry is invalid.
    """

    volume: np.ndarray
    positioning: Positioning


def create_preview(
    path: Path, target: nib.Nifti1Image | None, is_in_template_space: bool = False
) -> Preview:
    """Resample the last frame of ``path`` near ``target``, or the adaptive target if None.

    An image that ``is_in_template_space`` is not moved. Raise if no voxel can be read.
    """
    try:
        image = open_scan(path)
    except UnusableScan as error:
        if error.code == "too_large":
            raise
        return _create_array_preview(nib.load(path))
    scan = Volume.from_array(_read_last_frame(image), get_plausible_affines(image)[0])
    if is_in_template_space:
        return Preview(_sample_volume(scan, np.eye(4)), "header")
    if scan.data.max() <= max(scan.data.min(), 0):  # no uptake in which to detect a head
        return Preview(_sample_volume(scan, _get_centering_transform(scan)), "centered")
    pyramid = ImagePyramid.from_volume(scan)
    if not len(pyramid.head_candidates):
        return Preview(_sample_volume(scan, _get_centering_transform(scan)), "centered")
    alignment = register_coarsely(pyramid, target)
    pose_error = quality.find_pose_error(alignment)
    has_valid_pose = pose_error is None or pose_error.code == "brain_cut_off"
    if has_valid_pose and alignment.template_correlation >= _MIN_ALIGNED_CORRELATION:
        return Preview(_sample_volume(scan, alignment.to_native), "aligned")
    to_head = build_affine(np.eye(3), pyramid.head_candidates[0])
    return Preview(_sample_volume(scan, to_head), "centered")


def _create_array_preview(image: Any) -> Preview:
    """Fit the array of the nibabel ``image`` to the grid, with its axes as x, y and z."""
    frame = _read_last_frame(image)
    voxel_sizes = np.abs([*image.header.get_zooms(), 1, 1][:3])
    if not (np.isfinite(voxel_sizes) & (voxel_sizes > 0)).all():
        voxel_sizes = np.ones(3)
    voxel_sizes *= _ARRAY_EXTENT_MM / np.max(voxel_sizes * frame.shape)
    # A single slice is thickened, so that the grid samples it.
    voxel_sizes = np.maximum(voxel_sizes, 4 * PREVIEW_GRID.resolution / np.array(frame.shape))
    scan = Volume.from_array(frame, np.diag([*voxel_sizes, 1]))
    return Preview(_sample_volume(scan, _get_centering_transform(scan)), "array")


def _read_last_frame(image: Any) -> np.ndarray:
    """Read the last frame of the nibabel ``image``. The missing end of a truncated file is 0."""
    proxy = image.dataobj
    if not isinstance(proxy, ArrayProxy):
        raise ValueError(f"{type(image).__name__} has no contiguous voxel array.")
    shape = (*map(int, proxy.shape), 1, 1)[:3]
    frame_count = math.prod(map(int, proxy.shape[3:]))
    if excess := describe_exceeded_limit(math.prod(shape), frame_count):
        raise ValueError(f"The image has {excess}.")
    frame_byte_count = math.prod(shape) * proxy.dtype.itemsize
    content = bytearray()
    with ImageOpener(proxy.file_like) as stream, suppress(EOFError, zlib.error, OSError):
        stream.seek(proxy.offset + (frame_count - 1) * frame_byte_count)
        while chunk := stream.read(min(_CHUNK_BYTE_COUNT, frame_byte_count - len(content))):
            content += chunk
    if not content:
        raise ValueError("The file ends before its last frame.")
    values = np.frombuffer(content.ljust(frame_byte_count, b"\0"), proxy.dtype)
    frame = values.astype(np.float32) * np.float32(proxy.slope) + np.float32(proxy.inter)
    return frame.reshape(shape, order="F")


def _get_centering_transform(scan: Volume) -> np.ndarray:
    """Return the translation from the template's brain center to the array center of ``scan``."""
    center = nib.affines.apply_affine(scan.affine, (np.array(scan.data.shape) - 1) / 2)
    return nib.affines.from_matvec(np.eye(3), center - BRAIN_CENTER)


def _sample_volume(scan: Volume, to_scan: np.ndarray) -> np.ndarray:
    return scan.antialias(PREVIEW_GRID.resolution).sample_on_grid(PREVIEW_GRID, to_scan)
