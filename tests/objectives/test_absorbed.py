"""Absorbed effects, against statsmodels with dummy variables."""

import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from jax.scipy.special import gammaln

import mlejax as mle

RNG = np.random.default_rng(0)
FIRMS, YEARS = np.indices((40, 5)).reshape(2, -1)
X = RNG.normal(size=(200, 2))
COUNTS = RNG.poisson(np.exp(X @ [0.4, -0.3] + RNG.normal(-0.5, 1, 40)[FIRMS] + YEARS / 5))
DATA = {"x": X, "firm": FIRMS, "year": YEARS, "y": 1.0 * COUNTS}
START = {"beta": np.zeros(2), "firm": mle.absorbed(np.zeros(41)), "year": mle.absorbed(np.zeros(5))}
ZERO_FIRMS = np.flatnonzero(np.bincount(FIRMS, COUNTS) == 0)
IS_KEPT = ~np.isin(FIRMS, ZERO_FIRMS)


def compute_predictor(p, d):
    return d["x"] @ p["beta"] + p["firm"][d["firm"]] + p["year"][d["year"]]


def compute_loglik(p, d):
    eta = compute_predictor(p, d)
    return d["y"] * eta - jnp.exp(eta) - gammaln(d["y"] + 1)


@pytest.fixture(scope="module")
def fit():
    return mle.fit(compute_loglik, START, DATA)


@pytest.fixture(scope="module")
def dummy_model():
    design = np.column_stack([X, np.eye(40)[FIRMS], np.eye(5)[YEARS, 1:]])[IS_KEPT]
    return sm.GLM(COUNTS[IS_KEPT], design[:, design.any(0)], sm.families.Poisson())


def test_estimates_and_counts_equal_those_of_dummy_variables(fit, dummy_model):
    expected = dummy_model.fit(tol=1e-13)
    np.testing.assert_allclose(fit.params["beta"], expected.params[:2], rtol=1e-8)
    np.testing.assert_allclose(fit.se["beta"], expected.bse[:2], rtol=1e-6)
    assert (fit.nobs, fit.nparams) == dummy_model.exog.shape
    assert (fit.loglik, fit.aic) == pytest.approx((expected.llf, expected.aic))


def test_robust_errors_equal_those_of_dummy_variables(fit, dummy_model):
    sandwich = dummy_model.fit(tol=1e-13, cov_type="HC0")
    np.testing.assert_allclose(fit.with_cov("sandwich").se["beta"], sandwich.bse[:2], rtol=1e-6)
    options, cluster_count = {"groups": FIRMS[IS_KEPT], "use_correction": False}, 40 - len(ZERO_FIRMS)
    clustered = dummy_model.fit(tol=1e-13, cov_type="cluster", cov_kwds=options).cov_params()[:2, :2]
    expected = clustered * cluster_count / (cluster_count - 1)
    np.testing.assert_allclose(fit.with_cov(mle.Cluster("firm")).cov, expected, rtol=1e-6)


def test_groups_with_infinite_effects_are_dropped(fit):
    assert len(ZERO_FIRMS) > 1
    np.testing.assert_array_equal(fit.dropped_groups["firm"], ZERO_FIRMS)
    assert not len(fit.dropped_groups["year"])
    assert (fit.effects["firm"].estimate[ZERO_FIRMS] == -np.inf).all()
    assert np.isnan(fit.effects["firm"].estimate[40])  # a level without rows
    summary = " ".join(str(fit.summary()).split())
    assert f"infinite: {len(ZERO_FIRMS)} of firm" in summary
    assert "incidental-parameter bias" in summary


def test_overflow_in_a_dropped_group_does_not_affect_the_estimates(dummy_model):
    x = np.where(IS_KEPT[:, None], X, [1e4, 0.0])  # exp overflows from beta[0] = 0.071
    fit, expected = mle.fit(compute_loglik, START, DATA | {"x": x}), dummy_model.fit(tol=1e-13)
    np.testing.assert_allclose(fit.params["beta"], expected.params[:2], rtol=1e-7)
    np.testing.assert_allclose(fit.se["beta"], expected.bse[:2], rtol=1e-6)


def test_only_identified_functions_of_redundant_effects_have_errors(fit, dummy_model):
    expected = dummy_model.fit(tol=1e-13).get_prediction(which="linear")
    prediction = fit.predict(compute_predictor)
    np.testing.assert_allclose(prediction.estimate[IS_KEPT], expected.predicted, atol=1e-6)
    np.testing.assert_allclose(prediction.se[IS_KEPT], expected.se, rtol=1e-4)
    assert np.isnan(fit.effects["year"].se).all()


def test_regressor_that_the_effects_span_is_not_identified():
    x = np.column_stack([X[:, 0], np.sin(FIRMS) + YEARS**2])
    fit = mle.fit(compute_loglik, START, DATA | {"x": x}, errors="return")
    assert fit.status == "not_identified"
    assert "beta[1]" in fit.message
    assert "beta[0]" not in fit.message


def test_data_without_a_finite_effect_are_refused():
    with pytest.raises(mle.InputError, match="Every row is in a group whose absorbed effect is infinite"):
        mle.fit(compute_loglik, START, DATA | {"y": np.zeros(200)})
