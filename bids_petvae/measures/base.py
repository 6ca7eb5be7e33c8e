"""The interface of a per-scan measure.

To add a measure, subclass ``StoredMeasure`` (or ``Measure``, if it stores nothing) in a new module
and list the class in ``registry.MEASURES``. Reports and analyses import these modules, so they
import torch, scikit-learn and statsmodels only inside the functions that need them.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd

from bids_petvae.measures.scan_result import ScanResult
from bids_petvae.privacy.sources import Fitted

if TYPE_CHECKING:
    from bids_petvae.measures.fitting_inputs import MeasureInputs
    from bids_petvae.measures.scoring_inputs import ScanInputs
    from bids_petvae.space.standard import StandardScan


class MeasureFit[T](NamedTuple):
    """A fitted measure, and by scan any columns from fits that excluded the scan's participant."""

    measure: T
    out_of_fold_scores: pd.DataFrame | None = None


class StandardMeasureSpec(NamedTuple):
    """A published measure's ``label`` in reports, and the ``sign`` that makes higher worse in AD.

    ``family`` is the tracer family that it applies to, and ``description`` documents its column.
    """

    label: str
    sign: int
    family: str
    description: str


class Measure(ABC):
    """Scores or maps of one scan. A direct subclass has no state beyond the model's calibration.

    Attributes
    ----------
    columns
        The description of each column of ``latents.tsv``, by regular expression.
    coverage_independent_columns
        The columns that stay valid when part of the brain is outside the field of view. The model
        withholds all others if too much is missing.
    """

    columns: ClassVar[Mapping[str, str]] = {}
    coverage_independent_columns: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def fit(cls, inputs: MeasureInputs) -> MeasureFit[Self] | None:
        """Fit the measure to the training cohort in ``inputs``, or return None if it cannot be."""
        return MeasureFit(cls())

    @classmethod
    def recalibrate(cls, current: Self | None, inputs: MeasureInputs) -> MeasureFit[Self] | None:
        """Adapt a model's ``current`` measure, if it has one, to another cohort's ``inputs``."""
        return MeasureFit(current) if current else None

    @abstractmethod
    def score(self, scan: ScanInputs) -> ScanResult:
        """Return this measure's columns, maps and notes for ``scan``."""


class StoredMeasure(Measure, Fitted):
    """A measure whose own state is stored in the model directory under ``storage_key``.

    A subclass is a frozen dataclass. ``fit`` passes it the ``sources`` of its arrays.
    """

    storage_key: ClassVar[str]

    @abstractmethod
    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the state by stored key."""

    @classmethod
    @abstractmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Restore the measure whose ``to_arrays`` returned ``arrays``."""

    def reads_tissue_uptake(self) -> bool:
        """Return whether ``compute_scores`` takes tissue uptake rather than the uptake itself."""
        return False

    def compute_scores(
        self, scan: StandardScan, latents: np.ndarray, age: float
    ) -> dict[str, float]:
        """Return the columns for ``scan`` and its ``latents``, with NaN for any not computed.

        ``age`` is NaN if it is unknown. A subclass overrides either this method or ``score``.
        """
        raise NotImplementedError

    def score(self, scan: ScanInputs) -> ScanResult:
        standard = scan.tissue if self.reads_tissue_uptake() else scan.standard
        return ScanResult(self.compute_scores(standard, scan.corrected_latents, scan.age))
