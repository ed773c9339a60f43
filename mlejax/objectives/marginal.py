"""The marginal log-likelihood of random effects, by the Laplace approximation or adaptive Gauss-Hermite quadrature."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import add
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mlejax.core.errors import InputError
from mlejax.core.types import Array, HostArray
from mlejax.derivatives.sparse_hessian import JointFunction, SparsityPattern, SymmetricEntries, add_at
from mlejax.objectives.effects import (
    CriterionValue,
    Derivatives,
    EffectsObjective,
    Expansion,
    compute_mixed_derivatives,
    differentiate_criterion,
)
from mlejax.solvers.elimination_plan import EliminationPlan, build_graph, find_components, plan_elimination
from mlejax.solvers.inner_newton import Mode
from mlejax.solvers.sparse_cholesky import Factor, SelectedInverse, compute_trace_products, invert_selected, solve

MAX_QUADRATURE_DIMENSION = 3  # the number of nodes grows exponentially with the number of effects in a block
_LARGE_CORNER_SIZE = 100  # variables; from here, its matrix products cost more than a pass over the rows
_LOG_2PI = math.log(2 * math.pi)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Blocks:
    """The block of each term, effect and off-diagonal entry of the Hessian.

    The first `contribution_count` blocks are those with rows; a row that reads no effect is a block by itself. The last
    block holds the terms of the densities that read no effect.
    """

    contribution_count: int = field(metadata={"static": True})
    of_terms: tuple[Array, ...]
    of_effects: Array
    of_entries: Array
    weights: Array

    def sum_by_block(self, values: jax.Array, blocks: Array) -> jax.Array:
        return add_at(jnp.zeros(len(self.weights)), blocks, values)

    def sum_terms(self, joint: JointFunction, terms: list[jax.Array]) -> jax.Array:
        parts = zip(joint.parts, terms, self.of_terms, strict=True)
        return reduce(add, (self.sum_by_block(part.apply_weights(values), blocks) for part, values, blocks in parts))


def find_blocks(joint: JointFunction, pattern: SparsityPattern, labels: HostArray) -> Blocks:
    """Return the blocks, given the connected component of each effect. The rows are the first part of `joint`."""
    label_count = labels.max() + 1
    padded = np.pad(labels, (0, 1), constant_values=-1)
    term_labels = [padded[part.effect_indices].max(0, initial=-1) for part in joint.parts]
    if len(joint.dense_effects):  # any term may read these, and they connect all effects
        term_labels = [np.zeros_like(part_labels) for part_labels in term_labels]
    is_counted = True if joint.parts[0].weights is None else np.asarray(joint.parts[0].weights) > 0
    (separate_rows,) = np.nonzero((term_labels[0] < 0) & is_counted)
    term_labels[0][separate_rows] = label_count + np.arange(len(separate_rows))
    has_rows = np.zeros(label_count + len(separate_rows) + 1, bool)
    has_rows[term_labels[0]], has_rows[-1] = True, False
    numbers = np.argsort(np.argsort(~has_rows, stable=True)).astype(np.int32)
    if has_rows.sum() == len(term_labels[0]):  # an array with an entry for each row then has one for each block
        numbers[term_labels[0]] = np.arange(len(term_labels[0]))
    of_terms = tuple(numbers[part_labels] for part_labels in term_labels)
    return Blocks(int(has_rows.sum()), of_terms, numbers[labels], numbers[padded[pattern.rows]], np.ones(len(numbers)))


class _Laplace(NamedTuple):
    """f − ½ log det H + (m/2) log 2π, with the determinant linearised in H at the mode."""

    blocks: Blocks
    log_pivots: jax.Array
    inverse: SymmetricEntries

    def evaluate(self, joint: JointFunction, x: jax.Array, effects: jax.Array) -> CriterionValue:
        blocks, (terms, gradient, information) = self.blocks, joint.differentiate(x, effects)
        diagonal, off_diagonal = map(jnp.multiply, self.inverse, information)  # they sum to 1 for each effect
        log_determinants = blocks.sum_by_block(diagonal - 1 + self.log_pivots - _LOG_2PI, blocks.of_effects)
        log_determinants += blocks.sum_by_block(off_diagonal, blocks.of_entries)
        values = blocks.sum_terms(joint, terms) - log_determinants / 2
        return CriterionValue(blocks.weights @ values, values[: blocks.contribution_count], gradient, information)


class _Quadrature(NamedTuple):
    """A product Gauss-Hermite rule for each block, centred on `effects` and scaled by the Hessian there."""

    blocks: Blocks
    effect_axes: Array  # the index of each effect within its block
    entry_axes: Array  # (2, entry_count): those of each off-diagonal entry, the larger first; out of range if ignored
    nodes: Array  # (node_count, dimension), for the standard normal density
    log_weights: Array

    def evaluate(self, joint: JointFunction, x: jax.Array, effects: jax.Array) -> CriterionValue:
        blocks, (_, gradient, information) = self.blocks, joint.differentiate(x, effects)
        dimension, block_count = self.nodes.shape[1], len(blocks.weights)
        positions = self.effect_axes, blocks.of_effects
        is_used = jnp.zeros((dimension, block_count)).at[positions].set(1)
        diagonal = jnp.ones((dimension, block_count)).at[positions].set(information.diagonal)
        matrices = jnp.zeros((dimension, dimension, block_count))
        matrices = matrices.at[*self.entry_axes, blocks.of_entries].add(information.off_diagonal, mode="drop")
        lower: dict[tuple[int, int], jax.Array] = {}  # the Cholesky factors, unrolled over their entries
        for column, row in itertools.combinations_with_replacement(range(dimension), 2):
            entry = diagonal[row] if row == column else matrices[row, column]
            entry -= sum(lower[row, k] * lower[column, k] for k in range(column))
            lower[row, column] = jnp.sqrt(entry) if row == column else entry / lower[column, column]

        @jax.checkpoint
        def evaluate_node(node: jax.Array) -> jax.Array:
            offsets: dict[int, jax.Array] = {}
            for axis in reversed(range(dimension)):
                offsets[axis] = (node[axis] - sum(lower[k, axis] * offsets[k] for k in offsets)) / lower[axis, axis]
            moved = effects + jnp.stack([offsets[axis] for axis in range(dimension)])[positions]
            return blocks.sum_terms(joint, joint.evaluate_terms(x, moved)) + (node**2 + _LOG_2PI) @ is_used / 2

        values = jax.nn.logsumexp(lax.map(evaluate_node, self.nodes) + self.log_weights[:, None], 0)
        values -= sum(jnp.log(lower[axis, axis]) for axis in range(dimension))
        return CriterionValue(blocks.weights @ values, values[: blocks.contribution_count], gradient)


@jax.jit
def _evaluate_criterion(
    joint: JointFunction, criterion: _Laplace | _Quadrature, x: Array, effects: Array
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """Return G, its contributions, and its gradients in `x` and in `effects`."""
    evaluate = lambda x, effects: criterion.evaluate(joint, x, effects)[:2]  # noqa: E731
    values, gradients = jax.value_and_grad(evaluate, (0, 1), has_aux=True)(x, effects)
    return *values, *gradients


@jax.jit
def _solve_for_multipliers(
    plan: EliminationPlan, factor: Factor, mixed_derivatives: Array, effect_gradient: Array
) -> tuple[jax.Array, jax.Array]:
    """Return the sensitivity U and the adjoint λ."""
    solutions = solve(plan, factor, jnp.column_stack([mixed_derivatives, effect_gradient]))
    return solutions[:, :-1], solutions[:, -1]


class MarginalLikelihood(EffectsObjective):
    """The logarithm of the integral of exp(`joint`) over the effects. A contribution is an independent block."""

    mode_tolerance = 1e-20  # log det H changes in proportion to the error in the mode, the root of this
    solver: EliminationPlan
    _is_exact = True

    def __init__(self, joint: JointFunction, initial_effects: Array, is_smooth: bool) -> None:
        self.pattern = joint.build_pattern()
        graph = build_graph(self.pattern, len(initial_effects))
        self.blocks = find_blocks(joint, self.pattern, find_components(graph)[1])
        plan = plan_elimination(self.pattern, graph, joint.leaves.effect_sizes)
        joint, plan, initial_effects = jax.device_put((joint, plan, initial_effects))
        super().__init__(joint, plan, initial_effects, is_smooth)
        self.n = self.blocks.contribution_count
        self.max_block_size = int(np.bincount(self.blocks.of_effects).max())
        self.has_shared_terms = _has_shared_terms(joint, self.blocks)
        self.has_scores = self.n > 1 and not self.has_shared_terms
        self._device_blocks, self._rule = jax.device_put(self.blocks), None
        self._effect_weights = jax.device_put(np.ones(len(initial_effects)))

    def replace_quadrature(self, node_count: int) -> Self:
        """Return the objective that integrates with `node_count` nodes for each effect of a block."""
        if self.max_block_size > MAX_QUADRATURE_DIMENSION:
            raise InputError(
                f"quadrature={node_count} needs independent blocks of at most {MAX_QUADRATURE_DIMENSION} random "
                f"effects, but here up to {self.max_block_size:,} effects are coupled, as nested, crossed, serially "
                "dependent and REML effects are. Omit quadrature= to use the Laplace approximation."
            )
        blocks, dimension = self.blocks.of_effects, self.max_block_size
        order = np.argsort(blocks, stable=True)
        axes = np.full(len(blocks) + 1, dimension, np.int32)
        axes[order] = np.arange(len(blocks)) - np.searchsorted(blocks[order], blocks[order])
        nodes, weights = np.polynomial.hermite_e.hermegauss(node_count)
        grid = np.indices([node_count] * dimension).reshape(dimension, -1).T
        entry_axes = np.sort([axes[indices] for indices in self.pattern], 0)[::-1]
        rule = _Quadrature(
            self._device_blocks, axes[:-1], entry_axes, nodes[grid], np.log(weights / weights.sum())[grid].sum(1)
        )
        objective = self.copy()
        objective.quadrature, objective._rule = (node_count, jax.device_put(rule)) if node_count > 1 else (None, None)
        return objective

    def replace_weights(self, weights: HostArray) -> Self:
        objective, block_weights = self.copy(), np.r_[weights, self.blocks.weights[self.n :]]
        objective.weights, objective._effect_weights = weights, jnp.asarray(block_weights[self.blocks.of_effects])
        objective._device_blocks = replace(self._device_blocks, weights=jnp.asarray(block_weights))
        return objective

    @property
    def block_row_counts(self) -> HostArray:
        """The number of observations in each contribution."""
        return np.bincount(self.blocks.of_terms[0], self.joint.parts[0].weights, self.n)[: self.n]

    @property
    def has_large_corner(self) -> bool:
        """Whether the dense part of the factorisation dominates the cost of the Hessian."""
        return self.solver.corner_size >= _LARGE_CORNER_SIZE

    @contextmanager
    def approximate(self, mode_tolerance: float) -> Iterator[None]:
        """Within the context, solve for the modes loosely, and let a large corner's Hessian be approximate."""
        self.mode_tolerance, self._is_exact = mode_tolerance, False
        try:
            yield
        finally:
            del self.mode_tolerance, self._is_exact
            self.reset_values()

    def _build_criterion(self, factor: Factor | None) -> tuple[_Laplace | _Quadrature, SelectedInverse | None]:
        if self._rule is not None:
            return self._rule._replace(blocks=self._device_blocks), None
        assert factor is not None  # the solver is direct
        inverse = invert_selected(self.solver, factor)
        return _Laplace(self._device_blocks, factor.log_pivots, inverse.entries), inverse

    def compute_value(self, x: HostArray, mode: Mode) -> float:
        if self._rule is None and self.weights is None:
            return float(mode.point.value) - float(_sum_log_pivots(mode.factor)) / 2
        return float(_evaluate_criterion(self.joint, self._build_criterion(mode.factor)[0], x, mode.point.effects)[0])

    def compute_mode_contributions(self, x: HostArray, mode: Mode) -> jax.Array:
        return _evaluate_criterion(self.joint, self._build_criterion(mode.factor)[0], x, mode.point.effects)[1]

    def compute_gradient(self, x: HostArray, mode: Mode, sensitivity: Array) -> HostArray:
        """Return the gradient alone, given the sensitivity of the mode."""
        *_, gradient, effect_gradient = _evaluate_criterion(
            self.joint, self._build_criterion(mode.factor)[0], x, mode.point.effects
        )
        return np.asarray(gradient) + np.asarray(effect_gradient) @ np.asarray(sensitivity)

    def compute_derivatives(self, x: HostArray, mode: Mode, basis: HostArray) -> Derivatives:
        joint, plan, factor, point = self.joint, self.solver, mode.factor, (x, mode.point.effects)
        criterion, inverse = self._build_criterion(factor)
        right_sides = compute_mixed_derivatives(joint, *point), _evaluate_criterion(joint, criterion, *point)[3]
        sensitivity, adjoint = _solve_for_multipliers(plan, factor, *right_sides)
        gradient, hessian, scores, tangents = differentiate_criterion(
            joint, criterion, Expansion(*point, basis, sensitivity, adjoint), self.has_scores
        )
        information = -hessian
        if inverse is not None:  # the curvature of log det H in H, which the criterion omits
            if self._is_exact or not self.has_large_corner:
                traces = compute_trace_products(plan, factor, inverse, tangents, self._effect_weights)
            else:
                traces = _approximate_trace_products(mode.point.information, tangents)
            information -= np.asarray(traces) / 2
        return Derivatives(gradient, information, sensitivity, scores)


@jax.jit
def _approximate_trace_products(information: SymmetricEntries, tangents: SymmetricEntries) -> jax.Array:
    """Return `compute_trace_products` for the diagonal of H alone."""
    ratios = tangents.diagonal / information.diagonal
    return ratios @ ratios.T


@jax.jit
def _sum_log_pivots(factor: Factor) -> jax.Array:
    return (factor.log_pivots - _LOG_2PI).sum()


def _has_shared_terms(joint: JointFunction, blocks: Blocks) -> bool:
    """Return whether a density has a term in the parameters alone, such as −m log σ, which belongs to no block."""
    for part, term_blocks in zip(joint.parts[1:], blocks.of_terms[1:], strict=True):
        program = part.program
        variables = program.find_dependents(program.inputs[: len(joint.leaves.sizes)])
        is_variable = np.repeat(
            [v in variables for v in program.outputs], [program.get_shape(v)[0] for v in program.outputs]
        )
        if (is_variable & (term_blocks == len(blocks.weights) - 1)).any():
            return True
    return False
