"""Statuses and estimates on SciPy's continuous distributions: ``python -m benchmarks.distributions``.

Each density is written naively, with a free location and scale, and is fitted at five scales from a naive start. The
reference is a multistart Nelder-Mead search on SciPy's own density. The script prints the table in docs/verdicts.md,
and exits with 1 if mlejax gives a wrong status or estimate, or converges on less than 95% of the regular problems.
"""

import argparse
import sys
import warnings
import zlib
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.numpy import exp, log, pi
from jax.scipy.special import gammaln
from jax.scipy.stats import norm
from scipy import optimize, stats

import mlejax as mle

ROW_COUNT = 200
SCALES = (1e-6, 1e-3, 1.0, 1e3, 1e6)
LOCATION = 3.0  # in units of the scale
TOLERANCE = 1e-3  # in log-likelihood units
MIN_CONVERGED = 0.95
OUTCOMES = ("correct", "other maximum", "failure reported", "wrong status", "wrong estimate")


class Distribution(NamedTuple):
    """A distribution with location 0 and scale 1, under SciPy's name and with SciPy's shape parameters."""

    log_density: Callable[..., jax.Array]
    shapes: tuple[float, ...] = ()  # of the simulated data
    real_shape_count: int = 0  # the leading shapes that may be negative
    is_smooth: bool = True  # false if the maximum is on a kink or on the edge of the support


def compute_log_beta(a: jax.Array, b: jax.Array) -> jax.Array:
    return gammaln(a) + gammaln(b) - gammaln(a + b)


def compute_inverse_gaussian(z: jax.Array, mean: jax.Array | float) -> jax.Array:
    return -log(2 * pi * z**3) / 2 - (z - mean) ** 2 / (2 * z * mean**2)


def compute_weibull(z: jax.Array, c: jax.Array) -> jax.Array:
    return log(c) + (c - 1) * log(z) - z**c


DISTRIBUTIONS = {
    "anglit": Distribution(lambda z: log(jnp.cos(2 * z))),
    "beta": Distribution(lambda z, a, b: (a - 1) * log(z) + (b - 1) * log(1 - z) - compute_log_beta(a, b), (3, 4)),
    "betaprime": Distribution(lambda z, a, b: (a - 1) * log(z) - (a + b) * log(1 + z) - compute_log_beta(a, b), (5, 6)),
    "burr12": Distribution(lambda z, c, d: log(c * d) + (c - 1) * log(z) - (d + 1) * log(1 + z**c), (3, 1)),
    "cauchy": Distribution(lambda z: -log(pi * (1 + z**2))),
    "chi": Distribution(lambda z, k: (k - 1) * log(z) - z**2 / 2 - (k / 2 - 1) * log(2) - gammaln(k / 2), (4,)),
    "chi2": Distribution(lambda z, k: (k / 2 - 1) * log(z) - z / 2 - k / 2 * log(2) - gammaln(k / 2), (8,)),
    "cosine": Distribution(lambda z: log((1 + jnp.cos(z)) / (2 * pi))),
    "expon": Distribution(lambda z: -z, is_smooth=False),
    "exponnorm": Distribution(lambda z, k: 1 / (2 * k**2) - z / k + norm.logcdf(z - 1 / k) - log(k), (2,)),
    "exponpow": Distribution(lambda z, b: log(b) + (b - 1) * log(z) + 1 + z**b - exp(z**b), (2,)),
    "fatiguelife": Distribution(
        lambda z, c: log((z + 1) / (2 * c * jnp.sqrt(2 * pi * z**3))) - (z - 1) ** 2 / (2 * z * c**2), (0.6,)
    ),
    "fisk": Distribution(lambda z, c: log(c) + (c - 1) * log(z) - 2 * log(1 + z**c), (4,)),
    "gamma": Distribution(lambda z, a: (a - 1) * log(z) - z - gammaln(a), (4,)),
    "genextreme": Distribution(lambda z, c: (1 / c - 1) * log(1 - c * z) - (1 - c * z) ** (1 / c), (-0.2,), 1),
    "genlogistic": Distribution(lambda z, c: log(c) - z - (c + 1) * log(1 + exp(-z)), (2,)),
    "gennorm": Distribution(lambda z, b: log(b / 2) - gammaln(1 / b) - abs(z) ** b, (3,)),
    "genpareto": Distribution(lambda z, c: -(1 + 1 / c) * log(1 + c * z), (0.3,), 1, is_smooth=False),
    "gibrat": Distribution(lambda z: norm.logpdf(log(z)) - log(z)),
    "gompertz": Distribution(lambda z, c: log(c) + z - c * (exp(z) - 1), (0.5,), is_smooth=False),
    "gumbel_l": Distribution(lambda z: z - exp(z)),
    "gumbel_r": Distribution(lambda z: -z - exp(-z)),
    "halfcauchy": Distribution(lambda z: log(2 / (pi * (1 + z**2))), is_smooth=False),
    "halflogistic": Distribution(lambda z: log(2) - z - 2 * log(1 + exp(-z)), is_smooth=False),
    "halfnorm": Distribution(lambda z: log(2) + norm.logpdf(z), is_smooth=False),
    "hypsecant": Distribution(lambda z: -log(pi * jnp.cosh(z))),
    "invgamma": Distribution(lambda z, a: -(a + 1) * log(z) - 1 / z - gammaln(a), (5,)),
    "invgauss": Distribution(compute_inverse_gaussian, (0.4,)),
    "invweibull": Distribution(lambda z, c: log(c) - (c + 1) * log(z) - z**-c, (4,)),
    "johnsonsu": Distribution(
        lambda z, a, b: log(b / jnp.sqrt(z**2 + 1)) + norm.logpdf(a + b * jnp.arcsinh(z)), (1, 1.5), 1
    ),
    "laplace": Distribution(lambda z: -log(2) - abs(z), is_smooth=False),
    "laplace_asymmetric": Distribution(
        lambda z, k: -log(k + 1 / k) + jnp.where(z >= 0, -z * k, z / k), (2,), is_smooth=False
    ),
    "levy": Distribution(lambda z: -log(2 * pi * z**3) / 2 - 1 / (2 * z)),
    "loggamma": Distribution(lambda z, c: c * z - exp(z) - gammaln(c), (2,)),
    "logistic": Distribution(lambda z: -z - 2 * log(1 + exp(-z))),
    "lognorm": Distribution(lambda z, s: norm.logpdf(log(z) / s) - log(s * z), (0.5,)),
    "maxwell": Distribution(lambda z: log(2 * z**2) + norm.logpdf(z)),
    "moyal": Distribution(lambda z: -(z + exp(-z) + log(2 * pi)) / 2),
    "nakagami": Distribution(lambda z, m: log(2) + m * log(m) - gammaln(m) + (2 * m - 1) * log(z) - m * z**2, (2,)),
    "norm": Distribution(lambda z: -(z**2 + log(2 * pi)) / 2),
    "powernorm": Distribution(lambda z, c: log(c) + norm.logpdf(z) + (c - 1) * norm.logcdf(-z), (0.3,)),
    "rayleigh": Distribution(lambda z: log(z) - z**2 / 2),
    "semicircular": Distribution(lambda z: log(2 / pi * jnp.sqrt(1 - z**2))),
    "skewnorm": Distribution(lambda z, a: log(2) + norm.logpdf(z) + norm.logcdf(a * z), (4,), 1),
    "t": Distribution(
        lambda z, v: gammaln((v + 1) / 2) - gammaln(v / 2) - log(v * pi) / 2 - (v + 1) / 2 * log(1 + z**2 / v), (4,)
    ),
    "uniform": Distribution(lambda z: 0 * z, is_smooth=False),
    "wald": Distribution(lambda z: compute_inverse_gaussian(z, 1.0)),
    "weibull_max": Distribution(lambda z, c: compute_weibull(-z, c), (3,)),
    "weibull_min": Distribution(compute_weibull, (2.5,)),
}


class Problem(NamedTuple):
    """One sample at one scale. A parameter vector holds the shapes, the location and the scale."""

    name: str
    seed: int
    scale: float

    @property
    def distribution(self) -> Distribution:
        return DISTRIBUTIONS[self.name]

    @property
    def family(self) -> stats.rv_continuous:
        return getattr(stats, self.name)

    @property
    def sample(self) -> np.ndarray:
        return self.scale * simulate_sample(self.name, self.seed)

    @property
    def support(self) -> tuple[float, float]:
        """The support of z, as far as it does not depend on the shapes."""
        return (-np.inf, np.inf) if self.name == "genextreme" else self.family.support(*self.distribution.shapes)

    @property
    def positive_mask(self) -> np.ndarray:
        indices = np.arange(len(self.distribution.shapes) + 2)
        return (indices >= self.distribution.real_shape_count) & (indices != indices[-2])

    def compute_loglik(self, theta: np.ndarray) -> float:
        """Return SciPy's log-likelihood for the sample divided by `scale`, or -inf."""
        value = self.family.logpdf(self.sample, *theta).sum() + ROW_COUNT * np.log(self.scale)
        return value if np.isfinite(value) else -np.inf


class Reference(NamedTuple):
    loglik: float
    is_regular: bool  # whether it is a smooth interior maximum


class Result(NamedTuple):
    status: str  # another program's success is "converged", and its failure is "not_converged"
    theta: np.ndarray
    loglik: float = np.nan  # the supremum, if the status is "diverged"


@cache
def simulate_sample(name: str, seed: int) -> np.ndarray:
    rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
    return getattr(stats, name).rvs(*DISTRIBUTIONS[name].shapes, loc=LOCATION, size=ROW_COUNT, random_state=rng)


def search_locally(problem: Problem, theta: np.ndarray, step: float) -> tuple[np.ndarray, float]:
    """Return where Nelder-Mead ends from a simplex of relative size `step` at `theta`, and the value there."""
    units = np.where(problem.positive_mask, theta, 1.0)
    units[-2] = problem.sample.std()
    options = {"initial_simplex": step * np.eye(len(theta) + 1, len(theta), -1), "xatol": 1e-5, "fatol": 1e-6}
    result = optimize.minimize(
        lambda u: -max(problem.compute_loglik(theta + units * u), -1e300),
        np.zeros(len(theta)),
        method="Nelder-Mead",
        options=options | {"maxfev": 400 * len(theta)},
    )
    return theta + units * result.x, -result.fun


def choose_starts(problem: Problem) -> list[np.ndarray]:
    """Return the naive starts: location 0 and scale 1, and then values from the sample's range. Shapes are 1 or 0.1."""
    sample, (low, high) = problem.sample, problem.support
    shapes, spread = np.where(problem.positive_mask[:-2], 1.0, 0.1), sample.std()
    if np.isfinite(low) and np.isfinite(high):
        scale = 1.5 * np.ptp(sample) / (high - low)
        location = (sample.min() + sample.max() - scale * (low + high)) / 2
    else:
        location = sample.min() - spread if low == 0 else sample.max() + spread if high == 0 else sample.mean()
        scale = spread
    return [np.r_[shapes, 0, 1], np.r_[shapes, location, scale], np.r_[shapes, location, np.ptp(sample)]]


@cache
def compute_reference(name: str, seed: int) -> Reference:
    """Return the best interior maximum from the true and the naive parameters, or else the best point."""
    problem = Problem(name, seed, 1.0)
    truth = np.r_[problem.distribution.shapes, LOCATION, 1]
    references = []
    for start in truth, truth * np.r_[np.full(len(truth) - 2, 1.5), 0.98, 1.2], *choose_starts(problem)[1:]:
        if np.isfinite(problem.compute_loglik(start)):
            theta, first_value = search_locally(problem, start, 0.1)
            theta, value = search_locally(problem, theta, 0.01)
            low, high = problem.family.support(*theta)
            margin = min(problem.sample.min() - low, high - problem.sample.max()) / theta[-1]
            is_interior = margin > 1e-4 and abs(theta).max() < 1e3 and theta[problem.positive_mask].min() > 1e-3
            is_regular = problem.distribution.is_smooth and is_interior and value - first_value < TOLERANCE
            references.append(Reference(value, bool(is_regular)))
    return max(references, key=lambda reference: (reference.is_regular, reference.loglik))


@cache
def build_loglik(name: str) -> Callable[[dict, jax.Array], jax.Array]:
    low, high = Problem(name, 0, 1.0).support

    def compute_loglik(params: dict, y: jax.Array) -> jax.Array:
        *shapes, location, scale = (params[key] for key in sorted(params))
        z = (y - location) / scale
        value = DISTRIBUTIONS[name].log_density(z, *shapes) - log(scale)
        return value if np.isinf([low, high]).all() else jnp.where((low <= z) & (z <= high), value, -jnp.inf)

    return compute_loglik


def fit_mlejax(problem: Problem) -> Result:
    """Fit from the first naive start at which the log-likelihood and its derivatives are finite."""
    names = [*("a", "b")[: len(problem.distribution.shapes)], "location", "scale"]
    for theta in choose_starts(problem):
        entries = zip(names, theta, problem.positive_mask, strict=True)
        start = {name: mle.positive(value) if is_positive else value for name, value, is_positive in entries}
        try:
            fit = mle.fit(build_loglik(problem.name), start, problem.sample, errors="return")
        except mle.InputError:
            continue
        loglik = fit.loglik + ROW_COUNT * np.log(problem.scale)
        return Result(fit.status, np.array([fit.params[name] for name in names]), loglik)
    return Result("not_converged", theta)


def choose_finite_start(problem: Problem) -> np.ndarray:
    return next(theta for theta in choose_starts(problem) if np.isfinite(problem.compute_loglik(theta)))


def fit_iminuit(problem: Problem) -> Result:
    from iminuit import Minuit

    minuit = Minuit(lambda theta: -problem.compute_loglik(theta), choose_finite_start(problem))
    minuit.errordef = Minuit.LIKELIHOOD
    minuit.limits = [(0 if is_positive else None, None) for is_positive in problem.positive_mask]
    minuit.migrad()
    return Result("converged" if minuit.valid else "not_converged", np.array(minuit.values))


def fit_scipy(problem: Problem) -> Result:
    """`scipy.stats.fit` searches a finite box, so it gets one that is scaled to the sample."""
    sample, width = problem.sample, np.ptp(problem.sample)
    bounds = [(0.01, 50) if is_positive else (-20, 20) for is_positive in problem.positive_mask[:-2]]
    bounds += [(sample.min() - 5 * width, sample.max() + 5 * width), (1e-6 * width, 10 * width)]

    def minimise(function: Callable, **options: object) -> optimize.OptimizeResult:
        return optimize.differential_evolution(function, rng=problem.seed, **options)

    result = stats.fit(problem.family, sample, bounds, optimizer=minimise)
    return Result("converged" if result.success else "not_converged", np.array(result.params))


PROGRAMS = {"mlejax": fit_mlejax, "scipy.stats.fit": fit_scipy, "iminuit": fit_iminuit}


def grade_result(problem: Problem, result: Result, has_statuses: bool) -> str:
    """Return one of `OUTCOMES`. Only a program that `has_statuses` can give a wrong one."""
    reference = compute_reference(problem.name, problem.seed)
    if result.status == "not_converged":
        return "failure reported"
    if result.status == "not_identified":
        return "wrong status"
    if result.status == "diverged":  # a higher supremum is true, although it is not the local maximum
        if result.loglik < reference.loglik - TOLERANCE:
            return "wrong status"
        return "failure reported" if reference.is_regular or not problem.distribution.is_smooth else "correct"
    value = problem.compute_loglik(result.theta)
    if abs(value - reference.loglik) < TOLERANCE:
        is_expected = (result.status == "converged") == reference.is_regular
        return "correct" if is_expected or not has_statuses else "wrong status"
    if not np.isfinite(value) or search_locally(problem, result.theta, 1e-3)[1] > value + 10 * TOLERANCE:
        return "wrong estimate"
    return "correct" if value > reference.loglik - 10 * TOLERANCE else "other maximum"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--names", nargs="+", default=[*DISTRIBUTIONS], choices=DISTRIBUTIONS, metavar="NAME")
    parser.add_argument("--programs", nargs="+", default=[*PROGRAMS], choices=PROGRAMS)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    counts = {(program, is_regular): Counter[str]() for program in options.programs for is_regular in (True, False)}
    for problem in (Problem(name, options.seed, scale) for name in options.names for scale in SCALES):
        for program in options.programs:
            result = PROGRAMS[program](problem)
            outcome = grade_result(problem, result, program == "mlejax")
            reference = compute_reference(problem.name, problem.seed)
            counts[program, reference.is_regular][outcome] += 1
            if program == "mlejax" and outcome != "correct":
                print(f"{problem}: {outcome}: {result}, {reference}", file=sys.stderr)
    print("| problems | program |", " | ".join(OUTCOMES), "|\n|---|---|" + "---:|" * len(OUTCOMES))
    for (program, is_regular), count in sorted(counts.items(), key=lambda item: not item[0][1]):
        label = f"{count.total()} {'regular' if is_regular else 'other'}"
        print(f"| {label} | {program} |", " | ".join(str(count[outcome]) for outcome in OUTCOMES), "|")
    if "mlejax" not in options.programs:
        return 0
    regular, total = counts["mlejax", True], counts["mlejax", True] + counts["mlejax", False]
    is_wrong = total["wrong status"] + total["wrong estimate"] > 0
    return int(is_wrong or regular["correct"] < MIN_CONVERGED * regular.total())


if __name__ == "__main__":
    sys.exit(main())
