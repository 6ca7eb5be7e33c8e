"""Labels for the scores that change and prognosis compare, and a forest plot of their metrics."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from bids_petvae.analyses.compared_scores import RISK, STATISTICAL_ROI
from bids_petvae.measures.burden import BURDEN
from bids_petvae.measures.fdg_indices import STANDARD_MEASURES
from bids_petvae.measures.progression import PROGRESSION
from bids_petvae.reporting.charts import ForestPanel, plot_forest
from bids_petvae.reporting.display_names import (
    get_display_name,
    get_display_phrase,
)
from bids_petvae.reporting.pages import COLORS, join_with_and
from bids_petvae.reporting.rendered_figure import RenderedFigure

STANDARD_BASELINES = (*STANDARD_MEASURES, STATISTICAL_ROI)
_MODEL_SCORES = (PROGRESSION, RISK, BURDEN, "z0")
_COMPARATOR_COLOR = "#555555"
_MAX_PLOTTED_VALUE = 1e9  # matplotlib omits a line with an infinite end


def get_measure_phrase(measure: str) -> str:
    """Return the name of ``measure`` for use inside a sentence, with any article."""
    phrase = get_display_phrase(measure)
    return f"the {phrase}" if measure in (PROGRESSION, RISK, *STANDARD_BASELINES) else phrase


def describe_directions(directions: Mapping[str, int]) -> str:
    """State which standard measures have a negative sign in ``directions``."""
    negated = [get_measure_phrase(name) for name, sign in directions.items() if sign < 0]
    text = "Each score was oriented to rise with disease in this cohort's first scans"
    if negated:
        return f"{text}, which reversed the sign of {join_with_and(negated)}."
    return f"{text}."


def plot_measure_forest(
    tables: Mapping[str, pd.DataFrame],
    xlabel: str,
    reference: float | None = None,
    **axes_properties: Any,
) -> RenderedFigure:
    """Draw a panel for each of the titled ``tables``, with a row per ``measure``.

    The model's scores are highlighted, and an unbounded interval extends to the edge of the axes.
    See ``plot_forest`` for the other parameters.
    """
    combined = pd.concat(tables.values(), ignore_index=True)
    measures = list(combined.measure.unique())
    panels = []
    for title, table in tables.items():
        estimates = table[["value", "ci_low", "ci_high"]].clip(upper=_MAX_PLOTTED_VALUE)
        estimates["row"] = table.measure.map(measures.index)
        estimates["color"] = [
            COLORS[0] if name in _MODEL_SCORES else _COMPARATOR_COLOR for name in table.measure
        ]
        panels.append(ForestPanel(title, xlabel, estimates))
    return plot_forest(
        combined,
        panels,
        [get_display_name(name) for name in measures],
        reference=reference,
        **axes_properties,
    )
