"""The Box-Cox transform, smooth through a power of 0."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from mlejax.densities._arguments import convert_arguments
from mlejax.special import log
from mlejax.special.ops import evaluate_polynomial

_MAX_SERIES_ARGUMENT = 0.5  # for |u|; below it the derivatives of (eᵘ − 1) / u cancel
_EXPREL_SERIES = tuple(1 / math.factorial(n) for n in range(17, 0, -1))  # of (eᵘ − 1) / u, to rounding error


@jax.jit
def boxcox(x: ArrayLike, power: ArrayLike) -> Array:
    """Return the Box-Cox transform (x^power − 1) / power, which is log x at `power=0`.

    The value and its derivatives are accurate at and near `power=0`. A likelihood of the transformed outcome also needs
    the log Jacobian, (power − 1) log x.

    Args:
        x: The values to transform. A negative one gives NaN.
        power: The exponent, often written λ.

    Returns:
        The transformed values. At x = 0 they are −1/power for a positive power, and −inf otherwise.
    """
    x, power = convert_arguments(x, power)
    is_limit = (x == 0) | (x == jnp.inf)
    log_x = log(jnp.where(is_limit, 1.0, x))
    u = power * log_x
    uses_series = jnp.abs(u) < _MAX_SERIES_ARGUMENT
    series = log_x * evaluate_polynomial(_EXPREL_SERIES, jnp.where(uses_series, u, 0.0))
    # x^power vanishes at the limit where log x and the power have opposite signs; at the other limit it is infinite.
    is_vanishing = is_limit & (jnp.sign(x - 1) * power < 0)
    is_infinite = is_limit & ~is_vanishing & ~jnp.isnan(power)
    uses_series &= ~is_vanishing
    quotient = jnp.where(is_vanishing, -1.0, jnp.expm1(u)) / jnp.where(uses_series, 1.0, power)
    return jnp.where(is_infinite, jnp.where(x == 0, -jnp.inf, jnp.inf), jnp.where(uses_series, series, quotient))
