"""Noun phrases for the samples that the analyses use, for the methods text."""

from collections.abc import Iterable

import pandas as pd

from bids_petvae.analyses.inputs import EvaluationDesign, ScoredScans
from bids_petvae.reporting.display_names import (
    get_display_phrase,
)
from bids_petvae.reporting.pages import join_with_and

_SPLIT_NAMES = {
    "train": "training",
    "validation": "validation",
    "test": "test",
    "external": "external validation",
    "seen": "model development",
    "new": "post-training",
}


def describe_splits(splits: Iterable[str]) -> str:
    """Name the distinct values of ``splits``, as in "the training and test sets"."""
    present = set(splits)
    names = [name for split, name in _SPLIT_NAMES.items() if split in present]
    return f"the {join_with_and(names)} {'set' if len(names) == 1 else 'sets'}"


def describe_test_sample(design: EvaluationDesign) -> str:
    """Name the sample on which ``design`` evaluates predictions."""
    if design.is_cross_validated:
        return f"the pooled test folds of the {len(design.folds)}-fold cross-validation"
    return describe_splits([design.primary_split])


def describe_held_out_sample(scans: ScoredScans, design: EvaluationDesign) -> str:
    """Name the sample ``scans.held_out``, which can include the training set of ``design``."""
    sample = describe_sample(scans.held_out, scans, design)
    return f"{sample}, with out-of-fold scores" if design.inner_fold_count else sample


def describe_sample(rows: pd.DataFrame, scans: ScoredScans, design: EvaluationDesign) -> str:
    """Name the sample of ``rows``, which are rows of ``scans.table``."""
    if len(rows) < len(scans.table) or design.is_external:
        return describe_splits(rows.split)
    if design.is_cross_validated:
        return "the whole cohort"
    return f"the whole cohort ({describe_splits(rows.split)})"


def format_sample_sizes(table: pd.DataFrame, column: str) -> str:
    """List the ``n_subjects`` of ``table`` by ``column``, as in "n = 40 for adas13"."""
    phrases = []
    for name, counts in table.groupby(column, sort=False, observed=True).n_subjects:
        smallest = int(counts.min())
        largest = int(counts.max())
        size = str(largest) if smallest == largest else f"{smallest} to {largest}"
        phrases.append(f"n = {size} for {get_display_phrase(name)}")
    return "; ".join(phrases)
