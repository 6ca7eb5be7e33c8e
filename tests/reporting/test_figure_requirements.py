"""Figures meet a journal's requirements, and the check of those requirements finds each fault."""

import io
import re

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from bids_petvae.reporting import charts
from bids_petvae.reporting.canvas import (
    ColorScale,
    Label,
    RasterCanvas,
    add_color_bar,
    stack_canvases,
)
from bids_petvae.reporting.display_names import format_axis_label, get_display_name
from tests.reporting.figure_checks import check_written_figures, find_figure_faults

EMPTY_TABLE = pd.DataFrame()
LONG_CLASSES = ["healthy_control", "Behavioural variant frontotemporal dementia", "AD"]
LONG_CLASSES += ["Dementia with Lewy bodies", "PSP-Richardson", "svPPA", "Vascular dementia"]


def list_fault_types(svg):
    return {fault.partition(":")[0] for fault in find_figure_faults(svg)}


def list_texts(figure):
    return re.findall(r">([^<]+)</text>", figure.svg.decode())


@pytest.mark.parametrize(
    ("properties", "expected_types"),
    [
        ({}, set()),
        ({"size": 6.5}, {"small"}),
        ({"text": "all_latents"}, {"code name"}),
        ({"text": "adas13"}, {"code name"}),
        ({"y": 0.49}, {"overlap"}),
        ({"y": 0.35, "rotation": 90}, {"overlap"}),
        ({"x": 5, "in_layout": False}, {"clipped"}),
    ],
)
def test_find_figure_faults_detects_planted_chart_fault(properties, expected_types):
    with charts.Chart(EMPTY_TABLE) as chart:
        (axes,) = chart.panels
        axes.set_axis_off()
        axes.text(0.4, 0.5, "First label")
        axes.text(0.5, 0.2, "Second label").set(**properties)
    assert list_fault_types(chart.rendered_figure.svg) == expected_types


def test_find_figure_faults_detects_planted_canvas_faults():
    canvas = RasterCanvas.create_blank(300, 60)
    canvas.labels += [Label("First", 10, 10), Label("Second", 20, 14)]
    figure = canvas.render_figure(EMPTY_TABLE)
    assert list_fault_types(figure.svg) == {"overlap"}
    assert list_fault_types(figure.preview_svg) == {"overlap", "bitmap"}
    halved = re.sub(rb'width="[\d.]+in"', b'width="1.7in"', figure.svg)
    assert {"width", "small"} <= list_fault_types(halved)


@pytest.mark.parametrize(("panel_width", "column_count"), [(150, 1), (400, 4), (1050, 2)])
def test_render_figure_fits_canvas_to_column(panel_width, column_count):
    scale = ColorScale.create_diverging(0.012, "Change in relative uptake")
    panel = add_color_bar(RasterCanvas.create_blank(panel_width, 186), scale)
    panels = [(name.replace("_", " ") * 2, panel) for name in LONG_CLASSES[:4]]
    figure = stack_canvases(panels, column_count).render_figure(EMPTY_TABLE)
    assert find_figure_faults(figure.svg) == []
    assert [text for text in list_texts(figure) if re.fullmatch("[a-z]", text)] == list("abcd")
    png = Image.open(io.BytesIO(figure.png))
    assert png.info["dpi"] == pytest.approx((300, 300), abs=0.1)
    assert round(png.width / 300 * 25.4) in (88, 130, 180)


def test_plot_boxes_fits_long_class_names():
    diagnosis = pd.Series(LONG_CLASSES * 3, name="diagnosis")
    values = pd.DataFrame({"z0": range(21), "a_very_long_name_of_a_clinical_score": range(21)})
    figure = charts.plot_boxes(values, diagnosis, LONG_CLASSES)
    assert find_figure_faults(figure.svg) == []
    assert {"a", "b"} <= set(list_texts(figure))


def test_plot_heatmaps_fits_long_class_names():
    counts = pd.DataFrame(1000 * np.eye(7, dtype=int), LONG_CLASSES, LONG_CLASSES)
    figure = charts.plot_heatmaps({"Model": (counts / 1000, counts)}, "Fraction")
    assert find_figure_faults(figure.svg) == []


def test_plot_scatter_panels_fits_long_legend():
    diagnosis = pd.Series(LONG_CLASSES * 3, name="diagnosis")
    x = pd.Series(np.arange(21.0), name="z0")
    figure = charts.plot_scatter_panels([(x, x.rename("mmse"))], diagnosis, LONG_CLASSES)
    assert find_figure_faults(figure.svg) == []


def test_plot_classification_metrics_fits_long_tasks():
    tasks = [f"{name}_vs_{LONG_CLASSES[0]}" for name in LONG_CLASSES[1:4]]
    metrics = pd.DataFrame({"task": tasks, "features": "hci", "n_subjects": 1200})
    metrics = metrics.assign(value=0.7, ci_low=0.6, ci_high=0.8)
    figure = charts.plot_classification_metrics(metrics, "Balanced accuracy")
    assert find_figure_faults(figure.svg) == []


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("z0", "z0"),
        ("all_latents_harmonized", "All latents, harmonised"),
        ("ridge_adas13", "Ridge on voxels for ADAS-Cog 13"),
        ("bvFTD_vs_CN", "bvFTD against CN"),
        ("cdrsb", "CDR-SB"),
        ("mmse_bl", "MMSE bl"),
        ("plasma_ptau", "Plasma ptau"),
        ("Age (months)", "Age (months)"),
    ],
)
def test_get_display_name(code, expected):
    assert get_display_name(code) == expected


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("age", "Age (years)"),
        ("mmse", "MMSE (points)"),
        ("tmt_b", "TMT-B (s)"),
        ("mmse_z", "MMSE z"),
    ],
)
def test_format_axis_label_gives_only_known_unit(code, expected):
    assert format_axis_label(code) == expected


def test_small_run_writes_figures_without_faults(small_output_directory):
    check_written_figures(small_output_directory)


def test_longitudinal_run_writes_figures_without_faults(longitudinal_output_directory):
    check_written_figures(longitudinal_output_directory)
