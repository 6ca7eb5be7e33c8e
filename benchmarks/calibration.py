"""Calibration of a model on new simulated participants, at the training sites and at a new site.

python -m benchmarks.calibration --anatomy FDG.nii.gz --scratch DIR [--confounded]
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd

from benchmarks.cohorts import build_one_pattern_designs, load_cached_anatomy, load_cohort
from benchmarks.metrics import compute_exceedance_rate
from benchmarks.models import add_control_norms, build_training_cohort, fit_normalizer, train_model
from benchmarks.options import build_cohort_parser
from benchmarks.registration_scans import (
    compute_normalized_radius,
    compute_world_coordinates,
    render_tissue_image,
)
from bids_petvae.errors import UnusableScan
from bids_petvae.measures.calibration_fitting import recalibrate
from bids_petvae.model.biomarker_model import BiomarkerModel
from bids_petvae.model.validation import check_calibration
from bids_petvae.networks.training_cohort import TrainingCohort
from bids_petvae.simulation.design import CohortDesign
from bids_petvae.simulation.participants import draw_visits
from bids_petvae.simulation.scanner import render_scan
from bids_petvae.space.grid import Grid
from bids_petvae.stats.cross_validation import DEFAULT_FRACTIONS, split_participants

MODEL_COUNT = 5
TEST_PARTICIPANT_COUNT = 300
RECALIBRATION_PARTICIPANT_COUNT = 120
OUTLIER_PARTICIPANT_COUNT = 10
# Uptake in gray matter and in white matter.
AMYLOID_UPTAKE = {"amyloid negative": (1, 2), "amyloid positive": (2, 1.8)}
OUTLIER_KINDS = (*AMYLOID_UPTAKE, "upside down", "lesion")


def evaluate_model(
    model: BiomarkerModel, volumes: np.ndarray, table: pd.DataFrame, rows: np.ndarray
) -> dict[str, float]:
    """Return the calibration metrics of ``model`` on ``rows`` of ``volumes`` and ``table``."""
    table = table.iloc[rows]
    score_rows = []
    exceedance_rates = []
    for row, age, diagnosis in zip(rows, table.age, table.diagnosis, strict=True):
        result = model.score_preprocessed(volumes[row], age)
        score_rows.append(result.scores)
        if diagnosis == "CN" and "deviation" in result.maps:
            z = np.asarray(result.maps["deviation"].dataobj)[model.intensity.mask]
            exceedance_rates.append(compute_exceedance_rate(z))
    scores = pd.DataFrame(score_rows)
    probabilities = pd.DataFrame({name: scores[f"p_{name}"] for name in model.class_priors})
    latents = scores.filter(regex=r"^z\d").to_numpy()
    checks = check_calibration(model, table, latents, probabilities.set_axis(table.index))
    return dict(zip(checks.metric, checks.value, strict=True)) | {
        "control_voxel_exceedance_rate": np.mean(exceedance_rates),
        "atypical": scores.atypical.mean(),
    }


def recalibrate_model(
    model: BiomarkerModel, cohort: TrainingCohort, volumes: np.ndarray, table: pd.DataFrame
) -> BiomarkerModel:
    """Recalibrate ``model``, trained on ``cohort``, on a new site's ``volumes`` and ``table``."""
    normalized = np.stack([model.intensity(volume) for volume in volumes])
    site_cohort = replace(cohort, volumes=normalized, table=table)
    latents = model.vae.transform(normalized)
    calibration = recalibrate(model.calibration, site_cohort, model.vae, latents, "CN")
    if calibration is None:
        raise ValueError(f"The new site's {len(table)} scans have too few controls to recalibrate.")
    calibration = add_control_norms(calibration, site_cohort, model.intensity.grid)
    return replace(model, calibration=calibration)


def simulate_outliers(design: CohortDesign, kind: str) -> Iterator[nib.Nifti1Image]:
    """Yield raw scans of ``design`` that are outliers of ``kind`` to a model of CN, MCI and AD."""
    rng = np.random.default_rng(design.seed)
    grid = Grid()
    points = compute_world_coordinates(grid.shape, grid.affine)
    visits = draw_visits(replace(design, subjects=OUTLIER_PARTICIPANT_COUNT))
    for visit in visits.to_dict("records"):
        uptake = load_cached_anatomy(design.anatomy)
        if kind in AMYLOID_UPTAKE:
            uptake = grid.resample(render_tissue_image(*AMYLOID_UPTAKE[kind]))
        if kind == "lesion":
            center = (rng.choice([-1, 1]) * 38, rng.uniform(-60, 25), rng.uniform(0, 35))
            uptake = uptake * np.where(compute_normalized_radius(points, center, 25) < 1, 0.3, 1)
        image, _ = render_scan(visit, uptake.astype(np.float32), design)
        if kind == "upside down":
            image = nib.Nifti1Image(image.get_fdata()[::-1, :, ::-1], image.affine)
        yield image


def is_flagged_or_excluded(model: BiomarkerModel, image: nib.Nifti1Image) -> bool:
    """Return whether ``model`` flags ``image`` as atypical, or rejects it."""
    try:
        return bool(model.score(image).scores["atypical"])
    except UnusableScan:
        return True


def print_outlier_detection(
    model: BiomarkerModel, design: CohortDesign, scratch_directory: Path
) -> None:
    """Print how many outliers of ``design`` ``model`` detects, caching in ``scratch_directory``."""
    for kind in OUTLIER_KINDS:
        flags = [is_flagged_or_excluded(model, image) for image in simulate_outliers(design, kind)]
        print(f"{kind}: {sum(flags)} of {len(flags)} flagged or excluded")
    unseen_design = replace(design, subjects=60, seed=design.seed + 2, classes={"DLB": 1, "PD": 1})
    volumes, table = load_cohort(unseen_design, scratch_directory)
    is_atypical = pd.Series([model.score_preprocessed(scan).scores["atypical"] for scan in volumes])
    print("unseen diseases flagged:", is_atypical.groupby(table.diagnosis).agg(["sum", "size"]))


def main() -> None:
    """Print the calibration metrics, averaged over ``MODEL_COUNT`` models."""
    parser = build_cohort_parser(__doc__, seed=2101)
    parser.add_argument("--confounded", action="store_true", help="simulate confounded cohorts")
    options = parser.parse_args()
    design, test_design = build_one_pattern_designs(
        options.seed, options.anatomy, options.confounded
    )
    volumes, table = load_cohort(design, options.scratch)
    normalizer = fit_normalizer(volumes)
    cohort = build_training_cohort(volumes, table, normalizer)
    test_volumes, test_table = load_cohort(test_design, options.scratch)
    site_size = TEST_PARTICIPANT_COUNT + RECALIBRATION_PARTICIPANT_COUNT
    site_design = replace(test_design, subjects=site_size, seed=options.seed + 2, sites=("D",))
    site_volumes, site_table = load_cohort(site_design, options.scratch)

    results = []
    for seed in range(MODEL_COUNT):
        split = split_participants(table, DEFAULT_FRACTIONS, seed)
        model, _ = train_model(cohort, normalizer, split, seed)
        rng = np.random.default_rng(seed)
        test_rows = rng.permutation(len(test_table))[:TEST_PARTICIPANT_COUNT]
        metrics = evaluate_model(model, test_volumes, test_table, test_rows)
        results.append({"condition": "training sites", **metrics})
        fit_rows, test_rows = np.split(
            rng.permutation(len(site_table)), [RECALIBRATION_PARTICIPANT_COUNT]
        )
        recalibrated = recalibrate_model(
            model, cohort, site_volumes[fit_rows], site_table.iloc[fit_rows]
        )
        metrics = evaluate_model(recalibrated, site_volumes, site_table, test_rows)
        results.append({"condition": "new site, recalibrated", **metrics})
        if seed == 0:
            metrics = evaluate_model(model, site_volumes, site_table, test_rows)
            results.append({"condition": "new site, not recalibrated", **metrics})
    print(pd.DataFrame(results).groupby("condition", sort=False).mean().T.round(3).to_string())
    print_outlier_detection(model, test_design, options.scratch)


if __name__ == "__main__":
    main()
