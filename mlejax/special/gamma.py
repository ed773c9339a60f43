"""The log gamma function and its derivatives.

Negative arguments are reflected to y = 1 − x, a y below 2 is raised to z = y + 2 by the recurrence, and Stirling's
formula with a fitted remainder is applied to z.
"""

import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from mlejax.special.logarithm import log
from mlejax.special.ops import (
    RationalFunction,
    Triple,
    attach_jvp_rule,
    cast_to_float,
    evaluate_polynomial,
    select_where,
)

# The next three are rational in z², for z ≥ 2.
# z (log Γ(z) − (z − ½) log z + z − ½ log 2π); absolute error 6e-18.
_LGAMMA_REMAINDER = RationalFunction(
    (
        0.08333333333333298,
        0.9402873650354326,
        3.0564752717756796,
        3.2957242671721207,
        1.0034163298976582,
        0.04217709449680612,
    ),
    (1.0, 11.316781713756226, 37.04540550927594, 40.6829020126478, 13.115013642971906, 0.7291111535584132),
)
# z² (log z − 1/(2z) − ψ(z)); absolute error 1e-17.
_DIGAMMA_REMAINDER = RationalFunction(
    (
        0.08333333333331767,
        1.0416581958163,
        3.8149225652180263,
        4.7305207726374014,
        1.6903427554677797,
        0.08108411929137263,
    ),
    (1.0, 12.599898349727848, 46.99144157849183, 60.91539772087123, 24.677072719185606, 1.9966279413936758),
)
# z³ (ψ'(z) − 1/z − 1/(2z²)); relative error 2e-16.
_TRIGAMMA_REMAINDER = RationalFunction(
    (
        0.16666666666648952,
        2.3451750937226064,
        9.77586545231147,
        13.956015349810109,
        5.783952211725534,
        0.3124691336912436,
    ),
    (1.0, 14.271050561936116, 61.3665457357725, 94.17067621287069, 47.17101016218884, 5.15697899767767),
)
# sin(πr) / (πr) in r², for |r| ≤ ½; relative error 3e-19.
_SINC = (
    2.4509151443149533e-07,
    -6.972165323386094e-06,
    0.00014842786998753597,
    -0.002346080902049456,
    0.026147847806413587,
    -0.19075182412156003,
    0.8117424252833418,
    -1.6449340668482264,
    1.0,
)
_MAX_REMAINDER_ARGUMENT = 1e18  # here the remainders are below rounding error, and their polynomials are finite
_LOG_SQRT_2PI_OVER_E = 0.4189385332046727


def _compute_sin_pi(r: Array) -> Array:
    """Return sin(πr) / π for |r| ≤ ½."""
    return r * evaluate_polynomial(_SINC, r * r)


def _expand_lgamma(x: Array) -> Triple:
    """Return log |Γ(x)|, ψ(x) and ψ'(x). XLA drops those that the caller does not use."""
    is_negative = x < 0.0
    y = select_where(is_negative, 1.0 - x, x)
    is_small = y < 2.0
    z = select_where(is_small, y + 2.0, y)
    product = select_where(is_small, y * (y + 1.0), 1.0)
    r = select_where(is_negative, x - lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN), 0.5)
    sine = select_where(is_negative, _compute_sin_pi(r), 1.0)
    cosine = _compute_sin_pi(0.5 - select_where(r < 0.0, -r, r)) * np.pi
    log_z, capped = log(z), lax.min(z, _MAX_REMAINDER_ARGUMENT)
    square = capped * capped

    value = (z - 0.5) * (log_z - 1.0) - log(product / lax.abs(sine))
    value += _LOG_SQRT_2PI_OVER_E + _LGAMMA_REMAINDER(square) / z
    value = select_where(is_negative, -value, value)
    value = select_where((x == 1.0) | (x == 2.0), 0.0, select_where(x == -np.inf, np.inf, value))

    recurrence_terms = select_where(is_small, (2.0 * y + 1.0) / product, 0.0)  # 1/y + 1/(y + 1)
    first = log_z - (0.5 * capped + _DIGAMMA_REMAINDER(square)) / square - recurrence_terms
    first = select_where(is_negative, first - cosine / sine, first)
    first = select_where(r == 0.0, np.nan, first)

    second = (1.0 + (0.5 * capped + _TRIGAMMA_REMAINDER(square)) / square) / z
    second += select_where(is_small, (2.0 * product + 1.0) / (product * product), 0.0)  # 1/y² + 1/(y + 1)²
    return value, first, select_where(is_negative, 1.0 / (sine * sine) - second, second)


def _compute_tetragamma(x: Array, *_: Array) -> Array:
    """Return ψ''(x). XLA's polygamma is wrong for negative x, which is therefore reflected."""
    is_negative = x < 0.0
    angle = np.pi * select_where(is_negative, x - lax.round(x), 0.5)
    reflection_term = select_where(is_negative, 2 * np.pi**3 * lax.cos(angle) / lax.sin(angle) ** 3, 0.0)
    return lax.polygamma(2.0, select_where(is_negative, 1.0 - x, x)) - reflection_term


_expand_lgamma_with_rule = attach_jvp_rule(_expand_lgamma, _compute_tetragamma)


def lgamma(x: ArrayLike) -> Array:
    """Return log |Γ(x)|; it is inf at the poles."""
    return _expand_lgamma_with_rule(cast_to_float(x))[0]


def digamma(x: ArrayLike) -> Array:
    """Return ψ(x), the derivative of log |Γ(x)|; it is ∓inf at ±0 and NaN at the other poles, as in SciPy."""
    return _expand_lgamma_with_rule(cast_to_float(x))[1]
