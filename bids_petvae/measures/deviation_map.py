"""The deviation map: each voxel as a normal score against the controls."""

from typing import TYPE_CHECKING

import numpy as np

from bids_petvae.measures.base import Measure
from bids_petvae.measures.scan_result import ScanResult
from bids_petvae.space.brain_box import get_brain_box
from bids_petvae.space.smoothing import FWHM_PER_SIGMA
from bids_petvae.space.standard import resample_from_standard

if TYPE_CHECKING:
    from bids_petvae.measures.scoring_inputs import ScanInputs

_SMOOTHING_FWHM_MM = 10.0


class DeviationMap(Measure):
    """Compute the ``deviation`` map from ``Calibration.voxel_norm``, NaN where not measured."""

    def score(self, scan: ScanInputs) -> ScanResult:
        calibration = scan.context.calibration
        norm = calibration.voxel_norm
        if norm is None:
            note = "The deviation map is withheld: the model had too few controls."
            return ScanResult(notes=[note])
        intensity = scan.context.intensity
        mask = intensity.mask
        if calibration.has_tissue_norms:
            standard_z = norm.compute_z(smooth_tissue_uptake(scan.regional.uptake), scan.age)
            volume = get_brain_box().render_volume(standard_z)
            z = resample_from_standard(volume, intensity.grid, scan.to_template)[mask]
        else:
            z = norm.compute_z(scan.normalized[mask], scan.age)
        z = np.where(scan.outside_fov_mask[mask], np.nan, z)
        return ScanResult(maps={"deviation": scan.context.create_image(z)})


def smooth_tissue_uptake(tissue_uptake: np.ndarray) -> np.ndarray:
    """Smooth the (voxels,) ``tissue_uptake`` to the resolution of the deviation map."""
    return get_brain_box().smooth(tissue_uptake, _SMOOTHING_FWHM_MM / FWHM_PER_SIGMA)
