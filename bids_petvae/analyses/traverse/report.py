"""The report section on each latent's effect on the decoded image, and on its correlates."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from bids_petvae.analyses.brain_views import BrainViews
from bids_petvae.analyses.compared_scores import list_reported_latents
from bids_petvae.analyses.inputs import (
    BrainSpace,
    Decoder,
    EvaluationDesign,
    ModelSummary,
    ScoredScans,
)
from bids_petvae.analyses.samples import describe_sample
from bids_petvae.analyses.traverse.compute import TraversalResult
from bids_petvae.config.settings import EvaluationSettings
from bids_petvae.reporting import slices
from bids_petvae.reporting.canvas import RasterCanvas, stack_canvases
from bids_petvae.reporting.display_names import (
    get_display_phrase,
)
from bids_petvae.reporting.pages import use_minus_sign
from bids_petvae.reporting.section import Section
from bids_petvae.stats.decoded_glm import traverse_latent

_MAX_SLIDER_COUNT = 16
_MAX_CORRELATE_COUNT = 4


def build_section(
    result: TraversalResult,
    scans: ScoredScans,
    design: EvaluationDesign,
    model_summary: ModelSummary,
    evaluation: EvaluationSettings,
    space: BrainSpace,
    create_decoder: Callable[[], Decoder],
) -> Section:
    """Report the correlates in ``result``, and decode images along each latent of ``scans``."""
    section = Section("Latent traversal")
    latents = scans.latents
    categorical = scans.table.select_dtypes(exclude="number").columns
    correlates = {name: _format_correlates(result.traversal, name, categorical) for name in latents}
    sample = describe_sample(scans.table.loc[design.predictions.index], scans, design)
    section.methods.append(
        f"Each latent was correlated with clinical and technical variables in {sample} "
        f"(n up to {result.traversal.n_subjects.max()}), by Pearson's r or, for a "
        "categorical variable, the correlation ratio, with Bonferroni correction."
    )
    variables = ", ".join(map(get_display_phrase, result.traversal.variable.unique()))
    section.add_table(
        pd.DataFrame(correlates.items(), columns=["Latent", "Correlates"]),
        "Correlations that are significant after Bonferroni correction, among "
        f"{variables}. The correlation ratio η has no sign.",
        download="traversal",
        collapsed=len(correlates) > _MAX_SLIDER_COUNT,
    )
    section.add_text(
        "Each slider varies one latent across its observed range, with the others at their means. "
        "The decoded scan is above, and its difference from the middle of the range is below. "
        "--report-latents all adds the latents that have no guide."
    )
    views = BrainViews(space)
    decode = create_decoder()
    for index, latent in enumerate(list_reported_latents(scans, model_summary, evaluation)):
        steps, volumes = traverse_latent(decode, latents.to_numpy(), index)
        labels = [use_minus_sign(f"{latent} = {step:z.2f}") for step in steps]
        rows = _draw_rows(views, labels, volumes)
        if index < _MAX_SLIDER_COUNT:
            frames = [stack_canvases([scan, ("", difference)]) for scan, difference in rows]
            section.add_slider(f"Correlates of {latent}: {correlates[latent]}", labels, frames)
        panels = []
        for scan, difference in rows[::3]:
            panels += [scan, ("Difference from the middle", difference)]
        section.add_brain_figure(
            f"traversal-{latent}",
            stack_canvases(panels, 2),
            f"Scans decoded along {latent}, each beside its difference from the middle one",
            [f"the scan decoded at {label}" for label in labels[::3]],
            collapsed=True,
        )
    return section


def _format_correlates(traversal: pd.DataFrame, latent: str, categorical: pd.Index) -> str:
    significant = traversal[(traversal.latent == latent) & (traversal.p_corrected < 0.05)]
    strongest = significant.sort_values("r", key=abs, ascending=False).head(_MAX_CORRELATE_COUNT)
    phrases = [
        f"{get_display_phrase(row.variable)} "
        f"({'η' if row.variable in categorical else 'r'} = {row.r:.2f})"
        for row in strongest.itertuples()
    ]
    return ", ".join(phrases) or "none significant"


def _draw_rows(
    views: BrainViews, labels: list[str], volumes: np.ndarray
) -> list[tuple[tuple[str, RasterCanvas], RasterCanvas]]:
    """Draw each of ``volumes`` with its label, and its difference from the middle one."""
    middle = volumes[len(volumes) // 2]
    limit = slices.compute_color_limit(volumes[0] - middle)
    rows = []
    for label, volume in zip(labels, volumes, strict=True):
        difference = views.renderer.draw_map(
            volume - middle,
            limit,
            limit / 10,
            slices.ORTHOGONAL_CUTS,
            unit="Change in uptake",
        )
        _, scan_row = views.draw_scans({"": middle, label: volume})  # on the middle's gray scale
        rows.append((scan_row, difference))
    return rows
