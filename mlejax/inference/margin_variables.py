"""From the `variable` of `Fit.margins` to changes in the columns that the prediction reads."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mlejax.core.errors import InputError
from mlejax.core.types import HostArray
from mlejax.inputs.columns import Column, fetch_to_host, widen_dtype
from mlejax.inputs.formula_variables import TableDesign, find_design
from mlejax.inputs.layout import ParameterLayout
from mlejax.inputs.table import SINGLE_COLUMN_NAME, ColumnTable

type Operand = Column | HostArray  # a `Column` has a row axis, and an array is the same for all rows
type Changes = dict[Hashable, tuple[Operand, ...]]  # by column name: a direction, or the two values of a contrast


class Variable(NamedTuple):
    """A variable of a formula, a column, or one entry on the last axis of a column."""

    name: str
    design: TableDesign | None  # of the columns that the prediction reads, if they came from a formula
    column: Column | None  # None for a variable of `design`
    entry: int | None = None

    def get_move_codes(self) -> HostArray:
        """Return the index of the move that changes each element of a row, or -1. Its shape is that of a row."""
        codes = np.arange(np.prod(self.move_shape, dtype=int)).reshape(self.move_shape)
        if self.column is None or self.entry is None:
            return codes
        return np.where(np.arange(self.column.values.shape[-1]) == self.entry, codes[..., None], -1)

    @property
    def row_count(self) -> int:
        if self.column is not None:
            return len(self.column.values)
        assert self.design is not None
        return len(self.design.table.get_entry(next(iter(self.design.origins))).values)

    @property
    def move_shape(self) -> tuple[int, ...]:
        """The shape of the elements of a row that are changed one at a time, such as the alternatives of a choice."""
        return () if self.column is None else self.column.values.shape[1 : None if self.entry is None else -1]


def _find_entries(layout: ParameterLayout, columns: Sequence[Column], name: str) -> set[tuple[Column, int]]:
    """Return the entries that `name` can mean: "x[2]", "x[label]" or "label", for the labels of `mle.coefs`."""
    matches = set()
    for column in (column for column in columns if column.values.ndim > 1):
        width = column.values.shape[-1]
        indices = {f"{column.name}[{index}]": index for index in range(width)}
        matches |= {(column, indices[name])} if name in indices else set()
        for labels in (leaf.labels for leaf in layout.leaves if leaf.labels and len(leaf.labels) == width):
            matches |= {(column, i) for i, label in enumerate(labels) if name in (label, f"{column.name}[{label}]")}
    return matches


def find_variable(layout: ParameterLayout, table: ColumnTable, columns: Sequence[Column], name: str) -> Variable:
    """Return the variable called `name` among the `columns` of `table` that the prediction reads."""
    design = all_designs = find_design(table)
    if design is not None:
        design = replace(design, origins={c.name: design.origins[c.name] for c in columns if c.name in design.origins})
    if not isinstance(name, str) and table.tree is not None:
        raise InputError(f"variable must be the name of a column, not {name!r}.")
    if design is not None and name in design.variables:
        return Variable(name, design, None)
    if len(matches := _find_entries(layout, columns, name)) > 1 and name not in table.names:
        candidates = ", ".join(sorted(f"'{column.name}[{index}]'" for column, index in matches))
        raise InputError(f"The variable '{name}' is ambiguous. Choose one of {candidates}.")
    if matches and name not in table.names:
        return Variable(name, design, *matches.pop())
    if all_designs is not None and name not in [*all_designs.variables, *table.names]:
        raise InputError(f"There is no variable '{name}'. The formula reads {', '.join(all_designs.variables)}.")
    if table.tree is None or name in table.names or all_designs is None:
        column = table.get_entry(SINGLE_COLUMN_NAME) if table.tree is None else table.get_column(name, "variable")
        if column in columns and column.values.ndim:
            return Variable(str(name), design, column)
    raise InputError(f"predict does not depend on the column '{name}', so it has no effect to measure.")


def _parse_contrast(contrast: Sequence, column: Column) -> HostArray:
    """Return the two values, in the column's type if it can hold them, so that codes can still be indices."""
    try:
        values = np.array(contrast, float)
    except (TypeError, ValueError):
        values = np.zeros(0)
    if values.shape != (2,) or not np.isfinite(values).all():
        raise InputError(f"contrast must be a pair of numbers (a, b), such as (0, 1), not {contrast!r}.")
    typed_values = values.astype(column.integer_dtype or widen_dtype(column.values.dtype))
    return typed_values if (typed_values == values).all() else values


def build_changes(
    variable: Variable, contrast: Sequence | None, is_relative: bool, overrides: dict[str, float]
) -> Changes:
    """Return the changes for a slope, one with respect to log(`variable`) if `is_relative`, or a `contrast`.

    `overrides` has the values at which the variables of a formula are held.
    """
    name, design, column, _ = variable
    if column is not None:
        if contrast is None:
            return {column.name: (column if is_relative else np.ones(1),)}
        return {column.name: tuple(_parse_contrast(contrast, column)[:, None])}
    assert design is not None
    if contrast is None:
        arrays = [design.differentiate(name, overrides)]
        if is_relative:
            values = overrides.get(name, design.get_values(name))
            arrays = [{key: (direction.T * values).T for key, direction in arrays[0].items()}]
    elif isinstance(contrast, str) or np.shape(contrast) != (2,):
        raise InputError(f"contrast must be a pair (a, b) of values or levels of '{name}', not {contrast!r}.")
    else:
        arrays = [design.evaluate(overrides | {name: value}) for value in contrast]
    return {key: tuple(Column(f"<{key} {i}>", part[key]) for i, part in enumerate(arrays)) for key in arrays[0]}


def compute_column_mean(name: Hashable, values: HostArray, weights: HostArray) -> HostArray:
    """Return the weighted mean of the rows of `values`."""
    values, is_counted = fetch_to_host(values), weights > 0
    rows = slice(None) if is_counted.all() else is_counted
    mean = np.tensordot(weights[rows] / weights.sum(), values[rows], 1)
    if np.isnan(mean).any():
        row = (np.isnan(values).reshape(len(values), -1).any(1) & is_counted).argmax()
        raise InputError(f"Column '{name}' has a missing value in row {row}, so it has no mean.")
    return mean
