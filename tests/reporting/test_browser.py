"""The participant and group pages in headless Chromium, opened offline from ``file:`` URLs."""

import gc
import re
import weakref
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
from playwright.sync_api import expect

from bids_petvae import load_model
from bids_petvae.io import storage
from bids_petvae.measures.calibration import Calibration
from bids_petvae.preprocessing.metadata import PreprocessingMetadata
from bids_petvae.reporting.scan_context import ScanContext
from bids_petvae.reporting.subject_report import render_subject_page
from bids_petvae.reporting.visit import Visit
from bids_petvae.space.anatomy import REGIONS, load_anatomy_image
from tests.reporting.browser import (
    click_viewer,
    count_printed_pages,
    measure_crosshair,
    read_layer_value,
    start_viewer,
)
from tests.runs import find_single_file, read_group_table

pytestmark = pytest.mark.xdist_group("browser")


@pytest.fixture(scope="module")
def severe_scan(longitudinal_output_directory):
    """Return the most severe row of latents.tsv that is a participant's last of several."""
    latents = read_group_table(longitudinal_output_directory, "latents")
    repeated = latents[latents.duplicated("participant_id", keep=False)]
    last_scans = repeated.groupby("participant_id").tail(1)
    return last_scans.loc[last_scans.severity_z.idxmax()]


@pytest.fixture
def unscored_visit(longitudinal_output_directory, severe_scan):
    pattern = f"{severe_scan.scan}_*preproc_pet.nii.gz"
    image_path = find_single_file(longitudinal_output_directory, pattern)
    sidecar = storage.read_json(storage.get_sidecar_path(image_path))
    metadata = PreprocessingMetadata.from_json(sidecar["Preprocessing"])
    return Visit(severe_scan.scan, None, nib.load(image_path).get_fdata(), metadata, ScanContext())


def get_neighborhood_values(image, coordinates):
    """Sample ``image`` within 0.5 mm of ``coordinates``, which the readout rounds to 1 mm."""
    points = coordinates + np.array(np.meshgrid(*[(-0.5, 0.5)] * 3)).reshape(3, -1).T
    voxels = np.rint(nib.affines.apply_affine(np.linalg.inv(image.affine), points)).astype(int)
    return np.asarray(image.dataobj)[*voxels.T]


def test_subject_page_layout_readout_and_printing(page, longitudinal_output_directory, severe_scan):
    page.goto((longitudinal_output_directory / f"{severe_scan.participant_id}.html").as_uri())
    assert page.inner_text(".verdict").startswith("Abnormal")
    assert re.search(r"\d+ years old · (fe)?male · adas13 \d", page.inner_text("header"))
    assert f"{severe_scan.severity_z:+.1f}" in page.inner_text(".scan-findings")
    box = page.locator(".overview").first.bounding_box()
    assert box["y"] + box["height"] < 800
    assert page.locator("img[alt^='Six views']:visible").count() == 3
    assert count_printed_pages(page) == 2

    start_viewer(page)
    pattern = f"{severe_scan.scan}_*desc-deviation*.nii.gz"
    deviation = nib.load(find_single_file(longitudinal_output_directory, pattern))
    for x_fraction, side in ((0.09, "Left"), (0.235, "Right")):
        coordinates = click_viewer(page, x_fraction, 0.62)
        labels = get_neighborhood_values(load_anatomy_image(), coordinates)
        expected_names = {REGIONS[label - 1].name for label in labels if label}
        assert page.inner_text("[data-part=region]") in expected_names
        assert page.inner_text("[data-part=region]").startswith(side)
        expected_values = get_neighborhood_values(deviation, coordinates)
        assert np.abs(expected_values - read_layer_value(page, "Against controls")).min() < 0.12
    page.click("header a")
    assert page.url.endswith("/group.html")


def test_group_page_sorting_links_readout_and_printing(page, longitudinal_output_directory):
    page.goto((longitudinal_output_directory / "group.html").as_uri())
    box = page.locator(".findings").bounding_box()
    assert box["y"] + box["height"] < 800
    scan_table = page.locator("details", has_text="Every scan used")
    scan_table.locator("summary").click()
    latents = read_group_table(longitudinal_output_directory, "latents").set_index("scan")
    for expected_scan in (latents.severity_z.idxmin(), latents.severity_z.idxmax()):
        scan_table.get_by_role("button", name="Severity").click()
        assert scan_table.locator("tbody a").first.inner_text() == expected_scan
    slider = page.locator(".slider").first
    slider.locator("input").fill("1")
    assert slider.locator("img").nth(1).is_visible()
    scan_table.locator("tbody a").first.click()
    assert page.inner_text("h1") == latents.participant_id[expected_scan]
    page.go_back()
    assert slider.locator("img").nth(int(slider.locator("input").input_value())).is_visible()

    start_viewer(page)
    title = page.input_value("[data-part=map]")
    assert title.startswith("Decoded z0")
    pattern = "*contrast-z0_desc-decoded_stat-effect*.nii.gz"
    effect = nib.load(find_single_file(longitudinal_output_directory, pattern))
    expected_values = get_neighborhood_values(effect, click_viewer(page, 0.09, 0.62))
    errors = expected_values - read_layer_value(page, title)
    assert np.abs(errors).min() < 0.03 * np.abs(effect.dataobj).max()
    assert count_printed_pages(page) > 2


def test_link_to_earlier_scan_opens_that_scan(page, longitudinal_output_directory, severe_scan):
    latents = read_group_table(longitudinal_output_directory, "latents")
    first_scan = latents[latents.participant_id == severe_scan.participant_id].iloc[0]
    page.goto((longitudinal_output_directory / "group.html").as_uri())
    scan_table = page.locator("details", has_text="Every scan used")
    scan_table.locator("summary").click()
    scan_table.get_by_role("link", name=first_scan.scan).click()
    expect(page.locator("details[open] > summary")).to_contain_text(first_scan.scan)
    expect(page.locator("details[open] .verdict")).to_be_in_viewport()
    start_viewer(page)
    assert page.input_value("[data-part=scene]") == first_scan.session_id


def test_subject_page_fits_tablet_and_draws_whole_crosshair(page, small_output_directory):
    page.set_viewport_size({"width": 768, "height": 1024})
    page.goto((small_output_directory / "sub-0001.html").as_uri())
    start_viewer(page)
    assert page.evaluate("document.documentElement.scrollWidth") <= 768
    assert page.locator(".checks").bounding_box()["width"] > 700
    assert min(measure_crosshair(page.locator("canvas").screenshot())) > 0.7


def test_subject_pages_share_viewer_script(longitudinal_output_directory):
    latents = read_group_table(longitudinal_output_directory, "latents")
    bytes_per_scan = [
        (longitudinal_output_directory / f"{participant_id}.html").stat().st_size / scan_count
        for participant_id, scan_count in latents.participant_id.value_counts().items()
    ]
    assert max(bytes_per_scan) < 4e5 < (longitudinal_output_directory / "viewer.js").stat().st_size


@pytest.mark.parametrize(
    ("state", "expected_phrases"),
    [
        (
            "excluded",
            ["None of this participant's scans could be used", "<b>odd</b>.nii", "poor fit"],
        ),
        ("no model", ["No model has scored this scan", "local correlation with the template"]),
        ("another scanner", ["The norms are not local", "age is not known", "Severity:"]),
        ("withheld", ["No verdict", "The severity score is withheld"]),
    ],
)
def test_render_subject_page_incomplete_results(
    page, longitudinal_output_directory, unscored_visit, tmp_path, state, expected_phrases
):
    model = load_model(longitudinal_output_directory / "group" / "model")
    visits = [unscored_visit]
    excluded_files = []
    if state == "excluded":
        visits = []
        excluded_files = [("<b>odd</b>.nii", "poor fit")]
    if state == "withheld":
        model = replace(model, calibration=Calibration(), measures=())
    scoring_model = model if state in ("another scanner", "withheld") else None
    if scoring_model:
        result = scoring_model.score_preprocessed(unscored_visit.volume)
        result.scores.update(local_norms=False, held_out=True)
        visits = [replace(unscored_visit, result=result)]
    markup = render_subject_page(
        "sub-X", visits, excluded_files, model.intensity.grid, model.target, scoring_model, False
    ).html
    page.goto(storage.write_text(tmp_path / "standalone.html", markup).as_uri())
    text = page.inner_text("body")
    assert [phrase for phrase in expected_phrases if phrase not in text] == []
    assert not re.search(r"\bnan\b|None\b(?! of|:)", text)
    assert count_printed_pages(page) <= 2
    assert len(markup) < 6e6
    if state == "another scanner":  # the viewer must start with no viewer.js beside the page
        start_viewer(page)
        assert "Against controls" in page.inner_text("[data-part=values]")


def test_render_subject_page_creates_no_reference_cycle(
    longitudinal_output_directory, unscored_visit
):
    """A worker renders thousands of pages between runs of the garbage collector."""
    model = load_model(longitudinal_output_directory / "group" / "model")
    result = model.score_preprocessed(unscored_visit.volume)
    result.scores.update(local_norms=True, held_out=True)
    visits = [
        replace(unscored_visit, context=ScanContext(age=70.0 + years, years=years), result=result)
        for years in (0.0, 1.0)
    ]
    references = list(map(weakref.ref, (model, *visits)))
    gc.disable()
    try:
        markup = render_subject_page(
            "sub-X", visits, [], model.intensity.grid, model.target, model, False
        ).html
        del model, visits, result
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()
    assert "Change over visits" in markup
