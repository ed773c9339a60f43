"""`mle.estimated` and `mle.fit_gmm`."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from mlejax.api.results import Fit, get_record
from mlejax.api.status import enforce_status, parse_errors_option
from mlejax.core.errors import InputError, explain_traced_inputs
from mlejax.core.estimators import EstimatorSpec
from mlejax.core.jax_compat import apply_default_options
from mlejax.core.types import Data, Loglik, Params
from mlejax.fitting.gmm import build_gmm_estimator, convert_to_likelihood, estimate_gmm
from mlejax.fitting.progress import Progress
from mlejax.fitting.single import SearchOptions, build_fit_record, parse_max_steps
from mlejax.fitting.two_step import declare_estimated, read_last_stage, remove_estimated_leaves
from mlejax.inputs.constraints import Leaf
from mlejax.inputs.options import HAC, Cluster
from mlejax.problem.build import read_problem
from mlejax.tracing.trace import LIKELIHOOD
from mlejax.variance.covariance import parse_cov_option


@apply_default_options
def estimated(first_fit: Fit) -> Leaf:
    """Declare a leaf that holds the estimates of an earlier fit to the same rows.

    The likelihood, or the moment function, sees the leaf as `first_fit.params`. It is not estimated again and does not
    appear in `params`. The covariance is the sandwich of the stacked estimating equations of all stages, so it includes
    their sampling error, and the bootstrap repeats every stage.

    Args:
        first_fit: A result of `fit` or `fit_gmm`, which may itself have estimated leaves.

    Returns:
        A leaf of the `start` of `fit` or `fit_gmm`, as in `{"selection": mle.estimated(probit), "beta": np.zeros(3)}`.

    Raises:
        InputError: `first_fit` has no standard errors, no score for each row, or no data because it was loaded.
    """
    if not isinstance(first_fit, Fit):
        raise InputError(f"mle.estimated takes the Fit of the first stage, not a {type(first_fit).__name__}.")
    return declare_estimated(get_record(first_fit))


@apply_default_options
def fit_gmm(
    moments: Loglik,
    start: Params,
    data: Data,
    *,
    weighting: str | ArrayLike = "two_step",
    cov: str | Cluster | HAC | None = None,
    freq_weights: str | ArrayLike | None = None,
    prob_weights: str | ArrayLike | None = None,
    method: str = "auto",
    starts: Sequence[Params] | int | None = None,
    seed: int = 0,
    missing: str = "raise",
    errors: str = "raise",
    max_steps: int | None = None,
    progress: bool | None = None,
) -> Fit:
    """Estimate by the generalised method of moments: minimise g′Wg, where g is the mean of the rows' moments.

    The covariance is (G′WG)⁻¹G′WSWG(G′WG)⁻¹/n. G is the Jacobian of g, and S the uncentred mean outer product of the
    moments, both at the final estimate; W is the last weight. With as many moments as parameters, this is any
    M-estimator. The options not listed here are those of `fit`.

    Args:
        moments: `moments(params, data)`, a JAX function that returns shape (n, q), with q at least the number of
            free parameters.
        start: As for `fit`.
        data: As for `fit`.
        weighting: "two_step" (the identity, then S⁻¹ at that estimate), "iterated" (S⁻¹ until the estimate is
            constant), "identity", or a positive definite q-by-q matrix.
        cov: "sandwich" (the default), "hc1", a `Cluster` or a `HAC`. It sets the form of S in the weight as well as
            in the covariance.
        max_steps: The most steps to take under each weight.

    Returns:
        A `Fit` with `j_test()`. Its `loglik`, `aic` and `bic` are NaN.

    Raises:
        InputError: There are fewer moments than parameters, the moments are redundant, or the weight is not positive
            definite; or the data or an option cannot be used.
        FitError: No minimum was found, and `errors` is "raise".
    """
    should_raise, max_steps = parse_errors_option(errors), parse_max_steps(max_steps)
    with explain_traced_inputs(), np.errstate(all="ignore"), Progress(progress, None, "step") as bar:
        try:
            problem, x, stages = read_last_stage(
                lambda function, start: read_problem(function, start, data, freq_weights, prob_weights, missing),
                convert_to_likelihood(moments),
                start,
            )
        except InputError as error:
            raise InputError(str(error).replace(LIKELIHOOD, "moments", 1)) from error.__cause__
        cov = parse_cov_option(cov, problem.weights.sampling, False, None, EstimatorSpec(("gmm",)))
        estimator = build_gmm_estimator(problem, weighting, cov, stages)
        problem.freeze()
        options = SearchOptions(method, None, remove_estimated_leaves(starts), seed, max_steps, bar)
        record = build_fit_record(*estimate_gmm(problem, estimator, x, options), cov, options)
    return enforce_status(record, should_raise)
