"""Fit the members of tiled data: in the host loop, or in one compiled call where the work repays its compilation."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.core.backend import Backend
from mlejax.core.compilation import get_kernel
from mlejax.core.linalg import MAX_UNROLLED_SIZE
from mlejax.core.solution import Solution, TerminationReason
from mlejax.core.tree import map_arrays, pack_members, take_members, unpack_members
from mlejax.core.types import Array, HostArray, Objective
from mlejax.derivatives.invariants import precompute_invariants
from mlejax.derivatives.kernels import get_kernel_lock
from mlejax.derivatives.tiled_data import TiledData, pad_members
from mlejax.diagnostics.resolve import resolve_inconclusive
from mlejax.engine.diagnose import diagnose, get_bounds
from mlejax.engine.loop import SolverResult, StepCallback, maximise
from mlejax.inputs.layout import ParameterLayout
from mlejax.solvers.methods import NEWTON, Solver
from mlejax.solvers.trust_region import FIRST_RUN_STEPS, TOLERANCE, Bounds

_MEMBER_COUNT_BASE = 32  # the members that leave an accelerator are padded to a power of this, to share kernels


def _is_tiled(node: object) -> bool:
    return isinstance(node, TiledData)


def _solve_compiled(
    group_size: int,
    capacity: int,
    objective: Objective,
    x: Array,
    bounds: Bounds | None,
    member_count: Array,
    max_steps: Array,
) -> tuple[SolverResult, Solution]:
    """Run the engine on the first `member_count` members; the others are padding."""
    if isinstance(objective, TiledData):  # a wrapper may substitute other values for the data
        objective = precompute_invariants(objective)
    x = jnp.broadcast_to(x, (capacity, x.shape[-1]))
    max_steps = jnp.where(np.arange(len(x)) < member_count, max_steps, -1)
    result = maximise(objective, x, bounds, NEWTON, max_steps, group_size=group_size)
    solution = diagnose(objective, result, bounds, TOLERANCE)
    return result, solution._replace(reason=solution.reason.astype(np.int8))


def _run_compiled(
    objective: Objective, data: TiledData, x: Array, bounds: Bounds | None, max_steps: int
) -> tuple[SolverResult, Solution]:
    """Return the results. On an accelerator they stay there until they are read, but for the reasons."""
    member_count = capacity = len(x)
    if not data.backend.is_accelerator:
        capacity = max(data.tile_capacity, member_count)
        members, x, bounds = pad_members((np.arange(member_count), x, bounds), capacity)
        objective = objective.select_members(members)
    settings = data.choose_solver_group_size(capacity), capacity
    kernel = get_kernel(_solve_compiled, data.backend, *settings, has_loops=data.model.block.has_loops)
    x = x[:1] if isinstance(x, np.ndarray) and x.strides[0] == 0 else x  # one start for all
    with get_kernel_lock(data.model.properties):
        result, solution = kernel(objective, x, bounds, member_count, max_steps)
        solution = solution._replace(reason=np.asarray(solution.reason))
    if data.backend.is_accelerator:
        return result, solution
    return take_members(map_arrays(np.asarray, (result, solution)), slice(member_count))


def _pack_some_members(record: tuple, members: Array) -> Array:
    return pack_members(take_members(record, members))


def _replace_members(solution: Solution, members: Array, rows: Array) -> Solution:
    return map_arrays(lambda field, values: field.at[members].set(values), solution, unpack_members(solution, rows))


def _resolve_on_device(
    resolve: Callable[[HostArray, SolverResult, Solution], Solution],
    result: SolverResult,
    solution: Solution,
    members: HostArray,
    backend: Backend,
) -> Solution:
    """Return `solution` with `members` resolved on the host. Only their results are transferred, in one array."""
    padded_count = _MEMBER_COUNT_BASE ** math.ceil(math.log(len(members) + 1, _MEMBER_COUNT_BASE))
    padded = pad_members(members, min(padded_count, len(solution.x)))
    rows = np.asarray(get_kernel(_pack_some_members, backend)((result, solution), padded))
    part = resolve(members, *unpack_members((result, solution), rows[: len(members)]))
    reason = solution.reason.copy()
    reason[members] = part.reason
    rows = pad_members(pack_members(part), len(padded))
    return get_kernel(_replace_members, backend)(solution, padded, rows)._replace(reason=reason)


def solve_tiles(
    objective: Objective,
    layout: ParameterLayout,
    x: Array,
    solver: Solver,
    max_steps: int,
    callback: StepCallback,
) -> Solution:
    """Maximise each member of `objective`, which is `TiledData` or a pytree that holds some, and diagnose it."""
    objective = jax.tree.map(lambda node: node.transfer() if _is_tiled(node) else node, objective, is_leaf=_is_tiled)
    bounds, first_steps = get_bounds(layout, x), min(max_steps, FIRST_RUN_STEPS) if solver is NEWTON else max_steps
    data = next(filter(_is_tiled, jax.tree.leaves(objective, _is_tiled)), None)
    is_traceable = solver is NEWTON and all(
        isinstance(leaf, jax.Array | np.ndarray) for leaf in jax.tree.leaves(objective)
    )
    if (
        data
        and is_traceable
        and (data.backend.is_accelerator or (not data.is_small and layout.size <= MAX_UNROLLED_SIZE))
    ):
        result, solution = _run_compiled(objective, data, x, bounds, first_steps)
    else:
        result = maximise(objective, x, bounds, solver, first_steps, callback)
        solution = diagnose(objective, result, bounds, TOLERANCE)
    if not len(members := np.flatnonzero(solution.reason == TerminationReason.INCONCLUSIVE)):
        return solution
    if isinstance(solution.x, np.ndarray):
        return resolve_inconclusive(objective, layout, x, result, solution, bounds, max_steps)

    def resolve(members: HostArray, result: SolverResult, solution: Solution) -> Solution:
        arguments = x[members], result, solution, take_members(bounds, members), max_steps
        return resolve_inconclusive(objective.select_members(members), layout.select_members(members), *arguments)

    assert data
    return _resolve_on_device(resolve, result, solution, members, data.backend)
