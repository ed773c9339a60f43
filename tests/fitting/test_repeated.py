"""A small model's compiled loop, against the same fit in the host loop."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import mlejax as mle
from mlejax.core.compilation import Kernel
from mlejax.fitting import repeated


def fit_in_both_loops(monkeypatch, *arguments, **options):
    """Return the fit from the host loop, the one from the compiled loop, and the latter's number of kernel calls."""
    monkeypatch.setattr(repeated, "HOST_FIT_COUNT", np.inf)
    on_host, calls, call = mle.fit(*arguments, errors="return", **options), [], Kernel.__call__
    monkeypatch.setattr(repeated, "HOST_FIT_COUNT", 0)
    mle.fit(*arguments, errors="return", **options)
    monkeypatch.setattr(Kernel, "__call__", lambda *arguments: calls.append(1) or call(*arguments))
    return on_host, mle.fit(*arguments, errors="return", **options), len(calls)


def compute_normal_loglik(p, y):
    return norm.logpdf(y, p["mu"], p["sigma"])


@pytest.mark.parametrize(("row_count", "mean", "max_steps"), [(300, 1, None), (900, 50, None), (300, 50, 3)])
def test_compiled_loop_takes_the_same_steps(row_count, mean, max_steps, monkeypatch):
    y, start = np.random.default_rng(0).normal(mean, 2, row_count), {"mu": 0.0, "sigma": mle.positive(1.0)}
    expected, actual, call_count = fit_in_both_loops(monkeypatch, compute_normal_loglik, start, y, max_steps=max_steps)
    assert (actual.status, actual.steps) == (expected.status, expected.steps)
    assert_allclose(actual.history.loglik, expected.history.loglik, rtol=1e-10)
    if max_steps is None:
        assert call_count <= 5 < actual.steps + 1  # the loop, and the values that confirm a long run's maximum
        assert_allclose([actual.params["mu"], actual.params["sigma"]], [y.mean(), y.std()], rtol=1e-9)
        assert_allclose(actual.se["mu"], y.std() / row_count**0.5, rtol=1e-5)


@pytest.mark.slow
def test_compiled_loop_keeps_bounds(monkeypatch):
    y, start = np.random.default_rng(0).normal(1, 2, 300), {"mu": mle.bounded(-1.0, -2, 0), "sigma": mle.positive(1.0)}
    with pytest.warns(mle.FitWarning, match="edge"):
        _, fit, call_count = fit_in_both_loops(monkeypatch, compute_normal_loglik, start, y)
    assert (fit.status, fit.params["mu"], call_count) == ("boundary", 0, 1)
    assert_allclose(fit.params["sigma"], np.mean(y**2) ** 0.5)


@pytest.mark.slow
def test_fit_that_needs_forward_mode_returns_to_the_host_loop(monkeypatch):
    def compute_loglik(p, y):
        return -(jnp.where(y > 0, jnp.sqrt(p * y) - 1, p * y) ** 2)

    y = np.array([4.0, 4.0, -1e-9])
    _, fit, call_count = fit_in_both_loops(monkeypatch, compute_loglik, 1.0, y)
    assert call_count > fit.steps
    assert_allclose(fit.params, 0.25)
