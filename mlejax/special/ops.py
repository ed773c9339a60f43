"""Building blocks of the special functions, written with `jax.lax`, which traces faster than `jax.numpy`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

type Triple = tuple[Array, Array, Array]


def cast_to_float(x: ArrayLike) -> Array:
    """Return `x` as a float64 array."""
    return lax.convert_element_type(x, np.float64)


def select_where(condition: Array, if_true: Array | float, if_false: Array | float) -> Array:
    """Return `jnp.where` of floats, or of float64 arrays with the shape of `condition`."""
    cases = (lax.full(condition.shape, c, np.float64) if isinstance(c, float) else c for c in (if_true, if_false))
    return lax.select(condition, *cases)


def evaluate_polynomial(coefficients: Sequence[float], x: Array) -> Array:
    """Evaluate a polynomial of degree one or more by Horner's rule; `coefficients` start at the highest power."""
    total: ArrayLike = coefficients[0]
    for coefficient in coefficients[1:]:
        total = lax.add(lax.mul(total, x), coefficient)
    return cast_to_float(total)


def attach_jvp_rule(
    expand: Callable[[Array], Triple], compute_third_derivative: Callable[[Array, Array, Array], Array]
) -> Callable[[Array], Triple]:
    """Give a JVP rule to `expand(x)`, which returns a function's value and first two derivatives.

    `compute_third_derivative(x, first, second)` is traced for every Hessian and then dropped, so it should be short.
    """
    expand_with_rule = jax.custom_jvp(jax.jit(expand))

    @expand_with_rule.defjvp
    def compute_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Triple, Triple]:
        (x,), (dx,) = primals, tangents
        _, first, second = results = expand_with_rule(x)
        third = compute_third_derivative(x, first, second)
        return results, (lax.mul(first, dx), lax.mul(second, dx), lax.mul(third, dx))

    return expand_with_rule


class RationalFunction(NamedTuple):
    """A quotient of two polynomials, each given from the highest power down.

    Its one division comes last. XLA starts a new kernel, and so another compilation, at each quotient that is used
    twice, as the argument of a polynomial would be.
    """

    numerator: Sequence[float]
    denominator: Sequence[float]

    def __call__(self, x: Array) -> Array:
        return lax.div(evaluate_polynomial(self.numerator, x), evaluate_polynomial(self.denominator, x))
