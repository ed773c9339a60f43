"""A shortcut for many independent rows: maximise on subsamples, then on all rows with gradients alone."""

import numpy as np

from mlejax.core.linalg import is_positive_definite
from mlejax.core.types import Array, DerivativeRequest, Evaluation
from mlejax.derivatives.chunked_data import ChunkedData
from mlejax.engine.loop import SolverResult, StepCallback, refine_with_newton, run_solver
from mlejax.solvers.methods import BFGS, FULL_NEWTON, evaluate_gradient
from mlejax.solvers.trust_region import LOOSE_TOLERANCE, Bounds, init_state

_MIN_ROW_COUNT, _MAX_ROW_COUNT = 2000, 2**18  # of the larger subsample, unless its parameters need more
_ROW_FRACTION, _MAX_ROW_FRACTION = 1 / 12, 1 / 4
_ROWS_PER_PARAMETER = 60  # half as many are too few for a useful Hessian
_MIN_SCORE_RATIO = 1e-2  # the least eigenvalue of A⁻¹B; where a fit diverges, B vanishes faster than A
_MAX_SUBSAMPLE_STEPS, _MAX_GRADIENT_STEPS = 100, 40


def _is_regular(evaluation: Evaluation) -> bool:
    return bool(is_positive_definite(evaluation.score_outer_product - _MIN_SCORE_RATIO * evaluation.information))


def _maximise_subsample(
    data: ChunkedData, row_count: int, x: Array, bounds: Bounds | None, tolerance: float, max_steps: int
) -> SolverResult | None:
    """Return a point within `tolerance` standard errors of the maximum on `row_count` rows, if that is regular."""
    # One row at random from each stratum, so that neither sorted nor periodic data mislead.
    rows = ((np.arange(row_count) + np.random.default_rng(0).random(row_count)) * (data.n / row_count)).astype(int)
    if data.weights is not None and not data.weights[rows].any():
        return None
    subsample = data.select_rows(rows)
    subsample.precompile(x, DerivativeRequest.FULL, DerivativeRequest.GRADIENT)
    state = init_state(x, FULL_NEWTON.evaluate(subsample, x))
    result = run_solver(subsample, state, bounds, FULL_NEWTON, tolerance, min(max_steps, _MAX_SUBSAMPLE_STEPS))
    return result if result.trial_step.decrement < tolerance**2 and _is_regular(result.state.evaluation) else None


def maximise_from_subsample(
    data: ChunkedData, x: Array, bounds: Bounds | None, max_steps: int, callback: StepCallback | None
) -> SolverResult | None:
    """Maximise from `x` to `LOOSE_TOLERANCE`. Return None where a subsample is unrepresentative or irregular."""
    size = x.shape[-1]
    row_count = max(min(int(data.n * _ROW_FRACTION), _MAX_ROW_COUNT), _ROWS_PER_PARAMETER * size, _MIN_ROW_COUNT)
    row_count = min(row_count, int(data.n * _MAX_ROW_FRACTION))
    if data.model.rowwise is None or data.is_small or row_count < max(_ROWS_PER_PARAMETER * size / 2, _MIN_ROW_COUNT):
        return None
    # A subsample's maximum lies about √size of its standard errors from that of all rows, so it is found roughly.
    steps, is_concave, tolerance = np.zeros(1, int), np.ones(1, bool), 0.1 * size**0.5
    has_two_stages = (
        row_count >= 4 * _MIN_ROW_COUNT and not data.backend.is_accelerator
    )  # there a small pass is no faster
    if has_two_stages and (result := _maximise_subsample(data, row_count // 4, x, bounds, 3 * tolerance, max_steps)):
        x, steps, is_concave = result.trial_step.x, result.state.steps + 1, result.state.concave
        tolerance = 4 * size**0.5  # from so near, one step on the larger subsample is enough
    if not (result := _maximise_subsample(data, row_count, x, bounds, tolerance, max_steps - int(steps[0]))):
        return None
    x, steps, is_concave = result.trial_step.x, steps + result.state.steps + 1, is_concave & result.state.concave
    information = result.state.evaluation.information * (data.n / row_count)
    state = init_state(x, evaluate_gradient(data, x)._replace(information=information))._replace(steps=steps)
    # Each step shrinks the distance by about the relative error of the subsample's Hessian.
    tolerance = min(0.5 * LOOSE_TOLERANCE * (row_count / size) ** 0.5, 0.1)
    result = run_solver(
        data, state, bounds, BFGS, tolerance, min(max_steps, int(steps[0]) + _MAX_GRADIENT_STEPS), callback
    )
    if not result.trial_step.decrement < tolerance**2:
        return None
    state, trial_step = refine_with_newton(data, result, bounds, False, LOOSE_TOLERANCE, max_steps, callback)
    result = SolverResult(state._replace(concave=state.concave & is_concave), trial_step)
    return result if _is_regular(state.evaluation) else None
