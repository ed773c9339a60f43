"""`mle.monte_carlo`."""

from mlejax.api.results import Study
from mlejax.core.jax_compat import apply_default_options
from mlejax.core.types import Loglik, Params
from mlejax.fitting.batch_call import FitOptions
from mlejax.fitting.failures import warn_on_failures
from mlejax.fitting.simulation import Simulator, fit_simulated
from mlejax.fitting.terms import Penalty, parse_terms
from mlejax.inputs.options import HAC, Cluster, Outcome
from mlejax.inputs.pytree import is_start_function
from mlejax.inputs.start import read_matching_values, read_start
from mlejax.records.batch_record import StudyRecord


@apply_default_options
def monte_carlo(
    simulate: Simulator,
    loglik: Loglik,
    start: Params,
    *,
    truth: Params,
    reps: int,
    seed: int = 0,
    cov: str | Cluster | HAC | None = None,
    shared: dict | None = None,
    outcome: Outcome | None = None,
    penalty: Penalty | None = None,
    extra_loglik: Loglik | None = None,
    quadrature: int | None = None,
    progress: bool | None = None,
) -> Study:
    """Fit a likelihood to `reps` simulated data sets, and compare the estimates with the truth.

    Args:
        simulate: `simulate(key)` returns one data set. If it is written in JAX, it is compiled and vectorised.
        loglik: `loglik(params, data)`, as for `fit`.
        start: As for `fit`.
        truth: The true or pseudo-true values, shaped like `start` without its random and absorbed leaves.
        reps: The number of data sets.
        seed: Equal seeds give equal results.
        cov: The covariance behind the standard errors and intervals.
        shared: A dict that every replicate sees, such as a fixed design.
        outcome: The random column, for expected information.
        penalty: As for `fit`.
        extra_loglik: As for `fit`.
        quadrature: As for `fit`.
        progress: As for `fit`.

    Returns:
        The `Study`: the bias, standard deviation, mean standard error and coverage of each estimate.

    Raises:
        InputError: The likelihood, `truth` or an option cannot be used.

    Example:
        `mle.monte_carlo(lambda key: jax.random.normal(key, 50), loglik, 0.0, truth=0.0, reps=1000).coverage`
    """
    if not is_start_function(start):
        read_matching_values(
            read_start(start, allows_effects=True)[0].remove_effects(), truth, "`truth`"
        )  # refuse before the work, not after it
    options = FitOptions(cov, outcome=outcome, terms=parse_terms(penalty, extra_loglik, outcome), quadrature=quadrature)
    fits, notes = fit_simulated(simulate, loglik, start, shared, options, reps, seed, progress)
    flat_truth = read_matching_values(fits.estimates.layout.select_members(0), truth, "`truth`")
    return Study(StudyRecord(warn_on_failures(fits, "replicates", notes), flat_truth))
