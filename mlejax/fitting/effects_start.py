"""A start near the maximum of a large marginal likelihood, from evaluations that are cheaper than exact ones.

From a poor start, Newton's method alternates between overshooting an intercept and the variance that absorbs its
error. So the first steps hold the parameters of the densities. With crossed effects, further steps use the diagonal
of the effects' Hessian for the costly part of the second derivatives.
"""

import numpy as np

from mlejax.core.linalg import solve_positive_definite
from mlejax.core.types import DerivativeRequest, HostArray
from mlejax.derivatives.sparse_hessian import JointFunction
from mlejax.engine.loop import maximise
from mlejax.objectives.effects import LARGE_ROW_COUNT, EffectsObjective
from mlejax.objectives.marginal import MarginalLikelihood
from mlejax.solvers.trust_region import Bounds, SolverState

# Each stage has a tolerance in standard errors, a step limit, and a tolerance for the inner Newton decrement.
COARSE_TOLERANCE, COARSE_STEPS, COARSE_MODE_TOLERANCE = 20.0, 4, 1e-2
FINE_TOLERANCE, FINE_STEPS, FINE_MODE_TOLERANCE = 1e-3, 15, 1e-11


def _find_density_coordinates(joint: JointFunction) -> HostArray:
    """Return which coordinates belong to a leaf that a log-density reads."""
    is_read = np.zeros(len(joint.leaves.sizes), bool)
    for program in (part.program for part in joint.parts[1:]):
        is_read |= np.isin(program.inputs[: len(is_read)], [v for op in program.ops for v in op.inputs])
    return np.repeat(is_read, np.where(joint.leaves.is_effect, 0, joint.leaves.sizes))


def _choose_better(objective: MarginalLikelihood, state: SolverState, x: HostArray) -> HostArray:
    """Return `x` unless it is worse than `state`."""
    is_better = np.isfinite(x).all() and objective.evaluate(x, DerivativeRequest.VALUE).value >= state.evaluation.value
    return x if is_better else state.x


def approach_maximum(objective: EffectsObjective, x: HostArray, bounds: Bounds | None) -> HostArray:
    """Return a start, of shape (1, p), that is closer to the maximum than `x`."""
    if (
        not isinstance(objective, MarginalLikelihood)
        or objective.joint.parts[0].effect_indices.shape[1] < LARGE_ROW_COUNT
    ):
        return x
    is_fixed, limits = _find_density_coordinates(objective.joint), bounds or (-np.inf, np.inf)
    if is_fixed.any() and not is_fixed.all():
        with objective.approximate(COARSE_MODE_TOLERANCE):
            fixed_bounds = Bounds(*(np.where(is_fixed, x, limit) for limit in limits))
            state, _ = maximise(objective, x, fixed_bounds, max_steps=COARSE_STEPS, tolerance=COARSE_TOLERANCE)
            step = solve_positive_definite(state.evaluation.information, state.evaluation.gradient)
            # For log σ of a normal sample that is too large, this shortening makes the Newton step exact.
            step = np.where(is_fixed, np.sign(step) * np.log1p(2 * abs(step)) / 2, step)
            x = _choose_better(objective, state, np.clip(state.x + step, *limits))
    if objective.has_large_corner:
        with objective.approximate(FINE_MODE_TOLERANCE):
            state, trial_step = maximise(objective, x, bounds, max_steps=FINE_STEPS, tolerance=FINE_TOLERANCE)
        x = trial_step.x if trial_step.decrement < FINE_TOLERANCE**2 else state.x
    return x
