"""Rewrite each small `scan` in the form that the backend runs fastest.

XLA's CPU backend compiles a loop as one kernel only if it uses no array of over 64 kilobytes. Otherwise the loop runs
one operation at a time, ten times more slowly. A GPU pays a kernel launch for each iteration that is not unrolled.
"""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

from mlejax.core.jax_compat import count_loop_operands
from mlejax.core.types import Array
from mlejax.tracing.program import Op, Program, build_program

_SIMPLE = {
    *("abs", "add", "add_any", "and", "broadcast_in_dim", "concatenate", "convert_element_type", "div", "dot_general"),
    *("dynamic_slice", "eq", "exp", "expm1", "ge", "gt", "integer_pow", "iota", "is_finite", "le", "log", "log1p"),
    *("logistic", "lt", "max", "min", "mul", "ne", "neg", "not", "or", "pad", "pow", "reduce_max", "reduce_sum"),
    *("reshape", "rsqrt", "select_n", "sign", "slice", "split", "sqrt", "square", "squeeze", "stack", "stop_gradient"),
    *("one_minus_square", "sub", "tanh", "transpose", "unstack"),
}
_MAX_BODY_ELEMENTS = 512  # in any array of a body that is worth compiling as one kernel
_SEGMENT_ELEMENTS = 2**12  # in any array that one segment scans over
_ACCELERATOR_UNROLL = 16


def _is_simple(body: Program) -> bool:
    return all(
        op.name in _SIMPLE or ((op.is_custom or op.is_library) and all(map(_is_simple, op.bodies))) for op in body.ops
    )


def _run_in_segments(op: Op, *operands: Array) -> list[Array]:
    """Run a scan as an outer one over segments whose arrays are all short, and one more for the remainder."""
    body, length, reverse = op.bodies[0], op.params["length"], op.params["reverse"]
    step_size = max(body.avals[variable].size for variable in (*body.inputs, *body.outputs))
    segment_count = math.ceil(length * step_size / _SEGMENT_ELEMENTS)
    is_small = all(body.avals[v].size <= _MAX_BODY_ELEMENTS for inner in body.ops for v in inner.outputs)
    if not (is_small and 2 < segment_count < length):
        return op.bind(*operands)
    constant_count, carry_count = count_loop_operands(op.name, op.params)
    constants, sequences = operands[:constant_count], operands[constant_count + carry_count :]

    def run_segment(step_count: int, carry: list[Array], xs: list[Array]) -> tuple[list[Array], list[Array]]:
        results = op._replace(params=op.params | {"length": step_count}).bind(*constants, *carry, *xs)
        return results[:carry_count], results[carry_count:]

    step_count, remainder = divmod(length, segment_count)
    split = remainder if reverse else length - remainder
    main, rest = (slice(split, None), slice(split)) if reverse else (slice(split), slice(split, None))
    xs = [x[main].reshape(segment_count, step_count, *x.shape[1:]) for x in sequences]
    carry = list(operands[constant_count : constant_count + carry_count])
    carry, ys = jax.lax.scan(partial(run_segment, step_count), carry, xs, segment_count, reverse)
    ys = [y.reshape(segment_count * step_count, *y.shape[2:]) for y in ys]
    if remainder:
        carry, last = run_segment(remainder, carry, [x[rest] for x in sequences])
        ys = [jnp.concatenate(pair[::-1] if reverse else pair) for pair in zip(ys, last, strict=True)]
    return [*carry, *ys]


def _run_unrolled(op: Op, *operands: Array) -> list[Array]:
    return op._replace(params=op.params | {"unroll": _ACCELERATOR_UNROLL}).bind(*operands)


def rewrite_scans(f: Callable[..., list[Array]], program: Program, is_accelerator: bool) -> Callable[..., list[Array]]:
    """Return `f`, which differentiates `program`, with its simple scans rewritten."""
    if all(op.name != "scan" for op in program.ops):
        return f
    run_scan = _run_unrolled if is_accelerator else _run_in_segments

    def apply(op: Op, *operands: Array) -> list[Array]:
        return run_scan(op, *operands) if op.name == "scan" and _is_simple(op.bodies[0]) else op.bind(*operands)

    def run_rewritten(*arguments: Array) -> list[Array]:
        derived, _, constants = build_program(jax.make_jaxpr(f)(*arguments))
        return derived.run([*jax.tree.leaves(arguments), *constants], apply)

    return run_rewritten
