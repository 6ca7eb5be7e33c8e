"""The scores that depend on a participant's earlier scans."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from bids_petvae.measures.progression import PROGRESSION, SCANNER_CHANGED, find_progression
from bids_petvae.measures.scan_result import ScanResult
from bids_petvae.model.biomarker_model import BiomarkerModel
from bids_petvae.preprocessing.visit_alignment import VisitAligner
from bids_petvae.space.standard import compute_standard_uptake
from bids_petvae.space.volume_stacks import unmask_values

# Larger differences than these do not occur between two simulated scans from one scanner.
MAX_SQUARED_FWHM_DIFFERENCE = 10.0  # mm2
MAX_APPEARANCE_DIFFERENCE = 0.02  # root mean square, in log uptake


def have_different_labels(first: Sequence[str | None], second: Sequence[str | None]) -> bool:
    """Test whether two scans differ in any label, such as the site, that both have."""
    pairs = zip(first, second, strict=True)
    return any(label and other and label != other for label, other in pairs)


def have_different_appearance(appearance: np.ndarray, blurs: Sequence[float | None]) -> bool:
    """Test whether two scans differ in resolution or contrast, as scans from two scanners do.

    ``appearance`` has their rows of ``AlignedVisits``, and ``blurs`` their ``ScanResult.blur``.
    """
    first, second = (blur * abs(blur) if blur else 0 for blur in blurs)
    difference = np.std(appearance[1] - appearance[0])
    is_blurred = abs(second - first) > MAX_SQUARED_FWHM_DIFFERENCE
    return bool(is_blurred or difference > MAX_APPEARANCE_DIFFERENCE)


class VisitComparator:
    """Compares the scans of one participant that ``model`` has scored."""

    def __init__(self, model: BiomarkerModel) -> None:
        self._model = model

    @cached_property
    def _aligner(self) -> VisitAligner:
        intensity = self._model.intensity
        mean_volume = unmask_values(intensity.mean_uptake, intensity.mask)
        template = compute_standard_uptake(mean_volume, intensity.grid, self._model.to_template)
        return VisitAligner(template)

    def compare_with_earlier(
        self, result: ScanResult, earlier: Sequence[ScanResult], has_other_label: bool
    ) -> dict[str, object]:
        """Return the scores of ``result`` that its ``earlier`` scans determine, the oldest first.

        ``has_other_label`` is whether the sidecars or the sites of the last two scans differ.
        ``progression`` is set relative to the earlier scores, which therefore never change.
        """
        scores: dict[str, object] = {SCANNER_CHANGED: has_other_label}
        # A scan with much of the brain imputed has too little of its own anatomy to be aligned.
        complete = [item for item in earlier if not item.withheld_columns]
        if result.withheld_columns or not complete:
            return scores
        series = [*complete, result]
        uptake = [item.source.standard_uptake for item in series if item.source]
        aligned = self._aligner.align_visits(np.array(uptake))
        if complete[-1] is earlier[-1]:
            blurs = [item.blur for item in series[-2:]]
            is_different = have_different_appearance(aligned.appearance[-2:], blurs)
            scores[SCANNER_CHANGED] = has_other_label or is_different
        values = np.array([item.scores.get(PROGRESSION, np.nan) for item in series], float)
        is_reference = np.isfinite(values[:-1])
        measure = find_progression(self._model.measures)
        if measure and measure.aligns_visits and is_reference.any() and np.isfinite(values[-1]):
            levels = aligned.samples @ measure.weights
            offsets = (values - levels)[:-1]
            scores[PROGRESSION] = float(levels[-1] + offsets[is_reference].mean())
        return scores
