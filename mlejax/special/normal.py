"""The tails of the normal distribution, all from its hazard h(t) = φ(t) / Φ(−t), the inverse Mills ratio."""

import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from mlejax.special.logarithm import log1p
from mlejax.special.ops import (
    RationalFunction,
    Triple,
    attach_jvp_rule,
    cast_to_float,
    evaluate_polynomial,
    select_where,
)

# h(t) − t for all t ≥ 0; relative error 3e-17. The excess is fitted rather than h
# because the curvature of log Φ(−t) is −h (h − t), and that difference would cancel.
_HAZARD_EXCESS = RationalFunction(
    (
        1.835686145583495e-07,
        5.658591651999176e-06,
        8.757460334678811e-05,
        0.0008803687774263916,
        0.006308845278888552,
        0.03352378391173672,
        0.13361655320043142,
        0.39519124855944077,
        0.8346220528814405,
        1.148535524696801,
        0.7978845608028654,
    ),
    (
        1.835686145583495e-07,
        5.658591651999195e-06,
        8.794174057589438e-05,
        0.0008916859607326691,
        0.006482893073635593,
        0.035250569934510256,
        0.14571650520457466,
        0.4571942909710398,
        1.0676035898110212,
        1.772419803676726,
        1.8949053868242165,
        1.0,
    ),
)
_MAX_HAZARD_ARGUMENT = 1e20  # here t (h − t) rounds to 1, and the polynomials are finite
_UNDERFLOW_ARGUMENT = 40.0  # here exp(−t²/2) underflows to zero
_HIGH_HALF_MASK = -1 << 27  # keeps 26 bits of the mantissa, whose square is exact
_SQRT_2PI = 2.5066282746310007


def _compute_gaussian_kernel(t: Array) -> Array:
    """Return exp(−t²/2) for t ≥ 0. Rounding t² would cost up to 500 ulps."""
    t = lax.min(t, _UNDERFLOW_ARGUMENT)
    high = lax.bitcast_convert_type(lax.bitcast_convert_type(t, np.int64) & _HIGH_HALF_MASK, np.float64)
    remainder = (t - high) * (t + high)  # t² − high², where high² is exact
    return lax.exp(high * high * -0.5) * evaluate_polynomial((-1 / 48, 1 / 8, -1 / 2, 1.0), remainder)


def _expand_log_ndtr(x: Array) -> Triple:
    """Return log Φ(x), its derivative s, and its second derivative −s (x + s)."""
    is_positive = x > 0.0
    magnitude = select_where(is_positive, x, -x)
    t = lax.min(magnitude, _MAX_HAZARD_ARGUMENT)
    excess = _HAZARD_EXCESS(t)
    hazard = t + excess
    density = _compute_gaussian_kernel(t) * (1 / _SQRT_2PI)
    tail = density / hazard
    # log(1 − Φ(−t)) and log φ(t) − log h(t) share one logarithm.
    logarithm = log1p(select_where(is_positive, -tail, hazard * _SQRT_2PI - 1.0))
    derivative = density / (1.0 - tail)
    return (
        select_where(is_positive, logarithm, -0.5 * x * x - logarithm),
        select_where(is_positive, derivative, magnitude + excess),
        -select_where(is_positive, derivative * (t + derivative), hazard * excess),
    )


def _compute_third_derivative(x: Array, first: Array, second: Array) -> Array:
    return -second * (x + first) - first * (1.0 + second)


_expand_log_ndtr_with_rule = attach_jvp_rule(_expand_log_ndtr, _compute_third_derivative)


def log_ndtr(x: ArrayLike) -> Array:
    """Return log Φ(x), the log of the standard normal cdf."""
    return _expand_log_ndtr_with_rule(cast_to_float(x))[0]
