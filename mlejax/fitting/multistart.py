"""Several starts: where to begin, and which solutions are distinct maxima."""

from collections.abc import Mapping, Sequence

import numpy as np

from mlejax.core.errors import InputError
from mlejax.core.linalg import is_positive_definite
from mlejax.core.solution import STATUSES, Solution
from mlejax.core.types import Array, DerivativeRequest, Params
from mlejax.inputs.options import parse_integer
from mlejax.inputs.pytree import find_leaves, is_start_function
from mlejax.inputs.start import read_matching_values
from mlejax.problem.build import Problem

_SPREAD_FACTORS = (1, 0.3, 3)  # drawn starts cycle through these multiples of the spread
_MIN_SCORE_RATIO = 1e-2  # a smaller eigenvalue of A⁻¹B marks a maximum that rests on one or two observations
_VALUE_TOLERANCE, _CONTRIBUTION_TOLERANCE = 1e-4, 1e-3  # in log-likelihood units, for two maxima to be the same


def _read_start_point(problem: Problem, start: Params) -> Array:
    start = start(problem.table.build_numpy_data()) if is_start_function(start) else start
    if problem.joint_problem is not None:  # the effects start from their modes, so any given for them are ignored
        layout = problem.joint_problem.layout
        items = find_leaves(start, [leaf.location for leaf in layout.leaves])
        if items.keys() == {leaf.path for leaf in layout.leaves}:
            start = problem.layout.build_tree([items[leaf.path] for leaf in problem.layout.leaves])
    x = problem.layout.compute_checked_coordinates(read_matching_values(problem.layout, start, "Each of `starts`"))
    if not problem.criterion.evaluate(x[None], DerivativeRequest.GRADIENT).is_finite():
        raise problem.estimator.make_start_error(problem, x)
    return x


def make_further_starts(problem: Problem, x: Array, starts: Sequence[Params] | int, seed: int) -> Array:
    """Return the coordinates of a list of starts, or of a number of them drawn around `x`."""
    layout = problem.layout
    if isinstance(starts, list | tuple):
        return np.reshape([_read_start_point(problem, start) for start in starts], (-1, layout.size))
    if isinstance(starts, Mapping):
        raise InputError("starts= takes a list of further starts, or a count: put this one in a list.")
    count = parse_integer(starts, "starts", 0)
    # The spread is that of a single observation about the start, which is in each parameter's own units.
    squared_scores = np.diagonal(problem.criterion.evaluate(x[None], DerivativeRequest.FULL).score_outer_product[0])
    spread = np.maximum(abs(x), np.where(squared_scores > 0, np.sqrt(problem.objective.n / squared_scores), 1))
    spread = np.where(layout.boundary_masks.any(0), 1, spread)
    draws = np.random.default_rng(seed).standard_normal((count, layout.size))
    points = x + draws * spread * np.resize(_SPREAD_FACTORS, count)[:, None]
    return points if (bounds := layout.get_bounds()) is None else np.clip(points, *bounds)


def group_distinct_maxima(problem: Problem, solutions: Solution) -> list[list[int]]:
    """Return the indices of the starts that reached each verified maximum, best first.

    Two solutions are the same maximum if every observation has the same likelihood at both, as under relabelling. A
    maximum that rests on one or two observations is nearly a singularity, and counts only if there is no other.
    """

    def is_same_maximum(one: int, other: int) -> bool:
        return abs(float(solutions.value[one] - solutions.value[other])) < _VALUE_TOLERANCE and np.allclose(
            *(problem.objective.compute_contributions(solutions.x[i]) for i in (one, other)),
            atol=_CONTRIBUTION_TOLERANCE,
            equal_nan=True,
        )

    is_broad = is_positive_definite(solutions.score_outer_product - _MIN_SCORE_RATIO * np.eye(problem.layout.size))
    is_broad = solutions.has_estimate & (is_broad | (STATUSES[solutions.reason] == "nonsmooth"))
    candidates = np.flatnonzero(is_broad if is_broad.any() else solutions.has_estimate)
    groups: list[list[int]] = []
    for index in candidates[np.argsort(-solutions.value[candidates], kind="stable")].tolist():
        if group := next((group for group in groups if is_same_maximum(group[0], index)), None):
            group.append(index)
        else:
            groups.append([index])
    return [sorted(group) for group in groups]
