"""`penalty=` and `extra_loglik=`. Each function is traced and validated as a likelihood with one contribution."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mlejax.core.errors import InputError
from mlejax.core.estimators import EstimatorSpec, EstimatorStatistics
from mlejax.core.linalg import dot, get_diagonal
from mlejax.core.solution import Solution
from mlejax.core.tree import map_arrays, take_members
from mlejax.core.types import Array, Data, DerivativeRequest, HostArray, Loglik, Objective, Params
from mlejax.derivatives.blocking import BlockedLikelihood
from mlejax.derivatives.objective import LikelihoodEvaluator
from mlejax.inputs.columns import Column
from mlejax.inputs.layout import ParameterLayout
from mlejax.inputs.options import Outcome
from mlejax.inputs.table import SINGLE_COLUMN_NAME, ColumnTable
from mlejax.objectives.additive import AdditiveObjective
from mlejax.objectives.jeffreys import (
    MAX_VARIANCE_INFLATION,
    JeffreysObjective,
    JeffreysSpec,
    has_canonical_link,
    is_continuous,
)
from mlejax.objectives.outcome_quadrature import MAX_COUNT
from mlejax.problem.build import Estimator, Problem, build_problem, check_masks
from mlejax.problem.user_functions import unwrap_function
from mlejax.tracing.derivative_rules import needs_reverse_mode
from mlejax.tracing.trace import TracedLikelihood
from mlejax.variance.expected import parse_support
from mlejax.variance.penalised import (
    compute_penalty_statistics,
    compute_user_information,
    evaluate_unpenalised,
    get_jeffreys_objective,
    whiten_information,
)

type Penalty = Callable[[Params], jax.typing.ArrayLike] | str

MAX_JEFFREYS_SIZE = 300  # parameters; the derivatives of the information are p³ numbers, 216 MB at this limit


def _convert_to_contribution(value: jax.typing.ArrayLike, name: str) -> jax.Array:
    if not isinstance(value, jax.typing.ArrayLike) or np.size(value) != 1:
        actual = f"shape {value.shape}" if hasattr(value, "shape") else repr(value)
        raise InputError(f"{name} must return a scalar, not {actual}. Add up its terms with jnp.sum.")
    return jnp.reshape(value, 1)


def _evaluate_penalty(penalty: Callable, params: Params, data: Data) -> jax.Array:
    return -_convert_to_contribution(penalty(params), "penalty")


def _evaluate_extra_loglik(extra_loglik: Loglik, params: Params, data: Data) -> jax.Array:
    return _convert_to_contribution(extra_loglik(params, data), "extra_loglik")


class Terms(NamedTuple):
    """What is added to the sum of the contributions."""

    functions: dict[str, Loglik]  # by option name, with the penalty last; each returns the term with shape (1,)
    jeffreys_outcome: Outcome | None = None

    def __bool__(self) -> bool:
        return bool(self.functions or self.jeffreys_outcome)

    @property
    def spec(self) -> EstimatorSpec:
        return EstimatorSpec((*self.functions, *(["jeffreys"] if self.jeffreys_outcome else [])))

    @property
    def has_penalty(self) -> bool:
        return "penalty" in self.functions or self.jeffreys_outcome is not None


NO_TERMS = Terms({})


def parse_terms(penalty: Penalty | None, extra_loglik: Loglik | None, outcome: Outcome | None) -> Terms:
    """Return the checked options `penalty` and `extra_loglik`."""
    functions: dict[str, Loglik] = {}
    if extra_loglik is not None:
        functions["extra_loglik"] = partial(_evaluate_extra_loglik, unwrap_function(extra_loglik, "extra_loglik"))
    if callable(penalty):
        functions["penalty"] = partial(_evaluate_penalty, unwrap_function(penalty, "penalty"))
    if penalty is None or callable(penalty):
        return Terms(functions)
    if not isinstance(penalty, str) or penalty != "jeffreys":
        raise InputError(f"penalty must be 'jeffreys' or a function of the parameters, not {penalty!r}.")
    if not isinstance(outcome, Outcome):
        raise InputError(
            "penalty='jeffreys' needs the expected information: pass outcome=mle.Outcome('y', support=...)."
        )
    if functions:
        raise InputError(
            "penalty='jeffreys' cannot be combined with extra_loglik, whose expected information the outcome does "
            "not determine."
        )
    return Terms(functions, outcome)


def build_jeffreys_spec(
    outcome: Outcome | None,
    traced: TracedLikelihood,
    model: BlockedLikelihood,
    layout: ParameterLayout,
    table: ColumnTable,
    checks_density: bool = False,
) -> JeffreysSpec | None:
    """Return how to compute the Jeffreys penalty of a traced likelihood, or None without an `outcome`.

    With `checks_density` the support is summed even for a canonical link, where the observed information would do.
    """
    if outcome is None:
        return None
    name, block = SINGLE_COLUMN_NAME if table.tree is None else outcome.name, model.block
    indices = tuple(i for i, source in enumerate(traced.sources) if isinstance(source, Column) and source.name == name)
    if not indices:
        names = ", ".join(repr(column.name) for column in traced.columns) or "none"
        raise InputError(f"The outcome {name!r} is not a column that the likelihood reads. It reads {names}.")
    if layout.size > MAX_JEFFREYS_SIZE:
        raise InputError(
            f"penalty='jeffreys' takes at most {MAX_JEFFREYS_SIZE} parameters, not {layout.size:,}, because its "
            "Hessian needs p³ numbers. Use a ridge penalty."
        )
    if traced.is_scalar or needs_reverse_mode(block.program, block.leaf_count):
        raise InputError(
            "penalty='jeffreys' needs a likelihood that returns one value for each observation, and that has "
            "forward-mode derivatives: use jax.custom_jvp in place of jax.custom_vjp."
        )
    support = None if outcome.support is None else parse_support(outcome.support, name)
    transforms = tuple(leaf.transform for leaf in layout.leaves)
    if not checks_density and has_canonical_link(model, indices):
        return JeffreysSpec(None, indices, transforms)
    if support is None:
        raise InputError(
            f"penalty='jeffreys' needs the `support` of the outcome '{name}': the expected information from simulated "
            "outcomes is not a smooth function of the parameters."
        )
    variable = block.program.inputs[block.leaf_count + indices[0]]
    if (shape := block.program.get_shape(variable)) != (block.row_count, *np.shape(support)[1:]):
        raise InputError(
            f"The outcome '{name}' has rows of shape {shape[1:]}. penalty='jeffreys' needs one row for each "
            f"contribution, with the shape of a value of its support, {np.shape(support)[1:]}."
        )
    consumers = {op.name for op in block.program.ops if variable in op.inputs}
    if (
        is_continuous(support)
        and block.program.avals[variable].dtype != float
        and consumers != {"convert_element_type"}
    ):
        raise InputError(f"The outcome '{name}' holds integers, and its support does not. Convert it to floats.")
    return JeffreysSpec(support if isinstance(support, str) else _convert_to_tuples(support), indices, transforms)


def _convert_to_tuples(array: HostArray) -> tuple:
    return tuple(map(_convert_to_tuples, array) if array.ndim > 1 else array.tolist())


def add_terms(likelihood: Objective, terms: Sequence[Objective], spec: JeffreysSpec | None, scale: Array) -> Objective:
    """Return the criterion. If there is a penalty, the result's `likelihood` is the criterion without it."""
    for term in terms:
        likelihood = AdditiveObjective(likelihood, term)
    if spec is None:
        return likelihood
    assert isinstance(likelihood, LikelihoodEvaluator)
    return JeffreysObjective(likelihood, scale, spec)


def _add_member_axis(solution: Solution) -> Solution:
    return map_arrays(lambda field: np.asarray(field)[None], solution)


@dataclass(frozen=True, eq=False)
class TermEstimator(Estimator):
    """The estimator `base` with the terms added to its criterion."""

    base: Estimator
    terms: Terms
    term_problems: list[Problem]
    jeffreys_spec: JeffreysSpec | None

    @property
    def spec(self) -> EstimatorSpec:
        return EstimatorSpec((*self.base.spec.kinds, *self.terms.spec.kinds))

    def get_term_problems(self) -> list[Problem]:
        return self.term_problems

    def build_criterion(self, problem: Problem) -> Objective:
        scale = np.array(1 / problem.weights.scale)
        objectives = [term.objective for term in self.term_problems]
        return add_terms(self.base.build_criterion(problem), objectives, self.jeffreys_spec, scale)

    def iterate_scores(self, problem: Problem, solution: Solution) -> Iterator[Array]:
        return self.base.iterate_scores(problem, solution)

    def complete_solution(self, problem: Problem, solution: Solution) -> tuple[Solution, EstimatorStatistics]:
        solution, statistics = self.base.complete_solution(problem, solution)
        for term in self.term_problems:
            check_masks(term, solution.x)
        if not self.terms.has_penalty:
            return solution, statistics
        batch = _add_member_axis(solution)
        likelihood, is_jeffreys = evaluate_unpenalised(problem.criterion, batch), self.jeffreys_spec is not None
        penalised = take_members(compute_penalty_statistics(likelihood, problem.layout, batch, is_jeffreys), 0)
        offset = penalised.parameter_offset + (statistics.parameter_offset or 0)
        return solution, statistics._replace(penalty=penalised.penalty, parameter_offset=offset)

    def compute_expected_information(
        self, problem: Problem, solution: Solution, compute_default: Callable[[], tuple[Array, str]]
    ) -> tuple[Array, str]:
        batch = _add_member_axis(solution)
        likelihood = evaluate_unpenalised(problem.criterion, batch)
        if self.jeffreys_spec:
            information = get_jeffreys_objective(problem.criterion).compute_information(batch.x, likelihood.information)
            return whiten_information(information, batch.inverse_factor)[0], "without the penalty"
        information, method = compute_default()
        observed = compute_user_information(likelihood, problem.layout, batch)[0]
        return information + np.eye(len(observed)) - observed, f"{method}, plus the penalty's Hessian"

    def make_start_error(self, problem: Problem, x: Array) -> InputError:
        for name, term in zip(self.terms.functions, self.term_problems, strict=True):
            if not (evaluation := term.objective.evaluate(x[None], DerivativeRequest.FULL)).is_finite():
                subject = f"a derivative of {name}" if np.isfinite(evaluation.value) else name
                return InputError(f"At the start, {subject} is not finite. Start away from points such as sqrt(0).")
        if self.jeffreys_spec and problem.objective.evaluate(x[None], DerivativeRequest.FULL).is_finite():
            return _make_jeffreys_error(problem, x)
        return self.base.make_start_error(problem, x)


def _make_jeffreys_error(problem: Problem, x: HostArray) -> InputError:
    information = get_jeffreys_objective(problem.criterion).compute_information(x[None])[0]
    if not np.isfinite(information).all():
        return InputError(
            "penalty='jeffreys' cannot compute the expected information: at the start, the density of some row does "
            "not sum to 1 over the outcome's `support`. Keep every constant in the likelihood, and check the support. "
            f"The outcome must not be NaN or enter other rows, counts must stay below {MAX_COUNT:,}, and a continuous "
            "density must be smooth."
        )
    scale = np.sqrt(np.where(get_diagonal(information) > 0, get_diagonal(information), 1))
    eigenvalues, eigenvectors = np.linalg.eigh(information / scale / scale[:, None])
    null_space = eigenvectors[:, eigenvalues <= max(eigenvalues[0], len(x) / MAX_VARIANCE_INFLATION)]
    names = np.array(problem.layout.names)[problem.layout.map_loadings(1.0 * (dot(null_space, null_space) > 1e-6)) != 0]
    return InputError(
        f"penalty='jeffreys' is not finite at the start, where the expected information is singular in "
        f"{', '.join(names[:12])}. Remove collinear or constant columns and unused parameters, or start where the "
        "data identify every parameter."
    )


def get_terms(problem: Problem) -> Terms:
    """Return the terms that `attach_terms` added to `problem`."""
    return problem.estimator.terms if isinstance(problem.estimator, TermEstimator) else NO_TERMS


def find_dropped_row_error(shapes: dict[Hashable, tuple[int, ...]], row_count: int) -> InputError | None:
    """Return the error for data with dropped rows, if a term reads those rows; `shapes` are those of its columns."""
    for name, shape in shapes.items():
        if shape[:1] == (row_count,):
            return InputError(
                f"extra_loglik reads every row of '{name}', including those that missing='drop' omits from the "
                "likelihood. Remove the incomplete rows before the fit."
            )
    return None


def attach_terms(problem: Problem, x: Array, terms: Terms) -> Problem:
    """Return `problem` with an estimator that adds `terms`, each validated near `x`."""
    if not terms:
        return problem
    if terms.jeffreys_outcome and problem.estimator.spec.kinds:
        raise InputError(
            f"penalty='jeffreys' needs each row's expected information, which this estimator "
            f"({problem.estimator.spec.title.lower()}) does not have. Pass a penalty function."
        )
    term_problems = []
    for name, function in terms.functions.items():
        term = build_problem(function, problem.layout, x, problem.table, None, False, False, name)
        shapes = {column.name: column.values.shape for column in term.traced.columns}
        if problem.weights.dropped is not None and (error := find_dropped_row_error(shapes, problem.traced.n)):
            raise error
        term_problems.append(term.replace_weights(np.full(1, 1 / problem.weights.scale)))
    spec = None
    if terms.jeffreys_outcome:
        model = problem.get_chunked_data().model
        spec = build_jeffreys_spec(terms.jeffreys_outcome, problem.traced, model, problem.layout, problem.table)
    return replace(problem, estimator=TermEstimator(problem.estimator, terms, term_problems, spec))
