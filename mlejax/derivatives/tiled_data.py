"""Members whose rows are cut into equal tiles and stacked on a device: the layout of batches, GPUs and `solve`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import compress
from typing import Self

import jax
import numpy as np

from mlejax.core.backend import Backend, get_default_backend
from mlejax.core.compilation import Kernel, allocate_aligned, get_kernel, transfer
from mlejax.core.namespace import get_namespace
from mlejax.core.tree import map_arrays, take_members
from mlejax.core.types import NOT_COMPUTED, Array, DerivativeRequest, HostArray, MemberIndex
from mlejax.derivatives.block import BlockProgram, DerivativeOptions, set_contraction
from mlejax.derivatives.blocking import BlockedLikelihood
from mlejax.derivatives.gram import Contraction
from mlejax.derivatives.kernels import evaluate_tiles, get_kernel_lock
from mlejax.derivatives.objective import LikelihoodEvaluator
from mlejax.derivatives.packing import sum_by_coordinate
from mlejax.inputs.columns import fetch_to_host

# The elements of the tiles that are differentiated together: they fit a core's cache, or keep an accelerator busy.
_CPU_GROUP_ELEMENTS, _ACCELERATOR_GROUP_ELEMENTS = 2**16, 2**29
_MAX_CPU_GROUP_SIZE, _MAX_ACCELERATOR_GROUP_SIZE = 512, 2**17
_SHARED_COLUMN_COUNTS = range(7, 51)  # with fewer columns, a fused loop is faster
# The products of a shared design's columns need this many members to repay them, in groups up to this much larger.
_MIN_SHARED_GROUP_SIZE, _SHARED_GROUP_FACTOR = 32, 64
_MAX_CPU_PRODUCT_ELEMENTS = 2**17  # larger products leave the cache, and are slower than each member's matrix product
_GROUPS_PER_CALL = 16  # on a CPU
_ACCELERATOR_CALL_SIZES = (1, 2**6, 2**12, 2**16)  # in members; each is compiled
# On a CPU, stacked arrays are padded to one length, so that every member count shares the compiled functions.
_MATRIX_BYTES = 16  # for each entry of a member's p-by-p matrices
_CPU_CAPACITY_BYTES, _MAX_CPU_CAPACITY = 2**24, 2**13


def concatenate_ranges(first: Array, counts: Array) -> HostArray:
    """Return the concatenation of `range(first[i], first[i] + counts[i])`."""
    ends = np.cumsum(counts)
    return np.arange(ends[-1] if len(ends) else 0) + np.repeat(first - (ends - counts), counts)


def pad_members[Record](record: Record, member_count: int) -> Record:
    """Return `record` with its last member repeated up to `member_count` members."""

    def pad(array: Array) -> Array:
        return array if len(array) == member_count else array[np.minimum(np.arange(member_count), len(array) - 1)]

    return map_arrays(pad, record)


def _round_down(count: float) -> int:
    """Return the largest power of two up to `count`, and at least 1."""
    return 1 << max(int(count).bit_length() - 1, 0)


def choose_tile_capacity(block: BlockProgram, tile_bytes: int) -> int:
    """Return the number of tiles in a chunk on a CPU, where `tile_bytes` counts the data that tiles do not share."""
    return min(_round_down(_CPU_CAPACITY_BYTES / (tile_bytes + _MATRIX_BYTES * block.size**2)), _MAX_CPU_CAPACITY)


@lru_cache(maxsize=256)
def _choose_contraction(
    block: BlockProgram, is_stacked: tuple[bool, ...], has_weights: bool, is_accelerator: bool
) -> Contraction:
    if not (any(is_stacked) or has_weights):  # one member
        return Contraction.MATRIX
    per_member = block.program.find_dependents(compress(block.program.inputs[block.leaf_count :], is_stacked))
    designs = [predictor.op.inputs[predictor.design] for predictor in block.predictors]
    fits_cache = is_accelerator or block.row_count * len(block.columns) ** 2 <= _MAX_CPU_PRODUCT_ELEMENTS
    if designs and per_member.isdisjoint(designs) and len(block.columns) in _SHARED_COLUMN_COUNTS and fits_cache:
        return Contraction.SHARED
    return Contraction.MATRIX


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class TiledData(LikelihoodEvaluator):
    """Member i has `tile_counts[i]` tiles from `first_tiles[i]` on, or one without `tile_counts`. It is a pytree.

    The arrays marked in `stacked_mask` have a leading axis of tiles, and so has `weights`, which is 0 on padding.
    Members that share long data have a tile of several blocks: `weights` then has the axes (tile, block, row), and each
    array that is split into rows has a leading axis of blocks.
    """

    model: BlockedLikelihood = field(metadata={"static": True})
    arrays: Sequence[Array]
    stacked_mask: tuple[bool, ...] = field(metadata={"static": True})
    weights: Array
    has_sampling_weights: bool = field(metadata={"static": True})
    is_small: bool = field(metadata={"static": True})
    first_tiles: Array
    tile_counts: Array = NOT_COMPUTED
    backend: Backend = field(default_factory=get_default_backend, metadata={"static": True})

    def select_members(self, members: MemberIndex) -> Self:
        xp = get_namespace(self.first_tiles, members)
        first, counts = map_arrays(lambda array: xp.asarray(array)[members], (self.first_tiles, self.tile_counts))
        return replace(self, first_tiles=first, tile_counts=counts)

    def round_up_request(self, request: DerivativeRequest) -> DerivativeRequest:
        is_diagonal = request & DerivativeRequest.DIAGONAL
        return super().round_up_request(request if is_diagonal else request | DerivativeRequest.HESSIAN)

    def choose_kernel(
        self, request: DerivativeRequest, is_forward: bool = False, has_basis: bool = False
    ) -> tuple[BlockProgram, DerivativeOptions]:
        block, options = super().choose_kernel(request, is_forward, has_basis)
        return set_contraction(block, self._get_contraction(block)), options

    def _get_contraction(self, block: BlockProgram) -> Contraction:
        return _choose_contraction(block, self.stacked_mask, self.weights is not None, self.backend.is_accelerator)

    @cached_property
    def tiles(self) -> Array:
        """The index of each tile of each member."""
        return self.first_tiles if self.tile_counts is None else concatenate_ranges(self.first_tiles, self.tile_counts)

    def repeat_for_tiles(self, values: Array) -> Array:
        """Return each member's entry of `values` once for each of its tiles."""
        return values if self.tile_counts is None or values is None else np.repeat(values, self.tile_counts, 0)

    def reduce_by_member(self, values: Array, combine: np.ufunc = np.add) -> Array:
        """Return the tiles' `values`, combined within each member."""
        return (
            values
            if self.tile_counts is None
            else combine.reduceat(values, np.cumsum(self.tile_counts) - self.tile_counts)
        )

    @property
    def group_size(self) -> int:
        """The number of tiles that are differentiated together."""
        block = self.model.block
        element_count: float = block.element_count * (4 + len(block.direct)) + block.size**2
        if self.backend.is_accelerator:
            element_count += block.row_count * len(block.columns)  # a wide design's copies fill the memory first
            return _round_down(min(_ACCELERATOR_GROUP_ELEMENTS, self.backend.memory_limit / 256) / element_count)
        if self._get_contraction(block) is Contraction.SHARED:
            element_count /= min(_SHARED_GROUP_FACTOR, _MIN_SHARED_GROUP_SIZE * element_count / _CPU_GROUP_ELEMENTS + 1)
        return min(_round_down(_CPU_GROUP_ELEMENTS / element_count), _MAX_CPU_GROUP_SIZE)

    def choose_solver_group_size(self, member_count: int) -> int:
        """Return the number of members that take a step together in a compiled loop.

        The last steps, which few members need, cost a whole group. An accelerator's groups are equal, and small enough
        for that, unless they would be too small to keep it busy.
        """
        if not self.backend.is_accelerator:
            return self.group_size
        size = min(self.group_size, _MAX_ACCELERATOR_GROUP_SIZE)
        return math.ceil(member_count / math.ceil(member_count / size))

    @property
    def tile_row_count(self) -> int:
        return self.model.block.row_count if self.weights is None else math.prod(self.weights.shape[1:])

    @property
    def tile_capacity(self) -> int:
        """The length to which stacked arrays are padded on a CPU."""
        block = self.model.block
        inputs = compress(block.program.inputs[block.leaf_count :], self.stacked_mask)
        return choose_tile_capacity(block, 8 * (self.tile_row_count + sum(block.program.avals[v].size for v in inputs)))

    def transfer(self) -> Self:
        """Return the same data with every array on the device. Do this once, before evaluating repeatedly."""
        if all(isinstance(array, jax.Array) for array in jax.tree.leaves((self.weights, self.arrays))):
            return self

        def move(array: Array, is_stacked: bool) -> jax.Array:
            if is_stacked and not self.backend.is_accelerator:
                length = max(self.tile_capacity, _round_down(2 * len(array) - 1))
                array, source = allocate_aligned((length, *array.shape[1:]), array.dtype), array
                array[: len(source)] = source
            return transfer(array, self.backend)

        weights = None if self.weights is None else move(self.weights, True)
        return replace(self, arrays=[*map(move, self.arrays, self.stacked_mask)], weights=weights)

    def _get_static_arguments(
        self, block: BlockProgram, options: DerivativeOptions
    ) -> tuple[BlockProgram, DerivativeOptions, tuple[bool, ...], Backend, int]:
        group_size = self.group_size
        if (
            self.backend.is_accelerator and self.tile_counts is not None and self.weights is not None
        ):  # equal groups, the last of which is nearly full
            group_size = math.ceil(len(self.weights) / math.ceil(len(self.weights) / group_size))
        return block, options, self.stacked_mask, self.backend, group_size

    def get_kernel(self, block: BlockProgram, options: DerivativeOptions) -> Kernel:
        return get_kernel(
            evaluate_tiles, self.backend, *self._get_static_arguments(block, options), has_loops=block.has_loops
        )

    def compute_packed_sums(
        self, block: BlockProgram, options: DerivativeOptions, x: Array, basis: Array | None
    ) -> Array:
        if get_namespace(x) is not np:
            static = self._get_static_arguments(block, options)
            return evaluate_tiles(
                *static, None, self.first_tiles, self.tile_counts, x, basis, self.weights, self.arrays
            )
        data, kernel, size = (
            self.transfer(),
            self.get_kernel(block, options),
            min(_GROUPS_PER_CALL * self.group_size, max(self.tile_capacity, self.group_size)),
        )
        if self.backend.is_accelerator:
            size = next((size for size in _ACCELERATOR_CALL_SIZES if size >= len(x)), _ACCELERATOR_CALL_SIZES[-1])
            size = min(size, self.group_size)
        results = []
        for start in range(0, len(x), size):
            members = take_members((self.first_tiles, self.tile_counts, x, basis), slice(start, start + size))
            member_count = len(members[0])
            with get_kernel_lock(self.model.properties):
                result = kernel(member_count, *pad_members(members, size), data.weights, data.arrays)
                is_padded = self.backend.is_accelerator and member_count < size  # padding is not worth a transfer
                results.append(fetch_to_host(result[:member_count] if is_padded else result)[:member_count])
        return np.concatenate(results)

    def compute_rows(self, block: BlockProgram, options: DerivativeOptions, x: Array) -> Array:
        """Return the result for each tile and row, for `options` that are not summed."""
        return replace(self, first_tiles=self.tiles, tile_counts=None).compute_packed_sums(
            block, options, self.repeat_for_tiles(x), None
        )

    def evaluate_rows(self, request: DerivativeRequest, x: Array) -> Array:
        """Return the unweighted contributions or scores, for each tile and row."""
        block, options = self.choose_kernel(request)
        result = self.compute_rows(block, options._replace(has_sampling_weights=False), x)
        return sum_by_coordinate(block, result) if request == DerivativeRequest.SCORES else result
