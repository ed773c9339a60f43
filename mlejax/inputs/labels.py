"""Labels of any type as the integer codes 0, 1, 2, ... in their sorted order."""

from collections.abc import Hashable, Sequence

import numpy as np

from mlejax.core.errors import InputError
from mlejax.core.types import Array, HostArray
from mlejax.inputs.columns import Column, fetch_to_host
from mlejax.inputs.containers import get_time_zone, is_null

type CodesAndLabels = tuple[HostArray, HostArray]

_MAX_RANGE_PER_ROW = 4  # integers with a range up to this multiple of the row count are coded by a lookup table
_MIN_ROW_COUNT = 1000  # below this, sorting is as fast as a lookup table or a hash


def _factorize_by_sorting(array: HostArray) -> CodesAndLabels:
    labels, codes = np.unique(array, return_inverse=True)
    return codes, labels


def _factorize_integers(array: HostArray) -> CodesAndLabels:
    minimum, maximum = int(array.min()), int(array.max())
    if maximum - minimum > _MAX_RANGE_PER_ROW * len(array) + _MIN_ROW_COUNT or maximum >= 2**63:
        return _factorize_by_sorting(array)
    offsets = array.astype(np.int64, copy=False) - minimum
    is_present = np.zeros(maximum - minimum + 1, bool)
    is_present[offsets] = True
    codes = offsets if is_present.all() else (is_present.cumsum() - 1)[offsets]
    return codes, (np.flatnonzero(is_present) + minimum).astype(array.dtype)


def _factorize_floats(array: HostArray) -> CodesAndLabels:
    if float(abs(array).max()) < 2**62 and ((integers := array.astype(np.int64)) == array).all():
        codes, labels = _factorize_integers(integers)
        return codes, labels.astype(array.dtype)
    return _factorize_by_sorting(array)


def _factorize_text(array: HostArray) -> CodesAndLabels:
    """Group by a hash, since integers sort much faster than text, and then verify the groups."""
    if len(array) < _MIN_ROW_COUNT:
        return _factorize_by_sorting(array)
    characters = np.ascontiguousarray(array).view("u4" if array.dtype.kind == "U" else "u1").reshape(len(array), -1)
    multipliers = np.random.default_rng(0).integers(2**62, size=characters.shape[1], dtype=np.uint64)
    groups, hashes = _factorize_by_sorting(np.einsum("ij,j->i", characters, multipliers, dtype=np.uint64))
    example_rows = np.empty(len(hashes), np.intp)
    example_rows[groups] = np.arange(len(array))
    if not np.array_equal(characters[example_rows].take(groups, 0), characters):
        return _factorize_by_sorting(array)
    ranks, labels = _factorize_by_sorting(array[example_rows])
    return ranks[groups], labels


def _sort_labels(labels: list) -> list:
    try:
        return sorted(labels)
    except TypeError:  # the types are mixed
        return sorted(labels, key=lambda label: (type(label).__name__, repr(label)))


def _factorize_objects(array: HostArray) -> CodesAndLabels:
    items = array.tolist()
    first_row_by_label: dict[Hashable, int] = {}
    try:
        first_rows = np.fromiter(map(first_row_by_label.setdefault, items, range(len(items))), np.intp, len(items))
    except TypeError as error:
        raise InputError(f"Labels must be single values such as numbers, text or dates: {error}.") from error
    labels = _sort_labels([label for label in first_row_by_label if type(label) is str or not is_null(label)])
    ranks = np.full(len(items), -1)
    ranks[[first_row_by_label[label] for label in labels]] = np.arange(len(labels))
    return ranks[first_rows], np.fromiter(labels, object, len(labels))


def factorize(labels: Array) -> CodesAndLabels:
    """Return the code of each entry of a vector, -1 for a null, and the sorted distinct labels that the codes index."""
    array = fetch_to_host(labels)
    kind = array.dtype.kind
    if not len(array):
        return np.zeros(0, np.intp), array
    if kind in "fmM" and (null_mask := np.isnan(array)).any():
        codes = np.full(len(array), -1)
        codes[~null_mask], distinct = factorize(array[~null_mask])
        return codes, distinct
    if kind in "mM":
        codes, distinct = _factorize_integers(array.astype(np.int64))
        return codes, distinct.astype(array.dtype)
    if kind in "biu":
        return _factorize_integers(array)
    if kind == "f":
        return _factorize_floats(array)
    return _factorize_text(array) if kind in "US" else _factorize_objects(array)


def _factorize_key(key: Column, row_count: int) -> CodesAndLabels:
    if key.raw.shape != (row_count,):
        raise InputError(f"by= needs one label for each row, but '{key.name}' has shape {key.raw.shape}.")
    codes, labels = factorize(key.raw)
    if (codes < 0).any():
        raise InputError(
            f"The group label '{key.name}' is missing in row {codes.argmin()}. Fill it in or drop the row."
        )
    if labels.dtype.kind == "M" and (time_zone := get_time_zone(key.source)):
        import pandas as pd  # Python's datetime cannot distinguish the two occurrences of a repeated hour

        labels = pd.DatetimeIndex(labels, tz="UTC").tz_convert(time_zone).to_numpy(object)
    return codes, labels


def factorize_keys(keys: Sequence[Column]) -> CodesAndLabels:
    """Return each row's group code and the sorted group labels, which are tuples if there are several `keys`."""
    row_count = len(keys[0].raw) if keys[0].raw.ndim else 0
    parts = [_factorize_key(key, row_count) for key in keys]
    if len(parts) == 1:
        return parts[0]
    codes = np.zeros(row_count, int)
    for key_codes, key_labels in parts:
        codes, _ = factorize(codes * len(key_labels) + key_codes)
    example_rows = np.empty(codes.max(initial=-1) + 1, np.intp)
    example_rows[codes] = np.arange(row_count)
    columns = [key_labels[key_codes[example_rows]] for key_codes, key_labels in parts]
    items = [list(column) if column.dtype.kind in "mM" else column.tolist() for column in columns]
    return codes, np.fromiter(zip(*items, strict=True), object, len(example_rows))
