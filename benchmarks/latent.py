"""Random and absorbed effects against glmmTMB, lme4 and fixest, and at sizes that test time and memory.

The peers need `Rscript` on the PATH: `micromamba create -n r -c conda-forge r-glmmtmb r-lme4 r-fixest`. The errors are
classical for random effects, and clustered by the first group for absorbed effects.
"""

import subprocess
import tempfile
from functools import partial
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from jax.scipy.stats import norm
from scipy.signal import lfilter
from scipy.special import expit

from benchmarks.harness import Answer, Contender, Workload
from benchmarks.models import Model, make_zero_start, scale_count

EFFECT_SDS = 0.7, 0.4  # of the first and the second group


def list_groups(data) -> list[str]:
    return sorted(name for name in data if name.startswith("group"))


def compute_predictor(p, d):
    return d["x"] @ p["beta"] + sum(p[name][d[name]] for name in list_groups(p))


def compute_logit_loglik(p, d):
    eta = compute_predictor(p, d)
    return d["y"] * eta - jnp.logaddexp(0.0, eta)


def compute_poisson_loglik(p, d):
    eta = compute_predictor(p, d)
    return d["y"] * eta - jnp.exp(eta) - gammaln(d["y"] + 1)


def compute_volatility_loglik(p, d):
    return norm.logpdf(d["y"], 0, jnp.exp((p["level"] + p["state"]) / 2))


def compute_state_log_density(state, p):
    initial = norm.logpdf(state[:1], 0, p["sd"] / jnp.sqrt(1 - p["phi"] ** 2))
    return jnp.concatenate([initial, norm.logpdf(state[1:], p["phi"] * state[:-1], p["sd"])])


LOGIT = Model(compute_logit_loglik, make_zero_start(), draw=lambda rng, eta: rng.random(eta.shape) < expit(eta))
POISSON = Model(compute_poisson_loglik, make_zero_start(), draw=lambda rng, eta: rng.poisson(np.exp(eta)))


def simulate_groups(model, row_count, level_counts, has_intercept, rng, scale):
    """Return rows with three regressors, each in a random level of each group."""
    row_count = scale_count(row_count, scale, 1000)
    x = rng.standard_normal((row_count, 3))
    data, eta = {"x": np.column_stack([np.ones(row_count), x]) if has_intercept else x}, x @ [0.3, -0.2, 0.1] + 0.3
    for index, level_count in enumerate(level_counts):
        level_count = scale_count(level_count, scale, 20)
        data[f"group{index}"] = codes = rng.integers(level_count, size=row_count)
        eta += rng.normal(0, EFFECT_SDS[index], level_count)[codes]
    return data | {"y": 1.0 * model.draw(rng, eta)}


def simulate_volatility(rng, scale):
    shocks, noise = rng.standard_normal((2, scale_count(1e5, scale, 1000)))
    return {"y": np.exp(lfilter([0.25], [1, -0.95], shocks) / 2) * noise}


def prepare_random(model, data):
    import mlejax as mle

    start = model.start(data)
    for name in list_groups(data):
        log_density = lambda u, p, key=f"sd_{name}": norm.logpdf(u, 0, p[key])  # noqa: E731
        start |= {f"sd_{name}": mle.positive(1.0), name: mle.random(np.zeros(data[name].max() + 1), log_density)}
    return lambda _: extract_answer(mle.fit(model.loglik, start, data), "beta")


def prepare_absorbed(model, data):
    import mlejax as mle

    start = model.start(data) | {name: mle.absorbed(np.zeros(data[name].max() + 1)) for name in list_groups(data)}
    return lambda _: extract_answer(mle.fit(model.loglik, start, data, cov=mle.Cluster("group0")), "beta")


def prepare_volatility(_, data):
    import mlejax as mle

    start = {"level": 0.0, "phi": mle.interval(0.8, -1, 1), "sd": mle.positive(0.5)}
    start["state"] = mle.random(np.zeros(len(data["y"])), compute_state_log_density)
    return lambda _: extract_answer(mle.fit(compute_volatility_loglik, start, data), "phi")


def extract_answer(fit, name: str) -> Answer:
    return Answer(np.ravel(fit.params[name]), np.ravel(fit.se[name]))


def prepare_r(peer: str, model, data):
    """Start R and let it read the data, neither of which is timed. R exits when this process closes its input."""
    columns = {f"x{index}": column for index, column in enumerate(data["x"].T)}
    with tempfile.TemporaryDirectory() as directory:
        for name in "y", *list_groups(data), *columns:
            (data | columns)[name].astype(float).tofile(Path(directory, name))
        family = "binomial" if model.loglik is compute_logit_loglik else "poisson"
        command = ["Rscript", Path(__file__).with_suffix(".R"), peer, family, directory]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        if process.stdout.readline() != "ready\n":
            raise RuntimeError(f"R could not load {peer}")

    def run_fit(_):
        print(file=process.stdin, flush=True)
        return Answer(*np.array(process.stdout.readline().split(), float).reshape(2, -1))

    return run_fit


RANDOM = Contender("mlejax", prepare_random)
MIXED_MODEL_CONTENDERS = [RANDOM, *(Contender(n, partial(prepare_r, n), is_slow=True) for n in ("glmmTMB", "lme4"))]
ABSORBED_CONTENDERS = [Contender("mlejax", prepare_absorbed), Contender("fixest", partial(prepare_r, "fixest"))]

WORKLOADS = [
    Workload("random-logit", LOGIT, partial(simulate_groups, LOGIT, 1e5, [5000], True), MIXED_MODEL_CONTENDERS),
    Workload(
        "random-crossed", POISSON, partial(simulate_groups, POISSON, 5e4, [1000, 300], True), MIXED_MODEL_CONTENDERS
    ),
    Workload(
        "absorbed-poisson", POISSON, partial(simulate_groups, POISSON, 1e6, [20_000, 1000], False), ABSORBED_CONTENDERS
    ),
    Workload(
        "random-large",
        LOGIT,
        partial(simulate_groups, LOGIT, 1e7, [1e6], True),
        [Contender("mlejax", prepare_random, is_slow=True)],
    ),
    Workload("random-series", None, simulate_volatility, [Contender("mlejax", prepare_volatility)]),
]
