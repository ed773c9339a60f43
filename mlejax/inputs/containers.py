"""Conversion of NumPy, pandas, polars, Arrow and Python containers to NumPy arrays.

pandas, polars and Arrow are optional, so their objects are recognised by attribute.
"""

import decimal
import numbers
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import jax
import numpy as np

from mlejax.core.errors import InputError
from mlejax.core.types import Data, HostArray

MAX_COPY_BYTES = 2**20  # data up to this size are copied, which takes less time than a fit; larger data are hashed
_MAX_EXACT_INTEGER = 2**53  # float64 rounds larger integers
_NUMBER_TYPES = (numbers.Real, np.bool_, decimal.Decimal)
_NULL_TYPE_NAMES = ("NoneType", "NAType", "NaTType", "MaskedConstant")


def is_pandas(source: object) -> bool:
    """Return whether `source` is a pandas Series or DataFrame."""
    return hasattr(source, "iloc")


def is_frame(source: object) -> bool:
    """Return whether `source` is a table with named columns."""
    return hasattr(type(source), "columns")


def is_array(source: object) -> bool:
    """Return whether `source` is an array, series or table of any library."""
    return hasattr(source, "__array__") and not isinstance(source, np.generic)


def is_null(value: object) -> bool:
    """Return whether the scalar `value` is None, NaN, NaT, `pandas.NA` or `numpy.ma.masked`."""
    return type(value).__name__ in _NULL_TYPE_NAMES or bool(value != value)


def take_snapshot(source: Data) -> Data:
    """Return a copy of a table, series or list that its own methods cannot modify. Buffers may still be shared."""
    if isinstance(source, np.ndarray):
        return source
    if is_pandas(source):
        return source.copy(deep=False)  # pandas copies on write
    if isinstance(source, list):
        return list(source)
    return source.clone() if hasattr(source, "clone") and not isinstance(source, jax.Array) else source


def get_shared_buffers(source: Data) -> list[HostArray]:
    """Return zero-copy views of `source`, whose memory may belong to a NumPy array that the caller can modify."""
    if isinstance(source, list | tuple):
        return [*chain.from_iterable(map(get_shared_buffers, source))] if source and is_array(source[0]) else []
    if hasattr(source, "num_chunks"):
        return get_shared_buffers(source.chunks)
    if isinstance(source, np.ma.MaskedArray):
        return [np.asarray(source), np.ma.getmaskarray(source)]
    if "128" not in _get_type_name(source):
        with suppress(ValueError, RuntimeError, TypeError):  # the conversion would copy, or is impossible
            return [np.asarray(source, copy=False)]
    return []


def open_frame(frame: Data) -> tuple[list[Hashable], Callable[[Hashable], Data]]:
    """Return the column names of a table, which may repeat, and a function from a name to its column."""
    if is_pandas(frame):
        return list(frame.columns), frame.__getitem__
    if hasattr(frame, "num_columns"):
        return frame.column_names, lambda name: _get_arrow_column(frame, name)
    import narwhals as nw

    try:
        wrapped = nw.from_native(frame, eager_only=True)
    except (TypeError, ValueError) as error:
        raise InputError(f"The table cannot be read; call collect() on a lazy table first. {error}") from error
    return list(wrapped.columns), lambda name: wrapped.get_column(str(name)).to_native()


def _get_arrow_column(table: Data, name: Hashable) -> Data:
    column = table[name]
    if hasattr(column.type, "ordered") and table.schema.pandas_metadata:  # pandas declared the category order
        import pyarrow as pa

        return column.cast(pa.dictionary(column.type.index_type, column.type.value_type, ordered=True))
    return column


def _get_dtype(source: Data) -> Any:
    return source.dtype if hasattr(source, "dtype") else getattr(source, "type", None)


def _get_type_name(source: Data) -> str:
    dtype = _get_dtype(source)
    return dtype.type.__name__ if isinstance(dtype, np.dtype) else str(dtype).lower()


def is_categorical(source: Data) -> bool:
    """Return whether `source` has a categorical, enum or dictionary type."""
    return _get_type_name(source).startswith(("categor", "enum", "dictionary"))


def get_declared_categories(source: Data) -> list | None:
    """Return the categories of `source` in their declared order, or None if their order is arbitrary."""
    type_name = _get_type_name(source)
    if type_name == "category" or type_name.startswith("enum"):
        return list(source.dtype.categories)
    if type_name.startswith("dictionary") and "ordered=1" in type_name:
        import pyarrow as pa

        return pa.chunked_array(source).combine_chunks().dictionary.to_pylist()
    return None


def get_time_zone(source: Data) -> str | None:
    """Return the time zone of a polars or Arrow column, which NumPy represents in UTC."""
    dtype = _get_dtype(source)
    dtype = getattr(dtype, "value_type", dtype)  # of a dictionary
    return getattr(dtype, "time_zone", None) or getattr(dtype, "tz", None)


def is_cast_to_float(source: Data, array: HostArray) -> bool:
    """Return whether `array` is floating only because the integers or categories of `source` include a null."""
    type_name = _get_type_name(source)
    return array.dtype.kind == "f" and "float" not in type_name and "double" not in type_name and type_name != "none"


def convert_to_objects(source: Data) -> HostArray:
    """Return the entries of a series or masked array as Python objects, so that no integer is rounded."""
    method_name = next(name for name in ("to_pylist", "to_list", "tolist") if hasattr(source, name))
    return np.array(getattr(source, method_name)(), object)


def _has_large_values(array: HostArray) -> bool:
    return bool((array >= _MAX_EXACT_INTEGER).any() or (array <= -_MAX_EXACT_INTEGER).any())


def _convert_entries_to_objects(array: HostArray) -> HostArray:
    if array.dtype.kind in "mM":  # `astype` would turn nanoseconds into plain integers
        return np.fromiter(array.flat, object, array.size).reshape(array.shape)
    return array.astype(object)


def join_arrays(arrays: Sequence[HostArray], join: Callable[[Sequence[HostArray]], HostArray]) -> HostArray:
    """Return `join(arrays)`, as objects where NumPy's type promotion would round an integer or turn it into text."""
    kinds = {array.dtype.kind for array in arrays}
    integer_arrays = (array for array in arrays if array.dtype.kind in "iu")
    if len(kinds) == 1 or (kinds <= set("biuf") and not any(map(_has_large_values, integer_arrays))):
        return join(arrays)
    return join([*map(_convert_entries_to_objects, arrays)])


def _is_row(item: object) -> bool:
    return isinstance(item, list | tuple) or (is_array(item) and item is not np.ma.masked)


def _convert_sequence(items: Sequence) -> HostArray:
    leaves, types = items, set(map(type, items))
    while types and types <= {list, tuple}:
        leaves = [*chain.from_iterable(leaves)]
        types = set(map(type, leaves))
    if all(
        kind is np.ndarray or issubclass(kind, int | float | np.number | np.bool_ | np.datetime64) for kind in types
    ):
        array = np.asarray(items)
        is_rounded = array.dtype.kind == "f" and types != {float} and _has_large_values(array)
        return np.array(items, object) if is_rounded else array
    if not any(map(_is_row, items)):
        return np.fromiter((None if item is np.ma.masked else item for item in items), object, len(items))
    rows = [convert_to_numpy(item) if _is_row(item) or not is_null(item) else None for item in items]
    null_row = np.full(next(row.shape for row in rows if row is not None), np.nan)
    return join_arrays([null_row if row is None else row for row in rows], np.stack)


def _convert_frame(frame: Data) -> HostArray:
    if is_pandas(frame):
        dtypes = set(frame.dtypes)
        if len(dtypes) < 2 and all(isinstance(dtype, np.dtype) for dtype in dtypes):
            return np.asarray(frame)
        columns = [column for _, column in frame.items()]
    else:
        names, get_column = open_frame(frame)
        columns = frame.columns if hasattr(frame, "num_columns") else [*map(get_column, names)]
    return np.moveaxis(join_arrays([*map(convert_to_numpy, columns)], np.stack), 0, 1)


def _has_row_items(array: HostArray) -> bool:
    """Return whether the first entry of an object vector that is not null is a list or an array."""
    for item in array if array.dtype.kind == "O" and array.ndim == 1 else ():
        if (is_row := _is_row(item)) or not is_null(item):
            return is_row and not isinstance(item, tuple)
    return False


def convert_to_numpy(source: Data) -> HostArray:
    """Return `source` as an array of any type, without a copy where possible. No value is rounded, and no null lost.

    Raises:
        ValueError: The rows differ in length.
    """
    if type(source) is np.ndarray and not source.dtype.hasobject:
        return source.view()  # which the caller cannot reshape
    if isinstance(source, list | tuple):
        return _convert_sequence(source)
    if is_frame(source):
        return _convert_frame(source)
    if isinstance(source, np.ma.MaskedArray) and np.ma.is_masked(source):
        array = np.where(source.mask, np.nan if source.dtype.kind in "iuf" else np.array(None), source.data)
    elif "int128" in _get_type_name(source):  # NumPy has no such type
        return _convert_sequence(source.to_list())
    elif hasattr(source, "combine_chunks") and source.null_count:
        array = np.asarray(source.combine_chunks())  # a chunked dictionary would give a category for each null
    else:
        array = np.asarray(source)
    if array.dtype.kind == "f" and is_cast_to_float(source, array) and _has_large_values(array):
        return convert_to_objects(source)
    return _convert_sequence(array.tolist()) if _has_row_items(array) else array


class NonNumericError(InputError):
    """A column that is read as numbers holds something else."""


def make_non_numeric_error(name: Hashable, content: str) -> NonNumericError:
    """Return the error for the column `name`, which holds `content` and not numbers."""
    return NonNumericError(
        f"Column '{name}' holds {content}, and a likelihood reads only numbers. "
        "Convert it first: categories to integer codes or dummy columns, dates to days."
    )


def convert_objects_to_numbers(array: HostArray, name: Hashable) -> HostArray:
    """Return the object array of the column `name` as numbers, with NaN for each null."""
    items = array.ravel().tolist()
    other_types = {
        kind for kind in set(map(type, items)) if not issubclass(kind, _NUMBER_TYPES) or kind is np.timedelta64
    }
    for index, item in enumerate(items) if other_types else ():
        if type(item) in other_types:
            if _is_row(item) or not is_null(item):
                row = index * len(array) // array.size if array.ndim else 0
                content = "text" if isinstance(item, str) else "objects"
                raise make_non_numeric_error(name, f"{content} ({item!r} in row {row})")
            items[index] = np.nan
    values = np.array(items).reshape(array.shape)
    try:
        return values.astype(float) if values.dtype.kind in "Ou" else values
    except OverflowError as error:
        raise make_non_numeric_error(name, "an integer beyond the range of float64") from error
