"""Results have a short repr and an HTML one, and return their figures."""

import pickle
from dataclasses import dataclass, fields
from functools import partial

import numpy as np
import pandas as pd
import pytest

from bids_petvae.analyses.registry import load_analysis
from bids_petvae.config.analyses import ANALYSIS_SPECS
from bids_petvae.errors import UsageError
from bids_petvae.reporting.canvas import RasterCanvas
from bids_petvae.reporting.displayed_result import DisplayedResult, ResultDisplay


@dataclass(frozen=True)
class ExampleResult(DisplayedResult):
    table: pd.DataFrame
    maps: dict
    absent: None = None


@pytest.fixture
def result():
    draw_figure = partial(RasterCanvas.create_blank(40, 20).render_figure, pd.DataFrame())
    display = ResultDisplay("Title", ["<b>AD</b> differs (n = 3)."], {"first": draw_figure})
    maps = {index: np.zeros(1000) for index in range(50)}
    return ExampleResult(pd.DataFrame(np.zeros((500, 30))), maps).attach_display(display)


def test_repr_summarizes_fields(result):
    assert repr(result).splitlines() == [
        "ExampleResult: <b>AD</b> differs (n = 3).",
        "  .table: DataFrame, 500 rows x 30 columns",
        "  .maps: dict of length 50",
        "  .plot(name): first",
    ]
    assert [field.name for field in fields(result)] == ["table", "maps", "absent"]
    assert repr(pickle.loads(pickle.dumps(result))) == repr(result)


def test_repr_html_escapes_text(result):
    assert "&lt;b&gt;AD&lt;/b&gt; differs" in result._repr_html_()
    assert "500 rows" in result._repr_html_()


def test_plot_returns_figure_that_saves_and_displays(result, tmp_path):
    figure = result.plot()
    figure.savefig(tmp_path / "figure.svg")
    assert (tmp_path / "figure.svg").read_bytes() == result.plot("first").svg
    assert figure._repr_png_()[0].startswith(b"\x89PNG")
    assert repr(figure) == "<RenderedFigure: 88 x 44 mm>"
    with pytest.raises(UsageError, match=r"\.svg or \.png"):
        figure.savefig(tmp_path / "figure.jpg")


def test_plot_rejects_unknown_name(result):
    with pytest.raises(UsageError, match="Choose from first"):
        result.plot("second")
    with pytest.raises(UsageError, match="has no figure"):
        ExampleResult(pd.DataFrame(), {}).plot()


@pytest.mark.parametrize("name", ANALYSIS_SPECS)
def test_analysis_result_is_displayed(name):
    assert issubclass(load_analysis(name).result_type, DisplayedResult)
