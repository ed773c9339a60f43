"""Reported names as keys of `params`."""

from typing import NamedTuple

import jax
import numpy as np
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from scipy import stats

import mlejax as mle
from mlejax.inputs.named_params import accept_names
from mlejax.inputs.start import read_start


class Model(NamedTuple):
    beta: np.ndarray
    scale: float


DICT_START = {"outer": {"beta": mle.coefs(["const", "age"], [2.0, 3.0])}, "matrix": np.array([[4.0, 5.0], [6.0, 7.0]])}
MODEL_START = Model(mle.coefs(["const", "age"], [2.0, 3.0]), 10.0)


def call_at_start(function, start):
    layout, values = read_start(start)
    return accept_names(function, layout)(layout.unflatten(values))


@pytest.mark.parametrize(
    ("start", "function", "expected"),
    [
        (DICT_START, lambda p: p["outer.beta[age]"] * p["outer"]["beta"][0], 6),
        (DICT_START, lambda p: p["matrix[1,0]"] + p["outer.beta"].sum(), 11),
        (DICT_START, lambda p: p.get("outer.beta[age]", 0) + p.get("absent", 1) + ("matrix[0,0]" in p), 5),
        (DICT_START, lambda p: len(p) + len(jax.tree.leaves(p)), 4),
        (DICT_START, lambda p: jax.eval_shape(lambda p: p["matrix[0,1]"], p).size, 1),
        (DICT_START, lambda p: jax.tree.map(np.add, p, {"outer": {"beta": 1}, "matrix": 1})["matrix"][0, 0], 5),
        (MODEL_START, lambda p: p["beta[age]"] * p.scale + p[1], 40),
        (MODEL_START, lambda p: isinstance(p, Model), True),
        (mle.coefs(["const", "age"], [2.0, 3.0]), lambda p: p["theta[age]"] * p[0], 6),
        (4.0, lambda p: p["theta"], 4),
    ],
)
def test_names_are_keys_beside_the_structure(start, function, expected):
    assert call_at_start(function, start) == expected


@pytest.mark.parametrize("start", [DICT_START, MODEL_START])
def test_unknown_name_is_reported_with_suggestions(start):
    with pytest.raises(mle.InputError, match=r"'beta\[aeg\]'.*beta\[age\]"):
        call_at_start(lambda p: p["beta[aeg]"], start)


def test_unrelated_error_is_unchanged():
    with pytest.raises(TypeError, match="'Model' and 'int'"):
        call_at_start(lambda p: p - 1, MODEL_START)


def test_inference_functions_accept_names():
    y = np.random.default_rng(0).normal(size=(25, 2))
    fit = mle.fit(lambda p, y: norm.logpdf(y, p.beta, p.scale).sum(1), MODEL_START._replace(scale=mle.fixed(1.0)), y)
    mean, se = y[:, 1].mean(), 0.2

    def get_age(params):
        return params["beta[age]"]

    estimate, profile = fit.delta(get_age), fit.profile(get_age)
    assert_allclose([estimate.estimate, estimate.se], [mean, se], rtol=1e-6)
    assert_allclose(fit.wald_test(get_age).statistic, (mean / se) ** 2, rtol=1e-6)
    assert_allclose([profile.low, profile.high], stats.norm.interval(0.95, mean, se), rtol=1e-4)
