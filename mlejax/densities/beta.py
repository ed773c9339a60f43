"""The beta distribution. Its tails use a power series near 0 and 1, and quadrature of the smaller tail elsewhere."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from mlejax.densities._arguments import convert_arguments, restrict_to_support
from mlejax.densities._gamma_kernel import compute_half_deviance, expand_log_peak
from mlejax.densities._jvp_rules import Expansion, attach_derivatives, use_forward_partials
from mlejax.densities._logs import compute_log_complement
from mlejax.densities._quadrature import LOG_CUTOFF, integrate_unit_interval, solve_quadratic_cutoff
from mlejax.densities._stirling import LOG_SQRT_2PI, compute_stirling_error
from mlejax.special import lgamma, log, log1p

_NODE_COUNT = 40  # gives 13 digits at the slowest decay, that of the lower tail at a = 2
_MAX_SERIES_ARGUMENT = 2.0  # for b · x; above it the series cancels
_SERIES_TERM_COUNT = 56  # the terms decrease as xⁿ, and x ≤ ½
_NEWTON_STEP_COUNT = 4  # for the integration limit; each iterate after the first is past the root


@jax.jit
def beta_logpdf(x: ArrayLike, a: ArrayLike, b: ArrayLike) -> Array:
    """Return the log density of the beta distribution, (a − 1) log x + (b − 1) log(1 − x) − log B(a, b).

    Args:
        x: The points. The support is 0 < x < 1.
        a: The first shape, which is positive. The mean is a / (a + b).
        b: The second shape, which is positive.

    Returns:
        The log density at each point.
    """
    x, a, b = convert_arguments(x, a, b)
    is_outside = (x <= 0) | (x >= 1)
    x = jnp.where(is_outside, 0.5, x)
    value = (a - 1) * log(x) + (b - 1) * log1p(-x) - _compute_log_beta(a, b)
    return restrict_to_support(value, is_outside, (a > 0) & (b > 0))


@jax.jit
def beta_logcdf(x: ArrayLike, a: ArrayLike, b: ArrayLike) -> Array:
    """Return log P(X ≤ x) = log Iₓ(a, b), the log of the regularised incomplete beta function.

    Args:
        x: The points, which may lie outside [0, 1].
        a: The first shape, which is positive.
        b: The second shape, which is positive.

    Returns:
        The log cdf at each point, also where the cdf underflows or rounds to 1.
    """
    return _compute_log_tail(x, a, b, is_upper=False)


@jax.jit
def beta_logsf(x: ArrayLike, a: ArrayLike, b: ArrayLike) -> Array:
    """Return log P(X > x) = log(1 − Iₓ(a, b)), where I is the regularised incomplete beta function.

    Args:
        x: The points, which may lie outside [0, 1].
        a: The first shape, which is positive.
        b: The second shape, which is positive.

    Returns:
        The log survival function at each point, also where the survival function underflows or rounds to 1.
    """
    return _compute_log_tail(x, a, b, is_upper=True)


@jax.jit
def compute_betaln(a: Array, b: Array) -> Array:
    """Return log |B(a, b)| for any real arguments. It replaces `jax.scipy.special.betaln` in a likelihood."""
    is_regular = (a > 0) & (b > 0) & jnp.isfinite((1 + a) / b + (1 + b) / a)
    regular = _compute_log_beta(jnp.where(is_regular, a, 1.0), jnp.where(is_regular, b, 1.0))
    a, b = jnp.where(is_regular, 1.0, a), jnp.where(is_regular, 1.0, b)
    other = jnp.where((a > 0) & (b > 0) & (a + b == jnp.inf), -jnp.inf, lgamma(a) + lgamma(b) - lgamma(a + b))
    return jnp.where(is_regular, regular, other)


def _compute_log_beta(a: Array, b: Array) -> Array:
    """Return log B(a, b) by Stirling's formula, which keeps its digits when one argument is far larger."""
    errors = compute_stirling_error(1 / a) + compute_stirling_error(1 / b) - compute_stirling_error(1 / (a + b))
    return errors + LOG_SQRT_2PI - log(a + b) / 2 - (a - 0.5) * log1p(b / a) - (b - 0.5) * log1p(a / b)


def _compute_log_tail(x: ArrayLike, a: ArrayLike, b: ArrayLike, is_upper: bool) -> Array:
    x, a, b = convert_arguments(x, a, b)
    is_below, is_above = x <= 0, x >= 1
    x = jnp.where(is_below | is_above, 0.5, x)
    value = use_forward_partials(partial(_compute_interior_log_tail, is_upper=is_upper))(x, a, b)
    is_certain, is_impossible = (is_below, is_above) if is_upper else (is_above, is_below)
    return restrict_to_support(jnp.where(is_certain, 0.0, value), is_impossible, (a > 0) & (b > 0))


def _compute_interior_log_tail(x: Array, a: Array, b: Array, is_upper: bool) -> Array:
    log_kernel = _compute_log_kernel(x, a, b)
    is_reflected = x > 0.5  # Iₓ(a, b) = 1 − I₁₋ₓ(b, a), and 1 − x is exact
    x, a, b = (jnp.where(is_reflected, *pair) for pair in ((1 - x, x), (b, a), (a, b)))
    uses_series = b * x < _MAX_SERIES_ARGUMENT
    log_tail = log_kernel + jnp.where(uses_series, _sum_lower_tail(x, a, b), _integrate_outer_tail(x, a, b))
    is_upper_tail = (~uses_series & (b * x >= a * (1 - x))) != is_reflected
    return jnp.where(is_upper_tail == is_upper, log_tail, compute_log_complement(log_tail))


@attach_derivatives
def _compute_log_kernel(x: Array, a: Array, b: Array) -> Expansion:
    """Return log(xᵃ (1 − x)ᵇ / B(a, b)) as a ratio of three gamma kernels, whose large terms cancel analytically."""
    y, total = 1 - x, a + b
    difference = b * x - a * y
    peak, d_peak, d2_peak = expand_log_peak(jnp.stack(jnp.broadcast_arrays(a, b, total)))
    half_deviance_a, log_ratio_a = compute_half_deviance(total * x, a, difference)
    half_deviance_b, log_ratio_b = compute_half_deviance(total * y, b, -difference)
    value = peak[0] + peak[1] - peak[2] - half_deviance_a - half_deviance_b
    gradient = [-difference / (x * y), d_peak[0] - d_peak[2] + log_ratio_a, d_peak[1] - d_peak[2] + log_ratio_b]
    d_a_b = 1 / total - d2_peak[2]
    hessian = [
        [-a / x / x - b / y / y, 1 / x, -1 / y],
        [1 / x, d2_peak[0] - d2_peak[2] - b / total / a, d_a_b],
        [-1 / y, d_a_b, d2_peak[1] - d2_peak[2] - a / total / b],
    ]
    return value, gradient, hessian


def _sum_lower_tail(x: Array, a: Array, b: Array) -> Array:
    """Return the log of Iₓ(a, b) over the kernel: (1 + a Σₙ (1 − b)ₙ xⁿ / (n! (a + n))) / (a (1 − x)ᵇ)."""

    def add_term(total: Array, n: Array) -> tuple[Array, None]:
        return (n - b) * x / n * (a / (a + n) + total), None

    total, _ = lax.scan(add_term, jnp.zeros(a.shape), jnp.arange(_SERIES_TERM_COUNT, 0.0, -1.0))
    return log((1 + total) / a) - b * log1p(-x)


def _integrate_outer_tail(x: Array, a: Array, b: Array) -> Array:
    """Return the log of the tail that excludes the mean, over the kernel, as an integral over the log odds."""
    limit = _find_integration_limit(*lax.stop_gradient((x, a, b)))

    def compute_integrand(u: Array) -> Array:
        return jnp.exp(_compute_log_integrand(u * limit, x, a, b))

    return log(jnp.abs(limit) * integrate_unit_interval(compute_integrand, limit.shape, _NODE_COUNT))


def _compute_log_integrand(s: Array, x: Array, a: Array, b: Array) -> Array:
    """Return the increase of the log kernel when the log odds of `x` increase by `s`; it is concave in `s`."""
    return a * s - (a + b) * jnp.log1p(x * jnp.expm1(s))


def _find_integration_limit(x: Array, a: Array, b: Array) -> Array:
    """Return an s, negative for the lower tail, just past that at which the log integrand is −`LOG_CUTOFF`."""

    def take_newton_step(s: Array, _: None) -> tuple[Array, None]:
        value, derivative = jax.jvp(lambda s: _compute_log_integrand(s, x, a, b), (s,), (jnp.ones_like(s),))
        return s - (value + LOG_CUTOFF) / derivative, None

    difference = b * x - a * (1 - x)
    distance = solve_quadratic_cutoff(jnp.abs(difference), (a + b) * x * (1 - x))
    return lax.scan(take_newton_step, jnp.where(b * x >= a * (1 - x), distance, -distance), length=_NEWTON_STEP_COUNT)[
        0
    ]
