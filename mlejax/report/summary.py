"""The printed summaries of a fit and of a Monte Carlo study."""

__lazy_modules__ = ["mlejax.report.effects_notes"]

from collections.abc import Iterator

import numpy as np

from mlejax.core.estimators import Feature
from mlejax.inference.information_test import describe_disagreement
from mlejax.inference.intervals import compute_coverage
from mlejax.records.batch_record import StudyRecord
from mlejax.records.fit_record import FitRecord, replace_covariance
from mlejax.report.effects_notes import describe_effects
from mlejax.report.estimator_notes import describe_estimator
from mlejax.report.grid import Table
from mlejax.report.number_format import format_count, format_decimal, format_estimate
from mlejax.report.wald_format import (
    convert_to_ascii,
    describe_interval_scales,
    format_error_cells,
    format_estimate_cells,
    format_fit_statistics,
    format_wald_cells,
    has_estimate,
)

_COVARIANCE_HEADINGS = {"observed": "classical", "hac": "HAC", "hc1": "HC1", "opg": "OPG"}
_WEIGHT_NOTES = {
    "frequency": "Frequency weights: the number of observations is their sum.",
    "sampling": "Sampling weights: the log-likelihood is the weighted sum, and has no classical errors, AIC or BIC.",
}
_ROBUST_ERROR_LIMITS = (
    "That advice does not apply where the contributions are not independent log-densities: for a partial or "
    "conditional likelihood whose rows share a risk set, use classical errors, and for correlated rows use mle.Cluster "
    "or mle.HAC. Robust errors also do not remove the bias of an estimate that needs the whole distribution to be "
    "right, as with censoring or truncation."
)


def _get_covariance_heading(fit: FitRecord) -> str:
    return _COVARIANCE_HEADINGS.get(fit.cov_type, fit.cov_type)


def _build_covariance_variants(fit: FitRecord) -> list[FitRecord]:
    """Return the fit under each covariance that is shown: classical and sandwich where they exist, and its own."""
    estimates = fit.estimates
    is_valid = {
        "observed": estimates.weights != "sampling" and estimates.estimator.has_feature(Feature.OBSERVED_COV),
        "sandwich": not estimates.is_scalar and estimates.estimator.has_feature(Feature.SCORES),
    }
    kinds = dict.fromkeys([*filter(is_valid.get, is_valid), fit.cov_type])
    return [fit if kind == fit.cov_type else replace_covariance(fit, kind) for kind in kinds]


def _iterate_notes(fit: FitRecord, variants: list[FitRecord]) -> Iterator[str]:
    yield fit.message
    if not has_estimate(fit):
        yield "The values shown are the last point reached. They are not estimates."
    elif np.any(fit.flat_se > 0):
        yield f"Tests and intervals use the {_get_covariance_heading(fit)} errors (*)."
        for variant in variants:
            yield f"  {_get_covariance_heading(variant)} se: {convert_to_ascii(variant.covariance.description)}"
        yield from describe_interval_scales(fit)
        if fit.estimates.estimator.has_feature(Feature.INFORMATION_TEST) and (
            disagreement := describe_disagreement(fit)
        ):
            yield f"{disagreement} {_ROBUST_ERROR_LIMITS}"
    estimates = fit.estimates
    if fit.effects is not None:
        yield from describe_effects(fit)
    yield from describe_estimator(fit)
    if estimates.is_scalar:
        yield "The likelihood returns a total, so it has no sandwich errors, number of observations or BIC."
    if estimates.weights == "frequency" or (estimates.weights == "sampling" and not np.isnan(fit.loglik)):
        yield _WEIGHT_NOTES[estimates.weights]
    if dropped_count := int(estimates.dropped):
        yield f"{format_count(dropped_count)} {'row' if dropped_count == 1 else 'rows'} with missing values dropped."
    if len(fit.maxima) > 1:
        yield f"The starts reached {len(fit.maxima)} distinct maxima. This is the best; fit.maxima lists them."


def build_summary(fit: FitRecord, level: float) -> Table:
    """Return the table of `Fit.summary`."""
    variants = _build_covariance_variants(fit)
    columns = {"": fit.names, "estimate": format_estimate_cells(fit)}
    for variant in variants:
        columns[f"{_get_covariance_heading(variant)} se{'*' if variant is fit else ''}"] = format_error_cells(variant)
    columns |= {heading: cells for heading, cells in format_wald_cells(fit, level).items() if any(cells)}
    statistics = [f"{heading} {cell}" for heading, cell in format_fit_statistics(fit).items()]
    captions = [
        f"{fit.estimates.estimator.title}: {fit.status} (method {fit.estimates.method}, steps {fit.steps})",
        "   ".join(statistics[:2]),
        "   ".join(statistics[2:]),
    ]
    rows = list(zip(*columns.values(), strict=True))
    return Table(list(columns), [rows], [*filter(None, captions)], list(_iterate_notes(fit, variants)))


def build_study_summary(study: StudyRecord) -> Table:
    """Return the table of `Study.summary`."""
    fits = study.fits
    statistics = study.truth, study.bias, study.sd, study.mean_se, compute_coverage(study)
    truth, bias, sd, mean_se, coverage = map(fits.estimates.layout.flatten_params, statistics)
    bias_se = sd / np.sqrt(max(fits.succeeded.sum(), 1))
    columns = {
        "": fits.names,
        "truth": map(format_estimate, truth),
        "bias": map(format_estimate, bias, bias_se),
        "se of bias": map(format_estimate, bias_se, bias_se),
        "sd": map(format_estimate, sd, sd),
        "mean se": map(format_estimate, mean_se, mean_se),
        "95% coverage": (format_decimal(float(fraction), 3) for fraction in coverage),
    }
    notes = [f"Standard errors: {convert_to_ascii(fits.covariance.description)}."]
    if not (np.all(fits.succeeded) and np.isfinite(fits.flat_se).all()):
        notes.append("Each statistic omits the replicates that lack it, which can bias it.")
    captions = [f"Monte Carlo study of {format_count(len(fits))} replicates: {fits.format_status_counts()}"]
    return Table(list(columns), [list(zip(*columns.values(), strict=True))], captions, notes)
