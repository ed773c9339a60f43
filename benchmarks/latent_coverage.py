"""Coverage of intervals with random and absorbed effects, by simulation: `python -m benchmarks.latent_coverage`.

It prints the table of docs/effects.md. Every data set of a design has the same shapes, so each compiles once.
"""

import argparse
import warnings
from collections import defaultdict
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from scipy.special import expit

import mlejax as mle

SLOPE, SD = 0.5, 1.5

type Outcomes = Iterator[tuple[str, bool]]  # an interval's name, and whether it covers


def compute_predictor(p, d):
    return p["slope"] * d["x"] + p["u"][d["group"]] + (p["v"][d["period"]] if "v" in p else p["intercept"])


def compute_logit_loglik(p, d):
    eta = compute_predictor(p, d)
    return d["y"] * eta - jnp.logaddexp(0, eta)


def compute_poisson_loglik(p, d):
    eta = compute_predictor(p, d)
    return d["y"] * eta - jnp.exp(eta)


def simulate_panel(rng: np.random.Generator, group_count: int, period_count: int, sd: float) -> tuple[dict, ...]:
    """Return a balanced panel without its outcome, the linear predictor and the groups' effects."""
    group, period = np.indices((group_count, period_count)).reshape(2, -1)
    x, effects = rng.standard_normal(len(group)), rng.normal(0, sd, group_count)
    return {"group": group, "period": period, "x": x}, SLOPE * x + effects[group], effects


def make_random_start(group_count: int) -> dict:
    effects = mle.random(np.zeros(group_count), lambda u, p: norm.logpdf(u, 0, p["sd"]))
    return {"intercept": 0.0, "slope": 0.0, "sd": mle.positive(1.0), "u": effects}


def check_intervals(fit: mle.Fit, label: str, truth: dict[str, float]) -> Outcomes:
    for name, value in truth.items():
        low, high = fit.confint()[name]
        yield f"{name}, {label}", low <= value <= high


def run_random_poisson(rng: np.random.Generator) -> Outcomes:
    data, eta, effects = simulate_panel(rng, 100, 10, 0.5)
    fit = mle.fit(compute_poisson_loglik, make_random_start(100), data | {"y": rng.poisson(np.exp(eta))})
    yield from check_intervals(fit, "Laplace", {"slope": SLOPE, "sd": 0.5})
    low, high = fit.delta(lambda p: p["intercept"] + p["u"][0]).confint()
    yield "one group's intercept, `delta`", low <= effects[0] <= high


def run_random_logit(rng: np.random.Generator) -> Outcomes:
    data, eta, _ = simulate_panel(rng, 500, 3, SD)
    data["y"] = 1.0 * (rng.random(len(eta)) < expit(eta))
    for label, quadrature in ("Laplace", None), ("`quadrature=15`", 15):
        fit = mle.fit(compute_logit_loglik, make_random_start(500), data, quadrature=quadrature)
        yield from check_intervals(fit, label, {"slope": SLOPE, "sd": SD})


def fit_absorbed(loglik, data: dict) -> mle.Fit:
    start = {
        "u": mle.absorbed(np.zeros(data["group"].max() + 1)),
        "v": mle.absorbed(np.zeros(data["period"].max() + 1)),
    }
    return mle.fit(loglik, {"slope": 0.0, **start}, data, cov=mle.Cluster("group"))


def run_absorbed_poisson(rng: np.random.Generator) -> Outcomes:
    data, eta, _ = simulate_panel(rng, 300, 6, 0.5)
    fit = fit_absorbed(compute_poisson_loglik, data | {"y": rng.poisson(np.exp(eta) * rng.gamma(2, 0.5, len(eta)))})
    yield from check_intervals(fit, "clustered", {"slope": SLOPE})
    yield from check_intervals(fit.with_cov("observed"), "classical", {"slope": SLOPE})


def run_absorbed_logit(rng: np.random.Generator) -> Outcomes:
    data, eta, _ = simulate_panel(rng, 500, 4, 0.5)
    fit = fit_absorbed(compute_logit_loglik, data | {"y": 1.0 * (rng.random(len(eta)) < expit(eta))})
    return check_intervals(fit, "clustered", {"slope": SLOPE})


DESIGNS = {
    "Poisson, 100 random intercepts with 10 rows each": run_random_poisson,
    "logit, 500 random intercepts with 3 rows each": run_random_logit,
    "overdispersed Poisson, 300 × 6 absorbed": run_absorbed_poisson,
    "logit, 500 × 4 absorbed": run_absorbed_logit,
}


def run_studies() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reps", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore", mle.FitWarning)  # an estimate on a boundary has no interval, and counts as a miss
    print("| design | 95% interval | coverage, % |\n|---|---|--:|")
    for design, run_replicate in DESIGNS.items():
        rng, events = np.random.default_rng(options.seed), defaultdict(list)
        for _ in range(options.reps):
            for name, is_covered in run_replicate(rng):
                events[name].append(is_covered)
        for index, (name, values) in enumerate(events.items()):
            print(f"| {'' if index else design} | {name} | {100 * np.mean(values):.1f} |", flush=True)


if __name__ == "__main__":
    run_studies()
