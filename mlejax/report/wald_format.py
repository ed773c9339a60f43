"""The Wald statistics that every report shows, as arrays and as table cells."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from mlejax.core.estimators import Feature
from mlejax.core.types import HostArray
from mlejax.inference.intervals import compute_wald_bounds
from mlejax.records.batch_record import BatchRecord
from mlejax.records.fit_record import FitRecord
from mlejax.report.number_format import (
    format_count,
    format_decimal,
    format_estimate,
    format_p_value,
    format_percentage,
)
from mlejax.variance.wald import compute_critical_value

MAX_LISTED_NAMES = 12  # in a note; more would be unreadable
_ASCII_REPLACEMENTS = str.maketrans({"⁻": "^-", "¹": "1", "−": "-", "₁": "1", "₂": "2", "′": "'"})
_erfc = np.vectorize(math.erfc, otypes=[float])  # SciPy's would add its import time to every summary


def convert_to_ascii(formula: str) -> str:
    return formula.replace("A⁻¹BA⁻¹", "A⁻¹ B A⁻¹").translate(_ASCII_REPLACEMENTS)


def describe_covariance(fit: FitRecord) -> str:
    """Return the description of the covariance of `fit` without its matrix formula, for a table in a paper."""
    parts = fit.covariance.description.split(", ")
    return convert_to_ascii(", ".join(part for part in parts if set(part).isdisjoint("¹₁")))


def compute_wald_columns(record: FitRecord | BatchRecord, level: float) -> dict[str, HostArray]:
    """Return the numeric columns of `to_frame`, with a leading member axis for a batch. A fixed entry has no test."""
    values, errors = record.flat_params, record.flat_se
    with np.errstate(all="ignore"):
        statistic = np.where(errors > 0, values / errors, np.nan)
        low, high = compute_wald_bounds(record.estimates.layout, values, errors, compute_critical_value(level))
        p_value = _erfc(abs(statistic) / math.sqrt(2))
    return {
        "estimate": values,
        "std_error": errors,
        "statistic": statistic,
        "p_value": p_value,
        "conf_low": low,
        "conf_high": high,
    }


def has_estimate(fit: FitRecord) -> bool:
    return bool(fit.estimates.solution.has_estimate)


def get_remarks(fit: FitRecord) -> list[str]:
    """Return, for each entry, the text that replaces its standard error, or an empty string."""
    masks = [fit.estimates.layout.fixed_mask, fit.estimates.get_boundary_mask()]
    return np.select(masks, ["fixed", "on edge"], "").tolist()


def format_estimate_cells(fit: FitRecord) -> list[str]:
    return list(map(format_estimate, fit.flat_params, fit.flat_se))


def format_error_cells(fit: FitRecord) -> list[str]:
    return [remark or format_estimate(se, se) for remark, se in zip(get_remarks(fit), fit.flat_se, strict=True)]


def get_testable_mask(fit: FitRecord) -> HostArray:
    """Return which entries have a z test of 0: those with a standard error, and with 0 inside their open range."""
    low, high = fit.estimates.layout.open_range
    return (fit.flat_se > 0) & (low < 0) & (high > 0)


def format_wald_cells(fit: FitRecord, level: float) -> dict[str, list[str]]:
    """Return the test and the interval of each entry, by heading. A cell is empty where there is none."""
    columns, testable_mask = compute_wald_columns(fit, level), get_testable_mask(fit)

    def format_endpoints(endpoints: HostArray) -> list[str]:
        return [format_estimate(value, se) if se > 0 else "" for value, se in zip(endpoints, fit.flat_se, strict=True)]

    statistics, p_values = (zip(columns[name], testable_mask, strict=True) for name in ("statistic", "p_value"))
    return {
        "z": [format_decimal(z, 2) if is_testable else "" for z, is_testable in statistics],
        "p": [format_p_value(p) if is_testable else "" for p, is_testable in p_values],
        f"{format_percentage(level)} low": format_endpoints(columns["conf_low"]),
        f"{format_percentage(level)} high": format_endpoints(columns["conf_high"]),
    }


def describe_interval_scales(fit: FitRecord) -> Iterator[str]:
    """Yield a sentence that names the entries whose intervals are on the log scale, and one for the logit scale."""
    layout = fit.estimates.layout
    finite_limit_counts, has_interval = np.isfinite(layout.open_range).sum(0), fit.flat_se > 0
    for count, scale in (1, "the log scale of the distance to the bound"), (2, "the logit scale between the bounds"):
        names, mask = [], has_interval & (finite_limit_counts == count)
        for leaf, span in zip(layout.leaves, layout.entry_slices, strict=True):
            entry_names = list(itertools.compress(layout.names[span], mask[span]))
            names += [leaf.name] if len(entry_names) == has_interval[span].sum() > 1 else entry_names
        if names:
            remainder = f" and {len(names) - MAX_LISTED_NAMES} more" if len(names) > MAX_LISTED_NAMES else ""
            yield f"Intervals for {', '.join(names[:MAX_LISTED_NAMES])}{remainder} are formed on {scale}."


def get_fit_statistics(fit: FitRecord) -> dict[str, float]:
    """Return the statistics of the whole fit, by attribute. A point that is no maximum has no information criteria."""
    aic, bic = (fit.aic, fit.bic) if has_estimate(fit) else (math.nan, math.nan)
    return {"nobs": fit.nobs, "nparams": fit.nparams, "loglik": fit.loglik, "aic": aic, "bic": bic}


def format_fit_statistics(fit: FitRecord) -> dict[str, str]:
    """Return `get_fit_statistics` as cells, by heading, without those that the estimator does not define."""
    statistics, estimator = get_fit_statistics(fit), fit.estimates.estimator
    cells = {"Observations": format_count(statistics["nobs"]), "Parameters": format_count(statistics["nparams"])}
    if estimator.has_feature(Feature.LOGLIK):
        cells["Log-likelihood"] = format_decimal(statistics["loglik"], 2)
    if estimator.has_feature(Feature.INFORMATION_CRITERIA):
        cells |= {"AIC": format_decimal(statistics["aic"], 2), "BIC": format_decimal(statistics["bic"], 2)}
    return cells
