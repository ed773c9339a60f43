"""Trace the user's function with its current closure, and explain the errors that tracing raises."""

import linecache
import math
from collections.abc import Callable, Hashable
from contextlib import suppress
from pathlib import Path
from traceback import walk_tb
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.core import jax_compat
from mlejax.core.cache import BoundedCache
from mlejax.core.errors import InputError
from mlejax.core.jax_compat import JAX_DIRECTORY, Equation, Jaxpr
from mlejax.core.types import Array, HostArray, Loglik
from mlejax.inputs.columns import Column, widen_dtype
from mlejax.inputs.layout import ParameterLayout
from mlejax.inputs.table import ColumnTable
from mlejax.tracing.closure_key import compute_closure_key
from mlejax.tracing.derivative_rules import compute_rules_key, has_custom_rules
from mlejax.tracing.output_checks import (
    MEAN_MESSAGE,
    RECIPROCAL_TOLERANCE,
    Term,
    convert_to_contributions,
    find_common_factors,
    find_terms,
)
from mlejax.tracing.program import Program, build_program, intern_program, is_key
from mlejax.tracing.substitutions import substitute_functions

type ColumnSpec = Callable[[Column], tuple[tuple[int, ...], np.dtype]]  # the shape and dtype that a trace sees

LIKELIHOOD = "The likelihood"  # the default `name` of a traced function in error messages
_LIBRARY_DIRECTORIES = (JAX_DIRECTORY, str(Path(np.__file__).parent), str(Path(__file__).parents[1]))
_MEAN_SCALE_RATIO = 0.75  # with twice the rows, the constant factor of a mean is 0.5 times as large, and of a sum 1


class LeafConstant(NamedTuple):
    """One of a leaf's bounds, or its fixed value."""

    leaf: int
    position: int


class TracedLikelihood(NamedTuple):
    """A program from the leaves' free coordinates and `sources` to a vector of contributions.

    A source is a `Column`, a `LeafConstant`, or an array from the function's closure. Where the function returns
    a scalar, the contributions are the terms of its final sum, or else the total alone.
    """

    program: Program
    sources: tuple
    is_scalar: bool

    @property
    def n(self) -> int:
        """The number of contributions."""
        return self.program.get_shape(self.program.outputs[0])[0]

    @property
    def leaf_count(self) -> int:
        return len(self.program.inputs) - len(self.sources)

    @property
    def columns(self) -> list[Column]:
        return [source for source in self.sources if isinstance(source, Column)]

    def get_arrays(self, layout: ParameterLayout, get_values: Callable[[Column], Array]) -> list[Array]:
        """Return the array of each source."""

        def get_array(source: Column | LeafConstant | Array) -> Array:
            if isinstance(source, LeafConstant):
                return layout.constants[source.leaf][source.position]
            return get_values(source) if isinstance(source, Column) else source

        return [get_array(source) for source in self.sources]


class _EntryName(NamedTuple):
    """Replaces a column in a cached trace, so that the cache keeps no data alive."""

    name: Hashable


def get_column_spec(column: Column) -> tuple[tuple[int, ...], np.dtype]:
    return column.values.shape, widen_dtype(column.values.dtype)


def resize_spec(spec: ColumnSpec, row_count: int, new_row_count: int) -> ColumnSpec:
    """Return `spec` with `new_row_count` rows in each column that has `row_count`."""

    def get_resized_spec(column: Column) -> tuple[tuple[int, ...], np.dtype]:
        shape, dtype = spec(column)
        return ((new_row_count, *shape[1:]) if shape[:1] == (row_count,) else shape), dtype

    return get_resized_spec


_entry_names = BoundedCache(256)  # the entries of the data that a function read when it was last traced
_traces = BoundedCache(1024)


def _describe_entries(table: ColumnTable, names: tuple, spec: ColumnSpec) -> tuple | None:
    """Return all that tracing can learn about these entries, or None if that cannot be listed."""
    try:
        keys = tuple(spec(e) if isinstance(e, Column) else compute_closure_key(e) for e in map(table.get_entry, names))
    except InputError:
        return None
    return None if any(key is None for key in keys) else (names, keys)


def compute_function_key(loglik: Loglik, layout: ParameterLayout, table: ColumnTable) -> Hashable | None:
    """Return all that a trace depends on apart from the entries of the data, or None if that cannot be listed."""
    closure_key = None if layout.has_custom_nodes else compute_closure_key(loglik)
    return closure_key and (closure_key, layout.leaves, repr(table.tree), jax_compat.get_trace_context())


def trace_likelihood(
    loglik: Loglik,
    layout: ParameterLayout,
    table: ColumnTable,
    spec: ColumnSpec = get_column_spec,
    name: str = LIKELIHOOD,
) -> TracedLikelihood:
    """Trace `loglik`, giving each column that it reads the shape and dtype that `spec` returns.

    Any other function of the parameters and the data has a `name` for error messages, and may be a mean over rows.
    """
    if not callable(loglik):
        raise InputError("The first argument must be a function loglik(params, data).")
    if isinstance(loglik, jax.stages.Wrapped):
        loglik = loglik.__wrapped__  # type: ignore[attr-defined]
    if (key := compute_function_key(loglik, layout, table)) is None:
        return _trace_and_check(loglik, layout, table, spec, name)
    names = _entry_names.get(key)
    if names is not None and (cached := _traces.get((key, name, _describe_entries(table, names, spec)))):
        sources = tuple(table.get_entry(s.name) if type(s) is _EntryName else s for s in cached.sources)
        return cached._replace(sources=sources)
    recorder = ColumnTable(table.tree, table.get_entry)
    traced = _trace_and_check(loglik, layout, recorder, spec, name)
    _entry_names[key] = names = tuple(recorder.entries)
    has_side_effects = compute_function_key(loglik, layout, table) != key
    if not has_side_effects and (description := _describe_entries(table, names, spec)):
        placeholders = {id(entry): _EntryName(entry_name) for entry_name, entry in recorder.entries.items()}
        sources = tuple(placeholders.get(id(source), source) for source in traced.sources)
        _traces[key, name, description] = traced._replace(sources=sources)
    return traced


def _trace_and_check(
    loglik: Loglik, layout: ParameterLayout, table: ColumnTable, spec: ColumnSpec, name: str
) -> TracedLikelihood:
    try:
        program, sources = _trace_program(loglik, layout, table, spec)
        contributions, is_scalar = convert_to_contributions(program, len(layout.leaves))
    except InputError as error:
        if name != LIKELIHOOD and str(error).startswith(LIKELIHOOD):
            raise InputError(str(error).replace(LIKELIHOOD, name, 1)) from error.__cause__
        raise
    if name == LIKELIHOOD and (terms := _list_terms(program, sources)):
        is_mean = all(term.is_mean for term in terms)
        if not is_mean and all(term.is_mean or term.is_suspect for term in terms):  # 1/n, or a constant like it?
            row_count = max((spec(s)[0][:1] for s in sources if isinstance(s, Column)), default=()) or (0,)
            with suppress(Exception):  # the function need not accept another number of rows
                doubled = _trace_program(loglik, layout, table, resize_spec(spec, row_count[0], 2 * row_count[0]))
                pairs = zip(terms, _list_terms(*doubled), strict=True)
                is_mean = all(math.prod(b.factors) < _MEAN_SCALE_RATIO * math.prod(a.factors) for a, b in pairs)
        if is_mean:
            raise InputError(MEAN_MESSAGE)
    return TracedLikelihood(contributions, sources, is_scalar)


def _list_terms(program: Program, sources: tuple) -> tuple[Term, ...]:
    leaf_count = len(program.inputs) - len(sources)
    arrays = {v: s for v, s in zip(program.inputs[leaf_count:], sources, strict=True) if isinstance(s, np.ndarray)}
    scales = {v: _find_scale(array) for v, array in arrays.items() if array.size and np.isrealobj(array)}
    return find_terms(program, leaf_count, tuple((v, scale) for v, scale in scales.items() if scale is not None))


def _find_scale(array: HostArray) -> float | None:
    """Return the value of all the elements, or 1/n for n weights that sum to 1; else None."""
    if (array == array.flat[0]).all():
        return float(array.flat[0])
    return 1 / array.size if _is_normalised(array) else None


def _is_normalised(array: object) -> bool:
    """Return whether `array` is a host vector of weights that sum to 1, and not the indicator of one row."""
    if not isinstance(array, np.ndarray) or array.ndim != 1 or array.dtype.kind != "f":
        return False
    return math.isclose(array.sum(), 1, rel_tol=RECIPROCAL_TOLERANCE) and 0 <= array.min() <= array.max() < 1


def check_weight_columns(traced: TracedLikelihood) -> None:
    """Raise `InputError` if the likelihood is a mean because it is multiplied by a column that sums to 1."""
    for index in find_common_factors(traced.program):
        column = traced.sources[index - traced.leaf_count] if index >= traced.leaf_count else None
        if isinstance(column, Column) and _is_normalised(column.values):
            terms = _list_terms(traced.program, tuple(s.values if s is column else s for s in traced.sources))
            if terms and all(term.is_mean for term in terms):
                raise InputError(f"{MEAN_MESSAGE} Column '{column.name}' sums to 1; pass it as prob_weights= instead.")


def trace_jaxpr(
    loglik: Loglik, layout: ParameterLayout, table: ColumnTable, spec: ColumnSpec
) -> tuple[Jaxpr, dict[Hashable, Column]]:
    """Return the jaxpr of `loglik` as a function of the leaves' coordinates, and the columns that it read."""
    columns: dict[Hashable, Column] = {}

    def compute_contributions(*coordinates: jax.Array) -> Array:
        request, leaves = jax_compat.make_requester(), []

        def read_column(column: Column) -> Array:
            columns[column.name] = column
            return request(column.name, *spec(column))

        for i, (leaf, x) in enumerate(zip(layout.leaves, coordinates, strict=True)):
            size, count = (leaf.transform.size,), len(layout.constants[i])
            constants = tuple(request(LeafConstant(i, j), size, np.dtype(float)) for j in range(count))
            leaves.append(jax.lax.reshape(leaf.transform.compute_values(x, constants), leaf.transform.shape))
        return _check_result(loglik(layout.build_tree(leaves), table.build_data(read_column)))

    avals = [jax.ShapeDtypeStruct((leaf.transform.coordinate_count,), float) for leaf in layout.leaves]
    try:
        jaxpr = jax.make_jaxpr(compute_contributions)(*avals)
        if any(map(_can_be_stale, jax_compat.walk_equations(jaxpr))):
            with jax_compat.skip_trace_caches():
                jaxpr = jax.make_jaxpr(compute_contributions)(*avals)
    except InputError:
        raise
    except (TypeError, ValueError, IndexError, KeyError, AttributeError) as error:
        raise _explain_error(error, {name: spec(column)[0] for name, column in columns.items()}) from error
    return substitute_functions(jaxpr), columns


def _trace_program(
    loglik: Loglik, layout: ParameterLayout, table: ColumnTable, spec: ColumnSpec
) -> tuple[Program, tuple]:
    jaxpr, columns = trace_jaxpr(loglik, layout, table, spec)
    program, requests, constants = build_program(jaxpr)
    rules = compute_rules_key(program, len(layout.leaves)) if has_custom_rules(program) else None
    sources: list = [label if isinstance(label, LeafConstant) else columns[label] for label in requests]
    sources += [c if is_key(c) or isinstance(c, jax.core.Tracer) else np.array(c) for c in constants]
    return intern_program(program, rules), tuple(sources)


def _can_be_stale(equation: Equation) -> bool:
    """JAX caches the trace of a loop body, a branch or a jitted function, whatever has changed in its closure since."""
    name = equation.primitive.name
    if name == "select_n":  # `vmap` turns a `cond` into this
        return any(code.co_name in ("cond", "switch") for code in jax_compat.get_call_stack(equation))
    if name == "call_hi_primitive":
        return any(code.co_name == "custom_root" for code in jax_compat.get_call_stack(equation))
    bodies = [body for value in equation.params.values() for body in jax_compat.get_jaxprs(value)]
    is_users = any(not jax_compat.get_source(body).location.startswith(_LIBRARY_DIRECTORIES) for body in bodies)
    return name in ("scan", "while", "cond", "remat2") or is_users


def _check_result(result: object) -> Array:
    if not isinstance(result, jax.Array | np.ndarray | float | int):
        raise InputError(f"{LIKELIHOOD} must return an array with one value for each observation, not {result!r}.")
    if jnp.iscomplexobj(result):
        raise InputError(f"{LIKELIHOOD} returns complex numbers; it must be real.")
    return jnp.asarray(result, float)


def _explain_error(error: Exception, column_shapes: dict[Hashable, tuple[int, ...]]) -> InputError:
    """Return an InputError with the cause of `error`, the remedy and the line of the user's code."""
    if isinstance(error, jax.errors.TracerBoolConversionError):
        cause = (
            "uses Python's `if`, `and`, `or`, `max` or `min` on a parameter or a column. "
            "Use jnp.where(condition, a, b), `&`, `|`, jnp.maximum or jnp.minimum."
        )
    elif isinstance(error, jax.errors.NonConcreteBooleanIndexError):
        cause = "selects rows with a mask, as in y[y > 0]. Keep every row and use jnp.where(mask, a, 0)."
    elif isinstance(error, jax.errors.TracerArrayConversionError):
        cause = (
            "applies NumPy or SciPy to a parameter or a column. Use jax.numpy (jnp) and jax.scipy "
            "instead; to index a NumPy array by a column, wrap the array in jnp.asarray."
        )
    elif isinstance(error, jax.errors.ConcretizationTypeError | jax.errors.TracerIntegerConversionError):
        cause = (
            "needs a plain Python number, as `math`, `float` and array sizes do, where it has a "
            "parameter or a column. Use jax.numpy (jnp), and compute sizes before the fit."
        )
    else:
        cause = f"raised {type(error).__name__}: {error}"
        if len({shape[:1] for shape in column_shapes.values() if shape}) > 1 and "shape" in str(error):
            cause += "\nThe columns' lengths differ, and those of one table must match."
        if column_shapes:
            shapes = ", ".join(f"'{name}' of shape {shape}" for name, shape in column_shapes.items())
            cause += f"\nIt had read {shapes}."
    frames = [(frame.f_code.co_filename, line) for frame, line in walk_tb(error.__traceback__)]
    for filename, line in [frame for frame in frames if not frame[0].startswith(_LIBRARY_DIRECTORIES)][-1:]:
        cause += f"\n  {Path(filename).name}, line {line}: {linecache.getline(filename, line).strip()}"
    return InputError(f"{LIKELIHOOD} {cause}")
