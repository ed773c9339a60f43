"""Selection of members, and Wald inference on all members at once."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import mlejax as mle

ROW_COUNT = 20
X = np.random.default_rng(0).normal(size=ROW_COUNT)
DESIGN = np.column_stack([np.ones(ROW_COUNT), X])
Y = np.random.default_rng(1).normal(size=(8, ROW_COUNT)) + X
Y[2, 5] = np.nan
LABELS = [f"gene{index}" for index in range(8)]
BETA = Y @ np.linalg.pinv(DESIGN).T
RESIDUALS = Y - BETA @ DESIGN.T


def compute_loglik(p, d):
    return norm.logpdf(d["y"], p["beta"][0] + p["beta"][1] * d["x"], p["sd"])


@pytest.fixture(scope="module")
def fits():
    """Member 2 is invalid. Each member's `shift` is fixed at its first outcome."""

    def make_start(d):
        return {"beta": np.zeros(2), "sd": mle.positive(1.0), "shift": mle.fixed(d["y"][0])}

    with pytest.warns(mle.FitWarning, match="1 of 8"):
        return mle.fit_many(compute_loglik, make_start, {"y": pd.DataFrame(Y, LABELS)}, shared={"x": X}, cov="sandwich")


@pytest.fixture(scope="module")
def sandwich():
    influence = RESIDUALS[:, None] * np.linalg.pinv(DESIGN)
    return influence @ influence.mT


@pytest.mark.parametrize("restriction", [{"beta": [0, 1]}, lambda p: [p["beta"].sum() - 1, 1e9 * p["beta[0]"]]])
def test_wald_test_has_a_member_axis(fits, sandwich, restriction):
    differences = BETA - [0, 1]
    expected = np.vecdot(differences, np.linalg.solve(sandwich, differences[..., None])[..., 0])
    frame = fits.wald_test(restriction).to_frame()
    assert list(frame["label"]) == LABELS
    assert_allclose(frame[["statistic", "p_value"]].T, [expected, stats.chi2.sf(expected, 2)], rtol=1e-5)


def test_intervals_and_delta_have_a_member_axis(fits, sandwich):
    margins = stats.norm.ppf(0.95) * np.sqrt(sandwich[:, 1, 1]) * [[-1], [1]]
    assert_allclose(fits.confint(0.9)["beta[1]"], BETA[:, 1] + margins, rtol=1e-5)
    result = fits.delta(lambda p: {"ratio": jnp.exp(p["beta"][1] + p["shift"])}, scale="log")
    assert_allclose([end["ratio"] for end in result.confint(0.9)], np.exp(BETA[:, 1] + Y[:, 0] + margins), rtol=1e-5)
    assert result.cov.shape == (8, 1, 1)
    assert list(result.to_frame()["label"]) == LABELS


def test_restriction_that_is_redundant_in_every_member_is_refused(fits):
    with pytest.raises(mle.InputError, match="'shift' is redundant"):
        fits.wald_test({"shift": 0})


@pytest.mark.parametrize("index", [slice(None, None, -2), [5, 2, 2, -1], np.arange(8) > 1, slice(0)])
def test_selection_keeps_each_member_complete(fits, index):
    selection, members = fits[index], np.arange(8)[index]
    assert_array_equal(selection.labels, np.array(LABELS)[index])
    assert_allclose(selection.params["beta"], BETA[index], atol=1e-7)
    assert len(selection.wald_test({"beta[1]": 0}).p_value) == len(members)
    for fit, member in zip(selection, members, strict=True):
        if member == 2:
            assert "row 5" in fit.message
        else:
            assert_allclose(fit.scores[:, 0], RESIDUALS[member] / RESIDUALS[member].var(), atol=1e-6)


@pytest.mark.parametrize(
    ("index", "message"),
    [("gene1", r"fits\.get"), ([True, False], "2 entries"), (pd.Series(True, LABELS[::-1]), "reindex")],
)
def test_invalid_selection_is_refused(fits, index, message):
    with pytest.raises(mle.InputError, match=message):
        fits[index]
