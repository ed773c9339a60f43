"""From a solution to the errors of the named entries, in NumPy or JAX, for one fit or a batch."""

import numpy as np

from mlejax.core.linalg import dot, multiply_matrices
from mlejax.core.namespace import get_namespace
from mlejax.core.solution import Solution, TerminationReason
from mlejax.core.types import Array
from mlejax.inputs.layout import ParameterLayout


def find_boundary_entries(layout: ParameterLayout, solution: Solution) -> Array:
    """Return which entries lie on the boundary of their constraint, or determine the boundary of the support."""
    reason = get_namespace(solution.loadings).asarray(solution.reason)[..., None]
    is_on_boundary = (reason == TerminationReason.BOUNDARY) | (reason == TerminationReason.SUPPORT_BOUNDARY)
    return layout.map_loadings(solution.loadings * is_on_boundary) != 0


def compute_entry_factor(layout: ParameterLayout, solution: Solution) -> Array:
    """Return F with FF′ = A⁻¹ on the user's scale. A fixed entry has a zero row, and one on a boundary a NaN row."""
    factor = layout.multiply_jacobian(solution.x, solution.inverse_factor)
    if get_namespace(factor, solution.loadings) is np and not solution.loadings.any():
        return factor
    return get_namespace(factor).where(find_boundary_entries(layout, solution)[..., None], np.nan, factor)


def _multiply(factor: Array, whitened_covariance: Array | None) -> Array:
    return factor if whitened_covariance is None else multiply_matrices(factor, whitened_covariance)


def compute_covariance_matrix(factor: Array, whitened_covariance: Array | None) -> Array:
    """Return FMF′, where M is `whitened_covariance`, or the identity for None."""
    matrix = multiply_matrices(_multiply(factor, whitened_covariance), factor.mT)
    return (matrix + matrix.mT) / 2


def compute_standard_errors(factor: Array, whitened_covariance: Array | None) -> Array:
    """Return the square roots of the diagonal of FMF′, which itself may overflow or underflow."""
    xp = get_namespace(factor)
    scale = abs(factor).max(-1, initial=0)
    factor = factor / xp.where(scale > 0, scale, 1)[..., None]
    variances = dot(_multiply(factor, whitened_covariance), factor)
    return xp.where(variances <= 0, 0, scale * xp.sqrt(xp.where(variances <= 0, 1, variances)))  # a finite derivative
