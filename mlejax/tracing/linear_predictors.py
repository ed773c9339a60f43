"""Linear predictors: products `X @ beta` of data with coefficients.

For these the Hessian is X'WX and the scores' outer product X'S²X: a few derivatives for each row and one matrix
product, instead of one pass for each coefficient.
"""

from typing import NamedTuple

import numpy as np

from mlejax.tracing.program import Op, Program
from mlejax.tracing.rearrangements import can_rearrange, rearrange_elements
from mlejax.tracing.row_independence import RowAxes


class LinearPredictor(NamedTuple):
    """A product of a design with coefficients. `coordinates[c, j]` multiplies column j in the c-th result."""

    op: Op
    design: int  # which operand is the design
    design_axis: int  # the design's row axis
    result_axis: int
    coordinates: np.ndarray  # -1 for a coefficient that is a constant
    is_column_major: bool  # whether the design is stored with its rows along the last axis


def _moves_coefficients(program: Program, op: Op) -> bool:
    """Return whether `op` only moves or converts coefficients, without spreading them over more elements."""
    match op.name:
        case "broadcast_in_dim":
            return program.avals[op.outputs[0]].size == program.avals[op.inputs[0]].size
        case "pad" if any(gap for _, _, gap in op.params["padding_config"]):
            return False
        case "convert_element_type":
            return op.params["new_dtype"] == np.float64
    return op.name == "copy" or can_rearrange(op)


def find_linear_predictors(
    program: Program, axes: RowAxes, leaf_count: int
) -> tuple[tuple[LinearPredictor, ...], np.ndarray]:
    """Return the program's linear predictors, and the coordinates that it (also) uses in some other way."""
    varying = program.find_dependents(program.inputs[:leaf_count])
    selections, size = {}, 0  # for each variable that only holds coordinates, their indices
    for v in program.inputs[:leaf_count]:
        selections[v] = size + np.arange(program.get_shape(v)[0])
        size += len(selections[v])
    predictors, direct = [], set[int]()
    for op in program.ops:
        if selections.keys().isdisjoint(op.inputs):
            continue
        has_only_coefficients = all(v in selections or (v not in varying and v not in axes) for v in op.inputs)
        if has_only_coefficients and _moves_coefficients(program, op):
            operands = [selections.get(v, np.broadcast_to(-1, program.get_shape(v))) for v in op.inputs]
            results = rearrange_elements(op, operands, program.get_shape(op.outputs[0]))
            selections.update(zip(op.outputs, map(np.asarray, results), strict=True))
            continue
        if op.name == "dot_general" and (predictor := _match_product(program, op, axes, varying, selections)):
            predictors.append(predictor)
        else:
            direct.update(*(selections[v].ravel().tolist() for v in op.inputs if v in selections))
    if sum(predictor.coordinates.size - len(predictor.coordinates) for predictor in predictors) <= 0:
        return (), np.arange(size)
    return tuple(predictors), np.array(sorted(direct - {-1}), int)


def _match_product(
    program: Program, op: Op, axes: RowAxes, varying: set[int], selections: dict
) -> LinearPredictor | None:
    contracted, batched = op.params["dimension_numbers"]
    side = int(op.inputs[0] in selections)
    design, coefficients = op.inputs[side], selections[op.inputs[1 - side]]
    if design in varying or design not in axes or len(program.get_shape(design)) != 2:
        return None
    if any(batched) or len(contracted[0]) != 1 or coefficients.ndim > 2 or not coefficients.size:
        return None
    coordinates = np.atleast_2d(np.moveaxis(coefficients, contracted[1 - side][0], -1))
    is_transposed = design in program.producers and program.producers[design].name == "transpose"
    return LinearPredictor(op, side, axes[design], axes[op.outputs[0]], coordinates, axes[design] != is_transposed)
