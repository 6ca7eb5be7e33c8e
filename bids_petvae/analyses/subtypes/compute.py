"""Summarize the model's disease subtypes: spatial patterns that are independent of severity."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bids_petvae.analyses.base import (
    Analysis,
    BrainMap,
    MapName,
    build_regional_table,
    create_brain_map,
    select_map_values,
)
from bids_petvae.analyses.columns import REGION_COLUMNS
from bids_petvae.analyses.inputs import BrainSpace, ModelSummary, ScoredScans, SubtypeFit
from bids_petvae.clinical.variables import ClinicalVariables
from bids_petvae.reporting.displayed_result import DisplayedResult
from bids_petvae.space.atlases import compute_atlas_digests
from bids_petvae.stats.cross_validation import get_participant_classes, select_first_scans

# Stage 0 is no disease, and stage 1 is about the most severe in the study.
STAGES = {"mild": 1 / 3, "moderate": 2 / 3, "severe": 1.0}
_DISEASE_DESCRIPTION = (
    "The classes within which subtypes were sought, if there are several diseases"
)


@dataclass(frozen=True)
class SubtypesResult(DisplayedResult):
    """Each subtype's participants and maps, and the held-out fit of each number of subtypes.

    The tables are None if the model has no subtypes. ``unassigned_count`` is the number of
    participants whose first scan is too mild or too ambiguous to be assigned one.
    """

    maps: dict[MapName, BrainMap]
    subtypes: pd.DataFrame | None = None
    subtype_fit: pd.DataFrame | None = None
    regions: pd.DataFrame | None = None
    unassigned_count: int = 0


def summarize_subtypes(
    scans: ScoredScans,
    subtype_fit: SubtypeFit | None,
    model_summary: ModelSummary,
    variables: ClinicalVariables,
    space: BrainSpace,
) -> SubtypesResult:
    """Map each subtype of ``subtype_fit``, and describe its members among ``scans``."""
    if subtype_fit is None or "subtype" not in scans.scores:
        return SubtypesResult({})
    table = scans.table.assign(diagnosis=get_participant_classes(scans.table))
    participants = select_first_scans(table.join(scans.scores[["z0", "subtype"]]))
    columns = list(dict.fromkeys(["age", *model_summary.score_names, "z0"]))
    rows = [
        {"subtype": number, "stability": stability}
        | _describe_members(
            participants[participants.subtype == number], variables.classes, columns
        )
        for number, stability in enumerate(subtype_fit.stability.tolist(), start=1)
    ]
    subtypes = pd.DataFrame(rows)
    if subtype_fit.diseases:
        subtypes.insert(1, "disease", list(subtype_fit.diseases))
    maps = {}
    for number, volumes in enumerate(subtype_fit.compute_maps(list(STAGES.values())), start=1):
        for stage, volume in zip(STAGES, volumes, strict=True):
            maps[MapName("subtypes", f"subtype{number}", stage, "effect")] = create_brain_map(
                space,
                volume,
                "The fractional change in uptake of this subtype at this stage",
                Stage=STAGES[stage],
            )
    return SubtypesResult(
        maps,
        subtypes=subtypes,
        subtype_fit=_tabulate_selection(subtype_fit),
        regions=build_regional_table(space, select_map_values(maps, "moderate", "effect")),
        unassigned_count=int(participants.subtype.isna().sum()),
    )


def _tabulate_selection(subtype_fit: SubtypeFit) -> pd.DataFrame:
    """Tabulate the held-out fit of each number of subtypes in ``subtype_fit``, by disease."""
    diseases = subtype_fit.diseases or ("",) * len(subtype_fit.stability)
    gains = np.atleast_2d(subtype_fit.delta_log_likelihood)
    errors = np.atleast_2d(subtype_fit.delta_log_likelihood_se)
    counts = np.arange(1, gains.shape[1] + 1)
    tables = []
    for disease in dict.fromkeys(diseases):
        row = diseases.index(disease)
        columns = {
            "n_subtypes": counts,
            "gain": gains[row],
            "standard_error": errors[row],
            "chosen": counts == diseases.count(disease),
        }
        tables.append(pd.DataFrame(({"disease": disease} if disease else {}) | columns))
    return pd.concat(tables).dropna(subset="gain").reset_index(drop=True)


def _describe_members(
    members: pd.DataFrame, classes: Sequence[str], columns: list[str]
) -> dict[str, float]:
    """Count ``members`` by sex and ``classes``, with the mean and SD of ``columns``."""
    row: dict[str, float] = {"n_subjects": len(members), "n_female": int(members.sex.eq("F").sum())}
    for name in classes:
        row[f"n_{name}"] = int(members.diagnosis.eq(name).sum())
    for name in columns:
        row[f"{name}_mean"] = members[name].mean()
        row[f"{name}_sd"] = members[name].std()
    return row


ANALYSIS = Analysis(
    SubtypesResult,
    summarize_subtypes,
    get_settings=lambda atlases: {"atlas": compute_atlas_digests(atlases)},
    columns={
        "subtypes": {
            "subtype": "The subtype's number; 1 is the most frequent in the model's cohort",
            "disease": _DISEASE_DESCRIPTION,
            "stability": "Mean Jaccard index of its members with the nearest subtype refitted in a "
            "bootstrap resample of the patients",
            "n_subjects": "Number of participants whose first scan has this subtype",
            "n_.*": "Number of those who are of this sex or class",
            ".*_mean": "Their mean at that scan",
            ".*_sd": "Their standard deviation at that scan",
        },
        "subtype_fit": {
            "disease": _DISEASE_DESCRIPTION,
            "n_subtypes": "The candidate number of subtypes",
            "gain": "Log-likelihood per held-out patient, minus that for one subtype",
            "standard_error": "The standard error of that gain",
            "chosen": "Whether this number was selected",
        },
        "regions": REGION_COLUMNS,
    },
)
