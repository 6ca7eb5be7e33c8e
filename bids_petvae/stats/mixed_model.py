"""A linear mixed model with a random intercept and slope for each participant."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

_INITIAL_FACTOR = (2, 0, 0.5)
_MAX_FACTOR = 1e3
_MIN_REPEATED_PARTICIPANT_COUNT = 10
_MIN_RESIDUAL_EIGENVALUE = 1e-8  # below this, a participant alone determines a fixed effect


class RateEstimate(NamedTuple):
    """A mean change per year, its standard error, 95% confidence interval and two-sided p-value."""

    value: float
    standard_error: float
    ci_low: float
    ci_high: float
    p: float


def build_rate_estimate(value: float, standard_error: float, dof: float) -> RateEstimate:
    """Test ``value`` against 0 with Student's t on ``dof`` degrees of freedom."""
    half_width = special.stdtrit(dof, 0.975) * standard_error
    p = 2 * special.stdtr(dof, -abs(value) / standard_error)
    fields = (value, standard_error, value - half_width, value + half_width, p)
    return RateEstimate(*map(float, fields))


@dataclass(frozen=True)
class MixedModelFit:
    """The fixed ``effects``, and their model-based ``covariance``.

    ``design`` (participants, visits, k) and ``residuals`` (participants, visits) are whitened by
    each participant's fitted covariance, and are 0 beyond their last visit.
    """

    effects: np.ndarray
    covariance: np.ndarray
    design: np.ndarray
    residuals: np.ndarray

    @cached_property
    def _inverse_information(self) -> np.ndarray:
        return np.linalg.inv(np.einsum("pvi,pvj->ij", self.design, self.design))

    @cached_property
    def _adjusted_influence(self) -> np.ndarray:
        """The (participants, visits, k) effect of each residual, corrected for its leverage."""
        influence = self.design @ self._inverse_information
        leverage = influence @ self.design.mT
        eigenvalues, vectors = np.linalg.eigh(np.eye(leverage.shape[1]) - leverage)
        is_estimable = eigenvalues > _MIN_RESIDUAL_EIGENVALUE
        scales = is_estimable / np.sqrt(eigenvalues.clip(_MIN_RESIDUAL_EIGENVALUE))
        return (vectors * scales[:, None]) @ vectors.mT @ influence

    @cached_property
    def robust_covariance(self) -> np.ndarray:
        """The bias-reduced sandwich covariance of ``effects`` (CR2), clustered by participant.

        It remains valid if groups differ in variance, as when a treatment slows every participant
        by the same fraction.
        """
        contributions = np.einsum("pvi,pv->pi", self._adjusted_influence, self.residuals)
        return contributions.T @ contributions

    def compute_robust_dof(self, contrast: np.ndarray) -> float:
        """Return Satterthwaite's degrees of freedom for the robust variance of ``contrast``."""
        weights = self._adjusted_influence @ contrast
        squares = np.square(weights).sum(1)
        projections = np.einsum("pv,pvi->pi", weights, self.design)
        projections = projections @ np.linalg.cholesky(self._inverse_information)
        explained = np.square(projections).sum(1)
        cross_squares = np.square(projections.T @ projections).sum()
        trace_of_square = squares @ (squares - 2 * explained) + cross_squares
        return float((squares - explained).sum() ** 2 / trace_of_square)

    def estimate_contrast(self, contrast: np.ndarray) -> RateEstimate:
        """Estimate the (k,) ``contrast`` of ``effects``, with its robust confidence interval."""
        standard_error = np.sqrt(contrast @ self.robust_covariance @ contrast)
        dof = self.compute_robust_dof(contrast)
        return build_rate_estimate(contrast @ self.effects, standard_error, dof)


def fit_mixed_model(
    values: np.ndarray, design: np.ndarray, years: np.ndarray, participant_ids: np.ndarray
) -> MixedModelFit:
    """Regress ``values`` on the full-rank (rows, k) ``design``, by restricted maximum likelihood.

    Each of ``participant_ids`` has a random intercept, and a random slope over ``years``. If few
    have more than one row, those cannot be estimated, and the fit is by least squares.

    statsmodels' ``MixedLM`` gives the same estimates. It is 12 times slower for 100 participants,
    has no robust covariance, and one model is fitted for each score.
    """
    scale = values.std()
    columns = np.column_stack([np.ones(len(years)), years, design, values / scale])
    padded = _group_rows(columns, participant_ids)
    random_design = padded[..., :2]
    data = padded[..., 2:]
    residual_dof = len(values) - design.shape[1]
    factor = np.zeros((2, 2))
    if np.count_nonzero(random_design[:, 1:2, 0]) >= _MIN_REPEATED_PARTICIPANT_COUNT:
        factor = _estimate_covariance_factor(random_design, data, residual_dof)
    loadings = random_design @ factor
    visit_covariances = np.eye(padded.shape[1]) + loadings @ loadings.mT
    whitened = np.linalg.solve(np.linalg.cholesky(visit_covariances), data)
    products = np.einsum("pvi,pvj->ij", whitened, whitened)
    inverse_information = np.linalg.inv(products[:-1, :-1])
    effects = scale * inverse_information @ products[:-1, -1]
    whitened_design = whitened[..., :-1]
    residuals = scale * whitened[..., -1] - whitened_design @ effects
    covariance = inverse_information * np.square(residuals).sum() / residual_dof
    return MixedModelFit(effects, covariance, whitened_design, residuals)


def _group_rows(rows: np.ndarray, participant_ids: np.ndarray) -> np.ndarray:
    """Arrange ``rows`` as (participants, visits, columns), padded with zeros."""
    participant_indices = pd.factorize(participant_ids)[0]
    visit_indices = pd.Series(participant_indices).groupby(participant_indices).cumcount()
    padded = np.zeros((participant_indices.max() + 1, visit_indices.max() + 1, rows.shape[1]))
    padded[participant_indices, visit_indices.to_numpy()] = rows
    return padded


def _estimate_covariance_factor(
    random_design: np.ndarray, data: np.ndarray, residual_dof: int
) -> np.ndarray:
    """Return the Cholesky factor of the random effects' covariance, over the residual variance.

    The last column of ``data`` is the outcome, and the others are the fixed effects' design.
    """
    from scipy import optimize  # slow to import, and scoring one scan does not need it

    random_products = random_design.mT @ random_design
    cross_products = random_design.mT @ data
    total_products = np.einsum("pvi,pvj->ij", data, data)

    def build_factor(parameters: np.ndarray) -> np.ndarray:
        return np.array([[parameters[0], 0], [parameters[1], parameters[2]]])

    def compute_deviance(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the REML deviance at ``parameters``, and its gradient."""
        factor = build_factor(parameters)
        inner = np.eye(2) + factor.T @ random_products @ factor
        posterior = factor @ np.linalg.inv(inner) @ factor.T
        random_effects = posterior @ cross_products
        products = total_products - np.tensordot(cross_products, random_effects, ((0, 1), (0, 1)))
        information = products[:-1, :-1]
        inverse_information = np.linalg.inv(information)
        residual_weights = np.r_[-inverse_information @ products[:-1, -1], 1]
        squares = max(products[-1] @ residual_weights, 1e-12)
        log_determinant = np.linalg.slogdet(inner)[1].sum() + np.linalg.slogdet(information)[1]
        # The derivative with respect to the random effects' covariance has a term for each above.
        data_weights = np.outer(residual_weights, residual_weights) * residual_dof / squares
        data_weights[:-1, :-1] += inverse_information
        weighted_cross = cross_products - random_products @ random_effects
        weighted_random = random_products - random_products @ posterior @ random_products
        derivative = (weighted_random - weighted_cross @ data_weights @ weighted_cross.mT).sum(0)
        gradient = 2 * derivative @ factor
        return log_determinant + residual_dof * np.log(squares), gradient[np.tril_indices(2)]

    bounds = [(-_MAX_FACTOR, _MAX_FACTOR)] * len(_INITIAL_FACTOR)
    optimum = optimize.minimize(
        compute_deviance, _INITIAL_FACTOR, jac=True, method="L-BFGS-B", bounds=bounds
    )
    return build_factor(optimum.x)
