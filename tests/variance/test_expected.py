"""The expected information against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import statsmodels.api as sm
from jax.scipy import stats
from numpy.testing import assert_allclose
from scipy.special import polygamma

import mlejax as mle

N = 80
RNG = np.random.default_rng(0)
X = np.c_[np.ones(N), RNG.normal(size=N)]
NOISE = RNG.normal(size=N)
COUNTS = RNG.poisson(np.exp(X @ [0.5, 0.4]))


def compute_information(loglik, params, data, support):
    return mle.Likelihood(loglik, data, outcome=mle.Outcome("y", support=support)).information(params, "expected")


def assert_matrix(actual, expected, tolerance=1e-5):
    scale = np.sqrt(np.outer(np.diag(expected), np.diag(expected)))
    assert_allclose(actual / scale, expected / scale, atol=tolerance)


def compute_poisson_loglik(p, d):
    return stats.poisson.logpmf(d["y"], jnp.exp(d["x"] @ p))


def compute_normal_loglik(p, d):
    return stats.norm.logpdf(d["y"], d["x"] @ p[:2], p[2])


def draw_normal(key, p, d):
    return d["x"] @ p[:2] + p[2] * jax.random.normal(key, d["y"].shape)


def compute_normal_information(x, sigma):
    return scipy.linalg.block_diag(x.T @ x, 2 * len(x)) / sigma**2


@pytest.mark.parametrize("method", ["auto", "fisher"])
def test_probit_with_weights_and_a_boolean_outcome(method):
    y, w = X[:, 1] + NOISE > 0, np.arange(N) % 4
    probit = lambda p, d: stats.norm.logcdf(jnp.where(d["y"], 1, -1) * (d["x"] @ p))  # noqa: E731
    outcome = mle.Outcome("y", support=[0, 1])
    fit = mle.fit(probit, np.zeros(2), {"x": X, "y": y}, cov="expected", outcome=outcome, freq_weights=w, method=method)
    family = sm.families.Binomial(sm.families.links.Probit())
    assert_allclose(fit.cov, sm.GLM(1.0 * y, X, family, freq_weights=w).fit(tol=1e-13).cov_params(), rtol=1e-5)


@pytest.mark.parametrize("mean", [1e-4, 2, 300, 1e4, 1e7])
def test_counts_of_any_size_far_from_those_observed(mean):
    b = np.array([np.log(mean), 0.4])
    assert_matrix(
        compute_information(compute_poisson_loglik, b, {"x": X, "y": COUNTS}, "count"), (X.T * np.exp(X @ b)) @ X
    )


def test_counts_with_a_long_tail():
    loglik = lambda p, d: stats.nbinom.logpmf(d["y"], 0.3, 0.3 / (0.3 + jnp.exp(d["x"] @ p)))  # noqa: E731
    mean = np.exp(X @ [10, 0.4])
    expected = (X.T * mean / (1 + mean / 0.3)) @ X
    assert_matrix(compute_information(loglik, [10, 0.4], {"x": X, "y": 1000 * COUNTS}, "count"), expected)


def test_zero_inflated_counts_with_a_large_mean():
    def compute_inflated_loglik(p, d):
        return jnp.where(d["y"] == 0, jnp.log(p[0]), jnp.log1p(-p[0]) + stats.poisson.logpmf(d["y"], p[1]))

    found = compute_information(compute_inflated_loglik, [0.2, 2e4], {"y": np.array([0, 20_000, 20_100])}, "count")
    assert_matrix(found, 3 * np.diag([1 / 0.16, 0.8 / 2e4]))


@pytest.mark.parametrize("unit", [1e-8, 1, 1e9])
def test_normal_in_any_units(unit):
    params = unit * np.array([1e4, 300, 0.5])
    data = {"x": X, "y": X @ params[:2] + unit * NOISE}
    assert_matrix(
        compute_information(compute_normal_loglik, params, data, "real"), compute_normal_information(X, params[2])
    )


@pytest.mark.parametrize(
    "density, location, scale",
    [(stats.cauchy, 1 / 2, 1 / 2), (stats.laplace, 1, 1), (stats.logistic, 1 / 3, (3 + np.pi**2) / 9)],
)
def test_heavy_tails_and_kinks_with_an_integer_outcome(density, location, scale):
    loglik = lambda p, d: density.logpdf(d["y"], d["x"] @ p[:2], p[2])  # noqa: E731
    expected = scipy.linalg.block_diag(location * X.T @ X, scale * N) / 9
    assert_matrix(compute_information(loglik, [1, 2, 3], {"x": X, "y": COUNTS}, "real"), expected, 1e-4)


def test_widely_separated_modes():
    def compute_mixture_loglik(p, d):
        return jnp.logaddexp(stats.norm.logpdf(d["y"], p[0], 1), stats.norm.logpdf(d["y"], p[1], 0.01)) - np.log(2)

    found = compute_information(compute_mixture_loglik, [0, 1000], {"y": np.array([0.3, 1000.01])}, "real")
    assert_matrix(found, np.diag([1, 1e4]))


@pytest.mark.parametrize("seed", range(6))
def test_gamma_and_beta(seed):
    rng = np.random.default_rng(seed)
    (a, b), scale = np.exp(rng.uniform(-0.7, 6, 2)), 10 ** rng.uniform(-8, 9)
    gamma = lambda p, d: stats.gamma.logpdf(d["y"], p[0] / 10, scale=p[1])  # noqa: E731
    expected = np.array([[polygamma(1, a / 10) / 100, 0.1 / scale], [0.1 / scale, a / 10 / scale**2]])
    assert_matrix(
        compute_information(gamma, [a, scale], {"y": scale * rng.gamma(a / 10, size=5)}, "positive"), 5 * expected
    )
    beta = lambda p, d: stats.beta.logpdf(d["y"], p[0], p[1])  # noqa: E731
    expected = np.diag(polygamma(1, [a, b])) - polygamma(1, a + b)
    assert_matrix(compute_information(beta, [a, b], {"y": rng.beta(a, b, 5)}, "unit"), 5 * expected)


def test_rows_may_interact_through_a_covariate():
    centred = lambda p, d: compute_normal_loglik(p, {"y": d["y"], "x": d["x"] - d["x"].mean(0) / 2})  # noqa: E731
    found = compute_information(centred, [1, 2, 3], {"x": X, "y": NOISE}, "real")
    assert_matrix(found, compute_normal_information(X - X.mean(0) / 2, 3))


def test_vectors_as_the_support():
    loglik = lambda p, d: d["y"] @ jax.nn.log_softmax(jnp.r_[0, p])  # noqa: E731
    found = compute_information(loglik, np.zeros(2), {"y": np.eye(3)[COUNTS % 3]}, np.eye(3))
    assert_matrix(found, N * (np.eye(2) / 3 - 1 / 9))


def test_simulation_is_seeded_and_accurate():
    fit = mle.fit(
        compute_normal_loglik, np.ones(3), {"x": X, "y": NOISE}, outcome=mle.Outcome("y", simulate=draw_normal)
    )
    found = fit.with_cov("expected").cov
    assert_matrix(found, np.linalg.inv(compute_normal_information(X, sm.OLS(NOISE, X).fit().resid.std())), 0.02)
    assert (found == fit.with_cov("expected").cov).all()


def compute_autoregression_loglik(p, d):
    return stats.norm.logpdf(d["y"], p * jnp.r_[0, d["y"][:-1]])


def test_a_time_series_needs_simulation():
    def simulate(key, p, d):
        return jax.lax.scan(lambda y, e: (p * y + e,) * 2, 0.0, jax.random.normal(key, (N,)))[1]

    with pytest.raises(mle.InputError, match="interact"):
        compute_information(compute_autoregression_loglik, 0.0, {"y": NOISE}, "real")
    model = mle.Likelihood(
        compute_autoregression_loglik, {"y": NOISE}, outcome=mle.Outcome("y", support="real", simulate=simulate)
    )
    assert_allclose(model.information(0.5, "expected"), ((1 - 0.25 ** np.arange(N)) / 0.75).sum(), rtol=0.02)


@pytest.mark.parametrize(
    "loglik, outcome, text",
    [
        (compute_poisson_loglik, mle.Outcome("y", support=range(5)), "sum to 1"),
        (lambda p, d: d["y"] * (d["x"] @ p) - jnp.exp(d["x"] @ p), mle.Outcome("y", support="count"), "sum to 1"),
        (lambda p, d: -((d["y"] - d["x"] @ p) ** 2), mle.Outcome("y", support="real"), "sum to 1"),
        (compute_poisson_loglik, mle.Outcome("z", support="count"), "'z'"),
        (compute_poisson_loglik, mle.Outcome("y", support="counts"), "counts"),
        (compute_poisson_loglik, mle.Outcome("y"), "support"),
        (
            compute_poisson_loglik,
            mle.Outcome("y", simulate=lambda key, p, d: jax.random.poisson(key, 9.0, (N,))),
            "average zero",
        ),
        (
            compute_poisson_loglik,
            mle.Outcome("y", simulate=lambda key, p, d: jax.random.poisson(key, 9.0, (3,))),
            "shape",
        ),
        (compute_poisson_loglik, None, "outcome"),
    ],
)
def test_outcome_that_contradicts_the_likelihood_is_refused(loglik, outcome, text):
    with pytest.raises(mle.InputError, match=text):
        mle.Likelihood(loglik, {"x": X, "y": COUNTS, "z": COUNTS}, outcome=outcome).information([0.5, 0.4], "expected")
