"""The covariance of functions of the effects, conditional on the parameters: J H⁻¹ J′ for a sparse Jacobian J."""

import itertools
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from mlejax.core.backend import get_memory_limit
from mlejax.core.errors import InputError
from mlejax.core.types import HostArray
from mlejax.derivatives.sparse_hessian import SparsityPattern, SymmetricEntries
from mlejax.solvers.elimination_plan import build_graph, plan_elimination
from mlejax.solvers.semidefinite import RIDGE, add_ridge
from mlejax.solvers.sparse_cholesky import factorise, invert_selected, solve

RIDGE_SENSITIVITY = 1e-2  # a variance that changes by this share when the ridge doubles is not identified
BYTES_PER_COVARIANCE_ENTRY = 32  # four arrays of that size exist at once


class EffectJacobian(NamedTuple):
    """The Jacobian of k values in m effects: a few entries in each row, plus the product `left @ right.T`."""

    indices: HostArray  # (entry_count, k); m where a row has fewer entries
    values: HostArray  # (entry_count, k)
    left: HostArray  # (k, rank)
    right: HostArray  # (m, rank)

    @property
    def sparse_part(self) -> csr_array:
        (row_count, _), size = self.left.shape, len(self.right)
        rows = np.broadcast_to(np.arange(row_count), self.indices.shape)
        entries = self.values.ravel(), (rows.ravel(), self.indices.ravel())
        return csr_array(entries, shape=(row_count, size + 1))[:, :size]

    def multiply(self, matrix: HostArray) -> HostArray:
        """Return J @ `matrix`."""
        return self.sparse_part @ matrix + self.left @ (self.right.T @ matrix)


def select_effects(indices: HostArray, size: int) -> EffectJacobian:
    """Return the Jacobian of the effects at `indices` themselves."""
    return EffectJacobian(indices[None], np.ones((1, len(indices))), np.zeros((len(indices), 0)), np.zeros((size, 0)))


class EffectInformation(NamedTuple):
    """H, the negative Hessian in the effects. That of absorbed effects may be singular."""

    pattern: SparsityPattern
    entries: SymmetricEntries
    leaf_sizes: list[int]
    may_be_singular: bool

    def compute_variances(self, jacobian: EffectJacobian) -> HostArray:
        """Return the diagonal of J H⁻¹ J′, with NaN for a value that a singular H does not identify.

        Each row's pairs of effects join the pattern as zeros, so that the selected inverse has their entries.
        """
        indices, values, left, right = jacobian
        first, second = np.array([*itertools.combinations(range(len(indices)), 2)], int).reshape(-1, 2).T
        pattern = SparsityPattern(
            *(
                np.r_[indices[side].ravel(), existing]
                for side, existing in zip((first, second), self.pattern, strict=True)
            )
        )
        plan = plan_elimination(pattern, build_graph(pattern, len(right)), self.leaf_sizes)
        products = values[first] * values[second]
        entries = self.entries._replace(off_diagonal=np.pad(self.entries.off_diagonal, (products.size, 0)))

        def compute_with_ridge(ridge: float) -> HostArray:
            factor = factorise(plan, add_ridge(entries, ridge))
            diagonal, off_diagonal = map(np.asarray, invert_selected(plan, factor).entries)
            variances = (values**2 * np.pad(diagonal, (0, 1))[indices]).sum(0)
            variances += (products * off_diagonal[: products.size].reshape(products.shape)).sum(0)
            if right.size:
                solutions = np.asarray(solve(plan, factor, right))
                variances += (left * (jacobian.multiply(solutions) + jacobian.sparse_part @ solutions)).sum(1)
            return variances

        if not self.may_be_singular:
            return compute_with_ridge(0)
        variances, shrunk = compute_with_ridge(RIDGE), compute_with_ridge(2 * RIDGE)
        return np.where(variances - shrunk <= RIDGE_SENSITIVITY * variances, variances, np.nan)

    def compute_covariance(self, jacobian: EffectJacobian) -> HostArray:
        """Return J H⁻¹ J′. Its rows mean nothing where `compute_variances` is NaN."""
        row_count, size = len(jacobian.left), len(jacobian.right)
        if row_count * max(row_count, size) > (limit := get_memory_limit() // BYTES_PER_COVARIANCE_ENTRY):
            raise InputError(
                f"The covariance of {row_count:,} values that depend on {size:,} effects needs a matrix of "
                f"{row_count * max(row_count, size):,} entries, and the limit for this memory is {limit:,}. Use `se`, "
                "or fit.delta of fewer values."
            )
        plan = plan_elimination(self.pattern, build_graph(self.pattern, size), self.leaf_sizes)
        factor = factorise(plan, add_ridge(self.entries, RIDGE * self.may_be_singular))
        transpose = jacobian.sparse_part.T.toarray() + jacobian.right @ jacobian.left.T
        matrix = jacobian.multiply(np.asarray(solve(plan, factor, np.nan_to_num(transpose))))
        return (matrix + matrix.T) / 2
