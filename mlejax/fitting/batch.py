"""From the arguments of `fit_many` to the record of its results."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from mlejax.core.errors import InputError
from mlejax.core.solution import Solution, TerminationReason
from mlejax.core.tree import map_arrays
from mlejax.core.types import Data, DerivativeRequest, Loglik, Params
from mlejax.fitting.batch_arrays import BatchArrays
from mlejax.fitting.batch_call import BatchCall, FitOptions, read_batch_call
from mlejax.fitting.batch_jobs import iterate_jobs
from mlejax.fitting.progress import Progress
from mlejax.fitting.scheduler import run_jobs
from mlejax.inputs.layout import ParameterLayout
from mlejax.inputs.options import HAC, Cluster
from mlejax.problem.build import Problem
from mlejax.problem.model_fingerprint import ModelFingerprint, compute_batch_fingerprint
from mlejax.records.batch_record import BatchRecord
from mlejax.variance.covariance import DESCRIPTIONS, compute_whitened_covariance
from mlejax.variance.dependence import resolve_dependence
from mlejax.variance.estimates import CovarianceEstimate, EstimateArrays

_DEPENDENT_DESCRIPTIONS = {
    "cluster": "cluster-robust, times G/(G−1) with the member's own G",
    "hac": "HAC with Bartlett weights, no prewhitening, no correction",
}
_VALUE_RTOL, _VALUE_ATOL = 1e-9, 1e-4  # a larger difference in the log-likelihood shows another problem


def check_unchanged_problem(problem: Problem, solution: Solution) -> Problem:
    """Return `problem`, which has been traced again, provided that it still has the value of `solution`."""
    weights = problem.objective.weights
    with np.errstate(all="ignore"):
        if problem.estimator.spec.kinds:
            value = problem.criterion.evaluate(solution.x[None], DerivativeRequest.VALUE).value[0]
        else:  # this kernel has no derivatives, so it compiles much faster
            values = problem.objective.compute_contributions(solution.x)
            value = values.sum() if weights is None else values[weights > 0] @ weights[weights > 0]
    if solution.has_estimate and not np.isclose(value, solution.value, _VALUE_RTOL, _VALUE_ATOL):
        raise InputError("The likelihood, its closure or its data have changed since the fit. Fit again.")
    return problem


def _restore_member_problem(call: BatchCall, solutions: Solution, position: int) -> Problem:
    """Return a member's problem for further inference, or raise the error that makes it invalid."""
    solution = map_arrays(lambda field: np.asarray(field)[position], solutions)
    call.members.check_unchanged(position)
    with np.errstate(all="ignore"):
        problem, x = call.read_member_problem(position)
        if solution.reason == TerminationReason.INVALID:
            raise problem.estimator.make_start_error(problem, x)
    return check_unchanged_problem(problem, solution)


def _compute_fingerprint(call: BatchCall, solutions: Solution) -> ModelFingerprint:
    position = int(np.argmax(solutions.reason != TerminationReason.INVALID))
    problem = _restore_member_problem(call, solutions, position)
    return compute_batch_fingerprint(call.members, call.spec.weight, problem)


def _resolve_member_dependence(call: BatchCall, solutions: Solution, position: int) -> Cluster | HAC:
    problem = _restore_member_problem(call, solutions, position)
    data, ids = problem.objective, call.get_cluster_columns(problem)
    return resolve_dependence(call.get_dependence(), ids, data.n, data.weights, data.has_sampling_weights)


def _build_estimates(call: BatchCall, arrays: BatchArrays) -> EstimateArrays:
    spec, (solution, nobs, dropped, weight_scale) = call.spec, arrays[:4]
    layout = spec.layout if arrays.constants is None else replace(spec.layout, constants=arrays.constants)
    weights = "sampling" if spec.sampling else "frequency" if spec.weight else "none"
    is_scalar = (
        np.isnan(nobs).any() and (np.asarray(solution.reason)[np.isnan(nobs)] != TerminationReason.INVALID).any()
    )
    fields = nobs, dropped, weight_scale, weights, bool(is_scalar), call.method
    return EstimateArrays(layout, solution, *fields, call.estimator, arrays.statistics)


def _build_covariance(call: BatchCall, arrays: BatchArrays, layout: ParameterLayout) -> CovarianceEstimate:
    kind, matrix = call.options.cov, arrays.whitened_covariance
    if not isinstance(kind, str):
        name = "cluster" if call.spec.ids else "hac"
        resolve = partial(_resolve_member_dependence, call, arrays.solution)
        return CovarianceEstimate(name, matrix, _DEPENDENT_DESCRIPTIONS[name], resolve)
    if not call.needs_scores:
        counts = arrays.statistics.adjust_counts(arrays.nobs, layout.free_count)
        matrix = compute_whitened_covariance(kind, arrays.solution.score_outer_product, *counts)
    return CovarianceEstimate(kind, matrix, DESCRIPTIONS[kind])


def fit_batch(
    loglik: Loglik, start: Params, data: Data, by: Data, shared: Mapping | None, options: FitOptions, progress: Progress
) -> tuple[BatchRecord, frozenset[str]]:
    """Return the fits, and the warnings about their covariances, which the caller issues."""
    with np.errstate(all="ignore"):
        call = read_batch_call(loglik, start, data, by, shared, options)
        labels = call.members.labels
        progress.set_total(len(labels))
        _, arrays, error_messages, notes = run_jobs(
            iterate_jobs(call), len(labels), progress, parallel=not call.estimator.has_effects
        )
        call.members.freeze()
        estimates, source = _build_estimates(call, arrays), partial(_restore_member_problem, call, arrays.solution)
        covariance = _build_covariance(call, arrays, estimates.layout)
        fits = BatchRecord(estimates, covariance, labels, error_messages, source, options.outcome)
        return replace(fits, fingerprint_source=partial(_compute_fingerprint, call, arrays.solution)), notes
