"""A paper's Table 1: the participants' characteristics at their first scan, by diagnosis or arm."""

from collections.abc import Iterator

import pandas as pd

from bids_petvae.clinical.variables import ClinicalVariables
from bids_petvae.reporting.display_names import format_axis_label, get_display_name
from bids_petvae.stats.cross_validation import get_participant_classes, select_first_scans

type Rows = Iterator[tuple[str, str]]

_MAX_LEVEL_COUNT = 8
_MISSING = "n/a"


def build_table_one(table: pd.DataFrame, variables: ClinicalVariables) -> pd.DataFrame:
    """Summarize ``table`` (a row per scan) in a column for each group and one for all.

    The groups are the arms of a trial, and otherwise the first recorded diagnoses.
    """
    by_participant = table.groupby("participant_id")
    participants = select_first_scans(
        table.assign(
            diagnosis=get_participant_classes(table),
            _scan_count=by_participant.participant_id.transform("size"),
            _follow_up=by_participant.years.transform("max").astype(float),
        )
    )
    groups = _split_participants(participants, variables)
    guide_names = [guide.name for guide in variables.guides if guide.is_score]
    names = ["age", "sex", "diagnosis", *guide_names, *variables.covariates, *variables.biomarkers]
    names += [*variables.subgroups, "site"]
    columns = participants.filter(list(dict.fromkeys(names))).dropna(axis=1, how="all")
    if not variables.trial:
        columns = columns.drop(columns="diagnosis", errors="ignore")
    has_repeats = len(table) > len(participants)
    summaries = {
        f"{name} (n = {len(rows)})": list(_summarize_group(rows, columns, has_repeats))
        for name, rows in groups
    }
    labels = [label for label, _ in next(iter(summaries.values()))]
    cells = {heading: [cell for _, cell in rows] for heading, rows in summaries.items()}
    return pd.DataFrame({"characteristic": labels, **cells})


def _split_participants(
    participants: pd.DataFrame, variables: ClinicalVariables
) -> list[tuple[str, pd.DataFrame]]:
    """Return the name and rows of each group of ``participants``, and then of all of them."""
    labels = participants.diagnosis
    order = list(variables.classes)
    unlabeled_name = "No diagnosis"
    if trial := variables.trial:
        labels = trial.get_scan_arms(participants)
        order = list(trial.names)
        unlabeled_name = "No arm"
    names = dict.fromkeys([*order, *labels.dropna()])
    groups = [(name, participants[labels == name]) for name in names]
    groups.append((unlabeled_name, participants[labels.isna()]))
    proper_subsets = [(name, rows) for name, rows in groups if 0 < len(rows) < len(participants)]
    return [*proper_subsets, ("All", participants)]


def _summarize_group(group: pd.DataFrame, cohort_columns: pd.DataFrame, has_repeats: bool) -> Rows:
    """Yield each row's label and cell for ``group``.

    The cohort determines the rows, by its ``cohort_columns`` and by ``has_repeats`` (of scans).
    """
    for name, cohort_values in cohort_columns.items():
        values = group[name].dropna()
        if pd.api.types.is_numeric_dtype(cohort_values) and cohort_values.nunique() > 2:
            yield f"{format_axis_label(name)}, mean (SD)", _format_mean(values, cohort_values.std())
        else:
            yield from _summarize_levels(str(name), values, cohort_values.dropna())
        if cohort_values.isna().any():
            yield f"{get_display_name(name)}: missing, n", str(len(group) - len(values))
    yield "Scans, n", str(group["_scan_count"].sum())
    if not has_repeats:
        return
    follow_up = group["_follow_up"][group["_scan_count"] > 1].dropna()
    text = _MISSING
    if len(follow_up):
        text = f"{follow_up.median():.1f} ({follow_up.min():.1f} to {follow_up.max():.1f})"
    yield "First to last scan (years), median (range)", text


def _summarize_levels(name: str, values: pd.Series, cohort_values: pd.Series) -> Rows:
    levels = sorted(cohort_values.unique(), key=str)
    if len(levels) > _MAX_LEVEL_COUNT:
        yield f"{get_display_name(name)}: distinct values, n", str(values.nunique())
        return
    if name == "sex" and set(levels) <= {"F", "M"}:
        labels = {"F": "Female"}
    else:
        labels = {level: f"{get_display_name(name)}: {level}" for level in levels}
    for level, label in labels.items():
        is_level = values == level
        text = f"{is_level.sum()} ({100 * is_level.mean():.0f})" if len(values) else _MISSING
        yield f"{label}, n (%)", text


def _format_mean(values: pd.Series, cohort_sd: float) -> str:
    """Format the mean and SD of ``values``, with the decimals of two digits of ``cohort_sd``."""
    if values.empty:
        return _MISSING
    exponent = int(f"{cohort_sd:e}".partition("e")[2])
    decimals = 0 if exponent > 1 else max(1, 1 - exponent)
    sd = f"{values.std():.{decimals}f}" if len(values) > 1 else _MISSING
    return f"{values.mean():z.{decimals}f} ({sd})"
