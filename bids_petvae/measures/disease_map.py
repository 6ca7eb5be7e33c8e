"""The change in uptake due to disease, and the counterfactual scan without it."""

from typing import TYPE_CHECKING

import numpy as np

from bids_petvae.measures.base import Measure
from bids_petvae.measures.scan_result import ScanResult
from bids_petvae.space.parcels import get_parcels
from bids_petvae.space.standard import resample_from_standard

if TYPE_CHECKING:
    from bids_petvae.measures.scoring_inputs import ScanInputs


class DiseaseMap(Measure):
    """Compute the disease maps of ``ScanResult.maps``.

    They show the estimate of ``Burden``. A model without one, such as a stored model of format 1
    or 2, uses its network if its severity target is validated.
    """

    def score(self, scan: ScanInputs) -> ScanResult:
        context = scan.context
        intensity = context.intensity
        if scan.disease_estimate:
            volume = get_parcels().render_values(scan.disease_estimate.changes[0])
            change = resample_from_standard(volume, intensity.grid, scan.to_template)
            maps = _remove_change(scan, change[intensity.mask])
        elif scan.disease:
            change = context.disease_estimator.render_change(scan.disease)[0][intensity.mask]
            values = scan.normalized[intensity.mask]
            maps = _remove_change(scan, intensity.compute_fractional_change(values, change))
        else:
            maps = _decode_counterfactual(scan) if context.is_severity_validated else {}
        return ScanResult(maps={name: context.create_image(maps[name]) for name in maps})


def _remove_change(scan: ScanInputs, change: np.ndarray) -> dict[str, np.ndarray]:
    """Remove the fractional ``change`` at the brain voxels from ``scan``, where it was measured."""
    intensity = scan.context.intensity
    values = scan.normalized[intensity.mask]
    change = np.where(scan.outside_fov_mask[intensity.mask], np.nan, change)
    counterfactual = intensity.remove_fractional_change(values, change)
    return {
        scan.context.tracer.effect_label: change,
        "counterfactual": counterfactual,
        "difference": values - counterfactual,
    }


def _decode_counterfactual(scan: ScanInputs) -> dict[str, np.ndarray]:
    """Decode the latents of ``scan`` with z0 at the controls' mean, over the brain voxels."""
    norm = scan.context.calibration.latent_norm
    if norm is None:
        return {}
    mask = scan.context.intensity.mask
    latents = np.r_[norm.unadjusted.mean[0], scan.network_latents[1:]]
    counterfactual = scan.context.vae.inverse_transform(latents[None])[0]
    return {
        "counterfactual": counterfactual[mask],
        "difference": (scan.reconstruction - counterfactual)[mask],
    }
