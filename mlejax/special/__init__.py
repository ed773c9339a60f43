"""Vectorising float64 replacements for the special functions that XLA's CPU backend runs slowly.

Each has the name of the function that it replaces. It is elementwise, has no control flow, and gives the usual result
at zero, poles, infinities and NaN. Derivatives come from JVP rules, so they are as accurate as the values.

The coefficients are near-minimax fits, made with mpmath at 100 digits by Lawson's reweighted least squares on
Chebyshev nodes, and are listed from the highest power down. The error quoted beside each is that of the fit, as it
reaches the result, before rounding.
"""

from mlejax.special.gamma import digamma, lgamma
from mlejax.special.logarithm import log, log1p, logaddexp
from mlejax.special.normal import log_ndtr

__all__ = ["digamma", "lgamma", "log", "log1p", "log_ndtr", "logaddexp"]
