"""The section of a participant's page that compares a scan with the study's classes."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from bids_petvae.reporting.pages import COLORS

if TYPE_CHECKING:
    from bids_petvae.measures.scan_result import ScanResult
    from bids_petvae.model.biomarker_model import BiomarkerModel


class ClassProbability(NamedTuple):
    """One class's probability given the scan, and its proportion in the study."""

    name: str
    posterior: float
    prior: float


class ClassRange(NamedTuple):
    """One class's mean of z0 ± 1 and ± 2 standard deviations, as fractions of the chart's width."""

    name: str
    color: str
    one_sd: tuple[float, float]
    two_sd: tuple[float, float]


@dataclass(frozen=True)
class LatentChart:
    """The scan's z0 (at ``scan_position``) among the classes. ``target_name`` supervises z0."""

    target_name: str
    scan_position: float
    ranges: list[ClassRange]


def list_class_probabilities(result: ScanResult, model: BiomarkerModel) -> list[ClassProbability]:
    """List the classes of ``model`` with their probabilities in ``result``, if it has them."""
    priors = model.class_priors
    posteriors = [result.scores[f"p_{name}"] for name in priors]
    if np.isnan(posteriors).any():
        return []
    return list(map(ClassProbability, priors, posteriors, priors.values(), strict=True))


def build_latent_chart(z0: float, model: BiomarkerModel) -> LatentChart | None:
    """Lay out ``z0`` among the classes of ``model``. None without a guide or any class's norm."""
    calibration = model.calibration
    if not (model.manifest.guides and calibration.class_norms):
        return None
    bounds = {
        index: calibration.get_class_mean(index)[0]
        + norm.residual_std[0] * np.array([-2, -1, 1, 2])
        for index, norm in sorted(calibration.class_norms.items())
    }
    plotted_values = np.concatenate([[z0], *bounds.values()])
    x_min = plotted_values.min()
    x_range = np.ptp(plotted_values)
    ranges = []
    for index, class_bounds in bounds.items():
        outer_low, inner_low, inner_high, outer_high = (class_bounds - x_min) / x_range
        name = model.manifest.classes[index]
        color = COLORS[index % len(COLORS)]
        ranges.append(ClassRange(name, color, (inner_low, inner_high), (outer_low, outer_high)))
    return LatentChart(model.manifest.guides[0].label, (z0 - x_min) / x_range, ranges)
