"""Checks that pandas objects with different indexes are never paired by position."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING

from mlejax.core.errors import InputError
from mlejax.inputs.columns import Column

if TYPE_CHECKING:
    import pandas as pd


def make_alignment_error(name: Hashable, other_name: Hashable) -> InputError:
    """Return the error for two entries of the data whose labels differ."""
    subject = f"The Series in '{name}'" if name == other_name else f"'{name}' and '{other_name}'"
    return InputError(
        f"{subject} have different indexes, so their rows may not match. Align them by label, with `.reindex` or "
        "in one DataFrame, or pass `.to_numpy()` to pair them by position."
    )


def check_aligned(columns: Iterable[Column]) -> None:
    """Raise `InputError` if two of `columns` have pandas indexes that are of the same length and differ.

    Columns of two nested tables that have no label in common are separate samples, and are accepted.
    """
    first_by_table: dict[int, dict[str | None, tuple[Column, pd.Index]]] = {}
    for column in columns:
        for index in column.indexes:
            firsts = first_by_table.setdefault(len(index), {})
            for table_name, (other, other_index) in firsts.items():
                is_other_table = table_name != column.table_name and None not in (table_name, column.table_name)
                if not index.equals(other_index) and (not is_other_table or index.isin(other_index).any()):
                    raise make_alignment_error(column.name, other.name)
            firsts.setdefault(column.table_name, (column, index))
