"""The check that estimating equations have no jumps, which their Jacobian, and so their sandwich, would omit."""

from collections.abc import Callable

import numpy as np

from mlejax.core.linalg import get_diagonal
from mlejax.core.solution import Solution, TerminationReason
from mlejax.core.types import HostArray

type Equations = Callable[[HostArray], tuple[HostArray, HostArray]]  # from a point to the sums and their Jacobian

# In standard errors, over a step of two. The errors would be wrong by up to half as much: 5%.
_MAX_JUMP_EFFECT = 0.1


def remove_errors(solution: Solution, reason: TerminationReason, loadings: HostArray) -> Solution:
    """Return one fit's `solution` with another `reason`, which has no standard errors."""
    missing = solution.inverse_factor * np.nan
    return solution._replace(
        reason=np.array(reason)[()], loadings=loadings, inverse_factor=missing, score_outer_product=missing
    )


def compute_error_steps(solution: Solution) -> HostArray:
    """Return a row for each coordinate: a change of one sandwich error in it, and the others' regression on that."""
    covariance = solution.inverse_factor @ solution.score_outer_product @ solution.inverse_factor.T
    errors = np.sqrt(get_diagonal(covariance))
    return np.asarray(covariance) / np.where(errors > 0, errors, np.inf)[:, None]


def check_jumps(
    solution: Solution, evaluate: Equations, x: HostArray, steps: HostArray, projection: HostArray
) -> Solution:
    """Return `solution`, with the reason KINK if jumps in the equations move a coordinate.

    Along each of `steps` from `x`, the jumps are the change in the equations less the integral of their Jacobian, by
    Simpson's rule. `projection` maps a change in the equations to the whitened coordinates of `solution`.
    """
    errors, jacobian = get_diagonal(compute_error_steps(solution)), evaluate(x)[1]
    is_moved = np.zeros(len(errors), bool)
    for step in steps:
        (forward, forward_jacobian), (backward, backward_jacobian) = evaluate(x + step), evaluate(x - step)
        jacobians = np.where(step != 0, forward_jacobian + 4 * jacobian + backward_jacobian, 0)
        effect = solution.inverse_factor @ projection @ (forward - backward - jacobians @ step / 3)
        is_moved |= np.isfinite(effect) & (abs(effect) > _MAX_JUMP_EFFECT * errors) & (errors > 0)
    return remove_errors(solution, TerminationReason.KINK, 1.0 * is_moved) if is_moved.any() else solution
