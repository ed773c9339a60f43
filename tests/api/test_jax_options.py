"""The caller's JAX options neither stop a fit nor change it."""

import contextlib
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import mlejax as mle
from mlejax.core.backend import map_in_parallel
from mlejax.core.jax_compat import use_default_options

OPTIONS = {
    "jax_enable_x64": False,
    "jax_numpy_rank_promotion": "raise",
    "jax_numpy_dtype_promotion": "strict",
    "jax_default_matmul_precision": "BF16_BF16_F32",
    "jax_transfer_guard": "disallow",
    "jax_debug_nans": True,
    "jax_debug_infs": True,
    "jax_disable_jit": True,
    "jax_check_tracer_leaks": True,
}
RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(40, 2)), RNG.integers(0, 9, 40)
DATA = {"x": X, "y": Y}
EXPECTED = np.linalg.lstsq(X, Y)[0]
EXPECTED_SE = np.diag(np.linalg.inv(X.T @ X)) ** 0.5


def compute_loglik(beta, d):
    return -0.5 * (d["y"] - (d["x"] * beta).sum(1)) ** 2


@contextlib.contextmanager
def set_global_options():
    previous = {name: getattr(jax.config, name) for name in OPTIONS}
    try:
        for name, value in OPTIONS.items():
            jax.config.update(name, value)
        yield
    finally:
        for name, value in previous.items():
            jax.config.update(name, value)


def test_entry_points_ignore_global_options():
    with set_global_options():
        fit = mle.fit(compute_loglik, np.zeros(2), DATA)
        fits = mle.fit_many(compute_loglik, np.zeros(2), [DATA, DATA])
        solved = mle.solve(compute_loglik, np.zeros(2), DATA)
        information = mle.Likelihood(compute_loglik, DATA).information(np.zeros(2))
        doubled, scores = fit.delta(lambda beta: 2 * beta), fit.scores
        assert jax.config.jax_debug_nans
    for params, se in (fit.params, fit.se), (fits.params[1], fits.se[1]), (solved.params, solved.se):
        assert_allclose([params, se], [EXPECTED, EXPECTED_SE], rtol=1e-9)
    assert_allclose(information, X.T @ X)
    assert_allclose(doubled.se, 2 * EXPECTED_SE)
    assert_allclose(scores, X * (Y - X @ EXPECTED)[:, None])


def test_solve_inside_a_32_bit_jit_is_an_error():
    with jax.enable_x64(False), pytest.raises(mle.InputError, match="jax_enable_x64"):
        jax.jit(lambda data: mle.solve(compute_loglik, np.zeros(2), data))(DATA)


def test_worker_threads_ignore_global_options():
    with set_global_options(), use_default_options():
        assert set(map_in_parallel(lambda _: (jnp.ones((1, 2)) + jnp.arange(2)).dtype.name, range(4))) == {"float64"}


def test_trace_is_not_reused_under_another_option():
    def compute_row_loglik(mean, y):
        return -0.5 * (y - mean - jax.random.uniform(jax.random.key(0), (2,))[1]) ** 2

    for is_partitionable in True, False:
        with jax.threefry_partitionable(is_partitionable):
            shift = jax.random.uniform(jax.random.key(0), (2,))[1]
            assert_allclose(mle.Likelihood(compute_row_loglik, Y).score(0.0), (Y - shift).sum())


def test_every_entry_point_applies_the_default_options():
    exports = [getattr(mle, name) for name in mle.__all__ if name not in ("compare", "load")]
    entry_points = [item for item in exports if getattr(item, "__module__", "").startswith("mlejax.api.")]
    members = [member for item in filter(inspect.isclass, entry_points) for member in vars(item).values()]
    functions = [f for f in entry_points + members if inspect.isfunction(f) and not f.__name__.startswith("_")]
    assert len(functions) > 20
    assert [f.__qualname__ for f in functions if f.__code__.co_name != "call_with_default_options"] == []
