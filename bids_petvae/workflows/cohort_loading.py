"""Load the cohort that the analyses take from an output directory whose subjects are scored."""

from collections.abc import Mapping

import pandas as pd

from bids_petvae import __version__
from bids_petvae.analyses.scored_cohort import ScoredCohort
from bids_petvae.config.networks import NETWORKS
from bids_petvae.io import storage
from bids_petvae.model import schema
from bids_petvae.model.manifest import Manifest
from bids_petvae.model.study_design import StudyDesign
from bids_petvae.outputs import cache
from bids_petvae.outputs.cache import Provenance, Record
from bids_petvae.outputs.saved_model import SavedModel
from bids_petvae.preprocessing.harmonization import identify_scanners
from bids_petvae.space.atlases import append_anatomy_atlas, compute_atlas_digests
from bids_petvae.workflows.cache_records import (
    get_analysis_entry,
    get_image_digest,
    get_report_entry,
    get_scan_metadata,
    get_subject_entry,
    read_scan_records,
)
from bids_petvae.workflows.run_config import RunConfig, ScanSelection
from bids_petvae.workflows.scratch import CohortImages


def open_cohort_images(
    config: RunConfig,
    records: Mapping[str, Record],
    sites: Mapping[str, str],
    manifest: Manifest | None = None,
) -> CohortImages:
    """Give access to the preprocessed images of ``records`` at ``sites``, for ``manifest``."""
    output = config.output
    settings = config.settings
    digests = {name: get_image_digest(output, name, record) for name, record in records.items()}
    manifests = filter(None, (config.external_model, manifest))
    networks = {settings.training.network, *(item.training.network for item in manifests)}
    # Resampling a rigid fit to MNI also reads voxels outside the brain.
    brain_only = (
        not any(NETWORKS[name].reads_outside_brain for name in networks)
        and "compare" not in settings.evaluation.analysis
        and config.preprocessing_config.registration != "rigid"
    )
    metadata = {name: get_scan_metadata(record) for name, record in records.items()}
    scanners = identify_scanners(sites, metadata)
    return CohortImages(
        output, config.work_directory, digests, settings.resources.nprocs, brain_only, scanners
    )


def build_scans_table(selection: ScanSelection, records: Mapping[str, Record]) -> pd.DataFrame:
    """Tabulate each PET file's status, exclusion reason and registration quality."""
    rows = []
    for scan in selection.all_scans:
        metadata = None if scan.exclusion_reason else get_scan_metadata(records[scan.name])
        window = metadata.time_window if metadata else None
        row = {
            "scan": scan.name,
            "participant_id": scan.participant_id,
            "session_id": scan.session_id,
            "status": "excluded" if scan.exclusion_reason else "used",
            "reason": scan.exclusion_reason,
            "file": scan.relative_path,
            "window": window and f"{window[0]:g}-{window[1]:g}",
        }
        rows.append({**row, **metadata.quality} if metadata else row)
    return pd.DataFrame(rows)


def load_scored_cohort(
    config: RunConfig,
    selection: ScanSelection,
    model: SavedModel | None,
    design: StudyDesign | None,
) -> ScoredCohort:
    """Read the scores that ``model`` gave the scans of ``design``."""
    assert design and model and model.training
    table = design.table
    records = read_scan_records(config.output, selection)
    scores_by_scan: dict[str, dict] = {}
    atypical_findings: dict = {}
    for participant_id in table.label.unique():
        if record := get_subject_entry(config.output, participant_id).read():
            scores_by_scan |= record.content["scores"]
            atypical_findings |= record.content.get("atypical", {})
    scores = pd.DataFrame([scores_by_scan[name] for name in table.index], table.index)
    return ScoredCohort(
        settings=config.settings,
        variables=design.variables,
        table=table.assign(split=scores.split),
        scores=scores,
        files=build_scans_table(selection, records),
        preprocessing={name: get_scan_metadata(record) for name, record in records.items()},
        manifest=model.manifest,
        model_files=model.files,
        source_model=config.external_model.id if config.external_model else None,
        training=model.training,
        atlases=append_anatomy_atlas(config.atlases),
        images=open_cohort_images(config, records, model.training.get_sites(table), model.manifest),
        atypical_findings=atypical_findings,
        source_paths={scan.relative_path: scan.path for scan in selection.all_scans},
    )


def compute_cohort_digests(cohort: ScoredCohort) -> dict[str, object]:
    """Compute the digests of the images, clinical values and scores of ``cohort``."""
    variables = cohort.variables
    metadata = {name: value.to_json() for name, value in cohort.preprocessing.items()}
    assert isinstance(cohort.images, CohortImages)
    return {
        "images": storage.compute_digest(cohort.images.digests, metadata),
        "clinical": storage.compute_digest(
            cohort.table.to_csv(), variables.classes, variables.harmonize, cohort.seed
        ),
        "scores": storage.compute_digest(cohort.scores.to_csv()),
    }


def compute_report_provenance(
    config: RunConfig, selection: ScanSelection, cohort: ScoredCohort
) -> Provenance:
    """Describe every input of any analysis, so that a current report implies current analyses."""
    settings = config.settings
    roles = {name: value for name, value in vars(cohort.variables).items() if name != "table"}
    inputs = compute_cohort_digests(cohort) | {
        "model": cohort.manifest.id,
        "files": storage.compute_digest(
            cohort.files.to_csv(), selection.scan_list.description, roles
        ),
        "review": storage.compute_digest(cohort.exclusions, cohort.atypical_findings),
        "atlases": compute_atlas_digests(config.atlases),
        "code": [__version__, cache.REVISIONS],
    }
    extractors = schema.TRAINING.encode(settings.extractors)
    return Provenance.for_step(
        "report", inputs, settings.persisted_options | {"extractors": extractors}
    )


def is_report_current(config: RunConfig, selection: ScanSelection, cohort: ScoredCohort) -> bool:
    """Check that the report and all its analyses are current, without importing an analysis."""
    provenance = compute_report_provenance(config, selection, cohort)
    report = get_report_entry(config.output).get_if_valid(provenance)
    if not report:
        return False
    for name, key in report.content["parts"].items():
        entry = get_analysis_entry(config.output, name)
        record = entry.read()
        if not (record and record.key == key and entry.verify_checksums(record)):
            return False
    return True
