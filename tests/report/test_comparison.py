"""`mle.compare`."""

import numpy as np
import pytest
import statsmodels.api as sm
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from scipy import stats

import mlejax as mle
from tests.report.helpers import COUNTS, ROW_COUNT, START, X, Y, compute_normal_loglik, get_cells, get_text


def test_comparison_matches_closed_form_criteria(fit):
    known = mle.fit(lambda p, y: norm.logpdf(y, p["mu"], 2), {"mu": 0.0}, Y)
    table = mle.compare({"known": known, "free": fit})
    logliks = np.array([stats.norm.logpdf(Y, Y.mean(), sigma).sum() for sigma in (2, Y.std())])
    assert_allclose(np.array(get_cells(table, "AIC"), float), [2, 4] - 2 * logliks, atol=0.006)
    assert_allclose(
        np.array(get_cells(table, "BIC"), float), np.log(ROW_COUNT) * np.array([1, 2]) - 2 * logliks, atol=0.006
    )
    assert len(get_cells(table, "sigma")) == 1
    assert f"({2 / ROW_COUNT**0.5:.3f})" in str(table)
    assert "cannot be compared" not in get_text(table)
    assert "cannot be compared" in get_text(mle.compare([fit, mle.fit(compute_normal_loglik, START, Y[:50])]))


def test_compare_takes_only_fits(fit):
    for invalid_fits in ([], fit, [fit, 3], {"a": None}):
        with pytest.raises(mle.InputError, match="list of fits"):
            mle.compare(invalid_fits)


def test_terms_select_order_and_rename_rows(fit, poisson_fit):
    def get_labels(terms):
        return [row[0] for row in mle.compare([fit, poisson_fit], terms=terms).sections[0] if row[0]]

    assert get_labels(["sigma", "b"]) == ["sigma", "b[0]", "b[1]"]
    assert get_labels("mu") == ["mu"]
    assert get_labels({"b[1]": "Slope", "b": "Beta"}) == ["Slope", "Beta[0]"]
    table = mle.compare([fit, poisson_fit], terms={"mu": "Constant", "b[0]": "Constant"})
    assert_allclose(np.array(get_cells(table, "Constant"), float), [Y.mean(), poisson_fit.params["b"][0]], atol=1e-3)


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"terms": ["sigam"]}, "'sigam'.*sigma"),
        ({"terms": {"mu": "a", "sigma": "a"}}, "'a' to two entries"),
        ({"terms": 3}, "terms must be"),
        ({"stars": [0.05]}, "stars must be"),
    ],
)
def test_invalid_options_are_named(fit, options, pattern):
    with pytest.raises(mle.InputError, match=pattern):
        mle.compare([fit], **options)


def test_stars_follow_the_p_values():
    z_values = stats.norm.isf(np.array([0.11, 0.09, 0.051, 0.049, 0.011, 0.009]) / 2)
    fits = mle.fit_many(compute_normal_loglik, START, Y - Y.mean() - z_values[:, None] * Y.std() / ROW_COUNT**0.5)
    table = mle.compare(fits, stars=True)
    assert [cell.count("*") for cell in get_cells(table, "mu")] == [0, 1, 1, 2, 2, 3]
    assert "*" not in "".join(get_cells(table, "sigma")) + str(mle.compare(fits))
    assert "{}^{***}$" in table.to_latex()


def test_frame_has_the_unrounded_numbers(fit, poisson_fit):
    frame = mle.compare({"normal": fit, "Poisson": poisson_fit}, terms={"mu": "Mean", "b[1]": "Slope"}).to_frame()
    expected = sm.Poisson(COUNTS, X).fit(disp=False)
    assert frame[["model", "term"]].to_numpy().tolist() == [["normal", "Mean"], ["Poisson", "Slope"]]
    assert_allclose(frame["estimate"], [Y.mean(), expected.params[1]], rtol=1e-6)
    assert_allclose(frame["std_error"], [Y.std() / ROW_COUNT**0.5, expected.bse[1]], rtol=1e-4)
    assert_allclose(frame.loc[1, ["nobs", "aic"]].astype(float), [ROW_COUNT, expected.aic])
