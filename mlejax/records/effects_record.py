"""The random or absorbed effects of one fit. Their errors need only these arrays, so a loaded fit has them too."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import NamedTuple

import jax
import numpy as np

from mlejax.core.errors import InputError
from mlejax.core.tree import make_readonly
from mlejax.core.types import Array, HostArray, Params
from mlejax.derivatives.sparse_hessian import SparsityPattern, SymmetricEntries
from mlejax.inputs.effects import EffectLeaf
from mlejax.inputs.layout import LeafSpec, ParameterLayout
from mlejax.inputs.pytree import build_tree, find_leaves
from mlejax.inputs.transforms import FixedEntriesTransform
from mlejax.objectives.absorbed import AbsorbedLikelihood
from mlejax.objectives.marginal import MAX_QUADRATURE_DIMENSION, MarginalLikelihood
from mlejax.problem.build import Problem
from mlejax.records.estimate import Estimate
from mlejax.solvers.inner_newton import Mode
from mlejax.variance.effects import EffectInformation, EffectJacobian, select_effects
from mlejax.variance.estimates import EstimateArrays

REFERENCE_NODE_COUNTS = {1: 25, 2: 11, 3: 7}  # by block size; accurate where Laplace is poorest, with binary outcomes


class ApproximationError(NamedTuple):
    """The gradient of a more accurate quadrature rule at the estimate, less that of the rule that was maximised."""

    node_count: int
    gradient: HostArray


@dataclass(frozen=True, eq=False, repr=False)
class EffectsRecord:
    """The m effects at the estimate, concatenated in the order of `start`."""

    leaves: tuple[LeafSpec, ...]
    positions: tuple[int, ...]  # the index of each leaf among all those of `start`
    is_absorbed: bool
    modes: HostArray  # infinite for an infinite effect, and NaN for an absorbed one without rows
    pattern: SparsityPattern
    entries: SymmetricEntries  # H
    sensitivity: Array  # (m, p): the derivative of the modes in the coordinates
    is_dropped: HostArray
    dropped_row_count: int = 0
    node_count: int = 1
    approximation_error: Callable[[], ApproximationError] | None = None  # computed on first use
    declarations: tuple[EffectLeaf, ...] | None = None  # None in a loaded or unpickled record: they hold code

    @cached_property
    def slices(self) -> list[slice]:
        offsets = itertools.accumulate((leaf.transform.size for leaf in self.leaves), initial=0)
        return [slice(*pair) for pair in itertools.pairwise(offsets)]

    @cached_property
    def information(self) -> EffectInformation:
        sizes = [leaf.transform.size for leaf in self.leaves]
        pattern, entries = jax.device_get((self.pattern, self.entries))
        return EffectInformation(pattern, entries, sizes, self.is_absorbed)

    @property
    def dropped_groups(self) -> dict[str, HostArray]:
        """For each absorbed leaf, the indices on its first axis whose rows were all dropped."""
        pairs = zip(self.leaves, self.slices, strict=True) if self.is_absorbed else ()
        masks = {leaf.name: self.is_dropped[span].reshape(*leaf.transform.shape[:1] or [1], -1) for leaf, span in pairs}
        return {name: make_readonly(np.flatnonzero(mask.all(1))) for name, mask in masks.items()}

    def _insert[Item](self, items: list[Item], effect_items: Sequence[Item]) -> list[Item]:
        for position, item in zip(self.positions, effect_items, strict=True):
            items.insert(position, item)
        return items

    def insert_modes(self, layout: ParameterLayout) -> ParameterLayout:
        """Return `layout` with a fixed leaf at the modes for each leaf of effects. Its coordinates are unchanged."""
        fixed_leaves = [
            leaf._replace(transform=FixedEntriesTransform(leaf.transform.shape, leaf.transform, ()))
            for leaf in self.leaves
        ]
        constants = self._insert([*layout.constants], [(self.modes[span],) for span in self.slices])
        return ParameterLayout(tuple(self._insert([*layout.leaves], fixed_leaves)), tuple(constants))

    def extend_start(self, layout: ParameterLayout, start: Params) -> Params:
        """Return `start`, which has the leaves of `layout`, with the leaves of effects: random ones at their modes."""
        if self.declarations is None and not self.is_absorbed:
            raise InputError(
                "fit.start needs the log-densities of the random leaves, which a loaded or unpickled result does not "
                "hold. Build the start from fit.params and mle.random."
            )
        leaves = []
        for index, (leaf, span) in enumerate(zip(self.leaves, self.slices, strict=True)):
            declaration = (
                EffectLeaf("real", 0, role="absorbed") if self.declarations is None else self.declarations[index]
            )
            values = np.nan_to_num(self.modes[span], posinf=0, neginf=0).reshape(leaf.transform.shape)
            leaves.append(replace(declaration, value=values, labels=leaf.labels))
        items = find_leaves(start, [leaf.location for leaf in layout.leaves])
        locations = [leaf.location for leaf in self._insert([*layout.leaves], [*self.leaves])]
        return build_tree(locations, self._insert([items[leaf.path] for leaf in layout.leaves], leaves))

    def __getstate__(self) -> dict:
        error = self.approximation_error and partial(ApproximationError, *self.approximation_error())
        return jax.device_get(vars(self)) | {"approximation_error": error, "declarations": None}


def _estimate_approximation_error(
    objective: MarginalLikelihood, x: HostArray, sensitivity: Array
) -> ApproximationError:
    node_count = max(REFERENCE_NODE_COUNTS[objective.max_block_size], 2 * (objective.quadrature or 1) - 1)
    reference = objective.replace_quadrature(node_count)
    mode = reference.find_mode(x)
    assert isinstance(mode, Mode)
    gradient, fitted_gradient = (rule.compute_gradient(x, mode, sensitivity) for rule in (reference, objective))
    return ApproximationError(node_count, gradient - fitted_gradient)


def build_effects_record(problem: Problem, estimates: EstimateArrays) -> EffectsRecord:
    """Return the effects at the last point of `estimates`; they are NaN if that point has no mode."""
    objective, joint_problem, x = problem.get_effects_objective(), problem.get_joint_problem(), estimates.solution.x
    size, declarations = len(objective.initial_effects), joint_problem.layout.effect_leaves
    modes, sensitivity = np.full(size, np.nan), np.full((size, len(x)), np.nan)
    entries = SymmetricEntries(modes, np.zeros(len(objective.pattern.rows)))
    if (derivatives := objective.find_derivatives(x)) and isinstance(mode := objective.find_mode(x), Mode):
        modes, entries, sensitivity = np.array(mode.point.effects), mode.point.information, derivatives.sensitivity
    leaves = tuple(joint_problem.layout.leaves[index] for index in declarations)
    is_absorbed = isinstance(objective, AbsorbedLikelihood)
    fields = modes, objective.pattern, entries, sensitivity, np.zeros(size, bool)
    record = EffectsRecord(leaves, tuple(declarations), is_absorbed, *fields, declarations=(*declarations.values(),))
    if isinstance(objective, AbsorbedLikelihood):
        modes[np.asarray(entries.diagonal) == 0] = np.nan
        signs = objective.infinite_signs
        modes[signs != 0] = np.inf * signs[signs != 0]
        row_count = 0 if problem.weights.dropped is None else int(problem.weights.dropped.sum() - estimates.dropped)
        return replace(record, is_dropped=objective.is_dropped, dropped_row_count=row_count)
    assert isinstance(objective, MarginalLikelihood)
    has_error = derivatives and estimates.solution.has_estimate and objective.max_block_size <= MAX_QUADRATURE_DIMENSION
    error = cache(partial(_estimate_approximation_error, objective, x, sensitivity)) if has_error else None
    return replace(record, node_count=objective.quadrature or 1, approximation_error=error)


def _compute_covariance(
    information: EffectInformation, jacobian: EffectJacobian, factor: HostArray, se: HostArray
) -> HostArray:
    matrix = information.compute_covariance(jacobian) + factor @ factor.T
    return np.where(np.isnan(se + se[:, None]), np.nan, matrix)


def build_effect_estimates(effects: EffectsRecord, estimates: EstimateArrays) -> dict[str, Estimate]:
    """Return `fit.effects`.

    The errors of random effects are conditional on the parameters. Those of absorbed effects are the classical errors
    of dummy variables.
    """
    size, information = len(effects.modes), effects.information
    variances, factor = np.full(size, np.nan), np.zeros((size, 0))
    if effects.is_absorbed:
        factor = np.asarray(effects.sensitivity) @ estimates.solution.inverse_factor
    if estimates.solution.has_estimate and estimates.weights != "sampling":
        with contextlib.suppress(InputError):  # absorbed effects may be too densely coupled to factorise
            variances = information.compute_variances(select_effects(np.arange(size), size))
    errors = np.sqrt(np.where(np.isfinite(effects.modes), variances + (factor**2).sum(1), np.nan))
    results = {}
    for leaf, span in zip(effects.leaves, effects.slices, strict=True):
        jacobian = select_effects(np.arange(size)[span], size)
        compute_cov = partial(_compute_covariance, information, jacobian, factor[span], errors[span])
        fields = effects.modes[span], errors[span], leaf.transform.shape, compute_cov, leaf.name
        results[leaf.name] = Estimate(*fields, entry_names=leaf.labels and list(leaf.iterate_entry_names()))
    return results
