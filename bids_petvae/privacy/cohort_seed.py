"""Seed privacy noise from a cohort's data, so that only a holder of the data can reproduce it."""

import numpy as np
import pandas as pd

from bids_petvae.networks.training_cohort import TrainingCohort
from bids_petvae.privacy.noise import create_data_seeded_rng

_VOXEL_STRIDE = 16


def compute_cohort_seed(cohort: TrainingCohort) -> np.ndarray:
    """Return a 256-bit digest of the images and clinical values of ``cohort``."""
    columns = dict.fromkeys(["age", "diagnosis", *(guide.name for guide in cohort.guides)])
    clinical = cohort.table.filter(list(columns))
    voxel_indices = np.flatnonzero(cohort.mask)[::_VOXEL_STRIDE]
    samples = (cohort.volumes[[row]][0].take(voxel_indices) for row in range(len(clinical)))
    row_hashes = pd.util.hash_pandas_object(clinical, index=False).to_numpy()
    rng = create_data_seeded_rng(samples, [row_hashes])
    return rng.integers(2**32, size=8)
