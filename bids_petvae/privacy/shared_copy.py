"""Build the perturbed copy of fitted values from their declared sources."""

from collections.abc import Iterator, Mapping
from dataclasses import MISSING, fields, is_dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from bids_petvae.privacy import noise, sources
from bids_petvae.privacy.perturbation import perturb_normative_model, perturb_voxelwise_model
from bids_petvae.stats.normative_model import NormativeModel

if TYPE_CHECKING:
    from bids_petvae.networks.estimator import GuidedVAE

_MAX_SCALAR_NORM_SIZE = 500  # a larger normative model is a map, and requires a MapNorm


class UndeclaredSourceError(Exception):
    """A fitted array has no entry in ``Fitted.sources``. This is a programming error."""


class Perturber:
    """Adds privacy noise to fitted values.

    Parameters
    ----------
    cohort_seed
        The cohort's secret. With each value's own content, it seeds that value's noise. A value
        that is refitted to the same result thus gets the same noise, which cannot be averaged out.
    network
        The perturbed network, for ``DerivedWithNetwork``.
    retained
        The components of a stored model. Its arrays, which are already shared, are not changed.
    """

    def __init__(
        self, cohort_seed: np.ndarray, network: GuidedVAE | None = None, retained: object = ()
    ) -> None:
        self._cohort_seed = cohort_seed
        self._network = network
        self._retained_arrays = {id(array): array for array in _iterate_arrays(retained)}

    def perturb[T](self, value: T, path: str = "", source: sources.Source | None = None) -> T:
        """Return the copy of ``value``: a fitted dataclass, or a mapping or tuple of them.

        Any other value requires its ``source``.

        Raises
        ------
        UndeclaredSourceError
            If ``value``, whose name is ``path``, contains an array that has no source.
        """
        return self._perturb_value(value, source, path or type(value).__name__)

    def _perturb_value(self, value: Any, source: sources.Source | None, path: str) -> Any:
        arrays = list(_iterate_arrays(value))
        is_retained = all(id(array) in self._retained_arrays for array in arrays)
        if is_retained or isinstance(source, sources.Public):
            return value
        if source is None and isinstance(value, sources.Fitted):
            return self._perturb_fields(replace(value, sources={}), value.sources, path)
        if isinstance(source, Mapping):
            return self._perturb_fields(value, source, path)
        if source is None and isinstance(value, Mapping):
            return {key: self.perturb(item, f"{path}.{key}") for key, item in value.items()}
        if source is None and isinstance(value, tuple | list):
            return type(value)(self.perturb(item) for item in value)
        rng = noise.create_data_seeded_rng([self._cohort_seed, path], arrays)
        if source is not None:
            return _apply_source(value, source, rng)
        if isinstance(value, NormativeModel) and value.noise_variances is not None:
            return value
        if isinstance(value, NormativeModel) and value.mean.size <= _MAX_SCALAR_NORM_SIZE:
            return perturb_normative_model(value, rng)
        raise UndeclaredSourceError(
            f"{path}, of type {type(value).__name__}, has no source. Add its field to the "
            "`sources` of the Fitted dataclass that holds it."
        )

    def _perturb_fields(self, fitted: Any, field_sources: sources.FieldSources, path: str) -> Any:
        changes = {}
        for item in _list_fields(fitted):
            name = item.name
            source = field_sources.get(name)
            if isinstance(source, sources.Private):
                has_factory = item.default_factory is not MISSING
                changes[name] = item.default_factory() if has_factory else item.default
            elif not isinstance(source, sources.Derived | sources.DerivedWithNetwork):
                changes[name] = self._perturb_value(getattr(fitted, name), source, f"{path}.{name}")
        shared = replace(fitted, **changes)
        for name, derived in field_sources.items():
            if name not in changes:
                value = self._derive_value(shared, derived, f"{path}.{name}")
                shared = replace(shared, **{name: value})
        return shared

    def _derive_value(self, shared: object, derived: object, path: str) -> Any:
        if isinstance(derived, sources.DerivedWithNetwork):
            assert self._network is not None
            return self.perturb(derived.compute(shared, self._network), path)
        assert isinstance(derived, sources.Derived)
        value = derived.compute(shared)
        if derived.source is None and not is_dataclass(value):
            return value
        return self._perturb_value(value, derived.source, path)


def _apply_source(value: Any, source: sources.Source, rng: np.random.Generator) -> Any:
    match source:
        case sources.MapNorm(read_maps, mask, covariate):
            return perturb_voxelwise_model(value, read_maps(), mask, rng, covariate)
        case sources.Reweighted(refit, participant_count, group_count):
            return refit(noise.draw_bootstrap_weights(participant_count, rng, group_count))
        case sources.StandardErrors(errors, participant_count):
            scale = errors * noise.NOISE_MULTIPLIER / participant_count**0.5
            change = scale * rng.standard_normal(value.shape)
        case sources.Mean():
            change = _draw_mean_noise(value.shape, source, rng)
        case sources.RidgeWeights():
            change = _draw_weight_noise(value, source, rng)
    return np.asarray(value + change, value.dtype)


def _draw_mean_noise(
    shape: tuple[int, ...], source: sources.Mean, rng: np.random.Generator
) -> np.ndarray:
    samples = source.samples
    count = len(samples) if source.participant_count is None else source.participant_count
    row_count = int(np.prod(shape)) // samples[0].size
    if source.mask is None:
        scale = noise.NOISE_MULTIPLIER * samples.std(0).ravel()
        rows = scale * rng.standard_normal((row_count, len(scale)))
    else:
        rows = noise.draw_noise_like(noise.subsample_rows(samples), source.mask, row_count, rng)
    return (rows / np.reshape(count, (-1, 1))).reshape(shape)


def _draw_weight_noise(
    weights: np.ndarray, source: sources.RidgeWeights, rng: np.random.Generator
) -> np.ndarray:
    rows = weights.reshape(-1, weights.shape[-1])
    change = np.zeros(rows.shape)
    for features in source.feature_matrices:
        sample_rows = rng.permutation(len(features))[: noise.MAX_NOISE_SAMPLE_COUNT]
        sample = features[sample_rows]
        for index, row in enumerate(rows):
            change[index] += noise.draw_ridge_noise(row[None], sample, len(features), rng)[0]
    return change.reshape(weights.shape)


def _list_fields(instance: Any) -> list[Any]:
    return [item for item in fields(instance) if item.name != "sources"]


def _iterate_arrays(value: object) -> Iterator[np.ndarray | np.generic]:
    """Yield every array in the nested dataclasses, mappings and sequences of ``value``."""
    if isinstance(value, np.ndarray | np.generic):
        yield value
    elif is_dataclass(value):
        for item in _list_fields(value):
            yield from _iterate_arrays(getattr(value, item.name))
    elif isinstance(value, Mapping):
        yield from _iterate_arrays(list(value.values()))
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _iterate_arrays(item)
