"""An objective with a multiplier and a quadratic penalty that hold functions of the parameters near given values."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from mlejax.core.types import Array, DerivativeRequest, Evaluation, MemberIndex, Objective


@dataclass(frozen=True, eq=False)
class AugmentedLagrangian(Objective):
    """f(x) − λ(c(x) − v) − ρ(c(x) − v)²/2, for an objective f and a constraint function c.

    Each maximum is exactly a constrained maximum of f, at the value that c has there, which is close to v. Unlike
    solving for a coordinate, this needs nothing of the form of c, and leaves the bounds a box.
    """

    objective: Objective
    evaluate_constraint: Callable[[Array], Evaluation]  # c, its gradient and its negative Hessian
    target_values: Array  # v, for each member
    multipliers: Array  # λ: the expected derivative of the constrained maximum in v
    penalty_weights: Array  # ρ

    @property
    def is_smooth(self) -> bool:
        return self.objective.is_smooth

    @property
    def has_scores(self) -> bool:
        return self.objective.has_scores

    def select_members(self, members: MemberIndex) -> Self:
        return replace(
            self,
            objective=self.objective.select_members(members),
            target_values=self.target_values[members],
            multipliers=self.multipliers[members],
            penalty_weights=self.penalty_weights[members],
        )

    def update_multipliers(self, constraint_values: Array) -> Array:
        """Return the derivative of the constrained maximum, given the value of c at a maximum of this objective."""
        return self.multipliers + self.penalty_weights * (constraint_values - self.target_values)

    def evaluate(self, x: Array, request: DerivativeRequest, basis: Array | None = None) -> Evaluation:
        inner = self.objective.evaluate(x, DerivativeRequest.FULL if request else request, basis)
        values, normals, curvatures, _ = self.evaluate_constraint(x)
        multipliers = self.update_multipliers(values)
        value = inner.value - (self.multipliers + multipliers) / 2 * (values - self.target_values)
        if not request:
            return Evaluation(value)
        if basis is not None:
            normals, curvatures = (normals[:, None] @ basis)[:, 0], basis.mT @ curvatures @ basis
        penalty = self.penalty_weights[:, None, None] * normals[:, :, None] * normals[:, None]
        information = inner.information + penalty - multipliers[:, None, None] * curvatures
        gradient = inner.gradient - multipliers[:, None] * normals
        return Evaluation(value, gradient, information, inner.score_outer_product + penalty)
