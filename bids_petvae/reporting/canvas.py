"""Raster images with color bars, whose labels are stored as text until the image is encoded."""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from html import escape
from typing import NamedTuple

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw

from bids_petvae.reporting.fonts import (
    FONT_FAMILY,
    FONT_SIZE_PIXELS,
    escape_missing_glyphs,
    load_font,
    wrap_text,
)
from bids_petvae.reporting.pages import encode_data_uri, use_minus_sign
from bids_petvae.reporting.rendered_figure import (
    DPI,
    MIN_FONT_SIZE_POINTS,
    POINTS_PER_INCH,
    RenderedFigure,
    encode_png,
    get_panel_letter,
    select_column_width,
)

type RGB = tuple[int, int, int]


def _interpolate_colormap(*stops: RGB) -> np.ndarray:
    """Return a read-only (256, 3) colormap through the evenly spaced ``stops``."""
    positions = np.linspace(0, len(stops) - 1, 256)
    channels = [np.interp(positions, range(len(stops)), channel) for channel in np.array(stops).T]
    colormap = np.stack(channels, 1).astype(np.uint8)
    colormap.flags.writeable = False
    return colormap


# Both are safe for color vision deficiency: blue against red, and monotonic in lightness.
DIVERGING_COLORMAP = _interpolate_colormap(
    (5, 48, 140), (70, 150, 220), (235, 235, 235), (240, 130, 80), (150, 0, 30)
)
SEQUENTIAL_COLORMAP = _interpolate_colormap(
    (10, 5, 40), (70, 15, 115), (150, 35, 110), (225, 85, 50), (250, 170, 20), (255, 255, 190)
)
_GRAY_COLORMAP = _interpolate_colormap((0, 0, 0), (255, 255, 255))
_SUBTHRESHOLD_COLOR = (150, 150, 150)
_HATCH_COLORS = np.array([(25, 25, 25), (0, 158, 115)], np.uint8)  # green is in no colormap
_HATCH_PERIOD_PIXELS = 8
_BASELINE_PIXELS = 15  # from the top of a label
_TITLE_HEIGHT_PIXELS = 28
_LETTER_WIDTH_PIXELS = 24
_COLUMN_GAP_PIXELS = 12
COLOR_BAR_WIDTH_PIXELS = 100  # with its labels
_MAX_FONT_SIZE_POINTS = 8
# At this scale, the labels are printed at the minimum size.
_MIN_INCHES_PER_PIXEL = MIN_FONT_SIZE_POINTS / POINTS_PER_INCH / FONT_SIZE_PIXELS
_MAX_WIDTH_PIXELS = 1200  # labels of the minimum size still fit when this is printed 180 mm wide


class Label(NamedTuple):
    """Text whose top is at pixel ``y``, and whose start, or middle if ``is_centered``, is at ``x``.

    A vertical label is rotated around that point, and runs upwards.
    """

    text: str
    x: int
    y: int
    color: str = "#ffffff"
    is_vertical: bool = False
    is_centered: bool = False
    is_bold: bool = False


@dataclass(frozen=True)
class ColorScale:
    """A (256, 3) ``colormap`` for the values from ``low`` to ``high``, in ``unit``."""

    low: float
    high: float
    unit: str
    colormap: np.ndarray

    @classmethod
    def create_diverging(cls, limit: float, unit: str) -> ColorScale:
        """Create a blue-to-red scale within ±``limit``, rounded to its label's two digits."""
        limit = float(f"{limit:.2g}")
        return cls(-limit, limit, unit, DIVERGING_COLORMAP)

    def colorize(
        self, values: np.ndarray, background: np.ndarray, is_transparent: np.ndarray
    ) -> Image.Image:
        """Color the 2D ``values``, showing gray levels ``background`` where ``is_transparent``."""
        palette = np.vstack([_GRAY_COLORMAP, self.colormap])
        levels = ((values - self.low) * (255 / (self.high - self.low))).clip(0, 255)
        indices = np.where(is_transparent, background, levels + len(_GRAY_COLORMAP))
        return Image.fromarray(palette.take(indices.astype(np.intp), axis=0))


@dataclass
class RasterCanvas:
    """An RGB image and the labels to draw over it."""

    pixels: Image.Image
    labels: list[Label] = field(default_factory=list)

    @classmethod
    def create_blank(cls, width: int, height: int) -> RasterCanvas:
        """Create a black canvas of ``width`` by ``height`` pixels."""
        return cls(Image.new("RGB", (width, height)))

    @property
    def width(self) -> int:
        return self.pixels.width

    @property
    def height(self) -> int:
        return self.pixels.height

    def paste(self, other: RasterCanvas, x: int = 0, y: int = 0) -> None:
        """Copy the pixels and labels of ``other``, with its top left corner at ``x, y``."""
        self.pixels.paste(other.pixels, (x, y))
        self.labels += [label._replace(x=label.x + x, y=label.y + y) for label in other.labels]

    def rasterize(self) -> Image.Image:
        """Return a copy of the pixels, with the labels drawn over them."""
        return self._draw_labels(self.pixels.copy(), FONT_SIZE_PIXELS)

    def render_figure(self, source_table: pd.DataFrame) -> RenderedFigure:
        """Encode the canvas at a journal's column width. ``source_table`` is written beside it."""
        width_inches = select_column_width(self.width * _MIN_INCHES_PER_PIXEL)
        points_per_pixel = POINTS_PER_INCH * width_inches / self.width
        font_points = FONT_SIZE_PIXELS * points_per_pixel
        font_points = min(max(font_points, MIN_FONT_SIZE_POINTS), _MAX_FONT_SIZE_POINTS)
        font_size = math.ceil(100 * font_points / points_per_pixel) / 100
        scale = DPI * width_inches / self.width
        size = (math.ceil(scale * self.width), math.ceil(scale * self.height))
        upsampled = self.pixels.resize(size, Image.Resampling.BILINEAR)
        svg = self._encode_svg(upsampled, width_inches, font_size)
        preview_svg = self._encode_svg(self.pixels, width_inches, font_size)
        png = encode_png(self._draw_labels(upsampled, font_size))
        return RenderedFigure(svg, png, source_table, preview_svg)

    def _draw_labels(self, image: Image.Image, font_size: float) -> Image.Image:
        """Draw the labels on ``image``, which is the pixels at any scale, and return it."""
        scale = image.width / self.width
        for label in self.labels:
            mask = _render_text_mask(
                label.text, scale * font_size, round(scale * _BASELINE_PIXELS), label.is_bold
            )
            left = round(scale * label.x)
            top = round(scale * label.y)
            offset = mask.width // 2 if label.is_centered else 0
            if label.is_vertical:
                mask = mask.transpose(Image.Transpose.ROTATE_90)
                top += offset - mask.height
            else:
                left -= offset
            image.paste(label.color, (left, top), mask)
        return image

    def _encode_svg(self, bitmap: Image.Image, width_inches: float, font_size: float) -> bytes:
        width, height = self.pixels.size
        lines = [
            '<svg xmlns="http://www.w3.org/2000/svg" xmlns:xlink="http://www.w3.org/1999/xlink" '
            f'width="{width_inches:.4f}in" height="{width_inches * height / width:.4f}in" '
            f'viewBox="0 0 {width} {height}" font-family="{FONT_FAMILY}, sans-serif" '
            f'font-size="{font_size}">',
            f'<image width="{width}" height="{height}" preserveAspectRatio="none" '
            f'xlink:href="{encode_data_uri(encode_png(bitmap), "png")}"/>',
            *map(_format_svg_text, self.labels),
            "</svg>\n",
        ]
        return "\n".join(lines).encode()


def _format_svg_text(label: Label) -> str:
    transform = f"translate({label.x} {label.y})"
    if label.is_vertical:
        transform += " rotate(-90)"
    attributes = f'transform="{transform}" y="{_BASELINE_PIXELS}" fill="{label.color}"'
    if label.is_centered:
        attributes += ' text-anchor="middle"'
    if label.is_bold:
        attributes += ' font-weight="bold"'
    return f"<text {attributes}>{escape(label.text)}</text>"


@lru_cache(maxsize=512)
def _render_text_mask(text: str, size: float, baseline: int, is_bold: bool) -> Image.Image:
    font = load_font(size, is_bold)
    mask = Image.new("L", (int(font.getlength(text)) + 2, baseline + math.ceil(size / 3)))
    ImageDraw.Draw(mask).text((0, baseline), text, 255, font, anchor="ls")
    return mask


def hatch_image(image: Image.Image, is_hatched: np.ndarray) -> None:
    """Cover the RGB ``image`` with diagonal stripes where the 2D ``is_hatched`` is true."""
    is_stripe = np.indices(is_hatched.shape).sum(0) % _HATCH_PERIOD_PIXELS < 2
    stripes = Image.fromarray(_HATCH_COLORS[is_stripe.astype(np.intp)])
    image.paste(stripes, mask=Image.fromarray(is_hatched))


def add_color_bar(image: RasterCanvas, scale: ColorScale, threshold: float = 0) -> RasterCanvas:
    """Return ``image`` with a color bar of ``scale`` on its right, gray within ±``threshold``."""
    left, height = image.pixels.size
    canvas = RasterCanvas.create_blank(left + COLOR_BAR_WIDTH_PIXELS, height)
    canvas.paste(image)
    is_subthreshold = np.abs(np.linspace(scale.low, scale.high, 256)) < threshold
    colors = np.where(is_subthreshold[:, None], _SUBTHRESHOLD_COLOR, scale.colormap)
    bar = Image.fromarray(colors[::-1, None].astype(np.uint8))
    canvas.pixels.paste(bar.resize((12, height - 24)), (left + 2, 12))
    for fraction in (0, 0.5, 1):
        value = scale.high - fraction * (scale.high - scale.low)
        text = f"{value:+.3g}" if value and scale.low < 0 else f"{value:.3g}"
        top = round(3 + fraction * (height - 25))
        canvas.labels.append(Label(use_minus_sign(text), left + 17, top))
    unit = escape_missing_glyphs(scale.unit)
    unit_left = canvas.width - FONT_SIZE_PIXELS - 5
    if len(unit) == 1:
        canvas.labels.append(Label(unit, unit_left, height // 2 - 10))
    elif unit:
        lines = [unit]
        if load_font().getlength(unit) > height:  # a second line must fit between the end ticks
            lines = wrap_text(unit, (height - 48) / FONT_SIZE_PIXELS, 2).split("\n")
        for index, line in enumerate(reversed(lines)):
            line_left = unit_left - index * (FONT_SIZE_PIXELS + 1)
            canvas.labels.append(
                Label(line, line_left, height // 2, is_vertical=True, is_centered=True)
            )
    return canvas


def stack_canvases(
    panels: Sequence[tuple[str, RasterCanvas]], column_count: int = 1
) -> RasterCanvas:
    """Arrange the (title, canvas) ``panels`` in row-major order, with panel letters.

    There are ``column_count`` columns, or fewer if those would not fit on a journal page.
    """
    cell_width = max(panel.width for _, panel in panels) + _COLUMN_GAP_PIXELS
    cell_height = max(panel.height for _, panel in panels) + _TITLE_HEIGHT_PIXELS
    column_count = max(1, min(column_count, len(panels), _MAX_WIDTH_PIXELS // cell_width))
    has_letters = sum(bool(title) for title, _ in panels) > 1
    title_left = 4 + (_LETTER_WIDTH_PIXELS if has_letters else 0)
    title_width = (cell_width - _COLUMN_GAP_PIXELS - title_left) / FONT_SIZE_PIXELS
    row_count = math.ceil(len(panels) / column_count)
    canvas = RasterCanvas.create_blank(
        column_count * cell_width - _COLUMN_GAP_PIXELS, row_count * cell_height
    )
    for index, (title, panel) in enumerate(panels):
        row, column = divmod(index, column_count)
        left = column * cell_width
        top = row * cell_height
        if text := escape_missing_glyphs(" ".join(title.split())):
            canvas.labels.append(Label(wrap_text(text, title_width, 1), left + title_left, top + 7))
        if has_letters:
            canvas.labels.append(Label(get_panel_letter(index), left + 4, top + 7, is_bold=True))
        canvas.paste(panel, left, top + _TITLE_HEIGHT_PIXELS)
    return canvas


def encode_canvas_preview(canvas: RasterCanvas) -> str:
    """Encode ``canvas`` as a JPEG data URI, which keeps each participant's report small."""
    buffer = io.BytesIO()
    canvas.rasterize().save(buffer, "JPEG", quality=80)
    return encode_data_uri(buffer.getvalue(), "jpeg")
