"""Reported names as keys of `params`, as in `p["beta[age]"]`, for the functions that a fit evaluates afterwards."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from typing import Self

import jax

from mlejax.core.types import Array, Params
from mlejax.inputs.layout import ParameterLayout
from mlejax.inputs.pytree import find_leaves


class _NameResolver:
    """Finds reported names in `params`, and records whether it was asked for one."""

    def __init__(self, layout: ParameterLayout) -> None:
        self.layout, self.is_used = layout, False

    def get_value(self, params: Params, name: str) -> Array:
        self.is_used = True
        leaf_index, entry_index = self.layout.find_name(name)
        spec = self.layout.leaves[leaf_index]
        leaf = find_leaves(params, [spec.location])[spec.path]
        return leaf if entry_index is None else leaf.reshape(-1)[entry_index]


@jax.tree_util.register_pytree_node_class
class _NamedDict(dict):
    """A dict of parameters in which a reported name is also a key. Iteration yields the original keys only."""

    def __init__(self, params: dict, resolver: _NameResolver) -> None:
        super().__init__(params)
        self._resolver = resolver

    def __missing__(self, key: str) -> Array:
        return self._resolver.get_value(dict(self), key)

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or key in self._resolver.layout.name_indices

    def get(self, key: Hashable, default: object = None) -> object:
        return self[key] if key in self else default  # noqa: SIM401

    def tree_flatten(self) -> tuple[list[dict], _NameResolver]:
        return [dict(self)], self._resolver

    @classmethod
    def tree_unflatten(cls, resolver: _NameResolver, children: list[dict]) -> Self:
        return cls(children[0], resolver)


@jax.tree_util.register_pytree_node_class
class _NamedProxy:
    """Any other pytree of parameters, with reported names as keys. Attributes, calls and indexes are forwarded."""

    def __init__(self, params: Params, resolver: _NameResolver) -> None:
        self._params, self._resolver = params, resolver

    def __getitem__(self, key: object) -> Params:
        return self._resolver.get_value(self._params, key) if isinstance(key, str) else self._params[key]

    def __getattr__(self, name: str) -> object:
        return getattr(self._params, name)

    def __call__(self, *arguments: object, **keywords: object) -> object:
        return self._params(*arguments, **keywords)

    def __iter__(self) -> Iterator[Params]:
        return iter(self._params)

    def __len__(self) -> int:
        return len(self._params)

    def tree_flatten(self) -> tuple[list[Params], _NameResolver]:
        return [self._params], self._resolver

    @classmethod
    def tree_unflatten(cls, resolver: _NameResolver, children: list[Params]) -> Self:
        return cls(children[0], resolver)


def accept_names[Result](function: Callable[..., Result], layout: ParameterLayout) -> Callable[..., Result]:
    """Return `function(params, *arguments)`, for which each reported name of `layout` is also a key of `params`.

    A function that uses no reported name behaves as it does with the plain pytree, errors included.
    """

    def call_with_names(params: Params, *arguments: object) -> Result:
        resolver, is_dict = _NameResolver(layout), type(params) is dict
        if not is_dict:  # the proxy has another type than `params`, so it is used only where a name needs it
            try:
                return function(params, *arguments)
            except (KeyError, IndexError, TypeError):
                pass
        try:
            return function((_NamedDict if is_dict else _NamedProxy)(params, resolver), *arguments)
        except (AttributeError, IndexError, KeyError, TypeError, ValueError):
            if resolver.is_used:
                raise
        return function(params, *arguments)

    return call_with_names
