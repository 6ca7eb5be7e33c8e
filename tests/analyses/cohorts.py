"""Construct the inputs of the analyses, with known effects and no trained model."""

from functools import cache
from types import SimpleNamespace

import numpy as np
import pandas as pd

from bids_petvae.analyses.inputs import (
    BrainSpace,
    EvaluationDesign,
    ModelSummary,
    ScoredScans,
    TrainingDiagnostics,
)
from bids_petvae.analyses.registry import load_analysis, load_section_builder
from bids_petvae.analyses.scored_cohort import call_with_inputs
from bids_petvae.clinical.conversion_events import ConversionEvents, ConversionOutcome
from bids_petvae.clinical.targets import LatentTarget
from bids_petvae.clinical.variables import ClinicalVariables
from bids_petvae.config.settings import EvaluationSettings, TrainingSettings
from bids_petvae.config.tracers import get_tracer
from bids_petvae.space.atlases import append_anatomy_atlas
from bids_petvae.space.grid import Grid
from bids_petvae.space.target import compute_brain_mask
from tests.reporting.figure_checks import check_section

CLASSES = ("CN", "MCI", "AD")
GUIDES = (LatentTarget("adas13", 1.0, True),)
SCALING = {
    "intensity": "global-mean",
    "reference_mask": None,
    "smooth": 0.0,
    "reference_region": None,
}
PATIENT_ANNUAL_CHANGE = 0.3
# The change in uptake per unit of z0, in the posterior half of the brain.
POSTERIOR_EFFECT = -0.1


def make_scans(participant_count, visit_count):
    """Make scans whose z0 measures severity well, meta_roi poorly, and z1 only the site."""
    rng = np.random.default_rng(0)
    participants = np.repeat(np.arange(participant_count), visit_count)
    visits = np.tile(np.arange(visit_count), participant_count)
    class_indices = participants % 3
    baseline = class_indices + rng.normal(0, 0.4, participant_count)[participants]
    severity = baseline + PATIENT_ANNUAL_CHANGE * visits * (class_indices > 0)
    labels = [f"sub-{index:03d}" for index in participants]
    table = pd.DataFrame(
        {
            "participant_id": labels,
            "label": labels,
            "session_id": [f"ses-{visit}" for visit in visits],
            "visit_index": visits,
            "years": visits.astype(float),
            "diagnosis": np.array(CLASSES)[class_indices],
            "age": rng.normal(72, 6, participant_count)[participants] + visits,
            "sex": np.where(participants // 3 % 2, "F", "M"),
            "site": np.where(participants // 6 % 2, "A", "B"),
            "adas13": 10 + 8 * severity + rng.normal(0, 2, len(labels)),
            "split": np.where(participants < participant_count / 2, "train", "test"),
        }
    )
    table.loc[participants < participant_count / 10, "split"] = "validation"
    table.index = pd.Index(list(table.label + "_" + table.session_id))
    scores = pd.DataFrame(
        {
            "z0": severity + rng.normal(0, 0.05, len(table)),
            "z1": 3 * table.site.eq("A") + rng.normal(0, 0.5, len(table)),
            "meta_roi": -severity + rng.normal(0, 1, len(table)),
            "split": table.split,
            "held_out": True,
            "trained_on": table.split == "train",
            "atypical": False,
            "model_id": "constructed",
        }
    )
    return ScoredScans(table, scores)


def make_conversions(scans):
    """Make 4 years of follow-up for MCI, in which a higher z0 converts sooner."""
    baseline = scans.table.query("diagnosis == 'MCI' and visit_index == 0").index
    noise = np.random.default_rng(1).normal(0, 0.5, len(baseline))
    years = 3 * np.exp(2 * (1 - scans.scores.z0[baseline]) + noise)
    outcomes = [
        ConversionOutcome(scan, min(time, 4.0), time < 4, False, None, 0)
        for scan, time in years.items()
    ]
    return ConversionEvents("MCI", "AD", tuple(outcomes))


@cache
def make_space():
    grid = Grid(8)
    mask = compute_brain_mask(grid)
    return BrainSpace(grid, mask, np.ones(mask.sum()), np.eye(4), append_anatomy_atlas([]))


def make_effect_map():
    effect = POSTERIOR_EFFECT * make_space().mask
    effect[:, effect.shape[1] // 2 :] = 0
    return effect


def decode_latents(latents):
    """Decode z0 linearly, and ignore the other latents."""
    changes = np.multiply.outer(np.asarray(latents)[:, 0], make_effect_map())
    return (make_space().mask + changes).astype(np.float32)


def make_inputs(participant_count=90, visit_count=1, guides=GUIDES):
    """Make a provider for ``call_with_inputs``. A test replaces or adds attributes."""
    scans = make_scans(participant_count, visit_count)
    noise = np.random.default_rng(2).normal(0, 8, len(scans.table))
    predictions = scans.latents.assign(
        split=scans.table.split, ridge_adas13=scans.table.adas13 + noise
    )
    variables = ClinicalVariables(
        table=scans.table,
        guides=guides,
        biomarkers=(),
        covariates=(),
        harmonize=None,
        control="CN",
        classes=CLASSES,
        diagnosis_column="diagnosis",
        sources={},
        notes=[],
        conversion=make_conversions(scans),
    )
    return SimpleNamespace(
        scans=scans,
        design=EvaluationDesign(predictions),
        model_summary=ModelSummary(
            get_tracer("FDG"), SCALING, guides, bool(guides), control="CN", classes=CLASSES
        ),
        variables=variables,
        diagnostics=TrainingDiagnostics(),
        external_predictions=None,
        space=make_space(),
        create_decoder=lambda: decode_latents,
        evaluation=EvaluationSettings(permutations=39),
        extractor_training=TrainingSettings(),
        memory_mb=None,
        seed=0,
    )


def run_analysis(name, inputs):
    """Return the result and the section of ``name``. Check its columns, figures and headline."""
    analysis = load_analysis(name)
    result = call_with_inputs(analysis.compute, inputs)
    for table_name in analysis.columns:
        table = getattr(result, table_name)
        if table is not None:
            assert list(analysis.describe_table(table_name, table)) == list(table.columns)
    section = call_with_inputs(load_section_builder(name), inputs, result=result)
    if section:
        check_section(section)
    return result, section
