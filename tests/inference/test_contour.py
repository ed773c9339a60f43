"""Profile-likelihood regions for two parameters."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from matplotlib.figure import Figure
from matplotlib.path import Path
from numpy.testing import assert_allclose
from scipy import integrate, stats

import mlejax as mle

DEPTH = stats.chi2.ppf(0.95, 2) / 2
NOISE = np.random.default_rng(0).normal(size=(25, 2))
NOISE = np.linalg.qr(NOISE - NOISE.mean(0))[0] * 5


def compute_means_loglik(p, y):
    return norm.logpdf(y[:, 0], p["a"]) + norm.logpdf(y[:, 1], p["b"])


def compute_area(points):
    x, y = points.T
    return (x @ np.roll(y, -1) - y @ np.roll(x, -1)) / 2


@pytest.fixture(scope="module")
def means_fit():
    return mle.fit(compute_means_loglik, {"a": 0.0, "b": 0.0}, NOISE * [1, 2])


@pytest.mark.parametrize("seed", range(3))
def test_regression_contour_lies_on_the_cutoff(seed):
    rng = np.random.default_rng(seed)
    x, y = (NOISE[:, 0] + 10.0**seed) * 10 ** rng.uniform(-4, 4), rng.normal(size=25)
    start = {"a": 0.0, "b": 0.0, "sd": mle.positive(1.0)}
    fit = mle.fit(lambda p, d: norm.logpdf(d["y"], p["a"] + p["b"] * d["x"], p["sd"]), start, {"x": x, "y": y})
    points = fit.contour("a", "b").points
    variance = np.var(y - np.polyval(np.polyfit(x, y, 1), x))
    assert_allclose(12.5 * np.log(((y - points[:, :1] - points[:, 1:] * x) ** 2).mean(1) / variance), DEPTH, rtol=1e-4)
    assert_allclose(compute_area(points), np.pi * variance * np.expm1(DEPTH / 12.5) / x.std(), rtol=5e-3)


def test_curved_region_is_complete(means_fit):
    """The map (a, b) -> (a, b + 20a²) preserves area, and makes the disc far from convex."""
    points = means_fit.contour("a", lambda p: p["b"] + 20 * p["a"] ** 2).points
    assert_allclose(np.hypot(points[:, 0], points[:, 1] - 20 * points[:, 0] ** 2), np.sqrt(DEPTH / 12.5), rtol=1e-4)
    assert_allclose(compute_area(points), np.pi * DEPTH / 12.5, rtol=0.02)
    assert not Path(points).contains_point((0, 2))


@pytest.mark.parametrize("leaf", [mle.positive(1.0), mle.bounded(1.0, 0, np.inf)])
def test_constraint_cuts_the_region(leaf):
    points = mle.fit(compute_means_loglik, {"a": leaf, "b": 0.0}, NOISE + 0.2).contour("a", "b").points
    radius = np.sqrt(DEPTH / 12.5)
    expected_area = integrate.quad(lambda t: 2 * np.sqrt(radius**2 - t**2), -0.2, radius)[0]
    assert points[:, 0].min() == 0
    assert_allclose(compute_area(points), expected_area, rtol=0.01)


def test_simplex_entries():
    counts = np.array([12, 5, 3])
    fit = mle.fit(lambda p, y: jnp.log(p[y]), mle.simplex(np.ones(3) / 3), np.repeat(np.arange(3), counts))
    points = fit.contour("theta[0]", "theta[2]").points
    shares = np.column_stack([points[:, 0], 1 - points.sum(1), points[:, 1]])
    assert len(points) >= 48
    assert_allclose(np.log(counts / 20 / shares) @ counts, DEPTH, rtol=1e-4)


def test_robust_cutoff_has_the_requested_level(means_fit):
    """The scores have variances 1 and 4, so the likelihood ratio is χ²(1) + 4χ²(1)."""
    quantile = 2 * (means_fit.loglik - means_fit.with_cov("sandwich").contour("a", "b", level=0.9).cutoff)
    level = integrate.quad(lambda t: stats.chi2.pdf(t, 1) * stats.chi2.cdf((quantile - t) / 4, 1), 0, quantile)[0]
    assert_allclose(level, 0.9, rtol=1e-5)


def test_plot_draws_a_closed_curve(means_fit):
    contour = means_fit.contour("a", "b")
    ax = contour.plot(Figure().subplots())
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("a", "b")
    assert_allclose(ax.lines[0].get_xydata(), [*contour.points, contour.points[0]])


@pytest.mark.parametrize(
    ("second", "message"),
    [("c", "'c'"), ("a", "determine each other"), (lambda p: 1 / (p["b"] + 0.1), "no closed boundary")],
)
def test_invalid_targets_are_refused(means_fit, second, message):
    with pytest.raises(mle.InputError, match=message):
        means_fit.contour("a", second)
