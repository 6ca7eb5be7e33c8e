"""Site effects that remain after harmonization, against ComBat, in other participants.

python -m benchmarks.harmonization BIDS_DIR OUTPUT_DIR

BIDS_DIR is simulated with --anatomy, and OUTPUT_DIR has its participant level.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import RidgeCV
from sklearn.metrics import roc_auc_score

from benchmarks.memory_clinic.outputs import compute_region_means, find_scan_files, read_truth
from benchmarks.options import build_parser
from bids_petvae.io import storage
from bids_petvae.model.scanner_fitting import ScannerCohort
from bids_petvae.networks.estimator import GuidedVAE
from bids_petvae.preprocessing.harmonization import Harmonizer, Scanner
from bids_petvae.preprocessing.intensity import IntensityNormalizer, compute_mean_image
from bids_petvae.space.standard import STANDARD_GRID, get_standard_mask
from bids_petvae.space.tissue_uptake import estimate_tissue_uptake
from bids_petvae.space.volume_stacks import unmask_values
from bids_petvae.stats.classification import create_logistic_classifier
from bids_petvae.stats.sites import compute_site_accuracy, predict_site_within_test_set

CONTROL = "CN"
_COMBAT_ITERATION_COUNT = 20


@dataclass(frozen=True)
class Cohort:
    """The (scans, voxels) resolution-matched ``uptake`` of the scans in ``table``."""

    table: pd.DataFrame
    uptake: np.ndarray
    normalizer: IntensityNormalizer


def load_cohort(bids_directory: Path, output_directory: Path) -> Cohort:
    """Read each participant's first scan on each scanner, at 4 mm."""
    table = read_truth(bids_directory).drop_duplicates(["participant_id", "site"])
    paths = find_scan_files(output_directory, table.scan, "desc-preproc_pet.nii.gz")
    table = table[[path is not None for path in paths]].reset_index(drop=True)
    volumes = [STANDARD_GRID.resample(storage.read_image(path)) for path in paths if path]
    mask = get_standard_mask()
    mean_image = compute_mean_image(volumes, mask, STANDARD_GRID)
    mean_uptake = mean_image[mask].astype(np.float32)
    normalizer = IntensityNormalizer(
        "global-mean", 0, STANDARD_GRID, mask, mean_uptake, mean_image=mean_image
    )
    uptake = np.array([normalizer(volume)[mask] for volume in volumes], np.float32)
    return Cohort(table, uptake, normalizer)


def apply_combat(cohort: Cohort, is_train: np.ndarray) -> np.ndarray:
    """Apply voxelwise parametric ComBat (Johnson et al., 2007), fitted where ``is_train``.

    Age and diagnosis are covariates of the fit. A scan's own diagnosis is not used to correct it.
    """
    table = cohort.table
    sites = pd.get_dummies(table.site).to_numpy(np.float32)
    diagnoses = pd.get_dummies(table.diagnosis).to_numpy(np.float32)[:, 1:]
    covariates = np.c_[table.age.to_numpy(np.float32), diagnoses]
    design = np.c_[sites, covariates - covariates[is_train].mean(0)]
    coefficients = np.linalg.pinv(design[is_train]) @ cohort.uptake[is_train]
    site_count = sites.shape[1]
    residuals = cohort.uptake[is_train] - design[is_train] @ coefficients
    std = residuals.std(0)
    offsets = coefficients[:site_count] - sites[is_train].mean(0) @ coefficients[:site_count]
    expected = cohort.uptake[is_train].mean(0) + np.outer(
        design[:, site_count], coefficients[site_count]
    )
    corrected = cohort.uptake - expected
    for is_member, offset in zip(sites.T > 0, offsets, strict=True):
        scores = (residuals[is_member[is_train]] + offset) / std
        location, variance = _shrink_site_moments(scores)
        corrected[is_member] = (corrected[is_member] - location * std) / np.sqrt(variance)
    return corrected + expected


def _shrink_site_moments(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the empirical Bayes mean and variance of one site's (scans, voxels) ``scores``."""
    count = len(scores)
    means = scores.mean(0)
    variances = scores.var(0, ddof=1)
    shape = 2 + variances.mean() ** 2 / variances.var()
    scale = variances.mean() * (shape - 1)
    variance = variances
    for _ in range(_COMBAT_ITERATION_COUNT):
        weight = count * means.var()
        location = (weight * means + variance * means.mean()) / (weight + variance)
        square_sums = (count - 1) * variances + count * (means - location) ** 2
        variance = (scale + square_sums / 2) / (count / 2 + shape - 1)
    return location, variance


def apply_scanner_model(cohort: Cohort, is_train: np.ndarray) -> np.ndarray:
    """Apply the product's harmonization, fitted where ``is_train``."""
    mask = cohort.normalizer.mask
    basis = cohort.normalizer.scanner_basis
    scanners = [Scanner(site=site) for site in cohort.table.site]
    rows = np.flatnonzero(is_train)
    moments = [basis.compute_moments(unmask_values(cohort.uptake[row], mask)) for row in rows]
    training = ScannerCohort(
        cohort.table[is_train],
        [scanners[row] for row in rows],
        np.array(moments),
        basis.compute_gram_matrix(),
        CONTROL,
    )
    harmonizer = Harmonizer(training.fit(), basis)
    pairs = zip(cohort.uptake, scanners, strict=True)
    volumes = (harmonizer.remove_scanner_effect(unmask_values(x, mask), s) for x, s in pairs)
    return np.array([volume[mask] for volume in volumes])


def evaluate_uptake(cohort: Cohort, uptake: np.ndarray, is_train: np.ndarray) -> dict[str, float]:
    """Measure how well ``uptake`` predicts site, true loss and diagnosis outside ``is_train``."""
    table = cohort.table
    mask = cohort.normalizer.mask
    volumes = unmask_values(uptake, mask)
    is_control = (table.diagnosis == CONTROL).to_numpy()
    vae = GuidedVAE(mask=mask, voxel_size=STANDARD_GRID.resolution).fit(
        volumes[is_train],
        np.c_[table.severity, table.age][is_train],
        people=table.participant_id[is_train],
        controls=is_control[is_train],
        encoder_only=True,
    )
    latents = vae.transform(volumes)
    regions = compute_region_means(estimate_tissue_uptake(uptake))
    metrics = {}
    for name, features in {"latents": latents, "regions": regions}.items():
        predictions = predict_site_within_test_set(features, table, ~is_train, "site")
        accuracy = compute_site_accuracy(predictions)
        metrics[f"site from {name}"] = accuracy["balanced_accuracy"]
    test = table[~is_train]
    ridge = RidgeCV(np.logspace(-4, 1, 11)).fit(regions[is_train], table.total_loss[is_train])
    classifier = create_logistic_classifier().fit(regions[is_train], table.diagnosis[is_train])
    probabilities = classifier.predict_proba(regions[~is_train])
    return metrics | {
        "chance": accuracy["chance"],
        "r(z0, loss)": np.corrcoef(latents[~is_train, 0], test.total_loss)[0, 1],
        "r(regions, loss)": np.corrcoef(ridge.predict(regions[~is_train]), test.total_loss)[0, 1],
        "macro AUC": roc_auc_score(test.diagnosis, probabilities, multi_class="ovr"),
    }


def iterate_halves(table: pd.DataFrame, seed_count: int) -> Iterator[np.ndarray]:
    """Yield both halves of ``seed_count`` random splits of the heads in ``table``."""
    head_indices, heads = pd.factorize(table["head"])
    for seed in range(seed_count):
        is_first = np.random.default_rng(seed).permutation(len(heads)) % 2 == 0
        yield is_first[head_indices]
        yield ~is_first[head_indices]


def main() -> None:
    """Print the metrics of each method, averaged over the halves."""
    parser = build_parser(__doc__)
    parser.add_argument("bids_directory", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--seeds", type=int, default=2, help="the number of random splits")
    options = parser.parse_args()
    cohort = load_cohort(options.bids_directory, options.output_directory)
    rows = []
    for is_train in iterate_halves(cohort.table, options.seeds):
        methods = {
            "none": cohort.uptake,
            "ComBat": apply_combat(cohort, is_train),
            "bids_petvae": apply_scanner_model(cohort, is_train),
        }
        for name, uptake in methods.items():
            rows.append({"method": name} | evaluate_uptake(cohort, uptake, is_train))
    print(pd.DataFrame(rows).groupby("method", sort=False).mean().round(3).to_string())


if __name__ == "__main__":
    main()
