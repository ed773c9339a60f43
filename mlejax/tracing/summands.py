"""Split a scalar result into the arrays that it sums, so that each term is seen to read only a few effects."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import jax
import jax.numpy as jnp

from mlejax.core.types import Array
from mlejax.tracing.program import Op, Program, build_program


class _Sum(NamedTuple):
    """A scalar, held as vectors whose elements add up to it."""

    summands: list[jax.Array]


def _get_summands(value: Array | _Sum) -> list[jax.Array]:
    return value.summands if isinstance(value, _Sum) else [jnp.ravel(value)]


@lru_cache(maxsize=128)
def split_summands(program: Program) -> Program:
    """Return a program with the same inputs whose results are vectors, with the same total as that of `program`."""

    def evaluate(variable: int, value: Array | _Sum) -> Array:
        if not isinstance(value, _Sum):
            return value
        return jnp.reshape(sum(summand.sum() for summand in value.summands), program.get_shape(variable))

    def apply(op: Op, *operands: Array | _Sum) -> Sequence[Array | _Sum]:
        values = [*map(evaluate, op.inputs, operands)]
        result = program.avals[op.outputs[0]] if op.outputs else None
        if result is None or result.size != 1 or result.dtype != jnp.float64:
            return op.bind(*values)
        summands = [*map(_get_summands, operands)]
        match op.name:
            case "reduce_sum" | "reshape" | "squeeze" | "broadcast_in_dim" if isinstance(operands[0], _Sum):
                return [operands[0]]
            case "reduce_sum":
                return [_Sum(summands[0])]
            case "dot_general" if all(len(program.get_shape(variable)) == 1 for variable in op.inputs):
                return [_Sum([(values[0] * values[1]).astype(float)])]
            case "add" if any(isinstance(operand, _Sum) for operand in operands):
                return [_Sum(summands[0] + summands[1])]
            case "sub" | "neg" if any(isinstance(operand, _Sum) for operand in operands):
                return [_Sum([*(summands[0] if op.name == "sub" else []), *(-summand for summand in summands[-1])])]
            case "convert_element_type" if isinstance(operands[0], _Sum):
                return [operands[0]]
            case "div" if isinstance(operands[0], _Sum):
                return [_Sum([summand / jnp.ravel(values[1]) for summand in summands[0]])]
            case "mul" if any(isinstance(operand, _Sum) for operand in operands):
                sizes = [sum(summand.size for summand in side) for side in summands]
                side = sizes.index(max(sizes))
                return [_Sum([summand * jnp.ravel(values[1 - side]) for summand in summands[side]])]
        return op.bind(*values)

    def compute_summands(*inputs: jax.Array) -> list[jax.Array]:
        return _get_summands(program.run(inputs, apply)[0])  # type: ignore[arg-type]

    traced = jax.make_jaxpr(compute_summands)(*(program.avals[variable] for variable in program.inputs))
    return build_program(traced).program
