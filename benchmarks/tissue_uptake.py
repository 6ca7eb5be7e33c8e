"""Registration and regional quantification, against the true labels of simulated heads.

    python -m benchmarks.tissue_uptake DATASET overlap [--count N] [--ants-python PYTHON]
    python -m benchmarks.tissue_uptake DATASET detection [--count N] [--nonlinear]

DATASET is the output of ``bids_petvae_simulate --anatomy DIR``. No model is trained, so scans are
neither matched in resolution nor harmonized.
"""

import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
from scipy import ndimage

from benchmarks.options import build_parser
from benchmarks.registration_ants import RegistrationResult, register_with_ants
from benchmarks.registration_warp import RegistrationMethod, register_with_petvae, sample_volume
from bids_petvae.config.settings import PreprocessingSettings
from bids_petvae.measures.control_norm import ControlNorm
from bids_petvae.measures.reference_level import estimate_log_level
from bids_petvae.measures.regional_z import compute_regional_means
from bids_petvae.preprocessing.pipeline import preprocess_scan
from bids_petvae.space.anatomy import REPORTED_REGIONS, resample_anatomy_labels
from bids_petvae.space.standard import STANDARD_GRID, compute_standard_uptake, get_standard_mask
from bids_petvae.space.target import build_builtin_target
from bids_petvae.space.tissue_uptake import estimate_tissue_uptake, fit_displacement

MIN_DISEASED_LOSS = 0.1
FALSE_POSITIVE_RATE = 0.01
LABELS = np.array([region.label for region in REPORTED_REGIONS])


def load_scan(dataset: Path, name: str) -> tuple[nib.Nifti1Image, nib.Nifti1Image]:
    """Return the image and the true labels of the scan ``name`` in ``dataset``."""
    participant_id, session_id, *_ = name.split("_")
    image_path = dataset / participant_id / session_id / "pet" / f"{name}_pet.nii.gz"
    labels_path = dataset / "sourcedata" / "truth" / "labels" / f"{name}_dseg.nii.gz"
    return nib.Nifti1Image.from_filename(image_path), nib.Nifti1Image.from_filename(labels_path)


def sample_image(image: nib.Nifti1Image, points: np.ndarray, order: int) -> np.ndarray:
    """Interpolate ``image`` at the (n, 3) world ``points`` with spline ``order``."""
    voxels = nib.affines.apply_affine(np.linalg.inv(image.affine), points)
    return ndimage.map_coordinates(np.asarray(image.dataobj), voxels.T, order=order)


def compute_uptake(image: nib.Nifti1Image, registration: str) -> np.ndarray:
    """Return the standard uptake of ``image`` after ``registration``."""
    settings = PreprocessingSettings(registration, STANDARD_GRID.resolution)
    scan = preprocess_scan(image, {}, build_builtin_target(), settings)
    return compute_standard_uptake(np.asarray(scan.image.dataobj), STANDARD_GRID, np.eye(4))


def compute_mean_dice(
    labels: nib.Nifti1Image, result: RegistrationResult, displacement_mm: np.ndarray | float = 0.0
) -> float:
    """Return the mean Dice coefficient of the atlas's regions with ``labels`` under ``result``.

    ``displacement_mm``, (3, standard voxels), moves each point before ``result`` applies.
    """
    mask = get_standard_mask()
    points = nib.affines.apply_affine(STANDARD_GRID.affine, np.argwhere(mask)).T + displacement_mm
    if result.field is not None:
        points = points + [sample_volume(component, points) for component in result.field]
    actual = sample_image(labels, nib.affines.apply_affine(result.to_native, points.T), order=0)
    is_actual = actual == LABELS[:, None]
    is_expected = resample_anatomy_labels(STANDARD_GRID)[mask] == LABELS[:, None]
    sizes = is_actual.sum(1) + is_expected.sum(1)
    return float(np.mean(2 * (is_actual & is_expected).sum(1) / sizes))


def evaluate_overlap(
    image: nib.Nifti1Image, labels: nib.Nifti1Image, methods: Mapping[str, RegistrationMethod]
) -> list[tuple[str, float, float]]:
    """Return the name, the mean Dice with ``labels`` and the CPU seconds of each of ``methods``."""
    results = {name: register(image, build_builtin_target()) for name, register in methods.items()}
    rows = [
        (name, compute_mean_dice(labels, result), result.cpu_seconds)
        for name, result in results.items()
    ]
    uptake = compute_uptake(image, "affine")
    start_time = time.process_time()
    displacement_mm = STANDARD_GRID.resolution * fit_displacement(uptake)
    cpu_seconds = results["affine"].cpu_seconds + time.process_time() - start_time
    dice = compute_mean_dice(labels, results["affine"], displacement_mm)
    return [*rows, ("affine, then the warp of tissue uptake", dice, cpu_seconds)]


def measure_regions(
    image: nib.Nifti1Image, labels: nib.Nifti1Image, registrations: list[str]
) -> dict[str, np.ndarray]:
    """Return by method the regional means of ``image``: in ``labels``, and by ``registrations``."""
    label_volume = np.asarray(labels.dataobj)
    points = nib.affines.apply_affine(labels.affine, np.argwhere(label_volume))
    values = sample_image(image, points, order=1)
    label_means = ndimage.mean(values, label_volume[label_volume > 0], LABELS)
    means = {"true labels": label_means / values.mean()}
    for registration in registrations:
        uptake = compute_uptake(image, registration)
        means[f"{registration}, uptake"] = compute_regional_means(uptake)
        means[f"{registration}, tissue"] = compute_regional_means(estimate_tissue_uptake(uptake))
    return means


def divide_by_spared_levels(means: np.ndarray, is_control: np.ndarray) -> np.ndarray:
    """Divide each row of the (scans, regions) ``means`` by the level of its spared regions."""
    log_means = np.log(means)
    control_std = log_means[is_control].std(0, ddof=1)
    deviations = log_means - log_means[is_control].mean(0)
    return means / np.exp([[estimate_log_level(row, control_std)] for row in deviations])


def compute_sensitivity(means: np.ndarray, truth: pd.DataFrame, losses: np.ndarray) -> float:
    """Return the fraction of the diseased regions in ``losses`` that the z of ``means`` detects."""
    is_control = (truth.diagnosis == "CN").to_numpy()
    ages = truth.age.to_numpy(float)
    norm = ControlNorm.fit(means[is_control], ages[is_control])
    assert norm is not None
    z = np.array([norm.compute_z(*pair) for pair in zip(means, ages, strict=True)])
    is_diseased = losses > MIN_DISEASED_LOSS
    threshold = np.quantile(z[is_control[:, None] & ~is_diseased], FALSE_POSITIVE_RATE)
    return float(np.mean(z[is_diseased] < threshold))


def print_overlap(dataset: Path, truth: pd.DataFrame, ants_python: str | None) -> None:
    """Print each method's overlap for the scans of ``truth``, with ANTs under ``ants_python``."""
    methods: dict[str, RegistrationMethod] = {
        name: partial(register_with_petvae, method=name) for name in ("affine", "nonlinear")
    }
    if ants_python:
        for name in ("Affine", "SyN"):
            methods[f"ANTs {name}"] = partial(register_with_ants, method=name, python=ants_python)
    rows = []
    for name in truth.scan:
        scan_rows = evaluate_overlap(*load_scan(dataset, name), methods)
        print(
            name, *(f"{row[0]}: {row[1]:.3f} in {row[2]:.2f} s;" for row in scan_rows), flush=True
        )
        rows += scan_rows
    table = pd.DataFrame(rows, columns=["method", "Dice", "CPU seconds"]).groupby("method")
    print(table.agg({"Dice": ["mean", "min", "max"], "CPU seconds": "median"}).round(3))


def print_detection(dataset: Path, truth: pd.DataFrame, registrations: list[str]) -> None:
    """Print each method's sensitivity for the scans of ``truth``, under ``registrations``."""
    loss_path = dataset / "sourcedata" / "truth" / "regional_loss.tsv"
    losses = pd.read_csv(loss_path, sep="\t", index_col="scan").loc[truth.scan].to_numpy()
    scans = [measure_regions(*load_scan(dataset, name), registrations) for name in truth.scan]
    is_control = (truth.diagnosis == "CN").to_numpy()
    rows = {}
    for method in scans[0]:
        means = np.array([scan[method] for scan in scans])
        leveled = divide_by_spared_levels(means, is_control)
        rows[method] = {
            "over the mean": compute_sensitivity(means, truth, losses),
            "over spared regions": compute_sensitivity(leveled, truth, losses),
        }
    print(f"{is_control.sum()} controls, {(losses > MIN_DISEASED_LOSS).sum()} diseased regions")
    print(pd.DataFrame(rows).T.round(3))


def main() -> None:
    """Run the requested benchmark on the first scans of the dataset."""
    parser = build_parser(__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("benchmark", choices=["overlap", "detection"])
    parser.add_argument("--count", type=int, help="number of scans; all by default")
    parser.add_argument("--nonlinear", action="store_true", help="add nonlinear registration")
    parser.add_argument("--ants-python", help="interpreter with antspyx and nibabel")
    options = parser.parse_args()
    truth_path = options.dataset / "sourcedata" / "truth" / "truth.tsv"
    truth = pd.read_csv(truth_path, sep="\t").iloc[: options.count]
    if options.benchmark == "overlap":
        print_overlap(options.dataset, truth, options.ants_python)
    else:
        registrations = ["affine", "nonlinear"] if options.nonlinear else ["affine"]
        print_detection(options.dataset, truth, registrations)


if __name__ == "__main__":
    main()
