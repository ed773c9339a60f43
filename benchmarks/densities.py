"""Time each density against its plain formula: `python -m benchmarks.densities`.

Each sums a log-likelihood over `--rows` observations, as a regression: one parameter varies by row. The table gives
nanoseconds for each observation, for the value only and with the gradient and Hessian, and the time to trace and
compile the latter. A dash means that JAX has no plain formula, or cannot differentiate it twice.
"""

import argparse
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy import special, stats

from benchmarks.harness import measure_best_time
from mlejax import densities

ROW_COUNT = 4096
REPEAT_SECONDS = 0.3


class DensityPair(NamedTuple):
    """Two functions of (x, a parameter for each row, a shared parameter)."""

    accurate: Callable[..., Array]
    plain: Callable[..., Array]
    x: np.ndarray
    plain_has_hessian: bool = True


def compute_plain_negative_binomial(k: Array, mean: Array, dispersion: Array) -> Array:
    r = 1 / dispersion
    log_coefficient = special.gammaln(k + r) - special.gammaln(r) - special.gammaln(k + 1)
    return log_coefficient + k * jnp.log(mean / r) - (k + r) * jnp.log1p(mean / r)


def compute_plain_gev(x: Array, scale: Array, shape: Array) -> Array:
    t = jnp.log1p(shape * x / scale) / shape
    return -jnp.log(scale) - (1 + shape) * t - jnp.exp(-t)


def compute_plain_gpd(x: Array, scale: Array, shape: Array) -> Array:
    return -jnp.log(scale) - (1 + 1 / shape) * jnp.log1p(shape * x / scale)


def compute_plain_weibull(x: Array, scale: Array, shape: Array) -> Array:
    return jnp.log(shape / scale) + (shape - 1) * jnp.log(x / scale) - (x / scale) ** shape


def compute_plain_t_logcdf(x: Array, loc: Array, df: Array) -> Array:
    tail = special.betainc(df / 2, 0.5, df / (df + (x - loc) ** 2)) / 2
    return jnp.log(jnp.where(x > loc, 1 - tail, tail))


def compute_plain_mixture(logpdfs: list[Array], weights: list[Array]) -> Array:
    return special.logsumexp(jnp.stack(logpdfs, axis=-1) + jnp.log(jnp.stack(weights)), axis=-1)


def make_normal_mixture(mix: Callable[..., Array]) -> Callable[..., Array]:
    return lambda x, loc, w: mix([stats.norm.logpdf(x, loc), stats.norm.logpdf(x, -loc)], [w, 1 - w])


def build_cases(row_count: int) -> dict[str, DensityPair]:
    rng = np.random.default_rng(0)
    real, positive, unit = 2 * rng.normal(size=row_count), rng.gamma(2.0, size=row_count), rng.uniform(size=row_count)
    return {
        "negative_binomial_logpmf": DensityPair(
            densities.negative_binomial_logpmf, compute_plain_negative_binomial, rng.poisson(positive)
        ),
        "gev_logpdf": DensityPair(lambda x, s, c: densities.gev_logpdf(x, c, scale=s), compute_plain_gev, positive),
        "gpd_logpdf": DensityPair(lambda x, s, c: densities.gpd_logpdf(x, c, scale=s), compute_plain_gpd, positive),
        "weibull_logpdf": DensityPair(
            lambda x, s, c: densities.weibull_logpdf(x, c, s), compute_plain_weibull, positive
        ),
        "beta_logpdf": DensityPair(densities.beta_logpdf, stats.beta.logpdf, unit),
        "t_logpdf": DensityPair(
            lambda x, m, df: densities.t_logpdf(x, df, m), lambda x, m, df: stats.t.logpdf(x, df, m), real
        ),
        "normal_logcdf": DensityPair(densities.normal_logcdf, stats.norm.logcdf, real),
        "t_logcdf": DensityPair(lambda x, m, df: densities.t_logcdf(x, df, m), compute_plain_t_logcdf, real, False),
        "gamma_logsf": DensityPair(
            lambda x, s, a: densities.gamma_logsf(x, a, s),
            lambda x, s, a: jnp.log(special.gammaincc(a, x / s)),
            positive,
            False,
        ),
        "gamma_logpdf": DensityPair(
            lambda x, s, a: densities.gamma_logpdf(x, a, s), lambda x, s, a: stats.gamma.logpdf(x, a, scale=s), positive
        ),
        "beta_logcdf": DensityPair(densities.beta_logcdf, stats.beta.logcdf, unit, False),
        "beta_logsf": DensityPair(densities.beta_logsf, stats.beta.logsf, unit, False),
        "poisson_logpmf": DensityPair(
            lambda k, m, c: densities.poisson_logpmf(k, m + c),
            lambda k, m, c: special.xlogy(k, m + c) - (m + c) - special.gammaln(k + 1),
            positive,
        ),
        "boxcox": DensityPair(
            lambda x, s, c: densities.boxcox(x / s, c), lambda x, s, c: ((x / s) ** c - 1) / c, positive
        ),
        "mixture_logpdf": DensityPair(
            make_normal_mixture(densities.mixture_logpdf), make_normal_mixture(compute_plain_mixture), real
        ),
    }


def measure_density(density: Callable[..., Array], x: np.ndarray, has_hessian: bool) -> tuple[float, float]:
    """Return the best time for each observation, in ns, and the time to trace and compile, in ms."""

    def compute_total(theta: Array, x: Array, covariate: Array) -> Array:
        return jnp.sum(density(x, theta[0] * covariate, theta[1]))

    def compute_derivatives(theta: Array, x: Array, covariate: Array) -> tuple:
        def differentiate_along(direction: Array) -> tuple:
            return jax.jvp(lambda at: jax.value_and_grad(compute_total)(at, x, covariate), (theta,), (direction,))

        return jax.vmap(differentiate_along, out_axes=(None, 0))(jnp.eye(2))

    arguments = jax.device_put((np.array([1.5, 0.3]), x, np.linspace(0.5, 2.0, len(x))))
    start_time = time.perf_counter()
    compiled = jax.jit(compute_derivatives if has_hessian else compute_total).lower(*arguments).compile()
    compile_time = time.perf_counter() - start_time
    best_time = measure_best_time(lambda: jax.block_until_ready(compiled(*arguments)), REPEAT_SECONDS)
    return best_time / len(x) * 1e9, compile_time * 1e3


def run_benchmark() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.densities", description=__doc__)
    parser.add_argument("densities", nargs="*", choices=list(build_cases(1)), metavar="DENSITY", help="by default all")
    parser.add_argument("--rows", type=int, default=ROW_COUNT, help="the number of observations")
    options = parser.parse_args()
    pairs = build_cases(options.rows)
    measure_density(stats.norm.logpdf, np.ones(ROW_COUNT), has_hessian=True)  # start the backend
    print("| density | value | plain | ratio | with Hessian | plain | ratio | compile, ms | plain |")
    print("|---" * 9 + "|")
    for name in options.densities or pairs:
        pair = pairs[name]
        value, plain_value = (measure_density(f, pair.x, has_hessian=False)[0] for f in (pair.accurate, pair.plain))
        full, compile_time = measure_density(pair.accurate, pair.x, has_hessian=True)
        plain_full, plain_compile_time = (
            measure_density(pair.plain, pair.x, True) if pair.plain_has_hessian else (np.nan, np.nan)
        )
        times = [value, plain_value, value / plain_value, full, plain_full, full / plain_full]
        cells = [name, *(f"{t:.1f}" for t in times), f"{compile_time:.0f}", f"{plain_compile_time:.0f}"]
        print("| " + " | ".join("–" if cell == "nan" else cell for cell in cells) + " |")


if __name__ == "__main__":
    run_benchmark()
