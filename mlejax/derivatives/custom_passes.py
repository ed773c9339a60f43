"""Passes over the data that compute another function of each block than the log-likelihood's derivatives."""

from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.core.types import Array, DerivativeRequest, HostArray
from mlejax.derivatives.block import BlockProgram, DerivativeOptions, evaluate_shifted
from mlejax.derivatives.chunked_data import ChunkedData
from mlejax.derivatives.objective import LikelihoodEvaluator
from mlejax.tracing.program import flatten_jaxpr

# `function(block, x, inputs, weights, matrix)`. It keys the cache of compiled kernels, so it must be hashable.
type BlockFunction = Callable[[BlockProgram, jax.Array, Sequence[jax.Array], jax.Array, jax.Array], list[jax.Array]]


def sum_over_blocks(
    data: LikelihoodEvaluator,
    function: BlockFunction,
    x: Array,
    matrix: Array | None = None,
    is_differentiable: bool = False,
) -> Array:
    """Return, for each member, the sum of the results of `function` over its blocks, flattened and concatenated.

    `x` has shape (member_count, p), and `matrix` (member_count, p, p). Linear predictors stop JAX's derivatives in `x`
    and in the data, so `is_differentiable` does without them.
    """
    block = data.model.block.plain if is_differentiable else data.model.block
    options = DerivativeOptions(DerivativeRequest.VALUE, function=function, is_differentiable=is_differentiable)
    return data.compute_packed_sums(block, options, x, matrix)


def iterate_rows(data: ChunkedData, function: BlockFunction, x: HostArray) -> Iterator[HostArray]:
    """Yield the one result of `function`, which has a leading row axis, in chunks of consecutive rows."""
    options = DerivativeOptions(DerivativeRequest.ROWS, function=function)
    return data.iterate_rows(data.model.block, options, x)


def replace_input(data: ChunkedData, index: int, array: HostArray) -> ChunkedData:
    """Return `data` with `array` as the input of its program at `index`."""
    return data.replace_arrays([array if position == index else other for position, other in enumerate(data.arrays)])


def count_directions(block: BlockProgram) -> int:
    """Return the number of channels and direct coordinates, through which alone a row depends on the parameters."""
    return len(block.channels) + len(block.direct)


def evaluate_along(
    block: BlockProgram, x: jax.Array, inputs: Sequence[jax.Array], step: jax.Array
) -> tuple[jax.Array, list[jax.Array]]:
    """Return `evaluate_shifted` for a `step` in each direction that all rows share.

    Forward-mode derivatives in `step` are therefore those of each row in its own channels.
    """
    channel_count = len(block.channels)
    shifts = jnp.broadcast_to(step[:channel_count, None], (channel_count, block.row_count))
    return evaluate_shifted(block, x, inputs, shifts, step[channel_count:])


def find_live_arguments(block: BlockProgram, function: Callable[..., jax.Array]) -> list[bool]:
    """Return whether the traced `function(x, *inputs)` depends on each of its arguments."""
    inputs = [block.program.avals[variable] for variable in block.program.inputs[block.leaf_count :]]
    program = flatten_jaxpr(jax.make_jaxpr(function)(np.zeros(block.size), *inputs)).program
    live = {*program.outputs, *(variable for op in program.ops for variable in op.inputs)}
    return [variable in live for variable in program.inputs[: 1 + len(inputs)]]
