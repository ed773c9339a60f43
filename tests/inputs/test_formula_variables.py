"""The arrays of a design as functions of the table's variables, against closed forms."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.interpolate import BSpline

import mlejax as mle
from mlejax.inputs.formula_variables import find_design
from mlejax.inputs.table import read_data

RNG = np.random.default_rng(0)
AGE = RNG.integers(30, 50, 200)
DOSE = RNG.gamma(0.2, 1000, 200)  # from 1e-12 to 1e3
FRAME = pd.DataFrame({"y": RNG.normal(size=200), "age": AGE, "dose": DOSE, "region": RNG.choice(["a", "b"], 200)})


def make_table_design(formula, frame=FRAME, missing="raise"):
    return find_design(read_data(mle.design(formula, frame, missing=missing).data))


@pytest.mark.parametrize(
    ("formula", "name", "expected"),
    [
        ("center(age) + I(age**3) + dose", "age", [1 + 0 * AGE, 3 * AGE**2, 0 * AGE]),
        ("age + I(age > 40) + np.maximum(age - 40, 0)", "age", [1 + 0 * AGE, 0 * AGE, np.heaviside(AGE - 40, 0.5)]),
        ("age:region", "age", [FRAME["region"] == "a", FRAME["region"] == "b"]),
        ("np.log(dose) + center(dose) + np.log1p(dose)", "dose", [1 / DOSE, 1 + 0 * DOSE, 1 / (1 + DOSE)]),
    ],
)
def test_derivative_matches_closed_form(formula, name, expected):
    derivatives = make_table_design(f"y ~ 0 + {formula}").differentiate(name, {})
    assert list(derivatives) == ["x"]
    assert_allclose(derivatives["x"].T, np.array(expected, float), rtol=1e-4 if name == "dose" else 1e-8, atol=1e-9)


def test_spline_derivative_matches_scipy_up_to_the_boundary_knots():
    knots = np.r_[[AGE.min()] * 4, 40, [AGE.max()] * 4]
    expected = BSpline(knots, np.eye(5), 3).derivative()(AGE)[:, 1:]
    assert_allclose(make_table_design("0 + bs(age, knots=[40])").differentiate("age", {})["x"], expected, atol=1e-8)


def test_derivative_at_the_mean():
    derivative = make_table_design("0 + I(center(age)**2) + age:dose").differentiate(
        "age", {"age": AGE.mean(), "dose": 2}
    )
    assert_allclose(derivative["x"], np.tile([0, 2], (200, 1)), atol=1e-8)


def test_overrides_keep_missing_rows_and_move_every_design():
    frame = FRAME.assign(y=FRAME["y"].mask(AGE == 35))
    first, second = (mle.design(f, frame, missing="keep").data["x"] for f in ("y ~ age:region", "0 + I(age**2)"))
    design = find_design(read_data({"x": first, "z": second, "age": AGE, "other": DOSE}))
    arrays = design.evaluate({"age": 2, "region": "b"})
    assert (design.variables, design.continuous_variables, set(arrays)) == (
        ["age", "region"],
        ["age"],
        {"x", "z", "age"},
    )
    assert_array_equal(arrays["x"], np.where((AGE == 35)[:, None], np.nan, [1, 0, 2]))
    assert_array_equal([arrays["z"][:, 0], arrays["age"]], [[4] * 200, [2] * 200])


@pytest.mark.parametrize(
    ("formula", "name", "message"),
    [
        ("region", "region", "category"),
        ("C(age)", "age", "category"),
        ("I(age > 40)", "age", "slope 0"),
        ("age + I(age == 40)", "age", "no slope in 'age' at 40"),
        ("np.sqrt(age - 30)", "age", "no slope in 'age' at 30"),
        ("I(age - age.mean())", "age", "depend on other rows"),
    ],
)
def test_undefined_derivative_raises(formula, name, message):
    with pytest.raises(mle.InputError, match=message):
        make_table_design(formula).differentiate(name, {})


def test_invalid_override_raises():
    with pytest.raises(mle.InputError, match="'c'"):
        make_table_design("region").evaluate({"region": "c"})
    with pytest.raises(mle.InputError, match="not defined"):
        make_table_design("np.log(age)").evaluate({"age": -1})


def test_matrix_changed_in_place_raises():
    data, _ = mle.design("age", FRAME)
    data["x"][:, 1] /= 10
    with pytest.raises(mle.InputError, match=r"changed since mle\.design"):
        find_design(read_data(data)).evaluate({"age": 1})
