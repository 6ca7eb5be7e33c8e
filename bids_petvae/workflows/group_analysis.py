"""Run each analysis unless it is current, store its result, and assemble the group report."""

import logging
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pandas as pd

from bids_petvae.analyses.base import MapName
from bids_petvae.analyses.methods import write_methods_text
from bids_petvae.analyses.references import format_bibliography
from bids_petvae.analyses.registry import load_analysis, load_section_builder
from bids_petvae.analyses.scored_cohort import ScoredCohort, call_with_inputs
from bids_petvae.config.analyses import ALWAYS_ANALYSED, ANALYSIS_SPECS
from bids_petvae.io import storage
from bids_petvae.model.study_design import StudyDesign
from bids_petvae.model.training_job import TrainingJob
from bids_petvae.networks.training_cohort import TrainingCohort
from bids_petvae.outputs.cache import REVISIONS, Provenance, Record, ResultWriter
from bids_petvae.outputs.description import get_library_versions
from bids_petvae.outputs.paths import OutputPaths
from bids_petvae.outputs.results import SHARED_TABLES, read_result, read_stored_table, write_result
from bids_petvae.outputs.saved_model import SavedModel
from bids_petvae.reporting.group_report import render_group_page
from bids_petvae.reporting.rendered_figure import RenderedFigure
from bids_petvae.workflows.cache_records import (
    get_analysis_entry,
    get_report_entry,
    get_shared_tables_entry,
    read_scan_records,
)
from bids_petvae.workflows.cohort_loading import (
    compute_cohort_digests,
    compute_report_provenance,
    load_scored_cohort,
)
from bids_petvae.workflows.result_displays import read_analysis_display
from bids_petvae.workflows.run_config import RunConfig, ScanSelection
from bids_petvae.workflows.scratch import read_job_result
from bids_petvae.workflows.training import run_training_job

logger = logging.getLogger(__name__)

# The diagnostics analysis is named "model", which in REVISIONS is the trained model's key.
_REVISION_KEYS = {"model": "diagnostics"}


def list_refit_indices(
    config: RunConfig,
    selection: ScanSelection,
    model: SavedModel,
    design: StudyDesign,
    analysis_name: str,
) -> list[int]:
    """List the index of each training of ``analysis_name``, if it is requested and stale."""
    if not _is_requested(config, analysis_name):
        return []
    cohort = load_scored_cohort(config, selection, model, design)
    entry = get_analysis_entry(config.output, analysis_name)
    if entry.get_if_valid(_compute_provenance(analysis_name, cohort)):
        return []
    _build_training_cohort(config, cohort)  # writes the model inputs once, for all jobs
    return list(range(len(_list_refits(analysis_name, cohort))))


def run_refit(
    config: RunConfig,
    selection: ScanSelection,
    model: SavedModel,
    design: StudyDesign,
    job_index: int,
    analysis_name: str,
) -> list[Path]:
    """Run training ``job_index`` of ``analysis_name``, and return its result file."""
    cohort = load_scored_cohort(config, selection, model, design)
    job = _list_refits(analysis_name, cohort)[job_index]
    training_cohort = _build_training_cohort(config, cohort)
    del cohort  # releases the saved network
    return [run_training_job(job, training_cohort, config.work_directory)]


def run_analysis(
    config: RunConfig,
    selection: ScanSelection,
    model: SavedModel,
    design: StudyDesign,
    analysis_name: str,
) -> list[Path]:
    """Update ``analysis_name`` if it is requested, and return its tables, maps and figures."""
    if not _is_requested(config, analysis_name):
        return []
    cohort = load_scored_cohort(config, selection, model, design)
    record = _update_analysis(config, analysis_name, cohort)
    return [config.output.root / name for name in record.files]


def read_analysis_result(output: OutputPaths, analysis_name: str) -> Any:
    """Read the result dataclass of ``analysis_name``, which must be current in ``output``."""
    record = get_analysis_entry(output, analysis_name).read()
    assert record
    result = read_result(load_analysis(analysis_name), record, output)
    section = record.content["section"]
    return result.attach_display(read_analysis_display(output, section)) if section else result


def _is_requested(config: RunConfig, analysis_name: str) -> bool:
    return analysis_name in (*ALWAYS_ANALYSED, *config.settings.evaluation.analysis)


def _compute_provenance(analysis_name: str, cohort: ScoredCohort) -> Provenance:
    analysis = load_analysis(analysis_name)
    inputs = compute_cohort_digests(cohort) if analysis.depends_on_new_scans else {}
    inputs |= {"model": cohort.manifest.id, "section": REVISIONS["section"]}
    revision_key = _REVISION_KEYS.get(analysis_name, analysis_name)
    return Provenance.for_step(
        revision_key, inputs, call_with_inputs(analysis.get_settings, cohort)
    )


def _list_refits(analysis_name: str, cohort: ScoredCohort) -> Sequence[TrainingJob]:
    list_jobs = load_analysis(analysis_name).list_jobs
    return call_with_inputs(list_jobs, cohort) if list_jobs else []


def _build_training_cohort(config: RunConfig, cohort: ScoredCohort) -> TrainingCohort:
    return TrainingCohort(
        cohort.volumes,
        cohort.table.drop(columns="split"),
        cohort.guides,
        cohort.variables.classes,
        cohort.model.intensity.mask,
        cohort.grid.resolution,
        config.settings.resources.device,
        cohort.variables.control,
        config.preprocessing_config.radiotracer.direction,
    )


def _update_analysis(config: RunConfig, analysis_name: str, cohort: ScoredCohort) -> Record:
    analysis = load_analysis(analysis_name)
    entry = get_analysis_entry(config.output, analysis_name)
    provenance = _compute_provenance(analysis_name, cohort)
    if record := entry.get_if_valid(provenance):
        return record
    logger.info("Analysis: %s.", analysis_name)
    if analysis.list_jobs:
        training_cohort = _build_training_cohort(config, cohort)
        jobs = call_with_inputs(analysis.list_jobs, cohort)
        paths = [run_training_job(job, training_cohort, config.work_directory) for job in jobs]
        job_results = [read_job_result(path) for path in paths]
        result = call_with_inputs(analysis.compute, cohort, job_results=job_results)
    else:
        result = call_with_inputs(analysis.compute, cohort)
    section = call_with_inputs(load_section_builder(analysis_name), cohort, result=result)
    writer = entry.open_writer(cohort.manifest.id)
    stored = write_result(analysis, result, writer, config.output)
    for figure_name, (drawing, caption) in section.figures.items() if section else ():
        _write_figure(writer, config.output, figure_name, drawing, caption)
    return writer.commit(
        provenance, {"result": stored, "section": section.to_json() if section else None}
    )


def _write_figure(
    writer: ResultWriter, output: OutputPaths, name: str, drawing: RenderedFigure, caption: str
) -> None:
    def get_map_path(cell: object) -> object:
        if isinstance(cell, MapName):
            return output.get_group_map_path(*cell).relative_to(output.root).as_posix()
        return cell

    table = drawing.source_table.assign(**drawing.source_table.filter(["map"]).map(get_map_path))
    table = table.assign(model_id=writer.model_id)
    sidecar = {"Description": caption, "ModelID": writer.model_id}
    writer.write_bytes(output.get_figure_path(name, ".png"), drawing.png)
    writer.write_bytes(output.get_figure_path(name, ".svg"), drawing.svg)
    table_path = storage.write_tsv(output.get_figure_path(name, ".tsv"), table)
    writer.register_files(
        [table_path, storage.write_json(storage.get_sidecar_path(table_path), sidecar)]
    )


def write_report(
    config: RunConfig, selection: ScanSelection, model: SavedModel, design: StudyDesign
) -> Path:
    """Write ``group.html`` and the shared tables, and delete analyses that are not requested."""
    output = config.output
    cohort = load_scored_cohort(config, selection, model, design)
    records = {}
    for name in ANALYSIS_SPECS:
        if _is_requested(config, name):
            records[name] = _update_analysis(config, name, cohort)
        elif output.get_stage_record_path(name).exists():
            get_analysis_entry(output, name).discard()
    shared_record = _write_shared_tables(output, records, cohort.manifest.id)
    entry = get_report_entry(output)
    provenance = compute_report_provenance(config, selection, cohort)
    if entry.get_if_valid(provenance):
        return output.group_report
    writer = entry.open_writer(cohort.manifest.id)
    sections = [
        record.content["section"] for record in records.values() if record.content["section"]
    ]
    paragraphs = [paragraph for section in sections for paragraph in section["methods"]]
    scan_records = read_scan_records(output, selection)
    software = _describe_versions(scan_records.values(), cohort.manifest.software, records.values())
    methods = call_with_inputs(
        write_methods_text, cohort, section_paragraphs=paragraphs, software_versions=software
    )
    writer.write_bytes(output.bibliography, format_bibliography(methods.references).encode())
    page = render_group_page(
        sections,
        methods,
        dataset=str(selection.scan_list.description.get("Name") or config.settings.bids_dir.name),
        model=cohort.model,
        simulated=config.is_simulated or cohort.manifest.card["simulated"],
        pages=_build_page_urls(output, cohort.table.label),
    )
    writer.write_bytes(output.group_report, page.encode())
    keys = {name: record.key for name, record in (records | {"shared": shared_record}).items()}
    writer.commit(provenance, {"parts": keys})
    return output.group_report


def _build_page_urls(output: OutputPaths, labels: pd.Series) -> dict[str, str]:
    """Return the URL of each scan and participant. ``labels`` has each scan's participant."""
    urls = {}
    for scan_name, label in labels.items():
        urls[label] = quote(output.get_subject_report_path(label).name)
        urls[str(scan_name)] = f"{urls[label]}#{quote(str(scan_name))}"
    return urls


def _write_shared_tables(
    output: OutputPaths, records: Mapping[str, Record], model_id: str
) -> Record:
    tables: dict[str, dict[str, pd.DataFrame]] = {}
    for table_name in SHARED_TABLES:
        for analysis_name, record in records.items():
            if (rows := read_stored_table(record, table_name)) is not None:
                tables.setdefault(table_name, {})[analysis_name] = rows
    entry = get_shared_tables_entry(output)
    keys = {name: records[name].key for sources in tables.values() for name in sources}
    provenance = Provenance.for_step("shared", keys)
    if current_record := entry.get_if_valid(provenance):
        return current_record
    writer = entry.open_writer(model_id)
    for table_name, sources in tables.items():
        columns = [
            load_analysis(name).describe_table(table_name, rows) for name, rows in sources.items()
        ]
        chunks = [rows for rows in sources.values() if len(rows)] or list(sources.values())
        writer.write_table(output.get_table_path(table_name), pd.concat(chunks), ChainMap(*columns))
    return writer.commit(provenance, {})


def _describe_versions(
    scan_records: Iterable[Record], model_version: str, analysis_records: Iterable[Record]
) -> dict[str, str]:
    """List the installed versions, with that of bids_petvae for each step if they differ."""
    step_versions = {
        "preprocessing": {record.version for record in scan_records},
        "model": {model_version},
        "analyses": {record.version for record in analysis_records},
    }
    installed = get_library_versions()
    if set().union(*step_versions.values()) != {installed["bids_petvae"]}:
        phrases = [
            f"{' and '.join(sorted(numbers))} for the {step}"
            for step, numbers in step_versions.items()
        ]
        installed["bids_petvae"] = f"({'; '.join(phrases)})"
    return installed
