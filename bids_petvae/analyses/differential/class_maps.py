"""Compare each class's observed scans with the controls', with family-wise error control."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bids_petvae.analyses.base import BrainMap, MapName, create_brain_map
from bids_petvae.analyses.inputs import BrainSpace
from bids_petvae.space.volume_stacks import Volumes, unmask_values
from bids_petvae.stats.cross_validation import select_first_scans_in_classes
from bids_petvae.stats.permutation_glm import (
    build_design_matrix,
    fit_permutation_glm,
    iterate_voxel_blocks,
)

SMOOTHING_FWHM_MM = 8.0  # since patients' deficits, and their gyri, coincide only roughly
_MIN_AGE_FRACTION = 0.9
_INDICATOR = "class membership"  # contains a space, so that no clinical column has this name
_LATENT_CONTRAST = re.compile(r"z\d+(xz\d+|level\d+)?")  # of the glm analysis, in lower case
_STATISTIC_DESCRIPTIONS = {
    "effect": "The class's mean of the smoothed model input minus the controls', with covariates",
    "t": "Student's t",
    "pFWE": "Two-sided p, family-wise corrected over voxels by permutation",
}


class _SmoothedVolumes:
    """The ``volumes``, smoothed within the brain mask of ``space`` as they are read."""

    def __init__(self, volumes: Volumes, space: BrainSpace) -> None:
        self._volumes = volumes
        self._space = space
        self._weights = self._smooth(space.mask).clip(1e-6)

    def __len__(self) -> int:
        return len(self._volumes)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return np.array([self._smooth(volume) / self._weights for volume in self._volumes[rows]])

    def _smooth(self, volume: np.ndarray) -> np.ndarray:
        masked = np.where(self._space.mask, volume, 0).astype(np.float32)
        return self._space.grid.smooth(masked, SMOOTHING_FWHM_MM)


@dataclass(frozen=True)
class ClassContrasts:
    """The inputs that every class's comparison with ``control`` shares.

    ``volumes`` has a row for each row of ``table``, and is read in blocks of ``block_mb``.
    """

    table: pd.DataFrame
    control: str
    covariates: Sequence[str]
    volumes: Volumes
    space: BrainSpace
    permutation_count: int
    block_mb: float
    seed: int

    def compute_maps(self, class_name: str, contrast: str) -> dict[MapName, BrainMap]:
        """Return the maps of ``class_name``, with ``contrast`` in their names.

        Other classes are left out, since their variance differs. Raise ``DataError`` if the design
        cannot be fitted.
        """
        table = self.table.reset_index(drop=True)
        participants = select_first_scans_in_classes(
            table, self.control, class_name, required_columns=self.covariates
        )
        is_member = participants.diagnosis.eq(class_name).astype(float)
        design, (term,) = build_design_matrix(
            participants.assign(**{_INDICATOR: is_member}), [_INDICATOR], self.covariates
        )
        design[term] = is_member  # undoes the standardization, so that the effect is a difference
        mask = self.space.mask
        blocks = iterate_voxel_blocks(
            _SmoothedVolumes(self.volumes, self.space), design.index.to_numpy(), mask, self.block_mb
        )
        fit = fit_permutation_glm(design, [term], blocks, self.permutation_count, self.seed)[term]
        return {
            MapName("glm", contrast, "observed", statistic): create_brain_map(
                self.space,
                unmask_values(fit[statistic], mask, float(statistic == "pFWE")),
                description,
                Term=f"{class_name} minus {self.control}",
                People=len(design),
                Design=[class_name if name == term else name for name in design],
            )
            for statistic, description in _STATISTIC_DESCRIPTIONS.items()
        }


def select_covariates(table: pd.DataFrame, requested: Sequence[str]) -> list[str]:
    """Return the ``requested`` covariates, after age if it varies and ``table`` rarely lacks it."""
    has_age = table.age.notna().mean() >= _MIN_AGE_FRACTION and table.age.nunique() > 1
    names = dict.fromkeys(["age", *requested] if has_age else requested)
    return [name for name in names if name != "diagnosis"]


def assign_contrast_labels(classes: Sequence[str]) -> dict[str, str]:
    """Map each of ``classes`` to an alphanumeric BIDS label that is unique regardless of case."""
    labels: dict[str, str] = {}
    for name in classes:
        text = unicodedata.normalize("NFKD", name).replace("+", "plus")
        stem = re.sub("[^A-Za-z0-9]", "", text)[:60]
        if not stem or _LATENT_CONTRAST.fullmatch(stem.lower()):
            stem = f"class{stem}"
        used_labels = {label.lower() for label in labels.values()}
        candidates = [stem, *(f"{stem}{number}" for number in range(2, len(classes) + 1))]
        labels[name] = next(label for label in candidates if label.lower() not in used_labels)
    return labels
