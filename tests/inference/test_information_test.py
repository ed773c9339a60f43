import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm, poisson
from numpy.testing import assert_allclose

import mlejax as mle
from mlejax.api.results import get_record
from mlejax.inference.information_test import describe_disagreement


def compute_regression_loglik(p, d):
    return norm.logpdf(d["y"], d["x"] @ p["beta"], p["sigma"])


def compute_logit_loglik(beta, d):
    return d["y"] * (d["x"] @ beta) - jnp.logaddexp(0, d["x"] @ beta)


def compute_poisson_loglik(beta, d):
    return poisson.logpmf(d["y"], jnp.exp(d["x"] @ beta))


NORMAL = compute_regression_loglik, {"beta": np.zeros(2), "sigma": mle.positive(1.0)}
RIGHT = {
    "normal": (*NORMAL, lambda rng, eta: rng.normal(eta)),
    "logit": (compute_logit_loglik, np.zeros(2), lambda rng, eta: 1.0 * (rng.logistic(eta) > 0)),
    "poisson": (compute_poisson_loglik, np.zeros(2), lambda rng, eta: rng.poisson(np.exp(eta))),
}
WRONG = {
    "heteroskedastic": (*NORMAL, lambda rng, eta: rng.normal(eta, np.exp(1.2 * eta))),
    "overdispersed": (
        compute_poisson_loglik,
        np.zeros(2),
        lambda rng, eta: rng.poisson(np.exp(eta) * rng.gamma(2, 0.5, len(eta))),
    ),
    "underdispersed": (
        compute_poisson_loglik,
        np.zeros(2),
        lambda rng, eta: np.floor(np.exp(eta) + rng.random(len(eta))),
    ),
}


def simulate_fits(model, reps, n=300, outcome=None):
    (loglik, start, draw), rng = model, np.random.default_rng(0)
    for _ in range(reps):
        x = np.c_[np.ones(n), rng.normal(size=n)]
        yield mle.fit(loglik, start, {"x": x, "y": draw(rng, x @ [0.5, 0.5])}, outcome=outcome)


@pytest.mark.parametrize("name", RIGHT)
def test_correct_models_are_rejected_at_the_nominal_rate(name):
    p_values, notes = zip(
        *[
            (f.information_test().p_value, describe_disagreement(get_record(f)))
            for f in simulate_fits(RIGHT[name], 200)
        ],
        strict=True,
    )
    assert 3 <= np.less(p_values, 0.05).sum() <= 19  # the central 99.5% of a binomial with a share of 5%
    assert sum(note is not None for note in notes) <= 6


@pytest.mark.parametrize("name", WRONG)
def test_misspecified_models_are_rejected(name):
    for fit in simulate_fits(WRONG[name], 5, 600):
        assert fit.information_test().p_value < 0.01
        assert "disagree" in describe_disagreement(get_record(fit))
        assert describe_disagreement(get_record(pickle.loads(pickle.dumps(fit)))) == describe_disagreement(
            get_record(fit)
        )


def test_in_a_large_poisson_sample_it_is_the_index_of_dispersion():
    y = np.random.default_rng(4).poisson(3, 200_000)
    result = mle.fit(lambda rate, y: poisson.logpmf(y, rate), mle.positive(1.0), y).information_test()
    assert result.df == 1
    assert_allclose(result.statistic, (y.var() / y.mean() - 1) * (len(y) / 2) ** 0.5, atol=0.02)


def test_frequency_weights_repeat_rows():
    y = np.random.default_rng(5).negative_binomial(9, 0.8, 400)
    loglik = lambda rate, y: poisson.logpmf(y, rate)  # noqa: E731
    weighted = mle.fit(loglik, 1.0, np.arange(30), freq_weights=np.bincount(y, minlength=30)).information_test()
    assert_allclose(weighted.statistic, mle.fit(loglik, mle.positive(1.0), y).information_test().statistic, rtol=1e-4)


def test_parametric_bootstrap():
    outcome = mle.Outcome("y", simulate=lambda key, beta, d: jax.random.poisson(key, jnp.exp(d["x"] @ beta)))
    right = [fit.information_test() for fit in simulate_fits(RIGHT["poisson"], 3, outcome=outcome)]
    assert min(test.p_value for test in right) > 0.01
    assert right[0].df == 3
    assert "bootstrap" in right[0].method
    assert next(simulate_fits(WRONG["overdispersed"], 1, outcome=outcome)).information_test().p_value < 0.01


def test_a_saturated_model_cannot_be_wrong():
    fit = mle.fit(lambda p, y: jnp.log(p[y]), mle.simplex(np.ones(3) / 3), np.repeat([0, 1, 2], [3, 50, 20]))
    assert (fit.information_test().df, fit.information_test().p_value, describe_disagreement(get_record(fit))) == (
        0,
        1,
        None,
    )


def test_unsupported_fits_are_refused():
    y = np.random.default_rng(6).normal(size=50)
    loglik, start = lambda p, y: norm.logpdf(y, p["mu"], p["sigma"]), {"mu": 0.0, "sigma": mle.positive(1.0)}
    for fit, message in [
        (mle.fit(lambda p, y: loglik(p, y).sum(), start, y), "scalar"),
        (mle.fit(loglik, start, y, prob_weights=np.arange(1.0, 51)), "sampling weights"),
        (mle.fit(loglik, start, np.ones(50), errors="return"), "diverged"),
        (mle.fit(loglik, start, y[:3]), "too few"),
    ]:
        assert describe_disagreement(get_record(fit)) is None
        with pytest.raises(mle.InputError, match=message):
            fit.information_test()
