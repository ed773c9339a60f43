"""Results as pandas tables."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import mlejax as mle
from tests.report.helpers import COUNTS, START, X, Y, compute_normal_loglik


def test_frame_matches_statsmodels(poisson_fit):
    expected, frame = sm.Poisson(COUNTS, X).fit(disp=False), poisson_fit.to_frame(0.8)
    assert list(frame) == ["term", "estimate", "std_error", "statistic", "p_value", "conf_low", "conf_high"]
    assert list(frame["term"]) == ["b[0]", "b[1]"]
    columns = [expected.params, expected.bse, expected.tvalues, expected.pvalues, *expected.conf_int(0.2).T]
    assert_allclose(frame.iloc[:, 1:].T, columns, rtol=1e-2)


def test_batch_frame_has_a_row_for_each_member_and_entry():
    y = np.r_[Y[:80], np.ones(40)]
    data = {"y": y, "g": np.repeat(["a", "b", "b"], 40), "h": np.repeat([1, 1, 2], 40)}
    with pytest.warns(mle.FitWarning):
        frame = mle.fit_many(lambda p, d: compute_normal_loglik(p, d["y"]), START, data, by=["g", "h"]).to_frame()
    assert list(frame["label"][::2]) == [("a", 1), ("b", 1), ("b", 2)]
    assert list(frame["term"]) == ["mu", "sigma"] * 3
    assert list(frame["status"]) == ["converged"] * 4 + ["diverged"] * 2
    expected = [f(part) for part in (y[:40], y[40:80]) for f in (np.mean, np.std)]
    assert_allclose(frame["estimate"], [*expected, np.nan, np.nan], atol=1e-3)
