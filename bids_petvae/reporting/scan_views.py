"""One scan's images and viewer layers. The color scales are fixed, so that scans compare."""

from collections.abc import Iterator
from functools import lru_cache, partial
from typing import TYPE_CHECKING, NamedTuple

import nibabel as nib
import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from bids_petvae.config.tracers import Tracer
from bids_petvae.reporting import viewer
from bids_petvae.reporting.canvas import SEQUENTIAL_COLORMAP, ColorScale, RasterCanvas
from bids_petvae.reporting.projections import draw_surface_projections
from bids_petvae.reporting.slices import (
    DEFAULT_CUTS,
    Cuts,
    Outline,
    SliceRenderer,
    compute_target_mask,
    create_slice_renderer,
)
from bids_petvae.reporting.visit import Visit
from bids_petvae.space.grid import Grid
from bids_petvae.space.standard import STANDARD_GRID, resample_to_standard
from bids_petvae.space.surface import standard_surface
from bids_petvae.space.target import compute_brain_mask

if TYPE_CHECKING:
    from bids_petvae.measures.scan_result import ScanResult
    from bids_petvae.model.biomarker_model import BiomarkerModel

Z_LIMIT = 6.0
Z_THRESHOLD = 1.96
_VIEWER_MARGIN_MM = 6  # around the brain; it excludes the face


class EffectScale(NamedTuple):
    """The changes at which a disease map's colors saturate and start."""

    limit_percent: float
    threshold_percent: float


def get_effect_scale(tracer: Tracer) -> EffectScale:
    """Return the color scale of the disease map of ``tracer``."""
    return EffectScale(30, 3) if tracer.direction < 0 else EffectScale(100, 10)


def draw_surface_rows(
    result: ScanResult, model: BiomarkerModel, to_template: np.ndarray
) -> Iterator[tuple[str, RasterCanvas]]:
    """Yield the title and projections of uptake, z and the disease map, if ``result`` has them.

    ``to_template`` (4 x 4) takes the scan's coordinates to MNI space. Cortex outside the field of
    view is hatched.
    """
    tracer = model.manifest.preprocessing_config.radiotracer
    if model.intensity.reference is None:
        title = "Uptake relative to the whole-brain mean"
        if model.calibration.level_norm is not None:
            title = "Tissue uptake relative to the scan's spared regions"
        elif model.calibration.has_tissue_norms:
            title = "Tissue uptake relative to the grey matter's level"
        scale = ColorScale(0.4, 1.8, "Ratio", SEQUENTIAL_COLORMAP)
    else:
        title = "Uptake relative to the reference region's mean"
        scale = ColorScale(0.5, 2.5, "Ratio", SEQUENTIAL_COLORMAP)
    draw_row = partial(draw_surface_projections, hatched_mask=np.isnan(result.surface["uptake"]))
    yield title, draw_row(result.surface["uptake"], scale)
    if "z" in result.surface:
        title = "z against controls: blue is lower, and red higher"
        scale = ColorScale.create_diverging(Z_LIMIT, "z (SD)")
        yield title, draw_row(result.surface["z"], scale, Z_THRESHOLD)
    percent_change = project_disease_map(result, model, to_template)
    if percent_change is not None:
        limit, threshold = get_effect_scale(tracer)
        title = f"The model's estimate of the {tracer.abnormality} that is due to disease"
        scale = ColorScale.create_diverging(limit, "Change (%)")
        yield title, draw_row(percent_change, scale, threshold)


def project_disease_map(
    result: ScanResult, model: BiomarkerModel, to_template: np.ndarray
) -> np.ndarray | None:
    """Return the disease map of ``result``, if it has one, in percent at each surface point."""
    image = result.maps.get(model.manifest.preprocessing_config.radiotracer.effect_label)
    if image is None:
        return None
    effect = np.asarray(image.dataobj)
    effect = np.where(np.isnan(effect), 0, effect)
    effect = resample_to_standard(effect, model.intensity.grid, to_template)
    percent_change = 100 * standard_surface().compute_cortical_mean(effect)
    percent_change[np.isnan(result.surface["uptake"])] = np.nan
    return percent_change


def draw_deviation_slices(
    result: ScanResult, model: BiomarkerModel, volume: np.ndarray
) -> RasterCanvas | None:
    """Draw the deviation map of ``result``, if it has one, over the mean uptake of ``model``.

    The brain is hatched where the preprocessed ``volume`` was not measured.
    """
    if "deviation" not in result.maps:
        return None
    deviation = np.asarray(result.maps["deviation"].dataobj)
    renderer = create_slice_renderer(model.intensity)
    is_unmeasured = model.intensity.mask & (volume == 0)
    return renderer.draw_map(
        deviation, Z_LIMIT, Z_THRESHOLD, unit="z (SD)", hatched_mask=is_unmeasured
    )


def draw_difference_slices(result: ScanResult, model: BiomarkerModel) -> RasterCanvas | None:
    """Draw the difference from the counterfactual, if ``result`` has that but no disease map."""
    tracer = model.manifest.preprocessing_config.radiotracer
    if "difference" not in result.maps or tracer.effect_label in result.maps:
        return None
    counterfactual = np.asarray(result.maps["counterfactual"].dataobj)[model.intensity.mask]
    limit = 0.15 * max(float(np.nanmean(counterfactual)), float(np.nanmax(counterfactual)) / 1.5)
    difference = np.asarray(result.maps["difference"].dataobj)
    renderer = create_slice_renderer(model.intensity)
    return renderer.draw_map(difference, limit, unit="Relative uptake")


def draw_registration(
    volume: np.ndarray, to_template: ArrayLike, grid: Grid, target: nib.Nifti1Image
) -> RasterCanvas:
    """Draw ``volume``, on ``grid``, under the outline of the registration ``target``.

    The outline is resampled through ``to_template``, the part of the affine transform
    that a rigid registration does not apply.
    """
    outline = compute_target_outline(grid, target, to_template, DEFAULT_CUTS)
    return SliceRenderer(grid, volume).draw_scan(volume, outline=outline)


def compute_target_outline(
    grid: Grid, target: nib.Nifti1Image, to_template: ArrayLike, cuts: Cuts
) -> Outline:
    """Outline ``target`` in ``cuts`` of ``grid``, which ``to_template`` maps to MNI space."""
    affine_bytes = np.array(to_template, float).tobytes()
    return _compute_cached_outline(grid, target, affine_bytes, tuple(cuts))


@lru_cache(maxsize=4)
def _compute_cached_outline(
    grid: Grid, target: nib.Nifti1Image, affine_bytes: bytes, cuts: Cuts
) -> Outline:
    resampled = grid.resample(target, np.frombuffer(affine_bytes).reshape(4, 4))
    return SliceRenderer(grid, resampled).compute_outline(compute_target_mask(resampled), cuts)


def build_scan_scene(
    visit: Visit, grid: Grid, model: BiomarkerModel | None, is_standalone: bool
) -> viewer.Scene:
    """Build the viewer's layers of ``visit``, whose volumes are on ``grid``.

    They are sampled at about 4 mm. If ``is_standalone``, they are sampled at up to 2 mm and
    include the counterfactual.
    """
    target_grid = viewer.FINEST_GRID if is_standalone else STANDARD_GRID
    stride = viewer.compute_stride(grid.shape, target_grid)
    brain_mask, dilated_mask = _compute_brain_masks(
        Grid(stride * grid.resolution), visit.to_template.tobytes()
    )
    volume = visit.volume[::stride, ::stride, ::stride]
    if model is None or model.intensity.reference is None:
        reference_values = volume[brain_mask]
        unit = "ratio to the brain"
    else:
        reference_values = visit.volume[model.intensity.reference]
        unit = "ratio to the reference region"
    reference_mean = reference_values[reference_values != 0].mean()
    uptake = np.where(dilated_mask & (volume != 0), volume / reference_mean, np.nan)
    layers: list[viewer.Layer] = [viewer.create_image_layer("Uptake", uptake, unit)]
    if model and visit.result:
        layers += _create_result_layers(visit.result, model, stride, is_standalone)
    return viewer.build_scene(visit.label, layers, grid, stride, visit.to_template)


def _create_result_layers(
    result: ScanResult, model: BiomarkerModel, stride: int, include_counterfactual: bool
) -> Iterator[viewer.Layer]:
    tracer = model.manifest.preprocessing_config.radiotracer
    subsample = (slice(None, None, stride),) * 3
    maps = {
        name: np.where(
            model.intensity.mask[subsample], np.asarray(image.dataobj)[subsample], np.nan
        )
        for name, image in result.maps.items()
    }
    if "deviation" in maps:
        title = "Against controls"
        yield viewer.create_map_layer(title, maps["deviation"], "z", Z_LIMIT, Z_THRESHOLD)
    if tracer.effect_label in maps:
        percent_change = 100 * maps[tracer.effect_label]
        limit, threshold = get_effect_scale(tracer)
        yield viewer.create_map_layer("Due to disease", percent_change, "%", limit, threshold)
    if include_counterfactual and "counterfactual" in maps:
        title = "Counterfactual, without the disease"
        yield viewer.create_image_layer(title, maps["counterfactual"], "relative uptake")


@lru_cache(maxsize=2)
def _compute_brain_masks(grid: Grid, affine_bytes: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Return the read-only brain mask, and its dilation by ``_VIEWER_MARGIN_MM``."""
    brain_mask = compute_brain_mask(grid, np.frombuffer(affine_bytes).reshape(4, 4))
    margin_voxels = max(1, round(_VIEWER_MARGIN_MM / grid.resolution))
    dilated_mask = ndimage.binary_dilation(brain_mask, iterations=margin_voxels)
    brain_mask.flags.writeable = False
    dilated_mask.flags.writeable = False
    return brain_mask, dilated_mask
