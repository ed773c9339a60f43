"""Frequency and sampling weights."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from mlejax.core.errors import InputError
from mlejax.core.types import NOT_COMPUTED, Array, Data, HostArray
from mlejax.inputs.columns import Column, fetch_to_host
from mlejax.inputs.table import ColumnTable


class Weights(NamedTuple):
    """The weight of each contribution."""

    values: HostArray = NOT_COMPUTED  # None for equal weights; 0 for a dropped row
    sampling: bool = False  # whether they are `prob_weights`
    dropped: HostArray = NOT_COMPUTED  # the mask of rows dropped for a missing value, or None
    is_explicit: bool = False  # whether the user passed weights

    @property
    def kind(self) -> str:
        """One of "sampling", "frequency" and "none"."""
        return "sampling" if self.sampling else "frequency" if self.is_explicit else "none"

    @property
    def scale(self) -> float:
        """The divisor of sampling weights during the fit, so that a decrease of 0.5 is about one standard error."""
        return float(self.values.sum() / np.count_nonzero(self.values)) if self.sampling else 1.0

    def count_observations(self, contribution_count: int) -> float:
        """Return `nobs`: the sum of frequency weights, or else the number of contributions with a positive weight."""
        if self.values is None:
            return contribution_count
        total = float(np.count_nonzero(self.values) if self.sampling else self.values.sum())
        return int(total) if total.is_integer() else total

    def drop_rows(self, row_mask: HostArray) -> Weights:
        """Return the weights with the rows in `row_mask` set to 0 and recorded as `dropped`."""
        values = np.where(row_mask, 0.0, 1.0 if self.values is None else self.values)
        return self._replace(values=values, dropped=row_mask)


def get_weight_column(table: ColumnTable, freq_weights: Data, prob_weights: Data) -> Column | None:
    """Return the column of whichever of `freq_weights` and `prob_weights` is not None."""
    if freq_weights is not None and prob_weights is not None:
        raise InputError("Pass freq_weights or prob_weights, not both.")
    if freq_weights is not None:
        return table.get_column(freq_weights, "freq_weights")
    return None if prob_weights is None else table.get_column(prob_weights, "prob_weights")


def check_length(column: Column, contribution_count: int, description: str) -> None:
    """Raise `InputError` unless `column`, which holds `description`, has one entry for each contribution."""
    if column.raw.shape != (contribution_count,):
        raise InputError(
            f"The {description} '{column.name}' have shape {column.raw.shape}, but the likelihood returns "
            f"{contribution_count} contributions. Pass one for each contribution."
        )


def make_weight_error(name: Hashable, value: float | Array, row: int) -> InputError:
    """Return the error for an invalid weight."""
    return InputError(
        f"The weight '{name}' is {value} in row {row}. Weights must be finite, and neither negative nor missing; "
        "a weight of 0 excludes a row."
    )


def read_weights(column: Column | None, contribution_count: int, sampling: bool, drop: bool) -> Weights:
    """Return the validated weights in `column`. With `drop`, a row whose weight is missing is dropped."""
    if column is None:
        return Weights()
    check_length(column, contribution_count, "weights")
    values = fetch_to_host(column.values).astype(float)
    missing_mask = np.isnan(values)
    invalid_mask = (values < 0) | np.isinf(values) | (missing_mask & (not drop))
    if invalid_mask.any():
        row = int(invalid_mask.argmax())
        raise make_weight_error(column.name, values[row], row)
    weights = Weights(values, sampling, is_explicit=True)
    return weights.drop_rows(missing_mask) if missing_mask.any() else weights
