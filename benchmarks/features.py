"""Time mlejax without peers: each public feature on a Poisson regression, small and large, through each kind of data.

Each size and interface has a new process, in which the features run in order: a first call reuses what the earlier
features compiled. Name one feature to see its first call with empty caches. A feature of a result gets a new fit,
untimed, for each call, so nothing that a result caches shortens the time.
"""

import argparse
import tempfile
import time
from functools import cache
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import polars as pl
from jax.scipy.stats import poisson

import mlejax as mle
from benchmarks.harness import Feature, time_call
from benchmarks.models import POISSON, make_regression_simulator, scale_count
from benchmarks.runner import (
    ProcessError,
    describe_machine,
    format_duration,
    format_failure,
    print_row,
    run_in_new_process,
)
from benchmarks.study_features import build_study_features

SIZES = {"small": 1000, "large": 200_000}
INTERFACES = {"dict": dict, "pandas": pd.DataFrame, "polars": pl.DataFrame}
REGRESSORS = ["x1", "x2", "x3", "x4"]
START = {"intercept": 0.0, "beta": np.zeros(len(REGRESSORS))}
REPEAT_SECONDS = 0.2


def compute_mean(p, d):
    return jnp.exp(p["intercept"] + jnp.column_stack([d[name] for name in REGRESSORS]) @ p["beta"])


def compute_loglik(p, d):
    return poisson.logpmf(d["y"], compute_mean(p, d))


OUTCOME = mle.Outcome("y", support="count", simulate=lambda key, p, d: jax.random.poisson(key, compute_mean(p, d)))


def build_features(data, columns: dict, path: Path) -> dict[str, Feature]:
    """`data` holds `columns` in one of the interfaces."""

    def fit_model(start=START, **options):
        return mle.fit(compute_loglik, start, data, **options)

    def make_fit_feature(**options):
        return Feature(lambda _: fit_model(**options).se)

    def make_result_feature(run):
        return Feature(run, lambda: fit_model(outcome=OUTCOME))

    def fit_restricted():
        return fit_model(START | {"intercept": mle.fixed(0.5)})

    def stack_members():
        return {name: columns[name].reshape(-1, 100) for name in [*REGRESSORS, "y"]}

    def transfer_columns():
        return jax.block_until_ready(jax.device_put({name: np.asarray(data[name]) for name in [*REGRESSORS, "y"]}))

    def simulate_member(key):
        regressors = dict(zip(REGRESSORS, jax.random.normal(key, (len(REGRESSORS), 100)), strict=True))
        return regressors | {"y": OUTCOME.simulate(jax.random.fold_in(key, 1), START, regressors)}

    def solve_model(d):
        return mle.solve(compute_loglik, START, d, cov="sandwich")

    member_count = len(columns["y"]) // 100
    sensitivity = jax.jit(jax.grad(lambda x, d: solve_model(d | {"x1": x}).params["intercept"]))
    covariances = {name: name for name in ("expected", "opg", "sandwich", "hc1")}
    covariances |= {"cluster": mle.Cluster("firm"), "two-way": mle.Cluster("firm", "year"), "hac": mle.HAC()}
    methods = {name: name for name in ("newton", "bfgs", "lbfgs", "bhhh", "fisher", "gradient")}
    methods |= {"optax": optax.adam(0.05)}
    resamplings = {"rows": "rows", "cluster": mle.Cluster("firm"), "parametric": "parametric"}
    return {
        "fit": make_fit_feature(),
        "freq-weights": make_fit_feature(freq_weights="weight"),
        "prob-weights": make_fit_feature(prob_weights="weight"),
        "missing-drop": make_fit_feature(missing="drop"),
        "starts": make_fit_feature(starts=5),
        "per-row": Feature(lambda f: mle.fit(f, START, data).se, cache(lambda: mle.per_row(_compute_row_loglik))),
        **{f"method-{name}": make_fit_feature(method=method, outcome=OUTCOME) for name, method in methods.items()},
        **{
            f"cov-{name}": make_result_feature(lambda f, kind=kind: f.with_cov(kind).se)
            for name, kind in covariances.items()
        },
        "scores": make_result_feature(lambda f: f.scores),
        "confint": make_result_feature(lambda f: f.confint()),
        "profile": make_result_feature(lambda f: f.profile("beta[0]").low),
        "profile-function": make_result_feature(lambda f: f.profile(lambda p: p["beta"][0] / p["beta"][1]).low),
        "delta": make_result_feature(lambda f: f.delta(lambda p: jnp.exp(p["beta"])).se),
        "margins": make_result_feature(lambda f: f.margins(compute_mean, "x1").se),
        "wald-test": make_result_feature(lambda f: f.wald_test({"beta[0]": 0.0}).p_value),
        "lr-test": Feature(lambda pair: mle.lr_test(*pair).p_value, lambda: (fit_restricted(), fit_model())),
        "score-test": Feature(lambda f: mle.score_test(f, START).p_value, fit_restricted),
        "information-test": Feature(lambda f: f.information_test().p_value, fit_model),
        **{
            f"bootstrap-{k}": make_result_feature(lambda f, v=v: f.bootstrap(49, kind=v).params)
            for k, v in resamplings.items()
        },
        "summary": make_result_feature(lambda f: str(f.summary())),
        "to-frame": make_result_feature(lambda f: f.to_frame()),
        "to-latex": make_result_feature(lambda f: f.to_latex()),
        "save": make_result_feature(lambda f: f.save(path)),
        "load": Feature(lambda _: mle.load(path).se, lambda: fit_model().save(path)),
        "likelihood": Feature(lambda _: mle.Likelihood(compute_loglik, data).hessian(START)),
        "fit-many-by": Feature(lambda _: mle.fit_many(compute_loglik, START, data, by="group").se),
        "fit-many-stacked": Feature(lambda d: mle.fit_many(compute_loglik, START, d).se, stack_members),
        "monte-carlo": Feature(
            lambda _: mle.monte_carlo(simulate_member, compute_loglik, START, truth=START, reps=member_count).coverage
        ),
        "solve": Feature(lambda _: solve_model(data)),
        "solve-jit": Feature(jax.jit(solve_model), transfer_columns),
        "solve-vmap": Feature(jax.jit(jax.vmap(solve_model)), stack_members),
        "solve-grad": Feature(lambda d: sensitivity(d["x1"], d), transfer_columns),
        **build_study_features(data, columns),
    }


# The prefixes of the features that do not read the table.
DICT_ONLY = ("fit-many-stacked", "monte-carlo", "solve-", "margins-choice", "genes-")


def _compute_row_loglik(p, row):
    return compute_loglik(p, row)[0]


def _time_feature(feature: Feature) -> str:
    def time_once():
        argument = feature.prepare()
        return time_call(lambda: jax.block_until_ready(feature.run(argument)))[0]

    first = time_once()
    deadline, repeated = time.perf_counter() + REPEAT_SECONDS, time_once()
    while time.perf_counter() < deadline:
        repeated = min(repeated, time_once())
    return f"{format_duration(first)} / {format_duration(repeated)}"


def _time_features(row_count: int, interface: str, names: list[str], seed: int) -> dict[str, str]:
    rng = np.random.default_rng(seed)
    sample, row = make_regression_simulator(POISSON, row_count, 1 + len(REGRESSORS))(rng, 1.0), np.arange(row_count)
    columns = dict(zip(REGRESSORS, sample["x"].T[1:].copy(), strict=True)) | {"y": sample["y"]}
    columns |= {"weight": rng.integers(1, 4, row_count), "firm": row // 10, "year": row % 53, "group": row // 100}
    columns |= {"county": row // 20}
    data, cells = INTERFACES[interface](columns), {}
    with tempfile.TemporaryDirectory() as directory:
        available = build_features(data, columns, Path(directory) / "fit")
        for name in names:
            is_skipped = name.startswith(DICT_ONLY) and interface != "dict"
            try:
                cells[name] = "–" if is_skipped else _time_feature(available[name])
            except Exception as error:
                cells[name] = f"**{format_failure(error)}**"
    return cells


def run_benchmark() -> int:
    known_names = list(build_features(None, {"y": ()}, Path()))
    parser = argparse.ArgumentParser(
        "python -m benchmarks.features", description=__doc__, epilog=", ".join(known_names)
    )
    parser.add_argument("features", nargs="*", help="from the list below; by default all")
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=list(INTERFACES))
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the rows")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if unknown := set(options.features) - set(known_names):
        parser.error(f"unknown features {sorted(unknown)}; choose from {', '.join(known_names)}")
    names, table = options.features or known_names, {}
    print(
        f"{run_in_new_process(describe_machine)[0]} Each cell is the first call / the best repeated call.\n", flush=True
    )
    for size in options.sizes:
        row_count = 100 * scale_count(SIZES[size] / 100, options.scale, 10)
        for interface in options.interfaces:
            try:
                cells = run_in_new_process(_time_features, row_count, interface, names, options.seed)
            except ProcessError as failure:
                cells = dict.fromkeys(names, f"**{failure}**")
            table[f"{interface}, {row_count:,} rows"] = cells
    print_row("feature", *table)
    print_row("---", *["--:"] * len(table))
    for name in names:
        print_row(name, *(cells[name] for cells in table.values()))
    return int(any("**" in cell for cells in table.values() for cell in cells.values()))


if __name__ == "__main__":
    raise SystemExit(run_benchmark())
