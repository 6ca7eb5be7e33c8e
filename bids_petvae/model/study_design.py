"""The study design: the clinical variables in use, and who trains and who tests the model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from bids_petvae.clinical.conversion_events import (
    DEFAULT_CONVERSION,
    check_conversion,
    find_conversions,
)
from bids_petvae.clinical.follow_up import build_follow_up_table
from bids_petvae.clinical.join import ClinicalData
from bids_petvae.clinical.trial_arms import read_trial_arms
from bids_petvae.clinical.variables import ClinicalVariables, select_variables
from bids_petvae.config.networks import NETWORKS
from bids_petvae.config.settings import ColumnSettings, Settings, TrainingSettings
from bids_petvae.errors import DataError, UsageError
from bids_petvae.io.entities import format_truncated_list
from bids_petvae.io.scans import Scan
from bids_petvae.model.design_checks import check_analyses, check_external_options, check_targets
from bids_petvae.model.hold_out import assign_inner_folds, assign_splits
from bids_petvae.model.manifest import Manifest
from bids_petvae.model.trial_checks import check_trial
from bids_petvae.stats.cross_validation import MIN_PARTICIPANT_COUNT

MIN_EXTERNAL_PARTICIPANT_COUNT = 5
PARTICIPANTS_PER_LATENT = 3


@dataclass(frozen=True)
class StudyDesign:
    """The clinical ``variables`` in use, and the assignment of scans to splits.

    Attributes
    ----------
    table
        One row per scan, in visit order. ``label`` is the BIDS label. ``participant_id`` is the
        same, except that duplicate subjects share the first of their labels.
    split
        Each scan's split for the saved network.
    folds
        The split of each further training, whose test participants get their latents from it.
    cross_validated
        Whether the folds test all participants and give the reported metrics. Otherwise they
        partition the saved network's training and validation participants.
    """

    variables: ClinicalVariables
    table: pd.DataFrame
    split: np.ndarray
    folds: list[np.ndarray]
    cross_validated: bool = False

    @property
    def site_column(self) -> str:
        """The ``--harmonize`` column, or else ``site``."""
        return self.variables.harmonize or "site"

    @property
    def sites(self) -> dict[str, str]:
        """Each scan's known label in ``site_column``."""
        return self.table[self.site_column].dropna().astype(str).to_dict()

    def limit_training_settings(self, requested: TrainingSettings) -> TrainingSettings:
        """Limit the ``requested`` latents, so that their stored maps cannot span the scans."""
        train_count = self.table.participant_id[self.split == "train"].nunique()
        maximum = max(len(self.variables.guides), train_count // PARTICIPANTS_PER_LATENT)
        if not NETWORKS[requested.network].stores_map_per_latent:
            return requested
        return replace(requested, latent_dim=min(requested.latent_dim, maximum))

    def check_split_coverage(self) -> None:
        """Raise ``DataError`` if the ``--split`` file omits a participant."""
        if unlisted := sorted(set(self.table.participant_id[self.split == "new"])):
            raise DataError(
                f"The --split file does not list {format_truncated_list(unlisted)}. Add them, or "
                "--exclude them.",
                code="split_file_incomplete",
                participants=unlisted,
            )


@dataclass(frozen=True)
class TrainingSummary:
    """The record of a training. It identifies participants, so it is stored outside the model.

    Attributes
    ----------
    split
        Each scan's split.
    has_local_norms
        Whether the model's norms come from this cohort.
    tables
        ``readings`` has each scan's latents and ridge regression predictions, and ``fold0`` onwards
        the same for each cross-validation fold. ``history`` has the loss. ``out_of_fold`` has
        scores from fits without the participant, which replace the model's own. ``sites``
        has ``StudyDesign.sites``, under the name of their column.
    duplicate_subjects
        The participant that each duplicate label was merged with.
    fold_by_label
        For each label that the saved network was fitted to, the fold whose network was not.
    """

    split: Mapping[str, str]
    has_local_norms: bool
    tables: Mapping[str, dict]
    duplicate_subjects: Mapping[str, str] = field(default_factory=dict)
    fold_by_label: Mapping[str, int] = field(default_factory=dict)

    def get_table(self, name: str) -> pd.DataFrame:
        """Return the entry ``name`` of ``tables`` as a data frame."""
        return pd.DataFrame(**self.tables[name])

    def get_sites(self, table: pd.DataFrame) -> dict[str, str]:
        """Return each scan's site label in the training, or for a new scan that in ``table``."""
        if "sites" not in self.tables:
            return table.site.dropna().astype(str).to_dict()
        stored_sites = self.get_table("sites").iloc[:, 0]
        new_rows = table[~table.index.isin(list(self.split))]
        new_sites = new_rows.get(stored_sites.name, pd.Series()).dropna().astype(str)
        return new_sites.to_dict() | stored_sites.to_dict()


def check_participant_count(count: int, source: object, external: bool) -> None:
    """Require ``count`` participants in ``source`` to suffice, for an ``external`` model or not."""
    minimum = MIN_EXTERNAL_PARTICIPANT_COUNT if external else MIN_PARTICIPANT_COUNT
    if count < minimum:
        raise DataError(
            f"{source} has usable scans of {count} participants, and group requires at least "
            f"{minimum}. Add participants, or score these with participant --model.",
            code="too_few_participants",
            actual=count,
            minimum=minimum,
        )


def read_variables(
    columns: ColumnSettings,
    manifest: Manifest | None,
    clinical: ClinicalData,
    scans: Sequence[Scan],
) -> ClinicalVariables:
    """Read ``columns``, or those of a model's ``manifest``, from ``clinical`` for ``scans``."""
    requested_conversion = columns.conversion
    if manifest:
        columns = _select_model_columns(columns, manifest, clinical)
    variables = select_variables(clinical, scans, columns, required=manifest is None)
    if manifest and manifest.control:  # this cohort may have another name for the controls
        diagnosis = variables.table.diagnosis.replace({variables.control: manifest.control})
        variables = replace(variables, table=variables.table.assign(diagnosis=diagnosis))
    if columns.treatment:
        variables = replace(variables, trial=read_trial_arms(clinical, *columns.treatment))
    visits = build_follow_up_table(clinical, variables)
    if requested_conversion:
        check_conversion(visits.diagnosis.dropna(), *requested_conversion)
    start, end = requested_conversion or (manifest and manifest.conversion) or DEFAULT_CONVERSION
    return replace(variables, conversion=find_conversions(visits, start, end))


def build_study_design(
    settings: Settings,
    variables: ClinicalVariables,
    external: bool,
    duplicate_subjects: Mapping[str, str],
) -> StudyDesign:
    """Merge ``duplicate_subjects`` in ``variables``, and split the cohort as ``settings`` ask.

    An ``external`` design evaluates a given model, and has no split.
    """
    labels = variables.table.participant_id
    table = variables.table.assign(label=labels, participant_id=labels.replace(duplicate_subjects))
    table = table.sort_values(["participant_id", "label", "visit_index"])
    source = f"{settings.bids_dir}, with the labels that are one brain merged,"
    check_participant_count(table.participant_id.nunique(), source, external)
    if variables.trial:
        check_trial(variables.trial, variables, table)
    if external:
        check_external_options(settings)
        return StudyDesign(variables, table, np.full(len(table), "external", object), [])
    targets = variables.guides
    if settings.training.latent_dim < len(targets):
        raise UsageError(
            f"--latent-dim must be at least the {len(targets)} guides; it is "
            f"{settings.training.latent_dim}. Raise it, or name fewer guides.",
            code="too_few_latents",
            actual=settings.training.latent_dim,
            minimum=len(targets),
        )
    split, folds = assign_splits(settings, table)
    cross_validated = bool(folds)
    check_targets(targets, table, [split, *folds])
    if targets and not cross_validated:
        folds = assign_inner_folds(settings, table, split, targets)
    check_analyses(settings, variables, table)
    return StudyDesign(variables, table, split, folds, cross_validated)


def _select_model_columns(
    columns: ColumnSettings, manifest: Manifest, clinical: ClinicalData
) -> ColumnSettings:
    """Combine the guides and classes of ``manifest`` with the user's other ``columns``."""
    model_diagnosis_column = clinical.find_column(manifest.diagnosis_column or "")
    if columns.treatment and clinical.find_column(columns.treatment[0]) == model_diagnosis_column:
        model_diagnosis_column = None
    columns = ColumnSettings(
        guide=tuple(guide.option for guide in manifest.guides) or ("none",),
        diagnosis_column=columns.diagnosis_column or model_diagnosis_column,
        control=columns.control or manifest.control,
        classes=manifest.classes,
        biomarker=columns.biomarker,
        covariate=columns.covariate,
        subgroup=columns.subgroup,
        treatment=columns.treatment,
    )
    names = [name for option in columns.biomarker for name in option.split("/")]
    names += [*columns.covariate, *columns.subgroup]
    for name in filter(None, (*names, columns.diagnosis_column)):
        clinical.get_labels(name)  # raises if a column that the user named does not exist
    return columns
