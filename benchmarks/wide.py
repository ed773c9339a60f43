"""Likelihoods that the engine is not tuned to, each at a small and a large size."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp
from jax.scipy.stats import norm
from scipy.signal import lfilter

from benchmarks import jax_peers, numpy_peers, ours
from benchmarks.harness import Answer, Contender, Workload, define_contender
from benchmarks.models import LOGIT, Model, make_zero_start, scale_count, simulate_design


def compute_ordered_probit_loglik(p, d):
    cumulative = norm.cdf(p["cuts"] - (d["x"] @ p["beta"])[:, None])
    probabilities = jnp.diff(cumulative, axis=1, prepend=0.0, append=1.0)
    return jnp.log(probabilities[jnp.arange(len(probabilities)), d["y"]])


def simulate_ratings(rng, n):
    x, eta = simulate_design(rng, n, 6)
    return {"x": x[:, 1:], "y": np.digitize(rng.normal(eta), [-0.6, 0.4, 1.5])}


@define_contender("statsmodels", tolerance=1e-3)
def prepare_statsmodels_ordered(_, data):
    from statsmodels.miscmodels.ordinal_model import OrderedModel

    def run_fit(tolerance):
        model, k = OrderedModel(data["y"], data["x"], distr="probit"), data["x"].shape[1]
        theta = model.fit(
            method="bfgs", gtol=tolerance / len(data["y"]) ** 0.5, skip_hessian=True, **numpy_peers.STATSMODELS_OPTIONS
        ).params
        # Its cuts are the first and the log differences; the Jacobian transforms the errors to the cuts.
        jacobian, scores = np.eye(len(theta)), model.score_obs(theta)
        jacobian[k:, k:] = np.tri(len(theta) - k) * np.append(1.0, np.exp(theta[k + 1 :]))
        influence = scores @ np.linalg.solve(model.hessian(theta), jacobian.T)
        cuts = model.transform_threshold_params(theta)[1:-1]
        return Answer(np.append(theta[:k], cuts), np.linalg.norm(influence, axis=0))

    return run_fit


def compute_weibull_loglik(p, d):
    z = p["shape"] * (jnp.log(d["y"]) - d["x"] @ p["beta"])
    return d["event"] * (jnp.log(p["shape"] / d["y"]) + z) - jnp.exp(z)


def simulate_lifetimes(rng, n):
    x, eta = simulate_design(rng, n, 6)
    life, limit = np.exp(eta) * rng.weibull(1.5, n), rng.exponential(4.0, n)
    return {"x": x, "y": np.minimum(life, limit), "event": life < limit}


def compute_mixture_loglik(p, d):
    return logsumexp(jnp.log(p["weights"]) + norm.logpdf(d["y"][:, None], p["means"], p["sds"]), axis=1)


def simulate_mixture(rng, n):
    component = rng.choice(3, n, p=[0.3, 0.5, 0.2])
    return {"y": rng.normal(np.array([-3.0, 0.5, 4.0])[component], np.array([0.8, 1.0, 1.2])[component])}


NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(12)


def compute_panel_loglik(p, d):
    """A logit with a normal effect for each person, integrated out by Gauss-Hermite quadrature."""
    eta = (d["x"] @ p["beta"])[..., None] + p["sigma"] * NODES
    conditional_loglik = (d["y"][..., None] * eta - jnp.logaddexp(0.0, eta)).sum(axis=1)
    return logsumexp(conditional_loglik + np.log(WEIGHTS / WEIGHTS.sum()), axis=1)


def simulate_panel(rng, n):
    x, eta = simulate_design(rng, n, 8, 5)
    return {"x": x, "y": LOGIT.draw(rng, eta + rng.normal(0, 1.3, (n, 1))).astype(float)}


def compute_kalman_loglik(p, d):
    """A stationary AR(1) observed with noise."""

    def update_state(state, y):
        mean, variance = state
        total = variance + p["noise"]
        gain = variance / total
        next_state = p["phi"] * (mean + gain * (y - mean)), p["phi"] ** 2 * variance * (1 - gain) + p["shock"]
        return next_state, norm.logpdf(y, mean, jnp.sqrt(total))

    return jax.lax.scan(update_state, (0.0, p["shock"] / (1 - p["phi"] ** 2)), d["y"])[1]


def simulate_noisy_series(rng, n):
    return {"y": lfilter([1.0], [1.0, -0.85], rng.normal(0, 0.7, n)) + rng.normal(0, 1.2, n)}


@define_contender("statsmodels", tolerance=1e-3)
def prepare_statsmodels_kalman(model, data):
    from statsmodels.tsa.statespace.structural import UnobservedComponents

    def run_fit(tolerance):
        components = UnobservedComponents(data["y"], irregular=True, autoregressive=1)
        start, gtol = list(model.start(data).values()), tolerance / len(data["y"]) ** 0.5
        # `return_params` skips the smoother, which the errors do not need.
        theta = components.fit(start, method="bfgs", gtol=gtol, return_params=True, **numpy_peers.STATSMODELS_OPTIONS)
        return Answer(theta, components.filter(theta, cov_type="robust_approx").bse)

    return run_fit


def compute_switching_loglik(p, d):
    """Hamilton's filter for two regimes with different means, started from the stationary distribution."""
    stay = p["stay"]

    def filter_regime(probability, y):
        joint = jnp.stack([probability, 1 - probability]) * norm.pdf(y, p["means"], p["sd"])
        posterior = joint[0] / joint.sum()
        return posterior * stay[0] + (1 - posterior) * (1 - stay[1]), jnp.log(joint.sum())

    return jax.lax.scan(filter_regime, (1 - stay[1]) / (2 - stay.sum()), d["y"])[1]


def simulate_regimes(rng, n):
    regime = np.cumsum(rng.random(n) < 0.08) % 2
    return {"y": rng.normal(np.array([-1.0, 1.5])[regime], 0.9)}


@define_contender("statsmodels", tolerance=1e-3)
def prepare_statsmodels_switching(_, data):
    from statsmodels.tsa.regime_switching.markov_regression import MarkovRegression

    def run_fit(tolerance):
        # Its parameters are P(0 → 0), P(1 → 0), the means and the variance.
        model, gtol = MarkovRegression(data["y"], 2), tolerance / len(data["y"]) ** 0.5
        theta = model.fit([0.8, 0.2, -0.5, 0.5, 1.0], em_iter=0, gtol=gtol, return_params=True, disp=0)
        se, sd = numpy_peers.compute_statsmodels_errors(model, theta), np.sqrt(theta[4])
        return Answer(np.r_[theta[0], 1 - theta[1], theta[2:4], sd], np.append(se[:4], se[4] / (2 * sd)))

    return run_fit


def make_size_pair(
    name: str, model: Model, simulate, small_size: int, large_size: float, *peers: Contender
) -> list[Workload]:
    general = [ours.prepare_fit, jax_peers.scipy_bfgs, jax_peers.newton]
    slow_peers = [replace(peer, is_slow=True) for peer in peers]
    return [
        Workload(f"{name}-small", model, lambda rng, _: simulate(rng, small_size), [*general, *peers]),
        Workload(
            f"{name}-large",
            model,
            lambda rng, scale: simulate(rng, scale_count(large_size, scale, small_size)),
            general + slow_peers,
        ),
    ]


ORDERED_PROBIT = Model(
    compute_ordered_probit_loglik, make_zero_start({"cuts": np.array([-1.0, 0.0, 1.0])}), {"cuts": "ordered"}
)
WEIBULL = Model(compute_weibull_loglik, make_zero_start({"shape": 1.0}), {"shape": "positive"})
MIXTURE = Model(
    compute_mixture_loglik,
    lambda _: {"weights": np.full(3, 1 / 3), "means": np.array([-2.0, 0.0, 2.0]), "sds": np.ones(3)},
    {"weights": "simplex", "means": "ordered", "sds": "positive"},
)
PANEL = Model(compute_panel_loglik, make_zero_start({"sigma": 1.0}), {"sigma": "positive"})
KALMAN = Model(
    compute_kalman_loglik,
    lambda _: {"noise": 1.0, "shock": 1.0, "phi": 0.5},
    {"noise": "positive", "shock": "positive", "phi": "unit"},
)
SWITCHING = Model(
    compute_switching_loglik,
    lambda _: {"stay": np.full(2, 0.8), "means": np.array([-0.5, 0.5]), "sd": 1.0},
    {"stay": "unit", "means": "ordered", "sd": "positive"},
)

WORKLOADS = [
    *make_size_pair("oprobit", ORDERED_PROBIT, simulate_ratings, 1000, 1e5, prepare_statsmodels_ordered),
    *make_size_pair("weibull", WEIBULL, simulate_lifetimes, 1000, 5e5),
    *make_size_pair("mixture", MIXTURE, simulate_mixture, 1000, 2e5),
    *make_size_pair("panel", PANEL, simulate_panel, 200, 1e4),
    *make_size_pair("kalman", KALMAN, simulate_noisy_series, 500, 5e4, prepare_statsmodels_kalman),
    *make_size_pair("switching", SWITCHING, simulate_regimes, 500, 5e4, prepare_statsmodels_switching),
]
