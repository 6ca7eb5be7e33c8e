"""A scan's surface projection (3D-SSP), and its z against the controls' projections."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from bids_petvae.config.tracers import Tracer
from bids_petvae.measures.base import Measure
from bids_petvae.measures.control_norm import ControlNorm
from bids_petvae.measures.scan_result import ScanResult
from bids_petvae.space.standard import MIN_MEASURED_FRACTION, StandardScan
from bids_petvae.space.surface import standard_surface

if TYPE_CHECKING:
    from bids_petvae.measures.scoring_inputs import ScanInputs


class SurfaceZ(Measure):
    """Compute ``ScanResult.surface``, with z from ``Calibration.surface_norm``."""

    def score(self, scan: ScanInputs) -> ScanResult:
        context = scan.context
        norm = context.calibration.surface_norm
        surface = compute_surface_scores(
            scan.regional, context.reference_weights, context.tracer, norm, scan.age
        )
        return ScanResult(surface=surface)


def project_surface_uptake(
    uptake: np.ndarray, reference_weights: np.ndarray | None, tracer: Tracer
) -> np.ndarray:
    """Return the (points,) peak of the (voxels,) ``uptake`` under the surface.

    It is divided by the mean under ``reference_weights``, if there are any. An amyloid or tau
    ``tracer`` peaks in white matter, so it gets the mean over gray matter instead.
    """
    surface = standard_surface()
    values = (
        surface.compute_peak(uptake)
        if tracer.direction < 0
        else surface.compute_cortical_mean(uptake)
    )
    return values if reference_weights is None else values / (uptake @ reference_weights)


def fit_surface_norm(projections: Sequence[np.ndarray], ages: np.ndarray) -> ControlNorm | None:
    """Fit the controls' ``projections`` on ``ages``."""
    return ControlNorm.fit_maps(lambda: projections, standard_surface().mask, ages)


def compute_surface_scores(
    scan: StandardScan,
    reference_weights: np.ndarray | None,
    tracer: Tracer,
    norm: ControlNorm | None,
    age: float,
) -> dict[str, np.ndarray]:
    """Return the projected ``uptake`` of ``scan`` and, given a ``norm``, its ``z`` at ``age``.

    Both are NaN at points outside the field of view.
    """
    scores = {"uptake": project_surface_uptake(scan.uptake, reference_weights, tracer)}
    if norm:
        scores["z"] = norm.compute_z(scores["uptake"], age)
    is_covered = standard_surface().compute_cortical_mean(scan.fov_mask) >= MIN_MEASURED_FRACTION
    return {name: np.where(is_covered, values, np.nan) for name, values in scores.items()}
