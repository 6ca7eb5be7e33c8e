"""A ``ScanResult`` in Python: the figures and the summary of its participant's page."""

import numpy as np
import pandas as pd

from bids_petvae.errors import UsageError
from bids_petvae.measures.scan_result import ScanResult, ScoredVolume
from bids_petvae.model.verdict import assess_scan
from bids_petvae.reporting import scan_views
from bids_petvae.reporting.canvas import RasterCanvas, encode_canvas_preview, stack_canvases
from bids_petvae.reporting.evidence import collect_evidence
from bids_petvae.reporting.pages import render_template
from bids_petvae.reporting.rendered_figure import RenderedFigure
from bids_petvae.reporting.scan_context import ScanContext
from bids_petvae.reporting.section import format_cell
from bids_petvae.reporting.subject_report import remove_withheld_maps
from bids_petvae.reporting.summary import summarize_scan


def plot_surface(result: ScanResult) -> RenderedFigure:
    """Draw the surface projections of ``result``, without a disease map that its page withholds."""
    return _render_rows(_draw_surface_rows(result))


def plot_deviation(result: ScanResult) -> RenderedFigure:
    """Draw slices of the deviation map of ``result``."""
    source = _get_source(result)
    canvas = scan_views.draw_deviation_slices(result, source.model, source.volume)
    if canvas is None:
        raise UsageError(
            "This result has no deviation map: the model has no controls, or too little of the "
            "brain is in the field of view. Use plot_surface or plot_registration.",
            code="no_deviation_map",
        )
    return _render_rows([("Voxelwise z against controls", canvas)])


def plot_registration(result: ScanResult) -> RenderedFigure:
    """Draw the scan of ``result`` under the outline of the registration target."""
    model, volume, to_template, _ = _get_source(result)
    canvas = scan_views.draw_registration(volume, to_template, model.intensity.grid, model.target)
    return _render_rows([("The registered scan under the template's outline", canvas)])


def render_result_html(result: ScanResult) -> str:
    """Render the verdict, findings, surface projections and scores of ``result``."""
    summary = None
    image = None
    if source := result.source:
        evidence = collect_evidence(result, source.model, source.to_template)
        assessment = assess_scan(evidence)
        summary = summarize_scan(ScanContext(), result, source.model, evidence, assessment)
        image = encode_canvas_preview(stack_canvases(_draw_surface_rows(result)))
    return render_template(
        "scan_result.html",
        summary=summary,
        image=image,
        notes=result.notes,
        is_simulated=bool(source and source.model.manifest.card["simulated"]),
        scores={name: format_cell(value) for name, value in result.scores.items()},
    )


def _get_source(result: ScanResult) -> ScoredVolume:
    if result.source is None:
        raise UsageError(
            "This result has no image to plot. Use a result of the model's score method.",
            code="result_without_image",
        )
    return result.source


def _draw_surface_rows(result: ScanResult) -> list[tuple[str, RasterCanvas]]:
    model, _, to_template, _ = _get_source(result)
    assessment = assess_scan(collect_evidence(result, model, to_template))
    displayed_result = remove_withheld_maps(result, assessment.withheld)
    return list(scan_views.draw_surface_rows(displayed_result, model, np.asarray(to_template)))


def _render_rows(rows: list[tuple[str, RasterCanvas]]) -> RenderedFigure:
    table = pd.DataFrame({"map": [title for title, _ in rows]})
    return stack_canvases(rows).render_figure(table)
