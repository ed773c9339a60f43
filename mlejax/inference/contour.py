"""The boundary of a profile-likelihood confidence region for two targets.

It starts as the polygon through the four endpoints of the two profile intervals. Each round then bisects the long
sides, by a search along their normals, so the region need not be convex. The searches of a round run as one batch.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mlejax.core.errors import InputError, warn_user
from mlejax.core.tree import make_readonly
from mlejax.core.types import HostArray
from mlejax.inference.profile import compute_variance_ratios, get_profiled_problem, report_higher_point
from mlejax.inference.profile_problem import ProfileProblem
from mlejax.inference.profile_search import find_endpoints
from mlejax.inference.profile_targets import ProfileTarget, read_target
from mlejax.inputs.options import parse_confidence_level
from mlejax.problem.build import check_masks
from mlejax.records.fit_record import FitRecord

_MIN_POINT_COUNT = 48  # a side that is longer than the perimeter over this is bisected
_MAX_ROUND_COUNT = 12
_MAX_ITERATIONS = 60
_FIRST_STEP = 0.05  # along a normal, relative to the side's length
_GROWTH_FACTOR = 2.0  # until the boundary is bracketed, a step is at most this multiple of the distance so far
_ENTRY_EXCESS = 1.0  # in standard errors; how far inside a step aims when it enters the region
_EXCESS_TOLERANCE = 1e-5  # in standard errors
_STEP_TOLERANCE = 1e-7  # relative to the side's length; it locates a jump, or a constraint between the two targets
_RANGE_MARGIN = 1e-9  # relative to the region's extent; points stay this far inside a target's range
_MAX_LAG = 0.05  # relative to the Wald distance; a function that falls short by more cannot reach its target value
_RIDGE = 1e-8  # added to the variances of the scaled points, which may at first be collinear
_ANGLE_COUNT = 256  # of the midpoint rule for the weighted chi-squared distribution


class ContourRecord(NamedTuple):
    """A profile-likelihood region. `Contour` documents its attributes."""

    names: tuple[str, str]
    estimate: HostArray
    points: HostArray
    level: float
    cutoff: float


class _Region(NamedTuple):
    profile: ProfileProblem
    targets: list[ProfileTarget]
    low: HostArray  # the limits of the two ranges on the user's scale, less the margin
    high: HostArray
    widths: HostArray  # the Wald distances on the search scales

    def evaluate(self, points: HostArray, x: HostArray) -> tuple[HostArray, HostArray, HostArray, HostArray]:
        """Return the excess, the point reached, its coordinates, and whether it is verified, from the starts `x`."""
        requested = np.column_stack([t.transform.inverse(v) for t, v in zip(self.targets, points.T, strict=True)])
        result = self.profile.maximise(self.targets, requested, x, np.zeros(points.shape), self.widths)
        is_feasible = np.isfinite(result.value) & (abs(result.target_value - requested) < _MAX_LAG * self.widths).all(1)
        excess = np.where(is_feasible, self.profile.compute_excess(result.value), np.inf)
        return excess, _transform_points(self.targets, result.target_value), result.x, result.is_verified


def _transform_points(targets: list[ProfileTarget], values: HostArray) -> HostArray:
    return np.column_stack([t.transform.forward(column) for t, column in zip(targets, values.T, strict=True)])


def _compute_depth(level: float, variance_ratios: HostArray) -> float:
    """Return half the `level` quantile of λ₁χ²(1) + λ₂χ²(1). In polar form, its tail is a mean over the angle."""
    from scipy.optimize import brentq

    angles = (np.arange(_ANGLE_COUNT) + 0.5) * (np.pi / 2 / _ANGLE_COUNT)
    variances = variance_ratios @ [np.cos(angles) ** 2, np.sin(angles) ** 2]
    upper_bound = -2 * np.log1p(-level) * variance_ratios.max()
    return brentq(lambda depth: np.exp(-depth / variances).mean() - (1 - level), 0, upper_bound)


def _find_extremes(profile: ProfileProblem, targets: list[ProfileTarget]) -> tuple[HostArray, HostArray]:
    """Return the leftmost, lowest, rightmost and highest points of the region, and their coordinates."""
    endpoints = [
        endpoint for pair in zip(*(find_endpoints(profile, t) for t in targets), strict=True) for endpoint in pair
    ]
    x = np.array([endpoint.x for endpoint in endpoints])
    values = np.column_stack([target.evaluate(x).value for target in targets])
    values[range(4), [0, 1, 0, 1]] = [endpoint.target_value for endpoint in endpoints]
    points = _transform_points(targets, values)
    for index, target in enumerate(targets):
        low, high = points[index::2, index]
        if not (np.isfinite([low, high]).all() and low < high):
            raise InputError(
                f"The region has no closed boundary: it extends from {low:.6g} to {high:.6g} in {target.name}. Use a "
                "lower level, or a function of that parameter which stays finite, such as its reciprocal."
            )
    return points, x


def _find_crossings(
    region: _Region, origins: HostArray, normals: HostArray, x: HostArray
) -> tuple[HostArray, HostArray]:
    """Return the region's boundary along each outward normal, by a safeguarded secant method; NaN if that fails."""
    count = len(origins)
    points, x, is_running = np.full((count, 2), np.nan), x.copy(), np.ones(count, bool)
    steps, (inner, outer, last_steps, last_excess) = np.zeros(count), np.full((4, count), np.nan)
    for _ in range(_MAX_ITERATIONS):
        (members,) = np.nonzero(is_running)
        trials, excess = origins + steps[:, None] * normals, np.full(count, np.nan)
        clipped = np.clip(trials, region.low, region.high)
        excess[members], reached, coordinates, is_verified = region.evaluate(clipped[members], x[members])
        slopes = (excess - last_excess) / (steps - last_steps)
        is_entering = (slopes < 0) & np.isnan(inner)  # outside a concave part: the boundary sought is the far one
        is_kept = excess[members] < _EXCESS_TOLERANCE
        points[members[is_kept]] = np.where(is_verified[:, None], reached, np.nan)[is_kept]
        x[members[is_kept]] = coordinates[is_kept]
        inner, outer = np.where(excess < 0, steps, inner), np.where(excess >= 0, steps, outer)
        outer[outer < inner] = np.nan
        is_found = (abs(excess) < _EXCESS_TOLERANCE) | ((excess < 0) & (clipped != trials).any(1))
        is_running &= is_entering | ~(is_found | (outer - inner < _STEP_TOLERANCE))
        if not is_running.any():
            break
        changes, last_steps, last_excess = -(excess + _ENTRY_EXCESS * is_entering) / slopes, steps, excess
        is_bracketed = (inner < steps + changes) & (steps + changes < outer)
        bisections = np.where(is_bracketed, steps + changes, (inner + outer) / 2)
        signs, max_change = np.where((excess < 0) | is_entering, 1, -1), _FIRST_STEP + _GROWTH_FACTOR * abs(steps)
        changes = np.where(signs * changes > 0, np.minimum(abs(changes), max_change), max_change)
        steps = np.where(np.isnan(inner + outer), steps + signs * changes, bisections)
    return np.where(is_running[:, None], np.nan, points), x


def _refine_polygon(region: _Region, points: HostArray, x: HostArray) -> tuple[HostArray, bool]:
    """Return the counterclockwise polygon `points` with its long sides bisected, and whether all searches succeeded."""
    has_failed = np.zeros(len(points), bool)  # for the side that starts at each point
    for _ in range(_MAX_ROUND_COUNT):
        extents = np.ptp(points, axis=0)
        factor = extents[:, None] * np.linalg.cholesky(np.cov((points / extents).T) + _RIDGE * np.eye(2))
        sides = np.linalg.solve(factor, (np.roll(points, -1, 0) - points).T).T
        lengths = np.linalg.norm(sides, axis=1)
        (indices,) = np.nonzero((lengths > lengths.sum() / _MIN_POINT_COUNT) & ~has_failed)
        if not len(indices):
            break
        origins, starts = ((array + np.roll(array, -1, 0))[indices] / 2 for array in (points, x))
        normals = sides[indices, ::-1] * [1, -1] @ factor.T
        new_points, new_x = _find_crossings(region, origins, normals, starts)
        has_failed[indices] = is_missing = np.isnan(new_points).any(1)
        positions = indices[~is_missing] + 1
        points, x = (
            np.insert(points, positions, new_points[~is_missing], 0),
            np.insert(x, positions, new_x[~is_missing], 0),
        )
        has_failed = np.insert(has_failed, positions, False)
    return points, not has_failed.any()


def compute_contour(fit: FitRecord, first: str | Callable, second: str | Callable, level: float) -> ContourRecord:
    level, problem, solution = parse_confidence_level(level), get_profiled_problem(fit), fit.estimates.solution
    targets = [read_target(problem.layout, reference) for reference in (first, second)]
    names, profile = (targets[0].name, targets[1].name), ProfileProblem(problem, solution, 1.0)
    with report_higher_point(fit, problem, " and ".join(names)):
        if fixed_names := [target.name for target in targets if target.is_fixed]:
            raise InputError(f"{fixed_names[0]} is fixed, so it has no confidence region.")
        gradients = np.array([target.evaluate(solution.x[None]).gradient[0] for target in targets])
        gradients = gradients / np.where(gradients.any(0), abs(gradients).max(0), 1)
        if not np.isfinite(gradients).all() or np.linalg.matrix_rank(gradients) < 2:
            raise InputError(f"{names[0]} and {names[1]} determine each other, so their region is a line. Use profile.")
        if not ((ratios := compute_variance_ratios(fit, profile, targets)) > 0).all():
            raise InputError(
                f"{names[0]} and {names[1]} have no robust covariance by which to adjust the likelihood ratio. Use "
                "the covariance 'observed' if the model is taken to be right."
            )
        profile = profile._replace(depth=_compute_depth(level, ratios))
        points, x = _find_extremes(profile, targets)
        check_masks(problem, x)
        margins, limits = _RANGE_MARGIN * np.ptp(points, axis=0), np.array([t.transform.limits for t in targets])
        low, high = _transform_points(targets, limits.T)
        widths = np.array([profile.estimate_distance(target) for target in targets])
        points, is_complete = _refine_polygon(
            _Region(profile, targets, low + margins, high - margins, widths), points, x
        )
        estimate = _transform_points(targets, np.array([[target.compute_value(solution.x) for target in targets]]))[0]
    if not is_complete:
        warn_user(
            f"Part of the contour of {names[0]} and {names[1]} is missing: a maximum with both held constant could not "
            "be verified there. Try another parameterisation."
        )
    return ContourRecord(names, make_readonly(estimate), make_readonly(points), level, profile.cutoff)
