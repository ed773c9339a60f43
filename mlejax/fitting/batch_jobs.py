"""The jobs of `fit_many`: a chunk of members that are fitted together, or one member that is fitted as `fit` would."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from mlejax.core.errors import InputError
from mlejax.core.estimators import EstimatorStatistics
from mlejax.core.solution import Solution, TerminationReason
from mlejax.core.tree import copy_arrays, map_arrays, put_members, take_members
from mlejax.core.types import NOT_COMPUTED, Array, DerivativeRequest, Objective
from mlejax.engine.loop import StepCallback
from mlejax.fitting.batch_arrays import BatchArrays, broadcast_constants, make_invalid_solution
from mlejax.fitting.batch_call import BatchCall, find_first_success
from mlejax.fitting.batch_methods import (
    build_information_spec,
    build_solver,
    compute_expected_covariances,
    find_unsummable_members,
    is_batchable,
)
from mlejax.fitting.batch_terms import build_chunk_criterion, compute_batch_statistics, split_for_terms
from mlejax.fitting.scheduler import ChunkResult, Job, split_into_chunks
from mlejax.fitting.single import build_estimates, solve_problem
from mlejax.fitting.tiles import solve_tiles
from mlejax.inputs.batch_data import get_named_column
from mlejax.inputs.layout import ParameterLayout
from mlejax.inputs.pytree import is_start_function
from mlejax.inputs.weights import check_length
from mlejax.objectives.jeffreys import JeffreysSpec
from mlejax.problem.batch_chunks import OTHER_LEAVES, BatchChunk, build_batch_chunk, get_member_rows
from mlejax.problem.batches import TracedBatch, trace_batches
from mlejax.problem.build import Problem, check_masks
from mlejax.solvers.methods import check_method_requirements
from mlejax.variance.covariance import compute_covariance, parse_cov_option
from mlejax.variance.dependence import compute_dependent_covariance
from mlejax.variance.estimates import EstimateArrays

LARGE_MEMBER_ROW_COUNT = 2**15  # a member with more rows is fitted separately, in blocks


def _get_member_constants(call: BatchCall, layout: ParameterLayout, member_count: int) -> tuple | None:
    return broadcast_constants(layout, member_count) if is_start_function(call.spec.start) else None


def _compute_member_covariance(
    call: BatchCall, problem: Problem, estimates: EstimateArrays
) -> tuple[Array, tuple[str, ...]]:
    """Return one member's whitened covariance where A and B do not give it, and the warnings about it."""
    kind, data, solution = call.options.cov, problem.objective, estimates.solution
    if not call.needs_scores:
        return NOT_COMPUTED, ()
    if kind == "expected":
        return compute_covariance(kind, estimates, lambda: problem, call.options.outcome).whitened_covariance[None], ()
    ids, scores = call.get_cluster_columns(problem), data.iterate_scores(solution.x)
    covariance = compute_dependent_covariance(
        call.get_dependence(), ids, scores, data.weights, data.has_sampling_weights, solution.inverse_factor
    )
    return covariance.whitened_covariance[None], covariance.warnings


def _fit_member(call: BatchCall, position: int, callback: StepCallback) -> ChunkResult[BatchArrays]:
    options, layout, positions = call.options, call.spec.layout, np.array([position])
    try:
        problem, x = call.read_member_problem(position)
        if problem.layout.leaves != layout.leaves:
            raise InputError(OTHER_LEAVES)
        parse_cov_option(options.cov, call.spec.sampling, False, options.outcome, problem.estimator.spec)
        solution = solve_problem(problem, x, options.method, options.outcome, call.max_steps, callback)
        if solution.reason == TerminationReason.INVALID:
            raise problem.estimator.make_start_error(problem, x)
        check_masks(problem, solution.x[0])
        estimates = build_estimates(problem, take_members(solution, 0), call.method)
        matrix, notes = _compute_member_covariance(call, problem, estimates)
    except InputError as error:
        solution, constants = make_invalid_solution(1, layout.size), _get_member_constants(call, layout, 1)
        matrix = solution.inverse_factor if call.needs_scores else NOT_COMPUTED
        statistics = EstimatorStatistics(**dict.fromkeys(call.estimator.statistic_names, solution.value))
        arrays = BatchArrays(solution, np.full(1, np.nan), np.zeros(1, int), np.ones(1), matrix, constants, statistics)
        return ChunkResult(positions, arrays, {position: str(error)})
    counts = np.array([estimates.nobs], float), np.array([estimates.dropped]), np.array([estimates.weight_scale])
    statistics = map_arrays(np.atleast_1d, estimates.statistics)
    arrays = BatchArrays(solution, *counts, matrix, _get_member_constants(call, problem.layout, 1), statistics)
    return ChunkResult(positions, arrays, {}, frozenset(notes))


def _compute_dependent_covariances(
    call: BatchCall, batch: TracedBatch, chunk: BatchChunk, solution: Solution
) -> tuple[Array, frozenset[str]]:
    """Return the cluster or HAC matrices, and their warnings. A member whose ids or lags are unusable is invalid."""
    group, tiles = batch.shape_group, chunk.tiles
    columns = [get_named_column(group.table, name) for name in call.spec.ids]
    scores, factors = (
        tiles.evaluate_rows(DerivativeRequest.SCORES, np.nan_to_num(solution.x)),
        np.asarray(solution.inverse_factor),
    )
    matrices, notes = np.full(factors.shape, np.nan), set[str]()
    for member, length in enumerate(batch.lengths):
        if member in chunk.error_messages:
            continue
        weights = None if tiles.weights is None else get_member_rows(tiles, member, tiles.weights)[:length]
        ids = [group.get_member_part(column, column.raw, member) for column in columns]
        member_scores = [get_member_rows(tiles, member, scores)[:length]]
        try:
            matrices[member], _, warnings = compute_dependent_covariance(
                call.get_dependence(), ids, member_scores, weights, tiles.has_sampling_weights, factors[member]
            )
            notes.update(warnings)
        except InputError as error:
            chunk.error_messages[member] = str(error)
    return matrices, frozenset(notes)


def _solve_members(
    call: BatchCall,
    spec: JeffreysSpec | None,
    chunk: BatchChunk,
    objective: Objective,
    skipped: list[int],
    callback: StepCallback,
) -> Solution:
    """Return the solution of a chunk, in which the `skipped` members are invalid."""

    def solve(objective: Objective, layout: ParameterLayout, x: Array) -> Solution:
        return solve_tiles(objective, layout, x, build_solver(call, spec, objective), call.max_steps, callback)

    if not skipped:
        return solve(objective, chunk.layout, chunk.x)
    valid, solution = np.delete(np.arange(len(chunk.x)), skipped), make_invalid_solution(*chunk.x.shape)
    if len(valid):
        put_members(
            solution, valid, solve(objective.select_members(valid), chunk.layout.select_members(valid), chunk.x[valid])
        )
    return solution


def _refit_members(
    call: BatchCall, result: ChunkResult[BatchArrays], members: set[int], callback: StepCallback
) -> ChunkResult[BatchArrays]:
    """Return `result` with these members fitted separately, which also gives each the error that `fit` would raise."""
    arrays, notes = copy_arrays(result.part), result.notes
    for member in members:
        separate = _fit_member(call, int(result.positions[member]), callback)
        put_members(arrays, [member], separate.part)
        result.error_messages.update(separate.error_messages)
        notes |= separate.notes
    return result._replace(part=arrays, notes=notes)


def _fit_chunk(
    call: BatchCall, batch: TracedBatch, spec: JeffreysSpec | None, callback: StepCallback
) -> ChunkResult[BatchArrays]:
    chunk, positions = build_batch_chunk(call.spec, batch), batch.shape_group.member_indices
    terms, cov = call.options.terms, call.options.cov
    objective, term_chunks = build_chunk_criterion(call.spec, batch, chunk, terms)
    unsummable = np.flatnonzero(find_unsummable_members(call, spec, chunk)).tolist() if spec else []
    solution = _solve_members(call, spec, chunk, objective, [*chunk.error_messages, *unsummable], callback)
    for checked in [chunk] * bool(batch.validator) + term_chunks:
        checked.check_masks(np.asarray(solution.x), np.asarray(solution.reason) != TerminationReason.INVALID)
    statistics, matrices = compute_batch_statistics(objective, chunk.layout, solution, terms, cov)
    notes = frozenset[str]()
    if spec and cov == "expected":
        matrices, failed = compute_expected_covariances(call, spec, chunk, objective, solution)
        unsummable += failed.tolist()
    elif not isinstance(cov, str):
        matrices, notes = _compute_dependent_covariances(call, batch, chunk, solution)
    if invalid := [*chunk.error_messages]:
        solution = copy_arrays(solution)
        put_members(solution, invalid, make_invalid_solution(len(invalid), chunk.x.shape[1]))
    constants = _get_member_constants(call, chunk.layout, len(positions))
    arrays = BatchArrays(solution, chunk.nobs, chunk.dropped, chunk.weight_scale, matrices, constants, statistics)
    result = ChunkResult(positions, arrays, {int(positions[i]): chunk.error_messages[i] for i in invalid}, notes)
    return _refit_members(call, result, refitted, callback) if (refitted := {*unsummable} - {*invalid}) else result


def _iterate_batch_jobs(call: BatchCall, batch: TracedBatch) -> Iterator[Job[BatchArrays]]:
    """Yield chunks, and a separate job for each member that is large or needs more than its objective."""
    options, is_scalar = call.options, batch.traced.is_scalar
    parse_cov_option(options.cov, call.spec.sampling, is_scalar, options.outcome, options.terms.spec)
    check_method_requirements(call.method, is_scalar, options.outcome)
    is_separate = (batch.lengths > LARGE_MEMBER_ROW_COUNT) | batch.shape_group.find_non_numeric_members()
    is_separate |= not is_batchable(call, batch, spec := build_information_spec(call, batch))
    if not is_separate.all():
        chunked = batch.select_members(~is_separate) if is_separate.any() else batch
        row_bytes = int(8 * (batch.width + 2 + call.needs_scores * call.spec.layout.size))
        for members in split_into_chunks(batch.model, chunked.lengths, row_bytes):
            yield partial(_fit_chunk, call, chunked.select_members(members), spec)
    for position in batch.shape_group.member_indices[is_separate].tolist():
        yield partial(_fit_member, call, position)


def _check_member(call: BatchCall, position: int) -> None:
    problem, _ = call.read_member_problem(position)
    for column in call.get_cluster_columns(problem):
        check_length(column, problem.objective.n, "cluster ids")


def iterate_jobs(call: BatchCall) -> Iterator[Job[BatchArrays]]:
    """Yield jobs that cover every member once. An `InputError` that all members share is raised."""
    separate_members, groups, is_checked = list(call.members.separate_members), call.members.shape_groups, False
    if call.estimator.has_effects:
        separate_members, groups = list(range(len(call.members.labels))), []
    for group in groups:
        for batch in trace_batches(call.spec, group):
            if isinstance(batch, TracedBatch):
                for part in split_for_terms(call.spec, batch, call.options.terms):
                    yield from _iterate_batch_jobs(call, part)
            else:
                if not is_checked:
                    find_first_success(partial(_check_member, call), len(call.members.labels))
                separate_members += batch.tolist()
            is_checked = True
    if not is_checked:
        find_first_success(partial(_check_member, call), len(call.members.labels))
    for position in separate_members:
        yield partial(_fit_member, call, position)
