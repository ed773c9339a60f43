"""Build the problem of one likelihood and one data set, with every check that comes before the first step."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from mlejax.core.backend import get_memory_limit
from mlejax.core.errors import InputError
from mlejax.core.estimators import MAXIMUM_LIKELIHOOD, NO_STATISTICS, EstimatorSpec, EstimatorStatistics
from mlejax.core.solution import Solution
from mlejax.core.tree import take_members
from mlejax.core.types import Array, Data, HostArray, Loglik, Objective, Params
from mlejax.derivatives.blocking import (
    BlockedLikelihood,
    build_blocked_model,
    build_unblocked_model,
    choose_block_row_count,
)
from mlejax.derivatives.chunked_data import ChunkedData
from mlejax.diagnostics.resolve import find_maximum
from mlejax.inputs.alignment import check_aligned
from mlejax.inputs.columns import Column, fetch_to_host, is_sharded
from mlejax.inputs.layout import ParameterLayout
from mlejax.inputs.pytree import is_start_function
from mlejax.inputs.start import read_start
from mlejax.inputs.table import ColumnTable, call_with_table
from mlejax.inputs.weights import Weights, get_weight_column, read_weights
from mlejax.problem.validation import (
    FILL_REMEDY,
    NO_ROWS_MESSAGE,
    Validator,
    build_validator,
    classify_inputs,
    fill_inputs,
    fill_table,
    find_missing_rows,
    make_missing_value_error,
    parse_missing_option,
)
from mlejax.tracing.output_checks import EMPTY_DATA_MESSAGE
from mlejax.tracing.trace import (
    LIKELIHOOD,
    ColumnSpec,
    TracedLikelihood,
    check_weight_columns,
    get_column_spec,
    trace_likelihood,
)

if TYPE_CHECKING:
    from mlejax.objectives.effects import EffectsObjective

type ProblemObjective = ChunkedData | EffectsObjective

_MATRIX_COUNT = 16  # how many p-by-p matrices a fit holds at once, at most


class Estimator:
    """Plain maximum likelihood. Every other estimator overrides some of these methods."""

    def get_term_problems(self) -> list[Problem]:
        """Return the problems of the terms that are added to the log-likelihood, each with one contribution."""
        return []

    @property
    def spec(self) -> EstimatorSpec:
        """Which inference is valid."""
        return MAXIMUM_LIKELIHOOD

    def build_criterion(self, problem: Problem) -> Objective:
        """Return the function that the engine maximises, under the data and the weights of `problem.objective`."""
        return problem.objective

    def complete_solution(self, problem: Problem, solution: Solution) -> tuple[Solution, EstimatorStatistics]:
        """Return one fit's `solution` with this estimator's A and B, and its statistics."""
        return solution, NO_STATISTICS

    def iterate_scores(self, problem: Problem, solution: Solution) -> Iterator[Array]:
        """Yield chunks of unweighted rows ψ, such that the estimate's error is A⁻¹ times their weighted sum."""
        return problem.objective.iterate_scores(solution.x)

    def compute_expected_information(
        self, problem: Problem, solution: Solution, compute_default: Callable[[], tuple[Array, str]]
    ) -> tuple[Array, str]:
        """Return R′IR for the "expected" covariance and a description; `compute_default` gives the likelihood's."""
        return compute_default()

    def solve_resample(self, problem: Problem, x: Array, weights: Array) -> tuple[Problem, Solution]:
        """Return the problem of the resample that has these `weights`, and its solution from the start `x`."""
        resample = problem.replace_weights(weights)
        return resample, take_members(find_maximum(resample.criterion, problem.layout, x[None]), 0)

    def make_start_error(self, problem: Problem, x: Array) -> InputError:
        """Return the reason why the criterion or one of its derivatives is not finite at `x`."""
        return make_start_error(problem, x)


@dataclass(frozen=True, eq=False)
class Problem:
    """A validated likelihood and its data. The sampling weights of `objective` are `weights` over `weights.scale`."""

    loglik: Loglik
    layout: ParameterLayout
    table: ColumnTable
    traced: TracedLikelihood
    objective: ProblemObjective
    weights: Weights
    options: tuple = (None, False, False)  # the last arguments of `build_problem`
    estimator: Estimator = Estimator()  # noqa: RUF009
    joint_problem: Problem | None = None  # with random or absorbed effects, the problem in which they are parameters

    @cached_property
    def criterion(self) -> Objective:
        """The function that the engine maximises: `objective` itself for plain maximum likelihood."""
        return self.estimator.build_criterion(self)

    def get_chunked_data(self) -> ChunkedData:
        """Return the objective of a problem that has no random or absorbed effects."""
        assert isinstance(self.objective, ChunkedData)
        return self.objective

    def get_effects_objective(self) -> EffectsObjective:
        """Return the objective of a problem that has random or absorbed effects."""
        assert not isinstance(self.objective, ChunkedData)
        return self.objective

    def get_joint_problem(self) -> Problem:
        """Return `joint_problem` of a problem that has random or absorbed effects."""
        assert self.joint_problem is not None
        return self.joint_problem

    def replace_weights(self, weights: Array) -> Problem:
        """Return the problem of a resample, whose `weights` are over the same unit as those of `objective`."""
        return replace(self, objective=self.objective.replace_weights(weights))

    def freeze(self) -> None:
        self.table.freeze()

    def verify_unchanged(self) -> Problem:
        """Return the problem, provided that the caller has not changed the arrays that it shares."""
        self.table.check_unchanged()
        return self


def check_layout(layout: ParameterLayout) -> None:
    size = layout.size - sum(layout.leaves[index].transform.coordinate_count for index in layout.effect_leaves)
    if not size:
        raise InputError("Every parameter is fixed, so there is nothing to estimate. mle.Likelihood evaluates a model.")
    if (needed := 8 * _MATRIX_COUNT * size**2) > (available := get_memory_limit()):
        raise InputError(
            f"{size:,} parameters are too many: their Hessian and covariance need {needed / 1e9:,.0f} GB of "
            f"memory, and the limit here is {int((available / 8 / _MATRIX_COUNT) ** 0.5):,} parameters. Declare "
            "effects with mle.absorbed or mle.random, or fit the groups separately with fit_many."
        )


def check_memory(model: BlockedLikelihood) -> None:
    if (needed := 32 * model.block.element_count) > get_memory_limit():
        raise InputError(
            f"The likelihood builds an array of {model.block.element_count:,} numbers, whose derivatives need "
            f"{needed / 1e9:,.0f} GB of memory. Look for broadcasting of (n, 1) against (n,)."
        )


def trace_with_nulls(
    loglik: Loglik,
    layout: ParameterLayout,
    table: ColumnTable,
    spec: ColumnSpec = get_column_spec,
    name: str = LIKELIHOOD,
) -> tuple[TracedLikelihood, ColumnSpec]:
    """Trace `loglik`. An integer column with nulls is a float, so that `isnan` works, unless it is used as an index."""
    nullable_columns: dict[Column, None] = {}

    def make_spec(float_columns: list[Column]) -> ColumnSpec:
        def get_spec(column: Column) -> tuple[tuple[int, ...], np.dtype]:
            if column.integer_dtype is None or column in float_columns:
                return spec(column)
            nullable_columns[column] = None
            return spec(column)[0], column.integer_dtype

        return get_spec

    try:
        return trace_likelihood(loglik, layout, table, spec, name), spec
    except InputError as error:
        if not isinstance(error.__cause__, TypeError | ValueError | IndexError):
            raise
        try:
            traced = trace_likelihood(loglik, layout, table, make_spec([]), name)
        except InputError:
            raise error from error.__cause__
    float_columns: list[Column] = []
    for column in [*nullable_columns] if len(nullable_columns) > 1 else ():  # the others keep their NaN
        with contextlib.suppress(InputError):
            traced = trace_likelihood(loglik, layout, table, make_spec([*float_columns, column]), name)
            float_columns.append(column)
    return traced, make_spec(float_columns)


def _compute_codes(validator: Validator, layout: ParameterLayout, weights: Weights, x: Array) -> HostArray:
    """Return the error code of each contribution; 0 for one of weight zero."""
    arrays = validator.traced.get_arrays(layout, lambda column: column.values)
    codes = ChunkedData(validator.code_model, arrays, validator.traced.n, None, False).compute_contributions(x)
    return codes if weights.values is None else np.where(weights.values > 0, codes, 0)


def _validate_rows(
    validator: Validator, layout: ParameterLayout, weights: Weights, x: Array, drop: bool
) -> tuple[list[Array], Weights]:
    """Return the arrays with their masked NaN filled, and the weights without the dropped rows; or raise an error."""
    codes = _compute_codes(validator, layout, weights, x)
    if drop and (dropped := validator.find_droppable(codes)).any():
        weights, codes = (
            weights.drop_rows(dropped if weights.dropped is None else dropped | weights.dropped),
            codes * ~dropped,
        )
    if codes.any():
        raise validator.make_error(codes)
    traced, rowwise = validator.traced, validator.model.rowwise
    arrays = traced.get_arrays(
        layout, lambda c: fetch_to_host(c.values) if c.has_nan and is_sharded(c.values) else c.values
    )
    # A row of weight zero is never read, so a column with NaN only there, perhaps a memory map, is not copied.
    in_place = [i for i in validator.kinds.missing if rowwise and rowwise[i] and isinstance(arrays[i], np.ndarray)]
    skipped = [
        i for i in in_place if weights.values is not None and not weights.values[find_missing_rows(arrays[i])].any()
    ]
    return fill_inputs(traced.program, validator.kinds, arrays, skipped), weights


def check_masks(problem: Problem, x: Array) -> None:
    """Raise `InputError` if a missing value or an invalid index that was masked at the start is not masked at `x`.

    `x` has shape (p,) or (point_count, p). A point with a NaN coordinate is skipped.
    """
    joint = problem.joint_problem or problem
    validator = build_validator(joint.traced, joint.get_chunked_data().model)
    if validator is None or not validator.depends_on_parameters:
        return
    points = np.atleast_2d(x)
    for point in points[~np.isnan(points).any(1)]:
        coordinates = point if joint is problem else problem.get_effects_objective().compute_joint_coordinates(point)
        if (codes := _compute_codes(validator, joint.layout, joint.weights, coordinates)).any():
            raise validator.make_error(codes, is_estimate=True)


def make_scalar_weights_error() -> InputError:
    return InputError(
        "The likelihood returns a scalar, so weights cannot apply. Return one value for each observation."
    )


def build_problem(
    loglik: Loglik,
    layout: ParameterLayout,
    x: Array,
    table: ColumnTable,
    weight: Column | None,
    sampling: bool,
    drop: bool,
    name: str = LIKELIHOOD,
) -> Problem:
    """Return the validated problem for a known layout.

    Args:
        loglik: The likelihood, or another function with one value for each row if it has a `name`.
        layout: The layout of the parameters.
        x: The coordinates at which masks and indexes are checked.
        table: The data.
        weight: The weights' column, if any.
        sampling: Whether these are `prob_weights`.
        drop: Whether to drop the rows that depend on a missing value.
        name: What error messages call the function.
    """
    check_layout(layout)
    traced, spec = trace_with_nulls(loglik, layout, table, name=name)
    if any(column.values.shape[:1] == (0,) for column in traced.columns):
        raise InputError(EMPTY_DATA_MESSAGE)
    check_aligned([*traced.columns, *filter(None, [weight])])
    if name == LIKELIHOOD:
        check_weight_columns(traced)
    if traced.is_scalar and weight is not None:
        raise make_scalar_weights_error()
    weights = read_weights(weight, traced.n, sampling, drop)
    may_drop = drop and (weights.dropped is not None or bool(classify_inputs(traced).missing))
    if not any(is_sharded(column.values) for column in traced.columns):
        row_count = choose_block_row_count(traced)
        model = build_blocked_model(loglik, layout, table, spec, traced, row_count, () if may_drop else None)
    elif may_drop:  # rows are dropped on the host
        host_table = table.map_columns(lambda column: fetch_to_host(column.raw))
        return build_problem(loglik, layout, x, host_table, weight, sampling, drop, name)
    else:
        model = build_unblocked_model(traced)
    check_memory(model)
    if weight is not None and weights.dropped is not None and model.rowwise is None:
        raise make_missing_value_error(weight.name, int(weights.dropped.argmax()), FILL_REMEDY)
    arrays = traced.get_arrays(layout, lambda column: column.values)
    if validator := build_validator(traced, model):
        arrays, weights = _validate_rows(validator, layout, weights, x, drop)
    if weights.values is not None and not weights.values.any():
        raise InputError(NO_ROWS_MESSAGE)
    scaled_weights = None if weights.values is None else weights.values / weights.scale
    objective = ChunkedData(model, arrays, traced.n, scaled_weights, sampling)
    return Problem(loglik, layout, table, traced, objective, weights, (weight, sampling, drop))


def read_problem(
    loglik: Loglik,
    start: Params,
    data: Data,
    freq_weights: Data,
    prob_weights: Data,
    missing: str,
    allows_effects: bool = False,
) -> tuple[Problem, Array]:
    """Return the validated problem, and its start in free coordinates."""
    read = partial(
        _read_table_problem, loglik, start, freq_weights, prob_weights, parse_missing_option(missing), allows_effects
    )
    return call_with_table(read, data)


def _read_table_problem(
    loglik: Loglik,
    start: Params,
    freq_weights: Data,
    prob_weights: Data,
    drop: bool,
    allows_effects: bool,
    table: ColumnTable,
) -> tuple[Problem, Array]:
    weight = get_weight_column(table, freq_weights, prob_weights)
    options = table, weight, prob_weights is not None, drop
    if not is_start_function(start):
        layout, values = read_start(start, allows_effects=allows_effects)
        x = layout.compute_checked_coordinates(values)
        return build_problem(loglik, layout, x, *options), x
    # The rows to drop are known only once there is a start, so the first one comes from data without NaN.
    read = partial(read_start, is_per_member=True, allows_effects=allows_effects)
    filled = fill_table(table)
    layout, values = read(start(filled.build_numpy_data()))
    problem = build_problem(
        loglik, layout, np.nan_to_num(layout.compute_coordinates(values), posinf=0, neginf=0), *options
    )
    weights = problem.weights.values
    row_mask = None if weights is None or weights.all() else weights > 0
    if row_mask is not None or any(
        column is not table.get_entry(column.name) for column in filled.get_loaded_columns()
    ):
        layout, values = read(start(table.build_numpy_data(row_mask)))
        problem = build_problem(loglik, layout, layout.compute_checked_coordinates(values), *options)
    return problem, layout.compute_checked_coordinates(values)


def make_start_error(problem: Problem, x: Array) -> InputError:
    """Return the error that says why the log-likelihood or a derivative is not finite at `x`."""
    objective = problem.objective
    values = objective.compute_contributions(x)
    counted = True if objective.weights is None else objective.weights > 0
    scores = None if (~np.isfinite(values) & counted).any() else np.concatenate([*objective.iterate_scores(x)])
    bad = ~np.isfinite(values if scores is None else scores.sum(1)) & counted
    row = int(bad.argmax())
    entries = [
        (c.name, fetch_to_host(c.values)[row]) for c in problem.traced.columns if c.values.shape[:1] == (objective.n,)
    ]
    for name, entry in entries if bad.any() else ():
        if not np.isfinite(entry).all():
            return InputError(
                f"Column '{name}' is {np.ravel(entry)[~np.isfinite(np.ravel(entry))][0]} in row {row}, so the "
                "log-likelihood is not finite there. Correct or remove the row, or mask it on both sides of jnp.where."
            )
    if scores is None:
        shown = ", ".join(f"{name} = {entry}" for name, entry in entries[:6] if np.ndim(entry) == 0)
        return InputError(
            f"At the start, the log-likelihood is {values[row]} in row {row}{f' ({shown})' if shown else ''}, and is "
            f"not finite in {bad.sum()} of {objective.n} rows. Check that the data lie in the model's support, and "
            "start where every observation is possible."
        )
    names = np.array(problem.layout.names)[problem.layout.map_loadings(1.0 * ~np.isfinite(scores[row])) != 0]
    return InputError(
        f"At the start, a derivative of the log-likelihood is not finite{f' in row {row}' if bad.any() else ''}"
        f"{', for ' + ', '.join(names[:6]) if len(names) else ''}. Start away from points such as sqrt(0), and keep "
        "bad values out of a function with jnp.where on its argument, as in log(jnp.where(x > 0, x, 1))."
    )
