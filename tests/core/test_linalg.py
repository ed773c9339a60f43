"""Stacked factorisations in NumPy, unrolled in JAX and by LAPACK in JAX, against `numpy.linalg`."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mlejax.core.linalg import MAX_UNROLLED_SIZE, compute_inverse_factor, is_positive_definite, solve_positive_definite


@pytest.mark.parametrize("size", [1, 4, MAX_UNROLLED_SIZE + 1, 70])
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["numpy", "jit"])
def test_factorisations_match_numpy_and_give_nan_for_an_indefinite_matrix(transform, size):
    rng = np.random.default_rng(size)
    roots, vectors = rng.normal(size=(3, size, 2 * size + 2)), rng.normal(size=(3, size))
    matrices = roots @ roots.mT
    matrices[2, -1, -1] *= -1

    def factorise(matrices, vectors):
        solutions = solve_positive_definite(matrices, vectors)
        return is_positive_definite(matrices), solutions, compute_inverse_factor(matrices)

    with np.errstate(all="ignore"):
        is_definite, solutions, factors = map(np.asarray, transform(factorise)(matrices, vectors))
    assert_array_equal(is_definite, [True, True, False])
    assert_allclose(solutions[:2], np.linalg.solve(matrices[:2], vectors[:2, :, None])[..., 0], rtol=1e-9)
    assert_allclose(factors[:2], np.linalg.inv(np.linalg.cholesky(matrices[:2])).mT, atol=1e-12)
    assert np.isnan(solutions[2]).all() and np.isnan(factors[2]).any()
