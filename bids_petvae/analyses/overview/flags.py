"""Flag the included scans that need a visual review, each with its reasons.

No flag depends on a severity score, so that excluding flagged scans does not select by disease.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from bids_petvae.analyses.inputs import ScoredScans
from bids_petvae.reporting.checks import (
    MAX_WINDOW_OFFSET_MINUTES,
    MIN_COVERAGE_FRACTION,
    MIN_TEMPLATE_CORRELATION,
)

if TYPE_CHECKING:
    from bids_petvae.reporting.atypical_finding import AtypicalFinding

# An outlier's quality metric deviates from the median by both of these limits.
MIN_OUTLIER_DEVIATIONS = {"fit": 0.05, "coverage": 0.03, "head_size": 0.1}
_MIN_OUTLIER_ROBUST_Z = 4
_SD_PER_MAD = 1.4826
_MIN_OUTLIER_BLUR_MM = 6.0
FLAG_LABELS = {
    "fit": "Registration",
    "coverage": "Coverage",
    "head_size": "Brain size",
    "blur": "Blur",
    "timing": "Timing",
    "duplicate": "Duplicate",
    "atypical": "Atypical",
}


def find_outliers(files: pd.DataFrame) -> pd.DataFrame:
    """Test each quality metric of ``files`` against the cohort. Only head size is two-sided."""
    metrics = files.filter(list(MIN_OUTLIER_DEVIATIONS))
    deviations = metrics.median() - metrics
    deviations = deviations.assign(**deviations.filter(["head_size"]).abs())
    columns = {
        name: _exceeds_limits(deviations[name], MIN_OUTLIER_DEVIATIONS[name]) for name in metrics
    }
    return pd.DataFrame(columns, files.index)


def _exceeds_limits(deviations: pd.Series, min_deviation: float) -> pd.Series:
    robust_limit = _MIN_OUTLIER_ROBUST_Z * _SD_PER_MAD * deviations.abs().median()
    return deviations > max(min_deviation, robust_limit)


def find_flags(
    files: pd.DataFrame, scans: ScoredScans, atypical_findings: Mapping[str, AtypicalFinding]
) -> dict[str, dict[str, str]]:
    """Return the reason for each flag of each flagged scan, in the order of ``FLAG_LABELS``.

    ``files`` has the rows of ``scans.tsv``, and ``scans`` the included scans' scores.
    """
    included = files[files.status == "used"].set_index("scan")
    table = scans.table
    duplicates = table.participant_id[table.label != table.participant_id]
    reasons_by_flag = {
        **_describe_metrics(included),
        "blur": _describe_blur(scans.scores),
        "timing": _describe_timing(included),
        "duplicate": {
            scan: f"The image shows the same brain as {participant_id}."
            for scan, participant_id in duplicates.items()
        },
        "atypical": {scan: finding["reason"] for scan, finding in atypical_findings.items()},
    }
    flags = {
        scan: {flag: reasons[scan] for flag, reasons in reasons_by_flag.items() if scan in reasons}
        for scan in included.index
    }
    return {scan: reasons for scan, reasons in flags.items() if reasons}


def _describe_metrics(included: pd.DataFrame) -> dict[str, dict]:
    """Describe the cohort's outliers, and the scans that fail a check on their own page."""
    is_outlier = find_outliers(included)
    minimums = {"fit": MIN_TEMPLATE_CORRELATION, "coverage": MIN_COVERAGE_FRACTION}
    templates = {
        "fit": "The registration's fit is {:.2f}, against a median of {:.2f}.",
        "coverage": "{:.0%} of the brain is in the field of view, against a median of {:.0%}.",
        "head_size": "The brain's volume is {:.2f} times the target's, against a median of {:.2f}.",
    }
    reasons = {}
    for name in is_outlier:
        values = included[name]
        median = values.median()
        flagged = values[is_outlier[name] | (values < minimums.get(name, -np.inf))]
        reasons[name] = {
            scan: templates[name].format(value, median) for scan, value in flagged.items()
        }
    return reasons


def _describe_blur(scores: pd.DataFrame) -> dict:
    if "blur" not in scores or scores.blur.isna().all():
        return {}
    blur_mm = scores.blur.astype(float)
    squared_blur = blur_mm * blur_mm.abs()  # Gaussian widths add in quadrature.
    excess = squared_blur - squared_blur.median()
    flagged = np.sqrt(excess[_exceeds_limits(excess, _MIN_OUTLIER_BLUR_MM**2)])
    return {
        scan: f"It is blurred by {fwhm:.0f} mm FWHM more than the median scan. Look for motion."
        for scan, fwhm in flagged.items()
    }


def _describe_timing(included: pd.DataFrame) -> dict:
    if "window" not in included or included.window.isna().all():
        return {}
    bounds = included.window.dropna().str.extract(r"(.+?)-(.+)").astype(float)
    midpoints = bounds.mean(axis=1)
    median = midpoints.median()
    flagged = midpoints[(midpoints - median).abs() > MAX_WINDOW_OFFSET_MINUTES]
    return {
        scan: f"It is centred {midpoint:.0f} minutes after injection, against a median of "
        f"{median:.0f}."
        for scan, midpoint in flagged.items()
    }
