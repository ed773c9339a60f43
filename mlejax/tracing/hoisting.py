"""Separate what a program computes from the data alone, so that repeated evaluations do not repeat it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial

import jax

from mlejax.core.types import Array
from mlejax.tracing.primitive_overrides import apply_with_overrides
from mlejax.tracing.program import Op, Program


@lru_cache(maxsize=128)
def split_program(program: Program, leaf_count: int, max_size: float = math.inf) -> tuple[Program, Program]:
    """Return the program of the hoisted values, from the arrays, and the rest, from the leaves and those values.

    No computed value with more than `max_size` elements is hoisted.
    """
    leaves, arrays = program.inputs[:leaf_count], program.inputs[leaf_count:]
    varying = program.find_dependents(leaves)
    hoistable = {
        v for v in program.find_dependents(arrays) - varying if v in arrays or program.avals[v].size <= max_size
    }
    required, remaining_ops = set(program.outputs), []
    for op in reversed(program.ops):
        is_expansion = (
            op.name == "broadcast_in_dim" and program.avals[op.outputs[0]].size > program.avals[op.inputs[0]].size
        )
        if not required.isdisjoint(op.outputs) and (is_expansion or hoistable.isdisjoint(op.outputs)):
            remaining_ops.append(op)
            required = required.union(op.inputs).difference(op.outputs)
    inputs = sorted(required & hoistable)
    constant_ops = tuple(op for op in program.ops if varying.isdisjoint(op.inputs))
    prefix = replace(program, ops=constant_ops, inputs=arrays, outputs=tuple(v for v in inputs if v not in arrays))
    return prefix, replace(program, ops=tuple(reversed(remaining_ops)), inputs=(*leaves, *inputs))


def extract_values(program: Program, variables: set[int]) -> tuple[Program, Program]:
    """Return the program of those `variables` that the results need, and the rest, whose last inputs they are."""

    def find_required(outputs: Sequence[int], given: set[int]) -> tuple[set[int], tuple[Op, ...]]:
        required, ops = set(outputs), []
        for op in reversed(program.ops):
            if not required.isdisjoint(op.outputs) and given.isdisjoint(op.outputs):
                required.update(op.inputs)
                ops.append(op)
        return required, tuple(reversed(ops))

    required, remaining_ops = find_required(program.outputs, variables)
    extracted = tuple(sorted(required & variables))
    prefix = replace(program, ops=find_required(extracted, set())[1], outputs=extracted)
    return prefix, replace(program, ops=remaining_ops, inputs=(*program.inputs, *extracted))


@partial(jax.jit, static_argnums=0)
def _run_program(program: Program, arrays: Sequence[Array]) -> list[Array]:
    return program.run(arrays, apply_with_overrides)


def hoist_constants(program: Program, leaf_count: int, arrays: Sequence[Array]) -> tuple[Program, list[Array]]:
    """Return an equivalent program and its arrays, in which values such as `gammaln(y + 1)` are already computed."""
    prefix, rest = split_program(program, leaf_count)
    values = dict(zip(prefix.inputs, arrays, strict=True))
    if prefix.outputs:
        values |= zip(prefix.outputs, _run_program(prefix, arrays), strict=True)
    return rest, [values[variable] for variable in rest.inputs[leaf_count:]]
