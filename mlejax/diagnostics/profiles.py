"""What the profile of a weakly determined coordinate shows: a higher point, a boundary, divergence or a flat path."""

import numpy as np

from mlejax.core.solution import TerminationReason
from mlejax.core.tree import copy_arrays, put_members, select_where, take_members
from mlejax.core.types import DerivativeRequest, HostArray, Objective
from mlejax.diagnostics import thresholds
from mlejax.diagnostics.continuation import (
    SLOPE_DECAY,
    Path,
    ProfilePoint,
    Trace,
    maximise_at,
    refine_maximum,
    trace_profile,
)
from mlejax.diagnostics.curvature import check_newton_convergence
from mlejax.diagnostics.lines import estimate_outward_signs
from mlejax.diagnostics.state import (
    RESTART,
    CheckResult,
    DiagnosticState,
    check_where,
    make_result,
)

_BOUND_WIDTH = 1e-12  # in standard errors; a path is logarithmic in the distance from a bound down to this
_ZERO_WIDTH = 1e-2  # of the start's magnitude; likewise for the distance from zero
_MAX_PATHS = 8  # for one member at a time, since each path holds its own matrices
_LINEAR_PREFERENCE = 3  # logarithmic coordinates follow a linear one in nearly straight lines, but not conversely


def _make_path(state: DiagnosticState, axis_mask: HostArray) -> Path:
    """Return paths whose position is the logarithm of the distance from the nearest bound, or else from zero."""
    x, (origin, (low, high), _, _, scale) = state.x, state.coordinates
    bound = np.where(x - low < high - x, low, high)
    is_near_bound = abs(x - bound) <= state.natural_units
    width = np.minimum(1 / scale, np.where(origin == 0, 1, _ZERO_WIDTH * abs(origin)))
    centre, width = np.where(is_near_bound, bound, 0.0), np.where(is_near_bound, _BOUND_WIDTH * width, width)
    return Path(state.coordinates, axis_mask, centre[axis_mask], width[axis_mask])


def _select_higher(first: ProfilePoint, second: ProfilePoint) -> ProfilePoint:
    return select_where(second.lower_bound > first.lower_bound, second, first)


def _classify_limit(state: DiagnosticState, path: Path, trace: Trace, direction: HostArray) -> CheckResult:
    """Return the boundary or the divergence of profiles that increase to a finite limit in `direction`."""
    coordinates, best = state.coordinates, trace.best
    is_limit = trace.supremum_error < thresholds.MAX_SUPREMUM_ERROR
    is_limit &= (
        trace.supremum + thresholds.CLEAR_FACTOR * trace.supremum_error + thresholds.VALUE_TOLERANCE > best.lower_bound
    )
    # A profile that ends on the way to zero has met a removable singularity, such as that of the Box-Cox transform.
    is_limit &= path.is_remote(trace.point, direction) | np.isfinite(path.get_bound(direction))
    is_limit = (is_limit | trace.is_on_bound) & ~trace.has_decreased
    signs = path.axis_mask * direction[:, None]
    motion = np.where(path.axis_mask, signs, trace.motion * (abs(trace.motion) > thresholds.MIN_MOTION))
    is_infinite = ~coordinates.has_limit(motion) & np.isinf(np.where(motion < 0, *coordinates.bounds))
    is_divergent = (motion * is_infinite).any(-1)
    is_undetermined = state.compute_relative_errors() > thresholds.UNDETERMINED_ERROR
    travel = np.sign(state.x - coordinates.origin) * is_undetermined * ~coordinates.is_logarithmic
    loadings = np.where(motion != 0, np.sign(motion) * np.where(is_infinite, 1, 0.5), travel / 2)
    is_on_bound = trace.is_on_bound & ~is_divergent
    return make_result(
        state,
        is_limit,
        np.where(is_divergent, TerminationReason.DIVERGENCE, RESTART),
        np.where(is_divergent[:, None], loadings, signs),
        np.where(is_on_bound[:, None], trace.point.x, best.x),
        np.where(trace.is_on_bound, trace.point.value, trace.supremum),
    )


def _make_flat_result(state: DiagnosticState, mask: HostArray, first: ProfilePoint, last: ProfilePoint) -> CheckResult:
    """Return FLAT for the members in `mask`, if their constant profiles from `first` to `last` are long enough."""
    is_long = abs(last.position - first.position) > thresholds.MAX_STEP_LENGTH
    is_moving = abs(last.x - first.x) > thresholds.MIN_MOTION * state.natural_units
    loadings = is_moving | (state.compute_relative_errors() > thresholds.UNDETERMINED_ERROR)
    return make_result(state, mask & is_long, TerminationReason.FLAT, loadings)


def _find_limit(
    objective: Objective, state: DiagnosticState, path: Path, search: Trace, direction: HostArray
) -> tuple[CheckResult, ProfilePoint]:
    """Follow the profile back from the decrease that `search` found. Return what it shows, and its highest point."""
    end = search.point
    step_length = np.fmin(1.0, SLOPE_DECAY * (search.best.value - end.value) / abs(end.slope))
    trace = trace_profile(objective, path, end, direction, step_length, is_search=False)
    trace = trace._replace(best=_select_higher(trace.best, search.best))
    best = copy_arrays(trace.best)
    if len(paths := np.flatnonzero(trace.has_decreased)):
        ends = np.stack([end.position, trace.point.position])[:, paths]
        refined = refine_maximum(objective.select_members(paths), *take_members((path, best), paths), ends)
        put_members(best, paths, refined)
    return _classify_limit(state, path, trace, direction), best


def _follow_profiles(
    objective: Objective, state: DiagnosticState, axis_mask: HostArray
) -> tuple[CheckResult, ProfilePoint]:
    """Search for a decrease on either side of `state.x`, then follow the profile from there in the other direction.

    Returns:
        What each profile shows, and its highest point.
    """
    path, relative_errors = _make_path(state, axis_mask), state.compute_relative_errors()
    start, step_length = maximise_at(objective, path, state.x), np.fmin(1.0, relative_errors[axis_mask])
    direction = -estimate_outward_signs(state)[axis_mask]
    first = trace_profile(objective, path, start, direction, step_length, is_search=True)
    search = copy_arrays(first)
    if len(paths := np.flatnonzero(~first.has_decreased)):
        direction[paths] *= -1
        arguments = take_members((path, start, direction, step_length), paths)
        put_members(search, paths, trace_profile(objective.select_members(paths), *arguments, is_search=True))
    search = search._replace(best=_select_higher(search.best, first.best))

    is_flat = ~(first.has_changed | search.has_changed | search.has_decreased)
    is_flat &= start.error < thresholds.MAX_ROUNDING_ERROR
    result, best = _make_flat_result(state, is_flat, first.point, search.point), copy_arrays(search.best)
    if len(paths := np.flatnonzero(search.has_decreased)):
        limit = _find_limit(objective.select_members(paths), *take_members((state, path, search, -direction), paths))
        put_members((result, best), paths, limit)
    is_higher = best.lower_bound > state.value - state.tolerance + thresholds.CLEAR_FACTOR * thresholds.VALUE_TOLERANCE
    is_open = result.reason == TerminationReason.INCONCLUSIVE
    return select_where(is_open, make_result(state, is_higher, x=best.x), result), best


def _check_vanishing_profiles(objective: Objective, state: DiagnosticState) -> CheckResult:
    """Follow every vanishing coordinate that has a boundary, and the least determined of the others."""
    is_vanishing, coordinates = state.vanishing_mask, state.coordinates
    has_boundary = coordinates.is_logarithmic | np.isfinite(coordinates.bounds).any(0)
    axis_mask = is_vanishing & (has_boundary | _select_weakest(state, is_vanishing & ~has_boundary))
    members, axes = np.nonzero(axis_mask & (axis_mask.cumsum(-1) <= _MAX_PATHS))
    axis_masks = np.arange(state.x.shape[-1]) == axes[:, None]
    results, _ = _follow_profiles(objective.select_members(members), take_members(state, members), axis_masks)

    # A higher point invalidates the evidence of the other paths, and a boundary may explain theirs.
    is_boundary = (results.reason == RESTART) & results.loadings.any(-1)
    conditions = [(results.reason == RESTART) & ~is_boundary, is_boundary]
    conditions += [results.reason == TerminationReason.DIVERGENCE, results.reason == TerminationReason.FLAT]
    priority = np.select(conditions, range(len(conditions)), len(conditions))
    order = np.lexsort((-results.value, priority, members))
    chosen = order[np.searchsorted(members, np.arange(len(state.x)))]
    result, is_joint = take_members(results, chosen), priority == priority[chosen][members]
    is_joint &= priority > 0
    result.loadings[members[is_joint], axes[is_joint]] = results.loadings[is_joint, axes[is_joint]]
    is_joint &= is_boundary
    result.x[members[is_joint], axes[is_joint]] = results.x[is_joint, axes[is_joint]]
    return result


def _select_weakest(state: DiagnosticState, candidate_mask: HostArray) -> HostArray:
    """Return a mask of each member's least determined coordinate in `candidate_mask`."""
    errors = state.compute_relative_errors() * np.where(state.coordinates.is_logarithmic, 1, _LINEAR_PREFERENCE)
    axes = np.where(candidate_mask, np.nan_to_num(errors), -1).argmax(-1)
    return np.arange(state.x.shape[-1]) == axes[:, None]


def check_vanishing_profiles(objective: Objective, state: DiagnosticState) -> CheckResult:
    """Follow the profiles of the coordinates whose own derivatives vanish."""
    is_blocked = (not objective.is_smooth) & (state.decrement > thresholds.LARGE_CHANGE) & np.isfinite(state.decrement)
    return check_where(state.vanishing_mask.any(-1) & ~is_blocked, _check_vanishing_profiles, objective, state)


def check_weakest_profile(objective: Objective, state: DiagnosticState) -> CheckResult:
    """Follow the profile of the least determined coordinate whose own derivatives do not vanish."""

    def check(objective: Objective, state: DiagnosticState) -> CheckResult:
        axis_mask = _select_weakest(state, ~state.active_mask & ~state.vanishing_mask)
        result, best = _follow_profiles(objective, state, axis_mask)
        # On a narrow curved ridge, only the profile locates the maximum accurately enough to verify it.
        is_open = np.isin(result.reason, (TerminationReason.INCONCLUSIVE, RESTART)) & ~result.loadings.any(-1)
        is_open &= best.value < state.value + thresholds.MAX_TOLERANCE
        refined = state._replace(x=best.x, evaluation=objective.evaluate(best.x, DerivativeRequest.FULL))
        maximum = check_where(is_open, check_newton_convergence, objective, refined)
        return select_where(maximum.reason == TerminationReason.MAXIMUM, maximum, result)

    return check_where((~state.active_mask & ~state.vanishing_mask).any(-1), check, objective, state)
