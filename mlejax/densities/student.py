"""Student's t distribution, written in v = 1/df so that it is smooth up to and at the normal limit."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from mlejax.densities._arguments import (
    compute_location_scale_logcdf,
    convert_arguments,
    restrict_to_support,
    standardise_points,
)
from mlejax.densities._jvp_rules import use_forward_partials
from mlejax.densities._logs import compute_scaled_log1p
from mlejax.densities._quadrature import LOG_CUTOFF, integrate_unit_interval
from mlejax.densities._stirling import LOG_SQRT_2PI, compute_stirling_error
from mlejax.special import log, log1p

_NODE_COUNT = 28  # gives 12 digits at any df
_EXTRA_POWER = 8  # added to df in the integrand, so that its tail is short enough for quadrature
_MIN_INVERSE_DF = 1e-100  # replaces v = 0 in a quotient; the distribution is normal to rounding error


@jax.jit
def t_logpdf(x: ArrayLike, df: ArrayLike, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0) -> Array:
    """Return the log density of Student's t distribution.

    With z = (x − loc) / scale it is log Γ((df+1)/2) − log Γ(df/2) − ½ log(π df scale²) − (df+1)/2 log(1 + z²/df).

    Args:
        x: The points.
        df: The degrees of freedom, which are positive. `df=inf` is the normal distribution.
        loc: The location.
        scale: The scale, which is positive.

    Returns:
        The log density at each point.
    """
    x, df, loc, scale = convert_arguments(x, df, loc, scale)
    value = _compute_standard_logpdf(standardise_points(x, loc, scale), 1 / df) - log(scale)
    return restrict_to_support(value, jnp.isinf(x), (df > 0) & (scale > 0))


@jax.jit
def t_logcdf(x: ArrayLike, df: ArrayLike, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0) -> Array:
    """Return log P(X ≤ x), where (X − loc) / scale has Student's t distribution.

    Args:
        x: The points, which may be infinite.
        df: The degrees of freedom, which are positive. `df=inf` is the normal distribution.
        loc: The location.
        scale: The scale, which is positive.

    Returns:
        The log cdf at each point.
    """
    x, df, loc, scale = convert_arguments(x, df, loc, scale)
    v = 1 / jnp.where(df > 0, df, jnp.nan)
    return compute_location_scale_logcdf(lambda z: _compute_standard_logcdf(z, v), x, loc, scale)


@jax.jit
def t_logsf(x: ArrayLike, df: ArrayLike, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0) -> Array:
    """Return log P(X > x), where (X − loc) / scale has Student's t distribution.

    Args:
        x: The points, which may be infinite.
        df: The degrees of freedom, which are positive. `df=inf` is the normal distribution.
        loc: The location.
        scale: The scale, which is positive.

    Returns:
        The log survival function at each point.
    """
    x, loc = convert_arguments(x, loc)
    return t_logcdf(-x, df, -loc, scale)


def _compute_standard_logpdf(z: Array, v: Array) -> Array:
    errors = compute_stirling_error(2 * v / (1 + v)) - compute_stirling_error(2 * v)
    log_gamma_ratio = (compute_scaled_log1p(v, jnp.ones(())) - 1) / 2 + errors
    return log_gamma_ratio - LOG_SQRT_2PI - (1 + v) / 2 * compute_scaled_log1p(v, z * z)


@use_forward_partials
def _compute_standard_logcdf(z: Array, v: Array) -> Array:
    is_positive = z > 0
    t = jnp.where(is_positive, z, -z)
    log_tail = _compute_standard_logpdf(t, v) + log(_compute_mills_ratio(t, v))
    return jnp.where(is_positive, log1p(-jnp.exp(log_tail)), log_tail)


def _compute_mills_ratio(t: Array, v: Array) -> Array:
    """Return P(T > t) / f(t) for t ≥ 0.

    It is M(0), where M(k) = ∫₀^∞ (1 + δ (2t + δ) / (df + t²))^(−(df + k + 1)/2) dδ. A heavy tail is too long for
    quadrature, so M(`_EXTRA_POWER`) is integrated, and integration by parts gives M(k) from M(k + 2).
    """
    base = 1 + v * t * t
    limit, relative_limit = _find_integration_limit(lax.stop_gradient(t), lax.stop_gradient(v))

    def compute_integrand(u: Array) -> Array:
        factor = 1 / (1 + relative_limit * (1 - u))  # a Möbius map from u to δ, which puts more nodes near 0
        delta = limit * u * factor
        decrease = (1 + (_EXTRA_POWER + 1) * v) / 2 * compute_scaled_log1p(v, delta * (2 * t + delta) / base)
        return jnp.exp(-decrease) * factor * factor

    ratio = limit * (1 + relative_limit) * integrate_unit_interval(compute_integrand, base.shape, _NODE_COUNT)
    for k in range(_EXTRA_POWER - 2, -1, -2):
        ratio = (t * v + (1 + (k + 1) * v) * ratio / base) / (1 + k * v)
    return ratio


def _find_integration_limit(t: Array, v: Array) -> tuple[Array, Array]:
    """Return the δ at which the integral is truncated, also in units of √(df + t²), where the power law begins."""
    v = jnp.maximum(v, _MIN_INVERSE_DF)
    base = 1 + v * t * t
    square_increase = base * (jnp.expm1(2 * LOG_CUTOFF * v / (1 + _EXTRA_POWER * v)) / v)  # δ (2t + δ)
    limit = square_increase / (t + jnp.sqrt(t * t + square_increase))
    return limit, limit * jnp.sqrt(v / base)
