"""The Poisson distribution, and the negative binomial down to and at its Poisson limit."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from mlejax.densities._arguments import convert_arguments, restrict_to_support
from mlejax.densities._gamma_kernel import compute_log_gamma_kernel
from mlejax.densities._jvp_rules import Expansion, attach_derivatives
from mlejax.densities._logs import compute_log1p_remainder
from mlejax.densities._stirling import LOG_SQRT_2PI, expand_stirling_error
from mlejax.special import log


@jax.jit
def poisson_logpmf(k: ArrayLike, mean: ArrayLike) -> Array:
    """Return k log mean − mean − log Γ(k + 1), the Poisson log probability, for a count that need not be an integer.

    A fractional `k` arises from weighted or expected counts, and in Poisson pseudo-maximum likelihood. The result keeps
    its digits at large counts, where the terms of the formula cancel.

    Args:
        k: The counts, which are not negative.
        mean: The mean, which is not negative. A mean of 0 gives 0 for k = 0, and −inf otherwise.

    Returns:
        The log probability of each count.
    """
    k, mean = convert_arguments(k, mean)
    is_outside = (k < 0) | (k == jnp.inf) | ((k > 0) & (mean == 0))
    is_replaced = is_outside | (k == 0)
    count = jnp.where(is_replaced, 1.0, k)
    value = compute_log_gamma_kernel(jnp.where(is_replaced, 1.0, mean), count) - log(count)
    return restrict_to_support(jnp.where(k == 0, -mean, value), is_outside, mean >= 0)


@jax.jit
def negative_binomial_logpmf(k: ArrayLike, mean: ArrayLike, dispersion: ArrayLike) -> Array:
    """Return the negative binomial log probability of `k`, when the variance is mean + dispersion · mean².

    With r = 1/dispersion the probability is Γ(k + r) / (Γ(r) k!) · (r / (r + mean))ʳ (mean / (r + mean))ᵏ.

    Args:
        k: The counts. The support is 0, 1, 2, …
        mean: The mean, which is not negative.
        dispersion: The overdispersion, which is not negative. A dispersion of 0 is the Poisson distribution.

    Returns:
        The log probability of each count.
    """
    k, mean, dispersion = convert_arguments(k, mean, dispersion)
    is_outside = (k < 0) | (k > jnp.floor(k)) | (k == jnp.inf) | ((k > 0) & (mean == 0))
    value = _compute_negative_binomial(mean, dispersion, jnp.where(is_outside, 0.0, k))
    return restrict_to_support(value, is_outside, (mean >= 0) & (dispersion >= 0))


@attach_derivatives
def _compute_negative_binomial(mean: Array, dispersion: Array, k: Array) -> Expansion:
    """Apply Stirling's formula to all three gamma functions, so that their large terms cancel analytically.

    The result is the log probability of the saturated model, in which mean = k, less half the deviance.
    """
    is_zero = k == 0
    safe_count, safe_mean = jnp.where(is_zero, 1.0, k), jnp.where(is_zero, 1.0, mean)  # nonzero divisors
    count_inflation = 1 + dispersion * k  # the variance over the mean, at mean = k
    count_factor, mean_factor = 1 / count_inflation, 1 / (1 + dispersion * mean)
    residual, ratio = (k - mean) * mean_factor, count_inflation * mean_factor
    remainder, d_remainder = compute_log1p_remainder(dispersion * residual, ratio)
    relative_residual = -residual / safe_count
    count_term = relative_residual * compute_log1p_remainder(relative_residual, ratio * safe_mean / safe_count)[0]
    half_deviance = residual * (dispersion * residual * remainder - jnp.where(is_zero, 1.0, count_term))

    sum_error, d_sum_error, d2_sum_error = expand_stirling_error(dispersion * count_factor)  # of Γ(k + r)
    size_error, d_size_error, d2_size_error = expand_stirling_error(dispersion)  # of Γ(r)
    errors = sum_error - size_error - expand_stirling_error(1 / safe_count)[0]
    saturated = errors - log(safe_count * count_inflation) / 2 - LOG_SQRT_2PI
    scaled_count, square = k * count_factor, count_factor * count_factor
    d_saturated = square * d_sum_error - d_size_error - scaled_count / 2
    d2_saturated = square * (square * d2_sum_error - 2 * scaled_count * d_sum_error) - d2_size_error
    d2_saturated += scaled_count * scaled_count / 2

    d_mean = jnp.where(is_zero, -mean_factor, residual / safe_mean)
    d2_mean = -mean_factor * (k / safe_mean / safe_mean + dispersion * d_mean)
    d_mean_dispersion = -residual * mean_factor
    d_dispersion = residual * residual * remainder + jnp.where(is_zero, 0.0, d_saturated)
    d2_dispersion = residual * residual * mean_factor * (residual * d_remainder - 2 * mean * remainder)
    d2_dispersion += jnp.where(is_zero, 0.0, d2_saturated)
    value = jnp.where(is_zero, 0.0, saturated) - half_deviance
    return value, [d_mean, d_dispersion], [[d2_mean, d_mean_dispersion], [d_mean_dispersion, d2_dispersion]]
