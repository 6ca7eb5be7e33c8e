"""The analyses of clinical tables and scores, and their sections, on constructed cohorts."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from bids_petvae.analyses.inputs import EvaluationDesign
from bids_petvae.analyses.registry import load_analysis
from bids_petvae.analyses.scored_cohort import call_with_inputs
from bids_petvae.clinical.conversion_events import ConversionEvents
from bids_petvae.config.tracers import get_tracer
from bids_petvae.space.standard import get_standard_mask
from tests.analyses.cohorts import PATIENT_ANNUAL_CHANGE, make_inputs, run_analysis


def test_associations_report_test_set_correlation():
    inputs = make_inputs()
    result, section = run_analysis("associations", inputs)
    test_rows = inputs.scans.table.query("split == 'test'")
    expected_r = test_rows.adas13.corr(inputs.scans.scores.z0)
    rows = result.associations.query("split == 'test' and latent == 'z0' and variable == 'adas13'")
    assert rows.r.item() == pytest.approx(expected_r)
    assert result.baselines.ci_low.item() > 0
    assert f"{expected_r:.2f}" in section.findings[0]
    assert f"n = {len(test_rows)} for ADAS-Cog 13" in section.methods[0]


def test_classify_matches_reference_auc():
    inputs = make_inputs()
    result, section = run_analysis("classify", inputs)
    rows = inputs.scans.table.query("split == 'test' and diagnosis != 'AD'")
    expected_auc = roc_auc_score(rows.diagnosis == "MCI", inputs.scans.scores.z0[rows.index])
    aucs = result.classification.query("metric == 'auc'").set_index(["task", "features"]).value
    assert aucs["MCI_vs_CN", "z0"] == pytest.approx(expected_auc)
    assert f"MCI against CN {expected_auc:.2f}" in section.headline
    assert set(section.figures) == {"classification", "roc", "latents-by-class"}
    roc_svg = section.figures["roc"][0].svg.decode()
    assert f">{expected_auc:.2f}<" in roc_svg
    assert f"MCI against CN (n\xa0=\xa0{len(rows)})" in roc_svg


@pytest.mark.parametrize(("option", "expected"), [("guided", {"z0"}), ("all", {"z0", "z1"})])
def test_classify_skips_free_latents_by_default(option, expected):
    inputs = make_inputs(45)
    inputs.evaluation = replace(inputs.evaluation, report_latents=option)
    result = call_with_inputs(load_analysis("classify").compute, inputs)
    assert set(result.classification.features) & {"z0", "z1"} == expected


def test_indices_compare_absolute_correlations_and_report_signs():
    result, section = run_analysis("indices", make_inputs())
    row = result.indices.query("metric == 'r'").iloc[0]
    assert row.baseline == "meta_roi"
    assert row.baseline_r_signed == pytest.approx(-row.baseline_value)
    assert row.baseline_r_signed < 0 < row.ci_low
    assert f"{row.r_signed:.2f} against {row.baseline_r_signed:.2f}" in section.headline
    assert f"{row.baseline_r_signed:.2f}" in section.findings[0]


def test_indices_section_names_no_measure_of_another_tracer():
    inputs = make_inputs()
    inputs.scans.scores["cortical_suvr"] = -inputs.scans.scores.pop("meta_roi")
    inputs.model_summary = replace(inputs.model_summary, tracer=get_tracer("florbetapir"))
    _, section = run_analysis("indices", inputs)
    assert "SUVR" in section.methods[0]
    assert "metaboli" not in section.methods[0]


def test_change_recovers_annual_rate():
    inputs = make_inputs(36, visit_count=2)
    voxel_count = get_standard_mask().sum()
    rng = np.random.default_rng(0)
    inputs.read_uptake = lambda scans: 1 + rng.random((len(scans), voxel_count), np.float32) / 10
    result, section = run_analysis("change", inputs)
    rows = result.change.query("measure == 'z0'").set_index(["metric", "diagnosis"])
    assert rows.value["yearly_rate", "AD"] == pytest.approx(PATIENT_ANNUAL_CHANGE, abs=0.06)
    assert rows.value["yearly_rate", "CN"] == pytest.approx(0, abs=0.06)
    assert list(rows.value["people_per_arm"].index) == ["MCI", "AD"]
    assert f"{rows.value['people_per_arm', 'AD']:.0f}\xa0(" in section.headline
    size_table = next(block for block in section.blocks if block["kind"] == "table")
    assert size_table["caption"].startswith("Trial size")
    assert not size_table["folded"]
    assert "n/a" not in [row[2] for row in size_table["rows"]]
    assert "n = 12 for AD" in section.methods[0]
    assert "the whole cohort (the training, validation and test sets)" in section.methods[0]
    assert "sign of the meta-ROI." in section.methods[0]


def test_change_skips_cross_sectional_cohort():
    inputs = make_inputs()
    inputs.read_uptake = None
    result, section = run_analysis("change", inputs)
    assert result.change is None
    assert not section.figures
    assert not section.methods


def test_prognosis_orders_tertiles_by_observed_conversion():
    result, section = run_analysis("prognosis", make_inputs(180))
    fractions = result.conversions.groupby("third").converted.mean()
    assert fractions["highest"] > fractions["middle"] > fractions["lowest"]
    row = result.prognosis.query("measure == 'z0' and metric == 'c_index' and not adjusted").iloc[0]
    assert row.ci_low > 0.5
    assert result.covariates == ["age", "sex", "adas13"]
    assert f"{row.value:.2f}" in section.headline
    assert f"n = 60, {result.conversions.converted.sum()} conversions" in section.methods[0]
    assert "the whole cohort (the training, validation and test sets)" in section.methods[0]
    assert "sign of the meta-ROI." in section.methods[0]


def test_prognosis_skips_cohort_without_follow_up():
    inputs = make_inputs()
    inputs.variables = replace(inputs.variables, conversion=ConversionEvents("MCI", "AD", ()))
    result, section = run_analysis("prognosis", inputs)
    assert result.prognosis is None
    assert "--conversion" in section.blocks[0]["text"]


def test_subgroups_detect_score_that_fails_in_one_sex():
    inputs = make_inputs()
    inputs.variables = replace(inputs.variables, subgroups=("sex",))
    is_male = inputs.scans.table.sex == "M"
    inputs.scans.scores.loc[is_male, "z0"] = np.random.default_rng(3).normal(size=is_male.sum())
    result, section = run_analysis("subgroups", inputs)
    rows = result.subgroups.query("metric == 'r'").set_index("level")
    assert rows.value["F"] > 0.9
    assert abs(rows.value["M"]) < 0.4
    assert rows.p_heterogeneity["F"] < 0.001
    assert "used the whole cohort" in section.methods[0]
    assert "n = 90" in section.methods[0]
    assert f"{rows.value['M']:.2f} in M to {rows.value['F']:.2f} in F" in section.findings[0]


@pytest.mark.parametrize("is_confounded", [False, True])
def test_sites_report_only_confounded_cohort(is_confounded):
    inputs = make_inputs()
    table = inputs.scans.table
    if is_confounded:
        table["diagnosis"] = np.where(table.site == "A", "AD", "CN")
    result, section = run_analysis("sites", inputs)
    assert result.sites.balanced_accuracy.max() > 0.9
    assert (result.p < 0.05) == is_confounded
    assert any("confounded" in finding for finding in section.findings) == is_confounded


@pytest.mark.parametrize("is_readable", [False, True])
def test_sites_report_only_readable_site(is_readable):
    inputs = make_inputs()
    if not is_readable:
        inputs.design.predictions["z1"] = 0.0
    _, section = run_analysis("sites", inputs)
    assert bool(section.findings) == is_readable


def test_sites_skip_single_site_cohort():
    inputs = make_inputs()
    inputs.scans.table["site"] = "A"
    result, section = run_analysis("sites", inputs)
    assert result.sites is None
    assert section is None


def test_evaluation_design_selects_primary_split():
    predictions = make_inputs().design.predictions
    assert EvaluationDesign(predictions).primary_split == "test"
    assert EvaluationDesign(predictions, [predictions] * 2).primary_split == "cross-validated"
    assert EvaluationDesign(predictions, is_external=True).primary_split == "external"
