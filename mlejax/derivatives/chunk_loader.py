"""Chunks of one data set's rows: windows on the user's arrays for a CPU, and tiles for an accelerator.

XLA's CPU backend copies an array that is not aligned, and rows seldom are. So a kernel takes a flat window on each
array, which is aligned and always has the same length, and is told the offset of the chunk within it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from mlejax.core.compilation import ALIGNMENT, allocate_aligned, get_address
from mlejax.core.types import Array, HostArray
from mlejax.derivatives.block import BlockProgram
from mlejax.inputs.columns import widen_dtype

_MIN_CHUNK_COUNT = 8  # rows that would fit in fewer windows are still cut about this often, for the cores to share
_MIN_CALL_WORK = 2**21  # in units of `BlockProgram.row_cost`; less is not worth a second call


def prepare_argument(array: Array) -> Array:
    """Return an array that is passed in full to every call, in a form that XLA does not copy."""
    if isinstance(array, jax.core.Tracer):
        array = np.asarray(array)  # raises the error that the entry points explain
    if not isinstance(array, np.ndarray):
        return (
            array if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key) else array.astype(widen_dtype(array.dtype))
        )
    result = allocate_aligned(array.shape, array.dtype)
    result[...] = array
    return result


def _find_window(array: HostArray, start: int, row_count: int, capacity: int) -> tuple[HostArray, int] | None:
    """Return a window on `array` that holds `row_count` rows from `start` on, and their offset, if there is one."""
    width = math.prod(array.shape[1:])
    first, size = start * width, capacity * width + ALIGNMENT
    low = min(first, array.size - size)
    low -= (get_address(array) // array.itemsize + low) % (ALIGNMENT // array.itemsize)
    if array.flags.c_contiguous and low >= 0 and first + row_count * width <= low + size:
        return array.reshape(-1)[low : low + size], first - low
    return None


class Chunk(NamedTuple):
    """The arguments of `evaluate_chunk` that change from chunk to chunk."""

    offsets: HostArray  # the number of blocks, then the offset in each window
    windows: list[HostArray]  # the weights first


class ChunkLoader:
    """The rows of some host arrays, as chunks of at most `block_count` blocks.

    Padding, and a row of weight 0, whose values may be anything, are replaced by the row `padding_row` with weight 0.
    """

    def __init__(
        self,
        arrays: list[HostArray],
        dtypes: list[np.dtype],
        weights: HostArray | None,
        row_count: int,
        block: BlockProgram,
        block_count: int,
        padding_row: int,
    ) -> None:
        self._arrays, self._dtypes, self._weights, self._padding_row = arrays, dtypes, weights, padding_row
        self._row_count, self._block_rows, self._capacity = row_count, block.row_count, block_count * block.row_count
        total = math.ceil(row_count / block.row_count)
        fewest = math.ceil(total / block_count)
        chunk_count = min(
            fewest + -fewest % _MIN_CHUNK_COUNT, max(fewest, 1 + row_count * block.row_cost // _MIN_CALL_WORK)
        )
        self.block_count, self.starts = (
            block_count,
            range(0, row_count, block.row_count * math.ceil(total / chunk_count)),
        )
        self._cache: dict[int, Chunk] = {}
        self._ones = allocate_aligned((self._capacity + ALIGNMENT,), float)
        self._ones[: self.starts.step] = 1

    def _load_window(
        self, array: HostArray, dtype: DTypeLike, rows: range, padding: Array | float, absent: HostArray | None = None
    ) -> tuple[HostArray, int]:
        padded_count = len(rows) + -len(rows) % self._block_rows
        is_usable = len(rows) == padded_count and absent is None and array.dtype == dtype
        if is_usable and (window_and_offset := _find_window(array, rows.start, len(rows), self._capacity)):
            return window_and_offset
        width = math.prod(array.shape[1:])
        window = allocate_aligned((self._capacity * width + ALIGNMENT,), dtype)
        copy = window[: padded_count * width].reshape(padded_count, *array.shape[1:])
        copy[: len(rows)], copy[len(rows) :] = array[rows.start : rows.stop], padding
        if absent is not None:
            copy[absent] = padding
        return window, 0

    def _is_in_place(self, windows: Sequence[HostArray]) -> bool:
        weights = self._ones if self._weights is None else self._weights
        return all(map(np.may_share_memory, windows, [weights, *self._arrays]))

    def load_chunk(self, start: int) -> Chunk:
        """Return the chunk from row `start` on, which is one of `starts`."""
        if chunk := self._cache.get(start):
            return chunk
        rows, absent, weights = range(start, min(start + self.starts.step, self._row_count)), None, (self._ones, 0)
        if self._weights is not None:
            weights = self._load_window(self._weights, float, rows, 0.0)
            if not (chunk_weights := self._weights[start : rows.stop]).all():
                absent = np.flatnonzero(chunk_weights == 0)
        elif len(rows) % self._block_rows:
            weights = self._load_window(self._ones, float, range(len(rows)), 0.0)
        pairs = zip(self._arrays, self._dtypes, strict=True)
        inputs = [self._load_window(array, dtype, rows, array[self._padding_row], absent) for array, dtype in pairs]
        windows, offsets = zip(weights, *inputs, strict=True)
        chunk = Chunk(np.array([math.ceil(len(rows) / self._block_rows), *offsets]), list(windows))
        if start in (0, self.starts[-1]) or self._row_count <= 2 * self._capacity or self._is_in_place(windows):
            self._cache[start] = chunk  # so no more than a few copies are ever held
        return chunk


def cut_into_tiles(
    shape: tuple[int, int],
    row_count: int,
    dtypes: tuple[np.dtype, ...],
    weights: jax.Array | None,
    padding_rows: list[Array],
    arrays: list[jax.Array],
) -> tuple[jax.Array, list[jax.Array]]:
    """Return the weights and the arrays with leading axes `shape`, tiles by rows, padded as `ChunkLoader` pads."""
    padding = math.prod(shape) - row_count
    padded_weights = jnp.pad(jnp.ones(row_count) if weights is None else weights, (0, padding))

    def cut(array: jax.Array, padding_row: Array, dtype: np.dtype) -> jax.Array:
        padded = jnp.pad(array, [(0, padding)] + [(0, 0)] * (array.ndim - 1))
        is_present = jnp.expand_dims(padded_weights > 0, range(1, array.ndim))
        return jnp.where(is_present, padded, padding_row).astype(dtype).reshape(*shape, *array.shape[1:])

    return padded_weights.reshape(shape), [*map(cut, arrays, padding_rows, dtypes)]


def take_tiled_rows(arrays: list[jax.Array], rows: jax.Array) -> list[jax.Array]:
    """Return some rows of the arrays that `cut_into_tiles` returned."""
    return [array.reshape(-1, *array.shape[2:])[rows] for array in arrays]
