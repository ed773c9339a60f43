"""A mean over rows and an accidental (n, n) broadcast are errors, and similar deliberate programs are not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy.special import logsumexp
from jax.scipy.stats import norm

import mlejax as mle
from tests.tracing.helpers import trace

N = 50
X, Y = np.random.default_rng(0).uniform(size=(2, N))
DATA = {"x": X, "y": Y, "column": Y[:, None], "matrix": np.c_[X, X**2], "n": N}
START = np.ones(2)


def compute_terms(p, d):
    return norm.logpdf(d["y"], p[0], p[1])


def compute_squares(p, d):
    return (d["y"] - p[0]) ** 2


MEANS = {
    "terms over len": lambda p, d: compute_terms(p, d) / len(d["y"]),
    "sum of terms over len": lambda p, d: (compute_terms(p, d) / len(d["y"])).sum(),
    "terms over a constant": lambda p, d: compute_terms(p, d) / N,
    "terms over an entry": lambda p, d: compute_terms(p, d) / d["n"],
    "squares over 2n": lambda p, d: -compute_squares(p, d) / (2 * d["y"].size),
    "sum over n - 1": lambda p, d: compute_terms(p, d).sum() / (len(d["y"]) - 1),
    "uniform weights": lambda p, d: jnp.ones(N) / N @ compute_terms(p, d),
    "uniform NumPy weights": lambda p, d: np.full(N, 1 / N) * compute_terms(p, d),
    "normalised weights": lambda p, d: d["x"] / d["x"].sum() * compute_terms(p, d),
    "masked": lambda p, d: jnp.where(d["x"] > 0.5, compute_terms(p, d), 0) / (d["x"] > 0.5).sum(),
    "mean with where": lambda p, d: compute_terms(p, d).mean(where=d["x"] > 0.5),
    "vmap": lambda p, d: jax.vmap(lambda y: norm.logpdf(y, p[0]))(d["y"]).mean(),
    "scan": lambda p, d: lax.scan(lambda total, y: (total + norm.logpdf(y, p[0]), None), 0.0, d["y"])[0] / N,
    "cumulative sum": lambda p, d: compute_terms(p, d).cumsum()[-1] / N,
    "logit": lambda p, d: (d["y"] * (eta := d["matrix"] @ p) - jnp.logaddexp(0, eta)) / len(eta),
}
TOTALS = {
    "variance that equals n": lambda p, d: -compute_squares(p, d) / N,
    "variance that equals 2n": lambda p, d: (-0.5 * compute_squares(p, d) / N).sum(),
    "sample variance": lambda p, d: -compute_squares(p, d) / d["y"].var(),
    "penalty over n": lambda p, d: compute_terms(p, d) - (p**2).sum() / len(d["y"]),
    "weights of mean 1": lambda p, d: d["x"] / d["x"].mean() * compute_terms(p, d),
    "weights that sum to n": lambda p, d: d["x"] / d["x"].sum() * len(d["x"]) * compute_terms(p, d),
    "n times an average": lambda p, d: N * jnp.average(compute_terms(p, d), weights=d["x"]),
    "n times terms over n": lambda p, d: N * (compute_terms(p, d) / N).sum(),
    "mean over n draws": lambda p, d: norm.logpdf(d["y"][:, None], p[0] + np.linspace(0, 1, N)).mean(1),
    "concentrated": lambda p, d: -N / 2 * jnp.log(compute_squares(p, d).mean()),
}


@pytest.mark.parametrize("loglik", MEANS.values(), ids=MEANS)
def test_mean_over_rows_is_an_error(loglik):
    with pytest.raises(mle.InputError, match="mean over rows"):
        trace(loglik, START, DATA)


@pytest.mark.parametrize("loglik", TOTALS.values(), ids=TOTALS)
def test_total_is_accepted(loglik):
    assert trace(loglik, START, DATA).n in (1, N)


ACCIDENTAL_PAIRS = {
    "selected column": lambda p, d: norm.logpdf(d[["y"]], p[0] * d["x"]),
    "stored column": lambda p, d: norm.logpdf(d["column"], p[0] * d["x"]),
    "product": lambda p, d: norm.logpdf(d["y"], d["matrix"] @ p[:, None]),
    "product with a new axis": lambda p, d: norm.logpdf(d["y"], jnp.tanh(d["x"][:, None] * p) @ p[:, None]),
    "slice": lambda p, d: norm.logpdf(d["y"], p[0] * d["matrix"][:, :1]),
    "kept axis": lambda p, d: norm.logpdf(d["y"], (d["matrix"] * p).sum(1, keepdims=True)),
    "gather": lambda p, d: d["y"] * p[:, None][(d["x"] > 0.5).astype(int)],
    "where": lambda p, d: jnp.where(d["column"] > 0.5, p[0] * d["x"], 0),
    "library function": lambda p, d: jnp.logaddexp(d["column"], p[0] * d["x"]),
    "vmap": lambda p, d: d["y"] - jax.vmap(lambda row: p[None] @ row)(d["matrix"]),
}
DELIBERATE_PAIRS = {
    "risk sets": lambda p, d: jnp.where(d["y"][:, None] >= d["y"], p[0] * d["x"], 0),
    "reshape": lambda p, d: (d["y"].reshape(-1, 1) >= d["y"]) * jnp.exp(p[0] * d["x"]),
    "explicit row": lambda p, d: (d["column"] >= d["x"][None, :]) * p[0],
    "same column": lambda p, d: (d["column"] >= d["column"].ravel()) * jnp.exp(p[0] * d["x"]),
    "kernel density": lambda p, d: norm.logpdf(d["y"][:, None], d["x"], p[1]),
    "distances": lambda p, d: ((z := d["matrix"] / p) ** 2).sum(1, keepdims=True) + (z**2).sum(1) - 2 * z @ z.T,
    "normalised kernel": lambda p, d: (k := jnp.outer(d["x"], p[0] * d["x"])) / k.sum(1, keepdims=True) * d["y"],
    "log-normalised kernel": lambda p, d: logsumexp(d["x"][:, None] * p, 1, keepdims=True) - jnp.outer(d["x"], d["y"]),
    "vmap": lambda p, d: jax.vmap(lambda t: (d["y"] >= t) * p[0] * d["x"])(d["y"]),
    "nodes": lambda p, d: d["column"] * p[0] + jnp.linspace(0, 1, N),
}


@pytest.mark.parametrize("f", ACCIDENTAL_PAIRS.values(), ids=ACCIDENTAL_PAIRS)
def test_accidental_broadcast_is_an_error(f):
    with pytest.raises(mle.InputError, match=r"\(50, 50\).*broadcasting"):
        trace(lambda p, d: f(p, d).sum(1), START, DATA)


@pytest.mark.parametrize("f", DELIBERATE_PAIRS.values(), ids=DELIBERATE_PAIRS)
def test_deliberate_pairs_are_accepted(f):
    assert trace(lambda p, d: f(p, d).sum(1), START, DATA).n == N
