"""`penalty=f` against ridge regression, and `extra_loglik=` against extended likelihoods, in closed form."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import mlejax as mle

ROW_COUNT, WEIGHT = 40, 7.0
EXTENDED_START = {"total": mle.positive(30.0), "mean": mle.positive(1.0)}


def compute_linear_loglik(beta, d):
    return -((d["y"] - d["x"] @ beta) ** 2) / 2


def compute_ridge_penalty(beta):
    return WEIGHT / 2 * beta @ beta


def compute_event_loglik(p, y):
    return jnp.log(p["total"] / p["mean"]) - y / p["mean"]


def simulate_regression(seed=0, shape=()):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(*shape, ROW_COUNT, 3))
    return {"x": x, "y": x @ [1.0, -2.0, 0.0] + rng.normal(size=(*shape, ROW_COUNT))}


def solve_ridge(x, y, weights=1.0, penalty_weight=WEIGHT):
    """Return the ridge estimate and (A+P)⁻¹."""
    inverse = np.linalg.inv((x.T * weights) @ x + penalty_weight * np.eye(3))
    return inverse @ (x.T * weights) @ y, inverse


def fit_ridge(data, **options):
    return mle.fit(compute_linear_loglik, np.zeros(3), data, penalty=compute_ridge_penalty, **options)


@pytest.mark.parametrize("seed", range(3))
def test_ridge_estimates_errors_and_information_criteria(seed):
    data = simulate_regression(seed)
    fit, x, (beta, inverse) = fit_ridge(data), data["x"], solve_ridge(**data)
    residuals, parameter_count = data["y"] - x @ beta, np.trace(inverse @ x.T @ x)
    assert_allclose(fit.params, beta)
    assert_allclose(fit.cov, inverse)
    assert_allclose(fit.with_cov("sandwich").cov, inverse @ (x.T * residuals**2) @ x @ inverse)
    deviance = residuals @ residuals
    expected = [-deviance / 2, deviance + 2 * parameter_count, deviance + np.log(ROW_COUNT) * parameter_count]
    assert_allclose([fit.loglik, fit.aic, fit.bic], expected)
    assert_allclose(fit.profile("theta[0]").high, beta[0] + stats.norm.ppf(0.975) * inverse[0, 0] ** 0.5, rtol=1e-5)


@pytest.mark.parametrize("option", ["freq_weights", "prob_weights"])
def test_weights_multiply_the_contributions_but_not_the_penalty(option):
    data, weights = simulate_regression(), 1.0 + np.arange(ROW_COUNT) % 5
    assert_allclose(fit_ridge(data, **{option: weights}).params, solve_ridge(**data, weights=weights)[0])


def test_effective_parameter_count_is_on_the_users_scale():
    data = simulate_regression()
    data["y"] = data["x"] @ [1.0, 2.0, 3.0]
    constrained = mle.fit(compute_linear_loglik, mle.positive(np.ones(3)), data, penalty=compute_ridge_penalty)
    expected = np.trace(solve_ridge(**data)[1] @ data["x"].T @ data["x"])
    assert_allclose(constrained.aic / 2 + constrained.loglik, expected, rtol=1e-6)


def test_lasso_penalty_is_nonsmooth():
    data = simulate_regression()
    data["x"] = np.linalg.qr(data["x"])[0]
    with pytest.warns(mle.FitWarning, match=r"kink in theta\[2\]"):
        fit = mle.fit(compute_linear_loglik, np.zeros(3), data, penalty=lambda beta: 2.5 * abs(beta).sum())
    unpenalised = data["x"].T @ data["y"]
    assert fit.status == "nonsmooth"
    assert_allclose(fit.params, np.sign(unpenalised) * np.maximum(abs(unpenalised) - 2.5, 0), atol=1e-5)


def test_penalised_batch_and_bootstrap_keep_the_penalty():
    data = simulate_regression(shape=(4,))
    fits = mle.fit_many(compute_linear_loglik, np.zeros(3), data, penalty=compute_ridge_penalty)
    estimates, inverses = zip(*map(solve_ridge, data["x"], data["y"]), strict=True)
    assert_allclose(fits.params, estimates)
    assert_allclose(fits.cov, inverses)
    assert_allclose(fits.loglik, -((data["y"] - np.matvec(data["x"], fits.params)) ** 2).sum(1) / 2)
    # Every resample of identical rows is the sample itself.
    constant = {"x": np.ones((ROW_COUNT, 3)), "y": np.ones(ROW_COUNT)}
    assert_allclose(fit_ridge(constant).bootstrap(2).params, [solve_ridge(**constant)[0]] * 2)


def test_gradient_in_the_penalty_weight():
    data = simulate_regression()

    def compute_estimate(weight):
        return mle.solve(compute_linear_loglik, np.zeros(3), data, penalty=lambda b: weight / 2 * b @ b).params[0]

    beta, inverse = solve_ridge(**data)
    assert_allclose(jax.value_and_grad(compute_estimate)(WEIGHT), [beta[0], -(inverse @ beta)[0]])


def test_extended_likelihood_counts_in_tests_but_has_no_robust_errors():
    y = np.random.default_rng(0).exponential(2, ROW_COUNT)
    full, restricted = (
        mle.fit(compute_event_loglik, EXTENDED_START | leaves, y, extra_loglik=lambda p, y: -p["total"])
        for leaves in ({}, {"total": mle.fixed(30.0)})
    )
    assert_allclose([full.params["total"], full.se["total"] ** 2, full.nobs], ROW_COUNT)
    assert_allclose(full.aic, 4 - 2 * ROW_COUNT * (np.log(ROW_COUNT / y.mean()) - 2))
    assert_allclose(mle.lr_test(restricted, full).statistic, 2 * (ROW_COUNT * np.log(ROW_COUNT / 30) - ROW_COUNT + 30))
    assert_allclose(mle.score_test(restricted, EXTENDED_START).statistic, (ROW_COUNT - 30) ** 2 / ROW_COUNT)
    shifted = mle.fit(compute_event_loglik, restricted.start, y, extra_loglik=lambda p, y: -p["total"] - 5)
    with pytest.raises(mle.InputError, match="different constants"):
        mle.lr_test(shifted, full)
    assert "sandwich" not in str(full.summary())
    for call in (lambda: full.with_cov("sandwich"), full.bootstrap, full.information_test, lambda: full.scores):
        with pytest.raises(mle.InputError, match="belongs to no observation"):
            call()


def test_extended_likelihood_with_an_endpoint_is_nonsmooth():
    def compute_loglik(p, y):
        return jnp.where(y < p["mean"] * 2, jnp.log(p["total"] / p["mean"] / 2), -jnp.inf)

    y = np.random.default_rng(0).uniform(0, 1.5, ROW_COUNT)
    with pytest.warns(mle.FitWarning, match="edge of the support"):
        fit = mle.fit(compute_loglik, EXTENDED_START, y, extra_loglik=lambda p, y: -p["total"])
    assert_allclose([fit.params["mean"] * 2, fit.params["total"]], [y.max(), ROW_COUNT], rtol=1e-4)


def test_extra_term_reads_the_data_of_each_member():
    samples = [np.random.default_rng(count).exponential(2, count) for count in (20, 31, 20)]
    samples[2][3] = np.nan
    with pytest.warns(mle.FitWarning, match="1 of 3"):
        fits = mle.fit_many(
            compute_event_loglik,
            EXTENDED_START,
            samples,
            missing="drop",
            extra_loglik=lambda p, y: -p["total"] * y.mean(),
        )
    assert_allclose(fits.params["total"][:2], [len(y) / y.mean() for y in samples[:2]], rtol=1e-6)
    assert fits.status[2] == "invalid"


def test_extra_term_that_reads_a_dropped_row_is_refused():
    data = simulate_regression(shape=(2,))
    data["y"][1, 0] = np.nan
    options = {"missing": "drop", "extra_loglik": lambda beta, d: -(d["x"] @ beta).mean()}
    with pytest.raises(mle.InputError, match="reads every row of 'x'"):
        mle.fit(compute_linear_loglik, np.zeros(3), {name: values[1] for name, values in data.items()}, **options)
    with pytest.warns(mle.FitWarning, match="reads every row of 'x'"):
        assert list(mle.fit_many(compute_linear_loglik, np.zeros(3), data, **options).succeeded) == [True, False]


def test_penalised_result_refuses_invalid_inference_and_loads_unchanged(tmp_path):
    fit = fit_ridge(simulate_regression())
    calls = [
        lambda: mle.lr_test(fit, fit),
        lambda: mle.score_test(fit, np.zeros(3)),
        lambda: fit.with_cov("opg"),
        fit.information_test,
    ]
    for call in calls:
        with pytest.raises(mle.InputError, match="penalised log-likelihood"):
            call()
    fit.save(tmp_path / "fit")
    assert str(mle.load(tmp_path / "fit").summary()) == str(fit.summary())
    assert "Penalised maximum likelihood" in str(fit.summary())


@pytest.mark.parametrize(
    ("penalty", "message"),
    [(lambda beta: beta**2, "must return a scalar"), (jnp.linalg.norm, "a derivative of penalty is not finite")],
)
def test_invalid_penalty(penalty, message):
    with pytest.raises(mle.InputError, match=message):
        mle.fit(compute_linear_loglik, np.zeros(3), simulate_regression(), penalty=penalty)
