"""The methods text and the number formats agree with the values behind them."""

import ast
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from bids_petvae import analyses, config
from bids_petvae.analyses import samples
from bids_petvae.analyses.inputs import EvaluationDesign, ScoredScans
from bids_petvae.analyses.methods import (
    describe_participants,
    describe_time_windows,
    describe_tissue_uptake,
)
from bids_petvae.analyses.model_methods import describe_model
from bids_petvae.analyses.references import REFERENCES, find_references
from bids_petvae.clinical.targets import LatentTarget
from bids_petvae.config.settings import TrainingSettings
from bids_petvae.reporting.section import format_interval, format_percentage

GUIDES = (LatentTarget("mmse", -1.0, True), LatentTarget("age", 1.0, False))


def describe_training(network="default", selected_epoch=2, guides=GUIDES, alpha=0.3):
    training = TrainingSettings(network, alpha=alpha)
    manifest = SimpleNamespace(
        training=training, architecture=network, legacy_architecture=None, guides=guides
    )
    history = pd.DataFrame({"epoch": range(4), "selected": np.arange(4) == selected_epoch})
    return describe_model(manifest, history)


def test_describe_model_applies_similarity_term_to_z0_only_in_default_network():
    sentences = describe_training().split(". ")
    (similarity,) = [sentence for sentence in sentences if "similarity" in sentence]
    assert "z0" in similarity
    assert "z1" not in similarity
    assert "regression estimates (z0 of sign-reversed mmse, z1 of age)" in describe_training()
    assert "z2 to z7" in describe_training()
    assert "z1 by age (weight 0.3)" in describe_training("vazquez")


@pytest.mark.parametrize("network", ["default", "veen"])
@pytest.mark.parametrize("options", [{"selected_epoch": 0}, {"alpha": 0}, {"guides": ()}])
def test_describe_model_omits_similarity_term_without_effect(network, options):
    assert "similarity" not in describe_training(network, **options)


def test_describe_model_cites_only_the_architecture_in_use():
    reference = REFERENCES["Vázquez-García et al., 2026"]
    assert reference in find_references([describe_training("vazquez")])
    assert reference not in find_references([describe_training()])


def test_sample_descriptions_name_the_splits_used():
    table = pd.DataFrame({"split": ["train", "validation", "test"]})
    scans = ScoredScans(table, pd.DataFrame({"held_out": [True, True, True]}))
    design = EvaluationDesign(table, inner_fold_count=5)
    assert samples.describe_test_sample(design) == "the test set"
    sample = samples.describe_held_out_sample(scans, design)
    assert sample.startswith("the whole cohort (the training,")
    scans = ScoredScans(table, pd.DataFrame({"held_out": [False, True, True]}))
    sample = samples.describe_held_out_sample(scans, EvaluationDesign(table))
    assert sample == "the validation and test sets"
    sizes = pd.DataFrame({"task": ["AD_vs_CN", "AD_vs_CN", "age"], "n_subjects": [20, 18, 40]})
    expected = "n = 18 to 20 for AD against CN; n = 40 for age"
    assert samples.format_sample_sizes(sizes, "task") == expected


def test_describe_participants_counts_exclusions_and_first_diagnoses():
    table = pd.DataFrame({"participant_id": list("aab"), "diagnosis": ["MCI", "AD", None]})
    reasons = [None] * 3 + ["poor fit: 0.1", "poor fit: 0.2"]
    files = pd.DataFrame({"status": ["used"] * 3 + ["excluded"] * 2, "reason": reasons})
    assert describe_participants(files, table) == (
        "Of 5 PET images, we excluded 2 (poor fit, n = 2), leaving 3 scans of 2 participants "
        "(by first recorded diagnosis: MCI, n = 1; no diagnosis, n = 1)."
    )


def test_describe_time_windows_reports_range_and_missing_values():
    assert describe_time_windows([[30, 60]]) == "The images covered 30 to 60 min after injection."
    text = describe_time_windows([[30, 60], [30, 60], [45, 75], None])
    assert "latest end 75 min" in text
    assert "1 of 4 scans" in text


def test_every_citation_has_a_reference():
    root = Path(analyses.__file__).parent
    network_specs = Path(config.__file__).with_name("networks.py")
    paths = [*root.glob("*methods.py"), *root.glob("*/report.py"), network_specs]
    nodes = [node for path in paths for node in ast.walk(ast.parse(path.read_text("utf-8")))]
    text = " ".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    pattern = r"[A-Z][\w-]+(?: and [A-Z]\w+)?(?: et al\.)?, \d{4}|[A-Z][\w-]+ et al\."
    assert set(re.findall(pattern, text)) == set(REFERENCES)
    assert find_references(["(Chen et al., 2010)"]) == [REFERENCES["Chen et al., 2010"]]


@pytest.mark.parametrize(
    ("fraction", "expected"),
    [(0, "0%"), (0.002, "under 1%"), (0.34, "34%"), (0.998, "over 99%"), (1, "100%")],
)
def test_format_percentage_does_not_round_to_bounds(fraction, expected):
    assert format_percentage(fraction) == expected


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ((0.05, 0.003, 0.1), "0.050 (0.003 to 0.100)"),
        ((-0.05, -0.1, -0.003), "-0.050 (-0.100 to -0.003)"),
        ((0.05, -0.003, 0.1), "0.05 (0.00 to 0.10)"),
    ],
)
def test_interval_shows_whether_zero_is_excluded(values, expected):
    assert format_interval(*values).replace("\xa0", " ") == expected


@pytest.mark.parametrize(("region", "expected"), [(None, "spared regions"), ("pons", "reference")])
def test_describe_tissue_uptake_names_reference_level(region, expected):
    scaling = {"reference_region": region, "reference_mask": None}
    summary = SimpleNamespace(has_tissue_norms=True, has_tissue_indices=False, scaling=scaling)
    (paragraph,) = describe_tissue_uptake(summary)
    assert expected in paragraph
    assert "standard measures" not in paragraph
    assert not describe_tissue_uptake(SimpleNamespace(has_tissue_norms=False))
