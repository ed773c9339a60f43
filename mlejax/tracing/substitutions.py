"""Library functions that are replaced in a jaxpr by equivalent ones, because JAX cannot compile their Hessian."""

from functools import lru_cache

import jax

from mlejax.core import jax_compat
from mlejax.core.jax_compat import JAX_DIRECTORY, Equation, Jaxpr
from mlejax.densities.beta import compute_betaln


def _is_checkpointed_loop(equation: Equation) -> bool:
    """Return whether `equation` is one of equinox's checkpointed loops, which diffrax uses by default."""
    stack = jax_compat.get_call_stack(equation) if equation.primitive.name == "custom_vjp_call" else []
    functions = [code for code in stack if code.co_name != "__call__" and "equinox" in code.co_filename]
    return bool(functions) and functions[0].co_name == "checkpointed_while_loop"


@lru_cache(maxsize=64)
def _trace_betaln(body: Jaxpr) -> Jaxpr:
    """Return `compute_betaln` with the signature of `body`, whose first comparison has the operands' axes aligned."""
    index = next(i for i, equation in enumerate(body.eqns) if equation.primitive.name == "le")
    return jax.make_jaxpr(lambda *inputs: compute_betaln(*jax_compat.compute_operands(body, index, inputs)))(
        *body.in_avals
    )


def _get_replacement(equation: Equation) -> Jaxpr | None:
    if _is_checkpointed_loop(equation):  # its rule only saves memory, and has no derivative of its own
        return equation.params["call_jaxpr"]
    if equation.primitive.name == "jit" and equation.params["name"] == "_betaln":  # XLA takes minutes over its Hessian
        body = equation.params["jaxpr"]
        is_plain_call = len(body.in_avals) == 2 and [aval.dtype for aval in body.out_avals] == [float]
        if is_plain_call and jax_compat.get_source(body).location.startswith(JAX_DIRECTORY):
            return _trace_betaln(body)
    return None


def substitute_functions(jaxpr: Jaxpr) -> Jaxpr:
    """Return `jaxpr` with the replacements, at any depth."""
    has_replacement = any(map(_get_replacement, jax_compat.walk_equations(jaxpr)))
    return jax_compat.replace_equations(jaxpr, _get_replacement) if has_replacement else jaxpr
