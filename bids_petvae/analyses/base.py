"""The declaration of an analysis, and the brain maps that a result can contain."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import nibabel as nib
import numpy as np
import pandas as pd

from bids_petvae.analyses.columns import describe_columns
from bids_petvae.analyses.inputs import BrainSpace
from bids_petvae.model.training_job import TrainingJob
from bids_petvae.stats.regional_means import compute_regional_means


class MapName(NamedTuple):
    """The directory of a group map, and the entities of its file name."""

    directory: str
    contrast: str
    description: str
    statistic: str


@dataclass(frozen=True)
class BrainMap:
    """A map on the output grid, with the fields of its JSON sidecar."""

    image: nib.Nifti1Image
    sidecar: Mapping[str, Any]

    @property
    def values(self) -> np.ndarray:
        """The voxel values."""
        return np.asarray(self.image.dataobj)


@dataclass(frozen=True)
class Analysis:
    """One analysis. Its functions request inputs by name (see ``call_with_inputs``).

    Attributes
    ----------
    result_type
        A dataclass, derived from ``DisplayedResult``, of data frames and JSON values, and
        optionally ``maps``, a dictionary of ``BrainMap`` by ``MapName``.
    compute
        Returns the result, and writes nothing. If there is a ``list_jobs``, its ``job_results``
        parameter receives what the jobs returned.
    columns
        For each data frame that is written as a table, the description of each column pattern.
    get_settings
        Returns what the result depends on besides the cohort and its model, for the cache key.
    list_jobs
        Returns the further trainings, which run in parallel.
    depends_on_new_scans
        False if only the model's own scans are used, so that adding a scan does not invalidate it.
    """

    result_type: type
    compute: Callable[..., Any]
    columns: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    get_settings: Callable[..., Mapping[str, object]] = lambda: {}
    list_jobs: Callable[..., Sequence[TrainingJob]] | None = None
    depends_on_new_scans: bool = True

    def describe_table(self, name: str, table: pd.DataFrame) -> dict[str, str]:
        """Describe each column of ``table``, which is the result's attribute ``name``."""
        return describe_columns(table.columns, self.columns[name])


def create_brain_map(
    space: BrainSpace, volume: np.ndarray, description: str, **sidecar: object
) -> BrainMap:
    """Wrap ``volume`` as a float32 image in ``space``, with its ``description`` and ``sidecar``."""
    image = space.grid.create_image(volume.astype(np.float32))
    return BrainMap(image, {"Description": description} | sidecar)


def select_map_names(maps: Iterable[MapName], description: str, statistic: str) -> list[MapName]:
    """List the names in ``maps`` that have this ``description`` and ``statistic``."""
    return [name for name in maps if (name.description, name.statistic) == (description, statistic)]


def select_map_values(
    maps: Mapping[MapName, BrainMap], description: str, statistic: str
) -> dict[str, np.ndarray]:
    """Return the values of the ``maps`` of this ``description`` and ``statistic``, by contrast."""
    names = select_map_names(maps, description, statistic)
    return {name.contrast: maps[name].values for name in names}


def build_regional_table(space: BrainSpace, volumes: Mapping[str, np.ndarray]) -> pd.DataFrame:
    """Tabulate the mean of each of the named ``volumes`` in each atlas region of ``space``."""
    return compute_regional_means(volumes, space.regions, space.mask)
