"""One large regression, against libraries that have the model built in and optimisers that are given it."""

from dataclasses import replace

import numpy as np

from benchmarks import jax_peers, numpy_peers, ours
from benchmarks.harness import Workload, define_contender
from benchmarks.models import LOGIT, NEGBIN, POISSON, TOBIT, make_regression_simulator

GENERAL = [
    numpy_peers.statsmodels_generic,
    numpy_peers.iminuit,
    jax_peers.scipy_bfgs,
    jax_peers.scipy_trust,
    jax_peers.newton,
]
GLM = [
    numpy_peers.sklearn_newton,
    numpy_peers.sklearn_lbfgs,
    numpy_peers.statsmodels_newton,
    numpy_peers.statsmodels_bfgs,
    *GENERAL,
]
CUSTOM = [*GENERAL, replace(numpy_peers.statsmodels_numeric, is_slow=True)]


def build_table(data):
    """Return a pandas table with one array for each column, as a file reader gives, and the regressors' names."""
    import pandas as pd

    regressors = {f"x{index}": np.ascontiguousarray(column) for index, column in enumerate(data["x"].T)}
    return pd.DataFrame(regressors | {"y": data["y"]}, copy=False), list(regressors)


@define_contender("mlejax")
def prepare_table_fit(model, data):
    import mlejax as mle

    (table, names), start = build_table(data), ours.build_start(model, data)

    def compute_loglik(p, d):
        return model.loglik(p, {"x": d[names], "y": d["y"]})

    return lambda _: ours.extract_answer(mle.fit(compute_loglik, start, table, cov="sandwich"), start)


@define_contender("sklearn-newton-cholesky", tolerance=3e-3)
def prepare_sklearn_table_fit(model, data):
    table, names = build_table(data)

    def run_fit(tolerance):
        arrays = {"x": table[names].to_numpy(), "y": table["y"].to_numpy()}
        return numpy_peers.sklearn_newton.prepare(model, arrays)(tolerance)

    numpy_peers.sklearn_newton.prepare(model, data)  # imports scikit-learn outside the timed call
    return run_fit


WORKLOADS = [
    Workload("logit", LOGIT, make_regression_simulator(LOGIT, 1e6, 20), [ours.prepare_fit, *GLM]),
    Workload(
        "logit-table", LOGIT, make_regression_simulator(LOGIT, 1e6, 20), [prepare_table_fit, prepare_sklearn_table_fit]
    ),
    Workload("poisson", POISSON, make_regression_simulator(POISSON, 5e4, 200), [ours.prepare_fit, *GLM]),
    Workload("tobit", TOBIT, make_regression_simulator(TOBIT, 2e5, 10), [ours.prepare_fit, *CUSTOM]),
    Workload(
        "negbin",
        NEGBIN,
        make_regression_simulator(NEGBIN, 2e5, 10),
        [ours.prepare_fit, numpy_peers.statsmodels_bfgs, *CUSTOM],
    ),
]
