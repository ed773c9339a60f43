"""A fit's scores and Hessian on the user's scale.

Where a leaf has more entries than coordinates, they are those of the likelihood within the constraint: the scores
of a simplex sum to zero, those of a covariance matrix are symmetric, and those of a fixed leaf are zero.
"""

import numpy as np

from mlejax.core.errors import InputError
from mlejax.core.estimators import Feature
from mlejax.core.tree import make_readonly
from mlejax.core.types import HostArray
from mlejax.inputs.layout import ParameterLayout
from mlejax.records.fit_record import FitRecord


def require_scores(is_scalar: bool) -> None:
    if is_scalar:
        raise InputError("The likelihood returns a scalar, which has no scores. Return one value for each observation.")


def _compute_pseudo_inverse(jacobian: HostArray, row_scales: HostArray) -> HostArray:
    """Return the pseudo-inverse of a matrix of full column rank, whose range `row_scales` leave unchanged."""
    jacobian = jacobian / row_scales[:, None]
    scales = abs(jacobian).max(0)
    if not np.isfinite(scaled := jacobian / scales).all():
        return np.full(jacobian.T.shape, np.nan)
    return np.linalg.pinv(scaled, 0) / scales[:, None] / row_scales


def _invert_jacobian(layout: ParameterLayout, x: HostArray, is_free: HostArray) -> HostArray:
    """Return the derivative of the coordinates marked `is_free` with respect to the named entries."""
    jacobian, values = layout.multiply_jacobian(x, np.eye(layout.size)), layout.compute_values(x)
    inverse = np.zeros(jacobian.T.shape)
    for leaf, coordinate_slice, entry_slice in zip(
        layout.leaves, layout.coordinate_slices, layout.entry_slices, strict=True
    ):
        coordinates = np.arange(coordinate_slice.start, coordinate_slice.stop)[is_free[coordinate_slice]]
        if leaf.transform.is_elementwise:
            (entries,) = np.nonzero(np.isin(layout.entry_coordinates, coordinates))
            inverse[coordinates, entries] = 1 / jacobian[entries, coordinates]
        elif len(coordinates):
            inverse[coordinates, entry_slice] = _compute_pseudo_inverse(
                jacobian[entry_slice, coordinates], leaf.transform.compute_entry_scales(values[entry_slice])
            )
    return inverse[is_free]


def compute_scores(fit: FitRecord) -> HostArray:
    estimates = fit.estimates
    require_scores(estimates.is_scalar)
    estimates.estimator.require_feature(Feature.SCORES | Feature.LOGLIK, "fit.scores")
    problem, x = fit.get_problem(), estimates.solution.x
    result, offset = np.empty((problem.objective.n, len(fit.names))), 0
    with np.errstate(all="ignore"):
        inverse = _invert_jacobian(estimates.layout, x, np.ones(len(x), bool))
        is_saturated = ~np.isfinite(inverse)  # at an open boundary the transform's derivative is 0
        inverse[is_saturated] = 0
        for chunk in problem.estimator.iterate_scores(problem, estimates.solution):
            np.matmul(chunk, inverse, out=result[offset : offset + len(chunk)])
            offset += len(chunk)
    result[:, is_saturated.any(0)] = np.nan
    is_dropped = problem.weights.dropped if estimates.statistics.block_count is None else None  # a block is no row
    return make_readonly(result if is_dropped is None else result[~is_dropped])


def compute_hessian(fit: FitRecord) -> HostArray:
    """Return the Hessian from the factor of A⁻¹, without the data. It is NaN for entries with no standard error."""
    estimates = fit.estimates
    estimates.estimator.require_feature(Feature.OBSERVED_COV, "fit.hessian")
    x, inverse_factor = estimates.solution.x, estimates.solution.inverse_factor
    if not np.isfinite(inverse_factor).all():
        return make_readonly(np.full((len(fit.names),) * 2, np.nan))
    is_free = inverse_factor.any(1)
    inverse_factor = inverse_factor[np.ix_(is_free, is_free)]
    scales = np.linalg.norm(inverse_factor, axis=1)[:, None]
    with np.errstate(all="ignore"):
        factor = np.linalg.solve(inverse_factor / scales, _invert_jacobian(estimates.layout, x, is_free) / scales)
        matrix = 0.0 - estimates.weight_scale * (factor.T @ factor)
    is_on_boundary = estimates.get_boundary_mask()
    return make_readonly(np.where(is_on_boundary[:, None] | is_on_boundary, np.nan, matrix))
