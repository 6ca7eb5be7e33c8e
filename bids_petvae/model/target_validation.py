"""Test whether each supervised latent predicts its target in held-out participants."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from bids_petvae.clinical.targets import PATIENT_COLUMN, LatentTarget
from bids_petvae.stats.associations import compute_correlation
from bids_petvae.stats.cross_validation import select_first_scans

MIN_TARGET_CORRELATION = 0.3
# Of a latent's ranks with patient status. Many patients have a normal scan, which limits it.
MIN_DIAGNOSIS_CORRELATION = 0.15


def validate_targets(
    targets: Sequence[LatentTarget], latents: pd.DataFrame, table: pd.DataFrame
) -> dict[str, bool]:
    """Return, by name, whether each of ``targets`` correlates with its supervised latent.

    ``latents`` has the columns ``z0``, ``z1``, ... for the held-out rows of ``table``. A target
    passes if Pearson's r is at least ``MIN_TARGET_CORRELATION`` and its 95% confidence interval
    is above 0. A target that uses the diagnosis is also tested against ``PATIENT_COLUMN``.
    """
    is_validated = {}
    for index, target in enumerate(targets):
        if target.uses_diagnosis:
            participants = select_first_scans(table.loc[latents.index], [PATIENT_COLUMN])
            sign = 1 if target.is_score else np.sign(target.weight)
            ranks = sign * latents.loc[participants.index, f"z{index}"].rank().to_numpy()
            r, ci_low, *_ = compute_correlation(ranks, participants[PATIENT_COLUMN].to_numpy())
            is_validated[PATIENT_COLUMN] = bool(r >= MIN_DIAGNOSIS_CORRELATION and ci_low > 0)
        if not target.is_score:
            continue
        participants = select_first_scans(table.loc[latents.index], [target.name])
        values = participants[target.name].to_numpy() * np.sign(target.weight)
        latent = latents.loc[participants.index, f"z{index}"].to_numpy()
        r, ci_low, *_ = compute_correlation(latent, values)
        is_validated[target.name] = bool(r >= MIN_TARGET_CORRELATION and ci_low > 0)
    return is_validated
