"""`mle.design` and `Design.transform`, against NumPy and statsmodels."""

import pickle
from decimal import Decimal
from types import SimpleNamespace

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf
from jax.scipy.stats import norm
from numpy.testing import assert_allclose, assert_array_equal

import mlejax as mle

FORMULA = "y ~ age * region + np.log(income)"
CONTAINERS = {
    "pandas": pd.DataFrame,
    "nullable": lambda frame: frame.convert_dtypes(),
    "arrow dtypes": lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
    "lists": lambda frame: frame.to_dict("list"),
    "series": dict,
    "polars": pl.from_pandas,
    "arrow": lambda frame: pa.Table.from_pandas(frame, preserve_index=False),
}


def compute_regression_loglik(p, d):
    return norm.logpdf(d["y"], d["x"] @ p["beta"], p["sigma"])


def fit_regression(design, **options):
    return mle.fit(
        compute_regression_loglik, {"beta": design.coefs, "sigma": mle.positive(1.0)}, design.data, **options
    )


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    columns = {"age": rng.normal(size=60), "income": rng.gamma(3, size=60), "y": rng.normal(size=60)}
    return pd.DataFrame(columns | {"region": rng.choice(["north", "south", "west"], 60)}, index=np.arange(60) % 7)


def assert_matches_statsmodels(frame, design, missing="raise"):
    fit = fit_regression(design, missing=missing)
    expected = smf.ols(FORMULA, frame.reset_index(drop=True)).fit()
    estimates = dict(zip(fit.names, fit.params["beta"], strict=False))
    assert_allclose([estimates[f"beta[{name}]"] for name in expected.params.index], expected.params, atol=1e-6)
    assert fit.nobs == expected.nobs


@pytest.mark.parametrize("convert", CONTAINERS.values(), ids=CONTAINERS)
def test_column_names_reach_the_results(frame, convert):
    assert_matches_statsmodels(frame, mle.design(FORMULA, convert(frame)))


@pytest.mark.parametrize("column", ["y", "age", "region"])
def test_missing_value_raises_or_is_kept(frame, column):
    frame.iloc[11, frame.columns.get_loc(column)] = None
    with pytest.raises(mle.InputError, match=f"`{column}`.*row 11.*missing='keep'"):
        mle.design(FORMULA, frame)
    design = mle.design(FORMULA, frame, missing="keep")
    assert_array_equal(np.isnan(design.data["x"]).any(1), np.arange(60) == 11)
    assert_matches_statsmodels(frame, design, "drop")


@pytest.mark.parametrize("seed", range(4))
def test_every_container_matches_numpy_under_random_nulls(seed):
    rng = np.random.default_rng(seed)
    age, x, code = rng.integers(18, 100, 40), rng.normal(size=40), rng.integers(1, 4, 40)
    region, flag = rng.choice(["10", "9"], 40), rng.random(40) < 0.5
    frame = pd.DataFrame({"age": age, "x": x, "code": code, "region": region, "flag": flag})
    null_mask = rng.random(frame.shape) < 0.05
    frame = frame.astype({"age": "Int8", "code": "UInt16", "flag": "boolean"}).mask(null_mask)
    centered = x - x[~null_mask[:, 1]].mean()
    expected = np.column_stack([np.ones(40), age**2, centered, x > 0, code == 2, code == 3, region == "9", flag])
    expected[null_mask.any(1)] = np.nan
    for convert in CONTAINERS.values():
        design = mle.design(
            "I(age**2) + center(x) + I(x > 0) + C(code) + region + flag", convert(frame), missing="keep"
        )
        assert_allclose(design.data["x"], expected, atol=1e-14)
        assert design.names[4:7] == ["C(code)[T.2]", "C(code)[T.3]", "region[T.9]"]


X = np.array([1.0, np.nan, 3.0, 8.0])
MISSING_CASES = {
    "I(x > 2)": [0, np.nan, 1, 1],
    "np.where(x > 2, 1, 0)": [0, np.nan, 1, 1],
    "np.digitize(x, [2])": [0, np.nan, 1, 1],
    "I(x.isin([3]))": [0, np.nan, 1, 0],
    "I(np.log(z - 1.5) > 0)": [np.nan, 0, 1, 1],
    "scale(x)": (X - 4) / np.sqrt(13),
    "lag(x)": [np.nan, 1, np.nan, 3],
    "I(lag(x) > 2)": [np.nan, 0, np.nan, 1],
    "I(x.fillna(0))": [1, 0, 3, 8],
    "np.isnan(x)": [0, 1, 0, 0],
    "I(x.notna() & (x > 2))": [0, 0, 1, 1],
    "np.where(z == 2, 0, 2 * x)": [2, 0, 6, 16],
    "exp10(z)": [10, 100, 1000, 10000],
    "I((10**5 * z) ** 4)": 1e20 * np.arange(1, 5) ** 4,
}


@pytest.mark.parametrize(("term", "expected"), MISSING_CASES.items(), ids=MISSING_CASES)
def test_term_is_missing_exactly_where_it_depends_on_a_null(term, expected):
    data, _ = mle.design(f"0 + {term}", {"x": X, "z": [1, 2, 3, 4]}, missing="keep")
    assert_allclose(data["x"][:, 0], expected)


@pytest.mark.parametrize("term", ["bs(age, df=5)", "cr(age, df=3, constraints='center')", "poly(age, 2)"])
def test_basis_ignores_missing_rows(frame, term):
    expected = mle.design(term, frame[1:]).data["x"]
    frame.iloc[0, 0] = np.nan
    assert_allclose(mle.design(term, frame, missing="keep").data["x"][1:], expected, atol=1e-12)


LEVELS = ["mid", "low", "high"]
LABELS = ["high", "low", "mid", "low"]
ORDERED_TYPE = pa.dictionary(pa.int8(), pa.string(), ordered=True)
CATEGORY_CASES = {
    "pandas": (pd.DataFrame({"c": pd.Categorical(LABELS, LEVELS)}), LEVELS),
    "arrow from pandas": (pa.table(pd.DataFrame({"c": pd.Categorical(LABELS, LEVELS)})), LEVELS),
    "arrow ordered": (pa.table({"c": pa.DictionaryArray.from_arrays([2, 1, 0, 1], LEVELS, ordered=True)}), LEVELS),
    "arrow dtype": ({"c": pd.Series(pd.Categorical(LABELS, LEVELS, True)).astype(pd.ArrowDtype(ORDERED_TYPE))}, LEVELS),
    "polars enum": (pl.DataFrame({"c": pl.Series(LABELS, dtype=pl.Enum(LEVELS))}), LEVELS),
    "polars categorical": (
        pl.DataFrame({"c": pl.Series(LABELS[::-1], dtype=pl.Categorical)}).reverse(),
        sorted(LEVELS),
    ),
    "arrow encoded": (pa.table({"c": pa.array(LABELS[::-1]).dictionary_encode()[::-1]}), sorted(LEVELS)),
    "numpy text": ({"c": np.array(LABELS, np.dtypes.StringDType())}, sorted(LEVELS)),
}


@pytest.mark.parametrize(("table", "levels"), CATEGORY_CASES.values(), ids=CATEGORY_CASES)
def test_levels_follow_the_declared_or_else_the_sorted_order(table, levels):
    assert_array_equal(mle.design("0 + c", table).data["x"], np.equal.outer(LABELS, levels))


def test_decimals_large_labels_and_time_zones():
    times = pd.to_datetime(["2020-01-01 03:00", "2020-06-01 23:00", "2020-06-01 23:00"]).tz_localize("Asia/Tokyo")
    ids = np.array([2**63 + 1, 2**63 + 2, 2**63 + 1], np.uint64)
    frame = pd.DataFrame({"price": [Decimal("1.5"), Decimal("2.25"), Decimal("4.0")], "id": ids, "time": times})
    wide = pl.from_pandas(frame).cast({"id": pl.Int128})
    for table in frame, pl.from_pandas(frame), pa.table(frame), wide:
        matrix = mle.design("price + C(id) + I(time.dt.hour)", table).data["x"]
        assert_array_equal(matrix, [[1, 1.5, 0, 3], [1, 2.25, 1, 23], [1, 4, 0, 23]])
        with pytest.raises(mle.InputError, match="'time' holds"):
            mle.design("time", table)


@pytest.mark.parametrize(
    "term",
    [
        "I(x - baseline)",
        "np.where(baseline > 0, x - baseline, 0)",
        "I(x - other.baseline)",
        "I(x - settings.baseline)",
        "I(center(x - settings.baseline) + 2)",
        "I(subtract_baseline(x))",
    ],
)
def test_caller_series_is_aligned_by_label(term):
    frame = pd.DataFrame({"x": [10.0, 20, 40], "y": [3, 1, 2]})
    baseline = frame["x"] - [1, 2, 3]
    other, settings = baseline.to_frame("baseline"), SimpleNamespace(baseline=baseline)  # noqa: F841

    def subtract_baseline(x):
        return x - baseline

    assert_allclose(mle.design(f"0 + {term}:y", frame.sort_values("y")).data["x"][:, 0], [2, 6, 3])


def test_text_among_numbers_is_a_category_only_on_request():
    table = {"income": [1.5, "n/a", 2.5]}
    with pytest.raises(mle.InputError, match="'income' holds mixed"):
        mle.design("income", table)
    assert mle.design("C(income)", table).data["x"].shape == (3, 3)


def test_series_with_other_labels_raises(frame):
    baseline = pd.Series(np.ones(60), np.arange(100, 160))  # noqa: F841
    with pytest.raises(mle.InputError, match=r"'baseline'.*different indexes"):
        mle.design("I(age - baseline)", frame)
    with pytest.raises(mle.InputError, match="different indexes"):
        mle.design("y ~ x + z", {"y": pd.Series([1, 2]), "x": pd.Series([3, 4])[::-1], "z": [5, 6]})


def test_dict_of_series_is_aligned_by_label():
    data, _ = mle.design("y ~ 0 + x", {"y": pd.Series([1, 2]), "x": pd.Series([3, 4])[::-1]})
    assert_array_equal([data["y"], data["x"][:, 0]], [[1, 2], [3, 4]])


@pytest.mark.parametrize("option", ["freq_weights", "cov", "data"])
def test_design_keeps_the_index_of_its_table(frame, option):
    frame = frame.reset_index(drop=True).assign(count=np.arange(60) % 30)
    design = mle.design(FORMULA, frame.sort_values("y"))
    with pytest.raises(mle.InputError, match="different indexes"):
        if option == "data":
            fit_regression(design._replace(data=design.data | {"y": frame["y"]}))
        else:
            fit_regression(design, **{option: mle.Cluster(frame["count"]) if option == "cov" else frame["count"]})


def test_caller_functions_quoted_names_and_one_sided_formula(frame):
    def double_values(values):
        return 2 * values

    rates = pd.Series({"west": 3.0, "north": 1.0, "south": 2.0})
    formula = "0 + double_values(`the age`) + Q('the age') + I(region.map(rates))"
    data, _ = mle.design(formula, frame.rename(columns={"age": "the age"}))
    assert list(data) == ["x"]
    assert_allclose(data["x"].T, [double_values(frame["age"]), frame["age"], rates[frame["region"]]])
    assert mle.design("y ~ .", frame[["y", "age", "income"]]).names == ["Intercept", "age", "income"]


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ height", "height"),
        ("y ~ I(height)", "height"),
        ("region ~ age", "categorical"),
        ("y ~ age | income", "parts"),
        ("y ~ (", "parsed"),
        ("y ~ I(age[1:].values)", "60 rows"),
        ("y ~ C(region, levels=['north', 'south'])", "'west'"),
    ],
)
def test_invalid_formula_raises(frame, formula, message):
    with pytest.raises(mle.InputError, match=message):
        mle.design(formula, frame)


STATEFUL_FORMULA = "y ~ bs(age, df=5) + scale(income) * region + poly(income, 2) + C(code) + flag"


@pytest.mark.parametrize("convert", CONTAINERS.values(), ids=CONTAINERS)
def test_transform_reproduces_the_rows_of_the_design(frame, convert):
    frame = frame.assign(code=np.arange(60) % 3, flag=frame["age"] > 0)
    design = pickle.loads(pickle.dumps(mle.design(STATEFUL_FORMULA, frame)))
    rows = [17, 3]
    data = design.transform(convert(frame.iloc[rows]))
    assert_allclose(data["x"], design.data["x"][rows], atol=1e-12)
    assert_array_equal(data["y"], frame["y"].iloc[rows])
    assert list(design.transform(convert(frame.iloc[rows].drop(columns="y")))) == ["x"]


def test_transform_accepts_scalars_and_other_types(frame):
    frame = frame.assign(region=pd.Categorical(frame["region"], ["west", "south", "north"]), flag=frame["age"] > 0)
    data = mle.design("y ~ region + C(flag) + center(age)", frame).transform(
        {"age": [1, 2], "region": "north", "flag": 1}
    )
    mean = frame["age"].mean()
    assert_allclose(data["x"], [[1, 0, 1, 1, 1 - mean], [1, 0, 1, 1, 2 - mean]])
    assert_array_equal(mle.design("age", frame).transform({"age": 3})["x"], [[1, 3]])


@pytest.mark.parametrize(
    ("formula", "new_table", "message"),
    [
        ("region", {"region": ["west", "east"]}, "'east' in row 1"),
        ("C(region.astype('category'))", {"region": ["east"]}, "'east'"),
        ("C(np.sign(age))", {"age": [0.0]}, "level 0.0"),
        ("age", {"age": ["1.0"]}, "'age' holds text"),
        ("age", {"age": [1.0, None]}, "`age`.*row 1"),
        ("age + income", {"age": [1.0]}, "no column 'income'"),
        ("bs(age, df=4)", {"age": [50.0]}, "bounds"),
        ("I(age - age.mean())", {"age": [1.0, 2.0]}, "depend on other rows"),
        ("I(income / income.max())", {"income": [100.0]}, "depend on other rows"),
    ],
)
def test_invalid_new_table_raises(frame, formula, new_table, message):
    with pytest.raises(mle.InputError, match=message):
        mle.design(formula, frame).transform(new_table)
