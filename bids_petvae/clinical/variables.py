"""Assign roles to clinical columns: diagnosis, targets, biomarkers and covariates."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bids_petvae.clinical import diagnoses
from bids_petvae.clinical.ages import AGE_COLUMNS, compute_ages
from bids_petvae.clinical.builder import TableBuilder
from bids_petvae.clinical.cells import SEX_LABELS, is_numeric_text, parse_plain_number
from bids_petvae.clinical.conversion_events import DEFAULT_CONVERSION, ConversionEvents
from bids_petvae.clinical.diagnoses import DIAGNOSIS_COLUMNS
from bids_petvae.clinical.join import ClinicalData
from bids_petvae.clinical.target_selection import add_targets
from bids_petvae.clinical.targets import LatentTarget
from bids_petvae.clinical.trial_arms import TrialArms
from bids_petvae.clinical.visits import compute_scan_years, compute_visit_indices
from bids_petvae.config.settings import NO_HARMONIZATION, ColumnSettings
from bids_petvae.errors import DataError, UsageError
from bids_petvae.io.entities import format_truncated_list
from bids_petvae.io.scans import Scan
from bids_petvae.io.tables import normalize_column_name

BRAIN_VOLUME_COLUMN = "adni_brain_vol"
_PTGENDER_CODES = {"1": "M", "2": "F"}  # ADNI's and AIBL's coding


@dataclass(frozen=True)
class ClinicalVariables:
    """The clinical variables of a study.

    Attributes
    ----------
    table
        One row per scan, in the given order and indexed by name. It always has ``participant_id``,
        ``session_id``, ``diagnosis``, ``age``, ``sex``, ``site``, ``years`` (since the first scan)
        and ``visit_index`` (0 for that scan). A column follows for each guide, biomarker,
        covariate and subgroup, and for ``harmonize``.
    classes
        The diagnoses, starting with ``control``.
    sources
        The source column and file of each column of ``table``.
    conversion
        The outcomes at follow-up visits. Only the group level reads them.
    trial
        The arms of ``--treatment``. Only analyses read them, never a fit.
    """

    table: pd.DataFrame
    guides: tuple[LatentTarget, ...]
    biomarkers: tuple[str, ...]
    covariates: tuple[str, ...]
    harmonize: str | None
    control: str | None
    classes: tuple[str, ...]
    diagnosis_column: str | None
    sources: dict[str, str]
    notes: list[str]
    subgroups: tuple[str, ...] = ()
    conversion: ConversionEvents = ConversionEvents(*DEFAULT_CONVERSION, ())
    trial: TrialArms | None = None


def select_variables(
    clinical: ClinicalData, scans: Sequence[Scan], columns: ColumnSettings, required: bool = True
) -> ClinicalVariables:
    """Read the ``columns`` that the user named, or the defaults, from ``clinical`` for ``scans``.

    Without ``required``, as when a trained model scores new patients, an absent column or class is
    missing data instead of an error, and each diagnosis takes the spelling of the matching class in
    ``columns``.
    """
    builder = TableBuilder(clinical.select_scans(scans), required)
    builder.add_column(
        "participant_id", builder.make_text_series(scan.participant_id for scan in scans)
    )
    builder.add_column("session_id", builder.make_text_series(scan.session_id for scan in scans))
    diagnosis_column = _add_diagnosis(builder, columns)
    _add_demographics(builder, scans)
    control, classes = _select_classes(builder, columns, diagnosis_column)
    guides = add_targets(builder, columns.guide, control)
    biomarker_options = columns.biomarker or _list_adni_biomarkers(builder)
    biomarkers = [_add_biomarker(builder, option) for option in biomarker_options]
    harmonize = None
    if columns.harmonize and columns.harmonize != NO_HARMONIZATION:
        harmonize = normalize_column_name(columns.harmonize)
        builder.add_column(harmonize, builder.get_labels(harmonize), harmonize)
        builder.check_varies(harmonize, "--harmonize")
    covariates = [_add_covariate(builder, column, "--covariate") for column in columns.covariate]
    subgroups = [_add_covariate(builder, column, "--subgroup") for column in columns.subgroup]
    return ClinicalVariables(
        table=pd.DataFrame(builder.table),
        guides=guides,
        biomarkers=tuple(dict.fromkeys(biomarkers)),
        covariates=tuple(dict.fromkeys(covariates)),
        harmonize=harmonize,
        control=control,
        classes=classes,
        diagnosis_column=diagnosis_column,
        sources=builder.sources,
        notes=list(dict.fromkeys(builder.clinical.notes + builder.notes)),
        subgroups=tuple(dict.fromkeys(subgroups)),
    )


def _add_diagnosis(builder: TableBuilder, columns: ColumnSettings) -> str | None:
    """Add each scan's class, and return the name of the source column."""
    if columns.diagnosis_column:
        column: str | None = normalize_column_name(columns.diagnosis_column)
    else:
        arm_column = columns.treatment and normalize_column_name(columns.treatment[0])
        candidates = [name for name in DIAGNOSIS_COLUMNS if name != arm_column]
        column = builder.find_first_column(candidates)
    if column is None:
        builder.notes.append(
            f"No diagnosis ({', '.join(DIAGNOSIS_COLUMNS)}) was found; "
            "--diagnosis-column names another column."
        )
    labels = builder.get_raw_labels(column)
    known_labels = labels.dropna().tolist()
    requested = list(columns.classes)
    if columns.control and (builder.required or not _find_class(columns.control, requested)):
        requested.append(columns.control)
    if builder.required:
        requested = _get_table_spellings(requested, known_labels)
        class_by_label = diagnoses.map_labels_to_classes(known_labels, requested)
        _check_numeric_labels(builder, column, class_by_label, requested)
    else:
        class_by_label = diagnoses.match_classes(known_labels, requested)
    classes = sorted(filter(None, set(class_by_label.values())))
    unmatched = [name for name in classes if name not in requested]
    if columns.classes and not builder.required and unmatched:
        builder.notes.append(
            f"In {column}, {format_truncated_list(unmatched)} match none of "
            f"{format_truncated_list(requested, 12)}."
        )
    if ambiguity := diagnoses.describe_class_ambiguity([*classes, *requested]):
        builder.notes.append(f"In {column}, {ambiguity}")
    builder.add_column("diagnosis", builder.rename_labels(labels, class_by_label, column), column)
    return column


def _get_table_spellings(names: Sequence[str], labels: Sequence[str]) -> list[str]:
    """Return the canonical spelling in ``labels`` of each of ``names`` that occurs there."""
    spellings = {
        diagnoses.normalize_spelling(spelling): spelling
        for spelling in diagnoses.select_canonical_spellings(labels).values()
    }
    return [spellings[key] for key in map(diagnoses.normalize_spelling, names) if key in spellings]


def _check_numeric_labels(
    builder: TableBuilder,
    column: str | None,
    class_by_label: Mapping[str, str | None],
    requested: Sequence[str],
) -> None:
    """Reject unrequested numbers among diagnosis names, since a number may encode one of them."""
    unrequested = {
        label: name for label, name in class_by_label.items() if name and name not in requested
    }
    codes = [label for label in unrequested if math.isfinite(parse_plain_number(label))]
    names = [
        name for name in (*unrequested.values(), *requested) if math.isnan(parse_plain_number(name))
    ]
    if codes and names:
        cells = filter(None, builder.clinical.get_cells(str(column)))
        first_cell = next(cell for cell in cells if cell.get_label() in codes)
        raise DataError(
            f"{first_cell.location}: the column mixes the numbers {format_truncated_list(codes)} "
            f"with the names {format_truncated_list(names)}, which they may encode. Write names "
            "throughout, or n/a for no diagnosis.",
            code="mixed_diagnosis_coding",
            cell=first_cell,
            numbers=codes,
            names=names,
        )


def _find_class(label: str, classes: Sequence[str]) -> str | None:
    """Return the one of ``classes`` that ``label`` denotes, if any."""
    name = diagnoses.map_labels_to_classes([label], classes)[label]
    return name if name in classes else None


def _add_demographics(builder: TableBuilder, scans: Sequence[Scan]) -> None:
    """Add age, sex, site, visit time and visit index, which the table always has."""
    clinical = builder.clinical
    age_column = builder.find_first_column(AGE_COLUMNS) or "age"
    builder.add_column("age", compute_ages(clinical), *dict.fromkeys(["age", age_column]))
    sex_column = builder.find_first_column(["sex", "gender", "ptgender"])
    site_column = builder.find_first_column(["site"])
    builder.add_column("sex", _read_sexes(builder, sex_column), sex_column or "sex")
    builder.add_column("site", builder.get_labels(site_column), site_column or "site")
    years = compute_scan_years(clinical.times, scans, builder.table["age"])
    builder.add_column("years", years)
    builder.add_column("visit_index", compute_visit_indices(builder.table["participant_id"], years))


def _read_sexes(builder: TableBuilder, column: str | None) -> pd.Series:
    """Return ``column`` as ``F`` and ``M``. Other labels are unchanged, with a note."""
    labels = builder.get_labels(column)
    sex_by_spelling = SEX_LABELS | (
        _PTGENDER_CODES if builder.clinical.find_column("ptgender") else {}
    )
    missing_codes = diagnoses.find_missing_code_labels(labels.dropna().tolist())
    sexes = builder.make_text_series(
        None
        if label is None or label in missing_codes
        else sex_by_spelling.get(diagnoses.normalize_spelling(label), label)
        for label in labels
    )
    if other_labels := sorted(set(sexes) - {"F", "M", None}):
        builder.notes.append(
            f"{column} has values other than F and M, which are unchanged: "
            f"{format_truncated_list(other_labels)}."
        )
    return sexes


def _select_classes(
    builder: TableBuilder, columns: ColumnSettings, column: str | None
) -> tuple[str | None, tuple[str, ...]]:
    """Return the control class, and all classes with the control first."""
    available = sorted(set(builder.table["diagnosis"].dropna()))

    def resolve_class(label: str, option: str) -> str:
        if not builder.required:
            return _find_class(label, columns.classes) or label
        if name := _find_class(label, available):
            return name
        remedy = "name its column with --diagnosis-column"
        if column:
            remedy = f"{column} contains {format_truncated_list(available, 12) or 'no value'}"
        raise UsageError(
            f"{option} {label}: no selected scan has this diagnosis; {remedy}.",
            code="diagnosis_not_found",
            option=option,
            expected=label,
            available=available,
        )

    if columns.diagnosis_column and builder.required and not available:
        builder.check_varies("diagnosis", "--diagnosis-column")
    control = _find_class(diagnoses.CONTROL, available)
    if columns.control:
        control = resolve_class(columns.control, "--control")
    classes = [resolve_class(label, "--classes") for label in columns.classes]
    classes = classes or diagnoses.sort_classes(available)
    if control is None:
        if available:
            builder.notes.append(
                f"No control class among {format_truncated_list(classes)}; --control names one."
            )
        return None, tuple(dict.fromkeys(classes))
    if columns.classes and control not in classes:
        builder.notes.append(f"The control class {control} is added to --classes.")
    return control, tuple(dict.fromkeys([control, *classes]))


def _list_adni_biomarkers(builder: TableBuilder) -> list[str]:
    """Return ADNI's FDG score and regional volumes, as fractions of brain volume if available."""
    columns = sorted(builder.clinical.columns)
    volumes = [name for name in columns if name.startswith("adni_") and name.endswith("_vol")]
    numeric_columns = []
    for column in [*volumes, "adni_fdg"]:
        try:
            if builder.has_values(column) and builder.get_numbers(column).notna().any():
                numeric_columns.append(column)
        except DataError as error:
            builder.notes.append(f"{column} is not used as a biomarker: {error}")
    if BRAIN_VOLUME_COLUMN not in numeric_columns:
        return numeric_columns
    return [
        f"{column}/{BRAIN_VOLUME_COLUMN}" if column in volumes else column
        for column in numeric_columns
        if column != BRAIN_VOLUME_COLUMN
    ]


def _add_biomarker(builder: TableBuilder, option: str) -> str:
    """Add the column or ratio of columns that ``option`` names, and return its name."""
    operands = [option] if builder.clinical.find_column(option) else option.split("/")
    columns = list(map(normalize_column_name, operands))
    if len(columns) > 2:
        raise UsageError(
            f"--biomarker {option} names {len(columns)} columns. Give COLUMN or COLUMN/COLUMN.",
            code="invalid_biomarker",
            actual=option,
        )
    values = builder.get_numbers(columns[0])
    if len(columns) == 2:
        values = values / builder.get_numbers(columns[1]).replace(0.0, np.nan)
    name = "/".join(columns)
    if name not in builder.table or len(columns) == 1:
        builder.add_column(name, values, *columns)
    if values.isna().all():
        builder.notes.append(f"The biomarker {name} has no value for any selected scan.")
    return name


def _add_covariate(builder: TableBuilder, column: str, option: str) -> str:
    """Add ``column`` and return its name. If most values are numeric, any other is an error."""
    name = normalize_column_name(column)
    if name not in builder.table:
        numeric_flags = [is_numeric_text(label) for label in builder.get_raw_labels(name).dropna()]
        is_numeric = 2 * sum(numeric_flags) >= len(numeric_flags)
        values = builder.get_numbers(name) if is_numeric else builder.get_labels(name)
        builder.add_column(name, values, name)
    elif name not in ("participant_id", "session_id") and builder.clinical.find_column(name):
        builder.add_column(name, builder.table[name], name)
    builder.check_varies(name, option)
    return name
