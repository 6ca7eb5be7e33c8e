"""The group report's review view and navigation, in an offline browser."""

import pandas as pd
import pytest

from bids_petvae.analyses.overview.review import build_review_block
from bids_petvae.io import storage
from bids_petvae.io.exclusions import Exclusion, read_exclusions
from bids_petvae.reporting.pages import render_template
from bids_petvae.reporting.review_images import ReviewImage
from tests.reporting import planted_scans
from tests.runs import read_group_table, run_cli

pytestmark = pytest.mark.xdist_group("browser")


def open_review(page, directory, reasons, exclusions=()):
    """Open a review of the scans in ``reasons``. A scan whose reason is None is flagged."""
    files = pd.DataFrame({"scan": list(reasons), "reason": list(reasons.values())})
    files["file"] = files.scan + "_pet.nii"
    files["status"] = files.reason.isna().map({True: "used", False: "excluded"})
    flags = {scan: {"fit": "<i>Low</i>."} for scan in reasons}

    def draw_scan(name):
        return ReviewImage(None, "")

    block = build_review_block(files, flags, exclusions, draw_scan, draw_scan)
    markup = render_template("review.html", block=block, pages={})
    page.goto(storage.write_text(directory / "review.html", markup).as_uri())


def get_card(page, scan):
    return page.locator(f"article[data-scan='{scan}']")


def get_decisions(page):
    return page.locator("article").evaluate_all("cards => cards.map(c => c.dataset.decision)")


def download_list(page, directory):
    with page.expect_download() as download:
        page.get_by_role("button", name="Download exclude.tsv").click()
    download.value.save_as(directory / "exclude.tsv")
    return directory / "exclude.tsv"


def test_keyboard_and_mouse_decisions_survive_reload(page, tmp_path):
    open_review(page, tmp_path, dict.fromkeys(["sub-1", "sub-2", "sub-3", "sub-4"]))
    assert "<i>Low</i>" in get_card(page, "sub-1").inner_text()
    get_card(page, "sub-1").click()
    for key in ("x", "k", "x", "ArrowLeft", "u"):
        page.keyboard.press(key)
    get_card(page, "sub-4").get_by_role("button", name="Exclude").click()
    page.reload()
    assert get_decisions(page) == ["exclude", "keep", "", "exclude"]
    assert page.inner_text("output") == "1 kept, 2 to exclude, 1 to review"
    assert list(map(str, read_exclusions(download_list(page, tmp_path)))) == ["sub-1", "sub-4"]


def test_download_extends_current_list(page, tmp_path):
    reasons = {
        "sub-1": None,
        "sub-2_ses-A": "listed in --exclude: 2",
        "sub-2_ses-B": "listed in --exclude: 2",
        "sub-3_ses-M12": "listed in --exclude: 3 m12",
        "sub-4": "poor fit: 0.1",
    }
    exclusions = [Exclusion(1, "2"), Exclusion(2, "3", (), "m12"), Exclusion(3, "sub-absent")]
    open_review(page, tmp_path, reasons, exclusions)
    get_card(page, "sub-1").get_by_role("button", name="Exclude").click()
    get_card(page, "sub-2_ses-A").get_by_role("button", name="Keep").click()
    assert not get_card(page, "sub-4").get_by_role("button", name="Keep").count()
    entries = list(map(str, read_exclusions(download_list(page, tmp_path))))
    assert entries == ["3 m12", "sub-absent", "sub-1", "sub-2_ses-B"]


def test_back_navigation_restores_sort_and_position(page, small_output_directory):
    page.set_viewport_size({"width": 1280, "height": 400})
    page.goto((small_output_directory / "group.html").as_uri())
    table = page.locator("details", has_text="Every scan used")
    table.locator("summary").click()
    for _ in range(2):
        table.locator("th button").first.click()
    expected_order = table.locator("tbody a").all_text_contents()
    assert expected_order[0].startswith("sub-0026")
    link = table.locator("tbody a").last
    link.scroll_into_view_if_needed()
    expected_top = link.bounding_box()["y"]
    link.click()
    assert page.inner_text("h1") == "sub-0001"
    page.go_back()
    assert table.locator("tbody a").all_text_contents() == expected_order
    assert link.bounding_box()["y"] == pytest.approx(expected_top, abs=2)


@pytest.mark.validation
def test_rerun_with_downloaded_list_excludes_exactly_the_chosen_scans(
    page, mutable_study, tmp_path
):
    bids_directory, output_directory = mutable_study
    defects = {
        "sub-vertex": planted_scans.remove_vertex,
        "sub-slight": lambda image: planted_scans.remove_vertex(image, 0.06),
        "sub-lesion": planted_scans.add_hot_spot,
        "sub-inverted": planted_scans.flip_superior_inferior,
        "sub-unoriented": planted_scans.remove_orientation,
    }
    sources = sorted(bids_directory.glob("sub-*/ses-*/pet/*.nii.gz"))
    for source, (participant_id, edit_image) in zip(sources, defects.items(), strict=False):
        planted_scans.add_participant(bids_directory, source, participant_id, edit_image)
    run_cli(bids_directory, output_directory, "group")

    page.goto((output_directory / "group.html").as_uri())
    scans = read_group_table(output_directory, "scans").set_index("participant_id")
    assert f"{scans.flag.count()} are flagged" in page.inner_text(".findings")
    cards = {name: get_card(page, scans.scan[name]) for name in defects}
    for name, card in cards.items():
        card.scroll_into_view_if_needed()
        reason = scans.flag_reason.fillna(scans.reason)[name]
        assert reason[-25:] in card.text_content()
        assert card.locator("img").evaluate("image => image.decode().then(() => image.width)")
    cards["sub-vertex"].press("x")
    cards["sub-slight"].press("k")
    cards["sub-lesion"].get_by_role("button", name="Exclude").click()
    page.reload()

    exclude_path = download_list(page, tmp_path)
    run_cli(bids_directory, output_directory, "group", "--exclude", exclude_path)
    reasons = read_group_table(output_directory, "scans").set_index("participant_id").reason
    assert reasons.dropna().str.partition(":")[0].to_dict() == {
        "sub-vertex": "listed in --exclude",
        "sub-lesion": "listed in --exclude",
        "sub-inverted": "wrong orientation",
        "sub-unoriented": "no orientation",
    }
    scored_ids = set(read_group_table(output_directory, "latents").participant_id)
    assert scored_ids == set(reasons.index[reasons.isna()])
