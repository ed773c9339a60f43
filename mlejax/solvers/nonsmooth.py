"""Maximisation of one function with kinks, from its values and gradients. Coordinates are in standard errors."""

from collections.abc import Callable

import numpy as np

from mlejax.core.types import HostArray

type ValueAndGradient = Callable[[HostArray], tuple[float, HostArray]]

_SUFFICIENT_INCREASE, _SLOPE_REDUCTION = 1e-4, 0.5  # the constants of the weak Wolfe conditions
_MAX_BISECTIONS = 80
_MAX_RESTARTS = 8
_ZERO_GRADIENT = 1e-4  # the length of a convex combination of gradients that counts as zero


def _search_line(
    evaluate: ValueAndGradient, u: HostArray, value: float, slope: float, direction: HostArray
) -> tuple[HostArray, float, HostArray] | None:
    """Return a point along `direction` that meets the weak Wolfe conditions, with its value and gradient."""
    low, high, length = 0.0, np.inf, 1.0
    for _ in range(_MAX_BISECTIONS):
        trial_value, gradient = evaluate(u + length * direction)
        if (
            not np.isfinite(trial_value + gradient.sum())
            or trial_value <= value + _SUFFICIENT_INCREASE * length * slope
        ):
            high = length
        elif gradient @ direction > _SLOPE_REDUCTION * slope:
            low = length
        else:
            return u + length * direction, trial_value, gradient
        length = 2 * low if high == np.inf else (low + high) / 2
    return None


def _run_bfgs(evaluate: ValueAndGradient, u: HostArray) -> HostArray:
    """Run BFGS with a weak Wolfe line search, which converges on kinks too (Lewis and Overton, 2013)."""
    value, gradient = evaluate(u)
    inverse = identity = np.eye(len(u))
    for _ in range(200 + 100 * len(u)):
        direction = inverse @ gradient
        slope = gradient @ direction
        if not slope > 0 or (trial := _search_line(evaluate, u, value, slope, direction)) is None:
            break
        step, change = trial[0] - u, gradient - trial[2]
        projection = identity - np.outer(step, change) / (step @ change)
        inverse = projection @ inverse @ projection.T + np.outer(step, step) / (step @ change)
        u, value, gradient = trial
    return u


def _find_ascent_direction(evaluate: ValueAndGradient, u: HostArray, radius: float) -> HostArray | None:
    """Return an ascent direction that holds at `radius` from `u`, or None if the gradients within it surround zero.

    That is Goldstein's condition for a maximum, checked by Wolfe's method for the nearest point of a convex hull.
    """
    from scipy.optimize import nnls

    if not np.isfinite(gradients := [evaluate(u)[1]]).all():
        return np.zeros(len(u))
    for _ in range(50 + 30 * len(u)):
        hull = np.array(gradients).T
        weights, _ = nnls(np.vstack([hull, np.ones(len(gradients))]), np.eye(len(u) + 1)[-1], maxiter=100 * hull.size)
        nearest = hull @ weights / weights.sum()
        if (length := np.linalg.norm(nearest)) < _ZERO_GRADIENT:
            return None
        _, gradient = evaluate(u + radius * nearest / length)
        if not (np.isfinite(gradient).all() and gradient @ nearest < 0.9 * length**2):
            break
        gradients = [*hull.T[weights > 0], gradient]
    return nearest / length


def maximise_nonsmooth(evaluate: ValueAndGradient, size: int, radius: float) -> tuple[HostArray, bool]:
    """Maximise from zero. Return the last point, and whether the gradients within `radius` of it surround zero."""
    u = np.zeros(size)
    for _ in range(_MAX_RESTARTS):
        u = _run_bfgs(evaluate, u)
        if (direction := _find_ascent_direction(evaluate, u, radius)) is None:
            return u, True
        u = u + radius * direction
    return u, False
