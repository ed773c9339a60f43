"""Likelihoods that are rejected before the first step."""

import math
import traceback

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import mlejax as mle
from tests.inputs.line_model import (
    DATA,
    GROUP,
    ROW_COUNT,
    START,
    X,
    Y,
    assert_input_error,
    compute_line_loglik,
)


def compute_branching_loglik(p, d):
    return compute_line_loglik(p, d) if p["a"] > 0 else -compute_line_loglik(p, d)


INVALID_LOGLIKS = {
    "numpy": ("jax.numpy", lambda p, d: np.exp(p["a"]) * compute_line_loglik(p, d)),
    "math": ("jax.numpy", lambda p, d: math.exp(p["a"]) * compute_line_loglik(p, d)),
    "if": (r"jnp\.where", compute_branching_loglik),
    "mask": (r"jnp\.where", lambda p, d: compute_line_loglik(p, d)[d["y"] > 0]),
    "no column": ("no column 'z'", lambda p, d: d["z"] * p["a"]),
    "no parameter": ("'c'", lambda p, d: d["y"] * p["c"]),
    "no result": ("None", lambda p, d: None),
    "matrix": (r"\(40, 2\)", lambda p, d: d[["x", "y"]] * p["a"]),
    "square": ("broadcasting", lambda p, d: norm.logpdf(d[["y"]], p["a"] * d["x"])),
    "not finite": ("row 3", lambda p, d: compute_line_loglik(p, d) + jnp.log(3.0 - d["g"])),
    "no derivative": ("derivative.* a", lambda p, d: compute_line_loglik(p, d) + jnp.sqrt(p["a"])),
}


@pytest.mark.parametrize(("message", "loglik"), INVALID_LOGLIKS.values(), ids=INVALID_LOGLIKS)
def test_invalid_likelihood_raises(message, loglik):
    assert_input_error(message, loglik)


def test_traceback_includes_the_user_frame():
    with pytest.raises(mle.InputError) as raised:
        mle.fit(compute_branching_loglik, START, DATA)
    assert "in compute_branching_loglik" in "".join(traceback.format_exception(raised.value))


INDEXED = {
    "gather": lambda p, d: norm.logpdf(d["y"], p[d["g"]]),
    "per_row": mle.per_row(lambda p, row: norm.logpdf(row["y"], p[row["g"]])),
    "segments": lambda p, d: norm.logpdf(jax.ops.segment_sum(d["y"], d["g"], 4) / 10, p),
}


@pytest.mark.parametrize("loglik", INDEXED.values(), ids=INDEXED)
def test_out_of_range_index_raises(loglik):
    assert_allclose(mle.fit(loglik, np.zeros(4), DATA).params, Y.reshape(-1, 4).mean(0))
    for codes in GROUP + 1, GROUP - 5:
        assert_input_error(
            r"index is out of range.*'g'|g = .*index is out of range", loglik, np.zeros(4), DATA | {"g": codes}
        )


@pytest.mark.parametrize(
    "mean",
    [
        lambda p, g: jnp.take(p, g, mode="clip"),
        lambda p, g: jnp.where(g < 3, p[g], p[2]),
        lambda p, g: p[jnp.searchsorted(jnp.array([0.5, 1.5]), g)],
    ],
)
def test_clipped_or_masked_index_is_accepted(mean):
    fit = mle.fit(lambda p, d: norm.logpdf(d["y"], mean(p, d["g"])), np.zeros(3), DATA)
    assert_allclose(fit.params, [Y[GROUP == 0].mean(), Y[GROUP == 1].mean(), Y[GROUP > 1].mean()])


NORMAL = {"m": 0.0, "s": mle.positive(1.0)}


def compute_normal_loglik(p, d):
    return norm.logpdf(d["y"], p["m"], p["s"])


def compute_squares(p, d):
    return (d["y"] - p["m"]) ** 2


def scan_rows(p, d, factor):
    def add_row(total, y):
        contribution = factor * compute_normal_loglik(p, {"y": y})
        return total + contribution, contribution

    return jax.lax.scan(add_row, 0.0, d["y"])


MEANS = {
    "mean": lambda p, d: compute_normal_loglik(p, d).mean(),
    "sum over n": lambda p, d: compute_normal_loglik(p, d).sum() / len(d["y"]),
    "times 1/n": lambda p, d: (1 / ROW_COUNT) * compute_normal_loglik(p, d).sum(),
    "weighted": lambda p, d: jnp.average(compute_normal_loglik(p, d), weights=d["x"]),
    "product": lambda p, d: d["x"] @ compute_normal_loglik(p, d) / d["x"].sum(),
    "nanmean": lambda p, d: jnp.nanmean(compute_normal_loglik(p, d)),
    "all but the first": lambda p, d: compute_normal_loglik(p, d)[1:].mean(),
    "kept axis": lambda p, d: compute_normal_loglik(p, d).mean(keepdims=True),
    "columns": lambda p, d: compute_normal_loglik(p, {"y": d[["x", "y"]]}).mean(0).sum(),
    "penalised": lambda p, d: compute_normal_loglik(p, d).mean() - p["m"] ** 2,
    "by hand": lambda p, d: -jnp.log(p["s"]) - 0.5 * compute_squares(p, d).mean() / p["s"] ** 2,
    "builtin sum": lambda p, d: sum(compute_normal_loglik(p, d)) / ROW_COUNT,
    "reciprocal": lambda p, d: compute_normal_loglik(p, d) * jnp.reciprocal(1.0 * ROW_COUNT),
    "32-bit reciprocal": lambda p, d: compute_normal_loglik(p, d) * np.float32(1 / ROW_COUNT),
    "squared norm": lambda p, d: -0.5 * jnp.linalg.norm(d["y"] - p["m"]) ** 2 / ROW_COUNT,
    "closure weights": lambda p, d: compute_normal_loglik(p, d) @ (X / X.sum()),
    "softmax weights": lambda p, d: compute_normal_loglik(p, d) @ jax.nn.softmax(d["x"]),
    "scan carry": lambda p, d: scan_rows(p, d, 1 / ROW_COUNT)[0],
    "scan output": lambda p, d: scan_rows(p, d, 1 / ROW_COUNT)[1],
    "cond": lambda p, d: jax.lax.cond(d["x"][0] > 0, jnp.mean, jnp.average, compute_normal_loglik(p, d)),
}
TOTALS = {
    "sum": lambda p, d: compute_normal_loglik(p, d).sum(),
    "n times weights": lambda p, d: ROW_COUNT * compute_normal_loglik(p, d) @ np.full(ROW_COUNT, 1 / ROW_COUNT),
    "scan": lambda p, d: scan_rows(p, d, 1.0)[0],
    "mean times n": lambda p, d: ROW_COUNT * compute_normal_loglik(p, d).mean(),
    "mean times a count": lambda p, d: (d["x"] >= 0).sum() * compute_normal_loglik(p, d).mean(),
    "by hand": lambda p, d: -ROW_COUNT * jnp.log(p["s"]) - ROW_COUNT / (2 * p["s"] ** 2) * compute_squares(p, d).mean(),
    "with a mean beside it": lambda p, d: compute_normal_loglik(p, d).sum() - 1e-12 * compute_squares(p, d).mean(),
}


@pytest.mark.parametrize("loglik", MEANS.values(), ids=MEANS)
def test_mean_over_rows_raises(loglik):
    assert_input_error("mean over rows", loglik, NORMAL)


@pytest.mark.parametrize("combine", [jnp.multiply, jnp.dot])
def test_weight_column_that_sums_to_one_raises(combine):
    def compute_loglik(p, d):
        return combine(d["w"], compute_normal_loglik(p, d))

    assert_input_error("'w' sums to 1", compute_loglik, NORMAL, DATA | {"w": X / X.sum()})
    value = mle.Likelihood(compute_loglik, DATA | {"w": X}).value({"m": 0.0, "s": 1.0})
    assert_allclose(value, -X @ (Y**2 + np.log(2 * np.pi)) / 2)


@pytest.mark.parametrize("loglik", TOTALS.values(), ids=TOTALS)
def test_total_is_accepted(loglik):
    assert_allclose(mle.fit(loglik, NORMAL, DATA).se["m"], Y.std() / ROW_COUNT**0.5, rtol=1e-5)


@pytest.mark.parametrize(
    "reduce_rows", [lambda v: v, jnp.sum, lambda v: 2 * v.sum() - 1, lambda v: v.sum(1), jnp.ravel]
)
@pytest.mark.parametrize("column_vector", ["y", "coefficients"])
def test_broadcasting_raises_before_allocation(column_vector, reduce_rows):
    n = 1_000_000
    data = {"x": np.broadcast_to(1.0, (n, 1)), "y": np.broadcast_to(1.0, (n, 1) if column_vector == "y" else n)}
    start = np.zeros(1 if column_vector == "y" else (1, 1))
    assert_input_error(
        r"\(1000000, 1000000\).*broadcasting", lambda p, d: reduce_rows(norm.logpdf(d["y"], d["x"] @ p)), start, data
    )


def test_deliberate_outer_operation_is_accepted():
    def compute_pair_loglik(p, d):
        return norm.logpdf(d["y"][:, None] + d["x"], p).sum() + norm.logpdf(d["column"] + d["column"].T, p).sum()

    assert_allclose(
        mle.fit(compute_pair_loglik, 0.0, DATA | {"column": Y[:, None]}).params, (3 * Y.mean() + X.mean()) / 2
    )


def test_sizes_beyond_the_memory_limit_raise():
    assert_input_error("2,000,000 parameters", lambda p, d: norm.logpdf(d["y"], p[d["g"]]), np.zeros(2_000_000))
    assert_input_error(
        "builds an array", lambda p, y: norm.logpdf(y[:, None], p * y).sum(), 0.0, np.broadcast_to(1.0, 10**6)
    )
