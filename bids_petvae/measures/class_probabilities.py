"""The class probabilities from a scan's latents alone, and the diagnosis that any imply."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from bids_petvae.measures import schema
from bids_petvae.measures.base import Measure
from bids_petvae.measures.scan_result import ScanResult
from bids_petvae.privacy.sources import Reweighted
from bids_petvae.stats.cross_validation import select_first_scans, select_first_scans_in_classes
from bids_petvae.stats.latent_classifier import LatentClassifier, select_hyperparameters
from bids_petvae.stats.normative_model import NormativeModel

if TYPE_CHECKING:
    from bids_petvae.measures.scoring_inputs import ScanInputs, ScoringContext

PREDICTED_DIAGNOSIS = "predicted_diagnosis"
ALTERNATIVE_DIAGNOSIS = "alternative_diagnosis"
UNLIKE_ANY_CLASS = "unlike_any_class"
UNKNOWN_PATTERN = "a pattern that none of the study's diagnoses has"  # an atypical feature
_MIN_ALTERNATIVE_RATIO = 2 / 3  # of its probability to the highest


class ClassProbabilities(Measure):
    """Compute ``p_<class>`` from ``Calibration.classifier``, as models of formats 1 and 2 do.

    A model's ``DifferentialClassifier`` replaces these values.
    """

    columns = {
        r"p_(?!subtype_\d).*": "Probability of this class, among the model's classes and at their "
        "priors",
        PREDICTED_DIAGNOSIS: "The most probable class; n/a if the scan is unlike every class",
        ALTERNATIVE_DIAGNOSIS: "The second most probable class, if it is at least two thirds as "
        "probable as the first",
        UNLIKE_ANY_CLASS: "Whether the scan has a pattern of disease that no class has",
    }

    def score(self, scan: ScanInputs) -> ScanResult:
        result = ScanResult(predict_class_probabilities(scan.context, scan.latents))
        if scan.context.classes:
            result.scores.update({PREDICTED_DIAGNOSIS: None, ALTERNATIVE_DIAGNOSIS: None})
        return result


def update_diagnosis(result: ScanResult, classes: Sequence[str]) -> None:
    """Set the diagnoses in ``result`` from its probabilities of ``classes``, in place.

    A scan that is unlike any class has no diagnosis, and is atypical.
    """
    scores = result.scores
    is_unlike = scores.get(UNLIKE_ANY_CLASS) is True
    other_features = [name for name in result.atypical_features if name != UNKNOWN_PATTERN]
    result.atypical_features[:] = (
        [UNKNOWN_PATTERN, *other_features] if is_unlike else other_features
    )
    if is_unlike or scores["atypical"] is not None:
        scores["atypical"] = bool(result.atypical_features)
    if not classes:
        return
    probabilities = {name: scores[f"p_{name}"] for name in classes}
    ranked = sorted(
        (name for name in classes if np.isfinite(probabilities[name])),
        key=lambda name: -probabilities[name],
    )
    scores.update({PREDICTED_DIAGNOSIS: None, ALTERNATIVE_DIAGNOSIS: None})
    if ranked and not is_unlike:
        first, second = ranked[:2]
        scores[PREDICTED_DIAGNOSIS] = first
        if probabilities[second] >= _MIN_ALTERNATIVE_RATIO * probabilities[first]:
            scores[ALTERNATIVE_DIAGNOSIS] = second


def predict_class_probabilities(context: ScoringContext, latents: np.ndarray) -> dict[str, float]:
    """Return ``p_<class>`` for one scan's ``latents``. A class that was too small gets NaN."""
    scores = {f"p_{name}": np.nan for name in context.classes}
    if classifier := context.calibration.classifier:
        corrected = context.calibration.correct_scanner_shift(schema.ALL_LATENTS, latents)
        probabilities = classifier.predict_proba(corrected).tolist()
        for index, probability in zip(classifier.class_indices, probabilities, strict=True):
            scores[f"p_{context.classes[index]}"] = probability
    return scores


def fit_classifiers(
    classes: tuple[str, ...],
    target_count: int,
    table: pd.DataFrame,
    latents: np.ndarray,
) -> tuple[dict[str, LatentClassifier], Reweighted]:
    """Fit classifiers of ``classes`` to all latents, of which ``target_count`` are guided, and z0.

    The index of ``table`` gives the rows of ``latents``. Return the classifiers and their source.
    """
    participants = select_first_scans_in_classes(table, *classes)
    labels = participants.diagnosis.to_numpy(object)
    features = latents[participants.index]
    columns = {schema.ALL_LATENTS: features, schema.FIRST_LATENT: features[:, :1]}
    tunings = {
        schema.ALL_LATENTS: select_hyperparameters(features, labels, classes, target_count),
        schema.FIRST_LATENT: select_hyperparameters(features[:, :1], labels, classes, 0),
    }

    def fit_weighted(weights: np.ndarray | None = None) -> dict[str, LatentClassifier]:
        classifiers = {
            name: LatentClassifier.fit(columns[name], labels, classes, 0, weights, tuning)
            for name, tuning in tunings.items()
        }
        return {name: classifier for name, classifier in classifiers.items() if classifier}

    return fit_weighted(), Reweighted(fit_weighted, len(participants))


def fit_class_norms(
    classes: tuple[str, ...], table: pd.DataFrame, latents: np.ndarray
) -> dict[int, NormativeModel]:
    """Fit the distribution of ``latents`` in each of ``classes``."""
    participants = select_first_scans(table, ["diagnosis"])
    norms = {}
    for index, name in enumerate(classes):
        rows = participants.index[participants.diagnosis == name]
        if norm := NormativeModel.fit(latents[rows]):
            norms[index] = norm
    return norms
