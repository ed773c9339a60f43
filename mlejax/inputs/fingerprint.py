"""One parallel pass over a host array that finds NaN and hashes each chunk of rows."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import xxhash

from mlejax.core.backend import map_in_parallel
from mlejax.core.types import HostArray

# A chunk stays in cache between the NaN test and the hash, and is the cost of checking one row. A large array has
# longer chunks, or its threads would spend their time waiting for the GIL.
_MIN_CHUNK_BYTES, _MAX_CHUNK_BYTES, _TYPICAL_CHUNK_COUNT = 2**19, 2**22, 128


def _get_chunk_bytes(array: HostArray) -> int:
    return min(max(array.nbytes // _TYPICAL_CHUNK_COUNT, _MIN_CHUNK_BYTES), _MAX_CHUNK_BYTES)


def _get_chunk_starts(array: HostArray) -> range:
    return range(0, len(array), max(1, _get_chunk_bytes(array) * len(array) // max(array.nbytes, 1)))


def _map_chunks[Result](function: Callable[[HostArray], Result], array: HostArray, starts: range) -> list[Result]:
    """Apply `function` to the flattened chunk of rows at each of `starts`, on all cores."""
    task_length = _MAX_CHUNK_BYTES // _get_chunk_bytes(array)  # amortises the thread pool's overhead

    def run_task(first: int) -> list[Result]:
        task_starts = starts[first : first + task_length]
        return [function(array[start : start + starts.step].ravel("K")) for start in task_starts]

    firsts = range(0, len(starts), task_length)
    results: Iterable[list[Result]] = (map_in_parallel if len(firsts) > 1 else map)(run_task, firsts)
    return [result for task_results in results for result in task_results]


def _hash_chunk(chunk: HostArray) -> int:
    return xxhash.xxh3_64(chunk.view(np.uint8)).intdigest()


class Fingerprint(NamedTuple):
    """The XXH3 digest of each chunk of an array's rows."""

    digests: list[int]

    def is_match(self, array: HostArray, rows: slice = slice(None)) -> bool:
        """Return whether `array` still has these digests, in the chunks that hold `rows`."""
        array = np.atleast_1d(array)
        starts, (first_row, end_row, _) = _get_chunk_starts(array), rows.indices(len(array))
        chunks = slice(first_row // starts.step, -(-end_row // starts.step))
        return _map_chunks(_hash_chunk, array, starts[chunks]) == self.digests[chunks]


def scan_array(array: HostArray, *, nan: bool, fingerprint: bool) -> tuple[bool, Fingerprint]:
    """Return whether `array` has a NaN, if `nan`, and its fingerprint, if `fingerprint`."""

    def scan_chunk(chunk: HostArray) -> tuple[bool, int]:
        return nan and bool(np.isnan(chunk.max(initial=0))), _hash_chunk(chunk) if fingerprint else 0

    array = np.atleast_1d(array)
    results = _map_chunks(scan_chunk, array, _get_chunk_starts(array))
    return any(has_nan for has_nan, _ in results), Fingerprint([digest for _, digest in results])


def compute_fingerprint(array: HostArray) -> Fingerprint:
    """Return the fingerprint of `array`."""
    return scan_array(array, nan=False, fingerprint=True)[1]
