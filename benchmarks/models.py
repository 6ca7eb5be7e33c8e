"""Train the default model on a cached cohort in memory, without the workflows."""

import time
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.cohorts import load_cohort
from bids_petvae.clinical.conversion_events import DEFAULT_CONVERSION, find_conversions
from bids_petvae.clinical.targets import LatentTarget
from bids_petvae.clinical.variables import ClinicalVariables
from bids_petvae.config.settings import IntensitySettings, TrainingSettings
from bids_petvae.measures.base import StoredMeasure
from bids_petvae.measures.burden import Burden
from bids_petvae.measures.calibration import Calibration
from bids_petvae.measures.calibration_fitting import fit_calibration
from bids_petvae.measures.fitting_inputs import MeasureInputs
from bids_petvae.measures.registry import fit_measures
from bids_petvae.measures.subtype import Subtype
from bids_petvae.measures.uptake_norms import add_uptake_norms
from bids_petvae.model.biomarker_model import BiomarkerModel
from bids_petvae.model.fitting import fit_fold_network
from bids_petvae.model.manifest import Manifest
from bids_petvae.model.out_of_fold import compute_out_of_fold_latents
from bids_petvae.model.preprocessing_config import PreprocessingConfig
from bids_petvae.model.study_design import StudyDesign
from bids_petvae.networks.estimator import GuidedVAE
from bids_petvae.networks.training_cohort import TrainingCohort
from bids_petvae.preprocessing.intensity import (
    IntensityNormalizer,
    compute_mean_image,
    compute_mean_uptake,
)
from bids_petvae.simulation.design import CohortDesign
from bids_petvae.simulation.participants import draw_visits
from bids_petvae.space.anatomy import resample_anatomy_labels
from bids_petvae.space.grid import Grid
from bids_petvae.space.standard import compute_standard_uptake
from bids_petvae.space.target import SPACE, build_builtin_target, compute_brain_mask
from bids_petvae.space.volume_stacks import Volumes, VolumeSubset
from bids_petvae.stats.cross_validation import (
    DEFAULT_FOLD_COUNT,
    DEFAULT_FRACTIONS,
    make_fold_splits,
    make_inner_fold_splits,
    split_participants,
)

TARGETS = (LatentTarget("adas13", 1, True), LatentTarget("age", 1, False))
CLASSES = ("CN", "MCI", "AD")


@dataclass(frozen=True)
class ConcatenatedVolumes:
    """Two stacks of volumes that are indexed as one, without a copy."""

    first: np.ndarray
    second: np.ndarray

    def __len__(self) -> int:
        return len(self.first) + len(self.second)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        offset = len(self.first)
        return np.stack(
            [self.first[row] if row < offset else self.second[row - offset] for row in rows]
        )


def fit_normalizer(
    volumes: Volumes,
    method: str = IntensitySettings.intensity,
    match_resolution: bool = False,
    voxel_size_mm: float = 2,
) -> IntensityNormalizer:
    """Fit intensity normalization by ``method`` to ``volumes`` with voxels of ``voxel_size_mm``.

    With ``match_resolution``, it also matches each scan's resolution to the first 100 scans.
    """
    grid = Grid(voxel_size_mm)
    mask = compute_brain_mask(grid)
    if match_resolution:
        mean_image = compute_mean_image(volumes[np.arange(100)].astype(np.float32), mask, grid)
        mean_uptake = mean_image[mask].astype(np.float32)
        return IntensityNormalizer(method, 0, grid, mask, mean_uptake, None, mean_image)
    mean_uptake = compute_mean_uptake(volumes[np.arange(50)].astype(np.float32), mask)
    return IntensityNormalizer(method, 0, grid, mask, mean_uptake)


def build_training_cohort(
    volumes: Volumes, table: pd.DataFrame, normalizer: IntensityNormalizer
) -> TrainingCohort:
    """Apply ``normalizer`` to ``volumes``, with ADAS13 and age in ``table`` as the targets."""
    grid = normalizer.grid
    normalized = np.empty((len(table), *grid.shape), np.float16)
    for row in range(len(table)):
        normalized[row] = normalizer(volumes[np.array([row])][0])
    return TrainingCohort(
        normalized, table, TARGETS, CLASSES, normalizer.mask, grid.resolution, control="CN"
    )


def build_combined_cohort(
    designs: tuple[CohortDesign, CohortDesign],
    scratch_directory: Path,
    method: str = IntensitySettings.intensity,
) -> tuple[TrainingCohort, np.ndarray, np.ndarray]:
    """Concatenate the training and test ``designs`` in ``scratch_directory``.

    Return the cohort, normalized by ``method``, its split, and the rows of the test design.
    """
    training_volumes, training_table = load_cohort(designs[0], scratch_directory)
    test_volumes, test_table = load_cohort(designs[1], scratch_directory)
    test_table = test_table.assign(participant_id=test_table.participant_id + "b")
    table = pd.concat([training_table, test_table], ignore_index=True)
    volumes = ConcatenatedVolumes(training_volumes, test_volumes)
    cohort = build_training_cohort(volumes, table, fit_normalizer(volumes, method))
    training_split = split_participants(training_table, DEFAULT_FRACTIONS, 0)
    split = np.r_[training_split, ["test"] * len(test_table)]
    return cohort, split, np.arange(len(training_table), len(table))


def build_study_design(design: CohortDesign, truth: pd.DataFrame) -> StudyDesign:
    """Return the variables and splits of a default run on the scans ``truth`` of ``design``."""
    table = _add_scan_names(truth, design.seed).set_index("scan")
    visits = _add_scan_names(draw_visits(design), design.seed)
    visits["scan"] = visits.scan.astype(object).where(visits.scan.isin(table.index), None)
    variables = ClinicalVariables(table, TARGETS, (), (), None, "CN", CLASSES, "diagnosis", {}, [])
    variables = replace(variables, conversion=find_conversions(visits, *DEFAULT_CONVERSION))
    split = split_participants(table, DEFAULT_FRACTIONS, 0)
    folds = make_inner_fold_splits(table, split, DEFAULT_FOLD_COUNT, 0)
    return StudyDesign(variables, table, split, folds)


def time_default_training(cohort: TrainingCohort, split: np.ndarray) -> tuple[GuidedVAE, float]:
    """Train on ``cohort`` without the test rows of ``split``. Return the network and seconds."""
    rows = np.flatnonzero(split != "test")
    subset = replace(
        cohort, volumes=VolumeSubset(cohort.volumes, rows), table=cohort.table.iloc[rows]
    )
    start_time = time.perf_counter()
    vae, _ = subset.fit(TrainingSettings(), split[rows])
    return vae, time.perf_counter() - start_time


def train_model(
    cohort: TrainingCohort, normalizer: IntensityNormalizer, split: np.ndarray, seed: int = 0
) -> tuple[BiomarkerModel, np.ndarray]:
    """Return the calibrated model that ``group`` trains by default, and the out-of-fold latents.

    ``normalizer`` is the one that produced ``cohort``, ``split`` labels its rows, and ``seed``
    seeds the folds and the training.
    """
    training = TrainingSettings(random_seed=seed)
    grid = normalizer.grid
    if "test" in split:
        folds = make_inner_fold_splits(cohort.table, split, DEFAULT_FOLD_COUNT, seed)
    else:
        folds = make_fold_splits(cohort.table, DEFAULT_FOLD_COUNT, seed)
    vae, network_latents = cohort.fit(training, split)
    fold_results = [fit_fold_network(cohort, training, fold, baseline=False) for fold in folds]
    latents, *_ = compute_out_of_fold_latents(split, network_latents, fold_results)
    config = PreprocessingConfig("raw", "FDG", SPACE, "affine", grid.resolution, None)
    # The model is never saved, and scoring reads neither its scaling record nor its card.
    unused: Any = {}
    manifest = Manifest(
        "", config, unused, training, TARGETS, "diagnosis", "CN", CLASSES, [], unused, {}
    )
    calibration = fit_calibration(
        cohort, vae, network_latents, split, "CN", latents, resample_anatomy_labels(grid)
    )
    calibration = add_control_norms(calibration, cohort, normalizer.grid)
    target = build_builtin_target()
    model = BiomarkerModel(manifest, target, np.eye(4), normalizer, vae, calibration)
    return replace(model, measures=_fit_disease_measures(cohort, grid, seed)), latents


def _fit_disease_measures(
    cohort: TrainingCohort, grid: Grid, seed: int
) -> tuple[StoredMeasure, ...]:
    """Fit the burden and the subtypes of ``cohort``, on ``grid``, with folds from ``seed``."""
    rows = range(len(cohort.table))
    uptake = [compute_standard_uptake(cohort.volumes[[row]][0], grid, np.eye(4)) for row in rows]
    table = cohort.table.set_axis(
        [f"{cohort.table.participant_id.iloc[row]}_{row}" for row in rows]
    )
    variables = SimpleNamespace(control="CN", classes=cohort.classes, guides=cohort.guides)
    design: Any = SimpleNamespace(table=table, variables=variables)
    inputs = MeasureInputs(design, np.array(uptake), np.empty((len(table), 0)), seed)
    return fit_measures(inputs, [Burden, Subtype])[0]


def add_control_norms(calibration: Calibration, cohort: TrainingCohort, grid: Grid) -> Calibration:
    """Add to ``calibration`` the uptake norms of the controls of ``cohort``, on ``grid``."""
    rows = np.flatnonzero(cohort.table.diagnosis == "CN")
    volumes = VolumeSubset(cohort.volumes, rows)
    uptake = np.array(
        [compute_standard_uptake(volumes[[row]][0], grid, np.eye(4)) for row in range(len(rows))]
    )
    variables = SimpleNamespace(control="CN")
    design: Any = SimpleNamespace(table=cohort.table.iloc[rows], variables=variables)
    inputs = MeasureInputs(design, uptake, np.empty((len(rows), 0)), 0)
    return add_uptake_norms(calibration, inputs, volumes, cohort.mask)


def _add_scan_names(visits: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Name the participants and scans of ``visits`` uniquely across cohorts, by ``seed``."""
    participant_ids = f"{seed}-" + visits.participant_id
    return visits.assign(
        participant_id=participant_ids,
        scan=participant_ids + "_" + visits.session_id,
        years=visits.visit.astype(float),
    )
