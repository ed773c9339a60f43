"""The dict that a likelihood receives as its data."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from dataclasses import dataclass, field

import jax
import numpy as np

from mlejax.core.errors import InputError
from mlejax.core.namespace import get_namespace
from mlejax.core.types import Data

_MAX_LISTED_NAMES = 30  # in an error message


class UnknownColumnError(InputError, KeyError):
    """The data have no column of the requested name."""

    def __init__(self, name: Hashable, names: Iterable[Hashable]) -> None:
        super().__init__(name, list(names))

    def __str__(self) -> str:
        name, names = self.args
        return f"The data have no column {name!r}. They have: {', '.join(map(repr, names[:_MAX_LISTED_NAMES]))}."


class LazyColumnDict(MutableMapping, dict):  # type: ignore[metaclass, misc]
    """A dict whose entries are loaded on first access, and in which `d[["a", "b"]]` is a matrix."""

    def __init__(self, names: Iterable[Hashable], load_entry: Callable[[Hashable], Data]) -> None:
        self._names, self._load_entry = dict.fromkeys(names), load_entry
        self._entries: dict[Hashable, Data] = {}

    def __getitem__(self, key: Hashable | list[Hashable]) -> Data:
        if isinstance(key, list):
            columns = [self[name] for name in key]
            if (xp := get_namespace(*columns)) is np or any(np.ndim(column) != 1 for column in columns):
                return xp.column_stack(columns)
            return xp.stack(columns).T  # each column stays contiguous
        if key not in self._entries:
            if key not in self._names:
                raise UnknownColumnError(key, self._names)
            self._entries[key] = self._load_entry(key)
        return self._entries[key]

    def __setitem__(self, key: Hashable, value: Data) -> None:
        self._names[key], self._entries[key] = None, value

    def __delitem__(self, key: Hashable) -> None:
        del self._names[key]
        self._entries.pop(key, None)

    def __contains__(self, key: object) -> bool:
        return key in self._names

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"Data({list(self)})"

    def __or__(self, other: Mapping) -> LazyColumnDict:  # type: ignore[override]
        return LazyColumnDict([*self, *other], lambda key: other[key] if key in other else self[key])

    def __ror__(self, other: Mapping) -> LazyColumnDict:  # type: ignore[override]
        return LazyColumnDict([*other, *self], lambda key: self[key] if key in self else other[key])

    def copy(self) -> LazyColumnDict:
        """Return a shallow copy that is also lazy."""
        return self | {}


@dataclass(frozen=True)
class _StaticEntries:
    """The entries that are not arrays, which JAX's transformations pass through and compare by value."""

    data: LazyColumnDict = field(compare=False)
    names: tuple[Hashable, ...]
    values: list[Data] = field(hash=False)


def _has_arrays(value: Data) -> bool:
    if isinstance(value, tuple):
        return any(map(_has_arrays, value))
    return isinstance(value, jax.Array | np.ndarray | LazyColumnDict)


def _flatten_dict(data: LazyColumnDict) -> tuple[list[Data], tuple[tuple[Hashable, ...], _StaticEntries]]:
    entries = {}
    for name in data:
        with suppress(InputError):  # a column of text is an error only if the function reads it
            entries[name] = data[name]
    arrays = {name: value for name, value in entries.items() if _has_arrays(value)}
    static_names = tuple(name for name in data if name not in arrays)
    return [*arrays.values()], (tuple(arrays), _StaticEntries(data, static_names, [*map(entries.get, static_names)]))


def _unflatten_dict(structure: tuple[tuple[Hashable, ...], _StaticEntries], arrays: Iterable[Data]) -> LazyColumnDict:
    names, static_entries = structure
    return static_entries.data | dict(zip(names, arrays, strict=True))


jax.tree_util.register_pytree_node(LazyColumnDict, _flatten_dict, _unflatten_dict)
