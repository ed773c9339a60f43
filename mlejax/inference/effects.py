"""The delta method for a function that reads random or absorbed effects.

With J its Jacobian in the effects, H their negative Hessian and U the derivative of their modes in the parameters,
the function's Jacobian in the parameters gains JU, and its covariance gains the conditional term J H⁻¹ J′.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial

import jax
import numpy as np

from mlejax.core.types import Array, HostArray
from mlejax.derivatives.sparse_hessian import JointFunction, Leaves, Terms, build_joint_function
from mlejax.inputs.layout import ParameterLayout
from mlejax.records.effects_record import EffectsRecord
from mlejax.records.fit_record import FitRecord
from mlejax.records.result_record import ResultRecord
from mlejax.tracing.program import Program
from mlejax.tracing.trace import LeafConstant, TracedLikelihood
from mlejax.variance.effects import EffectJacobian

MAX_REVERSE_COUNT = 32  # up to this many values are differentiated one at a time, whatever their sparsity


def find_effects(fit: ResultRecord) -> EffectsRecord | None:
    """Return the effects that a function of the parameters may read: those of one fit."""
    return fit.effects if isinstance(fit, FitRecord) else None


@partial(jax.jit, static_argnums=(0, 1))
def _differentiate_values(program: Program, leaves: Leaves, arrays: Sequence[Array], effects: Array) -> jax.Array:
    terms = Terms(program, (), arrays, None, np.zeros(0), np.zeros(0), is_guarded=True)
    return jax.jacrev(lambda effects: terms.evaluate(leaves.split(np.zeros(0), effects)))(effects).T


@jax.jit
def _differentiate_directions(joint: JointFunction, effects: Array, directions: Array) -> jax.Array:
    evaluate = lambda effects: joint.evaluate_terms(np.zeros(0), effects)[0]  # noqa: E731
    return jax.vmap(lambda direction: jax.jvp(evaluate, [effects], [1.0 * direction])[1])(directions)


def differentiate_in_effects(
    effects: EffectsRecord, traced: TracedLikelihood, layout: ParameterLayout, x: HostArray, arrays: Sequence[Array]
) -> EffectJacobian | None:
    """Return the Jacobian in the effects of a function that was traced with `insert_modes`, or None if it reads none.

    `layout` is the one that was traced, `x` its coordinates at the estimate, and `arrays` those of the sources.
    """
    program, size = traced.program, len(effects.modes)
    variables = dict.fromkeys(effects.positions)
    for source, variable in zip(traced.sources, program.inputs[traced.leaf_count :], strict=True):
        if isinstance(source, LeafConstant) and source.leaf in variables:
            variables[source.leaf] = variable
    if not any(variable is not None for variable in variables.values()):
        return None
    # The effects become the program's leaves; a leaf that it does not read gets a new, unused variable.
    avals = [
        *program.avals,
        *(jax.core.ShapedArray((leaf.transform.size,), np.dtype(float)) for leaf in effects.leaves),
    ]
    first = [len(program.avals) + i if v is None else v for i, v in enumerate(variables.values())]
    inputs = [*(x[span] for span in layout.coordinate_slices), *arrays]
    others = {variable: array for variable, array in zip(program.inputs, inputs, strict=True) if variable not in first}
    program, arrays = _reorder_inputs(program, (*first, *others), tuple(avals)), [*others.values()]
    leaves = Leaves(tuple(leaf.transform.size for leaf in effects.leaves), (True,) * len(first))
    if traced.n <= MAX_REVERSE_COUNT:
        transpose = np.asarray(_differentiate_values(program, leaves, arrays, effects.modes))
        return EffectJacobian(np.zeros((0, traced.n), int), np.zeros((0, traced.n)), np.eye(traced.n), transpose)
    joint = build_joint_function(leaves, [(program, arrays, None)])
    (terms,), dense = joint.parts, joint.dense_effects
    colours = np.arange(colour_count := len(terms.effect_indices))[:, None] == terms.colours
    columns = dense[:, None] == np.arange(size)
    derivatives = np.asarray(
        _differentiate_directions(joint.add_guards(), effects.modes, np.concatenate([colours, columns]))
    )
    return EffectJacobian(
        terms.effect_indices, derivatives[:colour_count], derivatives[colour_count:].T, 1.0 * columns.T
    )


@lru_cache(maxsize=64)
def _reorder_inputs(program: Program, inputs: tuple[int, ...], avals: tuple) -> Program:
    return replace(program, inputs=inputs, avals=avals)


def _compute_covariance(
    effects: EffectsRecord, jacobian: EffectJacobian, compute_parameter_part: Callable[[], HostArray], errors: HostArray
) -> HostArray:
    matrix = effects.information.compute_covariance(jacobian) + compute_parameter_part()
    return np.where(np.isnan(errors + errors[:, None]), np.nan, matrix)


def propagate_effects(
    fit: FitRecord, jacobian: EffectJacobian, factor: HostArray
) -> tuple[HostArray, Callable[[], HostArray]]:
    """Return the standard errors of a function, and a function that forms its covariance.

    `factor` is the function's Jacobian in the parameters times their inverse factor. The errors are NaN for absorbed
    effects under a robust covariance, which has no conditional term.
    """
    effects, covariance = fit.effects, fit.covariance._replace(kind=None)
    assert effects is not None
    factor = factor + jacobian.multiply(np.asarray(effects.sensitivity)) @ fit.estimates.solution.inverse_factor
    variances = np.full(len(factor), np.nan)
    if not (effects.is_absorbed and covariance.is_robust):
        variances = effects.information.compute_variances(jacobian)
    errors = np.hypot(covariance.compute_errors(factor), np.sqrt(np.maximum(variances, 0)))
    return errors, partial(_compute_covariance, effects, jacobian, partial(covariance.compute_matrix, factor), errors)
