"""Account for every file, and tabulate the participants and their scores."""

from collections.abc import Mapping
from dataclasses import dataclass

import pandas as pd

from bids_petvae.analyses.base import Analysis
from bids_petvae.analyses.columns import SCORE_COLUMNS
from bids_petvae.analyses.inputs import ModelSummary, ScoredScans
from bids_petvae.analyses.overview.flags import FLAG_LABELS, find_flags, find_outliers
from bids_petvae.analyses.overview.table_one import build_table_one
from bids_petvae.clinical.variables import ClinicalVariables
from bids_petvae.io.storage import compute_digest
from bids_petvae.reporting.atypical_finding import AtypicalFinding
from bids_petvae.reporting.displayed_result import DisplayedResult
from bids_petvae.stats.cross_validation import summarize_demographics

_SPLIT_ORDER = ["train", "validation", "test"]


@dataclass(frozen=True)
class OverviewResult(DisplayedResult):
    """One row per PET file, included scan, split and class, flow step, and characteristic."""

    scans: pd.DataFrame
    latents: pd.DataFrame
    demographics: pd.DataFrame
    flow: pd.DataFrame
    table1: pd.DataFrame


def summarize_cohort(
    scans: ScoredScans,
    files: pd.DataFrame,
    model_summary: ModelSummary,
    atypical_findings: Mapping[str, AtypicalFinding],
    variables: ClinicalVariables,
) -> OverviewResult:
    """Tabulate all ``files`` found, and the scores and demographics of the included ``scans``."""
    identifiers = scans.table[["label", "session_id", "split"]]
    latents = identifiers.join(scans.scores.drop(columns=["split", "model_id"]))
    return OverviewResult(
        scans=_add_flag_columns(files, find_flags(files, scans, atypical_findings)),
        latents=latents.rename(columns={"label": "participant_id"}).reset_index(names="scan"),
        demographics=summarize_demographics(scans.table, model_summary.score_names),
        flow=_build_flow_table(files, scans.table, model_summary.score_names),
        table1=build_table_one(scans.table, variables),
    )


def _build_flow_table(
    files: pd.DataFrame, table: pd.DataFrame, guide_names: list[str]
) -> pd.DataFrame:
    """Count the scans and participants at each step from ``files`` to the splits of ``table``."""
    # Labels that were merged as duplicates count as one participant at every step.
    merged_ids = dict(zip(table.label, table.participant_id, strict=True))
    files = files.replace({"participant_id": merged_ids})
    excluded = files[files.status == "excluded"]
    has_included_scan = excluded.participant_id.isin(table.participant_id)
    excluded = excluded.assign(participant_id=excluded.participant_id.mask(has_included_scan))
    availability = {"a diagnosis": table.diagnosis.notna()}
    availability |= {name: table[name].notna() for name in guide_names}
    availability["two or more scans"] = table.duplicated("participant_id", keep=False)
    reasons = excluded.groupby(excluded.reason.map(lambda reason: reason.partition(":")[0]))
    splits = sorted(table.split.unique(), key=lambda split: [*_SPLIT_ORDER, split].index(split))
    steps = [
        ("found", None, files),
        ("excluded", None, excluded),
        *(("reason", reason, rows) for reason, rows in reasons),
        ("used", None, table),
        *(("known", name, table[is_available]) for name, is_available in availability.items()),
        *(("split", split, table[table.split == split]) for split in splits),
    ]
    counts = [
        (step, group, len(rows), rows.participant_id.nunique()) for step, group, rows in steps
    ]
    return pd.DataFrame(counts, columns=["step", "group", "n_scans", "n_subjects"])


def _add_flag_columns(files: pd.DataFrame, flags: Mapping[str, Mapping[str, str]]) -> pd.DataFrame:
    """Add the outlying metrics and the ``flags`` of each included scan to ``files``."""
    is_outlier = find_outliers(files)
    reasons_by_row = [
        flags.get(scan, {}) if status == "used" else {}
        for scan, status in zip(files.scan, files.status, strict=True)
    ]
    return files.assign(
        outlier=[", ".join(is_outlier.columns[row]) or None for row in is_outlier.to_numpy()],
        flag=[", ".join(reasons) or None for reasons in reasons_by_row],
        flag_reason=[" ".join(reasons.values()) or None for reasons in reasons_by_row],
    )


ANALYSIS = Analysis(
    OverviewResult,
    summarize_cohort,
    get_settings=lambda files, variables, exclusions, atypical_findings: {
        "review": compute_digest(exclusions, atypical_findings),
        "files": files[["file", "reason"]].to_numpy().tolist(),
        "columns": variables.sources,
        "notes": variables.notes,
        "treatment": variables.trial.digest if variables.trial else None,
    },
    columns={
        "scans": {
            "file": "The image, relative to its dataset",
            "status": "used or excluded",
            "reason": "Why the scan is excluded",
            "fit": "Local correlation of the registered scan with the template, after regional "
            "differences in uptake are removed; 1 is a perfect match",
            "coverage": "Fraction of the brain inside the field of view",
            "pitch|roll|yaw": "Rotation of the head in the scanner, in degrees",
            "shift_.": "Position of the head in the scanner, in mm",
            "head_size": "Brain volume relative to the target's",
            "global_uptake": "Mean uptake in the brain, in the source's units",
            "window": "Minutes after injection that were averaged",
            "outlier": "Quality metrics in which this scan is an outlier within the cohort",
            "flag": f"Why a used scan needs a visual review: any of {', '.join(FLAG_LABELS)}",
            "flag_reason": "The explanation of each flag",
        },
        "latents": SCORE_COLUMNS,
        "flow": {
            "step": "found, excluded, each reason, used, each known variable, and each split",
            "group": "The exclusion reason, the known variable, or the split",
            "n_scans": "Number of PET files",
            "n_subjects": "Number of participants; for excluded files, those left with no scan",
        },
        "table1": {
            "characteristic": "The variable at the first scan, and the statistic that is given",
            ".*": "The participants in this trial arm, or else with this first recorded diagnosis",
        },
        "demographics": {
            "class": "The participant's first recorded diagnosis",
            "n_scans": "Number of scans of these participants",
            "n_(fe)?male": "Number of participants of this sex",
            ".*_mean": "Mean at the first scan",
            ".*_sd": "Standard deviation at the first scan",
        },
    },
)
