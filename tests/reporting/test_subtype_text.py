"""The subtype finding names the most probable subtype, or is omitted if it is uninformative."""

from types import SimpleNamespace

import numpy as np
import pytest

from bids_petvae.measures.scan_result import ScanResult
from bids_petvae.reporting import summary


def describe_probabilities(monkeypatch, probabilities, subtype):
    subtypes = SimpleNamespace(proportions=np.ones(len(probabilities)))
    model = SimpleNamespace(subtypes=subtypes)
    regions = ["parietal regions", "frontal regions"][: len(probabilities)]
    monkeypatch.setattr(summary, "get_subtype_regions", lambda _: regions)
    scores = {f"p_subtype_{number}": value for number, value in enumerate(probabilities, start=1)}
    return summary.describe_subtype(ScanResult(scores | {"subtype": subtype}), model)


@pytest.mark.parametrize(("probabilities", "subtype"), [([1.0], 1), ([np.nan, np.nan], None)])
def test_describe_subtype_omits_single_or_undetermined_subtype(monkeypatch, probabilities, subtype):
    assert describe_probabilities(monkeypatch, probabilities, subtype) == ""


def test_describe_subtype_names_most_probable_subtype(monkeypatch):
    text = describe_probabilities(monkeypatch, [0.2, 0.8], 2)
    assert "subtype 2 (80%)" in text
    assert "frontal regions" in text
    assert "parietal" not in text
