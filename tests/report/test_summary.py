"""Summaries of a fit and of a study."""

import re

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats

import mlejax as mle
from tests.report.helpers import (
    COUNTS,
    ROW_COUNT,
    START,
    X,
    Y,
    compute_normal_loglik,
    compute_poisson_loglik,
    get_cells,
    get_text,
)


def test_summary_matches_statsmodels_for_each_covariance(poisson_fit):
    groups, model = np.arange(ROW_COUNT) % 60, sm.Poisson(COUNTS, X)
    classical, sandwich = model.fit(disp=False), model.fit(disp=False, cov_type="HC0")
    clustered = model.fit(disp=False, cov_type="cluster", cov_kwds={"groups": groups, "use_correction": False})
    error, estimate = clustered.bse[0] * (60 / 59) ** 0.5, classical.params[0]
    summary = poisson_fit.with_cov(mle.Cluster(groups)).summary(0.9)
    *cells, p, low, high = get_cells(summary, "b[0]")
    expected = [estimate, classical.bse[0], sandwich.bse[0], error, estimate / error]
    assert_allclose(np.array(cells, float), expected, rtol=5e-3)
    assert_allclose([float(low), float(high)], stats.norm.interval(0.9, estimate, error), rtol=1e-3)
    assert p == "<0.001"
    for phrase in ["use the cluster errors", "G/(G-1)", "90% low", "disagree", f"AIC {classical.aic:.2f}", "converged"]:
        assert phrase in get_text(summary)
    assert repr(summary) == str(summary)


@pytest.mark.parametrize("unit", [1e-12, 1e-5, 1e6, 1e12])
def test_numbers_are_readable_in_any_units(unit):
    fit = mle.fit(compute_normal_loglik, {"mu": 0.0, "sigma": mle.positive(unit)}, Y * unit)
    cells = get_cells(fit.summary(), "mu")
    assert_allclose(np.array(cells[:2], float) / unit, [Y.mean(), Y.std() / ROW_COUNT**0.5], rtol=5e-3)
    assert max(map(len, cells)) <= 11


def test_estimate_precision_follows_its_standard_error():
    fit = mle.fit(compute_normal_loglik, {"mu": 1e7, "sigma": mle.positive(1.0)}, Y + 1e7)
    assert_allclose(float(get_cells(fit.summary(), "mu")[0]) - 1e7, Y.mean(), atol=1e-3)


def test_zero_is_not_tested_outside_the_open_range(fit):
    assert len(get_cells(fit.summary(), "sigma")) == len(get_cells(fit.summary(), "mu")) - 2


def test_fixed_and_boundary_entries_have_remarks():
    with pytest.warns(mle.FitWarning):
        fit = mle.fit(compute_normal_loglik, {"mu": mle.bounded(4.0, 3, 5), "sigma": mle.fixed(2.5)}, Y)
    assert get_cells(fit.summary(), "mu") == ["3", "on edge", "on edge"]
    assert get_cells(fit.summary(), "sigma") == ["2.5", "fixed", "fixed"]
    assert "Status: boundary" in fit.to_latex()
    assert fit.to_frame()[["statistic", "p_value"]].isna().all(axis=None)


def test_weights_and_dropped_rows_are_reported():
    y = np.where(np.arange(ROW_COUNT) < 3, np.nan, Y)
    text = get_text(
        mle.fit(compute_normal_loglik, START, y, missing="drop", freq_weights=np.full(ROW_COUNT, 10)).summary()
    )
    assert all(phrase in text for phrase in ["3 rows", "Frequency weights", "Observations 1,170"])
    text = get_text(mle.fit(compute_normal_loglik, START, Y, prob_weights=np.full(ROW_COUNT, 10)).summary())
    assert "Sampling weights" in text
    assert "classical se" not in text


def test_scalar_loglik_has_no_sandwich_column():
    assert "sandwich se" not in str(mle.fit(lambda p, y: compute_normal_loglik(p, y).sum(), START, Y).summary())


def test_failed_fit_is_marked_in_every_report(fit):
    failed = mle.fit(compute_normal_loglik, START | {"unused": 0.0}, Y, errors="return")
    assert "not estimates" in get_text(failed.summary())
    assert get_cells(mle.compare([fit, failed]), "AIC")[1] == "n/a"
    assert r"not\_identified" in failed.to_latex()
    assert "not_identified" in failed.plot().get_title()


def test_study_summary_matches_sampling_theory(study):
    truth, bias, bias_se, sd, _, coverage = map(float, get_cells(study.summary(), "mu"))
    assert truth == 1
    assert abs(bias) < 4 * bias_se
    assert_allclose([sd, bias_se], [2 / 10**0.5, 2 / 20_000**0.5], rtol=0.06)
    assert_allclose(coverage, 1 - 2 * stats.t.sf(1.96 * 0.9**0.5, 9), atol=0.025)
    assert "2,000 converged" in get_text(study.summary())


def test_summary_names_the_intervals_on_a_log_or_logit_scale(fit, poisson_fit):
    assert "Intervals for sigma are formed on the log scale" in get_text(fit.summary())
    assert "log scale" in fit.to_latex()
    assert "Intervals for" not in get_text(poisson_fit.summary())
    leaf = mle.interval([1.0, 0.0], [0, -1], [np.inf, 1])
    text = get_text(mle.fit(compute_poisson_loglik, {"b": leaf}, {"x": X, "y": COUNTS}).summary())
    assert "b[0] are formed on the log scale" in text
    assert "b[1] are formed on the logit scale" in text


def test_advice_to_prefer_robust_errors_states_its_limits(fit, poisson_fit):
    assert re.search("prefer robust errors.*does not apply.*not independent", get_text(poisson_fit.summary()))
    assert "does not apply" not in get_text(fit.summary())
