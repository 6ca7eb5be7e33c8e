"""The report section on the included files, their registration quality, and the participants."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pandas as pd

from bids_petvae.analyses.inputs import ModelSummary, ScoredScans
from bids_petvae.analyses.overview.compute import OverviewResult
from bids_petvae.analyses.overview.flags import FLAG_LABELS, find_flags
from bids_petvae.analyses.overview.flow_diagram import plot_flow_diagram
from bids_petvae.analyses.overview.review import build_review_block
from bids_petvae.clinical.variables import ClinicalVariables
from bids_petvae.io.entities import format_truncated_list
from bids_petvae.io.exclusions import Exclusion
from bids_petvae.reporting.atypical_finding import AtypicalFinding
from bids_petvae.reporting.canvas import RasterCanvas, stack_canvases
from bids_petvae.reporting.review_images import ReviewImage
from bids_petvae.reporting.section import Section

_WORST_FIT_COUNT = 4


def build_section(
    result: OverviewResult,
    scans: ScoredScans,
    model_summary: ModelSummary,
    variables: ClinicalVariables,
    draw_scan_registration: Callable[[str], RasterCanvas],
    atypical_findings: Mapping[str, AtypicalFinding],
    exclusions: Sequence[Exclusion],
    draw_included_scan: Callable[[str], ReviewImage],
    draw_excluded_file: Callable[[str], ReviewImage],
) -> Section:
    """Report ``result``. The ``draw_`` functions draw a scan under the target's outline."""
    section = Section("Scans and participants")
    table = scans.table
    excluded = result.scans[result.scans.status == "excluded"]
    included = result.scans[result.scans.status == "used"]
    flags = find_flags(result.scans, scans, atypical_findings)
    section.findings.append(
        f"{len(table)} scans of {table.participant_id.nunique()} participants were used, of "
        f"{len(result.scans)} PET files found; {len(excluded)} were excluded. "
        f"{_count_flags(flags)}"
    )
    if new_count := (table.split == "new").sum():
        section.findings.append(
            f"{new_count} scan(s) were added after training, and are in no test metric."
        )
    section.blocks.append(
        build_review_block(result.scans, flags, exclusions, draw_included_scan, draw_excluded_file)
    )
    _add_duplicate_subjects(section, table)
    caption = "The flow from the files found to the participants analysed."
    section.add_figure("flow", plot_flow_diagram(result.flow), caption)
    if len(excluded):
        reasons = excluded[["file", "reason"]]
        section.add_table(reasons, "Every excluded file", collapsed=len(excluded) > 8)
    section.add_table(
        result.table1,
        "Table 1. Characteristics of the participants at their first scan, by "
        f"{'arm' if variables.trial else 'first recorded diagnosis'}.",
        download="table1",
    )
    section.add_table(
        _format_demographics(result.demographics, variables.classes),
        "Participants by split and first recorded diagnosis: mean ± SD at their first scan",
        collapsed=True,
        download="demographics",
    )
    scan_table = _build_scan_table(included, scans, model_summary.score_names)
    section.add_table(scan_table, "Every scan used, with a link to its page", collapsed=True)
    add_registration_figure(section, included, draw_scan_registration)
    sources = pd.DataFrame(variables.sources.items(), columns=["role", "source"])
    section.add_table(sources, "The clinical columns used, and their sources", collapsed=True)
    for note in variables.notes:
        section.add_text(note)
    return section


def _count_flags(flags: Mapping[str, Mapping[str, str]]) -> str:
    """State the number of scans that have ``flags``, in total and by flag."""
    if not flags:
        return "None of those used is flagged."
    counts = Counter(flag for reasons in flags.values() for flag in reasons)
    phrases = [
        f"{label.lower()} {counts[flag]}" for flag, label in FLAG_LABELS.items() if counts[flag]
    ]
    verb = "is" if len(flags) == 1 else "are"
    return f"Of those used, {len(flags)} {verb} flagged ({', '.join(phrases)})."


def _add_duplicate_subjects(section: Section, table: pd.DataFrame) -> None:
    is_merged = table.label != table.participant_id
    pairs = table.loc[is_merged, ["participant_id", "label"]].drop_duplicates()
    if pairs.empty:
        return
    examples = format_truncated_list(map(" and ".join, pairs.to_numpy()), 3)
    section.warnings.append(
        f"The images show that {len(pairs)} label(s) are the same brain as another: {examples}. "
        "Each such participant counts once, in a single set of every split. Check the labels: if "
        "they are different participants, list them in --distinct-participants and add --overwrite."
    )
    section.add_table(
        pairs.set_axis(["counted as", "also labelled"], axis=1),
        "Duplicate participants",
        collapsed=len(pairs) > 8,
    )
    section.methods.append(
        f"{len(pairs)} participant label(s) were recognised from the images as the same "
        "brain as another, and were merged with it."
    )


def add_registration_figure(
    section: Section, included: pd.DataFrame, draw_scan_registration: Callable[[str], RasterCanvas]
) -> None:
    """Show the scans with the lowest fit among ``included``, which are rows of ``scans.tsv``."""
    worst = included.nsmallest(_WORST_FIT_COUNT, "fit")
    rows = [
        (f"{name.replace('_', ' ')}: fit {fit:.2f}", draw_scan_registration(name))
        for name, fit in zip(worst.scan, worst.fit, strict=True)
    ]
    section.add_brain_figure(
        "registration",
        stack_canvases(rows),
        "The scans used that correlate least with the registration target (fit), under its "
        f"outline. The median fit is {included.fit.median():.2f}.",
        [f"the preprocessed image of {name}" for name in worst.scan],
    )


def _build_scan_table(
    included: pd.DataFrame, scans: ScoredScans, guide_names: list[str]
) -> pd.DataFrame:
    tables = [
        scans.table[list(dict.fromkeys(["split", "diagnosis", "age", "sex", *guide_names]))],
        scans.scores.filter(["severity_z", "burden_z", "subtype", "atypical"]),
        included.set_index("scan").filter(
            ["fit", "coverage", "head_size", "pitch", "window", "flag"]
        ),
    ]
    return pd.concat(tables, axis=1).dropna(axis=1, how="all").reset_index(names="scan")


def _format_demographics(demographics: pd.DataFrame, classes: Sequence[str]) -> pd.DataFrame:
    """Order ``demographics`` by ``classes``, as the figures are, and join each mean and SD."""
    order = list(dict.fromkeys(["all", *classes, *demographics["class"]]))
    sort_keys = [demographics["class"].map(order.index), demographics.split.factorize()[0]]
    demographics = demographics.iloc[np.lexsort(sort_keys)]
    table = demographics.loc[:, :"n_male"].rename(columns=lambda name: name.removeprefix("n_"))
    for column in demographics.filter(regex="_mean$").columns:
        name = column.removesuffix("_mean")
        pairs = demographics[[column, f"{name}_sd"]].to_numpy(float)
        table[name] = [None if np.isnan(sd) else f"{mean:.1f} ± {sd:.1f}" for mean, sd in pairs]
    return table
