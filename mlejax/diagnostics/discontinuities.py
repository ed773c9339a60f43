"""Points where the solver stops because the value jumps or is not finite: the edge of the support, or an overflow."""

import numpy as np

from mlejax.core.linalg import EPS, dot, get_diagonal, is_positive_definite, mask_with_identity
from mlejax.core.solution import TerminationReason
from mlejax.core.tree import concatenate_members, select_where, take_members
from mlejax.core.types import DerivativeRequest, HostArray, Objective, evaluate_values
from mlejax.diagnostics import thresholds
from mlejax.diagnostics.state import CheckResult, DiagnosticState, check_where, compute_relative_sizes, make_result
from mlejax.engine.loop import SolverResult, maximise
from mlejax.engine.regularity import whiten_evaluation
from mlejax.objectives.barrier import SingleMember, add_barrier, count_comparisons, isolate_member
from mlejax.solvers.methods import NEWTON
from mlejax.solvers.trust_region import FIRST_RUN_STEPS

_OFFSETS = (1e-7, 1e-5, 1e-3)  # in standard errors: the distances at which a discontinuity is sought
_BLOCKING_SLOPE = 1e4  # of a barrier with weight 1, per standard error; it is about the reciprocal of the margin


def _normalise_step(state: DiagnosticState, step: HostArray) -> HostArray:
    """Return `step`, rescaled so that its longest coordinate is one conditional standard error."""
    units = state.conditional_errors
    return compute_relative_sizes(np.where(units > 0, step / units, 0.0)) * units


def _get_ascent_direction(state: DiagnosticState) -> HostArray:
    return _normalise_step(state, state.evaluation.gradient * state.conditional_errors**2)


def _find_discontinuity(objective: Objective, state: DiagnosticState) -> tuple[HostArray, HostArray]:
    """Return the first jump of the value just beyond each point, and the point after it.

    The jump is NaN where the value or a derivative is not finite, and 0 where there is none.
    """
    jumps, points = np.zeros(len(state.x)), state.x
    directions = _get_ascent_direction(state), _normalise_step(state, state.newton_step)
    for step in (offset * direction for offset in _OFFSETS for direction in directions):
        x = state.coordinates.clip(state.x + step)
        evaluation = objective.evaluate(x, DerivativeRequest.GRADIENT | DerivativeRequest.HESSIAN)
        change = np.where(evaluation.is_finite(), evaluation.value - state.value, np.nan)
        limit = thresholds.MIN_JUMP + 3 * (state.tolerance + abs(dot(state.evaluation.gradient, x - state.x)))
        jumps, points = select_where((jumps == 0) & ~(abs(change) < limit), (change, x), (jumps, points))
        if jumps.all():
            break
    return jumps, points


def _move_inwards(objective: Objective, state: DiagnosticState, x: HostArray, offset: float) -> HostArray:
    """Return `x` after a step towards the start and one against the gradient, as far as they stay in the support."""
    for direction in _normalise_step(state, state.coordinates.origin - x), -_get_ascent_direction(state):
        points = np.stack([x, state.coordinates.clip(x + offset * direction)], 1)
        before, after = evaluate_values(objective, points)[0]
        x = points[:, int(after > before - thresholds.MIN_JUMP)]
    return x


def _find_blocking_comparisons(objective: SingleMember, state: DiagnosticState, x: HostArray) -> HostArray:
    """Return which of the program's comparisons are within a negligible distance of changing at `x`."""
    gradient = objective.evaluate(x, DerivativeRequest.GRADIENT).gradient
    barriers = (add_barrier(objective, weights) for weights in np.eye(count_comparisons(objective)))
    slopes = (barrier.evaluate(x, DerivativeRequest.GRADIENT).gradient - gradient for barrier in barriers)
    return np.array([abs(slope * state.conditional_errors).max() > _BLOCKING_SLOPE for slope in slopes], bool)


def _follow_barrier(objective: SingleMember, state: DiagnosticState) -> tuple[HostArray, SolverResult | None]:
    """Follow one member's maximum as a barrier weakens: the interior-point method.

    A comparison gets a barrier only once it has blocked the solver, since the others may just select a formula.

    Returns:
        The last point, and the solver's result if it converged with the weakest barrier.
    """
    x, is_blocking = state.x, np.zeros(count_comparisons(objective), bool)
    while True:
        x = _move_inwards(objective, state, x, _OFFSETS[0])
        is_new = _find_blocking_comparisons(objective, state, x) & ~is_blocking
        if not is_new.any():
            return x, None
        x, is_blocking = _move_inwards(objective, state, x, _OFFSETS[-1]), is_blocking | is_new
        for weight in thresholds.BARRIER_WEIGHTS:
            barrier = add_barrier(objective, weight * is_blocking)
            result = maximise(barrier, x, state.coordinates.bounds, NEWTON, FIRST_RUN_STEPS)
            x = result.state.x
            if not result.trial_step.decrement < max(weight / 10, thresholds.STATIONARY_DECREMENT):
                break
        else:
            return x, result


def _maximise_on_edge(objective: SingleMember, state: DiagnosticState) -> CheckResult:
    """Show one member's maximum on the edge of the support, or find a higher point along it."""
    x, barrier = _follow_barrier(objective, state)
    evaluation = objective.evaluate(x, DerivativeRequest.FULL)
    final, gain = state._replace(x=x, evaluation=evaluation, newton_step=0 * x), evaluation.value - state.value
    restart = make_result(state, gain > thresholds.MAX_ROUNDING_ERROR, x=x)
    if barrier is None or not gain > -thresholds.STATIONARY_DECREMENT - state.tolerance:
        return restart
    information = mask_with_identity(barrier.state.evaluation.information, state.active_mask)
    is_on_edge = (
        get_diagonal(information) > thresholds.BARRIER_CURVATURE_RATIO * final.curvatures
    ) & ~state.active_mask
    jump, _ = _find_discontinuity(objective, final)
    if not (is_positive_definite(information) and is_on_edge.any()) or jump >= 0:
        return restart
    # The coordinates on the edge converge at rate n, so the others have the errors that they have with those fixed.
    model = whiten_evaluation(evaluation, is_on_edge | state.active_mask)
    result = make_result(state, True, TerminationReason.SUPPORT_BOUNDARY, is_on_edge, x, evaluation.value)
    return result._replace(inverse_factor=model.inverse_factor, score_outer_product=model.score_outer_product)


def _check_edges(objective: Objective, state: DiagnosticState) -> CheckResult:
    def check_member(index: int) -> CheckResult:
        member, member_state = isolate_member(objective, index), take_members(state, [index])
        return make_result(member_state) if member is None else _maximise_on_edge(member, member_state)

    return concatenate_members([*map(check_member, range(len(state.x)))])


def _check_discontinuity(objective: Objective, state: DiagnosticState) -> CheckResult:
    jumps, points = _find_discontinuity(objective, state)
    edges = check_where(~(jumps >= 0), _check_edges, objective, state)
    return select_where(jumps > 0, make_result(state, True, x=points), edges)


def check_discontinuity(objective: Objective, state: DiagnosticState) -> CheckResult:
    """Cross a jump to a higher value, or show a maximum on a SUPPORT_BOUNDARY."""
    return check_where(~state.is_stationary & (not objective.is_smooth), _check_discontinuity, objective, state)


def describe_stall(objective: Objective, state: DiagnosticState) -> CheckResult:
    """Return why the solver cannot continue, for the members about which no check has shown more."""
    jumps, _ = _find_discontinuity(objective, state)
    is_noisy = state.rounding_error > thresholds.STATIONARY_DECREMENT
    is_noisy &= (state.decrement < thresholds.MAX_CHANGE_RATIO * state.tolerance) | (
        state.tolerance > thresholds.MIN_JUMP
    )
    causes = {
        TerminationReason.NOT_FINITE: np.isnan(jumps),
        TerminationReason.DISCONTINUITY: (jumps != 0) & (not objective.is_smooth),
        TerminationReason.ROUNDING_ERROR: is_noisy | (jumps != 0),
        TerminationReason.SINGULAR_HESSIAN: state.is_stationary,
    }
    weakest = compute_relative_sizes(np.minimum(state.compute_relative_errors(), 1 / EPS), thresholds.MIN_LOADING)
    loadings = np.where(state.is_stationary[:, None], weakest, state.gradient_loadings)
    return make_result(state, True, np.select([*causes.values()], [*causes], TerminationReason.STALLED), loadings)
