"""Check a figure's SVG file against a journal's requirements, independently of how it was drawn."""

import base64
import io
import re
from itertools import combinations
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
from matplotlib.transforms import Affine2D
from PIL import Image

from bids_petvae.reporting.fonts import load_font

SVG = "{http://www.w3.org/2000/svg}"
COLUMN_WIDTHS_MM = (88, 130, 180)
MIN_FONT_SIZE_POINTS = 7
MIN_DPI = 300
CODE_NAME = re.compile(
    r"\w_\w|z\d+Xz\d+|\b(?!z\d)[a-z]+\d+\b|\b(mmse|moca|hci|pca|cae|vae|auc|gmlvq|suvr|nan|None$)\b"
)
SAMPLE_SIZE = re.compile(r"\bn\s=\s\d|\d (\S+ )?(participants|patients|controls)")
_METRICS_SIZE = 100
_ANCHOR_FRACTIONS = {"start": 0, "middle": 0.5, "end": 1}


class PrintedText(NamedTuple):
    """One line of text, with its size and the (4, 2) corners of its ink in points."""

    text: str
    size: float
    corners: np.ndarray


def find_figure_faults(svg):
    """Describe each fault of ``svg``: its width, bitmaps, small, clipped or overlapping text."""
    root = ElementTree.fromstring(svg)
    page_size = np.array([_parse_points(root.get(name)) for name in ("width", "height")])
    points_per_unit = page_size[0] / float(root.get("viewBox").split()[2])
    faults = []
    width_mm = page_size[0] / 72 * 25.4
    if round(width_mm) not in COLUMN_WIDTHS_MM:
        faults.append(f"width: {width_mm:.0f} mm")
    for image in root.iter(f"{SVG}image"):
        encoded = image.get("{http://www.w3.org/1999/xlink}href").partition(",")[2]
        bitmap = Image.open(io.BytesIO(base64.b64decode(encoded)))
        dpi = 72 * bitmap.width / (points_per_unit * float(image.get("width")))
        if bitmap.format != "PNG" or round(dpi) < MIN_DPI:
            faults.append(f"bitmap: {bitmap.format} at {dpi:.0f} dpi")
    texts = [
        _measure_text(element, root, points_per_unit)
        for element in root.iter(f"{SVG}text")
        if (element.text or "").strip()
    ]
    for text, size, corners in texts:
        if round(size, 2) < MIN_FONT_SIZE_POINTS:
            faults.append(f"small: {text!r} at {size:.1f} pt")
        if CODE_NAME.search(text):
            faults.append(f"code name: {text!r}")
        if (corners < -0.5).any() or (corners > page_size + 0.5).any():
            faults.append(f"clipped: {text!r}")
    bounds = [(*text.corners.min(0), *text.corners.max(0)) for text in texts]
    for (first, a), (second, b) in combinations(zip(texts, bounds, strict=True), 2):
        are_near = a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3]
        if are_near and _rectangles_overlap(first.corners, second.corners):
            faults.append(f"overlap: {first.text!r} and {second.text!r}")
    return faults


def check_section(section):
    """Assert that no figure of ``section`` has a fault, and that its headline has a sample size."""
    for name, (figure, _) in section.figures.items():
        faults = find_figure_faults(figure.svg)
        assert not faults, f"{name}: {faults}"
    for headline in ([section.headline] if section.headline else section.findings)[:1]:
        assert SAMPLE_SIZE.search(headline), f"no sample size in: {headline}"


def check_written_figures(output_directory):
    """Check every figure in ``output_directory``, and the report's links to their files."""
    paths = list(output_directory.glob("group/figures/*.svg"))
    faults = [
        (path.stem, fault) for path in paths for fault in find_figure_faults(path.read_bytes())
    ]
    assert not faults, faults
    page = (output_directory / "group.html").read_text()
    assert "data:image/jpeg;base64,/9j/" not in page
    downloads = set(re.findall(r'<a href="([^"]+)" download>', page))
    expected = {"group/table1.tsv", "group/references.bib"}
    expected |= {
        f"group/figures/{path.stem}.{suffix}" for path in paths for suffix in ("svg", "png", "tsv")
    }
    assert paths
    assert expected <= downloads, expected - downloads
    assert [name for name in downloads if not (output_directory / name).is_file()] == []


def _parse_points(length):
    return float(length[:-2]) * {"pt": 1, "in": 72}[length[-2:]]


def _measure_text(element, root, points_per_unit):
    declarations = re.findall(r"([\w-]+): ([^;]+)", element.get("style", ""))
    style = root.attrib | element.attrib | dict(declarations)
    size = float(style["font-size"].removesuffix("px"))
    font = load_font(_METRICS_SIZE, style.get("font-weight") in ("bold", "700"))
    left, top, right, bottom = font.getbbox(element.text, anchor="ls")
    shift = font.getlength(element.text) * _ANCHOR_FRACTIONS[style.get("text-anchor", "start")]
    corners = np.array([(left, top), (right, top), (right, bottom), (left, bottom)]) - (shift, 0)
    transform = Affine2D().scale(size / _METRICS_SIZE)
    transform.translate(float(element.get("x", 0)), float(element.get("y", 0)))
    for name, arguments in reversed(re.findall(r"(\w+)\((.*?)\)", element.get("transform", ""))):
        values = [float(value) for value in arguments.split()]
        if name == "rotate":
            transform.rotate_deg_around(*(values[1:] or (0, 0)), values[0])
        else:
            assert name == "translate"
            transform.translate(*values)
    corners = points_per_unit * transform.transform(corners)
    return PrintedText(element.text, size * points_per_unit, corners)


def _rectangles_overlap(first, second):
    """Apply the separating axis test to the (4, 2) corners of two rotated rectangles."""
    for corners in (first, second):
        for axis in np.diff(corners[:3], axis=0):
            a = first @ axis
            b = second @ axis
            if a.max() <= b.min() or b.max() <= a.min():
                return False
    return True
