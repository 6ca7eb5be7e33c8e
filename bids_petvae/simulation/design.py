"""The parameters of a simulated cohort."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from bids_petvae.config.tracers import FDG


class DiagnosisProfile(NamedTuple):
    """A diagnosis's key in ``patterns.EFFECTS``, and the distribution of its severity."""

    pattern: str
    mean_severity: float
    severity_std: float
    annual_increase: float


DIAGNOSES = {
    "CN": DiagnosisProfile("AD", 0.0, 0.12, 0.01),
    "MCI": DiagnosisProfile("AD", 0.4, 0.22, 0.06),
    "AD": DiagnosisProfile("AD", 1.0, 0.30, 0.14),
    "PD": DiagnosisProfile("PD", 0.8, 0.30, 0.06),
    "DLB": DiagnosisProfile("DLB", 1.0, 0.30, 0.14),
    "bvFTD": DiagnosisProfile("bvFTD", 1.0, 0.30, 0.14),
    "RBD": DiagnosisProfile("PD", 0.3, 0.20, 0.05),  # Prodromal, with no cognitive scores.
}


@dataclass(frozen=True)
class CohortDesign:
    """The parameters of a cohort. Each field is an option of ``bids_petvae_simulate``.

    ``classes`` maps each diagnosis to its relative frequency among ``subjects``. ``years``,
    ``scans`` and ``progression`` apply only if ``has_follow_up``. ``tracer`` is FDG or a key of
    ``pathology.RETENTION``, and does not affect the participants that are drawn. ``arms`` maps each
    trial arm to the fraction by which it slows progression. The command sets
    ``individual_anatomy`` unless it is given ``--anatomy`` or ``--plain-anatomy``.
    """

    subjects: int = 200
    seed: int = 0
    classes: Mapping[str, float] = field(default_factory=lambda: {"CN": 35, "MCI": 35, "AD": 30})
    unscored: int = 0
    visits: int = 3
    return_rate: float = 0.25
    sites: tuple[str, ...] = ("A", "B", "C")
    site_effect: float = 0.015
    confounded: bool = False
    scores: bool = True
    anatomy: Path | None = None
    voxel_size: float | None = None
    variants: bool = False
    years: int = 6
    scans: int | None = None
    progression: bool = True
    tracer: str = FDG
    individual_anatomy: bool = False
    heads: str = "all"
    scanner_effects: bool = False
    switch_rate: float = 0.0
    arms: Mapping[str, float] = field(default_factory=dict)

    @property
    def head_directory(self) -> Path | None:
        """The directory of label maps that makes this cohort a memory clinic, if any."""
        return self.anatomy if self.anatomy and self.anatomy.is_dir() else None

    @property
    def has_follow_up(self) -> bool:
        """Whether participants have annual clinical visits, at which they can convert."""
        return self.variants or self.head_directory is not None
