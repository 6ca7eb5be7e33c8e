"""The scores, maps and notes of one scan."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import nibabel as nib
import numpy as np
import pandas as pd

if TYPE_CHECKING:
    from bids_petvae.model.biomarker_model import BiomarkerModel
    from bids_petvae.reporting.rendered_figure import RenderedFigure

_REPR_COLUMNS = ("severity_z", "burden_z", "predicted_diagnosis", "atypical", "model_id")


class ScoredVolume(NamedTuple):
    """A preprocessed ``volume``, its transform to MNI space, and the ``model`` that scored it.

    ``standard_uptake`` is its ``StandardScan.uptake``.
    """

    model: BiomarkerModel
    volume: np.ndarray
    to_template: np.ndarray
    standard_uptake: np.ndarray


@dataclass(frozen=True, repr=False)
class ScanResult:
    """The output of one measure, or of a whole model, for one scan.

    Attributes
    ----------
    scores
        The row of ``_latents.tsv``. A score that is not computed is NaN or None.
    maps
        Any of ``deviation`` (z against controls), ``hypometabolism`` (the fractional change due to
        disease, negative for a loss; ``uptake`` for tracers other than FDG), ``counterfactual``
        (the scan without that change) and ``difference`` (the scan minus the counterfactual). A
        model without ``burden`` may give no ``hypometabolism``: its counterfactual is then
        decoded with z0 at the controls' mean, and its difference is from the reconstruction.
    notes
        Why any output is withheld or uncertain.
    atypical_features, atypical_at
        How the scan differs from the training scans, and each feature's peak in MNI millimeters.
    regions
        The table of ``_regions.tsv``, with each region's ``uptake``, ``z`` and ``asymmetry_z``.
    surface
        The 3D-SSP ``uptake`` and ``z``.
    structure_deviations
        The (2, structures) input of the ``RegionalClassifier``, relative to its reference.
    blur
        The FWHM in mm of the scan's blur in excess of the study's mean, before resolution matching.
        It is negative for a higher-resolution scan, and None if the model matches no resolution.
    compared_age
        The age used in place of one outside the controls' range.
    withheld_columns
        The scores that are withheld because too little of the brain is in the field of view.
    source
        The image and model that the ``plot`` methods draw from.
    """

    scores: dict[str, Any] = field(default_factory=dict)
    maps: dict[str, nib.Nifti1Image] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    atypical_features: list[str] = field(default_factory=list)
    atypical_at: dict[str, tuple[int, int, int]] = field(default_factory=dict)
    regions: pd.DataFrame | None = None
    surface: dict[str, np.ndarray] = field(default_factory=dict)
    structure_deviations: np.ndarray | None = None
    blur: float | None = None
    compared_age: float | None = None
    withheld_columns: frozenset[str] = frozenset()
    source: ScoredVolume | None = field(default=None, compare=False)

    def __repr__(self) -> str:
        values = {name: self.scores[name] for name in _REPR_COLUMNS if name in self.scores}
        fields = [
            f"{name}={value:.2f}" if isinstance(value, float) else f"{name}={value}"
            for name, value in values.items()
        ]
        fields += [f"{len(self.scores)} scores", f"maps={list(self.maps)}"]
        if self.notes:
            fields.append(f"{len(self.notes)} notes")
        return f"<ScanResult: {', '.join(fields)}>"

    def _repr_html_(self) -> str:
        from bids_petvae.reporting.scan_display import render_result_html

        return render_result_html(self)

    # inspect.signature evaluates any annotation that is not quoted.
    def plot(self) -> "RenderedFigure":  # noqa: UP037
        """Return the main figure, which is that of ``plot_surface``."""
        return self.plot_surface()

    def plot_surface(self) -> "RenderedFigure":  # noqa: UP037
        """Return the report's 3D-SSP projections of uptake, z and the disease map."""
        from bids_petvae.reporting.scan_display import plot_surface

        return plot_surface(self)

    def plot_deviation(self) -> "RenderedFigure":  # noqa: UP037
        """Return the report's slices of the deviation map."""
        from bids_petvae.reporting.scan_display import plot_deviation

        return plot_deviation(self)

    def plot_registration(self) -> "RenderedFigure":  # noqa: UP037
        """Return the report's slices of the registered scan under the template's outline."""
        from bids_petvae.reporting.scan_display import plot_registration

        return plot_registration(self)

    def merge(self, other: ScanResult) -> ScanResult:
        """Return this result followed by the content of ``other``."""
        return ScanResult(
            scores=self.scores | other.scores,
            maps=self.maps | other.maps,
            notes=self.notes + other.notes,
            atypical_features=self.atypical_features + other.atypical_features,
            atypical_at=self.atypical_at | other.atypical_at,
            regions=self.regions if other.regions is None else other.regions,
            surface=self.surface | other.surface,
            structure_deviations=self.structure_deviations
            if other.structure_deviations is None
            else other.structure_deviations,
            blur=self.blur if other.blur is None else other.blur,
            compared_age=self.compared_age if other.compared_age is None else other.compared_age,
            withheld_columns=self.withheld_columns | other.withheld_columns,
        )

    def update_scores(self, scores: Mapping[str, Any]) -> None:
        """Overwrite this result's scores with ``scores``, except in ``withheld_columns``."""
        self.scores.update(
            {name: value for name, value in scores.items() if name not in self.withheld_columns}
        )
