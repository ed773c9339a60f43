"""The expected information and every method run on whole chunks, and give each member the answer of `fit`."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.scipy import stats
from numpy.testing import assert_allclose
from scipy.stats import norm

import mlejax as mle
from mlejax.fitting import batch_jobs

START, BINARY = {"beta": np.zeros(2)}, mle.Outcome("y", support=[0, 1])


def compute_probit_loglik(p, d):
    return stats.norm.logcdf((2 * d["y"] - 1) * (d["x"] @ p["beta"]))


def simulate_probits(lengths=(60, 300, 45)):
    rng = np.random.default_rng(1)
    designs = [np.c_[np.ones(length), rng.normal(size=length)] for length in lengths]
    return [{"x": x, "y": 1.0 * (x @ [0.2, 0.6] > rng.normal(size=len(x)))} for x in designs]


def compute_probit_information(x, beta):
    index = x @ beta
    return (x.T * norm.pdf(index) ** 2 / (norm.cdf(index) * norm.sf(index))) @ x


@pytest.fixture
def separate_members(monkeypatch):
    """The members that are fitted one by one."""
    positions, fit_member = [], batch_jobs._fit_member

    def record_member(call, position, callback):
        positions.append(position)
        return fit_member(call, position, callback)

    monkeypatch.setattr(batch_jobs, "_fit_member", record_member)
    return positions


@pytest.mark.parametrize("method", ["auto", "fisher"])
def test_expected_covariances_match_the_closed_form(method, separate_members):
    members = simulate_probits()
    fits = mle.fit_many(compute_probit_loglik, START, members, cov="expected", outcome=BINARY, method=method)
    for member, beta, cov in zip(members, fits.params["beta"], fits.cov, strict=True):
        assert_allclose(np.linalg.inv(cov), compute_probit_information(member["x"], beta), rtol=1e-8)
    assert not separate_members


def test_a_penalty_adds_its_hessian_to_the_expected_information(separate_members):
    members = simulate_probits()
    fits = mle.fit_many(
        compute_probit_loglik,
        START,
        members,
        cov="expected",
        outcome=BINARY,
        penalty=lambda p: 3 * p["beta"] @ p["beta"],
    )
    for member, beta, cov in zip(members, fits.params["beta"], fits.cov, strict=True):
        assert_allclose(np.linalg.inv(cov), compute_probit_information(member["x"], beta) + 6 * np.eye(2), atol=1e-5)
    assert not separate_members


def test_only_members_that_the_batch_cannot_sum_are_fitted_separately(separate_members):
    def compute_loglik(p, d):
        return stats.poisson.logpmf(d["y"], jnp.exp(p["log_mean"])) + d["constant"]

    y = np.random.default_rng(2).poisson([[3], [5000], [7], [4]], (4, 30)).astype(float)
    data, outcome = {"y": y, "constant": np.array([0, 0, 0, 0.5])}, mle.Outcome("y", support="count")
    with pytest.warns(mle.FitWarning):
        fits = mle.fit_many(compute_loglik, {"log_mean": 1.0}, data, cov="expected", outcome=outcome)
    assert sorted(separate_members) == [1, 3]
    assert_allclose(fits.se["log_mean"], [*y[:3].sum(1) ** -0.5, np.nan], rtol=1e-5)
    assert "does not sum to 1" in fits[3].message


@pytest.mark.parametrize(
    "method", ["lbfgs", "gradient", optax.adam(0.1), optax.lbfgs()], ids=["lbfgs", "gradient", "adam", "line_search"]
)
@pytest.mark.slow
def test_first_order_methods_take_the_steps_of_fit(method, separate_members):
    members = simulate_probits()
    fits, fit = (
        mle.fit_many(compute_probit_loglik, START, members, method=method),
        mle.fit(compute_probit_loglik, START, members[2], method=method),
    )
    assert list(fits.status) == ["converged"] * 3
    assert fits[2].steps == fit.steps
    assert_allclose(fits.params["beta"], mle.fit_many(compute_probit_loglik, START, members).params["beta"], atol=1e-5)
    assert not separate_members
