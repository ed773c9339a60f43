"""The notes of a summary on random and absorbed effects."""

from collections.abc import Iterator

import numpy as np

from mlejax.records.effects_record import EffectsRecord
from mlejax.records.fit_record import FitRecord
from mlejax.report.number_format import format_count

NEGLIGIBLE_SHIFT = 0.01  # in standard errors; the summary rounds the estimates to about this
SHORT_GROUP_SIZE = 20  # rows for each level; the relative bias is of the order of one over this


def _describe_approximation(fit: FitRecord, effects: EffectsRecord) -> Iterator[str]:
    method = "the Laplace approximation"
    if effects.node_count > 1:
        method = f"adaptive Gauss-Hermite quadrature with {effects.node_count} nodes"
    yield f"Random effects {_list_leaves(effects)}, integrated out by {method}."
    if flat_count := float(fit.estimates.statistics.flat_effect_count or 0):
        yield f"  REML: {format_count(flat_count)} of them have a flat measure. Their estimates are in fit.effects."
    if effects.approximation_error is None or not np.any(fit.flat_se > 0):
        return
    node_count, gradient = effects.approximation_error()
    factor = fit.estimates.compute_reported_factor()
    with np.errstate(all="ignore"):
        shifts = abs(factor @ (gradient @ fit.estimates.solution.inverse_factor)) / fit.flat_se
    index = np.argmax(np.where(fit.flat_se > 0, shifts, -1))
    if shifts[index] < NEGLIGIBLE_SHIFT:
        yield f"  Its error moves no estimate by as much as {NEGLIGIBLE_SHIFT} standard errors."
    elif np.isfinite(shifts[index]):
        yield (
            f"  Its error shifts {fit.names[index]} by about {shifts[index]:.2f} standard errors. "
            f"Refit with quadrature={node_count}, and with more nodes until the shift is negligible."
        )


def _describe_absorption(fit: FitRecord, effects: EffectsRecord) -> Iterator[str]:
    identified_count = fit.nparams - fit.estimates.layout.free_count
    yield f"Absorbed effects {_list_leaves(effects)}, of which {format_count(float(identified_count))} are identified."
    if effects.dropped_row_count:
        counts = [
            f"{format_count(len(levels))} of {name}" for name, levels in effects.dropped_groups.items() if len(levels)
        ]
        yield (
            f"Groups dropped because their effect is infinite: {', '.join(counts) or 'none'}; rows dropped: "
            f"{format_count(effects.dropped_row_count)}. fit.dropped_groups lists the levels."
        )
    level_counts = [int(np.isfinite(effects.modes[span]).sum()) for span in effects.slices]
    leaf, group_size = effects.leaves[np.argmax(level_counts)], fit.nobs / max(*level_counts, 1)
    if group_size < max(SHORT_GROUP_SIZE, max(level_counts) ** 0.5):  # the bias is then about one standard error
        yield (
            f"The groups are short: T = {group_size:.3g} observations for each effect of {leaf.name}. The estimates "
            "can have an incidental-parameter bias of order 1/T, which more groups do not remove and the standard "
            "errors omit. The coefficients of linear and Poisson models do not have it, but a variance does."
        )


def _list_leaves(effects: EffectsRecord) -> str:
    return ", ".join(f"{leaf.name} ({format_count(leaf.transform.size)})" for leaf in effects.leaves)


def describe_effects(fit: FitRecord) -> Iterator[str]:
    """Yield the notes on the effects of `fit`."""
    if (effects := fit.effects) is not None:
        yield from (_describe_absorption if effects.is_absorbed else _describe_approximation)(fit, effects)
