"""Compute all sums over a block's rows in one vectorised loop, with no intermediate array.

XLA compiles a loop for each array that several operations read, and each loop takes about 10 ms to compile. When the
work for a row is scalar arithmetic that ends in one variadic reduction, there is only one loop.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mlejax.core.types import Array, DerivativeRequest
from mlejax.derivatives.block import BlockProgram, DerivativeOptions
from mlejax.derivatives.gram import Contraction
from mlejax.derivatives.packing import find_used_entries
from mlejax.derivatives.row_graph import RowGraph, UnsupportedError
from mlejax.derivatives.unrolling import is_supported, unroll_sums
from mlejax.tracing import primitives
from mlejax.tracing.hoisting import extract_values
from mlejax.tracing.program import build_program

_MAX_COLUMN_COUNT = 14  # XLA copies a design that is read at more offsets, and matrix products are then faster
_MAX_SUM_COUNT, _MAX_LOOP_COUNT = 150, 2  # a second loop repeats the work that its sums share with the first
_MAX_ROW_COUNT = 2**15  # the loop adds in sequence, so its rounding error grows with its length
_MAX_ROW_WIDTH = 32  # the elements that one row has in an intermediate array
_MAX_NODE_COUNT = 5000
_MAX_LIVE_NODE_COUNT = 90  # XLA ends a fusion at 96 operands, and then compiles a loop for nearly every node
_MAX_ACCELERATOR_OUTPUTS = 16  # in one variadic reduction; more exceed a GPU's shared memory


def can_fuse(block: BlockProgram, options: DerivativeOptions) -> bool:
    """Return whether `run_fused` is worth trying."""
    varying = block.program.find_dependents(block.program.inputs[: block.leaf_count])
    ops = (op for op in block.program.ops if not varying.isdisjoint(op.inputs))
    request = DerivativeRequest.FULL if options.function else options.request  # custom passes have about as many sums
    return (
        options.request.is_summed
        and block.contraction is Contraction.MATRIX
        and 1 < block.row_count <= _MAX_ROW_COUNT
        and block.element_count <= _MAX_ROW_WIDTH * block.row_count
        and len(block.columns) <= _MAX_COLUMN_COUNT
        and len(find_used_entries(block, request)) <= _MAX_SUM_COUNT
        and primitives.MUTATIONS.isdisjoint(block.program.op_names)
        and all(is_supported(op) or not block.small_gathers.keys().isdisjoint(op.outputs) for op in ops)
    )


@jax.jit
def _add_in_any_order(a: jax.Array, b: jax.Array) -> jax.Array:
    """Return a + b. XLA lets LLVM reorder, and so vectorise, only the addition in a reduction with one result."""
    return lax.select(lax.iota(np.int32, 2) == 0, lax.broadcast(a, [2]), lax.broadcast(b, [2])).sum()


def _sum_rows(terms: Sequence[Array], add: Callable[[jax.Array, jax.Array], jax.Array]) -> Sequence[jax.Array]:
    return lax.reduce(tuple(terms), (0.0,) * len(terms), lambda a, b: tuple(map(add, a, b)), [0])


def _read_element(argument: Array, element: tuple[int, ...], row_count: int) -> jax.Array:
    """Return that element of each row, or as a scalar if `argument` has no rows."""
    limits = [size if size == row_count else i + 1 for i, size in zip(element, np.shape(argument), strict=True)]
    return lax.reshape(lax.slice(argument, element, limits), [row_count] * (row_count in np.shape(argument)))


def _hide_inputs(values: dict[int, Array], loop_index: int) -> dict[int, Array]:
    """Return `values` behind a condition that XLA takes to depend on the row and the loop, and LLVM knows to hold.

    XLA would otherwise compile a kernel for each function of the parameters alone, and for each array that two loops
    share. LLVM moves the functions of the parameters out of the loop at no such cost.
    """
    if not (columns := [value for value in values.values() if value.ndim]):
        return values
    is_true = (columns[-1].astype(np.int32) | (1 + loop_index)) != 0
    return {index: jnp.where(is_true, value, np.zeros((), value.dtype)) for index, value in values.items()}


def _evaluate_graph(
    graph: RowGraph, terms: Sequence[int], inputs: Mapping[int, Array], loop_index: int | None
) -> list[Array]:
    """Return the nodes `terms` as arrays with an element for each row. Only a CPU's loop has an index."""
    nodes, shape = {index: graph.nodes[index] for index in graph.sort_ancestors(terms)}, (graph.row_count,)
    addresses = {index: node.payload for index, node in sorted(nodes.items()) if node.kind == "input"}
    values = {i: _read_element(inputs[variable], element, *shape) for i, (variable, element) in addresses.items()}
    values = values if loop_index is None else _hide_inputs(values, loop_index)
    for index, (_, operands, payload, function) in nodes.items():
        value = function(*map(values.__getitem__, operands)) if function else values.get(index, payload)
        values[index] = value if value.ndim else lax.broadcast(value, shape)
    return [values[index] for index in terms]


def _split_evenly[Item](items: Sequence[Item], count: int) -> list[Sequence[Item]]:
    return [*itertools.batched(items, math.ceil(len(items) / count))]


def _split_into_loops(graph: RowGraph, terms: Sequence[int]) -> list[Sequence[int]]:
    for loop_count in range(1, _MAX_LOOP_COUNT + 1):
        if max(map(graph.count_live_nodes, loops := _split_evenly(terms, loop_count))) <= _MAX_LIVE_NODE_COUNT:
            return loops
    raise UnsupportedError


def run_fused(
    block: BlockProgram,
    options: DerivativeOptions,
    is_accelerator: bool,
    differentiate: Callable[..., list[Array]],
    arguments: Sequence[Array | None],
) -> list[Array]:
    """Return the pieces of `differentiate(*arguments)`: from fused loops and already packed, where that is possible.

    The first argument is the coordinates. The result has lost the likelihood's derivative rules, so it must not be
    differentiated.
    """
    program, _, constants = build_program(jax.make_jaxpr(differentiate)(*arguments))
    leaves = jax.tree.leaves(arguments)
    graph = RowGraph(block.row_count, _MAX_NODE_COUNT)
    # What the loop cannot compute from the data alone, such as a lookup in a table, is computed before it.
    varying = program.find_dependents(program.inputs[:1])
    prefix, rest = extract_values(
        program, {v for op in program.ops if not is_supported(op) for v in op.outputs} - varying
    )
    try:
        results = unroll_sums(graph, rest, dict(zip(program.inputs[len(leaves) :], constants, strict=True)))
        used = np.arange(len(results)) if options.function else find_used_entries(block, options.request)
        terms = [*map(graph.get_term, results[used].tolist())]
        loops = _split_into_loops(graph, distinct := [*dict.fromkeys(terms)])
    except UnsupportedError:
        return program.run([*leaves, *constants])
    inputs = dict(zip(rest.inputs, [*leaves, *constants, *prefix.run([*leaves, *constants])], strict=True))
    if is_accelerator:
        arrays = _evaluate_graph(graph, distinct, inputs, None)
        add, bundles = lax.add, _split_evenly(arrays, math.ceil(len(arrays) / _MAX_ACCELERATOR_OUTPUTS))
    else:
        add = _add_in_any_order
        bundles = [_evaluate_graph(graph, loop, inputs, index) for index, loop in enumerate(loops)]
    sums = (lax.broadcast(total, [1]) for bundle in bundles for total in _sum_rows(bundle, add))
    by_term = dict(zip(distinct, sums, strict=True))
    by_entry = {entry: by_term[term] for entry, term in zip(used.tolist(), terms, strict=True)}
    return [lax.concatenate([by_entry.get(entry, by_entry[0]) for entry in range(len(results))], 0)]
