"""The change that disease of any kind has made in each parcel, and its mean over gray matter."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
import pandas as pd

from bids_petvae.io.field_map import FieldMap, flatten_keys, select_prefix
from bids_petvae.measures.base import MeasureFit, StoredMeasure
from bids_petvae.measures.fitting_inputs import MeasureInputs
from bids_petvae.measures.scan_result import ScanResult
from bids_petvae.measures.schema import NORM
from bids_petvae.measures.severity import estimate_severity_direction
from bids_petvae.privacy.decoy_controls import DECOY_COUNT, draw_decoy_controls
from bids_petvae.privacy.sources import FieldSources, Private, Public, Reweighted
from bids_petvae.space.parcels import get_parcels
from bids_petvae.stats import cross_validation
from bids_petvae.stats.disease_mixture import DiseaseMixture
from bids_petvae.stats.disease_mixture_fitting import fit_disease_mixture
from bids_petvae.stats.healthy_variation import HealthyVariation
from bids_petvae.stats.normative_model import MIN_PARTICIPANT_COUNT, NormativeModel
from bids_petvae.stats.typical_patterns import get_typical_patterns

if TYPE_CHECKING:
    from bids_petvae.measures.scoring_inputs import ScanInputs

BURDEN = "burden"
BURDEN_Z = "burden_z"
FOLD_COUNT = 5
# Learning the patterns helps if disease stands out from anatomical variation, and otherwise harms.
_PATTERN_SPREADS = (1.0, 0.0)
_AUC_TOLERANCE = 0.01
_KEY_SEPARATOR = "/"
HEALTHY_VARIATION_KEYS = FieldMap(
    {"mean": "mean", "slope": "slope", "ages": "ages", "covariance": "covariance"}
)
_MIXTURE_KEYS = FieldMap(
    {
        "healthy": "healthy",
        "patterns": "patterns",
        "proportions": "proportions",
        "state_priors": "state_priors",
    }
)

# Takes the participants' components, ages, control mask and weights.
type _MixtureFitter = Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray], DiseaseMixture]


class DiseaseEstimate(NamedTuple):
    """The estimate for some scans. Each array has a row for each scan.

    Attributes
    ----------
    deviations
        (scans, 2, parcels) ``parcel_components`` minus the controls' mean at that age.
    changes
        (scans, 2, parcels) left and right fractional changes in uptake. A loss is negative.
    burden
        The mean absolute value of ``changes`` in gray matter.
    """

    deviations: np.ndarray
    changes: np.ndarray
    burden: np.ndarray


class Fold(NamedTuple):
    """A ``mixture`` that was fitted without the participants whose ``labels`` it scores."""

    mixture: DiseaseMixture
    labels: tuple[str, ...]


@dataclass(frozen=True)
class Burden(StoredMeasure):
    """Compute ``burden`` and ``burden_z``, and estimate the change that the disease map shows.

    Attributes
    ----------
    direction
        The tracer's: -1 if disease lowers uptake.
    norm
        The cube root of the reference participants' out-of-fold burden, which has no long tail.
    has_controls
        False if the reference is the mildest patients, in which case there is no ``burden_z``.
    folds
        They score the study's own participants, and are not in the shared model.
    """

    storage_key = "burden"
    columns = {
        BURDEN: "The mean fractional change that disease of any kind has made in grey matter",
        BURDEN_Z: "burden as a normal score against controls; higher is worse",
    }

    mixture: DiseaseMixture
    direction: np.ndarray
    has_controls: np.ndarray
    norm: NormativeModel
    folds: tuple[Fold, ...] = ()

    @classmethod
    def fit(cls, inputs: MeasureInputs) -> MeasureFit[Self] | None:
        """Fit ``inputs``, or return None if it has too few reference participants."""
        is_binding = inputs.tracer.direction > 0
        fitters = [
            partial(fit_disease_mixture, is_binding=is_binding, pattern_spread=spread)
            for spread in _PATTERN_SPREADS
        ]
        return cls._cross_fit(inputs, fitters)

    @classmethod
    def recalibrate(cls, current: Self | None, inputs: MeasureInputs) -> MeasureFit[Self] | None:
        """Refit the healthy variation to ``inputs``, and retain the patterns of ``current``."""
        if current is None:
            return cls.fit(inputs)
        return cls._cross_fit(inputs, [partial(_adapt_mixture, current.mixture)])

    @classmethod
    def _cross_fit(
        cls, inputs: MeasureInputs, fitters: Sequence[_MixtureFitter]
    ) -> MeasureFit[Self] | None:
        """Use the first of ``fitters`` whose out-of-fold burden has about the best AUC."""
        rows, is_reference, has_controls = _select_participants(inputs)
        if is_reference.sum() < MIN_PARTICIPANT_COUNT:
            return None
        cohort = _Cohort(inputs, rows, is_reference)
        reference_rows = rows[is_reference]
        candidates = [(fit, *cohort.cross_fit(fit)) for fit in fitters]
        aucs = np.array([cohort.compute_auc(burden) for *_, burden in candidates])
        fit, folds, burden = candidates[np.argmax(aucs >= aucs.max() - _AUC_TOLERANCE)]
        mixture = cohort.fit_mixture(fit, np.ones(len(rows), bool))
        refit = partial(cohort.refit_with_decoys, fit, mixture.healthy)
        values = np.cbrt(burden)
        norm = NormativeModel.fit(values[reference_rows])
        assert norm
        sources: FieldSources = {
            "direction": Public(),
            "has_controls": Public(),
            "mixture": Reweighted(refit, len(rows), len(get_typical_patterns())),
            "folds": Private(),
        }
        direction = np.array(inputs.tracer.direction)
        measure = cls(mixture, direction, np.array(has_controls), norm, folds, sources=sources)
        table = inputs.design.table
        z = _compute_leave_one_out_z(norm, values, table.participant_id.to_numpy(), reference_rows)
        scores = {BURDEN: burden, BURDEN_Z: z if has_controls else np.nan}
        return MeasureFit(measure, pd.DataFrame(scores, table.index))

    def to_arrays(self) -> dict[str, np.ndarray]:
        tree = {
            "mixture": _encode_mixture(self.mixture),
            "direction": self.direction,
            "norm": NORM.encode(self.norm),
            "has_controls": self.has_controls,
        }
        for index, fold in enumerate(self.folds):
            tree[f"fold{index}"] = _encode_mixture(fold.mixture)
            tree[f"labels{index}"] = np.frombuffer(" ".join(fold.labels).encode(), np.uint8)
        return flatten_keys(tree, _KEY_SEPARATOR)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        folds = [
            Fold(
                _decode_mixture(arrays, f"fold{index}"),
                tuple(arrays[f"labels{index}"].tobytes().decode().split()),
            )
            for index in range(FOLD_COUNT)
            if f"labels{index}" in arrays
        ]
        norm = NORM.decode(NormativeModel, select_prefix(arrays, "norm", _KEY_SEPARATOR))
        mixture = _decode_mixture(arrays, "mixture")
        direction = arrays["direction"]
        return cls(mixture, direction, arrays["has_controls"], norm, tuple(folds))

    def score(self, scan: ScanInputs) -> ScanResult:
        assert scan.disease_estimate
        burden = scan.disease_estimate.burden
        z = self.compute_z(burden)[0] if self.has_controls else np.nan
        return ScanResult({BURDEN: float(burden[0]), BURDEN_Z: float(z)})

    def estimate_disease(
        self, components: np.ndarray, ages: np.ndarray, labels: list[str | None]
    ) -> DiseaseEstimate:
        """Estimate the disease in scans with the parcel ``components`` and ``ages``.

        A scan whose participant, in ``labels``, is in one of ``folds`` gets that fold's estimate.
        """
        mixtures = [self.mixture, *(fold.mixture for fold in self.folds)]
        index_by_label: dict[str | None, int] = {
            label: index for index, fold in enumerate(self.folds, 1) for label in fold.labels
        }
        indices = np.array([index_by_label.get(label, 0) for label in labels])
        changes = _estimate_changes(mixtures, indices, components, ages, int(self.direction))
        deviations = self.mixture.healthy.compute_deviations(components, ages)
        return DiseaseEstimate(deviations, changes, get_parcels().compute_gray_mean(abs(changes)))

    def estimate_cohort(self, inputs: MeasureInputs) -> DiseaseEstimate:
        """Return the out-of-fold estimate for each scan of ``inputs``."""
        table = inputs.design.table
        labels: list[str | None] = [get_participant_label(name) for name in table.index]
        return self.estimate_disease(inputs.parcel_components, table.age.to_numpy(float), labels)

    def compute_z(self, burden: np.ndarray) -> np.ndarray:
        """Return the normal scores of ``burden`` against the reference participants."""
        return self.norm.compute_z(np.cbrt(burden))


@dataclass(frozen=True)
class _Cohort:
    """The first ``rows`` of the participants in ``inputs``, and which of them ``is_reference``."""

    inputs: MeasureInputs
    rows: np.ndarray
    is_reference: np.ndarray

    @property
    def _ages(self) -> np.ndarray:
        return self.inputs.design.table.age.to_numpy(float)

    def fit_mixture(self, fit: _MixtureFitter, is_train: np.ndarray) -> DiseaseMixture:
        rows = self.rows[is_train]
        components = self.inputs.parcel_components[rows]
        return fit(components, self._ages[rows], self.is_reference[is_train], np.ones(len(rows)))

    def cross_fit(self, fit: _MixtureFitter) -> tuple[tuple[Fold, ...], np.ndarray]:
        """Apply ``fit`` without each fold. Return the folds and each scan's out-of-fold burden."""
        inputs = self.inputs
        table = inputs.design.table
        indices = cross_validation.assign_stratified_folds(
            self.is_reference, FOLD_COUNT, inputs.seed
        )
        index_by_id = dict(zip(table.participant_id.iloc[self.rows], indices, strict=True))
        scan_indices = table.participant_id.map(index_by_id).to_numpy()
        folds = []
        for index in range(FOLD_COUNT):
            labels = set(map(get_participant_label, table.index[scan_indices == index]))
            folds.append(Fold(self.fit_mixture(fit, indices != index), tuple(sorted(labels))))
        mixtures = [fold.mixture for fold in folds]
        changes = _estimate_changes(
            mixtures, scan_indices, inputs.parcel_components, self._ages, inputs.tracer.direction
        )
        return tuple(folds), get_parcels().compute_gray_mean(abs(changes))

    def compute_auc(self, burden: np.ndarray) -> float:
        """Return the probability that a patient's ``burden`` exceeds a reference participant's."""
        values = burden[self.rows]
        is_higher = values[~self.is_reference, None] > values[self.is_reference]
        return float(is_higher.sum() / max(is_higher.size, 1))

    def refit_with_decoys(
        self, fit: _MixtureFitter, healthy: HealthyVariation, weights: np.ndarray
    ) -> DiseaseMixture:
        """Apply ``fit`` with the participants' ``weights``, and with decoys from ``healthy``."""
        ages = self._ages[self.rows]
        decoys, decoy_ages = draw_decoy_controls(healthy, ages[self.is_reference], weights)
        ones = np.ones(DECOY_COUNT, bool)
        return fit(
            np.concatenate([self.inputs.parcel_components[self.rows], decoys]),
            np.concatenate([ages, decoy_ages]),
            np.concatenate([self.is_reference, ones]),
            np.concatenate([weights, ones]),
        )


def get_participant_label(scan_name: str) -> str:
    """Return the ``sub-<label>`` with which ``scan_name`` starts."""
    return scan_name.split("_")[0]


def _estimate_changes(
    mixtures: Sequence[DiseaseMixture],
    indices: np.ndarray,
    components: np.ndarray,
    ages: np.ndarray,
    direction: int,
) -> np.ndarray:
    """Return ``DiseaseEstimate.changes``, from the one of ``mixtures`` at each scan's index."""
    log_changes = np.empty(components.shape)
    for index in np.unique(indices):
        is_selected = indices == index
        mixture = mixtures[index]
        deviations = mixture.healthy.compute_deviations(components[is_selected], ages[is_selected])
        log_changes[is_selected] = mixture.estimate_changes(deviations)
    return np.expm1(direction * log_changes)


def _compute_leave_one_out_z(
    norm: NormativeModel,
    values: np.ndarray,
    participant_ids: np.ndarray,
    reference_rows: np.ndarray,
) -> np.ndarray:
    """Score ``values`` against ``norm``, without the scan's participant if in its fit."""
    residuals = values - norm.mean
    for row in reference_rows:
        shift, scale_ratio = norm.compute_leave_one_out_change(values[row])
        is_own = participant_ids == participant_ids[row]
        residuals[is_own] = (residuals[is_own] - shift) / scale_ratio
    return norm.compute_z(norm.mean + residuals)


def _select_participants(inputs: MeasureInputs) -> tuple[np.ndarray, np.ndarray, bool]:
    """Return each participant's first row, whether it is a reference, and if all are controls.

    With too few controls, the mildest tertile on a severity target is added to them.
    """
    variables = inputs.design.variables
    table = inputs.design.table.reset_index(drop=True)
    participants = cross_validation.select_first_scans(table)
    rows = participants.index.to_numpy()
    control_ids = table.participant_id[inputs.find_class_rows(variables.control)]
    is_reference = participants.participant_id.isin(control_ids).to_numpy(copy=True)
    has_controls = bool(is_reference.sum() >= MIN_PARTICIPANT_COUNT)
    if not has_controls and variables.guides and variables.guides[0].severity:
        target = variables.guides[0]
        direction = estimate_severity_direction(table, variables.guides, variables.control)
        severity = participants[target.name] * target.weight * direction
        is_reference |= (severity <= severity.quantile(1 / 3)).to_numpy()
    return rows, is_reference, has_controls


def _adapt_mixture(
    source: DiseaseMixture,
    components: np.ndarray,
    ages: np.ndarray,
    is_control: np.ndarray,
    _weights: np.ndarray,
) -> DiseaseMixture:
    """Replace the healthy variation of ``source`` with that of another cohort's controls."""
    kernels = get_parcels().kernels
    healthy = HealthyVariation.fit(components[is_control], ages[is_control], kernels)
    return replace(source, healthy=healthy)


def _encode_mixture(mixture: DiseaseMixture) -> dict[str, np.ndarray]:
    return _MIXTURE_KEYS.encode(mixture, healthy=HEALTHY_VARIATION_KEYS.encode)


def _decode_mixture(arrays: Mapping[str, np.ndarray], prefix: str) -> DiseaseMixture:
    stored = select_prefix(arrays, prefix, _KEY_SEPARATOR)
    healthy = select_prefix(stored, "healthy", _KEY_SEPARATOR)
    fields = {key: value for key, value in stored.items() if _KEY_SEPARATOR not in key}
    return _MIXTURE_KEYS.decode(
        DiseaseMixture,
        fields | {"healthy": healthy},
        healthy=partial(HEALTHY_VARIATION_KEYS.decode, HealthyVariation),
    )
