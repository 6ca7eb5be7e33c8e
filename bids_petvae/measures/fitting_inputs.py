"""The cohort data that measures are fitted to."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Protocol

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bids_petvae.config import tracers
from bids_petvae.preprocessing.harmonization import Scanner
from bids_petvae.preprocessing.intensity import IntensityNormalizer
from bids_petvae.space.standard import compute_standard_uptake, get_standard_mask
from bids_petvae.space.tissue_uptake import estimate_tissue_uptake
from bids_petvae.space.volume_stacks import Volumes, cast_volumes
from bids_petvae.stats.cross_validation import select_first_scans_in_classes
from bids_petvae.stats.disease_mixture import compute_parcel_components

if TYPE_CHECKING:
    from bids_petvae.clinical.variables import ClinicalVariables
    from bids_petvae.measures.base import MeasureFit
    from bids_petvae.measures.scoring_inputs import ScoringContext


class Design(Protocol):
    """The attributes of a ``StudyDesign`` that measures read."""

    @property
    def variables(self) -> ClinicalVariables: ...

    @property
    def table(self) -> pd.DataFrame: ...

    @property
    def split(self) -> np.ndarray: ...

    @property
    def folds(self) -> Sequence[np.ndarray]: ...


@dataclass(frozen=True)
class CrossFitting:
    """A calibrated model's ``context``, and the fold whose network gave each scan's latents."""

    context: ScoringContext
    fold_indices: np.ndarray

    def compute_fold_masks(self) -> list[np.ndarray]:
        """Return a (scans,) mask for each fold. The saved network's test scans are one fold."""
        return [self.fold_indices == index for index in np.unique(self.fold_indices)]


@dataclass(frozen=True)
class MeasureInputs:
    """The input of ``Measure.fit``. Arrays have a row for each row of ``design.table``.

    Attributes
    ----------
    uptake
        (scans, voxels) float32: each scan's ``StandardScan.uptake``.
    latents
        (scans, latents), from fits that excluded the participant.
    seed
        The seed of fold assignments.
    cross_fitting
        None if no networks were trained on folds.
    reference_weights
        The (voxels,) weights of the model's reference region, if it has one.
    fits
        By class, the measures that precede the one being fitted, with their out-of-fold scores.
    """

    design: Design
    uptake: np.ndarray
    latents: np.ndarray
    seed: int
    tracer: tracers.Tracer = tracers.get_tracer(tracers.FDG)
    cross_fitting: CrossFitting | None = None
    reference_weights: np.ndarray | None = None
    fits: dict[type, MeasureFit] = field(default_factory=dict, init=False)

    @cached_property
    def tissue_uptake(self) -> np.ndarray:
        """(scans, voxels) relative tissue uptake, which is imputed outside the field of view."""
        return estimate_tissue_uptake(self.uptake, self.tracer, self.reference_weights)

    @cached_property
    def parcel_components(self) -> np.ndarray:
        """The (scans, 2, parcels) result of ``compute_parcel_components``."""
        return compute_parcel_components(self.tissue_uptake, self.tracer.direction)

    def find_class_rows(self, *classes: str | None) -> np.ndarray:
        """Return the row index of each participant's first scan in any of ``classes``."""
        table = self.design.table.reset_index(drop=True)
        return select_first_scans_in_classes(table, *classes).index.to_numpy()


def build_uptake_matrix(
    inputs: Volumes,
    intensity: IntensityNormalizer,
    read_preprocessed: Callable[[str], np.ndarray],
    to_templates: Mapping[str, ArrayLike],
    scanners: Mapping[str, Scanner],
) -> np.ndarray:
    """Return ``MeasureInputs.uptake`` of the scans that ``to_templates`` names.

    ``inputs`` are their network inputs. If ``intensity`` smooths those or is not linear in uptake,
    each scan is read again with ``read_preprocessed``, and harmonized for its ``scanners`` entry.
    """
    linear = intensity.linear_normalizer
    matrix = np.empty((len(to_templates), get_standard_mask().sum()), np.float32)
    for row, (name, to_template) in enumerate(to_templates.items()):
        if linear is intensity:
            volume = inputs[[row]][0]
        else:
            volume = linear(read_preprocessed(name), scanners[name])
        volume = cast_volumes(volume, "float32")
        matrix[row] = compute_standard_uptake(volume, linear.grid, np.asarray(to_template))
    return matrix
