"""The registry of group analyses. It imports none of them, so the command line starts quickly."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class AnalysisSpec:
    """Where an analysis is implemented, and when it runs.

    Attributes
    ----------
    package
        The package in ``bids_petvae.analyses`` that contains ``compute.py`` and ``report.py``.
    selection
        ``always`` is not a choice of ``--analysis``, ``default`` runs unless ``--analysis`` omits
        it, and ``optional`` runs only on request.
    trains_models
        Whether the analysis trains further models, each as a separate job.
    """

    package: str
    selection: Literal["always", "default", "optional"] = "default"
    trains_models: bool = False


# By name, in the order of the report's sections.
ANALYSIS_SPECS = {
    "cohort": AnalysisSpec("overview", "always"),
    "model": AnalysisSpec("diagnostics", "always"),
    "associations": AnalysisSpec("associations"),
    "glm": AnalysisSpec("glm"),
    "classify": AnalysisSpec("classify"),
    "differential": AnalysisSpec("differential"),
    "indices": AnalysisSpec("indices"),
    "subtypes": AnalysisSpec("subtypes"),
    "treatment": AnalysisSpec("treatment", "optional"),
    "change": AnalysisSpec("change"),
    "prognosis": AnalysisSpec("prognosis"),
    "subgroups": AnalysisSpec("subgroups"),
    "sites": AnalysisSpec("sites", "always"),
    "traverse": AnalysisSpec("traverse"),
    "compare": AnalysisSpec("compare", "optional", trains_models=True),
    "ablation": AnalysisSpec("ablation", "optional", trains_models=True),
    "sweep": AnalysisSpec("sweep", "optional", trains_models=True),
}


def _select_names(*selections: str) -> tuple[str, ...]:
    return tuple(name for name, spec in ANALYSIS_SPECS.items() if spec.selection in selections)


ALWAYS_ANALYSED = _select_names("always")
DEFAULT_ANALYSES = _select_names("default")
ANALYSES = DEFAULT_ANALYSES + _select_names("optional")
REFITTING_ANALYSES = tuple(name for name, spec in ANALYSIS_SPECS.items() if spec.trains_models)
