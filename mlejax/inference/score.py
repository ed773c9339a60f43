"""The parts of the score statistic: the efficient score of the freed parameters, and its variance."""

import numpy as np

from mlejax.core.errors import InputError
from mlejax.core.types import Evaluation, HostArray
from mlejax.fitting.batch import check_unchanged_problem
from mlejax.fitting.terms import attach_terms, get_terms
from mlejax.inference.nesting import count_null_boundaries
from mlejax.inputs.layout import ParameterLayout
from mlejax.problem.user_functions import evaluate_in_basis, retrace_problem
from mlejax.records.fit_record import FitRecord, get_dependence
from mlejax.variance.dependence import compute_resolved_covariance
from mlejax.variance.expected import build_expectation

_REDUNDANT_VARIANCE = 1e-20  # of a freed score after its regression on the others, relative to that before


def align_layouts(restricted: ParameterLayout, full: ParameterLayout) -> ParameterLayout:
    """Return `full` in the leaf order of `restricted`, of which it must free some entries and change no others."""
    leaves = {leaf.path: (leaf, constants) for leaf, constants in zip(full.leaves, full.constants, strict=True)}
    ordered = []
    for leaf, span in zip(restricted.leaves, restricted.entry_slices, strict=True):
        full_leaf, constants = leaves.pop(leaf.path, (None, ()))
        if full_leaf is None or full_leaf.transform.shape != leaf.transform.shape:
            raise InputError(f"full_start needs '{leaf.name}', with shape {leaf.transform.shape}.")
        fixed_mask, full_mask = restricted.fixed_mask[span], full_leaf.transform.get_fixed_mask(constants)
        is_coupled = not (leaf.transform.is_elementwise and full_leaf.transform.is_elementwise)
        is_changed = is_coupled and full_leaf.transform.coordinate_count != leaf.transform.coordinate_count
        if (full_mask & ~fixed_mask).any() or (is_changed and not fixed_mask.all()):
            raise InputError(f"full_start must leave '{leaf.name}' as free as it was in the restricted fit.")
        ordered.append((full_leaf, constants))
    for leaf, _ in leaves.values():
        raise InputError(f"full_start has '{leaf.name}', and the restricted fit needs it too, as mle.fixed(...).")
    full = ParameterLayout(*zip(*ordered, strict=True))
    count_null_boundaries(restricted, full)
    if full.free_count == restricted.free_count:
        raise InputError("full_start frees no parameter that was mle.fixed in the restricted fit: nothing is tested.")
    return full


def _get_freed_directions(restricted: ParameterLayout, full: ParameterLayout) -> HostArray:
    """Return the tangent directions of the full model that move an entry which the restricted model fixes."""
    directions = full.get_tangent_directions()
    return directions[:, directions[restricted.fixed_mask].any(0)]


def compute_efficient_score(restricted: FitRecord, full: ParameterLayout) -> tuple[HostArray, HostArray]:
    """Return the score along the freed directions, less its regression on the others, and its variance.

    The derivatives are taken a second time along those residual directions, which keeps the digits that subtracting
    matrices would lose.
    """
    estimates, covariance, fitted_problem = restricted.estimates, restricted.covariance, restricted.get_problem()
    problem, x = retrace_problem(fitted_problem, estimates.solution.x, full.remove_constraints(), fitted_problem.table)
    problem = attach_terms(problem, x, get_terms(fitted_problem))
    if problem.estimator.spec.kinds:
        check_unchanged_problem(problem, estimates.solution._replace(x=x))
    objective, is_estimated, factor = problem.objective, full.estimated_mask, estimates.compute_factor()
    nuisance, freed = (
        factor[is_estimated][:, factor.any(0)],
        _get_freed_directions(estimates.layout, full)[is_estimated],
    )
    outcome = restricted.outcome
    expectation = build_expectation(problem, outcome, x) if outcome and covariance.name == "expected" else None

    def evaluate_derivatives(basis: HostArray) -> Evaluation:
        """Return the derivatives along `basis`, with the information of the fit's covariance kind as A."""
        evaluation = evaluate_in_basis(problem.criterion, x, basis)
        if expectation:
            return evaluation._replace(information=expectation(x, basis)[0])
        return (
            evaluation._replace(information=evaluation.score_outer_product) if covariance.name == "opg" else evaluation
        )

    nuisance_count, information = nuisance.shape[1], evaluate_derivatives(np.c_[nuisance, freed]).information
    if not np.isfinite(information).all():
        raise InputError("The full model's derivatives are not finite at the restricted estimate. Use mle.lr_test.")
    residual = freed - nuisance @ np.linalg.solve(
        information[:nuisance_count, :nuisance_count], information[:nuisance_count, nuisance_count:]
    )
    _, score, variance, score_outer_product = evaluate_derivatives(residual)
    if (abs(variance.diagonal()) <= _REDUNDANT_VARIANCE * abs(information.diagonal()[nuisance_count:])).any():
        raise InputError(
            "A freed parameter is redundant: at the restricted estimate, its score is a combination of the others."
        )
    if kind := get_dependence(restricted):
        variance = compute_resolved_covariance(
            kind, objective.iterate_scores(x), objective.weights, objective.has_sampling_weights, residual
        ).whitened_covariance
    elif covariance.is_robust:
        nobs, free_count = restricted.nobs, full.free_count
        correction = nobs / (nobs - free_count) if nobs > free_count else np.nan
        variance = score_outer_product * (correction if covariance.name == "hc1" else 1)
    return score, variance
