"""The likelihood-ratio test: nesting, boundaries, fits without their data, and batches."""

import pickle

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from numpy.testing import assert_allclose
from scipy.special import xlogy
from scipy.stats import chi2

import mlejax as mle

ROW_COUNT = 200
RNG = np.random.default_rng(0)
X = np.column_stack([np.ones(ROW_COUNT), RNG.normal(size=(ROW_COUNT, 2))])
NOISE = RNG.normal(size=ROW_COUNT)
Y = 1.1 * (NOISE - NOISE.mean()) / NOISE.std() + 3
VARIANCE_STATISTIC = ROW_COUNT * (1.21 - 1 - np.log(1.21))
TREATED = np.arange(12) % 2
COUNTS = RNG.poisson(6, (30, 12))
COUNTS[0, TREATED == 1] = 0


def compute_regression_loglik(p, d):
    return stats.norm.logpdf(d["y"], d["x"] @ p["beta"], p["sd"])


def compute_rate_loglik(p, d):
    return stats.poisson.logpmf(d["y"], jnp.exp(p["const"] + p["effect"] * d["treated"]))


def fit_regression(x, y):
    start = {"beta": np.zeros(x.shape[1]), "sd": mle.positive(1.0)}
    return mle.fit(compute_regression_loglik, start, {"x": x, "y": y})


def compute_regression_statistic(restricted_x, y):
    return ROW_COUNT * np.log(np.linalg.lstsq(restricted_x, y)[1] / np.linalg.lstsq(X, y)[1])[0]


def detach(fit):
    return pickle.loads(pickle.dumps(fit))


@pytest.fixture(scope="module")
def unit_variance_fit():
    return mle.fit(lambda mean, y: stats.norm.logpdf(y, mean), 0.0, Y)


@pytest.mark.parametrize("seed", range(6))
def test_linear_restrictions_are_nested_at_any_distance(seed):
    rng = np.random.default_rng(seed)
    y, restricted_x = X @ rng.normal(size=3) * 10.0 ** (seed - 2) + NOISE, X @ rng.normal(size=(3, 2))
    test = mle.lr_test(fit_regression(restricted_x, y), fit_regression(X, y))
    statistic = compute_regression_statistic(restricted_x, y)
    assert_allclose([test.statistic, test.p_value], [statistic, chi2.sf(statistic, 1)], rtol=1e-5)


def test_other_regressors_are_not_nested():
    y = X @ [1, 1, 1] + NOISE
    with pytest.raises(mle.InputError, match="not nested"):
        mle.lr_test(fit_regression(X[:, :2] ** 3, y), fit_regression(X, y))


@pytest.mark.parametrize(
    ("get_variance", "leaf", "is_on_boundary"),
    [
        (lambda value: 1 + value, mle.positive(0.5), True),
        (lambda value: 1 + value, mle.bounded(0.5, 0, np.inf), True),
        (lambda value: 1 + jnp.exp(value), 0.0, True),
        (lambda value: 1 + 1 / value, mle.positive(2.0), True),
        (lambda value: value, mle.positive(2.0), False),
    ],
)
def test_boundary_is_found_without_names(unit_variance_fit, get_variance, leaf, is_on_boundary):
    full = mle.fit(lambda p, y: stats.norm.logpdf(y, p["a"], jnp.sqrt(get_variance(p["b"]))), {"a": 0.0, "b": leaf}, Y)
    p_value = chi2.sf(VARIANCE_STATISTIC, 1) / (2 if is_on_boundary else 1)
    assert_allclose(mle.lr_test(unit_variance_fit, full).p_value, p_value, rtol=1e-5)
    with pytest.warns(mle.FitWarning, match="could not be checked"):
        assert_allclose(mle.lr_test(detach(unit_variance_fit), detach(full)).statistic, VARIANCE_STATISTIC, rtol=1e-6)


@pytest.mark.parametrize("leaf", [mle.positive(0.5), mle.bounded(0.5, 0, np.inf)])
def test_nuisance_parameter_near_its_boundary_is_not_a_null_value(leaf):
    def compute_loglik(p, y):
        return stats.norm.logpdf(y[:, 0], p["tested"]) + stats.norm.logpdf(y[:, 1], p["nuisance"])

    y = X[:, 1:] - X[:, 1:].mean(0) + [0.1, 1e-3]
    fits = (mle.fit(compute_loglik, {"tested": tested, "nuisance": leaf}, y) for tested in (mle.fixed(0.0), 0.0))
    assert_allclose(mle.lr_test(*fits).p_value, chi2.sf(ROW_COUNT * 0.1**2, 1), rtol=1e-5)


def test_parameter_without_effect_under_the_null_is_refused():
    def compute_loglik(p, d):
        return stats.norm.logpdf(d["y"], p["mean"] + p["amplitude"] * jnp.sin(p["frequency"] * d["x"]))

    data, start = {"x": X[:, 1], "y": np.sin(X[:, 1]) + NOISE}, {"mean": 0.0, "amplitude": 1.0, "frequency": 1.0}
    restricted = mle.fit(compute_loglik, start | {"amplitude": mle.fixed(0.0), "frequency": mle.fixed(1.0)}, data)
    with pytest.raises(mle.InputError, match="frequency has no effect"):
        mle.lr_test(restricted, mle.fit(compute_loglik, start, data))


def test_fits_from_a_pickle_or_a_file_are_checked(tmp_path):
    y = X @ [1, 1, 0.1] + NOISE
    fit_regression(X, y).save(tmp_path / "full.mle")
    full = mle.load(tmp_path / "full.mle")
    test = mle.lr_test(detach(fit_regression(X[:, :2], y)), full)
    assert_allclose(test.statistic, compute_regression_statistic(X[:, :2], y), rtol=1e-6)
    with pytest.raises(mle.InputError, match="column 'y' differs"):
        mle.lr_test(detach(fit_regression(X[:, :2], y[::-1])), full)
    with pytest.warns(mle.FitWarning, match="could not be checked"):
        mle.lr_test(detach(fit_regression(X[:, :2] ** 3, y)), full)


def test_constraint_that_excludes_the_null_is_not_nested():
    y = X @ [1, 1, 1] + NOISE
    start = {"beta": mle.bounded(np.ones(3), 0.5, np.inf), "sd": mle.positive(1.0)}
    with pytest.raises(mle.InputError, match="not nested"):
        mle.lr_test(fit_regression(X[:, :2], y), mle.fit(compute_regression_loglik, start, {"x": X, "y": y}))


def test_fits_are_compared_as_they_were_before_their_closure_changed():
    x, y = X, X @ [1, 1, 0.1] + NOISE

    def compute_loglik(p, y):
        return compute_regression_loglik(p, {"x": x, "y": y})

    restricted_start = {"beta": mle.coefs(["a", "b", "c"], fixed={"c": 0.0}), "sd": mle.positive(1.0)}
    restricted = mle.fit(compute_loglik, restricted_start, y)
    x = X * [1, -1, 1] + [0, 1, 0] * X**2
    full = mle.fit(compute_loglik, restricted_start | {"beta": mle.coefs(["a", "b", "c"])}, y)
    with pytest.raises(mle.InputError, match="not nested"):
        mle.lr_test(restricted, full)


def fit_rates(counts, effect, is_long=False):
    start = {"const": 0.0, "effect": effect}
    if is_long:
        data = {"y": counts.ravel(), "treated": np.tile(TREATED, len(counts))}
        return mle.fit_many(compute_rate_loglik, start, data, by=np.arange(counts.size) // 12)
    return mle.fit_many(compute_rate_loglik, start, {"y": counts}, shared={"treated": TREATED})


@pytest.fixture(scope="module")
def full_fits():
    with pytest.warns(mle.FitWarning, match="diverged"):
        return fit_rates(COUNTS, 0.0)


@pytest.mark.parametrize("is_long", [False, True])
def test_batch_matches_the_closed_form(full_fits, is_long):
    totals = np.column_stack([COUNTS[:, arm == TREATED].sum(1) for arm in (0, 1)])
    expected = 2 * xlogy(totals, totals / totals.mean(1, keepdims=True)).sum(1)
    restricted = fit_rates(COUNTS, mle.fixed(0.0), is_long)
    frame = mle.lr_test(restricted, full_fits).to_frame()
    assert_allclose(frame["statistic"], expected, atol=1e-4)
    assert_allclose(frame["p_value"], chi2.sf(expected, 1), atol=1e-4)
    assert_allclose(mle.lr_test(detach(restricted)[::3], detach(full_fits[::3])).statistic, expected[::3], atol=1e-4)
    assert_allclose(mle.lr_test(restricted[0], full_fits[0]).statistic, expected[0], atol=1e-4)


def test_mismatched_batches_are_refused(full_fits):
    counts = COUNTS.copy()
    counts[17, 3] += 1
    restricted = fit_rates(counts, mle.fixed(0.0))
    for other, message in [
        (restricted, "'y' differs.*member 17"),
        (restricted[:5], "5 members"),
        (restricted[::-1], "labels"),
        (restricted[1], "Fit with a Fit"),
    ]:
        with pytest.raises(mle.InputError, match=message):
            mle.lr_test(other, full_fits)
