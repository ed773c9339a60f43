"""Linear algebra on stacks of small matrices, in NumPy or JAX. A matrix that fails gives NaN, never an exception."""

import jax
import jax.numpy as jnp
import numpy as np

# numpy.linalg raises for a whole stack when one matrix fails; the ufuncs beneath it give that matrix NaN.
from numpy.linalg import _umath_linalg as lapack  # type: ignore[attr-defined]

from mlejax.core.namespace import get_namespace
from mlejax.core.types import Array, HostArray

EPS = float(np.finfo(float).eps)
# Up to this size, JAX matrices are factorised entry by entry, vectorised over the stack: ten times as fast as LAPACK.
MAX_UNROLLED_SIZE = 8
_MAX_DIRECT_INVERSE_SIZE = 63  # a larger triangular matrix is inverted by halves
_SOLVE_BLOCK_SIZE = 32
_GOLDEN_RATIO = (5**0.5 - 1) / 2

type _Entries = list[list[jax.Array]]  # the lower triangle by rows, each entry with the stack's shape


def _is_unrolled(matrix: Array) -> bool:
    return get_namespace(matrix) is jnp and matrix.shape[-1] <= MAX_UNROLLED_SIZE


def dot(a: Array, b: Array) -> Array:
    """Return the inner products along the last axis."""
    return np.vecdot(a, b) if get_namespace(a, b) is np else (a * b).sum(-1)


def matvec(matrix: Array, vector: Array) -> Array:
    """Return `matrix @ vector` for each member."""
    return dot(matrix, vector[..., None, :])


def multiply_matrices(a: Array, b: Array) -> Array:
    """Return `a @ b`. XLA fuses a small product that is written as a sum, and calls a library for `@`."""
    return (a[..., None] * b[..., None, :, :]).sum(-2) if _is_unrolled(a) else a @ b


def get_diagonal(matrix: Array) -> Array:
    """Return the diagonal of each matrix."""
    if _is_unrolled(matrix):
        return jnp.stack([matrix[..., i, i] for i in range(matrix.shape[-1])], -1)
    return matrix.diagonal(0, -2, -1)


def _factorise_entries(matrix: Array) -> _Entries:
    """Return the Cholesky factor, with the reciprocal of each diagonal entry."""
    factor: _Entries = []
    for i in range(matrix.shape[-1]):
        row: list[Array] = []
        factor.append(row)
        for j in range(i + 1):
            residual = matrix[..., i, j] - sum(a * b for a, b in zip(row, factor[j], strict=False))
            row.append(residual * factor[j][j] if j < i else 1 / jnp.sqrt(jnp.where(residual > 0, residual, np.nan)))
    return factor


def _substitute_forward(factor: _Entries, right_side: list) -> list[jax.Array]:
    solution: list[jax.Array] = []
    for row, entry in zip(factor, right_side, strict=True):
        solution.append((entry - sum(a * b for a, b in zip(row, solution, strict=False))) * row[-1])
    return solution


def compute_cholesky(matrix: Array) -> Array:
    """Return the lower Cholesky factor, or NaN where a matrix is not positive definite."""
    return lapack.cholesky_lo(matrix) if get_namespace(matrix) is np else jnp.linalg.cholesky(matrix)


def is_positive_definite(matrix: Array) -> Array:
    """Return whether each symmetric matrix is positive definite."""
    return (_factorise_entries(matrix)[-1][-1] if _is_unrolled(matrix) else compute_cholesky(matrix)[..., -1, -1]) > 0


def _solve_with_factor(lower: HostArray, right_side: HostArray) -> HostArray:
    """Return (LL′)⁻¹ right_side by blocks, since NumPy has no triangular solve and would factorise again."""
    solution, size = right_side.copy(), lower.shape[-1]
    blocks = [slice(start, start + _SOLVE_BLOCK_SIZE) for start in range(0, size, _SOLVE_BLOCK_SIZE)]
    for rows in blocks:
        residual = solution[..., rows, :] - lower[..., rows, : rows.start] @ solution[..., : rows.start, :]
        solution[..., rows, :] = lapack.solve(lower[..., rows, rows], residual)
    for rows in reversed(blocks):
        residual = solution[..., rows, :] - lower[..., rows.stop :, rows].mT @ solution[..., rows.stop :, :]
        solution[..., rows, :] = lapack.solve(lower[..., rows, rows].mT, residual)
    return solution


def solve_positive_definite(matrix: Array, vector: Array) -> Array:
    """Return matrix⁻¹ vector, or NaN where a matrix is not positive definite."""
    if get_namespace(matrix) is np and matrix.shape[-1] > _MAX_DIRECT_INVERSE_SIZE:
        return _solve_with_factor(compute_cholesky(matrix), vector[..., None])[..., 0]
    if get_namespace(matrix) is np:
        return np.where(is_positive_definite(matrix)[..., None], lapack.solve1(matrix, vector), np.nan)
    if not _is_unrolled(matrix):
        return jax.scipy.linalg.cho_solve((compute_cholesky(matrix), True), vector[..., None])[..., 0]
    factor, indices = _factorise_entries(matrix), range(matrix.shape[-1])[::-1]
    reversed_transpose = [[factor[i][j] for i in indices if i >= j] for j in indices]  # lower triangular again
    whitened = _substitute_forward(factor, [*jnp.unstack(vector, axis=-1)])
    return jnp.stack(_substitute_forward(reversed_transpose, whitened[::-1])[::-1], -1)


def _invert_upper_triangular(upper: HostArray) -> HostArray:
    """Invert by halves, since NumPy has no triangular inverse and its general one does four times the work."""
    if upper.shape[-1] <= _MAX_DIRECT_INVERSE_SIZE:
        return lapack.inv(upper)
    inverse, half = np.zeros(upper.shape), upper.shape[-1] // 2
    first = inverse[..., :half, :half] = _invert_upper_triangular(upper[..., :half, :half])
    last = inverse[..., half:, half:] = _invert_upper_triangular(upper[..., half:, half:])
    inverse[..., :half, half:] = -first @ upper[..., :half, half:] @ last
    return inverse


def compute_inverse_factor(matrix: Array) -> Array:
    """Return the upper triangular R with RR′ = matrix⁻¹, or NaN where a matrix is not positive definite."""
    size = matrix.shape[-1]
    if _is_unrolled(matrix):
        factor = [[entry[..., None] for entry in row] for row in _factorise_entries(matrix)]
        return jnp.stack(_substitute_forward(factor, [*np.eye(size)]), -1)
    upper = compute_cholesky(matrix).mT
    if isinstance(upper, np.ndarray):
        return _invert_upper_triangular(upper)
    return jax.scipy.linalg.solve_triangular(upper, jnp.broadcast_to(jnp.eye(size), upper.shape))


def compute_eigendecomposition(matrix: Array) -> tuple[Array, Array]:
    """Return the eigenvalues in increasing order and their vectors, or NaN where a matrix is not finite."""
    values, vectors = lapack.eigh_lo(matrix) if get_namespace(matrix) is np else jnp.linalg.eigh(matrix)
    return values, vectors


def mask_with_identity(matrix: Array, mask: Array) -> Array:
    """Return `matrix`, with the rows and columns where `mask` holds replaced by those of the identity."""
    xp = get_namespace(matrix, mask)
    return xp.where(mask[..., :, None] | mask[..., None, :], xp.eye(matrix.shape[-1]), matrix)


def make_generic_values(*shape: int) -> HostArray:
    """Return fixed numbers of either sign and of magnitude 0.5 to 1, with no pattern that a model could share."""
    fractions = np.arange(1, np.prod(shape) + 1).reshape(shape) ** 2 * _GOLDEN_RATIO % 1 - 0.5
    return fractions + np.copysign(0.5, fractions)
