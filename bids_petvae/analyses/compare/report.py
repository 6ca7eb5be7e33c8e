"""The report section on feature extractors for differential diagnosis, and their prototypes."""

from collections.abc import Sequence

import pandas as pd

from bids_petvae.analyses.base import select_map_names, select_map_values
from bids_petvae.analyses.brain_views import BrainViews, add_regional_means
from bids_petvae.analyses.compare.compute import ComparisonResult, compute_classifier_metrics
from bids_petvae.analyses.inputs import BrainSpace, ModelSummary
from bids_petvae.analyses.sites.report import REFIT_NOTE
from bids_petvae.clinical.variables import ClinicalVariables
from bids_petvae.config.settings import TrainingSettings
from bids_petvae.reporting import charts
from bids_petvae.reporting.canvas import stack_canvases
from bids_petvae.reporting.display_names import (
    get_display_name,
    get_display_phrase,
)
from bids_petvae.reporting.pages import describe_normalization
from bids_petvae.reporting.rendered_figure import RenderedFigure
from bids_petvae.reporting.section import (
    Section,
    format_count,
    format_interval,
    get_difference_sign,
    pivot_with_intervals,
)
from bids_petvae.stats.bootstrap import summarize_bootstrap_proportion

_PROTOTYPE_Z_LIMIT = 2.5


def build_section(
    result: ComparisonResult,
    model_summary: ModelSummary,
    variables: ClinicalVariables,
    space: BrainSpace,
    extractor_training: TrainingSettings,
    seed: int,
) -> Section:
    """Report each extractor's metrics, reconstructions and prototypes in ``result``."""
    section = Section("Feature extractors")
    views = BrainViews(space)
    classes = variables.classes
    gmlvq_predictions = result.predictions[result.predictions.classifier == "gmlvq"]
    section.findings.append(_format_finding(gmlvq_predictions, result.differences, classes, seed))
    section.methods.append(_describe_methods(result.predictions, extractor_training))
    _add_tables(section, result, bool(variables.harmonize))
    section.add_figure(
        "confusion",
        _plot_confusion_matrices(gmlvq_predictions, classes),
        "Held-out participants by true and predicted class, under GMLVQ.",
    )
    examples = {
        get_display_name(name): volume
        for name, volume in select_map_values(result.maps, "example", "mean").items()
    }
    section.add_brain_figure(
        "extractors",
        stack_canvases(views.draw_scans(examples), 2),
        "One held-out scan, and each extractor's reconstruction of it.",
        select_map_names(result.maps, "example", "mean"),
    )
    planes = {
        get_display_name(name): rows
        for name, rows in result.planes.groupby("extractor", sort=False)
    }
    section.add_figure(
        "prototypes-plane",
        charts.plot_discriminant_planes(planes, classes),
        "The first fold on the two leading eigenvectors of GMLVQ's relevance matrix. Stars are "
        "prototypes, faint points are training participants, and solid points are held out.",
    )
    if result.regions is None:
        section.add_text(
            "There are too few controls to show the prototypes as z-scores. They are in "
            "group/prototypes."
        )
    else:
        normalization = describe_normalization(model_summary.scaling)
        _add_prototypes(section, result, variables.control, normalization, views)
        add_regional_means(section, result.regions, space)
    return section


def _describe_methods(predictions: pd.DataFrame, training: TrainingSettings) -> str:
    guided = ", and the guided VAE," if "guided" in set(predictions.features) else ""
    return (
        "Following Veen et al., PCA, a convolutional autoencoder and a VAE (up to "
        f"{training.latent_dim} latents, pretrained layer by layer, then trained end to end for "
        f"at most {format_count(training.epochs, 'epoch')}){guided} were refitted in each of "
        f"{predictions.fold.nunique()} cross-validation folds of the whole cohort, stratified by "
        "class. They were compared in the pooled test folds "
        f"(n = {predictions.participant_id.nunique()}) under generalised matrix learning vector "
        "quantisation (Schneider et al., 2009) and logistic regression."
    )


def _add_tables(section: Section, result: ComparisonResult, is_harmonized: bool) -> None:
    metrics = result.comparison
    section.add_table(
        _summarize_folds(metrics[metrics.classifier.isin(["none", "gmlvq"])]),
        "Reconstruction inside the brain, and GMLVQ: mean ± SD over folds.",
        download="comparison",
    )
    section.add_table(
        _summarize_folds(metrics[metrics.classifier == "logistic"]),
        "Logistic regression on the same features.",
    )
    section.add_table(
        pivot_with_intervals(result.differences, ["classifier", "extractor", "minus"], "metric"),
        "Paired differences. One whose confidence interval includes 0 is not significant.",
    )
    site_metrics = metrics[metrics.classifier == "site"]
    if len(site_metrics):
        caption = "How well each extractor's features predict site in held-out participants."
        if is_harmonized:
            caption += f" {REFIT_NOTE}"
        section.add_table(_summarize_folds(site_metrics), caption)


def _summarize_folds(metrics: pd.DataFrame) -> pd.DataFrame:
    def format_mean_and_sd(values: pd.Series) -> str:
        return f"{values.mean():.3f} ± {values.std():.3f}"

    return metrics.pivot_table(
        "value", "extractor", "metric", aggfunc=format_mean_and_sd, sort=False
    ).reset_index()


def _format_finding(
    predictions: pd.DataFrame, differences: pd.DataFrame, classes: Sequence[str], seed: int
) -> str:
    accuracies = {
        name: compute_classifier_metrics(rows, classes, seed)["balanced_accuracy"]
        for name, rows in predictions.groupby("features")
    }
    best = max(accuracies, key=lambda name: accuracies[name][0])
    class_counts = predictions.groupby("truth").participant_id.nunique()
    estimate = summarize_bootstrap_proportion(accuracies[best], class_counts)
    rows = differences.query("classifier == 'gmlvq' and metric == 'balanced_accuracy'")
    signs = pd.Series([get_difference_sign(row) for row in rows.itertuples()], rows.index, int)
    outperformed = [
        *rows.minus[(rows.extractor == best) & (signs > 0)],
        *rows.extractor[(rows.minus == best) & (signs < 0)],
    ]
    comparison = "It does not differ significantly from the others"
    if outperformed:
        comparison = (
            f"It significantly outperforms {' and '.join(map(get_display_phrase, outperformed))}"
        )
    return (
        f"Among {', '.join(classes)} (n = {class_counts.sum()}), GMLVQ performed best on "
        f"{get_display_phrase(best)} features, with balanced "
        f"accuracy {format_interval(*estimate.values())}; chance is {1 / len(classes):.2f}. "
        f"{comparison}. The best of several estimates is optimistically biased."
    )


def _plot_confusion_matrices(predictions: pd.DataFrame, classes: Sequence[str]) -> RenderedFigure:
    panels = {}
    for extractor, rows in predictions.groupby("features", sort=False):
        counts = pd.crosstab(
            rows.truth.to_numpy(),
            rows.predicted.to_numpy(),
            rownames=["Recorded diagnosis"],
            colnames=["Predicted diagnosis"],
        )
        counts = counts.reindex(index=classes, columns=classes, fill_value=0)
        panels[get_display_name(extractor)] = (counts.div(counts.sum(axis=1), axis=0), counts)
    return charts.plot_heatmaps(panels, "Fraction of the true class")


def _add_prototypes(
    section: Section,
    result: ComparisonResult,
    control: str | None,
    normalization: str,
    views: BrainViews,
) -> None:
    for extractor in result.comparison.extractor.unique():
        rows = {}
        for name in select_map_names(result.maps, extractor, "z"):
            z_map = result.maps[name]
            if z_map.sidecar["Class"] != control:
                canvas = views.renderer.draw_map(z_map.values, _PROTOTYPE_Z_LIMIT, unit="z")
                rows[name] = (z_map.sidecar["Class"], canvas)
        section.add_brain_figure(
            f"prototypes-{extractor}",
            stack_canvases(list(rows.values())),
            f"Prototypes decoded from {get_display_phrase(extractor)} features, as z-scores "
            f"against controls. Blue is lower. {normalization}",
            rows.keys(),
        )
