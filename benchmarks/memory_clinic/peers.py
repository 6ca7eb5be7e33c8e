"""The peer methods. Each is fitted on the training cohort alone, and scores the test cohort."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import linalg
from sklearn.base import BaseEstimator
from sklearn.decomposition import PCA
from sklearn.ensemble import ExtraTreesClassifier, VotingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, StratifiedGroupKFold
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import StandardScaler

from benchmarks.memory_clinic.outputs import REGION_LABELS, Estimates
from bids_petvae import GMLVQ
from bids_petvae.simulation.clinic_disease import CEREBRAL_GRAY_MATTER
from bids_petvae.space.anatomy import compute_label_fractions, get_region_labels

CONTROL = "CN"
_DISEASE_RANK = 8
_NEIGHBOR_COMPONENT_COUNT = 30
_PENALTIES = np.logspace(0, 4, 9)
_FOLD_COUNT = 5


@dataclass(frozen=True)
class Cohorts:
    """The ground truth of the training and test scans. Features have their rows in that order."""

    training: pd.DataFrame
    test: pd.DataFrame

    def split(self, features: np.ndarray) -> list[np.ndarray]:
        """Divide ``features`` into the training rows and the test rows."""
        return np.split(features, [len(self.training)])

    @property
    def is_control(self) -> np.ndarray:
        """The mask of the controls among the training rows."""
        return (self.training.diagnosis == CONTROL).to_numpy()


def evaluate_regional_means(cohorts: Cohorts, means: np.ndarray) -> Estimates:
    """Classify and quantify from the (scans, regions) mean uptake ``means``.

    The loss is a Wiener filter of the deviation from controls. The burden is the volume-weighted
    mean of its positive part.
    """
    volumes = compute_label_fractions()[REGION_LABELS].sum(1)
    log_means = np.log(means)
    log_means -= np.nanmedian(log_means, axis=1, keepdims=True)
    deficits = -_subtract_control_norm(cohorts, log_means)
    training_deficits, test_deficits = cohorts.split(deficits)
    control_deficits = training_deficits[cohorts.is_control]
    losses = test_deficits @ _fit_wiener_filter(
        control_deficits, training_deficits[~cohorts.is_control]
    )
    is_cerebral = np.isin(REGION_LABELS, get_region_labels(CEREBRAL_GRAY_MATTER))
    z = deficits / control_deficits.std(0)
    scores = classify_regions(cohorts, z)
    scores["burden"] = np.average(losses.clip(0), axis=1, weights=volumes * is_cerebral)
    _, test_z = cohorts.split(z)
    return Estimates(scores, {"regional z": test_z, "disease map": losses})


def classify_regions(cohorts: Cohorts, features: np.ndarray) -> pd.DataFrame:
    """Average ridge logistic regression and extremely randomized trees on ``features``."""
    standardized = _standardize(cohorts, features)
    logistic = _tune_classifier(cohorts, standardized, _create_logistic(), {"alpha": _PENALTIES})
    trees = ExtraTreesClassifier(300, min_samples_leaf=2, random_state=0)
    ensemble = VotingClassifier([("logistic", logistic), ("trees", trees)], voting="soft")
    return _predict_classes(cohorts, standardized, ensemble)


def evaluate_voxels(cohorts: Cohorts, uptake: np.ndarray) -> dict[str, Estimates]:
    """Classify the (scans, voxels) ``uptake`` by ridge regression and by nearest neighbors."""
    relative_uptake = uptake / uptake.mean(1, keepdims=True)
    deviations = _standardize(cohorts, _subtract_control_norm(cohorts, relative_uptake))
    training_deviations, _ = cohorts.split(deviations)
    # A ridge model of all components equals one of the voxels.
    components = PCA().fit(training_deviations).transform(deviations)
    components /= components[: len(cohorts.training)].std()
    ridge = _tune_classifier(cohorts, components, _create_logistic(), {"alpha": _PENALTIES})
    leading_components = components[:, :_NEIGHBOR_COMPONENT_COUNT]
    neighbor_counts = [len(cohorts.training) // divisor + 1 for divisor in (40, 20, 10, 5)]
    neighbors = _tune_classifier(
        cohorts,
        leading_components,
        KNeighborsClassifier(weights="distance"),
        {"n_neighbors": neighbor_counts},
    )
    return {
        "voxel ridge": Estimates(_predict_classes(cohorts, components, ridge)),
        "neighbors": Estimates(_predict_classes(cohorts, leading_components, neighbors)),
    }


def evaluate_latents(cohorts: Cohorts, latents: np.ndarray, name: str) -> dict[str, Estimates]:
    """Classify the (scans, latents) ``latents`` of method ``name`` by GMLVQ and by regression."""
    standardized = _standardize(cohorts, _subtract_control_norm(cohorts, latents))
    logistic = _tune_classifier(cohorts, standardized, _create_logistic(), {"alpha": _PENALTIES})
    return {
        f"{name}, GMLVQ": Estimates(_predict_classes(cohorts, standardized, GMLVQ())),
        f"{name}, logistic": Estimates(_predict_classes(cohorts, standardized, logistic)),
    }


def _subtract_control_norm(cohorts: Cohorts, features: np.ndarray) -> np.ndarray:
    """Subtract the training controls' linear model of age and site. NaN becomes 0."""
    table = pd.concat([cohorts.training, cohorts.test])
    design = np.column_stack([table.age, pd.get_dummies(table.site)]).astype(float)
    is_missing = ~np.isfinite(features)
    training_features, _ = cohorts.split(np.where(is_missing, np.nan, features))
    filled = np.where(is_missing, np.nanmean(training_features, axis=0), features)
    controls = np.flatnonzero(cohorts.is_control)
    coefficients, *_ = np.linalg.lstsq(design[controls], filled[controls])
    return np.where(is_missing, 0, filled - design @ coefficients)


def _fit_wiener_filter(control_deficits: np.ndarray, patient_deficits: np.ndarray) -> np.ndarray:
    """Return the (regions, regions) matrix that maps deficits to their expected disease part."""
    noise = np.cov(control_deficits.T)
    noise = (noise + np.diag(np.diag(noise))) / 2  # There are about as many controls as regions.
    patient_moments = patient_deficits.T @ patient_deficits / len(patient_deficits)
    eigenvalues, eigenvectors = linalg.eigh(patient_moments - np.cov(control_deficits.T))
    leading = eigenvectors[:, -_DISEASE_RANK:]
    signal = leading * eigenvalues[-_DISEASE_RANK:].clip(0) @ leading.T
    return np.linalg.solve(signal + noise, signal)


def _standardize(cohorts: Cohorts, features: np.ndarray) -> np.ndarray:
    training_features, _ = cohorts.split(features)
    return StandardScaler().fit(training_features).transform(features)


def _create_logistic() -> LogisticRegression:
    return LogisticRegression(max_iter=1000)


def _tune_classifier(
    cohorts: Cohorts, features: np.ndarray, classifier: BaseEstimator, grid: dict[str, object]
) -> BaseEstimator:
    """Select the parameters of ``classifier`` in ``grid`` by Brier score, in folds of heads."""
    folds = StratifiedGroupKFold(_FOLD_COUNT)
    search = GridSearchCV(
        classifier, grid, scoring="neg_brier_score", cv=folds, error_score="raise"
    )
    training_features, _ = cohorts.split(features)
    search.fit(training_features, cohorts.training.diagnosis, groups=cohorts.training["head"])
    return search.best_estimator_


def _predict_classes(
    cohorts: Cohorts, features: np.ndarray, classifier: BaseEstimator
) -> pd.DataFrame:
    """Fit ``classifier`` to the training rows of ``features``. Return the others' ``p_<class>``."""
    training_features, test_features = cohorts.split(features)
    classifier.fit(training_features, cohorts.training.diagnosis)
    columns = [f"p_{name}" for name in classifier.classes_]
    return pd.DataFrame(classifier.predict_proba(test_features), columns=columns)
