"""Logarithms: split off the binary exponent, and approximate the rest by a rational function."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from mlejax.special.ops import RationalFunction, cast_to_float, select_where

# (log(1 + f) − f + f²/2) / f³ for 1 + f in [√½, √2]; relative error 1e-17.
LOG1P_CUBIC_TERM = RationalFunction(
    (
        4.4565851767631795e-06,
        0.021609455181553355,
        0.20409244077357683,
        0.6280722711350103,
        0.7762524322243218,
        0.3333333333333331,
    ),
    (0.04343739059238322, 0.48965461406513383, 1.9599865337365374, 3.5932847859099373, 3.0787572966730967, 1.0),
)
_LN2 = 0.6931471805599453
_MANTISSA_BITS = 52
_ONE_BITS = 0x3FF0000000000000
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD
_EXPONENT_MASK = -1 << _MANTISSA_BITS
_MAX_SCALE_EXPONENT = 1000 << _MANTISSA_BITS  # keeps 2^−k a normal number


def _cast_to_bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, np.int64)


def _cast_from_bits(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, np.float64)


def _extract_exponent(x: Array) -> Array:
    """Return the k that puts x / 2^k in [√½, √2), still shifted into the exponent's field."""
    return lax.bitwise_and(lax.sub(_cast_to_bits(x), _SQRT_HALF_BITS), _EXPONENT_MASK)


def _remove_exponent(x: Array, exponent: Array) -> Array:
    """Return x / 2^k."""
    return _cast_from_bits(lax.sub(_cast_to_bits(x), exponent))


def _compute_exponent_log(exponent: Array) -> Array:
    """Return k log 2."""
    k = lax.shift_right_arithmetic(exponent, _MANTISSA_BITS)
    # Before AVX-512, only int32 has a vector instruction for the conversion.
    return lax.mul(cast_to_float(lax.convert_element_type(k, np.int32)), _LN2)


def _compute_reduced_log1p(f: Array) -> Array:
    """Return log(1 + f) for 1 + f in [√½, √2]. The leading term is exact, so rounding affects only the correction."""
    return lax.add(f, lax.mul(lax.mul(f, f), lax.sub(lax.mul(f, LOG1P_CUBIC_TERM(f)), 0.5)))


def _apply_special_values(x: Array, value: Array) -> Array:
    """Return `value`, the log of `x`, corrected where x is zero, negative, infinite or NaN."""
    value = lax.select(lax.lt(x, np.inf), value, x)
    return lax.select(lax.gt(x, 0.0), value, select_where(lax.eq(x, 0.0), -np.inf, np.nan))


@jax.jit
def _compute_log(x: Array) -> Array:
    exponent = _extract_exponent(x)
    f = lax.sub(_remove_exponent(x, exponent), 1.0)
    return _apply_special_values(x, lax.add(_compute_exponent_log(exponent), _compute_reduced_log1p(f)))


@jax.jit
def _compute_log1p(x: Array) -> Array:
    u = lax.add(x, 1.0)
    exponent = _extract_exponent(u)
    # (1 + x) / 2^k − 1 is built from x, since u has lost its low bits.
    scale = _cast_from_bits(lax.sub(_ONE_BITS, lax.min(exponent, _MAX_SCALE_EXPONENT)))
    f = lax.add(_remove_exponent(x, exponent), lax.sub(scale, 1.0))
    return _apply_special_values(u, lax.add(_compute_exponent_log(exponent), _compute_reduced_log1p(f)))


@jax.custom_jvp
def log(x: ArrayLike) -> Array:
    """Return the natural logarithm."""
    return _compute_log(cast_to_float(x))


@log.defjvp
def _compute_log_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,), (dx,) = primals, tangents
    return log(x), lax.div(cast_to_float(dx), cast_to_float(x))


@jax.custom_jvp
def log1p(x: ArrayLike) -> Array:
    """Return log(1 + x), accurate for small x."""
    return _compute_log1p(cast_to_float(x))


@log1p.defjvp
def _compute_log1p_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,), (dx,) = primals, tangents
    return log1p(x), lax.div(cast_to_float(dx), lax.add(cast_to_float(x), 1.0))


@jax.jit
def _expand_logaddexp(a: Array, b: Array) -> tuple[Array, Array, Array]:
    difference = select_where(lax.eq(a, b), 0.0, lax.sub(a, b))  # equal infinities have no difference
    ratio = lax.exp(lax.neg(lax.abs(difference)))
    # 1 + ratio lies in [1, 2], so its exponent is 0 or 1.
    is_halved = lax.gt(ratio, 2**0.5 - 1)
    f = lax.select(is_halved, lax.mul(lax.sub(ratio, 1.0), 0.5), ratio)
    value = lax.add(lax.max(a, b), lax.add(select_where(is_halved, _LN2, 0.0), _compute_reduced_log1p(f)))
    total, is_a_larger = lax.add(ratio, 1.0), lax.gt(difference, 0.0)
    return (
        value,
        lax.div(select_where(is_a_larger, 1.0, ratio), total),
        lax.div(select_where(is_a_larger, ratio, 1.0), total),
    )


@jax.custom_jvp
def _compute_logaddexp_and_weights(a: Array, b: Array) -> tuple[Array, Array, Array]:
    """Return log(eᵃ + eᵇ) and the softmax weights of a and b, which are its derivatives."""
    return _expand_logaddexp(a, b)


@_compute_logaddexp_and_weights.defjvp
def _compute_logaddexp_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[tuple[Array, Array, Array], tuple[Array, Array, Array]]:
    da, db = tangents
    value, weight_a, weight_b = _compute_logaddexp_and_weights(*primals)
    weight_tangent = lax.mul(lax.mul(weight_a, weight_b), lax.sub(da, db))
    return (value, weight_a, weight_b), (
        lax.add(lax.mul(weight_a, da), lax.mul(weight_b, db)),
        weight_tangent,
        lax.neg(weight_tangent),
    )


def logaddexp(a: ArrayLike, b: ArrayLike) -> Array:
    """Return log(eᵃ + eᵇ). The arguments broadcast; where they are equal, even at −inf, each derivative is ½."""
    return _compute_logaddexp_and_weights(*jnp.broadcast_arrays(cast_to_float(a), cast_to_float(b)))[0]
