"""`Fit.bootstrap`: draw the replicates and schedule their fits. A resample is a vector of weights."""

__lazy_modules__ = ["mlejax.inference.effects_simulation", "mlejax.objectives.marginal", "mlejax.problem.effects"]

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.core.backend import get_default_backend
from mlejax.core.compilation import get_kernel
from mlejax.core.errors import InputError
from mlejax.core.estimators import NO_STATISTICS, EstimatorStatistics, Feature
from mlejax.core.solution import Solution
from mlejax.core.tree import map_arrays, take_members
from mlejax.core.types import Array, Data, DerivativeRequest, HostArray
from mlejax.derivatives.tiled_data import TiledData
from mlejax.engine.loop import StepCallback
from mlejax.fitting.batch import check_unchanged_problem
from mlejax.fitting.batch_arrays import make_invalid_solution
from mlejax.fitting.batch_call import FitOptions
from mlejax.fitting.failures import warn_on_failures
from mlejax.fitting.progress import Progress
from mlejax.fitting.resamples import add_members, share_data
from mlejax.fitting.scheduler import ChunkResult, run_jobs, split_into_chunks
from mlejax.fitting.simulation import fit_simulated
from mlejax.fitting.terms import NO_TERMS, TermEstimator, attach_terms
from mlejax.fitting.tiles import solve_tiles
from mlejax.inference.effects_simulation import add_simulated_effects
from mlejax.inference.resampling import (
    ResamplingPlan,
    compute_replicate_covariance,
    compute_replicate_weights,
    count_observations,
    describe_covariance,
    plan_resampling,
)
from mlejax.inputs.columns import is_sharded
from mlejax.inputs.options import Cluster, parse_integer
from mlejax.inputs.start import build_start
from mlejax.objectives.marginal import MarginalLikelihood
from mlejax.problem.build import Problem, build_problem, check_masks
from mlejax.problem.effects import retrace_effects
from mlejax.records.batch_record import BatchRecord
from mlejax.records.fit_record import FitRecord, get_dependence
from mlejax.solvers.methods import NEWTON
from mlejax.solvers.trust_region import MAX_STEPS

_MAX_TILED_ELEMENT_COUNT = 2**24  # rows times squared parameters; up to this, replicates are fitted as one batch


class _Replicates(NamedTuple):
    """The results of some replicates, with a leading member axis."""

    solution: Solution
    statistics: EstimatorStatistics
    nobs: HostArray
    whitened_covariance: HostArray | None  # None where A and B determine it


def _draw_uniform_counts(unit_count: int, seed: Array, indices: Array) -> jax.Array:
    def draw(index: Array) -> jax.Array:
        bits = jax.random.bits(jax.random.fold_in(jax.random.key(seed), index), (unit_count,), np.uint32)
        units = (bits.astype(np.int64) * unit_count >> 32).astype(np.int32)
        return jnp.zeros(unit_count, np.int32).at[units].add(1)

    return jax.vmap(draw)(indices)


def _draw_counts(plan: ResamplingPlan, seed: int, indices: HostArray) -> Array:
    """Return how often each replicate draws each unit. An accelerator draws them itself, from another stream."""
    generators, backend = (np.random.default_rng([seed, index]) for index in indices), get_default_backend()
    if plan.probabilities is not None:
        return np.array([generator.multinomial(plan.draw_count, plan.probabilities) for generator in generators])
    if backend.is_accelerator:
        return get_kernel(_draw_uniform_counts, backend, plan.unit_count)(seed, indices)
    count = plan.unit_count
    return np.array([np.bincount(generator.integers(count, size=count), minlength=count) for generator in generators])


def _refit_tiled(
    fit: FitRecord, tiles: TiledData, plan: ResamplingPlan, counts: Array, callback: StepCallback
) -> _Replicates:
    layout, covariance = fit.estimates.layout, None
    x = np.broadcast_to(fit.compute_restart(), (len(counts), layout.size))
    tiles = add_members(tiles, weights := compute_replicate_weights(plan, counts))
    solution = solve_tiles(tiles, layout, x, NEWTON, MAX_STEPS, callback)
    if plan.needs_scores:
        scores = tiles.evaluate_rows(DerivativeRequest.SCORES, np.nan_to_num(solution.x))[:, : weights.shape[1]]
        covariance = np.asarray(compute_replicate_covariance(plan, counts, scores, solution.inverse_factor))
    return _Replicates(solution, NO_STATISTICS, np.asarray(count_observations(plan, counts)), covariance)


def _refit_single(
    fit: FitRecord, problem: Problem, plan: ResamplingPlan, counts: Array, callback: StepCallback
) -> _Replicates:
    counts = np.asarray(counts)
    weights, covariance = compute_replicate_weights(plan, counts[0]), None
    try:
        resample, solution = problem.estimator.solve_resample(problem, fit.compute_restart(), weights)
        solution, statistics = resample.estimator.complete_solution(resample, solution)
    except InputError:  # in this resample an earlier stage has no estimate, or the moments are redundant
        solution = take_members(make_invalid_solution(1, problem.layout.size), 0)
        statistics = map_arrays(lambda _: np.nan, fit.estimates.statistics)
    if plan.needs_scores:
        covariance = solution.inverse_factor[None]
        if np.isfinite(covariance).all():
            scores = np.concatenate([*resample.estimator.iterate_scores(resample, solution)])
            covariance = compute_replicate_covariance(plan, counts, scores[None], covariance)
    solution, statistics = map_arrays(lambda array: np.asarray(array)[None], (solution, statistics))
    nobs = count_observations(plan, counts)
    if statistics.block_count is not None:
        assert isinstance(problem.objective, MarginalLikelihood)
        nobs = weights[None] @ problem.objective.block_row_counts
    return _Replicates(solution, statistics, nobs, covariance)


def _refit_resamples(
    fit: FitRecord, problem: Problem, plan: ResamplingPlan, reps: int, seed: int, progress: Progress
) -> _Replicates:
    objective, has_shards = problem.objective, any(is_sharded(column.values) for column in problem.traced.columns)
    refit, chunks = partial(_refit_single, fit, problem), [slice(index, index + 1) for index in range(reps)]
    is_tiled = objective.n * max(problem.layout.size, 8) ** 2 <= _MAX_TILED_ELEMENT_COUNT
    if is_tiled and not has_shards and not problem.estimator.spec.kinds:
        tiles, row_bytes = share_data(problem, reps), 8 + 32 * problem.layout.size * plan.needs_scores
        refit = partial(_refit_tiled, fit, tiles)
        chunks = split_into_chunks(tiles.model, np.full(reps, objective.n), row_bytes)

    def run_chunk(chunk: slice, callback: StepCallback) -> ChunkResult[_Replicates]:
        indices = np.arange(chunk.start, chunk.stop)
        counts = _draw_counts(plan, seed, indices)
        return ChunkResult(indices, refit(plan, counts, callback), {})

    is_parallel = not (has_shards or problem.joint_problem)  # every process must keep one order of calls
    jobs = (partial(run_chunk, chunk) for chunk in chunks)
    return run_jobs(jobs, reps, progress, parallel=is_parallel).part


def _refuse_problem(index: int) -> Problem:
    raise InputError("A bootstrap replicate keeps only its estimates and errors. Use the original fit for this.")


def _run_resampling(
    fit: FitRecord, kind: str | Cluster | None, reps: int, seed: int, progress: bool | None
) -> BatchRecord:
    problem = fit.get_problem()
    plan = plan_resampling(fit, problem, kind)
    with Progress(progress, reps, "fit") as bar:
        solution, statistics, nobs, matrices = _refit_resamples(fit, problem, plan, reps, seed, bar)
    check_masks(problem, solution.x)
    dropped, weight_scale = np.full(reps, fit.estimates.dropped), np.full(reps, fit.estimates.weight_scale)
    estimates = fit.estimates._replace(
        solution=solution, statistics=statistics, nobs=nobs, dropped=dropped, weight_scale=weight_scale
    )
    if matrices is None and plan.cov_type == "sandwich":
        matrices = solution.score_outer_product
    return BatchRecord(estimates, describe_covariance(plan, matrices), np.arange(reps), problem_source=_refuse_problem)


def _run_parametric(fit: FitRecord, reps: int, seed: int, progress: bool | None) -> BatchRecord:
    fit.estimates.estimator.require_feature(Feature.PARAMETRIC_BOOTSTRAP, "The parametric bootstrap")
    problem, outcome, solution = fit.get_problem(), fit.outcome, fit.estimates.solution
    table, weights = problem.table, problem.weights
    if outcome is None or (draw_outcome := outcome.simulate) is None:
        raise InputError("The parametric bootstrap needs outcome=mle.Outcome(name, simulate=...) in the fit.")
    if weights.kind == "frequency":
        raise InputError("With frequency weights one draw would stand for many observations. Use kind='rows'.")
    terms = problem.estimator.terms if isinstance(problem.estimator, TermEstimator) else NO_TERMS
    if "two_step" in problem.estimator.spec.kinds:
        raise InputError(
            f"The parametric bootstrap is not available for this estimator ({problem.estimator.spec.title})."
        )
    start, quadrature = build_start(problem.layout, fit.compute_restart(), solution.loadings), None
    if (effects := fit.effects) is None:
        retraced = build_problem(problem.loglik, problem.layout, solution.x, table, *problem.options)
    else:
        retraced = retrace_effects(problem, solution.x)
        draw_outcome = add_simulated_effects(draw_outcome, problem, solution.x)
        start, quadrature = effects.extend_start(problem.layout, start), problem.get_effects_objective().quadrature
    check_unchanged_problem(attach_terms(retraced, solution.x, terms), solution)
    columns, params = table.build_data(lambda column: column), problem.layout.unflatten(jnp.asarray(fit.flat_params))
    observed = (columns if table.tree is None else columns[outcome.name]).widen_values()

    def simulate(key: Array) -> Data:
        values = draw_outcome(key, params, table.build_data(lambda column: jnp.asarray(column.widen_values())))
        if np.shape(values) != observed.shape:
            raise InputError(f"simulate returns shape {np.shape(values)}, but the outcome has shape {observed.shape}.")
        values = values.astype(float) if observed.dtype == float else values
        return values if table.tree is None else {outcome.name: values}

    names = table.tree if isinstance(table.tree, dict) else ()
    shared = {name: columns[name] for name in names if name != outcome.name}
    cov = get_dependence(fit) or ("sandwich" if fit.covariance.is_robust else "observed")
    options = FitOptions(
        cov, **{"prob_weights" if weights.sampling else "freq_weights": weights.values}, outcome=outcome, terms=terms
    )
    options = options._replace(quadrature=quadrature)
    return fit_simulated(simulate, problem.loglik, start, shared or None, options, reps, seed, progress)[0]


def run_bootstrap(
    fit: FitRecord, reps: int, seed: int, kind: str | Cluster | None, progress: bool | None
) -> BatchRecord:
    reps, seed = parse_integer(reps, "reps", 1), parse_integer(seed, "seed", 0)
    if not (kind is None or isinstance(kind, Cluster) or (isinstance(kind, str) and kind in ("rows", "parametric"))):
        raise InputError(f"Unknown kind of bootstrap {kind!r}. Choose 'rows', 'parametric' or mle.Cluster(ids).")
    if not fit.estimates.solution.has_estimate:
        raise InputError(f"A fit with the status '{fit.status}' has no estimate to bootstrap.")
    if kind == "parametric":
        return warn_on_failures(_run_parametric(fit, reps, seed, progress), "replicates")
    return warn_on_failures(_run_resampling(fit, kind, reps, seed, progress), "replicates")
