import numpy as np
import pytest

from bids_petvae import GuidedVAE
from bids_petvae.networks.training_cohort import TrainingCohort
from bids_petvae.networks.trajectory_vae.network import select_reference_scans
from tests.networks.synthetic_cohorts import compute_pearson_r, make_disease_cohort


def compute_patient_correlation(uses_diagnosis, **options):
    """Fit with patient status as the only target, and correlate z0 with severity in patients."""
    volumes, table, _ = make_disease_cohort()
    is_patient = table.diagnosis != "CN"
    model = GuidedVAE(3, voxel_size=4, device="cpu", batch_size=16, **options)
    patients = is_patient if uses_diagnosis else None
    model.fit(volumes, is_patient, controls=~is_patient, patients=patients, encoder_only=True)
    volumes, table, _ = make_disease_cohort(150, seed=1)
    z0 = model.transform(volumes)[:, 0]
    return [
        compute_pearson_r(z0[rows.index], rows.severity)
        for _, rows in table.query("diagnosis != 'CN'").groupby("subtype")
    ]


@pytest.mark.validation
def test_diagnosis_guide_measures_severity_within_each_pattern():
    correlations = compute_patient_correlation(True)
    assert min(correlations) > 0.8
    assert np.mean(correlations) > np.mean(compute_patient_correlation(False)) + 0.15


def test_fit_rejects_patients_without_controls():
    volumes, table, _ = make_disease_cohort(20)
    with pytest.raises(ValueError, match="requires a control and a patient"):
        GuidedVAE(2).fit(volumes, table.score, patients=np.ones(20, bool))


def test_estimate_predictability_separates_strong_and_shuffled_scores():
    volumes, table, _ = make_disease_cohort(90)
    table = table.assign(shuffled=np.random.default_rng(0).permutation(table.score))
    cohort = TrainingCohort(volumes, table, (), (), np.ones(volumes.shape[1:], bool), 4)
    split = np.full(len(table), "train")
    assert cohort.estimate_predictability("score", split) > 0.6
    assert cohort.estimate_predictability("shuffled", split) < 0.3


def test_reference_scans_exclude_patients_of_binary_target():
    is_control = np.arange(30) < 6
    is_reference = select_reference_scans(np.arange(30), is_control, 1.0 * ~is_control)
    np.testing.assert_array_equal(is_reference, is_control)
