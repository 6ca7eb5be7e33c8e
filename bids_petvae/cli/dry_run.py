"""``--dry-run``: list included and excluded scans from file names, headers and tables alone."""

from collections import defaultdict

from bids_petvae.config.networks import NETWORKS
from bids_petvae.config.settings import Settings
from bids_petvae.errors import DataError, UnusableScan
from bids_petvae.io.layouts import PETVAE
from bids_petvae.io.scans import Scan
from bids_petvae.preprocessing.reading import check_scan, open_scan
from bids_petvae.workflows.preflight import RunInputs, load_clinical_data, prepare_run, select_scans
from bids_petvae.workflows.preprocessing import Preprocessor

_MAX_LISTED_FILE_COUNT = 5
# Core-seconds for one scan at 2 mm, on a recent server.
_LINEAR_REGISTRATION_SECONDS = 0.15
_NONLINEAR_REGISTRATION_SECONDS = 0.8
_SCORING_SECONDS = 0.25
# The group level's core-seconds apart from training.
_GROUP_OVERHEAD_SECONDS = 60
# The approximate fraction of the scans that one training job uses.
_TRAINING_FRACTION = 0.7
_SWEEP_TRAINING_COUNT = 28
# The cost of the compare analysis, in epochs over all scans per epoch of its autoencoders.
_COMPARE_EPOCH_FACTOR = 8


def print_dry_run(settings: Settings, level: str) -> None:
    """Print what a run at ``level`` with ``settings`` would use, and raise its known errors."""
    rejection = None
    try:
        run = prepare_run(level, settings)
    except DataError as error:
        rejection = error
        run = RunInputs(*select_scans(level, settings))
    previous_failures = run.selection.failures
    run = _exclude_invalid_headers(run)
    try:
        if not rejection and run.selection.failures != previous_failures:
            _, design = load_clinical_data(run.config, run.selection, run.model)
            run = run._replace(design=design)
    except DataError as error:
        rejection = error
    print("\n".join(_format_summary(run)))
    if rejection:
        raise rejection
    if not run.selection.used_scans:
        raise DataError(
            "None of the selected scans can be used, for the reasons above.",
            code="no_usable_scan",
            failures=run.selection.failures,
        )
    core_count = settings.resources.nprocs
    minutes = max(1, round(_estimate_core_seconds(run) / core_count / 60))
    print(f"Estimated time: {minutes} minute(s) on {core_count} core(s), without a GPU.")
    print("Voxel data are not read, so failures such as a poor fit are not detected.")


def _exclude_invalid_headers(run: RunInputs) -> RunInputs:
    """Return ``run`` without the scans whose headers are invalid, checking replacements too."""
    scans = run.selection.used_scans
    while scans:
        reasons = {scan.name: _find_header_error(run, scan) for scan in scans}
        failures = {name: reason for name, reason in reasons.items() if reason}
        selection, scans = run.selection.exclude_scans(failures)
        run = run._replace(selection=selection)
    return run


def _format_summary(run: RunInputs) -> list[str]:
    excluded_files: dict[str, list[str]] = defaultdict(list)
    for scan in run.selection.all_scans:
        if scan.exclusion_reason:
            excluded_files[scan.exclusion_reason].append(scan.relative_path)
    usable_scans = run.selection.used_scans
    design = run.design
    preprocessing = run.config.preprocessing_config
    participant_count = len({scan.participant_id for scan in usable_scans})
    lines = [
        f"Would use {len(usable_scans)} {preprocessing.tracer} scan(s) of "
        f"{participant_count} participants ({preprocessing.tool} images; registration "
        f"{preprocessing.registration}; {preprocessing.resolution:g} mm):",
        *_format_file_list([scan.relative_path for scan in usable_scans]),
    ]
    for reason, files in excluded_files.items():
        lines += [f"Would exclude {len(files)} file(s), {reason}", *_format_file_list(files)]
    if design:
        lines += [
            "Columns:",
            *(f"  {role}: {source}" for role, source in design.variables.sources.items()),
        ]
        lines += design.variables.notes
        counts = design.table.groupby(design.split).participant_id.nunique().to_dict()
        lines.append(f"Participants: {counts}")
        if design.cross_validated:
            lines[-1] += f"; metrics from {len(design.folds)} cross-validation folds"
    return lines


def _format_file_list(paths: list[str]) -> list[str]:
    """List the first of ``paths``, indented, and count the rest."""
    lines = [f"  {path}" for path in paths[:_MAX_LISTED_FILE_COUNT]]
    if remaining_count := len(paths) - len(lines):
        lines.append(f"  and {remaining_count} more")
    return lines


def _find_header_error(run: RunInputs, scan: Scan) -> str | None:
    try:
        image = open_scan(scan.path)
        if run.config.origin.tool != PETVAE:
            check_scan(
                image,
                scan.metadata,
                run.config.preprocessing_config.preprocessing,
                run.config.preprocessing_config.radiotracer,
            )
    except UnusableScan as error:
        return str(error)
    return None


def _estimate_core_seconds(run: RunInputs) -> float:
    settings = run.config.settings
    scans = run.selection.used_scans
    design = run.design
    preprocessor = Preprocessor.from_config(run.config)
    stale_count = sum(not preprocessor.get_matching_record(scan) for scan in scans)
    registration_seconds = _LINEAR_REGISTRATION_SECONDS
    if run.config.preprocessing_config.registration == "nonlinear":
        registration_seconds = _NONLINEAR_REGISTRATION_SECONDS
    seconds = stale_count * (registration_seconds + _SCORING_SECONDS)
    if design is None or run.config.external_model:
        return seconds
    analyses = settings.evaluation.analysis
    training = settings.training
    training_count = 0
    if settings.overwrite or not run.model:
        training_count += 1 + len(design.folds)
    if "ablation" in analyses:
        training_count += len(design.folds) if design.cross_validated else 1
    if "sweep" in analyses:
        training_count += _SWEEP_TRAINING_COUNT
    training_seconds = NETWORKS[training.network].estimate_cpu_seconds(len(scans), training.epochs)
    seconds += _GROUP_OVERHEAD_SECONDS
    seconds += training_count * _TRAINING_FRACTION * training_seconds
    if "compare" in analyses:
        veen_seconds = NETWORKS["veen"].estimate_cpu_seconds(len(scans), settings.extractors.epochs)
        seconds += _COMPARE_EPOCH_FACTOR * veen_seconds
    return seconds
