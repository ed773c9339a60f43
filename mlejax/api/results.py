"""The results that users hold. Each wraps one record, and each method is one call into a lower package."""

from __future__ import annotations

__lazy_modules__ = [
    "mlejax.inference.bootstrap",
    "mlejax.inference.confint",
    "mlejax.inference.contour",
    "mlejax.inference.delta",
    "mlejax.inference.derivatives",
    "mlejax.inference.first_stages",
    "mlejax.inference.information_test",
    "mlejax.inference.margins",
    "mlejax.inference.overidentification",
    "mlejax.inference.profile",
    "mlejax.inference.wald_test",
    "mlejax.report.storage",
    "mlejax.report.summary",
    "mlejax.report.tables",
]

import operator
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Literal, overload

import jax

from mlejax.core.errors import FitError
from mlejax.core.jax_compat import apply_default_options
from mlejax.core.types import Data, HostArray, Params
from mlejax.inference.bootstrap import run_bootstrap
from mlejax.inference.confint import compute_intervals, compute_wald_intervals
from mlejax.inference.contour import ContourRecord, compute_contour
from mlejax.inference.delta import apply_delta_method, compute_prediction
from mlejax.inference.derivatives import compute_hessian, compute_scores
from mlejax.inference.first_stages import build_full_start, include_first_stages
from mlejax.inference.information_test import run_information_test
from mlejax.inference.intervals import compute_coverage
from mlejax.inference.margins import compute_margins
from mlejax.inference.overidentification import run_j_test
from mlejax.inference.profile import ProfileRecord, compute_profile
from mlejax.inference.wald_test import run_wald_test
from mlejax.records.batch_record import BatchRecord, StudyRecord
from mlejax.records.device_batch import DeviceBatch
from mlejax.records.fit_record import FitRecord, IterationHistory, LocalMaximum, replace_covariance
from mlejax.report.storage import save_record
from mlejax.report.summary import build_study_summary, build_summary
from mlejax.report.tables import build_batch_frame, build_frame, format_latex

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from numpy.typing import ArrayLike

    from mlejax.inference.results import Test
    from mlejax.inference.wald_test import Restriction
    from mlejax.inputs.options import HAC, Cluster
    from mlejax.records.estimate import Estimate
    from mlejax.report.grid import Table


type Scale = Literal["log", "logit"] | None


@contextmanager
def _wrap_fit_errors() -> Iterator[None]:
    """Give a `FitError` from a lower package a `Fit` in place of its record."""
    try:
        yield
    except FitError as error:
        error.fit = Fit(error.fit)
        raise


@apply_default_options
@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """An estimate with its status and covariance, from `mle.fit`. It is immutable, and its values are NumPy arrays.

    A is the negative Hessian of the log-likelihood, B the sum of the scores' outer products, and V is `cov`. A copy
    holds the likelihood and the data too. A loaded or unpickled fit does not, and a method that needs them raises
    `InputError`, as it does if the data have been changed in place.
    """

    _record: FitRecord

    @property
    def params(self) -> Params:
        """The estimates, shaped like `start`."""
        return self._record.params

    @property
    def se(self) -> Params:
        """The standard errors under the current covariance, shaped like `start`."""
        return self._record.se

    @property
    def start(self) -> Params:
        """A `start` at the estimates, with the same names, constraints and fixed entries.

        An estimate that rounding has put on an open boundary, such as 1 for `interval(v, 0, 1)`, is moved just inside.
        """
        return build_full_start(self._record)

    @property
    def effects(self) -> dict[str, Estimate]:
        """For each `random` or `absorbed` leaf, its values at the estimate; empty without such leaves.

        Random effects are conditional modes, with standard deviations from the inverse Hessian in all of them.
        Absorbed effects have the classical errors of dummy variables, or NaN where redundancy leaves them arbitrary.
        """
        return dict(self._record.effect_estimates)

    @property
    def dropped_groups(self) -> dict[str, HostArray]:
        """For each `absorbed` leaf, the levels that were dropped because their effect is infinite."""
        return self._record.dropped_groups

    @property
    def names(self) -> list[str]:
        """The name of each entry, in the order of `cov`."""
        return self._record.names

    @property
    def cov(self) -> HostArray:
        """The covariance of the estimates, with a row for every entry of every leaf."""
        return self._record.cov

    @property
    def cov_type(self) -> str:
        """The name of the current covariance."""
        return self._record.cov_type

    @property
    def loglik(self) -> float:
        """The log-likelihood at the estimate."""
        return self._record.loglik

    @property
    def nobs(self) -> float:
        """The number of contributions, or the sum of the frequency weights."""
        return self._record.nobs

    @property
    def nparams(self) -> int:
        """The number of free parameters."""
        return self._record.nparams

    @property
    def aic(self) -> float:
        """2p − 2 loglik; NaN with sampling weights."""
        return self._record.aic

    @property
    def bic(self) -> float:
        """p log(nobs) − 2 loglik; NaN with sampling weights or a scalar likelihood."""
        return self._record.bic

    @property
    def status(self) -> str:
        """One of "converged", "boundary", "nonsmooth", "diverged", "not_identified" or "not_converged"."""
        return self._record.status

    @property
    def message(self) -> str:
        """The evidence for the status, the parameters involved and the remedy."""
        return self._record.message

    @property
    def steps(self) -> int:
        """The number of steps that the optimiser tried."""
        return self._record.steps

    @property
    def concave(self) -> bool:
        """Whether the log-likelihood was concave at every point where its Hessian was taken."""
        return self._record.concave

    @property
    def maxima(self) -> tuple[LocalMaximum, ...]:
        """The distinct verified maxima that the starts reached, best first."""
        return self._record.maxima

    @property
    def history(self) -> IterationHistory:
        """The `loglik` and the `distance` to the maximum at each step over the whole data."""
        return self._record.history

    @property
    def scores(self) -> HostArray:
        """The unweighted score of each contribution that was not dropped, with a column for each name."""
        return compute_scores(self._record)

    @property
    def hessian(self) -> HostArray:
        """The Hessian of the log-likelihood on the user's scale, within the constraints."""
        return compute_hessian(self._record)

    def with_cov(self, kind: str | Cluster | HAC) -> Fit:
        """Return the same fit under another covariance, without fitting again.

        Args:
            kind: "observed" (A⁻¹), "expected", "opg" (B⁻¹), "sandwich" (A⁻¹BA⁻¹), "hc1", a `Cluster` or a `HAC`.

        Raises:
            InputError: `kind` is unknown or not valid for this fit, or its cluster ids or lags cannot be used.
        """
        return Fit(replace_covariance(self._record, kind))

    def confint(
        self, level: float = 0.95, method: Literal["wald", "profile", "bootstrap"] = "wald"
    ) -> dict[str, tuple[float, float]]:
        """Return a confidence interval for each name.

        Args:
            level: The confidence level.
            method: "wald" is the estimate ± z standard errors, formed on the log or logit scale for an entry with an
                open range. "profile" gives the endpoints of `profile`. "bootstrap" gives percentiles of `bootstrap()`.

        Returns:
            A dict from each name to `(low, high)`.

        Raises:
            InputError: A bootstrap interval is not valid: the estimate is on a boundary, or failed replicates could
                move an endpoint. See also `profile` and `bootstrap`.
        """
        with _wrap_fit_errors():
            return compute_intervals(self._record, level, method)

    def delta(self, f: Callable[[Params], object], *, scale: Scale = None) -> Estimate:
        """Estimate a function of the parameters, with the covariance JVJ′ for its Jacobian J.

        Args:
            f: A JAX function `f(params)` that returns a number, an array, or a dict of those whose keys name the
                entries. A reported name is also a key of `params`, as in `p["beta[age]"]`.
            scale: "log" or "logit" forms the interval and the z test on that scale.

        Returns:
            The value and its errors, on the scale of `f`. An entry that depends on a parameter on a boundary has a NaN
            error.

        Raises:
            InputError: `f` cannot be traced, uses an index out of range, or has a value outside the range of `scale`.
        """
        return apply_delta_method(include_first_stages(self._record), f, scale)

    def predict(self, f: Callable[[Params, Data], object], data: Data = None, *, scale: Scale = None) -> Estimate:
        """Estimate a function of the parameters for each row of the data, in O(np) memory.

        The errors are those of the delta method, so `confint()` is a pointwise confidence band for the function, not
        a prediction interval for new outcomes.

        Args:
            f: A JAX function `f(params, data)` that returns an array with an entry for each row, or a dict of those.
            data: New data in any form that `mle.fit` takes, such as `design.transform(table)`. By default, the
                fitted data.
            scale: "log" or "logit" forms the band on that scale, so that it stays positive or inside (0, 1).

        Returns:
            The predictions and their errors. An entry that depends on a missing value is NaN.

        Raises:
            InputError: As for `delta`, or a column that `f` reads is absent or cannot be used.
        """
        return compute_prediction(include_first_stages(self._record), f, data, scale)

    def margins(
        self,
        predict: Callable[[Params, Data], ArrayLike],
        variable: str,
        at: Literal["each", "mean"] = "each",
        contrast: tuple[object, object] | None = None,
        *,
        kind: Literal["slope", "elasticity"] = "slope",
        alternative: str | ArrayLike | None = None,
    ) -> Estimate:
        """Estimate the average effect of a variable on a prediction, under the fit's weights, by the delta method.

        Args:
            predict: A JAX function `predict(params, data)` that returns shape (n,), or (n, k) for k predictions.
            variable: A variable of the formula behind the data, which changes every term that uses it; a column; or
                one entry on a column's last axis, as in "x[2]", "x[price]" or "price" for a label of `mle.coefs`.
            at: "each" averages the effect over the rows, and "mean" takes it at the variables' means.
            contrast: `(a, b)` for the change in the prediction from the value or level a to b, instead of the slope.
            kind: "slope", or "elasticity" for d log(prediction) / d log(variable).
            alternative: For long choice data, the column that labels each row's alternative. Without it, the effect on
                choice probabilities is that of each row's variable on the row's own probability.

        Returns:
            One effect for each prediction of a row. If the variable has a value for each alternative, entry [j, k] is
            the effect of its value for alternative k on prediction j, with any labels in sorted order.

        Raises:
            InputError: `predict` does not read `variable` or has the wrong shape, or a category would need a slope or
                a mean.
        """
        return compute_margins(include_first_stages(self._record), predict, variable, at, contrast, kind, alternative)

    def profile(self, target: str | Callable[[Params], object], level: float = 0.95) -> Profile:
        """Return the profile-likelihood interval: the values that a likelihood-ratio test does not reject.

        Its endpoints are where the log-likelihood, maximised with `target` held constant, is χ²₁(level)/2 below the
        maximum. Under a robust covariance that decrease is multiplied by the robust over the classical variance.

        Args:
            target: The name of an entry, or a JAX function `f(params)` that returns one number.
            level: The confidence level.

        Raises:
            InputError: `target` is not valid, or the fit has failed, has sampling weights, or lies on the boundary of
                the support.
            FitError: The search found a higher log-likelihood. The error's `fit` is the maximum near that point.
        """
        with _wrap_fit_errors():
            return Profile(compute_profile(self._record, target, level))

    def contour(
        self, name_a: str | Callable[[Params], object], name_b: str | Callable[[Params], object], level: float = 0.95
    ) -> Contour:
        """Return the boundary of the joint profile-likelihood confidence region of two parameters.

        On it the log-likelihood, maximised with both held constant, is χ²₂(level)/2 below the maximum. Under a robust
        covariance the quantile is that of the likelihood ratio's weighted chi-squared distribution.

        Args:
            name_a: The name of an entry, or a JAX function `f(params)` that returns one number.
            name_b: The same, for the second axis.
            level: The confidence level.

        Raises:
            InputError: As for `profile`, or a target is fixed or determines the other, or the region is unbounded.
            FitError: The search found a higher log-likelihood. The error's `fit` is the maximum near that point.
        """
        with _wrap_fit_errors():
            record = compute_contour(self._record, name_a, name_b, level)
        return Contour(*record)

    def wald_test(self, restriction: Restriction) -> Test:
        """Test restrictions r(params) = 0 by the statistic r′(JVJ′)⁻¹r, for the Jacobian J of r.

        Args:
            restriction: A JAX function `r(params)`, or a dict from names of entries or leaves to their null values.

        Returns:
            A chi-squared test with one degree of freedom for each restriction.

        Raises:
            InputError: A name is unknown, a restriction is redundant or involves a parameter on a boundary, or the fit
                has no standard errors.
        """
        return run_wald_test(include_first_stages(self._record), restriction)

    def information_test(self) -> Test:
        """Test that A = B, as holds when the model is right (White, 1982).

        Returns:
            With `Outcome(simulate=...)`, a parametric bootstrap test of the eigenvalues of A⁻¹B; otherwise a z test of
            tr(A⁻¹B) = p. A rejection means that classical standard errors are not valid.

        Raises:
            InputError: The fit has sampling weights, a scalar likelihood, too few rows, or no smooth maximum.
        """
        return run_information_test(self._record)

    def j_test(self) -> Test:
        """Test the over-identifying restrictions of a GMM fit: n·g′Wg is chi-squared on q − p degrees of freedom.

        Returns:
            Hansen's J test, with g the mean of the moments at the estimate and W the last weight.

        Raises:
            InputError: The fit is not from `fit_gmm`, has no more moments than parameters, is not "converged", or has
                a weight that is not efficient under its covariance.
        """
        return run_j_test(self._record)

    def bootstrap(
        self,
        reps: int = 999,
        seed: int = 0,
        kind: Literal["rows", "parametric"] | Cluster | None = None,
        progress: bool | None = None,
    ) -> Fits:
        """Fit the model to resampled or simulated data.

        Args:
            reps: The number of replicates.
            seed: Equal seeds give equal results.
            kind: "rows" or a `Cluster` resamples those units with replacement. "parametric" draws the outcome with
                the fit's `Outcome(simulate=...)`. By default, the fit's clusters if its covariance is clustered, and
                otherwise its rows.
            progress: Whether to show a progress bar; by default, after two seconds in a terminal or a notebook.

        Returns:
            A member for each replicate, whose standard errors follow the fit's clusters and weights.

        Raises:
            InputError: The fit has no estimate or a scalar likelihood, or `kind` is left out for a fit with HAC or
                two-way clustered errors, which has no independent units.
        """
        return Fits(run_bootstrap(self._record, reps, seed, kind, progress))

    def summary(self, level: float = 0.95) -> Table:
        """Return a table of the estimates, with classical and sandwich errors side by side.

        Args:
            level: The confidence level of the Wald intervals.

        Returns:
            A table that prints as text, shows as HTML in a notebook, and has `to_latex()`.
        """
        return build_summary(self._record, level)

    def to_frame(self, level: float = 0.95) -> pd.DataFrame:
        """Return a pandas table with a row for each name.

        Args:
            level: The confidence level of the Wald intervals.

        Returns:
            The columns `term`, `estimate`, `std_error`, `statistic`, `p_value`, `conf_low` and `conf_high`.
        """
        return build_frame(self._record, level)

    def to_latex(self) -> str:
        """Return a LaTeX `tabular` of the estimates."""
        return format_latex(self._record)

    def plot(
        self,
        kind: Literal["coefficients", "loglik", "convergence"] = "coefficients",
        names: str | Iterable[str] | None = None,
        level: float = 0.95,
        ax: Axes | None = None,
    ) -> Axes:
        """Draw the fit with matplotlib.

        Args:
            kind: "coefficients" for the estimates with Wald intervals, "loglik" for the log-likelihood in one or two
                entries with the others held constant, "convergence" for the optimiser's steps, or "effects" for the
                random or absorbed effects with their intervals.
            names: The entries or leaves to draw; by default, all that are not fixed.
            level: The confidence level of the intervals.
            ax: The axes to draw on; by default, those of a new figure.

        Raises:
            InputError: `kind` or a name is unknown, or "loglik" is requested for more than two entries.
        """
        from mlejax.report.plots import plot_fit  # matplotlib is optional

        return plot_fit(self._record, kind, names, level, ax)

    def save(self, path: str | os.PathLike) -> None:
        """Write the result for `mle.load`. The file holds no code and no rows of data.

        Args:
            path: The file to write, atomically. No suffix is added.
        """
        save_record(self._record, path)

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    def __repr__(self) -> str:
        return repr(self._record)


@apply_default_options
@dataclass(frozen=True, eq=False, repr=False)
class Fits:
    """Many fits of one likelihood, from `mle.fit_many` or `Fit.bootstrap`.

    Every array has a leading member axis, and a failed member's values are NaN. `fits[i]` is a `Fit`; with a slice, a
    Boolean mask or an array of indices, `fits[index]` is a `Fits`.
    """

    _stored: BatchRecord  # an accelerator's results stay there until more than the estimates and errors is read

    @cached_property
    def _record(self) -> BatchRecord:
        return self._stored.fetch_to_host()

    @cached_property
    def _entries(self) -> BatchRecord | DeviceBatch:
        return DeviceBatch(self._stored) if isinstance(self._stored.estimates.solution.x, jax.Array) else self._stored

    def __reduce__(self) -> tuple:
        return Fits, (self._record,)

    @property
    def params(self) -> Params:
        """The estimates, shaped like `start`."""
        return self._entries.params

    @property
    def se(self) -> Params:
        """The standard errors, shaped like `start`."""
        return self._entries.se

    @property
    def cov(self) -> HostArray:
        """Each member's covariance, in the order of `names`."""
        return self._record.cov

    @property
    def names(self) -> list[str]:
        """The name of each entry."""
        return self._stored.names

    @property
    def labels(self) -> Sequence:
        """Each member's label, or its index."""
        return self._stored.labels

    @property
    def status(self) -> HostArray:
        """Each member's status; "invalid" where `fit` would have raised an `InputError`."""
        return self._stored.status

    @property
    def succeeded(self) -> HostArray:
        """Which members have estimates."""
        return self._stored.succeeded

    @property
    def loglik(self) -> HostArray:
        """Each member's log-likelihood. That of a "diverged" member is its supremum, if that is finite."""
        return self._record.loglik

    @property
    def nobs(self) -> HostArray:
        """Each member's number of contributions, or sum of frequency weights."""
        return self._record.nobs

    def __len__(self) -> int:
        return len(self._stored)

    @overload
    def __getitem__(self, index: int) -> Fit: ...  # type: ignore[overload-overlap]

    @overload
    def __getitem__(self, index: slice | ArrayLike) -> Fits: ...

    def __getitem__(self, index: int | slice | ArrayLike) -> Fit | Fits:
        try:
            member_index = operator.index(index)  # type: ignore[arg-type]
        except TypeError:
            return Fits(self._record.select_members(index))
        return Fit(self._record[member_index])

    def __iter__(self) -> Iterator[Fit]:
        return map(Fit, self._record)

    def get(self, label: Hashable) -> Fit:
        """Return the member with this label.

        Args:
            label: One of `labels`; a tuple where there were several `by` columns.

        Raises:
            InputError: No member has the label.
        """
        return Fit(self._record.get(label))

    def confint(self, level: float = 0.95) -> dict[str, tuple[HostArray, HostArray]]:
        """Return each member's Wald intervals, formed as in `Fit.confint`.

        Args:
            level: The confidence level.

        Returns:
            A dict from each name to `(low, high)`, two arrays with an entry for each member.
        """
        return compute_wald_intervals(self._record, level)

    def delta(self, f: Callable[[Params], object], *, scale: Scale = None) -> Estimate:
        """Apply `Fit.delta` to all members at once.

        Args:
            f: A JAX function of one member's `params`.
            scale: "log" or "logit" forms the intervals and the z tests on that scale.

        Returns:
            An `Estimate` with a leading member axis. A member whose value is outside the range of `scale` has a NaN
            interval.

        Raises:
            InputError: `f` cannot be traced, or uses an index out of range.
        """
        return apply_delta_method(self._record, f, scale)

    def wald_test(self, restriction: Restriction) -> Test:
        """Apply `Fit.wald_test` to all members at once.

        Args:
            restriction: A JAX function of one member's `params`, or a dict from names to their null values.

        Returns:
            A `Test` with a statistic and a p-value for each member. They are NaN where the member has failed or the
            restriction involves a parameter on a boundary.

        Raises:
            InputError: A name is unknown, or a restriction is redundant in every member.
        """
        return run_wald_test(self._record, restriction)

    def to_frame(self, level: float = 0.95) -> pd.DataFrame:
        """Return a pandas table with a row for each member and name.

        Args:
            level: The confidence level of the Wald intervals.

        Returns:
            The columns `label` and `status`, and those of `Fit.to_frame`.
        """
        return build_batch_frame(self._record, level)

    def save(self, path: str | os.PathLike) -> None:
        """Write the results to `path`, as `Fit.save` does."""
        save_record(self._record, path)

    def __repr__(self) -> str:
        return repr(self._record)


@apply_default_options
@dataclass(frozen=True, eq=False, repr=False)
class Study:
    """A Monte Carlo study. Each figure is shaped like `start`, and is taken over the replicates that have it."""

    _record: StudyRecord

    @property
    def fits(self) -> Fits:
        """The fit to each simulated data set."""
        return Fits(self._record.fits)

    @property
    def truth(self) -> Params:
        """The true values."""
        return self._record.truth

    @property
    def bias(self) -> Params:
        """The mean estimate less the truth."""
        return self._record.bias

    @property
    def sd(self) -> Params:
        """The standard deviation of the estimates."""
        return self._record.sd

    @property
    def mean_se(self) -> Params:
        """The mean standard error."""
        return self._record.mean_se

    @property
    def coverage(self) -> Params:
        """The fraction of 95% Wald intervals, formed as in `Fit.confint`, that contain the truth."""
        return compute_coverage(self._record)

    def summary(self) -> Table:
        """Return a table of the figures, with the count of each status."""
        return build_study_summary(self._record)

    def plot(self) -> Figure:
        """Draw each estimate's distribution against its normal limit, in a new matplotlib figure."""
        from mlejax.report.plots import plot_study  # matplotlib is optional

        return plot_study(self._record)

    def __repr__(self) -> str:
        return repr(self._record)


@apply_default_options
@dataclass(frozen=True, eq=False, repr=False)
class Profile:
    """A profile-likelihood interval. The curve, `values` and `loglik`, is computed when it is first read."""

    _record: ProfileRecord

    @property
    def name(self) -> str:
        """The name of the target."""
        return self._record.name

    @property
    def estimate(self) -> float:
        """The target's value at the maximum."""
        return self._record.estimate

    @property
    def low(self) -> float:
        """The lower endpoint."""
        return self._record.low

    @property
    def high(self) -> float:
        """The upper endpoint."""
        return self._record.high

    @property
    def level(self) -> float:
        """The confidence level."""
        return self._record.level

    @property
    def cutoff(self) -> float:
        """The log-likelihood at which the curve crosses an endpoint."""
        return self._record.cutoff

    @property
    def values(self) -> HostArray:
        """Increasing values of the target, from a little below `low` to a little above `high`."""
        with _wrap_fit_errors():
            return self._record.values

    @property
    def loglik(self) -> HostArray:
        """The highest log-likelihood at each of `values`."""
        with _wrap_fit_errors():
            return self._record.loglik

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the curve with its cutoff and interval, on `ax` or in a new matplotlib figure."""
        from mlejax.report.plots import plot_profile  # matplotlib is optional

        with _wrap_fit_errors():
            return plot_profile(self._record, ax)

    def __repr__(self) -> str:
        return repr(self._record).replace("ProfileRecord", "Profile", 1)


@apply_default_options
@dataclass(frozen=True, eq=False, repr=False)
class Contour:
    """The boundary of a profile-likelihood confidence region for two parameters.

    Attributes:
        names: The names of the two parameters.
        estimate: Their values at the maximum.
        points: The vertices, of shape (m, 2), counterclockwise. The last is joined to the first. The profile
            log-likelihood at a vertex is `cutoff`, or higher where a constraint or a jump bounds the region.
        level: The confidence level.
        cutoff: The log-likelihood that defines the region.
    """

    names: tuple[str, str]
    estimate: HostArray
    points: HostArray
    level: float
    cutoff: float

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the region and the estimate, on `ax` or in a new matplotlib figure."""
        from mlejax.report.plots import plot_contour  # matplotlib is optional

        return plot_contour(ContourRecord(self.names, self.estimate, self.points, self.level, self.cutoff), ax)

    def __repr__(self) -> str:
        return f"<Contour of {' and '.join(self.names)} at level {self.level}: {len(self.points)} points>"


@overload
def get_record(result: Fit) -> FitRecord: ...
@overload
def get_record(result: Fits) -> BatchRecord: ...
def get_record(result: Fit | Fits) -> FitRecord | BatchRecord:
    """Return the record behind a result. Any other object is returned as it is, for the callee to reject."""
    return result._record if isinstance(result, Fit | Fits) else result
