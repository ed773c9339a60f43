"""An objective in the parameters x alone, from a joint function f(x, u) whose effects u are held at their mode û(x).

The objective is G(x, û(x)), for a criterion G: f itself for absorbed effects, and an approximation to the logarithm
of its integral for random effects. With H the negative Hessian of f in u, the sensitivity is U = dû/dx = H⁻¹ f_ux and
the adjoint is λ = H⁻¹ G_u. The first two derivatives of the objective are exactly those at δ = 0 of

    G(x + δ, û + Uδ) + λ′ f_u(x + δ, û + Uδ),

so no derivative passes through the iterations or through a factorisation.
"""

from __future__ import annotations

import copy
import itertools
import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mlejax.core.linalg import get_diagonal
from mlejax.core.types import NOT_COMPUTED, Array, DerivativeRequest, Evaluation, HostArray, MemberIndex, Objective
from mlejax.derivatives.sparse_hessian import BATCH_ELEMENT_COUNT, JointFunction, SparsityPattern, SymmetricEntries
from mlejax.solvers.elimination_plan import EliminationPlan
from mlejax.solvers.inner_newton import InnerFailure, Mode, choose_start, evaluate_point, find_mode

LARGE_ROW_COUNT = 10_000  # from here, an evaluation takes long enough that saving one matters
REUSE_DISTANCE = 2e-5  # in standard errors; with that many rows, a score changes by a hundredth of this share
DIVERGING_CURVATURE = 0.7  # towards an infinite effect, a Newton step multiplies the curvature by about 1/e
UNDERFLOWED_CURVATURE = 1e-13  # relative to the start; the gradient is then rounding error, and the step is arbitrary
PREDICTION_LOSS = 0.1  # predicted effects are used unchecked unless they lose this share of the terms' magnitude


class CriterionValue(NamedTuple):
    """G at one point. The last two fields are None where the derivatives do not need them."""

    total: jax.Array
    contributions: jax.Array  # unweighted
    effect_gradient: jax.Array | None = None  # f_u
    information: SymmetricEntries | None = None  # H


class Criterion(Protocol):
    """G(x, u), as a pytree of the arrays that it needs."""

    def evaluate(self, joint: JointFunction, x: jax.Array, effects: jax.Array) -> CriterionValue: ...


class Derivatives(NamedTuple):
    """The objective's derivatives at one point, along the columns of a basis."""

    gradient: HostArray
    information: HostArray
    sensitivity: jax.Array  # U, of shape (effect_count, p); never in the basis
    scores: jax.Array | None  # unweighted, of shape (p, contribution_count)


class _WarmStart(NamedTuple):
    """The mode at the best point so far."""

    value: float
    x: HostArray
    effects: jax.Array
    sensitivity: jax.Array
    sufficient_value: float


def _split_directions(joint: JointFunction, size: int) -> list[HostArray]:
    """Return the unit vectors of `size` in equal batches that bound the memory; the last may be padded with zeros."""
    batch_count = -(-size // max(1, BATCH_ELEMENT_COUNT // joint.element_count))
    return np.split(np.eye(batch_count * -(-size // batch_count), size), batch_count)


def _join_batches[Tree](batches: list[Tree], size: int, axis: int = 0) -> Tree:
    join = lambda *arrays: lax.slice_in_dim(jnp.concatenate(arrays, axis), 0, size, axis=axis)  # noqa: E731
    return batches[0] if len(batches) == 1 else jax.tree.map(join, *batches)


@jax.jit
def _differentiate_gradient(joint: JointFunction, x: Array, effects: Array, directions: Array) -> jax.Array:
    compute_gradient = lambda x: joint.differentiate(x, effects).gradient  # noqa: E731
    return jax.vmap(lambda direction: jax.jvp(compute_gradient, [x], [direction])[1], out_axes=1)(directions)


def compute_mixed_derivatives(joint: JointFunction, x: Array, effects: Array) -> jax.Array:
    """Return f_ux, of shape (effect_count, p)."""
    batches = [_differentiate_gradient(joint, x, effects, batch) for batch in _split_directions(joint, len(x))]
    return _join_batches(batches, len(x), axis=1)


class Expansion(NamedTuple):
    """The point and the multipliers of the module's formula, in which δ is along the columns of `basis`."""

    x: Array
    effects: Array
    basis: Array
    sensitivity: Array
    adjoint: Array | None


@partial(jax.jit, static_argnums=0)
def _differentiate_expansion(
    has_scores: bool, joint: JointFunction, criterion: Criterion, expansion: Expansion, directions: Array
) -> tuple[jax.Array, tuple]:
    x, effects, basis, sensitivity, adjoint = expansion

    def evaluate(delta: jax.Array) -> tuple[jax.Array, tuple]:
        step = basis @ delta
        value = criterion.evaluate(joint, x + step, effects + sensitivity @ step)
        total = value.total if adjoint is None else value.total + adjoint @ value.effect_gradient
        return total, (value.contributions if has_scores else None, value.information)

    def differentiate(direction: jax.Array) -> tuple[jax.Array, tuple]:
        (gradient, _), tangents = jax.jvp(jax.grad(evaluate, has_aux=True), [jnp.zeros(len(x))], [direction])
        return gradient, tangents

    return jax.vmap(differentiate, out_axes=(None, 0))(directions)


def differentiate_criterion(
    joint: JointFunction, criterion: Criterion, expansion: Expansion, has_scores: bool
) -> tuple[HostArray, HostArray, jax.Array | None, SymmetricEntries | None]:
    """Return the gradient and Hessian of the module's formula, and the derivatives of the contributions and of H."""
    size = len(expansion.x)
    results = [
        _differentiate_expansion(has_scores, joint, criterion, expansion, batch)
        for batch in _split_directions(joint, size)
    ]
    hessian, (scores, information_tangents) = _join_batches([tangents for _, tangents in results], size)
    hessian = np.asarray(hessian)
    return np.asarray(results[0][0]), (hessian + hessian.T) / 2, scores, information_tangents


@jax.jit
def _predict_effects(effects: Array, sensitivity: Array, change: Array) -> jax.Array:
    return effects + sensitivity @ change


@jax.jit
def _sum_outer_products(scores: Array, weights: Array | None) -> jax.Array:
    return (scores if weights is None else scores * weights) @ scores.T


class EffectsObjective(Objective):
    """One data set's objective with the effects eliminated; every member is the same data set.

    It has `n` independent contributions, with `weights`, like a plain likelihood. Its value is NaN where no mode is
    found, and `failures` counts the reasons.
    """

    is_small = True  # one kernel computes all derivatives
    is_smooth = True
    has_scores = True
    has_sampling_weights = False
    quadrature: int | None = None  # the number of nodes for each effect, if there are several
    pattern: SparsityPattern
    mode_tolerance: float  # of the inner Newton decrement

    def __init__(
        self, joint: JointFunction, solver: EliminationPlan | SparsityPattern, initial_effects: Array, is_smooth: bool
    ) -> None:
        self.joint, self.solver, self.initial_effects, self.is_smooth = joint, solver, initial_effects, is_smooth
        self.n = 0
        self.weights: Array = NOT_COMPUTED
        self.failures = Counter[InnerFailure]()
        self._warm_start: _WarmStart | None = None
        self._last_mode: tuple[HostArray, Mode | InnerFailure] | None = None
        self._last_derivatives: tuple[HostArray, Derivatives] | None = None

    @abstractmethod
    def compute_value(self, x: HostArray, mode: Mode) -> float:
        """Return the objective at `x`."""

    @abstractmethod
    def compute_mode_contributions(self, x: HostArray, mode: Mode) -> jax.Array:
        """Return the `n` unweighted contributions at `x`."""

    @abstractmethod
    def compute_derivatives(self, x: HostArray, mode: Mode, basis: HostArray) -> Derivatives:
        """Return the derivatives at `x` along the columns of `basis`."""

    @abstractmethod
    def replace_weights(self, weights: HostArray) -> Self:
        """Return the objective with other weights for its `n` contributions."""

    def copy(self) -> Self:
        """Return a copy to be changed into a similar objective, which starts from this one's best mode."""
        objective = copy.copy(self)
        objective.reset_values()
        return objective

    def reset_values(self) -> None:
        """Keep only the best mode, as a start, after a change of the objective's values."""
        self.release()
        self.failures = Counter()
        self._warm_start = self._warm_start and self._warm_start._replace(value=-math.inf)

    def _add_guards(self) -> bool:
        """Switch to derivatives that avoid 0 · inf, and return True, unless they are in use already."""
        if self.joint.parts[0].is_guarded:
            return False
        self.joint = self.joint.add_guards()
        return True

    def find_mode(self, x: HostArray) -> Mode | InnerFailure:
        """Maximise over the effects, from those that the best point so far predicts."""
        if self._last_mode is not None and np.array_equal(self._last_mode[0], x):
            return self._last_mode[1]
        self._last_mode, candidates, sufficient_value = None, [self.initial_effects], -math.inf
        if (start := self._warm_start) is not None:
            candidates[:0] = _predict_effects(start.effects, start.sensitivity, x - start.x), start.effects
            sufficient_value = start.sufficient_value
        first_point = choose_start(self.joint, x, candidates, sufficient_value)
        mode = find_mode(self.joint, self.solver, x, first_point, self.mode_tolerance)
        if mode is InnerFailure.NOT_FINITE and self._warm_start is None and self._add_guards():
            return self.find_mode(x)
        if isinstance(mode, InnerFailure):
            self.failures[mode] += 1
        self._last_mode = np.array(x), mode
        return mode

    def find_divergence(self, x: HostArray, mode: Mode) -> HostArray:
        """Return the direction in which the effects still move, with 0 for those at a finite maximum.

        Newton's method approaches a supremum at infinity with steps of constant length, each of which reduces the
        curvature by a constant factor. At a finite maximum, the last step changes nothing.
        """
        effects, current = np.asarray(mode.point.effects), np.asarray(mode.point.information.diagonal)
        following = np.asarray(evaluate_point(self.joint, x, mode.next_effects).information.diagonal)
        direction = np.where(following < DIVERGING_CURVATURE * current, np.asarray(mode.next_effects) - effects, 0)
        if current.min() < UNDERFLOWED_CURVATURE:
            initial = np.asarray(evaluate_point(self.joint, x, self.initial_effects).information.diagonal)
            has_underflowed = (current < UNDERFLOWED_CURVATURE * np.minimum(initial, 1)) & (direction == 0)
            direction = np.where(has_underflowed, effects - np.asarray(self.initial_effects), direction)
        return direction

    def find_derivatives(self, x: HostArray) -> Derivatives | None:
        """Return the derivatives at `x`, or None if it has no mode.

        For a large problem they may be those of the solver's last evaluation, which its final step hardly changes.
        """
        if self._last_derivatives is not None:
            last_x, derivatives = self._last_derivatives
            max_distance = REUSE_DISTANCE * (self.joint.parts[0].effect_indices.shape[1] >= LARGE_ROW_COUNT)
            if np.array_equal(x, last_x) or 0 < (x - last_x) @ derivatives.information @ (x - last_x) < max_distance**2:
                return derivatives
        self._evaluate_fully(x, None)
        return self._last_derivatives and self._last_derivatives[1]

    def compute_joint_coordinates(self, x: HostArray) -> HostArray:
        """Return `x` and its mode as the coordinates of all leaves; the starting effects if there is no mode."""
        mode = self.find_mode(x)
        effects = mode.point.effects if isinstance(mode, Mode) else self.initial_effects
        return np.concatenate(self.joint.leaves.split(x, np.asarray(effects)))

    def evaluate(self, x: Array, request: DerivativeRequest, basis: Array | None = None) -> Evaluation:
        pairs = zip(np.array(x), [None] * len(x) if basis is None else np.asarray(basis), strict=True)
        if request == DerivativeRequest.VALUE:
            return Evaluation(np.array([self._evaluate_value(point) for point, _ in pairs]))
        evaluation = Evaluation(*map(np.array, zip(*itertools.starmap(self._evaluate_fully, pairs), strict=True)))
        if request & DerivativeRequest.DIAGONAL:
            return evaluation._replace(information=get_diagonal(evaluation.information))
        return evaluation

    def _evaluate_value(self, x: HostArray) -> float:
        mode = self.find_mode(x)
        return self.compute_value(x, mode) if isinstance(mode, Mode) else np.nan

    def _evaluate_fully(self, x: HostArray, basis: HostArray | None) -> tuple[float, HostArray, HostArray, HostArray]:
        self._last_derivatives = None
        if not isinstance(mode := self.find_mode(x), Mode):
            return np.nan, np.full(len(x), np.nan), *np.full((2, len(x), len(x)), np.nan)
        value = self.compute_value(x, mode)
        derivatives = self.compute_derivatives(x, mode, np.eye(len(x)) if basis is None else basis)
        gradient, information, sensitivity, scores = derivatives
        self._last_derivatives = (np.array(x), derivatives) if basis is None else None
        if not (is_finite := np.isfinite(information).all()) and self._add_guards():
            return self._evaluate_fully(x, basis)
        if is_finite and (self._warm_start is None or value >= self._warm_start.value):
            sufficient_value = float(mode.point.value) - PREDICTION_LOSS * float(mode.point.magnitude)
            self._warm_start = _WarmStart(value, x, mode.point.effects, sensitivity, sufficient_value)
        if scores is None:
            return value, gradient, information, information
        weights = self.weights**2 if self.has_sampling_weights else self.weights
        return value, gradient, information, np.asarray(_sum_outer_products(scores, weights))

    def compute_contributions(self, x: HostArray) -> HostArray:
        """Return the unweighted contributions at one point."""
        mode = self.find_mode(x)
        return (
            np.asarray(self.compute_mode_contributions(x, mode)) if isinstance(mode, Mode) else np.full(self.n, np.nan)
        )

    def iterate_scores(self, x: HostArray) -> Iterator[HostArray]:
        """Yield the unweighted scores of the contributions at one point, as a single chunk."""
        derivatives = self.find_derivatives(x)
        yield np.asarray(derivatives.scores).T if derivatives else np.full((self.n, len(x)), np.nan)

    def describe_failures(self) -> str:
        """Return a sentence, to follow a status message, for each reason why a point had no mode."""
        return "".join(
            f" At {count:,} of the points tried, the effects could not be eliminated: {failure.value}."
            for failure, count in self.failures.items()
        )

    def select_members(self, members: MemberIndex) -> Self:
        return self

    def map_items[Item, Result](self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Apply `function` to one item at a time, so that the warm starts do not depend on thread timing."""
        return [*map(function, items)]

    def release(self) -> None:
        """Drop the arrays that only save time."""
        self._last_mode = self._last_derivatives = None
