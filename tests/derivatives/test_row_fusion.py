"""Fused loops, against JAX's own derivatives of the same likelihood."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy.special import gammaln, logsumexp
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

from mlejax.core.types import DerivativeRequest
from mlejax.derivatives import row_fusion
from mlejax.derivatives.row_graph import RowGraph, UnsupportedError
from mlejax.derivatives.unrolling import unroll_sums
from mlejax.problem.build import read_problem
from mlejax.tracing.program import build_program

ROW_COUNT = 7


def compute_tobit(p, d):
    mu, sigma = d["x"] @ p[:-1], jnp.exp(p[-1])
    return jnp.where(d["y"] > 1, norm.logpdf(d["y"], mu, sigma), norm.logcdf(-mu / sigma))


def compute_negative_binomial(p, d):
    eta, size = d["x"] @ p[:-1], jnp.exp(p[-1])
    return gammaln(d["y"] + size) - gammaln(size) + d["y"] * eta - (size + d["y"]) * jnp.log(size + jnp.exp(eta))


def compute_mixture(p, d):
    return logsumexp(jax.nn.log_softmax(p[:2]) + norm.logpdf(d["y"][:, None], jnp.cumsum(p[2:4]), jnp.exp(p[4:])), 1)


def compute_two_predictors(p, d):
    mean, log_scale = (d["x"] @ p.reshape(2, -1).T).T
    return norm.logpdf(d["y"], mean, jnp.exp(log_scale))


def compute_ordered_probit(p, d):
    probabilities = jnp.diff(norm.cdf(jnp.cumsum(jnp.exp(p[2:])) - (d["x"] @ p[:2])[:, None]), prepend=0.0, append=1.0)
    return jnp.log(probabilities[jnp.arange(len(probabilities)), d["y"].astype(int) % 3])


def compute_lookups(p, d):
    codes = d["y"].astype(int)
    chosen = jnp.take_along_axis(jax.nn.log_softmax(d["x"] * p), codes[:, None] % 3, 1)[:, 0]
    return chosen - p.at[codes].get(mode="clip") ** 2 * jnp.linspace(1, 2, 2000)[codes]


# The likelihood, its parameter count, the design's column count, and the number of loops.
MODELS = {
    "tobit": (compute_tobit, 4, 3, 1),
    "wide tobit": (compute_tobit, 11, 10, 2),
    "negative binomial": (compute_negative_binomial, 3, 2, 1),
    "mixture": (compute_mixture, 6, 1, 1),
    "two predictors": (compute_two_predictors, 4, 2, 1),
    "ordered probit": (compute_ordered_probit, 4, 2, 1),
    "lookups": (compute_lookups, 3, 3, 1),
    "boolean product": (lambda p, d: -((d["y"] - lax.pad(p[0], 0.0, []) * ((d["x"] > 0) @ (p > 0))) ** 2), 2, 2, 0),
    "sorted row": (lambda p, d: -(jnp.sort(d["x"] * p) ** 2).cumsum(1)[:, 1], 2, 2, 0),
}


@pytest.mark.parametrize("name", MODELS)
def test_sums_are_those_of_plain_differentiation(name, monkeypatch):
    loglik, size, column_count, expected_loop_count = MODELS[name]
    rng, loops, sum_rows = np.random.default_rng(3), [], row_fusion._sum_rows
    monkeypatch.setattr(row_fusion, "_sum_rows", lambda *arguments: loops.append(1) or sum_rows(*arguments))
    data = {"x": rng.normal(size=(700, column_count)), "y": rng.poisson(2, 700) * 1.0}
    x, weights = 0.3 * rng.normal(size=size), 1.0 * rng.integers(3, size=700)
    problem, _ = read_problem(lambda p, d: 1.25 * loglik(p, d), x, data, weights, None, "raise")
    actual = problem.objective.evaluate(x[None], DerivativeRequest.FULL)

    def compute_rows(x):
        return 1.25 * loglik(x, data)

    rows, scores, hessian = jax.jit(
        lambda x: (compute_rows(x), jax.jacfwd(compute_rows)(x), jax.hessian(lambda x: weights @ compute_rows(x))(x))
    )(x)
    expected = weights @ rows, weights @ scores, -hessian, scores.T * weights @ scores
    assert len(loops) == expected_loop_count
    for actual_field, expected_field in zip(actual, expected, strict=True):
        assert_allclose(actual_field[0], expected_field, rtol=1e-10, atol=1e-9)


def evaluate_unrolled(f, *arguments):
    """Return the elements of `f(*arguments)` from its graph."""
    program, _, constants = build_program(jax.make_jaxpr(f)(*arguments))
    graph = RowGraph(ROW_COUNT, 10_000)
    nodes = unroll_sums(graph, program, dict(zip(program.inputs[len(arguments) :], constants, strict=True)))
    terms = [*map(graph.get_term, nodes.tolist())]
    return np.sum(
        jax.jit(lambda inputs: row_fusion._evaluate_graph(graph, terms, inputs, 0))(
            dict(zip(program.inputs, arguments, strict=False))
        ),
        1,
    )


# Each maps an array of shape (ROW_COUNT, 3) and a vector of length 3 to another such array.
ROW_OPERATIONS = [
    lambda a, p: a * p + jnp.tanh(a[:, ::-1]),
    lambda a, p: jnp.pad(a[:, ::2], [(0, 0), (1, 0)], constant_values=0.5),
    lambda a, p: lax.pad(a[:, :2], p[1], [(0, 0, 0), (0, 0, 1)]),
    lambda a, p: jnp.concatenate(jnp.split(a, [1], 1)[::-1], 1),
    lambda a, p: jnp.stack(jnp.unstack(a.T)[::-1], 1) - jnp.arange(3),
    lambda a, p: lax.cumsum(a, 1, reverse=True) + a.cumsum(1) * p.sum(),
    lambda a, p: a @ jnp.outer(p, p + 1) / 4,
    lambda a, p: jnp.einsum("ri,rj,j->ri", a, jnp.sin(a), p),
    lambda a, p: (a[:, :, None] * p).reshape(ROW_COUNT, 9)[:, 1::3],
    lambda a, p: jnp.where((a > 0).any(1, keepdims=True), a.max(1, keepdims=True), a.prod(1)[:, None]) - a,
    lambda a, p: (np.tri(3) @ a.T).T * (a > p).astype(np.int32),
]


@pytest.mark.parametrize("seed", range(8))
def test_random_program_has_the_value_of_its_graph(seed):
    rng = np.random.default_rng(seed)
    operations = rng.permutation(len(ROW_OPERATIONS))[:5]

    def compute_sums(a, p):
        for index in operations:
            a = ROW_OPERATIONS[index](a, p)
        return jnp.where(p > 0, a.sum(0) * p, 1 - a.T @ a[:, 0]) / p[0] + p

    arguments = rng.normal(size=(ROW_COUNT, 3)), rng.normal(size=3)
    assert_allclose(evaluate_unrolled(compute_sums, *arguments), jax.jit(compute_sums)(*arguments), rtol=1e-11)


@pytest.mark.parametrize(
    "f",
    [
        lambda a: (a * a[::-1]).sum(),
        lambda a: (a * a[0]).sum(),
        lambda a: (a[1:] * a[:-1]).sum(),
        lambda a: (a * jnp.roll(a, 1, 0)).sum(),
        lambda a: (a * lax.pad(a, 0.0, [(1, -1, 0), (0, 0, 0)])).sum(),
        lambda a: (a * a.reshape(3, ROW_COUNT).T).sum(),
        lambda a: (a * jnp.arange(ROW_COUNT)[:, None]).sum(),
        lambda a: ((a - a.sum()) ** 2).sum(),
        lambda a: (a * a.sum()).sum(),
        lambda a: (a @ a.T).sum(),
        lambda a: a.cumsum(0).sum(),
        lambda a: a.sum() * a.sum(),
        lambda a: 1 / a.sum(),
        lambda a: a.max(),
        lambda a: a.sum(1),
    ],
)
def test_rows_that_interact_are_refused(f):
    with pytest.raises(UnsupportedError):
        evaluate_unrolled(f, np.ones((ROW_COUNT, 3)))


def test_only_the_zero_of_a_direction_absorbs_an_infinity():
    def multiply(a):
        return (0.0 * a).sum(), (np.array([0.0, 1.0]) * a[:, None]).sum(0)

    assert_allclose(evaluate_unrolled(multiply, np.full(ROW_COUNT, np.inf)), [np.nan, 0, np.inf])
