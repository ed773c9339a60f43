"""A missing value is refused, dropped or masked, and never imputed."""

import re
from decimal import Decimal

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.api as sm
from jax.scipy import stats
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import mlejax as mle

ROW_COUNT = 60
RNG = np.random.default_rng(0)
X = RNG.integers(0, 4, ROW_COUNT)
Y = 1 + X + RNG.normal(size=ROW_COUNT)
MISSING_MASK = np.isin(np.arange(ROW_COUNT), [5, 17, 59])
X_WITH_NAN = np.where(MISSING_MASK, np.nan, X)
X_WITH_NONE = [None if is_missing else int(x) for x, is_missing in zip(X, MISSING_MASK, strict=True)]
DATA = {"x": X_WITH_NAN, "y": Y}
START = np.zeros(2)


def make_line_loglik(f):
    return lambda p, d: norm.logpdf(d["y"], p[0] + p[1] * f(d["x"]))


compute_line_loglik = make_line_loglik(lambda x: x)


def solve_least_squares(x, y):
    return np.linalg.lstsq(np.c_[np.ones(len(x)), x], y)[0]


def assert_refused(loglik, start=START, data=DATA, message="'x' has a missing value in row 5", **options):
    with pytest.raises(mle.InputError, match=message):
        mle.fit(loglik, start, data, **options)


NULLS = {
    "nan": X_WITH_NAN,
    "float32": X_WITH_NAN.astype("f4"),
    "none": X_WITH_NONE,
    "decimal": [Decimal("NaN" if x is None else x) for x in X_WITH_NONE],
    "masked integers": np.ma.array(X, mask=MISSING_MASK),
    "masked floats": np.ma.array(1.0 * X, mask=MISSING_MASK),
    "pandas Int8": pd.Series(X_WITH_NONE, dtype="Int8", index=np.arange(ROW_COUNT)[::-1]),
    "pandas Float64": pd.Series(X_WITH_NONE, dtype="Float64"),
    "pandas object": pd.Series([pd.NA if x is None else x for x in X_WITH_NONE], dtype=object),
    "pandas categorical": pd.Series(X_WITH_NONE, dtype="category"),
    "pandas arrow": pd.Series(X_WITH_NONE, dtype="int64[pyarrow]"),
    "polars": pl.Series(X_WITH_NONE),
    "arrow": pa.array(X_WITH_NONE),
    "arrow dictionary": pa.array(X_WITH_NONE).dictionary_encode(),
    "arrow chunked dictionary": pa.chunked_array([pa.array(X_WITH_NONE).dictionary_encode()]),
    "pandas arrow dictionary": pd.Series(pd.arrays.ArrowExtensionArray(pa.array(X_WITH_NONE).dictionary_encode())),
}


@pytest.mark.parametrize("x", NULLS.values(), ids=NULLS)
def test_every_kind_of_null_is_refused_or_dropped(x):
    assert_refused(compute_line_loglik, data={"x": x, "y": Y})
    fit = mle.fit(compute_line_loglik, START, {"x": x, "y": Y}, missing="drop")
    assert_allclose(fit.params, solve_least_squares(X[~MISSING_MASK], Y[~MISSING_MASK]))
    assert fit.nobs == ROW_COUNT - 3


NAN_ABSORBING = {
    "comparison": lambda x: x > 1,
    "integer": lambda x: x.astype(int),
    "interpolation": lambda x: jnp.interp(x, jnp.array([0.0, 3]), jnp.array([1.0, 2])),
    "index": lambda x: jnp.array([0.0, 1, 4, 9])[x],
}


@pytest.mark.parametrize("f", NAN_ABSORBING.values(), ids=NAN_ABSORBING)
def test_a_function_that_returns_a_number_for_nan_does_not_mask_it(f):
    assert_refused(make_line_loglik(f))
    fit = mle.fit(make_line_loglik(f), START, DATA, missing="drop")
    assert_allclose(fit.params, solve_least_squares(f(jnp.asarray(X[~MISSING_MASK])), Y[~MISSING_MASK]), rtol=1e-6)


def test_a_flat_density_does_not_mask():
    assert_refused(lambda p, d: stats.uniform.logpdf(d["x"], 0, p), mle.positive(9.0))


def test_a_mask_that_depends_on_the_parameters_must_hold_at_the_estimate():
    def compute_loglik(p, d):
        return norm.logpdf(d["y"], p + jnp.where(p > 1, d["x"] / 10, 0))

    assert_refused(compute_loglik, 0.0)


@pytest.mark.parametrize(
    "f", [jnp.nan_to_num, lambda x: jnp.where(jnp.isnan(x), 0, x), lambda x: jnp.where(jnp.isfinite(x), x, 0)]
)
def test_a_tested_column_keeps_its_rows(f):
    for missing in "raise", "drop":
        fit = mle.fit(make_line_loglik(f), START, DATA, missing=missing)
        assert_allclose(fit.params, solve_least_squares(np.nan_to_num(X_WITH_NAN), Y))


@pytest.mark.parametrize(
    "loglik",
    [
        lambda p, d: jnp.where(d["seen"], compute_line_loglik(p, d), 0),
        lambda p, d: d["seen"] * compute_line_loglik(p, d),
        lambda p, d: jnp.where(jnp.isnan(d["x"]), 0, compute_line_loglik(p, d)),
    ],
)
def test_a_value_that_does_not_matter_is_masked(loglik):
    fit = mle.fit(loglik, START, DATA | {"seen": ~MISSING_MASK}, cov="sandwich")
    reference = sm.OLS(Y[~MISSING_MASK], sm.add_constant(X[~MISSING_MASK])).fit(cov_type="HC0")
    assert_allclose([fit.params, fit.se], [reference.params, reference.bse])
    assert fit.nobs == ROW_COUNT


def test_only_the_rows_that_are_not_masked_are_dropped():
    def compute_loglik(p, d):
        return jnp.where(d["seen"], compute_line_loglik(p, d), 0)

    data = DATA | {"seen": np.arange(ROW_COUNT) != 5}
    assert_refused(compute_loglik, data=data, message="row 17")
    assert mle.fit(compute_loglik, START, data, missing="drop").nobs == ROW_COUNT - 2


def test_codes_with_nulls_leave_other_columns_their_nan():
    def compute_loglik(p, d):
        return norm.logpdf(jnp.nan_to_num(d["count"], nan=7.0), p[d["x"]])

    count = np.where(np.arange(ROW_COUNT) < 4, np.nan, np.round(Y))
    fit = mle.fit(compute_loglik, np.zeros(4), {"x": X_WITH_NONE, "count": count}, missing="drop")
    assert_allclose(fit.params, [np.nan_to_num(count, nan=7)[g == X_WITH_NAN].mean() for g in range(4)])


def test_a_null_flag_is_neither_true_nor_false():
    data = pd.DataFrame({"x": pd.Series(X_WITH_NONE, dtype="Int64") > 1, "y": Y})
    for f in jnp.logical_not, jnp.invert:
        assert_refused(make_line_loglik(f), data=data)
        fit = mle.fit(make_line_loglik(f), START, data, missing="drop")
        assert_allclose(fit.params, solve_least_squares(X[~MISSING_MASK] <= 1, Y[~MISSING_MASK]))


def make_scan_loglik(step):
    def compute_loglik(p, d):
        return norm.logpdf(d["y"], p[0] + p[1] * jax.lax.scan(lambda a, row: (step(a, row),) * 2, 0.0, d)[1])

    return compute_loglik


@pytest.mark.parametrize(
    "step",
    [
        lambda last, row: jnp.where(jnp.isnan(row["x"]), last, row["x"]),
        lambda last, row: jnp.where(row["seen"], row["x"], last),
    ],
)
def test_a_scan_can_mask(step):
    fit = mle.fit(make_scan_loglik(step), START, DATA | {"seen": ~MISSING_MASK})
    assert_allclose(fit.params, solve_least_squares(pd.Series(X_WITH_NAN).ffill(), Y))


@pytest.mark.parametrize(
    "loglik",
    [
        make_scan_loglik(lambda last, row: last / 2 + (row["x"] > 1)),
        make_line_loglik(lambda x: x - x.mean()),
        make_line_loglik(lambda x: x > jnp.median(x)),
        make_line_loglik(lambda x: x / len(x)),
    ],
)
def test_rows_that_interact_cannot_be_dropped(loglik):
    assert_refused(loglik, message="row 5.*rows interact", missing="drop")


@pytest.mark.parametrize("kind", ["freq_weights", "prob_weights"])
def test_a_row_of_weight_zero_may_hold_anything(kind):
    fit = mle.fit(
        compute_line_loglik, START, {"x": X_WITH_NAN, "y": np.where(MISSING_MASK, np.inf, Y)}, **{kind: ~MISSING_MASK}
    )
    assert_allclose(fit.params, solve_least_squares(X[~MISSING_MASK], Y[~MISSING_MASK]))
    assert fit.nobs == ROW_COUNT - 3


def test_weight_zero_does_not_hide_a_value_that_other_rows_use():
    assert_refused(make_line_loglik(jnp.cumsum), freq_weights=~MISSING_MASK)


def test_dropped_rows_leave_the_weights_and_clusters():
    w = np.where(np.arange(ROW_COUNT) == 30, np.nan, 1 + np.arange(ROW_COUNT) % 3)
    firm = np.where(MISSING_MASK, 99, np.arange(ROW_COUNT) * 2 // 3)  # one cluster is dropped entirely
    fit = mle.fit(compute_line_loglik, START, DATA, prob_weights=w, cov=mle.Cluster(firm), missing="drop")
    keep = ~MISSING_MASK & ~np.isnan(w)
    reference = sm.WLS(Y[keep], sm.add_constant(X[keep]), w[keep]).fit(
        cov_type="cluster", cov_kwds={"groups": firm[keep], "use_correction": False}
    )
    clusters = len(set(firm[keep]))
    assert_allclose(fit.cov, reference.cov_params() * clusters / (clusters - 1))
    assert any("4" in text and "dropped" in text.lower() for text in str(fit.summary()).splitlines())


def test_a_start_function_sees_only_the_rows_that_are_kept():
    fit = mle.fit(
        lambda p, x: norm.logpdf(x, p["m"], p["s"]),
        lambda x: {"m": mle.fixed(x.mean()), "s": mle.positive(x.std())},
        X_WITH_NAN,
        missing="drop",
    )
    assert_allclose([*fit.params.values()], [np.nanmean(X_WITH_NAN), np.nanstd(X_WITH_NAN)])
    fit = mle.fit(compute_line_loglik, lambda d: solve_least_squares(d["x"], d["y"]), DATA, missing="drop", max_steps=0)
    assert_allclose(fit.params, solve_least_squares(X[~MISSING_MASK], Y[~MISSING_MASK]))


def test_one_nan_in_a_large_matrix():
    x = np.random.default_rng(1).normal(size=(100_000, 2))
    y = x.sum(1) + np.random.default_rng(2).normal(size=len(x))
    x[77_777, 1] = np.nan
    data, loglik = {"x": np.asfortranarray(x), "y": y}, lambda p, d: norm.logpdf(d["y"], d["x"] @ p)
    assert_refused(loglik, data=data, message="'x'.*row 77777")
    expected = np.linalg.lstsq(np.delete(x, 77_777, 0), np.delete(y, 77_777))[0]
    assert_allclose(mle.fit(loglik, START, data, missing="drop").params, expected, atol=1e-6)


def test_no_rows_left():
    assert_refused(
        compute_line_loglik, data={"x": np.full(ROW_COUNT, np.nan), "y": Y}, message="no rows left", missing="drop"
    )


def compute_partly_masked_loglik(p, d):
    """`x` is masked by `seen`, `z` by the likelihood's own test, and `code` where it is negative; `y` never is."""
    effect = jnp.where(d["code"] >= 0, jnp.array([0.0, 0.5, 2.0])[d["code"]], 1.0)
    return -0.5 * (d["y"] - effect - p[0] * d["seen"] * d["x"] - p[1] * jnp.nan_to_num(d["z"])) ** 2


def simulate_member(rng):
    x, y, z = np.where(rng.random((3, 24)) < rng.choice([0, 0.1], (3, 1)), np.nan, rng.normal(size=(3, 24)))
    seen = ~np.isnan(x) | (rng.random(24) < rng.choice([0, 0.5]))
    return {"x": x, "y": y, "z": z, "seen": seen, "code": rng.integers(-1, rng.choice([3, 3, 3, 4]), 24)}


def solve_with_numpy(d, missing):
    """Return the estimate and `nobs`, or NaN where the data are invalid."""
    is_complete = ~np.isnan(d["y"]) & ~(np.isnan(d["x"]) & d["seen"])
    if (d["code"][is_complete] == 3).any() or (missing == "raise" and not is_complete.all()):
        return np.full(3, np.nan)
    design = np.c_[np.where(d["seen"], d["x"], 0), np.nan_to_num(d["z"])]
    response = d["y"] - np.array([0.0, 0.5, 2.0, np.nan, 1.0])[d["code"]]
    return np.r_[np.linalg.lstsq(design[is_complete], response[is_complete])[0], is_complete.sum()]


@pytest.mark.filterwarnings("ignore::mlejax.FitWarning")
@pytest.mark.parametrize("missing", ["raise", "drop"])
def test_entry_points_agree_with_numpy_on_random_patterns(missing):
    rng = np.random.default_rng(0)
    members = [simulate_member(rng) for _ in range(30)]
    expected = np.array([solve_with_numpy(member, missing) for member in members])
    is_valid = np.isfinite(expected[:, 0])
    assert 5 < is_valid.sum() < 28
    fits = mle.fit_many(compute_partly_masked_loglik, START, members, missing=missing)
    assert_allclose(fits.params, expected[:, :2], atol=1e-9)
    assert_allclose(fits.nobs[is_valid], expected[is_valid, 2])
    assert ((fits.status == "invalid") == ~is_valid).all()
    for index, member in enumerate(members[:10]):
        if is_valid[index]:
            fit = mle.fit(compute_partly_masked_loglik, START, member, missing=missing)
            assert_allclose([*fit.params, fit.nobs], expected[index], atol=1e-9)
        else:
            assert_refused(
                compute_partly_masked_loglik, data=member, message=re.escape(fits[index].message), missing=missing
            )
    if missing == "raise":
        stacked = jax.tree.map(lambda *columns: np.stack(columns), *members)
        solved = jax.vmap(lambda d: mle.solve(compute_partly_masked_loglik, START, d).params)(stacked)
        assert_allclose(solved, expected[:, :2], atol=1e-9)


@pytest.mark.filterwarnings("ignore::mlejax.FitWarning")
def test_mask_that_depends_on_the_parameters_is_checked_for_each_member():
    def compute_loglik(p, d):
        return -0.5 * (d["y"] - p - (p > 1) * d["x"] / 10) ** 2

    fits = mle.fit_many(compute_loglik, 0.0, [DATA, DATA | {"y": Y - 9}])
    assert "not at the estimate" in fits[0].message
    assert_allclose(fits.params, [np.nan, Y.mean() - 9])


def test_closure_array_with_nan_or_negative_code_raises():
    y, x, codes = np.arange(4.0), np.array([1, np.nan, -1, 2]), np.array([0, 1, -1, 0])
    with pytest.raises(mle.InputError, match=r"closure.*row 1"):
        mle.fit(lambda p, y: norm.logpdf(y, p * (y > x)), 0.0, y)
    with pytest.raises(mle.InputError, match="out of range in row 2"):
        mle.fit(lambda p, y: norm.logpdf(y, p[codes]), np.zeros(2), y)
    circular_lag = mle.Likelihood(lambda p, y: p * y * y[np.arange(4) - 1], y)
    assert_allclose(circular_lag.value(1.0), y @ np.roll(y, 1))


def test_repeated_negative_index_selects_parameters_in_delta():
    fit = mle.fit(lambda p, y: norm.logpdf(y, p).sum(1), np.zeros(2), np.array([[1.0, 4], [3, 6]]))
    assert_allclose(fit.delta(lambda p: p[np.array([0, -1, -1])]).estimate, [2, 5, 5])


def test_solve_checks_traced_codes_in_the_closure():
    @jax.jit
    def solve_means(codes):
        return mle.solve(lambda p, y: -((y - p[codes]) ** 2), np.zeros(2), np.arange(4.0)).params

    assert_allclose(solve_means(np.array([0, 1, 1, 0])), [1.5, 1.5])
    assert np.isnan(solve_means(np.array([0, 1, -1, 0]))).all()


def test_guard_on_the_loglik_does_not_mask_missing_values():
    def compute_guarded_loglik(slope, d):
        contributions = norm.logpdf(d["y"], slope * d["x"])
        return jnp.where(jnp.isfinite(contributions), contributions, -1e10)

    def compute_residual_loglik(slope, d):
        residuals = d["y"] - slope * d["x"]
        return -0.5 * jnp.where(jnp.isnan(residuals), 0, residuals) ** 2

    data = {"x": np.array([1.0, 1, np.nan, 1]), "y": np.array([1, np.nan, 5, 3])}
    fit = mle.fit(compute_guarded_loglik, 0.0, data, missing="drop")
    assert_allclose([fit.params, fit.nobs, fit.loglik], [2, 2, -1 - np.log(2 * np.pi)])
    with pytest.raises(mle.InputError, match="'x' has a missing value in row 2"):
        mle.Likelihood(compute_residual_loglik, data).value(2.0)
    assert_allclose(mle.Likelihood(compute_residual_loglik, data | {"x": np.ones(4)}).value(2.0), -5.5)


def test_parameter_dependent_mask_is_checked_in_profile_and_bootstrap():
    """The estimate is 0 with a standard error of 0.5. The missing `x` is read only below -0.3."""

    def compute_loglik(mean, d):
        return norm.logpdf(d["y"], mean + jnp.where(mean < -0.3, d["x"] * (mean + 0.3) ** 3, 0))

    fit = mle.fit(compute_loglik, 0.1, {"x": np.array([0.1, np.nan, 0.1, 0.1]), "y": np.array([-1.0, -1, 1, 1])})
    for infer in (lambda: fit.profile("theta"), lambda: fit.bootstrap(20)):
        with pytest.raises(mle.InputError, match="'x' has a missing value in row 1"):
            infer()
