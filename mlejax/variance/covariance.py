"""The covariance estimators. Each gives the covariance in the whitened basis, in which A is the identity."""

from collections.abc import Callable

import numpy as np

from mlejax.core.errors import InputError, warn_user
from mlejax.core.estimators import MAXIMUM_LIKELIHOOD, EstimatorSpec, Feature
from mlejax.core.linalg import compute_inverse_factor, mask_with_identity
from mlejax.core.namespace import get_namespace
from mlejax.core.solution import Solution
from mlejax.core.types import Array
from mlejax.inputs.options import HAC, Cluster, Outcome
from mlejax.problem.build import Problem
from mlejax.problem.cluster_ids import read_cluster_ids
from mlejax.variance.dependence import compute_resolved_covariance, get_cluster_ids, resolve_dependence
from mlejax.variance.estimates import CovarianceEstimate, EstimateArrays
from mlejax.variance.expected import build_expectation

type CovarianceKind = str | Cluster | HAC

DESCRIPTIONS = {
    "observed": "observed information, A⁻¹",
    "expected": "expected information",
    "opg": "outer product of the scores, B⁻¹",
    "sandwich": "sandwich, A⁻¹BA⁻¹, no correction",
    "hc1": "sandwich, A⁻¹BA⁻¹, times n/(n−p)",
}
_CLASSICAL_FEATURES = {"observed": Feature.OBSERVED_COV, "expected": Feature.EXPECTED_COV, "opg": Feature.OPG_COV}


def parse_cov_option(
    kind: CovarianceKind | None,
    sampling: bool,
    is_scalar: bool,
    outcome: Outcome | None,
    estimator: EstimatorSpec = MAXIMUM_LIKELIHOOD,
) -> CovarianceKind:
    """Return `kind`, or the default for None, after checking that it is valid for such a fit."""
    if kind is None:
        kind = "sandwich" if sampling else estimator.default_cov or "observed"
    if not isinstance(kind, Cluster | HAC) and not (isinstance(kind, str) and kind in DESCRIPTIONS):
        raise InputError(
            f"Unknown covariance {kind!r}. Choose one of {', '.join(DESCRIPTIONS)}, mle.Cluster or mle.HAC."
        )
    name = kind if isinstance(kind, str) else type(kind).__name__
    estimator.require_feature(_CLASSICAL_FEATURES.get(name, Feature.SCORES), f"The covariance '{name}'")
    if is_scalar and kind != "observed":
        raise InputError(
            "The likelihood returns a scalar, which has no scores, so it gives only observed-information errors. "
            "Return one value for each observation."
        )
    if sampling and kind in ("observed", "expected", "opg"):
        raise InputError(f"With sampling weights '{kind}' errors are not valid. Use 'sandwich', 'hc1' or mle.Cluster.")
    if kind == "expected" and outcome is None:
        raise InputError("Expected information needs to know the outcome: pass outcome=mle.Outcome(...) to the fit.")
    return kind


def compute_whitened_covariance(kind: str, score_outer_product: Array, nobs: Array, free_count: Array | int) -> Array:
    """Return the whitened covariance of a `kind` that needs only A and B, for a fit or a batch, in NumPy or JAX."""
    if kind == "opg":
        inverse_factor = compute_inverse_factor(score_outer_product)
        return inverse_factor @ inverse_factor.mT
    if kind == "hc1":
        xp = get_namespace(nobs, free_count)
        residual_count = xp.asarray(nobs - free_count, float)
        return score_outer_product * (nobs / xp.where(residual_count > 0, residual_count, np.nan))[..., None, None]
    return score_outer_product if kind == "sandwich" else None


def resolve_problem_dependence(kind: Cluster | HAC, problem: Problem) -> Cluster | HAC:
    """Return `kind` with a cluster code for each contribution of `problem`, or with its number of lags."""
    objective, sampling = problem.objective, problem.weights.sampling
    ids = read_cluster_ids(problem, get_cluster_ids(kind))
    return resolve_dependence(kind, ids, objective.n, objective.weights, sampling)


def _estimate_dependent_covariance(kind: Cluster | HAC, problem: Problem, solution: Solution) -> CovarianceEstimate:
    objective, sampling, kind = problem.objective, problem.weights.sampling, resolve_problem_dependence(kind, problem)
    has_errors = np.isfinite(solution.inverse_factor).all()
    chunks = problem.estimator.iterate_scores(problem, solution) if has_errors else ()
    result = compute_resolved_covariance(kind, chunks, objective.weights, sampling, solution.inverse_factor)
    for message in result.warnings if has_errors else ():
        warn_user(message)
    name = "cluster" if isinstance(kind, Cluster) else "hac"
    return CovarianceEstimate(name, result.whitened_covariance, result.description, kind)


def _estimate_expected_covariance(problem: Problem, solution: Solution, outcome: Outcome) -> CovarianceEstimate:
    inverse_factor = solution.inverse_factor
    if not np.isfinite(inverse_factor).all():
        return CovarianceEstimate("expected", inverse_factor, DESCRIPTIONS["expected"])
    information, method = problem.estimator.compute_expected_information(
        problem, solution, lambda: build_expectation(problem, outcome, solution.x)(solution.x, inverse_factor)
    )
    inverse = compute_inverse_factor(mask_with_identity(information, ~inverse_factor.any(0)))
    return CovarianceEstimate("expected", inverse @ inverse.T, f"{DESCRIPTIONS['expected']}, {method}")


def compute_covariance(
    kind: CovarianceKind | None, estimates: EstimateArrays, get_problem: Callable[[], Problem], outcome: Outcome | None
) -> CovarianceEstimate:
    kind = parse_cov_option(kind, estimates.weights == "sampling", estimates.is_scalar, outcome, estimates.estimator)
    solution = estimates.solution
    if isinstance(kind, Cluster | HAC):
        return _estimate_dependent_covariance(kind, get_problem(), solution)
    with np.errstate(all="ignore"):
        if kind == "expected" and outcome is not None:
            return _estimate_expected_covariance(get_problem(), solution, outcome)
        counts = estimates.statistics.adjust_counts(estimates.nobs, estimates.layout.free_count)
        matrix = compute_whitened_covariance(kind, solution.score_outer_product, *counts)
    return CovarianceEstimate(kind, matrix, DESCRIPTIONS[kind])
