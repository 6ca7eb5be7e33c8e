"""The quality and validity checks that a participant's page lists beside the verdict."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from bids_petvae.model import confounding
from bids_petvae.model.field_of_view import COVERAGE_NOTE_PREFIX
from bids_petvae.reporting.visit import Visit

if TYPE_CHECKING:
    from bids_petvae.measures.control_norm import ControlNorm
    from bids_petvae.measures.scan_result import ScanResult
    from bids_petvae.model.biomarker_model import BiomarkerModel
    from bids_petvae.model.manifest import Manifest

MIN_TEMPLATE_CORRELATION = 0.55  # of ``fit``
MIN_COVERAGE_FRACTION = 0.97
MAX_WINDOW_OFFSET_MINUTES = 10  # between the midpoints of the scan and of the standard window


class Check(NamedTuple):
    """The outcome of one check. ``topic`` is its heading, and ``text`` its explanation."""

    topic: str
    passed: bool
    text: str


def run_checks(
    visit: Visit, model: BiomarkerModel | None, is_atypical: bool = False
) -> list[Check]:
    """Run each check that applies to ``visit`` and ``model``, and list the failures first.

    ``is_atypical`` is whether the page reports the scan as atypical.
    """
    quality = visit.preprocessing.quality
    notes = visit.result.notes if visit.result else []
    checks = [_check_registration(quality["fit"]), check_coverage(quality["coverage"], notes)]
    if model and (standard_window := model.manifest.preprocessing_config.radiotracer.window):
        checks.append(check_time_window(visit.preprocessing.time_window, standard_window))
    if model and visit.result:
        checks += _run_model_checks(visit, visit.result, model, is_atypical)
    return sorted(checks, key=lambda check: check.passed)


def check_time_window(
    scan_window: Sequence[float] | None, standard_window: Sequence[float]
) -> Check:
    """Compare ``scan_window`` with the tracer's ``standard_window``, in minutes after injection."""
    advice = (
        f"{standard_window[0]:g} to {standard_window[1]:g} is standard, and SUVR depends on time."
    )
    if scan_window is None:
        return Check("Timing", False, f"The minutes after injection are not known; {advice}")
    text = f"The scan covers minutes {scan_window[0]:.0f} to {scan_window[1]:.0f} after injection"
    offset_minutes = abs(np.mean(scan_window) - np.mean(standard_window))
    if offset_minutes <= MAX_WINDOW_OFFSET_MINUTES:
        return Check("Timing", True, f"{text}.")
    return Check("Timing", False, f"{text}; {advice}")


def check_site(visit: Visit, result: ScanResult, manifest: Manifest) -> Check:
    """State whether the controls of the model in ``manifest`` cover the site of ``visit``."""
    scanner = visit.preprocessing.scanner
    site_has_controls = visit.context.site_has_controls
    card_entry = manifest.card.get(confounding.CARD_KEY)
    is_listed_without_controls = card_entry is not None and scanner in card_entry["scanners"]
    consequence = "so site and diagnosis are confounded: a scanner effect can mimic disease."
    if manifest.control is None:
        return Check("Scanner", False, f"The model has no controls, {consequence}")
    if site_has_controls is False or is_listed_without_controls:
        cause = "The model has no controls from this site or scanner, or almost none"
        return Check("Scanner", False, f"{cause}, {consequence}")
    warning = ""
    if confounding.is_training_confounded(manifest.card):
        warning = f" Many training patients came from a site with no controls, {consequence}"
    has_local_norms = result.scores["local_norms"]
    if site_has_controls or (has_local_norms and scanner in manifest.scanners):
        source = "scanner" if scanner in manifest.scanners else "site"
        text = f"The model's controls include this {source}.{warning}"
        return Check("Scanner", not warning, text)
    if has_local_norms:  # an output directory with no ``site_controls`` table
        text = (
            "The model's controls are from this study, but few or none from this scanner. If the "
            "site had none, site and diagnosis are confounded."
        )
        return Check("Scanner", False, text)
    text = (
        "The norms are not local: the model's controls are not known to include this scanner, "
        f"which can shift every score and map.{warning}"
    )
    return Check("Scanner", False, text)


def _check_registration(template_correlation: float) -> Check:
    passed = template_correlation >= MIN_TEMPLATE_CORRELATION
    rating = "good" if passed else "weak, so check the outline below"
    text = f"The local correlation with the template ({template_correlation:.2f}) is {rating}."
    return Check("Fit", passed, text)


def check_coverage(coverage_fraction: float, notes: Sequence[str]) -> Check:
    """State ``coverage_fraction``, with its effect on the scores if one of ``notes`` gives that."""
    effects = [
        note.removeprefix(COVERAGE_NOTE_PREFIX)
        for note in notes
        if note.startswith(COVERAGE_NOTE_PREFIX)
    ]
    percentage = min(round(100 * coverage_fraction), 99 if effects else 100)
    text = " ".join([f"{percentage}% of the brain is in the field of view.", *effects])
    return Check("Coverage", coverage_fraction >= MIN_COVERAGE_FRACTION and not effects, text)


def _run_model_checks(
    visit: Visit, result: ScanResult, model: BiomarkerModel, is_atypical: bool
) -> Iterator[Check]:
    yield check_site(visit, result, model.manifest)
    if voxel_norm := model.calibration.voxel_norm:
        yield _check_age(visit.context.age, voxel_norm)
    yield _check_pattern(result, is_atypical)
    if not result.scores["held_out"]:
        text = (
            "This participant is in the training set, so the scores agree with their clinical "
            "values better than a held-out participant's would."
        )
        yield Check("Training", False, text)
    for note in result.notes:
        if not note.startswith(COVERAGE_NOTE_PREFIX):
            yield Check("Note", False, note)


def _check_age(age: float, voxel_norm: ControlNorm) -> Check:
    age_norm = voxel_norm.by_age
    consequence = "so normal ageing may mimic disease."
    if age_norm is None:
        return Check("Age", False, f"The controls' ages are not known, {consequence}")
    if not np.isfinite(age):
        return Check("Age", False, f"The participant's age is not known, {consequence}")
    is_in_range = age_norm.is_in_range(age)
    relation = "within" if is_in_range else "outside"
    control_ages = f"{age_norm.covariate_mean:.0f} ± {age_norm.covariate_std:.0f} years"
    text = f"{age:.0f} is {relation} the controls' age range ({control_ages})."
    return Check("Age", is_in_range, text)


def _check_pattern(result: ScanResult, is_atypical: bool) -> Check:
    if is_atypical:
        text = "The scan is unlike the training scans, so the disease model does not apply."
        return Check("Pattern", False, text)
    if result.scores["atypical"] is None:
        return Check("Pattern", False, "Whether the scan is atypical could not be tested.")
    text = "No outlier test flags the scan, which does not rule out another disease."
    return Check("Pattern", True, text)
