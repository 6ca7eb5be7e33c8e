"""Compare the pages of a simulated study, and of out-of-distribution diseases, with the truth."""

import html
import re

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

from bids_petvae.simulation import patterns
from bids_petvae.space.anatomy import REPORTED_REGIONS, compute_label_fractions
from bids_petvae.space.standard import resample_to_standard
from tests.runs import read_tsv, run_cli, simulate_cohort

# ``pages`` requests its cohorts at run time, so conftest.py cannot mark its tests.
pytestmark = pytest.mark.validation

REGION_NAMES = [region.name.lower() for region in REPORTED_REGIONS]
# Regional means of the true fractional loss.
CLEAR_LOSS = 0.12
MODERATE_LOSS = 0.08
AFFECTED_LOSS = 0.02
ASYMMETRIC_RATIO = 1.5
ONE_SIDED_RATIO = 2.0
DISEASE_OUTPUTS = (
    "Subtype:",
    "Predicted:",
    "Risk:",
    "Probability, given this scan",
    "The latent supervised by",
)


def extract_text(markup):
    return html.unescape(re.sub(r"<[^>]+>", "", markup))


def parse_scan_section(markup):
    """Parse the statements about one scan in ``markup``, a section of a page."""
    category, verdict = re.search(r'<p class="verdict (\w+)">(.*?)</p>', markup).groups()
    findings = dict(re.findall(r"<dt>(\w+):</dt><dd>(.*?)</dd>", markup))
    where = extract_text(findings.get("Where", ""))
    side = re.search(r"The (left|right) side is worse", where)
    return {
        "category": category,
        "is_atypical": "Atypical scan" in verdict,
        "where": where,
        "regions": [name for name in REGION_NAMES if f" {name} (" in where],
        "side": side[1] if side else "",
        "fails_pattern_check": '<li class="failed"><b>Pattern.' in markup,
        "text": extract_text(markup),
    }


def read_true_loss(bids_directory, scan):
    image = nib.load(bids_directory / "sourcedata" / "truth" / "loss" / f"{scan}_loss.nii.gz")
    weights = compute_label_fractions()[[region.label for region in REPORTED_REGIONS]]
    loss = -resample_to_standard(image.get_fdata(), patterns.GRID, np.eye(4))
    return pd.Series(weights @ loss / weights.sum(1), REGION_NAMES)


def read_pages(bids_directory, output_directory):
    """Return one row per scan: the truth, its stored scores, and its section of the page."""
    truth = read_tsv(bids_directory / "sourcedata" / "truth" / "truth.tsv")
    rows = []
    for participant_id, scans in truth.groupby("participant_id"):
        page = (output_directory / f"{participant_id}.html").read_text()
        page = re.sub(r"<(script|style).*?</\1>", "", page, flags=re.S)
        sections = page.split("<details id=")  # the latest scan comes first
        for scan, section in zip(scans.scan[::-1], sections, strict=True):
            (scores_path,) = (output_directory / participant_id).rglob(f"{scan}_*latents.tsv")
            row = read_tsv(scores_path).iloc[0].to_dict() | parse_scan_section(section)
            loss = read_true_loss(bids_directory, scan)
            rows.append(
                row
                | {
                    "scan": scan,
                    "peak_loss": loss.max(),
                    "named_losses": loss[row["regions"]].to_numpy(),
                    "left_loss": loss.filter(regex="^left").sum(),
                    "right_loss": loss.filter(regex="^right").sum(),
                }
            )
    return truth.merge(pd.DataFrame(rows), on="scan")


@pytest.fixture(scope="module")
def study_pages(longitudinal_bids_directory, longitudinal_output_directory):
    return read_pages(longitudinal_bids_directory, longitudinal_output_directory)


@pytest.fixture(scope="module")
def other_disease_pages(build_shared_directory, longitudinal_output_directory):
    options = ("--variants", "--subjects", 24, "--seed", 21, "--visits", 1)
    bids_directory = build_shared_directory(
        "other_diseases", lambda path: simulate_cohort(path, *options, "--classes", "DLB", "bvFTD")
    )
    output_directory = build_shared_directory(
        "other_diseases_out",
        lambda path: run_cli(
            bids_directory,
            path,
            "participant",
            "--model",
            longitudinal_output_directory / "group" / "model",
        ),
    )
    return read_pages(bids_directory, output_directory)


@pytest.fixture(params=["study_pages", "other_disease_pages"])
def pages(request):
    return request.getfixturevalue(request.param)


def test_study_scans_with_clear_loss_are_abnormal(study_pages):
    categories = study_pages.category[study_pages.peak_loss >= CLEAR_LOSS]
    assert len(categories) >= 30
    assert not (categories == "normal").any()
    assert (categories == "abnormal").mean() >= 0.9
    categories = study_pages.category[study_pages.peak_loss >= MODERATE_LOSS]
    assert (categories == "normal").mean() <= 0.03


def test_other_diseases_with_clear_loss_are_not_normal(other_disease_pages):
    categories = other_disease_pages.category[other_disease_pages.peak_loss >= MODERATE_LOSS]
    assert len(categories) >= 10
    assert not (categories == "normal").any()


def test_healthy_controls_are_rarely_abnormal(study_pages):
    controls = study_pages.drop_duplicates("participant_id").query("diagnosis == 'CN'")
    categories = controls.category[controls.infarct_radius == 0]
    assert (categories == "abnormal").mean() <= 0.1
    assert (categories == "normal").mean() >= 0.7


def test_abnormal_pages_name_truly_affected_regions(pages):
    abnormal = pages[pages.category == "abnormal"]
    assert abnormal.regions.map(len).min() > 0
    patients = abnormal[(abnormal.peak_loss >= CLEAR_LOSS) & (abnormal.infarct_radius == 0)]
    is_affected = patients.named_losses.map(lambda losses: losses >= AFFECTED_LOSS)
    assert is_affected.map(np.any).all()
    assert np.concatenate(is_affected.tolist()).mean() >= 0.9


def test_stated_side_matches_true_side(study_pages, other_disease_pages):
    pages = pd.concat([study_pages, other_disease_pages], ignore_index=True)
    patients = pages[(pages.peak_loss >= CLEAR_LOSS) & (pages.infarct_radius == 0)]
    is_left = patients.left_loss > patients.right_loss
    is_correct = patients.side == np.where(is_left, "left", "right")
    is_stated = patients.side != ""
    assert is_correct[is_stated].mean() >= 0.95
    log_ratio = np.log(patients.left_loss / patients.right_loss)
    assert is_correct[is_stated & (log_ratio.abs() >= np.log(ASYMMETRIC_RATIO))].all()
    is_one_sided = log_ratio.abs() >= np.log(ONE_SIDED_RATIO)
    assert is_one_sided.sum() >= 5
    assert is_correct[is_one_sided].mean() >= 0.8


def test_page_statements_are_consistent(pages):
    for page in pages.itertuples():
        assert page.is_atypical == page.fails_pattern_check, page.scan
        assert page.is_atypical or not page.atypical, page.scan
        if page.is_atypical:
            assert page.category in ("abnormal", "unclear"), page.scan
            assert [text for text in DISEASE_OUTPUTS if text in page.text] == [], page.scan
        assert np.isnan(page.burden) or "due to disease" in page.text, page.scan
        if page.category == "abnormal":
            assert "none of" not in page.where, page.scan
        if page.category == "normal":
            assert page.burden_z < 1.5, page.scan
            assert page.severity_z < 1.5, page.scan
            assert page.ssm_score < 2, page.scan
            assert page.p_CN > 0.1, page.scan
            assert not page.regions, page.scan
            assert "Subtype:" not in page.text, page.scan
        if page.side:
            assert any(name.startswith(page.side) for name in page.regions), page.scan


def test_most_other_diseases_are_atypical(other_disease_pages):
    assert other_disease_pages.is_atypical.mean() >= 0.5
