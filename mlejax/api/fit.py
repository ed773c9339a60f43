"""`mle.fit`."""

__lazy_modules__ = ["mlejax.problem.effects"]

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from mlejax.api.results import Fit
from mlejax.api.status import enforce_status, parse_errors_option
from mlejax.core.errors import explain_traced_inputs
from mlejax.core.jax_compat import apply_default_options
from mlejax.core.types import Data, HostArray, Loglik, Params
from mlejax.fitting.progress import Progress
from mlejax.fitting.single import SearchOptions, build_fit_record, parse_max_steps, search_starts
from mlejax.fitting.terms import Penalty, attach_terms, parse_terms
from mlejax.fitting.two_step import TwoStepEstimator, read_last_stage, remove_estimated_leaves
from mlejax.inputs.options import Outcome
from mlejax.problem.build import Problem, read_problem
from mlejax.problem.effects import eliminate_effects
from mlejax.solvers.methods import Method
from mlejax.variance.covariance import CovarianceKind, parse_cov_option


@apply_default_options
def fit(
    loglik: Loglik,
    start: Params,
    data: Data,
    *,
    cov: CovarianceKind | None = None,
    freq_weights: str | ArrayLike | None = None,
    prob_weights: str | ArrayLike | None = None,
    method: Method = "auto",
    outcome: Outcome | None = None,
    penalty: Penalty | None = None,
    extra_loglik: Loglik | None = None,
    quadrature: int | None = None,
    starts: int | Sequence[Params] | None = None,
    seed: int = 0,
    missing: str = "raise",
    errors: str = "raise",
    max_steps: int | None = None,
    progress: bool | None = None,
) -> Fit:
    """Maximise a log-likelihood, and verify that the result is a maximum.

    Args:
        loglik: `loglik(params, data)`, a JAX function that returns one value for each independent contribution.
        start: A dict of numbers, arrays and constraints such as `positive(1.0)`, or any other pytree of them; one
            leaf; or `start(data)`.
        data: A dict of arrays, one array, or a pandas, polars or Arrow table.
        cov: "observed", "expected", "opg", "sandwich", "hc1", a `Cluster` or a `HAC`. The default is "observed", or
            "sandwich" with sampling weights.
        freq_weights: A column name or an array: how many times each contribution occurs.
        prob_weights: A column name or an array of sampling weights.
        method: "auto", "newton", "bfgs", "lbfgs", "bhhh", "fisher", "gradient", or an optax optimiser.
        outcome: The random column, for expected information, Fisher scoring and the parametric bootstrap.
        penalty: `f(params)`, a scalar that is subtracted from the log-likelihood; or "jeffreys", which needs `outcome`
            and adds half the log-determinant of the expected information.
        extra_loglik: `f(params, data)`, a scalar part of the log-likelihood that belongs to no observation.
        quadrature: With `random` leaves, the number of nodes of adaptive Gauss-Hermite quadrature for each effect of
            an independent block of at most 3. The default, and 1, is the Laplace approximation.
        starts: A list of further starts, or how many to draw around `start`. The best verified maximum wins.
        seed: The seed for drawn starts.
        missing: "raise" or "drop": what to do with a row that has a missing value in a column that is read.
        errors: "raise", or "return" to get a failed fit back with NaN errors.
        max_steps: The most steps to take from each start; 3,000 by default.
        progress: Whether to show a bar. By default one appears after two seconds, in a terminal or a notebook.

    Returns:
        The estimates, their covariance and the status, with methods for further inference.

    Raises:
        InputError: The likelihood, the data or an option cannot be used.
        FitError: No maximum was found, and `errors` is "raise".
    """
    should_raise, max_steps = parse_errors_option(errors), parse_max_steps(max_steps)

    def read_stage(loglik: Loglik, start: Params) -> tuple[Problem, HostArray]:
        problem, x = read_problem(loglik, start, data, freq_weights, prob_weights, missing, allows_effects=True)
        has_effects = problem.layout.effect_leaves or quadrature is not None
        return eliminate_effects(problem, x, quadrature) if has_effects else (problem, x)

    with explain_traced_inputs(), np.errstate(all="ignore"), Progress(progress, None, "step") as bar:
        problem, x, stages = read_last_stage(read_stage, loglik, start)
        problem = attach_terms(problem, x, parse_terms(penalty, extra_loglik, outcome))
        if stages is not None:
            problem = replace(problem, estimator=TwoStepEstimator(problem.estimator, stages))
        cov = parse_cov_option(cov, problem.weights.sampling, problem.traced.is_scalar, outcome, problem.estimator.spec)
        problem.freeze()
        options = SearchOptions(method, outcome, remove_estimated_leaves(starts), seed, max_steps, bar)
        record = build_fit_record(problem, search_starts(problem, x, options), cov, options)
    return enforce_status(record, should_raise)
