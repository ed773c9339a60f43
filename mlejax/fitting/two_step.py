"""`mle.estimated` leaves: parameters that come from an earlier fit to the same rows.

The stacked estimating equations are block triangular. Their sandwich is therefore that of the last stage alone, once
each row's equations have gained the row's influence on the earlier estimates, times the equations' derivative in them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.core.errors import InputError
from mlejax.core.estimators import EstimatorSpec, EstimatorStatistics, Feature
from mlejax.core.linalg import mask_with_identity
from mlejax.core.solution import Solution
from mlejax.core.types import NOT_COMPUTED, Array, DerivativeRequest, HostArray, Loglik, Objective, Params
from mlejax.derivatives.chunked_data import ChunkedData
from mlejax.derivatives.custom_passes import replace_input
from mlejax.inputs.constraints import Leaf
from mlejax.inputs.layout import LeafSpec, ParameterLayout
from mlejax.inputs.pytree import Location, build_tree, find_leaves, flatten_start, format_path
from mlejax.inputs.transforms import Transform
from mlejax.problem.build import Estimator, Problem, ProblemObjective
from mlejax.problem.same_rows import check_same_rows
from mlejax.problem.user_functions import build_with_same_weights, unwrap_function
from mlejax.records.fit_record import FitRecord
from mlejax.variance.jumps import check_jumps

# The estimators whose contributions are the rows of the data; random and absorbed effects regroup or drop them.
_ROW_KINDS = frozenset({"penalty", "jeffreys", "extra_loglik", "two_step", "gmm"})


@dataclass(frozen=True)
class EstimatedLeaf(Leaf):
    """A leaf whose values are the estimates of `record`."""

    record: FitRecord = field(kw_only=True)


def declare_estimated(record: FitRecord) -> EstimatedLeaf:
    """Return the leaf of a first fit, or raise an InputError if its sampling error is not known."""
    record.estimates.estimator.require_feature(Feature.SCORES, "mle.estimated")
    if not np.isfinite(record.estimates.solution.inverse_factor).all():
        raise InputError(f"mle.estimated needs a first fit with standard errors, and its status is '{record.status}'.")
    _check_has_row_scores(record.get_problem(), "The first fit")
    return EstimatedLeaf("estimated", (), record=record)


def _check_has_row_scores(problem: Problem, subject: str) -> None:
    if problem.traced.is_scalar or not _ROW_KINDS.issuperset(problem.estimator.spec.kinds):
        raise InputError(
            f"{subject} of a two-step estimator needs a score for each row. Its likelihood must return one value for "
            "each observation, and have no random or absorbed effects."
        )


def _find_source_index(problem: Problem, array: HostArray) -> int | None:
    """Return the index of the input that holds `array`, a constant of the traced function; None if it is unused."""
    matches = (isinstance(s, np.ndarray) and np.array_equal(s, array) for s in problem.traced.sources)
    return next((index for index, is_match in enumerate(matches) if is_match), None)


class _Stage(NamedTuple):
    """An earlier fit."""

    problem: Problem
    solution: Solution


@dataclass(frozen=True, eq=False)
class FirstStages:
    """The `mle.estimated` leaves of a `start`. Their flat entries, leaf after leaf, are `values`."""

    leaves: dict[Location, Leaf]  # all the leaves of `start`
    stages: tuple[_Stage, ...]
    joint_data: ChunkedData = NOT_COMPUTED  # the last stage, in its coordinates followed by `values`
    source_index: int | None = None  # the input of the last stage's program that holds `values`

    @cached_property
    def values(self) -> HostArray:
        return np.concatenate([problem.layout.compute_values(solution.x) for problem, solution in self.stages])

    @property
    def last_stage_locations(self) -> list[Location]:
        return [location for location, leaf in self.leaves.items() if not isinstance(leaf, EstimatedLeaf)]

    @property
    def estimated_leaves(self) -> dict[Location, Leaf]:
        return {location: leaf for location, leaf in self.leaves.items() if isinstance(leaf, EstimatedLeaf)}

    @property
    def last_stage_start(self) -> Params:
        """`start` without the estimated leaves."""
        return build_tree(self.last_stage_locations, [self.leaves[location] for location in self.last_stage_locations])

    def insert_leaves(self, params: Params, items: Iterable[object]) -> Params:
        """Return `params`, which has the last stage's leaves, with one of `items` at each estimated leaf."""
        arrays, items = find_leaves(params, self.last_stage_locations), iter(items)
        leaves = [
            next(items) if isinstance(leaf, EstimatedLeaf) else arrays[at.path] for at, leaf in self.leaves.items()
        ]
        return build_tree(list(self.leaves), leaves)

    def insert_values(self, params: Params, values: jax.Array) -> Params:
        """Return `params` with the earlier stages' parameters, given as flat `values`."""
        layouts = [problem.layout for problem, _ in self.stages]
        parts = jax.lax.split(values, [len(layout.names) for layout in layouts])
        return self.insert_leaves(params, [layout.unflatten(part) for layout, part in zip(layouts, parts, strict=True)])

    def extend_layout(self, layout: ParameterLayout) -> ParameterLayout:
        """Return the layout of all of `start`: the coordinates of `layout`, and then `values`, unconstrained."""
        leaves = [leaf._replace(location=at) for leaf, at in zip(layout.leaves, self.last_stage_locations, strict=True)]
        for outer, (problem, _) in zip(self.estimated_leaves, self.stages, strict=True):
            for inner, transform, labels in problem.layout.leaves:
                containers = [at.containers or (None,) * len(at.path) for at in (outer, inner)]
                location = Location(outer.path + inner.path, containers[0] + containers[1])
                leaves.append(LeafSpec(location, Transform(transform.shape), labels))
        return ParameterLayout(tuple(leaves), layout.constants + ((),) * (len(leaves) - len(layout.leaves)))

    def compute_factor(self) -> HostArray:
        """Return the block-diagonal F for which FF′ holds each stage's A⁻¹, in `values`."""
        factors = (
            first.layout.multiply_jacobian(solution.x, solution.inverse_factor) for first, solution in self.stages
        )
        return reduce(_join_diagonally, factors)

    def extend_steps(self, steps: HostArray) -> HostArray:
        """Return `steps`, rows in the last stage's coordinates, and a step of about one error in each earlier one."""
        return _join_diagonally(steps, self.compute_factor().T)

    def bind_function(self, function: Loglik) -> Loglik:
        """Return `function` as a function of the last stage's parameters alone."""
        function = unwrap_function(function, "The first argument")
        return lambda params, data: function(self.insert_values(params, jnp.asarray(self.values)), data)

    def attach(self, problem: Problem, function: Loglik, x: HostArray) -> FirstStages:
        """Return the stages for `problem`, which traced `bind_function(function)`, after checking its rows."""
        _check_has_row_scores(problem, "The last stage")
        names = [format_path(location.path) for location in self.estimated_leaves]
        for name, stage in zip(names, self.stages, strict=True):
            check_same_rows(stage.problem, problem, name)
        layout, joint_x = self.extend_layout(problem.layout), np.r_[x, self.values]
        joint = build_with_same_weights(problem, function, layout, joint_x, problem.table)
        return replace(self, joint_data=joint.get_chunked_data(), source_index=_find_source_index(problem, self.values))

    def add_influence(self, problem: Problem, chunks: Iterable[HostArray], jacobian: HostArray) -> Iterator[HostArray]:
        """Yield the rows of `chunks` plus each row's influence on their sum through the earlier stages.

        `jacobian` is the derivative of that weighted sum in `values`.
        """
        streams, offset = [], 0
        for first, solution in self.stages:
            factor = first.layout.multiply_jacobian(solution.x, solution.inverse_factor)
            columns, offset = jacobian[:, offset : offset + len(factor)], offset + len(factor)
            projection = solution.inverse_factor @ (np.where(factor.any(1), columns, 0) @ factor).T
            streams.append(_RowReader(_iterate_influence(first, solution, projection)))
        weights = _RowReader([problem.objective.weights])
        for chunk in chunks:
            influence = sum(stream.read(len(chunk)) for stream in streams)
            if problem.objective.weights is not None:  # the caller multiplies the result by these weights
                divisors = weights.read(len(chunk))[:, None]
                influence = np.divide(influence, divisors, out=np.zeros(np.shape(influence)), where=divisors > 0)
            yield chunk + influence

    def resample(self, problem: Problem, weights: HostArray) -> tuple[FirstStages, Problem]:
        """Return the stages refitted to the resample that has `weights`, and `problem` at their new values."""
        base, stages = problem.objective.weights, []
        counts = weights if base is None else np.divide(weights, base, out=np.zeros(len(base)), where=base > 0)
        for first, solution in self.stages:
            first_weights = counts if first.objective.weights is None else counts * first.objective.weights
            resample, solution = first.estimator.solve_resample(first, solution.x, first_weights)
            solution = resample.estimator.complete_solution(resample, solution)[0]
            if not np.isfinite(solution.inverse_factor).all():
                raise InputError("The first stage has no regular estimate in this resample.")
            stages.append(_Stage(resample, solution))
        refitted = replace(self, stages=tuple(stages), joint_data=self.joint_data.replace_weights(weights))
        if self.source_index is None:
            return refitted, problem
        objective = replace_input(problem.get_chunked_data(), self.source_index, refitted.values)
        return refitted, replace(problem, objective=objective)


def _join_diagonally(upper: HostArray, lower: HostArray) -> HostArray:
    return np.vstack([np.pad(upper, [(0, 0), (0, lower.shape[1])]), np.pad(lower, [(0, 0), (upper.shape[1], 0)])])


def _iterate_influence(problem: Problem, solution: Solution, projection: HostArray) -> Iterator[HostArray]:
    """Yield a stage's weighted scores times `projection`. The score of a coordinate on a boundary may not be finite."""
    is_moving, weights = solution.inverse_factor.any(1), _RowReader([problem.objective.weights])
    for chunk in problem.estimator.iterate_scores(problem, solution):
        influence = np.where(is_moving, chunk, 0) @ projection
        yield influence if problem.objective.weights is None else influence * weights.read(len(chunk))[:, None]


class _RowReader:
    """Reads consecutive rows from chunks of any lengths."""

    def __init__(self, chunks: Iterable[HostArray]) -> None:
        self._chunks, self._buffer = iter(chunks), np.zeros(0)

    def read(self, row_count: int) -> HostArray:
        parts = []
        while row_count:
            chunk = self._buffer if len(self._buffer) else next(self._chunks)
            parts.append(chunk[:row_count])
            self._buffer, row_count = chunk[row_count:], row_count - len(parts[-1])
        return np.concatenate(parts)


def find_first_stages(start: Params) -> FirstStages | None:
    """Return the estimated leaves of `start`, or None if it has none."""
    leaves = flatten_start(start)
    records = [leaf.record for _, leaf in leaves if isinstance(leaf, EstimatedLeaf)]
    if not records:
        return None
    if len(records) == len(leaves):
        raise InputError("Every leaf of `start` is mle.estimated, so there is nothing to estimate.")
    stages = tuple(_Stage(record.get_problem(), record.estimates.solution) for record in records)
    return FirstStages(dict(leaves), stages)


def remove_estimated_leaves(starts: Sequence[Params] | int | None) -> Sequence[Params] | int | None:
    """Return the option `starts` without estimated leaves, which are the same for every start."""
    if not isinstance(starts, list | tuple):
        return starts
    return [stages.last_stage_start if (stages := find_first_stages(start)) else start for start in starts]


def sum_outer_products(chunks: Iterable[HostArray], data: ProblemObjective) -> HostArray:
    """Return Σ w ψψ′ over the rows ψ of `chunks`, with the weights of `data`; sampling weights are squared."""
    weights, total = _RowReader([data.weights]), 0
    for chunk in chunks:
        factors = 1.0 if data.weights is None else weights.read(len(chunk)) ** (1 + data.has_sampling_weights)
        total = total + (chunk.T * factors) @ chunk
    return total


@dataclass(frozen=True, eq=False)
class TwoStepEstimator(Estimator):
    """The estimator `base`, with scores that include the earlier stages."""

    base: Estimator
    stages: FirstStages

    @property
    def spec(self) -> EstimatorSpec:
        return self.base.spec.add_kind("two_step")

    def build_criterion(self, problem: Problem) -> Objective:
        return self.base.build_criterion(problem)

    def make_start_error(self, problem: Problem, x: Array) -> InputError:
        return self.base.make_start_error(problem, x)

    def _evaluate_equations(self, x: HostArray) -> tuple[HostArray, HostArray]:
        """Return the last stage's gradient and its Jacobian, at its coordinates followed by the earlier values."""
        _, gradient, information, _ = self.stages.joint_data.evaluate(x[None], DerivativeRequest.FULL)
        size = len(x) - len(self.stages.values)
        return gradient[0, :size], -information[0, :size]

    def iterate_scores(self, problem: Problem, solution: Solution) -> Iterator[Array]:
        jacobian = self._evaluate_equations(np.r_[solution.x, self.stages.values])[1][:, len(solution.x) :]
        return self.stages.add_influence(problem, self.base.iterate_scores(problem, solution), jacobian)

    def complete_solution(self, problem: Problem, solution: Solution) -> tuple[Solution, EstimatorStatistics]:
        solution, statistics = self.base.complete_solution(problem, solution)
        if not np.isfinite(basis := solution.inverse_factor).all():
            return solution, statistics
        whitened = (np.where(basis.any(1), chunk, 0) @ basis for chunk in self.iterate_scores(problem, solution))
        outer_product = mask_with_identity(sum_outer_products(whitened, problem.objective), ~basis.any(0))
        solution = solution._replace(score_outer_product=outer_product)
        if not self.stages.joint_data.is_smooth:
            x, steps = np.r_[solution.x, self.stages.values], self.stages.extend_steps(basis[:0])
            solution = check_jumps(solution, self._evaluate_equations, x, steps, basis.T)
        return solution, statistics

    def solve_resample(self, problem: Problem, x: Array, weights: Array) -> tuple[Problem, Solution]:
        stages, problem = self.stages.resample(problem, weights)
        return self.base.solve_resample(replace(problem, estimator=replace(self, stages=stages)), x, weights)


type ProblemReader = Callable[[Loglik, Params], tuple[Problem, HostArray]]


def read_last_stage(
    read_problem: ProblemReader, function: Loglik, start: Params
) -> tuple[Problem, HostArray, FirstStages | None]:
    """Return `read_problem(function, start)` with any estimated leaves held at their values, and those leaves."""
    if (stages := find_first_stages(start)) is None:
        return *read_problem(function, start), None
    problem, x = read_problem(stages.bind_function(function), stages.last_stage_start)
    return problem, x, stages.attach(problem, function, x)
