from dataclasses import replace

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

from bids_petvae.simulation.acquisition import ScannerErrors, apply_scanner_errors
from bids_petvae.simulation.design import CohortDesign
from bids_petvae.simulation.participants import draw_visits, select_scanned_visits

NO_ERRORS = ScannerErrors(0, 0, 0, 0, 1, 1)
# Voxel 7 is the center, and voxels 0 and 14 are 70 mm from it.
AFFINE = nib.affines.from_matvec(np.diag([-10, 10, 10]), (70, -70, -70))


@pytest.mark.parametrize(
    ("name", "voxel"), [("radial", (0, 7, 7)), ("anterior", (7, 14, 7)), ("axial", (7, 7, 14))]
)
def test_gradient_has_stated_gain_at_brain_radius(name, voxel):
    errors = NO_ERRORS._replace(**{name: 0.05})
    data = apply_scanner_errors(np.ones((15, 15, 15), np.float32), AFFINE, errors)
    assert np.log(data[voxel] / data[7, 7, 7]) == pytest.approx(0.05, abs=1e-5)


def test_scatter_moves_stated_fraction_of_point_source():
    source = np.zeros((31, 31, 31), np.float32)
    source[15, 15, 15] = 1
    data = apply_scanner_errors(source, AFFINE, NO_ERRORS._replace(scatter=0.1))
    assert data[15, 15, 15] == pytest.approx(0.9, abs=0.001)
    assert data.sum() == pytest.approx(1, abs=0.005)


def test_switch_rate_changes_only_later_sites():
    design = CohortDesign(60, variants=True, scans=3)
    original = draw_visits(design)
    switched = draw_visits(replace(design, switch_rate=1 / 3))
    pd.testing.assert_frame_equal(switched.drop(columns="site"), original.drop(columns="site"))
    assert (switched.site == original.site)[original.visit == 0].all()
    site_counts = select_scanned_visits(switched).groupby("person").site.nunique()
    assert site_counts.value_counts().to_dict() == {1: 40, 2: 20}


def test_controls_have_no_arm():
    visits = draw_visits(CohortDesign(12, arms={"placebo": 0, "drug": 0.5}))
    assert (visits.arm.isna() == (visits.diagnosis == "CN")).all()
