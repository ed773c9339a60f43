"""The expected information as a sum or an integral of ss′ over the outcome's support, row by row."""

from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import numpy as np

from mlejax.core.errors import InputError
from mlejax.core.linalg import make_generic_values
from mlejax.core.tree import take_members
from mlejax.core.types import HostArray
from mlejax.derivatives.chunked_data import ChunkedData
from mlejax.inputs.columns import fetch_to_host
from mlejax.variance.quadrature import QuadratureRule, build_quadrature_rule, sum_masses

_CHUNK_PAIR_COUNT = 2**16  # pairs of a row and an outcome that are evaluated at a time
_BATCH_ROW_COUNT = 2048  # rows integrated at a time
_FIRST_BATCH_ROW_COUNT = 32  # few, so that a wrong density fails at once
_BREAKPOINT_COUNT = 12  # quantiles of the observed outcomes, from which further modes are sought
_SUM_TOLERANCE, _INTEGRAL_TOLERANCE = 1e-6, 1e-4  # of a density's total mass, over a list and over a range
_NEGLIGIBLE_MASS = 1e-25  # a node with less is skipped
_TAIL_MASS = 1e-12  # a node with less is skipped if its score overflows
_PERTURBATION = 1e-2  # of the coordinates, so that a zero coefficient hides no interaction
_INTERACTION_TOLERANCE = 1e-11  # relative and absolute change in a contribution
_MAX_LOG, _MAX_LOGIT = 700.0, 36.7  # beyond these, exp(t) overflows and the inverse logit rounds to 1


class SupportTransform(NamedTuple):
    """The outcome as a function of a variable t with an unbounded range."""

    outcome: Callable[[HostArray], HostArray]
    inverse: Callable[[HostArray], HostArray]
    log_derivative: Callable[[HostArray], HostArray]


SUPPORT_TRANSFORMS = {
    "count": SupportTransform(np.asarray, np.round, lambda t: np.where((t >= 0) & (t < 2**53), 0, -np.inf)),
    "real": SupportTransform(np.asarray, np.asarray, np.zeros_like),
    "positive": SupportTransform(np.exp, np.log, lambda t: np.where(abs(t) < _MAX_LOG, t, -np.inf)),
    "unit": SupportTransform(
        lambda t: np.exp(-np.logaddexp(0, -t)),
        lambda y: np.log(y) - np.log1p(-y),
        lambda t: np.where((t > -_MAX_LOG) & (t < _MAX_LOGIT), -np.logaddexp(0, t) - np.logaddexp(0, -t), -np.inf),
    ),
}


class NotADensityError(InputError):
    """The likelihood is not the distribution that the `Outcome` says it is."""


class OutcomeColumn(NamedTuple):
    """An objective, with the name of its outcome column and that column's indices among the arrays."""

    objective: ChunkedData
    name: Hashable
    source_indices: list[int]

    @property
    def observed(self) -> HostArray:
        return fetch_to_host(self.objective.arrays[self.source_indices[0]])

    @property
    def counted_rows(self) -> HostArray:
        return np.arange(self.objective.n) if self.objective.weights is None else np.flatnonzero(self.objective.weights)

    def replace_outcomes(self, outcomes: HostArray, objective: ChunkedData | None = None) -> ChunkedData:
        objective = objective or self.objective
        return objective.replace_arrays(
            [outcomes if i in self.source_indices else a for i, a in enumerate(objective.arrays)]
        )


def has_row_interaction(column: OutcomeColumn, x: HostArray) -> bool:
    """Return whether a contribution depends on another row's outcome. Any two row indices differ in some bit."""
    objective, observed, rows = column.objective, column.observed, column.counted_rows
    if objective.model.rowwise is not None:
        return False
    low, high = np.nanmin(observed[rows], 0), np.nanmax(observed[rows], 0)
    other = np.where(observed == high, np.where(low == high, high == 0, low), high).astype(observed.dtype)
    for point in x, x + _PERTURBATION * make_generic_values(len(x)):
        before = objective.compute_contributions(point)
        for bit, side in np.ndindex(len(rows).bit_length(), 2):
            is_changed = np.arange(len(rows)) >> bit & 1 == side
            changed = observed.copy()
            changed[rows[is_changed]] = other[rows[is_changed]]
            after = column.replace_outcomes(changed).compute_contributions(point)
            if not np.allclose(
                before[rows[~is_changed]],
                after[rows[~is_changed]],
                _INTERACTION_TOLERANCE,
                _INTERACTION_TOLERANCE,
                equal_nan=True,
            ):
                return True
    return False


def _iterate_objectives(
    column: OutcomeColumn, rows: HostArray, outcomes: HostArray
) -> Iterator[tuple[HostArray, ChunkedData, HostArray]]:
    """Yield objectives that together give `rows` these `outcomes`, each with its pairs and the rows that hold them."""
    if column.objective.model.rowwise is not None:
        unweighted = column.objective.replace_weights(None)
        for offset in range(0, len(rows), _CHUNK_PAIR_COUNT):
            pairs: HostArray = slice(offset, offset + _CHUNK_PAIR_COUNT)
            yield pairs, column.replace_outcomes(outcomes[pairs], unweighted.select_rows(rows[pairs])), slice(None)
        return
    order = np.argsort(rows, kind="stable")
    ranks = np.arange(len(rows)) - np.searchsorted(rows[order], rows[order])
    for pairs in np.split(order[np.argsort(ranks, kind="stable")], np.bincount(ranks).cumsum()[:-1]):
        outcome_values = column.observed.astype(outcomes.dtype)
        outcome_values[rows[pairs]] = outcomes[pairs]
        yield pairs, column.replace_outcomes(outcome_values), rows[pairs]


def _compute_log_density(column: OutcomeColumn, x: HostArray, rows: HostArray, outcomes: HostArray) -> HostArray:
    values = np.empty(len(rows))
    for pairs, objective, row_indices in _iterate_objectives(column, rows, outcomes):
        values[pairs] = objective.compute_contributions(x)[row_indices]
    return np.where(np.isfinite(values), values, -np.inf)


def _iterate_rules(
    column: OutcomeColumn, support: str, x: HostArray, batches: list[HostArray]
) -> Iterator[QuadratureRule]:
    """Yield the rule of each batch of rows. The search for a row's modes starts from the observed outcomes."""
    transform, is_discrete = SUPPORT_TRANSFORMS[support], support == "count"
    starts = transform.inverse(column.observed.astype(float))
    observed = starts[column.counted_rows]
    observed = np.sort(observed[np.isfinite(observed)]) if np.isfinite(observed).any() else np.zeros(1)
    starts = np.where(np.isfinite(starts), starts, observed[len(observed) // 2])
    breakpoints = np.union1d(
        observed[np.linspace(0, len(observed) - 1, _BREAKPOINT_COUNT).astype(int)], [0] * is_discrete
    )

    def compute_log_density(rows: HostArray, t: HostArray) -> HostArray:
        return _compute_log_density(column, x, rows, transform.outcome(t)) + transform.log_derivative(t)

    for rows in batches:
        rule = build_quadrature_rule(compute_log_density, rows, starts[rows], breakpoints, is_discrete)
        yield rule._replace(points=transform.outcome(rule.points))


def _sum_outer_products(scores: HostArray, basis: HostArray, masses: HostArray, weights: HostArray) -> HostArray:
    """Return Σ ss′ along `basis`. Scores can overflow in a tail, and anywhere for a coordinate on a boundary."""
    scores = (scores if (is_free := basis.any(1)).all() else np.where(is_free, scores, 0)) @ basis
    if not np.isfinite(scores).all():
        scores[~np.isfinite(scores).all(1) & (masses < _TAIL_MASS)] = 0
    return (scores.T * (masses * weights)) @ scores


def _check_masses(column: OutcomeColumn, rows: HostArray, masses: HostArray, tolerance: float) -> None:
    if (is_invalid := ~(abs(masses - 1) < tolerance)).any():
        raise NotADensityError(
            f"The density of '{column.name}' does not sum to 1 over its support: in row {rows[is_invalid][0]} it comes "
            f"to {masses[is_invalid][0]:.7g}. Keep every constant in the likelihood and check the support; for a "
            "censored outcome, give mle.Outcome `simulate` in place of `support`."
        )


def _sum_over_values(
    column: OutcomeColumn, values: HostArray, x: HostArray, basis: HostArray, weights: HostArray
) -> HostArray:
    total, total_masses = np.zeros((basis.shape[1],) * 2), np.zeros(len(weights))
    for value in values:
        objective, offset = column.replace_outcomes(np.full(column.observed.shape, value)), 0
        masses = np.where(weights > 0, np.nan_to_num(np.exp(objective.compute_contributions(x))), 0)
        total_masses += masses
        for scores in objective.iterate_scores(x):
            rows, offset = slice(offset, offset + len(scores)), offset + len(scores)
            total += _sum_outer_products(scores, basis, masses[rows], weights[rows])
    _check_masses(column, column.counted_rows, total_masses[column.counted_rows], _SUM_TOLERANCE)
    return total


def _integrate_over_range(
    column: OutcomeColumn, support: str, x: HostArray, basis: HostArray, weights: HostArray
) -> HostArray:
    total, batches = np.zeros((basis.shape[1],) * 2), [column.counted_rows]
    if (rowwise := column.objective.model.rowwise) and sum(rowwise) == len(
        column.source_indices
    ):  # no covariates: all rows have one distribution
        batches, weights = [batches[0][:1]], np.broadcast_to(weights.sum(), len(weights))
    elif rowwise:
        batches = np.split(batches[0], range(_FIRST_BATCH_ROW_COUNT, len(batches[0]), _BATCH_ROW_COUNT))
    for batch, rule in zip(batches, _iterate_rules(column, support, x, batches), strict=True):
        _check_masses(column, batch, sum_masses(rule, batch), _INTEGRAL_TOLERANCE)
        rows, outcomes, masses = take_members(rule, abs(rule.masses) > _NEGLIGIBLE_MASS)
        for pairs, objective, row_indices in _iterate_objectives(column, rows, outcomes):
            scores = np.concatenate([*objective.iterate_scores(x)])[row_indices]
            total += _sum_outer_products(scores, basis, masses[pairs], weights[rows[pairs]])
    return total


def compute_expected_information(
    column: OutcomeColumn, support: HostArray | str, x: HostArray, basis: HostArray
) -> HostArray:
    """Return the expected information along `basis`. `support` lists values, or is a key of `SUPPORT_TRANSFORMS`."""
    weights = np.ones(column.objective.n) if column.objective.weights is None else column.objective.weights
    return (_integrate_over_range if isinstance(support, str) else _sum_over_values)(column, support, x, basis, weights)
