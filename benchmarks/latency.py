"""Small problems, where overhead dominates: a GARCH, a small Tobit, a complete script and the import."""

import json
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

from benchmarks import jax_peers, numpy_peers, ours
from benchmarks.harness import Answer, Contender, Workload, define_contender
from benchmarks.models import TOBIT, Model, make_regression_simulator, scale_count


def compute_garch_loglik(p, d):
    def update_variance(variance, error):
        return p["omega"] + p["alpha"] * error**2 + p["beta"] * variance, variance

    errors = d["y"] - p["mu"]
    _, variances = jax.lax.scan(update_variance, p["omega"] + (p["alpha"] + p["beta"]) * jnp.var(d["y"]), errors)
    return norm.logpdf(errors, 0.0, jnp.sqrt(variances))


GARCH = Model(
    compute_garch_loglik,
    lambda _: {"mu": 0.0, "omega": 0.1, "alpha": 0.1, "beta": 0.8},
    {"omega": "positive", "alpha": "unit", "beta": "unit"},
)


def simulate_returns(rng, scale):
    errors, variance = rng.standard_normal(scale_count(5000, scale, 1000)), 1.0
    for t in range(len(errors)):
        errors[t] *= np.sqrt(variance)
        variance = 0.05 + 0.08 * errors[t] ** 2 + 0.87 * variance
    return {"y": 0.05 + errors}


@define_contender("arch", tolerance=1e-4)
def prepare_arch(_, data):
    from arch import arch_model

    def run_fit(tolerance):
        model = arch_model(data["y"], rescale=False)
        result = model.fit(
            disp="off", cov_type="robust", tol=tolerance, backcast=data["y"].var()
        )  # the same initial variance
        return Answer(result.params.to_numpy(), result.std_err.to_numpy())

    return run_fit


@define_contender("mlejax")
def prepare_solve(model, data):
    from mlejax import solve

    start, device_data = ours.build_start(model, data), jax.device_put(data)

    @jax.jit
    def solve_compiled(data):
        solution = solve(model.loglik, start, data, cov="sandwich")
        return solution.params, solution.se

    return lambda _: Answer(
        *(np.hstack([np.asarray(tree[name]) for name in start]) for tree in solve_compiled(device_data))
    )


PREAMBLE = """
import json, sys
import numpy as np
x, y = map(np.array, json.load(sys.stdin))
"""
MLEJAX_SCRIPT = """
import jax.numpy as jnp, mlejax as mle
from jax.scipy.stats import norm

def compute_loglik(p, d):
    mu = d["x"] @ p["beta"]
    return jnp.where(d["y"] > 0, norm.logpdf(d["y"], mu, p["sigma"]), norm.logcdf(-mu / p["sigma"]))

start = {"beta": np.zeros(x.shape[1]), "sigma": mle.positive(1.0)}
fit = mle.fit(compute_loglik, start, {"x": x, "y": y}, cov="sandwich")
print(fit.summary())
print([np.append(part["beta"], part["sigma"]).tolist() for part in (fit.params, fit.se)])
"""
STATSMODELS_SCRIPT = """
from scipy.special import log_ndtr
from statsmodels.base.model import GenericLikelihoodModel

class Tobit(GenericLikelihoodModel):
    def loglikeobs(self, theta):
        z = (y - x @ theta[:-1]) / theta[-1]
        return np.where(y > 0, -0.5 * z**2 - np.log(np.sqrt(2 * np.pi) * theta[-1]), log_ndtr(z))

fit = Tobit(y, x, extra_params_names=["sigma"]).fit(np.append(np.zeros(x.shape[1]), 1), "bfgs", disp=0, cov_type="HC0")
print(fit.summary())
print([fit.params.tolist(), fit.bse.tolist()])
"""


def _prepare_script(source, _, data):
    """Time a new interpreter. It reads the data, if any, on its input, and prints its answer last."""
    text = json.dumps([column.tolist() for column in data.values()])

    def run_fit(_):
        process = subprocess.run([sys.executable, "-c", source], input=text, stdout=subprocess.PIPE, text=True)
        if process.returncode:
            raise RuntimeError("the script failed")
        return Answer(*map(np.array, json.loads(process.stdout.splitlines()[-1]))) if data else None

    return run_fit


def make_script_contenders(sources: dict[str, str]) -> list[Contender]:
    return [Contender(name, partial(_prepare_script, source)) for name, source in sources.items()]


simulate_small_tobit = make_regression_simulator(TOBIT, 500, 4)
GENERIC = [
    numpy_peers.statsmodels_generic,
    numpy_peers.statsmodels_numeric,
    numpy_peers.iminuit,
    numpy_peers.iminuit_numeric,
]
SCRIPTS = make_script_contenders(
    {"mlejax": PREAMBLE + MLEJAX_SCRIPT, "statsmodels-numeric": PREAMBLE + STATSMODELS_SCRIPT}
)

WORKLOADS = [
    Workload("garch", GARCH, simulate_returns, [ours.prepare_fit, prepare_arch, jax_peers.scipy_bfgs]),
    Workload(
        "tobit-small",
        TOBIT,
        simulate_small_tobit,
        [ours.prepare_fit, *GENERIC, jax_peers.scipy_bfgs, jax_peers.scipy_trust],
    ),
    Workload("solve", TOBIT, simulate_small_tobit, [prepare_solve, jax_peers.scipy_bfgs, jax_peers.newton]),
    Workload("script", TOBIT, make_regression_simulator(TOBIT, 1000, 4), SCRIPTS, measures_memory=False),
    Workload(
        "import",
        None,
        lambda *_: {},
        make_script_contenders({"mlejax": "import mlejax", "jax": "import jax"}),
        measures_memory=False,
    ),
]
