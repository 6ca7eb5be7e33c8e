"""Site effects: how well features predict site, and whether site is confounded with diagnosis."""

import numpy as np
import pandas as pd
from scipy import stats

from bids_petvae.stats.classification import create_logistic_classifier
from bids_petvae.stats.cross_validation import (
    DEFAULT_FOLD_COUNT,
    make_fold_splits,
    select_first_scans,
)

_PERMUTATION_COUNT = 4999
_MIN_EXCESS_ACCURACY = 0.1


def predict_site(
    features: np.ndarray, table: pd.DataFrame, is_test: np.ndarray, site_column: str
) -> pd.DataFrame:
    """Predict ``site_column`` from ``features`` where ``is_test``, after fitting on the other rows.

    The result has the ``truth`` and the ``predicted`` site of each test participant.
    """
    participants = select_first_scans(table.reset_index(drop=True), [site_column])
    train = participants[~is_test[participants.index]]
    test = participants[is_test[participants.index]]
    train = train[train.duplicated(site_column, keep=False)]
    if train[site_column].nunique() < 2 or test.empty:
        return pd.DataFrame(columns=["truth", "predicted"])
    model = create_logistic_classifier()
    model.fit(features[train.index], train[site_column].to_numpy(str))
    predicted = model.predict(features[test.index])
    return pd.DataFrame({"truth": test[site_column], "predicted": predicted})


def predict_site_within_test_set(
    features: np.ndarray, table: pd.DataFrame, is_test: np.ndarray, site_column: str
) -> pd.DataFrame:
    """Cross-validate ``predict_site`` within the rows where ``is_test``.

    Harmonization removes site from the training set by construction. This stricter test measures
    the site effect that remains in held-out participants.
    """
    table = table[is_test]
    features = features[is_test]
    splits = make_fold_splits(table.assign(diagnosis=table[site_column]), DEFAULT_FOLD_COUNT, 0)
    return pd.concat(
        predict_site(features, table, split == "test", site_column) for split in splits
    )


def compute_site_accuracy(predictions: pd.DataFrame) -> dict[str, float]:
    """Return the balanced accuracy of ``predictions``, its chance level and the sample size."""
    recalls = (predictions.truth == predictions.predicted).groupby(predictions.truth).mean()
    chance = 1 / len(recalls) if len(recalls) else np.nan
    return {"balanced_accuracy": recalls.mean(), "chance": chance, "n_subjects": len(predictions)}


def exceeds_chance(predictions: pd.DataFrame) -> bool:
    """Test whether the balanced accuracy of ``predictions`` exceeds chance level by 0.1.

    The excess must also be significant at a one-sided 5%, by the normal approximation.
    """
    if predictions.truth.nunique() < 2:
        return False
    accuracy = compute_site_accuracy(predictions)
    chance = accuracy["chance"]
    inverse_counts = 1 / predictions.truth.value_counts()
    standard_error = chance * np.sqrt(chance * (1 - chance) * inverse_counts.sum())
    threshold = max(_MIN_EXCESS_ACCURACY, stats.norm.isf(0.05) * standard_error)
    return bool(accuracy["balanced_accuracy"] - chance > threshold)


def measure_site_confounding(
    table: pd.DataFrame, site_column: str, seed: int
) -> tuple[pd.DataFrame, float, float]:
    """Return the contingency table of ``site_column`` by diagnosis, Cramér's V and its p-value.

    The p-value is by permutation, because cell counts may be small.
    """
    participants = select_first_scans(table, [site_column, "diagnosis"])
    counts = pd.crosstab(participants[site_column], participants.diagnosis)
    if min(counts.shape) < 2:
        return counts, np.nan, np.nan
    observed = counts.to_numpy()
    expected = stats.contingency.expected_freq(observed)
    null = stats.random_table(observed.sum(1), observed.sum(0), seed=seed).rvs(_PERMUTATION_COUNT)
    statistics = ((np.concatenate([observed[None], null]) - expected) ** 2 / expected).sum((1, 2))
    p_value = float(np.mean(statistics >= statistics[0] - 1e-9))
    return counts, stats.contingency.association(observed), p_value
