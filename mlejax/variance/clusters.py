"""The whitened covariance for rows that are dependent within clusters."""

from collections.abc import Iterable, Sequence
from functools import partial

import jax
import numpy as np
from numpy.typing import ArrayLike

from mlejax.core.errors import InputError
from mlejax.core.types import Array
from mlejax.inputs.columns import Column, fetch_to_host
from mlejax.inputs.labels import factorize
from mlejax.inputs.weights import check_length

FEW_CLUSTERS = 30  # with fewer clusters than this, normal tests reject too often
_BLOCK_ROW_COUNT = 512  # this many rows stay within the cache
_MIN_COMPILED_SCORE_COUNT = 2**22  # beyond this many scores, a compiled sum saves more time than its compilation takes
_EIGENVALUE_TOLERANCE = 1e-10  # relative; a negative eigenvalue of this size is rounding error


def compute_cluster_codes(ids: Column | ArrayLike, n: int, counted: Array) -> tuple[Array, int]:
    """Return each row's cluster, from 0 to G − 1, and G.

    `counted` is None or the mask of the rows with a positive weight. The other rows get the code 0, whatever their id.
    """
    column = ids if isinstance(ids, Column) else Column("ids", ids)
    check_length(column, n, "cluster ids")
    raw = fetch_to_host(column.raw)
    codes, labels = factorize(raw if counted is None else raw[counted])
    if counted is not None:
        codes, counted_codes = np.zeros(n, np.intp), codes
        codes[counted] = counted_codes
    if codes.min() < 0:
        raise InputError(
            f"The cluster ids '{column.name}' have a missing value in row {codes.argmin()}. Give every row a "
            "cluster, or leave the row out."
        )
    if len(labels) < 2:
        raise InputError(
            f"The cluster ids '{column.name}' put every row in one cluster, whose scores sum to zero. Clustered "
            "errors need many clusters."
        )
    return codes, len(labels)


def _add_by_cluster(total: Array, codes: Array, scores: Array) -> Array:
    size = total.shape[1]
    np.add.at(total.reshape(-1), (size * codes[:, None] + np.arange(size)).ravel(), scores.ravel())
    return total


@partial(jax.jit, donate_argnums=0)
def _scatter_add(total: Array, codes: Array, scores: Array) -> Array:
    return total.at[codes].add(scores, mode="promise_in_bounds")


def _add_by_cluster_compiled(total: Array, codes: Array, scores: Array, rows: int) -> Array:
    """Add as `_add_by_cluster` does, in padded blocks of `rows` so that the scatter compiles once."""
    for offset in range(0, len(codes), rows):
        block_codes, block_scores = codes[offset : offset + rows], scores[offset : offset + rows]
        if padding := rows - len(block_codes):
            block_codes, block_scores = np.pad(block_codes, (0, padding)), np.pad(block_scores, [(0, padding), (0, 0)])
        total = _scatter_add(total, block_codes, block_scores)
    return total


def _sum_by_cluster(groupings: Sequence[Array], chunks: Iterable[Array], size: int) -> list[Array]:
    """Return the scores summed by cluster, for each grouping."""
    counts, is_large = (
        [int(codes.max()) + 1 for codes in groupings],
        len(groupings[0]) * size > _MIN_COMPILED_SCORE_COUNT,
    )
    sums = [np.zeros((1 << (count - 1).bit_length() if is_large else count, size)) for count in counts]
    offset = rows = 0
    for chunk in chunks:
        rows = rows or min(-(-len(chunk) // _BLOCK_ROW_COUNT), 32) * _BLOCK_ROW_COUNT
        add = partial(_add_by_cluster_compiled, rows=rows or _BLOCK_ROW_COUNT) if is_large else _add_by_cluster
        pairs = zip(sums, groupings, strict=True)
        sums = [add(total, codes[offset : offset + len(chunk)], chunk) for total, codes in pairs]
        offset += len(chunk)
    return [np.asarray(total)[:count] for total, count in zip(sums, counts, strict=True)]


def _sum_outer_products(sums: Array, inverse_factor: Array) -> Array:
    blocks = (
        sums[offset : offset + _BLOCK_ROW_COUNT] @ inverse_factor for offset in range(0, len(sums), _BLOCK_ROW_COUNT)
    )
    return sum(whitened.T @ whitened for whitened in blocks) * (len(sums) / (len(sums) - 1))


def compute_cluster_covariance(
    groupings: Sequence[Array], chunks: Iterable[Array], inverse_factor: Array
) -> tuple[Array, bool]:
    """Return the whitened covariance from weighted scores and their codes, and whether it was repaired.

    Negative eigenvalues are those relative to A, so that the repair does not depend on the parameters' units.
    """
    if len(groupings) == 1:
        return _sum_outer_products(_sum_by_cluster(groupings, chunks, len(inverse_factor))[0], inverse_factor), False
    intersections, _ = factorize(groupings[0] * (groupings[1].max() + 1) + groupings[1])
    first_way, second_way, intersection = (
        _sum_outer_products(sums, inverse_factor)
        for sums in _sum_by_cluster([*groupings, intersections], chunks, len(inverse_factor))
    )
    whitened_covariance = first_way + second_way - intersection
    if not np.isfinite(whitened_covariance).all():
        return whitened_covariance, False
    values, vectors = np.linalg.eigh(whitened_covariance)
    if values[0] >= -_EIGENVALUE_TOLERANCE * abs(values).max():
        return whitened_covariance, False
    return vectors * np.maximum(values, 0) @ vectors.T, True
