"""Estimate scanners' effects from scans' moments in a ``ScannerBasis``, preserving disease.

Each effect is a posterior mean under a Gaussian prior, by generalized least squares. A pattern in
which participants vary much, such as a disease, therefore contributes little to it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import linalg, special

from bids_petvae.preprocessing.scanner_basis import PRIOR_STDS, STRUCTURAL_TERM_COUNT, TERM_GROUPS

REFERENCE_AGE = 70.0
_SCANNER_PENALTY = 1.0  # in participants; it gives a confounded effect to the covariate
_COVARIATE_PENALTY = 1e-3
# The SD of the mean of one site's patients, relative to a disease effect and to one patient's SD.
_CASE_MIX_EFFECT_STD = 1.0
_CASE_MIX_RESIDUAL_STD = 0.1
# Candidates for the variance of a site's own variant of disease, relative to a gain field's.
_VARIANT_VARIANCES = np.logspace(-3, 3, 25)
_PARTICIPANTS_PER_FACTOR = 4
_PRIOR_PARTICIPANT_COUNT = 30  # the weight of independence in a correlation matrix
_PRIOR_TERM_COUNT = 2  # the weight of PRIOR_STDS in each group's variance
_ITERATION_COUNT = 8
_MIN_RELATIVE_EIGENVALUE = 1e-7


@dataclass(frozen=True)
class ScannerSample:
    """One scan of each participant on each scanner.

    Attributes
    ----------
    moments
        (scans, terms) values of ``ScannerBasis.compute_moments``.
    memberships
        (groups, scans) booleans: the scans of each scanner whose effect is estimated.
    ages
        In years, NaN if unknown.
    """

    moments: np.ndarray
    memberships: np.ndarray
    ages: np.ndarray
    is_control: np.ndarray

    @property
    def age_offsets(self) -> np.ndarray:
        """Each age minus ``REFERENCE_AGE``, with the mean in place of an unknown one."""
        is_known = np.isfinite(self.ages)
        fill_value = self.ages[is_known].mean() if is_known.any() else REFERENCE_AGE
        return np.where(is_known, self.ages, fill_value) - REFERENCE_AGE


def fit_scanner_effects(
    sample: ScannerSample, disease_design: np.ndarray, gram: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return ``effects``, ``control_moments``, ``age_slope`` and ``covariance`` of a ScannerModel.

    Parameters
    ----------
    disease_design
        (scans, k) predictors of disease, which are 0 for a typical control and about 1 for a
        patient.
    gram
        The result of ``ScannerBasis.compute_gram_matrix``.
    weights
        The weight of each scan.
    """
    to_orthonormal, from_orthonormal = _compute_orthonormal_coordinates(gram)
    values = sample.moments @ to_orthonormal.T
    covariates = np.c_[np.ones(len(values)), sample.age_offsets / 10, disease_design]
    indicators = sample.memberships.T / sample.memberships.sum(0).clip(1)[:, None]
    design = np.c_[covariates, indicators]
    penalties = [_COVARIATE_PENALTY] * covariates.shape[1] + [_SCANNER_PENALTY] * indicators.shape[
        1
    ]
    weighted = design.T * weights
    coefficients = np.linalg.solve(weighted @ design + np.diag(penalties), weighted @ values)
    covariate_effects = coefficients[: covariates.shape[1]]
    # A site's own variant of disease is no part of the variation between participants.
    cell_design = np.c_[design, indicators * ~sample.is_control[:, None]]
    covariance = _estimate_residual_covariance(values, cell_design, weights)
    disease_effects = covariate_effects[2:]
    case_mix = _CASE_MIX_EFFECT_STD**2 * disease_effects.T @ disease_effects
    case_mix += _CASE_MIX_RESIDUAL_STD**2 * covariance
    adjusted = values - covariates @ covariate_effects
    responses = to_orthonormal @ gram
    smooth_responses = (responses * PRIOR_STDS)[:, STRUCTURAL_TERM_COUNT:]
    smooth_covariance = smooth_responses @ smooth_responses.T
    smooth_variances, whitening = linalg.eigh(smooth_covariance, covariance)
    whitened = adjusted @ whitening
    evidence = []
    for is_member in sample.memberships:
        controls = weights * (is_member & sample.is_control)
        patients = weights * (is_member & ~sample.is_control)
        variance = _estimate_variant_variance(whitened, controls, patients, smooth_variances)
        leverage = _compute_disease_leverage(disease_design, is_member, patients)
        floor = case_mix + variance * smooth_covariance + leverage * covariance
        groups = [(controls, 0.0), (patients, floor)]
        evidence.append(_collect_evidence(adjusted, covariance, groups))
    # The regression's intercept is biased if the sites' patients differ in severity.
    precisions, informations = zip(*evidence, strict=True)
    center = np.linalg.solve(np.sum(precisions, 0), np.sum(informations, 0))
    covariate_effects[0] += center
    centered = [
        (precision, information - precision @ center) for precision, information in evidence
    ]
    effects = _infer_effects(centered, responses)
    variation = covariate_effects[1:].T @ covariate_effects[1:]
    total_covariance = from_orthonormal @ (covariance + variation) @ from_orthonormal.T
    control_moments, slope = covariate_effects[:2] @ from_orthonormal.T
    return effects, control_moments, slope / 10, total_covariance


def fit_new_scanner_effects(
    sample: ScannerSample,
    expected_moments: np.ndarray,
    covariance: np.ndarray,
    gram: np.ndarray,
    weights: np.ndarray,
) -> np.ndarray:
    """Return the (groups, terms) effects of new scanners, from a ``sample`` of controls only.

    ``expected_moments`` are each scan's on the average scanner, and ``covariance`` is a stored
    model's. See ``fit_scanner_effects`` for the other parameters.
    """
    to_orthonormal, _ = _compute_orthonormal_coordinates(gram)
    adjusted = (sample.moments - expected_moments) @ to_orthonormal.T
    covariance = to_orthonormal @ covariance @ to_orthonormal.T
    evidence = [
        _collect_evidence(adjusted, covariance, [(weights * is_member, 0.0)])
        for is_member in sample.memberships
    ]
    return _infer_effects(evidence, to_orthonormal @ gram)


def _compute_orthonormal_coordinates(gram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the matrices from moments to the principal axes of the prior, and back."""
    eigenvalues, vectors = np.linalg.eigh(gram * PRIOR_STDS * PRIOR_STDS[:, None])
    scales = np.sqrt(eigenvalues.clip(_MIN_RELATIVE_EIGENVALUE * eigenvalues[-1]))
    return (vectors / scales).T * PRIOR_STDS, vectors * scales / PRIOR_STDS[:, None]


def _estimate_residual_covariance(
    values: np.ndarray, design: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Fit a factor model to the residuals of the (scans, terms) ``values`` on ``design``.

    The factors are too few to span the scans, which the stored covariance would then reveal.
    """
    count = len(values)
    root_weights = np.sqrt(weights)[:, None]
    coefficients, _, rank, _ = np.linalg.lstsq(design * root_weights, values * root_weights)
    residuals = (values - design @ coefficients) * (count / max(count - rank, 1)) ** 0.5
    scaled = residuals * np.sqrt(weights / weights.sum())[:, None]
    stds = np.linalg.norm(scaled, axis=0).clip(1e-9)
    _, singular_values, axes = np.linalg.svd(scaled / stds, full_matrices=False)
    factors = (singular_values[:, None] * axes)[: count // _PARTICIPANTS_PER_FACTOR]
    correlation = factors.T @ factors * count / (count + _PRIOR_PARTICIPANT_COUNT)
    np.fill_diagonal(correlation, 1)
    return correlation * stds * stds[:, None]


def _compute_disease_leverage(
    disease_design: np.ndarray, is_member: np.ndarray, patients: np.ndarray
) -> float:
    """Return the variance, in participants, with which other scanners predict ``patients``' mean.

    It is very large if their diagnosis occurs only among the ``is_member`` scans.
    """
    others = disease_design[~is_member]
    mean = patients @ disease_design / max(patients.sum(), 1e-9)
    normal_matrix = others.T @ others + _COVARIATE_PENALTY * np.eye(len(mean))
    return float(mean @ np.linalg.solve(normal_matrix, mean))


def _estimate_variant_variance(
    whitened: np.ndarray, controls: np.ndarray, patients: np.ndarray, variances: np.ndarray
) -> float:
    """Return the posterior mean of how far a site's patients differ from the study's.

    The difference between the site's ``patients`` and ``controls``, which are weights of the rows
    of ``whitened``, is modelled as a smooth field with a multiple of the prior ``variances``. If
    the controls are too few to exclude a large one, the patients say nothing of a gain field.
    """
    if not (controls.any() and patients.any()):
        return float(_VARIANT_VARIANCES[-1])
    difference = np.average(whitened, 0, patients) - np.average(whitened, 0, controls)
    noise = 1 / np.count_nonzero(controls) + 1 / np.count_nonzero(patients)
    expected = noise + np.outer(_VARIANT_VARIANCES, variances.clip(0))
    log_likelihoods = -(difference**2 / expected + np.log(expected)).sum(1) / 2
    return float(special.softmax(log_likelihoods) @ _VARIANT_VARIANCES)


def _collect_evidence(
    adjusted: np.ndarray,
    covariance: np.ndarray,
    groups: Sequence[tuple[np.ndarray, np.ndarray | float]],
) -> tuple[np.ndarray, np.ndarray]:
    """Return the precision of one scanner's mean of ``adjusted``, and its product with that mean.

    Each of ``groups`` has the weights of its scans, and the covariance that its mean would have
    however many there were.
    """
    precision = np.zeros_like(covariance)
    information = np.zeros(len(covariance))
    for group_weights, floor in groups:
        if count := np.count_nonzero(group_weights):
            group_precision = np.linalg.inv(covariance / count + floor)
            precision += group_precision
            information += group_precision @ np.average(adjusted, 0, group_weights)
    return precision, information


def _infer_effects(
    evidence: Sequence[tuple[np.ndarray, np.ndarray]], responses: np.ndarray
) -> np.ndarray:
    """Return each scanner's posterior mean, with the prior's scale fitted to their ``evidence``.

    The scale of each of ``TERM_GROUPS`` follows the fixed-point update of MacKay (1992).
    """
    responses = responses * PRIOR_STDS
    precisions = [responses.T @ precision @ responses for precision, _ in evidence]
    projections = [responses.T @ information for _, information in evidence]
    variances = np.ones(len(PRIOR_STDS))
    for _ in range(_ITERATION_COUNT):
        means = []
        determined_counts = np.zeros(len(variances))
        for precision, projection in zip(precisions, projections, strict=True):
            posterior = np.linalg.inv(precision + np.diag(1 / variances))
            means.append(posterior @ projection)
            determined_counts += 1 - posterior.diagonal() / variances
        square_sums = np.bincount(TERM_GROUPS, np.square(means).sum(0)) + _PRIOR_TERM_COUNT
        counts = np.bincount(TERM_GROUPS, determined_counts) + _PRIOR_TERM_COUNT
        variances = (square_sums / counts)[TERM_GROUPS]
    return np.array(means) * PRIOR_STDS
