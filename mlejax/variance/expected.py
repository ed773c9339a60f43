"""The expected information, through an `Outcome`: over its support, or else by simulation."""

from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from mlejax.core.backend import get_default_backend
from mlejax.core.compilation import get_kernel
from mlejax.core.errors import InputError
from mlejax.core.types import Data, DerivativeRequest, HostArray, Params
from mlejax.inputs.columns import Column, fetch_to_host, widen_dtype
from mlejax.inputs.options import Outcome
from mlejax.inputs.table import SINGLE_COLUMN_NAME
from mlejax.problem.build import Problem, trace_with_nulls
from mlejax.problem.user_functions import evaluate_in_basis, retrace_problem, unwrap_function
from mlejax.tracing.program import Program, get_array_key, is_key
from mlejax.variance.expected_quadrature import (
    SUPPORT_TRANSFORMS,
    NotADensityError,
    OutcomeColumn,
    compute_expected_information,
    has_row_interaction,
)

# From a point and a basis to the information along the basis, and a description of the method.
type Expectation = Callable[[HostArray, HostArray], tuple[HostArray, str]]

_BATCHES_PER_CHECK = 32  # batches of draws between checks of the Monte Carlo error
_BATCH_ROW_COUNT = 2**13  # independent rows are simulated in batches of about this many
_MAX_BATCH_COUNT = 2048
_MAX_ROW_COUNT = 2**24  # simulated in total
_BIAS_Z = 8.0  # a mean score counts as a bias beyond this many Monte Carlo standard errors ...
_MIN_BIAS = 0.25  # ... and if it would move an estimate by this many standard errors
_TOLERANCE, _SCORING_TOLERANCE = 2e-3, 0.05  # relative Monte Carlo errors: for a covariance, and for Fisher scoring


def _find_outcome_column(problem: Problem, name: Hashable) -> OutcomeColumn:
    name = SINGLE_COLUMN_NAME if problem.table.tree is None else name
    sources = problem.traced.sources
    if not (
        source_indices := [i for i, source in enumerate(sources) if isinstance(source, Column) and source.name == name]
    ):
        names = ", ".join(repr(column.name) for column in problem.traced.columns) or "none"
        raise InputError(f"The outcome {name!r} is not a column that the likelihood reads. It reads {names}.")
    return OutcomeColumn(problem.get_chunked_data(), name, source_indices)


def _convert_outcome_column(problem: Problem, x: HostArray, name: Hashable, values: HostArray) -> OutcomeColumn:
    """Return the outcome column, as real numbers if its type cannot hold `values`."""
    column = _find_outcome_column(problem, name)
    dtype = widen_dtype(problem.traced.sources[column.source_indices[0]].values.dtype)
    if np.array_equal(np.asarray(values).astype(dtype), values):
        return column
    table = problem.table.map_columns(lambda c: c.values.astype(float) if c.name == column.name else c)
    return _find_outcome_column(retrace_problem(problem, x, problem.layout, table)[0], name)


def parse_support(support: ArrayLike | str | set, name: Hashable) -> HostArray | str:
    if isinstance(support, str) and support in SUPPORT_TRANSFORMS:
        return support
    try:
        values = np.array(sorted(support) if isinstance(support, set | frozenset) else support, float)
    except (TypeError, ValueError):
        values = np.zeros(0)
    if not (values.ndim and values.size and np.isfinite(values).all()):
        raise InputError(
            f"Unknown support {support!r}. Give a list of values, or one of {', '.join(SUPPORT_TRANSFORMS)}."
        )
    if len(np.unique(values, axis=0)) < len(values):
        raise InputError(f"The support of '{name}' lists a value twice.")
    return values


def _explain_row_dependence(column: OutcomeColumn, support: HostArray | str, x: HostArray) -> str | None:
    """Return why the expectation cannot be taken one row at a time, or None if it can."""
    shape, expected_shape = column.observed.shape, (column.objective.n, *np.shape(support)[1:])
    if shape != expected_shape:
        return f"The outcome '{column.name}' has shape {shape}, but its support implies {expected_shape}"
    if has_row_interaction(column, x):
        return f"Rows interact through the outcome '{column.name}', so no row has a distribution of its own"
    return None


def _draw_outcomes(
    program: Program, key_mask: tuple[bool, ...], copy_count: int, seed: int, x: jax.Array, *arrays: jax.Array
) -> jax.Array:
    """Run a simulation `copy_count` times, each time with a new key for the sources in `key_mask`."""
    leaves = jax.lax.split(x, [program.get_shape(leaf)[0] for leaf in program.inputs[: -len(arrays)]])

    def draw_once(key: jax.Array) -> jax.Array:
        sources = (key if is_seed else array for array, is_seed in zip(arrays, key_mask, strict=True))
        return program.run([*leaves, *sources])[0]

    return jax.vmap(draw_once)(jax.random.split(jax.random.key(seed), copy_count))


def _build_simulator(
    problem: Problem, outcome: Outcome, shape: tuple, copy_count: int
) -> Callable[[HostArray, int], HostArray]:
    """Return the function from a point and a seed to `copy_count` concatenated draws of the outcome."""
    simulate, key, layout = unwrap_function(outcome.simulate, "simulate"), jax.random.key(0), problem.layout
    shapes = []

    def simulate_flat(params: Params, data: Data) -> jax.Array:
        values = jnp.asarray(simulate(key, params, data))
        shapes.append(values.shape)
        return values.ravel()

    traced = trace_with_nulls(simulate_flat, layout, problem.table, name="simulate")[0]
    if shapes[-1] != shape:
        raise InputError(f"simulate returns shape {shapes[-1]}, but the outcome '{outcome.name}' has shape {shape}.")
    if not any(
        key_mask := tuple(is_key(source) and get_array_key(source) == get_array_key(key) for source in traced.sources)
    ):
        raise InputError("simulate does not use its key. Draw the outcome with jax.random and that key.")
    kernel = get_kernel(_draw_outcomes, get_default_backend(), traced.program, key_mask, copy_count)
    arrays = jax.device_put(traced.get_arrays(layout, Column.widen_values))
    return lambda x, seed: fetch_to_host(kernel(seed, x, *arrays)).reshape(-1, *shape[1:])


def _build_simulated_expectation(problem: Problem, outcome: Outcome, start: HostArray, tolerance: float) -> Expectation:
    """Return the mean of A over data sets drawn with fixed seeds, until its relative error is below `tolerance`."""
    column, n, rowwise = (
        _find_outcome_column(problem, outcome.name),
        problem.objective.n,
        problem.get_chunked_data().model.rowwise,
    )
    copy_count = max(1, _BATCH_ROW_COUNT // n) if rowwise and rowwise[column.source_indices[0]] else 1
    draw = _build_simulator(problem, outcome, column.observed.shape, copy_count)
    column = _convert_outcome_column(problem, start, outcome.name, np.nan_to_num(draw(start, 0)))
    batch = column.objective if copy_count == 1 else column.objective.select_rows(np.tile(np.arange(n), copy_count))

    def compute_expectation(x: HostArray, basis: HostArray) -> tuple[HostArray, str]:
        total = np.zeros(())
        gradients, diagonals = [], []
        for seed in range(np.clip(_MAX_ROW_COUNT // batch.n, _BATCHES_PER_CHECK, _MAX_BATCH_COUNT)):
            evaluation = evaluate_in_basis(column.replace_outcomes(draw(x, seed), batch), x, basis)
            total = total + evaluation.information
            gradients.append(evaluation.gradient)
            diagonals.append(evaluation.information.diagonal().copy())
            if (count := seed + 1) % _BATCHES_PER_CHECK == 0:
                error = np.std(diagonals, 0) / np.sqrt(count)
                if not (error > tolerance * abs(np.mean(diagonals, 0))).any():
                    break
        max_bias = np.std(gradients, 0) * max(_BIAS_Z / np.sqrt(count), _MIN_BIAS * np.sqrt(copy_count))
        if not np.isfinite(total).all() or (abs(np.mean(gradients, 0)) > max_bias).any():
            raise NotADensityError(
                f"simulate does not draw '{column.name}' from the likelihood's own distribution: the scores of its "
                "draws do not average zero. Check that the two agree, and that the density sums to 1."
            )
        return total / (count * copy_count), f"from {count * copy_count:,} simulated data sets"

    return compute_expectation


def build_expectation(problem: Problem, outcome: Outcome, x: HostArray, tolerance: float = _TOLERANCE) -> Expectation:
    """Validate `outcome` and return its `Expectation`. `x` is any point where the log-likelihood is finite."""
    if not isinstance(outcome, Outcome):
        raise InputError(f"outcome= must be an mle.Outcome, such as mle.Outcome('y', support=[0, 1]), not {outcome!r}.")
    column = _find_outcome_column(problem, outcome.name)
    if outcome.support is None and outcome.simulate is None:
        raise InputError(f"Expected information needs the `support` of the outcome '{column.name}', or `simulate`.")
    if column.observed.shape[:1] == (problem.objective.n,) and np.isnan(column.observed[column.counted_rows]).any():
        raise InputError(
            f"The outcome '{column.name}' has missing values, and the expected information would count them as "
            "observed. Give their rows weight 0, or use the observed information."
        )
    if outcome.support is not None:
        support = parse_support(outcome.support, column.name)
        if not (reason := _explain_row_dependence(column, support, x)):
            is_continuous = isinstance(support, str) and support != "count"
            examples = 0.5 if is_continuous else 2 if isinstance(support, str) else support
            column, method = (
                _convert_outcome_column(problem, x, outcome.name, examples),
                "by quadrature" if is_continuous else "by summation",
            )
            return lambda x, basis: (compute_expected_information(column, support, x, basis), method)
        if outcome.simulate is None:
            raise InputError(f"{reason}. Give mle.Outcome `simulate`, which draws the whole column.")
    return _build_simulated_expectation(problem, outcome, x, tolerance)


def build_information_function(problem: Problem, outcome: Outcome) -> Callable[[HostArray], HostArray]:
    """Return the expected information as a function of the free coordinates, for Fisher scoring.

    The density is checked at the first point. Later steps may try points so extreme that it cannot be summed, and
    there the observed information is used.
    """
    expectation: Expectation | None = None

    def compute_information(x: HostArray) -> HostArray:
        nonlocal expectation
        if expectation is None:
            expectation = build_expectation(problem, outcome, x, _SCORING_TOLERANCE)
            return expectation(x, np.eye(len(x)))[0]
        try:
            return expectation(x, np.eye(len(x)))[0]
        except NotADensityError:
            return problem.objective.evaluate(x[None], DerivativeRequest.HESSIAN).information[0]

    return compute_information
