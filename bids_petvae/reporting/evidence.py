"""Collect the ``Evidence`` for a verdict from a scored scan."""

from typing import TYPE_CHECKING

import nibabel as nib
import numpy as np
import pandas as pd

from bids_petvae.measures.burden import BURDEN_Z
from bids_petvae.model.verdict import Evidence
from bids_petvae.reporting.scan_views import get_effect_scale
from bids_petvae.space.anatomy import REPORTED_REGIONS, compute_label_fractions
from bids_petvae.space.grid import Grid
from bids_petvae.space.standard import resample_to_standard

if TYPE_CHECKING:
    from bids_petvae.measures.scan_result import ScanResult
    from bids_petvae.model.biomarker_model import BiomarkerModel


def collect_evidence(
    result: ScanResult, model: BiomarkerModel, to_template: np.ndarray
) -> Evidence:
    """Gather the values in ``result``, signed so that higher is worse.

    ``to_template`` (4 x 4) takes the scan's coordinates to MNI space.
    """
    scores = result.scores
    return Evidence(
        regions=_build_region_table(result, model, to_template),
        burden_z=scores.get(BURDEN_Z, np.nan),
        severity_z=scores.get("severity_z", np.nan),
        pattern_z=scores.get("ssm_score", np.nan),
        patient_probability=1 - scores.get(f"p_{model.manifest.control}", np.nan),
        is_atypical=bool(result.atypical_features),
        is_severity_withheld=bool(result.withheld_columns),
    )


def _build_region_table(
    result: ScanResult, model: BiomarkerModel, to_template: np.ndarray
) -> pd.DataFrame:
    assert result.regions is not None
    tracer = model.manifest.preprocessing_config.radiotracer
    grid = model.intensity.grid
    threshold_percent = get_effect_scale(tracer).threshold_percent
    effect = _compute_region_means(result.maps.get(tracer.effect_label), grid, to_template)
    table = result.regions[["region", "pair", "side"]].assign(
        is_in_view=result.regions.uptake.notna(),
        z=tracer.direction * result.regions.z,
        asymmetry_z=tracer.direction * result.regions.asymmetry_z,
        voxel_z=np.nan,
        effect=tracer.direction * 100 * effect / threshold_percent,
    )
    table["effect"] = table.effect.where(table.is_in_view)
    if table.z.isna().all():  # a format 1 model has a deviation map, and no regional norms
        voxel_z = _compute_region_means(result.maps.get("deviation"), grid, to_template)
        table["voxel_z"] = np.where(table.is_in_view, tracer.direction * voxel_z, np.nan)
        pair_sums = table.groupby("pair").voxel_z.transform("sum")
        table["asymmetry_z"] = 2 * table.voxel_z - pair_sums
    return table


def _compute_region_means(
    image: nib.Nifti1Image | None, grid: Grid, to_template: np.ndarray
) -> np.ndarray:
    """Average ``image`` over the measured voxels of each reported region."""
    if image is None:
        return np.full(len(REPORTED_REGIONS), np.nan)
    volume = np.asarray(image.dataobj)
    weights = compute_label_fractions()[[region.label for region in REPORTED_REGIONS]]
    sums = weights @ resample_to_standard(np.nan_to_num(volume), grid, to_template)
    voxel_counts = weights @ resample_to_standard(np.isfinite(volume), grid, to_template)
    return sums / np.where(voxel_counts > 0, voxel_counts, np.nan)
