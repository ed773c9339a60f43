"""One trust-region step for a batch of members, in NumPy or JAX.

Coordinates are scaled by the running maximum of √|Aᵢᵢ|, so no step depends on a parameter's units, and lengths are
in standard errors. Where A is indefinite the step uses its absolute eigenvalues.
"""

from typing import NamedTuple

import numpy as np

from mlejax.core.linalg import (
    EPS,
    compute_eigendecomposition,
    dot,
    get_diagonal,
    mask_with_identity,
    matvec,
    solve_positive_definite,
)
from mlejax.core.namespace import get_namespace
from mlejax.core.tree import recompute_where, select_where
from mlejax.core.types import Array, Evaluation

TOLERANCE = 1e-5  # in standard errors; one more Newton step, which needs no evaluation, is taken from there
LOOSE_TOLERANCE = 5e-3  # for expensive Hessians: with that many rows A hardly changes over this distance
MAX_STEPS = 3000
FIRST_RUN_STEPS = 200  # a slower Newton run follows a curved ridge, which the host diagnostics do faster
ZERO_GRADIENT = 1e-4  # in conditional standard errors; on a bound, a smaller gradient has no reliable sign

_INITIAL_RADIUS = 0.3  # times √(2|value| + 1), which is the distance to a quadratic's maximum of 0
_MAX_GROWTH = 1e20  # a value that has grown by this factor is unbounded
_MAX_COORDINATE = 1e100  # the square of a larger coordinate may overflow
_MAX_NEWTON_LENGTH = 3  # in radii; shortening such a step is as good as the exact solution, and far cheaper
_MIN_EIGENVALUE = 1e-15  # relative to the largest; smaller ones are rounding error
_NEGATIVE_EIGENVALUE = -1e-7  # relative to the largest; a lower one shows that the objective is not concave
_SADDLE_DECREMENT = 1e-3  # a smaller decrement with a negative eigenvalue marks a saddle point
_SYMMETRY_EIGENVALUE, _SYMMETRY_GRADIENT = -1e-2, 1e-10  # relative; the gradient is orthogonal to a convex direction
_SMALL_GAIN, _MAX_VALUE_ERROR = 1e-4, 1e-3  # in log-likelihood units; below these the gradients measure the gain
_MIN_SCALE_RATIO = 1e-2  # one large step may reduce √|Aᵢᵢ| by this factor at most
_MAX_GAIN_RATIOS = 5, 1000  # actual over predicted gain, where less than 1 is predicted and elsewhere
_ACCEPT_RATIO, _SHRINK_RATIO, _EXPAND_RATIO = 1e-4, 0.25, 0.75  # actual over predicted gain (Nocedal and Wright, ch. 4)


class Bounds(NamedTuple):
    """Closed bounds on the coordinates. Equal bounds fix a coordinate."""

    low: Array
    high: Array


class SolverState(NamedTuple):
    """The state between two steps. Every field has a leading member axis."""

    x: Array
    evaluation: Evaluation
    scale: Array  # the running maximum of √|Aᵢᵢ|
    radius: Array  # of the trust region, in scaled coordinates
    steps: Array
    concave: Array  # whether A has been positive definite at every point so far
    value_limit: Array  # a value above this is unbounded


class SearchDirection(NamedTuple):
    """The solution of the trust-region subproblem."""

    step: Array  # in scaled coordinates
    decrement: Array  # g′A⁻¹g, the squared distance to the maximum in standard errors; infinite on a saddle point
    concave: Array


class TrialStep(NamedTuple):
    """The next point to evaluate, and what the quadratic model predicts."""

    x: Array
    gain: Array
    length: Array  # in scaled coordinates
    is_limited: Array  # whether the radius shortened the step
    decrement: Array
    concave: Array
    is_stalled: Array  # whether no step is left whose gain could be measured


def _get_curvatures(evaluation: Evaluation) -> Array:
    information = evaluation.information
    return information if information.ndim == 2 else get_diagonal(information)


def _compute_scale(evaluation: Evaluation) -> Array:
    return get_namespace(evaluation.information).sqrt(abs(_get_curvatures(evaluation)))


def init_state(x: Array, evaluation: Evaluation) -> SolverState:
    """Return the state before the first step from `x`."""
    xp, magnitude = get_namespace(x, evaluation.value), abs(evaluation.value)
    return SolverState(
        x,
        evaluation,
        scale=_compute_scale(evaluation),
        radius=_INITIAL_RADIUS * xp.sqrt(2 * magnitude + 1),
        steps=xp.zeros(magnitude.shape, int),
        concave=xp.ones(magnitude.shape, bool),
        value_limit=_MAX_GROWTH * (1 + magnitude),
    )


def estimate_rounding_error(value: Array) -> Array:
    """Return the rounding error of `value` if no terms cancel in it."""
    return 8 * EPS * (1 + abs(value))


def find_active_bounds(x: Array, evaluation: Evaluation, bounds: Bounds) -> Array:
    """Return the coordinates that are fixed, or are on a bound from which the objective decreases inwards."""
    gradient, curvatures = evaluation.gradient, _get_curvatures(evaluation)
    is_low, is_high = x <= bounds.low, x >= bounds.high
    is_outward = (is_low & (gradient < 0)) | (is_high & (gradient > 0))
    is_zero = gradient**2 < ZERO_GRADIENT**2 * abs(curvatures)
    is_local_minimum = is_zero & (curvatures < 0)
    is_resting = (is_low | is_high) & (gradient == 0) & (curvatures > 0)
    return (is_outward & ~is_local_minimum) | is_resting | (is_low & is_high)


def _solve_by_eigenvalues(gradient: Array, information: Array, radius: Array) -> SearchDirection:
    """Return the best step within `radius` (Moré and Sorensen, 1983)."""
    xp = get_namespace(gradient, information)
    eigenvalues, eigenvectors = compute_eigendecomposition(information)
    components, largest = matvec(eigenvectors.mT, gradient), abs(eigenvalues).max(-1)
    curvatures = xp.maximum(abs(eigenvalues), _MIN_EIGENVALUE * largest[:, None] + 1 / _MAX_COORDINATE)
    decrement = dot(components, components / curvatures)
    shift = xp.maximum((abs(components) / radius[:, None] - curvatures).max(-1), 0)
    for _ in range(3):  # Newton's method on 1/length, which is nearly linear in the shift
        step = components / (curvatures + shift[:, None])
        length = xp.sqrt(dot(step, step))
        change = (length / radius - 1) * length**2 / dot(step, step / (curvatures + shift[:, None]))
        shift = shift + xp.where(length > radius, change, 0)
    step = components / (curvatures + shift[:, None])

    # On a saddle point, or where a symmetry removes it from the gradient, follow the convex direction.
    is_concave = eigenvalues[:, 0] > _NEGATIVE_EIGENVALUE * largest
    is_symmetric = (eigenvalues[:, 0] < _SYMMETRY_EIGENVALUE * largest) & (
        components[:, 0] ** 2 < _SYMMETRY_GRADIENT**2 * dot(components, components)
    )
    is_saddle = (~is_concave & (largest > 0) & (decrement < _SADDLE_DECREMENT)) | is_symmetric
    convex_step = xp.where(components[:, 0] < 0, -radius, radius)[:, None] * (np.arange(step.shape[-1]) == 0)
    step = xp.where(is_saddle[:, None], convex_step, step)
    return SearchDirection(matvec(eigenvectors, step), xp.where(is_saddle, np.inf, decrement), is_concave)


def _solve_subproblem(gradient: Array, information: Array, radius: Array, active_mask: Array | None) -> SearchDirection:
    if active_mask is not None:
        gradient, information = gradient * ~active_mask, mask_with_identity(information, active_mask)
    newton_step = solve_positive_definite(information, gradient)
    is_short = dot(newton_step, newton_step) <= (_MAX_NEWTON_LENGTH * radius) ** 2
    newton = SearchDirection(newton_step, dot(gradient, newton_step), is_short)
    direction = recompute_where(~is_short, newton, _solve_by_eigenvalues, gradient, information, radius)
    return direction if active_mask is None else direction._replace(step=direction.step * ~active_mask)


def _compute_step(gradient: Array, information: Array, radius: Array, active_mask: Array) -> Array:
    return _solve_subproblem(gradient, information, radius, active_mask).step


def propose_step(state: SolverState, bounds: Bounds | None) -> TrialStep:
    """Return the step that maximises the quadratic model within the trust region, projected onto `bounds`."""
    x, evaluation, radius = state.x, state.evaluation, state.radius
    xp = get_namespace(x, evaluation.value)
    unit = 1 / xp.where(state.scale > 0, state.scale, 1.0)
    gradient, information = evaluation.gradient * unit, evaluation.information * unit[:, :, None] * unit[:, None, :]
    active_mask = None if bounds is None else find_active_bounds(x, evaluation, bounds)
    step, decrement, concave = _solve_subproblem(gradient, information, radius, active_mask)
    if bounds is not None:  # a coordinate on its bound that the step would take outside is fixed too
        is_leaving = ((x <= bounds.low) & (step < 0)) | ((x >= bounds.high) & (step > 0))
        arguments = gradient, information, radius, active_mask | is_leaving
        step = recompute_where(is_leaving.any(-1), step, _compute_step, *arguments)
    length = xp.sqrt(dot(step, step))
    step = step * xp.minimum(1, radius / (length + 1e-300))[:, None]
    gain = dot(step, gradient - 0.5 * matvec(information, step))
    is_limited, trial_x = length > 0.9 * radius, x + step * unit
    is_stalled = ~(gain > is_limited * estimate_rounding_error(evaluation.value)) | (trial_x == x).all(-1)
    if bounds is not None:
        trial_x = xp.clip(trial_x, bounds.low, bounds.high)
        step = (trial_x - x) / unit
        gain = dot(step, gradient - 0.5 * matvec(information, step))
    return TrialStep(trial_x, gain, xp.minimum(length, radius), is_limited, decrement, concave, is_stalled)


def _measure_gain(state: SolverState, trial_step: TrialStep, evaluation: Evaluation) -> Array:
    xp, previous, predicted = get_namespace(state.x, evaluation.value), state.evaluation, trial_step.gain
    gain, rounding_error = evaluation.value - previous.value, estimate_rounding_error(previous.value)
    # Near the maximum, rounding error can exceed the gain. The trapezoid rule on the two gradients still gives it.
    integral = 0.5 * dot(previous.gradient + evaluation.gradient, trial_step.x - state.x)
    is_small = (predicted < _SMALL_GAIN + rounding_error) & (abs(gain) < _MAX_VALUE_ERROR + rounding_error)
    is_consistent = abs(integral - predicted) < 0.5 * predicted
    gain = xp.where(~trial_step.is_limited & is_small & is_consistent, integral, gain)
    # A gain far above the prediction may be cancellation, which grows with each such step.
    return xp.where(gain > xp.where(predicted < 1, *_MAX_GAIN_RATIOS) * predicted, 0.0, gain)


def _apply_gain(state: SolverState, trial_step: TrialStep, evaluation: Evaluation, is_valid: Array) -> SolverState:
    """Accept `trial_step` if it is valid and gained enough of the prediction, and resize the trust region."""
    xp, gain = get_namespace(state.x, evaluation.value), _measure_gain(state, trial_step, evaluation)
    ratio = xp.where(is_valid & (trial_step.gain > 0), gain / trial_step.gain, -1.0)
    radius = xp.where((ratio > _EXPAND_RATIO) & trial_step.is_limited, 2 * state.radius, state.radius)
    radius = xp.where(ratio < _SHRINK_RATIO, trial_step.length / 4, radius)
    accepted = trial_step.x, evaluation, xp.maximum(state.scale, _compute_scale(evaluation))
    x, evaluation, scale = select_where(ratio > _ACCEPT_RATIO, accepted, (state.x, state.evaluation, state.scale))
    return SolverState(
        x, evaluation, scale, radius, state.steps + 1, state.concave & trial_step.concave, state.value_limit
    )


def update_state(state: SolverState, trial_step: TrialStep, evaluation: Evaluation) -> SolverState:
    """Return the state after `trial_step`, given the `evaluation` at its point.

    A step that removes a coordinate's curvature has overshot onto a plateau, such as a variance of 1e-116, where the
    gradient cannot lead back. It is rejected, whatever it gained.
    """
    has_overshot = abs(_get_curvatures(evaluation)) < _MIN_SCALE_RATIO**2 * _get_curvatures(state.evaluation)
    is_valid = evaluation.is_finite() & ~(has_overshot.any(-1) & (trial_step.gain > 1))
    return _apply_gain(state, trial_step, evaluation, is_valid)


def update_bfgs_state(state: SolverState, trial_step: TrialStep, evaluation: Evaluation) -> SolverState:
    """Return `update_state` with the BFGS approximation in place of A."""
    xp, information = get_namespace(state.x, evaluation.value), state.evaluation.information
    step, change = trial_step.x - state.x, state.evaluation.gradient - evaluation.gradient
    predicted_change = matvec(information, step)
    curvature, predicted = dot(step, change), dot(step, predicted_change)
    # Powell's damping keeps the matrix positive definite where the objective is not concave.
    damping = xp.where(curvature < 0.2 * predicted, 0.8 * predicted / (predicted - curvature), 1.0)[:, None]
    change = damping * change + (1 - damping) * predicted_change

    def compute_rank_one_term(vector: Array) -> Array:
        return vector[:, :, None] * (vector / dot(step, vector)[:, None])[:, None, :]

    information = information + compute_rank_one_term(change) - compute_rank_one_term(predicted_change)
    evaluation = Evaluation(evaluation.value, evaluation.gradient, information)
    return _apply_gain(state, trial_step, evaluation, evaluation.is_finite())


def has_stopped(state: SolverState, trial_step: TrialStep, tolerance: float, max_steps: Array | int) -> Array:
    """Return whether each member is within `tolerance` standard errors of a maximum, or cannot continue."""
    is_out_of_range = (state.evaluation.value > state.value_limit) | (abs(state.x).max(-1) > _MAX_COORDINATE)
    return (trial_step.decrement < tolerance**2) | trial_step.is_stalled | (state.steps >= max_steps) | is_out_of_range
