"""Disease subtypes as a mixture of trajectories, which separates spatial pattern from severity.

Throughout, ``loadings`` is (participants, components) and ``stages`` is (participants,).
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import special

from bids_petvae.stats.cross_validation import assign_random_folds
from bids_petvae.stats.spherical_kmeans import fit_spherical_kmeans

MAX_SUBTYPE_COUNT = 7
MIN_MEMBER_COUNT = 10
MIN_STABILITY = 0.5  # below this Jaccard index, most members change subtype in a resample
BOOTSTRAP_COUNT = 12
_FOLD_COUNT = 5
_RESTART_COUNT = 6
_PATIENTS_PER_CANDIDATE = 15
_MIN_GAIN_Z = 1.645  # a one-sided test at 5%
_EM_ITERATION_COUNT = 15
_DEGREES_OF_FREEDOM = 10
_MAX_STAGE = 1.2


@dataclass(frozen=True)
class CurveMixture:
    """A mixture in which each subtype's loadings are quadratic in the stage, from 0 to 1.

    Residuals follow a Student t distribution, so that a few outliers do not form a subtype. Its
    covariance is shared by all subtypes and increases with the stage.

    Attributes
    ----------
    curves
        (subtypes, 2, components) coefficients of the stage and of its square.
    whitening
        The inverse Cholesky factor of the residual covariance.
    proportions
        (subtypes,) mixing proportions.
    """

    curves: np.ndarray
    whitening: np.ndarray
    proportions: np.ndarray

    @classmethod
    def fit(cls, loadings: np.ndarray, stages: np.ndarray, responsibilities: np.ndarray) -> Self:
        """Fit by least squares, weighted by (participants, subtypes) ``responsibilities``."""
        participant_count, component_count = loadings.shape
        scale = _compute_residual_scale(stages)[:, None]
        design = _build_design(stages) / scale
        values = loadings / scale
        weighted = responsibilities.T[:, None] * design.T
        gram = weighted @ design
        cross = weighted @ values
        # Shrinkage towards the pooled curve stabilizes the curves of small subtypes.
        penalty = 0.05 * np.eye(2)
        pooled_curve = np.linalg.solve(gram.sum(0) + 1e-3 * penalty, cross.sum(0))
        curves = np.linalg.solve(gram + penalty, cross + penalty @ pooled_curve)
        residuals = (values - design @ curves) * np.sqrt(responsibilities.T)[..., None]
        residuals = residuals.reshape(-1, component_count)
        scatter = residuals.T @ residuals
        shrinkage = 5 * scatter.diagonal().mean() / participant_count + 1e-12
        scatter += np.eye(component_count) * shrinkage
        factor = np.linalg.cholesky(scatter / (responsibilities.sum() + 5))
        counts = responsibilities.sum(0) + 1
        return cls(curves, np.linalg.inv(factor), counts / counts.sum())

    def _compute_squared_distances(self, loadings: np.ndarray, stages: np.ndarray) -> np.ndarray:
        residuals = (loadings - _build_design(stages) @ self.curves) @ self.whitening.T
        return np.square(residuals).sum(-1).T / _compute_residual_scale(stages)[:, None] ** 2

    def compute_log_joint(self, loadings: np.ndarray, stages: np.ndarray) -> np.ndarray:
        """Return (participants, subtypes) log densities, up to a term common to all mixtures."""
        distances = self._compute_squared_distances(loadings, stages)
        exponent = (_DEGREES_OF_FREEDOM + len(self.whitening)) / 2
        log_kernel = -exponent * np.log1p(distances / _DEGREES_OF_FREEDOM)
        return np.log(self.proportions) + np.log(self.whitening.diagonal()).sum() + log_kernel

    def compute_robust_responsibilities(
        self, loadings: np.ndarray, stages: np.ndarray
    ) -> np.ndarray:
        """Return the weights for the next ``fit``: ``predict_proba``, reduced for outliers."""
        distances = self._compute_squared_distances(loadings, stages)
        weights = (_DEGREES_OF_FREEDOM + len(self.whitening)) / (_DEGREES_OF_FREEDOM + distances)
        return self.predict_proba(loadings, stages) * weights

    def predict_proba(self, loadings: np.ndarray, stages: np.ndarray) -> np.ndarray:
        """Return the (participants, subtypes) posterior probabilities."""
        log_joint = self.compute_log_joint(loadings, stages)
        odds = np.exp(log_joint - log_joint.max(1, keepdims=True))
        return odds / odds.sum(1, keepdims=True)

    def predict_loadings(self, stages: np.ndarray) -> np.ndarray:
        """Return the (subtypes, stages, components) expected loadings at ``stages``."""
        return _build_design(stages) @ self.curves


@dataclass(frozen=True)
class SubtypeModel(CurveMixture):
    """A mixture, largest subtype first, with the evidence for its number of subtypes.

    Attributes
    ----------
    stability
        For each subtype, the mean Jaccard index of its members with the best-matching subtype of
        a model refitted on a bootstrap resample.
    delta_log_likelihood, delta_log_likelihood_se
        For 1, 2, ... subtypes, the increase in log likelihood per held-out participant over one
        subtype, and its standard error. A model that pools several diseases has a row for each
        subtype, with the values of its disease, padded with NaN.
    """

    stability: np.ndarray
    delta_log_likelihood: np.ndarray
    delta_log_likelihood_se: np.ndarray


def find_subtypes(loadings: np.ndarray, stages: np.ndarray, seed: int = 0) -> SubtypeModel | None:
    """Fit subtypes to the ``loadings`` and ``stages`` of patients. Return None if they are too few.

    The number of subtypes is the smallest whose held-out likelihood is within one standard error
    of the best. It is then reduced until each subtype has ``MIN_MEMBER_COUNT`` members and
    ``MIN_STABILITY``, and the likelihood significantly exceeds that of one subtype.
    """
    if len(stages) < MIN_MEMBER_COUNT:
        return None
    rng = np.random.default_rng(seed)
    loadings = loadings.astype(float)
    log_likelihoods = _cross_validate_subtype_counts(loadings, stages, rng)
    deficits = log_likelihoods[log_likelihoods.mean(1).argmax()] - log_likelihoods
    subtype_count = 1 + int(np.argmax(deficits.mean(1) <= deficits.std(1) / np.sqrt(len(stages))))
    deltas = log_likelihoods - log_likelihoods[0]
    delta_errors = deltas.std(1) / np.sqrt(len(stages))
    while True:
        mixture = _fit_mixture(loadings, stages, subtype_count, rng)
        memberships = _predict_memberships(mixture, loadings, stages)
        stability = _compute_stability(loadings, stages, memberships, rng)
        if subtype_count == 1 or (
            memberships.sum(0).min() >= MIN_MEMBER_COUNT
            and stability.min() >= MIN_STABILITY
            and deltas[subtype_count - 1].mean() > _MIN_GAIN_Z * delta_errors[subtype_count - 1]
        ):
            break
        subtype_count -= 1
    order = np.argsort(-mixture.proportions)
    return SubtypeModel(
        mixture.curves[order],
        mixture.whitening,
        mixture.proportions[order],
        stability[order],
        deltas.mean(1),
        delta_errors,
    )


def _build_design(stages: np.ndarray) -> np.ndarray:
    return stages.clip(0, _MAX_STAGE)[:, None] ** np.array([1, 2])


def _compute_residual_scale(stages: np.ndarray) -> np.ndarray:
    return np.sqrt(1 + stages.clip(0, _MAX_STAGE) ** 2)


def _predict_memberships(
    mixture: CurveMixture, loadings: np.ndarray, stages: np.ndarray
) -> np.ndarray:
    """Return each participant's most probable subtype, one-hot encoded."""
    return np.eye(len(mixture.curves))[mixture.predict_proba(loadings, stages).argmax(1)]


def _fit_mixture(
    loadings: np.ndarray, stages: np.ndarray, subtype_count: int, rng: np.random.Generator
) -> CurveMixture:
    """Return the best of several expectation-maximization runs, each initialized by k-means."""
    runs = []
    for _ in range(_RESTART_COUNT if subtype_count > 1 else 1):
        centers, _ = fit_spherical_kmeans(loadings, subtype_count, rng)
        responsibilities = np.eye(subtype_count)[(loadings @ centers.T).argmax(1)]
        for _iteration in range(_EM_ITERATION_COUNT):
            mixture = CurveMixture.fit(loadings, stages, responsibilities)
            responsibilities = mixture.compute_robust_responsibilities(loadings, stages)
        log_likelihood = special.logsumexp(mixture.compute_log_joint(loadings, stages), 1).sum()
        runs.append((log_likelihood, mixture))
    return max(runs, key=lambda run: run[0])[1]


def _cross_validate_subtype_counts(
    loadings: np.ndarray, stages: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return (subtype counts, participants) out-of-fold log likelihoods."""
    max_count = int(np.clip(len(stages) // _PATIENTS_PER_CANDIDATE, 1, MAX_SUBTYPE_COUNT))
    log_likelihoods = np.zeros((max_count, len(stages)))
    folds = assign_random_folds(len(stages), _FOLD_COUNT, rng)
    for index, fold in np.ndindex(max_count, _FOLD_COUNT):
        is_test = folds == fold
        mixture = _fit_mixture(loadings[~is_test], stages[~is_test], index + 1, rng)
        log_joint = mixture.compute_log_joint(loadings[is_test], stages[is_test])
        log_likelihoods[index, is_test] = special.logsumexp(log_joint, 1)
    return log_likelihoods


def _compute_stability(
    loadings: np.ndarray, stages: np.ndarray, memberships: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return each subtype's mean best Jaccard index over bootstrap refits."""
    jaccard_indices = []
    for rows in rng.integers(len(stages), size=(BOOTSTRAP_COUNT, len(stages))):
        refitted = _fit_mixture(loadings[rows], stages[rows], memberships.shape[1], rng)
        refitted_memberships = _predict_memberships(refitted, loadings, stages)
        intersection = memberships.T @ refitted_memberships
        union = memberships.sum(0)[:, None] + refitted_memberships.sum(0) - intersection
        jaccard_indices.append((intersection / union.clip(1)).max(1))
    return np.mean(jaccard_indices, 0)
