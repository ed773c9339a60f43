"""The members under diagnosis, the measurements that all checks share, and the result of a check."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mlejax.core.linalg import (
    EPS,
    compute_eigendecomposition,
    dot,
    get_diagonal,
    make_generic_values,
    mask_with_identity,
)
from mlejax.core.solution import TerminationReason
from mlejax.core.tree import put_members, take_members
from mlejax.core.types import DerivativeRequest, Evaluation, HostArray, Objective, evaluate_values
from mlejax.diagnostics import thresholds
from mlejax.engine.loop import SolverResult, run_solver
from mlejax.solvers.methods import FULL_NEWTON
from mlejax.solvers.trust_region import TOLERANCE, Bounds, init_state

RESTART = -1  # in place of a reason: the solver should continue from the check's point


class Coordinates(NamedTuple):
    """What is known about each coordinate before the diagnosis. Every array has shape (member_count, p)."""

    origin: HostArray  # the user's start
    bounds: Bounds
    has_lower_limit: HostArray  # the parameter reaches the open end of its constraint as the coordinate goes to -inf
    has_upper_limit: HostArray  # likewise, at +inf
    scale: HostArray  # the largest √|Aᵢᵢ| that the solver has seen

    @property
    def is_logarithmic(self) -> HostArray:
        """Whether the coordinate is on a log or logit scale."""
        return self.has_lower_limit | self.has_upper_limit

    def has_limit(self, direction: HostArray) -> HostArray:
        """Return whether each coordinate approaches the open end of its constraint in `direction`."""
        return np.where(direction < 0, self.has_lower_limit, self.has_upper_limit)

    def compute_natural_units(self, x: HostArray) -> HostArray:
        """Return the change of each coordinate that changes its parameter by a constant factor."""
        magnitude = np.maximum(abs(x), np.minimum(1 / self.scale, np.where(self.origin == 0, 1, abs(self.origin))))
        distance = np.minimum(x - self.bounds.low, self.bounds.high - x)
        return np.where(self.is_logarithmic, 1.0, np.minimum(magnitude, distance))

    def clip(self, x: HostArray) -> HostArray:
        """Return `x` within the bounds."""
        return np.clip(x, *self.bounds)


class DiagnosticState(NamedTuple):
    """Where the solver stopped, for the members without a final reason. Every array has a leading member axis."""

    coordinates: Coordinates
    x: HostArray
    evaluation: Evaluation
    decrement: HostArray  # g′A⁻¹g
    newton_step: HostArray
    gain: HostArray  # of the last solver run; infinite for the first
    active_mask: HostArray  # the coordinates that are fixed, or have an outward gradient on a bound
    rounding_error: HostArray  # of the value
    can_restart: HostArray  # whether steps and restarts are left
    is_unbounded: HostArray  # whether the value has passed the solver's limit

    @property
    def value(self) -> HostArray:
        return self.evaluation.value

    @property
    def tolerance(self) -> HostArray:
        """The smallest change of the value that can be measured."""
        return compute_tolerance(self.rounding_error)

    @property
    def is_stationary(self) -> HostArray:
        """Whether the gain that Newton's method predicts is negligible, or too small to measure."""
        return self.decrement < thresholds.STATIONARY_DECREMENT + np.minimum(self.tolerance, thresholds.MAX_TOLERANCE)

    @property
    def natural_units(self) -> HostArray:
        return self.coordinates.compute_natural_units(self.x)

    @property
    def curvatures(self) -> HostArray:
        return get_curvatures(self.evaluation)

    @property
    def conditional_errors(self) -> HostArray:
        """Each free coordinate's standard error given the others, or its natural unit if the derivatives vanish."""
        units = np.where(self.vanishing_mask, self.natural_units, self.curvatures**-0.5)
        return np.where(self.active_mask, 0.0, units)

    @property
    def vanishing_mask(self) -> HostArray:
        """The free coordinates for which, by the derivatives, a step of one natural unit changes nothing."""
        units = self.natural_units
        change = self.curvatures * units**2 + abs(self.evaluation.gradient) * units
        return (
            change < thresholds.VANISHING_CHANGE + np.minimum(self.tolerance, thresholds.MAX_TOLERANCE)[:, None]
        ) & ~self.active_mask

    @property
    def gradient_loadings(self) -> HostArray:
        """The largest entries of the gradient in standard errors, relative to the largest of all."""
        return compute_relative_sizes(self.evaluation.gradient * self.conditional_errors, thresholds.MIN_LOADING)

    def repeat_without_matrices(self, members: HostArray) -> DiagnosticState:
        """Return the state of `members` without A and B, which would take p³ numbers for one copy per coordinate."""
        return take_members(self._replace(evaluation=Evaluation(self.value)), members)

    def compute_relative_errors(self) -> HostArray:
        """Return each coordinate's standard error in natural units: infinite without curvature, and 0 if active."""
        factor, _ = compute_absolute_factor(self.evaluation.information, self.active_mask)
        errors = np.where(get_diagonal(self.evaluation.information) == 0, np.inf, dot(factor, factor) ** 0.5)
        return np.where(self.active_mask, 0.0, errors / self.natural_units)


class CheckResult(NamedTuple):
    """What a check has shown about each member. The fields have the meanings that they have in `Solution`.

    With the reason RESTART, the coordinates with a loading stay fixed at that boundary, and `value` is the limit there.
    """

    reason: HostArray  # a `TerminationReason` or RESTART
    loadings: HostArray
    x: HostArray
    value: HostArray
    inverse_factor: HostArray
    score_outer_product: HostArray


type Check = Callable[[Objective, DiagnosticState], CheckResult]


def make_result(
    state: DiagnosticState,
    mask: HostArray | bool = False,
    reason: HostArray | int = RESTART,
    loadings: HostArray | float = 0.0,
    x: HostArray | None = None,
    value: HostArray | None = None,
) -> CheckResult:
    """Return `reason`, without standard errors, for the members in `mask`, and INCONCLUSIVE for the others."""
    matrix_shape = state.evaluation.information.shape
    return CheckResult(
        np.where(mask, reason, np.full(len(state.x), TerminationReason.INCONCLUSIVE)),
        np.zeros(state.x.shape) + loadings,
        np.array(state.x if x is None else x),
        np.array(state.value if value is None else value),
        np.full(matrix_shape, np.nan),
        np.full(matrix_shape, np.nan),
    )


def check_where(mask: HostArray, check: Check, objective: Objective, state: DiagnosticState) -> CheckResult:
    """Return the result of `check` for the members in `mask`, and INCONCLUSIVE for the others."""
    if mask.all():
        return check(objective, state)
    result, members = make_result(state), np.flatnonzero(mask)
    if len(members):
        put_members(result, members, check(objective.select_members(members), take_members(state, members)))
    return result


def build_fixed_bounds(bounds: Bounds, x: HostArray, mask: HostArray) -> Bounds:
    """Return `bounds` with the coordinates in `mask` fixed at `x`."""
    return Bounds(np.where(mask, x, bounds.low), np.where(mask, x, bounds.high))


def run_newton(
    objective: Objective, coordinates: Coordinates, x: HostArray, max_steps: int, tolerance: float = TOLERANCE
) -> SolverResult:
    """Maximise from `x`. A logarithmic coordinate takes steps of a few units, even if its curvature has vanished."""
    state = init_state(x, objective.evaluate(x, DerivativeRequest.FULL))
    state = state._replace(scale=np.maximum(state.scale, coordinates.is_logarithmic))
    return run_solver(objective, state, coordinates.bounds, FULL_NEWTON, tolerance, max_steps)


def compute_tolerance(rounding_error: HostArray) -> HostArray:
    """Return the smallest change that can be measured in values with this `rounding_error`."""
    return thresholds.VALUE_TOLERANCE + thresholds.ROUNDING_ERROR_FACTOR * rounding_error


def measure_rounding_error(
    objective: Objective, coordinates: Coordinates, x: HostArray, evaluation: Evaluation
) -> HostArray:
    """Return the rounding error of the value, from its second differences at four points close to `x`.

    The error scales with the terms that cancel, so it cannot be inferred from the value. A wrong gradient or a kink at
    `x` does not affect a one-sided difference, and a jump on one side is ignored unless the objective is smooth.
    """
    lengths = np.minimum(coordinates.compute_natural_units(x), get_curvatures(evaluation) ** -0.5)
    lengths = np.maximum(thresholds.ROUNDING_ERROR_STEP * lengths / x.shape[-1] ** 0.5, 4 * EPS * abs(x))
    offsets = (lengths * make_generic_values(x.shape[-1]))[:, None] * np.array([[1], [-1], [2], [-2]])
    low, high = coordinates.bounds
    points = np.clip(x[:, None] + offsets, low[:, None], high[:, None])
    offsets = points - x[:, None]
    predicted = dot(offsets, evaluation.gradient[:, None] - offsets @ evaluation.information / 2)
    residuals = evaluate_values(objective, points) - evaluation.value[:, None] - predicted
    errors = abs(residuals[:, :2] - residuals[:, 2:] / 2)
    errors = np.where(np.isfinite(errors), errors, np.nan)
    smaller, larger = np.fmin(*errors.T), np.fmax(*errors.T)
    error = np.where((larger > thresholds.MIN_JUMP) & (not objective.is_smooth), smaller, larger)
    if objective.is_smooth:
        error = np.fmax(error, np.nan_to_num(abs(residuals), posinf=0).max(-1))
    return np.nan_to_num(error) + EPS * abs(evaluation.value) + compute_spacing_error(x, evaluation)


def compute_spacing_error(x: HostArray, evaluation: Evaluation) -> HostArray:
    """Return the squared spacing of the floats at `x` in standard errors: the value lost by rounding a maximiser."""
    return np.nansum(abs(get_diagonal(evaluation.information)) * (EPS * x) ** 2, -1)


def get_curvatures(evaluation: Evaluation) -> HostArray:
    """Return the larger of |Aᵢᵢ| and Bᵢᵢ. Only the scores show the effect of a coordinate that is piecewise linear."""
    return np.fmax(abs(get_diagonal(evaluation.information)), get_diagonal(evaluation.score_outer_product))


def decompose_scaled(matrix: HostArray, active_mask: HostArray) -> tuple[HostArray, HostArray, HostArray]:
    """Return the absolute eigenvalues and the eigenvectors of `matrix` scaled to a unit diagonal, and that scale."""
    matrix = mask_with_identity(matrix, active_mask)
    scale = abs(get_diagonal(matrix)) ** 0.5
    scale = np.where(scale > 0, scale, 1.0)
    eigenvalues, eigenvectors = compute_eigendecomposition(matrix / scale[:, :, None] / scale[:, None, :])
    return abs(eigenvalues), eigenvectors, scale


def compute_absolute_factor(matrix: HostArray, active_mask: HostArray) -> tuple[HostArray, HostArray]:
    """Return R with RR′ = |`matrix`|⁻¹ and zeros for `active_mask`, and the least scaled eigenvalue."""
    eigenvalues, eigenvectors, scale = decompose_scaled(matrix, active_mask)
    factor = (eigenvectors / np.maximum(eigenvalues, thresholds.MIN_EIGENVALUE)[:, None] ** 0.5) @ eigenvectors.mT
    is_free = ~(active_mask[:, None] | active_mask[:, :, None])
    return factor / scale[:, :, None] * is_free, eigenvalues.min(-1)


def solve_truncated(matrix: HostArray, vectors: HostArray, active_mask: HostArray) -> HostArray:
    """Return |`matrix`|⁻¹ `vectors` without the coordinates in `active_mask` and the singular directions."""
    eigenvalues, eigenvectors, scale = decompose_scaled(matrix, active_mask)
    basis = np.where(active_mask[..., None], 0.0, eigenvectors / scale[..., None])
    weights = np.where(eigenvalues > thresholds.MIN_EIGENVALUE, 1 / eigenvalues, 0.0)
    return basis @ (weights[..., None] * (basis.mT @ np.where(active_mask[..., None], 0.0, vectors)))


def compute_relative_sizes(vector: HostArray, threshold: float = 0.0) -> HostArray:
    """Return `vector` divided by its largest absolute entry, with zeros for the entries below `threshold`."""
    relative = np.nan_to_num(vector / abs(vector).max(-1, keepdims=True))
    return relative * (abs(relative) >= threshold)
