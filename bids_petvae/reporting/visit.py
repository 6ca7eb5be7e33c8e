"""The input of a participant's page: one preprocessed scan, with its context and scores."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from bids_petvae.preprocessing.harmonization import Scanner
from bids_petvae.preprocessing.metadata import PreprocessingMetadata
from bids_petvae.reporting.scan_context import ScanContext

if TYPE_CHECKING:
    from bids_petvae.measures.scan_result import ScanResult


@dataclass(frozen=True)
class Visit:
    """A preprocessed scan. ``result`` and ``regions`` are None until a model scores it.

    ``regions`` has the deviation map's ``mean`` for each ``atlas`` and ``region``.
    """

    name: str
    session: str | None
    volume: np.ndarray
    preprocessing: PreprocessingMetadata
    context: ScanContext
    result: ScanResult | None = None
    regions: pd.DataFrame | None = None

    @property
    def label(self) -> str:
        """The session, or the scan's name if it has none."""
        return self.session or self.name

    @property
    def scanner(self) -> Scanner:
        """The scanner that acquired the scan."""
        return Scanner(self.preprocessing.scanner, self.context.site)

    @property
    def to_template(self) -> np.ndarray:
        """The (4, 4) transform from the coordinates of ``volume`` to MNI space."""
        return np.array(self.preprocessing.to_template, float)
