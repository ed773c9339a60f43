"""A log-likelihood plus terms that belong to no observation: penalties and `extra_loglik`."""

from dataclasses import dataclass, replace
from typing import Self

import jax

from mlejax.core.types import NOT_COMPUTED, Array, DerivativeRequest, Evaluation, MemberIndex, Objective


def add_term(total: Evaluation, term: Evaluation) -> Evaluation:
    """Return the sum of the values and of the derivatives that both have. B stays that of `total`."""
    pairs = zip(total[:3], term[:3], strict=True)
    value, gradient, information = (NOT_COMPUTED if a is None or b is None else a + b for a, b in pairs)
    return total._replace(value=value, gradient=gradient, information=information)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class AdditiveObjective(Objective):
    """The sum of two objectives with the same members, of which only `likelihood` has scores."""

    likelihood: Objective
    term: Objective

    @property
    def is_smooth(self) -> bool:
        return self.likelihood.is_smooth and self.term.is_smooth

    @property
    def is_small(self) -> bool:
        return self.likelihood.is_small

    @property
    def has_scores(self) -> bool:
        return self.likelihood.has_scores

    def evaluate(self, x: Array, request: DerivativeRequest, basis: Array | None = None) -> Evaluation:
        return add_term(self.likelihood.evaluate(x, request, basis), self.term.evaluate(x, request, basis))

    def select_members(self, members: MemberIndex) -> Self:
        return replace(self, likelihood=self.likelihood.select_members(members), term=self.term.select_members(members))

    def precompile(self, x: Array, *requests: DerivativeRequest) -> None:
        self.likelihood.precompile(x, *requests)
