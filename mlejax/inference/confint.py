"""`confint`: Wald, profile and bootstrap percentile intervals for the named entries."""

import numpy as np

from mlejax.core.errors import InputError
from mlejax.core.solution import TerminationReason
from mlejax.core.types import HostArray
from mlejax.inference.bootstrap import run_bootstrap
from mlejax.inference.intervals import compute_wald_bounds
from mlejax.inference.profile import compute_profile_intervals
from mlejax.inputs.options import parse_confidence_level
from mlejax.records.fit_record import FitRecord
from mlejax.records.result_record import ResultRecord
from mlejax.variance.wald import compute_critical_value

_REPLICATE_COUNT = 999
# How far failed replicates may move an endpoint, relative to the interval's width: about its Monte Carlo error.
_MAX_ENDPOINT_SHIFT = 0.025


def compute_wald_intervals(fit: ResultRecord, level: float) -> dict[str, tuple[HostArray, HostArray]]:
    low, high = compute_wald_bounds(fit.estimates.layout, fit.flat_params, fit.flat_se, compute_critical_value(level))
    return dict(zip(fit.names, zip(low.T, high.T, strict=True), strict=True))


def _check_interior(fit: FitRecord) -> None:
    if fit.estimates.solution.reason in (TerminationReason.BOUNDARY, TerminationReason.SUPPORT_BOUNDARY):
        raise InputError(
            "The estimate lies on a boundary, where bootstrap percentile intervals are not valid. On the boundary of a "
            f"constraint, use method='profile'. {fit.message}"
        )


def _compute_percentile_intervals(fit: FitRecord, level: float) -> dict[str, tuple[HostArray, HostArray]]:
    """Return percentile intervals that are valid whatever the estimates of the failed replicates would have been."""
    _check_interior(fit)
    replicates = run_bootstrap(fit, _REPLICATE_COUNT, 0, None, None).fetch_to_host()
    values, failed_count = replicates.flat_params[replicates.succeeded], np.count_nonzero(~replicates.succeeded)
    # Among all replicates an endpoint has a known rank; among the others, that rank less 0 to `failed_count`.
    rank = (_REPLICATE_COUNT - 1) * (1 - level) / 2
    if failed_count <= rank:
        outer, inner = np.array([rank - failed_count, rank]) / (len(values) - 1)
        low, inner_low, inner_high, high = np.quantile(values, [outer, inner, 1 - inner, 1 - outer], axis=0)
        if (np.maximum(inner_low - low, high - inner_high) <= _MAX_ENDPOINT_SHIFT * (high - low)).all():
            return dict(zip(fit.names, zip(low, high, strict=True), strict=True))
    raise InputError(
        f"{failed_count} of {_REPLICATE_COUNT} bootstrap replicates failed ({replicates.format_status_counts()}), and "
        f"they could move an endpoint of the percentile intervals at level {level}. Use method='profile'."
    )


def compute_intervals(fit: FitRecord, level: float, method: str) -> dict[str, tuple[float, float]]:
    methods = {
        "wald": compute_wald_intervals,
        "profile": compute_profile_intervals,
        "bootstrap": _compute_percentile_intervals,
    }
    if method not in list(methods):
        raise InputError(f"Unknown method {method!r} for intervals. Choose 'wald', 'profile' or 'bootstrap'.")
    intervals = methods[method](fit, parse_confidence_level(level))
    return {name: (float(low), float(high)) for name, (low, high) in intervals.items()}
