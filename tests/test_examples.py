"""The manual's worked examples run as written, and recover what was simulated."""

import pytest

from tests.reporting.figure_checks import check_written_figures
from tools.run_examples import list_pictures, run_example

pytestmark = pytest.mark.validation


def run_checked_example(page_name, work_directory):
    namespace = run_example(page_name, work_directory)
    assert all((work_directory / name).is_file() for name in list_pictures(page_name))
    check_written_figures(namespace["study"].output_dir)
    return namespace


def test_clinic_example_separates_diseases(tmp_path):
    namespace = run_checked_example("example-clinic.md", tmp_path)
    metrics = namespace["differential"].differential
    assert metrics[metrics.diagnosis.isna()].set_index("metric").ci_low["auc"] > 0.7
    scores = namespace["patient"].scores
    probabilities = [scores[f"p_{name}"] for name in ("CN", "AD", "DLB", "bvFTD")]
    assert sum(probabilities) == pytest.approx(1, abs=1e-3)


def test_trial_example_detects_slowing(tmp_path):
    slowing = run_checked_example("example-trial.md", tmp_path)["slowing"].loc["progression"]
    assert 0 < slowing.ci_low < 60 < slowing.ci_high
