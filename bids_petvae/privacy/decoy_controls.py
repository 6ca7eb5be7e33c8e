"""Mask a control's effect on a mean and a covariance by adding synthetic controls to the fit.

A covariance that is estimated from few controls spans their residuals, whatever their weights.
Decoys make the difference between two such estimates a mixture of many residuals instead.
"""

import numpy as np

from bids_petvae.privacy.noise import create_data_seeded_rng
from bids_petvae.stats.healthy_variation import HealthyVariation

DECOY_COUNT = 12


def draw_decoy_controls(
    healthy: HealthyVariation, ages: np.ndarray, seed: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the components and ages of decoys from ``healthy``, at some of the controls' ``ages``.

    ``seed`` is a secret array, such as the weights that a ``Reweighted`` source receives.
    """
    rng = create_data_seeded_rng([seed])
    decoy_ages = rng.choice(ages, DECOY_COUNT)
    return healthy.predict_means(decoy_ages) + healthy.draw_deviations(DECOY_COUNT, rng), decoy_ages
