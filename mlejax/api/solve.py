"""`mle.solve`: a fit that is itself a JAX function."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.core.backend import Backend, get_default_backend
from mlejax.core.compilation import get_kernel
from mlejax.core.errors import InputError
from mlejax.core.jax_compat import apply_default_options
from mlejax.core.tree import take_members
from mlejax.core.types import NOT_COMPUTED, Array, Data, DerivativeRequest, Loglik, Params
from mlejax.derivatives.blocking import BlockedLikelihood, build_blocked_model, build_unblocked_model
from mlejax.derivatives.tiled_data import TiledData
from mlejax.engine.diagnose import get_bounds
from mlejax.engine.implicit import solve_implicitly
from mlejax.fitting.terms import Penalty, Terms, add_terms, build_jeffreys_spec, parse_terms
from mlejax.inputs.alignment import check_aligned
from mlejax.inputs.columns import Column
from mlejax.inputs.layout import LeafSpec, ParameterLayout
from mlejax.inputs.options import Outcome
from mlejax.inputs.pytree import is_start_function
from mlejax.inputs.start import read_start
from mlejax.inputs.table import ColumnTable, call_with_table
from mlejax.objectives.jeffreys import JeffreysSpec
from mlejax.problem.build import check_layout, trace_with_nulls
from mlejax.problem.validation import are_values_valid, classify_inputs, fill_inputs
from mlejax.tracing.dependence import InputKinds
from mlejax.variance.covariance import compute_whitened_covariance, parse_cov_option
from mlejax.variance.entries import compute_covariance_matrix, compute_entry_factor, compute_standard_errors
from mlejax.variance.penalised import get_jeffreys_objective, get_unpenalised, invert_whitened

_COV_TYPES = ("observed", "opg", "sandwich", "hc1")


class SolveResult(NamedTuple):
    """The result of `solve`, in JAX arrays. `cov[a][b]` is the covariance of the leaves a and b."""

    params: Params
    se: Params
    cov: Params
    loglik: jax.Array
    converged: jax.Array


class _TracedFunction(NamedTuple):
    """The static part of the likelihood or of an added term."""

    model: BlockedLikelihood
    kinds: InputKinds


def _solve_flat(
    functions: tuple[_TracedFunction, ...],
    jeffreys_spec: JeffreysSpec | None,
    has_penalty: bool,
    leaves: tuple[LeafSpec, ...],
    cov_type: str,
    backend: Backend,
    x: jax.Array,
    constants: tuple,
    arrays: list[list[Array]],
) -> SolveResult:
    """Return the result with flat entries. `functions` and `arrays` hold the likelihood, and then each term."""
    layout, tiles = ParameterLayout(leaves, constants), []
    for (model, kinds), given in zip(functions, arrays, strict=True):
        inputs, is_stacked = fill_inputs(model.block.program, kinds, given), (False,) * len(given)
        tiles.append(TiledData(model, inputs, is_stacked, NOT_COMPUTED, False, True, np.zeros(1, int), backend=backend))
    objective = add_terms(tiles[0], tiles[1:], jeffreys_spec, jnp.ones(()))
    solution = take_members(solve_implicitly(objective, x[None], get_bounds(layout, x[None])), 0)
    is_converged, loglik = solution.has_estimate, solution.value
    for (model, kinds), given in zip(functions, arrays, strict=True):
        is_converged &= are_values_valid(model.block.program, kinds, solution.x, given)
    if has_penalty:
        loglik = get_unpenalised(objective).evaluate(solution.x[None], DerivativeRequest.VALUE).value[0]
    if cov_type == "expected":
        information = get_jeffreys_objective(objective).compute_information(solution.x[None], is_differentiable=True)[0]
        whitened = invert_whitened(information, solution.inverse_factor)
    else:
        row_count = tiles[0].model.block.row_count
        whitened = compute_whitened_covariance(cov_type, solution.score_outer_product, row_count, layout.free_count)
    factor = compute_entry_factor(layout, solution)
    # Zero stands in for the NaN rows of entries on a boundary, which would reach the other entries' derivatives.
    has_error = ~jnp.isnan(factor).any(-1)
    factor = jnp.where(has_error[:, None], factor, 0)
    errors = jnp.where(has_error, compute_standard_errors(factor, whitened), np.nan)
    cov = jnp.where(has_error & has_error[:, None], compute_covariance_matrix(factor, whitened), np.nan)
    nan_factor = jnp.where(is_converged, 1.0, np.nan)  # a product, so that a failure's gradient is NaN too
    values = layout.compute_values(solution.x)
    return SolveResult(values * nan_factor, errors * nan_factor, cov * nan_factor, loglik * nan_factor, is_converged)


@apply_default_options
def solve(
    loglik: Loglik,
    start: Params,
    data: Data,
    *,
    cov: str | None = None,
    outcome: Outcome | None = None,
    penalty: Penalty | None = None,
    extra_loglik: Loglik | None = None,
) -> SolveResult:
    """Maximise a log-likelihood inside your own `jit`, `vmap`, `scan` or `grad`.

    It takes the steps that `fit` takes. Gradients with respect to the data or the function's closure come from the
    implicit function theorem: dθ = A⁻¹ ∂g, where g is the gradient of the log-likelihood.

    Args:
        loglik: `loglik(params, data)`, as for `fit`.
        start: As for `fit`; it may be traced.
        data: As for `fit`; it may be traced.
        cov: "observed", "opg", "sandwich" or "hc1"; also "expected", the default, with `penalty="jeffreys"`.
        outcome: The random column, for `penalty="jeffreys"`.
        penalty: As for `fit`; a weight in its closure may be traced.
        extra_loglik: As for `fit`.

    Returns:
        `params`, `se`, `cov`, `loglik` and `converged`. Unless the result is a verified strict maximum, inside the
        constraints or on an end of a `bounded` leaf, `converged` is False and all else is NaN; `fit` says why.

    Raises:
        InputError: The likelihood, a shape, a type or an option cannot be used. An invalid value gives NaN.
    """
    terms = parse_terms(penalty, extra_loglik, outcome)
    if cov not in (None, terms.spec.default_cov, *_COV_TYPES):
        raise InputError(f"solve takes cov='observed', 'opg', 'sandwich' or 'hc1', not {cov!r}.")
    return call_with_table(partial(_solve_table, loglik, start, cov, outcome, terms), data)


def _solve_table(
    loglik: Loglik, start: Params, cov: str | None, outcome: Outcome | None, terms: Terms, table: ColumnTable
) -> SolveResult:
    layout, values = read_start(start(table.build_data(Column.widen_values)) if is_start_function(start) else start)
    check_layout(layout)
    if any(isinstance(array, jax.Array) for array in jax.tree.leaves((values, layout.constants))):
        x = layout.compute_coordinates(jnp.asarray(values))
    else:
        x = layout.compute_checked_coordinates(values)
    traced, column_spec = trace_with_nulls(loglik, layout, table)
    cov_type = parse_cov_option(cov, False, traced.is_scalar, outcome, terms.spec)
    assert isinstance(cov_type, str)
    term_traces = [trace_with_nulls(f, layout, table, name=name)[0] for name, f in terms.functions.items()]
    traces, backend = [traced, *term_traces], get_default_backend()
    check_aligned([column for trace in traces for column in trace.columns])
    model = build_blocked_model(loglik, layout, table, column_spec, traced, traced.n)
    models, kinds = (
        [model, *map(build_unblocked_model, term_traces)],
        (classify_inputs(t, is_traced=True) for t in traces),
    )
    jeffreys_spec = build_jeffreys_spec(terms.jeffreys_outcome, traced, model, layout, table)
    functions = tuple(map(_TracedFunction, models, kinds))
    kernel = get_kernel(
        _solve_flat, backend, functions, jeffreys_spec, terms.has_penalty, layout.leaves, cov_type, backend
    )
    flat = kernel(x, layout.constants, [trace.get_arrays(layout, Column.widen_values) for trace in traces])
    leaf_rows = zip(layout.leaves, layout.entry_slices, strict=True)
    blocks = [layout.unflatten(flat.cov[rows].reshape(*leaf.transform.shape, -1)) for leaf, rows in leaf_rows]
    return flat._replace(
        params=layout.unflatten(flat.params), se=layout.unflatten(flat.se), cov=layout.build_tree(blocks)
    )
