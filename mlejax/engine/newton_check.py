"""Evidence for a strict maximum from several points: Newton's method converges while the Hessian stays constant.

That is Kantorovich's condition. It holds in any basis and needs no values, so it also serves where A is
ill-conditioned or the value has lost its digits. On a flat ridge, towards a boundary or towards infinity, some
curvature changes by a large factor at every step, however small the gradient has become.
"""

from typing import NamedTuple

import numpy as np

from mlejax.core.linalg import dot, get_diagonal, make_generic_values, mask_with_identity, matvec
from mlejax.core.namespace import get_namespace
from mlejax.core.types import Array, Evaluation
from mlejax.engine.regularity import whiten_evaluation

NEWTON_CHECK_ITERATIONS = 5

# A perturbation changes a Hessian that consists of rounding error, but that of a narrow curved ridge too. So its
# length, in standard errors, is this multiple of the value's rounding error, within this range.
_PERTURBATION_FACTOR, _PERTURBATION_RANGE = 10, (1e-9, 1e-2)
_MAX_HESSIAN_CHANGE = 0.05  # relative, from one iteration to the next
_MAX_INFLATION = 1e22  # a larger sum of variance inflation factors is rounding error
_FINAL_DECREMENT, _MAX_DECREMENT = 1e-8, 1e-2  # without rounding error, and with any
_VALUE_TOLERANCE, _ROUNDING_ERROR_FACTOR = 1e-6, 30  # by how much the value may seem to decrease


class NewtonCheckState(NamedTuple):
    """Newton's method in a basis that whitens the last Hessian."""

    x: Array
    basis: Array
    score_outer_product: Array
    value: Array
    decrement: Array
    is_stable: Array  # whether every iteration so far has met the condition


def advance_newton_check(
    state: NewtonCheckState, evaluation: Evaluation, active_mask: Array, rounding_error: Array | float, iteration: Array
) -> NewtonCheckState:
    """Take one Newton step, given the derivatives along `state.basis`.

    The solver stops where `rounding_error` hides its gain, so the steps may be correspondingly long.
    """
    xp, size = get_namespace(state.x, evaluation.value), active_mask.shape[-1]
    model = whiten_evaluation(evaluation, active_mask)
    change = abs(mask_with_identity(evaluation.information, active_mask) - np.eye(size)).max((-2, -1))
    is_near = model.decrement < 1 + _ROUNDING_ERROR_FACTOR**2 * rounding_error
    is_stable = state.is_stable & is_near & ((iteration < 2) | (change < _MAX_HESSIAN_CHANGE))
    basis = state.basis @ model.inverse_factor
    perturbation = (iteration == 1) * xp.clip(_PERTURBATION_FACTOR * xp.asarray(rounding_error), *_PERTURBATION_RANGE)
    step = matvec(basis, model.gradient + perturbation[..., None] * make_generic_values(size))
    x, value = xp.where(is_stable[:, None], state.x + step, state.x), evaluation.value + model.decrement / 2
    return NewtonCheckState(x, basis, model.score_outer_product, value, model.decrement, is_stable)


def is_confirmed(state: NewtonCheckState, initial: Evaluation, rounding_error: Array) -> Array:
    """Return whether the check, which began at `initial`, has converged to a strict maximum."""
    xp = get_namespace(rounding_error)
    inflation = dot(abs(get_diagonal(initial.information)), dot(state.basis, state.basis))
    has_converged = state.decrement < _FINAL_DECREMENT + xp.minimum(rounding_error, _MAX_DECREMENT)
    is_higher = state.value > initial.value - _VALUE_TOLERANCE - _ROUNDING_ERROR_FACTOR * rounding_error
    return state.is_stable & has_converged & (inflation < _MAX_INFLATION) & is_higher
