"""Cohorts of parcel values with a known change, for the measures that read them."""

from types import SimpleNamespace

import numpy as np
import pandas as pd

from bids_petvae.config import tracers
from bids_petvae.measures.fitting_inputs import MeasureInputs
from bids_petvae.space.parcels import get_parcels
from bids_petvae.stats.healthy_variation import split_hemispheres

PARIETAL = {"Parietal lobe": -1.0, "Lateral temporal lobe": -0.7}
FRONTAL = {"Frontal lobe": -1.0, "Insular cortex": -0.8}
LIMBIC = {"Medial temporal lobe": -1.2, "Cingulate cortex": -1.2, "Insular cortex": -0.8}
OCCIPITAL = {"Occipital lobe": -1.0}


def make_pattern(lobes):
    parcels = get_parcels()
    names = zip(parcels.structures, parcels.lobes, strict=True)
    return np.array([lobes.get(structure, lobes.get(lobe, 0.0)) for structure, lobe in names])


def draw_cohort(groups, seed=0, tracer="FDG", depths=(0.05, 0.3), guides=()):
    """Draw ``groups`` of (diagnosis, count, lobes). Return the inputs and the true changes.

    Each participant has a scale factor, 4% regional and 2% parcel variation, and frontal aging.
    """
    rng = np.random.default_rng(seed)
    parcels = get_parcels()
    diagnoses = [name for name, count, _ in groups for _ in range(count)]
    patterns = np.array([make_pattern(lobes) for _, count, lobes in groups for _ in range(count)])
    count = len(diagnoses)
    ages = rng.uniform(55, 85, count)
    depth = rng.uniform(*depths, count)
    sides = 1 + rng.uniform(-0.4, 0.4, (count, 1)) * [1, -1]
    changes = (depth[:, None] * sides)[..., None] * patterns[:, None]
    structures = np.unique(parcels.structures, return_inverse=True)[1]
    values = np.log1p(changes) + rng.normal(0, 0.2, (count, 1, 1))
    values += rng.normal(0, 0.04, (count, 2, structures.max() + 1))[..., structures]
    values += rng.normal(0, 0.02, changes.shape)
    values += 0.004 * (ages - 70)[:, None, None] * make_pattern(FRONTAL)
    labels = [f"sub-{seed}x{index}" for index in range(count)]
    table = pd.DataFrame(
        {
            "participant_id": labels,
            "diagnosis": diagnoses,
            "age": ages,
            "score": depth * patterns.any(1),
        },
        [f"{label}_ses-1" for label in labels],
    )
    classes = tuple(dict.fromkeys(diagnoses))
    variables = SimpleNamespace(control="CN", classes=classes, guides=guides)
    design = SimpleNamespace(table=table, variables=variables)
    radiotracer = tracers.get_tracer(tracer)
    inputs = MeasureInputs(design, np.empty((count, 0)), np.empty((count, 0)), 0, radiotracer)
    vars(inputs)["parcel_components"] = split_hemispheres(radiotracer.direction * values)
    return inputs, changes
