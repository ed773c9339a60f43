"""Marginal effects. Each row's effect is treated as a contribution, so the likelihood's kernels give their mean."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from mlejax.core.errors import InputError
from mlejax.core.types import Data, DerivativeRequest, HostArray, Params
from mlejax.inference.delta import Linearise, build_estimate, estimate_on_table, trace_function
from mlejax.inference.margin_variables import (
    Changes,
    Operand,
    Variable,
    build_changes,
    compute_column_mean,
    find_variable,
)
from mlejax.inputs.alignment import check_aligned
from mlejax.inputs.columns import Column, fetch_to_host
from mlejax.inputs.labels import factorize
from mlejax.inputs.named_params import accept_names
from mlejax.inputs.table import ColumnTable, Node
from mlejax.problem.build import Problem, build_problem
from mlejax.problem.user_functions import unwrap_function
from mlejax.records.estimate import Estimate
from mlejax.records.fit_record import FitRecord
from mlejax.tracing.derivative_rules import compute_jvp
from mlejax.tracing.trace import TracedLikelihood

type Predict = Callable[[Params, Data], ArrayLike]

_NAME = "predict"
_SAMPLE_ROW_COUNT = 1000  # rows that show whether a column holds integers
_PROBABILITY_SUM_TOLERANCE = 1e-6
_MAX_AVERAGE_COUNT = 10_000  # each takes a pass over the data


class _Effect(NamedTuple):
    """The change in each row's prediction when the elements with one of the `move_codes` are changed."""

    predict: Predict
    table: ColumnTable
    changes: Changes
    move_codes: Operand
    is_elasticity: bool

    def build_flat_table(self) -> ColumnTable:
        """Return the entries of `table` and the operands with a row axis, without any nesting."""
        operands = [self.move_codes, *(operand for operands in self.changes.values() for operand in operands)]
        columns = {o.name: o for o in operands if isinstance(o, Column) and o.name not in self.table.names}
        tree: Node = {name: name for name in [*self.table.names, *columns]}
        return ColumnTable(tree, lambda name: columns[name] if name in columns else self.table.get_entry(name))

    def evaluate(self, move: int, output: int, params: Params, flat_data: Data) -> jax.Array:
        def get_values(operand: Operand) -> jax.Array:
            return flat_data[operand.name] if isinstance(operand, Column) else jnp.asarray(operand)

        def select_operands(index: int, get_default: Callable[[Hashable], ArrayLike]) -> dict[Hashable, jax.Array]:
            arrays, mask = {}, get_values(self.move_codes) == np.array([move])  # an array shares one compilation
            for name, operands in self.changes.items():
                shape = flat_data[name].shape
                shaped_mask = mask.reshape(-1, *[1] * (len(shape) - 1)) if isinstance(self.move_codes, Column) else mask
                arrays[name] = jnp.broadcast_to(
                    jnp.where(shaped_mask, get_values(operands[index]), get_default(name)), shape
                )
            return arrays

        def predict(arrays: dict[Hashable, jax.Array]) -> jax.Array:
            data = self.table.build_data(lambda c: arrays[c.name] if c.name in arrays else flat_data[c.name])
            values = jnp.asarray(self.predict(params, data), float)
            if values.ndim == 1:
                return values
            values = values.reshape(len(values), -1)
            return jnp.where(np.arange(values.shape[1]) == output, values, 0).sum(1)

        if len(next(iter(self.changes.values()))) == 2:
            return predict(select_operands(1, flat_data.get)) - predict(select_operands(0, flat_data.get))
        arrays = {name: flat_data[name] for name in self.changes}
        prediction, slope = compute_jvp(predict, arrays, select_operands(0, lambda _: 0.0))
        return slope / prediction if self.is_elasticity else slope


class _Average(NamedTuple):
    """A weighted sum of the rows' effects, which is added to the entry `result_index` of the flat result."""

    result_index: int
    move: int
    output: int  # the flat index of the prediction within its row
    weights: HostArray | None  # None for equal weights
    total_weight: float


def _has_integer_values(column: Column) -> bool:
    return not (np.nan_to_num(fetch_to_host(column.values[:_SAMPLE_ROW_COUNT])) % 1.0).any()


def _check_quantities(fit: FitRecord, predict: Predict, table: ColumnTable, columns: Sequence[Column]) -> None:
    """Refuse a slope in, or a mean of, integer `columns` that `predict` uses as indices or tests for equality."""
    if not (names := {column.name for column in columns if _has_integer_values(column)}):
        return
    advice = "has neither a slope nor a mean. Use contrast=(a, b) with at='each', or multiply by dummy columns."
    table = table.map_columns(lambda column: column.values.astype(float) if column.name in names else column)
    try:
        traced, _ = trace_function(fit, predict, table, "It", fit.effects)
    except InputError as error:
        listed = ", ".join(sorted(map(repr, names)))
        raise InputError(f"predict cannot take real numbers for {listed}; a category {advice}\n{error}") from error
    program = traced.program
    tests = [op for op in program.ops if op.name in ("eq", "ne") or op.params.get("new_dtype") == np.bool_]
    for source, variable in zip(traced.sources, program.inputs[traced.leaf_count :], strict=True):
        if isinstance(source, Column) and source.name in names and any(op.inputs.count(variable) == 1 for op in tests):
            raise InputError(f"predict treats '{source.name}' as a category, which {advice}")


def _find_choice_sets(fit: FitRecord, problem: Problem, predict: Predict, traced: TracedLikelihood) -> HostArray | None:
    """Return each row's choice set if `predict` gives the probabilities of the alternatives in long data, or None.

    The candidates are consecutive rows in sets of one size, and each column of integers that `predict` reads.
    """
    if (problem.joint_problem or problem).get_chunked_data().model.rowwise is not None:
        return None
    probabilities, row_count = estimate_on_table(fit, predict, problem.table, _NAME).flat_estimate, traced.n
    if not (probabilities.min() >= 0 and 0.5 < probabilities.sum() < row_count - 0.5):
        return None
    candidates = [np.arange(row_count) * round(probabilities.sum()) // row_count]
    candidates += [
        factorize(c.raw)[0] for c in traced.columns if c.values.shape == (row_count,) and _has_integer_values(c)
    ]
    for codes in reversed(candidates):
        if codes.min() >= 0 and (abs(np.bincount(codes, probabilities) - 1) < _PROBABILITY_SUM_TOLERANCE).all():
            return codes
    return None


def _compute_ranks_in_sets(sets: HostArray) -> HostArray:
    order, ranks = np.argsort(sets, kind="stable"), np.empty_like(sets)
    ranks[order] = np.arange(len(sets)) - np.searchsorted(sets[order], sets[order])
    return ranks


def _read_alternatives(problem: Problem, alternative: str | ArrayLike, variable: Variable, row_count: int) -> HostArray:
    column = problem.table.get_column(alternative, "alternative")
    check_aligned([*problem.traced.columns, column])
    if variable.move_shape or column.raw.shape != (row_count,):
        raise InputError(
            f"alternative= is for long data, with one label and one value of '{variable.name}' in each of the "
            f"{row_count} rows. '{column.name}' has shape {column.raw.shape}."
        )
    if (codes := factorize(column.raw)[0]).min() < 0:
        raise InputError(f"The alternative '{column.name}' has a missing value in row {codes.argmin()}.")
    return codes


def _get_weights(problem: Problem, row_count: int, sets: HostArray | None) -> HostArray | None:
    """Return the fit's weight for each row of the prediction."""
    weights = problem.weights.values
    if weights is None or len(weights) == row_count:
        return weights
    if sets is None or sets.max() + 1 != len(weights):
        raise InputError(
            f"predict returns {row_count} rows, but the fit's weights are for {len(weights)} contributions."
        )
    return weights[sets]


def _list_averages(
    shape: tuple[int, ...], move_count: int, weights: HostArray | None, row_codes: HostArray | None, is_diagonal: bool
) -> list[_Average]:
    """Return the averages for a prediction of `shape`, whose rows are grouped by `row_codes` if there are any.

    With `is_diagonal` the result is one number: the mean effect of each group's move on that group itself.
    """
    total_weight = shape[0] if weights is None else weights.sum()
    group_count, output_count = 1 if row_codes is None or is_diagonal else move_count, math.prod(shape[1:])
    if (count := group_count * output_count * move_count) > _MAX_AVERAGE_COUNT:
        raise InputError(
            f"There would be {count:,} effects, and the limit is {_MAX_AVERAGE_COUNT:,}. Return fewer predictions for "
            "each row, or choose one entry of the variable, as in 'x[0]'."
        )
    groups = [(weights, total_weight)]
    if row_codes is not None:
        parts = [(row_codes == code) * (1.0 if weights is None else weights) for code in range(move_count)]
        if is_diagonal:
            return [_Average(0, move, 0, part, total_weight) for move, part in enumerate(parts) if part.any()]
        groups = [(part, part.sum()) for part in parts]
    indices = np.ndindex(len(groups), output_count, move_count)
    return [_Average(index, move, output, *groups[group]) for index, (group, output, move) in enumerate(indices)]


def _build_linearise(fit: FitRecord, effect: _Effect, table: ColumnTable, averages: list[_Average]) -> Linearise:
    layout = fit.estimates.layout.remove_constraints()
    estimate = fit.flat_params[fit.estimates.layout.estimated_mask]

    def linearise(x: HostArray, scales: HostArray) -> tuple[HostArray, HostArray]:
        values, jacobian = np.zeros(averages[-1].result_index + 1), np.zeros((averages[-1].result_index + 1, len(x)))
        for index, move, output, weights, total_weight in averages:
            function = accept_names(partial(effect.evaluate, move, output), layout)
            column = None if weights is None else Column("weights", weights)
            objective = build_problem(function, layout, estimate, table, column, False, False, _NAME).objective
            objective.is_small = False  # it is evaluated once, so a Hessian would only add to the compilation
            evaluation = objective.evaluate(x[None], DerivativeRequest.GRADIENT)
            values[index] += evaluation.value[0] / total_weight
            jacobian[index] += evaluation.gradient[0] / total_weight
        return values, jacobian * scales

    return linearise


def _estimate_averages(
    fit: FitRecord, effect: _Effect, table: ColumnTable, averages: list[_Average], shape: tuple[int, ...]
) -> Estimate:
    if fit.effects is None:
        return build_estimate(fit, _build_linearise(fit, effect, table, averages), shape, _NAME)

    def compute_averages(params: Params, flat_data: Data) -> jax.Array:  # one function, for the effects' variance
        result = jnp.zeros(math.prod(shape))
        for index, move, output, weights, total_weight in averages:
            values = effect.evaluate(move, output, params, flat_data)
            values = values if weights is None else jnp.where(weights > 0, weights * values, 0)
            result = result.at[index].add(values.sum() / total_weight)
        return result.reshape(shape)

    return estimate_on_table(fit, compute_averages, table, _NAME)


def _reduce_to_means(table: ColumnTable, weights: HostArray) -> ColumnTable:
    """Return the table with one row: the weighted means of the columns that have a row for each weight."""

    def compute_mean(column: Column) -> Column | HostArray:
        has_rows = column.values.shape[:1] == weights.shape
        return compute_column_mean(column.name, column.values, weights)[None] if has_rows else column

    return table.map_columns(compute_mean)


def _check_options(at: str, contrast: Sequence | None, kind: str) -> None:
    if not isinstance(at, str) or at not in ("each", "mean"):
        raise InputError(f"at= must be 'each' or 'mean', not {at!r}.")
    if not isinstance(kind, str) or kind not in ("slope", "elasticity"):
        raise InputError(f"kind= must be 'slope' or 'elasticity', not {kind!r}.")
    if kind == "elasticity" and contrast is not None:
        raise InputError("An elasticity is a derivative, and a contrast is a difference. Give only one of the two.")


def _build_effect(
    fit: FitRecord,
    predict: Predict,
    table: ColumnTable,
    columns: Sequence[Column],
    variable: Variable,
    contrast: Sequence | None,
    is_elasticity: bool,
    mean_weights: HostArray | None,
) -> _Effect:
    """Return the effect at each row, or at the variables' means under `mean_weights`."""
    design, overrides, arrays = variable.design, {}, {}
    if mean_weights is not None and design is not None:
        names = design.continuous_variables
        overrides = {name: float(compute_column_mean(name, design.get_values(name), mean_weights)) for name in names}
        arrays = design.evaluate(overrides)
    changes = build_changes(variable, contrast, is_elasticity, overrides)
    changes = {column.name: changes[column.name] for column in columns if column.name in changes}
    averaged = [] if mean_weights is None else [c for c in columns if c.values.shape[:1] == mean_weights.shape]
    is_real = {column: contrast is None for column in columns if column.name in changes}
    _check_quantities(fit, predict, table, [c for c, real in (dict.fromkeys(averaged, True) | is_real).items() if real])

    def convert(column: Column) -> Column | HostArray:
        if column.name in arrays:
            return arrays[column.name]
        return column.values.astype(float) if is_real.get(column) and column.values.dtype != float else column

    return _Effect(predict, table.map_columns(convert), changes, variable.get_move_codes(), is_elasticity)


def compute_margins(
    fit: FitRecord,
    predict: Predict,
    name: str,
    at: str,
    contrast: Sequence | None,
    kind: str,
    alternative: str | ArrayLike | None,
) -> Estimate:
    _check_options(at, contrast, kind)
    predict, problem = unwrap_function(predict, _NAME), fit.get_problem()
    traced, shape = trace_function(fit, predict, problem.table, _NAME, fit.effects)
    check_aligned([*problem.traced.columns, *traced.columns])
    variable = find_variable(fit.estimates.layout, problem.table, traced.columns, name)
    row_count = variable.row_count
    lengths = [(row_count,)] if alternative is None else [(row_count,), (problem.traced.n,)]
    if isinstance(shape, dict) or shape[:1] not in lengths or shape[1:2] == (row_count,):
        raise InputError(
            f"predict returns shape {shape}, but it must return a prediction for each of the {row_count} rows. For "
            "long choice data it may return a row for each contribution, if alternative= names the alternatives."
        )
    sets = _find_choice_sets(fit, problem, predict, traced) if shape == (row_count,) else None
    weights, move_shape, row_codes = _get_weights(problem, shape[0], sets), variable.move_shape, None
    if alternative is not None:
        row_codes = _read_alternatives(problem, alternative, variable, row_count)
        move_shape = (int(row_codes.max()) + 1,)
    elif sets is not None and not move_shape:  # the probabilities sum to 1, so changing all rows at once has no effect
        row_codes = _compute_ranks_in_sets(sets)
    if at == "mean" and (sets is not None or row_codes is not None):
        raise InputError("at='mean' would merge the rows of long choice data into one alternative. Use at='each'.")

    mean_weights = None if at == "each" else np.ones(row_count) if weights is None else weights
    effect = _build_effect(
        fit, predict, problem.table, traced.columns, variable, contrast, kind == "elasticity", mean_weights
    )
    if row_codes is not None:
        effect = effect._replace(move_codes=Column("<moves>", row_codes))
    table = effect.build_flat_table()
    if mean_weights is not None:
        table, weights, shape = _reduce_to_means(table, mean_weights), None, (1, *shape[1:])
        if trace_function(fit, partial(effect.evaluate, 0, 0), table, _NAME, fit.effects)[1] != (1,):
            raise InputError("predict reads rows from outside its `data` argument, and their means cannot be taken.")

    move_count = math.prod(move_shape) if row_codes is None else int(row_codes.max()) + 1
    groups = row_codes if shape[0] == row_count else None
    averages = _list_averages(
        shape, move_count, weights, groups, is_diagonal=groups is not None and alternative is None
    )
    result_shape = (*(move_shape if groups is not None else ()), *shape[1:], *move_shape)
    return replace(_estimate_averages(fit, effect, table, averages, result_shape), name=variable.name)
