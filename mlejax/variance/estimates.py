"""The arrays behind a result: everything that is saved, and everything that Wald inference needs."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mlejax.core.estimators import MAXIMUM_LIKELIHOOD, NO_STATISTICS, EstimatorSpec, EstimatorStatistics, Feature
from mlejax.core.solution import Solution
from mlejax.core.types import Array, HostArray
from mlejax.inputs.layout import ParameterLayout
from mlejax.inputs.options import HAC, Cluster
from mlejax.variance.entries import (
    compute_covariance_matrix,
    compute_entry_factor,
    compute_standard_errors,
    find_boundary_entries,
)


class EstimateArrays(NamedTuple):
    """For a batch, `solution`, `nobs`, `dropped`, `weight_scale` and `statistics` have a leading member axis."""

    layout: ParameterLayout
    solution: Solution
    nobs: HostArray | float  # NaN where the likelihood returns a scalar
    dropped: HostArray | int  # the number of rows dropped for missing values
    weight_scale: HostArray | float  # `solution` is for the sampling weights divided by this scale
    weights: str  # "none", "frequency" or "sampling"
    is_scalar: bool  # whether the likelihood returns a total
    method: str
    estimator: EstimatorSpec = MAXIMUM_LIKELIHOOD
    statistics: EstimatorStatistics = NO_STATISTICS

    @property
    def loglik(self) -> Array:
        """The log-likelihood without any penalty; NaN for an estimator that has none."""
        value, penalty = self.solution.value, self.statistics.penalty
        scale = self.weight_scale if self.estimator.has_feature(Feature.LOGLIK) else np.nan
        return (value if penalty is None else value + penalty) * scale

    @property
    def effective_parameter_count(self) -> Array | float:
        """The parameter count of AIC and BIC; NaN where they are not valid."""
        if self.weights == "sampling" or not self.estimator.has_feature(Feature.INFORMATION_CRITERIA):
            return np.nan
        offset = self.statistics.parameter_offset
        return self.layout.free_count + (0 if offset is None else offset)

    @property
    def parameter_count(self) -> Array | int:
        """The number of free parameters, including the identified levels of absorbed effects."""
        absorbed_count = self.statistics.absorbed_count
        return self.layout.free_count + (0 if absorbed_count is None else np.nan_to_num(absorbed_count).astype(int))

    def get_boundary_mask(self) -> Array:
        """Return which named entries lie on the boundary of their constraint or of the support."""
        return find_boundary_entries(self.layout, self.solution)

    @np.errstate(all="ignore")
    def compute_factor(self) -> Array:
        """Return F with FF′ = A⁻¹ on the user's scale. It has a row for each name, which is 0 for a fixed entry."""
        return self.layout.multiply_jacobian(self.solution.x, self.solution.inverse_factor)

    @np.errstate(all="ignore")
    def compute_reported_factor(self) -> Array:
        """Return F, with NaN rows for the entries on a boundary."""
        return compute_entry_factor(self.layout, self.solution)


class CovarianceEstimate(NamedTuple):
    """The covariance FMF′, for the factor F of the estimates or of a function of them."""

    name: str  # "observed", "expected", "opg", "sandwich", "hc1", "cluster" or "hac"
    whitened_covariance: Array  # M; None for the identity
    description: str  # in words, with the small-sample correction
    kind: Cluster | HAC | Callable[..., Cluster | HAC] | None = None  # a batch resolves it for a member on demand

    @property
    def is_robust(self) -> bool:
        return self.name not in ("observed", "expected", "opg")

    @np.errstate(all="ignore")
    def compute_matrix(self, factor: Array) -> Array:
        return compute_covariance_matrix(factor, self.whitened_covariance)

    @np.errstate(all="ignore")
    def compute_errors(self, factor: Array) -> Array:
        return compute_standard_errors(factor, self.whitened_covariance)
