"""The two sources of a cohort's scans. Each also writes its own kind of ground truth."""

from dataclasses import dataclass, field
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd

from bids_petvae.config.tracers import FDG
from bids_petvae.io import storage
from bids_petvae.simulation import clinic_disease, clinic_participants, pathology, patterns
from bids_petvae.simulation.clinic_scans import render_clinic_scan
from bids_petvae.simulation.design import CohortDesign
from bids_petvae.simulation.heads import load_head
from bids_petvae.simulation.scanner import compute_true_loss, render_scan
from bids_petvae.simulation.visit_records import CLINICAL_COLUMNS, SimulatedVisit
from bids_petvae.space.grid import Grid


@dataclass(frozen=True)
class TemplateRenderer:
    """Renders scans from one ``anatomy``, the FDG uptake on the 2 mm grid."""

    anatomy: np.ndarray
    design: CohortDesign
    truth_directory: Path
    clinical_columns: tuple[str, ...] = CLINICAL_COLUMNS

    def render_visit(self, visit: SimulatedVisit) -> tuple[nib.Nifti1Image, dict[str, float]]:
        """Write the true loss or binding at ``visit``, and return its scan and head pose."""
        if self.design.tracer != FDG:
            binding = pathology.compute_specific_binding(visit, self.design)
            _write_fraction(self.truth_directory, visit, "binding", binding, 20)
        elif self.design.variants:
            loss = compute_true_loss(visit, self.design)
            _write_fraction(self.truth_directory, visit, "loss", loss, 200)
        return render_scan(visit, self.anatomy, self.design)

    def write_cohort_truth(self, truth: pd.DataFrame) -> None:
        """Write the anatomy, and the FDG patterns of the scans in ``truth``."""
        if self.design.tracer != FDG:
            return
        directory = self.truth_directory
        storage.write_image(directory / "anatomy.nii.gz", Grid().create_image(self.anatomy))
        has_variants = self.design.variants
        region_count = len(patterns.REGIONS) if has_variants else patterns.BASIC_REGION_COUNT
        for name in patterns.EFFECTS:
            is_absent = name == "bvFTD" and name not in set(truth.pattern)
            if is_absent or (name == "AD" and has_variants):
                continue
            weights = patterns.get_pattern_loadings(name, region_count)
            _write_pattern(directory, name, patterns.render_pattern(weights))


@dataclass(frozen=True)
class ClinicRenderer:
    """Renders each participant on their own label map in ``head_directory``."""

    head_directory: Path
    design: CohortDesign
    truth_directory: Path
    clinical_columns: tuple[str, ...] = clinic_participants.CLINICAL_COLUMNS
    _regional_losses: dict[str, dict[str, float]] = field(default_factory=dict)

    def render_visit(self, visit: SimulatedVisit) -> tuple[nib.Nifti1Image, dict[str, float]]:
        """Write the true loss and labels at ``visit``, and return its scan and head pose."""
        head = load_head(self.head_directory / visit["head"], visit["mirrored"])
        state = clinic_disease.compute_disease_state(visit, self.design.seed)
        scan = render_clinic_scan(visit, head, state, self.design)
        labels_path = self.truth_directory / "labels" / f"{visit['scan']}_dseg.nii.gz"
        storage.write_image(labels_path, scan.labels)
        change = clinic_disease.render_change(state)
        _write_fraction(self.truth_directory, visit, "loss", change, 400)
        self._regional_losses[visit["scan"]] = clinic_disease.compute_regional_losses(state)
        return scan.image, scan.pose

    def write_cohort_truth(self, truth: pd.DataFrame) -> None:
        """Write the regional losses, the split and the class patterns of the scans in ``truth``."""
        directory = self.truth_directory
        losses = pd.DataFrame([{"scan": scan} | self._regional_losses[scan] for scan in truth.scan])
        storage.write_tsv(directory / "regional_loss.tsv", losses)
        split = clinic_participants.split_by_head(truth, self.design.seed)
        storage.write_tsv(directory / "split.tsv", split)
        for name in sorted(set(truth.pattern)):
            _write_pattern(directory, name, clinic_disease.render_class_pattern(name))


def _write_fraction(
    directory: Path, visit: SimulatedVisit, suffix: str, fraction: np.ndarray, level_count: int
) -> None:
    """Write ``fraction`` in multiples of 1/``level_count``, for a file of a few kilobytes."""
    levels = np.round(fraction * level_count).clip(-128, 127).astype(np.int8)
    image = patterns.GRID.create_image(levels)
    image.header.set_slope_inter(1 / level_count, 0)
    storage.write_image(directory / suffix / f"{visit['scan']}_{suffix}.nii.gz", image)


def _write_pattern(directory: Path, name: str, fraction: np.ndarray) -> None:
    """Write the ``fraction`` on ``patterns.GRID`` as the 2 mm pattern ``name``."""
    resampled = Grid().resample(patterns.GRID.create_image(fraction))
    storage.write_image(directory / f"pattern-{name}.nii.gz", Grid().create_image(resampled))
