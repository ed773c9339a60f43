"""The engine's diagnosis: a regular maximum, an invalid start, the step limit, or inconclusive."""

import numpy as np

from mlejax.core.namespace import get_namespace
from mlejax.core.solution import Solution, TerminationReason
from mlejax.core.tree import recompute_where, select_where, take_members
from mlejax.core.types import Array, Objective, evaluate_values
from mlejax.engine.loop import SolverResult
from mlejax.engine.regularity import (
    find_weak_bounds,
    get_active_signs,
    has_consistent_values,
    is_regular,
    is_rounding_suspected,
    whiten_evaluation,
)
from mlejax.inputs.layout import ParameterLayout
from mlejax.solvers.trust_region import TOLERANCE, Bounds

_TOLERANCE_MARGIN = 1.1  # the solver and the check compute the decrement with different rounding errors


def get_bounds(layout: ParameterLayout, x: Array) -> Bounds | None:
    """Return the bounds of `layout`, broadcast to the shape of `x`, or None if no leaf is `bounded`."""
    bounds = layout.get_bounds()
    return bounds and Bounds(*(get_namespace(x, bound).broadcast_to(bound, x.shape) for bound in bounds))


def diagnose(objective: Objective, result: SolverResult, bounds: Bounds | None, tolerance: float) -> Solution:
    """Return each member's solution, with the reason MAXIMUM, BOUNDARY, INVALID or INCONCLUSIVE.

    A regular maximum is polished by one Newton step, which needs no evaluation. Any other member keeps the solver's
    last point, and has NaN matrices.
    """
    state, xp = result.state, get_namespace(result.state.x)
    loadings = get_active_signs(state.x, state.evaluation, bounds)
    model = whiten_evaluation(state.evaluation, None if bounds is None else loadings != 0)
    is_maximum, x = is_regular(model, _TOLERANCE_MARGIN * tolerance), state.x + model.step
    if bounds is not None:
        is_maximum &= ~find_weak_bounds(state.x, state.evaluation, bounds).any(-1)
        loadings, x = xp.where(bounds.low == bounds.high, 0, loadings), xp.clip(x, *bounds)

    def check_values(members: Array) -> Array:
        selected = objective.select_members(members)
        arguments = take_members((state.x, state.evaluation.value, model), members)
        return has_consistent_values(
            lambda points: evaluate_values(selected, points), *arguments, include_far=not is_smooth
        )

    is_smooth = objective.is_smooth and objective.has_scores  # else only the values can show a kink or a limit
    needs_check = (
        is_maximum & (tolerance <= TOLERANCE) & is_rounding_suspected(state, model) if is_smooth else is_maximum
    )
    is_maximum = recompute_where(needs_check, is_maximum, check_values, np.arange(len(x)))
    reason = xp.where(loadings.any(-1), TerminationReason.BOUNDARY, TerminationReason.MAXIMUM)
    value = state.evaluation.value + model.decrement / 2
    maximum = Solution(
        x, value, model.inverse_factor, model.score_outer_product, reason, loadings, state.steps, state.concave
    )
    if xp is np and is_maximum.all():
        return maximum
    unresolved = maximum._replace(
        x=state.x,
        value=state.evaluation.value,
        inverse_factor=model.inverse_factor * np.nan,
        score_outer_product=model.score_outer_product * np.nan,
        reason=xp.where(state.evaluation.is_finite(), TerminationReason.INCONCLUSIVE, TerminationReason.INVALID),
    )
    return select_where(is_maximum, maximum, unresolved)
