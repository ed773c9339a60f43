"""`Estimate`: a derived quantity with its standard errors."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from mlejax.core.errors import InputError
from mlejax.core.tree import make_readonly
from mlejax.core.types import HostArray
from mlejax.variance.wald import compute_critical_value, shift_within_range

if TYPE_CHECKING:
    import pandas as pd

type Shapes = tuple[int, ...] | dict[object, Shapes]  # the shape of an array, or of each array in a dict
type Values = HostArray | float | dict[object, Values]

SCALE_RANGES = {None: (-np.inf, np.inf), "log": (0.0, np.inf), "logit": (0.0, 1.0)}
_REPR_ROW_COUNT = 30


def check_scale(scale: object) -> None:
    if scale not in list(SCALE_RANGES):
        raise InputError(f"scale= must be None, 'log' or 'logit', not {scale!r}.")


def _iterate_names(shapes: Shapes, name: str, prefix: str = "") -> Iterator[str]:
    if isinstance(shapes, Mapping):
        for key, entry in shapes.items():
            yield from _iterate_names(entry, f"{prefix}{key}", f"{prefix}{key}.")
    else:
        yield from (f"{name}[{','.join(map(str, index))}]" if index else name for index in np.ndindex(shapes))


def _unflatten(values: HostArray, shapes: Shapes) -> Values:
    """Split the last axis of `values` into arrays of `shapes`."""
    offset = 0

    def take_entry(entry: Shapes) -> Values:
        nonlocal offset
        if isinstance(entry, Mapping):
            return {key: take_entry(shape) for key, shape in entry.items()}
        start, offset = offset, offset + math.prod(entry)
        return make_readonly(values[..., start:offset].reshape(values.shape[:-1] + entry))[()]

    return take_entry(shapes)


@dataclass(frozen=True, eq=False, repr=False)
class Estimate:
    """A quantity derived from a fit, with its standard errors.

    `Fit.delta`, `Fit.predict` and `Fit.margins` return one. From `Fits.delta`, every array has a leading member axis.

    Attributes:
        name: The name of the quantity. The keys of a dict replace it.
        scale: None, "log" or "logit": the scale on which `confint` and the z test of `to_frame` are formed.
        labels: The members' labels, or None for one fit.
    """

    flat_estimate: HostArray
    flat_se: HostArray
    shapes: Shapes
    compute_cov: Callable[[], HostArray]
    name: str = "f"
    scale: str | None = None
    labels: Sequence | None = None
    entry_names: Sequence[str] | None = None  # by default, `name` with each index

    @property
    def estimate(self) -> Values:
        """The value at the fit: a number, an array or a dict of those."""
        return _unflatten(self.flat_estimate, self.shapes)

    @property
    def se(self) -> Values:
        """The standard errors, shaped like `estimate` and on its scale."""
        return _unflatten(self.flat_se, self.shapes)

    @cached_property
    def cov(self) -> HostArray:
        """The covariance of the k entries, in the order of `names`. It takes k² numbers, and is formed on first use."""
        return make_readonly(self.compute_cov())

    @property
    def names(self) -> list[str]:
        """The name of each entry. An array is flattened by rows."""
        return list(self.entry_names or _iterate_names(self.shapes, self.name))

    def _compute_endpoints(self, level: float) -> list[HostArray]:
        margin = compute_critical_value(level) * self.flat_se
        return [shift_within_range(self.flat_estimate, sign * margin, *SCALE_RANGES[self.scale]) for sign in (-1, 1)]

    @np.errstate(all="ignore")
    def _compute_statistics(self) -> HostArray:
        """Return the z statistics for the value 0 on `scale`."""
        values, errors = self.flat_estimate, np.where(self.flat_se > 0, self.flat_se, np.nan)
        if self.scale == "logit":
            return (np.log(values) - np.log1p(-values)) * (values / errors) * (1 - values)
        return values / errors * (np.log(values) if self.scale == "log" else 1)

    def confint(self, level: float = 0.95) -> tuple[Values, Values]:
        """Return the Wald interval, g⁻¹(g(estimate) ± z g′(estimate) se) for the transform g of `scale`.

        Args:
            level: The confidence level.

        Returns:
            `(low, high)`, each shaped like `estimate`.
        """
        low, high = self._compute_endpoints(level)
        return _unflatten(low, self.shapes), _unflatten(high, self.shapes)

    def to_frame(self, level: float = 0.95) -> pd.DataFrame:
        """Return a pandas table with a row for each entry, and the columns of `Fit.to_frame`.

        The z test is of the value 0 on `scale`, which is 1 for "log" and ½ for "logit". For many fits there is a row
        for each member and entry, and a first column `label`.

        Args:
            level: The confidence level of `conf_low` and `conf_high`.
        """
        import pandas as pd
        from scipy.special import ndtr

        statistics, (low, high) = self._compute_statistics(), self._compute_endpoints(level)
        members, terms = np.divmod(np.arange(statistics.size), statistics.shape[-1])
        keys = {} if self.labels is None else {"label": pd.Series(self.labels).array[members]}
        columns = {"estimate": self.flat_estimate, "std_error": self.flat_se, "statistic": statistics}
        columns |= {"p_value": 2 * ndtr(-abs(statistics)), "conf_low": low, "conf_high": high}
        keys["term"] = pd.Series(self.names).array[terms]
        return pd.DataFrame(keys | {heading: column.ravel() for heading, column in columns.items()})

    def __repr__(self) -> str:
        names = list(itertools.islice(self.entry_names or _iterate_names(self.shapes, self.name), _REPR_ROW_COUNT))
        if self.labels is not None:
            return f"<Estimate of {', '.join(names)} for {len(self.labels):,} members>"
        rows = zip(names, self.flat_estimate, self.flat_se, strict=False)
        lines = [f"{name} = {value:.6g} (se {error:.4g})" for name, value, error in rows]
        if omitted_count := len(self.flat_estimate) - len(names):
            lines.append(f"and {omitted_count:,} more")
        return "<Estimate " + "\n          ".join(lines) + ">"
