"""Combine several classifiers' log likelihoods into calibrated probabilities (stacking)."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import special

# A member's evidence against a class grows only logarithmically beyond this, in nats.
_MAX_LOG_RATIO = 12.0
_WEIGHT_PRIOR_STD = 0.15
_TEMPERATURE_PRIOR_STD = 0.6  # of a factor that all weights share
_INTERCEPT_PRIOR_STD = 0.2


@dataclass(frozen=True)
class ProbabilityStack:
    """A softmax of the ``intercepts`` plus the members' log likelihoods times their ``weights``.

    ``priors`` are the proportions of the classes in the fit.
    """

    weights: np.ndarray
    intercepts: np.ndarray
    priors: np.ndarray

    @classmethod
    def fit(
        cls,
        log_likelihoods: np.ndarray,
        labels: np.ndarray,
        prior_weights: np.ndarray,
        sample_weights: np.ndarray | None = None,
    ) -> Self:
        """Minimize the log loss of held-out (participants, members, classes) ``log_likelihoods``.

        ``labels`` index the classes. The weights are non-negative and shrunk towards
        ``prior_weights``, which a small study therefore nearly retains.
        """
        from scipy import optimize

        evidence = _limit_evidence(log_likelihoods)
        _, member_count, class_count = evidence.shape
        if sample_weights is None:
            sample_weights = np.ones(len(labels))
        one_hot = np.eye(class_count)[labels]
        class_sizes = sample_weights @ one_hot
        priors = class_sizes / class_sizes.sum()
        center = np.r_[prior_weights, np.log(priors)]
        stds = np.repeat([_WEIGHT_PRIOR_STD, _INTERCEPT_PRIOR_STD], [member_count, class_count])
        shared_direction = _TEMPERATURE_PRIOR_STD * np.pad(prior_weights, (0, class_count))
        precision = np.linalg.inv(np.diag(stds**2) + np.outer(shared_direction, shared_direction))

        def compute_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            weights, intercepts = np.split(parameters, [member_count])
            log_probabilities = special.log_softmax(weights @ evidence + intercepts, axis=1)
            errors = sample_weights[:, None] * (np.exp(log_probabilities) - one_hot)
            gradient = np.r_[np.einsum("nc,nmc->m", errors, evidence), errors.sum(0)]
            prior_gradient = precision @ (parameters - center)
            log_loss = -sample_weights @ (one_hot * log_probabilities).sum(1)
            return log_loss + (parameters - center) @ prior_gradient / 2, gradient + prior_gradient

        bounds = [(0, np.inf)] * member_count + [(-np.inf, np.inf)] * class_count
        solution = optimize.minimize(compute_loss, center, jac=True, bounds=bounds).x
        return cls(solution[:member_count], solution[member_count:], priors)

    def predict_proba(self, log_likelihoods: np.ndarray) -> np.ndarray:
        """Return the (scans, classes) probabilities for (scans, members, classes) values."""
        logits = self.weights @ _limit_evidence(log_likelihoods) + self.intercepts
        return special.softmax(logits, axis=1)


def _limit_evidence(log_likelihoods: np.ndarray) -> np.ndarray:
    """Compress the ratios to each member's best class, whose tails the members overstate."""
    log_ratios = log_likelihoods.max(-1, keepdims=True) - log_likelihoods
    return -_MAX_LOG_RATIO * np.log1p(log_ratios / _MAX_LOG_RATIO)
