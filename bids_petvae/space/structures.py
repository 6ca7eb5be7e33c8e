"""The parcels merged by anatomical structure, and the published FDG patterns of the dementias.

Stored classifiers are indexed by these structures, so their order must not change.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from bids_petvae.space.parcels import get_parcels

_KERNEL_LENGTH_MM = 28.0


class TypicalPattern(NamedTuple):
    """The lobes or structures with a ``marked`` or ``moderate`` loss, or an ``increase``."""

    marked: tuple[str, ...]
    moderate: tuple[str, ...] = ()
    increase: tuple[str, ...] = ()


# Qualitative summaries of the clinical literature. They are never matched to a class by name.
TYPICAL_PATTERNS = {
    "Alzheimer's disease": TypicalPattern(
        (
            "Posterior cingulate",
            "Precuneus",
            "Inferior parietal",
            "Middle temporal",
            "Inferior temporal",
        ),
        ("Parietal lobe", "Medial temporal lobe"),
    ),
    "dementia with Lewy bodies": TypicalPattern(
        ("Occipital lobe", "Precuneus", "Inferior parietal", "Superior parietal"),
        ("Middle temporal", "Inferior temporal"),
    ),
    "behavioural frontotemporal dementia": TypicalPattern(
        ("Frontal lobe", "Anterior cingulate"), ("Insula", "Temporal pole", "Caudate")
    ),
    "semantic dementia": TypicalPattern(
        ("Temporal pole", "Medial temporal lobe"), ("Lateral temporal lobe",)
    ),
    "Parkinson's disease": TypicalPattern(
        (),
        (
            "Caudal middle frontal",
            "Rostral middle frontal",
            "Inferior parietal",
            "Lateral occipital",
        ),
        ("Putamen", "Pallidum", "Thalamus", "Pons", "Cerebellum", "Sensorimotor cortex"),
    ),
    "progressive supranuclear palsy": TypicalPattern(
        ("Midbrain", "Caudate", "Thalamus", "Anterior cingulate", "Middle cingulate"),
        ("Superior frontal",),
    ),
    "multiple system atrophy": TypicalPattern(("Putamen", "Cerebellum", "Pons")),
    "corticobasal syndrome": TypicalPattern(
        ("Sensorimotor cortex",),
        ("Putamen", "Thalamus", "Caudate", "Superior parietal", "Supramarginal"),
    ),
}


@dataclass(frozen=True)
class Structures:
    """The structures of one hemisphere, sorted by name. A midline structure is halved.

    Attributes
    ----------
    names, lobes
        Each structure's ``Region.pair`` and ``Region.lobe``.
    parcel_weights
        The (parcels, structures) weights that average parcel values by volume.
    gray_weights
        Each structure's fraction of the gray matter volume; 0 for white matter.
    """

    names: np.ndarray
    lobes: np.ndarray
    parcel_weights: np.ndarray
    gray_weights: np.ndarray

    @property
    def is_gray(self) -> np.ndarray:
        """The mask of the gray matter structures."""
        return self.gray_weights > 0

    @cached_property
    def kernels(self) -> np.ndarray:
        """(kernels, structures, structures) correlations: none, by lobe, and by distance."""
        centroids = self.parcel_weights.T @ get_parcels().centroids
        squared_distances = np.square(centroids[:, None] - centroids).sum(-1)
        spatial = np.exp(-squared_distances / _KERNEL_LENGTH_MM**2 / 2)
        return np.array([np.eye(len(self.names)), self.lobes[:, None] == self.lobes, spatial])

    @cached_property
    def local_correlation(self) -> np.ndarray:
        """The prior correlation of changes due to disease. White matter has little variance."""
        amplitudes = np.where(self.is_gray, 1, 0.1)
        return self.kernels.mean(0) * np.outer(amplitudes, amplitudes)

    @cached_property
    def typical_patterns(self) -> np.ndarray:
        """(patterns, structures) ``TYPICAL_PATTERNS``, in which a marked loss is 1."""
        return np.array(
            [
                np.maximum(self.select(marked), self.select(moderate) / 2)
                - self.select(increase) / 2
                for marked, moderate, increase in TYPICAL_PATTERNS.values()
            ]
        )

    def select(self, names: tuple[str, ...]) -> np.ndarray:
        """Return the mask of the gray matter in the structures or lobes ``names``."""
        return (np.isin(self.names, names) | np.isin(self.lobes, names)) & self.is_gray


@cache
def get_structures() -> Structures:
    """Group the parcels of ``get_parcels`` by structure."""
    parcels = get_parcels()
    names, first_indices = np.unique(parcels.structures, return_index=True)
    is_member = parcels.structures[:, None] == names
    volumes = parcels.fractions.sum(axis=1).reshape(2, -1).sum(0)
    weights = is_member * volumes[:, None].astype(float)
    gray_weights = parcels.gray_weights @ is_member
    return Structures(names, parcels.lobes[first_indices], weights / weights.sum(0), gray_weights)
