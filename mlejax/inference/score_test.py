"""The score test."""

import numpy as np

from mlejax.core.errors import InputError
from mlejax.core.estimators import Feature
from mlejax.core.types import HostArray, Params
from mlejax.inference.results import Test, make_chi_squared_test, make_singular_error, make_status_error
from mlejax.inference.score import align_layouts, compute_efficient_score
from mlejax.inputs.pytree import is_start_function
from mlejax.inputs.start import read_start
from mlejax.records.fit_record import FitRecord
from mlejax.records.result_record import ResultRecord

_SINGULAR_EIGENVALUE = 1e-13  # for the variance scaled to a unit diagonal


def _compute_quadratic_form(score: HostArray, variance: HostArray) -> float:
    """Return score′ variance⁻¹ score, or NaN unless `variance` is positive definite."""
    scales = np.sqrt(abs(variance.diagonal()))
    if not np.isfinite(scaled := variance / scales / scales[:, None]).all():
        return np.nan
    values, vectors = np.linalg.eigh(scaled)
    return float(((score / scales @ vectors) ** 2 / values).sum()) if values[0] > _SINGULAR_EIGENVALUE else np.nan


def run_score_test(restricted: ResultRecord, full_start: Params) -> Test:
    if not isinstance(restricted, FitRecord):
        raise InputError(f"The restricted fit must be a result of mle.fit, not {type(restricted).__name__}.")
    restricted.estimates.estimator.require_feature(Feature.SCORE_TEST, "The score test")
    if restricted.status not in ("converged", "boundary"):
        raise make_status_error(restricted, "The restricted fit")
    start = (
        full_start(restricted.get_problem().table.build_numpy_data()) if is_start_function(full_start) else full_start
    )
    with np.errstate(all="ignore"):
        score, variance = compute_efficient_score(
            restricted, align_layouts(restricted.estimates.layout, read_start(start)[0])
        )
        statistic = _compute_quadratic_form(score, variance)
    if np.isnan(statistic) and restricted.covariance.is_robust:
        raise make_singular_error(restricted, len(score))
    if np.isnan(statistic):
        raise InputError(
            "The full model's information is not positive definite at the restricted estimate. Either a freed "
            "parameter is redundant, or the null is far from the maximum, where observed information can be negative: "
            "then test restricted.with_cov('opg'), 'expected' or 'sandwich'."
        )
    return make_chi_squared_test(statistic, len(score), f"score ({restricted.cov_type})")
