"""The fast special functions against mpmath, and against JAX at zero, poles, infinities and NaN."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
import scipy.special
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

from mlejax import special

SPECIAL_VALUES = np.array(
    [0.0, -0.0, 1, 2, -1, -2, -0.5, 1e-300, -1e-300, 1e300, -1e300, 1.7e308, np.inf, -np.inf, np.nan]
)


def differentiate_forward(f):
    return lambda x: jax.jvp(f, (x,), (jnp.ones_like(x),))[1]


def differentiate_reverse(f):
    return jax.grad(lambda x: f(x).sum())


def draw_uniform(low, high, size=150):
    return np.random.default_rng(0).uniform(low, high, size)


def evaluate_with_mpmath(f, x):
    with mp.workdps(80):
        return np.array([float(f(mp.mpf(v))) for v in x])


def compute_log_ndtr_derivative(x):
    return mp.npdf(x) / mp.ncdf(x)


def compute_log_ndtr_second_derivative(x):
    return -compute_log_ndtr_derivative(x) * (x + compute_log_ndtr_derivative(x))


def make_polygamma(order):
    return lambda x: mp.psi(order, x)


GAMMA_POINTS = np.r_[draw_uniform(0, 6), 10 ** draw_uniform(-30, 30, 40), draw_uniform(-12, 0, 40), -3 + 1e-9, 2.0, 1.0]

# name: points, the function and its first two derivatives, and the absolute error allowed near their zeros
CASES = {
    "log": (
        np.r_[draw_uniform(0.3, 3), 10 ** draw_uniform(-150, 150)],
        [mp.log, lambda x: 1 / x, lambda x: -1 / x**2],
        0,
    ),
    "log1p": (
        np.r_[draw_uniform(-1, 3), 10 ** draw_uniform(-300, 150), -(10 ** draw_uniform(-30, 0)), -1 + 2**-53],
        [mp.log1p, lambda x: 1 / (1 + x), lambda x: -1 / (1 + x) ** 2],
        0,
    ),
    "lgamma": (GAMMA_POINTS, [lambda x: mp.loggamma(x).real, make_polygamma(0), make_polygamma(1)], 1.5e-15),
    "log_ndtr": (
        np.r_[draw_uniform(-5, 5), draw_uniform(-37, 37), -(10 ** draw_uniform(0, 12, 40)), 0.0],
        [
            lambda x: mp.log1p(-mp.ncdf(-x)) if x > 0 else mp.log(mp.ncdf(x)),
            compute_log_ndtr_derivative,
            compute_log_ndtr_second_derivative,
        ],
        0,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_value_and_two_derivatives_in_both_modes(name):
    f, (x, references, atol) = getattr(special, name), CASES[name]
    results = jax.jit(
        lambda x: [
            g(x)
            for g in (
                f,
                differentiate_forward(f),
                differentiate_forward(differentiate_forward(f)),
                differentiate_reverse(f),
                differentiate_forward(differentiate_reverse(f)),
            )
        ]
    )(x)
    value, first, second = (evaluate_with_mpmath(reference, x) for reference in references)
    for actual, expected in zip(results, [value, first, second, first, second], strict=True):
        assert_allclose(actual, expected, rtol=1e-15, atol=atol)


def test_digamma_and_its_derivatives():
    f, x = special.digamma, GAMMA_POINTS
    results = jax.jit(
        lambda x: [
            f(x),
            differentiate_reverse(f)(x),
            differentiate_forward(differentiate_forward(f))(x),
            differentiate_reverse(differentiate_reverse(f))(x),
        ]
    )(x)
    for actual, order, tolerance in zip(results, [0, 1, 2, 2], [1.5e-15, 1.5e-15, 1e-12, 1e-12], strict=True):
        assert_allclose(actual, evaluate_with_mpmath(make_polygamma(order), x), rtol=tolerance, atol=tolerance)


def test_third_derivative_of_log_ndtr():
    x = np.r_[draw_uniform(-8, 8, 30), 0.0, -100.0]
    expected = evaluate_with_mpmath(lambda x: mp.diff(compute_log_ndtr_second_derivative, x), x)
    assert_allclose(
        jax.jit(differentiate_reverse(differentiate_reverse(differentiate_reverse(special.log_ndtr))))(x),
        expected,
        rtol=1e-11,
        atol=1e-13,
    )


@pytest.mark.parametrize(
    ("replacement", "original"),
    [
        (special.log, lax.log),
        (special.log1p, lax.log1p),
        (special.lgamma, lax.lgamma),
        (special.digamma, scipy.special.digamma),
        (special.log_ndtr, scipy.special.log_ndtr),
    ],
)
def test_special_values_match_the_replaced_function(replacement, original):
    assert_allclose(replacement(SPECIAL_VALUES), original(SPECIAL_VALUES), rtol=1e-13, atol=1e-15)


def test_exact_values():
    assert_array_equal([special.lgamma(1), special.lgamma(2), special.log(1), special.log1p(0)], 0.0)


def test_log_ndtr_derivatives_reach_their_limits():
    x = np.array([-np.inf, -1e200, 1e200, np.inf])
    assert_array_equal(differentiate_forward(special.log_ndtr)(x), [np.inf, 1e200, 0, 0])
    assert_allclose(differentiate_forward(differentiate_forward(special.log_ndtr))(x), [-1, -1, 0, 0], rtol=1e-15)


def test_logaddexp_broadcasts_and_matches_numpy():
    a = np.r_[SPECIAL_VALUES, draw_uniform(-40, 40)]
    with np.errstate(all="ignore"):
        expected = np.logaddexp(a[:, None], a)
    assert_allclose(special.logaddexp(a[:, None], a), expected, rtol=1e-15, atol=2e-16)


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
def test_logaddexp_derivatives(outer):
    points = np.array([[0, 0], [3, 3], [0, 1], [2, -40], [0, 700], [-np.inf, 1], [1, -np.inf], [-np.inf, -np.inf]])
    difference = np.array([0, 0, -1, 42, -700, -np.inf, np.inf, 0])
    weights = scipy.special.expit(np.c_[difference, -difference])
    gradient = jax.grad(lambda p: special.logaddexp(p[0], p[1]))
    first, second = jax.jit(jax.vmap(lambda p: (gradient(p), outer(gradient)(p))))(points)
    assert_allclose(first, weights, rtol=1e-15)
    assert_allclose(second, weights.prod(axis=1)[:, None, None] * np.array([[1, -1], [-1, 1]]), rtol=1e-15)


def test_many_random_points_match_scipy():
    x = np.exp(draw_uniform(-20, 20, 100_000))
    assert_allclose(special.log(x), np.log(x), rtol=5e-16)
    assert_allclose(special.log1p(x), np.log1p(x), rtol=5e-16)
    assert_allclose(special.lgamma(x), scipy.special.gammaln(x), rtol=2e-15, atol=2e-15)
    assert_allclose(special.log_ndtr(-x), scipy.special.log_ndtr(-x), rtol=2e-15)


@pytest.mark.parametrize("name", CASES)
def test_symbolic_shapes_are_traced(name):
    shape = jax.export.symbolic_shape("n, 3")
    result = jax.eval_shape(
        differentiate_forward(differentiate_reverse(getattr(special, name))), jax.ShapeDtypeStruct(shape, np.float64)
    )
    assert (result.shape, result.dtype) == (shape, np.float64)
