"""Measure the simulator: the memory clinic's disease, and the variation between controls.

python -m benchmarks.simulator --anatomy DIR [--seeds 0 1 2] [--controls 30]
"""

from dataclasses import replace
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import torch
from sklearn.model_selection import StratifiedKFold

from benchmarks.memory_clinic.metrics import CLEAR_TOTAL_LOSS, compute_classification_metrics
from benchmarks.memory_clinic.outputs import REGION_LABELS
from benchmarks.memory_clinic.peers import CONTROL, Cohorts, classify_regions
from benchmarks.options import build_parser
from bids_petvae.config.settings import PreprocessingSettings
from bids_petvae.preprocessing.pipeline import preprocess_scan
from bids_petvae.simulation.clinic_disease import compute_disease_state, compute_regional_losses
from bids_petvae.simulation.clinic_scans import render_clinic_scan
from bids_petvae.simulation.design import CohortDesign
from bids_petvae.simulation.heads import load_head
from bids_petvae.simulation.label_schemes import LABEL_SIDES
from bids_petvae.simulation.participants import SimulatedVisit, draw_visits
from bids_petvae.simulation.scanner import build_builtin_anatomy, render_scan
from bids_petvae.space.anatomy import compute_label_fractions
from bids_petvae.space.grid import Grid
from bids_petvae.space.target import build_builtin_target, load_tissue_maps

# The composition of the published table that the disease model follows.
REFERENCE_CLASSES = {"CN": 87, "AD": 156, "bvFTD": 72}
# By the resulting resolution, for a scan of 6.5 mm.
SMOOTHING_FWHMS_MM = {"as scanned": 0.0, "at 14 mm": 12.4}


def measure_disease(design: CohortDesign) -> dict[str, float]:
    """Summarize the true loss in the memory clinic ``design``."""
    visits = draw_visits(design).reset_index(drop=True)
    states = (compute_disease_state(visit, design.seed) for visit in visits.to_dict("records"))
    losses = pd.DataFrame(map(compute_regional_losses, states)).to_numpy()
    patient_losses = visits.total_loss[visits.diagnosis != CONTROL]
    ad_losses = losses[visits.diagnosis == "AD"].clip(0)
    volumes = compute_label_fractions()[REGION_LABELS].sum(1)
    left, right = (ad_losses @ (volumes * (LABEL_SIDES[REGION_LABELS] == x)) for x in (-1, 1))
    is_lateralized = np.maximum(left, right) > 2 * np.minimum(left, right)
    is_sizeable = left + right > np.median(left + right)
    variances = np.linalg.svdvals(ad_losses - ad_losses.mean(0)) ** 2
    return {
        "patients under 1% loss": (patient_losses < 0.01).mean(),
        "patients over 4% loss": (patient_losses > CLEAR_TOTAL_LOSS).mean(),
        "largest regional loss": losses.max(),
        "r(total loss, MMSE)": visits.total_loss.corr(visits.MMSE),
        "missing MMSE": visits.MMSE.isna().mean(),
        "lateralized, in the worse half of AD": is_lateralized[is_sizeable].mean(),
        "first principal component in AD": variances[0] / variances.sum(),
        "macro AUC of the true loss": _cross_validate_auc(visits, losses),
    }


def _cross_validate_auc(visits: pd.DataFrame, losses: np.ndarray) -> float:
    folds = []
    for training_rows, test_rows in StratifiedKFold(3).split(losses, visits.diagnosis):
        cohorts = Cohorts(visits.iloc[training_rows], visits.iloc[test_rows])
        features = np.vstack([losses[training_rows], losses[test_rows]])
        folds.append(classify_regions(cohorts, features).set_index(test_rows))
    scores = pd.concat(folds).sort_index()
    return compute_classification_metrics(visits.diagnosis, scores)["Macro AUC"]


def measure_variation(design: CohortDesign) -> dict[str, float]:
    """Return the mean coefficient of variation of gray matter voxels across the scans of a cohort.

    The scans of ``design`` are registered affinely, and divided by their mean in gray matter.
    """
    anatomy = build_builtin_anatomy()
    settings = PreprocessingSettings(registration="affine")
    volumes = []
    for visit in draw_visits(design).to_dict("records"):
        image = _render_image(visit, anatomy, design)
        scan = preprocess_scan(image, {}, build_builtin_target(), settings)
        volumes.append(scan.image.get_fdata(dtype=np.float32))
    gray, _ = load_tissue_maps()
    variation = {}
    for name, fwhm in SMOOTHING_FWHMS_MM.items():
        uptake = np.array([Grid().smooth(volume, fwhm)[gray > 0.5] for volume in volumes])
        uptake /= uptake.mean(1, keepdims=True)
        variation[name] = np.mean(uptake.std(0, ddof=1) / uptake.mean(0))
    return variation


def _render_image(
    visit: SimulatedVisit, anatomy: np.ndarray, design: CohortDesign
) -> nib.Nifti1Image:
    if design.head_directory is None:
        return render_scan(visit, anatomy, design)[0]
    head = load_head(design.head_directory / visit["head"], visit["mirrored"])
    return render_clinic_scan(visit, head, compute_disease_state(visit, design.seed), design).image


def main() -> None:
    """Print the disease's statistics by seed, and the variation by anatomy."""
    parser = build_parser(__doc__)
    parser.add_argument("--anatomy", type=Path, required=True, help="directory of label maps")
    parser.add_argument("--seeds", nargs="*", type=int, default=(0, 1, 2))
    parser.add_argument("--controls", type=int, default=30)
    options = parser.parse_args()
    torch.set_num_threads(1)
    subject_count = sum(REFERENCE_CLASSES.values())
    clinic = CohortDesign(
        subject_count, classes=REFERENCE_CLASSES, anatomy=options.anatomy, years=0, scans=1
    )
    statistics = {seed: measure_disease(replace(clinic, seed=seed)) for seed in options.seeds}
    print(pd.DataFrame(statistics).to_string(float_format="%.3f"), flush=True)
    heads = replace(clinic, subjects=options.controls, classes={CONTROL: 1}, heads="development")
    plain = replace(heads, anatomy=None, variants=True)
    designs = {
        "label maps": heads,
        "built-in": replace(plain, individual_anatomy=True),
        "plain": plain,
    }
    variation = {name: measure_variation(design) for name, design in designs.items()}
    print(pd.DataFrame(variation).to_string(float_format="%.3f"))


if __name__ == "__main__":
    main()
