"""Two ways to give an elementwise function its derivatives.

In this package, `d_x` names a derivative in x, and `d2_x` and `d_x_y` name second derivatives.
"""

from collections.abc import Callable, Sequence
from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

type Expansion = tuple[Array, list[Array], list[list[Array]]]
"""A value, its gradient and its Hessian."""
type FirstOrderExpansion = tuple[Array, list[Array]]
type Tangents = Sequence[Array | SymbolicZero]


def _apply_chain_rule(output: Array, partials: Sequence[Array], tangents: Tangents) -> Array:
    """Return the tangent of `output`: the sum of `partials` times `tangents`."""
    terms = [p * t for p, t in zip(partials, tangents, strict=False) if not isinstance(t, SymbolicZero)]
    return jnp.broadcast_to(reduce(jnp.add, terms) if terms else 0.0, output.shape)


def attach_derivatives(expand: Callable[..., Expansion]) -> Callable[..., Array]:
    """Return the function whose value, gradient and Hessian `expand` gives in closed form.

    These compile several times faster than automatic differentiation of a polynomial, which supplies the higher
    derivatives. Arguments beyond the gradient's length are constants.
    """
    expand = jax.jit(expand)

    @jax.custom_jvp
    def compute_value_and_gradient(*arguments: Array) -> FirstOrderExpansion:
        return expand(*arguments)[:2]

    def compute_jvp(primals: Sequence[Array], tangents: Tangents) -> tuple[FirstOrderExpansion, FirstOrderExpansion]:
        value, gradient = compute_value_and_gradient(*primals)
        hessian = expand(*primals)[2]
        gradient_tangents = [_apply_chain_rule(g, row, tangents) for g, row in zip(gradient, hessian, strict=True)]
        return (value, gradient), (_apply_chain_rule(value, gradient, tangents), gradient_tangents)

    compute_value_and_gradient.defjvp(compute_jvp, symbolic_zeros=True)
    return lambda *arguments: compute_value_and_gradient(*arguments)[0]


def use_forward_partials(function: Callable[..., Array]) -> Callable[..., Array]:
    """Make every derivative of an elementwise `function` come from its partial derivatives, taken in forward mode.

    A loop inside `function` then runs once however many parameters its arguments depend on, reverse mode stores none
    of its iterations, and an unused branch cannot contribute NaN.
    """
    compute_terms = _attach_forward_rule(lambda *arguments: [function(*arguments)])
    return lambda *arguments: compute_terms(*arguments)[0]


def _attach_forward_rule(compute_terms: Callable[..., list[Array]]) -> Callable[..., list[Array]]:
    """Give `compute_terms` a JVP rule that applies this construction to its partial derivatives."""

    def compute_jvp(primals: Sequence[Array], tangents: Tangents) -> tuple[list[Array], list[Array]]:
        active = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]

        def compute_terms_and_partials(*arguments: Array) -> list[Array]:
            def compute_from_offsets(offsets: Array) -> list[Array]:
                return compute_terms(
                    *(a + offsets[active.index(i)] if i in active else a for i, a in enumerate(arguments))
                )

            def differentiate_along(direction: Array) -> tuple[list[Array], list[Array]]:
                return jax.jvp(compute_from_offsets, (jnp.zeros(len(active)),), (direction,))

            terms, partials = jax.vmap(differentiate_along, out_axes=(None, 0))(jnp.eye(len(active)))
            return terms + [partial[i] for i in range(len(active)) for partial in partials]

        results = _attach_forward_rule(compute_terms_and_partials)(*primals)
        count, active_tangents = len(results) // (1 + len(active)), [tangents[i] for i in active]
        terms = results[:count]
        return terms, [_apply_chain_rule(t, results[count + i :: count], active_tangents) for i, t in enumerate(terms)]

    function = jax.custom_jvp(compute_terms)
    function.defjvp(compute_jvp, symbolic_zeros=True)
    return function
