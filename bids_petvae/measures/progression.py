"""The score whose change within a participant is most reliable, and the controls' range of it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np
import pandas as pd

from bids_petvae.io.field_map import FieldMap, flatten_keys
from bids_petvae.measures.base import Measure, MeasureFit, StoredMeasure
from bids_petvae.measures.fitting_inputs import MeasureInputs
from bids_petvae.measures.schema import NORM
from bids_petvae.preprocessing.visit_alignment import (
    UPTAKE_OFFSET,
    VisitAligner,
    compute_log_samples,
)
from bids_petvae.privacy.sources import Derived, FieldSources, Mean, Public, RidgeWeights
from bids_petvae.space.gain_fields import get_gain_fields
from bids_petvae.space.local_means import compute_local_means
from bids_petvae.space.standard import StandardScan
from bids_petvae.stats import change, cross_validation
from bids_petvae.stats.normative_model import NormativeModel
from bids_petvae.stats.progression_weights import LongitudinalDifferences

if TYPE_CHECKING:
    from bids_petvae.clinical.variables import ClinicalVariables

PROGRESSION = "progression"
SCANNER_CHANGED = "scanner_changed"
BAND_COVERAGE = 0.95
_BAND_Z = 1.96
# The error that a change of scanner leaves after alignment, in simulation, besides its gain field.
_RESIDUAL_SCANNER_STD = 0.7
_MAX_UNMEASURED_FRACTION = 0.1  # of the squared weights
_FOLD_COUNT = 10
_PRIOR_ANNUAL_WORSENING = 0.2  # of a patient, in SDs of severity over the cohort
# Stored keys. The NORM keys of ``controls`` are stored beside these, with no prefix.
PROGRESSION_KEYS = FieldMap(
    {
        "weights": "weights",
        "offset": "offset",
        "years": "years",
        "controls": None,
        "uptake_offset": "uptake_offset",
    }
)


@dataclass(frozen=True)
class Progression(StoredMeasure):
    """A weighted sum of ``compute_log_samples``, in standard deviations of the annual change.

    Attributes
    ----------
    controls
        The controls' annual change, if enough of them were scanned twice.
    years
        The median interval between those two scans.
    uptake_offset
        The offset of the log samples. It is None in a model of release 0.2.0, whose weights were
        fitted without one, to scans that were not aligned to each other.
    """

    storage_key = "progression"
    columns = {
        PROGRESSION: "The score whose longitudinal change is most reliable; higher is worse. "
        "Only its change has a meaning, in SDs of a year's change",
        SCANNER_CHANGED: "Whether the scanner differs from that of the participant's previous "
        "scan, according to the sidecars, the site or the images",
    }

    weights: np.ndarray
    offset: np.ndarray
    years: np.ndarray
    controls: NormativeModel | None = None
    uptake_offset: np.ndarray | None = None

    @property
    def aligns_visits(self) -> bool:
        """Whether the weights apply to ``AlignedVisits``, and ignore a change of scanner."""
        return self.uptake_offset is not None

    @classmethod
    def fit(cls, inputs: MeasureInputs) -> MeasureFit[Self] | None:
        """Fit ``inputs``. Each participant's change comes from weights fitted without them."""
        variables = inputs.design.variables
        classes = cross_validation.get_participant_classes(inputs.design.table)
        table = inputs.design.table.assign(patient=~classes.isin([variables.control or ""]))
        pairs = change.select_trial_pairs(table)
        if len(pairs) < change.MIN_PARTICIPANT_COUNT:
            return None
        longitudinal_rows = table.index.get_indexer(change.select_longitudinal_scans(table).index)
        fitter = _WeightFitter(inputs, table, pairs, longitudinal_rows)
        # Changes are used only if they are significant, or noise would be fitted as progression.
        for uses_changes in (True, False):
            deviations = fitter.compute_held_out_deviations(uses_changes)
            annual = change.compute_annual_changes(pd.DataFrame(deviations, table.index), pairs)[0]
            if change.has_significant_change(annual.to_numpy()):
                break
        annual_std = annual.std()
        if not annual_std > 0:
            return None

        weights = fitter.fit_weights(fitter.fold_indices >= 0, uses_changes) / annual_std
        weights = weights.astype(np.float32)
        levels = fitter.means @ weights
        sources: FieldSources = {
            "weights": RidgeWeights(fitter.means, fitter.changes.differences),
            "offset": Derived(lambda shared: -np.mean(fitter.means @ shared.weights), Mean(levels)),
            "years": Public(),
            "uptake_offset": Public(),
        }
        control_changes = annual[~table.patient[pairs.earlier].to_numpy()] / annual_std
        controls = NormativeModel.fit(control_changes)
        years = np.array(round(pairs.years.median(), 1))
        offset = np.array(-levels.mean())
        measure = cls(weights, offset, years, controls, np.array(UPTAKE_OFFSET), sources=sources)
        # Folds weight a participant's anatomy differently. Each participant's mean score therefore
        # comes from the stored weights, so that a later scan is comparable with these.
        mean_scores = (levels - levels.mean())[fitter.participant_indices]
        scores = mean_scores + deviations / annual_std
        return MeasureFit(measure, pd.DataFrame({PROGRESSION: scores}, table.index, dtype=float))

    def to_arrays(self) -> dict[str, np.ndarray]:
        norm_arrays = NORM.encode(self.controls) if self.controls else {}
        return flatten_keys(PROGRESSION_KEYS.encode(self) | norm_arrays)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        norm_arrays = dict(arrays)
        score_keys = arrays.keys() & PROGRESSION_KEYS.keys.values()
        score_arrays = {key: norm_arrays.pop(key) for key in score_keys}
        controls = NORM.decode(NormativeModel, norm_arrays) if norm_arrays else None
        return replace(PROGRESSION_KEYS.decode(cls, score_arrays), controls=controls)

    def compute_scores(
        self, scan: StandardScan, latents: np.ndarray, age: float
    ) -> dict[str, float]:
        squared_weights = self.weights**2
        unmeasured_weight = compute_local_means(~scan.fov_mask[None])[0] @ squared_weights
        if unmeasured_weight > _MAX_UNMEASURED_FRACTION * squared_weights.sum():
            return {PROGRESSION: np.nan}
        samples = compute_log_samples(scan.uptake[None], float(self.uptake_offset or 0))[0]
        return {PROGRESSION: float(samples @ self.weights + self.offset)}

    def compute_control_band(
        self, years: np.ndarray, scanner_changed: np.ndarray | float = 0.0
    ) -> np.ndarray:
        """Return the (2, times) range of 95% of the controls' changes after ``years``.

        Measurement noise does not depend on the interval, so the width is constant up to the
        median interval. Beyond that it grows like a random walk. Where ``scanner_changed`` is 1,
        it includes the difference between two unknown scanners.
        """
        assert self.controls
        rate, _, high = self.controls.predict_central_interval(0, BAND_COVERAGE)
        half_width = (high - rate) * self.years * np.sqrt((years / self.years).clip(1))
        if np.any(scanner_changed):
            gain_std = np.sqrt(2) * np.linalg.norm(get_gain_fields() @ self.weights)
            scanner_std = np.hypot(gain_std, _RESIDUAL_SCANNER_STD)
            half_width = np.hypot(half_width, _BAND_Z * scanner_std * scanner_changed)
        return np.array([rate * years - half_width, rate * years + half_width])


def find_progression(measures: Iterable[Measure]) -> Progression | None:
    """Return the progression score among a model's ``measures``, if it has one."""
    return next((measure for measure in measures if isinstance(measure, Progression)), None)


def _compute_aligned_samples(uptake: np.ndarray, participant_indices: np.ndarray) -> np.ndarray:
    """Return the log samples of the cohort's ``uptake``, aligned within each participant."""
    aligner = VisitAligner(uptake.mean(0))
    rows_by_participant = pd.Series(participant_indices).groupby(participant_indices).indices
    chunks = [
        aligner.align_visits(uptake[rows]).samples
        if len(rows) > 1
        else compute_log_samples(uptake[rows])
        for rows in rows_by_participant.values()
    ]
    order = np.concatenate(list(rows_by_participant.values()))
    return np.concatenate(chunks)[np.argsort(order)]


class _WeightFitter:
    """Fits the weights to subsets of the participants in ``table``.

    Folds are stratified by membership of ``pairs``. ``rows`` are the longitudinal scans, in order.
    """

    def __init__(
        self, inputs: MeasureInputs, table: pd.DataFrame, pairs: pd.DataFrame, rows: np.ndarray
    ) -> None:
        self.participant_indices, participant_ids = pd.factorize(table.participant_id)
        self.samples = _compute_aligned_samples(inputs.uptake, self.participant_indices)
        self.means = pd.DataFrame(self.samples).groupby(self.participant_indices).mean().to_numpy()
        self.predictors, self.annual_increments = _build_predictors(table, inputs.design.variables)
        self.fold_indices = cross_validation.assign_stratified_folds(
            participant_ids.isin(pairs.index), _FOLD_COUNT, inputs.seed
        )
        is_consecutive = self.participant_indices[rows[1:]] == self.participant_indices[rows[:-1]]
        earlier = rows[:-1][is_consecutive]
        later = rows[1:][is_consecutive]
        years = table.years.to_numpy(float)
        sites = pd.get_dummies(table.site, dtype=float).to_numpy()
        site_changes = sites[later] - sites[earlier]
        site_changes[site_changes.sum(1) != 0] = 0  # one of the two sites is unknown
        self.changes = LongitudinalDifferences(
            self.samples[later] - self.samples[earlier],
            years[later] - years[earlier],
            table.patient.to_numpy()[later],
            site_changes[:, site_changes.any(0)],
        )
        self._change_participants = self.participant_indices[later]

    def fit_weights(self, is_train: np.ndarray, uses_changes: bool) -> np.ndarray:
        """Fit the participants in ``is_train``, with their cross-sectional effect as the prior."""
        pseudoinverse = np.linalg.pinv(self.predictors[is_train])
        prior = self.annual_increments @ pseudoinverse @ self.means[is_train]
        change_rows = np.flatnonzero(is_train[self._change_participants])
        return self.changes.fit_weights(change_rows, prior, uses_changes)

    def compute_held_out_deviations(self, uses_changes: bool) -> np.ndarray:
        """Return each scan's out-of-fold score minus its participant's mean."""
        fold_weights = [
            self.fit_weights(self.fold_indices != fold, uses_changes) for fold in range(_FOLD_COUNT)
        ]
        weights = np.array(fold_weights, np.float32)[self.fold_indices[self.participant_indices]]
        return np.einsum("ij,ij->i", self.samples - self.means[self.participant_indices], weights)


def _build_predictors(
    table: pd.DataFrame, variables: ClinicalVariables
) -> tuple[np.ndarray, np.ndarray]:
    """Return (participants, k) predictors of the mean scan, and a patient's annual increments."""
    participants = table.groupby("participant_id", sort=False)
    is_patient = participants.patient.mean()
    severity = is_patient
    if variables.guides and variables.guides[0].severity:
        target = variables.guides[0]
        severity = participants[target.name].mean() * np.sign(target.weight)
        if (severity - severity.mean()).mul(is_patient).sum() < -1e-6:  # a reversed scale
            severity = -severity
    varying = pd.DataFrame({"severity": severity / severity.std(), "age": participants.age.mean()})
    first_scans = cross_validation.select_first_scans(table)
    fixed = cross_validation.encode_numeric_columns(first_scans, ("sex", "site"))
    predictors = np.nan_to_num(np.c_[varying - varying.mean(), np.ones(len(varying)), fixed])
    increments = np.where(varying.std().to_numpy() > 0, [_PRIOR_ANNUAL_WORSENING, 1], 0)
    return predictors, np.r_[increments, np.zeros(1 + fixed.shape[1])]
