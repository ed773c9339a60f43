"""Maximum likelihood on JAX: write a log-likelihood, get estimates and standard errors."""

__lazy_modules__ = [
    "mlejax.api.estimators",
    "mlejax.api.family",
    "mlejax.api.fit_many",
    "mlejax.api.functions",
    "mlejax.api.likelihood",
    "mlejax.api.monte_carlo",
    "mlejax.api.solve",
    "mlejax.datasets",
    "mlejax.densities",
    "mlejax.inference.results",
    "mlejax.inputs.formula",
    "mlejax.inputs.per_row",
    "mlejax.records.estimate",
]

import jax

import mlejax.datasets as datasets
import mlejax.densities as densities
from mlejax.api.estimators import estimated, fit_gmm
from mlejax.api.family import exponential_family
from mlejax.api.fit import fit
from mlejax.api.fit_many import fit_many
from mlejax.api.functions import compare, load, lr_test, score_test
from mlejax.api.likelihood import Likelihood
from mlejax.api.monte_carlo import monte_carlo
from mlejax.api.results import Contour, Fit, Fits, Profile, Study
from mlejax.api.solve import solve
from mlejax.core.errors import FitError, FitWarning, InputError
from mlejax.inference.results import Test
from mlejax.inputs.constraints import (
    bounded,
    coefs,
    correlation,
    covariance,
    fixed,
    interval,
    ordered,
    positive,
    simplex,
    stationary,
)
from mlejax.inputs.effects import absorbed, random
from mlejax.inputs.formula import design
from mlejax.inputs.options import HAC, Cluster, Outcome
from mlejax.inputs.per_row import per_row
from mlejax.records.estimate import Estimate

jax.config.update("jax_enable_x64", True)

__all__ = [
    "HAC", "Cluster", "Contour", "Estimate", "Fit", "FitError", "FitWarning", "Fits", "InputError", "Likelihood",
    "Outcome", "Profile", "Study", "Test", "absorbed", "bounded", "coefs", "compare", "correlation", "covariance",
    "datasets", "densities", "design", "estimated", "exponential_family", "fit", "fit_gmm", "fit_many", "fixed",
    "interval", "load", "lr_test", "monte_carlo", "ordered", "per_row", "positive", "random", "score_test", "simplex",
    "solve", "stationary",
]  # fmt: skip
