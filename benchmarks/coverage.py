"""Coverage of 95% intervals and size of 5% tests, by simulation: `python -m benchmarks.coverage`.

It prints the tables of docs/coverage.md, and exits with 1 if a figure that should be near its nominal level is not.
"""

import argparse
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.stats import norm, poisson
from scipy.signal import lfilter

import mlejax as mle
from mlejax.api.results import get_record
from mlejax.inference.information_test import describe_disagreement

ROW_COUNT = 400
TRUTH = np.array([0.5, 0.5, 0.0])  # the intercept, the slope that intervals are for, and the one that tests are of
COVERS, REJECTS, FAILS, DETECTS, RARELY_SHOWN = (93.5, 96.5), (3.5, 6.5), (0, 90), (50, 100), (0, 2)
Rng = np.random.Generator


def compute_predictor(p: dict, d: dict) -> Array:
    return p["a"] + p["b"] * d["x"] + p["c"] * d["z"]


class Model(NamedTuple):
    loglik: Callable
    start: dict


COEFFICIENTS = {"a": 0.0, "b": 0.0, "c": 0.0}
NORMAL = Model(
    lambda p, d: norm.logpdf(d["y"], compute_predictor(p, d), p["sigma"]), COEFFICIENTS | {"sigma": mle.positive(1.0)}
)
LOGIT = Model(lambda p, d: d["y"] * compute_predictor(p, d) - jnp.logaddexp(0, compute_predictor(p, d)), COEFFICIENTS)
POISSON = Model(lambda p, d: poisson.logpmf(d["y"], jnp.exp(compute_predictor(p, d))), COEFFICIENTS)


class Row(NamedTuple):
    design: str
    method: str
    percent: float
    expected: tuple[float, float]


def simulate_regression(
    rng: Rng, shape: tuple[int, int], draw_outcome: Callable, draw_regressor: Callable | None = None
) -> dict:
    """`shape` is the replicates by the rows. `draw_regressor` takes a shape, and `draw_outcome` the predictor."""
    x, z = (draw_regressor or rng.standard_normal)(shape), rng.standard_normal(shape)
    return {"x": x, "z": z, "y": draw_outcome(TRUTH[0] + TRUTH[1] * x + TRUTH[2] * z)}


def fit_replicates(data: dict, loglik: Callable, start: dict, cov: str | None = None) -> Iterator[mle.Fit]:
    for i in range(len(data["y"])):
        yield mle.fit(loglik, start, {name: column[i] for name, column in data.items()}, cov=cov)


def compute_coverage(intervals: Sequence[tuple[float, float]]) -> float:
    """A replicate without an interval counts as a miss."""
    low, high = np.transpose(intervals)
    return 100 * np.mean((low <= TRUTH[1]) & (TRUTH[1] <= high))


def compute_rejection_rate(tests: Iterator) -> float:
    return 100 * np.mean([test.p_value < 0.05 for test in tests])


def has_notice(fit: mle.Fit) -> bool:
    """Return whether the summary says that the classical and sandwich errors disagree."""
    return describe_disagreement(get_record(fit)) is not None


def study_correct_models(rng: Rng, replicate_count: int) -> Iterator[Row]:
    for name, model, draw_outcome in [
        ("normal", NORMAL, rng.normal),
        ("logit", LOGIT, lambda eta: 1.0 * (rng.logistic(eta) > 0)),
        ("Poisson", POISSON, lambda eta: rng.poisson(np.exp(eta))),
    ]:
        data, results = simulate_regression(rng, (replicate_count, ROW_COUNT), draw_outcome), []
        full, restricted = (
            fit_replicates(data, model.loglik, model.start | fixed_leaves) for fixed_leaves in ({}, {"c": mle.fixed(0)})
        )
        for fit, null in zip(full, restricted, strict=True):
            profile = fit.profile("b")
            intervals = fit.confint()["b"], fit.with_cov("sandwich").confint()["b"], (profile.low, profile.high)
            tests = fit.wald_test({"c": 0}), mle.lr_test(null, fit), mle.score_test(null, model.start)
            results.append((*intervals, *tests, fit.information_test(), has_notice(fit)))
        columns = iter(zip(*results, strict=True))
        for method in "Wald interval", "sandwich interval", "profile interval":
            yield Row(name, method, compute_coverage(next(columns)), COVERS)
        for method in "Wald test", "likelihood-ratio test", "score test", "information test":
            yield Row(name, method, compute_rejection_rate(next(columns)), REJECTS)
        yield Row(name, "notice in the summary", 100 * np.mean(next(columns)), RARELY_SHOWN)


def study_boundary(rng: Rng, replicate_count: int) -> Iterator[Row]:
    """Estimates with known and unequal variances, and no variance between them."""
    known = rng.uniform(0.5, 1.5, (replicate_count, ROW_COUNT))
    data = {"known": known, "y": rng.normal(0, known**0.5)}
    loglik = lambda p, d: norm.logpdf(d["y"], p["mean"], jnp.sqrt(d["known"] + p["between"]))  # noqa: E731
    leaves = mle.fixed(0), mle.bounded(0.1, 0, np.inf)
    fits = [fit_replicates(data, loglik, {"mean": 0.0, "between": leaf}) for leaf in leaves]
    yield Row(
        "variance component of 0", "likelihood-ratio test", compute_rejection_rate(map(mle.lr_test, *fits)), REJECTS
    )


def study_misspecified_models(rng: Rng, replicate_count: int) -> Iterator[Row]:
    def draw_clustered(shape: tuple[int, int]) -> np.ndarray:
        return (rng.standard_normal((shape[0], shape[1] // 8)).repeat(8, 1) + rng.standard_normal(shape)) / 2**0.5

    def draw_autocorrelated(shape: tuple[int, int]) -> np.ndarray:
        return lfilter([0.75**0.5], [1, -0.5], rng.standard_normal((shape[0], shape[1] + 50)))[:, 50:]

    overdispersed = lambda eta: rng.poisson(np.exp(eta) * rng.gamma(2, 0.5, eta.shape))  # noqa: E731
    for name, model, n, draw_outcome, draw_regressor, cov in [
        ("overdispersed Poisson", POISSON, 2000, overdispersed, None, "sandwich"),
        (
            "heteroskedastic normal",
            NORMAL,
            ROW_COUNT,
            lambda eta: rng.normal(eta, abs(eta - TRUTH[0])),
            None,
            "sandwich",
        ),
        (
            "clustered normal",
            NORMAL,
            2000,
            lambda eta: eta + draw_clustered(eta.shape),
            draw_clustered,
            mle.Cluster("id"),
        ),
        (
            "autocorrelated normal",
            NORMAL,
            2000,
            lambda eta: eta + draw_autocorrelated(eta.shape),
            draw_autocorrelated,
            mle.HAC(15),
        ),
    ]:
        data = simulate_regression(rng, (replicate_count, n), draw_outcome, draw_regressor) | {
            "id": np.broadcast_to(np.arange(n) // 8, (replicate_count, n))
        }
        fits = [*(fit_replicates(data, *model, cov) if cov == "sandwich" else mle.fit_many(*model, data, cov=cov))]
        kind, name = {"hac": "HAC"}.get(fits[0].cov_type, fits[0].cov_type), f"{name}, n = {n:,}"
        yield Row(
            name,
            "classical interval",
            compute_coverage([fit.with_cov("observed").confint()["b"] for fit in fits]),
            FAILS,
        )
        yield Row(name, f"{kind} interval", compute_coverage([fit.confint()["b"] for fit in fits]), COVERS)
        if cov == "sandwich":
            yield Row(
                name,
                "adjusted profile",
                compute_coverage([((p := fit.profile("b")).low, p.high) for fit in fits]),
                COVERS,
            )
            yield Row(name, "information test", compute_rejection_rate(fit.information_test() for fit in fits), DETECTS)
            yield Row(name, "notice in the summary", 100 * np.mean([has_notice(fit) for fit in fits]), DETECTS)


def run_studies() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reps", type=int, default=4000)
    parser.add_argument("--seed", type=int, default=0)
    options, has_failure = parser.parse_args(), False
    warnings.simplefilter("ignore", mle.FitWarning)  # half of the variance components are estimated at 0
    for i, study in enumerate([study_correct_models, study_boundary, study_misspecified_models]):
        print("\n| design | method | percent | expected |\n|---|---|---|---|")
        for design, method, percent, (low, high) in study(np.random.default_rng([options.seed, i]), options.reps):
            has_failure |= (is_outside := not low <= percent <= high)
            print(f"| {design} | {method} | {percent:.1f}{' (outside)' * is_outside} | {low} to {high} |", flush=True)
    return int(has_failure)


if __name__ == "__main__":
    sys.exit(run_studies())
