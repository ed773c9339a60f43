"""Where an operation clamps, wraps or drops an index, which JAX does without an error."""

from collections.abc import Sequence
from functools import lru_cache

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mlejax.core.types import Array
from mlejax.tracing import primitives
from mlejax.tracing.program import Op, Program

# These functions use out-of-range or negative indexes internally, as part of their definition.
_EXEMPT_CALLERS = frozenset(
    "compress extract flatnonzero histogram histogram2d histogramdd interp nonzero repeat unique".split()
)
# These functions take an index, and convert it to 32 bits without a range check.
_NARROWING_CALLERS = frozenset(
    ("_gather", "_scatter_update", "_segment_update", "rewriting_take", "switch", "take_along_axis")
)


def is_indexing(program: Program, op: Op) -> bool:
    """Return whether `op`, apart from its bodies, can receive an invalid index."""
    if op.name in primitives.INDEXING:
        return True
    match op.name:
        case "select_n":
            return (op.caller == "select_n" and _has_integer_operand(program, op)) or _is_index_wrap(program, op)
        case "clamp":
            return op.caller == "switch"
        case "max":
            return op.caller == "bincount" and _has_integer_operand(program, op)
        case "eq":
            return op.caller == "one_hot"
        case "convert_element_type":
            is_narrowing = program.avals[op.inputs[0]].dtype == np.int64 and op.params["new_dtype"] == np.int32
            return is_narrowing and not _NARROWING_CALLERS.isdisjoint(op.callers)
    return False


@lru_cache(maxsize=1024)
def has_indexing(program: Program) -> bool:
    """Return whether an operation at any depth can receive an invalid index."""
    return any(
        is_indexing(program, op) or (not op.is_library and any(map(has_indexing, op.bodies))) for op in program.ops
    )


def _has_integer_operand(program: Program, op: Op) -> bool:
    return jnp.issubdtype(program.avals[op.inputs[0]].dtype, jnp.integer)


def _is_index_wrap(program: Program, op: Op) -> bool:
    """Return whether `op` is JAX's `select(index < 0, index + size, index)`, and not one that the user wrote."""
    if op.caller in ("select", "select_n", "where", *_EXEMPT_CALLERS):
        return False
    names = [producer.name if (producer := program.producers.get(v)) else None for v in op.inputs]
    is_wrap = names[::2] == ["lt", "add"] or "_normalize_index" in op.callers  # NumPy may have compared
    return is_wrap and jnp.issubdtype(program.avals[op.outputs[0]].dtype, jnp.integer)


def find_invalid_elements(program: Program, op: Op, operands: Sequence[Array]) -> jax.Array:
    """Return where the result of an elementwise operation for which `is_indexing` holds comes from an invalid index."""
    match op.name:
        case "select_n" if _has_integer_operand(program, op):
            return jnp.asarray((operands[0] < 0) | (operands[0] >= len(operands) - 1))
        case "select_n":
            return jnp.asarray(operands[0])
        case "clamp":
            return jnp.asarray((operands[1] < operands[0]) | (operands[1] > operands[2]))
        case "max":
            return jnp.minimum(*operands) < 0
        case "eq":  # the codes, against the classes
            return jnp.asarray((operands[0] < 0) | (operands[0] >= jnp.size(operands[1])))
    return jnp.asarray(operands[0] != op.bind(*operands)[0])


def _is_deliberate(op: Op, dtype: np.dtype) -> bool:
    """Return whether the user chose what an out-of-range index gives, with `mode="clip"` or a `fill_value`."""
    if op.caller in _EXEMPT_CALLERS:
        return True
    if op.params.get("mode") == lax.GatherScatterMode.CLIP:  # `vmap` of a dynamic slice gives that mode too
        return not any(name.startswith(("dynamic_", "_dynamic_")) for name in op.callers)
    fill_value = op.params.get("fill_value")
    is_integer = jnp.issubdtype(dtype, jnp.integer)
    defaults = (jnp.iinfo(dtype).min or jnp.iinfo(dtype).max,) if is_integer else (True,) * (dtype == np.bool_)
    return fill_value is not None and fill_value == fill_value and fill_value not in defaults


def _get_window_shape(op: Op, operands: Sequence[Array]) -> Sequence[int]:
    """Return the shape of the part of the array that one index vector selects."""
    if "slice_sizes" in op.params:
        return op.params["slice_sizes"]
    if op.name == "dynamic_update_slice":
        return jnp.shape(operands[1])
    numbers = op.params["dimension_numbers"]
    sizes = iter(jnp.shape(operands[2])[axis] for axis in numbers.update_window_dims)
    unit_axes = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    return [1 if axis in unit_axes else next(sizes) for axis in range(jnp.ndim(operands[0]))]


def find_out_of_range(op: Op, operands: Sequence[Array]) -> jax.Array:
    """Return whether each index vector of a gather, a scatter or a dynamic slice or update is out of range."""
    largest_starts = np.subtract(jnp.shape(operands[0]), _get_window_shape(op, operands)).astype(int)
    if op.name.startswith("dynamic_"):
        starts = jnp.array(operands[len(operands) - len(largest_starts) :], int)
    else:
        numbers, starts = op.params["dimension_numbers"], jnp.asarray(operands[1], int)
        indexed_axes = numbers.start_index_map if op.name == "gather" else numbers.scatter_dims_to_operand_dims
        largest_starts = largest_starts[list(indexed_axes)]
    is_out_of_range = ((starts < 0) | (starts > largest_starts)).any(-1)
    return is_out_of_range & (not _is_deliberate(op, jax.typeof(operands[0]).dtype))
