"""`mle.fit_many`."""

from mlejax.api.results import Fits
from mlejax.core.errors import explain_traced_inputs
from mlejax.core.jax_compat import apply_default_options
from mlejax.core.types import Data, Loglik, Params
from mlejax.fitting.batch import fit_batch
from mlejax.fitting.batch_call import FitOptions
from mlejax.fitting.failures import warn_on_failures
from mlejax.fitting.progress import Progress
from mlejax.fitting.shards import find_sharded_arrays, fit_sharded_batch
from mlejax.fitting.terms import Penalty, parse_terms
from mlejax.inputs.options import HAC, Cluster, Outcome
from mlejax.solvers.methods import Method


@apply_default_options
def fit_many(
    loglik: Loglik,
    start: Params,
    data: Data,
    *,
    by: Data = None,
    shared: dict | None = None,
    cov: str | Cluster | HAC | None = None,
    freq_weights: Data = None,
    prob_weights: Data = None,
    method: Method = "auto",
    outcome: Outcome | None = None,
    penalty: Penalty | None = None,
    extra_loglik: Loglik | None = None,
    quadrature: int | None = None,
    missing: str = "raise",
    max_steps: int | None = None,
    progress: bool | None = None,
) -> Fits:
    """Fit one likelihood to many data sets. Each member gets the answer and the status that `fit` would give it.

    A member that fails never raises: its results are NaN, and one warning counts such members. The options not
    listed here are those of `fit`; weights and cluster ids given as arrays are split like the data.

    Args:
        loglik: `loglik(params, data)`, for one member's data.
        start: As for `fit`. A function `start(data)` is called with each member's data.
        data: Arrays with a leading axis of members, a list of data sets, or long data with `by`.
        by: Column names or an array of labels, which split long data into groups in the order of the sorted labels.
        shared: A dict that every member sees, and that is never copied for each.

    Returns:
        The `Fits`, whose arrays have a leading member axis.

    Raises:
        InputError: The likelihood, the form of the data or an option cannot be used for any member.

    Example:
        `mle.fit_many(loglik, start, table, by="firm").params`
    """
    terms = parse_terms(penalty, extra_loglik, outcome)
    options = FitOptions(cov, freq_weights, prob_weights, method, outcome, missing, max_steps, terms, quadrature)
    with explain_traced_inputs(), Progress(progress, None, "fit") as bar:
        if by is None and find_sharded_arrays(data):
            fits, notes = fit_sharded_batch(loglik, start, data, shared, options, bar)
        else:
            fits, notes = fit_batch(loglik, start, data, by, shared, options, bar)
    return Fits(warn_on_failures(fits, "members", notes))
