"""The report section on site effects in the latents, and on confounding by site."""

import pandas as pd

from bids_petvae.analyses.inputs import EvaluationDesign, ModelSummary, ScoredScans
from bids_petvae.analyses.samples import describe_sample, describe_test_sample
from bids_petvae.analyses.sites.compute import SitesResult
from bids_petvae.clinical.variables import ClinicalVariables
from bids_petvae.reporting.section import Section, format_p_value

REFIT_NOTE = (
    "The refitted rows are the stricter test: their classifier is fitted within the held-out "
    "participants."
)
_MIN_CRAMERS_V = 0.1  # in a large cohort, even a negligible association is significant
_MAX_EXPANDED_ROW_COUNT = 12


def build_section(
    result: SitesResult,
    scans: ScoredScans,
    design: EvaluationDesign,
    variables: ClinicalVariables,
    model_summary: ModelSummary,
) -> Section | None:
    """Report ``result``, or return None for a single-site cohort."""
    if result.sites is None or result.counts is None:
        return None
    section = Section("Site")
    caption = f"How well the latents predict {result.column} in held-out participants."
    if model_summary.is_harmonized:
        caption += " Scanner effects were first removed from the images."
        if design.is_cross_validated:
            caption += " They were estimated once for all folds, which lowers this accuracy."
    if result.is_readable:
        section.findings.append(_describe_readable_site(result, result.sites))
    section.add_table(result.sites, f"{caption} {REFIT_NOTE}" if variables.harmonize else caption)
    section.methods.append(
        f"A logistic classifier of {result.column} from the latents was evaluated in "
        f"{describe_test_sample(design)} (n = {result.sites.n_subjects.max()})."
    )
    if variables.harmonize:
        section.methods.append(
            "For the features marked harmonized, site directions were removed by iterated "
            "relevance matrix analysis (Lövdal et al., 2025), restricted to differences between "
            "site means and fitted without the evaluated participants."
        )
    if pd.notna(result.p):
        section.methods[-1] += (
            f" The association of {result.column} with diagnosis was tested by a Monte Carlo "
            f"chi-squared test in {describe_sample(scans.table, scans, design)} "
            f"(n = {result.counts.iloc[:, 1:].to_numpy().sum()})."
        )
        _add_confounding(section, result, result.counts, variables)
    return section


def _describe_readable_site(result: SitesResult, sites: pd.DataFrame) -> str:
    row = sites.set_index("features").loc["all_latents"]
    return (
        f"The latents predict {result.column} (balanced accuracy {row.balanced_accuracy:.2f}, "
        f"chance level {row.chance:.2f}, n = {row.n_subjects:.0f}). A scanner effect remains, or "
        "the sites' participants differ. Adjust for it when you compare groups."
    )


def _add_confounding(
    section: Section, result: SitesResult, counts: pd.DataFrame, variables: ClinicalVariables
) -> None:
    is_significant = result.p < 0.05
    conclusion = (
        f"Diagnosis {'is' if is_significant else 'is not detectably'} confounded with "
        f"{result.column} (Cramér's V {result.cramers_v:.2f}, {format_p_value(result.p)}, "
        f"n = {counts.iloc[:, 1:].to_numpy().sum()})."
    )
    columns = list(dict.fromkeys([counts.columns[0], *variables.classes, *counts]))
    is_long = len(counts) > _MAX_EXPANDED_ROW_COUNT
    section.add_table(counts.filter(columns), conclusion, collapsed=is_long)
    if is_significant and result.cramers_v >= _MIN_CRAMERS_V:
        section.findings.append(
            f"{conclusion} A classifier can gain accuracy by recognising the scanner. At a site "
            "with few controls, a scanner effect cannot be told from disease."
        )
