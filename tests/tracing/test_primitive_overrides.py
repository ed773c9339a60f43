"""The overrides have the values of JAX's functions, and the derivatives that mpmath gives."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from jax import lax
from jax.scipy import special
from numpy.testing import assert_allclose, assert_array_equal

from tests.tracing.derivative_checks import (
    compute_derivatives,
    compute_reference_derivatives,
    differentiate_forward,
    override_function,
)

POINT, DIRECTION = (0.7, 1.3), (1.0, -0.6)
SPECIAL_VALUES = np.array([-1, 0, 0.25, 1, 3, np.inf, np.nan])


@pytest.mark.parametrize(
    ("function", "argument_count"),
    [(special.gammaincc, 2), (special.betainc, 3), (special.xlogy, 2), (special.xlog1py, 2), (jnp.abs, 1)],
)
def test_special_values_match_jax(function, argument_count):
    grid = np.array(np.meshgrid(*[SPECIAL_VALUES] * argument_count)).reshape(argument_count, -1)
    actual = jax.jit(override_function(lambda arguments: function(*arguments), is_exhaustive=False))(grid)
    assert_allclose(actual, function(*grid), rtol=1e-13)


def compute_exposure_loglik(p, counts, exposure):
    rate = exposure * p[0] * p[1]
    return special.xlogy(counts, rate) + special.xlog1py(counts, rate - 1)


def scan_exposure_loglik(p, counts, exposure):
    return lax.map(lambda row: compute_exposure_loglik(p, *row), (counts, exposure))


def map_exposure_loglik(p, counts, exposure):
    """Under this `vmap`, the two operands of `xlogy` have different ranks and batch axes."""
    return jax.vmap(compute_exposure_loglik, (None, 0, 1))(p, counts, jnp.stack([exposure] * 2)) / 2


@pytest.mark.parametrize(
    ("function", "repeat_count"),
    [(compute_exposure_loglik, 1), (compute_exposure_loglik, 20), (scan_exposure_loglik, 1), (map_exposure_loglik, 1)],
)
def test_xlogy_at_zero(function, repeat_count):
    data = [np.tile([0, 0, 3], repeat_count), np.tile([0.0, 1.0, 2.0], repeat_count)]
    modes = [jax.grad, differentiate_forward, jax.grad]
    actual = compute_derivatives(override_function(function, is_exhaustive=False), POINT, DIRECTION, data, modes)
    expected = compute_reference_derivatives(lambda a, b: 6 * repeat_count * mp.log(2 * a * b), POINT, DIRECTION, 3)
    assert_allclose(actual, expected, rtol=1e-12)


def test_xlogy_is_differentiable_in_a_first_argument_of_zero():
    assert_allclose(jax.grad(override_function(special.xlogy))(0.0, 3.0), np.log(3), rtol=1e-15)


def test_abs_has_derivative_zero_at_zero_inside_a_loop():
    function = override_function(lambda p: lax.map(jnp.abs, p).sum())
    assert_array_equal(jax.grad(function)(np.array([-2.0, 0.0, 3.0])), [-1, 0, 1])


def test_incomplete_gamma_has_derivatives_in_its_shape():
    function = override_function(lambda p, x: special.gammaincc(p[0], x / p[1]), is_exhaustive=False)
    data, modes = [np.array([0, 0.4, 9, np.inf])], [jax.grad, differentiate_forward]
    expected = compute_reference_derivatives(
        lambda a, scale: 1 + sum(mp.gammainc(a, x / scale, regularized=True) for x in (0.4, 9)), POINT, DIRECTION, 2
    )
    assert_allclose(compute_derivatives(function, POINT, DIRECTION, data, modes), expected, rtol=1e-12)


def test_incomplete_beta_has_derivatives_in_its_shapes():
    function = override_function(lambda p, x: special.betainc(p[0], 9 * p[1], x), is_exhaustive=False)
    data, modes = [np.array([0, 0.1, 0.4, 1])], [jax.grad, differentiate_forward]
    expected = compute_reference_derivatives(
        lambda a, b: 1 + sum(mp.betainc(a, 9 * b, 0, x, regularized=True) for x in (0.1, 0.4)), POINT, DIRECTION, 2
    )
    assert_allclose(compute_derivatives(function, POINT, DIRECTION, data, modes), expected, rtol=1e-12)


def test_densities_at_the_ends_of_the_support_are_the_first_derivatives():
    def compute_total(x):
        return special.gammaincc(1.0, x[0]) + special.betainc(jnp.array([1.0, 5]), jnp.array([3.0, 1]), x[1:]).sum()

    assert_allclose(jax.jit(jax.grad(override_function(compute_total)))(np.array([0.0, 0, 1])), [-1, 3, 5])
