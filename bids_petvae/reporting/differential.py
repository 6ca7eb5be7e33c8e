"""The part of a participant's page that compares a scan with the likeliest diseases' patterns."""

from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from bids_petvae.clinical.diagnoses import count_diseases
from bids_petvae.measures.class_probabilities import (
    ALTERNATIVE_DIAGNOSIS,
    PREDICTED_DIAGNOSIS,
    UNLIKE_ANY_CLASS,
)
from bids_petvae.measures.differential_classifier import DifferentialClassifier
from bids_petvae.reporting.canvas import ColorScale, encode_canvas_preview
from bids_petvae.reporting.pages import format_probability
from bids_petvae.reporting.projections import draw_surface_projections
from bids_petvae.reporting.scan_views import get_effect_scale, project_disease_map
from bids_petvae.space.parcels import get_parcels
from bids_petvae.space.standard import get_standard_mask
from bids_petvae.space.structures import get_structures
from bids_petvae.space.surface import standard_surface
from bids_petvae.stats.healthy_variation import merge_hemispheres

if TYPE_CHECKING:
    from bids_petvae.measures.scan_result import ScanResult
    from bids_petvae.model.biomarker_model import BiomarkerModel

_MAX_REGION_COUNT = 4
_MIN_LOG_RATIO = 0.15  # of a region that is listed
_MAX_CONTROL_PROBABILITY = 0.5
_THRESHOLD_FRACTION = 0.3  # of the color scale's limit


class RegionEvidence(NamedTuple):
    """A region that favors a class, and each side's difference from the controls."""

    name: str
    left_percent: float
    right_percent: float


class ClassEvidence(NamedTuple):
    """A disease, its mean pattern as a data URI, and the regions that favor it over the other."""

    name: str
    probability: float
    image: str
    regions: list[RegionEvidence]


@dataclass(frozen=True)
class Differential:
    """A scan's disease map as a data URI, and its two likeliest ``diseases``."""

    image: str
    diseases: list[ClassEvidence]


def describe_diagnosis(result: ScanResult, model: BiomarkerModel) -> str:
    """State the predicted diagnosis in ``result``, or "" unless ``model`` has several diseases."""
    scores = result.scores
    if count_diseases(model.class_priors, model.manifest.control) < 2:
        return ""
    if scores.get(UNLIKE_ANY_CLASS) is True:
        return "Unlike any class: its pattern is not that of any diagnosis in the study."
    names = [scores[PREDICTED_DIAGNOSIS], scores[ALTERNATIVE_DIAGNOSIS]]
    phrases = [
        f"{name} ({format_probability(scores[f'p_{name}'])})"
        for name in names
        if isinstance(name, str)
    ]
    if len(phrases) == 2:
        return f"Between {phrases[0]} and {phrases[1]}: the scan does not tell these classes apart."
    return f"Of the study's classes, the scan is most like {phrases[0]}." if phrases else ""


def build_differential(
    result: ScanResult, model: BiomarkerModel, to_template: np.ndarray
) -> Differential | None:
    """Compare ``result`` with the two likeliest diseases of ``model``.

    ``to_template`` maps the scan to MNI space. Return None without two diseases, controls and a
    disease map, or if the scan is probably a control's.
    """
    classifier = DifferentialClassifier.find(model.measures)
    control = model.manifest.control
    classes = list(model.class_priors)
    if (
        not (classifier and classifier.regional.has_controls)
        or count_diseases(classes, control) < 2
    ):
        return None
    if not result.scores[f"p_{control}"] <= _MAX_CONTROL_PROBABILITY:  # NaN if it is withheld
        return None
    percent_change = project_disease_map(result, model, to_template)
    deviations = result.structure_deviations
    if percent_change is None or deviations is None:
        return None
    probabilities = {name: result.scores[f"p_{name}"] for name in classes if name != control}
    names = sorted(probabilities, key=lambda name: -probabilities[name])[:2]
    first, second = map(classes.index, names)
    log_ratios = classifier.regional.compare_classes(deviations, first, second)
    direction = model.context.tracer.direction
    patterns = direction * classifier.regional.patterns
    changes = direction * merge_hemispheres(deviations)
    diseases = [
        ClassEvidence(
            name,
            probabilities[name],
            _draw_class_pattern(tuple(patterns[index].tolist())),
            _list_favoring_regions(sign * log_ratios, changes),
        )
        for name, index, sign in zip(names, (first, second), (1, -1), strict=True)
    ]
    min_limit = 2 * get_effect_scale(model.context.tracer).threshold_percent
    return Differential(_draw_changes(percent_change, min_limit), diseases)


def _list_favoring_regions(log_ratios: np.ndarray, log_changes: np.ndarray) -> list[RegionEvidence]:
    """List the gray structures with the highest ``log_ratios``, and their ``log_changes``."""
    structures = get_structures()
    names = structures.names[structures.is_gray]
    left, right = 100 * np.expm1(log_changes[:, structures.is_gray])
    return [
        RegionEvidence(str(names[index]), left[index], right[index])
        for index in np.argsort(-log_ratios)[:_MAX_REGION_COUNT]
        if log_ratios[index] >= _MIN_LOG_RATIO
    ]


@lru_cache(maxsize=16)
def _draw_class_pattern(log_changes: tuple[float, ...]) -> str:
    """Draw the symmetric ``log_changes`` of the structures."""
    parcel_changes = (get_structures().parcel_weights > 0) @ np.expm1(log_changes)
    volume = get_parcels().render_values(np.array([parcel_changes, parcel_changes]))
    percent_change = 100 * standard_surface().compute_cortical_mean(volume[get_standard_mask()])
    return _draw_changes(percent_change, 1)


def _draw_changes(percent_change: np.ndarray, min_limit: float) -> str:
    """Draw the surface values ``percent_change`` as a data URI, on a scale that fits them."""
    limit = float(np.ceil(max(np.nanmax(np.abs(percent_change)), min_limit)))
    scale = ColorScale.create_diverging(limit, "Change (%)")
    canvas = draw_surface_projections(percent_change, scale, _THRESHOLD_FRACTION * limit)
    return encode_canvas_preview(canvas)
