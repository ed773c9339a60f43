"""Covariances for dependent rows, Wald intervals, and the derivatives on the user's scale."""

import datetime
import pickle

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.api as sm
from jax.scipy.stats import multivariate_normal, norm
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, logit

import mlejax as mle
from mlejax.inputs.labels import factorize
from mlejax.variance.dependence import compute_dependent_covariance

N = 600
RNG = np.random.default_rng(0)
FIRM, YEAR = RNG.integers(0, 50, N), RNG.integers(0, 35, N)
X = np.c_[np.ones(N), RNG.normal(size=(N, 2)) + RNG.normal(size=(50, 2))[FIRM]]
Y = X @ [1, 0.5, -1] + RNG.normal(size=50)[FIRM] + RNG.normal(size=35)[YEAR] + RNG.normal(size=N)
W = RNG.integers(0, 12, N)
Z = 1.959963984540054


def compute_linear_loglik(p, d):
    return -((d["y"] - d["x"] @ p["b"]) ** 2) / 2


def fit_regression(x=X, y=Y, **options):
    return mle.fit(compute_linear_loglik, {"b": np.zeros(x.shape[1])}, {"x": x, "y": y, "firm": FIRM}, **options)


def compute_cluster_covariance_directly(ids, x=X, y=Y, weights=1.0):
    """statsmodels' matrix, with G/(G−1) for its only correction."""
    options, count = {"groups": ids, "use_correction": False}, len(set(ids))
    return sm.WLS(y, x, weights).fit(cov_type="cluster", cov_kwds=options).cov_params() * count / (count - 1)


def compute_newey_west(lags, x=X, y=Y, weights=1.0):
    return sm.WLS(y, x, weights).fit(cov_type="HAC", cov_kwds={"maxlags": lags, "use_correction": False}).cov_params()


@pytest.fixture(scope="module")
def fit():
    return fit_regression()


TEXT = [f"firm {i}" for i in FIRM]
IDS = {
    "name": "firm",
    "sparse": FIRM * 10**15,
    "floats": FIRM / 7,
    "text": np.array(TEXT),
    "list": TEXT,
    "mixed": [str(i // 2) if i % 2 else int(i // 2) for i in FIRM],
    "categorical": pd.Series(pd.Categorical(TEXT, [*set(TEXT), "unused"])),
    "datetime": FIRM.astype("M8[D]"),
    "dates": [datetime.date(2000 + i, 1, 1) for i in FIRM],
    "polars": pl.Series(TEXT),
    "arrow": pa.chunked_array([TEXT[:100], TEXT[100:]]),
    "jax": jnp.asarray(FIRM),
}


@pytest.mark.parametrize("ids", IDS.values(), ids=IDS)
def test_one_way_clusters_of_any_type(fit, ids):
    assert_allclose(fit.with_cov(mle.Cluster(ids)).cov, compute_cluster_covariance_directly(FIRM), rtol=1e-7)


def test_two_way_clusters():
    expected = (
        compute_cluster_covariance_directly(FIRM)
        + compute_cluster_covariance_directly(YEAR)
        - compute_cluster_covariance_directly(100 * FIRM + YEAR)
    )
    assert_allclose(fit_regression(cov=mle.Cluster("firm", YEAR)).cov, expected, rtol=1e-7)


@pytest.mark.parametrize("lags", [0, 3, 40, N - 1, None])
def test_hac(fit, lags):
    assert_allclose(fit.with_cov(mle.HAC(lags)).cov, compute_newey_west(5 if lags is None else lags), rtol=1e-6)


def test_frequency_weights_equal_repeated_rows():
    fit, x, y = fit_regression(freq_weights=W), X.repeat(W, 0), Y.repeat(W)
    assert_allclose(
        fit.with_cov(mle.Cluster(FIRM)).cov, compute_cluster_covariance_directly(FIRM.repeat(W), x, y), rtol=1e-7
    )
    assert_allclose(fit.with_cov(mle.HAC(3)).cov, compute_newey_west(3, x, y), rtol=1e-7)
    assert_allclose(
        fit.with_cov(mle.HAC()).cov, compute_newey_west(int(4 * (W.sum() / 100) ** (2 / 9)), x, y), rtol=1e-7
    )


def test_sampling_weights():
    fit, kept = fit_regression(prob_weights=1e5 * W), W > 0
    assert_allclose(
        fit.with_cov(mle.Cluster(FIRM)).cov,
        compute_cluster_covariance_directly(FIRM[kept], X[kept], Y[kept], W[kept]),
        rtol=1e-7,
    )
    assert_allclose(fit.with_cov(mle.HAC(2)).cov, compute_newey_west(2, X[kept], Y[kept], W[kept]), rtol=1e-7)
    assert_allclose(fit.hessian, -1e5 * (X.T * W) @ X, rtol=1e-9)


def test_dropped_rows_and_their_ids_are_ignored():
    kept = FIRM > 3
    ids = pd.Series([2**60 + i if i > 3 else None for i in FIRM], dtype="Int64")
    fit = fit_regression(y=np.where(kept, Y, np.nan), missing="drop")
    assert_allclose(
        fit.with_cov(mle.Cluster(ids)).cov, compute_cluster_covariance_directly(FIRM[kept], X[kept], Y[kept]), rtol=1e-7
    )
    assert_allclose(fit.with_cov(mle.HAC(4)).cov, compute_newey_west(4, X[kept], Y[kept]), rtol=1e-7)
    assert_allclose(fit.scores, X[kept] * sm.OLS(Y[kept], X[kept]).fit().resid[:, None], atol=1e-8)


@pytest.mark.parametrize("seed", range(5))
def test_result_is_independent_of_the_chunks(seed):
    rng = np.random.default_rng(seed)
    size, lags = rng.integers(1, 6), int(rng.integers(0, 30))
    scores, root = rng.normal(size=(N, size)), rng.normal(size=(size, size))
    chunks, rows = np.split(scores, np.sort(rng.integers(0, N, 40))), (scores @ root).repeat(W, 0)
    time, firm = np.arange(len(rows)), FIRM.repeat(W)
    kernels = np.maximum(1 - abs(time[:, None] - time) / (lags + 1), 0), (firm[:, None] == firm) * 50 / 49
    for kind, ids, kernel in zip([mle.HAC(lags), mle.Cluster(FIRM)], [(), (FIRM,)], kernels, strict=True):
        assert_allclose(
            compute_dependent_covariance(kind, ids, chunks, 1.0 * W, False, root).whitened_covariance,
            rows.T @ kernel @ rows,
        )


def test_many_scores_with_missing_values():
    rng = np.random.default_rng(3)
    scores, (ids, weights) = rng.normal(size=(300_000, 25)), rng.integers(0, [[5000], [3]], (2, 300_000))
    sums = pd.DataFrame(scores * weights[:, None]).groupby(ids).sum().to_numpy()
    found = compute_dependent_covariance(
        mle.Cluster(ids), (ids,), np.array_split(scores, 7), 1.0 * weights, False, np.eye(25)
    )
    assert_allclose(found.whitened_covariance, sums.T @ sums * 5000 / 4999, rtol=1e-8)


def test_few_clusters_warn(fit):
    with pytest.warns(mle.FitWarning, match="only 5 clusters"):
        fit.with_cov(mle.Cluster(FIRM % 5))


def test_an_indefinite_two_way_matrix_is_repaired_in_any_units():
    one, other = np.random.default_rng(1).integers(0, 3, (2, N))
    assert (
        np.linalg.eigvalsh(
            compute_cluster_covariance_directly(one)
            + compute_cluster_covariance_directly(other)
            - compute_cluster_covariance_directly(3 * one + other)
        )[0]
        < 0
    )
    units, found = np.array([1, 1e-8, 1e9]), []
    for x in X, X * units:
        with pytest.warns(mle.FitWarning) as caught:
            found.append(fit_regression(x, cov=mle.Cluster(one, other)).cov)
        assert any("repaired" in str(warning.message) for warning in caught)
    assert np.linalg.eigvalsh(found[0])[0] > -1e-15
    assert_allclose(found[1] * np.outer(units, units), found[0], rtol=1e-6)


@pytest.mark.parametrize(
    "kind, text",
    [
        (mle.Cluster(np.ones(N)), "one cluster"),
        (mle.Cluster(FIRM[1:]), "599"),
        (mle.Cluster("firm", [*TEXT[:7], None, *TEXT[8:]]), "ids2.*row 7"),
        (mle.Cluster("frim"), "frim"),
        (mle.HAC(N), "lags"),
        (mle.HAC(-1), "lags"),
        (mle.HAC(2.5), "lags"),
    ],
)
def test_bad_input_is_named_even_when_the_fit_fails(kind, text):
    with pytest.raises(mle.InputError, match=text):
        fit_regression(X[:, [0, 1, 1]], cov=kind)


def test_ids_are_not_paired_by_position_across_indexes():
    with pytest.raises(mle.InputError, match="indexes"):
        fit_regression(y=pd.Series(Y), cov=mle.Cluster(pd.Series(FIRM)[::-1]))


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint64, float, "U5", "S5", object, "M8[D]"])
def test_factorize(dtype):
    raw = np.random.default_rng(2).integers(-120, 120, 3000).astype(dtype)
    codes, labels = factorize(raw)
    assert_array_equal(labels, np.unique(raw))
    assert_array_equal(labels[codes], raw)


def test_nulls_have_no_code():
    assert factorize(np.array([2.5, np.nan, 1]))[0].tolist() == [1, -1, 0]
    assert factorize(np.array(["b", None, pd.NA, np.nan, "a", pd.NaT], object))[0].tolist() == [1, -1, -1, -1, 0, -1]


def test_intervals_are_formed_on_each_constraints_scale():
    def compute_means_loglik(p, d):
        return norm.logpdf(d, jnp.r_[p["real"], p["positive"], p["ends"], p["fixed"]], 10).sum(1)

    ends = mle.interval([3, 3, 3], [1, 1, -np.inf], [6, np.inf, 6])
    start = {"real": 0.0, "positive": mle.positive(1.0), "ends": ends, "fixed": mle.fixed(7.0)}
    found = mle.fit(compute_means_loglik, start, np.tile([[1.0], [3.0]], (50, 6))).confint()
    z = np.array([-Z, Z])
    expected = [2 + z, 2 * np.exp(z / 2), 1 + 5 * expit(logit(0.2) + 1.25 * z), 1 + np.exp(z), 6 - 4 * np.exp(-z / 4)]
    assert_allclose([*found.values()], [*expected, [7, 7]], rtol=1e-6)


def test_derivatives_within_a_simplex():
    y, counts = np.repeat([0, 1, 2], [20, 30, 50]), np.array([20, 30, 50])
    fit = mle.fit(lambda p, d: jnp.log(p[d]), mle.simplex(np.ones(3) / 3), y)
    shares, centring = counts / 100, np.eye(3) - 1 / 3
    assert_allclose(fit.scores, np.eye(3)[y] / shares @ centring, atol=1e-6)
    assert_allclose(fit.hessian, -centring @ np.diag(counts / shares**2) @ centring, rtol=1e-5)
    assert_allclose(fit.confint()["theta[0]"], expit(logit(0.2) + np.array([-Z, Z]) / 4), rtol=1e-6)


def test_hessian_of_a_covariance_in_extreme_units_without_the_data():
    units = np.array([1e-8, 1e9])
    y = X[:, 1:] @ [[1, 0.5], [0, 1]] * units
    fit = mle.fit(lambda p, d: multivariate_normal.logpdf(d, jnp.zeros(2), p), mle.covariance(np.diag(units**2)), y)
    precision = np.linalg.inv(y.T @ y / N / np.outer(units, units)) / np.outer(units, units)
    product = np.kron(precision, precision)
    assert_allclose(pickle.loads(pickle.dumps(fit)).hessian, -N / 4 * (product + product[[0, 2, 1, 3]]), rtol=1e-5)
