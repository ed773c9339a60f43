"""The delta method, predictions, and marginal effects in a column."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from scipy.special import expit

import mlejax as mle

ROW_COUNT = 700
RNG = np.random.default_rng(0)
DATA = {"age": RNG.integers(20, 60, ROW_COUNT), "city": RNG.random(ROW_COUNT) < 0.4}
X = np.c_[np.ones(ROW_COUNT), DATA["age"], DATA["city"]]
DATA["y"] = RNG.random(ROW_COUNT) < expit(X @ [-2, 0.05, 0.7])
Z_95 = 1.959963984540054
WEIGHTS = RNG.integers(0, 4, ROW_COUNT)


def compute_probability(p, d):
    return jax.nn.sigmoid(p[0] + p[1] * d["age"] + p[2] * d["city"])


def compute_logit_loglik(p, d):
    return jnp.log(jnp.where(d["y"], compute_probability(p, d), 1 - compute_probability(p, d)))


def compute_normal_loglik(p, d):
    return norm.logpdf(d, p["mu"], p["sigma"])


@pytest.fixture(scope="module")
def fit():
    return mle.fit(compute_logit_loglik, np.zeros(3), DATA, freq_weights=WEIGHTS)


@pytest.fixture(scope="module")
def peer():
    return sm.Logit(1.0 * DATA["y"].repeat(WEIGHTS), X.repeat(WEIGHTS, 0)).fit(disp=0)


def test_coefficient_of_variation_without_the_data():
    y = DATA["age"]
    fit = pickle.loads(pickle.dumps(mle.fit(compute_normal_loglik, {"mu": 30.0, "sigma": mle.positive(5.0)}, y)))
    result, ratio = fit.delta(lambda p: p["sigma"] / p["mu"]), y.std() / y.mean()
    se = ratio * np.sqrt((0.5 + ratio**2) / ROW_COUNT)
    assert_allclose([result.estimate, result.se], [ratio, se], rtol=1e-6)
    assert_allclose(result.confint(0.9), ratio + 1.6448536269514722 * se * np.array([-1, 1]), rtol=1e-6)
    assert result.se.shape == () and result.cov.shape == (1, 1) and f"{ratio:.4g}"[:-1] in repr(result)


@pytest.mark.parametrize("seed", range(4))
def test_linear_maps_see_their_current_closure(fit, peer, seed):
    matrix = np.random.default_rng(seed).normal(size=(4, 3))
    result = fit.delta(lambda p: (matrix @ p).reshape(2, 2))
    assert_allclose(result.cov, matrix @ peer.cov_params() @ matrix.T, rtol=1e-5)
    assert_allclose(result.estimate, (matrix @ peer.params).reshape(2, 2), rtol=1e-5)
    assert_allclose(result.to_frame()["p_value"], peer.t_test(matrix).pvalue, rtol=1e-3)


def test_function_of_a_boundary_parameter_has_no_error():
    start = {"mu": mle.bounded(-1.0, -np.inf, 0), "sigma": mle.positive(30.0), "constant": mle.fixed(0.0)}
    with pytest.warns(mle.FitWarning):
        fit = mle.fit(compute_normal_loglik, start, DATA["age"])
    result = fit.delta(lambda p: [p["mu"] + p["sigma"], p["mu"] ** 2, p["sigma"] + jnp.sqrt(p["constant"])])
    assert_allclose(result.se, [np.nan, np.nan, np.sqrt((DATA["age"] ** 2).mean() / 2 / ROW_COUNT)], rtol=1e-6)


def test_numpy_on_a_parameter_is_explained(fit):
    with pytest.raises(mle.InputError, match=r"The function.*jax\.numpy"):
        fit.delta(lambda p: np.exp(p))


@pytest.mark.parametrize("at, peer_at", [("each", "overall"), ("mean", "mean")])
def test_margins(fit, peer, at, peer_at):
    expected = peer.get_margeff(peer_at, dummy=True)
    result = fit.margins(compute_probability, "age", at), fit.margins(compute_probability, "city", at, contrast=(0, 1))
    assert_allclose([effect.estimate for effect in result], expected.margeff, rtol=1e-5)
    assert_allclose([effect.se for effect in result], expected.margeff_se, rtol=1e-5)


def test_margins_of_several_predictions(fit, peer):
    result = fit.margins(lambda p, d: jnp.stack([1 - compute_probability(p, d), compute_probability(p, d)], 1), "age")
    expected = peer.get_margeff()
    assert_allclose(result.estimate, expected.margeff[0] * np.array([-1, 1]), rtol=1e-5)
    assert_allclose(result.cov, expected.margeff_se[0] ** 2 * np.array([[1, -1], [-1, 1]]), rtol=1e-5)


def test_a_contrast_of_codes_that_index():
    group, y = np.arange(ROW_COUNT) % 4, 1.0 * DATA["age"]
    y[0] = np.nan
    fit = mle.fit(lambda p, d: norm.logpdf(d["y"], p[d["g"]]), np.zeros(4), {"g": group, "y": y}, missing="drop")
    result = fit.margins(lambda p, d: p[d["g"]], "g", contrast=(0, 3))
    assert_allclose([result.estimate, result.se], [y[3::4].mean() - y[4::4].mean(), np.sqrt(1 / 175 + 1 / 174)])
    with pytest.raises(mle.InputError, match="range"):
        fit.margins(lambda p, d: p[d["g"]], "g", contrast=(0, 4))
    with pytest.raises(mle.InputError, match="'g'"):
        fit.margins(lambda p, d: p[d["g"]], "g")


@pytest.mark.parametrize(
    "predict, arguments, message",
    [
        (compute_probability, ("wage",), "wage"),
        (compute_probability, ("y",), "does not depend"),
        (compute_probability, ("age", "median"), "median"),
        (compute_probability, ("age", "each", (1, 2, 3)), "pair"),
        (lambda p, d: compute_probability(p, d).mean(), ("age",), r"shape \(\).*each of the 700 rows"),
        (lambda p, d: compute_probability(p, d)[:5], ("age",), "each of the 700 rows"),
        (lambda p, d: jnp.where(d["city"], p[0], p[1]) * d["age"], ("age", "mean"), "'city' as a category"),
        (lambda p, d: p[0] * (d["age"] == 30), ("age",), "'age' as a category"),
    ],
)
def test_invalid_margins_are_refused(fit, predict, arguments, message):
    with pytest.raises(mle.InputError, match=message):
        fit.margins(predict, *arguments)


def test_prediction_has_a_band_on_the_logit_scale(fit, peer):
    new_data = {"age": np.array([-40.0, 30.0, np.nan, 200.0]), "city": np.array([0, 1, 1, 0])}
    frame = fit.predict(compute_probability, new_data, scale="logit").to_frame()
    x = np.column_stack([np.ones(4), *new_data.values()])
    eta, error = x @ peer.params, np.sqrt(np.einsum("ij,jk,ik->i", x, peer.cov_params(), x))
    assert_allclose(frame["std_error"], expit(eta) * expit(-eta) * error, rtol=1e-5)
    assert_allclose(frame["statistic"], eta / error, rtol=1e-5)
    assert_allclose(frame[["conf_low", "conf_high"]], expit(eta[:, None] + np.outer(error, [-Z_95, Z_95])), rtol=1e-4)


def test_prediction_does_not_impute_inside_a_comparison(fit, peer):
    result = fit.predict(lambda p, d: p[2] * (d["age"] > 40), {"age": [50, np.nan]})
    assert_allclose([result.estimate, result.se], [[peer.params[2], np.nan], [peer.bse[2], np.nan]], rtol=1e-5)


def test_prediction_forms_no_matrix_of_all_rows(fit, peer):
    ages = np.linspace(0, 1, 300_000)  # their covariance would take 720 GB
    assert_allclose(fit.predict(lambda p, ages: p[1] * ages, ages).se, peer.bse[1] * ages, rtol=1e-5)


def test_dict_keeps_its_order_and_names_the_entries(fit, peer):
    result = fit.delta(lambda p: {"odds": jnp.exp(p[1:]), "base": {"odds": jnp.exp(p["theta[0]"])}}, scale="log")
    result, order = pickle.loads(pickle.dumps(result)), [1, 2, 0]
    assert result.names == ["odds[0]", "odds[1]", "base.odds"]
    assert_allclose(result.se["odds"], (np.exp(peer.params) * peer.bse)[1:], rtol=1e-5)
    assert_allclose(result.confint()[1]["base"]["odds"], np.exp(peer.conf_int()[0, 1]), rtol=1e-5)
    assert_allclose(result.to_frame()["p_value"], peer.pvalues[order], rtol=1e-3)


@pytest.mark.parametrize(("scale", "message"), [("log", r"f\[0\] is -"), ("probit", "probit")])
def test_invalid_scale_is_refused(fit, scale, message):
    with pytest.raises(mle.InputError, match=message):
        fit.delta(lambda p: p, scale=scale)


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_errors_whose_squares_are_out_of_range(unit):
    y = unit * DATA["age"]
    fit = mle.fit(lambda mean, y: -jnp.log(mean) - y / mean, mle.positive(unit), y)
    expected = np.array([y.mean(), 1 / y.mean(), 1 / y.mean()]) / np.sqrt(ROW_COUNT)
    assert_allclose([fit.se, *fit.delta(lambda mean: [1 / mean, mean**-1]).se], expected, rtol=1e-5)
    assert_allclose(fit.wald_test({"theta": 0}).statistic, ROW_COUNT, rtol=1e-5)


@pytest.mark.parametrize("copy_fit", [copy.copy, copy.deepcopy])
def test_copy_keeps_the_data(fit, peer, copy_fit):
    assert_allclose(copy_fit(fit).predict(compute_probability).estimate, peer.predict(X), rtol=1e-6)
