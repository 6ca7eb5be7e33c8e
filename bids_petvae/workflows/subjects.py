"""Write each subject's scores, maps and page, unless they are current."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from bids_petvae.clinical.conversion_events import is_at_risk
from bids_petvae.io import storage
from bids_petvae.io.scans import Scan
from bids_petvae.model.manifest import ModelFiles
from bids_petvae.outputs.cache import Provenance
from bids_petvae.outputs.saved_model import SavedModel
from bids_petvae.preprocessing.metadata import PreprocessingMetadata
from bids_petvae.reporting.scan_context import ScanContext
from bids_petvae.resources import disable_gc_during_import, limit_threads
from bids_petvae.space.atlases import compute_atlas_digests
from bids_petvae.space.grid import Grid
from bids_petvae.workflows.batches import split_into_batches
from bids_petvae.workflows.cache_records import (
    get_image_digest,
    get_scan_metadata,
    get_subject_entry,
    read_scan_records,
)
from bids_petvae.workflows.preprocessing import read_preprocessed, read_target
from bids_petvae.workflows.run_config import RunConfig, ScanSelection
from bids_petvae.workflows.source_tracking import list_scan_results

if TYPE_CHECKING:
    from bids_petvae.workflows.scorer import Scorer


@dataclass(frozen=True)
class Subject:
    """One participant's PET files, used or not, and the inputs of their results.

    Attributes
    ----------
    contexts
        Each used scan's clinical values and its relation to the model's training.
    preprocessing
        Each used scan's preprocessing metadata.
    failed_scans
        The names of the scans whose preprocessing failed.
    """

    participant_id: str
    scans: list[Scan]
    contexts: Mapping[str, ScanContext]
    preprocessing: Mapping[str, PreprocessingMetadata]
    failed_scans: set[str]
    provenance: Provenance


@dataclass(frozen=True)
class SubjectBatch:
    """The subjects of one job, and the model that scores them, if any."""

    subjects: list[Subject]
    model_files: ModelFiles | None


def batch_stale_subjects(
    config: RunConfig,
    selection: ScanSelection,
    model: SavedModel | None,
    clinical_table: pd.DataFrame | None,
) -> list[SubjectBatch]:
    """Group the subjects of ``selection`` whose results are not current into batches."""
    subjects = [
        subject
        for subject in _list_subjects(config, selection, model, clinical_table)
        if not get_subject_entry(config.output, subject.participant_id).get_if_valid(
            subject.provenance
        )
    ]
    scan_counts = [max(1, len(subject.preprocessing)) for subject in subjects]
    batches = split_into_batches(subjects, scan_counts, config.settings.resources)
    return [SubjectBatch(batch, model.files if model else None) for batch in batches]


def _list_subjects(
    config: RunConfig,
    selection: ScanSelection,
    model: SavedModel | None,
    clinical_table: pd.DataFrame | None,
) -> list[Subject]:
    """List the subjects with a scan that was preprocessed, successfully or not."""
    output = config.output
    all_contexts = {}
    if model and clinical_table is not None:
        all_contexts = _build_scan_contexts(model, clinical_table)
    records = read_scan_records(output, selection)
    shared_inputs = {
        "model": model and model.manifest.id,
        "exact": bool(model and model.exact_paths),
        "atlases": compute_atlas_digests(config.atlases if model else ()),
        "simulated": config.is_simulated,
        "in_study": bool(model and model.directory == output.model),
    }
    subjects = []
    for participant_id, group in groupby(selection.all_scans, lambda scan: scan.participant_id):
        scans = list(group)
        used_names = [scan.name for scan in scans if not scan.exclusion_reason]
        failed_names = {scan.name for scan in scans if scan.name in selection.failures}
        if not (used_names or failed_names):
            continue
        contexts = {name: all_contexts.get(name, ScanContext()) for name in used_names}
        metadata = {name: get_scan_metadata(records[name]) for name in used_names}
        inputs = {
            "images": {name: get_image_digest(output, name, records[name]) for name in used_names},
            "values": storage.compute_digest(
                [[vars(contexts[name]), metadata[name].to_json()] for name in used_names]
            ),
            "left_out": [
                [scan.relative_path, scan.exclusion_reason]
                for scan in scans
                if scan.exclusion_reason
            ],
        }
        provenance = Provenance.for_step("subject", shared_inputs | inputs)
        subjects.append(
            Subject(participant_id, scans, contexts, metadata, failed_names, provenance)
        )
    return subjects


def _build_scan_contexts(model: SavedModel, clinical_table: pd.DataFrame) -> dict[str, ScanContext]:
    training = model.training
    splits = training.split if training else {}
    out_of_fold = {}
    if training and "out_of_fold" in training.tables:
        out_of_fold = training.get_table("out_of_fold").to_dict("index")
    site_controls = {}
    if training and "site_controls" in training.tables:
        site_controls = training.get_table("site_controls").has_controls.to_dict()
    sites = training.get_sites(clinical_table) if training else {}
    training_participants = {
        name.split("_")[0] for name, split in splits.items() if split in ("train", "seen")
    }
    guides = model.manifest.guides
    guide_names = [guide.name for guide in guides if guide.is_score and guide.name != "age"]
    return {
        str(name): ScanContext(
            age=float(row["age"]),
            sex=row["sex"] if isinstance(row["sex"], str) else None,
            recorded_guides={
                guide: float(row[guide])
                for guide in guide_names
                if math.isfinite(row.get(guide, math.nan))
            },
            recorded_site=row["site"] if isinstance(row["site"], str) else None,
            years=float(row["years"]),
            visit_index=int(row["visit_index"]),
            is_at_risk=is_at_risk(row["diagnosis"], model.manifest.conversion),
            split=splits.get(name, "new"),
            fold_index=training.fold_by_label.get(row["participant_id"]) if training else None,
            out_of_fold_scores=out_of_fold.get(name, {}),
            in_training_cohort=row["participant_id"] in training_participants,
            in_normative_cohort=bool(training and training.has_local_norms) and name in splits,
            site_has_controls=site_controls.get(name),
            site=sites.get(name),
        )
        for name, row in clinical_table.to_dict("index").items()
    }


def import_scorer() -> type[Scorer]:
    """Import ``Scorer``, and with it torch, which only the processes that score should load."""
    with disable_gc_during_import():
        from bids_petvae.workflows.scorer import Scorer

    return Scorer


def score_batch(config: RunConfig, subject_batch: SubjectBatch) -> list[Path]:
    """Write the scores, maps and page of each subject of ``subject_batch``. Return the pages."""
    scorer = None
    if subject_batch.model_files:
        scorer = import_scorer()(config.output, subject_batch.model_files, config.atlases)
    with limit_threads(1):
        return [_write_subject(config, subject, scorer) for subject in subject_batch.subjects]


def _write_subject(config: RunConfig, subject: Subject, scorer: Scorer | None) -> Path:
    from bids_petvae.reporting.subject_report import render_subject_page
    from bids_petvae.reporting.visit import Visit

    output = config.output
    model = scorer.model if scorer else None
    model_id = model.id if model else None
    entry = get_subject_entry(output, subject.participant_id)
    previous_record = entry.read()
    writer = entry.open_writer(model_id)
    if previous_record and previous_record.content["model_id"] == model_id:
        # Visits that this run does not select keep their results.
        stored_names = {path.stem for path in output.list_scan_records(subject.participant_id)}
        unselected_names = stored_names - subject.failed_scans - set(subject.preprocessing)
        writer.register_files(list_scan_results(sorted(unselected_names), output, previous_record))
    used_scans = [scan for scan in subject.scans if not scan.exclusion_reason]
    visits: list[Visit] = []
    for scan in sorted(used_scans, key=lambda scan: subject.contexts[scan.name].visit_index):
        volume = read_preprocessed(output.get_image_path(scan.name))
        metadata = subject.preprocessing[scan.name]
        visit = Visit(scan.name, scan.session_id, volume, metadata, subject.contexts[scan.name])
        visits.append(scorer.score_visit(visit, visits, writer) if scorer else visit)
    has_group_report = scorer is not None and scorer.model_files.directory == output.model
    page = render_subject_page(
        subject.participant_id,
        visits,
        [
            (scan.relative_path, scan.exclusion_reason)
            for scan in subject.scans
            if scan.exclusion_reason
        ],
        Grid(config.preprocessing_config.resolution),
        read_target(output.get_target_path(config.preprocessing_config.target)),
        model,
        config.is_simulated,
        viewer_file=None if config.origin.anonymous else output.viewer_script.name,
        group_file=output.group_report.name if has_group_report else None,
    )
    page_path = output.get_subject_report_path(subject.participant_id)
    writer.write_bytes(page_path, page.html.encode())
    scores = {visit.name: visit.result.scores for visit in visits if visit.result}
    writer.commit(
        subject.provenance,
        {"model_id": model_id, "scores": scores, "atypical": page.atypical_findings},
    )
    return page_path


def list_subject_files(
    config: RunConfig, selection: ScanSelection
) -> tuple[list[Path], list[Path], list[Path]]:
    """List the pages, score tables and score maps of the used scans of ``selection``."""
    output = config.output
    pages = []
    paths = []
    for participant_id, scans in groupby(selection.used_scans, lambda scan: scan.participant_id):
        pages.append(output.get_subject_report_path(participant_id))
        if record := get_subject_entry(output, participant_id).read():
            paths += list_scan_results([scan.name for scan in scans], output, record)
    tables = [path for path in paths if path.suffix == ".tsv"]
    maps = [path for path in paths if path.suffix == ".gz"]
    return pages, tables, maps
