"""The record of a simulated visit, and its demographic and clinical values."""

from typing import TypedDict, cast

import numpy as np

from bids_petvae.simulation.design import DIAGNOSES, CohortDesign

# By Clinica's column name: the control mean in mm3, the log loss at severity 1, and the
# between-participant standard deviation of the logarithm.
_VOLUMES = {
    "adni_hippocampus_vol": (7400, 0.17, 0.11),
    "adni_entorhinal_vol": (3800, 0.17, 0.16),
    "adni_fusiform_vol": (18000, 0.10, 0.11),
    "adni_midtemp_vol": (20200, 0.12, 0.10),
    "adni_brain_vol": (1.04e6, 0.02, 0.02),
}
CLINICAL_COLUMNS = ("age", "diagnosis", "adas13", "MMSE", *_VOLUMES)


class SimulatedVisit(TypedDict, total=False):
    """The ground truth and clinical values of one visit; the keys are columns of ``truth.tsv``.

    A record also has the regional volumes in ``CLINICAL_COLUMNS``.
    """

    # Constant for each participant. ``person`` is the participant number, used in random seeds.
    person: int
    participant_id: str
    sex: str
    site: str
    pattern: str
    head_scale: float
    # For each visit. ``visit`` is the number of years since baseline.
    visit: int
    session_id: str
    diagnosis: str
    age: float
    severity: float
    adas13: float
    MMSE: float
    # Only with ``CohortDesign.has_follow_up``. ``pace`` is the relative progression rate.
    variant: str
    asymmetry: float
    infarct_radius: float
    infarct_x: float
    infarct_y: float
    infarct_z: float
    baseline_diagnosis: str
    pace: float
    scanned: bool
    brain_age: float
    ventricles: float
    thinning: float
    # Only with ``CohortDesign.head_directory``. ``total_loss`` is the mean fractional loss of
    # uptake in cerebral gray matter, and includes ``incidental_loss``.
    head: str
    mirrored: bool
    pathology: str
    copathology: str
    copathology_fraction: float
    incidental_loss: float
    total_loss: float
    # Only with ``CohortDesign.arms``.
    arm: str
    # Only for a visit whose scan is written: the file name's entities.
    scan: str


def draw_demographics(
    participant_number: int, diagnosis: str, design: CohortDesign, rng: np.random.Generator
) -> tuple[SimulatedVisit, float]:
    """Draw the constant fields and the baseline age of a participant with ``diagnosis``.

    ``participant_number`` determines the id. If ``design`` is confounded, site and age depend on
    the diagnosis.
    """
    profile = DIAGNOSES[diagnosis]
    confounding = (profile.mean_severity - 0.45) * design.confounded
    odds = np.exp(1.6 * confounding * np.linspace(-1, 1, len(design.sites)))
    sex = rng.choice(["F", "M"])
    head_scale = rng.normal(0.93 if sex == "M" else 0.89, 0.025)
    participant: SimulatedVisit = {
        "person": participant_number,
        "participant_id": f"sub-{participant_number:04d}",
        "sex": sex,
        "site": rng.choice(design.sites, p=odds / odds.sum()),
        "diagnosis": diagnosis,
        "pattern": profile.pattern,
        "head_scale": head_scale,
    }
    return participant, np.clip(rng.normal(72 + 7 * confounding, 7), 52, 86)


def draw_volume_offsets(rng: np.random.Generator) -> dict[str, float]:
    """Draw a participant's log deviation from the mean of each regional volume from ``rng``."""
    return {name: rng.normal(0, std) for name, (_, _, std) in _VOLUMES.items()}


def draw_measurements(
    participant: SimulatedVisit,
    year: int,
    baseline_age: float,
    severity: float,
    reserve_deficit: float,
    volume_offsets: dict[str, float],
    rng: np.random.Generator,
) -> SimulatedVisit:
    """Draw the cognitive scores and volumes of ``participant``, ``year`` years after baseline.

    The scores depend on ``severity`` and the standardized ``reserve_deficit``, and the volumes on
    severity, age and ``volume_offsets``.
    """
    cognition = severity * (0.3 if participant["pattern"] == "PD" else 1) + 0.15 * reserve_deficit
    has_scores = participant["diagnosis"] != "RBD" and rng.random() > 0.02
    adas13 = np.clip(10 + 22 * cognition + rng.normal(0, 3.7), 0, 85)
    mmse = np.clip(29 - 6.5 * cognition + rng.normal(0, 1.3), 0, 30)
    atrophy = severity * (participant["pattern"] == "AD") + (baseline_age + year - 72) / 40
    head_volume_ratio = (participant["head_scale"] / 0.91) ** 3
    measurements: SimulatedVisit = {
        "visit": year,
        "session_id": f"ses-M{12 * year:03d}",
        "age": round(baseline_age + year, 1),
        "severity": severity,
        "adas13": round(adas13, 1) if has_scores else np.nan,
        "MMSE": round(mmse) if has_scores else np.nan,
    }
    volumes = {
        name: round(mean_volume * head_volume_ratio * np.exp(volume_offsets[name] - loss * atrophy))
        for name, (mean_volume, loss, _) in _VOLUMES.items()
    }
    return measurements | cast(SimulatedVisit, volumes)
