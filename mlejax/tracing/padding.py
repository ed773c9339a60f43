"""One program for data of several lengths, where the rows interact: the data are padded at the end and masked.

A trace at a length of `padding` rows more is compared with the trace at each length that it is to serve. They must be
the same but for the size of each array's row axis, which differs by `padding`, and for scalars such as 1/n. Each
operation along a row axis must have a rule here; whatever has none fails the proof.

The padded program keeps one invariant: along a row axis, the leading elements are those of the shorter trace, and the
padding repeats the first element. So the padding has a finite derivative wherever the first row has.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mlejax.core.jax_compat import count_loop_operands
from mlejax.tracing import primitives
from mlejax.tracing.derivative_rules import has_custom_rules
from mlejax.tracing.program import Op, Program, flatten_closed_jaxpr, intern_program
from mlejax.tracing.row_independence import RowAxes, is_row_preserving_at_sizes

_SHAPE_SETTINGS = {"length", "limit_indices", "new_sizes", "shape", "slice_sizes"}  # the arrays' shapes imply these
_IDENTITIES = {
    "reduce_and": True,
    "reduce_max": -np.inf,
    "reduce_min": np.inf,
    "reduce_or": False,
    "reduce_prod": 1,
    "reduce_sum": 0,
}


class PaddingRule(NamedTuple):
    """What an operation needs to keep the invariant."""

    fill_value: float | None = None  # replaces the padding of its operands
    resets_padding: bool = False  # whether the padding of its results must be replaced by their first element
    replacement: Callable[..., list[jax.Array]] | None = None  # runs instead, as `replacement(op, padding, *operands)`


class PaddingPlan(NamedTuple):
    """The result of the proof for one pair of traces."""

    axes: tuple[tuple[int, int], ...]  # each variable that has a row axis, with that axis
    rules: tuple[PaddingRule, ...]  # one for each operation


def prove_padding(padded: Program, program: Program, padding: int) -> PaddingPlan | None:
    """Return how `padded`, traced with `padding` more rows, computes `program`; or None if that is not proved."""

    def get_structure(traced: Program) -> tuple:
        ops = [(op.name, op.inputs, op.outputs, len(op.bodies), op.caller) for op in traced.ops]
        return traced.inputs, traced.outputs, traced.literals.keys(), ops

    if get_structure(padded) != get_structure(program) or has_custom_rules(padded):
        return None
    axes: RowAxes = {}
    for variable in (*padded.inputs, *padded.literals, *padded.producers):
        longer, shorter = padded.avals[variable], program.avals[variable]
        if (longer.dtype, longer.ndim) != (shorter.dtype, shorter.ndim):
            return None
        if differing := [axis for axis, size in enumerate(longer.shape) if size != shorter.shape[axis]]:
            axes[variable] = axis = differing[0]
            # An axis of size 1 broadcasts, so no proof covers it.
            if len(differing) > 1 or not 1 < shorter.shape[axis] == longer.shape[axis] - padding:
                return None
    pairs = zip(padded.ops, program.ops, strict=True)
    rules = tuple(_choose_rule(padded, program, op, shorter_op, axes, padding) for op, shorter_op in pairs)
    return None if None in rules else PaddingPlan(tuple(axes.items()), rules)  # type: ignore[arg-type]


def _choose_rule(
    padded: Program, shorter: Program, op: Op, shorter_op: Op, axes: RowAxes, padding: int
) -> PaddingRule | None:
    changed = {label for (label, a), (_, b) in zip(op.settings, shorter_op.settings, strict=True) if a != b}
    sizes = {padded.get_shape(variable)[axes[variable]] for variable in (*op.inputs, *op.outputs) if variable in axes}
    params, axis = op.params, axes.get(op.inputs[0]) if op.inputs else None
    if not sizes and not changed:
        return PaddingRule() if op.bodies == shorter_op.bodies else None
    if op.name == "slice" and axis is not None and changed == {"start_indices", "limit_indices"}:
        shifts = np.subtract(params["start_indices"], shorter_op.params["start_indices"])
        is_tail = (shifts == padding * (np.arange(len(shifts)) == axis)).all() and op.outputs[0] not in axes
        is_contiguous = set(params["strides"] or [1]) == {1}
        return PaddingRule(replacement=_TailSlice(axis)) if is_tail and is_contiguous else None
    if not changed <= _SHAPE_SETTINGS:
        return None
    if op.name == "scan" and "length" in changed:
        is_causal = not params["reverse"] and params["length"] - shorter_op.params["length"] == padding
        return PaddingRule(replacement=_scan_rows) if is_causal and _is_row_scan(op, shorter_op, axes) else None
    if len(sizes) == 1 and is_row_preserving_at_sizes(padded, op, shorter_op, axes, (min(sizes), min(sizes) - padding)):
        return PaddingRule()
    result_axis = axes.get(op.outputs[0]) if op.outputs else None
    match op.name:
        case "iota":
            is_known = True
        case "slice":
            is_known = axis is not None and (params["strides"] is None or params["strides"][axis] == 1)
            is_known &= result_axis in (axis, None)
        case "concatenate":
            is_known = params["dimension"] == result_axis and axes.keys().isdisjoint(op.inputs[:-1])
        case "pad":
            is_known = axis is not None and not any(params["padding_config"][axis][1:])
        case "cumsum" if params["reverse"]:
            return PaddingRule(fill_value=0, resets_padding=True)
        case name if name in primitives.CUMULATIVE:
            is_known = not params["reverse"]
        case name if name in primitives.SCATTERS:
            is_known = (
                axis is not None
                and axes.keys().isdisjoint(op.inputs[1:])
                and _is_fixed_row_update(shorter, shorter_op, axis)
            )
        case "gather" if axis is not None and axis in params["dimension_numbers"].collapsed_slice_dims:
            indexed_axis = params["dimension_numbers"].start_index_map[0]
            is_known = len(sizes) == 1 and indexed_axis == axis and _is_row_index(padded, op.inputs[1], axes)
        case "library logsumexp_impl" if len(op.inputs) == 1 and result_axis is None:
            return PaddingRule(fill_value=-np.inf)
        case "dot_general":
            return PaddingRule(fill_value=0) if result_axis is None else None
        case name if name in _IDENTITIES:
            has_identity = name == "reduce_sum" or padded.avals[op.inputs[0]].dtype.kind == (
                "b" if isinstance(_IDENTITIES[name], bool) else "f"
            )
            return PaddingRule(fill_value=_IDENTITIES[name]) if has_identity else None
        case _:
            is_known = False
    return PaddingRule(resets_padding=True) if is_known else None


def _is_fixed_row_update(program: Program, op: Op, axis: int) -> bool:
    """Return whether a scatter writes one row, whose index is a literal within range, as y.at[0].set(0) does."""
    numbers, producer = op.params["dimension_numbers"], program.producers.get(op.inputs[1])
    if not (producer and producer.name == "broadcast_in_dim" and numbers.scatter_dims_to_operand_dims == (axis,)):
        return False
    index = program.literals.get(producer.inputs[0], -1)
    return axis in numbers.inserted_window_dims and 0 <= int(index) < program.get_shape(op.inputs[0])[axis]


def _is_row_index(program: Program, variable: int, axes: RowAxes) -> bool:
    """Return whether the first component of an index is `arange(n)`, as in a[arange(n), choice]."""
    op = program.producers.get(variable)
    if op is None or variable not in axes:
        return False
    if op.name == "select_n":  # JAX wraps a negative index, and this one has none
        test = program.producers.get(op.inputs[0])
        is_wrap = test is not None and test.name == "lt" and test.inputs[0] == op.inputs[1]
        is_wrap = is_wrap and np.array_equal(program.literals.get(test.inputs[1], 1), 0)  # type: ignore[union-attr]
        return is_wrap and _is_row_index(program, op.inputs[1], axes)
    if op.name == "concatenate" and not axes[variable] < op.params["dimension"] == program.avals[variable].ndim - 1:
        return False
    if op.name in ("broadcast_in_dim", "concatenate", "convert_element_type"):
        return _is_row_index(program, op.inputs[0], axes)
    return op.name == "iota" and op.params["dimension"] == axes[variable]


def _is_row_scan(op: Op, shorter_op: Op, axes: RowAxes) -> bool:
    """Return whether each step of a scan sees one row, and otherwise nothing that changes with the length."""
    body, shapes = op.bodies[0], (len(op.inputs), len(op.outputs))
    is_same_body = op.bodies == shorter_op.bodies and (len(body.inputs), len(body.outputs)) == shapes
    return is_same_body and axes.keys().isdisjoint(op.inputs[: sum(count_loop_operands(op.name, op.params))])


def _scan_rows(op: Op, padding: jax.Array, *operands: jax.Array) -> list[jax.Array]:
    """Run a scan in which each step of the padding repeats the first step, and leaves the carry as it is."""
    constant_count, carry_count = count_loop_operands(op.name, op.params)
    constants, initial = operands[:constant_count], operands[constant_count : constant_count + carry_count]
    jaxpr, length = op.params["jaxpr"], op.params["length"]

    def run_step(carry: list[jax.Array], row: tuple) -> tuple[list[jax.Array], list[jax.Array]]:
        is_data, *xs = row

        def select(if_data: jax.Array, if_padding: jax.Array) -> jax.Array:
            return jnp.where(is_data, if_data, if_padding)

        results = jax.core.eval_jaxpr(jaxpr, jaxpr.consts, *constants, *map(select, carry, initial), *xs)
        return [*map(select, results[:carry_count], carry)], results[carry_count:]

    rows = lax.iota(padding.dtype, length) < length - padding, *operands[constant_count + carry_count :]
    carry, ys = lax.scan(run_step, list(initial), rows, unroll=op.params["unroll"])
    return [*carry, *ys]


@dataclass(frozen=True)
class _TailSlice:
    """Runs a slice that is counted from the end of `axis`, such as y[-1]."""

    axis: int

    def __call__(self, op: Op, padding: jax.Array, array: jax.Array) -> list[jax.Array]:
        starts = list(op.params["start_indices"])
        sizes = np.subtract(op.params["limit_indices"], starts).tolist()
        starts[self.axis] -= padding
        return [lax.dynamic_slice(array, starts, sizes, allow_negative_indices=False)]


def _replace_padding(axis: int, fill_value: float | None, padding: jax.Array, array: jax.Array) -> list[jax.Array]:
    """Return `array` with `fill_value` as its padding along `axis`; None stands for its first element."""
    is_data = lax.broadcasted_iota(padding.dtype, array.shape, axis) < array.shape[axis] - padding
    fill = lax.slice_in_dim(array, 0, 1, axis=axis) if fill_value is None else np.array(fill_value, array.dtype)
    return [lax.select(is_data, array, jnp.broadcast_to(fill, array.shape))]


@lru_cache(maxsize=128)
def build_padded_program(program: Program, plan: PaddingPlan, length_literals: tuple[int, ...]) -> Program:
    """Return the masked `program`. Its last inputs are the number of padding rows, and then `length_literals`.

    The masks are inserted between the operations, which so keep their `callers` for the other analyses.
    """
    axes, ops, padding = dict(plan.axes), list[Op](), len(program.avals)
    avals = [*program.avals, jax.core.ShapedArray((), np.dtype(np.int64))]
    literals = {variable: value for variable, value in program.literals.items() if variable not in length_literals}
    renamed: dict[int, int] = {}

    def insert_call(function: Callable[..., list[jax.Array]], inputs: Sequence[int]) -> list[int]:
        inputs = (padding, *inputs)
        call = flatten_closed_jaxpr(jax.make_jaxpr(function)(*(avals[variable] for variable in inputs)))
        numbers = dict(enumerate(range(len(avals), len(avals) + len(call.avals))))
        numbers.update(zip(call.inputs, inputs, strict=True))
        avals.extend(call.avals)
        literals.update({numbers[variable]: value for variable, value in call.literals.items()})
        for op in call.ops:
            op_inputs, op_outputs = (tuple(numbers[variable] for variable in side) for side in (op.inputs, op.outputs))
            ops.append(op._replace(inputs=op_inputs, outputs=op_outputs))
        return [numbers[variable] for variable in call.outputs]

    def get_operand(variable: int, fill_value: float | None = None, is_masked: bool = False) -> int:
        operand = renamed.get(variable, variable)
        if is_masked and variable in axes:
            return insert_call(partial(_replace_padding, axes[variable], fill_value), [operand])[0]
        return operand

    for op, rule in zip(program.ops, plan.rules, strict=True):
        inputs = tuple(get_operand(variable, rule.fill_value, rule.fill_value is not None) for variable in op.inputs)
        if rule.replacement:
            renamed.update(zip(op.outputs, insert_call(partial(rule.replacement, op), inputs), strict=True))
        else:
            ops.append(op._replace(inputs=inputs))
        if rule.resets_padding:
            renamed.update({variable: get_operand(variable, is_masked=True) for variable in op.outputs})
    inputs, outputs = (*program.inputs, padding, *length_literals), tuple(map(get_operand, program.outputs))
    return intern_program(Program(tuple(ops), inputs, outputs, avals, literals))
