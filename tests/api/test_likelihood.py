"""`mle.Likelihood`."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import mlejax as mle

Y = np.random.default_rng(0).normal(size=30)
WEIGHTS = np.arange(30) % 3


def compute_normal_loglik(p, d):
    return norm.logpdf(d["y"], p["mu"], p["sigma"])


@pytest.mark.parametrize("seed", range(3))
def test_derivatives_anywhere_on_the_users_scale(seed):
    mu, sigma = np.random.default_rng(seed).uniform(0.5, 3, 2)
    model = mle.Likelihood(
        compute_normal_loglik, {"y": Y, "w": WEIGHTS}, freq_weights="w", outcome=mle.Outcome("y", support="real")
    )
    params, z = {"sigma": mle.positive(sigma), "mu": mu}, (Y - mu) / sigma
    scores = np.c_[z**2 - 1, z] / sigma
    information = np.array([[WEIGHTS @ (3 * z**2 - 1), 2 * WEIGHTS @ z], [2 * WEIGHTS @ z, WEIGHTS.sum()]]) / sigma**2
    assert_allclose(model.value(params), WEIGHTS @ (-(z**2) / 2 - np.log(sigma * np.sqrt(2 * np.pi))))
    score = model.score(params)
    assert list(score) == ["sigma", "mu"]
    assert_allclose([*score.values()], WEIGHTS @ scores)
    assert_allclose(model.scores(params)[WEIGHTS > 0], scores[WEIGHTS > 0])
    assert_allclose(model.hessian(params), -information)
    assert_allclose(model.information(params, "opg"), (scores.T * WEIGHTS) @ scores)
    assert_allclose(model.information(params, "expected"), np.diag([2, 1]) * WEIGHTS.sum() / sigma**2, atol=1e-6)


def test_each_call_sees_the_current_data():
    y = Y.copy()
    model = mle.Likelihood(lambda p, d: -((d - p) ** 2), y)
    for _ in range(2):
        y += 1
        assert_allclose(model.value(0.0), -y @ y)


def test_a_scalar_has_no_scores():
    model = mle.Likelihood(lambda p, d: -jnp.sum((d - p) ** 2), Y)
    assert_allclose(model.hessian(1.0), [[-60]])
    for call in model.scores, lambda p: model.information(p, "opg"):
        with pytest.raises(mle.InputError, match="scalar"):
            call(1.0)
    with pytest.raises(mle.InputError, match="fisher"):
        model.information(1.0, "fisher")


@pytest.mark.parametrize(
    "matrix, kind",
    [
        ([[-2, 1], [1, -2]], "maximum"),
        ([[2, 1], [1, 2]], "minimum"),
        ([[-1, 2], [2, -1]], "saddle"),
        ([[0, 1], [1, 0]], "saddle"),
        ([[-0.1, -0.3], [-0.3, -0.9]], "flat"),
        ([[0, 0], [0, 0]], "flat"),
    ],
)
@pytest.mark.parametrize("units", [[1, 1], [1e-8, 1e9]])
def test_curvature_in_any_units(matrix, kind, units):
    scaled = np.outer(units, units) * matrix
    assert mle.Likelihood(lambda p, d: d * (p @ scaled @ p), np.ones(3)).curvature(np.zeros(2)) == kind
