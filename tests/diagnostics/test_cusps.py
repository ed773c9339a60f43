"""Finite maxima with infinite slopes."""

import jax.numpy as jnp
import numpy as np
import pytest

import mlejax as mle


def generalised_normal(p, d):
    return -(jnp.abs((d["y"] - p["location"]) / p["scale"]) ** d["shape"]) - jnp.log(p["scale"])


@pytest.mark.parametrize(("shape", "mode"), [(0.2, 0.0), (0.5, 0.0), (0.8, 0.0), (0.5, 0.3), (0.8, 0.3)])
def test_location_on_a_cusp_is_nonsmooth(shape, mode):
    deviations = np.array([-3.0, -2, 0, 0, 0, 2, 4])
    start = {"location": mode + 0.1, "scale": mle.positive(1.0)}
    with pytest.warns(mle.FitWarning, match="kink in location"):
        fit = mle.fit(generalised_normal, start, {"y": mode + deviations, "shape": np.full(7, shape)})
    assert fit.status == "nonsmooth"
    assert fit.params["location"] == pytest.approx(mode, abs=1e-6)
    assert fit.params["scale"] == pytest.approx((shape * np.mean(abs(deviations) ** shape)) ** (1 / shape), rel=5e-3)


def test_convex_tail_of_a_smooth_maximum_is_not_a_cusp():
    fit = mle.fit(lambda p, y: 1 / (1 + (y - p["location"]) ** 2), {"location": -1e4}, np.array([-0.1, 0.1]))
    assert fit.status == "converged"
    assert fit.params["location"] == pytest.approx(0, abs=1e-5)
