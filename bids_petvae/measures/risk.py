"""The risk of converting from one diagnosis to another, from a scan's latents."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
import pandas as pd

from bids_petvae.io.field_map import FieldMap, flatten_keys
from bids_petvae.measures.base import MeasureFit, StoredMeasure
from bids_petvae.measures.fitting_inputs import MeasureInputs
from bids_petvae.privacy.sources import Derived, FieldSources, StandardErrors
from bids_petvae.space.standard import StandardScan
from bids_petvae.stats import survival
from bids_petvae.stats.survival import SurvivalOutcomes

# The horizon of each column of ``latents.tsv``, in years after the scan.
RISK_YEARS = {"risk_1y": 1, "risk_3y": 3, "risk_5y": 5}
# Prior SDs of the log hazard ratio, for severity and for all other latents together. Conversions
# are few, so the other latents are shrunk strongly.
_SEVERITY_PRIOR_STD = 2.0
_OTHER_LATENTS_PRIOR_STD = 0.4
_PERIODS = tuple(pairwise([0, *RISK_YEARS.values()]))
_PERIOD_SLOPE_PRIOR_STD = 0.5  # about a slope of 1, which is proportional hazards
_MIN_PERIOD_HAZARD = 1e-4
_MAX_LOG_HAZARD = 3
RISK_KEYS = FieldMap(  # stored keys
    {"weights": "weights", "log_baseline_hazards": "baselines", "period_slopes": "period_slopes"}
)


@dataclass(frozen=True)
class Risk(StoredMeasure):
    """A Fine-Gray model of the latents, whose effect can change between the horizons.

    Attributes
    ----------
    weights
        (latents,) log hazard ratios.
    log_baseline_hazards
        For each of ``RISK_YEARS``, the log cumulative hazard where every latent is 0. It is NaN
        beyond the study's follow-up.
    period_slopes
        The multiplier of ``weights`` in the period that ends at each of ``RISK_YEARS``. A scan
        predicts early conversions better than late ones, so hazards are rarely proportional.
        It is None in a model of format 2, whose hazards are proportional.
    """

    storage_key = "risk"
    columns = {
        r"risk_\dy": "Probability of conversion within this many years, for someone with the "
        "model's starting diagnosis; n/a for other diagnoses, and beyond the study's follow-up"
    }

    weights: np.ndarray
    log_baseline_hazards: np.ndarray
    period_slopes: np.ndarray | None = None

    @classmethod
    def fit(cls, inputs: MeasureInputs) -> MeasureFit[Self] | None:
        """Fit ``inputs``. Participants with follow-up get their risks from a fit without them."""
        design = inputs.design
        # Without folds, the training participants' latents were fitted to their clinical scores.
        is_held_out = (design.split != "train") | bool(design.folds or not design.variables.guides)
        at_risk = design.variables.conversion.build_table(design.table[is_held_out])
        at_risk = at_risk.query("years > 0")
        outcomes = survival.SurvivalOutcomes.from_table(at_risk)
        has_follow_up = np.array(list(map(outcomes.has_follow_up_to, RISK_YEARS.values())))
        if not (outcomes.has_minimum_events and has_follow_up.any()):
            return None
        all_latents = inputs.latents.astype(float)
        latents = all_latents[design.table.index.get_indexer(at_risk.index)]
        prior_stds = _compute_prior_stds(inputs)
        measure = cls._fit_outcomes(outcomes, latents, prior_stds, has_follow_up)
        risks = measure.predict_risks(all_latents)
        fold_indices = outcomes.assign_folds(inputs.seed)
        for fold in range(survival.FOLD_COUNT):
            is_train = fold_indices != fold
            model = cls._fit_outcomes(
                outcomes[is_train], latents[is_train], prior_stds, has_follow_up
            )
            is_test = design.table.participant_id.isin(at_risk.participant_id[~is_train]).to_numpy()
            risks[is_test] = model.predict_risks(all_latents[is_test])
        return MeasureFit(measure, pd.DataFrame(risks, design.table.index, list(RISK_YEARS)))

    @classmethod
    def _fit_outcomes(
        cls,
        outcomes: SurvivalOutcomes,
        latents: np.ndarray,
        prior_stds: np.ndarray,
        has_follow_up: np.ndarray,
    ) -> Self:
        """Fit the weights to all ``outcomes``, and then a slope and a baseline to each period."""
        standardized = survival.standardize_columns(latents)
        coefficients, standard_errors = survival.fit_cox_model(outcomes, standardized, prior_stds)
        latent_stds = latents.std(0).clip(1e-12)
        weights = coefficients / latent_stds
        slopes, slope_errors = _fit_period_slopes(outcomes, standardized @ coefficients)

        def fit_baselines(weights: np.ndarray, slopes: np.ndarray) -> np.ndarray:
            scores = latents @ weights
            hazards = []
            for slope, (start, end) in zip(slopes, _PERIODS, strict=True):
                log_hazards = slope * (scores - scores.mean())
                hazard = survival.compute_baseline_hazard(outcomes, log_hazards, end, start)
                hazards.append(max(hazard, _MIN_PERIOD_HAZARD) * np.exp(-slope * scores.mean()))
            return np.where(has_follow_up, np.log(np.cumsum(hazards)), np.nan)

        event_counts = np.array([outcomes.has_event_by(end).sum() for _, end in _PERIODS])
        baseline_errors = StandardErrors(event_counts.clip(1) ** -0.5, len(outcomes))
        sources: FieldSources = {
            "weights": StandardErrors(standard_errors / latent_stds, len(outcomes)),
            "period_slopes": StandardErrors(slope_errors, len(outcomes)),
            "log_baseline_hazards": Derived(
                lambda shared: fit_baselines(shared.weights, shared.period_slopes), baseline_errors
            ),
        }
        return cls(weights, fit_baselines(weights, slopes), slopes, sources=sources)

    def to_arrays(self) -> dict[str, np.ndarray]:
        return flatten_keys(RISK_KEYS.encode(self))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        return RISK_KEYS.decode(cls, arrays)

    def predict_risks(self, latents: np.ndarray) -> np.ndarray:
        """Return the (scans, horizons) probabilities for (scans, k) ``latents``."""
        is_known = np.isfinite(self.log_baseline_hazards)
        baselines = np.exp(np.where(is_known, self.log_baseline_hazards, -np.inf))
        baselines = np.maximum.accumulate(baselines)  # privacy noise can reorder them
        slopes = 1 if self.period_slopes is None else self.period_slopes
        log_ratios = np.outer(latents @ self.weights, slopes).clip(max=100)
        hazards = np.cumsum(np.diff(baselines, prepend=0) * np.exp(log_ratios), axis=1)
        return np.where(is_known, -np.expm1(-hazards.clip(max=np.exp(_MAX_LOG_HAZARD))), np.nan)

    def compute_scores(
        self, scan: StandardScan, latents: np.ndarray, age: float
    ) -> dict[str, float]:
        return dict(zip(RISK_YEARS, self.predict_risks(latents[None])[0].tolist(), strict=True))


def mask_inapplicable_risks(
    scores: Mapping[str, object], is_at_risk: bool | None
) -> dict[str, float]:
    """Return NaN for each risk in ``scores`` if ``is_at_risk`` is False, and else nothing."""
    return {name: np.nan for name in RISK_YEARS if name in scores and is_at_risk is False}


def _fit_period_slopes(
    outcomes: SurvivalOutcomes, log_hazards: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each period's slope on ``log_hazards``, and its standard error.

    The slopes are divided by that of the whole follow-up, which would undo the ridge penalty.
    """
    predictors = log_hazards[:, None]
    whole = survival.fit_cox_model(outcomes, predictors, _PERIOD_SLOPE_PRIOR_STD, 1)
    (whole_slope,) = whole.coefficients
    fits = [
        survival.fit_cox_model(outcomes, predictors, _PERIOD_SLOPE_PRIOR_STD, whole_slope, period)
        for period in _PERIODS
    ]
    slopes, standard_errors = np.concatenate(fits, axis=1) / whole_slope
    return slopes.clip(0), standard_errors


def _compute_prior_stds(inputs: MeasureInputs) -> np.ndarray:
    count = inputs.latents.shape[1]
    targets = inputs.design.variables.guides
    if targets and targets[0].severity:
        return np.r_[_SEVERITY_PRIOR_STD, np.full(count - 1, _OTHER_LATENTS_PRIOR_STD / count**0.5)]
    return np.full(count, _SEVERITY_PRIOR_STD / count**0.5)
