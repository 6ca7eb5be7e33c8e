"""Reject a ``--treatment`` that the cohort cannot support, or that a fit could see."""

import pandas as pd

from bids_petvae.clinical.trial_arms import TrialArms
from bids_petvae.clinical.variables import ClinicalVariables
from bids_petvae.errors import DataError, UsageError
from bids_petvae.io.entities import format_truncated_list
from bids_petvae.stats.change import MIN_INTERVAL_YEARS, select_longitudinal_scans
from bids_petvae.stats.cross_validation import select_first_scans
from bids_petvae.stats.treatment_effects import MIN_ARM_PARTICIPANT_COUNT


def check_trial(trial: TrialArms, variables: ClinicalVariables, table: pd.DataFrame) -> None:
    """Require follow-up in each arm of ``trial``, and no arm among the fitted ``variables``."""
    _check_follow_up(trial, table)
    first_scans = select_first_scans(table)
    arms = trial.get_scan_arms(first_scans)
    fitted_columns = {"diagnosis": "--diagnosis-column"}
    fitted_columns |= {guide.name: "--guide" for guide in variables.guides}
    if variables.harmonize:
        fitted_columns[variables.harmonize] = "--harmonize"
    for column, option in fitted_columns.items():
        if is_relabeling(first_scans[column], arms):
            raise UsageError(
                f"{trial.option}: {variables.sources.get(column, column)} divides the participants "
                "exactly as the arms do, and the scores would be fitted to it. Name another "
                f"column with {option}.",
                code="arm_used_in_fit",
                column=column,
                option=option,
            )


def is_relabeling(values: pd.Series, arms: pd.Series) -> bool:
    """Test whether ``values`` and ``arms`` map one to one, where both are recorded."""
    pairs = pd.DataFrame({"value": values, "arm": arms}).dropna().drop_duplicates()
    return len(pairs) > 1 and pairs.value.is_unique and pairs.arm.is_unique


def _check_follow_up(trial: TrialArms, table: pd.DataFrame) -> None:
    followed = select_longitudinal_scans(table).drop_duplicates("participant_id")
    counts = trial.get_scan_arms(followed).value_counts().reindex(trial.names, fill_value=0)
    follow_up = f"two scans at known times at least {12 * MIN_INTERVAL_YEARS:.0f} months apart"
    if not counts.any():
        raise DataError(
            f"{trial.option}: no participant with an arm has {follow_up}. Add the follow-up scans "
            "and their dates, or run with --forget treatment.",
            code="trial_without_follow_up",
        )
    small_counts = counts[counts < MIN_ARM_PARTICIPANT_COUNT].to_dict()
    if small_counts:
        phrases = [f"{arm} has {count}" for arm, count in small_counts.items()]
        raise DataError(
            f"{trial.option}: each of the {len(counts)} arms requires {MIN_ARM_PARTICIPANT_COUNT} "
            f"participants with {follow_up}, and {format_truncated_list(phrases)}. Correct the "
            "spelling, merge small arms, or write n/a for participants outside the trial.",
            code="arm_too_small",
            counts=small_counts,
            minimum=MIN_ARM_PARTICIPANT_COUNT,
        )
