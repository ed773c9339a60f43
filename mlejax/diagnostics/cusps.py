"""Maxima on a cusp, such as that of -|x|ᵏ for 0 < k < 1: a kink with infinite slopes and convex sides."""

import numpy as np

from mlejax.core.linalg import EPS, dot, get_diagonal
from mlejax.core.solution import TerminationReason
from mlejax.core.types import DerivativeRequest, HostArray, Objective
from mlejax.diagnostics import thresholds
from mlejax.diagnostics.state import (
    RESTART,
    CheckResult,
    DiagnosticState,
    build_fixed_bounds,
    check_where,
    decompose_scaled,
    make_result,
    run_newton,
)
from mlejax.engine.diagnose import diagnose
from mlejax.solvers.trust_region import FIRST_RUN_STEPS, TOLERANCE

_BRACKET_FACTOR = 4  # times |slope / curvature|, which is the distance from the cusp divided by 1 - k
_BISECTIONS = 20  # they bring a point into the concave part of any smooth maximum that the bracket contains
_MIN_CURVATURE_GROWTH = 1e4  # over those bisections; a curvature that is rounding error grows less
_MIN_STEEP_CHANGE = 10  # in log-likelihood units, by the slope, over a natural unit or the distance from the start
_MIN_EIGENVALUE = 1e-3  # of A scaled to a unit diagonal; with a smaller one, the cusps do not determine a point


def _find_candidates(state: DiagnosticState) -> HostArray:
    """Return the free coordinates along which the value is convex, and has almost nothing left to gain."""
    curvatures = -get_diagonal(state.evaluation.information)
    return (state.evaluation.gradient**2 < thresholds.VANISHING_CHANGE * curvatures) & ~state.active_mask


def _find_cusps(objective: Objective, state: DiagnosticState) -> HostArray:
    """Return the candidate coordinates whose slope changes sign just beyond `state.x`, with the value still convex."""
    members, axes = np.nonzero(_find_candidates(state))
    repeated, lines = objective.select_members(members), state.repeat_without_matrices(members)
    slopes, curvatures = state.evaluation.gradient[members, axes], state.evaluation.information[members, axes, axes]
    direction = np.sign(slopes)[:, None] * (np.arange(state.x.shape[-1]) == axes[:, None])
    length = _BRACKET_FACTOR * np.maximum(abs(slopes / curvatures), EPS * abs(state.x[members, axes]))
    low, high = lines.x, lines.coordinates.clip(lines.x + length[:, None] * direction)
    end = repeated.evaluate(high, DerivativeRequest.GRADIENT)
    is_bracketed = (dot(end.gradient, direction) < 0) & (abs(end.value - lines.value) < thresholds.LARGE_CHANGE)
    has_cusp = np.zeros(state.x.shape, bool)
    if not is_bracketed.any():
        return has_cusp
    for _ in range(_BISECTIONS):
        midpoint = (low + high) / 2
        evaluation = repeated.evaluate(midpoint, DerivativeRequest.GRADIENT)
        is_increasing = (dot(evaluation.gradient, direction) > 0) & evaluation.is_finite()
        low, high = np.where(is_increasing[:, None], [midpoint, high], [low, midpoint])
    last = repeated.evaluate(low, DerivativeRequest.GRADIENT | DerivativeRequest.HESSIAN)
    # The spacing of the floats may limit the growth. A slope this steep is then no rounding error either.
    units = np.maximum(state.natural_units, abs(state.x - state.coordinates.origin))[members, axes]
    is_steep = abs(slopes) * units > _MIN_STEEP_CHANGE
    growth = last.information[np.arange(len(axes)), axes, axes] / curvatures
    is_convex = growth >= np.where(is_steep, 1, _MIN_CURVATURE_GROWTH)
    has_cusp[members, axes] = is_bracketed & is_convex & (abs(last.value - lines.value) < thresholds.MIN_JUMP)
    return has_cusp


def _check_cusps(objective: Objective, state: DiagnosticState) -> CheckResult:
    cusp_mask = _find_cusps(objective, state)
    # Fewer cusps than coordinates form a ridge, along which the value may still increase.
    eigenvalues, _, _ = decompose_scaled(state.evaluation.information, ~cusp_mask)
    is_vertex = cusp_mask.any(-1) & (eigenvalues.min(-1) > _MIN_EIGENVALUE)
    if not is_vertex.any():
        return make_result(state)
    bounds = build_fixed_bounds(state.coordinates.bounds, state.x, cusp_mask)
    result = run_newton(objective, state.coordinates._replace(bounds=bounds), state.x, FIRST_RUN_STEPS)
    x, value = result.state.x, result.state.evaluation.value
    is_maximum = diagnose(objective, result, bounds, TOLERANCE).has_estimate
    # The other coordinates have moved, so a restart examines the cusps again.
    has_gained = value > state.value + thresholds.CLEAR_FACTOR * state.tolerance
    is_kink = is_maximum & ~(has_gained & state.can_restart)
    reason = np.where(is_kink, TerminationReason.KINK, RESTART)
    return make_result(state, is_vertex & (is_kink | has_gained), reason, cusp_mask & is_kink[:, None], x, value)


def check_cusps(objective: Objective, state: DiagnosticState) -> CheckResult:
    """Show a KINK where some coordinates are on a cusp and the others at a maximum, or find a higher point."""
    return check_where(_find_candidates(state).any(-1), _check_cusps, objective, state)
