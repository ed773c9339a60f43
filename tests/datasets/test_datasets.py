import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal

import mlejax as mle
from mlejax.__main__ import PREDICTORS, run_example


@pytest.mark.parametrize(
    ("load_dataset", "reference"),
    [(mle.datasets.rand_health, sm.datasets.randhie), (mle.datasets.strikes, sm.datasets.strikes)],
)
def test_data_match_statsmodels(load_dataset, reference):
    data, frame = load_dataset(), reference.load_pandas().data
    assert list(data) == list(frame)
    for name, column in data.items():
        assert type(column) is np.ndarray
        assert_allclose(column, frame[name], rtol=1e-14)


def test_counts_are_integers():
    assert mle.datasets.rand_health()["mdvis"].dtype == np.int64
    assert mle.datasets.strikes()["iprod"].dtype == np.float64


def test_each_call_returns_new_arrays():
    mle.datasets.strikes()["duration"][:] = 0
    assert_array_equal(mle.datasets.strikes()["duration"], sm.datasets.strikes.load_pandas().endog)


def test_example_prints_the_estimates_of_statsmodels(capsys):
    frame = sm.datasets.randhie.load_pandas().data
    model = sm.ZeroInflatedPoisson(frame["mdvis"], sm.add_constant(frame[PREDICTORS]))
    expected = model.fit(method="bfgs", gtol=1e-6, maxiter=500, disp=False)
    run_example()
    text = capsys.readouterr().out
    printed = [float(line.split()[1]) for line in text.splitlines() if line.startswith("beta[")]
    assert text.isascii()
    assert_allclose(printed, expected.params.iloc[1:], atol=1e-4)
    assert f"Log-likelihood {expected.llf:.2f}" in text
