"""`mle.Likelihood`."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from mlejax.core.errors import InputError
from mlejax.core.jax_compat import apply_default_options
from mlejax.core.tree import take_members
from mlejax.core.types import Data, DerivativeRequest, Evaluation, HostArray, Loglik, Params
from mlejax.inference.derivatives import require_scores
from mlejax.inputs.options import Outcome
from mlejax.inputs.start import read_start
from mlejax.inputs.table import ColumnTable, call_with_table
from mlejax.inputs.weights import get_weight_column
from mlejax.problem.build import Problem, build_problem
from mlejax.variance.covariance import parse_cov_option
from mlejax.variance.expected import build_expectation

_KINDS = ("observed", "expected", "opg")
_ZERO_EIGENVALUE = 1e-13  # relative to the largest, for a matrix scaled to a unit diagonal


@apply_default_options
@dataclass(frozen=True, eq=False, repr=False)
class Likelihood:
    """A log-likelihood and its derivatives at any parameters, with no fit.

    `params` is shaped like a `start`. Derivatives are on the user's scale, in every entry: a constraint such as
    `positive(1.0)` gives only its value. Matrices follow the order in which `params` is written.

    Args:
        loglik: `loglik(params, data)`, as for `mle.fit`.
        data: As for `mle.fit`.
        outcome: The random column, for the expected information.
        freq_weights: A column name or an array: how many times each contribution occurs.

    Raises:
        InputError: From any method, if the likelihood, the data or `params` cannot be used.
    """

    loglik: Loglik
    data: Data
    _: KW_ONLY
    outcome: Outcome | None = None
    freq_weights: str | ArrayLike | None = None

    def _build_problem(self, params: Params) -> tuple[Problem, HostArray]:
        layout, values = read_start(params)
        layout = layout.remove_constraints(keep_fixed=False)
        x = layout.compute_checked_coordinates(values)

        def build_table_problem(table: ColumnTable) -> Problem:
            weights = get_weight_column(table, self.freq_weights, None)
            return build_problem(self.loglik, layout, x, table, weights, False, False)

        with np.errstate(all="ignore"):
            return call_with_table(build_table_problem, self.data), x

    def value(self, params: Params) -> float:
        """Return the log-likelihood at `params`: the weighted sum of the contributions."""
        problem, x = self._build_problem(params)
        values, weights = problem.objective.compute_contributions(x), problem.objective.weights
        with np.errstate(all="ignore"):
            return float(values.sum() if weights is None else values[weights > 0] @ weights[weights > 0])

    def score(self, params: Params) -> Params:
        """Return the gradient of the log-likelihood at `params`, in the same structure."""
        problem, x = self._build_problem(params)
        return problem.layout.unflatten(_evaluate_point(problem, x, DerivativeRequest.GRADIENT).gradient)

    def scores(self, params: Params) -> HostArray:
        """Return the unweighted score of each contribution at `params`, of shape (n, p); 0 where the weight is 0."""
        problem, x = self._build_problem(params)
        require_scores(problem.traced.is_scalar)
        return np.concatenate([*problem.objective.iterate_scores(x)])

    def hessian(self, params: Params) -> HostArray:
        """Return the second derivatives of the log-likelihood at `params`, of shape (p, p)."""
        return 0.0 - self.information(params)

    def information(self, params: Params, kind: Literal["observed", "expected", "opg"] = "observed") -> HostArray:
        """Return an information matrix, of shape (p, p).

        Args:
            params: The point.
            kind: "observed" for the negative Hessian A, "expected" for E[A], which needs `outcome`, or "opg" for the
                sum B of the scores' outer products.
        """
        if not isinstance(kind, str) or kind not in _KINDS:
            raise InputError(f"Unknown information {kind!r}. Choose one of {', '.join(_KINDS)}.")
        problem, x = self._build_problem(params)
        parse_cov_option(kind, False, problem.traced.is_scalar, self.outcome)
        if kind == "expected" and self.outcome is not None:
            with np.errstate(all="ignore"):
                return build_expectation(problem, self.outcome, x)(x, np.eye(len(x)))[0]
        evaluation = _evaluate_point(problem, x, DerivativeRequest.FULL)
        return evaluation.score_outer_product if kind == "opg" else evaluation.information

    def curvature(self, params: Params) -> str:
        """Classify a stationary point by the signs of its Hessian's eigenvalues, independently of the units.

        Args:
            params: The point. Whether the gradient is zero there is not checked.

        Returns:
            "maximum", "minimum", "saddle", or "flat" if an eigenvalue is zero and the others have one sign.

        Raises:
            InputError: The Hessian is not finite.
        """
        hessian = self.hessian(params)
        if not np.isfinite(hessian).all():
            raise InputError("The Hessian is not finite at these parameters, so it has no curvature to classify.")
        scale = np.sqrt(abs(hessian.diagonal()))
        if hessian[scale == 0].any():
            return "saddle"
        scale[scale == 0] = 1
        values = np.linalg.eigvalsh(hessian / scale / scale[:, None])
        signs = frozenset(np.sign(values) * (abs(values) > _ZERO_EIGENVALUE * abs(values).max()))
        return "saddle" if signs >= {-1, 1} else "flat" if 0 in signs else "maximum" if -1 in signs else "minimum"


def _evaluate_point(problem: Problem, x: HostArray, request: DerivativeRequest) -> Evaluation:
    with np.errstate(all="ignore"):
        return take_members(problem.objective.evaluate(x[None], request), 0)
