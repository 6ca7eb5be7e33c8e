"""``assess_scan`` on constructed evidence."""

import numpy as np
import pytest

from bids_petvae.model.verdict import Category, Criterion, Evidence, Output, assess_scan
from tests.model.evidence import make_region_table


def assess_evidence(regions=None, **values):
    return assess_scan(Evidence(make_region_table() if regions is None else regions, **values))


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"severity_z": 0.3}, Category.NORMAL),
        ({"severity_z": 1.7}, Category.BORDERLINE),
        ({"severity_z": 2.2}, Category.ABNORMAL),
        ({"pattern_z": 1.0}, Category.NORMAL),
        ({"pattern_z": 2.2}, Category.BORDERLINE),
        ({"pattern_z": 4.9}, Category.ABNORMAL),
        ({"severity_z": 0.0, "pattern_z": 4.9}, Category.ABNORMAL),
        ({"burden_z": 1.4}, Category.NORMAL),
        ({"burden_z": 1.6}, Category.BORDERLINE),
        ({"burden_z": 2.3, "severity_z": 0.0}, Category.ABNORMAL),
        ({"burden_z": 0.0, "severity_z": 2.2}, Category.BORDERLINE),
        ({"burden_z": 0.0, "severity_z": 3.0}, Category.ABNORMAL),
        ({"burden_z": 0.0, "pattern_z": 3.0}, Category.BORDERLINE),
        ({"burden_z": 0.0, "patient_probability": 0.99}, Category.BORDERLINE),
        ({"burden_z": 0.0, "patient_probability": 0.7}, Category.NORMAL),
        ({"severity_z": 0.0, "is_atypical": True}, Category.UNCLEAR),
        ({"severity_z": 3.0, "is_atypical": True}, Category.ABNORMAL),
        ({"is_severity_withheld": True}, Category.UNKNOWN),
    ],
)
def test_category_uses_each_global_score(values, expected):
    assert assess_evidence(**values).category is expected


@pytest.mark.parametrize(
    ("regions", "expected"),
    [
        ({"z": {"Left precuneus": 2.7}}, Category.NORMAL),
        ({"z": {"Left precuneus": 3.6}}, Category.BORDERLINE),
        ({"z": {"Left precuneus": 4.0}}, Category.ABNORMAL),
        ({"z": {"Left precuneus": -4.0}}, Category.NORMAL),
    ],
)
def test_category_uses_regional_evidence(regions, expected):
    assert assess_evidence(make_region_table(**regions), severity_z=0.3).category is expected


def test_category_is_never_normal_without_control_norms():
    regions = make_region_table(default_z=np.nan)
    assert assess_evidence(regions).category is Category.UNKNOWN
    assert assess_evidence(regions, patient_probability=0.1).category is Category.UNKNOWN


def test_atypical_scan_withholds_disease_outputs_and_ignores_disease_map():
    regions = make_region_table(z={"Right cuneus": 5.0}, effect={"Left precuneus": 5.0})
    assessment = assess_evidence(regions, patient_probability=0.999, is_atypical=True)
    assert assessment.withheld == set(Output)
    assert assessment.criteria == (Criterion.FOCAL_REGION,)
    assert assessment.regions.region.tolist() == ["Right cuneus"]
    assert assessment.side == "right"


def test_normal_scan_has_no_subtype_region_or_side():
    assessment = assess_evidence(make_region_table(z={"Left precuneus": 2.7}), severity_z=0.0)
    assert assessment.withheld == {Output.SUBTYPE}
    assert assessment.regions.empty
    assert assessment.side is None


def test_disease_map_names_regions_under_the_z_threshold():
    regions = make_region_table(
        z={"Precuneus": 2.0, "Insula": 1.0}, effect={"Precuneus": 6.0, "Insula": 1.5}
    )
    assessment = assess_evidence(regions, severity_z=6.4)
    assert set(assessment.regions.region) == {"Left precuneus", "Right precuneus"}
    assert assessment.side is None


def test_side_follows_disease_map_despite_one_contralateral_region():
    regions = make_region_table(
        z={"Left middle temporal": 2.3, "Left supramarginal": 2.0, "Right amygdala": 2.6},
        effect={"Left middle temporal": 5.0, "Left supramarginal": 4.0},
    )
    assessment = assess_evidence(regions, severity_z=3.0)
    assert assessment.regions.region.tolist() == ["Left middle temporal", "Left supramarginal"]
    assert assessment.side == "left"


def test_side_is_not_stated_against_measured_asymmetry():
    regions = make_region_table(
        z={"Left precuneus": 1.0, "Right precuneus": 2.0}, effect={"Left precuneus": 5.0}
    )
    assert assess_evidence(regions, severity_z=3.0).side is None


def test_atypical_scan_with_burden_retains_disease_map():
    regions = make_region_table(z={"Cuneus": 2.0}, effect={"Left cuneus": 5.0})
    assessment = assess_evidence(regions, burden_z=3.0, is_atypical=True)
    assert assessment.withheld == set(Output) - {Output.DISEASE_MAP}
    assert assessment.regions.region.tolist() == ["Left cuneus"]


def test_second_focal_region_outside_disease_map_is_named():
    regions = make_region_table(z={"Precuneus": 6.0, "Left insula": 5}, effect={"Precuneus": 5.0})
    assessment = assess_evidence(regions, severity_z=3.0)
    assert not assessment.withheld
    assert "Left insula" in assessment.regions.region.tolist()


def test_focal_region_without_disease_map_withholds_nothing():
    assert not assess_evidence(make_region_table(z={"Left insula": 5})).withheld


def test_abnormal_scan_without_disease_map_names_worst_regions():
    regions = make_region_table(z={"Left precuneus": 2.2, "Left cuneus": 1.8})
    assessment = assess_evidence(regions, pattern_z=4.9)
    assert assessment.regions.region.tolist() == ["Left precuneus", "Left cuneus"]


def test_model_without_regional_norms_names_regions_from_deviation_map():
    regions = make_region_table(default_z=np.nan, voxel_z={"Right precuneus": 2.0})
    assessment = assess_evidence(regions, severity_z=3.0)
    assert assessment.regions.region.tolist() == ["Right precuneus"]


def test_side_ignores_pairs_with_a_member_out_of_view():
    regions = make_region_table(z={"Left precuneus": 2.0}, effect={"Left precuneus": 5.0})
    is_missing = regions.region == "Right precuneus"
    regions.loc[is_missing, ["z", "effect"]] = np.nan
    regions["is_in_view"] = ~is_missing
    assert assess_evidence(regions, severity_z=3.0).side is None
