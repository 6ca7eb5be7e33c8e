"""``sub-X.html``: the report of one participant's scans, for a physician."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import nibabel as nib
import numpy as np

from bids_petvae.config.tracers import Tracer
from bids_petvae.measures.control_ranges import ControlRanges
from bids_petvae.measures.fdg_indices import STANDARD_MEASURES
from bids_petvae.model.verdict import Output, assess_scan
from bids_petvae.reporting import scan_views, viewer
from bids_petvae.reporting.atypical_finding import AtypicalFinding
from bids_petvae.reporting.canvas import encode_canvas_preview
from bids_petvae.reporting.checks import Check, run_checks
from bids_petvae.reporting.class_comparison import (
    ClassProbability,
    LatentChart,
    build_latent_chart,
    list_class_probabilities,
)
from bids_petvae.reporting.differential import Differential, build_differential
from bids_petvae.reporting.evidence import collect_evidence
from bids_petvae.reporting.longitudinal import build_longitudinal_summary
from bids_petvae.reporting.pages import describe_normalization, render_template
from bids_petvae.reporting.region_tables import (
    AtlasMean,
    RegionTables,
    build_region_tables,
    list_atlas_means,
)
from bids_petvae.reporting.summary import Summary, list_demographics, summarize_scan
from bids_petvae.reporting.visit import Visit
from bids_petvae.space.grid import Grid

if TYPE_CHECKING:
    from bids_petvae.measures.scan_result import ScanResult
    from bids_petvae.model.biomarker_model import BiomarkerModel


@dataclass(frozen=True)
class IndexValue:
    """A scan's value of one standard measure, and the controls' range if the model has it."""

    label: str
    description: str
    value: float
    control_range: tuple[float, float] | None


@dataclass(frozen=True)
class ResultView:
    """What ``scan.html`` displays of a scan's scores. Images are data URIs."""

    summary: Summary
    withheld: frozenset[Output]
    tracer: Tracer
    normalization_text: str
    is_relative_to_brain_mean: bool
    has_surface_z: bool
    has_unmeasured_cortex: bool
    surface_images: list[tuple[str, str]]  # each with its title
    deviation_image: str | None
    difference_image: str | None
    region_tables: RegionTables | None
    atlas_means: list[AtlasMean]
    indices: list[IndexValue]
    class_probabilities: list[ClassProbability]
    differential: Differential | None
    latent_chart: LatentChart | None


@dataclass(frozen=True)
class ScanView:
    """What the page displays of one scan. ``result`` is None if no model has scored it."""

    name: str
    session: str | None
    demographics: list[str]
    checks: list[Check]
    registration_image: str
    scene: viewer.Scene
    result: ResultView | None


class SubjectPage(NamedTuple):
    """A page's ``html``, and the finding of each scan that it reports as atypical, by scan name."""

    html: str
    atypical_findings: dict[str, AtypicalFinding]


def render_subject_page(
    participant_id: str,
    visits: Sequence[Visit],
    excluded_files: Sequence[tuple[str, str | None]],
    grid: Grid,
    target: nib.Nifti1Image,
    model: BiomarkerModel | None,
    is_simulated: bool,
    viewer_file: str | None = None,
    group_file: str | None = None,
) -> SubjectPage:
    """Render the HTML page of ``participant_id``, with the latest scan first.

    Parameters
    ----------
    visits
        The scans, in chronological order.
    excluded_files
        The name and exclusion reason of each file that was not used.
    grid, target
        The grid of the preprocessed volumes, and their registration target.
    model
        The model that scored ``visits``, if any.
    is_simulated
        Whether the scans are simulated.
    viewer_file
        The URL of the viewer script that a study's pages share. With it, volumes are embedded at
        about 4 mm. Without it, the page is standalone.
    group_file
        The URL of a group report to link to.
    """
    views = [_build_scan_view(visit, grid, target, model, not viewer_file) for visit in visits]
    change = None
    if model and len(visits) > 1:
        withheld = [view.result.withheld if view.result else frozenset() for view in views]
        change = build_longitudinal_summary(visits, model, withheld)
    findings = _collect_atypical_findings(visits, views)
    views.reverse()
    html = render_template(
        "subject.html",
        participant_id=participant_id,
        views=views,
        excluded_files=excluded_files,
        model_id=model.id if model else None,
        change=change,
        is_simulated=is_simulated or bool(model and model.manifest.card["simulated"]),
        group_file=group_file,
        scenes=[view.scene for view in views],
        viewer_file=viewer_file,
        viewer_script=viewer.build_viewer_script,
    )
    return SubjectPage(html, findings)


def _collect_atypical_findings(
    visits: Sequence[Visit], views: Sequence[ScanView]
) -> dict[str, AtypicalFinding]:
    findings = {}
    for visit, view in zip(visits, views, strict=True):
        if visit.result and view.result and (reason := view.result.summary.atypical_reason):
            peaks = [list(map(int, peak)) for peak in visit.result.atypical_at.values()]
            findings[visit.name] = AtypicalFinding(reason=reason, peak=peaks[0] if peaks else None)
    return findings


def _build_scan_view(
    visit: Visit,
    grid: Grid,
    target: nib.Nifti1Image,
    model: BiomarkerModel | None,
    is_standalone: bool,
) -> ScanView:
    result_view = None
    is_atypical = False
    if model and visit.result:
        result_view = _build_result_view(visit, visit.result, model)
        is_atypical = result_view.summary.atypical_reason is not None
        visit = replace(visit, result=remove_withheld_maps(visit.result, result_view.withheld))
    registration_canvas = scan_views.draw_registration(
        visit.volume, visit.to_template, grid, target
    )
    return ScanView(
        name=visit.name,
        session=visit.session,
        demographics=list_demographics(visit),
        checks=run_checks(visit, model, is_atypical),
        registration_image=encode_canvas_preview(registration_canvas),
        scene=scan_views.build_scan_scene(visit, grid, model, is_standalone),
        result=result_view,
    )


def _build_result_view(visit: Visit, result: ScanResult, model: BiomarkerModel) -> ResultView:
    evidence = collect_evidence(result, model, visit.to_template)
    assessment = assess_scan(evidence)
    result = remove_withheld_maps(result, assessment.withheld)
    tracer = model.manifest.preprocessing_config.radiotracer
    shows_classes = Output.CLASS_PROBABILITIES not in assessment.withheld
    shows_latent = shows_classes and not evidence.is_severity_withheld
    surface_rows = scan_views.draw_surface_rows(result, model, visit.to_template)
    deviation_slices = scan_views.draw_deviation_slices(result, model, visit.volume)
    difference_slices = scan_views.draw_difference_slices(result, model)
    return ResultView(
        summary=summarize_scan(visit.context, result, model, evidence, assessment),
        withheld=assessment.withheld,
        tracer=tracer,
        normalization_text=_describe_deviation_reference(model),
        is_relative_to_brain_mean=(
            model.intensity.reference is None and model.calibration.level_norm is None
        ),
        has_surface_z="z" in result.surface,
        has_unmeasured_cortex=bool(np.isnan(result.surface["uptake"]).any()),
        surface_images=[(title, encode_canvas_preview(row)) for title, row in surface_rows],
        deviation_image=encode_canvas_preview(deviation_slices) if deviation_slices else None,
        difference_image=encode_canvas_preview(difference_slices) if difference_slices else None,
        region_tables=build_region_tables(result.regions, tracer.direction),
        atlas_means=list_atlas_means(visit.regions),
        indices=_list_index_values(result, model),
        class_probabilities=list_class_probabilities(result, model) if shows_classes else [],
        differential=build_differential(result, model, visit.to_template)
        if shows_classes
        else None,
        latent_chart=build_latent_chart(result.scores["z0"], model) if shows_latent else None,
    )


def _describe_deviation_reference(model: BiomarkerModel) -> str:
    """State the level by which ``model`` divides a scan before it computes the deviation map."""
    if model.calibration.level_norm is None:
        return describe_normalization(model.manifest.scaling)
    return "Tissue uptake is relative to the scan's spared regions."


def remove_withheld_maps(result: ScanResult, withheld: frozenset[Output]) -> ScanResult:
    """Keep only the deviation map, which assumes no disease, if the disease map is ``withheld``."""
    if Output.DISEASE_MAP not in withheld:
        return result
    maps = {name: image for name, image in result.maps.items() if name == "deviation"}
    return replace(result, maps=maps)


def _list_index_values(result: ScanResult, model: BiomarkerModel) -> list[IndexValue]:
    stored_ranges = (measure for measure in model.measures if isinstance(measure, ControlRanges))
    ranges = next(stored_ranges, ControlRanges({}))
    return [
        IndexValue(
            index.label, index.description, result.scores[column], ranges.compute_range(column)
        )
        for column, index in STANDARD_MEASURES.items()
        if np.isfinite(result.scores.get(column, np.nan))
    ]
