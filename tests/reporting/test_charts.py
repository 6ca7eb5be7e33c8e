"""Forest plots draw each estimate on its own row."""

import pandas as pd
import pytest

from bids_petvae.reporting import charts


@pytest.mark.parametrize(("row_positions", "expected_y"), [(None, [2, 0]), ([0, 1, 2.6], [2.6, 0])])
def test_plot_forest_aligns_estimates_with_row_labels(monkeypatch, row_positions, expected_y):
    monkeypatch.setattr(charts.Chart, "_render_figure", lambda chart: chart.panels)
    estimates = pd.DataFrame(
        {"row": [2, 0], "value": [0.7, 0.4], "ci_low": [0.6, 0.1], "ci_high": [0.9, 0.5]}
    )
    panel = charts.ForestPanel("Task", "AUC", estimates)
    first_axes, second_axes = charts.plot_forest(
        estimates, [panel, panel], ["a", "b", "c"], row_positions=row_positions
    )
    intervals, points = first_axes.collections
    assert points.get_offsets().tolist() == [[0.7, expected_y[0]], [0.4, expected_y[1]]]
    assert [segment[:, 0].tolist() for segment in intervals.get_segments()] == [
        [0.6, 0.9],
        [0.1, 0.5],
    ]
    label_y = {label.get_text(): label.get_position()[1] for label in first_axes.get_yticklabels()}
    assert [label_y["c"], label_y["a"]] == expected_y
    assert first_axes.yaxis_inverted()
    assert not second_axes.get_yticklabels()
