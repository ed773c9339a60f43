"""Translate a program of arrays into a `RowGraph`, with a node for each element of a row.

An axis with one element for each row is a row axis. A variable becomes an array of node indices, in which that axis
has length 1. Every other axis is unrolled.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce

import numpy as np
from jax import lax

from mlejax.core.types import Array, HostArray
from mlejax.derivatives.row_graph import ZERO, RowGraph, UnsupportedError
from mlejax.tracing import primitives
from mlejax.tracing.program import Op, Program
from mlejax.tracing.rearrangements import can_rearrange, rearrange_elements

type Shape = tuple[int, ...]

_MAX_ELEMENT_COUNT = 2**10  # in one row of a variable
_REDUCTIONS = {
    "reduce_and": ("and", lax.bitwise_and),
    "reduce_max": ("max", lax.max),
    "reduce_min": ("min", lax.min),
    "reduce_or": ("or", lax.bitwise_or),
    "reduce_prod": ("mul", None),
    "reduce_sum": ("add", None),
}
_IDENTITIES = frozenset({"copy", "name", "optimization_barrier", "stop_gradient"})
_ELEMENTWISE = primitives.ELEMENTWISE | {"bitcast_convert_type"}
_SUPPORTED = _ELEMENTWISE | _IDENTITIES | _REDUCTIONS.keys() | {"cumsum", "dot_general", "iota"}


def is_supported(op: Op) -> bool:
    """Return whether `op` can be unrolled, unless its shapes prevent that."""
    if op.is_library or op.name == "custom_jvp_call":
        return all(map(is_supported, op.bodies[0].ops))
    return op.name in _SUPPORTED or can_rearrange(op)


def _find_row_axis(shape: Shape, row_count: int) -> int | None:
    """Return the row axis, if there is one."""
    if shape.count(row_count) > 1:
        raise UnsupportedError
    return shape.index(row_count) if row_count in shape else None


def _get_row_shape(shape: Shape, row_count: int) -> Shape:
    """Return `shape` with a row axis of length 1."""
    axis = _find_row_axis(shape, row_count)
    row_shape = tuple(1 if index == axis else size for index, size in enumerate(shape))
    if math.prod(row_shape) > _MAX_ELEMENT_COUNT:
        raise UnsupportedError
    return row_shape


def _map_nodes(f: Callable[..., int], *arrays: HostArray) -> HostArray:
    """Apply `f` to the corresponding elements of arrays that broadcast."""
    return np.asarray(np.frompyfunc(f, len(arrays), 1)(*arrays), int)


def _keeps_rows(op: Op, source: Shape, target: Shape, row_count: int) -> bool:
    """Return whether each row of a rearrangement's result comes from the same row of its operand."""
    axis, result_axis = _find_row_axis(source, row_count), _find_row_axis(target, row_count)
    if axis is None or result_axis is None:
        return axis is None and (result_axis is None or op.name == "broadcast_in_dim")
    if op.name == "reshape":
        return math.prod(source[:axis]) == math.prod(target[:result_axis])
    return op.name != "rev" or axis not in op.params["dimensions"]


def _reduce(graph: RowGraph, name: str, nodes: HostArray, shape: Shape, axes: Sequence[int]) -> HostArray:
    """Reduce along `axes` of a variable whose full shape is `shape`."""
    (primitive, function), has_rows = _REDUCTIONS[name], _find_row_axis(shape, graph.row_count) in axes
    if (has_rows and name != "reduce_sum") or not all(shape[axis] for axis in axes):
        raise UnsupportedError
    parts = np.moveaxis(nodes, axes, range(len(axes)))
    parts = parts.reshape(math.prod(parts.shape[: len(axes)]), *parts.shape[len(axes) :])
    result = reduce(partial(_map_nodes, lambda *pair: graph.apply(primitive, pair, function)), parts)
    return _map_nodes(graph.add_sum, result) if has_rows else result


def _contract(graph: RowGraph, op: Op, operands: Sequence[HostArray], shapes: Sequence[Shape]) -> HostArray:
    """Return a `dot_general` as a sum of products."""
    aligned, sizes = [], []
    for nodes, shape, contracted, batch in zip(operands, shapes, *op.params["dimension_numbers"], strict=True):
        free = [axis for axis in range(nodes.ndim) if axis not in (*contracted, *batch)]
        aligned.append(nodes.transpose(*contracted, *batch, *free))
        sizes.append([tuple(shape[axis] for axis in axes) for axes in (contracted, batch, free)])
    (contracted, batch, left), (*_, right), end = *sizes, aligned[0].ndim
    left_nodes = np.expand_dims(aligned[0], tuple(range(end, end + len(right))))
    right_nodes = np.expand_dims(aligned[1], tuple(range(end - len(left), end)))
    products = _map_nodes(lambda *pair: graph.apply("mul", pair), left_nodes, right_nodes)
    return _reduce(graph, "reduce_sum", products, (*contracted, *batch, *left, *right), range(len(contracted)))


def _unroll_op(graph: RowGraph, program: Program, op: Op, operands: Sequence[HostArray]) -> Sequence[HostArray]:
    row_count, aval = graph.row_count, program.avals[op.outputs[0]]
    shapes, row_shape = [*map(program.get_shape, op.inputs)], _get_row_shape(aval.shape, row_count)
    dtypes = {program.avals[variable].dtype for variable in (*op.inputs, *op.outputs)}
    if op.is_library or op.name == "custom_jvp_call":  # its derivatives have been taken
        return _unroll_program(graph, op.bodies[0], operands)
    if op.name in _IDENTITIES or (op.name == "convert_element_type" and len(dtypes) == 1):
        return operands
    if op.name in _ELEMENTWISE and op.params.get("out_dtype") is None:
        return [_map_nodes(lambda *args: graph.apply(op.name, args, lambda *x: op.bind(*x)[0], op.settings), *operands)]
    if op.name in _REDUCTIONS:
        return [_reduce(graph, op.name, operands[0], shapes[0], op.params["axes"])]
    if op.name == "dot_general" and len(dtypes) == 1 and aval.dtype != bool:
        return [_contract(graph, op, operands, shapes)]
    if can_rearrange(op):
        if all(_keeps_rows(op, shapes[0], program.get_shape(variable), row_count) for variable in op.outputs):
            return rearrange_elements(op, operands, row_shape)
    elif op.name == "iota" and aval.shape[op.params["dimension"]] != row_count:
        indices = np.indices(row_shape)[op.params["dimension"]]
        return [_map_nodes(partial(graph.add_constant, dtype=aval.dtype), indices)]
    elif op.name == "cumsum" and aval.shape[axis := op.params["axis"]] != row_count:
        flipped = (axis,) * op.params["reverse"]
        add = np.frompyfunc(lambda *pair: graph.apply("add", pair), 2, 1)
        return [np.flip(add.accumulate(np.flip(operands[0], flipped), axis, object).astype(int), flipped)]
    raise UnsupportedError


def _unroll_constant(graph: RowGraph, value: Array) -> HostArray:
    """Return the nodes of a constant. An array of floats is a direction of differentiation, whose zeros are `ZERO`."""
    if not isinstance(value, np.ndarray) or graph.row_count in value.shape:
        raise UnsupportedError
    nodes = _map_nodes(partial(graph.add_constant, dtype=value.dtype), value)
    return np.where(value == 0, ZERO, nodes) if value.ndim and value.dtype == float else nodes


def _unroll_program(graph: RowGraph, program: Program, arguments: Sequence[HostArray]) -> list[HostArray]:
    """Add the operations of `program` to `graph`, and return the nodes of its results."""
    values = {v: _unroll_constant(graph, np.asarray(x, program.avals[v].dtype)) for v, x in program.literals.items()}
    values |= zip(program.inputs, arguments, strict=True)
    for op in program.ops:
        operands = [values[variable] for variable in op.inputs]
        # Inside the loop over the rows, their sums are not yet known.
        has_rows = any(graph.row_count in program.get_shape(variable) for variable in (*op.inputs, *op.outputs))
        if has_rows and not op.bodies and op.name not in _IDENTITIES:
            uniform = (values[v] for v in op.inputs if graph.row_count not in program.get_shape(v))
            if any(graph.is_sum(index) for nodes in uniform for index in nodes.flat):
                raise UnsupportedError
        for variable, nodes in zip(op.outputs, _unroll_op(graph, program, op, operands), strict=True):
            values[variable] = np.asarray(nodes)
            if values[variable].shape != _get_row_shape(program.get_shape(variable), graph.row_count):
                raise UnsupportedError
    return [values[variable] for variable in program.outputs]


def unroll_sums(graph: RowGraph, program: Program, constants: Mapping[int, Array]) -> HostArray:
    """Return the nodes of all elements of the results of `program`, none of which may have a row axis.

    `constants` has the values of some inputs. An element of any other has the address (variable, index in a row).
    """
    if any(graph.row_count in program.get_shape(variable) for variable in program.outputs):
        raise UnsupportedError
    used = {*program.outputs, *(variable for op in program.ops for variable in op.inputs)}

    def unroll_input(variable: int) -> HostArray:
        if variable not in used:
            return np.array(ZERO)
        if variable in constants:
            return _unroll_constant(graph, constants[variable])
        shape = _get_row_shape(program.get_shape(variable), graph.row_count)
        return np.array([graph.add_input((variable, index)) for index in np.ndindex(shape)], int).reshape(shape)

    results = _unroll_program(graph, program, [*map(unroll_input, program.inputs)])
    return np.concatenate([nodes.ravel() for nodes in results])
