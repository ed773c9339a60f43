"""The sparsity that is found from a program, and the Hessian that is assembled on it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy.stats import multivariate_normal, norm

import mlejax as mle
from mlejax.derivatives import sparse_hessian
from mlejax.derivatives.sparse_hessian import Leaves, build_joint_function
from mlejax.solvers.elimination_plan import build_graph
from mlejax.tracing.program import flatten_jaxpr
from mlejax.tracing.summands import split_summands

SIZE = 70  # more effects than one element may read
RNG = np.random.default_rng(0)
FIRST, SECOND = RNG.integers(SIZE // 2, size=(2, 100))
DESIGN, DUMMIES = RNG.normal(size=(100, 5)) / 5, np.eye(SIZE)[FIRST]
COVARIANCE, IS_FIRST_PERIOD = np.array([[1, 0.3], [0.3, 2]]), np.arange(SIZE) % 10 == 0
EFFECTS = RNG.normal(size=SIZE) / 3


def simulate_decay(x, u):
    def advance(amounts, step):
        return (amounts * (1 - step * jnp.exp(u)),) * 2

    return jnp.sin(lax.scan(advance, jnp.ones(SIZE), jnp.full(3, x))[1]).sum()


SPARSE_FUNCTIONS = {
    "two gathers of one leaf": lambda x, u: jnp.exp(u[FIRST] - u[SECOND]).sum(),
    "transformed pairs": lambda x, u: jnp.exp((u.reshape(-1, 2) @ (x * COVARIANCE))[FIRST] * DESIGN[:, :2]).sum(),
    "multivariate normal": lambda x, u: multivariate_normal.logpdf(u.reshape(-1, 2), np.zeros(2), x * COVARIANCE).sum(),
    "dummy matrix": lambda x, u: jnp.exp(DUMMIES @ u).sum(),
    "scaled totals": lambda x, u: norm.logpdf(u[0]) - jnp.diff(u) @ jnp.diff(u) / x - SIZE * jnp.log(x),
    "selected lag": lambda x, u: jnp.cos(u - jnp.where(IS_FIRST_PERIOD, 0, jnp.roll(u, 1))).sum(),
    "segment sum": lambda x, u: jnp.sin(jax.ops.segment_sum(u[FIRST] * u[SIZE // 2 :][FIRST], FIRST, SIZE)).sum(),
    "scan of a chain": lambda x, u: lax.scan(lambda last, state: (state, jnp.sin(state - x * last)), 0.0, u)[1].sum(),
    "scan of independent states": simulate_decay,
}
# With the number of effects that must be dense.
DENSE_FUNCTIONS = {
    "shared coefficients": (lambda x, u: jnp.exp(DESIGN @ u[:5] + u[5:][FIRST]).sum(), 5),
    "operation without a rule": (lambda x, u: jnp.exp(jnp.convolve(u[:6], u[:6])).sum() + jnp.exp(u).sum(), 6),
    "mean": (lambda x, u: jnp.exp(u - u.mean()).sum(), SIZE),
}


def build_joint(function):
    program, _, constants = flatten_jaxpr(jax.make_jaxpr(lambda x, u: function(x[0], u))(np.ones(1), EFFECTS))
    return build_joint_function(Leaves((1, SIZE), (False, True)), [(split_summands(program), constants, None)])


def check_derivatives(function):
    """Compare with JAX's dense derivatives. Return the joint function and the dense Hessian."""
    joint = build_joint(function)

    def differentiate(u):
        return (
            joint.differentiate(jnp.full(1, 0.7), u),
            jax.value_and_grad(function, 1)(0.7, u),
            jax.hessian(function, 1)(0.7, u),
        )

    point, (value, gradient), hessian = jax.device_get(jax.jit(differentiate)(EFFECTS))
    matrix = np.zeros((SIZE + 1, SIZE + 1))
    np.add.at(matrix, tuple(joint.build_pattern()), point.information.off_diagonal)
    np.testing.assert_allclose(
        (matrix + matrix.T)[:SIZE, :SIZE] + np.diag(point.information.diagonal), -hessian, atol=1e-12
    )
    np.testing.assert_allclose(point.gradient, gradient, atol=1e-12)
    assert point.terms[0].sum() == pytest.approx(value)
    return joint, hessian


@pytest.mark.parametrize("name", SPARSE_FUNCTIONS)
def test_pattern_equals_the_nonzero_entries(name):
    joint, hessian = check_derivatives(SPARSE_FUNCTIONS[name])
    graph = build_graph(joint.build_pattern(), SIZE).toarray()
    np.testing.assert_array_equal(graph, (hessian != 0) & ~np.eye(SIZE, dtype=bool))


@pytest.mark.parametrize("name", DENSE_FUNCTIONS)
def test_dense_effects_have_exact_derivatives(name):
    function, dense_count = DENSE_FUNCTIONS[name]
    assert len(check_derivatives(function)[0].dense_effects) == dense_count


def test_too_many_dense_effects_are_refused(monkeypatch):
    monkeypatch.setattr(sparse_hessian, "get_memory_limit", lambda: 1000 * sparse_hessian.BYTES_PER_DENSE_ENTRY)
    with pytest.raises(mle.InputError, match=r"4,900 entries, and the limit for this memory is 1,000"):
        build_joint(DENSE_FUNCTIONS["mean"][0])
