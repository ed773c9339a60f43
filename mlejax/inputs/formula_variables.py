"""The arrays of `mle.design` as functions of the table's variables, for marginal effects through a formula."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from mlejax.core.errors import InputError
from mlejax.core.types import Data, HostArray
from mlejax.inputs.columns import Column, fetch_to_host
from mlejax.inputs.containers import NonNumericError
from mlejax.inputs.origins import DesignOrigin
from mlejax.inputs.table import ColumnTable

if TYPE_CHECKING:
    from mlejax.inputs.formula_encoder import FormulaEncoder

type Origin = DesignOrigin[FormulaEncoder]
type Overrides = Mapping[str, Data]  # for each variable, one value or label for all rows, or a vector

_RELATIVE_STEP = 1e-5  # about the cube root of the machine epsilon, which is best for a second-order difference
_ERROR_RATIO = 100  # a one-sided difference is discarded if its error estimate exceeds the best by this factor
_NEGLIGIBLE_ERROR = 1e-9  # relative to the slope; error estimates below it count as equal
_MAX_ERROR = 1e-2  # relative to the slope or its typical size; a larger estimate means a jump or an infinite slope


def _differentiate_numerically(
    function: Callable[[HostArray], HostArray], x: HostArray, x_scale: float, column_scales: HostArray
) -> HostArray:
    """Return the derivative of each row of `function(x)` in that row's entry of `x`, or NaN where there is none.

    Second-order differences are taken on either side, each with the better of a step relative to `x_scale` and one
    relative to `x`, and are averaged if both are accurate. So `I(age > 40)` has slope 0 at 40, a kink has the mean of
    its two slopes, and `log(x)` is accurate near 0. `function` must return NaN outside its domain.
    """
    center = function(x)
    rounding_error = np.finfo(float).eps * np.maximum(abs(center), column_scales)
    slopes, errors = [], []
    for size in (np.full(len(x), x_scale), np.where(x == 0, _RELATIVE_STEP * x_scale, abs(x))):
        for sign in (-1, 1):
            step = (x + sign * _RELATIVE_STEP * size) - x
            near, far = (function(x + count * step) - center for count in (1, 2))
            slopes.append((2 * near - far / 2) / step[:, None])
            second_difference = abs(far - 2 * near)  # the third is smaller by about its ratio to the first
            truncation_error = second_difference * np.fmin(second_difference / abs(near), 1)
            errors.append((truncation_error + rounding_error) / abs(step[:, None]))
    is_second_step_better = np.nan_to_num(errors[2:], nan=np.inf) < np.nan_to_num(errors[:2], nan=np.inf)
    slope, error = (np.where(is_second_step_better, values[2:], values[:2]) for values in (slopes, errors))
    is_accurate = error <= _ERROR_RATIO * np.fmin.reduce(error) + _NEGLIGIBLE_ERROR * abs(slope)
    is_accurate &= np.isfinite(error) & (error <= _MAX_ERROR * (abs(slope) + column_scales / x_scale))
    return np.where(is_accurate, slope, 0).sum(0) / is_accurate.sum(0)


def _get_numbers(origin: Origin, name: str) -> HostArray:
    return fetch_to_host(Column(name, origin.variables[name]).values).astype(float)


def _encode_changes(origin: Origin, overrides: Overrides, is_strict: bool) -> tuple[HostArray, list[int]]:
    """Return the columns of the terms that read `overrides`, for the rows that are not missing, and their indices."""
    import pandas as pd

    encoder, indices = origin.encoder.select_terms(overrides)
    variables = origin.variables.reset_index(drop=True)
    for name in encoder.variable_names.intersection(overrides):
        variables[name] = encoder.convert_variable(name, pd.Series(overrides[name], variables.index))
    remedy = f"The formula is not defined for these values of {', '.join(overrides)}."
    matrix = encoder.encode_rows(
        variables[~origin.missing_mask], np.full((~origin.missing_mask).sum(), is_strict), remedy
    )
    return matrix, indices


def _replace_columns(array: HostArray, origin: Origin, matrix: HostArray, indices: list[int]) -> HostArray:
    result = np.array(array).reshape(len(array), -1)
    result[np.ix_(~origin.missing_mask, indices)] = matrix
    return result.reshape(array.shape)


@dataclass(frozen=True, eq=False)
class TableDesign:
    """The columns of a table that came from `mle.design`, possibly from several calls.

    A plain column that has the name of a variable changes with that variable.
    """

    table: ColumnTable
    origins: dict[Hashable, Origin]  # by column name

    @cached_property
    def variables(self) -> list[str]:
        """The variables that the formulas read."""
        return sorted(set[str]().union(*(origin.encoder.variable_names for origin in self.origins.values())))

    @cached_property
    def continuous_variables(self) -> list[str]:
        """The variables that have a slope and a mean: numbers that no categorical factor reads."""
        categorical_names = set[str]().union(*(origin.encoder.categorical_names for origin in self.origins.values()))
        return [name for name in self.variables if name not in categorical_names]

    def _find_origins(self, names: Overrides | list[str]) -> dict[Hashable, Origin]:
        return {key: o for key, o in self.origins.items() if not o.encoder.variable_names.isdisjoint(names)}

    def _get_array(self, key: Hashable) -> HostArray:
        array = fetch_to_host(self.table.get_entry(key).values)
        if key in self.origins and not self.origins[key].fingerprint.is_match(array):
            raise InputError(f"'{key}' has been changed since mle.design built it, so its formula no longer holds.")
        return array

    def _is_plain_column(self, name: str) -> bool:
        return name in self.table.names and name not in self.origins and isinstance(self.table.get_entry(name), Column)

    def get_values(self, name: str) -> HostArray:
        """Return the values of the continuous variable `name`, with shape (row_count,)."""
        if name not in self.continuous_variables:
            raise InputError(f"The formula treats '{name}' as a category, which has no slope. Use contrast=(a, b).")
        values, *other_values = (_get_numbers(origin, name) for origin in self._find_origins([name]).values())
        if not all(np.array_equal(values, other, equal_nan=True) for other in other_values):
            raise InputError(f"The designs in the data were built from different values of '{name}'.")
        return values

    def evaluate(self, overrides: Overrides) -> dict[Hashable, HostArray]:
        """Return each column that depends on `overrides`, with the same rows. A row that was missing stays NaN."""
        arrays = {
            key: _replace_columns(self._get_array(key), origin, *_encode_changes(origin, overrides, is_strict=True))
            for key, origin in self._find_origins(overrides).items()
        }
        for name in filter(self._is_plain_column, overrides):
            with suppress(NonNumericError):  # no function can read a column of text
                arrays[name] = np.broadcast_to(overrides[name], self._get_array(name).shape)
        return arrays

    def differentiate(self, name: str, overrides: Overrides) -> dict[Hashable, HostArray]:
        """Return the derivative in the variable `name`, at `overrides`, of each column that depends on it."""
        values = self.get_values(name)
        point = np.broadcast_to(overrides.get(name, values), values.shape).astype(float)
        derivatives = {
            key: self._differentiate_column(key, name, values, {**overrides, name: point})
            for key in self._find_origins([name])
        }
        if self._is_plain_column(name):
            derivatives[name] = np.ones(self._get_array(name).shape)
        if not any(np.any(derivative) for derivative in derivatives.values()):
            raise InputError(f"Every term of the formula has slope 0 in '{name}'. Use contrast=(a, b).")
        return derivatives

    def _differentiate_column(self, key: Hashable, name: str, values: HostArray, overrides: Overrides) -> HostArray:
        origin, point = self.origins[key], overrides[name]
        rows = ~origin.missing_mask
        low, high = np.nanmin([values, point]), np.nanmax([values, point])
        origin = origin._replace(encoder=origin.encoder.select_terms([name])[0])

        def encode(x: HostArray) -> HostArray:
            is_outside = ((x < low) | (x > high)) & (low < high)  # a spline is undefined outside the range of the data
            shifted = point.copy()
            shifted[rows] = np.where(is_outside, point[rows], x)
            matrix = _encode_changes(origin, {**overrides, name: shifted}, is_strict=False)[0]
            matrix[is_outside] = np.nan
            return matrix

        with np.errstate(all="ignore"):
            column_scales = abs(origin.encoder.reference_matrix).max(0)
            slopes = _differentiate_numerically(encode, point[rows], np.nanstd(values) or 1.0, column_scales)
        slopes[np.isnan(point[rows])] = 0  # the formula has filled in these values
        if np.isnan(slopes).any():
            row = np.flatnonzero(rows)[np.isnan(slopes).any(1).argmax()]
            raise InputError(f"The formula has no slope in '{name}' at {point[row]}, in row {row}. Use contrast=.")
        indices = self.origins[key].encoder.select_terms([name])[1]
        return _replace_columns(np.zeros(self._get_array(key).shape), origin, slopes, indices)


def find_design(table: ColumnTable) -> TableDesign | None:
    """Return the design behind the columns of `table`, or None if none of them came from `mle.design`."""
    origins = {column.name: column.origin for column in table.get_loaded_columns() if column.origin is not None}
    return TableDesign(table, origins) if origins else None
