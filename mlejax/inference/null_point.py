"""Search the full model for the null point: the parameters at which it reproduces the restricted fit.

The residuals are the differences between the two models' log-likelihood contributions. Near the null point they equal
the score matrix times the displacement, so their norm is a distance in standard errors. The tolerances here have that
unit, and nothing depends on the names or the units of the parameters.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from mlejax.core.types import HostArray

_TARGET_RESIDUAL = 1e-4  # the search stops here, since densities lose their digits much closer to a limit
_MAX_RESIDUAL = 3e-3  # above this, the full model does not reproduce the restricted fit
_NEGLIGIBLE_CHANGE = 10 * _MAX_RESIDUAL  # bounds the change that remains on the way to a limit
_MAX_ITERATIONS = 100
_MAX_LOG_STEP = 2.0  # in a coordinate on a log or logit scale
_MIN_DECREASE = 1e-3  # relative; an iteration that gains less is at a local minimum of the residual norm
_DAMPINGS = (1e-24, *10.0 ** np.arange(-6, 5))  # Levenberg-Marquardt's, for scores scaled to unit columns
_MIN_SCORE_NORM = 1e-150  # keeps the scaling of a zero column finite
_BOUND_FRACTION = 0.99  # of the distance to a bound that a step may cover: the log-likelihood may be undefined on it
_BOUND_TOLERANCE = 1e-4  # in standard errors of the full fit


class NullSearch(NamedTuple):
    """A least-squares problem in the free coordinates of the full model."""

    compute_residuals: Callable[[HostArray], HostArray]
    iterate_scores: Callable[[HostArray], Iterable[HostArray]]  # the residuals' Jacobian, in chunks of rows
    estimate: HostArray
    errors: HostArray  # the standard errors of `estimate`, or a substitute of the same order
    low: HostArray
    high: HostArray
    is_log_scale: HostArray


class NullGeometry(NamedTuple):
    """The irregular directions at the null point. Each is given by the coordinate with the largest part in it."""

    boundaries: list[int]  # the model ends on one side, at a bound or in a limit
    unidentified: list[int]  # the contributions are constant on both sides
    singular: list[int]  # only their first derivatives vanish


def _factorise_scores(search: NullSearch, x: HostArray, residuals: HostArray) -> tuple[HostArray, HostArray]:
    """Return R and Q′`residuals` for the QR decomposition of the scores at `x`, in one pass over the rows."""
    triangle, offset = np.zeros((len(x) + 1, len(x) + 1)), 0
    for scores in search.iterate_scores(x):
        rows = np.column_stack([np.nan_to_num(scores, posinf=0, neginf=0), residuals[offset : offset + len(scores)]])
        triangle, offset = np.linalg.qr(np.vstack([triangle, rows]), "r"), offset + len(scores)
    return np.nan_to_num(triangle[:-1, :-1], posinf=0, neginf=0), triangle[:-1, -1]


def _apply_step(search: NullSearch, x: HostArray, step: HostArray) -> HostArray:
    return x + np.clip(step, _BOUND_FRACTION * (search.low - x), _BOUND_FRACTION * (search.high - x))


def _minimise_residuals(search: NullSearch, x: HostArray) -> tuple[HostArray, float]:
    """Return a local minimum of the residual norm, and that norm, by the Levenberg-Marquardt method from `x`."""
    residuals = search.compute_residuals(x)
    norm, damping_index = np.linalg.norm(residuals), 0
    for _ in range(_MAX_ITERATIONS):
        if not _TARGET_RESIDUAL < norm < np.inf:
            break
        triangle, projection = _factorise_scores(search, x, residuals)
        scales = np.maximum(np.linalg.norm(triangle, axis=0), _MIN_SCORE_NORM)
        left, singular_values, right = np.linalg.svd(triangle / scales)
        for damping_index in range(max(damping_index - 2, 0), len(_DAMPINGS)):  # noqa: B020
            gains = singular_values / (singular_values**2 + _DAMPINGS[damping_index])
            step = -(projection @ left * gains) @ right / scales
            trial = _apply_step(search, x, step / max(1, abs(step * search.is_log_scale).max() / _MAX_LOG_STEP))
            trial_residuals = search.compute_residuals(trial)
            if (trial_norm := np.linalg.norm(trial_residuals)) < norm:
                break
        if not trial_norm < (1 - _MIN_DECREASE) * norm:
            break
        x, residuals, norm = trial, trial_residuals, trial_norm
    return x, float(norm)


def find_null_point(search: NullSearch, starts: Iterable[HostArray]) -> HostArray | None:
    """Return coordinates at which the residuals vanish, or None if no start leads to any."""
    for start in starts:
        x, norm = _minimise_residuals(search, np.clip(start, search.low, search.high))
        if _MAX_RESIDUAL < norm < np.inf:  # a likelihood is nearly even about the estimate, so try the reflection
            reflection = _apply_step(search, x, 2 * (search.estimate - x) * ~search.is_log_scale)
            x, norm = _minimise_residuals(search, reflection)
        if norm <= _MAX_RESIDUAL:
            return x
    return None


def _find_weak_directions(search: NullSearch, triangle: HostArray, mask: HostArray, threshold: float) -> HostArray:
    """Return the directions within `mask` in which a standard error has a first-order effect below `threshold`."""
    _, singular_values, right = np.linalg.svd((triangle * search.errors)[:, mask])
    return right[singular_values < threshold] @ np.eye(len(mask))[mask]


def classify_null_point(search: NullSearch, x: HostArray, tolerance_factor: float = 1.0) -> NullGeometry:
    """Return the irregular directions at the null point `x`. The scores propose them, and finite steps confirm them."""
    tolerance = tolerance_factor * _NEGLIGIBLE_CHANGE
    residuals = search.compute_residuals(x)
    triangle, _ = _factorise_scores(search, x, residuals)
    distance = abs((x - search.estimate) / search.errors).max()
    length = max(1, distance / 10)  # far from the estimate, its standard errors are too short a unit
    bound_distances, is_free = np.minimum(x - search.low, search.high - x), search.low < search.high
    is_near_bound = bound_distances * np.linalg.norm(triangle, axis=0) < tolerance
    is_near_bound |= bound_distances < _BOUND_TOLERANCE * search.errors
    is_interior = is_free & ~is_near_bound

    def count_flat_sides(direction: HostArray, length: float) -> int:
        points = (_apply_step(search, x, sign * length * direction * search.errors) for sign in (-1, 1))
        changes = [np.linalg.norm(search.compute_residuals(point) - residuals) for point in points]
        return int(np.less(changes, tolerance).sum())

    geometry = NullGeometry([], [], [])
    weak_directions = _find_weak_directions(search, triangle, is_interior, tolerance / length)
    for direction in [*np.eye(len(x))[is_free & is_near_bound], *weak_directions]:
        coordinate = int(abs(direction).argmax())
        if not count_flat_sides(direction, length):
            geometry.singular.append(coordinate)
        elif count_flat_sides(direction, distance + 3) == 2:  # this step passes the estimate
            geometry.unidentified.append(coordinate)
        else:
            geometry.boundaries.append(coordinate)
    if geometry.singular:  # a parameter that fits one row exactly has a zero score at the estimate too
        triangle, _ = _factorise_scores(search, search.estimate, residuals)
        del geometry.singular[: len(_find_weak_directions(search, triangle, is_interior, tolerance / length))]
    return geometry
