"""Functions with their own derivative rules give the results of their closed forms."""

from types import SimpleNamespace

import diffrax
import equinox
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.ode import odeint
from numpy.testing import assert_allclose

import mlejax as mle
from tests.tracing.helpers import trace

TIME = np.linspace(0, 2, 5)
DATA = {"time": TIME, "y": np.array([3.1, 2.2, 1.9, 1.3, 1.2])}
POINT = np.array([3.0, 0.5])


def make_likelihood(compute_mean):
    return mle.Likelihood(lambda p, d: -0.5 * (d["y"] - compute_mean(p, d["time"])) ** 2, DATA)


def assert_matches_exponential_decay(compute_mean):
    """The mean is a·exp(-b·t)."""
    likelihood, decay = make_likelihood(compute_mean), np.exp(-POINT[1] * TIME)
    residuals, jacobian = DATA["y"] - POINT[0] * decay, np.c_[decay, -POINT[0] * TIME * decay]
    cross, second = residuals @ (-TIME * decay), residuals @ (POINT[0] * TIME**2 * decay)
    scores = residuals[:, None] * jacobian
    assert_allclose(likelihood.hessian(POINT), [[0, cross], [cross, second]] - jacobian.T @ jacobian, rtol=1e-5)
    assert_allclose(likelihood.information(POINT, "opg"), scores.T @ scores, rtol=1e-5)


def test_odeint():
    assert_matches_exponential_decay(lambda p, time: odeint(lambda y, _, rate: -rate * y, p[0], time, p[1]))


def test_checkpointed_loop_of_diffrax():
    def compute_mean(p, time):
        term, saved = diffrax.ODETerm(lambda _, y, rate: -rate * y), diffrax.SaveAt(ts=time)
        return diffrax.diffeqsolve(term, diffrax.Heun(), 0.0, 2.0, 2**-10, p[0], p[1], saveat=saved).ys

    assert_allclose(make_likelihood(compute_mean).hessian(POINT)[0, 0], -np.exp(-TIME).sum(), rtol=1e-5)


def test_error_callback_of_equinox_does_not_make_a_new_program():
    def compute_loglik(p, d):
        return equinox.error_if(p, p < 0, "negative") * d["y"]

    assert trace(compute_loglik, 1.0, DATA).program is trace(compute_loglik, 1.0, DATA).program


def test_custom_root():
    def solve_log(target):
        return lax.custom_root(
            lambda r: jnp.log(r) - target, 1.0, lambda f, _: jnp.exp(-f(1.0)), lambda g, y: y / g(1.0)
        )

    assert_matches_exponential_decay(lambda p, time: p[0] * jax.vmap(solve_log)(-p[1] * time))


def test_rule_that_only_a_changed_closure_distinguishes():
    settings = SimpleNamespace(slope=1.0)
    scale = jax.jit(lambda cotangent: settings.slope * cotangent)
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (identity(x), None), lambda _, cotangent: (scale(cotangent),))
    likelihood = mle.Likelihood(lambda p, y: y * identity(p), DATA["y"])
    for settings.slope in 1.0, 2.0:
        assert_allclose(likelihood.score(0.0), settings.slope * DATA["y"].sum())


def call_numpy(x):
    return jax.pure_callback(np.exp, jax.ShapeDtypeStruct(x.shape, float), x, vmap_method="expand_dims")


@jax.custom_jvp
def call_numpy_with_rule(x):
    return call_numpy(x)


call_numpy_with_rule.defjvp(lambda primals, tangents: (value := call_numpy(*primals), value * tangents[0]))


@pytest.mark.parametrize(
    ("f", "name"),
    [
        (call_numpy, "pure_callback"),
        (lambda x: lax.map(call_numpy, x), "pure_callback"),
        (call_numpy_with_rule, "call_numpy_with_rule"),
        (lambda x: lax.polygamma(2 + x**2, 1.0), "polygamma"),
    ],
)
def test_missing_rule_is_an_error_that_names_the_function(f, name):
    with pytest.raises(mle.InputError, match=f"cannot differentiate `{name}`"):
        make_likelihood(lambda p, time: f(p[1] * time)).hessian(POINT)
