"""Helpers that drive a report in the ``page`` fixture."""

import io
import re
import zlib

import numpy as np
from PIL import Image
from playwright.sync_api import expect

TIMEOUT_MS = 120_000  # WebGL is rendered in software


def count_printed_pages(page):
    return count_pdf_pages(page.pdf(prefer_css_page_size=True))


def count_pdf_pages(pdf):
    """Count the page objects of ``pdf``, which Firefox stores in compressed object streams."""
    object_streams = re.findall(rb"/ObjStm.*?stream\r?\n(.*?)endstream", pdf, re.DOTALL)
    objects = b"".join([pdf, *map(zlib.decompress, object_streams)])
    return len(re.findall(rb"/Type ?/Page\b", objects))


def measure_crosshair(png):
    """Return the longest row and column of crosshair pixels in ``png``, as fractions of a slice.

    The crosshair is the only green in the viewer, whose three slices are side by side.
    """
    red, green, blue = np.array(Image.open(io.BytesIO(png)).convert("RGB").split(), int)
    is_crosshair = (green > red + 40) & (green > blue + 10)
    height, width = is_crosshair.shape
    tiles = np.array_split(is_crosshair, 3, axis=1)
    row_fractions = [tile.sum(1).max() / (width / 3) for tile in tiles]
    column_fractions = [tile.sum(0).max() / height for tile in tiles]
    return min(row_fractions), min(column_fractions)


def start_viewer(page):
    page.locator("#viewer").scroll_into_view_if_needed()
    expect(page.locator("[data-part=place]")).to_contain_text("MNI", timeout=TIMEOUT_MS)
    page.locator("canvas").scroll_into_view_if_needed()


def click_viewer(page, x_fraction, y_fraction):
    """Click at a fraction of the viewer's size, and return the MNI coordinates in its readout."""
    box = page.locator("canvas").bounding_box()
    page.mouse.click(box["x"] + x_fraction * box["width"], box["y"] + y_fraction * box["height"])
    readout = page.inner_text("[data-part=place]").replace("−", "-")
    return np.array(re.findall(r"-?\d+", readout), int)


def read_layer_value(page, layer_title):
    readout = page.inner_text("[data-part=values]").partition(f"{layer_title}: ")[2]
    return float(readout.split()[0].replace("−", "-"))
