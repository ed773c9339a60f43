"""Values that grow without bound: a function with the wrong sign, a scale that goes to 0, an unbounded density."""

import numpy as np

from mlejax.core.linalg import EPS, get_diagonal, is_positive_definite
from mlejax.core.solution import TerminationReason
from mlejax.core.tree import put_members, select_where, take_members
from mlejax.core.types import DerivativeRequest, HostArray, Objective, evaluate_values
from mlejax.diagnostics import thresholds
from mlejax.diagnostics.continuation import Path, maximise_at
from mlejax.diagnostics.state import (
    RESTART,
    CheckResult,
    DiagnosticState,
    check_where,
    compute_relative_sizes,
    make_result,
)

_OFFSETS = np.array([3.0, 6, 9, 12])  # in natural units, back towards the start
_MIN_TRAVEL = 8  # in natural units; a coordinate that has moved less is not the cause
_MIN_RELATIVE_TRAVEL = 0.5  # nor is one that has moved less than this fraction of the farthest
_MIN_JOINT_TRAVEL = 20  # in natural units; two coordinates that have grown this much are scaled together
_FIRST_DISTANCE = 1e-8  # the first distance from a pole, relative to that of the start
_SEARCH_POSITIONS = np.arange(1, 32, 1.5)  # the logarithms of the further distances, relative to the first


def _estimate_pole_distance(state: DiagnosticState) -> HostArray:
    """Return d, supposing that the value is -c log d along each coordinate; infinite where it is not convex."""
    curvatures = get_diagonal(state.evaluation.information)
    return np.where(curvatures < 0, np.maximum(abs(state.evaluation.gradient / curvatures), EPS * abs(state.x)), np.inf)


def _has_constant_rate(objective: Objective, points: HostArray) -> HostArray:
    """Return whether the value decreases by equal amounts along each member's `points`, one for each offset."""
    rates = -np.diff(evaluate_values(objective, points)) / np.diff(_OFFSETS)
    is_constant = rates.max(-1) < thresholds.GROWTH_RATE_SPREAD * rates.min(-1)
    return is_constant & (rates.min(-1) > thresholds.MIN_GROWTH_RATE) & (rates.max(-1) < thresholds.MAX_GROWTH_RATE)


def _find_constant_growth(
    objective: Objective, state: DiagnosticState, candidate_mask: HostArray, levels: HostArray
) -> HostArray:
    """Return the candidate coordinates whose `levels`, one for each offset, decrease the value by equal amounts."""
    members, axes = np.nonzero(candidate_mask & ~state.active_mask)
    has_growth = np.zeros(state.x.shape, bool)
    if len(members):
        low, high = (bound[members, axes, None] for bound in state.coordinates.bounds)
        points = np.repeat(state.x[members, None], len(_OFFSETS), 1)
        points[np.arange(len(axes)), :, axes] = np.clip(levels[members, axes], low, high)
        has_growth[members, axes] = _has_constant_rate(objective.select_members(members), points)
    return has_growth


def _find_interior_maximum(objective: Objective, state: DiagnosticState, pole_mask: HostArray) -> CheckResult:
    """Follow the profile away from a pole. Restart where it increases again, or else show an UNBOUNDED_DENSITY.

    That local maximum is the conventional estimator of a three-parameter Weibull, gamma or lognormal distribution.
    """
    signs = np.sign(state.evaluation.gradient)
    axis_mask = np.arange(state.x.shape[-1]) == pole_mask.argmax(-1)[:, None]
    pole, direction = state.x[axis_mask], -signs[axis_mask]
    distance = _FIRST_DISTANCE * abs(state.x - state.coordinates.origin)[axis_mask]
    distance = np.maximum(distance, thresholds.SATURATED_DISTANCE * EPS * abs(pole))
    path, members, x = Path(state.coordinates, axis_mask, pole, distance), np.arange(len(pole)), state.x
    result = make_result(state, True, TerminationReason.UNBOUNDED_DENSITY, pole_mask * signs)
    for position in _SEARCH_POSITIONS:
        paths = take_members(path, members)
        x = np.where(paths.axis_mask, paths.compute_level(direction[members] * position)[:, None], x)
        point = maximise_at(objective.select_members(members), paths, x)
        is_converged = point.error < thresholds.LARGE_CHANGE
        is_increasing = direction[members] * point.slope > thresholds.MIN_GROWTH_RATE
        is_increasing &= (point.error < thresholds.STATIONARY_DECREMENT) & state.can_restart[members]
        found = members[is_increasing]
        result.reason[found], result.x[found], result.loadings[found] = RESTART, point.x[is_increasing], 0
        members, x = take_members((members, point.x), is_converged & ~is_increasing)
        if not len(members):
            break
    return result


def _check_singularity(objective: Objective, state: DiagnosticState) -> CheckResult:
    x, origin, is_linear = state.x[..., None], state.coordinates.origin, ~state.coordinates.is_logarithmic
    travel, log_ratio = state.x - origin, np.nan_to_num(np.log(abs(state.x / origin)), posinf=0, neginf=0)
    backward_step = -np.sign(state.evaluation.gradient) * _estimate_pole_distance(state)
    # A scale is a logarithmic coordinate, the exponential of a linear one, or a linear one itself.
    is_additive, is_multiplicative, is_pole = (
        _find_constant_growth(objective, state, candidate_mask, levels)
        for candidate_mask, levels in (
            (abs(travel) > _MIN_TRAVEL, x - np.sign(travel)[..., None] * _OFFSETS),
            (is_linear & (abs(log_ratio) > _MIN_TRAVEL), x * np.exp(-np.sign(log_ratio)[..., None] * _OFFSETS)),
            (is_linear & np.isfinite(backward_step), x + backward_step[..., None] * np.exp(_OFFSETS)),
        )
    )
    scales = compute_relative_sizes(np.where(is_multiplicative, log_ratio, travel * is_additive), _MIN_RELATIVE_TRAVEL)
    result = make_result(state, scales.any(-1), TerminationReason.SINGULARITY, scales)
    if len(members := np.flatnonzero(is_pole.any(-1))):
        arguments = take_members((state, is_pole), members)
        put_members(result, members, _find_interior_maximum(objective.select_members(members), *arguments))
    return result


def _find_grown_coordinates(state: DiagnosticState, log_factor: float) -> HostArray:
    """Return the free linear coordinates that exceed both 1 and their start by the factor exp(`log_factor`)."""
    has_grown = abs(state.x) > np.exp(log_factor) * np.maximum(abs(state.coordinates.origin), 1)
    return has_grown & ~state.coordinates.is_logarithmic & ~state.active_mask


def _check_joint_scale(objective: Objective, state: DiagnosticState) -> CheckResult:
    """Show a singularity at which several coordinates grow in proportion, as natural parameters do.

    The growth must continue past `state.x`, which excludes a finite maximum, unless rounding error dominates there.
    """
    mask = _find_grown_coordinates(state, _MIN_TRAVEL)
    is_saturated = state.rounding_error > thresholds.SATURATED_ROUNDING_ERROR
    offsets = np.where(is_saturated[:, None], _OFFSETS, _OFFSETS - _OFFSETS[0] - 1)
    points = state.x[:, None] * np.exp(-offsets[..., None] * mask[:, None])
    points = np.clip(points, *(bound[:, None] for bound in state.coordinates.bounds))
    loadings = np.sign(state.x) * mask
    return make_result(state, _has_constant_rate(objective, points), TerminationReason.SINGULARITY, loadings)


def _is_saturated(objective: Objective, state: DiagnosticState) -> HostArray:
    """Return whether the solver has reached the range or the resolution of floating point."""
    x, coordinates, resolution = state.x, state.coordinates, thresholds.SATURATED_DISTANCE * EPS
    logarithm = np.where(coordinates.is_logarithmic, x, np.log(abs(np.where(x == 0, 1, x))))
    logarithm = np.maximum(abs(logarithm), np.log(state.curvatures) / 2)
    is_extreme = (logarithm > thresholds.EXTREME_LOGARITHM) & ~state.vanishing_mask
    is_extreme |= _estimate_pole_distance(state) < resolution * abs(x)
    # Near an end of its interval, a parameter is rounded to that end.
    is_rising = state.evaluation.gradient * np.sign(x) > thresholds.MIN_GROWTH_RATE
    is_rising &= coordinates.has_limit(x) & (abs(x) > -np.log(resolution))
    if is_rising.any():
        forward = objective.evaluate(x + _OFFSETS[-1] * np.sign(x) * is_rising, DerivativeRequest.VALUE)
        is_extreme |= is_rising & ~np.isfinite(forward.value)[:, None]
    return (is_extreme & ~state.active_mask).any(-1) | (state.rounding_error > thresholds.SATURATED_ROUNDING_ERROR)


def _is_infinite_loss(objective: Objective, state: DiagnosticState) -> HostArray:
    """Return whether the function is convex at the start, and +inf twice as far from it as `state.x`."""
    coordinates, is_loss = state.coordinates, ~state.is_stationary
    if is_loss.any():
        forward = coordinates.clip(2 * state.x - coordinates.origin)
        is_loss &= objective.evaluate(forward, DerivativeRequest.VALUE).value == np.inf
    if is_loss.any():
        is_loss &= is_positive_definite(-objective.evaluate(coordinates.origin, DerivativeRequest.FULL).information)
    return is_loss & ~(_estimate_pole_distance(state) < thresholds.SATURATED_DISTANCE * EPS * abs(state.x)).any(-1)


def check_growth(objective: Objective, state: DiagnosticState) -> CheckResult:
    """Show that the value has grown past all bounds, or at a constant rate until floating point was exhausted."""
    coordinates, is_unbounded = (
        state.coordinates,
        state.is_unbounded & (state.rounding_error < thresholds.MAX_ROUNDING_ERROR * state.value),
    )
    is_unbounded |= _is_infinite_loss(objective, state)
    result = check_where(_is_saturated(objective, state) & ~is_unbounded, _check_singularity, objective, state)
    has_joint_scale = _find_grown_coordinates(state, _MIN_JOINT_TRAVEL).sum(-1) > 1
    if (has_joint_scale := has_joint_scale & (result.reason == TerminationReason.INCONCLUSIVE)).any():
        result = select_where(
            has_joint_scale, check_where(has_joint_scale, _check_joint_scale, objective, state), result
        )
    if not is_unbounded.any():
        return result
    travel = (state.x - coordinates.origin) * np.where(coordinates.scale > 0, coordinates.scale, 1)
    loadings = compute_relative_sizes(travel, thresholds.MIN_MOTION)
    return select_where(is_unbounded, make_result(state, True, TerminationReason.UNBOUNDED, loadings), result)
