"""A normative model of the controls, with and without adjustment for age."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from bids_petvae.privacy.sources import Derived, Fitted, MapNorm
from bids_petvae.stats.normative_model import NormativeModel, fit_winsorized_model


@dataclass(frozen=True)
class ControlNorm(Fitted):
    """The controls' distribution of some values. ``by_age`` is None if too few have an age.

    Both models derive from one fit. If they were fitted to different participants, their
    difference would disclose those without an age.
    """

    unadjusted: NormativeModel
    by_age: NormativeModel | None = None

    @classmethod
    def fit(cls, values: np.ndarray, ages: np.ndarray) -> Self | None:
        """Fit (controls, k) ``values`` on ``ages``. Return None if there are too few controls."""
        return cls.from_model(NormativeModel.fit(values, ages) or NormativeModel.fit(values))

    @classmethod
    def fit_maps(
        cls, read_maps: Callable[[], Iterable[np.ndarray]], mask: np.ndarray, ages: np.ndarray
    ) -> Self | None:
        """Like ``fit``, for the (voxels,) maps in ``mask`` that each ``read_maps`` call yields."""
        if by_age := fit_winsorized_model(read_maps, ages):
            return cls.from_model(by_age, MapNorm(read_maps, mask, ages))
        return cls.from_model(fit_winsorized_model(read_maps), MapNorm(read_maps, mask))

    @classmethod
    def from_model(cls, model: NormativeModel | None, source: MapNorm | None = None) -> Self | None:
        """Build the pair from ``model``, whose covariate, if it has one, is age.

        A model of maps that will be stored requires its ``source``.
        """
        if model is None:
            return None
        if not model.covariate_std:
            return cls(model, sources={"unadjusted": source})
        unadjusted = Derived(lambda shared: shared.by_age.drop_covariate())
        sources = {"by_age": source, "unadjusted": unadjusted}
        return cls(model.drop_covariate(), model, sources=sources)

    def is_age_adjusted(self, age: float) -> bool:
        """Return whether a participant of ``age``, which is NaN if unknown, gets ``by_age``."""
        return self.by_age is not None and not np.isnan(age)

    def select_model(self, age: float) -> NormativeModel:
        """Return the model for a participant of ``age``."""
        return self.by_age if self.by_age and self.is_age_adjusted(age) else self.unadjusted

    def compute_z(self, values: np.ndarray, age: float) -> np.ndarray:
        """Return the normal scores of one participant's ``values`` at ``age``."""
        return self.select_model(age).compute_z(values, age)
