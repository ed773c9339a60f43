"""The record behind a `Fit`."""

from __future__ import annotations

__lazy_modules__ = ["mlejax.records.effects_record"]

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mlejax.core.errors import InputError
from mlejax.core.solution import STATUSES, TerminationReason
from mlejax.core.types import HostArray, Params
from mlejax.inputs.options import HAC, Cluster, Outcome
from mlejax.inputs.start import build_start
from mlejax.problem.build import Problem
from mlejax.records.effects_record import EffectsRecord, build_effect_estimates, build_effects_record
from mlejax.records.estimate import Estimate
from mlejax.records.result_record import ResultRecord
from mlejax.variance.covariance import compute_covariance

type _OptionalEffects = EffectsRecord | None  # a dataclass would resolve the name, and so import its module


class LocalMaximum(NamedTuple):
    """A distinct local maximum, and how many starts reached it."""

    params: Params
    loglik: float
    reached: int


class IterationHistory(NamedTuple):
    """The log-likelihood at each step, and the estimated distance to the maximum in standard errors."""

    loglik: HostArray
    distance: HostArray


@dataclass(frozen=True, eq=False, repr=False)
class FitRecord(ResultRecord):
    """One fit. `Fit` documents the attributes that it passes on."""

    message: str
    maxima: tuple[LocalMaximum, ...] = ()
    history: IterationHistory = IterationHistory(np.zeros(0), np.zeros(0))  # noqa: RUF009
    problem_source: Callable[[], Problem] | None = None  # None in a loaded or unpickled record
    outcome: Outcome | None = None
    stored_effects: _OptionalEffects = None

    def get_problem(self) -> Problem:
        """Return the likelihood and the data as they were fitted."""
        if self.problem_source is None:
            raise InputError(
                "This needs the likelihood and the data, which a loaded or unpickled result does not hold. Call "
                "mle.fit again, with fit.start as the start."
            )
        return self.problem_source()

    @cached_property
    def effects(self) -> EffectsRecord | None:
        """The random or absorbed effects. A member of a batch computes them, if it still has its data."""
        if self.stored_effects is None and self.estimates.estimator.has_effects:
            with contextlib.suppress(InputError):
                return build_effects_record(self.get_problem(), self.estimates)
        return self.stored_effects

    def require_effects(self) -> EffectsRecord | None:
        """Return `effects`, or raise the `InputError` that says why those of the model are not available."""
        if self.effects is None and self.estimates.estimator.has_effects:
            self.get_problem()
        return self.effects

    @cached_property
    def effect_estimates(self) -> dict[str, Estimate]:
        return build_effect_estimates(effects, self.estimates) if (effects := self.require_effects()) else {}

    @property
    def dropped_groups(self) -> dict[str, HostArray]:
        return effects.dropped_groups if (effects := self.require_effects()) else {}

    @property
    def start(self) -> Params:
        layout, solution, effects = self.estimates.layout, self.estimates.solution, self.require_effects()
        start = build_start(layout, solution.x, solution.loadings)
        return start if effects is None else effects.extend_start(layout, start)

    @property
    def loglik(self) -> float:
        return float(self.estimates.loglik)

    @property
    def nobs(self) -> float:
        nobs = float(self.estimates.nobs)
        return int(nobs) if nobs.is_integer() else nobs

    @property
    def nparams(self) -> int:
        return int(self.estimates.parameter_count)

    @property
    def aic(self) -> float:
        return float(2 * self.estimates.effective_parameter_count - 2 * self.loglik)

    @property
    def bic(self) -> float:
        return float(self.estimates.effective_parameter_count * np.log(self.nobs) - 2 * self.loglik)

    @property
    def status(self) -> str:
        return str(STATUSES[self.estimates.solution.reason])

    @property
    def steps(self) -> int:
        return int(self.estimates.solution.steps)

    @property
    def concave(self) -> bool:
        return bool(self.estimates.solution.concave)

    def compute_restart(self) -> HostArray:
        """Return the estimate's coordinates, with 0 for those at an open boundary, where the gradient vanishes."""
        solution = self.estimates.solution
        is_open = np.where(solution.loadings < 0, *self.estimates.layout.boundary_masks) & (solution.loadings != 0)
        return np.where(is_open & (solution.reason == TerminationReason.BOUNDARY), 0.0, solution.x)

    def __reduce__(self) -> tuple:
        fields = self.message, self.maxima, self.history, None, None, self.effects
        return FitRecord, (self.estimates, self.covariance._replace(kind=None), *fields)

    def __repr__(self) -> str:
        return f"<Fit {self.status}: {self.nparams} parameters, loglik {self.loglik:.6g}>"


def get_dependence(fit: FitRecord) -> Cluster | HAC | None:
    """Return the resolved `Cluster` or `HAC` of `fit.covariance`, or None if that assumes independent rows."""
    if fit.cov_type in ("cluster", "hac") and fit.covariance.kind is None:
        fit.get_problem()  # raises the error for a loaded fit
    return kind() if callable(kind := fit.covariance.kind) else kind


def replace_covariance(fit: FitRecord, kind: str | Cluster | HAC) -> FitRecord:
    """Return `fit` under the covariance `kind`. A GMM weight is not efficient under another form of dependence."""
    estimates, covariance = fit.estimates, compute_covariance(kind, fit.estimates, fit.get_problem, fit.outcome)
    is_dependent = not {"cluster", "hac"}.isdisjoint([fit.cov_type, covariance.name])
    matrices = covariance.whitened_covariance, fit.covariance.whitened_covariance
    if estimates.statistics.j_statistic is not None and is_dependent and not np.allclose(*matrices):
        estimates = estimates._replace(statistics=estimates.statistics._replace(j_statistic=np.nan))
    return replace(fit, estimates=estimates, covariance=covariance)
