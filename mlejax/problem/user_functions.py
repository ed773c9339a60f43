"""Evaluate the user's functions after the fit, under another layout, table or basis."""

from collections.abc import Callable

import jax
import numpy as np

from mlejax.core.errors import InputError
from mlejax.core.types import Array, DerivativeRequest, Evaluation, Objective
from mlejax.inputs.columns import Column
from mlejax.inputs.layout import ParameterLayout
from mlejax.inputs.table import ColumnTable
from mlejax.problem.build import Problem, build_problem, trace_with_nulls
from mlejax.tracing.program import get_array_key
from mlejax.tracing.trace import LIKELIHOOD, LeafConstant, TracedLikelihood

_CHANGED_MESSAGE = "The likelihood has changed since the fit, or a variable that it reads has. Fit again."
_CONTRIBUTION_TOLERANCE = 1e-6  # relative and absolute; a change of coordinates causes a smaller rounding error


def unwrap_function(f: object, name: str) -> Callable:
    """Return `f`, which must be a function, without a `jit`, which would keep the closure of its first call."""
    if not callable(f):
        raise InputError(f"{name} must be a function, not {f!r}.")
    return f.__wrapped__ if isinstance(f, jax.stages.Wrapped) else f  # type: ignore[attr-defined]


def evaluate_in_basis(objective: Objective, x: Array, basis: Array) -> Evaluation:
    """Return the derivatives at one point along the columns of `basis`, which may be fewer than the coordinates."""
    size = basis.shape[1]
    value, gradient, information, score_outer_product = objective.evaluate(
        x[None], DerivativeRequest.FULL, np.pad(basis, [(0, 0), (0, len(x) - size)])[None]
    )
    return Evaluation(value[0], gradient[0, :size], information[0, :size, :size], score_outer_product[0, :size, :size])


def build_with_same_weights(
    problem: Problem, f: Callable, layout: ParameterLayout, x: Array, table: ColumnTable
) -> Problem:
    """Return the problem of another function, layout or table, with the weights and dropped rows of `problem`."""
    weights = problem.weights
    column = None if weights.values is None else Column("weights", weights.values)
    return build_problem(
        f, layout, x, table, column, weights.sampling, False, LIKELIHOOD if f is problem.loglik else "The function"
    )


def _get_closure_key(traced: TracedLikelihood) -> tuple:
    arrays = [source for source in traced.sources if not isinstance(source, Column | LeafConstant)]
    numbers = [*traced.program.literals.values(), *arrays]
    return [op.name for op in traced.program.walk()], [*map(get_array_key, numbers)], [c.name for c in traced.columns]


def check_same_closure(problem: Problem, name: str = LIKELIHOOD) -> None:
    """Raise an `InputError` unless tracing the likelihood again gives the same operations and constants."""
    traced = trace_with_nulls(problem.loglik, problem.layout, problem.table, name=name)[0]
    if _get_closure_key(traced) != _get_closure_key(problem.traced):
        raise InputError(_CHANGED_MESSAGE)


def retrace_problem(problem: Problem, x: Array, layout: ParameterLayout, table: ColumnTable) -> tuple[Problem, Array]:
    """Return the same likelihood under another layout or table, and `x` in its coordinates, unless it has changed."""
    check_same_closure(problem)
    other_x = layout.compute_coordinates(problem.layout.compute_values(x))
    other = build_with_same_weights(problem, problem.loglik, layout, other_x, table)
    rows = slice(None) if problem.weights.values is None else problem.weights.values > 0
    before, after = (
        problem.objective.compute_contributions(x)[rows],
        other.objective.compute_contributions(other_x)[rows],
    )
    if not np.allclose(before, after, _CONTRIBUTION_TOLERANCE, _CONTRIBUTION_TOLERANCE, equal_nan=True):
        raise InputError(_CHANGED_MESSAGE)
    return other, other_x
