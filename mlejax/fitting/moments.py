"""The mean and covariance of a function of each row, in one pass on all cores."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache

import jax
import numpy as np

from mlejax.core.backend import get_default_backend, map_in_parallel
from mlejax.core.compilation import get_kernel
from mlejax.core.types import HostArray
from mlejax.derivatives.kernels import get_kernel_lock
from mlejax.inputs.columns import Column, fetch_to_host
from mlejax.problem.build import Problem
from mlejax.tracing.primitive_overrides import apply_with_overrides
from mlejax.tracing.program import Op, Program
from mlejax.tracing.trace import get_column_spec, trace_likelihood

_BLOCK_ELEMENT_COUNT = 2**17  # so that a block stays in the cache
_MAX_PAIRWISE_COUNT = 4  # up to this many entries, dot products are faster than a matrix product
_SEGMENT_LENGTH = 1024  # of each dot product; BLAS starts threads for a longer one
_BLOCKS_PER_TASK = 16  # amortises the thread pool's overhead
_UFUNCS: dict[str, Callable] = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative}
_UFUNCS |= {name: getattr(np, name) for name in ("abs", "cos", "exp", "log", "log1p", "sin", "sqrt", "square")}
_OTHER_OPERATIONS: dict[str, Callable[[dict, Sequence[HostArray]], HostArray]] = {
    "integer_pow": lambda p, operands: operands[0] ** p["y"],
    "convert_element_type": lambda p, operands: np.asarray(operands[0], p["new_dtype"]),
    "broadcast_in_dim": lambda p, operands: np.broadcast_to(
        np.expand_dims(operands[0], [i for i in range(len(p["shape"])) if i not in p["broadcast_dimensions"]]),
        p["shape"],
    ),
    "concatenate": lambda p, operands: np.concatenate(operands, p["dimension"]),
    "stack": lambda p, operands: np.stack(operands, p["axis"]),
    "transpose": lambda p, operands: operands[0].transpose(p["permutation"]),
}


def _apply_in_numpy(op: Op, *operands: HostArray) -> list[HostArray]:
    return [_UFUNCS[op.name](*operands) if op.name in _UFUNCS else _OTHER_OPERATIONS[op.name](op.params, operands)]


def _find_stacked_variables(program: Program, variable: int) -> list[int]:
    """Return the variables whose concatenation is `variable`, so that it need not be formed."""
    op = program.producers.get(variable)
    if op and op.name in ("stack", "concatenate") and op.params.get("axis", op.params.get("dimension")) == 0:
        return [piece for part in op.inputs for piece in _find_stacked_variables(program, part)]
    return [variable]


def _run_program(program: Program, *inputs: jax.Array) -> list[jax.Array]:
    return program.run(inputs, apply_with_overrides)


@lru_cache(maxsize=32)
def _build_evaluator(program: Program) -> Callable[..., list[HostArray]]:
    """Return a function that runs `program`: in NumPy if possible, whose logarithm is faster than XLA's."""
    outputs = _find_stacked_variables(program, program.ops[-1].inputs[0])  # the last operation only flattens
    ops, live = [], set(outputs)
    for op in reversed(program.ops):
        if not live.isdisjoint(op.outputs):
            ops.append(op)
            live.update(op.inputs)
    program = replace(program, ops=tuple(reversed(ops)), outputs=tuple(outputs))
    if all(op.name in _UFUNCS or op.name in _OTHER_OPERATIONS for op in ops):
        return lambda *inputs: program.run(inputs, _apply_in_numpy)
    return get_kernel(_run_program, get_default_backend(), program)


def _multiply_transpose(left: HostArray, right: HostArray) -> HostArray:
    """Return `left @ right.T`. BLAS is slow on a thin matrix."""
    if len(left) > _MAX_PAIRWISE_COUNT:
        return left @ right.T
    return np.vecdot(
        left.reshape(len(left), 1, -1, _SEGMENT_LENGTH), right.reshape(len(right), -1, _SEGMENT_LENGTH)
    ).sum(-1)


def compute_moments(f: Callable[[HostArray], HostArray], size: int, problem: Problem) -> tuple[HostArray, HostArray]:
    """Return the weighted mean and covariance of `f(row)`, which has about `size` entries."""
    row_count, weights, fitted_trace, layout = (
        problem.objective.n,
        problem.weights.values,
        problem.traced,
        problem.layout,
    )
    types = [fitted_trace.program.avals[v].dtype for v in fitted_trace.program.inputs[len(layout.leaves) :]]
    parts = zip(fitted_trace.sources, problem.get_chunked_data().arrays, types, strict=True)
    validated = {source: (fetch_to_host(array), dtype) for source, array, dtype in parts if isinstance(source, Column)}
    width = max([size, *(array.size // row_count for array, _ in validated.values())])
    block_row_count = _SEGMENT_LENGTH * (
        1 if row_count <= _SEGMENT_LENGTH else max(1, _BLOCK_ELEMENT_COUNT // _SEGMENT_LENGTH // max(width, 2))
    )

    def get_block_spec(column: Column) -> tuple[tuple[int, ...], np.dtype]:
        shape, dtype = get_column_spec(column)
        return (block_row_count, *shape[1:]) if shape[:1] == (row_count,) else shape, validated.get(
            column, (None, dtype)
        )[1]

    traced = trace_likelihood(
        lambda _, data: jax.vmap(f, out_axes=1)(data).reshape(-1), layout, problem.table, get_block_spec
    )
    evaluate = _build_evaluator(traced.program)
    inputs = [np.zeros(leaf.transform.coordinate_count) for leaf in layout.leaves] + traced.get_arrays(
        layout, validated.__getitem__
    )

    def evaluate_block(start: int) -> list[HostArray]:
        """Return matrices with a column for each row of a block, which is padded if it is short."""

        def select_block(values: HostArray, dtype: np.dtype) -> HostArray:
            part = values[start : start + block_row_count].astype(dtype, copy=False)
            return (
                part
                if len(part) == block_row_count
                else np.concatenate([part, part[:1].repeat(block_row_count - len(part), 0)])
            )

        with get_kernel_lock(problem.get_chunked_data().model.properties):
            pieces = evaluate(*(select_block(*item) if isinstance(item, tuple) else item for item in inputs))
            return [np.asarray(piece).reshape(-1, block_row_count) for piece in pieces]

    # Centred on one observation, the sums keep their digits, and are exactly zero if all rows are equal.
    origins = [piece[:, :1].copy() for piece in evaluate_block(0 if weights is None else int(np.argmax(weights > 0)))]
    centre, ones = np.concatenate(origins)[:, 0], np.ones((1, block_row_count))

    @np.errstate(all="ignore")
    def sum_blocks(starts: range) -> HostArray:
        total, deviations = np.zeros((len(centre), len(centre) + 1)), np.empty((len(centre), block_row_count))
        destinations = np.split(deviations, np.cumsum([*map(len, origins)])[:-1])
        for start in starts:
            for piece, origin, destination in zip(evaluate_block(start), origins, destinations, strict=True):
                np.subtract(piece, origin, out=destination)
            deviations[:, row_count - start :], weighted = 0, deviations
            if weights is not None:
                block_weights = np.pad(
                    weights[start : start + block_row_count], (0, max(start + block_row_count - row_count, 0))
                )
                deviations[:, block_weights == 0] = 0  # such a row may hold any value
                weighted = deviations * block_weights
            total[:, :1] += _multiply_transpose(weighted, ones)
            total[:, 1:] += _multiply_transpose(weighted, deviations)
        return total

    starts = range(0, row_count, block_row_count)
    tasks = [starts[i : i + _BLOCKS_PER_TASK] for i in range(0, len(starts), _BLOCKS_PER_TASK)]
    means = sum(map_in_parallel(sum_blocks, tasks), np.zeros(1)) / problem.weights.count_observations(row_count)
    return centre + means[:, 0], means[:, 1:] - np.outer(means[:, 0], means[:, 0])
