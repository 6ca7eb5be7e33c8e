"""A section's tables, sentences and emptiness."""

from types import SimpleNamespace

import pandas as pd
import pytest

from bids_petvae.reporting.section import (
    Section,
    format_difference,
    format_interval,
    is_section_empty,
)


@pytest.mark.parametrize(
    ("ci_low", "expected"),
    [(0.02, "better, with a difference of 0.05\xa0(0.02"), (0.003, "(0.003"), (1e-9, "not signif")],
)
def test_format_difference_claims_no_lead_from_printed_zero(ci_low, expected):
    assert expected in format_difference(
        "z0", SimpleNamespace(difference=0.05, ci_low=ci_low, ci_high=0.1)
    )


def test_format_interval_adds_decimal_to_whole_percentages():
    assert format_interval(55, 0.18, 92.6, decimals=0) == "55.0\xa0(0.2\xa0to\xa092.6)"


def test_add_table_shows_display_names_and_keeps_identifiers():
    section = Section("Title")
    table = pd.DataFrame({"scan": ["sub-1_ses-2"], "features": ["all_latents"], "n_subjects": [3]})
    section.add_table(table, "Caption")
    assert section.blocks[0]["columns"] == ["Scan", "Features", "Participants"]
    assert section.blocks[0]["rows"] == [["sub-1_ses-2", "All latents", "3"]]


def test_is_section_empty_ignores_explanatory_text():
    section = Section("Title")
    section.add_text("There is no result.")
    assert is_section_empty(section.to_json())
    section.add_table(pd.DataFrame({"value": [1]}), "Caption")
    assert not is_section_empty(section.to_json())
