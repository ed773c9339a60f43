"""Properties that every constraint must have, checked at seeded random coordinates."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from statsmodels.tsa.arima_process import ArmaProcess

import mlejax as mle
from mlejax.inputs.start import build_start, read_start
from mlejax.inputs.transforms import TRANSFORM_TYPES

LOW, HIGH = [0, -1, -np.inf, -np.inf], [2, np.inf, 3, np.inf]
LEAVES = {
    "real": np.zeros((2, 3)),
    "fixed": mle.fixed([1.0, np.inf]),
    "bounded": mle.bounded(np.ones(3), [-9, 1, -np.inf], [9, 1, np.inf]),
    "positive": mle.positive(1.0),
    "interval": mle.interval(np.ones(4), LOW, HIGH),
    "partly_fixed": mle.coefs(list("abcd"), mle.interval(1.0, LOW, HIGH), fixed={"b": -1.0}),
    "simplex": mle.simplex(np.full((2, 4), 0.25)),
    "ordered": mle.ordered([[0.0, 1.0, 2.0]] * 2),
    "stationary": mle.stationary(np.zeros((2, 4))),
    "first_order": mle.stationary(0.5),
    "covariance": mle.covariance([np.eye(3)] * 2),
    "correlation": mle.correlation([np.eye(4)] * 2),
}
LAYOUT = read_start(LEAVES)[0]
X = np.random.default_rng(0).normal(size=(5, LAYOUT.size))  # five members


def compute_finite_difference_jacobian(x, step=1e-5):
    high, low = (LAYOUT.compute_values(x[:, None] + sign * step * np.eye(LAYOUT.size)) for sign in (1, -1))
    with np.errstate(invalid="ignore"):
        return np.where(high == low, 0, (high - low) / (2 * step)).mT


def test_every_transform_is_covered():
    assert {leaf.transform.kind for leaf in LAYOUT.leaves} >= TRANSFORM_TYPES.keys()


def test_coordinates_are_recovered_from_values():
    assert_allclose(LAYOUT.compute_coordinates(LAYOUT.compute_values(X)), X, atol=1e-9)


def test_values_satisfy_their_constraints():
    params = LAYOUT.compute_params(X)
    assert_allclose(params["simplex"].sum(-1), 1)
    assert (np.diff(params["ordered"]) > 0).all()
    assert (np.linalg.eigvalsh(params["covariance"]) > 0).all()
    assert (np.linalg.eigvalsh(params["correlation"]) > 0).all()
    assert_array_equal(params["correlation"].diagonal(0, -2, -1), 1)
    assert_array_equal([params["partly_fixed"][:, 1], params["bounded"][:, 1]], [[-1] * 5, [1] * 5])
    (low, high), values = LAYOUT.open_range, LAYOUT.compute_values(X)
    assert ((low < values) & (values < high) | LAYOUT.fixed_mask).all()
    for leaf, constants, span in zip(LAYOUT.leaves, LAYOUT.constants, LAYOUT.entry_slices, strict=True):
        assert (leaf.transform.compute_slack(values[0, span], constants) > 0).all(), leaf.name


def test_stationary_coordinates_are_logits_of_the_partial_autocorrelations():
    layout, x = read_start(mle.stationary(np.zeros(5)))[0], X[0, :5]
    process = ArmaProcess(np.r_[1, -layout.compute_values(x)])
    assert process.isstationary
    assert_allclose(process.pacf(6)[1:], np.tanh(x / 2))


def test_jacobian_product_matches_finite_differences():
    matrix = np.random.default_rng(1).normal(size=(5, LAYOUT.size, 3))
    assert_allclose(LAYOUT.multiply_jacobian(X, matrix), compute_finite_difference_jacobian(X) @ matrix, atol=1e-7)


def test_jacobian_of_a_tiny_positive_value_does_not_underflow():
    layout, values = read_start([mle.positive(1e-300), mle.interval(1e-300, 0, 1)])
    assert_allclose(layout.multiply_jacobian(layout.compute_coordinates(values), np.eye(2)), 1e-300 * np.eye(2))


def test_compiled_methods_match_numpy():
    def evaluate_methods(x, matrix, loadings):
        values = LAYOUT.compute_values(x)
        return (
            values,
            LAYOUT.compute_coordinates(values),
            LAYOUT.multiply_jacobian(x, matrix),
            LAYOUT.map_loadings(loadings),
            LAYOUT.find_inert_coordinates(loadings),
        )

    arguments = X, X[:, :, None], np.trunc(X)
    for actual, expected in zip(jax.jit(evaluate_methods)(*arguments), evaluate_methods(*arguments), strict=True):
        assert isinstance(expected, np.ndarray)
        assert_allclose(actual, expected, atol=1e-9)


def test_constants_may_differ_between_members():
    layouts = [read_start([mle.interval(0.5, 0, b), mle.bounded(0.0, 0, b - 1)], is_per_member=True)[0] for b in (1, 4)]
    stacked = type(LAYOUT)(layouts[0].leaves, jax.tree.map(lambda *c: np.stack(c), *(a.constants for a in layouts)))
    assert_allclose(stacked.compute_values(np.zeros((2, 2))), [[0.5, 0], [2, 0]])
    assert_allclose(stacked.multiply_jacobian(jnp.zeros((2, 2)), jnp.ones((2, 2, 1)))[:, 0, 0], [0.25, 1])
    assert_array_equal(stacked.free_count, [1, 2])
    assert_array_equal(stacked.fixed_mask, [[False, True], [False, False]])
    assert stacked.estimated_mask.all()


def test_tangent_directions_span_the_jacobian():
    directions, jacobian = LAYOUT.get_tangent_directions(), compute_finite_difference_jacobian(X[:1])[0]
    assert np.linalg.matrix_rank(directions) == directions.shape[1] == LAYOUT.free_count
    assert_allclose(directions @ np.linalg.lstsq(directions, jacobian)[0], jacobian, atol=1e-7)
    assert_array_equal(LAYOUT.fixed_mask, ~jacobian.any(1))


def test_entry_coordinates_match_the_jacobian():
    jacobian, (entries,) = compute_finite_difference_jacobian(X[:1])[0], np.nonzero(LAYOUT.entry_coordinates >= 0)
    assert len(entries) == 6 + 2 + 1 + 4 + 3
    assert_array_equal(np.sign(jacobian[entries]), np.eye(LAYOUT.size)[LAYOUT.entry_coordinates[entries]])


@pytest.mark.parametrize(
    "name", ["positive", "interval", "simplex", "ordered", "stationary", "covariance", "correlation"]
)
def test_each_open_boundary_is_one_coordinate_at_infinity(name):
    layout = read_start(LEAVES[name])[0]
    transform, constants = layout.leaves[0].transform, layout.constants[0]
    for side, index in zip(*np.nonzero(layout.boundary_masks), strict=True):
        loadings = (2 * side - 1) * np.eye(layout.size)[index]
        x = np.where(loadings != 0, 45 * loadings, X[0, : layout.size])
        values, is_inert = layout.compute_values(x), layout.find_inert_coordinates(loadings)
        assert abs(transform.compute_slack(values.round(13), constants)).min() < 1e-7
        assert layout.map_loadings(loadings).any()
        assert_allclose(layout.compute_values(x + is_inert), values, atol=1e-7)
        restart, restart_values = read_start(build_start(layout, x, loadings))
        assert_allclose(restart.compute_values(restart.compute_checked_coordinates(restart_values)), values, atol=1e-3)


def test_rebuilt_start_has_the_same_leaves_and_values():
    layout, values = read_start(build_start(LAYOUT, X[0], np.zeros(LAYOUT.size)))
    assert layout.leaves == LAYOUT.leaves
    assert_allclose(layout.compute_checked_coordinates(values), X[0], atol=1e-9)
    assert_array_equal(layout.compute_values(X), LAYOUT.compute_values(X))
