"""`mle.exponential_family`."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from mlejax.api.results import Fit
from mlejax.api.status import enforce_status, parse_errors_option
from mlejax.core.errors import InputError
from mlejax.core.jax_compat import apply_default_options
from mlejax.core.solution import TerminationReason
from mlejax.core.tree import make_readonly, take_members
from mlejax.core.types import Array, Data, HostArray, Params
from mlejax.fitting.moments import compute_moments
from mlejax.fitting.single import build_estimates, solve_problem
from mlejax.inputs.columns import Column
from mlejax.inputs.per_row import per_row
from mlejax.inputs.table import read_data
from mlejax.problem.build import Problem, build_problem, make_start_error, read_problem
from mlejax.records.fit_record import FitRecord, IterationHistory, LocalMaximum
from mlejax.records.messages import format_message
from mlejax.solvers.trust_region import MAX_STEPS
from mlejax.variance.covariance import CovarianceKind, compute_covariance, parse_cov_option


def _convert_to_float(value: Params) -> Params:
    """Convert an array, or each array of a dict."""
    if isinstance(value, dict):
        return {key: _convert_to_float(entry) for key, entry in value.items()}
    return jnp.asarray(value, float)


def _flatten(value: Params) -> jax.Array:
    return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(_convert_to_float(value)) if leaf.size])


def _convert_to_scalar(value: ArrayLike, name: str) -> jax.Array:
    if jnp.size(value) != 1:
        raise InputError(f"{name} must return one number, but it returns shape {jnp.shape(value)}.")
    return jnp.reshape(value, ())


def _compute_sigma_points(mean: HostArray, covariance: HostArray) -> HostArray:
    """Return 2k points with this mean and covariance."""
    scale = np.sqrt(np.maximum(covariance.diagonal(), 0))
    divisors = np.where(scale > 0, scale, 1.0)
    values, vectors = np.linalg.eigh(covariance / np.outer(divisors, divisors))
    offsets = (vectors * np.sqrt(len(mean) * np.maximum(values, 0))).T * scale
    return mean + np.concatenate([offsets, -offsets])


@apply_default_options
@dataclass(frozen=True)
class ExponentialFamily:
    """The densities exp(η·T(x) − A(η) + log h(x)), with T the `statistic` and A the `log_partition`."""

    statistic: Callable
    log_partition: Callable
    log_base: Callable | None = None

    def _compute_log_partition(self, eta: Params) -> jax.Array:
        return _convert_to_scalar(self.log_partition(eta), "log_partition")

    def _compute_log_base(self, row: Data) -> jax.Array | float:
        return 0.0 if self.log_base is None else _convert_to_scalar(self.log_base(row), "log_base")

    def _compute_log_density(self, eta: Params, row: Data) -> jax.Array:
        eta, statistic = _convert_to_float(eta), _convert_to_float(self.statistic(row))
        if jax.tree.map(jnp.size, eta) != jax.tree.map(jnp.size, statistic):
            shapes = [jax.tree.map(jnp.shape, value) for value in (statistic, eta)]
            raise InputError(
                f"The statistic has shape {shapes[0]} and the natural parameter {shapes[1]}: they must match."
            )
        return (
            (_flatten(eta) * _flatten(statistic)).sum() - self._compute_log_partition(eta) + self._compute_log_base(row)
        )

    def loglik(self, eta: Params, x: Data) -> jax.Array:
        """Return the log-density of each observation in `x` at `eta`. It can be passed to `mle.fit` as `loglik`."""
        data = jnp.asarray(x) if isinstance(x, list | tuple) else x
        return jnp.asarray(per_row(self._compute_log_density)(eta, data))

    def mean(self, eta: Params) -> jax.Array:
        """Return the expected statistic ∇A(η), shaped like `eta`."""
        return jax.grad(self._compute_log_partition)(_convert_to_float(eta))

    def information(self, eta: Params) -> jax.Array:
        """Return the Fisher information of one observation, ∇²A(η), which is also the statistic's covariance."""
        return jax.hessian(self._compute_log_partition)(_convert_to_float(eta))

    def _compute_statistics(self, row: Data) -> jax.Array:
        """Return the statistic, followed by log h if there is one."""
        return _flatten(
            {0: self.statistic(row), 1: np.zeros(0) if self.log_base is None else self._compute_log_base(row)}
        )

    def _reduce_problem(self, problem: Problem, x_start: HostArray) -> Problem:
        """Return the problem on 2k weighted points whose statistic has the mean and the covariance of the data's.

        They have the same log-likelihood, A and B at every η, so the usual solver and diagnosis apply.
        """
        size = len(problem.layout.names)
        mean, covariance = compute_moments(self._compute_statistics, size, problem)
        if not np.isfinite(covariance).all():
            raise make_start_error(problem, x_start)
        table = read_data(
            {
                "points": _compute_sigma_points(mean[:size], covariance[:size, :size]),
                "base": mean[size:].sum(keepdims=True),
            }
        )
        weights = Column(
            "weights", np.full(2 * size, problem.weights.count_observations(problem.objective.n) / (2 * size))
        )
        loglik = lambda eta, d: (d["points"] * _flatten(eta)).sum(1) - self._compute_log_partition(eta) + d["base"]  # noqa: E731
        return build_problem(loglik, problem.layout, x_start, table, weights, False, False)

    def fit(
        self,
        x: Data,
        start: Params,
        *,
        cov: CovarianceKind | None = None,
        freq_weights: str | ArrayLike | None = None,
        missing: str = "raise",
        errors: str = "raise",
    ) -> Fit:
        """Solve ∇A(η) = the mean statistic, with one pass over the data.

        Args:
            x: The observations, in any form that `mle.fit` takes as data.
            start: The starting value of η, which may have constraints.
            cov: As for `mle.fit`, as are `freq_weights`, `missing` and `errors`.

        Raises:
            InputError: The data, `start` or an option cannot be used.
            FitError: No maximum exists, as when the mean statistic is on the boundary of its range.
        """
        should_raise, history_by_step = parse_errors_option(errors), {}

        def record_step(steps: Array, value: Array, decrement: Array) -> None:
            history_by_step[int(steps[0])] = value[0], decrement[0] ** 0.5

        with np.errstate(all="ignore"):
            problem, x_start = read_problem(self.loglik, start, x, freq_weights, None, missing)
            cov, layout = parse_cov_option(cov, False, False, None), problem.layout
            problem.freeze()
            solution = take_members(
                solve_problem(self._reduce_problem(problem, x_start), x_start, "newton", None, MAX_STEPS, record_step),
                0,
            )
            if solution.reason == TerminationReason.INVALID:
                raise make_start_error(problem, x_start)
            maximum = LocalMaximum(layout.compute_params(solution.x), float(solution.value), 1)
        estimates, maxima = build_estimates(problem, solution, "newton"), (maximum,) if solution.has_estimate else ()
        history = IterationHistory(*make_readonly(np.array([*history_by_step.values()]).T))
        covariance = compute_covariance(cov, estimates, lambda: problem, None)
        record = FitRecord(
            estimates, covariance, format_message(layout, solution), maxima, history, problem.verify_unchanged
        )
        return enforce_status(record, should_raise)


@apply_default_options
def exponential_family(
    statistic: Callable, log_partition: Callable, log_base: Callable | None = None
) -> ExponentialFamily:
    """Return the family with the log-density η·T(x) − A(η) + log h(x).

    Args:
        statistic: T, a function of one observation that returns a number or an array shaped like η.
        log_partition: A, a function of the natural parameter η.
        log_base: log h, a function of one observation. It changes `loglik`, `aic` and `bic`, and no estimate.

    Raises:
        InputError: An argument is not a function.
    """
    if not all(map(callable, (statistic, log_partition, log_partition if log_base is None else log_base))):
        raise InputError("exponential_family takes functions: statistic(x), log_partition(eta) and log_base(x).")
    return ExponentialFamily(statistic, log_partition, log_base)
