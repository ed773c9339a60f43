"""Split a batch into chunks that fit in memory, run a job for each, and collect their results."""

import itertools
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from mlejax.core.backend import CORE_COUNT, bind_thread_settings, get_default_backend, map_in_parallel
from mlejax.core.tree import map_arrays, put_members
from mlejax.core.types import Array, HostArray
from mlejax.derivatives.blocking import BlockedLikelihood
from mlejax.derivatives.tiled_data import choose_tile_capacity
from mlejax.engine.loop import StepCallback
from mlejax.fitting.progress import Progress

_MIN_PARALLEL_ROW_COUNT = 2**14  # fewer rows are not worth a second thread
_MATRIX_BYTES = 128  # for each entry of a p-by-p matrix, over all the copies that a member needs
_DEVICE_MEMORY_SHARE = 1 / 6  # for one chunk; two are in flight, and each is copied once


class ChunkResult[Record](NamedTuple):
    """The results of the members at `positions` in the batch, which increase."""

    positions: HostArray
    part: Record
    error_messages: dict[int, str]  # by position
    notes: frozenset[str] = frozenset()  # warnings about covariances


type Job[Record] = Callable[[StepCallback], ChunkResult[Record]]


class _CancelledError(Exception):
    """Ends a worker's job once the caller has been interrupted."""


def split_into_chunks(model: BlockedLikelihood, row_counts: Array, row_bytes: int) -> list[slice]:
    """Return ranges of consecutive members that fit in memory at once. On a CPU, every core gets as many ranges."""
    block, backend = model.block, get_default_backend()
    if backend.is_accelerator:
        total_bytes = row_counts.sum() * row_bytes + len(row_counts) * _MATRIX_BYTES * block.size**2
        if (chunk_count := math.ceil(total_bytes / (backend.memory_limit * _DEVICE_MEMORY_SHARE))) == 1:
            return [slice(0, len(row_counts))]
    tile_counts = -(-row_counts // block.row_count)
    if not backend.is_accelerator:
        chunk_count = math.ceil(
            tile_counts.sum() / max(choose_tile_capacity(block, block.row_count * row_bytes) - tile_counts.max() + 1, 1)
        )
        chunk_count += -chunk_count % CORE_COUNT if row_counts.sum() > _MIN_PARALLEL_ROW_COUNT else 0
    cuts = np.searchsorted(np.cumsum(tile_counts), tile_counts.sum() * np.arange(1, chunk_count) / chunk_count, "right")
    return [slice(*pair) for pair in itertools.pairwise(np.unique([0, *cuts, len(row_counts)]).tolist())]


def _map_on_accelerator[Item, Result](run_job: Callable[[Item], Result], jobs: Iterable[Item]) -> Iterator[Result]:
    """Run two jobs at a time, so that one's transfer overlaps the other's computation."""
    if len(jobs := list(jobs)) == 1:
        yield run_job(jobs[0])
        return
    with ThreadPoolExecutor(2) as pool:
        yield from pool.map(bind_thread_settings(run_job), jobs)


def run_jobs[Record](
    jobs: Iterable[Job[Record]], member_count: int, progress: Progress, parallel: bool = True
) -> ChunkResult[Record]:
    """Run `jobs` and return the results of all `member_count` members. Those of an only job may stay on its device."""
    is_cancelled = threading.Event()

    def check_cancelled(*_: object) -> None:
        if is_cancelled.is_set():
            raise _CancelledError
        progress.advance(0)  # the bar is due even if no job has ended yet

    def run_job(job: Job[Record]) -> ChunkResult[Record]:
        check_cancelled()
        with np.errstate(all="ignore"):
            return job(check_cancelled)

    def allocate(field: Array) -> HostArray:
        return np.empty((member_count, *field.shape[1:]), field.dtype)

    map_jobs = _map_on_accelerator if get_default_backend().is_accelerator else map_in_parallel
    arrays, error_messages, notes = None, dict[int, str](), frozenset[str]()
    try:
        for result in map_jobs(run_job, jobs) if parallel else map(run_job, jobs):
            progress.advance(len(positions := result.positions))
            if len(positions) == member_count:
                return result
            arrays = arrays or map_arrays(allocate, result.part)
            is_contiguous = positions[-1] - positions[0] == len(positions) - 1
            put_members(arrays, slice(positions[0], positions[-1] + 1) if is_contiguous else positions, result.part)
            error_messages |= result.error_messages
            notes |= result.notes
    finally:
        is_cancelled.set()
    assert arrays is not None
    return ChunkResult(np.arange(member_count), arrays, error_messages, notes)
