"""Columns of every type, and changes to them after a fit."""

import contextlib
from decimal import Decimal

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose, assert_array_equal

import mlejax as mle
from mlejax.inputs import columns, fingerprint
from mlejax.inputs.columns import Column
from mlejax.inputs.labels import factorize
from mlejax.inputs.table import read_data
from tests.inputs.line_model import (
    GROUP,
    ROW_COUNT,
    START,
    X,
    Y,
    assert_least_squares,
    compute_line_loglik,
)


def make_read_only(x):
    return np.broadcast_to(x, x.shape)


COLUMNS = {
    "list": np.ndarray.tolist,
    "tuple": tuple,
    "uint8": lambda x: x.astype(np.uint8),
    "uint64": lambda x: x.astype(np.uint64),
    "float16": lambda x: x.astype(np.float16),
    "float32": lambda x: x.astype(np.float32),
    "long double": lambda x: x.astype(np.longdouble),
    "big-endian": lambda x: x.astype(">f8"),
    "object": lambda x: x.astype(object),
    "decimals": lambda x: [Decimal(int(v)) for v in x],
    "read-only": make_read_only,
    "strided": lambda x: np.repeat(x, 3)[::3],
    "reversed": lambda x: x[::-1].copy()[::-1],
    "masked": lambda x: np.ma.array(x, mask=False),
    "jax int16": lambda x: jnp.asarray(x, jnp.int16),
    "pandas UInt8": lambda x: pd.Series(x, dtype="UInt8"),
    "pandas Float32": lambda x: pd.Series(x, dtype="Float32"),
    "pandas categorical": lambda x: pd.Series(x, dtype="category"),
    "pandas arrow": lambda x: pd.Series(x, dtype="int16[pyarrow]"),
    "pandas sparse": lambda x: pd.Series(x, dtype="Sparse[int]"),
    "pandas index": pd.Index,
    "polars UInt8": lambda x: pl.Series(x).cast(pl.UInt8),
    "polars decimal": lambda x: pl.Series(x).cast(pl.Decimal(10, 2)),
    "arrow chunks": lambda x: pa.chunked_array([x[:7], x[7:]]),
    "arrow dictionary": lambda x: pa.array(x).dictionary_encode(),
}


@pytest.mark.parametrize("convert", COLUMNS.values(), ids=COLUMNS)
def test_column_of_any_type_gives_least_squares(convert):
    assert_least_squares(mle.fit(compute_line_loglik, START, {"x": convert(X), "y": Y}))


def test_likelihood_receives_widened_types():
    dtypes = {}

    def compute_loglik(p, d):
        dtypes.update({name: d[name].dtype for name in d})
        return norm.logpdf(d["f"], p * jnp.where(~d["b"], d["i"], 1))

    mle.fit(
        compute_loglik,
        0.0,
        pd.DataFrame({"f": Y.astype("f4"), "i": X.astype("u1"), "b": pd.array(GROUP > 1, "boolean")}),
    )
    assert dtypes == {"f": np.float64, "i": np.int64, "b": bool}


@pytest.mark.parametrize("layout", ["fortran", "float32", "frame", "memory map", "names", "list column"])
def test_large_matrix_in_any_layout(layout, tmp_path):
    rng = np.random.default_rng(1)
    x = rng.integers(-9, 9, (50_001, 3)).astype(float)
    y = x.sum(1) + rng.normal(size=len(x))
    np.save(tmp_path / "x.npy", x)
    data = {
        "fortran": lambda: {"x": np.asfortranarray(x), "y": y},
        "float32": lambda: {"x": x.astype("f4"), "y": y},
        "frame": lambda: {"x": pd.DataFrame(x), "y": pd.Series(y)},
        "memory map": lambda: {"x": np.load(tmp_path / "x.npy", mmap_mode="r"), "y": y},
        "names": lambda: pl.DataFrame({"c": x[:, 2], "y": y, "a": x[:, 0], "b": x[:, 1]}),
        "list column": lambda: pl.DataFrame({"x": x, "y": y}),
    }[layout]()
    key = ["a", "b", "c"] if layout == "names" else "x"
    fit = mle.fit(lambda p, d: norm.logpdf(d["y"], d[key] @ p), np.zeros(3), data)
    assert_allclose(fit.params, np.linalg.lstsq(x, y)[0], atol=1e-6)


def test_fit_does_not_modify_the_data():
    def compute_loglik(p, d):
        d["y"] -= 1
        del d["g"]
        return compute_line_loglik(p, d)

    x = np.where(GROUP == 0, np.nan, X)
    data = {"x": x.copy(), "y": Y.copy(), "g": GROUP}
    assert_least_squares(mle.fit(compute_loglik, START, data, missing="drop"), X[GROUP > 0], Y[GROUP > 0] - 1)
    assert_array_equal(data["x"], x)
    assert_array_equal(data["y"], Y)
    assert data["y"].flags.writeable and "g" in data


@pytest.mark.parametrize("n", [ROW_COUNT, 200_000])
def test_change_after_the_fit_raises_or_has_no_effect(n):
    y = np.random.default_rng(2).normal(size=n)
    fit, scores = mle.fit(lambda p, y: norm.logpdf(y, p), 0.0, y), y - y.mean()
    y[[3, 5]] = y[[5, 3]]
    if n == ROW_COUNT:
        assert_allclose(fit.scores[:, 0], scores, atol=1e-8)
    else:
        with pytest.raises(mle.InputError, match="changed"):
            _ = fit.scores


def make_containers(values, null_mask):
    """Return the same vector, with nulls in `null_mask`, in every container that can hold its type."""
    masked = np.ma.array(values, mask=null_mask)
    arrow = pa.array(values, mask=null_mask)
    containers = [masked, list(masked), masked.tolist(), np.array(masked.tolist(), object), arrow, pl.Series(arrow)]
    containers += [pa.chunked_array([arrow[:3], arrow[3:]]), pa.chunked_array([arrow.dictionary_encode()])]
    nullable = pd.Series(pd.array(values)).mask(null_mask)
    containers += [nullable, nullable.astype("category"), pd.Series(pd.arrays.ArrowExtensionArray(arrow))]
    return containers + [pl.Series(arrow).cast(pl.Int128)] * (values.dtype.kind in "iu")


@pytest.mark.parametrize("dtype", [bool, "i1", "u1", "i2", "i4", "u4", "i8", "u8", "f4", "f8"])
@pytest.mark.parametrize("null_rate", [0, 0.3])
def test_containers_agree_with_numpy_on_random_values(dtype, null_rate):
    rng = np.random.default_rng(3)
    if np.dtype(dtype).kind in "iu":  # the largest values differ only in their last bits
        values = np.iinfo(dtype).max - rng.integers(0, 5, 30).astype(dtype)
        values[::4] = np.iinfo(dtype).min
    else:
        values = rng.normal(size=30).round().astype(dtype)
    null_mask = rng.random(30) < null_rate
    expected_codes = np.full(30, -1)
    expected_codes[~null_mask] = np.unique(values[~null_mask], return_inverse=True)[1]
    for source in make_containers(values, null_mask):
        column = Column("x", source)
        assert_array_equal(column.widen_values().astype(float), np.where(null_mask, np.nan, values.astype(float)))
        assert column.has_nan == null_mask.any()
        assert_array_equal(factorize(column.raw)[0], expected_codes)


ROWS = [np.ma.masked_equal([1, -9], -9), np.ma.array([3, 4])]
MATRICES = {
    "masked rows": ROWS,
    "masked rows in lists": [list(row) for row in ROWS],
    "nested lists": [[1, None], [3, 4.0]],
    "series": [pd.Series([1, None], dtype="Int8"), pl.Series([3, 4])],
    "pandas": pd.DataFrame({"a": np.array([1, 3], np.uint8), "b": pd.array([None, 4], "Int64")}),
    "polars": pl.DataFrame({"a": pl.Series([1, 3], dtype=pl.Int128), "b": [None, Decimal(4)]}),
    "arrow": pa.table([[1, 3], [None, 4.0]], names=["a", "a"]),
    "polars list": pl.Series([[1, None], [3, 4]]),
    "polars array": pl.Series([[1, None], [3, 4]], dtype=pl.Array(pl.Int128, 2)),
    "arrow list": pa.array([[1, None], [3, 4]], pa.list_(pa.int8(), 2)),
    "bfloat16": jnp.array([[1, np.nan], [3, 4]], jnp.bfloat16),
}


@pytest.mark.parametrize("source", MATRICES.values(), ids=MATRICES)
def test_matrix_keeps_its_nulls(source):
    assert_array_equal(Column("x", source).widen_values(), [[1, np.nan], [3, 4]])


@pytest.mark.parametrize("convert", [list, pl.Series, pa.array])
def test_null_row_is_missing_in_every_column(convert):
    assert_array_equal(Column("x", convert([None, [3, 4]])).values, [[np.nan, np.nan], [3, 4]])


@pytest.mark.parametrize("dtype", ["M8[ns]", "m8[ns]"])
def test_times_in_a_matrix_are_not_read_as_numbers(dtype):
    with pytest.raises(mle.InputError, match="'x' holds"):
        _ = Column("x", pd.DataFrame({"a": [1.5], "b": np.ones(1, int).astype(dtype)})).values


@pytest.mark.parametrize("order", ["C", "F"])
def test_fingerprint_detects_any_change_in_the_checked_rows(order):
    rng = np.random.default_rng(4)
    array = np.asarray(rng.normal(size=(100_000, 3)), order=order)
    column = Column("x", array)
    column.freeze()
    for row in [0, len(array) - 1, *rng.integers(len(array), size=5)]:
        array.view(np.uint64)[row, row % 3] ^= 1 << int(row % 64)
        with pytest.raises(mle.InputError, match="'x' has been changed"):
            column.check_unchanged(slice(row, row + 1))
        other_row = (row + len(array) // 2) % len(array)
        column.check_unchanged(slice(other_row, other_row + 1))
        array.view(np.uint64)[row, row % 3] ^= 1 << int(row % 64)
    column.check_unchanged()


def test_large_column_is_scanned_once(monkeypatch):
    requests = []

    def record_scan(array, **request):
        requests.append(request)
        return fingerprint.scan_array(array, **request)

    monkeypatch.setattr(columns, "scan_array", record_scan)
    column, other = (Column("x", np.r_[np.zeros(600_000), np.nan]) for _ in range(2))
    assert column.has_nan
    column.freeze()
    other.scan(nan=True, fingerprint=False)
    assert other.has_nan
    assert requests == [{"nan": True, "fingerprint": True}, {"nan": True, "fingerprint": False}]


ZERO_COPY_TABLES = {
    "dict": dict,
    "pandas": lambda data: pd.DataFrame(data, copy=False),
    "dict of series": lambda data: {name: pd.Series(array, copy=False) for name, array in data.items()},
    "polars": pl.DataFrame,
    "arrow chunks": lambda data: pa.table({name: pa.chunked_array([a[:5], a[5:]]) for name, a in data.items()}),
}


@pytest.mark.parametrize("make_table", ZERO_COPY_TABLES.values(), ids=ZERO_COPY_TABLES)
@pytest.mark.parametrize("row_count", [ROW_COUNT, 140_000])
@pytest.mark.parametrize("name", ["y", "firm"], ids=["read", "unread"])
def test_change_to_a_shared_buffer_raises_or_has_no_effect(make_table, row_count, name):
    data = {"y": np.arange(1.0, row_count + 1), "firm": np.arange(1, row_count + 1)}
    table = read_data(make_table(data))
    assert not table.get_entry("y").has_nan
    table.freeze()
    table.check_unchanged()
    np.negative(data[name], out=data[name])
    with contextlib.suppress(mle.InputError):
        table.check_unchanged()
        assert_array_equal(table.get_entry(name).values, np.arange(1, row_count + 1))


def test_device_array_stays_on_the_device(monkeypatch):
    source = jnp.array([1, np.nan, 3], jnp.float32)
    monkeypatch.setattr(columns, "is_device_array", lambda value: value is source)
    monkeypatch.setattr(columns, "scan_array", None)
    column = Column("x", source)
    assert column.values is source and column.has_nan and column.integer_dtype == np.int64
    assert isinstance(column.widen_values(), jax.Array) and column.widen_values().dtype == np.float64
    column.freeze()
    column.check_unchanged()
    source.delete()
    with pytest.raises(mle.InputError, match="deleted"):
        column.check_unchanged()


def test_large_cpu_array_is_not_copied():
    source = jnp.zeros(200_000)
    assert np.shares_memory(Column("x", source).values, np.asarray(source))
