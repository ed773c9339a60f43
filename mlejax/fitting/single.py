"""One fit, from a validated problem to its record: choose the solver, run each start and keep the best."""

__lazy_modules__ = ["mlejax.fitting.effects_start", "mlejax.records.effects_record"]

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from mlejax.core.backend import limit_blas_threads
from mlejax.core.errors import InputError
from mlejax.core.estimators import Feature
from mlejax.core.solution import STATUSES, Solution, TerminationReason
from mlejax.core.tree import concatenate_members, make_readonly, take_members
from mlejax.core.types import Array, Params
from mlejax.derivatives.block import compute_contributions
from mlejax.derivatives.blocking import build_unblocked_model
from mlejax.diagnostics.overflow import describe_non_finite_operation
from mlejax.diagnostics.resolve import diagnose_fully
from mlejax.engine.diagnose import get_bounds
from mlejax.engine.loop import StepCallback, maximise, tighten_tolerance
from mlejax.fitting.effects_start import approach_maximum
from mlejax.fitting.multistart import group_distinct_maxima, make_further_starts
from mlejax.fitting.progress import Progress
from mlejax.fitting.repeated import maximise_repeated_model
from mlejax.fitting.subsample_start import maximise_from_subsample
from mlejax.inputs.options import HAC, Cluster, Outcome, parse_integer
from mlejax.problem.build import Problem, check_masks
from mlejax.records.effects_record import build_effects_record
from mlejax.records.fit_record import FitRecord, IterationHistory, LocalMaximum
from mlejax.records.messages import format_message
from mlejax.solvers.first_order import make_lbfgs_solver, make_optax_solver
from mlejax.solvers.methods import (
    BATCHED_SOLVERS,
    MANY_PARAMETERS,
    NEWTON,
    Method,
    Solver,
    check_method_requirements,
    make_fisher_solver,
    parse_method,
)
from mlejax.solvers.trust_region import FIRST_RUN_STEPS, LOOSE_TOLERANCE, MAX_STEPS, TOLERANCE
from mlejax.variance.covariance import compute_covariance
from mlejax.variance.estimates import EstimateArrays
from mlejax.variance.expected import build_information_function


def _build_solver(method: Method, problem: Problem, outcome: Outcome | None) -> Solver:
    name, objective = parse_method(method, problem.layout.size), problem.objective
    check_method_requirements(name, problem.traced.is_scalar, outcome)
    if name == "fisher":
        problem.estimator.spec.require_feature(Feature.EXPECTED_COV, "method='fisher'")
        assert outcome is not None
        compute_information = build_information_function(problem, outcome)
        return make_fisher_solver(lambda _, x: compute_information(x[0])[None])
    if name == "optax":
        if problem.estimator.spec.kinds:
            raise InputError("An optax optimiser maximises only a plain log-likelihood. Use method='lbfgs'.")
        block, weights = (
            build_unblocked_model(problem.traced).block,
            1.0 if objective.weights is None else objective.weights,
        )
        return make_optax_solver(
            method, lambda x, _: jnp.sum(weights * compute_contributions(block, x, problem.get_chunked_data().arrays))
        )
    return BATCHED_SOLVERS.get(name) or make_lbfgs_solver(has_memory=name == "lbfgs")


def solve_problem(
    problem: Problem,
    x: Array,
    method: Method,
    outcome: Outcome | None,
    max_steps: int,
    callback: StepCallback | None,
    may_compile: bool = False,
) -> Solution:
    """Maximise from one start and diagnose the result, as a batch of one.

    With `may_compile`, the rounding errors depend on how often the model has been fitted, so a seeded run omits it.
    """
    objective, layout, x = problem.criterion, problem.layout, x[None]
    bounds = get_bounds(layout, x)
    name = parse_method(method, layout.size)
    if (
        name == "newton"
        and method == "auto"
        and not problem.estimator.spec.kinds
        and (result := maximise_from_subsample(problem.get_chunked_data(), x, bounds, max_steps, callback))
    ):
        result, tolerance = tighten_tolerance(objective, result, bounds, max_steps, callback)
        return diagnose_fully(objective, layout, x, result, bounds, max_steps, tolerance)
    if method == "auto" and problem.joint_problem and objective is problem.objective and max_steps >= MAX_STEPS:
        x = approach_maximum(problem.get_effects_objective(), x, bounds)
    tolerance = LOOSE_TOLERANCE if layout.size > MANY_PARAMETERS else TOLERANCE
    first_steps = min(max_steps, FIRST_RUN_STEPS) if name == "newton" else max_steps
    solver = _build_solver(method, problem, outcome)
    may_compile &= solver is NEWTON
    result = maximise_repeated_model(objective, x, bounds, first_steps, callback) if may_compile else None
    result = result or maximise(objective, x, bounds, solver, first_steps, callback, tolerance)
    if tolerance == LOOSE_TOLERANCE:
        result, tolerance = tighten_tolerance(objective, result, bounds, max_steps, callback)
    return diagnose_fully(objective, layout, x, result, bounds, max_steps, tolerance)


def build_estimates(problem: Problem, solution: Solution, method: str) -> EstimateArrays:
    weights, traced = problem.weights, problem.traced
    is_missing = (problem.joint_problem or problem).weights.dropped
    dropped_count = 0 if is_missing is None else int(is_missing.sum())
    nobs = np.nan if traced.is_scalar else weights.count_observations(traced.n)
    solution, statistics = problem.estimator.complete_solution(problem, solution)
    fields = nobs, dropped_count, weights.scale, weights.kind, traced.is_scalar, method
    return EstimateArrays(problem.layout, solution, *fields, problem.estimator.spec, statistics)


def parse_max_steps(max_steps: int | None) -> int:
    return MAX_STEPS if max_steps is None else parse_integer(max_steps, "max_steps", 0)


class SearchOptions(NamedTuple):
    """The options of `fit` that direct the search for the maximum."""

    method: Method
    outcome: Outcome | None
    starts: int | Sequence[Params] | None
    seed: int
    max_steps: int
    progress: Progress


class SearchResult(NamedTuple):
    """The best solution over all starts, with the distinct maxima and the iterations that led to it."""

    solution: Solution
    maxima: tuple[LocalMaximum, ...]
    history: IterationHistory


def search_starts(problem: Problem, x: Array, options: SearchOptions) -> SearchResult:
    """Maximise the criterion of `problem` from `x` and from each of `options.starts`."""
    weight_scale = problem.weights.scale

    def run_start(x: Array) -> tuple[Solution, dict]:
        history_by_step = {}

        def record_step(steps: Array, value: Array, decrement: Array) -> None:
            history_by_step[int(steps[0])] = value[0] * weight_scale, decrement[0] ** 0.5
            options.progress.advance()

        with limit_blas_threads(len(x)):
            solution = solve_problem(
                problem, x, options.method, options.outcome, options.max_steps, record_step, options.starts is None
            )
        return solution, history_by_step

    runs = [run_start(x)]
    if runs[0][0].reason == TerminationReason.INVALID:
        raise problem.estimator.make_start_error(problem, x)
    if options.starts is not None:
        runs += map(run_start, make_further_starts(problem, x, options.starts, parse_integer(options.seed, "seed", 0)))
    solutions = concatenate_members([solution for solution, _ in runs])
    groups = group_distinct_maxima(problem, solutions) if len(runs) > 1 else [[0]] * int(solutions.has_estimate[0])
    best = groups[0][0] if groups else 0
    check_masks(problem, solutions.x[best])
    maxima = [
        LocalMaximum(problem.layout.compute_params(solutions.x[i]), float(solutions.value[i] * weight_scale), count)
        for i, count in ((group[0], len(group)) for group in groups)
    ]
    history = IterationHistory(*make_readonly(np.array([*runs[best][1].values()]).T))
    return SearchResult(take_members(solutions, best), tuple(maxima), history)


def build_fit_record(
    problem: Problem, result: SearchResult, cov: str | Cluster | HAC, options: SearchOptions
) -> FitRecord:
    """Return the record of a finished search, under the covariance `cov`."""
    estimates = build_estimates(problem, result.solution, parse_method(options.method, problem.layout.size))
    covariance = compute_covariance(cov, estimates, lambda: problem, options.outcome)
    effects = build_effects_record(problem, estimates) if problem.joint_problem else None
    operation = describe_non_finite_operation(problem.objective, estimates.solution)
    problem.objective.release()
    suggest_starts = options.starts is None
    message = format_message(
        problem.layout, estimates.solution, estimates.estimator, suggest_starts=suggest_starts, operation=operation
    )
    if effects and STATUSES[estimates.solution.reason] == "not_converged":
        message += problem.get_effects_objective().describe_failures()
    fields = result.maxima, result.history, problem.verify_unchanged, options.outcome, effects
    return FitRecord(estimates, covariance, message, *fields)
