"""The report section on the model with and without supervision."""

import pandas as pd

from bids_petvae.analyses.ablation.compute import AblationResult
from bids_petvae.analyses.base import select_map_names, select_map_values
from bids_petvae.analyses.brain_views import (
    LATENT_EFFECT_UNIT,
    OUTLINED_REGIONS,
    BrainViews,
    add_regional_means,
)
from bids_petvae.analyses.inputs import BrainSpace, EvaluationDesign, ModelSummary, ScoredScans
from bids_petvae.analyses.samples import describe_test_sample, format_sample_sizes
from bids_petvae.clinical.variables import ClinicalVariables
from bids_petvae.reporting import charts
from bids_petvae.reporting.display_names import (
    get_display_phrase,
)
from bids_petvae.reporting.rendered_figure import RenderedFigure
from bids_petvae.reporting.section import Section, format_correlation_interval, pivot_with_intervals
from bids_petvae.stats.cross_validation import select_first_scans


def build_section(
    result: AblationResult,
    scans: ScoredScans,
    design: EvaluationDesign,
    model_summary: ModelSummary,
    variables: ClinicalVariables,
    space: BrainSpace,
) -> Section:
    """Report the correlations of both models in ``result``, and the unguided z0 map."""
    section = Section("Ablation of supervision")
    section.add_text(
        "An unguided VAE need not encode a guide in any single latent, so the fair comparator is "
        "the probe: a linear regression on all of its latents, fitted without the test "
        "participants."
    )
    section.methods.append(
        "In an ablation, the model was retrained without supervision on the same participants, and "
        "a ridge regression probe was fitted to all of its latents. Both were evaluated in "
        f"{describe_test_sample(design)} ({format_sample_sizes(result.ablation, 'variable')})."
    )
    section.add_table(
        pivot_with_intervals(result.ablation, ["variable", "latent"], "model", "r"),
        "Pearson's r in held-out participants.",
        download="ablation",
    )
    _add_finding(section, result.ablation, model_summary.guide_names[0])
    section.add_figure(
        "ablation",
        _plot_guides(result.readings, scans.table, model_summary.guide_names, variables.classes),
        "The guides against their latents, with and without supervision.",
    )
    effect = select_map_values(result.maps, "unguided", "effect")["z0"]
    views = BrainViews(space)
    outlined = views.draw_outlined_map(effect, OUTLINED_REGIONS[:2], LATENT_EFFECT_UNIT)
    fold = ", in the first fold" if design.is_cross_validated else ""
    section.add_brain_figure(
        "ablation-map",
        outlined or views.renderer.draw_map(effect, unit=LATENT_EFFECT_UNIT),
        f"The decoded z0 map without supervision{fold}.",
        select_map_names(result.maps, "unguided", "effect")[:1],
    )
    add_regional_means(section, result.regions, space)
    return section


def _add_finding(section: Section, correlations: pd.DataFrame, guide_name: str) -> None:
    indexed = correlations[correlations.variable == guide_name].set_index(["model", "latent"])
    guided_r = format_correlation_interval(indexed, ("guided", "z0"))
    unguided_r = format_correlation_interval(indexed, ("unguided", "z0"))
    probe_r = format_correlation_interval(indexed, ("unguided", "probe"))
    if guided_r and unguided_r and probe_r:
        section.findings.append(
            f"Without supervision, z0 correlates {unguided_r} with "
            f"{get_display_phrase(guide_name)} and a probe on all latents {probe_r}, against "
            f"{guided_r} for the guided z0 (n = {indexed.n_subjects.max()})."
        )


def _plot_guides(
    latents: pd.DataFrame, table: pd.DataFrame, guide_names: list[str], classes: tuple[str, ...]
) -> RenderedFigure:
    """Plot ``latents``, which has a column per guide for each of the two models."""
    table = table.loc[latents.index]
    panels = []
    for column, guide_name in zip(latents, guide_names * 2, strict=True):
        participants = select_first_scans(table, [guide_name])
        panels.append((latents[column][participants.index], participants[guide_name]))
    return charts.plot_scatter_panels(panels, table.diagnosis, classes)
