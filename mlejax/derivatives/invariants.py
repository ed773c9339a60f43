"""Compute a tiled likelihood's functions of the data alone, such as `gammaln(y + 1)`, once for all steps."""

from dataclasses import replace

import jax

from mlejax.derivatives.tiled_data import TiledData
from mlejax.tracing.hoisting import split_program
from mlejax.tracing.primitive_overrides import apply_with_overrides


def precompute_invariants(data: TiledData) -> TiledData:
    """Return the same objective on the precomputed arrays, none larger than a design. Call it under `jax.jit`."""
    block = data.model.block
    prefix, rest = split_program(block.program, block.leaf_count, block.row_count * len(block.columns))
    if not prefix.outputs or data.tile_row_count > block.row_count:
        return data
    per_member = prefix.find_dependents(
        v for v, is_stacked in zip(prefix.inputs, data.stacked_mask, strict=True) if is_stacked
    )
    compute = jax.vmap(
        lambda *arrays: prefix.run(arrays, apply_with_overrides),
        in_axes=[0 if variable in per_member else None for variable in prefix.inputs],
        out_axes=[0 if variable in per_member else None for variable in prefix.outputs],
        axis_size=None if per_member else 1,
    )
    values = dict(zip((*prefix.inputs, *prefix.outputs), (*data.arrays, *compute(*data.arrays)), strict=True))
    inputs = rest.inputs[block.leaf_count :]
    model = data.model._replace(block=replace(block, program=rest), rowwise=None)
    return replace(
        data, model=model, arrays=[values[v] for v in inputs], stacked_mask=tuple(v in per_member for v in inputs)
    )
