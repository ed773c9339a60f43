"""Derivatives of a traced function, as the engine runs it, and their references from mpmath."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np

from mlejax.tracing.constant_elements import guard_constants
from mlejax.tracing.program import flatten_jaxpr


def override_function(function, is_exhaustive=True):
    """Return `function(parameters, *data)`, traced to a program and run with the overrides."""

    def run_program(parameters, *data):
        program, _, constants = flatten_jaxpr(jax.make_jaxpr(function)(parameters, *data))
        return program.run([parameters, *data, *constants], guard_constants(program, 1, is_exhaustive))[0]

    return run_program


def differentiate_forward(function):
    return lambda t: jax.jvp(function, (t,), (1.0,))[1]


def compute_derivatives(function, point, direction, data, modes):
    """Return the sum of `function` and its derivatives along `direction`, one for each entry of `modes`."""

    def compute_all(data):
        derivatives = [lambda t: function(jnp.asarray(point) + t * jnp.asarray(direction), *data).sum()]
        for differentiate in modes:
            derivatives.append(differentiate(derivatives[-1]))
        return [derivative(0.0) for derivative in derivatives]

    return np.array(jax.jit(compute_all)(data))


def compute_reference_derivatives(function, point, direction, order):
    """Return the value and `order` derivatives of the mpmath function `function(*point)` along `direction`."""
    with mp.workdps(30):
        derivatives = mp.diffs(
            lambda t: function(*(p + t * d for p, d in zip(point, direction, strict=True))), 0, order
        )
        return np.array([*map(float, derivatives)])
