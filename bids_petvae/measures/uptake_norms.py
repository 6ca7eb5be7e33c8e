"""Fit the controls' norms for regional z, the surface projection and the deviation map."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bids_petvae.config import tracers
from bids_petvae.measures.calibration import Calibration
from bids_petvae.measures.control_norm import ControlNorm
from bids_petvae.measures.deviation_map import smooth_tissue_uptake
from bids_petvae.measures.fitting_inputs import MeasureInputs
from bids_petvae.measures.reference_level import divide_by_spared_level, fit_level_norm
from bids_petvae.measures.regional_z import compute_regional_values, fit_regional_norm
from bids_petvae.measures.surface_z import fit_surface_norm, project_surface_uptake
from bids_petvae.space.standard import StandardScan, get_standard_mask
from bids_petvae.space.volume_stacks import Volumes


def add_uptake_norms(
    calibration: Calibration, inputs: MeasureInputs, volumes: Volumes, mask: np.ndarray
) -> Calibration:
    """Return ``calibration`` with the norms of the controls in ``inputs``.

    For FDG, they describe tissue uptake. For another tracer they describe the uptake itself, and
    the voxel norm is fitted to the normalized ``volumes`` inside ``mask``.
    """
    rows = inputs.find_class_rows(inputs.design.variables.control)
    ages = inputs.design.table.age.to_numpy(float)[rows]
    reference_weights = inputs.reference_weights
    has_tissue_norms = inputs.tracer.family == tracers.FDG
    level_norm = None
    if has_tissue_norms:
        uptake = inputs.tissue_uptake[rows]
        if reference_weights is None:
            level_norm = fit_level_norm(uptake)
        fov_mask = np.ones(uptake.shape[1], bool)
        for values in uptake:
            values[:] = divide_by_spared_level(StandardScan(values, fov_mask), level_norm).uptake
        maps = list(map(smooth_tissue_uptake, uptake))
        voxel_norm = ControlNorm.fit_maps(lambda: maps, get_standard_mask(), ages)
    else:
        uptake = inputs.uptake[rows]

        def read_maps() -> Iterator[np.ndarray]:
            return (volumes[[row]][0][mask] for row in rows)

        voxel_norm = ControlNorm.fit_maps(read_maps, mask, ages)
    projections = [
        project_surface_uptake(values, reference_weights, inputs.tracer) for values in uptake
    ]
    return replace(
        calibration,
        has_tissue_norms=has_tissue_norms,
        level_norm=level_norm,
        voxel_norm=voxel_norm,
        regional_norm=fit_regional_norm(compute_regional_values(uptake, reference_weights), ages),
        surface_norm=fit_surface_norm(projections, ages),
    )
