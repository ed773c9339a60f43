"""Edges of the support, unbounded densities, overflow, jumps and rounding error."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import special as jax_special
from jax.scipy import stats as jax_stats
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import mlejax as mle

pytestmark = pytest.mark.filterwarnings("ignore::mlejax.FitWarning")
ROW_COUNT = 100
POSITIVE = mle.positive(1.0)


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
def test_scale_keeps_its_error_when_location_is_on_support_edge(unit):
    sample = unit * (3 + np.random.default_rng(0).exponential(2, ROW_COUNT))
    fit = mle.fit(lambda p, y: jax_stats.expon.logpdf(y, p["loc"], p["scale"]), {"loc": 0.0, "scale": POSITIVE}, sample)
    scale = sample.mean() - sample.min()
    assert fit.status == "nonsmooth" and "loc" in fit.message and "scale" not in fit.message
    assert_allclose([fit.params["loc"], fit.params["scale"]], [sample.min(), scale], rtol=1e-6)
    assert_allclose([fit.se["loc"], fit.se["scale"]], [np.nan, scale / ROW_COUNT**0.5], rtol=1e-5)


@pytest.mark.parametrize("factor", [1.001, 1.5, 1e3])
def test_support_edge_is_found_from_any_start(factor):
    sample = np.random.default_rng(0).random(ROW_COUNT)
    fit = mle.fit(lambda p, y: jax_stats.uniform.logpdf(y, 0, p), mle.positive(factor * sample.max()), sample)
    assert (fit.status, fit.params) == ("nonsmooth", pytest.approx(sample.max(), rel=1e-8))


def fit_weibull(sample):
    def compute_loglik(p, y):
        z = (y - p["loc"]) / p["scale"]
        return jnp.log(p["shape"] / p["scale"]) + (p["shape"] - 1) * jnp.log(z) - z ** p["shape"]

    return mle.fit(compute_loglik, {"shape": POSITIVE, "loc": 0.0, "scale": POSITIVE}, sample, errors="return")


@pytest.mark.parametrize("seed", range(3))
def test_weibull_reaches_interior_maximum(seed):
    sample = 500 + 1000 * np.random.default_rng(seed).weibull(2.5, ROW_COUNT)
    expected = stats.weibull_min.logpdf(sample, *stats.weibull_min.fit(sample, 2.5, loc=450, scale=1000)).sum()
    fit = fit_weibull(sample)
    assert (fit.status, fit.loglik) == ("converged", pytest.approx(expected, abs=1e-5))


def test_unbounded_density_names_the_support():
    fit = fit_weibull(5 + np.random.default_rng(0).weibull(0.6, ROW_COUNT))
    assert fit.status == "diverged"
    assert "support" in fit.message and "loc" in fit.message and "sign" not in fit.message


def test_overflow_is_named_and_is_no_divergence():
    def compute_loglik(p, y):
        return p["kappa"] * jnp.cos(y - p["mean"]) - jnp.log(jax_special.i0(p["kappa"]))

    sample = np.random.default_rng(0).vonmises(1, 1e5, ROW_COUNT)
    fit = mle.fit(compute_loglik, {"mean": 0.0, "kappa": POSITIVE}, sample, errors="return")
    assert fit.status == "not_converged" and "i0 returns +inf" in fit.message and "kappa" in fit.message


@pytest.mark.parametrize("mean", [1e11, 1e14])
def test_large_counts_converge(mean):
    rng = np.random.default_rng(0)
    x = rng.normal(size=ROW_COUNT)
    y = rng.poisson(mean * np.exp(0.3 * x))
    expected = optimize.brentq(lambda slope: special.softmax(slope * x) @ x - y @ x / y.sum(), -2, 2, xtol=1e-14)
    fit = mle.fit(
        lambda p, d: jax_stats.poisson.logpmf(d["y"], jnp.exp(p[0] + p[1] * d["x"])), np.zeros(2), {"x": x, "y": y}
    )
    assert abs(fit.params[1] - expected) < 1e-3 * fit.se[1]


@pytest.mark.parametrize("location", [5e8, 1e12])
def test_location_far_larger_than_scale_converges(location):
    sample = location + np.random.default_rng(0).normal(size=ROW_COUNT)
    fit = mle.fit(lambda p, y: jax_stats.norm.logpdf(y, p["loc"], p["scale"]), {"loc": 0.0, "scale": POSITIVE}, sample)
    assert_allclose(fit.params["scale"], (sample - location).std(), rtol=1e-6)


def test_collinear_median_regression_is_not_identified():
    rng = np.random.default_rng(0)
    data = {"x": rng.normal(size=ROW_COUNT)[:, None] * [1, 2], "y": rng.normal(size=ROW_COUNT)}
    fit = mle.fit(lambda p, d: -abs(d["y"] - d["x"] @ p), np.zeros(2), data, errors="return")
    assert fit.status == "not_identified"
