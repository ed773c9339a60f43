"""A log-likelihood plus the Jeffreys penalty ½ log det I, where I is the expected information on the user's scale.

A row depends on the parameters through K directions, so I = Σ D′MD, with a K-by-K matrix M and a design D for each
row. With I⁻¹ = RR′ and Iₐ = R′(∂I/∂xₐ)R, the penalty has the gradient ½ tr Iₐ and the Hessian ½ tr(Iₐᵦ − IₐIᵦ). One
pass over the data gives I, and a second gives those traces.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mlejax.core.linalg import compute_cholesky, compute_inverse_factor, dot, get_diagonal, matvec, multiply_matrices
from mlejax.core.namespace import get_namespace
from mlejax.core.types import Array, DerivativeRequest, Evaluation, HostArray, MemberIndex, Objective
from mlejax.derivatives.block import BlockProgram, materialise
from mlejax.derivatives.blocking import BlockedLikelihood
from mlejax.derivatives.custom_passes import count_directions, evaluate_along, find_live_arguments, sum_over_blocks
from mlejax.derivatives.objective import LikelihoodEvaluator
from mlejax.inputs.transforms import Transform
from mlejax.objectives.additive import add_term
from mlejax.objectives.outcome_quadrature import MASS_TOLERANCE, Support, build_rule

MAX_VARIANCE_INFLATION = 1e13  # summed over the coordinates; beyond it, the determinant of I is rounding error
_MIN_MASS = 1e-200  # a node with less mass adds nothing, and its score may have overflowed
_MAX_UNROLLED_NODES = 4  # so that the terms that do not depend on the outcome are computed once


class JeffreysSpec(NamedTuple):
    """All that the penalty needs besides the likelihood. Its methods are the functions of a block."""

    support: Support | None  # None where the Hessian is the same for every outcome, so that I equals A
    outcome_indices: tuple[int, ...]  # the inputs of the program that hold the outcome
    transforms: tuple[Transform, ...]

    @property
    def has_nonlinear_transforms(self) -> bool:
        return any(map(_is_nonlinear, self.transforms))

    def build_row_information(
        self, block: BlockProgram, x: jax.Array, inputs: Sequence[jax.Array], weights: jax.Array
    ) -> Callable[[jax.Array], jax.Array]:
        """Return the function from a step in the K directions to each row's weighted M, of shape (K, K, row_count)."""
        if self.support is None:
            hessian = _differentiate(_differentiate(lambda step: evaluate_along(block, x, inputs, step)[0]))
            return lambda step: jnp.where(weights > 0, -weights * hessian(step), 0)
        observed, origin = inputs[self.outcome_indices[0]], np.zeros(count_directions(block))

        def compute_log_density(outcome: jax.Array, step: jax.Array, x: jax.Array, inputs: Sequence) -> jax.Array:
            assert self.support is not None
            outcome = outcome if is_continuous(self.support) else outcome.astype(observed.dtype)
            arguments = [outcome if index in self.outcome_indices else array for index, array in enumerate(inputs)]
            return evaluate_along(block, x, arguments, step)[0]

        constants = lax.stop_gradient((x, inputs))
        rule = build_rule(
            self.support,
            lambda outcome: compute_log_density(outcome, origin, *constants),
            lax.stop_gradient(observed.astype(float)),
            weights > 0,
        )

        def compute_row_information(step: jax.Array) -> jax.Array:
            def add_node(index: jax.Array, totals: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
                outcome, log_weight = rule.get_node(index)
                mass = jnp.exp(compute_log_density(outcome, step, x, inputs) + log_weight)
                scores = _differentiate(lambda step: compute_log_density(outcome, step, x, inputs))(step)
                has_mass = (mass > _MIN_MASS) & (mass < np.inf)
                terms = jnp.where(has_mass, mass, 0), jnp.where(has_mass, mass * scores[:, None] * scores, 0)
                return totals[0] + terms[0], totals[1] + terms[1]

            zeros = jnp.zeros(block.row_count), jnp.zeros((len(origin), len(origin), block.row_count))
            is_short = isinstance(rule.node_count, int) and rule.node_count <= _MAX_UNROLLED_NODES
            mass, information = lax.fori_loop(0, rule.node_count, add_node, zeros, unroll=is_short or None)
            is_density = (abs(mass - 1) < MASS_TOLERANCE) & ~jnp.isnan(observed).reshape(block.row_count, -1).any(1)
            return jnp.where(weights > 0, jnp.where(is_density, weights, np.nan) * information, 0)

        return compute_row_information

    def compute_log_volume(self, x: jax.Array) -> jax.Array:
        """Return ½ log det J′J, for the Jacobian J of the constraints; it converts the penalty to the user's scale."""
        total, first = jnp.zeros(()), 0
        for transform in self.transforms:
            piece, first = x[first : first + transform.coordinate_count], first + transform.coordinate_count
            if not _is_nonlinear(transform):
                continue
            # Bounds and fixed values change the result by a constant, so any increasing numbers serve.
            constants = tuple(np.full(transform.size, float(index)) for index in range(len(transform.constant_names)))
            jacobian = transform.multiply_jacobian(piece, constants, jnp.eye(len(piece)))
            factors = (
                jacobian.sum(0) if transform.is_elementwise else get_diagonal(compute_cholesky(jacobian.T @ jacobian))
            )
            total += jnp.log(factors).sum()
        return total


def _is_nonlinear(transform: Transform) -> bool:
    return any(map(np.any, transform.get_boundary_masks()))


def is_continuous(support: Support) -> bool:
    """Return whether the outcome takes values that are not integers, whatever its column holds."""
    return support != "count" if isinstance(support, str) else bool((np.array(support) % 1).any())


def _differentiate(function: Callable[[jax.Array], jax.Array]) -> Callable[[jax.Array], jax.Array]:
    """Return the forward-mode Jacobian of `function`, with the new axis first so that the rows stay last."""
    return lambda step: jax.vmap(lambda tangent: jax.jvp(function, (step,), (tangent,))[1])(np.eye(len(step)))


@lru_cache(maxsize=256)
def has_canonical_link(model: BlockedLikelihood, outcome_indices: tuple[int, ...]) -> bool:
    """Return whether the program proves that the Hessian does not depend on the outcome."""
    block, spec = model.block, JeffreysSpec(None, outcome_indices, ())

    def compute_hessian(x: jax.Array, *inputs: jax.Array) -> jax.Array:
        return spec.build_row_information(block, x, inputs, np.ones(block.row_count))(np.zeros(count_directions(block)))

    is_live = find_live_arguments(block, compute_hessian)[1:]
    return model.properties.is_smooth and not any(is_live[index] for index in outcome_indices)


def _project_designs(
    block: BlockProgram, x: jax.Array, inputs: Sequence[jax.Array], weights: jax.Array, basis: Array
) -> jax.Array:
    """Return each row's design D along the columns of `basis`, of shape (K, p, row_count)."""
    designs = evaluate_along(block, x, inputs, np.zeros(count_directions(block)))[1]
    basis = jnp.pad(basis, [(0, 1), (0, 0)])  # the coordinate -1 is a constant coefficient
    coordinates = [row for predictor in block.predictors for row in predictor.coordinates]
    channels = [basis[indices].T @ design for indices, design in zip(coordinates, designs, strict=True)]
    direct = [jnp.broadcast_to(basis[index, :, None], (block.size, block.row_count)) for index in block.direct]
    return jnp.where(weights > 0, jnp.stack([*channels, *direct]), 0)


def _sum_quadratic_forms(design: jax.Array, matrices: jax.Array) -> jax.Array:
    """Return Σ D′MD over the rows, for `matrices` M of shape (K, K, row_count)."""
    return jnp.einsum("kar,kbr->ab", design, (matrices[:, :, None] * design).sum(1))


def _sum_cubic_forms(design: jax.Array, tensors: jax.Array) -> jax.Array:
    """Return the like sum for `tensors` of shape (K, K, K, row_count), as the upper triangles of p matrices."""
    left = (tensors[:, :, :, None] * design[:, None]).sum(1)
    pairs = [(left[:, :, index, None] * design[:, index:]).sum(1) for index in range(design.shape[1])]
    return jnp.einsum("kar,kbr->ab", design, jnp.concatenate(pairs, 1))


@dataclass(frozen=True)
class _InformationPass:
    """The block function that returns I along the basis, or without one in the free coordinates."""

    spec: JeffreysSpec

    def __call__(
        self, block: BlockProgram, x: jax.Array, inputs: Sequence[jax.Array], weights: jax.Array, basis: Array | None
    ) -> list[jax.Array]:
        matrices = self.spec.build_row_information(block, x, inputs, weights)(np.zeros(count_directions(block)))
        design = _project_designs(block, x, inputs, weights, np.eye(block.size) if basis is None else basis)
        return [_sum_quadratic_forms(design, materialise(matrices))]


def sum_information(
    likelihood: LikelihoodEvaluator,
    spec: JeffreysSpec,
    x: Array,
    basis: Array | None = None,
    is_differentiable: bool = False,
) -> Array:
    """Return each member's expected information along `basis`; NaN where a row's density does not sum to 1."""
    return sum_over_blocks(likelihood, _InformationPass(spec), x, basis, is_differentiable).reshape(*x.shape, -1)


@dataclass(frozen=True)
class _DerivativePass:
    """The block function that returns Iₐ, tr Iₐᵦ and the volume term with its derivatives, all along the basis R."""

    spec: JeffreysSpec

    def __call__(
        self, block: BlockProgram, x: jax.Array, inputs: Sequence[jax.Array], weights: jax.Array, basis: jax.Array
    ) -> list[jax.Array]:
        design = _project_designs(block, x, inputs, weights, basis)
        leverages, origin = (design[:, None] * design).sum(2), np.zeros(len(design))
        compute_row_information = self.spec.build_row_information(block, x, inputs, weights)

        def differentiate_twice(direction: Array) -> tuple[jax.Array, jax.Array]:
            def differentiate_once(step: jax.Array) -> jax.Array:
                return jax.jvp(compute_row_information, (step,), (direction,))[1]

            def differentiate_again(other_direction: jax.Array) -> tuple[jax.Array, jax.Array]:
                first, second = jax.jvp(differentiate_once, (origin,), (other_direction,))
                return first, (leverages * second).sum((0, 1))

            return jax.vmap(differentiate_again, out_axes=(None, 0))(np.eye(len(origin)))

        if len(origin) == 1:
            first, second = (part[None] for part in differentiate_twice(np.ones(1)))
        else:  # one direction at a time, which keeps the memory at K³ numbers for each row
            first, second = lax.map(differentiate_twice, np.eye(len(origin)))
        first, second = materialise(first), materialise(second)
        sums = [_sum_cubic_forms(design, first), _sum_quadratic_forms(design, second)]
        if not self.spec.has_nonlinear_transforms:
            return sums

        def compute_log_volume(step: jax.Array) -> jax.Array:
            return self.spec.compute_log_volume(x + basis @ step)

        derivatives = jax.hessian(compute_log_volume), jax.grad(compute_log_volume), compute_log_volume
        # Every block repeats the volume term, and the last result counts the blocks.
        return [*sums, *(derivative(np.zeros(block.size)) for derivative in derivatives), jnp.ones(())]


@lru_cache(maxsize=16)
def _get_triangle_indices(size: int) -> HostArray:
    """Return, for each entry of a flattened symmetric matrix, its index in the upper triangle."""
    indices = np.zeros((size, size), int)
    indices[np.triu_indices(size)] = np.arange(size * (size + 1) // 2)
    return np.maximum(indices, indices.T).ravel()


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class JeffreysObjective(Objective):
    """The log-likelihood plus `scale` times the penalty. Its value is NaN where I is singular or cannot be summed."""

    likelihood: LikelihoodEvaluator
    scale: Array  # one over the unit of the sampling weights: a scalar, or one for each member
    spec: JeffreysSpec = jax.tree.static()

    @property
    def is_smooth(self) -> bool:
        return self.likelihood.is_smooth

    @property
    def is_small(self) -> bool:
        return self.likelihood.is_small

    def select_members(self, members: MemberIndex) -> Self:
        scale = get_namespace(self.scale, members).asarray(self.scale)[members] if self.scale.ndim else self.scale
        return replace(self, likelihood=self.likelihood.select_members(members), scale=scale)

    def compute_information(self, x: Array, observed: Array | None = None, is_differentiable: bool = False) -> Array:
        """Return I in the free coordinates. `observed` is A at `x`, if that is known."""
        if self.spec.support is None and observed is not None:
            return observed
        return sum_information(self.likelihood, self.spec, x, is_differentiable=is_differentiable)

    def evaluate(self, x: Array, request: DerivativeRequest, basis: Array | None = None) -> Evaluation:
        xp, is_diagonal = get_namespace(x), request & DerivativeRequest.DIAGONAL
        needs = (
            DerivativeRequest.GRADIENT | DerivativeRequest.HESSIAN | (request & DerivativeRequest.SCORE_OUTER_PRODUCT)
        )
        likelihood = self.likelihood.evaluate(x, needs, basis)
        is_differentiable = xp is not np and basis is not None  # JAX differentiates only evaluations in a basis
        information = self.compute_information(x, likelihood.information if basis is None else None, is_differentiable)
        inverse_factor = compute_inverse_factor(information)
        inflation = dot(get_diagonal(information), dot(inverse_factor, inverse_factor))
        scale = xp.where(inflation < MAX_VARIANCE_INFLATION, self.scale, np.nan)
        value = -xp.log(get_diagonal(inverse_factor)).sum(-1)
        if not request and not self.spec.has_nonlinear_transforms:
            return Evaluation(likelihood.value + scale * value)

        log_volume, gradient, curvature = self._differentiate_penalty(x, inverse_factor, is_differentiable)
        factor = multiply_matrices(information, inverse_factor)  # the transposed inverse of R
        factor = factor if basis is None else multiply_matrices(basis.mT, factor)
        curvature = multiply_matrices(multiply_matrices(factor, curvature), factor.mT)
        penalty = (
            scale * (value - log_volume),
            scale[:, None] * matvec(factor, gradient),
            scale[:, None, None] * curvature,
        )
        total = add_term(likelihood, Evaluation(*penalty))
        return total._replace(information=get_diagonal(total.information)) if is_diagonal else total

    def _differentiate_penalty(self, x: Array, basis: Array, is_differentiable: bool) -> tuple[Array, Array, Array]:
        """Return the volume term, and the penalty's gradient and negative Hessian along `basis`, which is R."""
        xp, size = get_namespace(x), x.shape[-1]
        sums = sum_over_blocks(self.likelihood, _DerivativePass(self.spec), x, basis, is_differentiable)
        first, second, volume = xp.split(sums, np.cumsum([size**2 * (size + 1) // 2, size**2]).tolist(), -1)
        first = first.reshape(len(x), size, -1)[..., _get_triangle_indices(size)]
        gradient = first[..., :: size + 1].sum(-1) / 2
        curvature = (first @ first.mT - second.reshape(basis.shape)) / 2
        if not self.spec.has_nonlinear_transforms:
            return xp.zeros(len(x)), gradient, curvature
        volume = volume[:, :-1] / volume[:, -1:]
        return volume[:, -1], gradient - volume[:, size**2 : -1], curvature + volume[:, : size**2].reshape(basis.shape)
