"""The proof that row i of the result depends on row i of the data alone.

The function is traced at two numbers of rows. The two programs must be the same but for that number, which shows
the row axis of every variable, and each operation must be known to carry that axis through unmixed. Whatever is
not known fails the proof, and the caller then uses entire columns, which is always right.
"""

import math
from functools import lru_cache

import numpy as np

from mlejax.tracing import primitives
from mlejax.tracing.program import Op, Program, get_array_key

RowAxes = dict[int, int]  # the row axis of each variable that has one

# These keep rows separate whenever their results still have a row axis.
_ROW_PRESERVING = (
    primitives.ELEMENTWISE
    | primitives.REDUCTIONS
    | (primitives.REARRANGEMENTS - {"pad", "reshape", "rev"})
    | {"bitcast_convert_type", "dot_general", "dynamic_slice"}
)
_SIZE_SETTINGS = {"shape", "new_sizes", "limit_indices", "slice_sizes"}


class _RowDependenceError(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _RowDependenceError


@lru_cache(maxsize=2048)
def prove_row_axes(one: Program, other: Program) -> RowAxes | None:
    """Return the row axes, if two traces of a function at different numbers of rows prove its rows independent."""
    sizes = one.get_shape(one.outputs[0])[0], other.get_shape(other.outputs[0])[0]
    try:
        _require(sizes[0] != sizes[1])
        axes = _compare_programs(one, other, sizes)
        _require(all(axes.get(v, 0) == 0 for v in one.inputs))
    except _RowDependenceError:
        return None
    return axes


def is_row_preserving_at_sizes(
    program: Program, op: Op, counterpart: Op, axes: RowAxes, sizes: tuple[int, int]
) -> bool:
    """Return whether `op` computes each row from that row alone, as its `counterpart` at another size does."""
    try:
        for body, other_body in zip(op.bodies, counterpart.bodies, strict=True):
            _compare_programs(body, other_body, sizes)
    except _RowDependenceError:
        return False
    if axes.keys().isdisjoint(op.inputs):
        return op.name == "broadcast_in_dim" or _has_checked_bodies(op)
    return _is_row_preserving(program, op, axes)


def _find_row_axis(one: tuple, other: tuple, sizes: tuple[int, int]) -> int | None:
    _require(len(one) == len(other))
    differing = [axis for axis, (a, b) in enumerate(zip(one, other, strict=True)) if a != b]
    _require(not differing or [(one[axis], other[axis]) for axis in differing] == [sizes])
    return differing[0] if differing else None


def _compare_programs(one: Program, other: Program, sizes: tuple[int, int]) -> RowAxes:
    _require((one.inputs, one.outputs, len(one.ops)) == (other.inputs, other.outputs, len(other.ops)))
    _require(one.literals.keys() == other.literals.keys())
    # A number that changes with the rows, such as 1/n, may serve only to wrap a row's position.
    length_literals = {
        v for v, value in one.literals.items() if get_array_key(value) != get_array_key(other.literals[v])
    }
    _require(length_literals.isdisjoint(one.outputs))
    axes: RowAxes = {}
    positions: dict[int, str] = {}

    def record_axes(variables: tuple[int, ...]) -> None:
        for v in variables:
            _require(one.avals[v].dtype == other.avals[v].dtype)
            if (axis := _find_row_axis(one.get_shape(v), other.get_shape(v), sizes)) is not None:
                axes[v] = axis

    record_axes(one.inputs)
    for op, counterpart in zip(one.ops, other.ops, strict=True):
        _require((op.name, op.inputs, op.outputs) == (counterpart.name, counterpart.inputs, counterpart.outputs))
        _require((len(op.settings), len(op.bodies)) == (len(counterpart.settings), len(counterpart.bodies)))
        record_axes(op.outputs)
        for (label, value), (_, other_value) in zip(op.settings, counterpart.settings, strict=True):
            if label in _SIZE_SETTINGS:
                _find_row_axis(value, other_value, sizes)
            else:
                _require(value == other_value)
        for body, other_body in zip(op.bodies, counterpart.bodies, strict=True):
            _compare_programs(body, other_body, sizes)
        if op.name == "iota":
            if op.params["dimension"] == axes.get(op.outputs[0]):
                positions[op.outputs[0]] = "position"
        elif not positions.keys().isdisjoint(op.inputs):
            _follow_position(one, op, axes, positions)
        else:
            _require(length_literals.isdisjoint(op.inputs))
            if not axes.keys().isdisjoint(op.inputs):
                _require(_is_row_preserving(one, op, axes))
            else:
                _require(axes.keys().isdisjoint(op.outputs) or op.name == "broadcast_in_dim" or _has_checked_bodies(op))
    _require(positions.keys().isdisjoint(one.outputs))
    return axes


def _follow_position(program: Program, op: Op, axes: RowAxes, positions: dict[int, str]) -> None:
    """Allow `arange(n)` in the one use that does not care where a block starts: a[arange(n), choice]."""
    tags, result = [positions.get(v) for v in op.inputs], op.outputs[0]
    _require(result in axes)
    match op.name, tags:
        case "lt", ["position", None] if np.array_equal(program.literals.get(op.inputs[1], 1), 0):
            positions[result] = "false"
        case "add", ["position", None]:
            positions[result] = "wrapped"
        case "select_n", ["false", "position", "wrapped"]:
            positions[result] = "position"
        case "convert_element_type" | "broadcast_in_dim", ["position"]:
            positions[result] = "position"
        case "concatenate", ["position", *rest] if not any(rest):
            _require(op.params["dimension"] == len(program.get_shape(result)) - 1)
            positions[result] = "index"
        case "gather", [None, "index"]:
            axis = op.params["dimension_numbers"].start_index_map[0]
            _require(axes.get(op.inputs[0]) == axis and op.params["slice_sizes"][axis] == 1)
        case _:
            raise _RowDependenceError


def _has_checked_bodies(op: Op) -> bool:
    """Return whether `op` only runs its bodies, which `_compare_programs` checks."""
    return op.name in primitives.CONTROL_FLOW or op.is_custom or op.is_library


def _is_row_preserving(program: Program, op: Op, axes: RowAxes) -> bool:
    if _has_checked_bodies(op):
        return True
    if not all(v in axes for v in op.outputs) or not op.outputs:
        return False
    first, params = op.inputs[0], op.params
    axis = axes.get(first)
    match op.name:
        case "reshape":
            before, after = (math.prod(program.get_shape(v)[: axes[v]]) for v in (first, op.outputs[0]))
            return params["dimensions"] is None and before == after
        case name if name in primitives.CUMULATIVE:
            return params["axis"] != axis
        case "sort":
            return params["dimension"] != axis
        case "rev":
            return axis not in params["dimensions"]
        case "pad":
            return not any(params["padding_config"][axis])
        case "dynamic_update_slice":
            return axes.get(op.inputs[1]) == axis
        case "gather":
            return axis not in params["dimension_numbers"].start_index_map
        case name if name in primitives.SCATTERS:
            numbers = params["dimension_numbers"]
            indexed = (*numbers.scatter_dims_to_operand_dims, *numbers.inserted_window_dims)
            has_local_indices = op.inputs[1] not in axes or axis in numbers.operand_batching_dims
            return axis not in indexed and has_local_indices and op.inputs[2] in axes
        case "searchsorted":
            return axis is None and len(program.get_shape(first)) == 1
        case "triangular_solve":
            return axis is None or axis < len(program.get_shape(first)) - 2
    return op.name in _ROW_PRESERVING or (
        op.name in primitives.FACTORISATIONS and axes[first] < len(program.get_shape(first)) - 2
    )
