"""Compile the solver for a small model that is fitted again and again.

Most of a small fit's time goes to the steps in NumPy and to a call for each pass. Compiling the loop removes both, but
takes as long as several hundred such fits, so the first ones do without it.
"""

from collections.abc import Hashable
from functools import cache
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.core.compilation import Kernel, get_kernel
from mlejax.core.tree import pack_members, unpack_members
from mlejax.core.types import Array, DerivativeRequest, Evaluation, MemberIndex, Objective
from mlejax.derivatives.block import BlockProgram
from mlejax.derivatives.chunked_data import ChunkedData
from mlejax.derivatives.kernels import get_kernel_lock
from mlejax.derivatives.objective import has_nan_derivative
from mlejax.derivatives.packing import unpack_evaluation
from mlejax.engine.loop import SolverResult, StepCallback, init, maximise
from mlejax.inputs.columns import is_sharded
from mlejax.solvers.methods import NEWTON
from mlejax.solvers.trust_region import FIRST_RUN_STEPS, Bounds

HOST_FIT_COUNT = 20  # the fits of one model before its loop is compiled
_HISTORY_SHAPE = (1, FIRST_RUN_STEPS + 1, 2)  # the value and the decrement after each step


class _ChunkObjective(Objective):
    """One chunk of rows in compiled code. It only notes a need for forward mode, which would double the code."""

    def __init__(self, block: BlockProgram, kernel: Kernel, offsets: Array, windows: list[Array]) -> None:
        self._block, self._kernel, self._offsets, self._windows = block, kernel, offsets, windows
        self.needs_retry = jax.new_ref(jnp.zeros(1, bool))

    def select_members(self, members: MemberIndex) -> Self:
        return self

    def evaluate(self, x: Array, request: DerivativeRequest, basis: Array | None = None) -> Evaluation:
        packed = self._kernel(self._offsets, x[0], None, *self._windows)
        evaluation = unpack_evaluation(self._block, request, packed[None])
        self.needs_retry[...] |= has_nan_derivative(evaluation)
        return evaluation


def _maximise_compiled(
    block: BlockProgram,
    kernel: Kernel,
    signature: Hashable,
    offsets: Array,
    windows: list[Array],
    x: Array,
    bounds: Bounds | None,
    max_steps: Array,
) -> Array:
    """Return one row that holds `_get_template`'s fields. `signature` separates the counts of other compilations."""
    objective, history = _ChunkObjective(block, kernel, offsets, windows), jax.new_ref(jnp.zeros(_HISTORY_SHAPE))

    def record_step(steps: Array, value: Array, decrement: Array) -> None:
        history[0, steps[0]] = jnp.concatenate([value, decrement])

    result = maximise(objective, x, bounds, NEWTON, max_steps, record_step)
    return pack_members((result, history[...], objective.needs_retry[...]))


@cache
def _get_template(size: int) -> tuple[SolverResult, Array, Array]:
    state, trial_step, flag = init(np.zeros((1, size)))
    evaluation = state.evaluation._replace(score_outer_product=state.evaluation.information)
    return SolverResult(state._replace(evaluation=evaluation), trial_step), np.zeros(_HISTORY_SHAPE), flag


def maximise_repeated_model(
    objective: Objective, x: Array, bounds: Bounds | None, max_steps: int, callback: StepCallback | None
) -> SolverResult | None:
    """Return Newton's `maximise` from one compiled call; None unless the model is small and has often been fitted."""
    if not (isinstance(objective, ChunkedData) and objective.is_small) or any(map(is_sharded, objective.arrays)):
        return None
    if objective.backend.is_accelerator or not (chunk := objective.load_only_chunk()):
        return None
    block, options = objective.choose_kernel(DerivativeRequest.FULL)
    evaluate = objective.get_kernel(block, options)
    kernel = get_kernel(
        _maximise_compiled, objective.backend, block, evaluate, bounds is None, has_loops=block.has_loops
    )
    if kernel.skipped_count < HOST_FIT_COUNT:
        kernel.skipped_count += 1
        return None
    with get_kernel_lock(objective.model.properties):
        packed = np.asarray(kernel(*chunk, x, bounds, max_steps))
    result, history, needs_retry = unpack_members(_get_template(x.shape[-1]), packed)
    if needs_retry[0]:
        return None
    if callback:
        for step_count in range(result.state.steps[0] + 1):
            callback(np.array([step_count]), history[:, step_count, 0], history[:, step_count, 1])
    return result
