"""The gamma distribution. Its tails use a power series for small x, and quadrature of the smaller tail elsewhere."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from mlejax.densities._arguments import convert_arguments, restrict_to_support
from mlejax.densities._gamma_kernel import compute_log_gamma_kernel
from mlejax.densities._jvp_rules import use_forward_partials
from mlejax.densities._logs import compute_log_complement
from mlejax.densities._quadrature import LOG_CUTOFF, integrate_unit_interval, solve_quadratic_cutoff
from mlejax.special import lgamma, log, log1p
from mlejax.special.ops import evaluate_polynomial

_NODE_COUNT = 40  # gives 13 digits at the slowest decay, that of the lower tail at shape 2
_MAX_SERIES_ARGUMENT = 2.0  # in units of the scale; above it the alternating series cancels
_SERIES_TERM_COUNT = 24  # 2²⁴ / 24! is below rounding error
_MAX_TAYLOR_SHAPE = 0.01  # below it, rounding 1 + a would cost log Γ(1 + a) its relative accuracy
# The Taylor series of log Γ(1 + a) / a: (−1)ᵏ ζ(k) / k for k = 8, …, 2, then minus Euler's constant.
_LGAMMA_1P_SERIES = (
    0.12550966952474304,
    -0.1440498967688461,
    0.1695571769974082,
    -0.20738555102867398,
    0.27058080842778454,
    -0.40068563438653143,
    0.8224670334241132,
    -0.5772156649015329,
)


@jax.jit
def gamma_logpdf(x: ArrayLike, shape: ArrayLike, scale: ArrayLike = 1.0) -> Array:
    """Return the log density of the gamma distribution, (shape − 1) log z − z − log Γ(shape) − log scale.

    Here z = x / scale. The result keeps its digits at a large shape, where the terms of this formula cancel.

    Args:
        x: The points. The support is x > 0.
        shape: The shape, which is positive.
        scale: The scale, which is positive. The mean is shape · scale.

    Returns:
        The log density at each point.
    """
    x, shape, scale = convert_arguments(x, shape, scale)
    is_outside = (x <= 0) | (x == jnp.inf)
    x = jnp.where(is_outside, 1.0, x)
    value = compute_log_gamma_kernel(x / scale, shape) - log(x)
    return restrict_to_support(value, is_outside, (shape > 0) & (scale > 0))


@jax.jit
def gamma_logcdf(x: ArrayLike, shape: ArrayLike, scale: ArrayLike = 1.0) -> Array:
    """Return log P(X ≤ x), where X / scale has density z^(shape − 1) e^(−z) / Γ(shape).

    Args:
        x: The points, which may be negative or infinite.
        shape: The shape, which is positive.
        scale: The scale, which is positive.

    Returns:
        The log cdf at each point, also where the cdf underflows or rounds to 1.
    """
    return _compute_log_tail(x, shape, scale, is_upper=False)


@jax.jit
def gamma_logsf(x: ArrayLike, shape: ArrayLike, scale: ArrayLike = 1.0) -> Array:
    """Return log P(X > x), where X / scale has density z^(shape − 1) e^(−z) / Γ(shape).

    Args:
        x: The points, which may be negative or infinite.
        shape: The shape, which is positive.
        scale: The scale, which is positive.

    Returns:
        The log survival function at each point, also where the survival function underflows or rounds to 1.
    """
    return _compute_log_tail(x, shape, scale, is_upper=True)


def _compute_log_tail(x: ArrayLike, shape: ArrayLike, scale: ArrayLike, is_upper: bool) -> Array:
    x, shape, scale = convert_arguments(x, shape, scale)
    is_below, is_above = x <= 0, x == jnp.inf
    z = jnp.where(is_below | is_above, 1.0, x) / scale
    value = use_forward_partials(partial(_compute_standard_log_tail, is_upper=is_upper))(z, shape)
    is_certain, is_impossible = (is_below, is_above) if is_upper else (is_above, is_below)
    return restrict_to_support(jnp.where(is_certain, 0.0, value), is_impossible, (shape > 0) & (scale > 0))


def _compute_standard_log_tail(z: Array, a: Array, is_upper: bool) -> Array:
    uses_series = z < _MAX_SERIES_ARGUMENT
    log_tail = jnp.where(uses_series, _sum_lower_tail(z, a), _integrate_outer_tail(z, a))
    is_upper_tail = ~uses_series & (z >= a)
    return jnp.where(is_upper_tail == is_upper, log_tail, compute_log_complement(log_tail))


def _sum_lower_tail(z: Array, a: Array) -> Array:
    """Return log P = a log z − log Γ(1 + a) + log(1 + a Σₙ (−z)ⁿ / (n! (a + n))).

    Every term vanishes with a, so 1 − P keeps its digits for a small shape.
    """

    def add_term(total: Array, n: Array) -> tuple[Array, None]:
        return -z / n * (a / (a + n) + total), None

    total, _ = lax.scan(add_term, jnp.zeros_like(z + a), jnp.arange(_SERIES_TERM_COUNT, 0.0, -1.0))
    log_factorial = jnp.where(a < _MAX_TAYLOR_SHAPE, a * evaluate_polynomial(_LGAMMA_1P_SERIES, a), lgamma(1 + a))
    return a * log(z) - log_factorial + log1p(total)


def _integrate_outer_tail(z: Array, a: Array) -> Array:
    """Return the log of the tail that excludes the mean: zᵃ e⁻ᶻ / Γ(a) times ∫ exp(as − z (eˢ − 1)) ds."""
    limit = _find_integration_limit(lax.stop_gradient(z), lax.stop_gradient(a))

    def compute_integrand(u: Array) -> Array:
        return jnp.exp(a * u * limit - z * jnp.expm1(u * limit))

    integral = jnp.abs(limit) * integrate_unit_interval(compute_integrand, limit.shape, _NODE_COUNT)
    return compute_log_gamma_kernel(z, a) + log(integral)


def _find_integration_limit(z: Array, a: Array) -> Array:
    """Return an s, negative for the lower tail, just past the root of z (eˢ − 1) − as = `LOG_CUTOFF`."""
    distance = jnp.abs(z - a)
    s = solve_quadratic_cutoff(distance, z)
    upper = log1p((LOG_CUTOFF + a * s) / z)  # a fixed-point step, which stays past the root
    decay = jnp.expm1(-s)
    lower = s + (LOG_CUTOFF - a * s - z * decay) / (distance - z * decay)  # a Newton step, which crosses it
    return jnp.where(z >= a, upper, -lower)
