"""The effects of a replicate of the parametric bootstrap."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.core.errors import InputError
from mlejax.core.types import Array, Data, HostArray, Params
from mlejax.derivatives.sparse_hessian import Leaves, build_joint_function
from mlejax.inputs.layout import ParameterLayout
from mlejax.inputs.pytree import build_tree
from mlejax.problem.build import Problem
from mlejax.problem.effects import prepare_log_densities
from mlejax.solvers.elimination_plan import build_graph, plan_elimination
from mlejax.solvers.inner_newton import evaluate_point
from mlejax.solvers.sparse_cholesky import factorise, solve, transform_noise

type Simulate = Callable[[Array, Params, Data], Array]

HESSIAN_TOLERANCE = 1e-8  # relative to the largest entry; the Hessian of a normal log-density changes by less


def _build_normal_sampler(layout: ParameterLayout, leaves: Leaves, x: HostArray) -> Callable[[Array], jax.Array] | None:
    """Return a function that draws the effects of `leaves` from a key, or None unless their density is normal."""
    is_drawn = np.repeat(leaves.is_effect, leaves.sizes)
    density, size = build_joint_function(leaves, [prepare_log_densities(layout, x)[0]]), int(is_drawn.sum())
    pattern = density.build_pattern()
    plan = plan_elimination(pattern, build_graph(pattern, size), leaves.effect_sizes)
    point = evaluate_point(density, x[~is_drawn], x[is_drawn])
    factor = factorise(plan, point.information)
    mean = point.effects + solve(plan, factor, point.gradient[:, None])[:, 0]

    def draw_effects(key: Array) -> jax.Array:
        return mean + transform_noise(plan, factor, jax.random.normal(key, (size, 1)))[:, 0]

    other_point = evaluate_point(density, x[~is_drawn], draw_effects(jax.random.key(0)))
    entries, other_entries = np.concatenate(point.information), np.concatenate(other_point.information)
    is_proper = (np.exp(factor.log_pivots) > HESSIAN_TOLERANCE * point.information.diagonal).all()
    is_quadratic = abs(entries - other_entries).max() <= HESSIAN_TOLERANCE * abs(entries).max()
    return draw_effects if is_proper and is_quadratic and np.isfinite(other_point.value) else None


def add_simulated_effects(simulate: Simulate, problem: Problem, x: HostArray) -> Simulate:
    """Return `simulate` with the effects added to its `params`, for the estimate `x` of `problem`.

    Random effects with a density are drawn anew. The others, absorbed or with a flat measure, keep their estimates.
    """
    layout, x = problem.get_joint_problem().layout, problem.get_effects_objective().compute_joint_coordinates(x)
    drawn_indices = {index for index, leaf in layout.effect_leaves.items() if leaf.log_density}
    sizes = tuple(leaf.transform.coordinate_count for leaf in layout.leaves)
    leaves = Leaves(sizes, tuple(index in drawn_indices for index in range(len(sizes))))
    draw_effects = _build_normal_sampler(layout, leaves, x) if drawn_indices else None
    flat_values = jnp.asarray(layout.compute_values(x))
    values = [
        flat_values[s].reshape(leaf.transform.shape) for leaf, s in zip(layout.leaves, layout.entry_slices, strict=True)
    ]

    def simulate_with_effects(key: Array, _: Params, data: Data) -> Array:
        items, (effects_key, key) = dict(enumerate(values)), jax.random.split(key)
        draws = draw_effects and leaves.split(x, draw_effects(effects_key))
        for index in drawn_indices:
            if draws:
                items[index] = draws[index].reshape(values[index].shape)
            else:
                del items[index]
        params = build_tree([layout.leaves[index].location for index in items], [*items.values()])
        try:
            return simulate(key, params, data)
        except (KeyError, TypeError, AttributeError) as error:
            if len(items) == len(values):
                raise
            raise InputError(
                "The parametric bootstrap draws random effects only from a proper normal density, so here `params` "
                f"lacks them, and simulate raised {error!r}. Draw the effects inside simulate, from `key`."
            ) from error

    return simulate_with_effects
