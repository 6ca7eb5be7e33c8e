"""Fit a ``ScannerModel`` to a training cohort, or add the scanners of another cohort to one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np
import pandas as pd

from bids_petvae.clinical.targets import LatentTarget, get_severity_score
from bids_petvae.model.confounding import MIN_SCANNER_CONTROL_COUNT
from bids_petvae.model.study_design import StudyDesign
from bids_petvae.preprocessing.harmonization import Scanner, ScannerModel
from bids_petvae.preprocessing.intensity import IntensityNormalizer
from bids_petvae.privacy.sources import Reweighted
from bids_petvae.space.volume_stacks import Volumes
from bids_petvae.stats import scanner_effects
from bids_petvae.stats.normative_model import MIN_PARTICIPANT_COUNT

MIN_GROUP_SIZE = MIN_SCANNER_CONTROL_COUNT


class CohortSource(Protocol):
    """A cohort's preprocessed images, and the ``scanners`` that acquired them, by scan name."""

    @property
    def scanners(self) -> Mapping[str, Scanner]: ...

    def read_preprocessed(self, scan: str) -> np.ndarray: ...

    def open_model_inputs(
        self, scans: Sequence[str], intensity: IntensityNormalizer
    ) -> Volumes: ...

    def compute_scanner_moments(
        self, scans: Sequence[str], intensity: IntensityNormalizer
    ) -> np.ndarray: ...


@dataclass(frozen=True)
class ScannerCohort:
    """The scans that scanners are estimated from, with a row of ``table`` for each.

    Attributes
    ----------
    moments, gram
        Each scan's moments, and the Gram matrix of their ``ScannerBasis``.
    control
        The diagnosis of the controls.
    original
        A stored model. The scans, which must then be controls, add their scanners to it.
    """

    table: pd.DataFrame
    scanners: Sequence[Scanner]
    moments: np.ndarray
    gram: np.ndarray
    control: str
    targets: Sequence[LatentTarget] = ()
    original: ScannerModel | None = None

    @property
    def source(self) -> Reweighted:
        """The privacy source of the result of ``fit``."""
        return Reweighted(self._fit_shared, len(self.table), len(self._groups[0]))

    def fit(self, weights: np.ndarray | None = None) -> ScannerModel:
        """Fit the model, with ``weights`` for the scans if they are given."""
        weights = np.ones(len(self.table)) if weights is None else weights
        memberships, row_by_key = self._groups
        is_control = self.table.diagnosis.isin([self.control]).to_numpy()
        ages = self.table.age.to_numpy(float)
        sample = scanner_effects.ScannerSample(self.moments, memberships, ages, is_control)
        if self.original:
            model = self._extend_original(self.original, sample, weights)
        else:
            model = self._fit_training_scanners(sample, weights)
        fingerprints = {scanner.fingerprint for scanner in self.scanners}
        local_rows = {key: row for key, row in row_by_key.items() if key not in fingerprints}
        fingerprint_rows = {key: row for key, row in row_by_key.items() if key in fingerprints}
        fingerprint_rows = {**model.fingerprint_rows, **fingerprint_rows}
        return replace(model, fingerprint_rows=fingerprint_rows, local_rows=local_rows)

    def _fit_shared(self, weights: np.ndarray) -> ScannerModel:
        return replace(self.fit(weights), local_rows={})

    @cached_property
    def _groups(self) -> tuple[np.ndarray, dict[str, int]]:
        return group_scanners(self.scanners, self.table.participant_id.to_numpy())

    def _fit_training_scanners(
        self, sample: scanner_effects.ScannerSample, weights: np.ndarray
    ) -> ScannerModel:
        design = _build_disease_design(self.table, self.control, self.targets)
        return ScannerModel(
            *scanner_effects.fit_scanner_effects(sample, design, self.gram, weights)
        )

    def _extend_original(
        self, original: ScannerModel, sample: scanner_effects.ScannerSample, weights: np.ndarray
    ) -> ScannerModel:
        """Put the new scanners' effects before those of ``original``."""
        expected = original.control_moments + np.outer(sample.age_offsets, original.age_slope)
        effects = scanner_effects.fit_new_scanner_effects(
            sample, expected, original.covariance, self.gram, weights
        )
        rows = {key: row + len(effects) for key, row in original.fingerprint_rows.items()}
        return replace(
            original, effects=np.vstack([effects, original.effects]), fingerprint_rows=rows
        )


def collect_training_scans(
    design: StudyDesign, images: CohortSource, intensity: IntensityNormalizer
) -> ScannerCohort | None:
    """Return the cohort of ``design`` less its test split, or None if it has too few controls."""
    control = design.variables.control
    table = _select_scans(design.table[design.split != "test"], images.scanners)
    controls = table[table.diagnosis.isin([control] if control else [])]
    if control is None or controls.participant_id.nunique() < MIN_PARTICIPANT_COUNT:
        return None
    cohort = _build_cohort(table, images, intensity, control)
    return cohort and replace(cohort, targets=design.variables.guides)


def collect_new_controls(
    table: pd.DataFrame, control: str | None, images: CohortSource, intensity: IntensityNormalizer
) -> ScannerCohort | None:
    """Return the ``control`` class of ``table``, to add its scanners to those of ``intensity``.

    Return None if ``intensity`` has no scanner model, or if no scanner has enough controls.
    """
    if control is None or intensity.scanner_model is None:
        return None
    controls = _select_scans(table[table.diagnosis.isin([control])], images.scanners)
    cohort = _build_cohort(controls, images, intensity, control)
    return cohort and replace(cohort, original=intensity.scanner_model)


def _select_scans(table: pd.DataFrame, scanners: Mapping[str, Scanner]) -> pd.DataFrame:
    """Return each participant's first scan on each of their ``scanners``."""
    keys = [(participant, scanners[name]) for name, participant in table.participant_id.items()]
    return table[~pd.Series(keys, dtype=object).duplicated().to_numpy()]


def _build_cohort(
    table: pd.DataFrame, images: CohortSource, intensity: IntensityNormalizer, control: str
) -> ScannerCohort | None:
    scanners = [images.scanners[name] for name in table.index]
    if table.empty or not group_scanners(scanners, table.participant_id.to_numpy())[1]:
        return None
    moments = images.compute_scanner_moments(list(table.index), intensity)
    gram = intensity.scanner_basis.compute_gram_matrix()
    return ScannerCohort(table, scanners, moments, gram, control)


def group_scanners(
    scanners: Sequence[Scanner], participant_ids: np.ndarray
) -> tuple[np.ndarray, dict[str, int]]:
    """Return the (groups, scans) members of each group of ``scanners``, and its row by key.

    A group has at least ``MIN_GROUP_SIZE`` distinct ``participant_ids``. A scanner at one site is
    a group, and so is a fingerprint at all sites. The remaining scans of a site are another.
    """
    key_lists = [scanner.list_keys() for scanner in scanners]
    specific_keys = [keys[0] for keys in key_lists]
    fingerprints = [scanner.fingerprint for scanner in scanners]
    members = _find_members(specific_keys, participant_ids)
    members |= _find_members(fingerprints, participant_ids)
    remaining_keys = [None if members.keys() & set(keys) else keys[-1] for keys in key_lists]
    members |= _find_members(remaining_keys, participant_ids)
    distinct_members = list(dict.fromkeys(members.values()))
    memberships = np.array(distinct_members, bool).reshape(-1, len(scanners))
    return memberships, {key: distinct_members.index(mask) for key, mask in members.items()}


def _find_members(
    keys: Sequence[str | None], participant_ids: np.ndarray
) -> dict[str, tuple[bool, ...]]:
    counts = pd.Series(participant_ids).groupby(np.array(keys, object)).nunique()
    large_keys = counts.index[counts >= MIN_GROUP_SIZE]
    return {group: tuple(key == group for key in keys) for group in large_keys}


def _build_disease_design(
    table: pd.DataFrame, control: str, targets: Sequence[LatentTarget]
) -> np.ndarray:
    """Return an indicator of each diagnosis, and the severity target's z within each diagnosis.

    A missing diagnosis is one more. A diagnosis of few participants is pooled with it.
    """
    counts = table.diagnosis.map(table.diagnosis.value_counts())
    diagnoses = table.diagnosis.where(counts >= MIN_GROUP_SIZE).astype(object).fillna("")
    columns = [diagnoses == name for name in sorted(set(diagnoses) - {control})]
    if score := get_severity_score(tuple(targets)):
        severity = table[score.name]
        residual = severity - severity.groupby(diagnoses).transform("mean")
        columns.append((residual / residual.std()).fillna(0))
    return np.array(columns, float).reshape(-1, len(table)).T
