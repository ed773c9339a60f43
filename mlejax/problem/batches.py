"""Group the members of `fit_many` into batches, each of which one traced model serves."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from mlejax.core.errors import InputError
from mlejax.core.types import Array, HostArray, Loglik, MemberIndex, Params
from mlejax.derivatives.blocking import BlockedLikelihood, build_blocked_model, build_unblocked_model
from mlejax.derivatives.chunked_data import is_small_problem
from mlejax.inputs.alignment import check_aligned
from mlejax.inputs.batch_data import LONG, ShapeGroup, get_named_column
from mlejax.inputs.columns import Column
from mlejax.inputs.layout import ParameterLayout
from mlejax.problem.build import check_memory, make_scalar_weights_error, trace_with_nulls
from mlejax.problem.validation import Validator, build_validator
from mlejax.tracing.lengths import is_same_source
from mlejax.tracing.padding import PaddingPlan, build_padded_program, prove_padding
from mlejax.tracing.program import get_array_key
from mlejax.tracing.trace import ColumnSpec, TracedLikelihood, get_column_spec

_TILE_ROW_COUNTS = (8, 16, 32, 64, 128, 256)
_TILE_OVERHEAD = 48  # what a tile costs beyond its rows, in rows
_FREE_PADDING_ROW_COUNT = 2**18  # a batch may have this much more padding than data, which costs less than compiling


class BatchSpec(NamedTuple):
    """What is the same for all members."""

    loglik: Loglik
    start: Params
    layout: ParameterLayout  # where `start` is a function, that of one member
    values: Array
    weight: str | None  # the name of the weights' column
    ids: tuple[str, ...]  # the names of the clusters' columns
    sampling: bool
    drop: bool


class LengthConstant(NamedTuple):
    """A scalar source that depends on the member's number of rows, such as 1/n."""

    row_counts: HostArray  # in ascending order
    values: HostArray

    def get_values(self, row_counts: HostArray) -> HostArray:
        return self.values[np.searchsorted(self.row_counts, row_counts)]


class Padding(NamedTuple):
    """Describes a batch whose members each have one tile, padded at the end; see `tracing.padding`."""

    row_count: int  # of the data, with the padding
    contribution_counts: LengthConstant


class TracedBatch(NamedTuple):
    """A shape group with its traced model. In a `ragged` one, a member has as many tiles as its rows fill."""

    shape_group: ShapeGroup
    traced: TracedLikelihood
    model: BlockedLikelihood
    ragged: bool
    is_small: bool
    validator: Validator | None
    padding: Padding | None = None

    @property
    def lengths(self) -> HostArray:
        """Each member's number of contributions."""
        if self.padding:
            return self.padding.contribution_counts.get_values(self.shape_group.row_counts)
        return (
            self.shape_group.row_counts if self.ragged else np.broadcast_to(self.traced.n, len(self.shape_group.slots))
        )

    @property
    def width(self) -> float:
        """How many numbers are read for each contribution."""
        n, group = self.traced.n, self.shape_group
        row_count = n if self.ragged or group.slot_row_counts is None else int(group.row_counts[0])
        row_count = self.padding.row_count if self.padding else row_count
        return sum(np.prod(group.get_member_shape(column, row_count)) for column in self.traced.columns) / n

    def select_members(self, members: MemberIndex) -> TracedBatch:
        return self._replace(shape_group=self.shape_group.select_members(members))


def _choose_tile_row_count(sizes: HostArray) -> int:
    return min(_TILE_ROW_COUNTS, key=lambda count: (-(-sizes // count)).sum() * (count + _TILE_OVERHEAD))


def _check_weights_and_ids(spec: BatchSpec, group: ShapeGroup, traced: TracedLikelihood, length: int) -> None:
    """Raise `InputError` unless the weights and the cluster ids have an entry for each contribution."""
    if spec.weight is not None and traced.is_scalar:
        raise make_scalar_weights_error()
    for name in () if traced.is_scalar else filter(None, (spec.weight, *spec.ids)):
        if (shape := group.get_member_shape(get_named_column(group.table, name), length)) != (traced.n,):
            raise InputError(
                f"'{name}' has shape {shape} for a member whose likelihood returns {traced.n} contributions. "
                "Pass one for each contribution."
            )


def _get_read_columns(spec: BatchSpec, group: ShapeGroup, traced: TracedLikelihood) -> list[Column]:
    return [*traced.columns, *([get_named_column(group.table, spec.weight)] if spec.weight else [])]


def _trace_members(spec: BatchSpec, group: ShapeGroup, length: int) -> tuple[TracedLikelihood, ColumnSpec]:
    """Return the trace for a member that has `length` rows, and the shapes that it saw."""

    def get_member_spec(column: Column) -> tuple[tuple[int, ...], np.dtype]:
        return group.get_member_shape(column, length), get_column_spec(column)[1]

    return trace_with_nulls(spec.loglik, spec.layout, group.table, get_member_spec)


def _trace_batch(spec: BatchSpec, group: ShapeGroup, lengths: list[int]) -> TracedBatch | None:
    """Return the batch of members with these distinct `lengths`, or None if they cannot share tiles."""
    length, is_ragged = max(lengths, default=0), len(lengths) > 1
    traced, column_spec = _trace_members(spec, group, length)
    check_aligned(_get_read_columns(spec, group, traced))
    row_count = _choose_tile_row_count(group.row_counts) if is_ragged else traced.n
    served_lengths = lengths if is_ragged or spec.drop else None
    model = build_blocked_model(spec.loglik, spec.layout, group.table, column_spec, traced, row_count, served_lengths)
    is_long = tuple(isinstance(source, Column) and group.get_role(source) == LONG for source in traced.sources)
    if is_ragged and (model.rowwise != is_long or traced.n != length):
        return None
    check_memory(model)
    _check_weights_and_ids(spec, group, traced, length)
    total_row_count = group.row_counts.sum() if is_ragged else len(group.slots) * traced.n
    is_small = is_small_problem(total_row_count // 4, spec.layout.size)
    return TracedBatch(group, traced, model, is_ragged, is_small, build_validator(traced, model))


def _split_into_buckets(row_counts: HostArray) -> Iterator[tuple[int, list[int]]]:
    """Yield padded lengths, each with the distinct lengths that are padded to it."""
    lengths, member_counts = (array[::-1] for array in np.unique(row_counts, return_counts=True))
    while len(lengths):
        step = 1 << max(int(lengths[0]).bit_length() - 2, 0)  # 2, 3, 4, 6, 8, ...: later calls reuse the kernels
        padded_length = int(lengths[0] // step + 1) * step
        is_affordable = np.cumsum(member_counts * (padded_length - 2 * lengths)) <= _FREE_PADDING_ROW_COUNT
        count = np.flatnonzero(is_affordable).max(initial=0) + 1
        yield padded_length, lengths[:count][::-1].tolist()
        lengths, member_counts = lengths[count:], member_counts[count:]


def _trace_padded_batch(
    spec: BatchSpec, group: ShapeGroup, padded_length: int, lengths: list[int]
) -> TracedBatch | None:
    """Return the batch of those members with one of `lengths` for which padding is proved, if that saves compiling."""
    try:
        padded = _trace_members(spec, group, padded_length)[0]
        check_aligned(_get_read_columns(spec, group, padded))
        _check_weights_and_ids(spec, group, padded, padded_length)
        check_memory(unblocked := build_unblocked_model(padded))
    except Exception:  # the function need not accept a number of rows that no member has
        return None
    traces_by_plan = defaultdict[PaddingPlan, dict[int, TracedLikelihood]](dict)
    for length in lengths:
        with suppress(InputError):
            traced = _trace_members(spec, group, length)[0]
            _check_weights_and_ids(spec, group, traced, length)
            plan = prove_padding(padded.program, traced.program, padded_length - length)
            if (
                plan
                and traced.is_scalar == padded.is_scalar
                and all(map(is_same_source, padded.sources, traced.sources))
            ):
                traces_by_plan[plan][length] = traced
    plan, traces = max(traces_by_plan.items(), key=lambda item: len(item[1]), default=(None, {}))
    # A member with a missing value must be traced as `fit` would, which decides whether its row can be dropped.
    if len(traces) < 2 or (spec.drop and any(column.has_nan for column in _get_read_columns(spec, group, padded))):
        return None
    served = np.array(list(traces))
    literals = {
        variable: LengthConstant(served, np.array([traced.program.literals[variable] for traced in traces.values()]))
        for variable, value in padded.program.literals.items()
        if any(get_array_key(traced.program.literals[variable]) != get_array_key(value) for traced in traces.values())
    }
    sources = *padded.sources, LengthConstant(served, padded_length - served), *literals.values()
    padded = TracedLikelihood(build_padded_program(padded.program, plan, tuple(literals)), sources, padded.is_scalar)
    model = build_unblocked_model(padded)._replace(properties=unblocked.properties)  # the masks add no branch or kink
    group = group.select_members(np.isin(group.row_counts, served))
    is_small = is_small_problem(len(group.slots) * padded.n // 4, spec.layout.size)
    padding = Padding(padded_length, LengthConstant(served, np.array([traced.n for traced in traces.values()])))
    return TracedBatch(group, padded, model, False, is_small, build_validator(padded, model), padding)


def trace_batches(spec: BatchSpec, group: ShapeGroup) -> Iterator[TracedBatch | HostArray]:
    """Yield one batch if the rows are independent or equal in number, and otherwise a few padded ones.

    Each length for which padding is not proved is a batch of its own.

    For members that the likelihood does not accept together it yields their positions, to be tried one by one.
    """
    lengths = [] if group.slot_row_counts is None else np.unique(group.row_counts).tolist()
    if len(lengths) > 1 and lengths[0] == 1:  # an axis of size 1 broadcasts and squeezes, so no proof covers it
        masks = iter([group.row_counts > 1, group.row_counts == 1])
    else:
        try:
            if batch := _trace_batch(spec, group, lengths):
                yield batch
                return
        except InputError:
            if len(lengths) <= 1:
                yield group.member_indices
                return
        for padded_length, bucket in _split_into_buckets(group.row_counts):
            if len(bucket) > 1 and (batch := _trace_padded_batch(spec, group, padded_length, bucket)):
                yield batch
                lengths = np.setdiff1d(lengths, batch.shape_group.row_counts).tolist()
        masks = (group.row_counts == length for length in lengths)
    for mask in masks:
        yield from trace_batches(spec, group.select_members(mask))
