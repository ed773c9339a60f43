"""The values of `method=`."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mlejax.core.errors import InputError
from mlejax.core.types import Array, DerivativeRequest, Evaluation, Objective
from mlejax.solvers.trust_region import Bounds, SolverState, TrialStep, propose_step, update_bfgs_state, update_state

METHOD_NAMES = ("auto", "newton", "bfgs", "lbfgs", "bhhh", "fisher", "gradient")
MANY_PARAMETERS = 400  # beyond this, a Hessian at each step costs more than the extra steps of L-BFGS

type Method = str | tuple[Callable, Callable]  # one of `METHOD_NAMES`, or an optax optimiser
type Evaluator = Callable[[Objective, Array], Evaluation]


class Solver(NamedTuple):
    """The operations of one optimisation method."""

    evaluate: Evaluator
    propose: Callable[[SolverState, Bounds | None], TrialStep] = propose_step
    update: Callable[[SolverState, TrialStep, Evaluation], SolverState] = update_state
    evaluate_start: Evaluator | None = None  # evaluates the start, if that differs from `evaluate`
    switch_tolerance: float = 1e-4  # the distance, in standard errors, at which `FULL_NEWTON` takes over
    is_exact: bool = False  # whether its curvature is the Hessian
    # For a method that keeps a history: returns the solver whose `propose` and `update` act on these members.
    select_members: Callable[[Array], "Solver"] | None = None


def _make_evaluator(request: DerivativeRequest) -> Evaluator:
    return lambda objective, x: objective.evaluate(x, request)


def evaluate_gradient(objective: Objective, x: Array) -> Evaluation:
    """Return the value and the gradient alone."""
    evaluation = objective.evaluate(x, DerivativeRequest.GRADIENT)
    return Evaluation(evaluation.value, evaluation.gradient)


def evaluate_diagonal(objective: Objective, x: Array) -> Evaluation:
    """Return an evaluation whose information is the vector of |Aᵢᵢ|, which gives each coordinate its unit."""
    value, gradient, curvatures, _ = objective.evaluate(x, DerivativeRequest.GRADIENT | DerivativeRequest.DIAGONAL)
    return Evaluation(value, gradient, np.where(curvatures == 0, 1.0, abs(curvatures)))


def _evaluate_diagonal_matrix(objective: Objective, x: Array) -> Evaluation:
    evaluation = evaluate_diagonal(objective, x)
    return evaluation._replace(information=evaluation.information[:, :, None] * np.eye(x.shape[-1]))


def _evaluate_outer_product(objective: Objective, x: Array) -> Evaluation:
    evaluation = objective.evaluate(x, DerivativeRequest.GRADIENT | DerivativeRequest.SCORE_OUTER_PRODUCT)
    return Evaluation(evaluation.value, evaluation.gradient, evaluation.score_outer_product)


NEWTON = Solver(
    _make_evaluator(DerivativeRequest.GRADIENT | DerivativeRequest.HESSIAN), switch_tolerance=1e-2, is_exact=True
)
FULL_NEWTON = NEWTON._replace(evaluate=_make_evaluator(DerivativeRequest.FULL))
BFGS = Solver(evaluate_gradient, update=update_bfgs_state, evaluate_start=_evaluate_diagonal_matrix)
BHHH = Solver(_evaluate_outer_product)
BATCHED_SOLVERS = {"newton": NEWTON, "bfgs": BFGS, "bhhh": BHHH}  # the methods that need only the objective


def make_fisher_solver(compute_information: Callable[[Objective, Array], Array]) -> Solver:
    """Return Newton's method with the expected information, `compute_information(objective, x)`, for the Hessian."""

    def evaluate(objective: Objective, x: Array) -> Evaluation:
        evaluation = evaluate_gradient(objective, x)
        information = np.full((*x.shape, x.shape[-1]), np.nan)
        if len(members := np.flatnonzero(evaluation.is_finite())):
            information[members] = compute_information(objective.select_members(members), x[members])
        return evaluation._replace(information=information)

    return Solver(evaluate)


def parse_method(method: object, parameter_count: int) -> str:
    """Return the name of the method that will run; "optax" for an optimiser."""
    if hasattr(method, "init") and hasattr(method, "update"):
        return "optax"
    if not isinstance(method, str) or method not in METHOD_NAMES:
        names = ", ".join(METHOD_NAMES)
        raise InputError(f"Unknown method {method!r}. Choose one of {names}, or pass an optax optimiser.")
    if method == "auto":
        return "lbfgs" if parameter_count > MANY_PARAMETERS else "newton"
    return method


def check_method_requirements(name: str, is_scalar: bool, outcome: object) -> None:
    """Raise an `InputError` if the method `name` needs scores or `outcome`, and they are missing."""
    if name in ("bhhh", "fisher") and is_scalar:
        raise InputError(f"The likelihood returns a scalar, which has no scores, and method='{name}' needs them.")
    if name == "fisher" and outcome is None:
        raise InputError("method='fisher' needs the outcome column: pass outcome=mle.Outcome(...).")
