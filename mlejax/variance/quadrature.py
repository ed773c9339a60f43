"""Adaptive sums and integrals of many densities at once, each with its own location and scale.

`log_density(rows, t)` gives the density of each of `rows` at the matching `t`. Each density's mode and width are found
by search. Panels extend from there until they hold all the mass, and one is halved until the polynomial through
its nodes has converged. Counts use the same scheme with integers for nodes, so a mean of a million costs no
more than one of ten.
"""

from collections.abc import Callable
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mlejax.core.tree import concatenate_members, take_members
from mlejax.core.types import HostArray

type LogDensity = Callable[[HostArray, HostArray], HostArray]

_NODE_COUNT = 16
_PANEL_TOLERANCE = 1e-7  # the mass in a panel's two highest polynomial terms at which it is halved
_PANEL_OFFSETS = 4.0 ** np.arange(1, 32)  # the panels' endpoints, in widths from a mode
_MAX_PANEL_COUNT = 256  # for each row at a time; a density that needs more is dominated by rounding error
_MAX_DEPTH = 50  # halvings of a panel
_MAX_SEARCH_STEPS = 400
_MIN_INCREASE = 1e-9  # of the log-density, for a step of the search for a mode
_MIN_DECREASE, _MAX_DECREASE = 0.3, 1.5  # of the log-density, over one width from a mode
_TAIL_MASS = 1e-11  # the tails are extended until less than this is missing or was added
_MISSING_MASS = 1e-6  # if more is missing, further modes are sought


class QuadratureRule(NamedTuple):
    """Points, and the mass that each stands for in its row's distribution."""

    rows: HostArray
    points: HostArray
    masses: HostArray


@lru_cache(maxsize=4096)
def _compute_panel_rule(count: float) -> HostArray:
    """Return nodes, weights and two null rules for a mean over `count` integers, or with infinity over (0, 1).

    These are Lobatto's nodes for the uniform measure, rounded. They include both ends, so no kink can hide beyond
    them. The null rules give the two highest coefficients.
    """
    if count <= _NODE_COUNT:
        indices = np.arange(_NODE_COUNT)
        return np.array([np.minimum(indices, count - 1), (indices < count) / count, 0 * indices, 0 * indices])
    k = np.arange(1, _NODE_COUNT)
    off_diagonal = k * np.sqrt((1 - (k / count) ** 2) / (4 * k**2 - 1)) / 2
    ratio = end = (1 - 1 / count) / 2
    for coefficient in off_diagonal[:-1]:
        ratio = end - coefficient**2 / ratio
    centred = np.linalg.eigvalsh(np.diag([*off_diagonal[:-1], np.sqrt(end * ratio)], -1))
    nodes = centred + 0.5
    if count < np.inf:
        nodes = np.round(count * nodes - 0.5)
        centred = (nodes + 0.5) / count - 0.5
    polynomials = [np.ones(_NODE_COUNT), centred / off_diagonal[0]]
    for before, coefficient in pairwise(off_diagonal):
        polynomials.append((centred * polynomials[-1] - before * polynomials[-2]) / coefficient)
    return np.vstack([nodes, np.linalg.inv(np.transpose(polynomials))[[0, -2, -1]]])


def _integrate_panels(
    log_density: LogDensity, rows: HostArray, low: HostArray, high: HostArray, is_discrete: bool
) -> QuadratureRule:
    """Return the rule for panels that each include their lower endpoint and exclude their upper one."""
    low = np.maximum(low, 0) if is_discrete else low
    rows, low, high = take_members((rows, low, high), low < high)
    parts, max_panel_count = [QuadratureRule(rows[:0], low[:0], low[:0])], _MAX_PANEL_COUNT * len(rows)
    for depth in range(_MAX_DEPTH, -1, -1):
        if not len(rows):
            break
        width = high - low
        counts, rule_indices = np.unique(width, return_inverse=True) if is_discrete else ([np.inf], [0])
        rules = np.array([*map(_compute_panel_rule, counts)])[rule_indices]
        points = low[:, None] + rules[:, 0] * (1 if is_discrete else width[:, None])
        densities = width[:, None] * np.exp(log_density(rows.repeat(_NODE_COUNT), points.ravel())).reshape(points.shape)
        is_unconverged = abs(rules[:, 2:] @ densities[..., None]).sum((1, 2)) > _PANEL_TOLERANCE
        is_unconverged &= bool(depth) and len(rows) < max_panel_count
        parts.append(
            QuadratureRule(
                rows[~is_unconverged].repeat(_NODE_COUNT),
                points[~is_unconverged].ravel(),
                (rules[:, 1] * densities)[~is_unconverged].ravel(),
            )
        )
        rows, low, high = rows[is_unconverged], low[is_unconverged], high[is_unconverged]
        midpoints = (low + high) // 2 if is_discrete else (low + high) / 2
        rows, low, high = np.r_[rows, rows], np.r_[low, midpoints], np.r_[midpoints, high]
    return concatenate_members(parts)


def _find_modes(
    log_density: LogDensity, rows: HostArray, starts: HostArray, unit: float, is_discrete: bool
) -> tuple[HostArray, HostArray]:
    """Return the mode near each start, and the power of two over which the log-density decreases by about ½."""
    centre, width = starts.copy(), np.full(len(rows), 2.0 ** np.round(np.log2(max(unit, 1) if is_discrete else unit)))
    maxima, has_shrunk, running = log_density(rows, centre), np.zeros(len(rows), bool), np.arange(len(rows))
    for _ in range(_MAX_SEARCH_STEPS):
        if not len(running):
            break
        points = centre[running] + np.outer([-1, 1], width[running])
        sides = log_density(np.tile(rows[running], 2), points.ravel()).reshape(2, -1)
        best = sides.argmax(0), np.arange(len(running))
        is_higher = sides[best] > maxima[running] + _MIN_INCREASE
        # A boundary of the support gives no information about the width.
        decrease = maxima[running] - np.where(np.isfinite(sides).all(0), sides.min(0), sides[best])
        is_too_wide = ~is_higher & (decrease > _MAX_DECREASE) & (width[running] > is_discrete)
        is_too_narrow = ~is_higher & (decrease < _MIN_DECREASE) & ~has_shrunk[running]
        centre[running[is_higher]], maxima[running[is_higher]] = points[best][is_higher], sides[best][is_higher]
        width[running] *= np.select([is_higher & ~has_shrunk[running], is_too_wide, is_too_narrow], [2, 0.5, 2], 1)
        has_shrunk[running] = is_too_wide
        running = running[is_higher | is_too_wide | is_too_narrow]
    width = np.maximum(width, _NODE_COUNT / 4) if is_discrete else width
    return np.round(centre / width) * width, width


def _integrate_around_modes(
    log_density: LogDensity, rows: HostArray, centres: HostArray, widths: HostArray, is_discrete: bool
) -> QuadratureRule:
    """Return the rule for densities with these modes: first the range between the modes, then the tails."""
    low, high = (centres - 4 * widths).min(1), (centres + 4 * widths).max(1)
    offsets = _PANEL_OFFSETS[: 1 if centres.shape[1] == 1 else None]
    endpoints = (centres[..., None] + widths[..., None] * np.r_[-offsets, 0, offsets]).reshape(len(rows), -1)
    endpoints = np.sort(np.clip(endpoints, low[:, None], high[:, None]))
    parts = [
        _integrate_panels(
            log_density,
            rows.repeat(endpoints.shape[1] - 1),
            endpoints[:, :-1].ravel(),
            endpoints[:, 1:].ravel(),
            is_discrete,
        )
    ]
    total, width, is_running = sum_masses(parts[0], rows), widths.min(1), np.ones(len(rows), bool)
    for near, far in pairwise(_PANEL_OFFSETS - 4):
        if not (is_running := is_running & (total < 1 - _TAIL_MASS)).any():
            break
        running_rows, inner_low, inner_high, unit_widths = take_members((rows, low, high, width), is_running)
        lows, highs = (
            np.r_[inner_low - far * unit_widths, inner_high + near * unit_widths],
            np.r_[inner_low - near * unit_widths, inner_high + far * unit_widths],
        )
        parts.append(_integrate_panels(log_density, np.r_[running_rows, running_rows], lows, highs, is_discrete))
        total = total + (added := sum_masses(parts[-1], rows))
        is_running &= added > _TAIL_MASS
    return concatenate_members(parts)


def sum_masses(rule: QuadratureRule, rows: HostArray) -> HostArray:
    """Return the total mass of each of `rows`, which must be increasing."""
    return np.bincount(rule.rows - rows[0], rule.masses, rows[-1] - rows[0] + 1)[rows - rows[0]]


def build_quadrature_rule(
    log_density: LogDensity, rows: HostArray, starts: HostArray, breakpoints: HostArray, is_discrete: bool
) -> QuadratureRule:
    """Return the rule for the distributions of `rows`. If a row's first mode leaves mass out, others are sought."""
    unit = float(np.ptp(breakpoints) / 4 or abs(breakpoints[0]) or 1)

    def integrate_from(rows: HostArray, starts: HostArray) -> QuadratureRule:
        centres, widths = _find_modes(log_density, rows.repeat(starts.shape[1]), starts.ravel(), unit, is_discrete)
        return _integrate_around_modes(
            log_density, rows, centres.reshape(starts.shape), widths.reshape(starts.shape), is_discrete
        )

    rule = integrate_from(rows, starts[:, None])
    if not (is_incomplete := sum_masses(rule, rows) < 1 - _MISSING_MASS).any():
        return rule
    further_starts = np.c_[starts[is_incomplete], np.tile(breakpoints, (is_incomplete.sum(), 1))]
    return concatenate_members(
        [
            take_members(rule, ~np.isin(rule.rows, rows[is_incomplete])),
            integrate_from(rows[is_incomplete], further_starts),
        ]
    )
