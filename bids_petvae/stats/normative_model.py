"""Normative models: a mean or a linear regression, with a Student t predictive distribution."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

MIN_PARTICIPANT_COUNT = 10
WINSORIZING_Z = 3.0
_MAX_COVARIATE_Z = 3.0
_LOOKUP_STEP = 0.005  # in arcsinh(t)


@dataclass(frozen=True)
class NormativeModel:
    """A least-squares fit of values of any shape on one covariate, or on none if its SD is 0.

    Every field summarizes at least ``MIN_PARTICIPANT_COUNT`` participants.

    Attributes
    ----------
    noise_variances
        The variances of the noise that ``privacy.perturbation`` added to the mean, to the slope
        per ``covariate_std`` (both in units of ``residual_std``), and to the logarithm of
        ``residual_std``. They widen the predictive distribution.
    """

    count: np.ndarray
    covariate_mean: np.ndarray
    covariate_std: np.ndarray
    mean: np.ndarray
    slope: np.ndarray
    residual_std: np.ndarray
    noise_variances: np.ndarray | None = None

    @classmethod
    def fit(cls, values: Iterable[ArrayLike], x: ArrayLike | None = None) -> Self | None:
        """Fit ``values``, one scalar or array per participant, on the covariate ``x`` in one pass.

        Participants without ``x`` are skipped. Return None if too few remain or ``x`` is constant.
        """
        covariate = None if x is None else np.asarray(x, float)
        if covariate is not None and len(set(covariate[np.isfinite(covariate)])) < 2:
            return None
        included_x: list[float] = []
        y_sum = square_sum = product_sum = np.zeros(())
        for index, value in enumerate(values):
            x_value = 0.0 if covariate is None else covariate[index]
            if np.isfinite(x_value):
                y = np.asarray(value, float)
                y_sum = y_sum + y
                square_sum = square_sum + y * y
                product_sum = product_sum + y * x_value
                included_x.append(x_value)
        count = len(included_x)
        if count < MIN_PARTICIPANT_COUNT:
            return None
        x_mean = np.mean(included_x)
        x_std = np.std(included_x)
        mean = y_sum / count
        slope = (product_sum / count - mean * x_mean) / x_std**2 if x_std else np.zeros(())
        residual_squares = square_sum - count * (mean**2 + (slope * x_std) ** 2)
        residual_std = np.sqrt(np.maximum(residual_squares / (count - 1 - bool(x_std)), 1e-20))
        fields = (count, x_mean, x_std, mean, slope, residual_std)
        return cls(*(np.asarray(field, np.float32) for field in fields))

    def drop_covariate(self) -> NormativeModel:
        """Return the model that ``fit`` gives for the same participants without a covariate."""
        # Noise in the slope inflates the explained sum of squares, which is compensated here.
        _, slope_noise, _ = self._get_noise_variances()
        dof = max(float(self.count * (1 - slope_noise)) - 2, float(self.count) / 4)
        squares = dof * self.residual_std**2 + self.count * (self.slope * self.covariate_std) ** 2
        std = np.sqrt(squares / (self.count - 1))
        zero = np.zeros((), np.float32)
        return NormativeModel(self.count, zero, zero, self.mean, zero, std, self.noise_variances)

    def _get_noise_variances(self) -> list[float]:
        return [0.0] * 3 if self.noise_variances is None else self.noise_variances.tolist()

    @property
    def degrees_of_freedom(self) -> int:
        """The effective degrees of freedom of ``residual_std``, including its added noise."""
        _, _, log_std_noise = self._get_noise_variances()
        residual_dof = int(self.count) - 1 - bool(self.covariate_std)
        return round(1 / (1 / residual_dof + 2 * log_std_noise))

    def is_in_range(self, x: float) -> bool:
        """Test whether ``x`` is within three standard deviations of the covariate's mean."""
        return bool(abs(x - self.covariate_mean) <= _MAX_COVARIATE_Z * self.covariate_std)

    def clip_covariate(self, x: float) -> float:
        """Clip ``x`` to the range of ``is_in_range``, so that the fit is not extrapolated."""
        center = float(self.covariate_mean)
        half_width = _MAX_COVARIATE_Z * float(self.covariate_std)
        return float(np.clip(x, center - half_width, center + half_width))

    def predict_distribution(self, x: float = 0.0) -> tuple[np.ndarray, np.ndarray]:
        """Return the location and scale of a new participant's t distribution at ``x``."""
        offset = float(x - self.covariate_mean) if self.covariate_std else 0.0
        squared_z = (offset / (float(self.covariate_std) or 1)) ** 2
        mean_noise, slope_noise, _ = self._get_noise_variances()
        leverage = (1 + squared_z) / float(self.count) + mean_noise + slope_noise * squared_z
        return self.mean + self.slope * offset, self.residual_std * (1 + leverage) ** 0.5

    def compute_leave_one_out_change(self, value: float, x: float = 0.0) -> tuple[float, float]:
        """Return the effect of leaving the participant with ``value`` and ``x`` out of the fit.

        The effect is the shift in location and the ratio of scales of ``predict_distribution``,
        for a model without added noise.
        """
        location, scale = map(float, self.predict_distribution(x))
        std = float(self.residual_std)
        dof = self.degrees_of_freedom
        leverage = min((scale / std) ** 2 - 1, 0.99)
        residual = value - location
        squares = dof * std**2 - residual**2 / (1 - leverage)
        left_out_scale = (max(squares, 1e-20) / (dof - 1) / (1 - leverage)) ** 0.5
        return -leverage * residual / (1 - leverage), left_out_scale / scale

    def predict_central_interval(self, x: float, coverage: float) -> tuple[float, float, float]:
        """Return the prediction at ``x`` and the bounds of its interval with this ``coverage``."""
        location, scale = map(float, self.predict_distribution(x))
        half_width = scale * special.stdtrit(self.degrees_of_freedom, (1 + coverage) / 2)
        return location, location - half_width, location + half_width

    def compute_z(self, value: ArrayLike, x: float = 0.0) -> np.ndarray:
        """Return the z-score with the same tail probability as ``value``, at the clipped ``x``."""
        location, scale = self.predict_distribution(self.clip_covariate(x))
        t = (np.asarray(value) - location) / scale
        lookup = _build_z_lookup(self.degrees_of_freedom)
        position = np.arcsinh(np.abs(t)) / _LOOKUP_STEP
        index = np.fmin(position, len(lookup) - 2).astype(int)
        fraction = np.minimum(position - index, 1)
        return np.copysign(lookup[index] * (1 - fraction) + lookup[index + 1] * fraction, t)


def fit_winsorized_model(
    read_maps: Callable[[], Iterable[np.ndarray]], covariate: np.ndarray | None = None
) -> NormativeModel | None:
    """Fit a voxelwise model on ``covariate``, to which one participant's infarct adds little.

    Each call of ``read_maps`` yields every participant's (voxels,) values.
    """
    initial_model = NormativeModel.fit(read_maps(), covariate)
    if initial_model is None:
        return None
    if covariate is None:
        offsets = np.zeros(int(initial_model.count))
    else:
        offsets = covariate - initial_model.covariate_mean
    return NormativeModel.fit(_winsorize_maps(read_maps(), initial_model, offsets), covariate)


def _winsorize_maps(
    maps: Iterable[np.ndarray], model: NormativeModel, covariate_offsets: np.ndarray
) -> Iterator[np.ndarray]:
    """Clip the leave-one-out residuals of ``maps`` under ``model`` at ``WINSORIZING_Z``."""
    square_sums = model.degrees_of_freedom * model.residual_std**2
    for values, offset in zip(maps, np.nan_to_num(covariate_offsets).tolist(), strict=True):
        leverage = (1 + (offset / (float(model.covariate_std) or 1)) ** 2) / float(model.count)
        residual_fraction = max(1 - leverage, 0.01)
        residual = (values - model.mean - model.slope * offset) / residual_fraction
        other_square_sums = (square_sums - residual_fraction * residual**2).clip(0)
        variance = other_square_sums / (model.degrees_of_freedom - 1)
        limit = WINSORIZING_Z * np.sqrt(variance / residual_fraction)
        yield values - residual + residual.clip(-limit, limit)


@cache
def _build_z_lookup(dof: int) -> np.ndarray:
    """Tabulate z at equal steps of arcsinh(t), because the t CDF is too slow for every voxel."""
    t = np.sinh(np.arange(0, 9, _LOOKUP_STEP))
    lookup = -special.ndtri(special.stdtr(dof, -t).clip(1e-300))
    lookup.flags.writeable = False
    return lookup
