"""Find conversions between two diagnoses, and their times."""

import math
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import pandas as pd

from bids_petvae.clinical.diagnoses import PRE_DEMENTIA_STAGES, match_classes, normalize_diagnosis
from bids_petvae.errors import UsageError
from bids_petvae.io import storage
from bids_petvae.io.entities import format_truncated_list

DEFAULT_CONVERSION = ("MCI", "AD")
_DEMENTIAS = {"ad", "dementia", "dlb", "ftd", "bvftd", "svppa", "nfvppa", "vad"}
# The diagnoses that imply each one: its subtypes, and its later stages.
_IMPLIED_BY = {"mci": _DEMENTIAS, "ad": {"dementia"}, "dementia": _DEMENTIAS}


class ConversionOutcome(NamedTuple):
    """One participant's outcome after ``scan``, the first scan with the starting diagnosis.

    Attributes
    ----------
    years
        The time to the midpoint between the visit that showed the conversion or the competing
        diagnosis and the previous one, or else to the last visit. It is 0 if no later visit has a
        known time.
    withdrawn
        Whether a conversion was recorded, and reverted at the next visit.
    other_diagnosis
        The last diagnosis of a non-converter, if it differs from the starting one.
    untimed
        The number of the participant's visits whose time is unknown.
    competing
        Whether ``other_diagnosis`` precludes the conversion, as another dementia or death does.
    """

    scan: str
    years: float
    converted: bool
    withdrawn: bool
    other_diagnosis: str | None
    untimed: int
    competing: bool = False


class ConversionEvents(NamedTuple):
    """The outcomes of the participants who have a scan with the diagnosis ``start``."""

    start: str
    end: str
    outcomes: tuple[ConversionOutcome, ...]

    @property
    def diagnoses(self) -> tuple[str, str]:
        """The starting and the final diagnosis."""
        return self.start, self.end

    @property
    def digest(self) -> str:
        """A digest of the diagnoses and outcomes, for cache keys."""
        return storage.compute_digest(self)

    def build_table(self, scans: pd.DataFrame) -> pd.DataFrame:
        """Return the outcomes of the rows of ``scans``, indexed by scan name.

        Of duplicate subjects that share a ``participant_id``, the longest follow-up is used.
        """
        rows = pd.DataFrame(self.outcomes, columns=ConversionOutcome._fields).set_index("scan")
        rows = rows.astype(
            {"years": float, "converted": bool, "withdrawn": bool, "competing": bool}
        )
        rows = rows.join(scans.participant_id, how="inner")
        by_follow_up = rows.sort_values("years", kind="stable").participant_id
        return rows.drop(by_follow_up.index[by_follow_up.duplicated(keep="last")])


@cache
def is_diagnosis(label: str, diagnosis: str) -> bool:
    """Return whether ``label`` denotes ``diagnosis`` or a subtype, as ``LMCI`` does for ``MCI``."""
    return match_classes([label], [diagnosis])[label] == diagnosis


def is_at_risk(label: str | None, diagnoses: tuple[str, str] | None) -> bool | None:
    """Return whether ``label`` is the first of the conversion ``diagnoses``; None if unknown."""
    return is_diagnosis(label, diagnoses[0]) if diagnoses and isinstance(label, str) else None


def find_conversions(visits: pd.DataFrame, start: str, end: str) -> ConversionEvents:
    """Find each participant's conversion from the diagnosis ``start`` to the diagnosis ``end``.

    ``visits`` is the result of ``build_follow_up_table``.
    """
    diagnosed_visits = visits[visits.diagnosis.notna()].itertuples()
    groups = groupby(diagnosed_visits, lambda visit: visit.participant_id)
    outcomes = (_find_outcome(list(group), start, end) for _, group in groups)
    return ConversionEvents(start, end, tuple(filter(None, outcomes)))


def check_conversion(diagnoses: Iterable[str], start: str, end: str) -> None:
    """Reject ``--conversion start end`` if it is reversed or absent from ``diagnoses``."""
    available = sorted(set(diagnoses))
    if _has_reached(start, end):
        raise UsageError(
            f"--conversion {start} {end}: {start} already implies {end}. Give the earlier "
            "diagnosis and then the later one, as in MCI AD.",
            code="reversed_conversion",
            start=start,
            end=end,
        )
    for name, matches in ((start, is_diagnosis), (end, _has_reached)):
        if not any(matches(label, name) for label in available):
            remedy = "Name the column of diagnoses with --diagnosis-column."
            if available:
                remedy = f"Choose from {format_truncated_list(available, 12)}."
            raise UsageError(
                f"--conversion {start} {end}: no visit has the diagnosis {name}. {remedy}",
                code="diagnosis_not_found",
                expected=name,
                available=available,
            )


def _has_reached(label: str, end: str) -> bool:
    implying_diagnoses = _IMPLIED_BY.get(normalize_diagnosis(end), ())
    return is_diagnosis(label, end) or normalize_diagnosis(label) in implying_diagnoses


def _is_competing(label: str, start: str, end: str) -> bool:
    """Return whether ``label`` is neither ``start``, nor ``end``, nor a stage before dementia."""
    is_on_path = is_diagnosis(label, start) or _has_reached(label, end)
    return not (is_on_path or normalize_diagnosis(label) in PRE_DEMENTIA_STAGES)


def _find_outcome(visits: Sequence[Any], start: str, end: str) -> ConversionOutcome | None:
    """Return the outcome of one participant's time-ordered ``visits``.

    A conversion counts unless the next visit reverts it, and a competing diagnosis counts if it
    lasts to the last visit. The result is None if no scan with the diagnosis ``start`` precedes
    the conversion.
    """
    timed_visits = [visit for visit in visits if math.isfinite(visit.years)]
    has_end_diagnosis = [
        not is_diagnosis(visit.diagnosis, start) and _has_reached(visit.diagnosis, end)
        for visit in timed_visits
    ]
    is_confirmed = [
        current and following for current, following in pairwise([*has_end_diagnosis, True])
    ]
    converted = any(is_confirmed)
    event_index = is_confirmed.index(True) if converted else len(timed_visits)
    at_risk_visits = timed_visits[:event_index]
    baseline = next(
        (visit for visit in at_risk_visits if visit.scan and is_diagnosis(visit.diagnosis, start)),
        None,
    )
    if baseline is None:
        return None
    last_visit = at_risk_visits[-1]
    years = last_visit.years
    other_diagnosis = None
    if converted:
        years = (last_visit.years + timed_visits[event_index].years) / 2
    elif not is_diagnosis(last_visit.diagnosis, start):
        other_diagnosis = last_visit.diagnosis
    competing = bool(other_diagnosis) and _is_competing(last_visit.diagnosis, start, end)
    if competing:
        onset_index = 1 + max(
            index
            for index, visit in enumerate(timed_visits)
            if not _is_competing(visit.diagnosis, start, end)
        )
        years = (timed_visits[onset_index - 1].years + timed_visits[onset_index].years) / 2
    return ConversionOutcome(
        baseline.scan,
        round(years - baseline.years, 4),
        converted,
        withdrawn=any(has_end_diagnosis[timed_visits.index(baseline) : event_index]),
        other_diagnosis=other_diagnosis,
        untimed=len(visits) - len(timed_visits),
        competing=competing,
    )
