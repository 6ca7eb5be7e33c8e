"""Declare what each fitted array was computed from, which determines the noise that masks it.

Fitting is exact and draws no noise. A ``Fitted`` dataclass lists a source for each of its fields,
and ``shared_copy.Perturber`` builds the copy for the model directory from them.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from bids_petvae.networks.estimator import GuidedVAE


@dataclass(frozen=True)
class Public:
    """A value that reveals no participant: a constant, or a coarsely rounded statistic."""


@dataclass(frozen=True)
class Private:
    """A value that only the study's own model has. The shared copy gets the field's default."""


@dataclass(frozen=True)
class Mean:
    """A mean of (participants, ...) ``samples``, or several weighted means, one in each row.

    Attributes
    ----------
    mask
        If the samples are (participants, voxels) maps, the 3D mask of their voxels.
    participant_count
        The inverse of a participant's largest weight, for each row of the value or for all rows.
        By default, the number of ``samples``.
    """

    samples: np.ndarray
    mask: np.ndarray | None = None
    participant_count: float | np.ndarray | None = None


class RidgeWeights:
    """(..., k) linear weights, fitted to one or more (participants, k) ``feature_matrices``."""

    def __init__(self, *feature_matrices: np.ndarray) -> None:
        self.feature_matrices = feature_matrices


@dataclass(frozen=True)
class StandardErrors:
    """Estimates with the standard ``errors``, from a fit to ``participant_count`` participants."""

    errors: np.ndarray
    participant_count: int


@dataclass(frozen=True)
class MapNorm:
    """The ``NormativeModel`` of ``fit_winsorized_model(read_maps, covariate)``, inside ``mask``."""

    read_maps: Callable[[], Iterable[np.ndarray]]
    mask: np.ndarray
    covariate: np.ndarray | None = None


@dataclass(frozen=True)
class Reweighted:
    """A value that ``refit`` computes again from a weight for each participant.

    ``group_count`` is the number of groups that are fitted separately, such as clusters.
    """

    refit: Callable[[np.ndarray], Any]
    participant_count: int
    group_count: int = 1


@dataclass(frozen=True)
class Derived:
    """A value that ``compute`` obtains from the perturbed copy of the dataclass that holds it.

    Derived fields follow all others, in the order of ``Fitted.sources``. A resulting normative
    model gets noise. A resulting array that also depends on the cohort requires a ``source``.
    """

    compute: Callable[[Any], Any]
    source: Source | None = None


@dataclass(frozen=True)
class DerivedWithNetwork:
    """Like ``Derived``, for a ``compute`` whose second argument is the perturbed network."""

    compute: Callable[[Any, GuidedVAE], Any]


# A mapping gives the sources of the fields of a dataclass that does not inherit ``Fitted``.
type Source = Public | Mean | RidgeWeights | StandardErrors | MapNorm | Reweighted | FieldSources
type FieldSources = Mapping[str, Source | Private | Derived | DerivedWithNetwork | None]


@dataclass(frozen=True)
class Fitted:
    """The base of a dataclass of fitted arrays.

    Attributes
    ----------
    sources
        The source of each field, by name. It is not stored. No entry is required for a normative
        model of a few values, a nested ``Fitted``, or a value retained from a stored model.
    """

    sources: FieldSources = field(default_factory=dict, kw_only=True, compare=False, repr=False)
