import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import gammaln
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import mlejax as mle
from mlejax.derivatives.chunked_data import ChunkedData

BERNOULLI = mle.exponential_family(lambda x: x, jax.nn.softplus)
POISSON = mle.exponential_family(lambda x: x, jnp.exp, lambda x: -gammaln(x + 1))
NORMAL = mle.exponential_family(
    lambda x: jnp.stack([x, x**2]),
    lambda eta: -(eta[0] ** 2) / (4 * eta[1]) - jnp.log(-2 * eta[1]) / 2,
    lambda x: -np.log(2 * np.pi) / 2,
)
GAMMA = mle.exponential_family(
    lambda x: jnp.stack([jnp.log(x), x]), lambda eta: gammaln(eta[0] + 1) - (eta[0] + 1) * jnp.log(-eta[1])
)
CATEGORICAL = mle.exponential_family(lambda x: x == np.arange(1, 4), lambda eta: jax.nn.logsumexp(jnp.r_[0, eta]))


def test_bernoulli():
    fit = BERNOULLI.fit(np.arange(40) < 10, 0.0)
    assert_allclose([fit.params, fit.se], [-np.log(3), (1 / 10 + 1 / 30) ** 0.5], rtol=1e-5)
    assert_allclose([BERNOULLI.mean(np.log(3)), BERNOULLI.information(0)], [0.75, 0.25])


def test_poisson_is_an_ordinary_fit():
    x = np.random.default_rng(0).negative_binomial(3, 0.4, 300)
    fit, residuals, ids = POISSON.fit(x, 0.0), x - x.mean(), np.arange(300) // 5
    loglik = lambda eta: stats.poisson.logpmf(x, np.exp(eta)).sum()  # noqa: E731
    maximum = loglik(np.log(x.mean()))
    assert_allclose([fit.loglik, fit.nobs, fit.bic], [maximum, 300, np.log(300) - 2 * maximum])
    assert_allclose(POISSON.loglik(0.5, list(x)), stats.poisson.logpmf(x, np.exp(0.5)))
    assert_allclose(fit.scores[:, 0], residuals, atol=1e-6)
    assert_allclose(fit.with_cov("sandwich").se, np.linalg.norm(residuals) / x.sum(), rtol=1e-5)
    clustered = np.linalg.norm(np.bincount(ids, residuals)) / x.sum() * (60 / 59) ** 0.5
    assert_allclose(POISSON.fit(x, 0.0, cov=mle.Cluster(ids)).se, clustered, rtol=1e-5)
    high = optimize.brentq(lambda eta: loglik(eta) - maximum + stats.chi2.ppf(0.95, 1) / 2, np.log(x.mean()), 9)
    assert_allclose(fit.profile("theta").high, high, rtol=1e-6)
    assert_allclose(fit.bootstrap(400).params.std(), np.linalg.norm(residuals) / x.sum(), rtol=0.15)


@pytest.mark.parametrize("seed", range(6))
def test_normal_in_any_units(seed):
    rng = np.random.default_rng(seed)
    x = 10.0 ** rng.uniform(-3, 3) * rng.normal(rng.uniform(-30, 30), 1, rng.choice([2, 50, 30_000]))
    fit = NORMAL.fit(x, [0.0, -1.0])
    assert_allclose(fit.params, [x.mean() / x.var(), -0.5 / x.var()], rtol=1e-5)
    assert_allclose(fit.loglik, stats.norm.logpdf(x, x.mean(), x.std()).sum(), rtol=1e-8)


def test_gamma():
    x = np.random.default_rng(1).gamma(0.7, 3, 5000)
    fit, (shape, _, scale) = GAMMA.fit(x, [0.0, -1.0]), stats.gamma.fit(x, floc=0)
    information = np.array([[special.polygamma(1, shape), scale], [scale, shape * scale**2]])
    inverse = np.linalg.inv(information)
    assert_allclose(fit.params, [shape - 1, -1 / scale], rtol=1e-7)
    assert_allclose(GAMMA.information(fit.params), information, rtol=1e-6)
    assert_allclose(fit.cov, inverse / 5000, rtol=1e-4)
    assert_allclose(fit.with_cov("sandwich").cov, inverse @ np.cov(np.log(x), x, ddof=0) @ inverse / 5000, rtol=1e-4)


def test_categorical_with_weights_and_missing_values():
    counts = np.array([8, 3, 20, 11])
    for fit in [
        CATEGORICAL.fit(np.repeat(np.arange(4), counts), np.zeros(3)),
        CATEGORICAL.fit(np.arange(4), np.zeros(3), freq_weights=counts),
        CATEGORICAL.fit(np.r_[np.nan, np.repeat(np.arange(4), counts)], np.zeros(3), missing="drop"),
    ]:
        assert fit.nobs == 42
        assert_allclose(fit.params, np.log(counts[1:] / 8), atol=1e-7)
        assert_allclose(fit.cov, np.diag(1 / counts[1:]) + 1 / 8, rtol=1e-4)


def test_named_and_constrained_parameters():
    x = np.random.default_rng(2).gamma(2, 3, 200)
    family = mle.exponential_family(
        lambda x: {"shape": jnp.log(x), "rate": -x},
        lambda eta: gammaln(eta["shape"]) - eta["shape"] * jnp.log(eta["rate"]),
        lambda x: -jnp.log(x),
    )
    fit = family.fit(x, {"shape": mle.fixed(2.0), "rate": mle.positive(1.0)})
    assert_allclose([fit.params["rate"], fit.loglik], [2 / x.mean(), stats.gamma.logpdf(x, 2, 0, x.mean() / 2).sum()])


@pytest.mark.parametrize(
    "family, x, start",
    [
        (POISSON, np.zeros(50), 0.0),
        (BERNOULLI, np.ones(50), 0.0),
        (CATEGORICAL, np.arange(50) % 3, np.zeros(3)),
        (CATEGORICAL, 1 + np.arange(50) % 3, np.zeros(3)),
        *[
            (family, np.full(n, v), [0.0, -1.0])
            for family in (NORMAL, GAMMA)
            for n, v in [(50, 0.1), (1, 2), (9, 37.3)]
        ],
    ],
)
def test_boundary_of_the_mean_space_diverges(family, x, start):
    with pytest.raises(mle.FitError) as caught:
        family.fit(x, start)
    assert caught.value.fit.status == "diverged"


def test_a_redundant_statistic():
    family = mle.exponential_family(lambda x: x == np.arange(3), jax.nn.logsumexp)
    assert family.fit(np.arange(50) % 3, np.zeros(3), errors="return").status == "not_identified"


def test_no_step_reads_the_data(monkeypatch):
    sizes, packed = set(), ChunkedData.compute_packed_sums
    monkeypatch.setattr(
        ChunkedData, "compute_packed_sums", lambda self, *rest: sizes.add(self.n) or packed(self, *rest)
    )
    x = np.random.default_rng(3).gamma(5, size=600_000)[3:]
    shape, _, scale = stats.gamma.fit(x, floc=0)
    assert_allclose(GAMMA.fit(x, [0.0, -1.0]).params, [shape - 1, -1 / scale], rtol=1e-8)
    assert sizes == {4}


def test_many_statistics_of_a_table():
    x = np.random.default_rng(4).normal(size=(700, 8)).astype(np.float32)
    family = mle.exponential_family(lambda row: row["x"] + row["shift"], lambda eta: eta @ eta / 2)
    fit = family.fit({"x": x, "shift": np.arange(700) % 2, "note": ["a"] * 700}, np.zeros(8), cov="sandwich")
    t = x + np.arange(700)[:, None] % 2
    assert_allclose(fit.params, t.mean(0))
    assert_allclose(fit.cov, np.cov(t.T, ddof=0) / 700)


@pytest.mark.parametrize(
    "x, start, text",
    [
        ([1.0, np.nan, 2.0], [0.0, -1.0], "missing value in row 1"),
        ([1.0, 2.0, -1.0], [0.0, -1.0], "row 2"),
        ([0.0, 2.0, 1.0], [0.0, -1.0], "row 0"),
        ([1.0, np.inf], [0.0, -1.0], "inf in row 1"),
        ([], [0.0, -1.0], "no rows"),
        (["a", "b"], [0.0, -1.0], "text"),
        ([1.0, 2.0], [0.0, 1.0], "At the start"),
        ([1.0, 2.0], [0.0, -1.0, 1.0], "must match"),
    ],
)
def test_bad_input(x, start, text):
    with pytest.raises(mle.InputError, match=text):
        GAMMA.fit(x, start)
