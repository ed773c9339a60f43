"""The proof that a likelihood is the same function of each row, whatever the number of rows."""

from collections.abc import Collection, Sized
from functools import cache
from types import FunctionType
from typing import cast

import jax

from mlejax.core import jax_compat
from mlejax.core.cache import BoundedCache
from mlejax.core.types import Loglik
from mlejax.inputs.columns import Column
from mlejax.inputs.layout import ParameterLayout
from mlejax.inputs.table import ColumnTable
from mlejax.tracing.program import get_array_key
from mlejax.tracing.row_independence import RowAxes, prove_row_axes
from mlejax.tracing.trace import (
    ColumnSpec,
    LeafConstant,
    TracedLikelihood,
    compute_function_key,
    resize_spec,
    trace_jaxpr,
    trace_likelihood,
)

_MAX_CONCRETE_LENGTHS = 8  # a symbolic trace takes about as long as this many concrete ones
_symbolic_results = BoundedCache(256)


def is_same_source(one: object, other: object) -> bool:
    if type(one) is not type(other):
        return False
    if isinstance(one, Column | LeafConstant | jax.core.Tracer):
        return one is other or (isinstance(one, LeafConstant) and one == other)
    return get_array_key(one) == get_array_key(other)  # type: ignore[arg-type]


def trace_at_length(
    loglik: Loglik, layout: ParameterLayout, table: ColumnTable, spec: ColumnSpec, traced: TracedLikelihood, length: int
) -> tuple[TracedLikelihood, RowAxes] | None:
    """Return the trace with `length` rows and its row axes, if both it and `traced` apply one function to each row."""
    try:
        other = trace_likelihood(loglik, layout, table, resize_spec(spec, traced.n, length), name="The function")
    except Exception:  # the function need not accept another number of rows
        return None
    axes = prove_row_axes(traced.program, other.program) if other.n == length else None
    return (other, axes) if axes and all(map(is_same_source, traced.sources, other.sources)) else None


@cache
def _get_symbolic_length() -> int:
    return cast(int, jax.export.symbolic_shape("n", constraints=["n >= 2"])[0])  # JAX types every size as an int


def _allow_symbolic_len(loglik: Loglik) -> Loglik:
    """Return a copy of a function whose `len` can return a symbolic size, as `jnp.arange(len(y))` needs."""

    def get_length(value: Sized) -> int:
        return value.shape[0] if isinstance(value, jax.Array) else len(value)

    if not isinstance(loglik, FunctionType):
        return loglik
    namespace = {"len": get_length} | loglik.__globals__
    copy = FunctionType(loglik.__code__, namespace, None, loglik.__defaults__, loglik.__closure__)
    copy.__kwdefaults__ = loglik.__kwdefaults__
    return copy


def _is_length_ignored(loglik: Loglik, layout: ParameterLayout, table: ColumnTable, spec: ColumnSpec, n: int) -> bool:
    """Return whether `loglik` can be traced with a symbolic number of rows, and computes nothing else from it.

    Its Python code then takes the same path at every length.
    """
    length = _get_symbolic_length()
    try:
        with jax_compat.reject_dimension_inspection(length):
            jaxpr, _ = trace_jaxpr(_allow_symbolic_len(loglik), layout, table, resize_spec(spec, n, length))
    except Exception:  # as a comparison with the length does
        return False
    equations = list(jax_compat.walk_equations(jaxpr))
    sizes = [
        size for equation in equations for result in equation.outvars for size in jax_compat.get_aval(result).shape
    ]
    sizes += [equation.params["dim"] for equation in equations if equation.primitive.name == "dim_as_value"]
    return all(not jax.export.is_symbolic_dim(size) or size == length for size in sizes)


def is_same_at_lengths(
    loglik: Loglik,
    layout: ParameterLayout,
    table: ColumnTable,
    spec: ColumnSpec,
    traced: TracedLikelihood,
    lengths: Collection[int],
) -> bool:
    """Return whether `loglik`, whose rows are independent in `traced`, applies the same function at these lengths."""
    if len(lengths) > _MAX_CONCRETE_LENGTHS:
        # Entries of the data that are not columns can steer the function, and `traced` shows only one of its paths.
        is_cacheable = all(isinstance(entry, Column) for entry in table.entries.values())
        function_key = compute_function_key(loglik, layout, table) if is_cacheable else None
        key = function_key, traced.program
        if function_key is None or (is_ignored := _symbolic_results.get(key)) is None:
            _symbolic_results[key] = is_ignored = _is_length_ignored(loglik, layout, table, spec, traced.n)
        if is_ignored:
            return True
    return all(length == traced.n or trace_at_length(loglik, layout, table, spec, traced, length) for length in lengths)
