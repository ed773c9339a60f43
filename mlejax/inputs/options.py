"""The records that users pass as options, and the checks on numeric options."""

import numbers
from collections.abc import Callable, Hashable
from dataclasses import KW_ONLY, dataclass

import jax
from numpy.typing import ArrayLike

from mlejax.core.errors import InputError
from mlejax.core.types import Data, Params


@dataclass(frozen=True, eq=False)
class Cluster:
    """Cluster-robust covariance: scores are summed within each of G clusters, and the result is scaled by G/(G−1).

    Args:
        ids: A column name or an array, with one label of any type for each contribution. Where a contribution sums a
            person's rows of long data, it may have one label for each row, which must be constant within a person.
        ids2: A second set of labels, for two-way clustering: V₁ + V₂ − V₁₂, each with its own G (Cameron, Gelbach
            and Miller, 2011).
    """

    ids: Hashable | ArrayLike
    ids2: Hashable | ArrayLike | None = None


@dataclass(frozen=True)
class HAC:
    """Newey and West's covariance for rows in time order, with Bartlett weights 1 − j/(lags + 1).

    There is no prewhitening and no small-sample correction.

    Args:
        lags: The largest lag j. The default is ⌊4(n/100)^(2/9)⌋.
    """

    lags: int | None = None


@dataclass(frozen=True, eq=False)
class Outcome:
    """The random column, for expected information, Fisher scoring and the parametric bootstrap.

    Either `support` or `simulate` gives the expected information, as in `mle.Outcome("y", support="count")`.

    Args:
        name: The name of the column.
        support: A list of its possible values, or "count", "real", "positive" or "unit".
        simulate: `simulate(key, params, data)` draws the column. The parametric bootstrap needs it.
    """

    name: Hashable
    _: KW_ONLY
    support: str | ArrayLike | None = None
    simulate: Callable[[jax.Array, Params, Data], ArrayLike] | None = None


def parse_integer(value: object, name: str, minimum: int) -> int:
    """Return the option `name` as an int, or raise an InputError if it is not an integer of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < minimum:
        raise InputError(f"{name} must be an integer of at least {minimum}, not {value!r}.")
    return int(value)


def parse_confidence_level(level: object) -> float:
    """Return `level` as a float, or raise an InputError if it is not strictly between 0 and 1."""
    if not isinstance(level, numbers.Real) or not 0 < float(level) < 1:
        raise InputError(f"level must lie between 0 and 1, as in 0.95; it is {level!r}.")
    return float(level)
