"""A last search for a higher point before a boundary or a failure is reported.

A start in the wrong units for one parameter can push another to a limit, such as a shape to infinity, that is only a
local supremum. That cannot happen while the second parameter is fixed at its start.
"""

from collections.abc import Iterator

import numpy as np

from mlejax.core.solution import TerminationReason
from mlejax.core.tree import concatenate_members, copy_arrays, put_members, select_where, take_members
from mlejax.core.types import HostArray, Objective
from mlejax.diagnostics import thresholds
from mlejax.diagnostics.state import RESTART, CheckResult, DiagnosticState, build_fixed_bounds, make_result, run_newton

_MAX_COORDINATES = 5  # with more, fixing each in turn costs too much
_MIN_SHIFT = 4  # in natural units
_SINGULARITY_MARGIN = 1e3  # in log-likelihood units; growth that ended this far below a finite point was an overflow
_TOLERANCE = 0.1  # in standard errors; only a clearly higher point is of interest
_FAILURES = (
    TerminationReason.DIVERGENCE,
    TerminationReason.SINGULARITY,
    TerminationReason.UNBOUNDED_DENSITY,
    TerminationReason.NOT_FINITE,
    TerminationReason.DISCONTINUITY,
    TerminationReason.ROUNDING_ERROR,
    TerminationReason.SINGULAR_HESSIAN,
    TerminationReason.STALLED,
)


def _propose_starts(state: DiagnosticState, outcome: CheckResult) -> Iterator[tuple[HostArray, HostArray, HostArray]]:
    """Yield the members to retry, their starts, and the coordinates to fix."""
    origin, size, is_limit = state.coordinates.origin, state.x.shape[-1], outcome.loadings != 0
    is_boundary = (outcome.reason == RESTART) & is_limit.any(-1)
    yield is_boundary, np.where(is_limit, origin, outcome.x), is_limit
    # If another scale has moved by orders of magnitude, the boundary's own start was probably off by as many.
    travel = np.where(state.coordinates.is_logarithmic & ~is_limit, outcome.x - origin, 0.0)
    shift = np.take_along_axis(travel, abs(travel).argmax(-1, keepdims=True), -1)
    yield is_boundary & (abs(shift[:, 0]) > _MIN_SHIFT), np.where(is_limit, origin + shift, outcome.x), is_limit & False
    if 1 < size <= _MAX_COORDINATES:
        for axis_mask in np.eye(size, dtype=bool):
            for is_fixed in (axis_mask, ~axis_mask) if size > 2 else (axis_mask,):
                yield np.isin(outcome.reason, _FAILURES), origin, np.broadcast_to(is_fixed, origin.shape)


def retry_in_stages(objective: Objective, state: DiagnosticState, outcome: CheckResult, mask: HostArray) -> CheckResult:
    """Return `outcome`, with RESTART for the members in `mask` that reach a higher value from a staged start."""
    if not mask.any():
        return outcome
    proposals = [
        take_members((np.arange(len(mask)), *start), mask & is_retried)
        for is_retried, *start in _propose_starts(state, outcome)
    ]
    members, x, is_fixed = concatenate_members(proposals)
    if not len(members):
        return outcome
    selected, coordinates = objective.select_members(members), take_members(state.coordinates, members)
    x, limits = coordinates.clip(x), (thresholds.MAX_PROFILE_STEPS, _TOLERANCE)
    restricted = coordinates._replace(bounds=build_fixed_bounds(coordinates.bounds, x, is_fixed))
    staged, _ = run_newton(selected, restricted, x, *limits)
    if len(runs := np.flatnonzero(outcome.reason[members] != RESTART)):  # after a failure, free all coordinates too
        arguments = take_members((coordinates, staged.x), runs)
        released, trial_step = run_newton(selected.select_members(runs), *arguments, *limits)
        has_converged, staged = trial_step.decrement < _TOLERANCE**2, copy_arrays(staged)
        put_members(staged, runs[has_converged], take_members(released, has_converged))
    threshold = outcome.value + np.clip(state.tolerance, thresholds.MAX_TOLERANCE, thresholds.LARGE_CHANGE)
    threshold += _SINGULARITY_MARGIN * (outcome.reason == TerminationReason.SINGULARITY)
    higher = np.flatnonzero(staged.evaluation.is_finite() & (staged.evaluation.value > threshold[members]))
    higher, is_higher, x = (
        higher[np.argsort(staged.evaluation.value[higher])],
        np.zeros(len(mask), bool),
        state.x.copy(),
    )
    is_higher[members[higher]], x[members[higher]] = True, staged.x[higher]  # the last, and highest, of each member
    return select_where(is_higher, make_result(state, True, x=x), outcome)
