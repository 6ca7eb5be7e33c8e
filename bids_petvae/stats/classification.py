"""Binary classification of diagnoses, from the latents and from baseline features."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_curve
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

from bids_petvae.stats import bootstrap
from bids_petvae.stats.associations import compute_correlation, get_latent_columns
from bids_petvae.stats.cross_validation import (
    encode_numeric_columns,
    select_first_scans,
    select_first_scans_in_classes,
)
from bids_petvae.stats.irma import IRMA
from bids_petvae.stats.metrics import compute_classification_metrics

MIN_CLASS_SIZE = 3
CLASSIFIER_FEATURES = "differential_classifier"  # the feature set of the p_<class> scores
PREDICTION_TABLE_COLUMNS = [
    "task",
    "features",
    "fold",
    "scan",
    "participant_id",
    "truth",
    "predicted",
    "score",
]
METRIC_COLUMNS = [
    "task",
    "features",
    "metric",
    "value",
    "ci_low",
    "ci_high",
    "n_subjects",
    "interval",
]
ROC_COLUMNS = ["task", "features", "threshold", "sensitivity", "specificity"]


class ClassificationTask(NamedTuple):
    """A positive and a negative class, and whether the negative class is the controls."""

    name: str
    negative_class: str
    is_versus_controls: bool

    @property
    def label(self) -> str:
        """The value of the ``task`` column."""
        return f"{self.name}_vs_{self.negative_class}"


@dataclass(frozen=True)
class BaselineFeatures:
    """The features that are classified in addition to the latents.

    Attributes
    ----------
    measures
        One column per standard measure, indexed by scan.
    covariates, harmonize
        Names of clinical columns.
    directions
        For each measure, the sign with which it increases in disease.
    """

    measures: pd.DataFrame = field(default_factory=pd.DataFrame)
    covariates: Sequence[str] = ()
    harmonize: str | None = None
    directions: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class _FeatureSet:
    """(scans, k) ``values``, to be adjusted for (scans, j) ``covariates`` if there are any."""

    values: np.ndarray
    covariates: np.ndarray | None = None
    is_imputed: bool = False

    def find_complete_scans(self) -> np.ndarray:
        """Return a mask of the scans that can be classified."""
        blocks = [self.values] if self.covariates is None else [self.values, self.covariates]
        return np.isfinite(np.hstack(blocks)).all(1) | self.is_imputed

    def regress_out_covariates(self, train_rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Adjust the values with slopes fitted within classes, which retains the disease effect."""
        if self.covariates is None:
            return self.values
        centered = self.covariates[train_rows]
        for is_member in (labels, ~labels):
            centered[is_member] -= centered[is_member].mean(0)
        slopes = np.linalg.lstsq(centered, self.values[train_rows], 1e-9)[0]
        return self.values - self.covariates @ slopes


def build_classification_tasks(
    classes: Sequence[str], control: str | None
) -> list[ClassificationTask]:
    """List each of ``classes`` against ``control``, if that is among them, then all other pairs."""
    patient_classes = [name for name in classes if name != control]
    tasks = []
    if control and control in classes:
        tasks += [ClassificationTask(name, control, True) for name in patient_classes]
    for negative, positive in combinations(patient_classes, 2):
        tasks.append(ClassificationTask(positive, negative, False))
    return tasks


def create_logistic_classifier() -> Pipeline:
    """Create a logistic regression with balanced class weights, so neither class is favored."""
    model = LogisticRegression(class_weight="balanced", max_iter=1000)
    return make_pipeline(SimpleImputer(keep_empty_features=True), StandardScaler(), model)


def harmonize_features(
    features: np.ndarray, table: pd.DataFrame, is_training: np.ndarray, site_column: str
) -> np.ndarray:
    """Remove from ``features`` the directions that predict ``site_column`` in the training rows."""
    training_table = table.reset_index(drop=True)[is_training]
    participants = select_first_scans(training_table, [site_column, "diagnosis"])
    scaler = StandardScaler().fit(features[participants.index])
    standardized = scaler.transform(features)
    irma = IRMA().fit(
        standardized[participants.index],
        participants[site_column].to_numpy(),
        participants.diagnosis.to_numpy(),
    )
    return scaler.inverse_transform(irma.transform(standardized))


def build_latent_feature_sets(
    table: pd.DataFrame, fold: pd.DataFrame, site_column: str | None
) -> dict[str, np.ndarray]:
    """Return the latents of ``fold``, and their harmonized copy if ``site_column`` is given."""
    latents = fold[get_latent_columns(fold)].to_numpy(float)
    if not site_column:
        return {"all_latents": latents}
    is_training = (fold.split != "test").to_numpy()
    harmonized = harmonize_features(latents, table, is_training, site_column)
    return {"all_latents": latents, "all_latents_harmonized": harmonized}


def predict_held_out_classes(
    table: pd.DataFrame,
    folds: Sequence[pd.DataFrame],
    tasks: Sequence[ClassificationTask],
    score: str | None,
    baseline_features: BaselineFeatures | None = None,
    feature_names: Collection[str] | None = None,
    skipped_names: Collection[str] = (),
) -> pd.DataFrame:
    """Predict each fold's test participants with classifiers fitted on its other participants.

    Parameters
    ----------
    table
        Clinical data, indexed by scan.
    folds
        For each fold, the latents, ridge predictions and split of every scan.
    tasks
        The pairs of classes. A task with too few participants is skipped.
    score
        The name of the clinical score's column, if there is one.
    baseline_features
        The features to compare with the latents.
    feature_names
        The names of the feature sets to evaluate, or None for all.
    skipped_names
        The names of feature sets that are not evaluated.
    """
    baselines = baseline_features or BaselineFeatures()
    tables = []
    for fold_number, fold in enumerate(folds, start=1):
        scans = table.loc[fold.index].assign(scan=fold.index, test=fold.split == "test")
        site_column = baselines.harmonize if feature_names is None else None
        feature_sets = _build_feature_sets(scans, fold, score, baselines, site_column)
        scans = scans.reset_index(drop=True)
        for task in tasks:
            task_participants = select_first_scans_in_classes(scans, task.name, task.negative_class)
            for name, features in _select_feature_sets(feature_sets, fold, task).items():
                is_requested = feature_names is None or name in feature_names
                if name in skipped_names or not is_requested:
                    continue
                participants = task_participants
                is_complete = features.find_complete_scans()
                if not is_complete.all():
                    participants = _select_complete_participants(scans, task, is_complete)
                direction = baselines.directions.get(name) if task.is_versus_controls else None
                probabilities = _predict_test_set(participants, features, task, direction)
                if probabilities is not None:
                    test = participants[participants.test]
                    tables.append(
                        build_prediction_table(test, probabilities, task, name, fold_number)
                    )
    if not tables:
        return pd.DataFrame(columns=PREDICTION_TABLE_COLUMNS)
    return pd.concat(tables, ignore_index=True)


def _select_feature_sets(
    feature_sets: dict[str, _FeatureSet], fold: pd.DataFrame, task: ClassificationTask
) -> dict[str, _FeatureSet]:
    """Return the feature sets for ``task``. Between two diseases, z0 is the only single latent."""
    if not task.is_versus_controls:
        skipped = get_latent_columns(fold)[1:]
        return {name: features for name, features in feature_sets.items() if name not in skipped}
    ridge_column = f"ridge:{task.name}"
    if ridge_column in fold:
        return feature_sets | {"ridge": _FeatureSet(fold[[ridge_column]].to_numpy(float))}
    return feature_sets


def _select_complete_participants(
    scans: pd.DataFrame, task: ClassificationTask, is_complete: np.ndarray
) -> pd.DataFrame:
    """Select the first complete scan of each participant in the classes of ``task``."""
    marked = scans.assign(_complete=np.where(is_complete, 1, np.nan))
    return select_first_scans_in_classes(
        marked, task.name, task.negative_class, required_columns=["_complete"]
    )


def _predict_test_set(
    participants: pd.DataFrame,
    features: _FeatureSet,
    task: ClassificationTask,
    direction: int | None,
) -> np.ndarray | None:
    """Return the test participants' positive-class probabilities, or None if there are too few."""
    train = participants[~participants.test]
    test = participants[participants.test]
    labels = (train.diagnosis == task.name).to_numpy()
    if not has_minimum_class_counts(labels) or test.empty:
        return None
    values = features.regress_out_covariates(train.index.to_numpy(), labels)
    model = create_logistic_classifier().fit(values[train.index], labels)
    probabilities = model.predict_proba(values[test.index])[:, 1]
    if direction is not None and _has_spurious_slope(direction * values[train.index, 0], labels):
        return 1 - probabilities
    return probabilities


def _has_spurious_slope(oriented_values: np.ndarray, is_patient: np.ndarray) -> bool:
    """Test whether patients have lower ``oriented_values`` than controls, but not significantly.

    A weak measure's fitted slope changes sign between folds, which biases its pooled AUC below 0.5.
    """
    r, _, ci_high, _ = compute_correlation(oriented_values, is_patient)
    return bool(r < 0 <= ci_high)


def _build_feature_sets(
    scans: pd.DataFrame,
    fold: pd.DataFrame,
    score: str | None,
    baselines: BaselineFeatures,
    site_column: str | None,
) -> dict[str, _FeatureSet]:
    arrays = {name: fold[[name]].to_numpy(float) for name in get_latent_columns(fold)}
    arrays |= build_latent_feature_sets(scans, fold, site_column)
    for name, measure in baselines.measures.reindex(fold.index).items():
        arrays[str(name)] = measure.to_numpy(float)[:, None]
    if score and f"ridge_{score}" in fold:
        arrays[f"ridge_{score}"] = fold[[f"ridge_{score}"]].to_numpy(float)
    if score:
        arrays[score] = scans[[score]].to_numpy(float)
    feature_sets = {name: _FeatureSet(values) for name, values in arrays.items()}
    demographics = encode_numeric_columns(scans, ("age", "sex", "site"))
    if demographics.size:
        feature_sets["age_sex_site"] = _FeatureSet(demographics, is_imputed=True)
    covariates = encode_numeric_columns(scans, baselines.covariates)
    if covariates.size:
        predictor = "z0" if score else "all_latents"
        combined = np.hstack([arrays[predictor], covariates])
        feature_sets["covariates"] = _FeatureSet(covariates)
        feature_sets[f"{predictor}_and_covariates"] = _FeatureSet(combined)
        feature_sets[f"{predictor}_adjusted"] = _FeatureSet(arrays[predictor], covariates)
    return feature_sets


def build_prediction_table(
    participants: pd.DataFrame,
    probabilities: np.ndarray,
    task: ClassificationTask,
    features: str,
    fold: int,
) -> pd.DataFrame:
    """Build rows of ``predictions.tsv`` from the ``probabilities`` of the positive class."""
    return participants.assign(
        task=task.label,
        features=features,
        fold=fold,
        truth=participants.diagnosis,
        predicted=np.where(probabilities > 0.5, task.name, task.negative_class),
        score=probabilities,
    )[PREDICTION_TABLE_COLUMNS]


def predict_class_pairs(
    table: pd.DataFrame, likelihoods: pd.DataFrame, control: str | None, features: str, fold: int
) -> list[pd.DataFrame]:
    """Apply ``build_prediction_table`` to each pair of classes in ``table``, at equal priors.

    ``likelihoods`` has a row for each scan of ``table``, and a column for each class.
    """
    scans = table.assign(scan=table.index)
    tables = []
    for task in build_classification_tasks(list(likelihoods), control):
        participants = select_first_scans_in_classes(scans, task.name, task.negative_class)
        pair = likelihoods.loc[participants.index, [task.name, task.negative_class]].clip(1e-300)
        probabilities = (pair[task.name] / pair.sum(axis=1)).to_numpy()
        if len(participants):
            tables.append(build_prediction_table(participants, probabilities, task, features, fold))
    return tables


def encode_true_labels(predictions: pd.DataFrame) -> np.ndarray:
    """Return 1 for the rows of ``predictions`` whose true class is the positive one, else 0."""
    pairs = zip(predictions.task, predictions.truth, strict=True)
    return np.array([task.startswith(f"{truth}_vs_") for task, truth in pairs], int)


def has_minimum_class_counts(labels: np.ndarray) -> bool:
    """Test whether both classes of the binary ``labels`` are large enough to fit or evaluate."""
    return bool(np.bincount(labels, minlength=2).min() >= MIN_CLASS_SIZE)


def compute_roc_curves(predictions: pd.DataFrame) -> pd.DataFrame:
    """Return the vertices of the ROC curve of each task and feature set in ``predictions``."""
    rows = []
    for (task, features), group in predictions.groupby(["task", "features"], sort=False):
        false_positive_rates, sensitivities, thresholds = roc_curve(
            encode_true_labels(group), group.score.to_numpy(float)
        )
        points = zip(thresholds.clip(max=1), sensitivities, 1 - false_positive_rates, strict=True)
        rows += [(task, features, *point) for point in points]
    return pd.DataFrame(rows, columns=ROC_COLUMNS)


def summarize_predictions(predictions: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Tabulate the metrics of each task and feature set in ``predictions``, with 95% intervals."""
    rows = []
    for (task, features), group in predictions.groupby(["task", "features"], sort=False):
        labels = encode_true_labels(group)
        if not has_minimum_class_counts(labels):
            continue
        probabilities = group.score.to_numpy(float)
        scores = np.column_stack([1 - probabilities, probabilities])
        counts = bootstrap.draw_bootstrap_counts(labels, seed)
        class_sizes = np.bincount(labels)
        denominators: dict[str, ArrayLike] = {
            "specificity": class_sizes[0],
            "sensitivity": class_sizes[1],
            "accuracy": len(labels),
        }
        for name, values in compute_classification_metrics(labels, scores, counts).items():
            denominator = denominators.get(name, class_sizes)
            summary = bootstrap.summarize_bootstrap_proportion(values, denominator)
            method = "bootstrap" if summary == bootstrap.summarize_bootstrap(values) else "binomial"
            rows.append((task, features, name, *summary.values(), len(labels), method))
    return pd.DataFrame(rows, columns=METRIC_COLUMNS)
