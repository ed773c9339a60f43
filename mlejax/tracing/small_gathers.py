"""Gathers that pick one of a few elements for each row, such as `cuts[y]` or `probabilities[arange(n), y]`.

As selections, they and their derivatives are elementwise, where a gather is a scalar loop and its transpose a scatter.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax

from mlejax.core.types import Array
from mlejax.tracing.program import Op, Program
from mlejax.tracing.row_independence import RowAxes

_MAX_CHOICE_COUNT = 8


def find_small_gathers(program: Program, axes: RowAxes, leaf_count: int) -> dict[int, int | None]:
    """Return the row axis of each such gather's operand, if it has one, by the gather's result.

    `axes` is the proof that each row of a result reads only the same row of an operand.
    """
    varying, gathers = program.find_dependents(program.inputs[:leaf_count]), {}
    for op in program.ops:
        if op.name == "gather" and op.inputs[0] in varying and op.inputs[1] not in varying and op.outputs[0] in axes:
            operand, result, axis = program.avals[op.inputs[0]], program.avals[op.outputs[0]], axes.get(op.inputs[0])
            choice_counts = [size for index, size in enumerate(operand.shape) if index != axis]
            has_one_per_row = result.size == result.shape[axes[op.outputs[0]]]
            is_nan_fill = op.params["fill_value"] is None or np.isnan(op.params["fill_value"])
            is_small = len(choice_counts) == 1 and choice_counts[0] <= _MAX_CHOICE_COUNT
            if is_small and has_one_per_row and is_nan_fill and operand.dtype == float:
                gathers[op.outputs[0]] = axis
    return gathers


def select_choices(op: Op, row_axis: int | None, operand: Array, indices: Array) -> Array:
    """Return the result of a gather that `find_small_gathers` found."""
    axis = int(row_axis == 0)
    (choices,) = op.bind(lax.broadcasted_iota(float, operand.shape, axis), indices)
    result = choices.ravel()  # NaN where an index is out of range, if the gather fills those
    for choice, element in enumerate(jnp.unstack(operand, axis=axis)):
        result = jnp.where(choices.ravel() == choice, element, result)
    return result.reshape(choices.shape)
