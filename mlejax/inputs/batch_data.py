"""The members of `fit_many`, from stacked arrays, a long table or a list of data sets."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mlejax.core.errors import InputError
from mlejax.core.tree import take_rows
from mlejax.core.types import NOT_COMPUTED, Array, Data, HostArray, MemberIndex
from mlejax.inputs import containers
from mlejax.inputs.alignment import check_aligned, make_alignment_error
from mlejax.inputs.columns import Column, fetch_to_host, is_sharded
from mlejax.inputs.labels import factorize_keys
from mlejax.inputs.table import SINGLE_COLUMN_NAME, ColumnTable, read_data

if TYPE_CHECKING:
    import pandas as pd

SHARED, STACKED, LONG = "shared", "stacked", "long"


class _ConcatenatedColumn(Column):
    """The same column of several data sets. A data set that has text in it gets NaN, and does not affect the others."""

    def __init__(self, name: Hashable, parts: list[Column], join: Callable[[Sequence[HostArray]], HostArray]) -> None:
        super().__init__(name, None)
        self._parts, self._join = parts, join
        self.non_numeric_parts: list[int] = []

    def _load(self) -> Array:
        return containers.join_arrays([fetch_to_host(part.raw) for part in self._parts], self._join)

    @cached_property
    def values(self) -> Array:
        if self.raw.dtype.kind in "bif":
            return self.raw
        arrays, non_numeric_parts = [], []
        for index, part in enumerate(self._parts):
            try:
                arrays.append(fetch_to_host(part.values))
            except InputError:
                non_numeric_parts.append(index)
                if len(non_numeric_parts) == len(self._parts):
                    raise
                arrays.append(np.full(part.raw.shape, np.nan))
        self.non_numeric_parts = non_numeric_parts
        return self._join(arrays)


class _ReorderedColumn(Column):
    """A copy of a column with its rows in another order, made on first use."""

    def __init__(self, column: Column, order: HostArray) -> None:
        super().__init__(column.name, None)
        self._column, self._order = column, order

    def _load(self) -> Array:
        self._column.check_unchanged()
        return self._reorder_rows(self._column.raw)

    def _reorder_rows(self, array: Array) -> Array:
        return take_rows(array, self._order) if isinstance(array, np.ndarray) else array[self._order]

    @cached_property
    def values(self) -> Array:
        values = self._column.values
        return self.raw if values is self._column.raw else self._reorder_rows(values)


@dataclass(frozen=True, eq=False)
class ShapeGroup:
    """Members whose data have the same structure, and the same shapes apart from the number of rows.

    Attributes:
        member_indices: Each member's index in the result.
        table: The data of all the members.
        get_role: Whether a column is SHARED by the members, STACKED along a leading member axis, or LONG: the members'
            rows one after another.
        slots: Each member's index in a STACKED column, and in the two arrays below.
        slot_first_rows: The first row of each slot in a LONG column; None if there is no such column.
        slot_row_counts: The row count of each slot in a LONG column.
    """

    member_indices: HostArray
    table: ColumnTable
    get_role: Callable[[Column], str]
    slots: HostArray
    slot_first_rows: HostArray = NOT_COMPUTED
    slot_row_counts: HostArray = NOT_COMPUTED

    def select_members(self, members: MemberIndex) -> ShapeGroup:
        """Return the group of these members, on the same table."""
        return replace(self, member_indices=self.member_indices[members], slots=self.slots[members])

    @property
    def row_counts(self) -> HostArray:
        """Each member's row count in a LONG column."""
        return self.slot_row_counts[self.slots]

    def get_member_shape(self, column: Column, row_count: int) -> tuple[int, ...]:
        """Return the shape of `column` for a member that has `row_count` rows."""
        shape = column.raw.shape
        return {SHARED: shape, STACKED: shape[1:], LONG: (row_count, *shape[1:])}[self.get_role(column)]

    def _get_member_rows(self, column: Column, member: int) -> slice:
        role, slot = self.get_role(column), int(self.slots[member])
        if role == LONG:
            return slice(int(self.slot_first_rows[slot]), int(self.slot_first_rows[slot] + self.slot_row_counts[slot]))
        return slice(slot, slot + 1) if role == STACKED else slice(None)

    def get_member_part(self, column: Column, array: Array, member: int) -> Array:
        """Return one member's part of `array`, which is laid out like `column`."""
        role, rows = self.get_role(column), self._get_member_rows(column, member)
        return array if role == SHARED else array[rows] if role == LONG else array[rows.start, ...]

    def get_member_table(self, member: int) -> ColumnTable:
        """Return one member's data."""

        def select_part(column: Column) -> Column | Array:
            return column if self.get_role(column) == SHARED else self.get_member_part(column, column.raw, member)

        return self.table.map_columns(select_part)

    def find_non_numeric_members(self) -> HostArray:
        """Return the mask of the members that have text or objects in a column that has been read as numbers."""
        columns = [column for column in self.table.get_loaded_columns() if isinstance(column, _ConcatenatedColumn)]
        return np.isin(self.slots, [slot for column in columns for slot in column.non_numeric_parts])

    def check_member_unchanged(self, member: int) -> None:
        """Raise `InputError` if the chunks that hold one member's rows have been changed in place."""
        for column in self.table.get_loaded_columns():
            if column.is_read:
                column.check_unchanged(self._get_member_rows(column, member))


class BatchData(NamedTuple):
    """The data of all the members of a call of `fit_many`."""

    labels: HostArray
    shape_groups: list[ShapeGroup]
    get_member_table: Callable[[int], ColumnTable]  # one member's data, by its index
    separate_members: list[int]  # the members that belong to no shape group
    sources: list[ColumnTable]  # the tables that hold the caller's arrays
    check_unchanged: Callable[[int], None]  # raises InputError if that member's data have changed since `freeze`

    def freeze(self) -> None:
        """Record the current data; see `Column.freeze`."""
        for table in self.sources:
            table.freeze()


def get_named_column(table: ColumnTable, name: str) -> Column:
    """Return the column `name`, which is in angle brackets if it was passed as an array beside the data."""
    return table.get_entry(name) if name.startswith("<") else table.get_column(name, name)


def gather_shards(value: Data) -> Data:
    """Return an array or a dict of arrays, with each sharded array gathered on this host."""
    if isinstance(value, Mapping):
        return {key: gather_shards(entry) for key, entry in value.items()}
    return fetch_to_host(value) if is_sharded(value) else value


def _merge_tables(table: ColumnTable, shared: ColumnTable, extras: Mapping[str, Data]) -> ColumnTable:
    """Return `table` with the entries of `shared`, and with `extras`, which the likelihood does not see."""
    if not shared.tree and not extras:
        return table
    tree = table.tree
    if shared.tree and isinstance(shared.tree, dict):
        if not isinstance(tree, dict):
            raise InputError("With shared=, `data` must be a dict or a table, so that the likelihood gets one dict.")
        if repeated_names := shared.tree.keys() & tree.keys():
            raise InputError(f"{sorted(map(str, repeated_names))} is both in `data` and in `shared`. Rename one.")
        tree = {**tree, **shared.tree}
    extra_columns = {name: Column(name, values) for name, values in extras.items()}
    return ColumnTable(tree, table.get_entry, table.entries | shared.entries | extra_columns, table.lazy_names)


def _get_unshared_columns(table: ColumnTable, shared: ColumnTable) -> list[Column]:
    """Return the loaded columns that are not shared. The first column of a DataFrame represents all its others."""
    first_name = next(iter(table.names), None)
    if first_name is not None:
        table.get_entry(first_name)
    columns = [column for column in table.get_loaded_columns() if column.name not in shared.entries]
    return sorted(columns, key=lambda column: column.name != first_name)


def _get_shared_indexes(columns: list[Column]) -> list[tuple[Hashable, pd.Index]]:
    return [(column.name, index) for column in columns for index in column.indexes]


def _has_label_conflict(is_known: HostArray, index: pd.Index) -> HostArray:
    """Return whether rows whose labels differ from `index` must have been meant to match it.

    `is_known` marks the labels that occur in `index`, on the last axis. Integers are often mere row numbers, so they
    count only if they all occur.
    """
    return is_known.all(-1) if index.dtype.kind in "iu" else is_known.any(-1)


def _check_frame_columns_aligned(stacked_columns: list[Column], shared_columns: list[Column]) -> None:
    """Check the column labels of each DataFrame that has a row for each member: they label a member's rows."""
    sources = [(column.name, column.source) for column in stacked_columns if containers.is_pandas(column.source)]
    frame_labels = [(name, source.columns) for name, source in sources if containers.is_frame(source)]
    shared_indexes = _get_shared_indexes(shared_columns)
    for name, labels in frame_labels:
        for number, (other_name, index) in enumerate([*shared_indexes, *frame_labels]):
            if len(labels) == len(index) and not labels.equals(index):
                is_known = labels.isin(index)  # two DataFrames may overlap on purpose, as a series and its lag do
                if _has_label_conflict(is_known, index) if number < len(shared_indexes) else is_known.all():
                    raise make_alignment_error(f"{name}.columns", other_name)


def _read_stacked(table: ColumnTable, shared: ColumnTable, extras: Mapping[str, Data]) -> BatchData:
    """Read arrays that have a leading member axis."""
    lengths = {column.name: len(column.raw) for column in table.get_loaded_columns() if column.raw.ndim}
    if not lengths:
        raise InputError("fit_many needs arrays with a leading axis of members, a list of data sets, or by=.")
    if len(set(lengths.values())) > 1:
        raise InputError(
            f"Every array in `data` needs the same leading axis of members, but their lengths are {lengths}. "
            "Put what all members have in common in shared=."
        )
    member_count = next(iter(lengths.values()))

    def get_role(column: Column) -> str:
        is_stacked = column.raw.ndim > 1 if column.name in extras else column.name in lengths
        if is_stacked and len(column.raw) != member_count:
            raise InputError(f"'{column.name}' has shape {column.raw.shape}, but there are {member_count} members.")
        return STACKED if is_stacked else SHARED

    table, indices = _merge_tables(table, shared, extras), np.arange(member_count)
    group = ShapeGroup(indices, table, get_role, indices)
    indexed_columns = [column for column in table.get_loaded_columns() if column.indexes]
    stacked_columns = [column for column in indexed_columns if get_role(column) == STACKED]
    shared_columns = [column for column in indexed_columns if get_role(column) == SHARED]
    labelled_columns = [column for column in stacked_columns if containers.is_pandas(column.source)]
    check_aligned(labelled_columns)
    if any(column.name in extras for column in shared_columns):
        check_aligned(shared_columns)
    _check_frame_columns_aligned(stacked_columns, shared_columns)
    labels = labelled_columns[0].indexes[0].to_numpy(copy=True) if labelled_columns else indices
    if any(isinstance(column.source, list | tuple) for column in stacked_columns):
        return _group_tables([_get_table_with_series(group, index) for index in indices], shared)._replace(
            labels=labels
        )
    return BatchData(labels, [group], group.get_member_table, [], [table], group.check_member_unchanged)


def _get_table_with_series(group: ShapeGroup, member: int) -> ColumnTable:
    """Return one member's data, in which its item of a list of Series keeps its index."""
    table = group.get_member_table(member)
    for name, entry in group.table.entries.items():
        if isinstance(entry, Column) and isinstance(entry.source, list | tuple) and group.get_role(entry) == STACKED:
            table.entries[name] = Column(name, entry.source[member])
        table.get_entry(name)
    return table


def _is_list_of_keys(by: Data, table: ColumnTable) -> bool:
    """Return whether `by` lists arrays or column names, possibly misspelt, and not the label of each row."""
    if not isinstance(by, list | tuple) or not by:
        return False
    if all(isinstance(key, str) for key in by):
        return len(set(by)) == len(by) and table.tree is not None and not set(by).isdisjoint(table.names)
    return all(isinstance(key, str | list | tuple | range) or np.ndim(key) == 1 for key in by)


def _check_groups_aligned(column: Column, order: HostArray, group: ShapeGroup, shared: ColumnTable) -> None:
    """Check the index of the long `column` against each shared Series that is as long as some member."""
    for name, index in _get_shared_indexes(shared.get_loaded_columns()):
        starts = group.slot_first_rows[group.slot_row_counts == len(index)]
        if len(starts) and index.is_unique:
            positions = index.get_indexer(column.indexes[0])[order[starts[:, None] + np.arange(len(index))]]
            is_reordered = (positions != np.arange(len(index))).any(1)
            if (is_reordered & _has_label_conflict(positions >= 0, index)).any():
                raise make_alignment_error(column.name, name)


def _read_long(table: ColumnTable, by: Data, shared: ColumnTable, extras: Mapping[str, Data]) -> BatchData:
    """Read long data, in which `by` gives each row's member."""
    keys = [table.get_column(key, "by") for key in (by if _is_list_of_keys(by, table) else [by])]
    table = _merge_tables(table, shared, extras)
    indexed_columns = [column for column in [*keys, *_get_unshared_columns(table, shared)] if column.indexes]
    check_aligned(indexed_columns)
    codes, labels = factorize_keys(keys)
    lengths, is_sorted = np.bincount(codes), (codes[1:] >= codes[:-1]).all()
    sort_keys = codes.astype(np.uint16) if len(labels) <= 2**16 else codes  # NumPy sorts 16-bit keys by radix
    order = None if is_sorted else np.argsort(sort_keys, kind="stable")

    def get_role(column: Column) -> str:
        if column.name in shared.entries or not column.raw.ndim:
            return SHARED
        if len(column.raw) != len(codes):
            raise InputError(
                f"'{column.name}' has {len(column.raw)} rows, but there are {len(codes)} group labels. "
                "Put what all groups have in common in shared=."
            )
        return LONG

    indices, sorted_table = np.arange(len(labels)), table
    if order is not None:
        sorted_table = table.map_columns(lambda c: _ReorderedColumn(c, order) if get_role(c) == LONG else c)
    group = ShapeGroup(indices, sorted_table, get_role, indices, np.cumsum(lengths) - lengths, lengths)
    if indexed_columns and len(indexed_columns[0].indexes[0]) == len(codes) and shared.entries:
        _check_groups_aligned(indexed_columns[0], np.arange(len(codes)) if order is None else order, group, shared)

    def check_unchanged(member: int) -> None:
        if order is None:
            group.check_member_unchanged(member)
        else:  # the sorted columns are copies
            shared.check_unchanged()

    return BatchData(labels, [group], group.get_member_table, [], [table], check_unchanged)


class _Signature(NamedTuple):
    """What must be equal for data sets to share a shape group."""

    structure: str
    layouts: tuple[tuple[Hashable, tuple], ...]  # each column's name, with its role and its shape without the rows
    other_entries: tuple


def _describe_table(table: ColumnTable, shared: ColumnTable) -> tuple[int, _Signature]:
    """Return the row count and the signature of one data set."""
    columns = _get_unshared_columns(table, shared)
    check_aligned([*columns, *shared.get_loaded_columns()])
    shapes = {column.name: getattr(column.source, "shape", None) or column.raw.shape for column in columns}
    row_count = next((shape[0] for shape in shapes.values() if shape), 0)
    layouts = [
        (name, (LONG, *shape[1:]) if shape[:1] == (row_count,) else (STACKED, *shape)) for name, shape in shapes.items()
    ]
    other_entries = [
        (name, (type(entry), entry) if isinstance(entry, int | str) else id(entry))
        for name, entry in table.entries.items()
        if not isinstance(entry, Column)
    ]
    return row_count, _Signature(repr(table.tree), tuple(layouts), tuple(other_entries))


def _concatenate_tables(
    tables: list[ColumnTable], row_counts: dict[int, int], signature: _Signature, shared: ColumnTable
) -> ShapeGroup:
    """Return the group of the members in `row_counts`, which maps an index in `tables` to its row count."""
    parts, layouts = [tables[index] for index in row_counts], dict(signature.layouts)

    def get_role(column: Column) -> str:
        return SHARED if column.name in shared.entries else layouts.get(column.name, (LONG,))[0]

    def load_entry(name: Hashable) -> Data:
        entry = parts[0].get_entry(name)
        if not isinstance(entry, Column) or get_role(entry) == SHARED:
            return entry
        join: Callable = np.concatenate if get_role(entry) == LONG else np.stack
        return _ConcatenatedColumn(name, [part.get_entry(name) for part in parts], join)

    table, lengths = ColumnTable(parts[0].tree, load_entry), np.array([*row_counts.values()])
    first = np.cumsum(lengths) - lengths
    return ShapeGroup(np.array([*row_counts]), table, get_role, np.arange(len(parts)), first, lengths)


def _group_tables(tables: list[ColumnTable], shared: ColumnTable) -> BatchData:
    """Sort one table for each member into shape groups. An invalid member is left to the checks of `fit`."""
    separate_members = []
    row_counts_by_signature: dict[_Signature, dict[int, int]] = {}
    for index, table in enumerate(tables):
        try:
            row_count, signature = _describe_table(table, shared)
        except InputError:
            row_count = 0
        if row_count:
            row_counts_by_signature.setdefault(signature, {})[index] = row_count
        else:
            separate_members.append(index)
    groups = [
        _concatenate_tables(tables, row_counts, signature, shared)
        for signature, row_counts in row_counts_by_signature.items()
    ]

    def check_unchanged(member: int) -> None:
        tables[member].check_unchanged()

    return BatchData(np.arange(len(tables)), groups, tables.__getitem__, separate_members, tables, check_unchanged)


def _split_extra(name: str, values: Data, member_count: int) -> Sequence[Data]:
    """Return weights or cluster ids for each data set of a list, from an array for each or one vector for all."""
    if containers.is_frame(values):
        values = containers.convert_to_numpy(values)
    if not np.ndim(next(iter(values), 0)):
        return [values] * member_count
    if len(values) != member_count:
        raise InputError(f"With a list of data sets, {name} is a column name or a list with an array for each.")
    return list(values)


def _read_member(data: Data) -> ColumnTable:
    if isinstance(data, Mapping):  # a float that differs between members must be an input, or each would compile
        data = {key: np.array(v) if isinstance(v, float | np.floating) else v for key, v in data.items()}
    return read_data(data)


def _read_list(data: Sequence[Data], shared: ColumnTable, extras: Mapping[str, Data]) -> BatchData:
    """Read a list of data sets."""
    extras = {name: _split_extra(name, values, len(data)) for name, values in extras.items()}
    tables = [
        _merge_tables(_read_member(member), shared, {name: values[index] for name, values in extras.items()})
        for index, member in enumerate(data)
    ]
    return _group_tables(tables, shared)


def _read_stacked_data(data: Data) -> ColumnTable:
    """Return the table of stacked data. A DataFrame of numbers is one matrix, with a row for each member."""
    if containers.is_pandas(data) and containers.is_frame(data) and all(t.kind in "biuf" for t in data.dtypes):
        entries: dict[Hashable, Column] = {SINGLE_COLUMN_NAME: Column(SINGLE_COLUMN_NAME, data)}
        return ColumnTable(None, entries.__getitem__, entries)
    return read_data(data)


def read_batch_data(data: Data, by: Data, shared: Mapping | None, extras: Mapping[str, Data]) -> BatchData:
    """Return the members of `fit_many`. `extras` are further arrays, such as weights, to split like `data`."""
    if shared is not None and not isinstance(shared, Mapping):
        raise InputError("shared= must be a dict of the entries that every member sees.")
    shared_table = read_data(gather_shards(shared or {}))
    data, by, extras = gather_shards(data), gather_shards(by), gather_shards(extras)
    if by is not None:
        batch = _read_long(read_data(data), by, shared_table, extras)
    elif isinstance(data, list | tuple) and not hasattr(data, "_fields"):
        batch = _read_list(data, shared_table, extras)
    else:
        batch = _read_stacked(_read_stacked_data(data), shared_table, extras)
    if not len(batch.labels):
        raise InputError("There are no members: the data are empty.")
    return batch
