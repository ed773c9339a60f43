"""Strict maxima that one evaluation cannot show, because A is ill-conditioned or the scores are small."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from mlejax.core.linalg import get_diagonal, mask_with_identity, matvec
from mlejax.core.solution import TerminationReason
from mlejax.core.tree import put_members, take_members
from mlejax.core.types import Array, DerivativeRequest, Evaluation, HostArray, MemberIndex, Objective
from mlejax.diagnostics import thresholds
from mlejax.diagnostics.state import (
    CheckResult,
    DiagnosticState,
    check_where,
    compute_absolute_factor,
    compute_spacing_error,
    make_result,
)
from mlejax.engine.loop import run_solver
from mlejax.engine.newton_check import NEWTON_CHECK_ITERATIONS, NewtonCheckState, advance_newton_check, is_confirmed
from mlejax.engine.regularity import has_regular_scores
from mlejax.solvers.methods import FULL_NEWTON
from mlejax.solvers.trust_region import FIRST_RUN_STEPS, TOLERANCE, init_state


def _evaluate_in_basis(objective: Objective, x: HostArray, basis: HostArray, is_exact: HostArray) -> Evaluation:
    """Return the derivatives along `basis`. Only the members in `is_exact` need the kernel that takes a basis."""
    if is_exact.all():
        return objective.evaluate(x, DerivativeRequest.FULL, basis)
    value, gradient, *matrices = objective.evaluate(x, DerivativeRequest.FULL)
    evaluation = Evaluation(np.array(value), matvec(basis.mT, gradient), *(basis.mT @ m @ basis for m in matrices))
    if len(members := np.flatnonzero(is_exact)):
        exact = objective.select_members(members).evaluate(x[members], DerivativeRequest.FULL, basis[members])
        put_members(evaluation, members, exact)
    return evaluation


def _check_newton_convergence(objective: Objective, state: DiagnosticState) -> CheckResult:
    initial, active_mask = state.evaluation, state.active_mask
    basis, eigenvalue = compute_absolute_factor(initial.information, active_mask)
    is_ill_conditioned = eigenvalue < thresholds.ILL_CONDITIONED_EIGENVALUE
    check = NewtonCheckState(state.x, basis, initial.score_outer_product, state.value, state.decrement, eigenvalue >= 0)
    for iteration in range(NEWTON_CHECK_ITERATIONS):
        evaluation = _evaluate_in_basis(objective, check.x, check.basis, is_ill_conditioned & check.is_stable)
        check = advance_newton_check(check, evaluation, active_mask, state.rounding_error, np.array(iteration))
        if not check.is_stable.any():
            break
    is_inside = (state.coordinates.clip(check.x) == check.x).all(-1)
    is_maximum = is_confirmed(check, initial, state.rounding_error) & is_inside
    # Where terms cancel, rounding can make the gradient zero and the Hessian constant. The scores then vanish too.
    is_maximum &= (state.rounding_error < thresholds.VALUE_TOLERANCE) | has_regular_scores(check.score_outer_product)
    result = make_result(state, is_maximum, TerminationReason.MAXIMUM, x=check.x, value=check.value)
    return result._replace(inverse_factor=check.basis, score_outer_product=check.score_outer_product)


def check_newton_convergence(objective: Objective, state: DiagnosticState) -> CheckResult:
    """Show a MAXIMUM where Newton's method converges under a constant Hessian."""
    is_resolved = (compute_spacing_error(state.x, state.evaluation) < 1) & (
        state.rounding_error < thresholds.MAX_NEWTON_ROUNDING_ERROR
    )
    return check_where(is_resolved, _check_newton_convergence, objective, state)


@dataclass(frozen=True)
class _WhitenedObjective(Objective):
    """The objective as a function of u, where x = `state.x` + `basis` u. It is NaN outside the bounds."""

    objective: Objective
    state: DiagnosticState
    basis: HostArray

    def compute_x(self, u: HostArray) -> HostArray:
        return self.state.x + matvec(self.basis, u)

    def select_members(self, members: MemberIndex) -> Self:
        return type(self)(self.objective.select_members(members), *take_members((self.state, self.basis), members))

    def evaluate(self, x: Array, request: DerivativeRequest, basis: Array | None = None) -> Evaluation:
        x = self.compute_x(x)
        evaluation = self.objective.evaluate(x, request, self.basis if basis is None else self.basis @ basis)
        return evaluation._replace(
            value=np.where((self.state.coordinates.clip(x) == x).all(-1), evaluation.value, np.nan),
            information=mask_with_identity(evaluation.information, self.state.active_mask),
        )


def _maximise_whitened(objective: Objective, state: DiagnosticState) -> CheckResult:
    basis, _ = compute_absolute_factor(state.evaluation.information, state.active_mask)
    whitened, u = _WhitenedObjective(objective, state, basis), np.zeros(state.x.shape)
    initial = init_state(u, whitened.evaluate(u, DerivativeRequest.FULL))
    final, _ = run_solver(whitened, initial, None, FULL_NEWTON, TOLERANCE, FIRST_RUN_STEPS)
    is_higher = final.evaluation.value > state.value + thresholds.CLEAR_FACTOR * state.tolerance
    return make_result(state, is_higher, x=whitened.compute_x(final.x))


def check_whitened_ascent(objective: Objective, state: DiagnosticState) -> CheckResult:
    """Find a higher point in a whitened basis, where A is too ill-conditioned to give a direction."""
    _, eigenvalue = compute_absolute_factor(state.evaluation.information, state.active_mask)
    has_curvature = (get_diagonal(state.evaluation.information) != 0).all(-1)
    return check_where(
        (eigenvalue < thresholds.SINGULAR_EIGENVALUE) & has_curvature, _maximise_whitened, objective, state
    )
