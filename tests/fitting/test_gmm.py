"""`fit_gmm` against the closed form of linear GMM, and against statsmodels."""

import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats
from statsmodels.sandbox.regression.gmm import NonlinearIVGMM

import mlejax as mle

ROW_COUNT, CLUSTER_COUNT, LAG_COUNT = 600, 60, 3
CLUSTER_IDS = np.arange(ROW_COUNT) % CLUSTER_COUNT


def compute_iv_moments(beta, d):
    return d["z"] * (d["y"] - d["x"] @ beta)[:, None]


def compute_exponential_moments(beta, d):
    return d["z"] * (d["y"] - jnp.exp(d["x"] @ beta))[:, None]


def simulate_iv(seed=0):
    rng = np.random.default_rng(seed)
    z, error = np.column_stack([np.ones(ROW_COUNT), rng.normal(size=(ROW_COUNT, 3))]), rng.normal(size=ROW_COUNT)
    x = np.column_stack([z[:, 0], z[:, 1:].sum(1) + error])
    return {"x": x, "y": x @ [1.0, 2.0] + error + rng.normal(size=ROW_COUNT) * abs(z[:, 1]), "z": z}


def fit_iv(data, **options):
    return mle.fit_gmm(compute_iv_moments, np.zeros(2), data, **options)


def sum_independent(rows):
    return rows.T @ rows


def sum_clustered(rows):
    return sum_independent(rows.reshape(-1, CLUSTER_COUNT, 4).sum(0)) * CLUSTER_COUNT / (CLUSTER_COUNT - 1)


def sum_autocorrelated(rows):
    lags = abs(np.subtract.outer(*[np.arange(ROW_COUNT)] * 2))
    return rows.T @ np.maximum(1 - lags / (LAG_COUNT + 1), 0) @ rows


def solve_linear_gmm(x, y, z, update_count=1, sum_products=sum_independent, weight=None):
    """Return the estimate, its covariance and the J statistic after `update_count` updates of the weight."""
    jacobian, next_weight = z.T @ x, np.eye(z.shape[1]) if weight is None else weight
    for _ in range(update_count + 1):
        weight = next_weight
        projection = np.linalg.solve(jacobian.T @ weight @ jacobian, jacobian.T @ weight)
        beta = projection @ z.T @ y
        rows = z * (y - x @ beta)[:, None]
        next_weight = np.linalg.inv(sum_products(rows))
    return beta, projection @ sum_products(rows) @ projection.T, rows.sum(0) @ weight @ rows.sum(0)


@pytest.mark.parametrize(("weighting", "update_count"), [("identity", 0), ("two_step", 1), ("iterated", 50)])
@pytest.mark.parametrize(
    ("cov", "sum_products"),
    [(None, sum_independent), (mle.Cluster(CLUSTER_IDS), sum_clustered), (mle.HAC(LAG_COUNT), sum_autocorrelated)],
)
def test_linear_gmm_matches_the_closed_form(weighting, update_count, cov, sum_products):
    data = simulate_iv(update_count)
    fit = fit_iv(data, weighting=weighting, cov=cov)
    beta, covariance, j_statistic = solve_linear_gmm(**data, update_count=update_count, sum_products=sum_products)
    assert_allclose(fit.params, beta, rtol=1e-7)
    assert_allclose(fit.cov, covariance, rtol=1e-6)
    if update_count:
        test = fit.j_test()
        assert_allclose([test.statistic, test.df, test.p_value], [j_statistic, 2, stats.chi2.sf(j_statistic, 2)], 1e-6)
    else:
        with pytest.raises(mle.InputError, match="efficient weight"):
            fit.j_test()


@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_two_stage_least_squares_does_not_depend_on_units(scale):
    data = simulate_iv()
    beta, covariance, _ = solve_linear_gmm(**data, update_count=0, weight=np.linalg.inv(sum_independent(data["z"])))
    data |= {"y": scale * data["y"], "z": data["z"] * [1, scale, 1, 1]}
    fit = fit_iv(data, weighting=np.linalg.inv(sum_independent(data["z"])))
    assert_allclose(fit.params / scale, beta)
    assert_allclose(fit.cov / scale**2, covariance)


def test_weights_and_missing_rows_equal_repeated_and_removed_rows():
    data, counts = simulate_iv(), 1 + np.arange(ROW_COUNT) % 3
    data["y"][0] = np.nan
    expected = solve_linear_gmm(**{name: np.repeat(values, counts, 0)[1:] for name, values in data.items()})
    fit = fit_iv(data, freq_weights=counts, missing="drop")
    for actual, value in zip((fit.params, fit.cov, fit.j_test().statistic), expected, strict=True):
        assert_allclose(actual, value)
    weighted = solve_linear_gmm(data["x"][1:], data["y"][1:], (data["z"] * counts[:, None])[1:])
    assert_allclose(fit_iv(data, prob_weights=counts, missing="drop").cov, weighted[1])


def test_nonlinear_gmm_matches_statsmodels():
    data = simulate_iv()
    data |= {"x": data["z"][:, :2], "y": np.random.default_rng(1).poisson(np.exp(1 + data["z"][:, 1] / 2)) * 1.0}
    fit = mle.fit_gmm(compute_exponential_moments, np.zeros(2), data)
    model = NonlinearIVGMM(data["y"], data["x"], data["z"], lambda beta, x: np.exp(x @ beta))
    options = {"optim_args": {"gtol": 1e-10, "disp": 0}, "wargs": {"centered": False}, "has_optimal_weights": False}
    expected = model.fit([1, 0.5], maxiter=2, inv_weights=np.eye(4), **options)
    assert_allclose(fit.params, expected.params, rtol=1e-5)
    assert_allclose(fit.se, expected.bse, rtol=1e-3)


def test_stacked_m_estimator_with_a_definition_gives_the_delta_method():
    def compute_moments(p, d):
        ratio = jnp.full((len(d["y"]), 1), p["beta"][0] / p["beta"][1] - p["ratio"])
        return jnp.hstack([d["x"] * (d["y"] - d["x"] @ p["beta"])[:, None], ratio])

    data = simulate_iv()
    expected = sm.OLS(data["y"], data["x"]).fit(cov_type="HC0")
    gradient = np.array([1, -expected.params[0] / expected.params[1]]) / expected.params[1]
    fit = mle.fit_gmm(compute_moments, {"beta": np.ones(2), "ratio": 1.0}, data)
    for result in fit, mle.fit_gmm(compute_moments, fit.start, data):
        assert_allclose(result.se["beta"], expected.bse)
        assert_allclose(result.se["ratio"] ** 2, gradient @ expected.cov_params() @ gradient)
    with pytest.raises(mle.InputError, match="more moments than free parameters"):
        fit.j_test()


def test_statuses_of_moments_without_a_regular_solution():
    data = simulate_iv()
    fit = fit_iv(data | {"x": data["x"][:, [1, 1]]}, errors="return")
    assert fit.status == "not_identified" and "theta[0]" in fit.message and "theta[1]" in fit.message
    assert "log-likelihood" not in fit.message
    with pytest.raises(mle.FitError, match="no root") as failure:
        mle.fit_gmm(lambda theta, y: (theta**2 + y)[:, None], 1.0, 5 + data["z"][:, 1])
    assert failure.value.fit.status == "not_converged"


def test_jumps_in_a_moment_are_nonsmooth_and_kinks_are_not():
    def fit_with_mean(compute_moment):
        return mle.fit_gmm(lambda p, y: jnp.column_stack([y - p[0], compute_moment(y - p[0]) - p[1]]), np.zeros(2), y)

    y = simulate_iv()["z"][:, 1]
    with pytest.warns(mle.FitWarning, match=r"theta\[1\]"):
        fraction = fit_with_mean(lambda deviation: deviation < 0)
    assert fraction.status == "nonsmooth" and np.isnan(fraction.se).all()
    assert_allclose(fraction.params, [y.mean(), np.mean(y < y.mean())], atol=0.01)
    deviations = y - y.mean()
    influence = abs(deviations) - np.sign(deviations).mean() * deviations
    assert_allclose(fit_with_mean(abs).se[1], influence.std() / np.sqrt(ROW_COUNT))


def test_bootstrap_repeats_the_weighting():
    fit = fit_iv(simulate_iv())
    replicates = fit.bootstrap(40)
    assert_allclose(replicates.params.std(0), fit.se, rtol=0.35)
    assert_allclose(replicates.se.mean(0), fit.se, rtol=0.1)


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ([0, 1, 2, 2], {}, "redundant.* columns 2, 3"),
        ([0, 1, 2, 2], {"weighting": "identity"}, "redundant"),
        ([0], {}, r"fewer moments \(1\) than free parameters \(2\)"),
        ([0, 1, 2, 3], {"weighting": np.ones((4, 4))}, "positive definite"),
        ([0, 1, 2, 3], {"weighting": np.triu(np.ones((4, 4)))}, "symmetric"),
        ([0, 1, 2, 3], {"weighting": np.eye(3)}, r"shape \(4, 4\)"),
        ([0, 1, 2, 3], {"weighting": "optimal"}, "'two_step'"),
        ([0, 1, 2, 3], {"cov": "observed"}, "no likelihood"),
        ([0, 1, 2, 3], {"cov": mle.Cluster(np.arange(ROW_COUNT) % 3)}, "fewer moments than clusters"),
    ],
)
def test_invalid_moments_and_options(columns, options, message):
    data = simulate_iv()
    with pytest.raises(mle.InputError, match=message):
        fit_iv(data | {"z": data["z"][:, columns]}, **options)


@pytest.mark.parametrize("reshape", [jnp.transpose, lambda rows: rows.mean(0)])
def test_moments_need_a_row_for_each_observation(reshape):
    with pytest.raises(mle.InputError, match=r"shape \(n, q\)"):
        mle.fit_gmm(lambda beta, d: reshape(compute_iv_moments(beta, d)), np.zeros(2), simulate_iv())


def test_result_has_no_likelihood_inference_and_loads_unchanged(tmp_path):
    fit = fit_iv(simulate_iv())
    assert np.isnan([fit.loglik, fit.aic, fit.bic]).all()
    calls = [
        lambda: mle.lr_test(fit, fit),
        lambda: mle.score_test(fit, np.zeros(2)),
        lambda: fit.profile("theta[0]"),
        lambda: fit.confint(method="profile"),
        lambda: fit.contour("theta[0]", "theta[1]"),
        lambda: fit.bootstrap(kind="parametric"),
        lambda: fit.hessian,
        lambda: fit.scores,
        fit.information_test,
    ]
    for call in calls:
        with pytest.raises(mle.InputError, match="define no likelihood"):
            call()
    with pytest.raises(mle.InputError, match="not to with_cov"):
        fit.with_cov(mle.Cluster(CLUSTER_IDS)).j_test()
    fit.save(tmp_path / "fit")
    loaded, summary = mle.load(tmp_path / "fit"), str(fit.summary())
    assert loaded.j_test().statistic == fit.j_test().statistic and str(loaded.summary()) == summary
    assert "method of moments" in summary and "J test" in summary
    assert not any(word in summary for word in ("classical", "AIC", "likelihood"))
