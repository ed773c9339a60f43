"""`ColumnTable`: the user's data as named columns, whatever container they came in."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from mlejax.core.errors import InputError
from mlejax.core.types import Array, Data, HostArray
from mlejax.inputs import containers
from mlejax.inputs.columns import Column, fetch_to_host, is_sharded
from mlejax.inputs.lazy_dict import LazyColumnDict, UnknownColumnError

SINGLE_COLUMN_NAME = "data"  # the name of the one column when the data are a single array


@dataclass(frozen=True)
class TupleNode:
    """A tuple in a table's structure. A plain tuple would be a column name, as in a pandas MultiIndex."""

    tuple_type: type
    children: tuple[Node, ...]


type Node = dict[Hashable, Node] | TupleNode | Hashable  # a leaf is the name of an entry


def _iterate_names(node: Node) -> Iterator[Hashable]:
    for child in node.values() if isinstance(node, dict) else node.children if isinstance(node, TupleNode) else ():
        if isinstance(child, dict | TupleNode):
            yield from _iterate_names(child)
        else:
            yield child


@dataclass(frozen=True, eq=False)
class ColumnTable:
    """Named entries: columns, and other values such as scalars, which pass through unchanged.

    Attributes:
        tree: The structure that a likelihood sees, with entry names such as "outer.inner" or "data[0].y" as its
            leaves; None if the data are a single array.
        load_entry: The function from a name to its entry.
        entries: The entries loaded so far: all those of a dict, and the columns of a DataFrame that were read.
        lazy_names: The columns that are loaded on demand from memory that the caller can still modify.
    """

    tree: Node | None
    load_entry: Callable[[Hashable], Data]
    entries: dict[Hashable, Data] = field(default_factory=dict)
    lazy_names: tuple[Hashable, ...] = ()

    @cached_property
    def names(self) -> list[Hashable]:
        """The name of every entry."""
        return [SINGLE_COLUMN_NAME] if self.tree is None else list(_iterate_names(self.tree))

    def get_entry(self, name: Hashable) -> Data:
        """Return the `Column` or other value called `name`."""
        if name not in self.entries:
            self.entries[name] = self.load_entry(name)
        return self.entries[name]

    def get_column(self, reference: Data, default_name: str) -> Column:
        """Return the column that `reference` names, or the array `reference` as a column called `default_name`."""
        if isinstance(reference, Column):
            return reference
        if not isinstance(reference, str):
            return Column(default_name, reference)
        if self.tree is None or reference not in self.names:
            raise UnknownColumnError(reference, () if self.tree is None else self.names)
        entry = self.get_entry(reference)
        return entry if isinstance(entry, Column) else Column(reference, entry)

    def get_loaded_columns(self) -> list[Column]:
        """Return the columns among `entries`."""
        return [entry for entry in list(self.entries.values()) if isinstance(entry, Column)]

    def build_data(self, convert: Callable[[Column], Data]) -> Data:
        """Return the data as a likelihood sees them, with `convert` applied to each column when it is read."""

        def build_node(node: Node) -> Data:
            if isinstance(node, dict):
                return LazyColumnDict(node, lambda key: build_node(node[key]))
            if isinstance(node, TupleNode):
                return getattr(node.tuple_type, "_make", tuple)(map(build_node, node.children))
            return convert(entry) if isinstance(entry := self.get_entry(node), Column) else entry

        return build_node(SINGLE_COLUMN_NAME if self.tree is None else self.tree)

    def build_numpy_data(self, row_mask: HostArray | None = None) -> Data:
        """Return the data as read-only NumPy arrays, with only the rows in `row_mask` if it is given."""

        def convert(column: Column) -> Array:
            if is_sharded(column.values):
                return column.widen_values()
            values = fetch_to_host(column.widen_values())
            values = values[row_mask] if row_mask is not None and values.shape[:1] == row_mask.shape else values.view()
            values.flags.writeable = False
            return values

        return self.build_data(convert)

    def map_columns(self, function: Callable[[Column], Column | Array]) -> ColumnTable:
        """Return the table in which each column is replaced by `function(column)` when it is first read."""

        def load_entry(name: Hashable) -> Data:
            entry = self.get_entry(name)
            if not isinstance(entry, Column):
                return entry
            return result if isinstance(result := function(entry), Column) else Column(name, result)

        return ColumnTable(self.tree, load_entry)

    def freeze(self) -> None:
        """Record the current data, also of columns that only later inference may read; see `Column.freeze`."""
        for name in self.lazy_names:
            with suppress(InputError):  # a repeated name is an error only when it is read
                self.get_entry(name)
        for column in self.get_loaded_columns():
            column.freeze()

    def check_unchanged(self) -> None:
        """Raise `InputError` if a column has been changed in place since `freeze`."""
        for column in self.get_loaded_columns():
            column.check_unchanged()


def _is_column(value: Data) -> bool:
    if isinstance(value, list | tuple):
        return not (value and callable(value[0]))
    return isinstance(value, range) or containers.is_array(value)


def _is_table(value: Data) -> bool:
    return isinstance(value, Mapping) or containers.is_frame(value) or _is_record_array(value)


def _is_record_array(value: Data) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.names is not None


def _is_tuple_of_entries(value: Data, is_root: bool) -> bool:
    """Return whether `value` is a tuple of tables or arrays. Inside a dict, arrays of one shape form a matrix."""
    if not isinstance(value, tuple):
        return False
    if hasattr(value, "_fields") or any(map(_is_table, value[:1] + value[-1:])):
        return True
    shapes = {np.shape(item) for item in value} if value and containers.is_array(value[0]) else set()
    return len(shapes) > 1 or (is_root and any(shapes))


class _TableReader:
    """Collects the entries of nested containers under flat names."""

    def __init__(self, has_nested_frames: bool) -> None:
        self._has_nested_frames = has_nested_frames
        self._entries: dict[Hashable, Data] = {}
        self._loaders: dict[Hashable, Callable[[], Column]] = {}
        self._lazy_names: list[Hashable] = []

    def read_table(self, data: Data) -> ColumnTable:
        """Return the table of `data`."""
        if _is_table(data) or _is_tuple_of_entries(data, is_root=True):
            tree = self._read_container(data, None)
        elif _is_column(data):
            tree, self._entries[SINGLE_COLUMN_NAME] = None, Column(SINGLE_COLUMN_NAME, data)
        else:
            raise InputError(f"`data` is a {type(data).__name__}; pass a dict of arrays, an array or a table.")
        loaders = self._loaders
        return ColumnTable(tree, lambda name: loaders[name](), self._entries, tuple(self._lazy_names))

    def _read_container(self, data: Data, table_name: str | None) -> Node:
        if containers.is_frame(data):
            return self._read_frame(data, table_name)
        if isinstance(data, tuple):
            names = [self._make_name(key, table_name) for key in getattr(data, "_fields", ())]
            names = names or [f"{table_name or SINGLE_COLUMN_NAME}[{index}]" for index in range(len(data))]
            children = (self._read_entry(name, item, table_name, True) for name, item in zip(names, data, strict=True))
            return TupleNode(type(data), tuple(children))
        return {
            key: self._read_entry(self._make_name(key, table_name), data[key], table_name, self._has_nested_frames)
            for key in (data.dtype.names if _is_record_array(data) else data)
        }

    @staticmethod
    def _make_name(key: Hashable, table_name: str | None) -> Hashable:
        return key if table_name is None else f"{table_name}.{key}"

    def _check_unique(self, name: Hashable) -> None:
        if name in self._entries or name in self._loaders:
            raise InputError(f"Two entries of the data are both called '{name}'. Rename one.")

    def _read_entry(self, name: Hashable, value: Data, table_name: str | None, is_frame_nested: bool) -> Node:
        is_plain_array = type(value) is np.ndarray and value.dtype.names is None
        if is_plain_array or (containers.is_frame(value) and not is_frame_nested):
            value = Column(name, value, table_name)
        elif _is_table(value) or _is_tuple_of_entries(value, is_root=False):
            return self._read_container(value, str(name))
        elif hasattr(value, "toarray"):
            raise InputError(f"'{name}' is a sparse matrix. Pass `.toarray()`, or index the effects by integer codes.")
        elif _is_column(value):
            value = Column(name, value, table_name)
        self._check_unique(name)
        self._entries[name] = value.item() if isinstance(value, np.generic) else value
        return name

    def _read_frame(self, frame: Data, table_name: str | None) -> Node:
        is_copied = containers.is_pandas(frame) and 8 * frame.size <= containers.MAX_COPY_BYTES
        keys, get_source = containers.open_frame(frame.copy() if is_copied else containers.take_snapshot(frame))
        tree = {key: self._make_name(key, table_name) for key in keys}

        def load_column(key: Hashable) -> Column:
            if len(tree) < len(keys) and (count := keys.count(key)) > 1:
                raise InputError(f"The table has {count} columns named {key!r}. Rename or drop all but one.")
            return Column(tree[key], get_source(key), table_name)

        for key, name in tree.items():
            self._check_unique(name)
            self._loaders[name] = partial(load_column, key)
        self._lazy_names += () if is_copied else tree.values()
        return {**tree}


def read_data(data: Data) -> ColumnTable:
    """Return the table of `data`: a dict, a DataFrame, an array, or a tuple of them. No column is converted yet."""
    return data if isinstance(data, ColumnTable) else _TableReader(has_nested_frames=False).read_table(data)


def _has_frame_entry(data: Data) -> bool:
    if not isinstance(data, Mapping):
        return False
    return any(containers.is_frame(entry) or _has_frame_entry(entry) for entry in data.values())


def call_with_table[Result](function: Callable[[ColumnTable], Result], data: Data) -> Result:
    """Return `function(read_data(data))`, where `function` runs the user's code on the table.

    A DataFrame inside a dict is a matrix, as in `d["x"] @ beta`. If the user's code cannot use it as one, as in
    `d["control"]["y"]`, then `function` is called again with such DataFrames as nested tables.
    """
    try:
        return function(read_data(data))
    except (InputError, IndexError) as error:
        is_misuse = isinstance(error, containers.NonNumericError | IndexError) or isinstance(error.__cause__, TypeError)
        if not (is_misuse and _has_frame_entry(data)):
            raise
        matrix_error = error
    try:
        return function(_TableReader(has_nested_frames=True).read_table(data))
    except InputError as error:
        raise InputError(
            f"The DataFrames inside `data` can be used neither as matrices nor as tables.\n"
            f"As matrices: {matrix_error}\nAs tables: {error}"
        ) from error
