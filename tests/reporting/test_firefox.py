"""The viewer and printing in Firefox."""

import re
import shutil

import pytest

from tests.reporting.browser import count_pdf_pages, measure_crosshair
from tests.reporting.firefox import launch_firefox, wait_until

pytestmark = pytest.mark.xdist_group("browser")


@pytest.fixture(scope="module")
def firefox(tmp_path_factory):
    for program in ("firefox-esr", "Xvfb"):
        if not shutil.which(program):
            pytest.skip(f"{program} is not on PATH")
    with launch_firefox("firefox-esr", tmp_path_factory.mktemp("profile")) as session:
        session.send("SetWindowRect", width=1200, height=1000)
        yield session


def test_firefox_viewer_draws_and_reads_both_hemispheres(firefox, small_output_directory):
    firefox.send("Navigate", url=(small_output_directory / "sub-0001.html").as_uri())
    firefox.evaluate("document.querySelector('#viewer').scrollIntoView()")
    wait_until(
        lambda: (
            "MNI" in firefox.get_text("[data-part=place]")
            or "WebGL" in firefox.get_text("[data-part=status]")
        )
    )
    assert "WebGL" not in firefox.get_text("[data-part=status]")
    firefox.evaluate("document.querySelector('canvas').scrollIntoView()")
    assert min(measure_crosshair(firefox.capture_png("canvas"))) > 0.7
    box = firefox.evaluate("document.querySelector('canvas').getBoundingClientRect().toJSON()")
    for x_fraction, side in ((0.09, "Left"), (0.235, "Right")):
        firefox.click(box["x"] + x_fraction * box["width"], box["y"] + 0.62 * box["height"])
        assert firefox.get_text("[data-part=region]").startswith(side)
        assert re.search(r"ptake: \d\.\d+", firefox.get_text("[data-part=values]"))


def test_firefox_prints_reports(firefox, small_output_directory):
    firefox.send("Navigate", url=(small_output_directory / "sub-0001.html").as_uri())
    assert count_pdf_pages(firefox.print_a4()) in (1, 2)
    firefox.send("Navigate", url=(small_output_directory / "group.html").as_uri())
    assert count_pdf_pages(firefox.print_a4()) > 2


def test_firefox_prints_longitudinal_report_on_two_pages(firefox, longitudinal_output_directory):
    session_paths = sorted(longitudinal_output_directory.glob("sub-*/ses-*"))
    participant_id = max(session_paths, key=lambda path: path.name).parent.name
    firefox.send(
        "Navigate", url=(longitudinal_output_directory / f"{participant_id}.html").as_uri()
    )
    assert count_pdf_pages(firefox.print_a4()) == 2
