"""Map the effects of the guides: as decoded by the model, and as observed, with inference."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bids_petvae.analyses.base import (
    Analysis,
    BrainMap,
    MapName,
    build_regional_table,
    create_brain_map,
    select_map_values,
)
from bids_petvae.analyses.columns import REGION_COLUMNS
from bids_petvae.analyses.inputs import BrainSpace, Decoder, ModelSummary, ScoredScans
from bids_petvae.clinical.targets import LatentTarget
from bids_petvae.clinical.variables import ClinicalVariables
from bids_petvae.config.settings import EvaluationSettings
from bids_petvae.errors import DataError
from bids_petvae.reporting.displayed_result import DisplayedResult
from bids_petvae.space.atlases import compute_atlas_digests
from bids_petvae.space.volume_stacks import (
    Volumes,
    VolumeSubset,
    apply_mask,
    iterate_chunks,
    unmask_values,
)
from bids_petvae.stats import clusters
from bids_petvae.stats.decoded_glm import fit_decoded_glm
from bids_petvae.stats.permutation_glm import (
    build_design_matrix,
    fit_permutation_glm,
    get_block_size,
    iterate_voxel_blocks,
)

# The splits over whose range of latents the maps are decoded.
DECODED_SPLITS = ("train", "external")
_STATISTIC_DESCRIPTIONS = {
    "effect": "Change in the model's input per standard deviation of the guide",
    "t": "Student's t",
    "pFWE": "Two-sided p, family-wise corrected by permutation",
}
_AGREEMENT_COLUMNS = ["term", "significant_voxels", "r_held_out", "r_all", "n_subjects"]


@dataclass(frozen=True)
class GLMResult(DisplayedResult):
    """The decoded and observed maps, their agreement, regional means and clusters.

    There is no map without a guide. ``failure_reason`` says why there is no observed map, if so.
    """

    maps: dict[MapName, BrainMap]
    agreement: pd.DataFrame | None = None
    regions: pd.DataFrame | None = None
    failure_reason: str | None = None
    clusters: pd.DataFrame | None = None


def analyze_voxels(
    scans: ScoredScans,
    model_summary: ModelSummary,
    variables: ClinicalVariables,
    space: BrainSpace,
    load_volumes: Callable[[], Volumes],
    create_decoder: Callable[[], Decoder],
    evaluation: EvaluationSettings,
    memory_mb: int | None,
    seed: int,
) -> GLMResult:
    """Fit the decoded GLM with ``create_decoder``, and the permutation GLM to ``load_volumes``."""
    guides = model_summary.guides
    if not guides:
        return GLMResult({})
    maps = _compute_decoded_maps(scans, guides, space, create_decoder(), seed)
    try:
        design_matrix, terms = _build_design_matrix(scans.table, guides, variables.covariates)
    except DataError as error:
        return GLMResult(maps, regions=_tabulate_effects(maps, space), failure_reason=str(error))
    volumes = load_volumes()
    block_mb = get_block_size(memory_mb)
    blocks = iterate_voxel_blocks(volumes, design_matrix.index.to_numpy(), space.mask, block_mb)
    fits = fit_permutation_glm(design_matrix, terms, blocks, evaluation.permutations, seed)
    for term, fit in fits.items():
        for statistic, description in _STATISTIC_DESCRIPTIONS.items():
            fill_value = 1.0 if statistic == "pFWE" else 0.0
            maps[MapName("glm", term, "observed", statistic)] = create_brain_map(
                space,
                unmask_values(fit[statistic], space.mask, fill_value),
                description,
                Term=format_term(term, guides),
                People=len(design_matrix),
                Design=list(design_matrix),
            )
    is_trained_on = scans.scores.trained_on.to_numpy(bool)[design_matrix.index]
    return GLMResult(
        maps,
        agreement=_measure_agreement(maps, design_matrix, is_trained_on, volumes, space.mask),
        regions=_tabulate_effects(maps, space),
        clusters=_tabulate_clusters(maps, space),
    )


def format_term(term: str, guides: tuple[LatentTarget, ...]) -> str:
    """Write ``term``, such as ``z0Xz1``, with the names of the ``guides``."""
    factors = [guides[int(latent.removeprefix("z"))] for latent in term.split("X")]
    return " x ".join(
        f"lower {guide.name}" if guide.weight < 0 else guide.name for guide in factors
    )


def _compute_decoded_maps(
    scans: ScoredScans,
    guides: tuple[LatentTarget, ...],
    space: BrainSpace,
    decode: Decoder,
    seed: int,
) -> dict[MapName, BrainMap]:
    latents = scans.latents[scans.table.split.isin(DECODED_SPLITS)].to_numpy()
    effects, means = fit_decoded_glm(decode, latents, len(guides), seed)
    maps = {
        MapName("glm", term, "decoded", "effect"): create_brain_map(
            space, volume, f"Decoded change per unit of {term} ({format_term(term, guides)})"
        )
        for term, volume in effects.items()
    }
    for level, (z0, volume) in enumerate(means.items(), start=1):
        name = MapName("glm", f"z0level{level}", "decoded", "mean")
        maps[name] = create_brain_map(space, volume, "Mean decoded scan", z0=z0)
    return maps


def _build_design_matrix(
    table: pd.DataFrame, guides: tuple[LatentTarget, ...], covariates: tuple[str, ...]
) -> tuple[pd.DataFrame, list[str]]:
    """Build the design matrix, indexed by row number, with each guide oriented as its latent."""
    aligned = {guide.name: table[guide.name] * np.sign(guide.weight) for guide in guides}
    table = table.assign(**aligned).reset_index(drop=True)
    return build_design_matrix(table, list(aligned), covariates)


def _tabulate_effects(maps: dict[MapName, BrainMap], space: BrainSpace) -> pd.DataFrame:
    effects = {
        f"{name.description}_{name.contrast}": brain_map.values
        for name, brain_map in maps.items()
        if name.statistic == "effect"
    }
    return build_regional_table(space, effects)


def _tabulate_clusters(maps: dict[MapName, BrainMap], space: BrainSpace) -> pd.DataFrame:
    p_maps = select_map_values(maps, "observed", "pFWE")
    tables = []
    for term, t_map in select_map_values(maps, "observed", "t").items():
        table = clusters.build_cluster_table(t_map, p_maps[term], space.grid, space.to_template)
        tables.append(table.assign(term=term))
    nonempty = [table for table in tables if len(table)]
    return pd.concat(nonempty or tables, ignore_index=True)[["term", *clusters.COLUMNS]]


def _measure_agreement(
    maps: dict[MapName, BrainMap],
    design_matrix: pd.DataFrame,
    is_trained_on: np.ndarray,
    volumes: Volumes,
    mask: np.ndarray,
) -> pd.DataFrame:
    """Correlate each decoded map with the observed one, in all and in held-out participants."""
    held_out = design_matrix[~is_trained_on]
    pseudoinverse = np.linalg.pinv(held_out.to_numpy(float)).astype(np.float32)
    coefficients = np.zeros((design_matrix.shape[1], mask.sum()), np.float32)
    for chunk in iterate_chunks(len(held_out)):
        chunk_volumes = VolumeSubset(volumes, held_out.index.to_numpy()[chunk])
        coefficients += pseudoinverse[:, chunk] @ apply_mask(chunk_volumes, mask)
    decoded_maps = select_map_values(maps, "decoded", "effect")
    p_maps = select_map_values(maps, "observed", "pFWE")
    rows = []
    for term, observed in select_map_values(maps, "observed", "effect").items():
        decoded = decoded_maps[term][mask]
        r_held_out = np.nan
        if len(held_out) > design_matrix.shape[1]:
            held_out_effect = coefficients[design_matrix.columns.get_loc(term)]
            r_held_out = np.corrcoef(decoded, held_out_effect)[0, 1]
        r_all = np.corrcoef(decoded, observed[mask])[0, 1]
        significant_count = int((p_maps[term] < 0.05).sum())
        rows.append((term, significant_count, r_held_out, r_all, len(design_matrix)))
    return pd.DataFrame(rows, columns=_AGREEMENT_COLUMNS)


ANALYSIS = Analysis(
    GLMResult,
    analyze_voxels,
    get_settings=lambda atlases, variables, evaluation: {
        "atlas": compute_atlas_digests(atlases),
        "covariate": variables.covariates,
        "permutations": evaluation.permutations,
    },
    columns={
        "agreement": {
            "term": "The GLM term",
            "r_.*": "Correlation over brain voxels of the decoded and observed effect maps",
            "significant_voxels": "Voxels with family-wise corrected p under 0.05",
        },
        "regions": REGION_COLUMNS,
        "clusters": {"term": "The GLM term"} | clusters.COLUMNS,
    },
)
