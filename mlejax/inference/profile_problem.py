"""The constrained maxima that make up a profile or a contour."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mlejax.core.linalg import EPS, make_generic_values
from mlejax.core.solution import Solution, TerminationReason
from mlejax.core.types import DerivativeRequest, HostArray, Objective, evaluate_values
from mlejax.diagnostics.resolve import find_maximum
from mlejax.engine.diagnose import get_bounds
from mlejax.inference.profile_targets import ProfileTarget
from mlejax.objectives.augmented_lagrangian import AugmentedLagrangian
from mlejax.problem.build import Problem
from mlejax.solvers.trust_region import Bounds

_PENALTY_FACTOR = 400.0  # the penalty's curvature over that of the profile
_HIGHER_POINT_MARGIN = 1e-3  # in log-likelihood units
_ROUNDING_ERROR_FACTOR = 1e3  # in multiples of the spacing of floating-point numbers at the maximum
_MAX_ROUNDING_ERROR = 1e-2  # in log-likelihood units; a value with a larger one is not verified
_DEFAULT_RELATIVE_DISTANCE, _DEFAULT_DISTANCE = 0.01, 1e-4  # to an endpoint, where there is no standard error
_HAS_VALID_VALUE = (TerminationReason.DIVERGENCE, TerminationReason.FLAT, TerminationReason.SINGULAR_HESSIAN)


class HigherPointError(Exception):
    """The log-likelihood at the coordinates in `args` is above the fit's."""


class ProfilePoint(NamedTuple):
    """A constrained maximum. For several at once, each field has a leading axis."""

    target_value: HostArray  # on the target's search scale
    value: HostArray  # NaN where the log-likelihood is not finite at the start
    x: HostArray
    gradient: HostArray | float = 0.0  # of the profile, where an augmented Lagrangian gives it
    is_verified: HostArray | bool = True


class ProfileProblem(NamedTuple):
    """A fitted likelihood, and a cutoff that lies `depth` below its maximum."""

    problem: Problem
    solution: Solution
    depth: float

    @property
    def cutoff(self) -> float:
        return float(self.solution.value - self.depth)

    def get_estimate(self, target: ProfileTarget) -> ProfilePoint:
        return ProfilePoint(target.compute_value(self.solution.x), self.solution.value, self.solution.x)

    def compute_whitened_gradient(self, target: ProfileTarget, x: HostArray | None = None) -> HostArray:
        """Return the target's gradient in the whitened basis. At the estimate, its norm is the classical error."""
        point = self.solution.x if x is None else x
        return target.evaluate(point[None]).gradient[0] @ self.solution.inverse_factor

    def estimate_distance(self, target: ProfileTarget) -> float:
        """Return the approximate distance from the estimate to an endpoint, on the target's search scale."""
        distance = float(np.hypot.reduce(self.compute_whitened_gradient(target), initial=0)) * (2 * self.depth) ** 0.5
        default = _DEFAULT_RELATIVE_DISTANCE * abs(target.compute_value(self.solution.x)) + _DEFAULT_DISTANCE
        return distance if 0 < distance < np.inf else default

    def compute_excess(self, values: HostArray) -> HostArray:
        """Return the signed root of the likelihood ratio less that at the cutoff. It is nearly linear in a target."""
        return np.sqrt(2 * np.maximum(self.solution.value - values, 0)) - np.sqrt(2 * self.depth)

    def check_not_higher(self, x: HostArray, values: HostArray) -> None:
        """Raise `HigherPointError` if one of `values`, at the rows of `x`, is above the fit's maximum."""
        margin = _HIGHER_POINT_MARGIN + _ROUNDING_ERROR_FACTOR * EPS * abs(self.solution.value)
        if (values > self.solution.value + margin).any():
            raise HigherPointError(x[np.nanargmax(values)])

    def maximise(
        self,
        targets: Sequence[ProfileTarget],
        target_values: HostArray,
        x: HostArray,
        gradients: HostArray,
        widths: HostArray,
    ) -> ProfilePoint:
        """Return the maxima at or very near each row of `target_values`, which has a column for each of `targets`.

        Args:
            targets: A coordinate is held by its bounds, and any other target by an augmented Lagrangian.
            target_values: Shape (point_count, target_count).
            x: The starts, of shape (point_count, p).
            gradients: An estimate of the profile's gradient at each point.
            widths: For each target, a distance over which the profile's curvature changes it by about `depth`.
        """
        layout, lagrangians = self.problem.layout, {}
        criterion: Objective = self.problem.criterion.select_members(np.zeros(len(x), int))
        objective, bounds = criterion, get_bounds(layout, x)
        for index, target in enumerate(targets):
            if target.coordinate is None:
                weights = np.full(len(x), _PENALTY_FACTOR * self.depth / widths[index] ** 2)
                arguments = target.evaluate, target_values[:, index], gradients[:, index], weights
                objective = lagrangians[index] = AugmentedLagrangian(objective, *arguments)
            else:
                is_fixed = np.arange(layout.size) == target.coordinate
                x = np.where(is_fixed, target_values[:, index, None], x)
                bounds = Bounds(*(np.where(is_fixed, x, bound) for bound in bounds or (-np.inf, np.inf)))
        solution = find_maximum(objective, layout, x, bounds)
        is_valid, values = solution.reason != TerminationReason.INVALID, solution.value
        target_values, gradients = target_values.copy(), gradients.copy()
        if lagrangians:
            values = criterion.evaluate(solution.x, DerivativeRequest.VALUE).value
        for index, lagrangian in lagrangians.items():
            target_values[is_valid, index] = targets[index].evaluate(solution.x).value[is_valid]
            gradients[:, index] = lagrangian.update_multipliers(target_values[:, index])
        neighbours = solution.x[:, None] * (1 + 4 * EPS * make_generic_values(2, layout.size))
        is_inexact = (abs(evaluate_values(criterion, neighbours) - values[:, None]) > _MAX_ROUNDING_ERROR).all(1)
        values = np.where(is_valid & ~is_inexact, values, np.nan)
        self.check_not_higher(solution.x, values)
        is_verified = ~is_valid | (~is_inexact & (solution.has_estimate | np.isin(solution.reason, _HAS_VALID_VALUE)))
        return ProfilePoint(target_values, values, solution.x, gradients, is_verified)
