"""The alignment of one participant's scans, and the scores and sentences that rest on it."""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import ndimage

from bids_petvae.measures.progression import Progression
from bids_petvae.measures.scan_result import ScanResult, ScoredVolume
from bids_petvae.model.visit_comparison import VisitComparator, have_different_labels
from bids_petvae.preprocessing.visit_alignment import VisitAligner, compute_log_samples
from bids_petvae.reporting.longitudinal import build_longitudinal_summary
from bids_petvae.reporting.scan_context import ScanContext
from bids_petvae.space.gain_fields import get_gain_fields
from bids_petvae.space.local_means import get_sample_offsets
from bids_petvae.space.standard import STANDARD_GRID, get_standard_mask
from bids_petvae.stats.normative_model import NormativeModel
from bids_petvae.stats.progression_weights import LongitudinalDifferences


@cache
def draw_anatomy(seed):
    mask = get_standard_mask()
    texture = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=mask.shape), 1.2)
    return ndimage.binary_erosion(mask) * np.where(texture > 0, 1, 0.25) + 0.02


def render_scan(sigma=0.6, shift=0.0, contrast=1.0, loss=0.0, seed=0):
    """Image one anatomy. ``sigma`` and ``shift`` are in voxels, and ``loss`` is posterior."""
    volume = draw_anatomy(seed) * (1 - loss * np.exp(-np.square(np.arange(55)[:, None] / 15)))
    volume = ndimage.shift(ndimage.gaussian_filter(volume, sigma), (0, shift, 0), order=1)
    uptake = volume[get_standard_mask()] ** contrast
    return (uptake / uptake.mean()).astype(np.float32)


def compute_differences(*scans):
    """Return the difference of two ``scans`` before and after alignment."""
    uptake = np.array(scans)
    aligned = VisitAligner(render_scan(seed=1)).align_visits(uptake).samples
    return np.diff(compute_log_samples(uptake), axis=0)[0], np.diff(aligned, axis=0)[0]


@pytest.mark.parametrize("change", [{"sigma": 0.9}, {"shift": 0.15}, {"contrast": 1.1}])
def test_align_visits_removes_scanner_change_symmetrically(change):
    before, after = compute_differences(render_scan(), render_scan(**change))
    assert after.std() < before.std() / 3
    _, reversed_after = compute_differences(render_scan(**change), render_scan())
    np.testing.assert_allclose(reversed_after, -after, atol=1e-5)


def test_align_visits_preserves_regional_loss():
    before, after = compute_differences(render_scan(), render_scan(loss=0.1))
    assert np.polyfit(before, after, 1)[0] == pytest.approx(1, abs=0.05)


def test_weights_ignore_gain_fields_and_observed_site_effect():
    rng = np.random.default_rng(0)
    x, y, z = get_sample_offsets()
    disease = 0.02 * np.exp(-20 * ((abs(x) - 0.5) ** 2 + (y + 0.4) ** 2 + (z - 0.3) ** 2))
    site_effect = disease + rng.normal(0, 0.003, len(x))
    is_switched = np.arange(60) % 3 == 0
    differences = disease + np.outer(is_switched, site_effect) + rng.normal(0, 0.003, (60, len(x)))
    site_changes = np.outer(is_switched, [-1.0, 1])
    changes = LongitudinalDifferences(differences, np.ones(60), np.ones(60, bool), site_changes)
    weights = changes.fit_weights(np.arange(60), disease, True)
    weights /= weights @ disease
    unlabeled = replace(changes, site_changes=site_changes[:, :0])
    unlabeled_weights = unlabeled.fit_weights(np.arange(60), disease, True)
    unlabeled_effect = (unlabeled_weights @ site_effect) / (unlabeled_weights @ disease)
    assert abs(weights @ site_effect) < unlabeled_effect / 2
    matched_filter = disease / (disease @ disease)
    gain_stds = np.linalg.norm(get_gain_fields() @ np.c_[weights, matched_filter], axis=0)
    assert gain_stds[0] < gain_stds[1] / 5


def make_model(uptake_offset=0.2):
    """Return a model whose score is the anterior minus the posterior uptake."""
    weights = get_sample_offsets()[1] / 50
    controls = NormativeModel.fit(np.random.default_rng(0).normal(size=200))
    offset = None if uptake_offset is None else np.array(uptake_offset)
    intensity = SimpleNamespace(
        mean_uptake=render_scan(seed=1), mask=get_standard_mask(), grid=STANDARD_GRID
    )
    return SimpleNamespace(
        measures=(Progression(weights, np.array(0.0), np.array(1.0), controls, offset),),
        intensity=intensity,
        to_template=np.eye(4),
        manifest=SimpleNamespace(severity_score=None),
    )


def make_result(uptake, progression, **fields):
    source = ScoredVolume(None, None, None, uptake)
    return ScanResult({"progression": progression}, source=source, **fields)


def test_compare_with_earlier_detects_scanner_and_continues_earlier_score():
    model = make_model()
    comparator = VisitComparator(model)
    earlier = [make_result(render_scan(), 7.0)]
    declined = render_scan(loss=0.1)
    expected = compute_differences(render_scan(), declined)[0] @ model.measures[0].weights
    scores = comparator.compare_with_earlier(make_result(declined, 0.0), earlier, False)
    assert scores == {"scanner_changed": False, "progression": pytest.approx(7 + expected, 0.01)}
    blurred = make_result(render_scan(sigma=0.9, loss=0.1), 0.0)
    scores = comparator.compare_with_earlier(blurred, earlier, False)
    assert scores == {"scanner_changed": True, "progression": pytest.approx(7 + expected, 0.02)}
    assert comparator.compare_with_earlier(blurred, [], False) == {"scanner_changed": False}
    assert comparator.compare_with_earlier(earlier[0], earlier, True)["scanner_changed"]
    matched = make_result(render_scan(), 0.0, blur=-4.0)
    assert comparator.compare_with_earlier(matched, earlier, False)["scanner_changed"]
    stored = VisitComparator(make_model(None)).compare_with_earlier(blurred, earlier, False)
    assert stored == {"scanner_changed": True}


def test_have_different_labels_ignores_unknown_values():
    assert have_different_labels(("gemini", "A"), ("gemini", "B"))
    assert not have_different_labels(("gemini", None), (None, "B"))


def summarize_change(values, scanner_changes, model):
    visits = [
        SimpleNamespace(
            label=f"ses-{year}",
            context=ScanContext(years=year),
            result=ScanResult({"progression": value, "scanner_changed": scanner_changed}),
        )
        for year, (value, scanner_changed) in enumerate(zip(values, scanner_changes, strict=True))
    ]
    return build_longitudinal_summary(visits, model, [frozenset()] * len(visits))


def test_summary_band_allows_for_scanner_change():
    assert "has worsened" in summarize_change([1, 3.2], [False, False], make_model()).sentence
    summary = summarize_change([1, 3.2], [False, True], make_model())
    assert "changed no more" in summary.sentence
    assert "+2.2" in summary.sentence
    assert not summary.chart.points[-1].is_above_band
    assert summary.rows[-1] == ("ses-1", "1.0", "2.2", "yes")
    assert summarize_change([1, 3.2], [False, True], make_model(None)).chart is None


def test_summary_reports_last_interval():
    sentence = summarize_change([0, 5, 5.4], [False] * 3, make_model()).sentence
    assert "has worsened" in sentence
    assert "+0.4, which is within" in sentence
