"""Class probabilities from regional uptake and the latents, and a test for an unknown disease."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Self

import numpy as np
import pandas as pd

from bids_petvae.clinical.diagnoses import count_diseases
from bids_petvae.clinical.targets import get_severity_score
from bids_petvae.io.field_map import FieldMap, flatten_keys, select_prefix
from bids_petvae.measures import schema
from bids_petvae.measures.base import Measure, MeasureFit, StoredMeasure
from bids_petvae.measures.burden import HEALTHY_VARIATION_KEYS
from bids_petvae.measures.class_probabilities import UNLIKE_ANY_CLASS
from bids_petvae.measures.fitting_inputs import MeasureInputs
from bids_petvae.measures.scan_result import ScanResult
from bids_petvae.privacy.decoy_controls import DECOY_COUNT, draw_decoy_controls
from bids_petvae.privacy.noise import NOISE_MULTIPLIER, create_data_seeded_rng
from bids_petvae.privacy.sources import Public, Reweighted
from bids_petvae.space.structures import get_structures
from bids_petvae.stats import cross_validation
from bids_petvae.stats.healthy_variation import HealthyVariation
from bids_petvae.stats.latent_classifier import (
    MIN_CLASS_SIZE,
    LatentClassifier,
    select_hyperparameters,
)
from bids_petvae.stats.normative_model import MIN_PARTICIPANT_COUNT
from bids_petvae.stats.probability_stack import ProbabilityStack
from bids_petvae.stats.regional_classifier import Novelty, RegionalClassifier

if TYPE_CHECKING:
    from bids_petvae.measures.scoring_inputs import ScanInputs

# The prior weights of the diffuse, the focal and the latent member. A z0 that a score guides
# separates the stages of one disease better than their patterns do.
_PATTERN_PRIOR_WEIGHTS = np.array([0.25, 0.35, 0.2])
_LATENT_PRIOR_WEIGHTS = np.array([0.0, 0.0, 1.0])
_KEY_SEPARATOR = "/"
_STACK_KEYS = FieldMap({"weights": "weights", "intercepts": "intercepts", "priors": "priors"})


@dataclass(frozen=True)
class _Features:
    """The (scans, 2, structures) ``components``, ``ages`` and ``latents`` of some scans."""

    components: np.ndarray
    ages: np.ndarray
    latents: np.ndarray

    @classmethod
    def from_cohort(cls, inputs: MeasureInputs) -> Self:
        components = inputs.parcel_components @ get_structures().parcel_weights
        return cls(components, inputs.design.table.age.to_numpy(float), inputs.latents)

    def select(self, rows: np.ndarray) -> Self:
        return type(self)(self.components[rows], self.ages[rows], self.latents[rows])


@dataclass(frozen=True)
class _Members:
    """The classifiers that are stacked."""

    regional: RegionalClassifier
    latent: LatentClassifier | None

    def compute_log_likelihoods(self, features: _Features) -> np.ndarray:
        """Return (scans, 3, classes) values. Without ``latent``, the last member's are 0."""
        regional = self.regional.compute_log_likelihoods(features.components, features.ages)
        latent = np.zeros_like(regional[:, 0])
        if self.latent and len(self.latent.priors) == latent.shape[1]:
            ratios = self.latent.predict_proba(features.latents) / self.latent.priors
            latent = np.log(ratios.clip(1e-30))
        return np.concatenate([regional, latent[:, None]], axis=1)


@dataclass(frozen=True)
class DifferentialClassifier(StoredMeasure):
    """Compute ``p_<class>`` in place of ``ClassProbabilities``, and ``unlike_any_class``.

    Attributes
    ----------
    class_indices
        The model's classes that were large enough, in the order of the other attributes' classes.
    latent
        None if the training participants' latents were not out of fold.
    novelty_thresholds
        The ``Novelty.statistic`` above which a scan is unlike any class. None without the test.
    """

    storage_key = "classifier"

    class_indices: np.ndarray
    regional: RegionalClassifier
    latent: LatentClassifier | None
    stack: ProbabilityStack
    novelty_thresholds: np.ndarray | None

    @classmethod
    def find(cls, measures: Iterable[Measure]) -> Self | None:
        """Return the one of a model's ``measures`` that is of this class, if any."""
        return next((measure for measure in measures if isinstance(measure, cls)), None)

    @classmethod
    def fit(cls, inputs: MeasureInputs) -> MeasureFit[Self] | None:
        """Fit ``inputs``, or return None without two large enough classes."""
        variables = inputs.design.variables
        sizes = np.array([len(inputs.find_class_rows(name)) for name in variables.classes])
        class_indices = np.flatnonzero(sizes >= MIN_CLASS_SIZE)
        if len(class_indices) < 2:
            return None
        names = [variables.classes[index] for index in class_indices]
        rows, labels = _label_participants(inputs, names)
        is_control = np.array([name == variables.control for name in names])
        is_changed = ~is_control | (sizes[class_indices] < MIN_PARTICIPANT_COUNT)
        features = _Features.from_cohort(inputs).select(rows)
        label_names = np.array(names, object)[labels]
        tuning = None
        if inputs.cross_fitting or not variables.guides:
            tuning = select_hyperparameters(
                features.latents, label_names, names, len(variables.guides)
            )

        def fit_latents(
            is_train: np.ndarray, weights: np.ndarray | None = None
        ) -> LatentClassifier | None:
            if tuning is None:
                return None
            latents = features.latents[is_train]
            return LatentClassifier.fit(
                latents, label_names[is_train], names, 0, weights, tuning, min_class_size=1
            )

        def fit_members(is_train: np.ndarray) -> _Members:
            train = features.select(is_train)
            regional = RegionalClassifier.fit(
                train.components, train.ages, labels[is_train], is_changed
            )
            return _Members(regional, fit_latents(is_train))

        everyone = np.ones(len(rows), bool)
        members = fit_members(everyone)
        score = get_severity_score(variables.guides)
        has_strong_score = bool(members.latent and score and not score.uses_diagnosis)
        is_staging = has_strong_score and count_diseases(names, variables.control) == 1
        prior_weights = _LATENT_PRIOR_WEIGHTS if is_staging else _PATTERN_PRIOR_WEIGHTS
        held_out = _HeldOutScores.compute(inputs, rows, labels, fit_members, prior_weights)
        is_tested = members.regional.has_controls and inputs.tracer.direction < 0
        thresholds = held_out.select_novelty_thresholds() if is_tested else None
        refit_regional = partial(_refit_with_noise, members.regional, features, labels)
        measure = cls(
            class_indices,
            members.regional,
            members.latent,
            held_out.fit_stack(),
            thresholds,
            sources={
                "class_indices": Public(),
                "regional": Reweighted(refit_regional, len(rows)),
                "latent": Reweighted(partial(fit_latents, everyone), len(rows)),
                "stack": Reweighted(held_out.fit_stack, len(rows)),
                "novelty_thresholds": Public(),
            },
        )
        return MeasureFit(
            measure, held_out.build_table(names, thresholds, inputs.design.table.index)
        )

    @classmethod
    def recalibrate(cls, current: Self | None, inputs: MeasureInputs) -> MeasureFit[Self] | None:
        """Retain the patterns of ``current``, and refit the controls to ``inputs``.

        The stack, and with it the priors, is refitted too if ``inputs`` has enough of every class.
        """
        if current is None:
            return None
        variables = inputs.design.variables
        names = [variables.classes[index] for index in current.class_indices]
        rows, labels = _label_participants(inputs, names)
        features = _Features.from_cohort(inputs).select(rows)
        is_control = ~current.regional.patterns.any(1)[labels]
        has_all_classes = np.bincount(labels, minlength=len(names)).min() >= MIN_CLASS_SIZE

        def fit_members(is_train: np.ndarray) -> _Members:
            regional = current.regional
            if regional.has_controls:
                controls = features.select(is_train & is_control)
                regional = regional.replace_controls(controls.components, controls.ages)
            return _Members(regional, current.latent)

        if not len(rows):
            return MeasureFit(current)
        regional = fit_members(np.ones(len(rows), bool)).regional
        held_out = _HeldOutScores.compute(inputs, rows, labels, fit_members, current.stack.weights)
        refit_reference = partial(_refit_reference, regional.reference, features.select(is_control))
        measure = replace(
            current,
            regional=regional,
            stack=held_out.fit_stack() if has_all_classes else current.stack,
            sources={
                "regional": {"reference": Reweighted(refit_reference, int(is_control.sum()))},
                "stack": Reweighted(held_out.fit_stack, len(rows)),
            },
        )
        thresholds = current.novelty_thresholds
        stack = None if has_all_classes else current.stack
        scores = held_out.build_table(names, thresholds, inputs.design.table.index, stack)
        return MeasureFit(measure, scores)

    def to_arrays(self) -> dict[str, np.ndarray]:
        tree = {
            "classes": self.class_indices,
            "reference": HEALTHY_VARIATION_KEYS.encode(self.regional.reference),
            "patterns": self.regional.patterns,
            "latent": self.latent and schema.CLASS_MODEL.encode(self.latent),
            "stack": _STACK_KEYS.encode(self.stack),
            "novelty_thresholds": self.novelty_thresholds,
        }
        return flatten_keys(tree, _KEY_SEPARATOR)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        select = partial(select_prefix, arrays, separator=_KEY_SEPARATOR)
        reference = HEALTHY_VARIATION_KEYS.decode(HealthyVariation, select("reference"))
        latent_arrays = select("latent")
        return cls(
            arrays["classes"],
            RegionalClassifier(reference, arrays["patterns"]),
            schema.CLASS_MODEL.decode(LatentClassifier, latent_arrays) if latent_arrays else None,
            _STACK_KEYS.decode(ProbabilityStack, select("stack")),
            arrays.get("novelty_thresholds"),
        )

    def predict_cohort(self, inputs: MeasureInputs) -> np.ndarray:
        """Return the (scans, classes) probabilities of ``inputs``, with no refitting."""
        return self._predict_proba(_Features.from_cohort(inputs))

    def score(self, scan: ScanInputs) -> ScanResult:
        components = scan.parcel_components @ get_structures().parcel_weights
        ages = np.array([scan.age])
        probabilities = self._predict_proba(_Features(components, ages, scan.latents[None]))[0]
        classes = scan.context.classes
        scores: dict[str, float | bool | None] = {f"p_{name}": np.nan for name in classes}
        for index, probability in zip(self.class_indices, probabilities.tolist(), strict=True):
            scores[f"p_{classes[index]}"] = probability
        if self.novelty_thresholds is not None:
            novelty = self.regional.compute_novelty(components, ages)
            scores[UNLIKE_ANY_CLASS] = bool(novelty.exceeds(self.novelty_thresholds)[0])
        deviations = self.regional.reference.compute_deviations(components, ages)[0]
        return ScanResult(scores, structure_deviations=deviations)

    def _predict_proba(self, features: _Features) -> np.ndarray:
        members = _Members(self.regional, self.latent)
        return self.stack.predict_proba(members.compute_log_likelihoods(features))


@dataclass(frozen=True)
class _HeldOutScores:
    """Each scan's ``log_likelihoods`` and ``novelty`` from members fitted without its fold.

    ``rows`` are the scans that are fitted, one per participant, and ``labels`` their classes.
    ``prior_weights`` are those of the stack.
    """

    rows: np.ndarray
    labels: np.ndarray
    fold_indices: np.ndarray
    log_likelihoods: np.ndarray
    novelty: Novelty
    prior_weights: np.ndarray

    @classmethod
    def compute(
        cls,
        inputs: MeasureInputs,
        rows: np.ndarray,
        labels: np.ndarray,
        fit_members: Callable[[np.ndarray], _Members],
        prior_weights: np.ndarray,
    ) -> Self:
        """Score ``inputs``. ``fit_members`` takes the mask of the ``rows`` to fit."""
        features = _Features.from_cohort(inputs)
        fold_indices = _assign_folds(inputs, rows, labels)
        log_likelihoods = []
        novelties = []
        for index in np.unique(fold_indices):
            members = fit_members(fold_indices[rows] != index)
            test = features.select(fold_indices == index)
            log_likelihoods.append(members.compute_log_likelihoods(test))
            novelties.append(members.regional.compute_novelty(test.components, test.ages))
        order = np.argsort(np.argsort(fold_indices, kind="stable"))
        novelty = Novelty(
            *(np.concatenate(arrays)[order] for arrays in zip(*novelties, strict=True))
        )
        return cls(
            rows,
            labels,
            fold_indices,
            np.concatenate(log_likelihoods)[order],
            novelty,
            prior_weights,
        )

    def fit_stack(self, weights: np.ndarray | None = None) -> ProbabilityStack:
        """Fit a stack to all participants, with their ``weights``."""
        return ProbabilityStack.fit(
            self.log_likelihoods[self.rows], self.labels, self.prior_weights, weights
        )

    def select_novelty_thresholds(self) -> np.ndarray:
        """Apply ``Novelty.select_thresholds`` to the participants."""
        return Novelty(*(values[self.rows] for values in self.novelty)).select_thresholds()

    def build_table(
        self,
        names: list[str],
        novelty_thresholds: np.ndarray | None,
        index: pd.Index,
        stack: ProbabilityStack | None = None,
    ) -> pd.DataFrame:
        """Tabulate the scores of the classes ``names``, by ``stack`` or else by each fold's."""
        probabilities = np.empty((len(index), len(names)))
        for fold_index in np.unique(self.fold_indices):
            is_test = self.fold_indices == fold_index
            fold_stack = stack or self.fit_stack(1.0 * ~is_test[self.rows])
            probabilities[is_test] = fold_stack.predict_proba(self.log_likelihoods[is_test])
        table = pd.DataFrame(probabilities, index, [f"p_{name}" for name in names])
        if novelty_thresholds is not None:
            table[UNLIKE_ANY_CLASS] = self.novelty.exceeds(novelty_thresholds)
        return table


def _label_participants(inputs: MeasureInputs, names: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return the first row of each participant in the classes ``names``, and its class's index."""
    rows = inputs.find_class_rows(*names)
    return rows, inputs.design.table.diagnosis.iloc[rows].map(names.index).to_numpy(int)


def _assign_folds(inputs: MeasureInputs, rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return each scan's fold: the network's if each leaves most of every class, else a new one."""
    if inputs.cross_fitting:
        fold_indices = inputs.cross_fitting.fold_indices
        fractions = pd.crosstab(fold_indices[rows], labels, normalize="columns")
        if fractions.max(axis=None) <= 0.5:
            return fold_indices
    folds = cross_validation.assign_stratified_folds(
        labels, cross_validation.DEFAULT_FOLD_COUNT, inputs.seed
    )
    participant_ids = inputs.design.table.participant_id
    fold_by_participant = pd.Series(folds, participant_ids.iloc[rows])
    return participant_ids.map(fold_by_participant).fillna(0).to_numpy(int)


def _refit_reference(
    reference: HealthyVariation, features: _Features, seed: np.ndarray
) -> HealthyVariation:
    """Refit ``reference`` to its ``features``, and to decoys from the secret ``seed``."""
    decoys, decoy_ages = draw_decoy_controls(reference, features.ages, seed)
    components = np.concatenate([features.components, decoys])
    return HealthyVariation.fit(
        components, np.r_[features.ages, decoy_ages], get_structures().kernels
    )


def _refit_with_noise(
    classifier: RegionalClassifier, features: _Features, labels: np.ndarray, seed: np.ndarray
) -> RegionalClassifier:
    """Refit ``classifier`` with decoy controls, and noise in each other class's mean.

    The noise precedes the shrinkage, which removes most of its effect on the probabilities.
    """
    is_changed = classifier.patterns.any(1)
    rng = create_data_seeded_rng([seed, labels])
    scales = is_changed * NOISE_MULTIPLIER / np.bincount(labels)
    noise = classifier.reference.draw_deviations(len(scales), rng) * scales[:, None, None]
    decoys, decoy_ages = draw_decoy_controls(classifier.reference, features.ages, seed)
    decoy_labels = np.full(DECOY_COUNT, is_changed.argmin() if classifier.has_controls else -1)
    return RegionalClassifier.fit(
        np.concatenate([features.components + noise[labels], decoys]),
        np.concatenate([features.ages, decoy_ages]),
        np.concatenate([labels, decoy_labels]),
        is_changed,
    )
