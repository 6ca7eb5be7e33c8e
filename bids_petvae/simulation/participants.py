"""Draw the participants of a cohort: diagnoses, true severity, visits and clinical values."""

import numpy as np
import pandas as pd

from bids_petvae.simulation.assignments import assign_arms, switch_scanners
from bids_petvae.simulation.clinic_participants import convert_to_clinic
from bids_petvae.simulation.design import DIAGNOSES, CohortDesign
from bids_petvae.simulation.followup import simulate_follow_up
from bids_petvae.simulation.visit_records import (
    SimulatedVisit,
    draw_demographics,
    draw_measurements,
    draw_volume_offsets,
)


def draw_visits(design: CohortDesign) -> pd.DataFrame:
    """Draw the cohort of ``design``, with one ``SimulatedVisit`` per row."""
    rng = np.random.default_rng([design.seed, 0])
    cumulative_fractions = np.cumsum(list(design.classes.values())) / sum(design.classes.values())
    counts = np.diff(np.round(cumulative_fractions * design.subjects).astype(int), prepend=0)
    diagnoses = [*np.repeat(list(design.classes), counts), *["RBD"] * design.unscored]
    shuffled_diagnoses = rng.permutation(diagnoses)
    arms = assign_arms(shuffled_diagnoses, design) if design.arms else []
    simulate = simulate_follow_up if design.has_follow_up else _simulate_linear_progression
    rows = []
    for index, diagnosis in enumerate(shuffled_diagnoses):
        arm = arms[index] if arms else None
        slowing = design.arms[arm] if arm else 0.0
        rows += simulate(index + 1, str(diagnosis), slowing, design, rng)
    visits = pd.DataFrame(rows)
    if arms:
        visits["arm"] = [arms[person - 1] for person in visits.person]
    if design.head_directory:
        visits = convert_to_clinic(visits, design.head_directory, design)
    return switch_scanners(visits, design) if design.switch_rate else visits


def select_scanned_visits(visits: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of ``visits`` that have a scan."""
    return visits[visits.scanned].reset_index(drop=True) if "scanned" in visits else visits


def _simulate_linear_progression(
    participant_number: int,
    diagnosis: str,
    slowing: float,
    design: CohortDesign,
    rng: np.random.Generator,
) -> list[SimulatedVisit]:
    """Draw the visits of a participant with one disease pattern and linear progression."""
    profile = DIAGNOSES[diagnosis]
    participant, age = draw_demographics(participant_number, diagnosis, design, rng)
    severity = rng.normal(profile.mean_severity, profile.severity_std)
    rate = profile.annual_increase * rng.lognormal(0, 0.4) * (1 - slowing)
    reserve_deficit = rng.normal()
    volume_offsets = draw_volume_offsets(rng)
    visit_count = min(rng.geometric(1 - design.return_rate), design.visits)
    return [
        participant
        | draw_measurements(
            participant, year, age, severity + rate * year, reserve_deficit, volume_offsets, rng
        )
        for year in range(2 if diagnosis == "RBD" else visit_count)
    ]
