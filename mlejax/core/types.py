"""The array aliases, and the `Objective` protocol through which the engine sees every estimator."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self

import jax
import numpy as np
from numpy.typing import NDArray

from mlejax.core.namespace import get_namespace

type HostArray = NDArray[Any]
type Array = HostArray | jax.Array  # in code that runs both on NumPy arrays and under `jax.jit`
type MemberIndex = Array | list[int] | slice | int
type Params = Any  # a pytree of the user's, shaped like `start`
type Data = Any  # a mapping, table or array of the user's
type Loglik = Callable[[Params, Data], jax.typing.ArrayLike]

NOT_COMPUTED: Any = None  # the value of an array field that was not requested; tree functions skip it


class DerivativeRequest(enum.IntFlag):
    """What to compute besides the value. ROWS and the flags after it give a result for each row, and stand alone."""

    VALUE = 0
    GRADIENT = 1
    HESSIAN = 2
    SCORE_OUTER_PRODUCT = 4
    FULL = 7
    DIAGONAL = 8
    ROWS = 16
    SCORES = 32

    @property
    def is_summed(self) -> bool:
        """Whether the results are sums over the rows."""
        return self < DerivativeRequest.ROWS


class Evaluation(NamedTuple):
    """An objective's value and derivatives. Every field has a leading member axis."""

    value: Array
    gradient: Array = NOT_COMPUTED
    information: Array = NOT_COMPUTED  # A, the negative Hessian; its diagonal for `DerivativeRequest.DIAGONAL`
    score_outer_product: Array = NOT_COMPUTED  # B, the sum of the scores' outer products

    def is_finite(self) -> Array:
        """Return whether each member's value, gradient and information are finite."""
        xp, total = get_namespace(self.value), self.value
        for field in self.gradient, self.information:
            if field is not None:
                total = total + field.sum((1, 2)[: field.ndim - 1])
        return xp.isfinite(total)


class Objective(Protocol):
    """The functions that a batch of members maximise, scaled so that a decrease of 0.5 is one standard error.

    An objective without scores returns A as `score_outer_product`, and sets `has_scores` to False.
    """

    @property
    def is_smooth(self) -> bool:
        """Whether the function is known to have no kink, jump or user-defined derivative rule."""
        return True

    @property
    def is_small(self) -> bool:
        """Whether an evaluation costs so little that every step may compute all derivatives."""
        return True

    @property
    def has_scores(self) -> bool:
        """Whether B is a sum of outer products, so that A⁻¹B is evidence about the maximum."""
        return True

    def evaluate(self, x: Array, request: DerivativeRequest, basis: Array | None = None) -> Evaluation:
        """Return at least `request` at `x`, of shape (member_count, p).

        With `basis`, of shape (member_count, p, p), the derivatives are along its columns.
        """

    def select_members(self, members: MemberIndex) -> Self:
        """Return the objective of the members at these indices, which may repeat."""

    def precompile(self, x: Array, *requests: DerivativeRequest) -> None:
        """Compile the kernels for `requests` concurrently, if that is faster than each at its first use."""
        return


def evaluate_values(objective: Objective, points: Array) -> Array:
    """Return the values at `points`, of shape (member_count, point_count, p), as (member_count, point_count)."""
    member_count, point_count, size = points.shape
    repeated = objective.select_members(np.repeat(np.arange(member_count), point_count))
    return repeated.evaluate(points.reshape(-1, size), DerivativeRequest.VALUE).value.reshape(points.shape[:2])
