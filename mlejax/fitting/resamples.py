"""One data set as tiles for many weightings, such as bootstrap replicates, which then share its arrays."""

from dataclasses import replace
from functools import lru_cache

import numpy as np

from mlejax.core.backend import get_default_backend
from mlejax.core.compilation import transfer
from mlejax.core.types import Array
from mlejax.derivatives.blocking import BlockedLikelihood
from mlejax.derivatives.chunked_data import is_small_problem
from mlejax.derivatives.tiled_data import TiledData
from mlejax.problem.batch_chunks import allow_zero_weight_rows
from mlejax.problem.build import Problem
from mlejax.tracing.program import Program

_MIN_BLOCK_COUNT = 4  # with fewer blocks, all rows fit in a CPU's cache, and padding would add much work


@lru_cache(maxsize=32)
def _expand_to_all_rows(model: BlockedLikelihood, program: Program) -> BlockedLikelihood:
    """Return `model` with one block, `program`, which is the same trace at the full number of rows."""
    operations = {id(op): counterpart for op, counterpart in zip(model.block.program.ops, program.ops, strict=True)}
    predictors = tuple(predictor._replace(op=operations[id(predictor.op)]) for predictor in model.block.predictors)
    return model._replace(block=replace(model.block, program=program, predictors=predictors))


def share_data(problem: Problem, member_count: int) -> TiledData:
    """Return the data of `problem` on the device, without members. `add_members` gives each a row of weights."""
    data, backend = problem.get_chunked_data(), get_default_backend()
    model, arrays, block_rows = data.model, data.get_full_arrays(), data.model.block.row_count
    if model.rowwise is None or backend.is_accelerator or data.n < _MIN_BLOCK_COUNT * block_rows:
        model, shape = _expand_to_all_rows(model, problem.traced.program), (data.n,)
    else:
        rows = np.arange(data.n + -data.n % block_rows).reshape(-1, block_rows) % data.n  # padding repeats rows
        arrays, shape = (
            [a[rows] if is_split else a for a, is_split in zip(arrays, model.rowwise, strict=True)],
            rows.shape,
        )
    arrays, is_small = (
        [transfer(array, backend) for array in arrays],
        is_small_problem(data.n * member_count // 4, problem.layout.size),
    )
    return TiledData(
        allow_zero_weight_rows(model),
        arrays,
        (False,) * len(arrays),
        np.zeros((0, *shape)),
        data.has_sampling_weights,
        is_small,
        np.zeros(0, int),
    )


def add_members(tiles: TiledData, weights: Array) -> TiledData:
    """Return the result of `share_data` with a member for each row of `weights`."""
    if padding := tiles.tile_row_count - weights.shape[1]:
        weights = np.pad(weights, [(0, 0), (0, padding)])
    weights = weights.reshape(-1, *tiles.weights.shape[1:])
    return replace(tiles, weights=weights, first_tiles=np.arange(len(weights))).transfer()
