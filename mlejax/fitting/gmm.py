"""The generalised method of moments: the sequence of weights, and the covariance of the final estimate.

All matrices are sums over the rows, not means, so the efficient weight is S⁻¹ and the J statistic is g′S⁻¹g.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from mlejax.core.errors import InputError
from mlejax.core.estimators import NO_STATISTICS, EstimatorSpec, EstimatorStatistics
from mlejax.core.linalg import (
    compute_cholesky,
    compute_inverse_factor,
    dot,
    get_diagonal,
    make_generic_values,
    mask_with_identity,
)
from mlejax.core.solution import STATUSES, Solution, TerminationReason
from mlejax.core.types import NOT_COMPUTED, Array, Data, HostArray, Loglik, Objective, Params
from mlejax.fitting.progress import Progress
from mlejax.fitting.single import SearchOptions, SearchResult, search_starts
from mlejax.fitting.two_step import FirstStages, sum_outer_products
from mlejax.inputs.options import HAC, Cluster
from mlejax.objectives.gmm import GmmObjective, MomentFunction, MomentSums
from mlejax.problem.build import Estimator, Problem
from mlejax.problem.user_functions import unwrap_function
from mlejax.solvers.trust_region import MAX_STEPS
from mlejax.variance.covariance import resolve_problem_dependence
from mlejax.variance.dependence import compute_resolved_covariance
from mlejax.variance.jumps import check_jumps, compute_error_steps, remove_errors

_WEIGHT_UPDATE_COUNTS = {"identity": 0, "two_step": 1, "iterated": 500}  # the most updates of the weight
_ITERATION_TOLERANCE = 1e-6  # in standard errors: iterated GMM ends when an update moves the estimate by less
_SINGULAR_EIGENVALUE = 1e-13  # for S scaled to a unit diagonal; a smaller eigenvalue is rounding error
_ROUNDING_LEVEL = 1e-11  # a moment is zero if it is this small relative to the parameters' terms in it
_SYMMETRY_TOLERANCE = 1e-6  # for a weight scaled to a unit diagonal; covers the rounding error of a computed inverse
_MAX_SCALE_ERROR = 100.0  # a run is repeated if the variance of the moments has decreased by a larger factor
_MAX_RESCALINGS = 3
_MIN_JACOBIAN_SHARE = 1e-6  # G′WG relative to the objective's Hessian, below which G has lost its rank
_MIN_LOADING = 1e-3  # a parameter or moment takes part in a singular direction if its component is larger
_PERTURBATION = 0.1  # in root-mean-square units of the moments, for the points that test redundancy

type Weighting = str | HostArray  # a key of `_WEIGHT_UPDATE_COUNTS`, or C for the fixed weight CC′


def _combine_moments(moments: Loglik, params: Params, data: Data) -> jax.Array:
    matrix = moments(params, data)
    shape = getattr(matrix, "shape", None)
    if shape is None or len(shape) != 2 or not shape[1] or 0 < shape[0] < shape[1]:
        actual = f"a {type(matrix).__name__}" if shape is None else f"shape {shape}"
        raise InputError(
            f"moments must return an array of shape (n, q), with a row for each of n >= q observations and a column "
            f"for each moment, not {actual}. Join the moments with jnp.column_stack, and do not average them."
        )
    if jnp.iscomplexobj(matrix):
        raise InputError("moments returns complex numbers. Return their real and imaginary parts as separate columns.")
    return jnp.asarray(matrix, float) @ make_generic_values(shape[1])


def convert_to_likelihood(moments: Loglik) -> Loglik:
    """Return the function that `MomentFunction` expects to have been traced."""
    return partial(_combine_moments, unwrap_function(moments, "moments"))


def parse_weighting(weighting: str | ArrayLike, moment_count: int) -> Weighting:
    """Return the name of a weighting, or the Cholesky factor of a weight matrix."""
    if isinstance(weighting, str) and weighting in _WEIGHT_UPDATE_COUNTS:
        return weighting
    matrix = np.asarray(weighting)
    if matrix.dtype.kind not in "biuf" or matrix.shape != (moment_count, moment_count):
        actual = f"shape {matrix.shape}" if matrix.ndim else repr(weighting)
        raise InputError(
            f"weighting must be 'two_step', 'iterated', 'identity' or a matrix of shape {(moment_count,) * 2}, not "
            f"{actual}."
        )
    scale = np.sqrt(get_diagonal(matrix := matrix.astype(float)))
    if not (abs(matrix - matrix.T) <= _SYMMETRY_TOLERANCE * np.outer(scale, scale)).all() or (
        _decompose(matrix := (matrix + matrix.T) / 2).null_count
    ):
        raise InputError("weighting must be a symmetric positive definite matrix, such as the inverse of Z′Z.")
    return compute_cholesky(matrix)


class _Spectrum(NamedTuple):
    """The eigendecomposition of a matrix that is scaled to a unit diagonal, in increasing order."""

    eigenvalues: HostArray
    eigenvectors: HostArray
    scale: HostArray

    @property
    def null_count(self) -> int:
        return int((self.eigenvalues < _SINGULAR_EIGENVALUE).sum())

    def compute_inverse_factor(self) -> HostArray:
        """Return C such that CC′ is the inverse, with each null eigenvalue replaced by 1."""
        eigenvalues = np.where(self.eigenvalues < _SINGULAR_EIGENVALUE, 1, self.eigenvalues)
        return self.eigenvectors / np.sqrt(eigenvalues) / self.scale[:, None]

    def format_null_columns(self) -> str:
        null_space = self.eigenvectors[:, : self.null_count]
        return ", ".join(map(str, np.flatnonzero(dot(null_space, null_space) > _MIN_LOADING**2)[:12]))


def _decompose(matrix: HostArray) -> _Spectrum:
    scale = np.sqrt(np.where(get_diagonal(matrix) > 0, get_diagonal(matrix), 1))
    eigenvalues, eigenvectors = np.linalg.eigh(np.nan_to_num(matrix / scale / scale[:, None]))
    return _Spectrum(eigenvalues, eigenvectors, scale)


def _remove_rounding(sums: MomentSums, row_count: int) -> HostArray:
    """Return S with zeros for each moment that is zero up to rounding error, such as a definition a − b − c."""
    term_sizes = abs(sums.jacobian) @ abs(sums.x)
    is_nonzero = get_diagonal(sums.outer_product) * row_count > (_ROUNDING_LEVEL * term_sizes) ** 2
    return sums.outer_product * np.outer(is_nonzero, is_nonzero)


@dataclass(frozen=True, eq=False)
class GmmEstimator(Estimator):
    """The options of a GMM fit, and the state of its current run."""

    weighting: Weighting
    dependence: Cluster | HAC | None  # resolved
    stages: FirstStages | None
    weight_factor: HostArray = NOT_COMPUTED  # C, for W = CC′
    sums: MomentSums = NOT_COMPUTED  # at the start of the run, and after it at the estimate
    is_efficient: bool = False

    @property
    def spec(self) -> EstimatorSpec:
        return EstimatorSpec(("gmm",) if self.stages is None else ("gmm", "two_step"))

    def build_criterion(self, problem: Problem) -> Objective:
        return GmmObjective(MomentFunction(problem.get_chunked_data()), self.weight_factor, self.sums)

    def iterate_moments(self, problem: Problem, x: HostArray) -> Iterator[HostArray]:
        """Yield the rows' unweighted moments, which include their influence through any earlier stages."""
        chunks = MomentFunction(problem.get_chunked_data()).iterate_rows(x)
        if self.stages is None:
            return chunks
        joint_sums = MomentFunction(self.stages.joint_data).compute_sums(np.r_[x, self.stages.values])
        return self.stages.add_influence(problem, chunks, joint_sums.jacobian[:, len(x) :])

    def compute_sums(self, problem: Problem, x: HostArray) -> MomentSums:
        """Return the sums at `x`, with S of the rows from `iterate_moments`."""
        sums = MomentFunction(problem.get_chunked_data()).compute_sums(x)
        if self.stages is None:
            return sums
        return sums._replace(outer_product=sum_outer_products(self.iterate_moments(problem, x), problem.objective))

    def iterate_scores(self, problem: Problem, solution: Solution) -> Iterator[Array]:
        projection = -self.weight_factor @ (self.weight_factor.T @ self.sums.jacobian)
        return (chunk @ projection for chunk in self.iterate_moments(problem, solution.x))

    def complete_solution(self, problem: Problem, solution: Solution) -> tuple[Solution, EstimatorStatistics]:
        """Replace the objective's Hessian by G′WG, and check that G has full column rank."""
        residuals, basis = self.weight_factor.T @ self.sums.total, solution.inverse_factor
        degrees_of_freedom = float(len(residuals) - problem.layout.free_count)
        j_statistic = residuals @ residuals if self.is_efficient else np.nan
        statistics = NO_STATISTICS._replace(j_statistic=j_statistic, overidentification_count=degrees_of_freedom)
        if not np.isfinite(basis).all():
            return solution, statistics
        active_mask = ~basis.any(0)
        jacobian = self.weight_factor.T @ (np.where(basis.any(1), self.sums.jacobian, 0) @ basis)
        information = mask_with_identity(jacobian.T @ jacobian, active_mask)
        eigenvalues, eigenvectors = np.linalg.eigh(np.nan_to_num(information))
        if eigenvalues[0] < _MIN_JACOBIAN_SHARE:
            loadings = np.nan_to_num(basis @ eigenvectors[:, 0] / np.linalg.norm(basis, axis=1))
            reason = TerminationReason.FLAT if degrees_of_freedom else TerminationReason.NO_ROOT
            return remove_errors(solution, reason, loadings * (abs(loadings) > _MIN_LOADING)), statistics
        factor = compute_inverse_factor(information)
        projection = self.weight_factor @ jacobian @ factor
        outer_product = mask_with_identity(projection.T @ self.sums.outer_product @ projection, active_mask)
        solution = solution._replace(inverse_factor=basis @ factor, score_outer_product=outer_product)
        return self._check_jumps(problem, solution, projection.T), statistics

    def _check_jumps(self, problem: Problem, solution: Solution, projection: HostArray) -> Solution:
        moments = MomentFunction(self.stages.joint_data if self.stages else problem.get_chunked_data())
        if moments.data.is_smooth:
            return solution
        x, steps = solution.x, compute_error_steps(solution)
        if self.stages:
            x, steps = np.r_[x, self.stages.values], self.stages.extend_steps(steps)
        return check_jumps(solution, lambda x: moments.compute_sums(x)[1:3], x, steps, projection)

    def solve_resample(self, problem: Problem, x: Array, weights: Array) -> tuple[Problem, Solution]:
        stages, problem = self.stages.resample(problem, weights) if self.stages else (None, problem)
        options = SearchOptions("newton", None, None, 0, MAX_STEPS, Progress(False, None, "step"))
        resample, result = estimate_gmm(problem.replace_weights(weights), replace(self, stages=stages), x, options)
        return resample, result.solution

    def make_start_error(self, problem: Problem, x: Array) -> InputError:
        return InputError(str(super().make_start_error(problem, x)).replace("the log-likelihood", "a moment"))


def build_gmm_estimator(
    problem: Problem, weighting: str | ArrayLike, cov: str | Cluster | HAC, stages: FirstStages | None
) -> GmmEstimator:
    """Return the estimator for `problem`, which traced `convert_to_likelihood(moments)`."""
    moment_count, parameter_count = (
        MomentFunction(problem.get_chunked_data()).moment_count,
        int(problem.layout.free_count),
    )
    if moment_count < parameter_count:
        raise InputError(
            f"There are fewer moments ({moment_count}) than free parameters ({parameter_count}). Add moments, or hold "
            "parameters with mle.fixed."
        )
    dependence = None if isinstance(cov, str) else resolve_problem_dependence(cov, problem)
    return GmmEstimator(parse_weighting(weighting, moment_count), dependence, stages)


class _Run(NamedTuple):
    """A minimisation under one weight, or the state before the first. `estimator` has the sums at its end."""

    problem: Problem
    estimator: GmmEstimator
    result: SearchResult = NOT_COMPUTED

    @property
    def sums(self) -> MomentSums:
        return self.estimator.sums

    @property
    def status(self) -> str:
        return STATUSES[self.result.solution.reason]


def _minimise(previous: _Run, weight_factor: HostArray, is_efficient: bool, options: SearchOptions) -> _Run:
    """Minimise from the end of `previous` under the weight CC′."""
    problem = previous.problem
    estimator = replace(previous.estimator, weight_factor=weight_factor, is_efficient=is_efficient)
    result = search_starts(replace(problem, estimator=estimator), estimator.sums.x, options)
    steps = result.solution.steps + (previous.result.solution.steps if previous.result else 0)
    estimator = replace(estimator, sums=estimator.compute_sums(problem, result.solution.x))
    return _Run(problem, estimator, result._replace(solution=result.solution._replace(steps=steps)))


def _minimise_with_fixed_weight(run: _Run, weight_factor: HostArray, options: SearchOptions) -> _Run:
    """Minimise under a multiple of CC′ for which tr(WS) = q, since the engine's tolerances are in standard errors."""

    def compute_variance(run: _Run) -> float:
        outer_product = _remove_rounding(run.sums, run.problem.objective.n)
        return np.sum(weight_factor * (outer_product @ weight_factor)) / len(weight_factor)

    variance = compute_variance(run) or 1.0
    for _ in range(1 + _MAX_RESCALINGS):
        run = _minimise(run, weight_factor / np.sqrt(variance), False, options)
        previous_variance, variance = variance, compute_variance(run)
        if run.status == "diverged" or not 0 < variance < previous_variance / _MAX_SCALE_ERROR:
            break
    return run


def _check_redundancy(run: _Run) -> None:
    """Raise an InputError if a linear combination of the moments is zero in every row, at several points."""
    problem, sums = run.problem, run.sums
    outer_product = _remove_rounding(sums, problem.objective.n)
    if not (spectrum := _decompose(outer_product)).null_count:
        return
    is_nonzero = get_diagonal(outer_product) > 0
    slopes = abs(sums.jacobian / spectrum.scale[:, None])[is_nonzero].max(0, initial=0) / np.sqrt(problem.objective.n)
    for direction in make_generic_values(spectrum.null_count, len(sums.x)):
        x = sums.x + _PERTURBATION * direction / np.where(slopes > 0, slopes, 1)
        perturbed = MomentFunction(problem.get_chunked_data()).compute_sums(x).outer_product
        outer_product = outer_product + (perturbed if np.isfinite(perturbed).all() else 0)
    if (spectrum := _decompose(outer_product)).null_count:
        raise InputError(
            f"The moments are redundant: a linear combination of the columns {spectrum.format_null_columns()} "
            "(counted from 0) is zero in every row. Remove duplicate, collinear or all-zero instruments."
        )


def _compute_efficient_factor(run: _Run) -> HostArray:
    """Return C with CC′ = S⁻¹ at the end of `run`."""
    problem, estimator, data = run.problem, run.estimator, run.problem.objective
    if (spectrum := _decompose(_remove_rounding(run.sums, data.n))).null_count:
        raise InputError(
            "The efficient weight does not exist: a linear combination of the moments "
            f"{spectrum.format_null_columns()} (counted from 0) is zero in every row at the first estimate. "
            "Substitute such an identity into the other moments, or pass a fixed `weighting`."
        )
    factor = spectrum.compute_inverse_factor()
    if estimator.dependence is None:
        return factor
    chunks = estimator.iterate_moments(problem, run.sums.x)
    covariance = compute_resolved_covariance(
        estimator.dependence, chunks, data.weights, data.has_sampling_weights, factor
    )
    if (spectrum := _decompose(covariance.whitened_covariance)).null_count:
        raise InputError(
            f"The efficient weight does not exist: the covariance of the {len(factor)} moments "
            f"({covariance.description}) is not positive definite. Use fewer moments than clusters, "
            "or pass a fixed `weighting`."
        )
    return factor @ spectrum.compute_inverse_factor()


def _update_weight(run: _Run, max_update_count: int, options: SearchOptions) -> _Run:
    """Minimise under S⁻¹ at the last estimate, until the estimate is constant or `max_update_count` is reached."""
    for _ in range(max_update_count):
        if not run.result.solution.has_estimate:
            return run
        previous_x, factor = run.sums.x, _compute_efficient_factor(run)
        run = _minimise(run, factor, True, options)
        if np.linalg.norm(factor.T @ (run.sums.jacobian @ (run.sums.x - previous_x))) < _ITERATION_TOLERANCE:
            return run
    if max_update_count > 1 and (solution := run.result.solution).has_estimate:
        solution = remove_errors(solution, TerminationReason.WEIGHT_UPDATE_LIMIT, solution.loadings)
        return run._replace(result=run.result._replace(solution=solution))
    return run


def estimate_gmm(
    problem: Problem, estimator: GmmEstimator, x: HostArray, options: SearchOptions
) -> tuple[Problem, SearchResult]:
    """Minimise the GMM objective under each weight in turn; return the problem with the last weight, and its result."""
    sums, weighting = estimator.compute_sums(problem, x), estimator.weighting
    if not all(np.isfinite(field).all() for field in sums):
        raise estimator.make_start_error(problem, x)
    run = _Run(problem, replace(estimator, sums=sums))

    # With q = p, an interior solution does not depend on the weight, and S⁻¹ gives the best-conditioned objective.
    if is_solved := len(sums.total) == problem.layout.free_count:
        factor = _decompose(_remove_rounding(sums, problem.objective.n)).compute_inverse_factor()
        run = _minimise_with_fixed_weight(run, factor, options)
        is_solved = run.status != "boundary"
    if not is_solved:
        factor = np.eye(len(sums.total)) if isinstance(weighting, str) else weighting
        run = _minimise_with_fixed_weight(run, factor, options)
    if run.result.solution.has_estimate or run.status == "not_identified":
        _check_redundancy(run)
    if isinstance(weighting, str) and not is_solved:
        run = _update_weight(run, _WEIGHT_UPDATE_COUNTS[weighting], options)
    return replace(problem, estimator=run.estimator), run.result
