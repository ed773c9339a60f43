"""Expressions in logarithms that cancel as written, rearranged so that they and their derivatives do not."""

import jax.numpy as jnp
from jax import Array

from mlejax.densities._jvp_rules import Expansion, attach_derivatives
from mlejax.special import log, log1p
from mlejax.special.logarithm import LOG1P_CUBIC_TERM

_CUBIC_TERM_RANGE = -0.29, 0.41  # the u for which 1 + u is in [√½, √2], the domain of LOG1P_CUBIC_TERM
_NEGLIGIBLE_ARGUMENT = 1e-17  # below this |u|, log(1 + u) / u rounds to 1
_LOG_HALF = -0.6931471805599453


def _compute_cubic_term(u: Array) -> tuple[Array, Array]:
    """Return the mask of the `u` near zero and, for those, (log(1 + u) − u + u²/2) / u³."""
    is_small = (u > _CUBIC_TERM_RANGE[0]) & (u < _CUBIC_TERM_RANGE[1])
    return is_small, LOG1P_CUBIC_TERM(jnp.where(is_small, u, 0.0))


@attach_derivatives
def compute_scaled_log1p(v: Array, q: Array) -> Expansion:
    """Return log(1 + vq) / v, which is q at v = 0."""
    u = v * q
    is_small, cubic = _compute_cubic_term(u)
    is_negligible = jnp.abs(u) < _NEGLIGIBLE_ARGUMENT
    d_q, inverse_v = 1 / (1 + u), 1 / jnp.where(is_negligible, 1.0, v)
    value = jnp.where(is_negligible, q, log1p(u) * inverse_v)
    quotient = q * d_q
    d_v = jnp.where(is_small, q * q * (u * (d_q - cubic) - 0.5), (quotient - value) * inverse_v)
    d2_v = jnp.where(is_small, q * q * q * (2 * cubic - u * d_q * d_q), -(quotient * quotient + 2 * d_v) * inverse_v)
    return value, [d_v, d_q], [[d2_v, -quotient * d_q], [-quotient * d_q, -v * d_q * d_q]]


def compute_log1p_remainder(u: Array, one_plus_u: Array) -> tuple[Array, Array]:
    """Return (u − log(1 + u)) / u² and its derivative. `one_plus_u` must keep its relative accuracy near 0."""
    is_small, cubic = _compute_cubic_term(u)
    divisor = jnp.where(is_small, 1.0, u)
    value = jnp.where(is_small, 0.5 - u * cubic, (1 - log(one_plus_u) / divisor) / divisor)
    return value, jnp.where(is_small, 2 * cubic - 1 / one_plus_u, (1 / one_plus_u - 2 * value) / divisor)


def compute_log_complement(log_p: Array) -> Array:
    """Return log(1 − p) from log p < 0. For forward mode only: the unused branch may be infinite."""
    return jnp.where(log_p < _LOG_HALF, log1p(-jnp.exp(log_p)), log(-jnp.expm1(log_p)))
