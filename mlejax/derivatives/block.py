"""The log-likelihood of one block of rows and its derivatives, as JAX functions."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mlejax.core.types import NOT_COMPUTED, Array, DerivativeRequest
from mlejax.derivatives.gram import (
    ChannelGroup,
    Contraction,
    contract_rows,
    expand_factors,
    iterate_gram_operands,
)
from mlejax.tracing.constant_elements import guard_constants
from mlejax.tracing.derivative_rules import needs_reverse_mode, prepare_differentiation
from mlejax.tracing.linear_predictors import LinearPredictor
from mlejax.tracing.primitive_overrides import Apply, apply_with_overrides
from mlejax.tracing.program import Op, Program
from mlejax.tracing.small_gathers import select_choices

_TANGENT_ELEMENT_COUNT = 2**22  # tangents are pushed through the program in batches of about this many numbers


@dataclass(frozen=True, eq=False)
class BlockProgram:
    """A program, and the directions in which it is differentiated.

    A channel is one column of a linear predictor's result. Derivatives are taken along the channels and the `direct`
    coordinates; with no predictors, that is plain forward-over-reverse differentiation in every coordinate.
    """

    program: Program
    leaf_count: int
    predictors: tuple[LinearPredictor, ...]
    direct: np.ndarray
    small_gathers: Mapping[int, int | None] = field(default_factory=dict)  # see `find_small_gathers`
    contraction: Contraction = Contraction.MATRIX

    @cached_property
    def spans(self) -> list[tuple[int, int]]:
        sizes = [self.program.get_shape(v)[0] for v in self.program.inputs[: self.leaf_count]]
        return list(itertools.pairwise([0, *itertools.accumulate(sizes)]))

    @property
    def size(self) -> int:
        return self.spans[-1][1]

    @property
    def row_count(self) -> int:
        return self.program.get_shape(self.program.outputs[0])[0]

    @property
    def has_loops(self) -> bool:
        return not self.program.op_names.isdisjoint(("scan", "while"))

    @cached_property
    def element_count(self) -> int:
        """The size of the largest array that depends on the parameters."""
        varying = self.program.find_dependents(self.program.inputs[: self.leaf_count])
        return max([self.row_count, *(self.program.avals[v].size for v in varying)])

    @cached_property
    def row_cost(self) -> int:
        """The approximate time for all derivatives of one row, in units of half a nanosecond."""
        directions = len(self.channels) + len(self.direct)
        return max((self.size + 4) ** 2, 16 * (self.element_count // self.row_count) * (1 + directions))

    @cached_property
    def plain(self) -> "BlockProgram":
        return (
            BlockProgram(self.program, self.leaf_count, (), np.arange(self.size), self.small_gathers)
            if self.predictors
            else self
        )

    @cached_property
    def channels(self) -> list[int]:
        """The predictor that each channel belongs to."""
        return [i for i, index in enumerate(self.predictors) for _ in index.coordinates]

    @cached_property
    def columns(self) -> np.ndarray:
        """The coordinate behind each column of the derivatives: every channel's coefficients, then the direct ones."""
        return np.concatenate([*(index.coordinates.ravel() for index in self.predictors), self.direct])

    @cached_property
    def groups(self) -> list[ChannelGroup]:
        shapes = [index.coordinates.shape for index in self.predictors]
        ends = itertools.accumulate(count for count, _ in shapes)
        return [
            ChannelGroup(end - count, end, width, self.contraction)
            for end, (count, width) in zip(ends, shapes, strict=True)
        ]


@lru_cache(maxsize=256)
def set_contraction(block: BlockProgram, contraction: Contraction) -> BlockProgram:
    """Return `block` with another contraction. Equal arguments give the same object, which keys the kernels."""
    return block if contraction is block.contraction else replace(block, contraction=contraction)


def _build_apply(block: BlockProgram, is_exhaustive: bool) -> Apply:
    def apply(op: Op, *operands: Array) -> list[Array]:
        if op.name == "gather" and op.outputs[0] in block.small_gathers:
            return [select_choices(op, block.small_gathers[op.outputs[0]], *operands)]
        return apply_with_overrides(op, *operands)

    return guard_constants(block.program, block.leaf_count, is_exhaustive, apply)


def compute_contributions(block: BlockProgram, x: Array, inputs: Sequence[Array]) -> Array:
    """Return the unweighted log-likelihood of each row."""
    apply = _build_apply(block, is_exhaustive=False)
    return block.program.run([*(x[first:last] for first, last in block.spans), *inputs], apply)[0]


def _perturb_leaves(block: BlockProgram, x: Array, delta: Array) -> list[Array]:
    """Return the leaves' coordinates, with `delta` added to the direct ones. The others carry no tangent at all."""
    leaves = []
    for first, last in block.spans:
        leaf, indices = x[first:last], np.flatnonzero((first <= block.direct) & (block.direct < last))
        if len(indices):
            part = delta[indices[0] : indices[-1] + 1]
            leaf += part if len(indices) == last - first else part @ np.eye(last - first)[block.direct[indices] - first]
        leaves.append(leaf)
    return leaves


def evaluate_shifted(
    block: BlockProgram, x: Array, inputs: Sequence[Array], shifts: Array, delta: Array, is_retry: bool = False
) -> tuple[Array, list[Array]]:
    """Return the program's result with `shifts` added to the channels and `delta` to the direct coordinates.

    `shifts` has shape (channel_count, row_count). Also returns each channel's design, (column_count, row_count).
    A retry, which follows a derivative that was not finite, masks the constant elements of every operation.
    """
    by_op, designs = {id(index.op): i for i, index in enumerate(block.predictors)}, {}
    apply_guarded = _build_apply(block, is_exhaustive=is_retry)

    def apply(op: Op, *operands: Array) -> list[Array]:
        if (i := by_op.get(id(op))) is None:
            return apply_guarded(op, *operands)
        index = block.predictors[i]
        designs[i] = jnp.moveaxis(operands[index.design], index.design_axis, 1).astype(float)
        if index.is_column_major and (coefficients := operands[1 - index.design]).ndim == 1:
            result = lax.stop_gradient(coefficients @ designs[i])  # XLA would copy a transposed design
        else:
            (result,) = op.bind(*map(lax.stop_gradient, operands))
        first = block.channels.index(i)
        shift = shifts[first : first + len(index.coordinates)]
        return [result + (shift[0] if result.ndim == 1 else jnp.moveaxis(shift, 1, index.result_axis))]

    values = block.program.run([*_perturb_leaves(block, x, delta), *inputs], apply)[0]
    return values, [designs[i] for i in block.channels]


class DerivativeOptions(NamedTuple):
    """What `compute_derivatives` computes, and how."""

    request: DerivativeRequest
    is_forward: bool = False  # avoids reverse mode, which takes NaN from the branch of a `where` that is not selected
    has_sampling_weights: bool = False  # whether the weights enter the scores' outer product squared
    function: Callable[..., list[Array]] | None = None  # replaces `compute_derivatives`; see `custom_passes`
    is_differentiable: bool = False  # whether JAX may differentiate the results of `function`


class _DirectionalDerivatives(NamedTuple):
    """Derivatives along the K directions, which are the channels and then the direct coordinates."""

    value: Array
    designs: list[Array]  # one (column_count, row_count) for each channel
    channel_gradient: Array  # (channel_count, row_count), weighted
    direct_gradient: Array
    scores: Array = NOT_COMPUTED  # (K, row_count), unweighted
    channel_hessian: Array = NOT_COMPUTED  # (K, channel_count, row_count), weighted
    direct_hessian: Array = NOT_COMPUTED  # (K, direct_count)


def _differentiate(
    block: BlockProgram,
    options: DerivativeOptions,
    x: Array,
    inputs: Sequence[Array],
    weights: Array,
    basis: Array | None,
) -> _DirectionalDerivatives:
    channel_count, direction_count = len(block.channels), len(block.channels) + len(block.direct)
    origin = jnp.zeros((channel_count, block.row_count)), jnp.zeros(len(block.direct))

    def compute_total(shifts: Array, delta: Array, weights: Array = weights) -> tuple[Array, tuple]:
        delta = delta if basis is None else basis @ delta
        values, designs = evaluate_shifted(block, x, inputs, shifts, delta, options.is_forward)
        values = lax.select(weights > 0, values, jnp.zeros(block.row_count))
        total = (weights * values).sum()
        return total, (total, values, designs)

    def compute_gradient(shifts: Array, delta: Array, weights: Array = weights) -> tuple[tuple, tuple]:
        """Return the contributions with the gradients, and the total with the designs."""
        if options.is_forward:  # there are no channels
            gradient, (total, values, designs) = jax.jacfwd(compute_total, 1, has_aux=True)(shifts, delta, weights)
            return (values, shifts, gradient), (total, designs)
        gradients, (total, values, designs) = jax.grad(compute_total, (0, 1), has_aux=True)(shifts, delta, weights)
        return (values, *gradients), (total, designs)

    def differentiate_along(direction: Array) -> tuple[tuple, tuple]:
        tangents = jnp.broadcast_to(direction[:channel_count, None], origin[0].shape), direction[channel_count:]
        if needs_reverse_mode(
            block.program, block.leaf_count
        ):  # the scores are the gradient's derivative in the weights
            (values, *gradients), transpose, common = jax.vjp(compute_gradient, *origin, weights, has_aux=True)
            *hessians, scores = transpose((jnp.zeros_like(values), *tangents))
            return (*common, *gradients), (scores, *hessians)
        (_, *gradients), second_order, common = jax.jvp(compute_gradient, origin, tangents, has_aux=True)
        return (*common, *gradients), second_order

    if options.request == DerivativeRequest.GRADIENT:
        (_, *gradients), common = compute_gradient(*origin)
        return _DirectionalDerivatives(*common, *gradients)
    tangent_size = block.element_count * (direction_count if options.is_forward else 1)
    batch_size = min(direction_count, max(1, _TANGENT_ELEMENT_COUNT // tangent_size))
    differentiate_batch = jax.vmap(differentiate_along, out_axes=(None, 0))
    if batch_size == direction_count:
        common, second_order = differentiate_batch(np.eye(direction_count))
        return _DirectionalDerivatives(*common, *second_order)
    parts = lax.map(
        lambda indices: differentiate_batch(jax.nn.one_hot(indices, direction_count, dtype=float))[1],
        np.arange(direction_count + -direction_count % batch_size).reshape(-1, batch_size),
    )
    second_order = tuple(lax.collapse(part, 0, 2)[:direction_count] for part in parts)
    return _DirectionalDerivatives(*differentiate_along(np.zeros(direction_count))[0], *second_order)


def materialise(factors: Array) -> jax.Array:
    """Return `factors`. XLA would otherwise recompute a row's factor for each column that it multiplies."""
    return lax.optimization_barrier(factors)


def compute_derivatives(
    block: BlockProgram,
    options: DerivativeOptions,
    x: Array,
    inputs: Sequence[Array],
    weights: Array,
    basis: Array | None = None,
) -> list[Array]:
    """Return the pieces that `unpack_evaluation` puts together, or one result for each row.

    With `basis`, derivatives are along its columns, which keeps the digits that X′X loses to bad conditioning.
    """
    if options.function:
        return options.function(block, x, inputs, weights, basis)
    request = options.request
    if request == DerivativeRequest.ROWS:
        return [compute_contributions(block, x, inputs)]
    if request == DerivativeRequest.VALUE:
        return [jnp.where(weights > 0, weights * compute_contributions(block, x, inputs), 0).sum()]
    with prepare_differentiation(block.program, block.leaf_count):
        value, designs, channel_gradient, direct_gradient, scores, channel_hessian, direct_hessian = _differentiate(
            block, options, x, inputs, weights, basis
        )
    channel_count = len(designs)
    if request == DerivativeRequest.SCORES:
        return [jnp.concatenate(expand_factors(block.groups, designs, materialise(scores))).T]
    # Each design is multiplied as it is stored, so that XLA does not make a transposed copy for the gradient.
    gradients = [
        design @ row if block.predictors[predictor].is_column_major else row @ design.T
        for predictor, row, design in zip(block.channels, channel_gradient, designs, strict=True)
    ]
    pieces = [value, *gradients, direct_gradient]
    if DerivativeRequest.DIAGONAL in request:
        sums = [materialise(channel_hessian[i, i]) @ design.T**2 for i, design in enumerate(designs)]
        return [*pieces, *sums, jnp.diagonal(direct_hessian[channel_count:])]
    row_factors, corners = [], []
    if DerivativeRequest.HESSIAN in request:
        row_factors.append(channel_hessian)
        corners.append(direct_hessian[channel_count:])
    if DerivativeRequest.SCORE_OUTER_PRODUCT in request:
        weighted = scores * (weights * weights if options.has_sampling_weights else weights)
        row_factors.append(weighted[:, None] * scores[:channel_count])
        corners.append(jnp.inner(scores[channel_count:], weighted[channel_count:]))
    sums = []
    if row_factors and channel_count:
        pairs = iterate_gram_operands(block.groups, designs, jnp.stack([*map(materialise, row_factors)], 2))
        sums = [*itertools.starmap(contract_rows, pairs)]
    for index, corner in enumerate(corners):
        pieces += [*(piece[:, index] for piece in sums), corner]
    return pieces
