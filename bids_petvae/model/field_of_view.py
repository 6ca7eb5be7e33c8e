"""Withhold the scores that brain outside the field of view could move by more than their noise.

docs/benchmarks.md has the measurements behind the limits.
"""

import re
from dataclasses import replace

import numpy as np

from bids_petvae.measures.registry import MEASURES
from bids_petvae.measures.scan_result import ScanResult

# The network imputes the missing part, which is reliable only for scans like its training scans.
MAX_MISSING_FRACTION = 0.08
MAX_ATYPICAL_MISSING_FRACTION = 0.01
# Regional z depends on the missing part only through the brain's mean uptake.
MAX_ATYPICAL_REGIONAL_MISSING_FRACTION = 0.05
# The outer sixth of the brain's width on each side is mostly temporal and parietal cortex.
MAX_LATERAL_MISSING_FRACTION = 0.2
COVERAGE_NOTE_PREFIX = "Part of the brain is outside the field of view. "
_MIN_REPORTED_FRACTION = 0.01
_LATENT_COLUMN = re.compile(r"z[0-9]+")


def apply_coverage_limits(
    result: ScanResult, outside_fov_mask: np.ndarray, brain_mask: np.ndarray
) -> ScanResult:
    """Return ``result`` without its whole-brain scores and disease maps if too much is missing.

    ``outside_fov_mask`` marks the unmeasured voxels of ``brain_mask``; both are on the output grid.
    A note gives the reason. The latents are retained, because the group analyses require them.
    """
    missing_fraction = np.count_nonzero(outside_fov_mask) / np.count_nonzero(brain_mask)
    if missing_fraction < _MIN_REPORTED_FRACTION:
        return result
    note = COVERAGE_NOTE_PREFIX
    limit = _find_exceeded_limit(outside_fov_mask, brain_mask, bool(result.atypical_features))
    if limit is None:
        note += "The scores come from the rest, and cannot show disease in what is missing."
        return replace(result, notes=[note, *result.notes])

    note += (
        f"The whole-brain scores and the disease map are withheld: with {limit}, they can move by "
        "more than their noise."
    )
    retained_columns = {"model_id"}.union(
        *(measure.coverage_independent_columns for measure in MEASURES)
    )
    withheld_scores = {
        name: None if name == "subtype" else np.nan
        for name in result.scores
        if name not in retained_columns and not _LATENT_COLUMN.fullmatch(name)
    }
    result = replace(
        result,
        scores=result.scores | withheld_scores,
        maps={name: image for name, image in result.maps.items() if name == "deviation"},
        withheld_columns=frozenset(withheld_scores),
    )
    if result.atypical_features and missing_fraction > MAX_ATYPICAL_REGIONAL_MISSING_FRACTION:
        result = _withhold_z_scores(result)
        note += " So are regional and voxel z: this scan's whole-brain mean cannot be estimated."
    return replace(result, notes=[note, *result.notes])


def _withhold_z_scores(result: ScanResult) -> ScanResult:
    """Remove each z that is relative to the brain's mean. Asymmetry is not, and is retained."""
    return replace(
        result,
        maps={},
        regions=None if result.regions is None else result.regions.assign(z=np.nan),
        surface={name: values for name, values in result.surface.items() if name != "z"},
    )


def _find_exceeded_limit(
    outside_fov_mask: np.ndarray, brain_mask: np.ndarray, is_atypical: bool
) -> str | None:
    """Describe the first limit that ``outside_fov_mask`` exceeds, or return None."""
    in_brain = brain_mask.any(axis=(1, 2))
    missing_counts = outside_fov_mask.sum(axis=(1, 2))[in_brain]
    brain_counts = brain_mask.sum(axis=(1, 2))[in_brain]

    def compute_worst_fraction(slice_count: int) -> float:
        sides = (slice(None, slice_count), slice(-slice_count, None))
        return max(missing_counts[side].sum() / brain_counts[side].sum() for side in sides)

    hemisphere_fraction = compute_worst_fraction(len(brain_counts) // 2)
    if hemisphere_fraction > MAX_MISSING_FRACTION:
        return f"more than {MAX_MISSING_FRACTION:.0%} of a hemisphere missing"
    if compute_worst_fraction(len(brain_counts) // 6) > MAX_LATERAL_MISSING_FRACTION:
        return f"more than {MAX_LATERAL_MISSING_FRACTION:.0%} of one side's lateral cortex missing"
    if is_atypical and hemisphere_fraction > MAX_ATYPICAL_MISSING_FRACTION:
        return (
            f"more than {MAX_ATYPICAL_MISSING_FRACTION:.0%} of a hemisphere missing from a scan "
            "that is unlike the training scans"
        )
    return None
