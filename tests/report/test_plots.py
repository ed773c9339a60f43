"""Plots show the numbers that they claim to."""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import mlejax as mle
from tests.report.helpers import ROW_COUNT, SPECIAL_NAMES, Y


def test_names_are_escaped_in_plots(special_name_fit):
    name = f"b[{SPECIAL_NAMES[2]}]"
    for ax in (
        special_name_fit.plot(),
        special_name_fit.plot("loglik", name),
        special_name_fit.plot("loglik", ["[c", name]),
    ):
        ax.figure.canvas.draw()  # as mathematics, the name would not parse


def test_coefficient_plot_shows_the_wald_interval(fit):
    _, ax = plt.subplots()
    assert fit.plot(names="mu", level=0.5, ax=ax) is ax
    (segment,) = ax.collections[0].get_segments()
    assert_allclose(segment[:, 0], stats.norm.interval(0.5, Y.mean(), Y.std() / ROW_COUNT**0.5), rtol=1e-4)


def test_loglik_plot_matches_scipy(fit):
    sigma, loglik = fit.plot("loglik", "sigma").lines[0].get_data()
    assert_allclose(loglik, stats.norm.logpdf(Y[:, None], Y.mean(), sigma).sum(0), rtol=1e-7)


def test_loglik_plot_keeps_the_sum_of_a_simplex():
    fit = mle.fit(lambda p, k: jnp.log(p)[k], mle.simplex([0.5, 0.5]), np.repeat([0, 1], [2, 8]))
    probability, loglik = fit.plot("loglik", "theta[0]").lines[0].get_data()
    inside = probability > 0
    assert_allclose(loglik[inside], 2 * np.log(probability[inside]) + 8 * np.log1p(-probability[inside]))
    assert np.isnan(loglik[~inside]).all()
    with pytest.raises(mle.InputError, match="free to move"):
        fit.plot("loglik")


def test_contour_plot_matches_scipy(fit):
    contours = fit.plot("loglik").collections[0]
    path = contours.get_paths()[1]
    mu, sigma = path.vertices[path.codes != path.CLOSEPOLY].T
    decrease = stats.norm.logpdf(Y, Y.mean(), Y.std()).sum() - stats.norm.logpdf(Y[:, None], mu, sigma).sum(0)
    assert_allclose(decrease, contours.levels[1], atol=0.02)


def test_convergence_plot_begins_at_the_start(fit):
    increase = stats.norm.logpdf(Y, Y.mean(), Y.std()).sum() - stats.norm.logpdf(Y).sum()
    assert_allclose(fit.plot("convergence").lines[1].get_ydata()[0], increase)


def test_profile_plot_shows_the_cutoff(fit):
    cutoff = stats.norm.logpdf(Y, Y.mean(), Y.std()).sum() - stats.chi2.ppf(0.9, 1) / 2
    assert_allclose(fit.profile("mu", 0.9).plot().lines[1].get_ydata(), cutoff)


def test_invalid_plot_requests_are_rejected(fit, special_name_fit):
    for draw in (lambda: fit.plot("pie"), lambda: fit.plot(names="nu"), lambda: special_name_fit.plot("loglik")):
        with pytest.raises(mle.InputError):
            draw()


def test_study_plot_shows_the_normal_limit(study):
    axes = study.plot().axes
    assert [ax.get_xlabel() for ax in axes] == ["mu", "sigma"]
    grid, density = axes[1].lines[0].get_data()
    assert_allclose([grid[density.argmax()], np.trapezoid(density, grid)], [2, 1], atol=1e-3)
