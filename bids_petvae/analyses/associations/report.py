"""The report section on the correlations of the latents with clinical variables."""

import pandas as pd

from bids_petvae.analyses.associations.compute import AssociationsResult
from bids_petvae.analyses.inputs import EvaluationDesign, ModelSummary, ScoredScans
from bids_petvae.analyses.samples import describe_splits, describe_test_sample, format_sample_sizes
from bids_petvae.clinical.variables import ClinicalVariables
from bids_petvae.reporting import charts
from bids_petvae.reporting.display_names import (
    get_display_phrase,
)
from bids_petvae.reporting.pages import join_with_and
from bids_petvae.reporting.section import (
    Section,
    format_correlation_interval,
    format_difference,
    format_interval,
    pivot_with_intervals,
)
from bids_petvae.stats.bootstrap import BOOTSTRAP_COUNT
from bids_petvae.stats.cross_validation import select_first_scans

_MAX_PANEL_COUNT = 16


def build_section(
    result: AssociationsResult,
    scans: ScoredScans,
    design: EvaluationDesign,
    model_summary: ModelSummary,
    variables: ClinicalVariables,
) -> Section | None:
    """Report the correlations in ``result.split``, or return None if it has none."""
    correlations = result.associations[result.associations.split == result.split]
    if correlations.empty:
        return None
    section = Section("Clinical associations")
    _add_findings(section, correlations, result.baselines, model_summary)
    _add_scatter_plots(section, result, scans.table, model_summary.guide_names, variables.classes)
    _add_tables(section, result, correlations, scans, len(model_summary.guides))
    candidates = dict.fromkeys(["age", "sex", *variables.covariates])
    covariates = join_with_and(
        get_display_phrase(name) for name in candidates if scans.table[name].nunique() > 1
    )
    if covariates:
        if variables.covariates:
            _add_adjusted_finding(section, correlations, covariates, model_summary.guide_names)
        adjusted = correlations.assign(
            ci_low=correlations.ci_low_adjusted, ci_high=correlations.ci_high_adjusted
        )
        section.add_table(
            pivot_with_intervals(adjusted, ["latent"], "variable", "r_adjusted"),
            f"Every latent, adjusted for {covariates}",
            collapsed=True,
        )
    section.methods.append(_describe_methods(result, correlations, design, covariates))
    return section


def _add_findings(
    section: Section,
    correlations: pd.DataFrame,
    baselines: pd.DataFrame,
    model_summary: ModelSummary,
) -> None:
    indexed = correlations.set_index(["latent", "variable"])
    for index, guide in enumerate(model_summary.guides):
        latent = f"z{index}"
        target = get_display_phrase(guide.name)
        if r := format_correlation_interval(indexed, (latent, guide.name)):
            is_biomarker = guide.severity and model_summary.is_severity_validated
            name = "The severity biomarker z0" if is_biomarker else latent
            count = indexed.n_subjects[latent, guide.name]
            finding = f"{name} correlates {r} with {target} in {count} held-out participants."
            oriented = f"sign-reversed {latent}" if guide.weight < 0 else latent
            for row in baselines[baselines.reading == latent].itertuples():
                ridge_r = format_correlation_interval(indexed, (str(row.baseline), guide.name))
                finding += (
                    f" Ridge regression on voxels gives {ridge_r}; "
                    f"{format_difference(oriented, row)}."
                )
            if guide.weight < 0:
                finding += f" {latent} is trained to rise as {target} falls."
            section.findings.append(finding)
        latent_age_r = format_correlation_interval(indexed, (latent, "age"))
        guide_age_r = format_correlation_interval(indexed, (guide.name, "age"))
        if guide.severity and latent_age_r and guide_age_r:
            section.add_text(
                f"z0 correlates {latent_age_r} with age, and {target} itself {guide_age_r}. "
                "Similar values indicate that z0 adds no age effect."
            )


def _add_adjusted_finding(
    section: Section, correlations: pd.DataFrame, covariates: str, guide_names: list[str]
) -> None:
    is_primary = (correlations.latent == "z0") & correlations.variable.isin(guide_names[:1])
    for row in correlations[is_primary].itertuples():
        if pd.isna(row.r_adjusted):
            section.add_text(
                f"Too few participants ({row.n_adjusted}) have {covariates} to adjust for them."
            )
        else:
            r = format_interval(row.r_adjusted, row.ci_low_adjusted, row.ci_high_adjusted)
            section.findings.append(
                f"Adjusted for {covariates}, z0 correlates {r} with "
                f"{get_display_phrase(row.variable)} in {row.n_adjusted} participants."
            )


def _add_scatter_plots(
    section: Section,
    result: AssociationsResult,
    table: pd.DataFrame,
    guide_names: list[str],
    classes: tuple[str, ...],
) -> None:
    guide_pairs = [(f"z{index}", name) for index, name in enumerate(guide_names)]
    other_pairs = [("z0", name) for name in result.associations.variable.unique()]
    other_pairs = [pair for pair in other_pairs if pair not in guide_pairs]
    other_pairs = other_pairs[: _MAX_PANEL_COUNT - len(guide_pairs)]
    for figure_name, pairs in {"guides": guide_pairs, "biomarkers": other_pairs}.items():
        panels = []
        for latent, name in pairs:
            first_scans = select_first_scans(table.loc[result.readings.index], [name]).index
            if len(first_scans) > 2:
                panels.append((result.readings[latent][first_scans], table[name][first_scans]))
        if panels:
            section.add_figure(
                figure_name,
                charts.plot_scatter_panels(panels, table.diagnosis, classes),
                f"The {figure_name} against the latents ({result.split} participants).",
            )


def _add_tables(
    section: Section,
    result: AssociationsResult,
    correlations: pd.DataFrame,
    scans: ScoredScans,
    guide_count: int,
) -> None:
    caption = f"Pearson's r ({result.split} participants)."
    unsupervised = scans.latents.columns[max(1, guide_count) :]
    primary = correlations[~correlations.latent.isin([*unsupervised, *scans.indices])]
    section.add_table(
        pivot_with_intervals(primary, ["variable"], "latent", "r"), caption, download="associations"
    )
    if len(scans.indices.columns):
        compared = correlations[correlations.latent.isin(["z0", *scans.indices])]
        caption = "Pearson's r for z0 and the standard measures."
        section.add_table(pivot_with_intervals(compared, ["variable"], "latent", "r"), caption)
    table = pivot_with_intervals(correlations, ["latent"], "variable", "r")
    section.add_table(table, "Every latent", collapsed=True)


def _describe_methods(
    result: AssociationsResult,
    correlations: pd.DataFrame,
    design: EvaluationDesign,
    covariates: str,
) -> str:
    sample = describe_splits([result.split])
    if result.split == design.primary_split:
        sample = describe_test_sample(design)
    sentences = [
        f"Pearson correlations with clinical variables were estimated in {sample} "
        f"({format_sample_sizes(correlations, 'variable')}), with 95% confidence intervals from "
        "Fisher's z transformation."
    ]
    if len(result.baselines):
        sentences.append(
            "The baseline was ridge regression on 4 mm voxels, with its penalty chosen by "
            "leave-one-participant-out cross-validation in the training data. Differences from it "
            f"have percentile confidence intervals from {BOOTSTRAP_COUNT:,} paired bootstrap "
            "resamples."
        )
    if covariates:
        sentences.append(f"Partial correlations were adjusted for {covariates}.")
    return " ".join(sentences)
