"""The function zᵃ e⁻ᶻ / Γ(a), a factor of the gamma, Poisson and beta distributions.

Stirling's formula cancels its large terms analytically, so it keeps its digits at any size of a and z.
"""

import jax.numpy as jnp
from jax import Array

from mlejax.densities._jvp_rules import Expansion, attach_derivatives
from mlejax.densities._logs import compute_log1p_remainder
from mlejax.densities._stirling import LOG_SQRT_2PI, expand_stirling_error
from mlejax.special import log, log1p


def expand_log_peak(a: Array) -> tuple[Array, Array, Array]:
    """Return the log kernel at its maximum z = a, a log a − a − log Γ(a), and the first two derivatives of that."""
    v = 1 / a
    error, first, second = expand_stirling_error(v)
    return log(a) / 2 - LOG_SQRT_2PI - error, v * (0.5 + v * first), -v * v * (0.5 + v * (2 * first + v * second))


def compute_half_deviance(z: Array, a: Array, difference: Array) -> tuple[Array, Array]:
    """Return z − a − a log(z/a), the decrease of the log kernel from its maximum, and log(z/a).

    `difference` is z − a, which the caller may know more accurately than `z`.
    """
    u, ratio = difference / a, z / a
    return difference * (u * compute_log1p_remainder(u, ratio)[0]), jnp.where(u > -0.5, log1p(u), log(ratio))


@attach_derivatives
def compute_log_gamma_kernel(z: Array, a: Array) -> Expansion:
    """Return log(zᵃ e⁻ᶻ / Γ(a)), for z > 0 and a > 0."""
    peak, d_peak, d2_peak = expand_log_peak(a)
    half_deviance, log_ratio = compute_half_deviance(z, a, z - a)
    return peak - half_deviance, [(a - z) / z, d_peak + log_ratio], [[-a / z / z, 1 / z], [1 / z, d2_peak - 1 / a]]
