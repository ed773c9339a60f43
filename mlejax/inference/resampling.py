"""Which units the nonparametric bootstrap resamples, and which standard errors a replicate has.

A replicate is a vector of counts: how often each unit is drawn. `bootstrap.py` draws and fits them.
"""

from typing import NamedTuple

import jax
import numpy as np

from mlejax.core.errors import InputError
from mlejax.core.estimators import Feature
from mlejax.core.namespace import get_namespace
from mlejax.core.types import Array, HostArray
from mlejax.inputs.options import HAC, Cluster
from mlejax.problem.build import Problem
from mlejax.problem.cluster_ids import read_cluster_ids
from mlejax.records.fit_record import FitRecord, get_dependence
from mlejax.variance.clusters import compute_cluster_codes
from mlejax.variance.covariance import DESCRIPTIONS
from mlejax.variance.estimates import CovarianceEstimate


class ResamplingPlan(NamedTuple):
    """A replicate makes `draw_count` independent draws among `unit_count` units: rows or clusters."""

    unit_codes: HostArray  # the unit of each row; any valid code for a row of weight zero
    unit_count: int
    draw_count: int
    probabilities: HostArray | None  # of drawing each unit; None if they are equal
    row_weights: HostArray  # the weight of each row when its unit is drawn once
    cov_type: str  # of each replicate: "observed", "sandwich" or "cluster"
    has_sampling_weights: bool

    @property
    def needs_scores(self) -> bool:
        """Whether a replicate's covariance needs `compute_replicate_covariance`, since A and B do not determine it."""
        return self.cov_type == "cluster" or self.has_sampling_weights


def _choose_default_kind(fit: FitRecord) -> str | Cluster:
    dependence = get_dependence(fit)
    if isinstance(dependence, HAC):
        raise InputError(
            "The fit has HAC errors, so its rows are dependent, but the bootstrap resamples independent units. Use "
            "Wald inference, or fit.bootstrap(kind=...) with mle.Cluster(ids of blocks of consecutive rows)."
        )
    return dependence or "rows"


def plan_resampling(fit: FitRecord, problem: Problem, kind: str | Cluster | None) -> ResamplingPlan:
    """Return the plan for `kind`: "rows", a `Cluster`, or None for the independent units of `fit.covariance`."""
    if fit.estimates.is_scalar:
        raise InputError(
            "The likelihood returns a scalar, so it has no contributions to resample. Return one for each observation."
        )
    fit.estimates.estimator.require_feature(Feature.SCORES, "A bootstrap of rows or clusters")
    kind, row_count = kind or _choose_default_kind(fit), problem.objective.n
    weights = np.ones(row_count) if problem.objective.weights is None else problem.objective.weights
    is_counted, sampling = weights > 0, problem.weights.sampling
    cov_type = "sandwich" if fit.covariance.is_robust else "observed"
    if isinstance(kind, Cluster):
        if kind.ids2 is not None:
            raise InputError(
                "The bootstrap cannot resample two-way clusters. Choose one set, as in "
                "fit.bootstrap(kind=mle.Cluster(ids))."
            )
        (ids,) = read_cluster_ids(problem, [kind.ids])
        codes, count = compute_cluster_codes(ids, row_count, is_counted)
        cov_type = "cluster" if fit.cov_type == "cluster" else cov_type
        return ResamplingPlan(codes, count, count, None, weights, cov_type, sampling)
    if problem.weights.kind == "frequency" and problem.objective.weights is not None:  # a row stands for several
        total = weights.sum()
        return ResamplingPlan(
            np.arange(row_count), row_count, round(float(total)), weights / total, 1.0 * is_counted, cov_type, False
        )
    count = int(is_counted.sum())
    return ResamplingPlan(np.maximum(np.cumsum(is_counted) - 1, 0), count, count, None, weights, cov_type, sampling)


def compute_replicate_weights(plan: ResamplingPlan, counts: Array) -> Array:
    """Return the row weights, of shape (..., n), for `counts` of shape (..., unit_count)."""
    return counts.take(plan.unit_codes, -1) * plan.row_weights


def count_observations(plan: ResamplingPlan, counts: Array) -> Array:
    """Return each replicate's `nobs`."""
    row_sizes = 1.0 * (plan.row_weights > 0) if plan.has_sampling_weights else plan.row_weights
    return counts @ np.bincount(plan.unit_codes, row_sizes, plan.unit_count)


def _sum_by_unit(plan: ResamplingPlan, scores: Array) -> Array:
    rows, shape = scores.swapaxes(0, 1), (plan.unit_count, len(scores), scores.shape[-1])
    if get_namespace(scores) is not np:
        return jax.ops.segment_sum(rows, plan.unit_codes, plan.unit_count).swapaxes(0, 1)
    from scipy.sparse import csr_array

    indicators = csr_array((np.ones(len(rows)), (plan.unit_codes, np.arange(len(rows)))), (plan.unit_count, len(rows)))
    return (indicators @ rows.reshape(len(rows), -1)).reshape(shape).swapaxes(0, 1)


def compute_replicate_covariance(plan: ResamplingPlan, counts: Array, scores: Array, inverse_factor: Array) -> Array:
    """Return each replicate's whitened covariance, in NumPy or JAX. A unit drawn m times counts as m independent units.

    It is R′(Σ m S S′)R, where S is the weighted score sum of a unit, times G/(G−1) for clusters.

    Args:
        plan: A plan that `needs_scores`.
        counts: Shape (replicate_count, unit_count).
        scores: The unweighted scores at each replicate's estimate, of shape (replicate_count, n, p).
        inverse_factor: Each replicate's R, of shape (replicate_count, p, p).
    """
    xp, row_counts = get_namespace(counts, scores), counts[:, plan.unit_codes]
    # The score of a row that is not drawn, or of a coordinate on a boundary, need not be finite.
    is_used = (row_counts * plan.row_weights > 0)[:, :, None] & inverse_factor.any(-1)[:, None]
    scores, correction = xp.where(is_used, scores, 0) * plan.row_weights[:, None], 1.0
    if plan.cov_type == "cluster":
        scores, row_counts, correction = _sum_by_unit(plan, scores), counts, plan.unit_count / (plan.unit_count - 1)
    whitened = scores @ inverse_factor
    return correction * ((whitened * row_counts[:, :, None]).mT @ whitened)


def describe_covariance(plan: ResamplingPlan, whitened_covariance: Array) -> CovarianceEstimate:
    description = DESCRIPTIONS.get(plan.cov_type, f"clustered, G = {plan.unit_count}, times G/(G−1)")
    return CovarianceEstimate(plan.cov_type, whitened_covariance, description)
