"""Gauss–Legendre integrals with a fixed number of nodes."""

from collections.abc import Callable
from functools import cache

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

LOG_CUTOFF = 45.0
"""An integral is truncated where its integrand has decreased by the factor exp(−LOG_CUTOFF), or 3e-20."""


@cache
def _compute_rule(node_count: int) -> NDArray[np.float64]:
    """Return one row for each node in [0, 1]: its abscissa and its weight."""
    nodes, weights = np.polynomial.legendre.leggauss(node_count)
    return np.column_stack([nodes + 1, weights]) / 2


def integrate_unit_interval(integrand: Callable[[Array], Array], shape: tuple[int, ...], node_count: int) -> Array:
    """Integrate over [0, 1] a function whose values have `shape`, one node at a time to save memory."""

    def add_node(total: Array, node: Array) -> tuple[Array, None]:
        return total + node[1] * integrand(node[0]), None

    return lax.scan(add_node, jnp.zeros(shape), jnp.asarray(_compute_rule(node_count)))[0]


def solve_quadratic_cutoff(slope: Array, curvature: Array) -> Array:
    """Return the s > 0 at which slope · s + curvature · s²/2 = `LOG_CUTOFF`."""
    return 2 * LOG_CUTOFF / (slope + jnp.hypot(slope, jnp.sqrt(2 * LOG_CUTOFF * curvature)))
