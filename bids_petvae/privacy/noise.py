"""Noise that masks one participant's contribution to a cohort's summary statistics.

The statistics of two cohorts that differ by one participant differ by that participant's weighted
data. Each statistic therefore gets noise that is several times larger and resembles a participant's
data. This is output perturbation without a differential privacy guarantee.
"""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.typing import ArrayLike
from scipy import fft

from bids_petvae.space.grid import get_bounding_box

NOISE_MULTIPLIER = 4.0  # a scalar's noise SD, relative to a typical participant's influence on it
MAX_INLIER_Z = 1.3  # the unscaled noise masks a participant with up to this z-score
MAX_NOISE_SAMPLE_COUNT = 100  # in the sample that estimates the amplitude and spectrum of a noise
_MAX_SPECTRUM_MAP_COUNT = 12
_COMBINATION_AMPLITUDE = 2.0
_FIELD_AMPLITUDE = 5.5
_MAX_COUNT_REDUCTION = 6


def create_data_seeded_rng(*data: Iterable[ArrayLike]) -> np.random.Generator:
    """Create a generator whose seed is the digest of every array in ``data``.

    Its output cannot be reproduced without all of the arrays. Pass all inputs of the statistics to
    be perturbed: equal noise on two different statistics would cancel in their difference.
    """
    digest = hashlib.sha256()
    for array in chain(*data):
        digest.update(np.ascontiguousarray(array).tobytes())
    return np.random.default_rng(int.from_bytes(digest.digest()))


def subsample_rows(rows: np.ndarray) -> np.ndarray:
    """Return at most ``MAX_NOISE_SAMPLE_COUNT`` of ``rows``, evenly spaced."""
    return rows[:: len(rows) // MAX_NOISE_SAMPLE_COUNT + 1]


def draw_bootstrap_weights(
    participant_count: int, rng: np.random.Generator, group_count: int = 1
) -> np.ndarray:
    """Draw ``participant_count`` gamma-distributed sample weights with a mean of 1.

    They change a fit to ``group_count`` groups by more than any one participant does.
    """
    shape = max(participant_count / group_count / NOISE_MULTIPLIER**2, 2)
    return rng.gamma(shape, 1 / shape, participant_count)


def perturb_count(count: int, rng: np.random.Generator) -> int:
    """Subtract a uniform random integer from 0 to 6 from the participant ``count``."""
    return count - int(rng.integers(_MAX_COUNT_REDUCTION + 1))


@dataclass(frozen=True)
class MapNoise:
    """Noise for maps that are weighted sums over participants.

    A map in which a participant has weight ``w`` needs ``w`` times a row of ``maps``. Each row is a
    random combination of the participants' residuals, which masks shared patterns, plus a random
    field with their spatial spectrum, which masks the others.

    Attributes
    ----------
    maps
        (maps, voxels) noise, with ``variance`` times the variance of a residual.
    unit_field
        (voxels,) values of one more random field, with unit variance.
    max_variance_influence
        The maximum over participants of the root mean square of (squared residual - 1).
    """

    maps: np.ndarray
    variance: float
    unit_field: np.ndarray
    max_variance_influence: float


def draw_map_noise(
    residuals: Iterable[np.ndarray], mask: np.ndarray, map_count: int, rng: np.random.Generator
) -> MapNoise:
    """Draw ``map_count`` noise maps, in one pass over ``residuals``.

    ``residuals`` yields each participant's (voxels,) standardized residual inside ``mask``.
    """
    padded_mask = _pad_for_fft(mask[get_bounding_box(mask)])
    combinations = np.zeros((map_count, padded_mask.sum()), np.float32)
    volume = np.zeros(padded_mask.shape, np.float32)
    power_spectra: list[np.ndarray] = []
    moments = []
    for residual in residuals:
        combinations += rng.choice(np.array([-1, 1], np.float32), (map_count, 1)) * residual
        squares = residual**2
        moments.append((squares.mean(), np.mean((squares - 1) ** 2)))
        if len(power_spectra) < _MAX_SPECTRUM_MAP_COUNT:
            volume[padded_mask] = residual
            power_spectra.append(np.abs(fft.rfftn(volume)) ** 2)
    amplitude_spectrum = np.sqrt(np.mean(power_spectra, 0))
    fields = _draw_random_fields(amplitude_spectrum, padded_mask, map_count + 1, rng)
    max_rms, max_variance_influence = np.sqrt(np.max(moments, 0)).tolist()
    combination_scale = _COMBINATION_AMPLITUDE / len(moments) ** 0.5
    field_scale = _FIELD_AMPLITUDE * max_rms
    maps = combination_scale * combinations + field_scale * fields[1:]
    variance = _COMBINATION_AMPLITUDE**2 + field_scale**2
    return MapNoise(maps, variance, fields[0], max_variance_influence)


def _pad_for_fft(mask: np.ndarray) -> np.ndarray:
    return np.pad(mask, [(0, fft.next_fast_len(size, real=True) - size) for size in mask.shape])


def _draw_random_fields(
    amplitude_spectrum: np.ndarray, mask: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Draw (``count``, voxels) Gaussian random fields with unit variance inside ``mask``."""
    spectra = (fft.rfftn(rng.standard_normal(mask.shape, np.float32)) for _ in range(count))
    fields = np.array(
        [fft.irfftn(spectrum * amplitude_spectrum, mask.shape)[mask] for spectrum in spectra]
    )
    return fields / np.sqrt(np.mean(fields**2, 1, keepdims=True)).clip(1e-20)


def draw_ridge_noise(
    weights: np.ndarray, images: np.ndarray, participant_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Draw noise for (channels, voxels) ``weights`` fitted to ``participant_count`` participants.

    ``images`` is a (scans, channels * voxels) sample of their data. A participant changes the
    weights along the component of their scan that is orthogonal to the other scans. A combination
    of those components masks it, and changes predictions far less than one of whole scans would.
    """
    centered = images - images.mean(0)
    gram = centered @ centered.T
    gram += np.eye(len(gram)) * np.median(np.linalg.eigvalsh(gram)) / 2
    coefficients = np.linalg.solve(gram, rng.choice([-1.0, 1.0], len(gram))).astype(np.float32)
    noise = (coefficients @ centered).reshape(weights.shape)
    scales = np.linalg.norm(weights, axis=1) / np.linalg.norm(noise, axis=1).clip(1e-20)
    return noise * scales[:, None] * _COMBINATION_AMPLITUDE / participant_count**0.5


def draw_noise_like(
    maps: np.ndarray, mask: np.ndarray, map_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return ``map_count`` rows of ``MapNoise.maps``, in the unit of (scans, voxels) ``maps``."""
    mean = maps.mean(0, np.float32)
    std = np.sqrt(sum(np.square(row - mean) for row in maps) / len(maps)).clip(1e-12)
    residuals = ((row - mean) / std for row in maps)
    return draw_map_noise(residuals, mask, map_count, rng).maps * std
