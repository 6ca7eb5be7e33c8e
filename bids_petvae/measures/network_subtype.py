"""The subtypes of a stored model of format 2, from its network's loadings and z0."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import nibabel as nib
import numpy as np

from bids_petvae.measures import schema
from bids_petvae.measures.base import Measure
from bids_petvae.measures.calibration import Calibration
from bids_petvae.measures.scan_result import ScanResult
from bids_petvae.measures.subtype import MIN_SUBTYPE_Z, build_subtype_result
from bids_petvae.space.volume_stacks import unmask_values

if TYPE_CHECKING:
    from bids_petvae.measures.scoring_inputs import ScanInputs, ScoringContext

_FINAL_STAGE_Z = 2.2  # stage 1 is this many SDs beyond the cohort's mean


class NetworkSubtype(Measure):
    """Compute the columns of ``Subtype`` from ``Calibration.subtypes``."""

    def score(self, scan: ScanInputs) -> ScanResult:
        calibration = scan.context.calibration
        if not calibration.subtypes or scan.disease is None:
            return ScanResult()
        stages, (is_affected,) = _compute_stages(calibration, scan.latents[None])
        loadings = scan.disease.loadings[:, 0].numpy()
        (probabilities,) = calibration.subtypes.predict_proba(loadings, stages)
        return build_subtype_result(probabilities, is_affected)


def _compute_stages(calibration: Calibration, latents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the disease stage for (scans, k) ``latents``, and whether each is severe enough.

    The threshold is ``MIN_SUBTYPE_Z``.

    Stage 0 is the controls' mean z0, and 1 is about the most severe in the study.
    """
    controls = calibration.control_z0
    cohort = calibration.latent_distribution
    assert controls and cohort
    z0 = calibration.correct_scanner_shift(schema.CONTROL_Z0, latents)[:, 0]
    severity = calibration.direction * (z0 - controls.mean)
    cohort_severity = calibration.direction * (cohort.mean[0] - controls.mean)
    final_severity = cohort_severity + _FINAL_STAGE_Z * cohort.residual_std[0]
    return severity / final_severity, severity > MIN_SUBTYPE_Z * controls.residual_std


def render_subtype_maps(
    context: ScoringContext, stages: Sequence[float]
) -> list[list[nib.Nifti1Image]]:
    """Return each subtype's symmetric fractional change in uptake at each of ``stages``."""
    if not (subtypes := context.calibration.subtypes):
        return []
    intensity = context.intensity
    baseline = intensity(unmask_values(intensity.mean_uptake, intensity.mask))[intensity.mask]
    maps = []
    for loadings in subtypes.predict_loadings(np.array(stages)):
        changes = context.disease_estimator.render_loadings(loadings)[:, intensity.mask]
        fractions = (intensity.compute_fractional_change(baseline, change) for change in changes)
        maps.append(list(map(context.create_image, fractions)))
    return maps
