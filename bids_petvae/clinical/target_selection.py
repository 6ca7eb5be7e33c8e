"""Select the supervision targets of a study, from ``--guide`` or by their coverage."""

from collections.abc import Sequence
from itertools import takewhile

import pandas as pd

from bids_petvae.clinical.builder import TableBuilder
from bids_petvae.clinical.diagnoses import count_diseases, normalize_spelling
from bids_petvae.clinical.join import ClinicalData
from bids_petvae.clinical.scales import get_scale
from bids_petvae.clinical.targets import (
    DIAGNOSIS_GUIDE,
    PATIENT_COLUMN,
    PATIENT_TARGET,
    SEVERITY_COLUMNS,
    LatentTarget,
    get_severity_score,
    parse_guide,
    remove_diagnosis,
)
from bids_petvae.config.settings import MIN_SUPERVISED_PARTICIPANT_COUNT
from bids_petvae.errors import DataError, UsageError
from bids_petvae.io.entities import format_truncated_list
from bids_petvae.io.tables import normalize_column_name

# A default severity score needs this fraction of the participants of the best-covered score.
MIN_COVERAGE_FRACTION = 0.8
# Age is not a default target if more than this fraction of participants have the same age.
MAX_MODAL_AGE_FRACTION = 0.8
# Supervision by diagnosis needs this many controls, and as many patients.
MIN_GROUP_SIZE = 5
# A score that fewer than this fraction of the participants have is combined with the diagnosis.
MIN_SCORED_FRACTION = 0.5


def add_targets(
    builder: TableBuilder, options: Sequence[str] | None, control: str | None
) -> tuple[LatentTarget, ...]:
    """Add the targets in the ``--guide`` values ``options``, or the defaults, to ``builder``.

    ``control`` is the diagnosis of the controls.
    """
    options = options or _select_default_options(builder, control)
    if "none" in map(normalize_column_name, options):
        if len(options) > 1:
            raise UsageError(
                f"--guide {' '.join(options)}: none requests an unsupervised VAE; give it alone.",
                code="guide_none_not_alone",
                actual=options,
            )
        return ()
    targets = tuple(
        parse_guide(option, is_first=index == 0) for index, option in enumerate(options)
    )
    if len({target.name for target in targets}) < len(targets):
        raise UsageError(
            f"--guide {' '.join(options)} names a column twice; give each once.",
            code="duplicate_guide",
            actual=options,
        )
    if any(target.uses_diagnosis for target in targets):
        _add_patient_column(builder, control)
    for target in targets:
        if not target.is_score:
            continue
        if target.name != "age" or builder.table["age"].isna().all():
            builder.add_column(target.name, builder.get_numbers(target.name), target.name)
        builder.check_varies(target.name, "--guide")
    is_undeclared = bool(targets) and targets[0].is_score and not targets[0].severity
    if builder.required and is_undeclared and not get_scale(targets[0].name):
        name = targets[0].name
        builder.notes.append(
            f"{name} is not a known severity scale, so z0 is not called severity. If it is one, "
            f"give --guide {name}:severity, or {name}:-1:severity if higher is better."
        )
    return targets


def is_other_default(
    stored: tuple[LatentTarget, ...], default: tuple[LatentTarget, ...], clinical: ClinicalData
) -> bool:
    """Return whether a model's ``stored`` targets are another default choice than ``default``.

    The use of the diagnosis depends on the cohort and on the release, and is no reason to reject
    the model. Release 0.2.0 also used age alone, and a score in ``clinical`` that is too sparse.
    """
    if stored == default:
        return False
    if not default:
        return [target.name for target in stored] == ["age"]
    score = get_severity_score(stored)
    if score and default[0] == PATIENT_TARGET:
        return bool(clinical.find_column(score.name)) and stored[1:] == default[1:]
    return remove_diagnosis(stored) == remove_diagnosis(default)


def encode_patient_status(diagnoses: pd.Series, control: str | None) -> pd.Series:
    """Return 0 where ``diagnoses`` is ``control`` and 1 elsewhere, or NaN if either is missing."""
    return diagnoses.ne(control).astype(float).where(diagnoses.notna() & (control is not None))


def has_diagnosis_groups(table: pd.DataFrame, control: str | None) -> bool:
    """Return whether ``table`` has ``MIN_GROUP_SIZE`` of both the class ``control`` and others."""
    return min(_count_groups(table, control)) >= MIN_GROUP_SIZE


def _count_groups(table: pd.DataFrame, control: str | None) -> tuple[int, int]:
    """Count the controls and the patients in ``table``, by their first diagnosis."""
    diagnoses = table.groupby("participant_id").diagnosis.first()
    is_patient = encode_patient_status(diagnoses, control)
    return int((is_patient == 0).sum()), int((is_patient == 1).sum())


def _add_patient_column(builder: TableBuilder, control: str | None) -> None:
    table = pd.DataFrame(builder.table)
    if builder.required and not has_diagnosis_groups(table, control):
        control_count, patient_count = _count_groups(table, control)
        raise DataError(
            f"--guide {DIAGNOSIS_GUIDE} requires {MIN_GROUP_SIZE} controls and {MIN_GROUP_SIZE} "
            f"patients; there are {control_count} and {patient_count}. Name the diagnoses with "
            "--diagnosis-column and --control, or choose another guide.",
            code="too_few_diagnoses",
            control_count=control_count,
            patient_count=patient_count,
            minimum=MIN_GROUP_SIZE,
        )
    builder.add_column(PATIENT_COLUMN, encode_patient_status(table.diagnosis, control))


def _select_default_options(builder: TableBuilder, control: str | None) -> list[str]:
    """Return the ``--guide`` value for severity, then ``age`` if it is usable.

    Without a severity guide the model is unsupervised, so that z0 is never age.
    """
    severity_option = _select_severity_option(builder, control)
    if severity_option is None:
        builder.notes.append(
            "The model is unsupervised, since it has neither a severity score nor "
            f"{MIN_GROUP_SIZE} controls and {MIN_GROUP_SIZE} patients; --guide names a guide."
        )
        return ["none"]
    return [severity_option, "age"] if _is_age_usable(builder) else [severity_option]


def _select_severity_option(builder: TableBuilder, control: str | None) -> str | None:
    """Return the severity score, with the diagnosis if the score alone would not suffice."""
    column = _select_severity_column(builder)
    table = pd.DataFrame(builder.table)
    if not has_diagnosis_groups(table, control):
        return column
    scored_count = _count_participants(builder, column) if column else 0
    is_sparse = scored_count < MIN_SCORED_FRACTION * table.participant_id.nunique()
    if is_sparse and scored_count < 3 * MIN_SUPERVISED_PARTICIPANT_COUNT:
        builder.notes.append("The diagnosis supervises z0, since there is no usable score.")
        return DIAGNOSIS_GUIDE
    class_sizes = table.groupby("participant_id").diagnosis.first().value_counts()
    if count_diseases(class_sizes.index[class_sizes >= MIN_GROUP_SIZE], control) > 1:
        reason = "there are several diseases"
    elif is_sparse:
        reason = f"only {scored_count} participants have {column}"
    else:
        return column
    builder.notes.append(f"The diagnosis supervises z0 together with {column}, since {reason}.")
    return f"{DIAGNOSIS_GUIDE}+{column}"


def _select_severity_column(builder: TableBuilder) -> str | None:
    """Return the first of ``SEVERITY_COLUMNS`` whose coverage is near the highest."""
    clinical = builder.clinical
    counts = _count_severity_coverage(builder)
    min_count = max(MIN_COVERAGE_FRACTION * max(counts.values(), default=0), 1)
    selected = next((column for column, count in counts.items() if count >= min_count), None)
    skipped_scales = list(
        takewhile(
            lambda scale: not selected or clinical.find_column(scale) != selected, SEVERITY_COLUMNS
        )
    )
    builder.report_baseline_columns(skipped_scales)
    if selected is None:
        builder.notes.append(
            f"No severity score ({', '.join(SEVERITY_COLUMNS)}) was found; --guide names another."
        )
        return None
    skipped_columns = filter(None, map(clinical.find_column, skipped_scales))
    sparse_columns = [
        f"{column} ({counts[column]})" for column in skipped_columns if counts[column]
    ]
    if sparse_columns:
        builder.notes.append(
            f"{selected} supervises z0, since more participants have it ({counts[selected]}) than "
            f"{format_truncated_list(sparse_columns)}."
        )
    return selected


def _count_severity_coverage(builder: TableBuilder) -> dict[str, int]:
    """Count the participants with each severity column that could be selected."""
    participant_count = builder.table["participant_id"].nunique()
    counts: dict[str, int] = {}
    for column in filter(None, map(builder.clinical.find_column, SEVERITY_COLUMNS)):
        counts[column] = _count_participants(builder, column)
        is_complete = max(counts.values()) == participant_count
        first_count = next(iter(counts.values()))
        if is_complete or first_count >= MIN_COVERAGE_FRACTION * participant_count:
            break  # No later column can be selected, so its cells need not be valid.
    return counts


def _count_participants(builder: TableBuilder, column: str) -> int:
    """Count the participants with a value in ``column``. A constant column counts as 0."""
    cells = builder.clinical.get_cells(column)
    if builder.required and len({normalize_spelling(cell.text) for cell in cells if cell}) == 1:
        builder.notes.append(f"{column} is not used as a guide, since it has only one value.")
        return 0
    pairs = zip(builder.table["participant_id"], cells, strict=True)
    return len({participant_id for participant_id, cell in pairs if cell})


def _is_age_usable(builder: TableBuilder) -> bool:
    """Return whether enough participants have an age, and it varies among their first scans."""
    ages = builder.table["age"].groupby(builder.table["participant_id"]).min()
    known_ages = ages.dropna().round(1)
    if known_ages.empty or not builder.required:
        return not known_ages.empty
    is_sparse = len(known_ages) < min(3 * MIN_SUPERVISED_PARTICIPANT_COUNT, len(ages) / 2)
    if is_sparse or known_ages.value_counts(normalize=True).max() > MAX_MODAL_AGE_FRACTION:
        builder.notes.append(
            f"age is not used as a guide, since it has {known_ages.nunique()} distinct value(s) in "
            f"{len(known_ages)} of {len(ages)} participants."
        )
        return False
    return True
