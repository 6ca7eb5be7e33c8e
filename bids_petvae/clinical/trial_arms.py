"""Read and check each participant's trial arm, for ``--treatment``."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import pandas as pd

from bids_petvae.clinical import diagnoses
from bids_petvae.clinical.cells import Cell
from bids_petvae.clinical.join import ClinicalData
from bids_petvae.errors import DataError, UsageError
from bids_petvae.io import storage
from bids_petvae.io.entities import format_truncated_list, get_natural_sort_key
from bids_petvae.io.tables import normalize_column_name


class TrialArms(NamedTuple):
    """The arm in ``column`` of each participant who has one.

    The arms are not part of the clinical table, which is the input of every fit.
    """

    column: str
    reference: str
    arm_by_participant: Mapping[str, str]

    @property
    def names(self) -> list[str]:
        """The arms, starting with ``reference``."""
        others = set(self.arm_by_participant.values()) - {self.reference}
        return [self.reference, *sorted(others, key=get_natural_sort_key)]

    @property
    def option(self) -> str:
        """The option that selected these arms, for messages."""
        return f"--treatment {self.column} {self.reference}"

    @property
    def digest(self) -> str:
        """A digest of all fields, for cache keys."""
        return storage.compute_digest(self)

    def get_scan_arms(self, table: pd.DataFrame) -> pd.Series:
        """Return the arm of each scan in ``table``, or NaN for a participant outside the trial."""
        return table.participant_id.map(self.arm_by_participant).astype(object)

    def get_compared_arms(self, table: pd.DataFrame, is_control: pd.Series) -> pd.Series:
        """Return ``get_scan_arms``, with NaN for controls who were evidently not randomized.

        Healthy volunteers are often entered under the reference arm, beside its patients. They
        would lower its rate, and no other arm's.
        """
        arms = self.get_scan_arms(table)
        is_reference = arms == self.reference
        is_randomized = (arms.notna() & ~is_reference)[is_control].any()
        has_patients = (is_reference & ~is_control).any()
        return arms.mask(is_control) if has_patients and not is_randomized else arms


def read_trial_arms(clinical: ClinicalData, column: str, reference: str) -> TrialArms:
    """Read the arms in ``column`` of ``clinical``, one of which must be ``reference``.

    A value at any visit applies to all of the participant's scans. Numbers are codes, so ``1`` and
    ``1.0`` are one arm.
    """
    option = f"--treatment {column} {reference}"
    cells_by_participant = _collect_cells(clinical, column)
    labels = [cell.get_label() for cells in cells_by_participant.values() for cell in cells]
    missing_codes = diagnoses.find_missing_code_labels(labels) - {reference}
    spellings = diagnoses.select_canonical_spellings(labels)
    arm_by_participant = {}
    for participant_id, cells in cells_by_participant.items():
        valid_cells = [cell for cell in cells if cell.get_label() not in missing_codes]
        cell_by_arm = {spellings[cell.get_label()]: cell for cell in valid_cells}
        if len(cell_by_arm) > 1:
            first, second, *_ = cell_by_arm.values()
            raise DataError(
                f"{option}: {participant_id} is in two arms, {first.description} and "
                f"{second.description}. Give the arm that was randomised at every visit, and "
                "--exclude any scan after a crossover.",
                code="arm_changes_within_participant",
                participant=participant_id,
                arms=list(cell_by_arm),
            )
        if cell_by_arm:
            (arm_by_participant[participant_id],) = cell_by_arm
    reference = _resolve_reference(option, reference, arm_by_participant.values())
    return TrialArms(normalize_column_name(column), reference, arm_by_participant)


def _collect_cells(clinical: ClinicalData, column: str) -> dict[str, list[Cell]]:
    """Return each participant's cells at their scans, or else at their other visits."""
    cells_by_participant: dict[str, list[Cell]] = {}
    for scan, cell in zip(clinical.scans, clinical.get_cells(column), strict=True):
        cells = cells_by_participant.setdefault(scan.participant_id, [])
        if cell:
            cells.append(cell)
    join = clinical.get_join(column)
    for participant_id, cells in cells_by_participant.items():
        if not cells:
            cells += [entry.cell for entry in join.get_participant_entries(participant_id)]
    return cells_by_participant


def _resolve_reference(option: str, reference: str, arms: Iterable[str]) -> str:
    """Return the table's spelling of ``reference``, which needs another of ``arms`` beside it."""
    available = sorted(set(arms), key=get_natural_sort_key)
    key = diagnoses.normalize_spelling(reference)
    matches = [arm for arm in available if diagnoses.normalize_spelling(arm) == key]
    if not matches:
        contents = format_truncated_list(available, 12) or "no value for the selected scans"
        raise UsageError(
            f"{option}: no participant is in the arm {reference}; the column contains {contents}. "
            "Give the column of arms, and then its placebo or control level.",
            code="reference_arm_not_found",
            expected=reference,
            available=available,
        )
    if len(available) < 2:
        raise DataError(
            f"{option}: expected at least two arms, and every participant with an arm is in "
            f"{matches[0]}. Fill in the other arms; an empty cell means outside the trial.",
            code="single_arm",
            arm=matches[0],
        )
    return matches[0]
