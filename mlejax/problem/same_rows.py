"""The check that two stages of an estimator have the same contributions in the same order."""

import numpy as np

from mlejax.core.errors import InputError
from mlejax.core.types import HostArray
from mlejax.inputs.alignment import check_aligned
from mlejax.inputs.columns import Column, fetch_to_host
from mlejax.problem.build import Problem

_REMEDY = "Fit both stages to one table, and give a row that one stage does not use the contribution 0 with jnp.where."


def _get_row_values(problem: Problem) -> dict[object, HostArray]:
    """Return the columns that `problem` reads, if they have a row for each contribution and are not constant."""
    arrays = {column.name: fetch_to_host(column.values) for column in problem.traced.columns}
    return {name: a for name, a in arrays.items() if a.shape[:1] == (problem.traced.n,) and (a != a[0]).any()}


def _is_equal(one: HostArray, other: HostArray) -> bool:
    return np.array_equal(one, other, equal_nan=True)


def _find_other_column(first: Problem, second: Problem) -> object | None:
    """Return the name of a column that shows different rows, if there is one.

    Two stages may use one name for different variables. A name therefore counts only if its values are permuted, or
    if no column at all is common to the stages. Two binary variables are often permutations of each other by chance.
    """
    columns, names = _get_row_values(first), set(second.table.names)
    entries = {name: second.table.get_entry(name) for name in columns if name in names}
    namesakes = {
        name: fetch_to_host(entry.values)
        for name, entry in entries.items()
        if isinstance(entry, Column) and entry.raw.shape == columns[name].shape
    }
    changed = [name for name, values in namesakes.items() if not _is_equal(values, columns[name])]
    for name in changed:
        if _is_equal(np.sort(namesakes[name], 0), np.sort(columns[name], 0)) and len(np.unique(columns[name])) > 2:
            return name
    if not changed or len(changed) < len(namesakes):
        return None
    others = _get_row_values(second).values()
    return None if any(_is_equal(values, other) for values in columns.values() for other in others) else changed[0]


def check_same_rows(first: Problem, second: Problem, leaf_name: str) -> None:
    """Raise an InputError unless `first`, the fit behind the leaf `leaf_name`, has the rows of `second`."""
    prefix = f"The first fit, '{leaf_name}', must have the same contributions in the same order as this one"
    if first.traced.n != second.traced.n:
        raise InputError(f"{prefix}, but it has {first.traced.n:,} and this one has {second.traced.n:,}. {_REMEDY}")
    weights = [np.ones(p.traced.n) if p.weights.values is None else p.weights.values for p in (first, second)]
    if (differs := (weights[0] > 0) != (weights[1] > 0)).any():
        raise InputError(f"{prefix}, but only one of them drops row {differs.argmax()} or gives it weight 0. {_REMEDY}")
    counts = [w if p.weights.kind == "frequency" else w > 0 for w, p in zip(weights, (first, second), strict=True)]
    if (differs := counts[0] != counts[1]).any():
        raise InputError(f"{prefix}, but their freq_weights differ in row {differs.argmax()}.")
    if (name := _find_other_column(first, second)) is not None:
        raise InputError(f"{prefix}, but their columns '{name}' differ. {_REMEDY}")
    check_aligned([*first.traced.columns, *second.traced.columns])
