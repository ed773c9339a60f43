"""The whitened covariance for rows that are dependent in time.

With Bartlett's weights it is the sum of mm′ / (lags + 1) over every moving sum m of lags + 1 scores, the partial ones
at both ends included. That takes one pass, whatever the number of lags, and is positive semi-definite.
"""

import itertools
import math
from collections.abc import Iterable, Iterator

import numpy as np

from mlejax.core.errors import InputError
from mlejax.core.types import Array
from mlejax.inputs.options import parse_integer

_CHUNK_ELEMENT_COUNT = 2**20  # bounds the memory for repeated rows


def parse_lags(lags: int | None, nobs: int) -> int:
    if lags is None:
        return min(math.floor(4 * (nobs / 100) ** (2 / 9) + 1e-12), nobs - 1)
    if (lags := parse_integer(lags, "HAC's lags", 0)) >= nobs:
        raise InputError(f"HAC's lags must be fewer than the {nobs} observations, and {lags} is not.")
    return lags


def sum_bartlett(chunks: Iterable[Array], lags: int, size: int) -> Array:
    total, recent = np.zeros((size, size)), np.zeros((lags + 1, size))
    for chunk in itertools.chain(chunks, [np.zeros((lags, size))]):
        rows = np.concatenate([recent, chunk])
        running = rows.cumsum(0)
        moving = running[lags + 1 :] - running[: len(chunk)]
        total += moving.T @ moving
        recent = rows[len(chunk) :]
    return total / (lags + 1)


def sum_repeated_bartlett(chunks: Iterable[tuple[Array, Array]], lags: int, size: int) -> Array:
    """Return `sum_bartlett` for scores that are each repeated consecutively, given as pairs of scores and counts.

    Copies beyond lags + 1 only add windows that lie wholly within the run, whose sum has a closed form.
    """
    run_total, step = np.zeros((size, size)), max(1, _CHUNK_ELEMENT_COUNT // (size * (lags + 1)))

    def iterate_copies() -> Iterator[Array]:
        for scores, counts in chunks:
            copy_counts = np.minimum(counts, lags + 1).astype(np.intp)
            run_total[:] += (lags + 1) * (scores.T * (counts - copy_counts)) @ scores
            yield from (
                scores[i : i + step].repeat(copy_counts[i : i + step], 0) for i in range(0, len(copy_counts), step)
            )

    return sum_bartlett(iterate_copies(), lags, size) + run_total
