"""The accelerator's schedule, run on whatever device JAX has, against the CPU's schedule."""

import contextlib
import warnings
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose, assert_array_equal

import mlejax as mle
from mlejax.core import backend, compilation
from mlejax.core.backend import Backend

START = {"beta": np.zeros(2)}
MAX_CALL_COUNT = 20
DEVICE = jax.local_devices()[0]


def compute_logit_loglik(p, d):
    eta = d["x"] @ p["beta"]
    return d["y"] * eta - jnp.logaddexp(0, eta)


def simulate_logit(*shape):
    rng = np.random.default_rng(1)
    x = np.stack([np.ones(shape), rng.normal(size=shape)], -1)
    return {"x": x, "y": 1.0 * (rng.logistic(size=shape) < x @ [0.3, 0.8]), "w": rng.integers(3, size=shape)}


def fit_with_failures():
    data = simulate_logit(70, 50)
    data["y"][1], data["x"][2, :, 1], data["y"][3, 4], data["x"][4, 4] = data["x"][1, :, 1] > 0, 1.0, np.nan, np.inf
    return mle.fit_many(compute_logit_loglik, START, data, cov="sandwich")


def fit_ragged_groups():
    groups = np.repeat(np.arange(4), [300, 60, 1000, 140])
    return mle.fit_many(compute_logit_loglik, START, simulate_logit(1500), by=groups, prob_weights="w", cov=mle.HAC(2))


def fit_with_member_bounds():
    def make_start(y):
        return {"mu": mle.bounded(y.min(), -np.inf, np.median(y)), "sigma": mle.positive(y.std())}

    y = simulate_logit(6, 31)["x"][..., 1]
    return mle.fit_many(lambda p, y: norm.logpdf(y, p["mu"], p["sigma"]), make_start, y)


def fit_medians():
    return mle.fit_many(lambda p, y: -abs(y - p), 0.0, simulate_logit(3, 21)["x"][..., 1])


def fit_with_step_limit():
    return mle.fit_many(compute_logit_loglik, START, simulate_logit(70, 50), cov="sandwich", max_steps=4)


def fit_long_data():
    data, clusters = simulate_logit(300_000), mle.Cluster(np.arange(300_000) % 99)
    data["y"][5] = np.nan
    return [mle.fit(compute_logit_loglik, START, data, freq_weights="w", missing="drop", cov=clusters)]


@contextlib.contextmanager
def use_schedule(is_accelerator, memory_limit=2**30):
    """Yield the number of kernel calls on each schedule, and the shapes of the host arrays that were transferred."""
    counts, call, put = Counter(), compilation.Kernel.__call__, jax.device_put
    cpu = backend.choose_backend(is_faster_on_cpu=True)

    def count_call(kernel, *arguments):
        counts["accelerator calls" if kernel.backend.is_accelerator else "cpu calls"] += 1
        return call(kernel, *arguments)

    def count_transfer(array, *arguments):
        counts[np.shape(array)] += isinstance(array, np.ndarray)
        return put(array, *arguments)

    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore", category=mle.FitWarning):
        patch.setattr(compilation.Kernel, "__call__", count_call)
        patch.setattr(jax, "device_put", count_transfer)
        with backend.use_backend(Backend(DEVICE, True, memory_limit) if is_accelerator else cpu):
            yield counts


@pytest.mark.parametrize(
    "run_fits",
    [
        fit_with_failures,
        fit_ragged_groups,
        fit_with_member_bounds,
        fit_medians,
        fit_with_step_limit,
        fit_long_data,
    ],
)
@pytest.mark.slow
def test_both_schedules_agree(run_fits):
    with use_schedule(is_accelerator=True) as counts:
        actual = list(run_fits())
    assert counts["accelerator calls"]
    with use_schedule(is_accelerator=False) as counts:
        expected = list(run_fits())
    assert not counts["accelerator calls"]
    for on_accelerator, on_cpu in zip(actual, expected, strict=True):
        assert on_accelerator.status == on_cpu.status
        assert_allclose(*(np.hstack(jax.tree.leaves(fit.params)) for fit in (on_accelerator, on_cpu)), 1e-6, 1e-6)
        assert_allclose(on_accelerator.cov, on_cpu.cov, rtol=2e-4, atol=1e-7)


@pytest.mark.slow
def test_batch_larger_than_memory_is_transferred_once_in_chunks():
    with use_schedule(is_accelerator=True, memory_limit=2**19) as counts:
        fits = mle.fit_many(compute_logit_loglik, START, simulate_logit(70, 50))
    chunks = {shape: count for shape, count in counts.items() if shape[1:] == (50, 2)}
    assert sum(chunks.values()) > 1 and sum(shape[0] * count for shape, count in chunks.items()) == 70
    assert_array_equal(fits.status, "converged")


def test_single_fit_larger_than_memory_is_streamed():
    with use_schedule(is_accelerator=True, memory_limit=2**25) as counts:
        (actual,) = fit_long_data()
    assert counts["accelerator calls"] and not counts[300_000, 2]
    assert_allclose(actual.se["beta"], fit_long_data()[0].se["beta"], rtol=1e-5)


@pytest.mark.parametrize("kind", ["rows", mle.Cluster(np.arange(400) % 40)])
@pytest.mark.slow
def test_bootstrap_on_the_accelerator_has_the_sandwich_spread(kind):
    fit = mle.fit(compute_logit_loglik, START, simulate_logit(400), cov="sandwich" if kind == "rows" else kind)
    with use_schedule(is_accelerator=True) as counts:
        replicates = fit.bootstrap(2000, kind=kind)
        estimates, errors = replicates.params["beta"], replicates.se["beta"]
    assert 0 < counts["accelerator calls"] <= MAX_CALL_COUNT
    assert_allclose(estimates.std(0), fit.se["beta"], rtol=0.1)
    assert_allclose(errors.mean(0), fit.se["beta"], rtol=0.1)
    assert_allclose(replicates[7].se["beta"], errors[7])


def test_batch_takes_few_calls_and_one_transfer_and_its_covariances_stay_on_the_device():
    data = simulate_logit(5000, 50)
    with use_schedule(is_accelerator=True):
        mle.fit_many(compute_logit_loglik, START, data, cov="sandwich")
    with use_schedule(is_accelerator=True) as counts:
        fits = mle.fit_many(compute_logit_loglik, START, data, cov="sandwich")
        errors = fits.se["beta"]
    assert counts["accelerator calls"] <= 3 and counts[5000, 50, 2] == counts[5000, 50] == 1
    assert "_record" not in vars(fits)
    assert_allclose(errors, np.diagonal(fits.cov, 0, 1, 2) ** 0.5)


def test_single_fit_takes_few_calls_and_one_transfer():
    data = simulate_logit(300_000)
    with use_schedule(is_accelerator=True):
        mle.fit(compute_logit_loglik, START, data)
    with use_schedule(is_accelerator=True) as counts:
        mle.fit(compute_logit_loglik, START, data)
    assert 0 < counts["accelerator calls"] <= MAX_CALL_COUNT and counts[300_000, 2] == 1


def test_small_fit_and_long_scan_run_on_the_cpu():
    def compute_smoothing_loglik(weight, y):
        return -((y - jax.lax.scan(lambda level, value: (level + weight * (value - level), level), 0.0, y)[1]) ** 2)

    with use_schedule(is_accelerator=True) as counts:
        mle.fit(compute_logit_loglik, START, simulate_logit(100))
        mle.fit(compute_smoothing_loglik, 0.5, simulate_logit(400_000)["x"][:, 1].cumsum())
    assert counts["cpu calls"] and not counts["accelerator calls"]
