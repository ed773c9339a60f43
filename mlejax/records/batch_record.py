"""The records behind `Fits` and `Study`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import jax
import numpy as np
from numpy.typing import ArrayLike

from mlejax.core.errors import InputError
from mlejax.core.solution import STATUSES, TerminationReason
from mlejax.core.tree import make_readonly, take_members
from mlejax.core.types import HostArray, MemberIndex, Params
from mlejax.inputs.options import Outcome
from mlejax.problem.build import Problem
from mlejax.problem.model_fingerprint import ModelFingerprint
from mlejax.records.fit_record import FitRecord
from mlejax.records.messages import format_message
from mlejax.records.result_record import MemberFunction, ResultRecord
from mlejax.variance.estimates import CovarianceEstimate, EstimateArrays

_CHUNK_ELEMENT_COUNT = 2**21  # matrix elements processed at a time, which bounds the temporary arrays


def _select_source[Result](
    source: Callable[[int], Result] | None, members: HostArray
) -> Callable[[int], Result] | None:
    """Return `source` as a function of an index into `members`."""
    return source and (lambda index: source(int(members[index])))


@dataclass(frozen=True, eq=False, repr=False)
class BatchRecord(ResultRecord):
    """Many fits of one likelihood. `Fits` documents the attributes that it passes on."""

    labels: Sequence
    error_messages: dict[int, str] = field(default_factory=dict)  # of the invalid members, by index
    problem_source: Callable[[int], Problem] | None = None  # None in a loaded or unpickled record
    outcome: Outcome | None = None

    @property
    def member_labels(self) -> Sequence:
        return self.labels

    def fetch_to_host(self) -> BatchRecord:
        """Return the record with NumPy arrays. Every other method needs those, but `params`, `se` and `status`."""
        solution, matrices = self.estimates.solution, self.covariance.whitened_covariance
        if isinstance(solution.x, np.ndarray):
            return self
        solution, matrices = jax.device_get((solution, matrices))
        covariance = self.covariance._replace(whitened_covariance=matrices)
        return replace(self, estimates=self.estimates._replace(solution=solution), covariance=covariance)

    def _select_arrays(self, members: MemberIndex) -> tuple[EstimateArrays, CovarianceEstimate]:
        fields = {
            name: getattr(self.estimates, name)
            for name in ("solution", "nobs", "dropped", "weight_scale", "statistics")
        }
        estimates = self.estimates._replace(
            layout=self.estimates.layout.select_members(members),
            **{name: take_members(arrays, members) for name, arrays in fields.items()},
        )
        matrices = take_members(self.covariance.whitened_covariance, members)
        return estimates, self.covariance._replace(whitened_covariance=matrices)

    def _select_fingerprint(self, members: MemberIndex) -> ModelFingerprint | None:
        return self.fingerprint and self.fingerprint._replace(hashes=self.fingerprint.hashes[members])

    def map_members(self, function: MemberFunction) -> HostArray:
        """Return the result of `function` as a read-only array, with NaN for the members that have no estimate."""
        chunk_size = max(1, _CHUNK_ELEMENT_COUNT // len(self.names) ** 2)
        chunks = (slice(start, start + chunk_size) for start in range(0, len(self) or 1, chunk_size))
        with np.errstate(all="ignore"):
            result = np.concatenate([function(*self._select_arrays(chunk)) for chunk in chunks])
        result[~self.succeeded] = np.nan
        return make_readonly(result)

    @cached_property
    def status(self) -> HostArray:
        return make_readonly(STATUSES.astype(object)[self.estimates.solution.reason])

    @property
    def succeeded(self) -> HostArray:
        return self.estimates.solution.has_estimate

    @property
    def loglik(self) -> HostArray:
        return make_readonly(np.where(self.has_supremum, self.estimates.loglik, np.nan))

    @property
    def nobs(self) -> HostArray:
        return make_readonly(self.estimates.nobs)

    @property
    def nparams(self) -> HostArray | int:
        return self.estimates.parameter_count

    def __len__(self) -> int:
        return len(self.labels)

    def get_error_message(self, index: int) -> str | None:
        """Return why a member is invalid. The row that makes a start invalid is searched for on first use."""
        is_invalid = self.estimates.solution.reason[index] == TerminationReason.INVALID
        if is_invalid and index not in self.error_messages and self.problem_source:
            try:
                self.problem_source(index)
            except InputError as error:
                self.error_messages[index] = str(error)
        return self.error_messages.get(index)

    def __getitem__(self, index: int) -> FitRecord:
        index = range(len(self))[index]
        estimates, covariance = self._select_arrays(index)
        solution = estimates.solution
        message = self.get_error_message(index) or format_message(estimates.layout, solution, estimates.estimator)
        if not solution.has_estimate:
            value = solution.value if solution.reason == TerminationReason.DIVERGENCE else np.nan
            estimates = estimates._replace(solution=solution._replace(x=solution.x * np.nan, value=value))
        return FitRecord(
            estimates,
            covariance._replace(kind=partial(kind, index) if callable(kind := covariance.kind) else kind),
            message,
            problem_source=self.problem_source and partial(self.problem_source, index),
            outcome=self.outcome,
            fingerprint_source=self.fingerprint_source and partial(self._select_fingerprint, index),
        )

    def __iter__(self) -> Iterator[FitRecord]:
        return map(self.__getitem__, range(len(self)))

    def _parse_selection(self, selection: slice | ArrayLike) -> HostArray:
        """Return the indices of the members that a slice, a Boolean mask or an array of indices selects."""
        indices = np.arange(len(self))
        if isinstance(selection, slice):
            return indices[selection]
        array = np.asarray(selection)
        if array.ndim != 1 or (array.size and array.dtype.kind not in "biu"):
            raise InputError(
                "The index of Fits must be an integer, a slice, a Boolean mask or a vector of integers, not "
                f"{selection!r}. To select by label, use fits.get(label)."
            )
        if array.dtype != bool:
            return indices[array.astype(np.intp)]
        if len(array) != len(self):
            raise InputError(f"The mask has {len(array):,} entries, but there are {len(self):,} members.")
        if hasattr(selection, "iloc") and list(selection.index) not in (list(self.labels), indices.tolist()):
            raise InputError("The index of the mask differs from fits.labels. Use mask.reindex(fits.labels).")
        return indices[array]

    def select_members(self, selection: slice | ArrayLike) -> BatchRecord:
        """Return the batch of the members that a slice, a Boolean mask or an array of indices selects."""
        members = self._parse_selection(selection)
        estimates, covariance = self._select_arrays(members)
        labels = self.labels
        invalid = np.flatnonzero(np.isin(members, list(self.error_messages))).tolist()
        return replace(
            self,
            estimates=estimates,
            covariance=covariance._replace(
                kind=_select_source(kind, members) if callable(kind := covariance.kind) else kind
            ),
            labels=make_readonly(labels[members]) if isinstance(labels, np.ndarray) else [labels[i] for i in members],
            error_messages={index: self.error_messages[members[index]] for index in invalid},
            problem_source=_select_source(self.problem_source, members),
            fingerprint_source=partial(self._select_fingerprint, members),
        )

    @cached_property
    def _indices_by_label(self) -> dict[Hashable, list[int]]:
        indices: dict[Hashable, list[int]] = {}
        for index, label in enumerate(self.labels):
            indices.setdefault(label, []).append(index)
        return indices

    def get(self, label: Hashable) -> FitRecord:
        """Return the member with this label."""
        if len(self) and isinstance(self.labels[0], np.datetime64):  # equal dates of other types have other hashes
            with contextlib.suppress(ValueError):
                label = next(iter(self.labels[self.labels == np.datetime64(label)]), label)  # type: ignore[call-overload]
        if label not in self._indices_by_label:
            raise InputError(f"No group has the label {label!r}. The first are {list(self.labels[:5])}.")
        index, *other_indices = self._indices_by_label[label]
        if other_indices:
            raise InputError(f"Members {index} and {other_indices[0]} both have the label {label!r}. Use fits[index].")
        return self[index]

    def format_status_counts(self) -> str:
        counts = np.bincount(self.estimates.solution.reason, minlength=len(STATUSES))
        totals = {status: counts[status == STATUSES].sum() for status in STATUSES}
        return ", ".join(f"{total:,} {status}" for status, total in totals.items() if total) or "no members"

    def __reduce__(self) -> tuple:
        return BatchRecord, (self.estimates, self.covariance._replace(kind=None), self.labels, self.error_messages)

    def __repr__(self) -> str:
        return f"<Fits: {self.format_status_counts()}>"


@dataclass(frozen=True, eq=False, repr=False)
class StudyRecord:
    """A Monte Carlo study. `Study` documents the attributes that it passes on."""

    fits: BatchRecord
    flat_truth: HostArray

    def average(self, values: HostArray) -> HostArray:
        """Return the mean of `values` over the replicates in which they are not NaN."""
        is_present = ~np.isnan(values)
        with np.errstate(all="ignore"):
            return make_readonly(np.where(is_present, values, 0).sum(0) / is_present.sum(0))

    def unflatten(self, values: HostArray) -> Params:
        return self.fits.estimates.layout.unflatten(values)

    @property
    def truth(self) -> Params:
        return self.unflatten(make_readonly(self.flat_truth))

    @property
    def bias(self) -> Params:
        return self.unflatten(self.average(self.fits.flat_params - self.flat_truth))

    @property
    def sd(self) -> Params:
        deviations, count = self.fits.flat_params - self.average(self.fits.flat_params), self.fits.succeeded.sum()
        norms = np.hypot.reduce(np.nan_to_num(deviations), initial=0)  # a sum of squares could overflow
        return self.unflatten(make_readonly(norms / (np.sqrt(count - 1) if count > 1 else np.nan)))

    @property
    def mean_se(self) -> Params:
        return self.unflatten(self.average(self.fits.flat_se))

    def __repr__(self) -> str:
        return f"<Study: {self.fits.format_status_counts()}>"
