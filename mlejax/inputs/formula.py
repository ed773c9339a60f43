"""`mle.design`."""

from __future__ import annotations

import sys
from collections import ChainMap
from contextlib import suppress
from typing import TYPE_CHECKING, Literal, NamedTuple

from mlejax.core.errors import InputError
from mlejax.core.types import Data, HostArray
from mlejax.inputs.constraints import Leaf, coefs

if TYPE_CHECKING:
    from mlejax.inputs.formula_encoder import FormulaEncoder


class _DesignFields(NamedTuple):
    data: dict[str, HostArray]
    coefs: Leaf


class Design(_DesignFields):
    """The result of `mle.design`, which unpacks as `data, coefs`.

    Attributes:
        data: A dict with the design matrix "x", and the response "y" if the formula has one.
        coefs: A start of zeros, named after the columns of "x".
    """

    _encoders: dict[str, FormulaEncoder]
    _keep_missing: bool

    @property
    def names(self) -> list[str]:
        """The name of each column of "x"."""
        return list(self._encoders["x"].spec.column_names)

    def transform(self, new_table: Data) -> dict[str, HostArray]:
        """Return the data for new rows, under the levels, centring and spline knots of the original table.

        Args:
            new_table: A table or a dict with each variable of the formula's right side. In a dict, a scalar applies
                to every row. Missing values are treated as `missing=` said in `mle.design`.

        Returns:
            A dict with the matrix "x". It also has "y" if `new_table` allows the response to be computed.

        Raises:
            InputError: A column or a value is missing, a level is unseen, or a term depends on other rows, as
                `lag(x)` and `I(x - x.mean())` do.

        Example:
            `fit.predict(f, design.transform({"age": [30, 40], "region": "west"}))`
        """
        from mlejax.inputs.formula_encoder import encode_table

        data = {}
        with suppress(InputError):
            if "y" in self._encoders:
                data["y"] = encode_table("y", self._encoders["y"], new_table, keep_missing=True)
        return data | {"x": encode_table("x", self._encoders["x"], new_table, self._keep_missing)}


def design(formula: str, data: Data, *, missing: Literal["raise", "keep"] = "raise") -> Design:
    """Build the design matrix, the response and the named coefficients of a formula. Needs `mlejax[formula]`.

    No row is ever removed, so weights and cluster ids still match the rows.

    Args:
        formula: A formula in formulaic's syntax, such as "y ~ center(age) + region". A name that is not a column of
            `data` is a variable or function of the caller; a Series is then aligned with `data` by label.
        data: A pandas, polars or Arrow table, or a dict of columns.
        missing: With "keep", a row that has a missing value is all NaN, for `fit(..., missing="drop")` to drop.

    Returns:
        A `Design`, which unpacks as `data, coefs`.

    Raises:
        InputError: The formula cannot be applied to `data`, the response is categorical, or a value is missing.

    Example:
        `data, beta = mle.design("np.log(wage) ~ age + region", table)`
    """
    try:
        from mlejax.inputs.formula_encoder import build_design
    except ModuleNotFoundError as error:
        raise ImportError("mle.design needs formulaic: pip install 'mlejax[formula]'.") from error
    if missing not in ("raise", "keep"):
        raise InputError(f"missing= must be 'raise' or 'keep', not {missing!r}.")
    caller = sys._getframe(1)
    arrays, encoders = build_design(formula, data, ChainMap(caller.f_locals, caller.f_globals), missing == "keep")
    result = Design(arrays, coefs(list(encoders["x"].spec.column_names)))
    result._encoders, result._keep_missing = encoders, missing == "keep"
    return result
