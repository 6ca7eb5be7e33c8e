"""The flags of ``scans.tsv``, and the scans that the review view lists."""

import numpy as np
import pandas as pd
import pytest

from bids_petvae.analyses.inputs import ScoredScans
from bids_petvae.analyses.overview import review
from bids_petvae.analyses.overview.flags import find_flags
from bids_petvae.reporting.review_images import ReviewImage
from tests.analyses.cohorts import make_scans


def make_cohort():
    scans = make_scans(40, 1)
    rng = np.random.default_rng(0)
    files = pd.DataFrame(
        {
            "scan": scans.table.index,
            "status": "used",
            "fit": rng.normal(0.85, 0.01, 40),
            "coverage": 1.0,
            "head_size": rng.normal(0.8, 0.07, 40),
            "window": "30-60",
        }
    )
    return files, ScoredScans(scans.table, scans.scores.assign(blur=rng.normal(0, 2, 40)))


def test_find_flags_ignores_severity():
    files, scans = make_cohort()
    scans.scores.loc[files.scan[0], ["z0", "severity_z"]] = 30
    assert find_flags(files, scans, {}) == {}


@pytest.mark.parametrize(
    ("column", "value", "flag", "expected_text"),
    [
        ("fit", 0.62, "fit", "0.62"),
        ("coverage", 0.9, "coverage", "90% of the brain"),
        ("head_size", 1.5, "head_size", "1.50 times"),
        ("window", "70-90", "timing", "80 minutes"),
    ],
)
def test_find_flags_explains_outlying_metric(column, value, flag, expected_text):
    files, scans = make_cohort()
    files.loc[3, column] = value
    flags = find_flags(files, scans, {})
    assert {scan: list(reasons) for scan, reasons in flags.items()} == {files.scan[3]: [flag]}
    assert expected_text in flags[files.scan[3]][flag]


def test_find_flags_reports_blur_duplicate_and_atypical_scan():
    files, scans = make_cohort()
    scan = files.scan[3]
    scans.scores.loc[scan, "blur"] = 10
    scans.table.loc[scan, "participant_id"] = "sub-000"
    flags = find_flags(files, scans, {scan: {"reason": "A lesion.", "peak": None}})
    assert list(flags) == [scan]
    assert list(flags[scan]) == ["blur", "duplicate", "atypical"]


def test_find_flags_reports_low_coverage_shared_by_cohort():
    files, scans = make_cohort()
    assert len(find_flags(files.assign(coverage=0.9), scans, {})) == 40


def test_build_review_block_draws_only_listed_scans_within_limit(monkeypatch):
    monkeypatch.setattr(review, "MAX_IMAGE_COUNT", 8)
    reasons = [None] * 3000 + ["other tracer: AV45"] * 499 + ["poor fit: 0.1"]
    names = [f"sub-{index}" for index in range(3500)]
    files = pd.DataFrame({"scan": names, "file": names, "reason": reasons})
    files["status"] = np.where(files.reason.isna(), "used", "excluded")
    flags = {name: {"fit": "Low."} for name in ("sub-7", "sub-8")}
    drawn_names = []

    def draw_scan(name):
        drawn_names.append(name)
        return ReviewImage("data:,", "")

    block = review.build_review_block(files, flags, [], draw_scan, draw_scan)
    statuses = [item["status"] for item in block["scans"]]
    assert statuses == ["flagged"] * 2 + ["failed"] + ["unselected"] * 6
    assert block["omitted_count"] == 493
    assert set(drawn_names) == {item["scan"] for item in block["scans"]} - {"sub-8"}
