"""The Wald, likelihood-ratio and score tests."""

import pickle

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from jax.scipy import stats
from numpy.testing import assert_allclose
from scipy.stats import chi2

import mlejax as mle

ROW_COUNT = 400
RNG = np.random.default_rng(0)
X, Z = np.c_[np.ones(ROW_COUNT), RNG.normal(size=ROW_COUNT)], RNG.normal(size=(ROW_COUNT, 2))
Y = RNG.poisson(np.exp(X @ [0.5, 0.3] + Z @ [0.08, 0]) * RNG.gamma(8, 1 / 8, ROW_COUNT))
FIRM = RNG.integers(0, 40, ROW_COUNT)
DATA = {"x": X, "z": Z, "y": Y}
FULL = {"b": np.zeros(2), "c": np.zeros(2)}
NULL = FULL | {"c": mle.fixed(np.zeros(2))}
PEER = sm.Poisson(Y, np.c_[X, Z]).fit(disp=0)
RESTRICTED_PEER = sm.Poisson(Y, X).fit(disp=0)


def compute_poisson_loglik(p, d):
    return stats.poisson.logpmf(d["y"], jnp.exp(d["x"] @ p["b"] + d["z"] @ p["c"]))


def compute_short_loglik(p, d):
    return stats.poisson.logpmf(d["y"], jnp.exp(d["x"] @ p["b"]))


def compute_excess_variance_loglik(p, d):
    return stats.norm.logpdf(d, p["mu"], jnp.sqrt(1 + p["v"]))


def assert_test_equals(test, statistic, df, p_value=None):
    assert test.df == df
    assert_allclose([test.statistic, test.p_value], [statistic, p_value or chi2.sf(statistic, df)], rtol=1e-5)


@pytest.fixture(scope="module")
def full():
    return mle.fit(compute_poisson_loglik, FULL, DATA)


@pytest.fixture(scope="module")
def restricted():
    return mle.fit(compute_poisson_loglik, NULL, DATA, outcome=mle.Outcome("y", support="count"))


@pytest.mark.parametrize("restriction", [{"c[0]": 0, "c[1]": 0}, {"c": 0}, lambda p: p["c"]])
def test_wald_without_the_data(full, restriction):
    expected = sm.Poisson(Y, np.c_[X, Z]).fit(disp=0, cov_type="HC0").wald_test(np.eye(4)[2:], scalar=True)
    assert_test_equals(
        pickle.loads(pickle.dumps(full)).with_cov("sandwich").wald_test(restriction), expected.statistic, 2
    )


@pytest.mark.parametrize("seed", range(4))
def test_wald_depends_only_on_the_span_of_the_restrictions(full, seed):
    rng = np.random.default_rng(seed)
    matrix, mixing = rng.normal(size=(3, 4)), rng.normal(size=(3, 3)) * [[1e-8], [1], [1e9]]
    result = full.wald_test(lambda p: mixing @ matrix @ jnp.r_[p["b"], p["c"]])
    assert_allclose(result.statistic, PEER.wald_test(matrix, scalar=True).statistic, rtol=1e-6)


@pytest.mark.parametrize(
    "restriction, message",
    [
        ({"d": 0}, "'d'"),
        ({}, "no restriction"),
        ({"b[0]": "zero"}, "number"),
        ({"b[0]": np.nan}, "not finite"),
        ({"c[0]": 0}, r"'c\[0\]' is redundant"),
        (lambda p: [p["b"][0], 2 * p["b"][0] - 1], "position 1 is redundant"),
        (lambda p: [*p["b"], p["b"].sum()], "position 2 is redundant"),
    ],
)
def test_invalid_restrictions_are_refused(restricted, restriction, message):
    with pytest.raises(mle.InputError, match=message):
        restricted.wald_test(restriction)


def test_more_restrictions_than_clusters(full):
    with pytest.warns(mle.FitWarning), pytest.raises(mle.InputError, match="singular"):
        full.with_cov(mle.Cluster(FIRM % 3)).wald_test({"b": 0, "c[0]": 0})


def test_likelihood_ratio(restricted, full):
    statistic = 2 * (PEER.llf - RESTRICTED_PEER.llf)
    assert_test_equals(mle.lr_test(restricted, full), statistic, 2)
    wide = mle.fit(compute_short_loglik, {"b": np.zeros(4)}, {"x": np.c_[Z, X], "y": Y})
    assert_test_equals(mle.lr_test(mle.fit(compute_short_loglik, {"b": np.zeros(2)}, DATA), wide), statistic, 2)


def test_likelihood_ratio_refuses(restricted, full):
    other = lambda p, d: compute_poisson_loglik(p, d | {"y": d["other"]})  # noqa: E731
    cases = [
        (full, restricted, "order"),
        (restricted, full.with_cov("sandwich"), "robust"),
        (mle.fit(compute_poisson_loglik, NULL, DATA, prob_weights=np.ones(ROW_COUNT)), full, "sampling"),
        (mle.fit(compute_poisson_loglik, NULL, DATA | {"y": Y[::-1]}), full, "different data"),
        (
            mle.fit(compute_poisson_loglik, NULL, DATA, freq_weights=np.arange(ROW_COUNT) % 2 * 2),
            full,
            "different data",
        ),
        (mle.fit(other, NULL, DATA | {"other": Y[::-1]}), full, "different data"),
        (restricted, mle.fit(compute_poisson_loglik, FULL, DATA, max_steps=0, errors="return"), "not_converged"),
    ]
    for one, another, message in cases:
        with pytest.raises(mle.InputError, match=message):
            mle.lr_test(one, another)


@pytest.mark.parametrize("leaf", [mle.positive(0.5), mle.bounded(0.5, 0, np.inf)])
def test_null_value_on_a_boundary(leaf):
    y = (Z[:, 0] - Z[:, 0].mean()) / Z[:, 0].std() * 1.05
    null, start = {"mu": 0.1, "v": mle.fixed(0.0)}, {"mu": 0.1, "v": leaf}
    statistic, full = ROW_COUNT * (1.05**2 - 1 - np.log(1.05**2)), mle.fit(compute_excess_variance_loglik, start, y)
    assert_test_equals(
        mle.lr_test(mle.fit(compute_excess_variance_loglik, null, y), full), statistic, 1, chi2.sf(statistic, 1) / 2
    )
    assert_test_equals(
        mle.score_test(mle.fit(compute_excess_variance_loglik, null, y), start),
        ROW_COUNT * (1.05**2 - 1) ** 2 / (4 * 1.05**2 - 2),
        1,
    )
    inside = mle.lr_test(mle.fit(compute_excess_variance_loglik, null | {"v": mle.fixed(0.2)}, y), full)
    assert_test_equals(inside, ROW_COUNT * (1.05**2 / 1.2 - 1 - np.log(1.05**2 / 1.2)), 1)
    with pytest.warns(mle.FitWarning):
        full = mle.fit(compute_excess_variance_loglik, start, y / 2)
    assert_test_equals(mle.lr_test(mle.fit(compute_excess_variance_loglik, null, y / 2), full), 0, 1, 1)
    with pytest.raises(mle.InputError, match="boundary"):
        full.wald_test({"v": 0})


def test_poisson_is_a_boundary_of_the_negative_binomial():
    def compute_negative_binomial_loglik(p, d):
        return stats.nbinom.logpmf(d["y"], 1 / p["alpha"], 1 / (1 + p["alpha"] * jnp.exp(d["x"] @ p["b"])))

    full = mle.fit(compute_negative_binomial_loglik, {"b": np.zeros(2), "alpha": mle.positive(0.2)}, DATA)
    statistic = 2 * (
        sm.NegativeBinomial(Y, X).fit(np.r_[RESTRICTED_PEER.params, 0.1], "newton", disp=0).llf - RESTRICTED_PEER.llf
    )
    result = mle.lr_test(mle.fit(compute_short_loglik, {"b": np.zeros(2)}, DATA), full)
    assert_test_equals(result, statistic, 1, chi2.sf(statistic, 1) / 2)


@pytest.mark.parametrize("kind", ["observed", "expected", "opg", "sandwich", "hc1", mle.Cluster(FIRM), mle.HAC(2)])
def test_score(restricted, kind):
    mean, residual = RESTRICTED_PEER.predict(), Y - RESTRICTED_PEER.predict()
    z = Z - X @ np.linalg.solve((X.T * mean) @ X, (X.T * mean) @ Z)
    scores, everything, time = z * residual[:, None], np.c_[X, Z] * residual[:, None], np.arange(ROW_COUNT)
    variance = {
        "observed": (z.T * mean) @ z,
        "expected": (z.T * mean) @ z,
        "opg": np.linalg.inv(np.linalg.inv(everything.T @ everything)[2:, 2:]),
        "sandwich": scores.T @ scores,
        "hc1": scores.T @ scores * ROW_COUNT / (ROW_COUNT - 4),
        "cluster": scores.T @ (FIRM[:, None] == FIRM) @ scores * 40 / 39,
        "hac": scores.T @ np.maximum(1 - abs(time[:, None] - time) / 3, 0) @ scores,
    }
    fit = restricted.with_cov(kind)
    statistic = scores.sum(0) @ np.linalg.solve(variance[fit.cov_type], scores.sum(0))
    assert_test_equals(mle.score_test(fit, dict(reversed(FULL.items()))), statistic, 2)


def test_score_within_a_simplex():
    def compute_loglik(p, d):
        return jnp.log(p["shares"][d["y"]]) + stats.norm.logpdf(d["z"], p["mu"])

    shares, counts = np.array([0.4, 0.3, 0.3]), np.bincount(Y % 3)
    fit = mle.fit(compute_loglik, {"shares": mle.fixed(shares), "mu": 0.0}, {"y": Y % 3, "z": Z[:, 0]})
    assert_test_equals(
        mle.score_test(fit, {"shares": mle.simplex(shares), "mu": 0.0}), ROW_COUNT - 1 / (shares**2 / counts).sum(), 2
    )


def test_score_refuses(restricted):
    for start, message in [(NULL, "frees no"), ({"b": np.zeros(2)}, "'c'"), (FULL | {"d": 0.0}, "'d'")]:
        with pytest.raises(mle.InputError, match=message):
            mle.score_test(restricted, start)
    with pytest.raises(mle.InputError, match="redundant"):
        mle.score_test(mle.fit(compute_poisson_loglik, NULL, DATA | {"z": np.c_[Z[:, 0], 3 * X[:, 1]]}), FULL)


def test_score_detects_a_changed_closure_that_has_no_effect_under_the_null():
    z = Z.copy()
    fit = mle.fit(lambda p, d: compute_poisson_loglik(p, d | {"z": z}), NULL, DATA)
    z[0] += 1
    with pytest.raises(mle.InputError, match="changed"):
        mle.score_test(fit, FULL)


def test_wald_test_aligns_null_values_by_label():
    y = np.array([[1.0, 4], [3, 6]])
    fit = mle.fit(lambda p, y: -0.5 * ((y - p["mean"]) ** 2).sum(1), {"mean": mle.coefs(["a", "b"])}, y)
    for null_values in ({"b": 5, "a": 1}, pd.Series({"b": 5, "a": 1})):
        assert_allclose(fit.wald_test({"mean": null_values}).statistic, 2)
    with pytest.raises(mle.InputError, match="no label 'a'"):
        fit.wald_test({"mean": pd.Series([1, 5])})
