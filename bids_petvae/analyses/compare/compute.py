"""Compare feature extractors for differential diagnosis, and decode each class's prototype."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import batched, combinations

import numpy as np
import pandas as pd

from bids_petvae.analyses.base import (
    Analysis,
    BrainMap,
    MapName,
    build_regional_table,
    create_brain_map,
)
from bids_petvae.analyses.columns import PREDICTION_COLUMNS, REGION_COLUMNS
from bids_petvae.analyses.compare.folds import FoldResult, evaluate_fold
from bids_petvae.analyses.inputs import BrainSpace, ModelSummary, ScoredScans
from bids_petvae.clinical.variables import ClinicalVariables
from bids_petvae.config.settings import EvaluationSettings, TrainingSettings
from bids_petvae.io import storage
from bids_petvae.model.training_job import TrainingJob
from bids_petvae.reporting.displayed_result import DisplayedResult
from bids_petvae.space.atlases import compute_atlas_digests
from bids_petvae.space.volume_stacks import Volumes, unmask_values
from bids_petvae.stats.bootstrap import draw_bootstrap_counts, summarize_bootstrap
from bids_petvae.stats.cross_validation import (
    DEFAULT_FOLD_COUNT,
    make_fold_splits,
    select_first_scans_in_classes,
)
from bids_petvae.stats.metrics import compute_classification_metrics
from bids_petvae.stats.normative_model import NormativeModel
from bids_petvae.stats.sites import compute_site_accuracy

type FoldsByExtractor = Mapping[str, Sequence[FoldResult]]

_METRIC_COLUMNS = ["extractor", "classifier", "fold", "metric", "value"]


@dataclass(frozen=True)
class ComparisonResult(DisplayedResult):
    """Each extractor's metrics by fold, their paired differences, and the decoded prototypes.

    ``planes`` has the first fold's participants and prototypes on GMLVQ's leading eigenvectors.
    ``maps`` also contains one scan of that fold, and each extractor's reconstruction of it.
    """

    comparison: pd.DataFrame
    differences: pd.DataFrame
    predictions: pd.DataFrame
    planes: pd.DataFrame
    maps: dict[MapName, BrainMap]
    regions: pd.DataFrame | None


def _list_extractors(model_summary: ModelSummary) -> list[str]:
    unsupervised = ["pca", "cae", "vae"]
    return [*unsupervised, "guided"] if model_summary.guides else unsupervised


def list_jobs(
    scans: ScoredScans,
    model_summary: ModelSummary,
    variables: ClinicalVariables,
    evaluation: EvaluationSettings,
    extractor_training: TrainingSettings,
    seed: int,
) -> list[TrainingJob]:
    """List one training for each extractor and each of ``evaluation.folds``."""
    # Stratify by the evaluated classes only, so that every fold tests each of them.
    diagnosis = scans.table.diagnosis
    table = scans.table.assign(diagnosis=diagnosis.where(diagnosis.isin(variables.classes)))
    splits = make_fold_splits(table, evaluation.folds or DEFAULT_FOLD_COUNT, seed)
    is_logarithmic = model_summary.scaling["intensity"] == "ssm"
    jobs = []
    for extractor in _list_extractors(model_summary):
        training = model_summary.training if extractor == "guided" else extractor_training
        arguments = (extractor, variables.harmonize, is_logarithmic)
        jobs += [TrainingJob(evaluate_fold, training, split, arguments) for split in splits]
    return jobs


def compare_extractors(
    job_results: Sequence[FoldResult],
    scans: ScoredScans,
    model_summary: ModelSummary,
    variables: ClinicalVariables,
    space: BrainSpace,
    volumes: Volumes,
    seed: int,
) -> ComparisonResult:
    """Pool the ``job_results``, and express the prototypes as z against control ``volumes``."""
    extractors = _list_extractors(model_summary)
    batches = batched(job_results, len(job_results) // len(extractors), strict=True)
    results = dict(zip(extractors, batches, strict=True))
    metric_rows = []
    prediction_tables = []
    for extractor, folds in results.items():
        for number, fold in enumerate(folds, start=1):
            prediction_tables.append(fold.predictions.assign(fold=number))
            for (classifier, metric), value in _collect_metrics(fold, variables.classes).items():
                metric_rows.append((extractor, classifier, number, metric, value))
    predictions = pd.concat(prediction_tables)
    controls = select_first_scans_in_classes(scans.table.reset_index(drop=True), variables.control)
    control_model = NormativeModel.fit(volumes[[row]][0][space.mask] for row in controls.index)
    maps = _create_prototype_maps(results, variables.classes, control_model, space)
    z_maps = {
        f"prototype_{name.description}_{brain_map.sidecar['Class']}": brain_map.values
        for name, brain_map in maps.items()
        if name.statistic == "z"
    }
    return ComparisonResult(
        comparison=pd.DataFrame(metric_rows, columns=_METRIC_COLUMNS),
        differences=compute_paired_differences(predictions, variables.classes, seed),
        predictions=predictions,
        planes=pd.concat(folds[0].plane.assign(extractor=name) for name, folds in results.items()),
        maps=maps | _create_example_maps(results, space),
        regions=build_regional_table(space, z_maps) if z_maps else None,
    )


def compute_classifier_metrics(
    predictions: pd.DataFrame, classes: Sequence[str], seed: int | None = None
) -> dict[str, np.ndarray]:
    """Compute the metrics of ``predictions``, from one extractor and classifier of ``classes``.

    With a ``seed``, bootstrap resamples follow each value. They are the same for every extractor.
    """
    rows = predictions.sort_values("participant_id")
    truth = rows.truth.map(list(classes).index).to_numpy(int)
    scores = rows[[f"score_{name}" for name in classes]].to_numpy(float)
    counts = None if seed is None else draw_bootstrap_counts(truth, seed)
    metrics = compute_classification_metrics(truth, scores, counts)
    return {
        "accuracy": metrics["accuracy"],
        "balanced_accuracy": metrics["balanced_accuracy"],
        "auroc": metrics["auc"],
    }


def compute_paired_differences(
    predictions: pd.DataFrame, classes: Sequence[str], seed: int
) -> pd.DataFrame:
    """Subtract each extractor's metrics in ``predictions`` from those of each later extractor."""
    rows = []
    for classifier, classifier_rows in predictions.groupby("classifier"):
        metrics = {
            extractor: compute_classifier_metrics(extractor_rows, classes, seed)
            for extractor, extractor_rows in classifier_rows.groupby("features", sort=False)
        }
        for first, second in combinations(metrics, 2):
            labels = {"extractor": second, "minus": first, "classifier": classifier}
            for metric, values in metrics[second].items():
                difference = summarize_bootstrap(values - metrics[first][metric])
                rows.append(labels | {"metric": metric} | difference)
    return pd.DataFrame(rows)


def _collect_metrics(fold: FoldResult, classes: Sequence[str]) -> dict[tuple[str, str], float]:
    metrics = dict(fold.metrics)
    for classifier, rows in fold.predictions.groupby("classifier"):
        for metric, values in compute_classifier_metrics(rows, classes).items():
            metrics[str(classifier), metric] = values[0]
    for suffix, rows in fold.sites.items():
        if len(rows):
            accuracy = compute_site_accuracy(rows)
            metrics["site", f"site_balanced_accuracy{suffix}"] = accuracy["balanced_accuracy"]
            metrics["site", "site_chance"] = accuracy["chance"]
    return metrics


def _create_prototype_maps(
    results: FoldsByExtractor,
    classes: Sequence[str],
    control_model: NormativeModel | None,
    space: BrainSpace,
) -> dict[MapName, BrainMap]:
    """Average the prototypes after decoding, since the folds share no latent scale."""
    maps = {}
    for extractor, folds in results.items():
        prototypes = np.mean([fold.prototypes for fold in folds], axis=0)
        for class_name, prototype in zip(classes, prototypes, strict=True):
            statistics = {"mean": (prototype, "GMLVQ prototype, decoded and averaged over folds")}
            if control_model:
                z = (prototype - control_model.mean) / control_model.residual_std
                statistics["z"] = (z, "The prototype as z-scores against controls")
            label = storage.encode_bids_label(class_name)
            for statistic, (values, description) in statistics.items():
                maps[MapName("prototypes", label, extractor, statistic)] = create_brain_map(
                    space, unmask_values(values, space.mask), description, Class=class_name
                )
    return maps


def _create_example_maps(results: FoldsByExtractor, space: BrainSpace) -> dict[MapName, BrainMap]:
    volumes = {"input": results["pca"][0].example[0]}
    volumes |= {name: folds[0].example[1] for name, folds in results.items()}
    return {
        MapName("reconstructions", name, "example", "mean"): create_brain_map(
            space, volume, "One held-out scan, or an extractor's reconstruction of it"
        )
        for name, volume in volumes.items()
    }


ANALYSIS = Analysis(
    ComparisonResult,
    compare_extractors,
    list_jobs=list_jobs,
    get_settings=lambda atlases, extractor_training, evaluation: {
        "atlas": compute_atlas_digests(atlases),
        "extractors": asdict(extractor_training),
        "folds": evaluation.folds,
    },
    columns={
        "comparison": {},
        "differences": {"value": "The extractor's metric minus the other's, paired by participant"},
        "predictions": PREDICTION_COLUMNS,
        "regions": REGION_COLUMNS,
    },
)
