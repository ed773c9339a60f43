import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import mlejax as mle
from mlejax.fitting import scheduler, simulation

START = {"mu": 0.0, "sigma": mle.positive(1.0)}
TRUTH = {"mu": 1.0, "sigma": 2.0}
Y = np.random.default_rng(0).normal(1, 2, 60)
OUTCOME = mle.Outcome("y", simulate=lambda key, p, d: p["mu"] + p["sigma"] * jax.random.normal(key, d["y"].shape))


def compute_normal_loglik(p, d):
    return norm.logpdf(d["y"], p["mu"], p["sigma"])


def draw_indices(count, reps, seed=0):
    """The positions that each replicate draws."""
    return np.array([np.random.default_rng([seed, i]).integers(count, size=count) for i in range(reps)])


def call_without_warnings(f, *arguments, **options):
    with warnings.catch_warnings(action="ignore", category=mle.FitWarning):
        return f(*arguments, **options)


@pytest.mark.parametrize("n", [60, 5000])
def test_each_replicate_is_the_fit_to_its_resample(n):
    y = np.random.default_rng(0).normal(size=n)
    fits, resamples = mle.fit(compute_normal_loglik, START, {"y": y}).bootstrap(20, seed=3), y[draw_indices(n, 20, 3)]
    assert_allclose(fits.params["mu"], resamples.mean(1), atol=1e-8)
    assert_allclose(fits.se["mu"], resamples.std(1) / n**0.5, rtol=1e-4)
    assert_array_equal(fits.nobs, n)
    with pytest.raises(mle.InputError, match="replicate"):
        _ = fits[0].scores


@pytest.mark.parametrize("cluster_size", [1, 50])
def test_replicates_of_a_long_design_are_least_squares_fits(cluster_size):
    rng, n = np.random.default_rng(2), 2300
    x, y, unit_count = rng.normal(size=(n, 9)), rng.normal(size=n), n // cluster_size
    cov = mle.Cluster(np.arange(n) // cluster_size) if cluster_size > 1 else "sandwich"
    fit = mle.fit(lambda p, d: -((d["y"] - d["x"] @ p) ** 2) / 2, np.zeros(9), {"x": x, "y": y}, cov=cov)
    fits = fit.bootstrap(3)
    for units, estimate, errors in zip(draw_indices(unit_count, 3), fits.params, fits.se, strict=True):
        rows = (units[:, None] * cluster_size + np.arange(cluster_size)).ravel()
        inverse = np.linalg.pinv(x[rows])
        influence = (inverse * (y[rows] - x[rows] @ inverse @ y[rows])).reshape(9, unit_count, -1).sum(2)
        correction = unit_count / (unit_count - 1) if cluster_size > 1 else 1
        assert_allclose(estimate, inverse @ y[rows], atol=1e-10)
        assert_allclose(errors**2, correction * (influence**2).sum(1), rtol=1e-7)


def test_dropped_rows_are_never_drawn_and_sampling_weights_go_with_their_rows():
    w = np.random.default_rng(1).uniform(1, 9, 60)
    data = {"y": np.r_[np.nan, Y, np.inf], "w": np.r_[1, w, 0]}
    fits, rows = (
        mle.fit(compute_normal_loglik, START, data, prob_weights="w", missing="drop").bootstrap(20),
        draw_indices(60, 20),
    )
    assert_allclose(fits.params["mu"], np.average(Y[rows], 1, w[rows]))


def test_frequency_weights_are_resampled_as_repeated_rows():
    fit = mle.fit(compute_normal_loglik, START, {"y": Y}, freq_weights=np.arange(60) % 9)
    fits = fit.bootstrap()
    assert_array_equal(fits.nobs, fit.nobs)
    assert_allclose(fits.params["mu"].std(), np.repeat(Y, np.arange(60) % 9).std() / fit.nobs**0.5, rtol=0.08)


def test_clusters_and_the_interval_that_follows_the_covariance():
    fit = mle.fit(compute_normal_loglik, START, pd.DataFrame({"y": Y, "pair": [f"{i // 2:02}" for i in range(60)]}))
    means = Y.reshape(30, 2).mean(1)[draw_indices(30, 999)].mean(1)
    assert_allclose(fit.bootstrap(20, kind=mle.Cluster("pair")).params["mu"], means[:20])
    clustered = fit.with_cov(mle.Cluster("pair"))
    assert_allclose(clustered.confint(0.9, "bootstrap")["mu"], np.quantile(means, [0.05, 0.95]))
    assert_allclose(fit.confint(0.9, "bootstrap")["mu"], np.quantile(Y[draw_indices(60, 999)].mean(1), [0.05, 0.95]))


@pytest.mark.parametrize("leaf", [mle.positive(1.0), mle.bounded(1.0, 0, np.inf), mle.interval(1.0, 0, 9)])
def test_replicates_leave_the_boundary_of_the_estimate(leaf):
    y = Y - Y.mean() - 0.05
    fit = call_without_warnings(
        mle.fit, compute_normal_loglik, {"mu": leaf, "sigma": mle.fixed(2.0)}, {"y": y}, outcome=OUTCOME
    )
    with pytest.warns(mle.FitWarning, match="boundary") as caught:
        fits = fit.bootstrap(40)
    assert [w.filename for w in caught] == [__file__]
    means = y[draw_indices(60, 40)].mean(1)
    assert_allclose(fits.params["mu"], np.maximum(means, 0), atol=1e-6)
    assert_array_equal(fits.status, np.where(means > 0, "converged", "boundary"))
    parametric = call_without_warnings(fit.bootstrap, 200, kind="parametric")
    assert parametric.succeeded.all()
    assert 0.38 < (parametric.status == "boundary").mean() < 0.62


def test_a_median_and_the_end_of_a_uniform():
    y, rows = Y[:21], draw_indices(21, 12)
    median = call_without_warnings(mle.fit, lambda p, y: -abs(y - p), 0.0, y)
    assert_allclose(call_without_warnings(median.bootstrap, 12).params, np.median(y[rows], 1), atol=1e-5)
    end = call_without_warnings(
        mle.fit, lambda p, y: jnp.where(y <= p, -jnp.log(p), -jnp.inf), mle.positive(20.0), abs(y)
    )
    assert_allclose(call_without_warnings(end.bootstrap, 12).params, abs(y)[rows].max(1), rtol=1e-5)


def test_a_row_that_is_not_drawn_does_not_limit_the_support():
    def compute_shifted_loglik(p, y):
        return norm.logpdf(jnp.log(y - p), 0, 0.3) - jnp.log(y - p)

    y = np.r_[1.0, 2 + np.random.default_rng(0).lognormal(0, 0.3, 19)]
    expected = [mle.fit(compute_shifted_loglik, 0.0, y[rows]).params for rows in draw_indices(20, 10)]
    assert max(expected) > 1
    assert_allclose(mle.fit(compute_shifted_loglik, 0.0, y).bootstrap(10).params, expected, rtol=1e-6)


def test_failed_replicates_are_counted():
    y = np.r_[1.0, np.zeros(9)]
    with pytest.warns(mle.FitWarning, match="of 30 replicates failed"):
        fits = mle.fit(lambda p, y: y * p - jnp.logaddexp(0, p), 0.0, y).bootstrap(30)
    assert_array_equal(fits.status == "diverged", y[draw_indices(10, 30)].sum(1) == 0)


def test_the_parametric_bootstrap_has_the_exact_distribution():
    frame = pd.DataFrame({"y": np.r_[Y, np.nan], "note": "text"})
    fits = mle.fit(compute_normal_loglik, START, frame, outcome=OUTCOME, missing="drop").bootstrap(
        500, kind="parametric"
    )
    assert stats.kstest(fits.params["mu"], stats.norm(Y.mean(), Y.std() / 60**0.5).cdf).pvalue > 0.01
    assert stats.kstest(60 * fits.params["sigma"] ** 2 / Y.var(), stats.chi2(59).cdf).pvalue > 0.01
    assert_allclose(fits[7].hessian[0, 0], -60 / fits.params["sigma"][7] ** 2)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"kind": "wild"}, "Unknown"),
        ({"kind": "parametric"}, "simulate"),
        ({"reps": 0}, "reps"),
        ({"seed": -1}, "seed"),
    ],
)
def test_invalid_options_are_refused(options, text):
    with pytest.raises(mle.InputError, match=text):
        mle.fit(compute_normal_loglik, START, {"y": Y}).bootstrap(**options)


def simulate_in_jax(key):
    return {"y": 1 + 2 * jax.random.normal(key, (10,))}


def simulate_in_numpy(key):
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    return pd.DataFrame({"y": rng.normal(1, 2, 10)})


def simulate_with_state(key, rng=np.random.default_rng(0)):  # noqa: B008
    return {"y": rng.normal(1, 2, 10)}


@pytest.mark.parametrize("simulate", [simulate_in_jax, simulate_in_numpy, simulate_with_state])
def test_a_study_of_a_small_normal_sample(simulate):
    study = mle.monte_carlo(simulate, compute_normal_loglik, START, truth=TRUTH, reps=1000)
    mean_sigma = 2 * stats.chi(9).mean() / 10**0.5
    assert_allclose(study.bias["sigma"], mean_sigma - 2, atol=0.05)
    assert_allclose([study.sd["mu"], study.mean_se["mu"]], np.array([2, mean_sigma]) / 10**0.5, rtol=0.07)
    assert_allclose(study.coverage["mu"], 2 * stats.t(9).cdf(1.96 * 0.9**0.5) - 1, atol=0.03)


@pytest.mark.parametrize("simulate", [simulate_in_jax, simulate_in_numpy])
def test_plain_values_and_cluster_ids_serve_every_replicate(simulate):
    def compute_repeated_loglik(p, d):
        return sum(compute_normal_loglik(p, d) for _ in range(d["copies"]))

    def simulate_with_copies(key):
        return {**simulate(key), "copies": 2}

    study = call_without_warnings(
        mle.monte_carlo,
        simulate_with_copies,
        compute_repeated_loglik,
        START,
        truth=TRUTH,
        reps=3,
        cov=mle.Cluster(range(10)),
    )
    assert_allclose(study.fits.se["mu"], study.fits.params["sigma"] / 3, rtol=1e-4)


def test_a_replicate_of_a_study_is_simulated_again_for_inference():
    fits = mle.monte_carlo(simulate_in_jax, compute_normal_loglik, START, truth=TRUTH, reps=3, cov=mle.HAC(0)).fits
    assert_allclose((fits[2].scores[:, 0] ** 2).sum(), fits.se["mu"][2] ** -2, rtol=1e-4)
    with pytest.raises(mle.InputError, match="changed"):
        _ = mle.monte_carlo(simulate_with_state, compute_normal_loglik, START, truth=TRUTH, reps=3).fits[2].scores


def test_equal_seeds_give_equal_results_for_any_chunk_size(monkeypatch):
    fit = mle.fit(compute_normal_loglik, START, {"y": Y}, outcome=OUTCOME)

    def compute_results(seed):
        study = mle.monte_carlo(simulate_in_jax, compute_normal_loglik, START, truth=TRUTH, reps=30, seed=seed)
        return [f.params["sigma"] for f in (fit.bootstrap(30, seed), fit.bootstrap(30, seed, "parametric"), study.fits)]

    expected, other = compute_results(5), compute_results(6)
    monkeypatch.setattr(scheduler, "choose_tile_capacity", lambda *_: 4)
    monkeypatch.setattr(scheduler, "CORE_COUNT", 3)
    monkeypatch.setattr(simulation, "_DRAW_BYTES", 1000)
    monkeypatch.setattr(simulation, "_BATCH_BYTES", 1000)
    assert_array_equal(compute_results(5), expected)
    assert not np.isin(other, expected).any()
