"""The features of `benchmarks.features` for prediction, structured parameters, simultaneous fits and many tests."""

import pickle
from functools import cache
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import nn, ops
from jax.scipy.stats import multivariate_normal, norm, poisson

import mlejax as mle
from benchmarks.harness import Feature

FORMULA = "y ~ center(x1) + I(x1**2) + x2 + C(weight)"
SAMPLE_COUNT = 12  # for each gene; there is one gene for every ten rows
TREATED = np.arange(SAMPLE_COUNT) % 2


class Line(NamedTuple):
    intercept: float
    slope: float


def compute_line_loglik(p, d):
    return poisson.logpmf(d["y"], jnp.exp(p.intercept + p.slope * d["x1"]))


def compute_design_mean(p, d):
    return jnp.exp(d["x"] @ p["beta"])


def compute_design_loglik(p, d):
    return poisson.logpmf(d["y"], compute_design_mean(p, d))


def compute_correlation_loglik(correlation, d):
    return multivariate_normal.logpdf(d[["x1", "x2", "x3"]], jnp.zeros(3), 1.36 * correlation)


def compute_autoregression_loglik(coefficients, d):
    return norm.logpdf(d["x1"], d[["x2", "x3", "x4"]] @ coefficients)


def compute_intensity_loglik(p, d):
    return jnp.log(p["total"]) + norm.logpdf(d["x1"], p["mean"])


def compute_simultaneous_loglik(p, tables):
    return jnp.concatenate([compute_line_loglik(p, table) for table in tables])


def compute_choice_probabilities(p, d):
    return nn.softmax(p["price"] * d["price"] + p["time"] * d["time"])


def compute_choice_loglik(p, d):
    return jnp.log(compute_choice_probabilities(p, d)[jnp.arange(len(d["choice"])), d["choice"]])


def compute_gene_loglik(p, d):
    return poisson.logpmf(d["y"], jnp.exp(p["const"] + p["effect"] * d["treated"]))


def build_study_features(data, columns: dict) -> dict[str, Feature]:
    """Return the features by name. `data` holds `columns` in one of the interfaces."""
    row_count = len(columns["y"])
    get_design = cache(lambda: mle.design(FORMULA, data))

    def fit_design(fixed=None):
        design = get_design()
        return mle.fit(compute_design_loglik, {"beta": mle.coefs(design.names, fixed=fixed)}, design.data)

    def fit_nested_pair():
        return fit_design({"x2": 0.0}), fit_design()

    def fit_extended():
        start = {"total": mle.positive(row_count / 2), "mean": 0.0}
        return mle.fit(compute_intensity_loglik, start, data, extra_loglik=compute_extra_loglik)

    def compute_extra_loglik(p, _):
        return -p["total"]

    def compute_firm_loglik(p, d):
        return ops.segment_sum(compute_line_loglik(p, d), d["firm"], row_count // 10)

    @cache
    def split_table():
        parts = slice(row_count // 3), slice(row_count // 3, None)
        return tuple(type(data)({name: columns[name][part] for name in ("x1", "y")}) for part in parts)

    @cache
    def simulate_choices():
        price, time, noise = np.random.default_rng(0).gumbel(size=(3, row_count, 3))
        return {"price": price, "time": time, "choice": (noise - price - time / 2).argmax(axis=1)}

    def fit_choices():
        return mle.fit(compute_choice_loglik, {"price": 0.0, "time": 0.0}, simulate_choices())

    @cache
    def simulate_counts():
        counts = np.random.default_rng(0).poisson(20, (row_count // 10, SAMPLE_COUNT))
        return pd.DataFrame(counts, index=[f"gene{index}" for index in range(len(counts))])

    def fit_genes(effect=0.0):
        start = {"const": 0.0, "effect": effect}
        return mle.fit_many(compute_gene_loglik, start, {"y": simulate_counts()}, shared={"treated": TREATED})

    def compare_pair(pair):
        return mle.compare(dict(enumerate(pair)), terms={"beta[x2]": "Second regressor"}, stars=True).to_frame()

    return {
        "pytree-start": Feature(lambda _: mle.fit(compute_line_loglik, Line(0.0, 0.0), data).se),
        "fixed-entry": Feature(lambda _: fit_design({"x2": 0.0}).se, get_design),
        "correlation": Feature(lambda _: mle.fit(compute_correlation_loglik, mle.correlation(np.eye(3)), data).se),
        "stationary": Feature(lambda _: mle.fit(compute_autoregression_loglik, mle.stationary(np.zeros(3)), data).se),
        "refit-from-start": Feature(
            lambda f: mle.fit(compute_design_loglik, f.start, get_design().data).se, fit_design
        ),
        "design": Feature(lambda _: mle.design(FORMULA, data).data),
        "design-transform": Feature(lambda design: design.transform(data), get_design),
        "predict": Feature(lambda f: f.predict(compute_design_mean, scale="log").confint(), fit_design),
        "delta-named": Feature(
            lambda f: f.delta(lambda p: {"ratio": jnp.exp(p["beta[x2]"])}, scale="log").se, fit_design
        ),
        "margins-formula": Feature(lambda f: f.margins(compute_design_mean, "x1").se, fit_design),
        "margins-elasticity": Feature(lambda f: f.margins(compute_design_mean, "x1", kind="elasticity").se, fit_design),
        "margins-choice": Feature(lambda f: f.margins(compute_choice_probabilities, "price").se, fit_choices),
        "contour": Feature(lambda f: f.contour("beta[Intercept]", "beta[x2]").points, fit_design),
        "compare": Feature(compare_pair, fit_nested_pair),
        "lr-test-unpickled": Feature(
            lambda pair: mle.lr_test(*pair).p_value, lambda: pickle.loads(pickle.dumps(fit_nested_pair()))
        ),
        "extra-loglik": Feature(lambda _: fit_extended().se),
        "simultaneous": Feature(lambda d: mle.fit(compute_simultaneous_loglik, Line(0.0, 0.0), d).se, split_table),
        "cluster-long": Feature(
            lambda _: mle.fit(compute_firm_loglik, Line(0.0, 0.0), data, cov=mle.Cluster("county")).se
        ),
        "genes-fit": Feature(lambda _: fit_genes().se, simulate_counts),
        "genes-wald-test": Feature(lambda fits: fits.wald_test({"effect": 0}).p_value, fit_genes),
        "genes-lr-test": Feature(
            lambda pair: mle.lr_test(*pair).p_value, lambda: (fit_genes(mle.fixed(0)), fit_genes())
        ),
        "genes-confint": Feature(lambda fits: fits.confint(), fit_genes),
        "genes-delta": Feature(lambda fits: fits.delta(lambda p: jnp.exp(p["effect"])).se, fit_genes),
        "genes-slice": Feature(lambda fits: fits[::2].se, fit_genes),
    }
