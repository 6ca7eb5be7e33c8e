"""The normative models and classifiers that several measures share."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from bids_petvae.measures import schema
from bids_petvae.measures.control_norm import ControlNorm
from bids_petvae.privacy.sources import Fitted
from bids_petvae.stats.curve_mixture import SubtypeModel
from bids_petvae.stats.latent_classifier import LatentClassifier
from bids_petvae.stats.normative_model import NormativeModel
from bids_petvae.stats.tobit_model import TobitModel


@dataclass(frozen=True, kw_only=True)
class Calibration(Fitted):
    """What ``calibration_fitting`` estimates. A component is absent if the cohort was too small.

    Attributes
    ----------
    latent_norm, voxel_norm, regional_norm, surface_norm
        The controls' latents, voxels, regional values and surface projections.
    has_tissue_norms
        Whether the last three describe tissue uptake on the standard grid. False for tracers other
        than FDG, and in formats 1 and 2.
    level_norm
        The controls' log regional means, which locate a scan's spared regions.
    target_regressions
        Each target given its latent, by target index.
    class_norms
        Each class's latents, by class index.
    latent_distribution
        The whole cohort's latents.
    residual_norm, residual_size_norm
        The smoothed reconstruction residual, and its overall and peak magnitude.
    classifiers
        By the name of their features: ``all_latents`` and ``z0``.
    shifts
        The scanner shift of the latents, for each component that was fitted to another cohort.
    direction
        -1 if z0 falls with disease, else 1.
    control_z0, subtypes
        The controls' z0, from which disease stage is measured, and the subtype mixture, in a
        stored model of format 2. These and the following exist only for the default network.
    unexplained_norm, unexplained_size_norm, lobe_filters
        The change in uptake that no trajectory explains, the magnitudes of its deficits, and the
        filters that estimate a lobe's deficit.
    scanner_bias
        The controls' relative change in uptake on the scanners of a recalibration cohort.
    """

    latent_norm: ControlNorm | None = None
    voxel_norm: ControlNorm | None = None
    regional_norm: ControlNorm | None = None
    surface_norm: ControlNorm | None = None
    has_tissue_norms: bool = False
    level_norm: NormativeModel | None = None
    target_regressions: Mapping[int, TobitModel] = field(default_factory=dict)
    class_norms: Mapping[int, NormativeModel] = field(default_factory=dict)
    latent_distribution: NormativeModel | None = None
    residual_norm: NormativeModel | None = None
    residual_size_norm: NormativeModel | None = None
    classifiers: Mapping[str, LatentClassifier] = field(default_factory=dict)
    shifts: Mapping[str, np.ndarray] = field(default_factory=dict)
    direction: float = 1.0
    control_z0: NormativeModel | None = None
    subtypes: SubtypeModel | None = None
    unexplained_norm: ControlNorm | None = None
    unexplained_size_norm: NormativeModel | None = None
    lobe_filters: np.ndarray | None = None
    scanner_bias: NormativeModel | None = None

    @property
    def classifier(self) -> LatentClassifier | None:
        """The classifier of all latents, which gives the ``p_<class>`` columns."""
        return self.classifiers.get(schema.ALL_LATENTS)

    def correct_scanner_shift(self, name: str, latents: np.ndarray) -> np.ndarray:
        """Return ``latents`` as on the scanners that the component ``name`` was fitted to."""
        return latents - self.shifts.get(name, 0)

    def get_class_mean(self, index: int) -> np.ndarray:
        """Return the mean latents of class ``index``, on the scanners of the current controls."""
        return self.class_norms[index].mean + self.shifts.get(f"{schema.CLASS_PREFIX}{index}", 0)

    def get_named_norms(self) -> dict[str, NormativeModel]:
        """Return every normative model by its stored name."""
        norms = {name: getattr(self, key) for key, name in schema.SINGLE_NORM_NAMES.items()}
        for attribute, name in schema.CONTROL_NORM_NAMES.items():
            if control_norm := getattr(self, attribute):
                norms[name] = control_norm.unadjusted
                norms[name + schema.AGE_SUFFIX] = control_norm.by_age
        if unexplained := self.unexplained_norm:
            norms[schema.UNEXPLAINED] = unexplained.by_age or unexplained.unadjusted
        for index, regression in self.target_regressions.items():
            norms[f"{schema.TARGET_PREFIX}{index}"] = regression
        for index, class_norm in self.class_norms.items():
            norms[f"{schema.CLASS_PREFIX}{index}"] = class_norm
        return {name: norm for name, norm in norms.items() if norm}
