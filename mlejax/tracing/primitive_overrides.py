"""Replacements for traced operations: the same values, with derivatives that JAX lacks or at a higher speed."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from mlejax import densities, special
from mlejax.core import jax_compat
from mlejax.core.backend import get_default_backend
from mlejax.core.jax_compat import Jaxpr
from mlejax.core.types import Array
from mlejax.tracing import primitives
from mlejax.tracing.program import Op, Program

type Apply = Callable[..., list[Array]]
"""`apply(op, *operands)` returns the results of one operation, as `Program.run` requires."""

LOG_POLES = {"log": 0.0, "log1p": -1.0}  # the argument at which each logarithm is −inf
BODY_OPS = frozenset({"cond", "scan", "while"})  # the operations whose bodies JAX differentiates as they are traced
_MIN_VECTOR_SIZE = 16  # on fewer elements, a vectorising logarithm would only lengthen compilation


def _compute_abs(x: Array) -> Array:
    """Return |x| with derivative 0 at 0. JAX's derivative of 1 makes that of max(x, 0) + log1p(exp(-|x|)) wrong."""
    return lax.mul(x, lax.sign(x))


def _compute_igamma(a: Array, x: Array, is_upper: bool = False) -> Array:
    """Return the regularised incomplete gamma function P(a, x), or 1 − P(a, x) if `is_upper`."""
    is_invalid = (x < 0) | jnp.isnan(x) | ((a == x) & ((a == 0) | (a == jnp.inf)))
    is_degenerate = (a == 0) | (a == jnp.inf)  # all the mass is at 0 or at infinity
    point = jnp.where(is_degenerate, jnp.where(a == 0, jnp.inf, 0.0), x)
    log_tail = (densities.gamma_logsf if is_upper else densities.gamma_logcdf)(point, jnp.where(is_degenerate, 1.0, a))
    # The log tail has zero derivatives at x = 0, where P(1, x) has derivative 1.
    linear_term = jnp.where((x == 0) & (a == 1), -x if is_upper else x, 0.0)
    return jnp.where(is_invalid, jnp.nan, jnp.exp(log_tail) + linear_term)


def _compute_betainc(a: Array, b: Array, x: Array) -> Array:
    """Return the regularised incomplete beta function Iₓ(a, b)."""
    is_at_zero, is_at_one = (a == 0) | (b == jnp.inf), (b == 0) | (a == jnp.inf)  # where all the mass is
    is_degenerate = is_at_zero | is_at_one
    is_invalid = ~((x >= 0) & (x <= 1) & (a >= 0) & (b >= 0)) | (is_at_zero & is_at_one)
    point = jnp.where(is_degenerate, jnp.where(is_at_zero, x > 0, x == 1), x)
    log_cdf = densities.beta_logcdf(point, jnp.where(is_degenerate, 1.0, a), jnp.where(is_degenerate, 1.0, b))
    # The log cdf has zero derivatives at 0 and 1, where the density is b if a = 1, and a if b = 1.
    density = jnp.where((x == 0) & (a == 1), b, 0.0) + jnp.where((x == 1) & (b == 1), a, 0.0)
    linear_term = jnp.where(is_degenerate, 0.0, density) * (x - jnp.round(x))
    return jnp.where(is_invalid, jnp.nan, jnp.exp(log_cdf) + linear_term)


_REPLACEMENTS: dict[str, Callable[..., Array]] = {
    "abs": _compute_abs,
    "digamma": special.digamma,
    "igamma": _compute_igamma,
    "igammac": lambda a, x: _compute_igamma(a, x, is_upper=True),
    "lgamma": special.lgamma,
    "library log_ndtr": special.log_ndtr,
    "library logaddexp": special.logaddexp,
    "regularized_incomplete_beta": _compute_betainc,
}
_CPU_REPLACEMENTS: dict[str, Callable[..., Array]] = {"log": special.log, "log1p": special.log1p}
_XLOGY_NAMES = frozenset({"library xlog1py", "library xlogy"})
_OVERRIDDEN_NAMES = _XLOGY_NAMES | _REPLACEMENTS.keys()


def is_elementwise(op: Op) -> bool:
    """Return whether each result element of `op` depends only on the operand elements at the same, broadcast, index.

    Under `vmap`, the operands of a library function may have their axes in different orders.
    """
    if not op.is_library:
        return op.name in primitives.ELEMENTWISE
    body = op.bodies[0]
    ranks = {len(body.get_shape(v)) for v in (*body.inputs, *body.outputs)} - {0}
    is_aligned = all(is_elementwise(o) or o.name in ("bitcast_convert_type", "broadcast_in_dim") for o in body.ops)
    return len(ranks) <= 1 and is_aligned


def _run_xlogy(body: Program, operands: Sequence[Array], apply: Apply) -> list[Array]:
    """Return x · log(y) or x · log1p(y), with finite derivatives where x = 0 and the logarithm is not finite.

    `body` is JAX's `where(x != 0 | y != y, x * log(y), 0)`, which also converts and aligns the operands. It is run with
    the condition true, and with the logarithm deferred to the product.
    """
    log_op = next(op for op in body.ops if op.name in LOG_POLES)
    pole = LOG_POLES[log_op.name]

    def apply_in_body(op: Op, *operands: Array) -> list[Array]:
        if op.name == "ne":
            return [jnp.ones(body.get_shape(op.outputs[0]), bool)]
        if op.name == "mul":
            x, y = operands
            return [x * apply(log_op, jnp.where((x == 0) & ((y <= pole) | (y == jnp.inf)), pole + 1, y))[0]]
        return list(operands) if op is log_op else op.bind(*operands)

    return body.run(operands, apply_in_body)


def bind_with_bodies(op: Op, operands: Sequence[Array], build_apply: Callable[[Program], Apply]) -> list[Array]:
    """Apply a loop or a branch, with the operations of each body run by `build_apply(body)`."""
    bodies = iter(op.bodies)

    def retrace_body() -> Jaxpr:
        body = next(bodies)
        avals = [body.avals[v] for v in body.inputs]
        return jax.make_jaxpr(lambda *inputs: body.run(inputs, build_apply(body)))(*avals)

    params = dict(op.params)
    for label, value in op.params.items():
        if jaxprs := tuple(retrace_body() for _ in jax_compat.get_jaxprs(value)):
            params[label] = jaxprs if isinstance(value, tuple) else jaxprs[0]
    return op._replace(params=params).bind(*operands)


def _are_float64(operands: Sequence[Array]) -> bool:
    return all(jax.typeof(operand).dtype == float for operand in operands)


def apply_derivative_overrides(op: Op, *operands: Array) -> list[Array]:
    """Apply `op` with the replacements that improve derivatives, at any depth of loops and branches."""
    if op.name in _XLOGY_NAMES:
        return _run_xlogy(op.bodies[0], operands, Op.bind)
    if op.name in _REPLACEMENTS and _are_float64(operands) and is_elementwise(op):
        return [_REPLACEMENTS[op.name](*operands)]
    if op.name in BODY_OPS and any(body.op_names & _OVERRIDDEN_NAMES for body in op.bodies):
        return bind_with_bodies(op, operands, lambda _: apply_derivative_overrides)
    return op.bind(*operands)


def apply_with_overrides(op: Op, *operands: Array) -> list[Array]:
    """Apply `op` with every replacement. A loop's body keeps XLA's logarithms, so that it compiles to one kernel."""
    if op.name in _XLOGY_NAMES:
        return _run_xlogy(op.bodies[0], operands, apply_with_overrides)
    is_replaceable = op.name in _CPU_REPLACEMENTS and _are_float64(operands)
    if (
        is_replaceable
        and math.prod(jax.typeof(operands[0]).shape) >= _MIN_VECTOR_SIZE
        and not get_default_backend().is_accelerator
    ):
        return [_CPU_REPLACEMENTS[op.name](*operands)]
    return apply_derivative_overrides(op, *operands)
