"""Compare the rate of change of each score, and of each voxel, between the arms of a trial."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from bids_petvae.analyses.base import Analysis, BrainMap, MapName, create_brain_map
from bids_petvae.analyses.change.compute import build_comparable_scores
from bids_petvae.analyses.inputs import BrainSpace, ModelSummary, ScoredScans
from bids_petvae.clinical.variables import ClinicalVariables
from bids_petvae.config.settings import EvaluationSettings
from bids_petvae.measures.progression import SCANNER_CHANGED
from bids_petvae.reporting.displayed_result import DisplayedResult
from bids_petvae.space.local_means import FWHM_MM
from bids_petvae.space.smoothing import FWHM_PER_SIGMA, apply_separable, build_gaussian_kernels
from bids_petvae.space.standard import STANDARD_GRID, get_standard_mask
from bids_petvae.space.volume_stacks import unmask_values
from bids_petvae.stats import change, treatment_effects
from bids_petvae.stats.cross_validation import encode_numeric_columns, get_participant_classes
from bids_petvae.stats.mixed_model import RateEstimate
from bids_petvae.stats.permutation_glm import MIN_RESIDUAL_DOF
from bids_petvae.stats.treatment_effects import MIN_ARM_PARTICIPANT_COUNT, TreatmentModel

MAP_DIRECTORY = "treatment"
MAP_DESCRIPTION = "change"
_COLUMNS = ["arm", "score", "metric", "value", "ci_low", "ci_high", "p", "n_subjects"]
_COURSE_COLUMNS = ["score", "arm", "years", "change", "standard_error", "n_subjects"]
_COURSE_STEP_YEARS = 0.5
_MIN_COURSE_PARTICIPANT_COUNT = 3
_STATISTIC_DESCRIPTIONS = {
    "effect": "Annual change in relative uptake in this arm, minus that in the reference arm",
    "t": "Student's t",
    "pFWE": "Two-sided p, family-wise corrected over voxels by permutation, and over arms",
}


@dataclass(frozen=True)
class TreatmentResult(DisplayedResult):
    """The effect of each arm against the reference.

    Attributes
    ----------
    arms
        Each arm's numbers of participants who were ``scanned`` and ``followed``, and their
        ``median_years`` of follow-up. The reference arm is first.
    treatment
        The rows of ``treatment.tsv``, with the primary score first.
    courses
        The observed mean change from baseline, by score, arm and half-year.
    omitted_scores
        The scores with too few values in an arm.
    covariates
        The baseline variables that the rates are adjusted for, besides the score itself.
    """

    arms: pd.DataFrame
    treatment: pd.DataFrame
    courses: pd.DataFrame
    maps: dict[MapName, BrainMap] = field(default_factory=dict)
    omitted_scores: list[str] = field(default_factory=list)
    covariates: list[str] = field(default_factory=list)
    excluded_scan_count: int = 0


def analyze_treatment(
    scans: ScoredScans,
    model_summary: ModelSummary,
    variables: ClinicalVariables,
    space: BrainSpace,
    read_uptake: Callable[[pd.Index], np.ndarray],
    evaluation: EvaluationSettings,
    seed: int,
) -> TreatmentResult:
    """Compare the arms of ``variables.trial`` in the held-out ``scans``."""
    trial = variables.trial
    assert trial
    held_out = scans.held_out
    diagnoses = get_participant_classes(held_out)
    scan_arms = trial.get_compared_arms(held_out, diagnoses == model_summary.control)
    visits = pd.DataFrame({"arm": scan_arms, "diagnosis": diagnoses})
    followed = change.select_longitudinal_scans(held_out)
    first_years = followed.years.groupby(followed.participant_id).transform("first")
    table = followed[["participant_id"]].join(visits).assign(years=followed.years - first_years)
    controls = table[table.arm.isna() & (table.diagnosis == model_summary.control)]
    table = table.dropna(subset="arm")
    table = table.join(_mark_other_scanners(table, scans.scores))
    baselines = followed.loc[table.index].assign(diagnosis=table.diagnosis)
    baselines = baselines.drop_duplicates("participant_id")
    candidates = dict.fromkeys(["diagnosis", *variables.covariates])
    names = [name for name in candidates if name != trial.column and baselines[name].nunique() > 1]
    covariates = pd.DataFrame(encode_numeric_columns(baselines, names), baselines.participant_id)

    scores, is_excluded = build_comparable_scores(scans, model_summary, followed)
    rows = []
    courses = []
    omitted_scores = []
    for name, score in scores.items():
        changes = treatment_effects.compute_changes_from_baseline(table, score)
        model = treatment_effects.fit_treatment_model(changes, trial.names, covariates)
        if model is None:
            omitted_scores.append(str(name))
            continue
        counts = changes.groupby("arm").participant_id.nunique()
        metrics = _list_metrics(model, _estimate_control_rate(controls, score))
        rows += [(arm, name, *metric, counts[arm]) for arm, *metric in metrics]
        courses += [(name, *point) for point in _summarize_course(changes)]
    arms = _count_participants(held_out.assign(arm=visits.arm), table, trial.names)
    maps: dict[MapName, BrainMap] = {}
    if arms.followed.min() >= MIN_ARM_PARTICIPANT_COUNT:
        rates = _compute_rate_maps(table, read_uptake)
        participant_arms = table.arm[baselines.index].to_numpy()
        for index, arm in enumerate(trial.names[1:], start=1):
            is_compared = np.isin(participant_arms, [trial.reference, arm])
            if is_compared.sum() < covariates.shape[1] + 2 + MIN_RESIDUAL_DOF:
                continue
            fit = treatment_effects.compare_rate_maps(
                rates[is_compared],
                participant_arms[is_compared] == arm,
                covariates.to_numpy()[is_compared],
                evaluation.permutations,
                seed,
            )
            fit["pFWE"] = np.minimum(fit["pFWE"] * (len(trial.names) - 1), 1)
            sidecar = {"Arm": arm, "Reference": trial.reference, "People": int(is_compared.sum())}
            maps |= _create_maps(fit, _format_contrast(trial.names, index), space, sidecar)
    return TreatmentResult(
        arms,
        pd.DataFrame(rows, columns=_COLUMNS),
        pd.DataFrame(courses, columns=_COURSE_COLUMNS),
        maps,
        omitted_scores,
        names,
        int(is_excluded[table.index].sum()),
    )


def _mark_other_scanners(table: pd.DataFrame, scores: pd.DataFrame) -> pd.DataFrame:
    """Return ``is_other_scanner`` for the scans in ``table``, if its effect can be estimated.

    That requires several follow-up scans on the baseline's scanner, and several on another.
    """
    is_follow_up = table.years > 0
    is_switch = scores.reindex(table.index, columns=[SCANNER_CHANGED]).eq(True).any(axis=1)
    is_other = (is_switch & is_follow_up).groupby(table.participant_id).cummax()
    counts = np.bincount(is_other[is_follow_up], minlength=2)
    marks = is_other.to_frame("is_other_scanner")
    return marks if counts.min() >= change.MIN_PARTICIPANT_COUNT else marks[[]]


def _list_metrics(model: TreatmentModel, control_rate: RateEstimate | None) -> Iterator[tuple]:
    for arm in model.arms:
        rate = model.estimate_rate(arm)
        yield arm, "yearly_rate", rate.value, rate.ci_low, rate.ci_high, rate.p
        if arm == model.arms[0]:
            continue
        value, _, ci_low, ci_high, p = model.estimate_difference(arm)
        yield arm, "rate_difference", value, ci_low, ci_high, p
        yield arm, "percent_slowing", *model.estimate_slowing(arm), p
        if control_rate:
            yield (
                arm,
                "percent_slowing_less_controls",
                *model.estimate_slowing(arm, control_rate),
                p,
            )


def _estimate_control_rate(controls: pd.DataFrame, score: pd.Series) -> RateEstimate | None:
    scored = change.select_longitudinal_scans(controls[score[controls.index].notna()])
    values = score[scored.index]
    has_change = (values.groupby(scored.participant_id).nunique() > 1).any()
    if scored.participant_id.nunique() < change.MIN_PARTICIPANT_COUNT or not has_change:
        return None
    return change.estimate_annual_rate(
        values.to_numpy(float), scored.years.to_numpy(float), scored.participant_id.to_numpy()
    )


def _summarize_course(changes: pd.DataFrame) -> Iterator[tuple]:
    """Yield each arm's mean ``changes`` in each half-year, counting each participant once."""
    steps = (changes.years / _COURSE_STEP_YEARS).round().rename("step")
    visits = changes.groupby(["arm", steps, "participant_id"])[["years", "change"]].mean()
    for _, rows in visits.groupby(["arm", "step"]):
        if len(rows) >= _MIN_COURSE_PARTICIPANT_COUNT:
            arm = rows.index[0][0]
            yield arm, rows.years.mean(), rows.change.mean(), rows.change.sem(), len(rows)


def _count_participants(
    scanned: pd.DataFrame, followed: pd.DataFrame, arms: list[str]
) -> pd.DataFrame:
    last_visits = followed.drop_duplicates("participant_id", keep="last").groupby("arm")
    counts = pd.DataFrame(
        {
            "scanned": scanned.groupby("arm").participant_id.nunique(),
            "followed": last_visits.size(),
        }
    )
    counts = counts.reindex(arms).fillna(0).astype(int)
    return counts.assign(median_years=last_visits.years.median()).reset_index(names="arm")


def _compute_rate_maps(
    table: pd.DataFrame, read_uptake: Callable[[pd.Index], np.ndarray]
) -> np.ndarray:
    """Return each participant's smoothed annual change, as (participants, standard voxels)."""
    mask = get_standard_mask()
    sigma = FWHM_MM / FWHM_PER_SIGMA / STANDARD_GRID.resolution
    kernels = build_gaussian_kernels(mask.shape, sigma)
    brain_fractions = apply_separable(mask.astype(np.float32), kernels)[mask]
    rates = []
    for _, visits in table.groupby("participant_id", sort=False):
        weights = treatment_effects.compute_slope_weights(visits.years.to_numpy(np.float32))
        slope = unmask_values(weights @ read_uptake(visits.index), mask)
        rates.append(apply_separable(slope, kernels)[mask] / brain_fractions)
    return np.array(rates)


def _format_contrast(arms: list[str], index: int) -> str:
    """Return a BIDS label for ``arms[index]``: its letters and digits, or else its position."""
    labels = [re.sub("[^A-Za-z0-9]", "", arm)[:40] for arm in arms]
    is_distinct = all(labels) and len({label.lower() for label in labels}) == len(labels)
    return labels[index] if is_distinct else f"arm{index}"


def _create_maps(
    fit: dict[str, np.ndarray], contrast: str, space: BrainSpace, sidecar: dict[str, object]
) -> dict[MapName, BrainMap]:
    """Resample ``fit`` to the output grid by nearest neighbor, which preserves the p-values."""
    mask = get_standard_mask()
    numbers = unmask_values(np.arange(1, mask.sum() + 1), mask).astype(np.int32)
    numbers = space.grid.resample(STANDARD_GRID.create_image(numbers), space.to_template, order=0)
    maps: dict[MapName, BrainMap] = {}
    for statistic, description in _STATISTIC_DESCRIPTIONS.items():
        fill_value = 1.0 if statistic == "pFWE" else 0.0
        volume = np.r_[fill_value, fit[statistic]][numbers * space.mask]
        name = MapName(MAP_DIRECTORY, contrast, MAP_DESCRIPTION, statistic)
        maps[name] = create_brain_map(space, volume, description, **sidecar)
    return maps


ANALYSIS = Analysis(
    TreatmentResult,
    analyze_treatment,
    get_settings=lambda variables, evaluation: {
        "treatment": variables.trial.digest,
        "covariate": variables.covariates,
        "permutations": evaluation.permutations,
    },
    columns={
        "treatment": {
            "arm": "The trial arm",
            "score": "An imaging score or the clinical score, oriented so that higher is worse",
            "metric": "yearly_rate is the arm's change per year, adjusted for baseline. "
            "rate_difference subtracts the reference arm's, so a benefit is negative. "
            "percent_slowing is that benefit as a percentage of the reference arm's rate, and "
            "_less_controls of its rate beyond that of the controls outside the trial",
            "value": "The value of the metric. A slowing is n/a if the reference does not worsen",
            "ci_(low|high)": "Bound of the 95% confidence interval. That of a slowing is infinite "
            "if the reference arm does not worsen significantly",
            "n_subjects": "Number of participants in the arm with a baseline and a later value",
        }
    },
)
