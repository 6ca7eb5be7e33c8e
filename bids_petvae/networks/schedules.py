"""Learning-rate schedules. Each returns the factor that multiplies the base learning rate."""

from collections.abc import Callable
from typing import NamedTuple

_WARMUP_FRACTION = 0.15
_DECAY_FRACTION = 0.85
_PLATEAU_FACTOR = 0.5


class TrainingProgress(NamedTuple):
    """The position of a step in a training of at most ``epoch_count`` epochs.

    ``elapsed_epochs`` is fractional. ``plateau_count`` is the number of plateaus of the validation
    loss so far, as ``TrainingScheme`` defines them.
    """

    elapsed_epochs: float
    epoch_count: int
    plateau_count: int


type Schedule = Callable[[TrainingProgress], float]


def compute_constant_factor(progress: TrainingProgress) -> float:
    """Return 1 at any ``progress``."""
    return 1.0


def compute_one_cycle_factor(progress: TrainingProgress) -> float:
    """Return a factor that rises linearly with ``progress``, and then falls linearly to 0."""
    fraction = progress.elapsed_epochs / progress.epoch_count
    return min(fraction / _WARMUP_FRACTION, (1 - fraction) / _DECAY_FRACTION)


def compute_plateau_factor(progress: TrainingProgress) -> float:
    """Return a factor that is halved for each plateau in ``progress``.

    It rises in the first epoch and falls to 0 in the last, so a single epoch is one cycle.
    """
    warmup = progress.elapsed_epochs / _WARMUP_FRACTION
    decay = (progress.epoch_count - progress.elapsed_epochs) / _DECAY_FRACTION
    return min(warmup, decay, 1) * _PLATEAU_FACTOR**progress.plateau_count
