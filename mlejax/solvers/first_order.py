"""Methods that keep no matrix: L-BFGS, gradient ascent and optax's optimisers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.core.errors import InputError
from mlejax.core.linalg import dot
from mlejax.core.tree import copy_arrays, put_members, select_where
from mlejax.core.types import Array, Evaluation, MemberIndex, Objective
from mlejax.solvers.methods import Evaluator, Solver, evaluate_diagonal, evaluate_gradient
from mlejax.solvers.trust_region import (
    Bounds,
    SolverState,
    TrialStep,
    estimate_rounding_error,
    find_active_bounds,
    update_state,
)

if TYPE_CHECKING:
    import optax

_LBFGS_PAIR_COUNT = 20
_OPTAX_GROUP_SIZE = 64  # members whose steps are vectorised, which bounds the memory of a line search
_MIN_STEP_FRACTION = 1e-12  # an optax step that is not finite at this fraction of its length ends the run
_OPTAX_SWITCH_TOLERANCE = 1e-3  # in standard errors; a constant learning rate converges slowly from there


def _project_gradient(state: SolverState, bounds: Bounds | None) -> Array:
    gradient = state.evaluation.gradient
    return gradient if bounds is None else gradient * ~find_active_bounds(state.x, state.evaluation, bounds)


def _project_point(x: Array, bounds: Bounds | None) -> Array:
    return x if bounds is None else np.clip(x, bounds.low, bounds.high)


def _make_solver_with_history(
    evaluate_start: Evaluator, propose: Callable[..., TrialStep], update: Callable[..., SolverState]
) -> Solver:
    """Return the solver whose `propose` and `update` take the indices of their members as the first argument."""

    def select_members(members: MemberIndex) -> Solver:
        return Solver(evaluate_gradient, partial(propose, members), partial(update, members), evaluate_start)

    return select_members(slice(None))._replace(select_members=select_members)


def make_lbfgs_solver(has_memory: bool) -> Solver:
    """Return L-BFGS; without memory, gradient ascent with Barzilai and Borwein's step length.

    The trust region is the line search: a step that gains too little is cut to a quarter and tried again.
    """
    # Each member's steps and decreases of the gradient, the newest first, of shape (pair, member, coordinate).
    steps = changes = np.zeros((0, 0, 0))
    pair_counts = np.zeros(0, int)

    def apply_inverse_hessian(members: MemberIndex, gradient: Array, curvatures: Array) -> Array:
        counts, terms = pair_counts[members], []
        for index in range(counts.max() if has_memory else 0):
            step, change = steps[index, members], changes[index, members]
            curvature = np.where(index < counts, dot(step, change), np.inf)[:, None]
            weight = dot(step, gradient)[:, None] / curvature
            gradient = gradient - weight * change
            terms.append((step, change, curvature, weight))
        step, change = steps[0, members], changes[0, members]
        scale = np.divide(
            dot(step, change), dot(change, change / curvatures), out=np.ones(len(counts)), where=counts > 0
        )
        direction = scale[:, None] * gradient / curvatures
        for step, change, curvature, weight in reversed(terms):
            direction += (weight - dot(change, direction)[:, None] / curvature) * step
        return direction

    def propose(members: MemberIndex, state: SolverState, bounds: Bounds | None) -> TrialStep:
        gradient = _project_gradient(state, bounds)
        direction = apply_inverse_hessian(members, gradient, state.evaluation.information)
        if bounds is not None:
            direction = direction * (gradient != 0)
        decrement, length = dot(gradient, direction), np.linalg.norm(direction * state.scale, axis=-1)
        fraction = np.minimum(1, state.radius / length)
        x = _project_point(state.x + fraction[:, None] * direction, bounds)
        gain, is_limited = (1 - fraction / 2) * dot(gradient, x - state.x), fraction < 1
        is_stalled = ~(fraction * decrement > is_limited * estimate_rounding_error(state.evaluation.value))
        return TrialStep(x, gain, fraction * length, is_limited, decrement, np.ones(len(x), bool), is_stalled)

    def update(members: MemberIndex, state: SolverState, trial_step: TrialStep, evaluation: Evaluation) -> SolverState:
        updated = update_state(state, trial_step, evaluation._replace(information=state.evaluation.information))
        step, change = updated.x - state.x, state.evaluation.gradient - updated.evaluation.gradient
        is_concave = dot(step, change) > 0
        stored = np.arange(len(pair_counts))[members][is_concave]
        for history, newest in (steps, step), (changes, change):
            history[:, stored] = np.concatenate([newest[None, is_concave], history[:-1, stored]])
        pair_counts[stored] = np.minimum(pair_counts[stored] + 1, len(steps))
        return updated

    def evaluate_start(objective: Objective, x: Array) -> Evaluation:
        nonlocal steps, changes, pair_counts
        steps, changes = np.zeros((2, _LBFGS_PAIR_COUNT if has_memory else 1, *x.shape))
        pair_counts = np.zeros(len(x), int)
        return evaluate_diagonal(objective, x)

    return _make_solver_with_history(evaluate_start, propose, update)


def make_optax_solver(optimiser: optax.GradientTransformation, loglik: Callable[[Array, Array], Array]) -> Solver:
    """Return a solver that minimises -`loglik(x, member_index)` with `optimiser`.

    Only line searches and Hessian estimates call `loglik`. The solver's radius is the fraction of the optimiser's
    step that is taken.
    """
    import optax

    optimiser = optax.with_extra_args_support(optimiser)
    optimiser_state: optax.OptState = None
    points: tuple[Array, ...] = ()  # x, the value and the gradient of every member, so that one shape is compiled

    def compute_step(arguments: tuple) -> tuple[Array, optax.OptState]:
        member, (x, value, gradient), state = arguments

        def compute_loss(x: Array, obj_fn: object = None) -> Array:  # a line search passes on every extra argument
            return -loglik(x, member)

        step, state = optimiser.update(
            -gradient, state, x, value=-value, grad=-gradient, value_fn=compute_loss, obj_fn=compute_loss
        )
        return jnp.reshape(step, x.shape), state

    @jax.jit
    def compute_steps(points: tuple[Array, ...], state: optax.OptState) -> tuple[Array, optax.OptState]:
        members = np.arange(len(points[0]))
        group_size = None if len(members) == 1 else min(len(members), _OPTAX_GROUP_SIZE)
        return jax.lax.map(compute_step, (members, points, state), batch_size=group_size)

    def propose(members: MemberIndex, state: SolverState, bounds: Bounds | None) -> TrialStep:
        nonlocal optimiser_state
        gradient = _project_gradient(state, bounds)
        put_members(points, members, (state.x, state.evaluation.value, gradient))
        steps, optimiser_state = compute_steps(points, optimiser_state)
        x = _project_point(state.x + np.minimum(state.radius[:, None], 1) * np.asarray(steps)[members], bounds)
        decrement = dot(gradient, gradient / state.evaluation.information)
        is_stalled = ~(state.radius > _MIN_STEP_FRACTION) | np.isnan(np.asarray(decrement))
        return TrialStep(
            x, decrement / 2, state.radius, np.zeros(len(x), bool), decrement, np.ones(len(x), bool), is_stalled
        )

    def update(members: MemberIndex, state: SolverState, trial_step: TrialStep, evaluation: Evaluation) -> SolverState:
        """Accept every step that stays finite, even a decrease, as momentum requires; halve the others."""
        evaluation = evaluation._replace(information=state.evaluation.information)
        accepted = state._replace(x=trial_step.x, evaluation=evaluation, radius=np.ones(len(state.x)))
        state = select_where(evaluation.is_finite(), accepted, state._replace(radius=np.minimum(state.radius, 1) / 2))
        return state._replace(steps=state.steps + 1)

    def evaluate_start(objective: Objective, x: Array) -> Evaluation:
        nonlocal optimiser_state, points
        evaluation = evaluate_diagonal(objective, x)
        points = copy_arrays((x, evaluation.value, evaluation.gradient))
        try:
            optimiser_state = jax.vmap(optimiser.init)(jnp.asarray(x))
            jax.block_until_ready(compute_steps(points, optimiser_state))
        except Exception as error:
            raise InputError(
                f"The optax optimiser in method= failed on a flat vector of {x.shape[-1]} parameters, given its value "
                f"and gradient ({type(error).__name__}: {error}). Use one that needs no special parameter structure "
                "or further arguments, such as optax.adam or optax.lbfgs."
            ) from error
        return evaluation

    return _make_solver_with_history(evaluate_start, propose, update)._replace(switch_tolerance=_OPTAX_SWITCH_TOLERANCE)
