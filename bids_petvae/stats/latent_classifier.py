"""Class probabilities from the latents: a multinomial logistic regression, tuned for log loss."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING, Self

import numpy as np
from scipy import special

if TYPE_CHECKING:
    from sklearn.linear_model import LogisticRegression

MIN_CLASS_SIZE = 5
_INVERSE_PENALTIES = (0.03, 0.3, 3.0, 30.0)
_SECONDARY_LATENT_WEIGHTS = (0.03, 0.2, 1.0)

# The inverse of the L2 penalty, and the weight of the latents after the first.
type Hyperparameters = tuple[float, float]


@dataclass(frozen=True)
class LatentClassifier:
    """A linear classifier of ``class_indices``: the classes large enough to be calibrated."""

    class_indices: np.ndarray
    priors: np.ndarray
    weights: np.ndarray
    intercepts: np.ndarray

    @classmethod
    def fit(
        cls,
        latents: np.ndarray,
        labels: np.ndarray,
        classes: Sequence[str],
        supervised_count: int,
        participant_weights: np.ndarray | None = None,
        hyperparameters: Hyperparameters | None = None,
        min_class_size: int = MIN_CLASS_SIZE,
    ) -> Self | None:
        """Predict ``labels`` from ``latents``. None without two ``classes`` of ``min_class_size``.

        ``participant_weights`` apply to the fit and to the priors. If ``hyperparameters`` is None,
        ``select_hyperparameters`` chooses them with ``supervised_count``.
        """
        class_indices, targets = _encode_labels(labels, classes, min_class_size)
        if len(class_indices) < 2:
            return None
        selected = hyperparameters or select_hyperparameters(
            latents, labels, classes, supervised_count
        )
        if selected is None:
            return None
        is_included = targets >= 0
        sample_weight = (
            np.ones(len(targets)) if participant_weights is None else participant_weights
        )[is_included]
        latents = latents[is_included].astype(float)
        targets = targets[is_included]
        center = latents.mean(0)
        model, scale = _create_regression(latents, selected)
        model.fit((latents - center) * scale, targets, sample_weight=sample_weight)
        weights = model.coef_ * scale
        intercepts = model.intercept_ - weights @ center
        if len(class_indices) == 2:
            weights = np.vstack([0 * weights, weights])
            intercepts = np.r_[0, intercepts]
        priors = np.bincount(targets, sample_weight) / sample_weight.sum()
        return cls(np.array(class_indices), priors, weights, intercepts)

    def predict_proba(self, latents: np.ndarray) -> np.ndarray:
        """Return (..., classes) probabilities. Trailing ``latents`` not in the fit are ignored."""
        features = latents[..., : self.weights.shape[1]]
        return special.softmax(features @ self.weights.T + self.intercepts, axis=-1)


def select_hyperparameters(
    latents: np.ndarray, labels: np.ndarray, classes: Sequence[str], supervised_count: int
) -> Hyperparameters | None:
    """Minimize the cross-validated log loss. Return None without two large enough ``classes``.

    The ``latents`` after the first are down-weighted only if ``supervised_count`` is not 0.
    """
    from sklearn.model_selection import cross_val_score

    class_indices, targets = _encode_labels(labels, classes, MIN_CLASS_SIZE)
    if len(class_indices) < 2:
        return None
    latents = latents[targets >= 0].astype(float)
    targets = targets[targets >= 0]

    def score_candidate(candidate: Hyperparameters) -> float:
        model, scale = _create_regression(latents, candidate)
        features = (latents - latents.mean(0)) * scale
        scores = cross_val_score(
            model, features, targets, scoring="neg_log_loss", cv=MIN_CLASS_SIZE
        )
        return scores.mean()

    secondary_weights = _SECONDARY_LATENT_WEIGHTS if supervised_count else (1.0,)
    return max(product(_INVERSE_PENALTIES, secondary_weights), key=score_candidate)


def _encode_labels(
    labels: np.ndarray, classes: Sequence[str], min_size: int
) -> tuple[list[int], np.ndarray]:
    """Return the indices of the large enough classes, and each label's index among them or -1."""
    class_indices = [i for i, name in enumerate(classes) if (labels == name).sum() >= min_size]
    codes = {classes[class_index]: code for code, class_index in enumerate(class_indices)}
    return class_indices, np.array([codes.get(label, -1) for label in labels], int)


def _create_regression(
    latents: np.ndarray, hyperparameters: Hyperparameters
) -> tuple[LogisticRegression, np.ndarray]:
    """Return an unfitted logistic regression, and the factors that scale its centered latents."""
    from sklearn.linear_model import LogisticRegression

    inverse_penalty, secondary_weight = hyperparameters
    scale = np.r_[1, np.full(latents.shape[1] - 1, secondary_weight)] / latents.std(0).clip(1e-9)
    return LogisticRegression(alpha=1 / inverse_penalty, max_iter=1000), scale
