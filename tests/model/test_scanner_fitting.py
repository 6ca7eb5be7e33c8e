"""Harmonization of synthetic 8 mm scans with known scanner effects and disease."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import ndimage

from bids_petvae.model import serialization
from bids_petvae.model.scanner_fitting import ScannerCohort, group_scanners
from bids_petvae.preprocessing.harmonization import Harmonizer, Scanner
from bids_petvae.preprocessing.scanner_basis import PRIOR_STDS, ScannerBasis
from bids_petvae.privacy.shared_copy import Perturber
from bids_petvae.space.grid import Grid
from bids_petvae.space.target import build_builtin_target, compute_brain_mask

GRID = Grid(8)
MASK = compute_brain_mask(GRID)
TEMPLATE = ndimage.gaussian_filter(GRID.resample(build_builtin_target()), 0.5) + 0.1
TEMPLATE /= TEMPLATE[MASK].mean()
BASIS = ScannerBasis(TEMPLATE[MASK], MASK, GRID)
GRAM = BASIS.compute_gram_matrix()
X, Y, Z = (np.indices(GRID.shape).T / np.array(GRID.shape) * 2 - 1).T
POSTERIOR = np.exp(-(((Y + 0.45) / 0.3) ** 2) - ((Z - 0.2) / 0.35) ** 2)
FRONTAL = np.exp(-(((Y - 0.55) / 0.35) ** 2))
# The exponent, and the log gain.
SCANNERS = {"A": (1.08, 0.05 * Z), "B": (0.92, -0.05 * Z), "C": (1.0, 0.08 * X), "D": (0.9, 0 * X)}
SCANNERS["average"] = (1.0, 0 * X)


def render_scan(rng, site, loss=0.0):
    smooth = ndimage.gaussian_filter(rng.standard_normal(GRID.shape), 1)
    uptake = TEMPLATE * (1 - loss) * np.exp(0.04 * smooth / smooth.std())
    exponent, log_gain = SCANNERS[site]
    volume = uptake**exponent * np.exp(log_gain)
    return (volume / volume[MASK].mean()).astype(np.float32)


def make_cohort(*groups):
    """Build a cohort from groups of site, diagnosis, participant count and fractional loss."""
    rng = np.random.default_rng(0)
    rows = [group for group in groups for _ in range(group[2])]
    moments = [BASIS.compute_moments(render_scan(rng, site, loss)) for site, _, _, loss in rows]
    table = pd.DataFrame({"diagnosis": [row[1] for row in rows], "age": np.nan})
    table["participant_id"] = table.index
    scanners = [get_scanner(row[0]) for row in rows]
    return ScannerCohort(table, scanners, np.array(moments), GRAM, "CN")


def get_scanner(site):
    return Scanner(f"fingerprint{site}", f"Hospital {site}")


def harmonize_scan(model, site, loss=0.0, scanner=None):
    """Return the brain voxels of one new participant's scan, before and after harmonization."""
    volume = render_scan(np.random.default_rng(1), site, loss)
    corrected = Harmonizer(model, BASIS).remove_scanner_effect(volume, scanner or get_scanner(site))
    return volume[MASK], corrected[MASK]


def compute_remaining_fraction(model, first_site, second_site, scanner=None):
    """Return the difference between one participant's scans after harmonization, over before."""
    first = harmonize_scan(model, first_site, scanner=scanner)
    second = harmonize_scan(model, second_site, scanner=scanner)
    return np.std(first[1] - second[1]) / np.std(first[0] - second[0])


def compute_retained_fraction(model, site, loss, scanner=None):
    """Return the fraction of ``loss`` that remains, against a control on the average scanner."""
    control = render_scan(np.random.default_rng(1), "average")[MASK]
    true_change = render_scan(np.random.default_rng(1), "average", loss)[MASK] - control
    change = harmonize_scan(model, site, loss, scanner)[1] - control
    return change @ true_change / (true_change @ true_change)


CONTROLS = [("A", "CN", 25, 0), ("B", "CN", 25, 0)]
PATIENTS = [("A", "AD", 15, 0.1 * POSTERIOR), ("B", "AD", 15, 0.1 * POSTERIOR)]


@pytest.fixture(scope="module")
def cohort():
    return make_cohort(*CONTROLS, *PATIENTS)


@pytest.fixture(scope="module")
def model(cohort):
    return cohort.fit()


def test_gram_matrix_predicts_moments_of_removed_effect():
    coefficients = 0.1 * PRIOR_STDS * np.random.default_rng(0).standard_normal(len(PRIOR_STDS))
    moments = BASIS.compute_moments(BASIS.remove_effect(TEMPLATE, coefficients))
    expected = -GRAM @ coefficients
    constant_response = GRAM[:, 10]  # the normalization removes a global gain
    design = np.c_[expected, constant_response]
    (slope, _), residual_squares, *_ = np.linalg.lstsq(design, moments)
    assert slope == pytest.approx(1, abs=0.02)
    assert residual_squares[0] < 1e-3 * moments @ moments


@pytest.mark.parametrize("scanner", [None, Scanner()], ids=["identified", "unidentified"])
def test_harmonizer_removes_difference_between_known_scanners(model, scanner):
    assert compute_remaining_fraction(model, "A", "B", scanner) < 0.2


def test_harmonizer_preserves_unseen_disease_on_new_scanner(model):
    assert compute_retained_fraction(model, "D", 0.2 * FRONTAL) > 0.85
    before, after = harmonize_scan(model, "D")
    expected = render_scan(np.random.default_rng(1), "average")[MASK]
    assert np.std(after - expected) < 0.5 * np.std(before - expected)


def test_fit_preserves_greater_severity_at_one_site():
    severe = 0.3 * POSTERIOR
    model = make_cohort(
        *CONTROLS, *PATIENTS, ("average", "CN", 6, 0), ("average", "AD", 40, severe)
    )
    assert compute_retained_fraction(model.fit(), "average", severe) > 0.9


@pytest.mark.parametrize("control_count", [0, 2, 8])
@pytest.mark.parametrize("diagnosis", ["AD", "FTD"])
def test_fit_preserves_disease_that_only_one_site_has(diagnosis, control_count):
    loss = 0.15 * FRONTAL
    site = [("average", "CN", control_count, 0), ("average", diagnosis, 30, loss)]
    model = make_cohort(*CONTROLS, *PATIENTS, *site).fit()
    assert compute_retained_fraction(model, "average", loss) > 0.9


def test_fit_adds_new_scanner_from_five_controls(model):
    extended = replace(make_cohort(("C", "CN", 5, 0)), original=model).fit()
    before, after = harmonize_scan(extended, "C")
    expected = render_scan(np.random.default_rng(1), "average")[MASK]
    assert np.std(after - expected) < 0.45 * np.std(before - expected)
    known = Scanner("fingerprintA")
    np.testing.assert_array_equal(extended.get_effect(known), model.get_effect(known))


def test_shared_model_has_noise_and_no_site_keys(cohort, model):
    shared = Perturber(np.zeros(1)).perturb(model, source=cohort.source)
    arrays = serialization.encode_scanner_model(shared)
    assert {key.split(".")[-1] for key in arrays if key.count(".") > 1} == {
        "fingerprintA",
        "fingerprintB",
    }
    restored = serialization.decode_scanner_model(arrays)
    assert (restored.effects != model.effects).all()
    assert compute_remaining_fraction(restored, "A", "B") < 0.25


def test_group_scanners_pools_small_groups():
    scanners = [Scanner("f", "one")] * 5 + [Scanner("f", "two")] * 2 + [Scanner("g", "one")] * 2
    scanners += [Scanner(f"voxel size {index}", "three") for index in range(5)]
    memberships, row_by_key = group_scanners(scanners, np.arange(len(scanners)))

    def count_members(scanner):
        rows = [row_by_key[key] for key in scanner.list_keys() if key in row_by_key]
        return memberships[rows[0]].sum() if rows else 0

    assert [count_members(scanners[index]) for index in (0, 5, 7, 9)] == [5, 7, 0, 5]
