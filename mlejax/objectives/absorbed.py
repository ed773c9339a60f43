"""The profile log-likelihood with absorbed effects maximised out."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.core.linalg import make_generic_values
from mlejax.core.types import Array, HostArray
from mlejax.derivatives.sparse_hessian import JointFunction, SparsityPattern
from mlejax.objectives.effects import (
    CriterionValue,
    Derivatives,
    EffectsObjective,
    Expansion,
    compute_mixed_derivatives,
    differentiate_criterion,
)
from mlejax.solvers.conjugate_gradient import solve_iteratively
from mlejax.solvers.inner_newton import Mode

SENSITIVITY_TOLERANCE = 1e-9  # a relative residual; the scores' error is proportional to it, and A's to its square
COLLINEAR_INFORMATION = 1e-13  # a parameter that keeps less than this share of its information is collinear
RAY_LENGTH = 100  # in Newton steps; a row at its supremum does not decrease over this distance
PERTURBATION = 1e-6  # of every coordinate
CONSTANT_CHANGE = 1e-10  # in log-likelihood units; a row that changes less under the perturbation is constant


class _Profile(NamedTuple):
    """The joint function itself, whose contributions are the rows."""

    def evaluate(self, joint: JointFunction, x: jax.Array, effects: jax.Array) -> CriterionValue:
        terms = joint.evaluate_terms(x, effects)
        return CriterionValue(joint.sum_terms(terms), terms[0])


@jax.jit
def _evaluate_rows(joint: JointFunction, x: Array, effects: Array) -> jax.Array:
    return joint.evaluate_terms(x, effects)[0]


@jax.jit
def _compute_absorbed_information(diagonal: Array, sensitivity: Array, basis: Array) -> jax.Array:
    """Return the size of the information that the effects take from each direction: U′HU for a diagonal H."""
    return diagonal @ (sensitivity @ basis) ** 2


class AbsorbedLikelihood(EffectsObjective):
    """The maximum of `joint` over the effects. A contribution is a row, and its score is net of the effects."""

    mode_tolerance = 1e-12  # the value's error is half of this; an infinite effect takes a step for each factor of e
    solver: SparsityPattern

    def __init__(
        self, joint: JointFunction, initial_effects: Array, is_smooth: bool, has_sampling_weights: bool
    ) -> None:
        self.pattern, (rows,) = joint.build_pattern(), joint.parts
        joint, pattern, initial_effects = jax.device_put((joint, self.pattern, initial_effects))
        super().__init__(joint, pattern, initial_effects, is_smooth)
        self.n, self.weights = rows.effect_indices.shape[1], rows.weights
        self.has_sampling_weights = has_sampling_weights
        self.infinite_signs = np.zeros(len(initial_effects))  # the sign of each effect that is infinite
        self.is_dropped = np.zeros(len(initial_effects), bool)  # whether all the rows of each effect were dropped

    def replace_weights(self, weights: HostArray) -> Self:
        """A row whose weight was 0 must keep that weight."""
        objective, (rows,) = self.copy(), self.joint.parts
        objective.weights = weights
        objective.joint = replace(self.joint, parts=(replace(rows, weights=jnp.asarray(weights, float)),))
        return objective

    def compute_value(self, x: HostArray, mode: Mode) -> float:
        return float(mode.point.value)

    def compute_mode_contributions(self, x: HostArray, mode: Mode) -> jax.Array:
        return _evaluate_rows(self.joint, x, mode.point.effects)

    def _solve_sensitivity(self, x: HostArray, mode: Mode) -> jax.Array:
        mixed_derivatives = compute_mixed_derivatives(self.joint, x, mode.point.effects)
        guesses = np.zeros(mixed_derivatives.shape) if self._warm_start is None else self._warm_start.sensitivity
        return solve_iteratively(self.solver, mode.point.information, mixed_derivatives, SENSITIVITY_TOLERANCE, guesses)

    def compute_derivatives(self, x: HostArray, mode: Mode, basis: HostArray) -> Derivatives:
        point, sensitivity = (x, mode.point.effects), self._solve_sensitivity(x, mode)
        gradient, hessian, scores, _ = differentiate_criterion(
            self.joint, _Profile(), Expansion(*point, basis, sensitivity, None), self.has_scores
        )
        information = -hessian
        # What the effects leave of a collinear regressor is the solver's error, which must not pass for information.
        absorbed = np.asarray(_compute_absorbed_information(mode.point.information.diagonal, sensitivity, basis))
        is_kept = ~(abs(information.diagonal()) < COLLINEAR_INFORMATION * absorbed)
        return Derivatives(gradient * is_kept, information * is_kept * is_kept[:, None], sensitivity, scores)

    def find_infinite_effects(self, x: HostArray, mode: Mode) -> tuple[HostArray, HostArray]:
        """Return the sign of each effect whose maximum is at infinity (else 0), and the rows that become constant."""
        effects, direction = np.asarray(mode.point.effects), self.find_divergence(x, mode)
        if not direction.any():
            return direction, np.zeros(self.n, bool)
        nearby = [point + PERTURBATION * make_generic_values(len(point)) for point in (x, effects)]
        values, far_values, perturbed = (
            np.asarray(_evaluate_rows(self.joint, *point))
            for point in [(x, effects), (x, effects + RAY_LENGTH * direction), nearby]
        )
        indices = np.asarray(self.joint.parts[0].effect_indices)
        signs = np.pad(np.sign(direction), (0, 1))
        signs[indices[:, far_values < values - PERTURBATION]] = 0
        return signs[:-1], signs[indices].any(0) & (abs(perturbed - values) < CONSTANT_CHANGE)
