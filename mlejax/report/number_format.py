"""Numbers as they are printed."""

import math

MISSING_TEXT = "n/a"
ERROR_DIGITS = 3  # significant digits of a standard error; an estimate is printed down to the same decimal
MAX_DIGITS = 15  # the significant digits that float64 always holds
FIXED_POINT_EXPONENTS = -5, 7  # outside this range of powers of ten, scientific notation is shorter
MAX_FIXED_POINT_VALUE = 1e13  # above this, two decimals would exceed MAX_DIGITS
MIN_P_VALUE = 0.001  # a smaller p-value is printed as a bound


class FormattedNumber(str):
    """A cell that holds a number. Tables align it on its decimal point, and set it in math mode in LaTeX."""


def _compute_exponent(value: float) -> int:
    return math.floor(math.log10(abs(value)))


def format_decimal(value: float, decimal_count: int) -> str:
    """Format a number on a known scale, such as a z statistic or a log-likelihood."""
    if not math.isfinite(value):
        return MISSING_TEXT if math.isnan(value) else f"{value}"
    return FormattedNumber(f"{value:.{decimal_count}f}" if abs(value) < MAX_FIXED_POINT_VALUE else f"{value:.12e}")


def format_estimate(value: float, error: float = math.nan) -> str:
    """Format a number in any units, down to the third digit of its `error`, or to six digits if it has none."""
    if value == 0 or not math.isfinite(value):
        return format_decimal(value + 0.0, 0)
    if not 0 < error < math.inf:
        return FormattedNumber(f"{value:.6g}")
    exponent, (min_exponent, max_exponent) = _compute_exponent(value), FIXED_POINT_EXPONENTS
    digit_count = min(ERROR_DIGITS + max(exponent - _compute_exponent(error), 0), MAX_DIGITS)
    if min_exponent <= exponent < max(digit_count, max_exponent):
        return format_decimal(value, max(digit_count - 1 - exponent, 0))
    return FormattedNumber(f"{value:.{digit_count - 1}e}")


def format_p_value(value: float) -> str:
    return FormattedNumber(f"<{MIN_P_VALUE}") if value < MIN_P_VALUE else format_decimal(value, 3)


def format_count(value: float) -> str:
    """Format a count with thousands separators. A sum of weights or an effective count has two decimals."""
    return FormattedNumber(f"{round(value, 2) or value:,.{MAX_DIGITS}g}") if math.isfinite(value) else MISSING_TEXT


def format_percentage(fraction: float) -> str:
    return f"{100 * fraction:.6g}%"
