"""The GMM objective −½ g′Wg, where g is the weighted sum of the rows' moment conditions.

The moments are traced as the log-likelihood `moments(params, data) @ multipliers`, which gives them its validation and
its row blocks. That function's Hessian, at the multipliers Wg, is also the second-order term of the objective's.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.core.linalg import get_diagonal
from mlejax.core.tree import map_arrays
from mlejax.core.types import DerivativeRequest, Evaluation, HostArray, MemberIndex, Objective
from mlejax.derivatives.block import BlockProgram, compute_contributions
from mlejax.derivatives.chunked_data import ChunkedData
from mlejax.derivatives.custom_passes import (
    count_directions,
    evaluate_along,
    find_live_arguments,
    iterate_rows,
    replace_input,
    sum_over_blocks,
)
from mlejax.derivatives.packing import sum_by_coordinate


class MomentSums(NamedTuple):
    """Weighted sums over the rows at the coordinates `x`, for q moments and p coordinates."""

    x: HostArray
    total: HostArray  # g, of shape (q,)
    jacobian: HostArray  # G, of shape (q, p)
    outer_product: HostArray  # S, of shape (q, q), for independent rows


@lru_cache(maxsize=256)
def _remove_multipliers(block: BlockProgram) -> BlockProgram:
    """Return the block whose result is the matrix of moments, the first operand of the last operation."""
    product = block.program.producers[block.program.outputs[0]]
    ops = tuple(op for op in block.program.ops if op is not product)
    return replace(block, program=replace(block.program, ops=ops, outputs=product.inputs[:1]))


def _differentiate_rows(block: BlockProgram, x: jax.Array, inputs: Sequence[jax.Array]) -> tuple:
    """Return the moments, their derivatives in each direction, of shape (K, row_count, q), and the designs."""
    block, origin = _remove_multipliers(block), np.zeros(count_directions(block))

    def differentiate(direction: jax.Array) -> tuple:
        return jax.jvp(lambda step: evaluate_along(block, x, inputs, step), (origin,), (direction,), has_aux=True)

    return jax.vmap(differentiate, out_axes=(None, 0, None))(np.eye(len(origin)))


@lru_cache(maxsize=256)
def _has_constant_jacobian(block: BlockProgram) -> bool:
    return not find_live_arguments(block, lambda x, *inputs: _differentiate_rows(block, x, inputs)[1])[0]


@dataclass(frozen=True)
class _SumPass:
    """The block function that returns g, G and S."""

    has_sampling_weights: bool

    def __call__(
        self, block: BlockProgram, x: jax.Array, inputs: Sequence[jax.Array], weights: jax.Array, _: jax.Array
    ) -> list[jax.Array]:
        moments, derivatives, designs = _differentiate_rows(block, x, inputs)
        weights, is_counted = weights[:, None], weights[:, None] > 0
        moments, derivatives = jnp.where(is_counted, moments, 0), jnp.where(is_counted, weights * derivatives, 0)
        weighted = weights * moments
        channels = [design @ derivative for design, derivative in zip(designs, derivatives, strict=False)]
        columns = jnp.concatenate([*channels, derivatives[len(designs) :].sum(1)])
        outer_product = weighted.T @ (weighted if self.has_sampling_weights else moments)
        return [weighted.sum(0), sum_by_coordinate(block, columns.T), outer_product]


def _compute_moment_rows(
    block: BlockProgram, x: jax.Array, inputs: Sequence[jax.Array], weights: jax.Array, _: jax.Array
) -> list[jax.Array]:
    return [jnp.where(weights[:, None] > 0, compute_contributions(_remove_multipliers(block), x, inputs), 0)]


@dataclass(frozen=True, eq=False)
class MomentFunction:
    """The moment conditions of one data set."""

    data: ChunkedData

    @property
    def multiplier_index(self) -> int:
        """The index in `data.arrays` of the multipliers, the second operand of the program's last operation."""
        program, leaf_count = self.data.model.block.program, self.data.model.block.leaf_count
        return program.inputs.index(program.producers[program.outputs[0]].inputs[1]) - leaf_count

    @property
    def moment_count(self) -> int:
        return len(self.data.arrays[self.multiplier_index])

    @property
    def is_affine(self) -> bool:
        """Whether the program proves that the moments are affine in the coordinates, as in linear IV."""
        return self.data.is_smooth and _has_constant_jacobian(self.data.model.block)

    def compute_sums(self, x: HostArray) -> MomentSums:
        """Return g, G and S at `x`, from one pass over the data."""
        sums, count = (
            sum_over_blocks(self.data, _SumPass(self.data.has_sampling_weights), x[None])[0],
            self.moment_count,
        )
        total, jacobian, outer_product = np.split(np.asarray(sums), [count, count * (1 + len(x))])
        return MomentSums(x, total, jacobian.reshape(count, -1), outer_product.reshape(count, count))

    def compute_hessian(self, x: HostArray, multipliers: HostArray) -> HostArray:
        """Return the Hessian of `multipliers`′g at `x`."""
        data = replace_input(self.data, self.multiplier_index, multipliers)
        return -data.evaluate(x[None], DerivativeRequest.GRADIENT | DerivativeRequest.HESSIAN).information[0]

    def iterate_rows(self, x: HostArray) -> Iterator[HostArray]:
        """Yield the unweighted moments at `x`, in chunks of consecutive rows."""
        return iterate_rows(self.data, _compute_moment_rows, x)


@dataclass(frozen=True, eq=False)
class GmmObjective(Objective):
    """The objective with W = CC′, where C is `weight_factor`. Its B is G′WSWG. Every member is the same data set.

    Affine moments are extrapolated from `initial_sums`, so that their steps make no pass over the data.
    """

    moments: MomentFunction
    weight_factor: HostArray
    initial_sums: MomentSums

    @property
    def is_smooth(self) -> bool:
        return self.moments.data.is_smooth

    def select_members(self, members: MemberIndex) -> Self:
        return self

    def evaluate(self, x: HostArray, request: DerivativeRequest, basis: HostArray | None = None) -> Evaluation:
        bases = [None] * len(x) if basis is None else basis
        points = [self._evaluate_point(point, request, columns) for point, columns in zip(x, bases, strict=True)]
        return map_arrays(lambda *fields: np.array(fields), *points)

    def _evaluate_point(self, x: HostArray, request: DerivativeRequest, basis: HostArray | None) -> Evaluation:
        sums, factor, is_affine = self.initial_sums, self.weight_factor, self.moments.is_affine
        if is_affine:
            sums = sums._replace(total=sums.total + sums.jacobian @ (x - sums.x))
        elif not np.array_equal(x, sums.x):
            sums = self.moments.compute_sums(x)
        residuals = factor.T @ sums.total
        jacobian = factor.T @ (sums.jacobian if basis is None else sums.jacobian @ basis)
        value, gradient = -residuals @ residuals / 2, -residuals @ jacobian
        if not request & ~DerivativeRequest.GRADIENT:
            return Evaluation(value, gradient)
        information = jacobian.T @ jacobian
        if not is_affine and np.isfinite(value):
            hessian = self.moments.compute_hessian(x, factor @ residuals)
            information += hessian if basis is None else basis.T @ hessian @ basis
        projection = factor @ jacobian
        information = get_diagonal(information) if request & DerivativeRequest.DIAGONAL else information
        return Evaluation(value, gradient, information, projection.T @ sums.outer_product @ projection)
