"""`save`, `load` and pickling."""

import datetime as dt
import io
import json
import multiprocessing
import os
import pickle
import stat
import tracemalloc
import uuid
import zipfile
import zoneinfo
from concurrent.futures import ProcessPoolExecutor
from dataclasses import fields, is_dataclass, replace
from decimal import Decimal
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import cauchy, multivariate_normal, norm
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

import mlejax as mle
from mlejax.report.saved_fields import RecordField
from mlejax.report.storage import BATCH_FORMAT, FIT_FORMAT

SAVED_DIRECTORY = Path(__file__).parents[1] / "saved"
START = {"mu": 0.0, "sigma": mle.positive(1.0)}
Y = np.array([0.3, 1.9, -0.7, 2.4, 1.1, 4.0, 0.8, -1.6, 2.2, 1.4, 3.1, 0.1])
PAIRS = np.column_stack([Y, np.roll(Y, 1)])
CODES = np.repeat([0, 1, 2], [2, 4, 6])
DAYS = [dt.date(2024, 2, day) for day in (27, 28, 29)]


def compute_normal_loglik(p, y):
    return norm.logpdf(y, p["mu"], p["sigma"])


def fit_every_leaf_kind():
    """Separate models, each with a closed form. tests/saved/fit_v1.zip is this, saved."""
    start = {
        "pair": {"mean": mle.coefs(["now", "last"]), "cov": mle.covariance(np.eye(2))},
        1: mle.simplex([0.3, 0.3, 0.4]),
        (2, "cuts"): mle.ordered([0.0, 1.0]),
        None: mle.interval([1.0, 1.0, 1.0, 1.0], [0, 0, -np.inf, -np.inf], [5, np.inf, 5, np.inf]),
        "bounded": mle.bounded(0.0, -np.inf, 9),
        "sigma": mle.positive(1.0),
        "known": mle.fixed(2.0),
    }

    def compute_loglik(p, d):
        return (
            multivariate_normal.logpdf(d["pairs"], p["pair"]["mean"], p["pair"]["cov"])
            + jnp.log(p[1])[d["codes"]]
            + norm.logpdf(d["pairs"] + np.array([0, 3]), p[2, "cuts"]).sum(1)
            + norm.logpdf(d["y"][:, None], p[None], p["known"]).sum(1)
            + norm.logpdf(d["y"], p["bounded"], p["sigma"])
        )

    return mle.fit(compute_loglik, start, {"y": Y, "pairs": PAIRS, "codes": CODES}, cov="sandwich")


def fit_batch_with_failures():
    """A valid member, a perfect fit and a missing value. tests/saved/fits_v1.zip is this, saved."""
    with pytest.warns(mle.FitWarning):
        fits = mle.fit_many(
            compute_normal_loglik, START, np.array([Y, np.ones(12), np.r_[np.nan, Y[1:]]]), cov="sandwich"
        )
    return mle.Fits(replace(fits._record, labels=[("a", day) for day in DAYS]))


@pytest.fixture(scope="module")
def fit():
    return mle.fit(compute_normal_loglik, START, Y)


@pytest.fixture(scope="module")
def fits():
    return fit_batch_with_failures()


@pytest.fixture(scope="module")
def every_leaf_fit():
    return fit_every_leaf_kind()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "result"


@pytest.fixture(params=["file", "pickle"])
def round_trip(request, path):
    def save_and_load(result):
        result.save(path)
        return mle.load(path)

    return save_and_load if request.param == "file" else lambda result: pickle.loads(pickle.dumps(result))


def assert_fits_equal(restored, fit):
    for name in ["params", "se", "names", "cov", "cov_type", "loglik", "nobs", "aic", "status", "message", "steps"]:
        assert_equal(getattr(restored, name), getattr(fit, name), err_msg=name)
    assert_equal([restored.maxima, restored.history, restored.concave], [fit.maxima, fit.history, fit.concave])
    assert_equal(restored.confint(), fit.confint())
    assert (str(restored.summary()), restored.to_latex()) == (str(fit.summary()), fit.to_latex())


def replace_members(path, replacements, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in (members | replacements).items():
            archive.writestr(name, content)


def encode_array(array, declared_shape=None):
    buffer, array = io.BytesIO(), np.asarray(array)
    if declared_shape is None:
        np.save(buffer, array)
        return buffer.getvalue()
    np.lib.format.write_array_header_1_0(
        buffer, {"descr": array.dtype.str, "fortran_order": False, "shape": declared_shape}
    )
    return buffer.getvalue() + array.tobytes()


def assert_rejected_in_little_memory(path):
    tracemalloc.start()
    try:
        with pytest.raises(mle.InputError, match="damaged"):
            mle.load(path)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


def test_every_kind_of_leaf_and_key_round_trips(every_leaf_fit, round_trip):
    assert_fits_equal(round_trip(every_leaf_fit), every_leaf_fit)


@pytest.mark.filterwarnings("ignore::mlejax.FitWarning")
@pytest.mark.parametrize(
    "run_fit",
    [
        lambda: mle.fit(compute_normal_loglik, START, Y, cov=mle.Cluster(CODES)),
        lambda: mle.fit(
            lambda p, d: compute_normal_loglik(p, d["y"]),
            START,
            {"y": Y},
            cov="expected",
            outcome=mle.Outcome("y", support="real"),
        ),
        lambda: mle.fit(compute_normal_loglik, START, Y, prob_weights=CODES + 0.5),
        lambda: mle.fit(compute_normal_loglik, START, np.r_[Y, np.nan], freq_weights=np.arange(13), missing="drop"),
        lambda: mle.fit(compute_normal_loglik, START | {"mu": mle.bounded(4.0, 3, np.inf)}, Y),
        lambda: mle.fit(compute_normal_loglik, START | {"unused": 0.0}, Y, errors="return", cov=mle.HAC()),
        lambda: mle.fit(lambda p, y: norm.logpdf(y, p).sum(), 0.0, Y),
        lambda: mle.fit(lambda p, y: cauchy.logpdf(y, p), 0.0, np.r_[Y, Y[:9] + 40], starts=[41.0]),
    ],
    ids=["clusters", "expected", "sampling", "dropped", "boundary", "failed", "total", "maxima"],
)
def test_every_kind_of_fit_round_trips(run_fit, round_trip):
    fit = run_fit()
    assert_fits_equal(round_trip(fit), fit)


def test_restored_fit_does_wald_inference_and_rejects_what_needs_data(fit, round_trip):
    restored = round_trip(fit)
    assert_allclose(restored.with_cov("hc1").se["mu"], Y.std() / 10**0.5, rtol=1e-4)
    assert_allclose(restored.wald_test({"mu": 0}).statistic, 12 * Y.mean() ** 2 / Y.var(), rtol=1e-4)
    assert_allclose(restored.delta(lambda p: p["sigma"] ** 2).se, Y.var() / 6**0.5, rtol=1e-4)
    for call_with_data in (
        lambda: restored.scores,
        lambda: restored.profile("mu"),
        lambda: restored.with_cov(mle.HAC()),
    ):
        with pytest.raises(mle.InputError, match="likelihood and the data"):
            call_with_data()


def test_many_fits_round_trip(fits, round_trip):
    restored = round_trip(fits)
    pd.testing.assert_frame_equal(restored.to_frame(), fits.to_frame())
    for label, member in zip(fits.labels, fits, strict=True):
        assert_fits_equal(restored.get(label), member)
        assert_fits_equal(round_trip(member), member)


def test_bounds_that_differ_by_member_round_trip(round_trip):
    start = lambda y: {"mu": mle.interval(y.mean(), y.min(), np.inf), "sigma": mle.fixed(y.std())}  # noqa: E731
    fits = mle.fit_many(compute_normal_loglik, start, np.array([Y, 2 * Y + 1]))
    pd.testing.assert_frame_equal(round_trip(fits).to_frame(), fits.to_frame())


def test_bootstrap_round_trips(fit, round_trip):
    fits = fit.bootstrap(20)
    pd.testing.assert_frame_equal(round_trip(fits).to_frame(), fits.to_frame())


@pytest.mark.parametrize(
    "labels",
    [
        np.array(["a", "é", ""]),
        np.array(DAYS, "datetime64[ns]"),
        np.array([None, "x", 2**70], object),
        [True, np.inf, 0.1],
        [pd.NaT, -1, ()],
        [b"\xff", Decimal("1.10"), uuid.UUID(int=5)],
        [dt.datetime(2024, 3, 1, tzinfo=zoneinfo.ZoneInfo("Europe/Paris")), dt.time(3, 4), dt.timedelta(-1, 2, 3)],
        [(np.datetime64("2024-03"), (1, "a")), np.timedelta64(3, "h"), dt.datetime(2024, 3, 1, 2)],
        [pd.Timestamp("2024-03-01 00:00:00.000000001", tz="Asia/Tokyo"), pd.Timedelta(1), pd.Period("2024Q1")],
        list(pd.interval_range(0.0, 1.5, 3)),
    ],
)
def test_labels_round_trip(fits, labels, path):
    mle.Fits(replace(fits._record, labels=labels)).save(path)
    restored = mle.load(path).labels
    assert type(restored) is type(labels)
    assert [(type(label), label) for label in restored] == [(type(label), label) for label in labels]


@pytest.mark.parametrize("by", ["day", "moment", "band", ["day", "name"]])
def test_labels_of_a_table_round_trip(by, path):
    table = pd.DataFrame({"y": Y, "day": DAYS * 4, "name": "a", "band": pd.cut(np.arange(12), 2)})
    table["moment"] = pd.to_datetime(table["day"]).dt.tz_localize("Europe/Paris")
    fits = mle.fit_many(lambda p, d: compute_normal_loglik(p, d["y"]), START, table, by=by)
    fits.save(path)
    pd.testing.assert_frame_equal(mle.load(path).to_frame(), fits.to_frame())
    assert_fits_equal(mle.load(path).get(fits.labels[1]), fits[1])


def test_label_that_cannot_be_written_is_rejected(fits, path):
    with pytest.raises(mle.InputError, match="frozenset"):
        mle.Fits(replace(fits._record, labels=[1, 2, frozenset()])).save(path)
    assert not path.exists()


def test_version_1_fit_loads():
    fit = mle.load(SAVED_DIRECTORY / "fit_v1.zip")
    mean, n, proportions = Y.mean(), len(Y), np.bincount(CODES) / len(Y)
    assert (fit.status, fit.cov_type, fit.nobs, fit.nparams, fit.names[0]) == (
        "converged",
        "sandwich",
        n,
        15,
        "pair.mean[now]",
    )
    params, se = fit.params, fit.with_cov("observed").se
    assert_allclose(params["pair"]["cov"], np.cov(PAIRS.T, ddof=0), rtol=1e-4)
    assert_allclose([params[1], se[1]], [proportions, np.sqrt(proportions * (1 - proportions) / n)], rtol=1e-4)
    assert_allclose(params[2, "cuts"], [mean, mean + 3], rtol=1e-4)
    assert_allclose([params[None], se[None]], [[mean] * 4, [2 / n**0.5] * 4], rtol=1e-4)
    assert_allclose([params["bounded"], params["sigma"], params["known"]], [mean, Y.std(), 2], rtol=1e-4)
    assert_allclose(fit.se["bounded"], Y.std() / n**0.5, rtol=1e-4)
    assert_allclose([fit.maxima[0].params["sigma"], fit.history.loglik[-1]], [Y.std(), fit.loglik], rtol=1e-4)


def test_version_1_fits_load():
    fits = mle.load(SAVED_DIRECTORY / "fits_v1.zip")
    assert_array_equal(fits.status, ["converged", "diverged", "invalid"])
    assert_allclose(fits.params["sigma"], [Y.std(), np.nan, np.nan], rtol=1e-4)
    assert_allclose(fits.get(("a", DAYS[0])).se["mu"], Y.std() / 12**0.5, rtol=1e-4)
    assert "row 0" in fits[2].message


def test_version_1_failure_with_equal_bounds_loads():
    """The released code saved this fit of Y, whose start has an unused leaf and `bounded(1.0, 1, 1)` for mu."""
    fit = mle.load(SAVED_DIRECTORY / "failed_fit_v1.zip")
    assert (fit.status, fit.maxima, fit.nparams, fit.names) == ("not_identified", (), 2, ["mu", "sigma", "unused"])
    assert_allclose([fit.params["mu"], fit.params["sigma"]], [1, np.mean((Y - 1) ** 2) ** 0.5], rtol=1e-4)


def test_version_2_leaves_round_trip(round_trip):
    def compute_loglik(p, pairs):
        mean = p[0]["mean"] + p[0]["ar"].sum() * np.array([0, 1])
        return multivariate_normal.logpdf(pairs, mean, 2 * p[1])

    start = [
        {"mean": mle.coefs(["v", "w"], mle.positive(1.0), fixed={"w": 1.0}), "ar": mle.stationary([0.0])},
        mle.correlation(np.eye(2)),
    ]
    fit = mle.fit(compute_loglik, start, PAIRS)
    restored = round_trip(fit)
    assert (restored.names, restored.nparams, restored.confint()) == (fit.names, 3, fit.confint())
    assert restored.start[0]["mean"].fixed == {"w": 1}
    assert_allclose(restored.params[0]["ar"], [Y.mean() - 1], rtol=1e-4)


def test_file_is_exactly_the_path_with_ordinary_permissions(fit, path):
    path.write_text("old")
    mode = path.stat().st_mode
    fit.save(str(path))
    assert list(path.parent.iterdir()) == [path]
    assert path.stat().st_mode == mode
    with np.load(path, allow_pickle=False) as members:
        assert json.loads(members["result.json"])["names"] == ["mu", "sigma"]
        assert_allclose(members["estimate"], [Y.mean(), Y.std()], rtol=1e-4)


def test_failed_write_leaves_the_old_file(fit, path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError("No space left on device")

    path.write_text("old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        fit.save(path)
    assert [file.read_text() for file in path.parent.iterdir()] == ["old"]


def test_corrupted_byte_never_changes_the_result(fit, path):
    fit.save(path)
    content = path.read_bytes()
    for i in range(0, len(content), 23):
        path.write_bytes(content[:i] + bytes([content[i] ^ 0x11]) + content[i + 1 :])
        try:
            restored = mle.load(path)
        except mle.InputError:
            continue
        assert_fits_equal(restored, fit)


def test_other_files_are_rejected(fit, path):
    np.savez(path, x=Y)
    for content in (b"", b"a,b\n1,2\n", pickle.dumps(fit), path.with_suffix(".npz").read_bytes()):
        path.write_bytes(content)
        with pytest.raises(mle.InputError, match="not a result"):
            mle.load(path)
    with pytest.raises(FileNotFoundError):
        mle.load(path.with_name("absent"))


INVALID_ARRAYS = {
    "pickled": ("x", encode_array([{}, {}])),
    "wrong length": ("x", encode_array(np.zeros(3))),
    "wrong rank": ("value", encode_array([1.0])),
    "declared too large": ("x", encode_array([0.0], (10**9,))),
    "declared too small": ("x", encode_array(np.zeros(3), (2,))),
    "complex": ("x", encode_array([0j, 0j])),
    "float32": ("root", encode_array(np.eye(2, dtype=np.float32))),
    "text": ("nobs", encode_array("12")),
    "fractional reason": ("reason", encode_array(0.5)),
    "negative reason": ("reason", encode_array(-1)),
    "unknown reason": ("reason", encode_array(99)),
    "history of two lengths": ("history_distance", encode_array(np.zeros(99))),
    "derived array": ("estimate", encode_array(np.zeros(3))),
}


@pytest.mark.parametrize(("name", "content"), INVALID_ARRAYS.values(), ids=INVALID_ARRAYS)
def test_invalid_array_is_rejected(fit, path, name, content):
    fit.save(path)
    replace_members(path, {f"{name}.npy": content})
    assert_rejected_in_little_memory(path)


@pytest.mark.parametrize(
    ("header_changes", "leaf_changes"),
    [
        ({}, {"shape": [10**9]}),
        ({}, {"shape": [-1, -1]}),
        ({}, {"shape": [0, 10**5, 10**5], "kind": "covariance"}),
        ({}, {"kind": "unknown"}),
        ({}, {"path": ["renamed"]}),
        ({"version": 0}, {}),
        ({"type": "Fits"}, {}),
        ({"weights": "unknown"}, {}),
        ({"estimator": ["unknown"]}, {}),
        ({"scalar": "no"}, {}),
        ({"message": None}, {}),
        ({"arrays": ["x"]}, {}),
        ({"covariance": {"name": "sandwich", "description": ""}}, {}),
    ],
)
def test_invalid_header_is_rejected(fit, path, header_changes, leaf_changes):
    fit.save(path)
    with zipfile.ZipFile(path) as archive:
        header = json.loads(archive.read("result.json"))
    header["leaves"][0] |= leaf_changes
    replace_members(path, {"result.json": json.dumps(header | header_changes)})
    assert_rejected_in_little_memory(path)


@pytest.mark.parametrize("name", ["result.json", "x.npy"])
@pytest.mark.parametrize("is_size_understated", [False, True])
def test_highly_compressed_member_is_not_expanded(fit, path, name, is_size_understated):
    fit.save(path)
    content = encode_array(np.zeros(2**21))
    replace_members(path, {name: content}, zipfile.ZIP_DEFLATED)
    if is_size_understated:
        path.write_bytes(path.read_bytes().replace(len(content).to_bytes(4, "little"), (144).to_bytes(4, "little")))
    assert_rejected_in_little_memory(path)


def test_small_recompressed_file_loads(fit, path):
    fit.save(path)
    replace_members(path, {}, zipfile.ZIP_DEFLATED)
    assert_fits_equal(mle.load(path), fit)


@pytest.mark.skipif(os.name != "posix", reason="Requires POSIX file modes.")
@pytest.mark.parametrize("mode", [0o600, 0o666, 0o440])
def test_save_keeps_the_mode_of_an_existing_file(fit, path, mode):
    path.touch()
    path.chmod(mode)
    fit.save(path)
    assert stat.S_IMODE(path.stat().st_mode) == mode


def test_format_lists_every_attribute_of_every_record(fit, fits):
    def check_record(saved_field, record):
        if isinstance(saved_field, RecordField) and record is not None and not callable(record):
            attributes = [field.name for field in fields(record)] if is_dataclass(record) else record._fields
            assert saved_field.fields.keys() == set(attributes)
            for attribute, child_field in saved_field.fields.items():
                check_record(child_field, getattr(record, attribute))

    check_record(FIT_FORMAT, fit._record)
    check_record(BATCH_FORMAT, fits._record)


def test_newer_file_asks_for_an_upgrade(fit, path):
    fit.save(path)
    replace_members(path, {"result.json": json.dumps({"format": "mlejax", "version": 999})})
    with pytest.raises(mle.InputError, match="upgrade"):
        mle.load(path)


def test_results_and_errors_are_returned_from_another_process():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        succeeded, failed = (pool.submit(mle.fit, norm.logpdf, start, Y) for start in (0.0, {}))
        assert_allclose([succeeded.result().params, succeeded.result().se], [Y.mean(), 12**-0.5], rtol=1e-4)
        assert isinstance(failed.exception(), mle.InputError)


def test_fit_error_pickles_with_its_fit():
    with pytest.raises(mle.FitError) as error_info:
        mle.fit(compute_normal_loglik, START, np.ones(12))
    assert pickle.loads(pickle.dumps(error_info.value)).fit.status == "diverged"
