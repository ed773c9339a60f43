"""Limits along straight lines. These are the common ones, and showing them needs no solver step.

Separation diverges along a ray, and a variance goes to 0 along its own axis. In both cases the value is constant
forward from the solver's last point, and the first change backward is a decrease.
"""

from typing import NamedTuple

import numpy as np

from mlejax.core.linalg import dot
from mlejax.core.solution import TerminationReason
from mlejax.core.tree import select_where
from mlejax.core.types import DerivativeRequest, HostArray, Objective, evaluate_values
from mlejax.diagnostics import thresholds
from mlejax.diagnostics.state import (
    RESTART,
    CheckResult,
    DiagnosticState,
    check_where,
    compute_absolute_factor,
    compute_relative_sizes,
    make_result,
)


class _Offsets(NamedTuple):
    """The multiples of a direction at which a line is evaluated."""

    forward: HostArray
    backward: HostArray
    is_linear: bool = True  # whether the coordinates that move are not logarithmic


# Near a limit the remaining gain shrinks by a factor of about e with each Newton step, or each natural unit.
_STEP_OFFSETS = _Offsets(np.array([2.0, 8]), -3.0 * np.arange(2, 17))
_DISTANCE_OFFSETS = _Offsets(np.array([0.5, 8]), np.expm1(-np.arange(1, 65) / 4))
_MIN_REACH = 30  # in the smallest conditional standard errors that the solver has seen
_MAX_CORRECTION = 0.5  # the fraction of a decrease that the other coordinates may recover


class _LineLimit(NamedTuple):
    is_limit: HostArray
    supremum: HostArray
    decrease: HostArray  # the first one that can be measured backward from the solver's point
    gradient: HostArray  # at that decrease


def _follow_line(objective: Objective, state: DiagnosticState, direction: HostArray, offsets: _Offsets) -> _LineLimit:
    # Near an inflection point or a cusp a direction can be tiny. So the last point is where the curvature once had an
    # effect, and at least as far away as the start.
    origin, scale = state.coordinates.origin, state.coordinates.scale
    reach = np.maximum(_MIN_REACH, abs((state.x - origin) * scale * (direction != 0)).max(-1, keepdims=True))
    far_offset = np.nan_to_num(reach / abs(direction * scale).max(-1, keepdims=True), posinf=0)
    forward = np.maximum(offsets.forward, far_offset * [0, 1] * offsets.is_linear)
    points = state.x[:, None] + forward[..., None] * direction[:, None]
    low, high = state.coordinates.bounds
    is_inside = ((low[:, None] <= points) & (points <= high[:, None])).all((1, 2))
    changes = evaluate_values(objective, np.clip(points, low[:, None], high[:, None])) - state.value[:, None]
    is_constant = is_inside & direction.any(-1) & (abs(changes) < state.tolerance[:, None]).all(-1)
    members, decrease, gradient = np.flatnonzero(is_constant), np.zeros(len(points)), np.zeros(direction.shape)
    for offset in offsets.backward:
        if not len(members):
            break
        x = np.clip(state.x[members] + offset * direction[members], low[members], high[members])
        evaluation = objective.select_members(members).evaluate(x, DerivativeRequest.GRADIENT)
        decrease[members], gradient[members] = state.value[members] - evaluation.value, evaluation.gradient
        members = members[abs(decrease[members]) < thresholds.CLEAR_FACTOR * state.tolerance[members]]
    is_limit = is_constant & np.isfinite(decrease) & (decrease >= thresholds.CLEAR_FACTOR * state.tolerance)
    return _LineLimit(is_limit, state.value + np.maximum(changes.max(-1), 0), decrease, gradient)


def _check_rays(objective: Objective, state: DiagnosticState) -> CheckResult:
    """Follow the undetermined coordinates away from zero, away from the start, and along the Newton step."""
    coordinates, result = state.coordinates, make_result(state)
    is_moving = (state.compute_relative_errors() > thresholds.UNDETERMINED_ERROR) & ~coordinates.is_logarithmic
    rays = (
        (state.newton_step, _STEP_OFFSETS),
        (state.x - coordinates.origin, _DISTANCE_OFFSETS),
        (state.x, _DISTANCE_OFFSETS),
    )
    for vector, offsets in rays:
        is_open = result.reason == TerminationReason.INCONCLUSIVE
        direction = vector * is_moving * is_open[:, None]
        if direction.any():
            limit = _follow_line(objective, state, direction, offsets)
            loadings = compute_relative_sizes(direction * coordinates.scale, thresholds.MIN_MOTION)
            reason = TerminationReason.DIVERGENCE
            found = make_result(state, limit.is_limit, reason, loadings, value=limit.supremum)
            result = select_where(is_open, found, result)
    return result


def _check_axes(objective: Objective, state: DiagnosticState) -> CheckResult:
    """Follow each logarithmic coordinate whose derivatives vanish along its own axis."""
    coordinates, is_vanishing = state.coordinates, state.vanishing_mask
    members, axes = np.nonzero(is_vanishing & coordinates.is_logarithmic)
    signs, lines = estimate_outward_signs(state), state.repeat_without_matrices(members)
    direction = signs[members] * (np.arange(state.x.shape[-1]) == axes[:, None])
    limit = _follow_line(objective.select_members(members), lines, direction, _STEP_OFFSETS._replace(is_linear=False))
    # The profile lies above the line by what the other coordinates can gain, which must not cancel the decrease.
    factor, _ = compute_absolute_factor(state.evaluation.information, state.active_mask | is_vanishing)
    gradients = np.zeros(factor.shape)
    gradients[members, axes] = limit.gradient
    gradient = (gradients @ factor)[members, axes]
    is_limit = limit.is_limit & (dot(gradient, gradient) / 2 < _MAX_CORRECTION * limit.decrease)
    is_limit &= limit.decrease < thresholds.MAX_CHANGE_RATIO * thresholds.CLEAR_FACTOR * lines.tolerance

    loadings = np.zeros(state.x.shape)
    loadings[members, axes] = is_limit * signs[members, axes]
    boundaries = loadings * coordinates.has_limit(loadings)
    has_boundary = boundaries.any(-1)
    reason = np.where(has_boundary, RESTART, TerminationReason.DIVERGENCE)
    is_complete = np.bincount(members, ~is_limit, len(state.x)) == 0
    return make_result(state, is_complete | has_boundary, reason, np.where(has_boundary[:, None], boundaries, loadings))


def estimate_outward_signs(state: DiagnosticState) -> HostArray:
    """Return the direction, -1 or 1, in which each coordinate is more likely to approach a limit."""
    x, (origin, (low, high), has_lower_limit, has_upper_limit, _) = state.x, state.coordinates
    has_moved = (has_lower_limit != has_upper_limit) & (abs(x - origin) > thresholds.MAX_STEP_LENGTH)
    signs = np.where(np.where(has_moved, x - origin, x) > 0, 1.0, -1.0)
    is_near_bound = np.minimum(x - low, high - x) <= state.natural_units
    is_near_bound &= state.natural_units < np.maximum(abs(x - origin), 1 / state.coordinates.scale) / 2
    return np.where(is_near_bound, np.where(x - low < high - x, -1.0, 1.0), signs)


def _is_exactly_stationary(state: DiagnosticState) -> HostArray:
    return (state.decrement < thresholds.VALUE_TOLERANCE) & (state.tolerance < thresholds.STATIONARY_DECREMENT)


def check_rays(objective: Objective, state: DiagnosticState) -> CheckResult:
    """Show DIVERGENCE where the value increases to a limit along a ray."""
    return check_where(_is_exactly_stationary(state), _check_rays, objective, state)


def check_axes(objective: Objective, state: DiagnosticState) -> CheckResult:
    """Fix the coordinates that reach a boundary along their axes, or show DIVERGENCE."""
    has_axis = (state.vanishing_mask & state.coordinates.is_logarithmic).any(-1)
    return check_where(_is_exactly_stationary(state) & has_axis, _check_axes, objective, state)
