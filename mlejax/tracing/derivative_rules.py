"""The user's derivative rules: which mode of differentiation they allow, and what to report when one is missing."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from functools import lru_cache, partial

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun

from mlejax.core import jax_compat
from mlejax.core.errors import InputError
from mlejax.core.jax_compat import Jaxpr
from mlejax.tracing import primitives
from mlejax.tracing.program import Op, Program, flatten_jaxpr, get_array_key
from mlejax.tracing.substitutions import substitute_functions

type Arrays = dict[Hashable, jax.Array]
type Function = Callable[..., object]  # of a pytree of arrays
type Mode = tuple[Callable[[Function], Function], ...]  # the derivative operators, from the innermost

_RULE_ERRORS = (NotImplementedError, TypeError, ValueError)  # what JAX raises for a derivative that it does not have


def _differentiate_forward(f: Function) -> Function:
    return lambda x: jax.jvp(f, (x,), (x,))


def _differentiate_reverse(f: Function) -> Function:
    def compute_derivative(x: object) -> object:
        value, compute_vjp = jax.vjp(f, x)
        return value, compute_vjp(value)

    return compute_derivative


_FORWARD_OVER_REVERSE = (_differentiate_reverse, _differentiate_forward)
_MODES = (_FORWARD_OVER_REVERSE, (_differentiate_forward,) * 2, (_differentiate_reverse,) * 2)


def _trace_derivative(run: Function, avals: list, varying: list[int], mode: Mode) -> Jaxpr | None:
    """Return the derivative of `run(inputs)` in the inputs at the indices `varying`; None if `mode` does not apply."""

    def compute_derivative(*inputs: jax.Array) -> object:
        def run_varying(x: list[jax.Array]) -> list[jax.Array]:
            results = run([x[varying.index(i)] if i in varying else value for i, value in enumerate(inputs)])
            return [result for result in results if jnp.issubdtype(jax.typeof(result).dtype, jnp.inexact)]  # type: ignore[attr-defined]

        derivative: Function = run_varying
        for differentiate in mode:
            derivative = differentiate(derivative)
        return derivative([inputs[i] for i in varying])

    try:
        jaxpr = jax.make_jaxpr(compute_derivative)(*avals)
    except _RULE_ERRORS:
        return None
    # Forward mode through a `custom_vjp` function leaves this primitive, which fails only when it is compiled.
    return None if any(eqn.primitive.name == "custom_lin" for eqn in jax_compat.walk_equations(jaxpr)) else jaxpr


def _trace_program_derivative(program: Program, leaf_count: int, mode: Mode) -> Jaxpr | None:
    return _trace_derivative(program.run, [program.avals[v] for v in program.inputs], [*range(leaf_count)], mode)


def has_custom_rules(program: Program) -> bool:
    return not primitives.CUSTOM_RULES.isdisjoint(program.op_names)


def compute_rules_key(program: Program, leaf_count: int) -> Hashable:
    """Return a key for the user's derivative rules and the values that they close over, which a jaxpr does not show."""
    with jax_compat.skip_trace_caches():
        for mode in _MODES:
            if jaxpr := _trace_program_derivative(program, leaf_count, mode):
                derivative, _, constants = flatten_jaxpr(jaxpr)
                return derivative, tuple(map(get_array_key, constants))
    return object()


@lru_cache(maxsize=256)
def needs_reverse_mode(program: Program, leaf_count: int) -> bool:
    """Return whether a `custom_vjp` function makes reverse over reverse mode the only way to a second derivative."""
    if "custom_vjp_call" not in program.op_names:
        return False
    return _trace_program_derivative(program, leaf_count, _FORWARD_OVER_REVERSE) is None


def compute_jvp(f: Callable[[Arrays], jax.Array], primals: Arrays, tangents: Arrays) -> tuple[jax.Array, jax.Array]:
    """Return what `jax.jvp` does, also through a `custom_vjp` function, by transposing its backward pass."""
    jaxpr = jax.make_jaxpr(f)(primals)
    if not _has_custom_vjp(jaxpr):
        return jax.jvp(f, (primals,), (tangents,))
    jaxpr = substitute_functions(jaxpr)

    def run(arrays: Arrays) -> jax.Array:
        return jaxpr_as_fun(jaxpr)(*jax.tree.leaves(arrays))[0]

    if not _has_custom_vjp(jaxpr):
        return jax.jvp(run, (primals,), (tangents,))
    value, compute_vjp = jax.vjp(run, primals)
    return value, jax.vjp(compute_vjp, jnp.ones_like(value))[1]((tangents,))[0]


def _has_custom_vjp(jaxpr: Jaxpr) -> bool:
    return any(equation.primitive.name == "custom_vjp_call" for equation in jax_compat.walk_equations(jaxpr))


def _find_undifferentiable_op(program: Program, varying: set[int]) -> Op | None:
    """Return the first operation that has no second derivative in the operands that depend on the parameters."""
    for op in program.ops:
        avals = [program.avals[v] for v in op.inputs]
        indices = [i for i, v in enumerate(op.inputs) if v in varying and jnp.issubdtype(avals[i].dtype, jnp.inexact)]
        run = partial(lambda op, operands: op.bind(*operands), op)
        if indices and not any(_trace_derivative(run, avals, indices, mode) for mode in _MODES):
            bodies = op.bodies if op.name in primitives.CONTROL_FLOW else ()
            causes = (_find_undifferentiable_op(body, body.find_dependents(body.inputs)) for body in bodies)
            return next(filter(None, causes), op)
    return None


@contextmanager
def prepare_differentiation(program: Program, leaf_count: int) -> Iterator[None]:
    """Differentiate `program` in this block: its rules see their current closures, and a missing one is reported."""
    try:
        with jax_compat.skip_trace_caches() if has_custom_rules(program) else nullcontext():
            yield
    except _RULE_ERRORS as error:
        op = _find_undifferentiable_op(program, program.find_dependents(program.inputs[:leaf_count]))
        if op is None and not ({"custom_vjp_call", "while"} <= program.op_names):
            raise
        name = "lax.while_loop together with jax.custom_vjp"
        if op is not None:
            rule_name = jax_compat.get_source(op.params["call_jaxpr"]).name if "call_jaxpr" in op.params else op.name
            name = rule_name if op.is_custom else op.caller.strip("<>").replace("inlined", "") or rule_name
        raise InputError(
            f"JAX cannot differentiate `{name}` twice with respect to the parameters: {error}\nUse another function, "
            "or give it a differentiable rule with jax.custom_jvp."
        ) from error
