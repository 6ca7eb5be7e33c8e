"""Compare the model with the same model trained without supervision."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from bids_petvae.analyses.ablation.unguided import (
    UnguidedFit,
    align_latent_signs,
    fit_unguided,
    predict_with_linear_probe,
)
from bids_petvae.analyses.base import (
    Analysis,
    BrainMap,
    MapName,
    build_regional_table,
    create_brain_map,
)
from bids_petvae.analyses.columns import REGION_COLUMNS
from bids_petvae.analyses.inputs import BrainSpace, EvaluationDesign, ModelSummary, ScoredScans
from bids_petvae.model.training_job import TrainingJob
from bids_petvae.reporting.displayed_result import DisplayedResult
from bids_petvae.space.atlases import compute_atlas_digests
from bids_petvae.stats.associations import compute_associations, pool_fold_predictions

_COLUMNS = ["model", "latent", "variable", "split", "n_subjects", "r", "ci_low", "ci_high", "p"]


@dataclass(frozen=True)
class AblationResult(DisplayedResult):
    """Both models' held-out correlations and latents (``readings``), and the unguided maps."""

    ablation: pd.DataFrame
    readings: pd.DataFrame
    maps: dict[MapName, BrainMap]
    regions: pd.DataFrame


def list_jobs(
    scans: ScoredScans, design: EvaluationDesign, model_summary: ModelSummary
) -> list[TrainingJob]:
    """List one unsupervised training for each fold of ``design``."""
    return [
        TrainingJob(fit_unguided, model_summary.training, scans.extend_split(fold))
        for fold in design.folds
    ]


def analyze_ablation(
    job_results: Sequence[UnguidedFit],
    scans: ScoredScans,
    design: EvaluationDesign,
    model_summary: ModelSummary,
    space: BrainSpace,
) -> AblationResult:
    """Correlate the guides with the latents and probes of ``design`` and ``job_results``."""
    guides = model_summary.guides
    table = scans.table
    unguided_folds = [
        align_latent_signs(latents.loc[fold.index], table, guides)
        for (latents, _), fold in zip(job_results, design.folds, strict=True)
    ]
    tables = []
    test_latents = {}
    for model, folds in {"guided": design.folds, "unguided": unguided_folds}.items():
        pooled = pool_fold_predictions(folds, len(guides)).assign(split=design.primary_split)
        for index, guide in enumerate(guides):
            probe = predict_with_linear_probe(table, folds, guide)
            predictors = pooled[[f"z{index}", "split"]].assign(probe=probe)
            tables.append(compute_associations(table, predictors, [guide.name]).assign(model=model))
            test_latents[f"{model} z{index}"] = pooled[f"z{index}"]
    _, effects = job_results[0]
    maps = {
        MapName("ablation", term, "unguided", "effect"): create_brain_map(
            space, volume, f"Decoded change per unit of {term}, without supervision"
        )
        for term, volume in effects.items()
    }
    volumes = {f"unguided_{term}": volume for term, volume in effects.items()}
    return AblationResult(
        ablation=pd.concat(tables)[_COLUMNS],
        readings=pd.DataFrame(test_latents),
        maps=maps,
        regions=build_regional_table(space, volumes),
    )


ANALYSIS = Analysis(
    AblationResult,
    analyze_ablation,
    list_jobs=list_jobs,
    depends_on_new_scans=False,
    get_settings=lambda atlases: {"atlas": compute_atlas_digests(atlases)},
    columns={"ablation": {"model": "guided or unguided"}, "regions": REGION_COLUMNS},
)
