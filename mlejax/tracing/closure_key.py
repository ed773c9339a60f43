"""Everything that a Python function's result can depend on, apart from its arguments, where that can be listed.

Tracing takes longer than a small fit. It can be skipped when a function is plain code over plain values, and none
of them has changed. Anything not known to be plain, such as an object or another module, means tracing again.
"""

import dis
import functools
import sys
import types
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from mlejax.tracing.program import get_array_key

_PURE_BUILTINS = {
    "abs",
    "dict",
    "enumerate",
    "float",
    "int",
    "len",
    "list",
    "max",
    "min",
    "range",
    "sum",
    "tuple",
    "zip",
}
_PURE_NUMPY_NAMES = {
    "arange",
    "array",
    "e",
    "exp",
    "eye",
    "inf",
    "log",
    "nan",
    "newaxis",
    "ones",
    "pi",
    "sqrt",
    "zeros",
}
_EFFECT_OPCODES = {"IMPORT_NAME", "STORE_GLOBAL", "STORE_ATTR", "DELETE_GLOBAL", "DELETE_ATTR"}
_MAX_ITEM_COUNT, _MAX_ARRAY_BYTES = 500, 2**16


class _UncacheableError(Exception):
    pass


@functools.lru_cache(maxsize=512)
def _find_names(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]] | None:
    """Return the globals and the attributes that some code reads; None if it imports, or writes outside itself."""
    instructions = list(dis.get_instructions(code))
    inner = [_find_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    if None in inner or any(i.opname in _EFFECT_OPCODES for i in instructions):
        return None
    global_names = frozenset(
        i.argval for i in instructions if i.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
    )
    attributes = frozenset(i.argval for i in instructions if i.opname == "LOAD_ATTR")
    return global_names.union(*(n[0] for n in inner if n)), attributes.union(*(n[1] for n in inner if n))


def _is_library(name: str) -> bool:
    return name.partition(".")[0] in ("jax", "math", "mlejax")


def _get_module_key(module: types.ModuleType, attributes: frozenset[str]) -> Hashable:
    if module is np and _PURE_NUMPY_NAMES.issuperset(attributes & {*vars(np), "random"}):
        return module
    if _is_library(module.__name__) and attributes.isdisjoint({"config", "load"}):
        return module
    raise _UncacheableError


def _get_function_key(f: types.FunctionType, visited: list) -> Hashable:
    if (names := _find_names(f.__code__)) is None:
        raise _UncacheableError
    is_internal = f.__globals__.get("__name__", "").startswith("mlejax.")  # such as the function that `per_row` returns
    global_names = () if is_internal else sorted(names[0])
    if not _PURE_BUILTINS.issuperset(name for name in global_names if name not in f.__globals__):
        raise _UncacheableError
    values = [
        *(f.__globals__.get(name) for name in global_names),
        *(cell.cell_contents for cell in f.__closure__ or ()),
    ]
    values += [f.__defaults__, f.__kwdefaults__, f.__dict__]
    return f.__code__, *(
        _get_module_key(v, names[1]) if isinstance(v, types.ModuleType) else _get_value_key(v, visited) for v in values
    )


def _get_value_key(value: Any, visited: list) -> Hashable:
    visited.append(value)
    kind: Any = type(value)
    if len(visited) > _MAX_ITEM_COUNT:  # which also ends a recursion
        raise _UncacheableError
    if value is None or kind in (bool, int, float, str, range) or isinstance(value, np.number):
        return kind, repr(value)
    if kind in (tuple, list, dict):
        return kind, *(_get_value_key(item, visited) for item in (value.items() if kind is dict else value))
    if kind is np.ndarray or (isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)):
        if value.nbytes > _MAX_ARRAY_BYTES or value.dtype == object:
            raise _UncacheableError
        return kind, getattr(value, "weak_type", None), get_array_key(value)
    if kind is functools.partial:
        return kind, _get_value_key((value.func, value.args, value.keywords), visited)
    module_name = getattr(value, "__module__", None) or ""
    if (
        _is_library(module_name)
        and getattr(sys.modules.get(module_name), getattr(value, "__name__", ""), None) is value
    ):
        return value
    if kind is types.FunctionType:
        return _get_function_key(value, visited)
    raise _UncacheableError


def compute_closure_key(value: object) -> Hashable | None:
    """Return a key that is equal for two functions or values only if they are equivalent; None if that is unknown."""
    try:
        return _get_value_key(value, [])
    except (_UncacheableError, ValueError, RecursionError):  # ValueError: a closure's cell is empty
        return None
