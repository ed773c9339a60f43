"""Operations on records: nested tuples of arrays with a leading member axis, in NumPy or under `jax.jit`.

NumPy skips the members that a mask excludes by compacting the arrays. Compiled code has fixed shapes, so it gathers
the selected members into groups of a fixed size, and loops over as many groups as they fill.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mlejax.core.namespace import get_namespace
from mlejax.core.types import Array, HostArray, MemberIndex

# The default group size of `recompute_where`. jaxlib runs LAPACK on so few small matrices without its thread pool,
# on which concurrent batched calls can deadlock.
_SMALL_GROUP_SIZE = 16
_LARGE_BATCH_SIZE = 2**13  # only an accelerator is given more members, and it needs large groups to be busy


def take_rows(array: Array, rows: Array) -> Array:
    """Return `array[rows]`. `take` is three times as fast, but first copies an array that is not contiguous."""
    return array.take(rows, 0) if isinstance(array, np.ndarray) and array.flags.c_contiguous else array[rows]


def map_arrays(f: Callable[..., Any], record: Any, *others: Any) -> Any:
    """Apply `f` to the corresponding arrays of some records. A field that is None in `record` stays None."""
    if isinstance(record, tuple):
        fields = [map_arrays(f, *group) for group in zip(record, *others, strict=True)]
        return type(record)(*fields) if hasattr(record, "_fields") else tuple(fields)
    return None if record is None else f(record, *others)


def take_members[Record](record: Record, members: MemberIndex) -> Record:
    """Return the record of some members."""
    return map_arrays(lambda field: field[members], record)


def put_members[Record](record: Record, members: MemberIndex, part: Record) -> None:
    """Write `part` over some members of a NumPy `record`, in place."""
    map_arrays(lambda field, values: field.__setitem__(members, values), record, part)


def copy_arrays[Record](record: Record) -> Record:
    """Return a copy of `record` in writable NumPy arrays."""
    return map_arrays(np.array, record)


def concatenate_members[Record](records: list[Record]) -> Record:
    """Return one record with the members of all `records`."""
    return map_arrays(lambda *fields: get_namespace(*fields).concatenate(fields), *records)


def pack_members(record: Any) -> Array:
    """Return the fields of `record` side by side, as a matrix of floats with a row for each member."""
    fields = jax.tree.leaves(record)
    return get_namespace(*fields).concatenate([field.reshape(len(field), -1).astype(float) for field in fields], 1)


def unpack_members[Record](template: Record, rows: Array) -> Record:
    """Return the inverse of `pack_members`, for a record with the dtypes and trailing shapes of `template`."""
    end = 0

    def unpack_field(field: Array) -> Array:
        nonlocal end
        start, end = end, end + field.size // len(field)
        return rows[:, start:end].reshape(len(rows), *field.shape[1:]).astype(field.dtype, copy=False)

    return map_arrays(unpack_field, template)


def make_readonly(array: Any) -> HostArray:
    """Return a NumPy view of `array` that cannot be written to."""
    view = np.asarray(array).view()
    view.flags.writeable = False
    return view


def select_where[Record](mask: Array, if_true: Record, if_false: Record) -> Record:
    """Return the members of `if_true` where `mask` holds, and those of `if_false` elsewhere."""
    xp = get_namespace(mask)
    if xp is np and mask.all():
        return if_true
    return map_arrays(
        lambda a, b: xp.where(mask.reshape(mask.shape + (1,) * (a.ndim - mask.ndim)), a, b), if_true, if_false
    )


def recompute_where[Record](
    mask: Array, record: Record, compute: Callable[..., Record], *arguments: Any, group_size: int | None = None
) -> Record:
    """Return `record`, with the members where `mask` holds replaced by `compute` of those members of `arguments`.

    Nothing is computed for an empty mask. That holds under `jax.vmap` too, which would run both branches of a
    `lax.cond`; so this is a loop, and has no reverse-mode derivative.
    """
    if get_namespace(mask) is np:
        if mask.all():
            return compute(*arguments)
        if mask.any():
            record = copy_arrays(record)
            put_members(record, mask, compute(*take_members(arguments, mask)))
        return record
    member_count = len(mask)
    size = group_size or (member_count // 4 if member_count > _LARGE_BATCH_SIZE else _SMALL_GROUP_SIZE)
    record, arguments = map_arrays(jnp.asarray, (record, arguments))
    if member_count <= size:
        return lax.while_loop(
            lambda carry: carry[0],
            lambda carry: (False, select_where(mask, compute(*arguments), carry[1])),
            (mask.any(), record),
        )[1]
    # The last group is filled with an index out of range, which reads the last member and writes nothing.
    ranks = jnp.cumsum(mask, dtype=jnp.int32)
    order = jnp.full(member_count + size, member_count, jnp.int32)
    order = order.at[jnp.where(mask, ranks - 1, len(order))].set(jnp.arange(member_count, dtype=jnp.int32), mode="drop")

    def update_group(group: Array, record: Record) -> Record:
        members = lax.dynamic_slice_in_dim(order, group * size, size)
        part = compute(*map_arrays(lambda field: field.at[members].get(mode="clip"), arguments))
        return map_arrays(lambda field, values: field.at[members].set(values, mode="drop"), record, part)

    return lax.fori_loop(0, (ranks[-1] + size - 1) // size, update_group, record)


def _repeat_in_groups[Record](
    is_running: Callable[[Record], Array], advance: Callable[[Array, Record], Record], record: Record, size: int | None
) -> Record:
    """Return `repeat_while` in compiled code. A member's fields are one row, which takes one gather and one scatter."""
    pack, unpack = pack_members, partial(unpack_members, record)

    def advance_rows(members: Array, rows: Array) -> Array:
        return pack(advance(members, unpack(rows)))

    def advance_running(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        mask, rows = carry
        rows = recompute_where(mask, rows, advance_rows, np.arange(len(mask)), rows, group_size=size)
        return is_running(unpack(rows)), rows

    return unpack(lax.while_loop(lambda carry: carry[0].any(), advance_running, (is_running(record), pack(record)))[1])


def repeat_while[Record](
    is_running: Callable[[Record], Array],
    advance: Callable[[Array, Record], Record],
    record: Record,
    member_count: int,
    group_size: int | None = None,
) -> Record:
    """Replace each member of `record` by `advance(member_indices, members)` for as long as it `is_running`."""
    members, mask = np.arange(member_count), is_running(record)
    if get_namespace(mask) is jnp:
        if member_count > (group_size or member_count):
            return _repeat_in_groups(is_running, advance, record, group_size)

        def advance_running(record: Record) -> Record:
            advanced = advance(members, record)
            return advanced if member_count == 1 else select_where(is_running(record), advanced, record)

        return lax.while_loop(lambda record: is_running(record).any(), advance_running, record)
    finished = None
    while True:
        if not mask.all():
            if finished is None and not mask.any():
                return record
            finished = finished or copy_arrays(record)
            put_members(finished, members[~mask], take_members(record, ~mask))
            if not mask.any():
                return finished
            members, record = take_members((members, record), np.flatnonzero(mask))
        record = advance(members, record)
        mask = is_running(record)
