"""The sparse factorisation, its derivatives and the rank of a singular matrix, against dense NumPy."""

import numpy as np
import pytest

import mlejax as mle
from mlejax.derivatives.sparse_hessian import SparsityPattern, SymmetricEntries
from mlejax.solvers import elimination_plan
from mlejax.solvers.elimination_plan import build_graph, find_components, plan_elimination
from mlejax.solvers.semidefinite import compute_rank
from mlejax.solvers.sparse_cholesky import compute_trace_products, factorise, invert_selected, solve, transform_noise

SIZE = 150


def convert_to_dense(pattern, entries):
    matrix = np.zeros((len(entries.diagonal) + 1,) * 2)
    np.add.at(matrix, tuple(pattern), entries.off_diagonal)
    return (matrix + matrix.T)[:-1, :-1] + np.diag(entries.diagonal)


def test_factor_with_levels_panel_and_corner_matches_numpy():
    rng = np.random.default_rng(0)
    rows = rng.integers(SIZE, size=250)
    pattern = SparsityPattern(
        np.r_[rows, rows[:9], 3], np.r_[(rows + rng.integers(1, SIZE, 250)) % SIZE, rows[:9] // 2 + 75, SIZE]
    )
    pattern = SparsityPattern(*np.where(pattern.rows == pattern.columns, SIZE, pattern))
    graph = build_graph(pattern, SIZE)
    plan, (block_count, blocks) = plan_elimination(pattern, graph, [SIZE]), find_components(graph)
    assert min(plan.sparse_entry_count, plan.panel_size, plan.corner_size, block_count) > 1
    entries = SymmetricEntries(10 + rng.random(SIZE), rng.normal(size=260))
    tangents = SymmetricEntries(rng.normal(size=(2, SIZE)), rng.normal(size=(2, 260)))
    matrix, weights = convert_to_dense(pattern, entries), rng.random(block_count)[blocks]
    inverse, factor = np.linalg.inv(matrix), factorise(plan, entries)
    selected, root = invert_selected(plan, factor), np.asarray(transform_noise(plan, factor, np.eye(SIZE)))
    ratios = [
        inverse @ convert_to_dense(pattern, SymmetricEntries(*tangent)) for tangent in zip(*tangents, strict=True)
    ]

    assert np.sum(np.asarray(factor.log_pivots)) == pytest.approx(np.linalg.slogdet(matrix)[1])
    for actual, expected in [
        (solve(plan, factor, np.eye(SIZE)), inverse),
        (root @ root.T, inverse),
        (selected.entries.diagonal, inverse.diagonal()),
        (selected.entries.off_diagonal, 2 * np.pad(inverse, (0, 1))[tuple(pattern)]),
        (
            compute_trace_products(plan, factor, selected, tangents, weights),
            np.einsum("i,aij,bji->ab", weights, ratios, ratios),
        ),
    ]:
        np.testing.assert_allclose(actual, expected, atol=1e-12)


def test_plan_of_a_chain_is_linear_in_its_length():
    size = 20_000
    pattern = SparsityPattern(np.arange(size - 1), np.arange(1, size))
    plan = plan_elimination(pattern, build_graph(pattern, size), [size])
    assert plan.factor_size < 4 * size
    assert plan.updates.target.size < 5 * size
    assert len(plan.updates.target) < 100


def test_factor_beyond_the_memory_is_refused(monkeypatch):
    monkeypatch.setattr(elimination_plan, "get_memory_limit", lambda: 10**6)
    pattern = SparsityPattern(*np.random.default_rng(0).integers(500, size=(2, 5000)) + np.array([[0], [500]]))
    with pytest.raises(mle.InputError, match=r"coupled too densely.*limit"):
        plan_elimination(pattern, build_graph(pattern, 1000), [500, 500])


@pytest.mark.parametrize("design", ["connected", "nested", "three-way"])
def test_rank_equals_that_of_the_dummy_variables(design):
    rng = np.random.default_rng(0)
    first, second, third = rng.integers(6, size=(3, 300))
    codes = {
        "connected": [rng.integers(36, size=300) for _ in range(3)],
        "nested": [6 * first + second, first, first // 2],
        "three-way": [6 * first + second, 6 * first + third, 6 * second + third],
    }[design] + np.array([[0], [36], [72]])
    weights = rng.random(300) + 0.1
    pattern = SparsityPattern(codes[[0, 0, 1]].ravel(), codes[[1, 2, 2]].ravel())
    entries = SymmetricEntries(np.bincount(codes.ravel(), np.tile(weights, 3), 108), np.tile(weights, 3))
    assert compute_rank(pattern, entries, [36] * 3) == np.linalg.matrix_rank(np.eye(108)[codes].sum(0))
