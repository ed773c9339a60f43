"""The unpenalised log-likelihood and information at a penalised estimate. Every array has a leading member axis."""

import numpy as np

from mlejax.core.estimators import NO_STATISTICS, EstimatorStatistics
from mlejax.core.linalg import compute_inverse_factor, get_diagonal, mask_with_identity, matvec
from mlejax.core.solution import Solution
from mlejax.core.types import Array, DerivativeRequest, Evaluation, HostArray, Objective
from mlejax.inputs.layout import ParameterLayout
from mlejax.objectives.additive import AdditiveObjective
from mlejax.objectives.jeffreys import JeffreysObjective

_DIFFERENCE_STEP = 1e-4  # in standard errors, for the curvature of the constraints; its error is 1e-8 of that curvature


def get_unpenalised(criterion: Objective) -> Objective:
    """Return `criterion`, which has a penalty, without it."""
    assert isinstance(criterion, AdditiveObjective | JeffreysObjective)
    return criterion.likelihood


def get_jeffreys_objective(criterion: Objective) -> JeffreysObjective:
    """Return `criterion`, which has the Jeffreys penalty."""
    assert isinstance(criterion, JeffreysObjective)
    return criterion


def evaluate_unpenalised(criterion: Objective, solution: Solution) -> Evaluation:
    """Return the value, the gradient and A of `criterion` without its penalty."""
    return get_unpenalised(criterion).evaluate(np.nan_to_num(solution.x), DerivativeRequest.FULL)


def whiten_information(information: Array, inverse_factor: Array) -> Array:
    """Return R′ `information` R. The entries of a coordinate on a boundary are ignored, and need not be finite."""
    return inverse_factor.mT @ mask_with_identity(information, ~inverse_factor.any(-1)) @ inverse_factor


def invert_whitened(information: Array, inverse_factor: Array) -> Array:
    """Return the whitened covariance that corresponds to the inverse of `information`, in NumPy or JAX."""
    whitened = mask_with_identity(whiten_information(information, inverse_factor), ~inverse_factor.any(-2))
    factor = compute_inverse_factor(whitened)
    return factor @ factor.mT


def compute_user_information(likelihood: Evaluation, layout: ParameterLayout, solution: Solution) -> HostArray:
    """Return R′AR for the information A on the user's scale.

    The unpenalised gradient is not zero, so the Hessian in the coordinates also holds that gradient times the second
    derivatives of the constraints. This removes that term.
    """
    x, basis, active_mask = solution.x, solution.inverse_factor, ~solution.inverse_factor.any(-1)
    information = whiten_information(likelihood.information, basis)
    if layout.boundary_masks.any():
        jacobian = layout.multiply_jacobian(x, np.eye(layout.size) * ~active_mask[:, None])
        factor = compute_inverse_factor(mask_with_identity(jacobian.mT @ jacobian, active_mask))
        entry_gradient = matvec(jacobian @ factor @ factor.mT, np.where(active_mask, 0, likelihood.gradient))
        for index in range(layout.size):
            step = _DIFFERENCE_STEP * basis[..., index]
            difference = layout.multiply_jacobian(x + step, basis) - layout.multiply_jacobian(x - step, basis)
            information[:, index] += matvec(difference.mT, entry_gradient) / (2 * _DIFFERENCE_STEP)
    return information


def compute_penalty_statistics(
    likelihood: Evaluation, layout: ParameterLayout, solution: Solution, is_jeffreys: bool
) -> EstimatorStatistics:
    """Return the penalty, and tr((A+P)⁻¹A) less the number of parameters that are not on a boundary.

    The Jeffreys penalty is no restriction of the model, and its Hessian is indefinite, so it keeps the full count.
    """
    penalty = likelihood.value - solution.value
    if is_jeffreys:
        return NO_STATISTICS._replace(penalty=penalty, parameter_offset=np.zeros(len(penalty)))
    trace = get_diagonal(compute_user_information(likelihood, layout, solution)).sum(-1)
    offset = trace - solution.inverse_factor.any(-1).sum(-1)
    return NO_STATISTICS._replace(penalty=penalty, parameter_offset=offset)
