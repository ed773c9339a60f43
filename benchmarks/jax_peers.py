"""Peers that differentiate the same likelihood with JAX: compiled once, with the data as arguments on the device."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import logit

from benchmarks.harness import Answer, Contender, define_contender
from benchmarks.models import Data, Model

MAX_NEWTON_STEP_COUNT = 50
TRANSFORMS = {  # to the real line, and back
    None: (lambda v: v, lambda z: z),
    "positive": (np.log, jnp.exp),
    "unit": (logit, jax.nn.sigmoid),
    "ordered": (lambda v: np.append(v[0], np.log(np.diff(v))), lambda z: jnp.cumsum(jnp.append(z[0], jnp.exp(z[1:])))),
    "simplex": (lambda v: np.log(v[1:] / v[0]), lambda z: jax.nn.softmax(jnp.append(0.0, z))),
}


class UnconstrainedModel:
    """A model as a function of one free vector."""

    def __init__(self, model: Model, data: Data):
        self.model, self.data = model, jax.block_until_ready(jax.device_put(data))
        self.transforms = {name: TRANSFORMS[model.constraints.get(name)] for name in model.start(data)}
        self.parts = {name: self.transforms[name][0](np.asarray(v)) for name, v in model.start(data).items()}
        self.start = np.concatenate([part.ravel() for part in self.parts.values()])

    def build_params(self, z):
        pieces = jnp.split(z, np.cumsum([part.size for part in self.parts.values()])[:-1])
        named = zip(self.parts.items(), pieces, strict=True)
        return {name: self.transforms[name][1](piece.reshape(part.shape)) for (name, part), piece in named}

    def flatten_params(self, z):
        return jnp.concatenate([value.ravel() for value in self.build_params(z).values()])

    def compute_contributions(self, z, data):
        return self.model.loglik(self.build_params(z), data)

    def compute_loss(self, z, data):
        """Return the negative mean, whose Hessian is near the identity that quasi-Newton methods start from."""
        return -(data.get("weights", 1.0) * self.compute_contributions(z, data)).mean()

    def compute_estimates(self, z, data):
        scores = jax.jacfwd(self.compute_contributions)(z, data)
        influence = jnp.linalg.solve(
            len(scores) * jax.hessian(self.compute_loss)(z, data), jax.jacfwd(self.flatten_params)(z).T
        )
        return self.flatten_params(z), jnp.sqrt((influence * (scores.T @ scores @ influence)).sum(axis=0))


def _prepare_scipy(method: str, model: Model, data: Data):
    from scipy.optimize import minimize

    problem = UnconstrainedModel(model, data)
    evaluate_gradient, evaluate_hessian, compute_estimates = map(
        jax.jit,
        (jax.value_and_grad(problem.compute_loss), jax.hessian(problem.compute_loss), problem.compute_estimates),
    )
    hess = (lambda z: np.asarray(evaluate_hessian(z, problem.data))) if method == "trust-exact" else None

    def evaluate_objective(z):
        value, gradient = evaluate_gradient(z, problem.data)
        return float(value), np.asarray(gradient)

    def run_fit(tolerance):
        options = {"gtol": tolerance / np.sqrt(len(data["y"]))}
        result = minimize(evaluate_objective, problem.start, jac=True, hess=hess, method=method, options=options)
        return Answer(*map(np.asarray, compute_estimates(result.x, problem.data)))

    return run_fit


def solve_newton(problem: UnconstrainedModel, data: Data, tolerance: float):
    """Take Newton steps, with no line search or diagnosis, until one is shorter than `tolerance` standard errors.

    A step is given the sign of descent and limited to 1. Most negative binomials diverge without that.
    """

    def take_step(state):
        z, _, step_count = state
        gradient = jax.grad(problem.compute_loss)(z, data)
        step = jnp.linalg.solve(jax.hessian(problem.compute_loss)(z, data), gradient)
        decrement = gradient @ step
        step *= jnp.sign(decrement) / jnp.maximum(jnp.abs(step).max(), 1)
        return z - step, jnp.abs(decrement) * len(data["y"]), step_count + 1

    return jax.lax.while_loop(
        lambda s: (s[1] > tolerance**2) & (s[2] < MAX_NEWTON_STEP_COUNT), take_step, (problem.start, jnp.inf, 0)
    )[0]


def _prepare_compiled(solve_member: Callable, model: Model, data: Data, is_batch: bool = True):
    """Compile the fit as one call. The tolerance is an argument, so trying another compiles nothing."""
    problem = UnconstrainedModel(model, data)

    def fit_member(data, tolerance):
        return problem.compute_estimates(solve_member(problem, data, tolerance), data)

    compiled = jax.jit(jax.vmap(fit_member, (0, None)) if is_batch else fit_member)
    return lambda tolerance: Answer(*map(np.asarray, compiled(problem.data, tolerance)))


@define_contender("optimistix-vmap", tolerance=1e-4)
def prepare_optimistix_vmap(model, data):
    import optimistix as optx

    def solve_member(problem, data, tolerance):
        return optx.minimise(
            problem.compute_loss, optx.BFGS(tolerance, tolerance), jnp.asarray(problem.start), data, throw=False
        ).value

    return _prepare_compiled(solve_member, model, data)


scipy_bfgs = Contender("scipy-bfgs", partial(_prepare_scipy, "BFGS"), tolerance=3e-3)
scipy_trust = Contender("scipy-trust-exact", partial(_prepare_scipy, "trust-exact"), tolerance=3e-3)
newton_vmap = Contender("newton-vmap", partial(_prepare_compiled, solve_newton), tolerance=0.1)
newton = replace(
    newton_vmap, name="jax-newton", prepare=partial(_prepare_compiled, solve_newton, is_batch=False), is_gpu_only=True
)
