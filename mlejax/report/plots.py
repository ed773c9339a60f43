"""Plots, through matplotlib. Names are drawn with `parse_math=False`, so that they stay text."""

import math
from collections.abc import Iterable
from statistics import NormalDist

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from mlejax.core.errors import InputError
from mlejax.core.estimators import Feature
from mlejax.core.types import HostArray
from mlejax.inference.contour import ContourRecord
from mlejax.inference.profile import ProfileRecord
from mlejax.inputs.layout import ParameterLayout
from mlejax.records.batch_record import StudyRecord
from mlejax.records.fit_record import FitRecord
from mlejax.report.number_format import format_percentage
from mlejax.report.slices import compute_loglik_slice
from mlejax.report.wald_format import compute_wald_columns, get_remarks, has_estimate

CONTOUR_LEVELS = [z**2 / 2 for z in (1, 2, 3, 4, 6, 8, 12, 16)]  # the log-likelihood decrease at z standard errors
GRID_POINT_COUNTS = {1: 121, 2: 41}  # on each axis of a curve, and of a contour plot
MAX_PANEL_COUNT = 24  # in the plot of a study; more would be unreadable


def _get_axes(ax: Axes | None, height: float = 4.0) -> Axes:
    return plt.subplots(figsize=(6.4, height), layout="constrained")[1] if ax is None else ax


def _select_entries(layout: ParameterLayout, names: str | Iterable[str] | None) -> list[int]:
    """Return the indices of `names`, where a leaf's name stands for all its entries; by default, those estimated."""
    if names is None:
        return np.flatnonzero(layout.estimated_mask).tolist()
    names = [names] if isinstance(names, str) else list(names)
    if not names:
        raise InputError(f"names is empty. Pass names={list(layout.names[:2])}, for example, or None for all entries.")
    return [index for name in names for index in layout.get_entry_indices(name)]


def _plot_coefficients(fit: FitRecord, indices: list[int], level: float, ax: Axes | None) -> Axes:
    columns, remarks = compute_wald_columns(fit, level), get_remarks(fit)
    low, high, rows = columns["conf_low"][indices], columns["conf_high"][indices], np.arange(len(indices))
    ax = _get_axes(ax, min(1.2 + 0.3 * len(indices), 40))
    ax.axvline(0, color="0.6", linewidth=0.8)
    (markers,) = ax.plot(columns["estimate"][indices], rows, "o", markersize=4)
    ax.hlines(rows, low, high, color=markers.get_color())
    ax.set_yticks(rows, [fit.names[i] + (remarks[i] and f" ({remarks[i]})") for i in indices], parse_math=False)
    ax.set_ylim(len(indices) - 0.5, -0.5)
    ax.set_xlabel(
        f"estimate and {format_percentage(level)} interval ({fit.cov_type})" if has_estimate(fit) else "last point"
    )
    return ax


def _plot_effects(fit: FitRecord, names: str | Iterable[str] | None, level: float, ax: Axes | None) -> Axes:
    """Draw each leaf's effects in increasing order, with their intervals; a series for each index after the first."""
    estimates = fit.effect_estimates
    names = [*estimates] if names is None else [names] if isinstance(names, str) else list(names)
    if not names or not estimates.keys() >= set(names):
        raise InputError(f"The plot of effects needs mle.random or mle.absorbed leaves; this fit has {[*estimates]}.")
    ax, offset, ticks = _get_axes(ax), 0.0, {}
    ax.axhline(0, color="0.6", linewidth=0.8)
    for name in names:
        estimate = estimates[name]
        arrays = np.array([estimate.estimate, *estimate.confint(level)])
        values, low, high = arrays.reshape(3, len(np.atleast_1d(arrays[0])), -1)
        for column in range(values.shape[1]):
            order = np.argsort(values[:, column])
            order = order[np.isfinite(values[order, column])]
            positions = offset + np.arange(len(order))
            (markers,) = ax.plot(positions, values[order, column], ".", markersize=4)
            ax.vlines(positions, low[order, column], high[order, column], color=markers.get_color(), linewidth=0.6)
            ticks[offset + (len(order) - 1) / 2] = name if values.shape[1] == 1 else f"{name}[:,{column}]"
            offset += 1.05 * len(order) + 1
    ax.set_xticks([*ticks], [*ticks.values()], parse_math=False)
    ax.set(xlabel="levels, in increasing order", ylabel=f"effect and {format_percentage(level)} interval")
    return ax


def _plot_loglik(fit: FitRecord, indices: list[int], ax: Axes | None) -> Axes:
    fit.estimates.estimator.require_feature(Feature.PROFILE, "A plot of the log-likelihood")
    if len(indices) not in GRID_POINT_COUNTS:
        raise InputError(f"The log-likelihood is drawn in one or two entries. Pass names={fit.names[:2]}, for example.")
    grid, loglik = compute_loglik_slice(fit, indices, GRID_POINT_COUNTS[len(indices)])
    ax, maximum = _get_axes(ax), float(fit.estimates.solution.value * fit.estimates.weight_scale)
    name = fit.estimates.estimator.objective_name
    ax.set_xlabel(fit.names[indices[0]], parse_math=False)
    if len(indices) == 1:
        (line,) = ax.plot(grid[0], loglik)
        ax.plot(fit.flat_params[indices], [maximum], "o", color=line.get_color())
        ax.set_ylabel(name)
        ax.ticklabel_format(axis="y", useOffset=False)
    else:
        ax.clabel(ax.contour(*grid, maximum - loglik.T, CONTOUR_LEVELS, colors="C0"), fmt="%g")
        ax.plot(*fit.flat_params[indices], "o", color="C1")
        ax.set_ylabel(fit.names[indices[1]], parse_math=False)
    title = name.capitalize() if len(indices) == 1 else f"Decrease in {name}"
    ax.set_title(
        title + (", other parameters held" if fit.estimates.layout.size > len(indices) else ""), fontsize="medium"
    )
    return ax


def _plot_convergence(fit: FitRecord, ax: Axes | None) -> Axes:
    loglik, distance = fit.history
    if not len(loglik):
        raise InputError("This fit has no record of its steps; only mle.fit keeps one.")
    ax = _get_axes(ax)
    for label, differences in [
        ("distance to the maximum, in standard errors", distance),
        (
            f"remaining increase in {fit.estimates.estimator.objective_name}",
            max(fit.estimates.solution.value * fit.estimates.weight_scale, loglik.max()) - loglik,
        ),
    ]:
        ax.plot(np.where(differences > 0, differences, np.nan), "o-", markersize=4, label=label)
    ax.set(xlabel="step", yscale="log")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.legend(frameon=False)
    return ax


def plot_fit(fit: FitRecord, kind: str, names: str | Iterable[str] | None, level: float, ax: Axes | None) -> Axes:
    """Draw the plot of `Fit.plot`."""
    if kind == "coefficients":
        ax = _plot_coefficients(fit, _select_entries(fit.estimates.layout, names), level, ax)
    elif kind == "effects":
        ax = _plot_effects(fit, names, level, ax)
    elif kind == "loglik":
        ax = _plot_loglik(fit, _select_entries(fit.estimates.layout, names), ax)
    elif kind == "convergence":
        ax = _plot_convergence(fit, ax)
    else:
        raise InputError(f"Unknown plot {kind!r}. Choose 'coefficients', 'effects', 'loglik' or 'convergence'.")
    if fit.status != "converged":
        ax.set_title(f"{ax.get_title()}\nStatus: {fit.status}".strip(), fontsize="medium")
    return ax


def plot_profile(profile: ProfileRecord, ax: Axes | None = None) -> Axes:
    """Draw the plot of `Profile.plot`."""
    ax = _get_axes(ax)
    ax.plot(profile.values, profile.loglik, ".-")
    ax.axhline(profile.cutoff, color="C1", linestyle="--", label=f"{format_percentage(profile.level)} cut-off")
    ax.axvline(profile.estimate, color="0.6", linewidth=0.8, label="estimate")
    if endpoints := list(filter(math.isfinite, (profile.low, profile.high))):
        ax.plot(
            endpoints,
            [profile.cutoff] * len(endpoints),
            "o",
            color="C1",
            label=f"{profile.low:.4g} to {profile.high:.4g}",
        )
    ax.set_xlabel(profile.name, parse_math=False)
    ax.set_ylabel("profile log-likelihood")
    ax.ticklabel_format(axis="y", useOffset=False)
    ax.legend(frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, fontsize="small")
    return ax


def plot_contour(contour: ContourRecord, ax: Axes | None = None) -> Axes:
    """Draw the plot of `Contour.plot`. Several levels can share `ax`."""
    ax = _get_axes(ax)
    (line,) = ax.plot(*np.vstack([contour.points, contour.points[:1]]).T, label=format_percentage(contour.level))
    ax.fill(*contour.points.T, color=line.get_color(), alpha=0.15, linewidth=0)
    ax.plot(*contour.estimate, "k+")
    ax.set_xlabel(contour.names[0], parse_math=False)
    ax.set_ylabel(contour.names[1], parse_math=False)
    ax.legend(frameon=False, title="confidence level", fontsize="small")
    return ax


def _plot_sampling_distribution(ax: Axes, estimates: HostArray, errors: HostArray, truth: float) -> None:
    estimates, errors = estimates[np.isfinite(estimates)], errors[errors > 0]
    if len(estimates):
        bin_count = int(np.clip(math.sqrt(len(estimates)), 5, 50))
        ax.hist(estimates, bin_count, density=True, color="C0", alpha=0.5, label="estimates")
    if len(errors):
        z, median_se = np.linspace(-4, 4, 161), np.median(errors)
        density = np.vectorize(NormalDist().pdf)(z) / median_se
        ax.plot(truth + median_se * z, density, color="C1", label="normal limit, at the median standard error")
    ax.axvline(truth, color="0.3", linewidth=0.8, label="truth")
    ax.set_yticks([])


def plot_study(study: StudyRecord) -> Figure:
    """Draw the plot of `Study.plot`."""
    fits = study.fits
    indices = _select_entries(fits.estimates.layout, None)
    plotted_indices = indices[:MAX_PANEL_COUNT]
    column_count = min(len(plotted_indices), 2 if len(plotted_indices) == 4 else 3)
    row_count = math.ceil(len(plotted_indices) / column_count)
    figure = plt.figure(figsize=(max(3.2 * column_count, 6.4), 2.4 * row_count + 0.9), layout="constrained")
    legend: dict = {}
    for panel, i in enumerate(plotted_indices, 1):
        ax = figure.add_subplot(row_count, column_count, panel)
        _plot_sampling_distribution(ax, fits.flat_params[:, i], fits.flat_se[:, i], study.flat_truth[i])
        ax.set_xlabel(fits.names[i], parse_math=False)
        handles, labels = ax.get_legend_handles_labels()
        legend |= dict(zip(labels, handles, strict=True))
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=3, frameon=False)
    suffix = f"; the first {len(plotted_indices)} of {len(indices)} entries" if plotted_indices != indices else ""
    figure.suptitle(fits.format_status_counts() + suffix, fontsize="medium")
    return figure
