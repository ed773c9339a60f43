"""Maxima on a kink, and derivative rules that disagree with the values."""

from collections.abc import Callable

import numpy as np

from mlejax.core.linalg import dot, get_diagonal, make_generic_values, matvec
from mlejax.core.solution import TerminationReason
from mlejax.core.tree import concatenate_members, take_members
from mlejax.core.types import DerivativeRequest, HostArray, Objective, evaluate_values
from mlejax.diagnostics import thresholds
from mlejax.diagnostics.state import (
    CheckResult,
    DiagnosticState,
    check_where,
    compute_absolute_factor,
    compute_relative_sizes,
    decompose_scaled,
    make_result,
    measure_rounding_error,
)
from mlejax.solvers.nonsmooth import maximise_nonsmooth
from mlejax.solvers.trust_region import estimate_rounding_error, find_active_bounds

_GRID = np.linspace(-1, 1, 10)  # in standard errors; it avoids 0, where a kink's derivatives are arbitrary
_BISECTIONS, _REFERENCE_BISECTION = 22, 8  # the jumps after these two counts are compared
_SPLIT = 0.51  # a bisection avoids the exact midpoint for the same reason
_FLAT_LENGTH = 1e3  # in standard errors; a flat line is constant over this length, and over a natural unit
_MAX_MATRIX_ENTRIES = 2**23  # in the Hessians of one evaluation
_JITTER = 0.1  # in standard errors; a point this far from a kink has ordinary derivatives
_MAX_SIBLING_RATIO = 0.01  # a kink is isolated, whereas rounding error affects both halves of every interval

type _SlopeFunction = Callable[[HostArray, HostArray], HostArray]


def _make_slope_function(objective: Objective, state: DiagnosticState, direction: HostArray) -> _SlopeFunction:
    """Return f(lines, offsets), which stacks the offset, the slope and the curvature along `direction`."""

    def evaluate(lines: HostArray, offsets: HostArray) -> HostArray:
        sections = 1 + len(lines) * direction.shape[-1] ** 2 // _MAX_MATRIX_ENTRIES
        chunks = np.array_split(np.arange(len(lines)), min(sections, len(lines)))
        return np.concatenate([evaluate_chunk(lines[chunk], offsets[chunk]) for chunk in chunks], 1)

    def evaluate_chunk(lines: HostArray, offsets: HostArray) -> HostArray:
        x, vector = state.x[lines] + offsets[:, None] * direction[lines], direction[lines]
        low, high = take_members(state.coordinates.bounds, lines)
        request = DerivativeRequest.GRADIENT | DerivativeRequest.HESSIAN
        evaluation = objective.select_members(lines).evaluate(np.clip(x, low, high), request)
        slope = np.where(((low <= x) & (x <= high)).all(-1), dot(evaluation.gradient, vector), np.nan)
        return np.stack([offsets, slope, dot(vector, matvec(evaluation.information, vector))])

    return evaluate


def _compute_jump(left: HostArray, right: HostArray) -> HostArray:
    """Return the change of the slope between two points that no curvature between theirs explains."""
    length, change = right[0] - left[0], left[1] - right[1]
    explained = np.clip(change, length * np.minimum(left[2], right[2]), length * np.maximum(left[2], right[2]))
    return np.nan_to_num(abs(change - explained), posinf=0)


def _find_kinks(objective: Objective, state: DiagnosticState, direction: HostArray) -> tuple[HostArray, HostArray]:
    """Return whether each line has a kink within `direction` of its point, and whether that affects the point.

    The interval with the largest jump of the slope is bisected. A smooth function's jump then vanishes.
    """
    evaluate, lines = _make_slope_function(objective, state, direction), np.arange(len(direction))
    grid = evaluate(np.repeat(lines, len(_GRID)), np.tile(_GRID, len(lines))).reshape(3, len(lines), len(_GRID))
    jumps = _compute_jump(grid[..., :-1], grid[..., 1:])
    is_large = jumps.sum(-1) > thresholds.KINK_SHARE * np.nansum(abs(np.diff(grid[1])), -1)
    has_kink, is_at_point = np.zeros((2, len(lines)), bool)
    lines = np.flatnonzero(jumps.max(-1) > thresholds.MIN_SLOPE_JUMP)
    left, right = (grid[:, lines, jumps[lines].argmax(-1) + side] for side in (0, 1))
    reference = np.zeros(len(lines))
    for count in range(_BISECTIONS):
        if not len(lines):
            break
        midpoint = evaluate(lines, left[0] + _SPLIT * (right[0] - left[0]))
        halves = np.stack([_compute_jump(left, midpoint), _compute_jump(midpoint, right)])
        left, right = np.where(halves[0] > halves[1], [left, midpoint], [midpoint, right])
        reference = halves.max(0) if count == _REFERENCE_BISECTION else reference
        persists = halves.max(0) > np.maximum(thresholds.MIN_SLOPE_JUMP, thresholds.KINK_PERSISTENCE * reference)
        if count == _BISECTIONS - 1:
            has_kink[lines] = persists & (halves.min(0) < _MAX_SIBLING_RATIO * halves.max(0))
            is_at_point[lines] = abs(left[0]) < thresholds.KINK_RADIUS
        lines, left, right, reference = lines[persists], left[:, persists], right[:, persists], reference[persists]
    return has_kink, has_kink & (is_large | is_at_point)


def _expand_axes(state: DiagnosticState) -> tuple[HostArray, HostArray, HostArray]:
    """Return the member, the axis and a step of one conditional standard error, for every free coordinate."""
    errors = state.conditional_errors
    members, axes = np.nonzero(errors)
    return members, axes, errors[members] * (np.arange(state.x.shape[-1]) == axes[:, None])


def _find_kinked_coordinates(objective: Objective, state: DiagnosticState) -> HostArray:
    members, axes, steps = _expand_axes(state)
    is_kinked = np.zeros(state.x.shape, bool)
    _, is_kinked[members, axes] = _find_kinks(
        objective.select_members(members), state.repeat_without_matrices(members), steps
    )
    return is_kinked


def _maximise_across_kinks(objective: Objective, state: DiagnosticState) -> CheckResult:
    """Search for the maximum of one member, in a basis that whitens the scores."""
    coordinates, units = state.coordinates, state.conditional_errors
    jittered = coordinates.clip(state.x + _JITTER * units * make_generic_values(state.x.shape[-1]))
    centre = objective.evaluate(jittered, DerivativeRequest.FULL)
    max_error = thresholds.VALUE_TOLERANCE if objective.is_smooth else thresholds.MIN_SLOPE_JUMP
    if measure_rounding_error(objective, coordinates, jittered, centre) > max_error + estimate_rounding_error(
        centre.value
    ):
        return make_result(state)  # a rounded gradient has jumps too
    basis, eigenvalue = compute_absolute_factor(centre.score_outer_product, state.active_mask)
    if not (objective.has_scores and eigenvalue > thresholds.SINGULAR_EIGENVALUE):
        eigenvalues, eigenvectors, scale = decompose_scaled(centre.score_outer_product, state.active_mask)
        direction = eigenvectors[:, :, eigenvalues[0].argmin()]
        step = direction / scale
        step *= max(_FLAT_LENGTH, 1 / np.nanmax(abs(step) / state.natural_units))
        values = evaluate_values(objective, coordinates.clip(np.concatenate([jittered + step, jittered - step]))[None])
        if (abs(values - centre.value) < thresholds.STATIONARY_DECREMENT).all():  # the scores are collinear
            return make_result(
                state, True, TerminationReason.FLAT, compute_relative_sizes(direction, thresholds.MIN_MOTION)
            )
        basis = units[:, None] * np.eye(units.shape[-1])

    def evaluate(u: HostArray) -> tuple[float, HostArray]:
        """Outside the bounds, subtract the distance to them from the value on them. That is one more kink."""
        x = state.x + basis[0] @ u
        inside = coordinates.clip(x)
        evaluation, excess = objective.evaluate(inside, DerivativeRequest.GRADIENT), np.nan_to_num((x - inside) / units)
        gradient = np.where(excess == 0, evaluation.gradient, -np.sign(excess) / units)
        return evaluation.value[0] - abs(excess).sum(), gradient[0] @ basis[0]

    u, is_maximum = maximise_nonsmooth(evaluate, units.shape[-1], thresholds.KINK_RADIUS)
    x = coordinates.clip(state.x + basis[0] @ u)
    evaluation = objective.evaluate(x, DerivativeRequest.FULL)
    is_kinked = _find_kinked_coordinates(objective, state._replace(x=x))
    is_fixed = np.equal(*coordinates.bounds)
    is_released = state.active_mask & ~is_fixed & ~find_active_bounds(x, evaluation, coordinates.bounds)
    if is_maximum and is_kinked.any() and not is_released.any():
        return make_result(state, True, TerminationReason.KINK, is_kinked, x, evaluation.value)
    return make_result(state, evaluation.value > state.value + thresholds.VALUE_TOLERANCE, x=x)


def _check_kinks(objective: Objective, state: DiagnosticState) -> CheckResult:
    has_kink = _find_kinked_coordinates(objective, state).any(-1)

    def search(objective: Objective, state: DiagnosticState) -> CheckResult:
        members = np.arange(len(state.x))[:, None]
        results = [_maximise_across_kinks(objective.select_members(i), take_members(state, i)) for i in members]
        return concatenate_members(results)

    return check_where(has_kink, search, objective, state)


def check_kinks(objective: Objective, state: DiagnosticState) -> CheckResult:
    """Show a maximum on a KINK, or find a higher point across one."""
    direction = state.conditional_errors * make_generic_values(state.x.shape[-1])
    is_candidate = direction.any(-1) & ~(objective.is_smooth & state.is_stationary)
    if len(members := np.flatnonzero(is_candidate)):
        is_candidate[members], _ = _find_kinks(
            objective.select_members(members), *take_members((state, direction), members)
        )
    return check_where(is_candidate, _check_kinks, objective, state)


def _check_derivatives(objective: Objective, state: DiagnosticState) -> CheckResult:
    members, axes, steps = _expand_axes(state)
    repeated, length, units = objective.select_members(members), thresholds.DIFFERENCE_STEP, state.conditional_errors
    low, high = state.coordinates.bounds
    # Rounding error is divided by the step once for a slope, and a gradient's is relatively smaller than a value's.
    noise = np.stack([state.tolerance / length, state.rounding_error / length**1.5])[:, members]
    is_wrong = np.zeros(state.x.shape, bool)
    is_wrong[members, axes] = True
    for jitter in make_generic_values(2, state.x.shape[-1]):  # one of two points may be on a kink
        x = np.clip(state.x + _JITTER * units * jitter, low + length * units, high - length * units)
        centre = objective.evaluate(x, DerivativeRequest.GRADIENT | DerivativeRequest.HESSIAN)
        above, below = (
            repeated.evaluate(x[members] + h * steps, DerivativeRequest.GRADIENT) for h in (length, -length)
        )
        exact = np.stack([centre.gradient * units, get_diagonal(centre.information) * units**2])[:, members, axes]
        differences = np.stack([above.value - below.value, dot(below.gradient - above.gradient, steps)]) / (2 * length)
        limit = thresholds.DIFFERENCE_TOLERANCE * (1 + abs(exact)) + noise
        is_wrong[members, axes] &= (abs(differences - exact) > limit).any(0)
        if not is_wrong.any():
            break
    return make_result(state, is_wrong.any(-1), TerminationReason.WRONG_DERIVATIVE, is_wrong)


def check_derivatives(objective: Objective, state: DiagnosticState) -> CheckResult:
    """Show a WRONG_DERIVATIVE by central differences. A function that is known to be smooth has no custom rules."""
    is_candidate = state.conditional_errors.any(-1) & (state.tolerance < thresholds.MAX_ROUNDING_ERROR)
    return check_where(is_candidate & (not objective.is_smooth), _check_derivatives, objective, state)
