"""The controls' range of each standard measure, which a participant's page shows beside it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
import pandas as pd

from bids_petvae.io.field_map import flatten_keys, select_prefix
from bids_petvae.measures.base import MeasureFit, StoredMeasure
from bids_petvae.measures.fdg_indices import STANDARD_MEASURES
from bids_petvae.measures.fitting_inputs import MeasureInputs
from bids_petvae.measures.scan_result import ScanResult
from bids_petvae.measures.schema import NORM
from bids_petvae.space.standard import StandardScan
from bids_petvae.stats.normative_model import NormativeModel

if TYPE_CHECKING:
    from bids_petvae.measures.scoring_inputs import ScanInputs

RANGE_COVERAGE = 0.95
# A sum of positive parts is skewed, and is close to normal after a cube root.
_SKEWED_COLUMNS = {"hci"}


@dataclass(frozen=True)
class ControlRanges(StoredMeasure):
    """The ``norms`` of the controls' standard measures by column, without adjustment for age."""

    storage_key = "control_ranges"

    norms: Mapping[str, NormativeModel]

    @classmethod
    def fit(cls, inputs: MeasureInputs) -> MeasureFit[Self] | None:
        """Fit the controls' scores under the earlier measures, out of fold where there are any."""
        rows = inputs.find_class_rows(inputs.design.variables.control)
        fov_mask = np.ones(inputs.uptake.shape[1], bool)
        columns: dict = {}
        for measure, out_of_fold_scores in inputs.fits.values():
            if STANDARD_MEASURES.keys().isdisjoint(measure.columns):
                continue
            uptake = inputs.tissue_uptake if measure.reads_tissue_uptake() else inputs.uptake
            scans = {row: StandardScan(uptake[row], fov_mask) for row in rows}
            scores = [
                measure.compute_scores(scans[row], inputs.latents[row], np.nan) for row in rows
            ]
            columns |= pd.DataFrame(scores).to_dict("list")
            if out_of_fold_scores is not None:
                columns |= out_of_fold_scores.iloc[rows].to_dict("list")
        ranges = cls.from_scores(pd.DataFrame(columns))
        return MeasureFit(ranges) if ranges else None

    @classmethod
    def recalibrate(cls, current: Self | None, inputs: MeasureInputs) -> MeasureFit[Self] | None:
        return cls.fit(inputs) or super().recalibrate(current, inputs)

    @classmethod
    def from_scores(cls, control_scores: pd.DataFrame) -> Self | None:
        """Fit each column of ``control_scores`` that has enough participants, if any has."""
        norms = {}
        for name in control_scores.columns:
            values = control_scores[name].dropna().to_numpy(float)
            if norm := NormativeModel.fit(np.cbrt(values) if name in _SKEWED_COLUMNS else values):
                norms[name] = norm
        return cls(norms) if norms else None

    def compute_range(self, column: str) -> tuple[float, float] | None:
        """Return the interval of ``column`` that holds ``RANGE_COVERAGE`` of new controls."""
        if column not in self.norms:
            return None
        _, low, high = self.norms[column].predict_central_interval(0, RANGE_COVERAGE)
        if column in _SKEWED_COLUMNS:
            return max(low, 0) ** 3, high**3
        return low, high

    def to_arrays(self) -> dict[str, np.ndarray]:
        return flatten_keys({name: NORM.encode(norm) for name, norm in self.norms.items()}, "-")

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        groups = {name: select_prefix(arrays, name, "-") for name in STANDARD_MEASURES}
        return cls(
            {name: NORM.decode(NormativeModel, group) for name, group in groups.items() if group}
        )

    def compute_scores(
        self, scan: StandardScan, latents: np.ndarray, age: float
    ) -> dict[str, float]:
        return {}

    def score(self, scan: ScanInputs) -> ScanResult:
        return ScanResult()
