"""Extreme-value distributions."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from mlejax.densities._arguments import convert_arguments, restrict_to_support, standardise_points
from mlejax.densities._logs import compute_scaled_log1p
from mlejax.special import log

# Above this argument, exp or its derivatives overflow. The log density, below −1e260, is reported as −inf.
_MAX_EXPONENT = 600.0


@jax.jit
def gev_logpdf(x: ArrayLike, shape: ArrayLike, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0) -> Array:
    """Return the log density of the generalised extreme-value distribution, −log scale − (1 + shape) t − e⁻ᵗ.

    Here t = log(1 + shape · z) / shape and z = (x − loc) / scale.

    Args:
        x: The points. The support is 1 + shape · z > 0.
        shape: 0 is the Gumbel distribution, and a positive shape has a heavy upper tail. SciPy's `genextreme` takes
            c = −shape.
        loc: The location.
        scale: The scale, which is positive.

    Returns:
        The log density at each point.
    """
    x, shape, loc, scale = convert_arguments(x, shape, loc, scale)
    z = standardise_points(x, loc, scale)
    is_outside = jnp.isinf(x) | (shape * z <= -1)
    t = compute_scaled_log1p(shape, jnp.where(is_outside, 0.0, z))
    is_outside |= t < -_MAX_EXPONENT
    value = -log(scale) - (1 + shape) * t - jnp.exp(jnp.where(is_outside, 0.0, -t))
    return restrict_to_support(value, is_outside, scale > 0)


@jax.jit
def gpd_logpdf(x: ArrayLike, shape: ArrayLike, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0) -> Array:
    """Return the log density of the generalised Pareto distribution, −log scale − (1 + 1/shape) log(1 + shape · z).

    Args:
        x: The points. With z = (x − loc) / scale, the support is z ≥ 0 and 1 + shape · z > 0.
        shape: 0 is the exponential distribution, and a positive shape has a heavy upper tail.
        loc: The location, or threshold.
        scale: The scale, which is positive.

    Returns:
        The log density at each point.
    """
    x, shape, loc, scale = convert_arguments(x, shape, loc, scale)
    z = standardise_points(x, loc, scale)
    is_outside = jnp.isinf(x) | (z < 0) | (shape * z <= -1)
    value = -log(scale) - (1 + shape) * compute_scaled_log1p(shape, jnp.where(is_outside, 0.0, z))
    return restrict_to_support(value, is_outside, scale > 0)


@jax.jit
def weibull_logpdf(x: ArrayLike, shape: ArrayLike, scale: ArrayLike = 1.0) -> Array:
    """Return the log density of the Weibull distribution, log(shape / scale) + (shape − 1) log z − z^shape.

    Args:
        x: The points. With z = x / scale, the support is z > 0.
        shape: The shape, which is positive.
        scale: The scale, which is positive.

    Returns:
        The log density at each point.
    """
    x, shape, scale = convert_arguments(x, shape, scale)
    is_outside = (x <= 0) | (x == jnp.inf)
    log_scale = log(scale)
    log_z = log(jnp.where(is_outside, 1.0, x)) - log_scale
    is_outside |= shape * log_z > _MAX_EXPONENT
    value = log(shape) - log_scale + (shape - 1) * log_z - jnp.exp(jnp.where(is_outside, 0.0, shape * log_z))
    return restrict_to_support(value, is_outside, (shape > 0) & (scale > 0))
