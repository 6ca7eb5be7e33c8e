"""A scan's mean uptake in each anatomical region, as a normal score against the controls."""

from functools import cache
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy import special

from bids_petvae.measures.base import Measure
from bids_petvae.measures.control_norm import ControlNorm
from bids_petvae.measures.scan_result import ScanResult
from bids_petvae.preprocessing.intensity import IntensityNormalizer
from bids_petvae.space.anatomy import REPORTED_REGIONS, compute_label_fractions
from bids_petvae.space.standard import StandardScan, resample_to_standard
from bids_petvae.stats.normative_model import MIN_PARTICIPANT_COUNT

if TYPE_CHECKING:
    from bids_petvae.measures.scoring_inputs import ScanInputs

ABNORMAL_REGION_Z = 2.5
REGION_TABLE_COLUMNS = {
    "pair": "The region's name without its side",
    "side": "left, right or midline",
    "lobe": "The larger structure that holds the region",
    "uptake": "The region's mean over the reference level. For FDG, it is the estimated tissue "
    "uptake, over that of spared gray matter unless there is a reference region",
    "z": "That mean as a normal score against the controls' means in this region, at this age",
    "asymmetry_z": "This side less the other, over their mean, as a normal score against controls",
}
_WINSORIZING_MADS = 6  # median absolute deviations, or four standard deviations
_LEFT_INDICES = np.flatnonzero([region.side == "left" for region in REPORTED_REGIONS])
_RIGHT_INDICES = np.flatnonzero([region.side == "right" for region in REPORTED_REGIONS])


class RegionalZ(Measure):
    """Compute ``ScanResult.regions``, with z from ``Calibration.regional_norm``."""

    def score(self, scan: ScanInputs) -> ScanResult:
        calibration = scan.context.calibration
        norm = calibration.regional_norm
        table = build_region_table(scan.regional, scan.context.reference_weights, norm, scan.age)
        result = ScanResult(regions=table)
        if norm is None and calibration.voxel_norm:
            result.notes.append(
                "Regional z is withheld: this model was made before regions had norms. "
                "group --model adds them, from a cohort with controls."
            )
        return result


def get_reference_weights(
    intensity: IntensityNormalizer, to_template: np.ndarray
) -> np.ndarray | None:
    """Return the standard voxel weights that average the reference region of ``intensity``, if any.

    ``to_template`` maps its grid to MNI space.
    """
    if intensity.reference is None:
        return None
    weights = resample_to_standard(intensity.reference, intensity.grid, to_template)
    return weights / weights.sum() if weights.any() else None


def compute_regional_means(uptake: np.ndarray) -> np.ndarray:
    """Return the (..., reported regions) means of (..., voxels) ``uptake``."""
    return uptake @ get_region_weights().T


def compute_regional_values(uptake: np.ndarray, reference_weights: np.ndarray | None) -> np.ndarray:
    """Return each region's mean of (..., voxels) ``uptake``, then each pair's asymmetry index.

    The means are divided by the mean under ``reference_weights``, if there are any.
    """
    means = compute_regional_means(uptake)
    if reference_weights is not None:
        means /= (uptake @ reference_weights)[..., None]
    left = means[..., _LEFT_INDICES]
    right = means[..., _RIGHT_INDICES]
    return np.concatenate([means, 2 * (left - right) / (left + right).clip(1e-6)], axis=-1)


def fit_regional_norm(values: np.ndarray, ages: np.ndarray) -> ControlNorm | None:
    """Fit the controls' regional ``values`` on ``ages``."""
    if len(values) < MIN_PARTICIPANT_COUNT:
        return None
    # Winsorize: one control's stroke would widen the norm, and no noise could mask it.
    median = np.median(values, axis=0)
    deviations = np.abs(values - median)
    half_width = _WINSORIZING_MADS * np.median(deviations, axis=0)
    return ControlNorm.fit(values.clip(median - half_width, median + half_width), ages)


def build_region_table(
    scan: StandardScan, reference_weights: np.ndarray | None, norm: ControlNorm | None, age: float
) -> pd.DataFrame:
    """Tabulate each reported region of ``scan``, against ``norm`` at ``age``.

    A region outside the field of view has NaN values.
    """
    region_count = len(REPORTED_REGIONS)
    values = compute_regional_values(scan.uptake, reference_weights)
    z = norm.compute_z(values, age) if norm else np.full_like(values, np.nan)
    is_covered = scan.has_coverage(get_region_weights())
    is_pair_covered = is_covered[_LEFT_INDICES] & is_covered[_RIGHT_INDICES]
    asymmetry_z = np.full(region_count, np.nan)
    asymmetry_z[_LEFT_INDICES] = np.where(is_pair_covered, z[region_count:], np.nan)
    asymmetry_z[_RIGHT_INDICES] = -asymmetry_z[_LEFT_INDICES]
    names = [(region.name, region.pair, region.side, region.lobe) for region in REPORTED_REGIONS]
    return pd.DataFrame(names, columns=["region", "pair", "side", "lobe"]).assign(
        uptake=np.where(is_covered, values[:region_count], np.nan),
        z=np.where(is_covered, z[:region_count], np.nan),
        asymmetry_z=asymmetry_z,
    )


def compute_expected_false_positives(
    regions: pd.DataFrame, threshold: float = ABNORMAL_REGION_Z
) -> float:
    """Return the mean count of a control's ``regions`` beyond the one-sided ``threshold``."""
    return float(regions.z.notna().sum() * special.ndtr(-threshold))


@cache
def get_region_weights() -> np.ndarray:
    """Return the read-only (reported regions, voxels) weights, which sum to 1 in each row."""
    fractions = compute_label_fractions()[[region.label for region in REPORTED_REGIONS]]
    weights = fractions / fractions.sum(1, keepdims=True)
    weights.flags.writeable = False
    return weights
