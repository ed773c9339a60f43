"""Profile-likelihood intervals: the values of a target that a likelihood-ratio test would not reject."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from mlejax.core.errors import FitError, InputError, warn_user
from mlejax.core.estimators import Feature
from mlejax.core.solution import TerminationReason
from mlejax.core.tree import make_readonly, take_members
from mlejax.core.types import HostArray
from mlejax.diagnostics.resolve import find_maximum
from mlejax.inference.profile_problem import HigherPointError, ProfilePoint, ProfileProblem
from mlejax.inference.profile_search import IntervalEndpoint, compute_profile_point, find_boundary_side, find_endpoints
from mlejax.inference.profile_targets import ProfileTarget, read_target
from mlejax.problem.build import Problem, check_masks
from mlejax.records.fit_record import FitRecord, get_dependence, replace_covariance
from mlejax.records.messages import format_message
from mlejax.variance.wald import compute_critical_value

_INNER_POINT_COUNT, _OUTER_POINT_COUNT = 20, 3  # of the curve: from the estimate to an endpoint, and past it
_OPEN_SIDE_FACTOR = 4  # a side without an endpoint is drawn this many times as long as the other, or the Wald interval
_DIFFERENCE_STEP = 1e-6  # relative to the Wald distance
_LISTED_NAME_COUNT = 20


@dataclass(frozen=True, eq=False)
class ProfileRecord:
    """A profile-likelihood interval. `Profile` documents its attributes."""

    name: str
    estimate: float
    low: float
    high: float
    level: float
    cutoff: float
    _compute_curve: Callable[[], HostArray] = field(repr=False)

    @cached_property
    def _curve(self) -> HostArray:
        return make_readonly(self._compute_curve())

    @property
    def values(self) -> HostArray:
        return self._curve[0]

    @property
    def loglik(self) -> HostArray:
        return self._curve[1]

    def __reduce__(self) -> tuple:
        numbers = self.estimate, self.low, self.high, self.level, self.cutoff
        return ProfileRecord, (self.name, *numbers, partial(np.array, self._curve))


def get_profiled_problem(fit: FitRecord) -> Problem:
    """Return the problem of `fit`, provided that its likelihood ratio is chi-squared."""
    fit.estimates.estimator.require_feature(Feature.PROFILE, "A profile")
    if not fit.estimates.solution.has_estimate:
        raise InputError(f"A profile needs a maximum, and this fit's status is '{fit.status}'. {fit.message}")
    if fit.estimates.solution.reason == TerminationReason.SUPPORT_BOUNDARY:
        raise InputError(
            "The maximum lies on the boundary of the support, where the likelihood ratio is not chi-squared, so a "
            "profile interval would have the wrong level. Use the parametric bootstrap."
        )
    if fit.estimates.weights == "sampling":
        raise InputError("With sampling weights there is no likelihood ratio to profile. Use Wald intervals.")
    return fit.get_problem()


def _refit(fit: FitRecord, problem: Problem, x: HostArray) -> FitRecord:
    solution = take_members(find_maximum(problem.criterion, problem.layout, x[None]), 0)
    solution, statistics = problem.estimator.complete_solution(problem, solution)
    estimates = fit.estimates._replace(solution=solution, statistics=statistics)
    message = format_message(problem.layout, solution)
    refit = FitRecord(estimates, fit.covariance, message, problem_source=fit.problem_source, outcome=fit.outcome)
    return replace_covariance(refit, get_dependence(fit) or fit.cov_type)


@contextmanager
def report_higher_point(fit: FitRecord, problem: Problem, name: str) -> Iterator[None]:
    """Convert a point above the estimate, found while profiling `name`, into a `FitError` with the fit from there."""
    with np.errstate(all="ignore"):
        try:
            yield
        except HigherPointError as error:
            refit = _refit(fit, problem, *error.args)
            values = [f"{entry} = {value:.6g}" for entry, value in zip(refit.names, refit.flat_params, strict=True)]
            raise FitError(
                f"The estimate is not the highest maximum. Profiling {name} led to a better "
                f"{fit.estimates.estimator.objective_name}, {refit.estimates.solution.value:.8g} against "
                f"{fit.estimates.solution.value:.8g}, at {', '.join(values[:_LISTED_NAME_COUNT])}. This error's `fit` "
                f"holds that point, whose status is '{refit.status}'; refit from its `start`, or use starts=.",
                refit,
            ) from None


def compute_variance_ratios(fit: FitRecord, profile: ProfileProblem, targets: list[ProfileTarget]) -> HostArray:
    """Return the eigenvalues of the targets' robust covariance relative to their classical one.

    The likelihood ratio is a sum of χ²(1) variables with these weights. They are 1 for a classical covariance, and NaN
    if a target has no variance.
    """
    if not fit.covariance.is_robust:
        return np.ones(len(targets))
    gradients = np.array([profile.compute_whitened_gradient(target) for target in targets])
    basis, triangle = np.linalg.qr(gradients.T)
    matrix = basis.T @ fit.covariance.whitened_covariance @ basis
    is_on_boundary = any(find_boundary_side(profile, target) for target in targets)
    if is_on_boundary or not (np.isfinite(matrix).all() and triangle.diagonal().all()):
        return np.full(len(targets), np.nan)
    return np.linalg.eigvalsh(matrix)


def _trace_side(
    profile: ProfileProblem, target: ProfileTarget, endpoint: IntervalEndpoint, side: int, default_length: float
) -> list[ProfilePoint]:
    """Return points at equal steps on the user's scale, as far as `default_length` if `endpoint` is not finite."""
    estimate, transform, wald_distance = (
        profile.get_estimate(target),
        target.transform,
        profile.estimate_distance(target),
    )
    start, stop = transform.forward(estimate.target_value), transform.forward(endpoint.target_value)
    step, points = (stop - start if np.isfinite(stop) else side * default_length) / _INNER_POINT_COUNT, [estimate]
    for index in range(1, _INNER_POINT_COUNT + 1 + _OUTER_POINT_COUNT * endpoint.is_crossing):
        target_value, previous = float(transform.inverse(start + index * step)), points[-1]
        if endpoint.is_crossing and index == _INNER_POINT_COUNT:
            points.append(ProfilePoint(endpoint.target_value, profile.cutoff, endpoint.x, previous.gradient))
        elif 0 < side * (target_value - previous.target_value) < np.inf:
            distance = max(abs(target_value - estimate.target_value), wald_distance)
            point = compute_profile_point(profile, target, target_value, previous, distance)
            if (
                point.is_verified
                and np.isfinite(point.value)
                and side * (point.target_value - previous.target_value) > 0
            ):
                points.append(point)
    return points[1:]


def _compute_curve(
    fit: FitRecord, profile: ProfileProblem, target: ProfileTarget, endpoints: list[IntervalEndpoint]
) -> HostArray:
    with report_higher_point(fit, fit.get_problem(), target.name):  # `get_problem` checks that the data are unchanged
        estimate, forward = profile.get_estimate(target), target.transform.forward
        nearby = estimate.target_value + _DIFFERENCE_STEP * profile.estimate_distance(target)
        lengths = abs(forward([nearby, *(e.target_value for e in endpoints)]) - forward(estimate.target_value))
        lengths[0] /= _DIFFERENCE_STEP
        length = _OPEN_SIDE_FACTOR * lengths.max(initial=0, where=np.isfinite(lengths))
        lower, upper = (_trace_side(profile, target, endpoints[side > 0], side, length) for side in (-1, 1))
        points = [*reversed(lower), estimate, *upper]
        return np.array([forward([point.target_value for point in points]), [point.value for point in points]])


def _build_profile(fit: FitRecord, problem: Problem, reference: str | Callable, level: float) -> ProfileRecord:
    target = read_target(problem.layout, reference)
    profile = ProfileProblem(problem, fit.estimates.solution, compute_critical_value(level) ** 2 / 2)
    with report_higher_point(fit, problem, target.name):
        estimate = float(target.transform.forward(target.compute_value(profile.solution.x)))
        if not np.isfinite(estimate):
            raise InputError(f"The function to profile is {estimate} at the estimate.")
        if target.is_fixed:
            curve = np.array([[estimate], [profile.solution.value]])
            return ProfileRecord(target.name, estimate, estimate, estimate, level, profile.cutoff, curve.copy)
        profile = profile._replace(depth=profile.depth * compute_variance_ratios(fit, profile, [target])[0])
        if profile.depth > 0:
            endpoints = find_endpoints(profile, target)
            check_masks(problem, np.array([endpoint.x for endpoint in endpoints]))
            cause = "a maximum with it held constant could not be verified. Try another parameterisation"
        else:
            endpoints = [IntervalEndpoint(np.nan, False, profile.solution.x)] * 2
            cause = "it has no robust variance by which to adjust the likelihood ratio. Use the covariance 'observed'"
        low, high = target.transform.forward([endpoint.target_value for endpoint in endpoints]).tolist()
    if np.isnan([low, high]).any():
        warn_user(f"The profile interval of {target.name} has a NaN endpoint: {cause}.")
    compute_curve = partial(_compute_curve, fit, profile, target, endpoints)
    return ProfileRecord(target.name, estimate, low, high, level, profile.cutoff, compute_curve)


def compute_profile(fit: FitRecord, target: str | Callable, level: float) -> ProfileRecord:
    return _build_profile(fit, get_profiled_problem(fit), target, level)


def compute_profile_intervals(fit: FitRecord, level: float) -> dict[str, tuple[float, float]]:
    problem = get_profiled_problem(fit)
    profiles = problem.objective.map_items(lambda name: _build_profile(fit, problem, name, level), fit.names)
    return {name: (profile.low, profile.high) for name, profile in zip(fit.names, profiles, strict=True)}
