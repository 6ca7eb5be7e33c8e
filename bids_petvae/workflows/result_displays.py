"""Collect the report's sentences and figures for each result that ``Study`` returns."""

from collections.abc import Callable, Mapping
from functools import partial

import pandas as pd

from bids_petvae.analyses.registry import load_analysis, load_section_builder
from bids_petvae.analyses.scored_cohort import ScoredCohort, call_with_inputs
from bids_petvae.outputs.cache import Record
from bids_petvae.outputs.paths import OutputPaths
from bids_petvae.reporting.canvas import RasterCanvas
from bids_petvae.reporting.displayed_result import ResultDisplay
from bids_petvae.reporting.rendered_figure import RenderedFigure
from bids_petvae.reporting.scan_views import draw_registration
from bids_petvae.reporting.section import Section, StoredSection, is_section_empty
from bids_petvae.space.grid import Grid
from bids_petvae.workflows.cache_records import get_scan_metadata
from bids_petvae.workflows.preprocessing import read_preprocessed, read_target
from bids_petvae.workflows.run_config import RunConfig


def read_analysis_display(output: OutputPaths, section: StoredSection) -> ResultDisplay:
    """Read the figures of ``section`` now, since a later run can replace them in ``output``."""
    blocks = section["blocks"]
    loaders = {}
    for name in (str(block["name"]) for block in blocks if block["kind"] == "figure"):
        loaders[name] = partial(
            RenderedFigure,
            output.get_figure_path(name, ".svg").read_bytes(),
            output.get_figure_path(name, ".png").read_bytes(),
            pd.read_csv(output.get_figure_path(name, ".tsv"), sep="\t"),
        )
    sentences = [section["headline"], *section["findings"], *section["warnings"]]
    if is_section_empty(section):
        sentences += [str(block["text"]) for block in blocks]
    findings = [sentence for sentence in dict.fromkeys(sentences) if sentence]
    return ResultDisplay(section["title"], findings, loaders)


def build_fit_display(cohort: ScoredCohort) -> ResultDisplay:
    """Describe the model of ``cohort``, with the figures and warnings of its report section."""
    result = call_with_inputs(load_analysis("model").compute, cohort)
    section = call_with_inputs(load_section_builder("model"), cohort, result=result)
    assert section
    summary = (
        f"Model {cohort.manifest.id} scored {len(cohort.table)} scans of "
        f"{cohort.table.participant_id.nunique()} participants."
    )
    loaders: dict[str, Callable[[], RenderedFigure]] = {
        name: partial(RenderedFigure, figure.svg, figure.png, figure.source_table)
        for name, (figure, _) in section.figures.items()
    }
    return ResultDisplay(section.title, [summary, *section.warnings, *section.findings], loaders)


def build_preprocessing_display(
    config: RunConfig, scans: pd.DataFrame, records: Mapping[str, Record]
) -> ResultDisplay:
    """Count the rows of ``scans.tsv`` in ``scans``. ``records`` are those of the usable scans."""
    included = scans[scans.status == "used"]
    summary = f"{len(included)} of {len(scans)} PET files are usable."
    plot_registration = partial(_plot_registration, config, included, records)
    return ResultDisplay("Preprocessing", [summary], {"registration": plot_registration})


def _plot_registration(
    config: RunConfig, included: pd.DataFrame, records: Mapping[str, Record]
) -> RenderedFigure:
    from bids_petvae.analyses.overview.report import add_registration_figure  # imports matplotlib

    preprocessing = config.preprocessing_config
    target = read_target(config.output.get_target_path(preprocessing.target))

    def draw_scan(name: str) -> RasterCanvas:
        volume = read_preprocessed(config.output.get_image_path(name))
        to_template = get_scan_metadata(records[name]).to_template
        return draw_registration(volume, to_template, Grid(preprocessing.resolution), target)

    section = Section("")
    add_registration_figure(section, included, draw_scan)
    figure, _ = section.figures["registration"]
    return figure
