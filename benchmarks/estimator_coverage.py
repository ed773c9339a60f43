"""Coverage of two-step and GMM intervals, by simulation: `python -m benchmarks.estimator_coverage`.

It prints the last table of docs/coverage.md, and exits with 1 if a figure is outside its expected range.
"""

import argparse
import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from scipy.special import expit

import mlejax as mle

ROW_COUNT, CLUSTER_SIZE, EFFECT = 2000, 8, 0.5
# Three standard errors around 95 and 5 at 1,000 replicates.
COVERS, REJECTS, FAILS = (92.9, 97.1), (2.9, 7.1), (0, 90)
TOO_WIDE = (98, 100)

type Outcomes = Iterator[tuple[str, bool, tuple[float, float]]]  # a method, its event, and the expected percentage


def is_covered(fit: mle.Fit) -> bool:
    low, high = fit.confint()["effect"]
    return low <= EFFECT <= high


def compute_first_loglik(p, d):
    return -((d["x"] - p["slope"] * d["z"]) ** 2) / 2


def compute_control_loglik(p, d):
    residual = d["x"] - p["first"]["slope"] * d["z"]
    return norm.logpdf(d["y"], p["effect"] * d["x"] + p["control"] * residual, p["sigma"])


def compute_propensity_loglik(p, d):
    eta = p["intercept"] + p["slope"] * d["z"]
    return d["x"] * eta - jnp.logaddexp(0, eta)


def compute_weighted_loglik(p, d):
    weight = jnp.exp(-compute_propensity_loglik(p["first"], d))
    return -weight * (d["y"] - p["mean"] - p["effect"] * d["x"]) ** 2 / 2


def compare_two_step(first: mle.Fit, loglik, start: dict, data: dict, naive_range: tuple[float, float]) -> Outcomes:
    """The naive fit treats the first estimates as known, and has sandwich errors."""
    fit_second = partial(mle.fit, loglik, data=data, cov="sandwich")
    known = {name: mle.fixed(value) for name, value in first.params.items()}
    yield "mle.estimated interval", is_covered(fit_second(start | {"first": mle.estimated(first)})), COVERS
    yield "naive interval", is_covered(fit_second(start | {"first": known})), naive_range


def run_control_function(rng: np.random.Generator) -> Outcomes:
    z, error, noise = rng.standard_normal((3, ROW_COUNT))
    data = {"z": z, "x": z + error, "y": EFFECT * (z + error) + 1.5 * error + noise}
    first = mle.fit(compute_first_loglik, {"slope": 0.0}, data)
    start = {"effect": 0.0, "control": 0.0, "sigma": mle.positive(1.0)}
    return compare_two_step(first, compute_control_loglik, start, data, FAILS)


def run_inverse_probability_weights(rng: np.random.Generator) -> Outcomes:
    z, noise = rng.standard_normal((2, ROW_COUNT))
    x = 1.0 * (rng.random(ROW_COUNT) < expit(z / 2))
    data = {"z": z, "x": x, "y": EFFECT * x + 2 * z + noise}
    first = mle.fit(compute_propensity_loglik, {"intercept": 0.0, "slope": 0.0}, data)
    return compare_two_step(first, compute_weighted_loglik, {"mean": 0.0, "effect": 0.0}, data, TOO_WIDE)


def compute_linear_moments(p, d):
    return d["z"] * (d["y"] - p["mean"] - p["effect"] * d["x"])[:, None]


def compute_exponential_moments(p, d):
    return d["z"] * (d["y"] * jnp.exp(-p["mean"] - p["effect"] * d["x"]) - 1)[:, None]


def evaluate_gmm(moments, data: dict, cov: mle.Cluster | None = None) -> Outcomes:
    fit = mle.fit_gmm(moments, {"mean": 0.0, "effect": 0.0}, data, cov=cov)
    yield "GMM interval", is_covered(fit), COVERS
    yield "J test", fit.j_test().p_value < 0.05, REJECTS


def build_instruments(draws: np.ndarray) -> tuple[dict, np.ndarray]:
    """Return a regressor with three instruments and a constant, and the error that it is correlated with."""
    *instruments, error, noise = draws
    data = {"x": (sum(instruments) + error + noise) / 2, "z": np.column_stack([np.ones(ROW_COUNT), *instruments])}
    return data, error


def run_linear_iv(rng: np.random.Generator) -> Outcomes:
    data, error = build_instruments(rng.standard_normal((5, ROW_COUNT)))
    return evaluate_gmm(compute_linear_moments, data | {"y": EFFECT * data["x"] + error * (1 + abs(data["z"][:, 1]))})


def run_clustered_iv(rng: np.random.Generator) -> Outcomes:
    ids = np.arange(ROW_COUNT) // CLUSTER_SIZE
    data, error = build_instruments(
        (rng.standard_normal((5, ROW_COUNT))[:, ids] + rng.standard_normal((5, ROW_COUNT))) / 2**0.5
    )
    return evaluate_gmm(compute_linear_moments, data | {"y": EFFECT * data["x"] + error}, mle.Cluster(ids))


def run_exponential_iv(rng: np.random.Generator) -> Outcomes:
    data, error = build_instruments(rng.standard_normal((5, ROW_COUNT)))
    return evaluate_gmm(
        compute_exponential_moments, data | {"y": rng.poisson(np.exp(1 + EFFECT * data["x"] + error / 3))}
    )


DESIGNS = {
    "control function": run_control_function,
    "inverse-probability weights": run_inverse_probability_weights,
    "heteroskedastic linear IV": run_linear_iv,
    "clustered linear IV": run_clustered_iv,
    "exponential IV": run_exponential_iv,
}


def run_studies() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reps", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options, has_failure = parser.parse_args(), False
    print("| design | method | percent | expected |\n|---|---|---|---|")
    for index, (design, run_replicate) in enumerate(DESIGNS.items()):
        rng, events = np.random.default_rng([options.seed, index]), defaultdict(list)
        for _ in range(options.reps):
            for method, event, expected in run_replicate(rng):
                events[method, expected].append(event)
        for (method, (low, high)), values in events.items():
            has_failure |= (is_outside := not low <= (percent := 100 * np.mean(values)) <= high)
            print(f"| {design} | {method} | {percent:.1f}{' (outside)' * is_outside} | {low} to {high} |", flush=True)
    return int(has_failure)


if __name__ == "__main__":
    sys.exit(run_studies())
