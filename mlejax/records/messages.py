"""The message for each termination reason: the condition, the parameters that it concerns, and the remedy."""

import numpy as np

from mlejax.core.estimators import MAXIMUM_LIKELIHOOD, EstimatorSpec, Feature
from mlejax.core.solution import Solution, TerminationReason
from mlejax.core.types import Array
from mlejax.inputs.layout import ParameterLayout

_MAX_NAMES = 12
_TEMPLATES = {
    TerminationReason.MAXIMUM: "The {objective} has a verified strict local maximum here.{not_concave}",
    TerminationReason.BOUNDARY: (
        "The maximum lies on the edge of the constraint on {names}, where a standard error is not valid. The other "
        "errors treat that value as fixed.{boundary_remedy}"
    ),
    TerminationReason.KINK: (
        "The maximum lies on a kink in {names}, where the curvature gives no standard errors. Use fit.bootstrap()."
    ),
    TerminationReason.SUPPORT_BOUNDARY: (
        "The maximum lies on the edge of the support, or on a jump, which depends on {names}. Such an estimate is not "
        "asymptotically normal and has no standard error; the other errors treat it as fixed. Use the parametric "
        "bootstrap for it."
    ),
    TerminationReason.DIVERGENCE: (
        "There is no finite maximum in this direction: the {objective} increases to a limit as {limits}. {remedy}"
    ),
    TerminationReason.UNBOUNDED: (
        "There is no finite maximum: the {objective} grows without bound as {limits}. If the function is a loss, "
        "the negative of a log-likelihood, change its sign. Otherwise check that the density is normalised and that "
        "its support is enforced."
    ),
    TerminationReason.SINGULARITY: (
        "There is no finite maximum: the {objective} grows without bound in {names}, because the model fits some "
        "observations exactly. Look for constant data, or a copy of the outcome among the predictors. In a mixture, "
        "give the scales a lower bound{or_starts}. Centre data that vary only in their last digits."
    ),
    TerminationReason.UNBOUNDED_DENSITY: (
        "There is no finite maximum: the density grows without bound as the edge of its support or domain, which "
        "depends on {names}, approaches the data. Fix that value with mle.fixed, bound it away from the data, or "
        "restrict the shape to values with a bounded density."
    ),
    TerminationReason.FLAT: (
        "The parameters are not identified: the {objective} is flat along a direction in {names}. Look for "
        "collinear or constant columns, or an unused or redundant parameter; drop one, or fix it with mle.fixed."
    ),
    TerminationReason.STEP_LIMIT: (
        "The optimiser did not converge in {steps} steps. The scaled gradient is largest for {names}. Increase "
        "max_steps, or continue from the last point by passing fit.start as the start."
    ),
    TerminationReason.WRONG_DERIVATIVE: (
        "The derivatives in {names} disagree with finite differences of the {objective}. Check each custom_jvp, "
        "custom_vjp and stop_gradient in it."
    ),
    TerminationReason.NOT_FINITE: (
        "The {objective} still increases in {names}, but just beyond this point it or a derivative is not finite"
        "{operation}. After an overflow, rewrite that term in logarithms or rescale the data. If a parameter leaves "
        "its domain, declare its constraint."
    ),
    TerminationReason.DISCONTINUITY: (
        "The optimiser stopped at a jump of the {objective} in {names}, and no maximum could be verified there. "
        "Return -inf outside the support, and start where every observation is inside it{or_starts}."
    ),
    TerminationReason.ROUNDING_ERROR: (
        "No maximum could be verified in {names}, because rounding error exceeds the changes of the {objective}. "
        "Large terms cancel in it: rescale or centre the data, remove large constants, or use log1p, expm1 and "
        "mle.densities."
    ),
    TerminationReason.SINGULAR_HESSIAN: (
        "The gradient is zero, but the Hessian is singular or unstable in {names}, so no strict maximum could be "
        "verified. Reparameterise the model, fix a parameter with mle.fixed, or pass another start{or_starts}."
    ),
    TerminationReason.NO_ROOT: (
        "The search found no root of the moments: it ended at a local minimum of their norm, where their Jacobian is "
        "singular in {names}. Check that the equations have a solution, and pass another start{or_starts}."
    ),
    TerminationReason.WEIGHT_UPDATE_LIMIT: (
        "The estimate of iterated GMM still changes with each update of the weight, as it can under weak instruments "
        "or false moment conditions. Use weighting='two_step'."
    ),
    TerminationReason.STALLED: (
        "No step increases the {objective}, although the gradient in {names} is not zero. Pass a start that is "
        "closer to the estimate{or_starts}."
    ),
    TerminationReason.INVALID: "The data or the start cannot be used.",
    TerminationReason.INCONCLUSIVE: "No maximum could be verified.",
}
_SEPARATION_REMEDY = (
    "In a regression, these terms predict the outcome perfectly (separation): drop or merge them, or pass "
    'penalty="jeffreys". In another model, the data prefer the limit: fit that simpler model.'
)
_LIMIT_REMEDY = "The data prefer the limiting distribution: fit that simpler model, or bound the parameter."
_BOUNDARY_REMEDY = " Use a profile interval or a likelihood-ratio test for it."
_NOT_CONCAVE = " It was not concave at every point visited; if there may be other maxima, try starts=."


def _get_names(layout: ParameterLayout, loadings: Array) -> list[tuple[str, float]]:
    """Return the entries that `loadings` concern with their own loadings, the largest first."""
    if not loadings.any():
        return []
    loadings = layout.map_loadings(loadings)
    order = np.argsort(-abs(loadings), kind="stable")
    return [(layout.names[index], float(loadings[index])) for index in order if loadings[index]]


def _join_items(items: list[str], default: str) -> str:
    excess = len(items) - _MAX_NAMES
    return ", ".join(items[:_MAX_NAMES]) + (f" and {excess} more" if excess > 0 else "") or default


def format_message(
    layout: ParameterLayout,
    solution: Solution,
    estimator: EstimatorSpec = MAXIMUM_LIKELIHOOD,
    *,
    suggest_starts: bool = True,
    operation: str | None = None,
) -> str:
    """Return the message for one member's `solution`.

    Args:
        layout: The parameters' names and constraints.
        solution: The member's solution.
        estimator: The estimator, which names the maximised function.
        suggest_starts: Whether `starts=` is available and has not been tried.
        operation: A description of the operation that is not finite just beyond `solution.x`, if it is known.
    """
    reason, not_concave = (
        TerminationReason(int(solution.reason)),
        _NOT_CONCAVE * (suggest_starts and not solution.concave),
    )
    if reason is TerminationReason.MAXIMUM:  # the usual case, which concerns no parameter
        return _TEMPLATES[reason].format(objective=estimator.objective_name, not_concave=not_concave)
    loadings, masks = solution.loadings, layout.boundary_masks
    has_limit = np.where(loadings < 0, *masks)
    limits = [
        f"{name} tends to {'+' if loading > 0 else '-'}infinity"
        for name, loading in _get_names(layout, loadings * ~has_limit)
    ]
    limits += [f"{name} tends to its boundary" for name, _ in _get_names(layout, loadings * has_limit)]
    return _TEMPLATES[reason].format(
        objective=estimator.objective_name,
        names=_join_items([name for name, _ in _get_names(layout, loadings)], "the parameters"),
        limits=_join_items(limits, "the parameters tend to infinity"),
        remedy=_LIMIT_REMEDY if masks[:, loadings != 0].any() else _SEPARATION_REMEDY,
        boundary_remedy=_BOUNDARY_REMEDY * estimator.has_feature(Feature.PROFILE | Feature.LR_TEST),
        steps=solution.steps,
        operation=f": {operation}" if operation else "",
        or_starts=", or use starts=" * suggest_starts,
        not_concave=not_concave,
    )
