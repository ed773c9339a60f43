"""`mle.per_row` on data with arrays of two lengths."""

import numpy as np
import pytest
from jax.scipy.special import logsumexp
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import mlejax as mle
from tests.inputs.line_model import ROW_COUNT, X, Y, assert_input_error, compute_line_loglik


def compute_mixture_loglik(mean, row):
    return logsumexp(norm.logpdf(row["y"], mean + row["nodes"]))


def test_short_array_after_the_columns_is_not_mapped():
    fit = mle.fit(mle.per_row(compute_mixture_loglik), 0.0, {"y": Y, "nodes": np.full(5, 2.0)})
    assert_allclose([fit.params, fit.nobs], [Y.mean() - 2, ROW_COUNT])


@pytest.mark.parametrize(
    "lengths", [{"nodes": 5, "y": 40}, {"nodes": 200, "y": 1000}, {"nodes": 1000, "y": 200}, {"y": 40, "nodes": 60}]
)
def test_ambiguous_rows_raise(lengths):
    data = {name: np.zeros(length) for name, length in lengths.items()}
    assert_input_error("cannot tell.*shared=", mle.per_row(compute_mixture_loglik), 0.0, data)


@pytest.mark.parametrize("node_count", [5, ROW_COUNT, 200])
def test_shared_entry_is_not_mapped(node_count):
    loglik = mle.per_row(compute_mixture_loglik, shared=["nodes"])
    expected = norm.logpdf(Y, 3.0) + np.log(node_count)
    assert_allclose(loglik(1.0, {"nodes": np.full(node_count, 2.0), "y": Y}), expected)


def test_unused_array_does_not_define_the_rows():
    loglik = mle.per_row(lambda mean, row: norm.logpdf(row["y"], mean).sum())
    assert loglik(0.0, {"a": np.zeros(500), "y": Y.reshape(10, 4)}).shape == (10,)


def test_invalid_data_raise():
    assert_input_error("same length", mle.per_row(compute_line_loglik), data={"x": X, "y": Y[1:]})
    assert_input_error("no column 'draws'", mle.per_row(compute_line_loglik, shared=["draws"]))
