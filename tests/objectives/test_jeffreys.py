"""`penalty="jeffreys"` against closed forms and a direct maximisation in SciPy."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm, poisson
from numpy.testing import assert_allclose
from scipy import optimize, special

import mlejax as mle

BINARY = mle.Outcome("y", support=[0, 1])
ROW_COUNT = 24
GROUP_DESIGN = np.column_stack([np.ones(ROW_COUNT), np.arange(ROW_COUNT) % 2])


def compute_logit_loglik(beta, d):
    eta = d["x"] @ beta
    return d["y"] * eta - jnp.logaddexp(0, eta)


def compute_normal_loglik(p, y):
    return norm.logpdf(y, p["mean"], p["sd"])


def fit_firth(y, x=GROUP_DESIGN, **options):
    return mle.fit(compute_logit_loglik, np.zeros(2), {"x": x, "y": y}, penalty="jeffreys", outcome=BINARY, **options)


def compute_two_group_estimates(y, weights=1.0):
    """Return the Firth estimates and errors of a saturated logit, which adds 1/2 to each cell of the table."""
    counts, successes = ((weights * values).reshape(-1, 2).sum(0) for values in (np.ones(len(y)), y))
    probabilities = (successes + 0.5) / (counts + 1)
    variances = 1 / (counts * probabilities * (1 - probabilities))
    return np.diff(special.logit(probabilities), prepend=0), np.sqrt(variances.cumsum())


@pytest.mark.parametrize("seed", range(4))
def test_separated_two_group_logit_adds_one_half_to_each_cell(seed):
    rng = np.random.default_rng(seed)
    y, weights = 1.0 * (rng.random(ROW_COUNT) < 0.4) * GROUP_DESIGN[:, 1], rng.integers(1, 4, ROW_COUNT)
    fit = fit_firth(y, freq_weights=weights)
    assert (fit.status, fit.cov_type) == ("converged", "expected")
    assert_allclose([fit.params, fit.se], compute_two_group_estimates(y, weights), rtol=1e-7)
    eta = GROUP_DESIGN @ fit.params
    assert_allclose(fit.loglik, weights @ (y * eta - np.logaddexp(0, eta)))


def test_profile_and_observed_errors_are_those_of_the_penalised_function():
    x = np.column_stack([np.ones(ROW_COUNT), np.linspace(-1, 2, ROW_COUNT)])
    y = 1.0 * (x[:, 1] > 0.3)

    def compute_objective(beta):
        eta = x @ beta
        information = (x.T * special.expit(eta) * special.expit(-eta)) @ x
        return (y * eta - np.logaddexp(0, eta)).sum() + np.linalg.slogdet(information)[1] / 2

    def compute_profile(slope):
        return -optimize.minimize_scalar(lambda intercept: -compute_objective([intercept, slope]), (-1, 0)).fun

    fit = fit_firth(y, x, cov="observed")
    steps = 1e-3 * np.eye(2)
    hessian = [
        [sum(a * b * compute_objective(fit.params + a * u + b * v) for a in (-1, 1) for b in (-1, 1)) for u in steps]
        for v in steps
    ]
    assert_allclose(fit.cov, np.linalg.inv(hessian) * -4e-6, rtol=1e-4)
    assert_allclose(compute_objective(fit.params) - compute_profile(fit.profile("theta[1]").low), 1.92073, rtol=1e-4)


def test_every_member_of_a_rare_event_batch_has_an_estimate():
    y = 1.0 * (np.random.default_rng(0).random((30, ROW_COUNT)) < 0.04)
    fits = mle.fit_many(
        compute_logit_loglik, np.zeros(2), {"y": y}, shared={"x": GROUP_DESIGN}, penalty="jeffreys", outcome=BINARY
    )
    assert set(fits.status) == {"converged"} and not y.any(1).all()
    assert_allclose(np.stack([fits.params, fits.se], 1), [*map(compute_two_group_estimates, y)], atol=1e-7)
    assert_allclose([fits[3].loglik, fits[3].aic], [(fit := fit_firth(y[3])).loglik, fit.aic])


def test_solve_gives_the_firth_estimate():
    y = GROUP_DESIGN[:, 1]
    result = mle.solve(
        compute_logit_loglik, np.zeros(2), {"x": GROUP_DESIGN, "y": y}, penalty="jeffreys", outcome=BINARY
    )
    assert_allclose([result.params, result.se], compute_two_group_estimates(y), rtol=1e-7)


def test_continuous_outcome_is_penalised_on_the_users_scale():
    y = np.random.default_rng(0).normal(50, 3, ROW_COUNT)
    start, outcome = {"mean": 0.0, "sd": mle.positive(1.0)}, mle.Outcome("y", support="real")
    fit = mle.fit(compute_normal_loglik, start, y, penalty="jeffreys", outcome=outcome)
    sd = np.sqrt(ROW_COUNT * y.var() / (ROW_COUNT + 2))  # the penalty is -2 log(sd)
    assert_allclose([fit.params["mean"], fit.params["sd"], fit.se["sd"]], [y.mean(), sd, sd / np.sqrt(2 * ROW_COUNT)])


def test_count_outcome_is_summed_and_its_support_is_checked():
    def fit_counts(support):
        outcome = mle.Outcome("y", support=support)
        return mle.fit(
            lambda rate, y: poisson.logpmf(y, rate), mle.bounded(9.0, 0.1, 99), y, penalty="jeffreys", outcome=outcome
        )

    y = np.arange(ROW_COUNT) * 3.0
    assert_allclose(fit_counts("count").params, (y.sum() - 0.5) / ROW_COUNT)
    with pytest.raises(mle.InputError, match="does not sum to 1"):
        fit_counts([0, 1])
    with pytest.raises(mle.InputError, match="needs the `support`"):
        fit_counts(None)


def test_singular_information_names_the_parameters():
    with pytest.raises(mle.InputError, match=r"singular in theta\[0\], theta\[1\]"):
        fit_firth(GROUP_DESIGN[:, 1], np.ones((ROW_COUNT, 2)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outcome": None}, "pass outcome="),
        ({"outcome": mle.Outcome("z", support=[0, 1])}, "'z' is not a column"),
        ({"penalty": "firth"}, "'jeffreys' or a function"),
        ({"extra_loglik": lambda beta, d: -beta[0]}, "cannot be combined"),
    ],
)
def test_invalid_options(options, message):
    options = {"penalty": "jeffreys", "outcome": BINARY} | options
    with pytest.raises(mle.InputError, match=message):
        mle.fit(compute_logit_loglik, np.zeros(2), {"x": GROUP_DESIGN, "y": GROUP_DESIGN[:, 1]}, **options)
