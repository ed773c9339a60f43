"""Hansen's J test of a GMM fit."""

import numpy as np

from mlejax.core.errors import InputError
from mlejax.inference.results import Test, make_chi_squared_test
from mlejax.records.fit_record import FitRecord


def run_j_test(fit: FitRecord) -> Test:
    """Return the test that all the moments have mean zero, or raise an InputError where it is not chi-squared."""
    statistics = fit.estimates.statistics
    if "gmm" not in fit.estimates.estimator.kinds:
        raise InputError("j_test needs a result of mle.fit_gmm. For a likelihood, use fit.information_test().")
    if not statistics.overidentification_count:
        raise InputError("j_test needs more moments than free parameters. With as many, the statistic is always 0.")
    if fit.status != "converged":
        raise InputError(f"j_test needs an interior minimum, and the status of this fit is '{fit.status}'.")
    if np.isnan(statistics.j_statistic):
        raise InputError(
            "j_test needs the efficient weight, the inverse of the moments' covariance. Call mle.fit_gmm with "
            "weighting='two_step' or 'iterated', and pass a Cluster or HAC there as cov=, not to with_cov."
        )
    return make_chi_squared_test(statistics.j_statistic, int(statistics.overidentification_count), "Hansen's J test")
