"""The arguments of `fit_many`, read and checked once for all members."""

__lazy_modules__ = ["mlejax.problem.effects"]

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from mlejax.core.errors import InputError
from mlejax.core.estimators import EstimatorSpec
from mlejax.core.types import Array, Data, Loglik, Params
from mlejax.fitting.single import parse_max_steps
from mlejax.fitting.terms import NO_TERMS, Terms, attach_terms
from mlejax.inputs.batch_data import BatchData, get_named_column, read_batch_data
from mlejax.inputs.columns import Column
from mlejax.inputs.layout import ParameterLayout
from mlejax.inputs.options import HAC, Cluster, Outcome
from mlejax.inputs.pytree import is_start_function
from mlejax.inputs.start import read_start
from mlejax.problem.batch_chunks import compute_member_start
from mlejax.problem.batches import BatchSpec
from mlejax.problem.build import Problem, check_layout, read_problem
from mlejax.problem.cluster_ids import read_cluster_ids
from mlejax.problem.effects import eliminate_effects
from mlejax.problem.validation import fill_table, parse_missing_option
from mlejax.solvers.methods import Method, parse_method
from mlejax.variance.covariance import parse_cov_option
from mlejax.variance.dependence import get_cluster_ids

_SAMPLED_MEMBER_COUNT = 20  # an error that this many members all meet is an error in the call, and is raised


class FitOptions(NamedTuple):
    """The options that `fit_many` shares with `fit`."""

    cov: str | Cluster | HAC | None = None
    freq_weights: Data = None
    prob_weights: Data = None
    method: Method = "auto"
    outcome: Outcome | None = None
    missing: str = "raise"
    max_steps: int | None = None
    terms: Terms = NO_TERMS
    quadrature: int | None = None


class BatchCall(NamedTuple):
    """A call of `fit_many`, with its options checked and its arrays named."""

    spec: BatchSpec
    members: BatchData
    options: FitOptions
    estimator: EstimatorSpec

    @property
    def needs_scores(self) -> bool:
        """Whether the covariance needs more than A and B."""
        return not isinstance(self.options.cov, str) or self.options.cov == "expected"

    @property
    def method(self) -> str:
        return parse_method(self.options.method, self.spec.layout.size)

    @property
    def max_steps(self) -> int:
        return parse_max_steps(self.options.max_steps)

    def read_member_problem(self, position: int) -> tuple[Problem, Array]:
        """Return one member's problem and start, as `fit` would read them."""
        spec, table = self.spec, self.members.get_member_table(position)
        weights = spec.weight and get_named_column(table, spec.weight)
        freq_weights, prob_weights = (None, weights) if spec.sampling else (weights, None)
        start = partial(compute_member_start, spec.start) if is_start_function(spec.start) else spec.start
        arguments = freq_weights, prob_weights, self.options.missing
        problem, x = read_problem(spec.loglik, start, table, *arguments, allows_effects=True)
        if problem.layout.effect_leaves or self.options.quadrature is not None:
            problem, x = eliminate_effects(problem, x, self.options.quadrature)
        return attach_terms(problem, x, self.options.terms), x

    def get_dependence(self) -> Cluster | HAC:
        """Return `options.cov`, which is a `Cluster` or a `HAC`."""
        assert isinstance(self.options.cov, Cluster | HAC)
        return self.options.cov

    def get_cluster_columns(self, problem: Problem) -> list[Column]:
        """Return one member's cluster ids, with an entry for each contribution."""
        return read_cluster_ids(problem, [get_named_column(problem.table, name) for name in self.spec.ids])


def find_first_success[Result](attempt: Callable[[int], Result], member_count: int) -> Result:
    """Return `attempt(position)` for the first member that raises no `InputError`, among a few spread over all."""
    errors = []
    for position in np.unique(np.linspace(0, member_count - 1, _SAMPLED_MEMBER_COUNT).astype(int)).tolist():
        try:
            return attempt(position)
        except InputError as error:
            errors.append(error)
    raise errors[0]


def _read_first_start(start: Params, members: BatchData) -> tuple[ParameterLayout, Array]:
    """Return the layout and the values of `start`, or of one member's start if it is a function."""

    def read_member_start(position: int) -> tuple[ParameterLayout, Array]:
        data = fill_table(members.get_member_table(position)).build_numpy_data()
        return read_start(compute_member_start(start, data), is_per_member=True, allows_effects=True)

    if is_start_function(start):
        return find_first_success(read_member_start, len(members.labels))
    layout, values = read_start(start, allows_effects=True)
    layout.compute_checked_coordinates(values)
    return layout, values


def read_batch_call(
    loglik: Loglik, start: Params, data: Data, by: Data, shared: Mapping | None, options: FitOptions
) -> BatchCall:
    """Read the arguments. Weights and cluster ids that are arrays become columns, to be split like the data."""
    if options.freq_weights is not None and options.prob_weights is not None:
        raise InputError("Give freq_weights or prob_weights, not both.")
    is_sampling, extra_columns = options.prob_weights is not None, {}

    def name_column(name_or_array: Data, role: str) -> Data:
        if name_or_array is None or isinstance(name_or_array, str):
            return name_or_array
        extra_columns[f"<{role}>"] = name_or_array
        return f"<{role}>"

    weight = name_column(options.prob_weights, "prob_weights") or name_column(options.freq_weights, "freq_weights")
    ids = get_cluster_ids(options.cov) if isinstance(options.cov, Cluster) else ()
    id_names = tuple(map(name_column, ids, ("ids", "ids2")))
    members = read_batch_data(data, by, shared, extra_columns)
    layout, values = _read_first_start(start, members)
    check_layout(layout)
    parse_max_steps(options.max_steps)
    spec = BatchSpec(
        loglik, start, layout, values, weight, id_names, is_sampling, parse_missing_option(options.missing)
    )
    call = BatchCall(spec, members, options, options.terms.spec)
    if layout.effect_leaves or options.quadrature is not None:  # the structure of a member's effects needs its data
        problem, x = find_first_success(call.read_member_problem, len(members.labels))
        spec = spec._replace(layout=problem.layout, values=problem.layout.compute_values(x))
        call = call._replace(spec=spec, estimator=problem.estimator.spec)
    cov = parse_cov_option(options.cov, is_sampling, False, options.outcome, call.estimator)
    return call._replace(options=options._replace(cov=cov))
