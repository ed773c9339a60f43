"""GMM against linearmodels and statsmodels, and Firth logits against the unpenalised batch."""

import jax.numpy as jnp
import numpy as np

from benchmarks import batches, ours
from benchmarks.harness import Answer, Contender, Workload, define_contender
from benchmarks.models import LOGIT, Model, make_zero_start, scale_count, simulate_design

# For GMM, a model's `loglik` is its moment function.
LINEAR_IV = Model(lambda p, d: d["z"] * (d["y"] - d["x"] @ p["beta"])[:, None], make_zero_start())
EXPONENTIAL_IV = Model(lambda p, d: d["z"] * (d["y"] - jnp.exp(d["x"] @ p["beta"]))[:, None], make_zero_start())
ENDOGENOUS_COUNT = 2  # the last columns of x; the others are also the first columns of z


def simulate_instruments(rng, row_count: int, parameter_count: int, moment_count: int) -> tuple[np.ndarray, ...]:
    """Return x, z, x @ beta, and an error that is correlated with the endogenous columns of x."""
    z, error = simulate_design(rng, row_count, moment_count)[0], rng.standard_normal(row_count)
    exogenous_count = parameter_count - ENDOGENOUS_COUNT
    excluded = z[:, exogenous_count:]
    first_stage = rng.standard_normal((excluded.shape[1], ENDOGENOUS_COUNT)) / np.sqrt(excluded.shape[1])
    endogenous = excluded @ first_stage + (error[:, None] + rng.standard_normal((row_count, ENDOGENOUS_COUNT))) / 2
    x = np.hstack([z[:, :exogenous_count], endogenous])
    return x, z, x @ np.resize([0.3, -0.2], parameter_count), error


def simulate_linear_iv(rng, scale):
    x, z, eta, error = simulate_instruments(rng, scale_count(1e6, scale, 2000), 10, 20)
    return {"x": x, "y": eta + error * (1 + abs(z[:, 1])), "z": z}


def simulate_exponential_iv(rng, scale):
    x, z, eta, error = simulate_instruments(rng, scale_count(1e5, scale, 2000), 6, 12)
    return {"x": x, "y": np.exp(eta) + error * (1 + abs(z[:, 1])), "z": z}


@define_contender("mlejax")
def prepare_gmm(model, data):
    import mlejax as mle

    start = ours.build_start(model, data)
    return lambda _: ours.extract_answer(mle.fit_gmm(model.loglik, start, data), start)


@define_contender("linearmodels")
def prepare_linearmodels(_, data):
    from linearmodels.iv import IVGMM

    exogenous_count = data["x"].shape[1] - ENDOGENOUS_COUNT
    arguments = data["y"], *np.hsplit(data["x"], [exogenous_count]), data["z"][:, exogenous_count:]

    def run_fit(_):
        result = IVGMM(*arguments).fit(iter_limit=2, initial_weight=np.eye(data["z"].shape[1]))
        return Answer(result.params.to_numpy(), result.std_errors.to_numpy())

    return run_fit


def run_statsmodels(model, data, **options) -> Answer:
    """Return two-step GMM from the identity, with an uncentred S."""
    start, weight = np.zeros(data["x"].shape[1]), np.eye(data["z"].shape[1])
    result = model.fit(start, maxiter=2, inv_weights=weight, wargs={"centered": False}, **options)
    return Answer(result.params, result.bse)


@define_contender("statsmodels")
def prepare_linear_statsmodels(_, data):
    from statsmodels.sandbox.regression.gmm import LinearIVGMM

    return lambda _: run_statsmodels(LinearIVGMM(data["y"], data["x"], data["z"]), data, optim_args={"disp": 0})


@define_contender("statsmodels", tolerance=1e-5)
def prepare_nonlinear_statsmodels(_, data):
    from statsmodels.sandbox.regression.gmm import NonlinearIVGMM

    def run_fit(tolerance):
        model = NonlinearIVGMM(data["y"], data["x"], data["z"], lambda beta, x: np.exp(x @ beta))
        return run_statsmodels(model, data, optim_args={"gtol": tolerance, "disp": 0})

    return run_fit


@define_contender("mlejax")
def prepare_firth(model, data):
    import mlejax as mle

    start, outcome = ours.build_start(model, data), mle.Outcome("y", support=[0, 1])

    def run_fits(_):
        fits = mle.fit_many(model.loglik, start, data, penalty="jeffreys", outcome=outcome, cov="sandwich")
        return ours.extract_answer(fits, start, is_batch=True)

    return run_fits


UNPENALISED = Contender("mlejax-unpenalised", ours.prepare_fit_many.prepare, is_control=True)

WORKLOADS = [
    Workload(
        "gmm-linear", LINEAR_IV, simulate_linear_iv, [prepare_gmm, prepare_linearmodels, prepare_linear_statsmodels]
    ),
    Workload("gmm-nonlinear", EXPONENTIAL_IV, simulate_exponential_iv, [prepare_gmm, prepare_nonlinear_statsmodels]),
    Workload("many-firth", LOGIT, batches.simulate_logits, [prepare_firth, UNPENALISED]),
]
