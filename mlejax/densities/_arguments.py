"""Conversion of a density's arguments, and its values outside the support.

Reverse mode multiplies an unused branch's derivative by zero, and 0 · inf is NaN. So each density first replaces the
points outside its support by a point inside it, and only then replaces their values.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


def convert_arguments(*arguments: ArrayLike) -> list[Array]:
    """Return float64 arrays. They are not broadcast, so a term in scalar parameters only is computed once."""
    return [jnp.asarray(argument, dtype=jnp.float64) for argument in arguments]


def restrict_to_support(value: Array, is_outside: Array, is_valid: Array) -> Array:
    """Return `value`, but −inf outside the support and NaN where the parameters are not valid."""
    return jnp.where(is_valid, jnp.where(is_outside, -jnp.inf, value), jnp.nan)


def standardise_points(x: Array, loc: Array, scale: Array) -> Array:
    """Return (x − loc) / scale, with 0 for an infinite `x`."""
    return (jnp.where(jnp.isinf(x), 0.0, x) - loc) / scale


def compute_location_scale_logcdf(
    standard_logcdf: Callable[[Array], Array], x: Array, loc: Array, scale: Array
) -> Array:
    """Return the log cdf of a location-scale family on the real line; `x` may be infinite."""
    value = standard_logcdf(standardise_points(x, loc, scale))
    return restrict_to_support(jnp.where(x == jnp.inf, 0.0, value), x == -jnp.inf, (scale > 0) & ~jnp.isnan(value))
