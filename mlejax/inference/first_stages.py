"""A two-step fit together with its earlier stages, for functions that read the `mle.estimated` leaves."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mlejax.core.types import HostArray, Params
from mlejax.fitting.gmm import GmmEstimator
from mlejax.fitting.two_step import FirstStages, TwoStepEstimator, sum_outer_products
from mlejax.records.fit_record import FitRecord, get_dependence
from mlejax.variance.covariance import compute_whitened_covariance
from mlejax.variance.dependence import compute_resolved_covariance


def _find_stages(fit: FitRecord) -> FirstStages | None:
    """Return the earlier stages of a two-step fit that still holds its data."""
    if "two_step" not in fit.estimates.estimator.kinds or fit.problem_source is None:
        return None
    estimator = fit.get_problem().estimator
    return estimator.stages if isinstance(estimator, TwoStepEstimator | GmmEstimator) else None


def build_full_start(fit: FitRecord) -> Params:
    """Return `fit.start` with its `mle.estimated` leaves."""
    stages = _find_stages(fit)
    return fit.start if stages is None else stages.insert_leaves(fit.start, stages.estimated_leaves.values())


def include_first_stages(fit: FitRecord) -> FitRecord:
    """Return a record of the parameters of all stages, with their joint covariance. Its only use is the delta method.

    The earlier stages' entries follow the fit's own coordinates, and each is whitened by its classical error.
    """
    estimates, solution, stages = fit.estimates, fit.estimates.solution, _find_stages(fit)
    if stages is None or not np.isfinite(solution.inverse_factor).all():
        return fit
    problem, size, scales = fit.get_problem(), len(solution.x), np.linalg.norm(stages.compute_factor(), axis=1)
    scales = np.where(scales > 0, scales, 1)
    data, total_size, is_moving = problem.objective, size + len(scales), solution.inverse_factor.any(1)

    def iterate_last_stage_scores() -> Iterator[HostArray]:
        for chunk in problem.estimator.iterate_scores(problem, solution):
            yield np.pad(np.where(is_moving, chunk, 0) @ solution.inverse_factor, [(0, 0), (0, len(scales))])

    chunks = stages.add_influence(problem, iterate_last_stage_scores(), np.eye(total_size)[:, size:] / scales)
    if dependence := get_dependence(fit):
        arguments = data.weights, data.has_sampling_weights, np.eye(total_size)
        matrix = compute_resolved_covariance(dependence, chunks, *arguments).whitened_covariance
    else:
        outer_product = sum_outer_products(chunks, data)
        matrix = compute_whitened_covariance(fit.cov_type, outer_product, estimates.nobs, estimates.layout.free_count)
    inverse_factor = np.diag(np.r_[np.zeros(size), scales])
    inverse_factor[:size, :size] = solution.inverse_factor
    solution = solution._replace(
        x=np.r_[solution.x, stages.values],
        inverse_factor=inverse_factor,
        score_outer_product=matrix,
        loadings=np.pad(solution.loadings, (0, len(scales))),
    )
    estimates = estimates._replace(layout=stages.extend_layout(estimates.layout), solution=solution)
    return replace(fit, estimates=estimates, covariance=fit.covariance._replace(whitened_covariance=matrix))
