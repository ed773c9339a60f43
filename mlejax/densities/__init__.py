"""Log-densities whose derivatives are accurate where those of `jax.scipy` are missing or wrong.

Arguments broadcast, and may be integers; results are float64. A point outside the support gives −inf with zero
derivatives. An invalid parameter, or a NaN, gives NaN.
"""

from mlejax.densities.beta import beta_logcdf, beta_logpdf, beta_logsf
from mlejax.densities.box_cox import boxcox
from mlejax.densities.counts import negative_binomial_logpmf, poisson_logpmf
from mlejax.densities.extremes import gev_logpdf, gpd_logpdf, weibull_logpdf
from mlejax.densities.gamma import gamma_logcdf, gamma_logpdf, gamma_logsf
from mlejax.densities.mixture import mixture_logpdf
from mlejax.densities.normal import normal_logcdf, normal_logsf
from mlejax.densities.student import t_logcdf, t_logpdf, t_logsf

__all__ = [
    "beta_logcdf",
    "beta_logpdf",
    "beta_logsf",
    "boxcox",
    "gamma_logcdf",
    "gamma_logpdf",
    "gamma_logsf",
    "gev_logpdf",
    "gpd_logpdf",
    "mixture_logpdf",
    "negative_binomial_logpmf",
    "normal_logcdf",
    "normal_logsf",
    "poisson_logpmf",
    "t_logcdf",
    "t_logpdf",
    "t_logsf",
    "weibull_logpdf",
]
