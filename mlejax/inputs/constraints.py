"""The leaves of `start`: a starting value on the user's scale, and its constraint."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from numpy.typing import ArrayLike


@dataclass(frozen=True)
class Leaf:
    """A parameter as the user declared it. `read_start` checks it, so that an error can name it."""

    kind: str  # "fixed", or a key of TRANSFORM_TYPES
    value: ArrayLike
    bounds: tuple[ArrayLike, ...] = ()
    labels: tuple[str, ...] | None = None
    fixed: Mapping[Any, float] | None = None  # the values of single fixed entries, by label


def positive(v: ArrayLike) -> Leaf:
    """Declare values above 0. Intervals are formed on the log scale.

    Args:
        v: The starting values, of any shape.

    Returns:
        A leaf of `start`, as in `{"sigma": mle.positive(1.0)}`.
    """
    return Leaf("positive", v)


def interval(v: ArrayLike, lo: ArrayLike, hi: ArrayLike) -> Leaf:
    """Declare values with `lo < value < hi`. Intervals are formed on the logit scale, or the log scale for one bound.

    Args:
        v: The starting values, of any shape.
        lo: The lower bounds, which broadcast to `v` and may be `-inf`.
        hi: The upper bounds, which may be `inf`.

    Returns:
        A leaf of `start`, as in `{"rho": mle.interval(0.0, -1, 1)}`.
    """
    return Leaf("interval", v, (lo, hi))


def bounded(v: ArrayLike, lo: ArrayLike, hi: ArrayLike) -> Leaf:
    """Declare values with `lo <= value <= hi`. An entry with `lo == hi` is fixed.

    Args:
        v: The starting values, of any shape.
        lo: The lower bounds, which broadcast to `v` and may be `-inf`.
        hi: The upper bounds, which may be `inf`.

    Returns:
        A leaf of `start`, as in `{"signal": mle.bounded(1.0, 0, np.inf)}`.
    """
    return Leaf("bounded", v, (lo, hi))


def simplex(v: ArrayLike) -> Leaf:
    """Declare positive values that sum to 1 along the last axis. Intervals are formed on the logit scale.

    Args:
        v: The starting vector, or a stack of them.

    Returns:
        A leaf of `start`, as in `{"weights": mle.simplex([0.5, 0.5])}`.
    """
    return Leaf("simplex", v)


def ordered(v: ArrayLike) -> Leaf:
    """Declare values that increase strictly along the last axis.

    Args:
        v: The starting vector, or a stack of them.

    Returns:
        A leaf of `start`, as in `{"cutpoints": mle.ordered([-1.0, 0.0, 1.0])}`.
    """
    return Leaf("ordered", v)


def stationary(v: ArrayLike) -> Leaf:
    """Declare the coefficients of a stationary autoregression, y[t] = v[0] y[t-1] + ... + v[p-1] y[t-p] + e[t].

    Every root of 1 - v[0] z - ... - v[p-1] z^p lies outside the unit circle. For an invertible moving average with
    the polynomial 1 + c[0] z + ..., use `c = -value` in the likelihood.

    Args:
        v: The starting coefficients along the last axis, or one number for order 1.

    Returns:
        A leaf of `start`, as in `{"ar": mle.stationary([0.0, 0.0])}`.
    """
    return Leaf("stationary", v)


def covariance(m: ArrayLike) -> Leaf:
    """Declare a symmetric positive definite matrix. Intervals for its diagonal are formed on the log scale.

    Args:
        m: The starting matrix, or a stack of them.

    Returns:
        A leaf of `start`, as in `{"cov": mle.covariance(np.eye(3))}`.
    """
    return Leaf("covariance", m)


def correlation(m: ArrayLike) -> Leaf:
    """Declare a symmetric positive definite matrix with a unit diagonal. Intervals are formed on Fisher's z scale.

    Args:
        m: The starting matrix, or a stack of them.

    Returns:
        A leaf of `start`, as in `{"corr": mle.correlation(np.eye(3))}`.
    """
    return Leaf("correlation", m)


def fixed(v: ArrayLike) -> Leaf:
    """Declare values that are not estimated. They have a standard error of 0 and do not count in `nparams`.

    Args:
        v: The values, of any shape.

    Returns:
        A leaf of `start`, as in `start | {"shape": mle.fixed(1.0)}`.
    """
    return Leaf("fixed", v)


def coefs(names: Iterable[object], v: ArrayLike | Leaf = 0.0, *, fixed: Mapping[Any, float] | None = None) -> Leaf:
    """Declare a vector whose entries are reported under `names`.

    Args:
        names: A distinct name for each entry.
        v: The starting values, or another leaf such as `positive(1.0)`. A pandas Series or a dict is aligned by label.
        fixed: The values of the entries that are not estimated, by name. A value may lie on the boundary of `v`'s
            constraint, which must apply to each entry separately.

    Returns:
        A leaf of `start`, as in `{"beta": mle.coefs(["const", "age"], fixed={"age": 0.0})}`.
    """
    labels = (names,) if isinstance(names, str) else tuple(map(str, names))
    leaf = v if isinstance(v, Leaf) else Leaf("real", v)
    return replace(leaf, labels=labels, fixed=leaf.fixed if fixed is None else fixed)
