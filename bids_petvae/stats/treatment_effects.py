"""The effect of trial arms on the rate of change of a score, and of each voxel."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from bids_petvae.stats.mixed_model import MixedModelFit, RateEstimate, fit_mixed_model
from bids_petvae.stats.permutation_glm import MIN_RESIDUAL_DOF, fit_permutation_glm

MIN_ARM_PARTICIPANT_COUNT = 5
_COLLINEARITY_TOLERANCE = 1e-8


class PercentSlowing(NamedTuple):
    """A percentage of the reference arm's worsening, with its 95% confidence interval."""

    value: float
    ci_low: float
    ci_high: float


@dataclass(frozen=True)
class TreatmentModel:
    """A mixed model whose leading fixed effects are the annual rates of ``arms``.

    The first of ``arms`` is the reference.
    """

    arms: Sequence[str]
    fit: MixedModelFit

    def estimate_rate(self, arm: str) -> RateEstimate:
        """Estimate the annual change in ``arm``, at the trial's mean baseline."""
        return self.fit.estimate_contrast(self._select_rate(arm))

    def estimate_difference(self, arm: str) -> RateEstimate:
        """Estimate the annual change in ``arm`` minus that in the reference arm."""
        return self.fit.estimate_contrast(self._select_rate(arm) - self._select_rate(self.arms[0]))

    def estimate_slowing(self, arm: str, healthy: RateEstimate | None = None) -> PercentSlowing:
        """Estimate by how much ``arm`` slows the reference arm's worsening, beyond ``healthy``.

        ``healthy`` is a rate in participants outside the trial. The interval is Fieller's. It is
        unbounded if the reference arm does not worsen significantly, and the value is NaN if that
        arm does not worsen at all.
        """
        reference = self._select_rate(self.arms[0])
        contrasts = np.array([reference - self._select_rate(arm), reference])
        benefit, worsening = contrasts @ self.fit.effects
        covariance = contrasts @ self.fit.robust_covariance @ contrasts.T
        if healthy:
            worsening -= healthy.value
            covariance[1, 1] += healthy.standard_error**2
        if worsening <= 0:
            return PercentSlowing(np.nan, -np.inf, np.inf)
        value = 100 * float(benefit / worsening)
        critical_t = special.stdtrit(self.fit.compute_robust_dof(contrasts[0]), 0.975)
        # The interval is the set of ratios at which this quadratic form is negative.
        form = np.outer([benefit, worsening], [benefit, worsening]) - critical_t**2 * covariance
        if form[1, 1] <= 0:
            return PercentSlowing(value, -np.inf, np.inf)
        center = form[0, 1] / form[1, 1]
        half_width = np.sqrt(max(center**2 - form[0, 0] / form[1, 1], 0))
        return PercentSlowing(value, 100 * (center - half_width), 100 * (center + half_width))

    def _select_rate(self, arm: str) -> np.ndarray:
        return np.eye(len(self.fit.effects))[self.arms.index(arm)]


def compute_changes_from_baseline(table: pd.DataFrame, score: pd.Series) -> pd.DataFrame:
    """Return the follow-up rows of ``table``, with the ``baseline`` and ``change`` of ``score``.

    ``table`` is sorted by time, and its ``years`` are counted from each participant's baseline.
    A participant with no baseline value is omitted, because a later one has had the treatment.
    """
    values = score[table.index].astype(float)
    baseline = values.groupby(table.participant_id).transform("first", skipna=False)
    changes = table.assign(baseline=baseline, change=values - baseline)
    return changes[(changes.years > 0) & changes.change.notna()]


def fit_treatment_model(
    changes: pd.DataFrame, arms: Sequence[str], covariates: pd.DataFrame
) -> TreatmentModel | None:
    """Fit the ``changes`` of ``compute_changes_from_baseline``, whose ``arm`` is one of ``arms``.

    The rate depends on the arm, the baseline value and the numeric ``covariates``, which are
    indexed by participant. The baseline value also has a constant effect, which is regression to
    the mean. So does ``is_other_scanner``, if ``changes`` has that column.

    Return None if an arm has too few participants, or no score differs within the arms.
    """
    participants = changes.drop_duplicates("participant_id").set_index("participant_id")
    arm_counts = participants.arm.value_counts().reindex(arms, fill_value=0)
    if arm_counts.min() < MIN_ARM_PARTICIPANT_COUNT:
        return None
    predictors = pd.concat([participants.baseline, covariates.loc[participants.index]], axis=1)
    centered = _standardize_predictors(predictors).loc[changes.participant_id].to_numpy()
    years = changes.years.to_numpy(float)
    arm_indicators = changes.arm.to_numpy(object)[:, None] == np.array(arms, object)
    rate_columns = np.c_[arm_indicators, centered] * years[:, None]
    offset_columns = np.c_[centered[:, 0], changes.filter(["is_other_scanner"]).to_numpy(float)]
    design = np.c_[rate_columns, offset_columns]
    design = design[:, _find_independent_columns(design)]
    values = changes.change.to_numpy(float)
    is_determined = not _find_independent_columns(np.c_[design, values])[-1]
    if len(participants) < design.shape[1] + MIN_RESIDUAL_DOF or is_determined or not values.std():
        return None
    fit = fit_mixed_model(values, design, years, changes.participant_id.to_numpy())
    return TreatmentModel(arms, fit)


def compute_slope_weights(years: np.ndarray) -> np.ndarray:
    """Return the weights whose product with values at ``years`` is their least-squares slope."""
    centered = years - years.mean()
    return centered / (centered @ centered)


def compare_rate_maps(
    rates: np.ndarray, is_treated: np.ndarray, covariates: np.ndarray, permutations: int, seed: int
) -> dict[str, np.ndarray]:
    """Return the ``effect``, ``t`` and ``pFWE`` of ``is_treated`` on (participants, voxels) rates.

    A short follow-up or a change of scanner makes a participant's map noisier, and may be more
    frequent in one arm. Each map is therefore weighted by its inverse variance over voxels, which
    makes the residuals exchangeable. ``covariates`` is (participants, k), and may contain NaN.
    """
    deviations = rates - np.median(rates, axis=0)
    scales = 1 / deviations.std(axis=1, keepdims=True).clip(1e-9)
    nuisance = _standardize_predictors(pd.DataFrame(covariates)).to_numpy()
    design = pd.DataFrame(_weight_rows(np.c_[is_treated, nuisance], scales))
    design = design.rename(columns={0: "arm"})
    design.insert(0, "intercept", 1.0)
    design = design.loc[:, _find_independent_columns(design.to_numpy())]
    blocks = [_weight_rows(deviations, scales)]
    return fit_permutation_glm(design, ["arm"], blocks, permutations, seed)["arm"]


def _weight_rows(values: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Multiply the rows of ``values`` by ``scales``, and keep the intercept a constant column.

    The reflection that maps ``scales`` to a constant is orthogonal, so the fit is unchanged.
    """
    normal = scales / np.linalg.norm(scales) + len(scales) ** -0.5
    normal /= np.linalg.norm(normal)
    weighted = values * scales
    return weighted - 2 * normal * (normal.T @ weighted)


def _standardize_predictors(predictors: pd.DataFrame) -> pd.DataFrame:
    """Scale each column to mean 0 and SD 1. A missing value or a constant column becomes 0."""
    values = predictors.astype(float)
    stds = values.std().where(values.max() > values.min())
    return ((values - values.mean()) / stds).fillna(0)


def _find_independent_columns(matrix: np.ndarray) -> np.ndarray:
    """Return a mask of the columns of ``matrix`` that the preceding ones do not span."""
    basis = np.empty((len(matrix), 0))
    is_independent = np.zeros(matrix.shape[1], bool)
    for index, column in enumerate(matrix.T):
        residual = column - basis @ (basis.T @ column)
        residual_norm = np.linalg.norm(residual)
        if residual_norm > _COLLINEARITY_TOLERANCE * np.linalg.norm(column):
            is_independent[index] = True
            basis = np.c_[basis, residual / residual_norm]
    return is_independent
