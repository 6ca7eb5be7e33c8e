"""Convert the inputs of ``GuidedVAE`` from the forms that nilearn and scikit-learn pass."""

from collections.abc import Iterable, Sized
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import nibabel as nib
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

from bids_petvae.clinical.diagnoses import CONTROL, normalize_diagnosis
from bids_petvae.io.image_inputs import describe_image, is_image_like, list_images, load_ras_image
from bids_petvae.preprocessing.intensity import IntensityNormalizer, compute_mean_uptake
from bids_petvae.space.grid import Grid
from bids_petvae.space.target import compute_brain_mask
from bids_petvae.space.volume_stacks import Volumes, unmask_values

DEFAULT_VOXEL_SIZE_MM = 2.0
# The brain's mean in a ratio image. It is higher in SUV or becquerels.
_RATIO_MEAN_RANGE = (0.1, 3.0)
_MAX_MEAN_RATIO = 10  # between new scans and training scans that were not normalized
_AFFINE_TOLERANCE_MM = 1e-2
_REGISTRATION_REMEDY = "Register the scans first, as Study.preprocess does."


@dataclass(frozen=True)
class InputFormat:
    """The grid and intensity scale of the training scans, to which new scans are converted.

    Attributes
    ----------
    mask
        (x, y, z) booleans, or None for all voxels.
    affine
        The voxel-to-world transform, if an input was an image.
    normalizer
        Divides a scan by its mean in ``mask``, if the training scans were divided.
    mean_magnitude
        The mean absolute value of the training scans in ``mask``, if they were not.
    """

    mask: np.ndarray | None = None
    voxel_size: float = DEFAULT_VOXEL_SIZE_MM
    affine: np.ndarray | None = None
    normalizer: IntensityNormalizer | None = None
    mean_magnitude: float | None = None

    @classmethod
    def from_parameters(cls, mask: Any, voxel_size: float | None) -> Self:
        """Create the format of ``mask``, which is an array, an image, a path or None."""
        affine = None
        if is_image_like(mask):
            image = load_ras_image(mask)
            affine = image.affine
            mask = np.nan_to_num(image.get_fdata().reshape(image.shape[:3])) > 0
        mask = None if mask is None else np.asarray(mask, bool)
        return cls(mask, _get_voxel_size(affine, voxel_size), affine)

    @classmethod
    def fit(
        cls, X: Any, mask: Any, voxel_size: float | None, normalize: bool | Literal["auto"]
    ) -> tuple[Self, Volumes]:
        """Return the format of ``X`` under the parameters of ``GuidedVAE``, and its volumes."""
        if normalize not in (True, False, "auto"):
            raise ValueError(f"normalize must be True, False or 'auto', not {normalize!r}.")
        self = cls.from_parameters(mask, voxel_size)
        if _is_lazy_stack(X):
            return self, X
        volumes, affine = _read_volumes(X, self.mask, self.affine)
        shape = volumes.shape[1:]
        self = replace(self, affine=affine, voxel_size=_get_voxel_size(affine, voxel_size))
        grid = Grid(self.voxel_size)
        if self.mask is None and shape == grid.shape and _is_same_affine(affine, grid.affine):
            self = replace(self, mask=compute_brain_mask(grid))
        voxel_mask = self._get_voxel_mask(shape)
        means = np.array([np.nan_to_num(volume[voxel_mask]).mean() for volume in volumes])
        if normalize == "auto":
            low, high = _RATIO_MEAN_RANGE
            normalize = bool((means > 0).all() and not low <= np.median(means) <= high)
        if normalize:
            _check_positive_means(means)
            mean_uptake = compute_mean_uptake(map(np.nan_to_num, volumes), voxel_mask)
            normalizer = IntensityNormalizer("global-mean", 0.0, grid, voxel_mask, mean_uptake)
            self = replace(self, normalizer=normalizer)
            return self, self._scale_volumes(volumes)
        if np.isnan(volumes[:, voxel_mask]).any():
            raise ValueError(
                "X contains NaN in the voxels to model. Give a mask that excludes them, or pass "
                "normalize=True, which imputes them."
            )
        self = replace(self, mean_magnitude=_compute_magnitude(volumes, voxel_mask))
        return self, self._scale_volumes(volumes)

    def convert(self, X: Any) -> Volumes:
        """Return the volumes of ``X`` on the scale of the training scans."""
        if _is_lazy_stack(X):
            return X
        volumes, _ = _read_volumes(X, self.mask, self.affine)
        if self.mean_magnitude:
            magnitude = _compute_magnitude(volumes, self._get_voxel_mask(volumes.shape[1:]))
            if magnitude > _MAX_MEAN_RATIO * self.mean_magnitude:
                raise ValueError(
                    f"The voxels of X average {magnitude:.3g}, and those of the training scans "
                    f"{self.mean_magnitude:.3g}. Scale them alike, or fit with normalize=True."
                )
        return self._scale_volumes(volumes)

    def _get_voxel_mask(self, shape: tuple[int, ...]) -> np.ndarray:
        if self.mask is not None and self.mask.shape != shape:
            raise ValueError(
                f"The volumes of X must have the shape of mask, {self.mask.shape}, not {shape}."
            )
        return np.ones(shape, bool) if self.mask is None else self.mask

    def _scale_volumes(self, volumes: np.ndarray) -> np.ndarray:
        """Apply any ``normalizer`` to ``volumes``, and replace NaN outside ``mask`` by 0."""
        if self.normalizer:
            mask = self.normalizer.mask
            if volumes.shape[1:] != mask.shape:
                raise ValueError(
                    f"The volumes of X must have shape {mask.shape}, not {volumes.shape[1:]}."
                )
            _check_positive_means(np.nansum(volumes[:, mask], axis=1))
            return np.array([self.normalizer(np.nan_to_num(volume)) for volume in volumes])
        is_background_nan = np.isnan(volumes) & ~self._get_voxel_mask(volumes.shape[1:])
        return np.where(is_background_nan, 0, volumes) if is_background_nan.any() else volumes


def encode_diagnoses(y: ArrayLike) -> np.ndarray | None:
    """Encode controls as 0, patients as 1 and missing as NaN. Return None if ``y`` is numeric."""
    values = np.asarray(y, object)
    if not any(isinstance(value, str) for value in values.flat):
        return None
    labels = pd.Series(values.ravel()).dropna().astype(str)
    is_control = labels.map(normalize_diagnosis) == CONTROL
    if values.size != len(values) or not is_control.any():
        raise ValueError(
            "y must be numbers, or one column of diagnoses that includes controls such as 'CN'; "
            f"it has the labels {sorted(set(labels))[:5]}. Encode them so that higher is worse."
        )
    return (~is_control).astype(float).reindex(range(len(values))).to_numpy()


def _is_lazy_stack(X: Any) -> bool:
    """Return whether ``X`` is a ``Volumes`` that is only indexed by rows, and so is used as is."""
    return isinstance(X, Sized) and not (isinstance(X, Iterable) or hasattr(X, "__array__"))


def _read_volumes(
    X: Any, mask: np.ndarray | None, affine: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return ``X`` as a (scans, x, y, z) array, and its affine, which must match ``affine``."""
    if sparse.issparse(X):
        raise TypeError("X must be dense; sparse input is not supported.")
    if isinstance(X, pd.DataFrame):
        X = X.squeeze("columns")
    if is_image_like(X):
        items: Any = [X]
    else:
        items = np.asarray(X) if hasattr(X, "__array__") else list(X)
    if not len(items):
        raise ValueError("X must contain at least one scan, and is empty.")
    if is_image_like(items[0]):
        volumes, affine = _stack_images(list_images(items, "X"), affine)
    else:
        volumes = _convert_array(np.asarray(items), mask)
    if np.isinf(volumes).any():
        raise ValueError("X contains inf. Replace it by NaN if the voxel was not measured.")
    return volumes, affine


def _convert_array(array: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    if array.dtype.kind == "c":
        raise ValueError("Complex data not supported in X.")
    if array.dtype != np.float16:
        array = array.astype(np.float32, copy=False)
    if array.ndim == 2 and mask is not None and array.shape[1] == mask.sum():
        return unmask_values(array, mask)
    if array.ndim != 4:
        raise ValueError(
            "X must be images, paths, or an array of shape (scans, x, y, z) or (scans, voxels of "
            f"mask); its shape is {array.shape}. Reshape your data; one volume is X[None]."
        )
    return array


def _stack_images(images: list[Any], affine: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Stack ``images``, which must share a grid. A single 4D image holds one scan per volume."""
    stacks: list[np.ndarray] = []
    for index, source in enumerate(images):
        image = load_ras_image(source)
        name = describe_image(source, index)
        scan_count = int(np.prod(image.shape[3:]))
        if image.ndim < 3 or (scan_count > 1 and len(images) > 1):
            raise ValueError(
                f"Each image in X must be 3D, and {name} has shape {image.shape}. "
                "Study.preprocess averages the frames of a dynamic scan."
            )
        affine = image.affine if affine is None else affine
        shape = stacks[0].shape[1:] if stacks else image.shape[:3]
        if image.shape[:3] != shape or not _is_same_affine(image.affine, affine):
            raise ValueError(
                f"All images and mask must be on one grid, with affine {affine[:3].tolist()}; "
                f"{name} has shape {image.shape} and affine {image.affine[:3].tolist()}. "
                f"{_REGISTRATION_REMEDY}"
            )
        voxels = image.get_fdata("unchanged", np.float32).reshape(*shape, scan_count)
        stacks.append(np.moveaxis(voxels, -1, 0))
    assert affine is not None
    return np.ascontiguousarray(np.concatenate(stacks)), affine


def _is_same_affine(first: np.ndarray | None, second: np.ndarray) -> bool:
    return first is not None and np.allclose(first, second, atol=_AFFINE_TOLERANCE_MM)


def _get_voxel_size(affine: np.ndarray | None, voxel_size: float | None) -> float:
    if voxel_size is not None:
        return voxel_size
    if affine is None:
        return DEFAULT_VOXEL_SIZE_MM
    return round(float(nib.affines.voxel_sizes(affine).mean()), 3)


def _compute_magnitude(volumes: np.ndarray, mask: np.ndarray) -> float:
    magnitudes = [np.nan_to_num(np.abs(volume[mask])).mean(dtype=float) for volume in volumes]
    return float(np.mean(magnitudes))


def _check_positive_means(means: np.ndarray) -> None:
    if not (means > 0).all():
        raise ValueError(
            f"The scan at index {np.argmin(means)} of X cannot be normalized, because its mean in "
            "mask is not positive. Remove it, or pass normalize=False."
        )
