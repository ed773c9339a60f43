"""The numeric phase of a sparse Cholesky factorisation H = L D L', and the derivatives of log det H.

Nothing here depends on the likelihood, so each function compiles once for a plan's shapes.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_solve, solve_triangular

from mlejax.core.types import Array
from mlejax.derivatives.sparse_hessian import SymmetricEntries, add_at, take_at
from mlejax.solvers.elimination_plan import Columns, EliminationPlan, Updates


class Factor(NamedTuple):
    """A factorisation of H."""

    values: jax.Array  # D and L D after the sparse levels, laid out as `elimination_plan` describes
    corner_factor: jax.Array  # the lower Cholesky factor of the corner's Schur complement
    log_pivots: jax.Array  # one for each variable; some are not finite unless H is positive definite


def _assemble(plan: EliminationPlan, matrix: SymmetricEntries) -> jax.Array:
    values = jnp.pad(take_at(matrix.diagonal, plan.order), (0, plan.factor_size - len(plan.order)))
    return values.at[plan.entry_positions].add(matrix.off_diagonal, mode="drop", wrap_negative_indices=False)


def _eliminate_levels(plan: EliminationPlan, values: jax.Array) -> jax.Array:
    def apply_updates(values: jax.Array, batch: Updates) -> tuple[jax.Array, None]:
        left, right, pivot = (take_at(values, positions) for positions in batch[1:])
        return add_at(values, batch.target, -left / pivot * right), None

    return lax.scan(apply_updates, values, plan.updates)[0]


def _split_dense_part(plan: EliminationPlan, values: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return the panel's pivots, the panel with a row for each pivot, and the symmetric corner."""
    size, corner_size = len(plan.order), plan.corner_size
    diagonal = values[size - corner_size - plan.panel_size : size]
    dense = values[size + plan.sparse_entry_count : -1].reshape(plan.panel_size + corner_size, corner_size)
    panel, upper = dense[: plan.panel_size], dense[plan.panel_size :]
    return diagonal[: plan.panel_size], panel, upper + upper.T + jnp.diag(diagonal[plan.panel_size :])


@jax.jit
def factorise(plan: EliminationPlan, matrix: SymmetricEntries) -> Factor:
    values = _eliminate_levels(plan, _assemble(plan, matrix))
    pivots, panel, corner = _split_dense_part(plan, values)
    corner_factor = lax.linalg.cholesky(corner - (panel.T / pivots) @ panel, symmetrize_input=False)
    all_pivots = jnp.concatenate([values[: len(plan.order) - plan.corner_size], corner_factor.diagonal() ** 2])
    return Factor(values, corner_factor, take_at(jnp.log(all_pivots), plan.ranks))


def _substitute_levels(plan: EliminationPlan, factor: Factor, vectors: jax.Array, is_backward: bool) -> jax.Array:
    """Apply the inverse of the sparse columns of L, or of its transpose, to vectors of shape (size, count)."""

    def apply_columns(vectors: jax.Array, batch: Columns) -> tuple[jax.Array, None]:
        multipliers = take_at(factor.values, batch.position) / take_at(factor.values, batch.pivot)
        source, target = (batch.row, batch.pivot) if is_backward else (batch.pivot, batch.row)
        return add_at(vectors, target, -multipliers[:, None] * take_at(vectors, source)), None

    return lax.scan(apply_columns, vectors, plan.columns, reverse=is_backward)[0]


def _substitute_backward(plan: EliminationPlan, factor: Factor, leading: jax.Array, corner: jax.Array) -> jax.Array:
    """Solve the upper triangular system, given the pivots before the corner already divided by their diagonal."""
    pivots, panel, _ = _split_dense_part(plan, factor.values)
    corner = solve_triangular(factor.corner_factor, corner, lower=True, trans="T")
    leading = leading.at[len(leading) - plan.panel_size :].add(-panel @ corner / pivots[:, None])
    return take_at(_substitute_levels(plan, factor, jnp.concatenate([leading, corner]), True), plan.ranks)


@jax.jit
def solve(plan: EliminationPlan, factor: Factor, vectors: Array) -> jax.Array:
    """Return H⁻¹ `vectors`, of shape (size, count)."""
    leading_size = len(plan.order) - plan.corner_size
    _, panel, _ = _split_dense_part(plan, factor.values)
    vectors = _substitute_levels(plan, factor, take_at(jnp.asarray(vectors), plan.order), False)
    leading = vectors[:leading_size] / factor.values[:leading_size, None]
    corner = vectors[leading_size:] - panel.T @ leading[leading_size - plan.panel_size :]
    return _substitute_backward(plan, factor, leading, solve_triangular(factor.corner_factor, corner, lower=True))


@jax.jit
def transform_noise(plan: EliminationPlan, factor: Factor, noise: Array) -> jax.Array:
    """Map standard normal vectors, of shape (size, count), to vectors with covariance H⁻¹."""
    leading_size = len(plan.order) - plan.corner_size
    leading = noise[:leading_size] / jnp.sqrt(factor.values[:leading_size, None])
    return _substitute_backward(plan, factor, leading, noise[leading_size:])


class SelectedInverse(NamedTuple):
    """The entries of H⁻¹ where the factor has entries. Those off the diagonal are doubled, as in d log det H."""

    values: jax.Array  # laid out like `Factor.values`
    entries: SymmetricEntries  # on the pattern of H


@jax.jit
def invert_selected(plan: EliminationPlan, factor: Factor) -> SelectedInverse:
    """Return the gradient of log det H, by running the updates in reverse (Takahashi's recurrence)."""
    size, values = len(plan.order), factor.values
    pivots, panel, _ = _split_dense_part(plan, values)
    corner = cho_solve((factor.corner_factor, True), jnp.eye(plan.corner_size))
    multipliers = panel / pivots[:, None]
    product = multipliers @ corner
    parts = [
        1 / values[: size - plan.corner_size - plan.panel_size],
        1 / pivots + (product * multipliers).sum(1),
        corner.diagonal(),
        jnp.zeros(plan.sparse_entry_count),
        -2 * product.ravel(),
        2 * jnp.triu(corner, 1).ravel(),
        jnp.zeros(1),
    ]

    def apply_updates(inverse: jax.Array, batch: Updates) -> tuple[jax.Array, None]:
        left, right = (take_at(values, positions) / take_at(values, batch.pivot) for positions in batch[1:3])
        changes = take_at(inverse, batch.target) * jnp.stack([-right, -left, left * right])
        return add_at(inverse, jnp.stack(batch[1:]), changes), None

    inverse = lax.scan(apply_updates, jnp.concatenate(parts), plan.updates, reverse=True)[0]
    off_diagonal = inverse.at[plan.entry_positions].get(mode="fill", fill_value=0)
    return SelectedInverse(inverse, SymmetricEntries(take_at(inverse, plan.ranks), off_diagonal))


@jax.jit
def compute_trace_products(
    plan: EliminationPlan, factor: Factor, inverse: SelectedInverse, tangents: SymmetricEntries, weights: Array
) -> jax.Array:
    """Return tr(W H⁻¹ Hₐ H⁻¹ Hᵦ) for each pair of the matrices Hₐ in `tangents`, which has a leading axis.

    W is the diagonal matrix of `weights`, which must be constant within each independent block. Eliminating a pivot d
    with column c contributes (ḋ/d)² + 2 r′H⁻¹r/d, where r = ċ − c ḋ/d, and leaves the same trace for the rest.
    """
    values, leading_size = factor.values, len(plan.order) - plan.corner_size
    weights = take_at(jnp.asarray(weights), plan.order)

    def differentiate(tangent: SymmetricEntries) -> jax.Array:
        def apply_updates(changes: jax.Array, batch: Updates) -> tuple[jax.Array, None]:
            left, right = (take_at(values, positions) / take_at(values, batch.pivot) for positions in batch[1:3])
            left_change, right_change, pivot_change = (take_at(changes, positions) for positions in batch[1:])
            update = left * right * pivot_change - left * right_change - right * left_change
            return add_at(changes, batch.target, update), None

        return lax.scan(apply_updates, _assemble(plan, tangent), plan.updates)[0]

    changes = jax.vmap(differentiate)(tangents)
    relative_changes = changes[:, :leading_size] / values[:leading_size]
    traces = relative_changes * weights[:leading_size] @ relative_changes.T

    def add_updates(traces: jax.Array, batch: Updates) -> tuple[jax.Array, None]:
        left, right = (changes[:, side] - values[side] * relative_changes[:, batch.pivot] for side in batch[1:3])
        products = left * (inverse.values[batch.target] * weights[batch.pivot] / values[batch.pivot]) @ right.T
        return traces + products + products.T, None

    traces = lax.scan(add_updates, traces, plan.updates)[0]
    if not plan.corner_size:
        return traces
    pivots, panel, _ = _split_dense_part(plan, values)
    pivot_changes, panel_changes, corner_changes = jax.vmap(lambda row: _split_dense_part(plan, row))(changes)
    corner_inverse = cho_solve((factor.corner_factor, True), jnp.eye(plan.corner_size))
    multipliers = panel / pivots[:, None]
    residuals = panel_changes - multipliers * pivot_changes[..., None]
    scaled = residuals @ corner_inverse * (weights[leading_size - plan.panel_size : leading_size] / pivots)[:, None]
    half = (panel_changes + residuals).mT @ multipliers / 2
    ratios = (corner_changes - half - half.mT) @ corner_inverse
    corner_traces = jnp.einsum("aij,bji->ab", ratios * weights[leading_size:], ratios)
    return traces + 2 * jnp.einsum("aij,bij->ab", scaled, residuals) + corner_traces
