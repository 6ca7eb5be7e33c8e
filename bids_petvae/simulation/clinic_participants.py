"""The memory clinic's participants: head, pathology, total loss, atrophy and a weak score."""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy import special

from bids_petvae.simulation.clinic_disease import (
    ASYMMETRY_STD,
    MEAN_DISEASE_LOSS,
    MEAN_INCIDENTAL_LOSS,
)
from bids_petvae.simulation.design import CohortDesign
from bids_petvae.simulation.heads import assign_heads
from bids_petvae.stats.cross_validation import DEFAULT_FRACTIONS, split_participants

CLINICAL_COLUMNS = ("age", "diagnosis", "MMSE")
# The columns of ``simulate_follow_up`` that apply to a memory clinic.
_FOLLOW_UP_COLUMNS = [
    *("person", "participant_id", "sex", "site", "pattern", "baseline_diagnosis", "pace"),
    *("visit", "session_id", "scanned", "brain_age", "severity", "arm", *CLINICAL_COLUMNS),
]
_TOTAL_LOSS_INCREASE = 0.05  # After baseline, per unit of severity.
_ONSET_SEVERITY = 0.1  # Below it, a participant has only incidental loss at baseline.
_MAX_BASELINE_LOSS = 0.1
_TOTAL_LOSS_RANGE = (1e-5, 0.2)
_PACE_CORRELATION = 0.6  # Between a participant's loss at baseline and their progression rate.
_EXPRESSION_SHAPE = 0.6  # Of the gamma distribution of loss at a given severity.
_LOG_PACE_STD = 0.45
_MISSING_SCORE_PROBABILITY = 0.25
# By clinical syndrome: the pathology that imitates it, and its probability.
_MIMICS = {"AD": ("bvFTD", 0.05), "bvFTD": ("AD", 0.1)}
# By pathology: a second pathology, and its probability.
_COPATHOLOGIES = {"AD": ("DLB", 0.15), "DLB": ("AD", 0.35)}


def convert_to_clinic(
    visits: pd.DataFrame, head_directory: Path, design: CohortDesign
) -> pd.DataFrame:
    """Give the participants in ``visits`` a head from ``head_directory`` and their own disease.

    ``visits`` holds the rows of ``simulate_follow_up``, which sets diagnoses and conversion.
    """
    rng = np.random.default_rng([design.seed, 6])
    heads = assign_heads(head_directory, design, rng)
    participants = visits.filter(_FOLLOW_UP_COLUMNS).groupby("person")
    tables = [
        _draw_disease(rows, rng).assign(head=name, mirrored=is_mirrored)
        for (_, rows), (name, is_mirrored) in zip(participants, heads, strict=True)
    ]
    return pd.concat(tables)


def _draw_disease(visits: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
    """Add the pathology, total loss and atrophy to one participant's ``visits``."""
    baseline = visits.iloc[0]
    pathology = baseline.pattern
    mimic, mimic_probability = _MIMICS.get(pathology, ("none", 0))
    if rng.random() < mimic_probability:
        pathology = mimic
    copathology, copathology_probability = _COPATHOLOGIES.get(pathology, ("none", 0))
    copathology_fraction = rng.uniform(0.25, 0.5)
    if rng.random() >= copathology_probability:
        copathology = "none"
        copathology_fraction = 0

    pace_z = np.log(baseline.pace) / _LOG_PACE_STD
    expression_z = rng.normal(_PACE_CORRELATION * pace_z, np.sqrt(1 - _PACE_CORRELATION**2))
    uniform_quantile = special.ndtr(expression_z)
    expression = special.gammaincinv(_EXPRESSION_SHAPE, uniform_quantile) / _EXPRESSION_SHAPE
    incidental_loss = rng.exponential(MEAN_INCIDENTAL_LOSS)
    stage = max(baseline.severity - _ONSET_SEVERITY, 0) / (1 - _ONSET_SEVERITY)
    total_loss = incidental_loss + MEAN_DISEASE_LOSS * expression * stage
    total_loss = _MAX_BASELINE_LOSS * np.tanh(total_loss / _MAX_BASELINE_LOSS)
    total_loss += _TOTAL_LOSS_INCREASE * (visits.severity - baseline.severity)
    total_loss = total_loss.clip(*_TOTAL_LOSS_RANGE)
    decades = (visits.brain_age - 72) / 10
    ventricles = rng.normal(0.9, 0.4) + 0.35 * decades + 12 * total_loss
    has_score = rng.random() >= _MISSING_SCORE_PROBABILITY
    return visits.assign(
        MMSE=visits.MMSE if has_score else np.nan,
        pathology=pathology,
        copathology=copathology,
        copathology_fraction=copathology_fraction,
        asymmetry=rng.normal(0, ASYMMETRY_STD),
        incidental_loss=incidental_loss,
        total_loss=total_loss,
        ventricles=ventricles.clip(0),
        thinning=(rng.normal(0.06, 0.02) + 0.025 * decades).clip(0),
    )


def split_by_head(visits: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Build a ``--split`` table for ``visits`` in which both uses of a head share their split."""
    participants = visits.drop_duplicates("participant_id")
    heads = participants.drop_duplicates("head").reset_index(drop=True)
    head_splits = split_participants(heads, DEFAULT_FRACTIONS, seed)
    splits = participants["head"].map(dict(zip(heads["head"], head_splits, strict=True)))
    return pd.DataFrame({"participant_id": participants.participant_id, "split": splits})
