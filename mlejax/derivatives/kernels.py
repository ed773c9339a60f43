"""The loops over blocks of rows that are compiled: over one data set's chunk, and over the tiles of many members."""

import contextlib
import math
import threading
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mlejax.core.backend import Backend
from mlejax.core.compilation import get_kernel
from mlejax.core.tree import take_members
from mlejax.core.types import Array
from mlejax.derivatives.block import BlockProgram, DerivativeOptions, compute_derivatives
from mlejax.derivatives.blocking import ProgramProperties
from mlejax.derivatives.row_fusion import can_fuse, run_fused
from mlejax.derivatives.scan_fusion import rewrite_scans

_lapack_lock = threading.RLock()


def get_kernel_lock(properties: ProgramProperties) -> contextlib.AbstractContextManager:
    """Return the lock to hold until a kernel of a program with these `properties` has finished."""
    return contextlib.nullcontext() if properties.is_thread_safe else _lapack_lock


def pack_pieces(pieces: list[Array]) -> jax.Array:
    return jnp.concatenate([piece.ravel() for piece in pieces])


def _differentiate_block(
    block: BlockProgram,
    options: DerivativeOptions,
    is_accelerator: bool,
    x: Array,
    basis: Array | None,
    weights: Array,
    *inputs: Array,
) -> list[Array]:
    def differentiate(x: Array, basis: Array | None, weights: Array, *inputs: Array) -> list[Array]:
        return compute_derivatives(block, options, x, inputs, weights, basis)

    # JAX differentiates only evaluations in a basis, and the passes that say so.
    is_differentiable = options.is_differentiable if options.function else basis is not None
    if not is_differentiable and can_fuse(block, options):
        return run_fused(block, options, is_accelerator, differentiate, (x, basis, weights, *inputs))
    return differentiate(x, basis, weights, *inputs)


def evaluate_chunk(
    block: BlockProgram,
    options: DerivativeOptions,
    is_rowwise: tuple[bool, ...],
    capacity: int,
    offsets: jax.Array,
    x: jax.Array,
    basis: jax.Array | None,
    *windows: jax.Array,
) -> jax.Array:
    """Return the packed sum over a chunk of at most `capacity` blocks, or each block's results for its rows.

    `windows` are the weights and the inputs. The weights and each input that `is_rowwise` are flat. `offsets` holds
    the number of blocks, and then the offset of the first block in each flat window.
    """
    differentiate = rewrite_scans(
        partial(_differentiate_block, block, options, False), block.program, is_accelerator=False
    )
    differentiate = jax.jit(differentiate, inline=True)  # traced once, for the shapes and for the loop
    shapes = [(block.row_count,), *map(block.program.get_shape, block.program.inputs[block.leaf_count :])]
    is_flat = (True, *is_rowwise)
    strides = np.array([-1, *(math.prod(shape) for shape in compress(shapes, is_flat))])

    def evaluate_block(offsets: jax.Array) -> list[Array]:
        starts = iter(jnp.unstack(offsets)[1:])

        def slice_window(window: jax.Array, shape: tuple[int, ...]) -> jax.Array:
            return lax.dynamic_slice(window, [next(starts)], [math.prod(shape)], allow_negative_indices=False).reshape(
                shape
            )

        parts = zip(windows, shapes, is_flat, strict=True)
        return differentiate(x, basis, *(slice_window(a, shape) if flag else a for a, shape, flag in parts))

    def add_block(sums: list[Array], cursor: jax.Array) -> list[Array]:
        return [*map(lax.add, sums, evaluate_block(cursor))]

    def store_block(results: list[Array], cursor: jax.Array) -> list[Array]:
        return [lax.dynamic_update_index_in_dim(results[0], evaluate_block(cursor)[0], offsets[0] - cursor[0], 0)]

    if capacity == 1:
        return pack_pieces(evaluate_block(offsets)) if options.request.is_summed else evaluate_block(offsets)[0][None]
    update, leading_shape = (add_block, ()) if options.request.is_summed else (store_block, (capacity,))
    zeros = [
        jnp.zeros((*leading_shape, *piece.shape), piece.dtype) for piece in jax.eval_shape(evaluate_block, offsets)
    ]
    # The offsets advance as one vector, since XLA would compile a kernel for each scalar.
    results, _ = lax.while_loop(
        lambda carry: carry[1][0] > 0, lambda carry: (update(*carry), carry[1] + strides), (zeros, offsets)
    )
    return pack_pieces(results) if options.request.is_summed else results[0]


def _differentiate_tiles(
    block: BlockProgram,
    options: DerivativeOptions,
    is_stacked: tuple[bool, ...],
    is_accelerator: bool,
    tiles: jax.Array | None,
    x: jax.Array,
    basis: jax.Array | None,
    weights: jax.Array | None,
    inputs: Sequence[jax.Array],
) -> jax.Array:
    """Return the results of `tiles` at the rows of `x`; without `tiles`, those of all tiles at its one row."""

    def differentiate(*arguments: Array) -> list[Array]:
        pieces = _differentiate_block(block, options, is_accelerator, *arguments)
        return [pack_pieces(pieces)] if options.request.is_summed else pieces

    def take_tiles(array: jax.Array) -> jax.Array:
        return array if tiles is None else array.at[tiles].get(mode="clip", wrap_negative_indices=False)

    if tiles is None:
        x, basis = take_members((x, basis), 0)
    axes = [
        *[None if tiles is None else 0] * 2,
        None if weights is None else 0,
        *(0 if flag else None for flag in is_stacked),
    ]
    inputs = [take_tiles(array) if flag else array for array, flag in zip(inputs, is_stacked, strict=True)]
    differentiate_all = rewrite_scans(jax.vmap(differentiate, axes), block.program, is_accelerator)
    if weights is None or weights.ndim == 2:
        weights = jnp.ones(block.row_count) if weights is None else take_tiles(weights)
        return differentiate_all(x, basis, weights, *inputs)[0]
    ranks = [len(block.program.get_shape(variable)) for variable in block.program.inputs[block.leaf_count :]]

    @partial(jax.jit, inline=True)  # traced once, for the shape and for the loop
    def differentiate_block(index: jax.Array) -> Array:
        parts = (array[index] if array.ndim > rank else array for array, rank in zip(inputs, ranks, strict=True))
        return differentiate_all(x, basis, take_tiles(weights[:, index]), *parts)[0]

    if not options.request.is_summed:
        return lax.collapse(lax.map(differentiate_block, jnp.arange(weights.shape[1])).swapaxes(0, 1), 1, 3)
    zeros = jnp.zeros(jax.eval_shape(differentiate_block, 0).shape)
    return lax.fori_loop(0, weights.shape[1], lambda index, sums: sums + differentiate_block(index), zeros)


def evaluate_tiles(
    block: BlockProgram,
    options: DerivativeOptions,
    is_stacked: tuple[bool, ...],
    backend: Backend,
    group_size: int,
    member_count: Array | None,
    first: Array,
    counts: Array | None,
    x: Array,
    basis: Array | None,
    weights: Array | None,
    inputs: Sequence[Array],
) -> jax.Array:
    """Return each member's packed sum over its tiles, or the results for the rows of its one tile.

    Member i has `counts[i]` tiles from `first[i]` on, or one without `counts`. Tiles are evaluated `group_size` at a
    time. Members from `member_count` on are padding; None stands for no padding.
    """
    differentiate: Callable[..., jax.Array] = get_kernel(
        _differentiate_tiles, backend, block, options, is_stacked, backend.is_accelerator
    )
    if counts is None and len(x) <= group_size:
        return differentiate(first, x, basis, weights, inputs)
    if counts is not None and weights is not None and len(x) == 1 and len(weights) <= group_size:  # copy no tiles
        ranks, results = jnp.arange(len(weights))[:, None] - first[0], differentiate(None, x, basis, weights, inputs)
        return jnp.where((ranks >= 0) & (ranks < counts[0]), results, 0).sum(0, keepdims=True)
    first, x, ends = jnp.asarray(first), jnp.asarray(x), None if counts is None else jnp.cumsum(counts)
    member_count = len(x) if member_count is None else member_count
    tile_count = member_count if ends is None else ends[member_count - 1]

    def evaluate_group(group: Array | int) -> tuple[jax.Array, jax.Array]:
        ranks = members = group * group_size + jnp.arange(group_size)
        if ends is not None:
            members = jnp.searchsorted(ends, ranks, "right", method="scan_unrolled")
        tiles = first[members] if ends is None else (first + counts - ends)[members] + ranks
        results = differentiate(tiles, x[members], None if basis is None else basis[members], weights, inputs)
        return jnp.where(ranks < tile_count, members, len(x)), results

    def accumulate_group(group: Array, total: jax.Array) -> jax.Array:
        members, results = evaluate_group(group)
        if ends is None:
            return total.at[members].set(results, mode="drop")
        if len(x) == 1:  # unlike a scatter on a GPU, a sum has a fixed order
            return total + jnp.where(members[:, None] == 0, results, 0).sum(0)
        return total.at[members].add(results, mode="drop")

    result = jax.eval_shape(evaluate_group, 0)[1]
    zeros = jnp.zeros((len(x), *result.shape[1:]), result.dtype)
    return lax.fori_loop(0, (tile_count + group_size - 1) // group_size, accumulate_group, zeros)
