"""Evidence for a strict maximum from the derivatives at one point. It runs in NumPy or JAX."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mlejax.core.linalg import (
    compute_inverse_factor,
    dot,
    get_diagonal,
    is_positive_definite,
    make_generic_values,
    mask_with_identity,
    matvec,
)
from mlejax.core.namespace import get_namespace
from mlejax.core.types import Array, Evaluation
from mlejax.solvers.trust_region import ZERO_GRADIENT, Bounds, SolverState, find_active_bounds

WELL_CONDITIONED = 1e8  # below this sum of variance inflation factors, A⁻¹ keeps seven digits

_MIN_SCORE_RATIO = 1e-4  # the least eigenvalue of A⁻¹B at a regular maximum
_SUSPECT_SCORE_RATIO, _SUSPECT_STEP_COUNT = 0.03, 10  # smaller scores, or a longer run, may end in rounding error
_VALUE_OFFSETS = np.array([0.01, -0.01, 1, -1])  # in standard errors
# The measured decrease over the predicted one: the error of its mean and its asymmetry at 0.01, and its range at 1.
_CURVATURE_TOLERANCE, _ASYMMETRY_TOLERANCE, _FAR_RATIO_RANGE = 2e-3, 0.05, (0.7, 1.5)


class QuadraticModel(NamedTuple):
    """The quadratic model at a point, in the basis `inverse_factor`, where A is the identity."""

    inverse_factor: Array
    gradient: Array
    score_outer_product: Array
    inflation: Array  # the sum of the variance inflation factors

    @property
    def decrement(self) -> Array:
        """The squared length of the Newton step, in standard errors."""
        return dot(self.gradient, self.gradient)

    @property
    def step(self) -> Array:
        """The Newton step, in the original coordinates."""
        return matvec(self.inverse_factor, self.gradient)


def get_active_signs(x: Array, evaluation: Evaluation, bounds: Bounds | None) -> Array:
    """Return -1 or 1 for a coordinate whose lower or upper bound is active, and 0 for the others."""
    xp = get_namespace(x)
    if bounds is None:
        return xp.zeros(x.shape)
    return find_active_bounds(x, evaluation, bounds) * xp.where(x <= bounds.low, -1.0, 1.0)


def find_weak_bounds(x: Array, evaluation: Evaluation, bounds: Bounds) -> Array:
    """Return the coordinates on a bound with a zero gradient, where derivatives alone cannot show a maximum."""
    xp, curvatures = get_namespace(x), abs(get_diagonal(evaluation.information))
    distance = xp.minimum(x - bounds.low, bounds.high - x)
    is_on_bound = (distance**2 * curvatures < ZERO_GRADIENT**2) & (bounds.low < bounds.high)
    return is_on_bound & (evaluation.gradient**2 <= ZERO_GRADIENT**2 * curvatures)


def whiten_evaluation(evaluation: Evaluation, active_mask: Array | None = None) -> QuadraticModel:
    """Return the quadratic model without the coordinates in `active_mask`; NaN where A is not positive definite."""

    def remove_active(matrix: Array) -> Array:
        return matrix if active_mask is None else mask_with_identity(matrix, active_mask)

    factor = compute_inverse_factor(remove_active(evaluation.information))
    if active_mask is not None:
        factor = factor * ~active_mask[:, None, :]
    return QuadraticModel(
        factor,
        matvec(factor.mT, evaluation.gradient),
        remove_active(factor.mT @ evaluation.score_outer_product @ factor),
        inflation=dot(get_diagonal(evaluation.information), dot(factor, factor)),
    )


def is_regular(model: QuadraticModel, tolerance: Array | float) -> Array:
    """Return whether the point is within `tolerance` standard errors of a strict maximum.

    Along a direction that diverges, approaches a boundary or is flat, the scores vanish faster than the curvature, so
    an eigenvalue of A⁻¹B goes to zero. At a regular maximum they are all near 1, in any units.
    """
    is_stationary = model.decrement < tolerance**2
    return is_stationary & (model.inflation < WELL_CONDITIONED) & has_regular_scores(model.score_outer_product)


def has_regular_scores(score_outer_product: Array) -> Array:
    """Return whether no eigenvalue of A⁻¹B is near zero, given B in a basis that whitens A."""
    return is_positive_definite(score_outer_product - _MIN_SCORE_RATIO * np.eye(score_outer_product.shape[-1]))


def is_rounding_suspected(state: SolverState, model: QuadraticModel) -> Array:
    """Return whether the solver may have followed a limit until the derivatives were rounding error."""
    has_small_scores = get_diagonal(model.score_outer_product).min(-1) < _SUSPECT_SCORE_RATIO
    return (state.steps >= _SUSPECT_STEP_COUNT) | has_small_scores


def has_consistent_values(
    evaluate: Callable[[Array], Array], x: Array, value: Array, model: QuadraticModel, include_far: bool
) -> Array:
    """Return whether the values agree with `model` at 0.01 standard errors and, if `include_far`, roughly at 1 too.

    `evaluate` maps points of shape (member_count, point_count, p) to their values.
    """
    direction = make_generic_values(x.shape[-1]) * (get_diagonal(model.inverse_factor) != 0)
    length = dot(direction, direction)[:, None] ** 0.5
    direction, offsets = direction / (length + 1e-300), _VALUE_OFFSETS[: 4 if include_far else 2]
    values = evaluate(x[:, None] + offsets[:, None] * matvec(model.inverse_factor, direction)[:, None])
    ratios = (value[:, None] + offsets * dot(model.gradient, direction)[:, None] - values) / (offsets**2 / 2)
    is_consistent = abs(ratios[:, :2].mean(-1) - 1) < _CURVATURE_TOLERANCE
    is_consistent &= abs(ratios[:, 0] - ratios[:, 1]) < _ASYMMETRY_TOLERANCE
    if include_far:
        far_ratio = ratios[:, 2:].mean(-1)
        is_consistent &= (_FAR_RATIO_RANGE[0] < far_ratio) & (far_ratio < _FAR_RATIO_RANGE[1])
    return is_consistent | (length[:, 0] == 0)
