"""The operations that only move elements, applied to NumPy arrays of indices."""

from collections.abc import Sequence

import numpy as np

from mlejax.core.types import HostArray
from mlejax.tracing import primitives
from mlejax.tracing.program import Op


def can_rearrange(op: Op) -> bool:
    """Return whether `rearrange_elements` applies `op`."""
    if op.name == "pad":
        return bool(np.min(op.params["padding_config"], initial=0) >= 0)
    if op.name == "reshape":
        return op.params["dimensions"] is None
    return op.name in primitives.REARRANGEMENTS - {"optimization_barrier", "tile"}


def _pad(
    array: HostArray, padding: HostArray, config: Sequence[tuple[int, int, int]], shape: tuple[int, ...]
) -> HostArray:
    result = np.full(shape, padding)
    result[*(slice(low, size - high, gap + 1) for (low, high, gap), size in zip(config, shape, strict=True))] = array
    return result


def rearrange_elements(op: Op, operands: Sequence[HostArray], shape: tuple[int, ...]) -> Sequence[HostArray]:
    """Apply an operation for which `can_rearrange` holds, or a copy. `shape` is that of its first result."""
    params, array = op.params, operands[0]
    match op.name:
        case "broadcast_in_dim":
            new_axes = tuple({*range(len(shape))} - {*params["broadcast_dimensions"]})
            return [np.broadcast_to(np.expand_dims(array, new_axes), shape)]
        case "concatenate":
            return [np.concatenate(operands, params["dimension"])]
        case "pad":
            return [_pad(array, operands[1], params["padding_config"], shape)]
        case "rev":
            return [np.flip(array, params["dimensions"])]
        case "slice":
            strides = params["strides"] or (1,) * array.ndim
            return [array[*map(slice, params["start_indices"], params["limit_indices"], strides)]]
        case "split":
            return np.split(array, np.cumsum(params["sizes"])[:-1], params["axis"])
        case "stack":
            return [np.stack(operands, params["axis"])]
        case "transpose":
            return [array.transpose(params["permutation"])]
        case "unstack":
            return np.unstack(array, axis=params["axis"])
    return [array.reshape(shape)]
