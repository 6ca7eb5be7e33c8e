"""Smooth multiplicative fields, as from attenuation correction, at the samples of local means."""

from functools import cache

import numpy as np

from bids_petvae.space.local_means import SAMPLE_SPACING_MM, get_sample_indices, get_sample_offsets
from bids_petvae.space.read_only import make_read_only

_CORRELATION_SIGMA_MM = 30.0
_AXIS_MODE_COUNT = 10
_MODE_COUNT = 300
_RANDOM_FIELD_STD = 0.02
_GRADIENT_STD = 0.02  # of a linear or quadratic term along one axis, at the brain's radius


@cache
def get_gain_fields() -> np.ndarray:
    """Return read-only (fields, samples) log gains. A scanner has N(0, 1) of each."""
    offsets = get_sample_offsets()
    fields = [_RANDOM_FIELD_STD * _build_modes(), _GRADIENT_STD * np.r_[offsets, offsets**2]]
    return make_read_only(np.concatenate(fields, dtype=np.float32))


@cache
def get_smooth_basis() -> np.ndarray:
    """Return a read-only orthonormal (samples, modes) basis of the smooth fields."""
    return make_read_only(np.linalg.qr(_build_modes().T)[0])


@cache
def _build_modes() -> np.ndarray:
    """Return the leading eigenfunctions of a Gaussian process with unit variance."""
    axis_modes = []
    for indices in get_sample_indices():
        positions = np.arange(indices.max() + 1) * SAMPLE_SPACING_MM / _CORRELATION_SIGMA_MM
        kernel = np.exp(-np.square(positions[:, None] - positions) / 2)
        variances, vectors = np.linalg.eigh(kernel)
        modes = (vectors * np.sqrt(variances.clip(0))).astype(np.float32)
        axis_modes.append(modes[indices, -_AXIS_MODE_COUNT:])
    products = np.einsum("sa,sb,sc->abcs", *axis_modes).reshape(_AXIS_MODE_COUNT**3, -1)
    order = np.argsort(-np.square(products).sum(1), kind="stable")
    return products[order[:_MODE_COUNT]]
