"""A scan's metadata from the clinical tables and from the model's training record."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class ScanContext:
    """A scan's clinical values, and its relation to the model's training.

    Attributes
    ----------
    recorded_guides
        The recorded value of each of the model's guides, except age.
    recorded_site
        The value of the site column at this visit.
    years, visit_index
        The time since the participant's first scan, and the scan's position among theirs.
    is_at_risk
        Whether the diagnosis is the one from which the model predicts conversion. None if unknown.
    fold_index
        The fold that held out the participant, if they trained the saved network.
    out_of_fold_scores
        Scores from fits without the participant, which replace the model's own.
    in_training_cohort, in_normative_cohort
        Whether the participant trained the network, and whether the scan's cohort gave the norms.
    site_has_controls
        Whether the scan's site contributed controls to the norms. None if unknown.
    site
        The label by which the study's own model knows the scan's site.
    """

    age: float = math.nan
    sex: str | None = None
    recorded_guides: Mapping[str, float] = field(default_factory=dict)
    recorded_site: str | None = None
    years: float = 0.0
    visit_index: int = 0
    is_at_risk: bool | None = None
    split: str = "new"
    fold_index: int | None = None
    out_of_fold_scores: Mapping[str, float] = field(default_factory=dict)
    in_training_cohort: bool = False
    in_normative_cohort: bool = False
    site_has_controls: bool | None = None
    site: str | None = None
