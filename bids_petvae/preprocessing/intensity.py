"""Intensity normalization of a preprocessed image, in any unit, to the model's input scale."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import ndimage

from bids_petvae.preprocessing.harmonization import (
    UNIDENTIFIED_SCANNER,
    Harmonizer,
    Scanner,
    ScannerModel,
)
from bids_petvae.preprocessing.resolution_matching import ResolutionMatcher, compute_signed_fwhm
from bids_petvae.preprocessing.scanner_basis import ScannerBasis
from bids_petvae.space.grid import Grid
from bids_petvae.space.volume_stacks import cast_volumes

_MARGIN_MM = 14.0  # wide enough for smoothing at the edge of the brain, and excludes the face
_MIN_MARGIN_SCAN_COUNT = 10

_MIN_UPTAKE_FACTOR = 0.05


def normalize_by_top_percentile(volume: np.ndarray) -> np.ndarray:
    """Divide ``volume`` by the mean of its top 1%, and apply an exponential contrast transform.

    This is the normalization of Vázquez-García et al. The percentile is of the whole grid.
    """
    peak = volume[volume >= np.percentile(volume, 99)].mean()
    return np.expm1(np.clip(volume / peak, 0, 1)) / np.float32(np.e)


def compute_mean_uptake(volumes: Iterable[np.ndarray], mask: np.ndarray) -> np.ndarray:
    """Average each ``mask`` voxel's ratio to the brain mean over the ``volumes`` that cover it."""
    total = np.zeros(mask.sum())
    count = np.zeros(mask.sum())
    for volume in volumes:
        brain = volume[mask]
        total += brain / brain[brain != 0].mean()
        count += brain != 0
    return (total / count.clip(1)).astype(np.float32)


def compute_mean_image(volumes: Iterable[np.ndarray], mask: np.ndarray, grid: Grid) -> np.ndarray:
    """Return the mean of ``volumes``, relative to the brain mean, as a float16 volume on ``grid``.

    It covers the brain ``mask``, and the voxels near it that enough scans measured.
    """
    total = np.zeros(grid.shape)
    count = np.zeros(grid.shape)
    for volume in volumes:
        brain = volume[mask]
        total += volume / brain[brain != 0].mean()
        count += volume != 0
    is_near_brain = ndimage.distance_transform_edt(~mask, grid.resolution) <= _MARGIN_MM
    support = mask | (is_near_brain & (count >= _MIN_MARGIN_SCAN_COUNT))
    mean = support * total / count.clip(1)
    return (mean / mean[mask].mean()).astype(np.float16)


@dataclass(frozen=True, eq=False)
class IntensityNormalizer:
    """Intensity normalization of one volume by ``method``, after ``smooth`` mm of smoothing.

    Brain voxels (``mask``) outside the field of view, which preprocessing sets to exactly 0, are
    imputed from ``mean_uptake``, so that truncation is not scored as reduced uptake. With a
    ``mean_image``, each volume is first matched to its resolution, so that scanner blur is not
    scored either. A ``scanner_model`` then removes the scanner's other effects. A ``reference``
    mask replaces the brain mean as the divisor, which gives an SUVR.
    """

    method: str
    smooth: float
    grid: Grid
    mask: np.ndarray
    mean_uptake: np.ndarray
    reference: np.ndarray | None = None
    mean_image: np.ndarray | None = None
    scanner_model: ScannerModel | None = None

    @cached_property
    def scanner_basis(self) -> ScannerBasis:
        """The basis of ``scanner_model``."""
        return ScannerBasis(self.mean_uptake, self.mask, self.grid)

    @cached_property
    def _harmonizer(self) -> Harmonizer | None:
        return Harmonizer(self.scanner_model, self.scanner_basis) if self.scanner_model else None

    @cached_property
    def _resolution_matcher(self) -> ResolutionMatcher | None:
        if self.mean_image is None:
            return None
        return ResolutionMatcher(self.mean_image, self.mask, self.grid)

    @property
    def linear_normalizer(self) -> IntensityNormalizer:
        """The normalizer that only divides by a mean; ``self`` if it already does so."""
        if self.method == "global-mean" and not self.smooth:
            return self
        return self._global_mean_normalizer

    @cached_property
    def _global_mean_normalizer(self) -> IntensityNormalizer:
        return replace(self, method="global-mean", smooth=0.0)

    def __call__(self, volume: np.ndarray, scanner: Scanner = UNIDENTIFIED_SCANNER) -> np.ndarray:
        """Normalize ``volume`` to float16, the storage type, so that stored and new scans agree."""
        return self.normalize_and_estimate_blur(volume, scanner)[0]

    def normalize_and_estimate_blur(
        self, volume: np.ndarray, scanner: Scanner = UNIDENTIFIED_SCANNER
    ) -> tuple[np.ndarray, float | None]:
        """Return the normalized ``volume`` of ``scanner``, and the signed FWHM of removed blur."""
        volume, blur_mm = self._match_resolution(volume)
        if self._harmonizer:
            volume = self._harmonizer.remove_scanner_effect(volume, scanner)
        return self._scale_intensity(volume), blur_mm

    def compute_scanner_moments(self, volume: np.ndarray) -> np.ndarray:
        """Return the moments in ``scanner_basis`` of the preprocessed ``volume``."""
        return self.scanner_basis.compute_moments(self._match_resolution(volume)[0])

    def _match_resolution(self, volume: np.ndarray) -> tuple[np.ndarray, float | None]:
        volume = np.array(volume, np.float32, order="C")
        blur_mm = None
        measured_mask = volume != 0
        volume = self._impute_missing_voxels(volume)
        if self._resolution_matcher:
            volume, squared_fwhm_difference = self._resolution_matcher.match_resolution(
                volume, measured_mask
            )
            blur_mm = compute_signed_fwhm(squared_fwhm_difference)
        return volume, blur_mm

    def _scale_intensity(self, volume: np.ndarray) -> np.ndarray:
        if self.smooth:
            volume = self.grid.smooth(volume, self.smooth)
        if self.method == "top-percentile":
            return cast_volumes(normalize_by_top_percentile(volume), "float16")
        volume /= volume[self.mask if self.reference is None else self.reference].mean()
        if self.method == "ssm":
            # The training mean profile is removed by each extractor, inside its own fold.
            volume = np.log(volume.clip(0.01))
            volume = (volume - volume[self.mask].mean()) * self.mask
        return cast_volumes(volume.clip(-20, 20, out=volume), "float16")

    def remove_fractional_change(self, scan: np.ndarray, change: np.ndarray) -> np.ndarray:
        """Remove a fractional ``change`` in uptake from a normalized ``scan``."""
        factor = (1 + change).clip(_MIN_UPTAKE_FACTOR)
        if self.method == "ssm":
            return scan - np.log(factor)
        if self.method == "top-percentile":
            return np.expm1(np.log1p(np.float32(np.e) * scan) / factor) / np.float32(np.e)
        return scan / factor

    def compute_fractional_change(self, scan: np.ndarray, change: np.ndarray) -> np.ndarray:
        """Convert a ``change`` in a normalized ``scan`` to a fractional change in uptake."""
        if self.method == "ssm":
            return np.expm1(change)
        if self.method == "top-percentile":
            contrast = np.float32(np.e) * scan.clip(1e-3)
            return (
                np.log1p(contrast) / np.log1p(contrast / (1 + change).clip(_MIN_UPTAKE_FACTOR)) - 1
            )
        return change

    def _impute_missing_voxels(self, volume: np.ndarray) -> np.ndarray:
        """Impute the unmeasured brain voxels of ``volume`` in place from ``mean_uptake``."""
        brain = volume[self.mask]
        is_missing = brain == 0
        if is_missing.any():
            brain_scale = brain.sum() / self.mean_uptake[~is_missing].sum()
            imputed = brain_scale * self.mean_uptake
            if self.reference is not None:
                # Disease changes the brain's level relative to the reference region's.
                is_reference = self.reference[self.mask]
                if (is_measured := is_reference & ~is_missing).any():
                    reference_scale = brain[is_measured].sum() / self.mean_uptake[is_measured].sum()
                    imputed[is_reference] = reference_scale * self.mean_uptake[is_reference]
            volume[self.mask] = np.where(is_missing, imputed, brain)
        return volume
