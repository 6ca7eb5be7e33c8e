"""The verdict and the findings that open a participant's page."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from bids_petvae.clinical.targets import remove_diagnosis
from bids_petvae.config.tracers import Tracer
from bids_petvae.measures.burden import BURDEN, BURDEN_Z
from bids_petvae.measures.class_probabilities import UNLIKE_ANY_CLASS
from bids_petvae.measures.fdg_indices import STANDARD_MEASURES
from bids_petvae.measures.risk import RISK_YEARS
from bids_petvae.measures.suvr import COMPOSITES
from bids_petvae.model.verdict import Assessment, Category, Criterion, Evidence, Output
from bids_petvae.reporting.differential import describe_diagnosis
from bids_petvae.reporting.pages import format_probability, format_signed, join_with_and
from bids_petvae.reporting.scan_context import ScanContext
from bids_petvae.reporting.verdict_text import Verdict, describe_regions, describe_verdict
from bids_petvae.reporting.visit import Visit
from bids_petvae.space.anatomy import REPORTED_REGIONS, compute_region_weights, find_nearest_region
from bids_petvae.space.standard import resample_to_standard

if TYPE_CHECKING:
    from bids_petvae.measures.scan_result import ScanResult
    from bids_petvae.model.biomarker_model import BiomarkerModel

_SUBTYPE_MAP_STAGE = 0.5
_SUBTYPE_REGION_COUNT = 3
_SEX_LABELS = {"F": "female", "M": "male"}
# Keyed by id, since functools.cache would keep each model in memory.
_subtype_regions_by_model_id: dict[str, tuple[str, ...]] = {}


@dataclass(frozen=True)
class Summary:
    """A scan's ``verdict``, its ``findings`` by heading, and why it is atypical, if it is."""

    verdict: Verdict
    findings: dict[str, str]
    atypical_reason: str | None


def list_demographics(visit: Visit) -> list[str]:
    """List the age, sex and clinical scores that are recorded for ``visit``."""
    context = visit.context
    items = []
    if visit.result:
        items.append(
            f"{context.age:.0f} years old" if np.isfinite(context.age) else "age not given"
        )
    if context.sex in _SEX_LABELS:
        items.append(_SEX_LABELS[context.sex])
    return items + [f"{name} {value:g}" for name, value in context.recorded_guides.items()]


def summarize_scan(
    context: ScanContext,
    result: ScanResult,
    model: BiomarkerModel,
    evidence: Evidence,
    assessment: Assessment,
) -> Summary:
    """Write the verdict and findings of ``assessment``, omitting the outputs that it withholds."""
    tracer = model.manifest.preprocessing_config.radiotracer
    findings = {
        "Where": describe_regions(assessment, evidence, tracer),
        "Burden": _describe_burden(result, tracer),
        "SUVR": _describe_suvr(result, tracer),
        "Severity": _describe_severity(result, assessment),
    }
    is_unlike = result.scores.get(UNLIKE_ANY_CLASS) is True
    if is_unlike or Output.CLASS_PROBABILITIES not in assessment.withheld:
        findings = {"Diagnosis": describe_diagnosis(result, model)} | findings
    if Output.SUBTYPE not in assessment.withheld:
        findings["Subtype"] = describe_subtype(result, model)
    if Output.PREDICTED_SCORE not in assessment.withheld:
        findings["Predicted"] = " ".join(_describe_predictions(context, result, model))
    if Output.RISK not in assessment.withheld:
        findings["Risk"] = describe_risk(result.scores, context, model.manifest.conversion)
    if Output.PREDICTED_SCORE in assessment.withheld:
        disease_map = "map, " if Output.DISEASE_MAP in assessment.withheld else ""
        findings["Withheld"] = (
            f"Every output that assumes the study's disease: its {disease_map}subtype, class "
            "probability, predicted score, risk and progression."
        )
    return Summary(
        describe_verdict(assessment, evidence, tracer),
        {heading: text for heading, text in findings.items() if text},
        describe_atypical_features(result, assessment),
    )


def _describe_burden(result: ScanResult, tracer: Tracer) -> str:
    burden = result.scores.get(BURDEN, np.nan)
    if not np.isfinite(burden):
        return ""
    text = f"Disease has changed grey-matter {tracer.quantity} by an estimated {burden:.1%} overall"
    if np.isfinite(result.scores[BURDEN_Z]):
        text += f" (z {format_signed(result.scores[BURDEN_Z])} against controls)"
    return f"{text}."


def _describe_suvr(result: ScanResult, tracer: Tracer) -> str:
    composite = COMPOSITES.get(tracer.family or "")
    if not composite:
        return ""
    suvr = result.scores.get(composite.column, np.nan)
    if not np.isfinite(suvr):
        return ""
    return (
        f"{STANDARD_MEASURES[composite.column].label} {suvr:.2f}, relative to the "
        f"{composite.reference} region. "
        "This page compares with the study's controls, some of whom may have "
        f"{tracer.family} too. It does not call a scan positive or negative."
    )


def _describe_severity(result: ScanResult, assessment: Assessment) -> str:
    severity_z = result.scores.get("severity_z", np.nan)
    if not np.isfinite(severity_z):
        return ""
    if not result.scores["age_adjusted"]:
        age_phrase = ", not adjusted for age"
    elif result.compared_age:
        age_phrase = " of the nearest age that they cover"
    else:
        age_phrase = " of this age"
    text = f"{format_signed(severity_z)}, as a z-score against controls{age_phrase}."
    if Output.PREDICTED_SCORE in assessment.withheld:
        return f"{text} It is scaled to the study's disease, so it does not stage this scan."
    text += " Higher is worse, and 95% of controls lie between \N{MINUS SIGN}2 and +2."
    if assessment.category is Category.ABNORMAL and Criterion.SEVERITY not in assessment.criteria:
        text += " The verdict is not based on this score."
    return text


def describe_subtype(result: ScanResult, model: BiomarkerModel) -> str:
    """Name the most probable subtype in ``result``.

    Return "" if ``model`` has fewer than two subtypes, or the scan is too mild to assign one.
    """
    subtypes = model.subtypes
    subtype_count = len(subtypes.proportions) if subtypes else 0
    probabilities = np.array(
        [result.scores.get(f"p_subtype_{index + 1}", np.nan) for index in range(subtype_count)]
    )
    if subtype_count < 2 or np.isnan(probabilities).any():
        return ""
    first, second = (
        f"subtype {index + 1} ({format_probability(probabilities[index])})"
        for index in np.argsort(-probabilities)[:2]
    )
    if result.scores["subtype"] is None:
        return f"Mixed: between {first} and {second}."
    regions = get_subtype_regions(model)[probabilities.argmax()]
    return (
        f"The most probable of {subtype_count} subtypes is {first}, which in the study mainly "
        f"affects the {regions}."
    )


def get_subtype_regions(model: BiomarkerModel) -> tuple[str, ...]:
    """Return a phrase for each subtype of ``model`` that names its most affected regions."""
    if model.id not in _subtype_regions_by_model_id:
        _subtype_regions_by_model_id[model.id] = tuple(_describe_subtype_maps(model))
    return _subtype_regions_by_model_id[model.id]


def _describe_subtype_maps(model: BiomarkerModel) -> Iterator[str]:
    pairs = list(dict.fromkeys(region.pair for region in REPORTED_REGIONS))
    weights = np.array([compute_region_weights([pair]) for pair in pairs])
    direction = model.manifest.preprocessing_config.radiotracer.direction
    weights *= direction / weights.sum(1, keepdims=True)
    for (image,) in model.compute_subtype_maps([_SUBTYPE_MAP_STAGE]):
        volume = np.asarray(image.dataobj)
        effects = weights @ resample_to_standard(volume, model.intensity.grid, model.to_template)
        names = [pairs[index].lower() for index in np.argsort(-effects)[:_SUBTYPE_REGION_COUNT]]
        yield f"{join_with_and(names)} regions"


def _describe_predictions(
    context: ScanContext, result: ScanResult, model: BiomarkerModel
) -> Iterator[str]:
    for target in remove_diagnosis(model.manifest.guides):
        prediction, low, high = (
            result.scores[f"{target.name}_{suffix}"] for suffix in ("predicted", "low", "high")
        )
        if target.name == "age" or not np.isfinite(prediction):
            continue
        decimals = _get_decimal_count(high - low)
        text = (
            f"From the scan alone, {target.name} would be about {prediction:.{decimals}f} "
            f"(90% prediction interval {low:.{decimals}f} to {high:.{decimals}f})"
        )
        recorded_value = context.recorded_guides.get(target.name)
        if recorded_value is not None:
            text += f"; the recorded value is {recorded_value:g}"
        yield f"{text}."


def _get_decimal_count(interval_width: float) -> int:
    """Return the decimals that give two significant digits of twice ``interval_width``."""
    exponent = int(np.floor(np.log10(max(2 * interval_width, 1e-6))))
    return max(0, 1 - exponent)


def describe_risk(
    scores: Mapping[str, float], context: ScanContext, conversion: tuple[str, str] | None
) -> str:
    """State the risks in ``scores`` of ``conversion`` between two diagnoses, or "" if none."""
    risks = [
        f"{_format_natural_frequency(scores[column])} within {years} "
        f"{'years' if years > 1 else 'year'}"
        for column, years in RISK_YEARS.items()
        if np.isfinite(scores.get(column, np.nan))
    ]
    if not risks or conversion is None:
        return ""
    baseline_diagnosis, outcome_diagnosis = conversion
    text = (
        f"Of 100 people with {baseline_diagnosis} and a scan like this, the number expected to be "
        f"diagnosed with {outcome_diagnosis} is {join_with_and(risks)}."
    )
    if not context.is_at_risk:
        text += f" This applies only to someone with {baseline_diagnosis}."
    return text


def _format_natural_frequency(risk: float) -> str:
    """Format ``risk`` per 100. No study is large enough to estimate values near 0 or 100."""
    if risk < 0.05:
        return "under 5"
    if risk > 0.95:
        return "over 95"
    return f"about {100 * risk:.0f}"


def describe_atypical_features(result: ScanResult, assessment: Assessment) -> str | None:
    """State how ``result`` and ``assessment`` show that a scan is atypical, or return None."""
    phrases = []
    for feature in result.atypical_features:
        if feature not in result.atypical_at:
            phrases.append(feature)
            continue
        region = find_nearest_region(result.atypical_at[feature])
        # Omit the peak voxel's side if it contradicts the side that the regions give.
        name = region.name if assessment.side in (None, region.side) else region.pair
        phrases.append(f"{feature} (most in the {name.lower()} region)")
    if not phrases:
        return None
    return (
        f"It is unlike the model's training scans in {join_with_and(phrases)}. Look for a lesion, "
        "an artefact, another disease or another tracer."
    )
