"""`penalty=` and `extra_loglik=` for the members of a batch, as objectives over tiles."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mlejax.core.estimators import NO_STATISTICS, EstimatorStatistics
from mlejax.core.solution import Solution
from mlejax.core.tree import map_arrays
from mlejax.core.types import NOT_COMPUTED, Array, Loglik, Objective
from mlejax.derivatives.blocking import build_unblocked_model
from mlejax.fitting.terms import Terms, add_terms, build_jeffreys_spec, find_dropped_row_error
from mlejax.inputs.batch_data import LONG
from mlejax.inputs.columns import Column
from mlejax.inputs.layout import ParameterLayout
from mlejax.problem.batch_chunks import BatchChunk, build_term_chunk
from mlejax.problem.batches import BatchSpec, TracedBatch
from mlejax.problem.build import trace_with_nulls
from mlejax.problem.validation import build_validator
from mlejax.tracing.trace import get_column_spec
from mlejax.variance.penalised import (
    compute_penalty_statistics,
    evaluate_unpenalised,
    get_jeffreys_objective,
    invert_whitened,
)


def _trace_term(spec: BatchSpec, batch: TracedBatch, name: str, function: Loglik) -> tuple[TracedBatch, bool]:
    """Return the batch of a term, and whether the term reads a column whose length may differ between members."""
    group, roles = batch.shape_group, set()
    length = 0 if group.slot_row_counts is None else int(group.row_counts.max())

    def get_member_spec(column: Column) -> tuple[tuple[int, ...], np.dtype]:
        roles.add(group.get_role(column))  # also for a column of which only the length is used
        return group.get_member_shape(column, length), get_column_spec(column)[1]

    traced = trace_with_nulls(function, spec.layout, group.table, get_member_spec, name)[0]
    model = build_unblocked_model(traced)
    return TracedBatch(group, traced, model, False, batch.is_small, build_validator(traced, model)), LONG in roles


def split_for_terms(spec: BatchSpec, batch: TracedBatch, terms: Terms) -> Iterator[TracedBatch]:
    """Yield parts of `batch` whose members can share one trace of each term: all of it, or one for each length."""
    row_counts = batch.shape_group.row_counts if batch.ragged or batch.padding else None
    if row_counts is not None and any(_trace_term(spec, batch, *item)[1] for item in terms.functions.items()):
        return (batch.select_members(row_counts == length) for length in np.unique(row_counts))
    return iter([batch])


class ChunkCriterion(NamedTuple):
    """What the engine maximises for a chunk, and the chunks of the terms, whose `check_masks` the caller must run."""

    objective: Objective
    term_chunks: list[BatchChunk]


def build_chunk_criterion(spec: BatchSpec, batch: TracedBatch, chunk: BatchChunk, terms: Terms) -> ChunkCriterion:
    """Return the criterion of `chunk`. A member whose data a term cannot use joins `chunk.error_messages`."""
    if not terms:
        return ChunkCriterion(chunk.tiles, [])
    term_batches = [_trace_term(spec, batch, *item)[0] for item in terms.functions.items()]
    term_chunks = [build_term_chunk(spec, term_batch, chunk) for term_batch in term_batches]
    table, group = batch.shape_group.table, batch.shape_group
    for member in np.flatnonzero(chunk.dropped).tolist():
        length = 0 if group.slot_row_counts is None else int(group.slot_row_counts[group.slots[member]])
        shapes = {c.name: group.get_member_shape(c, length) for term in term_batches for c in term.traced.columns}
        if error := find_dropped_row_error(shapes, batch.lengths[member]):
            chunk.error_messages.setdefault(member, str(error))
    jeffreys_spec = build_jeffreys_spec(terms.jeffreys_outcome, batch.traced, batch.model, spec.layout, table)
    term_tiles = [term_chunk.tiles.transfer() for term_chunk in term_chunks]
    return ChunkCriterion(
        add_terms(chunk.tiles.transfer(), term_tiles, jeffreys_spec, 1 / chunk.weight_scale), term_chunks
    )


def compute_batch_statistics(
    criterion: Objective, layout: ParameterLayout, solution: Solution, terms: Terms, cov: object
) -> tuple[EstimatorStatistics, Array]:
    """Return the members' statistics, and their whitened covariances if `cov` is the Jeffreys penalty's "expected"."""
    if not terms.has_penalty:
        return NO_STATISTICS, NOT_COMPUTED
    solution = map_arrays(np.asarray, solution)
    likelihood = evaluate_unpenalised(criterion, solution)
    statistics = compute_penalty_statistics(likelihood, layout, solution, terms.jeffreys_outcome is not None)
    if not terms.jeffreys_outcome or cov != "expected":
        return statistics, NOT_COMPUTED
    information = get_jeffreys_objective(criterion).compute_information(
        np.nan_to_num(solution.x), likelihood.information
    )
    return statistics, invert_whitened(information, solution.inverse_factor)
