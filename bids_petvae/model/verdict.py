"""The assessment of one scan: a pure function of its calibrated evidence.

Every statement in a subject report about the category, the regions and the side derives from the
``Assessment`` that ``assess_scan`` returns. docs/reports.md describes the rules.
"""

from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from typing import Literal

import numpy as np
import pandas as pd
from scipy import special

from bids_petvae.measures.regional_z import ABNORMAL_REGION_Z as REGION_Z

type Side = Literal["left", "right"]

REGION_FAMILYWISE_ALPHA = 0.025
_ABNORMAL_REGION_MARGIN = 0.4  # on real anatomy, regional z has a longer tail than a normal score
# Regional effects are in units of the threshold from which the disease map is colored.
MIN_AFFECTED_EFFECT = 1.0
MIN_PEAK_FRACTION = 0.5
MIN_SUPPORTING_Z = 0.5
MAX_FALLBACK_REGION_COUNT = 3
SIDE_Z = 2.0
SIDE_EFFECT_RATIO = 1.2  # the disease map shrinks the true asymmetry


class Category(StrEnum):
    """The overall result for a scan."""

    ABNORMAL = auto()
    UNCLEAR = auto()
    BORDERLINE = auto()
    NORMAL = auto()
    UNKNOWN = auto()


class Criterion(Enum):
    """A test that can raise the category."""

    BURDEN = auto()
    SEVERITY = auto()
    PATTERN_SCORE = auto()
    CLASS_PROBABILITY = auto()
    FOCAL_REGION = auto()


# The value from which each score is borderline, and abnormal. Burden is the primary test, and the
# other limits are high enough to add few false positives to it.
LIMITS = {
    Criterion.BURDEN: (1.5, 2.2),
    Criterion.SEVERITY: (1.5, 2.5),
    Criterion.PATTERN_SCORE: (2.0, np.inf),
    Criterion.CLASS_PROBABILITY: (0.9, np.inf),
}
_LIMITS_WITHOUT_BURDEN = LIMITS | {
    Criterion.SEVERITY: (1.5, 2.0),
    Criterion.PATTERN_SCORE: (2.0, 2.5),
}


class Output(Enum):
    """A part of the page that assumes the study's disease."""

    DISEASE_MAP = auto()
    SUBTYPE = auto()
    CLASS_PROBABILITIES = auto()
    PREDICTED_SCORE = auto()
    RISK = auto()
    PROGRESSION = auto()


@dataclass(frozen=True)
class Evidence:
    """What is known of one scan. An unavailable value is NaN, and higher is always worse.

    Attributes
    ----------
    regions
        One row per reported region, with the columns ``region``, ``pair``, ``side``,
        ``is_in_view``, ``z`` (against controls), ``asymmetry_z`` (this side against the other),
        ``voxel_z`` (the mean of the deviation map) and ``effect`` (the mean of the disease map,
        over the threshold from which it is colored).
    burden_z, severity_z, pattern_z
        The burden, the severity score and the SSM/PCA pattern score, against controls.
    patient_probability
        One minus the control class's probability.
    is_atypical
        Whether the scan is unlike the training scans.
    is_severity_withheld
        Whether the whole-brain scores are withheld, for lack of brain in the field of view.
    """

    regions: pd.DataFrame
    burden_z: float = np.nan
    severity_z: float = np.nan
    pattern_z: float = np.nan
    patient_probability: float = np.nan
    is_atypical: bool = False
    is_severity_withheld: bool = False


@dataclass(frozen=True)
class Assessment:
    """The conclusions from one ``Evidence``.

    Attributes
    ----------
    criteria
        The tests that gave ``category``; for a normal scan, those that were available.
    regions
        The rows of ``Evidence.regions`` to name, worst first. It is empty for a normal scan.
    ranked_by
        The column that selected ``regions``.
    side
        The worse hemisphere over ``regions``, or None if neither is clearly worse.
    withheld
        The outputs that do not apply to this scan.
    """

    category: Category
    criteria: tuple[Criterion, ...]
    regions: pd.DataFrame
    ranked_by: Literal["effect", "z", "voxel_z"]
    side: Side | None
    withheld: frozenset[Output]


def assess_scan(evidence: Evidence) -> Assessment:
    """Derive the category, regions, side and withheld outputs from ``evidence``."""
    grades = _grade_criteria(evidence)
    category = _select_category(evidence, grades)
    decisive_grade = Category.BORDERLINE if category is Category.UNCLEAR else category
    criteria = tuple(criterion for criterion, grade in grades.items() if grade is decisive_grade)
    withheld = _select_withheld_outputs(evidence, category)

    table = evidence.regions
    ranked_by: Literal["effect", "z", "voxel_z"] = "z" if table.z.notna().any() else "voxel_z"
    if Output.DISEASE_MAP not in withheld and table.effect.max() >= MIN_AFFECTED_EFFECT:
        ranked_by = "effect"
    regions = _select_regions(table, ranked_by, category)
    side = _select_side(table, regions, ranked_by)
    return Assessment(category, criteria, regions, ranked_by, side, withheld)


def compute_focal_threshold(regions: pd.DataFrame) -> float:
    """Return the one-sided Bonferroni limit of z over the tested ``regions``."""
    return float(-special.ndtri(REGION_FAMILYWISE_ALPHA / max(regions.z.count(), 1)))


def _grade_criteria(evidence: Evidence) -> dict[Criterion, Category]:
    """Grade each available test. An atypical scan's class probabilities do not apply."""
    scores = {
        Criterion.BURDEN: evidence.burden_z,
        Criterion.SEVERITY: evidence.severity_z,
        Criterion.PATTERN_SCORE: evidence.pattern_z,
    }
    if not evidence.is_atypical:
        scores[Criterion.CLASS_PROBABILITY] = evidence.patient_probability
    limits = LIMITS if np.isfinite(evidence.burden_z) else _LIMITS_WITHOUT_BURDEN
    grades = {name: _grade_value(score, *limits[name]) for name, score in scores.items()}
    focal_z = compute_focal_threshold(evidence.regions)
    grades[Criterion.FOCAL_REGION] = _grade_value(
        evidence.regions.z.max(), focal_z, focal_z + _ABNORMAL_REGION_MARGIN
    )
    return {criterion: grade for criterion, grade in grades.items() if grade is not None}


def _grade_value(value: float, borderline_limit: float, abnormal_limit: float) -> Category | None:
    if np.isnan(value):
        return None
    if value >= abnormal_limit:
        return Category.ABNORMAL
    return Category.BORDERLINE if value >= borderline_limit else Category.NORMAL


def _select_category(evidence: Evidence, grades: dict[Criterion, Category]) -> Category:
    if Category.ABNORMAL in grades.values():
        return Category.ABNORMAL
    if evidence.is_atypical:
        return Category.UNCLEAR
    has_norms = bool(grades.keys() & {Criterion.BURDEN, Criterion.SEVERITY, Criterion.FOCAL_REGION})
    if not has_norms or evidence.is_severity_withheld:
        return Category.UNKNOWN
    return Category.BORDERLINE if Category.BORDERLINE in grades.values() else Category.NORMAL


def _select_withheld_outputs(evidence: Evidence, category: Category) -> frozenset[Output]:
    if evidence.is_atypical:
        # The map that comes with a burden is not limited to the study's patterns.
        retained = {Output.DISEASE_MAP} if np.isfinite(evidence.burden_z) else set()
        return frozenset(Output) - retained
    return frozenset({Output.SUBTYPE} if category is Category.NORMAL else ())


def _select_regions(table: pd.DataFrame, ranked_by: str, category: Category) -> pd.DataFrame:
    """Return the affected rows of ``table``, or for an abnormal scan at least the worst few."""
    if category is Category.NORMAL:
        return table.iloc[:0]
    ranked = table.dropna(subset=ranked_by).sort_values(ranked_by, ascending=False)
    is_affected = ranked.z > REGION_Z
    if ranked_by == "effect":
        limit = max(MIN_AFFECTED_EFFECT, MIN_PEAK_FRACTION * table.effect.max())
        is_focal = ranked.z >= compute_focal_threshold(table)
        # The map is an estimate: a region that measures about as controls do is not named.
        is_supported = ~(ranked.z < MIN_SUPPORTING_Z)
        is_affected = ((ranked.effect >= limit) & is_supported) | is_focal
    if is_affected.any() or category is not Category.ABNORMAL:
        return ranked[is_affected]
    return ranked[ranked[ranked_by] > 0].head(MAX_FALLBACK_REGION_COUNT)


def _select_side(table: pd.DataFrame, regions: pd.DataFrame, ranked_by: str) -> Side | None:
    """Compare the hemispheres over each pair that has a member in ``regions``."""
    pairs = table[table.pair.isin(regions.pair)]
    left = pairs[(pairs.side == "left") & pairs.is_in_view].set_index("pair")
    right = pairs[(pairs.side == "right") & pairs.is_in_view].set_index("pair")
    left, right = left.align(right, join="inner", axis=0)
    if left.empty:
        return None
    measured = left.asymmetry_z.mean()
    if ranked_by == "effect":
        left_effect = left.effect.clip(0).sum()
        right_effect = right.effect.clip(0).sum()
        if left_effect > SIDE_EFFECT_RATIO * right_effect and not measured < 0:
            return "left"
        if right_effect > SIDE_EFFECT_RATIO * left_effect and not measured > 0:
            return "right"
    if abs(measured) >= SIDE_Z:
        return "left" if measured > 0 else "right"
    return None
