"""The host's diagnosis: run the checks on the inconclusive members, and restart the solver where one finds a way on."""

from typing import NamedTuple

import numpy as np

from mlejax.core.solution import Solution, TerminationReason
from mlejax.core.tree import copy_arrays, put_members, select_where, take_members
from mlejax.core.types import Array, HostArray, Objective
from mlejax.diagnostics import thresholds
from mlejax.diagnostics.curvature import check_newton_convergence, check_whitened_ascent
from mlejax.diagnostics.cusps import check_cusps
from mlejax.diagnostics.discontinuities import check_discontinuity, describe_stall
from mlejax.diagnostics.growth import check_growth
from mlejax.diagnostics.kinks import check_derivatives, check_kinks
from mlejax.diagnostics.lines import check_axes, check_rays
from mlejax.diagnostics.profiles import check_vanishing_profiles, check_weakest_profile
from mlejax.diagnostics.staged_start import retry_in_stages
from mlejax.diagnostics.state import (
    RESTART,
    CheckResult,
    Coordinates,
    DiagnosticState,
    build_fixed_bounds,
    make_result,
    measure_rounding_error,
    run_newton,
)
from mlejax.engine.diagnose import diagnose, get_bounds
from mlejax.engine.loop import SolverResult, maximise
from mlejax.engine.regularity import find_weak_bounds, get_active_signs
from mlejax.inputs.layout import ParameterLayout
from mlejax.solvers.methods import NEWTON
from mlejax.solvers.trust_region import FIRST_RUN_STEPS, MAX_STEPS, TOLERANCE, Bounds, SolverState, find_active_bounds


class _Run(NamedTuple):
    """The latest solver run of each unresolved member."""

    members: HostArray  # the indices in the batch
    result: SolverResult
    coordinates: Coordinates
    gain: HostArray  # over the previous run
    limit_signs: HostArray  # -1 or 1 for a coordinate that a check has fixed near its lower or upper boundary
    limit_gain: HostArray  # from those fixed points to the boundary itself


def _check_large_gain(objective: Objective, state: DiagnosticState) -> CheckResult:
    """Restart a run that came a long way, since its scaling may still be that of a start in the wrong units."""
    is_noise = np.isinf(state.decrement) & (state.rounding_error > thresholds.VALUE_TOLERANCE)  # a false saddle point
    has_gained = state.gain > thresholds.LARGE_CHANGE + state.tolerance
    return make_result(state, ~state.is_stationary & ~is_noise & has_gained)


def _check_any_gain(objective: Objective, state: DiagnosticState) -> CheckResult:
    """Restart a run that was still making progress."""
    return make_result(
        state, (state.decrement > TOLERANCE**2) & (state.gain > thresholds.CLEAR_FACTOR * state.tolerance)
    )


# The first check that shows anything about a member decides it. The last always gives a reason for "not_converged".
_CHECKS = (
    check_growth,
    _check_large_gain,
    check_cusps,
    check_rays,
    check_axes,
    check_vanishing_profiles,
    check_discontinuity,
    check_derivatives,
    check_kinks,
    check_newton_convergence,
    check_whitened_ascent,
    check_weakest_profile,
    _check_any_gain,
    describe_stall,
)


def find_maximum(objective: Objective, layout: ParameterLayout, x: Array, bounds: Bounds | None = None) -> Solution:
    """Maximise by Newton's method from `x`, within `bounds` or else those of `layout`, and diagnose the result."""
    bounds = bounds or get_bounds(layout, x)
    return diagnose_fully(objective, layout, x, maximise(objective, x, bounds, NEWTON, FIRST_RUN_STEPS), bounds)


def diagnose_fully(
    objective: Objective,
    layout: ParameterLayout,
    origin: Array,
    result: SolverResult,
    bounds: Bounds | None,
    max_steps: int = MAX_STEPS,
    tolerance: float = TOLERANCE,
) -> Solution:
    """Return the engine's diagnosis of a solver run that began at `origin`, with no member left inconclusive."""
    solution = diagnose(objective, result, bounds, tolerance)
    return resolve_inconclusive(objective, layout, origin, result, solution, bounds, max_steps)


def resolve_inconclusive(
    objective: Objective,
    layout: ParameterLayout,
    origin: Array,
    result: SolverResult,
    solution: Solution,
    bounds: Bounds | None,
    max_steps: int,
) -> Solution:
    """Return `solution` with a final reason for each INCONCLUSIVE member, within `max_steps` solver steps in all."""
    is_open = solution.reason == TerminationReason.INCONCLUSIVE
    if not is_open.any():
        return solution
    solution, shape, zeros = copy_arrays(solution), solution.x.shape, np.zeros(len(is_open))
    has_lower_limit, has_upper_limit = (np.broadcast_to(mask, shape) for mask in layout.boundary_masks)
    bounds = bounds or Bounds(np.full(shape, -np.inf), np.full(shape, np.inf))
    coordinates = Coordinates(origin, bounds, has_lower_limit, has_upper_limit, result.state.scale)
    run = take_members(
        _Run(np.arange(len(zeros)), result, coordinates, zeros + np.inf, np.zeros(shape), zeros), is_open
    )
    for remaining_restarts in reversed(range(thresholds.MAX_RESTARTS + 1)):
        selected, can_restart = objective.select_members(run.members), run.result.state.steps < max_steps
        state = _measure_state(selected, layout, run, can_restart & (remaining_restarts > 0))
        outcome = _run_checks(selected, state, run.result.state, max_steps)
        put_members(solution, run.members, _build_solution(run, outcome))
        run, outcome = take_members((run, outcome), outcome.reason == RESTART)
        if len(run.members):
            run, outcome = _restart_solver(objective.select_members(run.members), layout, run, outcome, max_steps)
            put_members(solution, run.members, _build_solution(run, outcome))
            run = take_members(run, outcome.reason == TerminationReason.INCONCLUSIVE)
        if not len(run.members):
            break
    return solution


def _build_limit_bounds(layout: ParameterLayout, bounds: Bounds, x: HostArray, limit_signs: HostArray) -> Bounds:
    return build_fixed_bounds(bounds, x, (limit_signs != 0) | layout.find_inert_coordinates(limit_signs))


def _measure_state(objective: Objective, layout: ParameterLayout, run: _Run, can_restart: HostArray) -> DiagnosticState:
    solver, trial_step = run.result
    x, evaluation = solver.x, solver.evaluation
    bounds = _build_limit_bounds(layout, run.coordinates.bounds, x, run.limit_signs)
    return DiagnosticState(
        run.coordinates._replace(bounds=bounds),
        x,
        evaluation,
        trial_step.decrement,
        trial_step.x - x,
        run.gain,
        active_mask=find_active_bounds(x, evaluation, bounds) & ~find_weak_bounds(x, evaluation, bounds),
        rounding_error=measure_rounding_error(objective, run.coordinates, x, evaluation),
        can_restart=can_restart,
        is_unbounded=evaluation.value > solver.value_limit,
    )


def _run_checks(objective: Objective, state: DiagnosticState, solver: SolverState, max_steps: int) -> CheckResult:
    """Return a final reason or RESTART for each member."""
    is_exhausted = (solver.steps >= max_steps) & ~(state.decrement < TOLERANCE**2)
    step_limit = make_result(state, is_exhausted, TerminationReason.STEP_LIMIT, state.gradient_loadings)
    # The user's own limit ends the search. After the default one, a check may still show the cause.
    outcome = copy_arrays(step_limit if max_steps < MAX_STEPS else make_result(state))
    members, selected, remaining = np.arange(len(state.x)), objective, state
    for check in _CHECKS:
        is_open = outcome.reason[members] == TerminationReason.INCONCLUSIVE
        if not is_open.any():
            break
        if not is_open.all():
            members = members[is_open]
            selected, remaining = objective.select_members(members), take_members(state, members)
        result = check(selected, remaining)
        result.reason[(result.reason == RESTART) & ~remaining.can_restart] = TerminationReason.INCONCLUSIVE
        is_decided = result.reason != TerminationReason.INCONCLUSIVE
        put_members(outcome, members[is_decided], take_members(result, is_decided))
    outcome = select_where(is_exhausted & (outcome.reason == TerminationReason.STALLED), step_limit, outcome)
    return retry_in_stages(objective, state, outcome, ~solver.concave & state.can_restart)


def _restart_solver(
    objective: Objective, layout: ParameterLayout, run: _Run, request: CheckResult, max_steps: int
) -> tuple[_Run, CheckResult]:
    """Run the solver from `request.x`, and return the engine's diagnosis. A higher point releases all limits."""
    previous, has_limit = run.result.state, request.loadings.any(-1)
    limit_signs = np.where(request.loadings == 0, run.limit_signs * has_limit[:, None], request.loadings)
    limit_signs *= ~layout.find_inert_coordinates(limit_signs)
    bounds = _build_limit_bounds(layout, run.coordinates.bounds, request.x, limit_signs)
    step_limit = min(max(FIRST_RUN_STEPS, max_steps // thresholds.MAX_RESTARTS), max_steps - int(previous.steps.min()))
    state, trial_step = run_newton(objective, run.coordinates._replace(bounds=bounds), request.x, step_limit)
    state = state._replace(
        steps=state.steps + previous.steps, concave=state.concave & previous.concave, value_limit=previous.value_limit
    )
    is_finite = state.evaluation.is_finite()
    result = select_where(is_finite, SolverResult(state, trial_step), run.result)
    value = result.state.evaluation.value
    run = _Run(
        run.members,
        result,
        run.coordinates._replace(scale=np.fmax(run.coordinates.scale, result.state.scale)),
        gain=value - previous.evaluation.value,
        limit_signs=limit_signs * is_finite[:, None],
        limit_gain=is_finite * has_limit * np.maximum(request.value + run.limit_gain - value, 0),
    )
    solution = diagnose(objective, result, bounds, TOLERANCE)
    reason = np.where(solution.has_estimate & is_finite, TerminationReason.MAXIMUM, TerminationReason.INCONCLUSIVE)
    matrices = solution.inverse_factor, solution.score_outer_product
    return run, CheckResult(reason, 0 * solution.loadings, solution.x, solution.value, *matrices)


def _build_solution(run: _Run, outcome: CheckResult) -> Solution:
    """Return the solutions for `outcome`, in which a MAXIMUM with an active bound or a limit becomes a BOUNDARY."""
    state, bounds = run.result.state, run.coordinates.bounds
    signs = get_active_signs(state.x, state.evaluation, bounds) * (bounds.low < bounds.high)
    signs = np.where(run.limit_signs != 0, run.limit_signs, signs)
    is_maximum = outcome.reason == TerminationReason.MAXIMUM
    has_errors = is_maximum | (outcome.reason == TerminationReason.SUPPORT_BOUNDARY)
    nan_factor = np.where(has_errors, 1.0, np.nan)[:, None, None]
    return Solution(
        outcome.x,
        outcome.value + run.limit_gain,
        outcome.inverse_factor * nan_factor,
        outcome.score_outer_product * nan_factor,
        np.where(is_maximum & signs.any(-1), TerminationReason.BOUNDARY, outcome.reason),
        np.where(has_errors[:, None] & (outcome.loadings == 0), signs, outcome.loadings),
        state.steps,
        state.concave,
    )
