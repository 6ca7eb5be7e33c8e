"""Each clinical target as predicted from its latent, with an interval within its scale."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Self

import numpy as np
import pandas as pd

from bids_petvae.clinical.scales import get_scale
from bids_petvae.clinical.targets import LatentTarget
from bids_petvae.measures import schema
from bids_petvae.measures.base import Measure, MeasureFit
from bids_petvae.measures.fitting_inputs import MeasureInputs
from bids_petvae.measures.scan_result import ScanResult
from bids_petvae.stats.cross_validation import select_first_scans
from bids_petvae.stats.tobit_model import TobitModel, fit_tobit_model

if TYPE_CHECKING:
    from bids_petvae.measures.scoring_inputs import ScanInputs, ScoringContext

INTERVAL_COVERAGE = 0.9
# An unknown scale is censored at its minimum or maximum if this many participants have that value.
_MIN_BOUNDARY_FRACTION = 0.1
_MIN_BOUNDARY_COUNT = 5


class TargetPrediction(Measure):
    """Compute three columns per target, from ``Calibration.target_regressions``."""

    columns = {
        ".*_predicted": "The guide's value as predicted from its latent",
        ".*_(low|high)": "End of the 90% prediction interval",
    }

    @classmethod
    def fit(cls, inputs: MeasureInputs) -> MeasureFit[Self]:
        """Predict each fold of ``inputs`` by regressions on the other folds."""
        if not inputs.cross_fitting:
            return MeasureFit(cls())
        context = inputs.cross_fitting.context
        table = inputs.design.table.reset_index(drop=True)
        rows = {}
        for in_fold in inputs.cross_fitting.compute_fold_masks():
            regressions = fit_target_regressions(context.targets, table[~in_fold], inputs.latents)
            calibration = replace(context.calibration, target_regressions=regressions)
            fold_context = replace(context, calibration=calibration)
            for row in np.flatnonzero(in_fold):
                rows[row] = predict_targets(fold_context, inputs.latents[row])
        scores = pd.DataFrame([rows[row] for row in table.index], inputs.design.table.index)
        return MeasureFit(cls(), scores)

    def score(self, scan: ScanInputs) -> ScanResult:
        context = scan.context
        notes = [_describe_failed_target(target, context) for target in context.failed_targets]
        return ScanResult(predict_targets(context, scan.latents), notes=notes)


def predict_targets(context: ScoringContext, latents: np.ndarray) -> dict[str, float]:
    """Return each target of ``context``, and its interval, from one scan's ``latents``."""
    calibration = context.calibration
    scores = {}
    for index, target in enumerate(context.targets):
        if not target.is_score:
            continue
        values = np.full(3, np.nan)
        regression = calibration.target_regressions.get(index)
        if regression and target not in context.failed_targets:
            corrected = calibration.correct_scanner_shift(f"{schema.TARGET_PREFIX}{index}", latents)
            values = regression.predict_interval(corrected[index], INTERVAL_COVERAGE)
        for suffix, value in zip(("predicted", "low", "high"), values.tolist(), strict=True):
            scores[f"{target.name}_{suffix}"] = value
    return scores


def fit_target_regressions(
    targets: Sequence[LatentTarget],
    table: pd.DataFrame,
    latents: np.ndarray,
    min_participant_count: int = 1,
) -> dict[int, TobitModel]:
    """Regress each of ``targets`` in ``table`` on its latent, and return the fits by index.

    The index of ``table`` gives the rows of ``latents``. A target with
    fewer than ``min_participant_count`` values is skipped.
    """
    regressions = {}
    for index, target in enumerate(targets):
        participants = select_first_scans(table, [target.name])
        if not target.is_score or len(participants) < min_participant_count:
            continue
        values = participants[target.name].to_numpy(float)
        fitted = fit_target_regression(target.name, values, latents[participants.index, index])
        if fitted:
            regressions[index] = fitted
    return regressions


def fit_target_regression(name: str, values: np.ndarray, latent: np.ndarray) -> TobitModel | None:
    """Regress the ``values`` of column ``name``, one per participant, on ``latent``."""
    return fit_tobit_model(values, latent, _find_censoring_bounds(name, values))


def get_scale_maximum(name: str) -> float:
    """Return the maximum of column ``name`` if it is a known scale that starts at 0, else 0."""
    scale = get_scale(name)
    return scale.maximum if scale and scale.minimum == 0 and np.isfinite(scale.maximum) else 0


def _find_censoring_bounds(name: str, values: np.ndarray) -> np.ndarray:
    """Return a known scale's bounds unless ``values`` are rescaled, else any extreme with mass."""
    if values.min() >= 0 and 1 < values.max() <= get_scale_maximum(name):
        return np.array([0, get_scale_maximum(name)], np.float32)
    extremes = np.array([values.min(), values.max()])
    min_count = max(_MIN_BOUNDARY_FRACTION * len(values), _MIN_BOUNDARY_COUNT)
    has_boundary_mass = (values[:, None] == extremes).sum(0) >= min_count
    return np.where(has_boundary_mass, extremes, [-np.inf, np.inf])


def _describe_failed_target(target: LatentTarget, context: ScoringContext) -> str:
    name = target.name if target.is_score else "the diagnosis"
    outputs = [f"the predicted {name}"] if target.is_score else []
    if target.severity and not context.is_severity_validated:
        outputs.append("the severity score")
        if target.is_score and target.uses_diagnosis:
            name += " or the diagnosis"
    cause = (
        f"z{context.targets.index(target)} was not shown to follow {name} in held-out participants."
    )
    if not outputs:
        return cause
    subject = " and ".join(outputs)
    return f"T{subject[1:]} {'are' if len(outputs) > 1 else 'is'} withheld: {cause}"
