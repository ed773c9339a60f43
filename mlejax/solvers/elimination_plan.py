"""The symbolic phase of a sparse Cholesky factorisation whose numeric phase runs on any device.

Each level eliminates a set of mutually independent pivots at once. Independent blocks and nested effects need as many
levels as they are deep, and a Markov chain a logarithmic number. When the columns of the next level are nearly dense,
as with crossed effects, they form a dense panel, and all the remaining variables a dense corner.

The factor is one vector: the diagonal in elimination order, the sparse columns, the panel, the corner and one unused
element, which padding refers to.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import numpy as np
from scipy.sparse import csr_array, diags_array, vstack
from scipy.sparse.csgraph import connected_components

from mlejax.core.backend import get_memory_limit
from mlejax.core.errors import InputError
from mlejax.core.types import Array, HostArray
from mlejax.derivatives.sparse_hessian import BYTES_PER_DENSE_ENTRY, SparsityPattern

MIN_PANEL_DENSITY = 0.1  # a matrix product is about a hundred times faster for each multiplication than indexing
BYTES_PER_UPDATE = 128  # for the indices of one update, while they are computed
BATCH_SIZE_RANGE = (16, 2**16)  # the number of updates in one iteration of a compiled loop


class Columns(NamedTuple):
    """The entries of the sparse columns, in batches of shape (batch_count, batch_size) within which order is free."""

    pivot: Array
    row: Array
    position: Array


class Updates(NamedTuple):
    """The positions in `factor[target] -= factor[left] * factor[right] / factor[pivot]`, in batches like `Columns`."""

    target: Array
    left: Array
    right: Array
    pivot: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class EliminationPlan:
    """The order of elimination for one sparsity pattern, and the indices of every operation."""

    sparse_entry_count: int = field(metadata={"static": True})
    panel_size: int = field(metadata={"static": True})  # the number of pivots in the panel
    corner_size: int = field(metadata={"static": True})
    order: Array  # the variable of each pivot
    ranks: Array  # the pivot of each variable
    entry_positions: Array  # where each off-diagonal value of the pattern lies in the factor; past its end if ignored
    columns: Columns
    updates: Updates

    @property
    def factor_size(self) -> int:
        return len(self.order) + self.sparse_entry_count + (self.panel_size + self.corner_size) * self.corner_size + 1


def build_graph(pattern: SparsityPattern, size: int) -> csr_array:
    """Return the symmetric Boolean matrix of the off-diagonal entries."""
    rows, columns = map(np.asarray, pattern)
    graph = csr_array((np.ones(len(rows), bool), (rows, columns)), shape=(size + 1, size + 1))[:size, :size]
    return graph + graph.T


def find_components(graph: csr_array) -> tuple[int, HostArray]:
    """Return the number of independent blocks of variables, and the block of each."""
    return connected_components(graph, directed=False)


def plan_elimination(pattern: SparsityPattern, graph: csr_array, leaf_sizes: list[int]) -> EliminationPlan:
    """Return the plan for a pattern and its `graph`, whose variables are those of leaves of `leaf_sizes`.

    Raises:
        InputError: The factor is too large for the memory.
    """
    size = graph.shape[0]
    leaf_indices = np.repeat(np.arange(len(leaf_sizes)), leaf_sizes)
    tie_breakers = np.random.default_rng(0).permutation(size)
    remaining, order, levels, update_count = np.arange(size, dtype=np.int32), [], [], 0.0
    while True:
        is_pivot = _choose_pivots(graph, leaf_indices[remaining], tie_breakers[remaining])
        order.append(remaining[is_pivot])
        remaining = remaining[~is_pivot]
        columns = graph[is_pivot][:, ~is_pivot]
        squared_degrees = np.square(np.diff(columns.indptr), dtype=float).sum()
        if len(order[-1]) * (MIN_PANEL_DENSITY * len(remaining)) ** 2 <= squared_degrees:
            _check_memory(update_count, (len(order[-1]) + len(remaining)) * len(remaining), size)
            break
        update_count += squared_degrees / 2
        _check_memory(update_count, 0, size)
        levels.append(csr_array((columns.data, remaining[columns.indices], columns.indptr), (len(order[-1]), size)))
        graph = graph[~is_pivot][:, ~is_pivot] + columns.T @ columns
        graph = csr_array(graph > diags_array(np.ones(len(remaining), bool), dtype=bool))
        if len(remaining) ** 2 * BYTES_PER_DENSE_ENTRY > get_memory_limit():  # the rest cannot be a dense corner
            _check_memory(update_count + graph.nnz**2 / len(remaining) / 6, 0, size)
    return _build_plan(pattern, np.concatenate([*order, remaining]), levels, len(order[-1]), len(remaining))


def _choose_pivots(graph: csr_array, leaf_indices: HostArray, tie_breakers: HostArray) -> HostArray:
    """Return an independent set of low degree: the local minima of the degree within one leaf."""
    degrees = np.diff(graph.indptr).astype(np.int64)
    priorities = degrees * (tie_breakers.max() + 1) + tie_breakers
    rows, columns = np.repeat(np.arange(len(degrees)), degrees), graph.indices
    is_candidate = np.ones(len(degrees), bool)
    is_candidate[rows[(leaf_indices[rows] == leaf_indices[columns]) & (priorities[columns] < priorities[rows])]] = False
    counts = np.bincount(leaf_indices[is_candidate])
    total_degrees = np.bincount(leaf_indices[is_candidate], degrees[is_candidate])
    leaf = np.argmin(np.where(counts > 0, total_degrees / np.maximum(counts, 1), np.inf))
    return is_candidate & (leaf_indices == leaf)


def _check_memory(update_count: float, dense_entry_count: int, size: int) -> None:
    required, limit = BYTES_PER_UPDATE * update_count + BYTES_PER_DENSE_ENTRY * dense_entry_count, get_memory_limit()
    if required > limit:
        raise InputError(
            f"The {size:,} effects are coupled too densely: factorising their Hessian needs at least "
            f"{required / 1e9:,.0f} GB of memory, and the limit here is {limit / 1e9:,.0f} GB. Of two crossed leaves, "
            f"the smaller can have about {int((limit / BYTES_PER_DENSE_ENTRY) ** 0.5):,} levels. Use fewer levels, or "
            "mle.absorbed, which needs no factorisation."
        )


def _build_plan(
    pattern: SparsityPattern, order: HostArray, levels: list[csr_array], panel_size: int, corner_size: int
) -> EliminationPlan:
    """Return the plan, from the order of the pivots and the variables in the columns of each sparse level."""
    size, first_corner_pivot = len(order), len(order) - corner_size
    first_panel_pivot = first_corner_pivot - panel_size
    ranks = np.argsort(order).astype(np.int32)
    columns = vstack([*levels, csr_array((0, size), dtype=bool)], format="csr")[:, order]
    columns.sort_indices()
    entries = np.arange(columns.nnz)
    pivots, rows = np.repeat(np.arange(first_panel_pivot), np.diff(columns.indptr)), columns.indices
    keys = pivots * size + rows
    unused = size + columns.nnz + (panel_size + corner_size) * corner_size

    def locate_entries(first: HostArray, second: HostArray) -> HostArray:
        pivot, row = np.minimum(first, second).astype(np.int64), np.maximum(first, second)
        positions = size + columns.nnz + (pivot - first_panel_pivot) * corner_size + row - first_corner_pivot
        is_sparse = (pivot < first_panel_pivot) & (pivot < row)
        positions[is_sparse] = size + np.searchsorted(keys, pivot[is_sparse] * size + row[is_sparse])
        return np.where(row == size, unused + 1, np.where(pivot == row, pivot, positions)).astype(np.int32)

    # Each entry of a column is multiplied by itself and by the entries before it.
    counts = entries - columns.indptr[pivots] + 1
    update_offsets = np.r_[0, np.cumsum(counts)]
    left = np.repeat(entries, counts)
    right = left - (np.arange(len(left)) - update_offsets[left])
    level_offsets = columns.indptr[np.cumsum([0, *(level.shape[0] for level in levels)])]
    updates = [locate_entries(rows[left], rows[right]), size + left, size + right, pivots[left]]
    return EliminationPlan(
        columns.nnz,
        panel_size,
        corner_size,
        order,
        ranks,
        locate_entries(*(np.pad(ranks, (0, 1), constant_values=size)[np.asarray(indices)] for indices in pattern)),
        Columns(*_split_into_batches([pivots, rows, size + entries], [0, 0, unused], level_offsets)),
        Updates(*_split_into_batches(updates, [unused, unused, unused, 0], update_offsets[level_offsets])),
    )


def _split_into_batches(arrays: list[HostArray], fill_values: list[int], level_offsets: HostArray) -> list[HostArray]:
    """Pad each level to a whole number of batches, so that one compiled loop serves all levels."""
    counts = np.diff(level_offsets)
    batch_size = int(np.clip(counts.sum() // (2 * len(counts) + 1), *BATCH_SIZE_RANGE))
    padded_offsets = np.r_[0, np.cumsum(-(-counts // batch_size) * batch_size)].astype(int)
    positions = np.arange(counts.sum()) + np.repeat((padded_offsets - level_offsets)[:-1], counts)
    batches = np.repeat(np.array(fill_values, np.int32)[:, None], padded_offsets[-1], 1)
    for padded, array in zip(batches, arrays, strict=True):
        padded[positions] = array
    return [*batches.reshape(len(arrays), -1, batch_size)]
