"""Cluster ids for each contribution, also from a column of long data whose rows a likelihood sums by person."""

from __future__ import annotations

__lazy_modules__ = ["mlejax.objectives.marginal"]  # it imports SciPy, which would slow `import mlejax`

from collections.abc import Sequence

import jax
import numpy as np

from mlejax.core.backend import get_default_backend
from mlejax.core.compilation import get_kernel
from mlejax.core.errors import InputError
from mlejax.core.types import Array, Data, HostArray
from mlejax.inputs.alignment import check_aligned
from mlejax.inputs.columns import Column
from mlejax.inputs.labels import factorize
from mlejax.objectives.marginal import MarginalLikelihood
from mlejax.problem.build import Problem
from mlejax.problem.validation import classify_inputs, fill_inputs
from mlejax.tracing.dependence import find_largest_tags
from mlejax.tracing.primitives import SCATTERS
from mlejax.tracing.program import Program
from mlejax.tracing.trace import TracedLikelihood


def _find_long_sources(traced: TracedLikelihood, ids: Column) -> tuple[int, ...]:
    """Return the columns that have the rows of `ids`, without those that say where `segment_sum` adds each row."""
    program = traced.program
    scatter_indices = {op.inputs[1] for op in program.ops if op.name in SCATTERS}
    columns = {
        index: source
        for index, source in enumerate(traced.sources)
        if isinstance(source, Column)
        and source.values.shape[:1] == ids.raw.shape
        and scatter_indices.isdisjoint(program.find_dependents([program.inputs[traced.leaf_count + index]]))
    }
    is_one_table = len({column.table_name for column in columns.values()}) == 1
    return tuple(index for index, column in columns.items() if is_one_table or column.table_name == ids.table_name)


def _propagate_tags(
    program: Program, leaf_count: int, sources: tuple[int, ...], arguments: Sequence[Array], tags: Array
) -> jax.Array:
    return jax.vmap(lambda row_tags: find_largest_tags(program, leaf_count, sources, arguments, row_tags))(tags)


def _trace_tags(problem: Problem, sources: tuple[int, ...], tags: HostArray) -> HostArray:
    """Return the largest tag of the rows that each contribution depends on, for each vector in `tags`."""
    traced, program = problem.traced, problem.traced.program
    arrays = fill_inputs(program, classify_inputs(traced), traced.get_arrays(problem.layout, Column.widen_values))
    leaves = [np.zeros(program.get_shape(variable)) for variable in program.inputs[: traced.leaf_count]]
    kernel = get_kernel(_propagate_tags, get_default_backend(), program, traced.leaf_count, sources)
    return np.asarray(kernel([*leaves, *arrays], tags))


def _reduce_tags_by_block(objective: MarginalLikelihood, row_weights: HostArray | None, tags: HostArray) -> HostArray:
    """Return the largest tag of the rows in each independent block of random effects."""
    blocks, largest = np.asarray(objective.blocks.of_terms[0]), np.full((len(tags), objective.n), -1)
    is_counted = (blocks < objective.n) & (True if row_weights is None else row_weights > 0)
    np.maximum.at(largest, (slice(None), blocks[is_counted]), tags[:, is_counted])
    return largest


def _reduce_to_contributions(problem: Problem, column: Column) -> Column:
    """Return the one id of the rows behind each contribution, or raise `InputError` if they have several."""
    codes, labels = factorize(column.raw)
    tags = np.stack([codes + 1, len(labels) - 1 - codes])  # their maxima give the largest and the smallest code
    if isinstance(problem.objective, MarginalLikelihood):
        largest = _reduce_tags_by_block(problem.objective, problem.weights.values, tags)
    else:
        largest = _trace_tags(problem, _find_long_sources(problem.traced, column), tags)
    highest, lowest, has_rows = largest[0] - 1, len(labels) - 1 - largest[1], largest[0] >= 0
    weights = problem.objective.weights
    is_invalid = (~has_rows | (lowest < 0) | (lowest != highest)) & (True if weights is None else weights > 0)
    if is_invalid.any():
        index = int(is_invalid.argmax())
        if not has_rows[index]:
            cause = "none of those rows"
        elif lowest[index] < 0:
            cause = "a row whose id is missing"
        else:
            cause = "rows with the ids {!r} and {!r}".format(*labels[[lowest[index], highest[index]]].tolist())
        raise InputError(
            f"The cluster ids '{column.name}' have {len(codes)} rows, the likelihood has {len(highest)} contributions, "
            f"and contribution {index} depends on {cause}. The ids must be constant within each contribution; "
            "otherwise pass one for each contribution."
        )
    return Column(column.name, highest)


def _is_long(problem: Problem, column: Column, is_table_column: bool) -> bool:
    """Return whether `column` has an entry for each row of long data, and not one for each contribution."""
    traced, objective = problem.traced, problem.objective
    if column.raw.ndim != 1 or traced.is_scalar:
        return False
    has_other_length = len(column.raw) != objective.n
    if isinstance(objective, MarginalLikelihood):  # with an effect for each row, blocks need not be in row order
        return len(column.raw) == traced.n and (has_other_length or is_table_column)
    return has_other_length and problem.joint_problem is None and bool(_find_long_sources(traced, column))


def read_cluster_ids(problem: Problem, references: Sequence[Data]) -> list[Column]:
    """Return the one or two sets of ids that `references` name or hold, with an entry for each contribution.

    Ids with an entry for each row of long data are accepted if the traced program proves that each contribution
    depends only on rows that have one id. Ids of any other length are returned as they are.
    """
    columns = [problem.table.get_column(*pair) for pair in zip(references, ("ids", "ids2"), strict=False)]
    weight_column = problem.options[0]
    check_aligned([*problem.traced.columns, *filter(None, [weight_column]), *columns])
    return [
        _reduce_to_contributions(problem, column)
        if _is_long(problem, column, isinstance(reference, str | Column))
        else column
        for reference, column in zip(references, columns, strict=True)
    ]
