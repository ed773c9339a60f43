"""The rank of a sparse positive semidefinite matrix, and its factorisation with a small ridge."""

import contextlib
import itertools

import jax
import numpy as np
from scipy.sparse import csr_array

from mlejax.core.errors import InputError
from mlejax.core.types import Array, HostArray
from mlejax.derivatives.sparse_hessian import SparsityPattern, SymmetricEntries
from mlejax.solvers.conjugate_gradient import multiply, solve_iteratively
from mlejax.solvers.elimination_plan import build_graph, find_components, plan_elimination
from mlejax.solvers.sparse_cholesky import factorise, invert_selected

RIDGE = 1e-11  # relative to the diagonal: far above rounding error, and far below the nonzero eigenvalues
PROJECTION_TOLERANCE = 1e-10  # the relative residual of a projection onto the null space
NULL_COMPONENT = 1e-8  # a squared norm of projected standard normal vectors below this is the solver's error
SAMPLE_COUNT = 2  # of one projection; more than the nullity of two connected sets of intercepts
FACTORISATION_PROJECTION_COUNT = 4  # for a larger null space, a factorisation costs less


def add_ridge(matrix: SymmetricEntries, ridge: float) -> SymmetricEntries:
    """Return the matrix with its diagonal multiplied by 1 + `ridge`, and with `ridge` where the diagonal is 0."""
    diagonal = np.asarray(matrix.diagonal)
    return matrix._replace(diagonal=np.where(diagonal > 0, (1 + ridge) * diagonal, ridge))


@jax.jit
def _project_onto_null_space(pattern: SparsityPattern, matrix: SymmetricEntries, noise: Array) -> jax.Array:
    """Project `noise` orthogonally onto the null space of the matrix scaled to a unit diagonal."""
    scales = jax.numpy.sqrt(matrix.diagonal)[:, None]
    vectors = jax.numpy.where(scales > 0, noise / scales, 0)
    products = multiply(pattern, matrix, vectors)
    return scales * (vectors - solve_iteratively(pattern, matrix, products, PROJECTION_TOLERANCE))


def _compute_block_ranks(samples: HostArray, blocks: HostArray) -> HostArray:
    """Return the rank of the rows of `samples` in each block."""
    indicators = csr_array((np.ones(len(blocks)), (blocks, np.arange(len(blocks)))))
    grams = np.stack([indicators @ (samples * column[:, None]) for column in samples.T], 1)
    return (np.linalg.eigvalsh(grams) > NULL_COMPONENT).sum(1)


def compute_rank(pattern: SparsityPattern, matrix: SymmetricEntries, leaf_sizes: list[int]) -> float:
    """Return the rank of the matrix, or NaN if it is indefinite.

    Random vectors projected onto the null space span it once they outnumber its dimension, in each independent block.
    """
    diagonal = np.asarray(matrix.diagonal)
    size, nonzero_count = len(diagonal), np.count_nonzero(diagonal)
    if not len(matrix.off_diagonal):
        return nonzero_count
    generator, samples, blocks = np.random.default_rng(0), np.zeros((size, 0)), np.zeros(size, int)
    for count in itertools.count(1):
        noise = generator.standard_normal((size, SAMPLE_COUNT))
        samples = np.column_stack([samples, _project_onto_null_space(pattern, matrix, noise)])
        if not np.isfinite(samples[:, -1]).all():
            break
        if count.bit_count() > 1:
            continue
        if (nullities := _compute_block_ranks(samples, blocks)).max() < samples.shape[1]:
            return nonzero_count - nullities.sum()
        if count == 1:
            blocks = find_components(graph := build_graph(pattern, size))[1]
        if count == FACTORISATION_PROJECTION_COUNT:
            with contextlib.suppress(InputError):  # too large to factorise
                plan = plan_elimination(pattern, graph, leaf_sizes)
                inverse = invert_selected(plan, factorise(plan, add_ridge(matrix, RIDGE)))
                return nonzero_count - np.round(RIDGE * diagonal @ np.asarray(inverse.entries.diagonal))
    return np.nan
