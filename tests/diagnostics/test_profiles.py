"""Statuses that depend on following a profile: limits, boundaries, flat paths, and the recovery of a maximum."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import mlejax as mle

pytestmark = pytest.mark.filterwarnings("ignore::mlejax.FitWarning")
ROW_COUNT = 100
POSITIVE = mle.positive(1.0)


def simulate_skewed(seed, sign):
    """Return standardised normal data whose sample skewness has the given sign."""
    sample = stats.zscore(np.random.default_rng(seed).normal(size=ROW_COUNT))
    return sample * sign * np.sign(stats.skew(sample))


def compute_normal_maximum(sample):
    return stats.norm.logpdf(sample, sample.mean(), sample.std()).sum()


def maximise_with_scipy(compute_loglik, start):
    options = {"xatol": 1e-7, "fatol": 1e-9, "maxfev": 3000}
    result = optimize.minimize(lambda theta: -compute_loglik(theta).sum(), start, method="Nelder-Mead", options=options)
    assert result.success
    return -result.fun


def assert_result(fit, status, loglik):
    assert (fit.status, fit.loglik) == (status, pytest.approx(loglik, abs=1e-6)), fit.message


def fit_lognormal(sample):
    def compute_loglik(p, y):
        return norm.logpdf(jnp.log(y - p["loc"]), p["mu"], p["sigma"]) - jnp.log(y - p["loc"])

    return mle.fit(compute_loglik, {"loc": -1.0, "mu": 0.0, "sigma": POSITIVE}, sample, errors="return")


def test_curved_ridge_to_normal_limit_keeps_its_supremum():
    sample = 50 + 10 * simulate_skewed(0, -1)
    fit = fit_lognormal(sample)
    assert_result(fit, "diverged", compute_normal_maximum(sample))
    assert "loc tends to -infinity" in fit.message and "separation" not in fit.message


def test_maximum_on_narrow_curved_ridge_converges():
    half = np.random.default_rng(0).normal(size=ROW_COUNT // 2)
    sample = 50 + 10 * np.expm1(0.01 * np.r_[half, -half]) / 0.01

    def compute_loss(log_offset):
        logs = np.log1p(sample / np.exp(log_offset))
        return logs.sum() + ROW_COUNT * log_offset - compute_normal_maximum(logs)

    expected = optimize.minimize_scalar(compute_loss, bounds=(1, 14), method="bounded", options={"xatol": 1e-8})
    assert_result(fit_lognormal(sample), "converged", -expected.fun)


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
def test_lomax_limit_keeps_its_supremum_in_any_unit(unit):
    def compute_loglik(p, y):
        return jnp.log(p["a"] / p["b"]) - (p["a"] + 1) * jnp.log1p(y / p["b"])

    sample = unit * np.random.default_rng(0).gamma(3, size=ROW_COUNT)
    fit = mle.fit(compute_loglik, {"a": POSITIVE, "b": POSITIVE}, sample, errors="return")
    assert_result(fit, "diverged", -ROW_COUNT * (1 + np.log(sample.mean())))


def fit_skew_normal(sample, shape):
    def compute_loglik(p, y):
        z = (y - p["loc"]) / p["scale"]
        return jnp.log(2 / p["scale"]) + norm.logpdf(z) + norm.logcdf(p["shape"] * z)

    return mle.fit(compute_loglik, {"shape": shape, "loc": 0.0, "scale": POSITIVE}, sample, errors="return")


@pytest.mark.parametrize("shape", [0.0, -1.0, mle.positive(1e-9), mle.bounded(0.0, 0, np.inf)])
def test_inflection_point_is_passed(shape):
    sample = simulate_skewed(1, 1)
    expected = maximise_with_scipy(lambda theta: stats.skewnorm.logpdf(sample, *theta), [1, -0.5, 1])
    assert_result(fit_skew_normal(sample, shape), "converged", expected)


@pytest.mark.parametrize("shape", [POSITIVE, mle.bounded(1.0, 0, np.inf), mle.bounded(0.0, 0, np.inf)])
def test_inflection_point_on_constraint_is_boundary(shape):
    sample = simulate_skewed(1, -1)
    fit = fit_skew_normal(sample, shape)
    assert_result(fit, "boundary", compute_normal_maximum(sample))
    assert np.isnan(fit.se["shape"]) and fit.se["loc"] == pytest.approx(ROW_COUNT**-0.5, rel=1e-3)


def compute_variance_components(p, d):
    return norm.logpdf(d["y"], 0, jnp.sqrt(p["base"] + p["slope"] * d["exposure"]))


@pytest.mark.parametrize("unit", [1e-7, 1e-3, 1e5])
def test_start_in_wrong_units_gives_no_false_boundary(unit):
    exposure = np.arange(ROW_COUNT) % 2
    sample = unit * np.random.default_rng(0).normal(0, 1 + exposure)
    data = {"y": sample, "exposure": exposure * unit**2}
    fit = mle.fit(compute_variance_components, {"base": POSITIVE, "slope": POSITIVE}, data)
    base, total = (np.mean(sample[exposure == level] ** 2) for level in (0, 1))
    assert_allclose([fit.params["base"], fit.params["slope"]], [base, (total - base) / unit**2], rtol=1e-5)


def test_flat_path_that_ends_at_a_boundary_is_not_identified():
    rng = np.random.default_rng(0)
    for _ in range(8):
        data = {"y": rng.normal(0, 10 ** rng.uniform(-1, 1), ROW_COUNT), "exposure": np.ones(ROW_COUNT)}
        start = {"base": POSITIVE, "slope": mle.positive(10 ** rng.uniform(-2, 1))}
        assert mle.fit(compute_variance_components, start, data, errors="return").status == "not_identified"


def test_garch_converges_in_any_unit():
    def compute_loglik(p, returns):
        def advance(variance, value):
            return p["omega"] + p["shares"][0] * value**2 + p["shares"][1] * variance, variance

        return norm.logpdf(returns, 0, jnp.sqrt(jax.lax.scan(advance, returns.var(), returns)[1]))

    returns, variance = np.random.default_rng(3).normal(size=1000), 1.0
    for index in range(len(returns)):
        returns[index] *= variance**0.5
        variance = 0.05 + 0.1 * returns[index] ** 2 + 0.85 * variance
    start = {"omega": mle.positive(0.1), "shares": mle.simplex([0.1, 0.8, 0.1])}
    expected = mle.fit(compute_loglik, start, returns).loglik  # the log-likelihood is equivariant
    for unit in 1e-4, 1e-3, 1e3:
        assert_result(mle.fit(compute_loglik, start, unit * returns), "converged", expected - 1000 * np.log(unit))


@pytest.mark.parametrize("dispersion", [mle.positive(0.1), mle.bounded(0.1, 0, np.inf)])
def test_batch_of_small_count_samples_has_exact_statuses(dispersion):
    """The dispersion is interior if and only if the sample is overdispersed."""

    def compute_loglik(p, y):
        return mle.densities.negative_binomial_logpmf(y, jnp.exp(p["log_mean"]), p["dispersion"])

    counts = np.random.default_rng(0).poisson(8, (200, 12))
    excess = 12 * (counts**2 - counts).sum(1) - counts.sum(1) ** 2
    fits = mle.fit_many(compute_loglik, {"log_mean": 0.0, "dispersion": dispersion}, counts)
    assert list(fits.status) == list(np.where(excess > 0, "converged", "boundary"))
    poisson = stats.poisson.logpmf(counts, counts.mean(1, keepdims=True)).sum(1)
    assert_allclose(fits.loglik[excess <= 0], poisson[excess <= 0], atol=1e-6)


def test_quasi_separation_of_reference_group_keeps_its_supremum():
    def compute_loglik(beta, d):
        return jax.nn.log_sigmoid((2 * d["y"] - 1) * (d["x"] @ beta))

    group = np.arange(60) % 3
    outcome = (np.random.default_rng(0).random(60) < 0.5) * (group > 0)
    data = {"x": 1.0 * np.c_[np.ones(60), group == 1, group == 2], "y": 1.0 * outcome}
    fit = mle.fit(compute_loglik, np.zeros(3), data, errors="return")
    rates = np.bincount(group, outcome) / 20
    assert_result(fit, "diverged", -20 * (special.entr(rates) + special.entr(1 - rates)).sum())
    assert 'penalty="jeffreys"' in fit.message and "theta[0] tends to -infinity" in fit.message
