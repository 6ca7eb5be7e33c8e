"""The analyses that draw brain images, and their sections, on constructed 8 mm volumes."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from bids_petvae.analyses.base import select_map_values
from bids_petvae.analyses.brain_views import BrainViews
from bids_petvae.analyses.glm.report import describe_extent, find_significance_threshold
from bids_petvae.analyses.inputs import SubtypeFit
from bids_petvae.clinical.targets import LatentTarget
from bids_petvae.reporting.review_images import ReviewImage
from bids_petvae.reporting.section import Section
from tests.analyses.cohorts import decode_latents, make_effect_map, make_inputs, run_analysis


def test_overview_counts_exclusions_and_flags_outlier():
    inputs = make_inputs(12)
    table = inputs.scans.table
    files = table[["participant_id"]].reset_index(names="scan")
    files = files.assign(file=files.scan, status="used", reason=None, fit=[0.5] + [0.9] * 11)
    files.loc[12] = ["sub-x", "sub-x", "sub-x", "excluded", "poor fit: 0.1", np.nan]
    inputs.files = files
    renderer = BrainViews(inputs.space).renderer
    inputs.draw_scan_registration = lambda scan: renderer.draw_scan(inputs.space.mask * 1.0)
    inputs.atypical_findings = {}
    inputs.exclusions = []
    inputs.draw_included_scan = lambda scan: ReviewImage(None, "")
    inputs.draw_excluded_file = lambda file: ReviewImage(None, "")
    result, section = run_analysis("cohort", inputs)
    counts = result.flow.groupby("step").n_scans.sum()
    assert list(counts[["found", "excluded", "used", "split"]]) == [13, 1, 12, 12]
    assert result.scans.outlier.dropna().to_dict() == {0: "fit"}
    assert result.scans.flag.dropna().to_dict() == {0: "fit"}
    assert "0.50, against a median of 0.90" in result.scans.flag_reason[0]
    assert "1 is flagged (registration 1)" in section.findings[0]
    assert list(result.latents.scan) == list(table.index)
    assert set(section.figures) == {"flow", "registration"}


@pytest.mark.parametrize("weight", [1.0, -1.0])
def test_diagnostics_warn_only_if_guide_fails_validation(weight):
    inputs = make_inputs(30, guides=(LatentTarget("adas13", weight, True),))
    inputs.model_summary = replace(inputs.model_summary, is_severity_validated=weight > 0)
    inputs.reconstruct_scan = lambda scan: tuple(decode_latents([[0.0], [0.1]]))
    result, section = run_analysis("model", inputs)
    assert not result.collapsed
    assert result.guides.took.item() == (weight > 0)
    assert len(section.warnings) == (weight < 0)


def test_diagnostics_detect_collapse():
    inputs = make_inputs(30)
    inputs.scans.scores[["z0", "z1"]] *= 0.01
    inputs.reconstruct_scan = lambda scan: tuple(decode_latents([[0.0], [0.1]]))
    result, section = run_analysis("model", inputs)
    assert result.collapsed
    assert "--beta" in section.warnings[0]


def test_glm_recovers_effect_and_gives_viewer_unthresholded_t(monkeypatch):
    layers = {}
    monkeypatch.setattr(
        Section, "add_viewer_layer", lambda _, title, *values: layers.update({title: values})
    )
    inputs = make_inputs(30, guides=(LatentTarget("mmse", -1.0, True),))
    inputs.scans.table["mmse"] = 40 - inputs.scans.table.adas13
    volumes = decode_latents(inputs.scans.latents)
    volumes += np.random.default_rng(0).normal(0, 0.02, volumes.shape)
    inputs.load_volumes = lambda: volumes
    result, section = run_analysis("glm", inputs)
    effect = make_effect_map()
    mask = inputs.space.mask
    decoded = select_map_values(result.maps, "decoded", "effect")["z0"]
    np.testing.assert_allclose(decoded, effect, atol=1e-4)
    is_significant = select_map_values(result.maps, "observed", "pFWE")["z0"] < 0.05
    assert is_significant[effect != 0].all()
    assert is_significant[mask & (effect == 0)].mean() < 0.01
    assert result.agreement.r_held_out.item() > 0.95
    assert "the whole cohort" in section.methods[1]
    assert "with complete data (n = 30)" in section.methods[1]
    assert f"{(effect[mask] != 0).mean():.0%}" in section.headline
    (title,) = [title for title in layers if title.startswith("Observed")]
    assert "lower MMSE" in title
    assert "z0" not in title
    t_map, _, _, threshold = layers[title]
    expected_t = select_map_values(result.maps, "observed", "t")["z0"]
    np.testing.assert_array_equal(t_map[mask], expected_t[mask])
    np.testing.assert_array_equal(np.abs(t_map) >= threshold, is_significant)


def test_glm_skips_model_without_guides():
    inputs = make_inputs(30, guides=())
    inputs.load_volumes = None
    result, section = run_analysis("glm", inputs)
    assert not result.maps
    assert section is None


@pytest.mark.parametrize("peak_p", [0.01, 0.2])
def test_find_significance_threshold_separates_significant_voxels(peak_p):
    t_map = np.array([-3.9, -3.9, -6.0])
    p_map = np.array([0.3, 0.3, peak_p])
    threshold = find_significance_threshold(t_map, p_map)
    np.testing.assert_array_equal(np.abs(t_map) >= threshold, p_map < 0.05)


def test_describe_extent_distinguishes_few_voxels_from_none():
    assert describe_extent(np.arange(1000) < 0, "lower").startswith("no voxel")
    assert "lower in under 1%" in describe_extent(np.arange(1000) < 2, "lower")


def test_subtypes_count_members_and_scale_maps_by_stage():
    inputs = make_inputs(30)
    inputs.scans.scores["subtype"] = inputs.scans.table.diagnosis.map({"MCI": 1, "AD": 2})
    patterns = [make_effect_map(), -make_effect_map()]
    inputs.subtype_fit = SubtypeFit(
        stability=np.array([0.9, 0.8]),
        delta_log_likelihood=np.array([0, 2, 2.1]),
        delta_log_likelihood_se=np.array([0, 0.3, 0.3]),
        compute_maps=lambda stages: [np.multiply.outer(stages, pattern) for pattern in patterns],
    )
    result, section = run_analysis("subtypes", inputs)
    assert result.subtypes[["n_MCI", "n_AD"]].to_numpy().tolist() == [[10, 0], [0, 10]]
    assert result.unassigned_count == 10
    assert list(result.subtype_fit.chosen) == [False, True, False]
    mild = select_map_values(result.maps, "mild", "effect")["subtype2"]
    np.testing.assert_allclose(mild, patterns[1] / 3, rtol=1e-6)
    assert "20 of 30" in section.methods[0]
    assert len(section.layers) == 2


def test_traverse_finds_strongest_correlate_of_each_latent():
    inputs = make_inputs(30)
    inputs.preprocessing = {
        scan: SimpleNamespace(quality={"fit": 0.9, "global_uptake": 1.0 + index % 5})
        for index, scan in enumerate(inputs.scans.table.index)
    }
    inputs.evaluation = replace(inputs.evaluation, report_latents="all")
    result, section = run_analysis("traverse", inputs)
    correlations = pd.pivot(result.traversal, index="latent", columns="variable", values="r")
    assert correlations.abs().idxmax(axis=1).to_dict() == {"z0": "adas13", "z1": "site"}
    assert "fit" not in correlations
    labels = [block["label"] for block in section.blocks if block["kind"] == "slider"]
    assert "ADAS-Cog 13 (r" in labels[0]
    assert "site (η" in labels[1]
    inputs.evaluation = replace(inputs.evaluation, report_latents="guided")
    assert list(run_analysis("traverse", inputs)[1].figures) == ["traversal-z0"]
