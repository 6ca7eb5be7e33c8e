"""Images and regional tables of volumes, which several sections of the group report share."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import pandas as pd

from bids_petvae.analyses.inputs import BrainSpace
from bids_petvae.reporting import slices
from bids_petvae.reporting.canvas import ColorScale, RasterCanvas, stack_canvases
from bids_petvae.reporting.projections import draw_surface_projections
from bids_petvae.reporting.section import Section
from bids_petvae.reporting.slices import ORTHOGONAL_CUTS, Cuts, SliceRenderer
from bids_petvae.space.standard import resample_to_standard
from bids_petvae.space.surface import standard_surface
from bids_petvae.space.volume_stacks import unmask_values

LATENT_EFFECT_UNIT = "Uptake per unit"
OUTLINED_REGIONS = (
    "Hippocampus",
    "Default mode network",
    "Left frontoparietal network",
    "Right frontoparietal network",
    "Sensorimotor network",
)
_MIN_COVERAGE_FRACTION = 0.3


class BrainViews:
    """Draw scans and maps over the mean uptake of ``space``, with its atlases' outlines."""

    def __init__(self, space: BrainSpace) -> None:
        self._space = space

    @cached_property
    def renderer(self) -> SliceRenderer:
        """The slice renderer, whose background is the mean uptake."""
        space = self._space
        return SliceRenderer(space.grid, unmask_values(space.mean_uptake, space.mask))

    def mask_outside_brain(self, volume: np.ndarray) -> np.ndarray:
        """Set ``volume`` to NaN outside the brain, so that the viewer reports no value there."""
        return np.where(self._space.mask, volume, np.nan)

    def draw_scans(
        self, volumes: Mapping[str, np.ndarray], cuts: Cuts = ORTHOGONAL_CUTS
    ) -> list[tuple[str, RasterCanvas]]:
        """Draw ``cuts`` of the titled ``volumes``, on the gray scale of the first."""
        mask = self._space.mask
        first = next(iter(volumes.values()))[mask].astype(np.float32)
        low = min(np.percentile(first, 0.5), 0)
        high = np.percentile(first, 99.9)
        return [
            (title, self.renderer.draw_scan(np.where(mask, volume, low), cuts, (low, high)))
            for title, volume in volumes.items()
        ]

    def draw_surface(
        self, volume: np.ndarray, limit: float, threshold: float, unit: str
    ) -> RasterCanvas:
        """Project the peaks of ``volume`` on six surface views, from ``threshold`` to ``limit``."""
        volume = np.nan_to_num(volume)
        peak = self._project_peaks(volume)
        coverage = self._project_peaks(volume != 0)
        # Zero marks a missing value. Dividing by the coverage stops it diluting a cluster's edge.
        values = np.where(
            coverage > _MIN_COVERAGE_FRACTION, peak / coverage.clip(_MIN_COVERAGE_FRACTION), np.nan
        )
        return draw_surface_projections(values, ColorScale.create_diverging(limit, unit), threshold)

    def _project_peaks(self, volume: np.ndarray) -> np.ndarray:
        resampled = resample_to_standard(volume, self._space.grid, self._space.to_template)
        return standard_surface().compute_peak(resampled)

    def draw_outlined_map(
        self, volume: np.ndarray, regions: Sequence[str], unit: str
    ) -> RasterCanvas | None:
        """Draw ``volume`` once per outline of ``regions``. Return None if no atlas has any."""
        limit = slices.compute_color_limit(volume)
        rows = []
        for name in regions:
            voxel_sets = [atlas[name] for atlas in self._space.regions.values() if name in atlas]
            if voxel_sets:
                region_mask = np.zeros(volume.shape, bool)
                region_mask.flat[voxel_sets[0]] = True
                outline = self.renderer.compute_outline(region_mask)
                canvas = self.renderer.draw_map(volume, limit, outline=outline, unit=unit)
                rows.append((name, canvas))
        return stack_canvases(rows) if rows else None


def add_regional_means(section: Section, means: pd.DataFrame, space: BrainSpace) -> list[str]:
    """Add the regional ``means`` to ``section``. Return the regions, sorted by the first map."""
    measured_atlases = set(means.atlas[means["mean"].notna()])
    for atlas in space.atlases:
        if atlas.name not in measured_atlases:
            section.add_text(
                f"No region of {atlas.name} lies in the brain. --atlas requires MNI space."
            )
    if not measured_atlases:
        return []
    table = means.pivot_table("mean", ["atlas", "region"], "map", sort=False).reset_index()
    table = table.sort_values(means["map"].iloc[0])
    atlas_names = "; ".join(f"{atlas.name} in {atlas.space}" for atlas in space.atlases)
    caption = f"Mean of each map by region, lowest first. Atlases: {atlas_names}."
    section.add_table(table, caption, collapsed=True, download="regions")
    return list(table.region)
