"""The report section on the decoded and observed brain maps of the guides."""

import numpy as np
import pandas as pd

from bids_petvae.analyses.base import select_map_names, select_map_values
from bids_petvae.analyses.brain_views import (
    LATENT_EFFECT_UNIT,
    OUTLINED_REGIONS,
    BrainViews,
    add_regional_means,
)
from bids_petvae.analyses.glm.compute import DECODED_SPLITS, GLMResult
from bids_petvae.analyses.inputs import BrainSpace, EvaluationDesign, ModelSummary, ScoredScans
from bids_petvae.analyses.samples import describe_sample
from bids_petvae.clinical.targets import LatentTarget
from bids_petvae.clinical.variables import ClinicalVariables
from bids_petvae.config.settings import EvaluationSettings
from bids_petvae.reporting import slices
from bids_petvae.reporting.canvas import RasterCanvas, stack_canvases
from bids_petvae.reporting.display_names import (
    capitalize_phrase,
    get_display_phrase,
)
from bids_petvae.reporting.pages import describe_normalization, join_with_and, use_minus_sign
from bids_petvae.reporting.section import Section, format_percentage
from bids_petvae.space import anatomy

_MAX_CLUSTER_COUNT = 6
_MAX_OUTLINE_COUNT = 6  # fills a page
_MAX_TERM_COUNT = 10
_MAX_SURFACE_COUNT = 3
_HEMISPHERE_PREFIXES = ("Left ", "Right ")


def build_section(
    result: GLMResult,
    scans: ScoredScans,
    design: EvaluationDesign,
    model_summary: ModelSummary,
    variables: ClinicalVariables,
    space: BrainSpace,
    evaluation: EvaluationSettings,
) -> Section | None:
    """Draw the maps in ``result``, or return None if the model has no guide."""
    if result.regions is None:
        return None
    section = Section("Brain maps")
    views = BrainViews(space)
    guides = model_summary.guides
    section.add_text(
        f"Blue is lower uptake and red higher. {describe_normalization(model_summary.scaling)} "
        "L and R are the participant's left and right."
    )
    _add_decoded_maps(section, result, guides, views)
    decoded_rows = scans.table[scans.table.split.isin(DECODED_SPLITS)]
    section.methods.append(
        "Decoded maps were least-squares fits to images decoded over a grid of the supervised "
        f"latents, spanning their range in {describe_sample(decoded_rows, scans, design)} "
        f"(n = {decoded_rows.participant_id.nunique()}). They are descriptive, and were not tested."
    )
    if result.agreement is None or result.clusters is None:
        section.warnings.append(f"The observed GLM was not fitted. {result.failure_reason}")
    else:
        participant_count = result.agreement.n_subjects.iloc[0]
        _add_observed_maps(section, result, guides, views, participant_count, variables.covariates)
        _add_agreement(section, result.agreement, guides)
        _add_finding(section, result, model_summary, space.mask)
        terms = [_describe_term(term, guides) for term in result.agreement.term]
        section.methods.append(
            "For voxelwise inference, the observed images were regressed on "
            f"{join_with_and([*terms, *variables.covariates])}, using every participant of "
            f"{describe_sample(scans.table, scans, design)} with complete data "
            f"(n = {participant_count}). No latent entered this model. Two-sided p-values were "
            "family-wise error corrected over voxels by the maximum statistic of "
            f"{evaluation.permutations:,} Freedman-Lane permutations (Freedman and Lane, 1983), "
            "and thresholded at 0.05."
        )
        _add_clusters(section, result.clusters, guides)
    map_titles = {
        f"observed_{term}": f"observed: {_describe_term(term, guides)}"
        for term in select_map_values(result.maps, "observed", "effect")
    }
    regions = add_regional_means(section, result.regions.replace({"map": map_titles}), space)
    _add_outlined_maps(section, result, regions, space, views)
    return section


def _describe_term(term: str, guides: tuple[LatentTarget, ...]) -> str:
    """Write ``term``, such as ``z0Xz1``, with the display names of the ``guides``."""
    phrases = []
    for latent in term.split("X"):
        guide = guides[int(latent.removeprefix("z"))]
        phrase = get_display_phrase(guide.name)
        phrases.append(f"lower {phrase}" if guide.weight < 0 else phrase)
    return " × ".join(phrases)


def find_significance_threshold(t_map: np.ndarray, p_map: np.ndarray) -> float:
    """Return the least |t| in ``t_map`` whose ``p_map`` is under 0.05, or one above every |t|."""
    magnitudes = np.abs(t_map)
    return float(magnitudes[p_map < 0.05].min(initial=np.floor(magnitudes.max()) + 1))


def describe_extent(is_significant: np.ndarray, side: str) -> str:
    """State where uptake is ``side`` (lower or higher), from ``is_significant`` per brain voxel."""
    if not is_significant.any():
        return f"no voxel has significantly {side} relative uptake"
    extent = format_percentage(is_significant.mean())
    return f"relative uptake is significantly {side} in {extent} of the brain"


def _add_decoded_maps(
    section: Section, result: GLMResult, guides: tuple[LatentTarget, ...], views: BrainViews
) -> None:
    effects = select_map_values(result.maps, "decoded", "effect")
    limit = slices.compute_color_limit(effects["z0"])
    rows = []
    for index, term in enumerate(list(effects)[:_MAX_TERM_COUNT]):
        title = f"{term.replace('X', ' × ')}: {_describe_term(term, guides)}"
        rows.append((title, views.renderer.draw_map(effects[term], limit, unit=LATENT_EFFECT_UNIT)))
        if index < _MAX_SURFACE_COUNT:
            volume = views.mask_outside_brain(effects[term])
            section.add_viewer_layer(f"Decoded {title}", volume, LATENT_EFFECT_UNIT.lower(), limit)
    caption = (
        "Decoded maps: the change per unit of each guided latent, on one scale. They describe the "
        "model and have no p-values."
    )
    if len(effects) > 1:
        caption += (
            " A weak interaction shows that the effects are additive, not that the latents are "
            "independent."
        )
    sources = select_map_names(result.maps, "decoded", "effect")[:_MAX_TERM_COUNT]
    section.add_brain_figure("glm-decoded", stack_canvases(rows), caption, sources)
    means = {name: result.maps[name] for name in select_map_names(result.maps, "decoded", "mean")}
    levels = {
        use_minus_sign(f"z0 = {mean.sidecar['z0']:z.1f}"): mean.values for mean in means.values()
    }
    section.add_brain_figure(
        "severity",
        stack_canvases(views.draw_scans(levels, [(2, 30), (2, -16)]), 3),
        "The mean decoded scan across the range of z0.",
        means,
    )


def _add_observed_maps(
    section: Section,
    result: GLMResult,
    guides: tuple[LatentTarget, ...],
    views: BrainViews,
    participant_count: int,
    covariates: tuple[str, ...],
) -> None:
    t_maps = select_map_values(result.maps, "observed", "t")
    p_maps = select_map_values(result.maps, "observed", "pFWE")
    slice_rows = []
    surface_rows: list[tuple[str, RasterCanvas]] = []
    for term, t_map in list(t_maps.items())[:_MAX_TERM_COUNT]:
        phrase = _describe_term(term, guides)
        title = capitalize_phrase(phrase)
        thresholded = t_map * (p_maps[term] < 0.05)
        threshold = find_significance_threshold(t_map, p_maps[term])
        limit = max(5.0, slices.compute_color_limit(t_map), 1.2 * threshold)
        cutoff = 0.999 * threshold  # includes the voxel that is exactly at the threshold
        slice_rows.append((title, views.renderer.draw_map(thresholded, limit, cutoff, unit="t")))
        if len(surface_rows) < _MAX_SURFACE_COUNT:
            surface_rows.append((title, views.draw_surface(thresholded, limit, cutoff, "t")))
            layer_title = f"Observed t for {phrase} (coloured where corrected p < 0.05)"
            volume = views.mask_outside_brain(t_map)
            section.add_viewer_layer(layer_title, volume, "t", limit, threshold)
    t_names = select_map_names(result.maps, "observed", "t")
    section.add_brain_figure(
        "glm-observed",
        stack_canvases(slice_rows),
        "Observed maps: t where the family-wise corrected p is under 0.05, from one scan each of "
        f"{participant_count} participants (covariates: {', '.join(covariates) or 'none'}).",
        t_names + select_map_names(result.maps, "observed", "pFWE"),
    )
    section.add_brain_figure(
        "glm-surface",
        stack_canvases(surface_rows),
        "Surface projections of the observed maps: the largest |t| within 14 mm below each point.",
        t_names[:_MAX_SURFACE_COUNT],
    )


def _add_agreement(
    section: Section, agreement: pd.DataFrame, guides: tuple[LatentTarget, ...]
) -> None:
    table = agreement.rename(
        columns={"term": "decoded", "r_held_out": "r, held out", "r_all": "r, all participants"}
    )
    table.insert(1, "observed", [_describe_term(term, guides) for term in agreement.term])
    section.add_table(
        table,
        "Spatial correlation of each decoded map with the observed one. Only the held-out r "
        "excludes the training set.",
        download="agreement",
    )


def _add_finding(
    section: Section, result: GLMResult, model_summary: ModelSummary, mask: np.ndarray
) -> None:
    assert result.clusters is not None
    assert result.agreement is not None
    tracer = model_summary.tracer
    guide = model_summary.guides[0]
    t_map = select_map_values(result.maps, "observed", "t")["z0"]
    p_map = select_map_values(result.maps, "observed", "pFWE")["z0"]
    is_affected = (p_map < 0.05) & (tracer.direction * t_map > 0)
    extent = describe_extent(is_affected[mask], tracer.abnormal_side)
    guide_phrase = get_display_phrase(guide.name)
    finding = f"With {'lower' if guide.weight < 0 else 'higher'} {guide_phrase}, {extent}"
    if guide.severity and not guide.is_score:
        finding = f"In patients against controls, {extent}"
    clusters = result.clusters[result.clusters.term == "z0"]
    clusters = clusters[clusters.direction == tracer.abnormal_side]
    if len(clusters):
        peak_region = clusters.region[clusters.peak_t.abs().idxmax()]
        finding += f", with its peak in the {peak_region.lower()} region"
    finding += f" (n = {result.agreement.n_subjects.iloc[0]})."
    section.headline = finding
    r_held_out = result.agreement.r_held_out.iloc[0]
    if np.isfinite(r_held_out):
        finding += (
            f" The decoded map of z0 correlates {r_held_out:.2f} with the map observed in held-out "
            "participants."
        )
    section.findings.append(finding)


def _add_clusters(
    section: Section, clusters: pd.DataFrame, guides: tuple[LatentTarget, ...]
) -> None:
    if clusters.empty:
        section.add_text("No voxel is significant after correction, so there is no cluster.")
        return
    largest = clusters.groupby("term", sort=False).head(_MAX_CLUSTER_COUNT)
    table = {
        "Term": [_describe_term(term, guides) for term in largest.term],
        "Uptake": largest.direction,
        "Volume (ml)": (largest.volume_mm3 / 1000).map("{:.1f}".format),
        "Peak t": largest.peak_t.map("{:.1f}".format),
        "Peak p": largest.peak_p.map("{:.2g}".format),
        "Peak (MNI mm)": [f"{row.x},\xa0{row.y},\xa0{row.z}" for row in largest.itertuples()],
        "Region at the peak": largest.region,
        "Main regions": largest.regions,
    }
    caption = f"Each term's largest significant clusters. The file has all {len(clusters)}."
    section.add_table(pd.DataFrame(table), caption, download="clusters")
    section.methods.append(
        "Clusters of contiguous significant voxels were labelled with a symmetric version of "
        "FreeSurfer's cortical (Desikan et al., 2006) and subcortical atlas; cluster extent was "
        "not tested."
    )


def _add_outlined_maps(
    section: Section, result: GLMResult, regions: list[str], space: BrainSpace, views: BrainViews
) -> None:
    """Outline the standard networks on the decoded z0 map, and then the first of ``regions``."""
    effect = select_map_values(result.maps, "decoded", "effect")["z0"]
    sources = select_map_names(result.maps, "decoded", "effect")[:1]
    if canvas := views.draw_outlined_map(effect, OUTLINED_REGIONS, LATENT_EFFECT_UNIT):
        caption = "The decoded z0 map, with regions outlined."
        section.add_brain_figure("networks", canvas, caption, sources)
    if len(space.atlases) == 1:
        section.add_text(
            "For a table by functional network too, run bids_petvae_fetch once online."
        )
    skipped = {*OUTLINED_REGIONS, *space.regions[anatomy.ANATOMY_ATLAS_NAME]}
    others = [
        name
        for name in regions
        if name not in skipped and not name.startswith(_HEMISPHERE_PREFIXES)
    ]
    if canvas := views.draw_outlined_map(effect, others[:_MAX_OUTLINE_COUNT], LATENT_EFFECT_UNIT):
        caption = "The decoded z0 map with more regions outlined"
        section.add_brain_figure("regions", canvas, caption, sources, collapsed=True)
