"""The report section on the number, members and spatial patterns of the disease subtypes."""

import pandas as pd

from bids_petvae.analyses.base import MapName, select_map_names, select_map_values
from bids_petvae.analyses.brain_views import BrainViews, add_regional_means
from bids_petvae.analyses.inputs import BrainSpace, EvaluationDesign, ScoredScans
from bids_petvae.analyses.samples import describe_sample
from bids_petvae.analyses.subtypes.compute import STAGES, SubtypesResult
from bids_petvae.measures.subtype import MIN_FITTED_Z
from bids_petvae.reporting import slices
from bids_petvae.reporting.canvas import RasterCanvas, stack_canvases
from bids_petvae.reporting.pages import join_with_and
from bids_petvae.reporting.section import Section
from bids_petvae.stats.curve_mixture import BOOTSTRAP_COUNT, MIN_MEMBER_COUNT, MIN_STABILITY
from bids_petvae.stats.normative_model import MIN_PARTICIPANT_COUNT

_CUTS = ((2, -16), (2, 36))  # axis, and position in mm
_MIN_CONCLUSIVE_CANDIDATE_COUNT = 3


def build_section(
    result: SubtypesResult, scans: ScoredScans, design: EvaluationDesign, space: BrainSpace
) -> Section:
    """Report the subtypes in ``result``, or why there are none."""
    section = Section("Subtypes")
    if result.subtypes is None or result.subtype_fit is None or result.regions is None:
        section.add_text(
            "This cohort is too small to tell whether there are subtypes. That requires "
            f"{MIN_PARTICIPANT_COUNT} controls or a severity score, and {MIN_MEMBER_COUNT} "
            "participants with a clear burden of disease."
        )
        return section
    views = BrainViews(space)
    section.findings.append(
        _format_finding(result.subtypes, len(result.subtype_fit), design.is_external)
    )
    section.add_text(
        f"{result.unassigned_count} participants have no subtype, because their first scan is too "
        "mild or too ambiguous. A subtype is a spatial pattern, regardless of its severity and of "
        "which hemisphere is more affected."
    )
    section.add_table(
        result.subtypes,
        "The participants of each subtype, by their first scan. Stability is the Jaccard index of "
        "its members with the nearest subtype refitted in a bootstrap resample; 1 is perfect.",
        download="subtypes",
    )
    _add_surfaces(section, result, views)
    section.add_brain_figure(
        "subtypes",
        _draw_stages(result, views),
        "The change in uptake of each subtype at three stages. Severe is about the most "
        "advanced in the model's cohort.",
        result.maps,
        collapsed=True,
    )
    caption = "The held-out log-likelihood of each number of subtypes, relative to one subtype."
    section.add_table(result.subtype_fit, caption, collapsed=True, download="subtype_fit")
    add_regional_means(section, result.regions, space)
    assigned_count = result.subtypes.n_subjects.sum()
    section.methods.append(
        _describe_methods(assigned_count, result.unassigned_count, scans, design)
    )
    return section


def _format_finding(subtypes: pd.DataFrame, candidate_count: int, is_external: bool) -> str:
    if len(subtypes) > 1:
        sizes = join_with_and(str(size) for size in subtypes.n_subjects)
        subject = "The model has" if is_external else "The analysis found"
        text = f"{subject} {len(subtypes)} subtypes, with {sizes} participants in this cohort."
        if "disease" in subtypes:
            text += " Each disease that the classifier tells apart has at least one of its own."
        return text
    sample = f"n = {subtypes.n_subjects.sum()}"
    if candidate_count < _MIN_CONCLUSIVE_CANDIDATE_COUNT:
        return (
            f"One subtype is given ({sample}): there are too few patients with clear disease to "
            "tell whether there are more."
        )
    return f"One subtype was found ({sample}): no split into more is both stable and a better fit."


def _format_title(name: MapName) -> str:
    return f"Subtype {name.contrast.removeprefix('subtype')}"


def _add_surfaces(section: Section, result: SubtypesResult, views: BrainViews) -> None:
    """Show each subtype at the moderate stage, on the brain's surface and in the viewer."""
    names = select_map_names(result.maps, "moderate", "effect")
    percent_maps = {_format_title(name): 100 * result.maps[name].values for name in names}
    limit = max(map(slices.compute_color_limit, percent_maps.values()))
    rows = []
    for title, volume in percent_maps.items():
        rows.append((title, views.draw_surface(volume, limit, limit / 4, "Change (%)")))
        layer_title = f"{title}, at a moderate stage"
        section.add_viewer_layer(layer_title, views.mask_outside_brain(volume), "%", limit)
    caption = "The change in uptake of each subtype at a moderate stage."
    section.add_brain_figure("subtypes-surface", stack_canvases(rows), caption, names)


def _draw_stages(result: SubtypesResult, views: BrainViews) -> RasterCanvas:
    severe_maps = select_map_values(result.maps, "severe", "effect")
    limit = 100 * max(map(slices.compute_color_limit, severe_maps.values()))
    rows = []
    for name, brain_map in result.maps.items():
        canvas = views.renderer.draw_map(
            100 * brain_map.values, limit, limit / 8, _CUTS, unit="Change (%)"
        )
        rows.append((f"{_format_title(name)}, {name.description}", canvas))
    return stack_canvases(rows, len(STAGES))


def _describe_methods(
    assigned_count: int, unassigned_count: int, scans: ScoredScans, design: EvaluationDesign
) -> str:
    source = "the model's development cohort"
    if not design.is_external:
        source = describe_sample(scans.table[scans.table.split != "new"], scans, design)
    return (
        f"Subtypes were fitted in {source}, among patients whose burden had a z-score over "
        f"{MIN_FITTED_Z:g} against controls, as a Student-t mixture of trajectories of spatial "
        "components' loadings over the stage of disease. Diseases that the classifier told apart "
        "were fitted separately. The number of subtypes was the smallest whose cross-validated "
        "log-likelihood was within one standard error of the best, reduced until each had "
        f"{MIN_MEMBER_COUNT} members and a mean Jaccard index of {MIN_STABILITY:g} over "
        f"{BOOTSTRAP_COUNT} bootstrap resamples. In {describe_sample(scans.table, scans, design)}, "
        f"{assigned_count} of {assigned_count + unassigned_count} participants were assigned a "
        "subtype at their first scan."
    )
