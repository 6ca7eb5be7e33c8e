"""A reference level for FDG that regional disease does not move.

Dividing by the brain's mean hides part of a deficit, and makes spared regions look raised.
"""

import numpy as np

from bids_petvae.measures.regional_z import compute_regional_means, get_region_weights
from bids_petvae.space.standard import StandardScan
from bids_petvae.stats.normative_model import NormativeModel

_HALF_WEIGHT_Z = 1.5  # A region this far below the level has half of its weight.
_ITERATION_COUNT = 10
_MIN_UPTAKE = 0.01
_MIN_LOG_STD = 0.01


def fit_level_norm(tissue_uptake: np.ndarray) -> NormativeModel | None:
    """Fit the log regional means of the (controls, voxels) ``tissue_uptake``."""
    return NormativeModel.fit(_compute_log_means(tissue_uptake))


def divide_by_spared_level(scan: StandardScan, norm: NormativeModel | None) -> StandardScan:
    """Divide ``scan`` by the ratio of its spared regions to the controls' in ``norm``, if any."""
    is_covered = scan.has_coverage(get_region_weights())
    if norm is None or not is_covered.any():
        return scan
    deviations = _compute_log_means(scan.uptake) - norm.mean
    log_level = estimate_log_level(deviations[is_covered], norm.residual_std[is_covered])
    return StandardScan(scan.uptake / np.float32(np.exp(log_level)), scan.fov_mask)


def estimate_log_level(deviations: np.ndarray, control_std: np.ndarray) -> float:
    """Return the level of the spared regions in (regions,) log ``deviations`` from the controls.

    It is the mean weighted by the precisions from ``control_std``, in which regions that lie below
    it are iteratively down-weighted.
    """
    std = control_std.clip(_MIN_LOG_STD)
    log_level = np.average(deviations, weights=std**-2)
    for _ in range(_ITERATION_COUNT):
        deficit_z = (log_level - deviations).clip(0) / std
        weights = std**-2 / (1 + (deficit_z / _HALF_WEIGHT_Z) ** 4)
        log_level = np.average(deviations, weights=weights)
    return float(log_level)


def _compute_log_means(tissue_uptake: np.ndarray) -> np.ndarray:
    return np.log(compute_regional_means(tissue_uptake).clip(_MIN_UPTAKE))
