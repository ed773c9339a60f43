import _thread
import datetime
import pickle
import signal
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.api as sm
from jax.scipy.stats import norm
from numpy.testing import assert_allclose, assert_array_equal

import mlejax as mle
from mlejax.fitting import batch_jobs, scheduler

START = {"mu": 0.0, "sigma": mle.positive(1.0)}
BETA = {"beta": np.zeros(2)}
SIZES = [40, 9, 70, 23, 40]


def normal_loglik(p, d):
    return norm.logpdf(d["y"], p["mu"], p["sigma"])


def logit_loglik(p, d):
    eta = d["x"] @ p["beta"]
    return d["y"] * eta - jnp.logaddexp(0, eta)


def make_samples(sizes=SIZES):
    rng = np.random.default_rng(0)
    return [{"y": rng.normal(i, 1 + i, n)} for i, n in enumerate(sizes)]


def make_logit_data(members=4, n=120):
    rng = np.random.default_rng(1)
    x = np.stack([np.ones((members, n)), rng.normal(size=(members, n))], -1)
    return {"x": x, "y": 1.0 * (rng.logistic(size=(members, n)) < x @ [0.3, 0.8])}


def make_long_data(members):
    """The members in one table, interleaved, with each one's rows still in order."""
    labels = np.concatenate([np.full(len(m["y"]), i) for i, m in enumerate(members)])
    order = np.argsort(np.concatenate([np.arange(len(m["y"])) for m in members]), kind="stable")
    return {"g": labels[order]} | {key: np.concatenate([m[key] for m in members])[order] for key in members[0]}


def fit_as(form, loglik, start, members, **options):
    data, by = (members, None) if form == "list" else (make_long_data(members), "g")
    return mle.fit_many(loglik, start, data, by=by, **options)


def assert_normal(fits, ys, members=slice(None)):
    sd, n = np.array([y.std() for y in ys]), np.array([len(y) for y in ys])
    assert_allclose(fits.params["mu"][members], [y.mean() for y in ys], atol=1e-7)
    assert_allclose(fits.params["sigma"][members], sd, rtol=1e-7)
    assert_allclose(fits.se["mu"][members], sd / n**0.5, rtol=1e-4)
    assert_allclose(fits.loglik[members], -n / 2 * (np.log(2 * np.pi * sd**2) + 1), rtol=1e-9)
    assert_array_equal(fits.nobs[members], n)


def assert_matches_single_fits(fits, loglik, start, members, **options):
    for member, data in zip(fits, members, strict=True):
        try:
            with warnings.catch_warnings(action="ignore"):
                single_fit = mle.fit(loglik, start, data, errors="return", **options)
        except mle.InputError as error:
            assert (member.status, member.message) == ("invalid", str(error))
            continue
        assert member.status == single_fit.status
        if single_fit.status in ("converged", "boundary", "nonsmooth"):
            assert_allclose(member._record.flat_params, single_fit._record.flat_params, rtol=1e-6, atol=1e-7)
            assert_allclose(member.cov, single_fit.cov, rtol=2e-4, atol=1e-7)
            assert_allclose([member.loglik, member.nobs], [single_fit.loglik, single_fit.nobs])


@pytest.mark.parametrize("table", [dict, pd.DataFrame, pl.DataFrame, pa.table])
def test_groups_and_lists_of_any_container(table):
    members = make_samples()
    data = make_long_data(members)
    data["g"] = np.array(list("abcde"))[data["g"]]
    fits = mle.fit_many(normal_loglik, START, table(data), by="g")
    assert_normal(fits, [m["y"] for m in members])
    assert list(fits.labels) == list("abcde")
    assert fits.get("c").nobs == 70
    assert_normal(mle.fit_many(normal_loglik, START, [*map(table, members)]), [m["y"] for m in members])


def test_labels_of_every_kind():
    members = make_samples()
    frame = pd.DataFrame(make_long_data(members))
    frame["kind"] = pd.Categorical.from_codes(frame["g"], list("abcdef"))
    frame["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(frame["g"], "D")
    frame["high"], frame["low"] = divmod(frame["g"], 2)
    day = datetime.datetime(2020, 1, 3)
    cases = [("kind", "c"), ("day", day), ("day", "2020-01-03"), (["high", "low"], (1, 0)), (["high", "day"], (1, day))]
    cases += [([frame["high"], "low"], (1, 0))]
    for by, label in [*cases, (frame["g"], 2), (frame["g"].to_list(), 2), (frame["g"] / 4, 0.5)]:
        fits = mle.fit_many(normal_loglik, START, frame, by=by)
        assert_normal(fits, [m["y"] for m in members])
        assert fits.get(label).nobs == 70
    assert len(fits.to_frame()) == 10
    with pytest.raises(mle.InputError, match="No group"):
        fits.get("z")


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"by": ["g", "typo"]}, "no column 'typo'"),
        ({"by": np.arange(3)}, "3 group labels"),
        ({"by": "g", "freq_weights": "typo"}, "no column 'typo'"),
        ({"by": "g", "cov": mle.Cluster("typo")}, "no column 'typo'"),
        ({"by": "g", "cov": "robust"}, "Unknown covariance"),
        ({"by": "g", "method": "simplex"}, "Unknown method"),
        ({"by": "g", "shared": {"y": 1.0}}, "both"),
        ({"by": "g", "shared": {"w": np.ones(3)}, "freq_weights": "w"}, "shape"),
    ],
)
def test_a_mistake_in_the_call_raises(options, text):
    with pytest.raises(mle.InputError, match=text):
        mle.fit_many(normal_loglik, START, make_long_data(make_samples()), **options)


def test_a_mistake_in_the_likelihood_raises():
    with pytest.raises(mle.InputError, match=r"jax\.numpy"):
        mle.fit_many(lambda p, d: -np.square(d["y"] - p), 0.0, make_samples())


def replace_entry(y, row, value):
    y = y.astype(float if isinstance(value, float) else object)
    y[row] = value
    return y


@pytest.mark.parametrize("position", [0, 2])
@pytest.mark.parametrize(
    ("bad", "text"),
    [
        (lambda y: {"y": replace_entry(y, 5, np.nan)}, "row 5"),
        (lambda y: {"y": replace_entry(y, 5, np.inf)}, "row 5"),
        (lambda y: {"y": replace_entry(y, 5, "n/a")}, "'n/a' in row 5"),
        (lambda y: {"y": y[:0]}, "no rows"),
        (lambda y: {"z": y}, "no column 'y'"),
        (lambda y: {"y": np.c_[y, y]}, "shape"),
    ],
)
def test_invalid_member_of_a_list_does_not_affect_the_others(bad, text, position):
    members = make_samples()
    members[position] = bad(members[position]["y"])
    with pytest.warns(mle.FitWarning, match="1 of 5") as caught:
        fits = mle.fit_many(normal_loglik, START, members)
    assert [w.filename for w in caught] == [__file__]
    assert fits.status[position] == "invalid"
    assert text in fits[position].message
    assert np.isnan([fits.params["mu"][position], fits.se["mu"][position], fits.loglik[position]]).all()
    others = np.arange(5) != position
    assert_normal(fits, [members[i]["y"] for i in np.flatnonzero(others)], others)


@pytest.mark.parametrize("form", ["list", "by"])
def test_every_invalid_member_says_why(form):
    members = [m | {"w": np.ones(len(m["y"])), "k": np.zeros(len(m["y"]), int)} for m in make_samples([30, 9, 70] * 3)]
    for i, key, row, value in [(0, "y", 3, np.inf), (1, "y", 8, -np.inf), (2, "y", 69, np.nan), (3, "w", 7, -1)]:
        members[i][key][row] = value
    members[4]["w"][:], members[5]["k"][40] = 0, 1

    def indexed_loglik(p, d):
        return norm.logpdf(d["y"], p["mu"][d["k"]], p["sigma"])

    start = START | {"mu": np.zeros(1)}
    with pytest.warns(mle.FitWarning, match="6 of 9"):
        fits = fit_as(form, indexed_loglik, start, members, freq_weights="w")
    assert_matches_single_fits(fits, indexed_loglik, start, members, freq_weights="w")


def test_failed_members_get_the_status_of_fit():
    data = make_logit_data()
    data["y"][1], data["x"][2, :, 1] = data["x"][1, :, 1] > 0, 1.0
    with pytest.warns(mle.FitWarning, match="2 of 4"):
        fits = mle.fit_many(logit_loglik, BETA, data)
    assert list(fits.status) == ["converged", "diverged", "not_identified", "converged"]
    assert np.isnan(fits.cov[1:3]).all()
    assert_allclose(fits.params["beta"][3], sm.Logit(data["y"][3], data["x"][3]).fit(disp=0).params, rtol=1e-7)


@pytest.mark.parametrize("form", ["list", "by"])
def test_groups_of_one_row_and_likelihoods_that_use_len(form):
    members = make_samples([1, 5, 30, 1])
    ys = [m["y"] for m in members]
    ridge = fit_as(form, lambda p, d: -((d["y"] - p) ** 2) - p**2 / len(d["y"]), 0.0, members)
    assert_allclose(ridge.params, [y.sum() / (len(y) + 1) for y in ys])
    shifted = fit_as(form, lambda p, d: -((d["y"] - p - (0.0 if len(d["y"]) > 1 else 1.0)) ** 2), 0.0, members)
    assert_allclose(shifted.params, [y.mean() - (len(y) == 1) for y in ys])
    with pytest.warns(mle.FitWarning):
        assert list(fit_as(form, normal_loglik, START, members).status) == [
            "diverged",
            "converged",
            "converged",
            "diverged",
        ]


def test_rows_that_interact():
    def arch_loglik(p, d):
        def step(variance, y):
            return p["omega"] + p["alpha"] * y**2 + 0.5 * variance, variance

        return norm.logpdf(d["y"], 0, jax.lax.scan(step, d["y"].var(), d["y"])[1] ** 0.5)

    start, members = {"omega": mle.positive(1.0), "alpha": mle.bounded(0.1, 0, 1)}, make_samples([80, 60, 80, 60])
    members[3]["y"][7] = np.nan
    with pytest.warns(mle.FitWarning):
        fits = fit_as("by", arch_loglik, start, members, missing="drop")
    assert_matches_single_fits(fits, arch_loglik, start, members, missing="drop")


@pytest.mark.parametrize("method", ["auto", "lbfgs"])
def test_a_nan_must_be_masked_at_the_estimate_too(method):
    def switching_loglik(p, d):
        return -((d["y"] - p) ** 2) - jnp.where(p > 2.5, d["z"], 0.0) ** 2 / 1e3

    members = [m | {"z": replace_entry(0 * m["y"], 3, np.nan)} for m in make_samples()[::4]]
    with pytest.warns(mle.FitWarning, match="'z' has a missing value in row 3"):
        fits = fit_as("by", switching_loglik, 0.0, members, method=method)
    assert_allclose(fits.params, [members[0]["y"].mean(), np.nan])


def test_a_scalar_likelihood():
    members = make_samples([9, 12])
    fits = mle.fit_many(lambda p, d: -((d["y"] - p) ** 2).sum() / 2, 0.0, members)
    assert_allclose(fits.se, [1 / 3, 12**-0.5])
    assert np.isnan(fits.nobs).all()
    with pytest.raises(mle.InputError, match="scalar"):
        fits[0].with_cov("sandwich")


def test_a_shared_design():
    data = make_logit_data()
    fits = mle.fit_many(
        logit_loglik, BETA, {"y": data["y"]}, shared={"x": data["x"][0]}, freq_weights=np.arange(120) % 3
    )
    for i, y in enumerate(data["y"]):
        expected = sm.GLM(y, data["x"][0], sm.families.Binomial(), freq_weights=np.arange(120) % 3).fit()
        assert_allclose([fits.params["beta"][i], fits.se["beta"][i]], [expected.params, expected.bse], rtol=1e-4)


@pytest.mark.parametrize("method", ["auto", "lbfgs"])
def test_start_function_sets_bounds_and_fixed_values_per_member(method):
    def start(d):
        if len(d["y"]) < 10:
            raise ValueError("too short")
        return {"mu": mle.bounded(d["y"].min(), -np.inf, np.median(d["y"])), "sigma": mle.fixed(d["y"].std())}

    members = make_samples([9, 40, 70, 23, 40])
    members[2]["y"][4] = np.nan
    with pytest.warns(mle.FitWarning, match="too short"):
        fits = fit_as("by", normal_loglik, start, members, missing="drop", method=method)
    ys = [m["y"][np.isfinite(m["y"])] for m in members[1:]]
    assert_allclose(fits.params["mu"][1:], [min(y.mean(), np.median(y)) for y in ys])
    assert_allclose(fits.params["sigma"][1:], [y.std() for y in ys])
    assert list(fits.status[1:]) == ["boundary" if y.mean() > np.median(y) else "converged" for y in ys]


def test_a_start_function_never_sees_the_padding():
    members, y = make_samples(), np.full((5, 71), np.nan)
    for row, member in zip(y, members, strict=True):
        row[: len(member["y"])] = member["y"]

    def start(d):
        return START | {"mu": np.asarray_chkfinite(d["y"]).mean()}

    for options in ({"freq_weights": ~np.isnan(y)}, {"missing": "drop"}):
        assert_normal(mle.fit_many(normal_loglik, start, {"y": y}, **options), [m["y"] for m in members])


@pytest.mark.parametrize("padding", [np.nan, -1.0, 0.5])
def test_padding_of_weight_zero_may_hold_anything(padding):
    def shifted_loglik(p, d):
        return norm.logpdf(jnp.log(d["y"] - p), 0, 0.3) - jnp.log(d["y"] - p)

    rng = np.random.default_rng(0)
    members = [{"y": 2 + rng.lognormal(0, 0.3, n)} for n in (20, 30)]
    y, w = np.full((2, 30), padding), np.ones((2, 30))
    y[0, 10:], y[1], w[0, :10] = members[0]["y"], members[1]["y"], 0
    assert_matches_single_fits(
        mle.fit_many(shifted_loglik, 0.0, {"y": y}, freq_weights=w), shifted_loglik, 0.0, members
    )
    assert_matches_single_fits(
        mle.fit_many(shifted_loglik, 0.0, {"w": w[:1]}, shared={"y": y[0]}, freq_weights="w"),
        shifted_loglik,
        0.0,
        members[:1],
    )


@pytest.mark.parametrize("form", ["list", "by"])
@pytest.mark.parametrize("weights", ["freq_weights", "prob_weights"])
def test_weights_and_dropped_rows_under_every_covariance(form, weights):
    rng, members = np.random.default_rng(2), make_samples()
    for m in members:
        n = len(m["y"])
        m |= {
            "w": 1.0 * rng.integers(4, size=n),
            "firm": np.array(list("abcd"))[np.arange(n) % 4],
            "t": np.arange(n) // 3,
        }
        m["y"][0] = m["w"][2] = np.nan
    for cov in (None, "hc1", mle.Cluster("firm"), mle.Cluster("firm", "t"), mle.HAC()):
        options = {weights: "w", "missing": "drop", "cov": cov}
        with warnings.catch_warnings(action="ignore"):
            fits = fit_as(form, normal_loglik, START, members, **options)
        assert fits.succeeded.all()
        assert_matches_single_fits(fits, normal_loglik, START, members, **options)


@pytest.mark.parametrize("method", ["newton", "bfgs", "lbfgs", "bhhh", "fisher", "gradient", optax.adam(0.1)])
def test_every_method(method):
    data = make_logit_data(2)
    cov = "expected" if method == "fisher" else "observed"
    fits = mle.fit_many(logit_loglik, BETA, data, method=method, cov=cov, outcome=mle.Outcome("y", support=[0, 1]))
    for i in range(2):
        expected = sm.Logit(data["y"][i], data["x"][i]).fit(disp=0)
        assert_allclose(fits.params["beta"][i], expected.params, rtol=1e-6)
        assert_allclose(fits.cov[i], expected.cov_params(), rtol=1e-4)


@pytest.mark.parametrize("large", [10, 2**15])
def test_cluster_ids_as_arrays_with_one_warning(large, monkeypatch):
    monkeypatch.setattr(batch_jobs, "LARGE_MEMBER_ROW_COUNT", large)
    data, ids = make_logit_data(3), np.arange(360).reshape(3, 120) % [[10], [12], [1]]
    with pytest.warns(mle.FitWarning, match="1 of 3.*one cluster.*only 10 clusters") as caught:
        fits = mle.fit_many(logit_loglik, BETA, data, cov=mle.Cluster(ids))
    assert len(caught) == 1
    options = {"groups": ids[1], "use_correction": False}
    expected = sm.Logit(data["y"][1], data["x"][1]).fit(disp=0, cov_type="cluster", cov_kwds=options)
    assert_allclose(fits.cov[1], expected.cov_params() * 12 / 11, rtol=1e-4)


def test_large_members_beside_small_ones():
    members = make_samples([20, batch_jobs.LARGE_MEMBER_ROW_COUNT + 1, 50])
    assert_normal(fit_as("by", normal_loglik, START, members), [m["y"] for m in members])


def test_a_member_does_further_inference():
    members = [m | {"firm": np.arange(len(m["y"])) // 2} for m in make_samples([64, 80])]
    member = fit_as("by", normal_loglik, START, members, cov=mle.Cluster("firm"))[-1]
    single_fit = mle.fit(normal_loglik, START, members[1], cov=mle.Cluster("firm"))
    assert_allclose(member.scores, single_fit.scores, atol=1e-7)
    assert_allclose(member.with_cov(mle.HAC(2)).cov, single_fit.with_cov(mle.HAC(2)).cov, rtol=1e-4)
    assert_allclose(member.confint(method="bootstrap")["mu"], single_fit.confint(method="bootstrap")["mu"], rtol=1e-6)
    assert_allclose(member.with_cov("observed").profile("mu").low, single_fit.with_cov("observed").profile("mu").low)
    assert_allclose(pickle.loads(pickle.dumps(member)).cov, single_fit.cov, rtol=1e-4)


def test_later_changes_never_give_another_answer():
    y, scale = np.random.default_rng(0).normal(size=(700, 200)), [1.0]
    fits = mle.fit_many(lambda p, y: -scale[0] * (y - p) ** 2, 0.0, y)
    scale[0] = 2.0
    with pytest.raises(mle.InputError, match="changed"):
        _ = fits[0].scores
    scale[0], y[0, 0] = 1.0, 0.0
    with pytest.raises(mle.InputError, match="changed"):
        _ = fits[0].scores


def test_chunk_size_does_not_change_results(monkeypatch):
    data = make_logit_data(40)
    expected = mle.fit_many(logit_loglik, BETA, data)
    monkeypatch.setattr(scheduler, "choose_tile_capacity", lambda *_: 7)
    assert_array_equal(mle.fit_many(logit_loglik, BETA, data).params["beta"], expected.params["beta"])


@pytest.mark.parametrize(
    ("progress", "terminal", "shown"), [(True, 0, True), (None, 1, True), (None, 0, False), (False, 1, False)]
)
def test_the_progress_bar(progress, terminal, shown, capsys, monkeypatch):
    monkeypatch.setattr("mlejax.fitting.progress._DELAY", 0.0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: terminal)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    mle.fit_many(normal_loglik, START, make_samples(), progress=progress)
    assert ("/5" in capsys.readouterr().err) == shown


def test_interrupt_cancels_the_remaining_chunks(monkeypatch, request):
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores SIGINT
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))
    monkeypatch.setattr(scheduler, "choose_tile_capacity", lambda *_: 1)
    data, calls = make_logit_data(40 * scheduler.CORE_COUNT), []

    def start(d):
        calls.append(None)
        if (d["x"] == data["x"][2]).all():
            _thread.interrupt_main()
        return BETA

    with pytest.raises(KeyboardInterrupt):
        mle.fit_many(logit_loglik, start, data)
    assert len(calls) < 20 * scheduler.CORE_COUNT
    assert mle.fit_many(logit_loglik, BETA, make_logit_data(2)).succeeded.all()


def test_rows_reordered_after_the_fit_are_noticed():
    y = np.random.default_rng(0).normal(size=(700, 200))
    fits = mle.fit_many(lambda p, y: -((y - p) ** 2), 0.0, y)
    y[0].sort()  # which leaves the log-likelihood as it was
    with pytest.raises(mle.InputError, match="changed"):
        fits[0].with_cov(mle.HAC(2))
