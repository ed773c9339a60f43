"""The structure of `start`: where each leaf is, and how to put values back in the user's containers.

JAX's own traversal does not serve here: it sorts dict keys, and it splits a list of numbers, which is one array.
"""

from __future__ import annotations

import dataclasses
import numbers
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import DictKey, FlattenedIndexKey, GetAttrKey, PyTreeDef, SequenceKey, all_leaves

from mlejax.core.types import Params
from mlejax.inputs.constraints import Leaf

Path = tuple[Hashable, ...]


class SequenceIndex(int):
    """A key that is a position in a list or tuple. It is named `[0]`, where a dict key is named `.0`."""


def format_path(path: Path) -> str:
    """Return the reported name of the leaf at `path`, such as `layers[0].weight`. An unnamed root is `theta`."""
    name = "".join(f"[{key}]" if isinstance(key, SequenceIndex) else f".{key}" for key in path)
    return (name[1:] if name.startswith(".") else f"theta{name}") or "theta"


def _is_equal(first: Params, second: Params) -> bool:
    if isinstance(first, jax.core.Tracer) or isinstance(second, jax.core.Tracer):
        return first is second
    return first is second or (np.shape(first) == np.shape(second) and bool(np.all(first == second)))


@dataclass(frozen=True, eq=False)
class _StaticChild:
    """A child that holds no parameter, such as an activation function. The likelihood sees it unchanged."""

    value: object

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _StaticChild) or type(self.value) is not type(other.value):
            return False
        leaves, other_leaves = jax.tree.leaves(self.value), jax.tree.leaves(other.value)
        has_same_structure = operator.eq(jax.tree.structure(self.value), jax.tree.structure(other.value))
        return has_same_structure and all(map(_is_equal, leaves, other_leaves))

    def __hash__(self) -> int:
        return hash(type(self.value))


@dataclass(frozen=True)
class Container:
    """One node of `start`, without the children that hold parameters."""

    definition: PyTreeDef | None  # None for a dict
    keys: Path
    static_children: tuple[tuple[Hashable, _StaticChild], ...]

    @property
    def is_plain(self) -> bool:
        """Whether the node is a list or tuple of parameters, which has no methods or values of the user's."""
        return (
            not self.static_children and self.definition is not None and self.definition.node_data()[0] in (list, tuple)
        )

    def build_node(self, children: Mapping[Hashable, Params]) -> Params:
        """Return the node with `children`. An absent child is omitted from a dict, and is None in other nodes."""
        children = {**{key: child.value for key, child in self.static_children}, **children}
        if self.definition is None:
            return {key: children[key] for key in self.keys if key in children}
        return self.definition.unflatten([children.get(key) for key in self.keys])

    def __reduce__(self) -> tuple[Callable[..., Container], tuple]:
        # The user's class knows how to be pickled. A PyTreeDef loses equinox's sentinels, which compare by identity.
        return _restore_container, (self.build_node({}) if self.definition else None, self.keys, self.static_children)


def _restore_container(node: Params, keys: Path, static_children: tuple) -> Container:
    return Container(None if node is None else split_node(node)[0], keys, static_children)


class Location(NamedTuple):
    """The position of a leaf: `path[i]` is a key of `containers[i]`. Without containers, every node is a dict."""

    path: Path
    containers: tuple[Container | None, ...] = ()  # None for a dict that holds parameters only


def _is_node(value: object) -> bool:
    return isinstance(value, Mapping) or not all_leaves([value])


def _convert_key(key: GetAttrKey | DictKey | SequenceKey | FlattenedIndexKey) -> Hashable:
    match key:
        case GetAttrKey():
            return key.name
        case DictKey():
            return key.key
        case SequenceKey():
            return SequenceIndex(key.idx)
    return SequenceIndex(key.key)  # from a class that was registered without keys


def split_node(node: Params) -> tuple[PyTreeDef | None, dict[Hashable, Params]]:
    """Return the definition of one node, or None for a dict, and its children by key."""
    if type(node) in (dict, defaultdict) or (isinstance(node, Mapping) and all_leaves([node])):
        return None, dict(node)
    children, definition = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    return definition, {_convert_key(key): child for (key,), child in children}


def _is_numeric(value: object) -> bool:
    return isinstance(value, numbers.Number) or (hasattr(value, "__array__") and not isinstance(value, type))


def _get_array_shape(value: Params, allows_arrays: bool) -> tuple[int, ...] | None:
    """Return the shape of a rectangular nested list of numbers, or None for anything else."""
    if type(value) in (list, tuple, range):
        shape, *other_shapes = {_get_array_shape(item, allows_arrays) for item in value} or {()}
        return None if shape is None or other_shapes else (len(value), *shape)
    if not _is_numeric(value) or _is_node(value):
        return None
    return np.shape(value) if allows_arrays or not np.ndim(value) else None


def _is_configuration(node: Params, key: Hashable, value: Params) -> bool:
    """Whether a field of a class holds numbers that are not parameters: flags, sizes, index arrays or random keys."""
    if isinstance(value, jax.Array | np.ndarray | np.generic) and value.dtype == bool:
        return True
    if isinstance(value, jax.Array):  # as in equinox, only a floating-point array of a module is differentiated
        return dataclasses.is_dataclass(node) and not jnp.issubdtype(value.dtype, jnp.inexact)
    items = value if type(value) in (list, tuple) else [value]
    if all(isinstance(item, bool) for item in items):
        return True
    if not all(isinstance(item, numbers.Integral) for item in items):
        return False
    return set(re.findall(r"\b(?:int|float)\b", str(_get_annotations(node).get(key)))) == {"int"}


def _get_annotations(node: Params) -> Mapping[Any, object]:
    if dataclasses.is_dataclass(node):  # its fields include those of its base classes
        return {field.name: field.type for field in dataclasses.fields(node)}
    return getattr(type(node), "__annotations__", {})


def _flatten_node(node: Params, path: Path, is_in_class: bool, is_in_dicts: bool) -> list[tuple[Location, Leaf]]:
    """Return the leaves below `node`. `is_in_dicts` says that every ancestor is a dict."""
    if isinstance(node, Leaf):
        return [(Location(path), node)]
    if node is None:
        return []
    if not _is_node(node) or _get_array_shape(node, allows_arrays=not is_in_class) is not None:
        # In nested dicts, text or a function is a mistake: it becomes a leaf, which read_start rejects by name.
        is_parameter = is_in_dicts or _is_numeric(node) or type(node) in (list, tuple)
        return [(Location(path), Leaf("real", node))] if is_parameter else []
    definition, children = split_node(node)
    is_class = not isinstance(node, Mapping) and type(node) not in (list, tuple)
    flags = is_in_class or is_class, is_in_dicts and isinstance(node, Mapping)
    leaves, static_children = [], []
    for key, child in children.items():
        is_configuration = is_class and _is_configuration(node, key, child)
        child_leaves = [] if is_configuration else _flatten_node(child, (*path, key), *flags)
        leaves += child_leaves
        if not child_leaves:
            static_children.append((key, _StaticChild(child)))
    is_plain = definition is None and not static_children
    container = None if is_plain else Container(definition, tuple(children), tuple(static_children))
    return [(Location(location.path, (container, *location.containers)), leaf) for location, leaf in leaves]


def flatten_start(start: Params) -> list[tuple[Location, Leaf]]:
    """Return the leaves of `start` in the order written, each with its location."""
    return _flatten_node(start, (), is_in_class=False, is_in_dicts=True)


def build_tree(locations: Sequence[Location], leaves: Sequence[object], depth: int = 0) -> Params:
    """Return the pytree that has `leaves` at `locations`, which may be any subset of those of `start`."""
    if locations and len(locations[0].path) == depth:
        return leaves[0]
    indices_by_key = defaultdict(list)
    for index, location in enumerate(locations):
        indices_by_key[location.path[depth]].append(index)
    children = {
        key: build_tree([locations[i] for i in indices], [leaves[i] for i in indices], depth + 1)
        for key, indices in indices_by_key.items()
    }
    container = locations[0].containers[depth] if locations and locations[0].containers else None
    return children if container is None else container.build_node(children)


def find_leaves(tree: Params, locations: Sequence[Location]) -> dict[Path, Params]:
    """Return, by path, what `tree` holds at `locations` and at any other key of their containers."""
    containers = {
        path[:depth]: containers[depth] if containers else None
        for path, containers in locations
        for depth in range(len(path))
    }

    def find_below(node: Params, path: Path) -> dict[Path, Params]:
        if path not in containers or node is None or not _is_node(node):
            return {path: node}
        static_keys = dict(container.static_children) if (container := containers[path]) else ()
        children = [(key, child) for key, child in split_node(node)[1].items() if key not in static_keys]
        return dict(item for key, child in children for item in find_below(child, (*path, key)).items())

    return find_below(tree, ())


def is_start_function(start: object) -> bool:
    """Whether `start` is a function `data -> start`. A callable pytree, such as an equinox module, is not."""
    return callable(start) and (isinstance(start, jax.tree_util.Partial) or not _is_node(start))
