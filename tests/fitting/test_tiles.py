"""Large batches, which run the compiled engine on the CPU, against statsmodels and closed forms."""

import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from jax.scipy.stats import norm
from numpy.testing import assert_allclose, assert_array_equal

import mlejax as mle
from mlejax.fitting import tiles


@pytest.fixture(autouse=True)
def compiled_calls(monkeypatch):
    calls, run_compiled = [], tiles._run_compiled
    monkeypatch.setattr(tiles, "_run_compiled", lambda *arguments: calls.append(1) or run_compiled(*arguments))
    yield
    assert calls


def compute_poisson_loglik(p, d):
    eta = d["x"] @ p
    return d["y"] * eta - jnp.exp(eta)


@pytest.mark.parametrize("is_shared", [False, True])
def test_poisson_batch_matches_statsmodels_and_keeps_its_failures_separate(is_shared):
    rng = np.random.default_rng(0)
    x = np.dstack([np.ones((20_000, 60)), rng.normal(size=(20_000, 60))])
    x = np.broadcast_to(x[0], x.shape) if is_shared else x
    y = rng.poisson(np.exp(0.5 + 0.3 * x[..., 1]))
    y[5] = 0
    data, shared = ({"y": y}, {"x": x[0]}) if is_shared else ({"x": x, "y": y}, None)
    with pytest.warns(mle.FitWarning, match="1 of 20,000"):
        fits = mle.fit_many(compute_poisson_loglik, np.zeros(2), data, shared=shared, cov="sandwich")
    assert_array_equal(np.flatnonzero(fits.status != "converged"), [5])
    for member in 0, 4, 6, 9_999, 19_999:
        expected = sm.Poisson(y[member], x[member]).fit(disp=0, cov_type="HC0", tol=1e-12)
        assert_allclose(fits.params[member], expected.params, rtol=1e-7)
        assert_allclose(fits.se[member], expected.bse, rtol=1e-5)


def test_ragged_groups_match_their_means_and_deviations():
    rng = np.random.default_rng(1)
    groups = np.repeat(np.arange(4000), rng.integers(20, 500, 4000))
    y, sizes = rng.normal(5, 3, len(groups)), np.bincount(groups)
    start = {"mean": 0.0, "sd": mle.positive(1.0)}
    fits = mle.fit_many(lambda p, y: norm.logpdf(y, p["mean"], p["sd"]), start, y, by=groups)
    means = np.bincount(groups, y) / sizes
    assert_allclose(fits.params["mean"], means, rtol=1e-8)
    assert_allclose(fits.se["mean"], np.sqrt(np.bincount(groups, (y - means[groups]) ** 2)) / sizes, rtol=1e-5)
