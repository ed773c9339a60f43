"""The arrays of a batch's results that have a member axis, and the joining of batches."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mlejax.core.estimators import NO_STATISTICS, EstimatorStatistics
from mlejax.core.solution import Solution, TerminationReason
from mlejax.core.tree import concatenate_members, map_arrays
from mlejax.core.types import NOT_COMPUTED, Array
from mlejax.inputs.layout import ParameterLayout
from mlejax.inputs.options import HAC, Cluster
from mlejax.records.batch_record import BatchRecord
from mlejax.records.fit_record import FitRecord, get_dependence


class BatchArrays(NamedTuple):
    """The results of some members."""

    solution: Solution
    nobs: Array
    dropped: Array
    weight_scale: Array
    whitened_covariance: Array = NOT_COMPUTED  # where it does not follow from A and B
    constants: tuple | None = None  # the layout's, where they differ between members
    statistics: EstimatorStatistics = NO_STATISTICS


def make_invalid_solution(member_count: int, size: int) -> Solution:
    """Return the solution of invalid members, with `size` coordinates."""
    return Solution(
        x=np.full((member_count, size), np.nan),
        value=np.full(member_count, np.nan),
        inverse_factor=np.full((member_count, size, size), np.nan),
        score_outer_product=np.full((member_count, size, size), np.nan),
        reason=np.full(member_count, TerminationReason.INVALID),
        loadings=np.zeros((member_count, size)),
        steps=np.zeros(member_count, int),
        concave=np.ones(member_count, bool),
    )


def broadcast_constants(layout: ParameterLayout, member_count: int) -> tuple:
    """Return the constants of `layout`, each with a member axis."""
    return map_arrays(lambda array: np.broadcast_to(array, (member_count, array.shape[-1])), layout.constants)


def _is_sandwich(fits: BatchRecord) -> bool:
    """Return whether the whitened covariance is the solution's own B, which need not be copied."""
    return fits.covariance.whitened_covariance is fits.estimates.solution.score_outer_product


def get_batch_arrays(fits: BatchRecord) -> BatchArrays:
    """Return the arrays of `fits`, on the host."""
    estimates, constants = fits.estimates, broadcast_constants(fits.estimates.layout, len(fits))
    matrix = NOT_COMPUTED if _is_sandwich(fits) else fits.covariance.whitened_covariance
    counts = estimates.nobs, estimates.dropped, estimates.weight_scale
    arrays = BatchArrays(estimates.solution, *counts, matrix, constants, estimates.statistics)
    return map_arrays(np.asarray, arrays)


def rebuild_batch(template: BatchRecord, arrays: BatchArrays, error_messages: dict[int, str]) -> BatchRecord:
    """Return the inverse of `get_batch_arrays`, for other members of the model of `template`."""
    estimates = template.estimates._replace(
        layout=replace(template.estimates.layout, constants=arrays.constants or ()),
        solution=arrays.solution,
        nobs=arrays.nobs,
        dropped=arrays.dropped,
        weight_scale=arrays.weight_scale,
        statistics=arrays.statistics,
    )
    matrix = arrays.solution.score_outer_product if _is_sandwich(template) else arrays.whitened_covariance
    covariance = template.covariance._replace(whitened_covariance=matrix, kind=None)
    return BatchRecord(estimates, covariance, np.arange(len(arrays.nobs)), error_messages, outcome=template.outcome)


def concatenate_batches(batches: list[BatchRecord]) -> BatchRecord:
    """Return one batch with the members of all `batches`, labelled by position and without their data."""
    offsets = np.cumsum([0, *map(len, batches[:-1])]).tolist()
    error_messages = {
        offset + index: message
        for offset, fits in zip(offsets, batches, strict=True)
        for index, message in fits.error_messages.items()
    }
    return rebuild_batch(batches[0], concatenate_members([*map(get_batch_arrays, batches)]), error_messages)


def _get_required_dependence(fit: FitRecord) -> Cluster | HAC:
    kind = get_dependence(fit)
    assert kind is not None
    return kind


def attach_members(fits: BatchRecord, get_member: Callable[[int], FitRecord]) -> BatchRecord:
    """Return `fits`, with further inference on each member drawn from the data of `get_member(position)`."""
    covariance = fits.covariance
    if covariance.name in ("cluster", "hac"):
        covariance = covariance._replace(kind=lambda position: _get_required_dependence(get_member(position)))
    return replace(fits, problem_source=lambda position: get_member(position).get_problem(), covariance=covariance)
