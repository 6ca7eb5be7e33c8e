"""A rendered figure, and the sizes that journals require of it."""

import io
from dataclasses import dataclass
from pathlib import Path
from string import ascii_lowercase

import pandas as pd
from PIL import Image

from bids_petvae.errors import UsageError

DPI = 300
MIN_FONT_SIZE_POINTS = 7
POINTS_PER_INCH = 72
# One, one and a half, and two columns of a journal page: 88, 130 and 180 mm.
COLUMN_WIDTHS_INCHES = tuple(millimeters / 25.4 for millimeters in (88, 130, 180))
MAX_WIDTH_INCHES = COLUMN_WIDTHS_INCHES[-1]
_CSS_PIXELS_PER_INCH = 140


@dataclass(frozen=True, repr=False)
class RenderedFigure:
    """One figure at its printed size. A notebook displays it.

    Attributes
    ----------
    svg, png
        The content of its files. The PNG, and any bitmap in the SVG, has 300 dpi.
    source_table
        The plotted values or, for a brain image, the maps that it shows.
    preview_svg
        A smaller file for the report, if ``svg`` contains a bitmap.
    """

    svg: bytes
    png: bytes
    source_table: pd.DataFrame
    preview_svg: bytes | None = None

    @property
    def size_inches(self) -> tuple[float, float]:
        """The printed width and height."""
        width, height = Image.open(io.BytesIO(self.png)).size
        return width / DPI, height / DPI

    @property
    def display_width(self) -> int:
        """The width on a screen, in CSS pixels."""
        return round(self.size_inches[0] * _CSS_PIXELS_PER_INCH)

    def savefig(self, path: str | Path) -> None:
        """Write the figure to ``path``, whose extension is ``.svg`` or ``.png``."""
        content = {".svg": self.svg, ".png": self.png}.get(Path(path).suffix.lower())
        if content is None:
            raise UsageError(
                f"Cannot save a figure as {path}: the extension must be .svg or .png.",
                code="unsupported_figure_format",
            )
        Path(path).write_bytes(content)

    def __repr__(self) -> str:
        width, height = self.size_inches
        return f"<RenderedFigure: {25.4 * width:.0f} x {25.4 * height:.0f} mm>"

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        return self.png, {"width": self.display_width}


def select_column_width(min_inches: float) -> float:
    """Return the narrowest of ``COLUMN_WIDTHS_INCHES`` that holds ``min_inches``, or the widest."""
    return next((width for width in COLUMN_WIDTHS_INCHES if width >= min_inches), MAX_WIDTH_INCHES)


def get_panel_letter(index: int) -> str:
    """Return the letter of the panel at ``index``: a to z, and then aa, bb and so on."""
    repeat_count, letter_index = divmod(index, len(ascii_lowercase))
    return ascii_lowercase[letter_index] * (repeat_count + 1)


def encode_png(pixels: Image.Image) -> bytes:
    """Encode ``pixels`` as a PNG of ``DPI``, with fast compression."""
    buffer = io.BytesIO()
    pixels.save(buffer, "PNG", compress_level=2, dpi=(DPI, DPI))
    return buffer.getvalue()
