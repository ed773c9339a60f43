"""The leaves of `start` that are integrated or maximised out."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from jax.typing import ArrayLike

from mlejax.core.errors import InputError
from mlejax.core.types import Array, Params
from mlejax.inputs.constraints import Leaf

type LogDensity = Callable[[Array, Params], ArrayLike]


@dataclass(frozen=True)
class EffectLeaf(Leaf):
    """An unconstrained leaf that the likelihood reads, and that is not among the reported parameters."""

    role: Literal["random", "absorbed"] = "random"
    log_density: LogDensity | None = None


def _declare_effects(v: ArrayLike | Leaf, role: Literal["random", "absorbed"], log_density: LogDensity | None) -> Leaf:
    leaf = v if isinstance(v, Leaf) else Leaf("real", v)
    if leaf.kind != "real" or type(leaf) is not Leaf:
        raise InputError(
            f"mle.{role} takes an array or mle.coefs, without a constraint. Declare the effects on an unbounded scale "
            "and transform them in the likelihood, as in jnp.exp(p['u'])."
        )
    return EffectLeaf("real", leaf.value, (), leaf.labels, leaf.fixed, role, log_density)


def random(v: ArrayLike | Leaf, log_density: LogDensity | None = None) -> Leaf:
    """Declare random effects, which `fit` integrates out by the Laplace approximation.

    With f(θ, u) the sum of the log-likelihood and the log-densities, û its maximum in the m effects and H its
    negative Hessian there, the marginal log-likelihood is f(θ, û) − ½ log det H + (m/2) log 2π.

    Args:
        v: The starting values, of any shape, or `coefs(names)`.
        log_density: `log_density(u, params)`, whose result is summed. `params` holds every leaf, random ones too.
            Without it the measure is flat, which gives REML when the coefficients are declared so.

    Returns:
        A leaf of `start`, as in `{"u": mle.random(np.zeros(15), lambda u, p: norm.logpdf(u, 0, p["sd"]))}`.

    Raises:
        InputError: `v` has a constraint, or `log_density` is not a function.
    """
    if log_density is not None and not callable(log_density):
        raise InputError(f"The log_density of mle.random must be a function of (u, params), not {log_density!r}.")
    return _declare_effects(v, "random", log_density)


def absorbed(v: ArrayLike | Leaf) -> Leaf:
    """Declare fixed effects with many levels, which `fit` maximises out.

    The other parameters have the estimates and standard errors of the model with dummy variables. A level whose effect
    is infinite is dropped, and is listed in `fit.dropped_groups`.

    Args:
        v: The starting values, of any shape, or `coefs(names)`.

    Returns:
        A leaf of `start`, as in `{"firm": mle.absorbed(np.zeros(20_000))}`.

    Raises:
        InputError: `v` has a constraint.
    """
    return _declare_effects(v, "absorbed", None)
