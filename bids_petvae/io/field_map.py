"""Map Python attributes to stored keys, so that renaming an attribute changes no stored file."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any, Self

from bids_petvae.errors import DataError


class SchemaMismatchError(Exception):
    """A class's attributes differ from its ``FieldMap``. This is a programming error."""


class UnknownKeyError(DataError):
    """Stored data has a key that no table lists, so a later release wrote it."""

    @classmethod
    def for_key(cls, key: str, source: object = "The stored data") -> Self:
        """Build the error for ``key``, which was read from ``source``."""
        return cls(
            f"{source} has the key {key!r}, which this version does not support. "
            "Upgrade bids_petvae.",
            code="unknown_stored_key",
            key=key,
        )


class FieldMap:
    """The stored key of each field of a dataclass, in stored order.

    A field whose key in ``keys`` is None is not stored, nor is one with ``compare=False``.
    """

    def __init__(self, keys: Mapping[str, str | None]) -> None:
        self.field_names = frozenset(keys)
        self.keys = {name: key for name, key in keys.items() if key is not None}

    def encode(self, instance: Any, **converters: Callable[[Any], Any]) -> dict[str, Any]:
        """Return the fields of ``instance`` by stored key.

        ``converters`` are applied, by field name, to values that are not None.
        """
        actual_names = {item.name for item in fields(instance) if item.compare}
        if actual_names != self.field_names:
            raise SchemaMismatchError(
                f"{type(instance).__name__} has the fields {sorted(actual_names)}; expected "
                f"{sorted(self.field_names)}. Update its FieldMap, and keep the stored keys."
            )
        values = {name: getattr(instance, name) for name in self.keys}
        return {
            self.keys[name]: value
            for name, value in self._apply_converters(values, converters).items()
        }

    def decode[T](
        self, cls: type[T], stored: Mapping[str, Any], **converters: Callable[[Any], Any]
    ) -> T:
        """Build a ``cls`` from ``stored``. A field whose key is absent takes its default.

        ``converters`` are applied, by field name, to values that are not None.
        """
        actual_names = {item.name for item in fields(cls)}  # type: ignore[arg-type]
        if missing_names := self.field_names - actual_names:
            raise SchemaMismatchError(
                f"{cls.__name__} lacks the fields {sorted(missing_names)}. Update its FieldMap, "
                "and keep the stored keys."
            )
        if unknown_keys := stored.keys() - self.keys.values():
            raise UnknownKeyError.for_key(min(unknown_keys))
        values = {name: stored[key] for name, key in self.keys.items() if key in stored}
        return cls(**self._apply_converters(values, converters))

    def _apply_converters(
        self, values: dict[str, Any], converters: Mapping[str, Callable[[Any], Any]]
    ) -> dict[str, Any]:
        if unknown_names := converters.keys() - self.keys.keys():
            raise SchemaMismatchError(
                f"Converters were given for {sorted(unknown_names)}; expected any of "
                f"{sorted(self.keys)}."
            )
        return values | {
            name: convert(values[name])
            for name, convert in converters.items()
            if values.get(name) is not None
        }


def flatten_keys(tree: Mapping[str, Any], separator: str = ".") -> dict[str, Any]:
    """Join the keys of the nested mappings in ``tree`` with ``separator``, and drop None values."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            children = flatten_keys(value, separator)
            flat |= {f"{key}{separator}{name}": child for name, child in children.items()}
        elif value is not None:
            flat[key] = value
    return flat


def select_prefix[T](stored: Mapping[str, T], prefix: str, separator: str = ".") -> dict[str, T]:
    """Return the ``stored`` items whose keys start with ``prefix`` and ``separator``, less both."""
    start = prefix + separator
    return {key.removeprefix(start): stored[key] for key in sorted(stored) if key.startswith(start)}


def group_by_name[T](stored: Mapping[str, T], prefix: str) -> dict[str, dict[str, T]]:
    """Group the ``stored`` items whose keys are ``<prefix>.<name>.<key>`` by name."""
    groups: dict[str, dict[str, T]] = {}
    for path, value in select_prefix(stored, prefix).items():
        name, key = path.split(".")
        groups.setdefault(name, {})[key] = value
    return groups
