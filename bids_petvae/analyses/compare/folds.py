"""Evaluate one feature extractor in one fold, under GMLVQ and logistic regression."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from bids_petvae.config.settings import TrainingSettings
from bids_petvae.networks import losses
from bids_petvae.networks.trainer import Checkpoint
from bids_petvae.networks.training_cohort import TrainingCohort
from bids_petvae.space.grid import get_bounding_box
from bids_petvae.space.volume_stacks import VolumeSubset
from bids_petvae.stats.classification import (
    PREDICTION_TABLE_COLUMNS,
    create_logistic_classifier,
    harmonize_features,
)
from bids_petvae.stats.cross_validation import select_first_scans_in_classes
from bids_petvae.stats.gmlvq import GMLVQ
from bids_petvae.stats.metrics import compute_classification_metrics
from bids_petvae.stats.pca import VoxelPCA
from bids_petvae.stats.sites import predict_site, predict_site_within_test_set


@dataclass(frozen=True)
class FoldResult:
    """The results of one extractor in one fold.

    Attributes
    ----------
    metrics
        The metrics that ``predictions`` do not determine, by classifier and metric name.
    example
        One test scan, and its reconstruction.
    prototypes
        The decoded GMLVQ prototypes, as (classes, brain voxels).
    plane
        The participants and prototypes on the two leading eigenvectors of the relevance matrix.
    sites
        The site predictions, by the suffix of their metric's name.
    """

    predictions: pd.DataFrame
    metrics: dict[tuple[str, str], float]
    example: tuple[np.ndarray, np.ndarray]
    prototypes: np.ndarray
    plane: pd.DataFrame
    sites: dict[str, pd.DataFrame]


def evaluate_fold(
    cohort: TrainingCohort,
    training: TrainingSettings,
    split: np.ndarray,
    extractor: str,
    harmonize: str | None,
    is_logarithmic: bool,
    checkpoint: Checkpoint | None = None,
) -> FoldResult:
    """Fit ``extractor`` without the test scans of ``split``, then classify and reconstruct them.

    Participants outside ``cohort.classes`` always train the extractor, and are never evaluated.
    ``harmonize`` names a column to remove from the features, and ``is_logarithmic`` is whether the
    volumes are log uptake.
    """
    table = cohort.table.assign(scan=cohort.table.index).reset_index(drop=True)
    first_scans = select_first_scans_in_classes(table, *cohort.classes)
    is_test = (split == "test") & table.participant_id.isin(first_scans.participant_id).to_numpy()
    split = np.where(is_test, "test", np.where(split == "validation", split, "train"))
    model, features = _fit_extractor(cohort, training, split, extractor, checkpoint)
    decode = model.inverse_transform
    train_rows = first_scans.index[~is_test[first_scans.index]]
    test_rows = first_scans.index[is_test[first_scans.index]]
    labels = first_scans.diagnosis.map(cohort.classes.index).astype(int)
    train_labels = labels[train_rows].to_numpy()

    reconstruction_metrics = pd.DataFrame(
        compute_reconstruction_metrics(
            cohort.volumes[[row]][0], decode(features[[row]])[0], cohort.mask, is_logarithmic
        )
        for row in test_rows
    )
    metrics = {("none", str(name)): value for name, value in reconstruction_metrics.mean().items()}
    example_row = test_rows[labels[test_rows].argmax()]
    example_reconstruction = decode(features[[example_row]])[0].astype(np.float16)

    sites = {"": predict_site(features, table, is_test, harmonize or "site")}
    if harmonize:
        unharmonized = make_pipeline(StandardScaler(), GMLVQ())
        unharmonized.fit(features[train_rows], train_labels)
        accuracy = compute_classification_metrics(
            labels[test_rows].to_numpy(), unharmonized.predict_proba(features[test_rows])
        )["balanced_accuracy"]
        metrics["gmlvq", "balanced_accuracy_unharmonized"] = accuracy[0]
        features = harmonize_features(features, table, ~is_test, harmonize)
        sites["_harmonized"] = predict_site(features, table, is_test, harmonize)
        sites["_harmonized_afresh"] = predict_site_within_test_set(
            features, table, is_test, harmonize
        )

    scaler = StandardScaler().fit(features[train_rows])
    scaled = scaler.transform(features)
    gmlvq = GMLVQ().fit(scaled[train_rows], train_labels)
    logistic = create_logistic_classifier().fit(scaled[train_rows], train_labels)
    predictions = []
    for name, classifier in {"gmlvq": gmlvq, "logistic": logistic}.items():
        scores = classifier.predict_proba(scaled[test_rows])
        rows = _build_prediction_table(first_scans.loc[test_rows], scores, cohort.classes)
        predictions.append(rows.assign(features=extractor, classifier=name))
    points = gmlvq.project(np.vstack([scaled[first_scans.index], gmlvq.prototypes_]))
    return FoldResult(
        predictions=pd.concat(predictions),
        metrics=metrics,
        example=(cohort.volumes[[example_row]][0], example_reconstruction),
        prototypes=decode(scaler.inverse_transform(gmlvq.prototypes_))[:, cohort.mask],
        plane=_build_plane_table(points, first_scans, is_test, cohort.classes),
        sites=sites,
    )


def _fit_extractor(
    cohort: TrainingCohort,
    training: TrainingSettings,
    split: np.ndarray,
    extractor: str,
    checkpoint: Checkpoint | None,
) -> tuple[Any, np.ndarray]:
    """Return the fitted ``extractor``, and its features for every scan of ``cohort``."""
    if extractor == "guided":
        return cohort.fit(training, split, checkpoint)
    # Every extractor is fitted to the same scans. The validation scans stop the autoencoders.
    train_rows = np.flatnonzero(split == "train")
    component_count = min(training.latent_dim, len(train_rows) - 1)
    if extractor == "pca":
        model = VoxelPCA(component_count, cohort.mask).fit(VolumeSubset(cohort.volumes, train_rows))
        return model, model.transform(cohort.volumes)
    network = "veen" if extractor == "vae" else "veen-cae"
    training = replace(training, network=network, latent_dim=component_count)
    return replace(cohort, guides=()).fit(training, split, checkpoint)


def compute_reconstruction_metrics(
    scan: np.ndarray, decoded: np.ndarray, mask: np.ndarray, is_logarithmic: bool
) -> dict[str, float]:
    """Compute the MAE and SSIM of ``decoded`` in ``mask``, relative to the peak of ``scan``."""
    box = get_bounding_box(mask, losses.SSIM_WINDOW_SIZE // 2)
    mask = mask[box]
    pair = np.stack([decoded[box], scan[box]], dtype=np.float32)
    pair = (np.exp(pair) if is_logarithmic else pair) * mask
    output, target = torch.from_numpy(pair / pair[1].max())[:, None]
    return {
        "mae": float((output - target).abs().sum() / mask.sum()),
        "ssim": 1 - float(losses.compute_ssim_loss(output, target, torch.tensor(mask))),
    }


def _build_prediction_table(
    table: pd.DataFrame, scores: np.ndarray, classes: Sequence[str]
) -> pd.DataFrame:
    rows = table.assign(
        task="compare",
        fold=0,
        features="",
        truth=table.diagnosis,
        predicted=np.array(classes, object)[scores.argmax(1)],
        score=scores.max(1),
    )
    columns = {f"score_{name}": column for name, column in zip(classes, scores.T, strict=True)}
    return rows[PREDICTION_TABLE_COLUMNS].assign(**columns)


def _build_plane_table(
    points: np.ndarray, first_scans: pd.DataFrame, is_test: np.ndarray, classes: Sequence[str]
) -> pd.DataFrame:
    """Label ``points``, which are those of ``first_scans`` followed by one prototype per class."""
    splits = np.where(is_test[first_scans.index], "test", "train")
    return pd.DataFrame(
        {
            "x": points[:, 0],
            "y": points[:, -1],
            "diagnosis": [*first_scans.diagnosis, *classes],
            "role": [*splits, *["prototype"] * len(classes)],
        }
    )
