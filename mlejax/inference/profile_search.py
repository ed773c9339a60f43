"""Find the endpoints of a profile interval: by Newton's method where the profile is regular, else by continuation."""

from typing import NamedTuple

import numpy as np

from mlejax.core.linalg import EPS, is_positive_definite
from mlejax.core.solution import TerminationReason
from mlejax.core.tree import take_members
from mlejax.core.types import DerivativeRequest, HostArray, evaluate_values
from mlejax.inference.profile_problem import ProfilePoint, ProfileProblem
from mlejax.inference.profile_targets import ProfileTarget
from mlejax.solvers.trust_region import TOLERANCE

_MAX_NEWTON_STEPS = 8
_MIN_CURVATURE = 0.05  # of the constrained problem, relative to that at the estimate
_MAX_WALD_RATIO = 4.0  # Newton's method stays within this factor of the distance to the Wald endpoint
_SHORT_STEP = 0.1  # in standard errors; the third-order error estimate holds for a shorter step

_MAX_POINT_COUNT = 200
_MAX_LOG_STEP = 2.0  # likelihoods lose their digits near a limit, so a log scale is followed in short steps
_LOG_LIMIT = 18.0  # beyond this, a value on a log or logit scale is at its limit for practical purposes
_MAX_DISTANCE = 1e15  # relative to the Wald distance, or absolute if that is below 1
_FLAT_DECREASE = 1e-6  # in log-likelihood units
_FLAT_CHANGE_FRACTION = 0.1  # of the decrease so far; a step on a flat profile changes it by less
_FLAT_HEIGHT_FRACTION = 0.01  # of the height above the cutoff; twice the distance at the current slope uses less
_EXCESS_TOLERANCE = 1e-7  # relative to the critical value
_CROSSING_TOLERANCE = 1e-3  # of the excess next to a jump, for the endpoint to count as a crossing
_RESOLUTION = 1e-9  # the shortest step, relative to the distance from the estimate
_JUMP_RESOLUTION = 1e-6  # the same, for a jump or a boundary of the support that the solver stalls at
_MIN_PROGRESS = 1e-7  # the fraction of a step below which a function has reached a limit of its own
_MAX_LAG = 0.1  # the fraction of a step by which a function may fall short while it is far from such a limit
_BYPASS_DISTANCE, _BYPASS_STEP = 1e-3, 0.02  # in standard errors: past a barrier, and along it


class IntervalEndpoint(NamedTuple):
    """An endpoint on the target's search scale, or NaN if it could not be verified."""

    target_value: float
    is_crossing: bool  # whether the profile equals the cutoff there; not so at a limit or a jump
    x: HostArray  # the constrained maximum at the endpoint, or the last one before it


def _is_within_bounds(profile: ProfileProblem, x: HostArray) -> bool:
    bounds = profile.problem.layout.get_bounds()
    return bounds is None or bool((np.clip(x, *bounds) == x).all())


@np.errstate(all="ignore")
def solve_for_endpoint(profile: ProfileProblem, target: ProfileTarget, side: int) -> IntervalEndpoint | None:
    """Apply Newton's method to the equations of an endpoint, from the Wald endpoint (Venzon and Moolgavkar, 1988).

    Returns None at the first sign that the profile is far from a parabola, where it might reach the wrong crossing.
    """
    basis, criterion, critical_value = (
        profile.solution.inverse_factor,
        profile.problem.criterion,
        (2 * profile.depth) ** 0.5,
    )
    estimate, wald_distance = profile.get_estimate(target), profile.estimate_distance(target)
    x = estimate.x + basis @ profile.compute_whitened_gradient(target) * (side * 2 * profile.depth / wald_distance)
    identity, max_length = np.eye(len(x)), critical_value / 2
    for _ in range(_MAX_NEWTON_STEPS):
        if not _is_within_bounds(profile, x):
            return None
        evaluation, constraint = (
            criterion.evaluate(x[None], DerivativeRequest.FULL),
            take_members(target.evaluate(x[None]), 0),
        )
        profile.check_not_higher(x[None], evaluation.value)
        gradient, information = evaluation.gradient[0] @ basis, basis.T @ evaluation.information[0] @ basis
        normal, lagrangian = constraint.gradient @ basis, information
        if target.coordinate is None:
            multiplier = (gradient @ normal) / (normal @ normal)
            lagrangian = information - multiplier * (basis.T @ constraint.information @ basis)
        outward = side * normal / np.linalg.norm(normal)
        projection = identity - np.outer(outward, outward)
        reduced = projection @ lagrangian @ projection + np.outer(outward, outward)
        is_near = (
            1 / _MAX_WALD_RATIO < side * (constraint.value - estimate.target_value) / wald_distance < _MAX_WALD_RATIO
        )
        if not (is_near and is_positive_definite(reduced - _MIN_CURVATURE * identity)):
            return None
        # `correction` leads to the path of constrained maxima, and `tangent` follows it.
        correction, deflection = np.linalg.solve(reduced, projection @ np.stack([gradient, lagrangian @ outward], 1)).T
        tangent = outward - deflection
        height = evaluation.value[0] + correction @ (gradient - information @ correction / 2) - profile.cutoff
        slope, curvature = tangent @ (gradient - information @ correction), tangent @ information @ tangent
        step = correction + tangent * 2 * height / ((slope**2 + 2 * curvature * height) ** 0.5 - slope)
        if not (slope < 0 and (length := np.linalg.norm(step)) < max_length):
            return None
        x, max_length = x + basis @ step, length / 2
        # The quadratic model's error is the step cubed times the third derivative, which shows in the change of A.
        change = abs(information - identity).max() + abs(lagrangian - information).max()
        error = change * length**3 if criterion.is_smooth and length < _SHORT_STEP else length**2
        if error < TOLERANCE * min(1, profile.depth) and _is_within_bounds(profile, x):
            return IntervalEndpoint(target.compute_value(x), True, x)
    return None


def _shift_target(
    profile: ProfileProblem, target: ProfileTarget, point: ProfilePoint, target_value: float
) -> HostArray:
    """Return `point.x` moved to `target_value` to first order, or unchanged if that is longer than the interval."""
    normal = profile.compute_whitened_gradient(target, point.x)
    step = normal * ((target_value - point.target_value) / (normal @ normal))
    x = point.x + profile.solution.inverse_factor @ step
    return x if step @ step < 2 * profile.depth and _is_within_bounds(profile, x) else point.x


def compute_profile_point(
    profile: ProfileProblem, target: ProfileTarget, target_value: float, previous: ProfilePoint, distance: float
) -> ProfilePoint:
    """Return the constrained maximum at or very near `target_value`, which is about `distance` from the estimate."""
    x = previous.x
    if target.coordinate is None and not profile.problem.criterion.is_smooth:  # Newton's method would stop at a jump
        x = _shift_target(profile, target, previous, target_value)
    width = np.minimum(distance, 2 * profile.depth / np.abs([previous.gradient]))
    point = profile.maximise(
        [target], np.array([[target_value]]), x[None], np.array([[previous.gradient]], float), width
    )
    return take_members(point, 0)._replace(target_value=point.target_value[0, 0], gradient=np.ravel(point.gradient)[0])


def _is_flat(profile: ProfileProblem, target: ProfileTarget, previous: ProfilePoint, point: ProfilePoint) -> bool:
    """Return whether the profile, after the step from `previous` to `point`, is too flat ever to reach the cutoff."""
    estimate, transform = profile.get_estimate(target), target.transform
    decrease, change = estimate.value - point.value, abs(point.value - previous.value)
    step = point.target_value - previous.target_value
    if decrease < _FLAT_DECREASE / 10:  # flat from the estimate on: towards an open boundary, or coming from one
        has_limit = transform.is_log_scale and np.isfinite(transform.forward(step * np.inf))
        return has_limit and np.sign(step) * point.target_value > _LOG_LIMIT
    extrapolation = change * (point.target_value - estimate.target_value) / step
    return change < _FLAT_CHANGE_FRACTION * decrease and extrapolation < _FLAT_HEIGHT_FRACTION * (
        profile.depth - decrease
    )


def _stop_at_barrier(
    profile: ProfileProblem, target: ProfileTarget, side: int, inner: ProfilePoint
) -> IntervalEndpoint:
    """Return the endpoint at a jump or a region of -inf just past `inner`, or NaN if other parameters can bypass it."""
    basis, normal = profile.solution.inverse_factor, profile.compute_whitened_gradient(target, inner.x)
    outward = side * normal / np.linalg.norm(normal)
    directions = np.eye(len(normal)) - np.outer(outward, outward)
    points = inner.x + (_BYPASS_DISTANCE * outward + _BYPASS_STEP * np.concatenate([directions, -directions])) @ basis.T
    is_crossing = bool(abs(profile.compute_excess(inner.value)) < _CROSSING_TOLERANCE)
    if np.isfinite(points).all() and not is_crossing:
        points = np.clip(points, *(profile.problem.layout.get_bounds() or (-np.inf, np.inf)))
        progress = side * (target.evaluate(points).value - inner.target_value) / np.linalg.norm(normal)
        is_inside = evaluate_values(profile.problem.criterion, points[None])[0] > profile.cutoff
        if (is_inside & (progress > _BYPASS_DISTANCE / 2)).any():
            return IntervalEndpoint(np.nan, False, inner.x)
    return IntervalEndpoint(inner.target_value, is_crossing, inner.x)


def trace_profile(profile: ProfileProblem, target: ProfileTarget, side: int) -> IntervalEndpoint:
    """Follow verified constrained maxima, each started from the last inside the interval, until the profile ends."""
    estimate, wald_distance = profile.get_estimate(target), profile.estimate_distance(target)
    limit = target.transform.limits[side > 0]
    tolerance = _EXCESS_TOLERANCE * (2 * profile.depth) ** 0.5 + 100 * EPS * abs(estimate.value)
    inner = last = estimate  # the farthest point above the cutoff, and the latest on either side
    outer: ProfilePoint | None = None  # the nearest point below the cutoff
    barrier = np.nan  # the last target value at which the log-likelihood was not finite
    step, flat_step_count, is_rechecked = wald_distance / 2, 0, False
    for iteration in range(_MAX_POINT_COUNT):
        if target.transform.is_log_scale and (inner is estimate or estimate.value - inner.value > _FLAT_DECREASE):
            step = min(step, _MAX_LOG_STEP)
        target_value = float(np.clip(inner.target_value + side * step, *target.transform.limits))
        step, distance = abs(target_value - inner.target_value), abs(target_value - estimate.target_value)
        if inner.target_value == limit or distance > _MAX_DISTANCE * max(wald_distance, 1):
            return IntervalEndpoint(limit, False, inner.x)
        point = compute_profile_point(profile, target, target_value, inner._replace(gradient=last.gradient), distance)
        excess, progress = profile.compute_excess(point.value), side * (point.target_value - inner.target_value)
        inner_distance = abs(inner.target_value - estimate.target_value)
        min_step = _RESOLUTION * inner_distance + 4 * EPS * (abs(inner.target_value) + wald_distance)

        if not (point.is_verified and np.isfinite(point.value) and progress > -_MAX_LAG * distance):
            barrier = target_value if point.is_verified and not np.isfinite(point.value) else barrier
            gaps = abs(np.array([barrier, outer.target_value if outer else np.nan]) - inner.target_value)
            if (gaps <= max(min_step, _JUMP_RESOLUTION * inner_distance)).any():
                return _stop_at_barrier(profile, target, side, inner)
            if step < min_step:
                break
            step /= 4
            continue
        if abs(excess) < tolerance:
            return IntervalEndpoint(point.target_value, True, point.x)
        if outer is None and excess < 0:
            if progress < _MIN_PROGRESS * step:
                return IntervalEndpoint(point.target_value, False, point.x)
            # A function that lags behind its target value is nearing a limit of its own, which is then the endpoint.
            is_flat = progress > (1 - _MAX_LAG) * step and _is_flat(profile, target, inner, point)
            if (flat_step_count := flat_step_count + 1 if is_flat else 0) == 2:
                return IntervalEndpoint(limit, False, point.x)

        secant_slope = (excess - profile.compute_excess(last.value)) / (point.target_value - last.target_value)
        inner, outer, last = (point, outer, point) if excess < 0 else (inner, point, point)
        step = side * (point.target_value - excess / secant_slope - inner.target_value)
        if outer is None or (gap := side * (outer.target_value - inner.target_value)) <= 0:
            outer, max_step = None, abs(inner.target_value - estimate.target_value)
            step = step if 0 < step < max_step else max_step
            step = min(step, gap / 2) if (gap := side * (barrier - inner.target_value)) > min_step else step
        elif gap < min_step:  # a jump; its far side is tried again from next to it, in case that was another maximum
            if is_rechecked:
                return _stop_at_barrier(profile, target, side, inner)
            barrier = outer.target_value
            outer, step, is_rechecked = None, 2 * min_step, True
        elif not 0 < step < gap or iteration % 4 == 3:
            step = gap / 2
    return IntervalEndpoint(np.nan, False, inner.x)


def find_boundary_side(profile: ProfileProblem, target: ProfileTarget) -> int:
    """Return -1 or 1 if the target is an entry whose estimate is on its lower or upper boundary, and otherwise 0."""
    if target.entry is None or profile.solution.reason != TerminationReason.BOUNDARY:
        return 0
    return int(np.sign(profile.problem.layout.map_loadings(profile.solution.loadings)[target.entry]))


def find_endpoints(profile: ProfileProblem, target: ProfileTarget) -> list[IntervalEndpoint]:
    """Return the lower and the upper endpoint."""
    endpoints: list[IntervalEndpoint | None] = [None, None]
    if profile.solution.reason == TerminationReason.MAXIMUM and profile.compute_whitened_gradient(target).any():
        endpoints = profile.problem.objective.map_items(lambda side: solve_for_endpoint(profile, target, side), (-1, 1))
    elif target.coordinate is not None and (side := find_boundary_side(profile, target)):
        endpoints[side > 0] = IntervalEndpoint(target.transform.limits[side > 0], False, profile.solution.x)
    return [endpoint or trace_profile(profile, target, side) for side, endpoint in zip((-1, 1), endpoints, strict=True)]
