"""Derivatives where a 0 or an infinity in the data makes an element constant, against the limits in mpmath."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from jax import lax
from jax.scipy.stats import norm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import mlejax as mle
from mlejax.tracing.constant_elements import can_need_masks
from mlejax.tracing.program import flatten_jaxpr
from tests.tracing.derivative_checks import (
    compute_derivatives,
    compute_reference_derivatives,
    differentiate_forward,
    override_function,
)

POINT, DIRECTION = (0.7, 1.3), (1.0, -0.6)
TIMES = np.array([0.0, 2.0, np.inf])


def compute_weibull_survival(p, t):
    return jnp.exp(-((t / p[1]) ** p[0]))


def compute_weibull_reference(shape, scale):
    return 1 + mp.exp(-((2 / scale) ** shape))


def compute_hill_reference(slope, midpoint):
    return 1 + 1 / (1 + (midpoint / 2) ** slope)


def scan_weibull_survival(p, times):
    return lax.scan(lambda total, t: (total + compute_weibull_survival(p, t), None), 0.0, times)[0]


def select_weibull_survival(p, times):
    return lax.cond(times[1] > 0, compute_weibull_survival, lambda p, t: t, p, times)


# name: a function of the parameters and TIMES, and its sum
FUNCTIONS = {
    "power": (compute_weibull_survival, compute_weibull_reference),
    "exp of log": (lambda p, t: jnp.exp(-jnp.exp(p[0] * jnp.log(t / p[1]))), compute_weibull_reference),
    "vmap": (jax.vmap(compute_weibull_survival, (None, 0)), compute_weibull_reference),
    "scan": (scan_weibull_survival, compute_weibull_reference),
    "cond": (select_weibull_survival, compute_weibull_reference),
    "hill": (lambda p, t: 1 / (1 + (p[1] / t) ** p[0]), compute_hill_reference),
    "logistic": (lambda p, t: jax.nn.sigmoid(p[0] * (jnp.log(t) - jnp.log(p[1]))), compute_hill_reference),
    "lognormal": (lambda p, t: norm.cdf(jnp.log(t), *p), lambda mean, sd: 1 + mp.ncdf(mp.log(2), mean, sd)),
    "square root": (lambda p, t: jnp.exp(-jnp.sqrt(p[0] * t)), lambda a, _: 1 + mp.exp(-mp.sqrt(2 * a))),
    "threshold": (lambda p, t: jnp.maximum(t[:2] - p[1], 0) ** p[0], lambda a, b: (2 - b) ** a),
    "matrix product": (lambda p, t: (jnp.outer(t[:2], t[:2]) @ p) ** p[0], lambda a, b: (4 * b) ** a),
    "padded cuts": (
        lambda p, t: norm.cdf(jnp.concatenate([-t[2:], p[:1], t[2:]])[jnp.array([2, 0, 1])] / p[1]),
        lambda cut, sd: 1 + mp.ncdf(cut / sd),
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_second_derivatives_are_the_limits(name):
    function, reference = FUNCTIONS[name]
    actual = compute_derivatives(
        override_function(function), POINT, DIRECTION, [TIMES], [jax.grad, differentiate_forward]
    )
    assert_allclose(actual, compute_reference_derivatives(reference, POINT, DIRECTION, 2), rtol=1e-12)


@pytest.mark.parametrize("differentiate", [differentiate_forward, jax.grad])
def test_third_derivative_of_a_power_needs_no_exhaustive_masks(differentiate):
    function = override_function(compute_weibull_survival, is_exhaustive=False)
    actual = compute_derivatives(function, POINT, DIRECTION, [TIMES], [differentiate] * 3)
    assert_allclose(actual, compute_reference_derivatives(compute_weibull_reference, POINT, DIRECTION, 3), rtol=1e-12)


def test_program_without_a_power_gets_no_masks_by_default():
    function = override_function(lambda p, y: jnp.exp((y - p[0]) / p[1]), is_exhaustive=False)
    assert "select_n" not in str(jax.make_jaxpr(function)(np.ones(2), TIMES))


def test_retry_is_offered_where_masks_can_matter():
    def check_function(function):
        return can_need_masks(flatten_jaxpr(jax.make_jaxpr(function)(np.ones(2), TIMES)).program, 1)

    assert all(check_function(function) for function, _ in FUNCTIONS.values())
    assert not check_function(lambda p, y: norm.logpdf(y, *p))
    assert not check_function(lambda p, y: y * (eta := jnp.ones((3, 2)) @ p) - jnp.exp(eta))


def test_zero_that_comes_from_a_parameter_keeps_its_derivative():
    function = override_function(lambda p, t: (p * t) ** t)
    gradient = jax.jit(jax.grad(lambda p: function(p, np.array([0.5, 1.0, 2.0])).sum()))(np.zeros(3))
    assert_array_equal(gradient, [np.inf, 1, 0])


def test_derivatives_in_the_data_are_not_masked():
    function = override_function(lambda p, x: jnp.exp(p * x))
    mixed_derivative = jax.jit(jax.grad(jax.grad(function), argnums=1))
    assert mixed_derivative(3.0, 0.0) == 1  # of x · exp(p x) in x


def test_zero_times_the_log_of_zero_is_zero():
    def compute_loglik(p, y):
        q = jax.nn.sigmoid(p[0] * jnp.array([1.0, 100.0, -2000.0]))
        return y * jnp.log(q) + jnp.log1p(-q) * (1 - y)

    function = override_function(compute_loglik, is_exhaustive=False)
    actual = compute_derivatives(function, POINT, DIRECTION, [np.array([1.0, 1, 0])], [jax.grad, differentiate_forward])
    expected = compute_reference_derivatives(lambda a, _: -mp.log1p(mp.exp(-a)), POINT, DIRECTION, 2)
    assert_allclose(actual, expected, rtol=1e-12)


def test_fit_with_intervals_from_zero_and_to_infinity():
    def compute_loglik(p, d):
        return jnp.log(norm.cdf(jnp.log(d["high"]), *p) - norm.cdf(jnp.log(d["low"]), *p))

    edges = np.array([0, 1, 2, 4, np.inf])
    interval = np.digitize(np.random.default_rng(0).lognormal(0.8, 0.9, 100), edges)
    data = {"low": edges[interval - 1], "high": edges[interval]}
    sd, _, scale = stats.lognorm.fit(stats.CensoredData.interval_censored(data["low"], data["high"]), floc=0)
    fit = mle.fit(compute_loglik, mle.positive([1, 1]), data)
    assert fit.status == "converged"
    assert_allclose(fit.params, [np.log(scale), sd], rtol=1e-4)
