"""The fits that the report tests share."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from jax.scipy.stats import norm

import mlejax as mle
from tests.report.helpers import (
    COUNTS,
    SPECIAL_NAMES,
    START,
    X,
    Y,
    compute_normal_loglik,
    compute_poisson_loglik,
)


@pytest.fixture(autouse=True)
def headless_backend():
    plt.switch_backend("Agg")
    yield
    plt.close("all")


@pytest.fixture(scope="package")
def fit():
    return mle.fit(compute_normal_loglik, START, Y)


@pytest.fixture(scope="package")
def poisson_fit():
    return mle.fit(compute_poisson_loglik, {"b": np.zeros(2)}, {"x": X, "y": COUNTS})


@pytest.fixture(scope="package")
def special_name_fit():
    start = {"b": mle.coefs(SPECIAL_NAMES), "[c": 0.0, "*d": 0.0}
    loglik = lambda p, y: norm.logpdf(y, jnp.r_[p["b"], p["[c"], p["*d"]]).sum(1)  # noqa: E731
    return mle.fit(loglik, start, Y.reshape(-1, 6))


@pytest.fixture(scope="package")
def study():
    simulate = lambda key: 1 + 2 * jax.random.normal(key, (10,))  # noqa: E731
    return mle.monte_carlo(simulate, compute_normal_loglik, START, truth={"mu": 1.0, "sigma": 2.0}, reps=2000)
