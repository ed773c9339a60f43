"""The members of `fit_many`: their labels, their alignment and changes after the fit."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose, assert_array_equal

import mlejax as mle
from mlejax.inputs import fingerprint
from mlejax.inputs.batch_data import read_batch_data

RNG = np.random.default_rng(0)
SAMPLES = pd.Index(list("abcdef"))
FRAME = pd.DataFrame(RNG.normal(size=(3, 6)), ["p53", "brca", "myc"], SAMPLES)
OFFSET = pd.Series(RNG.normal(size=6), SAMPLES)
WEIGHTS = pd.Series(np.arange(1.0, 7), SAMPLES)
ROWS = [row for _, row in FRAME.iterrows()]
LONG = FRAME.T.melt(var_name="gene", value_name="y", ignore_index=False)
EXPECTED = ((FRAME - OFFSET) ** 2).mean(axis=1)


def compute_loglik(p, d):
    """The estimate is the mean of (y - offset)², which depends on how the rows are paired."""
    return norm.logpdf((d["y"] - d["offset"]) ** 2, p)


def get_member_values(batch, name):
    return [batch.get_member_table(member).get_entry(name).values for member in range(len(batch.labels))]


def test_frame_index_gives_the_labels():
    fits = mle.fit_many(compute_loglik, 0.0, {"y": FRAME}, shared={"offset": OFFSET})
    assert list(fits.labels) == list(FRAME.index)
    assert_allclose(fits.params, EXPECTED)
    assert_allclose(fits.get("myc").params, EXPECTED["myc"])
    batch = read_batch_data(FRAME, None, None, {})
    assert list(batch.labels) == list(FRAME.index)
    assert_array_equal(get_member_values(batch, "data"), FRAME)


def test_repeated_label_cannot_select_a_member():
    fits = mle.fit_many(compute_loglik, 0.0, {"y": FRAME.set_axis(list("aba"))}, shared={"offset": OFFSET})
    with pytest.raises(mle.InputError, match="0 and 2 both have the label 'a'"):
        fits.get("a")


MISALIGNED_CALLS = {
    "members": ({"y": FRAME, "offset": FRAME[::-1]}, {}),
    "frame columns": ({"y": FRAME, "offset": FRAME.iloc[:, ::-1]}, {}),
    "shared": ({"y": FRAME}, {"shared": {"offset": OFFSET[::-1]}}),
    "weight vector": ({"y": FRAME}, {"shared": {"offset": OFFSET.to_numpy()}, "freq_weights": WEIGHTS[::-1]}),
    "weights and shared": ({"y": FRAME.to_numpy()}, {"shared": {"offset": OFFSET}, "freq_weights": WEIGHTS[::-1]}),
    "weight frame": ({"y": FRAME}, {"shared": {"offset": OFFSET}, "freq_weights": FRAME.abs()[::-1]}),
    "long and shared": (LONG, {"by": "gene", "shared": {"offset": OFFSET[::-1]}}),
    "list and weights": ([{"y": row} for row in ROWS], {"shared": {"offset": OFFSET}, "freq_weights": WEIGHTS[::-1]}),
    "list and ids": ([{"y": row} for row in ROWS], {"shared": {"offset": OFFSET}, "cov": mle.Cluster(WEIGHTS[::-1])}),
    "long and labels": (LONG, {"by": LONG["gene"][::-1], "shared": {"offset": OFFSET}}),
}


@pytest.mark.parametrize(("data", "options"), MISALIGNED_CALLS.values(), ids=MISALIGNED_CALLS)
def test_misaligned_call_raises(data, options):
    with pytest.raises(mle.InputError, match="different indexes"):
        mle.fit_many(compute_loglik, 0.0, data, **options)


@pytest.mark.parametrize("form", ["list of dicts", "dict of lists", "shared"])
def test_misaligned_member_is_invalid(form):
    rows = [ROWS[0], ROWS[1][::-1], ROWS[2]]
    data, shared = {
        "list of dicts": ([{"y": row, "offset": OFFSET} for row in rows], None),
        "dict of lists": ({"y": rows, "offset": [OFFSET] * 3}, None),
        "shared": ({"y": rows}, {"offset": OFFSET}),
    }[form]
    with pytest.warns(mle.FitWarning, match="invalid"):
        fits = mle.fit_many(compute_loglik, 0.0, data, shared=shared)
    assert "different indexes" in fits[1].message
    assert_allclose(fits.params, EXPECTED * [1, np.nan, 1])


def test_aligned_long_data_are_accepted():
    fits = mle.fit_many(compute_loglik, 0.0, LONG.sort_index(kind="stable"), by="gene", shared={"offset": OFFSET})
    assert_allclose(fits.params, EXPECTED[fits.labels])


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.table], ids=["pandas", "polars", "arrow"])
def test_labels_keep_their_time_zone_in_a_repeated_hour(convert):
    times = pd.to_datetime(["2021-11-07 05:30", "2021-11-07 06:30"], utc=True).tz_convert("America/New_York")
    table = convert(pd.DataFrame({"y": [1.0, 2, 3, 4], "time": times[[1, 0, 1, 0]], "site": "a"}))
    batch = read_batch_data(table, "time", None, {})
    assert [str(label) for label in batch.labels] == [str(time) for time in times]
    assert_array_equal(get_member_values(batch, "y"), [[2, 4], [1, 3]])
    assert list(read_batch_data(table, ["site", "time"], None, {}).labels) == [("a", time) for time in times]


@pytest.mark.parametrize("seed", range(3))
def test_groups_match_pandas_on_random_keys(seed):
    rng = np.random.default_rng(seed)
    ids = [[7, 2**63 + 1, 2**63 + 2][code] for code in rng.integers(3, size=50)]
    frame = pd.DataFrame({"y": rng.normal(size=50), "id": np.array(ids, np.uint64), "site": rng.choice(["a", "b"], 50)})
    expected = {label: group.tolist() for label, group in frame.groupby(["id", "site"])["y"]}
    for table in frame, frame.to_dict("list"), pl.from_pandas(frame).cast({"id": pl.Int128}), pa.table(frame):
        batch = read_batch_data(table, ["id", "site"], None, {})
        assert list(zip(batch.labels, map(list, get_member_values(batch, "y")), strict=True)) == [*expected.items()]


def test_concatenated_ids_are_not_rounded():
    members = [{"id": np.array([2**63 + 1, 2**63 + 2], np.uint64)}, {"id": np.array([-1, 5])}]
    (group,) = read_batch_data(members, None, None, {}).shape_groups
    assert group.table.get_entry("id").raw.tolist() == [2**63 + 1, 2**63 + 2, -1, 5]


@pytest.mark.parametrize("form", ["stacked", "long", "shuffled"])
def test_checking_a_member_hashes_only_its_chunks(form, monkeypatch):
    y = np.arange(1e6).reshape(1000, 1000)
    by = {"stacked": None, "long": np.arange(10**6) // 1000, "shuffled": np.arange(10**6) % 1000}[form]
    batch = read_batch_data({"y": y if by is None else y.reshape(-1)}, by, None, {})
    expected = batch.get_member_table(999).get_entry("y").values.copy()
    batch.freeze()
    byte_counts, hash_chunk = [], fingerprint._hash_chunk
    monkeypatch.setattr(fingerprint, "_hash_chunk", lambda chunk: byte_counts.append(chunk.nbytes) or hash_chunk(chunk))
    batch.check_unchanged(999)
    assert sum(byte_counts) <= y.nbytes / 8
    y[-1, -1] = 0
    batch.check_unchanged(0)
    if form == "shuffled":  # the sorted rows are a copy
        assert_array_equal(batch.get_member_table(999).get_entry("y").values, expected)
    else:
        with pytest.raises(mle.InputError, match="changed"):
            batch.check_unchanged(999)
