"""Random effects, against closed forms for normal models and numerical integration for others."""

import pickle
from functools import partial

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from jax.scipy.stats import norm
from scipy import optimize, special, stats
from statsmodels.tools.numdiff import approx_fprime, approx_hess3

import mlejax as mle

GROUP_COUNT, GROUP_SIZE = 30, 4
GROUPS = np.repeat(np.arange(GROUP_COUNT), GROUP_SIZE)
RNG = np.random.default_rng(0)
X, NOISE = RNG.normal(size=(2, len(GROUPS)))
DESIGN, DUMMIES = np.column_stack([np.ones(len(X)), X]), np.eye(GROUP_COUNT)[GROUPS]
DATA = {"x": DESIGN, "group": GROUPS, "y": 1 + X + RNG.normal(size=GROUP_COUNT)[GROUPS] + NOISE}


def compute_mean(p, d):
    return d["x"] @ p["beta"] + p["u"][d["group"]]


def compute_normal_loglik(p, d):
    return norm.logpdf(d["y"], compute_mean(p, d), p["sigma"])


def simulate_outcome(key, p, d):
    return compute_mean(p, d) + p["sigma"] * jax.random.normal(key, d["y"].shape)


EFFECTS = mle.random(np.zeros(GROUP_COUNT), lambda u, p: norm.logpdf(u, 0, p["sd"]))
START = {"beta": np.zeros(2), "u": EFFECTS, "sd": mle.positive(1.0), "sigma": mle.positive(1.0)}


def compute_group_logliks(theta, y=DATA["y"]):
    """Return each group's exact marginal log-likelihood at (beta, sd, sigma)."""
    residuals = (y - DESIGN @ theta[:2]).reshape(GROUP_COUNT, GROUP_SIZE)
    return stats.multivariate_normal.logpdf(residuals, cov=theta[2] ** 2 + theta[3] ** 2 * np.eye(GROUP_SIZE))


def compute_modes(theta):
    sums = DUMMIES.T @ (DATA["y"] - DESIGN @ theta[:2])
    return sums / (GROUP_SIZE + (theta[3] / theta[2]) ** 2)


def get_estimates(fit):
    return np.hstack(list(fit.params.values()))


def check_maximum(fit, compute_loglik):
    theta = get_estimates(fit)
    assert fit.loglik == pytest.approx(compute_loglik(theta), abs=1e-8)
    np.testing.assert_allclose(approx_fprime(theta, compute_loglik, centered=True), 0, atol=1e-5)
    np.testing.assert_allclose(fit.cov, np.linalg.inv(-approx_hess3(theta, compute_loglik, 1e-3)), rtol=1e-4, atol=1e-7)


@pytest.fixture(scope="module")
def fit():
    return mle.fit(compute_normal_loglik, START, DATA, outcome=mle.Outcome("y", simulate=simulate_outcome))


def test_random_intercepts_maximise_the_closed_form(fit):
    assert (fit.names, fit.nobs, fit.nparams) == (["beta[0]", "beta[1]", "sd", "sigma"], 120, 4)
    check_maximum(fit, lambda theta: compute_group_logliks(theta).sum())


def test_each_group_is_one_contribution(fit):
    scores = approx_fprime(get_estimates(fit), compute_group_logliks, centered=True)
    np.testing.assert_allclose(fit.scores, scores, atol=1e-6)
    sandwich = fit.cov @ scores.T @ scores @ fit.cov
    np.testing.assert_allclose(fit.with_cov("hc1").cov, sandwich * 30 / 26, rtol=1e-4)
    np.testing.assert_allclose(fit.with_cov(mle.Cluster("group")).cov, sandwich * 30 / 29, rtol=1e-4)


def test_prediction_includes_the_conditional_variance(fit):
    theta = get_estimates(fit)
    variance = 1 / (GROUP_SIZE / theta[3] ** 2 + 1 / theta[2] ** 2)
    np.testing.assert_allclose(fit.effects["u"].estimate, compute_modes(theta), atol=1e-9)
    np.testing.assert_allclose(fit.effects["u"].se, variance**0.5)
    jacobian = approx_fprime(theta, lambda theta: DESIGN @ theta[:2] + compute_modes(theta)[GROUPS], centered=True)
    expected = jacobian @ fit.cov @ jacobian.T + variance * DUMMIES @ DUMMIES.T
    prediction = fit.predict(compute_mean)
    np.testing.assert_allclose(prediction.se, expected.diagonal() ** 0.5, rtol=1e-7)
    np.testing.assert_allclose(prediction.cov, expected, atol=1e-8)
    assert fit.delta(lambda p: compute_mean(p, DATA).mean()).se == pytest.approx(expected.mean() ** 0.5)


def test_zero_variance_is_a_boundary():
    y = 1 + X + NOISE - DUMMIES @ DUMMIES.T @ NOISE / GROUP_SIZE
    with pytest.warns(mle.FitWarning, match="sd"):
        fit = mle.fit(compute_normal_loglik, START, DATA | {"y": y})
    residuals = y - DESIGN @ np.linalg.lstsq(DESIGN, y)[0]
    assert fit.status == "boundary"
    assert fit.loglik == pytest.approx(stats.norm.logpdf(residuals, 0, residuals.std()).sum(), abs=1e-7)


def test_profile_interval_ends_at_the_cutoff(fit):
    profile = fit.profile("sd")
    negative_loglik = lambda t: -compute_group_logliks(np.insert(t, 2, profile.high)).sum()  # noqa: E731
    assert -optimize.minimize(negative_loglik, np.ones(3)).fun == pytest.approx(profile.cutoff, abs=1e-5)


def test_bootstrap_resamples_groups(fit):
    counts = np.bincount(np.random.default_rng([0, 0]).integers(30, size=30), minlength=30)
    check_maximum(fit.bootstrap(1)[0], lambda theta: counts @ compute_group_logliks(theta))


def test_parametric_bootstrap_draws_new_effects(fit):
    replicates = fit.bootstrap(40, kind="parametric")  # with the effects held, this ratio would be about 0.45
    assert 0.7 < replicates.params["beta"][:, 0].std() / fit.se["beta"][0] < 1.3


def test_each_member_of_a_batch_has_separate_effects(fit):
    fits = mle.fit_many(compute_normal_loglik, START, [DATA, DATA | {"y": 2 * DATA["y"]}])
    np.testing.assert_allclose(fits.params["sd"], np.array([1, 2]) * fit.params["sd"])
    np.testing.assert_allclose(fits[1].effects["u"].estimate, 2 * fit.effects["u"].estimate)


def test_loaded_fit_keeps_its_effects(fit, tmp_path):
    fit.save(tmp_path / "fit.npz")
    for loaded in mle.load(tmp_path / "fit.npz"), pickle.loads(pickle.dumps(fit)):
        np.testing.assert_array_equal(loaded.effects["u"].se, fit.effects["u"].se)
        assert str(loaded.summary()) == str(fit.summary())
    plt.switch_backend("Agg")
    np.testing.assert_array_equal(loaded.plot("effects").lines[1].get_ydata(), np.sort(fit.effects["u"].estimate))
    plt.close("all")


@pytest.mark.slow
def test_reml_with_crossed_effects_matches_the_closed_form(fit):
    periods = np.arange(len(X)) % 7
    data = DATA | {"period": periods, "y": DATA["y"] + np.sin(periods)}
    start = START | {"beta": mle.random(np.zeros(2)), "sd_period": mle.positive(1.0)}
    start["v"] = mle.random(np.zeros(7), lambda v, p: norm.logpdf(v, 0, p["sd_period"]))
    reml = mle.fit(lambda p, d: compute_normal_loglik(p, d | {"y": d["y"] - p["v"][d["period"]]}), start, data)

    def compute_restricted_loglik(theta):
        components = [DUMMIES @ DUMMIES.T, np.eye(len(X)), periods[:, None] == periods]
        covariance = np.tensordot(theta**2, components, 1)
        weighted = np.linalg.solve(covariance, DESIGN)
        beta = np.linalg.solve(DESIGN.T @ weighted, weighted.T @ data["y"])
        loglik = stats.multivariate_normal.logpdf(data["y"], DESIGN @ beta, covariance)
        return loglik - np.linalg.slogdet(DESIGN.T @ weighted / (2 * np.pi))[1] / 2

    check_maximum(reml, compute_restricted_loglik)
    for request in partial(reml.with_cov, "sandwich"), reml.bootstrap:
        with pytest.raises(mle.InputError, match="one block"):
            request()
    with pytest.raises(mle.InputError, match="REML"):
        mle.lr_test(reml, fit)
    other_design = mle.fit(compute_normal_loglik, START | {"beta": start["beta"]}, data | {"x": DESIGN**2})
    with pytest.raises(mle.InputError, match=r"REML.*\(2 and 2\) differ"):
        mle.lr_test(other_design, reml)


@pytest.mark.slow
def test_quadrature_converges_to_the_integral_and_the_summary_predicts_the_shift():
    def compute_logit_loglik(p, d):
        return d["y"] * compute_mean(p, d) - jnp.logaddexp(0, compute_mean(p, d))

    def integrate_loglik(theta):
        grid = np.linspace(-12, 12, 481)[:, None]
        eta = DESIGN @ theta[:2] + theta[2] * grid
        integrands = np.exp((y * eta + special.log_expit(-eta)) @ DUMMIES) * stats.norm.pdf(grid)
        return np.log(np.trapezoid(integrands, dx=0.05, axis=0)).sum()

    y, start = 1.0 * (DATA["y"] > 1), {"beta": np.zeros(2), "u": EFFECTS, "sd": mle.positive(1.0)}
    laplace, exact = (mle.fit(compute_logit_loglik, start, DATA | {"y": y}, quadrature=k) for k in (None, 40))
    check_maximum(exact, integrate_loglik)
    shift = float(str(laplace.summary()).split("by about ")[1].split()[0])
    assert shift == pytest.approx(abs(exact.params["sd"] - laplace.params["sd"]) / laplace.se["sd"], rel=0.25)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"beta": mle.absorbed(np.zeros(2))}, {}, "both mle.random and mle.absorbed"),
        ({}, {"prob_weights": np.ones(120)}, "prob_weights cannot be used with mle.random"),
        ({"u": np.zeros(GROUP_COUNT)}, {"quadrature": 3}, "no mle.random leaf"),
        ({"u": mle.random(np.zeros(GROUP_COUNT), lambda u, p: -(jnp.diff(u) ** 2))}, {"quadrature": 3}, "at most 3"),
        ({"u": mle.random(np.zeros(GROUP_COUNT), lambda u, p: 9 * u**2)}, {}, "not positive definite"),
    ],
)
def test_invalid_models_are_refused(changes, options, message):
    with pytest.raises(mle.InputError, match=message):
        mle.fit(compute_normal_loglik, START | changes, DATA, **options)


def test_solve_refuses_effects():
    with pytest.raises(mle.InputError, match=r"'u' is an mle\.random leaf"):
        mle.solve(compute_normal_loglik, START, DATA)
