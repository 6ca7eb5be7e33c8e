"""The sentences that state an ``Assessment``: its category, regions and side."""

from typing import NamedTuple

import pandas as pd

from bids_petvae.config.tracers import Tracer
from bids_petvae.measures.regional_z import ABNORMAL_REGION_Z, compute_expected_false_positives
from bids_petvae.model.verdict import (
    Assessment,
    Category,
    Criterion,
    Evidence,
    compute_focal_threshold,
)
from bids_petvae.reporting.pages import (
    format_probability,
    format_signed,
    join_with_and,
    use_minus_sign,
)
from bids_petvae.reporting.scan_views import get_effect_scale

MAX_NAMED_REGION_COUNT = 4
_TITLES = {
    Category.ABNORMAL: "Abnormal",
    Category.UNCLEAR: "Unclear",
    Category.BORDERLINE: "Borderline",
    Category.NORMAL: "Within normal limits",
    Category.UNKNOWN: "No verdict",
}


class Verdict(NamedTuple):
    """The headline of a page. The value of ``category`` is also its CSS class."""

    category: Category
    title: str
    reason: str


def describe_verdict(assessment: Assessment, evidence: Evidence, tracer: Tracer) -> Verdict:
    """State the category of ``assessment``, and the values in ``evidence`` that gave it."""
    category = assessment.category
    title = _TITLES[category]
    if category is Category.UNKNOWN:
        reason = "This model cannot compare the scan with controls."
        if evidence.is_severity_withheld:
            reason = "The scores are withheld for this scan, so it cannot be called normal."
        return Verdict(category, title, reason)
    if category is Category.UNCLEAR:
        reason = "No score is clearly abnormal, but the scan cannot be called normal."
        return Verdict(category, title, reason)
    if category is Category.NORMAL:
        reason = _describe_normal_criteria(assessment, tracer)
        if not evidence.regions.is_in_view.all():
            title += " where in view"
            reason += " Some regions were outside the field of view."
        return Verdict(category, title, reason)
    clauses = [
        _describe_criterion(criterion, evidence, tracer) for criterion in assessment.criteria
    ]
    if category is Category.BORDERLINE:
        reason = f"Some healthy controls reach these values: {join_with_and(clauses)}."
        return Verdict(category, title, reason)
    return Verdict(category, title, f"Compared with controls, {join_with_and(clauses)}.")


def describe_regions(assessment: Assessment, evidence: Evidence, tracer: Tracer) -> str:
    """Name the regions and side of ``assessment``. Return "" if there is no finding."""
    if assessment.regions.empty:
        return _describe_no_regions(assessment, evidence, tracer)
    named_regions = select_named_regions(assessment, evidence)
    names = join_with_and(
        _format_region(row, assessment, tracer) for _, row in named_regions.iterrows()
    )
    side_text = _describe_side(assessment, named_regions)
    quantity = tracer.quantity.capitalize()
    region_count = len(assessment.regions)
    if assessment.ranked_by == "effect":
        extent = (
            f"{region_count} regions, most in: " if region_count > len(named_regions) else "the "
        )
        other_pairs = assessment.regions.pair[
            ~assessment.regions.pair.isin(named_regions.pair)
        ].unique()
        if len(other_pairs):
            names += f"; then {join_with_and(map(str.lower, other_pairs[:MAX_NAMED_REGION_COUNT]))}"
        return (
            f"{tracer.abnormality.capitalize()} is seen in {extent}{names}.{side_text} "
            "Percentages are the model's estimates of mean change."
        )
    comparison = f"{quantity} is {tracer.abnormal_side} than in controls"
    if assessment.ranked_by == "voxel_z":
        return f"{comparison}, by the mean of the voxels' z, most in: {names}.{side_text}"
    limit = format_signed(tracer.direction * ABNORMAL_REGION_Z)
    if not (assessment.regions.z > ABNORMAL_REGION_Z).any():
        return (
            f"{comparison} most in: {names}.{side_text} "
            f"The change is diffuse: z stays within {limit}."
        )
    qualifier = ", most in" if region_count > len(named_regions) else ""
    return (
        f"{comparison} (z beyond {limit}) in {region_count} of {evidence.regions.z.count()} "
        f"regions{qualifier}: {names}.{side_text} "
        f"{_describe_false_positives(evidence)}"
    )


def select_named_regions(assessment: Assessment, evidence: Evidence) -> pd.DataFrame:
    """Return the first rows of ``assessment.regions``, and the one of highest z if it is focal."""
    regions = assessment.regions
    is_first = regions.index.isin(regions.index[:MAX_NAMED_REGION_COUNT])
    is_focal = regions.z >= compute_focal_threshold(evidence.regions)
    return regions[is_first | (is_focal & (regions.z == regions.z.max()))]


def _describe_criterion(criterion: Criterion, evidence: Evidence, tracer: Tracer) -> str:
    match criterion:
        case Criterion.BURDEN:
            return f"the burden of disease has z {format_signed(evidence.burden_z)}"
        case Criterion.SEVERITY:
            return f"severity is {format_signed(evidence.severity_z)}"
        case Criterion.PATTERN_SCORE:
            return f"the SSM/PCA pattern score is {format_signed(evidence.pattern_z)}"
        case Criterion.CLASS_PROBABILITY:
            probability = format_probability(evidence.patient_probability)
            return f"the probability of a patient group is {probability}"
        case Criterion.FOCAL_REGION:
            worst_z = format_signed(tracer.direction * evidence.regions.z.max())
            return f"regional {tracer.quantity} reaches z {worst_z}"


def _describe_normal_criteria(assessment: Assessment, tracer: Tracer) -> str:
    clauses = {
        Criterion.BURDEN: "the burden of disease is in the controls' range",
        Criterion.SEVERITY: "the severity score is not raised",
        Criterion.FOCAL_REGION: f"no region's {tracer.abnormality} is clearly beyond chance",
    }
    text = join_with_and(
        clause for criterion, clause in clauses.items() if criterion in assessment.criteria
    )
    return f"{text.capitalize()}."


def _describe_no_regions(assessment: Assessment, evidence: Evidence, tracer: Tracer) -> str:
    regions = evidence.regions
    if regions.z.isna().all():
        if assessment.category is Category.ABNORMAL:
            return "Regions cannot be named: no regional z is available for this scan."
        return ""
    suprathreshold_count = int((regions.z > ABNORMAL_REGION_Z).sum())
    text = (
        f"{tracer.quantity.capitalize()} is {tracer.abnormal_side} than in controls (z beyond "
        f"{format_signed(tracer.direction * ABNORMAL_REGION_Z)}) in "
        f"{suprathreshold_count or 'none'} of {regions.z.count()} regions."
    )
    return f"{text} {_describe_false_positives(evidence)}" if suprathreshold_count else text


def _describe_false_positives(evidence: Evidence) -> str:
    expected_count = compute_expected_false_positives(evidence.regions)
    return f"By chance, a healthy scan has {expected_count:.1f} such regions on average."


def _describe_side(assessment: Assessment, named_regions: pd.DataFrame) -> str:
    if assessment.side:
        return f" The {assessment.side} side is worse."
    is_bilateral = {"left", "right"} <= set(named_regions.side)
    return " Neither side is clearly worse overall." if is_bilateral else ""


def _format_region(row: pd.Series, assessment: Assessment, tracer: Tracer) -> str:
    if assessment.ranked_by != "effect":
        return (
            f"{row.region.lower()} ({format_signed(tracer.direction * row[assessment.ranked_by])})"
        )
    values = []
    if row.effect >= 1:
        threshold_percent = get_effect_scale(tracer).threshold_percent
        change = tracer.direction * row.effect * threshold_percent
        values.append(use_minus_sign(f"{change:+.0f}%"))
    if pd.notna(row.z):
        values.append(f"z {format_signed(tracer.direction * row.z)}")
    return f"{row.region.lower()} ({', '.join(values)})"
