"""A regression on x² with a closed form, for tests of data and their checks."""

import numpy as np
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import mlejax as mle

ROW_COUNT = 40
RNG = np.random.default_rng(0)
X = RNG.integers(0, 200, ROW_COUNT)  # exact in every type, and its square overflows a byte
Y = np.round(4 * (1 + 0.02 * X + RNG.normal(size=ROW_COUNT))) / 4
GROUP = np.arange(ROW_COUNT) % 4
DATA = {"x": X, "y": Y, "g": GROUP}
START = {"a": 0.0, "b": 0.0}


def compute_line_loglik(p, d):
    return norm.logpdf(d["y"], p["a"] + p["b"] * d["x"] ** 2)


def assert_least_squares(fit, x=X, y=Y):
    design = np.c_[np.ones(len(x)), x.astype(float) ** 2]
    assert_allclose([*fit.params.values()], np.linalg.lstsq(design, y)[0], rtol=1e-7)
    assert_allclose(fit.cov, np.linalg.inv(design.T @ design), rtol=1e-7)


def assert_input_error(message, loglik, start=START, data=DATA, **options):
    with pytest.raises(mle.InputError, match=message):
        mle.fit(loglik, start, data, **options)
