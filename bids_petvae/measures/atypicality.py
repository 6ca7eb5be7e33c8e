"""Outlier tests: whether a scan is unlike the training scans, and where."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import numpy as np

from bids_petvae.measures.base import Measure
from bids_petvae.measures.control_norm import ControlNorm
from bids_petvae.measures.scan_result import ScanResult
from bids_petvae.privacy.sources import Reweighted
from bids_petvae.space import anatomy
from bids_petvae.stats.normative_model import NormativeModel

if TYPE_CHECKING:
    from bids_petvae.measures.scoring_inputs import ScanInputs

# The values of ``ScanResult.atypical_features``.
GLOBAL_RESIDUAL = "its overall pattern"
FOCAL_RESIDUAL = "at least one region"
OUTLYING_LATENTS = "its latents"
UNEXPLAINED_DEFICIT = "a change in uptake that no fitted disease trajectory explains"
UNEXPLAINED_LOBE_DEFICIT = "lower uptake in the {} lobes than the disease trajectories explain"

# Where FDG shows dementia with Lewy bodies and frontotemporal dementia. They overlap variants of
# Alzheimer's disease, so a whole-brain test has too little power for them.
LOBES = {
    "occipital": ("Occipital lobe",),
    "frontal": ("Frontal lobe", "Anterior cingulate", "Insula", "Temporal pole", "Caudate"),
}
_MAX_LATENT_Z = 5.0
_MAX_RESIDUAL_Z = 2.5
# With a burden or the deficit tests, a model has more tests, which together flag about 4% of scans.
_MAX_COMBINED_RESIDUAL_Z = 3.2
_MAX_UNEXPLAINED_Z = 3.1
_MAX_LOBE_Z = {"occipital": 1.95, "frontal": 2.45}
# Magnitudes this many median absolute deviations above the median are excluded from their norm.
MAX_RESIDUAL_SIZE_MADS = 6
MAX_UNEXPLAINED_SIZE_MADS = 4.5


class Atypicality(Measure):
    """Compute ``atypical``, which is None if the cohort was too small for the tests."""

    columns = {"atypical": "Whether the scan is unlike the training data"}
    coverage_independent_columns = ("atypical",)

    def score(self, scan: ScanInputs) -> ScanResult:
        if scan.context.calibration.residual_size_norm is None:
            return ScanResult({"atypical": None})
        result = _check_reconstruction(scan).merge(_check_unexplained_change(scan))
        result.scores["atypical"] = bool(result.atypical_features)
        return result


def compute_residual_magnitudes(norm: NormativeModel, residual: np.ndarray) -> np.ndarray:
    """Return the log of the RMS and of the peak of ``residual``, standardized by ``norm``."""
    z = (residual - norm.mean) / norm.residual_std
    return np.log([np.sqrt(np.mean(z**2)), np.abs(z).max()])


def standardize_residual(norm: ControlNorm, residual: np.ndarray, age: float) -> np.ndarray:
    """Return one scan's unexplained ``residual`` in standard deviations of ``norm`` at ``age``."""
    model = norm.select_model(age)
    center, scale = model.predict_distribution(model.clip_covariate(age))
    return (residual - center) / scale


def compute_deficit_magnitudes(z: np.ndarray, lobe_filters: np.ndarray | None) -> np.ndarray:
    """Return the whole-brain deficit in the standardized residual ``z``, then each lobe's.

    The first weights a few deep deficits, as disease causes, above many slight ones. Lobes are
    included only if there are ``lobe_filters``.
    """
    whole_brain = np.log(np.mean(z.clip(None, 0) ** 4) + 1e-3)
    return np.r_[whole_brain, [] if lobe_filters is None else -lobe_filters @ z]


def fit_inlier_model(magnitudes: np.ndarray, max_mads: float) -> NormativeModel | None:
    """Fit (participants, k) ``magnitudes``.

    Participants more than ``max_mads`` above the median are excluded, so that a few strokes in the
    cohort do not widen the norm.
    """
    excess = magnitudes - np.median(magnitudes, axis=0)
    is_within_limit = excess <= max_mads * np.median(np.abs(excess), axis=0)
    is_inlier = is_within_limit.reshape(len(magnitudes), -1).all(1)
    return NormativeModel.fit(magnitudes[is_inlier]) or NormativeModel.fit(magnitudes)


def fit_lobe_filters(
    compute_region_weights: Callable[[Iterable[np.ndarray]], np.ndarray],
    labels: np.ndarray,
    z: np.ndarray,
) -> tuple[np.ndarray, Reweighted]:
    """Fit (lobes, left points) filters that estimate the deficit in each of ``LOBES``.

    They are generalized least squares over the regions of the atlas volume ``labels``, under the
    covariance of the (participants, left points) standardized residuals ``z``.
    ``compute_region_weights`` is that of the ``DiseaseEffectEstimator``. Also return their source.
    """
    pairs = [pair for structure in anatomy.STRUCTURES.values() for pair in structure]
    pair_labels = [anatomy.get_region_labels([pair]) for pair in pairs]
    weights = compute_region_weights(np.isin(labels, values) for values in pair_labels)
    lobe_labels = [set(anatomy.get_region_labels(names)) for names in LOBES.values()]
    is_member = [[set(values) <= lobe for values in pair_labels] for lobe in lobe_labels]

    def fit_filters(participant_weights: np.ndarray | None = None) -> np.ndarray:
        covariance = np.cov(weights @ z.T, aweights=participant_weights)
        covariance += np.eye(len(pairs)) * covariance.diagonal().mean() * (1.2 + 40 / len(z))
        coefficients = np.linalg.solve(covariance, np.array(is_member, float).T).T
        return (coefficients @ weights).astype(np.float32)

    return fit_filters(), Reweighted(fit_filters, len(z))


def _check_reconstruction(scan: ScanInputs) -> ScanResult:
    """Test the reconstruction residual and the latents of ``scan``."""
    context = scan.context
    calibration = context.calibration
    norm = calibration.residual_norm
    cohort = calibration.latent_distribution
    assert norm and cohort and calibration.residual_size_norm
    imputed = np.where(np.isnan(scan.encoder_input), scan.reconstruction, scan.normalized)
    residual = context.residual_smoother.compute_residual(imputed, scan.reconstruction)
    magnitudes = compute_residual_magnitudes(norm, residual)
    global_z, focal_z = calibration.residual_size_norm.compute_z(magnitudes)
    latent_z = np.abs(scan.corrected_latents - cohort.mean) / cohort.residual_std
    max_z = _MAX_RESIDUAL_Z
    if context.burden or calibration.unexplained_size_norm:
        max_z = _MAX_COMBINED_RESIDUAL_Z
    result = ScanResult()
    if global_z > max_z:
        result.atypical_features.append(GLOBAL_RESIDUAL)
    if focal_z > max_z:
        result.atypical_features.append(FOCAL_RESIDUAL)
        absolute_z = np.abs(residual - norm.mean) / norm.residual_std
        volume = context.residual_smoother.upsample_values(absolute_z)
        result.atypical_at[FOCAL_RESIDUAL] = context.find_peak_coordinates(volume)
    if latent_z.max() > _MAX_LATENT_Z:
        result.atypical_features.append(OUTLYING_LATENTS)
    return result


def _check_unexplained_change(scan: ScanInputs) -> ScanResult:
    """Test the change in uptake of ``scan`` that no trajectory of the default network explains."""
    context = scan.context
    calibration = context.calibration
    result = ScanResult()
    size_norm = calibration.unexplained_size_norm
    if not (size_norm and calibration.unexplained_norm) or scan.disease is None:
        return result
    residual = context.disease_estimator.compute_symmetric_residual(scan.disease)[0]
    z = standardize_residual(calibration.unexplained_norm, residual, scan.age)
    magnitudes = compute_deficit_magnitudes(z, calibration.lobe_filters)
    whole_brain_z, *lobe_zs = size_norm.compute_z(magnitudes)
    if whole_brain_z > _MAX_UNEXPLAINED_Z:
        result.atypical_features.append(UNEXPLAINED_DEFICIT)
        volume = context.disease_estimator.render_deficit(scan.disease, z)
        result.atypical_at[UNEXPLAINED_DEFICIT] = context.find_peak_coordinates(volume)
    for lobe, lobe_z in zip(LOBES, lobe_zs, strict=False):
        if lobe_z > _MAX_LOBE_Z[lobe]:
            result.atypical_features.append(UNEXPLAINED_LOBE_DEFICIT.format(lobe))
    return result
