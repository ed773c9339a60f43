"""Traceable quadrature rules over the support of an outcome, with separate nodes for each row.

A density integrates to 1, so the total mass measures a rule's error. The nodes are constants to JAX: the derivative
of the weighted sum is then the same rule applied to the derivative of the integrand.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

type LogDensity = Callable[[jax.Array], jax.Array]  # from an outcome for each row to the log-density of each row
type Support = str | tuple  # "count", a key of `_TRANSFORMS`, or the outcome's values

MASS_TOLERANCE = 1e-6  # the largest accepted difference between a row's total mass and 1
MAX_COUNT = 2**17  # the largest count that is summed; the time is proportional to the largest count with any mass
_NEGLIGIBLE_MASS = 1e-17  # a count with less mass than this ends the upper tail
_TARGET_MASS_ERROR = 1e-10  # the grid is refined until the mass is this close to 1, so that refinement causes no jump
_NODE_COUNTS = 96, 1536  # the first and the largest size of the grid; each refinement doubles it
_GRID_RADIUS = 8.0  # the grid then extends 1e10 widths from the mode, which covers the tails of a Cauchy density
_MAX_SEARCH_STEPS = 400  # enough doublings of the step to cross the range of a float64 that data occupy


class QuadratureRule(NamedTuple):
    """`get_node(index)` returns each row's outcome and log-weight, for an `index` below `node_count`."""

    node_count: int | jax.Array
    get_node: Callable[[jax.Array], tuple[jax.Array, jax.Array | float]]


class _SupportTransform(NamedTuple):
    """A continuous outcome as a function of an unbounded variable."""

    forward: Callable[[jax.Array], jax.Array]
    inverse: Callable[[jax.Array], jax.Array]
    log_derivative: Callable[[jax.Array], jax.Array]


_TRANSFORMS = {
    "real": _SupportTransform(jnp.asarray, jnp.asarray, jnp.zeros_like),
    "positive": _SupportTransform(jnp.exp, jnp.log, jnp.asarray),
    "unit": _SupportTransform(
        jax.nn.sigmoid, jax.scipy.special.logit, lambda t: jax.nn.log_sigmoid(t) + jax.nn.log_sigmoid(-t)
    ),
}


def compute_mass(log_mass: jax.Array) -> jax.Array:
    """Return exp(`log_mass`), or 0 where it is not finite, as at an outcome that has overflowed."""
    return jnp.where(jnp.isfinite(log_mass), jnp.exp(log_mass), 0)


def build_rule(support: Support, log_density: LogDensity, observed: jax.Array, is_counted: jax.Array) -> QuadratureRule:
    """Return a rule that covers the distribution of each row in `is_counted`, if one exists within the size limits."""
    if not isinstance(support, str):
        values = jnp.asarray(np.array(support))
        return QuadratureRule(len(values), lambda index: (jnp.broadcast_to(values[index], observed.shape), 0.0))
    if support == "count":
        return _build_count_rule(log_density, is_counted)
    return _build_continuous_rule(_TRANSFORMS[support], log_density, observed, is_counted)


def _build_count_rule(log_density: LogDensity, is_counted: jax.Array) -> QuadratureRule:
    """Return the counts from 0 to the end of the longest upper tail; none if a tail extends past `MAX_COUNT`."""

    def get_node(count: jax.Array | int) -> tuple[jax.Array, float]:
        return jnp.full(is_counted.shape, count, float), 0.0

    def add_count(carry: tuple) -> tuple:
        count, total, _ = carry
        mass = compute_mass(log_density(get_node(count)[0]))
        is_open = (total < 1 - MASS_TOLERANCE) | ((mass > _NEGLIGIBLE_MASS) & (total < 1 + MASS_TOLERANCE))
        return count + 1, total + mass, (is_open & is_counted).any() & (count < MAX_COUNT)

    last, previous = (log_density(get_node(count)[0]) for count in (MAX_COUNT, MAX_COUNT - 1))
    is_too_long = ((last > previous) | (last > math.log(_NEGLIGIBLE_MASS))) & is_counted
    carry = 0, jnp.zeros(is_counted.shape), ~is_too_long.any()
    return QuadratureRule(lax.while_loop(lambda carry: carry[2], add_count, carry)[0], get_node)


def _find_modes(log_density: LogDensity, start: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the mode nearest to `start`, and a distance over which the log-density decreases by 0.3 to 1.5."""

    def advance(carry: tuple) -> tuple:
        step_count, _, centre, value, width, was_halved = carry
        left, right = (jnp.nan_to_num(log_density(centre + sign * width), nan=-np.inf) for sign in (-1, 1))
        best, decrease = jnp.maximum(left, right), value - jnp.minimum(left, right)
        moves = best > value + 1e-9
        halves = ~moves & (decrease > 1.5)
        doubles = (moves | (decrease < 0.3)) & ~was_halved
        centre += jnp.where(moves, jnp.where(right > left, width, -width), 0)
        width *= jnp.select([halves, doubles], [0.5, 2.0], 1.0)
        return step_count + 1, (moves | halves | doubles).any(), centre, jnp.maximum(best, value), width, halves

    carry = 0, True, start, log_density(start), jnp.ones_like(start), jnp.zeros(start.shape, bool)
    _, _, centre, _, width, _ = lax.while_loop(lambda c: c[1] & (c[0] < _MAX_SEARCH_STEPS), advance, carry)
    return centre, width


def _build_continuous_rule(
    transform: _SupportTransform, log_density: LogDensity, observed: jax.Array, is_counted: jax.Array
) -> QuadratureRule:
    """Return the midpoint rule after a sinh substitution, which converges exponentially for a smooth density."""
    centre, width = _find_modes(
        lambda t: log_density(transform.forward(t)) + transform.log_derivative(t),
        jnp.nan_to_num(transform.inverse(observed), posinf=0, neginf=0),
    )

    def make_rule(node_count: jax.Array) -> QuadratureRule:
        spacing = 2 * _GRID_RADIUS / node_count

        def get_node(index: jax.Array) -> tuple[jax.Array, jax.Array]:
            position = (index + 0.5) * spacing - _GRID_RADIUS
            offset, derivative = jax.jvp(lambda v: jnp.sinh(v + v**5 / 2000), (position,), (spacing,))
            t = centre + width * offset
            return transform.forward(t), jnp.log(width * derivative) + transform.log_derivative(t)

        return QuadratureRule(node_count, get_node)

    def is_too_coarse(node_count: jax.Array) -> jax.Array:
        def add_node(index: jax.Array, total: jax.Array) -> jax.Array:
            outcome, log_weight = make_rule(node_count).get_node(index)
            return total + compute_mass(log_density(outcome) + log_weight)

        total = lax.fori_loop(0, node_count, add_node, jnp.zeros(is_counted.shape))
        return ((abs(total - 1) > _TARGET_MASS_ERROR) & is_counted).any() & (node_count < _NODE_COUNTS[1])

    return make_rule(lax.while_loop(is_too_coarse, lambda node_count: 2 * node_count, jnp.asarray(_NODE_COUNTS[0])))
