"""From the validated joint problem to the problem in the parameters alone, without random or absorbed effects."""

from __future__ import annotations

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.core.errors import InputError
from mlejax.core.estimators import EstimatorSpec, EstimatorStatistics
from mlejax.core.linalg import make_generic_values
from mlejax.core.solution import Solution, TerminationReason
from mlejax.core.types import Array, Data, HostArray, Params
from mlejax.derivatives.blocking import ProgramProperties, build_unblocked_model
from mlejax.derivatives.sparse_hessian import Leaves, Terms, build_joint_function
from mlejax.inputs.layout import ParameterLayout
from mlejax.inputs.options import parse_integer
from mlejax.inputs.pytree import find_leaves
from mlejax.inputs.table import read_data
from mlejax.objectives.absorbed import AbsorbedLikelihood
from mlejax.objectives.marginal import MarginalLikelihood
from mlejax.problem.build import Estimator, Problem, build_problem, make_start_error
from mlejax.problem.validation import validate_function
from mlejax.solvers.inner_newton import InnerFailure
from mlejax.solvers.semidefinite import compute_rank
from mlejax.tracing.program import Program
from mlejax.tracing.summands import split_summands
from mlejax.tracing.trace import LeafConstant, trace_likelihood

ZERO_SCALE = 1e-12  # stands for a variance or standard deviation of 0; far above the rounding error of a centred effect
MAX_NODE_COUNT = 100  # for each effect; the outermost weights of a larger rule are below 1e-78


@dataclass(frozen=True)
class _EffectsEstimator(Estimator):
    kinds: tuple[str, ...]

    @property
    def spec(self) -> EstimatorSpec:
        return EstimatorSpec(self.kinds)

    def complete_solution(self, problem: Problem, solution: Solution) -> tuple[Solution, EstimatorStatistics]:
        objective = problem.get_effects_objective()
        if solution.reason == TerminationReason.SUPPORT_BOUNDARY and objective.failures:  # no boundary of the model's
            reason, inverse_factor = np.array(TerminationReason.STALLED), np.nan * solution.inverse_factor
            solution = solution._replace(reason=reason, inverse_factor=inverse_factor)
        if not objective.has_scores:  # the engine was given A in place of B
            solution = solution._replace(score_outer_product=np.nan * solution.score_outer_product)
        if not isinstance(objective, AbsorbedLikelihood):
            joint, effect_leaves = objective.joint, problem.get_joint_problem().layout.effect_leaves
            flat_leaves = [index for index, leaf in effect_leaves.items() if leaf.log_density is None]
            return solution, EstimatorStatistics(
                block_count=np.float64(objective.n),
                flat_effect_count=np.float64(sum(joint.leaves.sizes[index] for index in flat_leaves)),
                flat_design_checksum=np.float64(_compute_design_checksum(joint.parts[0], flat_leaves)),
            )
        mode, rank = objective.find_mode(solution.x), np.nan
        if not isinstance(mode, InnerFailure):
            rank = compute_rank(objective.solver, mode.point.information, objective.joint.leaves.effect_sizes)
        return solution, EstimatorStatistics(
            parameter_offset=np.array(rank, float), absorbed_count=np.array(rank, float)
        )

    def make_start_error(self, problem: Problem, x: Array) -> InputError:
        return _make_start_error(problem, x)


def _compute_design_checksum(rows: Terms, leaf_indices: list[int]) -> float:
    """Return a checksum of the data that multiply or index some leaves. The order of the columns does not change it."""
    program, leaf_count = rows.program, len(rows.program.inputs) - len(rows.arrays)
    leaves = {program.inputs[index] for index in leaf_indices}
    selections = program.find_dependents(leaves) - program.find_dependents(set(program.inputs) - leaves)
    products = [op for op in program.ops if op.name in ("dot_general", "gather", "mul")]
    factors = {variable for op in products if not selections.isdisjoint(op.inputs) for variable in op.inputs}
    factors -= program.find_dependents(program.inputs[:leaf_count])
    checksum = 0.0
    for variable, array in zip(program.inputs[leaf_count:], rows.arrays, strict=True):
        if not factors.isdisjoint(program.find_dependents([variable])):
            matrix = np.nan_to_num(np.atleast_1d(np.asarray(array, float)))
            checksum += abs(make_generic_values(len(matrix))) @ np.square(matrix.reshape(len(matrix), -1)).sum(1)
    return checksum


def _make_start_error(problem: Problem, x: HostArray) -> InputError:
    objective, joint_problem = problem.get_effects_objective(), problem.get_joint_problem()
    joint_x = np.concatenate(objective.joint.leaves.split(x, np.asarray(objective.initial_effects)))
    is_counted = True if joint_problem.weights.values is None else joint_problem.weights.values > 0
    if (~np.isfinite(joint_problem.objective.compute_contributions(joint_x)) & is_counted).any():
        return make_start_error(joint_problem, joint_x)
    names = ", ".join(repr(joint_problem.layout.leaves[index].name) for index in joint_problem.layout.effect_leaves)
    failure = objective.find_mode(x)
    if failure is InnerFailure.NOT_POSITIVE_DEFINITE:
        return InputError(
            f"At the start, {failure.value} ({names}), so they have no strict maximum. Check that each log_density "
            "has the right sign and that a leaf without one is identified; if the model is symmetric in the effects, "
            "start them away from 0."
        )
    reason = failure.value if isinstance(failure, InnerFailure) else "a derivative in the parameters is not finite"
    return InputError(
        f"At the start, the effects ({names}) could not be eliminated: {reason}. Check that each log_density is finite "
        "at the starting values of its leaf, and start the parameters closer to their estimates."
    )


def prepare_log_densities(
    layout: ParameterLayout, x: HostArray
) -> tuple[tuple[Program, list[Array], None], ProgramProperties]:
    """Trace the sum of the random leaves' log-densities, and validate it at the coordinates `x` of all leaves."""
    locations = [leaf.location for leaf in layout.leaves]
    densities = [(layout.leaves[i], leaf.log_density) for i, leaf in layout.effect_leaves.items() if leaf.log_density]

    def sum_log_densities(params: Params, _: Data) -> jax.Array:
        values, total = find_leaves(params, locations), jnp.zeros(())
        for leaf, log_density in densities:
            if (terms := log_density(values[leaf.path], params)) is None:
                raise InputError(f"The log_density of '{leaf.name}' returns None; it must return an array.")
            total += jnp.sum(terms)
        return total

    name = "The log_density(u, params) of a random leaf"
    traced = trace_likelihood(sum_log_densities, layout, read_data({}), name=name)
    arrays, _ = validate_function(traced, layout, x, name)
    is_fixed_zero = [isinstance(s, LeafConstant) and a == 0 for s, a in zip(traced.sources, arrays, strict=True)]
    if any(map(np.any, is_fixed_zero)):  # a scale that is fixed at 0 makes the density singular: take the limit
        inputs = [*(x[span] for span in layout.coordinate_slices), *arrays]
        if not np.isfinite(jax.jit(traced.program.run)(inputs)[0]).all():
            arrays = [
                a + ZERO_SCALE * mask if np.any(mask) else a for a, mask in zip(arrays, is_fixed_zero, strict=True)
            ]
    return (split_summands(traced.program), arrays, None), build_unblocked_model(traced).properties


def _check_effect_leaves(problem: Problem, quadrature: int | None) -> None:
    roles = {leaf.role for leaf in problem.layout.effect_leaves.values()}
    if quadrature is not None and roles != {"random"}:
        raise InputError("quadrature= integrates over random effects, and `start` has no mle.random leaf.")
    if len(roles) > 1:
        raise InputError(
            "`start` has both mle.random and mle.absorbed leaves, and the absorbed effects that maximise the marginal "
            "likelihood are not those of the joint mode. Declare them as ordinary parameters, or as mle.random(v) "
            "without a density, which integrates them out as REML does."
        )
    if "random" in roles and problem.weights.sampling:
        raise InputError(
            "prob_weights cannot be used with mle.random: a weight multiplies a row inside its group's integral, so "
            "the estimates would depend on the scale of the weights. freq_weights, which repeat rows, are valid."
        )
    for index in problem.layout.effect_leaves:
        leaf = problem.layout.leaves[index]
        if not 0 < leaf.transform.coordinate_count == leaf.transform.size:
            raise InputError(f"The effects '{leaf.name}' must have at least one entry, and none that is fixed.")


def eliminate_effects(problem: Problem, x: HostArray, quadrature: int | None = None) -> tuple[Problem, HostArray]:
    """Return the problem without the random or absorbed leaves of `problem`, and its start.

    Raises:
        InputError: The effects cannot be combined with an option, or are too densely coupled for the memory.
    """
    layout, traced = problem.layout, problem.traced
    _check_effect_leaves(problem, quadrature)
    node_count = 1 if quadrature is None else parse_integer(quadrature, "quadrature", 1)
    if node_count > MAX_NODE_COUNT:
        raise InputError(f"quadrature={node_count} is too large: the limit is {MAX_NODE_COUNT} nodes.")
    sizes = tuple(leaf.transform.coordinate_count for leaf in layout.leaves)
    leaves = Leaves(sizes, tuple(index in layout.effect_leaves for index in range(len(sizes))))
    is_effect = np.repeat(leaves.is_effect, sizes)
    joint_x, x, initial_effects = x, x[~is_effect], x[is_effect]

    rows = split_summands(traced.program) if traced.is_scalar else traced.program
    parts = [(rows, jax.device_put(problem.get_chunked_data().get_full_arrays()), problem.objective.weights)]
    problem.objective.release()
    properties = [build_unblocked_model(traced).properties]
    if any(leaf.log_density for leaf in layout.effect_leaves.values()):
        density_part, density_properties = prepare_log_densities(layout, joint_x)
        parts.append(density_part)
        properties.append(density_properties)
    if not all(part.is_reversible for part in properties):
        raise InputError(
            "A model with random or absorbed effects needs reverse-mode derivatives, which lax.while_loop lacks. Use "
            "lax.scan, or lax.fori_loop with constant limits."
        )
    joint, is_smooth = build_joint_function(leaves, parts), all(part.is_smooth for part in properties)
    outer = replace(problem, layout=layout.remove_effects(), joint_problem=problem)

    if any(leaf.role == "absorbed" for leaf in layout.effect_leaves.values()):
        objective = AbsorbedLikelihood(joint, initial_effects, is_smooth, problem.weights.sampling)
        objective.has_scores = not traced.is_scalar
        return _drop_infinite_effects(
            replace(outer, objective=objective, estimator=_EffectsEstimator(("absorbed",))), x
        ), x
    marginal = MarginalLikelihood(joint, initial_effects, is_smooth)
    marginal.has_scores &= not traced.is_scalar
    if quadrature is not None:
        marginal = marginal.replace_quadrature(node_count)
    if not all(leaf.log_density for leaf in layout.effect_leaves.values()):
        _check_finite_mode(marginal, layout, x)
    kinds = ["laplace" if node_count == 1 else "quadrature"]
    kinds += ["single_block"] if marginal.n <= 1 else ["shared_density_terms"] if marginal.has_shared_terms else []
    return replace(outer, objective=marginal, estimator=_EffectsEstimator(tuple(kinds))), x


def _check_finite_mode(objective: MarginalLikelihood, layout: ParameterLayout, x: HostArray) -> None:
    """Raise an `InputError` if an effect with a flat measure has no finite mode, so that its integral diverges."""
    mode = objective.find_mode(x)
    if not isinstance(mode, InnerFailure) and (direction := objective.find_divergence(x, mode)).any():
        indices = np.flatnonzero(np.repeat(objective.joint.leaves.is_effect, objective.joint.leaves.sizes))
        name = layout.names[np.flatnonzero(layout.entry_coordinates == indices[np.argmax(direction != 0)])[0]]
        raise InputError(
            f"The random effect {name} has no finite mode, as when it predicts its outcomes perfectly, so its "
            "integral under a flat measure is infinite. Give its leaf a log_density, or use mle.absorbed."
        )


def retrace_effects(problem: Problem, x: HostArray) -> Problem:
    """Return the problem with effects that its functions and data give now, validated at the coordinates `x`."""
    joint, objective = problem.get_joint_problem(), problem.get_effects_objective()
    joint_x = objective.compute_joint_coordinates(x)
    retraced = build_problem(joint.loglik, joint.layout, joint_x, joint.table, *joint.options)
    return eliminate_effects(retraced, joint_x, objective.quadrature)[0]


def _drop_infinite_effects(problem: Problem, x: HostArray) -> Problem:
    """Return `problem` without the rows that an infinite effect makes constant."""
    objective, weights = problem.objective, problem.weights
    assert isinstance(objective, AbsorbedLikelihood)
    if isinstance(mode := objective.find_mode(x), InnerFailure):
        raise _make_start_error(problem, x)
    signs, is_constant = objective.find_infinite_effects(x, mode)
    start, is_dropped = np.array(mode.point.effects), np.zeros(len(signs) + 1, bool)
    if is_constant.any():
        if not problem.traced.is_scalar:
            weights = weights.drop_rows(is_constant if weights.dropped is None else is_constant | weights.dropped)
            if not weights.values.any():
                raise InputError(
                    "Every row is in a group whose absorbed effect is infinite, as when the outcome is constant within "
                    "each group, so the rows say nothing about the parameters. Absorb fewer effects."
                )
        indices = np.asarray(objective.joint.parts[0].effect_indices)
        is_dropped[indices[:, is_constant]] = True
        is_dropped[indices[:, ~is_constant]] = False
        start[is_dropped[:-1]] = np.asarray(objective.initial_effects)[is_dropped[:-1]]
        objective = objective.replace_weights(
            1.0 * ~is_constant if weights.values is None else weights.values / weights.scale
        )
    objective.initial_effects, objective.infinite_signs, objective.is_dropped = (
        jax.device_put(start),
        signs,
        is_dropped[:-1],
    )
    return replace(problem, objective=objective, weights=weights)
