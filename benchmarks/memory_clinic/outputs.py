"""Read the simulator's ground truth and the product's output files as tables and arrays."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import ndimage

from bids_petvae.io import storage
from bids_petvae.space.anatomy import (
    ANATOMY_ATLAS_NAME,
    REPORTED_REGIONS,
    compute_label_fractions,
)
from bids_petvae.space.grid import Grid
from bids_petvae.space.standard import resample_to_standard

REGION_NAMES = [region.name for region in REPORTED_REGIONS]
REGION_LABELS = [region.label for region in REPORTED_REGIONS]
_VERDICT_PATTERN = re.compile(r'class="verdict (\w+)')


@dataclass(frozen=True)
class Estimates:
    """One method's results for a cohort, with one row per scan.

    ``scores`` has any of the columns of ``latents.tsv``, and ``verdict``. ``regional`` has
    (scans, regions) arrays by the name of their source. ``maps`` is the (scans, voxels) disease
    map over the standard mask. In both, a positive value is a loss.
    """

    scores: pd.DataFrame
    regional: dict[str, np.ndarray] = field(default_factory=dict)
    maps: np.ndarray | None = None


def read_tsv(path: Path) -> pd.DataFrame:
    """Read the table ``path``, in which ``n/a`` is a missing value."""
    return pd.read_csv(path, sep="\t")


def get_truth_directory(bids_directory: Path) -> Path:
    """Return the directory of the ground truth in ``bids_directory``."""
    return bids_directory / "sourcedata" / "truth"


def read_truth(bids_directory: Path) -> pd.DataFrame:
    """Read the scans' ground truth from ``bids_directory``, with the true loss of each region."""
    directory = get_truth_directory(bids_directory)
    return read_tsv(directory / "truth.tsv").merge(read_tsv(directory / "regional_loss.tsv"))


def read_standard_values(path: Path) -> np.ndarray:
    """Read the MNI image ``path`` as (voxels,) values over the standard mask. NaN becomes 0."""
    image = storage.read_image(path)
    grid = Grid(float(image.header.get_zooms()[0]))
    return resample_to_standard(np.nan_to_num(image.get_fdata()), grid, np.eye(4))


def compute_region_means(values: np.ndarray) -> np.ndarray:
    """Average (scans, voxels) ``values`` over each reported atlas region."""
    fractions = compute_label_fractions()[REGION_LABELS]
    return values @ fractions.T / fractions.sum(1)


def find_scan_files(directory: Path, scans: Iterable[str], suffix: str) -> list[Path | None]:
    """Find each of ``scans``' file in ``directory`` that ends with ``suffix``, or None."""
    return [
        next(directory.glob(f"{scan.partition('_')[0]}/*/pet/{scan}*{suffix}"), None)
        for scan in scans
    ]


def read_maps(directory: Path, scans: Iterable[str], suffix: str) -> np.ndarray:
    """Read the (scans, voxels) maps that end with ``suffix``. A missing map is NaN."""
    missing = np.full(compute_label_fractions().shape[1], np.nan, np.float32)
    paths = find_scan_files(directory, scans, suffix)
    return np.array([read_standard_values(path) if path else missing for path in paths])


def read_latents(directory: Path, scans: Iterable[str]) -> pd.DataFrame:
    """Read the ``latents.tsv`` rows of ``scans``. The row of an excluded scan is NaN."""
    paths = find_scan_files(directory, scans, "_latents.tsv")
    return pd.DataFrame([read_tsv(path).iloc[0].to_dict() if path else {} for path in paths])


def read_product_estimates(directory: Path, truth: pd.DataFrame) -> Estimates:
    """Read the scores, verdicts and maps of the scans of ``truth`` from ``directory``."""
    scores = read_latents(directory, truth.scan)
    pages = ((directory / f"{label}.html").read_text() for label in truth.participant_id)
    scores["verdict"] = [_VERDICT_PATTERN.findall(page)[0] for page in pages]
    region_paths = find_scan_files(directory, truth.scan, "_regions.tsv")
    deviations = read_maps(directory, truth.scan, "desc-deviation_stat-z_statmap.nii.gz")
    maps = -read_maps(directory, truth.scan, "desc-hypometabolism_stat-effect_statmap.nii.gz")
    regional = {
        "regional z": -np.array([_read_regional_z(path) for path in region_paths]),
        "deviation map": -compute_region_means(deviations),
        "disease map": compute_region_means(maps),
    }
    return Estimates(scores, regional, maps)


def _read_regional_z(path: Path | None) -> np.ndarray:
    if path is None:
        return np.full(len(REGION_NAMES), np.nan)
    table = read_tsv(path)
    rows = table[(table["map"] == "deviation") & (table.atlas == ANATOMY_ATLAS_NAME)]
    return rows.set_index("region").z.reindex(REGION_NAMES).to_numpy()


def measure_true_label_means(bids_directory: Path, scans: Iterable[str]) -> np.ndarray:
    """Return each raw scan's (scans, regions) mean uptake within its true labels."""
    cache_path = bids_directory.with_name(f"{bids_directory.name}_label_means.npy")
    if not cache_path.exists():
        np.save(cache_path, [_measure_label_means(bids_directory, scan) for scan in scans])
    return np.load(cache_path)


def _measure_label_means(bids_directory: Path, scan: str) -> np.ndarray:
    (path,) = bids_directory.glob(f"{scan.partition('_')[0]}/*/pet/{scan}_pet.nii.gz")
    image = storage.read_image(path)
    labels_path = get_truth_directory(bids_directory) / "labels" / f"{scan}_dseg.nii.gz"
    label_image = storage.read_image(labels_path)
    labels = np.asarray(label_image.dataobj)
    indices = np.nonzero(np.isin(labels, REGION_LABELS))
    to_scan = np.linalg.solve(image.affine, label_image.affine)
    points = to_scan[:3, :3] @ indices + to_scan[:3, 3:]
    uptake = ndimage.map_coordinates(image.get_fdata(dtype=np.float32), points, order=1)
    return ndimage.mean(uptake, labels[indices], REGION_LABELS)
