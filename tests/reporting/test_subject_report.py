"""Every section of a participant's page renders from constructed views, with no model."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from bids_petvae.config import tracers
from bids_petvae.model.field_of_view import COVERAGE_NOTE_PREFIX
from bids_petvae.model.verdict import Category
from bids_petvae.reporting import viewer
from bids_petvae.reporting.checks import Check, check_coverage
from bids_petvae.reporting.class_comparison import ClassProbability, ClassRange, LatentChart
from bids_petvae.reporting.differential import ClassEvidence, Differential, RegionEvidence
from bids_petvae.reporting.longitudinal import ChangeChart, ChangePoint, LongitudinalSummary
from bids_petvae.reporting.pages import render_template
from bids_petvae.reporting.region_tables import AtlasMean, build_region_tables
from bids_petvae.reporting.subject_report import IndexValue, ResultView, ScanView
from bids_petvae.reporting.summary import Summary
from bids_petvae.reporting.verdict_text import Verdict
from bids_petvae.space.grid import Grid

REGIONS = pd.DataFrame(
    {
        "lobe": ["Parietal", "Parietal", "Other"],
        "pair": ["Precuneus", "Precuneus", "Pons"],
        "side": ["left", "right", "midline"],
        "uptake": [0.8, 1.1, np.nan],
        "z": [-4.0, 0.5, np.nan],
        "asymmetry_z": [-3.0, 3.0, np.nan],
    }
)


@pytest.mark.parametrize(("direction", "expected_side"), [(-1, "L"), (1, "R")])
def test_build_region_tables_selects_worse_side_by_direction(direction, expected_side):
    tables = build_region_tables(REGIONS, direction).tables
    pair, midline = [row for lobes in tables for lobe in lobes for row in lobe.rows]
    assert pair == ("Precuneus", [(-4.0, 0.8), (0.5, 1.1)], expected_side, 3.0)
    assert midline.asymmetry_z is None
    assert [cell.uptake for cell in midline.cells] == [None]


def test_subject_template_renders_every_section():
    diseases = [
        ClassEvidence("AD", 0.7, "ad.jpg", [RegionEvidence("Precuneus", -12.0, 0.5)]),
        ClassEvidence("DLB", 0.2, "dlb.jpg", []),
    ]
    result = ResultView(
        summary=Summary(Verdict(Category.ABNORMAL, "Abnormal", "Why."), {"Where": "<i>"}, "Odd."),
        withheld=frozenset(),
        tracer=tracers.get_tracer("FDG"),
        normalization_text="Relative to the pons.",
        is_relative_to_brain_mean=False,
        has_surface_z=True,
        has_unmeasured_cortex=True,
        surface_images=[("Uptake", "surface.jpg")],
        deviation_image="deviation.jpg",
        difference_image="difference.jpg",
        region_tables=build_region_tables(REGIONS, -1),
        atlas_means=[AtlasMean("Visual", "Yeo", -1.26)],
        indices=[IndexValue("HCI", "An index", 12.345, (2.0, 9.5))],
        class_probabilities=[ClassProbability("AD", 0.999, 0.25)],
        differential=Differential("disease.jpg", diseases),
        latent_chart=LatentChart("mmse", 1.0, [ClassRange("AD", "red", (0.2, 0.4), (0, 0.6))]),
    )
    scene = viewer.build_scene("ses-2", [], Grid(8), 1, np.eye(4))
    checks = [Check("Fit", False, "Weak.")]
    view = ScanView("scan-2", "ses-2", ["female"], checks, "registration.jpg", scene, result)
    points = [ChangePoint(1.0, 1.0, 2.0, "ses-2", True)]
    chart = ChangeChart([(0, 0), (1, 0.5)], 0.25, 0.95, points, [(0, 0.1)])
    markup = render_template(
        "subject.html",
        participant_id="sub-1",
        views=[view, replace(view, name="scan-1"), replace(view, name="scan-0", result=None)],
        excluded_files=[("a.nii", "poor fit")],
        model_id="9f2c",
        change=LongitudinalSummary("It worsened.", ["Visit"], [("ses-2",)], chart),
        is_simulated=True,
        group_file="group.html",
        scenes=[scene],
        viewer_file="viewer.js",
    )
    expected_fragments = [
        '<p class="verdict abnormal">',
        "<dd>&lt;i&gt;</dd>",
        '<li class="failed"><b>Fit.',
        *(f'src="{name}.jpg"' for name in ("surface", "deviation", "difference", "registration")),
        *(f'src="{name}.jpg"' for name in ("disease", "ad", "dlb")),
        "For AD rather than DLB</th><td>Precuneus (L&nbsp;−12.0%, R&nbsp;+0.5%)</td>",
        "For DLB rather than AD</th><td>No region</td>",
        '<td class=low title="Uptake 0.80">−4.0</td>',
        "<td class=asymmetric>L 3.0</td>",
        "<td colspan=2>n/a</td>",
        "<td>−1.3</td>",
        '<td class="high">12.35 ↑</td><td>2.00 to 9.50</td>',
        "Green hatching is outside the field of view",
        '<details id="scan-1" data-scene-index="1">',
        "<b>&gt;99%</b>",
        '<path d="M153.0 30H216.0" stroke="red" stroke-width="12"/>',
        '<circle cx="345.0" cy="5.0" r="4.5" fill="#d55e00"',
        "scan-1 · female: <b>abnormal, atypical</b>",
        "scan-0 · female</summary>",
        "<td>a.nii</td>",
    ]
    assert [fragment for fragment in expected_fragments if fragment not in markup] == []


def test_check_coverage_includes_effect_on_scores():
    assert check_coverage(0.98, ["Blurred."]).passed
    check = check_coverage(0.996, [f"{COVERAGE_NOTE_PREFIX}Withheld."])
    assert check == Check("Coverage", False, "99% of the brain is in the field of view. Withheld.")
