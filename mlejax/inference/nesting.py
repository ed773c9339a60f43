"""Whether one fit is a restriction of another, and whether the restriction lies on a boundary."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mlejax.core.errors import InputError, warn_user
from mlejax.core.estimators import Feature
from mlejax.core.solution import TerminationReason
from mlejax.core.types import DerivativeRequest, HostArray
from mlejax.diagnostics.resolve import find_maximum
from mlejax.inference.null_point import NullSearch, classify_null_point, find_null_point
from mlejax.inputs.layout import ParameterLayout
from mlejax.problem.build import Problem
from mlejax.problem.model_fingerprint import AUXILIARY, WEIGHTS, ModelFingerprint
from mlejax.records.fit_record import FitRecord
from mlejax.solvers.trust_region import Bounds

_MIN_ROWS_PER_PARAMETER = 3  # with fewer, the search has so many local minima that its failure proves nothing
_NUISANCE_TOLERANCE_FACTOR = 3.0  # so that every such boundary that the full model shows is found in the restricted one
_LIMIT_OFFSET = 14.0  # a step in a log coordinate that reaches its limit for practical purposes
_LIMIT_TOLERANCE = 1e-2  # in log-likelihood units


class NestingEvidence(NamedTuple):
    """The result of evaluating the two likelihoods."""

    is_nested: bool | None  # None if they cannot decide
    boundary_names: list[str]  # a parameter's name for each boundary of the full model on which the null point lies


def find_data_difference(restricted: ModelFingerprint, full: ModelFingerprint) -> tuple[str, int] | None:
    """Return a description of data that differ under the same name, and the first member in which they do."""
    for name in dict.fromkeys([WEIGHTS, *restricted.column_names]):
        first, second = restricted.get_hashes(name), full.get_hashes(name)
        if name == WEIGHTS and first.shape != second.shape:
            return "only one of them has weights", 0
        if name != AUXILIARY and first.shape == second.shape and (is_different := (first != second).any(-1)).any():
            subject = "their weights differ" if name == WEIGHTS else f"the column '{name}' differs"
            return f"{subject}, or other rows were left out", int(is_different.argmax())
    return None


def has_nested_structure(restricted: ModelFingerprint, full: ModelFingerprint) -> bool:
    """Return whether the likelihoods have the same operations, and the full one reads all the other's columns."""
    candidates = {name: full.get_hashes(name) for name in set(restricted.column_names)}
    pairs = zip(restricted.column_names, restricted.hashes.T, strict=True)
    has_columns = all((candidates[name] == hashes[..., None]).any(-1).all() for name, hashes in pairs)
    return bool(full.structure) and restricted.structure == full.structure and has_columns


def _get_matching_leaves(restricted: ParameterLayout, full: ParameterLayout) -> Iterator[tuple[int, slice]]:
    """Yield the index of each leaf of `full` that `restricted` also has, and its entries in `restricted`."""
    keys = [(leaf.name, leaf.transform.shape) for leaf in restricted.leaves]
    slices = dict(zip(keys, restricted.entry_slices, strict=True))
    for index, leaf in enumerate(full.leaves):
        if entries := slices.get((leaf.name, leaf.transform.shape)):
            yield index, entries


def count_null_boundaries(restricted: ParameterLayout, full: ParameterLayout) -> dict[str, HostArray]:
    """Return, for each leaf, on how many boundaries of its constraint in `full` the layout `restricted` fixes it."""
    fixed_values, counts = restricted.compute_fixed_values(), {}
    for index, entries in _get_matching_leaves(restricted, full):
        leaf, values = full.leaves[index], fixed_values[..., entries]
        is_fixed = ~np.isnan(values)
        if is_fixed.any() and (leaf.transform.is_elementwise or is_fixed.all()):
            slack = leaf.transform.compute_slack(values, full.constants[index])
            slack = np.where(is_fixed, slack, 1) if leaf.transform.is_elementwise else slack
            if (slack < 0).any():
                raise InputError(
                    f"The models are not nested: '{leaf.name}' is fixed at {values[is_fixed]}, which the full one "
                    "rules out."
                )
            counts[leaf.name] = (slack == 0).sum(-1)
    return counts


def is_within_constraints(restricted: ParameterLayout, values: HostArray, full: ParameterLayout) -> bool:
    """Return whether the constraints of `full` are known to allow the restricted estimate, `values`."""
    matches, values = dict(_get_matching_leaves(restricted, full)), np.atleast_2d(values)
    kinds = {leaf.name: leaf.transform.kind for leaf in restricted.leaves}

    def is_allowed(index: int) -> bool:
        leaf, transform = full.leaves[index], full.leaves[index].transform
        if index not in matches:  # its additional entries must be able to take any value
            return transform.kind == "real" and not full.fixed_mask[..., full.entry_slices[index]].any()
        if not transform.is_elementwise:  # `count_null_boundaries` checks a fixed leaf
            return kinds[leaf.name] in (transform.kind, "fixed")
        entries = values[:, matches[index]]
        return not ((transform.compute_slack(entries, full.constants[index]) < 0) & ~np.isnan(entries)).any()

    return all(map(is_allowed, range(len(full.leaves))))


class _Contributions(NamedTuple):
    """A fit's contributions of positive weight, times the square roots of their weights."""

    problem: Problem
    has_extra_term: bool  # whether to append the part of the log-likelihood that belongs to no row

    @property
    def weights(self) -> HostArray:
        objective = self.problem.objective
        return np.ones(objective.n) if objective.weights is None else objective.weights

    def evaluate(self, x: HostArray) -> HostArray:
        weights = self.weights
        values, weights = self.problem.objective.compute_contributions(x)[weights > 0], weights[weights > 0]
        if not self.has_extra_term:
            return values * np.sqrt(weights)
        total = self.problem.criterion.evaluate(x[None], DerivativeRequest.VALUE).value[0]
        return np.append(values * np.sqrt(weights), total - values @ weights)

    def iterate_scores(self, x: HostArray) -> Iterator[HostArray]:
        remaining, gradient = self.weights, np.zeros(len(x))
        for scores in self.problem.objective.iterate_scores(x):
            weights, remaining = np.split(remaining, [len(scores)])
            scores, weights = scores[weights > 0], weights[weights > 0]
            gradient += weights @ scores
            yield scores * np.sqrt(weights)[:, None]
        if self.has_extra_term:
            yield self.problem.criterion.evaluate(x[None], DerivativeRequest.GRADIENT).gradient - gradient


def _get_bounds(layout: ParameterLayout) -> tuple[HostArray, HostArray]:
    return layout.get_bounds() or (np.full(layout.size, -np.inf), np.full(layout.size, np.inf))


def _match_names(restricted: FitRecord, full: FitRecord) -> tuple[HostArray, HostArray]:
    """Return coordinates of `full` with the values that `restricted` has under the same names, and which these are.

    Any other coordinate is 0 if it is unconstrained, and otherwise keeps its estimate.
    """
    layout, values = full.estimates.layout, dict(zip(restricted.names, restricted.flat_params, strict=True))
    x = layout.compute_coordinates(np.array([values.get(name, np.nan) for name in full.names]))
    is_matched, (low, high) = np.isfinite(x), _get_bounds(layout)
    is_constrained = layout.boundary_masks.any(0) | np.isfinite(low) | np.isfinite(high)
    return np.where(is_matched, x, np.where(is_constrained, full.compute_restart(), 0)), is_matched


def _get_coordinate_names(layout: ParameterLayout, coordinates: list[int]) -> list[str]:
    loadings = layout.map_loadings(-np.eye(layout.size)[coordinates])
    return [layout.names[abs(row).argmax()] for row in loadings]


def _build_search(fit: FitRecord, rows: _Contributions, target: HostArray) -> NullSearch:
    layout, estimate = fit.estimates.layout, fit.compute_restart()
    is_log_scale, errors = layout.boundary_masks.any(0), np.linalg.norm(fit.estimates.solution.inverse_factor, axis=1)
    if not (errors > 0).all():
        score_norms = np.sqrt(sum((scores**2).sum(0) for scores in rows.iterate_scores(estimate)))
        errors = np.select([errors > 0, ~is_log_scale & (score_norms > 0)], [errors, 1 / score_norms], 1.0)
    bounds = _get_bounds(layout)
    return NullSearch(lambda x: rows.evaluate(x) - target, rows.iterate_scores, estimate, errors, *bounds, is_log_scale)


def _find_nuisance_boundaries(restricted: FitRecord, rows: _Contributions, target: HostArray) -> list[str]:
    """Return the parameters that the restricted fit estimates on or near a boundary. They are not under test."""
    solution = restricted.estimates.solution
    geometry = classify_null_point(_build_search(restricted, rows, target), solution.x, _NUISANCE_TOLERANCE_FACTOR)
    active = np.flatnonzero(solution.loadings * (solution.reason == TerminationReason.BOUNDARY)).tolist()
    return _get_coordinate_names(restricted.estimates.layout, list({*active, *geometry.boundaries}))


def _search_null_point(
    restricted: FitRecord, full: FitRecord, restricted_rows: _Contributions, full_rows: _Contributions
) -> NestingEvidence:
    layout, target = full.estimates.layout, restricted_rows.evaluate(restricted.estimates.solution.x)
    search = _build_search(full, full_rows, target)
    starts = _match_names(restricted, full)[0], search.estimate, search.estimate * search.is_log_scale
    if (x := find_null_point(search, [*starts, np.zeros(layout.size)])) is None:
        return NestingEvidence(False if len(target) >= _MIN_ROWS_PER_PARAMETER * layout.size else None, [])
    boundaries, unidentified, singular = (_get_coordinate_names(layout, c) for c in classify_null_point(search, x))
    if boundaries:
        nuisance_names = _find_nuisance_boundaries(restricted, restricted_rows, target)
        boundaries = sorted(boundaries, key=nuisance_names.__contains__)[
            : max(len(boundaries) - len(nuisance_names), 0)
        ]
    if restricted.estimates.solution.reason == TerminationReason.BOUNDARY:  # irregular by itself; `lr_test` warns
        return NestingEvidence(True, boundaries)
    remedy = "Simulate the statistic's distribution under the restricted model, or compare the fits' aic or bic."
    if unidentified:
        raise InputError(
            f"Under the null hypothesis {', '.join(unidentified)} has no effect on the full model, so the likelihood "
            f"ratio is not chi-squared. {remedy}"
        )
    if singular:
        warn_user(
            f"Under the null hypothesis the score of {', '.join(singular)} is zero or collinear with others, as in a "
            f"mixture with equal components, so the likelihood ratio may not be chi-squared. {remedy}"
        )
    return NestingEvidence(True, boundaries)


def _search_limits(restricted: FitRecord, full: FitRecord, problem: Problem) -> NestingEvidence:
    """Test whether the restricted maximum equals the full model's at a limit of coordinates that only it has."""
    layout, (x, is_matched) = problem.layout, _match_names(restricted, full)
    low, high = _get_bounds(layout)
    is_log_scale = layout.boundary_masks.any(0)
    lower, upper = np.where(is_log_scale, [x - _LIMIT_OFFSET, x + _LIMIT_OFFSET], [low, high])
    is_candidate, identity = ~is_matched & (low < high), np.eye(len(x), dtype=bool)
    trials = [
        (identity[i], limits) for limits in (lower, upper) for i in np.flatnonzero(is_candidate & np.isfinite(limits))
    ]
    if (all_lower := is_candidate & np.isfinite(lower)).sum() > 1:
        trials.append((all_lower, lower))
    for mask, limits in trials:
        point = np.where(mask, limits, x)[None]
        if set(restricted.names) <= set(full.names):
            value = problem.criterion.evaluate(point, DerivativeRequest.VALUE).value[0]
        else:
            bounds = Bounds(np.where(mask, point, low), np.where(mask, point, high))
            value = find_maximum(problem.criterion, layout, point, bounds).value[0]
        if abs(value - restricted.loglik) < _LIMIT_TOLERANCE:
            return NestingEvidence(True, _get_coordinate_names(layout, np.flatnonzero(mask).tolist()))
    return NestingEvidence(None, [])


@np.errstate(all="ignore")
def examine_nesting(restricted: FitRecord, full: FitRecord) -> NestingEvidence:
    """Evaluate the likelihoods of two fits that have estimates, to find the restricted one within the full model."""
    problems = restricted.get_problem(), full.get_problem()
    specs = [problem.estimator.spec for problem in problems]
    has_extra_term = any("extra_loglik" in spec.kinds for spec in specs)
    kinds = [set(spec.kinds) - {"extra_loglik"} for spec in specs]
    if kinds[0] == kinds[1] and (not kinds[0] or all(spec.has_feature(Feature.SCORES) for spec in specs)):
        restricted_rows, full_rows = (_Contributions(problem, has_extra_term) for problem in problems)
        if 1 < np.count_nonzero(restricted_rows.weights) == np.count_nonzero(full_rows.weights):
            return _search_null_point(restricted, full, restricted_rows, full_rows)
    return _search_limits(restricted, full, problems[1])
