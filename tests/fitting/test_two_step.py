"""`mle.estimated` against the sandwich of stacked estimating equations, with a Jacobian from SciPy."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

import mlejax as mle

ROW_COUNT, CLUSTER_COUNT = 600, 50


def compute_first_loglik(slope, d):
    return -((d["x"] - slope * d["z"]) ** 2) / 2


def compute_second_loglik(p, d):
    return -((d["y"] - p["effect"] * p["first"] * d["z"]) ** 2) / 2


def compute_third_loglik(p, d):
    return -((d["y"] - p["second"]["effect"] * d["x"] - p["first"] * p["level"]) ** 2) / 2


def compute_stacked_scores(estimates, table):
    (slope, effect, level), (x, y, z) = estimates, table[["x", "y", "z"]].to_numpy().T
    return np.column_stack([(x - slope * z) * z, (y - effect * slope * z) * z, y - effect * x - slope * level])


def compute_stacked_se(estimates, table, weights=1.0, sum_rows=lambda rows: rows):
    def sum_scores(estimates):
        return (weights * compute_stacked_scores(estimates, table)).sum(0)

    inverse = np.linalg.inv(optimize.approx_fprime(estimates, sum_scores, 1e-7))
    return np.linalg.norm(sum_rows(weights * compute_stacked_scores(estimates, table)) @ inverse.T, axis=0)


def simulate_table(seed=0):
    z, error, noise = np.random.default_rng(seed).normal(size=(3, ROW_COUNT))
    x = 0.8 * z + error
    return pd.DataFrame({"x": x, "y": 1 + 2 * x + error + noise, "z": z})


def fit_first(table, **options):
    return mle.fit(compute_first_loglik, 0.0, table, **options)


def fit_second(first, table, **options):
    return mle.fit(compute_second_loglik, {"first": mle.estimated(first), "effect": 0.0}, table, **options)


def fit_stages(table, weights=(None,) * 3, cov=None):
    first = fit_first(table, prob_weights=weights[0])
    second = fit_second(first, table, prob_weights=weights[1], cov=cov)
    start = {"second": mle.estimated(second), "level": 0.0, "first": mle.estimated(first)}
    third = mle.fit(compute_third_loglik, start, table, prob_weights=weights[2], cov=cov)
    assert second.names == ["effect"] and list(third.params) == ["level"]
    return [first.params, second.params["effect"], third.params["level"]], [second.se["effect"], third.se["level"]]


@pytest.mark.parametrize("seed", range(3))
def test_three_stages_have_the_stacked_sandwich(seed):
    table = simulate_table(seed)
    estimates, errors = fit_stages(table)
    assert_allclose(compute_stacked_scores(estimates, table).sum(0), 0, atol=1e-8)
    assert_allclose(errors, compute_stacked_se(estimates, table)[1:], rtol=1e-5)


def test_clusters_and_each_stages_weights_apply_to_the_stack():
    table, weights = simulate_table(), np.random.default_rng(1).uniform(1, 9, (3, ROW_COUNT))
    estimates, errors = fit_stages(table, weights, mle.Cluster(np.arange(ROW_COUNT) % CLUSTER_COUNT))
    expected = compute_stacked_se(estimates, table, weights.T, lambda rows: rows.reshape(-1, CLUSTER_COUNT, 3).sum(0))
    assert_allclose(errors, expected[1:] * np.sqrt(CLUSTER_COUNT / (CLUSTER_COUNT - 1)), rtol=1e-5)


def test_gmm_is_a_first_or_a_last_stage():
    table = simulate_table()
    first = mle.fit_gmm(lambda slope, d: ((d["x"] - slope * d["z"]) * d["z"])[:, None], 0.0, table)
    start = {"first": mle.estimated(first), "effect": 0.0}
    second = mle.fit_gmm(lambda p, d: ((d["y"] - p["effect"] * p["first"] * d["z"]) * d["z"])[:, None], start, table)
    expected = compute_stacked_se([first.params, second.params["effect"], 1.0], table)[1]
    assert_allclose([second.se["effect"], fit_second(first, table).se["effect"]], expected, rtol=1e-5)


def test_bootstrap_repeats_the_first_stage():
    table = simulate_table()
    table["y"] = 3 * table["x"]  # so the two stages' errors cancel, but only if both are repeated
    assert_allclose(fit_second(fit_first(table), table).bootstrap(5).params["effect"], 3)


def test_jumps_in_the_first_stage_are_nonsmooth():
    def compute_loglik(p, d):
        return -(((d["x"] > p["mean"]) - p["fraction"]) ** 2) / 2

    table = simulate_table()
    first = mle.fit(lambda mean, d: -((d["x"] - mean) ** 2) / 2, 0.0, table, cov="sandwich")
    with pytest.warns(mle.FitWarning, match="bootstrap"):
        fit = mle.fit(compute_loglik, {"mean": mle.estimated(first), "fraction": 0.0}, table)
    assert fit.status == "nonsmooth"
    assert_allclose(fit.params["fraction"], np.mean(table["x"] > table["x"].mean()))


def test_functions_of_both_stages_include_their_covariance():
    table = simulate_table()
    fit = fit_second(fit_first(table), table)
    reduced_form = mle.fit(compute_first_loglik, 0.0, table.assign(x=table["y"]), cov="sandwich")
    product = fit.delta(lambda p: p["effect"] * p["first"])
    slope = fit.margins(lambda p, d: p["effect"] * p["first"] * d["z"], "z")
    for actual in product, slope:
        assert_allclose([actual.estimate, actual.se], [reduced_form.params, reduced_form.se])
    assert_allclose(mle.fit(compute_second_loglik, fit.start, table).se["effect"], fit.se["effect"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: table[1:], "it has 600 and this one has 599"),
        (lambda table: table[::-1].reset_index(drop=True), "columns 'x' differ"),
        (lambda table: simulate_table(1), "columns 'x' differ"),
        (lambda table: table.assign(y=table["y"].mask(table.index == 7)), "only one of them drops row 7"),
    ],
)
def test_first_fit_on_other_rows_is_refused(change, message):
    table = simulate_table()
    with pytest.raises(mle.InputError, match=message):
        fit_second(fit_first(table), change(table), missing="drop")


def test_stages_may_use_one_name_for_different_variables():
    table = simulate_table()
    expected = fit_second(fit_first(table), table)
    assert_allclose(fit_second(fit_first(table), table.assign(x=-table["y"])).se["effect"], expected.se["effect"])


def test_result_omits_what_ignores_the_first_stage_and_loads_unchanged(tmp_path):
    table = simulate_table()
    fit = fit_second(first := fit_first(table), table)
    assert fit.cov_type == "sandwich" and np.isnan([fit.aic, fit.bic]).all()
    for call in lambda: fit.with_cov("observed"), lambda: fit.profile("effect"), lambda: mle.lr_test(fit, fit):
        with pytest.raises(mle.InputError, match="first stage"):
            call()
    fit.save(tmp_path / "fit")
    loaded = mle.load(tmp_path / "fit")
    assert str(loaded.summary()) == str(fit.summary()) and "classical" not in str(fit.summary())
    with pytest.raises(mle.InputError, match="loaded"):
        mle.estimated(loaded)
    with pytest.raises(mle.InputError, match="estimated leaf"):
        mle.solve(compute_second_loglik, {"first": mle.estimated(first), "effect": jnp.zeros(())}, table)
