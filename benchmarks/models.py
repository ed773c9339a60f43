"""The regressions that several workloads share, written as a user would write them, and data for them."""

from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from jax.scipy.stats import norm
from scipy.special import expit

from benchmarks import handwritten

jax.config.update("jax_enable_x64", True)  # for the peers, which do not import mlejax

type Data = dict[str, np.ndarray]
type Simulator = Callable[[np.random.Generator, float], Data]
"""A function of a generator and of a factor for the size."""


@dataclass(frozen=True)
class Model:
    loglik: Callable[[dict, Data], jax.Array]
    start: Callable[[Data], dict]  # plain values on the user's scale
    constraints: dict[str, str] = field(default_factory=dict)  # by name: a key of `ours.build_start`'s table
    row_terms: type[handwritten.RowTerms] | None = None
    draw: Callable[[np.random.Generator, np.ndarray], np.ndarray] | None = None  # the outcome, given x @ beta


def compute_logit_loglik(p, d):
    eta = d["x"] @ p["beta"]
    return d["y"] * eta - jnp.logaddexp(0.0, eta)


def compute_poisson_loglik(p, d):
    eta = d["x"] @ p["beta"]
    return d["y"] * eta - jnp.exp(eta) - gammaln(d["y"] + 1)


def compute_tobit_loglik(p, d):
    mu = d["x"] @ p["beta"]
    return jnp.where(d["y"] > 0, norm.logpdf(d["y"], mu, p["sigma"]), norm.logcdf(-mu / p["sigma"]))


def compute_negbin_loglik(p, d):
    eta, r, y = d["x"] @ p["beta"], p["size"], d["y"]
    return gammaln(y + r) - gammaln(r) - gammaln(y + 1) + r * jnp.log(r) + y * eta - (r + y) * jnp.log(r + jnp.exp(eta))


def make_zero_start(other_values: dict | None = None) -> Callable[[Data], dict]:
    return lambda d: {"beta": np.zeros(d["x"].shape[-1])} | (other_values or {})


LOGIT = Model(
    compute_logit_loglik, make_zero_start(), {}, handwritten.Logit, lambda rng, eta: rng.random(eta.shape) < expit(eta)
)
POISSON = Model(
    compute_poisson_loglik, make_zero_start(), {}, handwritten.Poisson, lambda rng, eta: rng.poisson(np.exp(eta))
)
TOBIT = Model(
    compute_tobit_loglik,
    make_zero_start({"sigma": 1.0}),
    {"sigma": "positive"},
    handwritten.Tobit,
    lambda rng, eta: np.maximum(rng.normal(eta, 1.5), 0),
)
NEGBIN = Model(
    compute_negbin_loglik,
    make_zero_start({"size": 1.0}),
    {"size": "positive"},
    handwritten.NegativeBinomial,
    lambda rng, eta: rng.poisson(rng.gamma(1.5, np.exp(eta) / 1.5)),
)


def scale_count(count: float, scale: float, minimum: int = 200) -> int:
    return max(round(count * scale), minimum)


def simulate_design(rng: np.random.Generator, *shape: int) -> tuple[np.ndarray, np.ndarray]:
    """Return an intercept and regressors with correlation 0.26, and x @ beta, of similar variance at any width."""
    x = rng.standard_normal(shape)
    x += 0.6 * x[..., :1]
    x[..., 0] = 1.0
    slopes = np.resize([0.6, -0.6], shape[-1] - 1) / np.sqrt(shape[-1] - 1)
    return x, x @ np.append(0.5, slopes)


def make_regression_simulator(model: Model, count: float, *shape: int) -> Simulator:
    """Return a simulator of `count` rows of shape (columns,), or `count` members of shape (rows, columns)."""

    def simulate_data(rng, scale):
        x, eta = simulate_design(rng, scale_count(count, scale, 200 if len(shape) == 1 else 50), *shape)
        return {"x": x, "y": model.draw(rng, eta).astype(float)}

    return simulate_data
