"""The effect of a scanner's resolution on the scores, with and without resolution matching.

python -m benchmarks.scanners --anatomy FDG.nii.gz --scratch DIR
"""

from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from unittest import mock

import nibabel as nib
import numpy as np
import pandas as pd
from scipy import ndimage

from benchmarks.cohorts import load_cached_anatomy, load_cohort
from benchmarks.metrics import compute_exceedance_rate
from benchmarks.models import build_training_cohort, fit_normalizer, train_model
from benchmarks.options import build_cohort_parser
from bids_petvae.config.settings import PreprocessingSettings
from bids_petvae.io import storage
from bids_petvae.model.biomarker_model import BiomarkerModel
from bids_petvae.preprocessing.pipeline import preprocess_scan
from bids_petvae.simulation.acquisition import SITES
from bids_petvae.simulation.design import CohortDesign
from bids_petvae.simulation.participants import SimulatedVisit, draw_visits
from bids_petvae.simulation.scanner import render_scan
from bids_petvae.space.smoothing import FWHM_PER_SIGMA
from bids_petvae.space.target import build_builtin_target
from bids_petvae.space.volume_stacks import VolumeSubset
from bids_petvae.stats.cross_validation import DEFAULT_FRACTIONS, split_participants

RESCANNED_COUNTS = {"CN": 30, "AD": 10}
TEST_PARTICIPANT_COUNT = 200
# Each scanner's FWHM as a function of the training scanner's, and the FWHM in mm of a smoothing
# that is applied afterwards, to both signal and noise. The first scanner is the reference.
SCANNERS: dict[str, tuple[Callable[[float], float], float]] = {
    "training scanner": (lambda fwhm: fwhm, 0),
    "smoothed by 5 mm": (lambda fwhm: fwhm, 5),
    "without 5 mm of smoothing": (lambda fwhm: (fwhm**2 - 25) ** 0.5, 0),
    "FWHM 5 mm larger": (lambda fwhm: fwhm + 5, 0),
    "FWHM 5 mm smaller": (lambda fwhm: fwhm - 5, 0),
}


def simulate_rescan(visit: SimulatedVisit, design: CohortDesign, scanner: str) -> np.ndarray:
    """Return the preprocessed scan of ``visit`` of ``design`` on ``scanner``, in the same pose."""
    compute_fwhm, smoothing_fwhm_mm = SCANNERS[scanner]
    site = SITES[visit["site"]]
    with mock.patch.dict(SITES, {visit["site"]: site._replace(fwhm=compute_fwhm(site.fwhm))}):
        image, _ = render_scan(visit, load_cached_anatomy(design.anatomy), design)
    sigmas = smoothing_fwhm_mm / FWHM_PER_SIGMA / np.array(site.voxel_sizes)
    image = nib.Nifti1Image(ndimage.gaussian_filter(image.get_fdata(), sigmas), image.affine)
    scan = preprocess_scan(image, {}, build_builtin_target(), PreprocessingSettings())
    return scan.image.get_fdata().astype(np.float32)


def load_rescans(design: CohortDesign, scratch_directory: Path) -> tuple[pd.DataFrame, np.ndarray]:
    """Return participants of ``design``, and their (scanners, participants, x, y, z) volumes.

    The volumes are cached in ``scratch_directory``.
    """
    visits = draw_visits(design).drop_duplicates("participant_id")
    participants = pd.concat(
        visits[visits.diagnosis == diagnosis][:count]
        for diagnosis, count in RESCANNED_COUNTS.items()
    )
    digest = storage.compute_digest(asdict(design), list(SCANNERS), RESCANNED_COUNTS)
    path = scratch_directory / f"{digest}.npy"
    if not path.exists():
        rows = participants.to_dict("records")
        volumes = [[simulate_rescan(row, design, scanner) for row in rows] for scanner in SCANNERS]
        np.save(path, volumes)
    return participants, np.load(path, mmap_mode="r")


def evaluate_scanners(
    model: BiomarkerModel, participants: pd.DataFrame, volumes: np.ndarray
) -> pd.DataFrame:
    """Return a row per scanner of the scores of ``participants``' ``volumes`` by ``model``.

    A shift is the difference in mean ``severity_z`` from the reference scanner.
    """
    rows = []
    for scanner, scans in zip(SCANNERS, volumes, strict=True):
        for participant, volume in zip(participants.itertuples(), scans, strict=True):
            result = model.score_preprocessed(volume, participant.age)
            z = np.asarray(result.maps["deviation"].dataobj)[model.intensity.mask]
            row = {
                "scanner": scanner,
                "diagnosis": participant.diagnosis,
                "exceedance_rate": compute_exceedance_rate(z),
                "blur": result.blur or 0.0,
            }
            rows.append(row | result.scores)
    scores = pd.DataFrame(rows).astype({"atypical": float})
    scores["signed_squared_blur"] = scores.blur * scores.blur.abs()
    means = scores.groupby(["diagnosis", "scanner"], sort=False).mean(numeric_only=True)
    controls = means.loc["CN"]
    patients = means.loc["AD"]
    squared_difference = controls.signed_squared_blur - controls.signed_squared_blur.iloc[0]
    metrics = {
        "estimated blur": np.sign(squared_difference) * squared_difference.abs() ** 0.5,
        "controls' shift": controls.severity_z - controls.severity_z.iloc[0],
        "voxels with |z| > 1.96": controls.exceedance_rate,
        "atypical": controls.atypical,
        "patients' shift": patients.severity_z - patients.severity_z.iloc[0],
    }
    return pd.DataFrame(metrics)


def main() -> None:
    """Print the metrics of each scanner, without and with resolution matching."""
    options = build_cohort_parser(__doc__, seed=101).parse_args()
    design = CohortDesign(600, options.seed, anatomy=options.anatomy, variants=True)
    volumes, table = load_cohort(design, options.scratch)
    first_scan_rows = np.flatnonzero(~table.participant_id.duplicated())
    test_rows, training_rows = np.split(first_scan_rows, [TEST_PARTICIPANT_COUNT])
    training_volumes = VolumeSubset(volumes, training_rows)
    rescan_design = replace(design, subjects=200, seed=options.seed + 1000, visits=1)
    participants, rescans = load_rescans(rescan_design, options.scratch)
    for match_resolution in (False, True):
        normalizer = fit_normalizer(training_volumes, match_resolution=match_resolution)
        cohort = build_training_cohort(training_volumes, table.iloc[training_rows], normalizer)
        split = split_participants(cohort.table, DEFAULT_FRACTIONS, 0)
        model, _ = train_model(cohort, normalizer, split)
        z0 = [model.vae.transform(normalizer(volumes[row])[None])[0, 0] for row in test_rows]
        correlation = np.corrcoef(z0, table.severity.iloc[test_rows])[0, 1]
        print(f"\nResolution matching: {match_resolution}; r(z0, true severity) {correlation:.3f}")
        print(evaluate_scanners(model, participants, rescans).round(3).to_string(), flush=True)


if __name__ == "__main__":
    main()
