"""The memory clinic's diseases: mild, individual and lateralized loss of gray matter uptake.

The loss at a point is ``MAX_LOSS`` times a sigmoid of its vulnerability plus the participant's
stage. The stage is solved from the total loss, so a disease starts in a few regions and spreads.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd
from scipy import optimize, special

from bids_petvae.simulation.fields import draw_smooth_noise
from bids_petvae.simulation.heads import find_nearest_labels
from bids_petvae.simulation.label_schemes import CORTEX, LABEL_SIDES
from bids_petvae.simulation.patterns import GRID, get_world_coordinates
from bids_petvae.simulation.visit_records import SimulatedVisit
from bids_petvae.space.anatomy import (
    REGIONS,
    REPORTED_REGIONS,
    STRUCTURES,
    compute_label_fractions,
    get_region_labels,
)
from bids_petvae.space.standard import get_standard_mask

MAX_LOSS = 0.3
MEAN_DISEASE_LOSS = 0.031  # At baseline and at a severity of 1.
MEAN_INCIDENTAL_LOSS = 0.003  # In patients and controls alike, with no preferred region.
ASYMMETRY_STD = 2.0  # Half of the difference between the hemispheres' log vulnerabilities.
_PATTERN_SAMPLE_COUNT = 100
CEREBRAL_GRAY_MATTER = (*CORTEX, "Hippocampus", "Amygdala", "Deep nuclei")
# Relative vulnerability by lobe or structure. A later entry overrides an earlier one.
VULNERABILITIES: dict[str, dict[str, float]] = {
    "AD": {
        "Frontal lobe": 0.12,
        "Rostral middle frontal": 0.2,
        "Caudal middle frontal": 0.3,
        "Cingulate cortex": 0.15,
        "Posterior cingulate": 1.0,
        "Parietal lobe": 0.45,
        "Precuneus": 0.8,
        "Inferior parietal": 1.0,
        "Lateral temporal lobe": 0.3,
        "Middle temporal": 0.8,
        "Inferior temporal": 0.7,
        "Medial temporal lobe": 0.4,
        "Lateral occipital": 0.06,
        "Insula": 0.08,
    },
    "DLB": {
        "Frontal lobe": 0.06,
        "Caudal middle frontal": 0.15,
        "Posterior cingulate": 0.1,
        "Parietal lobe": 0.6,
        "Supramarginal": 0.25,
        "Middle temporal": 0.3,
        "Inferior temporal": 0.3,
        "Fusiform": 0.25,
        "Occipital lobe": 0.7,
        "Lateral occipital": 1.0,
    },
    "bvFTD": {
        "Frontal lobe": 0.7,
        "Caudal middle frontal": 0.4,
        "Anterior cingulate": 1.0,
        "Middle cingulate": 0.4,
        "Posterior cingulate": 0.08,
        "Supramarginal": 0.1,
        "Inferior parietal": 0.1,
        "Lateral temporal lobe": 0.2,
        "Temporal pole": 0.8,
        "Medial temporal lobe": 0.25,
        "Insula": 0.7,
        "Caudate": 0.7,
        "Thalamus": 0.2,
    },
    "PD": {
        "Superior frontal": 0.4,
        "Rostral middle frontal": 0.4,
        "Caudal middle frontal": 1.0,
        "Parietal lobe": 0.4,
        "Inferior parietal": 0.7,
        "Occipital lobe": 0.2,
        "Lateral occipital": 0.4,
        "Caudate": 0.3,
    },
    "none": {},
}
_BACKGROUND_VULNERABILITY = 0.025
# The fractional increase in uptake per unit of total loss, before it saturates.
_INCREASES: dict[str, dict[str, float]] = {
    "PD": {
        "Putamen": 4.0,
        "Pallidum": 4.0,
        "Thalamus": 2.5,
        "Pons": 2.0,
        "Cerebellum": 2.0,
        "Sensorimotor cortex": 1.5,
    },
    "DLB": {"Putamen": 1.5, "Pallidum": 1.5},
}
_MAX_INCREASE = 0.15
# Standard deviations of a participant's log vulnerability.
_LOBE_STD = 1.0
_PAIR_STD = 1.2
_REGION_STD = 1.3
_FIELD_STD = 0.8


@dataclass(frozen=True)
class DiseaseState:
    """A participant's disease at one visit.

    ``logits`` and ``increases`` are indexed by atlas label. ``field`` is added to the logits, and
    is on ``patterns.GRID``.
    """

    logits: np.ndarray
    increases: np.ndarray
    field: np.ndarray

    def compute_change(self, labels: np.ndarray, grid_indices: np.ndarray) -> np.ndarray:
        """Return the fractional change in uptake, negative for a loss, of voxels with ``labels``.

        ``grid_indices`` are the voxels' flat indices in ``patterns.GRID``.
        """
        logits = self.logits[labels] + self.field.ravel()[grid_indices]
        return self.increases[labels] - MAX_LOSS * special.expit(logits)


def build_label_values(values: Mapping[str, float], default: float = 0.0) -> np.ndarray:
    """Expand ``values``, by lobe or structure, to an array that is indexed by atlas label."""
    expanded = np.full(len(REGIONS) + 1, default)
    for name, value in values.items():
        expanded[get_region_labels([name])] = value
    return expanded


def draw_regional_noise(rng: np.random.Generator, pair_std: float, region_std: float) -> np.ndarray:
    """Draw a value per atlas label: a bilateral term of ``pair_std`` plus one of ``region_std``."""
    pair_indices, pairs = pd.factorize(np.array(["", *(region.pair for region in REGIONS)]))
    pair_noise = rng.normal(0, pair_std, len(pairs))
    return pair_noise[pair_indices] + rng.normal(0, region_std, len(pair_indices))


def compute_disease_state(visit: SimulatedVisit, seed: int) -> DiseaseState:
    """Draw the participant's vulnerability from ``seed``, and solve the stage at ``visit``."""
    rng = np.random.default_rng([seed, 5, visit["person"]])
    fractions = [1 - visit["copathology_fraction"], visit["copathology_fraction"]]
    pathologies = (visit["pathology"], visit["copathology"])
    vulnerability = np.dot(fractions, [_compute_vulnerability(name) for name in pathologies])
    disease_loss = max(visit["total_loss"] - visit["incidental_loss"], 0)
    vulnerability = disease_loss * vulnerability + visit["incidental_loss"]
    lobe_noise = dict(zip(STRUCTURES, rng.normal(0, _LOBE_STD, len(STRUCTURES)), strict=True))
    logits = np.log(vulnerability) + build_label_values(lobe_noise)
    logits += draw_regional_noise(rng, _PAIR_STD, _REGION_STD)
    logits += visit["asymmetry"] * LABEL_SIDES
    logits += build_label_values(dict.fromkeys(CEREBRAL_GRAY_MATTER, 0.0), -np.inf)
    field = _FIELD_STD * draw_smooth_noise(rng, 1, 10, GRID.shape)[0].numpy()

    rates = [build_label_values(_INCREASES.get(name, {})) for name in pathologies]
    increases = np.dot(fractions, rates) * np.exp(draw_regional_noise(rng, 0.3, 0.1))
    increases = _MAX_INCREASE * np.tanh(increases * disease_loss / _MAX_INCREASE)

    labels, grid_indices, weights = _list_template_voxels()
    is_cerebral = np.isin(labels, get_region_labels(CEREBRAL_GRAY_MATTER))
    voxel_logits = logits[labels] + field.ravel()[grid_indices]
    stage = _solve_stage(voxel_logits[is_cerebral], weights[is_cerebral], visit["total_loss"])
    return DiseaseState(logits + stage, increases, field)


@cache
def _compute_vulnerability(pathology: str) -> np.ndarray:
    """Return each label's vulnerability to ``pathology``, with a mean of 1 in the cerebrum."""
    vulnerability = build_label_values(VULNERABILITIES[pathology], _BACKGROUND_VULNERABILITY)
    labels = get_region_labels(CEREBRAL_GRAY_MATTER)
    volumes = compute_label_fractions()[labels].sum(1)
    return vulnerability / np.average(vulnerability[labels], weights=volumes)


def _solve_stage(logits: np.ndarray, weights: np.ndarray, total_loss: float) -> float:
    """Find the offset of ``logits`` at which the mean loss under ``weights`` is ``total_loss``."""

    def compute_excess(stage: float) -> float:
        return MAX_LOSS * (weights @ special.expit(logits + stage)) / weights.sum() - total_loss

    return optimize.brentq(compute_excess, -40, 40, xtol=1e-4)


def render_change(state: DiseaseState) -> np.ndarray:
    """Render the fractional change in gray matter uptake under ``state`` on ``patterns.GRID``.

    A brain voxel without gray matter has the value of the nearest region.
    """
    labels, grid_indices, weights = _list_template_voxels(is_extended=True)
    changes = weights * state.compute_change(labels, grid_indices)
    volume = np.bincount(grid_indices, changes, np.prod(GRID.shape))
    return volume.reshape(GRID.shape).astype(np.float32)


def render_class_pattern(pathology: str) -> np.ndarray:
    """Render the mean change of participants with only ``pathology``, at a typical total loss."""
    rng = np.random.default_rng(0)
    changes = []
    for person in range(_PATTERN_SAMPLE_COUNT):
        visit: SimulatedVisit = {
            "person": person,
            "pathology": pathology,
            "copathology": "none",
            "copathology_fraction": 0.0,
            "asymmetry": rng.normal(0, ASYMMETRY_STD),
            "incidental_loss": MEAN_INCIDENTAL_LOSS,
            "total_loss": MEAN_DISEASE_LOSS + MEAN_INCIDENTAL_LOSS,
        }
        changes.append(render_change(compute_disease_state(visit, 0)))
    mean_change = np.mean(changes, axis=0)
    return (mean_change + mean_change[::-1]) / 2


def compute_regional_losses(state: DiseaseState) -> dict[str, float]:
    """Return the mean loss under ``state``, positive for a loss, by reported atlas region."""
    labels, grid_indices, weights = _list_template_voxels()
    sums = np.bincount(labels, -weights * state.compute_change(labels, grid_indices))
    volumes = np.bincount(labels, weights)
    return {region.name: sums[region.label] / volumes[region.label] for region in REPORTED_REGIONS}


@cache
def _list_template_voxels(is_extended: bool = False) -> tuple[np.ndarray, ...]:
    """Return the label, flat ``patterns.GRID`` index and volume fraction of each partial voxel.

    Only reported regions are listed. If ``is_extended``, they fill each brain voxel completely.
    """
    reported_labels = np.array([region.label for region in REPORTED_REGIONS])
    fractions = compute_label_fractions()[reported_labels]
    if is_extended:
        (empty_voxels,) = np.nonzero(fractions.sum(0) == 0)
        points = get_world_coordinates()[get_standard_mask()]
        nearest_labels = find_nearest_labels(points[empty_voxels], tuple(reported_labels))
        fractions[np.searchsorted(reported_labels, nearest_labels), empty_voxels] = 1
        fractions /= fractions.sum(0)
    rows, voxels = np.nonzero(fractions)
    grid_indices = np.flatnonzero(get_standard_mask())
    return reported_labels[rows], grid_indices[voxels], fractions[rows, voxels].astype(float)
