"""The units that the bootstrap resamples, each replicate's errors, and percentile intervals."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import mlejax as mle
from mlejax.inference import bootstrap

RNG = np.random.default_rng(0)
CLUSTER = np.repeat(np.arange(30), [1, 2, 3] * 10)
Y = RNG.normal(size=30)[CLUSTER] + RNG.normal(size=60)
WEIGHTS = RNG.uniform(1, 9, 60)


def compute_loglik(mean, y):
    return norm.logpdf(y, mean)


def draw_units(unit_count, reps):
    return np.array([np.random.default_rng([0, index]).integers(unit_count, size=unit_count) for index in range(reps)])


@pytest.mark.parametrize("max_tiled_size", [0, 2**24])
@pytest.mark.parametrize(("is_clustered", "is_weighted"), [(True, False), (True, True), (False, True)])
def test_replicates_follow_clusters_and_weights(monkeypatch, max_tiled_size, is_clustered, is_weighted):
    monkeypatch.setattr(bootstrap, "_MAX_TILED_ELEMENT_COUNT", max_tiled_size)
    cov, units = (mle.Cluster(CLUSTER), CLUSTER) if is_clustered else (None, np.arange(60))
    weights, unit_count = WEIGHTS if is_weighted else np.ones(60), units.max() + 1
    fits = mle.fit(compute_loglik, 0.0, Y, cov=cov, prob_weights=WEIGHTS if is_weighted else None).bootstrap(6)
    drawn = draw_units(unit_count, 6)
    totals, sizes = np.bincount(units, weights * Y)[drawn], np.bincount(units, weights)[drawn]
    means = totals.sum(1) / sizes.sum(1)
    errors = np.linalg.norm(totals - means[:, None] * sizes, axis=1) / sizes.sum(1)
    assert_allclose(fits.params, means, atol=1e-9)
    assert_allclose(fits.se, errors * (30 / 29 if is_clustered else 1) ** 0.5, rtol=1e-6)
    assert_allclose(fits.nobs, np.bincount(units)[drawn].sum(1))


def test_rows_of_a_clustered_fit_are_resampled_on_request():
    fits = mle.fit(compute_loglik, 0.0, Y, cov=mle.Cluster(CLUSTER)).bootstrap(6, kind="rows")
    resamples = Y[draw_units(60, 6)]
    assert_allclose([fits.params, fits.se], [resamples.mean(1), resamples.std(1) / 60**0.5], rtol=1e-6)


def test_parametric_replicates_have_clustered_errors():
    outcome = mle.Outcome("y", simulate=lambda key, mean, y: Y + jax.random.normal(key))
    fits = mle.fit(compute_loglik, 0.0, Y, cov=mle.Cluster(CLUSTER), outcome=outcome).bootstrap(3, kind="parametric")
    assert_allclose(fits.se, np.linalg.norm(np.bincount(CLUSTER, Y - Y.mean())) / 60 * (30 / 29) ** 0.5, rtol=1e-6)


@pytest.mark.parametrize(
    ("cov", "message"), [(mle.HAC(2), "HAC"), (mle.Cluster(CLUSTER, np.arange(60) % 30), "two-way")]
)
def test_dependence_that_cannot_be_resampled_is_refused(cov, message):
    with pytest.raises(mle.InputError, match=message):
        mle.fit(compute_loglik, 0.0, Y, cov=cov).bootstrap(3)


@pytest.mark.filterwarnings("ignore::mlejax.FitWarning")
def test_percentile_interval_is_refused_on_a_boundary():
    with pytest.raises(mle.InputError, match="boundary"):
        mle.fit(compute_loglik, mle.bounded(9.0, 5, np.inf), Y).confint(method="bootstrap")


@pytest.mark.filterwarnings("ignore::mlejax.FitWarning")
def test_percentile_interval_counts_failed_replicates():
    def fit_log_rate(event_count):
        return mle.fit(lambda p, y: y * p - jnp.exp(p), 0.0, 1.0 * (np.arange(60) < event_count))

    with pytest.raises(mle.InputError, match="replicates failed"):
        fit_log_rate(3).confint(method="bootstrap")
    event_counts = (draw_units(60, 999) < 6).sum(1)
    assert event_counts.min() == 0
    low, _ = fit_log_rate(6).confint(method="bootstrap")["theta"]
    assert_allclose(low, np.log(np.quantile(event_counts, 0.025) / 60), rtol=1e-6)
