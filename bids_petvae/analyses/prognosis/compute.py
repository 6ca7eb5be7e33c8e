"""Evaluate how well each score predicts conversion from one diagnosis to another."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from bids_petvae.analyses.base import Analysis
from bids_petvae.analyses.columns import BASELINE_COLUMNS, MEASURE_COLUMNS
from bids_petvae.analyses.compared_scores import COVARIATES_ONLY, RISK, build_oriented_scores
from bids_petvae.analyses.inputs import ModelSummary, ScoredScans
from bids_petvae.clinical.targets import LatentTarget
from bids_petvae.clinical.variables import ClinicalVariables
from bids_petvae.measures.risk import RISK_YEARS
from bids_petvae.reporting.displayed_result import DisplayedResult
from bids_petvae.stats import paired_comparison, survival
from bids_petvae.stats.survival import ConcordanceEstimate, SurvivalOutcomes

TERTILES = ("lowest", "middle", "highest")
PROPORTIONALITY_METRIC = "proportional_hazards_z"
_METRIC_COLUMNS = ["measure", "adjusted", "metric", "years", "value", "ci_low", "ci_high", "p"]
_CALIBRATION_COLUMNS = [
    "years",
    "third",
    "n_subjects",
    "predicted",
    "observed",
    "ci_low",
    "ci_high",
]
# A covariate is adjusted for only if it is recorded for this fraction of the participants.
_MIN_RECORDED_FRACTION = 0.8
_MIN_AUC_EVENT_COUNT = 5


@dataclass(frozen=True)
class PrognosisResult(DisplayedResult):
    """The outcomes of participants with the diagnosis ``start``, and each score's performance.

    The tables after ``conversions`` are None if too few converted to ``end``.

    Attributes
    ----------
    conversions
        Each participant's outcome, with their tertile of ``predictor`` in the column ``third``.
    survival, calibration
        The cumulative incidence curve of each tertile, and its predicted and observed risks.
    predictor
        The model's ``risk``, or z0 if the model gives no risks for these diagnoses.
    covariates
        The clinical variables in the adjusted Cox models.
    """

    start: str
    end: str
    conversions: pd.DataFrame | None = None
    prognosis: pd.DataFrame | None = None
    baselines: pd.DataFrame | None = None
    survival: pd.DataFrame | None = None
    calibration: pd.DataFrame | None = None
    predictor: str | None = None
    covariates: list[str] = field(default_factory=list)


def analyze_prognosis(
    scans: ScoredScans, model_summary: ModelSummary, variables: ClinicalVariables, seed: int
) -> PrognosisResult:
    """Relate the scores of the held-out ``scans`` to the events in ``variables.conversion``."""
    conversion = variables.conversion
    scores = build_prognostic_scores(scans, model_summary, conversion.diagnoses)
    conversions = conversion.build_table(scans.table.loc[scores.index]).rename_axis("scan")
    if conversions.empty:
        return PrognosisResult(*conversion.diagnoses)
    followed = conversions[conversions.years > 0]
    scores = scores.loc[followed.index]
    predictor = next(iter(list_model_predictors(scores)), None)
    if predictor is None or not SurvivalOutcomes.from_table(followed).has_minimum_events:
        return PrognosisResult(
            *conversion.diagnoses, conversions.reset_index(), predictor=predictor
        )
    covariates = _select_covariates(scans.table.loc[followed.index], model_summary.severity_score)
    metrics, baselines = compute_prognosis_metrics(followed, scores, covariates, seed)
    tertiles = pd.qcut(scores[predictor].rank(method="first"), 3, TERTILES).astype(object)
    curves = []
    for tertile in TERTILES:
        outcomes = SurvivalOutcomes.from_table(followed[tertiles == tertile])
        curves.append(survival.estimate_cumulative_incidence(outcomes).assign(third=tertile))
    risks = scans.scores.loc[followed.index].filter(list(RISK_YEARS) if predictor == RISK else [])
    calibration = build_calibration_table(followed, risks, tertiles)
    return PrognosisResult(
        *conversion.diagnoses,
        conversions=conversions.assign(third=tertiles).reset_index(),
        prognosis=metrics,
        baselines=baselines.assign(target=" to ".join(conversion.diagnoses)),
        survival=pd.concat(curves, ignore_index=True),
        calibration=calibration if len(calibration) else None,
        predictor=predictor,
        covariates=list(covariates.columns),
    )


def build_prognostic_scores(
    scans: ScoredScans, model_summary: ModelSummary, diagnoses: tuple[str, str]
) -> pd.DataFrame:
    """Return ``build_oriented_scores``, preceded by any log hazard between the ``diagnoses``."""
    scores = build_oriented_scores(scans, model_summary)
    risks = scans.scores.filter(list(RISK_YEARS)).astype(float).dropna(axis=1, how="all")
    if model_summary.conversion == diagnoses and not risks.empty:
        probabilities = risks.iloc[:, risks.shape[1] // 2].clip(1e-12, 1 - 1e-12)
        scores.insert(0, RISK, np.log(-np.log1p(-probabilities)))
    return scores


def list_model_predictors(scores: pd.DataFrame) -> list[str]:
    """List the columns of ``scores`` that come from the model, with the preferred one first."""
    return [name for name in (RISK, "z0") if name in scores]


def _select_covariates(table: pd.DataFrame, severity_target: LatentTarget | None) -> pd.DataFrame:
    """Select age, sex and the clinical score, if each varies and is recorded often enough."""
    sex = table.sex.isin(table.sex.mode()[:1]).astype(float).where(table.sex.notna())
    severity = table[[severity_target.name] if severity_target else []]
    covariates = table[["age"]].assign(sex=sex).join(severity)
    is_recorded = covariates.notna().mean() >= _MIN_RECORDED_FRACTION
    return covariates.loc[:, is_recorded & (covariates.nunique() > 1)]


def compute_prognosis_metrics(
    conversions: pd.DataFrame, scores: pd.DataFrame, covariates: pd.DataFrame, seed: int
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Compute the rows of ``prognosis.tsv`` and ``baselines.tsv``.

    ``conversions`` has each participant's outcome. Each of ``scores`` is evaluated alone, and with
    the clinical ``covariates`` in a cross-validation that ``seed`` determines.
    """
    rows = []
    for name, score in scores.items():
        complete = conversions[score.notna()]
        outcomes = SurvivalOutcomes.from_table(complete)
        if outcomes.has_minimum_events:
            metrics = _evaluate_unadjusted(outcomes, score[complete.index].to_numpy())
            rows += [(name, False, *metric, *outcomes.counts) for metric in metrics]
    adjusted_rows, added_values = _evaluate_adjusted(conversions, scores, covariates, seed)
    comparisons = [*_compare_scores(conversions, scores), *added_values]
    return (
        pd.DataFrame(rows + adjusted_rows, columns=[*_METRIC_COLUMNS, "n_subjects", "n_events"]),
        pd.DataFrame([(None, *row) for row in comparisons], columns=paired_comparison.COLUMNS),
    )


def _evaluate_unadjusted(outcomes: SurvivalOutcomes, score: np.ndarray) -> Iterator[tuple]:
    fit = survival.fit_cox_model(outcomes, survival.standardize_columns(score[:, None]))
    yield "hazard_ratio", np.nan, *fit.compute_hazard_ratio(0)
    z, p = survival.compute_proportionality_test(outcomes, score)
    yield PROPORTIONALITY_METRIC, np.nan, z, np.nan, np.nan, p
    yield _build_concordance_row("c_index", survival.compute_concordance(outcomes, score))
    for years in RISK_YEARS.values():
        event_count = outcomes.has_event_by(years).sum()
        if outcomes.has_follow_up_to(years) and event_count >= _MIN_AUC_EVENT_COUNT:
            auc = survival.compute_time_dependent_auc(outcomes, score, years)
            yield _build_concordance_row("auc", auc, years)


def _compare_scores(conversions: pd.DataFrame, scores: pd.DataFrame) -> Iterator[tuple]:
    """Compare the C-index of each of the model's scores with that of the other ``scores``."""
    predictors = list_model_predictors(scores)
    for index, predictor in enumerate(predictors):
        for baseline in scores.columns.drop(predictors[: index + 1]):
            pair = scores[[predictor, baseline]].dropna()
            outcomes = SurvivalOutcomes.from_table(conversions.loc[pair.index])
            if outcomes.has_minimum_events:
                first, second = (
                    survival.compute_concordance(outcomes, score) for score in pair.to_numpy().T
                )
                yield "c_index", predictor, baseline, *first.compare_with(second), len(pair)


def _evaluate_adjusted(
    conversions: pd.DataFrame, scores: pd.DataFrame, covariates: pd.DataFrame, seed: int
) -> tuple[list[tuple], list[tuple]]:
    """Return each score's adjusted metrics, and its gain in C-index over ``covariates`` alone."""
    rows: list[tuple] = []
    added_values = []
    if covariates.columns.empty:
        return [], []
    reference_by_sample: dict[tuple, ConcordanceEstimate] = {}
    for name in scores.columns.difference(covariates.columns, sort=False):
        complete = covariates.join(scores[name]).dropna()
        outcomes = SurvivalOutcomes.from_table(conversions.loc[complete.index])
        if not outcomes.has_minimum_events:
            continue
        features = survival.standardize_columns(complete.to_numpy())
        sample = tuple(complete.index)
        if sample not in reference_by_sample:
            reference_by_sample[sample] = survival.compute_held_out_concordance(
                outcomes, features[:, :-1], seed
            )
        reference = reference_by_sample[sample]
        if not rows:
            reference_row = _build_concordance_row("c_index", reference)
            rows.append((COVARIATES_ONLY, True, *reference_row, *outcomes.counts))
        joint = survival.compute_held_out_concordance(outcomes, features, seed)
        hazard_ratio = survival.fit_cox_model(outcomes, features).compute_hazard_ratio(-1)
        rows.append((name, True, "hazard_ratio", np.nan, *hazard_ratio, *outcomes.counts))
        rows.append((name, True, *_build_concordance_row("c_index", joint), *outcomes.counts))
        difference = joint.compare_with(reference)
        added_values.append(("c_index", name, COVARIATES_ONLY, *difference, len(complete)))
    return rows, added_values


def _build_concordance_row(
    metric: str, estimate: ConcordanceEstimate, years: float = np.nan
) -> tuple:
    return metric, years, estimate.value, *estimate.compute_ci(), np.nan


def build_calibration_table(
    conversions: pd.DataFrame, risks: pd.DataFrame, tertiles: pd.Series
) -> pd.DataFrame:
    """Compare mean ``risks`` with the observed risks of ``conversions``, also by ``tertiles``."""
    groups = {"all": tertiles.notna()} | {name: tertiles == name for name in TERTILES}
    rows = []
    for column, risk in risks.dropna(axis=1, how="all").items():
        years = RISK_YEARS[str(column)]
        if not SurvivalOutcomes.from_table(conversions).has_follow_up_to(years):
            continue
        for name, is_member in groups.items():
            outcomes = SurvivalOutcomes.from_table(conversions[is_member])
            if outcomes.is_known_at(years):
                observed = survival.compute_observed_risk(outcomes, years)
                rows.append((years, name, len(outcomes), risk[is_member].mean(), *observed))
    return pd.DataFrame(rows, columns=_CALIBRATION_COLUMNS)


_TERTILE_COLUMN = {"third": "The tertile of predicted risk, or of z0 if the model gives no risks"}
ANALYSIS = Analysis(
    PrognosisResult,
    analyze_prognosis,
    get_settings=lambda variables: {"conversion": variables.conversion.digest},
    columns={
        "prognosis": MEASURE_COLUMNS
        | {
            "measure": "A score, oriented so that higher is worse. risk is the log hazard behind "
            "the model's risks, and background is age, sex and the clinical score without imaging",
            "adjusted": "Whether the Cox model includes age, sex and the clinical score",
            "metric": "hazard_ratio is per SD of the score, c_index is Harrell's, and auc is for "
            "conversion within the given years. proportional_hazards_z tests whether the hazard "
            "ratio is constant, and is negative if it falls with time",
            "years": "The prediction horizon, in years after the scan",
            "value": "The value of the metric. An adjusted C-index is cross-validated",
            "n_events": "Number of participants who converted",
        },
        "conversions": _TERTILE_COLUMN
        | {
            "scan": "The participant's first scan with the starting diagnosis",
            "years": "Time from that scan to conversion, a competing diagnosis or the last visit; "
            "0 without follow-up",
            "converted": "Whether the participant converted",
            "withdrawn": "Whether a conversion was recorded, and withdrawn at the next visit",
            "other_diagnosis": "The last diagnosis, if it is neither of the two",
            "competing": "Whether that diagnosis is a competing event, which precludes conversion",
            "untimed": "Number of the participant's visits excluded for having no known time",
        },
        "calibration": _TERTILE_COLUMN
        | {
            "years": "The prediction horizon, in years after the scan",
            "predicted": "The mean predicted risk of conversion by then",
            "observed": "The cumulative incidence, to which the confidence interval applies",
        },
        "baselines": BASELINE_COLUMNS,
    },
)
