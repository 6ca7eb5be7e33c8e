"""The default model on a heterogeneous simulated disease, against ridge regression.

python -m benchmarks.disease --anatomy FDG.nii.gz --scratch DIR [EXPERIMENT ...]

Each of three cohorts trains a model in turn, which is tested on the next cohort.
"""

import argparse
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
from scipy import ndimage
from sklearn.metrics import adjusted_rand_score

from benchmarks.cohorts import CLEAR_DISEASE_SEVERITY, get_cache_path, load_cohort
from benchmarks.metrics import compute_pearson_r
from benchmarks.models import build_training_cohort, fit_normalizer, train_model
from benchmarks.options import build_cohort_parser
from bids_petvae.config.settings import TrainingSettings
from bids_petvae.model.biomarker_model import BiomarkerModel
from bids_petvae.model.validation import check_calibration
from bids_petvae.networks.training_cohort import TrainingCohort
from bids_petvae.preprocessing.intensity import IntensityNormalizer
from bids_petvae.simulation.design import CohortDesign
from bids_petvae.simulation.scanner import compute_true_loss
from bids_petvae.space.grid import Grid
from bids_petvae.space.smoothing import FWHM_PER_SIGMA
from bids_petvae.space.standard import STANDARD_GRID, get_standard_mask, resample_to_standard
from bids_petvae.space.volume_stacks import VolumeSubset, unmask_values
from bids_petvae.stats.cross_validation import (
    DEFAULT_FRACTIONS,
    select_first_scans,
    split_participants,
)

TEST_PARTICIPANT_COUNT = 450
SMALL_COHORT_CONTROL_COUNT = 12
SMALL_COHORT_PATIENT_COUNT = 48
MIN_LATERALIZED_ASYMMETRY = 0.25
MAX_DISEASED_VOXEL_CHANGE = -0.05  # true relative change in uptake
VOXEL_SIZE_MM = STANDARD_GRID.resolution  # the network's resolution, for any input

type Metrics = dict[str, float]


@dataclass(frozen=True)
class SimulatedScans:
    """Preprocessed volumes on the standard grid (0 outside the field of view), and their truth."""

    design: CohortDesign
    volumes: np.ndarray
    truth: pd.DataFrame

    @classmethod
    def load(cls, design: CohortDesign, scratch_directory: Path) -> Self:
        """Return the scans of ``design``, which are cached in ``scratch_directory``."""
        volumes, truth = load_cohort(design, scratch_directory)
        path = get_cache_path(design, scratch_directory, ".4mm.npy")
        if not path.exists():
            np.save(path, np.array([_downsample_volume(volume) for volume in volumes], np.float16))
        return cls(design, unmask_values(np.load(path), get_standard_mask()), truth)

    def select_rows(self, rows: pd.Index) -> Self:
        """Return the scans at ``rows``, renumbered from 0."""
        truth = self.truth.loc[rows].reset_index(drop=True)
        return replace(self, volumes=self.volumes[rows], truth=truth)

    def fit_normalizer(self) -> IntensityNormalizer:
        """Fit the default intensity normalization to these scans."""
        return fit_normalizer(self.volumes, voxel_size_mm=VOXEL_SIZE_MM)

    def build_cohort(self) -> TrainingCohort:
        """Return these scans as normalized network inputs."""
        return build_training_cohort(self.volumes, self.truth, self.fit_normalizer())


def compute_severity_metrics(predictions: Mapping[str, np.ndarray], truth: pd.DataFrame) -> Metrics:
    """Return the unexplained variance of ``predictions`` of the severity in ``truth``.

    Also return the range of their bias over the variants, in clearly affected patients.
    """
    metrics = {}
    for name, values in predictions.items():
        slope, intercept = np.polyfit(truth.severity, values, 1)
        errors = (values - intercept) / slope - truth.severity
        bias = errors[truth.severity > CLEAR_DISEASE_SEVERITY].groupby(truth.variant).mean()
        metrics[f"unexplained variance, {name}"] = (
            1 - compute_pearson_r(values, truth.severity) ** 2
        )
        metrics[f"range of bias, {name}"] = np.ptp(bias)
    return metrics


def compute_latent_correlations(latents: np.ndarray, truth: pd.DataFrame) -> Metrics:
    """Correlate the first two ``latents`` with the severity and the age in ``truth``."""
    return {
        f"r(z{index}, {column})": compute_pearson_r(latents[:, index], truth[column])
        for index, column in enumerate(("severity", "age"))
    }


def compute_split_correlations(
    latents: np.ndarray, table: pd.DataFrame, split: np.ndarray
) -> Metrics:
    """Correlate z0 of ``latents`` with ADAS13 in ``table``, in each part of ``split``."""
    metrics = {}
    for name, is_selected in {"training": split == "train", "held-out": split != "train"}.items():
        scans = select_first_scans(table[is_selected], ["adas13"])
        metrics[f"r(z0, adas13), {name}"] = compute_pearson_r(latents[scans.index, 0], scans.adas13)
    return metrics


def compute_voxel_sensitivity(
    maps: np.ndarray, true_loss: np.ndarray, is_control: np.ndarray
) -> float:
    """Return the fraction of diseased voxels that ``maps`` detect at a 1% false positive rate.

    ``maps`` and ``true_loss`` are (scans, voxels), and ``is_control`` is (scans,).
    """
    threshold = np.nanquantile(maps[is_control], 0.01)
    is_diseased = true_loss[~is_control] < MAX_DISEASED_VOXEL_CHANGE
    return float(np.mean(maps[~is_control] < threshold, where=is_diseased))


def compute_map_metrics(
    maps: np.ndarray, training: TrainingCohort, test: TrainingCohort, design: CohortDesign
) -> Metrics:
    """Compare the (scans, voxels) disease ``maps`` of ``test`` with the true loss in ``design``.

    The baseline is a smoothed z map against the controls of ``training``.
    """
    truth = test.table
    mask = training.mask
    true_loss = np.array(
        [compute_true_loss(visit, design)[mask] for visit in truth.to_dict("records")]
    )
    controls = _smooth_volumes(
        training.volumes[(training.table.diagnosis == "CN").to_numpy()], mask
    )
    z = (_smooth_volumes(np.asarray(test.volumes), mask) - controls.mean(0)) / controls.std(0)
    is_control = (truth.diagnosis == "CN").to_numpy()
    hemisphere_signs = np.sign(np.nonzero(mask)[0] * VOXEL_SIZE_MM + STANDARD_GRID.affine[0, 3])
    is_asymmetric = truth.asymmetry.abs() > MIN_LATERALIZED_ASYMMETRY
    is_lateralized = (is_asymmetric & (truth.severity > CLEAR_DISEASE_SEVERITY)).to_numpy()
    predicted_sides = np.sign(np.nan_to_num(maps) @ hemisphere_signs)
    is_correct = predicted_sides == np.sign(true_loss @ hemisphere_signs)
    return {
        "voxel sensitivity, default model": compute_voxel_sensitivity(maps, true_loss, is_control),
        "voxel sensitivity, z at 12 mm": compute_voxel_sensitivity(z, true_loss, is_control),
        "lateralization accuracy": is_correct[is_lateralized].mean(),
    }


def compute_subtype_metrics(scores: pd.DataFrame, truth: pd.DataFrame) -> Metrics:
    """Compare the subtypes in ``scores`` with the variants in ``truth``."""
    is_affected = truth.severity > CLEAR_DISEASE_SEVERITY
    subtypes = scores.subtype[is_affected].fillna(0)
    return {
        "subtypes": scores.filter(like="p_subtype").shape[1],
        "adjusted Rand index": adjusted_rand_score(truth.variant[is_affected], subtypes),
    }


def compute_atypical_rates(scores: pd.DataFrame, groups: np.ndarray) -> Metrics:
    """Return the fraction of ``scores`` that are flagged as atypical, in each of ``groups``."""
    rates = scores.atypical.astype(float).groupby(groups).mean()
    return rates.add_prefix("atypical, ").to_dict()


def compute_calibration_metrics(
    model: BiomarkerModel,
    truth: pd.DataFrame,
    latents: np.ndarray,
    scores: pd.DataFrame | None = None,
) -> Metrics:
    """Return the calibration of ``model`` on scans with ``truth``, ``latents`` and ``scores``."""
    probabilities = None
    if scores is not None:
        columns = {name: scores[f"p_{name}"].to_numpy() for name in model.class_priors}
        probabilities = pd.DataFrame(columns, truth.index)
    return (
        check_calibration(model, truth, latents, probabilities).set_index("metric").value.to_dict()
    )


def score_scans(model: BiomarkerModel, scans: SimulatedScans) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the scores of ``scans`` by ``model``, and their (scans, voxels) disease maps."""
    rows = []
    maps = []
    for volume, age in zip(scans.volumes, scans.truth.age, strict=True):
        result = model.score_preprocessed(volume, age)
        rows.append(result.scores)
        maps.append(np.asarray(result.maps["hypometabolism"].dataobj)[model.intensity.mask])
    return pd.DataFrame(rows), np.array(maps)


def predict_baselines(
    training: TrainingCohort, split: np.ndarray, test: TrainingCohort
) -> dict[str, np.ndarray]:
    """Fit the baselines to ``split`` of ``training``, and predict the severity of ``test``."""
    untrained = training.fit_estimator(TrainingSettings(epochs=0), split, encoder_only=True)
    combined = replace(
        training,
        volumes=np.concatenate([np.asarray(training.volumes), np.asarray(test.volumes)]),
        table=pd.concat([training.table, test.table], ignore_index=True),
    )
    ridge = combined.predict_with_ridge(np.r_[split, ["test"] * len(test.table)])
    return {
        "0 epochs": untrained.transform(test.volumes)[:, 0],
        "ridge": ridge.ridge_adas13.to_numpy()[len(split) :],
    }


def iterate_cohort_pairs(
    options: argparse.Namespace,
) -> Iterator[tuple[SimulatedScans, SimulatedScans]]:
    """Yield each training cohort with its test cohort, given the parsed ``options``."""
    first = CohortDesign(600, options.seed, anatomy=options.anatomy, variants=True)
    designs = [first, *(replace(first, seed=options.seed + offset, visits=1) for offset in (1, 2))]
    for training_design, test_design in zip(designs, designs[1:] + designs[:1], strict=True):
        test_scans = SimulatedScans.load(test_design, options.scratch)
        test_rows = select_first_scans(test_scans.truth).index[:TEST_PARTICIPANT_COUNT]
        training_scans = SimulatedScans.load(training_design, options.scratch)
        yield training_scans, test_scans.select_rows(test_rows)


def evaluate_heterogeneous_cohorts(options: argparse.Namespace) -> Iterator[Metrics]:
    """Yield the metrics of models of 600 participants, given the parsed ``options``."""
    classes = {"DLB": 1, "bvFTD": 1}
    unseen_design = CohortDesign(
        80, options.seed + 3, classes, anatomy=options.anatomy, variants=True, visits=1
    )
    unseen_scans = SimulatedScans.load(unseen_design, options.scratch)
    for training_scans, test_scans in iterate_cohort_pairs(options):
        training = training_scans.build_cohort()
        test = test_scans.build_cohort()
        truth = test_scans.truth
        split = split_participants(training.table, DEFAULT_FRACTIONS, 0)
        start_time = time.process_time()
        model, out_of_fold_latents = train_model(training, training_scans.fit_normalizer(), split)
        metrics = {"CPU seconds to train and calibrate": time.process_time() - start_time}
        scores, maps = score_scans(model, test_scans)
        latents = scores.filter(regex=r"^z\d").to_numpy()
        predictions = {"default model": latents[:, 0]} | predict_baselines(training, split, test)
        metrics |= compute_severity_metrics(predictions, truth)
        metrics |= compute_latent_correlations(latents, truth)
        metrics |= compute_split_correlations(out_of_fold_latents, training.table, split)
        metrics |= compute_subtype_metrics(scores, truth)
        metrics |= compute_map_metrics(maps, training, test, test_scans.design)
        infarct_groups = np.where(truth.infarct_radius > 0, "infarct", "no infarct")
        metrics |= compute_atypical_rates(scores, infarct_groups)
        unseen_scores, _ = score_scans(model, unseen_scans)
        metrics |= compute_atypical_rates(unseen_scores, unseen_scans.truth.diagnosis.to_numpy())
        yield metrics | compute_calibration_metrics(model, truth, latents, scores)


def evaluate_small_cohorts(options: argparse.Namespace) -> Iterator[Metrics]:
    """Yield the metrics of models of 60 participants, given the parsed ``options``."""
    for training_scans, test_scans in iterate_cohort_pairs(options):
        first_scans = select_first_scans(training_scans.truth)
        is_control = first_scans.diagnosis == "CN"
        control_rows = first_scans.index[is_control][:SMALL_COHORT_CONTROL_COUNT]
        patient_rows = first_scans.index[~is_control][:SMALL_COHORT_PATIENT_COUNT]
        subset = training_scans.select_rows(control_rows.union(patient_rows))
        split = split_participants(subset.truth, (0.7, 0.3), 0)
        model, _ = train_model(subset.build_cohort(), subset.fit_normalizer(), split)
        latents = model.vae.transform(test_scans.build_cohort().volumes)
        metrics = compute_latent_correlations(latents, test_scans.truth)
        yield metrics | compute_calibration_metrics(model, test_scans.truth, latents)


def evaluate_one_pattern_cohort(options: argparse.Namespace) -> Iterator[Metrics]:
    """Yield each of 3 folds' metrics for one disease pattern, given the parsed ``options``."""
    design = CohortDesign(
        options.one_pattern_subjects, options.seed + 100, anatomy=options.anatomy, visits=1
    )
    scans = SimulatedScans.load(design, options.scratch)
    volumes = scans.build_cohort().volumes
    for fold_index in range(3):
        is_test = np.arange(len(scans.truth)) % 3 == fold_index
        training = scans.select_rows(scans.truth.index[~is_test]).build_cohort()
        split = split_participants(training.table, DEFAULT_FRACTIONS, 0)
        model, _ = train_model(training, scans.fit_normalizer(), split)
        latents = model.vae.transform(VolumeSubset(volumes, np.flatnonzero(is_test)))
        subtypes = model.subtypes
        metrics = compute_latent_correlations(latents, scans.truth[is_test])
        yield metrics | {"subtypes": len(subtypes.proportions) if subtypes else 0}


def _downsample_volume(volume: np.ndarray) -> np.ndarray:
    values = resample_to_standard(volume, Grid(), np.eye(4))
    coverage = resample_to_standard(volume != 0, Grid(), np.eye(4))
    return np.where(coverage > 0.5, values / coverage.clip(0.5), 0)


def _smooth_volumes(volumes: np.ndarray, mask: np.ndarray) -> np.ndarray:
    sigma = 12 / FWHM_PER_SIGMA / VOXEL_SIZE_MM
    return ndimage.gaussian_filter(volumes.astype(np.float32), sigma, axes=(1, 2, 3))[:, mask]


EXPERIMENTS = {
    "heterogeneous": evaluate_heterogeneous_cohorts,
    "small": evaluate_small_cohorts,
    "one-pattern": evaluate_one_pattern_cohort,
}


def main() -> None:
    """Print each experiment's metrics so far, after each model."""
    parser = build_cohort_parser(__doc__, seed=101)
    parser.add_argument("experiments", nargs="*", choices=EXPERIMENTS, help="default: all")
    parser.add_argument("--one-pattern-subjects", type=int, default=900, metavar="N")
    options = parser.parse_args()
    for name in options.experiments or EXPERIMENTS:
        rows = []
        for metrics in EXPERIMENTS[name](options):
            rows.append(metrics)
            table = pd.DataFrame(rows).astype(float).T
            table["mean"] = table.mean(axis=1)
            print(f"\n{name}\n{table.round(3).to_string()}", flush=True)


if __name__ == "__main__":
    main()
