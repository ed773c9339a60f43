"""Preconditioned conjugate gradients for a sparse positive semidefinite matrix, for all right-hand sides together."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from mlejax.core.types import Array
from mlejax.derivatives.sparse_hessian import SparsityPattern, SymmetricEntries, add_at, take_at

MAX_ITERATIONS = 100_000  # a weakly connected design needs about as many as its longest chain has levels
NULL_CURVATURE = 1e-13  # relative to the diagonal; a search direction with less is in the null space, up to rounding


class _State(NamedTuple):
    solutions: jax.Array
    residuals: jax.Array
    directions: jax.Array
    squared_norms: jax.Array  # of the residuals, in the preconditioner's norm; 0 once a column has finished
    iteration: jax.Array


def multiply(pattern: SparsityPattern, matrix: SymmetricEntries, vectors: jax.Array) -> jax.Array:
    """Return the product of the matrix with `vectors`, of shape (size, count)."""
    product = jnp.pad(matrix.diagonal[:, None] * vectors, [(0, 1), (0, 0)])
    padded = jnp.pad(vectors, [(0, 1), (0, 0)])  # the last row takes the values that the pattern ignores
    for targets, sources in pattern, pattern[::-1]:
        product = add_at(product, targets, matrix.off_diagonal[:, None] * take_at(padded, sources))
    return product[:-1]


@jax.jit
def solve_iteratively(
    pattern: SparsityPattern, matrix: SymmetricEntries, vectors: Array, tolerance: float, guesses: Array | None = None
) -> jax.Array:
    """Return a solution of H x = b for each column b of `vectors`, to a relative residual of `tolerance`.

    H may be singular if b is in its range. A column is NaN if H has negative curvature or the iteration limit is met.
    """
    diagonal = matrix.diagonal[:, None]
    scales = jnp.where(diagonal > 0, 1 / diagonal, jnp.where(diagonal == 0, 0, jnp.nan))
    thresholds = tolerance**2 * (scales * vectors**2).sum(0)

    def measure(residuals: jax.Array) -> jax.Array:
        squared_norms = (scales * residuals**2).sum(0)
        return jnp.where(squared_norms <= thresholds, 0, squared_norms)

    def iterate(state: _State) -> _State:
        products = multiply(pattern, matrix, state.directions)
        curvatures = (state.directions * products).sum(0)
        null_curvatures = NULL_CURVATURE * (diagonal * state.directions**2).sum(0)
        is_running = (state.squared_norms > 0) & (curvatures > null_curvatures)
        is_indefinite = (state.squared_norms > 0) & (curvatures < -null_curvatures)
        lengths = jnp.where(is_running, state.squared_norms / curvatures, jnp.where(is_indefinite, jnp.nan, 0))
        residuals = state.residuals - lengths * products
        squared_norms = measure(residuals) * is_running
        directions = (
            scales * residuals + jnp.where(is_running, squared_norms / state.squared_norms, 0) * state.directions
        )
        solutions = state.solutions + lengths * state.directions
        return _State(solutions, residuals, directions, squared_norms, state.iteration + 1)

    solutions = jnp.zeros(vectors.shape) if guesses is None else jnp.asarray(guesses)
    residuals = jnp.asarray(vectors) if guesses is None else vectors - multiply(pattern, matrix, solutions)
    state = _State(solutions, residuals, scales * residuals, measure(residuals), jnp.array(0))
    state = lax.while_loop(lambda s: (s.squared_norms > 0).any() & (s.iteration < MAX_ITERATIONS), iterate, state)
    return jnp.where(state.squared_norms == 0, state.solutions, jnp.nan)
