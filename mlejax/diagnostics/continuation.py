"""Profile continuation: move one coordinate in steps, and maximise over the others at each point.

Every point carries its measured error, so rounding error is never mistaken for an increase or a decrease. A batch
holds many paths, which may belong to the same member.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mlejax.core.linalg import dot, get_diagonal, matvec
from mlejax.core.tree import copy_arrays, put_members, select_where, take_members
from mlejax.core.types import HostArray, Objective, evaluate_values
from mlejax.diagnostics import thresholds
from mlejax.diagnostics.state import (
    Coordinates,
    build_fixed_bounds,
    compute_tolerance,
    measure_rounding_error,
    run_newton,
    solve_truncated,
)
from mlejax.solvers.trust_region import TOLERANCE, find_active_bounds

_MAX_TANGENT_RATE = 3  # per natural unit; a tangent that changes faster is not extrapolated
SLOPE_DECAY = 2  # the logarithm of the ratio of successive slopes on the way to a limit
_REFINEMENT_POINTS, _FINAL_DECREMENT = 12, 1e-18  # the Hessian of a narrow curved ridge needs this accuracy
_MAX_SLOPE_RATIO = 0.9  # successive slopes with a larger ratio do not determine a supremum


class Path(NamedTuple):
    """The coordinate in `axis_mask` as a function of a position t, in natural units.

    A logarithmic coordinate equals t. Any other equals `centre` + `width` sinh t.
    """

    coordinates: Coordinates
    axis_mask: HostArray
    centre: HostArray
    width: HostArray

    def select(self, array: HostArray) -> HostArray:
        """Return the entries of `array`, of shape (path_count, p), for the moving coordinate."""
        return array[self.axis_mask]

    @property
    def is_logarithmic(self) -> HostArray:
        return self.select(self.coordinates.is_logarithmic)

    def get_bound(self, direction: HostArray) -> HostArray:
        """Return the moving coordinate's bound in `direction`."""
        return np.where(direction < 0, *map(self.select, self.coordinates.bounds))

    def is_remote(self, point: ProfilePoint, direction: HostArray) -> HostArray:
        """Return whether `point` leads away from the centre, and is beyond both the start and one standard error.

        Closer to the centre, a constant value shows no limit, since a natural unit is negligible there.
        """
        distance, origin = direction * (self.select(point.x) - self.centre), self.select(self.coordinates.origin)
        is_far = (distance * self.select(self.coordinates.scale) > 1) & (distance >= abs(origin - self.centre))
        return self.is_logarithmic | is_far

    def compute_level(self, position: HostArray) -> HostArray:
        """Return the moving coordinate at `position`, within its bounds."""
        level = np.where(self.is_logarithmic, position, self.centre + self.width * np.sinh(position))
        return np.clip(level, *map(self.select, self.coordinates.bounds))

    def compute_position(self, level: HostArray) -> HostArray:
        """Return the inverse of `compute_level`."""
        return np.where(self.is_logarithmic, level, np.arcsinh((level - self.centre) / self.width))

    def compute_speed(self, position: HostArray) -> HostArray:
        """Return the derivative of `compute_level`."""
        return np.where(self.is_logarithmic, 1.0, self.width * np.cosh(position))


class ProfilePoint(NamedTuple):
    """The maximum over the other coordinates at one position. Derivatives are with respect to the position."""

    position: HostArray
    x: HostArray
    value: HostArray
    error: HostArray  # the rounding error, and the gain that the solver left; infinite where it failed
    slope: HostArray
    curvature: HostArray  # its absolute value
    tangent: HostArray  # the derivative of x
    interior_mask: HostArray  # the other coordinates that are away from their boundaries
    has_effect: HostArray  # whether one unit would change the value if the other coordinates did not follow

    @property
    def lower_bound(self) -> HostArray:
        """A value that the profile certainly reaches."""
        return np.nan_to_num(self.value - thresholds.ROUNDING_ERROR_FACTOR * self.error, nan=-np.inf, neginf=-np.inf)


class Trace(NamedTuple):
    """What a profile has shown in one direction."""

    point: ProfilePoint  # the last
    best: ProfilePoint
    step_length: HostArray
    tangent_rate: HostArray  # the derivative of log |tangent|
    constant_length: HostArray  # over which the value has not changed
    interior_mask: HostArray  # of the first point
    has_changed: HostArray
    has_decreased: HostArray  # whether `point` is certainly below `best`
    is_on_bound: HostArray
    is_finished: HostArray
    extrapolation: HostArray  # the latest estimate of the supremum
    supremum: HostArray  # the most accurate one
    supremum_error: HostArray
    motion: HostArray  # of each coordinate towards that supremum, in natural units per unit of the path


def maximise_at(objective: Objective, path: Path, x: HostArray) -> ProfilePoint:
    """Return the profile point with the moving coordinate of `x`, starting the others from `x`."""
    bounds = build_fixed_bounds(path.coordinates.bounds, x, path.axis_mask)
    limits = thresholds.MAX_PROFILE_STEPS, thresholds.PROFILE_TOLERANCE
    state, trial_step = run_newton(objective, path.coordinates._replace(bounds=bounds), x, *limits)
    x, evaluation = state.x, state.evaluation
    position = path.compute_position(path.select(x))
    speed, information = path.compute_speed(position), evaluation.information
    vectors = np.stack([evaluation.gradient, -matvec(information, 1.0 * path.axis_mask)], -1)
    active_mask, curvatures = find_active_bounds(x, evaluation, bounds), abs(get_diagonal(information))
    solutions = np.nan_to_num(solve_truncated(information, vectors, active_mask))
    tangent = (path.axis_mask + solutions[..., 1]) * speed[:, None]
    error = measure_rounding_error(objective, path.coordinates, x, evaluation) + trial_step.decrement
    is_converged = trial_step.decrement < thresholds.PROFILE_TOLERANCE**2
    return ProfilePoint(
        position,
        np.where(is_converged[:, None], np.clip(x + solutions[..., 0], *bounds), x),
        evaluation.value,
        error=np.where(evaluation.is_finite() & (error >= 0), error, np.inf),
        slope=dot(evaluation.gradient, tangent),
        curvature=abs(dot(tangent, matvec(information, tangent))),
        tangent=tangent,
        interior_mask=~active_mask & ~(path.coordinates.is_logarithmic & (curvatures < thresholds.VANISHING_CHANGE)),
        has_effect=path.select(curvatures) * speed**2 > thresholds.LARGE_CHANGE,
    )


def _predict_point(
    objective: Objective, path: Path, point: ProfilePoint, tangent_rate: HostArray, position: HostArray
) -> HostArray:
    """Return the best of three starts: the others unchanged, linear in the coordinate, or exponential in `position`."""
    level = path.compute_level(position)
    linear = (level - path.select(point.x)) / path.compute_speed(point.position)
    step = (path.compute_position(level) - point.position)[:, None]
    exponential = np.where(tangent_rate == 0, step, np.expm1(tangent_rate * step) / tangent_rate)
    candidates = np.stack(
        [
            np.where(path.axis_mask, level[:, None], path.coordinates.clip(point.x + point.tangent * length))
            for length in (0.0, linear[:, None], exponential)
        ],
        1,
    )
    values = evaluate_values(objective, candidates)
    return candidates[np.arange(len(level)), np.where(np.isfinite(values), values, -np.inf).argmax(-1)]


def _extrapolate_supremum(path: Path, trace: Trace, trial: ProfilePoint, direction: HostArray) -> Trace:
    """Update the supremum, which is exact if the slope decays exponentially (Aitken's method)."""
    point = trace.point
    ratio, length = trial.slope / point.slope, abs(trial.position - point.position)
    is_decaying = (ratio > 0) & (ratio < _MAX_SLOPE_RATIO) & (direction * trial.slope > 0)
    extrapolation = trial.value + np.where(is_decaying, (trial.value - point.value) * ratio / (1 - ratio), 0.0)
    error = abs(extrapolation - trace.extrapolation) + trial.error
    units = path.coordinates.compute_natural_units(trial.x)
    is_outward = path.coordinates.is_logarithmic | (abs(trial.x) > abs(point.x))
    motion = np.nan_to_num((trial.x - point.x) / units / np.minimum(length, 1)[:, None]) * is_outward
    is_long = (length >= thresholds.MIN_EVIDENCE_LENGTH) | (is_decaying & (ratio < np.exp(-SLOPE_DECAY / 3)))
    is_better = (error < trace.supremum_error) | (
        trial.lower_bound > trace.supremum + thresholds.CLEAR_FACTOR * trace.supremum_error
    )
    trace = trace._replace(extrapolation=np.where(is_long, extrapolation, trace.extrapolation))
    updated = trace._replace(supremum=extrapolation, supremum_error=error, motion=motion)
    return select_where(is_long & is_better, updated, trace)


def _is_acceptable(trace: Trace, trial: ProfilePoint, is_search: bool) -> HostArray:
    """Return whether `trial` is accurate, and continues the profile without a jump that could hide a maximum."""
    point = trace.point
    length, change = abs(trial.position - point.position), trial.value - point.value
    predicted = compute_tolerance(point.error) + abs(point.slope) * length + point.curvature * length**2
    is_accurate = trial.error < np.maximum(thresholds.MAX_ROUNDING_ERROR, point.error)
    # A flat path ends where another coordinate reaches its boundary. The decrease beyond that shows no limit.
    is_past_end = ~trace.has_changed & (change < -compute_tolerance(point.error + trial.error))
    is_past_end &= (trace.interior_mask & ~trial.interior_mask).any(-1)
    # The approach to a limit is the evidence for it, so one step must not cross all of it.
    has_skipped = (change > thresholds.SEARCH_DEPTH * compute_tolerance(trial.error)) & (not is_search)
    has_skipped &= abs(trial.slope) < abs(point.slope) * np.exp(-3 * SLOPE_DECAY)
    return is_accurate & (abs(change) < thresholds.MAX_CHANGE_RATIO * predicted) & ~is_past_end & ~has_skipped


def _has_decreased(trace: Trace, trial: ProfilePoint, direction: HostArray, is_search: bool) -> HostArray:
    """Return whether `trial` is certainly below the best point."""
    if is_search:
        margin = thresholds.SEARCH_DEPTH * compute_tolerance(trace.best.error + trial.error)
    else:  # rounding error grows towards a limit, so one small measurement there is no evidence
        margin = compute_tolerance(trace.best.error + np.maximum(trace.point.error, trial.error))
    is_descending = direction * trial.slope < 0
    margin = margin + np.where(is_descending, 0, thresholds.LARGE_CHANGE)
    return (trace.best.value - trial.value > margin) & (trial.error < thresholds.MAX_ROUNDING_ERROR)


def _choose_step_length(point: ProfilePoint, trial: ProfilePoint, is_constant: HostArray, is_search: bool) -> HostArray:
    """Return twice the last step, within a limit wherever the value changes or is noisy."""
    length, decay = abs(trial.position - point.position), np.log(point.slope / trial.slope)
    is_exact = compute_tolerance(point.error + trial.error) < thresholds.STATIONARY_DECREMENT
    limit = np.where(is_constant & is_exact, np.inf, thresholds.MAX_STEP_LENGTH)
    if not is_search:  # let the slope decay by a constant factor
        limit = np.where(~is_constant & (decay > 0), np.minimum(limit, SLOPE_DECAY * length / decay), limit)
    return np.minimum(2 * length, limit)


def _accept_point(path: Path, trace: Trace, trial: ProfilePoint, direction: HostArray, is_search: bool) -> Trace:
    point, step = trace.point, trial.position - trace.point.position
    is_constant = abs(trial.value - point.value) < compute_tolerance(point.error + trial.error)
    is_counted = trial.has_effect if is_search else path.is_remote(trial, direction)
    constant_length = np.where(is_constant, trace.constant_length + abs(step) * is_counted, 0.0)
    has_decreased = _has_decreased(trace, trial, direction, is_search)
    is_on_bound = path.select(trial.x) == path.get_bound(direction)
    is_finished = has_decreased | is_on_bound | (constant_length >= thresholds.CONSTANT_LENGTH)
    is_finished |= (direction * trial.position >= thresholds.MAX_POSITION - 1) | ~(abs(step) > 0)
    if not is_search:  # once rounding error exceeds the changes and the supremum's error, more points add nothing
        is_finished |= is_constant & is_counted & (trial.error > trace.supremum_error + thresholds.VALUE_TOLERANCE)
    rate = np.log(trial.tangent / point.tangent) / step[:, None]
    return _extrapolate_supremum(path, trace, trial, direction)._replace(
        point=trial,
        best=select_where(trial.lower_bound > trace.best.lower_bound + TOLERANCE**2, trial, trace.best),
        step_length=_choose_step_length(point, trial, is_constant, is_search),
        tangent_rate=np.where(abs(rate) < _MAX_TANGENT_RATE, rate, 0.0),
        constant_length=constant_length,
        has_changed=trace.has_changed | ~is_constant,
        has_decreased=has_decreased,
        is_on_bound=is_on_bound,
        is_finished=is_finished,
    )


def _advance_trace(
    objective: Objective, path: Path, trace: Trace, direction: HostArray, min_step: HostArray, is_search: bool
) -> Trace:
    point = trace.point
    position = np.clip(
        point.position + direction * trace.step_length, -thresholds.MAX_POSITION, thresholds.MAX_POSITION
    )
    trial = maximise_at(objective, path, _predict_point(objective, path, point, trace.tangent_rate, position))
    step_length = np.fmin(abs(trial.position - point.position), trace.step_length) / 4
    # Rounding error grows towards a limit, so shorter steps would add nothing once it is nearly too large.
    is_noisy = thresholds.ROUNDING_ERROR_FACTOR * np.minimum(point.error, trial.error) > thresholds.MAX_ROUNDING_ERROR
    is_finished = ~(step_length >= min_step) | (is_noisy & (not is_search))
    return select_where(
        _is_acceptable(trace, trial, is_search),
        _accept_point(path, trace, trial, direction, is_search),
        trace._replace(step_length=step_length, is_finished=is_finished),
    )


def trace_profile(
    objective: Objective,
    path: Path,
    start: ProfilePoint,
    direction: HostArray,
    step_length: HostArray,
    *,
    is_search: bool,
) -> Trace:
    """Follow each profile from `start` until it decreases, reaches its limit, or cannot be continued.

    Args:
        objective: The objective of each path's member.
        path: The moving coordinates.
        start: The first points.
        direction: -1 or 1 for each path.
        step_length: The length of the first step.
        is_search: Whether to search for a large decrease. A search crosses any plateau on which the moving coordinate
            has no effect, whereas otherwise a plateau is the limit.
    """
    zeros, false = np.zeros(len(direction)), np.zeros(len(direction), bool)
    trace = Trace(
        start,
        start,
        step_length,
        tangent_rate=np.zeros(start.x.shape),
        constant_length=zeros,
        interior_mask=start.interior_mask,
        has_changed=false,
        has_decreased=false,
        is_on_bound=false,
        is_finished=~np.isfinite(start.value),
        extrapolation=start.value,
        supremum=start.value,
        supremum_error=zeros + np.inf,
        motion=np.zeros(start.x.shape),
    )
    trace, min_step = copy_arrays(trace), thresholds.MIN_STEP_FRACTION * step_length
    for _ in range(thresholds.MAX_PROFILE_POINTS):
        if not len(running := np.flatnonzero(~trace.is_finished)):
            break
        arguments = take_members((path, trace, direction, min_step), running)
        put_members(trace, running, _advance_trace(objective.select_members(running), *arguments, is_search))
    return trace


def refine_maximum(objective: Objective, path: Path, best: ProfilePoint, ends: HostArray) -> ProfilePoint:
    """Return the zero of the slope near `best`, between the positions `ends`, by a safeguarded secant method."""
    point, low, high = copy_arrays(best), ends.min(0), ends.max(0)
    curvature, running = point.curvature.copy(), np.arange(len(low))
    for _ in range(_REFINEMENT_POINTS):
        low, high = np.where(point.slope > 0, [point.position, high], [low, point.position])
        running = running[(point.slope**2 > _FINAL_DECREMENT * curvature)[running]]
        if not len(running):
            break
        position = point.position + point.slope / curvature
        position = np.where((low < position) & (position < high), position, (low + high) / 2)
        selected, (paths, previous) = objective.select_members(running), take_members((path, point), running)
        trial = maximise_at(
            selected, paths, _predict_point(selected, paths, previous, 0 * previous.x, position[running])
        )
        curvature[running] = abs((trial.slope - previous.slope) / (trial.position - previous.position))
        is_accurate = trial.error < thresholds.MAX_ROUNDING_ERROR
        put_members(point, running[is_accurate], take_members(trial, is_accurate))
        running = running[is_accurate]
    return select_where(point.value > best.lower_bound - thresholds.VALUE_TOLERANCE, point, best)
