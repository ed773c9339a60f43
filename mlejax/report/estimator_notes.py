"""The notes of a summary on penalties, extra terms, earlier stages and GMM."""

from collections.abc import Iterator

import numpy as np

from mlejax.inference.overidentification import run_j_test
from mlejax.records.fit_record import FitRecord


def describe_estimator(fit: FitRecord) -> Iterator[str]:
    """Yield what a reader needs in order to interpret the errors and the statistics of `fit`."""
    estimates = fit.estimates
    kinds, statistics = estimates.estimator.kinds, estimates.statistics
    if "penalty" in kinds or "jeffreys" in kinds:
        yield "A includes the Hessian of the penalty. B and the log-likelihood are unpenalised."
    if "penalty" in kinds and np.isfinite(count := estimates.effective_parameter_count):
        yield f"AIC and BIC count {count:.2f} effective parameters."
    if "extra_loglik" in kinds:
        yield "The log-likelihood includes the extra_loglik term, which belongs to no observation and has no score."
    if "two_step" in kinds:
        yield "The errors are those of the stacked equations of all stages, so they include the earlier fits' errors."
    if "gmm" in kinds:
        count, is_efficient = int(statistics.overidentification_count), np.isfinite(statistics.j_statistic)
        weight = "exactly identified" if not count else "efficient weight" if is_efficient else "weight not efficient"
        yield f"{fit.nparams + count} moments, {weight}. A is G'WG and B is G'WSWG."
        if count and is_efficient and fit.status == "converged":
            test = run_j_test(fit)
            yield f"{test.method}: statistic {test.statistic:.4g}, df {test.df}, p-value {test.p_value:.3g}."
