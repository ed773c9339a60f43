"""The tails of the normal distribution."""

import jax
from jax import Array
from jax.typing import ArrayLike

from mlejax.densities._arguments import compute_location_scale_logcdf, convert_arguments
from mlejax.special import log_ndtr


@jax.jit
def normal_logcdf(x: ArrayLike, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0) -> Array:
    """Return log P(X ≤ x) = log Φ((x − loc) / scale).

    Args:
        x: The points, which may be infinite.
        loc: The mean.
        scale: The standard deviation, which is positive.

    Returns:
        The log cdf at each point.
    """
    return compute_location_scale_logcdf(log_ndtr, *convert_arguments(x, loc, scale))


@jax.jit
def normal_logsf(x: ArrayLike, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0) -> Array:
    """Return log P(X > x) = log Φ((loc − x) / scale).

    Args:
        x: The points, which may be infinite.
        loc: The mean.
        scale: The standard deviation, which is positive.

    Returns:
        The log survival function at each point.
    """
    x, loc = convert_arguments(x, loc)
    return normal_logcdf(-x, -loc, scale)
