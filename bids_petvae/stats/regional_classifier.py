"""Class likelihoods from regional uptake, and a test for a pattern that no class has.

``components`` are (scans, 2, structures) symmetric and antisymmetric log uptake, signed so that
disease is positive.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from bids_petvae.space.structures import get_structures
from bids_petvae.stats import pattern_likelihoods
from bids_petvae.stats.class_patterns import fit_class_patterns
from bids_petvae.stats.healthy_variation import HealthyVariation

# A pattern's size is less certain than its shape, and the focal model is sensitive to it.
_FOCAL_SIZE_EXPONENT = 0.5
_NOVELTY_PATTERN_SIZE = 0.03
# With the evidence of disease, in nats, this scales the novelty.
_NOVELTY_EVIDENCE_OFFSET = 4.0
_MIN_NOVELTY_EVIDENCE = 3.0
_NOVELTY_QUANTILE = 0.95
_MIN_NOVELTY_THRESHOLD = 0.7


class Novelty(NamedTuple):
    """How much better each published pattern than any class fits each scan.

    Attributes
    ----------
    statistic
        The (scans, patterns) log likelihood ratio, divided by its approximate SD in a typical
        patient, which grows with ``evidence``.
    evidence
        The log likelihood ratio of the best pattern to no disease.
    """

    statistic: np.ndarray
    evidence: np.ndarray

    def select_thresholds(self) -> np.ndarray:
        """Return each pattern's rounded threshold, which few scans with evident disease exceed.

        It is higher for a pattern that a variant of one of the classes resembles.
        """
        statistics = self.statistic[self.evidence > _MIN_NOVELTY_EVIDENCE]
        thresholds = np.full(statistics.shape[1], _MIN_NOVELTY_THRESHOLD)
        if len(statistics):
            quantiles = np.quantile(statistics, _NOVELTY_QUANTILE, axis=0)
            thresholds = np.maximum(thresholds, np.ceil(10 * quantiles) / 10)
        return thresholds

    def exceeds(self, thresholds: np.ndarray) -> np.ndarray:
        """Return whether each scan is above any of the patterns' ``thresholds``."""
        return (self.statistic > thresholds).any(1)


@dataclass(frozen=True)
class RegionalClassifier:
    """The distribution of the ``reference`` participants, and each class's pattern relative to it.

    ``patterns`` is (classes, structures). If the reference is the control class, its row is 0.
    """

    reference: HealthyVariation
    patterns: np.ndarray

    @classmethod
    def fit(
        cls,
        components: np.ndarray,
        ages: np.ndarray,
        labels: np.ndarray,
        is_changed: np.ndarray,
    ) -> Self:
        """Fit one scan per participant. ``labels`` index the classes' mask ``is_changed``.

        The reference is the class that is not changed or, if there is none, all participants.
        """
        is_reference = ~is_changed[labels] | is_changed.all()
        reference = _fit_reference(components[is_reference], ages[is_reference])
        deviations = reference.compute_deviations(components, ages)[:, 0]
        noise = reference.offset_covariance[0]
        patterns = fit_class_patterns(deviations, labels, is_changed, noise, is_reference.sum())
        return cls(reference, patterns)

    @property
    def has_controls(self) -> bool:
        """Whether ``reference`` is the control class."""
        return not self.patterns.any(1).all()

    def replace_controls(self, components: np.ndarray, ages: np.ndarray) -> Self:
        """Return these patterns with a reference from other controls' ``components``."""
        return replace(self, reference=_fit_reference(components, ages))

    def compute_log_likelihoods(self, components: np.ndarray, ages: np.ndarray) -> np.ndarray:
        """Return the (scans, 2, classes) log likelihoods of the diffuse and the focal model."""
        deviations = self.reference.compute_deviations(components, ages)
        noise = self.reference.offset_covariance
        diffuse = pattern_likelihoods.compute_diffuse_likelihoods(deviations, noise, self.patterns)
        focal = pattern_likelihoods.compute_focal_likelihoods(
            deviations,
            noise,
            pattern_likelihoods.equalize_sizes(self.patterns, _FOCAL_SIZE_EXPONENT),
        )
        return np.stack([diffuse, focal], 1)

    def compute_novelty(self, components: np.ndarray, ages: np.ndarray) -> Novelty:
        """Compare the classes with the published patterns, all scaled to one size."""
        structures = get_structures()
        known = np.pad(self.patterns[self.patterns.any(1)], ((1, 0), (0, 0)))
        patterns = np.concatenate([known, structures.typical_patterns])
        sizes = np.abs(patterns) @ structures.gray_weights
        patterns *= _NOVELTY_PATTERN_SIZE / sizes.clip(1e-9)[:, None]
        log_likelihoods = replace(self, patterns=patterns).compute_log_likelihoods(components, ages)
        log_ratios = (log_likelihoods - log_likelihoods[..., :1]).mean(1)
        evidence = log_ratios.max(1)
        excess = log_ratios[:, len(known) :] - log_ratios[:, : len(known)].max(1, keepdims=True)
        return Novelty(excess / np.sqrt(_NOVELTY_EVIDENCE_OFFSET + evidence[:, None]), evidence)

    def compare_classes(self, deviations: np.ndarray, first: int, second: int) -> np.ndarray:
        """Return each gray structure's log likelihood ratio of the class ``first`` to ``second``.

        ``deviations`` are one scan's (2, structures) ``components`` minus the reference's mean.
        """
        patterns = pattern_likelihoods.equalize_sizes(self.patterns[[first, second]], 1)
        noise = self.reference.offset_covariance
        evidence = pattern_likelihoods.compute_structure_evidence(deviations[None], noise, patterns)
        return evidence[0, 0] - evidence[0, 1]


def _fit_reference(components: np.ndarray, ages: np.ndarray) -> HealthyVariation:
    return HealthyVariation.fit(components, ages, get_structures().kernels)
