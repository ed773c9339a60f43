"""The data, likelihoods and table readers that the report tests share."""

import re

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

import mlejax as mle

RNG = np.random.default_rng(0)
ROW_COUNT = 120
X = np.column_stack([np.ones(ROW_COUNT), RNG.normal(size=ROW_COUNT)])
COUNTS = RNG.negative_binomial(1, 1 / (1 + np.exp(X @ [1.5, 0.3])))
Y = RNG.normal(1, 2, ROW_COUNT)
START = {"mu": 0.0, "sigma": mle.positive(1.0)}
SPECIAL_NAMES = ["<b>x</b>", "50% & up_to", r"$\nosuch$ {#~^}", "a\nb"]


def compute_normal_loglik(p, y):
    return norm.logpdf(y, p["mu"], p["sigma"])


def compute_poisson_loglik(p, d):
    return jax.scipy.stats.poisson.logpmf(d["y"], jnp.exp(d["x"] @ p["b"]))


def get_cells(table, name):
    (line,) = [line for line in str(table).splitlines() if line.startswith(f"{name}  ")]
    return re.split(r"  +", line)[1:]


def get_text(table):
    return " ".join(str(table).split())
