"""Wald intervals and z tests on a linear, log or logit scale."""

from statistics import NormalDist

import numpy as np

from mlejax.core.types import HostArray
from mlejax.inputs.options import parse_confidence_level


def compute_critical_value(level: float) -> float:
    """Return the z for which the interval ±z has probability `level` under the standard normal distribution."""
    return -NormalDist().inv_cdf((1 - parse_confidence_level(level)) / 2)


@np.errstate(all="ignore")
def shift_within_range(
    values: HostArray, shift: HostArray, low: HostArray | float, high: HostArray | float
) -> HostArray:
    """Return `values + shift`, with the shift applied on a scale that keeps the result between `low` and `high`.

    That is the logit scale if both limits are finite, and the log scale if one is. The result is NaN for a value that
    is not strictly inside the range, unless `shift` is 0.
    """
    below, above = values - low, high - values
    ratio = np.where((below > 0) & (above > 0), np.exp(shift / below + shift / above), np.nan)
    has_low, has_high = np.isfinite(low), np.isfinite(high)
    shifted = [values, low + (high - low) / (1 + above / (below * ratio)), low + below * ratio, high - above / ratio]
    return np.select([shift == 0, has_low & has_high, has_low, has_high], shifted, values + shift)
