"""The review view's images: three slices of a scan under the outline of the target."""

import io
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import nibabel as nib
import numpy as np

from bids_petvae.preprocessing.metadata import PreprocessingMetadata
from bids_petvae.preprocessing.preview import PREVIEW_GRID, create_preview
from bids_petvae.reporting.canvas import RasterCanvas
from bids_petvae.reporting.pages import encode_data_uri
from bids_petvae.reporting.scan_views import compute_target_outline
from bids_petvae.reporting.slices import Cuts, SliceRenderer
from bids_petvae.space.grid import Grid

logger = logging.getLogger(__name__)

_CUT_AXES = (2, 1, 0)
_DEFAULT_CENTER_MM = (-6, -52, 9)
_CUT_RANGE_MM = ((-48, -84, -36), (48, 48, 60))
_POSITIONING_CAPTIONS = {
    "aligned": "The source file, coarsely aligned.",
    "centered": "The source file in its header's orientation and size, centred but not registered.",
    "header": "The source file at its header's coordinates.",
    "array": "The voxel array, scaled to fit. Its orientation and size are unknown.",
}


class ReviewImage(NamedTuple):
    """A data URI, or None if no voxel can be shown, and its caption."""

    source: str | None
    caption: str


def draw_included_scan(
    volume: np.ndarray,
    metadata: PreprocessingMetadata,
    grid: Grid,
    target: nib.Nifti1Image,
    peak_mm: Sequence[float] | None = None,
) -> ReviewImage:
    """Draw the preprocessed ``volume`` on ``grid``, through the coordinates ``peak_mm`` if any."""
    cuts = _get_cuts(peak_mm or _DEFAULT_CENTER_MM)
    outline = compute_target_outline(grid, target, metadata.to_template, cuts)
    canvas = SliceRenderer(grid, volume).draw_scan(volume, cuts, outline=outline)
    caption = (
        "After registration, at the most atypical point." if peak_mm else "After registration."
    )
    return ReviewImage(_encode_webp(canvas), caption)


def draw_excluded_file(
    path: Path, target: nib.Nifti1Image, is_adaptive: bool, is_in_template_space: bool
) -> ReviewImage:
    """Draw the source file ``path`` under the outline of ``target``. See ``create_preview``.

    ``is_adaptive`` is whether the tracer is registered to the adaptive target instead.
    """
    try:
        with np.errstate(all="ignore"):
            preview = create_preview(path, None if is_adaptive else target, is_in_template_space)
    except Exception:  # The file is excluded already, and any reader can fail on it.
        logger.debug("No preview of %s:", path, exc_info=True)
        return ReviewImage(None, "No voxels can be read from this file.")
    is_measured = np.isfinite(preview.volume)
    low, high = _compute_window(preview.volume[is_measured])
    volume = np.where(is_measured, preview.volume, low)
    cuts = _get_cuts(_DEFAULT_CENTER_MM)
    outline = compute_target_outline(PREVIEW_GRID, target, np.eye(4), cuts)
    canvas = SliceRenderer(PREVIEW_GRID, volume).draw_scan(volume, cuts, (low, high), outline)
    return ReviewImage(_encode_webp(canvas), _POSITIONING_CAPTIONS[preview.positioning])


def _get_cuts(center_mm: Sequence[float]) -> Cuts:
    """Return three cuts through ``center_mm``, except where one would be tangent to the brain."""
    coordinates = np.clip(center_mm, *_CUT_RANGE_MM).tolist()
    return tuple((axis, coordinates[axis]) for axis in _CUT_AXES)


def _compute_window(values: np.ndarray) -> tuple[float, float]:
    """Return the values of black and white for ``values``, which may be negative or constant."""
    if not values.size:
        return 0, 1
    low, high = np.percentile(values, [1, 99.5]).tolist()
    if np.isclose(low, high, rtol=1e-4, atol=0):
        margin = abs(low) or float(values.max()) or 1
        return low - margin, low + margin
    if high > 0:
        low = min(low, 0)
    return low, low + 1.05 * (high - low)


def _encode_webp(canvas: RasterCanvas) -> str:
    buffer = io.BytesIO()
    canvas.rasterize().save(buffer, "WEBP", quality=85, method=1)
    return encode_data_uri(buffer.getvalue(), "webp")
