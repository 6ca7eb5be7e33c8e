"""Coarse patterns of FDG hypometabolism in the neurodegenerative diseases, as a prior.

The values are ordinal judgments from the usual clinical descriptions, and were not fitted to any
scan. A structure's value takes precedence over its lobe's.
"""

from functools import cache

import numpy as np

from bids_petvae.space.parcels import get_parcels
from bids_petvae.space.read_only import make_read_only

_PATTERNS: dict[str, dict[str, float]] = {
    "temporoparietal": {
        "Parietal lobe": 2,
        "Precuneus": 3,
        "Inferior parietal": 3,
        "Posterior cingulate": 3,
        "Lateral temporal lobe": 1.5,
        "Middle temporal": 2.5,
        "Inferior temporal": 2.5,
        "Medial temporal lobe": 1.5,
        "Frontal lobe": 0.7,
        "Middle cingulate": 1,
        "Lateral occipital": 0.5,
    },
    "occipitoparietal": {
        "Occipital lobe": 3,
        "Parietal lobe": 2.5,
        "Lateral temporal lobe": 1,
        "Posterior cingulate": 1,
        "Frontal lobe": 0.5,
    },
    "frontal": {
        "Frontal lobe": 3,
        "Anterior cingulate": 3,
        "Middle cingulate": 1.5,
        "Insula": 2,
        "Lateral temporal lobe": 1,
        "Temporal pole": 2.5,
        "Medial temporal lobe": 1,
        "Caudate": 2,
        "Thalamus": 1,
        "Parietal lobe": 0.5,
    },
    "anterior temporal": {
        "Medial temporal lobe": 3,
        "Lateral temporal lobe": 2,
        "Temporal pole": 3,
        "Insula": 1.5,
        "Posterior cingulate": 1,
        "Medial orbitofrontal": 1.5,
        "Lateral orbitofrontal": 1,
    },
    "parkinsonian": {
        "Putamen": -3,
        "Pallidum": -3,
        "Thalamus": -2,
        "Pons": -2,
        "Cerebellum": -1.5,
        "Parietal lobe": 2,
        "Lateral occipital": 1.5,
        "Caudal middle frontal": 2,
        "Rostral middle frontal": 1.5,
    },
    "subcortical": {"Deep nuclei": 3, "Brainstem": 3, "Cerebellum": 2},
}


@cache
def get_typical_patterns() -> np.ndarray:
    """Return the read-only (patterns, parcels) patterns. The last is uniform in the cerebrum."""
    parcels = get_parcels()
    names = list(zip(parcels.structures, parcels.lobes, strict=True))
    rows = [
        [values.get(structure, values.get(lobe, 0)) for structure, lobe in names]
        for values in _PATTERNS.values()
    ]
    rows.append([lobe not in ("Cerebellum", "Brainstem") for _, lobe in names])
    return make_read_only(np.array(rows, float))
