"""The likelihood of one data set, evaluated in chunks of rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, reduce
from itertools import compress
from typing import Self

import numpy as np

from mlejax.core.backend import CORE_COUNT, Backend, choose_backend, map_in_parallel
from mlejax.core.compilation import Kernel, get_kernel, transfer
from mlejax.core.tree import take_rows
from mlejax.core.types import Array, DerivativeRequest, HostArray, MemberIndex
from mlejax.derivatives.block import BlockProgram, DerivativeOptions
from mlejax.derivatives.blocking import BlockedLikelihood
from mlejax.derivatives.chunk_loader import Chunk, ChunkLoader, cut_into_tiles, prepare_argument, take_tiled_rows
from mlejax.derivatives.kernels import evaluate_chunk, get_kernel_lock
from mlejax.derivatives.objective import LikelihoodEvaluator
from mlejax.derivatives.packing import sum_by_coordinate
from mlejax.derivatives.tiled_data import TiledData
from mlejax.inputs.columns import fetch_to_host, is_sharded

_WINDOW_BYTES = 2**22 - 2**10  # NumPy asks for huge pages from 4 MiB on, which a small chunk would pay to clear
_MAX_BLOCKS_PER_CHUNK = 64
_SMALL_WORK = 2**23  # in units of `BlockProgram.row_cost`: about a millisecond
_DEVICE_MEMORY_SHARE = 1 / 8  # for a chunk's data, which is held three times over while it is cut into tiles


def is_small_problem(row_count: int, parameter_count: int) -> bool:
    """Return whether a pass with every derivative of a linear predictor takes no more than about a millisecond."""
    return row_count * (parameter_count + 4) ** 2 <= _SMALL_WORK


class ChunkedData(LikelihoodEvaluator):
    """Every member is the same data set of `n` contributions. `weights` is None or has one for each.

    A CPU reads the user's arrays in place. An accelerator holds them as tiles, or streams them if they do not fit.
    """

    def __init__(
        self, model: BlockedLikelihood, arrays: Sequence[Array], n: int, weights: Array, has_sampling_weights: bool
    ) -> None:
        block = model.block
        self.model, self.arrays, self.n = model, arrays, n
        self.weights, self.has_sampling_weights = weights, has_sampling_weights
        self.is_small = n * block.row_cost <= _SMALL_WORK
        self._is_rowwise = model.rowwise or (False,) * len(arrays)
        self._dtypes = [block.program.avals[variable].dtype for variable in block.program.inputs[block.leaf_count :]]
        self._loaders: dict[bool, ChunkLoader] = {}
        self._tiles: TiledData | None = None

    @cached_property
    def backend(self) -> Backend:  # type: ignore[override]
        """A small problem, or one long sequential loop, is faster on the CPU."""
        is_sequential = self.model.rowwise is None and "scan" in self.model.block.program.op_names
        return choose_backend((self.is_small or is_sequential) and not any(map(is_sharded, self.arrays)))

    def select_members(self, members: MemberIndex) -> Self:
        return self

    def round_up_request(self, request: DerivativeRequest) -> DerivativeRequest:
        """With few parameters, B adds too little to the cost of A to be worth another kernel."""
        if request & DerivativeRequest.HESSIAN and is_small_problem(self.n, self.model.block.size):
            return DerivativeRequest.FULL
        return super().round_up_request(request)

    def select_rows(self, rows: Array) -> ChunkedData:
        """Return the likelihood of some rows, which must be independent."""
        if self.backend.is_accelerator and (tiles := self._get_only_tiles()):
            parts = get_kernel(take_tiled_rows, self.backend)([*compress(tiles.arrays, self._is_rowwise)], rows)
        else:
            parts = [take_rows(array, rows) for array in compress(self.arrays, self._is_rowwise)]
        remaining = iter(parts)
        arrays = [next(remaining) if flag else a for a, flag in zip(self.arrays, self._is_rowwise, strict=True)]
        weights = None if self.weights is None else self.weights[rows]
        return ChunkedData(self.model, arrays, len(rows), weights, self.has_sampling_weights)

    def replace_weights(self, weights: Array) -> ChunkedData:
        """Return the likelihood under other weights."""
        return ChunkedData(self.model, self.arrays, self.n, weights, self.has_sampling_weights)

    def replace_arrays(self, arrays: Sequence[Array]) -> ChunkedData:
        """Return the likelihood of other data with the same shapes."""
        return ChunkedData(self.model, arrays, self.n, self.weights, self.has_sampling_weights)

    def get_full_arrays(self) -> list[Array]:
        """Return the arrays as the kernels see them, but each in one piece."""
        rows = slice(None) if self.weights is None else np.where(self.weights > 0, np.arange(self.n), self._padding_row)
        parts = zip(self.arrays, self._shared_arrays, self._dtypes, strict=True)
        return [prepare_argument(a[rows].astype(dtype)) if shared is None else shared for a, shared, dtype in parts]

    def map_items[Item, Result](self, f: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Return `f` of each item, on all cores unless one of its passes over the data fills them by itself."""
        return [*(map_in_parallel(f, items) if self.is_small else map(f, items))]

    def release(self) -> None:
        """Drop the copies that only save time, since a result may be held for long."""
        self._loaders, self._tiles = {}, None

    @cached_property
    def _shared_arrays(self) -> list[Array | None]:
        """The arrays that every block sees in full, and None for the others."""

        def prepare(array: Array, dtype: np.dtype) -> Array:
            array = prepare_argument(array.astype(dtype, copy=False) if isinstance(array, np.ndarray) else array)
            return (
                transfer(array, self.backend)
                if self.backend.is_accelerator or not isinstance(array, np.ndarray)
                else array
            )

        parts = zip(self.arrays, self._is_rowwise, self._dtypes, strict=True)
        return [None if is_rowwise else prepare(array, dtype) for array, is_rowwise, dtype in parts]

    @cached_property
    def _padding_row(self) -> int:
        """A row whose values replace those of padding and of rows of weight 0, which may be anything."""
        return 0 if self.weights is None else int(np.argmax(self.weights > 0))

    def _merge_inputs(self, rowwise_arrays: list[Array]) -> list[Array]:
        remaining = iter(rowwise_arrays)
        return [next(remaining) if shared is None else shared for shared in self._shared_arrays]

    def _get_loader(self, is_summed: bool) -> ChunkLoader:
        """A result for each row fills a whole window, however few rows there are, so those windows are shorter."""
        if is_summed not in self._loaders:
            block, block_count = self.model.block, 1
            arrays = [*map(np.asarray, compress(self.arrays, self._is_rowwise))]
            if self.model.rowwise is not None:
                widths = [8 * math.prod(array.shape[1:]) for array in arrays]
                width = max(8, *widths, sum(widths) // 4)  # each array adds to a call's overhead, so many get more room
                block_count = min(max(_WINDOW_BYTES // width, 4 * block.size) // block.row_count, _MAX_BLOCKS_PER_CHUNK)
                block_count = max(block_count // (1 if is_summed else 4), 2)
            dtypes = [*compress(self._dtypes, self._is_rowwise)]
            loader = ChunkLoader(arrays, dtypes, self.weights, self.n, block, block_count, self._padding_row)
            self._loaders[is_summed] = loader
        return self._loaders[is_summed]

    def get_kernel(self, block: BlockProgram, options: DerivativeOptions) -> Kernel:
        block_count = self._get_loader(options.request.is_summed).block_count
        return get_kernel(
            evaluate_chunk, self.backend, block, options, self._is_rowwise, block_count, has_loops=block.has_loops
        )

    def _load_chunk(self, loader: ChunkLoader, start: int) -> Chunk:
        offsets, (weights, *windows) = loader.load_chunk(start)
        return Chunk(offsets, [weights, *self._merge_inputs(windows)])

    def load_only_chunk(self) -> Chunk | None:
        """Return the arguments of a CPU's kernel for the sums, if it takes all rows in one call."""
        loader = self._get_loader(True)
        return self._load_chunk(loader, 0) if len(loader.starts) == 1 else None

    def _iterate_cpu_results(
        self, block: BlockProgram, options: DerivativeOptions, x: Array, basis: Array | None, finish: Callable
    ) -> Iterator[HostArray]:
        """Yield `finish(result, row_count)` for each chunk in order, computed on all cores."""
        kernel, loader, properties = (
            self.get_kernel(block, options),
            self._get_loader(options.request.is_summed),
            self.model.properties,
        )
        starts = loader.starts

        def run_chunk(start: int) -> HostArray:
            offsets, windows = self._load_chunk(loader, start)
            with get_kernel_lock(properties):
                result = fetch_to_host(kernel(offsets, x, basis, *windows))
            return finish(result, min(starts.step, self.n - start))

        if len(starts) == 1 or not properties.is_thread_safe:
            return map(run_chunk, starts)
        length = min(math.ceil(len(starts) / (4 * CORE_COUNT)), 8 if block.size < 100 else 2)  # bounds the results held
        tasks = (starts[i : i + length] for i in range(0, len(starts), length))
        return (
            result for results in map_in_parallel(lambda task: [*map(run_chunk, task)], tasks) for result in results
        )

    def _load_tiles(self, rows: range) -> TiledData:
        """Return some rows on the accelerator, as one member."""
        block, backend = self.model.block, self.backend
        tile_count = math.ceil(len(rows) / block.row_count)
        granularity = 1 << max(tile_count.bit_length() - 3, 0)  # so that similar row counts share their kernels
        shape, dtypes = (
            (tile_count + -tile_count % granularity, block.row_count),
            (*compress(self._dtypes, self._is_rowwise),),
        )

        def move(array: Array) -> Array:
            return transfer(array if len(rows) == self.n else array[rows.start : rows.stop], backend)

        arrays, cut = (
            [*compress(self.arrays, self._is_rowwise)],
            get_kernel(cut_into_tiles, backend, shape, len(rows), dtypes),
        )
        padding_rows = [array[self._padding_row] for array in arrays]
        weights, tiles = cut(None if self.weights is None else move(self.weights), padding_rows, [*map(move, arrays)])
        members = np.zeros(1, int), np.array([tile_count])
        inputs = self._merge_inputs(tiles)
        return TiledData(
            self.model, inputs, self._is_rowwise, weights, self.has_sampling_weights, False, *members, backend
        )

    @cached_property
    def _device_row_count(self) -> int:
        """The most rows that an accelerator holds at once."""
        row_bytes = 8 * (1 + sum(math.prod(array.shape[1:]) for array in compress(self.arrays, self._is_rowwise)))
        block_rows = self.model.block.row_count
        return block_rows * math.ceil(self.backend.memory_limit * _DEVICE_MEMORY_SHARE / row_bytes / block_rows)

    def _get_only_tiles(self) -> TiledData | None:
        """Return all rows on the accelerator, where they then stay, if they fit."""
        if self._tiles is None and self.n <= self._device_row_count:
            self._tiles = self._load_tiles(range(self.n))
        return self._tiles

    def _iterate_tiles(self) -> Iterator[tuple[TiledData, int]]:
        """Yield each chunk on the accelerator with its row count."""
        for start in range(0, self.n, self._device_row_count):
            rows = range(start, min(start + self._device_row_count, self.n))
            yield self._get_only_tiles() or self._load_tiles(rows), len(rows)

    def compute_packed_sums(
        self, block: BlockProgram, options: DerivativeOptions, x: Array, basis: Array | None
    ) -> HostArray:
        points = [*zip(x, [None] * len(x) if basis is None else basis, strict=True)]
        if not self.backend.is_accelerator:
            results = (self._iterate_cpu_results(block, options, *point, lambda result, _: result) for point in points)
            return np.array([reduce(np.add, chunks) for chunks in results])
        return reduce(
            np.add,
            (
                tiles.select_members([0] * len(x)).compute_packed_sums(block, options, x, basis)
                for tiles, _ in self._iterate_tiles()
            ),
        )

    def iterate_rows(self, block: BlockProgram, options: DerivativeOptions, x: Array) -> Iterator[HostArray]:
        """Yield the result for each row at one point, in chunks of consecutive rows."""

        def finish(result: HostArray, row_count: int) -> HostArray:
            result = result.reshape(-1, *result.shape[2:])[:row_count]
            return sum_by_coordinate(block, result) if options.request == DerivativeRequest.SCORES else result

        if not self.backend.is_accelerator:
            return self._iterate_cpu_results(block, options, x, None, finish)
        return (finish(tiles.compute_rows(block, options, x[None]), count) for tiles, count in self._iterate_tiles())

    def _iterate_unweighted(self, request: DerivativeRequest, x: Array) -> Iterator[HostArray]:
        block, options = self.choose_kernel(request)
        return self.iterate_rows(block, options._replace(has_sampling_weights=False), x)

    def compute_contributions(self, x: Array) -> HostArray:
        """Return the unweighted log-likelihood of each row at one point. Those of rows of weight 0 mean nothing."""
        return np.concatenate([*self._iterate_unweighted(DerivativeRequest.ROWS, x)])

    def iterate_scores(self, x: Array) -> Iterator[HostArray]:
        """Yield the unweighted scores at one point, in chunks of consecutive rows; 0 for a row of weight 0."""
        return self._iterate_unweighted(DerivativeRequest.SCORES, x)


def extract_member(data: LikelihoodEvaluator, member: int) -> ChunkedData:
    """Return the likelihood of one member's data."""
    if isinstance(data, ChunkedData):
        return data
    assert isinstance(data, TiledData)
    tiles, is_rowwise = data.select_members([member]).tiles, data.model.rowwise or (False,) * len(data.arrays)

    has_blocks = data.tile_row_count > data.model.block.row_count

    def take_tiles(array: Array) -> Array:
        return (array if data.backend.is_accelerator else np.asarray(array))[tiles]

    def extract_array(array: Array, is_stacked: bool, is_split: bool) -> Array:
        array = take_tiles(array) if is_stacked else array
        if is_split and (is_stacked or has_blocks):
            return array.reshape(-1, *array.shape[2:])
        return array[0, ...] if is_stacked else array

    arrays = [*map(extract_array, data.arrays, data.stacked_mask, is_rowwise)]
    weights = None if data.weights is None else np.asarray(take_tiles(data.weights)).ravel()
    return ChunkedData(data.model, arrays, len(tiles) * data.tile_row_count, weights, data.has_sampling_weights)
