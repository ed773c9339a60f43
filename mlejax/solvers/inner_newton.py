"""Newton's method for the effects that maximise a joint function at fixed parameters.

The host runs the loop and reads a few scalars for each iteration; all arrays stay on the device.
"""

import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from mlejax.core.types import Array
from mlejax.derivatives.sparse_hessian import JointFunction, SparsityPattern, SymmetricEntries
from mlejax.solvers.conjugate_gradient import solve_iteratively
from mlejax.solvers.elimination_plan import EliminationPlan
from mlejax.solvers.sparse_cholesky import Factor, factorise, solve

MAX_ITERATIONS = 200
STEP_TOLERANCE = 1e-3  # the relative residual of a step that is found iteratively
STAGNATION_DECREMENT = 1e-7  # a decrement below this that stops shrinking is rounding error
QUADRATIC_DECREMENT = 1e-3  # below this decrement, a decrease of the value by as much is taken for rounding error
RELATIVE_ROUNDING_ERROR = 1e-12  # of the value, relative to the sum of the terms' absolute values
MIN_DAMPING = 1e-3  # relative to the diagonal


class InnerFailure(enum.Enum):
    """Why no mode was found, as the end of a sentence."""

    NOT_FINITE = "the log-likelihood, a log-density or one of their derivatives in the effects is not finite"
    NOT_POSITIVE_DEFINITE = "the negative Hessian in the effects is not positive definite"
    NOT_CONVERGED = f"Newton's method for the effects did not converge in {MAX_ITERATIONS} iterations"


class InnerPoint(NamedTuple):
    """The joint function at some effects. `value` is NaN unless it and the derivatives are finite."""

    effects: jax.Array
    value: jax.Array
    magnitude: jax.Array  # the sum of the terms' absolute values
    gradient: jax.Array
    information: SymmetricEntries


class Mode(NamedTuple):
    """A maximum in the effects, with the Newton step that was not taken."""

    point: InnerPoint
    next_effects: jax.Array
    factor: Factor | None  # None with an iterative solver


@jax.jit
def evaluate_point(joint: JointFunction, x: Array, effects: Array) -> InnerPoint:
    terms, gradient, information = joint.differentiate(x, effects)
    value = joint.sum_terms(terms)
    is_finite = jnp.isfinite(value + gradient.sum() + information.diagonal.sum())
    magnitude = joint.sum_terms([abs(values) for values in terms])
    return InnerPoint(jnp.asarray(effects), jnp.where(is_finite, value, jnp.nan), magnitude, gradient, information)


@jax.jit
def _propose_step(
    solver: EliminationPlan | SparsityPattern, point: InnerPoint, damping: float, radius: float
) -> tuple[jax.Array, Factor | None, jax.Array]:
    """Return the next effects, the factor, and the decrement (NaN unless positive definite) with the step's length.

    Adding |gradient| / radius to the diagonal limits each effect's step to about `radius`, and hardly slows the effects
    whose steps are shorter, so that one difficult group does not delay the others.
    """
    diagonal = point.information.diagonal
    diagonal = jnp.where(damping > 0, (1 + damping) * abs(diagonal), diagonal) + abs(point.gradient) / radius
    matrix, factor = point.information._replace(diagonal=diagonal), None
    if isinstance(solver, EliminationPlan):
        factor = factorise(solver, matrix)
        step = solve(solver, factor, point.gradient[:, None])[:, 0]
        is_definite = jnp.isfinite(factor.log_pivots.sum())
    else:
        step = solve_iteratively(solver, matrix, point.gradient[:, None], STEP_TOLERANCE)[:, 0]
        is_definite = ((diagonal > 0) | (abs(point.gradient) < STAGNATION_DECREMENT)).all()
    decrement = jnp.where(is_definite, point.gradient @ step, jnp.nan)
    return point.effects + step, factor, jnp.stack([decrement, abs(step).max()])


def choose_start(joint: JointFunction, x: Array, candidates: Sequence[Array], sufficient_value: float) -> InnerPoint:
    """Return the first of `candidates` whose value reaches `sufficient_value`, or else the best one."""
    points = []
    for effects in candidates:
        points.append(evaluate_point(joint, x, effects))
        if float(points[-1].value) >= sufficient_value:
            break
    return max(points, key=lambda point: -math.inf if math.isnan(value := float(point.value)) else value)


def find_mode(
    joint: JointFunction, solver: EliminationPlan | SparsityPattern, x: Array, point: InnerPoint, tolerance: float
) -> Mode | InnerFailure:
    """Iterate from `point` until the Newton decrement g′H⁻¹g is below `tolerance`.

    Steps use a Cholesky factorisation if `solver` is a plan, and conjugate gradients if it is a pattern.
    """
    if math.isnan(value := float(point.value)):
        return InnerFailure.NOT_FINITE
    damping, radius, previous_decrement, is_stationary = 0.0, math.inf, math.inf, False
    for _ in range(MAX_ITERATIONS):
        effects, factor, summary = _propose_step(solver, point, damping, radius)
        decrement, length = summary.tolist()
        is_newton_step = damping == 0 and radius == math.inf
        if damping == 0:
            is_definite = math.isfinite(decrement)
        if not math.isfinite(decrement):
            if is_stationary and is_newton_step:
                return InnerFailure.NOT_POSITIVE_DEFINITE
            # Without curvature, only a radius bounds the step.
            damping, radius = max(10 * damping, MIN_DAMPING), min(radius, 1.0) if damping >= 1 else radius
            continue
        is_stationary = decrement < tolerance or previous_decrement * 0.9 < decrement < STAGNATION_DECREMENT
        if is_stationary and is_newton_step:
            return Mode(point, effects, factor)
        if is_stationary:
            damping, radius = 0.0, math.inf
            continue
        trial = evaluate_point(joint, x, effects)
        allowance = RELATIVE_ROUNDING_ERROR * float(point.magnitude) + QUADRATIC_DECREMENT * (
            decrement < QUADRATIC_DECREMENT
        )
        if float(trial.value) >= value - allowance:
            point, value, previous_decrement = trial, float(trial.value), decrement
            damping = damping / 10 if damping > MIN_DAMPING else 0.0
            radius = math.inf if length < radius / 4 else 3 * radius
        else:
            radius = min(length / 4, math.sqrt(length), radius / 2)
    return InnerFailure.NOT_CONVERGED if is_definite else InnerFailure.NOT_POSITIVE_DEFINITE
