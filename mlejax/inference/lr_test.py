"""The likelihood-ratio test, for two fits or two batches."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mlejax.core.errors import InputError, warn_user
from mlejax.core.estimators import Feature
from mlejax.core.solution import TerminationReason
from mlejax.core.types import HostArray
from mlejax.inference.nesting import (
    NestingEvidence,
    count_null_boundaries,
    examine_nesting,
    find_data_difference,
    has_nested_structure,
    is_within_constraints,
)
from mlejax.inference.results import Test, make_chi_squared_test, make_status_error
from mlejax.records.batch_record import BatchRecord
from mlejax.records.fit_record import FitRecord

type Record = FitRecord | BatchRecord

_ABSOLUTE_ROUNDING_ERROR = 1e-7  # of the statistic
_RELATIVE_ROUNDING_ERROR = 1e-12  # of the statistic, relative to the log-likelihood
_NEGATIVE_FACTOR = 1000  # a statistic below minus this many rounding errors is truly negative
_EXAMINED_MEMBER_COUNT = 3  # nesting is a property of the models, so a few members stand for a batch
_PREFERRED_STATISTIC = 4.0  # such a member's null point is distinct from its estimate, and still close to it


def _describe_member(labels: Sequence | None, index: int) -> str:
    return "" if labels is None else f" in the member {labels[index]!s}"


def _find_testable(fit: Record, name: str) -> HostArray:
    """Return which members have a log-likelihood that the test can use."""
    if not isinstance(fit, FitRecord | BatchRecord):
        raise InputError(f"{name} must be a result of mle.fit or mle.fit_many, not {type(fit).__name__}.")
    fit.estimates.estimator.require_feature(Feature.LR_TEST, "The likelihood-ratio test")
    is_testable = fit.has_supremum & (fit.estimates.solution.reason != TerminationReason.SUPPORT_BOUNDARY)
    if isinstance(fit, FitRecord) and not is_testable:
        raise make_status_error(fit, name)
    consequence = "under which the likelihood ratio is not chi-squared. Use wald_test or mle.score_test"
    if fit.estimates.weights == "sampling":
        raise InputError(f"{name} has sampling weights, {consequence}.")
    if fit.covariance.is_robust:
        raise InputError(
            f"{name} has a robust covariance ({fit.cov_type}), {consequence}, or the covariance 'observed' if the "
            "model is taken to be right."
        )
    return is_testable


def _check_same_members(restricted: Sequence | None, full: Sequence | None) -> None:
    if restricted is None and full is None:
        return
    if restricted is None or full is None:
        raise InputError("lr_test compares a Fit with a Fit, or Fits with Fits. Select a member with fits[index].")
    if len(restricted) != len(full):
        raise InputError(f"The restricted fits have {len(restricted):,} members and the full ones {len(full):,}.")
    first, second = (
        labels.tolist() if isinstance(labels, np.ndarray) else list(labels) for labels in (restricted, full)
    )
    if first != second:
        index = next(index for index, label in enumerate(first) if label != second[index])
        raise InputError(
            f"The labels of the two batches differ: member {index} is {first[index]!r} in the restricted fits and "
            f"{second[index]!r} in the full ones. Fit both models to the same members, in the same order."
        )


def _check_same_integral(restricted: Record, full: Record) -> None:
    """Raise an `InputError` if the fits integrate random effects out in ways that make their logliks incomparable."""
    estimates = restricted.estimates, full.estimates
    first, second = (0 if (n := e.statistics.flat_effect_count) is None else n for e in estimates)
    checksums = [0 if (checksum := e.statistics.flat_design_checksum) is None else checksum for e in estimates]
    if np.any((abs(first - second) > 0) | (abs(checksums[0] - checksums[1]) > _RELATIVE_ROUNDING_ERROR * checksums[0])):
        raise InputError(
            "REML log-likelihoods with different fixed effects cannot be compared, and the coefficients that these "
            f"fits integrate out ({np.nanmax(first):.0f} and {np.nanmax(second):.0f}) differ in number or in their "
            "regressors. Declare the coefficients as ordinary parameters in both fits."
        )
    if {"laplace", "quadrature"} <= {kind for e in estimates for kind in e.estimator.kinds}:
        raise InputError(
            "One fit uses the Laplace approximation and the other quadrature, so the statistic would include the "
            "approximation's error. Fit both with the same quadrature=."
        )


def _count_restrictions(restricted: Record, full: Record) -> int:
    differences = np.ravel(full.nparams - restricted.nparams)
    if (differences != differences[:1]).any():
        raise InputError("The number of restrictions differs between the members. Test each such group separately.")
    if (differences < 1).any():
        raise InputError(
            f"The restricted fit has {np.max(restricted.nparams)} parameters and the full one {np.max(full.nparams)}, "
            "but it must have fewer. The order is lr_test(restricted, full)."
        )
    return int(differences.max(initial=1))


def _check_same_data(restricted: Record, full: Record, is_testable: HostArray) -> bool:
    """Raise an `InputError` if the data differ. Return whether the models are nested by their structure alone."""
    prefix, labels = "The two fits are to different data, so their likelihoods cannot be compared", full.member_labels
    counts = np.ravel(restricted.nobs), np.ravel(full.nobs)
    if (is_different := is_testable & (abs(counts[0] - counts[1]) > _RELATIVE_ROUNDING_ERROR * counts[0])).any():
        index = int(is_different.argmax())
        raise InputError(
            f"{prefix}: one has {counts[0][index]:.15g} observations and the other {counts[1][index]:.15g}"
            f"{_describe_member(labels, index)}."
        )
    if labels is None and restricted.problem_source and full.problem_source:  # a batch's includes its dropped rows
        restricted, full = (
            replace(f, fingerprint_source=None) if f.fingerprint_source else f for f in (restricted, full)
        )
    first, second = restricted.fingerprint, full.fingerprint
    if first is None or second is None:
        return False
    if difference := find_data_difference(first, second):
        raise InputError(f"{prefix}: {difference[0]}{_describe_member(labels, difference[1])}.")
    layouts = restricted.estimates.layout, full.estimates.layout
    return has_nested_structure(first, second) and is_within_constraints(layouts[0], restricted.flat_params, layouts[1])


def _examine_members(restricted: Record, full: Record, statistic: HostArray) -> tuple[NestingEvidence, int]:
    """Return the evidence from the likelihoods, if the fits still hold them, and the member that gave it."""
    solutions, evidence, index = (restricted.estimates.solution, full.estimates.solution), NestingEvidence(None, []), 0
    if not (restricted.problem_source and full.problem_source):
        return evidence, index
    is_irregular = np.ravel(np.any([solution.reason != TerminationReason.MAXIMUM for solution in solutions], 0))
    distances = np.ravel(abs(statistic - _PREFERRED_STATISTIC))
    candidates = np.flatnonzero(solutions[0].has_estimate & solutions[1].has_estimate & ~np.isnan(distances))
    candidates = candidates[~is_irregular[candidates]] if not is_irregular[candidates].all() else candidates
    for index in candidates[np.argsort(distances[candidates])[:_EXAMINED_MEMBER_COUNT]].tolist():
        pair = [fit if isinstance(fit, FitRecord) else fit[index] for fit in (restricted, full)]
        if (evidence := examine_nesting(*pair)).is_nested:
            break
    return evidence, index


def _find_boundaries(
    restricted: Record, full: Record, statistic: HostArray, df: int, has_structure: bool
) -> tuple[HostArray, list[str]]:
    """Check that the models are nested. Return the boundary count at each member's null point, and the names."""
    counts = count_null_boundaries(restricted.estimates.layout, full.estimates.layout)
    if has_structure and df == 1 and restricted.names == full.names:  # one entry is fixed, so the null point is known
        evidence, index = NestingEvidence(True, []), 0
    else:
        evidence, index = _examine_members(restricted, full, statistic)
    if evidence.is_nested is False and not has_structure:
        raise InputError(
            "No parameters of the full model were found that reproduce the restricted fit's contributions. Either the "
            "models are not nested, they omit different constants, or they are fitted to different data. Compare "
            "models that are not nested by aic or bic; restrict the full model with mle.fixed to nest them exactly."
        )
    if not (evidence.is_nested or has_structure) and not np.isnan(statistic).all():
        warn_user(
            "It could not be checked that the full model contains the restricted one, or whether it does so on a "
            "boundary, where this p-value is too large. The check needs fits that hold their data and have the same "
            "contributions, or one likelihood function with mle.fixed entries or fewer columns."
        )
    total = sum(counts.values(), np.zeros(np.shape(statistic), int))
    names = evidence.boundary_names or [name for name, count in counts.items() if count.any()]
    additional_count = max(len(evidence.boundary_names) - total.ravel()[index : index + 1].sum(), 0)
    return total + additional_count, list(dict.fromkeys(names))


def _compute_statistic(restricted: Record, full: Record, is_testable: HostArray) -> HostArray:
    statistic = np.where(is_testable, 2 * (full.loglik - restricted.loglik), np.nan)
    rounding_error = _ABSOLUTE_ROUNDING_ERROR + _RELATIVE_ROUNDING_ERROR * abs(full.loglik)
    if (is_negative := statistic < -_NEGATIVE_FACTOR * rounding_error).any():
        index = int(is_negative.argmax())
        message = (
            f"The restricted fit has the higher log-likelihood{_describe_member(full.member_labels, index)}, "
            f"{np.ravel(restricted.loglik)[index]:.8g} against {np.ravel(full.loglik)[index]:.8g}. Either the models "
            "are not nested, or the full fit is a lower maximum: start it from the restricted estimate."
        )
        if (is_negative == is_testable).all():
            raise InputError(message)
        warn_user(f"{message} The test is NaN for {is_negative.sum():,} such members.")
    is_limit = full.estimates.solution.reason != TerminationReason.MAXIMUM  # there, 0 has a positive probability
    return np.select([is_negative, statistic < rounding_error * is_limit], [np.nan, 0.0], statistic)


def _warn_on_restricted_boundary(restricted: Record) -> None:
    is_on_boundary = np.atleast_2d(restricted.estimates.get_boundary_mask())
    if is_on_boundary.any():
        members = "" if restricted.member_labels is None else f" in {is_on_boundary.any(1).sum():,} members"
        warn_user(
            f"The restricted fit has {', '.join(np.compress(is_on_boundary.any(0), restricted.names))} on the boundary "
            f"of a constraint{members}, so the likelihood ratio may not be chi-squared."
        )


@np.errstate(all="ignore")
def run_lr_test(restricted: Record, full: Record) -> Test:
    testable_masks = _find_testable(restricted, "The restricted fit"), _find_testable(full, "The full fit")
    _check_same_members(restricted.member_labels, full.member_labels)
    _check_same_integral(restricted, full)
    df, is_testable = _count_restrictions(restricted, full), testable_masks[0] & testable_masks[1]
    has_structure = _check_same_data(restricted, full, is_testable)
    statistic = _compute_statistic(restricted, full, is_testable)
    boundary_counts, names = _find_boundaries(restricted, full, statistic, df, has_structure)
    if (boundary_counts > 1).any():
        raise InputError(
            f"{boundary_counts.max()} null values lie on boundaries, in {', '.join(names)}, and the statistic's "
            "distribution then depends on the model. Test one at a time, or use mle.score_test."
        )
    _warn_on_restricted_boundary(restricted)
    method = "likelihood ratio"
    if boundary_counts.any():
        method += f", ½χ²({df - 1}) + ½χ²({df}) for {names[0]} on its boundary"
    return make_chi_squared_test(statistic, df, method, full.member_labels, boundary_counts > 0)
