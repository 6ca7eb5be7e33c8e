"""The verdict from a ``ScanResult``, whose z-scores are not yet signed by the tracer."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from bids_petvae.config import tracers
from bids_petvae.measures.scan_result import ScanResult
from bids_petvae.model.verdict import assess_scan
from bids_petvae.reporting.evidence import collect_evidence
from bids_petvae.reporting.verdict_text import describe_regions, describe_verdict
from bids_petvae.space.grid import Grid
from tests.model.evidence import make_region_table


def make_model(tracer):
    """Build the attributes that ``collect_evidence`` reads."""
    manifest = SimpleNamespace(
        is_severity_validated=False,
        control="CN",
        preprocessing_config=SimpleNamespace(radiotracer=tracer),
    )
    return SimpleNamespace(
        manifest=manifest,
        intensity=SimpleNamespace(grid=Grid(8)),
    )


def make_result(z=None, **scores):
    return ScanResult(scores, regions=make_region_table(z).assign(uptake=1.0))


def describe_result(result, tracer_name="FDG"):
    tracer = tracers.get_tracer(tracer_name)
    evidence = collect_evidence(result, make_model(tracer), np.eye(4))
    assessment = assess_scan(evidence)
    verdict = describe_verdict(assessment, evidence, tracer)
    return verdict, describe_regions(assessment, evidence, tracer)


@pytest.mark.parametrize(
    ("severity_z", "regional_z", "tracer_name", "expected_title"),
    [
        (0.3, -2.7, "FDG", "Within normal limits"),
        (1.7, 0, "FDG", "Borderline"),
        (2.2, 0, "FDG", "Abnormal"),
        (0.3, -4, "FDG", "Abnormal"),
        (np.nan, -4, "FDG", "Abnormal"),
        (0.3, 4, "FDG", "Within normal limits"),
        (0.3, 4, "AV45", "Abnormal"),
        (0.3, -4, "AV45", "Within normal limits"),
    ],
)
def test_verdict_uses_severity_and_regional_z_in_tracer_direction(
    severity_z, regional_z, tracer_name, expected_title
):
    result = make_result({"Left precuneus": regional_z}, severity_z=severity_z)
    verdict, _ = describe_result(result, tracer_name)
    assert verdict.title == expected_title


def test_named_regions_follow_tracer_direction():
    result = make_result({"Right precuneus": -3, "Right inferior parietal": -5, "Left putamen": 4})
    _, fdg_text = describe_result(result)
    _, amyloid_text = describe_result(result, "AV45")
    assert "right inferior parietal (−5.0) and right precuneus (−3.0)." in fdg_text
    assert "The right side is worse" in fdg_text
    assert "higher than in controls (z beyond +2.5) in 1 of" in amyloid_text


def test_verdict_treats_missing_uptake_as_out_of_view():
    result = make_result(severity_z=0.0)
    result.regions.loc[:7, ["uptake", "z"]] = np.nan
    verdict, _ = describe_result(result)
    assert verdict.title.endswith("where in view")
    assert "Some regions" in verdict.reason


def test_verdict_reads_atypical_features():
    result = replace(make_result(severity_z=0.0), atypical_features=["focal residual"])
    verdict, _ = describe_result(result)
    assert verdict.title == "Unclear"


@pytest.mark.parametrize("scores", [{"burden_z": 2.5}, {"ssm_score": 4.9}])
def test_verdict_is_abnormal_without_severity_score(scores):
    verdict, _ = describe_result(make_result(**scores))
    assert verdict.title == "Abnormal"


def test_withheld_burden_gives_no_verdict():
    result = replace(make_result(burden_z=np.nan), withheld_columns=frozenset({"burden_z"}))
    assert describe_result(result)[0].title == "No verdict"
