"""What the records of one fit and of a batch have in common."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self, SupportsIndex

import numpy as np

from mlejax.core.backend import limit_blas_threads
from mlejax.core.errors import InputError
from mlejax.core.estimators import Feature
from mlejax.core.solution import TerminationReason
from mlejax.core.tree import make_readonly
from mlejax.core.types import HostArray, Params
from mlejax.problem.build import Problem
from mlejax.problem.model_fingerprint import ModelFingerprint, compute_model_fingerprint
from mlejax.variance.estimates import CovarianceEstimate, EstimateArrays

type MemberFunction = Callable[[EstimateArrays, CovarianceEstimate], HostArray]


@dataclass(frozen=True, eq=False, repr=False)
class ResultRecord:
    """Estimates with their covariance. In a batch, every array has a leading member axis."""

    estimates: EstimateArrays
    covariance: CovarianceEstimate
    # A loaded record holds its fingerprint. A batch computes it on first use, and one fit from its problem.
    fingerprint_source: ModelFingerprint | Callable[[], ModelFingerprint | None] | None = field(
        default=None, kw_only=True
    )

    def get_problem(self) -> Problem:
        raise InputError("A batch has a likelihood and data for each member. Select one with fits[index].")

    @property
    def member_labels(self) -> Sequence | None:
        """The label of each member, or None for one fit."""
        return None

    @property
    def has_supremum(self) -> HostArray:
        """Whether the log-likelihood is a maximum, or the finite limit of a divergent path."""
        solution = self.estimates.solution
        return solution.has_estimate | (solution.reason == TerminationReason.DIVERGENCE)

    def map_members(self, function: MemberFunction) -> HostArray:
        """Return the result of `function` as a read-only array."""
        with np.errstate(all="ignore"), limit_blas_threads(self.estimates.layout.size):
            return make_readonly(function(self.estimates, self.covariance))

    @cached_property
    def flat_params(self) -> HostArray:
        return self.map_members(lambda estimates, _: estimates.layout.compute_values(estimates.solution.x))

    @cached_property
    def flat_se(self) -> HostArray:
        return self.map_members(lambda estimates, cov: cov.compute_errors(estimates.compute_reported_factor()))

    @cached_property
    def cov(self) -> HostArray:
        return self.map_members(lambda estimates, cov: cov.compute_matrix(estimates.compute_reported_factor()))

    @property
    def params(self) -> Params:
        return self.estimates.layout.unflatten(self.flat_params)

    @property
    def se(self) -> Params:
        return self.estimates.layout.unflatten(self.flat_se)

    @property
    def names(self) -> list[str]:
        return list(self.estimates.layout.names)

    @property
    def cov_type(self) -> str:
        return self.covariance.name

    @cached_property
    def fingerprint(self) -> ModelFingerprint | None:
        """What `lr_test` compares. It is None if the data or the likelihood are absent, or have changed."""
        source = self.fingerprint_source
        if self.estimates.estimator.has_feature(Feature.LR_TEST):
            with contextlib.suppress(InputError):
                if source is None:
                    return compute_model_fingerprint(self.get_problem())
                return source() if callable(source) else source
        return None

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple:
        return *self.__reduce__()[:2], {"fingerprint_source": self.fingerprint}

    def __deepcopy__(self, memo: dict) -> Self:
        """Return the record itself, which is immutable. The default would pickle it, which drops the data."""
        return self
