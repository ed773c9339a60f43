"""The replacement for JAX's `betaln` has its values, under any `vmap`, and a Hessian that compiles."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
from jax.scipy import special, stats
from numpy.testing import assert_allclose
from scipy.special import betaln, polygamma

import mlejax as mle
from tests.tracing.helpers import trace


def evaluate(f, data):
    traced = trace(lambda p, d: p * f(d).ravel(), 1.0, data)
    assert len(traced.program.ops) < 500  # JAX's betaln alone has more
    return jax.jit(traced.program.run)([np.ones(1), *(column.values for column in traced.columns)])[0]


def test_values_match_mpmath():
    a, b = np.array(
        [(0.5, 1e15), (1e-200, 3), (1e9, 2e9), (2, 3), (-0.5, 2.25), (1e-200, 1e-250), (0, 1), (np.inf, 2)]
    ).T
    with mpmath.workdps(60):
        expected = [float(mpmath.log(abs(mpmath.beta(*pair)))) for pair in zip(a[:-2], b[:-2], strict=True)]
    assert_allclose(
        evaluate(lambda d: special.betaln(d["a"], d["b"]), {"a": a, "b": b}), [*expected, np.inf, -np.inf], rtol=1e-13
    )


def test_axes_under_vmap():
    a, b = np.arange(1.0, 10).reshape(3, 3), np.array([0.5, 2.0, 7.0])

    def compute_all(d):
        by_row = jax.vmap(special.betaln, (0, None))(d["a"], d["b"])
        by_column = jax.vmap(special.betaln, (1, None))(d["a"], d["b"])
        nested = jax.vmap(jax.vmap(special.betaln, (0, None)))(d["a"], d["b"])
        return jnp.stack([by_row, by_column, nested])

    expected = [betaln(a, b), betaln(a.T, b), betaln(a, b[:, None])]
    assert_allclose(evaluate(compute_all, {"a": a, "b": b}), np.ravel(expected))


def test_information_of_the_beta_distribution():
    shapes = np.array([2.0, 3.5])
    information = mle.Likelihood(lambda p, y: stats.beta.logpdf(y, *p), np.linspace(0.1, 0.9, 9)).information(shapes)
    assert_allclose(information / 9, np.diag(polygamma(1, shapes)) - polygamma(1, shapes.sum()))
