"""The matrix X′WX of a block of rows, in pieces that skip most of what its symmetries repeat.

X has a group of columns for each channel of each linear predictor, and then one for each direct coordinate. The
channels of a predictor share its design, so their part of the matrix is symmetric both in the channels and in the
design's columns.
"""

import enum
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from mlejax.core.types import Array, HostArray

_MIN_CHANNEL_PAIRS = 10  # from which the products of columns repay their cost
_PANEL_WIDTH, _PRODUCT_PANEL_WIDTH = 50, 10  # in columns; a panel is the part of the upper triangle in one product
_SHARED_PANEL_COUNT = 3  # at least; the members' weights are many, so even narrow panels are efficient products

type Operands = tuple[Array, Array]  # two arrays whose last axis is the rows


class Contraction(enum.Enum):
    """How the sums over rows are computed."""

    MATRIX = enum.auto()  # matrix products of the weighted design with the design
    SHARED = enum.auto()  # the members share the design, so products of its columns meet all their weights at once


class ChannelGroup(NamedTuple):
    """A linear predictor's channels, `first` to `last`, and the width of their design."""

    first: int
    last: int
    width: int
    contraction: Contraction

    @property
    def channel_pairs(self) -> tuple[HostArray, HostArray]:
        rows, columns = np.triu_indices(self.last - self.first)
        return rows, columns

    @property
    def multiplies_columns(self) -> bool:
        """Whether it takes less work to multiply the columns by each other than by the weight of each pair."""
        has_many_channels = len(self.channel_pairs[0]) >= max(_MIN_CHANNEL_PAIRS, self.width / 4)
        return has_many_channels or self.contraction is Contraction.SHARED

    @property
    def panels(self) -> Iterator[tuple[int, int]]:
        width = _PRODUCT_PANEL_WIDTH if self.multiplies_columns else _PANEL_WIDTH
        count = max(math.ceil(self.width / width), _SHARED_PANEL_COUNT * (self.contraction is Contraction.SHARED))
        count = min(count, self.width)
        return itertools.pairwise(np.linspace(0, self.width, 1 + count).round().astype(int).tolist())


def contract_rows(left: Array, right: Array) -> Array:
    """Return `jnp.inner(left, right)`. XLA would make a transposed copy of a right operand with three axes."""
    return jnp.inner(left, lax.optimization_barrier(right).reshape(-1, right.shape[-1])).reshape(
        left.shape[:-1] + right.shape[:-1]
    )


def expand_factors(groups: Sequence[ChannelGroup], designs: Sequence[Array], factors: Array) -> list[Array]:
    """Map `factors` from (direction, ..., row) to (column of X, ..., row), for `groups` and the direct coordinates."""
    inner_axes = tuple(range(1, factors.ndim - 1))
    parts = [factors[g.first : g.last, None] * jnp.expand_dims(designs[g.first], inner_axes) for g in groups]
    return [*(part.reshape(-1, *factors.shape[1:]) for part in parts), factors[len(designs) :]]


def iterate_gram_operands(
    groups: Sequence[ChannelGroup], designs: Sequence[Array], weights: Array
) -> Iterator[Operands]:
    """Yield the operands of every piece but the direct coordinates' corner, for several W at once.

    `weights` has the axes (direction, channel, matrix, row), and each piece has the matrices along its second axis.
    """
    for index, group in enumerate(groups):
        design = lax.optimization_barrier(designs[group.first])  # one transposed copy for all products
        upper = jnp.concatenate([weights[channel : group.last, channel] for channel in range(group.first, group.last)])
        for first, last in group.panels:
            if group.multiplies_columns:
                yield upper, design[first:last, None] * design[first:]
            else:
                yield upper[:, :, None] * design[first:last], design[first:]
        for later in expand_factors(groups[index + 1 :], designs, weights[:, group.first : group.last]):
            yield later.swapaxes(1, 2), design


def compute_gram_indices(groups: Sequence[ChannelGroup], size: int) -> tuple[HostArray, int]:
    """Return the index of each entry of a matrix of that size among its flattened pieces, and their total length."""
    indices, length, offset = np.full((size, size), np.iinfo(np.intp).max), 0, 0

    def allocate_indices(*shape: int) -> HostArray:
        nonlocal length
        length += math.prod(shape)
        return np.arange(length - math.prod(shape), length).reshape(shape)

    for group in groups:
        columns = offset + np.arange((group.last - group.first) * group.width).reshape(-1, group.width)
        one, other = (columns[channels] for channels in group.channel_pairs)
        for first, last in group.panels:
            piece = allocate_indices(len(one), last - first, group.width - first)
            for a, b in (one, other), (other, one):
                indices[a[:, first:last, None], b[:, None, first:]] = piece
        indices[offset + columns.size :, columns] = allocate_indices(size - offset - columns.size, *columns.shape)
        offset += columns.size
    indices[offset:, offset:] = allocate_indices(size - offset, size - offset)
    return np.minimum(indices, indices.T), length
