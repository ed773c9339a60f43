"""Closed forms, invariances, weights and the leaves of `start`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from jax.scipy.stats import multivariate_normal, norm, poisson
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

import mlejax as mle

N = 200
RNG = np.random.default_rng(0)
Y = RNG.normal(3, 2, N)
X = np.c_[np.ones(N), RNG.normal(size=(N, 2))]
COUNTS = RNG.negative_binomial(3, 3 / (3 + np.exp(X @ [1, 0.5, -0.3])))
DATA = {"x": X, "y": COUNTS}
GLM = sm.GLM(COUNTS, X, sm.families.Poisson())


def gaussian_loglik(p, y):
    return norm.logpdf(y, p["mu"], jnp.sqrt(p["s2"]))


def poisson_loglik(p, d):
    return poisson.logpmf(d["y"], jnp.exp(d["x"] @ p))


def assert_close(actual, expected, tolerance=1e-6):
    assert_allclose(actual, expected, rtol=tolerance, atol=1e-7 * np.nanmax(np.abs(expected)))


def test_gaussian_closed_forms():
    fit, s2 = mle.fit(gaussian_loglik, {"mu": 0.0, "s2": mle.positive(1.0)}, Y), Y.var()
    information, loglik = np.diag([N / s2, N / (2 * s2**2)]), stats.norm.logpdf(Y, Y.mean(), Y.std()).sum()
    assert_close([fit.params["mu"], fit.params["s2"]], [Y.mean(), s2])
    assert_close(fit.hessian, -information)
    assert_close(fit.cov, np.linalg.inv(information))
    assert_close(fit.scores, np.c_[(Y - Y.mean()) / s2, ((Y - Y.mean()) ** 2 - s2) / (2 * s2**2)])
    assert_close([fit.loglik, fit.aic, fit.bic], [loglik, 4 - 2 * loglik, 2 * np.log(N) - 2 * loglik])
    assert (fit.status, fit.nobs, fit.nparams, fit.names) == ("converged", N, 2, ["mu", "s2"])


def test_gaussian_with_a_known_variance():
    fit = mle.fit(gaussian_loglik, {"s2": mle.fixed(5.0), "mu": 0.0}, Y)
    assert_close(fit.cov, [[0, 0], [0, 5 / N]])
    assert (fit.params["s2"], fit.se["s2"], fit.nparams, fit.names) == (5, 0, 1, ["s2", "mu"])


@pytest.mark.parametrize(
    "leaf",
    [
        1.0,
        mle.interval(1.0, 0.1, 50),
        mle.interval(1.0, 0.1, np.inf),
        mle.interval(1.0, -np.inf, 50),
        mle.interval(1.0, -np.inf, np.inf),
        mle.bounded(0.1, 0.1, np.inf),
    ],
    ids=str,
)
def test_inactive_constraint_changes_nothing(leaf):
    fit = mle.fit(gaussian_loglik, {"mu": 0.0, "s2": leaf}, Y)
    assert_close([fit.params["s2"], fit.se["s2"]], [Y.var(), Y.var() * (2 / N) ** 0.5])


def test_reparameterisation():
    fit = mle.fit(lambda p, y: norm.logpdf(y, p[0] * jnp.exp(p[1]), jnp.exp(p[1])), [0.0, 0.0], Y)
    ratio = Y.mean() / Y.std()
    assert_close(fit.params, [ratio, np.log(Y.std())])
    assert_close(fit.se**2, [(1 + ratio**2 / 2) / N, 1 / (2 * N)])


@pytest.mark.parametrize("units", [[1, 1, 1], [1e-8, 1e9, 1], [1e9, 1e-8, -1e4]])
@pytest.mark.parametrize(("kind", "reference_kind"), [("observed", "nonrobust"), ("sandwich", "HC0")])
def test_rescaling_and_row_order(units, kind, reference_kind):
    order, reference = np.random.default_rng(1).permutation(N), GLM.fit(cov_type=reference_kind, tol=1e-12)
    fit = mle.fit(poisson_loglik, np.zeros(3), {"x": (X * units)[order], "y": COUNTS[order]}, cov=kind)
    assert_close(fit.params * units, reference.params)
    assert_close(fit.cov * np.outer(units, units), reference.cov_params(), 1e-5)


@pytest.mark.parametrize("kind", ["observed", "opg", "sandwich", "hc1"])
def test_frequency_weights_equal_repeated_rows(kind):
    w = np.arange(N) % 4
    model = sm.Poisson(COUNTS.repeat(w), X.repeat(w, 0))
    reference, n = model.fit(disp=0), w.sum()
    bread, scores = reference.cov_params(), model.score_obs(reference.params)
    sandwich = bread @ scores.T @ scores @ bread
    covs = {"observed": bread, "opg": np.linalg.inv(scores.T @ scores), "sandwich": sandwich}
    fit = mle.fit(poisson_loglik, np.zeros(3), DATA | {"w": w}, freq_weights="w", cov=kind)
    assert_close(fit.params, reference.params)
    assert_close(fit.cov, covs.get(kind, sandwich * n / (n - 3)), 1e-5)
    assert_close([fit.nobs, fit.loglik, fit.bic], [n, reference.llf, reference.bic])


@pytest.mark.parametrize("unit", [1e-9, 1, 1e9])
def test_sampling_weights(unit):
    w = unit * np.random.default_rng(2).uniform(1, 5, N)
    fit, mean = mle.fit(lambda p, y: norm.logpdf(y, p), 0.0, Y, prob_weights=w), np.average(Y, weights=w)
    assert_close(fit.params, mean)
    assert_close(fit.se, np.linalg.norm(w * (Y - mean)) / w.sum())
    assert_close(fit.loglik, w @ stats.norm.logpdf(Y, mean))
    assert np.isnan([fit.aic, fit.bic]).all() and fit.nobs == N
    for kind in "observed", "expected", "opg":
        with pytest.raises(mle.InputError):
            fit.with_cov(kind)


def test_a_panel_has_one_contribution_and_weight_for_each_person():
    person, w = np.arange(N) // 5, 1 + np.arange(40) % 3
    fit = mle.fit(
        lambda p, d: jax.ops.segment_sum(norm.logpdf(d["y"], p), d["person"], 40),
        0.0,
        {"y": Y, "person": person},
        freq_weights=w,
    )
    assert_close([fit.params, fit.se, fit.nobs], [np.average(Y, weights=w[person]), (5 * w.sum()) ** -0.5, w.sum()])


def test_a_total_has_observed_errors_only():
    fit = mle.fit(lambda p, d: poisson_loglik(p, d).sum(), np.zeros(3), DATA)
    assert_close(fit.se, GLM.fit(tol=1e-12).bse, 1e-5)
    assert np.isnan([fit.nobs, fit.bic]).all()
    for ask in lambda: fit.scores, lambda: fit.with_cov("sandwich"), lambda: fit.with_cov("opg"):
        with pytest.raises(mle.InputError, match="scalar"):
            ask()


def test_stacked_simplexes():
    before, after = np.random.default_rng(3).integers(0, [[2], [3]], (2, N))
    start = {"move": mle.simplex(np.full((2, 3), 1 / 3))}
    fit = mle.fit(lambda p, d: jnp.log(p["move"][d["i"], d["j"]]), start, {"i": before, "j": after})
    table = np.bincount(3 * before + after).reshape(2, 3)
    shares = table / table.sum(1, keepdims=True)
    assert_close(fit.params["move"], shares)
    assert_close(fit.cov[3:, 3:], (np.diag(shares[1]) - np.outer(shares[1], shares[1])) / table[1].sum())
    assert (fit.nparams, fit.names[3]) == (4, "move[1,0]")


def test_ordered_cut_points():
    y = np.digitize(Y, [1, 3, 4])
    fit = mle.fit(lambda p, y: jnp.log(jnp.diff(norm.cdf(p), prepend=0.0, append=1.0))[y], mle.ordered([-1, 0, 1]), y)
    below = np.bincount(y).cumsum()[:-1] / N
    assert_close(fit.params, stats.norm.ppf(below))
    assert_close(fit.se, np.sqrt(below * (1 - below) / N) / stats.norm.pdf(fit.params))


def test_a_covariance_matrix():
    y = np.c_[Y, Y + X[:, 1], X[:, 2]]
    fit = mle.fit(lambda p, y: multivariate_normal.logpdf(y, jnp.zeros(3), p), mle.covariance(np.eye(3)), y)
    s = y.T @ y / N
    assert_close(fit.params, s)
    assert_close(fit.cov, (np.einsum("ik,jl->ijkl", s, s) + np.einsum("il,jk->ijkl", s, s)).reshape(9, 9) / N, 1e-5)
    assert fit.nparams == 6


def test_bounds_for_each_entry():
    y = X @ [1, 2, -3] + Y
    low, high = [-np.inf, 0, -1], [np.inf, 9, 9]
    loglik, data = lambda p, d: norm.logpdf(d["y"], d["x"] @ p), {"x": X, "y": y}
    for leaf in mle.bounded, mle.interval:
        with pytest.warns(mle.FitWarning, match=r"\[2\]"):
            fit = mle.fit(loglik, leaf(np.ones(3), low, high), data)
        assert_close(fit.params, optimize.lsq_linear(X, y, (low, high), "bvls").x, 1e-5)
        assert_close(fit.se, [*np.sqrt(np.diag(np.linalg.inv(X[:, :2].T @ X[:, :2]))), np.nan])


def test_names_follow_the_order_written():
    def loglik(p, d):
        return poisson_loglik(jnp.concatenate([p["z"]["const"][None], p["b"]]) + p["a"].sum(), d)

    fit = mle.fit(loglik, {"z": {"const": 0}, "b": mle.coefs(["educ", "age"]), "a": mle.fixed(np.zeros((1, 2)))}, DATA)
    assert fit.names == ["z.const", "b[educ]", "b[age]", "a[0,0]", "a[0,1]"]
    assert_close(np.sqrt(np.diag(fit.cov)), [*GLM.fit(tol=1e-12).bse, 0, 0], 1e-5)
    assert_array_equal(fit.se["a"], [[0, 0]])


def test_a_start_function():
    fit = mle.fit(gaussian_loglik, lambda y: {"mu": mle.fixed(y.min()), "s2": mle.positive(y.var())}, Y)
    assert_close(fit.params["s2"], np.mean((Y - Y.min()) ** 2))


def test_results_are_immutable():
    fit = mle.fit(poisson_loglik, np.zeros(3), DATA)
    for array in fit.params, fit.se, fit.cov:
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 0
    with pytest.raises(AttributeError):
        fit.status = "diverged"


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, mle.per_row], ids=["plain", "jit", "per_row"])
def test_each_call_sees_the_current_closure_and_data(wrap):
    y, shifts, state = Y.copy(), np.zeros(2), {"shift": 0.0}
    loglik = wrap(lambda p, y: norm.logpdf(y, p + state["shift"] + jnp.sum(shifts)))
    assert_close(mle.fit(loglik, 0.0, y).params, Y.mean())
    state["shift"] = 1.0
    assert_close(mle.fit(loglik, 0.0, y).params, Y.mean() - 1)
    shifts[0] = 10
    assert_close(mle.fit(loglik, 0.0, y).params, Y.mean() - 11)
    y += 100
    assert_close(mle.fit(loglik, 0.0, y).params, Y.mean() + 89)


def test_each_call_sees_the_current_derivative_rule():
    factor = [2.0]
    exp = jax.custom_jvp(lambda x: jnp.exp(x))
    exp.defjvps(lambda tangent, _, x: factor[0] * jnp.exp(x) * tangent)

    def loglik(p, y):
        return y * p - exp(p)

    assert mle.fit(loglik, 0.0, COUNTS, errors="return").status == "not_converged"
    factor[0] = 1.0
    assert_close(mle.fit(loglik, 0.0, COUNTS).params, np.log(COUNTS.mean()))
