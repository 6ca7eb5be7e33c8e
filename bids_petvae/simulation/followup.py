"""Annual follow-up of participants with disease variants: progression, conversion and dropout."""

import numpy as np

from bids_petvae.simulation import variants
from bids_petvae.simulation.design import DIAGNOSES, CohortDesign
from bids_petvae.simulation.visit_records import (
    SimulatedVisit,
    draw_demographics,
    draw_measurements,
    draw_volume_offsets,
)

_STAGES = ("CN", "MCI", "AD")
# The impairment at which MCI and dementia are diagnosed.
_DIAGNOSIS_THRESHOLDS = np.array([0.2, 0.75])
_DIAGNOSIS_HYSTERESIS = 0.08  # The margin below a threshold at which a diagnosis reverts.
_ANNUAL_DROPOUT_PROBABILITY = 0.08
_INFARCT_PROBABILITY = 0.06


def simulate_follow_up(
    participant_number: int,
    diagnosis: str,
    slowing: float,
    design: CohortDesign,
    rng: np.random.Generator,
) -> list[SimulatedVisit]:
    """Draw the annual visits of a participant with the baseline ``diagnosis`` from ``rng``.

    ``design`` sets the length of follow-up and the scan count. ``scanned`` is false for a visit
    without a scan. ``slowing`` is the fraction of the change since baseline that is prevented.
    """
    participant, age = draw_demographics(participant_number, diagnosis, design, rng)
    severity, reserve_deficit = _draw_baseline_state(diagnosis, rng)
    participant |= _draw_disease_features(participant["pattern"], rng)
    participant["baseline_diagnosis"] = diagnosis
    participant["pace"] = rng.lognormal(0, 0.35 if severity > _DIAGNOSIS_THRESHOLDS[1] else 0.55)
    volume_offsets = draw_volume_offsets(rng)
    ventricles = rng.normal(0, 0.7)
    thinning = rng.normal(0, 0.04)
    random_scan_count = min(rng.geometric(1 - design.return_rate), design.visits)
    scan_count = design.scans or (2 if diagnosis == "RBD" else random_scan_count)
    visit_count = max(scan_count, min(rng.geometric(_ANNUAL_DROPOUT_PROBABILITY), design.years + 1))
    rows = []
    baseline_age = age
    baseline_severity = severity
    untreated_severity = severity
    for year in range(visit_count):
        if year and design.progression:
            untreated_severity += participant["pace"] * (0.004 + 0.13 * min(untreated_severity, 1))
            severity = untreated_severity - slowing * (untreated_severity - baseline_severity)
        if year and diagnosis in _STAGES:
            diagnosis = _draw_diagnosis(severity, reserve_deficit, rng, diagnosis)
        brain_age = baseline_age + (year if design.progression else 0)
        decades = (brain_age - 72) / 10
        visit: SimulatedVisit = {
            "diagnosis": diagnosis,
            "scanned": year < scan_count,
            "brain_age": brain_age,
            "ventricles": ventricles + 0.6 * decades + 0.6 * severity,
            "thinning": thinning + 0.03 * decades + 0.03 * severity,
        }
        measurements = draw_measurements(
            participant, year, age, severity, reserve_deficit, volume_offsets, rng
        )
        rows.append(participant | visit | measurements)
    return rows


def _draw_baseline_state(diagnosis: str, rng: np.random.Generator) -> tuple[float, float]:
    """Draw a severity and a cognitive reserve deficit that are consistent with ``diagnosis``."""
    profile = DIAGNOSES[diagnosis]
    while True:
        severity = abs(rng.normal(profile.mean_severity, profile.severity_std))
        reserve_deficit = rng.normal()
        if diagnosis not in _STAGES or _draw_diagnosis(severity, reserve_deficit, rng) == diagnosis:
            return severity, reserve_deficit


def _draw_diagnosis(
    severity: float,
    reserve_deficit: float,
    rng: np.random.Generator,
    previous_diagnosis: str = "CN",
) -> str:
    impairment = severity + 0.1 * reserve_deficit + rng.normal(0, 0.06)
    was_crossed = np.arange(2) < _STAGES.index(previous_diagnosis)
    thresholds = _DIAGNOSIS_THRESHOLDS - np.where(was_crossed, _DIAGNOSIS_HYSTERESIS, 0)
    return _STAGES[int((impairment > thresholds).sum())]


def _draw_disease_features(pattern: str, rng: np.random.Generator) -> SimulatedVisit:
    """Draw the variant, the hemispheric asymmetry (negative is left) and any infarct."""
    prevalences = [variant.prevalence for variant in variants.VARIANTS.values()]
    variant = (
        str(rng.choice(list(variants.VARIANTS), p=prevalences)) if pattern == "AD" else pattern
    )
    asymmetry = rng.normal(-0.4, 0.15) if variant == "language" else rng.normal(0, 0.22)
    radius = rng.uniform(9, 18)
    center = variants.draw_infarct_location(rng)
    if rng.random() > _INFARCT_PROBABILITY:
        radius = 0
        center = np.full(3, np.nan)
    return {
        "variant": variant,
        "asymmetry": np.clip(asymmetry, -0.7, 0.7),
        "infarct_radius": radius,
        "infarct_x": center[0],
        "infarct_y": center[1],
        "infarct_z": center[2],
    }
