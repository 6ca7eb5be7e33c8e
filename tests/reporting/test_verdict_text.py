"""The verdict's and the regions' sentences, from constructed evidence."""

import re

import numpy as np
import pandas as pd
import pytest

from bids_petvae.config import tracers
from bids_petvae.model.verdict import Category, Evidence, assess_scan
from bids_petvae.reporting.verdict_text import describe_regions, describe_verdict
from tests.model.evidence import make_region_table

FDG = tracers.get_tracer("FDG")
AMYLOID = tracers.get_tracer("AV45")


def describe_scan(regions, tracer=FDG, **values):
    evidence = Evidence(regions, **values)
    arguments = assess_scan(evidence), evidence, tracer
    return describe_verdict(*arguments), describe_regions(*arguments)


def test_verdict_cites_burden_or_borderline_probability():
    verdict, _ = describe_scan(make_region_table(), burden_z=4.9, patient_probability=0.995)
    assert verdict.title == "Abnormal"
    assert "+4.9" in verdict.reason
    verdict, _ = describe_scan(make_region_table(), burden_z=0.0, patient_probability=0.995)
    assert verdict.title == "Borderline"
    assert ">99%" in verdict.reason


def test_atypical_scan_or_missing_norms_is_not_normal():
    assert (
        describe_scan(make_region_table(), severity_z=0.0, is_atypical=True)[0].title == "Unclear"
    )
    assert describe_scan(make_region_table(default_z=np.nan))[0].title == "No verdict"


def test_normal_verdict_excludes_regions_out_of_view():
    regions = make_region_table()
    regions.loc[:7, "z"] = np.nan
    regions["is_in_view"] = regions.z.notna()
    verdict, _ = describe_scan(regions, severity_z=0.0)
    assert verdict.title.endswith("where in view")
    assert "Some regions" in verdict.reason


def test_regions_are_named_worst_first_with_side_and_tracer_sign():
    z = {"Right precuneus": 3.0, "Right inferior parietal": 5.0, "Left putamen": -4.0}
    _, text = describe_scan(make_region_table(z))
    assert "right inferior parietal (−5.0) and right precuneus (−3.0)." in text
    assert "The right side is worse" in text
    _, text = describe_scan(make_region_table(z), AMYLOID)
    assert "higher than in controls (z beyond +2.5) in 2 of" in text
    assert "right inferior parietal (+5.0)" in text
    _, text = describe_scan(make_region_table(z | {"Left precuneus": 3.5, "Inferior parietal": 4}))
    assert "Neither side" in text


@pytest.mark.parametrize(
    ("tracer", "expected"), [(FDG, "(−15%, z −2.0)"), (AMYLOID, "(+50%, z +2.0)")]
)
def test_disease_map_regions_show_percent_change(tracer, expected):
    regions = make_region_table(z={"Left precuneus": 2.0}, effect={"Left precuneus": 5.0})
    assert f"left precuneus {expected}" in describe_scan(regions, tracer, severity_z=6.4)[1]


@pytest.mark.parametrize("seed", range(60))
def test_random_evidence_gives_consistent_sentences(seed):
    rng = np.random.default_rng(seed)
    names = make_region_table().region
    z = pd.Series(rng.normal(0, rng.uniform(0.5, 2), len(names)), names)
    effect = (z + rng.normal(0, 1, len(z))).clip(0) * rng.uniform(0, 2)
    regions = make_region_table(z.to_dict(), effect.to_dict() if seed % 2 else None)
    verdict, text = describe_scan(
        regions,
        burden_z=rng.choice([np.nan, rng.normal(1, 2)]),
        severity_z=rng.choice([np.nan, rng.normal(1, 2)]),
        pattern_z=rng.choice([np.nan, rng.normal(1, 2)]),
        is_atypical=seed % 5 == 0,
    )
    assert not re.search(r"\bnan\b|n/a|\(\)", verdict.reason + text)
    named_sides = re.findall(r"(left|right) [a-z ]+ \(", text)
    if verdict.category is Category.ABNORMAL:
        assert re.search(r"\((z )?−\d", text)
        assert "none of" not in text
    if verdict.category is Category.NORMAL:
        assert not named_sides
    if worse_side := re.search(r"The (left|right) side is worse", text):
        assert worse_side[1] in named_sides
