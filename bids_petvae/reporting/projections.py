"""Render 3D-SSP surface projections as a row of six views."""

from functools import cache
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage

from bids_petvae.reporting.canvas import ColorScale, Label, RasterCanvas, add_color_bar, hatch_image
from bids_petvae.space.grid import Grid, get_bounding_box
from bids_petvae.space.standard import STANDARD_GRID
from bids_petvae.space.surface import VIEWS, View, find_nearest_indices, standard_surface
from bids_petvae.space.target import compute_brain_mask, load_tissue_maps

type CropBox = tuple[int, int, int, int]  # left, top, right and bottom, in output pixels

_PIXELS_PER_STANDARD_VOXEL = 3
_MARGIN_PIXELS = 5
_TITLE_HEIGHT_PIXELS = 24
_ORIENTATION_LABEL_COLOR = "#bbbbbb"
_MAX_SULCUS_DEPTH_VOXELS = 4
_LIGHT_DIRECTION = np.array([0.8, -0.45, -0.4])  # towards the viewer, up and left


class ViewBackground(NamedTuple):
    """The part of a view that is the same for every scan: the brain's extent and shading."""

    crop_box: CropBox
    alpha_mask: Image.Image
    shading: np.ndarray


def draw_surface_projections(
    values: np.ndarray,
    scale: ColorScale,
    threshold: float | None = None,
    hatched_mask: np.ndarray | None = None,
) -> RasterCanvas:
    """Draw the (points,) surface ``values`` in the colors of ``scale``, with a color bar.

    The shaded brain is visible where a value is NaN, or within ±``threshold``. The points of
    ``hatched_mask`` are hatched instead.
    """
    backgrounds = get_view_backgrounds()
    tiles = []
    for point_indices, background in zip(standard_surface().pixels, backgrounds, strict=True):
        plane = _upsample_plane(
            values[point_indices], _PIXELS_PER_STANDARD_VOXEL, background.crop_box
        )
        is_transparent = np.isnan(plane) if threshold is None else ~(np.abs(plane) > threshold)
        tiles.append(scale.colorize(plane, background.shading, is_transparent))
        if hatched_mask is not None and hatched_mask.any():
            fractions = _upsample_plane(
                hatched_mask[point_indices], _PIXELS_PER_STANDARD_VOXEL, background.crop_box
            )
            hatch_image(tiles[-1], fractions > 0)  # as far as NaN spreads in the interpolation
    height = max(tile.height for tile in tiles)
    row = RasterCanvas.create_blank(
        sum(tile.width + 2 * _MARGIN_PIXELS for tile in tiles),
        height + _TITLE_HEIGHT_PIXELS + _MARGIN_PIXELS,
    )
    left = 0
    for view, tile, background in zip(VIEWS, tiles, backgrounds, strict=True):
        top = _TITLE_HEIGHT_PIXELS + (height - tile.height) // 2
        width = tile.width + 2 * _MARGIN_PIXELS
        row.pixels.paste(tile, (left + _MARGIN_PIXELS, top), background.alpha_mask)
        row.labels += _create_view_labels(view, left, width)
        left += width
    return add_color_bar(row, scale, threshold or 0)


def _create_view_labels(view: View, left: int, width: int) -> list[Label]:
    """Return the title of ``view``, and its left and right orientation labels."""
    top = _TITLE_HEIGHT_PIXELS - 4
    return [
        Label(view.title, left + width // 2, 1, is_centered=True),
        Label(view.edges[0], left + _MARGIN_PIXELS, top, _ORIENTATION_LABEL_COLOR),
        Label(view.edges[1], left + width - _MARGIN_PIXELS - 10, top, _ORIENTATION_LABEL_COLOR),
    ]


def _upsample_plane(plane: np.ndarray, zoom: float, crop_box: CropBox) -> np.ndarray:
    """Upsample ``plane`` by ``zoom``, and crop it. Pixel 0 is at the first voxel's center."""
    padded = Image.fromarray(np.pad(plane.astype(np.float32), 2, "edge"))
    left, top, right, bottom = (edge / zoom + 2.5 for edge in crop_box)
    size = (crop_box[2] - crop_box[0], crop_box[3] - crop_box[1])
    return np.asarray(padded.resize(size, Image.Resampling.BILINEAR, (left, top, right, bottom)))


@cache
def get_view_backgrounds() -> tuple[ViewBackground, ...]:
    """Return the background of each of ``VIEWS``, rendered once per process."""
    brain_mask = compute_brain_mask(Grid())
    return tuple(_render_background(view, brain_mask) for view in VIEWS)


def _render_background(view: View, brain_mask: np.ndarray) -> ViewBackground:
    grid = Grid()
    zoom = _PIXELS_PER_STANDARD_VOXEL * grid.resolution / STANDARD_GRID.resolution
    oriented_mask = view.reorient_volume(brain_mask & view.get_hemisphere_mask(grid))
    silhouette = oriented_mask.any(0)
    rows, columns = get_bounding_box(silhouette)
    edges = (columns.start - 1, rows.start - 1, columns.stop, rows.stop)
    left, top, right, bottom = (round(edge * zoom) for edge in edges)
    crop_box = (left, top, right, bottom)
    smoothed_silhouette = ndimage.gaussian_filter(silhouette.astype(np.float32), 0.8)
    alpha = ((_upsample_plane(smoothed_silhouette, zoom, crop_box) - 0.4) * 4).clip(0, 1)
    shading = _upsample_plane(_compute_shading(view, oriented_mask), zoom, crop_box)
    shading = shading.clip(0, 255).astype(np.uint8)
    shading.flags.writeable = False
    return ViewBackground(crop_box, Image.fromarray((alpha * 255).astype(np.uint8)), shading)


def _compute_shading(view: View, oriented_mask: np.ndarray) -> np.ndarray:
    """Return (rows, columns) gray levels of the template's surface, under diffuse lighting.

    ``oriented_mask`` is the brain as (depth, rows, columns) in ``view``.
    """
    surface_depth = oriented_mask.argmax(0)
    depth_offsets = np.arange(_MAX_SULCUS_DEPTH_VOXELS)[:, None, None]
    depth_indices = np.minimum(surface_depth + depth_offsets, len(oriented_mask) - 1)
    gray_matter, white_matter = (
        np.take_along_axis(view.reorient_volume(tissue_map), depth_indices, 0)
        for tissue_map in load_tissue_maps()
    )
    opacity = (gray_matter + white_matter).clip(0, 1) ** 3
    depth = surface_depth + np.cumprod(1 - opacity, axis=0).sum(0)
    depth = depth[find_nearest_indices(oriented_mask.any(0))]
    row_slope, column_slope = np.gradient(ndimage.gaussian_filter(depth, 0.8))
    light_depth, light_row, light_column = _LIGHT_DIRECTION
    illumination = light_depth + light_row * row_slope + light_column * column_slope
    illumination /= np.sqrt(1 + row_slope**2 + column_slope**2)
    concavity = (depth - ndimage.gaussian_filter(depth, 3)).clip(0, 2)
    return 95 + 110 * illumination.clip(0) - 25 * concavity + 45 * white_matter[0]
