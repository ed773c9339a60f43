"""Tables, dicts and tuples as data, and the alignment of their pandas indexes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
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
    assert_least_squares,
    compute_line_loglik,
)

UNUSED = {
    "name": ["a"] * ROW_COUNT,
    "when": np.arange(ROW_COUNT).astype("M8[D]"),
    "void": np.full(ROW_COUNT, np.nan),
    "lists": [[1]] * ROW_COUNT,
}
TABLES = {
    "dict": lambda: DATA | UNUSED | {"short": np.ones(3), "ragged": [[1], [1, 2]], "nothing": None},
    "pandas": lambda: pd.DataFrame(DATA | UNUSED, index=np.arange(ROW_COUNT)[::-1] // 2),
    "pandas, repeated unused names": lambda: pd.concat([pd.DataFrame(DATA | UNUSED), pd.DataFrame(UNUSED)], axis=1),
    "polars": lambda: pl.DataFrame(DATA | UNUSED),
    "arrow": lambda: pa.table(DATA | UNUSED),
    "arrow, repeated unused names": lambda: pa.table([X, Y, GROUP, GROUP], names=["x", "y", "g", "g"]),
    "arrow batch": lambda: pa.record_batch(DATA | UNUSED),
    "records": lambda: np.rec.fromarrays([X, Y], names="x,y"),
}


@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
@pytest.mark.parametrize("loglik", [compute_line_loglik, mle.per_row(compute_line_loglik)], ids=["columns", "per_row"])
def test_unused_columns_are_ignored(table, loglik):
    assert_least_squares(mle.fit(loglik, START, table()))


def test_integer_names_nested_dicts_and_scalars():
    assert_least_squares(
        mle.fit(lambda p, d: compute_line_loglik(p, {"x": d[1], "y": d[0]}), START, pd.DataFrame(np.c_[Y, X]))
    )

    def compute_nested_loglik(p, d):
        assert (d["link"], d["power"]) == ("identity", 2)
        return norm.logpdf(d["in"]["y"], p["a"] + p["b"] * d["in"]["x"] ** d["power"], d["sd"])

    assert_least_squares(
        mle.fit(
            compute_nested_loglik, START, {"in": DATA, "link": "identity", "power": np.int8(2), "sd": np.array(1.0)}
        )
    )


@pytest.mark.parametrize("data", [Y, Y.tolist(), pd.Series(Y), pl.Series(Y), pa.array(Y)], ids=type)
def test_single_array(data):
    assert_allclose(mle.fit(lambda p, y: norm.logpdf(y, p), 0.0, data).params, Y.mean())


TRANSFORMED_LOGLIKS = {
    "jit": lambda p, d: jax.jit(compute_line_loglik)(p, d),
    "vmap": lambda p, d: jax.vmap(compute_line_loglik, (None, 0))(p, d),
    "scan": lambda p, d: jax.lax.scan(lambda _, row: (None, compute_line_loglik(p, row)), None, d)[1],
    "tree map": lambda p, d: compute_line_loglik(p, jax.tree.map(lambda a: a[::-1], d)),
    "checkpoint": lambda p, d: jax.checkpoint(compute_line_loglik)(p, d),
    "union": lambda p, d: compute_line_loglik(p, d | {"x": -d["x"]}),
    "read in a branch": lambda p, d: jax.lax.cond(p["a"] < 1e9, lambda: compute_line_loglik(p, d), lambda: d["y"]),
}


@pytest.mark.parametrize("loglik", TRANSFORMED_LOGLIKS.values(), ids=TRANSFORMED_LOGLIKS)
def test_data_pass_through_jax_transformations(loglik):
    assert_least_squares(mle.fit(loglik, START, pd.DataFrame(DATA | UNUSED)))


INVALID_DATA = {
    "text": ("'x' holds text", DATA | {"x": X.astype(str)}),
    "one word": ("'x' holds text.*row 2", DATA | {"x": [1, 2, "n/a", *X[3:]]}),
    "text categories": ("'x' holds text", pd.DataFrame(DATA).astype({"x": str}).astype({"x": "category"})),
    "polars categories": ("'x' holds text", pl.DataFrame(DATA | {"x": ["1"] * ROW_COUNT}).cast({"x": pl.Categorical})),
    "dates": ("'x' holds dates", DATA | {"x": UNUSED["when"]}),
    "infinite": ("'x' is inf in row 1", DATA | {"x": np.where(GROUP == 1, np.inf, X)}),
    "unequal": ("lengths.*\n.*'x'", DATA | {"x": X[1:]}),
    "no rows": ("no rows", pd.DataFrame(DATA).iloc[:0]),
    "indexes": ("different indexes", {"x": pd.Series(X)[::-1], "y": pd.Series(Y)}),
    "repeated name": ("2 columns named 'x'", pd.DataFrame(np.c_[X, Y, GROUP], columns=["x", "y", "x"])),
    "dotted name": ("both called 'a.b'", DATA | {"a": {"b": X}, "a.b": Y}),
    "lazy": ("collect", pl.LazyFrame(DATA)),
    "none": ("NoneType", None),
}


@pytest.mark.parametrize(("message", "data"), INVALID_DATA.values(), ids=INVALID_DATA)
def test_invalid_data_raise(message, data):
    assert_input_error(message, compute_line_loglik, data=data, errors="return")


INVALID_OPTIONS = {
    "negative": ("row 0", {"freq_weights": GROUP - 1}),
    "missing": ("row 1", {"prob_weights": np.where(GROUP == 1, np.nan, 1)}),
    "short": ("one for each", {"freq_weights": GROUP[1:]}),
    "unknown": ("no column 'w'", {"freq_weights": "w"}),
    "all zero": ("no rows", {"freq_weights": 0 * GROUP}),
    "both": ("not both", {"freq_weights": GROUP, "prob_weights": GROUP}),
    "reordered": ("different indexes", {"freq_weights": pd.Series(GROUP)[::-1]}),
    "one cluster": ("cluster", {"cov": mle.Cluster(0 * GROUP)}),
    "errors": ("errors=", {"errors": "ignore"}),
    "missing=": ("missing=", {"missing": "omit"}),
}


@pytest.mark.parametrize(("message", "options"), INVALID_OPTIONS.values(), ids=INVALID_OPTIONS)
def test_invalid_option_raises(message, options):
    assert_input_error(message, compute_line_loglik, data=pd.DataFrame(DATA), **options)


class Samples(NamedTuple):
    signal: object
    control: object


FRAME = pd.DataFrame(DATA | {"name": "a"})
SIMULTANEOUS_DATA = {
    "tuple of frames": (lambda a, b: (a, b), (0, 1)),
    "tuple of other tables": (lambda a, b: (pl.from_pandas(a), pa.table(b)), (0, 1)),
    "named tuple": (Samples, (0, 1)),
    "dict of dicts": (lambda a, b: {"a": dict(a), "b": dict(b)}, "ab"),
    "dict of frames": (lambda a, b: {"a": a, "b": b}, "ab"),
    "dict of numeric frames": (lambda a, b: {"a": a[["x", "y"]], "b": pl.from_pandas(b[["x", "y"]])}, "ab"),
}


@pytest.mark.parametrize(("combine", "keys"), SIMULTANEOUS_DATA.values(), ids=SIMULTANEOUS_DATA)
@pytest.mark.parametrize("split", [15, ROW_COUNT // 2])
def test_several_tables_give_the_pooled_fit(combine, keys, split):
    def compute_loglik(p, d):
        return jnp.concatenate([compute_line_loglik(p, d[key]) for key in keys])

    def make_start(d):
        return START | {"a": d[keys[0]]["y"].mean()}

    data = combine(FRAME[:split], FRAME[split:])
    for start in START, make_start:
        assert_least_squares(mle.fit(compute_loglik, start, data))


def test_solve_and_likelihood_accept_a_dict_of_frames():
    def compute_loglik(p, d):
        return jnp.concatenate([norm.logpdf(d[key]["y"], p) for key in "ab"])

    data = {"a": FRAME[:15], "b": FRAME[15:]}
    assert_allclose(mle.solve(compute_loglik, 0.0, data).params, Y.mean())
    assert_allclose(mle.Likelihood(compute_loglik, data).score(0.0), Y.sum())


def test_nested_table_errors_name_the_column():
    def compute_loglik(p, d):
        return jnp.concatenate([compute_line_loglik(p, d[0]), compute_line_loglik(p, d[1])])

    assert_input_error(r"'data\[1\].x' holds text", compute_loglik, data=(FRAME[:15], FRAME[15:].assign(x="a")))
    assert_input_error("As tables: The data have no column 'z'", lambda p, d: d["a"]["z"], data={"a": FRAME})


def test_tuple_of_arrays_keeps_each_type():
    fit = mle.fit(lambda p, d: norm.logpdf(d[0], p[d[1]]), np.zeros(4), (Y, GROUP))
    assert_allclose(fit.params, Y.reshape(-1, 4).mean(0))


X_SERIES, Y_SERIES = FRAME["x"], FRAME["y"][::-1]
MISALIGNED_DATA = {
    "tuple": ((X_SERIES, Y_SERIES), lambda d: d),
    "list": ([X_SERIES, Y_SERIES], lambda d: d),
    "tuple in a dict": ({"pair": (X_SERIES, Y_SERIES)}, lambda d: d["pair"]),
    "list beside a series": ({"x": [X_SERIES], "y": Y_SERIES}, lambda d: (d["x"][0], d["y"])),
    "two frames": ((FRAME, FRAME[::-1]), lambda d: (d[0]["x"], d[1]["y"])),
    "nested dict": ({"in": {"x": X_SERIES}, "y": Y_SERIES}, lambda d: (d["in"]["x"], d["y"])),
    "matrix": ({"x": X_SERIES.to_frame(), "y": Y_SERIES}, lambda d: (d["x"][:, 0], d["y"])),
}


@pytest.mark.parametrize(("data", "select"), MISALIGNED_DATA.values(), ids=MISALIGNED_DATA)
def test_series_are_never_paired_by_position(data, select):
    def compute_loglik(p, d):
        return compute_line_loglik(p, dict(zip("xy", select(d), strict=True)))

    assert_input_error("different indexes", compute_loglik, data=data)
