"""The error of Stirling's formula, S(v) = log Γ(x) − (x − ½) log x + x − ½ log 2π at x = 1/v.

It is smooth through v = 0. Densities written with it lose no digits to the difference of two large log gammas.
"""

import jax.numpy as jnp
from jax import Array

from mlejax.densities._jvp_rules import Expansion, attach_derivatives
from mlejax.special import log1p
from mlejax.special.ops import RationalFunction

LOG_SQRT_2PI = 0.9189385332046728

# Rational functions of v², for 0 ≤ v ≤ 1, fitted as described in mlejax.special.
# S(v) / v; absolute error 8e-17.
_VALUE = RationalFunction(
    (
        0.04418631333676193,
        0.8612617807939592,
        3.9277285925247876,
        6.28208813839425,
        4.019395206900531,
        1.0222678244340144,
        0.08333333333332946,
    ),
    (
        0.003170755876429815,
        0.7088018422558653,
        11.492565466240194,
        49.310537579689054,
        76.89616025512704,
        48.633236915964716,
        12.300547226524618,
        1.0,
    ),
)
# S'(v); absolute error 7e-17.
_FIRST_DERIVATIVE = RationalFunction(
    (
        0.2601712087601979,
        5.176421598663169,
        24.7241098039958,
        43.41990341071036,
        32.844398314017184,
        11.226180124747774,
        1.6569260296365718,
        0.08333333333333327,
    ),
    (
        0.048760541855407825,
        5.85294580856904,
        81.43541418454066,
        338.1957638387525,
        556.129008350164,
        406.8976883192709,
        136.66485368527802,
        19.983112355637545,
        1.0,
    ),
)
# S''(v) / v; absolute error 3e-16.
_SECOND_DERIVATIVE = RationalFunction(
    (
        0.11530404325952692,
        -3.5348181669674554,
        -18.31897411896976,
        -26.664760798082256,
        -15.528074861759439,
        -3.987764738369457,
        -0.4403988709865424,
        -0.016666666666646495,
    ),
    (
        -3.464723398318616,
        112.08381773174848,
        948.8695298692287,
        2322.32402559553,
        2382.0054626728,
        1145.531190678671,
        263.83856372831707,
        27.37631321071427,
        1.0,
    ),
)


def expand_stirling_error(v: Array) -> tuple[Array, Array, Array]:
    """Return S(v) and its first two derivatives, for v ≥ 0."""
    # Below x = 1, use the recurrence S(v) = S(v / (1 + v)) + (x + ½) log(1 + v) − 1.
    is_shifted = v > 1
    x, scale = 1 / jnp.where(is_shifted, v, 1.0), 1 / jnp.where(is_shifted, 1 + v, 1.0)
    w, logarithm = v * scale, log1p(v)
    square, scale_squared = w * w, scale * scale
    value, first, second = (
        w * _VALUE(square),
        scale_squared * _FIRST_DERIVATIVE(square),
        scale_squared * scale_squared * w * _SECOND_DERIVATIVE(square),
    )
    return (
        value + jnp.where(is_shifted, (x + 0.5) * logarithm - 1, 0.0),
        first + jnp.where(is_shifted, (x + 0.5) * scale - x * x * logarithm, 0.0),
        second
        + jnp.where(
            is_shifted, 2 * x * x * (x * logarithm - scale) - (x + 0.5) * scale_squared - 2 * scale * first, 0.0
        ),
    )


@attach_derivatives
def compute_stirling_error(v: Array) -> Expansion:
    """Return S(v), for v ≥ 0."""
    value, first, second = expand_stirling_error(v)
    return value, [first], [[second]]
