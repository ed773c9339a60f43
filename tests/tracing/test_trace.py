"""A trace reflects the function's current closure and each member's number of rows."""

from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.ode import odeint
from numpy.testing import assert_allclose

import mlejax as mle
from mlejax.derivatives.blocking import build_blocked_model
from mlejax.inputs.start import read_start
from mlejax.inputs.table import read_data
from mlejax.tracing.trace import get_column_spec, trace_likelihood
from tests.tracing.helpers import trace

Y = np.arange(1.0, 61)


def find_root(f, y):
    return lax.custom_root(lambda r: r - y, y, lambda _, guess: f(guess), lambda g, tangent: tangent)


WRAPPERS = {
    "jit": lambda f: jax.jit(f),
    "checkpoint": jax.checkpoint,
    "scan": lambda f: lambda y: lax.map(f, y),
    "vmapped cond": lambda f: jax.vmap(lambda y: lax.cond(y > 0, f, f, y)),
    "piecewise": lambda f: lambda y: jnp.piecewise(y, [y > 0], [f, f]),
    "odeint": lambda f: partial(odeint, lambda y, _: f(y), 1.0),
    "custom_root": lambda f: lambda y, jitted=jax.jit(f): find_root(jitted, y),  # noqa: B008
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_closure_of_a_function_that_jax_caches_is_read_again(wrap):
    settings = SimpleNamespace(factor=1.0)
    f = wrap(lambda y: settings.factor * y)
    programs = [trace(lambda p, y: p * f(y), 0.0, Y).program for settings.factor in (2.0, 3.0, 2.0)]
    assert programs[0] is programs[2] is not programs[1]


def is_shared_by_lengths(loglik, lengths):
    layout, table = read_start(0.0)[0], read_data(Y)
    traced = trace_likelihood(loglik, layout, table)
    return build_blocked_model(loglik, layout, table, get_column_spec, traced, 16, lengths).rowwise is not None


LENGTH_DEPENDENT = {
    "len": lambda p, y: p + (2 * y if len(y) == 31 else y),
    "equality": lambda p, y: p + (2 * y if y.shape[0] == 31 else y),
    "shape": lambda p, y: p + (2 * y if y.shape == (31,) else y),
    "interval": lambda p, y: p + (2 * y if 30 < y.size < 33 else y),
    "lookup": lambda p, y: p + {31: 2}.get(y.size, 1) * y,
    "arithmetic": lambda p, y: p + y * (y.size % 44),
    "array size": lambda p, y: p + y * jnp.ones(y.size % 44).sum(),
}


@pytest.mark.parametrize("lengths", [[10, 31, 60], range(2, 61)], ids=["few", "many"])
@pytest.mark.parametrize("f", LENGTH_DEPENDENT.values(), ids=LENGTH_DEPENDENT)
def test_dependence_on_one_length_is_found(f, lengths):
    assert not is_shared_by_lengths(f, lengths)


@pytest.mark.parametrize("is_per_row", [False, True])
def test_common_uses_of_the_length_need_few_traces(is_per_row):
    calls = []

    def compute_loglik(p, y):
        calls.append(y.shape)
        return p * (y if is_per_row else jnp.stack([y, -y], 1)[jnp.arange(len(y)), (y > 9).astype(int)])

    loglik = mle.per_row(compute_loglik) if is_per_row else compute_loglik
    assert is_shared_by_lengths(loglik, range(2, 61))
    assert len(calls) == 3


def test_length_that_cannot_be_symbolic_is_proved_at_each_value():
    assert is_shared_by_lengths(lambda p, y: p + y + jnp.zeros(int(len(y) * 1.0)), range(50, 61))


def test_dropping_does_not_depend_on_an_earlier_likelihood():
    y = np.where(Y == 5, np.nan, Y)

    def fit(get_count):
        return mle.fit(lambda p, y: -0.5 * (y / get_count(y) - p) ** 2, 0.0, y, missing="drop")

    assert_allclose(fit(lambda y: 60).params, np.nanmean(y) / 60)
    with pytest.raises(mle.InputError, match="rows interact"):
        fit(len)
