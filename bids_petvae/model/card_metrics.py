"""The cohort summary and held-out metrics of a model card, which identify no participant."""

import json
from collections.abc import Sequence

import numpy as np
import pandas as pd

from bids_petvae.model.confounding import MIN_REPORTED_COUNT
from bids_petvae.networks.training_cohort import TrainingCohort
from bids_petvae.privacy.noise import create_data_seeded_rng, perturb_count
from bids_petvae.privacy.perturbation import perturb_normative_model
from bids_petvae.stats import classification
from bids_petvae.stats.associations import compute_associations, pool_fold_predictions
from bids_petvae.stats.cross_validation import select_first_scans
from bids_petvae.stats.normative_model import NormativeModel


def summarize_cohort(
    cohort: TrainingCohort, split: np.ndarray, cohort_seed: np.ndarray
) -> list[dict]:
    """Count ``cohort`` by ``split``, class and sex, and give the mean and SD of age and each guide.

    Counts are multiples of ``MIN_REPORTED_COUNT``, so that no smaller one follows by subtraction.
    ``cohort_seed`` seeds the privacy noise.
    """
    rng = create_data_seeded_rng([cohort_seed, split.astype(str)])
    participants = select_first_scans(cohort.table.assign(split=split))
    values: dict[str, object] = {
        "people": _round_count(len(participants)),
        "scans": _round_count(len(cohort.table)),
    }
    for column in ("split", "diagnosis", "sex"):
        for level, count in participants.groupby(column).size().items():
            if count >= MIN_REPORTED_COUNT:
                values[f"{column}: {level}"] = _round_count(perturb_count(count + 3, rng))
    site_count = participants.site.nunique()
    is_reportable = site_count >= MIN_REPORTED_COUNT
    values["sites"] = site_count if is_reportable else f"fewer than {MIN_REPORTED_COUNT}"
    scores = [guide for guide in cohort.guides if guide.is_score]
    for name in dict.fromkeys(["age", *(guide.name for guide in scores)]):
        if norm := perturb_normative_model(NormativeModel.fit(participants[name].dropna()), rng):
            values[f"{name}: mean"] = float(f"{norm.mean:.3g}")
            values[f"{name}: SD"] = float(f"{norm.residual_std:.3g}")
    return [{"figure": name, "value": value} for name, value in values.items()]


def compute_held_out_metrics(
    cohort: TrainingCohort, folds: Sequence[pd.DataFrame], control: str | None, seed: int
) -> list[dict]:
    """Return each guide's r, and each class against ``control``, from the test rows of ``folds``.

    ``seed`` is the bootstrap's. Metrics of fewer than ``MIN_REPORTED_COUNT`` are omitted.
    """
    tables = _correlate_targets(cohort, folds)
    if control:
        tables.append(_classify_against_controls(cohort, folds, control, seed))
    if not tables:
        return []
    metrics = pd.concat(tables)[["figure", "value", "ci_low", "ci_high", "n_subjects"]]
    metrics = metrics[metrics.n_subjects >= MIN_REPORTED_COUNT]
    metrics = metrics.assign(n_subjects=metrics.n_subjects.map(_round_count))
    return json.loads(metrics.to_json(orient="records", double_precision=3))


def _correlate_targets(cohort: TrainingCohort, folds: Sequence[pd.DataFrame]) -> list[pd.DataFrame]:
    latents = pool_fold_predictions(folds, len(cohort.guides))
    tables = []
    for index, guide in enumerate(cohort.guides):
        table = compute_associations(cohort.table, latents[[f"z{index}", "split"]], [guide.name])
        tables.append(table.assign(figure=f"r(z{index}, {guide.name})", value=table.r))
    return tables


def _classify_against_controls(
    cohort: TrainingCohort, folds: Sequence[pd.DataFrame], control: str, seed: int
) -> pd.DataFrame:
    tasks = classification.build_classification_tasks(cohort.classes, control)
    tasks = [task for task in tasks if task.is_versus_controls]
    predictions = classification.predict_held_out_classes(
        cohort.table, folds, tasks, None, feature_names=["z0", "all_latents"]
    )
    class_sizes = predictions.groupby(["task", "features", "truth"]).truth.transform("size")
    reportable = predictions[class_sizes >= MIN_REPORTED_COUNT]
    metrics = classification.summarize_predictions(reportable, seed)
    metrics = metrics[metrics.metric.isin(["balanced_accuracy", "auc"])]
    names = metrics[["task", "features", "metric"]].to_numpy()
    return metrics.assign(figure=[" ".join(name) for name in names])


def _round_count(count: int) -> int:
    return MIN_REPORTED_COUNT * max(round(count / MIN_REPORTED_COUNT), 1)
