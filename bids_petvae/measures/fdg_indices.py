"""The standard measures of FDG. docs/indices.md says where they approximate the published ones."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import numpy as np
import pandas as pd

from bids_petvae.clinical.diagnoses import normalize_diagnosis
from bids_petvae.config import tracers
from bids_petvae.io.field_map import FieldMap, flatten_keys, select_prefix
from bids_petvae.measures.base import MeasureFit, StandardMeasureSpec, StoredMeasure
from bids_petvae.measures.fitting_inputs import MeasureInputs
from bids_petvae.measures.schema import NORM
from bids_petvae.measures.suvr import SUVR_SPECS
from bids_petvae.privacy.sources import Derived, FieldSources, Fitted, MapNorm, RidgeWeights
from bids_petvae.space.anatomy import compute_region_weights
from bids_petvae.space.reference_regions import META_ROI_REFERENCE, compute_reference_weights
from bids_petvae.space.smoothing import FWHM_PER_SIGMA, apply_separable, build_gaussian_kernels
from bids_petvae.space.standard import STANDARD_GRID, StandardScan, get_standard_mask
from bids_petvae.stats.cross_validation import make_fold_splits, select_first_scans_in_classes
from bids_petvae.stats.normative_model import (
    MIN_PARTICIPANT_COUNT,
    NormativeModel,
    fit_winsorized_model,
)
from bids_petvae.stats.ssm_pca import fit_covariance_pattern

type Centers = tuple[tuple[int, int, int], ...]

FDG_SPECS = {
    "meta_roi": StandardMeasureSpec(
        "Meta-ROI",
        -1,
        tracers.FDG,
        "Angular, temporal and posterior cingulate uptake over the pons and vermis; lower is worse",
    ),
    "hci": StandardMeasureSpec(
        "Hypometabolic convergence index",
        1,
        tracers.FDG,
        "How far this scan's hypometabolism converges on the patients'; higher is worse",
    ),
    "ssm_score": StandardMeasureSpec(
        "SSM/PCA pattern score",
        1,
        tracers.FDG,
        "The expression of the patients' covariance pattern, as z against controls",
    ),
    "cingulate_island": StandardMeasureSpec(
        "Cingulate island ratio",
        -1,
        tracers.FDG,
        "Posterior cingulate over precuneus and cuneus; higher in DLB than in AD",
    ),
}
STANDARD_MEASURES = FDG_SPECS | SUVR_SPECS  # the standard measures of all tracers

SMOOTHING_FWHM_MM = 10.0  # mm; after this smoothing, sampling the maps every 8 mm loses little
FOLD_COUNT = 5
MIN_GROUP_SIZE = MIN_PARTICIPANT_COUNT + 3  # so that each fold leaves enough for a norm
_VOXEL_STRIDE = 2
# The meta-ROI's five regions are the cortex within this radius of these MNI coordinates.
_META_ROI_RADIUS_MM = 12
_META_ROI_CENTERS = ((-48, -62, 38), (52, -59, 33), (-61, -43, -14), (64, -52, -6), (2, -42, 29))
_FORMAT_2_CENTERS = ((-46, -58, 38), (46, -58, 38), (-58, -42, -12), (58, -42, -12), (0, -52, 30))
_META_ROI_LOBES = ("Parietal lobe", "Lateral temporal lobe", "Cingulate cortex")
# Imputed voxels would decide which half of the meta-ROI's reference is the brighter.
_MIN_REFERENCE_COVERAGE = 0.98
# The published index sums over 2 mm voxels, and divides by 10,000.
_HCI_SCALE = (_VOXEL_STRIDE * STANDARD_GRID.resolution / 2) ** 3 / 10_000
# Scales the patients' map to the z of 50 patients against 50 controls, whatever the cohort's size.
_Z_PER_SD = 5.0

# Stored keys: saved models depend on their values.
FWHM_KEY = "fwhm"
TISSUE_KEY = "tissue"
# The two norms are stored as <key>_<NORM key>.
PATTERN_KEYS = FieldMap(
    {
        "deficit": "deficit",
        "covariance": "covariance",
        "controls": "controls",
        "expression": "ssm",
        "patients": None,
    }
)


@dataclass(frozen=True)
class Patterns(Fitted):
    """The fitted parameters of ``hci`` and ``ssm_score``. Maps are over ``get_pattern_mask``.

    Attributes
    ----------
    deficit
        The magnitude of the patients' z against controls where that is negative, else 0.
    covariance
        The weight of each voxel of a ``compute_log_profiles`` map.
    controls, expression
        The norms of the controls' maps, and of their expression of ``covariance``.
    patients
        The norm of the patients' maps, from which ``deficit`` derives. It is not stored.
    """

    deficit: np.ndarray
    covariance: np.ndarray
    controls: NormativeModel
    expression: NormativeModel
    patients: NormativeModel | None = None

    def compute_scores(self, maps: np.ndarray) -> dict[str, np.ndarray]:
        """Return both measures of the (..., voxels) ``maps`` from ``smooth_and_subsample``."""
        return {
            "hci": (-self.controls.compute_z(maps)).clip(0) @ self.deficit * _HCI_SCALE,
            "ssm_score": self.expression.compute_z(compute_log_profiles(maps) @ self.covariance),
        }


@dataclass(frozen=True)
class Indices(StoredMeasure):
    """The standard measures of FDG. Without ``patterns``, only the two ratios are computed.

    A stored model of format 2 (``is_format_2``) retains its definitions: the measures are of the
    uptake itself rather than of tissue uptake, and the meta-ROI is at ``_FORMAT_2_CENTERS``.
    """

    storage_key = "indices"
    columns = {name: spec.description for name, spec in FDG_SPECS.items()}
    coverage_independent_columns = ("meta_roi", "cingulate_island")

    patterns: Patterns | None = None
    is_format_2: bool = False

    @classmethod
    def fit(cls, inputs: MeasureInputs) -> MeasureFit[Self] | None:
        if inputs.tracer.family != tracers.FDG:
            return None
        variables = inputs.design.variables
        controls = inputs.find_class_rows(variables.control)
        patient_classes = select_pattern_classes(inputs.design.table, variables.classes)
        patients = inputs.find_class_rows(*patient_classes)
        if min(len(controls), len(patients)) < MIN_GROUP_SIZE:
            return MeasureFit(cls())
        maps = np.apply_along_axis(smooth_and_subsample, 1, inputs.tissue_uptake)

        def fit_fold(is_train: np.ndarray) -> Patterns | None:
            is_train_control = is_train[controls]
            is_train_patient = is_train[patients]
            train_controls = controls[is_train_control]
            train_patients = patients[is_train_patient]
            return _fit_patterns(maps[train_controls], maps[train_patients])

        scores = _compute_out_of_fold_scores(inputs, maps, fit_fold)
        return MeasureFit(cls(_fit_patterns(maps[controls], maps[patients])), scores)

    @classmethod
    def recalibrate(cls, current: Self | None, inputs: MeasureInputs) -> MeasureFit[Self] | None:
        """Retain the patterns of ``current``, and refit their control norms to ``inputs``."""
        if current is None:  # the ratios need no fit
            return MeasureFit(cls()) if inputs.tracer.family == tracers.FDG else None
        controls = inputs.find_class_rows(inputs.design.variables.control)
        if current.patterns is None or len(controls) < MIN_GROUP_SIZE:
            return MeasureFit(current)
        deficit = current.patterns.deficit
        covariance = current.patterns.covariance
        uptake = inputs.uptake if current.is_format_2 else inputs.tissue_uptake
        maps = np.apply_along_axis(smooth_and_subsample, 1, uptake)

        def fit_norms(rows: np.ndarray) -> Patterns | None:
            return _fit_control_norms(deficit, covariance, maps[rows])

        scores = _compute_out_of_fold_scores(
            inputs, maps, lambda is_train: fit_norms(controls[is_train[controls]])
        )
        return MeasureFit(cls(fit_norms(controls), current.is_format_2), scores)

    def to_arrays(self) -> dict[str, np.ndarray]:
        tree = {FWHM_KEY: np.array(SMOOTHING_FWHM_MM)}
        if not self.is_format_2:
            tree[TISSUE_KEY] = np.array(1)
        if self.patterns:
            tree |= PATTERN_KEYS.encode(self.patterns, controls=NORM.encode, expression=NORM.encode)
        return flatten_keys(tree, "_")

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        keys = PATTERN_KEYS.keys
        is_format_2 = TISSUE_KEY not in arrays
        if keys["deficit"] not in arrays:
            return cls(None, is_format_2)
        patterns = Patterns(
            deficit=arrays[keys["deficit"]],
            covariance=arrays[keys["covariance"]],
            controls=NORM.decode(NormativeModel, select_prefix(arrays, keys["controls"], "_")),
            expression=NORM.decode(NormativeModel, select_prefix(arrays, keys["expression"], "_")),
        )
        return cls(patterns, is_format_2)

    def reads_tissue_uptake(self) -> bool:
        return not self.is_format_2

    def compute_scores(
        self, scan: StandardScan, latents: np.ndarray, age: float
    ) -> dict[str, float]:
        centers = _FORMAT_2_CENTERS if self.is_format_2 else _META_ROI_CENTERS
        scores = {"meta_roi": compute_meta_roi(scan, centers), "hci": np.nan, "ssm_score": np.nan}
        if self.patterns:
            pattern_scores = self.patterns.compute_scores(smooth_and_subsample(scan.uptake))
            scores |= {name: float(value) for name, value in pattern_scores.items()}
        return scores | {"cingulate_island": compute_cingulate_island_ratio(scan)}


def compute_meta_roi(scan: StandardScan, centers: Centers = _META_ROI_CENTERS) -> float:
    """Return the mean of ``scan`` at ``centers`` over the brighter half of the pons and vermis."""
    region_weights = _get_meta_roi_weights(centers)
    reference = compute_reference_weights(META_ROI_REFERENCE)
    reference_coverage = reference @ scan.fov_mask / reference.sum()
    if not scan.has_coverage(region_weights).all() or reference_coverage < _MIN_REFERENCE_COVERAGE:
        return np.nan
    values = scan.uptake[reference > 0]
    weights = reference[reference > 0]
    order = np.argsort(-values)
    preceding_weights = np.cumsum(weights[order]) - weights[order]
    upper_half_weights = np.minimum(weights[order], weights.sum() / 2 - preceding_weights).clip(0)
    reference_uptake = np.average(values[order], weights=upper_half_weights)
    return float((region_weights @ scan.uptake).mean() / reference_uptake)


def compute_cingulate_island_ratio(scan: StandardScan) -> float:
    """Return the middle and posterior cingulate of ``scan`` over the precuneus and cuneus."""
    weights = _get_cingulate_island_weights()
    cingulate, surrounding = weights @ scan.uptake
    return float(cingulate / surrounding) if scan.has_coverage(weights).all() else np.nan


def select_pattern_classes(table: pd.DataFrame, classes: tuple[str, ...]) -> list[str]:
    """Return the ``classes`` that define the patterns: AD, else dementia, else all patients.

    The first of ``classes`` is the controls. A diagnosis needs ``MIN_GROUP_SIZE`` in ``table``.
    """
    for diagnosis in ("ad", "dementia"):
        names = [name for name in classes[1:] if normalize_diagnosis(name) == diagnosis]
        if len(select_first_scans_in_classes(table, *names)) >= MIN_GROUP_SIZE:
            return names
    return list(classes[1:])


def get_pattern_mask() -> np.ndarray:
    """Return the mask of the voxels that ``smooth_and_subsample`` returns."""
    return get_standard_mask()[::_VOXEL_STRIDE, ::_VOXEL_STRIDE, ::_VOXEL_STRIDE]


def smooth_and_subsample(uptake: np.ndarray) -> np.ndarray:
    """Smooth one scan's (voxels,) standard ``uptake`` within the brain, and subsample it."""
    return _smooth_values(uptake) / _get_smoothed_mask()


def compute_log_profiles(maps: np.ndarray) -> np.ndarray:
    """Return the logarithm of the (..., voxels) ``maps``, each centered on its own mean."""
    log_maps = np.log(maps.clip(0.01))
    return log_maps - log_maps.mean(-1, keepdims=True)


@cache
def _get_meta_roi_weights(centers: Centers) -> np.ndarray:
    origin = STANDARD_GRID.affine[:3, 3]
    points = np.argwhere(get_standard_mask()) * STANDARD_GRID.resolution + origin
    distances = np.linalg.norm(points - np.array(centers)[:, None], axis=2)
    weights = (distances <= _META_ROI_RADIUS_MM) * compute_region_weights(_META_ROI_LOBES)
    return _set_read_only(weights / weights.sum(1, keepdims=True))


@cache
def _get_cingulate_island_weights() -> np.ndarray:
    regions = [("Middle cingulate", "Posterior cingulate"), ("Precuneus", "Cuneus")]
    weights = np.array(list(map(compute_region_weights, regions)))
    return _set_read_only(weights / weights.sum(1, keepdims=True))


@cache
def _get_smoothed_mask() -> np.ndarray:
    return _set_read_only(_smooth_values(np.ones(get_standard_mask().sum())))


@cache
def _get_kernels() -> tuple[np.ndarray, ...]:
    sigma = SMOOTHING_FWHM_MM / FWHM_PER_SIGMA / STANDARD_GRID.resolution
    kernels = build_gaussian_kernels(STANDARD_GRID.shape, sigma, _VOXEL_STRIDE)
    return tuple(map(_set_read_only, kernels))


def _set_read_only(array: np.ndarray) -> np.ndarray:
    array.flags.writeable = False
    return array


def _smooth_values(values: np.ndarray) -> np.ndarray:
    volume = np.zeros(STANDARD_GRID.shape, np.float32)
    volume[get_standard_mask()] = values
    return apply_separable(volume, _get_kernels())[get_pattern_mask()]


def _compute_out_of_fold_scores(
    inputs: MeasureInputs, maps: np.ndarray, fit_fold: Callable[[np.ndarray], Patterns | None]
) -> pd.DataFrame:
    """Score each fold of ``maps`` by ``fit_fold``, which takes the mask of the training rows."""
    scores = pd.DataFrame(np.nan, inputs.design.table.index, ["hci", "ssm_score"])
    for split in make_fold_splits(inputs.design.table, FOLD_COUNT, inputs.seed):
        if patterns := fit_fold(split != "test"):
            for name, values in patterns.compute_scores(maps[split == "test"]).items():
                scores.loc[split == "test", name] = values
    return scores


def _fit_patterns(control_maps: np.ndarray, patient_maps: np.ndarray) -> Patterns | None:
    """Fit the (participants, voxels) ``control_maps`` and ``patient_maps``."""
    patients = fit_winsorized_model(lambda: patient_maps)
    if patients is None or len(control_maps) < MIN_PARTICIPANT_COUNT:
        return None
    profiles = compute_log_profiles(np.vstack([control_maps, patient_maps]))
    covariance = fit_covariance_pattern(profiles, np.arange(len(profiles)) >= len(control_maps))
    patterns = _fit_control_norms(np.zeros_like(covariance), covariance, control_maps)
    assert patterns
    sources: FieldSources = {
        **patterns.sources,
        "covariance": RidgeWeights(profiles),
        "patients": MapNorm(lambda: patient_maps, get_pattern_mask()),
        "deficit": Derived(lambda shared: _compute_deficit(shared.controls, shared.patients)),
    }
    deficit = _compute_deficit(patterns.controls, patients)
    return replace(patterns, deficit=deficit, patients=patients, sources=sources)


def _compute_deficit(controls: NormativeModel, patients: NormativeModel) -> np.ndarray:
    variances = [controls.residual_std**2, patients.residual_std**2]
    pooled_std = np.sqrt(np.average(variances, 0, (controls.count, patients.count)))
    return (_Z_PER_SD * (controls.mean - patients.mean) / pooled_std).clip(0)


def _fit_control_norms(
    deficit: np.ndarray, covariance: np.ndarray, control_maps: np.ndarray
) -> Patterns | None:
    """Add the norms of ``control_maps``, and of their expression of ``covariance``."""
    profiles = compute_log_profiles(control_maps)
    controls = fit_winsorized_model(lambda: control_maps)
    expression = NormativeModel.fit(profiles @ covariance)
    if not (controls and expression):
        return None
    sources: FieldSources = {
        "controls": MapNorm(lambda: control_maps, get_pattern_mask()),
        "expression": Derived(lambda shared: NormativeModel.fit(profiles @ shared.covariance)),
    }
    return Patterns(deficit, covariance, controls, expression, sources=sources)
