"""A traced likelihood, split into blocks of rows where its rows are proved independent."""

from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from mlejax.core.backend import get_default_backend
from mlejax.core.cache import BoundedCache
from mlejax.core.types import Loglik
from mlejax.derivatives.block import BlockProgram
from mlejax.inputs.layout import ParameterLayout
from mlejax.inputs.table import ColumnTable
from mlejax.tracing import primitives
from mlejax.tracing.constant_elements import can_need_masks
from mlejax.tracing.lengths import is_same_at_lengths, trace_at_length
from mlejax.tracing.linear_predictors import find_linear_predictors
from mlejax.tracing.program import Program
from mlejax.tracing.small_gathers import find_small_gathers
from mlejax.tracing.trace import ColumnSpec, TracedLikelihood

_BLOCK_ROW_COUNT = 512
_MIN_BLOCK_ROW_COUNT = 16
_BLOCK_ELEMENT_COUNT = 2**17  # in the largest intermediate array of a block, which then fits in a CPU's cache
_TANGENT_COUNT = 8  # a typical number of derivatives beside each value that depends on the parameters
_ACCELERATOR_BLOCK_FACTOR = 16  # for data that fill as many such blocks; a GPU's matrix products need long blocks


class ProgramProperties(NamedTuple):
    is_smooth: bool  # no kink, jump or derivative rule of the user's lies between the parameters and the result
    has_branches: bool  # a `where` or an extreme data value can give a NaN derivative that a forward retry corrects
    is_reversible: bool  # it has no `while_loop`, which reverse mode cannot differentiate
    is_thread_safe: bool  # it makes no LAPACK call; batched ones from two threads can deadlock XLA


class BlockedLikelihood(NamedTuple):
    """`block` computes `block.row_count` contributions from the trace's sources, of which `rowwise` are split to match.

    Where rows interact, the block is all of the data and `rowwise` is None.
    """

    block: BlockProgram
    rowwise: tuple[bool, ...] | None
    properties: ProgramProperties


@lru_cache(maxsize=256)
def _analyse_program(program: Program, leaf_count: int) -> ProgramProperties:
    varying = program.find_dependents(program.inputs[:leaf_count])
    ops = [op for op in program.ops if not varying.isdisjoint(op.inputs)]
    ops += [inner for op in ops if not op.is_library for body in op.bodies for inner in body.walk()]
    names = {op.name for op in ops}
    has_forward_mode = "custom_vjp_call" not in names
    has_selection = not names.isdisjoint({"select_n", "max", "min", "cond"})
    return ProgramProperties(
        is_smooth=all(op.is_smooth for op in ops),
        has_branches=has_forward_mode and (has_selection or can_need_masks(program, leaf_count)),
        is_reversible="while" not in names or not has_forward_mode,
        is_thread_safe=primitives.LAPACK_CALLS.isdisjoint(program.op_names),
    )


@lru_cache(maxsize=256)
def _build_model(program: Program, leaf_count: int, axes: tuple[tuple[int, int], ...] | None) -> BlockedLikelihood:
    properties = _analyse_program(program, leaf_count)
    if axes is None:
        size = sum(program.get_shape(v)[0] for v in program.inputs[:leaf_count])
        return BlockedLikelihood(BlockProgram(program, leaf_count, (), np.arange(size)), None, properties)
    arguments = program, dict(axes), leaf_count
    block = BlockProgram(program, leaf_count, *find_linear_predictors(*arguments), find_small_gathers(*arguments))
    return BlockedLikelihood(block, tuple(v in dict(axes) for v in program.inputs[leaf_count:]), properties)


def build_unblocked_model(traced: TracedLikelihood) -> BlockedLikelihood:
    return _build_model(traced.program, traced.leaf_count, None)


@lru_cache(maxsize=256)
def _count_cached_rows(program: Program, leaf_count: int, n: int) -> int:
    """Return the largest power of two of rows whose intermediate arrays fit in a CPU's cache."""
    varying = program.find_dependents(program.inputs[:leaf_count])
    sizes = [
        program.avals[v].size // n * (_TANGENT_COUNT if v in varying else 1)
        for op in program.ops
        for v in op.outputs
        if n in program.get_shape(v)
    ]
    return 2 ** int(np.log2(_BLOCK_ELEMENT_COUNT / max([1, *sizes])))


def choose_block_row_count(traced: TracedLikelihood) -> int:
    """Return as many rows as keep a block's arrays in cache, whatever the number of rows in the data."""
    fitting_row_count = _count_cached_rows(traced.program, traced.leaf_count, traced.n)
    row_count = min(_BLOCK_ROW_COUNT, max(_MIN_BLOCK_ROW_COUNT, fitting_row_count))
    has_large_blocks = get_default_backend().is_accelerator and traced.n >= _ACCELERATOR_BLOCK_FACTOR**2 * row_count
    return _ACCELERATOR_BLOCK_FACTOR * row_count if has_large_blocks else row_count


_models = BoundedCache(256)


def build_blocked_model(
    loglik: Loglik,
    layout: ParameterLayout,
    table: ColumnTable,
    spec: ColumnSpec,
    traced: TracedLikelihood,
    row_count: int,
    lengths: Collection[int] | None = None,
) -> BlockedLikelihood:
    """Return the model in blocks of `row_count` rows if that is the same function, and otherwise the unblocked one.

    Pass `lengths` if the model will serve other numbers of rows than `traced.n`; it is empty if they are unknown.
    Without it any function with the same program supplies the proof, since both models then give the same values.
    """
    key = traced.program, row_count, getattr(loglik, "__code__", None)
    if lengths is None and (model := _models.get(key)):
        return model
    model = build_unblocked_model(traced)
    proof = trace_at_length(loglik, layout, table, spec, traced, row_count + (row_count == traced.n))
    if proof and is_same_at_lengths(loglik, layout, table, spec, traced, lengths or ()):
        program = traced.program if row_count == traced.n else proof[0].program
        model = _build_model(program, traced.leaf_count, tuple(proof[1].items()))
    if lengths is None:
        _models[key] = model
    return model
