"""Members of different lengths whose rows interact share one padded program, and get the answers of `fit`."""

import math
from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy.special import logsumexp
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import mlejax as mle
from mlejax.fitting.batch_call import FitOptions, read_batch_call
from mlejax.problem.batches import trace_batches

START = {"a": 0.3, "sigma": mle.positive(1.0)}


def simulate_samples(lengths):
    rng = np.random.default_rng(0)
    return [{"y": rng.normal(1, 2, length)} for length in lengths]


def trace_samples(loglik, lengths):
    call = read_batch_call(loglik, START, simulate_samples(lengths), None, None, FitOptions())
    return [batch for group in call.members.shape_groups for batch in trace_batches(call.spec, group)]


@contextmanager
def record_compilations():
    events = []

    def record_event(name, duration, **_):
        if name.endswith("jaxpr_to_mlir_module_duration"):
            events.append(name)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)


def compute_extended_loglik(p, d):
    densities = p["total"] * norm.pdf(d["y"], p["a"], p["sigma"])
    return jnp.sum(jnp.log(densities)) - p["total"] - math.lgamma(len(d["y"]) + 1)


def compute_filter_loglik(p, d):
    """A local level with a fixed gain, which starts from the mean and is conditional on the first row."""

    def update(level, y):
        return level + p["a"] * (y - level), norm.logpdf(y, level, p["sigma"])

    return lax.scan(update, d["y"].mean(), d["y"][1:])[1]


def test_extended_likelihoods_of_many_lengths_compile_a_few_times():
    lengths = np.arange(20, 80, 5)
    samples = simulate_samples(lengths)
    with record_compilations() as events:
        fits = mle.fit_many(compute_extended_loglik, START | {"total": mle.positive(30.0)}, samples)
    assert 0 < len(events) <= 4
    mean, sd = np.transpose([(sample["y"].mean(), sample["y"].std()) for sample in samples])
    assert_allclose([fits.params["total"], fits.params["a"], fits.params["sigma"]], [lengths, mean, sd], rtol=1e-5)
    assert_allclose([fits.se["total"], fits.se["a"]], [lengths**0.5, sd / lengths**0.5], rtol=1e-5)
    expected = [n * math.log(n) - n - math.lgamma(n + 1) for n in lengths] - lengths * np.log(
        2 * np.pi * np.e * sd**2
    ) / 2
    assert_allclose(fits.loglik, expected, rtol=1e-9)
    assert np.isnan(fits.nobs).all()


def test_padded_scans_match_fit_and_report_missing_values_by_row():
    samples = [{"y": sample["y"].cumsum()} for sample in simulate_samples([40, 25, 33, 31])]
    samples[2]["y"][0] = np.nan
    with pytest.warns(mle.FitWarning):
        fits = mle.fit_many(compute_filter_loglik, START, samples, cov=mle.HAC(2))
    assert list(fits.status) == ["converged", "converged", "invalid", "converged"]
    assert "missing value in row 0." in fits[2].message
    fit = mle.fit(compute_filter_loglik, START, samples[1], cov=mle.HAC(2))
    assert fits.nobs[1] == fit.nobs == 24
    assert_allclose([fits.loglik[1], fits.params["a"][1]], [fit.loglik, fit.params["a"]], rtol=1e-6)
    assert_allclose(fits.cov[1], fit.cov, rtol=1e-5)


def scan_total(a, y):
    return lax.scan(lambda total, value: (a * total + value, None), 0.0, y)[0]


PADDED = {
    "variance": lambda a, y: a * y / y.var(),
    "lag": lambda a, y: y[1:] - a * y[:-1],
    "logarithm_of_differences": lambda a, y: jnp.log((a * jnp.diff(y)) ** 2),
    "first_row": lambda a, y: jnp.concatenate([a * y[:1], y[1:] - a * y[:-1]]),
    "last_row": lambda a, y: a * y - y[-1],
    "pad": lambda a, y: y - a * jnp.pad(y[:-1], (1, 0)),
    "roll": lambda a, y: y - a * jnp.roll(y, 1).at[0].set(0.0),
    "trend": lambda a, y: y - a * jnp.arange(len(y)) / len(y),
    "cumulative_sum": lambda a, y: jnp.cumsum(a * y),
    "risk_set": lambda a, y: jnp.log(lax.cumsum(jnp.exp(a * y), reverse=True)),
    "logsumexp": lambda a, y: a * y - logsumexp(-a * y**2),
    "extremes": lambda a, y: (a * y).max() - (a * y**2).min() + y,
    "dot_product": lambda a, y: jnp.logaddexp(a, y) @ y + y,
    "choice": lambda a, y: jnp.stack([a * y, a * y**2], 1)[jnp.arange(len(y)), (y > 1) * 1].sum() + y,
    "final_carry": lambda a, y: scan_total(a, y) + y,
}
UNPROVED = {
    "sort": lambda a, y: a * jnp.sort(y),
    "reversal": lambda a, y: a * y[::-1],
    "stride": lambda a, y: a * y[::2],
    "half": lambda a, y: a * y[len(y) // 2] + y,
    "reverse_scan": lambda a, y: lax.scan(lambda c, v: (a * c + v, c), 0.0, y, reverse=True)[1],
    "length_in_scan_body": lambda a, y: lax.scan(lambda c, v: (a * c + v / len(y), c), 0.0, y)[1],
    "softmax": lambda a, y: jax.nn.softmax(a * y) + jnp.median(y),
    "host_array": lambda a, y: a * y + np.linspace(0, 1, len(y)),
    "appended_row": lambda a, y: jnp.concatenate([y, a * y[:1]]),
    "update_out_of_range": lambda a, y: a * y.at[10].set(0.0),
    "shifted_index": lambda a, y: a * y[jnp.arange(len(y)) + 1],
    "index": lambda a, y: a * y[(y > 0) * 1],
}


@pytest.mark.parametrize("name", PADDED)
def test_a_padded_program_has_the_value_and_gradient_of_each_length(name):
    function, lengths = PADDED[name], [4, 9]
    (batch,) = trace_samples(lambda p, d: p["sigma"] * function(p["a"], d["y"]), lengths)
    y = simulate_samples(lengths)[0]["y"]
    padded_y = np.r_[y, np.full(batch.padding.row_count - len(y), y[0])]
    sources = [padded_y, *(source.values[0] for source in batch.traced.sources[1:])]

    def run_padded(a):
        return batch.traced.program.run([a[None], np.zeros(1), *sources])[0][: batch.lengths[0]]

    def compare(a):
        functions = run_padded, lambda a: function(a, jnp.asarray(y))
        return [jnp.append(f(a), jax.grad(lambda a: f(a).sum())(a)) for f in functions]  # noqa: B023

    assert_allclose(*jax.jit(compare)(0.7), rtol=1e-12, equal_nan=False)


@pytest.mark.parametrize("name", UNPROVED)
def test_unproved_operations_are_traced_for_each_length(name):
    batches = trace_samples(lambda p, d: UNPROVED[name](p["a"], d["y"]), [4, 6, 9])
    assert [batch.padding for batch in batches] == [None] * 3


def test_a_length_that_takes_another_branch_is_a_separate_batch():
    def compute_loglik(p, d):
        return p["a"] * (d["y"].max() if len(d["y"]) == 6 else d["y"].sum()) + d["y"]

    batches = trace_samples(compute_loglik, [4, 6, 9])
    assert [batch.shape_group.member_indices.tolist() for batch in batches] == [[0, 2], [1]]
