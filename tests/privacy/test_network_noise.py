"""The perturbed copy of the default network, on a synthetic cohort."""

import numpy as np

from bids_petvae.clinical.targets import LatentTarget
from bids_petvae.config.settings import TrainingSettings
from bids_petvae.networks.training_cohort import TrainingCohort
from bids_petvae.privacy.network_noise import perturb_network
from tests.networks.synthetic_cohorts import make_disease_cohort


def test_perturb_network_preserves_latent_means_and_exact_network():
    volumes, table, _ = make_disease_cohort(36)
    table = table.assign(participant_id=table.index, age=np.nan, site=None, diagnosis=None)
    guides = (LatentTarget("score", 1.0, True),)
    cohort = TrainingCohort(volumes, table, guides, (), np.ones(volumes.shape[1:], bool), 4)
    split = np.full(len(table), "train")
    exact, _ = cohort.fit(TrainingSettings(latent_dim=3, epochs=2), split)
    expected = exact.transform(volumes)

    shared = perturb_network(exact, cohort, split, np.zeros(1), volumes.__getitem__)

    np.testing.assert_array_equal(exact.transform(volumes), expected)
    differences = shared.transform(volumes) - expected
    np.testing.assert_allclose(differences.mean(0), 0, atol=5e-3)
    assert (differences.std(0) > 0.01).all()
    assert (differences.std(0) < 0.5 * expected.std(0)).all()
