"""The variables of a formula as a pandas DataFrame, converted by `Column` like all other data."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pandas as pd

from mlejax.core.errors import InputError
from mlejax.core.types import Data
from mlejax.inputs import containers
from mlejax.inputs.alignment import check_aligned, make_alignment_error
from mlejax.inputs.columns import Column, fetch_to_host
from mlejax.inputs.table import ColumnTable, read_data

_MAX_LISTED_LEVELS = 30  # in an error message


class FormulaData(NamedTuple):
    """What the names in a formula refer to."""

    variables: pd.DataFrame  # those with an entry for each row
    numeric_names: frozenset[str]  # the variables that hold numbers; some keep them as exact Python objects
    constants: dict[str, Data]  # functions, scalars, knots and all else
    row_labels: pd.Index | None  # None if the data have no pandas index


def read_formula_table(data: Data) -> ColumnTable:
    """Return the table of `data`, which must have named columns."""
    table = read_data(data)
    if not isinstance(table.tree, Mapping) or not table.tree:
        raise InputError("A formula needs a table or a dict of columns.")
    return table


def _is_numeric(column: Column) -> bool:
    with suppress(containers.NonNumericError):
        return not containers.is_categorical(column.source) and column.values is not None
    return False


def _convert_to_series(column: Column) -> pd.Series:
    """Return `column` with a default index. Numbers are widened, unless that would merge or rename labels."""
    source, raw = column.source, fetch_to_host(column.raw)
    if isinstance(getattr(source, "dtype", None), pd.CategoricalDtype):
        return pd.Series(pd.Categorical(source), copy=True)
    if containers.is_cast_to_float(source, raw):
        raw = containers.convert_to_objects(source)
    if containers.is_categorical(source):
        categories = containers.get_declared_categories(source)
        if categories is not None or raw.dtype.kind in "biuf":
            return pd.Series(pd.Categorical(raw, categories, ordered=categories is not None))
    elif _is_numeric(column):
        if raw.dtype.kind == "O" or (raw.dtype.kind == "u" and column.values.dtype.kind == "f"):
            return pd.Series(np.where(pd.isna(raw), None, raw.astype(object)), dtype=object)
        return pd.Series(fetch_to_host(column.widen_values()), copy=True)
    if raw.dtype.kind == "M" and (time_zone := containers.get_time_zone(source)):
        return pd.Series(pd.DatetimeIndex(raw, tz="UTC").tz_convert(time_zone))
    return pd.Series(raw.astype(object) if raw.dtype.kind in "ST" else raw, copy=True).infer_objects()


def align_rows[Labelled: (pd.Series, pd.DataFrame)](value: Labelled, index: pd.Index) -> Labelled | None:
    """Return `value` with its rows in the order of `index`, or None unless it has each of those labels once."""
    if value.index.equals(index):
        return value
    return value.reindex(index) if value.index.is_unique and index.isin(value.index).all() else None


def _align_columns(columns: list[Column]) -> list[Column]:
    """Align Series by label if all of `columns` are Series, as a DataFrame of them would; else check their indexes."""
    sources = [column.source for column in columns]
    has_labels = all(isinstance(source, pd.Series) and source.index.is_unique for source in sources)
    if not has_labels or all(source.index.equals(sources[0].index) for source in sources):
        check_aligned(columns)
        return columns
    frame = pd.DataFrame({column.name: column.source for column in columns})
    return [Column(name, series) for name, series in frame.items()]


def _read_context_value(name: str, value: Data, row_count: int, row_labels: pd.Index | None) -> Data:
    """Return a variable of the caller's, as a `Column` if it has an entry for each row."""
    if isinstance(value, pd.Series | pd.DataFrame) and row_labels is not None:
        if (aligned := align_rows(value, row_labels)) is not None:
            value = aligned
        elif len(value) == row_count:
            raise make_alignment_error(name, "data")
    is_vector = containers.is_array(value) and np.shape(value) == (row_count,)
    return Column(name, value) if is_vector else value


def read_formula_data(table: ColumnTable, names: Collection[str], context: Mapping[str, Data]) -> FormulaData:
    """Return the values of `names`, from `table` or else from `context`, with their rows aligned by label."""
    entries = {name: table.get_entry(name) for name in table.names if name in names}
    columns = [entry for entry in entries.values() if isinstance(entry, Column) and entry.raw.ndim == 1]
    if not columns:  # any column gives the row count, and a dict of scalars is one row
        all_entries = map(table.get_entry, table.names)
        columns = [
            next((entry for entry in all_entries if isinstance(entry, Column) and entry.raw.ndim), Column("data", [0]))
        ]
    columns = _align_columns(columns)
    row_count = len(columns[0].raw)
    row_labels = next((index for column in columns for index in column.indexes), None)
    entries |= {column.name: column for column in columns if column.name in entries}
    for name in sorted(set(names) - entries.keys()):
        if name in context:
            entries[name] = _read_context_value(name, context[name], row_count, row_labels)
    columns = [entry for entry in entries.values() if isinstance(entry, Column) and entry.raw.shape == (row_count,)]
    check_aligned(columns)
    row_labels = next((index for column in columns for index in column.indexes), row_labels)
    variables = pd.DataFrame(
        {column.name: _convert_to_series(column) for column in columns}, range(row_count), copy=False
    )
    constants = {
        str(name): np.array(entry.raw) if isinstance(entry, Column) else entry
        for name, entry in entries.items()
        if name not in variables
    }
    numeric_names = frozenset(str(column.name) for column in columns if _is_numeric(column))
    return FormulaData(
        variables if row_labels is None else variables.set_axis(row_labels), numeric_names, constants, row_labels
    )


def check_levels(name: str, values: pd.Series, levels: Collection, rows: np.ndarray | range) -> None:
    """Raise `InputError` if `values`, which are in `rows`, include a label that is not among `levels`."""
    unseen_mask = (pd.Index(list(levels), tupleize_cols=False).get_indexer(values) < 0) & values.notna().to_numpy()
    if unseen_mask.any():
        first = int(unseen_mask.argmax())
        raise InputError(
            f"`{name}` has the level {values.tolist()[first]!r} in row {rows[first]}, which the design does not have. "
            f"Its levels are {list(levels)[:_MAX_LISTED_LEVELS]}."
        )


def convert_like(values: pd.Series, reference: pd.Series, is_numeric: bool) -> pd.Series:
    """Return new values of a variable in the type of its original values `reference`, unless that would round them."""
    name = str(reference.name)
    if is_numeric:
        numbers = Column(name, values).widen_values()
        if reference.dtype == object or values.dtype == object:
            return values.astype(object) if reference.dtype == object else pd.Series(numbers, values.index)
        with np.errstate(invalid="ignore"):
            converted = numbers.astype(reference.dtype)
        return pd.Series(converted if (converted == numbers).all() else numbers.astype(float), values.index)
    if isinstance(reference.dtype, pd.CategoricalDtype):
        check_levels(name, values, reference.cat.categories, range(len(values)))
        return pd.Series(pd.Categorical(values.astype(object), dtype=reference.dtype), values.index)
    try:
        return values.astype(reference.dtype)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"`{name}` has type {values.dtype}, but it had type {reference.dtype} in the design."
        ) from error
