"""One table of problems with closed-form answers, through `fit`, `fit_many` and `solve`."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import xlog1py, xlogy
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import mlejax as mle

pytestmark = pytest.mark.filterwarnings("ignore::mlejax.FitWarning")

X, NOISE = np.random.default_rng(0).normal(size=(2, 40))
Y, ROOT = 1 + 2 * X + NOISE, np.sqrt(np.maximum(X, 0))
DESIGN, COUNTS = np.column_stack([np.ones(40), X]), np.arange(40.0) % 5


class Problem(NamedTuple):
    loglik: object
    start: object
    data: dict
    estimate: object  # None where there is no maximum
    se: object = np.nan


def compute_regression_loglik(p, d):
    return norm.logpdf(d["y"], d["x"] @ p)


PROBLEMS = {
    "linear predictor": Problem(
        compute_regression_loglik,
        np.zeros(2),
        {"x": DESIGN, "y": Y},
        np.linalg.lstsq(DESIGN, Y)[0],
        np.diag(np.linalg.inv(DESIGN.T @ DESIGN)) ** 0.5,
    ),
    "collinear columns": Problem(compute_regression_loglik, np.zeros(2), {"x": np.c_[X, 2 * X], "y": Y}, None),
    "missing value": Problem(compute_regression_loglik, np.zeros(2), {"x": DESIGN, "y": np.r_[np.nan, Y[1:]]}, None),
    "positive leaf": Problem(
        lambda p, d: d["y"] * jnp.log(p) - p, mle.positive(30.0), {"y": COUNTS}, 2.0, (2 / 40) ** 0.5
    ),
    "NaN in an unselected branch": Problem(
        lambda p, d: norm.logpdf(d["y"], jnp.where(d["x"] > 0, p * jnp.sqrt(d["x"]), 0)),
        0.0,
        {"x": X, "y": Y},
        ROOT @ Y / (ROOT @ ROOT),
        (ROOT @ ROOT) ** -0.5,
    ),
    "maximum on a bound": Problem(
        lambda p, d: xlogy(d["y"], p) + xlog1py(1 - d["y"], -p), mle.bounded(0.5, 0, 1), {"y": np.zeros(40)}, 0.0
    ),
}


def run_fit(loglik, start, data):
    try:
        fit = mle.fit(loglik, start, data)
    except (mle.FitError, mle.InputError):
        return np.nan, np.nan
    return fit.params, fit.se


def run_fit_many(loglik, start, data):
    fits = mle.fit_many(loglik, start, {name: np.stack([column, column[::-1]]) for name, column in data.items()})
    return fits.params[1], fits.se[1]


def run_solve(loglik, start, data):
    return mle.solve(loglik, start, data)[:2]


@pytest.mark.parametrize("run", [run_fit, run_fit_many, run_solve])
@pytest.mark.parametrize("problem", PROBLEMS.values(), ids=PROBLEMS)
def test_entry_point_gives_the_closed_form(problem, run):
    estimate, se = run(problem.loglik, problem.start, problem.data)
    assert_allclose(estimate, np.nan if problem.estimate is None else problem.estimate, rtol=1e-8, atol=1e-12)
    assert_allclose(se, problem.se, rtol=1e-5)
