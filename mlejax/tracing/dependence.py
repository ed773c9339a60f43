"""Which elements of a program's result depend on a missing value or on an index that is out of range.

The program is evaluated with a dependence code beside each element of each variable. A result element takes the
largest code of the operand elements that it is computed from. A code is cleared only where the result provably does
not depend on the operand: in the branch that `where` does not select, in a product with a zero that is not a
parameter, in `False & x` and `True | x`, and in the user's own test of a NaN.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mlejax.core.jax_compat import count_loop_operands
from mlejax.core.namespace import get_namespace
from mlejax.core.types import Array
from mlejax.tracing import index_checks, primitives
from mlejax.tracing.program import INLINED, Op, Program, flatten_closed_jaxpr

# The codes of valid elements say what they depend on. BRANCH is a piecewise constant function of the parameters.
CONSTANT, DATA, BRANCH, PARAMETER = range(4)
# An error code is `rank * _RANK_UNIT + offset`. The offset decreases with the row, so the first row takes precedence,
# and is 0 where the row is unknown. Codes stay below 2**53, so float64 holds them exactly.
_RANK_UNIT = 2**36
_INDEX_ERROR = _RANK_UNIT  # rank 1; a missing value in source i has rank 2 + i
_UNFILLED = 2**15 * _RANK_UNIT  # added where the program sees the NaN itself, which a zero factor does not remove

# The functions with which the user's code tests a value for NaN. `jnp.isnan` and `jnp.isfinite` leave no caller.
_NAN_TESTS = frozenset(
    {"", "_operator_eq", "_operator_ne", "eq", "is_finite", "isfinite", "isnan", "nan_to_num", "ne"}
    | {name for name in dir(jnp) if name.startswith("nan")}
)
# The functions with which the user's code multiplies, compares or selects, besides the operators.
_USER_LEVEL_CALLERS = frozenset({"", INLINED, "average", "multiply", "power", "select", "where"})
# For each operand, the value that determines the result whatever the other operand is.
_ABSORBING_VALUES = {"mul": (0, 0), "pow": (None, 0), "and": (False, False), "or": (True, True)}


class InputKinds(NamedTuple):
    """What the inputs of a program are. The inputs after the first `leaf_count` are its sources, counted from 0."""

    leaf_count: int
    columns: tuple[int, ...]  # the sources that are data
    missing: tuple[int, ...]  # the columns that may hold NaN; they are passed as floats, whatever the program's dtype


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Coded:
    """A value, whose elements' codes are the maximum of `floor` and of `arrays`, which broadcast against it.

    The maximum is taken only when it is needed, so most operations add nothing to the compiled program.
    """

    value: Array
    arrays: tuple[jax.Array, ...] = ()
    floor: int = field(default=CONSTANT, metadata={"static": True})

    @property
    def codes(self) -> jax.Array:
        """The code of each element."""
        return jnp.broadcast_to(reduce(jnp.maximum, self.arrays, np.int64(self.floor)), jnp.shape(self.value))

    def has_codes_of(self, other: Coded) -> bool:
        """Return whether each element that is invalid in `other` is known to be invalid in this value too."""
        return {*map(id, other.arrays)} <= {*map(id, self.arrays)}


def decode_errors(codes: Array) -> tuple[Array, Array]:
    """Return the source of the missing value (-1 for an index error) and its row (-1 if unknown), for nonzero codes."""
    rank, offset = divmod(codes.astype(int) % _UNFILLED, _RANK_UNIT)
    return rank - 2, (_RANK_UNIT - offset) % _RANK_UNIT - 1


def _encode_rows(base: int, shape: tuple[int, ...]) -> int | jax.Array:
    """Return the error code `base` with each element's row."""
    return base + _RANK_UNIT - 1 - (lax.broadcasted_iota(int, shape, 0) if shape else 0)


def fill_missing(values: Array, axis: int = 0) -> Array:
    """Replace each NaN by the first finite value along `axis`, or by 1 if there is none.

    This keeps the derivatives finite where a NaN is masked. `compute_error_codes` proves that the value has no effect.
    """
    xp = get_namespace(values)
    if values.ndim <= axis:
        return xp.where(xp.isnan(values), 1, values)
    first = xp.take_along_axis(values, xp.isfinite(values).argmax(axis, keepdims=True), axis)
    return xp.where(xp.isnan(values), xp.where(xp.isfinite(first), first, 1), values)


def _is_nan_test(op: Op) -> bool:
    if op.caller not in _NAN_TESTS or op.name not in primitives.COMPARISONS:
        return False
    is_self_comparison = op.name in ("eq", "ne") and op.inputs[0] == op.inputs[1]
    return is_self_comparison or op.name == "is_finite" or op.caller == "nan_to_num"


@lru_cache(maxsize=1024)
def is_tested_for_nan(program: Program, variable: int) -> bool:
    """Return whether a NaN in this input can reach a test that the user wrote. Such an input is not filled."""
    return _find_nan_carriers(program, frozenset([variable])) is None


def _find_nan_carriers(program: Program, inputs: frozenset[int]) -> set[int] | None:
    """Return the variables that a NaN in `inputs` can reach, or None if it can reach a test."""
    carriers = set(inputs)
    for op in program.ops:
        if carriers.isdisjoint(op.inputs):
            continue
        if _is_nan_test(op):
            return None
        for body in () if op.is_library else op.bodies:
            pairs = zip(reversed(op.inputs), reversed(body.inputs), strict=False)
            seeds = frozenset(inner for outer, inner in pairs if outer in carriers)
            if (reached := _find_nan_carriers(body, seeds)) is None:
                return None
            if op.name in ("scan", "while") and body is op.bodies[-1]:  # a result is an input of the next iteration
                shapes = {body.get_shape(v) for v in body.outputs if v in reached}
                constant_count, carry_count = count_loop_operands(op.name, op.params)
                carried = body.inputs[constant_count:][:carry_count]
                if _find_nan_carriers(body, frozenset(v for v in carried if body.get_shape(v) in shapes)) is None:
                    return None
        carriers.update(v for v in op.outputs if jnp.issubdtype(program.avals[v].dtype, jnp.inexact))
    return carriers


def compute_error_codes(program: Program, kinds: InputKinds, arguments: Sequence[Array]) -> jax.Array:
    """Return a code for each element of the program's first result: 0 if it is valid, else see `decode_errors`.

    It can be traced. `arguments` are the program's inputs, with NaN for the missing values.
    """
    inputs = [Coded(leaf, floor=PARAMETER) for leaf in arguments[: kinds.leaf_count]]
    for source, value in enumerate(arguments[kinds.leaf_count :]):
        arrays: tuple[jax.Array, ...] = ()
        if source in kinds.missing:
            variable = program.inputs[kinds.leaf_count + source]
            is_tested = is_tested_for_nan(program, variable)
            error = _encode_rows((2 + source) * _RANK_UNIT + is_tested * _UNFILLED, jnp.shape(value))
            arrays = (jnp.isnan(value) * error,)
            value = value if is_tested else fill_missing(value).astype(program.avals[variable].dtype)
        inputs.append(Coded(value, arrays, DATA if source in kinds.columns else CONSTANT))
    return _propagate_errors(program, inputs)


def find_largest_tags(
    program: Program, leaf_count: int, tagged_sources: Sequence[int], arguments: Sequence[Array], tags: Array
) -> jax.Array:
    """Return, for each element of the first result, the largest of `tags` among the rows that it depends on, or -1.

    `tags` has a non-negative integer for each row of `tagged_sources`. They propagate as missing values do.
    """
    inputs = [Coded(leaf, floor=PARAMETER) for leaf in arguments[:leaf_count]]
    for source, value in enumerate(arguments[leaf_count:]):
        codes = (2 * _RANK_UNIT + tags).reshape(-1, *[1] * (jnp.ndim(value) - 1))
        inputs.append(Coded(value, (codes,) if source in tagged_sources else (), DATA))
    return jnp.maximum(_propagate_errors(program, inputs) - 2 * _RANK_UNIT, -1)


def _propagate_errors(program: Program, inputs: Sequence[Coded]) -> jax.Array:
    codes = _run(program, inputs)[0].codes
    if not primitives.MUTATIONS.isdisjoint(program.op_names):  # references are not followed, so nothing is masked
        codes = reduce(jnp.maximum, (_broadcast_maximum(item, 0, codes.shape) for item in inputs), codes)
    return jnp.where(codes < _INDEX_ERROR, 0, codes)


def _run(program: Program, inputs: Sequence[Coded]) -> list[Coded]:
    variables = {v: Coded(value) for v, value in program.literals.items()}
    variables.update(zip(program.inputs, inputs, strict=True))
    varying = program.find_dependents(v for v in program.inputs if variables[v].floor == PARAMETER)
    for op in program.ops:
        results = _apply(program, op, [variables[v] for v in op.inputs])
        for tested in _find_tested_variables(program, op, varying):
            results = [_clear_missing(results[0], jnp.isnan(variables[tested].value))]
        variables.update(zip(op.outputs, results, strict=True))
    return [variables[v] for v in program.outputs]


def _find_tested_variables(program: Program, op: Op, varying: set[int]) -> list[int]:
    """Return the variables whose missing values `op` tests; `varying` are those that depend on the parameters.

    A test of the residual `y - mean` tests `y`. A test of another function of the parameters, such as the
    log-likelihood itself, guards against numerical failure and says nothing about the data.
    """
    if not _is_nan_test(op):
        return []
    producer = program.producers.get(op.inputs[0])
    is_residual = op.inputs[0] in varying and producer is not None and producer.name in ("add", "sub")
    return [v for v in (producer.inputs if producer and is_residual else op.inputs[:1]) if v not in varying]


def _clear_missing(result: Coded, is_missing: jax.Array) -> Coded:
    if not result.arrays:
        return result
    return Coded(result.value, (jnp.where(is_missing & (result.codes >= _INDEX_ERROR), DATA, result.codes),))


def _apply(program: Program, op: Op, operands: list[Coded]) -> list[Coded]:
    may_be_invalid = index_checks.is_indexing(program, op) or any(operand.arrays for operand in operands)
    is_elementwise = op.name in primitives.ELEMENTWISE or (op.is_library and _is_elementwise(op.bodies[0]))
    has_body = not is_elementwise and (op.name in _BODY_RULES or op.is_custom or op.is_library)
    if has_body and (may_be_invalid or (not op.is_library and any(map(index_checks.has_indexing, op.bodies)))):
        return _BODY_RULES.get(op.name, _run_call)(op, operands)
    values = op.bind(*(operand.value for operand in operands))
    if op.name in primitives.ELEMENTWISE:
        return [_apply_elementwise(program, op, operands, values[0])]
    if is_elementwise or not may_be_invalid:
        return [_combine(value, operands) for value in values]
    codes = _RULES.get(op.name, _propagate_to_all)(op, operands, [program.get_shape(v) for v in op.outputs])
    return [Coded(value, (code,)) for value, code in zip(values, codes, strict=True)]


@lru_cache(maxsize=256)
def _is_elementwise(program: Program) -> bool:
    """Return whether each result element depends only on the input elements at the same index."""
    from_inputs = program.find_dependents(v for v in program.inputs if program.get_shape(v))
    return all(
        op.name in primitives.ELEMENTWISE
        or from_inputs.isdisjoint(op.inputs)
        or (op.is_library and _is_elementwise(op.bodies[0]))
        for op in program.ops
    )


def _combine(value: Array, operands: Sequence[Coded], *arrays: jax.Array) -> Coded:
    """Return `value` with the largest of the operands' codes and `arrays`, element by element."""
    distinct = {id(array): array for operand in operands for array in operand.arrays}
    return Coded(value, (*distinct.values(), *arrays), max((operand.floor for operand in operands), default=CONSTANT))


def _apply_elementwise(program: Program, op: Op, operands: list[Coded], value: Array) -> Coded:
    result = _combine(value, operands)
    is_user_level = op.caller in _USER_LEVEL_CALLERS or op.caller.startswith("_operator_")
    if op.name == "select_n":
        selector, *cases = operands
        if not selector.has_codes_of(result) or (is_user_level and selector.floor < result.floor):
            result = _combine(value, [selector], lax.select_n(selector.value, *(case.codes for case in cases)))
    elif op.name in _ABSORBING_VALUES and (jax.typeof(value).dtype == np.bool_ or (is_user_level and op.name != "or")):
        result = _absorb(op, operands, result)
    if op.name in primitives.COMPARISONS and is_user_level:
        arrays = tuple(jnp.where(array == PARAMETER, BRANCH, array) for array in result.arrays)
        result = Coded(value, arrays, min(result.floor, BRANCH))
    if index_checks.is_indexing(program, op):
        is_invalid = index_checks.find_invalid_elements(program, op, [operand.value for operand in operands])
        if op.name == "select_n" and op.caller != "select_n":  # a constant negative index keeps NumPy's meaning
            is_invalid &= operands[1].codes != CONSTANT
        result = _combine(value, [result], is_invalid * _INDEX_ERROR)
    return result


def _absorb(op: Op, operands: list[Coded], result: Coded) -> Coded:
    """Return `result` with an operand's code wherever that operand alone determines it."""
    for operand, absorbing_value in zip(operands, _ABSORBING_VALUES[op.name], strict=True):
        is_known = not isinstance(operand.value, jax.Array)
        if (
            absorbing_value is None
            or operand.floor == PARAMETER
            or (is_known and not np.any(operand.value == absorbing_value))
        ):
            continue
        if not operand.has_codes_of(result) or (op.name == "mul" and operand.floor < result.floor):
            is_masked = (operand.value == absorbing_value) & (operand.codes < PARAMETER)
            is_masked &= result.codes < _UNFILLED if op.name == "mul" else True
            result = Coded(result.value, (jnp.where(is_masked, operand.codes, result.codes),))
    return result


def _reduce(codes: jax.Array, axes: Sequence[int], keepdims: bool = False) -> jax.Array:
    return jnp.max(codes, tuple(axes), keepdims=keepdims, initial=CONSTANT)


def _broadcast_maximum(operand: Coded, batch_rank: int, shape: tuple[int, ...]) -> jax.Array:
    """Return the largest code of each batch element, for all of its elements in a result of this shape."""
    codes = _reduce(operand.codes, range(batch_rank, jnp.ndim(operand.value)))
    return lax.broadcast_in_dim(codes, shape, tuple(range(batch_rank)))


# Each rule returns the codes of the results, given the operation, its operands and the results' shapes.
type Shapes = list[tuple[int, ...]]


def _propagate_to_all(op: Op, operands: list[Coded], shapes: Shapes) -> list[jax.Array]:
    batch_rank = 0
    if op.name in primitives.FACTORISATIONS:
        batch_rank = jnp.ndim(operands[0].value) - 2
    elif op.name == "bitcast_convert_type":
        batch_rank = min(jnp.ndim(operands[0].value), len(shapes[0]))
    return [
        reduce(jnp.maximum, (_broadcast_maximum(operand, batch_rank, shape) for operand in operands))
        for shape in shapes
    ]


def _propagate_rearrangement(op: Op, operands: list[Coded], shapes: Shapes) -> list[jax.Array]:
    return [*op.bind(*(operand.codes for operand in operands))]


def _propagate_reduction(op: Op, operands: list[Coded], shapes: Shapes) -> list[jax.Array]:
    return [_reduce(operands[0].codes, op.params["axes"])]


def _propagate_cumulative(op: Op, operands: list[Coded], shapes: Shapes) -> list[jax.Array]:
    return [lax.cummax(operands[0].codes, op.params["axis"], op.params["reverse"])]


def _propagate_window(op: Op, operands: list[Coded], shapes: Shapes) -> list[jax.Array]:
    return [lax.reduce_window_max_p.bind(operands[0].codes, **op.params)]


def _propagate_convolution(op: Op, operands: list[Coded], shapes: Shapes) -> list[jax.Array]:
    codes = [operand.codes for operand in operands]
    ones = [jnp.ones_like(operand.value) for operand in operands]
    is_invalid = [(code >= _INDEX_ERROR) * one for code, one in zip(codes, ones, strict=True)]
    count = op.bind(is_invalid[0], ones[1])[0] + op.bind(ones[0], is_invalid[1])[0]
    code = jnp.maximum(*map(jnp.max, codes))
    return [jnp.where(abs(count) > 0.5, code, jnp.minimum(code, PARAMETER))]


def _propagate_placement(op: Op, operands: list[Coded], shapes: Shapes) -> list[jax.Array]:
    return [operand.codes for operand in operands]


def _propagate_sort(op: Op, operands: list[Coded], shapes: Shapes) -> list[jax.Array]:
    codes = reduce(jnp.maximum, (operand.codes for operand in operands))
    return [_reduce(codes, [op.params["dimension"]], True)] * len(shapes)


def _propagate_search(op: Op, operands: list[Coded], shapes: Shapes) -> list[jax.Array]:
    if jnp.ndim(operands[0].value) > 1:
        return _propagate_to_all(op, operands, shapes)
    return [jnp.maximum(_broadcast_maximum(operands[0], 0, shapes[0]), operands[1].codes)]


def _propagate_triangular_solve(op: Op, operands: list[Coded], shapes: Shapes) -> list[jax.Array]:
    matrix, right_side = operands
    batch_rank = jnp.ndim(matrix.value) - 2
    solved_axis = batch_rank if op.params["left_side"] else len(shapes[0]) - 1
    return [
        jnp.maximum(_broadcast_maximum(matrix, batch_rank, shapes[0]), _reduce(right_side.codes, [solved_axis], True))
    ]


def _propagate_dot(op: Op, operands: list[Coded], shapes: Shapes) -> list[jax.Array]:
    contracted, batched = dimension_numbers = op.params["dimension_numbers"]
    batch_rank, first_free_axis, codes = len(batched[0]), len(batched[0]), []
    for operand, contracted_axes, batch_axes in zip(operands, contracted, batched, strict=True):
        free_axes = [axis for axis in range(jnp.ndim(operand.value)) if axis not in (*contracted_axes, *batch_axes)]
        reordered = operand.codes.transpose(*batch_axes, *free_axes, *contracted_axes)
        reduced = _reduce(reordered, range(batch_rank + len(free_axes), reordered.ndim))
        result_axes = (*range(batch_rank), *range(first_free_axis, first_free_axis + len(free_axes)))
        codes.append(lax.broadcast_in_dim(reduced, shapes[0], result_axes))
        first_free_axis += len(free_axes)
    code = jnp.maximum(*codes)
    if any(operand.floor == PARAMETER for operand in operands):
        return [code]
    # An invalid element reaches the result only in a term whose other factor is not a zero of the data.
    is_invalid = [1.0 * (operand.codes >= _INDEX_ERROR) for operand in operands]
    is_nonzero = [1.0 * ((operand.value != 0) | (operand.codes >= PARAMETER)) for operand in operands]
    count = lax.dot_general(is_invalid[0], is_nonzero[1], dimension_numbers)
    count += lax.dot_general(is_nonzero[0], is_invalid[1], dimension_numbers)
    return [jnp.where((count > 0) | (code >= _UNFILLED), code, jnp.minimum(code, PARAMETER))]


def _get_index_codes(op: Op, operands: list[Coded], error: int | jax.Array = _INDEX_ERROR) -> jax.Array:
    """Return the code of each index vector of a gather or a scatter."""
    indices = operands[1].codes
    is_out_of_range = index_checks.find_out_of_range(op, [operand.value for operand in operands])
    return jnp.maximum(_reduce(indices, [indices.ndim - 1]), is_out_of_range * error)


def _propagate_gather(op: Op, operands: list[Coded], shapes: Shapes) -> list[jax.Array]:
    (array, indices), numbers = operands, op.params["dimension_numbers"]
    codes: jax.Array | int = array.floor
    if array.arrays:
        codes = lax.gather(array.codes, indices.value, numbers, op.params["slice_sizes"], mode="clip")
    index_axes = tuple(axis for axis in range(len(shapes[0])) if axis not in numbers.offset_dims)
    return [jnp.maximum(codes, lax.broadcast_in_dim(_get_index_codes(op, operands), shapes[0], index_axes))]


def _propagate_scatter(op: Op, operands: list[Coded], shapes: Shapes) -> list[jax.Array]:
    (array, indices, updates), numbers = operands, op.params["dimension_numbers"]
    codes = array.codes
    if op.name == "scatter" and not op.bodies:  # an assignment discards the elements that it overwrites
        codes = lax.scatter(codes, indices.value, jnp.zeros_like(updates.codes), numbers, mode="drop")
    codes = lax.scatter_max(codes, indices.value, updates.codes, numbers, mode=op.params["mode"])
    # An invalid index could have been meant for any element of its batch.
    pairs = sorted(zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True))
    array_axes, index_axes = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    index_codes = _get_index_codes(op, operands, _encode_rows(_INDEX_ERROR, indices.value.shape[:-1]))
    index_codes = jnp.moveaxis(index_codes, index_axes, range(len(pairs)))
    index_codes = _reduce(index_codes, range(len(pairs), index_codes.ndim))
    return [jnp.maximum(codes, lax.broadcast_in_dim(index_codes, shapes[0], array_axes))]


def _propagate_dynamic_slice(op: Op, operands: list[Coded], shapes: Shapes) -> list[jax.Array]:
    array_count = 1 if op.name == "dynamic_slice" else 2
    arrays, starts = operands[:array_count], operands[array_count:]
    (codes,) = op.bind(*(array.codes for array in arrays), *(start.value for start in starts))
    is_out_of_range = index_checks.find_out_of_range(op, [operand.value for operand in operands])
    return [reduce(jnp.maximum, (start.codes for start in starts), jnp.maximum(codes, is_out_of_range * _INDEX_ERROR))]


_RULES: dict[str, Callable[[Op, list[Coded], Shapes], list[jax.Array]]] = {
    **dict.fromkeys(primitives.REARRANGEMENTS, _propagate_rearrangement),
    **dict.fromkeys(primitives.REDUCTIONS, _propagate_reduction),
    **dict.fromkeys(primitives.CUMULATIVE, _propagate_cumulative),
    **dict.fromkeys(primitives.SCATTERS, _propagate_scatter),
    **dict.fromkeys(primitives.WINDOW_REDUCTIONS, _propagate_window),
    **dict.fromkeys(primitives.PLACEMENTS, _propagate_placement),
    "conv_general_dilated": _propagate_convolution,
    "dot_general": _propagate_dot,
    "dynamic_slice": _propagate_dynamic_slice,
    "dynamic_update_slice": _propagate_dynamic_slice,
    "gather": _propagate_gather,
    "searchsorted": _propagate_search,
    "sort": _propagate_sort,
    "triangular_solve": _propagate_triangular_solve,
}


# Operations with bodies are run again with the codes as further operands and results.


def _materialise(items: Sequence[Coded]) -> list[Coded]:
    return [Coded(item.value, (item.codes,)) for item in items]


def _run_call(op: Op, operands: list[Coded]) -> list[Coded]:
    return _run(op.bodies[0], operands)


def _run_linear_solve(op: Op, operands: list[Coded]) -> list[Coded]:
    counts = op.params["const_lengths"]
    first = counts.matvec + counts.vecmat
    body = flatten_closed_jaxpr(op.params["jaxprs"].solve, op.callers)
    return _run(body, [*operands[first : first + counts.solve], *operands[sum(counts) :]])


def _run_cond(op: Op, operands: list[Coded]) -> list[Coded]:
    def run_branch(body: Program) -> list[Coded]:
        return _materialise(_run(body, operands[1:]))

    if op.params.get("branches_platforms"):  # the branches are equivalent, and the last runs on any platform
        return run_branch(op.bodies[-1])
    results = lax.switch(operands[0].value, [partial(run_branch, body) for body in op.bodies])
    return [_combine(result.value, [result, operands[0]]) for result in results]


def _run_scan(op: Op, operands: list[Coded]) -> list[Coded]:
    constant_count, carry_count = count_loop_operands(op.name, op.params)
    constants, variables = operands[:constant_count], _materialise(operands[constant_count:])

    def run_iteration(carry: list[Coded], rows: list[Coded]) -> tuple[list[Coded], list[Coded]]:
        results = _materialise(_run(op.bodies[0], [*constants, *carry, *rows]))
        return results[:carry_count], results[carry_count:]

    carry, stacked = lax.scan(
        run_iteration, variables[:carry_count], variables[carry_count:], op.params["length"], op.params["reverse"]
    )
    return [*carry, *stacked]


def _run_while(op: Op, operands: list[Coded]) -> list[Coded]:
    """Under `vmap` the condition has a batch axis, and the members that have finished keep their carry."""
    condition, body = op.bodies
    first, last = op.params["cond_nconsts"], op.params["cond_nconsts"] + op.params["body_nconsts"]

    def evaluate_condition(carry: list[Coded], earlier: Sequence[Coded]) -> tuple[list[Coded], Coded]:
        (is_running,) = _run(condition, [*operands[:first], *carry])
        return carry, _materialise([_combine(is_running.value, [is_running, *earlier])])[0]

    def run_iteration(state: tuple[list[Coded], Coded]) -> tuple[list[Coded], Coded]:
        carry, is_running = state
        results = _materialise(_run(body, [*operands[first:last], *carry]))
        select_running = lambda new, old: lax.select(_broadcast_batch(is_running.value, new), new, old)  # noqa: E731
        return evaluate_condition(jax.tree.map(select_running, results, carry), [is_running])

    state = evaluate_condition(_materialise(operands[last:]), [])
    carry, is_running = lax.while_loop(lambda state: jnp.any(state[1].value), run_iteration, state)
    return [_combine(item.value, [item], _broadcast_batch(is_running.codes, item.value)) for item in carry]


def _broadcast_batch(batch: jax.Array, like: Array) -> jax.Array:
    return lax.broadcast_in_dim(batch, np.shape(like), tuple(range(jnp.ndim(batch))))


_BODY_RULES: dict[str, Callable[[Op, list[Coded]], list[Coded]]] = {
    "cond": _run_cond,
    "custom_linear_solve": _run_linear_solve,
    "scan": _run_scan,
    "while": _run_while,
}
