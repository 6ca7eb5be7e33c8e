"""The site labels that a training record gives its own scans and new ones."""

import pandas as pd
import pytest

from bids_petvae.model.study_design import TrainingSummary

TABLE = pd.DataFrame({"site": ["1", "1"], "batch": ["3", "2"]}, ["sub-01", "sub-02"])


@pytest.mark.parametrize(
    ("table", "expected"),
    [(TABLE, {"sub-01": "1", "sub-02": "2"}), (TABLE[["site"]], {"sub-01": "1"})],
)
def test_get_sites_labels_new_scans_from_harmonized_column(table, expected):
    sites = pd.DataFrame({"batch": ["1"]}, ["sub-01"]).to_dict("split")
    summary = TrainingSummary({"sub-01": "train"}, True, {"sites": sites})
    assert summary.get_sites(table) == expected
