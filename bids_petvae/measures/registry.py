"""The list of measures, and the operations that loop over it."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pandas as pd

from bids_petvae.io.field_map import UnknownKeyError, flatten_keys, group_by_name
from bids_petvae.measures import schema
from bids_petvae.measures.age_range import AgeRange
from bids_petvae.measures.atypicality import Atypicality
from bids_petvae.measures.base import Measure, MeasureFit, StoredMeasure
from bids_petvae.measures.blur import Blur
from bids_petvae.measures.burden import Burden
from bids_petvae.measures.class_probabilities import ClassProbabilities
from bids_petvae.measures.control_ranges import ControlRanges
from bids_petvae.measures.deviation_map import DeviationMap
from bids_petvae.measures.differential_classifier import DifferentialClassifier
from bids_petvae.measures.disease_map import DiseaseMap
from bids_petvae.measures.fdg_indices import Indices
from bids_petvae.measures.fitting_inputs import MeasureInputs
from bids_petvae.measures.network_subtype import NetworkSubtype
from bids_petvae.measures.progression import Progression
from bids_petvae.measures.regional_z import RegionalZ
from bids_petvae.measures.risk import Risk
from bids_petvae.measures.severity import Severity
from bids_petvae.measures.subtype import Subtype
from bids_petvae.measures.surface_z import SurfaceZ
from bids_petvae.measures.suvr import CompositeSUVR
from bids_petvae.measures.target_prediction import TargetPrediction

# In the order of their columns, maps and notes, and of fitting.
MEASURES: list[type[Measure]] = [
    AgeRange,
    Severity,
    Burden,
    TargetPrediction,
    ClassProbabilities,
    DifferentialClassifier,
    Indices,
    CompositeSUVR,
    ControlRanges,
    Progression,
    Risk,
    RegionalZ,
    SurfaceZ,
    DeviationMap,
    Subtype,
    NetworkSubtype,
    DiseaseMap,
    Blur,
    Atypicality,
]


def get_column_descriptions() -> dict[str, str]:
    """Return the description of every measure's columns, by regular expression."""
    return {pattern: text for measure in MEASURES for pattern, text in measure.columns.items()}


def list_active_measures(stored_measures: Sequence[StoredMeasure]) -> list[Measure]:
    """Return a model's ``stored_measures`` and the stateless measures, in registry order."""
    measures: list[Measure] = []
    for measure_class in MEASURES:
        if issubclass(measure_class, StoredMeasure):
            measures += [measure for measure in stored_measures if type(measure) is measure_class]
        else:
            measures.append(measure_class())
    return measures


def fit_measures(
    inputs: MeasureInputs, measure_classes: Sequence[type[Measure]] = MEASURES
) -> tuple[tuple[StoredMeasure, ...], pd.DataFrame]:
    """Fit ``measure_classes`` to ``inputs``. Return those to store, and the out-of-fold scores."""
    return _collect_fits((measure_class.fit(inputs) for measure_class in measure_classes), inputs)


def recalibrate_measures(
    stored_measures: Sequence[StoredMeasure], inputs: MeasureInputs
) -> tuple[tuple[StoredMeasure, ...], pd.DataFrame]:
    """Adapt a model's ``stored_measures`` to ``inputs``, with the result of ``fit_measures``."""
    current = {type(measure): measure for measure in list_active_measures(stored_measures)}
    fits = (cls.recalibrate(current.get(cls), inputs) for cls in MEASURES)
    return _collect_fits(fits, inputs)


def encode_measures(measures: Iterable[StoredMeasure]) -> dict[str, np.ndarray]:
    """Return the arrays of ``measures`` by stored key."""
    groups = {measure.storage_key: measure.to_arrays() for measure in measures}
    return flatten_keys({schema.MEASURES_PREFIX: groups})


def decode_measures(arrays: Mapping[str, np.ndarray]) -> tuple[StoredMeasure, ...]:
    """Restore the measures that ``encode_measures`` stored in ``arrays``."""
    groups = group_by_name(arrays, schema.MEASURES_PREFIX)
    classes = {cls.storage_key: cls for cls in MEASURES if issubclass(cls, StoredMeasure)}
    if unknown_keys := groups.keys() - classes.keys():
        raise UnknownKeyError.for_key(f"{schema.MEASURES_PREFIX}.{min(unknown_keys)}")
    return tuple(cls.from_arrays(groups[key]) for key, cls in classes.items() if key in groups)


def _collect_fits(
    fits: Iterable[MeasureFit | None], inputs: MeasureInputs
) -> tuple[tuple[StoredMeasure, ...], pd.DataFrame]:
    measures = []
    tables = [pd.DataFrame(index=inputs.design.table.index)]
    for measure, out_of_fold_scores in filter(None, fits):
        inputs.fits[type(measure)] = MeasureFit(measure, out_of_fold_scores)
        if isinstance(measure, StoredMeasure):
            measures.append(measure)
        if out_of_fold_scores is not None:
            tables.append(out_of_fold_scores)
    return tuple(measures), pd.concat(tables, axis=1)
