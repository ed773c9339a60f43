"""Keep the elements that a `where` does not select out of reverse-mode derivatives, where 0 · inf would be NaN."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax

from mlejax.core.types import Array
from mlejax.tracing.primitive_overrides import Apply, is_elementwise
from mlejax.tracing.program import Op, Program


def guard_unselected(
    program: Program, leaf_count: int, inputs: Sequence[Array], apply: Apply, row_mask: Array | None
) -> Apply:
    """Return `apply` for a run on `inputs`, with no derivative through an element that the results do not use.

    `row_mask` selects the elements of a single result that the caller uses; None selects all.
    """
    choices: dict[int, Array] = {}

    def record_choices(op: Op, *operands: Array) -> list[Array]:
        if op.name == "select_n":
            choices[op.outputs[0]] = operands[0]
        return op.bind(*operands)

    program.run(lax.stop_gradient(list(inputs)), record_choices)
    masks: dict[int, Array | None] = dict.fromkeys(program.outputs, row_mask)  # the used elements; None for all
    for op in reversed(program.ops):
        result = op.outputs[0]
        mask = masks.get(result) if (len(op.outputs) == 1 and is_elementwise(op)) or op.name == "select_n" else None
        for index, variable in enumerate(op.inputs):
            used = mask
            if op.name == "select_n" and index:
                used = (choices[result] == index - 1) & (True if mask is None else mask)
            previous = masks.get(variable, False)
            if used is None or previous is None or program.get_shape(variable) != program.get_shape(result):
                masks[variable] = None
            else:
                masks[variable] = used | previous
    varying = program.find_dependents(program.inputs[:leaf_count])

    def apply_guarded(op: Op, *operands: Array) -> list[Array]:
        mask, shape = masks.get(op.outputs[0]), program.get_shape(op.outputs[0])
        if mask is None or not is_elementwise(op):
            return apply(op, *operands)

        def guard(variable: int, operand: Array) -> Array:
            # A library function was traced for its operands' shapes, so they cannot be broadcast.
            if variable not in varying or (op.is_library and program.get_shape(variable) != shape):
                return operand
            operand = jnp.broadcast_to(operand, shape)
            return jnp.where(mask, operand, lax.stop_gradient(operand))

        return apply(op, *map(guard, op.inputs, operands))

    return apply_guarded
