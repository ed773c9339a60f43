"""Hashes of a fit's data and likelihood, by which `lr_test` compares fits that no longer hold them.

A column's hash is Σ mᵢ·bits(valueᵢ) modulo 2⁶⁴, with a pseudo-random odd mᵢ for each row index. Unlike a library hash
of bytes, that is vectorised over the members of a batch and the columns of a matrix, and runs where the data are.
"""

from __future__ import annotations

import hashlib
import math
from typing import NamedTuple

import numpy as np

from mlejax.core.errors import InputError
from mlejax.core.namespace import get_namespace
from mlejax.core.types import Array, HostArray
from mlejax.inputs.batch_data import LONG, STACKED, BatchData, ShapeGroup, get_named_column
from mlejax.inputs.columns import Column, is_sharded
from mlejax.problem.build import Problem, trace_with_nulls
from mlejax.problem.user_functions import check_same_closure
from mlejax.tracing.program import get_array_key, is_key
from mlejax.tracing.trace import LIKELIHOOD, LeafConstant

WEIGHTS = "<weights>"
AUXILIARY = "<auxiliary>"  # an array from the closure, or a column that is shorter than the observations
_AXIS_SETTINGS = ("axes", "broadcast_dimensions", "dimension_numbers", "permutation", "start_indices", "strides")
_CHUNK_ELEMENT_COUNT = 2**18  # bounds the temporary arrays


class ModelFingerprint(NamedTuple):
    """What a likelihood computes, and the data that it reads."""

    structure: str  # a digest of the operations, independent of shapes and constraints; empty if unknown
    column_names: tuple[str, ...]  # the name of a matrix is repeated for each of its columns
    hashes: HostArray  # int64, of shape (..., len(column_names))

    def get_hashes(self, name: str) -> HostArray:
        return self.hashes[..., [column_name == name for column_name in self.column_names]]


def _make_multipliers(row_count: int) -> HostArray:
    return np.random.PCG64(0).random_raw(row_count) | np.uint64(1)  # NumPy guarantees that this stream never changes


def _get_bits(values: Array) -> Array:
    """Return the same integer for equal numbers of any type, with the sign and exponent mixed into the low bits."""
    xp, values = get_namespace(values), values.astype(float)
    bits = xp.where(values == 0, 0.0, xp.where(xp.isnan(values), np.nan, values)).view(np.uint64)
    return bits ^ (bits >> np.uint64(32))


def _hash_stacked(values: Array, row_mask: HostArray | None = None) -> HostArray:
    """Return the hashes (member_count, width) of `values` (member_count, row_count, ...), in the rows of `row_mask`."""
    member_count, row_count = (*values.shape, 1)[:2]
    values = values.reshape(member_count, row_count, math.prod(values.shape[2:]))
    multipliers = _make_multipliers(row_count)
    if row_mask is not None:
        multipliers = multipliers[np.cumsum(row_mask) - 1] * row_mask
    step, hashes = max(1, _CHUNK_ELEMENT_COUNT * row_count // max(values.size, 1)), np.uint64(0)
    for rows in (slice(start, start + step) for start in range(0, row_count or 1, step)):
        hashes = hashes + get_namespace(values).einsum("mnw,n->mw", _get_bits(values[:, rows]), multipliers[rows])
    return np.asarray(hashes).view(np.int64)


def _hash_long(values: Array, first: HostArray, lengths: HostArray) -> HostArray:
    """Return the hashes of members whose rows are consecutive in `values`."""
    xp, row_indices = get_namespace(values), np.arange(len(values)) - np.repeat(first, lengths)
    terms = _get_bits(values.reshape(len(values), -1)) * _make_multipliers(lengths.max())[row_indices, None]
    totals = xp.concatenate([0 * terms[:1], terms.cumsum(0)])
    return np.asarray(totals[first + lengths] - totals[first]).view(np.int64)


def _is_structural(label: str, value: object) -> bool:
    """Return whether a setting of an operation is independent of the arrays' sizes, and has a stable `repr`."""
    return isinstance(value, int | float | str) or label in _AXIS_SETTINGS


def _describe_program(problem: Problem, name: str = LIKELIHOOD) -> tuple[tuple, list[Array]]:
    """Return the operations, names and literals of `problem.loglik`, and the arrays of its closure."""
    check_same_closure(problem, name)
    layout = problem.layout.remove_constraints(keep_fixed=False)
    traced = trace_with_nulls(problem.loglik, layout, problem.table, name=name)[0]
    operations = [
        (op.name, op.inputs, [setting for setting in op.settings if _is_structural(*setting)])
        for op in traced.program.walk()
    ]
    names = [leaf.name for leaf in problem.layout.leaves], [str(column.name) for column in traced.columns]
    literals = [get_array_key(value)[2] for value in traced.program.literals.values()]
    arrays = [s for s in traced.sources if not isinstance(s, Column | LeafConstant) and not is_key(s)]
    return (operations, names, literals), arrays


def _compute_structure(problem: Problem) -> tuple[str, list[Array]]:
    """Return the digest of the likelihood's operations and of any added terms, and the arrays of its closure."""
    description, arrays = _describe_program(problem.joint_problem or problem)
    terms = []
    for term in problem.estimator.get_term_problems():
        term_description, term_arrays = _describe_program(term, "extra_loglik")
        term_arrays += [column.values for column in term.traced.columns]
        terms.append((term_description, [_hash_stacked(array.reshape(1, -1)).item() for array in term_arrays]))
    return hashlib.sha256(repr((*description, problem.estimator.spec.kinds, *terms)).encode()).hexdigest(), arrays


def _get_column_names(problem: Problem) -> list[str]:
    """Return the name under which each column that the likelihood reads is compared."""
    shapes = [column.values.shape[:1] for column in problem.traced.columns]
    pairs = zip(problem.traced.columns, shapes, strict=True)
    return [str(column.name) if shape and shape == max(shapes) else AUXILIARY for column, shape in pairs]


def _build_fingerprint(problem: Problem, parts: list[tuple[str, HostArray]], member_count: int) -> ModelFingerprint:
    try:
        structure, closure = _compute_structure(problem)
    except InputError:  # the closure has changed since the fit; the data can still be compared
        structure, closure = "", []
    parts = [*parts, *((AUXILIARY, _hash_stacked(array[None])) for array in closure), ("", np.zeros((1, 0), np.int64))]
    names = tuple(name for name, hashes in parts for _ in range(hashes.shape[1]))
    arrays = [np.broadcast_to(hashes, (member_count, hashes.shape[1])) for _, hashes in parts]
    return ModelFingerprint(structure, names, np.concatenate(arrays, 1))


def compute_model_fingerprint(problem: Problem) -> ModelFingerprint | None:
    """Return the fingerprint of one fit, without its rows of weight zero, or None for sharded data."""
    columns, weights = problem.traced.columns, (problem.joint_problem or problem).weights.values
    if any(is_sharded(column.values) for column in columns):  # only one process may be calling
        return None
    row_mask, parts = None if weights is None else weights > 0, []
    for name, column in zip(_get_column_names(problem), columns, strict=True):
        is_masked = row_mask is not None and column.values.shape[:1] == row_mask.shape
        parts.append((name, _hash_stacked(column.values[None], row_mask if is_masked else None)))
    if weights is not None and (weights[row_mask] != 1).any():
        parts.append((WEIGHTS, _hash_stacked(weights[None], row_mask)))
    fingerprint = _build_fingerprint(problem, parts, 1)
    return fingerprint._replace(hashes=fingerprint.hashes[0])


def _hash_group(group: ShapeGroup, column: Column) -> HostArray:
    role = group.get_role(column)
    if role == LONG:
        return _hash_long(column.values, group.slot_first_rows, group.slot_row_counts)[group.slots]
    return _hash_stacked(column.values)[group.slots] if role == STACKED else _hash_stacked(column.values[None])


def compute_batch_fingerprint(data: BatchData, weight_name: str | None, problem: Problem) -> ModelFingerprint:
    """Return the fingerprint of each member of `data`, given the `problem` of any one of them."""
    for table in data.sources:
        table.check_unchanged()
    columns, parts = list(zip(_get_column_names(problem), problem.traced.columns, strict=True)), []
    if weight_name is not None:
        columns.append((WEIGHTS, get_named_column(problem.table, weight_name)))
    for name, column in columns:
        hashes = np.zeros((len(data.labels), math.prod(column.values.shape[1:])), np.int64)
        for group in data.shape_groups:
            part = _hash_group(group, group.table.get_entry(column.name))
            hashes[group.member_indices] = part if part.shape[1] == hashes.shape[1] else part.sum(1, keepdims=True)
        parts.append((name, hashes))
    return _build_fingerprint(problem, parts, len(data.labels))
