"""Fixed entries, labels, `fit.start`, and the starts that are rejected."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from jax.scipy.stats import multivariate_normal, norm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import mlejax as mle
from mlejax.inputs.start import read_matching_values, read_start

ROW_COUNT, NAMES = 60, ["const", "age", "educ"]
RNG = np.random.default_rng(0)
X = np.column_stack([np.ones(ROW_COUNT), RNG.normal(size=(ROW_COUNT, 2))])
Y = X @ [1, 0.4, -2] + RNG.normal(size=ROW_COUNT)
DATA = {"x": X, "y": Y}
FULL, RESTRICTED = sm.OLS(Y, X).fit(), sm.OLS(Y - 0.5 * X[:, 1], X[:, ::2]).fit()
EXPECTED_PARAMS = np.insert(RESTRICTED.params, 1, 0.5)
EXPECTED_SE = np.insert(np.diag(RESTRICTED.normalized_cov_params) ** 0.5, 1, 0)
EXPECTED_HC1_SE = np.insert(RESTRICTED.HC1_se, 1, 0)


def compute_regression_loglik(p, d):
    return norm.logpdf(d["y"], d["x"] @ p["beta"])


def make_bounded_start(low, high):
    leaf = mle.bounded(np.array([0, 0.5, 0]), [-np.inf, low, -np.inf], [np.inf, high, np.inf])
    return {"beta": mle.coefs(NAMES, leaf)}


FIXED_STARTS = {
    "fixed": {"beta": mle.coefs(NAMES, fixed={"age": 0.5})},
    "equal bounds": make_bounded_start(0.5, 0.5),
    "start function": lambda data: make_bounded_start(0.5, 0.5),
}


@pytest.fixture(scope="module", params=FIXED_STARTS)
def restricted_fit(request):
    return mle.fit(compute_regression_loglik, FIXED_STARTS[request.param], DATA)


def test_fixed_entry_equals_an_offset(restricted_fit):
    for fit in restricted_fit, mle.fit(compute_regression_loglik, restricted_fit.start, DATA):
        assert (fit.status, fit.nparams, fit.names) == ("converged", 2, [f"beta[{name}]" for name in NAMES])
        assert_allclose([fit.params["beta"], fit.se["beta"]], [EXPECTED_PARAMS, EXPECTED_SE], rtol=1e-6)
        assert_allclose(fit.aic, 4 - 2 * stats.norm.logpdf(RESTRICTED.resid).sum())
        assert_allclose(fit.with_cov("hc1").se["beta"], EXPECTED_HC1_SE, rtol=1e-6)
    assert_allclose(restricted_fit.hessian[::2, ::2], -X[:, ::2].T @ X[:, ::2], rtol=1e-6)
    assert_allclose(restricted_fit.scores[:, ::2], RESTRICTED.resid[:, None] * X[:, ::2], atol=1e-6)
    assert " fixed " in str(restricted_fit.summary())


def test_tests_count_a_fixed_entry_as_one_restriction(restricted_fit):
    full_start = {"beta": mle.coefs(NAMES)}
    full_fit = mle.fit(compute_regression_loglik, full_start, DATA)
    for test in mle.lr_test(restricted_fit, full_fit), mle.score_test(restricted_fit, full_start):
        assert_allclose([test.statistic, test.df], [RESTRICTED.ssr - FULL.ssr, 1], rtol=1e-6)


def test_profiles_skip_a_fixed_entry(restricted_fit):
    intervals = restricted_fit.confint(method="profile")
    assert intervals["beta[age]"] == (0.5, 0.5)
    assert_allclose(intervals["beta[educ]"], stats.norm.interval(0.95, EXPECTED_PARAMS[2], EXPECTED_SE[2]), rtol=1e-4)


def test_members_may_fix_different_entries():
    def make_start(data):
        return make_bounded_start(0.5 - data["width"][0], 0.5 + data["width"][0])

    data = {"y": np.stack([Y, Y]), "width": np.repeat([[0.0], [9.0]], ROW_COUNT, 1)}
    fits = mle.fit_many(compute_regression_loglik, make_start, data, shared={"x": X}, cov="hc1")
    assert list(fits.status) == ["converged"] * 2
    assert [fit.nparams for fit in fits] == [2, 3]
    assert_allclose(fits.params["beta"], [EXPECTED_PARAMS, FULL.params], rtol=1e-6)
    assert_allclose(fits.se["beta"], [EXPECTED_HC1_SE, FULL.HC1_se], rtol=1e-6)


def test_solve_follows_traced_equal_bounds():
    def solve_at(value):
        low, high = (jnp.array([sign * np.inf, value, sign * np.inf]) for sign in (-1, 1))
        start = {"beta": mle.bounded(jnp.array([0, value, 0]), low, high)}
        result = mle.solve(compute_regression_loglik, start, DATA, cov="hc1")
        return result.params["beta"], result

    derivative, result = jax.jit(jax.jacfwd(solve_at, has_aux=True))(0.5)
    assert result.converged
    assert_allclose([result.params["beta"], result.se["beta"]], [EXPECTED_PARAMS, EXPECTED_HC1_SE], rtol=1e-6)
    assert_allclose(derivative, np.insert(-np.linalg.lstsq(X[:, ::2], X[:, 1])[0], 1, 1), rtol=1e-6)


@pytest.mark.filterwarnings("ignore::mlejax.FitWarning")
def test_entry_fixed_on_an_open_boundary_halves_the_p_value():
    def fit_model(fixed):
        leaf = mle.coefs(NAMES, mle.interval([0, 1, 0], [-np.inf, 0, -np.inf], np.inf), fixed=fixed)
        return mle.fit(compute_regression_loglik, {"beta": leaf}, DATA)

    test = mle.lr_test(fit_model({"age": 0.0}), fit_model({}))
    assert_allclose(test.p_value, stats.chi2.sf(sm.OLS(Y, X[:, ::2]).fit().ssr - FULL.ssr, 1) / 2, rtol=1e-5)


def test_correlation_has_fishers_interval_and_an_exact_profile():
    y = np.column_stack([X[:, 2], Y])
    y = (y - y.mean(0)) / y.std(0)
    fit = mle.fit(
        lambda p, y: multivariate_normal.logpdf(y, jnp.zeros(2), p["corr"] * jnp.outer(p["sd"], p["sd"])),
        {"sd": mle.positive([1.0, 1.0]), "corr": mle.correlation(np.eye(2))},
        y,
    )
    r = np.corrcoef(y.T)[0, 1]
    expected = np.tanh(stats.norm.interval(0.95, np.arctanh(r), ROW_COUNT**-0.5))
    assert_allclose(fit.confint()["corr[0,1]"], expected, rtol=1e-5)
    assert (fit.nparams, fit.confint()["corr[1,1]"]) == (3, (1, 1))
    profile = fit.profile("corr[1,0]")
    deviance = 2 * ROW_COUNT * np.log(np.cosh(np.arctanh([profile.low, profile.high]) - np.arctanh(r)))
    assert_allclose(deviance, stats.chi2.ppf(0.95, 1), rtol=1e-3)


def test_explosive_series_puts_stationary_coefficients_on_the_boundary():
    y = 10 * 1.05 ** np.arange(ROW_COUNT + 2) + 5 * np.random.default_rng(1).normal(size=ROW_COUNT + 2)
    data = {"y": y[2:], "x": np.column_stack([y[1:-1], y[:-2]])}
    slope = np.linalg.lstsq(-np.diff(y)[:-1, None], np.diff(y)[1:])[0][0]  # under a unit root
    start = {"beta": mle.stationary([0.0, 0.0])}
    for _ in range(2):
        with pytest.warns(mle.FitWarning, match="beta"):
            fit = mle.fit(compute_regression_loglik, start, data)
        assert fit.status == "boundary"
        assert_allclose(fit.params["beta"], [1 - slope, slope], atol=1e-4)
        start = fit.start


def test_series_and_dicts_are_aligned_by_label():
    series = pd.Series({"educ": 3.0, "unused": 9.0, "const": 1.0, "age": 2.0})
    for values in series, series.to_dict(), mle.positive(series):
        assert_array_equal(read_start(mle.coefs(NAMES, values))[1], [1, 2, 3])
    layout, values = read_start(mle.coefs(NAMES, mle.bounded(series, series[::-1] - 1, 9), fixed=series[["age"]] + 1))
    assert_array_equal(values, [1, 3, 3])
    assert_array_equal(layout.get_bounds()[0], [0, 2])
    assert_array_equal(read_start(mle.bounded(series, series[::-1] - 1, 9))[0].get_bounds()[0], series - 1)
    for further_start in series, mle.coefs(NAMES[::-1], [3, 2, 1]):
        assert_array_equal(read_matching_values(layout, further_start, "starts"), [1, 2, 3])


INVALID_LEAVES = [
    (np.nan, "finite"),
    ("one", "convert"),
    (1j, "complex"),
    (mle.positive, "A leaf is a number"),
    (mle.positive([1.0, 0.0]), "positive"),
    (mle.interval(1.0, 0, 1), "strictly inside"),
    (mle.bounded(2.0, 0, 1), "within its bounds"),
    (mle.bounded(2.0, 1, 1), "within its bounds"),
    (mle.simplex([0.5, 0.6]), "sum to 1"),
    (mle.simplex([1.0, 0.0]), "positive"),
    (mle.simplex([0.5]), "sum to 1"),
    (mle.simplex(1.0), "a vector"),
    (mle.ordered([1.0, 1.0]), "increasing"),
    (mle.stationary([0.6, 0.5]), "stationary"),
    (mle.stationary(1.0), "stationary"),
    (mle.covariance([[1.0, 2.0], [2.0, 1.0]]), "positive definite"),
    (mle.covariance([[1.0, 0.5], [0.0, 1.0]]), "symmetric"),
    (mle.covariance(np.ones((2, 3))), "square"),
    (mle.correlation(2 * np.eye(2)), "unit diagonal"),
    (mle.correlation([[2.0]]), "unit diagonal"),
    (mle.correlation(np.ones((2, 2))), "positive definite"),
    (mle.fixed(np.nan), "finite"),
    (mle.coefs(["u", "u"]), "'u' is repeated"),
    (mle.coefs(["u", "v"], np.zeros(3)), "2 names"),
    (mle.coefs(["u", "v"], pd.Series([1.0, 2.0])), "no label 'u'"),
    (mle.coefs(["u"], pd.Series([1.0, 2.0], ["u", "u"])), "duplicate"),
    (mle.coefs(["u", "v"], fixed={"w": 0}), "'w'"),
    (mle.coefs(["u", "v"], fixed=["u"]), "dict"),
    (mle.coefs(["u", "v"], fixed={"u": np.nan}), "finite"),
    (mle.coefs(["u"], fixed={"u": [1.0, 2.0]}), "one number"),
    (mle.coefs(["u", "v"], mle.positive(1.0), fixed={"u": -1}), "positive"),
    (mle.coefs(["u", "v"], mle.simplex([0.5, 0.5]), fixed={"u": 0.5}), "depend on each other"),
]


@pytest.mark.parametrize(("leaf", "pattern"), INVALID_LEAVES)
def test_invalid_leaf_is_named(leaf, pattern):
    with pytest.raises(mle.InputError, match=rf"'outer\.inner'.*{pattern}"):
        mle.fit(compute_regression_loglik, {"beta": np.zeros(3), "outer": {"inner": leaf}}, DATA)


@pytest.mark.parametrize(
    "start",
    [
        {"a": {"b": 0.0}, "a.b": 0.0},
        {1: 0.0, "1": 0.0},
        {"b": np.zeros(2), "b[1]": 0.0},
        {"b": mle.coefs(["x][y"]), "b[x]": mle.coefs(["y"])},
        {"b": [{"c": 0.0}], "b[0]": {"c": 0.0}},
    ],
)
def test_duplicate_names_are_rejected(start):
    with pytest.raises(mle.InputError, match="Two parameters"):
        read_start(start)


def test_similar_names_are_accepted():
    assert read_start({"b": np.zeros(2), "b[2]": 0.0})[0].names == ("b[0]", "b[1]", "b[2]")
