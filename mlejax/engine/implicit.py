"""The maximum as a JAX function of the objective, differentiated by the implicit function theorem."""

import jax
import jax.numpy as jnp

from mlejax.core.linalg import matvec
from mlejax.core.solution import Solution, TerminationReason
from mlejax.core.tree import recompute_where, select_where
from mlejax.core.types import Array, DerivativeRequest, Objective, evaluate_values
from mlejax.engine.diagnose import diagnose
from mlejax.engine.loop import maximise
from mlejax.engine.newton_check import NEWTON_CHECK_ITERATIONS, NewtonCheckState, advance_newton_check, is_confirmed
from mlejax.engine.regularity import get_active_signs, has_consistent_values, whiten_evaluation
from mlejax.solvers.trust_region import TOLERANCE, Bounds, SolverState

_TOLERANCE = 1e-8  # in standard errors; tighter than `fit`'s, since A at the last point enters every derivative

_ASSUMED_ROUNDING_ERROR = 1e-7  # of the value, which is not measured here; it sets the length of the perturbation


def _confirm(objective: Objective, state: SolverState, solution: Solution, bounds: Bounds | None) -> Solution:
    """Return `solution`, with a maximum for each member that passes the Newton check."""
    evaluation, active_mask = state.evaluation, get_active_signs(state.x, state.evaluation, bounds) != 0
    model = whiten_evaluation(evaluation, active_mask)
    is_stable = jnp.isfinite(model.decrement)
    if not objective.is_smooth:
        is_stable &= has_consistent_values(
            lambda points: evaluate_values(objective, points), state.x, evaluation.value, model, include_far=False
        )

    def advance(iteration: Array, check: NewtonCheckState) -> NewtonCheckState:
        in_basis = objective.evaluate(check.x, DerivativeRequest.FULL, check.basis)
        return advance_newton_check(check, in_basis, active_mask, _ASSUMED_ROUNDING_ERROR, iteration)

    check = NewtonCheckState(
        state.x, model.inverse_factor, model.score_outer_product, evaluation.value, model.decrement, is_stable
    )
    check = jax.lax.fori_loop(0, NEWTON_CHECK_ITERATIONS, advance, check)
    confirmed = solution._replace(
        x=check.x if bounds is None else jnp.clip(check.x, *bounds),
        value=check.value,
        inverse_factor=check.basis,
        score_outer_product=check.score_outer_product,
        reason=jnp.where(solution.loadings.any(-1), TerminationReason.BOUNDARY, TerminationReason.MAXIMUM),
    )
    return select_where(is_confirmed(check, evaluation, jnp.zeros(1)), confirmed, solution)


@jax.custom_jvp
def solve_implicitly(objective: Objective, x: jax.Array, bounds: Bounds | None) -> Solution:
    """Maximise `objective`, a pytree of one member, from `x`. A member that is no strict maximum stays INCONCLUSIVE."""
    result = maximise(objective, x, bounds, tolerance=_TOLERANCE)
    solution = diagnose(objective, result, bounds, TOLERANCE)
    is_inconclusive = solution.reason == TerminationReason.INCONCLUSIVE
    return recompute_where(is_inconclusive, solution, lambda: _confirm(objective, result.state, solution, bounds))


@solve_implicitly.defjvp
def _differentiate_solution(primals: tuple, tangents: tuple) -> tuple[Solution, Solution]:
    """dx = A⁻¹ ∂g, and a coordinate on a bound follows that bound."""
    (objective, _, bounds), (objective_tangent, _, bounds_tangent) = primals, tangents
    solution = solve_implicitly(*primals)
    basis, active_mask = solution.inverse_factor, ~solution.inverse_factor.any(-1)
    x_tangent = jnp.zeros(solution.x.shape)
    if bounds is not None:
        x_tangent = jnp.where(active_mask, jnp.where(solution.x <= bounds.low, *bounds_tangent), 0)

    def compute_gradient(objective: Objective, x: jax.Array) -> Array:
        return objective.evaluate(x, DerivativeRequest.GRADIENT, basis).gradient

    def recompute_solution(objective: Objective, x: jax.Array) -> Solution:
        evaluation = objective.evaluate(x, DerivativeRequest.FULL, basis)
        model = whiten_evaluation(evaluation, active_mask)
        return solution._replace(
            x=x,
            value=evaluation.value,
            inverse_factor=basis @ model.inverse_factor,
            score_outer_product=model.score_outer_product,
        )

    x_tangent += matvec(basis, jax.jvp(compute_gradient, (objective, solution.x), (objective_tangent, x_tangent))[1])
    return solution, jax.jvp(recompute_solution, (objective, solution.x), (objective_tangent, x_tangent))[1]
