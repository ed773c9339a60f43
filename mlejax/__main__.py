"""`python -m mlejax`: a zero-inflated Poisson model of visits to a doctor, written from scratch."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.stats import poisson

import mlejax as mle

PREDICTORS = ["lncoins", "idp", "lpi", "fmde", "physlm", "disea", "hlthg", "hlthf", "hlthp"]


def compute_zero_inflated_loglik(p: dict[str, Array], d: dict[str, Array]) -> Array:
    """Return each person's log-likelihood: a fraction `never` makes no visits, and the other counts are Poisson."""
    poisson_loglik = jnp.log1p(-p["never"]) + poisson.logpmf(d["visits"], jnp.exp(d["x"] @ p["beta"]))
    return jnp.where(d["visits"] == 0, jnp.logaddexp(jnp.log(p["never"]), poisson_loglik), poisson_loglik)


def run_example() -> None:
    """Fit the model and print its summary."""
    rand = mle.datasets.rand_health()
    x = np.column_stack([np.ones(len(rand["mdvis"])), *(rand[name] for name in PREDICTORS)])
    start = {"beta": mle.coefs(["const", *PREDICTORS]), "never": mle.interval(0.5, 0, 1)}
    fit = mle.fit(compute_zero_inflated_loglik, start, {"x": x, "visits": rand["mdvis"]}, cov="sandwich")
    print("A zero-inflated Poisson model of visits to a doctor, in the RAND Health Insurance Experiment\n")
    print(fit.summary())


if __name__ == "__main__":
    run_example()
