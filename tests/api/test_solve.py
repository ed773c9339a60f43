import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from jax.scipy.stats import norm
from numpy.testing import assert_allclose, assert_array_equal

import mlejax as mle

START = {"sigma": mle.positive(1.0), "mu": 0.0}
Y = np.random.default_rng(0).normal(1, 2, 12)
X = sm.add_constant(np.random.default_rng(1).normal(size=80))
CHOSEN = 1.0 * (np.random.default_rng(2).logistic(size=80) < X @ [0.3, 0.8])


def normal_loglik(p, y):
    return norm.logpdf(y, p["mu"], p["sigma"])


def logit_loglik(p, d):
    return d["y"] * (d["x"] @ p) - jnp.logaddexp(0, d["x"] @ p)


def test_under_jit_vmap_and_scan():
    ys = np.array([Y, 3 * Y + 1, Y**2])

    def solve(y):
        return mle.solve(normal_loglik, lambda y: START | {"mu": y[0]}, y)

    for solve_estimate in (jax.jit(jax.vmap(solve))(ys), jax.lax.scan(lambda _, y: (None, solve(y)), None, ys)[1]):
        assert solve_estimate.converged.all()
        assert_allclose([solve_estimate.params["mu"], solve_estimate.params["sigma"]], [ys.mean(1), ys.std(1)])
        assert_allclose(solve_estimate.cov["sigma"]["sigma"], ys.var(1) / 24)
        assert_allclose(solve_estimate.loglik, -6 * (np.log(2 * np.pi * ys.var(1)) + 1))


@pytest.mark.parametrize("cov", ["observed", "opg", "sandwich", "hc1"])
@pytest.mark.slow
def test_each_covariance(cov):
    reference = sm.Logit(CHOSEN, X).fit(disp=0)
    inverse, scores = reference.cov_params(), reference.model.score_obs(reference.params)
    sandwich = inverse @ scores.T @ scores @ inverse
    expected = {"observed": inverse, "opg": np.linalg.inv(scores.T @ scores), "sandwich": sandwich}
    solve_estimate = mle.solve(logit_loglik, np.zeros(2), {"x": X, "y": CHOSEN}, cov=cov)
    assert_allclose(solve_estimate.cov, expected.get(cov, sandwich * 80 / 78), rtol=1e-7)


def test_first_and_second_derivatives_in_the_data():
    def solve_estimate(y):
        result = mle.solve(normal_loglik, START, y)
        return jnp.array([result.params["sigma"], result.se["mu"], result.loglik])

    def compute_closed_form(y):
        return jnp.array([y.std(), y.std() / 12**0.5, -6 * jnp.log(y.var())])

    def compute_derivatives(f):
        return jax.jit(lambda y: jax.jvp(jax.jacrev(f), (y,), (np.sin(Y),)))(Y)

    assert_allclose(compute_derivatives(solve_estimate), compute_derivatives(compute_closed_form), atol=1e-8)


def test_first_and_second_derivatives_in_the_closure():
    def solve_ridge(penalty):
        return mle.solve(lambda p, y: -((y - p) ** 2) - penalty * p**2, 0.0, Y).params

    assert_allclose(jax.jit(jax.value_and_grad(jax.grad(solve_ridge)))(2.0), [-Y.mean() / 9, 2 * Y.mean() / 27])


@pytest.mark.slow
def test_an_estimate_on_a_bound_follows_the_bound_and_one_fixed_follows_its_value():
    def solve_bounded(high):
        result = mle.solve(normal_loglik, START | {"mu": mle.bounded(-5.0, -np.inf, high)}, Y)
        return jnp.array([result.params["mu"], result.params["sigma"]]), result

    jacobian = jax.jit(jax.jacrev(solve_bounded, has_aux=True))
    slopes, result = jacobian(0.0)
    assert_allclose(slopes, [1, -Y.mean() / np.mean(Y**2) ** 0.5])
    assert result.converged and np.isnan(result.se["mu"])
    assert_allclose(result.se["sigma"], (np.mean(Y**2) / 24) ** 0.5)
    assert_allclose(jacobian(9.0)[0], 0, atol=1e-12)
    fixed = jax.grad(lambda mu: mle.solve(normal_loglik, START | {"mu": mle.fixed(mu)}, Y).params["sigma"])
    assert_allclose(fixed(0.0), slopes[1])


def test_failure_gives_nan_for_that_member_only():
    x, y = np.array([X] * 4), np.array([CHOSEN] * 4)
    y[1], x[2, :, 1], y[3, 7] = X[:, 1] > 0, 1.0, np.nan

    def solve_slope(x, y):
        result = mle.solve(logit_loglik, np.zeros(2), {"x": x, "y": y})
        return result.params[1], result

    gradients, solve_estimate = jax.jit(jax.vmap(jax.grad(solve_slope, has_aux=True)))(x, y)
    assert_array_equal(solve_estimate.converged, [True, False, False, False])
    for values in (solve_estimate.params, solve_estimate.se, solve_estimate.cov, solve_estimate.loglik, gradients):
        assert np.isfinite(values[0]).all() and np.isnan(values[1:]).all()


@pytest.mark.parametrize(
    ("loglik", "start"),
    [
        (lambda p, y: -abs(y[:11] - p), 0.0),
        (lambda p, y: (y - p) ** 2, Y.mean()),
        (lambda p, y: -((y - p[jnp.arange(12) % 3]) ** 2), np.zeros(2)),
        (lambda p, y: -((y + 9 + p) ** 2), mle.positive(1.0)),
    ],
    ids=["kink", "minimum", "index", "open edge"],
)
@pytest.mark.slow
def test_only_a_strict_smooth_maximum_converges(loglik, start):
    solve_estimate = mle.solve(loglik, start, Y)
    assert not solve_estimate.converged and np.isnan(solve_estimate.params).all()


def test_a_covariance_that_solve_lacks():
    with pytest.raises(mle.InputError, match="hc1"):
        mle.solve(normal_loglik, START, Y, cov=mle.HAC())


@pytest.mark.parametrize("transform", [jax.jit, jax.jacfwd])
@pytest.mark.parametrize("entry", [mle.fit, mle.fit_many])
def test_other_entries_point_to_solve(entry, transform):
    with pytest.raises(mle.InputError, match=r"mle\.solve"):
        transform(lambda y: entry(lambda p, y: -((y - p) ** 2).ravel(), 0.0, y).params)(np.arange(6.0).reshape(2, 3))


def test_weak_maximum_is_distinguished_from_a_limit_at_infinity():
    def lomax_loglik(p, y):
        return -p[0] - (jnp.exp(p[1]) + 1) * jnp.log(1 + y / jnp.exp(p.sum()))

    samples = np.random.default_rng(0).exponential(size=(80, 200))
    excess = samples.var(1) / samples.mean(1) ** 2 - 1  # the maximum is finite where this is positive
    converged = jax.lax.map(lambda y: mle.solve(lomax_loglik, np.zeros(2), y).converged, samples)
    assert ((converged == (excess > 0)) | (abs(excess) < 0.005)).all()
