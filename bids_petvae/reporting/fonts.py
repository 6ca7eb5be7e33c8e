"""The font of every figure, and a fallback for characters that it lacks."""

import textwrap
import unicodedata
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from PIL import ImageFont

FONT_FAMILY = "DejaVu Sans"
FONT_SIZE_PIXELS = 16  # on a canvas; 7 pt when a row of seven slices is 180 mm wide
_METRICS_SIZE_PIXELS = 100
_UNASSIGNED_CHARACTER = "\U0010ffff"  # rendered as the font's missing-glyph box


@cache
def load_font(size: float = FONT_SIZE_PIXELS, is_bold: bool = False) -> ImageFont.FreeTypeFont:
    """Load matplotlib's copy of the font, at ``size`` pixels."""
    spec = find_spec("matplotlib")  # importing it is slow
    assert spec and spec.origin
    file_name = "DejaVuSans-Bold.ttf" if is_bold else "DejaVuSans.ttf"
    return ImageFont.truetype(Path(spec.origin).parent / "mpl-data/fonts/ttf" / file_name, size)


def measure_text_width(text: str) -> float:
    """Return the width of the longest line of ``text``, in multiples of the font size."""
    return max(sum(map(_measure_character_width, line)) for line in text.split("\n"))


@cache
def _measure_character_width(character: str) -> float:
    return load_font(_METRICS_SIZE_PIXELS).getlength(character) / _METRICS_SIZE_PIXELS


def wrap_text(text: str, max_width: float, max_line_count: int) -> str:
    """Wrap ``text`` to ``max_width`` font sizes, and truncate it to ``max_line_count`` lines."""
    if measure_text_width(text) <= max_width:
        return text
    for character_count in range(min(len(text), int(3 * max_width)), 1, -1):
        lines = textwrap.wrap(text, character_count, max_lines=max_line_count, placeholder="…")
        if measure_text_width("\n".join(lines)) <= max_width:
            return "\n".join(lines)
    return "…"


def escape_missing_glyphs(text: str) -> str:
    """Replace each character of ``text`` that the font lacks by a code such as ``[U+6B63]``."""
    return "".join(
        character if _is_printable(character) else f"[U+{ord(character):04X}]"
        for character in unicodedata.normalize("NFC", text)
    )


def _is_printable(character: str) -> bool:
    return " " <= character <= "~" or character == "\n" or _has_glyph(character)


@cache
def _has_glyph(character: str) -> bool:
    font = load_font()
    return bytes(font.getmask(character)) != bytes(font.getmask(_UNASSIGNED_CHARACTER))
