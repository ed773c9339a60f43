"""The state machine (`init` and `step`) and its one loop, for a batch of members in NumPy or under `jax.jit`.

The first evaluation is a phase of the state, so a compiled loop holds the objective once.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mlejax.core.namespace import get_namespace
from mlejax.core.tree import map_arrays, repeat_while, select_where, take_members
from mlejax.core.types import Array, DerivativeRequest, Evaluation, Objective
from mlejax.solvers.methods import FULL_NEWTON, NEWTON, Solver
from mlejax.solvers.trust_region import (
    LOOSE_TOLERANCE,
    MAX_STEPS,
    TOLERANCE,
    Bounds,
    SolverState,
    TrialStep,
    has_stopped,
    init_state,
)

type StepCallback = Callable[[Array, Array, Array], None]  # of each member's step count, value and decrement

_MAX_UNCHECKED_DECREMENT = 1e-2  # in squared standard errors; a switch of solver takes so short a step on trust
_MAX_VALUE_DECREASE = 1e-3  # in log-likelihood units; a larger decrease undoes that step
_MAX_LOOSE_STEP = 1e-4  # in a coordinate; for a logarithm, this is the relative error of the standard error
_REFINEMENT_STEPS, _MIN_INEXACT_STEPS = 1000, 2000  # an inexact solver leaves some of `max_steps` to Newton's method


class SolverResult(NamedTuple):
    """Where a solver stopped, and the step that it would have taken next."""

    state: SolverState
    trial_step: TrialStep


class LoopState(NamedTuple):
    """A solver's state and next step. Every field has a leading member axis."""

    state: SolverState
    trial_step: TrialStep
    is_starting: Array  # whether the solver has yet to evaluate its first point, `trial_step.x`


def init(x: Array) -> LoopState:
    """Return the state from which `step` takes the evaluation at `x`."""
    xp, (member_count, size) = get_namespace(x), x.shape
    zeros, is_set = xp.zeros(member_count), xp.ones(member_count, bool)
    state = init_state(x, Evaluation(zeros, x, xp.broadcast_to(zeros[:, None, None], (member_count, size, size))))
    unlimited = xp.full(member_count, np.inf)
    trial_step = TrialStep(x, zeros, zeros, ~is_set, unlimited, is_set, ~is_set)
    return LoopState(state._replace(radius=unlimited, value_limit=unlimited), trial_step, is_set)


def _start_solver(loop: LoopState, evaluation: Evaluation) -> tuple[SolverState, Array]:
    """Return the state at the first point, and whether that point is rejected in favour of the previous one."""
    previous, x, xp = loop.state, loop.trial_step.x, get_namespace(loop.is_starting)
    has_moved = (x != previous.x).any(-1) & xp.isfinite(previous.x).all(-1)
    is_acceptable = evaluation.is_finite() & (evaluation.value > previous.evaluation.value - _MAX_VALUE_DECREASE)
    is_rejected, state = has_moved & ~is_acceptable, init_state(x, evaluation)
    state = previous._replace(
        x=x,
        evaluation=evaluation,
        scale=xp.maximum(previous.scale, state.scale),
        radius=xp.minimum(previous.radius, state.radius),
        value_limit=xp.minimum(previous.value_limit, state.value_limit),
    )
    state = select_where(~is_rejected, state, previous._replace(evaluation=evaluation))
    return state._replace(steps=previous.steps + has_moved), is_rejected


def step(loop: LoopState, evaluation: Evaluation, bounds: Bounds | None, solver: Solver) -> LoopState:
    """Return the next state, given the objective's `evaluation` at `loop.trial_step.x`."""
    state, trial_step, is_starting = loop
    starting_count = np.count_nonzero(is_starting) if isinstance(is_starting, np.ndarray) else None
    if starting_count != len(is_starting):
        state = solver.update(state, trial_step, evaluation)
    if starting_count == 0:
        return LoopState(state, solver.propose(state, bounds), is_starting)
    started, is_rejected = _start_solver(loop, evaluation)
    state, is_starting = select_where(is_starting, started, state), is_starting & is_rejected
    trial_step = solver.propose(state, bounds)
    return LoopState(state, trial_step._replace(x=select_where(~is_starting, trial_step.x, state.x)), is_starting)


def _switch_to_full_newton(result: SolverResult, is_exact: bool, max_steps: Array | int) -> LoopState:
    """Return the state from which `FULL_NEWTON` starts, after the short step that the last solver proposed."""
    state, trial_step = result
    is_short = (trial_step.decrement < _MAX_UNCHECKED_DECREMENT) & ~trial_step.is_stalled & (state.steps < max_steps)
    loop = init(state.x)
    if not is_exact:  # its curvature says nothing about the scale, the radius or concavity
        state = loop.state._replace(evaluation=state.evaluation, steps=state.steps, value_limit=state.value_limit)
    x = select_where(is_short, trial_step.x, state.x)
    return loop._replace(state=state, trial_step=trial_step._replace(x=x))


def _run_loop(
    objective: Objective,
    loop: LoopState,
    bounds: Bounds | None,
    solver: Solver,
    tolerance: float,
    max_steps: Array | int,
    callback: StepCallback | None,
    group_size: int | None = None,
) -> SolverResult:
    """Repeat `step` until every member has stopped. A member whose `max_steps` is negative is never evaluated."""
    member_count, is_on_host = len(loop.is_starting), isinstance(loop.is_starting, np.ndarray)
    if not is_on_host:  # the loop needs the final structure of the evaluation from the start
        evaluation = loop.state.evaluation
        outer_product = evaluation.information if solver is FULL_NEWTON else None
        loop = loop._replace(state=loop.state._replace(evaluation=Evaluation(*evaluation[:3], outer_product)))
        bounds = map_arrays(get_namespace(loop.is_starting).asarray, bounds)

    def is_running(loop: LoopState) -> Array:
        return (loop.is_starting & (max_steps >= 0)) | ~has_stopped(loop.state, loop.trial_step, tolerance, max_steps)

    def advance(members: Array, loop: LoopState) -> LoopState:
        is_everyone = len(members) == member_count
        evaluate = solver.evaluate_start if solver.evaluate_start and loop.is_starting.all() else solver.evaluate
        evaluation = evaluate(objective if is_everyone else objective.select_members(members), loop.trial_step.x)
        if not is_on_host:  # an objective may return more than was requested
            evaluation = map_arrays(lambda _, field: field, loop.state.evaluation, evaluation)
        member_solver = solver.select_members(members) if solver.select_members else solver
        loop = step(loop, evaluation, bounds if is_everyone else take_members(bounds, members), member_solver)
        if callback:
            callback(loop.state.steps, loop.state.evaluation.value, loop.trial_step.decrement)
        return loop

    state, trial_step, _ = repeat_while(is_running, advance, loop, member_count, group_size)
    return SolverResult(state._replace(concave=state.concave & trial_step.concave), trial_step)


def run_solver(
    objective: Objective,
    state: SolverState,
    bounds: Bounds | None,
    solver: Solver,
    tolerance: float,
    max_steps: int,
    callback: StepCallback | None = None,
) -> SolverResult:
    """Run `solver` from an evaluated `state` until it is within `tolerance` standard errors of a maximum."""
    loop = LoopState(state, solver.propose(state, bounds), np.zeros(len(state.x), bool))
    if callback:
        callback(state.steps, state.evaluation.value, loop.trial_step.decrement)
    return _run_loop(objective, loop, bounds, solver, tolerance, max_steps, callback)


def refine_with_newton(
    objective: Objective,
    result: SolverResult,
    bounds: Bounds | None,
    is_exact: bool,
    tolerance: float,
    max_steps: Array | int,
    callback: StepCallback | None = None,
    group_size: int | None = None,
) -> SolverResult:
    """Continue from another solver's `result` by Newton's method, with all exact derivatives."""
    loop = _switch_to_full_newton(result, is_exact, max_steps)
    state, trial_step = _run_loop(objective, loop, bounds, FULL_NEWTON, tolerance, max_steps, callback, group_size)
    # The diagnosis compares the final curvature with the largest one on the way.
    scale = get_namespace(state.x).maximum(state.scale, result.state.scale)
    return SolverResult(state._replace(scale=scale), trial_step)


def tighten_tolerance(
    objective: Objective, result: SolverResult, bounds: Bounds | None, max_steps: int, callback: StepCallback | None
) -> tuple[SolverResult, float]:
    """Continue one member's `result` from `LOOSE_TOLERANCE` if A may still change. Also return the tolerance used.

    Near a boundary, a small fraction of a standard error is a long way in a log coordinate.
    """
    state, trial_step = result
    is_short = abs(trial_step.x - state.x) <= _MAX_LOOSE_STEP * np.maximum(abs(state.x), 1)
    if is_short.all() or not trial_step.decrement < LOOSE_TOLERANCE**2:
        return result, LOOSE_TOLERANCE
    return run_solver(objective, state, bounds, FULL_NEWTON, TOLERANCE, max_steps, callback), TOLERANCE


def maximise(
    objective: Objective,
    x: Array,
    bounds: Bounds | None,
    solver: Solver = NEWTON,
    max_steps: Array | int = MAX_STEPS,
    callback: StepCallback | None = None,
    tolerance: float = TOLERANCE,
    group_size: int | None = None,
) -> SolverResult:
    """Maximise from `x`, and end with the gradient, A and B, whatever the solver.

    Under `jax.jit` the solver is NEWTON, and members that are still running advance in groups of `group_size`.
    """
    if solver is NEWTON and objective.is_small:
        return _run_loop(objective, init(x), bounds, FULL_NEWTON, tolerance, max_steps, callback, group_size)
    if solver is NEWTON and isinstance(x, np.ndarray):
        objective.precompile(x, DerivativeRequest.GRADIENT | DerivativeRequest.HESSIAN, DerivativeRequest.FULL)
    solver_steps = max_steps
    if not solver.is_exact:
        solver_steps = np.minimum(max_steps, np.maximum(max_steps - _REFINEMENT_STEPS, _MIN_INEXACT_STEPS))
    switch_tolerance = max(solver.switch_tolerance, tolerance / 20)
    result = _run_loop(objective, init(x), bounds, solver, switch_tolerance, solver_steps, callback, group_size)
    return refine_with_newton(objective, result, bounds, solver.is_exact, tolerance, max_steps, callback, group_size)
