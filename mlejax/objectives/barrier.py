"""A likelihood with a logarithmic barrier on the comparisons that involve a parameter.

Where the support depends on a parameter, the log-likelihood drops to -inf with no sign of it in the derivatives. The
comparisons that define that edge are in the program, so an interior-point method can follow it.
"""

from functools import lru_cache
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.core.types import Array, HostArray, Objective
from mlejax.derivatives.block import BlockProgram
from mlejax.derivatives.blocking import BlockedLikelihood
from mlejax.derivatives.chunked_data import ChunkedData, extract_member
from mlejax.derivatives.objective import LikelihoodEvaluator
from mlejax.objectives.additive import AdditiveObjective
from mlejax.tracing.program import Op, flatten_jaxpr


def find_comparisons(model: BlockedLikelihood) -> list[int]:
    """Return the output variable of each inequality that depends on a parameter."""
    program = model.block.program
    varying = program.find_dependents(program.inputs[: model.block.leaf_count])
    inequalities = (op for op in program.ops if op.name in ("lt", "le", "gt", "ge"))
    return [op.outputs[0] for op in inequalities if not varying.isdisjoint(op.inputs)]


@lru_cache(maxsize=32)
def _build_barrier_model(model: BlockedLikelihood) -> tuple[BlockedLikelihood, tuple[Array, ...]]:
    block, program, comparisons = model.block, model.block.program, find_comparisons(model)

    def compute_contributions(*inputs: Array) -> Array:
        barriers, weights = [jnp.zeros(block.row_count)], inputs[-1]

        def apply(op: Op, *operands: Array) -> list[Array]:
            if op.outputs and op.outputs[0] in comparisons:
                weight, margin = weights[comparisons.index(op.outputs[0])], jnp.abs(operands[0] - operands[1])
                logs = weight * jnp.log(jnp.where((weight > 0) & jnp.isfinite(margin) & (margin > 0), margin, 1.0))
                barriers.append(
                    logs.reshape(block.row_count, -1).sum(1) if logs.shape[:1] == (block.row_count,) else logs.sum()
                )
            return [*operands] if op.name == "stop_gradient" else op.bind(*operands)  # a margin needs its derivatives

        program.run(inputs[:-1], apply)
        return program.run(inputs[:-1])[0] + sum(barriers)

    arguments = *(program.avals[variable] for variable in program.inputs), np.zeros(len(comparisons))
    flattened = flatten_jaxpr(jax.make_jaxpr(compute_contributions)(*arguments))
    rowwise = model.rowwise and (*model.rowwise, *[False] * (1 + len(flattened.constants)))
    barrier_block = BlockProgram(flattened.program, block.leaf_count, (), np.arange(block.size))
    return BlockedLikelihood(barrier_block, rowwise, model.properties), flattened.constants


type SingleMember = ChunkedData | AdditiveObjective  # one member's likelihood, with any added terms


def isolate_member(objective: Objective, member: int) -> SingleMember | None:
    """Return one member of `objective`, or None if it has no program in which to insert a barrier."""
    if isinstance(objective, AdditiveObjective):
        likelihood = isolate_member(objective.likelihood, member)
        return likelihood and AdditiveObjective(likelihood, objective.term.select_members(np.array([member])))
    return extract_member(objective, member) if isinstance(objective, LikelihoodEvaluator) else None


def count_comparisons(objective: SingleMember) -> int:
    """Return the number of comparisons in the likelihood of `objective`."""
    if isinstance(objective, AdditiveObjective):
        return count_comparisons(cast("SingleMember", objective.likelihood))
    return len(find_comparisons(objective.model))


def add_barrier(objective: SingleMember, weights: HostArray) -> SingleMember:
    """Return `objective` plus `weights[k]` times the log of the margin of comparison k, for each contribution."""
    if isinstance(objective, AdditiveObjective):
        return AdditiveObjective(add_barrier(cast("SingleMember", objective.likelihood), weights), objective.term)
    model, constants = _build_barrier_model(objective.model)
    arrays = [*objective.arrays, weights, *constants]
    return ChunkedData(model, arrays, objective.n, objective.weights, objective.has_sampling_weights)
