"""Tests that A = B, as holds when the model is right."""

import math
import warnings
from statistics import NormalDist

import numpy as np

from mlejax.core.errors import FitWarning, InputError
from mlejax.core.estimators import Feature
from mlejax.core.types import HostArray
from mlejax.inference.bootstrap import run_bootstrap
from mlejax.inference.derivatives import require_scores
from mlejax.inference.results import Test
from mlejax.problem.build import ProblemObjective
from mlejax.records.fit_record import FitRecord
from mlejax.variance.entries import compute_standard_errors

_REPLICATE_COUNT = 499
_MAX_SIMULATED_ROW_COUNT = 20_000  # contributions; beyond this the bootstrap is slow, and no longer needed
_DIFFERENCE_STEP = 0.02  # of second differences, in standard errors
# Of the level, for B < A: a sample without its rare large scores has a small B, and a small variance for it.
_LOWER_TAIL_FRACTION = 0.01

# The log of a sandwich variance over the classical one has a variance of about this over n, or less, in a right model.
_LOG_RATIO_VARIANCE = 8.0
# A parameter that few rows inform has a larger ratio for any n, so the ratio must also exceed these.
_MIN_MEDIAN_RATIO, _MIN_SINGLE_RATIO = 1.2, 2.0
_NOTE_LEVEL = 0.005  # one-sided, for the note in the summary
_MIN_EIGENVALUE = 1e-300  # keeps the log of a singular B finite
_TIE_TOLERANCE = 1e-6  # between the observed discrepancy and a simulated one
_POLE_MARGIN = 1e-12  # relative; keeps the empirical-likelihood weights finite
_ZERO_VARIANCE = 1e-7  # of the trace's terms, relative to that of the squared scores


def _compute_discrepancy(score_outer_product: HostArray) -> HostArray:
    """Return the squared distance from A to B: the sum of the squared logs of the eigenvalues of A⁻¹B."""
    return (np.log(np.maximum(np.linalg.eigvalsh(score_outer_product), _MIN_EIGENVALUE)) ** 2).sum(-1)


def _test_by_simulation(fit: FitRecord, size: int) -> Test:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FitWarning)  # failures are counted in the test's own description
        score_outer_products = run_bootstrap(
            fit, _REPLICATE_COUNT, 0, "parametric", None
        ).estimates.solution.score_outer_product
    simulated = _compute_discrepancy(score_outer_products[np.isfinite(score_outer_products).all((1, 2))])
    observed = float(_compute_discrepancy(fit.estimates.solution.score_outer_product))
    p_value = (1 + (simulated > observed - _TIE_TOLERANCE).sum()) / (1 + len(simulated))
    method = f"information matrix test, by a parametric bootstrap of {len(simulated)} fits"
    return Test(fit.nobs * observed, math.comb(size + 1, 2), float(p_value), method)


def _compute_trace_terms(
    objective: ProblemObjective, x: HostArray, inverse_factor: HostArray, weights: HostArray
) -> tuple[HostArray, HostArray]:
    """Return each row's term of tr(A⁻¹B) − p, less its regression on the scores, and its term of tr(A⁻¹B)."""
    is_counted, centre = weights > 0, objective.compute_contributions(x)
    second_differences: HostArray = sum(
        objective.compute_contributions(x + h) + objective.compute_contributions(x - h) - 2 * centre
        for h in _DIFFERENCE_STEP * inverse_factor.T
    )
    is_free = inverse_factor.any(1)  # the score of a coordinate on a boundary can be infinite
    scores = np.concatenate([chunk[:, is_free] @ inverse_factor[is_free] for chunk in objective.iterate_scores(x)])[
        is_counted
    ]
    squares = np.einsum("ij,ij->i", scores, scores)
    terms, weighted = squares + second_differences[is_counted] / _DIFFERENCE_STEP**2, scores.T * weights[is_counted]
    return terms - scores @ np.linalg.lstsq(weighted @ scores, weighted @ terms)[0], squares


def _compute_null_variance(terms: HostArray, weights: HostArray) -> float:
    """Return the variance of a sum of terms, under the empirical-likelihood weights that give them mean zero."""
    from scipy.optimize import brentq

    multiplier = 0.0
    if terms.min() < 0 < terms.max():
        low, high = -(1 - _POLE_MARGIN) / terms.max(), -(1 - _POLE_MARGIN) / terms.min()
        compute_mean = lambda multiplier: weights @ (terms / (1 + multiplier * terms))  # noqa: E731
        multiplier = brentq(compute_mean, low, high) if compute_mean(low) > 0 > compute_mean(high) else 0.0
    return float(weights @ (terms**2 / (1 + multiplier * terms)))


def _test_trace(fit: FitRecord, inverse_factor: HostArray) -> Test:
    objective, solution = fit.get_problem().objective, fit.estimates.solution
    weights = np.ones(objective.n) if objective.weights is None else objective.weights
    terms, squares = _compute_trace_terms(objective, solution.x, inverse_factor, weights)
    if not np.isfinite(terms).all():
        raise InputError("The log-likelihood is not finite next to the estimate, so A and B cannot be compared.")
    weights = weights[weights > 0]
    if weights @ terms**2 < _ZERO_VARIANCE * (weights @ squares**2):
        return Test(0.0, 0, 1.0, "information matrix test; in this model A = B whatever the data")
    excess = np.trace(solution.score_outer_product) - len(solution.score_outer_product)
    variance = _compute_null_variance(terms + (excess - weights @ terms) / weights.sum(), weights)
    z = (excess + variance / 2) / variance**0.5  # by Bartlett's identities, fitting biases the excess by −variance/2
    above, below = (math.erfc(sign * z / 2**0.5) / 2 for sign in (1, -1))
    p_value = min(above / (1 - _LOWER_TAIL_FRACTION), below / _LOWER_TAIL_FRACTION, 1)
    return Test(float(z), 1, p_value, "information matrix test of tr(A⁻¹B) = p, a z statistic with unequal tails")


def run_information_test(fit: FitRecord) -> Test:
    """Run White's (1982) test that A = B.

    With `Outcome(simulate=...)`, all of A⁻¹B is compared with its parametric bootstrap. Otherwise the test is of its
    trace (Presnell and Boos, 2004), since a few hundred rows cannot give the covariance of all its entries.
    """
    estimates, outcome = fit.estimates, fit.outcome
    require_scores(estimates.is_scalar)
    estimates.estimator.require_feature(Feature.INFORMATION_TEST, "The information test")
    if estimates.weights == "sampling":
        raise InputError("With sampling weights A and B differ even in a right model, so there is nothing to test.")
    inverse_factor = estimates.solution.inverse_factor
    if fit.status not in ("converged", "boundary") or not inverse_factor.any():
        raise InputError(f"The information test needs a smooth maximum, and this fit's status is '{fit.status}'.")
    inverse_factor = inverse_factor[:, inverse_factor.any(0)]
    if fit.nobs <= inverse_factor.shape[1] + 1:
        raise InputError(f"{fit.nobs} contributions are too few to test a model with {fit.nparams} parameters.")
    with np.errstate(all="ignore"):
        if outcome and outcome.simulate and estimates.weights == "none" and fit.nobs <= _MAX_SIMULATED_ROW_COUNT:
            return _test_by_simulation(fit, inverse_factor.shape[1])
        return _test_trace(fit, inverse_factor)


def describe_disagreement(fit: FitRecord) -> str | None:
    """Return a note if classical and sandwich errors differ significantly. It needs no data."""
    estimates, nobs = fit.estimates, fit.nobs
    if estimates.is_scalar or estimates.weights == "sampling" or nobs <= 2 * fit.nparams:
        return None
    factor = estimates.compute_reported_factor()
    with np.errstate(all="ignore"):
        sandwich_errors = compute_standard_errors(factor, estimates.solution.score_outer_product)
        ratios = sandwich_errors / compute_standard_errors(factor, None)
    if not len(entries := np.flatnonzero(ratios > 0)):
        return None

    def get_threshold(test_count: int, min_ratio: float) -> float:
        z = NormalDist().inv_cdf(1 - _NOTE_LEVEL / test_count)
        return max(z * (_LOG_RATIO_VARIANCE / nobs) ** 0.5, np.log(min_ratio))

    logs = 2 * np.log(ratios[entries]) + np.log(nobs / (nobs - fit.nparams))  # fitting shrinks the scores
    if abs(median := np.median(logs)) > get_threshold(1, _MIN_MEDIAN_RATIO):
        worst = entries[np.argmax(logs * np.sign(median))]
    elif logs.max() > get_threshold(len(logs), _MIN_SINGLE_RATIO):
        worst = entries[np.argmax(logs)]
    else:
        return None
    return (
        f"Classical and sandwich errors disagree by more than chance allows: for {fit.names[worst]} the sandwich "
        f"error is {ratios[worst]:.2f} times the classical one. The model may be misspecified; prefer robust "
        "errors, and see fit.information_test()."
    )
