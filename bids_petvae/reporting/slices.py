"""Render brain slices. Every scan needs several, so they use Pillow instead of matplotlib."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from types import MappingProxyType

import numpy as np
from PIL import Image
from scipy import ndimage

from bids_petvae.preprocessing.intensity import IntensityNormalizer
from bids_petvae.reporting.canvas import (
    RGB,
    ColorScale,
    Label,
    RasterCanvas,
    add_color_bar,
    hatch_image,
)
from bids_petvae.reporting.pages import use_minus_sign
from bids_petvae.space.grid import Grid
from bids_petvae.space.volume_stacks import unmask_values

type Cut = tuple[int, float]  # an axis, and a coordinate along it in millimeters
type Cuts = Sequence[Cut]
type Outline = Mapping[Cut, Image.Image]

# The lowest cut is inferior to the frontal lobes, whose tip would be a few isolated pixels.
DEFAULT_CUTS: Cuts = ((2, -36), (2, -16), (2, 0), (2, 16), (2, 32), (2, 50), (0, -6))
ORTHOGONAL_CUTS: Cuts = ((2, 8), (1, -52), (0, -6))
_PIXEL_SIZE_MM = 1.25
_FOOTER_HEIGHT_PIXELS = 14
_SCAN_OUTLINE_COLOR = (255, 220, 0)
_MAP_OUTLINE_COLOR = (0, 0, 0)
_MAX_BACKGROUND_LEVEL = 200


@dataclass(frozen=True)
class SliceRenderer:
    """Draws volumes on ``grid`` in neurological convention. Maps are overlaid on ``background``."""

    grid: Grid
    background: np.ndarray
    _background_slices: dict[Cut, np.ndarray] = field(default_factory=dict)

    def compute_outline(self, mask: np.ndarray, cuts: Cuts = DEFAULT_CUTS) -> Outline:
        """Return the boundary of ``mask`` in each of ``cuts``, as binary images."""
        boundaries = {}
        for cut in cuts:
            is_inside = self._render_slice(mask, cut) > 0.5
            boundaries[cut] = Image.fromarray(is_inside & ~ndimage.binary_erosion(is_inside))
        return MappingProxyType(boundaries)

    def draw_scan(
        self,
        volume: np.ndarray,
        cuts: Cuts = DEFAULT_CUTS,
        window: tuple[float, float] | None = None,
        outline: Outline | None = None,
    ) -> RasterCanvas:
        """Draw ``cuts`` of ``volume`` in grayscale, under an optional ``outline``.

        ``window`` is the values of black and white: by default 0, and just over the 99.5th
        percentile.
        """
        low, high = window or (0, np.percentile(volume[::3, ::3, ::3], 99.5) * 1.05)
        tiles = []
        for cut in cuts:
            levels = np.clip((self._render_slice(volume, cut) - low) / (high - low), 0, 1) * 255
            tiles.append(Image.fromarray(levels.astype(np.uint8)).convert("RGB"))
        return _concatenate_tiles(tiles, cuts, outline, _SCAN_OUTLINE_COLOR)

    def draw_map(
        self,
        values: np.ndarray,
        limit: float | None = None,
        threshold: float = 0,
        cuts: Cuts = DEFAULT_CUTS,
        outline: Outline | None = None,
        unit: str = "",
        hatched_mask: np.ndarray | None = None,
    ) -> RasterCanvas:
        """Overlay ``cuts`` of the map ``values`` on the background, with a color bar in ``unit``.

        Values are blue below -``threshold`` and red above ``threshold``, and saturate at
        ``limit`` (by default, that of ``compute_color_limit``). ``hatched_mask`` is hatched.
        """
        scale = ColorScale.create_diverging(limit or compute_color_limit(values), unit)
        tiles = []
        for cut in cuts:
            plane = self._render_map_slice(values, cut)
            is_transparent = ~(np.abs(plane) > threshold)
            tiles.append(scale.colorize(plane, self._get_background_slice(cut), is_transparent))
            if hatched_mask is not None and hatched_mask.any():
                hatch_image(tiles[-1], self._render_slice(hatched_mask, cut) > 0.5)
        row = _concatenate_tiles(tiles, cuts, outline, _MAP_OUTLINE_COLOR)
        return add_color_bar(row, scale, threshold)

    def _get_background_slice(self, cut: Cut) -> np.ndarray:
        if cut not in self._background_slices:
            scale = _MAX_BACKGROUND_LEVEL / self.background[::3, ::3, ::3].max()
            levels = (self._render_slice(self.background, cut) * scale).clip(0, 255)
            levels.flags.writeable = False
            self._background_slices[cut] = levels
        return self._background_slices[cut]

    def _render_slice(self, volume: np.ndarray, cut: Cut) -> np.ndarray:
        return self._upsample_plane(self._extract_plane(volume, cut))

    def _render_map_slice(self, values: np.ndarray, cut: Cut) -> np.ndarray:
        """Interpolate with 0 and NaN as missing, so that a cluster's edge is not attenuated."""
        plane = self._extract_plane(values, cut)
        plane = np.where(np.isnan(plane), 0, plane)
        weights = self._upsample_plane(plane != 0)
        return np.where(weights > 0.5, self._upsample_plane(plane) / weights.clip(0.5), 0)

    def _extract_plane(self, volume: np.ndarray, cut: Cut) -> np.ndarray:
        axis, coordinate = cut
        index = round((coordinate - self.grid.affine[axis, 3]) / self.grid.resolution)
        return np.moveaxis(volume, axis, 0)[index].T[::-1]

    def _upsample_plane(self, plane: np.ndarray) -> np.ndarray:
        height, width = (
            round(size * self.grid.resolution / _PIXEL_SIZE_MM) for size in plane.shape
        )
        image = Image.fromarray(np.ascontiguousarray(plane, np.float32))
        return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))


def _concatenate_tiles(
    tiles: list[Image.Image], cuts: Cuts, outline: Outline | None, outline_color: RGB
) -> RasterCanvas:
    """Arrange ``tiles`` in a row, each with its orientation labels and coordinate."""
    tile_height = max(tile.height for tile in tiles)
    row = RasterCanvas.create_blank(
        sum(tile.width for tile in tiles), tile_height + _FOOTER_HEIGHT_PIXELS
    )
    left = 0
    for tile, (axis, coordinate) in zip(tiles, cuts, strict=True):
        if outline is not None:
            tile.paste(outline_color, mask=outline[axis, coordinate])
        row.pixels.paste(tile, (left, (tile_height - tile.height) // 2))
        orientation = "PA" if axis == 0 else "LR"
        coordinate_text = use_minus_sign(f"{'xyz'[axis]} = {coordinate:g} mm")
        row.labels += [
            Label(orientation[0], left + 10, 2),
            Label(orientation[1], left + tile.width - 22, 2),
            Label(coordinate_text, left + tile.width // 2, row.height - 21, is_centered=True),
        ]
        left += tile.width
    return row


@lru_cache(maxsize=1)
def create_slice_renderer(normalizer: IntensityNormalizer) -> SliceRenderer:
    """Create a renderer whose background is the mean uptake of ``normalizer``."""
    background = unmask_values(normalizer.mean_uptake, normalizer.mask)
    background.flags.writeable = False
    return SliceRenderer(normalizer.grid, background)


def compute_color_limit(values: np.ndarray) -> float:
    """Return the 99.5th percentile of the finite, nonzero ``abs(values)``, or 1 if none is."""
    is_nonzero = np.isfinite(values) & (values != 0)
    magnitudes = np.abs(values[is_nonzero])
    return float(np.percentile(magnitudes, 99.5)) if magnitudes.size else 1.0


def compute_target_mask(target: np.ndarray) -> np.ndarray:
    """Threshold the registration ``target`` to its cortical and deep gray matter."""
    return target > 0.55 * np.percentile(target, 99)
