"""From the flat vector that a kernel returns to gradients and symmetric matrices in the free coordinates."""

from functools import lru_cache

import numpy as np

from mlejax.core.namespace import get_namespace
from mlejax.core.types import NOT_COMPUTED, Array, DerivativeRequest, Evaluation, HostArray
from mlejax.derivatives.block import BlockProgram
from mlejax.derivatives.gram import compute_gram_indices


@lru_cache(maxsize=64)
def _find_source_columns(block: BlockProgram) -> tuple[HostArray, bool]:
    """Return the column of the derivatives for each use of a coordinate (-1 for none), and whether each has one."""
    columns = np.argsort(block.columns, kind="stable")
    columns = columns[block.columns[columns] >= 0]
    coordinates = block.columns[columns]
    use = np.arange(len(columns)) - np.searchsorted(coordinates, coordinates)
    sources = np.full((use.max(initial=0) + 1, block.size), -1)
    sources[use, coordinates] = columns
    return sources, len(sources) == 1 and bool((sources >= 0).all())


def sum_by_coordinate(block: BlockProgram, columns: Array) -> Array:
    """Add up, along the last axis, the columns that belong to each coordinate."""
    if not block.predictors:
        return columns
    (sources, is_one_to_one), xp = _find_source_columns(block), get_namespace(columns)
    return columns.take(sources[0], -1) if is_one_to_one else xp.where(sources >= 0, columns[..., sources], 0).sum(-2)


@lru_cache(maxsize=16)
def _find_matrix_indices(block: BlockProgram) -> tuple[HostArray, int]:
    indices, length = compute_gram_indices(block.groups, len(block.columns))
    sources, is_one_to_one = _find_source_columns(block)
    return indices[np.ix_(sources[0], sources[0])] if is_one_to_one else indices, length


def _unpack_matrix(block: BlockProgram, packed: Array, matrix_index: int) -> Array:
    indices, length = _find_matrix_indices(block)
    matrix = packed[:, matrix_index * length :].take(indices, -1)
    return matrix if _find_source_columns(block)[1] else sum_by_coordinate(block, sum_by_coordinate(block, matrix).mT)


def find_used_entries(block: BlockProgram, request: DerivativeRequest) -> HostArray:
    """Return the indices in the packed vector that `unpack_evaluation` reads. Symmetry repeats the others."""
    end = 1 + len(block.columns) * (bool(request) + (DerivativeRequest.DIAGONAL in request))
    matrix_count = (request & (DerivativeRequest.HESSIAN | DerivativeRequest.SCORE_OUTER_PRODUCT)).bit_count()
    if not matrix_count:
        return np.arange(end)
    indices, length = _find_matrix_indices(block)
    return np.concatenate([np.arange(end), *(end + i * length + np.unique(indices) for i in range(matrix_count))])


def unpack_evaluation(block: BlockProgram, request: DerivativeRequest, packed: Array) -> Evaluation:
    """Return the evaluation in `compute_packed_sums`, which has a row for each member."""
    if request == DerivativeRequest.VALUE:
        return Evaluation(packed[:, 0])
    end = 1 + len(block.columns)
    value, gradient, matrices = packed[:, 0], sum_by_coordinate(block, packed[:, 1:end]), packed[:, end:]
    if DerivativeRequest.DIAGONAL in request:
        return Evaluation(value, gradient, -sum_by_coordinate(block, matrices))
    has_hessian, has_outer_product = (
        DerivativeRequest.HESSIAN in request,
        DerivativeRequest.SCORE_OUTER_PRODUCT in request,
    )
    information = -_unpack_matrix(block, matrices, 0) if has_hessian else NOT_COMPUTED
    outer_product = _unpack_matrix(block, matrices, int(has_hessian)) if has_outer_product else NOT_COMPUTED
    return Evaluation(value, gradient, information, outer_product)
